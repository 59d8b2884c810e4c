"""Records between driver and tasks: dataclasses and arrays as one line of JSON.

An array is written in one of three ways:
- a small one as numbers, so that the record is human-readable;
- on a cluster, a large one as base64, so that Hadoop can split the records and run tasks where they are stored;
- on one machine, a large one as the path of a file to memory-map.

Blocks, sparse matrices and arrays have the tags and keys of a packed table (docs/outputs.md), which never change:
jobs on a cluster decode such a table directly. Every other record uses the names of its class and fields.
"""

import binascii
import dataclasses
import functools
import importlib
import json
import math
import mmap
import uuid
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mrkmeans.formats.readers.registry import import_reader_record
from mrkmeans.formats.wire.blocks import Block
from mrkmeans.record import RECORD_TYPES, Record
lazy from mrkmeans.core.sparse.csr_matrix import CsrMatrix

BLOCK_TAG, SPARSE_TAG, ARRAY_TAG = "rows", "Sparse", "array"
# Each array starts at a multiple of this offset in its file, so that it can be memory-mapped without a copy.
ARRAY_ALIGNMENT = 8
# Arrays of up to this many values are written as numbers.
MAX_JSON_ARRAY_VALUES = 24
# Smaller arrays are written as base64 instead of to a memory-mapped file.
MIN_MAPPED_ARRAY_BYTES = 4096
# Hadoop's JVM holds several copies of each line that a task prints, so output records are wrapped at this length.
MAX_OUTPUT_LINE_BYTES = 2**20
# Ends a line that the next one continues. No record ends with this byte.
LINE_CONTINUATION = b"\\"
# Together these modules import every record class except the readers, which their registry imports by name.
RECORD_MODULES = (
    "mrkmeans.core.methods.registry",
    "mrkmeans.core.methods.sweep",
    "mrkmeans.core.methods.update",
    "mrkmeans.core.methods.constrained",
    "mrkmeans.formats.readers.splits",
    "mrkmeans.core.sparse",
)


