"""The analysis of a fit: key metrics, cluster descriptions and stability. The summary and the page both render it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mrkmeans.core.auto_k.reorganization import SEPARATION_DESCRIPTIONS
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.approximate_distances import estimate_squared_distances
from mrkmeans.core.kernels.assignment import assign_points, compute_squared_distances_to_mean, compute_squared_errors
from mrkmeans.core.kernels.points import estimate_values_per_row
from mrkmeans.core.methods.registry import METHODS
from mrkmeans.drivers.fit import FitOutput
from mrkmeans.report import dbscan
from mrkmeans.report.cluster_descriptions import (
    CategoryDistribution,
    ClusterDescription,
    ClusterProfile,
    build_category_distributions,
    build_cluster_profile,
    describe_clusters,
)
from mrkmeans.report.formatting import format_percent
from mrkmeans.report.outcomes import Outcome, build_outcomes
from mrkmeans.report.stability import STABILITY_SEED_COUNT, Stability, estimate_stability

# The analysis uses up to MAX_ANALYSIS_ROWS sampled rows, or fewer if they would exceed MAX_ANALYSIS_VALUES values.
MAX_ANALYSIS_ROWS, MIN_ANALYSIS_ROWS, MAX_ANALYSIS_VALUES = 4000, 50, 2**20
# Clusters beyond this count are listed only in centers.csv.
MAX_DESCRIBED_CLUSTERS = 1000
# A row is near a boundary if it lies in this middle fraction of the line from its center to the second nearest.
BOUNDARY_WIDTH_FRACTION = 0.2
# The maximum number of distances computed to find the rows near a boundary.
MAX_BOUNDARY_DISTANCES = 2**20
# Grades by the fraction of rows near a boundary. A Gaussian split in two has 13%, and a uniform distribution 20%.
SEPARATION_GRADES = ((0.02, "well separated"), (0.08, "mostly separate"), (1.0, "overlapping"))
# If one cluster has this fraction of the rows, few rows are near a boundary whatever the data.
LOPSIDED_FRACTION = 0.95
# Grades by the fraction of rows that other seeds assign to the same cluster.
AGREEMENT_GRADES = ((0.95, "the same clusters"), (0.8, "similar clusters"), (0.0, "different clusters"))


@dataclasses.dataclass(frozen=True)
class KeyMetric:
    label: str  # in the summary
    title: str  # on the page
    value: str
    explanation: str


@dataclasses.dataclass(frozen=True)
class FitAnalysis:
    key_metrics: list[KeyMetric]
    descriptions: list[ClusterDescription]  # of the first MAX_DESCRIBED_CLUSTERS clusters
    category_distributions: Sequence[CategoryDistribution]
    profile: ClusterProfile | None
    stability: Stability | None
    means: np.ndarray  # (k, d) in feature space
    sample_rows: Rows  # a labeled subsample; label k marks an outlier
    inlier_rows: Rows  # `sample_rows` without the outliers
    outcomes: Sequence[Outcome] = ()


def analyze_fit(fit_output: FitOutput[Any], profiled_columns: Sequence[str] = ()) -> FitAnalysis:
    """Analyze a fit. `profiled_columns` is the value of --profile."""
    result, sample, statistics = fit_output.result, fit_output.sample, fit_output.labeling.report.cluster_statistics
    model, k = result.model, len(result.sizes)
    rows = sample.draw_subsample(
        min(
            MAX_ANALYSIS_ROWS,
            max(MIN_ANALYSIS_ROWS, MAX_ANALYSIS_VALUES // estimate_values_per_row(sample.rows.points)),
        ),
        stratified=False,
    )
    rows = rows.replace_labels(fit_output.assign_clusters(rows))
    # The other key metrics assume convex clusters, which DBSCAN does not guarantee.
    key_metrics = (
        [KeyMetric(*fields) for fields in dbscan.build_dbscan_key_metrics(fit_output)] if model.density else []
    )
    if not k:
        return FitAnalysis(key_metrics, [], [], None, None, model.centers, rows, rows)
    inlier_rows = rows.take(rows.labels < k) or rows.replace_labels(assign_points(rows.points, model.centers).labels)
    means, weights = _estimate_cluster_means(fit_output, inlier_rows), statistics.weight_sums[:k]
    is_comparable = METHODS[model.method].is_comparable_to_kmeans and not result.is_constrained

    def label_sample() -> Rows:
        all_rows = sample.draw_subsample(math.inf)
        return all_rows.replace_labels(fit_output.assign_clusters(all_rows))

    profile = build_cluster_profile(result, means, weights, inlier_rows, label_sample)
    stability = estimate_stability(inlier_rows, model, int(result.sizes.sum())) if is_comparable else None
    if k > 1 and not key_metrics:
        key_metrics = [
            _build_separation_key_metric(fit_output, inlier_rows),
            _build_explained_variance_key_metric(fit_output, means),
            *[_build_stability_key_metric(stability)] * is_comparable,
        ]
    distributions = build_category_distributions(fit_output.labeling.report.category_distributions, k)
    descriptions = describe_clusters(fit_output, profile, distributions, MAX_DESCRIBED_CLUSTERS)
    outcomes = build_outcomes(fit_output, profiled_columns, distributions)
    return FitAnalysis(key_metrics, descriptions, distributions, profile, stability, means, rows, inlier_rows, outcomes)


def _estimate_cluster_means(fit_output: FitOutput[Any], rows: Rows) -> np.ndarray:
    """Return (k, d) cluster means in feature space. They are estimated from `rows` if the centers are not means."""
    model, statistics = fit_output.result.model, fit_output.labeling.report.cluster_statistics
    centers, k = model.centers, len(model.centers)
    if (fit_output.result.medoids or model.fuzziness or model.bandwidth) and not fit_output.result.is_sparse:
        shifts, weights = np.zeros(centers.shape), np.bincount(rows.labels, rows.effective_weights, k)
        np.add.at(shifts, rows.labels, (rows.points - centers[rows.labels]) * rows.effective_weights[:, None])
        return centers + shifts / np.where(weights > 0, weights, 1)[:, None]
    if model.encoding.has_unit_norm:  # the mean is the unit-norm center scaled by the rows' mean cosine
        cosines = 1 - statistics.squared_error_sums[:k] / np.where(
            statistics.weight_sums[:k] > 0, 2 * statistics.weight_sums[:k], 1
        )
        return centers / (1 / np.maximum(cosines, 1e-9))[:, None]
    return centers


def _build_explained_variance_key_metric(fit_output: FitOutput[Any], means: np.ndarray) -> KeyMetric:
    """Return the between-cluster variance as a fraction of the total variance."""
    weights = fit_output.labeling.report.cluster_statistics.weight_sums[: len(means)]
    between_sum_of_squares = weights @ compute_squared_distances_to_mean(means, weights)
    center_offset_error = weights @ compute_squared_errors(
        means, fit_output.result.model.centers, np.arange(len(means))
    )
    total_sum_of_squares = between_sum_of_squares + max(fit_output.result.sse - center_offset_error, 0)
    explanation = "the rest is how rows differ within their clusters"
    return KeyMetric(
        "Explained",
        "They explain",
        f"{format_percent(between_sum_of_squares / (total_sum_of_squares or 1))} of the variation",
        explanation,
    )


def describe_lopsided_split(sizes: np.ndarray) -> tuple[str, str] | None:
    """Return the grade and explanation that replace those of the separation if one cluster has nearly all rows."""
    if len(sizes) < 2 or (fraction := sizes.max() / sizes.sum()) < LOPSIDED_FRACTION:
        return None
    return (
        "lopsided",
        f"one cluster has {format_percent(fraction)} of the rows, so the others are exceptions, not segments",
    )


def _build_separation_key_metric(fit_output: FitOutput[Any], rows: Rows) -> KeyMetric:
    centers, evidence = fit_output.result.model.centers, fit_output.result.evidence
    rows = rows.select_smallest(rows.draw_uniform_values(1), MAX_BOUNDARY_DISTANCES // len(centers))
    squared_distances, assigned_indices = (
        estimate_squared_distances(rows.points, centers),
        (np.arange(len(rows)), rows.labels),
    )
    assigned_distances = squared_distances[assigned_indices]
    squared_distances[assigned_indices] = np.inf
    unique_labels, label_indices = np.unique(rows.labels, return_inverse=True)
    center_distances = estimate_squared_distances(centers[unique_labels], centers)[
        label_indices, squared_distances.argmin(axis=1)
    ]
    boundary_fraction = float(
        np.average(
            squared_distances.min(axis=1) - assigned_distances <= BOUNDARY_WIDTH_FRACTION * center_distances,
            weights=rows.weights,
        )
    )
    if lopsided_verdict := describe_lopsided_split(fit_output.result.sizes):
        return KeyMetric("Verdict" if evidence else "Separation", "The clusters are", *lopsided_verdict)
    if evidence:  # the search for k has already graded the separation, more accurately
        return KeyMetric("Verdict", "The clusters are", evidence.verdict, SEPARATION_DESCRIPTIONS[evidence.verdict])
    value = next(grade for max_fraction, grade in SEPARATION_GRADES if boundary_fraction <= max_fraction)
    explanation = f"{format_percent(boundary_fraction)} of sampled rows lie near a border between two clusters"
    return KeyMetric("Separation", "The clusters are", value, explanation)


def _build_stability_key_metric(stability: Stability | None) -> KeyMetric:
    if stability is None:
        return KeyMetric(
            "Other seeds", "Other seeds were", "not tried", "with this much to cluster, it takes a second fit"
        )
    value = next(grade for min_agreement, grade in AGREEMENT_GRADES if stability.agreement >= min_agreement)
    explanation = (
        f"{format_percent(stability.agreement)} of {stability.row_count:,} sampled rows stay together "
        f"in {STABILITY_SEED_COUNT} fresh starts"
    )
    return KeyMetric("Other seeds", "Other seeds find", value, explanation)
