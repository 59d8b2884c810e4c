"""Fitting and labeling for the estimator, which returns the labels as an array."""

import dataclasses
import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy import pyarrow.parquet as pq

from mrkmeans.core.data.rows import is_rejected
from mrkmeans.core.data.table_statistics import StatisticsSpec
from mrkmeans.core.encoders.dates import DateEncoder
from mrkmeans.core.encoders.encoder import EncodingRequest
from mrkmeans.core.kernels.parallel import use_thread_pool
from mrkmeans.core.kernels.points import estimate_values_per_row
from mrkmeans.core.model import Model
from mrkmeans.core.text.tokens import ColumnTokenFrequencies
from mrkmeans.drivers.executors.base import Executor
from mrkmeans.drivers.executors.memory import MemoryExecutor
from mrkmeans.drivers.fit import get_fit_procedure
from mrkmeans.drivers.loop import Deadline
from mrkmeans.drivers.update import is_repeated_batch, update_table
from mrkmeans.drivers.warm_start import create_encoding_request, find_non_default_options, plan_encoding
from mrkmeans.errors import UserError
from mrkmeans.formats.packed.description import find_packed_table
from mrkmeans.formats.packed.table import StoredTable
from mrkmeans.formats.readers.bad_rows import BadRow, BadRowCollector
from mrkmeans.formats.readers.batch import Batch
from mrkmeans.formats.readers.inference import infer_schema
from mrkmeans.formats.readers.splits import read_all_rows
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.formats.results.initial_centers import get_initial_center_columns, load_initial_centers
from mrkmeans.formats.results.model_file import COLUMN_OPTIONS
from mrkmeans.formats.schema.sample import compute_finite_median, generate_column_names, get_sample_row_count
from mrkmeans.formats.schema.schema import Schema, SparseColumnName
from mrkmeans.formats.schema.sparse_columns import DEFAULT_MATRIX_NAME
from mrkmeans.formats.wire.blocks import PARQUET_LABELS
from mrkmeans.options.fit import FitOptions
from mrkmeans.options.read import ReadOptions, copy_read_options, to_string_tuple
from mrkmeans.options.run import RunOptions
from mrkmeans.storage.local import LOCAL_STORAGE, find_local_files
from mrkmeans.storage.uris import is_uri
from mrkmeans.terminal import log_progress
lazy from mrkmeans.drivers.runners.option_validation import check_runner_options
lazy from mrkmeans.drivers.session import Session
lazy from mrkmeans.formats.arrow import build_table, from_numpy, to_string_array
lazy from mrkmeans.formats.readers.data_frames import read_data_frame
lazy from mrkmeans.formats.readers.npy import validate_array_rows

logger = logging.getLogger(__name__)

# Input files up to this total size are read into memory; larger inputs are processed by inline jobs.
MAX_IN_MEMORY_INPUT_BYTES = 2**30


@dataclasses.dataclass(frozen=True)
class LoadedData:
    values: Any  # (n, d), an array or CsrMatrix
    weights: np.ndarray | None
    column_names: tuple[str, ...]
    missing_policy: str
    schema: Schema | None = None  # of a frame or of files
    bad_rows: Sequence[BadRow] = ()
    token_counts: ColumnTokenFrequencies | None = None  # the counts for categories or text
    passthrough_table: Any = None  # a frame's passthrough columns as an Arrow table, including categories and text

    @classmethod
    def from_batch(
        cls, batch: Batch, schema: Schema, bad_rows: Sequence[BadRow], passthrough_table: Any = None
    ) -> LoadedData:
        return cls(
            batch.values,
            batch.weights,
            schema.columns,
            schema.missing_policy,
            schema,
            bad_rows,
            batch.token_counts,
            passthrough_table,
        )

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.values, np.ndarray)


@dataclasses.dataclass(frozen=True)
class EstimatorFit:
    result: FitResult
    labels: np.ndarray  # (n,)
    initial_centers: np.ndarray | None  # (k, d), from `init`
    schema: Schema | None
    bad_rows: Sequence[BadRow]


