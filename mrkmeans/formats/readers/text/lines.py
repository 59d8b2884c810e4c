"""Reading a text file as UTF-8: its prefix, for format detection, and chunks of complete lines.

A line ends with LF, CRLF or CR.
"""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from mrkmeans.formats.readers.batch import CHUNK_BYTES
from mrkmeans.formats.readers.compression import (
    COMPRESSIONS,
    detect_compression,
    peek_magic_bytes,
    wrap_without_closing,
)
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, make_corrupt_file_error
from mrkmeans.formats.schema.sample import MIN_SCHEMA_SAMPLE_ROWS
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.files import InputFile

LINE_END = re.compile(rb"\r\n?|\n")
WHITESPACE_CHARACTERS = " \t\r\n"
# Far above the widest real row, yet small enough to reject a file without line terminators in little memory.
MAX_LINE_BYTES = 8 << 20
LINE_TOO_LONG_MESSAGE = (
    f"the row is longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
    "Check that the file has one row on each line, and that every quote is closed (or pass --quote none)."
)

# Enough for SCHEMA_SAMPLE_VALUES values, at 25 bytes per full-precision float.
PREFIX_BYTES = 256 << 10
# Enough for a row of totals under a few hundred columns.
TAIL_BYTES = 1 << 10


def create_utf8_reader(stream: BinaryIO, encoding: str, compression: str | None) -> Callable[[int], bytes]:
    """Return a function that reads the next bytes of `stream`, decompressed and transcoded to UTF-8."""
    decompressed_stream = COMPRESSIONS[compression].open(stream) if compression else stream
    error_types = (OSError, EOFError) + (COMPRESSIONS[compression].error_types if compression else ())
    text_stream = (
        None
        if encoding == "utf-8"
        else io.TextIOWrapper(wrap_without_closing(decompressed_stream), encoding, newline="")
    )

    def read_bytes(size: int) -> bytes:
        try:
            return text_stream.read(size).encode() if text_stream else decompressed_stream.read(size)
        except UnicodeError:
            raise make_encoding_error(None, encoding) from None
        except error_types as error:
            raise make_corrupt_file_error(error) from None

    return read_bytes


def iter_range_chunks(stream: BinaryIO, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, chunk) for the lines that start in the byte range [start, stop)."""
    while start < stop:
        end = min(start + CHUNK_BYTES, stop)
        chunk_start, chunk_end = _find_line_start(stream, start), _find_line_start(stream, end)
        if chunk_start < min(chunk_end, end):
            stream.seek(chunk_start)
            yield chunk_start, stream.read(chunk_end - chunk_start)
        start = end


def _find_line_start(stream: BinaryIO, offset: int) -> int:
    """Return the offset of the first line that starts at or after `offset`, searching just beyond MAX_LINE_BYTES."""
    if offset:
        stream.seek(offset - 1)
        remainder = stream.readline(MAX_LINE_BYTES + 3)
        terminator = LINE_END.search(remainder)
        offset += (terminator.end() if terminator else len(remainder)) - 1
    return offset


def iter_stream_chunks(
    read_bytes: Callable[[int], bytes], find_row_end: Callable[[bytes, int], int]
) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, chunk) for a file that is read sequentially. `find_row_end` selects the chunk boundaries."""
    offset, data = 0, b""
    while new_data := read_bytes(CHUNK_BYTES):
        data += new_data
        # A final CR may be the first half of a CRLF.
        boundary = find_row_end(data, find_last_line_end(data, len(data) - data.endswith(b"\r")))
        if boundary:
            yield offset, data[:boundary]
            offset, data = offset + boundary, data[boundary:]
        if len(data) > MAX_LINE_BYTES + 1:
            raise UnreadableInputError(0, None, LINE_TOO_LONG_MESSAGE)
    if data:
        yield offset, data


def find_last_line_end(data: bytes, stop: int) -> int:
    """Return the offset after the last line terminator before `stop`, or 0."""
    newline = data.rfind(b"\n", 0, stop)
    return max(newline, data.rfind(b"\r", newline + 1, stop)) + 1


def count_lines(data: bytes) -> int:
    utf8_bytes = np.frombuffer(data, np.uint8)
    line_end_count = int(np.count_nonzero(utf8_bytes == ord("\n")))
    if b"\r" in data:
        line_end_count += int(np.count_nonzero((utf8_bytes[:-1] == ord("\r")) & (utf8_bytes[1:] != ord("\n"))))
    return line_end_count + (data[-1:] not in (b"", b"\n"))


def count_line_ends(data: bytes) -> int:
    """Count line terminators. On short input this is faster than `count_lines`, which has NumPy's call overhead."""
    return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")


def find_line_starts(data: bytes, max_lines: int | None = None) -> tuple[int, ...]:
    """Return the offset of each line, or of the first `max_lines` lines."""
    return tuple(accumulate(map(len, data.splitlines(keepends=True)[:max_lines]), initial=0))[:-1]


