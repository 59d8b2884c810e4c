"""The HTML pages of a fit and of a sweep.

The fit page's scatter plot projects the sampled rows and the centers to two dimensions: onto a map, onto the input
columns, or onto the first two principal components.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mrkmeans.core.auto_k import tree as trees
from mrkmeans.core.encoders.geo import GeoEncoder, find_coordinate_columns
from mrkmeans.core.kernels.pca import fit_pca
from mrkmeans.core.methods.registry import METHODS
from mrkmeans.core.scores import ClusteringScorer, ClusteringScores
from mrkmeans.drivers.fit import FitOutput
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.report.analysis import MAX_DESCRIBED_CLUSTERS, FitAnalysis
from mrkmeans.report.charts import SCATTER_ASPECT, Axis, render_line_chart, render_scatter_plot
from mrkmeans.report.cluster_descriptions import YEAR_COLUMN
from mrkmeans.report.cluster_sections import MAX_EXPANDED_CARDS, ClusterCards, render_box_plot_section, render_heat_map
from mrkmeans.report.dbscan import render_core_distance_section
from mrkmeans.report.formatting import format_count, format_number, format_percent, truncate_text
from mrkmeans.report.markup import (
    PALETTE,
    Element,
    SummaryFields,
    get_cluster_color,
    render_document,
    render_numeric_table,
    render_section,
    render_summary_fields,
    render_tag,
    render_tiles,
    render_warnings,
)
from mrkmeans.report.outcomes import render_outcome_section

# Above this latitude, the map's longitude scale is no longer corrected.
MAX_MAP_SCALE_LATITUDE = 80
# Clusters beyond this count cycle through the palette in order.
MAX_COLOR_OPTIMIZED_CLUSTERS = 300
REPORT_SILHOUETTE_ROWS = 500
MAX_TREE_LINES = 200


@dataclasses.dataclass(frozen=True)
class ScatterLayout:
    points: np.ndarray  # (n, 2)
    centers: np.ndarray  # (k, 2)
    axes: tuple[Axis, Axis]
    caption: str = ""

    def assign_colors(self) -> list[str]:
        """Return one color per cluster.

        Each cluster gets the palette color that maximizes the distance to the nearest previous cluster of that color.
        """
        colors = [get_cluster_color(cluster) for cluster in range(len(self.centers))]
        positions = self.centers[:MAX_COLOR_OPTIMIZED_CLUSTERS] / [axis.high - axis.low for axis in self.axes]
        distances = np.full((len(PALETTE), len(positions)), np.inf)
        for cluster, position in enumerate(positions):
            color_index = int(distances[:, cluster].argmax())
            distances[color_index] = np.minimum(
                distances[color_index], np.round(np.hypot(*(positions - position).T), 6)
            )
            colors[cluster] = PALETTE[color_index]
        return colors


def build_scatter_layout(result: FitResult, analysis: FitAnalysis) -> ScatterLayout:
    layout = _project_to_plane(result, analysis)
    if not result.model.density:
        return layout
    # The mean of a ring-shaped cluster lies outside it, so each marker moves to the nearest row of its cluster.
    markers, inlier_indices = layout.centers.copy(), np.flatnonzero(analysis.sample_rows.labels < len(layout.centers))
    points, clusters = layout.points[inlier_indices], analysis.sample_rows.labels[inlier_indices]
    squared_distances = np.square((points - markers[clusters]) / [axis.high - axis.low for axis in layout.axes]).sum(
        axis=1
    )
    order = np.argsort(squared_distances, kind="stable")
    unique_clusters, nearest_indices = np.unique(clusters[order], return_index=True)
    markers[unique_clusters] = points[order[nearest_indices]]
    return dataclasses.replace(layout, centers=markers)


def _project_to_plane(result: FitResult, analysis: FitAnalysis) -> ScatterLayout:
    rows, profile = analysis.sample_rows, analysis.profile
    encoding, names, caption = result.model.encoding, [truncate_text(name) for name in result.columns], ""
    year_indices = (
        {column.center_index for column in profile.columns if column.column_type == YEAR_COLUMN} if profile else set()
    )
    if geo_encoder := encoding.find_encoder(GeoEncoder):
        order = [1, 0] if geo_encoder.is_latitude_first else [0, 1]
        return _project_to_map(encoding.decode(rows.points)[:, order], result.centers[:, order])
    if 0 < len(names) <= 2 and not (result.is_sparse or encoding.categorical_columns or encoding.has_unit_norm):
        points, centers = encoding.decode(rows.points), result.centers
        if (indices := find_coordinate_columns(result.columns)) and np.abs(points[:, indices[0]]).max() <= 90:
            return _project_to_map(points[:, indices[::-1]], centers[:, indices[::-1]], wrap_longitude=False)
        if len(names) == 1:
            points = np.c_[points, np.random.default_rng(0).random(len(points))]
            centers, caption = np.c_[centers, np.full(len(centers), 0.5)], "Heights are random, to spread the dots."
    else:
        pca = fit_pca(rows.points, rows.effective_weights, 2)
        padding = (0, 0), (0, 2 - len(pca.explained_variance_ratios))
        points, centers = (np.pad(pca.project_points(features), padding) for features in (rows.points, analysis.means))
        names = []
        caption = (
            f"This flat view shows {format_percent(pca.explained_variance_ratios.sum())} of the variation, "
            "so clusters that overlap here may be apart in other directions."
        )
    all_points, titles = np.concatenate((points, centers)), [*names, "", ""]
    x_axis, y_axis = (
        Axis.from_values(all_points[:, j], titles[j], is_year=j in year_indices, has_ticks=j < len(names))
        for j in range(2)
    )
    return ScatterLayout(points, centers, (x_axis, y_axis), caption)


def _project_to_map(points: np.ndarray, centers: np.ndarray, wrap_longitude: bool = True) -> ScatterLayout:
    """Project (longitude, latitude) pairs onto a map that is true to scale at its middle latitude.

    If `wrap_longitude`, the map's edge is at the largest gap between longitudes.
    """
    all_points = np.concatenate((points, centers))
    if wrap_longitude:
        longitudes = np.sort(all_points[:, 0] % 360)
        west = longitudes[np.diff(longitudes, prepend=longitudes[-1] - 360).argmax()]
        all_points[:, 0] = west + (all_points[:, 0] % 360 - west) % 360
    x_axis, y_axis = Axis.from_values(all_points[:, 0], "longitude"), Axis.from_values(all_points[:, 1], "latitude")
    degree_aspect = SCATTER_ASPECT / math.cos(
        math.radians(min(abs(y_axis.low + y_axis.high) / 2, MAX_MAP_SCALE_LATITUDE))
    )
    height = max(y_axis.high - y_axis.low, (x_axis.high - x_axis.low) / degree_aspect)
    axes = x_axis.to_degree_axis(height * degree_aspect, "WE"), y_axis.to_degree_axis(height, "SN")
    return ScatterLayout(all_points[: len(points)], all_points[len(points) :], axes, "North is up.")


@dataclasses.dataclass(frozen=True)
class RunMetadata:
    """The description of a run that a page displays."""

    input_description: str = ""  # a short list of the input file names
    summary_fields: SummaryFields = dataclasses.field(default_factory=list)
    warnings: Sequence[str] = ()


def render_fit_page(
    fit_output: FitOutput[Any], analysis: FitAnalysis, metadata: RunMetadata, example_columns: Sequence[str] = ()
) -> str:
    """Return the report of a fit. `example_columns` are the passthrough columns whose values may appear."""
    result, profile = fit_output.result, analysis.profile
    marker_caption = "Numbers mark a row near the middle" + " of each cluster" * (
        len(result.sizes) <= MAX_EXPANDED_CARDS
    )
    layout, k = build_scatter_layout(result, analysis), len(result.sizes)
    colors = layout.assign_colors()
    cards = ClusterCards(fit_output, analysis, colors, example_columns)
    unclustered_counts = {
        "outlier": result.outlier_count,
        "skipped row": result.skipped_count,
        "rejected row": result.rejected_count,
    }
    unclustered_text = " and ".join(format_count(count, noun) for noun, count in unclustered_counts.items() if count)
    caption = [
        f"Each dot is one of {format_count(len(analysis.sample_rows), 'sampled row')}",
        ", whatever its weight" * (fit_output.sample.rows.weights is not None),
        f". {marker_caption if result.model.density else 'Numbers mark the centers'}",
        f" of the {len(cards.largest_clusters)} largest clusters, and black dots the others"
        * (k > len(cards.largest_clusters)),
        ", and outliers are gray" * bool(result.outlier_count),
        f". {layout.caption}",
    ]
    scatter_plot = render_scatter_plot(
        layout.points, analysis.sample_rows.labels, layout.centers, layout.axes, colors, cards.largest_clusters
    )
    return render_document(
        f"{format_count(k, 'cluster')} in {format_count(int(result.sizes.sum()), 'row')}",
        render_tag(
            "p",
            f"From {metadata.input_description}. " * bool(metadata.input_description),
            f"In no cluster: {unclustered_text}." * bool(unclustered_text),
        ),
        render_warnings(metadata.warnings),
        render_outcome_section(
            analysis.outcomes, {cluster: cards.render_title(cluster) for cluster in cards.largest_clusters}, colors
        ),
        render_tiles(
            (key_metric.title, key_metric.value, f"{key_metric.explanation[0].upper()}{key_metric.explanation[1:]}.")
            for key_metric in analysis.key_metrics
        ),
        cards.render_overview() if k else None,
        cards.render_expanded_cards() if k else None,
        render_heat_map(profile, cards.largest_clusters) if profile and k > 1 else None,
        render_section(
            "The rows at a glance", render_tag("p", caption), render_tag("figure", scatter_plot, class_="picture")
        ),
        render_core_distance_section(fit_output),
        render_box_plot_section(profile, analysis.inlier_rows, cards.largest_clusters, colors) if profile else None,
        cards.render_other_clusters(),
        _render_run_section(fit_output, analysis, metadata.summary_fields),
    )


def render_sweep_page(scores: Sequence[ClusteringScores], metadata: RunMetadata) -> str:
    k_values = [score.k for score in scores]
    metrics = {
        "Score (higher is better)": [score.auto_k_score for score in scores],
        "Error (SSE)": [score.sse for score in scores],
        "Silhouette (higher is better)": [score.silhouette for score in scores],
        "Calinski-Harabasz (higher is better)": [score.calinski_harabasz for score in scores],
        "Davies-Bouldin (lower is better)": [score.davies_bouldin for score in scores],
    }
    fields = dict(metadata.summary_fields)
    separation, _, explanation = fields.pop("Verdict", "").partition(": ")
    alternatives = f"Alternatives: {fields.pop('Alternatives')}." if "Alternatives" in fields else ""
    key_metrics = [
        ("The choice", fields.pop("Chosen", ""), alternatives),
        ("The verdict there", separation, f"{explanation.capitalize()}."),
        ("The best silhouette is at", fields.pop("Best silhouette", ""), "It tends to favor few clusters."),
    ]
    return render_document(
        f"How many clusters? From {k_values[0]} to {k_values[-1]}",
        render_tag("p", f"From {metadata.input_description}. Each number of clusters, k, was fitted and scored."),
        render_tiles(key_metric for key_metric in key_metrics if key_metric[1]),
        render_warnings(metadata.warnings),
        render_section(
            "The measures for each k",
            render_tag(
                "div",
                [render_line_chart(k_values, values, "k", name) for name, values in metrics.items()],
                class_="panels",
            ),
            render_numeric_table(
                ["k", *(name.partition(" (")[0] for name in metrics)], zip(k_values, *metrics.values())
            ),
        ),
        render_section("What was run", render_summary_fields(fields.items())),
    )


def _render_run_section(fit_output: FitOutput[Any], analysis: FitAnalysis, fields: SummaryFields) -> Element:
    result = fit_output.result
    objective = METHODS[result.model.method].objective_name
    error_chart = render_line_chart(
        range(1, result.round_count + 1), result.round_errors, "round", f"The {objective} by round"
    )
    lines = trees.render_tree(result.tree).splitlines() if result.tree else []
    if len(lines) > MAX_TREE_LINES:
        lines[MAX_TREE_LINES:] = [f"and {len(lines) - MAX_TREE_LINES:,} more lines, which `mrkmeans tree` prints"]
    return render_section(
        "What was run",
        render_summary_fields([*fields, *_build_score_fields(fit_output, analysis)]),
        render_tag("div", error_chart, class_="panels") if result.round_count > 1 else None,
        [render_tag("h4", "Splits and merges"), render_tag("pre", "\n".join(lines))] if lines else None,
    )


def _build_score_fields(fit_output: FitOutput[Any], analysis: FitAnalysis) -> SummaryFields:
    result, statistics, k = (
        fit_output.result,
        fit_output.labeling.report.cluster_statistics,
        len(fit_output.result.sizes),
    )
    if not 1 < k <= MAX_DESCRIBED_CLUSTERS or result.model.density:  # these scores favor convex clusters
        return []
    scorer = ClusteringScorer(
        analysis.inlier_rows.take(slice(None, None, (len(analysis.inlier_rows) - 1) // REPORT_SILHOUETTE_ROWS + 1))
    )
    scores = scorer.compute_scores(
        result.model.centers, statistics.weight_sums[:k], statistics.compute_mean_distances()[:k], result.sse
    )
    silhouette = ("Silhouette", f"{format_number(scores.silhouette, 2)} (from a sample; -1 to 1, higher is better)")
    return [
        *[silhouette] * (10 * k <= REPORT_SILHOUETTE_ROWS),  # each cluster needs several sampled rows
        ("Calinski-Harabasz", f"{format_number(scores.calinski_harabasz, 3)} (higher is better)"),
        ("Davies-Bouldin", f"{format_number(scores.davies_bouldin, 3)} (lower is better)"),
    ]
