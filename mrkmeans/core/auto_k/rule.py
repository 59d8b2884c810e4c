"""The rule for `-k auto`, in one round: split every cluster into many subclusters, merge them, and select a candidate.

Its random seeds are fixed, and the candidates up to MAX_COARSE_K do not use the initial clusters. If the sample is the
entire table, such a k therefore depends on neither the seed nor the initial centers.

Ties are removed from the sample first, since rounded values and duplicate rows would show a dip between any two values.
The rule needs dense rows, so sparse rows are evaluated in a PCA projection.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mrkmeans.core.auto_k.dip_test import MIN_PEAK_ROWS
from mrkmeans.core.auto_k.k_selection import (
    MAX_COARSE_K,
    MIN_ROWS_PER_CANDIDATE_CENTER,
    CandidateSelection,
    build_candidates,
    build_coarse_candidates,
    build_fine_candidates,
    find_subcluster_centers,
    get_max_candidate_k,
    merge_centers_to_k,
    refine_candidate,
    select_candidate,
)
from mrkmeans.core.auto_k.reorganization import PooledSample, Reorganization, find_nearest_other_centers
from mrkmeans.core.auto_k.tree import ClusterTransition, ClusterTree, record_round
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.outlier_radius import compute_labels_and_distances
from mrkmeans.core.kernels.assignment import find_nearest_centers
from mrkmeans.core.kernels.exact_sums import compute_means_by_label
from mrkmeans.core.kernels.pca import fit_pca

# A column is rounded if over a fifth of its gaps are within 2% of one step. Unrounded data has about 1%.
MIN_REGULAR_GAP_FRACTION, ROUNDING_STEP_TOLERANCE = 0.2, 0.02
# Below this many distinct rows, each row's duplicates are treated as a cluster and are not removed.
MIN_DISTINCT_ROWS_TO_DEDUPLICATE = 50
# Duplicates of one row also count as a cluster if there are this many times the median duplicate count, and they make
# up this fraction of the sample.
POINT_MASS_DUPLICATE_RATIO, POINT_MASS_MIN_FRACTION = 20, 0.005

# The maximum subcluster count, and the rows per subcluster. A cluster needs two or three subclusters to be found.
MAX_SUBCLUSTERS, ROWS_PER_SUBCLUSTER = 1024, 16
# A small sample still gets up to this many subclusters, so that its small clusters are also found.
MIN_SUBCLUSTERS = 256
# An outlier gets a separate center if it would shift its cluster's mean by this fraction of the distance to the nearest
# other center.
MAX_OUTLIER_SHIFT_FRACTION = 0.5

# A range of k that starts above the coarse candidates is scored at this many evenly spaced values.
MAX_RANGE_CANDIDATES = 16

# Clusters that share few columns need one component each, so this dimension count limits the detectable k.
SPARSE_PROJECTION_DIMENSIONS = 64


def remove_ties(points: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return float64 points and weights without the ties that would show a dip between any two values.

    Rounded values are jittered over their rounding interval. A column's step is the first quartile of the gaps between
    its distinct values, which is robust to a few imputed values; a binary column is categorical and is not changed. If
    no column is rounded, identical rows are deduplicated, unless they are frequent enough to be a cluster themselves,
    such as a large number of all-zero rows.
    """
    points, weights = (np.array(points, dtype=np.float64, order="C"), weights / np.mean(weights, dtype=np.float64))
    rounding_steps, is_rounded = {}, False
    for column_index in range(points.shape[1]):
        gaps = np.diff(np.sort(points[:, column_index]))
        positive_gaps = gaps[gaps > 0]
        if 2 <= len(positive_gaps) < len(gaps):
            step = rounding_steps[column_index] = np.partition(positive_gaps, len(positive_gaps) // 4)[
                len(positive_gaps) // 4
            ]
            is_rounded = (
                is_rounded
                or np.mean(np.abs(positive_gaps - step) < ROUNDING_STEP_TOLERANCE * step) > MIN_REGULAR_GAP_FRACTION
            )
    if rounding_steps and not is_rounded:
        row_bytes = points.view(f"V{points[0].nbytes}").ravel()
        _, first_indices, inverse_indices, duplicate_counts = np.unique(
            row_bytes, return_index=True, return_inverse=True, return_counts=True
        )
        if len(first_indices) >= MIN_DISTINCT_ROWS_TO_DEDUPLICATE:
            median_count = int(np.median(duplicate_counts))
            retained_counts = np.where(
                duplicate_counts
                >= max(POINT_MASS_DUPLICATE_RATIO * median_count, POINT_MASS_MIN_FRACTION * len(points)),
                duplicate_counts // median_count,
                1,
            )
            points, weights = (
                points[first_indices.repeat(retained_counts)],
                (np.bincount(inverse_indices, weights) / retained_counts).repeat(retained_counts),
            )
            if retained_counts.max() == 1:
                return points, weights
    for column_index, step in rounding_steps.items():
        points[:, column_index] += step * (rng.random(len(points)) - 0.5)
    return points, weights


