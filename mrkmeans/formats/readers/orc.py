"""ORC files, split by stripe.

The footer is a Protocol Buffers message. The fields that pyarrow does not expose are decoded here.

pyarrow reads ORC timestamps as 64-bit nanoseconds, and rejects values outside the years 1678 to 2261, such as the
sentinel 9999-12-31. If the footer's statistics show such a value, pyorc reads the columns that contain timestamps.

Spark and Hive store dates before 15 October 1582 in the Julian calendar, which neither library converts.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow.orc import ORCFile

from mrkmeans.formats.arrow import get_precise_timestamp_type
from mrkmeans.formats.extras import import_extra
from mrkmeans.formats.readers.arrow_columns import (
    build_arrow_sample,
    get_chunk_row_count,
    parse_arrow_columns,
    take_sample_rows,
    translate_decode_errors,
)
from mrkmeans.formats.readers.arrow_types import ColumnProjection
from mrkmeans.formats.readers.batch import CHUNK_BYTES, ChunkParser
from mrkmeans.formats.readers.binary import decode_zigzag, read_varint
from mrkmeans.formats.readers.reader import OpenFile, Reader, get_local_path, plan_even_splits
from mrkmeans.formats.readers.record_batches import coalesce_batches
from mrkmeans.formats.schema.parse_errors import make_corrupt_file_error
from mrkmeans.formats.schema.sample import MIN_SCHEMA_SAMPLE_ROWS, SchemaSample, get_sample_row_count
from mrkmeans.formats.schema.schema import Schema, Source

# Paths of field numbers in ORC's orc_proto.proto, from FileTail down. 2 is the footer, and 7 a column's statistics.
CALENDAR_PATH = (2, 11)
VALUE_COUNT_PATH = (2, 7, 1)
TOTAL_LENGTH_PATHS = ((2, 7, 4, 3), (2, 7, 8, 1))  # of strings, and of bytes
TIMESTAMP_BOUND_PATHS = tuple((2, 7, 9, field) for field in (1, 2, 3, 4))  # min and max, local and in UTC
JULIAN_CALENDAR = 1
# The range of 64-bit nanoseconds in milliseconds, less a day for the writer's time zone.
MAX_TIMESTAMP_MILLISECONDS = 2**63 // 10**6 - 86_400_000

# In days since 1970: the first day of the Gregorian calendar, and 1 March of the Julian year 0.
GREGORIAN_START_DAY, JULIAN_EPOCH_DAY = -141_427, -719_470
SECONDS_PER_DAY = 86_400

# The maximum rows per decoder call with string or list columns. With fewer, Python's overhead is significant.
MAX_VARIABLE_WIDTH_ROWS = 8192


@dataclass(frozen=True)
class OrcReader(Reader):
    """A split is a range of stripes, which writers make about equal in size."""

    stripe_count: int
    needs_pyorc: bool  # True if it has timestamps outside pyarrow's range

    @classmethod
    def read_sample(cls, opened_file: OpenFile) -> SchemaSample:
        with translate_decode_errors():
            orc_file = ORCFile(opened_file.stream)
            reader = cls(
                orc_file.nstripes, any(map(has_timestamps, orc_file.schema)) and has_out_of_range_timestamps(orc_file)
            )
            batches = reader._iter_batches(
                orc_file, opened_file.stream, range(orc_file.nstripes), orc_file.schema.names, MIN_SCHEMA_SAMPLE_ROWS
            )
            table = take_sample_rows(
                orc_file.schema, coalesce_batches(batches, get_sample_row_count(len(orc_file.schema)))
            )
            return build_arrow_sample(opened_file.file, reader, table, opened_file.options)

    def plan_splits(self, file_bytes: int, target_bytes: int) -> list[range]:
        return plan_even_splits(self.stripe_count, file_bytes, target_bytes)

    def read(self, schema: Schema, source: Source, stream: BinaryIO, split: range) -> Iterator[ChunkParser]:
        with translate_decode_errors():
            orc_file = ORCFile(get_local_path(stream) or stream)
            projection, max_rows = ColumnProjection(orc_file.schema, source), get_chunk_row_count(source)
            # Strings and lists may be far longer in some rows than on average, so they are decoded in smaller batches.
            is_fixed_width = {field.name for field in orc_file.schema if pa.types.is_primitive(field.type)}.issuperset(
                projection.projected_names
            )
            batch_size = (
                max_rows
                if is_fixed_width
                else min(max_rows, MAX_VARIABLE_WIDTH_ROWS, max(CHUNK_BYTES // estimate_decoded_row_bytes(orc_file), 1))
            )
            for rows in coalesce_batches(
                self._iter_batches(orc_file, stream, split, projection.projected_names, batch_size), max_rows
            ):
                yield partial(parse_arrow_columns, schema, source, projection.extract_columns(rows))

    def _iter_batches(
        self, orc_file: ORCFile, stream: BinaryIO, stripes: range, names: list[str], batch_size: int
    ) -> Iterator[pa.RecordBatch]:
        """Yield the columns `names` of `stripes`, in file order, `batch_size` rows at a time."""
        requested_names = set(names)
        fields = [field for field in orc_file.schema if field.name in requested_names]
        timestamp_fields = [field for field in fields if self.needs_pyorc and has_timestamps(field)]
        batches = orc_file.iter_batches(
            batch_size, stripes, [field.name for field in fields if field not in timestamp_fields]
        )
        is_julian = has_julian_calendar(orc_file)
        for rows in (
            append_timestamp_columns(batches, stream, stripes, timestamp_fields, is_julian)
            if timestamp_fields
            else batches
        ):
            if is_julian:
                rows = pa.RecordBatch.from_arrays(list(map(to_gregorian_dates, rows.columns)), schema=rows.schema)
            yield rows.select(names) if timestamp_fields else rows


def has_julian_calendar(orc_file: ORCFile) -> bool:
    """Return True if dates before 15 October 1582 are stored in the Julian calendar."""
    return JULIAN_CALENDAR in _read_footer_values(orc_file, CALENDAR_PATH)


def has_out_of_range_timestamps(orc_file: ORCFile) -> bool:
    """Return True if any timestamp is outside the range of 64-bit nanoseconds."""
    return any(
        abs(decode_zigzag(bound)) > MAX_TIMESTAMP_MILLISECONDS
        for bound in _read_footer_values(orc_file, *TIMESTAMP_BOUND_PATHS)
    )


def estimate_decoded_row_bytes(orc_file: ORCFile) -> int:
    """Return the approximate mean size of a decoded row."""
    total_bytes = 8 * sum(_read_footer_values(orc_file, VALUE_COUNT_PATH)) + sum(
        map(decode_zigzag, _read_footer_values(orc_file, *TOTAL_LENGTH_PATHS))
    )
    return max(total_bytes // max(orc_file.nrows, 1), 1)


def _read_footer_values(orc_file: ORCFile, *paths: tuple[int, ...]) -> Iterator[int]:
    def iter_values(message: bytes, parent_path: tuple[int, ...]) -> Iterator[int]:
        for field_number, value in _iter_protobuf_fields(message):
            field_path = (*parent_path, field_number)
            if isinstance(value, int):
                yield from [value] if field_path in paths else []
            elif any(path[: len(field_path)] == field_path for path in paths):
                yield from iter_values(value, field_path)

    return iter_values(orc_file.reader.serialized_file_tail(), ())


def _iter_protobuf_fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yield (field number, integer or bytes) for each field of `message`."""
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        field_number, wire_type = divmod(read_varint(stream), 8)
        value_or_length = {1: 8, 5: 4}.get(wire_type) or read_varint(stream)
        yield field_number, stream.read(value_or_length) if wire_type else value_or_length


