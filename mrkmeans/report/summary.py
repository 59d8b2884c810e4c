"""The terminal summary of a command, as (label, text) fields."""

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mrkmeans.core.auto_k.reorganization import NO_CLUSTERS, SEPARATION_DESCRIPTIONS, SelectionEvidence
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.encoders.geo import GeoEncoder
from mrkmeans.core.encoders.log_transform import LogEncoder
from mrkmeans.core.encoders.one_hot import CategoricalColumn, OneHotEncoder
from mrkmeans.core.encoders.tf_idf import TfIdfEncoder
from mrkmeans.core.model import Model
from mrkmeans.drivers.executors.mapreduce import MapReduceExecutor
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.formats.wire.blocks import LabelReport
from mrkmeans.report import json_fields
from mrkmeans.report.analysis import FitAnalysis, describe_lopsided_split
from mrkmeans.report.dbscan import format_distance
from mrkmeans.report.formatting import format_percent, format_rounded_number, truncate_text
from mrkmeans.report.markup import SummaryFields
from mrkmeans.report.provenance import redact_uri
lazy from mrkmeans.drivers.sweep import SweepResult

MAX_SUMMARY_LIST_ITEMS = 20
MAX_SUMMARY_CLUSTERS = 10
# A name in a list is truncated to this many characters.
MAX_LIST_ITEM_LENGTH = 200


def build_input_summary_fields(
    executor: MapReduceExecutor, max_items: int = MAX_SUMMARY_LIST_ITEMS, format_path: Callable[[str], str] = redact_uri
) -> SummaryFields:
    """Return the fields that describe the input, with at most `max_items` column names per list."""
    schema, skipped_input = executor.schema, executor.skipped_input
    skipped_counts = {
        "title line": skipped_input.title_line_count,
        "empty line": skipped_input.empty_line_count,
        "empty file": skipped_input.empty_file_count,
    }
    skipped_text = ", ".join(f"{count:,} {noun}{'s' * (count > 1)}" for noun, count in skipped_counts.items() if count)
    fields = [("Skipped", skipped_text)] if skipped_text else []
    if rejected_rows := executor.bad_rows:
        path_text = format_name_list([format_path(rejected_rows[0].path)])
        fields.append(
            ("Bad rows", f"{len(rejected_rows):,}; the first is in {path_text}, line {rejected_rows[0].line_number}")
        )
    columns = [
        *_collapse_numbered_names(schema.columns),
        *schema.categorical_columns,
        *filter(None, [schema.text_column]),
    ]
    fields.append(("Columns used", format_name_list(columns, max_items)))
    fields += _build_encoding_summary_fields(executor.encoding, max_items)
    names_by_reason = collections.defaultdict(list)
    for name, reason in schema.passthrough_reasons:
        names_by_reason[reason].append(name)
    if names_by_reason:
        groups = (f"{format_name_list(names, max_items)} ({reason})" for reason, names in names_by_reason.items())
        fields.append(("Passthrough", "; ".join(groups)))
    return fields + [("Weight", format_name_list([schema.weight_column]))] if schema.weight_column else fields


def _collapse_numbered_names(names: Sequence[str]) -> list[str]:
    """Replace each long run of consecutively numbered names, such as an embedding's, with `x0 to x383`."""

    def get_run_key(index: int) -> tuple[object, ...]:
        match = re.fullmatch(r"(.*?)(\d{1,9})(\]?)", names[index])
        return (match[1], int(match[2]) - index, match[3]) if match else (index,)

    runs = ([names[index] for index in indices] for _, indices in itertools.groupby(range(len(names)), get_run_key))
    return [name for run in runs for name in ([f"{run[0]} to {run[-1]}"] if len(run) > MAX_SUMMARY_LIST_ITEMS else run)]


