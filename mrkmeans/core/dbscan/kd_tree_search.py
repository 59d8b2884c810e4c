"""Neighbor search for low-dimensional points, with SciPy's k-d tree."""

import numpy as np
from scipy.spatial import cKDTree

from mrkmeans.core.dbscan.neighbor_search import NEIGHBOR_COUNT_GROWTH_FACTOR, IndexPairs, NeighborSearch

# An upper bound on the relative difference between the tree's distances and those from `compute_squared_errors`.
KD_TREE_RELATIVE_ERROR = 1e-9


class KdTreeSearch(NeighborSearch):
    def __init__(self, points: np.ndarray, eps: float) -> None:
        super().__init__(points, eps)
        self._tree = cKDTree(points, balanced_tree=False)

    def query_neighbors(self, queries: np.ndarray, neighbor_count: int) -> tuple[IndexPairs, np.ndarray]:
        distances, point_indices = self._query_tree(queries, neighbor_count)
        is_within_eps = distances < self.eps * (1 - KD_TREE_RELATIVE_ERROR)
        query_indices, ranks = np.nonzero(~is_within_eps & (distances < np.inf))
        is_within_eps[query_indices, ranks] = (
            self.compute_pair_squared_distances(queries, (query_indices, point_indices[query_indices, ranks]))
            <= self.eps * self.eps
        )
        return (np.repeat(np.arange(len(queries)), is_within_eps.sum(axis=1)), point_indices[is_within_eps]), distances[
            :, -1
        ] < np.inf

    def find_nearest_candidates(self, queries: np.ndarray) -> IndexPairs:
        pending_indices, neighbor_count, pair_batches = np.arange(len(queries)), 2, []
        while len(pending_indices):
            distances, point_indices = self._query_tree(queries[pending_indices], neighbor_count)
            is_tied = (distances <= distances[:, :1] * (1 + KD_TREE_RELATIVE_ERROR)) & (distances < np.inf)
            query_indices, ranks = np.nonzero(is_tied & ~is_tied[:, -1:])
            pair_batches.append((pending_indices[query_indices], point_indices[query_indices, ranks]))
            pending_indices, neighbor_count = (
                pending_indices[is_tied[:, -1]],
                neighbor_count * NEIGHBOR_COUNT_GROWTH_FACTOR,
            )
        query_indices, point_indices = map(np.concatenate, zip(*pair_batches))
        return query_indices, point_indices

    def compute_kth_distances(self, queries: np.ndarray, ranks: list[int]) -> np.ndarray:
        return self._tree.query(queries, ranks)[0]

    def get_query_indices(self, mask: np.ndarray) -> np.ndarray:
        return self._tree.indices[mask[self._tree.indices]]

    def _query_tree(self, queries: np.ndarray, neighbor_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return (m, neighbor_count) distances and indices, nearest first.

        Distances clearly beyond eps are infinite.
        """
        distances, point_indices = self._tree.query(
            queries, neighbor_count, distance_upper_bound=self.eps * (1 + KD_TREE_RELATIVE_ERROR)
        )
        return distances.reshape(-1, neighbor_count), point_indices.reshape(-1, neighbor_count)
