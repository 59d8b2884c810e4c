"""Bounding the memory of decoded record batches to about CHUNK_BYTES.

A Parquet footer records encoded sizes. A long dictionary-encoded string, or a long list of zeros, takes only a few bits
per row there. Such columns are decoded in small batches, which are then coalesced into chunks by their decoded size.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mrkmeans.formats.arrow import combine_chunks, is_list_type
from mrkmeans.formats.readers.batch import CHUNK_BYTES

# Without a buffer, pyarrow reads a column's entire row group at once. A page is always read entirely.
PARQUET_BUFFER_BYTES = 16 << 10
# The maximum size that one decoder call should return, even if every row has the largest possible size.
MAX_DECODE_BYTES = 4 * CHUNK_BYTES
# Rows per decoder call when their size is unknown. Writers put about this many values in a page, whatever their size.
UNKNOWN_SIZE_BATCH_ROWS = 1024
_OFFSET_TYPES = {pa.string(): "i4", pa.binary(): "i4", pa.large_string(): "i8", pa.large_binary(): "i8"}


class RowSizeEstimator:
    """Estimates the decoded row size of the columns `names`."""

    def __init__(self, parquet_file: pq.ParquetFile, file: str | BinaryIO, names: Sequence[str]) -> None:
        self._metadata, self._file = parquet_file.metadata, file
        requested_names = set(names)
        self._column_name_by_leaf = {}  # the top-level column name of each string, binary or list leaf
        for leaf_index, leaf in enumerate(map(parquet_file.schema.column, range(len(parquet_file.schema)))):
            if leaf.max_repetition_level or leaf.physical_type.endswith("BYTE_ARRAY"):
                path_parts = leaf.path.split(".")
                for name in requested_names.intersection(".".join(path_parts[: i + 1]) for i in range(len(path_parts))):
                    self._column_name_by_leaf[leaf_index] = name

    def get_decode_row_count(self, group_index: int, max_rows: int) -> int:
        """Return the number of rows to decode per call: `max_rows`, or fewer if they could exceed MAX_DECODE_BYTES."""
        row_group = self._metadata.row_group(group_index)
        if not row_group.num_rows:
            return max_rows
        row_bytes = 0.0
        for leaf_index in self._column_name_by_leaf:
            column, leaf = row_group.column(leaf_index), self._metadata.schema.column(leaf_index)
            value_bytes = max(8, leaf.length or 0)
            # A string that is delta-encoded against its predecessor may have any length.
            is_delta_encoded = "DELTA_BYTE_ARRAY" in column.encodings
            is_size_unknown = is_delta_encoded or column.total_uncompressed_size > MAX_DECODE_BYTES
            if leaf.physical_type == "BYTE_ARRAY" and (is_delta_encoded or column.has_dictionary_page):
                max_length = self._find_max_known_length(group_index, leaf_index, as_dictionary=not is_delta_encoded)
                value_bytes, is_size_unknown = max(value_bytes, max_length), is_size_unknown or not max_length
            decoded_bytes = value_bytes * column.num_values
            row_bytes += max(decoded_bytes, column.total_uncompressed_size) / row_group.num_rows
            if is_size_unknown or (leaf.max_repetition_level and decoded_bytes > MAX_DECODE_BYTES):
                max_rows = min(max_rows, UNKNOWN_SIZE_BATCH_ROWS)
        return max(min(max_rows, int(MAX_DECODE_BYTES // max(row_bytes, 1))), 1)

    def _find_max_known_length(self, group_index: int, leaf_index: int, as_dictionary: bool) -> int:
        """Return the maximum string length in a leaf's first row or, with `as_dictionary`, its dictionary; else 0."""
        with pq.ParquetFile(
            self._file,
            metadata=self._metadata,
            read_dictionary=[leaf_index] if as_dictionary else None,
            buffer_size=PARQUET_BUFFER_BYTES,
            pre_buffer=False,
        ) as parquet_file:
            first_row = next(
                parquet_file.iter_batches(1, [group_index], [self._column_name_by_leaf[leaf_index]], use_threads=False)
            )
        return max(map(_get_max_value_length, _iter_batch_leaves(first_row)), default=0)


def coalesce_batches(batches: Iterable[pa.RecordBatch], max_rows: int) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `batches` in batches of about `max_rows`, or fewer if those reach CHUNK_BYTES."""
    pending, row_count, byte_count = [], 0, 0
    has_dictionaries = None
    for batch in batches:
        if has_dictionaries is None:
            has_dictionaries = any(pa.types.is_dictionary(leaf.type) for leaf in _iter_batch_leaves(batch))
        batch_bytes = sum(map(_get_decoded_size, _iter_batch_leaves(batch))) if has_dictionaries else batch.nbytes
        slice_count = batch_bytes // CHUNK_BYTES + 1
        slice_length = max(-(-len(batch) // slice_count), 1)
        for start in range(0, len(batch), slice_length):
            pending.append(batch[start : start + slice_length])
            row_count, byte_count = row_count + len(pending[-1]), byte_count + batch_bytes // slice_count
            if row_count >= max_rows or byte_count >= CHUNK_BYTES or slice_count > 1:
                yield _concatenate_batches(pending)
                pending, row_count, byte_count = [], 0, 0
    if pending:
        yield _concatenate_batches(pending)


def _concatenate_batches(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    table = pa.Table.from_batches(batches)
    return pa.RecordBatch.from_arrays([combine_chunks(column) for column in table.columns], schema=table.schema)


def _iter_batch_leaves(rows: pa.RecordBatch) -> Iterator[pa.Array]:
    return (leaf for column in rows.columns for leaf in _iter_leaf_arrays(column))


def _iter_leaf_arrays(array: pa.Array) -> Iterator[pa.Array]:
    """Yield the flat arrays inside lists, maps and structs."""
    if isinstance(array, pa.ExtensionArray):
        yield from _iter_leaf_arrays(array.storage)
    elif is_list_type(array.type) or pa.types.is_map(array.type):
        yield from _iter_leaf_arrays(array.values)
    elif pa.types.is_struct(array.type):
        for field_index in range(array.type.num_fields):
            yield from _iter_leaf_arrays(array.field(field_index))
    else:
        yield array


def _get_decoded_size(leaf: pa.Array) -> int:
    return int((leaf.dictionary_decode() if pa.types.is_dictionary(leaf.type) else leaf).nbytes)


def _get_max_value_length(leaf: pa.Array) -> int:
    values = leaf.dictionary if pa.types.is_dictionary(leaf.type) else leaf
    if not len(values) or values.type not in _OFFSET_TYPES:
        return 0
    offsets = np.frombuffer(values.buffers()[1], _OFFSET_TYPES[values.type], len(values) + 1)
    return int(np.diff(offsets).max())
