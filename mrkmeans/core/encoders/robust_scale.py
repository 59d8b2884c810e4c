"""`--scale robust`: each column gets median 0 and interquartile range 1, which a few extreme values cannot change."""

import dataclasses

import numpy as np

from mrkmeans.core.data.table_statistics import Aggregator, TableStatistics
from mrkmeans.core.encoders.column_statistics import HistogramAggregator, get_column_histograms
from mrkmeans.core.encoders.encoder import Encoder, EncodingRequest, ModelFields
from mrkmeans.core.encoders.log_transform import apply_signed_log1p, get_log_column_indices
from mrkmeans.core.encoders.standard_scale import StandardScaleEncoder


@dataclasses.dataclass(frozen=True)
class RobustScaleEncoder(StandardScaleEncoder):
    @classmethod
    def is_requested(cls, request: EncodingRequest) -> bool:
        return request.options.scale == "robust"

    @classmethod
    def create_aggregators(cls, request: EncodingRequest) -> tuple[Aggregator, ...]:
        return (HistogramAggregator.from_request(request),)

    @classmethod
    def from_statistics(
        cls, request: EncodingRequest, statistics: TableStatistics, previous_encoders: tuple[Encoder, ...]
    ) -> RobustScaleEncoder:
        """Fit the shift and scale.

        A nearly constant column, such as a binary one, has equal quartiles. Its scale is the median nonzero deviation.
        """
        shift, scale = np.empty((2, len(request.numeric_columns)))
        for j, histogram in enumerate(get_column_histograms(request, statistics)):
            values = histogram.bin_midpoints
            if j in get_log_column_indices(previous_encoders):
                values = apply_signed_log1p(values)
            first_quartile, shift[j], third_quartile = histogram.compute_quantiles(values, [0.25, 0.5, 0.75])
            scale[j] = third_quartile - first_quartile or _compute_median_nonzero_deviation(
                np.abs(values - shift[j]), histogram.weights
            )
        return cls(shift, scale)

    @classmethod
    def from_json_fields(cls, fields: ModelFields, columns: tuple[str, ...]) -> None:
        """Return None: this encoder is stored as a shift and a scale, which StandardScaleEncoder loads."""


def _compute_median_nonzero_deviation(deviations: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted median of the positive `deviations`, or 1 if there are none."""
    order = deviations.argsort()[np.count_nonzero(deviations == 0) :]
    cumulative_weights = weights[order].cumsum()
    return deviations[order[cumulative_weights.searchsorted(cumulative_weights[-1] / 2)]] if len(order) else 1.0
