"""Avro container files, split at the sync markers between their blocks.

A container is a header, then blocks of rows that are each compressed and followed by the header's sync marker. fastavro
can only read a container from its start, and needs extra libraries for snappy and zstd, which pyarrow includes. So this
module locates and decompresses the blocks, fastavro decodes their rows, and the rows are converted to Arrow columns.
"""

import io
import json
import lzma
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa

from mrkmeans.formats.arrow import stringify_values
from mrkmeans.formats.extras import import_extra
from mrkmeans.formats.readers.arrow_columns import (
    build_arrow_sample,
    get_chunk_row_count,
    parse_arrow_columns,
    translate_decode_errors,
)
from mrkmeans.formats.readers.arrow_types import SPARK_TYPE_KEY, ColumnProjection
from mrkmeans.formats.readers.batch import ChunkParser
from mrkmeans.formats.readers.binary import (
    MAX_CONTAINER_BLOCK_BYTES,
    decode_zigzag,
    read_bounded_stream,
    read_exact_bytes,
    read_varint,
)
from mrkmeans.formats.readers.compression import STREAM_READ_BYTES, decompress_block
from mrkmeans.formats.readers.reader import OpenFile, Reader, plan_even_splits
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_value, make_corrupt_file_error
from mrkmeans.formats.schema.sample import SchemaSample, get_sample_row_count
from mrkmeans.formats.schema.schema import Schema, Source

AVRO_MAGIC = b"Obj\x01"
SYNC_BYTES = 16

AVRO_NUMERIC_TYPES = {"int": pa.int32(), "long": pa.int64(), "float": pa.float32(), "double": pa.float64()}
AVRO_PRIMITIVE_TYPES = {
    **AVRO_NUMERIC_TYPES,
    "null": pa.null(),
    "boolean": pa.bool_(),
    **dict.fromkeys(["string", "enum"], pa.string()),
    **dict.fromkeys(["bytes", "fixed"], pa.binary()),
}
AVRO_TIME_UNITS = {"millis": "ms", "micros": "us", "nanos": "ns"}
# Keyed by (stored type, logical type). Arrow uses the same epoch and units as Avro.
AVRO_TEMPORAL_TYPES = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    **{("long", f"timestamp-{avro_unit}"): pa.timestamp(unit, "UTC") for avro_unit, unit in AVRO_TIME_UNITS.items()},
    **{("long", f"local-timestamp-{avro_unit}"): pa.timestamp(unit) for avro_unit, unit in AVRO_TIME_UNITS.items()},
}
# The maximum precision of Arrow's two decimal types.
MAX_DECIMAL128_DIGITS, MAX_DECIMAL256_DIGITS = 38, 76
MILLISECONDS_PER_DAY = 86_400_000
# The key to which `to_decoding_schema` moves a logical type.
LOGICAL_TYPE_KEY = "mrkmeans.logical_type"
# Field metadata of a column that has no single Arrow type, so that its values are serialized as text.
AS_TEXT_METADATA = {b"mrkmeans.as_text": b""}

# The approximate number of encoded bytes decoded at a time. The Python objects are about 20 times larger.
AVRO_DECODE_BYTES = 512 << 10
ROW_COUNT_MISMATCH_MESSAGE = "a block has the wrong number of rows"


@dataclass(frozen=True)
class AvroReader(Reader):
    """A split is a byte range, and a block belongs to the split in which it starts."""

    @classmethod
    def read_sample(cls, opened_file: OpenFile) -> SchemaSample:
        with translate_decode_errors():
            avro_file = _AvroFile(opened_file.stream, opened_file.file.size)
            row_count = get_sample_row_count(len(avro_file.fields))
            rows = next(avro_file.iter_row_batches(range(opened_file.file.size), row_count), [])
            return build_arrow_sample(
                opened_file.file, cls(), to_record_batch(rows, avro_file.fields, is_sample=True), opened_file.options
            )

    def plan_splits(self, file_bytes: int, target_bytes: int) -> list[range]:
        return plan_even_splits(file_bytes, file_bytes, target_bytes)

    def read(self, schema: Schema, source: Source, stream: BinaryIO, split: range) -> Iterator[ChunkParser]:
        with translate_decode_errors():
            avro_file = _AvroFile(stream, source.file.size)
            projection = ColumnProjection(pa.schema(avro_file.fields), source)
            fields = [field for field in avro_file.fields if field.name in projection.projected_names]
            for rows in avro_file.iter_row_batches(split, get_chunk_row_count(source)):
                yield partial(
                    parse_arrow_columns, schema, source, projection.extract_columns(to_record_batch(rows, fields))
                )


