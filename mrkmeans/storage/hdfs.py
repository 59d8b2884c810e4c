"""Storage on HDFS, or any other file system that Hadoop supports, with all operations served by one JVM.

`hadoop fs` has no ranged read, and starts a JVM for each call. So `hadoop jar` runs Ranges.java, which also documents
the request protocol. It has the same settings, file systems and credentials as `hadoop fs`.
"""

import contextlib
import fnmatch
import functools
import io
import itertools
import os
import pkgutil
import posixpath
import re
import signal
import struct
import subprocess
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mrkmeans.errors import JobError, UserError
from mrkmeans.storage.base import COPYING_SUFFIX, MANIFEST_FILE, ModificationTimes, Storage, select_input_paths
from mrkmeans.storage.files import InputFile, RangeReader
from mrkmeans.storage.uris import (
    escape_glob,
    expand_braces,
    get_file_system,
    has_glob,
    parse_glob_literal,
    to_fnmatch_pattern,
)

RANGE_SERVER_JAR = "ranges.jar"
HANDSHAKE_LINE = b"ranges\n"
REQUEST_HEADER = struct.Struct(">qqii")
RESPONSE_HEADER = struct.Struct(">?i")
# The handle of a request that is not for a range.
OPERATION_HANDLE = -1
# The minimum size of a read. Columnar readers seek often, so most of a larger read would be discarded.
MIN_REQUEST_BYTES = 2**17
# The maximum size of a request, which the JVM holds in memory.
MAX_REQUEST_BYTES = 2**23
# A checksum takes one DataNode request per block, which is usually of this size.
HDFS_BLOCK_BYTES = 2**27
# Checksums of more blocks than this use a separate JVM, so that they do not block other operations.
MAX_SHARED_CLIENT_BLOCKS = 100


class FileResizedError(OSError):
    """A file's size differs from its listed size. On HDFS, the listing of a file that is open for writing is stale."""


class Extent(NamedTuple):
    """The byte range of an input file, which is either a complete remote file or part of a bundle."""

    uri: str
    offset: int
    size: int
    is_last: bool  # whether the remote file should end with this range


class RangeClient:
    """A thread-safe client of Ranges.java. The JVM starts at the first request, and again after `close` or an exit."""

    def __init__(self, hadoop_command: Sequence[str]) -> None:
        self._hadoop_command, self._handle_counter, self._lock = hadoop_command, itertools.count(), threading.Lock()
        self._server: _RangeServer | None = None
        self._last_opened_file = "", -1  # the URI that was opened last, and its handle
        self._read_error: Exception | None = None

    def start(self) -> None:
        """Start the JVM now, without waiting for it."""
        with self._lock:
            self._ensure_server()

    def run_operation(self, operation: str, uri: str, argument: str = "", data: bytes = b"") -> bytes:
        """Run one of the operations that Ranges.java documents, and return its response."""
        request = f"{operation}\0{uri}\0{argument}"
        with self._lock:
            try:
                return self._ensure_server().send_request(OPERATION_HANDLE, request, 0, len(data), data)
            except OSError as error:
                raise JobError(f"Hadoop could not {operation} {uri}: {error}") from None

    @contextlib.contextmanager
    def open_stream(self, operation: str, uri: str) -> Iterator[Callable[..., bytes]]:
        """Open `uri` with `operation`, "open" or "create", and yield a function that runs operations on the stream."""
        stream_id = str(next(self._handle_counter))
        self.run_operation(operation, uri, stream_id)
        server = self._server
        try:
            yield lambda operation, data=b"": self.run_operation(operation, uri, stream_id, data)
        except Exception:  # not GeneratorExit, which the garbage collector may raise while the lock is held
            if server and server.is_running():
                with contextlib.suppress(JobError):
                    self.run_operation("close", uri, stream_id)
            raise
        self.run_operation("close", uri, stream_id)

    def open(self, file: InputFile) -> BinaryIO:
        return self.open_extent(Extent(file.path, 0, file.size, True))

    def open_extent(self, extent: Extent) -> BinaryIO:
        uri, handle = self._last_opened_file
        if not extent.offset or uri != extent.uri:  # further extents of one file keep it open
            handle = next(self._handle_counter)
            self._last_opened_file = extent.uri, handle
        file: Any = _ExtentReader(self, handle, extent)
        if extent.size <= MIN_REQUEST_BYTES:  # one request, even if the caller seeks backward
            file = io.BytesIO(file.read_range(0, extent.size))
        return io.BufferedReader(file, MIN_REQUEST_BYTES)

    def read(self, handle: int, extent: Extent, start: int, stop: int) -> bytes:
        # At the end of the file, request one extra byte, which should not exist.
        checks_eof = extent.is_last and stop == extent.size
        with self._lock:
            try:
                data = self._ensure_server().send_request(
                    handle, extent.uri, extent.offset + start, stop - start + checks_eof
                )
                if len(data) != stop - start:
                    raise FileResizedError("it is still being written. Run again once the input is complete")
            except (OSError, JobError) as error:
                self._read_error = error
                raise
        return data

    def raise_read_error(self) -> None:
        """Raise the error of a failed read, if any. A format's reader may have reported it as a corrupt file."""
        if self._read_error:
            raise self._read_error

    def close(self) -> None:
        with self._lock:
            if self._server:
                self._server.stop()
            self._server = None

    def _ensure_server(self) -> _RangeServer:
        if not (self._server and self._server.is_running()):
            self._server = _RangeServer(self._hadoop_command)
        return self._server


