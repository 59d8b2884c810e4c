"""Finding and removing the work directories of abandoned runs, for `mrkmeans clean`.

A directory is abandoned if it is unmodified for `min_idle_seconds` and no driver holds its lease. It is only removed if
its name, and the name of every entry directly in it, matches a pattern that mrkmeans generates.
"""

import contextlib
import dataclasses
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from mrkmeans.drivers.lease import HEARTBEAT_FILE_PATTERN, HEARTBEAT_TIMEOUT_SECONDS, LEASE_FILE, LOCK_FILE, Lease
from mrkmeans.drivers.manifest import SUCCESS_FILE, Manifest
from mrkmeans.drivers.runners.base import Platform
from mrkmeans.errors import BusyError
from mrkmeans.storage.base import MANIFEST_FILE, WORK_DIRECTORY
from mrkmeans.storage.local import LOCAL_STORAGE, get_cache_directory

logger = logging.getLogger(__name__)

CACHED_WORK_DIRECTORY_PATTERN = re.compile(r"[0-9a-f]{16}")
FIXED_ENTRY_NAMES = "|".join(map(re.escape, (LEASE_FILE, SUCCESS_FILE, MANIFEST_FILE, "checkpoints", "cluster")))
WORK_ENTRY_PATTERN = re.compile(
    rf"{FIXED_ENTRY_NAMES}|(jobs|scratch|new)-[0-9a-f]+|beat-\w+|{HEARTBEAT_FILE_PATTERN.pattern}"
)
JOB_ROOT_PATTERN = re.compile(r"mrkmeans-[0-9a-f]{12}")
# A driver's uploads and its jobs' outputs start with its token. On EMR, mrjob's uploads end with the date and time.
JOB_ROOT_ENTRY_PATTERN = re.compile(
    rf"[0-9a-f]{{8}}(-.*)?|.*\.\d{{8}}\.\d{{6}}\.\d{{6}}|{HEARTBEAT_FILE_PATTERN.pattern}.*"
)


@dataclasses.dataclass(frozen=True)
class WorkDirectory:
    path: str
    idle_seconds: float
    retention_reason: str | None  # why it must be retained; None if it is abandoned


def clean_local_directories(
    directories: Iterable[str], min_idle_seconds: float, should_remove: bool
) -> Iterator[WorkDirectory]:
    """Yield the work directories at any depth in `directories`, and the cached ones of runs with remote output.

    If `should_remove`, remove those that are abandoned.
    """
    work_directories = {
        Path(os.path.abspath(parent), WORK_DIRECTORY)
        for directory in directories
        for parent in _find_output_directories(directory)
    }
    work_directories |= {
        path for path in get_cache_directory().iterdir() if CACHED_WORK_DIRECTORY_PATTERN.fullmatch(path.name)
    }
    for work_directory in sorted(
        work_directory
        for work_directory in work_directories
        if work_directory.is_dir() and not work_directory.is_symlink()
    ):
        try:
            yield _clean_work_directory(work_directory, min_idle_seconds, should_remove)
        except FileNotFoundError:  # its run has just ended
            continue
        except PermissionError:
            logger.warning("Skipping %s: permission denied", work_directory)


def clean_cluster_directories(
    platform: Platform, min_idle_seconds: float, should_remove: bool
) -> Iterator[WorkDirectory]:
    """Yield the job roots, and remove the abandoned ones if `should_remove`. Each heartbeat modifies its root."""
    if platform.storage.is_local:
        return
    parent = platform.get_job_root(Path(), "").rpartition("/")[0]
    for name, modification_times in platform.storage.list_modification_times(parent, JOB_ROOT_PATTERN):
        idle_seconds = time.time() - max(modification_times.values())
        if not all(JOB_ROOT_ENTRY_PATTERN.fullmatch(entry) for entry in modification_times if entry):
            retention_reason: str | None = "holds other files"
        else:
            retention_reason = "recent" if idle_seconds < max(min_idle_seconds, HEARTBEAT_TIMEOUT_SECONDS) else None
        if should_remove and not retention_reason:
            platform.storage.remove([f"{parent}/{name}"])
        yield WorkDirectory(f"{parent}/{name}", idle_seconds, retention_reason)


def _find_output_directories(directory: str) -> Iterator[str]:
    for parent, subdirectories, _ in os.walk(directory):
        if WORK_DIRECTORY in subdirectories:
            subdirectories.remove(WORK_DIRECTORY)
            yield parent


def _clean_work_directory(work_directory: Path, min_idle_seconds: float, should_remove: bool) -> WorkDirectory:
    entries = [path for path in work_directory.iterdir() if path.name != LOCK_FILE]  # locking modifies LOCK_FILE
    idle_seconds = time.time() - max(path.lstat().st_mtime for path in entries or [work_directory])
    if not all(WORK_ENTRY_PATTERN.fullmatch(path.name) for path in entries):
        return WorkDirectory(str(work_directory), idle_seconds, "holds other files")
    try:
        with Lease(Manifest(str(work_directory.parent), LOCAL_STORAGE, work_directory, "clean")).lock_work_directory():
            # After a kill during publishing, part of the only complete result is in this directory.
            if any(work_directory.glob("new-*/*")) and not (work_directory.parent / SUCCESS_FILE).exists():
                return WorkDirectory(str(work_directory), idle_seconds, "holds a result")
            if idle_seconds < min_idle_seconds:
                return WorkDirectory(str(work_directory), idle_seconds, "recent")
            if should_remove:
                # The lock file is removed last, because a new run may then start to write to the directory.
                LOCAL_STORAGE.remove([*map(str, entries), str(work_directory / LOCK_FILE)])
                with contextlib.suppress(OSError):
                    work_directory.rmdir()
    except BusyError:
        return WorkDirectory(str(work_directory), idle_seconds, "in use")
    return WorkDirectory(str(work_directory), idle_seconds, None)