class _AvroFile:
    def __init__(self, stream: BinaryIO, file_size: int) -> None:
        self._fastavro, self._stream, self._file_size = import_extra("fastavro"), stream, file_size
        metadata, self._sync_marker = read_container_header(stream)
        self._header_bytes = stream.tell()
        self._codec = metadata.get(b"avro.codec", b"null").decode()
        if self._codec not in AVRO_CODECS:
            message = (
                f"the codec {format_value(self._codec)} is not supported. "
                f"Export it with one of {', '.join(AVRO_CODECS)}."
            )
            raise UnreadableInputError(None, None, message)
        parse_schema = self._fastavro.parse_schema
        try:
            row_schema = to_decoding_schema(to_record_schema(json.loads(metadata[b"avro.schema"])))
            named_types: dict[str, Any] = {}
            self._row_schema = parse_schema(row_schema, named_types)
            self.fields = to_arrow_fields(self._row_schema, named_types)
            rows_field = {"name": "rows", "type": {"type": "array", "items": row_schema}}
            self._block_schema = parse_schema({"type": "record", "name": "mrkmeans.block", "fields": [rows_field]})
        except (self._fastavro.schema.SchemaParseException, TypeError, AttributeError) as error:
            raise make_corrupt_file_error(error) from None

    def iter_row_batches(self, split: range, max_rows: int) -> Iterator[list[dict[str, Any]]]:
        """Yield the rows of `split` in lists of at most `max_rows` rows and about AVRO_DECODE_BYTES encoded bytes."""
        rows: list[dict[str, Any]] = []
        byte_count = 0
        data_range = range(max(split.start, self._header_bytes), split.stop)
        for row_count, data in read_container_blocks(
            self._stream, self._codec, self._sync_marker, data_range, self._file_size
        ):
            for block_rows, block_bytes in self._decode_block(row_count, data):
                rows += block_rows
                byte_count += block_bytes
                if byte_count >= AVRO_DECODE_BYTES or len(rows) >= max_rows:
                    yield from (rows[start : start + max_rows] for start in range(0, len(rows), max_rows))
                    rows, byte_count = [], 0
        if rows:
            yield rows

    def _decode_block(self, row_count: int, data: bytes) -> Iterator[tuple[list[dict[str, Any]], int]]:
        """Yield (rows, encoded size) for a block: all rows at once or, for a large block, one row at a time."""
        decode = self._fastavro.schemaless_reader
        if row_count and len(data) <= AVRO_DECODE_BYTES:
            # An array is stored as its length, its items and a zero. Decoding all rows in one call is faster.
            stream = io.BytesIO()
            self._fastavro.schemaless_writer(stream, "long", row_count)
            stream = io.BytesIO(stream.getvalue() + data + b"\0")
            rows = decode(stream, self._block_schema)["rows"]
            if len(rows) != row_count or stream.read(1):
                raise ValueError(f"{ROW_COUNT_MISMATCH_MESSAGE}: its header declares {row_count:,}")
            yield rows, len(data)
            return
        stream = io.BytesIO(data)
        for _ in range(row_count):
            start = stream.tell()
            yield [decode(stream, self._row_schema)], stream.tell() - start
        if stream.read(1):
            raise ValueError(f"{ROW_COUNT_MISMATCH_MESSAGE}: its header declares {row_count:,}")


def read_container_header(stream: BinaryIO) -> tuple[dict[bytes, bytes], bytes]:
    """Return the file's metadata and its sync marker."""
    if stream.read(len(AVRO_MAGIC)) != AVRO_MAGIC:
        raise ValueError("it does not start with Avro's magic bytes")
    metadata = {}
    while entry_count := _read_long(stream):
        if entry_count < 0:  # a negative count is followed by the entries' size in bytes
            _read_long(stream)
        for _ in range(abs(entry_count)):
            key = read_exact_bytes(stream, _read_long(stream))
            metadata[key] = read_exact_bytes(stream, _read_long(stream))
    return metadata, read_exact_bytes(stream, SYNC_BYTES)


