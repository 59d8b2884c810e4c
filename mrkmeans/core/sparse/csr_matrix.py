"""`CsrMatrix`, the sparse representation of points, and its exact sums. Sparse points have sparse centers and sums.

`CsrMatrix` implements the subset of the ndarray interface that `core` uses on points, so the same code handles both.
SciPy is imported only for arithmetic: reading and packing do not need it.

In the exact sums of sparse points, bin b of column j is stored in column j × bin_count + b.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
lazy from scipy.sparse import coo_array, csr_array

from mrkmeans.core.kernels import exact_sums
from mrkmeans.core.kernels import points as point_kernels
from mrkmeans.core.kernels.assignment import compute_squared_errors
from mrkmeans.core.kernels.pca import to_matmul_operand
from mrkmeans.core.kernels.points import compute_norms, estimate_values_per_row, replace_rows
from mrkmeans.record import Record

# A stored value and its column index take about as much memory as this many dense values.
DENSE_VALUES_PER_NONZERO = 2


@dataclasses.dataclass(frozen=True, eq=False)
class CsrMatrix(Record):
    """An immutable compressed sparse row matrix. Column indices ascend within a row, and no stored value is 0."""

    values: np.ndarray
    column_indices: np.ndarray  # of each value
    row_offsets: np.ndarray  # (n + 1,) the index of each row's first value; starts at 0
    column_count: int

    ndim = 2
    __array_ufunc__ = None  # so that `scalar * matrix` dispatches to __rmul__

    @classmethod
    def from_matrix(cls, matrix: Any) -> CsrMatrix:
        """Convert a SciPy sparse matrix or a dense array, without modifying it."""
        csr = csr_array(matrix)
        if not (csr.has_canonical_format and csr.data.all()):
            csr = csr.copy()
            csr.sum_duplicates()
            csr.eliminate_zeros()
        return cls(csr.data, csr.indices, csr.indptr, csr.shape[1])

    @classmethod
    def from_nonzero_counts(
        cls, values: np.ndarray, column_indices: np.ndarray, nonzero_counts: np.ndarray, column_count: int
    ) -> CsrMatrix:
        """Build a matrix from each row's value count. `column_indices` must ascend within a row. Zeros are dropped."""
        matrix = cls(values, column_indices, np.concatenate(([0], nonzero_counts.cumsum())), column_count)
        return matrix if values.all() else matrix.filter_values(values != 0)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.column_count

    @property
    def size(self) -> int:
        return len(self.values)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def itemsize(self) -> int:
        return self.values.itemsize

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.column_indices.nbytes + self.row_offsets.nbytes

    @functools.cached_property
    def nonzero_counts(self) -> np.ndarray:
        """The number of stored values (n,) in each row."""
        return np.diff(self.row_offsets)

    @functools.cached_property
    def scipy_array(self) -> Any:
        row_offsets = (
            self.row_offsets.astype(self.column_indices.dtype, copy=False) if self.size < 2**31 else self.row_offsets
        )
        matrix = csr_array((self.values, self.column_indices, row_offsets), shape=self.shape)
        matrix.has_canonical_format = True
        return matrix

    @functools.cached_property
    def scipy_transpose(self) -> Any:
        return self.scipy_array.T.tocsr()

    @functools.cached_property
    def squared_norms(self) -> np.ndarray:
        return self.sum_per_row(np.square(self.values, dtype=np.float64))

    @functools.cached_property
    def lexicographic_order(self) -> np.ndarray:
        """The indices (n,) that sort the rows as if dense. A short prefix of the values usually determines them."""
        prefix_length = 4
        while True:
            is_stored = np.arange(prefix_length) < self.nonzero_counts[:, None]
            value_indices = (self.row_offsets[:-1, None] + np.arange(prefix_length))[is_stored]
            keys: np.ndarray = np.zeros((len(self), prefix_length, 2))
            # A negative value sorts its row before all rows with 0 in that column, and a positive value after them.
            signed_columns = np.sign(self.values[value_indices]) * (
                float(self.column_count) - self.column_indices[value_indices]
            )
            keys[is_stored] = np.column_stack((signed_columns, self.values[value_indices]))
            keys = keys.reshape(len(self), 2 * prefix_length)
            order = np.lexsort(keys.T[::-1])
            tied_row_indices = order[1:][(keys[order[1:]] == keys[order[:-1]]).all(axis=1) & is_stored[order[1:], -1]]
            if not tied_row_indices.size:
                return order
            prefix_length *= 8

    def __len__(self) -> int:
        return len(self.row_offsets) - 1

    def __getitem__(self, selector: Any) -> CsrMatrix:
        """Return the rows selected by a slice, an index array or a boolean mask."""
        if isinstance(selector, slice) and selector.step in (None, 1):
            start, stop, _ = selector.indices(len(self))
            row_offsets = self.row_offsets[start : max(start, stop) + 1]
            value_slice = slice(row_offsets[0], row_offsets[-1])
            return CsrMatrix(
                self.values[value_slice],
                self.column_indices[value_slice],
                row_offsets - row_offsets[0],
                self.column_count,
            )
        if isinstance(selector, slice) or np.asarray(selector).dtype == bool:
            selector = np.arange(len(self))[selector]
        nonzero_counts = self.nonzero_counts[selector]
        row_offsets = np.concatenate(([0], nonzero_counts.cumsum()))
        value_indices = np.repeat(self.row_offsets[:-1][selector] - row_offsets[:-1], nonzero_counts) + np.arange(
            row_offsets[-1]
        )
        return CsrMatrix(self.values[value_indices], self.column_indices[value_indices], row_offsets, self.column_count)

    def take(self, row_indices: np.ndarray, axis: Literal[0] = 0) -> CsrMatrix:
        return self[row_indices]

    def filter_values(self, mask: np.ndarray) -> CsrMatrix:
        """Return a matrix with only the stored values where `mask` is True."""
        row_offsets = np.concatenate(([0], mask.cumsum()))[self.row_offsets]
        return CsrMatrix(self.values[mask], self.column_indices[mask], row_offsets, self.column_count)

    def replace_values(self, values: np.ndarray) -> CsrMatrix:
        matrix = CsrMatrix(values, self.column_indices, self.row_offsets, self.column_count)
        return matrix if values.all() else matrix.filter_values(values != 0)

    def sort_column_indices(self) -> CsrMatrix:
        """Return the matrix with the column indices of each row in ascending order."""
        is_first = np.zeros(self.size + 1, bool)
        is_first[self.row_offsets] = True
        if (is_first[1:-1] | (self.column_indices[1:] > self.column_indices[:-1])).all():
            return self
        return build_csr_matrix(
            self.values, self.repeat_per_nonzero(np.arange(len(self))), self.column_indices, self.shape
        )

    def repeat_per_nonzero(self, row_values: np.ndarray) -> np.ndarray:
        """Repeat each of `row_values` (n,) once for every stored value of its row."""
        return np.repeat(row_values, self.nonzero_counts)

    def sum_per_row(self, terms: np.ndarray) -> np.ndarray:
        """Return the row sums (n,) of `terms`, one term per stored value. No row's sum depends on other rows."""
        sums, is_nonempty = np.zeros(len(self), terms.dtype), self.nonzero_counts > 0
        sums[is_nonempty] = np.add.reduceat(terms, self.row_offsets[:-1][is_nonempty])
        return sums

    def astype(self, dtype: Any) -> CsrMatrix:
        return self if dtype == self.dtype else self.replace_values(self.values.astype(dtype))

    def max(self, initial: float = 0) -> float:
        return self.values.max(initial=initial)

    def min(self, initial: float = 0) -> float:
        return self.values.min(initial=initial)

    def sum(self, axis: Literal[1], dtype: Any) -> np.ndarray:
        return self.sum_per_row(self.values.astype(dtype))

    def any(self, axis: Literal[1]) -> np.ndarray:
        return self.nonzero_counts > 0

    def __add__(self, other: CsrMatrix) -> CsrMatrix:
        return _from_canonical_scipy(self.scipy_array + other.scipy_array)

    def __sub__(self, other: CsrMatrix) -> CsrMatrix:
        return _from_canonical_scipy(self.scipy_array - other.scipy_array)

    def __rmul__(self, factor: float) -> CsrMatrix:
        return self.replace_values(factor * self.values)

    def __truediv__(self, divisors: np.ndarray) -> CsrMatrix:
        """Divide each row by its entry in `divisors` (n, 1)."""
        return self.replace_values(self.values / self.repeat_per_nonzero(divisors[:, 0]))

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        raise TypeError("CsrMatrix does not convert to a dense array implicitly: call `to_dense`")

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        return (
            _ARRAY_FUNCTION_OVERRIDES[function](*arguments, **keywords)
            if function in _ARRAY_FUNCTION_OVERRIDES
            else NotImplemented
        )


