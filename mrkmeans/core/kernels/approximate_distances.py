"""Approximate squared distances from one matrix product, with an error bound.

Since |x - c|² = (x, 1, |x|²) · (-2c, |c|², 1), one product gives the distances from all points x to all centers c. It
is fast but suffers from cancellation, so callers use the bound to find the near ties, and recompute only those exactly.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, Literal

import numpy as np

from mrkmeans.core.kernels.parallel import map_slices

# Entries in one distance matrix (2 MB of float32). It fits in the cache, yet takes long enough to compute that threads
# rarely wait for the GIL.
DISTANCE_MATRIX_VALUES = 2**19
# Values in one float64 temporary (1 MB), for the same reasons.
SCRATCH_ARRAY_VALUES = 2**17
# Up to this many centers, with this many values in total, `find_two_smallest_per_column` is faster than
# `find_two_smallest_per_row` (measured). It packs the label into the low bits of the distance.
MAX_BIT_PACKED_CENTERS = 128
MAX_BIT_PACKED_VALUES = 4096
# By item size in bytes: the machine epsilon, and a bound on the absolute error from underflow.
EPSILON_BY_ITEMSIZE = {4: 2.0**-23, 8: 2.0**-52}
UNDERFLOW_BOUND_BY_ITEMSIZE = {4: 2.0**-116, 8: 2.0**-1012}
# The origin is the median of at most this many centers. Any point within the data suffices, and sorting is slow.
MAX_ORIGIN_CENTERS = 32
# Points are rescaled if the centers' spread is beyond 2^±24, well before squares leave float32's range of 2^±126.
MAX_UNSCALED_EXPONENT = 24
# NumPy is slow along rows of up to this many columns, so such points are stored in column-major order.
MAX_COLUMN_MAJOR_COLUMNS = 4
# The minimum row count of a distance matrix, even if it then exceeds DISTANCE_MATRIX_VALUES. BLAS is slow below it.
MIN_DISTANCE_MATRIX_ROWS = 128


@dataclasses.dataclass(frozen=True)
class ApproximateDistances:
    """Points prepared for the distance product: shifted to the origin to reduce cancellation, and augmented."""

    augmented_points: np.ndarray  # (n, d + 2) each point as (x, 1, |x|²), where x = (point - origin) × scale
    origin: np.ndarray  # (d,)
    scale: float  # a power of two that keeps squares inside float32's range
    source_points: np.ndarray  # the original points
    source_indices: np.ndarray | None = None  # (n,) indices into `source_points`; None for all of its rows

    @classmethod
    def from_points(cls, points: np.ndarray, centers: np.ndarray, dtype: type = np.float32) -> ApproximateDistances:
        """Prepare `points` (n, d).

        The origin is a median of `centers`, so that a few distant centers cannot shift it.
        """
        n, d = points.shape
        sampled_centers = centers[:: len(centers) // MAX_ORIGIN_CENTERS + 1]
        origin = np.sort(sampled_centers, axis=0)[len(sampled_centers) // 2].astype(np.result_type(points.dtype, dtype))
        exponent = math.frexp(np.abs(sampled_centers - origin).max())[1]
        scale = 2.0**-exponent if abs(exponent) > MAX_UNSCALED_EXPONENT else 1.0
        order: Literal["C", "F"] = "F" if d <= MAX_COLUMN_MAJOR_COLUMNS else "C"
        augmented_matrix: np.ndarray = np.empty((n, d + 2), dtype, order=order)

        def augment_slice(row_slice: slice) -> None:
            with np.errstate(all="ignore"):
                shifted_points = np.subtract(points[row_slice], origin, order=order)
                if scale != 1:
                    shifted_points = shifted_points.astype(np.float64) * scale
                augmented_matrix[row_slice, :d] = shifted_points
                augmented_matrix[row_slice, d] = 1
                augmented_matrix[row_slice, d + 1] = np.einsum("ij,ij->i", shifted_points, shifted_points)

        map_slices(augment_slice, n, 2 * SCRATCH_ARRAY_VALUES // d)
        return cls(augmented_matrix, origin, scale, points)

    def __len__(self) -> int:
        return len(self.augmented_points)

    @property
    def multiplications_per_distance(self) -> int:
        """The number of multiplications for one point and one center."""
        return self.augmented_points.shape[1] - 2

    @property
    def squared_norms(self) -> np.ndarray:
        return self.augmented_points[:, -1]

    def get_points(self, indices: np.ndarray | None = None) -> np.ndarray:
        """Return the original points at `indices`, or all of them."""
        if self.source_indices is not None:
            indices = self.source_indices if indices is None else self.source_indices[indices]
        return self.source_points if indices is None else self.source_points.take(indices, axis=0)

    def take(self, indices: np.ndarray) -> ApproximateDistances:
        """Return the subset of the points at `indices`."""
        is_row_major = self.augmented_points.flags.c_contiguous
        augmented_matrix = np.empty(
            (len(indices), self.augmented_points.shape[1]),
            self.augmented_points.dtype,
            order="C" if is_row_major else "F",
        )

        def copy_slice(row_slice: slice) -> None:
            if is_row_major:
                self.augmented_points.take(indices[row_slice], axis=0, out=augmented_matrix[row_slice], mode="clip")
            else:
                augmented_matrix[row_slice] = self.augmented_points.T.take(indices[row_slice], axis=1).T

        map_slices(copy_slice, len(indices), 4 * SCRATCH_ARRAY_VALUES // self.augmented_points.shape[1])
        return ApproximateDistances(
            augmented_matrix,
            self.origin,
            self.scale,
            self.source_points,
            indices if self.source_indices is None else self.source_indices[indices],
        )

    def augment_centers(self, centers: np.ndarray) -> np.ndarray:
        """Return (k, d + 2): `centers`, shifted and scaled like the points, as (-2c, |c|², 1)."""
        return augment_shifted_centers((centers - self.origin) * self.scale, self.augmented_points.dtype)

    def compute_error_bound(
        self,
        indices: slice | np.ndarray,
        squared_distances: np.ndarray,
        max_center_squared_norm: float = math.inf,
        worst_case: bool = True,
    ) -> np.ndarray:
        """Return the maximum error of any approximate squared distance up to `squared_distances`, for each point.

        `max_center_squared_norm` is an upper bound on |c|². With machine epsilon ε, a dot product of d + 2 rounded
        terms has an error of at most (d + 5)·ε/2·(|x| + |c|)². That square is at most 2·(|x|² + |c|²) and, since
        |c| <= |x| + |x - c|, at most 5·(|x|² + |x - c|²). The smaller of the two is used.

        If `worst_case` is false, √(d + 5) replaces 2.5·(d + 5). That is a probabilistic bound: it assumes that rounding
        errors mostly cancel, and can be exceeded.
        """
        term_count = self.augmented_points.shape[1] + 3
        itemsize = self.augmented_points.itemsize
        squared_norms = self.augmented_points[indices, -1]
        error_bound = squared_norms + np.abs(squared_distances)
        if worst_case:  # 0.41 is 2/5 plus a margin for rounding in |x|²
            np.minimum(error_bound, 0.41 * (squared_norms + max_center_squared_norm), out=error_bound)
        error_bound *= (2.5 * term_count if worst_case else math.sqrt(term_count)) * EPSILON_BY_ITEMSIZE[itemsize]
        error_bound += UNDERFLOW_BOUND_BY_ITEMSIZE[itemsize]
        return error_bound

    def write_squared_distances(self, row_slice: slice, augmented_centers: np.ndarray, out: np.ndarray) -> None:
        """Write the squared distances to `augmented_centers` into `out` (k, n)."""
        np.matmul(augmented_centers, self.augmented_points[row_slice].T, out=out)

    def compute_min_squared_distances(
        self, row_slice: slice, augmented_centers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's minimum squared distance to `augmented_centers`, and its error bound."""
        squared_distances = np.minimum.reduce(augmented_centers @ self.augmented_points[row_slice].T)
        return squared_distances, self.compute_error_bound(row_slice, squared_distances, augmented_centers[:, -2].max())

    def find_two_nearest(
        self, row_slice: slice, augmented_centers: np.ndarray, worst_case: bool
    ) -> tuple[np.ndarray, ...]:
        """Return each point's nearest center, its two smallest squared distances, and their error bound."""
        k = len(augmented_centers)
        is_bit_packed = 1 < k <= MAX_BIT_PACKED_CENTERS and augmented_centers.size <= MAX_BIT_PACKED_VALUES
        labels, smallest, second_smallest = _find_two_smallest_products(
            self.augmented_points[row_slice], augmented_centers, is_bit_packed
        )
        error_bound = self.compute_error_bound(
            row_slice, second_smallest if k > 1 else smallest, augmented_centers[:, -2].max(), worst_case
        )
        if is_bit_packed:  # the label overwrote the low bits
            error_bound += second_smallest * (2 ** (k - 1).bit_length() * EPSILON_BY_ITEMSIZE[4])
        return labels, smallest, second_smallest, error_bound


