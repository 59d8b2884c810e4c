"""Exact fixed-radius neighbor search in bounded memory.

Two points are *within eps* if `compute_squared_errors` gives at most eps² for them. A subclass only generates candidate
pairs, possibly with false positives, so no result depends on the search type or on the other indexed points.
"""

import abc
import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from mrkmeans.core.kernels.approximate_distances import (
    DISTANCE_MATRIX_VALUES,
    SCRATCH_ARRAY_VALUES,
    ApproximateDistances,
    estimate_squared_distances,
)
from mrkmeans.core.kernels.assignment import compute_squared_errors
from mrkmeans.core.kernels.parallel import map_parallel, map_slices, split_range

IndexPairs = tuple[np.ndarray, np.ndarray]  # indices into the queries, and into the indexed points

# The maximum number of pairs in one batch (about 10 MB including temporaries).
MAX_BATCH_PAIRS = 2**17
# A query that returned too few neighbors is repeated with this many times the count.
NEIGHBOR_COUNT_GROWTH_FACTOR = 4
NO_ROW_INDEX = np.iinfo(np.int64).max

# The number of queries in one matrix product.
QUERY_BATCH_SIZE = 1024
# Distances are approximated in float32 unless the typical error reaches this fraction of eps², which would generate too
# many candidate pairs.
MAX_FLOAT32_ERROR_FRACTION = 0.05


@dataclasses.dataclass(frozen=True)
class NearestCores:
    """The nearest core row within eps found so far for each query point. A tie goes to the lower row index."""

    squared_distances: np.ndarray  # infinite if there is none
    row_indices: np.ndarray
    labels: np.ndarray  # that row's label, or -1

    @classmethod
    def create_empty(cls, query_count: int) -> NearestCores:
        return cls(np.full(query_count, np.inf), np.full(query_count, NO_ROW_INDEX), np.full(query_count, -1))

    def add_candidates(
        self, indices: np.ndarray, squared_distances: np.ndarray, row_indices: np.ndarray, labels: np.ndarray
    ) -> None:
        """Update the entries at `indices` with nearer candidates. An index may occur more than once."""
        self.row_indices[indices[squared_distances < self.squared_distances[indices]]] = NO_ROW_INDEX
        np.minimum.at(self.squared_distances, indices, squared_distances)
        is_best = squared_distances == self.squared_distances[indices]
        np.minimum.at(self.row_indices, indices[is_best], row_indices[is_best])
        is_best &= row_indices == self.row_indices[indices]
        self.labels[indices[is_best]] = labels[is_best]


