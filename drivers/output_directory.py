"""The output directory. One run at a time writes to it, and never modifies a file that mrkmeans did not write."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mrkmeans.drivers.lease import EMPTY_LEASE_RECORD, Lease
from mrkmeans.drivers.manifest import LABEL_PART_PATTERNS, SUCCESS_FILE, WILDCARD_FINGERPRINT, Manifest
from mrkmeans.errors import BusyError, JobError, UserError
from mrkmeans.storage.base import WORK_DIRECTORY, Storage
from mrkmeans.storage.local import create_private_directory, get_cache_directory
from mrkmeans.storage.uris import is_uri

# These are removed first and published last, so they never coexist with incomplete or stale labels.
COMMIT_FILES = ("model.json", SUCCESS_FILE)


class PartFiles(NamedTuple):
    """The files in a job's output directory that match `patterns`. Each pattern must match at least one file."""

    directory: str  # on the same storage as the output directory
    subdirectory: str = "labels"  # the destination, relative to the output directory
    patterns: Sequence[str] = LABEL_PART_PATTERNS


class OutputDirectory:
    def __init__(self, path: str, storage: Storage, command: str) -> None:
        self.is_local = storage.is_local
        self.path = os.path.abspath(path) if self.is_local else path.rstrip("/")
        self.storage = storage
        if self.is_local:
            self.work_directory = Path(self.path, WORK_DIRECTORY)
        else:
            self.work_directory = get_cache_directory() / hashlib.sha256(self.path.encode()).hexdigest()[:16]
        self._manifest = Manifest(self.path, storage, self.work_directory, command)
        self.lease = Lease(self._manifest)

    @contextlib.contextmanager
    def acquire_lease(self) -> Iterator[None]:
        """Hold the lease on the directory, after checking that mrkmeans wrote everything in it."""
        is_new = self.is_local and not os.path.lexists(self.path)
        if self.is_local:
            if not is_new and not os.path.isdir(self.path):
                raise UserError(f"{self.path} is a file. Set -o to a new or empty directory.")
            self._manifest.check_replaceable(self._manifest.load())  # before anything is written there
        create_private_directory(self.work_directory)
        try:
            with self.lease.acquire():
                yield
        finally:
            if is_new:
                with contextlib.suppress(OSError):
                    os.rmdir(self.path)  # succeeds only if the directory is empty

    def remove_work_directory(self) -> None:
        """Remove the work files, as the last step inside `acquire_lease`. Otherwise they remain for a resumed run."""
        self.lease.remove_work_directory()

    def contains_path(self, path: str) -> bool:
        if self.is_local and is_uri(path):
            return False
        return self.storage.get_real_path(path).startswith(f"{self.storage.get_real_path(self.path)}/")

    def publish_files(self, files: Mapping[str, Path], *parts: PartFiles) -> None:
        """Replace the previous result with the local `files` and `parts`.

        The previous result is not modified until the new one is complete in a hidden staging directory.
        """
        self.lease.check_held()
        files = {**files, SUCCESS_FILE: self._create_success_file()}
        new_fingerprints = {name: self.storage.get_fingerprint(path) for name, path in files.items()}
        new_fingerprints |= {part_files.subdirectory: WILDCARD_FINGERPRINT for part_files in parts}
        # Each attempt has its own directory: after a kill during a replacement, a previous one holds the only result.
        staging_directory = f"{self.path}/{WORK_DIRECTORY}/new-{uuid.uuid4().hex[:8]}"
        try:
            for part_files in parts:
                self.storage.move(
                    part_files.directory, part_files.patterns, f"{staging_directory}/{part_files.subdirectory}"
                )
            self.storage.put_files(files, staging_directory)
            listing = self._manifest.load()
            self.lease.check_held()
            previous_names = self._manifest.check_replaceable(listing)
        except BusyError, JobError, UserError, OSError:
            with contextlib.suppress(JobError, OSError):
                self.storage.remove([staging_directory])
            raise
        self._manifest.add_pending_result(
            new_fingerprints, (pattern for part_files in parts for pattern in part_files.patterns)
        )
        previous_names += [f"{name}/{SUCCESS_FILE}" for name in self._manifest.select_subdirectories(previous_names)]
        self.storage.remove(
            [f"{self.path}/{name}" for name in sorted(previous_names, key=_get_commit_order, reverse=True)]
        )
        self.storage.move(staging_directory, sorted(new_fingerprints, key=_get_commit_order), self.path)
        subdirectories = [f"{self.path}/{part_files.subdirectory}" for part_files in parts]
        for subdirectory in subdirectories:  # written last, because S3 copies files in any order
            self.storage.put_files({SUCCESS_FILE: self._create_success_file()}, subdirectory)
        self.lease.stop_heartbeats()
        if not self.is_local:  # a local work directory contains the lock file, and is removed when the lock is released
            self.storage.remove([f"{self.path}/{WORK_DIRECTORY}"])
        # Remote fingerprints are known only after the files have been moved.
        listing = self.storage.list_directory(self.path)
        file_fingerprints = {
            name: [fingerprint if fingerprint == WILDCARD_FINGERPRINT else listing[name]]
            for name, fingerprint in new_fingerprints.items()
        }
        part_fingerprints = {
            name: fingerprint
            for subdirectory in subdirectories
            for name, fingerprint in self.storage.list_directory(subdirectory).items()
        }
        self._manifest.save(**EMPTY_LEASE_RECORD, files=file_fingerprints, parts=part_fingerprints or None)

    def fetch_remote_parts(self, parts: PartFiles, storage: Storage, scratch_directory: Path) -> PartFiles:
        """Return `parts`, downloaded to `scratch_directory` if `storage` is remote and this directory is local."""
        if storage.is_local or not self.is_local:
            return parts
        directory = str(scratch_directory / parts.subdirectory)
        for pattern in parts.patterns:
            self.storage.put_files(
                {path.name: path for path in storage.get_matching_files(parts.directory, pattern, scratch_directory)},
                directory,
            )
        return parts._replace(directory=directory)

    def _create_success_file(self) -> Path:
        path = self.work_directory / SUCCESS_FILE
        path.write_bytes(b"")
        return path


def _get_commit_order(path: str) -> int:
    name = path.rpartition("/")[2]
    return COMMIT_FILES.index(name) if name in COMMIT_FILES else -1
