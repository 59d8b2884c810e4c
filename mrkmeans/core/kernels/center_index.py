"""An inverted index of the centers, for approximate nearest-center search.

The k centers are clustered into about 2√k *groups*. A point *probes* the groups whose means are nearest to it, and is
compared only with their centers, so its cost grows with √k instead of k.
"""

import dataclasses
import functools
import itertools
import math

import numpy as np

from mrkmeans.core.kernels.approximate_distances import (
    SCRATCH_ARRAY_VALUES,
    ApproximateDistances,
    find_two_smallest_per_row,
)
from mrkmeans.core.kernels.assignment import compute_squared_errors, find_nearest_centers
from mrkmeans.core.kernels.exact_sums import argsort_labels, compute_means_by_label
from mrkmeans.core.kernels.parallel import map_slices
from mrkmeans.core.kernels.points import hash_splitmix64

# The group means come from this many Lloyd iterations on at most this many centers per group.
GROUPING_ITERATIONS = 8
GROUPING_CENTERS_PER_GROUP = 32
# A group is split, and a smaller one is removed, if their sizes differ by more than this factor.
MAX_GROUP_SIZE_RATIO = 4
# Points in one thread's slice. Each group's product then has hundreds of rows, which amortizes NumPy's call overhead.
SEARCH_SLICE_ROWS = 2**13


def get_group_count(k: int) -> int:
    return min(k, round(2 * math.sqrt(k)))


def rebalance_groups(labels: np.ndarray, group_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the centers from which to compute the next group means, and their new `labels`.

    In high dimensions, k-means leaves many groups nearly empty, and the remaining large ones make a probe expensive. So
    each of the smallest groups loses its members, and gets half of those of one of the largest.
    """
    sizes = np.bincount(labels, minlength=group_count)
    smallest = sizes.argsort(kind="stable")
    pair_count = np.count_nonzero(MAX_GROUP_SIZE_RATIO * sizes[smallest] < sizes[smallest[::-1]])
    new_groups = np.arange(group_count)
    new_groups[smallest[::-1][:pair_count]] = smallest[:pair_count]
    indices = np.flatnonzero(~np.isin(labels, smallest[:pair_count]))
    return indices, np.where(indices % 2, new_groups[labels[indices]], labels[indices])


@dataclasses.dataclass(frozen=True)
class CenterGroups:
    """A partition of the centers into nonempty groups."""

    means: np.ndarray  # (group_count, d)
    center_order: np.ndarray  # (k,) center indices, sorted by group
    offsets: np.ndarray  # (group_count + 1,) where each group starts in `center_order`

    @classmethod
    def from_labels(cls, means: np.ndarray, group_labels: np.ndarray) -> CenterGroups:
        sizes = np.bincount(group_labels, minlength=len(means))
        return cls(means[sizes > 0], argsort_labels(group_labels, len(means)), np.append(0, sizes[sizes > 0].cumsum()))

    @classmethod
    def from_centers(cls, centers: np.ndarray) -> CenterGroups:
        """Group `centers` by k-means with exact labels and sums, so that every machine computes the same groups."""
        group_count = get_group_count(len(centers))
        random_order = hash_splitmix64(np.arange(len(centers), dtype=np.uint64)).argsort()
        sample = centers[random_order[: GROUPING_CENTERS_PER_GROUP * group_count]]
        means = sample[:group_count]
        for iteration in range(GROUPING_ITERATIONS):
            indices, labels = np.arange(len(sample)), find_nearest_centers(sample, means)
            if iteration < GROUPING_ITERATIONS - 2:  # the halves of a split group need two iterations to separate
                indices, labels = rebalance_groups(labels, group_count)
            nonempty_groups, labels = np.unique(labels, return_inverse=True)
            means = compute_means_by_label(sample[indices], np.ones(len(indices)), labels, len(nonempty_groups))
        return cls.from_labels(means, find_nearest_centers(centers, means))

    def search_probed_groups(
        self, augmented_points: np.ndarray, augmented_centers: np.ndarray, probed_groups: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Search each point's `probed_groups` (n, probe_count). `augmented_centers` is in `center_order`.

        Return three (n, probe_count) arrays: the position in `center_order` of each probed group's nearest center, and
        the group's two smallest squared distances.
        """
        groups = probed_groups.ravel()
        order = argsort_labels(groups, len(self.means))
        point_indices = order // probed_groups.shape[1]
        bounds = np.append(0, np.bincount(groups, minlength=len(self.means)).cumsum()).tolist()
        group_results = [
            find_two_smallest_per_row(
                augmented_points.take(point_indices[start:stop], axis=0) @ augmented_centers[first:last].T
            )
            for (start, stop), (first, last) in zip(itertools.pairwise(bounds), itertools.pairwise(self.offsets))
            if start < stop
        ]
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(order))
        positions, nearest, second_nearest = (
            np.concatenate(parts)[inverse_order].reshape(probed_groups.shape) for parts in zip(*group_results)
        )
        return positions + self.offsets[probed_groups], nearest, second_nearest


