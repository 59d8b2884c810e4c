"""Per-column statistics that do not depend on how the input is split.

Means and standard deviations come from exact sums. Quartiles and skewness come from a weighted histogram of each
column's values. If a column has more than MAX_HISTOGRAM_BINS distinct values, the low bits of each value are dropped:
as few as are needed to stay within that limit.
"""

import dataclasses
from fractions import Fraction

import numpy as np

from mrkmeans.core.data.table_statistics import Aggregate, Aggregator, TableStatistics
from mrkmeans.core.encoders.encoder import EncodingRequest
from mrkmeans.core.kernels.exact_sums import sum_columns_exactly
from mrkmeans.errors import UserError
from mrkmeans.options.read import IMPUTATION_POLICIES
from mrkmeans.record import Record

# The maximum bin count per column. With more distinct values, a quartile's relative error is typically 0.001.
MAX_HISTOGRAM_BINS = 2**13
# Weights are rounded to this many bits, so that their sums are exact unless they differ by a factor of millions.
WEIGHT_MANTISSA_BITS = 16


@dataclasses.dataclass(frozen=True)
class ColumnMoments(Aggregate):
    origin: tuple[float, ...]  # (d,) the point from which offsets are measured
    sums: tuple[Fraction, ...]  # d sums of weight, d of weight × offset, and d of weight × offset²

    def merge(self, other: ColumnMoments) -> ColumnMoments:
        return ColumnMoments(self.origin, tuple(left + right for left, right in zip(self.sums, other.sums)))


@dataclasses.dataclass(frozen=True)
class MomentAggregator(Aggregator):
    origin: tuple[float, ...]  # near the column medians, to limit cancellation
    skips_missing_rows: bool  # a row with a missing value is excluded from every column

    @classmethod
    def from_request(cls, request: EncodingRequest) -> MomentAggregator:
        return cls(request.get_column_medians(), request.missing_policy == "skip")

    def aggregate_values(self, values: np.ndarray, weights: np.ndarray | None) -> ColumnMoments:
        offsets = values[:, : len(self.origin)] - np.array(self.origin)
        is_present = ~np.isnan(offsets)
        offsets[~is_present] = 0
        is_included = is_present & is_present.all(axis=1, keepdims=True) if self.skips_missing_rows else is_present
        value_weights = is_included * (1.0 if weights is None else weights[:, None])
        terms = value_weights, value_weights * offsets, value_weights * offsets**2
        return ColumnMoments(self.origin, tuple(total for term in terms for total in sum_columns_exactly(term)))


@dataclasses.dataclass(frozen=True)
class ColumnMinima(Aggregate, Aggregator):
    values: np.ndarray  # (d,) NaN for a column without values

    def aggregate_values(self, values: np.ndarray, weights: np.ndarray | None) -> ColumnMinima:
        return ColumnMinima(np.fmin.reduce(values[:, : len(self.values)], initial=np.nan))

    def merge(self, other: ColumnMinima) -> ColumnMinima:
        return ColumnMinima(np.fmin(self.values, other.values))


def compute_means_and_stddevs(request: EncodingRequest, statistics: TableStatistics) -> tuple[np.ndarray, np.ndarray]:
    moments, d = statistics.get_aggregate(ColumnMoments), len(request.numeric_columns)
    means, deviations = np.empty(d), np.empty(d)
    for j, name in enumerate(request.numeric_columns):
        weight_sum, offset_sum, squared_offset_sum = moments.sums[j::d]
        if not weight_sum:
            raise create_empty_column_error(name)
        means[j] = Fraction(moments.origin[j]) + offset_sum / weight_sum
        # An imputed value is taken to equal the mean, so it adds weight but no squared deviation.
        variance = (squared_offset_sum - offset_sum**2 / weight_sum) / (
            statistics.total_weight if request.missing_policy in IMPUTATION_POLICIES else weight_sum
        )
        deviations[j] = float(max(variance, Fraction(0))) ** 0.5
    return means, deviations


def create_empty_column_error(name: str) -> UserError:
    return UserError(f"column {name!r} has no usable value. Exclude it with --columns or --keep")


