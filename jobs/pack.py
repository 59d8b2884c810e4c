"""Parse the input tables into binary blocks, once. Map only.

A task's input is either InputSplit records, each of which names a range of a file, or, on a cluster, the lines of one
Hadoop split of a large text file.

The blocks go to side files: `blocks-*` for the rounds and, if there are passthrough columns, `whole-*` (the same rows
with those columns) for labeling. The job's output is one Segment per split, with the range that was read and either the
rows' statistics or a parse error. A task reports invalid input in this way instead of failing, because Hadoop would
retry it and hide the cause.

If the plan has `is_persistent`, the files are the parts of a packed table. Each task's output then ends with their
sizes by name, so that the driver can detect a missing file.
"""

import codecs
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from mrjob.parse import is_uri
from mrjob.step import MRStep

from mrkmeans.core.data.rows import REJECTED_ROW_VALUE, is_rejected
from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.core.kernels.parallel import map_parallel, split_range
from mrkmeans.formats.readers.batch import CHUNK_BYTES, Batch, concatenate_sums
from mrkmeans.formats.readers.splits import InputSplit, parse_hadoop_lines, read_input_split
from mrkmeans.formats.wire.blocks import MAX_INLINE_BLOCK_BYTES, Block, Segment
from mrkmeans.jobs.base import BlockJob, KeyValuePairs
from mrkmeans.storage.hdfs import FileResizedError, RangeClient
from mrkmeans.storage.staging import compute_extents
from mrkmeans.storage.uris import find_uri_index
lazy from mrkmeans.formats.arrow import serialize_table
lazy from mrkmeans.formats.packed.parts import PartEncoder

BatchParsers = Iterable[Callable[[], Batch]]
BlockWriter = Callable[[Block], None]
SegmentPacker = Callable[[Segment, BatchParsers], Segment]

# Hadoop prefixes each line with its byte offset.
LINE_OFFSET_PATTERN = re.compile(rb"\n\d+\t")


