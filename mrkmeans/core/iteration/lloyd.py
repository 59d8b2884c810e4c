"""In-memory Lloyd iterations, relocation of empty clusters, and selection of a round's frontier.

A *pass* assigns points to their nearest centers and moves each center to the mean of its points. The *error* is the
weighted sum of squared distances to the centers. A set of points has *converged* when a pass changes no label. Label k
denotes an outlier. There are three optimizations:

- Frontiers. A point's *margin* is its distance to the second-nearest center minus its distance to the nearest. The
  *frontier* is the points whose margin is below their cluster's *cutoff*; they are the most likely to change cluster.
  The solver iterates on them alone, while the other points stay in their clusters' sums, and then checks every point
  again. A large frontier has a nested frontier. The idea is from FEKM (Goswami, Jin and Agrawal, 2004).
- Candidate centers. With many centers, a pass compares each point only with the few that were nearest to it, and skips
  points whose candidates have not moved. A full pass verifies convergence (`kernels/candidate_centers.py`).
- Momentum. A pass first tries the centers means + MOMENTUM × (means - previous means), and accepts the result only if
  the error decreases.

No step increases the error. Labels here rely on a statistical error bound and can be wrong at a near tie. The next
round over the full input verifies them.

An empty cluster is relocated to the row farthest from its assigned center or, if there is none, to an outlier. Either
choice decreases the error. A row equal to its center is never selected, so relocation terminates even with fewer than k
distinct points.
"""

import dataclasses
import math

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.monitor import get_monitor, is_time_expired
from mrkmeans.core.kernels.approximate_distances import ApproximateDistances, create_approximate_distances
from mrkmeans.core.kernels.assignment import (
    Assignment,
    assign_points_exactly,
    compute_squared_errors,
    estimate_assignment_cost,
)
from mrkmeans.core.kernels.candidate_centers import CandidateCenters, CenterNeighborCache, update_assignment
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.kernels.points import argsort_rows, compute_norms, compute_squared_norms, replace_rows

# The fraction of an active set's points in its frontier, so a frontier pass costs about a quarter as much.
NESTED_FRONTIER_FRACTION = 0.25
# Passes over a frontier before its parent set is checked again. The innermost frontier costs less, so it gets more.
FRONTIER_PASSES = 2
INNERMOST_FRONTIER_PASSES = 4
# Below this many multiplications or points, NumPy overhead dominates a pass, so a frontier would save no time.
MIN_PASS_COST_FOR_FRONTIER = 2**23
MIN_POINTS_FOR_FRONTIER = 256
# A pass over candidate centers costs about as much as a full pass with this many centers.
CANDIDATE_PASS_EQUIVALENT_CENTERS = 16
# Below this many values in the centers, recomputing all means costs no more than selecting those that changed.
LARGE_CENTERS_VALUE_COUNT = 2**14
# Every pass processes all stored values of sparse centers. Below this many multiplications per stored value, that cost
# would dominate a frontier pass.
MIN_COST_PER_SPARSE_CENTER_VALUE = 16
# Terminates a cycle caused by rounding at ties. Typical runs need a few dozen passes.
MAX_LLOYD_PASSES = 1000
# No frontier is used while a pass reassigns more than this fraction of the points: it would be stale immediately.
MAX_REASSIGNED_FRACTION = 0.05
# This fraction of the average shift is added to each mean's shift, because a cluster's boundary also moves when its
# neighbors do.
BASE_SHIFT_FRACTION = 0.3
# Cutoffs are estimated from enough points that this many fall below them, for about 5% accuracy (1/√512).
CUTOFF_ESTIMATE_POINTS = 512
# Cutoffs are rounded up to a power of CUTOFF_ROUNDING_BASE, and are at least MIN_RELATIVE_CUTOFF × the mean distance.
# Many points may tie at the margin that defined a cutoff, and rounding error would otherwise decide which are below it.
CUTOFF_ROUNDING_BASE = 1.0137
MIN_RELATIVE_CUTOFF = 1e-9
# The fraction of the means' last shift by which a pass extrapolates. After frontier iterations it is halved for each
# previous overshoot, and is 0 if the frontier converged.
MOMENTUM = 0.9
# Momentum requires this many reassignments in the last pass. A shift caused by fewer does not predict the next one.
MIN_REASSIGNED_FOR_MOMENTUM = 16
# At or below this value, the benefit of momentum does not offset the risk of a rejected pass.
MIN_MOMENTUM = 0.1

