"""Detection and parsing of vectors stored in one text field, such as `[1.5, 2]`, `(1.5,2)`, `1.5,2` or `1.5 2`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv
lazy import pyarrow.compute as pc

from mrkmeans.formats.arrow import from_numpy, from_strings, to_numpy
from mrkmeans.formats.readers.text.lines import collapse_spaces
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_value
from mrkmeans.formats.schema.values import DEFAULT_NUMBER_FORMAT, MISSING_TOKENS, build_number_pattern, is_number_like
from mrkmeans.options.read import ReadOptions, to_string_tuple
from mrkmeans.record import Record

BRACKETS = {"[": "]", "(": ")", "{": "}"}
HIVE_SEPARATOR = "\x02"
# The number of rows from which a column's vector format is detected.
FORMAT_SAMPLE_ROWS = 30
# Without brackets, fewer integers than this may be a phone number, a date or a list of codes.
MIN_INTEGER_VECTOR_WIDTH = 8
_NUMBER = re.compile(build_number_pattern(DEFAULT_NUMBER_FORMAT))
_VECTOR_PUNCTUATION = re.compile(r"[\[\x02,; ]")
_ELEMENT = re.compile(r"[^][(){}\x02,;\s]+")
_VECTOR_START = re.compile(r"[\[(] *[-+]?\d[-+\d.eE]*,?$")
_VECTOR_END = re.compile(r" *[-+]?\d[-+\d.eE]* *[\])]")
_SPARK_SPARSE = re.compile(r"\(\d+, ?\[[\d, ]*\], ?\[")


@dataclass(frozen=True)
class VectorFormat(Record):
    """The text notation of the vectors in one column."""

    prefix: str
    separator: str  # a space matches any sequence of whitespace
    suffix: str  # a bracket, a trailing separator, or ""
    width: int

    def split_elements(self, value: str) -> list[str]:
        content = value.strip().removeprefix(self.prefix).removesuffix(self.suffix)
        return content.split(None if self.separator == " " else self.separator)


def detect_vector_format(value: str, na_values: Sequence[str] = ()) -> VectorFormat | None:
    """Return the format of `value` if it is a list of numbers. A single number is a list only in square brackets."""
    value = value.strip()
    separator = next((candidate for candidate in HIVE_SEPARATOR + ",;" if candidate in value), " ")
    opening = value[:1] if value[:1] in BRACKETS else ""
    closing = BRACKETS.get(opening, separator if value.endswith(separator) else "")
    items = [item.strip() for item in VectorFormat(opening, separator, closing, 0).split_elements(value)]
    non_missing_items = [item for item in items if item not in MISSING_TOKENS and item not in na_values]
    if (
        value.endswith(closing)
        and non_missing_items
        and all(map(_NUMBER.match, non_missing_items))
        and (len(items) > 1 or opening == "[")
    ):
        return VectorFormat(opening, separator, closing, len(items))
    return None


def is_vector_value(value: str, na_values: Sequence[str]) -> bool:
    """Return True if `value`, in a vector column, is a vector (even null, empty or malformed) and not a column name."""
    value = value.strip()
    if value[:1] in BRACKETS and BRACKETS[value[0]] not in value:
        return True
    numeric_flags = [
        is_number_like(item) for item in _ELEMENT.findall(value) if item not in MISSING_TOKENS and item not in na_values
    ]
    return (
        numeric_flags[0] or 2 * sum(numeric_flags) > len(numeric_flags)
        if numeric_flags
        else value not in MISSING_TOKENS
    )


def has_key_and_vector(row: Sequence[str], delimiter: str) -> bool:
    """Return True if `row`, of two or more fields, shows that `delimiter` separates a key from a vector."""
    last_field = row[-1] or row[-2]
    vector_format = detect_vector_format(last_field)
    if delimiter == "\t":
        return bool(vector_format) or any(
            field_format.width > 2 for field_format in map(detect_vector_format, row) if field_format
        )
    return vector_format is not None and (
        vector_format.width > 2 or bool(vector_format.prefix) or last_field.count(".") > 1
    )


def detect_vector_columns(
    rows: Sequence[Sequence[str]], has_column_names: bool, options: ReadOptions
) -> dict[int, VectorFormat]:
    """Return the format of each vector column by column index. All `rows` must have the same length."""
    formats_by_index = {}
    columns = list(zip(*rows[:FORMAT_SAMPLE_ROWS]))
    if columns and not any(columns[-1]):  # the empty field after a trailing delimiter
        columns.pop()
    for index, column in enumerate(columns):
        if not _VECTOR_PUNCTUATION.search("".join(column)):
            continue
        na_values = to_string_tuple(options.na)
        values = [value for value in map(str.strip, column) if value not in MISSING_TOKENS and value not in na_values]
        format_counts = Counter(filter(None, (detect_vector_format(value, na_values) for value in values)))
        if not format_counts or 2 * sum(format_counts.values()) < len(values):
            continue
        vector_format, match_count = format_counts.most_common(1)[0]
        has_at_most_two_columns, is_last_column = len(columns) <= 2, index == len(columns) - 1
        # The field after a key always counts as a vector, so that inconsistent lengths raise an error.
        follows_key = (
            is_last_column and sum((has_at_most_two_columns, not has_column_names, vector_format.separator == ",")) >= 2
        )
        if 2 * sum(map(is_number_like, values)) > len(values) and not any(map(_is_unambiguous_vector, values)):
            is_vector = follows_key and options.decimal == "." and not options.thousands
        else:
            has_fractions = any("." in value for value in values)
            has_min_width = (
                vector_format.width >= (2 if has_at_most_two_columns else 3)
                if has_fractions
                else vector_format.width >= MIN_INTEGER_VECTOR_WIDTH
            )
            has_vector_syntax = bool(vector_format.prefix) or vector_format.separator == HIVE_SEPARATOR
            is_vector = follows_key or (2 * match_count >= len(values) and (has_vector_syntax or has_min_width))
        if is_vector:
            formats_by_index[index] = vector_format
    return formats_by_index


def _is_unambiguous_vector(value: str) -> bool:
    """Return True if `value` is a list, such as `10,-3`, that is not one number under any decimal separator."""
    return not is_number_like(value) and detect_vector_format(value) is not None


def reject_ambiguous_pairs(rows: Sequence[Sequence[str]], line: int) -> None:
    """Reject `key<TAB>10,10` without a header: the value may be two numbers, or one with a decimal comma."""
    values = [row[1] for row in rows if len(row) == 2 and row[1] not in MISSING_TOKENS]
    if (
        values
        and all(map(detect_vector_format, values))
        and not any("," in row[0] and is_number_like(row[0]) for row in rows)
    ):
        message = (
            f"{format_value(values[0])} could be a vector or one number. Pass --decimal . for a vector, or "
            "--decimal ',' or --thousands for one number."
        )
        raise UnreadableInputError(line, None, message)


def reject_unparsed_vectors(names: Sequence[str], rows: Sequence[Sequence[str]], line: int) -> None:
    """Reject vectors that would be read as text, because only some of a row's numbers would then be clustered."""
    for index, (name, value) in enumerate(zip(names, rows[0])):
        if _SPARK_SPARSE.match(value):
            cause = (
                "is a sparse vector in Spark's text format, which is not supported. Save the table as Parquet or libsvm"
            )
        elif all(_VECTOR_START.search(row[index]) and any(map(_VECTOR_END.match, row[index + 1 :])) for row in rows):
            cause = "starts a vector that contains the delimiter. Quote each vector, check --delimiter"
        else:
            continue
        raise UnreadableInputError(
            line, name, f"{format_value(value)} {cause}, or name the columns to cluster with --columns."
        )


