"""The life cycle of a run: list the inputs, infer the schema, lease the output directory, pack, publish, clean up."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mrkmeans.core.data.table_statistics import StatisticsSpec, TableStatistics
from mrkmeans.core.dbscan.parameters import CORE_DIRECTORY, CORE_FILE_PATTERN
from mrkmeans.core.encoders.encoding import Encoding, EncodingFactory
from mrkmeans.core.kernels.parallel import use_thread_pool
from mrkmeans.core.model import Model
from mrkmeans.drivers.change_detection import ChangeDetector
from mrkmeans.drivers.checkpoints import Checkpoints
from mrkmeans.drivers.executors.mapreduce import LabelFiles, MapReduceExecutor
from mrkmeans.drivers.fit import check_cluster_count
from mrkmeans.drivers.output_directory import OutputDirectory, PartFiles
from mrkmeans.drivers.runners import create_platform
from mrkmeans.drivers.runners.base import Platform, Runner
from mrkmeans.drivers.tables.inputs import RunInput, open_input
from mrkmeans.drivers.tables.packed_table import publish_table
from mrkmeans.drivers.tables.packing import PackedRows
from mrkmeans.drivers.warm_start import create_encoding_request, find_non_default_options, plan_encoding
from mrkmeans.errors import JobError, OutputError, UserError
from mrkmeans.formats.packed.table import serialize_read_options
from mrkmeans.formats.results.csv_files import format_rejected_csv
from mrkmeans.formats.results.initial_centers import load_fixed_centers, load_initial_centers
from mrkmeans.formats.wire.blocks import CSV_LABELS, LabelFormat
from mrkmeans.options.fit import FitOptions
from mrkmeans.options.read import ReadOptions, check_read_options
from mrkmeans.options.run import RunOptions
from mrkmeans.storage.base import find_inputs
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.uris import is_uri
lazy from mrkmeans.formats.results.label_files import concatenate_label_parts

# These only control termination, so an unfinished run can resume with other values of them.
STOPPING_OPTIONS = ("tol", "max_rounds", "max_time")


@dataclasses.dataclass(frozen=True)
class RunContext:
    run_input: RunInput
    executor: MapReduceExecutor
    packed_rows: PackedRows
    runner: Runner
    output_directory: OutputDirectory
    checkpoints: Checkpoints
    change_detector: ChangeDetector

    def publish_results(self, contents: Mapping[str, str | bytes | Path], labeling: LabelFiles | None = None) -> None:
        """Publish `contents`, by file name, to the output directory, with any labels and rejected rows.

        A local directory gets a single label file. A remote one gets the part files that the tasks wrote.
        """
        self.change_detector.check_files_once()
        if self.executor.schema.max_bad_rows:
            contents = {**contents, "rejected.csv": format_rejected_csv(self.executor.bad_rows)}
        files = {name: self._write_scratch_file(name, content) for name, content in contents.items()}
        parts = []
        if labeling and (labeling.label_format.writes_labels or labeling.report.core_part_count):
            labeling.check_file_count()
            if labeling.label_format.writes_labels and self.output_directory.is_local:
                name = f"labels.{labeling.label_format.file_format}"
                files[name] = _concatenate_label_files(
                    labeling.fetch_files(), self.runner.scratch_directory / name, labeling.label_format.has_header
                )
            elif labeling.label_format.writes_labels:
                parts.append(PartFiles(labeling.directory))
            if labeling.report.core_part_count:
                core_parts = PartFiles(labeling.directory, CORE_DIRECTORY, [CORE_FILE_PATTERN])
                parts.append(
                    self.output_directory.fetch_remote_parts(
                        core_parts, self.runner.storage, self.runner.scratch_directory
                    )
                )
            self.checkpoints.invalidate_stage(labeling.stage_name)  # its files are about to move
        self.output_directory.publish_files(files, *parts)

    def _write_scratch_file(self, name: str, content: str | bytes | Path) -> Path:
        if isinstance(content, Path):
            return content
        path = self.runner.scratch_directory / name
        path.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        return path


@contextlib.contextmanager
def manage_work_files(
    platform: Platform, output_directory: OutputDirectory, checkpoints: Checkpoints, input_bytes: int
) -> Iterator[Runner]:
    """Yield the runner for a leased directory. On exit, remove the work files unless the run can be resumed."""
    keeps_work_files = not checkpoints.is_new  # if the runner cannot start, a new run has nothing to keep
    try:
        with platform.open_runner(output_directory.work_directory, checkpoints.run_id, input_bytes) as runner:
            keeps_work_files = True
            try:
                if is_uri(runner.job_root):  # heartbeats prevent `clean` from removing the job root
                    checkpoints.register_job_root()
                    if not checkpoints.is_new:  # a new directory already has a recent modification time
                        output_directory.lease.write_heartbeat(runner.storage, runner.job_root)
                    output_directory.lease.start_heartbeat(runner.storage, runner.job_root)
                yield runner
                keeps_work_files = False
            except UserError as error:  # except for OutputError, the error would recur on resumption
                keeps_work_files = isinstance(error, OutputError)
                raise
            finally:
                if not keeps_work_files:
                    output_directory.lease.stop_heartbeats()
                    checkpoints.remove_work_files()
    finally:
        checkpoints.close()
        if not keeps_work_files:
            output_directory.remove_work_directory()


def _concatenate_label_files(parts: list[Path], output_path: Path, has_header: bool) -> Path:
    if len(parts) == 1:
        return parts[0]
    concatenate_label_parts(parts, output_path, has_header)
    return output_path


class Session:
    def __init__(
        self,
        inputs: Sequence[str],
        read_options: ReadOptions,
        run_options: RunOptions,
        expected_columns: Sequence[str] | None = None,
        center_columns: Sequence[str] = (),
        explicit_options: Collection[str] | None = None,
    ) -> None:
        """Find the input files and infer their schema, without writing anything.

        `expected_columns` are a model's columns, and `center_columns` those of the initial centers. `explicit_options`
        names the read options that a packed table must match: by default, those with non-default values.
        """
        run_options.check_run_options()
        self._platform = create_platform(run_options)
        check_read_options(read_options)
        self._patterns = [pattern.removeprefix("file://") for pattern in inputs]
        self._requested_read_options = read_options
        if explicit_options is None:
            explicit_options = find_non_default_options(read_options, ReadOptions)
        with self._translate_service_errors():
            files = self._find_input_files()
            self._input = open_input(
                files, self._platform, read_options, explicit_options, expected_columns, center_columns
            )
        self.schema, self.read_options = self._input.schema, self._input.read_options

    def describe_dry_run(self) -> str:
        return (
            f"Would {self._input.describe_first_job()}, with {len(self.schema.columns):,} columns to "
            f"cluster, on the {self._platform.name} runner.{self._platform.describe_launch()}"
        )

    def compute_statistics(self, statistics_spec: StatisticsSpec) -> TableStatistics:
        """Read the table once, in a temporary directory, so that an unfinished run in the output directory survives."""
        platform, files = self._platform, self._input.files
        with (
            self._translate_service_errors(),
            use_thread_pool(platform.options.thread_count),
            platform.open_temporary_runner(sum(file.size for file in files)) as runner,
            contextlib.closing(Checkpoints(runner.scratch_directory, None, platform, ())) as checkpoints,
        ):
            return self._input.pack_rows(statistics_spec, runner, checkpoints).statistics

    @contextlib.contextmanager
    def open_fit_run(
        self,
        output_path: str,
        command: str,
        options: FitOptions,
        extra_settings: object = None,
        label_format: LabelFormat = CSV_LABELS,
        initial_model: Model | None = None,
    ) -> Iterator[tuple[RunContext, np.ndarray | None]]:
        """Yield a run, encoded according to `options` or `initial_model`, and the initial centers, if any."""
        schema = self.schema
        initial_centers = (
            options.init
            if initial_model
            else load_initial_centers(options, schema.columns, bool(schema.categorical_columns))
        )
        fixed_centers = load_fixed_centers(options, schema.columns, bool(schema.categorical_columns))
        if isinstance(options.n_clusters, int):
            check_cluster_count(options.n_clusters, len(schema.columns), supports_large_k=options.supports_large_k)
        statistics_spec, create_encoding = plan_encoding(create_encoding_request(options, schema), initial_model)
        option_names = [field.name for field in dataclasses.fields(FitOptions) if field.name not in STOPPING_OPTIONS]
        settings = [
            {name: getattr(options, name) for name in option_names}
            | {"init": options.seeding_method, "fixed_centers": fixed_centers},
            initial_centers,
            initial_model,
            extra_settings,
        ]
        with self._open_run(
            self._input, output_path, command, statistics_spec, create_encoding, settings, label_format
        ) as context:
            yield context, initial_centers

    @contextlib.contextmanager
    def open_predict_run(self, output_path: str, model: Model, label_format: LabelFormat) -> Iterator[RunContext]:
        run_input = self._input if self._requested_read_options.weight else self._input.drop_weights()
        with self._open_run(
            run_input, output_path, "predict", StatisticsSpec(), lambda _: model.encoding, model, label_format
        ) as context:
            yield context

    @contextlib.contextmanager
    def open_pack_run(self, output_path: str) -> Iterator[RunContext]:
        """Yield a run with its input packed, and publish that as a packed table when the block exits."""
        run_input = self._input.to_storable_input()
        settings = serialize_read_options(self.read_options)
        with self._open_run(
            run_input, output_path, "pack", StatisticsSpec(), lambda _: Encoding(), settings
        ) as context:
            yield context
            context.change_detector.check_files_once()
            publish_table(
                context.packed_rows, self.read_options, context.runner, context.output_directory, context.checkpoints
            )

    @contextlib.contextmanager
    def _open_run(
        self,
        run_input: RunInput,
        output_path: str,
        command: str,
        statistics_spec: StatisticsSpec,
        create_encoding: EncodingFactory,
        settings: Any,
        label_format: LabelFormat = CSV_LABELS,
    ) -> Iterator[RunContext]:
        """Yield a run with its input packed. `settings` holds all other values that the result depends on."""
        platform, files = self._platform, run_input.files
        output_path = output_path.removeprefix("file://")
        with self._translate_service_errors():
            output_directory = OutputDirectory(output_path, platform.get_storage(output_path), command)
            for file in files:
                if output_directory.contains_path(file.path):
                    raise UserError(f"The input {file.path} is inside the output directory {output_path}. Change -o.")
            with output_directory.acquire_lease(), use_thread_pool(platform.options.thread_count):
                fingerprint = [command, platform.name, run_input.get_fingerprint(), settings]
                checkpoints = Checkpoints(output_directory.work_directory, fingerprint, platform, files)
                input_bytes = sum(file.size for file in files)
                with manage_work_files(platform, output_directory, checkpoints, input_bytes) as runner:
                    sources = self.schema.sources if runner.shares_files else ()
                    mapped_paths = [
                        source.file.path for source in sources if source.reader and source.reader.supports_memory_map()
                    ]
                    change_detector = ChangeDetector(
                        files, self._find_input_files, checkpoints, runner.storage.is_local, mapped_paths
                    )
                    with change_detector.detect_changes():
                        packed_rows = run_input.pack_rows(statistics_spec, runner, checkpoints)
                        executor = MapReduceExecutor(packed_rows, create_encoding, runner, checkpoints, label_format)
                        yield RunContext(
                            run_input, executor, packed_rows, runner, output_directory, checkpoints, change_detector
                        )

    @contextlib.contextmanager
    def _translate_service_errors(self) -> Iterator[None]:
        """Convert an exception from the cluster's service into a JobError."""
        try:
            yield
        except self._platform.service_errors as error:
            raise JobError(str(error)) from None

    def _find_input_files(self) -> list[InputFile]:
        return find_inputs(self._patterns, self._platform.get_storage)
