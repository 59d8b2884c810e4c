"""Sparse vector columns, and whether each is read as sparse rows or as a dense list.

A vector that is the only feature remains sparse. It is densified if a dense model has other columns, if other columns
are clustered with it, if --columns names its elements, or if some files store it as a dense list.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mrkmeans.errors import UserError
from mrkmeans.formats.schema.columns import format_missing_column_message
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_parse_error, format_value
from mrkmeans.formats.schema.sample import (
    MAX_COLUMNS,
    ColumnSample,
    SchemaSample,
    generate_column_names,
    get_sample_row_count,
)
from mrkmeans.formats.schema.schema import SparseColumnName
from mrkmeans.options.fit import MAX_SPARSE_COLUMNS
from mrkmeans.options.read import ReadOptions, is_column_excluded, to_string_tuple

# libsvm and Spark vectors up to this length are densified, so that every method and scaling supports them.
MAX_DENSIFIED_COLUMNS = 1024
# The column name of an unnamed matrix.
DEFAULT_MATRIX_NAME = "x"


class SparseResolution(NamedTuple):
    samples: list[SchemaSample]
    expected_columns: Sequence[str] | None  # a model's columns, as this table names them
    sparse_column: str | None = None  # the column that is read as sparse rows
    sparse_width: int = 0


def build_sparse_sample(width: int, stored_dtype: np.dtype, arrow_type: str = "") -> ColumnSample:
    fits_float32 = bool(np.can_cast(stored_dtype, np.float32))
    return ColumnSample(
        "number", np.empty((0, 1)), fits_float32=fits_float32, arrow_type=arrow_type, sparse_width=width
    )


def resolve_sparse_columns(
    samples: list[SchemaSample], options: ReadOptions, expected_columns: Sequence[str] | None
) -> SparseResolution:
    """Select at most one column to remain sparse. Other sparse columns become dense lists or passthrough columns."""
    sparse_names = dict.fromkeys(
        name for sample in samples for name, column in zip(sample.column_names, sample.columns) if column.sparse_width
    )
    if not sparse_names:
        return SparseResolution(samples, _expand_sparse_column_name(expected_columns, samples[0]))
    candidate_names = [name for name in sparse_names if _may_be_clustered(name, options, expected_columns, samples[0])]
    if isinstance(expected_columns, SparseColumnName):
        is_only_feature = True
        if samples[0].has_column_names and expected_columns[0] not in (*samples[0].column_names, DEFAULT_MATRIX_NAME):
            raise UserError(
                f"{format_missing_column_message(samples[0], expected_columns[0])} "
                "The input must have the column that the model was fitted on."
            )
    elif expected_columns is not None:  # a dense model: batches are densified one at a time during labeling
        width = _get_sparse_width(samples[0], candidate_names[0]) if candidate_names else 0
        slot_names = (
            (generate_column_names(width), tuple(f"{candidate_names[0]}[{i}]" for i in range(width)))
            if candidate_names
            else ()
        )
        is_only_feature = (
            width > MAX_DENSIFIED_COLUMNS and tuple(expected_columns) in slot_names and not options.categories
        )
    else:
        is_only_feature = not options.categories and set(to_string_tuple(options.columns)) <= set(candidate_names)
    sparse_column = (
        candidate_names[0]
        if is_only_feature
        and len(candidate_names) == 1
        and all(_get_sparse_width(sample, candidate_names[0]) for sample in samples)
        else None
    )
    samples = [_convert_other_sparse_columns(sample, sparse_column, candidate_names) for sample in samples]
    if sparse_column is None:
        return SparseResolution(samples, _expand_sparse_column_name(expected_columns, samples[0]))
    width = (
        expected_columns.width
        if isinstance(expected_columns, SparseColumnName)
        else _get_sparse_width(samples[0], sparse_column)
    )
    for sample in samples:
        file_width = _get_sparse_width(sample, sparse_column)
        prefix = f"{sample.file.path}, column {format_value(sparse_column)}: vector length is {file_width:,}"
        if file_width > MAX_SPARSE_COLUMNS:
            raise UserError(f"{prefix}, above the limit of {MAX_SPARSE_COLUMNS:,}. Use feature hashing.")
        if file_width != width:
            reference = "the model" if expected_columns else "an earlier file"
            raise UserError(f"{prefix}, but {width:,} in {reference}. The vector lengths must be equal.")
    return SparseResolution(samples, expected_columns and (sparse_column,), sparse_column, width)


def _get_sparse_width(sample: SchemaSample, name: str) -> int:
    return sample.columns[sample.column_names.index(name)].sparse_width if name in sample.column_names else 0


def _may_be_clustered(
    name: str, options: ReadOptions, expected_columns: Sequence[str] | None, first_sample: SchemaSample
) -> bool:
    """Return True if any element of the column `name` may be clustered."""
    if options.text is not None:
        return False
    if expected_columns is None:
        return not is_column_excluded(name, options)
    model_names = {column.partition("[")[0] for column in expected_columns}
    return name in model_names or (
        model_names.isdisjoint(first_sample.column_names)
        and name not in to_string_tuple(options.keep)
        and bool(model_names)
    )


def _convert_other_sparse_columns(
    sample: SchemaSample, sparse_column: str | None, candidate_names: list[str]
) -> SchemaSample:
    columns, reader = list(sample.columns), sample.reader
    for index, (name, column) in enumerate(zip(sample.column_names, sample.columns)):
        if not (width := column.sparse_width) or name == sparse_column:
            continue
        if name not in candidate_names:
            columns[index] = replace(column, value_type="text", sparse_width=0)
            continue
        try:
            get_sample_row_count(width)
        except UnreadableInputError as error:
            remedy = " A sparse vector may be longer only if it is clustered on its own, and is sparse in every file."
            raise UserError(format_parse_error(error.parse_error, sample.file.path) + remedy) from None
        columns[index] = replace(column, numeric_values=np.zeros((1, width)), list_width=width, sparse_width=0)
        reader = reader and reader.to_dense_reader(width)
    return replace(sample, reader=reader, columns=columns)


def _expand_sparse_column_name(
    expected_columns: Sequence[str] | None, first_sample: SchemaSample
) -> Sequence[str] | None:
    """Return a model's columns for a dense table. A sparse model matches a list of the same name, or by position."""
    if not isinstance(expected_columns, SparseColumnName):
        return expected_columns
    (name,), width = expected_columns, expected_columns.width
    if width > MAX_COLUMNS:
        raise UserError(
            f"{format_missing_column_message(first_sample, name)} "
            f"The model requires sparse vectors of length {width:,}."
        )
    list_width = (
        first_sample.columns[first_sample.column_names.index(name)].list_width
        if name in first_sample.column_names
        else 0
    )
    if list_width not in (0, width):
        message = f"list length is {list_width:,}, but {width:,} in the model. The lengths must be equal."
        raise UserError(f"{first_sample.file.path}, column {format_value(name)}: {message}")
    return [f"{name}[{i}]" for i in range(width)] if list_width else generate_column_names(width)
