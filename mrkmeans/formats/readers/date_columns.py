"""Converting the passthrough columns named by --dates into the last numeric columns of a batch."""

import datetime
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from mrkmeans.core.data.rows import REJECTED_ROW_VALUE
from mrkmeans.formats.arrow import to_numpy, to_string_array
from mrkmeans.formats.schema.dates import ISO_DATE_FORMAT, parse_day_number
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_value
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.schema.values import MISSING_TOKENS


def append_date_columns(
    schema: Schema, values: np.ndarray, passthrough_table: pa.Table, rejected_indices: Sequence[int]
) -> np.ndarray:
    """Return `values` with a column of days before `schema.reference_date` for each date column."""
    reference_day, columns = datetime.date.fromisoformat(schema.reference_date).toordinal(), [values]
    missing_strings = {"", "NaT", *MISSING_TOKENS, *schema.na_values}
    for name, date_format in zip(schema.date_columns, schema.date_formats):
        column = to_string_array(passthrough_table.column(name).combine_chunks()).dictionary_encode(
            null_encoding="encode"
        )
        texts, indices = [(text or "").strip() for text in column.dictionary.to_pylist()], to_numpy(column.indices)
        days = np.array([_parse_day(text, date_format) for text in texts])
        for index in np.unique(np.delete(indices, np.array(rejected_indices, int))):
            if texts[index] in missing_strings:
                days[index] = np.nan
                if schema.missing_policy == "error":
                    raise UnreadableInputError(
                        None, name, "a date is missing. Pass --preprocess auto, or --missing skip or median."
                    )
            elif np.isnan(days[index]):
                raise UnreadableInputError(
                    None, name, f"{format_value(texts[index])} is not a date. Correct it, or name it in --na."
                )
        columns.append(reference_day - days[indices])
    values = np.column_stack(columns)
    values[list(rejected_indices)] = REJECTED_ROW_VALUE
    return values


def _parse_day(text: str, date_format: str) -> float:
    """Parse `text` in `date_format` or, as in another file that stores typed dates, in ISO format."""
    return parse_day_number(text, ISO_DATE_FORMAT) if math.isnan(day := parse_day_number(text, date_format)) else day
