"""The command implementations. Each function returns its result, and does not parse arguments or print."""

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mrkmeans.core.auto_k.tree import render_tree
from mrkmeans.core.data.table_statistics import StatisticsSpec, TableStatistics
from mrkmeans.core.methods.registry import check_fit_options, get_method_class, is_required_k_missing
from mrkmeans.core.model import Model
from mrkmeans.drivers.fit import check_cluster_count, create_initializer, get_fit_procedure
from mrkmeans.drivers.preprocessing import resolve_table_options
from mrkmeans.drivers.runners.runtime import export_runtime
from mrkmeans.drivers.session import Session
from mrkmeans.drivers.warm_start import (
    check_model_columns,
    check_weight_column,
    derive_read_options,
    inherit_model_options,
    load_initial_model,
    load_model,
    load_replaceable_model,
)
from mrkmeans.errors import BusyError, UserError
from mrkmeans.formats.export import write_export
from mrkmeans.formats.results import model_file
from mrkmeans.formats.results.csv_files import format_centers_csv, format_medoids_csv, format_numeric_csv
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.formats.results.initial_centers import get_initial_center_columns
from mrkmeans.formats.results.model_file import restore_options, serialize_fit_options
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.wire.blocks import LabelFormat
from mrkmeans.formats.wire.records import RecordCodec
from mrkmeans.options.fit import MAX_CENTER_VALUES, FitOptions, check_number
from mrkmeans.options.read import ReadOptions, to_string_tuple
from mrkmeans.options.request import Request, collect_options
from mrkmeans.options.run import RunOptions
from mrkmeans.report.command_result import (
    FitCommandResult,
    PackCommandResult,
    PredictCommandResult,
    Summary,
    SweepCommandResult,
    UpdateCommandResult,
)
from mrkmeans.report.json_fields import serialize_scores
from mrkmeans.report.provenance import Provenance, redact_uri
from mrkmeans.report.run_metadata import check_example_columns
from mrkmeans.storage.uris import is_uri
lazy from mrkmeans.core.drift.comparison import check_ignored_columns
lazy from mrkmeans.drivers.sweep import run_sweep
lazy from mrkmeans.drivers.update import check_updatable, is_repeated_batch, update_table


def run_fit_command(request: Request) -> FitCommandResult:
    kept_columns, profiled_columns = map(
        to_string_tuple, (request.options.get("keep"), request.command_options.profile)
    )
    try:
        request, options, initial_model, session = _set_up_fit(_pass_through_profiled_columns(request))
    except UserError as error:
        raise UserError(re.sub("^--keep", "--keep or --profile", str(error))) if profiled_columns else error from None
    for name in set(profiled_columns) - {*session.schema.passthrough_columns, *session.schema.columns}:
        if name == session.read_options.weight:
            raise UserError(f"--profile names {name!r}, the --weight column: add it to --keep too.")
        raise UserError(f"--profile names {name!r}, which is not a column of the input.")
    example_columns = to_string_tuple(request.command_options.show)
    check_example_columns(example_columns, session.schema)
    if request.command_options.dry_run:
        return summarize_dry_run(session)
    label_format = _get_label_format(request)
    with session.open_fit_run(request.output_directory, "fit", options, None, label_format, initial_model) as (
        run,
        initial_centers,
    ):
        executor, provenance = run.executor, Provenance(request, run)
        executor.summarized_columns = tuple(
            name
            for name in dict.fromkeys((*profiled_columns, *kept_columns, *example_columns))
            if name in session.schema.passthrough_columns
        )
        executor.profiled_columns = tuple(name for name in profiled_columns if name in executor.summarized_columns)
        executor.sums_clustered_columns = not (options.has_mean_centers and executor.encoding.preserves_means)
        executor.collects_exemplars = not request.command_options.no_examples
        fit_output = get_fit_procedure(options.method, options.is_constrained).fit_table(
            executor, options, initial_centers, initial_model
        )
        requested_k = (
            len(initial_centers) if initial_centers is not None and not options.finds_k else options.n_clusters
        )
        command_result = FitCommandResult(
            request,
            executor,
            options,
            session.read_options,
            fit_output,
            requested_k=options.k_range[0] if options.k_range else requested_k,
            has_initial_model=initial_model is not None,
            example_columns=example_columns,
        )
        saved_options = serialize_fit_options(options, session.read_options, initial_centers)
        report_html = command_result.to_html()
        files = _serialize_model(dataclasses.replace(fit_output.result, options=saved_options), provenance)
        files |= {"report.html": report_html, "clusters.csv": command_result.to_clusters_csv()}
        if fit_output.result.medoids:
            files["medoids.csv"] = format_medoids_csv(fit_output.result)
        run.publish_results(files, fit_output.labeling)
    command_result.provenance = provenance.to_json_fields()
    return command_result


