"""`--probes`: k-means with approximate labels, from an inverted index of the centers.

A round is one Lloyd iteration. The groups of the index change with the centers, so the rounds have no exact fixed
point, and end at the tolerance. If seeding has trained on every row, no round is run.
"""

import dataclasses
import functools

import numpy as np

from mrkmeans.core.data.pass_statistics import ClusterStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.kernels.assignment import compute_squared_errors
from mrkmeans.core.kernels.center_index import CenterIndex
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.methods.method import Method, RoundResult
from mrkmeans.core.model import Model
from mrkmeans.core.seeding.initializer import Initializer

# Sums are exact to this fraction of the typical difference between the coordinates of two rows, among this many rows.
SUM_RESOLUTION, RESOLUTION_SAMPLE_ROWS = 2.0**-20, 256


@dataclasses.dataclass(frozen=True)
class ProbedStatistics(ClusterStatistics):
    """The statistics of the nonempty clusters only, since a block may have far fewer rows than k."""

    sums: np.ndarray  # (m, bins, d + 1) from `BinnedAccumulator.sum_by_cluster`


@dataclasses.dataclass(frozen=True)
class ProbedKMeans(Method[ProbedStatistics]):
    centers: np.ndarray  # (k, d)
    accumulator: BinnedAccumulator
    probe_count: int
    is_converged_on_sample: bool = False
    round_result: RoundResult | None = None

    @classmethod
    def from_initializer(cls, initializer: Initializer) -> ProbedKMeans:
        centers, options = initializer.initialize_centers().centers, initializer.options
        if initializer.should_refine and not initializer.uses_mini_batches:
            centers = initializer.refine_centers(centers, options.tol).centers
        assert options.probes
        is_trained = initializer.should_refine and initializer.sample.is_full_population
        return cls(
            centers, _drop_fine_bins(initializer.accumulator, initializer.sample.rows), options.probes, is_trained
        )

    @functools.cached_property
    def _center_index(self) -> CenterIndex:
        return CenterIndex(self.centers, self.probe_count)

    def scan_block(self, rows: Rows) -> ProbedStatistics:
        labels = self._center_index.find_nearest_centers(rows.points)
        squared_distances = compute_squared_errors(rows.points, self.centers, labels)
        ids, labels = np.unique(labels, return_inverse=True)
        sums = self.accumulator.sum_by_cluster(rows.points, rows.weights, labels, len(ids))
        statistics = ProbedStatistics.from_rows(rows.replace_labels(labels), squared_distances, len(ids), sums=sums)
        return dataclasses.replace(statistics, ids=ids)

    def update_state(self, statistics: ProbedStatistics) -> ProbedKMeans:
        k, means = len(self.centers), self.centers.copy()
        means[statistics.ids] = self.accumulator.compute_means(statistics.sums, self.centers[statistics.ids])
        all_statistics = ClusterStatistics(
            np.arange(k),
            np.bincount(statistics.ids, statistics.row_counts, k).astype(np.int64),
            *(
                np.bincount(statistics.ids, sums, k)
                for sums in (statistics.weight_sums, statistics.distance_sums, statistics.squared_error_sums)
            ),
        )
        objective = statistics.squared_error_sums.sum()
        round_result = RoundResult.from_statistics(
            self.centers, all_statistics, objective, np.array_equal(means, self.centers)
        )
        return dataclasses.replace(self, centers=means, is_converged_on_sample=False, round_result=round_result)

    def build_model(self, name: str, order: np.ndarray, encoding: Encoding) -> Model:
        return Model(name, self.centers[order], encoding, probe_count=self.probe_count)


def _drop_fine_bins(accumulator: BinnedAccumulator, rows: Rows) -> BinnedAccumulator:
    """Return `accumulator` without the bins that only an exact fixed point needs. Each is as large as the centers."""
    differences = np.abs(np.diff(rows.points[:: len(rows) // RESOLUTION_SAMPLE_ROWS + 1], axis=0))
    if not differences.any():
        return accumulator
    max_width = SUM_RESOLUTION * np.median(differences[differences > 0]) * (accumulator.min_weight or 1)
    bin_count = 1 + sum(width > max_width for width in accumulator.bin_widths)
    return dataclasses.replace(accumulator, bin_widths=accumulator.bin_widths[:bin_count], column_bin_widths=None)
