import bz2
import io
import struct
import tracemalloc
import zlib

import pyarrow as pa
import pytest

from mrkmeans.errors import UserError
from mrkmeans.formats.readers.compression import COMPRESSIONS

ROWS = [[i + 0.5, i % 7] for i in range(300)]
CSV_BYTES = "".join(f"{x},{y}\n" for x, y in ROWS).encode()


def compress_hadoop_snappy(data, block_size=700):
    blocks = [pa.compress(data[i : i + block_size], "snappy", asbytes=True) for i in range(0, len(data), block_size)]
    return struct.pack(">I", len(data)) + b"".join(struct.pack(">I", len(block)) + block for block in blocks)


COMPRESSORS = {
    "bzip2": bz2.compress,
    "deflate": zlib.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "snappy": compress_hadoop_snappy,
}


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_reads_concatenated_and_empty_streams_as_one_table(read_input, write_file, small_chunks, compression):
    compress = COMPRESSORS[compression]
    path = write_file(compress(CSV_BYTES[:1001]) + compress(b"") + compress(CSV_BYTES[1001:]), "part-0")
    assert read_input(path, write_file(compress(b""), "part-1")).values.tolist() == ROWS
    assert (
        read_input(write_file(compress(CSV_BYTES.decode().encode("utf-16"))), encoding="utf-16").values.tolist() == ROWS
    )


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_rejects_truncated_or_corrupt_stream(read_input, write_file, small_chunks, compression):
    first_stream, second_stream = COMPRESSORS[compression](CSV_BYTES), COMPRESSORS[compression](CSV_BYTES)
    lengths = [*range(1, 14), len(second_stream) // 2, *range(len(second_stream) - 6, len(second_stream))]
    for suffix in [*(second_stream[:length] for length in lengths), b"\xff" + second_stream[1:]]:
        with pytest.raises(UserError, match="is corrupt"):
            read_input(write_file(first_stream + suffix))


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_decompresses_only_requested_bytes(compression):
    compressed = io.BytesIO(COMPRESSORS[compression](bytes(8 << 20)))
    tracemalloc.start()
    stream = COMPRESSIONS[compression].open(compressed)
    initial_bytes = pa.total_allocated_bytes()
    assert stream.read(10) == bytes(10)
    peak_bytes = tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - initial_bytes
    tracemalloc.stop()
    assert peak_bytes < 4 << 20


def test_ambiguous_magic_bytes_require_file_extension(read_input, write_file):
    assert read_input(write_file(zlib.compress(CSV_BYTES, 3), "000000_0.deflate")).values.tolist() == ROWS
    assert read_input(write_file(b"x^2,y\n" + CSV_BYTES)).columns == ["x^2", "y"]
    assert read_input(write_file(CSV_BYTES.decode().encode("utf-32-be")), encoding="utf-32-be").values.tolist() == ROWS
