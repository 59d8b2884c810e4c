"""Seeding for large k, by mini-batch k-means with approximate search and relocation.

Each batch is assigned through an inverted index (`kernels/center_index.py`), and every center is an exponential moving
average of its rows. The step size falls to 0 on a cosine, and the final centers are the means of the last epoch.

Relocation moves a center whose *utility*, the error that its removal would add, is below the *gain* of splitting
another cluster along its principal axis. The schedule and the relocation follow e-means (arXiv 2611.09501).
"""

import math
import time

import numpy as np
lazy from scipy import sparse

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.monitor import get_monitor
from mrkmeans.core.kernels.approximate_distances import (
    SCRATCH_ARRAY_VALUES,
    ApproximateDistances,
    augment_shifted_centers,
    find_two_smallest_per_row,
)
from mrkmeans.core.kernels.assignment import assign_points
from mrkmeans.core.kernels.center_index import (
    SEARCH_SLICE_ROWS,
    CenterGroups,
    get_group_count,
    pop_smallest_per_row,
    rebalance_groups,
)
from mrkmeans.core.kernels.exact_sums import argsort_labels
from mrkmeans.core.kernels.parallel import map_slices
from mrkmeans.core.kernels.points import compute_norms
from mrkmeans.core.seeding.kmeans_plus_plus import seed_random_rows

# The k from which mini-batches are faster than breathing, for narrow rows and from MIN_WIDE_COLUMNS on (measured).
MIN_LARGE_K, MIN_WIDE_LARGE_K, MIN_WIDE_COLUMNS = 2048, 256, 32
# The probe count if --probes is not set.
DEFAULT_PROBE_COUNT = 10
# Epoch e reduces the error by about FIRST_EPOCH_GAIN ÷ e², so `tol` determines the number of epochs.
FIRST_EPOCH_GAIN = 0.03
MAX_EPOCHS = 4
# Rows per center. An epoch has at most the first number, and a batch from 1 to the second.
MAX_EPOCH_ROWS_PER_CENTER, MAX_BATCH_ROWS_PER_CENTER = 256, 4
# Batches are reduced so that there are TARGET_BATCH_COUNT of them. With fewer, relocation has too few opportunities.
TARGET_BATCH_COUNT, MIN_BATCH_COUNT = 32, 8
# The initial step size, for each row per center in a batch.
STEP_SIZE_PER_ROW = 0.09
# Centers are relocated and regrouped after this many batches. Relocation ends at this fraction of the schedule.
RELOCATION_INTERVAL, LAST_RELOCATION_PROGRESS = 4, 0.75
# Splitting a Gaussian at its mean removes this fraction of its variance along the axis.
SPLIT_GAIN_FRACTION = 2 / math.pi
# float32 is used unless a squared norm is this many times the median error, which is estimated on this many rows.
MAX_FLOAT32_NORM_RATIO, PRECISION_SAMPLE_ROWS = 1e4, 256


def is_large_k(k: int, d: int) -> bool:
    """Return True if mini-batches reach the error of breathing k-means in less time."""
    return k >= (MIN_WIDE_LARGE_K if d >= MIN_WIDE_COLUMNS else MIN_LARGE_K)


