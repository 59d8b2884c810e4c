import re
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from mrkmeans.errors import UserError
from mrkmeans.formats.readers.inference import infer_schema
from mrkmeans.formats.readers.splits import (
    disable_source_splitting,
    parse_hadoop_lines,
    plan_input_splits,
    read_input_split,
)
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.local import find_local_files


def read_split_batches(schema, source_index, split_bytes):
    return [
        parse()
        for split in plan_input_splits(schema, source_index, split_bytes)
        for parse in read_input_split(schema, split)
    ]


def read_streamed_batches(schema, source_index, split_bytes):
    """Read lines as Hadoop Streaming delivers them: by split, without a BOM, each terminated by a line feed."""
    source = schema.sources[source_index]
    if not source.reader.is_line_splittable():
        return read_split_batches(schema, source_index, split_bytes)
    splits, offset = {}, 0
    with open(source.file.path, "rb") as file:
        for line in file.read().splitlines(keepends=True):
            normalized_line = re.sub(rb"^\xef\xbb\xbf|[\r\n]+$", b"", line) + b"\n"
            splits.setdefault(offset // split_bytes, (offset, []))[1].append(normalized_line)
            offset += len(line)
    return [parse_hadoop_lines(schema, source_index, offset, b"".join(lines)) for offset, lines in splits.values()]


def read_table(*paths, split_bytes=1 << 30, streamed=False, expected_columns=None, **options):
    """Read `paths` as the driver does: reread a source if `needs_unsplit_read`, and raise the first parse error."""
    schema = infer_schema(find_local_files(paths), ReadOptions(**options), expected_columns=expected_columns)
    batches = []
    for source_index, source in enumerate(schema.sources):
        source_batches = (read_streamed_batches if streamed else read_split_batches)(schema, source_index, split_bytes)
        if any(batch.needs_unsplit_read for batch in source_batches):
            source_batches = read_split_batches(
                disable_source_splitting(schema, [source_index]), source_index, split_bytes
            )
        line_count = 0
        for batch in source_batches:
            if batch.parse_error:
                raise UserError(source.reader.format_error(batch.parse_error, source, line_count))
            assert not isinstance(batch.values, np.ndarray) or batch.values.flags.c_contiguous
            assert batch.values.dtype == schema.dtype
            line_count += batch.line_count
        batches += source_batches
    table = pa.concat_tables([batch.passthrough_table for batch in batches]) if schema.passthrough_columns else None
    return SimpleNamespace(
        schema=schema,
        batches=batches,
        columns=list(schema.columns),
        passthrough_reasons=dict(schema.passthrough_reasons),
        values=np.concatenate([batch.values for batch in batches]),
        weights=np.concatenate([batch.weights for batch in batches]) if schema.weight_column else None,
        table=table,
        passthrough_values=table.to_pydict() if schema.passthrough_columns else {},
    )


@pytest.fixture
def read_input():
    return read_table


@pytest.fixture
def small_chunks(monkeypatch):
    """Reduce PREFIX_BYTES and CHUNK_BYTES, so that a small file exceeds the prefix and spans several chunks."""
    monkeypatch.setattr("mrkmeans.formats.readers.text.lines.PREFIX_BYTES", 64)
    monkeypatch.setattr("mrkmeans.formats.readers.text.lines.CHUNK_BYTES", 97)
