"""Selection of the live files of tables that have a log, and rejection of tables whose live rows are unknown.

A table is recognized by a *marker*, an entry in its root directory. Every ancestor of an input file is checked for one,
so the user may pass the table, a part of it, an ancestor directory or a glob.
"""

import fnmatch
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from mrkmeans.errors import UserError
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.table_formats import delta, streaming_sink
from mrkmeans.storage.table_formats.base import ACCESS_DENIED, PARTITION_DIRECTORY_PATTERN, TableStorage
from mrkmeans.storage.uris import get_uri_path

HUDI_MARKER, ICEBERG_MARKER = ".hoodie", "metadata"
# For each log directory, the function that lists the live files.
LOG_READERS = {module.LOG_DIRECTORY: module.list_live_files for module in (delta, streaming_sink)}
# The data files of tables with markers. For other input the marker search, which takes seconds on HDFS, is skipped.
_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
DATA_FILE_PATTERN = re.compile(rf"\.(parquet|orc|avro|hfile)$|/part-\d+-{_UUID}[^/]*$")
# File names by which Iceberg and Hudi can be recognized without their metadata, and names that Delta may have written.
_ICEBERG_OR_HUDI_FILE_PATTERN = re.compile(rf"/(\d{{5}}-\d+-{_UUID}|{_UUID}-\d+_\d+-\d+-\d+_\d+)[^/]*$")
_PARTITION_FILE_PATTERN = re.compile(rf"/({PARTITION_DIRECTORY_PATTERN.pattern}/)+[^/]*{_UUID}[^/]*")
# Hive pads the transaction ids to seven digits. Impala does not.
_ACID_DIRECTORY_PATTERN = re.compile(r"/(?:base|(?:delete_)?delta_\d+)_(?P<id>\d+)(?:_\d+)?(?:_v\d+)?/")
ACID_ID_DIGITS = 7
_ACID_NAME_PATTERN = re.compile(r"delta_|/bucket_\d|_data\.\d")
EXPORT_INSTRUCTIONS = {
    "an Iceberg": "In Spark: spark.table(NAME).write.parquet(DIRECTORY)",
    "a Hudi": "In Spark: spark.read.format('hudi').load(TABLE).write.parquet(DIRECTORY)",
    "a Hive ACID": "In Hive: INSERT OVERWRITE DIRECTORY 'DIRECTORY' STORED AS PARQUET SELECT * FROM NAME",
}


def filter_live_files(
    files: Mapping[str, InputFile], patterns: Sequence[str], storage: TableStorage
) -> dict[str, InputFile]:
    """Return the `files` that hold live rows. They are keyed by real path, and match the absolute `patterns`."""
    _check_not_acid(files)
    _check_committed(files.values(), patterns, storage)
    # A symbolic link may point into or out of a table, so a file is looked up under both of its paths.
    data_paths = {
        path for real_path, file in files.items() for path in (real_path, file.path) if DATA_FILE_PATTERN.search(path)
    }
    directories = {
        ancestor for parent in {path.rpartition("/")[0] for path in data_paths} for ancestor in _iter_ancestors(parent)
    }
    markers = (
        storage.find_subdirectories(directories, (*LOG_READERS, HUDI_MARKER, ICEBERG_MARKER)) if directories else set()
    )
    live_files_by_root = {
        root: LOG_READERS[marker](root, storage)
        for root, marker in sorted(markers, reverse=True)
        if marker in LOG_READERS
    }
    for root, marker in sorted(markers, reverse=True):
        if marker == ACCESS_DENIED and not live_files_by_root:
            _check_not_inside_table(root, data_paths)
        if marker == HUDI_MARKER and root not in live_files_by_root:
            raise _create_unsupported_table_error(root, "a Hudi")
        if marker == ICEBERG_MARKER and root not in live_files_by_root and _is_iceberg(root, storage):
            raise _create_unsupported_table_error(root, "an Iceberg")
    if not live_files_by_root:
        return dict(files)

    live_files = {}
    for real_path, file in files.items():
        containing_tables = (
            (root, path)
            for path in (file.path, real_path)
            for root in _iter_ancestors(path)
            if root in live_files_by_root
        )
        root, path = next(containing_tables, ("", ""))
        if not root or (file.path in patterns and not DATA_FILE_PATTERN.search(path)):
            live_files[real_path] = file
        elif (fields := live_files_by_root[root].get(path[len(root) + 1 :])) is not None:
            live_files[real_path] = replace(file, **fields)
    _check_live_files_exist(live_files_by_root, patterns, {file.path for file in live_files.values()})
    if not live_files:
        raise UserError(
            f"{patterns[0]} contains no live rows of the table {min(live_files_by_root)}. Pass the table's directory."
        )
    return live_files


