"""Schema samples and rows from Arrow columns, for Parquet, ORC, Avro, Arrow IPC, JSON Lines and data frames."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from mrkmeans.formats.arrow import (
    get_list_lengths,
    get_numpy_dtype,
    is_list_type,
    is_precise_timestamp_type,
    is_string_type,
    to_numpy,
    to_seconds,
    to_string_array,
)
from mrkmeans.formats.readers.arrow_types import (
    convert_vectors_to_csr,
    convert_vectors_to_dense,
    flatten_columns,
    get_spark_vector_lengths,
    has_sparse_vectors,
    is_spark_vector_type,
)
from mrkmeans.formats.readers.bad_rows import ParsableChunk, format_row_fields, parse_skipping_bad_rows
from mrkmeans.formats.readers.batch import (
    CHUNK_BYTES,
    ParsedChunk,
    split_values_and_weights,
    validate_dense_values,
    validate_sparse_values,
)
from mrkmeans.formats.readers.reader import Reader
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, make_corrupt_file_error
from mrkmeans.formats.schema.sample import (
    MAX_COLUMNS,
    MAX_SCHEMA_SAMPLE_ROWS,
    ColumnSample,
    SchemaSample,
    build_numeric_sample,
    build_passthrough_sample,
    build_text_sample,
    get_sample_row_count,
    to_float64,
)
from mrkmeans.formats.schema.schema import Schema, Source
from mrkmeans.formats.schema.sparse_columns import MAX_DENSIFIED_COLUMNS, build_sparse_sample
from mrkmeans.options.read import ReadOptions, is_column_excluded
from mrkmeans.storage.files import InputFile
lazy from mrkmeans.formats.readers.text.number_parsing import parse_numeric_columns

# Longer values are truncated in a sample. A prefix is enough to infer the type, and all samples are in memory at once.
MAX_SAMPLE_VALUE_LENGTH = 256
# The maximum number of rows searched for a list column's first value. Searching them takes under a second.
MAX_SEARCHED_ROWS = 2**17


def build_arrow_sample(
    file: InputFile,
    reader: Reader | None,
    table: pa.Table | pa.RecordBatch,
    options: ReadOptions,
    has_column_names: bool = True,
) -> SchemaSample:
    """Return the schema sample of a file whose first rows are `table`. `reader` is None for a data frame."""
    stored_names, arrays = flatten_columns(table, file.table_columns)
    get_sample_row_count(len(arrays))  # raises if the table has too many columns
    names = tuple(name or f"Unnamed: {index}" for index, name in enumerate(stored_names))
    widths = list(map(_infer_list_width, arrays))
    sparse_widths = {
        i: width for i, width in enumerate(widths) if width > MAX_DENSIFIED_COLUMNS and has_sparse_vectors(arrays[i])
    }
    widths = [0 if i in sparse_widths else width for i, width in enumerate(widths)]
    if sum(widths) > MAX_COLUMNS:  # lists that are not clustered need not count toward the limit
        widths = [0 if is_column_excluded(name, options) else width for name, width in zip(names, widths)]
    row_count = get_sample_row_count(sum(width or 1 for width in widths))
    columns = [_build_column_sample(array[:row_count], width) for array, width in zip(arrays, widths)]
    for i, width in sparse_widths.items():
        columns[i] = build_sparse_sample(width, np.dtype(_get_element_dtype(arrays[i].type)), str(arrays[i].type))
    # A string column of a file is text. That of a data frame may be numeric: one typo makes pandas use strings.
    if reader is not None:
        columns = [
            replace(column, value_type="text") if _is_string_array(array) else column
            for array, column in zip(arrays, columns)
        ]
    index_columns = (table.schema.pandas_metadata or {}).get("index_columns", [])
    columns = [
        replace(column, value_type="index") if name in index_columns else column for name, column in zip(names, columns)
    ]
    return SchemaSample(file, reader, names, columns, table.num_rows > 0, has_column_names)


def take_sample_rows(
    fields: pa.Schema, batches: Iterable[pa.RecordBatch], row_count: int = MAX_SCHEMA_SAMPLE_ROWS
) -> pa.Table:
    """Return the rows for a schema sample, with the metadata of `fields`.

    They are the first `row_count` rows of the first batch. If a column of float lists has only nulls or empty lists
    there, the first later row with a non-empty list is appended.
    """
    sample_batches: list[pa.RecordBatch] = []
    unresolved_indices: list[int] = []  # the indices of list columns whose length is not known yet
    searched_row_count = 0
    for batch in filter(len, batches):
        if not sample_batches:
            sample_batches.append(batch[: min(row_count, MAX_SCHEMA_SAMPLE_ROWS)])
            arrays = flatten_columns(sample_batches[0])[1]
            unresolved_indices = [
                i
                for i, array in enumerate(arrays)
                if _has_float_lists(array) and not (_get_list_or_vector_lengths(array) > 0).any()
            ]
        arrays = flatten_columns(batch)[1] if unresolved_indices else []
        for index in list(unresolved_indices):
            if (is_nonempty := _get_list_or_vector_lengths(arrays[index]) > 0).any():
                sample_batches.append(batch.slice(int(is_nonempty.argmax()), 1))
                unresolved_indices.remove(index)
        if not unresolved_indices or (searched_row_count := searched_row_count + len(batch)) >= MAX_SEARCHED_ROWS:
            break
    if sample_batches:
        return pa.Table.from_batches(sample_batches).replace_schema_metadata(fields.metadata)
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in fields], schema=fields)


def get_chunk_row_count(source: Source) -> int:
    """Return the number of rows whose values fill CHUNK_BYTES after sparse vectors are densified."""
    return max(CHUNK_BYTES // (8 * sum(width or 1 for width in source.list_widths)), 1)


@contextmanager
def translate_decode_errors() -> Iterator[None]:
    """Convert a library's decoding errors to UnreadableInputError."""
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, EOFError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise make_corrupt_file_error(error) from None