# To relocate m clusters, the 4m + 64 farthest rows are examined, since some may be duplicates.
RELOCATION_CANDIDATES_PER_CLUSTER, EXTRA_RELOCATION_CANDIDATES = 4, 64

# The maximum fraction of the rows in a round's frontier. A larger one costs more to shuffle and iterate on than it
# saves.
MAX_FRONTIER_FRACTION = 0.2
# Cutoffs target this fraction of the row budget, since they are estimated from a sample and an overflow costs time.
FRONTIER_BUDGET_UTILIZATION = 0.9
# Sample rows expected below the cutoffs: enough to estimate them within about 3%.
CUTOFF_SAMPLE_ROWS = 1000
# A row is excluded from the frontier if its margin exceeds both of these multiples: of the largest last shift of a
# mean, and of a mean's standard error. No mean is likely to move that far.
MAX_MARGIN_IN_SHIFTS = 8
MAX_MARGIN_IN_STANDARD_ERRORS = 40


@dataclasses.dataclass(frozen=True)
class LloydResult:
    """The final state of Lloyd iterations."""

    centers: np.ndarray  # (k, d)
    labels: np.ndarray  # (n,) `centers` are the means under these labels; k denotes an outlier
    sums: np.ndarray  # (k + 1, bins, d + 1) under `labels`
    last_assignment: Assignment  # the last full pass


def run_lloyd(
    points: np.ndarray,
    weights: np.ndarray | None,
    centers: np.ndarray,
    max_iterations: int = MAX_LLOYD_PASSES,
    tol: float = 0.0,
    accumulator: BinnedAccumulator | None = None,
    radius: float = math.inf,
    approximate_distances: ApproximateDistances | None = None,
) -> LloydResult:
    """Iterate from `centers` (k, d) to a fixed point, in at most `max_iterations` passes over all `points` (n, d).

    Stop early if a full pass and its frontier together reduce the error by less than `tol` × the initial error. Points
    beyond `radius` are outliers. Pass `accumulator` and `approximate_distances` to reuse them between calls.
    """
    accumulator = accumulator or BinnedAccumulator.from_points(points, weights)
    approximate_distances = approximate_distances or create_approximate_distances(points, centers)
    candidate_centers = CandidateCenters.create_empty(centers, radius)
    assignment = candidate_centers.assign_among_all_centers(approximate_distances, centers, radius)
    solver = _LloydSolver(
        accumulator, radius, accumulator.sum_by_cluster(points, weights, assignment.labels, len(centers) + 1), centers
    )
    solver.update_centers()
    full_set = _ActiveSet(
        approximate_distances,
        weights,
        assignment.labels,
        assignment,
        centers,
        centers,
        candidate_centers,
        last_full_pass=(centers, assignment),
    )
    return solver.run(full_set, max_iterations - 1, tol)


def resume_lloyd(
    approximate_distances: ApproximateDistances,
    weights: np.ndarray | None,
    labels: np.ndarray,
    sums: np.ndarray,
    centers: np.ndarray,
    accumulator: BinnedAccumulator,
    max_passes: int,
    tol: float,
) -> LloydResult:
    """Iterate like `run_lloyd`, from `labels` and their `sums`. An empty cluster starts at its row of `centers`."""
    solver = _LloydSolver(accumulator, math.inf, sums, centers)
    full_set = _ActiveSet.from_labels(
        approximate_distances, weights, labels, centers, CandidateCenters.create_empty(centers, math.inf)
    )
    solver.update_centers()
    solver.error_reduction = 0.0
    solver.run_iteration(full_set)
    return solver.run(full_set, max_passes - 1, tol)


