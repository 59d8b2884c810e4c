"""DBSCAN on the rows of one partition, without enumerating all pairs of neighbors.

A row is a *core* row if the total weight within eps of it, including its own, is at least `min_rows`. A *local cluster*
is a set of core rows connected by edges of length at most eps. Any other row gets the label of its nearest core row
within eps.

1. Equal rows are merged. A grid box (`geometry.compute_box_centers`) with enough weight contains only core rows. Any
   other row queries only as many neighbors as it needs.
2. The neighbors found in step 1 connect the core rows into *groups*, each a subset of one local cluster.
3. A large group is a *dense group*. One search over it finds all adjacent rows, so its internal pairs are never
   enumerated. Small groups have few pairs, and all of those are enumerated.

A partition that exceeds the memory limit is processed in several *chunks*. That happens only in a dense region, so most
rows of each chunk form dense groups, which are spilled to disk. Only the remaining rows stay in memory.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.spill import SpillFile
from mrkmeans.core.dbscan.geometry import (
    compute_bounding_box,
    compute_box_centers,
    create_neighbor_search,
    deduplicate_rows,
    find_connected_components,
    find_points_near_box,
    group_equal_points,
)
from mrkmeans.core.dbscan.neighbor_search import IndexPairs, NearestCores, NeighborSearch

# The number of rows sampled from each chunk to compute the boundaries between slabs.
SLAB_SAMPLE_ROWS = 256

# Weights are rounded up to a multiple of the power of two that is this many bits below `min_rows`. Their sums are then
# exact in any order, until they far exceed `min_rows`.
WEIGHT_PRECISION_BITS = 48
# The minimum size of a dense group. It bounds the pairs per point in a small group, and the number of dense groups.
MIN_DENSE_GROUP_POINTS = 256
# The number of edges retained per point to form the groups.
EDGES_PER_POINT = 8
# The first query requests at most this many neighbors, so that run time depends on the actual count, not on `min_rows`.
MAX_INITIAL_NEIGHBOR_COUNT = 64
# Adjacency of two dense groups is first tested on this many points, which suffices if they overlap.
ADJACENCY_SAMPLE_POINTS = 64
# The dense groups of a single-chunk partition are never spilled.
UNLIMITED_IN_MEMORY_ITEMS = 2**31


class ChunkBuilder:
    """Regroups batches of any size into chunks of at most `max_rows` rows."""

    def __init__(self, max_rows: int, spill_file: SpillFile[Rows]) -> None:
        self._max_rows, self._chunks, self._buffered_row_count = max_rows, spill_file, 0
        self._buffered_batches: list[Rows] = []

    def add(self, rows: Rows) -> None:
        for start in range(0, len(rows), self._max_rows):
            if (
                self._buffered_row_count + len(batch := rows.take(slice(start, start + self._max_rows)))
                > self._max_rows
            ):
                self.build_chunks(())
            self._buffered_batches.append(batch)
            self._buffered_row_count += len(batch)

    def build_chunks(self, last_batches: Iterable[Rows]) -> SpillFile[Rows]:
        """Add `last_batches`, flush the buffer, and return all chunks."""
        for rows in last_batches:
            self.add(rows)
        if self._buffered_batches:
            self._chunks.add(Rows.concatenate(self._buffered_batches))
            self._buffered_batches, self._buffered_row_count = [], 0
        return self._chunks


def sort_into_slabs(chunks: SpillFile[Rows], max_rows: int) -> SpillFile[Rows]:
    """Return the same rows approximately sorted by one column, so that each chunk spans a narrow range of it."""
    if len(chunks) < 2:
        return chunks
    sampled_points = np.concatenate([rows.points[:: len(rows) // SLAB_SAMPLE_ROWS + 1].copy() for rows in chunks])
    column_index = max(range(sampled_points.shape[1]), key=lambda index: len(np.unique(sampled_points[:, index])))
    boundaries = np.quantile(sampled_points[:, column_index], np.linspace(0, 1, 2 * len(chunks)))
    fragments, indices_by_slab = chunks.create_sibling(0), collections.defaultdict(list)
    for rows in chunks:
        slab_assignments = Rows.from_points(rows.points[:, :0]).replace_labels(
            boundaries.searchsorted(rows.points[:, column_index])
        )
        for slab, slab_rows in slab_assignments.group_by_label().items():
            indices_by_slab[slab].append(fragments.add(rows.take(slab_rows.row_indices)))
    return ChunkBuilder(max_rows, chunks.create_sibling(0)).build_chunks(
        fragments[index] for slab in sorted(indices_by_slab) for index in indices_by_slab[slab]
    )


@dataclasses.dataclass(frozen=True)
class PartitionClustering:
    """The local clusters of one partition."""

    local_cluster_count: int
    _chunks: SpillFile[Rows]
    _node_indices: SpillFile[np.ndarray]  # for each chunk, its rows' indices into the next two arrays
    _local_clusters: np.ndarray
    _squared_distances: np.ndarray

    def __iter__(self) -> Iterator[tuple[Rows, np.ndarray]]:
        """Yield each chunk, labeled by local cluster or -1, with the squared distances to the nearest core rows."""
        for rows, node_indices in zip(self._chunks, self._node_indices):
            yield rows.replace_labels(self._local_clusters[node_indices]), self._squared_distances[node_indices]


def cluster_partition(chunks: SpillFile[Rows], eps: float, min_rows: float) -> PartitionClustering:
    is_single_chunk = len(chunks) == 1
    dense_groups: SpillFile[Rows] = chunks.create_sibling(UNLIMITED_IN_MEMORY_ITEMS if is_single_chunk else 0)
    # A row's *code* is its index among the remaining rows, or the bitwise complement (~) of its dense group's index.
    chunk_codes, remaining_batches, remaining_count = chunks.create_sibling(1), [], 0
    for chunk in chunks:
        rows, inverse_indices = deduplicate_rows(_quantize_weights(chunk, min_rows))
        remaining_rows, codes = _extract_dense_groups(
            _label_core_groups(rows, np.zeros(len(rows)), eps, min_rows), dense_groups
        )
        chunk_codes.add(np.where(codes < 0, codes, codes + remaining_count)[inverse_indices])
        remaining_batches.append(remaining_rows)
        remaining_count += len(remaining_rows)
    final_codes = np.arange(remaining_count)
    if remaining_count and not is_single_chunk:  # compare the remaining rows across chunks
        rows, inverse_indices = deduplicate_rows(Rows.concatenate(remaining_batches))
        remaining_rows, codes = _extract_dense_groups(
            _label_core_groups(rows, _sum_neighbor_weights(rows, dense_groups, eps, min_rows), eps, min_rows),
            dense_groups,
        )
        final_codes = codes[inverse_indices]
    local_clusters, squared_distances = _connect_groups(remaining_rows, dense_groups, eps)
    # A negative code indexes from the end, so the dense groups are appended in reverse order.
    final_codes, node_indices = np.append(final_codes, ~np.arange(len(dense_groups))[::-1]), chunks.create_sibling(1)
    for codes in chunk_codes:
        node_indices.add(final_codes[codes])
    return PartitionClustering(
        int(local_clusters.max(initial=-1)) + 1, chunks, node_indices, local_clusters, squared_distances
    )


def _quantize_weights(rows: Rows, min_rows: float) -> Rows:
    if rows.weights is None:
        return rows
    quantum = math.ldexp(1, math.frexp(min_rows)[1] - WEIGHT_PRECISION_BITS)
    weights = np.ceil(np.minimum(rows.weights, min_rows, dtype=np.float64) / quantum) * quantum
    return dataclasses.replace(rows, weights=weights)


def _label_core_groups(rows: Rows, external_weights: np.ndarray, eps: float, min_rows: float) -> Rows:
    """Label the distinct `rows` by group, or -1 if not core.

    `external_weights` (n,) is the total weight of each row's neighbors that are not in `rows`.
    """
    points, weights = rows.points, rows.effective_weights
    box_indices = group_equal_points(compute_box_centers(points, eps))[1]
    neighborhood_weights = np.bincount(box_indices, weights)[box_indices] + external_weights
    is_in_dense_box, edges = neighborhood_weights >= min_rows, []
    if (needs_query := ~is_in_dense_box & (weights > 0)).any():
        search = create_neighbor_search(points, eps)
        query_indices, neighbor_weights = search.get_query_indices(needs_query), np.zeros(np.count_nonzero(needs_query))
        # The expected number of neighbors whose total weight reaches `min_rows`.
        neighbor_count = math.ceil(min(min_rows / weights[query_indices].mean(), len(rows) + 1))
        for query_offsets, neighbor_indices in search.iter_neighbor_pairs(
            points[query_indices], weights, min_rows, min(neighbor_count, MAX_INITIAL_NEIGHBOR_COUNT)
        ):
            np.add.at(neighbor_weights, query_offsets, weights[neighbor_indices])
            edge_subset = slice(None, None, neighbor_count // EDGES_PER_POINT + 1)
            edges.append(
                (
                    query_indices[query_offsets[edge_subset]].astype(np.int32),
                    neighbor_indices[edge_subset].astype(np.int32),
                )
            )
        neighborhood_weights[query_indices] = external_weights[query_indices] + neighbor_weights
    is_core = (neighborhood_weights >= min_rows) & (weights > 0)
    # Rows in a dense box made no queries, so each such box is connected to the nearest ones via one row per box.
    box_representatives = np.full(box_indices.max() + 1, -1)
    box_representatives[box_indices[is_core]] = np.flatnonzero(is_core)
    dense_representatives = box_representatives[(box_representatives >= 0) & is_in_dense_box[box_representatives]]
    if len(dense_representatives):
        pair_batches = create_neighbor_search(points[dense_representatives], eps).iter_neighbor_pairs(
            points[dense_representatives], weights[dense_representatives], 0, EDGES_PER_POINT
        )
        edges += [
            (dense_representatives[query_offsets], dense_representatives[neighbor_indices])
            for query_offsets, neighbor_indices in pair_batches
        ]
    for index, (sources, targets) in enumerate(edges):
        is_core_edge = is_core[sources] & is_core[targets] & (box_indices[sources] != box_indices[targets])
        edges[index] = (
            box_indices[sources[is_core_edge]].astype(np.int32),
            box_indices[targets[is_core_edge]].astype(np.int32),
        )
    return rows.replace_labels(
        np.where(is_core, find_connected_components(len(box_representatives), edges)[box_indices], -1)
    )


def _extract_dense_groups(rows: Rows, dense_groups: SpillFile[Rows]) -> tuple[Rows, np.ndarray]:
    """Move the large groups to `dense_groups`. Return the remaining rows, and (n,) each row's code."""
    is_large = np.append(np.bincount(rows.labels + 1)[1:] >= MIN_DENSE_GROUP_POINTS, False)
    is_in_dense_group, group_indices = is_large[rows.labels], len(dense_groups) + is_large.cumsum() - 1
    for dense_group in rows.take(is_in_dense_group).group_by_label().values():
        dense_groups.add(dense_group)
    return rows.take(~is_in_dense_group), np.where(
        is_in_dense_group, ~group_indices[rows.labels], (~is_in_dense_group).cumsum() - 1
    )


