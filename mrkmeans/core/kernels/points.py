"""The operations on a point array (n, d) that `core` needs besides indexing and arithmetic.

These are the dense implementations. `core/sparse` registers sparse ones for these functions and for the other
`singledispatch` kernels. Wherever points, centers or sums are annotated as arrays, they may be a `CsrMatrix`.
"""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np


@singledispatch
def to_dense(points: Any) -> np.ndarray:
    return points


@singledispatch
def match_sparsity(template: Any, points: Any) -> Any:
    """Return `points` in the same representation, dense or sparse, as `template`."""
    return to_dense(points)


@singledispatch
def get_stored_values(points: Any) -> np.ndarray:
    """Return an array of any shape that contains every nonzero value."""
    return points


@singledispatch
def estimate_values_per_row(points: Any) -> int:
    """Return the storage size of an average row, in dense values."""
    return points.shape[1]


@singledispatch
def has_zeros(points: Any) -> np.ndarray:
    """Return (n,) whether each row contains a zero."""
    return ~points.all(axis=1)


@singledispatch
def find_nonzero_columns(points: Any) -> np.ndarray | None:
    """Return the ascending indices of the columns with a stored value, or None for dense points."""
    return None


@singledispatch
def compute_squared_norms(points: Any) -> np.ndarray:
    """Return (n,) the squared row norms in float64."""
    return np.einsum("ij,ij->i", points, points, dtype=np.float64)


def compute_norms(points: Any) -> np.ndarray:
    return np.sqrt(compute_squared_norms(points))


@singledispatch
def argsort_rows(points: Any) -> np.ndarray:
    """Return (n,) the indices that sort the rows lexicographically. The sort is stable."""
    return np.lexsort(points.T[::-1])


@singledispatch
def hash_rows(points: Any) -> np.ndarray:
    """Return (n,) a hash of each row's values."""
    with np.errstate(over="ignore"):
        bits = points.astype(np.float32, order="C", copy=False).view(np.uint32)
    factors = hash_splitmix64(np.arange(points.shape[1], dtype=np.uint64)).astype(np.uint32) | np.uint32(1)
    return hash_splitmix64(np.einsum("ij,j->i", bits, factors).astype(np.uint64))


@singledispatch
def sum_at_indices(template: Any, partial_sums: Sequence[Any], row_indices: Sequence[Any], row_count: int) -> Any:
    """Add each of `partial_sums` at its `row_indices` to `row_count` zero rows. `template` is `partial_sums[0]`."""
    total = np.zeros((row_count, *template.shape[1:]), template.dtype)
    for partial_sum, indices in zip(partial_sums, row_indices):
        total[indices] += partial_sum
    return total


@singledispatch
def replace_rows(points: Any, indices: np.ndarray, rows: Any) -> Any:
    """Return a copy of `points` with `rows` at `indices`."""
    copy = points.copy()
    copy[indices] = rows
    return copy


def hash_splitmix64(values: np.ndarray) -> np.ndarray:
    """Return the SplitMix64 hash of unsigned 64-bit integers."""
    hash_values = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        hash_values ^= hash_values >> np.uint64(shift)
        hash_values *= np.uint64(factor)
    return hash_values ^ (hash_values >> np.uint64(31))