class NeighborSearch(abc.ABC):
    """An index over distinct float64 points (n, d), where n >= 1."""

    def __init__(self, points: np.ndarray, eps: float) -> None:
        self.points, self.eps = points, eps

    @abc.abstractmethod
    def query_neighbors(self, queries: np.ndarray, neighbor_count: int) -> tuple[IndexPairs, np.ndarray]:
        """Return up to `neighbor_count` points within eps of each query, and (m,) whether a query may have more."""

    @abc.abstractmethod
    def find_nearest_candidates(self, queries: np.ndarray) -> IndexPairs:
        """Return pairs that include all of each query's nearest points, if those are within eps."""

    @abc.abstractmethod
    def compute_kth_distances(self, queries: np.ndarray, ranks: list[int]) -> np.ndarray:
        """Return (m, len(ranks)) the approximate distance to the neighbor of each 1-based rank, ignoring eps."""

    def get_query_indices(self, mask: np.ndarray) -> np.ndarray:
        """Return the indices of the points selected by `mask`, in the order that is fastest to query."""
        return np.flatnonzero(mask)

    def iter_neighbor_pairs(
        self, queries: np.ndarray, weights: np.ndarray, min_weight: float, neighbor_count: int
    ) -> Iterator[IndexPairs]:
        """Yield batches of pairs: each query's points within eps, or enough that their `weights` reach `min_weight`.

        `neighbor_count` is the initial number to request. All pairs of one query are in the same batch.
        """

        def search_batch(batch: np.ndarray, neighbor_count: int) -> tuple[IndexPairs, np.ndarray]:
            (query_indices, point_indices), has_more = self.query_neighbors(queries[batch], neighbor_count)
            is_incomplete = has_more & (np.bincount(query_indices, weights[point_indices], len(batch)) < min_weight)
            is_final = ~is_incomplete[query_indices]
            return (batch[query_indices[is_final]], point_indices[is_final]), batch[is_incomplete]

        pending_indices = np.arange(len(queries))
        while len(pending_indices):
            batches = [
                pending_indices[query_slice]
                for query_slice in split_range(len(pending_indices), MAX_BATCH_PAIRS // neighbor_count + 1)
            ]
            incomplete_batches = []
            for pairs, incomplete_indices in map_parallel(
                functools.partial(search_batch, neighbor_count=neighbor_count), batches
            ):
                incomplete_batches.append(incomplete_indices)
                yield pairs
            pending_indices = np.concatenate(incomplete_batches)
            neighbor_count = min(neighbor_count * NEIGHBOR_COUNT_GROWTH_FACTOR, len(self.points) + 1)

    def update_nearest_cores(
        self,
        nearest_cores: NearestCores,
        indices: np.ndarray,
        queries: np.ndarray,
        row_indices: np.ndarray,
        labels: np.ndarray,
    ) -> None:
        """Update `nearest_cores` at `indices`, one per query, from the indexed points' `row_indices` and `labels`."""

        def search_batch(query_slice: slice) -> tuple[np.ndarray, ...]:
            query_indices, point_indices = self.find_nearest_candidates(queries[query_slice])
            squared_distances = self.compute_pair_squared_distances(
                queries[query_slice], (query_indices, point_indices)
            )
            is_within_eps = squared_distances <= self.eps * self.eps
            return (
                indices[query_slice][query_indices[is_within_eps]],
                squared_distances[is_within_eps],
                row_indices[point_indices[is_within_eps]],
                labels[point_indices[is_within_eps]],
            )

        for candidates in (
            map_parallel(search_batch, split_range(len(queries), MAX_BATCH_PAIRS // 8)) if len(queries) else ()
        ):
            nearest_cores.add_candidates(*candidates)

    def compute_pair_squared_distances(self, queries: np.ndarray, pairs: IndexPairs) -> np.ndarray:
        pair_slices = split_range(len(pairs[0]), SCRATCH_ARRAY_VALUES // queries.shape[1] + 1)
        return np.concatenate(
            [
                compute_squared_errors(queries[pairs[0][pair_slice]], self.points, pairs[1][pair_slice])
                for pair_slice in pair_slices
            ]
        )


class BruteForceSearch(NeighborSearch):
    """Compares all pairs by matrix products. In high dimensions, a tree would also visit every point."""

    def __init__(self, points: np.ndarray, eps: float) -> None:
        super().__init__(points, eps)
        for dtype in np.float32, np.float64:
            with np.errstate(all="ignore"):
                self._approximate_distances = ApproximateDistances.from_points(points, points, dtype)
                self._scaled_squared_eps = np.square(np.float64(eps * self._approximate_distances.scale))
                self._error_bounds = 2 * self._approximate_distances.compute_error_bound(
                    slice(None), np.array(self._scaled_squared_eps)
                )
            if (
                self._error_bounds.max() < np.inf
                and np.quantile(self._error_bounds, 0.9) < MAX_FLOAT32_ERROR_FRACTION * self._scaled_squared_eps
            ):
                break

    def query_neighbors(self, queries: np.ndarray, neighbor_count: int) -> tuple[IndexPairs, np.ndarray]:
        counts = np.zeros(len(queries), np.intp)

        def search_batch(query_slice: slice) -> IndexPairs:
            pending_indices = np.arange(query_slice.start, query_slice.stop)
            augmented_queries = self._augment_queries(queries[query_slice])
            start = 0
            pair_batches = []
            while len(pending_indices) and start < len(self.points):
                block = slice(start, start := start + DISTANCE_MATRIX_VALUES // len(pending_indices))
                query_indices, point_indices = _find_nonzero_pairs(
                    ~(self._compute_distance_matrix(augmented_queries, block) > self._compute_distance_limits(block))
                )
                is_selected = (
                    counts[pending_indices[query_indices]]
                    + np.arange(len(query_indices))
                    - query_indices.searchsorted(query_indices)
                    < neighbor_count
                )
                pair_batches.append(
                    (pending_indices[query_indices[is_selected]], block.start + point_indices[is_selected])
                )
                counts[pending_indices] += np.bincount(query_indices, minlength=len(pending_indices))
                if (is_complete := counts[pending_indices] >= neighbor_count).any():
                    pending_indices, augmented_queries = pending_indices[~is_complete], augmented_queries[~is_complete]
            return _concatenate_pairs(pair_batches)

        query_indices, point_indices = _concatenate_pairs(map_slices(search_batch, len(queries), QUERY_BATCH_SIZE))
        is_within_eps = (
            self.compute_pair_squared_distances(queries, (query_indices, point_indices)) <= self.eps * self.eps
        )
        return (query_indices[is_within_eps], point_indices[is_within_eps]), counts >= neighbor_count

    def find_nearest_candidates(self, queries: np.ndarray) -> IndexPairs:
        def search_batch(query_slice: slice) -> IndexPairs:
            augmented_queries, pair_batches = self._augment_queries(queries[query_slice]), []
            # Upper bounds on the squared distance to each query's nearest point within eps.
            upper_bounds = np.full(len(augmented_queries), self._scaled_squared_eps)
            for start in range(0, len(self.points), block_size := DISTANCE_MATRIX_VALUES // len(augmented_queries)):
                distance_matrix = self._compute_distance_matrix(
                    augmented_queries, block := slice(start, start + block_size)
                )
                minima, error_bound = distance_matrix.min(axis=1), self._error_bounds[block].max()
                upper_bounds = np.fmin(upper_bounds, minima + error_bound)
                active_queries = np.flatnonzero(~(minima > upper_bounds + error_bound))
                query_indices, point_indices = _find_nonzero_pairs(
                    ~(distance_matrix[active_queries] > upper_bounds[active_queries, None] + error_bound)
                )
                pair_batches.append((query_slice.start + active_queries[query_indices], start + point_indices))
            return _concatenate_pairs(pair_batches)

        return _concatenate_pairs(map_slices(search_batch, len(queries), QUERY_BATCH_SIZE))

    def compute_kth_distances(self, queries: np.ndarray, ranks: list[int]) -> np.ndarray:
        def search_batch(query_slice: slice) -> np.ndarray:
            distance_matrix = np.sort(
                np.partition(estimate_squared_distances(queries[query_slice], self.points), max(ranks) - 1)[
                    :, : max(ranks)
                ]
            )
            return np.sqrt(distance_matrix[:, np.array(ranks) - 1])

        return np.concatenate(
            map_slices(search_batch, len(queries), 4 * DISTANCE_MATRIX_VALUES // len(self.points) + 64)
        )

    def _augment_queries(self, queries: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self._approximate_distances.augment_centers(queries)

    def _compute_distance_matrix(self, augmented_queries: np.ndarray, block: slice) -> np.ndarray:
        """Return approximate squared distances. Only a query far from every point can overflow to NaN or infinity."""
        with np.errstate(all="ignore"):
            return augmented_queries @ self._approximate_distances.augmented_points[block].T

    def _compute_distance_limits(self, block: slice) -> np.ndarray:
        """Return for each point in `block` the approximate squared distance above which a query is beyond eps."""
        return (self._scaled_squared_eps + self._error_bounds[block]).astype(
            self._approximate_distances.augmented_points.dtype
        )


def _find_nonzero_pairs(mask: np.ndarray) -> IndexPairs:
    """Return the same as `np.nonzero`, which is several times slower on a two-dimensional `mask`."""
    return np.divmod(np.flatnonzero(mask), mask.shape[1])


def _concatenate_pairs(pair_batches: list[IndexPairs]) -> IndexPairs:
    query_indices, point_indices = map(np.concatenate, zip(*pair_batches))
    return query_indices, point_indices
