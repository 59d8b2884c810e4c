"""The parts of a packed table: a line of JSON for each block of rows, and a checksum for each array.

The lines are those of `RecordCodec`. Its subclasses here add checksums, relative file names and validation.
"""

import dataclasses
import os
import zlib
from collections.abc import Container
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import is_rejected
from mrkmeans.core.data.table_statistics import StatisticsSpec, TableStatistics
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.wire.blocks import Block
from mrkmeans.formats.wire.checksums import PassChecksum
from mrkmeans.formats.wire.records import ARRAY_TAG, BLOCK_TAG, SPARSE_TAG, RecordCodec, encode_base64
from mrkmeans.record import Record
lazy from mrkmeans.core.text.tokens import ColumnTokenFrequencies
lazy from mrkmeans.formats.arrow import deserialize_table
lazy from mrkmeans.formats.readers.string_columns import encode_string_columns


class CorruptPartError(Exception):
    """A line or an array of a part file has changed since it was written."""


@dataclasses.dataclass(frozen=True)
class BlockProjection(Record):
    """The columns that one run reads from the stored rows."""

    schema: Schema
    column_indices: tuple[int, ...] | None  # None selects all columns in stored order

    @property
    def has_string_columns(self) -> bool:
        """Whether categorical or text columns are clustered, which requires the `whole-*` parts."""
        return bool(self.schema.categorical_columns) or self.schema.text_column is not None

    def project_block(self, block: Block) -> tuple[Block, ColumnTokenFrequencies | None]:
        """Return the block that packing the source files for this run would produce, and its token counts."""
        values = block.values if self.column_indices is None else block.values.take(self.column_indices, axis=1)
        token_counts = None
        if self.has_string_columns and block.passthrough_data is not None:
            rejected_indices = np.flatnonzero(is_rejected(block.values)).tolist()
            values, token_counts = encode_string_columns(
                self.schema, values, deserialize_table(block.passthrough_data), rejected_indices
            )
        weights = None if self.schema.weight_column is None else block.weights
        return dataclasses.replace(block, values=values, weights=weights), token_counts


@dataclasses.dataclass(frozen=True)
class OpenPlan(Record):
    """The parameters of the first pass over a packed table."""

    parts_directory: str
    first_rows: dict[str, int]  # keyed by segment name
    width: int  # of the stored rows
    projection: BlockProjection
    rewrites_blocks: bool  # whether later passes need rewritten blocks instead of the stored ones
    statistics_spec: StatisticsSpec


@dataclasses.dataclass(frozen=True)
class OpenResult(Record):
    """The output of one task of the first pass over a packed table."""

    statistics: TableStatistics | None = None
    checksums: dict[str, PassChecksum] = dataclasses.field(default_factory=dict)  # keys: "blocks" and "whole"
    corruption_message: str = ""


class PartEncoder(RecordCodec):
    """Encodes self-contained parts: every array is little-endian, has a CRC-32, and is copied even if it is mapped."""

    def _encode_array(self, array: np.ndarray) -> dict[str, Any]:
        return super()._encode_array(np.ascontiguousarray(array, array.dtype.newbyteorder("<")))

    def _encode_array_data(self, array: np.ndarray) -> dict[str, Any]:
        checksum = {"crc32": zlib.crc32(array.data)}
        if self._array_directory is None:
            return checksum | encode_base64(array)
        return checksum | self._append_array(self._array_directory, array) | {"file": self._array_file_name}


class PartReader(RecordCodec):
    def __init__(self, parts_directory: str, width: int, segment_names: Container[str]) -> None:
        super().__init__()
        self._parts_directory, self._width, self._segment_names = parts_directory, width, segment_names

    def parse_block(self, line: bytes) -> Block:
        """Parse and validate a line of `blocks-*` or `whole-*`. Arrays stored in files are memory-mapped."""
        try:
            block: Block = self.loads(line)
            values, weights = block.values, block.weights
            if block.segment_name not in self._segment_names or not isinstance(block.offset, int):
                raise ValueError
            if values.shape[1:] != (self._width,) or values.dtype.kind != "f":
                raise ValueError
            if weights is not None and (weights.shape != values.shape[:1] or weights.dtype.kind != "f"):
                raise ValueError
            if not isinstance(block.passthrough_data, np.ndarray | None):
                raise ValueError
            return block
        except ValueError, TypeError, LookupError, AttributeError, FileNotFoundError:
            raise CorruptPartError("a line in one of its parts cannot be read") from None

    def _decode_object(self, fields: dict[str, Any]) -> Any:
        tag = fields["@"]
        if tag not in (BLOCK_TAG, SPARSE_TAG, ARRAY_TAG):
            raise ValueError
        if tag == SPARSE_TAG and not fields["values"].shape == fields["columns"].shape == (fields["starts"][-1],):
            raise ValueError
        if "file" in fields:
            fields["file"] = os.path.join(self._parts_directory, os.path.basename(fields["file"]))
        decoded_object = super()._decode_object(fields)
        if tag == ARRAY_TAG and zlib.crc32(decoded_object.data) != fields["crc32"]:
            raise CorruptPartError("some of its rows do not match their checksum")
        return decoded_object
