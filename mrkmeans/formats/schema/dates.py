"""The formats of the columns in --dates. Only the date counts, not a time of day after it."""

import datetime
import math
import re
from collections.abc import Sequence

from mrkmeans.errors import UserError
from mrkmeans.formats.schema.parse_errors import format_value
from mrkmeans.formats.schema.sample import ColumnSample, collect_non_missing_values

ISO_DATE_FORMAT = "%Y-%m-%d"
DATE_FORMATS = (
    ISO_DATE_FORMAT,
    "%Y/%m/%d",
    "%Y%m%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d-%b-%Y",
)
# The reference date while the latest date is not yet known.
EPOCH_DATE = "1970-01-01"


def parse_day_number(text: str, date_format: str) -> float:
    """Return the proleptic Gregorian ordinal of `text`, or NaN if it is not a date in `date_format`."""
    try:
        return datetime.date.strptime(re.split(r"[T ]", text.strip())[0], date_format).toordinal()
    except ValueError:
        return math.nan


def infer_date_format(name: str, column_samples: Sequence[ColumnSample]) -> str:
    """Return the only format that fits the sampled values. A typed date column is read in ISO format."""
    if not (values := sorted(set(collect_non_missing_values(column_samples)))):
        return ISO_DATE_FORMAT
    failure_counts = {
        date_format: sum(math.isnan(parse_day_number(value, date_format)) for value in values)
        for date_format in DATE_FORMATS
    }
    formats = [
        date_format
        for date_format, count in failure_counts.items()
        if count == min(failure_counts.values()) < len(values)
    ]
    if len(formats) != 1:
        problem = "may have the day or the month first" if formats else "is not a date"
        raise UserError(
            f"--dates, column {format_value(name)}: {format_value(values[0])} {problem}. Write it as YYYY-MM-DD."
        )
    return formats[0]
