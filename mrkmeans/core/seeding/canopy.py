"""Canopy seeding (McCallum, Nigam and Ungar, 2000), which Mahout offers for initializing k-means.

There are two radii, T1 >= T2. A candidate row starts a *canopy*, whose center is the mean of the rows within T1 of it.
The candidates within T2 are then removed, and their weight is the canopy's weight. This repeats until none remain.
"""

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.assignment import compute_squared_errors
from mrkmeans.errors import UserError
from mrkmeans.options.fit import MAX_CLUSTERS

# Without --t1 and --t2, T2 starts at twice the rows' root-mean-square distance to their mean, and each attempt
# multiplies it by this factor.
T2_SHRINK_FACTOR = 0.85
# After this many attempts, T2 has decreased by a factor of over 10,000.
MAX_T2_ATTEMPTS = 60
# T1 ÷ T2, if neither is set. The mean of a wider canopy is biased toward its neighbors.
T1_TO_T2_RATIO = 1.25
# The search may stop once each of the k canopies has more than this fraction of (total weight ÷ k).
MIN_CANOPY_WEIGHT_FRACTION = 0.2
# The search ends at this many canopies per requested cluster: a smaller radius would only subdivide clusters.
MAX_CANOPIES_PER_CLUSTER = 8


def seed_canopy_centers(
    rows: Rows, k: int | None, t1: float | None, t2: float | None, rng: np.random.Generator
) -> np.ndarray:
    """Return the centers of the `k` canopies with the largest weights, or of all canopies if `k` is None.

    If `t1` and `t2` are None, T2 is chosen to maximize the smallest weight among those `k` canopies.
    """
    rows = rows.take(rng.permutation(len(rows)))
    weights = rows.effective_weights
    if t1 and t2:
        centers, canopy_weights = _build_canopies(rows.points, weights, t1, t2, MAX_CLUSTERS + 1)
        if len(centers) > MAX_CLUSTERS:
            raise UserError(f"--t2 {t2:g} gives more than the limit of {MAX_CLUSTERS:,} canopies. Increase --t2.")
        if len(centers) < (k or 0):
            raise UserError(f"--t2 {t2:g} gives {len(centers):,} canopies, fewer than k = {k:,}. Decrease -k or --t2.")
        return centers[np.argsort(-canopy_weights, kind="stable")[:k]]
    assert k
    radius, best_centers, best_score = (
        float(np.sqrt(rows.points.var(axis=0, dtype=np.float64).sum())) * 2,
        rows.points[:1],
        -1.0,
    )
    for _ in range(MAX_T2_ATTEMPTS):
        centers, canopy_weights = _build_canopies(
            rows.points, weights, T1_TO_T2_RATIO * radius, radius, MAX_CANOPIES_PER_CLUSTER * k
        )
        order = np.argsort(-canopy_weights, kind="stable")[:k]
        # With fewer than k canopies the score is negative, and increases with their count.
        score = canopy_weights[order[-1]] if len(order) == k else len(order) / k - 1
        if score > best_score:
            best_centers, best_score = centers[order], score
        if len(centers) == MAX_CANOPIES_PER_CLUSTER * k or (
            score < best_score and best_score > MIN_CANOPY_WEIGHT_FRACTION * weights.sum() / k
        ):
            break
        radius *= T2_SHRINK_FACTOR
    return np.resize(best_centers, (k, best_centers.shape[1])).astype(
        np.float64
    )  # duplicates become empty and are relocated


def _build_canopies(
    points: np.ndarray, weights: np.ndarray, t1: float, t2: float, max_canopies: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centers (m, d) and weights (m,) of up to `max_canopies` canopies, in the order of `points`."""
    is_candidate, zero_labels = np.ones(len(points), bool), np.zeros(len(points), np.intp)
    centers: list[np.ndarray] = []
    canopy_weights = []
    while len(centers) < max_canopies and is_candidate.any():
        seed_index = is_candidate.argmax()
        squared_distances = compute_squared_errors(points, points[seed_index : seed_index + 1], zero_labels)
        is_within_t1, is_within_t2 = squared_distances <= t1**2, squared_distances <= t2**2
        centers.append(np.average(points[is_within_t1], axis=0, weights=weights[is_within_t1]))
        canopy_weights.append(weights[is_within_t2 & is_candidate].sum())
        is_candidate &= ~is_within_t2
    return np.array(centers), np.array(canopy_weights)