class RecordCodec:
    """Serializes records to lines and back. It is also an mrjob protocol, for lines of `key <tab> value`."""

    def __init__(self, directory: Path | None = None, array_file_name: str | None = None) -> None:
        """Save large arrays in `directory`, if set. A memory-mapped array is written as a reference to its file."""
        self._array_directory, self._array_file_name = directory, array_file_name
        self._array_file: BinaryIO | None = None
        self._get_mapped_file = functools.lru_cache(maxsize=32)(_map_file)

    def dumps(self, value: Any) -> bytes:
        return json.dumps(value, default=self._encode_value, separators=(",", ":")).encode()

    def loads(self, line: bytes) -> Any:
        return json.loads(line, object_hook=self._decode_object)

    def encode_block_lines(self, block: Block) -> dict[str, bytes]:
        """Return the lines by file prefix: "blocks", and "whole" if the block has passthrough columns.

        Each array is serialized once, and both lines share the result.
        """
        line = self.dumps(dataclasses.replace(block, passthrough_data=None)) + b"\n"
        if block.passthrough_data is None:
            return {"blocks": line}
        return {"blocks": line, "whole": line.removesuffix(b"null}\n") + self.dumps(block.passthrough_data) + b"}\n"}

    def write(self, key: Any, value: Any) -> bytes:
        return self.dumps(key) + b"\t" + self.dumps(value)

    def read(self, line: bytes) -> tuple[Any, Any]:
        key, value = line.split(b"\t", 1)
        return self.loads(key), self.loads(value)

    def close(self) -> None:
        if self._array_file:
            self._array_file.close()

    def _encode_value(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._encode_array(value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Fraction):
            return {"@": "fraction", "ratio": value.as_integer_ratio()}
        if isinstance(value, Block):
            return {
                "@": BLOCK_TAG,
                "stretch": value.segment_name,
                "offset": value.offset,
                "values": value.values,
                "weights": value.weights,
                "kept": value.passthrough_data,  # must be last, for encode_block_lines
            }
        if hasattr(value, "__array_ufunc__") and isinstance(value, CsrMatrix):  # hasattr keeps the import lazy
            arrays = {"values": value.values, "columns": value.column_indices, "starts": value.row_offsets}
            return {"@": SPARSE_TAG, **arrays, "width": value.column_count}
        if not (isinstance(value, Record) and dataclasses.is_dataclass(value)):
            raise TypeError(f"a {type(value).__name__} is not a record")
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"@": type(value).__name__, **fields}

    def _encode_array(self, array: np.ndarray) -> dict[str, Any]:
        return {"@": ARRAY_TAG, "dtype": array.dtype.str, "shape": array.shape, **self._encode_array_data(array)}

    def _encode_array_data(self, array: np.ndarray) -> dict[str, Any]:
        if array.size <= MAX_JSON_ARRAY_VALUES:
            return {"values": array.tolist()}
        array = np.ascontiguousarray(array)
        if self._array_directory is None or array.nbytes < MIN_MAPPED_ARRAY_BYTES:
            return encode_base64(array)
        base_array: Any = array
        while isinstance(base_array, np.ndarray) and not isinstance(base_array.base, mmap.mmap):
            base_array = base_array.base
        if isinstance(base_array, np.memmap) and base_array.filename:
            return {
                "file": str(base_array.filename),
                "at": base_array.offset + array.ctypes.data - base_array.ctypes.data,
            }
        return self._append_array(self._array_directory, array)

    def _append_array(self, directory: Path, array: np.ndarray) -> dict[str, Any]:
        """Write a contiguous array to this codec's array file, and return the file's path and the byte offset."""
        if self._array_file is None:
            self._array_file = open(directory / (self._array_file_name or f"arrays-{uuid.uuid4().hex}"), "wb")  # noqa: SIM115
        self._array_file.write(bytes(-self._array_file.tell() % ARRAY_ALIGNMENT))
        start = self._array_file.tell()
        self._array_file.write(array.data)
        return {"file": self._array_file.name, "at": start}

    def _decode_object(self, fields: dict[str, Any]) -> Any:
        tag = fields.pop("@", None)
        if tag is None:
            return fields
        if tag == "fraction":
            return Fraction(*fields["ratio"])
        if tag == BLOCK_TAG:
            return Block(
                segment_name=fields["stretch"],
                offset=fields["offset"],
                values=fields["values"],
                weights=fields["weights"],
                passthrough_data=fields["kept"],
            )
        if tag == SPARSE_TAG:
            return CsrMatrix(
                values=fields["values"],
                column_indices=fields["columns"],
                row_offsets=fields["starts"],
                column_count=fields["width"],
            )
        if tag != ARRAY_TAG:
            return _resolve_record_class(tag)(**{name: _to_tuples(value) for name, value in fields.items()})
        dtype, shape = fields["dtype"], fields["shape"]
        if "values" in fields:
            return np.array(fields["values"], dtype).reshape(shape)
        if "base64" in fields:
            return np.frombuffer(binascii.a2b_base64(fields["base64"]), dtype).reshape(shape)
        end = fields["at"] + math.prod(shape) * np.dtype(dtype).itemsize
        return self._get_mapped_file(fields["file"])[fields["at"] : end].view(dtype).reshape(shape)


@dataclasses.dataclass(frozen=True)
class ValueProtocol:
    """The mrjob protocol for lines that have no key."""

    codec: RecordCodec
    wraps_lines: bool = False  # only for a job's final output, whose lines stay in order; see `join_continuation_lines`

    def write(self, _: Any, value: Any) -> bytes:
        line = self.codec.dumps(value)
        if not self.wraps_lines:
            return line
        return (LINE_CONTINUATION + b"\n").join(
            memoryview(line)[start : start + MAX_OUTPUT_LINE_BYTES]
            for start in range(0, len(line), MAX_OUTPUT_LINE_BYTES)
        )

    def read(self, line: bytes) -> tuple[None, Any]:
        return None, self.codec.loads(line)


def join_continuation_lines(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yield one line per record. Hadoop may have appended a tab to each line."""
    parts: list[bytes] = []
    for line in lines:
        if line[-4:].rstrip(b"\t\r\n").endswith(LINE_CONTINUATION):
            parts.append(line[: line.rindex(LINE_CONTINUATION)])
        else:
            record_line, parts = b"".join([*parts, line]), []
            yield record_line
    if parts:  # a truncated record, which will fail to decode
        yield b"".join(parts)


def encode_base64(array: np.ndarray) -> dict[str, Any]:
    return {"base64": binascii.b2a_base64(array.data, newline=False).decode()}


def _map_file(path: str) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "r"))


def _resolve_record_class(tag: str) -> Any:
    """Return the record class for `tag`. A class is registered on import, so import only the modules needed."""
    if tag not in RECORD_TYPES:
        import_reader_record(tag)
    for module in RECORD_MODULES:
        if tag not in RECORD_TYPES:
            importlib.import_module(module)
    if tag not in RECORD_TYPES:
        raise ValueError(f"{tag!r} is not a record type")
    return RECORD_TYPES[tag]


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
