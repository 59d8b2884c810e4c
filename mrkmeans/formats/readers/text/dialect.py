"""The dialect of a delimited file: its delimiter, quoting and number format.

This module detects the dialect, splits text into records, and normalizes CSV variants line by line into standard CSV. A
*record* is the fields of one row. It occupies one line, unless a quoted field contains a line break.
"""

import csv
import io
import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice

from mrkmeans.formats.readers.text.lines import MAX_LINE_BYTES, WHITESPACE_CHARACTERS, count_line_ends, count_lines
from mrkmeans.formats.readers.text.vectors import detect_vector_format, has_key_and_vector
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_value
from mrkmeans.formats.schema.values import MISSING_TOKENS, NumberFormat, build_number_pattern, is_number_like
from mrkmeans.options.read import (
    ReadOptions,
    get_quote_character,
    get_string_column_names,
    parse_separator,
    to_string_tuple,
)
from mrkmeans.record import Record

_KEY_AND_VECTOR = re.compile(r'[^\s,\["]+?([, ] *[\[(])(.*)')

FieldList = list[str]

# In order of preference: a character that is rare inside values is more likely to be the delimiter.
DELIMITERS = "\t;|, "
HIVE_DELIMITER = "\x01"
# For a file with one column of text, in which commas and tabs are ordinary characters.
NO_DELIMITER = "\x1f"
# The rows and columns used to detect the dialect and the header: several times the longest typical title.
DETECTION_ROWS = 60
DETECTION_COLUMNS = 200
_DECIMAL_NUMBER = re.compile(r"[-+]?\d*\.\d+([eE][-+]?\d+)?")
_GROUPED_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")

csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_BYTES))


@dataclass(frozen=True)
class Dialect(NumberFormat, Record):
    delimiter: str = ","  # a space matches any sequence of spaces and tabs
    skip_initial_space: bool = False  # spaces follow each delimiter
    quote: str = '"'  # "" if no field is quoted
    rejects_stray_quotes: bool = True  # --quote is unset, so a probable stray quote is rejected
    rejects_ambiguous_points: bool = False  # the first rows have only integers, so a later 65.000 is ambiguous
    escape: str = ""  # the value of --escape
    tuple_brackets: str = ""  # "()" or "[]", if each line is a tuple in those
    vector_start: str = ""  # the text from a key's end through its vector's bracket; read as a tab and that bracket


def normalize_to_csv(data: bytes, dialect: Dialect) -> bytes:
    """Convert `data` to standard CSV, preserving the number of lines."""
    if dialect.tuple_brackets:
        data = strip_tuple_brackets(data, dialect.tuple_brackets)
    if start := dialect.vector_start.encode():
        data = data.replace(start, b"\t" + start[-1:])
    if dialect.escape:
        return escape_null_tokens(data) if dialect.escape == "\\" else data
    return convert_backslash_quotes(data, dialect.delimiter) if dialect.quote == '"' else data


def iter_csv_records(text: str, dialect: Dialect) -> Iterator[tuple[int, int, list[str]]]:
    """Yield (start line, exclusive end line, fields) for each non-empty record.

    In a file with a single text column, `""` is not empty. A record with an unclosed quote ends one line after the
    text.
    """
    text += "\r\n" if text.endswith(("\r", "\n")) else "\n\n"
    stream = io.StringIO(text, newline="")
    lines: Iterator[str] = stream
    is_space_delimited = dialect.delimiter == " "
    if is_space_delimited:
        lines = (line.replace("\t", " ").strip(" \r\n") + "\n" for line in lines)
    reader = csv.reader(
        lines,
        delimiter=dialect.delimiter,
        skipinitialspace=is_space_delimited or dialect.skip_initial_space,
        quotechar=dialect.quote or None,
        escapechar=dialect.escape or None,
        quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
    )
    empty_lines_pattern = re.compile(rf"[{WHITESPACE_CHARACTERS}{re.escape(dialect.delimiter)}]*[\r\n]")
    line = skipped_count = 0
    for fields in reader:
        next_line = reader.line_num + skipped_count
        if (
            any(map(str.strip, fields))
            or next_line > line + 1
            or (fields == [""] and dialect.delimiter == NO_DELIMITER)
        ):
            yield line, next_line, fields
        elif empty_lines := empty_lines_pattern.match(text, stream.tell()):  # skip the following empty lines at once
            stream.seek(empty_lines.end())
            skipped_count += count_line_ends(empty_lines[0].encode())
        line = reader.line_num + skipped_count


def split_physical_lines(text: str) -> list[str]:
    """Return the lines as `iter_csv_records` counts them, including their terminators."""
    return io.StringIO(text, newline="").readlines()


def has_number(row: FieldList) -> bool:
    return any(map(is_number_like, row))