def _from_canonical_scipy(matrix: Any) -> CsrMatrix:
    return CsrMatrix(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1])


def _concatenate_rows(parts: Sequence[CsrMatrix]) -> CsrMatrix:
    values, column_indices, nonzero_counts = (
        np.concatenate(arrays)
        for arrays in zip(*((part.values, part.column_indices, part.nonzero_counts) for part in parts))
    )
    return CsrMatrix(
        values, column_indices, np.concatenate(([0], nonzero_counts.cumsum())), max(part.column_count for part in parts)
    )


def _are_matrices_equal(left: Any, right: Any) -> bool:
    left, right = (
        operand if isinstance(operand, CsrMatrix) else CsrMatrix.from_matrix(operand) for operand in (left, right)
    )
    return left.column_count == right.column_count and all(
        map(
            np.array_equal,
            *((matrix.row_offsets, matrix.column_indices, matrix.values) for matrix in (left, right)),
            strict=False,
        )
    )


_ARRAY_FUNCTION_OVERRIDES: dict[Any, Any] = {
    np.concatenate: _concatenate_rows,
    np.array_equal: _are_matrices_equal,
    np.vdot: lambda left, right: left.scipy_array.multiply(right.scipy_array).sum(),
}


@point_kernels.to_dense.register
def _to_dense(points: CsrMatrix) -> np.ndarray:
    return points.scipy_array.toarray()


