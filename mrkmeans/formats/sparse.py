"""Helpers for the readers of sparse rows: sorting column indices, and marking missing and rejected rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mrkmeans.core.kernels.points import replace_rows
from mrkmeans.core.sparse.csr_matrix import CsrMatrix, build_csr_matrix


def canonicalize_csr(rows: CsrMatrix) -> CsrMatrix:
    """Sort the column indices of each row, and sum duplicate entries as SciPy does."""
    row_indices = rows.repeat_per_nonzero(np.arange(len(rows)))
    if ((np.diff(rows.column_indices) > 0) | (np.diff(row_indices) > 0)).all():
        return rows
    return build_csr_matrix(rows.values, row_indices, rows.column_indices, rows.shape)


def densify_csr(rows: CsrMatrix) -> np.ndarray:
    """Return `rows` as a dense array. Unlike `to_dense`, this does not require SciPy."""
    matrix = np.zeros(rows.shape, rows.dtype)
    matrix[rows.repeat_per_nonzero(np.arange(len(rows))), rows.column_indices] = rows.values
    return matrix


def build_marker_rows(row_count: int, value: float, column_count: int, dtype: Any) -> Any:
    """Return `row_count` sparse rows that store only `value`, which is how missing and rejected rows are marked."""
    return CsrMatrix(
        np.full(row_count, value, dtype), np.zeros(row_count, np.int32), np.arange(row_count + 1), column_count
    )


def mark_sparse_rows(rows: Any, row_indices: Sequence[int] | np.ndarray, value: float) -> Any:
    """Return `rows` with those at `row_indices` replaced by marker rows that store only `value`."""
    if not len(row_indices):
        return rows
    marker_rows = build_marker_rows(len(row_indices), value, rows.column_count, rows.dtype)
    return replace_rows(rows, np.asarray(row_indices), marker_rows)
