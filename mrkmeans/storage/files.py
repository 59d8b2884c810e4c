"""The metadata of an input file, and the base class of the readers of remote files."""

import base64
import io
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mrkmeans.record import Record

# The columns that have one value throughout a file, and are not stored in it: (name, value or None for null).
PartitionValues = tuple[tuple[str, str | None], ...]


class TableColumn(NamedTuple):
    """A column of a table, as the table's log declares it. A field of a struct is named like `struct.field`."""

    stored_name: str
    name: str
    is_utc_timestamp: bool


@dataclass(frozen=True)
class InputFile(Record):
    path: str  # absolute, or a URI
    size: int
    fingerprint: str  # changes when the file is written or replaced
    # A local file's ctime, which detects a rewrite that restored the modification time. But `chmod` and `ln` also
    # change it. So `==` ignores it, and a running fit continues; a checkpoint's digest includes it, and a resumed fit
    # restarts.
    ctime: int = field(default=0, compare=False)
    partition: PartitionValues = ()
    # From a table's log. `table_columns` is empty if the schema stored in the file is correct.
    table_columns: tuple[TableColumn, ...] = ()
    deleted_rows: str = ""  # a bitmap from `encode_bitmap`


def encode_bitmap(flags: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.packbits(flags).tobytes())).decode()


def decode_bitmap(text: str, length: int) -> np.ndarray:
    """Return the flags from `encode_bitmap`, padded with False to `length`."""
    return np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8), count=length).view(bool)


class RangeReader(io.RawIOBase):
    """A seekable file of known size. A subclass implements `read_range`."""

    def __init__(self, size: int) -> None:
        self.size, self._position = size, 0

    def read_range(self, start: int, stop: int) -> bytes:
        raise NotImplementedError

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self.size)
        data = self.read_range(self._position, stop) if self._position < stop else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
