"""NumPy's .npy files. A local file is memory-mapped. Nothing is ever unpickled."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from tokenize import TokenError
from typing import IO, BinaryIO, Literal, Self

import numpy as np
from numpy.lib import format as npy_format

from mrkmeans.formats.readers.bad_rows import (
    BadRow,
    BadRowCollector,
    ParsableChunk,
    format_row_fields,
    parse_skipping_bad_rows,
)
from mrkmeans.formats.readers.batch import (
    CHUNK_BYTES,
    Batch,
    ChunkParser,
    ParsedChunk,
    make_batch,
    validate_dense_values,
)
from mrkmeans.formats.readers.reader import OpenFile, Reader, get_local_path, plan_even_splits
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, make_corrupt_file_error, make_file_changed_error
from mrkmeans.formats.schema.sample import (
    SchemaSample,
    build_numeric_sample,
    generate_column_names,
    get_sample_row_count,
)
from mrkmeans.formats.schema.schema import Schema, Source
from mrkmeans.storage.files import InputFile
lazy from mrkmeans.formats.arrow import from_numpy


@dataclass(frozen=True)
class NpyReader(Reader):
    """A split is a range of rows."""

    row_count: int
    width: int
    order: Literal["C", "F"]  # row-major or column-major
    dtype: str
    data_offset: int  # the byte offset of the array data

    @classmethod
    def read_layout(cls, stream: BinaryIO, path: str, file_size: int) -> Self:
        shape, is_fortran_order, dtype = read_npy_header(stream)
        if dtype.kind not in "fiub" or dtype.itemsize > 8 or len(shape) not in (1, 2) or min(shape) < 0:
            message = (
                f"this array has shape {shape} and type {dtype}. "
                "Save a numeric array with one row per point: np.save(path, X.astype(float).reshape(len(X), -1))."
            )
            raise UnreadableInputError(None, None, message)
        offset = stream.tell()
        if offset + math.prod(shape) * dtype.itemsize > file_size:
            raise make_corrupt_file_error(EOFError(f"it is too short for {shape[0]:,} rows"))
        width = shape[1] if len(shape) == 2 else 1
        return cls(shape[0], width, "F" if is_fortran_order and width > 1 else "C", dtype.str, offset)

    @classmethod
    def read_sample(cls, opened_file: OpenFile) -> SchemaSample:
        reader = cls.read_layout(opened_file.stream, opened_file.file.path, opened_file.file.size)
        sample_rows = reader._read_rows(
            opened_file.stream, 0, min(reader.row_count, get_sample_row_count(reader.width))
        )
        columns = [
            build_numeric_sample(sample_rows[:, [index]], sample_rows.dtype, sample_rows.dtype.name)
            for index in range(reader.width)
        ]
        return SchemaSample(
            opened_file.file,
            reader,
            generate_column_names(reader.width),
            columns,
            reader.row_count > 0,
            has_column_names=False,
        )

    def plan_splits(self, file_bytes: int, target_bytes: int) -> list[range]:
        return plan_even_splits(self.row_count, file_bytes, target_bytes)

    def read(self, schema: Schema, source: Source, stream: BinaryIO, split: range) -> Iterator[ChunkParser]:
        file_size = stream.seek(0, 2)
        stream.seek(0)
        if self.read_layout(stream, source.file.path, file_size) != self:
            raise make_file_changed_error()
        memory_map = None
        if self.supports_memory_map() and get_local_path(stream):
            memory_map = np.memmap(stream, self.dtype, "r", self.data_offset, (self.row_count, self.width), self.order)
        rows_per_chunk = max(CHUNK_BYTES // (self.width * np.dtype(self.dtype).itemsize), 1)
        for start in split[::rows_per_chunk]:
            stop = min(start + rows_per_chunk, split.stop)
            chunk = self._read_rows(stream, start, stop) if memory_map is None else memory_map[start:stop]
            yield partial(parse_skipping_bad_rows, schema, source, _ArrayChunk(source, chunk))

    def supports_memory_map(self) -> bool:
        return True

    def _read_rows(self, stream: BinaryIO, start: int, stop: int) -> np.ndarray:
        row_count, itemsize = stop - start, np.dtype(self.dtype).itemsize
        extents = [(start * self.width, row_count * self.width)]  # (element offset, element count)
        if self.order == "F":
            extents = [(column_index * self.row_count + start, row_count) for column_index in range(self.width)]
        data = bytearray()
        for element_offset, element_count in extents:
            stream.seek(self.data_offset + element_offset * itemsize)
            data += stream.read(element_count * itemsize)
        return np.frombuffer(data, self.dtype).reshape((row_count, self.width), order=self.order)


def validate_array_rows(values: np.ndarray, max_bad_rows: int) -> tuple[Batch, list[BadRow]]:
    """Validate in-memory float `values` (n, d) like the rows of a file. Return the batch and its bad rows."""
    names = generate_column_names(d := values.shape[1])
    source = Source(InputFile("The array", 0, ""), None, names, (0,) * d, False, tuple(range(d)), ())
    schema = Schema((source,), names, dtype=values.dtype.name, max_bad_rows=max_bad_rows)
    batch = make_batch(schema, source, partial(parse_skipping_bad_rows, schema, source, _ArrayChunk(source, values)))
    collector = BadRowCollector(max_bad_rows)
    collector.add(source, 0, batch.rejected_rows, batch.parse_error)
    return batch, collector.bad_rows


@dataclass
class _ArrayChunk(ParsableChunk):
    source: Source
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def parse(self, schema: Schema, lines: slice | None = None) -> ParsedChunk:
        return _parse_array_chunk(schema, self.source, self.rows[lines] if lines else self.rows)

    def get_row_text(self, line: int) -> str:
        return format_row_fields(map(str, self.rows[line]))


def _parse_array_chunk(schema: Schema, source: Source, chunk: np.ndarray) -> ParsedChunk:
    column_indices = source.numeric_slot_indices[: len(schema.columns)]
    values = chunk if column_indices == tuple(range(chunk.shape[1])) else chunk[:, column_indices]
    if values is not chunk or values.dtype != schema.dtype or not values.flags.c_contiguous:
        values = np.array(values, schema.dtype, order="C")
    weights = None if schema.weight_column is None else np.array(chunk[:, source.numeric_slot_indices[-1]], np.float64)
    values, weights = validate_dense_values(schema, values, weights)
    columns = {}
    if schema.passthrough_columns:
        columns = {index: from_numpy(chunk[:, index]) for index in source.passthrough_indices if index >= 0}
    return ParsedChunk(values, weights, columns, len(values))


def read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the array's shape, whether it is in Fortran order, and its dtype."""
    try:
        is_version_1 = npy_format.read_magic(stream) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        return read_header(stream)
    except (ValueError, SyntaxError, TokenError) as error:
        raise make_corrupt_file_error(error) from None
