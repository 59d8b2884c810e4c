"""Detection of the title, the header and the column names of a delimited file, and of a final row of totals.

A spreadsheet's row of totals would be clustered as a data row if it were not detected.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence

from mrkmeans.formats.readers.text.dialect import DETECTION_COLUMNS, Dialect, FieldList, has_number, iter_csv_records
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_value
from mrkmeans.formats.schema.sample import generate_column_names
from mrkmeans.formats.schema.values import MISSING_TOKENS, is_mostly_numeric, parse_lenient_number

# A comment, Excel's `sep=;` or a Markdown fence.
_COMMENT_LINE = re.compile(r"#(?!N/A)|sep=|```")
# A number with a typo, such as 1.2o. It does not make its row a header.
_MISTYPED_NUMBER = re.compile(r"[-+]?\d[\d.,]*.[\d.,]*|.\d+[.,]\d+|\d*[.,]\d+.{2}")
_YEAR = re.compile(r"(19|20)\d\d")
# A first row of this many ascending years is a header. With fewer, it is one only below a title.
MIN_YEAR_COLUMNS = 3
# Up to this fraction of the values under such a header may look like years by chance.
MAX_YEAR_FRACTION = 0.1

_TOTAL = re.compile(r"\W*(grand total|totals?|sum)\W*", re.IGNORECASE)
_SUBTOTAL = re.compile(r"\b(sub)?totals?\b", re.IGNORECASE)
# The relative tolerance within which a value equals a column's sum.
SUM_TOLERANCE = 0.01
# The minimum ratio of a total to its column's sum. It is below 1, as rounded values may sum to more than their total.
MIN_TOTAL_TO_SUM_RATIO = 0.9
# Alternatively, the minimum ratio of a total to its column's largest magnitude. This detects mixed-sign totals.
MIN_TOTAL_TO_MAX_RATIO = 10


def find_common_field_count(rows: Sequence[FieldList]) -> int:
    """Return the most common field count among the rows that contain a number. On a tie, return the first."""
    field_counts = Counter(len(row) for row in [row for row in rows if has_number(row)] or rows)
    return field_counts.most_common(1)[0][0] if field_counts else 0


def find_numeric_fields(rows: Sequence[FieldList], field_count: int) -> list[int]:
    data_rows = [row for row in rows if len(row) == field_count and has_number(row)]
    return [i for i in range(min(field_count, DETECTION_COLUMNS)) if is_mostly_numeric([row[i] for row in data_rows])]


def find_header(
    rows: Sequence[FieldList], line_indices: Sequence[int], header_option: str
) -> tuple[FieldList | None, int]:
    """Return the header or None, and the index of the first data row. `header_option` is the value of --header."""
    field_count = find_common_field_count(rows)
    numeric_indices = find_numeric_fields(rows, field_count)

    def get_numeric_fields(row: FieldList) -> FieldList:
        return [row[index].strip() for index in numeric_indices if index < len(row)]

    def is_header_row(row: FieldList) -> bool:
        values = get_numeric_fields(row) or row
        name_tokens = [
            value for value in values if value not in MISSING_TOKENS and not _MISTYPED_NUMBER.fullmatch(value)
        ]
        return bool(name_tokens) and not has_number(values)

    def is_comment(row: FieldList) -> bool:
        return bool(_COMMENT_LINE.match(row[0])) and (
            len(row) != field_count or not has_number(get_numeric_fields(row))
        )

    start = next((index for index, row in enumerate(rows) if not is_comment(row)), len(rows) - 1)
    if header_option == "no":
        return None, start
    for index, row in enumerate(rows[start:], start):
        if len(row) == field_count and has_number(get_numeric_fields(row)):
            years = list(filter(None, get_numeric_fields(row)))
            if (index > start or len(years) >= MIN_YEAR_COLUMNS) and _are_year_names(
                years, list(map(get_numeric_fields, rows[index + 1 :]))
            ):
                return row, index + 1
            break
        # A header names every numeric column, except possibly the first (a saved index). A title does not.
        if is_header_row(row) and all(i < len(row) and row[i].strip() for i in numeric_indices if i):
            if len(row) != field_count and any(
                len(later_row) == field_count and is_header_row(later_row) for later_row in rows[index:]
            ):
                continue
            return row, index + 1
    first_row = rows[start]
    if start and not is_header_row(first_row):  # NumPy writes its header as a comment
        comment = [rows[start - 1][0].lstrip("# "), *rows[start - 1][1:]]
        comment = comment[1:] if len(comment) > field_count and not comment[0] else comment
        if len(comment) == field_count and is_header_row(comment):
            return comment, start
    if (
        header_option == "yes"
        or is_header_row(first_row)
        or (field_count > 2 and first_row == ["", *map(str, range(field_count - 1))])
    ):
        return first_row, start + 1
    if _is_ambiguous_header(get_numeric_fields(first_row), [get_numeric_fields(row) for row in rows[start + 1 :]]):
        message = (
            f"{format_value(','.join(first_row))} could be column names or data. Pass --header yes or --header no."
        )
        raise UnreadableInputError(line_indices[start], None, message)
    return None, start


def _are_year_names(first_row: FieldList, later_rows: Sequence[FieldList]) -> bool:
    """Return True if `first_row` contains ascending years, and `later_rows` have no column of years."""
    values = [value for row in later_rows for value in row if value]
    is_ascending = first_row == sorted(set(first_row)) and all(map(_YEAR.fullmatch, first_row))
    return (
        bool(first_row)
        and is_ascending
        and sum(map(bool, map(_YEAR.fullmatch, values))) < MAX_YEAR_FRACTION * len(values)
    )


def _is_ambiguous_header(first_row: FieldList, later_rows: Sequence[FieldList]) -> bool:
    """Return True if `first_row` is ascending integers, such as years or pandas' 0, 1, 2, and `later_rows` are not."""
    values = [value for row in later_rows for value in row]
    if not first_row or not values or not all(value.isdecimal() and len(value) <= 4 for value in first_row):
        return False
    if list(map(int, first_row)) != sorted(set(map(int, first_row))):
        return False
    if _are_year_names(first_row, later_rows):
        return True
    # With fewer rows or columns, data is too often ascending by chance.
    is_sequential = len(later_rows) >= 4 and (len(first_row) >= 3 or first_row == ["0", "1"])
    return is_sequential and not any(value.lstrip("-").isdecimal() for value in values)


