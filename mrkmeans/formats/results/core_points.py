"""DBSCAN's core points as Parquet parts: `row`, `cluster`, and `point` in encoded units. See docs/outputs.md."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.dbscan.parameters import CORE_FILE_PATTERN, CoreRowChecksum, DbscanModel
from mrkmeans.core.kernels.parallel import split_range
from mrkmeans.errors import UserError
from mrkmeans.formats.arrow import build_table, from_numpy, to_numpy
from mrkmeans.storage.local import LOCAL_STORAGE

# The number of values that are read or written per batch.
CORE_BATCH_VALUES = 2**19


def write_core_points(batches: Iterable[Rows], directory: Path) -> CoreRowChecksum:
    """Write labeled core points to one part file, named after its first row. Write no file if there are no rows."""
    checksum, writer = CoreRowChecksum(), None
    with contextlib.ExitStack() as stack:
        for rows in filter(None, batches):
            n, d = rows.points.shape
            values = from_numpy(rows.points.astype(np.float64, copy=False).ravel())
            points = pa.ListArray.from_arrays(from_numpy(np.arange(0, n * d + 1, d, dtype=np.int32)), values)
            table = build_table(
                ["row", "cluster", "point"], [from_numpy(rows.row_indices), from_numpy(rows.labels), points]
            )
            if writer is None:
                path = directory / CORE_FILE_PATTERN.replace("*", f"{rows.row_indices[0]:013d}")
                writer_options = {"use_dictionary": ["cluster"], "write_statistics": ["row", "cluster"]}
                writer = stack.enter_context(pq.ParquetWriter(path, table.schema, **writer_options))
            writer.write(table)
            checksum = checksum.merge(CoreRowChecksum.from_rows(rows))
    return checksum


def save_core_points(core_points: Rows, directory: Path) -> None:
    batch_size = CORE_BATCH_VALUES // core_points.points.shape[1] + 1
    write_core_points(map(core_points.take, split_range(len(core_points), batch_size)), directory)


def read_core_points(file: BinaryIO, d: int) -> Iterator[Rows]:
    """Yield batches of core points of dimension `d`. Stop at corrupt data, which `verify_core_checksum` detects."""
    with contextlib.suppress(pa.ArrowException, OSError, KeyError, ValueError, AttributeError, TypeError):
        for batch in pq.ParquetFile(file).iter_batches(CORE_BATCH_VALUES // d + 1, use_threads=False):
            points = to_numpy(batch.column("point").flatten()).reshape(len(batch), d).astype(np.float64, copy=False)
            if not np.isfinite(points).all():
                return
            row_indices, clusters = (to_numpy(batch.column(name)).astype(np.int64) for name in ("row", "cluster"))
            yield Rows(row_indices, points, None, clusters)


def load_core_points(paths: Iterable[Any], dbscan_model: DbscanModel, directory: str) -> Rows:
    """Load all core points of `dbscan_model`, in order, from the local part files `paths`."""
    d, checksum = dbscan_model.partitions.normals.shape[1], CoreRowChecksum()
    parts = [Rows.from_points(np.empty((0, d)))]
    for path in paths:
        with open(path, "rb") as file:
            for rows in read_core_points(file, d):
                parts.append(rows)
                checksum = checksum.merge(CoreRowChecksum.from_rows(rows))
    verify_core_checksum(checksum, dbscan_model, directory)
    return Rows.concatenate(parts)


def verify_core_checksum(checksum: CoreRowChecksum, dbscan_model: DbscanModel, directory: str) -> None:
    if checksum != dbscan_model.core_checksum:
        cause = (
            f"contains {checksum.row_count:,} of them"
            if checksum.row_count != dbscan_model.core_checksum.row_count
            else "contains different rows"
        )
        raise UserError(
            f"This DBSCAN model requires its {dbscan_model.core_checksum.row_count:,} core rows, "
            f"but {directory} {cause}. Restore that directory next to the model file, or fit again."
        )


@contextlib.contextmanager
def replace_core_points(core_points: Rows | None, directory: Path, is_model_directory: bool) -> Iterator[None]:
    """Stage `core_points`, and move them into `directory` after the `with` block has saved their model.

    `is_model_directory` is True if `directory` holds the core points of the model that is being overwritten.
    """
    old_paths = (
        [*LOCAL_STORAGE.resolve_glob(str(directory), CORE_FILE_PATTERN), str(directory / "_SUCCESS")]
        if is_model_directory
        else []
    )
    existing_names = (
        LOCAL_STORAGE.list_directory(str(directory))
        if directory.is_dir()
        else [directory.name] * os.path.lexists(directory)
    )
    if core_points and not set(existing_names) <= set(map(os.path.basename, old_paths)):
        raise UserError(f"{directory} is required for the core rows, but contains other files. Choose another path.")
    with tempfile.TemporaryDirectory(prefix=".", dir=directory.parent) as staging_directory:
        if core_points:
            save_core_points(core_points, Path(staging_directory))
        yield
        LOCAL_STORAGE.remove(old_paths)
        if core_points:
            LOCAL_STORAGE.put_files({path.name: path for path in Path(staging_directory).iterdir()}, str(directory))
        elif old_paths:
            with contextlib.suppress(OSError):  # the directory contains other files
                directory.rmdir()