def _iter_ancestors(path: str) -> Iterator[str]:
    """Yield `path` and its ancestor directories, nearest first."""
    while get_uri_path(path).strip("/"):
        yield path
        path = path.rpartition("/")[0]


def _check_not_acid(paths: Collection[str]) -> None:
    """Reject Hive ACID tables. An unpadded id, as in `base_2024`, counts only if there is a sibling ACID directory."""
    first_directories: dict[str, str] = {}
    for match in filter(None, map(_ACID_DIRECTORY_PATTERN.search, paths)):
        root, relative_path = match.string[: match.start()], match.string[match.start() :]
        first_directory = first_directories.setdefault(root, match[0])
        has_siblings = first_directory != match[0] and _ACID_NAME_PATTERN.search(first_directory + relative_path)
        if len(match["id"]) >= ACID_ID_DIGITS or has_siblings:
            raise _create_unsupported_table_error(root, "a Hive ACID")


def _check_committed(files: Iterable[InputFile], patterns: Sequence[str], storage: TableStorage) -> None:
    """Reject a directory whose job has not committed, unless the user passed the files individually."""
    min_depth = min(get_uri_path(re.split(r"/[^/]*[*?\[{]", pattern)[0]).rstrip("/").count("/") for pattern in patterns)
    explicit_paths = set(patterns)
    parents = {posixpath.dirname(file.path) for file in files if file.path not in explicit_paths}
    directories = {
        ancestor
        for parent in parents
        for ancestor in _iter_ancestors(parent)
        if get_uri_path(ancestor).count("/") >= min_depth
    }
    for directory, name in sorted(storage.find_subdirectories(directories, ["_temporary"]) if directories else ()):
        if name != ACCESS_DENIED and "_SUCCESS" not in storage.list_directory(directory):
            raise UserError(
                f"{directory} has _temporary/ and no _SUCCESS, so the job that writes it has not finished. "
                "Wait for the job, or remove _temporary/ if the files are complete."
            )


def _check_not_inside_table(directory: str, paths: Iterable[str]) -> None:
    """Reject files that are laid out like those of a table in `directory`, which the user may not list."""
    for path in paths:
        relative_path = path.removeprefix(directory)
        if relative_path != path and (
            _PARTITION_FILE_PATTERN.fullmatch(relative_path) or _ICEBERG_OR_HUDI_FILE_PATTERN.search(path)
        ):
            raise UserError(
                f"{path} may belong to a Delta, Iceberg or Hudi table, whose files can hold deleted rows. Checking "
                f"needs permission to list {directory}/. Grant it, or copy the files to a separate directory."
            )


def _is_iceberg(root: str, storage: TableStorage) -> bool:
    try:
        return any(".metadata.json" in name for name in storage.list_directory(f"{root}/{ICEBERG_MARKER}"))
    except OSError:  # a regular file of that name, or an unreadable directory in a distant ancestor
        return False


def _check_live_files_exist(
    live_files_by_root: Mapping[str, Collection[str]], patterns: Sequence[str], existing_paths: set[str]
) -> None:
    """Raise UserError if a live file that `patterns` cover is not in `existing_paths`."""
    split_patterns = [
        get_uri_path(pattern).rstrip("/").split("/") for pattern in patterns if pattern not in existing_paths
    ]
    for path in sorted(
        {f"{root}/{name}" for root, names in live_files_by_root.items() for name in names} - existing_paths
    ):
        path_parts = get_uri_path(path).split("/")
        for pattern_parts in split_patterns:
            if len(path_parts) >= len(pattern_parts) and (
                path_parts[: len(pattern_parts)] == pattern_parts
                or all(map(fnmatch.fnmatchcase, path_parts, pattern_parts, strict=False))
            ):
                raise UserError(f"{path} is in its table's log, but is missing or empty. Copy the table again.")


def _create_unsupported_table_error(root: str, table_type: str) -> UserError:
    return UserError(
        f"{root} is {table_type} table. Its files may hold deleted and outdated rows, which mrkmeans cannot identify. "
        f"Export its rows to a new directory, and pass its path. {EXPORT_INSTRUCTIONS[table_type]}"
    )
