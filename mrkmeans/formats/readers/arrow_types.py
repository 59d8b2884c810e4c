"""Arrow columns of typed files: logical time types, Spark vectors, and flattening of structs.

A file's physical types do not fully describe some timestamps and durations; Spark's metadata does.

A Spark vector (VectorUDT) is a struct of `type`, `size`, `indices` and `values`. A dense vector has type 1 and only
values. A sparse one has type 0, its length in `size`, and a value for each of its ascending `indices`. One column may
have both.

Each field of any other struct is a separate leaf column, named like `st.x`.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mrkmeans.formats.arrow import (
    combine_chunks,
    from_numpy,
    get_list_lengths,
    get_precise_timestamp_type,
    is_list_type,
    is_precise_timestamp_type,
    to_numpy,
    to_ticks,
)
from mrkmeans.formats.schema.parse_errors import UnreadableInputError
from mrkmeans.formats.schema.schema import Source
from mrkmeans.storage.files import TableColumn
lazy from mrkmeans.core.sparse.csr_matrix import CsrMatrix
lazy from mrkmeans.formats.sparse import densify_csr, mark_sparse_rows

# Spark stores its types in the file metadata of Parquet, and in each field's metadata in ORC and Avro.
SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
SPARK_TYPE_KEY = "spark.sql.catalyst.type"

SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]
SPARSE_VECTOR_TAG, DENSE_VECTOR_TAG = 0, 1
MALFORMED_VECTOR_MESSAGE = (
    "this is not a valid Spark vector: its type, size, indices and values are inconsistent. Export it again."
)


def parse_spark_types(fields: pa.Schema) -> dict[str, str]:
    """Return the Spark type name of each leaf column, such as `st.x`, if Spark wrote this Parquet file."""

    def iter_leaf_types(prefix: str, struct: Any) -> Iterator[tuple[str, str]]:
        for field in struct.get("fields", ()):
            name, data_type = prefix + field["name"], field["type"]
            yield from iter_leaf_types(f"{name}.", data_type) if isinstance(data_type, dict) else [(name, data_type)]

    return dict(iter_leaf_types("", json.loads((fields.metadata or {}).get(SPARK_SCHEMA_KEY, "{}"))))


def infer_logical_type(field: pa.Field, spark_type: str | None) -> pa.DataType | None:
    """Return the logical type of `field`, or None if it equals the stored type. Spark's unit is microseconds."""
    spark_type = spark_type or (field.metadata or {}).get(SPARK_TYPE_KEY.encode(), b"").decode()
    if field.type == pa.int64() and re.match("interval (day|hour|minute|second)", spark_type):
        return pa.duration("us")
    if field.type == pa.int64() and spark_type == "timestamp_ntz":
        return pa.timestamp("us")
    if field.type == pa.timestamp("us") and spark_type == "timestamp":
        return pa.timestamp("us", "UTC")
    return None


def restore_int96_precision(microseconds: pa.Array, nanoseconds: pa.Array) -> pa.Array:
    """Return a Parquet column with exact INT96 timestamps, given reads of it in `microseconds` and `nanoseconds`.

    The first lacks three digits, and the second overflows outside the years 1678 to 2261. Their difference wraps around
    in the same way, so it equals the missing digits.
    """
    if microseconds.type == nanoseconds.type or not (
        pa.types.is_timestamp(microseconds.type) or pa.types.is_struct(microseconds.type)
    ):
        return microseconds
    if pa.types.is_struct(microseconds.type):
        children = list(map(restore_int96_precision, microseconds.flatten(), nanoseconds.flatten(), strict=False))
        fields = [field.with_type(child.type) for field, child in zip(microseconds.type, children)]
    else:
        children = [microseconds, from_numpy((to_ticks(nanoseconds) - 1000 * to_ticks(microseconds)).astype(np.int16))]
        fields = list(get_precise_timestamp_type(microseconds.type.tz))
    return pa.StructArray.from_arrays(
        children, fields=fields, mask=microseconds.is_null() if microseconds.null_count else None
    )