def _build_encoding_summary_fields(encoding: Encoding, max_items: int) -> SummaryFields:
    fields = []
    if log_encoder := encoding.find_encoder(LogEncoder):
        fields.append(("By logarithm", format_name_list(log_encoder.columns, max_items)))
    if one_hot_encoder := encoding.find_encoder(OneHotEncoder):
        descriptions = [
            f"{column.name} ({_format_category_count(column)})" for column in one_hot_encoder.categorical_columns
        ]
        fields.append(("Categories", format_name_list(descriptions, max_items)))
    if text_encoder := encoding.find_encoder(TfIdfEncoder):
        fields.append(
            ("Vocabulary", f"{len(text_encoder.terms):,} terms; a document without any is empty, and is skipped")
        )
    if encoding.find_encoder(GeoEncoder):
        fields.append(("Metric", "geo: great circles, with distance in km (--metric euclidean uses plain degrees)"))
    return fields


def _format_category_count(column: CategoricalColumn) -> str:
    count = len(column.categories)
    suffix = ", and rare ones pooled" * (len(column.fractions) > count)
    return f"{count} {'category' if count == 1 else 'categories'}{suffix}"


def build_analysis_summary_fields(result: FitResult, analysis: FitAnalysis) -> SummaryFields:
    """Return the key metrics and cluster names. "Verdict" is omitted: `build_fit_summary_fields` includes it."""
    fields = [("Profile", format_name_list([outcome.describe_range()])) for outcome in analysis.outcomes]
    fields += [
        (key_metric.label, f"{key_metric.value}: {key_metric.explanation}")
        for key_metric in analysis.key_metrics
        if key_metric.label != "Verdict"
    ]
    for cluster, description in enumerate(analysis.descriptions[:MAX_SUMMARY_CLUSTERS]):
        percentage = format_percent(result.sizes[cluster] / result.sizes.sum())
        fields.append((f"Cluster {cluster}", f"{percentage:>4}  {format_name_list([description.name])}"))
    remaining_count = len(result.sizes) - MAX_SUMMARY_CLUSTERS
    file_name = "report.html" if len(analysis.descriptions) == len(result.sizes) else "centers.csv"
    return [*fields, ("Other clusters", f"{remaining_count:,}, in {file_name}")] if remaining_count > 0 else fields


def build_geo_summary_fields(model: Model, report: LabelReport) -> SummaryFields:
    if not (distances := json_fields.build_geo_json_fields(model, report).get("distance_km")):
        return []
    total, mean, maximum = map(format_rounded_number, distances.values())
    return [
        ("Mean distance", f"{mean} km; greatest {maximum} km, total {total} km (the error is on a sphere of radius 1)")
    ]


def _describe_error_increase(sse: float, unconstrained_sse: float) -> str:
    if not unconstrained_sse:
        return "cause all of the error" if sse else "add no error"
    increase = sse / unconstrained_sse - 1
    # format_percent clamps its argument to 100%.
    return f"add about {format_percent(increase) if increase < 1 else f'{increase:,.0%}'} to the error"


def build_fit_summary_fields(
    input_fields: SummaryFields, result: FitResult, report: LabelReport, max_items: int
) -> SummaryFields:
    stop_reason = "--probes has no exact fixed point" if result.model.probe_count else "stopped early"
    stop_reason = "stopped at the tolerance" if result.is_constrained else stop_reason
    convergence_text = "converged" if result.converged else f"not converged: {stop_reason}"
    fields = build_size_summary_fields(input_fields, json_fields.build_fit_json_fields(result))
    if result.weights is not None and (result.weights != result.sizes).any():
        fields.insert(-1, ("Weights", format_name_list([f"{weight:.10g}" for weight in result.weights], max_items)))
    if result.unconstrained_sse is not None:
        effect = _describe_error_increase(result.sse, result.unconstrained_sse)
        fields.append(("Size limits", f"met; they {effect}, so a label may not be the nearest center"))
    fields += build_geo_summary_fields(result.model, report)
    if result.medoids:
        fields.append(("Sum of distances", format_rounded_number(result.cost)))
        fields.append(("Medoid rows", format_name_list([str(medoid["row"]) for medoid in result.medoids])))
    if result.evidence:
        fields += _build_evidence_summary_fields(
            result.evidence, len(result.sizes), describe_lopsided_split(result.sizes)
        )
    if result.tree:
        fields.append(("Splits, merges", f"{result.tree.split_count:,}, {result.tree.merge_count:,}"))
    if density := result.model.density:
        return [*fields, ("Eps, min rows", f"{format_distance(density.eps, result.model)}, {density.min_rows:,}")]
    if result.model.bandwidth:
        fields.append(("Bandwidth", format_distance(result.model.bandwidth, result.model)))
    return [*fields, ("Rounds", f"{result.round_count:,}, {convergence_text}")]