def to_gregorian_dates(array: pa.Array) -> pa.Array:
    """Return `array` with each Julian date shifted to the proleptic Gregorian date of the same year, month and day."""
    if pa.types.is_struct(array.type) and "date32" in str(array.type):
        children = list(map(to_gregorian_dates, array.flatten()))
        return pa.StructArray.from_arrays(children, fields=list(array.type), mask=array.is_null())
    if array.type != pa.date32() or not len(array):
        return array
    validity, data = array.buffers()
    days = np.frombuffer(data, np.int32, array.offset + len(array))
    shifted_days = pa.py_buffer(days + _compute_calendar_offset(days))
    return pa.Array.from_buffers(array.type, len(array), [validity, shifted_days], offset=array.offset)


def _compute_calendar_offset(days: Any) -> Any:
    """Return the Julian-to-Gregorian shift in days.

    The Gregorian calendar omits the leap day in three of four century years. The two agree in the third century.
    """
    century = (days - JULIAN_EPOCH_DAY) // 36_525
    return (days < GREGORIAN_START_DAY) * (2 - century + century // 4)


def has_timestamps(field: pa.Field) -> bool:
    return bool(to_precise_timestamp_field(field) != field)


def to_precise_timestamp_field(field: pa.Field) -> pa.Field:
    data_type = field.type
    if pa.types.is_timestamp(data_type):
        data_type = get_precise_timestamp_type(data_type.tz)
    elif pa.types.is_struct(data_type):
        data_type = pa.struct(map(to_precise_timestamp_field, data_type))
    elif pa.types.is_map(data_type):
        data_type = pa.map_(
            to_precise_timestamp_field(data_type.key_field), to_precise_timestamp_field(data_type.item_field)
        )
    elif pa.types.is_list(data_type):
        data_type = pa.list_(to_precise_timestamp_field(data_type.value_field))
    return field.with_type(data_type)


def append_timestamp_columns(
    batches: Iterator[pa.RecordBatch], stream: BinaryIO, stripes: range, fields: list[pa.Field], is_julian: bool
) -> Iterator[pa.RecordBatch]:
    """Yield `batches`, which pyarrow read from `stripes`, with the columns `fields` appended by pyorc."""
    pyorc = import_extra("pyorc")
    converter = _JulianTimestampConverter if is_julian else _PreciseTimestampConverter
    converters = dict.fromkeys((pyorc.TypeKind.TIMESTAMP, pyorc.TypeKind.TIMESTAMP_INSTANT), converter)
    row_type = pa.struct(map(to_precise_timestamp_field, fields))
    try:
        reader = pyorc.Reader(stream, column_names=[field.name for field in fields], converters=converters)
        rows = chain.from_iterable(map(reader.read_stripe, stripes))
        for batch in batches:
            timestamp_columns = pa.array(list(islice(rows, len(batch))), row_type).flatten()
            yield pa.RecordBatch.from_arrays(
                [*batch.columns, *timestamp_columns], schema=pa.schema([*batch.schema, *row_type])
            )
    except (pyorc.ParseError, RuntimeError) as error:
        raise make_corrupt_file_error(error) from None


class _PreciseTimestampConverter:
    to_orc = None  # pyorc looks it up, but calls it only to write

    @staticmethod
    def from_orc(seconds: int, nanoseconds: int, _zone: object) -> tuple[int, int]:
        return divmod(seconds * 10**9 + nanoseconds, 1000)


class _JulianTimestampConverter(_PreciseTimestampConverter):
    @staticmethod
    def from_orc(seconds: int, nanoseconds: int, _zone: object) -> tuple[int, int]:
        return _PreciseTimestampConverter.from_orc(
            seconds + SECONDS_PER_DAY * _compute_calendar_offset(seconds // SECONDS_PER_DAY), nanoseconds, _zone
        )
