"""The latest snapshot of a Delta table, read by the `deltalake` library. Only the driver needs it."""

import base64
import collections
import functools
import json
import posixpath
import re
import tempfile
import uuid
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
lazy import pyarrow as pa

from mrkmeans.errors import UserError
from mrkmeans.storage.files import TableColumn, encode_bitmap
from mrkmeans.storage.table_formats.base import LiveFiles, TableStorage

LOG_DIRECTORY = "_delta_log"
SIDECAR_DIRECTORY = "_sidecars"
SUPPORTED_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
CHECKPOINT_NAME_PATTERN = re.compile(
    r"(?P<version>\d{20})\.checkpoint(\.\d{10}\.(?P<parts>\d{10})|\.[\w-]+)?\.(parquet|json)"
)
COMMIT_NAME_PATTERN = re.compile(r"\d{20}\.json")
# A deletion vector's relative path is a directory, followed by a UUID in this many characters of Z85.
UUID_CHARACTERS = 20


def list_live_files(root: str, storage: TableStorage) -> LiveFiles:
    listing = storage.list_directory(f"{root}/{LOG_DIRECTORY}")
    log_files = tuple((name, listing[name]) for name in select_log_files(listing))
    return _read_snapshot(root, storage, log_files, SIDECAR_DIRECTORY in listing)


def select_log_files(names: Collection[str]) -> list[str]:
    """Return the parts of the last complete checkpoint, and the commits from its version on."""
    checkpoints = collections.defaultdict(list)
    for match in filter(None, map(CHECKPOINT_NAME_PATTERN.fullmatch, names)):
        checkpoints[match["version"], int(match["parts"] or 1)].append(match[0])
    complete_checkpoints = [
        (version, parts) for (version, part_count), parts in checkpoints.items() if len(parts) >= part_count
    ]
    version, parts = max(complete_checkpoints, default=("", []))
    return sorted([*parts, *(name for name in names if COMMIT_NAME_PATTERN.fullmatch(name) and name >= version)])


# A run lists its input again at the end. `log_files` has each file's fingerprint, so a changed log misses the cache.
@functools.lru_cache(maxsize=8)
def _read_snapshot(
    root: str, storage: TableStorage, log_files: Sequence[tuple[str, str]], has_sidecars: bool
) -> LiveFiles:
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise UserError(f"{root} is a Delta table. To read it, run: pip install 'mrkmeans[delta]'") from None

    # The library reads a local copy of the metadata, so it needs no credentials and no client for HDFS.
    with tempfile.TemporaryDirectory() as scratch_directory:
        mirror_directory = Path(scratch_directory, "table")

        def mirror_files(names: list[str]) -> None:
            for name, path in zip(
                names, storage.get_files([f"{root}/{name}" for name in names], Path(scratch_directory))
            ):
                (mirror_directory / name).parent.mkdir(parents=True, exist_ok=True)
                (mirror_directory / name).symlink_to(path)

        sidecars = storage.list_directory(f"{root}/{LOG_DIRECTORY}/{SIDECAR_DIRECTORY}") if has_sidecars else ()
        mirror_files([f"{LOG_DIRECTORY}/{name}" for name, _ in log_files])
        mirror_files([f"{LOG_DIRECTORY}/{SIDECAR_DIRECTORY}/{name}" for name in sidecars])
        try:
            table = DeltaTable(mirror_directory)
            if unsupported_features := sorted(set(table.protocol().reader_features or ()) - SUPPORTED_FEATURES):
                raise _create_table_error(root, f"the unsupported feature {unsupported_features[0]}")
            actions = pa.table(table.get_add_actions())
            paths = list(map(unquote, actions["path"].to_pylist()))
            if any(path.startswith("/") or ":/" in path for path in paths):
                raise _create_table_error(root, "files named by absolute paths, as in a shallow clone")
            deleted_rows = {}
            if "deletion_vector" in actions.schema.names:
                mirror_files(_list_deletion_vector_files(root, actions["deletion_vector"].drop_null().to_pylist()))
                deleted_rows = _read_deleted_rows(table, mirror_directory)
        except (DeltaError, OSError, pa.ArrowException) as error:
            cause = str(error).partition("\n")[0].replace(str(mirror_directory), root)
            raise _create_table_error(root, f"a log that cannot be read ({cause})") from None
        metadata, schema = table.metadata(), json.loads(table.schema().to_json())

    has_column_mapping = metadata.configuration.get("delta.columnMapping.mode", "none") != "none"
    columns = tuple(_list_columns(schema, has_column_mapping))
    if not (has_column_mapping or any(column.is_utc_timestamp for column in columns)):
        columns = ()
    partition_columns = metadata.partition_columns if paths else []
    partition_table = actions.select(["partition"]).flatten() if partition_columns else {}
    partition_values = {
        name: partition_table[f"partition.{name}"].cast(pa.string()).to_pylist() for name in partition_columns
    }
    return {
        path: {
            "partition": tuple((name, partition_values[name][index]) for name in partition_columns),
            "table_columns": columns,
            "deleted_rows": deleted_rows.get(path, ""),
        }
        for index, path in enumerate(paths)
    }


def _list_deletion_vector_files(root: str, descriptors: list[dict[str, Any]]) -> list[str]:
    """Return the relative paths of the files that hold deletion vectors. An inline vector has none."""
    paths = set()
    for descriptor in descriptors:
        storage_type, location = descriptor["storageType"], descriptor["pathOrInlineDv"]
        directory, encoded_uuid = location[:-UUID_CHARACTERS], location[-UUID_CHARACTERS:]
        if storage_type == "p" or (storage_type == "u" and not re.fullmatch(r"[\w-]*", directory)):
            raise _create_table_error(root, "deletion vectors outside the table")
        if storage_type == "u":
            paths.add(
                posixpath.join(directory, f"deletion_vector_{uuid.UUID(bytes=base64.z85decode(encoded_uuid))}.bin")
            )
    return sorted(paths)


def _read_deleted_rows(table: Any, mirror_directory: Path) -> dict[str, str]:
    """Return a bitmap of deleted rows for each file that has a deletion vector."""
    bitmaps = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, is_live in zip(batch["filepath"].to_pylist(), batch["selection_vector"]):
            path = unquote(uri).partition(f"/{mirror_directory.parent.name}/{mirror_directory.name}/")[2]
            bitmaps[path] = encode_bitmap(np.logical_not(is_live.values.to_numpy(zero_copy_only=False)))
    return bitmaps


def _list_columns(
    struct: dict[str, Any], has_column_mapping: bool, stored_prefix: str = "", prefix: str = ""
) -> Iterator[TableColumn]:
    for field in struct["fields"]:
        stored_name = field["metadata"]["delta.columnMapping.physicalName"] if has_column_mapping else field["name"]
        column = TableColumn(stored_prefix + stored_name, prefix + field["name"], field["type"] == "timestamp")
        if isinstance(field["type"], dict) and field["type"]["type"] == "struct":
            yield from _list_columns(field["type"], has_column_mapping, f"{column.stored_name}.", f"{column.name}.")
        else:
            yield column


def _create_table_error(root: str, reason: str) -> UserError:
    return UserError(
        f"{root} is a Delta table with {reason}. Export its rows to a new directory, and pass its path. In Spark: "
        "spark.read.format('delta').load(TABLE).write.parquet(DIRECTORY)"
    )