class _ExtentReader(RangeReader):
    def __init__(self, client: RangeClient, handle: int, extent: Extent) -> None:
        super().__init__(extent.size)
        self._client, self._handle, self._extent = client, handle, extent

    def read_range(self, start: int, stop: int) -> bytes:
        offsets = range(start, stop, MAX_REQUEST_BYTES)
        return b"".join(
            self._client.read(self._handle, self._extent, offset, min(offset + MAX_REQUEST_BYTES, stop))
            for offset in offsets
        )


class _RangeServer:
    """A Ranges.java process."""

    def __init__(self, hadoop_command: Sequence[str]) -> None:
        stack = contextlib.ExitStack()
        self.stop = weakref.finalize(self, stack.close)
        jar = Path(stack.enter_context(tempfile.TemporaryDirectory()), RANGE_SERVER_JAR)
        jar.write_bytes(pkgutil.get_data(__package__, RANGE_SERVER_JAR) or b"")  # in a task, this package is in a zip
        self._stderr_file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        pipe = subprocess.PIPE
        # In a new session, the JVM survives Ctrl-C, so it can still serve cleanup requests.
        self._process: Any = subprocess.Popen(
            [*hadoop_command, "jar", str(jar)],
            stdin=pipe,
            stdout=pipe,
            stderr=self._stderr_file,
            start_new_session=True,
        )
        stack.callback(self._process.communicate)  # closes its stdin, which makes it exit
        self._is_handshake_done = False

    def is_running(self) -> bool:
        """Return True if the JVM is running, or if it failed to start and no request has reported that yet."""
        return bool(self._process.poll() is None or not self._is_handshake_done)

    def send_request(self, handle: int, text: str, start: int, byte_count: int, data: bytes = b"") -> bytes:
        encoded_text = text.encode()
        try:
            if not self._is_handshake_done:
                self._is_handshake_done = True
                if HANDSHAKE_LINE not in self._process.stdout:  # a site's scripts may print other lines first
                    raise self._create_exit_error()
            self._process.stdin.writelines(
                [REQUEST_HEADER.pack(handle, start, byte_count, len(encoded_text)), encoded_text, data]
            )
            self._process.stdin.flush()
            has_failed, length = RESPONSE_HEADER.unpack(self._receive_bytes(RESPONSE_HEADER.size))
            data = self._receive_bytes(length)
        except BrokenPipeError:
            raise self._create_exit_error() from None
        except KeyboardInterrupt, SystemExit:  # the pending response would be read as that of the next request
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            raise
        if has_failed:
            raise OSError(data.decode(errors="replace").partition("\n")[0])
        return data

    def _receive_bytes(self, byte_count: int) -> bytes:
        data: bytes = self._process.stdout.read(byte_count)
        if len(data) < byte_count:
            raise self._create_exit_error()
        return data

    def _create_exit_error(self) -> JobError:
        status = self._process.wait()
        self._stderr_file.seek(0)
        lines = self._stderr_file.read().decode(errors="replace").splitlines()
        messages = [line for line in lines if line and not line.startswith("\t")]  # without Java's stack traces
        summary = f"`hadoop jar {RANGE_SERVER_JAR}`, which reads and writes files, exited with status {status}."
        return JobError("\n".join([summary, *messages[-5:]]))


class _FileStatus(NamedTuple):
    is_directory: bool
    size: int
    modification_time: str  # of the last write, in milliseconds


