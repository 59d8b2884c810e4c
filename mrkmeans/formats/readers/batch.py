"""Batches, the format-independent rows of one chunk; validation of their values; and detection of totals rows.

A totals row is detected as the sum of a file's other rows, whatever its label and the file's length.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
lazy import pyarrow as pa

from mrkmeans.core.data.rows import REJECTED_ROW_VALUE
from mrkmeans.errors import UserError
from mrkmeans.formats.schema.columns import parse_partition_number
from mrkmeans.formats.schema.parse_errors import ParseError, RejectedRow, UnreadableInputError
from mrkmeans.formats.schema.sample import mask_na_values
from mrkmeans.formats.schema.schema import Schema, Source
from mrkmeans.record import Record
lazy from mrkmeans.core.sparse.csr_matrix import CsrMatrix
lazy from mrkmeans.core.text.tokens import ColumnTokenFrequencies
lazy from mrkmeans.formats.arrow import build_table, from_strings, to_string_array
lazy from mrkmeans.formats.readers.date_columns import append_date_columns
lazy from mrkmeans.formats.readers.string_columns import encode_string_columns
lazy from mrkmeans.formats.sparse import mark_sparse_rows

# A total may differ from the sum of rounded values by this fraction.
TOTALS_RELATIVE_TOLERANCE = 1e-3
# total² ÷ Σ value² is the number of equal values that would add up to the total. A match below this may be random.
MIN_TOTALS_TERM_COUNT = 2.5
# A larger file in a typed format was not converted from a spreadsheet, and is not checked.
MAX_TOTALS_CHECK_FILE_BYTES = 2**22

# A chunk is the unit that one thread parses: large enough to amortize Python's overhead, and near the cache size.
CHUNK_BYTES = 4 << 20
# The number of columns transposed at a time. One cache line from each then fits in the L1 cache.
TILE_COLUMNS = 64

# A dataclass evaluates its annotations, which would trigger the lazy imports. These aliases are evaluated on demand.
type ArrowTable = pa.Table
type ArrowColumns = Sequence[pa.Array] | Mapping[int, pa.Array]
type BatchTokenCounts = ColumnTokenFrequencies


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one file.

    With `parse_error` or `needs_unsplit_read` there are no rows, and `passthrough_table` and `weights` are None.
    """

    values: np.ndarray  # (n, d), C-contiguous, NaN where missing
    weights: np.ndarray | None = None  # (n,) float64, NaN where missing
    passthrough_table: ArrowTable | None = None
    line_count: int = 0  # physical lines, or rows, spanned
    parse_error: ParseError | None = None
    needs_unsplit_read: bool = False  # a quoted field spans lines: read this source again, unsplit
    # Empty and delimiter-only lines after the title and header. `line_count` is the sum of the title and header lines,
    # these lines, the rows, and the continuation lines of quoted fields.
    empty_line_count: int = 0
    rejected_rows: tuple[RejectedRow, ...] = ()  # the bad rows, which are among `values`
    token_counts: BatchTokenCounts | None = None  # the counts for --categories or --text
    column_sums: ColumnSums | None = None


class ParsedChunk(NamedTuple):
    """The result of a format's parser. `make_batch` then selects the passthrough columns."""

    values: np.ndarray
    weights: np.ndarray | None
    columns: ArrowColumns  # at least the passthrough columns, by index in the source
    line_count: int
    empty_line_count: int = 0
    rejections: tuple[RejectedRow, ...] = ()
    rejected_indices: tuple[int, ...] = ()  # their row indices in `values`


# Parses one chunk when it is called.
ChunkParser = Callable[[], ParsedChunk]


class MultilineFieldError(Exception):
    """A quoted field spans lines in a file that was assumed to be splittable."""


