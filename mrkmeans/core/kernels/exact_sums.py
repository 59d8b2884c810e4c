"""Binned summation: sums that do not depend on the order of addition.

Floating-point addition rounds, so an ordinary sum depends on how the rows were split among tasks. To avoid that, each
value is decomposed into a few *bins*, where bin i holds an integer multiple of `bin_widths[i]`. For example, with bin
widths (1, 1/16), the value 2.3125 is decomposed into 2 and 5/16.

Each bin is coarse enough that its values over all rows sum in float64 without rounding. Splits, workers and the shuffle
can then add them in any order, and subtracting a point from a sum reverses its addition exactly.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from mrkmeans.core.kernels.approximate_distances import SCRATCH_ARRAY_VALUES
from mrkmeans.core.kernels.parallel import compute_max_block_rows, map_parallel, map_slices, split_range
from mrkmeans.record import Record

# The finest bin width is this many bits below each column's maximum (53 is the precision of float64), below the
# sample's median, and below its minimum. The last two keep a sentinel such as 1e30 from destroying the precision of
# ordinary values.
BITS_BELOW_MAX = 53
BITS_BELOW_MEDIAN = 44
BITS_BELOW_MIN = 32
# BITS_BELOW_MIN adds at most this many bits, so that a single 1e-300 does not require thirty bins.
MAX_EXTRA_BITS_FOR_MIN = 160
# Smaller magnitudes are not resolved, since their squares would underflow.
MIN_BIN_WIDTH = 1e-110
# The maximum relative rounding error of a mean: a few ulps.
MEAN_RELATIVE_ERROR = 2.0**-50
# A cluster's rows are first summed in *tiles* of up to this many rows. np.add.reduce sums all tiles at once, which is
# faster than np.add.reduceat, which adds one row at a time.
MAX_SUM_TILE_ROWS = 16
# The sample's median magnitude is estimated from about this many values, since only its exponent matters.
MEDIAN_SAMPLE_VALUES = 1024
# Below this many columns, broadcasting a bin width per column is too slow in NumPy.
MIN_COLUMNS_FOR_COLUMN_BINS = 32


@dataclasses.dataclass(frozen=True)
class BinnedAccumulator(Record):
    """Sums weighted points by cluster without rounding, and computes means from those sums."""

    bin_widths: tuple[float, ...]  # coarsest first
    weight_scale: float  # weights are summed as one more coordinate, of this value
    is_spherical: bool = False  # means are scaled to length 1 (the cosine metric)
    min_weight: float | None = None  # the minimum positive weight; None if the rows are unweighted
    relocates_empty_clusters: bool = True  # if false, an empty cluster keeps its center
    column_bin_widths: np.ndarray | None = None  # (fewer bins, d + 1) per-column widths that override `bin_widths`

    @classmethod
    def from_points(cls, points: np.ndarray, weights: np.ndarray | None) -> BinnedAccumulator:
        """Create an accumulator for exactly these `points` and `weights`."""
        max_magnitude = float(max(points.max(), -points.min()))
        weight_range = (
            None if weights is None else (float(weights.min(where=weights > 0, initial=np.inf)), float(weights.max()))
        )
        return create_accumulator(points, max_magnitude, weight_range, len(points))

    def fit_column_bins(
        self, points: np.ndarray, weight_range: tuple[float, float] | None, row_count: int
    ) -> BinnedAccumulator:
        """Return a copy with per-column bin widths, if that needs fewer bins. `points` must be all rows to be summed.

        Embeddings often have a few columns near 1e-33, which would otherwise add three bins to every column.
        """
        if (
            len(self.bin_widths) <= 2
            or points.shape[1] < MIN_COLUMNS_FOR_COLUMN_BINS
            or not isinstance(points, np.ndarray)
        ):
            return self

        def compute_magnitude_range(row_slice: slice) -> tuple[np.ndarray, np.ndarray]:
            magnitudes = np.abs(points[row_slice])
            return magnitudes.max(axis=0), np.where(magnitudes > 0, magnitudes, np.inf).min(axis=0)

        maxima, minima = np.array(
            map_slices(compute_magnitude_range, len(points), SCRATCH_ARRAY_VALUES // points.shape[1] + 1), float
        ).swapaxes(0, 1)
        scales = np.ldexp(1 / self.weight_scale, np.frexp(np.maximum(maxima.max(axis=0), MIN_BIN_WIDTH))[1])
        # Include each column's minimum, or one sentinel in a column of mostly zeros would round the other values to 0.
        sample = np.vstack(
            (np.nan_to_num(minima.min(axis=0), posinf=0), points[:: 8 * points.size // SCRATCH_ARRAY_VALUES + 1])
        )
        bin_widths = create_accumulator(sample / scales, self.weight_scale / 2, weight_range, row_count).bin_widths
        if len(bin_widths) >= len(self.bin_widths):
            return self
        return dataclasses.replace(self, column_bin_widths=np.outer(bin_widths, np.append(scales, 1)))

    def get_bin_widths(self, column_count: int) -> Any:
        """Return each bin's width: a scalar, or an array for the first `column_count` columns."""
        return self.bin_widths if self.column_bin_widths is None else self.column_bin_widths[:, :column_count]

    def get_values_per_row(self, d: int) -> int:
        """Return the storage size of an average row, in dense values."""
        return d

    def sum_by_cluster(self, points: np.ndarray, weights: np.ndarray | None, labels: np.ndarray, k: int) -> np.ndarray:
        """Return (k, bins, d + 1): each cluster's sum of weight × (point, weight_scale)."""
        n, d = points.shape
        if n > (max_block_rows := compute_max_block_rows(k, d)):

            def sum_block(row_slice: slice) -> np.ndarray:
                return self.sum_by_cluster(
                    points[row_slice], None if weights is None else weights[row_slice], labels[row_slice], k
                )

            return functools.reduce(np.add, map_parallel(sum_block, split_range(n, max_block_rows)))
        bin_widths = self.get_bin_widths(d + (weights is not None))
        total = np.zeros((k, len(bin_widths), d + 1))
        counts = np.bincount(labels, minlength=k)
        # With this tile size, about an eighth of the entries are padding. On small inputs, tiling costs more than it
        # saves.
        tile_size = min(MAX_SUM_TILE_ROWS, n // (4 * k) + 1) if points.size > SCRATCH_ARRAY_VALUES // 4 else 1
        tiles, tile_labels = tile_rows_by_cluster(labels, counts, tile_size)

        def sum_tiles(tile_slice: slice) -> tuple[np.ndarray, np.ndarray]:
            row_indices, slice_labels = tiles[tile_slice].T.ravel(), tile_labels[tile_slice]
            values = points.take(row_indices, axis=0)
            values = (
                values.astype(np.float64, copy=False)
                if weights is None
                else self._compute_weighted_terms(values, weights[row_indices])
            )
            if tile_size > 1:
                values[np.flatnonzero(row_indices < 0)] = 0
            starts = np.concatenate(([0], np.flatnonzero(slice_labels[1:] != slice_labels[:-1]) + 1))
            sums = np.empty((len(starts), len(bin_widths), values.shape[1]))
            for bin_index, bin_values in enumerate(split_into_bins(values, bin_widths)):
                tile_sums = (
                    np.add.reduce(bin_values.reshape(tile_size, len(slice_labels), -1)) if tile_size > 1 else bin_values
                )
                np.add.reduceat(tile_sums, starts, out=sums[:, bin_index])
            return slice_labels[starts], sums

        for cluster_ids, sums in (
            map_slices(sum_tiles, len(tiles), 2 * SCRATCH_ARRAY_VALUES // (d * tile_size) + 1) if n else ()
        ):
            total[cluster_ids, :, : sums.shape[2]] += sums
        if weights is None:
            total[:, 0, d] = counts * self.weight_scale
        return total

    def compute_row_sums(self, points: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return (n, bins, d + 1): the binned terms of each row. Any subset of them sums without rounding."""
        return np.stack(
            list(
                split_into_bins(self._compute_weighted_terms(points, weights), self.get_bin_widths(points.shape[1] + 1))
            ),
            axis=1,
        )

    def _compute_weighted_terms(self, points: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return (n, d + 1): weight × (point, weight_scale)."""
        terms = np.empty((len(points), points.shape[1] + 1))
        terms[:, :-1], terms[:, -1] = points, self.weight_scale
        terms *= weights[:, None]
        return terms

    def compute_cluster_weights(self, sums: np.ndarray) -> np.ndarray:
        """Return (k,) each cluster's total weight."""
        return sums[:, :, -1].sum(axis=1) / self.weight_scale

    def compute_means(self, sums: np.ndarray, previous: np.ndarray) -> np.ndarray:
        """Return (k, d) the means of the first `len(previous)` sums. An empty cluster keeps its `previous` center."""
        means, denominators = self.compute_uncorrected_means(sums, previous)
        if self.is_spherical or self.min_weight:  # the terms were rounded, so the last bit cannot be recovered
            return means
        # Correct the last bit by adding (sum - mean × count) / count, so that the mean of equal rows is that row.
        is_nonempty, divisors = denominators[:, None] > 0, np.where(denominators > 0, denominators, 1)[:, None]
        # A bin value times a row count is exact.
        binned_means = list(split_into_bins(means * is_nonempty, self.get_bin_widths(means.shape[1])))
        residual = sum(
            sums[: len(means), bin_index, :-1] - bin_values * divisors
            for bin_index, bin_values in enumerate(binned_means)
        )
        return np.where(is_nonempty, sum(binned_means[1:], residual / divisors) + binned_means[0], previous)

    def compute_uncorrected_means(self, sums: np.ndarray, previous: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (k, d) means without last-bit correction, and (k,) the denominators of the sums.

        A coordinate keeps its `previous` value if the change is within the rounding error. Otherwise, when two clusters
        both have a value such as 1e30, a change in its last bit would dominate all their other columns.
        """
        total = np.add.reduce(sums[: len(previous)], axis=1)
        vectors = total[:, :-1]
        denominators = np.linalg.norm(vectors, axis=1) if self.is_spherical else total[:, -1] / self.weight_scale
        means = vectors / np.where(denominators > 0, denominators, 1)[:, None]
        is_unchanged = np.abs(means - previous) <= MEAN_RELATIVE_ERROR * np.abs(previous)
        is_unchanged[denominators <= 0] = True
        np.copyto(means, previous, where=is_unchanged)
        return means, denominators

    def is_distinct_from_center(self, points: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return (n,) whether each point differs from its center by more than the rounding error."""
        return (np.abs(points - centers.take(labels, axis=0, mode="clip")) > self.compute_rounding_bound(points)).any(
            axis=1
        )

    def compute_rounding_bound(self, points: np.ndarray) -> np.ndarray:
        """Return (n, d) the maximum rounding error of the mean of copies of each point."""
        finest_width = self.get_bin_widths(points.shape[-1])[-1]
        return np.abs(points, dtype=np.float64) * (2 * MEAN_RELATIVE_ERROR) + 2 * finest_width / (self.min_weight or 1)


@functools.singledispatch
def create_accumulator(
    sample: Any,
    max_magnitude: float,
    weight_range: tuple[float, float] | None,
    row_count: int,
    spherical: bool = False,
    column_maxima: np.ndarray | None = None,
) -> BinnedAccumulator:
    """Create an accumulator for `row_count` rows that are distributed like `sample` and bounded by ±`max_magnitude`.

    `weight_range` is (minimum positive weight, maximum weight), or None if the rows are unweighted. `column_maxima` is
    each column's maximum magnitude, if `sample` does not contain it.
    """
    magnitudes = np.abs(sample[:: 2 * sample.size // SCRATCH_ARRAY_VALUES + 1]).astype(np.float64)
    weight_scale = _get_next_power_of_two(max_magnitude)
    column_maxima = magnitudes.max(axis=0, initial=0) if column_maxima is None else column_maxima
    nonzero_sample = magnitudes[:: magnitudes.size // MEDIAN_SAMPLE_VALUES + 1]
    nonzero_sample = np.sort(nonzero_sample[nonzero_sample > 0])
    finest_width = min(
        (nonzero_sample[len(nonzero_sample) // 2] if len(nonzero_sample) else weight_scale) * 2.0**-BITS_BELOW_MEDIAN,
        column_maxima.min(where=column_maxima > 0, initial=weight_scale) * 2.0**-BITS_BELOW_MAX,
    )
    width_for_minimum = magnitudes.min(where=magnitudes > 0, initial=weight_scale) * 2.0**-BITS_BELOW_MIN
    finest_width = max(min(finest_width, width_for_minimum), finest_width * 2.0**-MAX_EXTRA_BITS_FOR_MIN, MIN_BIN_WIDTH)
    # A cluster may contain only rows of minimum weight, and its mean needs the same precision as any other.
    min_weight, max_weight = weight_range or (1.0, 1.0)
    # A sum of `row_count` terms needs log2(row_count) more bits than one term, and float64 has 52 fraction bits.
    bits_per_bin = 52 - max(row_count, 2).bit_length()
    bin_widths = [weight_scale * _get_next_power_of_two(max_weight) * 2.0**-bits_per_bin]
    while bin_widths[-1] > finest_width * min_weight:
        bin_widths.append(bin_widths[-1] * 2.0**-bits_per_bin)
    return BinnedAccumulator(tuple(bin_widths), weight_scale, spherical, weight_range[0] if weight_range else None)


def compute_means_by_label(points: np.ndarray, weights: np.ndarray, labels: np.ndarray, k: int) -> np.ndarray:
    """Return (k, d) the weighted mean of each cluster. No cluster may be empty."""
    accumulator = BinnedAccumulator.from_points(points, weights)
    return accumulator.compute_uncorrected_means(
        accumulator.sum_by_cluster(points, weights, labels, k), points[np.zeros(k, np.intp)]
    )[0]


def argsort_labels(labels: np.ndarray, k: int) -> np.ndarray:
    """Return the indices that stably sort `labels` (all below k). They are downcast, so that NumPy uses radix sort."""
    return labels.astype(np.min_scalar_type(k)).argsort(kind="stable")


def sum_columns_exactly(values: np.ndarray) -> list[Fraction]:
    """Return the column sums of `values` (n, c) as exact fractions. Used before the tasks have a common accumulator."""
    totals = [Fraction(0)] * values.shape[1]
    remainder = values.astype(np.float64)
    while remainder.any():
        bin_width = _get_next_power_of_two(np.abs(remainder).max()) * 2.0 ** (len(remainder).bit_length() - 52)
        bin_values = _round_to_multiple(remainder, max(bin_width, math.ulp(0.0)))
        remainder -= bin_values
        totals = [total + Fraction(bin_sum) for total, bin_sum in zip(totals, bin_values.sum(axis=0).tolist())]
    return totals


def tile_rows_by_cluster(labels: np.ndarray, counts: np.ndarray, tile_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (m, tile_size) row indices, each tile from one cluster and padded with -1, and (m,) ascending labels."""
    order = argsort_labels(labels, len(counts))
    if tile_size == 1:
        return order[:, None], labels[order]
    padding = -counts % tile_size
    tiles = np.insert(order, np.repeat(counts.cumsum(), padding), -1).reshape(-1, tile_size)
    return tiles, labels[tiles[:, 0]]


def split_into_bins(values: np.ndarray, bin_widths: Sequence[Any]) -> Iterator[np.ndarray]:
    """Yield the bins of `values`, one for each of `bin_widths`, coarsest first. Overwrites `values`."""
    for bin_width in bin_widths[:-1]:
        bin_values = _round_to_multiple(values, bin_width)
        values -= bin_values
        yield bin_values
    yield _round_to_multiple(values, bin_widths[-1], out=values)


def _round_to_multiple(values: np.ndarray, bin_width: float, out: np.ndarray | None = None) -> np.ndarray:
    """Round to the nearest multiple of `bin_width`, by adding and subtracting a number whose ulp is `bin_width`."""
    shift = 1.5 * 2.0**52 * bin_width
    rounded_values = np.add(values, shift, out=out)
    rounded_values -= shift
    return rounded_values


def _get_next_power_of_two(value: float) -> float:
    """Return the smallest power of two greater than `value`, or 1 for 0."""
    return math.ldexp(1.0, math.frexp(value)[1])
