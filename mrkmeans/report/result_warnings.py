"""Warnings about a result. A warning states a cause only if the run has confirmed it."""

import math
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from mrkmeans.core.auto_k.reorganization import NO_CLUSTERS, SelectionEvidence
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.core.encoders.column_statistics import HistogramAggregator
from mrkmeans.core.encoders.cosine import CosineEncoder
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.encoders.geo import GeoEncoder, find_coordinate_columns
from mrkmeans.core.encoders.log_transform import LogEncoder, get_log_column_indices, is_skewed
from mrkmeans.core.encoders.one_hot import OneHotEncoder
from mrkmeans.core.encoders.standard_scale import StandardScaleEncoder
from mrkmeans.core.methods.registry import METHODS
from mrkmeans.core.text.tokens import ColumnTokenFrequencies
from mrkmeans.drivers.fit import FitOutput
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.formats.schema.roles import has_id_distribution
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.options.fit import FitOptions
from mrkmeans.options.read import ReadOptions, to_string_tuple
from mrkmeans.report.summary import format_name_list, get_escaped_formula_warnings
lazy from mrkmeans.drivers.sweep import SweepResult

# A column with more than this fraction of the variance dominates the others.
DOMINANT_COLUMN_WARNING_FRACTION = 0.9
VARIANCE_SAMPLE_ROWS = 4096
# A cluster is near-empty if its size is at most this fraction of the mean cluster size.
NEAR_EMPTY_CLUSTER_FRACTION = 0.05
# A center is in a column's tail if its value exceeds this quantile of the column.
TAIL_QUANTILE = 0.98
# A table with more columns is assumed to contain pixels or embeddings, and is not checked for skewness.
MAX_SKEW_CHECK_COLUMNS = 200


def get_fit_warnings(fit_output: FitOutput[Any], requested_k: object) -> list[str]:
    """Return the warnings about a fit, where `requested_k` is the value of -k."""
    result, warnings = fit_output.result, []
    model, k = result.model, len(result.centers)
    if isinstance(requested_k, int) and k < requested_k:
        reason = (
            _describe_distinct_point_count(k, model.encoding)
            if result.converged
            else "The run stopped before every center was initialized"
        )
        warnings.append(f"{reason}, so there are {k:,} clusters, not {requested_k:,}.")
    if empty_clusters := [str(cluster) for cluster in np.flatnonzero(result.sizes == 0)]:
        warnings.append(f"No row has these clusters as its nearest: {format_name_list(empty_clusters)}.")
    if result.reached_max_k:
        warnings.append(f"The --max-k limit was reached: without it k would be above {k:,}.")
    if k == 1:
        warnings += _suggest_alternative_k(result.evidence)
    rows = fit_output.sample.draw_subsample(VARIANCE_SAMPLE_ROWS, stratified=False)
    if not k:
        warnings.append(
            "No row has --min-rows within --eps, so all are noise. The report's curve shows what eps would do."
        )
    elif result.outlier_count:
        rows = rows.take(fit_output.assign_clusters(rows) < k)
    warnings += _get_skew_warnings(fit_output, rows) + _get_dominant_column_warnings(
        rows, model.encoding, result.columns
    )
    return (
        warnings
        + _get_rare_category_warnings(model.encoding)
        + get_escaped_formula_warnings(fit_output.labeling.report)
    )


def get_input_warnings(
    schema: Schema,
    encoding: Encoding,
    options: FitOptions,
    read_options: ReadOptions,
    profiled_columns: Sequence[str] = (),
) -> list[str]:
    """Return warnings for an `auto` option that selected no column, and recommendations of options for the columns."""
    warnings = []
    if to_string_tuple(options.log) and not encoding.find_encoder(LogEncoder):
        warnings.append("--log auto found no column of skewed values, so no logarithm was taken.")
    if to_string_tuple(read_options.categories) and not schema.categorical_columns:
        warnings.append(
            "--categories auto found no column of text with few values. Name the categories, if there are any."
        )
    if schema.text_column is not None or schema.sparse_width or encoding.find_encoder(GeoEncoder):
        return warnings
    if options.metric == "auto" and (indices := find_coordinate_columns(schema.columns)):
        warnings.append(
            f"{format_name_list([schema.columns[j] for j in indices])} were clustered with the Euclidean metric. "
            "To measure along the Earth's surface, name just those two in --columns, and pass --metric geo."
        )
    unused_columns = [name for name in schema.low_cardinality_columns if name not in profiled_columns]
    if unused_columns and options.preprocess != "auto":  # which has already considered them
        remedy = "Adding it to --categories" if schema.categorical_columns else "--categories auto"
        warnings.append(
            f"{format_name_list(unused_columns)}: text with few values was passed through. "
            f"{remedy} would cluster it too, and --show would add it to the report."
        )
    return warnings


def get_unseen_category_warnings(unseen_categories: dict[str, dict[str, int]]) -> list[str]:
    """Return the warnings of `predict` for the result of `count_unseen_categories`."""
    return [
        f"{format_name_list([column])} has categories that the model has not seen, "
        f"in {sum(row_counts.values()):,} of the rows: {format_name_list(list(row_counts))}. "
        "They are encoded as the training distribution."
        for column, row_counts in unseen_categories.items()
    ]


def count_unseen_categories(encoding: Encoding, statistics: TableStatistics) -> dict[str, dict[str, int]]:
    encoder = encoding.find_encoder(OneHotEncoder)
    columns_and_counts = (
        zip(encoder.categorical_columns, statistics.get_aggregate(ColumnTokenFrequencies).columns) if encoder else ()
    )
    return {
        column.name: unseen_counts
        for column, counts in columns_and_counts
        if (unseen_counts := column.count_unseen_categories(counts))
    }


