"""Starting a fit from a saved model (`--init MODEL`), and reading and encoding input to match a model."""

import dataclasses
import functools
import glob
import os
from collections.abc import Collection
from typing import Any

from mrkmeans.core.data.table_statistics import StatisticsSpec, TableStatistics
from mrkmeans.core.encoders.dates import DateEncoder
from mrkmeans.core.encoders.encoder import EncodingRequest
from mrkmeans.core.encoders.encoding import Encoding, EncodingFactory, build_statistics_spec
from mrkmeans.core.encoders.log_transform import LogEncoder
from mrkmeans.core.methods.registry import METHODS
from mrkmeans.core.model import Model
from mrkmeans.errors import UserError
from mrkmeans.formats.results import model_file
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.formats.results.initial_centers import is_model_path
from mrkmeans.formats.results.model_file import restore_options
from mrkmeans.formats.schema.parse_errors import format_list
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.options.declaration import get_option_declarations
from mrkmeans.options.fit import FitOptions
from mrkmeans.options.read import ReadOptions, copy_read_options, to_string_tuple
from mrkmeans.options.run import CLUSTER_RUNNERS, RunOptions
from mrkmeans.storage.base import WORK_DIRECTORY, Storage
from mrkmeans.storage.local import LOCAL_STORAGE
from mrkmeans.storage.uris import is_uri
lazy from mrkmeans.drivers.runners import create_platform

# The options that select encoders. A model fixes them, because its centers are only valid in its own encoding.
ENCODER_OPTIONS = ("scale", "metric", "log", "clip")


def load_model(location: str, run_options: RunOptions) -> FitResult:
    """Load a model from its file or directory, on any storage and with any runner."""
    location = location.removeprefix("file://")
    if not is_uri(location):
        return model_file.load_model_file(location)
    path = location if location.endswith(".json") else f"{location.rstrip('/')}/model.json"
    storage = resolve_storage(path, run_options)

    def read_file(uri: str, max_bytes: int = -1) -> bytes:
        with storage.open(storage.find_files([uri])[0]) as file:
            return file.read(max_bytes)

    return model_file.parse_model(read_file(path, model_file.MAX_MODEL_BYTES), path, read_file)


def resolve_storage(path: str, run_options: RunOptions) -> Storage:
    if not is_uri(path):
        return LOCAL_STORAGE
    if run_options.runner_name not in CLUSTER_RUNNERS:
        runner_options = {
            name: value for name, value in (run_options.runner_options or {}).items() if name == "conf_paths"
        }
        run_options = RunOptions("emr" if path.startswith("s3://") else "hadoop", runner_options=runner_options)
    return create_platform(run_options).get_storage(path)


def load_initial_model(options: FitOptions, run_options: RunOptions) -> FitResult | None:
    """Return the model that `options.init` names, or None if it is not a model path."""
    if options.seeding_method or not is_model_path(options.init):
        return None
    return load_replaceable_model(os.fspath(options.init), run_options)


def load_replaceable_model(location: str, run_options: RunOptions) -> FitResult:
    """Load a model whose directory may also be the output directory of this run."""
    location = location.removeprefix("file://")
    try:
        return load_model(location, run_options)
    except UserError:
        # A run killed while replacing a result has removed the old model, and left the new one in a staging directory.
        directory = location.removesuffix("model.json").rstrip("/") or "."
        storage = resolve_storage(directory, run_options)
        if (
            directory.endswith(".json")
            or os.path.isfile(directory)
            or "model.json" in storage.list_directory(directory)
        ):
            raise
        if not (staged_models := storage.search_files(f"{glob.escape(directory)}/{WORK_DIRECTORY}/new-*/model.json")):
            raise
        return load_model(staged_models[-1].path, run_options)


def find_non_default_options(options: Any, options_class: type) -> set[str]:
    """Return the names of the options declared by `options_class` that have non-default values in `options`."""
    values = {
        name: (getattr(options, name), getattr(options_class, name)) for name in get_option_declarations(options_class)
    }
    return {name for name, (value, default) in values.items() if type(value) is not type(default) or value != default}


