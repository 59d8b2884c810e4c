"""The k-medoids method: centers are input rows, and the cost is the sum of distances.

A pass computes the cost of a few candidates per cluster over all its members, and selects the next candidates: the
member nearest to the mean, as in the article, and those nearest to the cluster's geometric median. A medoid is replaced
only by a row of strictly lower cost, so the cost never increases, no state repeats, and the loop terminates.
"""

import dataclasses
import math
from functools import partial

import numpy as np

from mrkmeans.core.data.pass_statistics import ClusterStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import Sample
from mrkmeans.core.iteration.lloyd import MAX_LLOYD_PASSES, find_relocation_candidates, select_relocation_rows
from mrkmeans.core.iteration.outlier_radius import refit_fence_radius, run_trimmed_kmeans
from mrkmeans.core.kernels.assignment import assign_points, compute_squared_errors
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.methods.method import Method, RoundResult
from mrkmeans.core.seeding.initializer import Initializer
from mrkmeans.core.seeding.local_search import search_medoid_swaps

# The number of candidates near the geometric median. Each costs one more distance for every row.
MEDIAN_CANDIDATE_COUNT = 3
# Weiszfeld iterations from the mean toward the geometric median, and the number of sample values that they use.
WEISZFELD_ITERATIONS = 4
WEISZFELD_SAMPLE_VALUES = 2**21
# The row index of a center that is not an input row yet.
NO_MEDOID_ROW = -1


@dataclasses.dataclass(frozen=True)
class KMedoidsStatistics(ClusterStatistics):
    sums: np.ndarray  # (m, bins, d + 1) from `BinnedAccumulator.sum_by_cluster`
    costs: np.ndarray  # binned sums of the distances to the medoid and to each candidate
    farthest_points: Rows | None = None  # relocation candidates for empty clusters
    rows_near_mean: Rows | None = None
    rows_near_median: Rows | None = None


