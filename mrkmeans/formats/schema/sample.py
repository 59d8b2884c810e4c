"""Schema samples: the first rows of an input file in a format-independent form, from which columns are selected."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mrkmeans.formats.schema.parse_errors import UnreadableInputError
from mrkmeans.formats.schema.values import DEFAULT_NUMBER_FORMAT, MISSING_TOKENS, NumberFormat, parse_lenient_number
from mrkmeans.record import Record
from mrkmeans.storage.files import InputFile

# Well above the widest embeddings and gene tables, and low enough to reject a wider table with little memory.
MAX_COLUMNS = 65_536
# A sample has enough rows that a typo cannot change a column's type and that a row index is detectable, and few enough
# values to be read in milliseconds.
MIN_SCHEMA_SAMPLE_ROWS = 32
MAX_SCHEMA_SAMPLE_ROWS = 1000
SCHEMA_SAMPLE_VALUES = 10_000


@dataclass(frozen=True)
class ColumnSample(Record):
    value_type: str  # "string" (may contain numbers), "number", or a passthrough reason: text, date, index
    numeric_values: np.ndarray  # (rows, width or 1) float64, NaN where there is no number
    text_values: Sequence[str] = ()  # the original strings, or the digits of integers
    fits_float32: bool = False  # float32 can represent every value of its type
    arrow_type: str = ""  # "" if the format has no types
    list_width: int = 0  # the length of its numeric lists, or 0 for scalars
    sparse_width: int = 0  # the length of its sparse vectors, each of which occupies one slot
    is_float16: bool = False


@dataclass(frozen=True)
class SchemaSample(Record):
    file: InputFile
    reader: Any  # see Source, which also documents `column_names` and `has_column_names`
    column_names: tuple[str, ...]
    columns: Sequence[ColumnSample]
    has_rows: bool
    has_column_names: bool = True


def get_sample_row_count(column_count: int) -> int:
    """Return the number of rows to sample. Reject a `column_count` above MAX_COLUMNS before any column is built."""
    if column_count > MAX_COLUMNS:
        message = (
            f"{column_count:,} columns exceed the limit of {MAX_COLUMNS:,}. "
            "Check that the table has one row for each point, or reduce its dimensions first."
        )
        raise UnreadableInputError(None, None, message)
    return min(max(SCHEMA_SAMPLE_VALUES // max(column_count, 1), MIN_SCHEMA_SAMPLE_ROWS), MAX_SCHEMA_SAMPLE_ROWS)


def collect_non_missing_values(column_samples: Sequence[ColumnSample]) -> list[str]:
    """Return the non-missing text values in one column's samples from several files."""
    return [
        value
        for column_sample in column_samples
        for value in map(str.strip, column_sample.text_values)
        if value not in MISSING_TOKENS
    ]


def compute_finite_median(numbers: np.ndarray) -> float:
    """Return the median of the finite values in `numbers`, or 0 if there are none."""
    sorted_numbers = np.sort(numbers[np.isfinite(numbers)].astype(float))
    return (
        float(sorted_numbers[(len(sorted_numbers) - 1) // 2] / 2 + sorted_numbers[len(sorted_numbers) // 2] / 2)
        if len(sorted_numbers)
        else 0.0
    )


def to_float64(numbers: np.ndarray) -> np.ndarray:
    """Convert to float64, and replace signaling NaNs, on which NumPy warns, with quiet NaNs."""
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(numbers), np.nan, numbers.astype(float))


def generate_column_names(column_count: int) -> tuple[str, ...]:
    return tuple(f"x{index}" for index in range(column_count))


def build_text_sample(
    values: Sequence[str], number_format: NumberFormat = DEFAULT_NUMBER_FORMAT, arrow_type: str = ""
) -> ColumnSample:
    numbers = np.array([parse_lenient_number(value, number_format) for value in values]).reshape(-1, 1)
    return ColumnSample("string", numbers, values, arrow_type=arrow_type)


def build_numeric_sample(
    numbers: np.ndarray, stored_dtype: np.dtype, arrow_type: str, digits: Sequence[str] = (), list_width: int = 0
) -> ColumnSample:
    """Build the sample of a column that the file stores as numbers of type `stored_dtype`."""
    return ColumnSample(
        "number",
        to_float64(numbers),
        digits,
        bool(np.can_cast(stored_dtype, np.float32)),
        arrow_type,
        list_width,
        is_float16=stored_dtype == np.float16,
    )


def build_passthrough_sample(reason: str, arrow_type: str = "") -> ColumnSample:
    """Build the sample of a column whose type cannot be clustered."""
    return ColumnSample(reason, np.empty((0, 1)), arrow_type=arrow_type)


def mask_na_values(numbers: np.ndarray, na_values: Sequence[str]) -> np.ndarray:
    """Replace the values of --na with NaN. A numeric NA value matches by value, in any notation or storage type."""
    with np.errstate(over="ignore"):
        na_numbers = np.array(
            [parse_lenient_number(na_value, DEFAULT_NUMBER_FORMAT) for na_value in na_values], numbers.dtype
        )
    is_na = np.isin(numbers, na_numbers)
    return np.where(is_na, numbers.dtype.type(np.nan), numbers) if is_na.any() else numbers


def mask_na_in_sample(sample: SchemaSample, na_values: Sequence[str]) -> SchemaSample:
    """Return `sample` with `na_values` replaced by missing values, so that type inference ignores them."""

    def mask_column(column: ColumnSample) -> ColumnSample:
        values = ["" if value.strip() in na_values else value for value in column.text_values]
        return replace(column, text_values=values, numeric_values=mask_na_values(column.numeric_values, na_values))

    return replace(sample, columns=list(map(mask_column, sample.columns))) if na_values else sample
