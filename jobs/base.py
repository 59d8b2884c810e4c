"""The base class of the jobs: protocols, files sent to every task, threads, and side output files."""

import argparse
import contextlib
import functools
import itertools
import math
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mrjob.job import MRJob
from mrjob.parse import is_uri

from mrkmeans.core.data.spill import use_spill_directory
from mrkmeans.core.iteration.monitor import IterationMonitor, use_monitor
from mrkmeans.core.kernels.parallel import use_thread_pool
from mrkmeans.formats.wire.checksums import CHECKSUM_KEY, ChecksumAccumulator
from mrkmeans.formats.wire.code_archive import build_code_archive
from mrkmeans.formats.wire.records import RecordCodec, ValueProtocol
from mrkmeans.storage.staging import get_node_hadoop_command

KeyValuePairs = Iterator[tuple[Any, Any]]

# The interval between a task's status reports. Hadoop kills a task that reports nothing for ten minutes.
STATUS_INTERVAL_SECONDS = 60


class BlockJob(MRJob):
    """A job whose first mapper receives an iterator over all its input records, to process them in threads."""

    # The steps whose reducer likewise receives one iterator over all its (key, values) pairs.
    streamed_reducer_steps: tuple[int, ...] = ()
    # A task that runs inside another process gets its own values, because those of the process are shared.
    task_directory = Path()
    task_environment: Mapping[str, str] = os.environ
    _side_output_directory: Path | None = None

    def configure_args(self) -> None:
        # Without a width, argparse asks for the terminal's size at each of mrjob's 150 options, in every task.
        self.arg_parser.formatter_class = functools.partial(argparse.HelpFormatter, width=100)
        super().configure_args()
        self.add_file_arg("--state", help="the mean set or the plan of this pass")
        self.add_file_arg("--layout", help="the row indices and encoding of the blocks")
        self.add_passthru_arg("--threads", type=int, help="threads in each task (default: every core)")
        self.add_passthru_arg(
            "--map-files", action="store_true", help="pass large arrays as memory-mapped files (single host only)"
        )
        self.add_passthru_arg("--checksums", action="store_true", help="emit checksums of the rows that were read")
        self.add_passthru_arg("--fold", action="store_true", help="split a long output record into several lines")
        self.add_passthru_arg("--tol", type=float, default=0.0, help="the run's tolerance, for a reducer's iterations")
        self.add_passthru_arg("--stop-time", type=float, default=math.inf, help="the Unix time at which they stop")

    def run_job(self) -> None:
        """Launch the job from the command line. mrjob uploads only the job's script, so this adds the package."""
        if not self.options.state:
            self.arg_parser.error("--state is required: `mrkmeans prepare` writes one")
        with tempfile.TemporaryDirectory() as directory:
            if self.options.runner not in (None, "inline"):
                self.options.py_files = [*(self.options.py_files or ()), str(build_code_archive(Path(directory)))]
                self.options.bootstrap_mrjob = False
            super().run_job()

    def execute(self) -> None:
        stop_event = threading.Event()

        def report_status() -> None:
            while not stop_event.wait(STATUS_INTERVAL_SECONDS):
                self.set_status("working")

        if self.is_task() and not self.options.map_files:
            threading.Thread(target=report_status, daemon=True).start()
        try:
            # Spill to the task's working directory, which is on a data disk.
            with (
                use_thread_pool(self.options.threads),
                use_spill_directory(str(self.task_directory)),
                use_monitor(IterationMonitor(self.options.tol, self.options.stop_time, self.set_status)),
                contextlib.closing(self.codec),
            ):
                super().execute()
        finally:
            stop_event.set()

    @functools.cached_property
    def hadoop_command(self) -> list[str]:
        """The command through which this task reads remote files. An engine may supply its own."""
        return get_node_hadoop_command()

    @functools.cached_property
    def codec(self) -> RecordCodec:
        return RecordCodec(Path(self._task_output_directory) if self.options.map_files else None)

    @functools.cached_property
    def state(self) -> Any:
        return self.load_record(self.options.state)

    @functools.cached_property
    def layout(self) -> Any:
        return self.load_record(self.options.layout)

    def load_record(self, file_name: str) -> Any:
        """Load a file that was sent to every task."""
        return self.codec.loads((self.task_directory / file_name).read_bytes())

    @property
    def _task_output_directory(self) -> str:
        return self.task_environment.get("mapreduce_task_output_dir", ".")

    def input_protocol(self) -> Any:
        return ValueProtocol(self.codec)

    def internal_protocol(self) -> Any:
        return self.codec

    def output_protocol(self) -> Any:
        return ValueProtocol(RecordCodec(), self.options.fold)

    def map_pairs(self, pairs: KeyValuePairs, step_num: int = 0) -> KeyValuePairs:
        if step_num:
            return super().map_pairs(pairs, step_num)
        mapper, values = self.steps()[0]["mapper"], (value for _, value in pairs)
        if not self.options.checksums:
            return mapper(None, values)
        accumulator = ChecksumAccumulator()
        return _append_row_checksum(accumulator, mapper(None, accumulator.track_blocks(values, self.layout)), 0)

    def reduce_pairs(self, pairs: KeyValuePairs, step_num: int = 0) -> KeyValuePairs:
        if not self.options.checksums:
            return self._run_reducer(pairs, step_num)
        accumulator = ChecksumAccumulator()
        data_pairs = (pair for pair in pairs if accumulator.receive_record(pair[1], step_num))
        return _append_row_checksum(accumulator, self._run_reducer(data_pairs, step_num), step_num + 1)

    def _run_reducer(self, pairs: KeyValuePairs, step_num: int) -> KeyValuePairs:
        if step_num not in self.streamed_reducer_steps:
            return super().reduce_pairs(pairs, step_num)
        groups = itertools.groupby(pairs, lambda pair: pair[0])
        return self.steps()[step_num]["reducer"](None, ((key, (value for _, value in group)) for key, group in groups))

    @contextlib.contextmanager
    def open_side_output_directory(self) -> Iterator[Path]:
        """Yield a directory whose files are committed with this task attempt's output. Calls may be nested."""
        output_directory = self._task_output_directory
        if self._side_output_directory or not is_uri(output_directory):
            yield self._side_output_directory or Path(output_directory)
            return
        with tempfile.TemporaryDirectory(dir=".") as directory:
            self._side_output_directory = Path(directory)
            yield Path(directory)
            self._side_output_directory = None
            if names := sorted(path.name for path in Path(directory).iterdir()):
                # On HDFS, a map-only task's open part file has created the directory. On object stores it has not.
                if not output_directory.startswith("hdfs://") or self.steps()[0].has_explicit_reducer:
                    _run_hadoop_fs(directory, "-mkdir", "-p", output_directory)
                # -d skips the rename, which is a second copy on S3. Nothing reads an uncommitted attempt's files.
                _run_hadoop_fs(directory, "-put", "-f", "-d", *names, output_directory + "/")


def _run_hadoop_fs(cwd: str, *arguments: str) -> None:
    # The task's standard output carries its records, so `hadoop fs` must not write to it.
    subprocess.run([*get_node_hadoop_command(), "fs", *arguments], cwd=cwd, check=True, stdout=subprocess.DEVNULL)


def _append_row_checksum(
    accumulator: ChecksumAccumulator, output: KeyValuePairs, reduce_step_count: int
) -> KeyValuePairs:
    """Yield a task's `output`, then the checksum of what it read and emitted, which the driver verifies."""
    for pair in output:
        accumulator.count_sent_record(reduce_step_count)
        yield pair
    yield CHECKSUM_KEY, accumulator.to_checksum()
