"""Options that depend on the table: those that `--preprocess auto` chooses, and the reference date of --dates.

They are resolved from a *survey*, a pass that only computes statistics. The fit then runs as if they had been given.
"""

import csv
import dataclasses
import datetime
import io
import shlex
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from mrkmeans.core.data.table_statistics import StatisticsSpec, TableStatistics
from mrkmeans.core.encoders.column_statistics import ColumnHistograms, ColumnMinima, HistogramAggregator
from mrkmeans.core.encoders.geo import find_coordinate_columns
from mrkmeans.core.encoders.log_transform import is_skewed
from mrkmeans.core.text.tokens import ColumnTokenFrequencies
from mrkmeans.errors import UserError
from mrkmeans.formats.schema.dates import EPOCH_DATE
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.options.commands import OPTION_DECLARATIONS
from mrkmeans.options.fit import FitOptions
from mrkmeans.options.read import ReadOptions, copy_read_options, to_string_tuple

# A column with more than this fraction of missing values is passed through.
MAX_MISSING_FRACTION = 0.5
# So is a categorical column in which one category has more than this fraction, since the rest would lie far away.
MAX_CATEGORY_FRACTION = 0.9
# The value of --clip, in standard deviations.
AUTO_CLIP = 3

# Reads the table with the given options. It returns the schema, and a function that computes statistics.
type TableSurvey = Callable[[ReadOptions], tuple[Schema, Callable[[StatisticsSpec], TableStatistics]]]


def resolve_table_options(
    options: FitOptions, read_options: ReadOptions, explicit_options: Collection[str], survey_table: TableSurvey
) -> dict[str, Any]:
    """Return the chosen values by option name. No option in `explicit_options` changes, but `keep` may grow."""
    is_auto, needs_date = options.preprocess == "auto", read_options.dates and not read_options.reference_date
    if not (is_auto or needs_date):
        return {}
    # Naming the columns leaves only their encoding to be chosen.
    selects_columns = is_auto and not read_options.columns and read_options.text is None
    selects_categories = selects_columns and "categories" not in explicit_options
    survey_options = dataclasses.replace(copy_read_options(read_options), missing="mean") if is_auto else read_options
    schema, compute_statistics = survey_table(
        dataclasses.replace(survey_options, categories="auto") if selects_categories else survey_options
    )
    if schema.sparse_width or schema.text_column is not None:
        return {}
    d = len(schema.columns)
    statistics = compute_statistics(
        StatisticsSpec(
            aggregators=(ColumnMinima(np.full(d, np.nan)), *[HistogramAggregator(d, False)] * is_auto), is_survey=True
        )
    )
    choices = _choose_encodings(options, schema, statistics, selects_columns, selects_categories) if is_auto else {}
    keep = [*to_string_tuple(read_options.keep), *choices["keep"]] if choices.get("keep") else None
    choices = {name: value for name, value in choices.items() if value and name not in explicit_options}
    if keep:
        choices["keep"] = keep
    if choices.get("scale", options.scale) == "none":
        choices.pop("clip", None)
    if needs_date:
        days_before_epoch = np.fmin.reduce(statistics.get_aggregate(ColumnMinima).values[-len(schema.date_columns) :])
        if np.isnan(days_before_epoch):
            raise UserError("the columns in --dates have no dates.")
        choices["reference_date"] = str(
            datetime.date.fromisoformat(EPOCH_DATE) - datetime.timedelta(int(days_before_epoch))
        )
    return choices


def _choose_encodings(
    options: FitOptions, schema: Schema, statistics: TableStatistics, selects_columns: bool, selects_categories: bool
) -> dict[str, Any]:
    histograms = dict(zip(schema.columns, statistics.get_aggregate(ColumnHistograms).columns))
    min_weight = (1 - MAX_MISSING_FRACTION) * float(statistics.total_weight)
    mostly_missing_names = [
        name
        for name, histogram in histograms.items()
        if histogram.weights.sum() < min_weight and name not in schema.date_columns
    ]
    keep = (
        mostly_missing_names
        if selects_columns and schema.sources and len(mostly_missing_names) < len(histograms)
        else []
    )
    columns, categories = tuple(name for name in histograms if name not in keep), []
    if selects_categories and schema.categorical_columns:
        for name, counts in zip(schema.categorical_columns, statistics.get_aggregate(ColumnTokenFrequencies).columns):
            ((category, count),) = counts.get_most_common(1).items()
            if (
                count
                <= (MAX_CATEGORY_FRACTION if category else MAX_MISSING_FRACTION) * counts.row_counts_by_depth.sum()
            ):
                categories.append(name)
    is_coordinate_pair = len(columns) == 2 and find_coordinate_columns(columns) and options.allows_geo_detection
    if options.metric == "geo" or (is_coordinate_pair and not categories):
        return {"keep": keep, "missing": "skip"}
    choices: dict[str, Any] = {"keep": keep, "categories": categories, "missing": "median"}
    # The elements of a vector already share one scale.
    if columns and not columns[0].endswith("[0]"):
        log_columns = [
            name
            for name in columns
            if len(histograms[name].bins) and name not in schema.date_columns and is_skewed(histograms[name])
        ]
        choices |= {"log": log_columns, "scale": "standard", "clip": AUTO_CLIP}
    return choices


def format_flags(choices: Mapping[str, Any]) -> str:
    """Return the command-line arguments that repeat `choices`."""

    def format_flag(name: str, value: Any) -> str:
        if isinstance(value, list):
            csv.writer(stream := io.StringIO(), lineterminator="").writerow(value)
            value = stream.getvalue()
        separator = "=" if str(value).startswith("-") else " "
        return f"{OPTION_DECLARATIONS[name].flag}{separator}{shlex.quote(str(value))}"

    return " ".join(format_flag(name, value) for name, value in choices.items())