def _sum_neighbor_weights(rows: Rows, dense_groups: SpillFile[Rows], eps: float, min_rows: float) -> np.ndarray:
    """Return (n,) the weight of `dense_groups` within `eps` of each row. Counting may stop at `min_rows`."""
    weight_sums = np.zeros(len(rows))
    for dense_group in dense_groups:
        nearby_indices = find_points_near_box(rows.points, *compute_bounding_box(dense_group.points), eps)
        if len(nearby_indices := nearby_indices[weight_sums[nearby_indices] < min_rows]):
            for query_indices, neighbor_indices in create_neighbor_search(dense_group.points, eps).iter_neighbor_pairs(
                rows.points[nearby_indices], dense_group.effective_weights, min_rows, EDGES_PER_POINT
            ):
                weight_sums += np.bincount(
                    nearby_indices[query_indices], dense_group.effective_weights[neighbor_indices], len(rows)
                )
    return weight_sums


def _connect_groups(remaining_rows: Rows, dense_groups: SpillFile[Rows], eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the local clusters and the squared distances to the nearest core rows, both indexed by row code."""
    is_core = remaining_rows.labels >= 0
    groups, nodes = np.unique(remaining_rows.labels[is_core], return_inverse=True)
    cores = remaining_rows.take(is_core).replace_labels(len(dense_groups) + nodes)
    non_core_points = remaining_rows.points[~is_core]
    nearest_cores, edges = NearestCores.create_empty(len(non_core_points)), []
    if cores:
        search = create_neighbor_search(cores.points, eps)
        for query_indices, neighbor_indices in search.iter_neighbor_pairs(
            cores.points, cores.effective_weights, math.inf, 2 * EDGES_PER_POINT
        ):
            edges.append(_deduplicate_edges(cores.labels[query_indices], cores.labels[neighbor_indices]))
        search.update_nearest_cores(
            nearest_cores, np.arange(len(non_core_points)), non_core_points, cores.row_indices, cores.labels
        )
    component_ids = np.arange(len(dense_groups))
    bounding_boxes = np.empty((2, len(dense_groups), remaining_rows.points.shape[1]))
    for group_index, dense_group in enumerate(dense_groups):
        bounding_boxes[:, group_index] = low, high = compute_bounding_box(dense_group.points)
        group_search = _DenseGroupSearch(dense_group, eps)
        adjacent_nodes = cores.labels[
            group_search.filter_within_eps(cores.points, find_points_near_box(cores.points, low, high, eps))
        ]
        edges.append(_deduplicate_edges(np.full(len(adjacent_nodes), group_index), adjacent_nodes))
        if len(nearby_indices := find_points_near_box(non_core_points, low, high, eps)):
            group_search.search.update_nearest_cores(
                nearest_cores,
                nearby_indices,
                non_core_points[nearby_indices],
                dense_group.row_indices,
                np.full(len(dense_group), group_index),
            )
        # The per-column gaps between this group's bounding box and each preceding one, tested as points within eps of
        # the origin.
        gaps = np.maximum(np.maximum(bounding_boxes[0, :group_index] - high, low - bounding_boxes[1, :group_index]), 0)
        for other_index in find_points_near_box(gaps, 0 * low, 0 * low, eps)[::-1]:
            if component_ids[other_index] != component_ids[group_index] and group_search.has_point_within_eps(
                dense_groups[other_index].points, low, high
            ):
                component_ids[component_ids == component_ids[other_index]] = component_ids[group_index]
    cluster_by_node = np.append(
        find_connected_components(
            len(dense_groups) + len(groups), [*edges, (np.arange(len(dense_groups)), component_ids)]
        ),
        -1,
    )
    local_clusters = np.empty(len(remaining_rows) + len(dense_groups), np.intp)
    squared_distances = np.zeros(len(remaining_rows) + len(dense_groups))
    local_clusters[: len(remaining_rows)][is_core] = cluster_by_node[cores.labels]
    local_clusters[len(remaining_rows) :] = cluster_by_node[: len(dense_groups)][::-1]
    local_clusters[: len(remaining_rows)][~is_core] = cluster_by_node[nearest_cores.labels]
    squared_distances[: len(remaining_rows)][~is_core] = nearest_cores.squared_distances
    return local_clusters, squared_distances


class _DenseGroupSearch:
    """A neighbor search over one dense group, built lazily."""

    def __init__(self, dense_group: Rows, eps: float) -> None:
        self._dense_group, self._eps = dense_group, eps

    @functools.cached_property
    def search(self) -> NeighborSearch:
        return create_neighbor_search(self._dense_group.points, self._eps)

    def filter_within_eps(self, points: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return the subset of `indices` whose `points` are within eps of the dense group."""
        if not len(indices):
            return indices
        pair_batches = self.search.iter_neighbor_pairs(
            points[indices], self._dense_group.effective_weights, math.ulp(0), 1
        )
        return indices[np.concatenate([query_indices for query_indices, _ in pair_batches])]

    def has_point_within_eps(self, points: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
        nearby_indices = find_points_near_box(points, low, high, self._eps)
        return any(
            len(self.filter_within_eps(points, indices))
            for indices in np.split(nearby_indices, [ADJACENCY_SAMPLE_POINTS])
        )


def _deduplicate_edges(sources: np.ndarray, targets: np.ndarray) -> IndexPairs:
    """Return the distinct edges, without self-loops."""
    return np.divmod(np.unique((sources << 32 | targets)[sources != targets]), 2**32)
