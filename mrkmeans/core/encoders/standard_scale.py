"""`--scale standard`: each column gets mean 0 and variance 1."""

import dataclasses
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import Aggregator, TableStatistics
from mrkmeans.core.encoders.encoder import Encoder, EncodingRequest, ModelFields
from mrkmeans.core.encoders.log_transform import compute_moments_after_log, create_moment_aggregators
from mrkmeans.core.kernels.exact_sums import MEAN_RELATIVE_ERROR


@dataclasses.dataclass(frozen=True)
class StandardScaleEncoder(Encoder):
    shift: np.ndarray  # (d,) subtracted first
    scale: np.ndarray  # (d,) the divisor; 1 for a constant column

    @classmethod
    def is_requested(cls, request: EncodingRequest) -> bool:
        return request.options.scale == "standard"

    @classmethod
    def create_aggregators(cls, request: EncodingRequest) -> tuple[Aggregator, ...]:
        return create_moment_aggregators(request)

    @classmethod
    def from_statistics(
        cls, request: EncodingRequest, statistics: TableStatistics, previous_encoders: tuple[Encoder, ...]
    ) -> StandardScaleEncoder:
        means, deviations = compute_moments_after_log(request, statistics, previous_encoders)
        return cls(means, np.where(deviations <= np.abs(means) * MEAN_RELATIVE_ERROR, 1.0, deviations))

    def encode(self, rows: Rows) -> Rows:
        shift, scale = self._pad_shift_and_scale(rows.points.shape[1])
        return rows.replace_points((rows.points - shift) / scale)

    def decode(self, centers: np.ndarray) -> np.ndarray:
        shift, scale = self._pad_shift_and_scale(centers.shape[1])
        return centers * scale + shift

    def to_json_fields(self) -> dict[str, Any]:
        return {"shift": self.shift, "scale": self.scale}

    @classmethod
    def from_json_fields(cls, fields: ModelFields, columns: tuple[str, ...]) -> StandardScaleEncoder | None:
        if "shift" not in fields and "scale" not in fields:
            return None
        return cls(
            fields.get_numbers("shift", len(columns)), fields.get_numbers("scale", len(columns), exclusive_min=0)
        )

    def _pad_shift_and_scale(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the shift and scale padded to `width`, so that the trailing categorical columns are unchanged."""
        padding = width - len(self.shift)
        return np.append(self.shift, np.zeros(padding)), np.append(self.scale, np.ones(padding))
