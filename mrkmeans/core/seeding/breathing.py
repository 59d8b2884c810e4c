"""Breathing k-means (Fritzke, 2020), which moves the centers of lowest utility to the clusters of highest error.

Lloyd's algorithm cannot move a redundant center across a gap to a cluster that has none. A breathing *cycle* can. It
adds centers to the clusters with the largest error, runs a few Lloyd passes, removes the same number of centers with
the lowest utility, and runs a few more passes. That number is the cycle's *depth*. Its *gain* is the fraction by which
it reduces the best error so far.
"""

import dataclasses

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.lloyd import LloydResult, compute_weighted_sum, resume_lloyd, run_lloyd
from mrkmeans.core.iteration.monitor import get_monitor, is_time_expired
from mrkmeans.core.kernels.approximate_distances import ApproximateDistances, create_approximate_distances
from mrkmeans.core.kernels.assignment import assign_prepared_points, compute_squared_errors
from mrkmeans.core.kernels.candidate_centers import find_center_neighbors
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator

# The first cycle's depth: 5, as in Fritzke's paper, or this fraction of k if that is larger.
INITIAL_BREATHING_DEPTH = 5
INITIAL_BREATHING_DEPTH_FRACTION = 0.1
# At least two cycles, because the first one's gain may come only from unconverged Lloyd iterations. The search
# typically ends before the maximum, when `depth` reaches 0.
MIN_BREATHING_CYCLES, MAX_BREATHING_CYCLES = 2, 40
# A cycle whose gain is below this has failed, and the next cycle has a smaller depth.
MIN_BREATHING_GAIN = 1e-4
# Once the budget is exhausted, the search continues only while each cycle has at least this gain.
MIN_GAIN_OVER_BUDGET = 2e-3
# Lloyd passes (after adding, after removing). The thorough setting finds slightly better optima.
FAST_CYCLE_PASSES, THOROUGH_CYCLE_PASSES = (2, 1), (2, 5)
# The thorough setting is used if the budget is at least this many passes, enough for about twenty such cycles.
MIN_THOROUGH_BUDGET_PASSES = 192
# The additional cost of a cycle (adding, removing and computing the error), in passes.
CYCLE_OVERHEAD_PASSES = 2
# A cycle's Lloyd passes stop early once one of them reduces the error by less than this fraction.
BREATHING_LLOYD_TOLERANCE = 1e-3


