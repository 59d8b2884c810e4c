"""`--clip`: scaled values are limited to ±X, so that a heavy tail or a rare flag cannot capture a cluster."""

import dataclasses
from typing import Any

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.core.encoders.encoder import Encoder, EncodingRequest, ModelFields


@dataclasses.dataclass(frozen=True)
class ClipEncoder(Encoder):
    min_model_format = 5

    limit: float
    column_count: int  # the numeric columns, which precede any category hashes

    @classmethod
    def is_requested(cls, request: EncodingRequest) -> bool:
        return request.options.clip is not None

    @classmethod
    def from_statistics(
        cls, request: EncodingRequest, statistics: TableStatistics, previous_encoders: tuple[Encoder, ...]
    ) -> ClipEncoder:
        assert request.options.clip
        return cls(float(request.options.clip), len(request.numeric_columns))

    def encode(self, rows: Rows) -> Rows:
        points = rows.points.copy()
        points[:, : self.column_count] = points[:, : self.column_count].clip(-self.limit, self.limit)
        return rows.replace_points(points)

    def to_json_fields(self) -> dict[str, Any]:
        return {"clip": self.limit}

    @classmethod
    def from_json_fields(cls, fields: ModelFields, columns: tuple[str, ...]) -> ClipEncoder | None:
        return cls(fields.get_numbers("clip", exclusive_min=0), len(columns)) if "clip" in fields else None