def drop_lines(data: bytes, line_count: int) -> tuple[bytes, int]:
    """Return the data after the first `line_count` lines, and the number of lines that were dropped."""
    start = dropped_count = 0
    while dropped_count < line_count and start < len(data):
        terminator = LINE_END.search(data, start)
        start, dropped_count = terminator.end() if terminator else len(data), dropped_count + 1
    return data[start:], dropped_count


def collapse_spaces(data: bytes) -> bytes:
    """Replace each sequence of spaces and tabs with one space, and strip them from both ends of each line."""
    utf8_bytes = np.frombuffer(b"".join([b"\n", data.replace(b"\t", b" "), b"\n"]), np.uint8)
    is_space_or_control = utf8_bytes <= ord(" ")
    # Most files have few adjacent pairs, so the loop is fast.
    pair_offsets = np.flatnonzero(is_space_or_control[:-1] & is_space_or_control[1:])
    for space_index in (1, 0):  # drop the spaces after a space or a line end, then those before a line end
        neighbors = utf8_bytes[pair_offsets + 1 - space_index]
        is_whitespace = (neighbors == ord(" ")) | (neighbors == ord("\n")) | (neighbors == ord("\r"))
        redundant_offsets = (
            pair_offsets[is_whitespace & (utf8_bytes[pair_offsets + space_index] == ord(" "))] + space_index
        )
        if len(redundant_offsets):
            utf8_bytes = np.delete(utf8_bytes, redundant_offsets)
            pair_offsets = np.setdiff1d(pair_offsets, redundant_offsets - space_index, assume_unique=True)
            pair_offsets -= np.searchsorted(redundant_offsets, pair_offsets, side="right")
    return utf8_bytes[1:-1].tobytes()


def check_line_lengths(data: bytes) -> None:
    start = 0
    while len(data) - start > MAX_LINE_BYTES:
        end = find_last_line_end(data, start + MAX_LINE_BYTES + 1)
        if end <= start:
            raise UnreadableInputError(count_lines(data[:start]), None, LINE_TOO_LONG_MESSAGE)
        start = end


def decode_utf8(data: bytes, preceding_line_count: int = 0) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise make_encoding_error(preceding_line_count + count_lines(data[: error.start + 1]) - 1, "utf-8") from None


def make_encoding_error(line: int | None, encoding: str) -> UnreadableInputError:
    return UnreadableInputError(
        line, None, f"this is not {encoding} text. Pass the file's --encoding, such as cp1252 or utf-16."
    )


@dataclass(frozen=True)
class TextPrefix:
    encoding: str
    compression: str | None
    data: bytes  # complete lines from the start of the file, decompressed and in UTF-8
    skipped_line_count: int  # the number of those lines that --skip-rows skips
    text: str  # the remaining lines
    is_complete: bool  # the file has no more lines
    last_line: str  # the file's last line that is not empty, or "" if it was not read

    @property
    def is_uncompressed_utf8(self) -> bool:
        """Whether the file needs no decoding, so that reading can start at any offset."""
        return self.encoding == "utf-8" and not self.compression

    def get_preamble_offsets(self, line_count: int = 0) -> tuple[int, ...]:
        """Return the offsets of the skipped lines and of the first `line_count` lines of `text`."""
        return find_line_starts(self.data, self.skipped_line_count + line_count)


def read_text_prefix(stream: BinaryIO, file: InputFile, options: ReadOptions, seek_last_line: bool) -> TextPrefix:
    encoding = codecs.lookup(options.encoding).name.replace("utf-8-sig", "utf-8")
    compression = detect_compression(peek_magic_bytes(stream), file.path)
    read_bytes = create_utf8_reader(stream, encoding, compression)
    data, is_complete = b"", False
    while (
        not is_complete
        and len(data) <= MAX_LINE_BYTES
        and count_lines(data) <= options.skip_rows + MIN_SCHEMA_SAMPLE_ROWS
    ):
        read_size = max(PREFIX_BYTES, len(data) // 2)
        new_data = read_bytes(read_size)
        data, is_complete = data + new_data, len(new_data) < read_size
    check_line_lengths(data)
    tail = data[-TAIL_BYTES:] if is_complete else b""
    if not is_complete:
        data = data[: find_last_line_end(data, len(data))]
        if seek_last_line and encoding == "utf-8" and not compression:
            stream.seek(max(file.size - TAIL_BYTES, 0))
            tail = stream.read(TAIL_BYTES)
    last_line = (tail.rstrip(b" \t\r\n,;").splitlines() or [b""])[-1].decode(errors="replace")

    body, skipped_count = drop_lines(data.removeprefix(codecs.BOM_UTF8), options.skip_rows)
    if not body and not is_complete:
        raise UnreadableInputError(
            None, None, f"--skip-rows {options.skip_rows} skips more than {MAX_LINE_BYTES >> 20} MiB. Trim the file."
        )
    text = body.decode(errors="replace") if options.bad_rows else decode_utf8(body, skipped_count)
    if "\0" in text[:2]:
        raise make_encoding_error(None, encoding)
    return TextPrefix(encoding, compression, data, skipped_count, text, is_complete, last_line)
