import datetime
import decimal
import io
import json
import random
import struct
import sys
import zlib

import fastavro
import numpy as np
import pyarrow as pa
import pytest

from mrkmeans.errors import UserError
from mrkmeans.formats.readers import avro

UTC = datetime.UTC
ROWS = [{"name": f"n{i}", "x": i / 7, "y": -i / 3} for i in range(200)]
TYPES = {"name": "string", "x": ["null", "double"], "y": "double"}


def build_record_schema(types, name="row"):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": key, "type": avro_type} for key, avro_type in types.items()],
    }


def encode_with_fastavro(types, rows, **options):
    stream = io.BytesIO()
    fastavro.writer(stream, build_record_schema(types), rows, **options)
    return stream.getvalue()


def encode_value(schema, value):
    stream = io.BytesIO()
    fastavro.schemaless_writer(stream, schema, value)
    return stream.getvalue()


def encode_single_block(codec, compress, row_count=None):
    """Return a container with one block, for codecs that fastavro writes only with extra libraries."""
    metadata = {"avro.schema": json.dumps(build_record_schema(TYPES)).encode(), "avro.codec": codec.encode()}
    data = compress(b"".join(encode_value(build_record_schema(TYPES), row) for row in ROWS))
    sync_marker = bytes(range(16))
    header = b"Obj\x01" + encode_value({"type": "map", "values": "bytes"}, metadata) + sync_marker
    return header + encode_value("long", row_count or len(ROWS)) + encode_value("bytes", data) + sync_marker


def compress_snappy(data):
    return pa.compress(data, "snappy", asbytes=True) + zlib.crc32(data).to_bytes(4, "big")


FILE_CONTENTS = {
    **{
        codec: encode_with_fastavro(TYPES, ROWS, codec=codec, sync_interval=300)
        for codec in ("null", "deflate", "bzip2", "xz")
    },
    "snappy": encode_single_block("snappy", compress_snappy),
    "zstandard": encode_single_block("zstandard", lambda data: pa.compress(data, "zstd", asbytes=True)),
}


@pytest.mark.parametrize("codec", FILE_CONTENTS)
@pytest.mark.parametrize(("split_bytes", "decode_bytes"), [(1 << 30, 1 << 20), (37, 1 << 20), (1000, 100)])
def test_rows_are_independent_of_split_size(read_input, write_file, monkeypatch, codec, split_bytes, decode_bytes):
    monkeypatch.setattr(avro, "AVRO_DECODE_BYTES", decode_bytes)
    table = read_input(write_file(FILE_CONTENTS[codec], "000000_0"), split_bytes=split_bytes)
    assert table.values.tolist() == [[row["x"], row["y"]] for row in ROWS]
    assert table.passthrough_values == {"name": [row["name"] for row in ROWS]}


