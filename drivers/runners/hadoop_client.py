"""Hadoop's client, which submits and monitors jobs. Neither the client nor its job outlives an interrupted driver.

A client takes seconds to start, so one JVM, running Submitter.java, submits successive jobs.
"""

import collections
import contextlib
import logging
import os
import re
import shlex
import signal
import struct
import subprocess
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mrkmeans.drivers.runners.signals import defer_interrupts

logger = logging.getLogger(__name__)

SUBMITTER_JAR = Path(__file__).with_name("submitter.jar")
JOB_DONE_LINE = "submitter: done"
# An older JVM is replaced between jobs, so that a long run reads renewed credentials and does not leak memory.
MAX_JVM_AGE_SECONDS = 3600
# The client logs "Submitting tokens" before it submits the job to YARN, so the id of every started job is known.
JOB_ID_PATTERN = re.compile(r"(?:Submitting tokens for job|Running job): (job_\w+)")
# The maximum container size, in the rejection messages of YARN (Hadoop 3, and older) and of the application master.
MEMORY_LIMIT_PATTERN = re.compile(
    r"(?:maximum allowed allocation=<memory:|maxMemory=|maxContainerCapability: ?<memory:)(\d+)"
)
MEMORY_SETTINGS = ("yarn.app.mapreduce.am.resource.mb", "mapreduce.map.memory.mb", "mapreduce.reduce.memory.mb")
# The number of trailing lines of the client's output that are retained for error messages.
MAX_OUTPUT_LINES = 200
# `hadoop job -kill` waits ten seconds for the application master, but retries an unreachable cluster for many minutes.
KILL_TIMEOUT_SECONDS = 60


def parse_application_id(line: str) -> str | None:
    """Return the id of the application that YARN has accepted, if the client's output `line` reports one."""
    match = re.search(r"Running job: job_(\w+)", line)
    return f"application_{match[1]}" if match else None


def parse_job_progress(line: str, has_reducer: bool) -> float | None:
    """Return the job's completed fraction, if `line` reports it. As in YARN, map and reduce have equal weight."""
    if not (match := re.search(r" map (\d+)% reduce (\d+)%", line)):
        return None
    return (int(match[1]) + int(match[2])) / 200 if has_reducer else int(match[1]) / 100


def describe_job_failure(output_lines: Sequence[str]) -> str:
    """Return the cause of a failure from the client's `output_lines`, with a remedy if a container was too large."""
    lines = [line for line in output_lines if line[:1].strip()][-15:]  # indented lines are counters and stack frames
    if not (limit_match := MEMORY_LIMIT_PATTERN.search("\n".join(output_lines))):
        return "\n".join(lines)
    memory_flags = " ".join(f"-D {name}={limit_match[1]}" for name in MEMORY_SETTINGS)
    remedy = (
        f"The job exceeds the queue's container memory limit of {int(limit_match[1]):,} MB. Use a queue with "
        f"larger containers (-D mapreduce.job.queuename=NAME), or request less memory:\n  {memory_flags}\n"
        "If tasks then run out of memory, lower --frontier-rows and --sample-rows."
    )
    return "\n".join([*lines, remedy])


class HadoopClient:
    def __init__(self, command: Sequence[str]) -> None:
        """Store `command`, which runs Submitter.java."""
        self._command = command
        self._idle_jvms: list[_SubmitterJvm] = []

    def start(self) -> None:
        """Start a JVM for the first job, without waiting for it."""
        self._idle_jvms.append(_SubmitterJvm(self._command))

    def close(self) -> None:
        """Stop the idle JVMs. A later job starts a new one."""
        while self._idle_jvms:
            self._idle_jvms.pop().stop()

    def run_job(
        self, arguments: Sequence[str], job_command: Sequence[str], handle_line: Callable[[str], None]
    ) -> tuple[int, list[str]]:
        """Run Hadoop Streaming with `arguments`, and return its exit status and last output lines.

        `job_command` is the cluster's `hadoop job` command. `handle_line` is called with each line as it arrives.
        """
        output_lines: collections.deque[str] = collections.deque(maxlen=MAX_OUTPUT_LINES)
        jvm, status = None, None
        try:
            with defer_interrupts():
                jvm = self._idle_jvms.pop() if self._idle_jvms else None
                if not (jvm and jvm.is_reusable()):
                    jvm = _SubmitterJvm(self._command)
            for line in jvm.submit_job(arguments):
                output_lines.append(line)
                logging.getLogger("mrjob.hadoop").info("  %s", line)
                handle_line(line)
            status = jvm.process.returncode or 0
            self._idle_jvms.append(jvm)
        finally:
            if jvm and status not in range(128):  # still running, or terminated by a signal
                with defer_interrupts():
                    _kill_job(jvm.kill(), job_command)  # the JVM is killed first, so it submits no more jobs
        return status, list(output_lines)