@dataclasses.dataclass(frozen=True)
class Histogram(Record):
    bins: np.ndarray  # ascending: the values' bits without the dropped ones, transformed to sort as floats do
    weights: np.ndarray
    dropped_bit_count: int

    @classmethod
    def from_bins(cls, bins: np.ndarray, weights: np.ndarray, dropped_bit_count: int = 0) -> Histogram:
        """Build a histogram from unsorted `bins`, which may contain duplicates."""
        order = bins.argsort()
        bins, shift = bins[order], 0
        differing_bits = bins[1:] ^ bins[:-1]
        # Adjacent bins stay distinct as long as a bit in which they differ is not dropped.
        if np.count_nonzero(differing_bits) >= MAX_HISTOGRAM_BINS:
            shift = int(
                np.partition(differing_bits.view(np.uint64), -MAX_HISTOGRAM_BINS)[-MAX_HISTOGRAM_BINS]
            ).bit_length()
        bins >>= shift
        starts = np.flatnonzero(np.append(True, bins[1:] != bins[:-1]))[: len(bins)]
        return cls(bins[starts], np.add.reduceat(weights[order], starts), dropped_bit_count + shift)

    def merge(self, other: Histogram) -> Histogram:
        dropped_bit_count = max(self.dropped_bit_count, other.dropped_bit_count)
        bins = np.concatenate(
            [histogram.bins >> (dropped_bit_count - histogram.dropped_bit_count) for histogram in (self, other)]
        )
        return Histogram.from_bins(bins, np.concatenate((self.weights, other.weights)), dropped_bit_count)

    @property
    def bin_midpoints(self) -> np.ndarray:
        """The midpoint of each bin."""
        midpoint_bits = (self.bins << self.dropped_bit_count) + (1 << self.dropped_bit_count >> 1)
        return np.where(self.bins == 0, 0, _toggle_sortable_bits(midpoint_bits).view(np.float64))

    def compute_quantiles(self, values: np.ndarray, quantiles: list[float]) -> np.ndarray:
        """Return the `quantiles` of `values`, one value per bin.

        An integer weight counts as that many rows, as in NumPy.
        """
        cumulative_weights = self.weights.cumsum()
        row_weight = min(1.0, self.weights.min())
        positions = np.column_stack((cumulative_weights - self.weights, cumulative_weights - row_weight)).ravel()
        return np.interp(np.array(quantiles) * (cumulative_weights[-1] - row_weight), positions, values.repeat(2))

    def compute_moments(self, values: np.ndarray) -> tuple[float, float, float]:
        """Return the mean, standard deviation and skewness of `values`, which has one entry per bin."""
        mean = np.average(values, weights=self.weights)
        deviation = np.average(np.square(values - mean), weights=self.weights) ** 0.5 * (len(values) > 1)
        return mean, deviation, np.average(((values - mean) / (deviation or np.inf)) ** 3, weights=self.weights)


@dataclasses.dataclass(frozen=True)
class ColumnHistograms(Aggregate):
    columns: tuple[Histogram, ...]

    def merge(self, other: ColumnHistograms) -> ColumnHistograms:
        return ColumnHistograms(tuple(left.merge(right) for left, right in zip(self.columns, other.columns)))


@dataclasses.dataclass(frozen=True)
class HistogramAggregator(Aggregator):
    column_count: int
    skips_missing_rows: bool  # a row with a missing value is excluded from every column

    @classmethod
    def from_request(cls, request: EncodingRequest) -> HistogramAggregator:
        return cls(len(request.numeric_columns), request.missing_policy == "skip")

    def aggregate_values(self, values: np.ndarray, weights: np.ndarray | None) -> ColumnHistograms:
        weights = round_weights(weights, len(values))
        values = values[:, : self.column_count].astype(np.float64) + 0.0  # adding 0.0 converts -0.0 to 0.0
        is_included = ~np.isnan(values) & (weights > 0)[:, None]
        is_included &= is_included.all(axis=1, keepdims=True) if self.skips_missing_rows else True
        columns = ((column[mask].view(np.int64), weights[mask]) for column, mask in zip(values.T, is_included.T))
        return ColumnHistograms(
            tuple(Histogram.from_bins(_toggle_sortable_bits(bits), bin_weights) for bits, bin_weights in columns)
        )


def round_weights(weights: np.ndarray | None, row_count: int) -> np.ndarray:
    mantissas, exponents = np.frexp(np.ones(row_count) if weights is None else weights)
    return np.ldexp(np.rint(np.ldexp(mantissas, WEIGHT_MANTISSA_BITS)), exponents - WEIGHT_MANTISSA_BITS)


def get_column_histograms(request: EncodingRequest, statistics: TableStatistics) -> tuple[Histogram, ...]:
    histograms = statistics.get_aggregate(ColumnHistograms).columns
    for name, histogram in zip(request.numeric_columns, histograms):
        if not len(histogram.bins):
            raise create_empty_column_error(name)
    return histograms


def _toggle_sortable_bits(bits: np.ndarray) -> np.ndarray:
    """Convert float bits to integers that sort as the floats do. The function is its own inverse."""
    return bits ^ ((bits >> 63) & np.int64(2**63 - 1))
