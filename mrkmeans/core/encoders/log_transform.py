"""`--log`: a value x becomes ln(1 + x), or −ln(1 − x) if negative. Distances then measure ratios, not differences."""

import dataclasses
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import Aggregator, TableStatistics
from mrkmeans.core.encoders.column_statistics import (
    Histogram,
    HistogramAggregator,
    MomentAggregator,
    compute_means_and_stddevs,
    get_column_histograms,
)
from mrkmeans.core.encoders.encoder import Encoder, EncodingRequest, ModelFields
from mrkmeans.errors import UserError
from mrkmeans.options.read import IMPUTATION_POLICIES, to_string_tuple

# `auto` selects a column with skewness above this, and at least this many distinct values. A column with fewer is
# binary or ordinal.
MIN_LOG_SKEWNESS = 1.0
MIN_LOG_DISTINCT_VALUES = 10
# The log transform must leave at most this fraction of the skewness.
MAX_RESIDUAL_SKEWNESS_FRACTION = 0.75


@dataclasses.dataclass(frozen=True)
class LogEncoder(Encoder):
    min_model_format = 2

    columns: tuple[str, ...]
    column_indices: tuple[int, ...]  # the indices of `columns` among the input columns

    @classmethod
    def is_requested(cls, request: EncodingRequest) -> bool:
        return bool(to_string_tuple(request.options.log))

    @classmethod
    def create_aggregators(cls, request: EncodingRequest) -> tuple[Aggregator, ...]:
        return (HistogramAggregator.from_request(request),) if _parse_log_option(request)[1] else ()

    @classmethod
    def from_statistics(
        cls, request: EncodingRequest, statistics: TableStatistics, previous_encoders: tuple[Encoder, ...]
    ) -> LogEncoder | None:
        names, is_auto = _parse_log_option(request)
        if is_auto:
            histograms = get_column_histograms(request, statistics)
            names += [name for name, histogram in zip(request.numeric_columns, histograms) if is_skewed(histogram)]
        return cls._from_column_names(names, request.numeric_columns) if names else None

    @classmethod
    def _from_column_names(cls, names: Any, columns: tuple[str, ...]) -> LogEncoder:
        indices = tuple(sorted({columns.index(name) for name in names}))
        return cls(tuple(columns[j] for j in indices), indices)

    def encode(self, rows: Rows) -> Rows:
        points = rows.points.astype(np.float64)
        points[:, self.column_indices] = apply_signed_log1p(points[:, self.column_indices])
        return rows.replace_points(points)

    def decode(self, centers: np.ndarray) -> np.ndarray:
        centers, log_values = centers.copy(), centers[:, self.column_indices]
        centers[:, self.column_indices] = np.copysign(np.expm1(np.abs(log_values)), log_values)
        return centers

    def to_json_fields(self) -> dict[str, Any]:
        return {"log": self.columns}

    @classmethod
    def from_json_fields(cls, fields: ModelFields, columns: tuple[str, ...]) -> LogEncoder | None:
        if "log" not in fields:
            return None
        if not (names := fields.get_strings("log")) or not set(names) <= set(columns):
            raise ValueError(f"`log` must be a non-empty subset of `columns`, not {list(names)}")
        return cls._from_column_names(names, columns)


def apply_signed_log1p(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


def is_skewed(histogram: Histogram) -> bool:
    """Return True if the column has a long upper tail, which the log transform would shorten."""
    values = histogram.bin_midpoints
    skewness = histogram.compute_moments(values)[2]
    log_skewness = histogram.compute_moments(apply_signed_log1p(values))[2]
    return bool(
        len(values) >= MIN_LOG_DISTINCT_VALUES
        and skewness > MIN_LOG_SKEWNESS
        and abs(log_skewness) < MAX_RESIDUAL_SKEWNESS_FRACTION * skewness
    )


def get_log_column_indices(previous_encoders: tuple[Encoder, ...]) -> tuple[int, ...]:
    return next((encoder.column_indices for encoder in previous_encoders if isinstance(encoder, LogEncoder)), ())


def create_moment_aggregators(request: EncodingRequest) -> tuple[Aggregator, ...]:
    """Return the aggregators that `compute_moments_after_log` needs."""
    moment_aggregator = MomentAggregator.from_request(request)
    if LogEncoder.is_requested(request):
        return moment_aggregator, HistogramAggregator.from_request(request)
    return (moment_aggregator,)


def compute_moments_after_log(
    request: EncodingRequest, statistics: TableStatistics, previous_encoders: tuple[Encoder, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns' means and standard deviations, after any LogEncoder in `previous_encoders`."""
    means, deviations = compute_means_and_stddevs(request, statistics)
    for j in get_log_column_indices(previous_encoders):
        histogram = get_column_histograms(request, statistics)[j]
        means[j], deviations[j], _ = histogram.compute_moments(apply_signed_log1p(histogram.bin_midpoints))
        if request.missing_policy in IMPUTATION_POLICIES:  # an imputed value adds weight but no squared deviation
            deviations[j] *= (histogram.weights.sum() / float(statistics.total_weight)) ** 0.5
    return means, deviations


def _parse_log_option(request: EncodingRequest) -> tuple[list[str], bool]:
    """Return the columns that --log names, and whether it also includes `auto`."""
    option_value = request.options.log
    names = (
        [option_value]
        if isinstance(option_value, str) and option_value in request.numeric_columns
        else list(to_string_tuple(option_value))
    )
    if is_auto := "auto" in names and "auto" not in request.numeric_columns:
        names = [name for name in names if name != "auto"]
    for name in names:
        if name not in request.numeric_columns:
            raise UserError(f"--log names {name!r}, which is not among the numeric columns that are clustered.")
    return names, is_auto