class PackJob(BlockJob):
    def steps(self) -> list[MRStep]:
        jobconf = {
            "stream.map.input.ignoreKey": "false",
            # If a cluster sets this lower, Hadoop silently drops longer lines.
            "mapreduce.input.linerecordreader.line.maxlength": 2**31 - 1,
        }
        return [MRStep(mapper=self.mapper_pack_rows, jobconf=jobconf)]

    def mapper_pack_rows(self, _: None, splits: Iterator[InputSplit]) -> KeyValuePairs:
        """InputSplits or lines → block files, and one Segment per split."""
        source_index = find_uri_index(self.state.locations, self.task_environment.get("mapreduce_map_input_file", ""))
        self._part_sizes: dict[str, int] = {}
        with self.open_side_output_directory() as directory, contextlib.ExitStack() as stack:
            write_block: BlockWriter | None = None

            def pack_segment(segment: Segment, parsers: BatchParsers) -> Segment:
                nonlocal write_block
                write_block = write_block or self.create_block_writer(directory, segment.name, stack)
                return self._pack_segment(segment, parsers, write_block)

            for segment in (
                self._pack_input_splits(list(splits), pack_segment)
                if source_index is None
                else self._pack_stdin_lines(source_index, pack_segment)
            ):
                yield from ((None, row) for row in segment.rejected_rows)
                yield None, dataclasses.replace(segment, rejected_rows=())
        if self.state.is_persistent:
            yield None, self._part_sizes

    def create_block_writer(self, directory: Path, segment_name: str, stack: contextlib.ExitStack) -> BlockWriter:
        """Return a function that writes blocks to the files `*-{segment_name}`, which `stack` closes."""
        codec = self.codec
        if self.state.is_persistent:
            stack.callback(self._record_part_sizes, directory, segment_name)  # runs last, after the files are closed
            codec = PartEncoder(directory if self.options.map_files else None, f"arrays-{segment_name}")
            stack.callback(codec.close)
        prefixes = ("blocks", "whole") if self.state.schema.passthrough_columns else ("blocks",)
        files = {prefix: stack.enter_context(open(directory / f"{prefix}-{segment_name}", "wb")) for prefix in prefixes}  # noqa: SIM115

        def write_block(block: Block) -> None:
            for prefix, line in codec.encode_block_lines(block).items():
                files[prefix].write(line)

        return write_block

    def _record_part_sizes(self, directory: Path, segment_name: str) -> None:
        self._part_sizes.update({path.name: path.stat().st_size for path in directory.glob(f"*-{segment_name}")})

    def input_protocol(self) -> BlockJob:
        return self

    def read(self, line: bytes) -> tuple[None, InputSplit]:
        """Decode an InputSplit, ignoring any byte offset that Hadoop has prefixed."""
        return None, self.codec.loads(line[line.index(b"{") :])

    def _pack_stdin_lines(self, source_index: int, pack_segment: SegmentPacker) -> Iterator[Segment]:
        """Pack the lines on standard input. They are read in chunks, because a Python call per line is too slow."""
        chunks = iter(lambda: self.stdin.read(CHUNK_BYTES) + self.stdin.readline(), b"")
        if not (last_chunk := next(chunks, b"")):  # no line starts in this split
            return

        def parse_chunk(chunk: bytes) -> Batch:
            offset, _, text = chunk.partition(b"\t")
            return parse_hadoop_lines(
                self.state.schema, source_index, int(offset), LINE_OFFSET_PATTERN.sub(b"\n", text)
            )

        def iter_parsers() -> Iterator[Callable[[], Batch]]:
            nonlocal last_chunk
            yield partial(parse_chunk, last_chunk)
            for last_chunk in chunks:
                yield partial(parse_chunk, last_chunk)

        start = int(last_chunk[: last_chunk.index(b"\t")])
        segment = pack_segment(Segment(source_index, start, start), iter_parsers())
        for _ in chunks:  # drain stdin after a parse error: Hadoop fails a task that leaves input unread
            pass
        offset, _, text = last_chunk[last_chunk.rfind(b"\n", 0, -1) + 1 :].removesuffix(b"\n").partition(b"\t")
        # Hadoop strips line terminators and the byte order mark, so the split may end this many bytes later.
        max_trailing_bytes = len(b"\r\n") + (0 if int(offset) else len(codecs.BOM_UTF8))
        yield dataclasses.replace(segment, stop=int(offset) + len(text), max_trailing_bytes=max_trailing_bytes)

    def _pack_input_splits(self, splits: list[InputSplit], pack_segment: SegmentPacker) -> Iterator[Segment]:
        schema, locations = self.state.schema, self.state.locations
        if not is_uri(locations[0]):
            for split in splits:
                yield pack_segment(
                    Segment(split.source_index, split.start, split.stop), read_input_split(schema, split)
                )
            return
        files = [source.file for source in schema.sources]
        extents = {file.path: extent for file, extent in zip(files, compute_extents(files, locations))}
        with contextlib.closing(RangeClient(self.hadoop_command)) as client:
            for split in splits:
                parsers = read_input_split(schema, split, lambda file: client.open_extent(extents[file.path]))
                segment = pack_segment(Segment(split.source_index, split.start, split.stop), parsers)
                try:
                    client.raise_read_error()  # other read errors fail the task, so that Hadoop retries it
                except FileResizedError:
                    yield Segment(split.source_index, 0, 0, has_size_changed=True)
                    return
                yield segment

    def _pack_segment(self, segment: Segment, parsers: BatchParsers, write_block: BlockWriter) -> Segment:
        line_count, empty_line_count, statistics, column_sums = 0, 0, None, None
        for batch, batch_statistics in map_parallel(self._parse_and_aggregate, parsers):
            if batch.rejected_rows:
                segment_key = segment.source_index, segment.start
                rejected_rows = (
                    dataclasses.replace(row.shift_line(line_count), segment_key=segment_key)
                    for row in batch.rejected_rows
                )
                segment = dataclasses.replace(segment, rejected_rows=(*segment.rejected_rows, *rejected_rows))
                if len(segment.rejected_rows) > self.state.schema.max_bad_rows:  # the driver will stop the run
                    return segment
            if batch.parse_error or batch.needs_unsplit_read:
                return dataclasses.replace(
                    segment,
                    line_count=line_count,
                    parse_error=batch.parse_error,
                    needs_unsplit_read=batch.needs_unsplit_read,
                )
            offset = statistics.row_count if statistics else 0
            for block in (
                () if self.state.statistics_spec.is_survey else self._split_into_blocks(batch, segment, offset)
            ):
                write_block(block)
            line_count, empty_line_count = line_count + batch.line_count, empty_line_count + batch.empty_line_count
            statistics = statistics.merge(batch_statistics) if statistics else batch_statistics
            column_sums = concatenate_sums(column_sums, batch.column_sums)
        return dataclasses.replace(
            segment,
            line_count=line_count,
            empty_line_count=empty_line_count,
            statistics=statistics,
            column_sums=column_sums,
        )

    def _parse_and_aggregate(self, parse_batch: Callable[[], Batch]) -> tuple[Batch, TableStatistics]:
        batch = parse_batch()
        if self.state.is_persistent and not self.state.schema.columns:  # the values only flag the bad rows
            rejection_flags = np.zeros((len(batch.values), 1), np.float32)
            if batch.rejected_rows:
                rejection_flags[is_rejected(batch.values)] = REJECTED_ROW_VALUE
            batch = dataclasses.replace(batch, values=rejection_flags, token_counts=None)
        statistics = self.state.statistics_spec.compute_statistics(batch.values, batch.weights)
        return batch, statistics.add_aggregate(batch.token_counts)

    def _split_into_blocks(self, batch: Batch, segment: Segment, offset: int) -> Iterator[Block]:
        if self.state.schema.is_float16:
            batch = dataclasses.replace(batch, values=batch.values.astype(np.float16))
        n = len(batch.values)
        byte_count = batch.values.nbytes
        # A later run may encode the passthrough columns as values.
        if self.state.is_persistent and batch.passthrough_table is not None:
            byte_count = max(byte_count, batch.passthrough_table.nbytes)
        max_rows = n if self.options.map_files else MAX_INLINE_BLOCK_BYTES * n // max(byte_count, 1)
        for row_slice in split_range(n, max(max_rows, 1)) if n else ():
            passthrough_data = None
            if batch.passthrough_table is not None:
                passthrough_data = np.frombuffer(serialize_table(batch.passthrough_table[row_slice]), np.uint8)
            weights = None if batch.weights is None else batch.weights[row_slice]
            yield Block(segment.name, offset + row_slice.start, batch.values[row_slice], weights, passthrough_data)


if __name__ == "__main__":
    PackJob.run()
