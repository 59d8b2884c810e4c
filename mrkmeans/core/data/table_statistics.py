"""Statistics of the input table, computed while packing. They do not depend on the input splits."""

import abc
import dataclasses
import hashlib
from fractions import Fraction
from typing import Self

import numpy as np

from mrkmeans.core.data.rows import REJECTED_ROW_VALUE, is_rejected
from mrkmeans.core.kernels.exact_sums import sum_columns_exactly
from mrkmeans.core.kernels.points import find_nonzero_columns, get_stored_values, hash_rows
from mrkmeans.errors import UserError
from mrkmeans.options.fit import MAX_ABSOLUTE_VALUE
from mrkmeans.record import Record

# Maximum number of distinct rows retained as pivots. Sampling stratifies rows by their distance to the nearest pivot.
MAX_PIVOTS = 256
# Below this magnitude of values or weights, weighted squares risk float64 underflow.
MIN_MAGNITUDE = 1e-90


class Aggregate(Record, abc.ABC):
    """Statistics of a subset of the rows, required by an encoder."""

    @abc.abstractmethod
    def merge(self, other: Self) -> Self:
        """Return the statistics of both subsets. The result must not depend on the merge order."""


class Aggregator(Record, abc.ABC):
    @abc.abstractmethod
    def aggregate_values(self, values: np.ndarray, weights: np.ndarray | None) -> Aggregate:
        """Aggregate `values` (n, d), in which NaN denotes a missing value."""


@dataclasses.dataclass(frozen=True)
class StatisticsSpec(Record):
    """Specifies which statistics to compute while packing."""

    collects_pivots: bool = False
    skips_missing_rows: bool = False  # rows with a missing value are not clustered
    skips_zero_rows: bool = False  # all-zero rows are not clustered
    aggregators: tuple[Aggregator, ...] = ()
    collects_nonzero_columns: bool = False  # the columns in which sparse rows have values
    collects_checksum: bool = False
    is_survey: bool = False  # only the statistics are needed, so no blocks are written

    def compute_statistics(self, values: np.ndarray, weights: np.ndarray | None) -> TableStatistics:
        """Return the statistics of `values` (n, d), in which NaN denotes a missing value."""
        max_abs_value = float(max(values.max(initial=0), -values.min(initial=0)))
        has_missing = bool(np.isnan(max_abs_value) or (weights is not None and np.isnan(weights).any()))
        if has_missing:
            max_abs_value = float(np.nanmax(np.abs(get_stored_values(values)), initial=0))
        if max_abs_value == REJECTED_ROW_VALUE and not (is_parsed := ~is_rejected(values)).all():
            parsed_statistics = self.compute_statistics(
                values[is_parsed], None if weights is None else weights[is_parsed]
            )
            return dataclasses.replace(
                parsed_statistics,
                row_count=len(values),
                has_missing=True,
                rejected_row_count=len(values) - parsed_statistics.row_count,
            )
        filled_weights = None if weights is None else np.nan_to_num(weights)
        max_weight = 1.0 if filled_weights is None else float(filled_weights.max(initial=0))
        min_weight = (
            None
            if filled_weights is None
            else float(filled_weights.min(where=filled_weights > 0, initial=MAX_ABSOLUTE_VALUE))
        )
        if max(max_abs_value, max_weight) > MAX_ABSOLUTE_VALUE:
            return TableStatistics(
                len(values), 0, has_missing, max_abs_value, min_weight, max_weight, Fraction(0), (), values[:0]
            )
        is_usable = np.ones(len(values), bool) if filled_weights is None else filled_weights > 0
        if has_missing and self.skips_missing_rows:
            is_usable &= ~np.isnan(values.sum(axis=1, dtype=np.float64))
        if self.skips_zero_rows:
            is_usable &= values.any(axis=1)
        usable_count = int(np.count_nonzero(is_usable))
        total_weight = (
            Fraction(usable_count)
            if filled_weights is None
            else sum_columns_exactly(filled_weights[is_usable, None])[0]
        )
        pivots, row_checksum = values[:0], 0
        if self.collects_pivots or self.collects_checksum:
            hashes = hash_rows(usable_values := values if usable_count == len(values) else values[is_usable])
            pivots = _select_pivots(usable_values, hashes) if self.collects_pivots else pivots
            row_checksum = int(hashes.sum())
        aggregates = tuple(aggregator.aggregate_values(values, filled_weights) for aggregator in self.aggregators)
        sparsity_fields = values.size, find_nonzero_columns(values) if self.collects_nonzero_columns else None
        return TableStatistics(
            len(values),
            usable_count,
            has_missing,
            max_abs_value,
            min_weight,
            max_weight,
            total_weight,
            aggregates,
            pivots,
            0,
            *sparsity_fields,
            row_checksum,
        )