def detect_dialect(text: str, options: ReadOptions) -> Dialect:
    """Detect the dialect of a file that starts with `text`. `resolve_decimal_separator` completes it."""
    thousands = parse_separator(options.thousands) or ""
    decimal = parse_separator(options.decimal) or ("," if thousands == "." else ".")
    escape = options.escape or ""
    rejects_stray_quotes = options.quote is None and not escape
    dialect = Dialect(
        decimal, thousands, quote=get_quote_character(options), rejects_stray_quotes=rejects_stray_quotes, escape=escape
    )
    lines = [line[0] for line in islice(re.finditer(r"[^\r\n]+", text), DETECTION_ROWS)]
    body_lines = lines[len(lines) // 2 :]
    if delimiter := parse_separator(options.delimiter):
        dialect = replace(dialect, delimiter=delimiter)
    elif _is_majority(HIVE_DELIMITER in line for line in body_lines):
        dialect = replace(dialect, delimiter=HIVE_DELIMITER)
    elif delimiter := _detect_header_delimiter(lines, dialect, options):
        dialect = replace(dialect, delimiter=delimiter)
    elif _is_majority(_is_single_vector(line) for line in body_lines):
        dialect = replace(dialect, delimiter="\t")
    elif tuple_dialect := _detect_tuple_dialect(body_lines, dialect):
        dialect = tuple_dialect
    else:
        dialect = replace(dialect, delimiter=_detect_delimiter(text, dialect))
    is_unquoted = dialect.delimiter == HIVE_DELIMITER or (dialect.delimiter == " " and are_word_vectors(lines))
    if is_unquoted and options.quote is None:
        dialect = replace(dialect, quote="", rejects_stray_quotes=False)
    second_fields = [row[1] for row in _sample_body_rows(text, dialect) if len(row) > 1 and row[1]]
    return replace(
        dialect, skip_initial_space=bool(second_fields) and all(value.startswith(" ") for value in second_fields)
    )


def _detect_header_delimiter(lines: Sequence[str], dialect: Dialect, options: ReadOptions) -> str | None:
    """Return the delimiter with which the first line has the columns of --text or --categories, or None.

    The other lines are ignored, because documents may contain any delimiter.
    """
    if not (names := get_string_column_names(options)) or not lines:
        return None
    if len(to_string_tuple(options.names)) == 1:
        return NO_DELIMITER
    for delimiter in (NO_DELIMITER, *DELIMITERS.replace(" ", "").replace(dialect.quote, "")):
        for _, _, fields in iter_csv_records(lines[0], replace(dialect, delimiter=delimiter, skip_initial_space=True)):
            if names.issubset(map(str.strip, fields)):
                return delimiter
    # If the first line is one token and no line contains the column name, it is a header with a different name, which
    # the error message should quote.
    is_single_name = options.text is not None and not options.names and set(lines[0]).isdisjoint(DELIMITERS)
    return NO_DELIMITER if is_single_name and not any(str(options.text) in line for line in lines) else None


def _is_single_vector(line: str) -> bool:
    """Return True if `line` is one vector. A tuple is not: its items are fields, because the first may be a key."""
    return bool(re.search(r"^ *[\[({]|\x02", line) and not detect_tuple_brackets(line) and detect_vector_format(line))


def _detect_tuple_dialect(lines: Sequence[str], dialect: Dialect) -> Dialect | None:
    """Return the dialect if `lines` are printed tuples or (key, vector) pairs, otherwise None."""
    brackets = next(
        (pair for pair in ("()", "[]") if _is_majority(detect_tuple_brackets(line) == pair for line in lines)), ""
    )
    vector_starts = [detect_vector_start(line[1:-1] if brackets else line) for line in lines]
    if _is_majority(vector_starts):
        return replace(
            dialect, delimiter="\t", tuple_brackets=brackets, vector_start=max(vector_starts, key=vector_starts.count)
        )
    return replace(dialect, delimiter=",", tuple_brackets=brackets) if brackets else None


def are_word_vectors(lines: Sequence[str]) -> bool:
    """Return True if each line is a token and its numbers, as in word2vec and GloVe, where a quote is a token."""
    rows = [line.split(" ", 1) for line in lines]
    has_quoted_tokens = any(re.fullmatch(r'".+"', row[0]) for row in rows)
    return not has_quoted_tokens and all(
        len(row) == 2 and _are_numbers(row[1].split()[:DETECTION_COLUMNS]) for row in rows
    )


def _are_numbers(values: Sequence[str]) -> bool:
    return all(value in MISSING_TOKENS or is_number_like(value) for value in values)


def _is_majority(conditions: Iterable[object]) -> bool:
    flags = list(map(bool, conditions))
    return 2 * sum(flags) > len(flags)


def resolve_decimal_separator(
    dialect: Dialect, options: ReadOptions, rows: Sequence[FieldList], line_indices: Sequence[int]
) -> Dialect:
    """Return `dialect` with the decimal separator of `rows`, unless the options or the delimiter determine it."""
    if options.decimal or dialect.thousands in (",", "."):
        return dialect
    if dialect.delimiter != ",":
        dialect = replace(dialect, decimal=_detect_decimal_separator(rows, line_indices))
    if dialect.decimal != "." or dialect.thousands:
        return dialect
    columns = [[value.strip() for value in column] for column in zip(*rows)]
    # A fraction that cannot be a grouped integer, such as 0.5, shows that the point is a decimal separator.
    has_fractions = [
        any(_DECIMAL_NUMBER.fullmatch(value) and not _GROUPED_THOUSANDS.fullmatch(value) for value in column)
        for column in columns
    ]
    for column in compress(columns, map(operator.not_, has_fractions)):
        grouped_values = list(filter(_GROUPED_THOUSANDS.fullmatch, column))
        integers = [value.lstrip("-") for value in column if re.fullmatch(r"-?[1-9]\d*", value)]
        if not grouped_values or any(len(value) > 3 for value in integers):
            continue
        # A program that prints 850 without decimals does not print 65.000 with trailing zeros.
        has_inconsistent_decimals = integers and any(value.endswith("0") for value in grouped_values)
        # In locales where points separate thousands, the delimiter is usually a semicolon and never a comma.
        is_likely_grouped = dialect.delimiter == ";" or (integers and dialect.delimiter != ",")
        if has_inconsistent_decimals or (is_likely_grouped and not any(has_fractions)):
            raise create_ambiguous_point_error(line_indices[column.index(grouped_values[0])], grouped_values[0])
    return replace(
        dialect,
        rejects_ambiguous_points=not any(_DECIMAL_NUMBER.fullmatch(value) for column in columns for value in column),
    )


def create_ambiguous_point_error(line: int, value: str) -> UnreadableInputError:
    return UnreadableInputError(
        line, None, f"the point in {format_value(value)} is ambiguous. Pass --thousands '.' or --decimal '.'."
    )


def _sample_body_rows(text: str, dialect: Dialect) -> list[FieldList]:
    """Return the second half of the first DETECTION_ROWS rows, which is unlikely to contain a title or header."""
    rows = [fields[:DETECTION_COLUMNS] for _, _, fields in islice(iter_csv_records(text, dialect), DETECTION_ROWS)]
    return rows[len(rows) // 2 :]


def _detect_delimiter(text: str, dialect: Dialect) -> str:
    def score_delimiter(delimiter: str, quote: str) -> tuple[bool, bool, bool, bool]:
        """Return four criteria in order of priority, each True if `delimiter` meets it.

        It yields a key and a vector; it yields only numbers; it yields some numbers; it splits the rows. A space never
        meets the last criterion, because it also splits any sentence.
        """
        candidate_dialect = replace(dialect, delimiter=delimiter, skip_initial_space=True, quote=quote)
        rows = _sample_body_rows(text, candidate_dialect) if delimiter in text else []
        split_rows = [row for row in rows if len(row) > 1]
        if 2 * len(split_rows) < max(len(rows), 1):
            return False, False, False, False
        is_keyed = delimiter != " " and _is_majority(has_key_and_vector(row, delimiter) for row in split_rows)
        numeric_row_count = sum(
            has_number(row) or any(field[:1] in "[(" and detect_vector_format(field) for field in row)
            for row in split_rows
        )
        return is_keyed, all(map(_are_numbers, split_rows)), 2 * numeric_row_count >= len(split_rows), delimiter != " "

    # If the options declare commas within numbers, a line such as 1,5 is one number and not two.
    is_single_number = re.match(build_number_pattern(dialect), text.rstrip().rpartition("\n")[2])
    candidates = "\t;|" if is_single_number and "," in (dialect.decimal, dialect.thousands) else DELIMITERS
    candidates = candidates.replace(dialect.thousands, "") if is_single_number else candidates
    candidates = candidates.replace(dialect.quote, "")
    scores = {candidate: score_delimiter(candidate, dialect.quote) for candidate in candidates}
    if dialect.rejects_stray_quotes and not any(has_numbers for _, _, has_numbers, _ in scores.values()):
        # A stray quote near the start may have merged all rows into one field, so also try without quoting.
        scores = {candidate: max(scores[candidate], score_delimiter(candidate, "")) for candidate in candidates}
    best_delimiter = max(scores, key=scores.__getitem__)
    if any(scores[best_delimiter]):
        return best_delimiter
    return "," if "," in candidates else ";" if ";" in candidates else "\t"  # the file has one column


def _detect_decimal_separator(rows: Sequence[FieldList], line_indices: Sequence[int]) -> str:
    """Return the separator that comes last in most numbers, ignoring ambiguous ones such as 1,234 and 1.234."""
    if not any("," in value for row in rows for value in row):
        return "."
    separator_counts: Counter[str] = Counter()
    first_ambiguous = None
    for line, row in zip(line_indices, rows):
        for value in filter(is_number_like, row):
            separator = max(",.", key=value.rfind)
            if re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", value.strip()):
                first_ambiguous = first_ambiguous or (separator == "," and (line, value))
            elif value.count(separator) == 1:
                separator_counts[separator] += 1
    if first_ambiguous and not separator_counts:
        message = (
            f"the comma in {format_value(first_ambiguous[1])} is ambiguous. Pass --decimal ',' or --thousands ','."
        )
        raise UnreadableInputError(first_ambiguous[0], None, message)
    return "," if separator_counts[","] > separator_counts["."] else "."


def detect_tuple_brackets(line: str) -> str:
    """Return the brackets of a Pig or Spark tuple, such as `(u7,1.5,2.5)` or `[7,[1.5,2.5]]`, or "" otherwise."""
    brackets = line[:1] + line[-1:]
    is_enclosed = brackets in ("()", "[]") and brackets[1] not in line[1:-1].partition(brackets[0])[0]
    return brackets if is_enclosed and "," in line and "\t" not in line else ""


def strip_tuple_brackets(data: bytes, brackets: str) -> bytes:
    opening, closing = (bracket.encode() for bracket in brackets)
    line_pattern = rb"(?<![^\r\n])\%b(%%b)\%b(?![^\r\n])" % (opening, closing)
    if re.search(rb"\%b[, ]*\%b" % (opening, closing), data):  # a row of nulls must not become an empty line
        data = re.sub(line_pattern % rb"[, ]*", rb"%bnull\1%b" % (opening, closing), data)
    if data.startswith(opening) and data.endswith(closing + b"\n") and b"\t" not in data:
        stripped_data = data[1:-2].replace(closing + b"\n" + opening, b"\n") + b"\n"  # fast path: all lines are tuples
        if len(data) - len(stripped_data) == 2 * count_lines(data):
            return stripped_data
    # A line truncated inside its last number still has all its fields, so append a marker that fails to parse.
    data = re.sub(rb"(?<![^\r\n])\%b[^\r\n\%b]*(?![^\r\n])" % (opening, closing), rb"\g<0> <truncated>", data)
    return re.sub(line_pattern % rb"[^\t\r\n]*", rb"\1", data)


def detect_vector_start(line: str) -> str:
    """Return the text that starts an unquoted vector, such as `,[` in `7,[1.5,2.5]`, or "" if there is none."""
    match = _KEY_AND_VECTOR.fullmatch(line)
    return match[1] if match and match[1][0] in match[2] and detect_vector_format(match[1][-1] + match[2]) else ""


def convert_backslash_quotes(data: bytes, delimiter: str) -> bytes:
    r"""Convert Spark's escaped quotes, `\"`, to `""` on each line that is well formed only with backslash escapes.

    A standard line such as `"C:\temp\",1` is not changed.
    """
    if b"\\" not in data or b'\\"' not in data:
        return data
    delimiter_pattern = re.escape(delimiter.encode())
    standard, escaped_pattern = rb'"[^"]*(?:""[^"]*)*"', rb'"[^"\\]*(?:\\.[^"\\]*)*"'
    field_patterns = (
        rb'(?:%b|[^"%b]*)' % (quoted_pattern, delimiter_pattern) for quoted_pattern in (standard, escaped_pattern)
    )
    is_standard, is_escaped = (
        re.compile(rb"%b(?:%b%b)*" % (field, delimiter_pattern, field)).fullmatch for field in field_patterns
    )

    def convert_field(field: re.Match[bytes]) -> bytes:
        return re.sub(rb'\\(["\\])', lambda match: match[1].replace(b'"', b'""'), field[0])

    def convert_line(line: bytes) -> bytes:
        stripped_data = line.rstrip(b"\r\n")
        return (
            re.sub(escaped_pattern, convert_field, line)
            if is_escaped(stripped_data) and not is_standard(stripped_data)
            else line
        )

    return b"".join(convert_line(line) if b'\\"' in line else line for line in data.splitlines(keepends=True))


def escape_null_tokens(data: bytes) -> bytes:
    r"""Escape `\N`, the null of Hive and MySQL, which a parser with backslash escapes would read as `N`."""
    return b"\\\\".join(part.replace(b"\\N", b"\\\\N") for part in data.split(b"\\\\"))
