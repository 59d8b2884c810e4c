"""The commands as Python functions. They print nothing, and raise the exceptions of `mrkmeans.errors`."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, Unpack, overload

from mrkmeans import commands
from mrkmeans.drivers.runners import spark_data_frames
from mrkmeans.errors import UserError, create_io_error
from mrkmeans.options.keywords import FitKeywords, PathArgument, PredictKeywords, UpdateKeywords
from mrkmeans.options.request import Request, collect_options
from mrkmeans.options.run import RunOptions
from mrkmeans.report.command_result import FitCommandResult, PredictCommandResult, Summary, UpdateCommandResult
lazy from mrkmeans.drivers.runners.option_validation import check_runner_options

type Inputs = PathArgument | Sequence[PathArgument]


class SparkDataFrame(Protocol):
    @property
    def sparkSession(self) -> Any: ...


def fit_model(
    inputs: Inputs | SparkDataFrame, output_directory: PathArgument, **options: Unpack[FitKeywords]
) -> FitCommandResult:
    """Run `mrkmeans fit` on paths or a Spark DataFrame. `options` have the names of the flags, as in `k=3`."""
    with _open_request("fit", inputs, output_directory, options) as request:
        return commands.run_fit_command(request)


@overload
def predict_labels(
    model: PathArgument, inputs: Inputs, output_directory: PathArgument, **options: Unpack[PredictKeywords]
) -> PredictCommandResult: ...
@overload
def predict_labels[F: SparkDataFrame](
    model: PathArgument, inputs: F, output_directory: PathArgument, **options: Unpack[PredictKeywords]
) -> F: ...
def predict_labels(model: PathArgument, inputs: Any, output_directory: PathArgument, **options: Any) -> Any:
    """Run `mrkmeans predict` with the model saved at `model`. The result's `has_drift` reports drift.

    For a Spark DataFrame, return the labels as a DataFrame, which reads them from `output_directory`.
    """
    if is_data_frame := spark_data_frames.is_data_frame(inputs):
        spark_data_frames.check_labels_location(inputs, os.fspath(output_directory))
        if options.setdefault("labels", "parquet") != "parquet":
            raise UserError(f"The labels of a Spark DataFrame must be parquet, not {options['labels']!r}.")
    with _open_request("predict", inputs, output_directory, options) as request:
        result = commands.run_predict_command(request, os.fspath(model))
    return spark_data_frames.read_labels(inputs, request.output_directory) if is_data_frame else result


def update_model(
    model: PathArgument,
    inputs: Inputs | SparkDataFrame,
    output_directory: PathArgument,
    **options: Unpack[UpdateKeywords],
) -> UpdateCommandResult:
    """Run `mrkmeans update` on the model saved at `model`. `output_directory` may be the model's directory."""
    with _open_request("update", inputs, output_directory, options) as request:
        return commands.run_update_command(request, os.fspath(model))


def export_model(
    model: PathArgument,
    output_file: PathArgument,
    *,
    format: Literal["sql", "onnx", "npy"],
    dialect: str | None = None,
    table: str | None = None,
    runner_options: Mapping[str, Any] | None = None,
) -> Summary:
    """Run `mrkmeans export`. `dialect` and `table` apply to SQL, and `runner_options` to reading a remote model."""
    with _translate_os_errors(output_file):
        run_options = RunOptions(runner_options=dict(runner_options or {}))
        return commands.run_export_command(
            os.fspath(model), os.fspath(output_file), format, dialect, table, run_options
        )


@contextlib.contextmanager
def _open_request(command: str, inputs: Any, output_directory: PathArgument, options: Any) -> Iterator[Request]:
    if spark_data_frames.is_data_frame(inputs):
        with (
            spark_data_frames.stage_data_frame(inputs, options) as path,
            _open_request(command, path, output_directory, {**options, "runner": "spark"}) as request,
        ):
            yield request
        return
    request = Request.from_keywords(command, inputs, output_directory, options)
    run_options = collect_options(RunOptions, request.options)
    run_options.check_run_options()
    check_runner_options(run_options.runner_options or {}, run_options.runner_name)
    with _translate_os_errors(output_directory):
        yield request


@contextlib.contextmanager
def _translate_os_errors(output_path: PathArgument) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise create_io_error(error, output_path) from error
