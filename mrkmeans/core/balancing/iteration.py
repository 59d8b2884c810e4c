"""Lloyd's algorithm with size limits and fixed centers, on rows in memory."""

import dataclasses
import functools

import numpy as np
lazy from scipy import sparse

from mrkmeans.core.balancing.assignment import assign_within_limits
from mrkmeans.core.balancing.limits import SizeLimits
from mrkmeans.core.balancing.prices import PriceSolver, SoftAssignment
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.monitor import get_monitor, is_time_expired
from mrkmeans.core.kernels.approximate_distances import ApproximateDistances
from mrkmeans.core.kernels.assignment import compute_squared_errors, find_nearest_centers
from mrkmeans.core.kernels.points import compute_norms, compute_squared_norms
from mrkmeans.record import Record

# The temperature, as a fraction of a cluster's variance per column. Clusters would merge from about 2.
RELATIVE_TEMPERATURE = 0.05
# That variance is at least this fraction of the table's.
MIN_RELATIVE_VARIANCE = 1e-7
# Without prices to start from, the temperature falls by this factor per stage, in at most this many stages.
ANNEALING_FACTOR, MAX_ANNEALING_STAGES = 4, 12
# At a high temperature every row has a share in every cluster, so annealing uses at most this many rows × k.
MAX_ANNEALING_SHARES = 2**22
# The initial and the minimum tolerance on the sizes during the iterations, as a fraction of the total.
SIZE_TOLERANCE, MIN_SIZE_TOLERANCE = 0.005, 1e-6
# A center moves this multiple of the way to its mean. Any value below 2 lowers the error.
OVERRELAXATION = 1.7
MAX_SOFT_ITERATIONS, MAX_EXACT_ITERATIONS = 300, 30


@dataclasses.dataclass(frozen=True)
class PricedSolution(Record):
    centers: np.ndarray
    prices: np.ndarray
    temperature: float
    error: float


