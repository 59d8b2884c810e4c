"""A drift comparison as sentences, as the fields of drift.json, and as the HTML report of `predict`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mrkmeans.core.drift.comparison import DriftChange, DriftComparison, compute_cohens_h, compute_fraction
from mrkmeans.core.drift.profile import ColumnDistributions, get_categorical_columns
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.report.formatting import format_count, format_number, format_percent, truncate_text
from mrkmeans.report.markup import (
    GRAY,
    PALETTE,
    HtmlContent,
    SummaryFields,
    render_bar,
    render_document,
    render_section,
    render_summary_fields,
    render_table,
    render_tag,
    render_warnings,
)

CHECKS_REQUIRING_PROFILE = ("distances", "means and spreads", "blanks", "levels")
# The maximum number of rows in a list or table. drift.json has all the reasons, clusters and columns.
MAX_DRIFT_TABLE_ROWS = 40


def describe_drift_changes(comparison: DriftComparison) -> list[str]:
    """Return one sentence per change."""
    feature_indices = {name: index for index, name in enumerate(comparison.feature_names)}
    return [_describe_change(change, comparison, feature_indices) for change in comparison.changes]


def get_drift_warnings(comparison: DriftComparison) -> list[str]:
    if comparison.baseline:
        return []
    return [
        "Only the cluster sizes were compared. Distances, means, spreads, missing values and categories need "
        "a profile of the training rows, which an older or edited model lacks. "
        "Fit again, with --init MODEL to keep its clusters."
    ]


def build_drift_json_fields(comparison: DriftComparison, columns: tuple[str, ...]) -> dict[str, Any]:
    """Return the fields of drift.json. `columns` are the model's numeric columns."""
    fractions = (
        compute_fraction(sizes, sizes.sum()) for sizes in (comparison.baseline_sizes, comparison.current_sizes)
    )
    fields: dict[str, Any] = {
        "drifted": bool(comparison.changes),
        "reasons": describe_drift_changes(comparison),
        "not_compared": () if comparison.baseline else CHECKS_REQUIRING_PROFILE,
        "moves": list(map(_serialize_change, comparison.changes)),
        "shares": _build_pair_fields(*fractions),
    }
    if (baseline := comparison.baseline) and (current := comparison.current):
        fields["rows"] = _build_pair_fields(baseline.row_count, current.row_count)
        if baseline.distance_distribution and current.distance_distribution:
            fields["distances"] = _build_moment_fields(baseline.distance_distribution, current.distance_distribution, 0)
        missing_fractions = zip(
            baseline.missing_counts / baseline.row_count, current.missing_counts / current.row_count
        )
        fields["blanks"] = {name: _build_pair_fields(*pair) for name, pair in zip(columns, missing_fractions)}
        if baseline.feature_distributions and current.feature_distributions:
            fields["columns"] = {
                name: _build_moment_fields(baseline.feature_distributions, current.feature_distributions, j)
                for j, name in enumerate(comparison.feature_names)
            }
    return fields


def _serialize_change(change: DriftChange) -> dict[str, Any]:
    fields = {
        "kind": change.change_type,
        "was": change.baseline,
        "now": change.current,
        "column": change.column,
        "level": change.category,
        "cluster": change.cluster,
        "cut": change.threshold,
    }
    return {key: value for key, value in fields.items() if value is not None}


def get_mean_and_deviation(distributions: ColumnDistributions, index: int) -> tuple[float, float]:
    """Return the mean and standard deviation of column `index`. Both are NaN if all its values are missing."""
    if not distributions.counts[index]:
        return np.nan, np.nan
    return distributions.means[index], distributions.standard_deviations[index]


def _build_pair_fields(baseline: Any, current: Any) -> dict[str, Any]:
    return {"was": baseline, "now": current}


def _build_moment_fields(baseline: ColumnDistributions, current: ColumnDistributions, index: int) -> dict[str, Any]:
    means, deviations = zip(get_mean_and_deviation(baseline, index), get_mean_and_deviation(current, index))
    return {"mean": _build_pair_fields(*means), "spread": _build_pair_fields(*deviations)}


def _format_column_value(value: float) -> str:
    """Format a column's value. A four-digit value may be a year, so it gets no thousands separator."""
    return format_number(value).replace(",", "" if abs(value) < 9999.5 else ",")


