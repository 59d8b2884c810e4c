"""--bad-rows for every format: skipping unparsable rows in tasks, and counting them in input order in the driver.

A reader needs no support for this: it raises at the first error, and is then called again on the lines before and after
the bad one. That costs milliseconds per bad line. The most common errors, such as invalid fields, therefore go through
`batch.reject_row`, which records them and lets the reader continue.
"""

import abc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice

import numpy as np
lazy import pyarrow as pa

from mrkmeans.core.data.rows import REJECTED_ROW_VALUE
from mrkmeans.errors import UserError
from mrkmeans.formats.readers.batch import ParsedChunk
from mrkmeans.formats.schema.parse_errors import (
    MAX_REJECTED_TEXT_LENGTH,
    ParseError,
    RejectedRow,
    UnreadableInputError,
    format_parse_error,
    format_value,
)
from mrkmeans.formats.schema.sample import MAX_SCHEMA_SAMPLE_ROWS
from mrkmeans.formats.schema.schema import Schema, Source
from mrkmeans.options.read import ReadOptions
from mrkmeans.record import Record
lazy from mrkmeans.formats.arrow import to_string_array
lazy from mrkmeans.formats.sparse import build_marker_rows, mark_sparse_rows

BAD_ROWS_HINT = " With --bad-rows N, up to N such rows are skipped."

# After a bad line, this many lines are parsed, then twice as many, and so on. This avoids parsing the rest of the chunk
# again for each bad line in it.
INITIAL_RETRY_LINES = 256


@dataclass(frozen=True)
class BadRow(Record):
    """A line of rejected.csv."""

    path: str
    line_number: int  # the line from 1 in text formats; the row from 0 in other formats
    text: str
    reason: str


class BadRowCollector:
    def __init__(self, max_bad_rows: int | None = None) -> None:
        """`max_bad_rows` is the value of --bad-rows, or None for a table that it does not apply to, such as --init."""
        self._max_bad_rows = max_bad_rows
        self.bad_rows: list[BadRow] = []

    def add(
        self,
        source: Source,
        line_offset: int,
        rejected_rows: Iterable[RejectedRow],
        parse_error: ParseError | None = None,
    ) -> None:
        """Record `rejected_rows`. Raise UserError at the first row over the limit, or else for `parse_error`."""
        for row in rejected_rows:
            if (previous_count := len(self.bad_rows)) == self._max_bad_rows:
                limit_message = f" Found {previous_count + 1:,} bad rows, but --bad-rows allows {previous_count:,}."
                raise UserError(_format_source_error(row.parse_error, source, line_offset) + limit_message)
            line, column = line_offset + (row.parse_error.line_in_batch or 0), row.parse_error.column
            reason = (
                row.parse_error.message
                if column is None
                else f"column {format_value(column)}: {row.parse_error.message}"
            )
            line_number = source.reader.get_line_number(line) if source.reader else line
            self.bad_rows.append(BadRow(source.file.path, line_number, row.text, reason))
        if parse_error:
            raise UserError(
                _format_source_error(parse_error, source, line_offset)
                + BAD_ROWS_HINT * (parse_error.is_bad_row and self._max_bad_rows == 0)
            )


def _format_source_error(parse_error: ParseError, source: Source, line_offset: int) -> str:
    if source.reader is None:  # a data frame or an array
        return format_parse_error(parse_error, source.file.path, uses_line_numbers=False)
    return source.reader.format_error(parse_error, source, line_offset)


