"""Reassignment that costs less than a full pass. It uses approximate distances, so it is not exact.

A point's *candidates* are the few centers that were nearest to it at its last search. While the centers move only
slightly, its label stays among them. Candidates are stored as one array (candidate_count, n).

With many centers, candidates are found without a full pass: a point's nearest centers are almost always among the
*neighbors* of its assigned center, which are the centers nearest to that one. `CandidateCenters` decides when a pass
may use the candidates, and when they are rebuilt.
"""

import dataclasses
import math

import numpy as np

from mrkmeans.core.kernels.approximate_distances import (
    DISTANCE_MATRIX_VALUES,
    MIN_DISTANCE_MATRIX_ROWS,
    ApproximateDistances,
    create_approximate_distances,
    find_smallest_per_column,
    find_two_smallest_per_column,
    find_two_smallest_per_row,
)
from mrkmeans.core.kernels.assignment import Assignment, assign_prepared_points, estimate_assignment_cost
from mrkmeans.core.kernels.exact_sums import tile_rows_by_cluster
from mrkmeans.core.kernels.parallel import map_slices

# The maximum relative error from packing a label into the low bits of a squared distance.
BIT_PACKING_RELATIVE_ERROR = 2.0**-16
# A point gets a full pass if the relative error of its squared distances may reach this, as it does far from the
# origin.
MAX_CANDIDATE_RELATIVE_ERROR = 0.05
# Points in one thread's slice of `assign_among_candidates`, whose products are split further to fit in the cache.
CANDIDATE_SLICE_ROWS = 2**13

# Limits on the points in one product with a cluster's neighbors.
MIN_NEIGHBOR_TILE_ROWS, MAX_NEIGHBOR_TILE_ROWS = 4, 64
# The recall of the neighbors is estimated on this many points, and must reach this fraction.
NEIGHBOR_RECALL_SAMPLE_SIZE = 128
MIN_NEIGHBOR_RECALL = 0.7

# Six candidates per point give the same SSE, and are slower (measured).
CANDIDATES_PER_POINT = 4
# The minimum k at which candidates save time, if `estimate_assignment_cost` is below or above the threshold (measured).
MIN_CENTERS_AT_LOW_COST, MIN_CENTERS_AT_HIGH_COST, HIGH_ASSIGNMENT_COST = 256, 100, 20_000
# The minimum column count for a full pass to build candidates. Below it, selecting them costs more than the product.
MIN_COLUMNS_FOR_CANDIDATES = 32
# Candidates are rebuilt once this fraction of the points has a label other than its initial one.
MAX_STALE_FRACTION = 0.15
# Neighbors per center, including itself: MIN_CENTER_NEIGHBORS + 2 × d, up to MAX_CENTER_NEIGHBORS.
MIN_CENTER_NEIGHBORS, MAX_CENTER_NEIGHBORS = 12, 32
# Candidates come from neighbors only with at least this many centers per neighbor and points per center.
MIN_CENTERS_PER_NEIGHBOR = 12
MIN_POINTS_PER_CENTER = 3


