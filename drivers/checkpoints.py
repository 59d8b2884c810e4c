"""Checkpoints of completed stages, from which the same command resumes after a kill.

A checkpoint has two lines: a header, then the stage's result as a record. The header holds the version, the stage name,
the previous checkpoint's id, a checksum of the record and its own id. So a checkpoint that is corrupt, out of sequence
or from another version is not used, and recomputing a stage invalidates every later one.

A stage that writes files also gets `NAME.files`, a digest of their sizes and fingerprints. That costs one listing,
whereas a checksum would cost a pass over the rows. It detects any write, replacement or removal, but not silent disk
corruption.
"""

import contextlib
import hashlib
import logging
import os
import re
import time
import uuid
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mrkmeans
from mrkmeans.drivers.history import RunHistory
from mrkmeans.drivers.runners.base import Platform
from mrkmeans.errors import JobError, UserError
from mrkmeans.formats.wire.records import RecordCodec
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.local import LOCAL_STORAGE
from mrkmeans.storage.uris import is_uri

logger = logging.getLogger(__name__)

# The file that lists the jobs' root directories, one per line.
JOB_ROOTS_FILE = "roots"
# A run id in a checkpoint or a directory name. It locates the work files if JOB_ROOTS_FILE is corrupt.
RUN_ID_PATTERN = re.compile(rb'(?:"id":"|/mrkmeans-)([0-9a-f]{12})\b')
# The file that holds a digest of the remote inputs' checksums.
INPUT_CHECKSUMS_FILE = "checksums"
# The number of bytes of a checkpoint that are searched for a run id. A stage's directory appears near the start.
FILE_PREFIX_BYTES = 2**16