def is_spark_vector_type(data_type: pa.DataType) -> bool:
    if not pa.types.is_struct(data_type) or [field.name for field in data_type] != SPARK_VECTOR_FIELDS:
        return False
    tag, size, indices, values = (field.type for field in data_type)
    if not (is_list_type(indices) and is_list_type(values)):
        return False
    return all(map(pa.types.is_integer, (tag, size, indices.value_type))) and pa.types.is_floating(values.value_type)


def get_spark_vector_lengths(vectors: pa.Array) -> np.ndarray:
    """Return the length of each vector, or NaN for a null."""
    tags, sizes, _, values = vectors.flatten()
    return np.where(to_numpy(tags) == SPARSE_VECTOR_TAG, to_numpy(sizes), get_list_lengths(values))


def has_sparse_vectors(column: pa.Array) -> bool:
    """Return True if `column` is a Spark vector column with at least one sparse vector."""
    return is_spark_vector_type(column.type) and bool((to_numpy(column.flatten()[0]) == SPARSE_VECTOR_TAG).any())


def convert_vectors_to_dense(vectors: pa.Array, width: int, name: str) -> np.ndarray:
    """Return `vectors`, each null or of length `width`, as an (n, width) array with a row of NaN for a null."""
    tags, _, _, values = vectors.flatten()
    if (to_numpy(tags) == DENSE_VECTOR_TAG).all() and not values.null_count:
        return to_numpy(values.flatten()).reshape(-1, width)
    matrix = densify_csr(convert_vectors_to_csr(vectors, width, name))
    matrix[np.isnan(get_spark_vector_lengths(vectors))] = np.nan
    return matrix


def convert_vectors_to_csr(vectors: pa.Array, width: int, name: str) -> CsrMatrix:
    """Return `vectors` as a CSR matrix, with any explicitly stored zeros, and a single NaN for a null."""
    tags, _, indices, values = vectors.flatten()
    tag_values, numbers = to_numpy(tags), to_numpy(values.flatten())
    value_counts, index_counts = (np.nan_to_num(get_list_lengths(lists)).astype(int) for lists in (values, indices))
    is_sparse, is_null = tag_values == SPARSE_VECTOR_TAG, np.isnan(get_spark_vector_lengths(vectors))
    is_invalid = (
        (index_counts != np.where(is_sparse, value_counts, 0))
        | (~is_sparse & ~is_null & (tag_values != DENSE_VECTOR_TAG))
        | (is_null & (value_counts > 0))
    )
    if is_invalid.any():
        raise UnreadableInputError(int(is_invalid.argmax()), name, MALFORMED_VECTOR_MESSAGE)

    row_indices, stored_indices = np.repeat(np.arange(len(vectors)), index_counts), to_numpy(indices.flatten())
    is_invalid = ~((stored_indices >= 0) & (stored_indices < width))
    is_invalid[1:] |= (row_indices[1:] == row_indices[:-1]) & (stored_indices[1:] <= stored_indices[:-1])
    if is_invalid.any():
        raise UnreadableInputError(int(row_indices[is_invalid.argmax()]), name, MALFORMED_VECTOR_MESSAGE)

    column_indices, is_sparse_value = np.empty(len(numbers), np.int32), np.repeat(is_sparse, value_counts)
    column_indices[is_sparse_value] = stored_indices
    column_indices[~is_sparse_value] = np.arange(len(numbers) - len(stored_indices)) % width
    return mark_sparse_rows(
        CsrMatrix(numbers, column_indices, np.append(0, value_counts.cumsum()), width), np.flatnonzero(is_null), np.nan
    )