def parse_vector_elements(
    values: pa.Array, vector_format: VectorFormat, missing_tokens: Sequence[str]
) -> list[np.ndarray] | None:
    """Return one array per element, or None unless all `values` match `vector_format`. Uses pyarrow's CSV parser."""
    offsets = np.frombuffer(values.buffers()[1], np.int32)[values.offset : values.offset + len(values) + 1]
    if not len(values) or np.diff(offsets).min() <= len(vector_format.prefix + vector_format.suffix):
        return None
    utf8_bytes = np.frombuffer(values.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]
    starts, stops = offsets[:-1] - offsets[0], offsets[1:] - offsets[0]
    utf8_bytes = utf8_bytes.copy() if vector_format.suffix else np.insert(utf8_bytes, stops, ord("\n"))
    for affix, positions, replacement in ((vector_format.prefix, starts, " "), (vector_format.suffix, stops - 1, "\n")):
        if affix:
            if (utf8_bytes[positions] != ord(affix)).any():
                return None
            utf8_bytes[positions] = ord(replacement)
    data = pa.py_buffer(collapse_spaces(utf8_bytes.tobytes()) if vector_format.separator == " " else utf8_bytes)
    names = list(map(str, range(vector_format.width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=vector_format.separator, quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.float64()), null_values=missing_tokens),
        )
    except pa.ArrowInvalid:
        return None
    return list(map(to_numpy, table.columns)) if len(table) == len(values) else None


def split_vector_elements(
    values: pa.Array, vector_format: VectorFormat, missing_tokens: Sequence[str]
) -> tuple[list[pa.Array], int]:
    """Return one string array per vector element, and the number of leading `values` that match `vector_format`.

    Each array contains the elements of those leading values only.
    """
    values = pc.utf8_trim_whitespace(values)
    is_missing = pc.is_in(values, from_strings([*missing_tokens, vector_format.prefix + vector_format.suffix]))
    is_enclosed = pc.and_(pc.starts_with(values, vector_format.prefix), pc.ends_with(values, vector_format.suffix))
    content = pc.utf8_slice_codeunits(values, len(vector_format.prefix), -1 if vector_format.suffix else None)
    content = pc.if_else(is_missing, pa.nulls(len(values), pa.string()), pc.utf8_trim_whitespace(content))
    lists = pc.split_pattern_regex(
        content, r"\s+" if vector_format.separator == " " else re.escape(vector_format.separator)
    )
    is_valid = to_numpy(is_missing) | (to_numpy(is_enclosed) & (to_numpy(lists.value_lengths()) == vector_format.width))
    valid_count = len(values) if is_valid.all() else int(is_valid.argmin())
    first_offsets = np.where(to_numpy(is_missing), np.nan, to_numpy(lists.offsets)[:-1])[:valid_count]
    return [
        lists.values.take(from_numpy(first_offsets + i).cast(pa.int64())) for i in range(vector_format.width)
    ], valid_count
