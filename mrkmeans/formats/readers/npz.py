"""SciPy's sparse matrices, as `scipy.sparse.save_npz` writes them: a zip archive of .npy arrays.

The matrix is the single column `x`. An optional array `weights`, with one value per row, is a second column. CSR is
streamed in chunks. CSC and COO are not row-major, so they are loaded entirely. Nothing is unpickled.
"""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np
lazy from scipy import sparse

from mrkmeans.core.sparse.csr_matrix import CsrMatrix
from mrkmeans.formats.arrow import from_numpy
from mrkmeans.formats.readers.arrow_columns import get_chunk_row_count, parse_arrow_columns, translate_decode_errors
from mrkmeans.formats.readers.arrow_types import to_spark_vectors
from mrkmeans.formats.readers.batch import CHUNK_BYTES, ChunkParser, ParsedChunk
from mrkmeans.formats.readers.npy import read_npy_header
from mrkmeans.formats.readers.reader import OpenFile, Reader, plan_even_splits
from mrkmeans.formats.schema.parse_errors import (
    UnreadableInputError,
    format_list,
    format_value,
    make_corrupt_file_error,
    make_file_changed_error,
)
from mrkmeans.formats.schema.sample import SchemaSample, build_numeric_sample
from mrkmeans.formats.schema.schema import Schema, Source
from mrkmeans.formats.schema.sparse_columns import DEFAULT_MATRIX_NAME, build_sparse_sample
from mrkmeans.formats.sparse import canonicalize_csr

# Each task reads all data before its split, which lets the last task verify the checksums but makes splits costly.
MAX_NPZ_SPLITS = 8
# Converting CSC or COO to CSR allocates memory per row, regardless of the number of stored values.
MAX_CONVERTED_ROWS = 2**31 - 1
# The number of stored values per chunk. Each takes up to 8 bytes, and so does its index.
CHUNK_VALUES = CHUNK_BYTES // 16


@dataclass(frozen=True)
class NpzReader(Reader):
    """A split is a range of rows."""

    sparse_format: str  # csr, csc or coo
    row_count: int
    width: int
    dtype: str  # the float dtype to which the values are converted
    is_splittable: bool

    @classmethod
    def read_sample(cls, opened_file: OpenFile) -> SchemaSample:
        with _open_archive(opened_file.stream) as archive:
            reader = _create_reader(archive)
            columns = {DEFAULT_MATRIX_NAME: build_sparse_sample(reader.width, np.dtype(reader.dtype))}
            if "weights.npy" in archive.namelist():
                if _ArrayStream(archive, "weights").shape != (reader.row_count,):
                    raise UnreadableInputError(
                        None, "weights", f"expected one number for each of the {reader.row_count:,} rows."
                    )
                columns["weights"] = build_numeric_sample(np.empty((0, 1)), np.dtype(float), "double")
        return SchemaSample(
            opened_file.file,
            reader,
            tuple(columns),
            list(columns.values()),
            reader.row_count > 0,
            has_column_names=False,
        )

    def plan_splits(self, file_bytes: int, target_bytes: int) -> list[range]:
        min_split_bytes = file_bytes // MAX_NPZ_SPLITS if self.is_splittable else file_bytes
        return plan_even_splits(self.row_count, file_bytes, max(target_bytes, min_split_bytes))

    def read(self, schema: Schema, source: Source, stream: BinaryIO, split: range) -> Iterator[ChunkParser]:
        with _open_archive(stream) as archive:
            if _create_reader(archive) != self:
                raise make_file_changed_error()
            weights = _ArrayStream(archive, "weights", split.start) if len(source.column_names) > 1 else None
            iter_chunks = self._stream_csr_chunks if self.sparse_format == "csr" else self._convert_to_csr_chunks
            for rows in iter_chunks(archive, split, get_chunk_row_count(source)):
                yield partial(
                    _parse_csr_chunk, schema, source, rows, weights.read_values(len(rows)) if weights else None
                )

    def _stream_csr_chunks(self, archive: zipfile.ZipFile, split: range, max_rows: int) -> Iterator[CsrMatrix]:
        indptr = _ArrayStream(archive, "indptr", split.start, "iu")
        row_offsets = indptr.read_values(1).astype(np.int64)
        if row_offsets[0] < 0 or (row_offsets[0] and not split.start):
            raise ValueError("`indptr` is not nondecreasing from 0")
        data = _ArrayStream(archive, "data", row_offsets[0])
        indices = _ArrayStream(archive, "indices", row_offsets[0], "iu")
        for start in split[::max_rows]:
            next_offsets = indptr.read_values(min(max_rows, split.stop - start))
            row_offsets = np.concatenate((row_offsets[-1:], next_offsets.astype(np.int64)))
            if (np.diff(row_offsets) < 0).any():
                raise ValueError("`indptr` is not nondecreasing from 0")
            for row_slice in _iter_row_slices(row_offsets, max_rows):
                chunk_offsets = row_offsets[row_slice.start : row_slice.stop + 1] - row_offsets[row_slice.start]
                values = data.read_values(chunk_offsets[-1]).astype(self.dtype, copy=False)
                column_indices = indices.read_values(chunk_offsets[-1])
                if len(column_indices) and not 0 <= column_indices.min() <= column_indices.max() < self.width:
                    raise ValueError(f"an index is outside its {self.width:,} columns")
                yield CsrMatrix(values, column_indices.astype(np.int32, copy=False), chunk_offsets, self.width)

    def _convert_to_csr_chunks(self, archive: zipfile.ZipFile, _: range, max_rows: int) -> Iterator[CsrMatrix]:
        def read_index_arrays(*names: str) -> list[np.ndarray]:
            return [_ArrayStream(archive, name, dtype_kinds="iu").read_all() for name in names]

        data, shape = _ArrayStream(archive, "data").read_all().astype(self.dtype), (self.row_count, self.width)
        if self.sparse_format == "csc":
            matrix = sparse.csc_array((data, *read_index_arrays("indices", "indptr")), shape)
            matrix.check_format()
        else:
            coordinates = (
                read_index_arrays("coords")[0]
                if "coords.npy" in archive.namelist()
                else read_index_arrays("row", "col")
            )
            matrix = sparse.coo_array((data, tuple(coordinates)), shape)
        csr_matrix = CsrMatrix.from_matrix(matrix)
        return (csr_matrix[row_slice] for row_slice in _iter_row_slices(csr_matrix.row_offsets, max_rows))


