"""The Reader interface that each input format implements, and TextReader, the base of line-oriented formats.

A file is read in three steps. `read_sample` reads its first rows for schema inference. `plan_splits` divides it into
input splits for tasks. `read` divides one split into chunks of a few megabytes, which threads parse.
"""

import abc
import codecs
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import BinaryIO

from mrkmeans.formats.readers.bad_rows import ParsableChunk, parse_skipping_bad_rows
from mrkmeans.formats.readers.batch import ChunkParser, ParsedChunk
from mrkmeans.formats.readers.text.lines import (
    WHITESPACE_CHARACTERS,
    TextPrefix,
    check_line_lengths,
    count_lines,
    create_utf8_reader,
    decode_utf8,
    drop_lines,
    iter_range_chunks,
    iter_stream_chunks,
    read_text_prefix,
)
from mrkmeans.formats.schema.parse_errors import (
    MAX_REJECTED_TEXT_LENGTH,
    ParseError,
    UnreadableInputError,
    format_parse_error,
)
from mrkmeans.formats.schema.sample import SchemaSample
from mrkmeans.formats.schema.schema import Schema, Source
from mrkmeans.options.read import ReadOptions
from mrkmeans.record import Record
from mrkmeans.storage.files import InputFile

# Opens a file as a seekable binary stream.
FileOpener = Callable[[InputFile], BinaryIO]


@dataclass
class OpenFile:
    """An input file that is open for schema inference."""

    file: InputFile
    stream: BinaryIO  # seekable, at offset 0
    options: ReadOptions
    is_only_file: bool  # if True, the last line is also read, to detect a totals row

    @functools.cached_property
    def text_prefix(self) -> TextPrefix:
        """The first lines of a text file."""
        return read_text_prefix(self.stream, self.file, self.options, self.is_only_file)


class Reader(Record, abc.ABC):
    """Reads one file. A subclass is a frozen dataclass of the results of `read_sample`, and is sent to the tasks.

    Invalid input raises `UnreadableInputError`, with a line or row index relative to the start of the chunk.
    """

    @classmethod
    @abc.abstractmethod
    def read_sample(cls, opened_file: OpenFile) -> SchemaSample:
        """Return the file's columns and first rows, with a reader for the entire file."""

    @classmethod
    def reconcile_samples(
        cls, samples: Sequence[SchemaSample], expected_columns: Sequence[str] | None
    ) -> list[SchemaSample]:
        """Return `samples`, adjusted if this format's columns depend on other files or on `expected_columns`."""
        return list(samples)

    @abc.abstractmethod
    def plan_splits(self, file_bytes: int, target_bytes: int) -> list[range]:
        """Return contiguous splits of about `target_bytes` from 0, in the format's unit: bytes, rows or row groups."""

    @abc.abstractmethod
    def read(self, schema: Schema, source: Source, stream: BinaryIO, split: range) -> Iterator[ChunkParser]:
        """Yield a parser per chunk of `split`. Parsers run later on other threads, so they must not use `stream`."""

    def may_have_totals(self) -> bool:
        """Return True if spreadsheets export this format, so that the file may have a totals row."""
        return False

    def supports_memory_map(self) -> bool:
        """Return True if packed blocks may reference a local file's bytes, which every round then reads again."""
        return False

    def is_line_splittable(self) -> bool:
        """Return True if Hadoop may split the file at any line end. Such a reader is a `TextReader`."""
        return False

    def disable_splitting(self) -> Reader:
        """Return a reader that reads the entire file as one split."""
        return self

    def to_dense_reader(self, width: int) -> Reader:
        """Return a reader that converts the file's sparse vectors to lists of length `width`."""
        return self

    def count_title_lines(self, source: Source) -> int:
        """Return the number of skipped lines before the header."""
        return 0

    def get_line_number(self, index: int) -> int:
        """Return the line or row number that messages use for the zero-based `index`."""
        return index

    def format_error(self, parse_error: ParseError, source: Source, line_offset: int) -> str:
        """Return the message for `parse_error`. `line_offset` is the number of lines or rows in preceding chunks."""
        return format_parse_error(parse_error, source.file.path, line_offset, uses_line_numbers=False)


