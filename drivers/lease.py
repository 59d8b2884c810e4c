"""The lease that gives one driver exclusive use of an output directory.

A file lock excludes drivers on the same host. Other hosts read the lease record: `owner` is the driver's host and work
directory, `claim` its token, and `expires` a Unix time, or 0 after release. The record is stored in the work directory,
which may be on a shared disk, and for a remote output directory also in the manifest.

A heartbeat extends the lease. It is an empty file, `alive-TOKEN-EXPIRY`. Each has a new name, so one listing gives the
latest expiry, and a driver that resumes after a suspension overwrites nothing.
"""

import contextlib
import json
import logging
import math
import re
import shutil
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from mrkmeans.drivers.manifest import Manifest
from mrkmeans.errors import BusyError, JobError, UserError
from mrkmeans.storage.base import WORK_DIRECTORY, Storage

logger = logging.getLogger(__name__)

# In the work directory: the lock file, and the record of the latest lease.
LOCK_FILE, LEASE_FILE = "lock", "claim"
EMPTY_LEASE_RECORD = {"owner": None, "claim": None, "expires": None}
HEARTBEAT_INTERVAL_SECONDS = 120
# Long enough for several consecutive heartbeats to fail, and for minutes of clock skew between hosts.
HEARTBEAT_TIMEOUT_SECONDS = 900
HEARTBEAT_FILE_PATTERN = re.compile(r"alive-(\w+)-(\d+)")


class Lease:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._storage = manifest, manifest.storage
        self._output_directory, self._work_directory = manifest.output_directory, manifest.work_directory
        self._heartbeat_directory = f"{self._output_directory}/{WORK_DIRECTORY}"
        self._token, self._host = uuid.uuid4().hex[:12], socket.gethostname()
        self._stop_event = threading.Event()
        self._heartbeat_threads: list[threading.Thread] = []

    @contextlib.contextmanager
    def lock_work_directory(self) -> Iterator[None]:
        """Hold the file lock. Raise BusyError if another driver may be using the work directory."""
        # The OS releases the lock if the process is killed.
        lock = filelock.FileLock(self._work_directory / LOCK_FILE, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise BusyError(
                f"another run is writing to {self._output_directory}. Wait for it, or use another directory."
            ) from None
        try:
            # File locks on a shared disk may be invisible to other hosts.
            if not str((record := self._read_record()).get("owner")).startswith(f"{self._host}:"):
                self._check_expired(record)
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def acquire(self) -> Iterator[None]:
        """Hold the lease. Raise BusyError if another driver does, and UserError for unreplaceable contents."""
        with self.lock_work_directory(), contextlib.ExitStack() as exit_stack:
            listing = self._manifest.load()
            previous_record = self._manifest.fields
            # If the previous holder used this work directory, the lock has already shown that it exited.
            if previous_record.get("claim") not in (None, self._read_record().get("claim")):
                self._check_expired(previous_record)
                logger.info("Taking over from a run that has stopped (%s)", previous_record.get("owner"))
            self._manifest.check_replaceable(listing)
            record = {
                "owner": f"{self._host}:{self._work_directory}",
                "claim": self._token,
                "expires": _compute_expiry(),
            }
            self._write_record(record)
            exit_stack.callback(self._expire_record, record)
            exit_stack.callback(self._expire_manifest)
            self.start_heartbeat(self._storage, self._heartbeat_directory)
            if not self._storage.is_local:
                self._manifest.save(**record)
            yield

    def check_held(self) -> None:
        """Raise BusyError if the lease is lost. For a remote directory, this uses the manifest as last loaded."""
        if not self._has_token(self._read_record() if self._storage.is_local else self._manifest.fields):
            raise BusyError(
                f"this run has lost its lease on {self._output_directory}, so it published nothing. Either another "
                "run took over, or the work directory was removed. Run the command again, or use another directory."
            )

    def remove_work_directory(self) -> None:
        """Remove the lease from the manifest, then the work directory, unless another driver has taken them over."""
        self._release_manifest(**EMPTY_LEASE_RECORD)
        if self._has_token(self._read_record()):
            shutil.rmtree(self._work_directory, ignore_errors=True)

    def start_heartbeat(self, storage: Storage, directory: str) -> None:
        """Write a heartbeat to `directory` every HEARTBEAT_INTERVAL_SECONDS, so a shorter run writes none.

        Each directory has its own thread, so a stalled storage does not delay the heartbeats on another.
        """

        def write_heartbeats() -> None:
            while not self._stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
                self.write_heartbeat(storage, directory)

        thread = threading.Thread(target=write_heartbeats, daemon=True)
        thread.start()
        self._heartbeat_threads.append(thread)

    def stop_heartbeats(self) -> None:
        """Call this before removing a directory with heartbeats, or the next one would recreate it."""
        self._stop_event.set()
        for thread in self._heartbeat_threads:
            thread.join()

    def write_heartbeat(self, storage: Storage, directory: str) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="beat-", dir=self._work_directory) as temporary_directory:
                (empty_file := Path(temporary_directory, "empty")).touch()
                storage.put_files({f"alive-{self._token}-{_compute_expiry()}": empty_file}, directory)
        except (JobError, UserError, OSError) as error:
            logger.warning("Could not write a heartbeat to %s: %s", directory, error)

    def _check_expired(self, record: Mapping[str, Any]) -> None:
        if not (isinstance(expiry := record.get("expires"), int) and expiry):
            return
        heartbeats = filter(
            None, map(HEARTBEAT_FILE_PATTERN.match, self._storage.list_directory(self._heartbeat_directory))
        )
        expiry = max([expiry, *(int(match[2]) for match in heartbeats if match[1] == record.get("claim"))])
        if (remaining_seconds := expiry - time.time()) > 0:
            raise BusyError(
                f"another run ({record.get('owner')}) holds {self._output_directory}. Wait for it, or use another "
                f"directory. If it crashed, this command takes over in {math.ceil(remaining_seconds / 60)} min."
            )

    def _release_manifest(self, **changes: Any) -> None:
        """Apply `changes` to the manifest if it still has this lease's token."""
        self.stop_heartbeats()
        if self._has_token(self._manifest.fields):
            self._manifest.load()
        if self._has_token(self._manifest.fields):
            self._manifest.save(**changes)

    def _expire_manifest(self) -> None:
        with contextlib.suppress(JobError, UserError, OSError):  # on failure, the lease times out
            self._release_manifest(expires=0)

    def _expire_record(self, record: Mapping[str, Any]) -> None:
        if self._has_token(self._read_record()):
            with contextlib.suppress(OSError):  # on failure, the lease times out
                self._write_record({**record, "expires": 0})

    def _has_token(self, record: Mapping[str, Any]) -> bool:
        return record.get("claim") == self._token

    def _read_record(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads((self._work_directory / LEASE_FILE).read_bytes()))
        return {}

    def _write_record(self, record: Mapping[str, Any]) -> None:
        (self._work_directory / LEASE_FILE).write_text(json.dumps(record))


def _compute_expiry() -> int:
    return int(time.time() + HEARTBEAT_TIMEOUT_SECONDS)
