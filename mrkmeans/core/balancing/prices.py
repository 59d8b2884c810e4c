"""Soft assignment by cost, and Newton's method for the prices.

At a positive *temperature* T, a row is divided among the clusters in proportion to exp(-cost / T). The sizes are then
smooth functions of the prices, even if many rows are equal, and the prices maximize a smooth concave dual function.
"""

import dataclasses

import numpy as np
lazy from scipy import sparse

from mrkmeans.core.balancing.limits import SizeLimits
from mrkmeans.core.iteration.monitor import get_monitor
from mrkmeans.core.kernels.approximate_distances import SCRATCH_ARRAY_VALUES, ApproximateDistances
from mrkmeans.core.kernels.parallel import map_slices

# A cluster gets no share of a row if its cost exceeds the row's minimum by this many temperatures.
MAX_COST_IN_TEMPERATURES = 10
MAX_NEWTON_STEPS = 40
# The damping starts at this fraction of mean size ÷ T, and changes by these factors after a good or a bad step.
INITIAL_DAMPING, DAMPING_DECREASE, DAMPING_INCREASE = 0.01, 5, 8
MIN_DAMPING = 1e-9
# Above this fraction of nonzero shares, a dense product is faster.
MIN_DENSE_FRACTION = 0.1


@dataclasses.dataclass(frozen=True)
class SoftAssignment:
    """The nonzero shares of n rows, as the entries of an (n, k) matrix in CSR order."""

    row_indices: np.ndarray
    clusters: np.ndarray
    shares: np.ndarray
    row_offsets: np.ndarray  # (n + 1,)
    soft_costs: np.ndarray  # (n,) the soft minimum of each row's costs

    @classmethod
    def from_prices(
        cls, points: ApproximateDistances, centers: np.ndarray, prices: np.ndarray, temperature: float
    ) -> SoftAssignment:
        """Assign `points`, which must be prepared in float64."""
        k, augmented_centers = len(centers), augment_priced_centers(points, centers, prices)
        scaled_temperature = temperature * points.scale**2

        def find_entries(rows: slice) -> tuple[np.ndarray, ...]:
            costs = points.augmented_points[rows] @ augmented_centers.T
            min_costs = costs[np.arange(len(costs)), costs.argmin(axis=1)]
            entries = np.flatnonzero(costs <= (min_costs + MAX_COST_IN_TEMPERATURES * scaled_temperature)[:, None])
            row_indices = entries // k
            terms = np.exp((min_costs[row_indices] - costs.ravel()[entries]) / scaled_temperature)
            totals = np.bincount(row_indices, terms, len(costs))
            soft_costs = min_costs / points.scale**2 - temperature * np.log(totals)
            return row_indices + rows.start, entries - k * row_indices, terms / totals[row_indices], soft_costs

        parts = map_slices(find_entries, len(points), 2 * SCRATCH_ARRAY_VALUES // k + 1)
        row_indices, clusters, shares, soft_costs = map(np.concatenate, zip(*parts))
        row_offsets = np.append(0, np.bincount(row_indices, minlength=len(points)).cumsum())
        return cls(row_indices, clusters, shares, row_offsets, soft_costs)

    def to_matrix(self, row_factors: np.ndarray, k: int) -> sparse.csr_array:
        """Return the (n, k) shares, with each row multiplied by its entry of `row_factors`."""
        entries = self.shares * row_factors[self.row_indices], self.clusters, self.row_offsets
        return sparse.csr_array(entries, (len(row_factors), k))

    def compute_sizes(self, weights: np.ndarray, k: int) -> np.ndarray:
        return np.bincount(self.clusters, self.shares * weights[self.row_indices], k)

    def draw_labels(self, uniform_values: np.ndarray) -> np.ndarray:
        """Return (n,) a cluster for each row, drawn in proportion to its shares by its entry of `uniform_values`."""
        entries, remainders = self.row_offsets[:-1].copy(), uniform_values.copy()
        rows = np.arange(len(entries))
        while len(rows):
            remainders[rows] -= self.shares[entries[rows]]
            rows = rows[(remainders[rows] > 0) & (entries[rows] + 1 < self.row_offsets[rows + 1])]
            entries[rows] += 1
        return self.clusters[entries]


def augment_priced_centers(points: ApproximateDistances, centers: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """Return the augmented centers whose product with `points` gives the costs times `points.scale`²."""
    augmented_centers = points.augment_centers(centers)
    augmented_centers[:, -2] += prices * points.scale**2
    return augmented_centers


@dataclasses.dataclass
class PriceSolver:
    """Maximizes the dual function by damped Newton steps. It keeps its prices, to start from them in the next call."""

    points: ApproximateDistances
    weights: np.ndarray  # (n,)
    limits: SizeLimits
    prices: np.ndarray  # (k,)
    damping: float = INITIAL_DAMPING

    def solve_prices(self, centers: np.ndarray, temperature: float, tolerance: float) -> SoftAssignment:
        """Adjust the prices until the sizes are within `tolerance`, a fraction of the total, and return the result."""
        k, total = len(centers), self.weights.sum()
        minima, maxima = self._get_attainable_bounds(total)

        def evaluate_dual(prices: np.ndarray) -> tuple[SoftAssignment, float]:
            assignment = SoftAssignment.from_prices(self.points, centers, prices, temperature)
            return assignment, self.weights @ assignment.soft_costs - prices @ np.where(prices > 0, maxima, minima)

        assignment, dual_value = evaluate_dual(self.prices)
        hessian = None
        for _ in range(MAX_NEWTON_STEPS):
            sizes = assignment.compute_sizes(self.weights, k)
            targets = np.select([self.prices > 0, self.prices < 0], [maxima, minima], sizes.clip(minima, maxima))
            excess = sizes - targets
            if np.abs(excess).sum() <= tolerance * total:
                break
            get_monitor().report_progress(f"Solving for prices: {np.abs(excess).sum() / total:.2%} of the rows remain")
            if hessian is None:
                matrix = assignment.to_matrix(np.sqrt(self.weights), k)
                is_dense = matrix.nnz > MIN_DENSE_FRACTION * k * len(self.weights)
                hessian = np.diag(sizes) - ((dense := matrix.toarray()).T @ dense if is_dense else matrix.T @ matrix)
            free = np.flatnonzero((self.prices != 0) | (excess != 0) | (minima == maxima))
            damped_hessian = hessian[np.ix_(free, free)] + self.damping * total / k * np.eye(len(free))
            prices = self.prices.copy()
            prices[free] += temperature * np.linalg.solve(damped_hessian, excess[free])
            # The dual function has a kink where a price changes sign, so the step ends there.
            prices[(prices * np.where(self.prices, self.prices, excess) < 0) & (minima < maxima)] = 0
            new_assignment, new_value = evaluate_dual(prices)
            if new_value > dual_value:
                self.prices, assignment, dual_value, hessian = prices, new_assignment, new_value, None
                self.damping = max(self.damping / DAMPING_DECREASE, MIN_DAMPING)
            elif self.damping > 1:  # even a gradient step fails, so only rounding error remains
                break
            else:
                self.damping *= DAMPING_INCREASE
        return assignment

    def _get_attainable_bounds(self, total: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the limits, or a single target size for each cluster if their range is about one row or less."""
        minima, maxima = self.limits.minima.clip(0), self.limits.maxima.clip(0)
        if (maxima - minima).mean() <= self.weights.mean() or not minima.sum() < total < maxima.sum():
            widths = maxima - minima + 1e-9 * total
            targets = minima + widths * (total - minima.sum()) / widths.sum()
            return targets, targets
        return minima, maxima
