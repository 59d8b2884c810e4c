"""`-r hadoop`: runs jobs on a Hadoop cluster, through its `hadoop` command."""

import contextlib
import functools
import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from mrkmeans.drivers.runners.base import Runner
from mrkmeans.drivers.runners.cluster import ClusterPlatform, ClusterRunner
from mrkmeans.drivers.runners.hadoop_client import SUBMITTER_JAR, HadoopClient
from mrkmeans.drivers.runners.runtime import get_default_platform
from mrkmeans.drivers.runners.sizing import JobSize
from mrkmeans.errors import JobError, UserError
from mrkmeans.formats.schema.sample import SchemaSample
from mrkmeans.jobs.schema_sample import SchemaSampleJob
from mrkmeans.options.read import ReadOptions
from mrkmeans.options.run import RunOptions
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.hdfs import HdfsStorage
from mrkmeans.storage.uris import get_file_system, is_uri

logger = logging.getLogger(__name__)

# The cost of reading a schema sample, in bytes: an overhead for opening the file, plus its size up to a limit.
SCHEMA_SAMPLE_OVERHEAD_BYTES = 2**14
MAX_SCHEMA_SAMPLE_COST_BYTES = 2**18
# The cost per task: about 500 large files, or 8,000 small ones. For fewer than two tasks, no job is run.
SCHEMA_SAMPLE_BYTES_PER_TASK = 2**27
# Relative to the home directory. Under --hadoop-tmp-dir, that directory's owner could replace a runtime.
RUNTIMES_DIRECTORY = ".mrkmeans-runtimes"
HADOOP_DEFAULT_OPTIONS = {
    # Fetching a failed job's logs starts many JVMs, and task.sh already saves the tasks' errors.
    "read_logs": False,
    # A job that outlives a killed driver may recreate its directories after the private job root has been removed.
    "jobconf": {"fs.permissions.umask-mode": "077"},
}


class HadoopRunner(ClusterRunner):
    platform: HadoopPlatform

    def _build_launcher_options(
        self, job_class: Any, job_size: JobSize, base_options: dict[str, Any]
    ) -> dict[str, Any]:
        options = super()._build_launcher_options(job_class, job_size, base_options)
        if other_file_systems := sorted(self.platform.input_file_systems - {get_file_system(self.job_root)}):
            # Under Kerberos, a job gets tokens only for the file systems of its input paths, and for those listed here.
            # Files named by split descriptors are not among its input paths.
            options["step_jobconfs"][0]["mapreduce.job.hdfs-servers"] = ",".join(
                ["${fs.defaultFS}", *(f"{file_system}/" for file_system in other_file_systems)]
            )
        # Passing the jar stops mrjob from searching for it again.
        return {**options, "client": self.platform.client, "hadoop_streaming_jar": self.platform.streaming_jar}


class HadoopPlatform(ClusterPlatform):
    runner_type = HadoopRunner

    def __init__(self, options: RunOptions) -> None:
        super().__init__(options, HADOOP_DEFAULT_OPTIONS)
        self.settings_launcher = launcher = self.launcher_class(**(options.runner_options or {}))
        if not shutil.which(launcher.get_hadoop_bin()[0]):
            raise UserError(
                f"The `hadoop` command was not found: {launcher.get_hadoop_bin()[0]!r} is not an executable. "
                "Add it to PATH, or pass --hadoop-bin."
            )
        self.streaming_jar = launcher.get_hadoop_streaming_jar()
        if not self.streaming_jar:
            raise UserError("Hadoop's streaming jar was not found. Set HADOOP_HOME, or pass --hadoop-streaming-jar.")
        self._storage = HdfsStorage(launcher.get_hadoop_bin())
        self.client = HadoopClient([*launcher.get_hadoop_bin(), "jar", str(SUBMITTER_JAR), self.streaming_jar])
        # Start the driver's two JVMs now, so that their startup overlaps with other work.
        self._storage.range_client.start()
        self.client.start()
        self._configured_temporary_directory = launcher.options["hadoop_tmp_dir"]
        self.input_file_systems: set[str] = set()  # the file systems that hold the input

    @functools.cached_property
    def _temporary_directory(self) -> str:
        # mrjob would assume hdfs:///user/NAME, but the default file system may be viewfs, abfs or gs.
        directory = self._configured_temporary_directory
        return (directory if is_uri(directory) else self.storage.qualify_path(directory)).rstrip("/")

    @property
    def storage(self) -> HdfsStorage:
        return self._storage

    def check_uri(self, uri: str) -> None:
        """Accept any scheme: the supported ones depend on the cluster's Hadoop configuration."""

    def get_conda_platform(self) -> str:
        return get_default_platform()

    def upload_runtime(self, path: Path, sha256: str, work_directory: str) -> str:
        directory, name = self.storage.qualify_path(RUNTIMES_DIRECTORY), f"{sha256}.tar.gz"
        try:
            self.storage.create_private_directory(directory, "")
        except JobError as error:  # there is no writable home directory, or another user owns `directory`
            logger.warning("%s. The runtime is uploaded for this run only; to avoid that, pass --runtime URI.", error)
            directory = work_directory
        if name not in self.storage.list_directory(directory):
            logger.info("Uploading the runtime to %s", directory)
            self.storage.put_if_absent(path, directory, name)
        return f"{directory}/{name}"

    def get_job_root(self, work_directory: Path, run_id: str) -> str:
        return f"{self._temporary_directory}/mrkmeans-{run_id}"

    @contextlib.contextmanager
    def open_runner(self, work_directory: Path, run_id: str, input_bytes: int) -> Iterator[Runner]:
        with super().open_runner(work_directory, run_id, input_bytes) as runner, contextlib.closing(self.client):
            self.storage.create_private_directory(runner.job_root, runner.token)  # it will hold copies of the input
            yield runner

    def read_schema_samples(self, files: Sequence[InputFile], options: ReadOptions) -> list[SchemaSample]:
        self.input_file_systems |= {get_file_system(file.path) for file in files if is_uri(file.path)}
        total_cost = sum(SCHEMA_SAMPLE_OVERHEAD_BYTES + min(file.size, MAX_SCHEMA_SAMPLE_COST_BYTES) for file in files)
        task_count = min(total_cost // SCHEMA_SAMPLE_BYTES_PER_TASK, len(files))
        if task_count < 2 or not all(is_uri(file.path) for file in files):
            return super().read_schema_samples(files, options)
        logger.info("Reading schema samples of %s files", f"{len(files):,}")
        with self.open_temporary_runner(sum(file.size for file in files)) as runner:
            groups = [files[task_index::task_count] for task_index in range(task_count)]
            input_paths = cast(ClusterRunner, runner).stage_split_descriptors(groups)
            job_size = JobSize(2**20 * len(files))
            output_directory = runner.run_job(SchemaSampleJob, input_paths, job_size, state=(options, len(files) == 1))
            samples = dict(runner.read_records(output_directory))
        # The driver retries each sample that a task failed to read. That raises the error, unless the task only lacked
        # an optional library: the required libraries are unknown until the samples have been read.
        failed_files = [file for file in files if isinstance(samples[file.path], str)]
        samples.update((sample.file.path, sample) for sample in super().read_schema_samples(failed_files, options))
        return [samples[file.path] for file in files]


PLATFORM = HadoopPlatform
