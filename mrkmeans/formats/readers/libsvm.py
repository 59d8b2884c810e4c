"""libsvm (SVMlight) text: `label index:value index:value ...`.

The pairs become one column: a list or, if it is wide, a sparse vector. A file does not declare its width, so
`parse_sample` scans the entire file for the largest index.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mrkmeans.core.sparse.csr_matrix import CsrMatrix
from mrkmeans.errors import UserError
from mrkmeans.formats.arrow import from_strings, to_numpy
from mrkmeans.formats.readers.batch import (
    CHUNK_BYTES,
    ChunkParser,
    ParsedChunk,
    validate_dense_values,
    validate_sparse_values,
)
from mrkmeans.formats.readers.reader import OpenFile, TextReader
from mrkmeans.formats.readers.text.lines import (
    count_lines,
    create_utf8_reader,
    decode_utf8,
    drop_lines,
    iter_stream_chunks,
)
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_value
from mrkmeans.formats.schema.sample import (
    MAX_COLUMNS,
    MAX_SCHEMA_SAMPLE_ROWS,
    ColumnSample,
    SchemaSample,
    build_text_sample,
    generate_column_names,
)
from mrkmeans.formats.schema.schema import Schema, Source, SparseColumnName, get_row_width
from mrkmeans.formats.schema.sparse_columns import DEFAULT_MATRIX_NAME, MAX_DENSIFIED_COLUMNS, build_sparse_sample
from mrkmeans.formats.schema.values import DEFAULT_NUMBER_FORMAT, build_number_pattern
from mrkmeans.formats.sparse import densify_csr
from mrkmeans.options.fit import MAX_SPARSE_COLUMNS
lazy from mrkmeans.formats.readers.text.number_parsing import parse_numeric_columns

# The column name encodes the first index, so that a model records it.
FEATURE_COLUMN_NAMES = {1: "features", 0: "features0"}
# The maximum size of one batch after densifying.
MAX_DENSE_BATCH_BYTES = 8 * CHUNK_BYTES
_COMMENT = re.compile(rb"#[^\r\n]*")
_PAIR = re.compile(r"[0-9]{1,9}:" + build_number_pattern(DEFAULT_NUMBER_FORMAT)[1:])
_WHITESPACE_TO_NEWLINE = bytes.maketrans(b" \t", b"\n\n")


class _LibsvmRows(NamedTuple):
    line_indices: list[int]
    labels: list[bytes]
    query_ids: list[bytes]  # what follows `qid:`
    pairs: list[bytes]


@dataclass(frozen=True)
class LibsvmReader(TextReader):
    first_index: int  # 1, or 0 if any input has that index
    last_index: int
    mean_line_bytes: int
    dense_width: int = 0  # the length of the list that the pairs become, or 0 if they stay sparse

    @classmethod
    def parse_sample(cls, opened_file: OpenFile) -> SchemaSample:
        prefix = opened_file.text_prefix
        first_index, last_index, mean_line_bytes = _scan_index_range(opened_file)
        rows = _split_lines(prefix.text.encode())
        scalar_columns = (
            {"label": rows.labels, "qid": rows.query_ids} if any(rows.query_ids) else {"label": rows.labels}
        )
        columns = [
            build_text_sample([field.decode() for field in fields[:MAX_SCHEMA_SAMPLE_ROWS]])
            for fields in scalar_columns.values()
        ]
        reader = cls(
            prefix.encoding,
            prefix.compression,
            prefix.is_uncompressed_utf8,
            prefix.get_preamble_offsets(),
            first_index,
            last_index,
            mean_line_bytes,
        )
        sample = SchemaSample(
            opened_file.file, reader, (*scalar_columns, ""), [*columns, columns[0]], bool(rows.line_indices)
        )
        # `reconcile_samples` sets the final index range and `is_sparse`, from all files and the model.
        return _set_index_range(sample, first_index, last_index, last_index + 1 - first_index, is_sparse=True)

    @classmethod
    def reconcile_samples(
        cls, samples: Sequence[SchemaSample], expected_columns: Sequence[str] | None
    ) -> list[SchemaSample]:
        """Extend the index range of every libsvm sample to cover all files and the model's `expected_columns`."""
        readers = [sample.reader for sample in samples if isinstance(sample.reader, cls)]
        first_index = min(reader.first_index for reader in readers)
        last_index = max(reader.last_index for reader in readers)
        width, is_sparse = last_index + 1 - first_index, isinstance(expected_columns, SparseColumnName)
        if expected_columns:
            _check_first_index(
                [sample for sample in samples if isinstance(sample.reader, cls)],
                first_index,
                last_index,
                expected_columns,
            )
        if isinstance(expected_columns, SparseColumnName):
            first_index, width = (
                0 if expected_columns[0] == FEATURE_COLUMN_NAMES[0] else first_index,
                expected_columns.width,
            )
        elif expected_columns and _is_unnamed(expected_columns):
            width = max(width, len(expected_columns))
        for index, name in FEATURE_COLUMN_NAMES.items():
            matches = (re.fullmatch(rf"{name}\[(\d+)\]", column) for column in expected_columns or ())
            if model_width := max((int(match[1]) + 1 for match in matches if match), default=0):
                first_index = min(first_index, index)
                width = max(
                    model_width,
                    min(last_index + 1 - first_index, max(model_width + 1, MAX_DENSIFIED_COLUMNS), MAX_COLUMNS),
                )
        is_sparse = is_sparse or width > MAX_DENSIFIED_COLUMNS
        return [
            _set_index_range(sample, first_index, last_index, width, is_sparse)
            if isinstance(sample.reader, cls)
            else sample
            for sample in samples
        ]

    def to_dense_reader(self, width: int) -> LibsvmReader:
        return replace(self, dense_width=width)

    def is_line_splittable(self) -> bool:
        """Return True if the file is splittable and a densified chunk from Hadoop fits in MAX_DENSE_BATCH_BYTES."""
        return self.is_splittable and 8 * self.dense_width * CHUNK_BYTES <= MAX_DENSE_BATCH_BYTES * self.mean_line_bytes

    def read(self, schema: Schema, source: Source, stream: BinaryIO, split: range) -> Iterator[ChunkParser]:
        lines_per_batch = max(MAX_DENSE_BATCH_BYTES // (8 * self.dense_width or 1), 1)
        for offset, data in self.iter_chunks(stream, split):
            lines = data.splitlines(keepends=True) if count_lines(data) > lines_per_batch else [data]
            for start in range(0, len(lines), lines_per_batch):
                batch_data = b"".join(lines[start : start + lines_per_batch])
                yield partial(self.parse_chunk, schema, source, offset, batch_data)
                offset += len(batch_data)

    def parse_rows(self, schema: Schema, source: Source, data: bytes) -> ParsedChunk:
        decode_utf8(data)  # raises for invalid UTF-8
        rows = _split_lines(data)
        try:
            vectors = self._parse_vectors(rows.pairs, schema.sparse_width or self.dense_width)
        except ValueError:
            errors = (
                (line, reason)
                for line, pairs in zip(rows.line_indices, rows.pairs)
                if (reason := self._describe_invalid_pair(pairs))
            )
            line, message = next(errors)
            # Raises if a preceding line has another type of error.
            self.parse_rows(schema, source, b"".join(data.splitlines(keepends=True)[:line]))
            raise UnreadableInputError(line, None, message) from None
        fields_by_column = [rows.labels, rows.query_ids][: len(source.column_names) - 1] + [rows.pairs]
        scalar_count, slot_indices = len(fields_by_column) - 1, source.numeric_slot_indices
        used_indices = {*source.passthrough_indices, *(slot for slot in slot_indices if slot < scalar_count)} - {-1}
        columns = {
            index: from_strings([field.decode().rstrip() for field in fields_by_column[index]])
            for index in used_indices
        }
        get_line_index = rows.line_indices.__getitem__
        if schema.sparse_width:
            weight_columns = [columns[slot] for slot in slot_indices[1:]]
            weights = (
                parse_numeric_columns(schema.to_weight_schema(), weight_columns, len(vectors), get_line_index)[1]
                if weight_columns
                else None
            )
            values, weights = validate_sparse_values(schema, vectors, weights, get_line_index)
        elif schema.weight_column is None and slot_indices == tuple(
            range(scalar_count, scalar_count + self.dense_width)
        ):
            values, weights = validate_dense_values(schema, densify_csr(vectors), None, get_line_index)
        else:
            matrix = densify_csr(vectors)
            selected_columns = [
                columns[slot] if slot < scalar_count else matrix[:, slot - scalar_count] for slot in slot_indices
            ]
            values, weights = parse_numeric_columns(schema, selected_columns, len(vectors), get_line_index)
        line_count = count_lines(data)
        return ParsedChunk(values, weights, columns, line_count, line_count - len(values))

    def _parse_vectors(self, pairs: Sequence[bytes], width: int) -> CsrMatrix:
        """Return the first `width` columns of the rows, as a model may have fewer than the file.

        Raise ValueError for any row that `_describe_invalid_pair` reports.
        """
        indices, values = _read_pairs(pairs, {"index": pa.uint32(), "value": pa.float64()})
        if len(indices) and not self.first_index <= indices.min() <= indices.max() <= self.last_index:
            raise ValueError
        pair_counts = np.array([row.count(b":") for row in pairs], np.int64)
        sort_keys = np.repeat(np.arange(len(pairs)) << 32, pair_counts) + indices
        if (np.diff(sort_keys) <= 0).any():
            unique_keys, order = np.unique(sort_keys, return_index=True)
            if len(unique_keys) < len(sort_keys):
                raise ValueError
            indices, values = indices[order], values[order]
        rows = CsrMatrix(values, indices.astype(np.int32) - self.first_index, np.append(0, pair_counts.cumsum()), width)
        return rows if self.last_index - self.first_index < width else rows.filter_values(rows.column_indices < width)

    def _describe_invalid_pair(self, pairs: bytes) -> str | None:
        seen_indices = set()
        for pair in re.findall(r"[^ \t]+", pairs.decode()):
            if not _PAIR.match(pair):
                return (
                    f"{format_value(pair)} is not a libsvm index:value pair. "
                    "Correct it or, for other text, pass --delimiter."
                )
            index = int(pair.partition(":")[0])
            if index in seen_indices or not self.first_index <= index <= self.last_index:
                return f"the index {index} is duplicated, or the file has changed. Correct the line."
            seen_indices.add(index)
        return None


def _check_first_index(
    samples: Sequence[SchemaSample], first_index: int, last_index: int, expected_columns: Sequence[str]
) -> None:
    """Raise UserError if the files' indices could be off by one from the model's `expected_columns`."""
    if first_index and last_index < (width := get_row_width(expected_columns)) and _is_unnamed(expected_columns):
        raise UserError(
            f"{samples[0].file.path}: its indices could count from 0 or from 1, as it has neither the index 0 nor the "
            f"index {width}. If they count from 0, put the pair 0:0 after the label of one line. "
            f"If they count from 1, end one line with {width}:0."
        )
    if not first_index and any(column.partition("[")[0] == FEATURE_COLUMN_NAMES[1] for column in expected_columns):
        path = next(sample.file.path for sample in samples if FEATURE_COLUMN_NAMES[0] in sample.column_names)
        raise UserError(
            f"{path} has the index 0, but the model's indices count from 1. If the model was fitted on libsvm that "
            "is numbered like this file, remove the pairs with index 0. Otherwise add 1 to every index."
        )


def _is_unnamed(columns: Sequence[str]) -> bool:
    """Return True if a model's `columns` are positional, and so do not record their first index."""
    return tuple(columns) == (
        (DEFAULT_MATRIX_NAME,) if isinstance(columns, SparseColumnName) else generate_column_names(len(columns))
    )


def _set_index_range(
    sample: SchemaSample, first_index: int, last_index: int, width: int, is_sparse: bool
) -> SchemaSample:
    reader = replace(
        sample.reader, first_index=first_index, last_index=last_index, dense_width=0 if is_sparse else width
    )
    features = build_sparse_sample(width, np.dtype(float))
    if not is_sparse:
        features = ColumnSample("number", np.zeros((1, width)), list_width=width)
    names, columns = (*sample.column_names[:-1], FEATURE_COLUMN_NAMES[first_index]), [*sample.columns[:-1], features]
    return replace(sample, reader=reader, column_names=names, columns=columns)


def _scan_index_range(opened_file: OpenFile) -> tuple[int, int, int]:
    """Return the first index, the last index and the mean line length. Invalid pairs are left for tasks to report."""
    prefix = opened_file.text_prefix
    opened_file.stream.seek(0)
    first_index, last_index, byte_count, line_count = 1, 1, 0, 0
    for _, data in iter_stream_chunks(
        create_utf8_reader(opened_file.stream, prefix.encoding, prefix.compression), lambda _, end: end
    ):
        skipped_line_count, byte_count, line_count = (
            max(prefix.skipped_line_count - line_count, 0),
            byte_count + len(data),
            line_count + count_lines(data),
        )
        pairs = _split_lines(drop_lines(data, skipped_line_count)[0]).pairs
        try:
            (indices,) = _read_pairs(pairs, {"index": pa.uint32()})
        except ValueError:
            indices = np.array([int(index) for index in re.findall(rb"(?<!\S)(\d{1,9}):", b" ".join(pairs))], int)
        first_index, last_index = int(indices.min(initial=first_index)), int(indices.max(initial=last_index))
        if last_index + 1 - first_index > MAX_SPARSE_COLUMNS:
            message = (
                f"the index {last_index:,} exceeds the limit of {MAX_SPARSE_COLUMNS:,} columns. Use feature hashing."
            )
            raise UnreadableInputError(None, None, message)
    return first_index, last_index, byte_count // max(line_count, 1)


def _split_lines(data: bytes) -> _LibsvmRows:
    rows = _LibsvmRows([], [], [], [])
    for line_index, line in enumerate((_COMMENT.sub(b" ", data) if b"#" in data else data).splitlines()):
        if not (parts := line.split(None, 1)):
            continue
        label, pairs = (b"", line.lstrip()) if b":" in parts[0] else (parts[0], b"".join(parts[1:]))
        query_id = b""
        if pairs.startswith(b"qid:"):
            query_id, pairs, *_ = *pairs.split(None, 1), b""
        rows.line_indices.append(line_index)
        rows.labels.append(label)
        rows.query_ids.append(query_id[4:])
        rows.pairs.append(pairs)
    return rows


def _read_pairs(pairs: Sequence[bytes], types: dict[str, pa.DataType]) -> list[np.ndarray]:
    """Parse `pairs` as CSV with one pair per line. pyarrow's parse error is a ValueError."""
    data = b"\n".join([*pairs, b"", b""]).translate(_WHITESPACE_TO_NEWLINE)
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=["index", "value"], use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(delimiter=":", quote_char=False),
        pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
    )
    return list(map(to_numpy, table.columns))
