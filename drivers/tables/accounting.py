"""The driver's checks that the tasks read every input row exactly once."""

import collections
import dataclasses
import functools
import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.errors import JobError, UserError
from mrkmeans.formats.readers.bad_rows import BadRow, BadRowCollector
from mrkmeans.formats.readers.batch import concatenate_sums
from mrkmeans.formats.readers.splits import plan_input_splits
from mrkmeans.formats.schema.parse_errors import RejectedRow
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.wire.blocks import Block, BlockLayout, Segment
from mrkmeans.formats.wire.checksums import ChecksumAccumulator
from mrkmeans.storage.files import InputFile

RETRY_HINT = "Run again once the input is complete."


class InputChangedError(UserError):
    """The input changed after the run started."""


class RowCoverageError(JobError):
    """A job succeeded, but did not process every row exactly once."""


@dataclasses.dataclass(frozen=True)
class SkippedInput:
    """Counts of the input that is neither a row nor a header."""

    title_line_count: int = 0  # before the headers, including those skipped by --skip-rows
    empty_line_count: int = 0  # among the rows
    empty_file_count: int = 0  # with a header or empty lines but no row; a file of 0 bytes is not an input


def count_skipped_input(schema: Schema, empty_line_count: int, empty_file_count: int) -> SkippedInput:
    return SkippedInput(
        sum(source.reader.count_title_lines(source) for source in schema.sources), empty_line_count, empty_file_count
    )


def check_files_unchanged(initial_files: Sequence[InputFile], current_files: Sequence[InputFile]) -> None:
    initial_by_path, current_by_path = ({file.path: file for file in files} for files in (initial_files, current_files))
    for path in {**initial_by_path, **current_by_path}:
        if initial_by_path.get(path) != current_by_path.get(path):
            change = (
                "was added"
                if path not in initial_by_path
                else "was removed"
                if path not in current_by_path
                else "changed"
            )
            raise InputChangedError(f"{path} {change} during the run. {RETRY_HINT}")


def collect_segments(records: Iterable[object], schema: Schema) -> tuple[list[Segment], TableStatistics | None]:
    """Return PackJob's segments in input order, and the statistics of all rows.

    A segment may have a million token counts, so its statistics are merged on arrival and only `row_count` is retained.
    At most `schema.max_bad_rows` + 1 rejected rows are retained.
    """
    segments: list[Segment] = []
    total_statistics: TableStatistics | None = None

    def iter_rejected_rows() -> Iterator[RejectedRow]:
        nonlocal total_statistics
        for record in records:
            if isinstance(record, Segment):
                if statistics := record.statistics:
                    total_statistics = total_statistics.merge(statistics) if total_statistics else statistics
                    record = dataclasses.replace(record, statistics=None, row_count=statistics.row_count)
                segments.append(record)
            elif isinstance(record, RejectedRow):
                yield record

    first_rejected_rows = heapq.nsmallest(
        schema.max_bad_rows + 1, iter_rejected_rows(), key=lambda row: (row.segment_key, row.parse_error.line_in_batch)
    )
    rejected_by_segment = {
        key: tuple(rows) for key, rows in itertools.groupby(first_rejected_rows, lambda row: row.segment_key)
    }
    segments.sort(key=lambda segment: (segment.source_index, segment.start))
    return [
        dataclasses.replace(segment, rejected_rows=rejected_by_segment.get((segment.source_index, segment.start), ()))
        for segment in segments
    ], total_statistics


def check_file_sizes(segments: Sequence[Segment], schema: Schema) -> None:
    """Raise InputChangedError if a file was resized. Call this first: resizing also causes parse errors."""
    for segment in segments:
        if segment.has_size_changed:
            path = schema.sources[segment.source_index].file.path
            raise InputChangedError(f"{path} is still being written. {RETRY_HINT}")


def assign_row_indices(
    segments: Sequence[Segment], total_statistics: TableStatistics | None, schema: Schema
) -> tuple[dict[str, int], TableStatistics, list[BadRow]]:
    """Return each segment's first row index, the statistics and the bad rows. Raise the first parse error.

    The sorted `segments` must cover each source completely, with no gap or overlap.
    """
    segments_by_source = {
        source_index: list(group)
        for source_index, group in itertools.groupby(segments, lambda segment: segment.source_index)
    }
    first_row_indices, row_count, bad_row_collector = {}, 0, BadRowCollector(schema.max_bad_rows)
    for index, source in enumerate(schema.sources):
        line_count, previous_segment = 0, Segment(index, 0, 0)
        for segment in segments_by_source.get(index, ()):
            _check_contiguous(previous_segment, segment.start, source.file)
            bad_row_collector.add(
                source,
                line_count,
                segment.rejected_rows,
                segment.parse_error and segment.parse_error.shift_line(segment.line_count),
            )
            line_count, previous_segment = line_count + segment.line_count, segment
            if segment.row_count is not None:
                first_row_indices[segment.name], row_count = row_count, row_count + segment.row_count
        _check_contiguous(previous_segment, plan_input_splits(schema, index)[-1].stop, source.file)
        if column_sums := functools.reduce(
            concatenate_sums, (segment.column_sums for segment in segments_by_source.get(index, ())), None
        ):
            column_sums.reject_totals_row(source.file.path, len(schema.sources))
    if not total_statistics or not total_statistics.row_count:
        raise UserError(f"{schema.sources[0].file.path} has no rows with numeric values.")
    if total_statistics.rejected_row_count != len(bad_row_collector.bad_rows):
        raise RowCoverageError(
            f"The tasks rejected {total_statistics.rejected_row_count:,} bad rows, "
            f"but listed {len(bad_row_collector.bad_rows):,}."
        )
    return first_row_indices, total_statistics, bad_row_collector.bad_rows


def _check_contiguous(segment: Segment, next_offset: int, file: InputFile) -> None:
    """Raise RowCoverageError unless `segment` stops at `next_offset`, the next segment's start or the file's end."""
    if next_offset < segment.stop:
        raise RowCoverageError(
            f"The tasks read part of {file.path} twice, or read past its listed end: "
            f"a segment stops at offset {segment.stop:,}, after offset {next_offset:,}."
        )
    if next_offset > segment.stop + segment.max_trailing_bytes:
        raise RowCoverageError(
            f"The tasks left part of {file.path} unread: offsets {segment.stop:,} to {next_offset:,}."
        )


def verify_pass_records(records: Iterable[Any], reduce_step_count: int, row_count: int) -> Iterator[Any]:
    """Yield a pass's output without the tasks' row checksums, and verify those after the last record."""
    accumulator = ChecksumAccumulator()
    yield from (record for record in records if accumulator.receive_record(record, reduce_step_count))
    _check_row_coverage(accumulator, row_count)


def check_block_coverage(blocks: Iterable[Block], layout: BlockLayout, row_count: int) -> None:
    """Check that `blocks`, which the driver read directly, contain every row exactly once."""
    accumulator = ChecksumAccumulator()
    collections.deque(accumulator.track_blocks(blocks, layout), maxlen=0)
    _check_row_coverage(accumulator, row_count)


def _check_row_coverage(accumulator: ChecksumAccumulator, row_count: int) -> None:
    if discrepancy := accumulator.find_discrepancy(row_count):
        raise RowCoverageError(f"A pass over the table {discrepancy}, so its result was not used.")
