"""DiskANN's `.fbin`, `.u8bin` and `.i8bin`: the row and column counts as uint32, and then the rows."""

import struct
from dataclasses import dataclass
from typing import BinaryIO, Self

import numpy as np

from mrkmeans.formats.readers.npy import NpyReader
from mrkmeans.formats.schema.parse_errors import make_corrupt_file_error

BIN_HEADER = struct.Struct("<II")
BIN_DTYPES = {"fbin": "<f4", "u8bin": "u1", "i8bin": "i1"}


@dataclass(frozen=True)
class BinVectorReader(NpyReader):
    @classmethod
    def read_layout(cls, stream: BinaryIO, path: str, file_size: int) -> Self:
        dtype = np.dtype(BIN_DTYPES[path.lower().rpartition(".")[2]])
        row_count, width = BIN_HEADER.unpack(stream.read(BIN_HEADER.size).ljust(BIN_HEADER.size, b"\0"))
        if not width or file_size != BIN_HEADER.size + row_count * width * dtype.itemsize:
            raise make_corrupt_file_error(
                ValueError(
                    f"its size does not match its header's {row_count:,} × {width:,} values: {file_size:,} bytes"
                )
            )
        return cls(row_count, width, "C", dtype.str, BIN_HEADER.size)