class ParsableChunk(abc.ABC):
    """Consecutive lines of text, or rows of a typed file, that can be parsed in parts."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def parse(self, schema: Schema, lines: slice | None = None) -> ParsedChunk:
        """Parse `lines`, or the entire chunk if None. Line indices in errors are relative to the first parsed line."""

    @abc.abstractmethod
    def get_row_text(self, line: int) -> str:
        """Return the human-readable text of the row that starts at `line`."""

    def has_complete_rows(self, lines: slice) -> bool:
        """Return True if `lines` end at a row boundary, given that they start at one."""
        return True

    def get_recoverable_fields(self, line: int) -> Mapping[int, pa.Array]:
        """Return the fields of the unparsable row at `line` that can still be read, by column index."""
        return {}


def parse_skipping_bad_rows(schema: Schema, source: Source, chunk: ParsableChunk) -> ParsedChunk:
    """Parse `chunk`, filling each bad row with REJECTED_ROW_VALUE. May stop once `schema.max_bad_rows` is exceeded."""
    if schema.row_errors is not None:  # nested in another chunk, which collects the errors
        return chunk.parse(schema)
    try:
        parsed_chunk = _parse_collecting_errors(schema, chunk, None) if schema.max_bad_rows else chunk.parse(schema)
    except UnreadableInputError as error:
        line = error.parse_error.line_in_batch
        if line is None:
            raise
        if not schema.max_bad_rows:
            raise (error.mark_bad_row() if chunk.has_complete_rows(slice(line, line + 1)) else error) from None
        parsed_chunk = _concatenate_chunks(schema, source, _parse_incrementally(schema, chunk))
    return parsed_chunk


def collect_valid_rows[T](rows: Iterable[T | UnreadableInputError], options: ReadOptions) -> list[T]:
    """Return the rows for a schema sample. Raise an error in `rows`, unless --bad-rows is set and a row is valid."""
    valid_rows: list[T] = []
    first_error = None
    for row in rows:
        if not isinstance(row, UnreadableInputError):
            valid_rows.append(row)
        elif not options.bad_rows:
            raise row.mark_bad_row() if valid_rows else row
        else:
            first_error = first_error or row
        if len(valid_rows) == MAX_SCHEMA_SAMPLE_ROWS:
            break
    if first_error and not valid_rows:
        raise first_error
    return valid_rows


def format_row_fields(fields: Iterable[str]) -> str:
    """Return the text of a typed row, formatting only as many `fields` as fit in MAX_REJECTED_TEXT_LENGTH."""
    return ", ".join(islice(fields, MAX_REJECTED_TEXT_LENGTH // len(", ") + 2))


def _parse_incrementally(schema: Schema, chunk: ParsableChunk) -> list[ParsedChunk]:
    parts: list[ParsedChunk] = []
    start, line_count, rejected_count = 0, INITIAL_RETRY_LINES, 0
    pending_errors: list[UnreadableInputError] = []  # errors found at or after `start`, the nearest last
    while start < len(chunk) and rejected_count <= schema.max_bad_rows:
        next_bad_line = pending_errors[-1].parse_error.line_in_batch if pending_errors else None
        lines = slice(start, min(start + line_count, len(chunk)) if next_bad_line is None else next_bad_line)
        if next_bad_line == start:
            if not chunk.has_complete_rows(slice(start, start + 1)):  # after an unclosed quote, the next row is unknown
                raise pending_errors[-1]
            part = _build_rejected_chunk(schema, chunk, pending_errors.pop().parse_error, start)
            lines = slice(start, start + 1)
            line_count = INITIAL_RETRY_LINES
        elif lines.stop < len(chunk) and not chunk.has_complete_rows(lines):
            if pending_errors:  # the error is inside a quoted field
                raise pending_errors[-1]
            line_count += 1 + line_count // 8
            continue
        else:
            try:
                part, line_count = _parse_collecting_errors(schema, chunk, lines), 2 * line_count
            except UnreadableInputError as error:
                if error.parse_error.line_in_batch is None or start + error.parse_error.line_in_batch >= lines.stop:
                    raise error.shift_line(start) from None
                pending_errors.append(error.shift_line(start))
                continue
        parts.append(part)
        start, rejected_count = lines.stop, rejected_count + len(part.rejections)
    return parts


def _parse_collecting_errors(schema: Schema, chunk: ParsableChunk, lines: slice | None) -> ParsedChunk:
    row_errors: dict[int, ParseError] = {}
    parsed_chunk = chunk.parse(replace(schema, row_errors=row_errors), lines)
    if not row_errors:
        return parsed_chunk
    row_indices = sorted(row_errors)
    values, weights = parsed_chunk.values, None if parsed_chunk.weights is None else np.array(parsed_chunk.weights)
    if schema.sparse_width:
        values = mark_sparse_rows(values, row_indices, REJECTED_ROW_VALUE)
    else:
        values = np.array(values)
        values[row_indices] = REJECTED_ROW_VALUE
    if weights is not None:
        weights[row_indices] = np.nan
    rejected_rows = tuple(
        _build_rejected_row(chunk, row_errors[row_index].shift_line(lines.start if lines else 0))
        for row_index in row_indices
    )
    return parsed_chunk._replace(
        values=values, weights=weights, rejections=rejected_rows, rejected_indices=tuple(row_indices)
    )


def _build_rejected_chunk(schema: Schema, chunk: ParsableChunk, parse_error: ParseError, line: int) -> ParsedChunk:
    values = np.full((1, len(schema.columns)), REJECTED_ROW_VALUE, schema.dtype)
    if schema.sparse_width:
        values = build_marker_rows(1, REJECTED_ROW_VALUE, schema.sparse_width, schema.dtype)
    weights = None if schema.weight_column is None else np.full(1, np.nan)
    return ParsedChunk(
        values,
        weights,
        chunk.get_recoverable_fields(line),
        1,
        rejections=(_build_rejected_row(chunk, parse_error),),
        rejected_indices=(0,),
    )


def _build_rejected_row(chunk: ParsableChunk, parse_error: ParseError) -> RejectedRow:
    assert parse_error.line_in_batch is not None
    text = chunk.get_row_text(parse_error.line_in_batch)
    return RejectedRow(
        parse_error, text if len(text) <= MAX_REJECTED_TEXT_LENGTH else text[: MAX_REJECTED_TEXT_LENGTH - 3] + "..."
    )


def _concatenate_chunks(schema: Schema, source: Source, parts: Sequence[ParsedChunk]) -> ParsedChunk:
    starts = accumulate((len(part.values) for part in parts), initial=0)
    return ParsedChunk(
        np.concatenate([part.values for part in parts]),
        None
        if schema.weight_column is None
        else np.concatenate([part.weights for part in parts if part.weights is not None]),
        {
            i: _concatenate_column(parts, i, name in schema.typed_columns)
            for name, i in zip(schema.passthrough_columns, source.passthrough_indices)
            if i >= 0
        },
        sum(part.line_count for part in parts),
        sum(part.empty_line_count for part in parts),
        tuple(rejected_row for part in parts for rejected_row in part.rejections),
        tuple(start + row_index for start, part in zip(starts, parts) for row_index in part.rejected_indices),
    )


def _concatenate_column(parts: Sequence[ParsedChunk], index: int, is_typed: bool) -> pa.Array:
    arrays = [part.columns[index] if part.columns else pa.nulls(len(part.values), pa.string()) for part in parts]
    return pa.concat_arrays(arrays if is_typed else list(map(to_string_array, arrays)))
