"""The pipeline from input values to the points that are clustered: missing values first, then each encoder in order."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import StatisticsSpec, TableStatistics
from mrkmeans.core.encoders.clip import ClipEncoder
from mrkmeans.core.encoders.column_statistics import HistogramAggregator, get_column_histograms
from mrkmeans.core.encoders.cosine import CosineEncoder
from mrkmeans.core.encoders.dates import DateEncoder
from mrkmeans.core.encoders.encoder import Encoder, EncodingRequest, ModelFields
from mrkmeans.core.encoders.geo import GEO_IMPUTATION_MESSAGE, GeoEncoder
from mrkmeans.core.encoders.log_transform import LogEncoder, compute_moments_after_log, create_moment_aggregators
from mrkmeans.core.encoders.one_hot import OneHotEncoder
from mrkmeans.core.encoders.robust_scale import RobustScaleEncoder
from mrkmeans.core.encoders.standard_scale import StandardScaleEncoder
from mrkmeans.core.encoders.tf_idf import TfIdfEncoder
from mrkmeans.core.kernels.points import estimate_values_per_row, get_stored_values, to_dense
from mrkmeans.errors import UserError
from mrkmeans.options.fit import MAX_ABSOLUTE_VALUE, check_sparse_options
from mrkmeans.options.read import IMPUTATION_POLICIES
from mrkmeans.record import Record

# Every encoder, in the order in which they are applied.
ENCODERS: tuple[type[Encoder], ...] = (
    TfIdfEncoder,
    DateEncoder,
    LogEncoder,
    StandardScaleEncoder,
    RobustScaleEncoder,
    ClipEncoder,
    OneHotEncoder,
    GeoEncoder,
    CosineEncoder,
)


def build_statistics_spec(request: EncodingRequest) -> StatisticsSpec:
    """Return what the pack job must compute for `Encoding.from_statistics` and for the sample."""
    encoder_classes = _select_encoder_classes(request)
    aggregators = [
        aggregator for encoder_class in encoder_classes for aggregator in encoder_class.create_aggregators(request)
    ]
    if _should_impute_means(request):
        aggregators += create_moment_aggregators(request)
    if request.missing_policy == "median":
        aggregators += [HistogramAggregator.from_request(request)] * bool(request.numeric_columns)
    skips_zero_rows = bool(encoder_classes) and encoder_classes[0] in (TfIdfEncoder, CosineEncoder)
    return StatisticsSpec(
        True,
        request.missing_policy == "skip",
        skips_zero_rows,
        tuple(dict.fromkeys(aggregators)),
        request.is_sparse,
        True,
    )


def _select_encoder_classes(request: EncodingRequest) -> list[type[Encoder]]:
    if request.is_sparse or request.text_column is not None:
        check_sparse_options(request.options, request.missing_policy, is_text=request.text_column is not None)
    if not request.numeric_columns and (request.options.scale != "none" or LogEncoder.is_requested(request)):
        raise UserError("--scale and --log need numeric columns, but only categories are clustered. Omit these flags.")
    return [encoder_class for encoder_class in ENCODERS if encoder_class.is_requested(request)]


def _should_impute_means(request: EncodingRequest) -> bool:
    return request.missing_policy == "mean" and bool(request.numeric_columns)


@dataclasses.dataclass(frozen=True)
class Encoding(Record):
    # The imputed value of each column. If None, rows with a missing value are skipped.
    fill_values: np.ndarray | None = None
    encoders: tuple[Encoder, ...] = ()
    fill_policy: str = "mean"  # the value of --missing that `fill_values` are for

    @classmethod
    def from_statistics(cls, request: EncodingRequest, statistics: TableStatistics) -> Encoding:
        statistics.check_min_magnitude()
        encoders: tuple[Encoder, ...] = ()
        for encoder_class in _select_encoder_classes(request):
            encoders += (encoder,) if (encoder := encoder_class.from_statistics(request, statistics, encoders)) else ()
        encoding = cls(None, encoders)
        if request.missing_policy == "median" and request.numeric_columns:
            histograms = get_column_histograms(request, statistics)
            medians = [histogram.compute_quantiles(histogram.bin_midpoints, [0.5])[0] for histogram in histograms]
            return cls(np.array(medians), encoders, "median")
        if not _should_impute_means(request):
            return encoding
        return cls(
            encoding._invert_log_transform(compute_moments_after_log(request, statistics, encoders)[0]), encoders
        )

    @classmethod
    def from_json_fields(cls, fields: ModelFields, columns: tuple[str, ...]) -> Encoding:
        policy = fields.get_choice("missing", "error", "skip", *IMPUTATION_POLICIES)
        encoders = tuple(
            encoder for encoder_class in ENCODERS if (encoder := encoder_class.from_json_fields(fields, columns))
        )
        if policy not in IMPUTATION_POLICIES or not columns:
            return cls(None, encoders)
        return cls(fields.get_numbers("fill", len(columns)), encoders, policy)

    @property
    def min_model_format(self) -> int:
        return (
            max((encoder.min_model_format for encoder in self.encoders), default=1) if self.fill_policy == "mean" else 5
        )

    @property
    def categorical_columns(self) -> tuple[str, ...]:
        """The columns that --categories must name to read rows for this encoding."""
        encoder = self.find_encoder(OneHotEncoder)
        return tuple(column.name for column in encoder.categorical_columns) if encoder else ()

    @property
    def text_column(self) -> str | None:
        """The column that --text must name to read rows for this encoding."""
        return encoder.column if (encoder := self.find_encoder(TfIdfEncoder)) else None

    def to_json_fields(self) -> dict[str, Any]:
        fields = {name: value for encoder in self.encoders for name, value in encoder.to_json_fields().items()}
        return {"metric": "euclidean", "fill": self.fill_values, **fields}

    def find_encoder[E: Encoder](self, encoder_class: type[E]) -> E | None:
        return next((encoder for encoder in self.encoders if isinstance(encoder, encoder_class)), None)

    @property
    def preserves_means(self) -> bool:
        """Whether the decoded mean of encoded rows is the mean of their input values."""
        linear_encoders = StandardScaleEncoder, OneHotEncoder, DateEncoder
        return self.fill_values is None and all(isinstance(encoder, linear_encoders) for encoder in self.encoders)

    @property
    def has_unit_norm(self) -> bool:
        return bool(self.encoders) and self.encoders[-1].has_unit_norm

    def get_feature_names(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        """Return the feature names for the input `columns`."""
        for encoder in self.encoders:
            columns = encoder.get_feature_names(columns)
        return columns

    def get_center_column_names(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        """Return the column names of the reported centers: the input `columns`, with the categories or terms."""
        for encoder in self.encoders:
            columns = encoder.get_center_column_names(columns)
        return columns

    def describe_centers(self, centers: np.ndarray) -> dict[str, Any]:
        return {name: value for encoder in self.encoders for name, value in encoder.describe_centers(centers).items()}

    def encode(self, rows: Rows, has_missing: bool) -> Rows:
        """Return the rows that can be labeled, in feature space.

        If `has_missing`, rows are checked for NaN and REJECTED_ROW_VALUE.
        """
        if has_missing and self.fill_values is not None:
            points = to_dense(rows.points)
            # The padding is for the category hashes, which are never missing.
            fill_values = np.pad(self.fill_values, (0, points.shape[1] - len(self.fill_values)))
            rows = rows.replace_points(np.where(np.isnan(points), fill_values, points))
        if has_missing:
            rows = rows.take(np.isfinite(rows.apply_weights(rows.points.sum(axis=1, dtype=np.float64))))
        for encoder in self.encoders:
            rows = encoder.encode(rows if encoder.supports_sparse else rows.replace_points(to_dense(rows.points)))
        return rows

    def get_encoded_width(self, values: np.ndarray, has_missing: bool) -> int:
        """Return the dense values per row of `values` once it is encoded, which determines the batch size."""
        encoded_values = self.encode(Rows.from_points(values[:0]), has_missing).points
        return max(estimate_values_per_row(values), estimate_values_per_row(encoded_values))

    def encode_for_training(self, rows: Rows, has_missing: bool) -> Rows:
        return self.encode(rows, has_missing).drop_zero_weight_rows()

    def encode_centers(self, centers: np.ndarray) -> np.ndarray:
        """Return in feature space the `centers` that the user has edited in a model."""
        for encoder in self.encoders:
            centers = encoder.encode_centers(_validate_center_range(centers))
        return _validate_center_range(centers)

    def decode(self, centers: np.ndarray) -> np.ndarray:
        """Return `centers` in input units. The same array object is returned if no encoder changes the units."""
        for encoder in reversed(self.encoders):
            centers = encoder.decode(centers)
        return centers

    def to_reported_distances(self, squared_distances: np.ndarray) -> np.ndarray:
        """Convert squared Euclidean distances between features to the reported units."""
        return (
            self.encoders[-1].to_reported_distances(squared_distances) if self.encoders else np.sqrt(squared_distances)
        )

    def to_euclidean_distance(self, distance: float) -> float:
        """Convert a `distance` in the reported units to a Euclidean distance between features."""
        return float(self.encoders[-1].to_euclidean_distance(distance) if self.encoders else distance)

    def replace_missing_policy(self, missing_policy: str, has_numeric_columns: bool = True) -> Encoding:
        """Return the same encoders with `missing_policy`. Only numeric columns can have missing values."""
        if missing_policy in IMPUTATION_POLICIES and self.find_encoder(GeoEncoder):
            raise UserError(GEO_IMPUTATION_MESSAGE)
        if self.text_column is not None or not has_numeric_columns:
            return self
        if missing_policy not in IMPUTATION_POLICIES:
            return Encoding(None, self.encoders)
        if missing_policy == self.fill_policy and self.fill_values is not None:
            return self
        if missing_policy == "mean" and (scale_encoder := self.find_encoder(StandardScaleEncoder)):
            return Encoding(self._invert_log_transform(scale_encoder.shift), self.encoders)
        raise UserError(
            f"--missing {missing_policy} needs column {missing_policy}s, which this model does not store. "
            "Pass --missing skip."
        )

    def _invert_log_transform(self, means: np.ndarray) -> np.ndarray:
        """Convert `means` that were computed after any log transform to input units."""
        return log_encoder.decode(means[None])[0] if (log_encoder := self.find_encoder(LogEncoder)) else means


# Builds the encoding once the table statistics are known.
EncodingFactory = Callable[[TableStatistics], Encoding]


def _validate_center_range(centers: np.ndarray) -> np.ndarray:
    values = get_stored_values(centers)
    if not (is_valid := np.abs(values) <= MAX_ABSOLUTE_VALUE).all():
        raise UserError(
            f"centers must be finite, and at most {MAX_ABSOLUTE_VALUE:g} in absolute value, "
            f"not {values[~is_valid][0]:g}"
        )
    return centers