def _iter_row_slices(row_offsets: np.ndarray, max_rows: int) -> Iterator[slice]:
    """Yield slices of at most `max_rows` rows and about CHUNK_VALUES values, given the CSR `row_offsets`."""
    start = 0
    while start < len(row_offsets) - 1:
        capacity_stop = int(row_offsets.searchsorted(int(row_offsets[start]) + CHUNK_VALUES))
        stop = min(capacity_stop, start + max_rows, len(row_offsets) - 1)
        yield slice(start, stop)
        start = stop


def _parse_csr_chunk(schema: Schema, source: Source, rows: CsrMatrix, weights: np.ndarray | None) -> ParsedChunk:
    columns = [
        to_spark_vectors(canonicalize_csr(rows)),
        *([] if weights is None else [from_numpy(weights.astype(float))]),
    ]
    return parse_arrow_columns(schema, source, dict(enumerate(columns)))


class _ArrayStream:
    """Sequential reader of one array in an archive. `dtype_kinds` are the allowed values of `dtype.kind`."""

    def __init__(self, archive: zipfile.ZipFile, name: str, skip_count: int = 0, dtype_kinds: str = "fiub") -> None:
        self._name, self._stream = name, archive.open(f"{name}.npy")
        self.shape, self._is_fortran_order, self.dtype = read_npy_header(self._stream)
        if self.dtype.kind not in dtype_kinds:
            raise UnreadableInputError(
                None, None, f"its `{name}` has the type {self.dtype}. Save a matrix of real numbers."
            )
        for start in range(0, skip_count, CHUNK_VALUES):
            self.read_values(min(CHUNK_VALUES, skip_count - start))

    def read_values(self, value_count: int) -> np.ndarray:
        data = self._stream.read(byte_count := int(value_count) * self.dtype.itemsize)
        if len(data) != byte_count:
            raise EOFError(f"`{self._name}` is truncated")
        return np.frombuffer(data, self.dtype)

    def read_all(self) -> Any:
        return self.read_values(math.prod(self.shape)).reshape(self.shape, order="F" if self._is_fortran_order else "C")


@contextmanager
def _open_archive(stream: BinaryIO) -> Iterator[zipfile.ZipFile]:
    try:
        with translate_decode_errors(), zipfile.ZipFile(stream) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, RuntimeError, TypeError) as error:
        raise make_corrupt_file_error(error) from None


def _create_reader(archive: zipfile.ZipFile) -> NpzReader:
    names = [name.removesuffix(".npy") for name in archive.namelist()]
    if not {"format", "shape", "data"}.issubset(names):
        message = (
            f"this archive contains {format_list(map(format_value, names)) or 'nothing'}, but no sparse matrix. "
            "Save a sparse matrix with scipy.sparse.save_npz, or a dense array with np.save, as a .npy file."
        )
        raise UnreadableInputError(None, None, message)
    sparse_format = _ArrayStream(archive, "format", dtype_kinds="SU").read_all().astype(str).item()
    shape = _ArrayStream(archive, "shape", dtype_kinds="iu").read_all().ravel().tolist()
    if sparse_format not in ("csr", "csc", "coo") or len(shape) != 2 or min(shape) < 0 or not shape[1]:
        message = (
            f"this is a {format_value(sparse_format)} matrix of shape {tuple(shape)}. "
            "Save X.tocsr(), with two dimensions and at least one column."
        )
        raise UnreadableInputError(None, None, message)
    if sparse_format == "csr" and _ArrayStream(archive, "indptr", dtype_kinds="iu").shape != (shape[0] + 1,):
        raise ValueError(f"`indptr` does not match its {shape[0]:,} rows")
    if sparse_format != "csr" and shape[0] > MAX_CONVERTED_ROWS:
        message = f"{shape[0]:,} rows exceed the limit of {MAX_CONVERTED_ROWS:,} for {sparse_format}. Save X.tocsr()."
        raise UnreadableInputError(None, None, message)
    dtype = "float32" if np.can_cast(_ArrayStream(archive, "data").dtype, np.float32) else "float64"
    is_uncompressed = all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
    return NpzReader(sparse_format, shape[0], shape[1], dtype, is_uncompressed and sparse_format == "csr")
