"""Seeding by random rows, k-means++ and partitioned k-means++.

The partitioned variant is for large k, where the cost of k-means++ grows with k². It first partitions the rows into a
few Voronoi cells by k-means. Each partition then runs k-means++ separately, and the next center always goes to the
partition where it reduces the error most.
"""

import collections
import heapq
import itertools
import math
from collections.abc import Iterator

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.lloyd import run_lloyd
from mrkmeans.core.kernels.approximate_distances import create_approximate_distances
from mrkmeans.core.kernels.assignment import MIN_SLICE_COST
from mrkmeans.core.kernels.parallel import map_slices

# Distances are computed in float32 unless a point's squared norm is this many times the median. Beyond that, its
# rounding error would distort the other points' probabilities.
MAX_FLOAT32_NORM_RATIO = 1000
# Candidates are drawn for at most this many centers at once, and for about one center per this many already chosen.
# Probabilities are not updated within a batch, so it must be small relative to the number of chosen centers.
MAX_CENTERS_PER_DRAW = 8

# Centers per average Voronoi cell. The rows are not partitioned if there would be fewer than MIN_VORONOI_CELLS.
CENTERS_PER_VORONOI_CELL = 48
MIN_VORONOI_CELLS = 4
VORONOI_LLOYD_PASSES = 3
# A partition's priority is the largest gain of its next few centers, so that one poor draw does not exclude it.
LOOKAHEAD_CENTERS = 3


def seed_random_rows(points: np.ndarray, weights: np.ndarray | None, k: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `k` rows (k, d) in proportion to `weights`, without replacement unless there are fewer than `k`."""
    probabilities = None if weights is None else weights / weights.sum()
    return points[rng.choice(len(points), k, replace=k > len(points), p=probabilities)].astype(np.float64)


def seed_kmeans_plus_plus(
    points: np.ndarray, weights: np.ndarray | None, k: int, rng: np.random.Generator
) -> np.ndarray:
    """Return centers (k, d) by greedy k-means++ (Arthur and Vassilvitskii, 2007).

    For each center, 2 + ln k candidate rows are drawn, with probabilities proportional to weight × (distance to the
    nearest chosen center)². The candidate that reduces the error most is chosen. Candidates for several centers are
    drawn at once, so that their distances come from one matrix product.
    """
    return points[np.array([row_index for row_index, _ in iter_kmeans_plus_plus_rows(points, weights, k, rng)])].astype(
        np.float64
    )


def iter_kmeans_plus_plus_rows(
    points: np.ndarray, weights: np.ndarray | None, k: int, rng: np.random.Generator
) -> Iterator[tuple[int, float]]:
    """Yield the index of each of the `k` rows that k-means++ chooses, with the error after adding it as a center."""
    n = len(points)
    trial_count = 2 + int(math.log(k))
    approximate_distances = create_approximate_distances(points, points)
    squared_norms = approximate_distances.squared_norms
    if not squared_norms.max() < MAX_FLOAT32_NORM_RATIO * np.partition(squared_norms, n // 2)[n // 2]:
        approximate_distances = create_approximate_distances(points, points, np.float64)
    error_scale = (1.0 if weights is None else weights.max()) / approximate_distances.scale**2
    weights = (np.ones(n) if weights is None else weights / weights.max()).astype(
        approximate_distances.squared_norms.dtype
    )

    def draw_candidates(probabilities: np.ndarray, draw_count: int) -> tuple[np.ndarray, np.ndarray]:
        cumulative_probabilities = np.cumsum(probabilities, dtype=np.float64)
        candidate_indices = np.minimum(
            cumulative_probabilities.searchsorted(rng.random(draw_count) * cumulative_probabilities[-1], side="right"),
            n - 1,
        )
        augmented_centers = approximate_distances.augment_centers(points[candidate_indices].astype(np.float64))
        distance_matrix = np.empty((draw_count, n), approximate_distances.squared_norms.dtype)
        max_slice_rows = MIN_SLICE_COST // (draw_count * (approximate_distances.multiplications_per_distance + 2))
        map_slices(
            lambda row_slice: approximate_distances.write_squared_distances(
                row_slice, augmented_centers, distance_matrix[:, row_slice]
            ),
            n,
            max_slice_rows,
        )
        return candidate_indices, distance_matrix

    candidate_indices, distance_matrix = draw_candidates(weights, 1)
    center_count, min_squared_distances = 1, distance_matrix[0]
    yield candidate_indices[0], error_scale * float(min_squared_distances @ weights)
    while center_count < k:
        batch_size = min(k - center_count, center_count // MAX_CENTERS_PER_DRAW + 1, MAX_CENTERS_PER_DRAW)
        candidate_indices, distance_matrix = draw_candidates(
            np.maximum(min_squared_distances, 0) * weights, batch_size * trial_count
        )
        for start in range(0, len(candidate_indices), trial_count):
            trial_distances = distance_matrix[start : start + trial_count]
            errors = np.minimum(trial_distances, min_squared_distances, out=trial_distances) @ weights
            center_count, min_squared_distances = center_count + 1, trial_distances[best_trial := errors.argmin()]
            yield candidate_indices[start + best_trial], error_scale * float(errors[best_trial])


def seed_partitioned_kmeans_plus_plus(rows: Rows, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return centers (k, d) by k-means++ within Voronoi cells, or by unpartitioned k-means++ for small `k`."""
    partition_count = k // CENTERS_PER_VORONOI_CELL
    if partition_count < MIN_VORONOI_CELLS or len(rows) < 2 * k:
        return seed_kmeans_plus_plus(rows.points, rows.weights, k, rng)
    partition_centers = seed_kmeans_plus_plus(rows.points, rows.weights, partition_count, rng)
    labels = run_lloyd(rows.points, rows.weights, partition_centers, VORONOI_LLOYD_PASSES, 1e-2).labels
    partitions = list(rows.replace_labels(labels).group_by_label().values())
    iterators = [
        iter_kmeans_plus_plus_rows(partition.points, partition.weights, min(len(partition), k), rng)
        for partition in partitions
    ]
    lookaheads = [collections.deque(itertools.islice(iterator, 1 + LOOKAHEAD_CENTERS)) for iterator in iterators]
    center_indices = [[lookahead[0][0]] for lookahead in lookaheads]

    def get_heap_entry(index: int) -> tuple[float, int]:
        """Return the heap entry of partition `index`. The first item of its lookahead is its latest center."""
        errors = [error for _, error in lookaheads[index]]
        return min((after - before for before, after in itertools.pairwise(errors)), default=np.inf), index

    heap = sorted(map(get_heap_entry, range(len(partitions))))
    for _ in range(k - len(partitions)):
        index = heap[0][1]
        lookaheads[index].popleft()
        lookaheads[index].extend(itertools.islice(iterators[index], 1))
        center_indices[index].append(lookaheads[index][0][0])
        heapq.heapreplace(heap, get_heap_entry(index))
    centers = [partition.points[np.array(row_indices)] for partition, row_indices in zip(partitions, center_indices)]
    return np.concatenate(centers).astype(np.float64)
