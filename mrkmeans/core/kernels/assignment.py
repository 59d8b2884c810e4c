"""Exact nearest-center assignment, distances to all centers, and fuzzy memberships.

Distances are first approximated in float32, with an error bound (see `approximate_distances.py`). A point whose two
smallest distances differ by less than that bound is a near tie, and is recomputed in float64.

`assign_points` therefore returns the labels that `compute_squared_errors` would give on every pair of point and center,
with ties going to the lexicographically smallest center. They depend on neither BLAS nor the other points in the call.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from mrkmeans.core.kernels.approximate_distances import (
    MAX_COLUMN_MAJOR_COLUMNS,
    SCRATCH_ARRAY_VALUES,
    ApproximateDistances,
    create_approximate_distances,
    find_two_smallest_per_row,
)
from mrkmeans.core.kernels.exact_sums import compute_means_by_label
from mrkmeans.core.kernels.parallel import map_slices
from mrkmeans.core.kernels.points import argsort_rows, has_zeros

# Up to this many coordinate differences, brute force is faster than the approximation (measured).
MAX_BRUTE_FORCE_COST = 2**12
# The minimum number of multiplications that justifies a task for another thread: about half a millisecond.
MIN_SLICE_COST = 2**24
# Limits on the rows in one thread's slice. BLAS is slow below the minimum, and the maximum fits in the cache.
MIN_ASSIGN_SLICE_ROWS, MAX_ASSIGN_SLICE_ROWS = 256, 2**15
# Minimum rows in a slice of `assign_points_exactly`, so that NumPy's call overhead does not dominate at large k.
MIN_EXACT_SLICE_ROWS = 16
# For a row with zeros and more than MAX_COLUMN_MAJOR_COLUMNS columns, squared distances within this relative
# difference are a tie. Its dense and sparse forms round differently, and a document is equidistant from all centers
# that lack its terms.
TIE_TOLERANCE = 2.0**-44

# A squared distance from the matrix product is accepted if its relative error bound is below this.
MAX_RELATIVE_DISTANCE_ERROR = 1e-9


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Each point's label and two smallest distances, which are exact only from `assign_points_exactly`."""

    labels: np.ndarray  # (n,) the nearest center, or k for a point beyond the outlier radius
    nearest_distances: np.ndarray  # (n,) distance to it (the radius, for an outlier)
    second_distances: np.ndarray  # (n,) distance to the second-nearest choice, which may be a center or the radius

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> Assignment:
        """Create an assignment with `labels` and no distances."""
        return cls(labels, np.empty(0), np.empty(0))

    @property
    def margins(self) -> np.ndarray:
        """(n,) second-nearest minus nearest distance. A point with a small *margin* is near a cluster boundary."""
        return self.second_distances - self.nearest_distances


def assign_points(
    points: np.ndarray, centers: np.ndarray, radius: float = math.inf, cutoffs: np.ndarray | None = None
) -> Assignment:
    """Assign `points` (n, d) to `centers` (k, d). A point farther than `radius` from every center gets label k.

    If `cutoffs` (k + 1,) is passed, margins are exact wherever that could change the test `margins <= cutoffs[labels]`.
    Several sets of cutoffs may be passed as (c, k + 1).
    """
    if _is_brute_force_faster(len(points), centers):
        return assign_points_exactly(points, centers, radius)
    return assign_prepared_points(create_approximate_distances(points, centers), centers, radius, cutoffs)


