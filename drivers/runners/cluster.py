"""The base classes for Hadoop and EMR: uploading code and data once, sizing jobs, and reporting job failures."""

import abc
import collections
import contextlib
import functools
import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mrkmeans.drivers.runners.base import MrjobRunner, Platform, describe_steps, get_stderr_tail
from mrkmeans.drivers.runners.runtime import check_runtime, get_cached_runtime
from mrkmeans.drivers.runners.signals import exit_on_signals
from mrkmeans.drivers.runners.sizing import FILE_OVERHEAD_BYTES, JobSize, build_step_jobconfs, compute_map_task_count
from mrkmeans.errors import JobError, UserError
from mrkmeans.formats.readers.splits import InputSplit, plan_input_splits
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.wire.blocks import PackPlan
from mrkmeans.formats.wire.code_archive import CODE_ARCHIVE_NAME
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.staging import upload_inputs
from mrkmeans.storage.uris import has_glob, is_uri

logger = logging.getLogger(__name__)

# EMR limits a step's arguments to 10,240 characters in total.
MAX_INPUT_PATH_CHARACTERS = 5000
# A large file is divided into this many input splits per task.
SPLITS_PER_TASK = 4
# Paths that Hadoop would split at a comma, reject for a colon, skip as hidden, or decompress.
UNSTREAMABLE_PATH_PATTERN = re.compile(r",|[^:/]/.*:|/[._][^/]*$|\.(gz|bz2|deflate|snappy|lz4|zst|lzo)$")

# The name under which YARN links the unpacked runtime into each task's working directory.
RUNTIME_DIRECTORY = "runtime"
# The message that task.sh and check_python.py print if a node cannot run tasks.
NODE_ERROR_PATTERN = re.compile(r"^mrkmeans: (.*)", re.MULTILINE)


class _UberTaskError(JobError):
    """A task failed inside its application master, where Hadoop gives it only one attempt."""


class ClusterPlatform(Platform):
    settings_launcher: Any  # a launcher that runs no job, for its options

    @abc.abstractmethod
    def get_conda_platform(self) -> str:
        """Return the nodes' platform, as a key of `runtime.ARCHITECTURES`."""

    @abc.abstractmethod
    def upload_runtime(self, path: Path, sha256: str, work_directory: str) -> str:
        """Upload the archive, unless a previous run has stored it under the same `sha256`. Return its URI."""

    def get_node_python(self) -> list[str] | None:
        """Return the command of the interpreter installed on the nodes, or None if tasks use a runtime."""
        options = self.settings_launcher.options
        return None if self.options.runtime else options["task_python_bin"] or options["python_bin"]

    @functools.cached_property
    def runtime_location(self) -> str | None:
        """The local path or URI of the runtime, which is built if necessary. None with --python-bin."""
        if not self.options.runtime:
            return None if self.get_node_python() else str(get_cached_runtime(self.get_conda_platform()))
        return locate_runtime(self)


def locate_runtime(platform: Platform) -> str:
    """Check the archive that --runtime names, and return its path or URI."""
    location = str(platform.options.runtime).removeprefix("file://")
    if is_uri(location) and not location.endswith((".tar.gz", ".tgz")):
        raise UserError(f"--runtime {location} must end in .tar.gz or .tgz, or Hadoop will not unpack it.")
    storage = platform.get_storage(location)
    files = storage.search_files(location) or []
    if len(files) != 1:
        raise UserError(f"--runtime {location} must name one existing file, but matches {len(files)} files.")
    with storage.open(files[0]) as file:
        check_runtime(file, f"--runtime {location}")
    return files[0].path


