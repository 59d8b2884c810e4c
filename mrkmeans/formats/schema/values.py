"""Classification and parsing of one text value: a number, a missing value, a date or other text."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from mrkmeans.formats.schema.parse_errors import format_value

# The missing-value tokens of R, pandas, spreadsheets, databases, Hive and the UCI data sets.
MISSING_TOKENS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N", "?"])
BOOLEAN_DIGITS = {"false": "0", "true": "1"}
THOUSANDS_SPACES = " \u00a0\u202f"

_DIGITS = rf"(?:\d{{1,3}}(?:[,.'{THOUSANDS_SPACES}]\d{{3}})+(?:[.,]\d+)?|\d+(?:\.\d*|,\d+)?|[.,]\d+)"
_CURRENCY = "[$€£¥₹]"
# Matches numbers, including notations that the parser does not support: $5, (1.5), 1,234.5, 3%, 12 kg.
# A column of those raises an error, because treating it as text would silently drop a feature.
_NUMBER_LIKE = re.compile(
    rf"\(?[-+−]?(?:{_CURRENCY} ?-?)?{_DIGITS}(?:[eEdD][-+]?\d+)?"
    rf"(?:-|\s?(?:%|{_CURRENCY})|\s[a-zµ°]{{1,3}})?\)?"
    r"|[-+]?(?i:nan|inf|infinity)"
)
# Placeholders that are not in MISSING_TOKENS, such as a dash or #DIV/0!. Type inference ignores them.
_PLACEHOLDER = re.compile(r"\W+|#[A-Z/0]+[!?]|(?i:n\.?/?a\.?|null|none|missing|unknown)")
_DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}(?:[T ].*)?|\d{1,2}[- ]\w{3,9}[- ]\d{2,4}|\w{3,9} \d{1,2}, \d{4}"
    r"|\d{4}-\d\d|\d{1,2}:\d\d(?::\d\d.*)?"
)


@dataclass(frozen=True)
class NumberFormat:
    """The decimal and thousands separators of a file."""

    decimal: str = "."
    thousands: str = ""  # "" if digits are not grouped


DEFAULT_NUMBER_FORMAT = NumberFormat()


def is_number_like(text: str) -> bool:
    return _NUMBER_LIKE.fullmatch(text.strip()) is not None


def is_mostly_numeric(values: Iterable[str]) -> bool:
    """Return True if at least half of `values` are number-like, ignoring missing values and placeholders."""
    numeric_flags = [
        is_number_like(value)
        for value in map(str.strip, values)
        if value not in MISSING_TOKENS and not _PLACEHOLDER.fullmatch(value)
    ]
    return bool(numeric_flags) and 2 * sum(numeric_flags) >= len(numeric_flags)


def is_date_like(text: str) -> bool:
    return _DATE.fullmatch(text.strip()) is not None


def get_thousands_separators(number_format: NumberFormat) -> str:
    return THOUSANDS_SPACES if number_format.thousands == " " else number_format.thousands


def build_number_pattern(number_format: NumberFormat) -> str:
    """Return a regular expression for the numbers that the parser accepts in `number_format`."""
    decimal_pattern = re.escape(number_format.decimal)
    grouped_pattern = (
        rf"|[0-9]{{1,3}}(?:[{get_thousands_separators(number_format)}][0-9]{{3}})+" if number_format.thousands else ""
    )
    mantissa_pattern = rf"(?:[0-9]+{grouped_pattern})(?:{decimal_pattern}[0-9]*)?|{decimal_pattern}[0-9]+"
    return rf"^[-+]?(?:(?:{mantissa_pattern})(?:[eE][-+]?[0-9]+)?|(?i:nan|inf|infinity))$"


def parse_lenient_number(text: str, number_format: NumberFormat) -> float:
    """Parse `text` as a number, or return NaN. For type inference only: it is more lenient than the readers."""
    for separator in get_thousands_separators(number_format):
        text = text.replace(separator, "")
    try:
        return float(text.replace(number_format.decimal, "."))
    except ValueError:
        return math.nan


def format_invalid_number_message(text: str, number_format: NumberFormat) -> str:
    """Format the error message for `text`, and suggest the options under which it would be a number."""
    suggestions = [
        f"--decimal '{decimal}'" + (f' --thousands "{thousands}"' if thousands else "")
        for decimal in ".,"
        for thousands in ("", ",", ".", "'", " ")
        if thousands != decimal and re.match(build_number_pattern(NumberFormat(decimal, thousands)), text.strip())
    ]
    suggestions.sort(key=lambda suggestion: not suggestion.startswith(f"--decimal '{number_format.decimal}'"))
    remedy = f"If all numbers have this format, pass {suggestions[0]}" if suggestions else "Correct it"
    if _PLACEHOLDER.fullmatch(text.strip()):
        remedy = f"If it denotes a missing value, pass --na={format_value(text.strip())}. Otherwise correct it"
    return f"{format_value(text)} is not a number. {remedy}, or pass --keep with this column to pass it through."