def augment_shifted_centers(shifted_centers: np.ndarray, dtype: Any) -> np.ndarray:
    """Return (k, d + 2): each center c as (-2c, |c|², 1)."""
    augmented_matrix = np.empty((len(shifted_centers), shifted_centers.shape[1] + 2), dtype)
    np.multiply(shifted_centers, -2, out=augmented_matrix[:, :-2])
    augmented_matrix[:, -2], augmented_matrix[:, -1] = np.einsum("ij,ij->i", shifted_centers, shifted_centers), 1
    return augmented_matrix


@functools.singledispatch
def create_approximate_distances(points: Any, centers: np.ndarray, dtype: type = np.float32) -> ApproximateDistances:
    """Call `ApproximateDistances.from_points`, or its sparse equivalent."""
    return ApproximateDistances.from_points(points, centers, dtype)


@functools.singledispatch
def estimate_squared_distances(points: Any, centers: np.ndarray) -> np.ndarray:
    """Return the full (n, k) matrix from one float64 product. Small distances lose precision."""
    approximation = ApproximateDistances.from_points(points, centers, np.float64)
    matrix = approximation.augmented_points @ approximation.augment_centers(centers).T
    np.maximum(matrix, 0, out=matrix)
    return matrix if approximation.scale == 1 else matrix / approximation.scale**2