def make_batch(schema: Schema, source: Source, parse: ChunkParser) -> Batch:
    try:
        with np.errstate(invalid="ignore"):  # converting a signaling NaN would warn
            parsed_chunk = parse()
            if source.unstored_indices:
                parsed_chunk = _add_unstored_columns(schema.drop_date_columns(), source, parsed_chunk)
    except MultilineFieldError:
        return make_empty_batch(schema, needs_unsplit_read=True)
    except UnreadableInputError as error:
        return make_empty_batch(schema, error.parse_error)
    passthrough_table = _build_passthrough_table(schema, source, parsed_chunk) if schema.passthrough_columns else None
    values, token_counts = parsed_chunk.values, None
    if schema.date_columns:
        try:
            values = append_date_columns(schema, values, passthrough_table, parsed_chunk.rejected_indices)
        except UnreadableInputError as error:
            return make_empty_batch(schema, error.parse_error)
    if schema.categorical_columns or schema.text_column is not None:
        values, token_counts = encode_string_columns(schema, values, passthrough_table, parsed_chunk.rejected_indices)
    return Batch(
        values,
        parsed_chunk.weights,
        passthrough_table,
        parsed_chunk.line_count,
        empty_line_count=parsed_chunk.empty_line_count,
        rejected_rows=parsed_chunk.rejections,
        token_counts=token_counts,
        column_sums=ColumnSums.from_values(schema.drop_date_columns(), source, parsed_chunk.values),
    )


def make_empty_batch(schema: Schema, parse_error: ParseError | None = None, needs_unsplit_read: bool = False) -> Batch:
    return Batch(
        np.empty((0, len(schema.columns)), schema.dtype), parse_error=parse_error, needs_unsplit_read=needs_unsplit_read
    )


def _add_unstored_columns(schema: Schema, source: Source, parsed_chunk: ParsedChunk) -> ParsedChunk:
    """Add the numeric columns that the file does not store. `select_columns` has already validated them."""
    if schema.sparse_width:  # the only unstored column is then the weight
        weight = parse_partition_number(dict(source.file.partition).get(str(schema.weight_column)))
        return parsed_chunk._replace(weights=np.full(len(parsed_chunk.values), weight))
    stored_columns = iter([*parsed_chunk.values.T, parsed_chunk.weights])
    names = [*schema.columns, *filter(None, [schema.weight_column])]
    partition_values, unstored_indices = dict(source.file.partition), set(source.unstored_indices)
    columns: list[Any] = [
        np.full(len(parsed_chunk.values), parse_partition_number(partition_values.get(name)))
        if index in unstored_indices
        else next(stored_columns)
        for index, name in enumerate(names)
    ]
    values, weights = split_values_and_weights(schema, columns, len(parsed_chunk.values))
    if parsed_chunk.rejections:
        values[(values == REJECTED_ROW_VALUE).any(axis=1)] = REJECTED_ROW_VALUE
    return parsed_chunk._replace(values=values, weights=weights)


def _build_passthrough_table(schema: Schema, source: Source, parsed_chunk: ParsedChunk) -> pa.Table:
    partition_values, fill_types = dict(source.file.partition), dict(schema.fill_types)

    def build_unstored_column(name: str) -> pa.Array:
        """Return a column that the file does not store: its partition value in every row, or nulls."""
        data_type = pa.type_for_alias(fill_types.get(name, "string"))
        if partition_values.get(name) is None:
            return pa.nulls(len(parsed_chunk.values), data_type)
        return pa.repeat(from_strings([partition_values[name]]).cast(data_type)[0], len(parsed_chunk.values))

    columns = [
        parsed_chunk.columns[i] if i >= 0 else build_unstored_column(name)
        for name, i in zip(schema.passthrough_columns, source.passthrough_indices)
    ]
    typed_columns = set(schema.typed_columns)
    columns = [
        column if name in typed_columns else to_string_array(column)
        for name, column in zip(schema.passthrough_columns, columns)
    ]
    return build_table(schema.passthrough_columns, columns)