def parse_arrow_columns(schema: Schema, source: Source, columns: Mapping[int, pa.Array]) -> ParsedChunk:
    """Parse `columns`, which has at least the clustered, weight and passthrough columns, by index in `source`."""
    return parse_skipping_bad_rows(schema, source, _ArrowChunk(source, columns))


@dataclass
class _ArrowChunk(ParsableChunk):
    source: Source
    columns: Mapping[int, pa.Array]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def parse(self, schema: Schema, lines: slice | None = None) -> ParsedChunk:
        return _parse_columns(schema, self.source, self._slice_columns(lines) if lines else self.columns)

    def get_row_text(self, line: int) -> str:
        return format_row_fields(
            to_string_array(self.columns[i][line : line + 1])[0].as_py() or "" for i in sorted(self.columns)
        )

    def get_recoverable_fields(self, line: int) -> Mapping[int, pa.Array]:
        return self._slice_columns(slice(line, line + 1))

    def _slice_columns(self, row_slice: slice) -> Mapping[int, pa.Array]:
        return {index: column[row_slice] for index, column in self.columns.items()}


def _parse_columns(schema: Schema, source: Source, columns: Mapping[int, pa.Array]) -> ParsedChunk:
    slots = source.get_numeric_slots()
    if schema.sparse_width:
        return _parse_sparse_column(schema, source, columns)
    matrices = {
        index: _to_matrix(columns[index], source.list_widths[index], source.column_names[index])
        for index in dict.fromkeys(index for index, _ in slots if source.list_widths[index])
    }
    first_index, row_count = slots[0][0] if slots else 0, len(next(iter(columns.values())))
    # A single column of lists is already laid out as rows.
    if (
        matrices
        and schema.weight_column is None
        and slots == [(first_index, i) for i in range(source.list_widths[first_index])]
    ):
        values, weights = validate_dense_values(schema, np.ascontiguousarray(matrices[first_index], schema.dtype), None)
        return ParsedChunk(values, weights, columns, len(values))
    numbers = [
        matrices[index][:, i] if index in matrices else _to_numbers_or_strings(columns[index]) for index, i in slots
    ]
    if all(isinstance(column, np.ndarray) for column in numbers):
        values, weights = validate_dense_values(schema, *split_values_and_weights(schema, numbers, row_count))
    else:
        values, weights = parse_numeric_columns(schema, numbers, row_count)
    return ParsedChunk(values, weights, columns, len(values))


def _parse_sparse_column(schema: Schema, source: Source, columns: Mapping[int, pa.Array]) -> ParsedChunk:
    index, weights = source.get_numeric_slots()[0][0], None
    vectors, name = columns[index], source.column_names[index]
    _validate_list_lengths(vectors, schema.sparse_width, name)
    if schema.weight_column is not None:
        weights = _parse_columns(
            schema.to_weight_schema(), replace(source, numeric_slot_indices=source.numeric_slot_indices[1:]), columns
        ).weights
    values, weights = validate_sparse_values(
        schema, convert_vectors_to_csr(vectors, schema.sparse_width, name), weights
    )
    return ParsedChunk(values, weights, columns, len(values))


def find_majority_length(lengths: Counter[int]) -> int:
    """Return the length that at least half of the lists have, or 0 if there is none."""
    length, count = lengths.most_common(1)[0] if lengths else (0, 0)
    return length if 2 * count >= sum(lengths.values()) else 0


