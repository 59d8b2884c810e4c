"""The result of a command: one object that renders as the terminal summary, as --json and as report.html."""

import abc
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mrkmeans.core.kernels.points import compute_squared_norms
from mrkmeans.core.model import Model
from mrkmeans.drivers.executors.mapreduce import MapReduceExecutor
from mrkmeans.drivers.fit import FitOutput
from mrkmeans.drivers.preprocessing import format_flags
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.formats.wire.blocks import LabelReport
from mrkmeans.options.fit import FitOptions
from mrkmeans.options.read import ReadOptions, to_string_tuple
from mrkmeans.options.request import Request
from mrkmeans.report import json_fields, result_warnings, summary
from mrkmeans.report.analysis import analyze_fit
from mrkmeans.report.cluster_table import format_clusters_csv
from mrkmeans.report.formatting import format_rounded_number
from mrkmeans.report.markup import SummaryFields
from mrkmeans.report.outcomes import get_outcome_warnings
from mrkmeans.report.pages import render_fit_page, render_sweep_page
from mrkmeans.report.provenance import redact_uri
from mrkmeans.report.recall import build_recall_json_fields, build_recall_summary_fields
from mrkmeans.report.run_metadata import (
    MAX_PAGE_LIST_ITEMS,
    build_column_summary_fields,
    build_run_metadata,
    format_file_name,
)
lazy from mrkmeans.core.drift.comparison import detect_drift
lazy from mrkmeans.drivers.sweep import SweepResult
lazy from mrkmeans.report.drift import build_drift_json_fields, get_drift_warnings, render_drift_page

# The summary lists at most this many reasons for drift.
MAX_SUMMARY_DRIFT_REASONS = 6


class CommandResult(abc.ABC):
    has_drift = False

    @abc.abstractmethod
    def to_text(self) -> str:
        """Return the terminal summary."""

    @abc.abstractmethod
    def to_json_fields(self) -> Mapping[str, Any]:
        """Return the fields of --json, except `command`."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of --json, except `command`, as built-in types."""
        return json_fields.to_json_value(self.to_json_fields())

    def to_json(self, command: str) -> str:
        return json_fields.to_json_line({"command": command, **self.to_json_fields()})


@dataclasses.dataclass(frozen=True)
class Summary(CommandResult):
    """The result of a command without statistics, such as `tree` or a dry run."""

    text: str
    json_fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # for --json

    def to_text(self) -> str:
        return self.text

    def to_json_fields(self) -> Mapping[str, Any]:
        return self.json_fields


class TableResult(CommandResult):
    """The result of a command that read a table. `to_text` and `to_json_fields` run no jobs and read no files."""

    def __init__(
        self, request: Request, executor: MapReduceExecutor, command_fields: dict[str, Any], warnings: list[str]
    ) -> None:
        self.command_fields = command_fields  # the fields of --json that are specific to the command
        self.warnings = warnings
        self.provenance: Mapping[str, Any] = {}  # set after publishing, so that its duration includes that step
        self._request, self._executor = request, executor

    @property
    def output_directory(self) -> str | None:
        return self._request.output_directory or None

    def to_json_fields(self) -> Mapping[str, Any]:
        return {
            **self.command_fields,
            "columns": self._executor.column_names,
            "output": self.output_directory and redact_uri(self.output_directory),
            **({"chosen_options": format_flags(chosen)} if (chosen := self._request.chosen_options) else {}),
            "notes": self.warnings,
            "run": self.provenance,
        }

    @property
    def sizes(self) -> np.ndarray:
        """The (k,) numbers of this input's rows in each cluster."""
        return self.command_fields["sizes"]

    @property
    def sse(self) -> float:
        """The weighted sum of the squared distances from this input's rows to their centers."""
        return float(self.command_fields["sse"])

    def _format_summary(self, fields: SummaryFields) -> str:
        output_fields = [("Output", self.output_directory)] if self.output_directory else []
        if chosen_options := self._request.chosen_options:
            fields = [*fields, ("Preprocessing", format_flags(chosen_options))]
        return summary.format_lines([*fields, *output_fields], self.warnings)


class PackCommandResult(TableResult):
    def __init__(self, request: Request, executor: MapReduceExecutor) -> None:
        super().__init__(
            request,
            executor,
            {"rows": executor.statistics.row_count, "rejected": executor.statistics.rejected_row_count},
            [],
        )

    def to_text(self) -> str:
        return self._format_summary(
            [("Rows", f"{self.command_fields['rows']:,}"), *summary.build_input_summary_fields(self._executor)]
        )