@point_kernels.match_sparsity.register
def _match_sparsity(_: CsrMatrix, points: Any) -> CsrMatrix:
    return points if isinstance(points, CsrMatrix) else CsrMatrix.from_matrix(points)


@point_kernels.get_stored_values.register
def _get_stored_values(points: CsrMatrix) -> np.ndarray:
    return points.values


@point_kernels.has_zeros.register
def _has_zeros(points: CsrMatrix) -> np.ndarray:
    return points.nonzero_counts < points.column_count


@point_kernels.estimate_values_per_row.register
def _estimate_values_per_row(points: CsrMatrix) -> int:
    return DENSE_VALUES_PER_NONZERO * points.size // max(len(points), 1) + 1


@point_kernels.compute_squared_norms.register
def _compute_squared_norms(points: CsrMatrix) -> np.ndarray:
    return points.squared_norms


@point_kernels.argsort_rows.register
def _argsort_rows(points: CsrMatrix) -> np.ndarray:
    return points.lexicographic_order


@point_kernels.hash_rows.register
def _hash_rows(points: CsrMatrix) -> np.ndarray:
    bits = points.values.astype(np.float64).view(np.uint64)
    return point_kernels.hash_splitmix64(
        points.sum_per_row(
            point_kernels.hash_splitmix64(point_kernels.hash_splitmix64(points.column_indices.astype(np.uint64)) + bits)
        )
    )


@point_kernels.find_nonzero_columns.register
def _find_nonzero_columns(points: CsrMatrix) -> np.ndarray:
    return np.unique(points.column_indices)