class HdfsStorage(Storage):
    def __init__(self, hadoop_command: Sequence[str]) -> None:
        self.hadoop_command = hadoop_command
        self.range_client = RangeClient(hadoop_command)

    def qualify_path(self, path: str) -> str:
        """Return the full URI of `path`. A relative path is in the user's home directory on the default file system."""
        return self.range_client.run_operation("qualify", path).decode()

    def search_files(self, pattern: str) -> list[InputFile] | None:
        pattern = pattern.rstrip("/")
        marker_paths: list[str] = []
        if not (matches := self._expand_glob(escape_glob(pattern))) and has_glob(pattern):
            matches = self._expand_glob(pattern)
            marker_paths = [
                path for marker_glob in _list_marker_globs(pattern) for path in self._expand_glob(marker_glob)
            ]
        if not matches:
            return None
        files = dict(self._walk_files(matches))
        return [
            InputFile(path, files[path].size, files[path].modification_time)
            for path in select_input_paths(pattern, files, marker_paths)
        ]

    def find_subdirectories(self, directories: Collection[str], names: Sequence[str]) -> set[tuple[str, str]]:
        return {
            (directory, name)
            for directory in directories
            for name in names
            if any(entry.is_directory for entry in self._get_statuses("peek", f"{directory}/{name}").values())
        }

    def open(self, file: InputFile) -> BinaryIO:
        return self.range_client.open(file)

    def get_checksums(self, files: Sequence[InputFile]) -> list[str]:
        """Return HDFS's stored checksums, without reading data. `hadoop fs -put -p` preserves the fingerprint."""
        block_count = sum(1 + file.size // HDFS_BLOCK_BYTES for file in files)
        with contextlib.closing(RangeClient(self.hadoop_command)) as separate_client:
            client = separate_client if block_count > MAX_SHARED_CLIENT_BLOCKS else self.range_client
            return [client.run_operation("checksum", file.path).decode() for file in files]

    def read_lines(self, directory: str, pattern: str) -> Iterator[bytes]:
        """Yield the lines of the matching files, decompressed: a cluster may force compression of job output."""
        for path in self._require_matches(directory, pattern):
            partial_line: list[bytes] = []
            for chunk in self._read_chunks(path, decompress=True):
                *line_ends, remainder = chunk.split(b"\n")
                for line_end in line_ends:
                    yield b"".join([*partial_line, line_end, b"\n"])
                    partial_line = []
                partial_line.append(remainder)
            if any(partial_line):
                yield b"".join(partial_line)

    def list_directory(self, directory: str) -> dict[str, str]:
        if has_glob(directory):
            raise UserError(
                f"Hadoop would read {directory} as a glob. Use a directory without any of \\ * ? [ ] {{ }}."
            )
        return {
            name: f"{entry.size}@{entry.modification_time}"
            for name, entry in self._get_statuses("list", directory).items()
        }

    def list_modification_times(self, parent: str, name_pattern: re.Pattern[str]) -> ModificationTimes:
        for name, directory_fingerprint in sorted(self.list_directory(parent).items()):
            if name_pattern.fullmatch(name):
                fingerprints = {"": directory_fingerprint, **self.list_directory(f"{parent}/{name}")}
                yield (
                    name,
                    {entry: int(fingerprint.partition("@")[2]) / 1000 for entry, fingerprint in fingerprints.items()},
                )

    def create_private_directory(self, directory: str, subdirectory: str) -> None:
        """Create `directory` and its `subdirectory`, and restrict `directory` to the current user."""
        self.range_client.run_operation("mkdir", f"{directory}/{subdirectory}")
        # HDFS ignores the umask under a directory that has a default ACL.
        self.range_client.run_operation("chmod", directory, "700")

    def put_files(self, files: Mapping[str, Path], directory: str) -> None:
        self.range_client.run_operation("mkdir", directory)
        for name, path in files.items():
            with open(path, "rb") as file:
                self._write_chunks(iter(functools.partial(file.read, MAX_REQUEST_BYTES), b""), f"{directory}/{name}")

    def put_if_absent(self, path: Path, directory: str, name: str) -> None:
        """Upload `path`. If another process stores `name` first, its file is retained, since jobs may be using it."""
        temporary_name = f".{uuid.uuid4().hex}"
        try:
            self.put_files({temporary_name: path}, directory)
            if name not in self.list_directory(directory):
                self.range_client.run_operation("rename", f"{directory}/{temporary_name}", f"{directory}/{name}")
        except JobError:
            if name not in self.list_directory(directory):
                raise
        finally:
            self.remove([f"{directory}/{temporary_name}{suffix}" for suffix in ("", COPYING_SUFFIX)])

    def get_matching_files(self, directory: str, pattern: str, scratch_directory: Path) -> list[Path]:
        download_directory = tempfile.mkdtemp(dir=scratch_directory)
        remote_paths = {
            Path(download_directory, posixpath.basename(path)): path
            for path in self._require_matches(directory, pattern)
        }
        for local_path, path in remote_paths.items():
            with open(local_path, "wb") as file:
                file.writelines(self._read_chunks(path))
        return list(remote_paths)

    def move(self, directory: str, patterns: Sequence[str], destination: str) -> None:
        self.range_client.run_operation("mkdir", destination)
        for pattern in patterns:
            for path, entry in self._require_matches(directory, pattern).items():
                destination_path = f"{destination}/{posixpath.basename(path)}"
                try:
                    self.range_client.run_operation("rename", path, destination_path)
                except JobError:  # a rename cannot cross file systems, viewfs mounts or encryption zones
                    for source, _ in self._walk_files({path: entry}):
                        self._write_chunks(self._read_chunks(source), destination_path + source.removeprefix(path))

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            self.range_client.run_operation("delete", path)

    def _get_statuses(self, operation: str, path: str) -> dict[str, _FileStatus]:
        """Return the result of "list", "stat" or "peek" (see Ranges.java) by name. Empty if `path` does not exist."""
        response = self.range_client.run_operation(operation, path).decode()
        fields = (entry.split("/") for entry in response.split("\0")[:-1])
        return {name: _FileStatus(file_type == "d", int(size), time) for file_type, size, time, name in fields}

    def _expand_glob(self, pattern: str) -> dict[str, _FileStatus]:
        """Return the matches of `pattern`, sorted by path. Hadoop's globber fails on any name with a colon."""
        file_system = get_file_system(pattern)
        matches: dict[str, _FileStatus] = {}
        for expanded_pattern in expand_braces(pattern.removeprefix(file_system)):
            components = list(filter(None, posixpath.normpath(f"/{expanded_pattern}").split("/")))
            matches.update(self._match_components(file_system, components))
        return dict(sorted(matches.items()))

    def _match_components(self, directory: str, components: Sequence[str]) -> Iterator[tuple[str, _FileStatus]]:
        """Yield the paths below `directory` that match the glob `components`, one component per level."""
        if not components:
            is_root = directory == get_file_system(directory)
            yield from ((directory, entry) for entry in self._get_statuses("stat", directory + "/" * is_root).values())
        elif (name := parse_glob_literal(components[0])) is not None:
            yield from self._match_components(f"{directory}/{name}", components[1:])
        elif any(entry.is_directory for _, entry in self._match_components(directory, ())):
            name_pattern = to_fnmatch_pattern(components[0])
            for name, entry in self._get_statuses("list", f"{directory}/").items():
                if fnmatch.fnmatchcase(name, name_pattern):
                    if not components[1:]:
                        yield f"{directory}/{name}", entry
                    elif entry.is_directory:
                        yield from self._match_components(f"{directory}/{name}", components[1:])

    def _require_matches(self, directory: str, pattern: str) -> dict[str, _FileStatus]:
        if not (matches := self._expand_glob(f"{escape_glob(directory)}/{pattern}")):
            raise JobError(f"{directory}/{pattern}: No such file or directory")
        return matches

    def _walk_files(self, entries: Mapping[str, _FileStatus]) -> Iterator[tuple[str, _FileStatus]]:
        """Yield the files at or under the paths in `entries`."""
        for path, entry in entries.items():
            if entry.is_directory:
                children = self._get_statuses("list", f"{path}/")
                yield from self._walk_files({f"{path}/{name}": child for name, child in children.items()})
            else:
                yield path, entry

    def _read_chunks(self, path: str, decompress: bool = False) -> Iterator[bytes]:
        with self.range_client.open_stream("open", path) as run_operation:
            if decompress:
                run_operation("decompress")
            while chunk := run_operation("read"):
                yield chunk

    def _write_chunks(self, chunks: Iterable[bytes], path: str) -> None:
        """Write `chunks` to a temporary name, and rename the complete file to `path`, like `hadoop fs -put -f`."""
        temporary_path = path + COPYING_SUFFIX
        try:
            with self.range_client.open_stream("create", temporary_path) as run_operation:
                for chunk in chunks:
                    run_operation("write", chunk)
        except JobError, OSError:
            with contextlib.suppress(JobError):
                self.remove([temporary_path])
            raise
        if any(entry.is_directory for entry in self._get_statuses("stat", path).values()):
            raise JobError(f"Hadoop could not write {path}: it is a directory")
        self.remove([path])
        self.range_client.run_operation("rename", temporary_path, path)


def _list_marker_globs(pattern: str) -> list[str]:
    """Return globs for the output markers in the directories that a `pattern` such as `in/*/*.csv` traverses."""
    directories = [pattern[: slash.start()] for slash in re.finditer("/", pattern)]
    # Exclude prefixes that end inside braces, as in `{a/b,c}`.
    balanced_directories = [directory for directory in directories if directory.count("{") == directory.count("}")]
    return [f"{directory}/{MANIFEST_FILE}*" for directory in balanced_directories if has_glob(directory)]