class FitCommandResult(TableResult):
    def __init__(
        self,
        request: Request,
        executor: MapReduceExecutor,
        options: FitOptions,
        read_options: ReadOptions,
        fit_output: FitOutput[Any],
        *,
        requested_k: object,
        has_initial_model: bool,
        example_columns: Sequence[str],
    ) -> None:
        """Analyze the fit.

        `example_columns` is the value of --show. An initial model determines the encoders, so `has_initial_model`
        suppresses the warnings that recommend encoders.
        """
        self._options, self._read_options = options, read_options
        profiled_columns = to_string_tuple(request.command_options.profile)
        input_warnings = (
            []
            if has_initial_model
            else result_warnings.get_input_warnings(
                executor.schema, executor.encoding, options, read_options, profiled_columns
            )
        )
        self.fit_output, self._example_columns = fit_output, example_columns
        self._fit_warnings, self._input_warnings = (
            result_warnings.get_fit_warnings(fit_output, requested_k),
            input_warnings,
        )
        self.analysis = analyze_fit(fit_output, profiled_columns)
        self._input_warnings += get_outcome_warnings(profiled_columns, self.analysis.outcomes)
        convergence_warnings = result_warnings.get_convergence_warnings(fit_output.result, request.output_directory)
        super().__init__(
            request,
            executor,
            json_fields.build_fit_json_fields(fit_output.result)
            | json_fields.build_geo_json_fields(fit_output.result.model, fit_output.labeling.report)
            | build_recall_json_fields(fit_output.result.model, fit_output.labeling.report),
            self._fit_warnings + self._input_warnings + convergence_warnings,
        )

    @property
    def centers(self) -> np.ndarray:
        """The (k, d) centers in input units."""
        return self.fit_output.result.centers

    def to_text(self) -> str:
        fields = self._build_summary_fields(summary.MAX_SUMMARY_LIST_ITEMS, redact_uri)
        return self._format_summary(
            fields + summary.build_analysis_summary_fields(self.fit_output.result, self.analysis)
        )

    def to_html(self) -> str:
        fields = self._build_summary_fields(MAX_PAGE_LIST_ITEMS, format_file_name)
        fields = [
            (label, text) for label, text in fields if self._executor.collects_exemplars or label != "Medoid rows"
        ]
        # Input warnings concern the command's options, so they go in the run section instead of at the top of the page.
        fields += [("Note", text) for text in self._input_warnings]
        metadata = build_run_metadata(self._request, self._options, self._read_options, fields, self._fit_warnings)
        return render_fit_page(self.fit_output, self.analysis, metadata, self._example_columns)

    def to_clusters_csv(self) -> bytes:
        return format_clusters_csv(self.fit_output, [description.name for description in self.analysis.descriptions])

    def _build_summary_fields(self, max_items: int, format_path: Callable[[str], str]) -> SummaryFields:
        """Return the summary fields, with at most `max_items` names per list, and paths formatted by `format_path`."""
        executor, report = self._executor, self.fit_output.labeling.report
        input_fields = summary.build_input_summary_fields(
            executor, max_items, format_path
        ) + build_column_summary_fields(executor.schema, report, executor.encoding.fill_values, max_items)
        return summary.build_fit_summary_fields(
            input_fields, self.fit_output.result, report, max_items
        ) + build_recall_summary_fields(self.command_fields)


class SweepCommandResult(TableResult):
    def __init__(
        self,
        request: Request,
        executor: MapReduceExecutor,
        options: FitOptions,
        read_options: ReadOptions,
        sweep_result: SweepResult,
    ) -> None:
        self.sweep_result, self._options, self._read_options = sweep_result, options, read_options
        warnings = result_warnings.get_sweep_warnings(sweep_result, executor.encoding, executor.column_names)
        warnings += result_warnings.get_input_warnings(executor.schema, executor.encoding, options, read_options)
        super().__init__(
            request, executor, json_fields.build_sweep_json_fields(sweep_result, executor.statistics), warnings
        )

    def to_text(self) -> str:
        fields = summary.build_sweep_summary_fields(
            summary.build_input_summary_fields(self._executor), self.sweep_result
        )
        return f"{summary.format_score_table(self.sweep_result)}\n\n{self._format_summary(fields)}"

    def to_html(self) -> str:
        fields = summary.build_sweep_summary_fields(
            summary.build_input_summary_fields(self._executor, MAX_PAGE_LIST_ITEMS, format_file_name), self.sweep_result
        )
        k_values = [scores.k for scores in self.sweep_result.scores]
        metadata = build_run_metadata(self._request, self._options, self._read_options, fields, self.warnings, k_values)
        return render_sweep_page(self.sweep_result.scores, metadata)


