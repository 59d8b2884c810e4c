"""The cluster sections of the fit page: the overview table, a card per cluster, the heat map and the box plots."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.encoders.geo import GeoEncoder
from mrkmeans.core.encoders.log_transform import LogEncoder
from mrkmeans.drivers.fit import Exemplar, FitOutput
from mrkmeans.report.analysis import FitAnalysis
from mrkmeans.report.charts import render_box_plot
from mrkmeans.report.cluster_descriptions import (
    MEDIUM_Z_SCORE,
    NUMERIC_COLUMN,
    SMALL_Z_SCORE,
    YEAR_COLUMN,
    CategoryDistribution,
    ClusterProfile,
)
from mrkmeans.report.formatting import format_count, format_number, format_percent, format_rounded_number, truncate_text
from mrkmeans.report.markup import Element, HtmlContent, render_bar, render_section, render_table, render_tag

# The largest clusters have expanded cards. The others have collapsed cards up to MAX_COLLAPSED_CARD_BYTES, and then
# only a title line, up to MAX_CLUSTER_LIST_BYTES.
MAX_EXPANDED_CARDS, MAX_COLLAPSED_CARD_BYTES, MAX_CLUSTER_LIST_BYTES = 30, 600_000, 900_000
MAX_EXAMPLE_DOCUMENT_LENGTH, MAX_CARD_DISTRIBUTIONS = 300, 6
# Separates a column name from its value, with non-breaking spaces.
NAME_VALUE_SEPARATOR = "\u00a0=\u00a0"
MAX_EXAMPLE_NUMERIC_COLUMNS, MAX_EXAMPLE_PASSTHROUGH_COLUMNS, MAX_CARD_CATEGORIES = 4, 12, 4
# A cluster is unstable if the Jaccard similarity to its best match under other seeds is below this (Hennig, 2007).
MIN_STABLE_JACCARD = 0.6
MAX_HEAT_MAP_COLUMNS = 40
# With more clusters than this, the heat map shows colors without numbers.
MAX_ANNOTATED_CLUSTERS = 12
# The absolute z-scores at which the shade changes.
SHADE_THRESHOLDS = (SMALL_Z_SCORE, MEDIUM_Z_SCORE, 1.0)
# The maximum number of boxes. There is one per cluster and column, so this limits the plotted columns.
MAX_BOX_PLOT_BOXES = 480
BOX_PLOT_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


class ClusterCards:
    def __init__(
        self, fit_output: FitOutput[Any], analysis: FitAnalysis, colors: Sequence[str], example_columns: Sequence[str]
    ) -> None:
        """Index the clusters. `example_columns` are the passthrough columns whose values exemplars may show."""
        self._fit, self._analysis, self._colors = fit_output, analysis, colors
        self._example_columns = example_columns[:MAX_EXAMPLE_PASSTHROUGH_COLUMNS]
        self._sizes = fit_output.result.sizes
        weights = fit_output.labeling.report.cluster_statistics.weight_sums[: len(self._sizes)]
        self._weights = [] if fit_output.sample.rows.weights is None else [weights]
        self._fractions = {"rows": self._sizes / self._sizes.sum()}
        if fit_output.sample.rows.weights is not None:
            self._fractions["weight"] = weights / weights.sum()
        self._examples = collections.defaultdict(list)
        for example in fit_output.exemplars:
            self._examples[example.cluster].append(example)
        order = np.argsort(-self._sizes[: len(analysis.descriptions)], kind="stable").tolist()
        self.largest_clusters = sorted(order[:MAX_EXPANDED_CARDS])
        self._other_clusters = sorted(order[MAX_EXPANDED_CARDS:])

    def render_overview(self) -> HtmlContent:
        table_rows = [
            [
                [
                    render_tag("a", self.render_title(cluster), href=f"#cluster-{cluster}"),
                    self._render_size_bar(cluster),
                ],
                f"{self._sizes[cluster]:,}",
                *(format_number(weights[cluster]) for weights in self._weights),
                *(format_percent(fractions[cluster]) for fractions in self._fractions.values()),
            ]
            for cluster in self.largest_clusters
        ]
        title = f"The {len(table_rows)} largest clusters" if self._other_clusters else "Cluster"
        return render_table(
            [title, "Rows", *["Weight"] * len(self._weights), *(f"Share of {unit}" for unit in self._fractions)],
            table_rows,
        )

    def render_expanded_cards(self) -> Element:
        cards = [
            render_tag(
                "div",
                render_tag("h3", self.render_title(cluster)),
                self._render_card(cluster),
                class_="card",
                id=f"cluster-{cluster}",
            )
            for cluster in self.largest_clusters
        ]
        title = f"The {len(cards)} largest clusters" if self._other_clusters else "Each cluster"
        return render_section(title, render_tag("p", self._format_legend()), render_tag("div", cards, class_="cards"))

    def render_other_clusters(self) -> Element | None:
        if not self._other_clusters:
            return None
        lines: list[Element] = []
        byte_count = 0
        for cluster in self._other_clusters:
            line = [self.render_title(cluster), render_tag("small", f" · {format_count(self._sizes[cluster], 'row')}")]
            card = (
                render_tag("div", self._render_card(cluster), class_="card")
                if byte_count < MAX_COLLAPSED_CARD_BYTES
                else None
            )
            lines.append(render_tag("details", render_tag("summary", line), card) if card else render_tag("div", line))
            if (byte_count := byte_count + len(lines[-1].encode())) > MAX_CLUSTER_LIST_BYTES:
                break
        unlisted_count = len(self._sizes) - len(self.largest_clusters) - len(lines)
        truncation_notice = (
            render_tag("p", f"centers.csv has {unlisted_count:,} more, which are not listed here.")
            if unlisted_count
            else None
        )
        return render_section("The other clusters", truncation_notice, render_tag("div", lines, class_="others"))

    def _format_legend(self) -> str:
        encoding, profile = self._fit.result.model.encoding, self._analysis.profile
        conditions_by_sentence = {
            "A card gives the averages in which the cluster differs most from all rows.": profile,
            "For columns that were clustered by their logarithms, they are estimated from a sample of the rows.": (
                profile and encoding.find_encoder(LogEncoder)
            ),
            "Rows were compared by direction, so averages are in standard deviations (σ) from that of all rows.": (
                profile and encoding.has_unit_norm
            ),
            "A category's percentages are of rows, with those of the whole table in brackets.": (
                self._analysis.category_distributions
            ),
            "Typical rows lie nearest to the cluster's center, and are numbered as in the labels.": self._examples,
        }
        return " ".join(text for text, applies in conditions_by_sentence.items() if applies)

    def render_title(self, cluster: int) -> HtmlContent:
        badge = render_tag("span", str(cluster), class_="chip", style=f"border-color:{self._colors[cluster]}")
        return badge, self._analysis.descriptions[cluster].name

    def _render_size_bar(self, cluster: int) -> Element:
        return render_bar(self._sizes[cluster] / self._sizes.max(), self._colors[cluster])

    def _render_card(self, cluster: int) -> HtmlContent:
        fractions_text = ", ".join(
            f"{format_percent(fractions[cluster])} of the {unit}" for unit, fractions in self._fractions.items()
        )
        size_line = render_tag("p", f"{format_count(self._sizes[cluster], 'row')}: {fractions_text}")
        if not self._sizes[cluster]:
            return size_line
        stability, terms = self._analysis.stability, self._analysis.descriptions[cluster].terms
        is_unstable = stability and stability.jaccard_similarities[cluster] < MIN_STABLE_JACCARD
        return [
            size_line,
            render_tag("p", "Other seeds draw this cluster differently.", class_="low") if is_unstable else None,
            _render_labeled_line("Top terms" if self._fit.text_column else "Largest columns", ", ".join(terms))
            if terms
            else None,
            self._render_distinctive_columns(cluster)
            if self._analysis.profile
            else self._render_mean_distance(cluster),
            [
                _render_category_distribution(distribution, cluster)
                for distribution in self._analysis.category_distributions[:MAX_CARD_DISTRIBUTIONS]
            ],
            self._render_exemplars(cluster),
        ]

    def _render_distinctive_columns(self, cluster: int) -> Element | None:
        profile, table_rows = self._analysis.profile, []
        assert profile
        for index in self._analysis.descriptions[cluster].distinctive_columns:
            arrow, css_class = ("▲ ", "high") if profile.z_scores[cluster, index] > 0 else ("▼ ", "low")
            name = render_tag("span", arrow, class_=css_class), profile.columns[index].name
            table_rows.append(
                [name, render_tag("b", profile.format_mean(cluster, index)), profile.format_mean(None, index)]
            )
        return render_table(["", "Here", "All rows"], table_rows) if table_rows else None

    def _render_mean_distance(self, cluster: int) -> Element:
        """Render the mean distance to the center, for a fit that has no column profile."""
        encoding, statistics = self._fit.result.model.encoding, self._fit.labeling.report.cluster_statistics
        overall_distance = statistics.distance_sums[:-1].sum() / statistics.weight_sums[:-1].sum()
        cluster_text, overall_text = (
            format_rounded_number(float(encoding.to_reported_distances(distance**2)), 2)
            for distance in (statistics.compute_mean_distances()[cluster], overall_distance)
        )
        unit = " km" * bool(encoding.find_encoder(GeoEncoder))
        return _render_labeled_line(
            "Distance to the center", f"about {cluster_text}{unit}, against {overall_text}{unit} for all rows"
        )

    def _render_exemplars(self, cluster: int) -> HtmlContent:
        examples, medoids = self._examples.get(cluster), self._fit.result.medoids
        if not examples:
            return None
        lines = []
        for example in examples:
            is_medoid = bool(medoids) and medoids[cluster]["row"] == example.row_index
            fields = self._format_example_fields(example)
            lines.append((f"Row {example.row_index}{' (the medoid)' * is_medoid}", fields))
        if not any(fields for _, fields in lines):
            return _render_labeled_line("Typical rows", ", ".join(label.removeprefix("Row ") for label, _ in lines))
        return render_tag("h4", "Typical rows"), [
            render_tag("p", f"{label}: ", "; ".join(fields)) for label, fields in lines
        ]

    def _format_example_fields(self, example: Exemplar) -> list[str]:
        """Return `name = value` for the --show columns, and then for the most distinctive clustered columns."""
        fit_output, profile, passthrough_values = self._fit, self._analysis.profile, example.passthrough_values
        names = [
            name
            for name in dict.fromkeys([*self._example_columns, *fit_output.result.model.encoding.categorical_columns])
            if name in passthrough_values and name != fit_output.text_column
        ]
        fields = [
            f"{truncate_text(name)}{NAME_VALUE_SEPARATOR}{truncate_text(passthrough_values[name] or '(blank)')}"
            for name in names[:MAX_EXAMPLE_PASSTHROUGH_COLUMNS]
        ]
        if fit_output.text_column and fit_output.text_column in self._example_columns:
            fields.append(
                f"“{truncate_text(passthrough_values[fit_output.text_column] or '', MAX_EXAMPLE_DOCUMENT_LENGTH)}”"
            )
        elif fit_output.result.model.encoding.find_encoder(GeoEncoder):
            fields += [
                f"{truncate_text(name)}{NAME_VALUE_SEPARATOR}{value:.4f}"
                for name, value in zip(fit_output.result.columns, example.values)
            ]
        elif profile:
            order = dict.fromkeys(
                [
                    *self._analysis.descriptions[example.cluster].distinctive_columns,
                    *profile.ranked_indices[:MAX_EXAMPLE_NUMERIC_COLUMNS],
                ]
            )
            numeric_columns = [
                column for i in order if (column := profile.columns[i]).center_index < len(fit_output.result.columns)
            ]
            for column in numeric_columns[:MAX_EXAMPLE_NUMERIC_COLUMNS]:
                value = float(example.values[column.center_index])
                value_text = "(blank)" if math.isnan(value) else column.format_value(value)
                fields.append(f"{column.name}{NAME_VALUE_SEPARATOR}{value_text}")
        return fields


def _render_labeled_line(name: str, text: str) -> Element:
    return render_tag("p", render_tag("b", f"{name}: "), text)


def _render_category_distribution(distribution: CategoryDistribution, cluster: int) -> Element | None:
    fractions = distribution.fractions[cluster].tolist()
    top_indices = [
        i for i in sorted(range(len(fractions)), key=lambda j: -fractions[j])[:MAX_CARD_CATEGORIES] if fractions[i]
    ]
    texts = (
        f"{distribution.categories[i]} {format_percent(fractions[i])} "
        f"({format_percent(distribution.overall_fractions[i])})"
        for i in top_indices
    )
    return _render_labeled_line(distribution.column, ", ".join(texts)) if top_indices else None


def render_heat_map(profile: ClusterProfile, clusters: Sequence[int]) -> Element:
    indices = profile.ranked_indices[:MAX_HEAT_MAP_COLUMNS].tolist()
    texts = {(cluster, index): profile.format_mean(cluster, index) for cluster in clusters for index in indices}
    is_annotated = len(clusters) <= MAX_ANNOTATED_CLUSTERS

    def render_cell(cluster: int, index: int) -> Element:
        z_score, text = round(float(profile.z_scores[cluster, index]), 6), texts[cluster, index]
        shade = int(np.sign(z_score)) * sum(abs(z_score) >= threshold for threshold in SHADE_THRESHOLDS)
        sign = ("+" if shade > 0 else "−") * (abs(shade) > 1)  # for grayscale printing
        return render_tag("td", text if is_annotated else sign, class_=f"h{shade}", title=text)

    header = [render_tag("th", name) for name in ["Cluster", *map(str, clusters), *["All rows"] * is_annotated]]
    table_rows = [
        render_tag(
            "tr",
            render_tag("th", profile.columns[index].name),
            [render_cell(cluster, index) for cluster in clusters],
            render_tag("td", profile.format_mean(None, index)) if is_annotated else None,
        )
        for index in indices
    ]
    table = render_tag("table", render_tag("thead", render_tag("tr", header)), table_rows, class_="heat")
    subject = "each cluster" if len(clusters) == len(profile.means) else f"the {len(clusters)} largest clusters"
    legend_labels = {-3: "far below", -1: "below", 0: "average", 1: "above", 3: "far above"}
    return render_section(
        "The clusters side by side",
        render_tag("p", f"The averages of {subject}. ", _describe_column_selection(len(indices), len(profile.columns))),
        render_tag(
            "p", [render_tag("span", label, class_=f"h{shade}") for shade, label in legend_labels.items()], class_="key"
        ),
        render_tag("div", table, class_="wide"),
    )


def render_box_plot_section(
    profile: ClusterProfile, rows: Rows, clusters: Sequence[int], colors: Sequence[str]
) -> Element | None:
    """Render a box plot per numeric column. `rows` correspond to `profile.sample_values`."""
    numeric_indices = [
        index
        for index in profile.ranked_indices.tolist()
        if profile.columns[index].column_type in (NUMERIC_COLUMN, YEAR_COLUMN)
    ]
    masks_by_cluster = {cluster: mask for cluster in clusters if (mask := rows.labels == cluster).any()}
    if not (numeric_indices and masks_by_cluster):
        return None
    indices = numeric_indices[: min(MAX_HEAT_MAP_COLUMNS, MAX_BOX_PLOT_BOXES // len(masks_by_cluster))]
    quantiles = np.array(
        [
            _compute_weighted_quantiles(profile.sample_values[mask][:, indices], rows.effective_weights[mask])
            for mask in masks_by_cluster.values()
        ]
    )
    labels_and_colors = [(str(cluster), colors[cluster]) for cluster in masks_by_cluster]
    charts = [
        render_box_plot(
            quantiles[:, :, j],
            labels_and_colors,
            profile.columns[index].name,
            profile.columns[index].column_type == YEAR_COLUMN,
        )
        for j, index in enumerate(indices)
    ]
    text = (
        "In each cluster, the box holds the middle half of the sampled rows, and the line 90%. The tick is the median. "
    )
    panels = render_tag("div", charts, class_="panels")
    return render_section(
        "How much the rows vary",
        render_tag("p", text, _describe_column_selection(len(indices), len(numeric_indices))),
        panels,
    )


def _describe_column_selection(selected_count: int, total_count: int) -> str:
    if selected_count < total_count:
        return f"These are the {selected_count} of {total_count:,} columns that best tell the clusters apart."
    return "The columns that best tell the clusters apart come first." * (selected_count > 1)


def _compute_weighted_quantiles(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (5, m): per column, the smallest values with BOX_PLOT_QUANTILES of the weight at or below them."""
    order = values.argsort(axis=0, kind="stable")
    cumulative_fractions = np.round(weights[order].cumsum(axis=0) / weights.sum(), 9)
    indices = np.array([(cumulative_fractions < quantile).sum(axis=0) for quantile in BOX_PLOT_QUANTILES])
    return np.take_along_axis(np.take_along_axis(values, order, 0), indices, 0)
