"""The Storage interface, and the rules that expand the user's input patterns to ordered files on every storage."""

import abc
import glob
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol

from mrkmeans.errors import UserError
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.table_formats.base import PARTITION_DIRECTORY_PATTERN, TableStorage, add_partition_values
from mrkmeans.storage.table_formats.snapshots import filter_live_files
from mrkmeans.storage.uris import get_uri_path, is_uri

# In an output directory: the list of files that mrkmeans wrote, and the work directory of an unfinished run.
MANIFEST_FILE = ".mrkmeans"
WORK_DIRECTORY = ".mrkmeans-work"
# `hadoop fs` writes a file under this suffix, removes the old file, and then renames the new one.
COPYING_SUFFIX = "._COPYING_"
# A directory that contains one of these is a mrkmeans output directory.
OUTPUT_MARKERS = (MANIFEST_FILE, MANIFEST_FILE + COPYING_SUFFIX, WORK_DIRECTORY)

# For each directory, its name and the Unix modification time of each entry. The entry "" is the directory itself.
ModificationTimes = Iterator[tuple[str, dict[str, float]]]


class SearchableStorage(TableStorage, Protocol):
    """The methods of Storage that `find_inputs` uses."""

    def search_files(self, pattern: str) -> list[InputFile] | None: ...


def find_inputs(patterns: Iterable[str], get_storage: Callable[[str], SearchableStorage]) -> list[InputFile]:
    """Return the files of each path, directory or glob in `patterns`, in order. Only a table's live files count."""
    files_by_real_path: dict[str, InputFile] = {}
    searches: dict[type, tuple[SearchableStorage, list[str], dict[str, InputFile]]] = {}  # by storage type
    for pattern in patterns:
        storage = get_storage(pattern)
        files = storage.search_files(pattern)
        if files is None:
            raise UserError(f"{pattern}: no such file or directory. Check the path.")
        # Spark and Hadoop leave an empty part file for each task without output.
        files = [file for file in files if file.size]
        if not files:
            raise UserError(f"{pattern} is empty: it has no rows to cluster.")
        _, storage_patterns, storage_files = searches.setdefault(type(storage), (storage, [], {}))
        storage_patterns.append(pattern if is_uri(pattern) else os.path.abspath(os.path.expanduser(pattern)))
        for file in files:
            real_path = storage.get_real_path(file.path)
            storage_files[real_path] = file
            if files_by_real_path.setdefault(real_path, file) is not file:
                raise UserError(f"{file.path} is specified twice, so its rows would be counted twice. Pass it once.")
    if not files_by_real_path:
        raise UserError("No input was given. Pass a file, a glob or a directory.")
    live_files: dict[str, InputFile] = {}
    for storage, storage_patterns, storage_files in searches.values():
        live_files.update(filter_live_files(storage_files, storage_patterns, storage))
    return add_partition_values([live_files[real_path] for real_path in files_by_real_path if real_path in live_files])


def select_input_paths(pattern: str, paths: Iterable[str], marker_candidates: Iterable[str] = ()) -> list[str]:
    """Return the input files among `paths`, which are at or under the matches of the absolute `pattern`, in order.

    A mrkmeans output directory is skipped, unless `pattern` names it or a path in it. It is recognized by one of
    OUTPUT_MARKERS in `paths` or in `marker_candidates`, which need not match `pattern`.
    """
    pattern_parts = _split_path(posixpath.normpath(f"/{get_uri_path(pattern)}"))
    parts_by_path = {path: _split_path(get_uri_path(path)) for path in paths}
    # A hidden name is input only if `pattern` also has one.
    max_hidden_count = sum(map(is_hidden, pattern_parts))
    selected_paths = [path for path, parts in parts_by_path.items() if sum(map(is_hidden, parts)) <= max_hidden_count]
    if output_directories := _find_output_directories([*parts_by_path, *marker_candidates]):
        visible_paths = selected_paths
        selected_paths = [
            path
            for path in selected_paths
            if not _is_in_unnamed_output(parts_by_path[path], pattern_parts, output_directories)
        ]
        if visible_paths and not selected_paths:
            raise UserError(f"{pattern} has no input files, only results of mrkmeans. To read a result, pass its path.")

    def get_sort_key(path: str) -> tuple[str, list[str]]:
        """Return a key that sorts a glob's matches by full path, and the files under each by path component."""
        parts = parts_by_path[path]
        match_depth = len(parts) if "**" in pattern_parts else len(pattern_parts)
        return "/".join(parts[:match_depth]), parts[match_depth:]

    return sorted(selected_paths, key=get_sort_key)


