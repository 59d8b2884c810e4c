"""The interface of an encoder: one transform from input columns to features."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import Aggregator, TableStatistics
from mrkmeans.options.fit import FitOptions
from mrkmeans.record import Record


@dataclasses.dataclass(frozen=True)
class EncodingRequest:
    """The options and columns of a fit, which are known before its rows are read."""

    options: FitOptions
    missing_policy: str
    numeric_columns: tuple[str, ...]
    get_column_medians: Callable[[], tuple[float, ...]]  # each column's median in the schema sample
    categorical_columns: tuple[str, ...] = ()  # their hashes follow the numeric columns
    text_column: str | None = None  # the column of documents; if set, the rows contain only term counts
    is_sparse: bool = False  # whether the numeric columns are sparse
    date_columns: tuple[str, ...] = ()  # the last of `numeric_columns`, in days before `reference_date`
    reference_date: str = ""


class ModelFields(Protocol):
    """The fields of model.json. A missing or invalid field raises an error that names it."""

    def __contains__(self, name: str) -> bool: ...

    def get_numbers(self, name: str, *shape: int, exclusive_min: float = ...) -> Any: ...

    def get_choice(self, name: str, *allowed_values: str) -> str: ...

    def get_string(self, name: str) -> str: ...

    def get_strings(self, name: str) -> tuple[str, ...]: ...

    def get_object(self, name: str) -> ModelFields: ...

    def get_objects(self, name: str) -> list[ModelFields]: ...


class Encoder(Record, abc.ABC):
    """A frozen dataclass with all the parameters of one transform, so that `predict` can repeat it."""

    # Whether the output rows have unit norm, in which case means must be normalized too.
    has_unit_norm: ClassVar[bool] = False
    # Whether the encoder accepts sparse rows. If not, a fit rejects sparse input and `predict` converts it to dense.
    supports_sparse: ClassVar[bool] = False
    # The oldest model.json format that supports the encoder. An older release would ignore its fields.
    min_model_format: ClassVar[int] = 1

    @classmethod
    @abc.abstractmethod
    def is_requested(cls, request: EncodingRequest) -> bool: ...

    @classmethod
    def create_aggregators(cls, request: EncodingRequest) -> tuple[Aggregator, ...]:
        """Return the aggregators that the pack job must run on the input columns for `from_statistics`."""
        return ()

    @classmethod
    @abc.abstractmethod
    def from_statistics(
        cls, request: EncodingRequest, statistics: TableStatistics, previous_encoders: tuple[Encoder, ...]
    ) -> Encoder | None:
        """Fit the encoder to follow `previous_encoders`. Return None if `statistics` show that it is not needed."""

    @abc.abstractmethod
    def encode(self, rows: Rows) -> Rows:
        """Return the encoded rows. Rows that cannot be encoded are dropped, and are later counted as skipped."""

    def encode_centers(self, centers: np.ndarray) -> np.ndarray:
        """Encode centers that the user has edited in a model."""
        return self.encode(Rows.from_points(centers)).points

    def decode(self, centers: np.ndarray) -> np.ndarray:
        """Return `centers` in the units that are reported to the user."""
        return centers

    def get_feature_names(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        """Return the names of the output columns, whose count may differ from that of `columns`."""
        return columns

    def get_center_column_names(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        """Return the names of the columns that `decode` returns."""
        return columns

    def describe_centers(self, centers: np.ndarray) -> dict[str, Any]:
        """Return informational model.json fields about the reported `centers`. They are never read back."""
        return {}

    def to_reported_distances(self, squared_distances: np.ndarray) -> np.ndarray:
        """Convert squared Euclidean distances to the reported units. Called only on the last encoder."""
        return np.sqrt(squared_distances)

    def to_euclidean_distance(self, distance: float) -> float:
        """Convert a reported `distance` to a Euclidean distance between features. Called only on the last encoder."""
        return distance

    @abc.abstractmethod
    def to_json_fields(self) -> dict[str, Any]:
        """Return this encoder's fields in model.json."""

    @classmethod
    @abc.abstractmethod
    def from_json_fields(cls, fields: ModelFields, columns: tuple[str, ...]) -> Encoder | None:
        """Load the encoder for the numeric `columns` from model.json. Return None if the model does not use it."""
