"""Reduce #2 of DBSCAN: local clusters of different partitions that have a common core row are merged.

A local cluster's id is its partition index followed by LOCAL_CLUSTER_BITS bits for its index within the partition.
`RangeLabels` maps the partitions' local labels to merged clusters, and restores the row order.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mrkmeans.core.data.pass_statistics import MAX_SHUFFLE_RECORD_VALUES
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.dbscan.geometry import find_connected_components
from mrkmeans.core.dbscan.neighbor_search import NO_ROW_INDEX
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.errors import JobError
from mrkmeans.options.fit import MAX_CENTER_VALUES, MAX_DBSCAN_CLUSTERS
from mrkmeans.record import Record

LOCAL_CLUSTER_BITS = 32
# Reduce #2 aborts above this many local clusters per allowed cluster, to avoid running out of memory.
MAX_LOCAL_CLUSTER_FACTOR = 4

# The label of a row for which no partition has reported a local label.
UNASSIGNED_LABEL = -2


@dataclasses.dataclass(frozen=True)
class LocalClusterTotals(Record):
    """Totals for each local cluster of one partition, over the rows whose home partition it is."""

    ids: np.ndarray
    row_counts: np.ndarray
    core_counts: np.ndarray
    first_core_indices: np.ndarray  # the lowest row index of a core row
    sums: np.ndarray


@dataclasses.dataclass(frozen=True)
class BoundaryBoxes(Record):
    """The grid boxes near a partition's boundary that contain core rows, each identified by two 64-bit hashes."""

    primary_hashes: np.ndarray
    secondary_hashes: np.ndarray
    local_cluster_ids: np.ndarray

    @classmethod
    def merge_unique_boxes(cls, batches: Sequence[BoundaryBoxes]) -> BoundaryBoxes:
        boxes, is_duplicate = _concatenate_array_records(batches).sort_by_hash()
        return _index_array_record(boxes, ~is_duplicate)

    def sort_by_hash(self) -> tuple[BoundaryBoxes, np.ndarray]:
        """Return the boxes sorted by hash, and (n,) whether each is a duplicate of its predecessor."""
        boxes = _index_array_record(self, np.lexsort((self.secondary_hashes, self.primary_hashes)))
        is_duplicate = np.zeros(len(self.local_cluster_ids), bool)
        is_duplicate[1:] = (boxes.primary_hashes[1:] == boxes.primary_hashes[:-1]) & (
            boxes.secondary_hashes[1:] == boxes.secondary_hashes[:-1]
        )
        return boxes, is_duplicate


@dataclasses.dataclass(frozen=True)
class TrackedRows(Record):
    row_indices: np.ndarray  # of the tracked rows that are not noise
    cluster_ids: np.ndarray


@dataclasses.dataclass(frozen=True)
class ClusterMapping(Record):
    """The merged cluster of each local cluster."""

    local_cluster_ids: np.ndarray  # ascending
    clusters: np.ndarray

    def get_clusters(self, ids: np.ndarray) -> np.ndarray:
        return self.clusters[self.local_cluster_ids.searchsorted(ids)]


@dataclasses.dataclass(frozen=True)
class MergedClusters(Record):
    """Clusters ordered by descending size, then by the index of their first core row."""

    mapping: ClusterMapping
    means: np.ndarray  # (k, d)
    sizes: np.ndarray  # (k,)
    core_counts: np.ndarray  # (k,)
    tracked_rows: TrackedRows  # its `cluster_ids` are merged clusters


