"""Options for reading a table."""

import csv
import datetime
import numbers
import re
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from mrkmeans.errors import UserError
from mrkmeans.options.declaration import declare_option, get_option_declarations
from mrkmeans.record import Record

# The driver stores every bad row in memory, at about 1 kB each.
MAX_BAD_ROWS = 100_000
IMPUTATION_POLICIES = ("mean", "median")
DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " ", "pipe": "|"}


def parse_names(text: str) -> list[str]:
    """Split a comma-separated list: `a,"b, c"` gives the two names `a` and `b, c`."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), []) if name.strip()]


def to_string_tuple(value: object) -> tuple[str, ...]:
    """Return the value of a list option, such as --names or --na, as a tuple. It may be a list or a scalar."""
    if isinstance(value, str):
        return tuple(parse_names(value))
    return tuple(map(str, value)) if isinstance(value, Iterable) else () if value is None else (str(value),)


@dataclass(eq=False, repr=False)
class ReadOptions(Record):
    """Options for reading a table, stored unvalidated. `check_read_options` validates them when a table is read."""

    columns: Sequence[str] | None = declare_option(
        None, "--columns", "columns to cluster (default: the numeric ones)", parse=parse_names, metavar="A,B"
    )
    keep: Sequence[str] | None = declare_option(
        None, "--keep", "passthrough columns: copied to the labels, not clustered", parse=parse_names, metavar="A,B"
    )
    weight: str | None = declare_option(None, "--weight", "column that contains each row's weight", metavar="COLUMN")
    missing: str = declare_option(
        "error",
        "--missing",
        "on a missing, NaN or infinite number: fail, skip the row, or use the column's mean or median",
        choices=("error", "skip", *IMPUTATION_POLICIES),
    )
    delimiter: str | None = declare_option(
        None,
        "--delimiter",
        "field separator: a character, tab, space, or a code such as \\001 (default: detected)",
        metavar="CHAR",
    )
    decimal: str | None = declare_option(
        None, "--decimal", "decimal separator, . or , (default: detected)", metavar="CHAR"
    )
    thousands: str | None = declare_option(None, "--thousands", "thousands separator: , . ' or space", metavar="CHAR")
    encoding: str = declare_option("utf-8", "--encoding", "encoding of text files, such as cp1252", metavar="NAME")
    header: str = declare_option(
        "auto", "--header", "whether text files have a line of column names", choices=("auto", "yes", "no")
    )
    skip_rows: int = declare_option(
        0, "--skip-rows", "lines to skip at the start of each text file", parse=int, metavar="N"
    )
    last_row: str = declare_option(
        "auto",
        "--last-row",
        "reject a last row that looks like totals, or read it as data",
        choices=("auto", "data"),
    )
    quote: str | None = declare_option(
        None,
        "--quote",
        'character that encloses fields, or none (default: ", unless it seems to be literal)',
        metavar="CHAR",
    )
    bad_rows: int = declare_option(
        0, "--bad-rows", "allow N unreadable rows: they get cluster -1, and go to rejected.csv", parse=int, metavar="N"
    )
    escape: str | None = declare_option(None, "--escape", "escape character, such as a backslash", metavar="CHAR")
    na: Sequence[str] | None = declare_option(
        None, "--na", "additional values that mean missing, as in --na=-999,.", parse=parse_names, metavar="A,B"
    )
    names: Sequence[str] | None = declare_option(
        None,
        "--names",
        "names for the columns of delimited text, replacing any header",
        parse=parse_names,
        metavar="A,B",
    )
    categories: Any = declare_option(
        None,
        "--categories",
        "categorical columns to cluster with the numeric ones",
        parse=parse_names,
        metavar="A,B|auto",
    )
    text: str | None = declare_option(None, "--text", "a column of documents, to cluster by topic", metavar="COLUMN")
    dates: Sequence[str] | None = declare_option(
        None, "--dates", "date columns to cluster, as days before the latest date", parse=parse_names, metavar="A,B"
    )
    reference_date: str | None = declare_option(
        None, "--reference-date", "with --dates: count the days before this date instead", metavar="YYYY-MM-DD"
    )


def get_string_column_names(options: ReadOptions) -> set[str]:
    """Return the column names in --categories, --dates and --text, which may include `auto`."""
    return {
        *to_string_tuple(options.categories),
        *to_string_tuple(options.dates),
        *([] if options.text is None else [str(options.text)]),
    }


def is_column_excluded(name: str, options: ReadOptions) -> bool:
    """Return True if --keep or --columns excludes the column `name` from clustering."""
    keep, columns = (
        parse_names(value) if isinstance(value, str) else value for value in (options.keep, options.columns)
    )
    if columns is None:
        return keep is not None and name in keep
    return not any(
        name == str(column) or str(column).startswith(f"{name}[") or name.startswith(f"{column}.") for column in columns
    )


def parse_separator(value: str | None) -> str | None:
    """Return the character that a `value` of --delimiter, --decimal or --thousands denotes."""
    if value and (code := re.fullmatch(r"\\([0-7]{1,3})|\\(?:x|u00)([0-9a-fA-F]{2})|\^([A-_])", value)):
        octal, hexadecimal, control = code.groups()
        return chr(int(octal, 8) if octal else int(hexadecimal, 16) if hexadecimal else ord(control) - ord("@"))
    return DELIMITER_NAMES.get(value, value) if value else None


def get_quote_character(options: ReadOptions) -> str:
    """Return the character that encloses fields, or "" if quoting is disabled."""
    return '"' if options.quote is None else "" if options.quote == "none" else options.quote


def check_read_options(options: ReadOptions) -> None:
    for name, declaration in get_option_declarations(ReadOptions).items():
        value = getattr(options, name)
        if declaration.choices and value not in declaration.choices:
            raise UserError(f"{declaration.flag} must be one of {', '.join(declaration.choices)}, not {value!r}.")
    delimiter, decimal, thousands = (
        parse_separator(options.delimiter),
        parse_separator(options.decimal),
        parse_separator(options.thousands),
    )
    if delimiter and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0'):
        raise UserError(f"--delimiter must be one ASCII character, tab or space, not {delimiter!r}.")
    if decimal not in (None, ".", ","):
        raise UserError(f"--decimal must be '.' or ',', not {decimal!r}.")
    if thousands not in (None, ",", ".", "'", " ") or (thousands and thousands == decimal):
        raise UserError(f"--thousands must be , . ' or space and differ from --decimal, not {thousands!r}.")
    if options.quote not in (None, "none", *string.punctuation) or get_quote_character(options) == delimiter:
        raise UserError(f"--quote must be none, or punctuation other than the delimiter, not {options.quote!r}.")
    if not (isinstance(options.bad_rows, numbers.Integral) and 0 <= options.bad_rows <= MAX_BAD_ROWS):
        raise UserError(f"--bad-rows must be an integer from 0 to {MAX_BAD_ROWS:,}, not {options.bad_rows!r}.")
    if options.escape is not None and (
        options.escape not in set(string.punctuation) or options.escape in (delimiter, get_quote_character(options))
    ):
        raise UserError(f"--escape must be punctuation other than the delimiter and quote, not {options.escape!r}.")
    if options.reference_date is not None:
        try:
            datetime.date.fromisoformat(str(options.reference_date))
        except ValueError:
            raise UserError(f"--reference-date must be YYYY-MM-DD, not {options.reference_date!r}.") from None
        if not options.dates:
            raise UserError("--reference-date has no effect without --dates. Omit it.")
    names = to_string_tuple(options.names)
    if len(set(names)) < len(names) or "" in names:
        invalid_name = next(name for index, name in enumerate(names) if not name or name in names[:index])
        raise UserError(f"--names must have a unique name for each column, but {invalid_name!r} is empty or repeated.")
    if options.skip_rows < 0:
        raise UserError(f"--skip-rows must be 0 or more, not {options.skip_rows}.")
    try:
        "a".encode(options.encoding)
    except LookupError:
        raise UserError(f"--encoding {options.encoding} is unknown. Try utf-8, utf-16 or cp1252.") from None


def copy_read_options(options: ReadOptions) -> ReadOptions:
    """Return a copy of only the ReadOptions fields of `options`, which may be a KMeans estimator."""
    return ReadOptions(**{field.name: getattr(options, field.name) for field in fields(ReadOptions)})