def build_sweep_summary_fields(input_fields: SummaryFields, sweep_result: SweepResult) -> SummaryFields:
    fields = list(input_fields)
    if valid_scores := [scores for scores in sweep_result.scores if not math.isnan(scores.silhouette)]:
        fields.append(("Best silhouette", f"k = {max(valid_scores, key=lambda scores: scores.silhouette).k}"))
    if sweep_result.evidence:
        fields += [
            ("Chosen", f"k = {sweep_result.selected_k}"),
            *_build_evidence_summary_fields(sweep_result.evidence, sweep_result.selected_k or 1),
        ]
    return fields


def _build_evidence_summary_fields(
    evidence: SelectionEvidence, selected_k: int, verdict: tuple[str, str] | None = None
) -> SummaryFields:
    """Return the verdict, the score and the alternatives. `verdict` replaces that of `evidence`."""

    def describe_alternative(k: int, score: float) -> str:
        reason = "it merges clusters with a density dip between them" if k < selected_k else "it splits single clusters"
        return f"k = {k} (score {round(score, 2) + 0:.2f}{f', but {reason}' * (score > evidence.score)})"

    fields = [("Verdict", ": ".join(verdict or (evidence.verdict, SEPARATION_DESCRIPTIONS[evidence.verdict])))]
    if evidence.verdict != NO_CLUSTERS:
        fields.append(("Score", f"{evidence.score:.2f} (a single cluster scores 0)"))
    alternatives = ", ".join(itertools.starmap(describe_alternative, evidence.alternatives))
    return [*fields, ("Alternatives", alternatives)] if alternatives else fields


def format_score_table(sweep_result: SweepResult) -> str:
    lines = [f"{'k':>5} {'error':>16} {'Calinski-Harabasz':>18} {'Davies-Bouldin':>15} {'silhouette':>11} {'score':>8}"]
    lines += [
        f"{scores.k:5} {format_rounded_number(scores.sse):>16} {scores.calinski_harabasz:18,.1f} "
        f"{scores.davies_bouldin:15.3f} {scores.silhouette:11.3f} {scores.auto_k_score:8.3f}"
        f"{'  <- chosen' * (scores.k == sweep_result.selected_k)}"
        for scores in sweep_result.scores
    ]
    return "\n".join(lines)


def build_size_summary_fields(input_fields: SummaryFields, size_fields: Mapping[str, Any]) -> SummaryFields:
    unclustered_counts = {key: size_fields[key] for key in ("outliers", "skipped", "rejected")}
    unclustered_text = ", ".join(f"{count:,} {key}" for key, count in unclustered_counts.items() if count)
    return [
        ("Rows", f"{size_fields['rows']:,}" + (f" ({unclustered_text}: cluster -1)" if unclustered_text else "")),
        *input_fields,
        ("Clusters", f"{size_fields['k']:,}"),
        ("Sizes", format_name_list([str(size) for size in size_fields["sizes"]]) or "none"),
        ("Error (SSE)", format_rounded_number(size_fields["sse"])),
    ]


def get_escaped_formula_warnings(report: LabelReport) -> list[str]:
    if not report.escaped_formula_count:
        return []
    count = report.escaped_formula_count
    return [f"{count:,} passthrough values that a spreadsheet would run were escaped by a leading '."]


def format_name_list(names: Sequence[str], max_items: int = MAX_SUMMARY_LIST_ITEMS) -> str:
    # A name is user text, and may contain terminal escape codes.
    text = ", ".join(
        truncate_text(name if name.isprintable() and name else repr(name), MAX_LIST_ITEM_LENGTH)
        for name in names[:max_items]
    )
    return text if len(names) <= max_items else f"{text} and {len(names) - max_items:,} more"


def format_lines(fields: SummaryFields, warnings: Iterable[str]) -> str:
    return "\n".join([*(f"Note: {text}" for text in warnings), *(f"{name + ':':18}{text}" for name, text in fields)])
