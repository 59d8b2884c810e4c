"""Heuristics that distinguish features from passthrough columns: text, dates, IDs and row indices.

`infer_passthrough_reason` classifies one column by its name and type. `find_numeric_passthrough_columns` classifies the
remaining numeric columns by their values and by the other columns. `reject_ambiguous_columns` raises an error if the
selection may be wrong: a passthrough column contains numbers, or a clustered column may be an ID.
"""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from mrkmeans.errors import UserError
from mrkmeans.formats.schema.parse_errors import format_value
from mrkmeans.formats.schema.sample import ColumnSample, collect_non_missing_values
from mrkmeans.formats.schema.values import is_date_like, is_mostly_numeric

_EVENT = "(joined|created|updated|modified)"
_DATE_NAME = re.compile(rf"(.* )?(date|timestamp|{_EVENT})( at| on)?|date of .*|day")
# Names of amounts: `spend to date` (but not `valid to date`), `jobs created`, `days since joined`.
_AMOUNT_NAME = re.compile(r"(?!(.* )?(valid|effective) to).+ to date|.*[^isu]s (created|joined)|(.* )?since .*")
# Either a date or an amount: `account created` and `value created`, `ship by date` and `sales by date`.
_AMBIGUOUS_DATE_NAME = re.compile(
    rf"(?!(.* )?(date|time|last) ).+ {_EVENT}|.+ (to|by|per|on|at|until|before|after) .+|day"
)