class PredictCommandResult(TableResult):
    def __init__(
        self,
        request: Request,
        executor: MapReduceExecutor,
        model_path: str,
        result: FitResult,
        model: Model,
        report: LabelReport,
    ) -> None:
        """Compare the new rows with `result`, the fit saved at `model_path`.

        `model` is the model of `result`, with this command's --missing.
        """
        assert report.drift_statistics
        self._model_path, self._result, statistics = model_path, result, executor.statistics
        baseline_sizes = np.append(result.sizes, result.outlier_count)
        self.comparison = detect_drift(
            model,
            result.columns,
            baseline_sizes,
            result.profile,
            report.cluster_statistics.row_counts,
            report.drift_statistics,
            statistics,
            request.command_options.drift_threshold,
            to_string_tuple(request.command_options.drift_ignore),
        )
        self._drift_fields = build_drift_json_fields(self.comparison, result.columns)
        self.has_drift = self._drift_fields["drifted"]
        unseen_categories = result_warnings.count_unseen_categories(model.encoding, statistics)
        command_fields = {
            **json_fields.build_prediction_json_fields(report, statistics),
            **build_recall_json_fields(model, report),
            **json_fields.build_geo_json_fields(model, report),
            "unseen_levels": {column: sum(counts.values()) for column, counts in unseen_categories.items()},
            **{key: self._drift_fields[key] for key in ("drifted", "reasons", "not_compared")},
        }
        self._summary_fields = (
            summary.build_size_summary_fields(summary.build_input_summary_fields(executor), command_fields)
            + summary.build_geo_summary_fields(model, report)
            + build_recall_summary_fields(command_fields)
        )
        warnings = [
            *summary.get_escaped_formula_warnings(report),
            *result_warnings.get_unseen_category_warnings(unseen_categories),
            *get_drift_warnings(self.comparison),
        ]
        if model.prices is not None:
            self._summary_fields.append(
                ("Size limits", "approximate: the prices apply, so a label may not be the nearest center")
            )
        super().__init__(request, executor, command_fields, warnings)

    def to_text(self) -> str:
        return self._format_summary(self._summary_fields + _build_drift_summary_fields(self.command_fields["reasons"]))

    def to_html(self) -> str:
        paths_by_label = {"Input": self._request.inputs, "Model": [self._model_path]}
        path_fields = [
            (label, summary.format_name_list(list(map(redact_uri, paths)))) for label, paths in paths_by_label.items()
        ]
        return render_drift_page(self.comparison, self._result, path_fields + self._summary_fields, self.warnings)

    def to_drift_json(self) -> str:
        return json.dumps(json_fields.to_json_value(self._drift_fields), indent=2, allow_nan=False) + "\n"


class UpdateCommandResult(PredictCommandResult):
    """The result of labeling the batch with the updated model. Drift is measured against the old model's profile."""

    def __init__(
        self,
        request: Request,
        executor: MapReduceExecutor,
        model_path: str,
        old_result: FitResult,
        new_result: FitResult,
        report: LabelReport,
        is_repeated_batch: bool,
    ) -> None:
        super().__init__(request, executor, model_path, old_result, new_result.model, report)
        self.centers: np.ndarray = new_result.centers  # (k, d) in input units
        self.is_repeated_batch = is_repeated_batch
        weights = new_result.sizes if new_result.weights is None else new_result.weights
        squared_shifts = compute_squared_norms(new_result.model.centers - old_result.model.centers)
        shift = float(new_result.model.encoding.to_reported_distances(squared_shifts).max())
        self.command_fields |= {"repeated": is_repeated_batch, "model_weights": weights, "largest_shift": shift}
        self._summary_fields += [
            ("Model weight", format_rounded_number(weights.sum())),
            ("Largest shift", f"{shift:.3g}"),
        ]
        if is_repeated_batch:
            self.warnings.insert(
                0, "The model has already seen these rows, so it is unchanged. They were only labeled."
            )


def _build_drift_summary_fields(reasons: list[str]) -> SummaryFields:
    if not reasons:
        return [("Drift", "none found")]
    truncation_notice = f"; drift.json has all {len(reasons):,} reasons" * (len(reasons) > MAX_SUMMARY_DRIFT_REASONS)
    return [
        ("Drift", f"the rows differ from the training rows{truncation_notice}"),
        *(("Moved", reason) for reason in reasons[:MAX_SUMMARY_DRIFT_REASONS]),
    ]