def load_files(
    paths: Sequence[str],
    read_options: ReadOptions,
    expected_columns: Sequence[str] | None,
    center_columns: Sequence[str] = (),
) -> LoadedData:
    files = find_local_files(paths)
    if packed_table := find_packed_table(files, LOCAL_STORAGE.open):
        table = StoredTable.from_metadata(
            *packed_table, read_options, _find_explicit_read_options(read_options, expected_columns), expected_columns
        )
        loaded_data = LoadedData.from_batch(table.read_batch(), table.schema, table.bad_rows)
        return (
            loaded_data
            if expected_columns is None or read_options.weight
            else dataclasses.replace(loaded_data, weights=None)
        )
    schema = infer_schema(files, read_options, expected_columns, center_columns)
    batch = read_all_rows(schema, bad_row_collector := BadRowCollector(read_options.bad_rows))
    return LoadedData.from_batch(batch, schema, bad_row_collector.bad_rows)


def load_frame(
    frame: Any, read_options: ReadOptions, expected_columns: Sequence[str] | None, center_columns: Sequence[str] = ()
) -> LoadedData:
    bad_row_collector = BadRowCollector(read_options.bad_rows)
    schema, batch = read_data_frame(frame, read_options, expected_columns, bad_row_collector, center_columns)
    return LoadedData.from_batch(
        batch, schema, bad_row_collector.bad_rows, batch.passthrough_table if batch.token_counts else None
    )


def load_array(values: np.ndarray, read_options: ReadOptions) -> LoadedData:
    """Load an array in which a row with a missing value is a bad row. Up to `read_options.bad_rows` are allowed."""
    batch, bad_rows = validate_array_rows(values, read_options.bad_rows)
    return LoadedData(batch.values, None, generate_column_names(values.shape[1]), read_options.missing, None, bad_rows)


def create_prediction_executor(data: LoadedData, model: Model) -> MemoryExecutor:
    return MemoryExecutor(
        data.values, data.weights, data.column_names, data.missing_policy, StatisticsSpec(), lambda _: model.encoding
    )


def check_estimator_run_options(run_options: RunOptions) -> None:
    """Raise UserError for a runner or mrjob options that the estimator does not support."""
    if not isinstance(run_options.runner_options, (Mapping, type(None))):
        raise UserError(f"runner_options must be a dict of mrjob's options, not {run_options.runner_options!r}.")
    run_options.check_run_options()
    # Checking imports mrjob, which `num_cores` alone does not need.
    if run_options.runner_options and set(run_options.runner_options) != {"num_cores"}:
        check_runner_options(run_options.runner_options, run_options.runner_name)


def needs_jobs(paths: Sequence[str], run_options: RunOptions) -> bool:
    if _has_external_runner(run_options) or any(is_uri(path) for path in paths):
        return True
    return sum(file.size for file in find_local_files(paths)) > MAX_IN_MEMORY_INPUT_BYTES


def fit_array(
    data: LoadedData,
    run_options: RunOptions,
    run_configs: Sequence[FitOptions],
    initial_result: FitResult | None = None,
) -> EstimatorFit:
    """Return the best fit among `run_configs`, which differ only in their seeds."""
    if initial_result and not data.is_sparse:
        data = dataclasses.replace(data, column_names=initial_result.columns)
    if not (initial_result or run_configs[0].seeding_method):
        run_configs = [
            dataclasses.replace(options, init=_resolve_initial_centers(options, data)) for options in run_configs
        ]
    options = run_configs[0]
    if _has_external_runner(run_options):
        with tempfile.TemporaryDirectory() as directory:
            path, read_options, column_names = _write_job_input(data, Path(directory), options)
            initial_result = initial_result and dataclasses.replace(initial_result, columns=column_names)
            fit = fit_files([str(path)], read_options, run_options, run_configs, initial_result)
            result = dataclasses.replace(fit.result, columns=data.column_names)
            if data.schema and data.schema.date_columns and not initial_result:  # the jobs saw only numbers of days
                encoders = (
                    DateEncoder(data.schema.date_columns, data.schema.reference_date),
                    *result.model.encoding.encoders,
                )
                encoding = dataclasses.replace(result.model.encoding, encoders=encoders)
                result = dataclasses.replace(result, model=dataclasses.replace(result.model, encoding=encoding))
            return EstimatorFit(result, fit.labels, fit.initial_centers, data.schema, data.bad_rows)
    request = create_encoding_request(options, data.schema) if data.schema else _create_array_request(options, data)
    model = initial_result.model if initial_result else None
    statistics_spec, create_encoding = plan_encoding(request, model)
    max_sample_rows = options.get_max_sample_rows(8 * estimate_values_per_row(data.values))  # 8 bytes per float64
    if len(data.values) <= max_sample_rows and not data.token_counts:
        statistics_spec = dataclasses.replace(statistics_spec, collects_pivots=False)
    with use_thread_pool(run_options.thread_count):
        executor = MemoryExecutor(
            data.values,
            data.weights,
            data.column_names,
            data.missing_policy,
            statistics_spec,
            create_encoding,
            data.token_counts,
        )
        return EstimatorFit(*_fit_best_run(executor, run_configs, initial_result), data.schema, data.bad_rows)