def to_spark_vectors(rows: CsrMatrix) -> pa.Array:
    row_offsets = from_numpy(rows.row_offsets.astype(np.int64))
    lists = [
        pa.LargeListArray.from_arrays(row_offsets, from_numpy(array)) for array in (rows.column_indices, rows.values)
    ]
    tags, sizes = (from_numpy(np.full(len(rows), value, np.int32)) for value in (SPARSE_VECTOR_TAG, rows.column_count))
    return pa.StructArray.from_arrays([tags, sizes, *lists], SPARK_VECTOR_FIELDS)


class LeafColumn(NamedTuple):
    name: str
    root_index: int  # the index of the top-level column that is or contains this leaf
    field_path: tuple[int, ...]  # the field index in each enclosing struct, outermost first
    logical_type: pa.DataType | None  # the logical type, if it differs from the stored type

    def extract_values(self, column: pa.Array | pa.ChunkedArray) -> pa.Array:
        """Return this leaf's values from the top-level `column`. They are null wherever an enclosing struct is."""
        array = combine_chunks(column)
        for field_index in self.field_path:
            array = array.flatten()[field_index]
        if isinstance(array.type, pa.FixedShapeTensorType):
            return array.storage
        return array if self.logical_type is None else array.view(self.logical_type)


def list_leaf_columns(fields: pa.Schema, table_columns: Sequence[TableColumn] = ()) -> list[LeafColumn]:
    """Return the leaves of `fields`. With `table_columns`, use its names and time zones, and omit dropped columns."""
    spark_types = parse_spark_types(fields)
    declared_columns = {stored_name: (name, is_utc) for stored_name, name, is_utc in table_columns}

    def iter_leaves(name: str, root_index: int, field: pa.Field, path: tuple[int, ...]) -> Iterator[LeafColumn]:
        data_type = field.type
        if name in declared_columns:
            table_name, is_utc = declared_columns[name]
            has_zone = is_utc and pa.types.is_timestamp(data_type)
            yield LeafColumn(
                table_name,
                root_index,
                path,
                pa.timestamp(data_type.unit, "UTC") if has_zone else infer_logical_type(field, spark_types.get(name)),
            )
            return
        if (
            not pa.types.is_struct(data_type)
            or not data_type.num_fields
            or is_spark_vector_type(data_type)
            or is_precise_timestamp_type(data_type)
        ):
            if not declared_columns:
                yield LeafColumn(name, root_index, path, infer_logical_type(field, spark_types.get(name)))
            return
        for field_index, child in enumerate(data_type):
            yield from iter_leaves(f"{name}.{child.name}", root_index, child, (*path, field_index))

    return [leaf for root_index, field in enumerate(fields) for leaf in iter_leaves(field.name, root_index, field, ())]


def flatten_columns(
    table: pa.Table | pa.RecordBatch, table_columns: Sequence[TableColumn] = ()
) -> tuple[list[str], list[pa.Array]]:
    """Return the names and the arrays of all leaf columns."""
    leaves, columns = list_leaf_columns(table.schema, table_columns), table.columns
    return [leaf.name for leaf in leaves], [leaf.extract_values(columns[leaf.root_index]) for leaf in leaves]


class ColumnProjection:
    """The clustered, weight and passthrough columns of one file."""

    def __init__(self, fields: pa.Schema, source: Source) -> None:
        leaves, self._stored_names = list_leaf_columns(fields, source.file.table_columns), fields.names
        used_indices = {index for index, _ in source.get_numeric_slots()} | set(source.passthrough_indices)
        self._leaves = {index: leaf for index, leaf in enumerate(leaves) if index in used_indices}
        # The top-level columns to read. At least one is needed for the library to report the row count.
        self.projected_names = list(
            dict.fromkeys(self._stored_names[leaf.root_index] for leaf in self._leaves.values() or leaves[:1])
        )

    def extract_columns(self, rows: pa.RecordBatch) -> dict[int, pa.Array]:
        """Return the projected leaves by index in the source. `rows` must have the columns `projected_names`."""
        return {
            index: leaf.extract_values(rows.column(self._stored_names[leaf.root_index]))
            for index, leaf in self._leaves.items()
        }
