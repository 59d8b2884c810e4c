"""Detection of stray quotes, which would merge rows into one field or drop characters.

Hive, many TSV writers and hand-edited files do not quote fields, so a text field may start with a literal quote. A CSV
parser then reads up to the next quote, however many rows later. Unless --quote is set, a record with evidence of this
is rejected.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from mrkmeans.formats.readers.text.dialect import DETECTION_ROWS, Dialect, FieldList, has_number, split_physical_lines
from mrkmeans.formats.readers.text.header import find_common_field_count, find_numeric_fields
from mrkmeans.formats.readers.text.lines import find_last_line_end
from mrkmeans.formats.readers.text.vectors import detect_vector_format
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_value
from mrkmeans.formats.schema.values import MISSING_TOKENS, is_number_like

QUOTE_NONE_HINT = "If quotes are ordinary characters in this file, pass --quote none."


@dataclass(frozen=True)
class RowShape:
    """The field count and the numeric fields of a table's rows."""

    field_count: int  # excluding empty fields after a trailing delimiter
    numeric_indices: Sequence[int]  # ascending

    def count_matching_lines(self, lines: Sequence[str], dialect: Dialect) -> int:
        """Return the number of `lines` that match this shape.

        Extra delimiters make a line weaker evidence. If there are any, prose such as `London, 4, UK` is not counted.
        """
        matching_lines = [line for line in lines if self._matches_line(line, dialect)]
        has_extra_fields = any(any(split_ignoring_quotes(line, dialect)[self.field_count :]) for line in matching_lines)
        if has_extra_fields and dialect.delimiter == "," and not dialect.skip_initial_space:
            matching_lines = [line for line in matching_lines if "," in line.replace(", ", "")]
        return len(matching_lines)

    def _matches_line(self, line: str, dialect: Dialect) -> bool:
        """Return True if `line` has numbers at `numeric_indices`.

        An unquoted text field may contain delimiters, which shift the following fields to the right.
        """
        fields = split_ignoring_quotes(line, dialect)
        extra_count = len(fields) - self.field_count
        if extra_count < 0 or not any(fields) or not self.numeric_indices:
            return False
        values = list(takewhile(_may_be_number, (fields[index] for index in self.numeric_indices)))
        values += [fields[index + extra_count] for index in self.numeric_indices[len(values) :]]
        if values == [""] and dialect.delimiter == ",":  # a line of prose often ends in a comma
            return False
        return all(map(_may_be_number, values))


def _may_be_number(value: str) -> bool:
    return value in MISSING_TOKENS or is_number_like(value) or detect_vector_format(value) is not None


def split_ignoring_quotes(line: str, dialect: Dialect) -> list[str]:
    """Split `line` at every delimiter, and strip spaces and quotes from the fields."""
    fields = line.split(None if dialect.delimiter == " " else dialect.delimiter)
    return [field.strip().strip(dialect.quote) for field in fields]


def has_quotes(data: bytes, dialect: Dialect) -> bool:
    return bool(dialect.quote) and dialect.quote.encode() in data


def has_escapes(data: bytes, dialect: Dialect) -> bool:
    return bool(dialect.escape) and dialect.escape.encode() in data


def _compile_quoted_field_pattern(dialect: Dialect) -> re.Pattern[bytes]:
    """Compile a pattern for a quoted field, closed or not. Group 1 is the start of any text after its closing quote."""
    quote, terminators = re.escape(dialect.quote.encode()), re.escape(_get_field_terminators(dialect))
    # A quote is special only at the start of a field; elsewhere, as in 5" disk, it is a literal character.
    opening_quote = (
        rb"(?<![^%b]) *%b" % (terminators, quote)
        if dialect.skip_initial_space
        else rb"%b(?<![^%b]%b)" % (quote, terminators, quote)
    )
    content = rb"[^%b]*(?:%b%b[^%b]*)*" % (quote, quote, quote, quote)
    trailing_text = rb"([^%b])?" % terminators if dialect.delimiter == " " else rb"( *[^ %b])?" % terminators
    return re.compile(opening_quote + content + quote + b"?" + trailing_text)


