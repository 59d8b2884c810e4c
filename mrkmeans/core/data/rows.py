"""`Rows`: points with row indices, weights and labels. Represents an input block, a sample or a frontier."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mrkmeans.core.kernels.exact_sums import argsort_labels
from mrkmeans.core.kernels.points import hash_splitmix64
from mrkmeans.record import Record

# Fills a row that could not be parsed. Readers produce no other infinity, and unlike NaN it is never imputed.
REJECTED_ROW_VALUE = np.inf


def is_rejected(values: np.ndarray) -> np.ndarray:
    """Return a mask (n,) of the rows that could not be parsed. A sparse row stores REJECTED_ROW_VALUE only once."""
    with np.errstate(over="ignore", invalid="ignore"):
        return (2.0**-40 * values.astype(np.float64)).sum(axis=1, dtype=np.float64) == REJECTED_ROW_VALUE


@dataclasses.dataclass(frozen=True)
class Rows(Record):
    row_indices: np.ndarray  # (n,) indices in the full input
    points: np.ndarray  # (n, d), possibly a CsrMatrix
    weights: np.ndarray | None  # (n,) None means all 1
    labels: np.ndarray  # (n,) cluster indices; 0 before assignment

    def __len__(self) -> int:
        return len(self.row_indices)

    @classmethod
    def from_points(cls, points: np.ndarray, weights: np.ndarray | None = None, first_row_index: int = 0) -> Rows:
        return cls(
            np.arange(first_row_index, first_row_index + len(points)), points, weights, np.zeros(len(points), np.intp)
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Rows]) -> Rows:
        if len(parts) == 1:
            return parts[0]
        field_values: list[Any] = [
            None if arrays[0] is None else _concatenate_arrays(arrays)
            for arrays in zip(*((part.row_indices, part.points, part.weights, part.labels) for part in parts))
        ]
        return cls(*field_values)

    def replace_labels(self, labels: np.ndarray) -> Rows:
        return Rows(self.row_indices, self.points, self.weights, labels)

    def replace_points(self, points: np.ndarray) -> Rows:
        return Rows(self.row_indices, points, self.weights, self.labels)

    def take(self, selector: np.ndarray | slice) -> Rows:
        """Return the rows selected by a slice, an index array or a boolean mask."""
        if not isinstance(selector, slice) and selector.dtype == bool:
            selector = np.flatnonzero(selector)
        points = self.points[selector] if isinstance(selector, slice) else self.points.take(selector, axis=0)
        weights = None if self.weights is None else self.weights[selector]
        return Rows(self.row_indices[selector], points, weights, self.labels[selector])

    def drop_zero_weight_rows(self) -> Rows:
        """Drop the rows of weight 0, which must not seed a cluster or fill an empty one."""
        return self if self.weights is None or self.weights.all() else self.take(self.weights > 0)

    def apply_weights(self, values: np.ndarray) -> np.ndarray:
        return values if self.weights is None else values * self.weights

    @property
    def effective_weights(self) -> np.ndarray:
        """The weights (n,), or ones if `weights` is None."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def compute_variances(self) -> np.ndarray:
        """Return the weighted variance (d,) of each column."""
        offsets = self.points - self.points[0].astype(np.float64)  # so that a constant column gives exactly 0
        offsets -= np.average(offsets, axis=0, weights=self.weights)
        return np.average(np.square(offsets), axis=0, weights=self.weights)

    def sort_by_row_index(self) -> Rows:
        """Sort by row index, which makes the order independent of the input splits and the shuffle."""
        return self.take(self.row_indices.argsort(kind="stable"))

    def group_by_label(self) -> dict[int, Rows]:
        if not len(self):
            return {}
        if self.labels.min() == self.labels.max():
            return {int(self.labels[0]): self}
        rows = self.take(argsort_labels(self.labels, int(self.labels.max())))
        starts = np.flatnonzero(np.diff(rows.labels, prepend=-1, append=-1)).tolist()
        return {int(rows.labels[start]): rows.take(slice(start, stop)) for start, stop in itertools.pairwise(starts)}

    def select_smallest(self, ranks: np.ndarray, limit: int) -> Rows:
        """Return the `limit` smallest rows by (rank, row index). Selecting from subsets first gives the same result."""
        if len(self) <= limit:
            return self
        candidate_indices = np.flatnonzero(ranks <= np.partition(ranks, limit - 1)[limit - 1])
        if len(candidate_indices) > limit:
            candidate_indices = candidate_indices[
                np.lexsort((self.row_indices[candidate_indices], ranks[candidate_indices]))[:limit]
            ]
        return self.take(candidate_indices)

    def select_smallest_per_label(self, ranks: np.ndarray, limit: int) -> Rows:
        """Apply `select_smallest` within each label."""
        counts = np.bincount(self.labels)
        if counts.max(initial=0) <= limit:
            return self
        order, ends = argsort_labels(self.labels, len(counts)), counts.cumsum()
        thresholds = np.full(len(counts), np.inf)
        for label in np.flatnonzero(counts > limit):
            label_ranks = ranks[order[ends[label] - counts[label] : ends[label]]]
            thresholds[label] = np.partition(label_ranks, limit - 1)[limit - 1]
        candidate_indices = np.flatnonzero(ranks <= thresholds[self.labels])
        if len(candidate_indices) == np.minimum(counts, limit).sum():  # no ties at the thresholds
            return self.take(candidate_indices)
        candidate_indices = candidate_indices[
            np.lexsort((self.row_indices[candidate_indices], ranks[candidate_indices], self.labels[candidate_indices]))
        ]
        indices_within_label = np.arange(len(candidate_indices)) - self.labels[candidate_indices].searchsorted(
            self.labels[candidate_indices]
        )
        return self.take(candidate_indices[indices_within_label < limit])

    def draw_uniform_values(self, seed: int) -> np.ndarray:
        """Return uniform values (n,) in [0, 1) that depend only on `seed` and the row index."""
        seed_hash = hash_splitmix64(np.array([seed], np.uint64))
        return (hash_splitmix64(self.row_indices.astype(np.uint64) + seed_hash) >> np.uint64(11)).view(
            np.int64
        ) * 2.0**-53


def _concatenate_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate `arrays`, without copying if they are adjacent in one buffer, like a memory-mapped file's blocks."""
    first_array = arrays[0]
    is_contiguous = getattr(first_array, "base", None) is not None and all(
        array.base is next_array.base
        and array.flags.c_contiguous
        and next_array.flags.c_contiguous
        and array.ctypes.data + array.nbytes == next_array.ctypes.data
        for array, next_array in itertools.pairwise(arrays)
    )
    if not is_contiguous or first_array.ndim != 2 or any(array.dtype != first_array.dtype for array in arrays):
        return np.concatenate(arrays)
    shape, strides = (
        (sum(map(len, arrays)), first_array.shape[1]),
        (first_array.shape[1] * first_array.itemsize, first_array.itemsize),
    )
    return np.lib.stride_tricks.as_strided(first_array, shape, strides, writeable=False)
