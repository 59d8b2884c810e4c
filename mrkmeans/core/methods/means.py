"""The k-means method: one pass, then as many Lloyd iterations as the frontier allows.

The *frontier* is the rows nearest to a cluster boundary (`iteration/lloyd.py`). Mappers emit them unaggregated, and
Reduce #2 iterates on them. If the means shift beyond the frontier's cutoffs, the next round starts from extrapolated
centers (`iteration/acceleration.py`).
"""

import dataclasses
import math
from functools import partial

import numpy as np

from mrkmeans.core.data.pass_statistics import ClusterStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import Sample
from mrkmeans.core.data.spill import SpilledRows
from mrkmeans.core.iteration.acceleration import AccelerationState, BoundaryBand, PassObjective, accumulate_pair_moments
from mrkmeans.core.iteration.lloyd import (
    CUTOFF_SAMPLE_ROWS,
    MAX_FRONTIER_FRACTION,
    MAX_LLOYD_PASSES,
    are_shifts_within_cutoffs,
    choose_frontier_cutoffs,
    compute_frontier_fraction,
    compute_relative_margins,
    find_relocation_candidates,
    iterate_on_frontier,
    run_lloyd,
    select_relocation_rows,
)
from mrkmeans.core.iteration.monitor import get_monitor, is_time_expired
from mrkmeans.core.iteration.outlier_radius import refit_fence_radius, run_trimmed_kmeans
from mrkmeans.core.kernels.assignment import Assignment, assign_points, compute_squared_errors
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.kernels.points import compute_norms, replace_rows
from mrkmeans.core.methods.method import Method, RoundResult
from mrkmeans.core.seeding.initializer import Initializer
from mrkmeans.core.seeding.local_search import apply_hartigan_moves
from mrkmeans.options.fit import get_max_in_memory_rows

# Up to this value of rows × (k + d), Hartigan's moves take only a few milliseconds.
MAX_HARTIGAN_COST = 2**19
# A frontier is spilled to disk above this many values (64 MB).
MAX_IN_MEMORY_FRONTIER_VALUES = 2**23
# Limit on the rounds of Reduce #2 over a spilled frontier. Reduce #2 is one task, but a pass runs on all nodes.
MAX_INNER_ROUNDS = 12
# An iteration in Reduce #2 costs far less than a round, so its tolerance is this fraction of --tol.
INNER_TOLERANCE_FRACTION = 0.01


@dataclasses.dataclass(frozen=True)
class KMeansStatistics(ClusterStatistics):
    sums: np.ndarray  # (m, bins, d + 1) from `BinnedAccumulator.sum_by_cluster`
    reassigned_counts: np.ndarray  # (m,) members whose label differs under `round_result.input_centers`
    farthest_points: Rows | None = None  # relocation candidates for empty clusters
    frontier: Rows | None = None
    spilled_frontier: SpilledRows | None = None  # the rest of the frontier
    moment_terms: Rows | None = None  # of the boundary band, until `trim_selected_rows` adds them to `moments`
    moments: Rows | None = None


def spill_large_frontier(statistics: KMeansStatistics) -> KMeansStatistics:
    """Spill the frontier of `statistics` to disk if it exceeds MAX_IN_MEMORY_FRONTIER_VALUES."""
    if (
        not statistics.frontier
        or statistics.frontier.points.size + 3 * len(statistics.frontier) <= MAX_IN_MEMORY_FRONTIER_VALUES
    ):
        return statistics
    return dataclasses.replace(
        statistics,
        frontier=None,
        spilled_frontier=(statistics.spilled_frontier or SpilledRows("frontier")).add_rows(statistics.frontier),
    )