def find_unquoted_line_end(data: bytes, boundary: int, dialect: Dialect) -> int:
    """Return the last line end, up to `boundary`, that is neither escaped nor inside a quoted field."""
    if has_escapes(data, dialect):
        data = re.sub(re.escape(dialect.escape.encode()) + rb"(?s:.)", b"__", data)
        boundary = find_last_line_end(data, boundary)
    if not has_quotes(data, dialect):
        return boundary
    for start, stop in reversed([field.span() for field in _compile_quoted_field_pattern(dialect).finditer(data)]):
        if stop < boundary:
            break
        if start < boundary:
            boundary = find_last_line_end(data, start)
    return boundary


def has_text_after_quote(data: bytes, dialect: Dialect) -> bool:
    """Return True if a field continues after its closing quote, as in `"Best" buy`. Parsers drop such quotes."""
    if not has_quotes(data, dialect) or _are_quotes_balanced(data, dialect):
        return False
    return any(_compile_quoted_field_pattern(dialect).findall(data))


def detect_stray_quote(
    line: int, lines: Sequence[str], dialect: Dialect, shape: RowShape, min_row_count: int = 2
) -> UnreadableInputError | None:
    """Return an error if the record in `lines` is malformed, or if at least `min_row_count` lines match `shape`.

    In a valid record one line may match: the first if the quoted field is the row's last, and the last if the quoted
    field is the row's first.
    """
    if len(lines) >= min_row_count and shape.count_matching_lines(lines, dialect) >= min_row_count:
        if len(lines) > 1:
            cause = f"encloses the next {len(lines) - 1:,} line(s), which look like rows"
        else:
            cause = "encloses a delimiter, so the row has too few fields"
    elif has_text_after_quote("".join(lines).encode(), dialect):
        cause = "closes in the middle of a field" + (f", within {len(lines):,} lines" if len(lines) > 1 else "")
    else:
        return None
    message = (
        f"a quote ({dialect.quote}) in {format_value(lines[0].strip())} {cause}. {QUOTE_NONE_HINT} "
        f"If they do enclose fields, pass --quote '{dialect.quote}'."
    )
    return UnreadableInputError(line, None, message)


def reject_stray_quotes(
    text: str, records: Sequence[tuple[int, int, FieldList]], is_complete: bool, dialect: Dialect
) -> None:
    """Check a file's first `records`. Tasks check every row, but a stray quote here would break header detection."""
    multiline_records = [record for record in records if record[1] > record[0] + 1]
    if not multiline_records:
        return
    lines = split_physical_lines(text)
    rows = [fields for line, next_line, fields in records if next_line == line + 1 and has_number(fields)]
    if len(rows) <= len(multiline_records):
        rows = [split_ignoring_quotes(line, dialect) for line in lines[:DETECTION_ROWS]]
    field_count = find_common_field_count(rows)
    shape = RowShape(field_count, find_numeric_fields(rows, field_count))
    for line, next_line, fields in multiline_records:
        if is_complete and next_line > len(lines):
            raise make_unclosed_quote_error(line, dialect)
        # A header or a title has no numbers, so none of its lines should match the row shape.
        min_row_count = 2 if has_number(fields) else 1
        record_lines = lines[line:next_line]
        if len(fields) <= field_count and (
            error := detect_stray_quote(line, record_lines, dialect, shape, min_row_count)
        ):
            raise error


def make_unclosed_quote_error(line: int, dialect: Dialect) -> UnreadableInputError:
    message = f"a quote ({dialect.quote}) opens in this row and is never closed. Close it. {QUOTE_NONE_HINT}"
    return UnreadableInputError(line, None, message)


def _get_field_terminators(dialect: Dialect) -> bytes:
    return b"\r\n" + (b" \t" if dialect.delimiter == " " else dialect.delimiter.encode())


def _are_quotes_balanced(data: bytes, dialect: Dialect) -> bool:
    """Return True if quotes alternately open and close fields, or are doubled. This is a fast check for valid CSV."""
    utf8_bytes = np.frombuffer(data, np.uint8)
    quote_offsets = np.flatnonzero(utf8_bytes == ord(dialect.quote))
    is_allowed = np.zeros(256, bool)
    is_allowed[list(_get_field_terminators(dialect) + dialect.quote.encode())] = True
    # At either end of the data, clipping selects the quote itself.
    preceding_bytes, following_bytes = (
        utf8_bytes.take(quote_offsets[::2] - 1, mode="clip"),
        utf8_bytes.take(quote_offsets[1::2] + 1, mode="clip"),
    )
    return bool(is_allowed.take(preceding_bytes).all() and is_allowed.take(following_bytes).all())
