"""Seeding in parallel tasks, for a k that is too large for the driver's sample. It is one round of jobs/lloyd.py.

The driver clusters its sample into a few *partitions*, and divides k among them. Map #1 sends a random subset of each
partition's rows to one reducer. Reduce #1 trains that partition's centers by mini-batches, and Reduce #2 concatenates
them into the first state of the method.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from mrkmeans.core.data.pass_statistics import PassStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import MIN_SEEDING_ROWS_PER_CLUSTER
from mrkmeans.core.data.spill import SpilledRows
from mrkmeans.core.iteration.lloyd import run_lloyd
from mrkmeans.core.kernels.assignment import assign_points, find_nearest_centers
from mrkmeans.core.methods.method import Method
from mrkmeans.core.seeding.initializer import SUBSAMPLE_TOLERANCE, Initializer
from mrkmeans.core.seeding.kmeans_plus_plus import seed_kmeans_plus_plus
from mrkmeans.core.seeding.mini_batch import MAX_EPOCH_ROWS_PER_CENTER, train_mini_batches

# The maximum size of one partition's training rows, and the average number of its centers.
MAX_PARTITION_BYTES, MAX_PARTITION_CENTERS = 2**29, 2**14
# Partitions differ in size, so there are this many times more than the average size requires.
PARTITION_COUNT_FACTOR = 1.25
# The partitions are fitted on this many sampled rows each, in at most this many Lloyd iterations.
SAMPLE_ROWS_PER_PARTITION, PARTITION_ITERATIONS = 2048, 10
# A reducer holds its rows twice while it concatenates them, and then this many arrays of the size of its centers.
TRAINING_CENTER_COPIES = 10


@dataclasses.dataclass(frozen=True)
class PartitionStatistics(PassStatistics):
    groups_ids = False

    training_rows: Rows | None = None
    spilled_training_rows: SpilledRows | None = None
    trained_centers: Rows | None = None  # each one's row index is its index within its partition


@dataclasses.dataclass(frozen=True)
class PartitionedSeeding(Method[Any]):
    centers: np.ndarray  # (partition_count, d)
    center_counts: np.ndarray  # (partition_count,) which add up to k
    sampling_rates: np.ndarray  # (partition_count,)
    max_partition_rows: int
    seed: int
    tol: float
    probe_count: int | None
    is_spherical: bool
    next_state: Any  # the method's state, with placeholder centers
    round_result: None = None

    @staticmethod
    def is_required(initializer: Initializer) -> bool:
        sample, k = initializer.sample, initializer.options.n_clusters
        return (
            initializer.uses_mini_batches
            and initializer.options.supports_large_k
            and (
                k > MAX_PARTITION_CENTERS
                or not (sample.is_full_population or len(sample.rows) >= MIN_SEEDING_ROWS_PER_CLUSTER * k)
            )
        )

    @classmethod
    def from_initializer(cls, initializer: Initializer) -> PartitionedSeeding:
        """Fit the partitions. `from_method_class` also sets `next_state`."""
        options, sample, k = initializer.options, initializer.sample, initializer.options.n_clusters
        is_spherical, population_size = initializer.accumulator.is_spherical, sample.population_size
        max_rows = (
            options.sample_rows
            or MAX_PARTITION_BYTES // _narrow_points(sample.rows.take(slice(1)), is_spherical).nbytes
        )
        required_count = max(min(population_size, MAX_EPOCH_ROWS_PER_CENTER * k) / max_rows, k / MAX_PARTITION_CENTERS)
        partition_count = min(math.ceil(PARTITION_COUNT_FACTOR * required_count), k, len(sample.rows))
        rows = sample.draw_subsample(SAMPLE_ROWS_PER_PARTITION * partition_count)
        rng = np.random.default_rng(options.random_state)
        centers = seed_kmeans_plus_plus(rows.points, rows.weights, partition_count, rng)
        centers = run_lloyd(rows.points, rows.weights, centers, PARTITION_ITERATIONS, SUBSAMPLE_TOLERANCE).centers
        centers = centers[np.unique(find_nearest_centers(rows.points, centers))]
        assignment = assign_points(rows.points, centers)
        # A partition's share of k follows its total distance, which lies between its weight and its error.
        distance_sums = np.bincount(assignment.labels, rows.apply_weights(assignment.nearest_distances)) + 1e-300
        bounds = np.rint(np.append(0, distance_sums.cumsum()) / distance_sums.sum() * (k - len(centers)))
        center_counts = 1 + np.diff(bounds).astype(np.int64)
        row_counts = np.bincount(assignment.labels) * population_size / len(rows)
        rates = np.minimum(MAX_EPOCH_ROWS_PER_CENTER * center_counts, max_rows) / row_counts
        return cls(
            centers,
            center_counts,
            rates,
            max_rows,
            options.random_state,
            options.tol,
            options.probes,
            is_spherical,
            None,
        )

    @classmethod
    def from_method_class(cls, initializer: Initializer, method_class: type[Method[Any]]) -> PartitionedSeeding:
        state = cls.from_initializer(initializer)
        # A method uses explicit initial centers unchanged.
        options = dataclasses.replace(initializer.options, init=state.centers)
        initializer = dataclasses.replace(initializer, options=options, initial_centers=state.centers)
        return dataclasses.replace(state, next_state=method_class.from_initializer(initializer))

    @property
    def has_valid_centers(self) -> bool:
        return False

    def get_max_shuffled_rows(self, population_size: int) -> int:
        return min(population_size, MAX_EPOCH_ROWS_PER_CENTER * int(self.center_counts.sum()))

    def get_max_reducer_rows(self, population_size: int) -> int:
        return int(self.center_counts.sum())

    def estimate_proposal_bytes(self, population_size: int) -> int:
        d = self.centers.shape[1]
        row_bytes = min(MAX_PARTITION_BYTES, 8 * d * min(population_size, self.max_partition_rows))
        return 2 * row_bytes + TRAINING_CENTER_COPIES * 8 * d * int(self.center_counts.max())

    def scan_block(self, rows: Rows) -> PartitionStatistics:
        keys = rows.draw_uniform_values(self.seed)
        rows, keys = rows.take(is_candidate := keys < self.sampling_rates.max()), keys[is_candidate]
        rows = rows.replace_labels(find_nearest_centers(rows.points, self.centers))
        rows = rows.take(keys < self.sampling_rates[rows.labels])
        rows = rows.replace_points(_narrow_points(rows, self.is_spherical))
        counts = np.bincount(rows.labels, minlength=len(self.centers))
        return PartitionStatistics(np.arange(len(counts)), counts, rows or None)

    def trim_selected_rows(self, statistics: PartitionStatistics) -> PartitionStatistics:
        """Spill the training rows, so that a task holds those of only one partition in memory."""
        if not statistics.training_rows:
            return statistics
        spilled_rows = statistics.spilled_training_rows or SpilledRows("training_rows")
        return dataclasses.replace(
            statistics, training_rows=None, spilled_training_rows=spilled_rows.add_rows(statistics.training_rows)
        )

    def add_proposals(self, statistics: PartitionStatistics) -> PartitionStatistics:
        spilled_rows = statistics.spilled_training_rows or SpilledRows("training_rows")
        parts = [self._train_partition(partition, spilled_rows) for partition in statistics.ids.tolist()]
        return PartitionStatistics(statistics.ids, statistics.row_counts, trained_centers=Rows.concatenate(parts))

    def update_state(self, statistics: PartitionStatistics) -> Any:
        assert statistics.trained_centers
        rows = statistics.trained_centers
        return dataclasses.replace(self.next_state, centers=rows.points[np.lexsort((rows.row_indices, rows.labels))])

    def _train_partition(self, partition: int, spilled_rows: SpilledRows) -> Rows:
        k = int(self.center_counts[partition])
        if partition in spilled_rows.chunks_by_label:
            rows = Rows.concatenate(list(spilled_rows.read_rows_with_label(partition))).sort_by_row_index()
        else:
            rows = Rows.from_points(self.centers[[partition]])
        rng = np.random.default_rng([self.seed, partition])
        centers = train_mini_batches(rows, k, self.tol, self.probe_count, self.is_spherical, rng)
        return Rows.from_points(centers).replace_labels(np.full(k, partition))


def _narrow_points(rows: Rows, is_spherical: bool) -> np.ndarray:
    """Return the points in the dtype that is shuffled. Unit vectors are computed in float64, but need only float32."""
    return rows.points.astype(np.float32) if is_spherical else rows.points