def format_list_length_message(width: int) -> str:
    return (
        f"expected a list of {width} numbers, as in other rows. "
        "Correct it, or pass --keep with this column to exclude it from clustering."
    )


def _to_numbers_or_strings(array: pa.Array) -> np.ndarray | pa.Array:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_duration(array.type):
        return to_seconds(array)
    # Decimals are converted through text, because Arrow's cast to float does not round them correctly.
    return to_string_array(array) if get_numpy_dtype(array.type) is None else to_numpy(array)


def _is_string_array(array: pa.Array) -> bool:
    return is_string_type(array.type.value_type if pa.types.is_dictionary(array.type) else array.type)


def _get_list_or_vector_lengths(array: pa.Array) -> np.ndarray:
    return get_spark_vector_lengths(array) if is_spark_vector_type(array.type) else get_list_lengths(array)


def _get_element_dtype(data_type: pa.DataType) -> np.dtype | None:
    """Return the element dtype of a numeric list or vector type, or None for any other type."""
    if is_spark_vector_type(data_type):
        data_type = data_type.field("values").type
    return get_numpy_dtype(data_type.value_type) if is_list_type(data_type) else None


def _has_float_lists(array: pa.Array) -> bool:
    return (dtype := _get_element_dtype(array.type)) is not None and dtype.kind == "f"


def _infer_list_width(array: pa.Array) -> int:
    if _get_element_dtype(array.type) is None:
        return 0
    if pa.types.is_fixed_size_list(array.type):
        return int(array.type.list_size)
    lengths = _get_list_or_vector_lengths(array)
    # An empty list of floats is a missing vector. Lists of integers that are mostly empty are tags or codes.
    return find_majority_length(Counter(map(int, lengths[lengths >= _has_float_lists(array)])))


def _validate_list_lengths(array: pa.Array, width: int, name: str) -> np.ndarray:
    """Return a mask of the non-null, non-empty lists or vectors. Raise if the length of one is not `width`."""
    lengths = _get_list_or_vector_lengths(array)
    is_present = ~np.isnan(lengths) if is_spark_vector_type(array.type) else lengths > 0
    is_invalid = is_present & (lengths != width)
    if is_invalid.any():
        raise UnreadableInputError(int(is_invalid.argmax()), name, format_list_length_message(width))
    return is_present


def _to_matrix(array: pa.Array, width: int, name: str) -> np.ndarray:
    """Return lists or vectors as an (n, width) array, with a row of NaN for a null."""
    is_present = _validate_list_lengths(array, width, name)
    if is_spark_vector_type(array.type):
        return convert_vectors_to_dense(array, width, name)
    numbers = to_numpy(array.flatten()).reshape(-1, width)
    if is_present.all():
        return numbers
    matrix = np.full((len(array), width), np.nan)
    matrix[is_present] = to_float64(numbers)
    return matrix


def _convert_valid_prefix(array: pa.Array, width: int) -> np.ndarray:
    """Return `_to_matrix` of the rows before the first invalid one, which is reported if the column is clustered."""
    try:
        return _to_matrix(array, width, "")
    except UnreadableInputError as error:
        return _convert_valid_prefix(array[: error.parse_error.line_in_batch], width)


def _build_column_sample(array: pa.Array, width: int) -> ColumnSample:
    arrow_type = str(array.type)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_duration(array.type):
        return build_numeric_sample(to_seconds(array).reshape(-1, 1), np.dtype(float), arrow_type)
    if pa.types.is_temporal(array.type) or is_precise_timestamp_type(array.type):
        return build_passthrough_sample("date", arrow_type)
    if is_string_type(array.type) or pa.types.is_decimal(array.type) or pa.types.is_null(array.type):
        strings = ["" if value is None else str(value)[:MAX_SAMPLE_VALUE_LENGTH] for value in array.to_pylist()]
        return build_text_sample(strings, arrow_type=arrow_type)
    if not width and _get_element_dtype(array.type) is not None and not (_get_list_or_vector_lengths(array) > 0).any():
        return build_passthrough_sample("empty", arrow_type)
    dtype = _get_element_dtype(array.type) if width else get_numpy_dtype(array.type)
    if dtype is None:
        return build_passthrough_sample("text", arrow_type)
    if width:
        numbers = _convert_valid_prefix(array, width)
        return build_numeric_sample(numbers, dtype, arrow_type, list_width=width)
    digits = [str(value) for value in array.to_pylist() if value is not None] if dtype.kind in "iu" else []
    return build_numeric_sample(to_numpy(array).reshape(-1, 1), dtype, arrow_type, digits)
