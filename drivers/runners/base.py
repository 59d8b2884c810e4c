"""The two interfaces behind `-r`, and the base classes of the inline and local runners.

A Platform is an environment in which jobs can run. It writes nothing, so it also serves a dry run. A Runner launches
the jobs of one run on a platform. A "launcher" is what mrjob calls a runner: an object that runs a single job.
"""

import abc
import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import json
import math
import os
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from mrjob.step import StepFailedException

from mrkmeans.core.iteration.monitor import get_monitor
from mrkmeans.drivers.runners.mrjob_internals import create_launcher_class
from mrkmeans.drivers.runners.sizing import JobSize
from mrkmeans.errors import JobError, UserError
from mrkmeans.formats.readers.inference import read_schema_sample
from mrkmeans.formats.readers.splits import plan_input_splits
from mrkmeans.formats.schema.sample import SchemaSample
from mrkmeans.formats.wire.blocks import PackPlan
from mrkmeans.formats.wire.code_archive import build_code_archive
from mrkmeans.formats.wire.records import RecordCodec, join_continuation_lines
from mrkmeans.jobs.base import BlockJob
from mrkmeans.options.read import ReadOptions
from mrkmeans.options.run import RunOptions
from mrkmeans.record import Record
from mrkmeans.storage.base import Storage
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.local import LOCAL_STORAGE
from mrkmeans.storage.staging import select_files_to_cache
from mrkmeans.storage.uris import is_uri

# --splits is capped at one task per MIN_SPLIT_BYTES of input, but the cap is never below MIN_SPLIT_LIMIT.
MIN_SPLIT_BYTES = 2**20
MIN_SPLIT_LIMIT = 16
# Remote schema samples are read concurrently, since latency dominates. boto3's pool has ten connections.
SCHEMA_SAMPLE_THREADS = 10
# Appended to a job's output directory to name the directory for the output of its intermediate steps.
STEP_OUTPUT_SUFFIX = "-steps"


@dataclasses.dataclass(frozen=True)
class JobLaunch(Record):
    """One job that a driver ran, successfully or not."""

    job_name: str  # the name of the job class
    seconds: float
    application_ids: tuple[str, ...]  # per step, YARN's application id or EMR's step id; empty on a single host
    title: str = ""


@dataclasses.dataclass(frozen=True)
class JobSpec:
    """One job to run."""

    job_class: Any
    arguments: list[Any]  # of each task: strings, and dictionaries with the `path` of a local file to send
    input_paths: list[str]
    output_directory: str
    size: JobSize
    title: str
    application_ids: list[str] = dataclasses.field(default_factory=list)  # filled in by the runner


