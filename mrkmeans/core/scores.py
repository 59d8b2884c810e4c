"""Standard clustering quality metrics. Each is NaN where it is undefined, such as at k = 1."""

import dataclasses
import math

import numpy as np

from mrkmeans.core.auto_k.reorganization import CENTER_DISTANCE_BLOCK_ROWS
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.approximate_distances import estimate_squared_distances
from mrkmeans.core.kernels.assignment import compute_squared_distances_to_mean, find_nearest_centers

# Replaces a denominator of 0, so that a row among identical rows has silhouette 0.
MIN_SILHOUETTE_DENOMINATOR = 1e-300


@dataclasses.dataclass(frozen=True)
class ClusteringScores:
    k: int
    sse: float  # the weighted sum of squared distances to the centers
    calinski_harabasz: float  # higher is better
    davies_bouldin: float  # lower is better
    silhouette: float  # higher is better; from a sample
    auto_k_score: float = math.nan  # the score that -k auto maximizes (auto_k/k_selection.py); set only by a sweep


class ClusteringScorer:
    """Scores clusterings of one table. Caches the pairwise distances of the sampled rows, for use at every k."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._weights = rows.effective_weights
        self._pairwise_distances = np.sqrt(estimate_squared_distances(rows.points, rows.points.astype(np.float64)))
        np.fill_diagonal(self._pairwise_distances, 0)

    def compute_scores(
        self, centers: np.ndarray, cluster_weights: np.ndarray, mean_distances: np.ndarray, sse: float
    ) -> ClusteringScores:
        """Return the scores, given the `cluster_weights`, `mean_distances` to the centers and `sse` of a full pass.

        Calinski-Harabasz is (B / (k - 1)) ÷ (sse / (n - k)), with B = Σ cluster weight × |center - overall mean|².
        """
        centers, mean_distances, cluster_weights = (
            centers[cluster_weights > 0],
            mean_distances[cluster_weights > 0],
            cluster_weights[cluster_weights > 0],
        )
        k, n = len(centers), float(cluster_weights.sum())
        if k < 2:
            return ClusteringScores(k, sse, math.nan, math.nan, math.nan)
        between_sum_of_squares = cluster_weights @ compute_squared_distances_to_mean(centers, cluster_weights)
        calinski_harabasz = float(between_sum_of_squares / sse * (n - k) / (k - 1)) if sse and n > k else math.nan
        return ClusteringScores(
            k,
            sse,
            calinski_harabasz,
            _compute_davies_bouldin(centers, mean_distances),
            self._compute_silhouette(centers),
        )

    def _compute_silhouette(self, centers: np.ndarray) -> float:
        """Return the mean of (b - a) / max(a, b) over the sampled rows; a singleton cluster's row scores 0.

        a is the row's mean distance to the other rows of its cluster, and b its minimum mean distance to another
        cluster.
        """
        nonempty_clusters, labels = np.unique(find_nearest_centers(self._rows.points, centers), return_inverse=True)
        if len(nonempty_clusters) < 2:
            return math.nan
        assigned_entries = np.arange(len(labels)), labels
        member_indices = (np.flatnonzero(labels == cluster) for cluster in range(len(nonempty_clusters)))
        distance_sums = np.array(
            [self._weights[indices] @ self._pairwise_distances[indices] for indices in member_indices]
        ).T
        cluster_weights = np.bincount(labels, self._weights)
        other_member_weights = cluster_weights[labels] - self._weights
        intra_distances = distance_sums[assigned_entries] / np.where(other_member_weights > 0, other_member_weights, 1)
        distance_sums[assigned_entries] = np.inf
        inter_distances = (distance_sums / cluster_weights).min(axis=1)
        silhouettes = np.where(other_member_weights > 0, inter_distances - intra_distances, 0) / np.maximum(
            np.maximum(inter_distances, intra_distances), MIN_SILHOUETTE_DENOMINATOR
        )
        return float(np.average(silhouettes, weights=self._weights))


def _compute_davies_bouldin(centers: np.ndarray, mean_distances: np.ndarray) -> float:
    """Return the mean over i of max over j of (mean_distances[i] + mean_distances[j]) / |center i - center j|."""
    max_ratios = []
    for start in range(0, len(centers), CENTER_DISTANCE_BLOCK_ROWS):
        center_distances = np.sqrt(
            estimate_squared_distances(centers[start : start + CENTER_DISTANCE_BLOCK_ROWS], centers)
        )
        np.fill_diagonal(center_distances[:, start:], 0)
        center_distances[center_distances == 0] = np.inf
        max_ratios.append(
            (
                (mean_distances[start : start + CENTER_DISTANCE_BLOCK_ROWS, None] + mean_distances) / center_distances
            ).max(axis=1)
        )
    return float(np.concatenate(max_ratios).mean())