@dataclasses.dataclass(frozen=True)
class KMedoidsMethod(Method[KMedoidsStatistics]):
    supported_options = ("--outliers", "--metric geo")
    objective_name = "sum of distances"

    centers: np.ndarray  # (k, d)
    row_indices: np.ndarray  # (k,) the medoids' row indices, or NO_MEDOID_ROW for an initial center
    accumulator: BinnedAccumulator
    means: np.ndarray  # (k, d) of the members in the last pass
    medians: np.ndarray  # (k, d) estimated from the sample
    candidates: np.ndarray  # (1 + MEDIAN_CANDIDATE_COUNT, k, d) padded with the medoid where there are too few
    candidate_row_indices: np.ndarray  # (1 + MEDIAN_CANDIDATE_COUNT, k)
    radius: float = math.inf
    round_result: RoundResult | None = None

    @classmethod
    def from_initializer(cls, initializer: Initializer) -> KMedoidsMethod:
        seeds = initializer.initialize_centers()
        centers, radius = seeds.centers, seeds.radius
        sample, outlier_fraction = initializer.sample, initializer.options.outlier_fraction
        if initializer.should_refine:
            sample = sample.stratify_by_pivots(centers)
            centers = search_medoid_swaps(
                sample.draw_subsample(sample.compute_subsample_schedule(len(centers))[0]), centers, radius, seeds.rng
            )
        elif not initializer.options.outliers:
            return cls.from_centers(centers, initializer.accumulator, radius)
        # An outlier fraction must hold on all sampled rows, and with the same candidates that the rounds will select.
        rows = sample.draw_subsample(math.inf if outlier_fraction else WEISZFELD_SAMPLE_VALUES // centers.shape[1])
        retained_sample = initializer.sample.downsample_rows()

        def refine_medoids(stop_after_move: bool, centers: np.ndarray, radius: float) -> np.ndarray:
            return (
                cls.from_centers(centers, initializer.accumulator, radius)
                .iterate_in_memory(rows, retained_sample, stop_after_move)
                .centers
            )

        if outlier_fraction:
            centers, radius = run_trimmed_kmeans(
                rows, centers, outlier_fraction, partial(refine_medoids, True), partial(refine_medoids, False), 1, 0
            )
        elif initializer.options.outliers:
            centers = refine_medoids(False, centers, radius)
            radius = refit_fence_radius(rows, centers, radius, initializer.accumulator)
        return cls.from_centers(centers, initializer.accumulator, radius).iterate_in_memory(rows, retained_sample)

    @classmethod
    def from_centers(cls, centers: np.ndarray, accumulator: BinnedAccumulator, radius: float) -> KMedoidsMethod:
        """Create a state at `centers`, which need not be rows.

        The first pass moves them to rows and may increase the cost.
        """
        row_indices = np.full(len(centers), NO_MEDOID_ROW)
        candidates, candidate_row_indices = (
            np.stack([array] * (1 + MEDIAN_CANDIDATE_COUNT)) for array in (centers, row_indices)
        )
        return cls(centers, row_indices, accumulator, centers, centers, candidates, candidate_row_indices, radius)

    @property
    def has_valid_centers(self) -> bool:
        return bool((self.row_indices != NO_MEDOID_ROW).all())

    def iterate_in_memory(self, rows: Rows, sample: Sample, stop_after_move: bool = False) -> KMedoidsMethod:
        """Run rounds on `rows` until convergence or, if `stop_after_move`, until a medoid changes."""
        state = self
        for _ in range(MAX_LLOYD_PASSES):
            state = state.prepare_round(sample)
            state = state.update_state(state.scan_block(rows))
            if (state.round_result and state.round_result.is_converged) or (
                stop_after_move and (state.centers != self.centers).any()
            ):
                break
        return dataclasses.replace(state, round_result=None)

    def get_retained_center_indices(self, round_result: RoundResult) -> np.ndarray:
        center_indices = super().get_retained_center_indices(round_result)
        # Of several centers on the same row, only the first is retained.
        return center_indices[np.sort(np.unique(self.row_indices[center_indices], return_index=True)[1])]

    def get_center_row_indices(self, order: np.ndarray) -> list[int]:
        return self.row_indices[order].tolist()

    def prepare_round(self, sample: Sample) -> KMedoidsMethod:
        k, d = self.centers.shape
        rows = self._label_inliers(sample.draw_subsample(WEISZFELD_SAMPLE_VALUES // d))
        weights, medians = rows.effective_weights, self.centers
        weiszfeld_weights = weights
        for _ in range(1 + WEISZFELD_ITERATIONS):
            medians = self.accumulator.compute_means(
                self.accumulator.sum_by_cluster(rows.points, weiszfeld_weights, rows.labels, k), medians
            )
            distances = np.sqrt(compute_squared_errors(rows.points, medians, rows.labels))
            # A row's Weiszfeld weight is 1 / distance, capped and scaled to stay within the accumulator's range.
            min_distances = np.bincount(rows.labels, distances, k) / (100 * np.bincount(rows.labels, minlength=k) + 1)
            min_distances = min_distances[rows.labels] + np.finfo(float).tiny
            weiszfeld_weights = weights * (min_distances / np.maximum(distances, min_distances))
        return dataclasses.replace(
            self, medians=np.where(self.row_indices[:, None] == NO_MEDOID_ROW, self.centers, medians)
        )

    def scan_block(self, rows: Rows) -> KMedoidsStatistics:
        k = len(self.centers)
        rows = rows.replace_labels(assign_points(rows.points, self.centers, self.radius).labels)
        squared_distances = compute_squared_errors(rows.points, self.centers, rows.labels)
        costs = np.sqrt(
            [
                squared_distances,
                *(
                    compute_squared_errors(rows.points, candidate_centers, rows.labels)
                    for candidate_centers in self.candidates
                ),
            ]
        ).T.copy()
        members = rows
        if self.radius < math.inf:
            members = rows.take(rows.labels < k)
            costs[rows.labels == k] = 0
        statistics = KMedoidsStatistics.from_rows(
            rows,
            squared_distances,
            k + 1,
            farthest_points=find_relocation_candidates(rows, self.centers, k, self.accumulator, squared_distances),
            rows_near_mean=members,
            rows_near_median=members,
            sums=self.accumulator.sum_by_cluster(rows.points, rows.weights, rows.labels, k + 1),
            costs=self._cost_accumulator.sum_by_cluster(costs, rows.weights, rows.labels, k + 1),
        )
        return self.trim_selected_rows(statistics)

    def trim_selected_rows(self, statistics: KMedoidsStatistics) -> KMedoidsStatistics:
        def select_nearest_rows(targets: np.ndarray, rows: Rows | None, rows_per_cluster: int) -> Rows | None:
            return rows and rows.select_smallest_per_label(
                compute_squared_errors(rows.points, targets, rows.labels), rows_per_cluster
            )

        return dataclasses.replace(
            statistics,
            farthest_points=statistics.farthest_points
            and find_relocation_candidates(
                statistics.farthest_points, self.centers, len(self.centers), self.accumulator
            ),
            rows_near_mean=select_nearest_rows(self.means, statistics.rows_near_mean, 1),
            rows_near_median=select_nearest_rows(self.medians, statistics.rows_near_median, MEDIAN_CANDIDATE_COUNT),
        )

    def update_state(self, statistics: KMedoidsStatistics) -> KMedoidsMethod:
        k, center_indices = len(self.centers), np.arange(len(self.centers))
        costs = statistics.costs[:k, :, :-1].sum(axis=1)  # (k, the medoid and each candidate)
        best_slots = costs.argmin(axis=1)  # a tie keeps the medoid
        centers = np.concatenate((self.centers[None], self.candidates))[best_slots, center_indices]
        row_indices = np.concatenate((self.row_indices[None], self.candidate_row_indices))[best_slots, center_indices]

        candidates, candidate_row_indices = (
            np.stack([array] * (1 + MEDIAN_CANDIDATE_COUNT)) for array in (centers, row_indices)
        )
        for selected_rows, first_slot, targets in (
            (statistics.rows_near_mean, 0, self.means),
            (statistics.rows_near_median, 1, self.medians),
        ):
            for cluster, rows in selected_rows.sort_by_row_index().group_by_label().items() if selected_rows else ():
                rows = rows.take(compute_squared_errors(rows.points, targets, rows.labels).argsort(kind="stable"))
                slots = slice(first_slot, first_slot + len(rows))
                candidates[slots, cluster], candidate_row_indices[slots, cluster] = rows.points, rows.row_indices
        has_no_medoid = row_indices == NO_MEDOID_ROW
        centers[has_no_medoid], row_indices[has_no_medoid] = (
            candidates[1, has_no_medoid],
            candidate_row_indices[1, has_no_medoid],
        )

        empty_clusters = np.flatnonzero(statistics.row_counts[:k] == 0)
        assert statistics.farthest_points
        farthest_points = select_relocation_rows(
            statistics.farthest_points, self.centers, len(empty_clusters), self.accumulator
        )
        centers[empty_clusters[: len(farthest_points)]] = farthest_points.points
        row_indices[empty_clusters[: len(farthest_points)]] = farthest_points.row_indices
        # A center without a row becomes a copy of another medoid. Its cluster is empty until it is relocated.
        valid_index = row_indices.argmax()
        is_unused = (row_indices == NO_MEDOID_ROW) & self.accumulator.relocates_empty_clusters
        centers[is_unused], row_indices[is_unused] = centers[valid_index], row_indices[valid_index]

        means = self.accumulator.compute_means(statistics.sums, centers)
        new_and_old_arrays = (
            (row_indices, self.row_indices),
            (candidate_row_indices, self.candidate_row_indices),
            (means, self.means),
        )
        is_converged = all(np.array_equal(*pair) for pair in new_and_old_arrays)
        cost = costs[:, 0].sum() + (self.radius * statistics.weight_sums[k] if self.radius < math.inf else 0)
        round_result = RoundResult.from_statistics(self.centers, statistics, cost, is_converged)
        return KMedoidsMethod(
            centers,
            row_indices,
            self.accumulator,
            means,
            self.medians,
            candidates,
            candidate_row_indices,
            self.radius,
            round_result,
        )

    def _label_inliers(self, rows: Rows) -> Rows:
        """Return `rows` with labels, excluding the outliers."""
        rows = rows.replace_labels(assign_points(rows.points, self.centers, self.radius).labels)
        return rows if self.radius == math.inf else rows.take(rows.labels < len(self.centers))

    @property
    def _cost_accumulator(self) -> BinnedAccumulator:
        """The accumulator for distances, which can reach 2·√d times the largest coordinate."""
        factor = 2.0 ** math.ceil(1 + math.log2(self.centers.shape[1]) / 2)
        return BinnedAccumulator(
            tuple(bin_width * factor for bin_width in self.accumulator.bin_widths),
            self.accumulator.weight_scale * factor,
        )