class Platform(abc.ABC):
    runner_type: type[Runner]
    service_errors: tuple[type[Exception], ...] = ()  # errors of external services, shown without a traceback

    def __init__(self, options: RunOptions, defaults: Mapping[str, Any] | None = None) -> None:
        """Use `defaults` as the default values of mrjob's options, which mrjob.conf may override."""
        self.options, self.name = options, options.runner_name
        self._launcher_defaults = defaults
        self.cached_files: dict[str, bytes] = {}  # contents of small remote files by path; see `read_schema_samples`

    @functools.cached_property
    def launcher_class(self) -> Any:
        return create_launcher_class(self.name, self._launcher_defaults)

    @property
    @abc.abstractmethod
    def storage(self) -> Storage:
        """The storage that jobs read and write."""

    @abc.abstractmethod
    def get_job_root(self, work_directory: Path, run_id: str) -> str:
        """Return the directory on `storage` under which the jobs of run `run_id` write."""

    @abc.abstractmethod
    def check_uri(self, uri: str) -> None:
        """Raise UserError unless `storage` can access `uri`."""

    def get_storage(self, path: str) -> Storage:
        """Return the storage that holds `path`, a local path or URI from the user."""
        if not is_uri(path):
            return LOCAL_STORAGE
        self.check_uri(path)
        return self.storage

    def read_schema_samples(self, files: Sequence[InputFile], options: ReadOptions) -> list[SchemaSample]:
        paths_to_cache = select_files_to_cache(files)

        def open_file(file: InputFile) -> BinaryIO:
            stream = self.get_storage(file.path).open(file)
            if file.path not in paths_to_cache:
                return stream
            with stream:
                self.cached_files[file.path] = stream.read(file.size)
            return io.BufferedReader(io.BytesIO(self.cached_files[file.path]))

        def read_sample(file: InputFile) -> SchemaSample:
            return read_schema_sample(file, options, open_file, len(files) == 1)

        if not any(is_uri(file.path) for file in files):
            return list(map(read_sample, files))
        with ThreadPoolExecutor(SCHEMA_SAMPLE_THREADS) as pool:
            return list(pool.map(read_sample, files))

    def get_checksums(self, files: Sequence[InputFile]) -> list[str]:
        """Return checksums like `Storage.get_checksums`, but hash cached files without a storage request."""
        cached_checksums = [
            hashlib.sha256(self.cached_files[file.path]).hexdigest() for file in files if file.path in self.cached_files
        ]
        return [
            *cached_checksums,
            *self.storage.get_checksums([file for file in files if file.path not in self.cached_files]),
        ]

    def describe_launch(self) -> str:
        """Return extra lines for a dry run, describing the billable resources that a run would use."""
        return ""

    @contextlib.contextmanager
    def open_runner(self, work_directory: Path, run_id: str, input_bytes: int) -> Iterator[Runner]:
        """Yield the runner for one run. On exit, billable resources are released and work files are kept."""
        yield self.runner_type(self, work_directory, run_id, input_bytes)

    @contextlib.contextmanager
    def open_temporary_runner(self, input_bytes: int) -> Iterator[Runner]:
        """Yield a runner whose work files are removed on exit."""
        with (
            tempfile.TemporaryDirectory() as work_directory,
            self.open_runner(Path(work_directory), _generate_token(), input_bytes) as runner,
        ):
            try:
                yield runner
            finally:
                runner.remove_directory(runner.job_root)