@dataclasses.dataclass(frozen=True)
class KMeansMethod(Method[KMeansStatistics]):
    supported_options = (
        "-k auto",
        "--plain",
        "--frontier-rows",
        "--outliers",
        "--metric cosine",
        "--metric geo",
        "--probes",
        "--min-size",
        "--max-size",
        "--balanced",
        "--fixed-centers",
    )

    centers: np.ndarray  # (k, d)
    accumulator: BinnedAccumulator
    max_frontier_rows: int = 0  # 0 disables the frontier: one Lloyd iteration per round
    radius: float = math.inf  # rows farther than this from every center are outliers, under id k
    cutoffs: np.ndarray | None = None  # (k + 1,) margins up to which a row is in the frontier
    is_converged_on_sample: bool = False  # seeding converged on all rows, so the next round needs no frontier
    round_result: RoundResult | None = None
    boundary_band: BoundaryBand | None = None
    acceleration: AccelerationState | None = None
    final_sizes: np.ndarray | None = None

    @classmethod
    def from_initializer(cls, initializer: Initializer) -> KMeansMethod:
        seeds = initializer.initialize_centers()
        # The radius is fitted to converged centers, so --outliers requires iterations on the sample with any --init.
        return cls.from_centers(
            initializer, seeds.centers, seeds.radius, initializer.should_refine or bool(initializer.options.outliers)
        )

    @classmethod
    def from_centers(cls, initializer: Initializer, centers: np.ndarray, radius: float, refine: bool) -> KMeansMethod:
        """Create a state at `centers`. If `refine` is true, iterate on the sample first."""
        options, sample, sizes = initializer.options, initializer.sample, None
        if options.outliers:
            centers, radius = _fit_centers_and_radius(initializer, centers, radius)
        elif refine and (sample.is_full_population or not initializer.uses_mini_batches):
            solution = initializer.refine_centers(centers, options.tol)
            centers = solution.centers
            if sample.is_full_population and not options.tol:
                if len(sample.rows) * sum(centers.shape) <= MAX_HARTIGAN_COST:
                    centers = apply_hartigan_moves(sample.rows, centers, initializer.accumulator)
                else:
                    sizes = np.bincount(solution.labels, minlength=len(centers))
        max_frontier_rows = options.get_max_frontier_rows(initializer.accumulator.get_values_per_row(centers.shape[1]))
        is_converged = refine and sample.is_full_population
        return cls(
            centers,
            initializer.accumulator,
            max_frontier_rows,
            radius,
            is_converged_on_sample=is_converged,
            final_sizes=sizes,
        )

    def prepare_round(self, sample: Sample) -> KMeansMethod:
        if (
            not self.max_frontier_rows
            or self.is_converged_on_sample
            or self.final_sizes is not None
            or len(self.centers) == 1
        ):
            return self
        population_size = sample.population_size
        frontier_fraction = compute_frontier_fraction(self.max_frontier_rows, sample.population_size)
        assignment = assign_points(
            sample.draw_subsample(CUTOFF_SAMPLE_ROWS / min(frontier_fraction, 0.05), stratified=False).points,
            self.centers,
            self.radius,
        )
        previous_centers = self.round_result.input_centers if self.round_result else self.centers
        cutoffs = choose_frontier_cutoffs(
            assignment,
            compute_norms(self.acceleration.last_shift if self.acceleration else self.centers - previous_centers),
            frontier_fraction,
            population_size,
        )
        band = (
            BoundaryBand.from_assignment(assignment, self.centers, population_size, sample.sampler.mean_weight)
            if self._can_extrapolate
            else None
        )
        return dataclasses.replace(self, cutoffs=cutoffs, boundary_band=band)

    def get_max_shuffled_rows(self, population_size: int) -> int:
        return 0 if self.cutoffs is None else min(self.max_frontier_rows, int(MAX_FRONTIER_FRACTION * population_size))

    def get_max_reducer_rows(self, population_size: int) -> int:
        return min(self.get_max_shuffled_rows(population_size), self._max_in_memory_rows)

    def discard_extrapolation(self) -> KMeansMethod:
        return (
            dataclasses.replace(self, centers=self.acceleration.means, acceleration=None) if self.acceleration else self
        )

    def scan_block(self, rows: Rows) -> KMeansStatistics:
        k, cutoffs, band = len(self.centers), self.cutoffs, self.boundary_band
        assignment = assign_points(
            rows.points, self.centers, self.radius, np.array([cutoffs, band.widths]) if band else cutoffs
        )
        rows = rows.replace_labels(assignment.labels)
        band_rows = band and rows.take(assignment.margins <= band.widths[assignment.labels])
        return dataclasses.replace(
            self._compute_statistics(rows),
            reassigned_counts=np.bincount(self._find_reassigned_labels(rows, assignment), minlength=k + 1),
            frontier=None if cutoffs is None else rows.take(assignment.margins <= cutoffs[assignment.labels]),
            moment_terms=band.compute_moment_terms(band_rows, self.centers) if band and band_rows else None,
        )

    def scan_labeled_rows(self, order: np.ndarray, rows: Rows) -> KMeansStatistics:
        if len(order) < len(self.centers) or self.cutoffs is not None:
            return self.scan_block(rows)
        return self._compute_statistics(rows.replace_labels(np.append(order, len(order))[rows.labels]))

    def _compute_statistics(self, rows: Rows) -> KMeansStatistics:
        k, squared_distances = len(self.centers), self._compute_squared_errors(rows)
        sums = self.accumulator.sum_by_cluster(rows.points, rows.weights, rows.labels, k + 1)
        statistics = KMeansStatistics.from_rows(
            rows, squared_distances, k + 1, sums=sums, reassigned_counts=np.zeros(k + 1, int)
        )
        if self._has_no_empty_clusters(statistics):
            return statistics
        return dataclasses.replace(
            statistics,
            farthest_points=find_relocation_candidates(rows, self.centers, k, self.accumulator, squared_distances),
        )

    def _has_no_empty_clusters(self, statistics: KMeansStatistics) -> bool:
        """Return True if every cluster has a row in `statistics`, so that no relocation candidate is needed."""
        return np.count_nonzero(statistics.row_counts[statistics.ids < len(self.centers)]) == len(self.centers)

    def trim_selected_rows(self, statistics: KMeansStatistics) -> KMeansStatistics:
        farthest_points = statistics.farthest_points
        frontier = statistics.frontier
        moments = accumulate_pair_moments(statistics.moment_terms, statistics.moments)
        if self._has_no_empty_clusters(statistics):
            farthest_points = None
        elif farthest_points is not None and len(farthest_points) > len(self.centers):
            farthest_points = find_relocation_candidates(
                farthest_points, self.centers, len(self.centers), self.accumulator
            )
        if frontier is not None and len(frontier) > self.max_frontier_rows:
            frontier = frontier.select_smallest(self._compute_relative_margins(frontier), self.max_frontier_rows)
        return spill_large_frontier(
            dataclasses.replace(
                statistics, farthest_points=farthest_points, frontier=frontier, moment_terms=None, moments=moments
            )
        )

    def update_state(self, statistics: KMeansStatistics) -> KMeansMethod:
        k = len(self.centers)
        sums = statistics.sums
        acceleration = self.acceleration
        previous_result = self.round_result
        next_state = dataclasses.replace(
            self, cutoffs=None, is_converged_on_sample=False, boundary_band=None, acceleration=None, final_sizes=None
        )
        pass_objective = (
            PassObjective.from_sums(sums, self.centers, self.accumulator)
            if self._can_extrapolate and self.cutoffs is not None
            else None
        )
        if acceleration and previous_result and pass_objective and acceleration.should_reject_step(pass_objective):
            round_result = dataclasses.replace(previous_result, reassigned_count=None)
            return dataclasses.replace(
                next_state,
                centers=acceleration.means,
                acceleration=acceleration.reject_step(),
                round_result=round_result,
            )

        means, sizes = self.accumulator.compute_means(sums, self.centers), None
        empty_clusters = np.flatnonzero(
            (self.accumulator.compute_cluster_weights(sums[:k]) <= 0) & self.accumulator.relocates_empty_clusters
        )
        if empty_clusters.size and statistics.farthest_points:
            means = self._relocate_empty_clusters(sums, empty_clusters, statistics.farthest_points)
        is_converged = np.array_equal(means, self.centers)
        if not is_converged and not empty_clusters.size and self.cutoffs is not None:
            refined_means, sizes = self._iterate_on_frontier(statistics, means)
            # Frontier iterations can mislabel a near tie. If that reverted the exact step, the run would not end.
            means, sizes = (means, None) if np.array_equal(refined_means, self.centers) else (refined_means, sizes)
        # An outlier costs the squared radius. Otherwise the objective would increase when it becomes an inlier.
        objective = statistics.squared_error_sums.sum() + (
            statistics.weight_sums[k] and statistics.weight_sums[k] * self.radius**2
        )
        round_result = RoundResult.from_statistics(self.centers, statistics, objective, is_converged)
        if previous_result:
            is_best = is_converged or not (acceleration and pass_objective) or acceleration.is_new_best(pass_objective)
            # The final round does not count reassignments.
            reassigned_count = int(statistics.reassigned_counts.sum()) if self.final_sizes is None else None
            round_result = dataclasses.replace(
                round_result if is_best else previous_result, reassigned_count=reassigned_count
            )
        next_state = dataclasses.replace(next_state, centers=means, round_result=round_result, final_sizes=sizes)
        if is_converged or empty_clusters.size or not pass_objective:
            return next_state
        return self._apply_acceleration(next_state, statistics, pass_objective)

    @property
    def _values_per_row(self) -> int:
        return self.accumulator.get_values_per_row(self.centers.shape[1])

    @property
    def _max_in_memory_rows(self) -> int:
        return get_max_in_memory_rows(self._values_per_row)

    @property
    def _can_extrapolate(self) -> bool:
        """False with outliers: an extrapolation is evaluated from the sums, which omit the cost of outliers."""
        return self.radius == math.inf

    def _apply_acceleration(
        self, next_state: KMeansMethod, statistics: KMeansStatistics, pass_objective: PassObjective
    ) -> KMeansMethod:
        """Return `next_state` with the updated acceleration state and, if applicable, extrapolated centers."""
        assert self.cutoffs is not None
        acceleration = (self.acceleration or AccelerationState(self.centers, self.centers, 0, 0)).accept_step(
            next_state.centers, pass_objective
        )
        jacobian = (
            self.boundary_band.build_jacobian_operator(statistics.moments, self.centers)
            if self.boundary_band and statistics.moments
            else None
        )
        extrapolated_centers = (
            acceleration.extrapolate_centers(self.centers, self.cutoffs, pass_objective, jacobian)
            if pass_objective.cluster_weights.all()
            else None
        )
        if extrapolated_centers is None:
            return dataclasses.replace(next_state, acceleration=acceleration)
        if self.accumulator.is_spherical:
            extrapolated_centers = extrapolated_centers / compute_norms(extrapolated_centers)[:, None]
        return dataclasses.replace(
            next_state,
            centers=extrapolated_centers,
            acceleration=dataclasses.replace(acceleration, is_extrapolated=True),
        )

    def _iterate_on_frontier(
        self, statistics: KMeansStatistics, means: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the means after frontier iterations, and the cluster sizes if the means are provably a fixed point."""
        assert self.cutoffs is not None
        k, frontier, spilled_frontier = len(means), statistics.frontier, statistics.spilled_frontier
        frontier_size = len(frontier or ()) + len(spilled_frontier or ())
        if spilled_frontier or frontier_size > self._max_in_memory_rows:
            spilled_frontier = spilled_frontier or SpilledRows("frontier")
            spilled_frontier = (spilled_frontier.add_rows(frontier) if frontier else spilled_frontier).select_smallest(
                self._compute_relative_margins, self.max_frontier_rows
            )
        size_changes: np.ndarray | None = np.zeros(k + 1, int)
        if spilled_frontier and len(spilled_frontier) > self._max_in_memory_rows:
            means, size_changes = self._iterate_on_spilled_frontier(spilled_frontier, statistics, means)
        elif (
            frontier := Rows.concatenate([load_batch() for load_batch in spilled_frontier.iter_batch_loaders()])
            if spilled_frontier
            else frontier
        ):
            frontier = frontier.sort_by_row_index()
            means, new_labels = iterate_on_frontier(
                frontier.points,
                frontier.weights,
                frontier.labels,
                statistics.sums,
                means,
                self.accumulator,
                self.radius,
                _compute_min_reduction(statistics),
            )
            size_changes = np.bincount(new_labels, minlength=k + 1) - np.bincount(frontier.labels, minlength=k + 1)
        if (
            size_changes is None
            or frontier_size >= self.max_frontier_rows
            or not are_shifts_within_cutoffs(self.cutoffs, means - self.centers)
        ):
            return means, None
        return means, (statistics.row_counts + size_changes)[:k]

    def _iterate_on_spilled_frontier(
        self, spilled_frontier: SpilledRows, statistics: KMeansStatistics, means: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Run full rounds over `spilled_frontier`, each with a nested frontier, while all other labels are fixed.

        Return the means and, if they converged, each cluster's change in size (k + 1,).
        """
        fixed_sums, initial_sizes = statistics.sums, np.zeros(len(means) + 1, int)

        def subtract_batch(rows: Rows) -> Rows:
            nonlocal fixed_sums, initial_sizes
            fixed_sums = fixed_sums - self.accumulator.sum_by_cluster(
                rows.points, rows.weights, rows.labels, len(fixed_sums)
            )
            initial_sizes += np.bincount(rows.labels, minlength=len(initial_sizes))
            return rows

        mean_weight = float(
            self.accumulator.compute_cluster_weights(statistics.sums).sum() / statistics.row_counts.sum()
        )
        sample = Sample.from_blocks(
            (subtract_batch(load_batch()) for load_batch in spilled_frontier.iter_batch_loaders()),
            len(spilled_frontier),
            mean_weight,
            self._values_per_row,
        )
        state = KMeansMethod(means, self.accumulator, self._max_in_memory_rows, self.radius)
        previous_error = math.inf
        for inner_round in range(MAX_INNER_ROUNDS):
            if is_time_expired():
                break
            get_monitor().report_progress(f"Frontier round {inner_round + 1} on {len(spilled_frontier):,} rows")
            state = state.prepare_round(sample)
            inner_statistics = state.scan_and_merge_blocks(spilled_frontier.iter_batch_loaders())
            assert inner_statistics
            state = state.update_state(
                dataclasses.replace(inner_statistics, sums=inner_statistics.sums + fixed_sums, farthest_points=None)
            )
            assert state.round_result
            if state.round_result.is_converged or state.final_sizes is not None:
                sizes = state.round_result.sizes if state.final_sizes is None else state.final_sizes
                return state.centers, np.append(sizes, len(spilled_frontier) - sizes.sum()) - initial_sizes
            if 0 < previous_error - state.round_result.objective < _compute_min_reduction(statistics):
                break
            previous_error = state.round_result.objective
        return state.discard_extrapolation().centers, None

    def _compute_relative_margins(self, rows: Rows) -> np.ndarray:
        assert self.cutoffs is not None
        return compute_relative_margins(rows, self.centers, self.radius, self.cutoffs)

    def _find_reassigned_labels(self, rows: Rows, assignment: Assignment) -> np.ndarray:
        """Return the labels of the rows that `round_result.input_centers` labels differently.

        Only rows with a small margin need to be checked.
        """
        if not self.round_result or self.round_result.input_centers.shape != self.centers.shape:
            return rows.labels[:0]
        shifts = np.append(compute_norms(self.centers - self.round_result.input_centers), 0)
        candidates = rows.take(assignment.margins <= (shifts + shifts.max())[assignment.labels])
        return candidates.labels[
            assign_points(candidates.points, self.round_result.input_centers, self.radius).labels != candidates.labels
        ]

    def _relocate_empty_clusters(
        self, sums: np.ndarray, empty_clusters: np.ndarray, farthest_points: Rows
    ) -> np.ndarray:
        """Return the means after moving a distant row from its cluster to each empty one, as scikit-learn does."""
        farthest_points = select_relocation_rows(farthest_points, self.centers, len(empty_clusters), self.accumulator)
        means = self.accumulator.compute_means(
            sums
            - self.accumulator.sum_by_cluster(
                farthest_points.points, farthest_points.weights, farthest_points.labels, len(sums)
            ),
            self.centers,
        )
        return replace_rows(means, empty_clusters[: len(farthest_points)], farthest_points.points)

    def _compute_squared_errors(self, rows: Rows) -> np.ndarray:
        """Return (n,) the squared distances to the assigned centers, and 0 for outliers."""
        squared_distances = compute_squared_errors(rows.points, self.centers, rows.labels)
        return squared_distances if self.radius == math.inf else squared_distances * (rows.labels < len(self.centers))


def _compute_min_reduction(statistics: KMeansStatistics) -> float:
    """Return the error reduction below which Reduce #2 stops. Rounding removes any effect of the summation order."""
    return INNER_TOLERANCE_FRACTION * get_monitor().tol * float(f"{statistics.squared_error_sums.sum():.3g}")


def _fit_centers_and_radius(initializer: Initializer, centers: np.ndarray, radius: float) -> tuple[np.ndarray, float]:
    """Fit the means and the outlier radius alternately, on subsamples of increasing size."""

    def run_iteration(rows: Rows, centers: np.ndarray, radius: float) -> np.ndarray:
        state = KMeansMethod(centers, initializer.accumulator, radius=radius)
        return state.update_state(state.scan_block(rows)).centers

    def iterate_until_converged(rows: Rows, tol: float, centers: np.ndarray, radius: float) -> np.ndarray:
        return run_lloyd(
            rows.points, rows.weights, centers, MAX_LLOYD_PASSES, tol, initializer.accumulator, radius
        ).centers

    outlier_fraction = initializer.options.outlier_fraction
    for subsample_index, (rows, tol) in enumerate(initializer.iter_subsamples(len(centers), initializer.options.tol)):
        if outlier_fraction:
            centers, radius = run_trimmed_kmeans(
                rows,
                centers,
                outlier_fraction,
                partial(run_iteration, rows),
                partial(iterate_until_converged, rows, tol),
                2,
                tol,
            )
            continue
        if not subsample_index:
            centers = iterate_until_converged(rows, tol, centers, radius)
            radius = refit_fence_radius(rows, centers, radius, initializer.accumulator)
        centers = iterate_until_converged(rows, tol, centers, radius)
    return centers, radius
