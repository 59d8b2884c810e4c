"""The executor that runs every pass as an mrjob job over packed blocks."""

import dataclasses
import functools
import hashlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy import pyarrow.parquet as pq

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import Sample, Sampler, StratumStatistics
from mrkmeans.core.dbscan.merging import MergedClusters
from mrkmeans.core.dbscan.parameters import CORE_FILE_PATTERN, CoreRowChecksum
from mrkmeans.core.dbscan.plan import PartitionPlan
from mrkmeans.core.drift.partitions import add_partition_ranges
from mrkmeans.core.drift.profile import DriftProfile
from mrkmeans.core.drift.statistics import get_drift_sample_stride
from mrkmeans.core.encoders.encoding import EncodingFactory
from mrkmeans.core.methods.dbscan import Dbscan
from mrkmeans.core.methods.method import Method
from mrkmeans.core.model import Model
from mrkmeans.drivers.checkpoints import Checkpoints
from mrkmeans.drivers.executors.base import Executor, TableLabels
from mrkmeans.drivers.loop import NO_DEADLINE, Deadline
from mrkmeans.drivers.runners.base import Runner, describe_steps
from mrkmeans.drivers.runners.sizing import JobSize
from mrkmeans.drivers.tables.accounting import RowCoverageError, check_block_coverage, verify_pass_records
from mrkmeans.drivers.tables.packing import PackedRows
from mrkmeans.drivers.warm_start import resolve_storage
from mrkmeans.errors import JobError, UserError
from mrkmeans.formats.results.fit_result import CorePointSource
from mrkmeans.formats.wire.blocks import CSV_LABELS, BlockLayout, CoreFileSplit, LabelFormat, LabelPlan, LabelReport
from mrkmeans.formats.wire.records import RecordCodec
from mrkmeans.jobs.lloyd import LloydJob
from mrkmeans.jobs.sample import SampleJob
from mrkmeans.jobs.split_merge import SplitMergeJob
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.local import LOCAL_STORAGE
from mrkmeans.storage.staging import compute_extents
from mrkmeans.storage.uris import is_uri
lazy from mrkmeans.formats.results.core_points import load_core_points, save_core_points, verify_core_checksum
lazy from mrkmeans.jobs.dbscan import DbscanJob
lazy from mrkmeans.jobs.dbscan_base import LABEL_RANGE_ROWS
lazy from mrkmeans.jobs.dbscan_label import DbscanLabelJob
lazy from mrkmeans.jobs.label import LabelJob
lazy from mrkmeans.jobs.last_round import LastRoundJob
lazy from mrkmeans.jobs.nearest_core import NearestCoreJob

logger = logging.getLogger(__name__)

# Runs a labeling job, given a plan and a block file prefix. Returns the output directory and the reduce step count.
LabelJobLauncher = Callable[[LabelPlan, str], tuple[str, int]]

# The size of one local label on a cluster, in base64.
LOCAL_LABEL_BYTES = 16
# The memory estimate for Reduce #2 assumes one shared bounding box per this many halo rows.
HALO_ROWS_PER_BOX = 2
# The maximum k × d for which labeling sums the clustered columns.
MAX_SUMMED_MEANS = 2**16