@dataclasses.dataclass(frozen=True)
class ConstrainedProblem:
    rows: Rows  # the table, or a sample that is weighted to represent it
    limits: SizeLimits
    fixed_count: int  # the first centers do not move
    is_spherical: bool
    # (k, d + 1) the table's sums of weight × (point, 1) minus the sample's, at a recent solution.
    sum_corrections: np.ndarray | None = None

    def start_solution(self, centers: np.ndarray) -> PricedSolution:
        """Return the prices for `centers`, by annealing from a temperature at which every cluster gets rows."""
        points, weights = self.rows.points, self.rows.effective_weights
        labels = find_nearest_centers(points, centers)
        error = weights @ compute_squared_errors(points, centers, labels)
        temperature, prices = self._get_temperature(error), np.zeros(len(centers))
        if not self.limits.compute_violations(np.bincount(labels, weights, len(centers))).any():
            return PricedSolution(centers, prices, temperature, float(error))
        rows = self.rows.take(slice(None, None, len(points) * len(centers) // MAX_ANNEALING_SHARES + 1))
        rows = dataclasses.replace(
            rows, weights=rows.effective_weights * (weights.sum() / rows.effective_weights.sum())
        )
        solver = dataclasses.replace(self, rows=rows)._create_solver(centers, prices)
        stage_count = np.log(self._total_variance / temperature + 1) / np.log(ANNEALING_FACTOR)
        for stage in range(min(int(stage_count), MAX_ANNEALING_STAGES), -1, -1):
            solver.solve_prices(centers, temperature * ANNEALING_FACTOR**stage, 4 * SIZE_TOLERANCE)
        return PricedSolution(centers, solver.prices, temperature, np.inf)

    def iterate_softly(
        self, solution: PricedSolution, tol: float, size_tolerance: float = SIZE_TOLERANCE
    ) -> PricedSolution:
        """Alternate prices and means until the next move of the centers would gain less than `tol` of the error."""
        centers, temperature, weights = solution.centers, solution.temperature, self.rows.effective_weights
        solver = self._create_solver(centers, solution.prices)
        step_tolerance, previous_shifts = SIZE_TOLERANCE, np.zeros_like(centers)
        for iteration in range(MAX_SOFT_ITERATIONS):
            get_monitor().report_progress(f"Iteration {iteration + 1:,} with size limits")
            assignment = solver.solve_prices(centers, temperature, step_tolerance)
            sums = self._sum_shares(assignment, len(centers))
            error = float(max(weights @ assignment.soft_costs - solver.prices @ sums[:, -1], 0))
            corrected_sums = sums if self.sum_corrections is None else sums + self.sum_corrections
            shifts = self.compute_means(corrected_sums, centers) - centers
            gain = sums[:, -1] @ compute_squared_norms(shifts)
            if gain / tol <= max(error, temperature * weights.sum()) or is_time_expired():
                break
            # Centers that reverse direction are following the errors in the sizes, or have overshot.
            is_oscillating = np.vdot(shifts, previous_shifts) < 0
            step_tolerance, previous_shifts = max(step_tolerance / (1 + is_oscillating), MIN_SIZE_TOLERANCE), shifts
            centers = self._normalize_centers(centers + (1 if is_oscillating else OVERRELAXATION) * shifts, centers)
            if self.sum_corrections is None:  # corrections are valid only for their own temperature
                # A distant fixed center adds error but no variance, and at that temperature the others would merge.
                fixed_sums = sums[: self.fixed_count]
                offsets = fixed_sums[:, :-1] - fixed_sums[:, -1:] * centers[: self.fixed_count]
                offset_error = (compute_squared_norms(offsets) / np.maximum(fixed_sums[:, -1], 1e-300)).sum()
                temperature = max(self._get_temperature(error - offset_error), temperature / 2)
        solver.solve_prices(centers, temperature, size_tolerance)
        return PricedSolution(centers, solver.prices, temperature, error)

    def iterate_exactly(self, solution: PricedSolution, tol: float) -> tuple[PricedSolution, np.ndarray, bool] | None:
        """Alternate exact assignments and means. Return the best solution, its labels, and whether it converged."""
        rows, centers, prices, best = self.rows, solution.centers, solution.prices, None
        for iteration in range(MAX_EXACT_ITERATIONS):
            if not (
                result := assign_within_limits(rows, centers, self.limits, prices, solution.temperature, iteration > 0)
            ):
                break
            labels, prices = result
            error = rows.effective_weights @ compute_squared_errors(rows.points, centers, labels)
            if best and error > best[0].error:
                break
            memberships = sparse.csc_array(
                (rows.effective_weights, labels, np.arange(len(rows) + 1)), (len(centers), len(rows))
            )
            means = self.compute_means(np.column_stack((memberships @ rows.points, memberships.sum(axis=1))), centers)
            has_stalled = best and best[0].error - error <= tol * error
            best = PricedSolution(centers, prices, solution.temperature, error), labels, np.array_equal(means, centers)
            if best[2] or has_stalled or is_time_expired():
                break
            centers = means
        return best

    def correct_sums(self, solution: PricedSolution, table_sums: np.ndarray) -> ConstrainedProblem:
        """Return the problem in which the sample has the table's `table_sums` at `solution`: a control variate."""
        points = ApproximateDistances.from_points(self.rows.points, solution.centers, np.float64)
        assignment = SoftAssignment.from_prices(points, solution.centers, solution.prices, solution.temperature)
        return dataclasses.replace(self, sum_corrections=table_sums - self._sum_shares(assignment, len(table_sums)))

    def compute_means(self, sums: np.ndarray, centers: np.ndarray) -> np.ndarray:
        """Return the means of `sums` (k, d + 1). Fixed centers and those of empty clusters keep their `centers`."""
        is_movable = (sums[:, -1:] > 0) & (np.arange(len(centers)) >= self.fixed_count)[:, None]
        return self._normalize_centers(
            np.where(is_movable, sums[:, :-1] / np.where(is_movable, sums[:, -1:], 1), centers), centers
        )

    def _normalize_centers(self, new_centers: np.ndarray, centers: np.ndarray) -> np.ndarray:
        if not self.is_spherical:
            return new_centers
        norms = compute_norms(new_centers)[:, None]
        has_moved = (new_centers != centers).any(axis=1, keepdims=True) & (norms > 0)
        return np.where(has_moved, new_centers / np.where(has_moved, norms, 1), centers)

    def _sum_shares(self, assignment: SoftAssignment, k: int) -> np.ndarray:
        matrix = assignment.to_matrix(self.rows.effective_weights, k).T
        return np.column_stack((matrix @ self.rows.points, matrix.sum(axis=1)))

    def _create_solver(self, centers: np.ndarray, prices: np.ndarray) -> PriceSolver:
        limits = (
            self.limits if self.sum_corrections is None else self.limits.subtract_sizes(self.sum_corrections[:, -1])
        )
        points = ApproximateDistances.from_points(self.rows.points, centers, np.float64)
        return PriceSolver(points, self.rows.effective_weights, limits, prices)

    def _get_temperature(self, error: float) -> float:
        """Return the temperature for a total `error`. It stays positive even if every row equals a center."""
        variance = max(error / self.rows.effective_weights.sum(), MIN_RELATIVE_VARIANCE * self._total_variance) or 1.0
        return float(RELATIVE_TEMPERATURE * variance / self.rows.points.shape[1])

    @functools.cached_property
    def _total_variance(self) -> float:
        return float(self.rows.compute_variances().sum())