def train_mini_batches(
    rows: Rows, k: int, tol: float, probe_count: int | None, is_spherical: bool, rng: np.random.Generator
) -> np.ndarray:
    """Return `k` centers (k, d) for dense `rows`. The schedule is compressed if --max-time would expire first."""
    epoch_rows = min(len(rows), MAX_EPOCH_ROWS_PER_CENTER * k)
    total_rows = epoch_rows * min(MAX_EPOCHS, math.sqrt(FIRST_EPOCH_GAIN / tol) if tol else math.inf)
    batch_rows = int(np.clip(total_rows / TARGET_BATCH_COUNT, k, MAX_BATCH_ROWS_PER_CENTER * k))
    batch_count = max(MIN_BATCH_COUNT, round(total_rows / batch_rows))
    row_order = np.concatenate([rng.permutation(len(rows)) for _ in range(batch_count * batch_rows // len(rows) + 1)])
    trainer, monitor = _MiniBatchTrainer(rows, k, probe_count or DEFAULT_PROBE_COUNT, is_spherical, rng), get_monitor()
    start_time, timeout = time.monotonic(), max(monitor.remaining_seconds, 1e-9)
    for batch in range(batch_count):
        progress = max(batch / batch_count, (time.monotonic() - start_time) / timeout)
        if progress >= 1:
            break
        monitor.report_progress(f"Mini-batch {batch + 1:,} of {batch_count:,}")
        can_relocate = progress < LAST_RELOCATION_PROGRESS
        if batch and not batch % RELOCATION_INTERVAL:
            if can_relocate:
                trainer.relocate_centers()
            trainer.update_groups()
        trainer.train_batch(
            np.sort(row_order[batch * batch_rows : (batch + 1) * batch_rows]),
            step_size=STEP_SIZE_PER_ROW * batch_rows / k * (1 + math.cos(math.pi * progress)) / 2,
            updates_axes=can_relocate,
            is_last_epoch=(batch_count - batch) * batch_rows <= epoch_rows,
        )
    return trainer.compute_final_centers()


class _MiniBatchTrainer:
    """The centers and their moving statistics, in the shifted and scaled coordinates of `ApproximateDistances`."""

    def __init__(self, rows: Rows, k: int, probe_count: int, is_spherical: bool, rng: np.random.Generator) -> None:
        self.points, self.probe_count, self.is_spherical = rows.points, probe_count, is_spherical
        self.weights = rows.effective_weights / rows.effective_weights.mean()
        self.initial_centers = seed_random_rows(rows.points, rows.weights, k, rng)
        self.dtype = _choose_dtype(rows.points, self.initial_centers, rng)
        approximation = self._prepare_points(self.initial_centers.astype(rows.points.dtype))
        self.origin, self.scale = approximation.origin, approximation.scale
        self.centers = approximation.augmented_points[:, :-2].copy()
        # Moving averages per batch: the weight, the utility, the gain, and the unnormalized principal axis.
        self.masses, self.utilities, self.gains = np.zeros((3, k))
        self.axes = 1e-9 * rng.standard_normal(self.centers.shape, self.dtype)
        # The sum of the rows and of their weights, since the last epoch began or the center was relocated.
        self.epoch_sums, self.epoch_weights = np.zeros_like(self.centers), np.zeros(k)
        self.group_means = self.centers[: get_group_count(k)].copy()
        self.update_groups()

    def update_groups(self) -> None:
        """Run one Lloyd iteration of the group means on the centers, and regroup the centers."""
        indices, labels = rebalance_groups(self._find_nearest_groups(), len(self.group_means))
        sizes = np.bincount(labels, minlength=len(self.group_means))
        sums = _sum_by_label(self.centers[indices], np.ones(len(labels)), labels, len(sizes))
        self.group_means[sizes > 0] = sums[sizes > 0] / sizes[sizes > 0, None]
        self.groups = CenterGroups.from_labels(self.group_means, self._find_nearest_groups())

    def train_batch(self, row_indices: np.ndarray, step_size: float, updates_axes: bool, is_last_epoch: bool) -> None:
        points, labels, utilities = self._assign_batch(row_indices)
        k, weights = len(self.centers), self.weights[row_indices]
        cluster_weights = np.bincount(labels, weights, k)
        self.masses += step_size * (cluster_weights - self.masses)
        self.utilities += step_size * (np.bincount(labels, weights * utilities, k) - self.utilities)
        self.epoch_weights += is_last_epoch * cluster_weights
        order, offsets = argsort_labels(labels, k), np.append(0, np.bincount(labels, minlength=k).cumsum())

        def update_clusters(clusters: slice) -> None:
            members = order[offsets[clusters.start] : offsets[clusters.stop]]
            centers, axes = self.centers[clusters], self.axes[clusters]
            member_labels, member_weights = labels[members] - clusters.start, weights[members]
            residuals = points.take(members, axis=0)
            residuals -= centers.take(member_labels, axis=0)
            if updates_axes:  # one step of power iteration on each cluster's scatter matrix
                projections = np.einsum("ij,ij->i", residuals, _normalize_rows(axes).take(member_labels, axis=0))
                axes *= 1 - step_size
                axes += _sum_by_label(residuals, step_size * member_weights * projections, member_labels, len(axes))
                variances = np.bincount(member_labels, member_weights * np.square(projections), len(axes))
                self.gains[clusters] += step_size * (SPLIT_GAIN_FRACTION * variances - self.gains[clusters])
            sums = _sum_by_label(residuals, member_weights, member_labels, len(centers))
            if is_last_epoch:
                self.epoch_sums[clusters] += sums + centers * cluster_weights[clusters, None].astype(self.dtype)
            centers += sums * (step_size / np.maximum(self.masses[clusters, None], 1e-30)).astype(self.dtype)

        map_slices(update_clusters, k, SCRATCH_ARRAY_VALUES // self.centers.shape[1] + 1)

    def relocate_centers(self) -> None:
        """Pair the lowest utilities with the highest gains, and relocate wherever the gain is the larger."""
        removed, split = np.argsort(self.utilities, kind="stable"), np.argsort(-self.gains, kind="stable")
        pair_count = np.count_nonzero(self.utilities[removed] < self.gains[split])
        removed, split = removed[:pair_count], split[:pair_count]
        is_valid = ~np.isin(split, removed)
        removed, split = removed[is_valid], split[is_valid]
        offsets = np.sqrt(self.gains[split] / self.masses[split])[:, None] * _normalize_rows(self.axes[split])
        self.centers[removed] = self.centers[split] + offsets
        self.centers[split] -= offsets
        self.utilities[split] = np.maximum(self.utilities[split], self.gains[split])
        # The fraction of each statistic that both halves of a split cluster inherit.
        for values, fraction in (
            (self.utilities, 1),
            (self.masses, 1 / 2),
            (self.axes, 1 / 2),
            (self.gains, 1 / 4),
            (self.epoch_sums, 0),
            (self.epoch_weights, 0),
        ):
            values[removed] = values[split] = fraction * values[split]

    def compute_final_centers(self) -> np.ndarray:
        has_rows = self.epoch_weights > 0
        self.centers[has_rows] = self.epoch_sums[has_rows] / self.epoch_weights[has_rows, None]
        return self._unshift_centers()

    def _unshift_centers(self) -> np.ndarray:
        centers = self.centers.astype(np.float64) / self.scale + self.origin
        if not self.is_spherical:
            return centers
        # Opposite rows have no mean direction.
        return _normalize_rows(np.where(centers.any(axis=1, keepdims=True), centers, self.initial_centers))

    def _prepare_points(self, points: np.ndarray) -> ApproximateDistances:
        return ApproximateDistances.from_points(points, self.initial_centers, self.dtype)

    def _find_nearest_groups(self) -> np.ndarray:
        augmented_means = augment_shifted_centers(self.group_means, self.dtype)
        return (self.centers @ augmented_means[:, :-2].T + augmented_means[:, -2]).argmin(axis=1)

    def _assign_batch(self, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the shifted points, their labels, and the error that each would add without its center."""
        n, groups = len(row_indices), self.groups
        centers = (self._unshift_centers() - self.origin) * self.scale if self.is_spherical else self.centers
        augmented_centers = augment_shifted_centers(centers[groups.center_order], self.dtype)
        augmented_means = augment_shifted_centers(groups.means, self.dtype)
        points, labels, utilities = np.empty((n, centers.shape[1]), self.dtype), np.empty(n, np.intp), np.empty(n)

        def assign_slice(rows: slice) -> None:
            augmented_points = self._prepare_points(self.points.take(row_indices[rows], axis=0)).augmented_points
            probe_count = min(self.probe_count, len(augmented_means))
            probed_groups = pop_smallest_per_row(augmented_points @ augmented_means.T, probe_count)[0]
            positions, nearest, second_nearest = groups.search_probed_groups(
                np.ascontiguousarray(augmented_points), augmented_centers, probed_groups
            )
            best_probes, min_distances, other_distances = find_two_smallest_per_row(nearest)
            best_entries = np.arange(len(positions)), best_probes
            points[rows], labels[rows] = augmented_points[:, :-2], groups.center_order[positions[best_entries]]
            margins = np.minimum(other_distances, second_nearest[best_entries]) - min_distances
            utilities[rows] = np.where(np.isfinite(margins), margins, min_distances)  # infinite with one probed center

        map_slices(assign_slice, n, min(SEARCH_SLICE_ROWS, n // 2 + 1))
        return points, labels, utilities


def _choose_dtype(points: np.ndarray, centers: np.ndarray, rng: np.random.Generator) -> type:
    """Return float32 if it resolves the typical distance from a point to its center, and otherwise float64."""
    sample = points[rng.integers(len(points), size=PRECISION_SAMPLE_ROWS)]
    distances = assign_points(sample, centers).second_distances  # the nearest center may be the point itself
    origin = sample[0]

    @np.errstate(over="ignore")
    def compute_max_norm(rows: slice) -> float:
        offsets = points[rows] - origin
        return float(np.einsum("ij,ij->i", offsets, offsets).max())

    max_norm = max(map_slices(compute_max_norm, len(points), 2 * SCRATCH_ARRAY_VALUES // points.shape[1] + 1))
    return np.float32 if max_norm < MAX_FLOAT32_NORM_RATIO * np.median(distances) ** 2 < math.inf else np.float64


def _sum_by_label(values: np.ndarray, weights: np.ndarray, labels: np.ndarray, label_count: int) -> np.ndarray:
    """Return (label_count, d) the sums of `weights` × `values`, in the dtype of `values`."""
    entries = weights.astype(values.dtype), labels, np.arange(len(labels) + 1)
    return sparse.csc_array(entries, (label_count, len(labels))) @ values


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row to length 1. A row of zeros is unchanged."""
    norms = compute_norms(vectors).astype(vectors.dtype)
    return vectors / np.where(norms > 0, norms, 1)[:, None]
