"""Conversions between Arrow and NumPy through their buffers.

pyarrow's own `pa.array` and `to_numpy` import pandas if it is installed, which adds 0.4 s to every task.
"""

import json
from collections.abc import Sequence
from typing import Any
lazy from decimal import Decimal

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

# The number of fractional digits of a second in each Arrow time unit.
SECOND_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
PRECISE_TIMESTAMP_FIELDS = ("whole_microseconds", "further_nanoseconds")


def combine_chunks(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `column` as one contiguous array."""
    if isinstance(column, pa.Array):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)


def build_table(names: Sequence[str], columns: Sequence[pa.Array | pa.ChunkedArray]) -> pa.Table:
    return pa.Table.from_arrays(list(columns), names=list(names))


def serialize_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def deserialize_table(data: bytes | memoryview | np.ndarray) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()


def is_string_type(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def is_list_type(data_type: pa.DataType) -> bool:
    return pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)


def get_precise_timestamp_type(time_zone: str | None) -> pa.DataType:
    """Return a struct type for nanosecond timestamps of any year, which INT96 and ORC can store.

    An Arrow timestamp has either that range or that precision, but not both.
    """
    return pa.struct(zip(PRECISE_TIMESTAMP_FIELDS, (pa.timestamp("us", time_zone), pa.int16())))


def is_precise_timestamp_type(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(data_type) and tuple(field.name for field in data_type) == PRECISE_TIMESTAMP_FIELDS


def get_numpy_dtype(data_type: pa.DataType) -> np.dtype | None:
    """Return the NumPy dtype of an Arrow integer, floating-point or boolean type, or None for any other type."""
    if pa.types.is_floating(data_type):
        return np.dtype(f"f{data_type.bit_width // 8}")
    return np.dtype(str(data_type)) if pa.types.is_integer(data_type) or pa.types.is_boolean(data_type) else None


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Convert numbers or booleans to NumPy, with NaN for nulls. Numbers without nulls are not copied."""
    array = combine_chunks(column)
    dtype = get_numpy_dtype(array.type)
    if not len(array):
        return np.empty(0, dtype)
    validity, data = array.buffers()
    stop = array.offset + len(array)
    values = (_unpack_bitmap(data, stop) if dtype == np.bool_ else np.frombuffer(data, dtype, stop))[array.offset :]
    return np.where(_unpack_bitmap(validity, stop)[array.offset :], values, np.nan) if array.null_count else values


def get_list_lengths(array: pa.Array) -> np.ndarray:
    """Return the length of each list, or NaN for a null."""
    if array.null_count:
        return to_numpy(array.value_lengths())
    if pa.types.is_fixed_size_list(array.type):
        return np.full(len(array), array.type.list_size)
    return np.diff(to_numpy(array.offsets)) if len(array) else np.empty(0, int)


def to_seconds(durations: pa.Array) -> np.ndarray:
    """Convert `durations` to seconds, with NaN for nulls. The result does not depend on their time unit."""
    ticks, ticks_per_second = to_ticks(durations), 10 ** SECOND_DIGITS[durations.type.unit]
    seconds, remainders = np.divmod(np.abs(ticks), ticks_per_second)
    signs = np.sign(to_numpy(durations.view(pa.int64())))  # NaN for nulls
    return signs * (seconds + remainders / ticks_per_second)


def to_ticks(times: pa.Array) -> np.ndarray:
    """Convert timestamps or durations to int64 counts of their time unit, with 0 for nulls."""
    if not len(times):
        return np.empty(0, np.int64)
    validity, data = times.buffers()
    stop = times.offset + len(times)
    ticks = np.frombuffer(data, np.int64, stop)[times.offset :]
    return np.where(_unpack_bitmap(validity, stop)[times.offset :], ticks, 0) if times.null_count else ticks


def from_numpy(values: np.ndarray) -> pa.Array:
    """Convert numbers or booleans to Arrow, with nulls for NaN."""
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    validity = _pack_bitmap(~np.isnan(values)) if values.dtype.kind == "f" else None
    data = _pack_bitmap(values) if values.dtype == np.bool_ else pa.py_buffer(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, data])


def escape_surrogates(text: str) -> str:
    """Replace each lone surrogate, which UTF-8 cannot encode, with its backslash escape."""
    return text.encode(errors="backslashreplace").decode()


def from_strings(strings: Sequence[str | None]) -> pa.Array:
    encoded_values = [string.encode(errors="backslashreplace") if string else b"" for string in strings]
    offsets = np.cumsum([0, *map(len, encoded_values)], dtype=np.int32)
    validity = _pack_bitmap(np.array([string is not None for string in strings], bool))
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded_values))]
    return pa.Array.from_buffers(pa.string(), len(strings), buffers)


def to_string_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Convert any column to strings: bytes to hexadecimal, durations to seconds, and lists and structs to JSON."""
    array = combine_chunks(column)
    if array.type == pa.string():
        return array
    if pa.types.is_dictionary(array.type):
        return to_string_array(array.dictionary_decode())
    if is_precise_timestamp_type(array.type):
        return _format_precise_timestamps(array)
    if pa.types.is_duration(array.type):
        exponent, ticks = -SECOND_DIGITS[array.type.unit], array.view(pa.int64()).to_pylist()
        return from_strings(
            [
                None if tick_count is None else f"{Decimal(tick_count).scaleb(exponent).normalize():f}"
                for tick_count in ticks
            ]
        )
    if "binary" not in str(array.type) and not isinstance(array.type, pa.BaseExtensionType):
        try:
            return array.cast(pa.string())
        except pa.ArrowException:
            pass
    return stringify_values(array.to_pylist())


def stringify_values(values: Sequence[Any]) -> pa.Array:
    """Convert Python values to a string array, in the same notation as `to_string_array`."""
    return from_strings([None if value is None else _stringify_value(value) for value in values])


def _format_precise_timestamps(times: pa.Array) -> pa.Array:
    """Format `times` like Arrow's nanosecond timestamps: the last three digits precede the time zone."""
    microseconds, nanoseconds = (part.cast(pa.string()) for part in times.flatten())
    end = len("2000-01-01 00:00:00.000000")
    parts = (
        pc.utf8_slice_codeunits(microseconds, 0, end),
        pc.utf8_lpad(nanoseconds, 3, "0"),
        pc.utf8_slice_codeunits(microseconds, end),
    )
    return pc.binary_join_element_wise(*parts, from_strings([""])[0])


def _stringify_value(value: Any) -> str:
    if isinstance(value, (list, tuple, dict)):
        return json.dumps(value, ensure_ascii=False, default=_stringify_value)
    return value.hex() if isinstance(value, bytes) else str(value)


def _unpack_bitmap(buffer: pa.Buffer, bit_count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(buffer, np.uint8), count=bit_count, bitorder="little").view(bool)


def _pack_bitmap(bits: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(bits, bitorder="little"))