@dataclasses.dataclass(frozen=True)
class LabelFiles(TableLabels):
    """The `labels-*` files in a job's output."""

    directory: str
    label_format: LabelFormat
    stage_name: str
    runner: Runner
    checkpoints: Checkpoints

    def check_file_count(self) -> None:
        """Raise JobError unless every file that the tasks wrote is in the job's output."""
        files = self.checkpoints.get_stage_files(self.stage_name) or self.runner.storage.find_files([self.directory])
        for prefix, expected_count in ("labels", self.report.part_count), ("cores", self.report.core_part_count):
            actual_count = sum(os.path.basename(file.path).startswith(f"{prefix}-") for file in files)
            if actual_count != expected_count:
                self.checkpoints.invalidate_stage(self.stage_name)
                raise JobError(
                    f"The tasks wrote {expected_count:,} {prefix}-* files, "
                    f"but {actual_count:,} exist in {self.directory}."
                )

    def concatenate_labels(self) -> np.ndarray:
        """Return the labels from the files, which must be in Parquet format."""
        self.check_file_count()
        return np.concatenate(
            [pq.ParquetFile(part).read(["cluster"]).column(0).to_numpy() for part in self.fetch_files()]
        )

    def load_core_rows(self, model: Model) -> Rows | None:
        if not model.density:
            return None
        paths = (
            self.runner.storage.get_matching_files(self.directory, CORE_FILE_PATTERN, self.runner.scratch_directory)
            if self.report.core_part_count
            else []
        )
        return load_core_points(paths, model.density, self.directory)

    def fetch_files(self) -> list[Path]:
        """Return local paths of the label files, in row order."""
        return self.runner.storage.get_matching_files(self.directory, "labels-*", self.runner.scratch_directory)


