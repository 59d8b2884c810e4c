"""Hadoop SequenceFiles of Text, read as one line per record: the value, after the key and a tab if the key is Text.

The header is followed by key-value records, or by blocks of them. A value, or a block's keys and values, may be
compressed. The header's sync marker is repeated before every block and periodically between records.
"""

import io
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO

from mrkmeans.formats.readers.binary import read_exact_bytes
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_value

SEQUENCE_FILE_MAGIC = b"SEQ\x06"
TEXT_CLASS, NULL_WRITABLE_CLASS = "org.apache.hadoop.io.Text", "org.apache.hadoop.io.NullWritable"
# Hadoop's codec classes, with their keys in COMPRESSIONS.
HADOOP_CODECS = {
    "DefaultCodec": "deflate",
    "DeflateCodec": "deflate",
    "GzipCodec": "gzip",
    "BZip2Codec": "bzip2",
    "SnappyCodec": "snappy",
    "ZStandardCodec": "zstd",
}
SYNC_ESCAPE = b"\xff" * 4
SYNC_BYTES = 16
# Records outside blocks are batched into lists of about this size.
RECORD_BATCH_BYTES = 64 << 10
EXPORT_AS_TEXT_HINT = "Export it as text with `hadoop fs -text`"

KeysAndValues = tuple[list[bytes], list[bytes]]  # keys and values, as they are stored
Decompressor = Callable[[bytes], bytes]


def iter_sequence_file_lines(stream: BinaryIO, decompress_block: Callable[[str, bytes], bytes]) -> Iterator[bytes]:
    """Yield chunks of complete lines. `decompress_block` takes a key of COMPRESSIONS and the compressed bytes."""
    if stream.read(len(SEQUENCE_FILE_MAGIC)) != SEQUENCE_FILE_MAGIC:
        raise UnreadableInputError(
            None,
            None,
            f"this SequenceFile has a format version from before 2007, which is not supported. {EXPORT_AS_TEXT_HINT}.",
        )
    key_class, value_class = _read_string(stream), _read_string(stream)
    if value_class != TEXT_CLASS and (key_class, value_class) != (TEXT_CLASS, NULL_WRITABLE_CLASS):
        export_hint = (
            "Export it as text with `mahout vectordump --csv true`" if "mahout" in value_class else EXPORT_AS_TEXT_HINT
        )
        message = f"this SequenceFile contains {format_value(value_class)}, but only Text is supported. {export_hint}."
        raise UnreadableInputError(None, None, message)
    is_compressed, is_block_compressed = read_exact_bytes(stream, 2)
    codec = _read_string(stream).rpartition(".")[2] if is_compressed else None
    if codec is not None and codec not in HADOOP_CODECS:
        raise UnreadableInputError(
            None,
            None,
            f"the SequenceFile codec {format_value(codec)} is not supported. {EXPORT_AS_TEXT_HINT}.",
        )
    for _ in range(2 * int.from_bytes(read_exact_bytes(stream, 4), "big")):  # the names and values of its metadata
        _read_string(stream)
    sync_marker = read_exact_bytes(stream, SYNC_BYTES)

    def decompress(compressed: bytes) -> bytes:
        return decompress_block(HADOOP_CODECS[codec], compressed) if codec else compressed

    has_keys = None
    for keys, values in (
        _iter_blocks(stream, sync_marker, decompress)
        if is_block_compressed
        else _iter_records(stream, sync_marker, decompress)
    ):
        lines = _decode_texts(values if value_class == TEXT_CLASS else keys)
        if key_class == value_class and lines:
            keys = _decode_texts(keys)
            has_keys = bool(keys[0]) if has_keys is None else has_keys
            # Streaming stores a line without a tab as a key with an empty value. Some writers leave all keys empty.
            lines = [
                key + b"\t" + line if line and (key or has_keys) else key or line for key, line in zip(keys, lines)
            ]
        text = b"\n".join([*lines, b""])
        if text.count(b"\n") != len(lines) or text.count(b"\r") != text.count(b"\r\n"):
            raise UnreadableInputError(
                None, None, "a record of this SequenceFile contains a line break. Write one row per record."
            )
        yield text


def _iter_records(stream: BinaryIO, sync_marker: bytes, decompress: Decompressor) -> Iterator[KeysAndValues]:
    keys, values, byte_count = [], [], 0
    while record_header := stream.read(8):
        if len(record_header) < 8 or record_header.startswith(SYNC_ESCAPE):
            _check_sync_marker(record_header + read_exact_bytes(stream, SYNC_BYTES - 4), sync_marker)
            continue
        length, key_length = struct.unpack(">II", record_header)
        record = read_exact_bytes(stream, length)
        keys.append(record[:key_length])
        values.append(decompress(record[key_length:]))
        byte_count += 8 + key_length + len(values[-1])
        if byte_count >= RECORD_BATCH_BYTES:
            yield keys, values
            keys, values, byte_count = [], [], 0
    yield keys, values


def _iter_blocks(stream: BinaryIO, sync_marker: bytes, decompress: Decompressor) -> Iterator[KeysAndValues]:
    """Yield each block: a record count, then compressed key lengths, keys, value lengths and values."""
    while block_header := stream.read(len(SYNC_ESCAPE) + SYNC_BYTES):
        _check_sync_marker(block_header, sync_marker)
        record_count = _read_vint(stream)
        key_lengths, keys, value_lengths, values = (
            decompress(read_exact_bytes(stream, _read_vint(stream))) for _ in range(4)
        )
        yield _split_by_lengths(keys, key_lengths, record_count), _split_by_lengths(values, value_lengths, record_count)


def _split_by_lengths(data: bytes, stored_lengths: bytes, record_count: int) -> list[bytes]:
    length_stream, stream = io.BytesIO(stored_lengths), io.BytesIO(data)
    sizes = stored_lengths if stored_lengths.isascii() else (_read_vint(length_stream) for _ in range(record_count))
    items = list(map(stream.read, sizes))
    if len(items) != record_count or stream.read(1):
        raise OSError(f"a block has the wrong number of records: its header declares {record_count:,}")
    return items


def _check_sync_marker(actual: bytes, sync_marker: bytes) -> None:
    if actual != SYNC_ESCAPE + sync_marker:
        raise OSError("a sync marker is missing")


def _decode_texts(serialized_data: list[bytes]) -> list[bytes]:
    """Decode serialized Text objects, each a length and then its bytes. A length below 128 takes one byte."""
    return [
        text[1:] if text and text[0] == len(text) - 1 < 128 else _decode_long_text(text) for text in serialized_data
    ]


def _decode_long_text(serialized_data: bytes) -> bytes:
    stream = io.BytesIO(serialized_data)
    length, text = _read_vint(stream), stream.read()
    if length != len(text):
        raise OSError(f"a record has the wrong length: {len(text):,} bytes, expected {length:,}")
    return text


def _read_string(stream: BinaryIO) -> str:
    return read_exact_bytes(stream, _read_vint(stream)).decode(errors="replace")


def _read_vint(stream: BinaryIO) -> int:
    """Read a nonnegative Hadoop VInt: one byte below 128, or 0x90 - n followed by n bytes."""
    (first_byte,) = read_exact_bytes(stream, 1)
    if first_byte < 0x80:
        return first_byte
    if not 0x8C <= first_byte < 0x90:
        raise OSError(f"invalid first byte {first_byte:#x} of a length")
    return int.from_bytes(read_exact_bytes(stream, 0x90 - first_byte), "big")
