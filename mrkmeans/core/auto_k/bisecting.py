"""The baseline of Bao and Huang (2017), their "algorithm B".

Bisect by 2-means until every cluster's mean distance is below λ (`max_mean_distance`), then merge clusters whose
centers are closer than γ (`min_center_distance`). A round bisects each cluster at most once, and the first round
without a bisection does the merging. Every other round adds a center, so `max_k` rounds suffice; the loop stops there
even if clusters keep becoming empty. The mean distance is measured on the cluster's sample.
"""

from collections.abc import Mapping

import numpy as np

from mrkmeans.core.auto_k.reorganization import (
    PooledSample,
    Reorganization,
    compute_group_means,
    find_nearest_other_centers,
)
from mrkmeans.core.auto_k.tree import ClusterTransition, ClusterTree, NodeMetrics, record_round
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.lloyd import run_lloyd
from mrkmeans.core.kernels.assignment import find_nearest_centers
from mrkmeans.core.seeding.kmeans_plus_plus import seed_kmeans_plus_plus

# 2-means on a sample has nearly converged after this many steps, and the next pass reassigns every row anyway.
MAX_BISECTION_ITERATIONS = 30


def propose_bisection(
    points: np.ndarray, weights: np.ndarray, rng: np.random.Generator, *, max_mean_distance: float
) -> np.ndarray:
    """Return two centers if the cluster's mean distance is at least `max_mean_distance`, otherwise its mean."""
    points = points.astype(np.float64)
    mean = np.average(points, axis=0, weights=weights)
    mean_distance = np.average(np.linalg.norm(points - mean, axis=1), weights=weights)
    if mean_distance < max_mean_distance or (points == points[0]).all():
        return mean[None]
    return run_lloyd(
        points, weights, seed_kmeans_plus_plus(points, weights, 2, rng), max_iterations=MAX_BISECTION_ITERATIONS
    ).centers


def bisect_or_merge_clusters(
    sampled_rows: Rows,
    proposals: Mapping[int, np.ndarray],
    tree: ClusterTree,
    round_number: int,
    max_k: int,
    *,
    min_center_distance: float,
) -> Reorganization:
    """Apply the proposed bisections, largest mean distance first, up to `max_k` clusters. If there are none, merge."""
    pool = PooledSample.from_rows(sampled_rows)
    metrics_before = pool.compute_metrics(pool.source_labels)
    split_candidates = sorted(
        (cluster for cluster in pool.nonempty_clusters if len(proposals[cluster]) > 1),
        key=lambda cluster: -metrics_before[cluster].mean_distance,
    )
    max_splits = max(max_k - len(pool.nonempty_clusters), 0) if round_number <= max_k else 0
    split_clusters = split_candidates[:max_splits]

    child_codes = 2 * pool.source_labels
    for cluster in split_clusters:
        row_slice = slice(*np.searchsorted(pool.source_labels, [cluster, cluster + 1]))
        child_codes[row_slice] += find_nearest_centers(pool.points[row_slice], proposals[cluster])
    unique_child_codes, labels = np.unique(child_codes, return_inverse=True)
    centers, sizes = compute_group_means(pool.points, pool.weights, labels, len(unique_child_codes))
    target_labels, is_forced = np.arange(len(unique_child_codes)), False
    if not split_clusters:
        target_labels, is_forced = _merge_close_centers(centers, sizes, min_center_distance, max_k)
        labels = target_labels[labels]
        centers, _ = compute_group_means(pool.points, pool.weights, labels, int(target_labels.max()) + 1)

    metrics_after: list[NodeMetrics] = list(pool.compute_metrics(labels).values())
    updated_tree = record_round(
        tree,
        round_number,
        list(
            map(
                ClusterTransition,
                (unique_child_codes // 2).tolist(),
                target_labels.tolist(),
                sizes.tolist(),
                strict=False,
            )
        ),
        metrics_before,
        metrics_after,
        split_reasons={
            cluster: f"inner {metrics_before[cluster].mean_distance:.4g} is not under lambda"
            for cluster in split_clusters
        },
        merge_reason=f"ext under gamma = {min_center_distance:.4g}"
        + (f", or over the cap of {max_k}" if is_forced else ""),
    )
    return Reorganization(
        centers,
        updated_tree,
        is_done=not split_clusters,
        is_capped=is_forced or len(split_clusters) < len(split_candidates),
    )


def _merge_close_centers(
    centers: np.ndarray, sizes: np.ndarray, min_center_distance: float, max_k: int
) -> tuple[np.ndarray, bool]:
    """Merge nearest pairs. Return each center's group, and whether `max_k` forced any of the merges."""
    target_labels, is_forced = np.arange(len(centers)), False
    while len(centers) > 1:
        neighbors, distances = find_nearest_other_centers(centers)
        close_count = np.count_nonzero(distances < min_center_distance)
        excess_count = 0 if close_count else len(centers) - max_k
        if not close_count and excess_count <= 0:
            break
        is_forced = is_forced or not close_count
        # Pairs of mutual nearest neighbors are disjoint, so one iteration merges them all. The nearest pair is always
        # merged, in case rounding has made the distance matrix asymmetric.
        order = np.argsort(distances, kind="stable")[: close_count or None]
        mutual_neighbors = order[(neighbors[neighbors[order]] == order) & (order < neighbors[order])][
            : close_count or excess_count
        ]
        merged_indices = mutual_neighbors if len(mutual_neighbors) else order[:1]
        group_indices = np.arange(len(centers))
        group_indices[merged_indices] = neighbors[merged_indices]
        retained_indices, group_indices = np.unique(group_indices, return_inverse=True)
        centers, sizes = compute_group_means(centers, sizes, group_indices, len(retained_indices))
        target_labels = group_indices[target_labels]
    return target_labels, is_forced
