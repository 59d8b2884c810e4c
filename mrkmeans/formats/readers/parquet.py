"""Parquet files, split by row group and read in chunks regardless of the row group size."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mrkmeans.core.kernels.parallel import split_range
from mrkmeans.formats.arrow import from_numpy
from mrkmeans.formats.readers.arrow_columns import (
    build_arrow_sample,
    parse_arrow_columns,
    take_sample_rows,
    translate_decode_errors,
)
from mrkmeans.formats.readers.arrow_types import SPARK_SCHEMA_KEY, ColumnProjection, restore_int96_precision
from mrkmeans.formats.readers.batch import CHUNK_BYTES, ChunkParser
from mrkmeans.formats.readers.reader import OpenFile, Reader, get_local_path
from mrkmeans.formats.readers.record_batches import PARQUET_BUFFER_BYTES, RowSizeEstimator, coalesce_batches
from mrkmeans.formats.schema.sample import MIN_SCHEMA_SAMPLE_ROWS, SchemaSample, get_sample_row_count
from mrkmeans.formats.schema.schema import Schema, Source, list_slots
from mrkmeans.storage.files import InputFile, decode_bitmap


@dataclass(frozen=True)
class ParquetReader(Reader):
    """A split is a range of row groups."""

    row_group_bytes: tuple[int, ...]  # the size of each row group, uncompressed

    @classmethod
    def read_sample(cls, opened_file: OpenFile) -> SchemaSample:
        with _open_parquet(opened_file.stream) as parquet_file:
            groups = [parquet_file.metadata.row_group(index) for index in range(parquet_file.num_row_groups)]
            value_count = sum(groups[0].column(i).num_values for i in range(groups[0].num_columns)) if groups else 0
            # Each list element counts as a value, so wide embeddings give a sample with few rows.
            values_per_row = value_count // max(groups[0].num_rows, 1) if groups else 0
            row_count = get_sample_row_count(max(values_per_row, parquet_file.metadata.num_columns))
            # Decode a few rows at a time, because their text may be of any length.
            batches = (
                _iter_batches(parquet_file, opened_file.stream, MIN_SCHEMA_SAMPLE_ROWS, use_threads=False)
                if groups
                else ()
            )
            batches = _drop_deleted_rows(batches, _load_deleted_rows(opened_file.file, parquet_file))
            table = take_sample_rows(parquet_file.schema_arrow, coalesce_batches(batches, row_count), row_count)
            return build_arrow_sample(
                opened_file.file, cls(tuple(group.total_byte_size for group in groups)), table, opened_file.options
            )

    def plan_splits(self, file_bytes: int, target_bytes: int) -> list[range]:
        starts, split_bytes = [0], 0
        for group_index, group_bytes in enumerate(self.row_group_bytes):
            if split_bytes >= target_bytes:
                starts.append(group_index)
                split_bytes = 0
            split_bytes += group_bytes
        return list(map(range, starts, [*starts[1:], len(self.row_group_bytes)], strict=False))

    def read(self, schema: Schema, source: Source, stream: BinaryIO, split: range) -> Iterator[ChunkParser]:
        """Yield chunks that are decoded here sequentially, with pyarrow's threads decoding columns in parallel."""
        file = get_local_path(stream) or stream
        with _open_parquet(file) as parquet_file:
            projection = ColumnProjection(parquet_file.schema_arrow, source)
            row_bytes = sum(self.row_group_bytes) // max(parquet_file.metadata.num_rows, 1)
            max_rows = max(CHUNK_BYTES // max(8 * len(list_slots(source.list_widths)), row_bytes), 1)
            size_estimator = RowSizeEstimator(parquet_file, file, projection.projected_names)
            is_deleted = _load_deleted_rows(source.file, parquet_file)
            group_starts = np.cumsum([0, *(parquet_file.metadata.row_group(i).num_rows for i in range(split.stop))])
            for group_index in split:
                # Chunks have equal sizes. A final chunk of a few rows would be stored separately from the others, and
                # the driver would then have to copy the entire table to concatenate them.
                rows_per_chunk = max(
                    split_range(parquet_file.metadata.row_group(group_index).num_rows, max_rows)[0].stop, 1
                )
                batch_size = size_estimator.get_decode_row_count(group_index, rows_per_chunk)
                batches = _iter_batches(
                    parquet_file, file, batch_size, row_groups=[group_index], columns=projection.projected_names
                )
                batches = _drop_deleted_rows(batches, is_deleted[group_starts[group_index] :])
                for rows in batches if batch_size == rows_per_chunk else coalesce_batches(batches, rows_per_chunk):
                    yield partial(parse_arrow_columns, schema, source, projection.extract_columns(rows))


def _load_deleted_rows(file: InputFile, parquet_file: pq.ParquetFile) -> np.ndarray:
    """Return a mask of the deleted rows, or an empty array if the file has no deletion vector."""
    return decode_bitmap(file.deleted_rows, parquet_file.metadata.num_rows) if file.deleted_rows else np.zeros(0, bool)


def _drop_deleted_rows(batches: Iterable[pa.RecordBatch], is_deleted: np.ndarray) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        is_deleted_in_batch, is_deleted = is_deleted[: len(batch)], is_deleted[len(batch) :]
        if len(live_rows := batch.filter(from_numpy(~is_deleted_in_batch)) if is_deleted_in_batch.any() else batch):
            yield live_rows


def _iter_batches(
    parquet_file: pq.ParquetFile, file: str | BinaryIO, batch_size: int, **read_options: Any
) -> Iterator[pa.RecordBatch]:
    """Yield `batch_size` rows at a time. INT96 timestamps are read twice, except Spark's, which are in microseconds."""
    batches = parquet_file.iter_batches(batch_size, **read_options)
    if SPARK_SCHEMA_KEY in (parquet_file.metadata.metadata or {}) or all(
        column.physical_type != "INT96" for column in parquet_file.schema
    ):
        yield from batches
        return
    with _open_parquet(file, "ns", parquet_file.metadata) as nanosecond_file:
        names = [
            field.name
            for field, ns_field in zip(parquet_file.schema_arrow, nanosecond_file.schema_arrow)
            if field != ns_field
        ]
        names = [name for name in names if name in read_options.get("columns", names)]
        if not names:
            yield from batches
            return
        for rows, ns_rows in zip(
            batches, nanosecond_file.iter_batches(batch_size, **{**read_options, "columns": names})
        ):
            named_columns = zip(rows.schema.names, rows.columns)
            columns = [
                restore_int96_precision(column, ns_rows.column(name)) if name in names else column
                for name, column in named_columns
            ]
            yield pa.RecordBatch.from_arrays(columns, rows.schema.names)


@contextmanager
def _open_parquet(file: str | BinaryIO, int96_unit: str = "us", metadata: Any = None) -> Iterator[pq.ParquetFile]:
    with (
        translate_decode_errors(),
        pq.ParquetFile(
            file,
            metadata=metadata,
            buffer_size=PARQUET_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        ) as parquet_file,
    ):
        yield parquet_file
