"""`--metric geo`: a latitude and a longitude become a point on the unit sphere, so no meridian is a discontinuity."""

import dataclasses
import math
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import Aggregate, Aggregator, TableStatistics
from mrkmeans.core.encoders.encoder import Encoder, EncodingRequest, ModelFields
from mrkmeans.core.text.tokens import tokenize_column_name
from mrkmeans.errors import UserError
from mrkmeans.options.read import IMPUTATION_POLICIES

# The Earth's mean radius.
EARTH_RADIUS_KM = 6371.0088
LATITUDE_TOKENS, LONGITUDE_TOKENS = {"lat", "latitude"}, {"lon", "long", "lng", "longitude"}
# Longitudes range from -180 to 180, or from 0 to 360.
MIN_COORDINATES, MAX_COORDINATES = np.array([-90, -180]), np.array([90, 360])
GEO_IMPUTATION_MESSAGE = (
    "--missing mean and median cannot be used with --metric geo: coordinates cannot be imputed. Pass --missing skip."
)


@dataclasses.dataclass(frozen=True)
class BoundingBox(Aggregate, Aggregator):
    """The minimum and maximum of each of two columns."""

    min_values: tuple[float, ...] = ()
    max_values: tuple[float, ...] = ()

    def aggregate_values(self, values: np.ndarray, weights: np.ndarray | None) -> BoundingBox:
        min_values, max_values = np.fmin.reduce(values, initial=90), np.fmax.reduce(values, initial=-90)
        return BoundingBox(tuple(min_values.tolist()), tuple(max_values.tolist()))

    def merge(self, other: BoundingBox) -> BoundingBox:
        return BoundingBox(
            tuple(map(min, self.min_values, other.min_values, strict=False)),
            tuple(map(max, self.max_values, other.max_values, strict=False)),
        )