def iterate_on_frontier(
    points: np.ndarray,
    weights: np.ndarray | None,
    labels: np.ndarray,
    sums: np.ndarray,
    centers: np.ndarray,
    accumulator: BinnedAccumulator,
    radius: float,
    min_reduction: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Iterate on the frontier `points` alone until they converge, and return the means (k, d) and their labels.

    `sums` covers every row of the input, with `points` counted under `labels`. Stop early at the time limit, or if an
    iteration reduces the error by less than `min_reduction`.
    """
    solver = _LloydSolver(accumulator, radius, sums, centers)
    active_set = _ActiveSet.from_labels(
        create_approximate_distances(points, centers),
        weights,
        labels,
        centers,
        CandidateCenters.create_empty(centers, radius),
    )
    for iteration in range(MAX_LLOYD_PASSES):
        if is_time_expired():
            break
        get_monitor().report_progress(f"Frontier iteration {iteration + 1:,} on {len(labels):,} rows")
        solver.error_reduction = 0.0
        is_converged = solver.iterate_until_converged(active_set, 1)
        if not solver.run_verification_pass(active_set) if is_converged else solver.error_reduction < min_reduction:
            break
    return accumulator.compute_means(solver.sums, solver.centers), active_set.labels


def compute_margin_cutoffs(assignment: Assignment, shifts: np.ndarray, fraction: float) -> np.ndarray:
    """Return, for each cluster and the outliers (k + 1,), the maximum margin of a frontier point.

    `shifts` (k,) is the distance that each mean last moved. Cutoff j is t × (shifts[j] + BASE_SHIFT_FRACTION × the
    average shift), with t chosen so that about `fraction` of the points qualify. Outliers use the average shift.
    """
    expected_shifts = np.append(shifts, shifts.sum() / len(shifts))
    expected_shifts += BASE_SHIFT_FRACTION * expected_shifts[-1] or 1.0
    sample_slice = slice(None, None, max(1, int(len(assignment.labels) * fraction) // CUTOFF_ESTIMATE_POINTS) | 1)
    margins = assignment.second_distances[sample_slice] - assignment.nearest_distances[sample_slice]
    relative_margins = margins / expected_shifts[assignment.labels[sample_slice]]
    quantile_index = min(int(fraction * len(relative_margins)), len(relative_margins) - 1)
    min_multiplier = (
        MIN_RELATIVE_CUTOFF * float(assignment.nearest_distances[sample_slice].mean()) / expected_shifts[-1]
    )
    multiplier = max(float(np.partition(relative_margins, quantile_index)[quantile_index]), min_multiplier)
    return expected_shifts * (
        CUTOFF_ROUNDING_BASE ** math.ceil(math.log(multiplier, CUTOFF_ROUNDING_BASE))
        if 0 < multiplier < math.inf
        else multiplier
    )


def are_shifts_within_cutoffs(cutoffs: np.ndarray, shifts: np.ndarray) -> bool:
    """Return True if the centers' `shifts` (k, d) are too small to reassign any point outside the frontier."""
    distances = compute_norms(shifts)
    return bool((cutoffs > np.append(distances, 0) + distances.max()).all())


def compute_weighted_sum(values: np.ndarray, weights: np.ndarray | None) -> float:
    return float(values.sum() if weights is None else values @ weights)


@dataclasses.dataclass
class _ActiveSet:
    """Points to iterate on (all points, or another active set's frontier), with the result of their last pass."""

    approximate_distances: ApproximateDistances
    weights: np.ndarray | None
    labels: np.ndarray  # the cluster whose sum currently includes each point
    assignment: Assignment  # the result of the last pass
    previous_means: np.ndarray  # the means just before that pass
    assigned_centers: np.ndarray  # the centers used by that pass: the means, plus any momentum
    candidate_centers: CandidateCenters
    reassigned_count: int = 0  # points that changed cluster in that pass
    momentum: float = MOMENTUM  # for the next pass
    frontier_momentum: float = MOMENTUM  # for a pass after frontier iterations; halved by each overshoot
    used_candidates_only: bool = False  # the last pass compared only the candidate centers
    last_full_pass: tuple[np.ndarray, Assignment] | None = None  # the centers and result of the last full pass

    @classmethod
    def from_labels(
        cls,
        approximate_distances: ApproximateDistances,
        weights: np.ndarray | None,
        labels: np.ndarray,
        means: np.ndarray,
        candidate_centers: CandidateCenters,
    ) -> _ActiveSet:
        """Return an active set that has had no pass yet."""
        return cls(
            approximate_distances, weights, labels, Assignment.from_labels(labels), means, means, candidate_centers
        )


@dataclasses.dataclass
class _LloydSolver:
    """The sums and means of all points. A pass over any active set updates them."""

    accumulator: BinnedAccumulator
    radius: float
    sums: np.ndarray
    centers: np.ndarray
    error_reduction: float = 0.0  # the decrease in error from updating the means since the last full pass began
    neighbor_cache: CenterNeighborCache = dataclasses.field(default_factory=CenterNeighborCache)

    def update_centers(self) -> None:
        self.centers, reduction = self._compute_means_and_reduction(self.sums, self.centers)
        self.error_reduction += reduction

    def run(self, full_set: _ActiveSet, max_passes: int, tol: float) -> LloydResult:
        """Run up to `max_passes` more passes over `full_set`, which has already had one."""
        min_reduction = tol and tol * compute_weighted_sum(
            np.square(full_set.assignment.nearest_distances), full_set.weights
        )
        for iteration in range(max_passes):
            if is_time_expired():
                break
            get_monitor().report_progress(f"Iteration {iteration + 1:,}: {full_set.reassigned_count:,} rows reassigned")
            if self.relocate_empty_clusters(full_set) or not (
                self.try_frontier_iterations(full_set) or self.error_reduction < min_reduction
            ):
                self.error_reduction = 0.0
                if not self.run_iteration(full_set) or self.relocate_empty_clusters(full_set):
                    continue
            if tol or not self.run_verification_pass(full_set):
                break
        return LloydResult(
            self.accumulator.compute_means(self.sums, self.centers), full_set.labels, self.sums, full_set.assignment
        )

    def run_verification_pass(self, active_set: _ActiveSet) -> bool:
        """Run a full pass if `active_set` converged on candidate centers only. Return True if it reassigned a point."""
        if not active_set.used_candidates_only:
            return False
        centers, self.neighbor_cache.neighbors, active_set.used_candidates_only = self.centers, None, False
        if (
            active_set.last_full_pass
            and (is_changed := (centers != active_set.last_full_pass[0]).any(axis=1)).mean() < 1 / 2
        ):
            active_set.last_full_pass = (
                centers,
                update_assignment(active_set.approximate_distances, centers, is_changed, active_set.last_full_pass[1]),
            )
        else:
            active_set.last_full_pass = (
                centers,
                active_set.candidate_centers.assign_among_all_centers(
                    active_set.approximate_distances, centers, self.radius
                ),
            )
        self._apply_assignment(active_set, *active_set.last_full_pass)
        return active_set.reassigned_count > 0

    def run_iteration(self, active_set: _ActiveSet) -> bool:
        """Run one iteration on `active_set`, with momentum if that reduces the error. Return True if it converged."""
        means, momentum, active_set.momentum = self.centers, active_set.momentum, MOMENTUM
        if (
            active_set.reassigned_count >= MIN_REASSIGNED_FOR_MOMENTUM
            and momentum > MIN_MOMENTUM
            and not self._has_large_sparse_centers
        ):
            if self._run_pass(active_set, means + momentum * (means - active_set.previous_means), has_momentum=True):
                return False
            active_set.frontier_momentum = min(active_set.frontier_momentum, momentum / 2)
        self._run_pass(active_set, means)
        return not active_set.reassigned_count

    def iterate_until_converged(self, active_set: _ActiveSet, max_passes: int) -> bool:
        """Iterate on `active_set` and its frontiers. Return True if it converged within `max_passes` passes."""
        return any(
            self.run_iteration(active_set) or self.try_frontier_iterations(active_set) for _ in range(max_passes)
        )

    def try_frontier_iterations(self, active_set: _ActiveSet) -> bool:
        """Iterate on the frontier of `active_set` if that saves time. Return True if the margins prove convergence."""
        max_reassigned_count = MAX_REASSIGNED_FRACTION * len(active_set.labels)
        if self._is_too_small_for_frontier(active_set) or active_set.reassigned_count > max_reassigned_count:
            return False
        margins = active_set.assignment.margins
        # A margin decreases by at most the sum of the shifts of its two centers.
        if margins.min() > 2 * compute_norms(self.centers - active_set.assigned_centers).max():
            return True
        cutoffs = compute_margin_cutoffs(
            active_set.assignment, compute_norms(self.centers - active_set.previous_means), NESTED_FRONTIER_FRACTION
        )
        frontier_indices = np.flatnonzero(margins <= cutoffs[active_set.labels])
        if len(frontier_indices) > len(active_set.labels) / 2:  # tied margins, as with many duplicate rows
            return False
        weights = None if active_set.weights is None else active_set.weights[frontier_indices]
        frontier = _ActiveSet.from_labels(
            active_set.approximate_distances.take(frontier_indices),
            weights,
            active_set.labels[frontier_indices],
            self.centers,
            active_set.candidate_centers.take(frontier_indices),
        )
        is_converged = self.iterate_until_converged(
            frontier, INNERMOST_FRONTIER_PASSES if self._is_too_small_for_frontier(frontier) else FRONTIER_PASSES
        )
        active_set.labels, active_set.momentum = (
            active_set.labels.copy(),
            0 if is_converged else active_set.frontier_momentum,
        )
        active_set.labels[frontier_indices] = frontier.labels
        active_set.used_candidates_only = active_set.used_candidates_only or frontier.used_candidates_only
        return is_converged and are_shifts_within_cutoffs(cutoffs, self.centers - active_set.assigned_centers)

    def relocate_empty_clusters(self, active_set: _ActiveSet) -> bool:
        """Move the centers of empty clusters to the points farthest from their centers. Return True if any moved."""
        k = len(self.centers)
        cluster_weights = self.accumulator.compute_cluster_weights(self.sums[:k])
        if cluster_weights.all():
            return False
        empty_clusters = np.flatnonzero(cluster_weights == 0)
        relocation_rows = select_relocation_rows(
            Rows.from_points(active_set.approximate_distances.get_points()).replace_labels(active_set.labels),
            self.centers,
            len(empty_clusters),
            self.accumulator,
        )
        if relocation_rows:
            self.centers, active_set.reassigned_count = (
                replace_rows(self.centers, empty_clusters[: len(relocation_rows)], relocation_rows.points),
                0,
            )
        return bool(relocation_rows)

    def _run_pass(self, active_set: _ActiveSet, centers: np.ndarray, has_momentum: bool = False) -> bool:
        """Assign `active_set` to `centers`, update the sums and means, and return True.

        If `has_momentum` is set and the error would not decrease, change nothing and return False.
        """
        previous_assignment = dataclasses.replace(active_set.assignment, labels=active_set.labels)
        assignment = active_set.candidate_centers.try_assign_among_candidates(
            active_set.approximate_distances,
            centers,
            previous_assignment,
            active_set.assigned_centers,
            self.neighbor_cache,
        )
        active_set.used_candidates_only = assignment is not None
        assignment = assignment or active_set.candidate_centers.assign_among_all_centers(
            active_set.approximate_distances, centers, self.radius
        )
        return self._apply_assignment(active_set, centers, assignment, has_momentum)

    def _apply_assignment(
        self, active_set: _ActiveSet, centers: np.ndarray, assignment: Assignment, has_momentum: bool = False
    ) -> bool:
        """Update the sums and means from `assignment`. The return value is that of `_run_pass`."""
        reassigned_indices = np.flatnonzero(assignment.labels != active_set.labels)
        sums, means, reduction = self.sums, self.centers, 0.0
        if reassigned_indices.size:
            points = active_set.approximate_distances.get_points(
                np.concatenate((reassigned_indices, reassigned_indices))
            )
            labels = np.concatenate((assignment.labels[reassigned_indices], active_set.labels[reassigned_indices]))
            weights = (
                np.ones(len(reassigned_indices))
                if active_set.weights is None
                else active_set.weights[reassigned_indices]
            )
            weights = np.concatenate((weights, -weights))  # add to the new cluster, subtract from the old
            sums, means, reduction = self._compute_updated_sums(points, weights, labels)
            if has_momentum:
                costs = np.where(
                    labels < len(means), compute_squared_errors(points, self.centers, labels), self.radius**2
                )
                if reduction <= costs @ weights:
                    return False
        active_set.assignment, active_set.labels, active_set.reassigned_count = (
            assignment,
            assignment.labels,
            reassigned_indices.size,
        )
        active_set.previous_means, active_set.assigned_centers = self.centers, centers
        self.sums, self.centers, self.error_reduction = sums, means, self.error_reduction + reduction
        return True

    def _compute_updated_sums(
        self, points: np.ndarray, weights: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the sums with `points` added, the resulting means, and the error reduction."""
        if len(labels) > len(self.centers) or self.centers.size < LARGE_CENTERS_VALUE_COUNT or not self._is_dense:
            sums = self.sums + self.accumulator.sum_by_cluster(points, weights, labels, len(self.sums))
            return sums, *self._compute_means_and_reduction(sums, self.centers)
        affected_labels, labels = np.unique(labels, return_inverse=True)
        sums = self.sums[affected_labels] + self.accumulator.sum_by_cluster(
            points, weights, labels, len(affected_labels)
        )
        affected_clusters = affected_labels[affected_labels < len(self.centers)]  # excludes the outliers
        means, reduction = self._compute_means_and_reduction(sums, self.centers[affected_clusters])
        return (
            replace_rows(self.sums, affected_labels, sums),
            replace_rows(self.centers, affected_clusters, means),
            reduction,
        )

    def _compute_means_and_reduction(self, sums: np.ndarray, centers: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the means of `sums`, and the error reduction from moving `centers` to them: Σ weight × |shift|²."""
        means, cluster_weights = self.accumulator.compute_uncorrected_means(sums, centers)
        return means, float(compute_squared_norms(means - centers) @ cluster_weights)

    @property
    def _is_dense(self) -> bool:
        return isinstance(self.centers, np.ndarray)

    @property
    def _has_large_sparse_centers(self) -> bool:
        """Whether arithmetic on the centers takes as long as assigning many points, as it does for text."""
        return not self._is_dense and self.centers.size >= LARGE_CENTERS_VALUE_COUNT

    def _is_too_small_for_frontier(self, active_set: _ActiveSet) -> bool:
        k, d = self.centers.shape
        if self._has_large_sparse_centers:
            return (
                len(active_set.labels) * active_set.approximate_distances.multiplications_per_distance
                < MIN_COST_PER_SPARSE_CENTER_VALUE * self.centers.size
            )
        k = k if active_set.candidate_centers.center_indices is None else CANDIDATE_PASS_EQUIVALENT_CENTERS
        return (
            len(active_set.labels) * estimate_assignment_cost(k, d) < MIN_PASS_COST_FOR_FRONTIER
            or len(active_set.labels) < MIN_POINTS_FOR_FRONTIER
        )


def find_relocation_candidates(
    rows: Rows,
    centers: np.ndarray,
    row_count: int,
    accumulator: BinnedAccumulator,
    squared_errors: np.ndarray | None = None,
) -> Rows:
    """Return the `row_count` inliers farthest from their centers and the first `row_count` outliers in `rows`.

    Applying this to each block, and then to the concatenated results, selects the same rows as applying it once to all
    rows. `rows` must be labeled. `squared_errors` is the result of `compute_squared_errors`, if already available.
    """
    squared_errors = (
        compute_squared_errors(rows.points, centers, rows.labels) if squared_errors is None else squared_errors
    )
    is_outlier = rows.labels == len(centers)
    ranks = np.where(is_outlier, 1, -squared_errors) if is_outlier.any() else -squared_errors
    farthest_rows = rows.select_smallest(ranks, row_count)
    # Rounding error in a value such as 1e30 can exceed every real distance. If such rows were selected, select again
    # without them.
    if (
        ~_is_relocation_candidate(farthest_rows, centers, accumulator)
        & (compute_squared_errors(farthest_rows.points, centers, farthest_rows.labels) > 0)
    ).any():
        farthest_rows = rows.select_smallest(ranks * _is_relocation_candidate(rows, centers, accumulator), row_count)
    if not is_outlier.any():
        return farthest_rows
    outliers = rows.take(is_outlier)
    return Rows.concatenate(
        [
            farthest_rows.take(farthest_rows.labels < len(centers)),
            outliers.select_smallest(outliers.row_indices, row_count),
        ]
    )


def select_relocation_rows(rows: Rows, centers: np.ndarray, row_count: int, accumulator: BinnedAccumulator) -> Rows:
    """Return up to `row_count` distinct rows to become centers: the farthest inliers first, then outliers."""
    if not accumulator.relocates_empty_clusters:
        return rows.take(slice(0))
    rows = find_relocation_candidates(
        rows, centers, RELOCATION_CANDIDATES_PER_CLUSTER * row_count + EXTRA_RELOCATION_CANDIDATES, accumulator
    ).sort_by_row_index()
    rows = rows.take(_is_relocation_candidate(rows, centers, accumulator))
    ranks = np.where(rows.labels == len(centers), 1, -compute_squared_errors(rows.points, centers, rows.labels))
    rows = rows.take(np.argsort(ranks, kind="stable"))
    if not rows:
        return rows
    order = argsort_rows(rows.points)
    differences = rows.points[order[1:]].astype(np.float64) - rows.points[order[:-1]]
    return rows.take(np.sort(order[np.append(True, differences.any(axis=1))])[:row_count])


def _is_relocation_candidate(rows: Rows, centers: np.ndarray, accumulator: BinnedAccumulator) -> np.ndarray:
    """Return a mask (n,) of the rows that are outliers or differ from their center by more than rounding error."""
    return (rows.labels == len(centers)) | accumulator.is_distinct_from_center(rows.points, centers, rows.labels)


def compute_frontier_fraction(row_budget: int, population_size: int) -> float:
    return min(MAX_FRONTIER_FRACTION, FRONTIER_BUDGET_UTILIZATION * row_budget / population_size)


def choose_frontier_cutoffs(
    assignment: Assignment, shifts: np.ndarray, fraction: float, population_size: int
) -> np.ndarray:
    """Return a round's cutoffs (k + 1,), from a sample's `assignment` and the means' last `shifts` (k,)."""
    standard_error = assignment.nearest_distances.mean() * math.sqrt(len(shifts) / population_size)
    max_margin = max(MAX_MARGIN_IN_SHIFTS * shifts.max(), MAX_MARGIN_IN_STANDARD_ERRORS * standard_error)
    cutoffs = np.minimum(compute_margin_cutoffs(assignment, shifts, fraction), max_margin)
    # Many rows may tie at the margin that defined the cutoffs, which would overload the shuffle.
    for candidate_cutoffs in cutoffs, cutoffs / CUTOFF_ROUNDING_BASE:
        if (
            np.count_nonzero(assignment.margins <= candidate_cutoffs[assignment.labels])
            <= 2 * fraction * len(assignment.labels) + 8
        ):
            return candidate_cutoffs
    return np.full_like(cutoffs, -1)


def compute_relative_margins(rows: Rows, centers: np.ndarray, radius: float, cutoffs: np.ndarray) -> np.ndarray:
    """Return margin ÷ cutoff (n,). A frontier that exceeds its budget retains the rows with the smallest values."""
    return (
        assign_points_exactly(rows.points, centers, radius).margins
        / np.maximum(cutoffs, np.finfo(float).tiny)[rows.labels]
    )