class MapReduceExecutor(Executor[LabelFiles]):
    # What labeling summarizes by cluster: the categories of passthrough columns, the means of those among them that are
    # profiled, and the means of the clustered columns.
    summarized_columns: tuple[str, ...] = ()
    profiled_columns: tuple[str, ...] = ()
    sums_clustered_columns = False

    def __init__(
        self,
        rows: PackedRows,
        create_encoding: EncodingFactory,
        runner: Runner,
        checkpoints: Checkpoints,
        label_format: LabelFormat = CSV_LABELS,
    ) -> None:
        self.runner, self._checkpoints, self._label_format = runner, checkpoints, label_format
        self._pass_counter = itertools.count()
        self.schema = schema = rows.schema
        self.directory, self._first_row_indices = rows.directory, rows.first_row_indices
        self.bad_rows, self.skipped_input = rows.bad_rows, rows.skipped_input
        super().__init__(
            schema.columns, schema.passthrough_columns, schema.missing_policy, rows.statistics, create_encoding
        )
        self.text_column = schema.text_column
        self.start_time = runner.start_time
        self._byte_count = rows.statistics.stored_value_count * (
            12 if self.is_sparse else rows.statistics.pivots.itemsize
        )
        self._byte_count += 0 if runner.shares_files else self._byte_count // 3  # base64

    @property
    def layout(self) -> BlockLayout:
        return BlockLayout(self._first_row_indices, self.encoding, self.statistics.has_missing)

    @functools.cached_property
    def _partition_starts(self) -> np.ndarray:
        """The first row index of each partition: a Hive partition if the files have them, and otherwise a file."""
        sources = self.schema.sources
        starts: dict[object, int] = {}
        for segment_name, first_row in sorted(self._first_row_indices.items()):
            index = int(segment_name.partition("-")[0])
            starts.setdefault((index < len(sources) and sources[index].file.partition) or index, first_row)
        return np.unique(list(starts.values()))

    def build_profile(self, model: Model, report: LabelReport) -> DriftProfile | None:
        if not (profile := super().build_profile(model, report)) or len(self._partition_starts) < 2:
            return profile
        return add_partition_ranges(profile, model, self.get_drift_statistics(model, report), self._partition_starts)

    def run_stage[T](
        self, name: str, compute: Callable[[], T], get_file_pattern: Callable[[T], str | None] | None = None
    ) -> T:
        return self._checkpoints.run_stage(name, compute, get_file_pattern)

    def run_round[M: Method[Any]](self, state: M, sample: Sample, deadline: Deadline = NO_DEADLINE) -> M:
        return self._run_round_job(state, sample, deadline, None)[0]

    def run_last_round[M: Method[Any]](
        self,
        state: M,
        sample: Sample,
        deadline: Deadline,
        order: np.ndarray,
        model: Model,
        example_row_indices: Sequence[int],
    ) -> tuple[M, LabelFiles | None]:
        plan = self._create_label_plan(model, example_row_indices, order.tolist())
        return self._run_round_job(state, sample, deadline, plan)

    def label_rows(self, model: Model, example_row_indices: Sequence[int] = ()) -> LabelFiles:
        def run_label_job(plan: LabelPlan, block_prefix: str) -> tuple[str, int]:
            return self.run_job(LabelJob, self.estimate_job_size(len(model.centers)), block_prefix, state=plan), 0

        return self._run_label_pass(model, example_row_indices, run_label_job)

    def cluster_dbscan(self, state: Dbscan) -> tuple[MergedClusters | None, str]:
        def launch_job() -> tuple[MergedClusters | None, str]:
            job_size = self._estimate_partition_job_size(
                len(state.plan.partitions), state.shuffled_row_count, state.max_reducer_rows
            )
            job_size = dataclasses.replace(job_size, max_in_memory_rows=state.halo_row_count // HALO_ROWS_PER_BOX)
            directory = self.run_job(DbscanJob, job_size, "blocks", state=state.plan)
            (clusters,) = self.read_job_output(directory, 2)
            return clusters, self.runner.get_first_step_directory(directory)

        return self.run_stage("clusters", launch_job, lambda result: result[1])

    def label_dbscan(
        self, model: Model, clusters: MergedClusters, local_labels: str, example_row_indices: Sequence[int]
    ) -> LabelFiles:
        return self._run_dbscan_label_pass(model, local_labels, example_row_indices, mapping=clusters.mapping)

    def predict_dbscan(self, model: Model, plan: PartitionPlan, core_points: CorePointSource) -> LabelFiles:
        dbscan_model, runner = model.density, self.runner
        assert dbscan_model

        def launch_job() -> str:
            logger.info("Finding the nearest core rows")
            files = _locate_core_files(core_points, runner) if dbscan_model.core_checksum.row_count else []
            splits = [
                [CoreFileSplit(*extent[:3])] for extent in compute_extents(files, runner.stage_input_files(files))
            ]
            job_size = self._estimate_partition_job_size(
                len(plan.partitions),
                self.statistics.row_count + dbscan_model.core_checksum.row_count,
                2 * plan.max_chunk_rows,
            )
            job_size = dataclasses.replace(
                job_size, input_bytes=job_size.input_bytes + sum(file.size for file in files)
            )
            directory = self.run_job(
                NearestCoreJob, job_size, "blocks", runner.stage_split_descriptors(splits), state=plan
            )
            verify_core_checksum(
                functools.reduce(CoreRowChecksum.merge, self.read_job_output(directory, 1)),
                dbscan_model,
                str(core_points),
            )
            return directory

        return self._run_dbscan_label_pass(model, self.run_stage("nearest", launch_job, str), ())

    def _run_dbscan_label_pass(
        self, model: Model, local_labels_directory: str, example_row_indices: Sequence[int], **file_arguments: Any
    ) -> LabelFiles:
        row_count, storage = self.statistics.row_count, self.runner.storage
        # If all rows are skipped, there are no local labels, and Hadoop rejects a glob that matches nothing.
        has_local_labels = any(name.startswith("verdicts-") for name in storage.list_directory(local_labels_directory))
        inputs = storage.resolve_glob(local_labels_directory, "verdicts-*") if has_local_labels else []
        job_size = self._estimate_partition_job_size(-(-row_count // LABEL_RANGE_ROWS), row_count, len(model.centers))
        job_size = dataclasses.replace(job_size, input_bytes=job_size.input_bytes + LOCAL_LABEL_BYTES * row_count)

        def run_label_job(plan: LabelPlan, block_prefix: str) -> tuple[str, int]:
            return self.run_job(DbscanLabelJob, job_size, block_prefix, inputs, state=plan, **file_arguments), 1

        return self._run_label_pass(model, example_row_indices, run_label_job)

    def _estimate_partition_job_size(self, key_count: int, shuffled_row_count: int, max_partition_rows: int) -> JobSize:
        return dataclasses.replace(
            self.estimate_job_size(key_count, shuffled_row_count, 0), max_partition_rows=max_partition_rows
        )

    def _run_label_pass(
        self, model: Model, example_row_indices: Sequence[int], run_label_job: LabelJobLauncher
    ) -> LabelFiles:
        def launch_job(plan: LabelPlan) -> tuple[str, LabelReport]:
            logger.info("Labeling")
            directory, reduce_step_count = run_label_job(plan, self._select_block_prefix(plan))
            report = functools.reduce(LabelReport.merge, self.read_job_output(directory, reduce_step_count))
            if not report.needs_nanoseconds:
                return directory, report
            # All parts must have the same column types, and a task cannot see the other tasks' rows.
            logger.warning(
                "Some timestamps need nanoseconds, which Spark may reject in Parquet. CSV labels avoid this."
            )
            self.runner.remove_directory(directory)
            return launch_job(
                dataclasses.replace(plan, label_format=dataclasses.replace(plan.label_format, keeps_nanoseconds=True))
            )

        plan = self._create_label_plan(model, example_row_indices)
        stage = f"label-{next(self._pass_counter)}-{_compute_plan_digest(plan)}"
        directory, report = self._checkpoints.run_stage(stage, lambda: launch_job(plan), lambda result: result[0])
        return LabelFiles(report, directory, self._label_format, stage, self.runner, self._checkpoints)

    def _create_label_plan(
        self, model: Model, example_row_indices: Sequence[int], order: Sequence[int] = ()
    ) -> LabelPlan:
        dialect = getattr(self.schema.sources[0].reader, "dialect", None)
        has_few_means = not self.is_sparse and len(model.centers) * len(self.column_names) <= MAX_SUMMED_MEANS
        summary_fields = (
            len(self.column_names),
            get_drift_sample_stride(self.statistics, model.centers, len(self._partition_starts)),
            self.summarized_columns,
            self.profiled_columns,
            self.column_names if self.sums_clustered_columns and has_few_means else (),
            (getattr(dialect, "decimal", "."), getattr(dialect, "thousands", "")),
            self.schema.na_values,
        )
        return LabelPlan(model, self._label_format, tuple(example_row_indices), tuple(order), *summary_fields)

    def _run_round_job[M: Method[Any]](
        self, state: M, sample: Sample, deadline: Deadline, plan: LabelPlan | None
    ) -> tuple[M, LabelFiles | None]:
        pass_index, row_count = next(self._pass_counter), self.statistics.row_count

        def launch_job() -> tuple[M, str | None, LabelReport | None, str | None]:
            """Return the next state and, if the round labeled, the label directory, report and plan digest."""
            deadline.raise_if_expired()
            prepared_state, job_class = state.prepare_round(sample), SplitMergeJob if state.is_split_merge else LloydJob
            job_size = self.estimate_job_size(
                len(state.centers),
                prepared_state.get_max_shuffled_rows(row_count),
                prepared_state.get_max_reducer_rows(row_count),
            )
            job_size = dataclasses.replace(job_size, proposal_bytes=state.estimate_proposal_bytes(row_count))
            title = f"pass {pass_index + 1}"
            if not plan:
                directory = self.run_job(job_class, job_size, "blocks", state=prepared_state, title=title)
                (next_state,) = self.read_job_output(directory, len(describe_steps(job_class)))
                # The first step's output includes the frontier, which may be gigabytes.
                self.runner.remove_directory(self.runner.get_first_step_directory(directory))
                return next_state, None, None, None
            logger.info("Labeling in the last round")
            directory = self.run_job(
                LastRoundJob, job_size, self._select_block_prefix(plan), state=prepared_state, plan=plan, title=title
            )
            next_state, report = sorted(
                self.read_job_output(directory, len(describe_steps(job_class))),
                key=lambda record: isinstance(record, LabelReport),
            )
            return next_state, self.runner.get_first_step_directory(directory), report, _compute_plan_digest(plan)

        stage = f"round-{pass_index}"
        next_state, directory, report, digest = self._checkpoints.run_stage(stage, launch_job, lambda result: result[1])
        if not (plan and directory and report) or digest != _compute_plan_digest(plan) or report.needs_nanoseconds:
            return next_state, None
        return next_state, LabelFiles(report, directory, plan.label_format, stage, self.runner, self._checkpoints)

    def _load_all_rows(self) -> Rows:
        blocks = sorted(self.runner.read_records(self.directory, "blocks-*"), key=self.layout.get_first_row)
        check_block_coverage(blocks, self.layout, self.statistics.row_count)
        return self.layout.load_rows(blocks)

    def _run_sampler(self, sampler: Sampler) -> StratumStatistics | None:
        sampled_row_count = int(min(sampler.rate, 1) * self.statistics.usable_row_count)
        job_size = self.estimate_job_size(len(sampler.pivots), sampled_row_count)
        directory = self._checkpoints.run_stage(
            "sample", lambda: self.run_job(SampleJob, job_size, "blocks", state=sampler), str
        )
        try:
            return sampler.merge(self.read_job_output(directory))
        except RowCoverageError:
            self._checkpoints.invalidate_stage("sample")
            raise

    def read_job_output(self, directory: str, reduce_step_count: int = 0) -> Iterator[Any]:
        """Yield the records of a job, then verify that it processed every row exactly once."""
        return verify_pass_records(self.runner.read_records(directory), reduce_step_count, self.statistics.row_count)

    def _select_block_prefix(self, plan: LabelPlan) -> str:
        """Return the prefix of the block files to label: "whole" if `plan` needs the passthrough columns."""
        return (
            "whole"
            if self.schema.passthrough_columns
            and (plan.label_format.writes_labels or plan.example_row_indices or plan.counted_columns)
            else "blocks"
        )

    def estimate_job_size(self, k: int, shuffled_row_count: int = 0, max_in_memory_rows: int | None = None) -> JobSize:
        row_count, nonzero_column_count = self.statistics.row_count, self.feature_count if self.is_sparse else 0
        return JobSize(
            self._byte_count,
            row_count,
            k,
            self.values_per_row,
            shuffled_row_count,
            max_in_memory_rows=max_in_memory_rows,
            nonzero_column_count=nonzero_column_count,
        )

    def run_job(
        self, job_class: type, job_size: JobSize, prefix: str, extra_inputs: Sequence[str] = (), **arguments: Any
    ) -> str:
        """Run `job_class` on the block files `{prefix}-*` and `extra_inputs`, and return its output directory."""
        inputs = [*self.runner.storage.resolve_glob(self.directory, f"{prefix}-*"), *extra_inputs]
        return self.runner.run_job(job_class, inputs, job_size, layout=self.layout, **arguments)


def _locate_core_files(core_points: CorePointSource, runner: Runner) -> list[InputFile]:
    """Return the files of core rows. They are downloaded only if the tasks of `runner` could not read them."""
    if isinstance(core_points, Rows):
        (directory := runner.scratch_directory / "cores").mkdir()
        save_core_points(core_points, directory)
        core_points = str(directory)
    assert core_points
    storage = resolve_storage(core_points, runner.options)
    if not storage.list_directory(core_points):
        return []
    try:
        files = storage.find_files([core_points])
    except UserError:  # the directory has only hidden files
        return []
    if is_uri(core_points) and runner.storage.is_local:
        return LOCAL_STORAGE.find_files(
            list(map(str, storage.get_matching_files(core_points, CORE_FILE_PATTERN, runner.scratch_directory)))
        )
    return files


def _compute_plan_digest(plan: LabelPlan) -> str:
    """Return a digest of `plan`. A resumed run labels again if its centers or label format differ."""
    return hashlib.sha256(RecordCodec().dumps(plan)).hexdigest()[:16]