def propose_subclusters(rows: Rows, sampled_row_count: int) -> np.ndarray:
    """Return one cluster's subcluster centers, in proportion to its fraction of `sampled_row_count` (Reduce #1)."""
    return find_subcluster_centers(
        rows, -(-len(rows) * _get_subcluster_count(sampled_row_count) // max(sampled_row_count, len(rows)))
    )


def reorganize_clusters(
    rows: Rows, proposals: np.ndarray, tree: ClusterTree, max_k: int, min_k: int | None = None
) -> Reorganization:
    """Select k and the centers (Reduce #2), from all sampled, labeled `rows` and the subcluster centers `proposals`.

    With `min_k`, only the candidates from `min_k` to `max_k` compete. Without it, `max_k` caps the selection.
    """
    inliers, outliers = preprocess_sample(rows)
    if len(proposals) > 2 * _get_subcluster_count(len(inliers)):  # every initial cluster proposes a center
        proposals = find_subcluster_centers(inliers, _get_subcluster_count(len(inliers)))
    # After tie removal, the rows could be split into more clusters than there are distinct rows.
    distinct_count = len(np.unique((rows.points * np.random.default_rng(0).random(rows.points.shape[1])).sum(axis=1)))
    candidates = build_coarse_candidates(inliers)[: distinct_count - 1]
    fine_candidates = build_fine_candidates(inliers, proposals)
    if min_k is not None:
        min_k = min(min_k, distinct_count, len(inliers))
        if min_k > len(candidates) + 1:
            k_values = np.linspace(min_k, min(max_k, distinct_count, len(inliers)), MAX_RANGE_CANDIDATES, dtype=int)
            candidates = build_candidates(inliers, np.unique(k_values).tolist())
        candidates, fine_candidates = (
            [centers for centers in group if min_k <= len(centers) <= max_k] for group in (candidates, fine_candidates)
        )
    selection = select_candidate(inliers, candidates, fine_candidates, min_k or 1)
    centers = selection.centers
    if is_capped := len(centers) > max_k:
        centers = refine_candidate(inliers, merge_centers_to_k(inliers, centers, max_k))
    centers = _add_outlier_centers(inliers, outliers, centers, max_k)

    pool = PooledSample.from_rows(rows)
    nonempty_clusters, labels = np.unique(find_nearest_centers(pool.points, centers), return_inverse=True)
    updated_tree = record_round(
        tree,
        1,
        _build_transitions(pool, labels),
        metrics_before=pool.compute_metrics(pool.source_labels),
        metrics_after=list(pool.compute_metrics(labels).values()),
        split_reasons=dict.fromkeys(pool.nonempty_clusters, "its parts are clusters of the chosen level"),
        merge_reason=f"over the cap of {max_k}" if is_capped else "one cluster at the chosen level",
    )
    return Reorganization(
        centers[nonempty_clusters],
        updated_tree,
        True,
        is_capped,
        None if is_capped else selection.build_evidence(len(nonempty_clusters)),
    )


def select_fitted_candidate(rows: Rows, candidates: Sequence[np.ndarray]) -> CandidateSelection:
    """Apply the selection of `reorganize_clusters` to already fitted `candidates`, in ascending order of k."""
    inliers = preprocess_sample(rows)[0]
    scorable_candidates = [centers for centers in candidates if 2 <= len(centers) <= get_max_candidate_k(inliers)]
    return select_candidate(
        inliers, scorable_candidates, [centers for centers in candidates if len(centers) > get_max_candidate_k(inliers)]
    )


def preprocess_sample(rows: Rows) -> tuple[Rows, Rows]:
    """Return the inliers, with ties removed, on which candidates are scored, and the outliers.

    An outlier is in a subcluster too small to be a cluster, and is twice as far from the larger subclusters as any of
    their rows. A few outliers would otherwise dominate the score.
    """
    rows = Rows.from_points(rows.points.astype(np.float64), rows.effective_weights / rows.effective_weights.mean())
    centers = find_subcluster_centers(rows, min(MAX_COARSE_K, len(rows) // MIN_ROWS_PER_CANDIDATE_CENTER + 1))
    labels = find_nearest_centers(rows.points, centers)
    is_large = np.bincount(labels, minlength=len(centers)) >= MIN_PEAK_ROWS
    is_outlier = np.zeros(len(rows), bool)
    if is_large.any() and not is_large.all():
        distances = compute_labels_and_distances(rows, centers[is_large])[1]
        is_outlier = distances > 2 * distances[is_large[labels]].max()
    inliers = rows.take(~is_outlier)
    points, weights = remove_ties(inliers.points, inliers.effective_weights, np.random.default_rng(0))
    return Rows.from_points(points, None if (weights == weights[0]).all() else weights), rows.take(is_outlier)


def _get_subcluster_count(row_count: int) -> int:
    return min(MAX_SUBCLUSTERS, max(row_count // ROWS_PER_SUBCLUSTER, min(row_count // 2, MIN_SUBCLUSTERS)) + 1)


def _add_outlier_centers(inliers: Rows, outliers: Rows, centers: np.ndarray, max_k: int) -> np.ndarray:
    """Return `centers` plus one for each outlier so distant that later rounds would move another center to it."""
    if not outliers:
        return centers
    labels, distances = compute_labels_and_distances(outliers, centers)
    cluster_weights = np.bincount(find_nearest_centers(inliers.points, centers), inliers.weights, len(centers))
    mean_shifts = distances * outliers.effective_weights / (cluster_weights[labels] + outliers.effective_weights)
    distant_indices = np.flatnonzero(
        mean_shifts > MAX_OUTLIER_SHIFT_FRACTION * find_nearest_other_centers(centers)[1][labels]
    )
    for index in distant_indices[np.argsort(-mean_shifts[distant_indices], kind="stable")]:
        point = outliers.points[index]
        # An outlier close to a previously added one shares its center.
        if (
            len(centers) < max_k
            and np.linalg.norm(centers - point, axis=1).min() > MAX_OUTLIER_SHIFT_FRACTION * distances[index]
        ):
            centers = np.vstack([centers, point])
    return centers


def _build_transitions(pool: PooledSample, labels: np.ndarray) -> list[ClusterTransition]:
    """Return the largest transition out of each source cluster and the largest into each target cluster."""
    k = int(labels.max()) + 1
    transition_keys, transition_indices = np.unique(pool.source_labels * k + labels, return_inverse=True)
    sizes = np.bincount(transition_indices, pool.weights)
    sources, targets = np.divmod(transition_keys, k)
    order = np.argsort(-sizes, kind="stable")
    largest_indices = [order[np.unique(endpoints[order], return_index=True)[1]] for endpoints in (sources, targets)]
    return [ClusterTransition(int(sources[i]), int(targets[i]), float(sizes[i])) for i in np.union1d(*largest_indices)]


def reorganize_sparse_clusters(rows: Rows, tree: ClusterTree, max_k: int, min_k: int | None = None) -> Reorganization:
    """Apply `reorganize_clusters` to a PCA projection of sparse `rows`. The centers are means of the sparse rows."""
    projected_rows = rows.replace_points(
        fit_pca(rows.points, rows.effective_weights, SPARSE_PROJECTION_DIMENSIONS).project_points(rows.points)
    )
    reorganization = reorganize_clusters(
        projected_rows, propose_subclusters(projected_rows, len(projected_rows)), tree, max_k, min_k
    )
    centers = compute_means_by_label(
        rows.points,
        rows.effective_weights,
        find_nearest_centers(projected_rows.points, reorganization.centers),
        len(reorganization.centers),
    )
    return dataclasses.replace(reorganization, centers=centers)


def select_fitted_sparse_candidate(rows: Rows, candidates: Sequence[np.ndarray]) -> CandidateSelection:
    projection = fit_pca(rows.points, rows.effective_weights, SPARSE_PROJECTION_DIMENSIONS)
    return select_fitted_candidate(
        rows.replace_points(projection.project_points(rows.points)), list(map(projection.project_points, candidates))
    )
