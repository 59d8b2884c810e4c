"""`-r spark`: runs the jobs' mappers and reducers as the stages of one Spark job, in one session for the whole run.

With a local master and only local paths, tasks memory-map the driver's files, as with `-r local`. Otherwise the work
files are on a Hadoop file system, and the executors cache the blocks.
"""

import contextlib
import functools
import logging
import math
import operator
import os
import signal
import sys
import threading
import uuid
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mrkmeans.errors import JobError, UserError

try:
    from py4j.protocol import Py4JError
    from pyspark import SparkConf, SparkContext, StorageLevel
    from pyspark.errors import PySparkException
    from pyspark.sql import SparkSession
except ModuleNotFoundError:
    raise UserError("-r spark needs PySpark: pip install 'mrkmeans[spark]', or run under spark-submit.") from None

from mrkmeans.drivers.runners import spark_task
from mrkmeans.drivers.runners.base import STEP_OUTPUT_SUFFIX, JobSpec, Platform, Runner, describe_steps, get_stderr_tail
from mrkmeans.drivers.runners.cluster import group_input_splits, locate_runtime
from mrkmeans.drivers.runners.local import MIN_BYTES_PER_PROCESS
from mrkmeans.drivers.runners.runtime import get_cached_runtime, get_default_platform
from mrkmeans.drivers.runners.signals import exit_on_signals
from mrkmeans.drivers.runners.sizing import JobSize, compute_map_task_count
from mrkmeans.formats.wire.blocks import PackPlan
from mrkmeans.formats.wire.code_archive import CODE_ARCHIVE_NAME, build_code_archive
from mrkmeans.options.run import RunOptions
from mrkmeans.storage.base import Storage
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.hdfs import HdfsStorage
from mrkmeans.storage.local import LOCAL_STORAGE
from mrkmeans.storage.staging import upload_inputs
from mrkmeans.storage.uris import is_uri

logger = logging.getLogger(__name__)