def has_row_names(header: FieldList, rows: Sequence[FieldList], is_quoted: bool) -> bool:
    """Return True if each row starts with a row name that has no header field, as R's write.table writes it."""
    if not rows or any(len(row) != len(header) + 1 for row in rows) or not any(row[-1].strip() for row in rows):
        return False
    names = [row[0] for row in rows]
    is_sequential = len(header) > 1 and names == [str(number + 1) for number in range(len(rows))]
    return len(set(names)) == len(names) and (is_quoted or is_sequential or not is_mostly_numeric(names))


def has_word2vec_header(rows: Sequence[FieldList]) -> bool:
    """Return True if the first row is word2vec's vocabulary size and dimension."""
    if len(rows) < 2 or len(rows[0]) != 2 or not all(map(str.isdecimal, rows[0])):
        return False
    return (
        rows[0][1] == str(len(rows[1]) - 1) and len(rows[1]) > 2 and not is_mostly_numeric([row[0] for row in rows[1:]])
    )


def apply_names_option(names: Sequence[str], requested_names: Sequence[str]) -> tuple[str, ...]:
    """Return the column names, replaced by `requested_names` (--names) if that is set. Reject duplicate names."""
    non_empty_names = list(filter(None, names))
    if requested_names and len(requested_names) != len(non_empty_names):
        column_count_text = "1 column" if len(non_empty_names) == 1 else f"{len(non_empty_names):,} columns"
        raise UnreadableInputError(
            None,
            None,
            f"it has {column_count_text}, but --names gives {len(requested_names):,}. Pass one name per column.",
        )
    for name, count in Counter(requested_names or non_empty_names).most_common(1):
        if count > 1:
            message = f"it has {count} columns named {format_value(name)}. Pass --names with unique names."
            raise UnreadableInputError(None, None, message)
    return (*requested_names, *names[len(requested_names) :])


def build_column_names(header: FieldList | None, rows: Sequence[FieldList], field_count: int) -> tuple[str, ...]:
    """Return a name for each column: `Unnamed: i` for an empty name, as in pandas; "" after a trailing delimiter."""
    header_names = [name.strip() for name in header] if header else [""] * field_count
    used_count = field_count
    while used_count > 1 and not header_names[used_count - 1] and not any(row[used_count - 1].strip() for row in rows):
        used_count -= 1
    names = (
        [name or f"Unnamed: {i}" for i, name in enumerate(header_names)]
        if header
        else generate_column_names(field_count)
    )
    return (*names[:used_count], *[""] * (field_count - used_count))


def reject_totals_row(text: str, first_data_index: int, last_line: str, is_complete: bool, dialect: Dialect) -> None:
    """Raise UnreadableInputError if `last_line` is probably a row of totals.

    `text` is the start of the file, or all of it if `is_complete`. Its data starts at record `first_data_index`.
    """
    last_row = next((fields for _, _, fields in iter_csv_records(last_line, dialect)), [""])
    if not _TOTAL.fullmatch(last_row[0]):
        return
    preceding_rows = [fields for _, _, fields in iter_csv_records(text, dialect)][first_data_index:-1]
    if any(row[0] == last_row[0] for row in preceding_rows):  # the label is a category value
        return
    rows = [row for row in preceding_rows if not _SUBTOTAL.search(row[0])]
    total_candidates = []  # (the last row's value, the preceding values)
    for index, value in enumerate(last_row):
        total = parse_lenient_number(value, dialect)
        numbers = [parse_lenient_number(row[index], dialect) for row in rows if index < len(row)]
        numbers = list(filter(math.isfinite, numbers))
        if math.isfinite(total) and any(numbers):
            total_candidates.append((total, numbers))
    # One outlying total is sufficient, because the other columns may contain averages.
    # A sum within the range of its column's values may be a coincidence, so in that case every column must match.
    if any(_is_outlying_total(*candidate, is_complete) for candidate in total_candidates) or (
        is_complete and total_candidates and all(_is_column_sum(*candidate) for candidate in total_candidates)
    ):
        message = (
            f"the last line, {format_value(last_line)}, looks like a row of totals. "
            "Remove it or, if it is a data row, pass --last-row data."
        )
        raise UnreadableInputError(None, None, message)


def _is_outlying_total(total: float, numbers: list[float], is_complete: bool) -> bool:
    """Return True if `total` exceeds all `numbers` in magnitude, and is near their sum or far above their maximum."""
    magnitudes = list(map(abs, numbers))
    is_large = abs(total) >= min(MIN_TOTAL_TO_SUM_RATIO * sum(magnitudes), MIN_TOTAL_TO_MAX_RATIO * max(magnitudes))
    return abs(total) > max(magnitudes) and (is_large or (is_complete and _is_column_sum(total, numbers)))


def _is_column_sum(total: float, numbers: list[float]) -> bool:
    """Return True if `numbers` sum to `total`, or to twice `total`, as they do if they include subtotals."""
    return any(math.isclose(multiplier * total, sum(numbers), rel_tol=SUM_TOLERANCE) for multiplier in (1, 2))
