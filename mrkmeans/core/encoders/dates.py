"""`--dates`: a date becomes the days before a reference date. Readers convert it, and this encoder stores how."""

import dataclasses
import datetime
from typing import Any

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.core.encoders.encoder import Encoder, EncodingRequest, ModelFields


@dataclasses.dataclass(frozen=True)
class DateEncoder(Encoder):
    min_model_format = 5

    columns: tuple[str, ...]
    reference_date: str  # in ISO format

    @classmethod
    def is_requested(cls, request: EncodingRequest) -> bool:
        return bool(request.date_columns)

    @classmethod
    def from_statistics(
        cls, request: EncodingRequest, statistics: TableStatistics, previous_encoders: tuple[Encoder, ...]
    ) -> DateEncoder:
        return cls(request.date_columns, request.reference_date)

    def encode(self, rows: Rows) -> Rows:
        return rows

    def to_json_fields(self) -> dict[str, Any]:
        return {"dates": {"columns": self.columns, "reference": self.reference_date}}

    @classmethod
    def from_json_fields(cls, fields: ModelFields, columns: tuple[str, ...]) -> DateEncoder | None:
        if "dates" not in fields:
            return None
        names, reference_date = (
            fields.get_object("dates").get_strings("columns"),
            fields.get_object("dates").get_string("reference"),
        )
        if not names or columns[-len(names) :] != names:
            raise ValueError(f"the `columns` of `dates` must be the last of the model's columns, not {list(names)}")
        return cls(names, datetime.date.fromisoformat(reference_date).isoformat())
