"""Cluster stability: whether other seeds find the same clusters, estimated on a small subsample."""

import dataclasses

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.lloyd import run_lloyd
from mrkmeans.core.kernels.assignment import estimate_assignment_cost
from mrkmeans.core.kernels.exact_sums import create_accumulator
from mrkmeans.core.kernels.points import estimate_values_per_row
from mrkmeans.core.model import Model
from mrkmeans.core.seeding.breathing import run_breathing_kmeans
from mrkmeans.core.seeding.kmeans_plus_plus import seed_kmeans_plus_plus

STABILITY_SEED_COUNT = 3
# With fewer rows per cluster, sampling noise would dominate the estimate.
STABILITY_ROWS_PER_CLUSTER = 40
MIN_STABILITY_ROWS = 1000
# A cluster with fewer sampled rows gets no Jaccard similarity.
MIN_STABILITY_CLUSTER_ROWS = 10
# The budget for one pass over the subsample is the larger of this many multiplications and this fraction of a pass
# over the full table.
MIN_STABILITY_MULTIPLICATIONS, STABILITY_PASS_FRACTION = 2**22, 1 / 200
# Lloyd's algorithm stops after this many iterations, or once one reduces the error by less than this fraction.
STABILITY_MAX_ITERATIONS, STABILITY_TOLERANCE = 20, 1e-4


@dataclasses.dataclass(frozen=True)
class Stability:
    row_count: int
    agreement: float  # the fraction of rows that stay in their cluster, averaged over the seeds
    # (k,) intersection ÷ union with the best-matching cluster, averaged over the seeds; NaN if it has too few rows.
    jaccard_similarities: np.ndarray


def estimate_stability(rows: Rows, model: Model, total_row_count: int) -> Stability | None:
    """Estimate stability from `rows`, a random sample of `total_row_count` rows that excludes outliers.

    Return None if there are too few rows for an estimate.
    """
    k = len(model.centers)
    max_rows = max(
        MIN_STABILITY_MULTIPLICATIONS / estimate_assignment_cost(k, estimate_values_per_row(rows.points)),
        STABILITY_PASS_FRACTION * total_row_count,
    )
    min_rows = min(STABILITY_ROWS_PER_CLUSTER * k, total_row_count // 2)
    if k < 2 or min(max_rows, len(rows)) < max(min_rows, k):
        return None
    row_count = min(len(rows), int(max_rows), max(MIN_STABILITY_ROWS, STABILITY_ROWS_PER_CLUSTER * k))
    rows = rows.select_smallest(rows.draw_uniform_values(1), row_count)
    points, weights, weight_range = rows.points, None, None
    if np.ptp(rows.effective_weights):
        weights = rows.effective_weights / rows.effective_weights.mean()
        weight_range = float(weights.min()), float(weights.max())
    accumulator = create_accumulator(
        points, float(max(points.max(), -points.min())), weight_range, row_count, model.encoding.has_unit_norm
    )

    def compute_converged_labels(centers: np.ndarray) -> np.ndarray:
        return run_lloyd(points, weights, centers, STABILITY_MAX_ITERATIONS, STABILITY_TOLERANCE, accumulator).labels

    # The fitted centers are iterated on these rows too, so any difference is due to the seed, not the rows or method.
    fitted_labels, agreements, similarities = compute_converged_labels(model.centers), [], []
    for seed in range(STABILITY_SEED_COUNT):
        rng = np.random.default_rng([seed, 1])
        initial_centers = seed_kmeans_plus_plus(points, weights, k, rng)
        seed_labels = compute_converged_labels(
            run_breathing_kmeans(dataclasses.replace(rows, weights=weights), initial_centers, accumulator, 0, 0, rng)
        )
        intersections = np.bincount(fitted_labels * k + seed_labels, weights, k * k).reshape(k, k)
        agreements.append(min(intersections.max(axis=0).sum(), intersections.max(axis=1).sum()) / row_count)
        unions = intersections.sum(axis=1, keepdims=True) + intersections.sum(axis=0) - intersections
        similarities.append((intersections / np.where(unions > 0, unions, 1)).max(axis=1))
    has_enough_rows = np.bincount(fitted_labels, minlength=k) >= MIN_STABILITY_CLUSTER_ROWS
    return Stability(
        row_count, float(np.mean(agreements)), np.where(has_enough_rows, np.mean(similarities, axis=0), np.nan)
    )