def get_max_dbscan_clusters(d: int) -> int:
    return min(MAX_DBSCAN_CLUSTERS, MAX_CENTER_VALUES // d)


def split_array_record[R](record: R) -> Iterator[R]:
    """Split a `record` whose fields are arrays of equal length into records that are small enough for the shuffle."""
    arrays = list(vars(record).values())
    slice_size = MAX_SHUFFLE_RECORD_VALUES // sum(int(np.prod(array.shape[1:])) for array in arrays) + 1
    return (
        _index_array_record(record, slice(start, start + slice_size))
        for start in range(0, len(arrays[0]) or 1, slice_size)
    )


def merge_local_clusters(records: Iterable[Any], accumulator: BinnedAccumulator) -> MergedClusters | None:
    """Merge the `records` of all partitions. Return None if there are too many clusters."""
    records_by_type: dict[type, list[Any]] = {LocalClusterTotals: [], BoundaryBoxes: [], TrackedRows: []}
    local_cluster_count, d = 0, 1
    for record in records:
        if isinstance(record, LocalClusterTotals):
            local_cluster_count, d = local_cluster_count + len(record.ids), record.sums.shape[-1] - 1
        if local_cluster_count <= MAX_LOCAL_CLUSTER_FACTOR * get_max_dbscan_clusters(d):
            records_by_type[type(record)].append(record)
    if local_cluster_count > MAX_LOCAL_CLUSTER_FACTOR * get_max_dbscan_clusters(d):
        return None
    totals, boxes, tracked_rows = (
        _concatenate_array_records(records_by_type.pop(record_type)) for record_type in list(records_by_type)
    )
    totals, (boxes, is_duplicate) = _index_array_record(totals, totals.ids.argsort()), boxes.sort_by_hash()
    local_cluster_indices = totals.ids.searchsorted(boxes.local_cluster_ids)
    components = find_connected_components(
        local_cluster_count, [(local_cluster_indices[is_duplicate], local_cluster_indices[np.roll(is_duplicate, -1)])]
    )

    component_count = components.max(initial=-1) + 1
    sizes, core_counts = (
        np.bincount(components, counts, component_count).astype(np.int64)
        for counts in (totals.row_counts, totals.core_counts)
    )
    first_core_indices = np.full(component_count, NO_ROW_INDEX)
    sums = np.zeros((component_count, *totals.sums.shape[1:]))
    np.minimum.at(first_core_indices, components, totals.first_core_indices)
    np.add.at(sums, components, totals.sums)
    order = np.lexsort((first_core_indices, -sizes))
    # A component of size 0 lies entirely in the outer halo.
    if (k := np.count_nonzero(sizes)) > get_max_dbscan_clusters(d):
        return None
    mapping, order = ClusterMapping(totals.ids, order.argsort()[components]), order[:k]
    tracked_rows = _index_array_record(
        TrackedRows(tracked_rows.row_indices, mapping.get_clusters(tracked_rows.cluster_ids)),
        tracked_rows.row_indices.argsort(),
    )
    return MergedClusters(
        mapping,
        accumulator.compute_means(sums[order], np.zeros((k, d))),
        sizes[order],
        core_counts[order],
        tracked_rows,
    )


def _index_array_record[R](record: R, selection: np.ndarray | slice) -> R:
    return type(record)(*(array[selection] for array in vars(record).values()))


def _concatenate_array_records[R](records: Sequence[R]) -> R:
    return type(records[0])(*map(np.concatenate, zip(*(vars(record).values() for record in records))))


@dataclasses.dataclass(frozen=True)
class LocalLabels(Record):
    """One partition's labels for a batch of the rows whose home partition it is."""

    partition: int
    row_indices: np.ndarray  # (n,)
    local_clusters: np.ndarray  # (n,) indices within the partition; -1 for noise
    squared_distances: np.ndarray | None = None  # (n,) to the nearest core row; None if all are core rows or noise

    @classmethod
    def from_rows(cls, partition: int, rows: Rows, squared_distances: np.ndarray) -> Iterator[LocalLabels]:
        is_border = (squared_distances > 0) & (rows.labels >= 0)
        for mask, distances in (~is_border, None), (is_border, squared_distances[is_border]):
            if mask.any():
                yield cls(partition, rows.row_indices[mask], rows.labels[mask].astype(np.int32), distances)


@dataclasses.dataclass(frozen=True)
class RangeLabels:
    """The final labels of a contiguous range of rows."""

    first_row_index: int
    clusters: np.ndarray  # -1 for noise
    squared_distances: np.ndarray  # to the nearest core row, and 0 for noise

    @classmethod
    def create_empty(cls, first_row_index: int, row_count: int) -> RangeLabels:
        return cls(first_row_index, np.full(row_count, UNASSIGNED_LABEL, np.int32), np.zeros(row_count))

    def add_local_labels(self, local_labels: LocalLabels, mapping: ClusterMapping | None) -> None:
        """Store `local_labels`, translated by `mapping`.

        If `mapping` is None, they are already final cluster labels.
        """
        offsets, clusters = local_labels.row_indices - self.first_row_index, local_labels.local_clusters
        if mapping and (is_clustered := clusters >= 0).any():
            start = mapping.local_cluster_ids.searchsorted(local_labels.partition << LOCAL_CLUSTER_BITS)
            clusters = np.where(is_clustered, mapping.clusters[start:][clusters], -1)
        self.clusters[offsets] = clusters
        if local_labels.squared_distances is not None:
            self.squared_distances[offsets] = local_labels.squared_distances

    def get_assignments(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return (n,) the clusters of `rows`, and the squared distances to the nearest core rows (NaN for noise)."""
        clusters = self.clusters[rows.row_indices - self.first_row_index]
        squared_distances = self.squared_distances[rows.row_indices - self.first_row_index]
        if (clusters == UNASSIGNED_LABEL).any():
            raise JobError(f"No DBSCAN partition returned a label for row {rows.row_indices[clusters.argmin()]:,}.")
        return clusters.astype(np.intp), np.where(clusters < 0, np.nan, squared_distances)

    def select_core_rows(self, rows: Rows) -> Rows:
        """Return the core rows among `rows`, labeled by cluster."""
        clusters, squared_distances = self.get_assignments(rows)
        return Rows(rows.row_indices, rows.points, None, clusters).take(squared_distances == 0)
