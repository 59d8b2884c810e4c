"""How the --profile columns differ between the clusters, for the summary and the top of the report."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mrkmeans.core.drift.statistics import MAX_COUNTED_CATEGORIES
from mrkmeans.drivers.fit import FitOutput
from mrkmeans.report.cluster_descriptions import MIN_ANONYMOUS_ROWS, CategoryDistribution
from mrkmeans.report.cluster_table import compute_column_means
from mrkmeans.report.formatting import format_number, format_percent, truncate_text
from mrkmeans.report.markup import Element, HtmlContent, render_bar, render_section, render_table, render_tag

# A profiled column shows this many categories: those whose fractions differ most between the clusters.
MAX_OUTCOME_CATEGORIES = 3


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A numeric column's mean, or one category's fraction of the rows."""

    column: str
    name: str
    values: np.ndarray  # (k,); NaN for a cluster without values, or with fewer than MIN_ANONYMOUS_ROWS rows
    overall_value: float
    format_value: Callable[[float], str]

    def describe_range(self) -> str:
        low, high = int(np.nanargmin(self.values)), int(np.nanargmax(self.values))
        if low == high:
            if self.format_value(self.values[low]) == (overall_text := self.format_value(self.overall_value)):
                return f"{self.name} is {overall_text} overall"
            return f"{self.name} is {self.format_value(self.values[low])} in cluster {low} ({overall_text} overall)"
        return (
            f"{self.name} runs from {self.format_value(self.values[low])} in cluster {low} to "
            f"{self.format_value(self.values[high])} in cluster {high} "
            f"({self.format_value(self.overall_value)} overall)"
        )


def build_outcomes(
    fit_output: FitOutput[Any], columns: Sequence[str], distributions: Sequence[CategoryDistribution]
) -> list[Outcome]:
    if not columns:
        return []
    result, means, outcomes = fit_output.result, compute_column_means(fit_output), []
    column_sums, mask = (
        dict(fit_output.labeling.report.column_sums),
        np.where(result.sizes < MIN_ANONYMOUS_ROWS, np.nan, 1),
    )
    for column in columns:
        name = truncate_text(column)
        distribution = next((entry for entry in distributions if entry.column == name), None)
        if column in means:
            weights = column_sums[column][1][:-1] if column in column_sums else result.weights
            assert weights is not None and result.weights is not None
            overall_mean = np.nansum(means[column] * weights) / (weights.sum() or 1)
            is_flag = distribution and set(distribution.categories) == {"0", "1"}
            formatter = format_percent if is_flag else format_number
            # The mean of a few values would disclose them. With --weight, their count is an estimate.
            is_anonymous = weights * result.sizes >= MIN_ANONYMOUS_ROWS * np.maximum(result.weights, 1e-300)
            values = np.where(is_anonymous, means[column], np.nan)
            outcomes.append(Outcome(column, f"Mean {name}", values, overall_mean, formatter))
        elif distribution:
            fractions, overall_fractions = distribution.fractions, distribution.overall_fractions
            # Of two categories, the rarer one implies the other.
            is_binary = len(overall_fractions) == 2
            variances = result.sizes @ np.square(fractions - overall_fractions)
            outcomes += [
                Outcome(
                    column,
                    f"{name}={distribution.categories[i]}",
                    fractions[:, i] * mask,
                    overall_fractions[i],
                    format_percent,
                )
                for i in ([1] if is_binary else np.argsort(-variances, kind="stable")[:MAX_OUTCOME_CATEGORIES])
            ]
    return [outcome for outcome in outcomes if not np.isnan(outcome.values).all()]


def get_outcome_warnings(columns: Sequence[str], outcomes: Sequence[Outcome]) -> list[str]:
    """Return a warning for each of the --profile `columns` that has no outcome."""
    return [
        f"--profile omits {truncate_text(column)!r}: it needs numbers, or from 2 to {MAX_COUNTED_CATEGORIES} "
        f"categories, and shows no category or cluster of under {MIN_ANONYMOUS_ROWS} rows."
        for column in columns
        if all(outcome.column != column for outcome in outcomes)
    ]


def render_outcome_section(
    outcomes: Sequence[Outcome], titles: dict[int, HtmlContent], colors: Sequence[str]
) -> Element | None:
    """Render one table per outcome, with the clusters in `titles` in descending order of value."""

    def render_outcome(outcome: Outcome) -> Element:
        values = np.nan_to_num(outcome.values)
        lengths = (values - min(values.min(), 0)) / (max(values.max(), 0) - min(values.min(), 0) or 1)
        table_rows = [
            [
                [titles[cluster], render_bar(lengths[cluster], colors[cluster])],
                outcome.format_value(outcome.values[cluster]),
            ]
            for cluster in sorted(titles, key=lambda cluster: -values[cluster])
        ]
        return render_tag(
            "div", render_tag("h3", outcome.describe_range()), render_table([], table_rows), class_="card"
        )

    cards = render_tag("div", map(render_outcome, outcomes), class_="cards outcomes")
    return render_section("How the profiled columns differ", cards) if outcomes else None
