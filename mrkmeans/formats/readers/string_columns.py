"""Encoding the passthrough columns named by --categories and --text into a batch's values."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from mrkmeans.core.data.rows import REJECTED_ROW_VALUE
from mrkmeans.core.text.tokens import ColumnTokenFrequencies
from mrkmeans.formats.arrow import to_numpy, to_string_array
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.schema.values import MISSING_TOKENS
lazy from mrkmeans.core.text.terms import count_terms
lazy from mrkmeans.core.text.tokens import hash_and_count_categories
lazy from mrkmeans.formats.sparse import mark_sparse_rows

# Strings that mean null. NA and None are excluded: as categories they may mean "North America" and "none of these".
NULL_STRINGS = MISSING_TOKENS.difference(["NA", "None"]).union(["nan", "NaN"])
# A float as programs print it. Codes such as 007 and 1E5 do not match.
_FLOAT = re.compile(r"-?(?:(?:0|[1-9][0-9]*)\.[0-9]+(?:[eE][-+]?[0-9]{1,2})?|[1-9]e[-+][0-9]{1,2})")


def encode_string_columns(
    schema: Schema, values: np.ndarray, passthrough_table: pa.Table, rejected_indices: Sequence[int]
) -> tuple[Any, ColumnTokenFrequencies]:
    """Return `values` plus a hash column per categorical column, or else the term matrix; and the token frequencies.

    `rejected_indices` are the indices of the rows that could not be parsed.
    """
    is_rejected = np.zeros(len(values), bool)
    is_rejected[list(rejected_indices)] = True
    missing_strings = NULL_STRINGS.union(schema.na_values)
    if schema.text_column is not None:
        return _vectorize_documents(
            _get_string_column(passthrough_table, schema.text_column).to_pylist(), is_rejected, missing_strings
        )
    missing_strings |= {_normalize_category(na_value) for na_value in schema.na_values}
    encoded_values = np.full((len(values), values.shape[1] + len(schema.categorical_columns)), REJECTED_ROW_VALUE)
    frequencies = []
    encoded_values[:, : values.shape[1]] = values
    for column_index, name in enumerate(schema.categorical_columns, values.shape[1]):
        column = _get_string_column(passthrough_table, name).dictionary_encode(null_encoding="encode")
        categories = [
            "" if (category := _normalize_category(field or "")) in missing_strings else category
            for field in column.dictionary.to_pylist()
        ]
        encoded_values[~is_rejected, column_index], column_frequencies = hash_and_count_categories(
            categories, to_numpy(column.indices)[~is_rejected]
        )
        frequencies.append(column_frequencies)
    return encoded_values, ColumnTokenFrequencies(tuple(frequencies))


def _vectorize_documents(
    fields: list[str | None], is_rejected: np.ndarray, missing_strings: frozenset[str]
) -> tuple[Any, ColumnTokenFrequencies]:
    max_missing_length = max(map(len, missing_strings))  # a longer document need not be hashed
    documents = [
        "" if is_rejected_row or not field or (len(field) <= max_missing_length and field in missing_strings) else field
        for field, is_rejected_row in zip(fields, is_rejected.tolist())
    ]
    terms, counts = count_terms(documents)
    return mark_sparse_rows(terms, np.flatnonzero(is_rejected), REJECTED_ROW_VALUE), ColumnTokenFrequencies((counts,))


def _normalize_category(field: str) -> str:
    """Return the canonical form of a value that formats write differently: 1 and 1.0, True and true, NFC and NFD."""
    field = unicodedata.normalize("NFC", field.strip())
    if _FLOAT.fullmatch(field):
        digits = f"{Decimal(field):f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return field.lower() if field in ("True", "TRUE", "False", "FALSE") else field


def _get_string_column(passthrough_table: pa.Table, name: str) -> pa.Array:
    return to_string_array(passthrough_table.column(name).combine_chunks())