# The minimum of a date stored as a number: spreadsheet serial days since 1927, 20240131, or Unix time.
MIN_DATE_NUMBER = 10_000
# The years 1990 to 2050 in spreadsheet serial days, and 1995 to 2040 in Unix time.
SERIAL_DATE_RANGE = (32_874, 55_153)
EPOCH_SECONDS_RANGE = (7.9e8, 2.24e9)
# The fraction of values that must be valid dates. The others may be placeholders such as 99991231.
MIN_DATE_FRACTION = 0.9
_CALENDAR_DIGITS = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])((0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?)?\.0")

_SAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__|rownames?|Row\.names")  # by pandas or R
_ID_NAME = re.compile(
    r"id( .*)?|.* id|(customer|client|user|account|order|product|item|session)id"
    r"|(.* )?(uuid|guid|sku|zip|zipcode|postcode|(zip|post|postal) code|phone number)|phone"
    r"|(customer|client|account|order|invoice|serial) (no|nr|number)"
)
# The fraction of values that must be non-integers to rule out an ID, or ID-like to infer one. Fewer may be typos.
MIN_ID_EVIDENCE_FRACTION = 0.05

SamplesByColumn = Mapping[str, Sequence[ColumnSample]]  # each column's samples from the first few files

# With fewer rows, values are too often distinct by chance.
MIN_ID_TEST_ROWS = 30
# IDs are distinct, except in a few duplicate rows.
MIN_DISTINCT_FRACTION = 0.95
# Eight digits. Shorter distinct numbers are too often populations, incomes or coordinates.
MIN_LONG_ID = 10**7
# A column with this fraction of the total variance dominates the clustering. It is ambiguous with 7 or more digits
# (5 if it is unnamed), even if only half of its values are distinct, like a customer ID in a table of orders.
DOMINANT_VARIANCE_FRACTION = 0.99
MIN_DOMINANT_ID, MIN_UNNAMED_DOMINANT_ID = 10**6, 10**4
REPEATED_ID_FRACTION = 0.5
# Measurements have duplicates. Distinct integers are a row index if the probability of no duplicate is below this.
MAX_NO_REPEAT_PROBABILITY = 1e-4
# Uniformly distributed IDs have a ninth decile of at most 9 times the first. Most amounts have a larger ratio.
MAX_ID_DECILE_RATIO = 12
# Days, hours, minutes and seconds also have leading zeros, but do not exceed this value.
MAX_CLOCK_VALUE = 60

# Names that indicate an ID only if the values are distinct: the musical `key` of a song is not an ID.
_DISTINCT_ID_NAME = re.compile(r"(.* )?(key|code)|.+ (no|nr)")

# The length of the prefix that is inspected to classify a value.
MAX_INSPECTED_CHARACTERS = 200

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_DECIMAL_FRACTION = re.compile(r"\d\.\d")
# Several numbers in one field, or a number with a bound or a unit: `[1.5; 2]`, `3:0.5 7:1`, `<0.5`, `1.5kg`.
_UNPARSED_NUMBERS = re.compile(
    rf"[\[({{<>~≤≥= ]*{_NUMBER}(?:[\][(){{}},;|:\s\x02]+{_NUMBER})*(?:[\])}},; ]*|[a-zA-Zµ°]{{1,3}})"
)
# A type's name around a number or a list, as NumPy, PyTorch and Spark print it: `np.float64(1.5)`.
_TYPE_NAME = re.compile(r"\b(?:np\.\w+|array|tensor|DenseVector|WrappedArray|ArraySeq)(?=\()|, dtype=[\w.]+")
# A bin, as R and pandas write it: `(0.5, 1.5]`.
_INTERVAL = re.compile(r"\([^,]*,[^,]*\]|\[[^,]*,[^,]*\)")
# NumPy, PyTorch and pandas print only the ends of a long array.
_TRUNCATED_VECTOR = re.compile(r"[a-z(]*\[[-+\d.eE,\s\[\]]*\d[-+\d.eE,\s]*\.\.\.")
# A list of up to this many numbers may be one attribute among others, such as a position or some tags.
MAX_FLOAT_ATTRIBUTE_WIDTH, MAX_INTEGER_ATTRIBUTE_WIDTH = 3, 8
_FLOAT_LISTS = re.compile(r"(\w*list<\w+: )+(float|double|halffloat)\b")


def infer_passthrough_reason(name: str, column_samples: Sequence[ColumnSample]) -> str | None:
    """Return the reason not to cluster a column, from its name and its samples, or None for a feature."""
    for sample in column_samples:
        if sample.value_type not in ("string", "number"):
            return sample.value_type
    if any(sample.numeric_values.shape[1] > 1 for sample in column_samples):
        return None
    if _SAVED_INDEX.fullmatch(name):
        return "index"
    normalized_name = normalize_column_name(name)
    numbers = np.concatenate([sample.numeric_values[:, 0] for sample in column_samples])
    is_fully_parsed = len(numbers) > 0 and not np.isnan(numbers).any()
    numbers = numbers[np.isfinite(numbers)]
    non_integer_count = np.count_nonzero(numbers != np.rint(numbers))
    is_integer = non_integer_count <= MIN_ID_EVIDENCE_FRACTION * len(numbers)
    if is_integer and _ID_NAME.fullmatch(normalized_name):
        return "id"
    values = collect_non_missing_values(column_samples)
    if all(sample.value_type == "string" for sample in column_samples):
        if not values:
            return "empty"
        # Skip the slower test if float() parsed every value, unless one has an underscore: float() accepts 2024_01.
        if (not is_fully_parsed or "_" in values[0]) and not is_mostly_numeric(values):
            return "date" if 2 * sum(map(is_date_like, values)) > len(values) else "text"
    if not len(numbers):
        return None
    if is_numeric_date_column(normalized_name, numbers):
        return "date"
    is_increasing = is_integer and all(
        (sample.numeric_values[1:] > sample.numeric_values[:-1]).all() for sample in column_samples
    )
    if is_increasing and name.lower() in ("row", "index", "#"):
        return "index"
    return "id" if is_integer and _has_id_format([value for value in values if value.isdecimal()]) else None


def normalize_column_name(name: str) -> str:
    """Return `name` as lowercase tokens: `customerID` and `Customer_Id` both become `customer id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _has_id_format(digits: Sequence[str]) -> bool:
    """Return True if enough values have leading zeros (except two-digit days and hours) or exceed float precision."""
    id_like_count = sum(
        (len(value) > 2 and value[0] == "0") or len(value) > 16 or int(value) > 2**53 for value in digits
    )
    return id_like_count > 0 and (
        id_like_count >= MIN_ID_EVIDENCE_FRACTION * len(digits) or len(set(map(len, digits))) == 1
    )


def is_numeric_date_column(normalized_name: str, numbers: np.ndarray) -> bool:
    """Return True if the finite `numbers` are dates, and not amounts such as `spend_to_date` or `jobs_created`.

    If `normalized_name` could also denote an amount, the values must be valid dates too.
    """
    if not _DATE_NAME.fullmatch(normalized_name) or numbers.min() < MIN_DATE_NUMBER:
        return False
    if _AMOUNT_NAME.fullmatch(normalized_name):
        return _are_calendar_or_epoch_dates(numbers)
    if _AMBIGUOUS_DATE_NAME.fullmatch(normalized_name):
        return _are_calendar_or_epoch_dates(numbers) or _are_serial_dates(numbers)
    return True


def _are_serial_dates(numbers: np.ndarray) -> bool:
    """Return True for spreadsheet serial dates: integers, or times of day, which have more decimals than currency."""
    if not _are_mostly_in_range(numbers, SERIAL_DATE_RANGE):
        return False
    return bool((numbers == np.rint(numbers)).all() or (numbers != numbers.round(2)).any())


def _are_calendar_or_epoch_dates(numbers: np.ndarray) -> bool:
    """Return True for digits such as 202401 and 20240131, or for Unix time in seconds to nanoseconds."""
    calendar_count = sum(bool(_CALENDAR_DIGITS.fullmatch(str(number))) for number in numbers.tolist())
    if calendar_count >= MIN_DATE_FRACTION * len(numbers):
        return True
    return any(
        _are_mostly_in_range(numbers / ticks_per_second, EPOCH_SECONDS_RANGE) for ticks_per_second in (1, 1e3, 1e6, 1e9)
    )


def _are_mostly_in_range(numbers: np.ndarray, bounds: tuple[float, float]) -> bool:
    return bool(np.mean((bounds[0] <= numbers) & (numbers <= bounds[1])) >= MIN_DATE_FRACTION)


def find_vector_columns(columns: SamplesByColumn) -> list[str]:
    """Return the list columns that could each be the feature vector: the lists of floats, or else all lists."""
    list_columns = [name for name, column_samples in columns.items() if column_samples[0].list_width]
    return [name for name in list_columns if any(map(has_float_values, columns[name]))] or list_columns


def find_numeric_passthrough_columns(columns: SamplesByColumn) -> dict[str, str]:
    """Return the passthrough reason of each of the numeric `columns` that should not be clustered."""
    reasons = {
        name: reason
        for name, column_samples in columns.items()
        if not column_samples[0].list_width and (reason := _infer_id_reason(name, column_samples))
    }
    if vector_columns := find_vector_columns(columns):
        return {name: reasons.get(name, "beside a vector") for name in columns if name not in vector_columns}
    # If no other numeric column exists, these columns must be the features.
    return reasons if len(reasons) < len(columns) else {}


def find_ambiguous_id_columns(columns: SamplesByColumn, has_column_names: bool) -> list[str]:
    """Return the integer columns that may be either IDs or amounts, or an empty list if all `columns` are."""
    numbers_by_column = {
        name: _collect_finite_values(column_samples)
        for name, column_samples in columns.items()
        if not column_samples[0].list_width
    }
    with np.errstate(over="ignore", invalid="ignore"):
        variances = {name: numbers.var() if len(numbers) else 0.0 for name, numbers in numbers_by_column.items()}
    dominant_variance = DOMINANT_VARIANCE_FRACTION * sum(variances.values())
    min_dominant_id = MIN_DOMINANT_ID if has_column_names else MIN_UNNAMED_DOMINANT_ID
    ambiguous_names = [
        name
        for name, numbers in numbers_by_column.items()
        if any(sample.text_values for sample in columns[name])
        if _is_id_like(numbers, MIN_LONG_ID, MIN_DISTINCT_FRACTION)
        or (variances[name] > dominant_variance and _is_id_like(numbers, min_dominant_id, REPEATED_ID_FRACTION))
    ]
    return ambiguous_names if len(ambiguous_names) < len(columns) else []


def has_id_distribution(numbers: np.ndarray, distinct_fraction: float = MIN_DISTINCT_FRACTION) -> bool:
    """Return True if `numbers` are distinct integers with the decile ratio of IDs, regardless of their magnitude."""
    if not _are_distinct(numbers, distinct_fraction):
        return False
    sorted_numbers = np.sort(numbers)
    return bool(
        0
        <= sorted_numbers[-len(sorted_numbers) // 10]
        <= MAX_ID_DECILE_RATIO * sorted_numbers[len(sorted_numbers) // 10]
    )


def _infer_id_reason(name: str, column_samples: Sequence[ColumnSample]) -> str | None:
    numbers = _collect_finite_values(column_samples)
    if not len(numbers) or not _are_integers(numbers):
        return None
    # Each file may have its own index sequence.
    has_unit_step = np.gcd.reduce(np.diff(numbers % 2**53).astype(np.int64)) == 1  # False for 0, 5, 10
    log_probabilities = (
        _compute_no_repeat_log_probability(_collect_finite_values([sample])) for sample in column_samples
    )
    if has_unit_step and sum(log_probabilities) < math.log(MAX_NO_REPEAT_PROBABILITY):
        return "index"
    if _DISTINCT_ID_NAME.fullmatch(normalize_column_name(name)) and _are_distinct(numbers):
        return "id"
    if MAX_CLOCK_VALUE < numbers.max() < 100:
        values = collect_non_missing_values(column_samples)
        if all(len(value) == 2 for value in values) and any(value[0] == "0" for value in values):
            return "id"
    return None


def _compute_no_repeat_log_probability(integers: np.ndarray) -> float:
    """Return the log probability that len(integers) uniform draws from the range of `integers` are distinct.

    This is the birthday problem. Return infinity if `integers` has duplicates.
    """
    if len(np.unique(integers)) < len(integers):
        return math.inf
    return float(np.log1p(-np.arange(len(integers)) / (np.ptp(integers) + 1)).sum()) if len(integers) else 0.0


def _is_id_like(numbers: np.ndarray, min_id: int, distinct_fraction: float) -> bool:
    # Multiples of 10 indicate amounts: an ID may end in any digit.
    return (
        has_id_distribution(numbers, distinct_fraction)
        and np.mean(numbers >= min_id) >= 0.9
        and np.mean(numbers % 10 == 0) < 0.5
    )


def has_float_values(column: ColumnSample) -> bool:
    numbers = column.numeric_values[np.isfinite(column.numeric_values)]
    return bool(re.search("float|double", column.arrow_type)) or not _are_integers(numbers)


def _are_integers(numbers: np.ndarray) -> bool:
    return bool((numbers == np.rint(numbers)).all())


def _are_distinct(numbers: np.ndarray, fraction: float = MIN_DISTINCT_FRACTION) -> bool:
    is_testable = len(numbers) >= MIN_ID_TEST_ROWS and _are_integers(numbers)
    return is_testable and len(set(numbers.tolist())) >= fraction * len(numbers)


def _collect_finite_values(column_samples: Sequence[ColumnSample]) -> np.ndarray:
    numbers = np.concatenate([sample.numeric_values[:, 0] for sample in column_samples])
    return numbers[np.isfinite(numbers)]


def reject_ambiguous_columns(
    path: str,
    features: SamplesByColumn,
    vector_metadata: SamplesByColumn,
    text_columns: SamplesByColumn,
    has_column_names: bool,
) -> None:
    """Raise UserError if the inferred role of a column that no option names is ambiguous.

    `features` would be clustered; `vector_metadata` and `text_columns` would be passed through.
    """
    if len(vector_columns := find_vector_columns(features)) > 1:
        raise _make_ambiguous_column_error(
            path, vector_columns[1], f"it is a second vector column, after {format_value(vector_columns[0])}"
        )
    # The libsvm reader names its list `features` or `features0`, and that list is always the feature vector.
    if (
        vector_columns
        and has_column_names
        and not vector_columns[0].startswith("features")
        and _is_short_list(features[vector_columns[0]][0])
    ):
        # A single integer column is a key or a label.
        for name, column_samples in vector_metadata.items():
            if len(vector_metadata) > 1 or any(map(has_float_values, column_samples)):
                reason = (
                    f"it may be a feature in addition to the short list {format_value(vector_columns[0])}, or metadata"
                )
                raise _make_ambiguous_column_error(path, name, reason)
    for name, column_samples in text_columns.items():
        location = f"{path}, column {format_value(name)}"
        if column_samples[0].value_type == "empty" and _FLOAT_LISTS.match(column_samples[0].arrow_type):
            raise UserError(
                f"{location}: it is a list of floats, but the first rows have no value that determines "
                "its length. Filter out those rows, or pass --keep with this column."
            )
        if truncated_value := next(filter(_TRUNCATED_VECTOR.match, collect_non_missing_values(column_samples)), None):
            raise UserError(
                f"{location}: its vectors were truncated with '...' when they were saved, as in "
                f"{format_value(truncated_value)}. Save them again as Parquet or with .tolist(), "
                "or pass --keep with this column."
            )
        if example := _describe_unparsed_numbers(column_samples):
            if all(re.fullmatch(_NUMBER, value) for value in collect_non_missing_values(column_samples) or [""]):
                raise _make_ambiguous_column_error(path, name, f"it is stored as text, but contains numbers {example}")
            raise UserError(
                f"{location}: it appears to contain numbers that cannot be read ({example}). Write each value as one "
                "number or as a fixed-length list, or pass --keep with this column."
            )
    for name in find_ambiguous_id_columns(features, has_column_names):
        example = collect_non_missing_values(features[name])[0]
        raise _make_ambiguous_column_error(path, name, f"its long integers, such as {example}, may be ids or amounts")


def _is_short_list(column: ColumnSample) -> bool:
    """Return True if the list may be one attribute among others. A Spark vector, which is a struct, never is."""
    max_width = MAX_FLOAT_ATTRIBUTE_WIDTH if has_float_values(column) else MAX_INTEGER_ATTRIBUTE_WIDTH
    return column.list_width <= max_width and not column.arrow_type.startswith("struct")


def _describe_unparsed_numbers(column_samples: Sequence[ColumnSample]) -> str | None:
    """Return an example if at least half of a text column's distinct values consist of decimal numbers, else None.

    Integers are ignored, because phone numbers, seat numbers and lists of tags consist of them.
    """
    if any(_FLOAT_LISTS.match(sample.arrow_type) for sample in column_samples):
        return "lists that are nested, or differ in length"
    values = dict.fromkeys(collect_non_missing_values(column_samples))
    unparsed_values = [value for value in values if _DECIMAL_FRACTION.search(value) and _has_unparsed_numbers(value)]
    return (
        f"such as {format_value(unparsed_values[0])}"
        if unparsed_values and 2 * len(unparsed_values) >= len(values)
        else None
    )


def _has_unparsed_numbers(value: str) -> bool:
    if _TYPE_NAME.search(value):  # truncate a long value at a comma, so that no partial type name remains
        value = _TYPE_NAME.sub(
            "", value[:MAX_INSPECTED_CHARACTERS].rpartition(",")[0] if len(value) > MAX_INSPECTED_CHARACTERS else value
        )
    elif len(value) > MAX_INSPECTED_CHARACTERS:
        value = value[:MAX_INSPECTED_CHARACTERS].rstrip("+-.eE:|\t\x02([{ ")
    return bool(_UNPARSED_NUMBERS.fullmatch(value)) and not _INTERVAL.fullmatch(value) and not is_date_like(value)


def _make_ambiguous_column_error(path: str, name: str, reason: str) -> UserError:
    return UserError(
        f"{path}, column {format_value(name)}: {reason}. Pass --keep with this column to pass it through, "
        "or name it in --columns, with the other columns to cluster."
    )