def run_predict_command(request: Request, model_path: str) -> PredictCommandResult:
    fit_result = load_model(model_path, collect_options(RunOptions, request.options))
    request = request.with_options({"missing": request.options.get("missing") or fit_result.missing_policy})
    session = create_session(request, fit_result.columns, model=fit_result.model)
    check_number(options := FitOptions(probes=request.options.get("probes")), "probes", 1, is_integer=True)
    model = fit_result.model.replace_missing_policy(session.schema.missing_policy).replace_probe_count(options.probes)
    if (top_n := request.command_options.top_n) > 1:
        model.check_top_n(top_n)
    check_ignored_columns(to_string_tuple(request.command_options.drift_ignore), model, fit_result.columns)
    if request.command_options.dry_run:
        return summarize_dry_run(session)
    with session.open_predict_run(request.output_directory, model, _get_label_format(request)) as run:
        executor, provenance = run.executor, Provenance(request, run)
        labeling = get_fit_procedure(model.method).predict_table(executor, model, fit_result.core_points)
        command_result = PredictCommandResult(request, executor, model_path, fit_result, model, labeling.report)
        run.publish_results(
            {"drift.json": command_result.to_drift_json(), "report.html": command_result.to_html()}, labeling
        )
    command_result.provenance = provenance.to_json_fields()
    return command_result


def run_update_command(request: Request, model_path: str) -> UpdateCommandResult:
    def load_old_result() -> FitResult:
        return load_replaceable_model(model_path, collect_options(RunOptions, request.options))

    old_result, command_options = load_old_result(), request.command_options
    check_updatable(old_result.model.method, old_result.is_constrained)
    check_ignored_columns(to_string_tuple(command_options.drift_ignore), old_result.model, old_result.columns)
    options = inherit_model_options(collect_options(FitOptions, request.options), old_result, ())
    check_fit_options(options)
    saved_options = restore_options(old_result)
    request = request.with_options(
        {name: saved_options.get(name) for name in ("missing", "weight") if name not in request.explicit_options}
    )
    session = create_session(request, old_result.columns, model=old_result.model)
    check_weight_column(collect_options(ReadOptions, request.options), session.schema)
    if command_options.dry_run:
        return summarize_dry_run(session)
    settings = ["update", command_options.decay, old_result.weights, old_result.sizes]
    # The directory has a model, as that of `fit` does, so either command may replace the other's result.
    with session.open_fit_run(
        request.output_directory, "fit", options, settings, _get_label_format(request), old_result.model
    ) as (run, _):
        executor, provenance = run.executor, Provenance(request, run)
        if load_old_result().batch_digests != old_result.batch_digests:
            raise BusyError(f"another run updated {redact_uri(model_path)} while this one started. Run it again.")
        if is_repeated := is_repeated_batch(executor, old_result):
            result, labeling = old_result, executor.label_rows(old_result.model)
        else:
            result, labeling = update_table(executor, old_result, command_options.decay, options)
        command_result = UpdateCommandResult(
            request, executor, model_path, old_result, result, labeling.report, is_repeated
        )
        files = {"drift.json": command_result.to_drift_json(), "report.html": command_result.to_html()}
        run.publish_results(_serialize_model(result, provenance) | files, labeling)
    command_result.provenance = provenance.to_json_fields()
    return command_result