def _describe_change(change: DriftChange, comparison: DriftComparison, feature_indices: dict[str, int]) -> str:
    name = _format_name(change.column)
    fractions_text = (
        f"{format_percent(change.current)} of the rows, against {format_percent(change.baseline)} in training"
    )
    if change.change_type == "column":
        baseline = comparison.baseline and comparison.baseline.feature_distributions
        current = comparison.current and comparison.current.feature_distributions
        assert baseline and current and change.threshold is not None
        baseline_mean, baseline_deviation = get_mean_and_deviation(baseline, feature_indices[str(change.column)])
        current_mean, current_deviation = get_mean_and_deviation(current, feature_indices[str(change.column)])
        return (
            f"{name} has moved: mean {_format_column_value(current_mean)} "
            f"against {_format_column_value(baseline_mean)}, spread {format_number(current_deviation)} "
            f"against {format_number(baseline_deviation)}. "
            f"It is above {_format_column_value(change.threshold)} in {fractions_text}."
        )
    return {
        "blanks": f"{name} is missing in {fractions_text}.",
        "unseen": f"{name} has categories that the model has not seen in {format_percent(change.current)} of the rows.",
        "rare": f"{name} has rare or unseen categories in {fractions_text}.",
        "level": f"{name} is {_format_name(change.category)} in {fractions_text}.",
        "cluster": f"Cluster {change.cluster} has {_describe_trend(change)}: it holds {fractions_text}.",
        "noise": f"The noise has {_describe_trend(change)}: it is {fractions_text}.",
        "distance": f"Rows lie farther from their centers, most often from that of cluster {change.cluster}, which may "
        f"hide a new group. The distance is above {format_number(change.threshold or 0, 3)} in {fractions_text}.",
    }[change.change_type]


def _describe_trend(change: DriftChange) -> str:
    return "grown" if change.current > change.baseline else "shrunk" if change.current else "vanished"


def _format_name(text: str | None) -> str:
    """Truncate user `text`, and quote it if it is empty or unprintable, since it may contain terminal escape codes."""
    text = truncate_text(text or "")
    return text if text and text.isprintable() else repr(text)


def render_drift_page(
    comparison: DriftComparison, result: FitResult, fields: SummaryFields, warnings: Sequence[str]
) -> str:
    reasons = describe_drift_changes(comparison)
    no_drift_title = (
        "The new rows are like the training rows"
        if comparison.baseline
        else "The relative cluster sizes have not changed"
    )
    row_count_text = format_count(int(comparison.current_sizes.sum()), "new row")
    criteria_text = "A change is listed only if it is too large to be chance, and large enough to matter."
    return render_document(
        "The new rows have drifted" if reasons else no_drift_title,
        render_tag("p", f"{row_count_text} went into the model's clusters. {criteria_text}"),
        render_warnings(warnings),
        render_section(
            "What moved",
            render_tag("ul", [render_tag("li", text) for text in reasons[:MAX_DRIFT_TABLE_ROWS]]),
            _render_truncation_notice(len(reasons)),
        )
        if reasons
        else None,
        _render_cluster_section(comparison, len(result.sizes)),
        _render_column_section(comparison, result.columns),
        _render_category_section(comparison, result),
        render_section("What was run", render_summary_fields(fields)),
    )


def _render_cluster_section(comparison: DriftComparison, k: int) -> HtmlContent:
    changed_clusters = {change.cluster for change in comparison.changes if change.change_type in ("cluster", "noise")}
    names = [(f"Cluster {cluster}", cluster in changed_clusters) for cluster in range(k)]
    names += [("Noise", None in changed_clusters)] * (len(comparison.baseline_sizes) - k)
    baseline, current = (
        compute_fraction(sizes, sizes.sum()) for sizes in (comparison.baseline_sizes, comparison.current_sizes)
    )
    text = "Gray bars are the training rows, and blue bars the new rows."
    profiles = filter(None, (comparison.baseline, comparison.current))
    if distributions := [profile.distance_distribution for profile in profiles if profile.distance_distribution]:
        baseline_mean, current_mean = (
            format_number(get_mean_and_deviation(distribution, 0)[0], 3) for distribution in distributions
        )
        text += f" The mean distance to a center is {current_mean}, where {baseline_mean} was expected."
    return render_section(
        "Relative cluster sizes", render_tag("p", text), _render_fraction_table("Cluster", names, baseline, current)
    )