def run_breathing_kmeans(
    rows: Rows,
    centers: np.ndarray,
    accumulator: BinnedAccumulator,
    pass_budget: float,
    tol: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the centers (k, d) with the lowest error that breathing k-means finds from `centers`.

    `pass_budget` is the allowed work, in passes over `rows`. It is exceeded while each cycle's gain is at least both
    `tol` and MIN_GAIN_OVER_BUDGET.
    """
    k = len(centers)
    passes_after_adding, passes_after_removing = (
        THOROUGH_CYCLE_PASSES if pass_budget >= MIN_THOROUGH_BUDGET_PASSES else FAST_CYCLE_PASSES
    )
    budgeted_cycles = max(
        MIN_BREATHING_CYCLES, pass_budget / (passes_after_adding + passes_after_removing + CYCLE_OVERHEAD_PASSES)
    )
    search = CenterSearch(rows, create_approximate_distances(rows.points, centers), accumulator)
    solution = run_lloyd(
        rows.points,
        rows.weights,
        centers,
        passes_after_removing + 1,
        BREATHING_LLOYD_TOLERANCE,
        accumulator,
        approximate_distances=search.approximate_distances,
    )
    squared_errors = compute_squared_errors(rows.points, solution.centers, solution.labels)
    best_centers, min_error, gain = solution.centers, compute_weighted_sum(squared_errors, rows.weights), 1.0
    depth = min(k - 1, max(INITIAL_BREATHING_DEPTH, int(INITIAL_BREATHING_DEPTH_FRACTION * k)), len(rows) - k)
    for cycle in range(MAX_BREATHING_CYCLES):
        is_over_budget = cycle >= budgeted_cycles and gain < max(tol, MIN_GAIN_OVER_BUDGET)
        if depth < 1 or not min_error or is_over_budget or is_time_expired():
            break
        get_monitor().report_progress(f"Breathing cycle {cycle + 1}")
        # A few distant rows may have less error than a large cluster, but a new center removes all of their error and
        # only a small fraction of the cluster's. Alternate cycles therefore rank by distance⁴, which favors distant
        # rows.
        priorities = squared_errors if cycle % 2 else np.square(squared_errors / squared_errors.max())
        added_centers = _draw_high_error_points(rows.replace_labels(solution.labels), priorities, k, depth, rng)
        expanded_solution = search.add_centers(solution, squared_errors, added_centers, passes_after_adding)
        solution = search.retain_centers(
            expanded_solution, _select_centers_by_utility(rows, expanded_solution, k), passes_after_removing
        )
        squared_errors = compute_squared_errors(rows.points, solution.centers, solution.labels)
        error = compute_weighted_sum(squared_errors, rows.weights)
        gain = 1 - error / min_error
        if gain < MIN_BREATHING_GAIN:
            depth = min(depth - 1, depth * 3 // 4)
        if error < min_error:
            best_centers, min_error = solution.centers, error
    return best_centers


@dataclasses.dataclass(frozen=True)
class CenterSearch:
    """Adds or removes centers, updates the sums for only the reassigned rows, and runs Lloyd passes."""

    rows: Rows
    approximate_distances: ApproximateDistances
    accumulator: BinnedAccumulator

    def add_centers(
        self, previous: LloydResult, squared_errors: np.ndarray, added_centers: np.ndarray, max_passes: int
    ) -> LloydResult:
        """Add `added_centers`. `squared_errors` (n,) is each row's squared distance to its current center."""
        k = len(previous.centers)
        assignment = assign_prepared_points(self.approximate_distances, added_centers, worst_case=False)
        reassigned_indices = np.flatnonzero(np.square(assignment.nearest_distances) < squared_errors)
        centers = np.concatenate((previous.centers, added_centers))
        return self._reassign_and_iterate(
            previous, centers, np.arange(k), reassigned_indices, k + assignment.labels[reassigned_indices], max_passes
        )

    def retain_centers(self, previous: LloydResult, retained_indices: np.ndarray, max_passes: int) -> LloydResult:
        """Remove all centers except those at `retained_indices`, which must be ascending."""
        reassigned_indices = np.flatnonzero(
            ~np.isin(np.arange(len(previous.centers)), retained_indices)[previous.labels]
        )
        assignment = assign_prepared_points(
            self.approximate_distances.take(reassigned_indices), previous.centers[retained_indices], worst_case=False
        )
        return self._reassign_and_iterate(
            previous,
            previous.centers[retained_indices],
            retained_indices,
            reassigned_indices,
            assignment.labels,
            max_passes,
        )

    def _reassign_and_iterate(
        self,
        previous: LloydResult,
        centers: np.ndarray,
        retained_indices: np.ndarray,
        reassigned_indices: np.ndarray,
        new_labels: np.ndarray,
        max_passes: int,
    ) -> LloydResult:
        """Give the rows at `reassigned_indices` their `new_labels`, and iterate.

        `centers` begins with the previous centers at `retained_indices`.
        """
        reassigned_rows = self.rows.take(reassigned_indices)
        remaining_sums = previous.sums - self.accumulator.sum_by_cluster(
            reassigned_rows.points, reassigned_rows.weights, previous.labels[reassigned_indices], len(previous.sums)
        )
        sums = self.accumulator.sum_by_cluster(
            reassigned_rows.points, reassigned_rows.weights, new_labels, len(centers) + 1
        )
        sums = np.concatenate(
            (sums[: len(retained_indices)] + remaining_sums[retained_indices], sums[len(retained_indices) :])
        )
        labels = retained_indices.searchsorted(np.arange(len(previous.centers)))[previous.labels]
        labels[reassigned_indices] = new_labels
        return resume_lloyd(
            self.approximate_distances,
            self.rows.weights,
            labels,
            sums,
            centers,
            self.accumulator,
            max_passes,
            BREATHING_LLOYD_TOLERANCE,
        )


def _draw_high_error_points(
    rows: Rows, priorities: np.ndarray, k: int, point_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw a row, in proportion to weight × priority, from each of the `point_count` clusters of largest total."""
    costs = rows.apply_weights(priorities)
    cluster_errors = np.bincount(rows.labels, costs, k)
    worst_clusters = np.argsort(-cluster_errors, kind="stable")[: min(point_count, np.count_nonzero(cluster_errors))]
    order = rows.labels.argsort(kind="stable")
    targets = cluster_errors.cumsum()[worst_clusters] - rng.random(len(worst_clusters)) * cluster_errors[worst_clusters]
    return rows.points[order[np.minimum(costs[order].cumsum().searchsorted(targets), len(rows) - 1)]]


def _select_centers_by_utility(rows: Rows, solution: LloydResult, k: int) -> np.ndarray:
    """Return the indices of the `k` centers that remain after those of lowest utility are removed.

    A center's *utility* is the increase in error if it were removed: Σ weight × (second² - first²) over its rows, where
    first and second are the distances to the two nearest centers.
    """
    centers, assignment = solution.centers, solution.last_assignment
    center_count = len(centers)
    utilities = np.bincount(
        assignment.labels,
        rows.apply_weights(assignment.second_distances**2 - assignment.nearest_distances**2),
        center_count,
    )
    nearest_neighbors = find_center_neighbors(centers, 2)[:, 1].tolist()
    # Two close centers both have low utility, but only one is redundant, so a removed center's nearest neighbor stays.
    removed_indices: list[int] = []
    protected_indices: set[int] = set()
    for center_index in np.argsort(utilities, kind="stable").tolist():
        if len(removed_indices) == center_count - k:
            break
        if center_index not in protected_indices:
            removed_indices.append(center_index)
            protected_indices.add(nearest_neighbors[center_index])
    return np.delete(np.arange(center_count), removed_indices)