def pop_smallest_per_row(matrix: np.ndarray, entry_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns (n, entry_count) of each row's smallest entries, and the largest of those entries (n,).

    The selected entries of `matrix` are overwritten with infinity.
    """
    columns, row_indices = np.empty((len(matrix), entry_count), np.intp), np.arange(len(matrix))
    for rank in range(entry_count):
        columns[:, rank] = matrix.argmin(axis=1)
        last_values = matrix[row_indices, columns[:, rank]]
        matrix[row_indices, columns[:, rank]] = np.inf
    return columns, last_values


class CenterIndex:
    """Labels a point with the nearest center in its `probe_count` nearest groups. A tie goes to the lower index.

    As in `assign_points`, near ties are recomputed in float64. A label therefore depends on neither BLAS nor the other
    points in the call.
    """

    def __init__(self, centers: np.ndarray, probe_count: int) -> None:
        self.centers, self.groups = centers, CenterGroups.from_centers(centers)
        self.probe_count = min(probe_count, len(self.groups.means))
        # The origin of `ApproximateDistances` depends on the points' dtype, so there is one cache entry for each.
        self._get_augmented_centers = functools.cache(self._augment_centers)

    def find_nearest_centers(self, points: np.ndarray) -> np.ndarray:
        """Return the labels (n,) of `points` (n, d)."""
        if not len(points):
            return np.empty(0, np.intp)
        return np.concatenate(map_slices(lambda rows: self._label_points(points[rows]), len(points), SEARCH_SLICE_ROWS))

    def _augment_centers(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """Return the augmented group means, and the augmented centers in `center_order`."""
        means = self.groups.means
        approximation = ApproximateDistances.from_points(np.empty((0, means.shape[1]), dtype), means)
        parts = map_slices(
            lambda positions: approximation.augment_centers(self.centers[self.groups.center_order[positions]]),
            len(self.centers),
            SEARCH_SLICE_ROWS,
        )
        return approximation.augment_centers(means), np.concatenate(parts)

    @np.errstate(all="ignore")  # overflow gives NaN or infinity, which counts as a near tie
    def _label_points(self, points: np.ndarray) -> np.ndarray:
        groups, approximation = self.groups, ApproximateDistances.from_points(points, self.groups.means)
        augmented_means, augmented_centers = self._get_augmented_centers(points.dtype)
        probed_groups = self._select_groups(approximation, augmented_means)
        positions, nearest, second_nearest = groups.search_probed_groups(
            approximation.augmented_points, augmented_centers, probed_groups
        )
        min_distances = np.where(np.isfinite(nearest).all(axis=1), nearest.min(axis=1), np.nan)
        limits = min_distances + 2 * approximation.compute_error_bound(
            slice(None), min_distances, augmented_centers[:, -2].max()
        )
        labels = groups.center_order[positions[np.arange(len(points)), nearest.argmin(axis=1)]]
        # A probed group contributes no candidate, its nearest center or, if two are within the limit, all its centers.
        is_whole_group = ~(second_nearest > limits[:, None])
        counts = np.where(is_whole_group, np.diff(groups.offsets)[probed_groups], ~(nearest > limits[:, None]))
        counts[counts.sum(axis=1) == 1] = 0
        counts, starts = counts.ravel(), np.where(is_whole_group, groups.offsets[probed_groups], positions).ravel()
        point_indices = np.repeat(np.arange(len(counts)) // self.probe_count, counts)
        candidates = groups.center_order[np.arange(counts.sum()) + np.repeat(starts + counts - counts.cumsum(), counts)]
        distances = _compute_pair_distances(points, point_indices, self.centers, candidates)
        order = np.lexsort((candidates, distances, point_indices))
        best_pairs = order[np.diff(point_indices[order], prepend=-1) > 0]
        labels[point_indices[best_pairs]] = candidates[best_pairs]
        return labels

    def _select_groups(self, approximation: ApproximateDistances, augmented_means: np.ndarray) -> np.ndarray:
        """Return (n, probe_count) each point's nearest groups."""
        distances = approximation.augmented_points @ augmented_means.T
        remaining_distances = distances.copy()
        probed_groups, thresholds = pop_smallest_per_row(remaining_distances, self.probe_count)
        thresholds[~np.isfinite(distances.sum(axis=1))] = np.nan
        tolerances = 2 * approximation.compute_error_bound(slice(None), thresholds, augmented_means[:, -2].max())
        near_ties = np.flatnonzero(~(remaining_distances.min(axis=1) - thresholds > tolerances))
        # A group that is clearly below or above the threshold needs no exact distance.
        differences = distances[near_ties] - thresholds[near_ties, None]
        keys = np.where(differences < 0, -np.inf, np.inf)
        tie_indices, group_indices = np.nonzero(~(np.abs(differences) > tolerances[near_ties, None]))
        keys[tie_indices, group_indices] = _compute_pair_distances(
            approximation.get_points(), near_ties[tie_indices], self.groups.means, group_indices
        )
        probed_groups[near_ties] = keys.argsort(axis=1, kind="stable")[:, : self.probe_count]
        return probed_groups


def _compute_pair_distances(
    points: np.ndarray, point_indices: np.ndarray, centers: np.ndarray, center_indices: np.ndarray
) -> np.ndarray:
    """Return the exact squared distance of each pair of `point_indices` and `center_indices`, in bounded memory."""
    return np.concatenate(
        map_slices(
            lambda pairs: compute_squared_errors(points[point_indices[pairs]], centers, center_indices[pairs]),
            len(point_indices),
            SCRATCH_ARRAY_VALUES // points.shape[1] + 1,
        )
    )