def run_export_command(
    model_path: str, output_path: str, format_name: str, dialect: str | None, table: str | None, run_options: RunOptions
) -> Summary:
    if is_uri(output_path):
        raise UserError(f"-o must be a local path for export, not {redact_uri(output_path)}.")
    write_export(load_model(model_path, run_options), Path(output_path), format_name, dialect, table)
    return Summary(f"Wrote {output_path}", {"output": output_path})


def run_sweep_command(request: Request, k_values: Sequence[int]) -> SweepCommandResult:
    request = request.with_options({"n_clusters": max(k_values)})
    request = _resolve_table_options(request)
    options = _collect_fit_options(request)
    if not options.seeding_method:
        raise UserError(
            f"sweep needs a seeding method for --init, not {redact_uri(str(options.init))!r}: "
            "a model or a table of centers is valid for only one k."
        )
    session = create_session(request)
    if request.command_options.dry_run:
        return summarize_dry_run(session)
    check_cluster_count(sum(k_values), len(session.schema.columns))
    with contextlib.ExitStack() as stack:
        output_directory = request.output_directory or stack.enter_context(tempfile.TemporaryDirectory())
        run, _ = stack.enter_context(session.open_fit_run(output_directory, "sweep", options, list(k_values)))
        executor, provenance = run.executor, Provenance(request, run)
        sweep_result = run_sweep(executor, options, k_values)
        command_result = SweepCommandResult(request, executor, options, session.read_options, sweep_result)
        records = list(map(serialize_scores, sweep_result.scores))
        header, rows = list(records[0]), [list(record.values()) for record in records]
        run.publish_results({"sweep.csv": format_numeric_csv(header, rows), "report.html": command_result.to_html()})
    command_result.provenance = provenance.to_json_fields()
    return command_result


def run_pack_command(request: Request) -> PackCommandResult:
    session = create_session(request)
    if request.command_options.dry_run:
        return summarize_dry_run(session)
    with session.open_pack_run(request.output_directory) as run:
        executor, provenance = run.executor, Provenance(request, run)
    command_result = PackCommandResult(request, executor)
    command_result.provenance = provenance.to_json_fields()
    return command_result


def run_prepare_command(request: Request) -> Summary:
    (request, options, initial_model, session), codec = _set_up_fit(request), RecordCodec()
    method_class = get_method_class(options)
    with session.open_fit_run(request.output_directory, "prepare", options, initial_model=initial_model) as (
        run,
        initial_centers,
    ):
        executor = run.executor
        initializer = create_initializer(executor, options, initial_centers, initial_model)
        state = method_class.from_initializer(initializer).prepare_round(initializer.sample)
        blocks_path = run.runner.scratch_directory / "blocks"
        with open(blocks_path, "wb") as file:  # array data is inlined, so the file is portable to any cluster
            file.writelines(
                codec.dumps(block) + b"\n" for block in run.runner.read_records(executor.directory, "blocks-*")
            )
        run.publish_results(
            {"blocks": blocks_path, "layout.json": codec.dumps(executor.layout), "state.json": codec.dumps(state)}
        )
    return Summary(f"Wrote blocks, layout.json and state.json to {request.output_directory}")


def run_tree_command(model_path: str) -> Summary:
    result = model_file.load_model_file(model_path)
    if result.tree is None:
        raise UserError(f"{model_path} has no tree: only -k auto and --method bisecting create one.")
    return Summary(render_tree(result.tree))


def run_build_runtime_command(platform: str, archive_path: str) -> Summary:
    if is_uri(archive_path):
        raise UserError(f"-o must be a local path for build-runtime, not {redact_uri(archive_path)}.")
    export_runtime(platform, Path(archive_path))
    return Summary(f"Wrote the {platform} runtime to {archive_path}. Pass it to a command with --runtime.")


