"""`--init density`: seed with rows that are in high-density regions and far from each other.

A row's *radius* is its distance to the farthest of its few nearest neighbors, so a small radius means high density. The
first center is the row with the smallest radius. Each subsequent center is the row with the largest ratio of its
distance from the previous centers to its radius. That ratio is about 1 for an isolated row, so noise gets no center.
"""

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.approximate_distances import DISTANCE_MATRIX_VALUES, estimate_squared_distances
from mrkmeans.core.kernels.assignment import compute_squared_errors
from mrkmeans.core.kernels.parallel import map_slices

# The centers are chosen among this many rows, or this many for each cluster if that is more.
MIN_PEAK_CANDIDATES, PEAK_CANDIDATES_PER_CLUSTER = 2048, 8
# Neighbors are searched among at most this many rows. The neighbor count is this fraction of an average cluster.
MAX_PEAK_REFERENCE_ROWS = 2**14
PEAK_NEIGHBOR_FRACTION = 0.1


def seed_density_peaks(rows: Rows, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return `k` rows at density peaks as centers (k, d)."""
    candidate_count = max(MIN_PEAK_CANDIDATES, PEAK_CANDIDATES_PER_CLUSTER * k)
    order = rng.permutation(len(rows))
    candidates, reference_indices = (
        rows.points[order[:candidate_count]].astype(np.float64),
        order[:MAX_PEAK_REFERENCE_ROWS],
    )
    if np.ptp(rows.effective_weights):  # a row's weight counts toward the density
        reference_indices = rng.choice(
            len(rows), MAX_PEAK_REFERENCE_ROWS, p=rows.effective_weights / rows.effective_weights.sum()
        )
    reference_points = rows.points[reference_indices].astype(np.float64)
    neighbor_rank = min(max(int(PEAK_NEIGHBOR_FRACTION * len(reference_indices) / k), 2), len(reference_indices) - 1)

    def compute_squared_radii(row_slice: slice) -> np.ndarray:
        return np.partition(estimate_squared_distances(candidates[row_slice], reference_points), neighbor_rank)[
            :, neighbor_rank
        ]

    squared_radii = np.concatenate(
        map_slices(compute_squared_radii, len(candidates), 4 * DISTANCE_MATRIX_VALUES // len(reference_indices) + 1)
    )
    # Duplicate rows have radius 0, which cannot be a divisor.
    squared_radii = np.maximum(squared_radii, np.median(squared_radii) * 1e-6 or squared_radii.max() * 1e-6 or 1.0)
    center_indices, squared_distances, zero_labels = (
        [int(squared_radii.argmin())],
        np.full(len(squared_radii), np.inf),
        np.zeros(len(squared_radii), np.intp),
    )
    while len(center_indices) < k:
        squared_distances = np.minimum(
            squared_distances,
            compute_squared_errors(candidates, candidates[center_indices[-1] : center_indices[-1] + 1], zero_labels),
        )
        center_indices.append(int((squared_distances / squared_radii).argmax()))
    return candidates[np.array(center_indices)]