def assign_prepared_points(
    approximation: ApproximateDistances,
    centers: np.ndarray,
    radius: float = math.inf,
    cutoffs: np.ndarray | None = None,
    worst_case: bool = True,
) -> Assignment:
    """Run `assign_points` on a prepared `approximation`, which is faster if the same points are assigned repeatedly.

    If `worst_case` is false, the error bound is probabilistic, and a label can be wrong at a near tie.
    """
    n, k, d = len(approximation), len(centers), approximation.multiplications_per_distance
    if _is_brute_force_faster(n, centers):
        return assign_points_exactly(approximation.get_points(), centers, radius)
    with np.errstate(all="ignore"):
        augmented_centers = approximation.augment_centers(centers)
    assignment = Assignment(np.empty(n, np.intp), np.empty(n), np.empty(n))

    def assign_slice(row_slice: slice) -> np.ndarray:
        """Assign the points in `row_slice`, and return the indices of the near ties."""
        with np.errstate(all="ignore"):  # overflow gives NaN, which counts as a near tie
            labels, nearest, second_nearest, error_bound = approximation.find_two_nearest(
                row_slice, augmented_centers, worst_case
            )
            is_unambiguous = second_nearest - nearest > 2 * error_bound
            np.sqrt(np.maximum(nearest, 0, out=nearest), out=nearest)
            np.sqrt(second_nearest, out=second_nearest)
            if cutoffs is not None or radius < math.inf:
                # Convert `error_bound`, which applies to squared distances, to a bound on the margin.
                margin_error = 3 * error_bound / np.maximum(nearest, np.sqrt(error_bound))
                if radius < math.inf:
                    is_unambiguous &= np.abs(nearest - radius * approximation.scale) > margin_error
                    labels, nearest, second_nearest = _apply_radius(
                        radius * approximation.scale, k, labels, nearest, second_nearest
                    )
                for cutoff_set in () if cutoffs is None else np.atleast_2d(cutoffs):
                    is_unambiguous &= (
                        np.abs(second_nearest - nearest - (cutoff_set * approximation.scale)[labels]) > margin_error
                    )
        assignment.labels[row_slice] = labels
        assignment.nearest_distances[row_slice] = nearest
        assignment.second_distances[row_slice] = second_nearest
        if approximation.scale != 1:
            assignment.nearest_distances[row_slice] /= approximation.scale
            assignment.second_distances[row_slice] /= approximation.scale
        return np.flatnonzero(~is_unambiguous) + row_slice.start

    def resolve_near_ties(row_slice: slice) -> None:
        indices = near_tie_indices[row_slice]
        exact_assignment = assign_points_exactly(approximation.get_points(indices), centers, radius)
        assignment.labels[indices] = exact_assignment.labels
        assignment.nearest_distances[indices] = exact_assignment.nearest_distances
        assignment.second_distances[indices] = exact_assignment.second_distances

    # Target two slices, one for each of two threads, but keep each between 1 and 16 times MIN_SLICE_COST.
    min_slice_size = MIN_SLICE_COST // estimate_assignment_cost(k, d)
    slice_size = min(max(n // 2 + 1, min_slice_size), 16 * min_slice_size, MAX_ASSIGN_SLICE_ROWS)
    # Near ties are batched across slices, because each exact call has to prepare all the centers.
    if (near_tie_indices := np.concatenate(map_slices(assign_slice, n, max(slice_size, MIN_ASSIGN_SLICE_ROWS)))).size:
        map_slices(resolve_near_ties, len(near_tie_indices), max(slice_size, MIN_ASSIGN_SLICE_ROWS))
    return assignment


def estimate_assignment_cost(k: int, d: int) -> int:
    """Return the cost of assigning one row, in multiplications: k × d plus the overhead around the matrix product."""
    return (k + 16) * (d + 20)


def find_nearest_centers(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return (n,) the index of each point's nearest center."""
    return assign_points(points, centers).labels


@functools.singledispatch
def compute_squared_errors(points: Any, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return (n,) the squared distance from each point to `centers[label]`, computed from float64 differences.

    An outlier (label k) is measured against the last center, so callers must ignore its value.
    """
    squared_errors = np.empty(len(points))
    centers = np.asarray(centers, np.float64)

    def compute_slice(row_slice: slice) -> None:
        differences = centers.take(labels[row_slice], axis=0, mode="clip")
        differences -= points[row_slice]
        squared_errors[row_slice] = _compute_squared_norms_in_place(differences)

    map_slices(compute_slice, len(points), 2 * SCRATCH_ARRAY_VALUES // points.shape[1])
    return squared_errors


def compute_squared_distances_to_mean(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (n,) the squared distances to the weighted mean of `points`."""
    labels = np.zeros(len(points), np.intp)
    return compute_squared_errors(points, compute_means_by_label(points, weights, labels, 1), labels)


def assign_points_exactly(points: np.ndarray, centers: np.ndarray, radius: float = math.inf) -> Assignment:
    """Return the labels of `assign_points` with exact distances, at several times the cost."""
    n = len(points)
    labels, nearest, second_nearest = np.empty(n, np.intp), np.empty(n), np.empty(n)

    def assign_slice(row_slice: slice) -> None:
        distance_matrix = compute_two_nearest_distance_matrix(points[row_slice], centers)
        labels[row_slice], nearest[row_slice], second_nearest[row_slice] = find_two_smallest_per_row(distance_matrix)
        thresholds = nearest[row_slice] * (1 + TIE_TOLERANCE * (centers.shape[1] > MAX_COLUMN_MAJOR_COLUMNS))
        near_tie_indices = np.flatnonzero(second_nearest[row_slice] <= thresholds)
        if near_tie_indices.size:
            thresholds[near_tie_indices] = np.where(
                has_zeros(points[row_slice][near_tie_indices]),
                thresholds[near_tie_indices],
                nearest[row_slice][near_tie_indices],
            )
        tie_indices = near_tie_indices[second_nearest[row_slice][near_tie_indices] <= thresholds[near_tie_indices]]
        if tie_indices.size:
            order = argsort_rows(centers)
            distance_matrix[tie_indices, labels[row_slice][tie_indices]] = nearest[row_slice][tie_indices]
            labels[row_slice][tie_indices] = order[
                (distance_matrix[tie_indices] <= thresholds[tie_indices, None])[:, order].argmax(axis=1)
            ]

    map_slices(assign_slice, n, max(MIN_EXACT_SLICE_ROWS, SCRATCH_ARRAY_VALUES // len(centers)))
    fields = labels, np.sqrt(nearest), np.sqrt(second_nearest)
    return Assignment(*(_apply_radius(radius, len(centers), *fields) if radius < math.inf else fields))


def find_second_nearest_centers(points: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return (n,) each point's second-nearest center, where `labels` is the nearest. A tie goes to the lower index."""

    def search_slice(row_slice: slice) -> np.ndarray:
        distance_matrix = compute_two_nearest_distance_matrix(points[row_slice], centers)
        distance_matrix[np.arange(len(distance_matrix)), labels[row_slice]] = np.inf
        return distance_matrix.argmin(axis=1)

    return np.concatenate(
        map_slices(search_slice, len(points), max(MIN_EXACT_SLICE_ROWS, SCRATCH_ARRAY_VALUES // len(centers)))
    )


def _is_brute_force_faster(n: int, centers: np.ndarray) -> bool:
    return n * (centers.size + 2 * len(centers)) <= MAX_BRUTE_FORCE_COST


@functools.singledispatch
def compute_two_nearest_distance_matrix(points: Any, centers: np.ndarray) -> np.ndarray:
    """Return (n, k) squared distances: exact where a center may be among a point's two nearest, otherwise infinite."""
    (n, d), k = points.shape, len(centers)
    if n * k * d <= SCRATCH_ARRAY_VALUES // 4 or k <= 2:
        differences = np.subtract(centers, points[:, None], dtype=np.float64)
        return _compute_squared_norms_in_place(differences.reshape(-1, d)).reshape(n, k)
    approximation = ApproximateDistances.from_points(points, centers, np.float64)
    with np.errstate(all="ignore"):
        distance_matrix = approximation.augmented_points @ approximation.augment_centers(centers).T
        second_nearest = find_two_smallest_per_row(distance_matrix.copy())[2]
        flat_indices = np.flatnonzero(
            ~(
                distance_matrix
                > (
                    second_nearest * (1 + 2 * TIE_TOLERANCE)
                    + 2 * approximation.compute_error_bound(slice(None), second_nearest)
                )[:, None]
            )
        )
    distance_matrix.fill(np.inf)
    for start in range(0, len(flat_indices), SCRATCH_ARRAY_VALUES // d + 1):
        row_indices, center_indices = np.divmod(flat_indices[start : start + SCRATCH_ARRAY_VALUES // d + 1], k)
        distance_matrix[row_indices, center_indices] = compute_squared_errors(
            points[row_indices], centers, center_indices
        )
    return distance_matrix


def _compute_squared_norms_in_place(vectors: np.ndarray) -> np.ndarray:
    """Return (n,) the squared norms of `vectors` (n, d), possibly overwriting it. Rows are computed independently."""
    if vectors.shape[1] > MAX_COLUMN_MAJOR_COLUMNS:
        return np.einsum("ij,ij->i", vectors, vectors)
    vectors *= vectors
    return functools.reduce(np.add, vectors.T)


def _apply_radius(
    radius: float, k: int, labels: np.ndarray, nearest: np.ndarray, second_nearest: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return labels and distances with outliers as cluster k, which is at distance `radius` from every point."""
    second_distances = np.minimum(np.maximum(nearest, radius), second_nearest)
    return np.where(nearest > radius, k, labels), np.minimum(nearest, radius), second_distances


def compute_memberships(points: np.ndarray, centers: np.ndarray, fuzziness: float) -> np.ndarray:
    """Return (k, n) fuzzy memberships, which sum to 1 for each point."""
    return compute_memberships_from_distances(compute_scaled_squared_distances(points, centers)[0], fuzziness)[0]


@functools.singledispatch
def compute_precise_squared_distances(points: Any, centers: np.ndarray) -> np.ndarray:
    """Return (n, k) squared distances, accurate to MAX_RELATIVE_DISTANCE_ERROR."""
    squared_distances, approximation = compute_scaled_squared_distances(points, centers)
    squared_distances /= approximation.scale**2
    return squared_distances.T


def compute_scaled_squared_distances(
    points: np.ndarray, centers: np.ndarray
) -> tuple[np.ndarray, ApproximateDistances]:
    """Return (k, n) squared distances times `scale`², and the approximation that defines `scale`.

    Entries for which the product suffers from cancellation are recomputed from differences.
    """
    approximation = ApproximateDistances.from_points(points, centers, np.float64)
    squared_distances = approximation.augment_centers(centers) @ approximation.augmented_points.T
    thresholds = approximation.compute_error_bound(slice(None), np.zeros(len(points))) / MAX_RELATIVE_DISTANCE_ERROR
    inexact_indices = np.flatnonzero(squared_distances.min(axis=0) < thresholds)
    if inexact_indices.size:
        center_indices, subset_indices = np.nonzero(squared_distances[:, inexact_indices] < thresholds[inexact_indices])
        squared_distances[center_indices, inexact_indices[subset_indices]] = (
            compute_squared_errors(points[inexact_indices[subset_indices]], centers, center_indices)
            * approximation.scale**2
        )
    return squared_distances, approximation


def compute_memberships_from_distances(
    squared_distances: np.ndarray, fuzziness: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the memberships and each point's minimum squared distance. A point on a center belongs only to it."""
    min_squared_distances = squared_distances.min(axis=0)
    with np.errstate(invalid="ignore"):
        memberships = min_squared_distances / squared_distances
    if not min_squared_distances.all():
        memberships[squared_distances == 0] = 1
    if fuzziness != 2:
        memberships **= 1 / (fuzziness - 1)
    memberships *= 1 / memberships.sum(axis=0)
    return memberships, min_squared_distances