def summarize_dry_run(session: Session) -> Any:
    """Return the Summary that a dry run gives instead of the command's result."""
    text = session.describe_dry_run()
    return Summary(text, {"dry_run": text})


def _set_up_fit(request: Request) -> tuple[Request, FitOptions, Model | None, Session]:
    """Return the request with the initial model's options applied, the fit's options, that model, and the session."""
    options = collect_options(FitOptions, request.options)
    initial_result = load_initial_model(options, collect_options(RunOptions, request.options))
    if initial_result is None:
        request = _resolve_table_options(request)
        return (
            request,
            _collect_fit_options(request),
            None,
            create_session(request, initial_center_columns=get_initial_center_columns(options)),
        )
    options = inherit_model_options(options, initial_result, request.explicit_options)
    check_fit_options(options)
    check_model_columns(collect_options(ReadOptions, request.options), initial_result)
    saved_options = restore_options(initial_result)
    overrides = {
        name: saved_options.get(name) for name in ("missing", "weight") if name not in request.explicit_options
    }
    overrides |= {name: value for name, value in vars(options).items() if name != "init"}  # for the run metadata
    if request.options.get("columns"):  # --keep then selects the passthrough columns, as in the initial model's fit
        overrides["columns"] = list(initial_result.columns)
    request = request.with_options(overrides)
    session = create_session(
        request, None if request.options.get("columns") else initial_result.columns, model=initial_result.model
    )
    check_weight_column(collect_options(ReadOptions, request.options), session.schema)
    return request, options, initial_result.model, session


def _resolve_table_options(request: Request) -> Request:
    """Return `request` with the options that --preprocess auto and --dates choose."""

    def survey_table(read_options: ReadOptions) -> tuple[Schema, Callable[[StatisticsSpec], TableStatistics]]:
        session = create_session(request.with_options(vars(read_options)))
        return session.schema, session.compute_statistics

    options, read_options = _collect_fit_options(request), collect_options(ReadOptions, request.options)
    if request.command_options.dry_run:
        return request
    choices = resolve_table_options(options, read_options, request.explicit_options, survey_table)
    return dataclasses.replace(request.with_options(choices | {"preprocess": "none"}), chosen_options=choices)


def _pass_through_profiled_columns(request: Request) -> Request:
    """Add the columns in --profile to --keep, unless --columns alone already passes through all other columns."""
    names, keep = to_string_tuple(request.command_options.profile), request.options.get("keep")
    if not names or (request.options.get("columns") and keep is None):
        return request
    return request.with_options({"keep": [*to_string_tuple(keep), *names]})


def _collect_fit_options(request: Request) -> FitOptions:
    options = collect_options(FitOptions, request.options)
    check_fit_options(options)
    if is_required_k_missing(options):
        raise UserError("the number of clusters is required: pass -k N or -k auto.")
    return options


def _get_label_format(request: Request) -> LabelFormat:
    options = request.command_options
    return LabelFormat(options.labels, has_header=not options.no_labels_header, top_n=options.top_n)


def _serialize_model(result: FitResult, provenance: Provenance) -> dict[str, str | bytes]:
    files = model_file.serialize_model_files(result, provenance.to_json_fields())
    if result.is_sparse or result.centers.size <= MAX_CENTER_VALUES:
        files["centers.csv"] = format_centers_csv(result)
    return files


def create_session(
    request: Request,
    expected_columns: tuple[str, ...] | None = None,
    initial_center_columns: tuple[str, ...] = (),
    model: Model | None = None,
) -> Session:
    read_options, run_options = (
        collect_options(ReadOptions, request.options),
        collect_options(RunOptions, request.options),
    )
    read_options = derive_read_options(read_options, model.encoding) if model else read_options
    return Session(
        request.inputs, read_options, run_options, expected_columns, initial_center_columns, request.explicit_options
    )