@to_matmul_operand.register
def _to_matmul_operand(points: CsrMatrix, column_indices: np.ndarray | None = None) -> tuple[Any, np.ndarray]:
    column_indices = np.union1d(points.column_indices, [0]) if column_indices is None else column_indices
    return points.astype(np.float64).scipy_array[:, column_indices], column_indices


@point_kernels.replace_rows.register
def _replace_rows(points: CsrMatrix, indices: np.ndarray, rows: CsrMatrix) -> CsrMatrix:
    row_order = np.arange(len(points))
    row_order[indices] = len(points) + np.arange(len(indices))
    return _concatenate_rows((points, rows))[row_order]


@point_kernels.sum_at_indices.register
def _sum_at_indices(
    template: CsrMatrix, partial_sums: Sequence[CsrMatrix], part_indices: Sequence[Any], row_count: int
) -> CsrMatrix:
    row_indices = np.concatenate([np.arange(row_count)[indices] for indices in part_indices])
    stacked_sums = _concatenate_rows(partial_sums)
    return build_csr_matrix(
        stacked_sums.values,
        stacked_sums.repeat_per_nonzero(row_indices),
        stacked_sums.column_indices,
        (row_count, template.column_count),
    )


def build_csr_matrix(
    values: np.ndarray, row_indices: np.ndarray, column_indices: np.ndarray, shape: tuple[int, int]
) -> CsrMatrix:
    """Build a matrix from (value, row, column) entries, summing duplicates."""
    entries = coo_array((values, (row_indices.astype(np.int32), column_indices.astype(np.int32))), shape=shape)
    # Converting through CSC is a counting sort. It allocates one entry per column, so it is faster only for many
    # values.
    matrix = (entries.tocsc() if len(values) > shape[1] else entries).tocsr()
    matrix.eliminate_zeros()
    return _from_canonical_scipy(matrix)