class _SubmitterJvm:
    """A Submitter.java process. It is terminated by `stop`, by garbage collection, or when the driver exits."""

    def __init__(self, command: Sequence[str]) -> None:
        stack = contextlib.ExitStack()
        self.stop = weakref.finalize(self, stack.close)
        # The output goes to a file. Read from a pipe, the line with the job's id could be lost to an interrupt.
        output = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        self._output_reader = stack.enter_context(open(output.name, "rb"))  # noqa: SIM115
        self._start_time, self._job_output_offset = time.monotonic(), 0
        # The job's id is in an INFO message, which the user's log level could suppress.
        env = {**os.environ, "HADOOP_ROOT_LOGGER": "INFO,console"}
        # A new session lets its child processes be terminated with it.
        self.process: Any = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        )
        stack.callback(_stop_process, self.process, signal.SIGTERM)

    def is_reusable(self) -> bool:
        return self.process.poll() is None and time.monotonic() < self._start_time + MAX_JVM_AGE_SECONDS

    def submit_job(self, arguments: Sequence[str]) -> Iterator[str]:
        """Submit a job, and yield the client's output lines until the job finishes or the JVM exits."""
        self._job_output_offset = self._output_reader.tell()
        encoded_arguments = [struct.pack(">i", len(argument)) + argument for argument in map(os.fsencode, arguments)]
        with contextlib.suppress(BrokenPipeError):  # the JVM's output has the cause
            self.process.stdin.write(struct.pack(">i", len(encoded_arguments)) + b"".join(encoded_arguments))
            self.process.stdin.flush()
        partial_line = b""
        while True:
            has_exited = self.process.poll() is not None
            *lines, partial_line = (partial_line + self._output_reader.read() + b"\n" * has_exited).split(b"\n")
            for line in filter(None, lines):
                if (text := line.decode(errors="replace").rstrip()) == JOB_DONE_LINE:
                    return
                yield text
            if has_exited:
                return
            time.sleep(0.02)

    def kill(self) -> str:
        """Kill the JVM, and return its output for the latest job."""
        _stop_process(self.process, signal.SIGKILL)
        self._output_reader.seek(self._job_output_offset)
        return self._output_reader.read().decode(errors="replace")


def _stop_process(process: subprocess.Popen[bytes], signal_number: int) -> None:
    # The pid of a reaped process may be reused. SIGKILL is still sent to its group, to stop surviving children.
    if process.returncode is None or signal_number == signal.SIGKILL:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal_number)
    with contextlib.suppress(BrokenPipeError):
        process.stdin.close()  # type: ignore[union-attr]
    process.wait()


def _kill_job(client_output: str, job_command: Sequence[str]) -> None:
    if not (match := JOB_ID_PATTERN.search(client_output)):
        return
    logger.info("Killing %s", match[1])
    command = [*job_command, "-kill", match[1]]
    with contextlib.suppress(subprocess.TimeoutExpired):
        result = subprocess.run(command, capture_output=True, timeout=KILL_TIMEOUT_SECONDS, start_new_session=True)
        if not result.returncode or b"Could not find job" in result.stdout + result.stderr:  # it never reached YARN
            return
    logger.warning("%s may still be running. To kill it: %s", match[1], shlex.join(command))