def update_array(
    data: LoadedData, result: FitResult, decay: float, options: FitOptions
) -> tuple[FitResult, np.ndarray, bool]:
    """Return `result` updated with `data`, the labels, and whether the model had already seen the same batch."""
    request = create_encoding_request(options, data.schema) if data.schema else _create_array_request(options, data)
    executor = MemoryExecutor(
        data.values,
        data.weights,
        data.column_names,
        data.missing_policy,
        *plan_encoding(request, result.model),
        data.token_counts,
    )
    new_result, labeling = update_table(executor, result, decay, options)
    return new_result, labeling.concatenate_labels(), is_repeated_batch(executor, result)


def _resolve_initial_centers(options: FitOptions, data: LoadedData) -> Any:
    """Return the initial centers as an array or a SciPy matrix. A callable `init` is called as in scikit-learn."""
    if callable(options.init):
        rows = data.values.scipy_array if data.is_sparse else data.values[np.isfinite(data.values).all(axis=1)]
        random_state = np.random.RandomState(options.random_state % 2**32)
        options = dataclasses.replace(options, init=options.init(rows, options.n_clusters, random_state=random_state))
    centers = load_initial_centers(options, data.column_names, bool(data.schema and data.schema.categorical_columns))
    return centers if isinstance(centers, np.ndarray) else centers.scipy_array


def _fit_best_run(
    executor: Executor[Any], run_configs: Sequence[FitOptions], initial_result: FitResult | None
) -> tuple[FitResult, Any, Any]:
    """Return the result, labels and initial centers of the first run with the lowest SSE."""
    best_run, row_count = None, executor.statistics.row_count
    for run_number, options in enumerate(run_configs, 1):
        if best_run and Deadline(executor.start_time, options.max_time).is_expired:
            break
        log_progress(logger, f"Run {run_number} of {len(run_configs)}: {row_count:,} rows, seed {options.random_state}")
        initial_centers = (
            initial_result.centers if initial_result else load_initial_centers(options, executor.column_names)
        )
        fit_output = get_fit_procedure(options.method, options.is_constrained).fit_table(
            executor, options, initial_centers, initial_result.model if initial_result else None
        )
        log_progress(logger, f"Run {run_number} ended with inertia {fit_output.result.sse:.10g}")
        if not best_run or fit_output.result.sse < best_run[0].result.sse:
            best_run = fit_output, initial_centers
    assert best_run
    fit_output, initial_centers = best_run
    result = dataclasses.replace(
        fit_output.result, core_points=fit_output.labeling.load_core_rows(fit_output.result.model)
    )
    return result, fit_output.labeling.concatenate_labels(), initial_centers


def _create_array_request(options: FitOptions, data: LoadedData) -> EncodingRequest:
    def compute_medians() -> tuple[float, ...]:
        return tuple(map(compute_finite_median, data.values[: get_sample_row_count(len(data.column_names))].T))

    return EncodingRequest(options, data.missing_policy, data.column_names, compute_medians, is_sparse=data.is_sparse)


def fit_files(
    paths: Sequence[str],
    read_options: ReadOptions,
    run_options: RunOptions,
    run_configs: Sequence[FitOptions],
    initial_result: FitResult | None = None,
) -> EstimatorFit:
    options = run_configs[0]
    expected_columns, center_columns = (
        (initial_result.columns, ()) if initial_result else (None, get_initial_center_columns(options))
    )
    session = create_session(paths, read_options, run_options, expected_columns, center_columns)
    model = initial_result.model if initial_result else None
    with (
        tempfile.TemporaryDirectory() as directory,
        session.open_fit_run(directory, "fit", options, None, PARQUET_LABELS, model) as (context, _),
    ):
        return EstimatorFit(
            *_fit_best_run(context.executor, run_configs, initial_result), session.schema, context.executor.bad_rows
        )


