"""The rounds of `update`: Lloyd's algorithm on new rows, while the old rows keep their clusters.

The old rows of a cluster act as one point at its old center. Its *mass* is their weight or, for unit vectors, the
length of their weighted sum.
"""

import dataclasses
import math

import numpy as np

from mrkmeans.core.data.pass_statistics import ClusterStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.assignment import assign_points, compute_squared_errors
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.kernels.points import compute_norms, compute_squared_norms, replace_rows
from mrkmeans.core.methods.method import Method, RoundResult
from mrkmeans.core.seeding.initializer import Initializer


@dataclasses.dataclass(frozen=True)
class UpdateStatistics(ClusterStatistics):
    sums: np.ndarray  # (m, bins, d + 1) from `BinnedAccumulator.sum_by_cluster`


@dataclasses.dataclass(frozen=True)
class KMeansUpdate(Method[UpdateStatistics]):
    centers: np.ndarray  # (k, d)
    old_centers: np.ndarray  # (k, d)
    old_masses: np.ndarray  # (k,)
    accumulator: BinnedAccumulator
    radius: float = math.inf
    round_result: RoundResult | None = None

    @classmethod
    def from_initializer(cls, initializer: Initializer) -> KMeansUpdate:
        """Return the state at the initial centers, without any old rows."""
        centers = initializer.initial_centers
        assert centers is not None
        return cls(centers, centers, np.zeros(len(centers)), initializer.accumulator)

    def compute_shift_errors(self) -> np.ndarray:
        """Return (k,) the error that the old rows gain from the shift of their centers."""
        return self.old_masses * compute_squared_norms(self.centers - self.old_centers)

    def scan_block(self, rows: Rows) -> UpdateStatistics:
        k = len(self.centers)
        rows = rows.replace_labels(assign_points(rows.points, self.centers, self.radius).labels)
        squared_distances = np.minimum(compute_squared_errors(rows.points, self.centers, rows.labels), self.radius**2)
        sums = self.accumulator.sum_by_cluster(rows.points, rows.weights, rows.labels, k + 1)
        return UpdateStatistics.from_rows(rows, squared_distances, k + 1, sums=sums)

    def update_state(self, statistics: UpdateStatistics) -> KMeansUpdate:
        new_means, new_masses = self.accumulator.compute_uncorrected_means(statistics.sums, self.old_centers)
        mass_ratios = np.divide(
            self.old_masses + new_masses, new_masses, out=np.full(len(new_masses), np.inf), where=new_masses > 0
        )
        means = self.old_centers + (new_means - self.old_centers) / mass_ratios[:, None]
        if self.accumulator.is_spherical:
            norms = compute_norms(means)
            unchanged = np.flatnonzero((new_masses <= 0) | (norms == 0))  # opposite vectors have no mean direction
            norms[unchanged] = 1
            means = replace_rows(means / norms[:, None], unchanged, self.old_centers[unchanged])
        objective = statistics.squared_error_sums.sum() + self.compute_shift_errors().sum()
        round_result = RoundResult.from_statistics(
            self.centers, statistics, objective, np.array_equal(means, self.centers)
        )
        return dataclasses.replace(self, centers=means, round_result=round_result)