def stack_columns(columns: Sequence[np.ndarray], row_count: int, dtype: str) -> np.ndarray:
    """Return d `columns` as one C-contiguous (row_count, d) array."""
    rows = np.empty((row_count, len(columns)), dtype)
    # Columns are padded to an odd number of cache lines, so that they do not map to the same cache sets.
    tile = np.empty((min(len(columns), TILE_COLUMNS), row_count + (16 - row_count) % 32), dtype)[:, :row_count]
    for start in range(0, len(columns), TILE_COLUMNS):
        tile_columns = columns[start : start + TILE_COLUMNS]
        for index, column in enumerate(tile_columns):
            tile[index] = column
        rows[:, start : start + len(tile_columns)] = tile[: len(tile_columns)].T
    return rows


def split_values_and_weights(
    schema: Schema, columns: Sequence[np.ndarray], row_count: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the values and the weights from `columns`, which are in the order of `Source.numeric_slot_indices`."""
    weights = None if schema.weight_column is None else np.array(columns[-1], np.float64)
    return stack_columns(columns[: len(schema.columns)], row_count, schema.dtype), weights


def validate_dense_values(
    schema: Schema,
    values: np.ndarray,
    weights: np.ndarray | None,
    get_line_index: Callable[[int], int] = int,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Reject the first missing value or negative weight. If missing values are allowed, convert them to quiet NaNs.

    `get_line_index` maps a row index to its line index within the chunk.
    """
    if schema.na_values:
        values = mask_na_values(values, schema.na_values)
        weights = None if weights is None else mask_na_values(weights, schema.na_values)
    if np.isfinite(values).all() and (weights is None or (np.isfinite(weights) & (weights >= 0)).all()):
        return values, weights
    numbers = values if weights is None else np.column_stack([values, weights])
    is_invalid: np.ndarray = (
        ~np.isfinite(numbers) if schema.missing_policy == "error" else np.zeros(numbers.shape, bool)
    )
    if weights is not None:
        is_invalid[:, -1] |= np.isfinite(weights) & (weights < 0)

    def make_error(row_index: int, column_index: int) -> UnreadableInputError:
        number = numbers[row_index, column_index]
        message = f"the weight {number:g} is negative. Weights must be at least 0."
        if not np.isfinite(number):
            description = "missing (empty or NaN)" if np.isnan(number) else "infinite"
            message = (
                f"the value is {description}. Pass --preprocess auto, --missing skip or --missing mean, or correct it."
            )
        return UnreadableInputError(
            get_line_index(row_index), (*schema.columns, schema.weight_column)[column_index], message
        )

    reject_invalid_values(schema, is_invalid, make_error)
    return _canonicalize_nans(values), None if weights is None else _canonicalize_nans(weights)


def validate_sparse_values(
    schema: Schema, rows: CsrMatrix, weights: np.ndarray | None, get_line_index: Callable[[int], int] = int
) -> tuple[Any, np.ndarray | None]:
    """Validate like `validate_dense_values`. `rows` may store zeros. A row with a missing value becomes one NaN."""
    values = rows.values.astype(schema.dtype, copy=False)
    rows = rows.replace_values(mask_na_values(values, schema.na_values) if schema.na_values else values)
    # Each row is validated through one value: its NaN or infinity if it has one, and otherwise 0.
    row_markers, nonfinite_indices = np.zeros((len(rows), 1)), np.flatnonzero(~np.isfinite(rows.values))
    row_markers[rows.row_offsets.searchsorted(nonfinite_indices, "right") - 1, 0] = rows.values[nonfinite_indices]
    row_markers, weights = validate_dense_values(schema, row_markers, weights, get_line_index)
    return mark_sparse_rows(rows, np.flatnonzero(np.isnan(row_markers)), np.nan), weights


def reject_invalid_values(
    schema: Schema, is_invalid: np.ndarray, make_error: Callable[[int, int], UnreadableInputError]
) -> None:
    """Call `reject_row` with `make_error(row_index, column_index)` for each row's first True in `is_invalid`."""
    for row_index in map(int, np.flatnonzero(is_invalid.any(axis=1))[: schema.max_bad_rows + 1]):
        reject_row(schema, row_index, make_error(row_index, int(is_invalid[row_index].argmax())))


def reject_row(schema: Schema, row_index: int, error: UnreadableInputError) -> None:
    """Raise `error` or, with --bad-rows, record it for `row_index` in the chunk, whose values are then ignored."""
    if schema.row_errors is None:
        raise error
    schema.row_errors.setdefault(row_index, error.parse_error)


def _canonicalize_nans(numbers: np.ndarray) -> np.ndarray:
    """Replace infinities and signaling NaNs, on which later arithmetic would warn, with quiet NaNs."""
    is_finite = np.isfinite(numbers)
    # Only quiet NaNs have the top mantissa bit set. If all are quiet, a memory-mapped file need not be copied.
    quiet_bit = 1 << (np.finfo(numbers.dtype).nmant - 1)
    if (numbers[~is_finite].view(f"u{numbers.itemsize}") & quiet_bit).all():
        return numbers
    return np.where(is_finite, numbers, numbers.dtype.type(np.nan))


@dataclasses.dataclass(frozen=True)
class ColumnSums(Record):
    """Per-column statistics of consecutive rows of one file. Missing values and rejected rows count as 0."""

    sums: np.ndarray
    squared_sums: np.ndarray
    maxima: np.ndarray

    @classmethod
    def from_values(cls, schema: Schema, source: Source, values: np.ndarray) -> ColumnSums | None:
        """Return None if the file is not checked for totals, or if `values` is empty."""
        if (
            not (schema.rejects_totals and source.reader and schema.columns and len(values))
            or any(source.list_widths)
            or schema.sparse_width
        ):
            return None
        if not (
            source.reader.may_have_totals()
            or (source.has_column_names and source.file.size <= MAX_TOTALS_CHECK_FILE_BYTES)
        ):
            return None
        values = values[:, : len(schema.columns)].astype(np.float64, copy=False)
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.isfinite(sums := np.einsum("ij->j", values)).all():
                values = np.where(np.isfinite(values), values, 0)
                sums = values.sum(axis=0)
            return cls(sums, np.einsum("ij,ij->j", values, values), values.max(axis=0))

    def reject_totals_row(self, path: str, file_count: int) -> None:
        """Raise UserError if the column maxima equal the sums of the other values, which indicates a totals row."""
        with np.errstate(over="ignore", invalid="ignore"):
            other_sums, other_squares = self.sums - self.maxima, self.squared_sums - self.maxima**2
            # With subtotals among them, the other rows add up to twice the total.
            is_total = np.isclose(np.outer([1, 2], self.maxima), other_sums, TOTALS_RELATIVE_TOLERANCE, 0).any(axis=0)
            # The probability of a false positive grows with `file_count`, so the threshold does too.
            has_many_terms = self.maxima**2 > (MIN_TOTALS_TERM_COUNT + math.log(file_count)) * other_squares
        is_nonzero_column = self.squared_sums > 0
        is_total &= self.maxima != 0
        if (is_total & has_many_terms).sum() >= (1 if 2 * is_total.sum() > is_nonzero_column.sum() else 2):
            raise UserError(
                f"{path}: one row equals the sum of the other rows, so it looks like a row of totals. "
                "Remove it or, if it is a data row, pass --last-row data."
            )


def concatenate_sums(first: ColumnSums | None, second: ColumnSums | None) -> ColumnSums | None:
    """Return the sums of the rows of `first` followed by those of `second`."""
    if not (first and second):
        return first or second
    with np.errstate(over="ignore", invalid="ignore"):
        return ColumnSums(
            first.sums + second.sums, first.squared_sums + second.squared_sums, np.maximum(first.maxima, second.maxima)
        )