def inherit_model_options(
    options: FitOptions, initial_result: FitResult, explicit_options: Collection[str]
) -> FitOptions:
    """Return `options` with the model's centers and encoders, and its method unless that option is explicit."""
    saved_options = {**vars(FitOptions()), **restore_options(initial_result)}
    saved_options["metric"] = initial_result.model.encoding.to_json_fields()["metric"]
    log_columns = encoder.columns if (encoder := initial_result.model.encoding.find_encoder(LogEncoder)) else ()
    matches_model = {
        "scale": options.scale == saved_options["scale"],
        "clip": options.clip == saved_options["clip"],
        "metric": options.metric in ("auto", saved_options["metric"]),
        "log": set(to_string_tuple(options.log)) in (set(to_string_tuple(saved_options["log"])), set(log_columns)),
    }
    for name in ENCODER_OPTIONS:
        if name in explicit_options and not matches_model[name]:
            flag = get_option_declarations(FitOptions)[name].flag
            saved_value, requested_value = (
                ",".join(to_string_tuple(value)) or "none" for value in (saved_options[name], getattr(options, name))
            )
            remedy = "set --init to the model's centers.csv, which contains only its centers"
            # The centers.csv of a sparse or categorical model cannot initialize a fit.
            if initial_result.is_sparse or initial_result.model.encoding.categorical_columns:
                remedy = "use -k instead of --init"
            raise UserError(
                f"the model in --init was fitted with {flag} {saved_value}, not {requested_value}. "
                f"Omit {flag}, or {remedy}."
            )
    if "method" not in explicit_options and "--init" in METHODS[initial_result.model.method].unsupported_options:
        raise UserError(
            f"the model in --init is from --method {initial_result.model.method}, which cannot start from a model. "
            "Add --method means to start k-means from its centers."
        )
    if not len(initial_result.centers):
        raise UserError("the model in --init has no clusters to start from.")
    inherited_names = list(ENCODER_OPTIONS)
    # "bisecting" is not inherited, because the model already determines k.
    if "method" not in explicit_options and not options.finds_k and saved_options["method"] != "bisecting":
        inherited_names += [name for name in ("method", "fuzziness", "outliers") if name not in explicit_options]
    return dataclasses.replace(
        options,
        init=initial_result.centers,
        preprocess="none",
        **{name: saved_options[name] for name in inherited_names},
    )


def check_model_columns(read_options: ReadOptions, initial_result: FitResult) -> None:
    """Raise UserError if --columns or --categories selects columns other than the model's."""
    requested_columns, saved_options = set(to_string_tuple(read_options.columns)), restore_options(initial_result)
    if to_string_tuple(read_options.categories) and not (
        initial_result.model.encoding.categorical_columns or saved_options.get("categories")
    ):
        raise UserError("the model in --init was fitted without categories. Omit --categories, or --init.")
    if requested_columns and requested_columns not in (
        set(initial_result.columns),
        set(to_string_tuple(saved_options.get("columns"))),
    ):
        raise UserError(
            "--columns differs from the columns of the model in --init: got "
            f"{format_list(sorted(requested_columns))}; the model has {format_list(initial_result.columns)}. "
            "Omit --columns."
        )


def check_weight_column(read_options: ReadOptions, schema: Schema | None) -> None:
    """Raise UserError if the weight column is missing. The reader permits this when using a model's columns."""
    if read_options.weight and not (schema and schema.weight_column):
        raise UserError(
            f"the weight column is {read_options.weight!r}, but the input has no such column. "
            "Use --weight '' to fit without weights."
        )


def create_encoding_request(options: FitOptions, schema: Schema) -> EncodingRequest:
    string_columns = schema.categorical_columns, schema.text_column
    return EncodingRequest(
        options,
        schema.missing_policy,
        schema.columns,
        lambda: schema.sample_medians,
        *string_columns,
        bool(schema.sparse_width),
        schema.date_columns,
        schema.reference_date,
    )


def derive_read_options(read_options: ReadOptions, encoding: Encoding) -> ReadOptions:
    """Return the read options with the model's categorical and text columns. --text may name another column."""
    requested_columns, model_columns = set(to_string_tuple(read_options.categories)), set(encoding.categorical_columns)
    if requested_columns and not (
        requested_columns - {"auto"} <= model_columns
        if "auto" in requested_columns
        else requested_columns == model_columns
    ):
        raise UserError(
            f"--categories differs from the model's categorical columns: got {format_list(sorted(requested_columns))}; "
            f"the model has {format_list(encoding.categorical_columns) or 'none'}. Omit --categories."
        )
    if read_options.text is not None and encoding.text_column is None:
        raise UserError("the model was not fitted on text. Omit --text.")
    categorical_columns, text_column = (
        list(encoding.categorical_columns) or None,
        read_options.text or encoding.text_column,
    )
    encoder = encoding.find_encoder(DateEncoder)
    if read_options.dates and set(to_string_tuple(read_options.dates)) != set(encoder.columns if encoder else ()):
        raise UserError("--dates differs from the model's date columns. Omit --dates.")
    return dataclasses.replace(
        copy_read_options(read_options),
        categories=categorical_columns,
        text=text_column,
        dates=list(encoder.columns) if encoder else None,
        reference_date=(read_options.reference_date or encoder.reference_date) if encoder else None,
    )


def plan_encoding(request: EncodingRequest, initial_model: Model | None) -> tuple[StatisticsSpec, EncodingFactory]:
    """Return the statistics to compute, and a function from them to the encoding. A model's encoding is reused."""
    statistics_spec = build_statistics_spec(request)
    if initial_model is None:
        return statistics_spec, functools.partial(Encoding.from_statistics, request)
    encoding = initial_model.replace_missing_policy(request.missing_policy).encoding

    def reuse_encoding(statistics: TableStatistics) -> Encoding:
        statistics.check_min_magnitude()
        return encoding

    return dataclasses.replace(statistics_spec, aggregators=()), reuse_encoding