def plan_even_splits(unit_count: int, file_bytes: int, target_bytes: int) -> list[range]:
    """Return the splits of a file that has `unit_count` rows, or other units of equal size."""
    units_per_split = max(target_bytes * unit_count // file_bytes, 1)
    return [range(start, min(start + units_per_split, unit_count)) for start in range(0, unit_count, units_per_split)]


def get_local_path(stream: BinaryIO) -> str | None:
    """Return the path of `stream` if it is a local file. Libraries read or memory-map a path faster than a stream."""
    return stream.name if isinstance(getattr(stream, "raw", None), io.FileIO) and isinstance(stream.name, str) else None


@dataclass(frozen=True)
class TextReader(Reader):
    """A split is a byte range, and a line belongs to the split in which it starts."""

    encoding: str
    compression: str | None  # a key of COMPRESSIONS
    is_splittable: bool  # False if the file must be read from its start: it is compressed, or a row may span lines
    # The byte offset of each line before the first row: skipped lines, title and header.
    preamble_offsets: tuple[int, ...]

    @classmethod
    @abc.abstractmethod
    def parse_sample(cls, opened_file: OpenFile) -> SchemaSample:
        """Return the schema sample of `opened_file.text_prefix`. Line indices in errors are relative to its `text`."""

    @abc.abstractmethod
    def parse_rows(self, schema: Schema, source: Source, data: bytes) -> ParsedChunk:
        """Parse `data`: zero or more complete UTF-8 lines that follow the preamble."""

    def get_empty_line_characters(self) -> str:
        """Return the characters that a line may consist of and still count as empty."""
        return WHITESPACE_CHARACTERS

    def find_last_row_end(self, data: bytes, line_end: int) -> int:
        """Return the end offset of the last complete row in `data`, whose last complete line ends at `line_end`."""
        return line_end

    @classmethod
    def read_sample(cls, opened_file: OpenFile) -> SchemaSample:
        prefix = opened_file.text_prefix
        try:
            sample = cls.parse_sample(opened_file)
        except UnreadableInputError as error:
            raise error.shift_line(prefix.skipped_line_count) from None
        if not sample.has_rows and not prefix.is_complete:
            raise UnreadableInputError(
                None, None, "found no data row near the start. Pass --skip-rows N, or trim the file."
            )
        if opened_file.options.bad_rows and sample.reader:  # only rows may have undecodable bytes
            decode_utf8(
                b"".join(prefix.data.splitlines(True)[prefix.skipped_line_count : len(sample.reader.preamble_offsets)]),
                prefix.skipped_line_count,
            )
        return sample

    def plan_splits(self, file_bytes: int, target_bytes: int) -> list[range]:
        return plan_even_splits(file_bytes, file_bytes, target_bytes if self.is_splittable else file_bytes)

    def iter_chunks(self, stream: BinaryIO, split: range) -> Iterator[tuple[int, bytes]]:
        """Yield (byte offset, complete rows) for each chunk of `split`."""
        if self.is_splittable:
            return iter_range_chunks(stream, split.start, split.stop)
        return iter_stream_chunks(create_utf8_reader(stream, self.encoding, self.compression), self.find_last_row_end)

    def read(self, schema: Schema, source: Source, stream: BinaryIO, split: range) -> Iterator[ChunkParser]:
        return (
            partial(self.parse_chunk, schema, source, offset, data) for offset, data in self.iter_chunks(stream, split)
        )

    def parse_chunk(self, schema: Schema, source: Source, offset: int, data: bytes) -> ParsedChunk:
        """Parse the complete lines in `data`, which starts at byte `offset`. Hadoop may have changed the line ends."""
        if offset == 0:
            data = data.removeprefix(codecs.BOM_UTF8)
        data, preamble_line_count = drop_lines(data, sum(start >= offset for start in self.preamble_offsets))
        try:
            check_line_lengths(data)
            parsed_chunk = parse_skipping_bad_rows(schema, source, _TextChunk(self, source, data))
        except UnreadableInputError as error:
            raise error.shift_line(preamble_line_count) from None
        return parsed_chunk._replace(
            line_count=preamble_line_count + parsed_chunk.line_count,
            rejections=tuple(row.shift_line(preamble_line_count) for row in parsed_chunk.rejections),
        )

    def is_line_splittable(self) -> bool:
        return self.is_splittable

    def disable_splitting(self) -> Reader:
        return replace(self, is_splittable=False)

    def count_title_lines(self, source: Source) -> int:
        return len(self.preamble_offsets)

    def get_line_number(self, index: int) -> int:
        return index + 1

    def format_error(self, parse_error: ParseError, source: Source, line_offset: int) -> str:
        return format_parse_error(parse_error, source.file.path, line_offset)


@dataclass
class _TextChunk(ParsableChunk):
    reader: TextReader
    source: Source
    data: bytes

    @cached_property
    def lines(self) -> list[bytes]:
        return self.data.splitlines(keepends=True)

    def __len__(self) -> int:
        return len(self.lines)

    def parse(self, schema: Schema, lines: slice | None = None) -> ParsedChunk:
        data = b"".join(self.lines[lines]) if lines else self.data
        # The first 1024 bytes are almost always enough to show that the chunk has a non-empty line.
        if any(part.translate(None, self.reader.get_empty_line_characters().encode()) for part in (data[:1024], data)):
            return self.reader.parse_rows(schema, self.source, data)
        line_count = count_lines(data)
        return self.reader.parse_rows(schema, self.source, b"")._replace(
            line_count=line_count, empty_line_count=line_count
        )

    def get_row_text(self, line: int) -> str:
        # Each line adds at least one character, so further lines would be truncated.
        stops = range(line + 1, line + MAX_REJECTED_TEXT_LENGTH + 2)
        stop = next((stop for stop in stops if self.has_complete_rows(slice(line, stop))), stops[-1])
        return b"".join(self.lines[line:stop]).rstrip(b"\r\n").decode(errors="backslashreplace")

    def has_complete_rows(self, lines: slice) -> bool:
        data = b"".join(self.lines[lines]).removesuffix(b"\n") + b"\n"  # the last line may be unterminated
        return self.reader.find_last_row_end(data, len(data)) == len(data)
