"""Arrow IPC files (Feather version 2) and streams, such as Hugging Face's `.arrow` shards."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import pyarrow as pa

from mrkmeans.formats.readers.arrow_columns import (
    build_arrow_sample,
    get_chunk_row_count,
    parse_arrow_columns,
    take_sample_rows,
    translate_decode_errors,
)
from mrkmeans.formats.readers.arrow_types import ColumnProjection
from mrkmeans.formats.readers.batch import ChunkParser
from mrkmeans.formats.readers.reader import OpenFile, Reader, plan_even_splits
from mrkmeans.formats.readers.record_batches import coalesce_batches
from mrkmeans.formats.schema.sample import SchemaSample, get_sample_row_count
from mrkmeans.formats.schema.schema import Schema, Source

FILE_MAGIC = b"ARROW1"


@dataclass(frozen=True)
class ArrowIpcReader(Reader):
    """A split is a range of record batches. A stream has no batch index, so it is a single split."""

    batch_count: int | None  # None for a stream

    @classmethod
    def read_sample(cls, opened_file: OpenFile) -> SchemaSample:
        with translate_decode_errors():
            is_file = opened_file.stream.read(len(FILE_MAGIC)) == FILE_MAGIC
            reader = cls(pa.ipc.open_file(opened_file.stream).num_record_batches if is_file else None)
            fields, batches = reader._open_batches(opened_file.stream, range(reader.batch_count or 0))
            table = take_sample_rows(fields, coalesce_batches(batches, get_sample_row_count(len(fields))))
            return build_arrow_sample(opened_file.file, reader, table, opened_file.options)

    def plan_splits(self, file_bytes: int, target_bytes: int) -> list[range]:
        return plan_even_splits(self.batch_count or 1, file_bytes, target_bytes)

    def read(self, schema: Schema, source: Source, stream: BinaryIO, split: range) -> Iterator[ChunkParser]:
        with translate_decode_errors():
            fields, batches = self._open_batches(stream, split)
            projection, max_rows = ColumnProjection(fields, source), get_chunk_row_count(source)
            slices = (batch.slice(start, max_rows) for batch in batches for start in range(0, len(batch), max_rows))
            for record_batch in coalesce_batches(slices, max_rows):
                yield partial(parse_arrow_columns, schema, source, projection.extract_columns(record_batch))

    def _open_batches(self, stream: BinaryIO, split: range) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        stream.seek(0)
        if self.batch_count is None:
            reader = batches = pa.ipc.open_stream(stream)
        else:
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, split)
        return reader.schema, map(_validate_batch, filter(len, batches))


def _validate_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Validate `batch`. IPC buffers are used as stored, so a corrupt offset would otherwise read out of bounds."""
    batch.validate(full=True)
    return batch