@dataclasses.dataclass(frozen=True)
class GeoEncoder(Encoder):
    min_model_format = 2
    has_unit_norm = True

    is_latitude_first: bool
    min_longitude: float  # -180 or 0: centers are reported in the same longitude range as the input

    @classmethod
    def is_requested(cls, request: EncodingRequest) -> bool:
        if request.options.metric != "geo":
            allows_detection = (
                request.options.allows_geo_detection
                and request.missing_policy not in IMPUTATION_POLICIES
                and not request.categorical_columns
            )
            return allows_detection and _match_coordinate_pair(request.numeric_columns) is not None
        if request.missing_policy in IMPUTATION_POLICIES:
            raise UserError(GEO_IMPUTATION_MESSAGE)
        if len(request.numeric_columns) != 2 or request.categorical_columns:
            raise UserError(
                "--metric geo needs exactly two columns, a latitude and a longitude, "
                f"not {len(request.numeric_columns)} numeric and {len(request.categorical_columns)} categorical. "
                "Select them with --columns."
            )
        return True

    @classmethod
    def create_aggregators(cls, request: EncodingRequest) -> tuple[Aggregator, ...]:
        return (BoundingBox(),)

    @classmethod
    def from_statistics(
        cls, request: EncodingRequest, statistics: TableStatistics, previous_encoders: tuple[Encoder, ...]
    ) -> GeoEncoder | None:
        bounding_box, order = (
            statistics.get_aggregate(BoundingBox),
            _match_coordinate_pair(request.numeric_columns) or [0, 1],
        )
        for j, coordinate, lower_bound, upper_bound in zip(
            order, ("latitude", "longitude"), MIN_COORDINATES, MAX_COORDINATES
        ):
            minimum, maximum = bounding_box.min_values[j], bounding_box.max_values[j]
            if not lower_bound <= minimum <= upper_bound >= maximum:
                if request.options.metric != "geo":
                    return None
                value = minimum if minimum < lower_bound else maximum
                raise UserError(
                    f"{request.numeric_columns[j]!r} contains {value:g}, but a {coordinate} must be between "
                    f"{lower_bound} and {upper_bound} degrees. Replace such values with missing values and pass "
                    "--missing skip, or put the latitude first in --columns."
                )
        return cls(order == [0, 1], 0.0 if bounding_box.max_values[order[1]] > 180 else -180.0)

    def encode(self, rows: Rows) -> Rows:
        """Convert degrees to unit vectors. A row whose coordinates are out of range is dropped."""
        degrees = rows.points[:, self._coordinate_indices]
        valid_indices = np.flatnonzero(((degrees >= MIN_COORDINATES) & (degrees <= MAX_COORDINATES)).all(axis=1))
        latitude, longitude = np.radians(degrees[valid_indices], dtype=np.float64).T
        cos_latitude = np.cos(latitude)
        points = np.column_stack((cos_latitude * np.cos(longitude), cos_latitude * np.sin(longitude), np.sin(latitude)))
        return rows.take(valid_indices).replace_points(points)

    def encode_centers(self, centers: np.ndarray) -> np.ndarray:
        if len(points := super().encode_centers(centers)) < len(centers):
            degrees = centers[:, self._coordinate_indices]
            i, j = np.argwhere(~((degrees >= MIN_COORDINATES) & (degrees <= MAX_COORDINATES)))[0]
            raise UserError(
                f"a center's {('latitude', 'longitude')[j]} is out of range: it must be between "
                f"{MIN_COORDINATES[j]} and {MAX_COORDINATES[j]} degrees, not {degrees[i, j]}"
            )
        return points

    def decode(self, centers: np.ndarray) -> np.ndarray:
        x, y, z = centers.T
        longitude = np.degrees(np.arctan2(y, x))
        longitude[longitude < self.min_longitude] += 360
        return np.column_stack((np.degrees(np.arctan2(z, np.hypot(x, y))), longitude))[:, self._coordinate_indices]

    def get_feature_names(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        return "x", "y", "z"

    def to_reported_distances(self, squared_distances: np.ndarray) -> np.ndarray:
        """Return great-circle distances in km."""
        return 2 * EARTH_RADIUS_KM * np.arcsin(np.minimum(np.sqrt(squared_distances) / 2, 1))

    def to_euclidean_distance(self, distance: float) -> float:
        """Return the chord length for `distance` in km. From half the circumference up, any length above 2 is valid."""
        return 2 * math.sin(angle / 2) if (angle := distance / EARTH_RADIUS_KM) < math.pi else angle

    def to_json_fields(self) -> dict[str, Any]:
        first_coordinate = "latitude" if self.is_latitude_first else "longitude"
        return {"metric": "geo", "geo": {"first": first_coordinate, "least_longitude": self.min_longitude}}

    @classmethod
    def from_json_fields(cls, fields: ModelFields, columns: tuple[str, ...]) -> GeoEncoder | None:
        if fields.get_string("metric") != "geo":
            return None
        if len(columns) != 2:
            raise ValueError(f"`geo` needs two columns, but `columns` has {len(columns)}")
        geo_fields = fields.get_object("geo")
        return cls(
            geo_fields.get_choice("first", "latitude", "longitude") == "latitude",
            geo_fields.get_numbers("least_longitude"),
        )

    @property
    def _coordinate_indices(self) -> list[int]:
        return [0, 1] if self.is_latitude_first else [1, 0]


def find_coordinate_columns(columns: tuple[str, ...]) -> list[int] | None:
    """Return the indices of the first latitude and the first longitude in `columns`, by the tokens in their names."""
    token_sets = [set(tokenize_column_name(name)) for name in columns]
    latitude_indices = [
        j for j, tokens in enumerate(token_sets) if tokens & LATITUDE_TOKENS and not tokens & LONGITUDE_TOKENS
    ]
    longitude_indices = [
        j for j, tokens in enumerate(token_sets) if tokens & LONGITUDE_TOKENS and not tokens & LATITUDE_TOKENS
    ]
    return [latitude_indices[0], longitude_indices[0]] if latitude_indices and longitude_indices else None


def _match_coordinate_pair(columns: tuple[str, ...]) -> list[int] | None:
    """Return `find_coordinate_columns(columns)` if there are exactly two columns, and otherwise None."""
    return find_coordinate_columns(columns) if len(columns) == 2 else None
