"""Runs a step's arguments as Hadoop Streaming would, with its files on moto's S3."""

import collections
import fnmatch
import io
import itertools
import os
import re
import shlex
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path
from urllib.parse import unquote

import numpy
import pyarrow
import scipy

from mrkmeans.drivers.runners import runtime

SUPPORTED_FLAGS = {"-files", "-D", "-cmdenv", "-input", "-output", "-mapper", "-reducer"}


class StepFailedError(Exception):
    pass


class S3Client:
    """An S3 client that addresses objects by URI."""

    def __init__(self, client):
        self.client = client

    def read(self, uri):
        return self.client.get_object(**self._parse_uri(uri))["Body"].read()

    def write(self, uri, body):
        self.client.put_object(**self._parse_uri(uri), Body=body)

    def remove(self, uri):
        self.client.delete_object(**self._parse_uri(uri))

    def list_uris(self, prefix):
        bucket, key = self._parse_uri(prefix).values()
        objects = self.client.list_objects_v2(Bucket=bucket, Prefix=key).get("Contents", ())
        return [f"s3://{bucket}/{item['Key']}" for item in objects]

    @staticmethod
    def _parse_uri(uri):
        bucket, _, key = uri.removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Key": key}


def write_script(path, command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\n{command} "$@"\n')
    path.chmod(0o755)


def create_node_commands(directory):
    """Return a directory for the tasks' PATH, with `hadoop` and a `python3` that fails."""
    write_script(
        directory / "hadoop", shlex.join(["exec", sys.executable, "-IS", str(Path(__file__).with_name("hadoop_fs.py"))])
    )
    write_script(directory / "python3", "false")
    return directory


def write_stub_runtime(directory, archive_path, conda_platform=None):
    """Write a runtime that wraps the current interpreter, restricted to NumPy, pyarrow and SciPy."""
    (site := directory / "site").mkdir(parents=True)
    for library in numpy, pyarrow, scipy:
        for path in Path(library.__file__).parents[1].glob(f"{library.__name__}*"):
            (site / path.name).symlink_to(path)
    command = f'PYTHONPATH="$PYTHONPATH":{shlex.quote(str(site))} exec {shlex.quote(sys.executable)} -S'
    write_script(directory / "prefix/bin/python3", command)
    runtime.write_archive(directory / "prefix", archive_path, conda_platform or runtime.get_default_platform())
    return archive_path


class StreamingJob:
    def __init__(self, arguments, s3, directory, command_directory):
        assert arguments[0] == "hadoop-streaming"
        self.options = collections.defaultdict(list)
        for flag, value in zip(arguments[1::2], arguments[2::2]):
            assert flag in SUPPORTED_FLAGS, flag
            self.options[flag].append(value)
        self.conf = dict(setting.split("=", 1) for setting in self.options["-D"])
        (self.output,) = self.options["-output"]
        self.output = self.output.rstrip("/")
        self.s3, self.directory, self.command_directory = s3, directory, command_directory
        self.map_count = 0
        self.reducer_count = int(self.conf.get("mapreduce.job.reduces", 1))

    def run(self):
        if self.s3.list_uris(self.output + "/"):
            raise StepFailedError(f"Output directory {self.output} already exists")
        map_output = []
        for uri, start, stdin in self._iterate_splits():
            split_conf = {"mapreduce.map.input.file": uri, "mapreduce.map.input.start": start}
            map_output += self._run_task(
                "-mapper", self.map_count, stdin, split_conf, is_final_phase=not self.reducer_count
            )
            self.map_count += 1
        for task_index in range(self.reducer_count):
            partition_lines = [
                line for line in map_output if zlib.crc32(_get_key(line)) % self.reducer_count == task_index
            ]
            # Hadoop guarantees no order among the values of one key.
            self._run_task(
                "-reducer",
                task_index,
                b"".join(sorted(reversed(partition_lines), key=_get_key)),
                {},
                is_final_phase=True,
            )
        self.s3.write(f"{self.output}/_SUCCESS", b"")

    def _iterate_input_uris(self):
        for pattern in self.options["-input"]:
            pattern = pattern.rstrip("/")
            matches = [
                uri
                for uri in self.s3.list_uris(re.split(r"[*?\[]", pattern)[0])
                if any(fnmatch.fnmatchcase(name, pattern) for name in (uri, uri.rpartition("/")[0]))
                if not re.search(r"/([_.][^/]*)?$", uri)
            ]
            if not matches:
                raise StepFailedError(f"Input path does not exist: {pattern}")
            yield from matches

    def _iterate_splits(self):
        """Yield splits as FileInputFormat does. A split has the lines with start < offset <= stop.

        The first split also has the line at offset 0.
        """
        files = {uri: self.s3.read(uri) for uri in self._iterate_input_uris()}
        goal_size = sum(map(len, files.values())) // int(self.conf.get("mapreduce.job.maps", 2))
        split_size = max(goal_size, int(self.conf.get("mapreduce.input.fileinputformat.split.minsize", 1)))
        has_offset_keys = self.conf.get("stream.map.input.ignoreKey") == "false"
        for uri, data in files.items():
            starts = [0]
            while len(data) - starts[-1] > 1.1 * split_size:
                starts.append(starts[-1] + split_size)
            lines = data.splitlines(keepends=True)
            records = list(zip(itertools.accumulate(map(len, lines), initial=0), lines))
            for start, stop in zip(starts, [*starts[1:], len(data)]):
                split_records = [
                    (offset, line.rstrip(b"\r\n"))
                    for offset, line in records
                    if start < offset <= stop or offset == start == 0
                ]
                yield (
                    uri,
                    start,
                    b"".join(
                        (b"%d\t" % offset if has_offset_keys else b"") + line + b"\n" for offset, line in split_records
                    ),
                )

    def _run_task(self, command_flag, task_index, stdin, split_conf, is_final_phase):
        attempt = f"attempt_1_0001_{command_flag[1]}_{task_index:06d}_0"
        attempt_directory = f"{self.output}/_temporary/1/_temporary/{attempt}"
        conf = {
            **self.conf,
            **split_conf,
            "mapreduce.task.attempt.id": attempt,
            "mapreduce.task.output.dir": attempt_directory,
        }
        environment = {
            "PATH": f"{self.command_directory}:/usr/bin:/bin",
            "AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"],
            **{re.sub(r"\W", "_", name): str(value) for name, value in conf.items()},
            **dict(setting.split("=", 1) for setting in self.options["-cmdenv"]),
        }
        command, directory = shlex.split(self.options[command_flag][0]), self._localize_files(attempt)
        result = subprocess.run(command, input=stdin, cwd=directory, env=environment, capture_output=True, timeout=60)
        if result.returncode:
            raise StepFailedError(f"subprocess failed with code {result.returncode}")
        lines = [line + (b"\n" if b"\t" in line else b"\t\n") for line in result.stdout.splitlines()]
        if is_final_phase:
            self.s3.write(f"{self.output}/part-{task_index:05d}", b"".join(lines))
        # Hadoop commits every attempt that wrote files, including the map attempts of a job with reducers.
        self._commit_attempt(attempt_directory)
        return lines

    def _commit_attempt(self, attempt_directory):
        """Move an attempt's side files to the output directory. Only FileOutputCommitter is known to do so."""
        if self.conf.get("mapred.output.committer.class") == "org.apache.hadoop.mapred.FileOutputCommitter":
            for uri in self.s3.list_uris(attempt_directory + "/"):
                self.s3.write(self.output + uri.removeprefix(attempt_directory), self.s3.read(uri))
                self.s3.remove(uri)

    def _localize_files(self, attempt):
        directory = self.directory / attempt
        directory.mkdir(parents=True)
        for entry in ",".join(self.options["-files"]).split(","):
            uri, _, name = entry.partition("#")
            (directory / name).write_bytes(self.s3.read(uri))
        if archive := self.conf.get("mapreduce.job.cache.archives"):
            uri, _, name = archive.partition("#")
            with tarfile.open(fileobj=io.BytesIO(self.s3.read(unquote(uri)))) as file:
                file.extractall(directory / name)
        return directory


def _get_key(line):
    return line.partition(b"\t")[0]
