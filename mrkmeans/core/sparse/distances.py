"""Squared distances between sparse points and sparse centers.

Exact distances are float64. |x − c|² = |x|² + |c|² − 2 x·c needs only the columns that x and c share. It suffers
cancellation when x is close to c, so close pairs are recomputed from their differences.

Approximate distances take one product with a float32 matrix of the centers, restricted to the columns that the points
use.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from mrkmeans.core.kernels import approximate_distances, assignment
from mrkmeans.core.kernels.parallel import map_slices
from mrkmeans.core.sparse.csr_matrix import CsrMatrix

# A pair is close if its squared distance is below this fraction of |x|² + |c|². Other pairs lose at most four bits.
CANCELLATION_THRESHOLD = 1 / 16
# A loose upper bound on the rounding error of a squared distance, as a fraction of |x|² + |c|².
SPARSE_DISTANCE_TOLERANCE = 2.0**-40
# One lookup in sparse centers takes as long as converting this many of their values to dense.
DENSE_VALUES_PER_LOOKUP = 16

# A product with one stored value takes about as long as this many multiplications in a dense product (measured).
MULTIPLICATIONS_PER_NONZERO = 8


@assignment.compute_squared_errors.register
def _compute_squared_errors(points: CsrMatrix, centers: CsrMatrix, labels: np.ndarray) -> np.ndarray:
    labels = np.minimum(labels, len(centers) - 1)

    should_densify_centers = len(centers) * centers.column_count <= DENSE_VALUES_PER_LOOKUP * min(
        points.size, approximate_distances.SCRATCH_ARRAY_VALUES * 8
    )
    center_matrix = centers.scipy_array.toarray() if should_densify_centers else centers.scipy_array

    def compute_dot_products(row_slice: slice) -> np.ndarray:
        slice_points = points[row_slice]
        center_values = (
            center_matrix[slice_points.repeat_per_nonzero(labels[row_slice]), slice_points.column_indices]
            if slice_points.size
            else np.zeros(0)
        )
        return slice_points.sum_per_row(np.multiply(center_values, slice_points.values, dtype=np.float64))

    norm_sums = points.squared_norms + centers.squared_norms[labels]
    squared_distances = norm_sums - 2 * np.concatenate(
        map_slices(compute_dot_products, len(points), approximate_distances.SCRATCH_ARRAY_VALUES // 8)
    )
    close_indices = np.flatnonzero(squared_distances < CANCELLATION_THRESHOLD * norm_sums)
    squared_distances[close_indices] = _compute_pair_distances(points, close_indices, centers, labels[close_indices])
    return squared_distances


@assignment.compute_two_nearest_distance_matrix.register
def _compute_two_nearest_distance_matrix(points: CsrMatrix, centers: CsrMatrix) -> np.ndarray:
    distance_matrix, norm_sums = _estimate_distance_matrix(points, centers)
    second_smallest = approximate_distances.find_two_smallest_per_row(distance_matrix.copy())[2]
    tolerance = SPARSE_DISTANCE_TOLERANCE * norm_sums.max(axis=1)
    return _refine_distances(
        distance_matrix,
        (distance_matrix < CANCELLATION_THRESHOLD * norm_sums)
        & (distance_matrix <= (second_smallest + 2 * tolerance)[:, None]),
        points,
        centers,
    )


@approximate_distances.estimate_squared_distances.register
def _estimate_squared_distances(points: CsrMatrix, centers: CsrMatrix) -> np.ndarray:
    return np.maximum(_estimate_distance_matrix(points, centers)[0], 0)


@assignment.compute_precise_squared_distances.register
def _compute_precise_squared_distances(points: CsrMatrix, centers: CsrMatrix) -> np.ndarray:
    distance_matrix, norm_sums = _estimate_distance_matrix(points, centers)
    return _refine_distances(distance_matrix, distance_matrix < CANCELLATION_THRESHOLD * norm_sums, points, centers)


def _estimate_distance_matrix(points: CsrMatrix, centers: CsrMatrix) -> tuple[np.ndarray, np.ndarray]:
    """Return the squared distances (n, k) and |x|² + |c|² (n, k)."""
    norm_sums = points.squared_norms[:, None] + centers.squared_norms
    return norm_sums - 2 * (points.astype(np.float64).scipy_array @ centers.scipy_transpose).toarray(), norm_sums


def _refine_distances(
    distance_matrix: np.ndarray, mask: np.ndarray, points: CsrMatrix, centers: CsrMatrix
) -> np.ndarray:
    row_indices, labels = np.nonzero(mask)
    distance_matrix[row_indices, labels] = _compute_pair_distances(points, row_indices, centers, labels)
    return distance_matrix


def _compute_pair_distances(
    points: CsrMatrix, row_indices: np.ndarray, centers: CsrMatrix, labels: np.ndarray
) -> np.ndarray:
    def compute_slice(row_slice: slice) -> np.ndarray:
        return (points[row_indices[row_slice]].astype(np.float64) - centers[labels[row_slice]]).squared_norms

    if not len(row_indices):
        return np.zeros(0)
    return np.concatenate(
        map_slices(
            compute_slice,
            len(row_indices),
            8 * approximate_distances.SCRATCH_ARRAY_VALUES // (int(centers.nonzero_counts[labels].max()) + 1),
        )
    )


@dataclasses.dataclass(frozen=True)
class SparseApproximateDistances:
    """The `ApproximateDistances` interface for sparse points. They are not centered, which would destroy sparsity."""

    source_points: CsrMatrix
    dtype: Any
    scale = 1.0

    def __len__(self) -> int:
        return len(self.source_points)

    @property
    def multiplications_per_distance(self) -> int:
        return MULTIPLICATIONS_PER_NONZERO * self.source_points.size // max(len(self), 1) + 1

    @functools.cached_property
    def squared_norms(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self.source_points.squared_norms.astype(self.dtype)

    def get_points(self, indices: np.ndarray | None = None) -> CsrMatrix:
        return self.source_points if indices is None else self.source_points[indices]

    def take(self, indices: np.ndarray) -> SparseApproximateDistances:
        return SparseApproximateDistances(self.source_points[indices], self.dtype)

    def augment_centers(self, centers: CsrMatrix) -> np.ndarray:
        """Return `centers` as rows (-2c, |c|²), of shape (k, used columns + 1), column-major for the product."""
        column_map, matrix = self._column_map_and_points
        # The extra row receives the values of unused columns, and is discarded.
        augmented_centers = np.zeros((matrix.column_count + 1, len(centers)), self.dtype)
        augmented_centers[column_map[centers.column_indices], centers.repeat_per_nonzero(np.arange(len(centers)))] = (
            -2 * centers.values
        )
        augmented_centers[-2] = centers.squared_norms
        return augmented_centers[:-1].T

    def write_squared_distances(self, row_slice: slice, augmented_centers: np.ndarray, out: np.ndarray) -> None:
        np.add(self._compute_partial_distances(row_slice, augmented_centers).T, self.squared_norms[row_slice], out=out)

    def compute_min_squared_distances(
        self, row_slice: slice, augmented_centers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        squared_distances = (
            self._compute_partial_distances(row_slice, augmented_centers).min(axis=1) + self.squared_norms[row_slice]
        )
        return squared_distances, self._compute_error_bound(row_slice, augmented_centers)

    def find_two_nearest(
        self, row_slice: slice, augmented_centers: np.ndarray, worst_case: bool
    ) -> tuple[np.ndarray, ...]:
        chunk_rows = max(
            approximate_distances.MIN_DISTANCE_MATRIX_ROWS,
            approximate_distances.DISTANCE_MATRIX_VALUES // len(augmented_centers),
        )
        chunks = (
            slice(start, min(start + chunk_rows, row_slice.stop))
            for start in range(row_slice.start, row_slice.stop, chunk_rows)
        )
        chunk_results = [
            approximate_distances.find_two_smallest_per_row(self._compute_partial_distances(chunk, augmented_centers))
            for chunk in chunks
        ]
        labels, smallest, second_smallest = map(np.concatenate, zip(*chunk_results))
        squared_norms = self.squared_norms[row_slice]
        return (
            labels,
            smallest + squared_norms,
            second_smallest + squared_norms,
            self._compute_error_bound(row_slice, augmented_centers),
        )

    def _compute_partial_distances(self, row_slice: slice, augmented_centers: np.ndarray) -> np.ndarray:
        """Return the squared distances (n, k) minus each point's squared norm."""
        return self._column_map_and_points[1][row_slice].scipy_array @ augmented_centers.T

    def _compute_error_bound(self, row_slice: slice, augmented_centers: np.ndarray) -> np.ndarray:
        """Return the error bound of `ApproximateDistances`, with one term per stored value instead of per column."""
        itemsize = augmented_centers.itemsize
        term_counts = (self.source_points.nonzero_counts[row_slice] + 5).astype(self.dtype)
        return term_counts * (
            approximate_distances.EPSILON_BY_ITEMSIZE[itemsize]
            * (self.squared_norms[row_slice] + augmented_centers[:, -1].max())
            + approximate_distances.UNDERFLOW_BOUND_BY_ITEMSIZE[itemsize]
        )

    @functools.cached_property
    def _column_map_and_points(self) -> tuple[np.ndarray, CsrMatrix]:
        """Each column's index among the used columns, and the points in those columns with a 1 appended to each."""
        source, is_used = self.source_points, np.zeros(self.source_points.column_count, bool)
        is_used[source.column_indices] = True
        used_count = int(np.count_nonzero(is_used))
        column_map = np.where(is_used, is_used.cumsum(dtype=np.int32) - 1, used_count + 1)
        row_ends = source.row_offsets[1:]
        with np.errstate(over="ignore"):
            values = np.insert(source.values.astype(self.dtype), row_ends, 1)
        row_offsets = (source.row_offsets + np.arange(len(source) + 1)).astype(
            np.int32 if len(values) < 2**31 else np.int64
        )
        return column_map, CsrMatrix(
            values, np.insert(column_map[source.column_indices], row_ends, used_count), row_offsets, used_count + 1
        )


@approximate_distances.create_approximate_distances.register
def _create_approximate_distances(points: CsrMatrix, centers: CsrMatrix, dtype: type = np.float32) -> Any:
    return SparseApproximateDistances(points, np.dtype(dtype))