def is_hidden(name: str) -> bool:
    """Return True if Hadoop hides `name`, as it does markers and checksums such as `_SUCCESS` and `.part-0.crc`.

    As in Spark, an unfinished upload is also hidden, and a partition such as `_day=1` is not.
    """
    has_hidden_prefix = name.startswith(("_", ".")) and not PARTITION_DIRECTORY_PATTERN.fullmatch(name)
    return has_hidden_prefix or name.endswith(COPYING_SUFFIX)


def _find_output_directories(paths: Iterable[str]) -> set[tuple[str, ...]]:
    marker_paths = (_split_path(get_uri_path(path)) for path in paths if MANIFEST_FILE in path)
    return {
        tuple(parts[:depth]) for parts in marker_paths for depth, part in enumerate(parts) if part in OUTPUT_MARKERS
    }


def _is_in_unnamed_output(parts: list[str], pattern_parts: list[str], output_directories: set[tuple[str, ...]]) -> bool:
    """Return True if the file is in an output directory, and the pattern has no literal name at or below that depth."""
    if parts[-1:] == pattern_parts[-1:]:
        return False
    literal_depth = max(
        (depth for depth, (part, name) in enumerate(zip(parts, pattern_parts), 1) if part == name), default=0
    )
    return any(tuple(parts[:depth]) in output_directories for depth in range(literal_depth + 1, len(parts)))


def _split_path(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


class Storage(abc.ABC):
    """A file system or object store. Paths are `/`-separated strings. Only `pattern` and `patterns` are globs.

    The default method implementations suit any remote storage.
    """

    is_local = False

    def find_files(self, patterns: Sequence[str]) -> list[InputFile]:
        """Return the input files of these paths, directories and globs, by the rules of `find_inputs`."""
        return find_inputs(patterns, lambda _: self)

    @abc.abstractmethod
    def search_files(self, pattern: str) -> list[InputFile] | None:
        """Return the files at or under `pattern`, filtered and ordered by `select_input_paths`.

        If no such path exists, `pattern` is treated as a glob. Return None if the glob matches nothing either.
        """

    @abc.abstractmethod
    def find_subdirectories(self, directories: Collection[str], names: Sequence[str]) -> set[tuple[str, str]]:
        """Return (directory, name) for each of `names` that is a subdirectory of one of `directories`.

        The name is ACCESS_DENIED if the storage denies permission to list it.
        """

    @abc.abstractmethod
    def open(self, file: InputFile) -> BinaryIO:
        """Open `file` as a seekable binary stream."""

    @abc.abstractmethod
    def read_lines(self, directory: str, pattern: str) -> Iterator[bytes]:
        """Yield the lines of the matching files, in order of file name."""

    @abc.abstractmethod
    def list_directory(self, directory: str) -> dict[str, str]:
        """Return each entry's fingerprint by name. It is `SIZE@VERSION`, and changes when the entry is modified."""

    @abc.abstractmethod
    def list_modification_times(self, parent: str, name_pattern: re.Pattern[str]) -> ModificationTimes:
        """Yield the times of the matching directories in `parent`, even if empty. A regular file is its only entry."""

    @abc.abstractmethod
    def put_files(self, files: Mapping[str, Path], directory: str) -> None:
        """Move or copy local `files` into `directory`, named by their keys. A partial file is never visible."""

    @abc.abstractmethod
    def get_matching_files(self, directory: str, pattern: str, scratch_directory: Path) -> list[Path]:
        """Return local paths of the matching files, in order of name. Any copies are made in `scratch_directory`."""

    @abc.abstractmethod
    def move(self, directory: str, patterns: Sequence[str], destination: str) -> None:
        """Move the entries that match `patterns` to `destination`, one pattern at a time. The originals may remain."""

    @abc.abstractmethod
    def remove(self, paths: Sequence[str]) -> None:
        """Remove files, directories or symbolic links (not their targets), ignoring those that do not exist."""

    def get_files(self, paths: Sequence[str], scratch_directory: Path) -> list[Path]:
        """Return a local path for each of `paths`. Any copies are made in `scratch_directory`."""
        return [
            self.get_matching_files(posixpath.dirname(path), glob.escape(posixpath.basename(path)), scratch_directory)[
                0
            ]
            for path in paths
        ]

    def resolve_glob(self, directory: str, pattern: str) -> list[str]:
        """Return the input paths for a job that reads the matching files. On a cluster, Hadoop expands the glob."""
        return [f"{directory}/{pattern}"]

    def get_fingerprint(self, local_path: Path) -> str:
        """Return the fingerprint that `list_directory` will report after `put_files`, or else only the size."""
        return str(local_path.stat().st_size)

    def get_checksums(self, files: Sequence[InputFile]) -> list[str]:
        """Return content checksums, if different files can have the same fingerprint. This may be slow."""
        return []

    def get_real_path(self, path: str) -> str:
        """Return `path` with symbolic links resolved, so that two paths to one file compare equal."""
        return path