@dataclasses.dataclass(frozen=True)
class TableStatistics(Record):
    row_count: int
    usable_row_count: int  # rows that will be clustered
    has_missing: bool  # whether any value is missing or any row was rejected
    max_abs_value: float
    min_weight: float | None  # the minimum positive weight; None if the rows are unweighted
    max_weight: float
    total_weight: Fraction  # of the usable rows
    aggregates: tuple[Aggregate, ...]  # one for each of `StatisticsSpec.aggregators`
    pivots: np.ndarray  # (at most MAX_PIVOTS, d)
    rejected_row_count: int = 0  # rows that could not be parsed; counted only here and in `row_count`
    stored_value_count: int = 0  # excludes the zeros of sparse rows
    nonzero_columns: np.ndarray | None = None  # for sparse rows, the columns that have a value
    row_checksum: int = 0  # the sum of the usable rows' hashes, modulo 2^64

    def merge(self, other: TableStatistics) -> TableStatistics:
        return TableStatistics(
            self.row_count + other.row_count,
            self.usable_row_count + other.usable_row_count,
            self.has_missing or other.has_missing,
            max(self.max_abs_value, other.max_abs_value),
            min(filter(None, (self.min_weight, other.min_weight)), default=None),
            max(self.max_weight, other.max_weight),
            self.total_weight + other.total_weight,
            tuple(left.merge(right) for left, right in zip(self.aggregates, other.aggregates)),
            _select_pivots(pivots := np.concatenate((self.pivots, other.pivots)), hash_rows(pivots)),
            self.rejected_row_count + other.rejected_row_count,
            self.stored_value_count + other.stored_value_count,
            None
            if self.nonzero_columns is None or other.nonzero_columns is None
            else np.union1d(self.nonzero_columns, other.nonzero_columns),
            (self.row_checksum + other.row_checksum) % 2**64,
        )

    @property
    def digest(self) -> str:
        """Identifies the clustered values of the rows, whatever their order and their files."""
        return hashlib.sha256(f"{self.row_count} {self.total_weight} {self.row_checksum}".encode()).hexdigest()[:16]

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.pivots, np.ndarray)

    @property
    def values_per_row(self) -> int:
        """The storage size of an average sparse row, in dense values."""
        return 2 * self.stored_value_count // max(self.row_count, 1) + 1

    def add_aggregate(self, aggregate: Aggregate | None) -> TableStatistics:
        """Return a copy with `aggregate`, which was computed from the raw fields instead of the numeric values."""
        return dataclasses.replace(self, aggregates=(*self.aggregates, aggregate)) if aggregate else self

    def get_aggregate[G: Aggregate](self, aggregate_type: type[G]) -> G:
        return next(aggregate for aggregate in self.aggregates if isinstance(aggregate, aggregate_type))

    def check_max_magnitude(self) -> None:
        if max(self.max_abs_value, self.max_weight) > MAX_ABSOLUTE_VALUE:
            raise UserError(
                f"the input contains {max(self.max_abs_value, self.max_weight):g}, "
                f"which exceeds the limit of {MAX_ABSOLUTE_VALUE:g}. "
                "If it denotes a missing value, leave the field empty; otherwise rescale its column"
            )

    def check_min_magnitude(self) -> None:
        if 0 < self.max_abs_value < MIN_MAGNITUDE:
            raise UserError(
                f"every value is below {MIN_MAGNITUDE:g}, where squares underflow: "
                f"the largest magnitude is {self.max_abs_value:g}. Rescale the columns"
            )
        if self.min_weight and self.min_weight < MIN_MAGNITUDE:
            raise UserError(
                f"the weight {self.min_weight:g} is too small to be summed: the minimum is {MIN_MAGNITUDE:g}. "
                "Set such weights to 0, or rescale all weights"
            )


def _select_pivots(values: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return the distinct rows with the lowest `hashes`: a random sample that needs no row indices."""
    candidate_indices = np.flatnonzero(hashes < np.uint64((2**64 - 1) // (len(values) // (2 * MAX_PIVOTS) + 1)))
    unique_hashes, first_indices = np.unique(hashes[candidate_indices], return_index=True)
    if len(unique_hashes) < MAX_PIVOTS and len(candidate_indices) < len(values):  # many duplicate rows
        candidate_indices = np.arange(len(values))
        first_indices = np.unique(hashes, return_index=True)[1]
    return values[candidate_indices[first_indices[:MAX_PIVOTS]]]
