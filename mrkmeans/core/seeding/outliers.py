"""Seeding for `--outliers` that puts no center on noise.

A row's *kNN distance* is the squared distance to its m-th nearest neighbor, where m is the minimum size of a cluster.
The rows with the largest kNN distances are excluded, and only the remaining *inliers* are seeded.
"""

import math
from collections.abc import Callable

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.outlier_radius import (
    MIN_ROWS_FOR_QUARTILES,
    TrimmingThreshold,
    compute_fence_radius,
    compute_labels_and_distances,
)
from mrkmeans.core.kernels.approximate_distances import SCRATCH_ARRAY_VALUES, estimate_squared_distances
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.kernels.parallel import map_slices

# With `auto`, seeding runs with each of these fractions of the weight excluded, and the highest `_compute_mixture_bic`
# is selected. They grow about threefold, to cover low and high noise fractions in few attempts.
CANDIDATE_OUTLIER_FRACTIONS = (0.0, 0.01, 0.04, 0.12, 0.3)
# A group with less than this fraction of an average cluster's rows counts as outliers.
MIN_INLIER_GROUP_FRACTION = 0.02
# The k used to compute the average cluster size while k is unknown.
ASSUMED_CLUSTER_COUNT = 20
# Neighbors are searched among at most this many rows, so that the cost is linear in the row count.
MAX_NEIGHBOR_REFERENCE_ROWS = 4096
# Subtracted from the score for each center with too few rows. It exceeds any log-likelihood.
UNDERSIZED_CLUSTER_PENALTY = 1e12


def seed_without_outliers(
    rows: Rows,
    seed_centers: Callable[[Rows], np.ndarray],
    outlier_fraction: float | str,
    k: int | None,
    accumulator: BinnedAccumulator,
) -> tuple[np.ndarray, float]:
    """Return the centers that `seed_centers` finds on the inliers, and the outlier radius.

    `outlier_fraction` is the fraction of the weight to exclude, or "auto".
    """
    min_cluster_rows = max(
        MIN_ROWS_FOR_QUARTILES,
        int(MIN_INLIER_GROUP_FRACTION * min(len(rows), MAX_NEIGHBOR_REFERENCE_ROWS) / (k or ASSUMED_CLUSTER_COUNT)),
    )
    knn_distances = _compute_squared_knn_distances(rows.points, min_cluster_rows)
    order = np.argsort(knn_distances, kind="stable")
    # A cluster of identical rows has variance 0 and so infinite likelihood. A common minimum variance gives it the same
    # finite score in every attempt.
    min_variance = (
        np.median(knn_distances[knn_distances > 0]) / (100 * rows.points.shape[1]) if knn_distances.any() else 0.0
    )
    cumulative_weights = rows.effective_weights[order].cumsum()

    def run_attempt(excluded_fraction: float) -> tuple[float, np.ndarray, np.ndarray]:
        inlier_count = max(
            int(cumulative_weights.searchsorted(cumulative_weights[-1] * (1 - excluded_fraction), side="right")), k or 1
        )
        is_inlier = np.zeros(len(rows), bool)
        is_inlier[order[:inlier_count]] = True
        centers = seed_centers(rows.take(is_inlier))
        return (
            _compute_mixture_bic(rows, is_inlier, centers, excluded_fraction, min_cluster_rows, min_variance),
            centers,
            is_inlier,
        )

    if not isinstance(outlier_fraction, str):
        centers = run_attempt(outlier_fraction)[1]
        return centers, TrimmingThreshold(rows, centers, outlier_fraction).radius
    _, centers, is_inlier = max(map(run_attempt, CANDIDATE_OUTLIER_FRACTIONS), key=lambda attempt: attempt[0])
    return centers, compute_fence_radius(rows, centers, is_inlier, accumulator)


def _compute_squared_knn_distances(points: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Return each row's squared distance (n,) to its `neighbor_count`-th nearest neighbor."""
    reference_points = points[:: (len(points) - 1) // MAX_NEIGHBOR_REFERENCE_ROWS + 1].astype(np.float64)
    neighbor_rank = min(neighbor_count, len(reference_points) // 2)

    def compute_slice(row_slice: slice) -> np.ndarray:
        return np.partition(estimate_squared_distances(points[row_slice], reference_points), neighbor_rank, axis=1)[
            :, neighbor_rank
        ].copy()

    return np.concatenate(map_slices(compute_slice, len(points), 8 * SCRATCH_ARRAY_VALUES // len(reference_points)))


def _compute_mixture_bic(
    rows: Rows,
    is_inlier: np.ndarray,
    centers: np.ndarray,
    excluded_fraction: float,
    min_cluster_rows: int,
    min_variance: float,
) -> float:
    """Return the Bayesian information criterion of `centers` on `rows`. Higher is better.

    The model is one isotropic Gaussian per center, fitted to the inliers, plus uniform noise over the data's bounding
    box. The score is the log-likelihood minus k × (d + 2) / 2 × log n.
    """
    n, k = len(rows), len(centers)
    labels, distances = compute_labels_and_distances(rows, centers)
    extents = np.ptp(rows.points, axis=0).astype(np.float64)
    d = np.count_nonzero(extents)
    if not d:
        return 0.0
    weights = rows.effective_weights
    weights = weights * (n / weights.sum())
    cluster_weights = np.maximum(np.bincount(labels, weights * is_inlier, k), 1e-9)
    variances = np.bincount(labels, weights * is_inlier * distances**2, k) / (cluster_weights * d)
    variances = np.maximum(variances, max(min_variance, (extents.max() * 1e-9) ** 2))[labels]
    cluster_log_densities = (
        np.log(cluster_weights / n)[labels] - d / 2 * np.log(2 * np.pi * variances) - distances**2 / (2 * variances)
    )
    noise_log_density = math.log(max(excluded_fraction, 1 / n)) - np.log(extents[extents > 0]).sum()
    score = weights @ np.maximum(cluster_log_densities, noise_log_density) - k * (d + 2) / 2 * math.log(n)
    # A center on a few outliers has a high likelihood, so it is penalized explicitly.
    undersized_count = np.count_nonzero(
        np.bincount(labels[is_inlier], minlength=k) < min(min_cluster_rows, n // (4 * k))
    )
    return float(score - undersized_count * UNDERSIZED_CLUSTER_PENALTY)