def test_logical_and_nested_types_are_preserved(read_input, write_file):
    latest_timestamp = datetime.datetime(9999, 12, 31, 0, 0, 0, 123456)
    recursive_schema = build_record_schema({"next": ["null", "link"]}, "link")
    passthrough_cases = {
        "at": ({"type": "long", "logicalType": "timestamp-micros"}, latest_timestamp.replace(tzinfo=UTC)),
        "local": (["null", {"type": "long", "logicalType": "local-timestamp-micros"}], latest_timestamp),
        "day": ({"type": "int", "logicalType": "date"}, latest_timestamp.date()),
        "clock": ({"type": "long", "logicalType": "time-micros"}, latest_timestamp.time()),
        "id": ({"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 2}, decimal.Decimal("9" * 36)),
        "suit": ({"type": "enum", "name": "suit", "symbols": ["a", "b"]}, "b"),
        "again": ("suit", "a"),
    }
    converted_cases = {
        "map": ({"type": "map", "values": "long"}, {"k": 1}),
        "either": (["string", "long"], 5),
        "chain": (recursive_schema, {"next": {"next": None}}),
        "wait": ({"type": "fixed", "name": "d", "size": 12, "logicalType": "duration"}, struct.pack("<3I", 0, 1, 500)),
        "spark": ({"type": "long", "spark.sql.catalyst.type": "interval day to second"}, 2_500_000),
        "st": (build_record_schema({"x": ["int", "double"]}, "st"), {"x": 1.5}),
    }
    types, row = (
        {name: pair[index] for name, pair in {**passthrough_cases, **converted_cases}.items()} for index in (0, 1)
    )
    table = read_input(write_file(encode_with_fastavro(types, [row]), "t.avro"))
    assert (table.columns, table.values.tolist()) == (["wait", "spark", "st.x"], [[86400.5, 2.5, 1.5]])
    converted_values = {"map": [[("k", 1)]], "either": ["5"], "chain": ['{"next": {"next": null}}']}
    assert table.passthrough_values == {
        **{name: [value] for name, (_, value) in passthrough_cases.items()},
        **converted_values,
    }


def test_rejects_duration_with_months_only_if_used(read_input, write_file):
    types = {"wait": {"type": "fixed", "name": "d", "size": 12, "logicalType": "duration"}, "x": "double"}
    path = write_file(
        encode_with_fastavro(types, [{"wait": struct.pack("<3I", months, 1, 0), "x": 0.5} for months in (0, 1)]), "t"
    )
    with pytest.raises(UserError, match=r"row 1 .*'wait'.*months"):
        read_input(path)
    assert read_input(path, columns=["x"], keep=[]).values.tolist() == [[0.5], [0.5]]


def test_spark_vector_is_a_list_column(read_input, write_file):
    item_types = {"indices": "int", "values": "double"}
    list_types = {name: [{"type": "array", "items": avro_type}, "null"] for name, avro_type in item_types.items()}
    vector_schema = build_record_schema({"type": "int", "size": ["int", "null"], **list_types}, "features")
    vectors = [{"type": 0, "size": 3, "indices": [2], "values": [5]}, {"type": 1, "values": [1, 2, 3]}]
    table = read_input(
        write_file(
            encode_with_fastavro({"features": [vector_schema, "null"]}, [{"features": value} for value in vectors]), "t"
        )
    )
    assert table.values.tolist() == [[0, 0, 5], [1, 2, 3]]


def test_non_record_schema_has_one_column(read_input, write_file):
    stream = io.BytesIO()
    fastavro.writer(stream, {"type": "array", "items": "float"}, [[1, 2], [3, 4]])
    table = read_input(write_file(stream.getvalue(), "t"))
    assert (table.columns, table.values.dtype) == (["value[0]", "value[1]"], np.float32)


@pytest.mark.parametrize("split_bytes", [1 << 30, 500])
@pytest.mark.parametrize("codec", FILE_CONTENTS)
def test_corrupt_file_is_rejected_or_preserves_row_count(read_input, write_file, codec, split_bytes):
    content, rng = FILE_CONTENTS[codec], random.Random(0)
    for length in (10, len(content) - 1, len(content) - 30):
        with pytest.raises(UserError, match="cannot be read"):
            read_input(write_file(content[:length], "t"), split_bytes=split_bytes)
    for offset in rng.sample(range(4, len(content)), 15):
        corrupt_content = content[:offset] + bytes([content[offset] ^ 0x55]) + content[offset + 1 :]
        try:
            table = read_input(write_file(corrupt_content, "t"), split_bytes=split_bytes, missing="skip")
        except UserError:
            continue
        assert len(table.values) == len(ROWS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_single_block("null", bytes, len(ROWS) - 1), "cannot be read"),
        (encode_single_block("snappy", lambda data: compress_snappy(data)[:-4] + bytes(4)), "checksum"),
        (encode_single_block("lz4", bytes), "codec 'lz4'"),
        (encode_with_fastavro(TYPES, []), "no rows"),
    ],
    ids=["count", "checksum", "codec", "empty"],
)
def test_rejects_invalid_block_unsupported_codec_or_empty_file(read_input, write_file, content, message):
    with pytest.raises(UserError, match=message):
        read_input(write_file(content, "t"))


def test_error_for_missing_fastavro_gives_install_command(read_input, write_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastavro", None)
    with pytest.raises(UserError, match=r"pip install fastavro.*runtime"):
        read_input(write_file(FILE_CONTENTS["null"], "t"))


def test_chunk_size_is_bounded_by_decode_bytes(read_input, write_file, monkeypatch):
    monkeypatch.setattr(avro, "AVRO_DECODE_BYTES", 500)
    table = read_input(write_file(FILE_CONTENTS["null"], "t"))
    assert sum(len(batch.values) for batch in table.batches) == len(ROWS)
    assert max(len(batch.values) for batch in table.batches) < 50
