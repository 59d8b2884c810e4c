"""Arrow IPC, `.fvecs` and `.fbin` files."""

import struct

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

from mrkmeans.errors import UserError

VALUES = np.random.default_rng(0).integers(100, size=(2500, 5)).astype(np.float32)
TABLE = pa.table({"name": list(map(str, range(len(VALUES)))), "v": list(VALUES)})


def encode_arrow(create_writer):
    sink = pa.BufferOutputStream()
    with create_writer(sink, TABLE.schema) as writer:
        writer.write_table(TABLE, 300)
    return sink.getvalue().to_pybytes()


def encode_vecs(dtype):
    return b"".join(struct.pack("<i", len(row)) + row.astype(dtype).tobytes() for row in VALUES)


def encode_bin(dtype):
    return struct.pack("<II", *VALUES.shape) + VALUES.astype(dtype).tobytes()


FILE_CONTENTS = {
    "stream": encode_arrow(pa.ipc.new_stream),
    "file": encode_arrow(pa.ipc.new_file),
    **{
        f"a.{type_prefix}vecs": encode_vecs(dtype) for type_prefix, dtype in {"f": "<f4", "i": "<i4", "b": "u1"}.items()
    },
    **{f"a.{type_prefix}bin": encode_bin(dtype) for type_prefix, dtype in {"f": "<f4", "u8": "u1", "i8": "i1"}.items()},
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_values_are_independent_of_split_size_and_truncation_is_rejected(read_input, write_file, name):
    for split_bytes in 5000, 2**30:
        np.testing.assert_array_equal(
            read_input(write_file(FILE_CONTENTS[name], name), split_bytes=split_bytes).values, VALUES
        )
    with pytest.raises(UserError, match="cannot be read"):
        read_input(write_file(FILE_CONTENTS[name][:-101], name))


def test_compressed_feather_preserves_passthrough_columns(read_input, tmp_path):
    feather.write_feather(TABLE, tmp_path / "a.feather", compression="zstd")
    assert read_input(tmp_path / "a.feather").passthrough_values == {"name": TABLE["name"].to_pylist()}


def test_vecs_with_unequal_lengths_is_rejected(read_input, write_file):
    with pytest.raises(UserError, match="length 5"):
        read_input(write_file(FILE_CONTENTS["a.fvecs"][:-24] + struct.pack("<i5f", 4, *range(5)), "a.fvecs"))
