"""The code that runs on a Spark executor: one mapper or reducer of a job, on the lines that Streaming would pass it."""

import contextlib
import dataclasses
import functools
import os
import sys
import tempfile
import uuid
import zlib
import zoneinfo
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pyspark import AccumulatorParam, SparkFiles

from mrkmeans.drivers.runners.sizing import CHILD_HEAP_MB, JVM_FLAGS
from mrkmeans.formats.readers.text.lines import iter_range_chunks
from mrkmeans.storage.hdfs import HdfsStorage

# Stands in for `hadoop jar JAR`. Its arguments are java, the class path and the settings file, and then `jar JAR`.
HADOOP_JAR_SCRIPT = f'exec "$0" -Xmx{CHILD_HEAP_MB}m {JVM_FLAGS} -cp "$1:$4" Ranges -conf "$2"'


@dataclasses.dataclass(frozen=True)
class HadoopSettings:
    """What a process needs to reach Hadoop's file systems with Spark's jars, instead of a `hadoop` command."""

    xml: str = dataclasses.field(repr=False)  # Spark's Hadoop configuration, which may hold credentials
    class_path: str  # of the driver
    java_home: str  # of the driver


@functools.cache
def open_hadoop_storage(settings: HadoopSettings) -> HdfsStorage:
    """Return this process's storage. Spark reuses its Python workers, so they keep one JVM between tasks."""
    settings_file = tempfile.NamedTemporaryFile("w", suffix=".xml", encoding="utf-8")  # noqa: SIM115
    settings_file.write(settings.xml)
    settings_file.flush()
    # On YARN, CLASSPATH is the executor's. The jars of --jars and --packages are in its working directory.
    class_path = [os.environ.get(name) for name in ("CLASSPATH", "SPARK_DIST_CLASSPATH")] + [settings.class_path]
    if SparkFiles._is_running_on_worker:
        class_path += [f"{os.environ.get('SPARK_HOME', '.')}/jars/*", f"{SparkFiles.getRootDirectory()}/*"]
    java = f"{os.environ.get('JAVA_HOME') or settings.java_home}/bin/java"
    storage = HdfsStorage(["sh", "-c", HADOOP_JAR_SCRIPT, java, ":".join(filter(None, class_path)), settings_file.name])
    vars(storage)["settings_file"] = settings_file  # the file is removed with the storage
    return storage


class AttemptDirectories(AccumulatorParam[dict[Any, str]]):
    """Collects one successful attempt's directory per task. Spark discards the updates of a failed attempt."""

    def zero(self, value: dict[Any, str]) -> dict[Any, str]:
        return {}

    def addInPlace(self, value1: dict[Any, str], value2: dict[Any, str]) -> dict[Any, str]:
        value1.update(value2)
        return value1


@dataclasses.dataclass(frozen=True)
class TaskContext:
    """The values that all tasks of one job share."""

    job_class: Any
    broadcast: Any  # holds the arguments, with a file's contents as bytes, and the HadoopSettings, if any
    attempts: Any  # an AttemptDirectories accumulator, keyed by (output directory, phase, task index)
    temporary_directory: str

    def run_task(
        self, phase_flags: Sequence[str], output_directory: str, is_last: bool, index: int, lines: Iterable[bytes]
    ) -> Iterator[bytes]:
        """Yield the task's output lines, or if `is_last`, write them to a part file in `output_directory`.

        On remote storage, an attempt uploads its files to its own directory, and the driver commits one per task.
        """
        arguments, hadoop_settings = self.broadcast.value
        storage = hadoop_settings and open_hadoop_storage(hadoop_settings)
        zoneinfo.reset_tzpath([*dict.fromkeys([*zoneinfo.TZPATH, f"{sys.prefix}/share/zoneinfo"])])  # the runtime's
        with tempfile.TemporaryDirectory(dir=self.temporary_directory) as task_directory:
            directory = Path(task_directory).absolute()
            side_directory = directory / "output" if storage else Path(output_directory)
            side_directory.mkdir(parents=True, exist_ok=True)
            output_path = side_directory / f"part-{index:05d}" if is_last else directory / "stdout"
            with open(output_path, "wb") as stdout:
                job = self.job_class([*_save_file_arguments(arguments, directory), *phase_flags])
                job.task_directory = directory
                job.task_environment = {"mapreduce_task_output_dir": str(side_directory)}
                job.hadoop_command = storage and storage.hadoop_command
                job.sandbox(iter(lines), stdout).execute()
            if storage and (files := {path.name: path for path in side_directory.iterdir()}):
                attempt_directory = f"{output_directory}-attempts/{uuid.uuid4().hex}"
                storage.put_files(files, attempt_directory)
                self.attempts.add({(output_directory, phase_flags[0], index): attempt_directory})
            with contextlib.nullcontext(()) if is_last else open(output_path, "rb") as output_lines:
                yield from output_lines


def _save_file_arguments(arguments: Sequence[str | bytes], directory: Path) -> Iterator[str]:
    """Yield `arguments`, with each file's contents replaced by its path in `directory`."""
    for index, argument in enumerate(arguments):
        if isinstance(argument, bytes):
            (directory / f"{index}.json").write_bytes(argument)
        yield argument if isinstance(argument, str) else str(directory / f"{index}.json")


def hash_line_key(line: bytes) -> int:
    return zlib.crc32(line[: line.index(b"\t")])


def read_local_lines(paths: Sequence[str], byte_range: range) -> Iterator[bytes]:
    """Yield the lines that start in `byte_range` of the concatenation of `paths`."""
    offset = 0
    for path in paths:
        size = os.path.getsize(path)
        if byte_range.start < offset + size and offset < byte_range.stop:
            with open(path, "rb") as file:
                start, stop = max(byte_range.start - offset, 0), min(byte_range.stop - offset, size)
                for _, chunk in iter_range_chunks(file, start, stop):
                    yield from chunk.splitlines()
        offset += size