class Runner(abc.ABC):
    shares_files: bool  # whether tasks can memory-map the driver's files

    def __init__(self, platform: Platform, work_directory: Path, run_id: str, input_bytes: int) -> None:
        """Create `scratch_directory` in the local `work_directory`, for the driver. Jobs write under `job_root`."""
        self.platform, self.options, self.storage = platform, platform.options, platform.storage
        self.job_root = platform.get_job_root(work_directory, run_id)
        # Every path that this driver creates contains its token, so a previous driver's orphaned job cannot collide.
        self.token = _generate_token()
        self._name_counter = itertools.count()
        self.start_time = time.monotonic()
        self.launches: list[JobLaunch] = []
        # Each task has a startup cost, so a small input gets fewer tasks than --splits requests.
        self._requested_split_count = min(
            self.options.splits or 0, max(MIN_SPLIT_LIMIT, input_bytes // MIN_SPLIT_BYTES)
        )
        LOCAL_STORAGE.remove(LOCAL_STORAGE.resolve_glob(str(work_directory), "scratch-*"))
        self.scratch_directory = work_directory / f"scratch-{self.token}"
        self.scratch_directory.mkdir()

    @abc.abstractmethod
    def stage_input_files(self, files: Sequence[InputFile]) -> list[str]:
        """Upload the files that tasks cannot access, and return each file's location for tasks."""

    @abc.abstractmethod
    def prepare_pack_inputs(self, plan: PackPlan, job_size: JobSize) -> list[str]:
        """Return the input paths of the pack job."""

    @abc.abstractmethod
    def stage_split_descriptors(self, groups: Sequence[Sequence[Any]]) -> list[str]:
        """Return the input paths of a job that reads these split descriptors. On a cluster, each group gets a task."""

    @abc.abstractmethod
    def _get_default_split_count(self, job_size: JobSize) -> int:
        """Return the number of map tasks to use without --splits."""

    @abc.abstractmethod
    def _get_thread_count(self, job_size: JobSize) -> int:
        """Return the number of threads per task."""

    @abc.abstractmethod
    def _execute_job(self, job: JobSpec) -> None:
        """Run all the steps of `job`, or raise JobError."""

    def get_split_count(self, job_size: JobSize) -> int:
        return self._requested_split_count or self._get_default_split_count(job_size)

    def run_job(
        self, job_class: Any, input_paths: Sequence[str], job_size: JobSize, *, title: str = "", **records: Any
    ) -> str:
        """Run a job, and return its output directory. Each of `records` is passed as the file option of that name.

        `title`, such as "round 3", is appended to the job's name in progress output and in YARN's application list.
        """
        output_directory = f"{self.job_root}/{self.token}-{next(self._name_counter)}-{job_class.__name__}"
        arguments: list[Any] = []
        for name, record in records.items():
            path = self.scratch_directory / f"{name}.json"
            path.write_bytes(RecordCodec().dumps(record))
            arguments += [f"--{name}", {"type": "file", "path": str(path), "name": path.name}]
        if issubclass(job_class, BlockJob):
            arguments += [
                "--threads",
                str(self._get_thread_count(job_size)),
                "--map-files" if self.shares_files else "--fold",
            ]
            arguments += ["--checksums"] * ("layout" in records)  # only a pass over blocks has a layout
            monitor = get_monitor()
            arguments += [f"--tol={monitor.tol}"] * bool(monitor.tol)
            arguments += [f"--stop-time={monitor.stop_time}"] * (monitor.stop_time < math.inf)
        job = JobSpec(
            job_class, arguments, list(input_paths), output_directory, job_size, f"{job_class.__name__} {title}".strip()
        )
        start_time = time.monotonic()
        try:
            self._execute_job(job)
        finally:
            seconds = round(time.monotonic() - start_time, 3)
            self.launches.append(JobLaunch(job_class.__name__, seconds, tuple(job.application_ids), title))
        return output_directory

    def get_first_step_directory(self, output_directory: str) -> str:
        """Return the output directory of step 1 of the two-step job that wrote to `output_directory`."""
        return f"{output_directory}{STEP_OUTPUT_SUFFIX}/0000"

    def read_records(self, directory: str, pattern: str = "part-*") -> Iterator[Any]:
        try:
            yield from map(RecordCodec().loads, join_continuation_lines(self.storage.read_lines(directory, pattern)))
        except UnicodeDecodeError, json.JSONDecodeError:
            raise JobError(
                f"The job's output in {directory} is corrupt or compressed. On EMR, check that the cluster does not "
                "make mapreduce.output.fileoutputformat.compress final."
            ) from None

    def remove_directory(self, directory: str) -> None:
        self.storage.remove([directory])

    def _write_split_descriptors(self, name: str, descriptors: Sequence[Any]) -> Path:
        """Write a job's input file, and return its path. A descriptor is a record that names what a task reads."""
        path = self.scratch_directory / name
        path.write_bytes(b"".join(RecordCodec().dumps(descriptor) + b"\n" for descriptor in descriptors))
        return path

    @functools.cached_property
    def _code_archive(self) -> Path:
        return build_code_archive(self.scratch_directory)


class MrjobRunner(Runner):
    """A runner whose jobs mrjob launches."""

    @abc.abstractmethod
    def _build_launcher_options(
        self, job_class: Any, job_size: JobSize, base_options: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the launcher options that this runner requires. They override `base_options`."""

    @abc.abstractmethod
    def _create_job_error(self, message_prefix: str, launcher: Any, output_directory: str) -> JobError:
        """Return the error to report for the failed job that wrote to `output_directory`."""

    def create_launcher(self, job_class: Any, job_size: JobSize, **overrides: Any) -> Any:
        base_options = {**(self.options.runner_options or {}), **overrides}
        base_options.update(
            mr_job_script=job_class.mr_job_script(), steps=describe_steps(job_class), check_input_paths=False
        )
        return self.platform.launcher_class(
            **{**base_options, **self._build_launcher_options(job_class, job_size, base_options)}
        )

    def _execute_job(self, job: JobSpec) -> None:
        launcher = self.create_launcher(
            job_class=job.job_class,
            job_size=job.size,
            extra_args=job.arguments,
            input_paths=job.input_paths,
            output_dir=job.output_directory,
            step_output_dir=job.output_directory + STEP_OUTPUT_SUFFIX,
        )
        launcher.title = job.title
        try:
            self._launch_job(job.job_class, launcher, job.output_directory)
        finally:
            job.application_ids.extend(launcher.get_application_ids())

    def _launch_job(self, job_class: Any, launcher: Any, output_directory: str) -> None:
        try:
            launcher.run()
        except StepFailedException:
            message_prefix = f"{job_class.__name__} failed on the {self.platform.name} runner:\n"
            raise self._create_job_error(message_prefix, launcher, output_directory) from None
        finally:
            launcher.cleanup(["LOCAL_TMP"])


def get_stderr_tail(stderr: str) -> str:
    """Return the last lines of a failed task's standard error, without its counter and status lines."""
    return "\n".join([line for line in stderr.splitlines() if not line.startswith("reporter:")][-30:])


@functools.cache
def describe_steps(job_class: Any) -> list[dict[str, Any]]:
    # The steps do not depend on the job's options, so skip __init__, which takes milliseconds to parse them.
    return [step.description(step_index) for step_index, step in enumerate(job_class.__new__(job_class).steps())]


def _generate_token() -> str:
    return uuid.uuid4().hex[:8]


class SingleHostPlatform(Platform):
    """The base of inline and local: tasks run on the driver's host, and read its files directly."""

    storage = LOCAL_STORAGE

    def get_job_root(self, work_directory: Path, run_id: str) -> str:
        return str(work_directory / f"jobs-{run_id}")

    def check_uri(self, uri: str) -> None:
        raise UserError(f"{uri} is not on this machine. Pass -r hadoop or spark for hdfs://, or -r emr for s3://.")


class SingleHostRunner(MrjobRunner):
    shares_files = True

    @property
    def cpu_count(self) -> int:
        return self.options.thread_count or os.process_cpu_count() or 1

    def stage_input_files(self, files: Sequence[InputFile]) -> list[str]:
        return [file.path for file in files]

    def prepare_pack_inputs(self, plan: PackPlan, job_size: JobSize) -> list[str]:
        """Write all input splits to one descriptor file, and return its path."""
        split_bytes = -(-job_size.input_bytes // self.get_split_count(job_size))
        splits = [
            split
            for index in range(len(plan.locations))
            for split in plan_input_splits(plan.schema, index, split_bytes)
        ]
        return [str(self._write_split_descriptors("splits", splits))]

    def stage_split_descriptors(self, groups: Sequence[Sequence[Any]]) -> list[str]:
        return [str(self._write_split_descriptors(f"splits-{next(self._name_counter)}", group)) for group in groups]

    def _build_launcher_options(
        self, job_class: Any, job_size: JobSize, base_options: dict[str, Any]
    ) -> dict[str, Any]:
        reads_blocks = "--layout" in base_options["extra_args"]
        return {
            "split_count": self.get_split_count(job_size),
            "scratch_directory": self.scratch_directory,
            "reads_blocks": reads_blocks,
        }

    def _launch_job(self, job_class: Any, launcher: Any, output_directory: str) -> None:
        try:
            super()._launch_job(job_class, launcher, output_directory)
        except BaseException:
            self.storage.remove([output_directory, output_directory + STEP_OUTPUT_SUFFIX])  # the disk may be full
            raise

    def _create_job_error(self, message_prefix: str, launcher: Any, output_directory: str) -> JobError:
        stderr = max(launcher.read_task_errors(), key=lambda text: ("Traceback" in text, len(text)))
        return JobError(message_prefix + get_stderr_tail(stderr))