def _render_column_section(comparison: DriftComparison, columns: tuple[str, ...]) -> HtmlContent:
    baseline, current = comparison.baseline, comparison.current
    if not (baseline and current and baseline.feature_distributions and current.feature_distributions):
        return None
    changed_columns = {change.column for change in comparison.changes}
    missing_fractions = dict(
        zip(columns, zip(baseline.missing_counts / baseline.row_count, current.missing_counts / current.row_count))
    )
    rows = []
    order = sorted(
        range(len(comparison.feature_names)), key=lambda j: comparison.feature_names[j] not in changed_columns
    )
    for index in order[:MAX_DRIFT_TABLE_ROWS]:
        name = comparison.feature_names[index]
        pairs = zip(
            get_mean_and_deviation(baseline.feature_distributions, index),
            get_mean_and_deviation(current.feature_distributions, index),
        )
        cells = [_render_value_pair(*map(_format_column_value, pair)) for pair in pairs]
        rows.append(
            [
                _render_name(name, name in changed_columns),
                *cells,
                _render_value_pair(*map(format_percent, missing_fractions[name])) if name in missing_fractions else "",
            ]
        )
    text = render_tag("p", "Each value is that of the new rows, with that of the training rows below it.")
    return render_section(
        "Columns",
        text,
        render_table(("Column", "Mean", "Spread", "Missing"), rows),
        _render_truncation_notice(len(comparison.feature_names)),
    )


def _render_category_section(comparison: DriftComparison, result: FitResult) -> HtmlContent:
    baseline, current, tables = comparison.baseline, comparison.current, []
    if not (baseline and current and baseline.category_counts):
        return None
    columns = get_categorical_columns(result.model)[:MAX_DRIFT_TABLE_ROWS]
    for column, baseline_counts, current_counts in zip(columns, baseline.category_counts, current.category_counts):
        changed_categories = {change.category for change in comparison.changes if change.column == column.name}
        names = [(label, label in changed_categories) for label in column.category_labels[: len(column.categories)]]
        names.append(("(rare or unseen)", None in changed_categories))
        tables.append(
            _render_fraction_table(
                truncate_text(column.name),
                names,
                baseline_counts[:-1] / baseline.row_count,
                current_counts[:-1] / current.row_count,
            )
        )
    return render_section("Categories", tables)


def _render_fraction_table(
    title: str, names: Sequence[tuple[str, bool]], baseline: np.ndarray, current: np.ndarray
) -> HtmlContent:
    """Render a row per (name, has_changed) in `names`. If there are too many, keep those that changed most."""
    max_fraction = max(baseline.max(), current.max()) or 1
    order = np.lexsort((-np.abs(compute_cohens_h(baseline, current)), [not has_changed for _, has_changed in names]))
    rows = [
        [
            _render_name(*names[j]),
            _render_bar_pair(baseline[j] / max_fraction, current[j] / max_fraction),
            format_percent(baseline[j]),
            format_percent(current[j]),
        ]
        for j in np.sort(order[:MAX_DRIFT_TABLE_ROWS])
    ]
    return render_tag(
        "figure",
        render_table((title, "", "Training", "New"), rows, 2),
        _render_truncation_notice(len(names)),
        style="margin-bottom:1em",
    )


def _render_bar_pair(baseline: float, current: float) -> HtmlContent:
    return render_tag(
        "div",
        render_bar(baseline, GRAY),
        render_bar(current, PALETTE[0]),
        style="width:min(30vw,420px);display:grid;gap:2px",
    )


def _render_name(name: str, has_changed: bool) -> HtmlContent:
    return render_tag("b", f"{truncate_text(name)} (moved)", class_="high") if has_changed else truncate_text(name)


def _render_value_pair(baseline: str, current: str) -> HtmlContent:
    return current, render_tag("br"), render_tag("small", baseline)


def _render_truncation_notice(row_count: int) -> HtmlContent:
    return (
        render_tag("p", f"{MAX_DRIFT_TABLE_ROWS} of {row_count:,} are shown. Those that changed take priority.")
        if row_count > MAX_DRIFT_TABLE_ROWS
        else None
    )
