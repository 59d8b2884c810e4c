"""A round of k-means with size limits or fixed centers, for a table that is larger than the driver's sample.

Map #1 labels each row by cost, and sums the clusters. The driver then corrects its sample by those sums, and solves for
new centers and prices. In the last round the mappers also emit a frontier, whose labels Reduce #2 changes so that every
limit holds exactly.
"""

import dataclasses

import numpy as np

from mrkmeans.core.balancing.assignment import LABEL_SEED, TrainingLabels, assign_within_limits
from mrkmeans.core.balancing.limits import SizeLimits
from mrkmeans.core.balancing.prices import augment_priced_centers
from mrkmeans.core.data.pass_statistics import ClusterStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.approximate_distances import (
    SCRATCH_ARRAY_VALUES,
    ApproximateDistances,
    find_two_smallest_per_row,
)
from mrkmeans.core.kernels.assignment import compute_squared_errors
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.kernels.parallel import map_slices
from mrkmeans.core.methods.method import Method, RoundResult
from mrkmeans.core.seeding.initializer import Initializer


@dataclasses.dataclass(frozen=True)
class ConstrainedStatistics(ClusterStatistics):
    sums: np.ndarray  # (m, bins, d + 1) from `BinnedAccumulator.sum_by_cluster`
    frontier: Rows | None = None


@dataclasses.dataclass(frozen=True)
class ConstrainedKMeans(Method[ConstrainedStatistics]):
    centers: np.ndarray  # (k, d)
    accumulator: BinnedAccumulator
    training_labels: TrainingLabels
    limits: SizeLimits | None = None  # set only for the last round
    frontier_cutoff: float = 0.0  # on `compute_frontier_keys`
    expected_frontier_rows: int = 0
    # The results of a round.
    round_result: RoundResult | None = None
    table_sums: np.ndarray | None = None  # (k, d + 1) the sums of weight × (point, 1)
    meets_limits: bool = False  # whether `training_labels` does

    @classmethod
    def from_initializer(cls, initializer: Initializer) -> ConstrainedKMeans:
        """Return the state with prices of 0."""
        centers = initializer.initialize_centers().centers
        return cls(centers, initializer.accumulator, TrainingLabels.from_prices(centers, np.zeros(len(centers)), 1.0))

    def get_max_shuffled_rows(self, population_size: int) -> int:
        return self.expected_frontier_rows

    def compute_frontier_keys(self, rows: Rows) -> np.ndarray:
        """Return each row's margin in cost times a random number.

        The smallest keys are then all the rows near a boundary, a part of any large set of equal rows, and a few rows
        from the interior of every cluster.
        """
        labels = self.training_labels
        points = ApproximateDistances.from_points(rows.points, self.centers, np.float64)
        augmented_centers = augment_priced_centers(points, self.centers, labels.prices)

        def compute_margins(row_slice: slice) -> np.ndarray:
            _, min_costs, second_costs = find_two_smallest_per_row(
                points.augmented_points[row_slice] @ augmented_centers.T
            )
            return (second_costs - min_costs) / points.scale**2

        margins = np.concatenate(map_slices(compute_margins, len(rows), SCRATCH_ARRAY_VALUES // len(self.centers) + 1))
        return (margins + labels.temperature) * rows.draw_uniform_values(LABEL_SEED + 1)

    def scan_block(self, rows: Rows) -> ConstrainedStatistics:
        k, rows = len(self.centers), rows.replace_labels(self.training_labels.label_rows(rows))
        return ConstrainedStatistics.from_rows(
            rows,
            compute_squared_errors(rows.points, self.centers, rows.labels),
            k,
            sums=self.accumulator.sum_by_cluster(rows.points, rows.weights, rows.labels, k),
            frontier=rows.take(self.compute_frontier_keys(rows) <= self.frontier_cutoff) if self.limits else None,
        )

    def update_state(self, statistics: ConstrainedStatistics) -> ConstrainedKMeans:
        weights = self.accumulator.compute_cluster_weights(statistics.sums)
        state = dataclasses.replace(
            self,
            round_result=RoundResult.from_statistics(
                self.centers, statistics, statistics.squared_error_sums.sum(), False
            ),
            table_sums=np.column_stack((statistics.sums.sum(axis=1)[:, :-1], weights)),
        )
        if not (self.limits and statistics.frontier):
            return state
        frontier, labels, k = statistics.frontier.sort_by_row_index(), self.training_labels, len(self.centers)
        limits = self.limits.subtract_sizes(weights - np.bincount(frontier.labels, frontier.weights, k))
        if not (result := assign_within_limits(frontier, self.centers, limits, labels.prices, labels.temperature)):
            return state
        is_changed = result[0] != frontier.labels
        assert state.round_result
        sizes = statistics.row_counts + np.bincount(result[0], minlength=k) - np.bincount(frontier.labels, minlength=k)
        return dataclasses.replace(
            state,
            training_labels=dataclasses.replace(
                labels, explicit_row_indices=frontier.row_indices[is_changed], explicit_labels=result[0][is_changed]
            ),
            round_result=dataclasses.replace(state.round_result, sizes=sizes),
            meets_limits=True,
        )
