import bz2
import gzip
import struct
import zlib

import pyarrow as pa
import pytest

from mrkmeans.errors import UserError

TEXT_CLASS, SYNC_MARKER = "org.apache.hadoop.io.Text", b"\xff" * 4 + bytes(range(16))
VALUES = [[i + 0.5, i * 0.25] for i in range(150)]
# Every seventh value is padded beyond 127 bytes, so that its length prefix is a multibyte vint.
PAIRS = [(f"u{i}", f"{x}\t{y}" + "0" * (300 * (i % 7 == 6))) for i, (x, y) in enumerate(VALUES)]


def compress_snappy(data):
    compressed = pa.compress(data, "snappy", asbytes=True)
    return struct.pack(">II", len(data), len(compressed)) + compressed


COMPRESSORS = {"Default": zlib.compress, "Gzip": gzip.compress, "BZip2": bz2.compress, "Snappy": compress_snappy}


def encode_vint(value):
    return bytes([value]) if value < 128 else b"\x8e" + value.to_bytes(2, "big")


def add_length_prefix(data):
    return encode_vint(len(data)) + data


def build_sequence_file(pairs, codec=None, is_block_compressed=False, key_class=TEXT_CLASS, value_class=TEXT_CLASS):
    compress = COMPRESSORS.get(codec, bytes)
    data = (
        b"SEQ\x06"
        + add_length_prefix(key_class.encode())
        + add_length_prefix(value_class.encode())
        + bytes([bool(codec), is_block_compressed])
    )
    data += add_length_prefix(f"org.apache.hadoop.io.compress.{codec}Codec".encode()) if codec else b""
    data += struct.pack(">I", 1) + add_length_prefix(b"name") + add_length_prefix(b"text") + SYNC_MARKER[4:]
    records = [
        [add_length_prefix(field.encode()) if isinstance(field, str) else field for field in pair] for pair in pairs
    ]
    for start in range(0, len(records), 130):
        block_records = records[start : start + 130]
        data += SYNC_MARKER
        if is_block_compressed:
            data += encode_vint(len(block_records))
            for fields in zip(*block_records):
                data += add_length_prefix(
                    compress(b"".join(encode_vint(len(field)) for field in fields))
                ) + add_length_prefix(compress(b"".join(fields)))
        else:
            for key, value in ((key, compress(value)) for key, value in block_records):
                data += struct.pack(">II", len(key + value), len(key)) + key + value
    return data


@pytest.mark.parametrize(
    ("codec", "is_block_compressed"),
    [(None, False), *((codec, is_block_compressed) for codec in COMPRESSORS for is_block_compressed in (False, True))],
)
def test_reads_records_as_lines_and_rejects_corrupt_file(read_input, write_file, codec, is_block_compressed):
    content = build_sequence_file(PAIRS, codec, is_block_compressed)
    table = read_input(write_file(content, "part-00000"), split_bytes=100)
    assert (table.values.tolist(), list(table.passthrough_values.values())) == (VALUES, [[key for key, _ in PAIRS]])
    for corrupt_content in (content[:-3], content[:30], content.replace(SYNC_MARKER, b"\xff" * 20)):
        with pytest.raises(UserError, match="is corrupt"):
            read_input(write_file(corrupt_content, "part-00000"))


@pytest.mark.parametrize(
    ("pair", "class_options"),
    [
        ((b"\0\0\0\7", "1.5,2.5"), {"key_class": "org.apache.hadoop.io.IntWritable"}),
        (("", "1.5,2.5"), {}),
        (("1.5,2.5", ""), {}),
        (("1.5,2.5", b""), {"value_class": "org.apache.hadoop.io.NullWritable"}),
    ],
)
def test_non_text_key_or_value_adds_no_column(read_input, write_file, pair, class_options):
    table = read_input(write_file(build_sequence_file([pair] * 2, **class_options), "part"))
    assert (table.values.tolist(), table.passthrough_values) == ([[1.5, 2.5]] * 2, {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value_class": "org.apache.mahout.math.VectorWritable"}, "VectorWritable.*mahout vectordump"),
        ({"value_class": "org.apache.hadoop.io.BytesWritable"}, "BytesWritable.*hadoop fs -text"),
        ({"codec": "Lzo"}, "LzoCodec"),
        ({}, "line break"),
    ],
)
def test_rejects_unsupported_class_codec_or_line_break(read_input, write_file, options, message):
    with pytest.raises(UserError, match=message):
        read_input(write_file(build_sequence_file([("a", "1\n2")], **options), "part"))
