"""In-memory data frames (pandas, polars, pyarrow), whose columns are selected like those of a Parquet file."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from mrkmeans.errors import UserError
from mrkmeans.formats.arrow import build_table, escape_surrogates
from mrkmeans.formats.readers.arrow_columns import build_arrow_sample, parse_arrow_columns, take_sample_rows
from mrkmeans.formats.readers.arrow_types import flatten_columns
from mrkmeans.formats.readers.bad_rows import BadRowCollector
from mrkmeans.formats.readers.batch import Batch, make_batch
from mrkmeans.formats.readers.record_batches import coalesce_batches
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_parse_error
from mrkmeans.formats.schema.sample import MAX_SCHEMA_SAMPLE_ROWS, generate_column_names
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.schema.selection import select_columns
from mrkmeans.options.read import ReadOptions, check_read_options
from mrkmeans.storage.files import InputFile

# Replaces the file name in error messages.
DATA_FRAME_FILE = InputFile("The data frame", 0, "")


def read_data_frame(
    data_frame: Any,
    options: ReadOptions,
    expected_columns: Sequence[str] | None = None,
    collector: BadRowCollector | None = None,
    initial_center_columns: Sequence[str] = (),
) -> tuple[Schema, Batch]:
    """Return the schema and all rows of `data_frame`. A pandas index is not a column."""
    check_read_options(options)
    table, has_column_names = _to_arrow(data_frame)
    try:
        sample = build_arrow_sample(
            DATA_FRAME_FILE,
            None,
            take_sample_rows(
                table.schema, coalesce_batches(table.to_batches(MAX_SCHEMA_SAMPLE_ROWS), MAX_SCHEMA_SAMPLE_ROWS)
            ),
            options,
            has_column_names,
        )
    except UnreadableInputError as error:
        raise UserError(format_parse_error(error.parse_error, DATA_FRAME_FILE.path, uses_line_numbers=False)) from None
    schema = select_columns([sample], options, expected_columns, initial_center_columns)
    source, columns = schema.sources[0], dict(enumerate(flatten_columns(table)[1]))
    batch = make_batch(schema, source, partial(parse_arrow_columns, schema.drop_date_columns(), source, columns))
    (collector or BadRowCollector()).add(source, 0, batch.rejected_rows, batch.parse_error)
    return schema, batch


def _to_arrow(frame: Any) -> tuple[pa.Table, bool]:
    """Return `frame` as an Arrow table, and whether its columns have explicit names."""
    if not hasattr(frame, "iloc"):
        return frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame), True
    columns = []
    for _, series in frame.items():
        if hasattr(series, "sparse"):
            series = series.sparse.to_dense()
        try:
            columns.append(pa.array(series))
        except pa.ArrowException, OverflowError, UnicodeError:  # mixed types, such as a string among numbers
            columns.append(
                pa.array(series.map(lambda value: escape_surrogates(str(value)), na_action="ignore"), pa.string())
            )
    has_column_names = set(frame.columns) != set(range(len(columns)))
    if not has_column_names:  # pandas' default labels 0, 1... identify the columns even after reordering
        columns = [columns[index] for index in frame.columns.argsort()]
    names = [escape_surrogates(str(name)) for name in frame.columns]
    return build_table(names if has_column_names else generate_column_names(len(columns)), columns), has_column_names