def read_container_blocks(
    stream: BinaryIO, codec: str, sync_marker: bytes, split: range, file_size: int
) -> Iterator[tuple[int, bytes]]:
    """Yield (row count, decompressed bytes) for each block that starts in `split`, which must follow the header."""
    start = _find_block_start(stream, sync_marker, split)
    stream.seek(start)
    while stream.tell() < min(split.stop, file_size):
        row_count, compressed = _read_long(stream), read_exact_bytes(stream, _read_long(stream))
        if read_exact_bytes(stream, SYNC_BYTES) != sync_marker:
            raise ValueError("a block is not followed by the sync marker")
        try:
            data = AVRO_CODECS[codec](compressed)
        except (zlib.error, lzma.LZMAError) as error:
            raise ValueError(error) from None
        if len(data) > MAX_CONTAINER_BLOCK_BYTES or not 0 <= row_count <= len(data):
            raise ValueError(
                f"a block has an invalid size or row count: {len(data):,} bytes "
                f"(the limit is {MAX_CONTAINER_BLOCK_BYTES:,}) and {row_count:,} rows"
            )
        yield row_count, data


def _find_block_start(stream: BinaryIO, sync_marker: bytes, split: range) -> int:
    """Return the first offset in `split` that follows a sync marker, or `split.stop`."""
    for start in range(split.start, split.stop, STREAM_READ_BYTES):
        stream.seek(start - SYNC_BYTES)
        if (marker_offset := stream.read(STREAM_READ_BYTES + SYNC_BYTES).find(sync_marker)) >= 0:
            return start + marker_offset
    return split.stop


def _read_long(stream: BinaryIO) -> int:
    return decode_zigzag(read_varint(stream))


def _decompress_snappy(compressed: bytes) -> bytes:
    decompressed_size = min(read_varint(io.BytesIO(compressed)), MAX_CONTAINER_BLOCK_BYTES)
    data = pa.decompress(compressed[:-4], decompressed_size, "snappy", asbytes=True)
    if zlib.crc32(data) != int.from_bytes(compressed[-4:], "big"):
        raise ValueError("a block does not match its checksum")
    return data


def _decompress_xz(compressed: bytes) -> bytes:
    with lzma.open(io.BytesIO(compressed)) as stream:
        return read_bounded_stream(stream)


# All codecs in Avro's specification. Each stops decompressing soon after MAX_CONTAINER_BLOCK_BYTES.
AVRO_CODECS: dict[str, Callable[[bytes], bytes]] = {
    "null": bytes,
    "deflate": lambda compressed: zlib.decompressobj(-zlib.MAX_WBITS).decompress(
        compressed, MAX_CONTAINER_BLOCK_BYTES + 1
    ),
    "snappy": _decompress_snappy,
    "bzip2": partial(decompress_block, "bzip2"),
    "xz": _decompress_xz,
    "zstandard": partial(decompress_block, "zstd"),
}


class _UnsupportedTypeError(Exception):
    """A type that Arrow lacks: a union of incompatible types, or a recursive record."""


def to_record_schema(schema: Any) -> dict[str, Any]:
    """Return `schema` as a record. A non-record type becomes the single field `value`, which has the same encoding."""
    if isinstance(schema, dict) and schema["type"] == "record":
        return schema
    return {"type": "record", "name": "mrkmeans.row", "fields": [{"name": "value", "type": schema}]}


def to_decoding_schema(schema: Any) -> Any:
    """Return `schema` with logical types hidden from fastavro, as Python's time objects are slow and lack nanoseconds.

    fastavro still decodes decimals. Defaults are dropped: they are never used, and many writers emit invalid ones.
    """
    if isinstance(schema, list):
        return list(map(to_decoding_schema, schema))
    if not isinstance(schema, dict):
        return schema
    decoding_schema = {key: to_decoding_schema(value) for key, value in schema.items() if key != "default"}
    if logical_type := decoding_schema.get("logicalType"):
        decoding_schema[LOGICAL_TYPE_KEY] = (
            logical_type if logical_type == "decimal" else decoding_schema.pop("logicalType")
        )
    return decoding_schema


