"""The interface between a storage and the readers of table logs, and the parsing of partition keys.

Partition keys are the columns that Hive and Spark write as directory names, such as `dt=2026-01-01/`.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

from mrkmeans.storage.files import InputFile, PartitionValues
from mrkmeans.storage.uris import get_uri_path

# In the result of `find_subdirectories`, the name for a directory that the user has no permission to list.
ACCESS_DENIED = ""
# A key and its value. In both, Hive percent-encodes `=`, `/` and other special characters.
PARTITION_DIRECTORY_PATTERN = re.compile(r"([\w%][\w% .-]*)=([^=/]*)")
NULL_PARTITION_VALUES = ("__HIVE_DEFAULT_PARTITION__", "")
# Up to this many partitions of one table are probed individually. For more, one listing of all of them is faster.
MAX_PROBED_PARTITIONS = 8

# For each live file, by its path relative to the table: the values for fields of its InputFile.
type LiveFiles = dict[str, dict[str, Any]]


class TableStorage(Protocol):
    """The methods of Storage that table formats use."""

    def __hash__(self) -> int: ...

    def find_subdirectories(self, directories: Collection[str], names: Sequence[str]) -> set[tuple[str, str]]: ...

    def list_directory(self, directory: str) -> dict[str, str]: ...

    def get_files(self, paths: Sequence[str], scratch_directory: Path) -> list[Path]: ...

    def get_real_path(self, path: str) -> str: ...


def add_partition_values(files: Sequence[InputFile]) -> list[InputFile]:
    """Return `files` with partition values parsed from their directories, unless a table's log has already set them.

    Keys are read below the files' common directory, and from the consecutive key directories that end with it. So one
    partition has the same columns as its table, and an unrelated ancestor such as `/runs/seed=1/` adds none.
    """
    directory_parts = [get_uri_path(file.path).split("/")[:-1] for file in files]
    common_parts = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*directory_parts))]
    table_depth = len(common_parts)
    while table_depth and PARTITION_DIRECTORY_PATTERN.fullmatch(common_parts[table_depth - 1]):
        table_depth -= 1
    return [
        replace(file, partition=file.partition or _parse_partition_values(names[table_depth:]))
        for file, names in zip(files, directory_parts)
    ]


def group_by_partition_keys(directories: Iterable[str]) -> dict[str, list[str]]:
    """Group `directories` by their paths without partition values: `t/dt=1` and `t/dt=2` are under `t/dt=`."""
    groups: dict[str, list[str]] = {}
    for directory in directories:
        groups.setdefault(re.sub("=[^/]*", "=", directory), []).append(directory)
    return groups


def _parse_partition_values(directories: Sequence[str]) -> PartitionValues:
    matches = filter(None, map(PARTITION_DIRECTORY_PATTERN.fullmatch, directories))
    return tuple(
        {
            unquote(match[1]): None if match[2] in NULL_PARTITION_VALUES else unquote(match[2]) for match in matches
        }.items()
    )