class ClusterRunner(MrjobRunner):
    shares_files = False
    platform: ClusterPlatform

    def __init__(self, platform: ClusterPlatform, work_directory: Path, run_id: str, input_bytes: int) -> None:
        self._runtime_location = platform.runtime_location  # it may fail, so it precedes any upload
        super().__init__(platform, work_directory, run_id, input_bytes)

    def run_job(
        self, job_class: Any, input_paths: Sequence[str], job_size: JobSize, *, title: str = "", **records: Any
    ) -> str:
        with exit_on_signals():
            with contextlib.suppress(_UberTaskError):
                return super().run_job(job_class, input_paths, job_size, title=title, **records)
            logger.info("%s failed: retrying once", job_class.__name__)
            return super().run_job(job_class, input_paths, job_size, title=title, **records)

    def stage_input_files(self, files: Sequence[InputFile]) -> list[str]:
        if not all(is_uri(file.path) for file in files):
            logger.info("Uploading the input")
        return upload_inputs(
            files, self.platform.cached_files, self.storage, self._upload_directory, self.scratch_directory
        )

    def prepare_pack_inputs(self, plan: PackPlan, job_size: JobSize) -> list[str]:
        """Return the paths of large uncompressed text files, which Hadoop splits, and descriptor files for the rest."""
        bytes_per_task, sources = job_size.input_bytes / self.get_split_count(job_size), plan.schema.sources
        file_counts = collections.Counter(plan.locations)
        streamed_locations = {
            index: location
            for index, (source, location) in enumerate(zip(sources, plan.locations))
            if source.reader.is_line_splittable()
            and source.file.size > bytes_per_task / 2
            and file_counts[location] == 1
            if not (has_glob(location) or UNSTREAMABLE_PATH_PATTERN.search(location))
        }
        # Paths that exceed MAX_INPUT_PATH_CHARACTERS imply enough files that Hadoop need not split them.
        if sum(map(len, streamed_locations.values())) > MAX_INPUT_PATH_CHARACTERS:
            streamed_locations = {}
        unstreamed_indices = [index for index in range(len(sources)) if index not in streamed_locations]
        groups = group_input_splits(plan.schema, unstreamed_indices, self.get_split_count(job_size))
        return [*streamed_locations.values(), *self.stage_split_descriptors(groups)]

    def stage_split_descriptors(self, groups: Sequence[Sequence[Any]]) -> list[str]:
        if not groups:
            return []
        prefix, directory = f"splits-{next(self._name_counter)}", self._upload_directory
        files = {
            f"{prefix}-{i}": self._write_split_descriptors(f"{prefix}-{i}", group) for i, group in enumerate(groups)
        }
        self.storage.put_files(files, directory)
        return self.storage.resolve_glob(directory, f"{prefix}-*")

    @property
    def _upload_directory(self) -> str:
        """The directory for the files that this driver uploads."""
        return f"{self.job_root}/{self.token}"

    @functools.cached_property
    def _code_uris(self) -> list[str]:
        """The code files, uploaded once for all jobs, as `URI#NAME`."""
        files = {name: Path(__file__).with_name(name) for name in ("task.sh", "check_python.py")}
        files[CODE_ARCHIVE_NAME] = self._code_archive
        self.storage.put_files(files, self._upload_directory)
        return [f"{self._upload_directory}/{name}#{name}" for name in files]

    @functools.cached_property
    def _interpreter_options(self) -> dict[str, Any]:
        """The launcher options that select the tasks' interpreter."""
        if not (location := self._runtime_location):
            python_command = self.platform.get_node_python() or []
            return {"python_bin": python_command, "task_python_bin": [*python_command, "check_python.py"]}
        if not is_uri(location):
            with open(location, "rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            location = self.platform.upload_runtime(Path(location), sha256, self._upload_directory)
        python_command = [f"{RUNTIME_DIRECTORY}/bin/python3"]
        cache_archive = f"{quote(location, safe=':/@')}#{RUNTIME_DIRECTORY}"
        return {"python_bin": python_command, "task_python_bin": python_command, "cache_archive": cache_archive}

    def _get_default_split_count(self, job_size: JobSize) -> int:
        return compute_map_task_count(job_size)

    def _get_thread_count(self, job_size: JobSize) -> int:
        return self.options.thread_count or 1  # a container is given one core

    def _build_launcher_options(
        self, job_class: Any, job_size: JobSize, base_options: dict[str, Any]
    ) -> dict[str, Any]:
        output_directory, steps = base_options["output_dir"], describe_steps(job_class)
        # task.sh reads these.
        environment = {"MRKMEANS_ERRORS": f"{output_directory}-error"}
        if self._runtime_location:
            environment["MRKMEANS_RUNTIME"] = RUNTIME_DIRECTORY
        return {
            **self._interpreter_options,
            "upload_files": [*base_options.get("upload_files", ()), *self._code_uris],
            "cmdenv": {**base_options.get("cmdenv", {}), **environment},
            "bootstrap_mrjob": False,
            "wrapper": ["sh", "task.sh"],
            "step_jobconfs": build_step_jobconfs(
                job_size,
                self.get_split_count(job_size),
                len(steps),
                self._requested_split_count > 1,
                "reducer" in steps[0],
            ),
        }

    def _create_job_error(self, message_prefix: str, launcher: Any, output_directory: str) -> JobError:
        parent, _, name = output_directory.rpartition("/")
        with contextlib.suppress(JobError):
            entries = self.storage.list_directory(parent)
            if error_files := sorted(entry for entry in entries if entry.startswith(f"{name}-error")):
                stderr = b"".join(self.storage.read_lines(parent, error_files[-1]))
                stderr_tail = get_stderr_tail(stderr.decode(errors="replace"))
                if node_error := NODE_ERROR_PATTERN.search(stderr_tail):
                    return JobError(node_error[1])
                if not self._runtime_location and re.search(r"No module named '(numpy|pyarrow|scipy)", stderr_tail):
                    stderr_tail += "\nInstall this library on the nodes, or omit --python-bin to ship a runtime."
                is_uber = any("mapreduce.job.ubertask.enable" in step for step in launcher.step_jobconfs)
                return (_UberTaskError if is_uber else JobError)(message_prefix + stderr_tail)
        return JobError(message_prefix + launcher.describe_failure())


def group_input_splits(schema: Schema, source_indices: Sequence[int], task_count: int) -> list[list[InputSplit]]:
    """Return the splits of the sources at `source_indices`, in order, in groups of 1/`task_count` of all input.

    Group sizes are approximate, and count FILE_OVERHEAD_BYTES for each file.
    """
    task_cost = sum(source.file.size + FILE_OVERHEAD_BYTES for source in schema.sources) / task_count
    groups: dict[int, list[InputSplit]] = collections.defaultdict(list)
    assigned_cost = 0.0
    for index in source_indices:
        file_cost = schema.sources[index].file.size + FILE_OVERHEAD_BYTES
        # Splits are smaller than `task_cost`, so that the groups can be balanced.
        split_bytes = max(int(task_cost * (1 - FILE_OVERHEAD_BYTES / file_cost)) // SPLITS_PER_TASK, 1)
        splits = plan_input_splits(schema, index, split_bytes)
        for split in splits:
            split_cost = file_cost * (split.stop - split.start) / max(splits[-1].stop, 1)
            groups[int((assigned_cost + split_cost / 2) / task_cost)].append(split)
            assigned_cost += split_cost
    return list(groups.values())
