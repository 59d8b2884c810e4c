"""Tests of behavior that is common to the readers of all formats."""

import gzip
import io
import lzma

import numpy as np
import pandas as pd
import pytest

from mrkmeans.errors import UserError
from mrkmeans.formats.readers.compression import COMPRESSIONS, Compression
from mrkmeans.formats.readers.inference import read_schema_sample
from mrkmeans.formats.readers.splits import plan_input_splits, read_input_split
from mrkmeans.formats.schema.selection import select_columns
from mrkmeans.formats.wire.records import RecordCodec
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.files import InputFile, RangeReader

VALUES = np.random.default_rng(0).integers(99, size=(200, 3)) / 4
FRAME = pd.DataFrame(VALUES, columns=["a", "b", "c"]).assign(note="text")
WRITERS = {
    "csv": lambda buffer: FRAME.to_csv(buffer, index=False),
    "csv.gz": lambda buffer: buffer.write(gzip.compress(FRAME.to_csv(index=False).encode())),
    "jsonl": lambda buffer: FRAME.to_json(buffer, orient="records", lines=True),
    "parquet": lambda buffer: FRAME.to_parquet(buffer, row_group_size=30),
    "npy": lambda buffer: np.save(buffer, VALUES),
    "npy in Fortran order": lambda buffer: np.save(buffer, np.asfortranarray(VALUES)),
}


@pytest.mark.parametrize("file_format", WRITERS)
def test_reads_splits_from_storage_with_only_range_requests(file_format):
    WRITERS[file_format](buffer := io.BytesIO())
    content = buffer.getvalue()

    class RemoteReader(RangeReader):
        def read_range(self, start, stop):
            return content[start:stop]

    def open_file(file):
        return io.BufferedReader(RemoteReader(file.size))

    sample = read_schema_sample(InputFile("remote://table", len(content), ""), ReadOptions(), open_file, True)
    schema = RecordCodec().loads(RecordCodec().dumps(select_columns([sample], ReadOptions(), None)))
    splits = plan_input_splits(schema, 0, 700)
    assert (len(splits) == 1) == (file_format == "csv.gz")
    # The files are closed before any chunk is parsed.
    parsers = [parse for split in splits for parse in read_input_split(schema, split, open_file)]
    np.testing.assert_array_equal(np.concatenate([parse().values for parse in parsers]), VALUES)
    assert schema.sources[0].reader.is_line_splittable() == (file_format in ("csv", "jsonl"))


def test_registering_a_compression_makes_it_readable(read_input, write_file, monkeypatch):
    path = write_file(lzma.compress(b"x,y\n1,2\n"))
    with pytest.raises(UserError, match=r"xz.*CSV.*gzip"):
        read_input(path)
    monkeypatch.setitem(COMPRESSIONS, "xz", Compression(b"\xfd7zXZ", lzma.open))
    assert read_input(path).values.tolist() == [[1, 2]]
