"""`--metric cosine`: rows are normalized to unit length, where the squared distance is 2 × (1 − cos)."""

import dataclasses
import math
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.core.encoders.encoder import Encoder, EncodingRequest, ModelFields
from mrkmeans.core.kernels import points
from mrkmeans.errors import UserError

# A stored center whose norm is this close to 1 is not normalized again, because that would change its low bits.
UNIT_NORM_TOLERANCE = 1e-6


@dataclasses.dataclass(frozen=True)
class CosineEncoder(Encoder):
    has_unit_norm = True
    supports_sparse = True

    @classmethod
    def is_requested(cls, request: EncodingRequest) -> bool:
        return request.options.metric == "cosine" or request.text_column is not None

    @classmethod
    def from_statistics(
        cls, request: EncodingRequest, statistics: TableStatistics, previous_encoders: tuple[Encoder, ...]
    ) -> CosineEncoder:
        return cls()

    def encode(self, rows: Rows) -> Rows:
        """Normalize the rows. An all-zero row has no direction, and is dropped."""
        norms = points.compute_norms(rows.points)
        if not norms.all():
            rows, norms = rows.take(norms > 0), norms[norms > 0]
        return rows.replace_points(rows.points / norms[:, None])

    def encode_centers(self, centers: np.ndarray) -> np.ndarray:
        norms = points.compute_norms(centers)[:, None]
        if not norms.all():
            raise UserError("a center at the origin has no direction for the cosine metric")
        return centers / np.where(np.abs(norms - 1) <= UNIT_NORM_TOLERANCE, 1, norms)

    def to_reported_distances(self, squared_distances: np.ndarray) -> np.ndarray:
        return squared_distances / 2

    def to_euclidean_distance(self, distance: float) -> float:
        return math.sqrt(2 * distance)

    def to_json_fields(self) -> dict[str, Any]:
        return {"metric": "cosine"}

    @classmethod
    def from_json_fields(cls, fields: ModelFields, columns: tuple[str, ...]) -> CosineEncoder | None:
        return cls() if fields.get_choice("metric", "euclidean", "cosine", "geo") == "cosine" else None
