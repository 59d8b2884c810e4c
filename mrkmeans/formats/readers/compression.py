"""Compression codecs for text files. To add one, add an entry to COMPRESSIONS.

Each codec reads any number of concatenated streams in bounded memory, and raises if the last one is truncated.
"""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from functools import partial
from typing import Any, BinaryIO, NamedTuple
lazy import bz2

lazy import pyarrow as pa

from mrkmeans.formats.readers.binary import (
    MAX_CONTAINER_BLOCK_BYTES,
    TRUNCATED_DATA_MESSAGE,
    read_bounded_stream,
    read_exact_bytes,
)
from mrkmeans.formats.readers.sequence_file import iter_sequence_file_lines
from mrkmeans.formats.readers.workbook import WORKBOOK_SUFFIXES, iter_workbook_csv

# Enough bytes to distinguish every format and compression.
MAGIC_BYTES = 16
# The number of bytes read or decompressed per call.
STREAM_READ_BYTES = 256 << 10


class Compression(NamedTuple):
    magic_pattern: bytes  # a regular expression for the file's first bytes
    open: Callable[[BinaryIO], Any]  # returns a stream of the decompressed bytes
    error_types: tuple[type[Exception], ...] = ()  # raised for a corrupt file, besides OSError and EOFError
    suffix: str | tuple[str, ...] = ""  # selects the compression even if `magic_pattern` does not match


class _IteratorStream(io.RawIOBase):
    """A stream over an iterator of byte chunks. Closing it leaves their source open."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._remainder = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        available = self._remainder or memoryview(next(self._chunks, b""))
        byte_count = min(len(buffer), len(available))
        buffer[:byte_count], self._remainder = available[:byte_count], available[byte_count:]
        return byte_count


def _to_stream(chunks: Iterator[bytes]) -> BinaryIO:
    return io.BufferedReader(_IteratorStream(chunks))


def _iter_chunks(stream: BinaryIO) -> Iterator[bytes]:
    return iter(partial(stream.read, STREAM_READ_BYTES), b"")


def wrap_without_closing(stream: BinaryIO) -> BinaryIO:
    """Return the rest of `stream` as a new stream, for a wrapper that closes its argument."""
    return _to_stream(_iter_chunks(stream))


def _open_bzip2(stream: BinaryIO) -> BinaryIO:
    """Open a bzip2 stream. `bz2.open` would treat a corrupt second stream as the end of the file."""
    return _to_stream(_decompress_streams(stream, bz2.BZ2Decompressor))


def _open_deflate(stream: BinaryIO) -> BinaryIO:
    """Open concatenated zlib streams, as Hadoop's default codec writes them."""
    return _to_stream(_decompress_streams(stream, zlib.decompressobj))


def _decompress_streams(stream: BinaryIO, create_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    data = b""
    while data := data or stream.read(STREAM_READ_BYTES):
        decompressor = create_decompressor()
        while not decompressor.eof:
            chunk = decompressor.decompress(data, STREAM_READ_BYTES)
            yield chunk
            data = getattr(decompressor, "unconsumed_tail", b"")  # zlib returns unconsumed input; bz2 buffers it
            if not (chunk or data or decompressor.eof or (data := stream.read(STREAM_READ_BYTES))):
                raise EOFError(TRUNCATED_DATA_MESSAGE)
        data = decompressor.unused_data


def _decompress_hadoop_snappy(stream: BinaryIO) -> Iterator[bytes]:
    """Yield decompressed chunks. A block is its decompressed length, then length-prefixed compressed chunks."""
    codec = pa.Codec("snappy")
    while length_prefix := stream.read(4):
        remaining_bytes = int.from_bytes(length_prefix + read_exact_bytes(stream, 4 - len(length_prefix)), "big")
        while remaining_bytes:
            chunk = read_exact_bytes(stream, int.from_bytes(read_exact_bytes(stream, 4), "big"))
            decompressed_size = _read_snappy_length(chunk)
            if not 0 < decompressed_size <= min(remaining_bytes, MAX_CONTAINER_BLOCK_BYTES):
                raise OSError(
                    f"a snappy block has the wrong length: {decompressed_size:,} bytes, "
                    f"expected 1 to {min(remaining_bytes, MAX_CONTAINER_BLOCK_BYTES):,}"
                )
            yield codec.decompress(chunk, decompressed_size, asbytes=True)
            remaining_bytes -= decompressed_size


def _read_snappy_length(chunk: bytes) -> int:
    """Return the decompressed length of `chunk`, which snappy stores as a leading varint."""
    decompressed_size = 0
    for index, byte in enumerate(chunk[:5]):
        decompressed_size |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            break
    return decompressed_size


def decompress_block(compression: str, compressed: bytes) -> bytes:
    """Decompress one block of a container format. `compression` is a key of COMPRESSIONS."""
    try:
        return read_bounded_stream(COMPRESSIONS[compression].open(io.BytesIO(compressed)))
    except COMPRESSIONS[compression].error_types as error:
        raise OSError(str(error)) from None


COMPRESSIONS = {
    "gzip": Compression(rb"\x1f\x8b", gzip.open, (zlib.error,)),
    "bzip2": Compression(rb"BZh[1-9](1AY&SY|\x17rE8P)", _open_bzip2),
    "zstd": Compression(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", zstd.open, (zstd.ZstdError,)),
    # zlib's other headers, such as `x^`, are omitted because a text file could start with them.
    "deflate": Compression(rb"x\x9c|x\xda[^\x80-\xbf]", _open_deflate, (zlib.error,), ".deflate"),
    # Hadoop's snappy format has no magic number. The pattern matches two small lengths, or an empty file's length.
    "snappy": Compression(
        rb"\0[\0-\x08]..\0[\0-\x08]..[^\0]|\0{4}\Z",
        lambda stream: _to_stream(_decompress_hadoop_snappy(stream)),
        suffix=".snappy",
    ),
    "SequenceFile": Compression(
        rb"SEQ[\1-\6]", lambda stream: _to_stream(iter_sequence_file_lines(stream, decompress_block)), (zlib.error,)
    ),
    # Other zip archives have the same first bytes, so the pattern never matches.
    "workbook": Compression(rb"(?!)", lambda stream: _to_stream(iter_workbook_csv(stream)), suffix=WORKBOOK_SUFFIXES),
}


def peek_magic_bytes(stream: BinaryIO) -> bytes:
    """Return the first MAGIC_BYTES of a newly opened `stream`, and rewind it."""
    magic = stream.read(MAGIC_BYTES)
    stream.seek(0)
    return magic


def detect_compression(magic: bytes, path: str = "") -> str | None:
    magic_matches = (
        name for name, compression in COMPRESSIONS.items() if re.match(compression.magic_pattern, magic, re.DOTALL)
    )
    suffix_matches = (
        name
        for name, compression in COMPRESSIONS.items()
        if compression.suffix and path.lower().endswith(compression.suffix)
    )
    return next(magic_matches, None) or next(suffix_matches, None)