def find_candidate_centers(
    approximation: ApproximateDistances, centers: np.ndarray, candidate_count: int
) -> np.ndarray:
    """Return (candidate_count, n) each point's nearest among all `centers`, nearest first."""
    candidates = np.empty((candidate_count, len(approximation)), np.int32)
    with np.errstate(all="ignore"):
        augmented_centers = approximation.augment_centers(centers)

    def search_slice(row_slice: slice) -> None:
        with np.errstate(all="ignore"):
            distance_matrix = approximation.augmented_points[row_slice] @ augmented_centers.T
        flat_distances, row_offsets = (
            distance_matrix.reshape(-1),
            np.arange(0, distance_matrix.size, len(augmented_centers)),
        )
        for candidates_at_rank in candidates[:, row_slice]:
            candidates_at_rank[:] = distance_matrix.argmin(axis=1)
            flat_distances[row_offsets + candidates_at_rank] = np.inf

    map_slices(search_slice, len(approximation), max(MIN_DISTANCE_MATRIX_ROWS, DISTANCE_MATRIX_VALUES // len(centers)))
    return candidates


def assign_among_candidates(
    approximation: ApproximateDistances,
    centers: np.ndarray,
    candidates: np.ndarray,
    previous: Assignment,
    indices: np.ndarray | None,
    has_new_candidates: bool,
) -> Assignment:
    """Assign the points at `indices`, or all, among their `candidates`. The others keep their `previous` assignment.

    A label changes only if the new center is nearer by more than the rounding error, so no squared error increases. If
    `has_new_candidates` (they come from `find_candidate_centers`), near ties are resolved among all centers, and the
    result equals that of a full pass.
    """
    distances = (
        np.empty((2, len(approximation)))
        if indices is None
        else np.array((previous.nearest_distances, previous.second_distances))
    )
    assignment = Assignment(previous.labels.copy(), *distances)
    _move_labels_to_front(candidates, previous.labels)
    with np.errstate(all="ignore"):
        augmented_centers = approximation.augment_centers(centers)

    def assign_slice(row_slice: slice) -> np.ndarray:
        """Assign one slice, and return the offsets in `indices` of the points that need a full pass."""
        point_indices = row_slice if indices is None else indices[row_slice]
        center_indices = candidates[:, point_indices]
        with np.errstate(all="ignore"):
            distance_matrix = _compute_candidate_distances(
                approximation, point_indices, augmented_centers, center_indices
            )
            assigned_distances = distance_matrix[0].copy()
            best_ranks, nearest, second_nearest = find_two_smallest_per_column(distance_matrix)
            error_bound = approximation.compute_error_bound(point_indices, assigned_distances, worst_case=False)
            tolerance = 2 * error_bound + BIT_PACKING_RELATIVE_ERROR * assigned_distances
            assignment.labels[point_indices] = center_indices[
                best_ranks * (assigned_distances - nearest > tolerance), np.arange(len(assigned_distances))
            ]
            assignment.nearest_distances[point_indices] = (
                np.sqrt(np.fmax(nearest, 0), dtype=np.float64) / approximation.scale
            )
            assignment.second_distances[point_indices] = (
                np.sqrt(np.fmax(second_nearest, 0), dtype=np.float64) / approximation.scale
            )
            is_unambiguous = (
                second_nearest - nearest > tolerance
                if has_new_candidates
                else error_bound < MAX_CANDIDATE_RELATIVE_ERROR * second_nearest
            ) & (second_nearest < np.inf)
        return np.flatnonzero(~is_unambiguous) + row_slice.start

    if point_count := len(approximation) if indices is None else len(indices):
        slice_size = max(
            min(CANDIDATE_SLICE_ROWS, point_count // 2 + 1),
            DISTANCE_MATRIX_VALUES // (len(candidates) * augmented_centers.shape[1]),
        )
        if (ambiguous_offsets := np.concatenate(map_slices(assign_slice, point_count, slice_size))).size:
            _reassign_points(
                approximation, centers, assignment, ambiguous_offsets if indices is None else indices[ambiguous_offsets]
            )
    return assignment


def update_assignment(
    approximation: ApproximateDistances, centers: np.ndarray, has_moved: np.ndarray, previous: Assignment
) -> Assignment:
    """Return the result of a full pass, where only the centers in the mask `has_moved` (k,) changed since `previous`.

    The result's `second_distances` are lower bounds.
    """
    moved_indices = np.flatnonzero(has_moved)
    if not moved_indices.size:
        return previous
    moved_assignment = assign_prepared_points(approximation, centers[moved_indices], worst_case=False)
    # A lower bound on the distance to any center that has not moved.
    unmoved_bounds = np.where(has_moved[previous.labels], previous.second_distances, previous.nearest_distances)
    is_moved_nearer = moved_assignment.nearest_distances < unmoved_bounds
    labels = np.where(is_moved_nearer, moved_indices[moved_assignment.labels], previous.labels)
    second_nearest = np.where(
        is_moved_nearer,
        np.minimum(moved_assignment.second_distances, unmoved_bounds),
        np.minimum(moved_assignment.nearest_distances, previous.second_distances),
    )
    assignment = Assignment(labels, np.minimum(moved_assignment.nearest_distances, unmoved_bounds), second_nearest)
    # These distances come from two different passes, so near ties are recomputed.
    moved_squared_distances = np.square(moved_assignment.nearest_distances * approximation.scale)
    unmoved_squared_bounds = np.square(unmoved_bounds * approximation.scale)
    is_near_tie = ~(
        np.abs(moved_squared_distances - unmoved_squared_bounds)
        > 2 * approximation.compute_error_bound(slice(None), unmoved_squared_bounds, worst_case=False)
        + 2 * BIT_PACKING_RELATIVE_ERROR * unmoved_squared_bounds
    )
    _reassign_points(
        approximation,
        centers,
        assignment,
        np.flatnonzero(is_near_tie | (has_moved[previous.labels] & ~is_moved_nearer)),
    )
    return assignment


def _reassign_points(
    approximation: ApproximateDistances, centers: np.ndarray, assignment: Assignment, indices: np.ndarray
) -> None:
    """Assign the points at `indices` among all `centers`, updating `assignment` in place."""
    reassignment = assign_prepared_points(approximation.take(indices), centers, worst_case=False)
    assignment.labels[indices] = reassignment.labels
    assignment.nearest_distances[indices] = reassignment.nearest_distances
    assignment.second_distances[indices] = reassignment.second_distances


def _move_labels_to_front(candidates: np.ndarray, labels: np.ndarray) -> None:
    """Move each point's label to the front of its `candidates`. If it is absent, the last candidate is evicted."""
    indices = np.flatnonzero(candidates[0] != labels)
    ranks = len(candidates) - 1 - (candidates[::-1, indices] == labels[indices]).argmax(axis=0)
    candidates[ranks, indices], candidates[0, indices] = candidates[0, indices], labels[indices]


def _compute_candidate_distances(
    approximation: ApproximateDistances,
    point_indices: slice | np.ndarray,
    augmented_centers: np.ndarray,
    center_indices: np.ndarray,
) -> np.ndarray:
    """Return (candidate_count, n) squared distances from the points at `point_indices` to their `center_indices`."""
    distance_matrix = np.empty((*center_indices.T.shape, 1), np.float32)
    chunk_size = DISTANCE_MATRIX_VALUES // (len(center_indices) * augmented_centers.shape[1]) + 1
    for start in range(0, len(distance_matrix), chunk_size):
        row_slice = slice(start, start + chunk_size)
        points = (
            approximation.augmented_points[point_indices][row_slice]
            if isinstance(point_indices, slice)
            else approximation.augmented_points[point_indices[row_slice]]
        )
        np.matmul(
            augmented_centers.take(center_indices.T[row_slice], axis=0),
            points[:, :, None],
            out=distance_matrix[row_slice],
        )
    return np.ascontiguousarray(distance_matrix[:, :, 0].T)


def find_center_neighbors(centers: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Return (k, neighbor_count) indices: each center itself, then its nearest other centers in no particular order."""
    approximation = create_approximate_distances(centers, centers)

    def search_slice(row_slice: slice) -> np.ndarray:
        distance_matrix = np.empty((row_slice.stop - row_slice.start, len(centers)), np.float32)
        with np.errstate(all="ignore"):
            approximation.write_squared_distances(slice(None), augmented_centers[row_slice], distance_matrix)
        center_indices = np.arange(row_slice.start, row_slice.stop)
        distance_matrix[np.arange(len(center_indices)), center_indices] = np.inf
        if neighbor_count == 2:
            return np.column_stack((center_indices, distance_matrix.argmin(axis=1)))
        # Partitioning integers is fastest, so the center index replaces the low bits of each distance.
        bits, mask = distance_matrix.view(np.int32), 2 ** len(centers).bit_length() - 1
        bits &= ~mask
        bits |= np.arange(len(centers), dtype=np.int32)
        bits[np.arange(len(center_indices)), center_indices] = 2**31 - 1
        bits.partition(neighbor_count - 2, axis=1)
        return np.column_stack((center_indices, bits[:, : neighbor_count - 1] & mask))

    with np.errstate(all="ignore"):
        augmented_centers = approximation.augment_centers(centers)
    return np.concatenate(map_slices(search_slice, len(centers), max(64, DISTANCE_MATRIX_VALUES // len(centers))))


def has_sufficient_recall(approximation: ApproximateDistances, centers: np.ndarray, neighbors: np.ndarray) -> bool:
    """Return True if most points have their second-nearest center among the `neighbors` of their nearest.

    That fails if the centers are nearly equidistant, as can happen in high dimensions.
    """
    sample = approximation.take(np.random.default_rng(0).integers(len(approximation), size=NEIGHBOR_RECALL_SAMPLE_SIZE))
    with np.errstate(all="ignore"):
        distance_matrix = sample.augmented_points @ sample.augment_centers(centers).T
    labels = find_two_smallest_per_row(distance_matrix)[0]
    return (neighbors[labels] == distance_matrix.argmin(axis=1)[:, None]).any(axis=1).mean() >= MIN_NEIGHBOR_RECALL


def find_candidates_among_neighbors(
    approximation: ApproximateDistances,
    centers: np.ndarray,
    neighbors: np.ndarray,
    labels: np.ndarray,
    candidate_count: int,
) -> np.ndarray:
    """Return (candidate_count, n) each point's nearest centers among the `neighbors` of its cluster."""
    counts, candidates = np.bincount(labels, minlength=len(centers)), np.empty((candidate_count, len(labels)), np.int32)
    tile_size = min(
        max(len(labels) // (2 * int(np.count_nonzero(counts))), MIN_NEIGHBOR_TILE_ROWS), MAX_NEIGHBOR_TILE_ROWS
    )
    tiles, tile_labels = tile_rows_by_cluster(labels, counts, tile_size)
    with np.errstate(all="ignore"):
        augmented_centers = approximation.augment_centers(centers)

    def search_slice(tile_slice: slice) -> None:
        point_indices, tile_neighbors = tiles[tile_slice], neighbors[tile_labels[tile_slice]]
        distance_matrix = np.empty((tile_neighbors.shape[1], *point_indices.shape), np.float32)
        with np.errstate(all="ignore"):
            points = (
                approximation.augmented_points.take(point_indices, axis=0)
                if approximation.augmented_points.flags.c_contiguous
                else approximation.augmented_points[point_indices]
            )
            np.matmul(
                augmented_centers.take(tile_neighbors, axis=0),
                points.transpose(0, 2, 1),
                out=distance_matrix.transpose(1, 0, 2),
            )
        ranks = find_smallest_per_column(distance_matrix.reshape(len(distance_matrix), -1), candidate_count)[0]
        valid_offsets = np.flatnonzero(point_indices >= 0)
        candidates[:, point_indices.ravel()[valid_offsets]] = tile_neighbors.ravel()[
            valid_offsets // tile_size * tile_neighbors.shape[1] + ranks[:, valid_offsets]
        ]

    values_per_tile = (tile_size + neighbors.shape[1]) * augmented_centers.shape[1] + tile_size * neighbors.shape[1]
    map_slices(search_slice, len(tiles), DISTANCE_MATRIX_VALUES // values_per_tile + 1)
    return candidates


@dataclasses.dataclass
class CenterNeighborCache:
    is_enabled: bool = True  # until the recall test fails
    neighbors: np.ndarray | None = None  # (k, neighbor_count), or None if they must be computed

    def get_usable_neighbors(self, approximation: ApproximateDistances, centers: np.ndarray) -> np.ndarray | None:
        """Return the neighbors of `centers`, or None if candidates should not be selected from them."""
        (k, d), n = centers.shape, len(approximation)
        neighbor_count = min(MIN_CENTER_NEIGHBORS + 2 * d, MAX_CENTER_NEIGHBORS)
        if k < MIN_CENTERS_PER_NEIGHBOR * neighbor_count or n < MIN_POINTS_PER_CENTER * k:
            return None
        if self.is_enabled and self.neighbors is None:
            self.neighbors = find_center_neighbors(centers, neighbor_count)
            self.is_enabled = has_sufficient_recall(approximation, centers, self.neighbors)
        return self.neighbors if self.is_enabled else None


@dataclasses.dataclass
class CandidateCenters:
    """The candidate centers of one set of points."""

    is_enabled: bool
    center_indices: np.ndarray | None = None  # (CANDIDATES_PER_POINT, n)
    initial_labels: np.ndarray | None = None  # (n,) the nearest centers when the candidates were built

    @classmethod
    def create_empty(cls, centers: np.ndarray, radius: float) -> CandidateCenters:
        is_full_pass_expensive = len(centers) >= (
            MIN_CENTERS_AT_HIGH_COST
            if estimate_assignment_cost(*centers.shape) >= HIGH_ASSIGNMENT_COST
            else MIN_CENTERS_AT_LOW_COST
        )
        return cls(is_full_pass_expensive and radius == math.inf and isinstance(centers, np.ndarray))

    def take(self, indices: np.ndarray) -> CandidateCenters:
        """Return the candidates of the points at `indices`. They are not rebuilt, since a frontier has few passes."""
        return CandidateCenters(
            self.is_enabled, None if self.center_indices is None else self.center_indices.take(indices, axis=1)
        )

    def try_assign_among_candidates(
        self,
        approximation: ApproximateDistances,
        centers: np.ndarray,
        previous: Assignment,
        previous_centers: np.ndarray,
        neighbor_cache: CenterNeighborCache,
    ) -> Assignment | None:
        """Return the new assignment, or None if a full pass is required.

        `previous` holds the current labels. Its distances, if any, are to `previous_centers`.
        """
        indices = None
        if self.center_indices is None or (
            self.initial_labels is not None and np.mean(previous.labels != self.initial_labels) > MAX_STALE_FRACTION
        ):
            if (
                not self.is_enabled
                or (neighbors := neighbor_cache.get_usable_neighbors(approximation, centers)) is None
            ):
                return None
            self.center_indices = find_candidates_among_neighbors(
                approximation, centers, neighbors, previous.labels, CANDIDATES_PER_POINT
            )
            self.initial_labels = self.center_indices[0].copy()
        elif (
            len(previous.nearest_distances)
            and (has_moved := (centers != previous_centers).any(axis=1)).mean() < 1 / CANDIDATES_PER_POINT
        ):
            indices = np.flatnonzero(has_moved[self.center_indices].any(axis=0) | has_moved[previous.labels])
        return assign_among_candidates(
            approximation, centers, self.center_indices, previous, indices, has_new_candidates=False
        )

    def assign_among_all_centers(
        self, approximation: ApproximateDistances, centers: np.ndarray, radius: float
    ) -> Assignment:
        """Run a full pass, and rebuild the candidates if that saves time."""
        if not self.is_enabled or centers.shape[1] < MIN_COLUMNS_FOR_CANDIDATES:
            self.center_indices = None
            return assign_prepared_points(approximation, centers, radius, worst_case=False)
        self.center_indices = find_candidate_centers(approximation, centers, CANDIDATES_PER_POINT)
        self.initial_labels = self.center_indices[0].astype(np.intp)
        return assign_among_candidates(
            approximation,
            centers,
            self.center_indices,
            Assignment.from_labels(self.initial_labels),
            None,
            has_new_candidates=True,
        )