# Relative to the home directory on the default file system, as for -r hadoop.
DEFAULT_TEMPORARY_DIRECTORY = "tmp/mrjob"
# The defaults of a session that mrkmeans starts. With a local master, nothing listens on a public interface.
SESSION_DEFAULTS = {
    "spark.app.name": "mrkmeans",
    "spark.log.level": "ERROR",
    "spark.executor.memoryOverhead": "2g",  # the tasks run outside the heap
}
LOCAL_SESSION_DEFAULTS = {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"}
# The same as in task.sh.
TASK_ENVIRONMENT = {
    "SETUPTOOLS_USE_DISTUTILS": "stdlib",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_ARENA_MAX": "2",
    "OPENBLAS_NUM_THREADS": "1",
}
# The code archive of each context. Spark refuses a second file of the same name.
_code_archives: weakref.WeakKeyDictionary[SparkContext, Path] = weakref.WeakKeyDictionary()


class SparkRunner(Runner):
    platform: SparkPlatform

    def __init__(self, platform: SparkPlatform, work_directory: Path, run_id: str, input_bytes: int) -> None:
        super().__init__(platform, work_directory, run_id, input_bytes)
        self.shares_files = self.storage.is_local
        self.cached_blocks: dict[str, Any] = {}  # persisted RDDs, by glob
        self._descriptors: dict[str, list[bytes]] = {}  # the lines of each descriptor file, by path
        self._exit_stack = contextlib.ExitStack()

    def close(self) -> None:
        self._exit_stack.close()

    def stage_input_files(self, files: Sequence[InputFile]) -> list[str]:
        if self.shares_files:
            return [file.path for file in files]
        directory = f"{self.job_root}/{self.token}"
        return upload_inputs(files, self.platform.cached_files, self.storage, directory, self.scratch_directory)

    def prepare_pack_inputs(self, plan: PackPlan, job_size: JobSize) -> list[str]:
        source_indices = range(len(plan.locations))
        return self.stage_split_descriptors(
            group_input_splits(plan.schema, source_indices, self.get_split_count(job_size))
        )

    def stage_split_descriptors(self, groups: Sequence[Sequence[Any]]) -> list[str]:
        paths = [self._write_split_descriptors(f"splits-{next(self._name_counter)}", group) for group in groups]
        self._descriptors |= {str(path): path.read_bytes().splitlines() for path in paths}
        return list(map(str, paths))

    def _get_default_split_count(self, job_size: JobSize) -> int:
        """Return a multiple of the cores, so that each wave of tasks uses them all, unless the input is small."""
        core_count = min(self._context.defaultParallelism, job_size.input_bytes // MIN_BYTES_PER_PROCESS + 1)
        return core_count * (1 if self.shares_files else math.ceil(compute_map_task_count(job_size) / core_count))

    def _get_thread_count(self, job_size: JobSize) -> int:
        return self.options.thread_count or int(self.platform.conf.get("spark.task.cpus", "1"))

    @functools.cached_property
    def _context(self) -> Any:
        """A copy of the SparkContext with the tasks' interpreter, which leaves the user's own RDDs unaffected."""
        context = self._exit_stack.enter_context(self.platform.open_session()).sparkContext
        if context not in _code_archives:
            _code_archives[context] = build_code_archive(Path(context._temp_dir))
            context.addFile(_code_archives[context].as_uri())
        python_path = str(_code_archives[context]) if self.platform.is_local_master else CODE_ARCHIVE_NAME
        python_path = ":".join(filter(None, [python_path, context.environment.get("PYTHONPATH")]))
        environment = {**context.environment, **TASK_ENVIRONMENT, "PYTHONPATH": python_path}
        task_context = object.__new__(SparkContext)
        vars(task_context).update(vars(context), pythonExec=self.platform.ship_python(context), environment=environment)
        return task_context

    def _execute_job(self, job: JobSpec) -> None:
        context, tag = self._context, uuid.uuid4().hex
        arguments = [Path(value["path"]).read_bytes() if isinstance(value, dict) else value for value in job.arguments]
        task_context = spark_task.TaskContext(
            job.job_class,
            context.broadcast((arguments, None if self.shares_files else self.platform.hadoop_settings)),
            context.accumulator({}, spark_task.AttemptDirectories()),
            str(self.scratch_directory) if self.platform.is_local_master else ".",
        )
        job.application_ids.append(context.applicationId)
        previous_description = context.getLocalProperty("spark.job.description")
        context.setJobDescription(f"mrkmeans {job.title}")
        context.addJobTag(tag)
        try:
            with exit_on_signals():
                self._build_stages(job, task_context).collect()
        except (Py4JError, PySparkException) as error:
            message = str(error).partition("\n\tat ")[0]  # without Java's stack trace
            raise JobError(
                f"{job.job_class.__name__} failed on the spark runner:\n{get_stderr_tail(message)}"
            ) from None
        finally:
            with contextlib.suppress(Py4JError, OSError):  # the JVM may have exited
                context.cancelJobsWithTag(tag)  # after an interrupt
                context.removeJobTag(tag)
                context.setJobDescription(previous_description)
                task_context.broadcast.unpersist()
        for (output_directory, *_), attempt_directory in task_context.attempts.value.items():
            self.storage.move(attempt_directory, ["*"], output_directory)

    def _build_stages(self, job: JobSpec, task_context: spark_task.TaskContext) -> Any:
        """Return the RDD whose computation runs every phase of `job`."""
        steps, split_count = describe_steps(job.job_class), self.get_split_count(job.size)
        phases = [
            (index, phase) for index, step in enumerate(steps) for phase in ("mapper", "reducer") if phase in step
        ]
        lines = self._read_inputs(job, split_count)
        for step_index, phase in phases:
            flags = [f"--{phase}", f"--step-num={step_index}"]
            if phase == "reducer":
                reducer_count = steps[step_index].get("jobconf", {}).get("mapreduce.job.reduces", split_count)
                # Sorting whole lines groups the keys, and gives a retried reducer the same order.
                pairs = lines.map(lambda line: (line, None))
                lines = pairs.repartitionAndSortWithinPartitions(reducer_count, spark_task.hash_line_key)
                lines = lines.map(operator.itemgetter(0))
            if self.platform.is_local_master and lines.getNumPartitions() == 1 and "--threads" in job.arguments:
                flags.append(f"--threads={self._context.defaultParallelism}")  # the other cores are idle
            directory = job.output_directory
            if step_index < len(steps) - 1:
                directory += f"{STEP_OUTPUT_SUFFIX}/{step_index:04d}"
            is_last = (step_index, phase) == phases[-1]
            lines = lines.mapPartitionsWithIndex(functools.partial(task_context.run_task, flags, directory, is_last))
        return lines

    def _read_inputs(self, job: JobSpec, split_count: int) -> Any:
        """Return the input lines: a partition per descriptor file, and about `split_count` per remote glob."""
        context, inputs = self._context, []
        if groups := [self._descriptors[path] for path in job.input_paths if path in self._descriptors]:
            inputs.append(context.parallelize(groups, len(groups)).flatMap(iter))
        if paths := [path for path in job.input_paths if not (is_uri(path) or path in self._descriptors)]:
            split_bytes = sum(map(os.path.getsize, paths)) // split_count + 1
            ranges = [range(index * split_bytes, (index + 1) * split_bytes) for index in range(split_count)]
            inputs.append(
                context.parallelize(ranges, split_count).flatMap(functools.partial(spark_task.read_local_lines, paths))
            )
        for uri in filter(is_uri, job.input_paths):
            lines = self.cached_blocks.get(uri) or context.textFile(uri, split_count, use_unicode=False).coalesce(
                split_count
            )
            if uri.endswith("/blocks-*") and uri not in self.cached_blocks:  # the other inputs are read once
                self.cached_blocks[uri] = lines.persist(StorageLevel.MEMORY_AND_DISK_DESER)
                self._exit_stack.callback(lines.unpersist)
            inputs.append(lines)
        return functools.reduce(lambda first, second: first.union(second), inputs)


class SparkPlatform(Platform):
    runner_type = SparkRunner
    service_errors = (Py4JError, PySparkException)

    def __init__(self, options: RunOptions) -> None:
        """Start Spark's JVM to read its configuration. A session is only started for the first job."""
        super().__init__(options)
        self._runner_options = options.runner_options or {}
        settings = {name: str(value) for name, value in (self._runner_options.get("jobconf") or {}).items()}
        if master := self._runner_options.get("spark_master"):
            settings["spark.master"] = master
        if context := SparkContext._active_spark_context:
            self.conf = context.getConf()
            for name in (name for name, value in settings.items() if self.conf.get(name) != value):
                raise UserError(f"The active Spark session has another value of {name}. Omit it, or stop the session.")
        else:
            settings.setdefault("spark.ui.showConsoleProgress", "false")  # PySpark's launcher would enable it
            try:
                SparkContext._ensure_initialized(conf=SparkConf(False).setAll(list(settings.items())))
            except PySparkException as error:
                raise UserError(f"Spark could not start: {error} It needs Java on PATH or in JAVA_HOME.") from None
            self.conf = SparkConf().setAll(list(settings.items()))
        self.is_local_master = self.conf.get("spark.master", "local").partition("[")[0] == "local"
        self._uses_hadoop_storage = not self.is_local_master

    @property
    def storage(self) -> Storage:
        return spark_task.open_hadoop_storage(self.hadoop_settings) if self._uses_hadoop_storage else LOCAL_STORAGE

    def check_uri(self, uri: str) -> None:
        """Accept any scheme that Spark can read. The input and the output are checked before a runner is opened."""
        self._uses_hadoop_storage = True

    @functools.cached_property
    def hadoop_settings(self) -> spark_task.HadoopSettings:
        jvm: Any = SparkContext._jvm
        context = SparkContext._active_spark_context
        configuration = (
            context._jsc.hadoopConfiguration()
            if context
            else jvm.org.apache.spark.deploy.SparkHadoopUtil.get().newConfiguration(self.conf._jconf)
        )
        configuration.writeXml(writer := jvm.java.io.StringWriter())
        # spark-submit lists the local copies of --jars and --packages under the second name.
        jar_lists = (self.conf.get(name, "") for name in ("spark.jars", "spark.repl.local.jars"))
        jars = [
            url.path for jar in ",".join(jar_lists).split(",") if jar and (url := urlsplit(jar)).scheme in ("", "file")
        ]
        class_path = ":".join([jvm.System.getProperty("java.class.path"), *jars])
        return spark_task.HadoopSettings(writer.toString(), class_path, jvm.System.getProperty("java.home"))

    def get_job_root(self, work_directory: Path, run_id: str) -> str:
        if not isinstance(storage := self.storage, HdfsStorage):
            return str(work_directory / f"jobs-{run_id}")
        configured_directory = self._runner_options.get("hadoop_tmp_dir")
        directory = storage.qualify_path(configured_directory or DEFAULT_TEMPORARY_DIRECTORY)
        if directory.startswith("file:") and not configured_directory:
            if not self.is_local_master:
                raise UserError("Spark's default file system is local. Pass --hadoop-tmp-dir URI, for the work files.")
            directory = f"file://{work_directory}"
        return f"{directory.rstrip('/')}/mrkmeans-{run_id}"

    @contextlib.contextmanager
    def open_runner(self, work_directory: Path, run_id: str, input_bytes: int) -> Iterator[Runner]:
        with contextlib.closing(SparkRunner(self, work_directory, run_id, input_bytes)) as runner:
            if isinstance(runner.storage, HdfsStorage):
                runner.storage.create_private_directory(runner.job_root, runner.token)
            yield runner

    @contextlib.contextmanager
    def open_session(self) -> Iterator[SparkSession]:
        """Yield the active session, or else start one, which is stopped on exit."""
        if SparkContext._active_spark_context:
            yield SparkSession.builder.getOrCreate()
            return
        for name, value in (SESSION_DEFAULTS | (LOCAL_SESSION_DEFAULTS if self.is_local_master else {})).items():
            self.conf.setIfMissing(name, value)
        logger.info("Starting Spark")
        interrupt_handler = signal.getsignal(signal.SIGINT)
        with SparkSession.builder.config(conf=self.conf).getOrCreate() as session:
            if threading.current_thread() is threading.main_thread():  # PySpark's handler would outlive the session
                signal.signal(signal.SIGINT, interrupt_handler)
            yield session

    def ship_python(self, context: SparkContext) -> str:
        """Return the tasks' interpreter, after sending the runtime to the executors if they need it."""
        if python_command := self._runner_options.get("python_bin"):
            return python_command if isinstance(python_command, str) else python_command[0]
        if self.is_local_master:
            return sys.executable
        location = locate_runtime(self) if self.options.runtime else str(get_cached_runtime(get_default_platform()))
        name = f"mrkmeans-{uuid.uuid5(uuid.NAMESPACE_URL, location).hex}"
        context.addArchive(f"{location if is_uri(location) else Path(location).as_uri()}#{name}")
        return f"./{name}/bin/python3"


PLATFORM = SparkPlatform
