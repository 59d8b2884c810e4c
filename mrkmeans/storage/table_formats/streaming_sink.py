"""The committed files of a Spark Structured Streaming file sink. A failed batch leaves uncommitted files."""

import itertools
import json
import re
import tempfile
from pathlib import Path
from urllib.parse import unquote

from mrkmeans.errors import UserError
from mrkmeans.storage.table_formats.base import PARTITION_DIRECTORY_PATTERN, LiveFiles, TableStorage

LOG_DIRECTORY = "_spark_metadata"
# A compacted batch repeats the entries of all previous batches.
BATCH_NAME_PATTERN = re.compile(r"(\d+)(\.compact)?")


def list_live_files(root: str, storage: TableStorage) -> LiveFiles:
    log_directory = f"{root}/{LOG_DIRECTORY}"
    batches = list(filter(None, map(BATCH_NAME_PATTERN.fullmatch, storage.list_directory(log_directory))))
    first_batch = max((int(batch[1]) for batch in batches if batch[2]), default=0)
    paths = [f"{log_directory}/{batch[0]}" for batch in batches if int(batch[1]) >= first_batch]
    with tempfile.TemporaryDirectory() as scratch_directory:
        # The first line of each file is the log's version.
        lines = [
            line
            for path in storage.get_files(paths, Path(scratch_directory))
            for line in path.read_bytes().splitlines()[1:]
        ]
    try:
        return {_get_relative_path(entry["path"]): {} for entry in map(json.loads, lines) if entry["size"]}
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{log_directory} cannot be read ({error}). Restore it, or export the table.") from None


def _get_relative_path(uri: str) -> str:
    """Return the partition directories and the file name. The rest of `uri` is stale if the table was moved."""
    *directories, name = unquote(uri).split("/")
    partitions = list(itertools.takewhile(PARTITION_DIRECTORY_PATTERN.fullmatch, reversed(directories)))
    return "/".join([*reversed(partitions), name])
