"""Parsing of string columns as numbers. It is slower than pyarrow's parsers, but identifies the invalid value."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mrkmeans.formats.arrow import from_strings, to_numpy, to_string_array
from mrkmeans.formats.readers.batch import reject_invalid_values, split_values_and_weights, validate_dense_values
from mrkmeans.formats.schema.parse_errors import UnreadableInputError
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.schema.values import (
    BOOLEAN_DIGITS,
    DEFAULT_NUMBER_FORMAT,
    MISSING_TOKENS,
    NumberFormat,
    build_number_pattern,
    format_invalid_number_message,
    get_thousands_separators,
)


def parse_numeric_columns(
    schema: Schema,
    columns: Sequence[pa.Array | np.ndarray],
    row_count: int,
    get_line_index: Callable[[int], int] = int,
    number_format: NumberFormat = DEFAULT_NUMBER_FORMAT,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return validated values and weights from string or numeric `columns`, in `Source.numeric_slot_indices` order."""
    string_indices = [index for index, column in enumerate(columns) if not isinstance(column, np.ndarray)]
    if not string_indices:
        return validate_dense_values(schema, *split_values_and_weights(schema, columns, row_count), get_line_index)
    names, boolean_columns = (*schema.columns, schema.weight_column), set(schema.boolean_columns)
    strings = pa.concat_arrays(
        [
            _convert_booleans_to_digits(to_string_array(columns[i]))
            if names[i] in boolean_columns
            else to_string_array(columns[i])
            for i in string_indices
        ]
    )
    numbers, is_invalid = (
        part.reshape(len(string_indices), row_count) for part in parse_floats(strings, number_format, schema.na_values)
    )
    numbers_by_index = dict(zip(string_indices, numbers))
    values, weights = split_values_and_weights(
        schema, [numbers_by_index.get(i, column) for i, column in enumerate(columns)], row_count
    )

    def make_error(row_index: int, string_column_index: int) -> UnreadableInputError:
        return UnreadableInputError(
            get_line_index(row_index),
            names[string_indices[string_column_index]],
            format_invalid_number_message(strings[string_column_index * row_count + row_index].as_py(), number_format),
        )

    if is_invalid.any():
        # A preceding row may have a missing value. Report the first error, so that the message does not depend on the
        # input splits.
        row_index = int(is_invalid.any(axis=0).argmax())
        validate_dense_values(
            schema, values[:row_index], None if weights is None else weights[:row_index], get_line_index
        )
        reject_invalid_values(schema, is_invalid.T, make_error)
    return validate_dense_values(schema, values, weights, get_line_index)


def _convert_booleans_to_digits(strings: pa.Array) -> pa.Array:
    for literal, digit in BOOLEAN_DIGITS.items():
        strings = pc.replace_substring_regex(strings, rf"(?i)^\s*{literal}\s*$", digit)
    return strings


def parse_floats(
    strings: pa.Array, number_format: NumberFormat, na_values: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each string's number or NaN, and a mask of the strings that are neither numbers nor missing values."""
    strings = pc.utf8_trim_whitespace(strings)
    is_number = pc.match_substring_regex(strings, build_number_pattern(number_format))
    is_missing = pc.is_in(strings, from_strings([*MISSING_TOKENS, *na_values, None]))
    is_invalid = pc.invert(pc.or_kleene(is_number, is_missing))
    strings = pc.if_else(is_number, strings, pa.nulls(len(strings), pa.string()))
    for separator in get_thousands_separators(number_format):
        strings = pc.replace_substring(strings, separator, "")
    if number_format.decimal != ".":
        strings = pc.replace_substring(strings, number_format.decimal, ".")
    return to_numpy(strings.cast(pa.float64())), to_numpy(is_invalid)
