"""TEXMEX's `.fvecs`, `.ivecs` and `.bvecs`: each row is its length as int32, and then its values."""

from dataclasses import dataclass
from typing import BinaryIO, Self

import numpy as np

from mrkmeans.formats.readers.npy import NpyReader
from mrkmeans.formats.schema.parse_errors import make_corrupt_file_error

LENGTH_BYTES = 4
VECS_DTYPES = {"fvecs": "<f4", "ivecs": "<i4", "bvecs": "u1"}


@dataclass(frozen=True)
class VecsReader(NpyReader):
    @classmethod
    def read_layout(cls, stream: BinaryIO, path: str, file_size: int) -> Self:
        dtype = np.dtype(VECS_DTYPES[path.lower().rpartition(".")[2]])
        width = int.from_bytes(stream.read(LENGTH_BYTES), "little")
        row_count, extra_bytes = divmod(file_size, LENGTH_BYTES + width * dtype.itemsize)
        if not width or extra_bytes:
            raise make_corrupt_file_error(
                ValueError(f"its size, {file_size:,} bytes, is not a multiple of the size of a length {width:,} vector")
            )
        return cls(row_count, width, "C", dtype.str, 0)

    def supports_memory_map(self) -> bool:
        return False  # the rows are not contiguous

    def _read_rows(self, stream: BinaryIO, start: int, stop: int) -> np.ndarray:
        row_dtype = np.dtype([("length", "<i4"), ("values", self.dtype, (self.width,))])
        stream.seek(start * row_dtype.itemsize)
        rows = np.frombuffer(stream.read((stop - start) * row_dtype.itemsize), row_dtype)
        if len(rows) != stop - start or (rows["length"] != self.width).any():
            raise make_corrupt_file_error(ValueError(f"not every vector has length {self.width:,}"))
        return rows["values"]