def _get_rare_category_warnings(encoding: Encoding) -> list[str]:
    encoder = encoding.find_encoder(OneHotEncoder)
    column_names = [column.name for column in encoder.categorical_columns if not column.categories] if encoder else []
    return (
        [f"{format_name_list(column_names)}: every category is rare, so the clusters do not depend on it."]
        if column_names
        else []
    )


def _get_skew_warnings(fit_output: FitOutput[Any], rows: Rows) -> list[str]:
    """Return a warning if a near-empty cluster lies in the long tail of a column."""
    result, encoding = fit_output.result, fit_output.result.model.encoding
    is_near_empty = result.sizes <= NEAR_EMPTY_CLUSTER_FRACTION * result.sizes.sum() / max(len(result.sizes), 1)
    if (
        result.is_sparse
        or encoding.has_unit_norm
        or len(result.columns) > MAX_SKEW_CHECK_COLUMNS
        or not (is_near_empty.any() and rows)
    ):
        return []
    values = encoding.decode(rows.points)[:, : len(result.columns)]
    is_in_tail = (result.centers[is_near_empty, : values.shape[1]] > np.quantile(values, TAIL_QUANTILE, axis=0)).any(
        axis=0
    )
    indices = [j for j in np.flatnonzero(is_in_tail).tolist() if j not in get_log_column_indices(encoding.encoders)]
    histograms = HistogramAggregator(len(indices), False).aggregate_values(values[:, indices], None).columns
    skewed_columns = [result.columns[j] for j, histogram in zip(indices, histograms) if is_skewed(histogram)]
    if not skewed_columns:
        return []
    return [
        f"A few large values in {format_name_list(skewed_columns)} form a separate cluster. "
        "--log auto would compare such values by their ratios."
    ]


def get_convergence_warnings(result: FitResult, output_directory: str) -> list[str]:
    """Return the warnings for the summary only, because the report must not depend on `output_directory`."""
    if result.converged or result.model.probe_count or result.is_constrained:  # these need not have a fixed point
        return []
    remedy = f"To continue from these centers, fit again with --init {shlex.quote(output_directory)}, and relax"
    remedy = (
        "To reach it, fit again, and relax" if "--init" in METHODS[result.model.method].unsupported_options else remedy
    )
    return [
        f"The run stopped before its fixed point. {remedy} whichever of --max-rounds, --max-time and --tol ended it."
    ]


def get_sweep_warnings(sweep_result: SweepResult, encoding: Encoding, columns: Sequence[str]) -> list[str]:
    warnings = [] if sweep_result.is_converged else ["Some k stopped before their fixed point."]
    if sweep_result.is_converged and sweep_result.max_cluster_count < sweep_result.scores[-1].k:
        reason = _describe_distinct_point_count(sweep_result.max_cluster_count, encoding)
        warnings.append(f"{reason}, so no larger k gives more clusters.")
    warnings += _suggest_alternative_k(sweep_result.evidence)
    k_values = [scores.k for scores in sweep_result.scores]
    if any(math.isnan(scores.auto_k_score) for scores in sweep_result.scores):
        warnings.append("A k has no score if there are too few rows for that many clusters.")
    if (
        sweep_result.selected_k
        and sweep_result.selected_k > 1
        and (sweep_result.selected_k == k_values[-1] or sweep_result.selected_k == k_values[0] > 2)
    ):
        warnings.append("The chosen k is at an end of the range, so a better one may lie beyond it.")
    return warnings + _get_dominant_column_warnings(
        sweep_result.sample.draw_subsample(VARIANCE_SAMPLE_ROWS, stratified=False), encoding, columns
    )


def _suggest_alternative_k(evidence: SelectionEvidence | None) -> list[str]:
    if not (evidence and evidence.verdict == NO_CLUSTERS and evidence.alternatives):
        return []
    k = evidence.alternatives[0][0]
    return [f"If you need segments anyway, the best split is into {k}: run fit with -k {k}."]


def _describe_distinct_point_count(point_count: int, encoding: Encoding) -> str:
    """Explain a lower cluster count: a run converges with an empty cluster only if every row equals a center."""
    noun = ("direction" if encoding.find_encoder(CosineEncoder) else "point") + "s" * (point_count != 1)
    suffix = " once scaled" if encoding.find_encoder(StandardScaleEncoder) else ""
    return f"The rows to cluster hold only {point_count:,} distinct {noun}{suffix}"


def _get_dominant_column_warnings(rows: Rows, encoding: Encoding, columns: Sequence[str]) -> list[str]:
    if (
        any(not isinstance(encoder, (LogEncoder, OneHotEncoder)) for encoder in encoding.encoders)
        or len(columns) < 2
        or not rows
    ):
        return []
    variances = rows.compute_variances()[: len(columns)]
    if not variances.max() > DOMINANT_COLUMN_WARNING_FRACTION * variances.sum() or np.count_nonzero(variances) < 2:
        return []
    percentage = math.floor(variances.max() / variances.sum() * 1000) / 10
    column_index = int(variances.argmax())
    remedy = "--preprocess auto chooses each column's encoding, and --scale standard gives them equal variance."
    if has_id_distribution(rows.points[:, column_index]):
        remedy = "Its values are distinct integers. If they are ids, pass the column through with --keep."
    name = format_name_list([columns[column_index]])
    return [f"{name} holds {percentage:g}% of the variance, so it dominates the other columns. {remedy}"]