def predict_files(
    paths: Sequence[str], read_options: ReadOptions, run_options: RunOptions, result: FitResult
) -> tuple[np.ndarray, ColumnTokenFrequencies | None]:
    """Return the labels and, if the model has categorical columns, their category counts."""
    session = create_session(paths, read_options, run_options, result.columns)
    model = result.model.replace_missing_policy(session.schema.missing_policy)
    model = dataclasses.replace(model, fuzziness=None)  # so that no memberships are written
    with (
        tempfile.TemporaryDirectory() as directory,
        session.open_predict_run(directory, model, PARQUET_LABELS) as context,
    ):
        token_counts = (
            context.executor.statistics.get_aggregate(ColumnTokenFrequencies)
            if model.encoding.categorical_columns
            else None
        )
        labeling = get_fit_procedure(model.method).predict_table(context.executor, model, result.core_points)
        return labeling.concatenate_labels(), token_counts


def _write_job_input(
    data: LoadedData, directory: Path, options: FitOptions
) -> tuple[Path, ReadOptions, tuple[str, ...]]:
    """Write the rows to a file for the jobs. Return its path, its read options and its numeric column names.

    The values keep their dtype, on which sampling and seeding depend.
    """
    values, weights = data.values, data.weights
    read_options = ReadOptions(missing=data.missing_policy, bad_rows=len(data.bad_rows))
    if data.bad_rows and (weights is not None or data.missing_policy != "error" or data.token_counts):
        weights = np.where(is_rejected(values), -1.0, 1.0 if weights is None else weights)  # jobs reject a weight of -1
    if data.is_sparse and not data.token_counts:
        arrays = {
            "data": values.values,
            "indices": values.column_indices,
            "indptr": values.row_offsets,
            "shape": values.shape,
        }
        if weights is not None:
            arrays["weights"], read_options = weights, dataclasses.replace(read_options, weight="weights")
        np.savez(directory / "rows.npz", format=b"csr", **arrays)
        sparse_names = SparseColumnName.from_name(DEFAULT_MATRIX_NAME, values.column_count)
        return directory / "rows.npz", read_options, sparse_names
    # Two columns may be a latitude and a longitude.
    needs_names = data.token_counts or to_string_tuple(options.log) or len(data.column_names) == 2
    if weights is None and not needs_names:
        np.save(directory / "rows.npy", values)
        column_names = generate_column_names(len(data.column_names))
        return directory / "rows.npy", dataclasses.replace(read_options, columns=column_names), column_names
    path = directory / "rows.parquet"
    return path, _write_parquet_input(data, weights, path, read_options), data.column_names


def _write_parquet_input(
    data: LoadedData, weights: np.ndarray | None, path: Path, read_options: ReadOptions
) -> ReadOptions:
    """Write the numeric columns, string columns and weights as Parquet. Return the options to read them."""
    columns = {name: from_numpy(data.values[:, index]) for index, name in enumerate(data.column_names)}
    read_options = dataclasses.replace(read_options, columns=data.column_names or None)
    if data.schema and data.token_counts:
        if data.passthrough_table is None:
            raise UserError(
                "with a runner, files of categories or text do not support sample_weight. Use a weight column."
            )
        categorical_columns, text_column = data.schema.categorical_columns, data.schema.text_column
        columns |= {
            name: to_string_array(data.passthrough_table.column(name))
            for name in categorical_columns or (str(text_column),)
        }
        read_options = dataclasses.replace(read_options, categories=categorical_columns or None, text=text_column)
    if weights is not None:
        name = "weight" + "_" * max(map(len, columns))  # longer than any other name
        columns[name], read_options = from_numpy(weights), dataclasses.replace(read_options, weight=name)
    pq.write_table(build_table(list(columns), list(columns.values())), path, use_dictionary=False)
    return read_options


def _has_external_runner(run_options: RunOptions) -> bool:
    return run_options.runner not in (None, "inline")


def create_session(
    paths: Sequence[str],
    read_options: ReadOptions,
    run_options: RunOptions,
    expected_columns: Sequence[str] | None,
    center_columns: Sequence[str] = (),
) -> Session:
    read_options = copy_read_options(read_options)
    run_options = RunOptions(
        run_options.runner_name, run_options.splits, run_options.runtime, run_options.runner_options
    )
    explicit_options = _find_explicit_read_options(read_options, expected_columns)
    return Session(paths, read_options, run_options, expected_columns, center_columns, explicit_options)


def _find_explicit_read_options(read_options: ReadOptions, expected_columns: Sequence[str] | None) -> set[str]:
    """Return the names of the options that a packed table must match, excluding those restored from a model."""
    return find_non_default_options(read_options, ReadOptions) - (
        set() if expected_columns is None else {*COLUMN_OPTIONS, "missing"}
    )
