"""Geometric operations for DBSCAN: deduplication, grid boxes, bounding boxes, and the choice of neighbor search."""

import math

import numpy as np
lazy from scipy.sparse import coo_array, csgraph

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.dbscan.neighbor_search import NO_ROW_INDEX, NeighborSearch
from mrkmeans.core.kernels.points import compute_squared_norms, hash_splitmix64
lazy from mrkmeans.core.dbscan.kd_tree_search import KdTreeSearch
lazy from mrkmeans.core.dbscan.neighbor_search import BruteForceSearch

# Up to this many columns, a k-d tree is faster than comparing every pair.
MAX_KD_TREE_COLUMNS = 10
# A grid box's diagonal is this fraction of eps, which leaves a margin for rounding errors.
BOX_DIAGONAL_FRACTION = 1 - 1e-6


def create_neighbor_search(points: np.ndarray, eps: float) -> NeighborSearch:
    if points.shape[1] <= MAX_KD_TREE_COLUMNS:
        return KdTreeSearch(points, eps)
    return BruteForceSearch(points, eps)


def hash_points(points: np.ndarray, salt: int = 0) -> np.ndarray:
    """Return (n,) a hash of all bits of each point, with -0.0 equal to 0.0. Saved models depend on this hash."""
    hashes = np.full(len(points), salt, np.uint64)
    for column in points.T:
        hashes = hash_splitmix64(hashes ^ np.add(column, 0.0, dtype=np.float64).view(np.uint64))
    return hashes


def group_equal_points(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one point's index for each group of equal points, and (n,) each point's group.

    Groups are in hash order.
    """
    order = hash_points(points).argsort()
    sorted_points, is_first = points.take(order, axis=0), np.ones(len(points), bool)
    is_first[1:] = (sorted_points[1:] != sorted_points[:-1]).any(axis=1)
    group_indices = np.empty(len(points), np.intp)
    group_indices[order] = is_first.cumsum() - 1
    return order[is_first], group_indices


def deduplicate_rows(rows: Rows) -> tuple[Rows, np.ndarray]:
    """Return the distinct points, and (n,) each row's index among them.

    Each distinct point is in float64, and has the total weight and the lowest row index of its rows.
    """
    representative_indices, inverse_indices = group_equal_points(rows.points)
    row_indices = np.full(len(representative_indices), NO_ROW_INDEX)
    np.minimum.at(row_indices, inverse_indices, rows.row_indices)
    points = rows.points.take(representative_indices, axis=0).astype(np.float64, copy=False)
    return Rows(
        row_indices,
        points,
        np.bincount(inverse_indices, rows.effective_weights, len(representative_indices)),
        rows.labels[representative_indices],
    ), inverse_indices


def compute_box_centers(points: np.ndarray, eps: float) -> np.ndarray:
    """Return (n, d) the center of each point's *box* in a regular grid.

    Points with the same box center are within `eps` of each other. Where rounding would violate that, the point itself
    is returned as its box center.
    """
    box_width, points = BOX_DIAGONAL_FRACTION * eps / math.sqrt(points.shape[1]), points.astype(np.float64, copy=False)
    with np.errstate(all="ignore"):
        box_centers = (np.floor(points / box_width) + 0.5) * box_width
        is_outside_box = ~(compute_squared_norms(box_centers - points) <= BOX_DIAGONAL_FRACTION * eps * eps / 4)
    box_centers[is_outside_box] = points[is_outside_box]
    return box_centers


def compute_bounding_box(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's minimum and maximum. NumPy's reduction along axis 0 is slow with few columns."""
    return np.array([column.min() for column in points.T]), np.array([column.max() for column in points.T])


def find_points_near_box(points: np.ndarray, low: np.ndarray, high: np.ndarray, eps: float | np.ndarray) -> np.ndarray:
    """Return the indices of all points that may be within `eps`, a scalar or (n,), of the box from `low` to `high`."""
    radii = np.broadcast_to(eps / BOX_DIAGONAL_FRACTION, len(points))
    indices = np.flatnonzero((low[0] - points[:, 0] <= radii) & (points[:, 0] - high[0] <= radii))
    candidates = points.take(indices, axis=0)
    return indices[
        compute_squared_norms(np.maximum(np.maximum(low - candidates, candidates - high), 0))
        <= np.square(radii[indices])
    ]


def find_connected_components(node_count: int, edges: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return (node_count,) the index of each node's connected component in the undirected graph of `edges`."""
    empty_indices = np.zeros(0, np.int32)
    sources, targets = map(np.concatenate, zip((empty_indices, empty_indices), *edges))
    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(node_count, node_count))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.intp) if node_count else np.arange(0)