class Checkpoints:
    def __init__(self, work_directory: Path, fingerprint: Any, platform: Platform, inputs: Sequence[InputFile]) -> None:
        """Load the checkpoints, or remove them if `fingerprint`, which covers all the result's inputs, differs."""
        self._work_directory, self._directory, self._platform = work_directory, work_directory / "checkpoints", platform
        self._last_checkpoint_id = ""  # the latest checkpoint loaded or written
        self._stage_listings: dict[str, tuple[str, Future[list[InputFile] | None]]] = {}
        self._listing_executor = ThreadPoolExecutor(1)
        # Checkpoints hold absolute paths, so a copy of the directory would otherwise use the original's files.
        digest = _compute_digest([str(work_directory), fingerprint])
        _, previous_run = self._load_checkpoint("run")
        self.is_new = not previous_run or previous_run["digest"] != digest
        remote_files = [file for file in inputs if is_uri(file.path)]
        if remote_files and not self.is_new:
            self.is_new = (
                _read_file_prefix(self._directory / INPUT_CHECKSUMS_FILE)
                != _compute_digest(platform.get_checksums(remote_files)).encode()
            )
        if not self.is_new:
            logger.info("Resuming from the last completed stage")
        else:
            if previous_run:
                logger.info("The input or the options differ from the unfinished run's: restarting")
            elif os.path.lexists(self._directory):
                logger.info("The work files are corrupt or from another version: removing them and restarting")
            self._remove_stale_work_files()
            self._directory.mkdir()
            if remote_files:  # only a resumed run needs the checksums, so they are written in the background
                self._listing_executor.submit(
                    lambda: self._write_file(
                        INPUT_CHECKSUMS_FILE, _compute_digest(platform.get_checksums(remote_files)).encode()
                    )
                )
        self.history = RunHistory(self._directory / "history")
        self.run_id: str = self.run_stage("run", lambda: {"digest": digest, "id": uuid.uuid4().hex[:12]})["id"]

    def run_stage[T](
        self, name: str, compute: Callable[[], T], get_file_pattern: Callable[[T], str | None] | None = None
    ) -> T:
        """Return the stage's saved result, or call `compute` if there is no valid checkpoint.

        `get_file_pattern` maps a result to the directory or glob, on the runner's storage, that must remain unchanged.
        """
        previous_id = self._last_checkpoint_id
        checkpoint_id, result = self._load_checkpoint(name)
        if (
            checkpoint_id
            and get_file_pattern
            and (pattern := get_file_pattern(result))
            and not self._are_stage_files_unchanged(name, checkpoint_id, pattern)
        ):
            logger.info("The files of the stage %r are changed or missing: rerunning it", name)
            checkpoint_id = ""
        if not checkpoint_id:
            start_time = time.monotonic()
            result, checkpoint_id = compute(), uuid.uuid4().hex
            if name != "run":
                self.history.add_stage(name, time.monotonic() - start_time)
            record = RecordCodec().dumps(result)
            self._write_file(
                name, b"%b %b\n%b" % (_format_header(name, previous_id, record), checkpoint_id.encode(), record)
            )
            if get_file_pattern and (pattern := get_file_pattern(result)):
                # A listing on HDFS takes seconds, so the next stage does not wait for it.
                self._stage_listings[name] = (
                    pattern,
                    self._listing_executor.submit(self._record_stage_files, name, checkpoint_id, pattern),
                )
                if self._platform.storage.is_local:
                    self.get_stage_files(name)
        self._last_checkpoint_id = checkpoint_id
        return result

    def get_stage_files(self, name: str) -> list[InputFile] | None:
        """Return the listing of a stage's files from when it completed, or None if listing failed."""
        return self._stage_listings[name][1].result()

    def find_changed_stages(self) -> list[str]:
        """Return the names of the stages whose files have changed since they completed."""
        return [
            name
            for name, (pattern, _) in self._stage_listings.items()
            if self._list_files(pattern) != self.get_stage_files(name)
        ]

    def invalidate_stage(self, name: str) -> None:
        """Remove a stage's checkpoint, so that the next run recomputes it."""
        if name in self._stage_listings:
            self._stage_listings.pop(name)[1].result()
        (self._directory / name).unlink(missing_ok=True)

    def register_job_root(self) -> None:
        """Record the jobs' root directory on the cluster, before any job writes to it."""
        self._write_file(JOB_ROOTS_FILE, "\n".join({*self._read_job_roots(), self._job_root}).encode())

    def close(self) -> None:
        """Wait for the pending listings."""
        self._listing_executor.shutdown()

    def remove_work_files(self) -> None:
        """Remove the jobs' output. The run can then no longer be resumed."""
        self.close()
        self.invalidate_stage("run")
        self._remove_job_roots({*self._read_job_roots(), self._job_root})

    @property
    def _job_root(self) -> str:
        return self._platform.get_job_root(self._work_directory, self.run_id)

    def _load_checkpoint(self, name: str) -> tuple[str, Any]:
        """Return the checkpoint's id and result. The id is "" if it is missing, corrupt or out of sequence."""
        try:
            first_line, _, record = (self._directory / name).read_bytes().partition(b"\n")
            header, _, checkpoint_id = first_line.rpartition(b" ")
            if header == _format_header(name, self._last_checkpoint_id, record):
                return checkpoint_id.decode(), RecordCodec().loads(record)
        except OSError, ValueError, TypeError:  # decoding the id or the record may raise the last two
            pass
        return "", None

    def _write_file(self, name: str, content: bytes) -> None:
        temporary_path = self._directory / f"{name}.partial"
        temporary_path.write_bytes(content)
        os.replace(temporary_path, self._directory / name)

    def _list_files(self, pattern: str) -> list[InputFile]:
        try:
            return self._platform.storage.find_files([pattern])
        except UserError:  # no file matches
            return []

    def _record_stage_files(self, name: str, checkpoint_id: str, pattern: str) -> list[InputFile] | None:
        try:
            listing = self._list_files(pattern)
        except JobError:  # without `NAME.files`, a resumed run recomputes the stage
            return None
        self._write_file(f"{name}.files", _compute_digest([checkpoint_id, listing]).encode())
        return listing

    def _are_stage_files_unchanged(self, name: str, checkpoint_id: str, pattern: str) -> bool:
        self._stage_listings[name] = pattern, self._listing_executor.submit(self._list_files, pattern)
        listing = self.get_stage_files(name)
        return (
            bool(listing)
            and _read_file_prefix(self._directory / f"{name}.files")
            == _compute_digest([checkpoint_id, listing]).encode()
        )

    def _read_job_roots(self) -> list[str]:
        """Return the directories in JOB_ROOTS_FILE. Other lines are ignored, so their paths are never removed."""
        lines = _read_file_prefix(self._directory / JOB_ROOTS_FILE).decode(errors="replace").split("\n")
        return [line for line in lines if re.fullmatch(r"\w+://[^\0]*/mrkmeans-[0-9a-f]{12}", line)]

    def _remove_stale_work_files(self) -> None:
        """Remove the previous run's work files. The checkpoints are removed last, since they locate the rest."""
        recorded_roots = self._read_job_roots()
        run_ids = {
            match.decode()
            for path in self._directory.glob("*")
            for match in RUN_ID_PATTERN.findall(_read_file_prefix(path))
        }
        run_ids -= {root.rpartition("-")[2] for root in recorded_roots}
        self._remove_job_roots(
            {*recorded_roots, *(self._platform.get_job_root(self._work_directory, run_id) for run_id in run_ids)}
        )
        LOCAL_STORAGE.remove([*map(str, self._work_directory.glob("jobs-*")), str(self._directory)])

    def _remove_job_roots(self, roots: set[str]) -> None:
        for root in sorted(roots):
            try:
                storage = self._platform.get_storage(root)
            except UserError:
                logger.warning("This runner cannot access the work files of a previous run. Remove %s manually.", root)
            else:
                storage.remove([root])


def _format_header(name: str, previous_id: str, record: bytes) -> bytes:
    return f"{mrkmeans.__version__} {name} {previous_id} {zlib.crc32(record):08x}".encode()


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(RecordCodec().dumps(value)).hexdigest()


def _read_file_prefix(path: Path) -> bytes:
    """Return the first FILE_PREFIX_BYTES of a file, or b"" if it cannot be read."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(FILE_PREFIX_BYTES)
    return b""
