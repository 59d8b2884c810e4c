"""Format-independent reading: a source is divided into input splits, and a split is read as batches."""

import sys
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mrkmeans.formats.readers.bad_rows import BadRowCollector
from mrkmeans.formats.readers.batch import Batch, concatenate_sums, make_batch, make_empty_batch
from mrkmeans.formats.readers.reader import FileOpener
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, make_corrupt_file_error
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.record import Record
from mrkmeans.storage.local import LOCAL_STORAGE


@dataclass(frozen=True)
class InputSplit(Record):
    """The part of a source that one task reads, in its reader's unit: bytes of text, row groups or rows."""

    source_index: int  # index in `Schema.sources`
    start: int
    stop: int


def plan_input_splits(schema: Schema, source_index: int, target_bytes: int = sys.maxsize) -> list[InputSplit]:
    """Return splits of about `target_bytes` for one source; by default, a single split."""
    source = schema.sources[source_index]
    return [
        InputSplit(source_index, split.start, split.stop)
        for split in source.reader.plan_splits(source.file.size, target_bytes)
    ]


def read_input_split(
    schema: Schema, split: InputSplit, open_file: FileOpener = LOCAL_STORAGE.open
) -> Iterator[Callable[[], Batch]]:
    """Yield functions that each parse one batch, on any thread and in any order.

    Invalid input is returned as `Batch.parse_error`, not raised.
    """
    source = schema.sources[split.source_index]
    try:
        with open_file(source.file) as stream:
            for parse in source.reader.read(
                schema.restrict_to_source(source), source, stream, range(split.start, split.stop)
            ):
                yield partial(make_batch, schema, source, parse)
    except UnreadableInputError as error:
        yield partial(make_empty_batch, schema, error.parse_error)
    except OSError as error:
        yield partial(make_empty_batch, schema, make_corrupt_file_error(error).parse_error)


def parse_hadoop_lines(schema: Schema, source_index: int, offset: int, data: bytes) -> Batch:
    """Parse the lines in `data`, which Hadoop read from the source starting at byte `offset`."""
    source = schema.sources[source_index]
    return make_batch(
        schema, source, partial(source.reader.parse_chunk, schema.restrict_to_source(source), source, offset, data)
    )


def disable_source_splitting(schema: Schema, source_indices: Container[int]) -> Schema:
    """Return `schema` with each source in `source_indices` read as a single split."""
    sources = (
        replace(source, reader=source.reader.disable_splitting()) if i in source_indices else source
        for i, source in enumerate(schema.sources)
    )
    return replace(schema, sources=tuple(sources))


def read_all_rows(schema: Schema, collector: BadRowCollector | None = None) -> Batch:
    """Return the values and weights of a small local table, without passthrough columns. Bad rows go to `collector`."""
    schema = disable_source_splitting(schema, range(len(schema.sources)))
    values, weights, collector = [], [], collector or BadRowCollector()
    token_counts = None
    for source_index, source in enumerate(schema.sources):
        line_offset, column_sums = 0, None
        for parse in read_input_split(schema, plan_input_splits(schema, source_index)[0]):
            batch = parse()
            collector.add(source, line_offset, batch.rejected_rows, batch.parse_error)
            line_offset += batch.line_count
            values.append(batch.values)
            token_counts = (
                token_counts.merge(batch.token_counts)
                if token_counts and batch.token_counts
                else batch.token_counts or token_counts
            )
            if batch.weights is not None:
                weights.append(batch.weights)
            column_sums = concatenate_sums(column_sums, batch.column_sums)
        if column_sums:
            column_sums.reject_totals_row(source.file.path, len(schema.sources))
    return Batch(np.concatenate(values), np.concatenate(weights) if weights else None, token_counts=token_counts)