def to_arrow_fields(row_schema: dict[str, Any], named_types: dict[str, Any]) -> list[pa.Field]:
    """Return the Arrow fields of `row_schema`, as parsed by fastavro. `named_types` has its referenced types."""

    def convert_type(name: str, schema: Any, ancestors: tuple[str, ...]) -> pa.Field:
        if isinstance(schema, list):
            return _convert_union(
                name, [convert_type(name, branch, ancestors) for branch in schema if branch != "null"]
            )
        if isinstance(schema, str):
            schema = named_types.get(schema, {"type": schema})
        avro_type, logical_type = schema["type"], schema.get(LOGICAL_TYPE_KEY)
        if avro_type == "record" and schema["name"] not in ancestors:
            children = (
                convert_type(child["name"], child["type"], (*ancestors, schema["name"])) for child in schema["fields"]
            )
            return pa.field(name, pa.struct(children))
        if avro_type == "array":
            return pa.field(name, pa.list_(convert_type("item", schema["items"], (*ancestors, ""))))
        if avro_type == "map":
            return pa.field(name, pa.map_(pa.string(), convert_type("value", schema["values"], (*ancestors, ""))))
        if logical_type == "decimal" and avro_type in ("bytes", "fixed"):
            return pa.field(name, _get_decimal_type(schema["precision"], schema.get("scale", 0)))
        if logical_type == "duration" and schema.get("size") == 12 and len(ancestors) == 1:
            return pa.field(name, pa.duration("ms"))
        if avro_type not in AVRO_PRIMITIVE_TYPES:
            raise _UnsupportedTypeError
        metadata = {SPARK_TYPE_KEY: schema[SPARK_TYPE_KEY]} if SPARK_TYPE_KEY in schema else None
        return pa.field(
            name, AVRO_TEMPORAL_TYPES.get((avro_type, logical_type), AVRO_PRIMITIVE_TYPES[avro_type]), metadata=metadata
        )

    def convert_column(field: dict[str, Any]) -> pa.Field:
        try:
            return convert_type(field["name"], field["type"], (row_schema["name"],))
        except _UnsupportedTypeError:
            return pa.field(field["name"], pa.string(), metadata=AS_TEXT_METADATA)

    return list(map(convert_column, row_schema["fields"]))


def to_record_batch(rows: list[dict[str, Any]], fields: Sequence[pa.Field], is_sample: bool = False) -> pa.RecordBatch:
    """Return `fields` of `rows` as a batch. With `is_sample`, ignore errors, which matter only in used columns."""
    native_fields = [
        field for field in fields if field.metadata != AS_TEXT_METADATA and not pa.types.is_duration(field.type)
    ]
    columns = dict(zip((field.name for field in native_fields), pa.array(rows, pa.struct(native_fields)).flatten()))
    for field in fields:
        if field.name not in columns:
            values = [row[field.name] for row in rows]
            as_text = field.metadata == AS_TEXT_METADATA
            columns[field.name] = (
                stringify_values(values) if as_text else _convert_durations(values, field.name, is_sample)
            )
    return pa.RecordBatch.from_arrays([columns[field.name] for field in fields], schema=pa.schema(fields))


def _convert_union(name: str, branches: list[pa.Field]) -> pa.Field:
    if len(branches) == 1:
        return branches[0]
    data_types = {branch.type for branch in branches}
    if data_types <= {AVRO_NUMERIC_TYPES["int"], AVRO_NUMERIC_TYPES["long"]}:
        return pa.field(name, pa.int64())
    # A float64 cannot represent every long.
    if data_types <= set(AVRO_NUMERIC_TYPES.values()) - {AVRO_NUMERIC_TYPES["long"]}:
        return pa.field(name, pa.float64())
    raise _UnsupportedTypeError


def _get_decimal_type(precision: int, scale: int) -> pa.DataType:
    if precision > MAX_DECIMAL256_DIGITS:
        raise _UnsupportedTypeError
    return (pa.decimal128 if precision <= MAX_DECIMAL128_DIGITS else pa.decimal256)(precision, scale)


def _convert_durations(values: list[bytes | None], name: str, is_sample: bool) -> pa.Array:
    durations: list[int | None] = []
    for row_index, value in enumerate(values):
        months, days, milliseconds = struct.unpack("<3I", value or bytes(12))
        if months and not is_sample:
            message = "this duration has months, which vary in length. Exclude it with --columns and --keep."
            raise UnreadableInputError(row_index, name, message)
        durations.append(None if value is None or months else days * MILLISECONDS_PER_DAY + milliseconds)
    return pa.array(durations, pa.duration("ms"))
