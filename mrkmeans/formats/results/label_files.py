"""Label files: one part file per contiguous range of rows, and the concatenation of the parts.

In Parquet labels, a type that Spark or Hive cannot read is cast to the closest type that they can.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
lazy import pyarrow.parquet as pq

from mrkmeans.formats.arrow import (
    build_table,
    combine_chunks,
    is_list_type,
    is_precise_timestamp_type,
    to_numpy,
    to_string_array,
)
from mrkmeans.formats.results.tables import format_csv_line, format_csv_rows
from mrkmeans.formats.wire.blocks import LabelFormat


class RenderedLabels(NamedTuple):
    """Consecutive labels, ready to be written."""

    content: Any  # the bytes of CSV lines, or a table for Parquet
    schema: pa.Schema
    row_count: int
    escaped_formula_count: int = 0  # formulas that were escaped with a leading '
    needs_nanoseconds: bool = False


class LabelWriter:
    """Writes part files. Each is a complete table, named after its first row so that the names sort in row order."""

    def __init__(self, directory: Path, label_format: LabelFormat) -> None:
        self._directory, self._label_format = directory, label_format
        self.part_count = 0
        self._part_writer: Any = None
        self._next_row = -1

    def render_labels(self, table: pa.Table) -> RenderedLabels:
        """Convert `table` to the output format. This method is thread-safe."""
        if self._label_format.file_format == "csv":
            lines, escaped_count = format_csv_rows(table)
            return RenderedLabels(lines, table.schema, len(table), escaped_count)
        table, is_truncated = cast_to_portable_types(table, self._label_format.keeps_nanoseconds)
        return RenderedLabels(table, table.schema, len(table), needs_nanoseconds=is_truncated)

    def write(self, first_row: int, rendered_labels: RenderedLabels) -> None:
        if first_row != self._next_row:
            self.close()
            path = self._directory / f"labels-{first_row:013d}.{self._label_format.file_format}"
            self._part_writer = _open_label_file(path, rendered_labels.schema, self._label_format.has_header)
            self.part_count += 1
        self._part_writer.write(rendered_labels.content)
        self._next_row = first_row + rendered_labels.row_count

    def close(self) -> None:
        if self._part_writer is not None:
            self._part_writer.close()


def concatenate_label_parts(parts: Sequence[Path], target: Path, has_header: bool) -> None:
    """Concatenate `parts`, in row order, into `target`. The parts are not deleted, so an interrupted run can retry."""
    if target.suffix == ".parquet":
        with _open_label_file(target, pq.read_schema(parts[0])) as writer:
            for part in parts:
                with pq.ParquetFile(part) as reader:
                    for group_index in range(reader.num_row_groups):
                        writer.write(reader.read_row_group(group_index))
        return
    with open(target, "wb") as output_file:
        for part in parts:
            with open(part, "rb") as part_file:
                header = b"" if part == parts[0] or not has_header else part_file.readline()
                while header.count(b'"') % 2 and (line := part_file.readline()):  # a line break in a column name
                    header += line
                shutil.copyfileobj(part_file, output_file, 2**20)


def _open_label_file(path: Path, schema: pa.Schema, has_header: bool = True) -> Any:
    if path.suffix == ".parquet":
        return pq.ParquetWriter(path, schema, use_dictionary=["cluster"])
    file = open(path, "wb")  # noqa: SIM115
    if has_header:
        file.write(format_csv_line(schema.names))
    return file


def cast_to_portable_types(table: pa.Table, keep_nanoseconds: bool) -> tuple[pa.Table, bool]:
    """Return `table` in types that Spark and Hive can read, and whether a timestamp was truncated.

    With `keep_nanoseconds`, no timestamp is truncated.
    """
    columns, is_truncated = [], False
    for column in map(combine_chunks, table.columns):
        if is_precise_timestamp_type(column.type):  # only a string can hold both the year 9999 and nanoseconds
            microseconds, extra_nanoseconds = column.flatten()
            is_truncated |= not keep_nanoseconds and bool((to_numpy(extra_nanoseconds) > 0).any())
            column = to_string_array(column) if keep_nanoseconds else microseconds
        if "_union<" in str(column.type):  # Parquet has no union type, at any depth
            column = to_string_array(column)

        lossless_type = _get_portable_type(column.type, keep_nanoseconds=True)
        target_type = _get_portable_type(column.type, keep_nanoseconds)
        if lossless_type != column.type:
            column = column.cast(lossless_type)
        if target_type != lossless_type:
            try:
                column = column.cast(target_type)
            except pa.ArrowInvalid:
                column, is_truncated = column.cast(target_type, safe=False), True
        columns.append(column)
    return build_table(table.column_names, columns), is_truncated


def _get_portable_type(data_type: pa.DataType, keep_nanoseconds: bool) -> pa.DataType:
    def convert_field(field: pa.Field) -> pa.Field:
        return field.with_type(_get_portable_type(field.type, keep_nanoseconds))

    if pa.types.is_timestamp(data_type) and data_type.unit == "ns" and not keep_nanoseconds:
        return pa.timestamp("us", data_type.tz)
    if pa.types.is_float16(data_type):
        return pa.float32()
    # Spark's decimals have at most 38 digits.
    if (
        pa.types.is_time(data_type)
        or pa.types.is_null(data_type)
        or (pa.types.is_decimal(data_type) and data_type.precision > 38)
    ):
        return pa.string()
    if pa.types.is_struct(data_type):
        return pa.struct(map(convert_field, data_type))
    if pa.types.is_map(data_type):
        return pa.map_(convert_field(data_type.key_field), convert_field(data_type.item_field), data_type.keys_sorted)
    if is_list_type(data_type) and (element := convert_field(data_type.value_field)) != data_type.value_field:
        return pa.list_(element)
    return data_type