@dataclasses.dataclass(frozen=True)
class SparseBinnedAccumulator(exact_sums.BinnedAccumulator):
    values_per_row: int = 1  # `estimate_values_per_row` of the sample

    def get_values_per_row(self, d: int) -> int:
        return self.values_per_row

    def sum_by_cluster(self, points: Any, weights: np.ndarray | None, labels: np.ndarray, k: int) -> Any:
        (n, d), bin_count = points.shape, len(self.bin_widths)
        values = np.concatenate((points.values, np.full(n, self.weight_scale)), dtype=np.float64)
        if weights is not None:
            values *= np.concatenate((points.repeat_per_nonzero(weights), weights))
        row_indices = np.concatenate((points.repeat_per_nonzero(labels), labels))
        column_indices = np.concatenate((points.column_indices, np.full(n, d)), dtype=np.int64) * bin_count
        binned_values = np.concatenate(list(exact_sums.split_into_bins(values, self.bin_widths)))
        column_indices = np.concatenate([column_indices + bin_index for bin_index in range(bin_count)])
        nonzero_indices = np.flatnonzero(binned_values)
        return build_csr_matrix(
            binned_values[nonzero_indices],
            np.tile(row_indices, bin_count)[nonzero_indices],
            column_indices[nonzero_indices],
            (k, (d + 1) * bin_count),
        )

    def compute_cluster_weights(self, sums: Any) -> np.ndarray:
        return (
            sums.sum_per_row(sums.values * (sums.column_indices >= sums.column_count - len(self.bin_widths)))
            / self.weight_scale
        )

    def compute_means(self, sums: Any, previous_centers: Any) -> Any:
        if self.is_spherical or self.min_weight:
            return self.compute_uncorrected_means(sums, previous_centers)[0]
        # Pass each entry to the dense implementation as a one-column cluster, which corrects its last bit.
        sums, bin_count = sums[: len(previous_centers)], len(self.bin_widths)
        vectors, cluster_weights = self._collapse_bins(sums), self.compute_cluster_weights(sums)
        coordinate_sums = sums.filter_values(sums.column_indices < sums.column_count - bin_count)
        value_indices = _compute_flat_indices(
            vectors, vectors.column_indices, coordinate_sums.column_count
        ).searchsorted(
            _compute_flat_indices(
                coordinate_sums, coordinate_sums.column_indices // bin_count, coordinate_sums.column_count
            )
        )
        entries = np.zeros((vectors.size, bin_count, 2))
        entries[value_indices, coordinate_sums.column_indices % bin_count, 0] = coordinate_sums.values
        entries[:, 0, 1] = vectors.repeat_per_nonzero(cluster_weights) * self.weight_scale
        means = exact_sums.BinnedAccumulator(self.bin_widths, self.weight_scale).compute_means(
            entries, np.zeros((vectors.size, 1))
        )
        return _restore_empty_cluster_centers(vectors.replace_values(means[:, 0]), cluster_weights, previous_centers)

    def compute_uncorrected_means(self, sums: Any, previous_centers: Any) -> tuple[Any, np.ndarray]:
        vectors = self._collapse_bins(sums[: len(previous_centers)])
        vectors = vectors.replace_values(vectors.values)
        cluster_weights = (
            compute_norms(vectors) if self.is_spherical else self.compute_cluster_weights(sums[: len(previous_centers)])
        )
        return _restore_empty_cluster_centers(
            vectors / np.where(cluster_weights > 0, cluster_weights, 1)[:, None], cluster_weights, previous_centers
        ), cluster_weights

    def is_distinct_from_center(self, points: Any, centers: Any, labels: np.ndarray) -> np.ndarray:
        rounding_bounds = points.sum_per_row(np.square(self.compute_rounding_bound(points.values)))
        return compute_squared_errors(points, centers, labels) > rounding_bounds

    def _collapse_bins(self, sums: CsrMatrix) -> CsrMatrix:
        """Return `sums` with the bins added and the weight column removed. Bins that cancel leave a stored 0."""
        bin_count = len(self.bin_widths)
        csr_arrays = (
            sums.values.copy(),
            sums.column_indices // bin_count,
            sums.row_offsets.astype(sums.column_indices.dtype),
        )
        collapsed_sums = csr_array(csr_arrays, shape=(len(sums), sums.column_count // bin_count))
        collapsed_sums.has_sorted_indices = True
        collapsed_sums.sum_duplicates()
        d = collapsed_sums.shape[1] - 1
        is_weight = collapsed_sums.indices == d
        row_offsets = collapsed_sums.indptr - np.flatnonzero(is_weight).searchsorted(collapsed_sums.indptr).astype(
            collapsed_sums.indptr.dtype
        )
        return CsrMatrix(collapsed_sums.data[~is_weight], collapsed_sums.indices[~is_weight], row_offsets, d)


def _compute_flat_indices(matrix: CsrMatrix, column_indices: np.ndarray, column_count: int) -> np.ndarray:
    return matrix.repeat_per_nonzero(np.arange(len(matrix))) * column_count + column_indices


def _restore_empty_cluster_centers(means: Any, cluster_weights: np.ndarray, previous_centers: Any) -> Any:
    empty_clusters = np.flatnonzero(cluster_weights <= 0)
    return replace_rows(means, empty_clusters, previous_centers[empty_clusters]) if empty_clusters.size else means


@exact_sums.create_accumulator.register
def _create_accumulator(
    sample: CsrMatrix, max_abs_value: float, weight_range: Any, row_count: int, spherical: bool = False
) -> SparseBinnedAccumulator:
    """Create an accumulator whose finest bin follows from the smallest column maximum, as for dense rows."""
    column_maxima = np.zeros(sample.column_count)
    np.maximum.at(column_maxima, sample.column_indices, np.abs(sample.values))
    accumulator = exact_sums.create_accumulator(
        sample.values[:, None], max_abs_value, weight_range, row_count, spherical, column_maxima
    )
    return SparseBinnedAccumulator(**vars(accumulator), values_per_row=estimate_values_per_row(sample))
