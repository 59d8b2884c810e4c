"""The n nearest centers of each point, in memory that does not grow with rows × k."""

import numpy as np

from mrkmeans.core.kernels.assignment import (
    MAX_RELATIVE_DISTANCE_ERROR,
    compute_precise_squared_distances,
    compute_squared_errors,
)
from mrkmeans.core.kernels.parallel import map_slices
from mrkmeans.core.kernels.points import estimate_values_per_row

# The values in one slice's distance matrix, and its minimum rows, which amortize the preparation of the centers.
SLICE_DISTANCES, MIN_SLICE_ROWS = 2**20, 64


def find_top_centers(
    points: np.ndarray, centers: np.ndarray, labels: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, count) center indices and exact squared distances, nearest first. `labels` are the nearest centers.

    Any other tie goes to the lower index.
    """

    def search_slice(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        distances = np.ascontiguousarray(compute_precise_squared_distances(points[rows], centers))
        limits = np.partition(distances, count - 1, axis=1)[:, count - 1 : count]
        row_indices, candidates = np.nonzero(distances <= limits * (1 + 4 * MAX_RELATIVE_DISTANCE_ERROR))
        exact_distances = compute_squared_errors(points[rows][row_indices], centers, candidates)
        order = np.lexsort((exact_distances, candidates != labels[rows][row_indices], row_indices))
        selected = order[row_indices.searchsorted(np.arange(len(distances)))[:, None] + np.arange(count)]
        return candidates[selected], exact_distances[selected]

    if not len(points):
        return np.empty((0, count), np.intp), np.empty((0, count))
    slice_rows = max(MIN_SLICE_ROWS, SLICE_DISTANCES // max(len(centers), count * estimate_values_per_row(points)))
    indices, distances = zip(*map_slices(search_slice, len(points), slice_rows))
    return np.concatenate(indices), np.concatenate(distances)
