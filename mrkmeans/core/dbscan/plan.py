"""DBSCAN's three phases, which jobs/dbscan.py runs on files and drivers/executors/memory.py on arrays.

Map routes rows to partitions. Reduce #1 clusters one partition. Reduce #2 (`merging.py`) merges the local clusters that
have common core rows. For prediction, `label_by_nearest_core` replaces both reducers.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.spill import SpillFile
from mrkmeans.core.dbscan.geometry import (
    compute_bounding_box,
    compute_box_centers,
    create_neighbor_search,
    deduplicate_rows,
    find_points_near_box,
    hash_points,
)
from mrkmeans.core.dbscan.local_clustering import ChunkBuilder, cluster_partition, sort_into_slabs
from mrkmeans.core.dbscan.merging import LOCAL_CLUSTER_BITS, BoundaryBoxes, LocalClusterTotals, LocalLabels, TrackedRows
from mrkmeans.core.dbscan.neighbor_search import NO_ROW_INDEX, NearestCores
from mrkmeans.core.dbscan.partitioning import PartitionTree
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.record import Record


@dataclasses.dataclass(frozen=True)
class PartitionPlan(Record):
    partitions: PartitionTree
    eps: float  # as a Euclidean distance between encoded points
    max_chunk_rows: int  # the maximum number of a partition's rows that are processed at once

    def build_chunks(self, batches: Iterable[Rows]) -> SpillFile[Rows]:
        """Group one partition's `batches` into chunks. All but the first chunk are spilled to disk."""
        return ChunkBuilder(self.max_chunk_rows, SpillFile(1)).build_chunks(batches)


@dataclasses.dataclass(frozen=True)
class DbscanPlan(PartitionPlan):
    min_rows: float
    accumulator: BinnedAccumulator
    tracked_row_indices: np.ndarray  # ascending indices of the rows whose labels the report needs

    def reduce_partition(self, partition: int, chunks: SpillFile[Rows]) -> tuple[list[Record], SpillFile[LocalLabels]]:
        """Reduce #1: return the records for Reduce #2, and the local labels of the rows whose home is `partition`."""
        clustering, local_labels = cluster_partition(chunks, self.eps, self.min_rows), chunks.create_sibling(2)
        cluster_count, first_id = clustering.local_cluster_count, partition << LOCAL_CLUSTER_BITS
        row_counts = np.zeros(cluster_count + 1, np.int64)
        core_counts = np.zeros(cluster_count + 1, np.int64)
        first_core_indices = np.full(cluster_count + 1, NO_ROW_INDEX)
        records: list[Record] = []
        sums, boundary_boxes = 0.0, []
        for rows, squared_distances in clustering:
            is_home, is_near_boundary = self.partitions.classify_points(partition, rows.points, self.eps)
            boundary_boxes.append(
                self._build_boundary_boxes(rows.take(is_near_boundary & (squared_distances == 0)), first_id)
            )
            rows, squared_distances = rows.take(is_home), squared_distances[is_home]
            for label_batch in LocalLabels.from_rows(partition, rows, squared_distances):
                local_labels.add(label_batch)
            local_clusters = rows.labels % (cluster_count + 1)  # maps noise (-1) to the last index
            is_core = squared_distances == 0
            row_counts += np.bincount(local_clusters, minlength=cluster_count + 1)
            core_counts += np.bincount(local_clusters[is_core], minlength=cluster_count + 1)
            np.minimum.at(first_core_indices, local_clusters[is_core], rows.row_indices[is_core])
            sums += self.accumulator.sum_by_cluster(rows.points, rows.weights, local_clusters, cluster_count + 1)
            is_tracked = np.isin(rows.row_indices, self.tracked_row_indices) & (rows.labels >= 0)
            records.append(TrackedRows(rows.row_indices[is_tracked], first_id + rows.labels[is_tracked]))
        totals = LocalClusterTotals(
            first_id + np.arange(cluster_count),
            row_counts[:cluster_count],
            core_counts[:cluster_count],
            first_core_indices[:cluster_count],
            np.asarray(sums)[:cluster_count],
        )
        return [*records, totals, BoundaryBoxes.merge_unique_boxes(boundary_boxes)], local_labels

    def _build_boundary_boxes(self, cores: Rows, first_id: int) -> BoundaryBoxes:
        """Return the distinct grid boxes of `cores`.

        Core rows in one box are connected, so the box represents them all.
        """
        box_centers = compute_box_centers(cores.points, self.eps)
        return BoundaryBoxes.merge_unique_boxes(
            [BoundaryBoxes(hash_points(box_centers), hash_points(box_centers, 1), first_id + cores.labels)]
        )


def label_by_nearest_core(
    plan: PartitionPlan, partition: int, chunks: SpillFile[Rows], cores: SpillFile[Rows]
) -> SpillFile[LocalLabels]:
    """Label the new rows of one partition by their nearest core row within eps.

    `cores` is labeled by final cluster, so the result's `local_clusters` need no mapping. In a dense region, both
    `chunks` and `cores` have many chunks. Sorting them into slabs lets most pairs of chunks be skipped.
    """
    local_labels = chunks.create_sibling(2)
    if len(chunks) > 1 and len(cores) > 1:
        chunks, cores = sort_into_slabs(chunks, plan.max_chunk_rows), sort_into_slabs(cores, plan.max_chunk_rows)
    bounding_boxes = [compute_bounding_box(core_chunk.points) for core_chunk in cores] if chunks else []
    for chunk in chunks:
        rows, inverse_indices = deduplicate_rows(chunk)
        nearest_cores, median_point = NearestCores.create_empty(len(rows)), np.median(rows.points[:99], axis=0)
        for chunk_index in np.argsort([np.abs(median_point - median_point.clip(*box)).sum() for box in bounding_boxes]):
            low, high = bounding_boxes[chunk_index]
            radii = np.minimum(np.sqrt(nearest_cores.squared_distances), plan.eps)
            if len(nearby_indices := find_points_near_box(rows.points, low, high, radii)):
                core_chunk = deduplicate_rows(cores[chunk_index])[0]
                create_neighbor_search(core_chunk.points, plan.eps).update_nearest_cores(
                    nearest_cores,
                    nearby_indices,
                    rows.points[nearby_indices],
                    core_chunk.row_indices,
                    core_chunk.labels,
                )
        for label_batch in LocalLabels.from_rows(
            partition,
            chunk.replace_labels(nearest_cores.labels[inverse_indices]),
            nearest_cores.squared_distances[inverse_indices],
        ):
            local_labels.add(label_batch)
    return local_labels