def _find_two_smallest_products(
    points: np.ndarray, centers: np.ndarray, is_bit_packed: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the argmin, the minimum and the second smallest entry of each row of `points @ centers.T`."""
    n, k = len(points), len(centers)
    chunk_size = max(1, min(n, max(MIN_DISTANCE_MATRIX_ROWS, DISTANCE_MATRIX_VALUES // k)))
    labels, smallest, second_smallest = np.empty(n, np.intp), np.empty(n, np.float32), np.empty(n, np.float32)
    buffer = np.empty(chunk_size * k, np.float32)
    for start in range(0, n, chunk_size):
        row_slice = slice(start, start + chunk_size)
        chunk = points[row_slice]
        matrix = buffer[: len(chunk) * k]
        if is_bit_packed:
            chunk_result = find_two_smallest_per_column(np.matmul(centers, chunk.T, out=matrix.reshape(k, -1)))
        else:
            chunk_result = find_two_smallest_per_row(np.matmul(chunk, centers.T, out=matrix.reshape(-1, k)))
        labels[row_slice], smallest[row_slice], second_smallest[row_slice] = chunk_result
    return labels, smallest, second_smallest


def find_two_smallest_per_row(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the argmin, the minimum and the second smallest entry of each row of `matrix` (n, k).

    Each row's minimum is overwritten with infinity.
    """
    flat_distances, row_offsets = matrix.reshape(-1), np.arange(0, matrix.size, matrix.shape[1])
    labels = matrix.argmin(axis=1)
    argmin_offsets = row_offsets + labels
    smallest = flat_distances[argmin_offsets]
    flat_distances[argmin_offsets] = np.inf
    return labels, smallest, flat_distances[row_offsets + matrix.argmin(axis=1)]


def find_two_smallest_per_column(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the same as `find_two_smallest_per_row` for each column of a float32 `matrix` (k, n), overwriting it."""
    (labels, _), (smallest, second_smallest) = find_smallest_per_column(matrix, 2)
    return labels, smallest, second_smallest


def find_smallest_per_column(matrix: np.ndarray, entry_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices and values (entry_count, n) of each column's smallest entries.

    Overwrites the float32 `matrix`.

    Positive floats have the same order as their bit patterns. Once the row index replaces an entry's low bits, one
    `min` therefore finds both the minimum and its row. Negative entries sort in reverse, but they are rounding errors
    around zero, and a point with two of them is a near tie anyway.
    """
    k, n = matrix.shape
    bits, mask = matrix.view(np.int32), (1 << (k - 1).bit_length()) - 1
    bits &= ~mask
    bits |= np.arange(k, dtype=np.int32)[:, None]
    minima = np.empty((entry_count, n), np.int32)
    np.minimum.reduce(bits, out=minima[0])
    for previous_minima, next_minima in itertools.pairwise(minima):
        bits.reshape(-1)[(previous_minima & mask) * n + np.arange(n)] = 2**31 - 1
        np.minimum.reduce(bits, out=next_minima)
    return minima & mask, minima.view(np.float32)
