"""Column statistics that the labeling pass collects. None of them depends on how the rows were split."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mrkmeans.core.data.rows import Rows, is_rejected
from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.core.kernels.points import hash_splitmix64
from mrkmeans.record import Record

# The sample for a drift profile contains about this many values (one megabyte), within these bounds on its row count.
DRIFT_SAMPLE_VALUES = 2**17
MIN_DRIFT_SAMPLE_ROWS, MAX_DRIFT_SAMPLE_ROWS = 512, 8192
# A partitioned training input has this many sampled rows for each of up to this many partitions, within these limits on
# the values and on the distances to the centers.
ROWS_PER_PARTITION, MAX_MEASURED_PARTITIONS = 400, 366
PARTITION_SAMPLE_VALUES, PARTITION_SAMPLE_DISTANCES = 2**20, 2**24
# Nearly every column varies within this many rows, in which case its remaining rows are not scanned.
CONSTANT_CHECK_ROWS = 64
# In `DriftStatistics.constant_values`, marks a column that has several values.
NOT_CONSTANT = np.inf
# A passthrough column with more categories than this is not counted.
MAX_COUNTED_CATEGORIES = 100


def get_drift_sample_stride(statistics: TableStatistics, centers: np.ndarray, partition_count: int = 1) -> int:
    """Return the stride: one row is sampled from each stratum of this many consecutive rows."""
    values_per_row = statistics.values_per_row if statistics.is_sparse else statistics.pivots.shape[1]
    if statistics.is_sparse and isinstance(centers, np.ndarray):  # the sample is densified for dense `centers`
        values_per_row = centers.shape[1]
    sample_size = min(max(DRIFT_SAMPLE_VALUES // max(values_per_row, 1), MIN_DRIFT_SAMPLE_ROWS), MAX_DRIFT_SAMPLE_ROWS)
    if partition_count > 1:
        max_size = min(
            PARTITION_SAMPLE_VALUES // max(values_per_row, 1), PARTITION_SAMPLE_DISTANCES // max(len(centers), 1)
        )
        sample_size = max(
            sample_size, min(ROWS_PER_PARTITION * min(partition_count, MAX_MEASURED_PARTITIONS), max_size)
        )
    return -(-statistics.row_count // sample_size)


@dataclasses.dataclass(frozen=True)
class DriftStatistics(Record):
    """Statistics of the d numeric columns, in input units. A sparse vector counts as one non-constant column."""

    row_count: int  # the rows that were parsed, including skipped ones
    missing_counts: np.ndarray  # (d,)
    constant_values: np.ndarray  # (d,) a constant column's value; NaN if all missing; otherwise NOT_CONSTANT
    sample_parts: tuple[Rows, ...]  # a random sample of the rows before encoding, in parts

    @classmethod
    def from_rows(cls, raw_rows: Rows, d: int, has_missing: bool, stride: int) -> DriftStatistics:
        """Compute the statistics of consecutive `raw_rows`. `stride` comes from `get_drift_sample_stride`."""
        values, sample = raw_rows.points, raw_rows.take(_select_sample_indices(raw_rows, stride))
        if has_missing and (rejected_mask := is_rejected(values)).any():
            values, sample = raw_rows.take(~rejected_mask).points, sample.take(~is_rejected(sample.points))
        is_dense, missing_counts = isinstance(values, np.ndarray), np.zeros(d, np.int64)
        if has_missing and d:
            missing_counts = np.isnan(values[:, :d] if is_dense else values.sum(axis=1, dtype=np.float64)[:, None]).sum(
                axis=0
            )
        constant_values = np.full(d, NOT_CONSTANT)
        if is_dense:
            candidate_columns = np.flatnonzero(_find_constant_values(values[:CONSTANT_CHECK_ROWS, :d]) != NOT_CONSTANT)
            constant_values[candidate_columns] = _find_constant_values(values[:, candidate_columns])
        return cls(len(values), missing_counts, constant_values, (sample,) if sample else ())

    def merge(self, other: DriftStatistics) -> DriftStatistics:
        constant_values = _find_constant_values(np.stack((self.constant_values, other.constant_values)))
        return DriftStatistics(
            self.row_count + other.row_count,
            self.missing_counts + other.missing_counts,
            constant_values,
            self.sample_parts + other.sample_parts,
        )

    @property
    def is_constant(self) -> np.ndarray:
        """(d,) whether each column has exactly one value, ignoring missing values."""
        return np.isfinite(self.constant_values)


def _find_constant_values(values: np.ndarray) -> np.ndarray:
    min_values, max_values = (ufunc.reduce(values, initial=np.nan) for ufunc in (np.fmin, np.fmax))
    return np.where(min_values < max_values, NOT_CONSTANT, min_values)


def _select_sample_indices(raw_rows: Rows, stride: int) -> np.ndarray:
    """Return the indices of the sampled rows among consecutive `raw_rows`.

    A hash selects one row per stratum, so that periodic data does not bias the sample.
    """
    first_row_index = int(raw_rows.row_indices[0]) if raw_rows else 0
    strata = np.arange(first_row_index // stride, (first_row_index + len(raw_rows)) // stride + 1)
    indices = (
        strata * stride
        + (hash_splitmix64(strata.astype(np.uint64)) % np.uint64(stride)).astype(np.int64)
        - first_row_index
    )
    return indices[(indices >= 0) & (indices < len(raw_rows))]


@dataclasses.dataclass(frozen=True)
class ClusterCategoryCounts(Record):
    """The row count of each (cluster, category) pair for one passthrough column. Only nonzero counts are stored."""

    column: str
    categories: tuple[str, ...]  # ascending; a missing value is ""
    keys: np.ndarray  # ascending: cluster × MAX_COUNTED_CATEGORIES + the category's index
    counts: np.ndarray

    @classmethod
    def from_entries(
        cls,
        column: str,
        names: Sequence[str],
        name_indices: np.ndarray,
        clusters: np.ndarray,
        row_counts: np.ndarray | None = None,
    ) -> ClusterCategoryCounts | None:
        """Count entries, where entry i has category `names[name_indices[i]]` and represents `row_counts[i]` rows.

        Return None if there are more than MAX_COUNTED_CATEGORIES categories.
        """
        used_indices = np.flatnonzero(np.bincount(name_indices)).tolist()
        categories = sorted({names[index] for index in used_indices})
        if len(categories) > MAX_COUNTED_CATEGORIES:
            return None
        ranks = np.zeros(len(names), np.intp)
        ranks[used_indices] = [categories.index(names[index]) for index in used_indices]
        counts = np.bincount(clusters * MAX_COUNTED_CATEGORIES + ranks[name_indices], row_counts)
        keys = np.flatnonzero(counts)
        return cls(column, tuple(categories), keys, counts[keys].astype(np.int64))

    def merge(self, other: ClusterCategoryCounts) -> ClusterCategoryCounts | None:
        clusters, name_indices = np.divmod(np.append(self.keys, other.keys), MAX_COUNTED_CATEGORIES)
        name_indices[len(self.keys) :] += len(self.categories)
        return self.from_entries(
            self.column,
            self.categories + other.categories,
            name_indices,
            clusters,
            np.append(self.counts, other.counts),
        )

    def to_matrix(self, k: int) -> np.ndarray:
        """Return (k + 1, categories) row counts. The last row is for outliers. Skipped rows are not counted."""
        matrix = np.zeros((k + 1, len(self.categories)), np.int64)
        matrix[np.divmod(self.keys, MAX_COUNTED_CATEGORIES)] = self.counts
        return matrix


def merge_cluster_category_counts(
    left: Sequence[ClusterCategoryCounts], right: Sequence[ClusterCategoryCounts]
) -> tuple[ClusterCategoryCounts, ...]:
    """Merge by column, dropping those with too many categories in `left`, in `right` or in their union."""
    right_by_column = {counts.column: counts for counts in right}
    return tuple(
        filter(
            None, (counts.merge(right_by_column[counts.column]) for counts in left if counts.column in right_by_column)
        )
    )
