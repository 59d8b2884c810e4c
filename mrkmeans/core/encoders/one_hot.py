"""`--categories`: a 0/1 column for each frequent category, so that a center contains the categories' fractions.

The one-hot columns of a categorical column are multiplied by a `weight` that makes their total variance equal to that
of one numeric column. Categories are ranked by their total row weight, which does not depend on how the input is split.
"""

import dataclasses
import functools
import unicodedata
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import Aggregate, Aggregator, TableStatistics
from mrkmeans.core.encoders.column_statistics import round_weights
from mrkmeans.core.encoders.encoder import Encoder, EncodingRequest, ModelFields
from mrkmeans.core.encoders.log_transform import compute_moments_after_log, create_moment_aggregators
from mrkmeans.core.text.tokens import (
    MAX_TOKEN_COUNT_ENTRIES,
    SAMPLING_DEPTH_COUNT,
    ColumnTokenFrequencies,
    TokenFrequencies,
    TokenIndex,
)
from mrkmeans.errors import UserError
from mrkmeans.record import Record

# A category is infrequent if it is not among the MAX_CATEGORIES most frequent, or has less than
# MIN_RELATIVE_CATEGORY_FREQUENCY of the most frequent one's rows. Infrequent categories use one combined column.
MAX_CATEGORIES = 100
MIN_RELATIVE_CATEGORY_FREQUENCY = 0.02
# In a table with more rows than this, a category with a single row is infrequent too.
MAX_ROWS_FOR_SINGLETON_CATEGORIES = 100
# Up to this many infrequent categories are stored, so that `predict` can distinguish them from unseen ones.
MAX_STORED_INFREQUENT_CATEGORIES = 1000
MISSING_CATEGORY_LABEL, INFREQUENT_CATEGORY_LABEL = "(blank)", "(other)"


def format_category(category: str) -> str:
    """Return the display label of `category`. A value that equals one of the two reserved labels is quoted."""
    if category.strip("'") in (MISSING_CATEGORY_LABEL, INFREQUENT_CATEGORY_LABEL):
        return f"'{category}'"
    return category or MISSING_CATEGORY_LABEL


@dataclasses.dataclass(frozen=True)
class CategoricalColumn(Record):
    name: str
    categories: tuple[str, ...]  # most frequent first
    infrequent_categories: tuple[str, ...] | None  # None if there were too many to store
    fractions: np.ndarray  # of the training rows: one per category, and one more for any infrequent categories
    weight: float

    @classmethod
    def from_statistics(
        cls, column: str, column_index: int, statistics: TableStatistics, variance: float
    ) -> CategoricalColumn:
        """Fit the categorical column at `column_index`. A row of weight w counts as w rows."""
        counts = statistics.get_aggregate(ColumnTokenFrequencies).columns[column_index]
        weights = statistics.get_aggregate(CategoryWeights)
        if counts.min_depth:
            raise UserError(
                f"categorical column {column!r} has more than {MAX_TOKEN_COUNT_ENTRIES:,} distinct values, "
                "so it is probably an identifier. Remove it from --categories."
            )
        category_weights = weights.get_top_categories(
            column_index, counts, MAX_CATEGORIES + MAX_STORED_INFREQUENT_CATEGORIES + 1
        )
        total_weight = weights.weights[column_index].sum()
        if not category_weights:
            raise UserError(
                "every row has a missing value or weight 0, so there are no rows to cluster. Check the input."
            )
        row_weight = min(statistics.min_weight or 1, 1)
        min_weight = max(
            MIN_RELATIVE_CATEGORY_FREQUENCY * max(category_weights.values()),
            2 * row_weight if total_weight > MAX_ROWS_FOR_SINGLETON_CATEGORIES * row_weight else 0,
        )
        categories = sorted(category_weights, key=lambda category: (-category_weights[category], category))
        frequent_count = min(sum(category_weights[category] >= min_weight for category in categories), MAX_CATEGORIES)
        frequent_count += frequent_count + 1 == len(categories)  # a single infrequent category keeps its name
        frequent_weights = [category_weights[category] for category in categories[:frequent_count]]
        fractions = (
            np.array([*frequent_weights, total_weight - sum(frequent_weights)][: len(categories)]) / total_weight
        )
        infrequent = (
            tuple(categories[frequent_count:])
            if len(categories) - frequent_count <= MAX_STORED_INFREQUENT_CATEGORIES
            else None
        )
        return cls(
            column,
            tuple(categories[:frequent_count]),
            infrequent,
            fractions,
            (variance / (1 - fractions @ fractions or 1)) ** 0.5,
        )

    @property
    def category_labels(self) -> list[str]:
        return [*map(format_category, self.categories), INFREQUENT_CATEGORY_LABEL][: len(self.fractions)]

    @property
    def lookup_table(self) -> np.ndarray:
        """The features of each category, and in the last row those of an unseen one."""
        return np.vstack((np.eye(len(self.fractions)), self.fractions)) * self.weight

    def encode(self, hashes: np.ndarray) -> np.ndarray:
        """Return (n, len(fractions)) features.

        An unseen category gets the training `fractions`, as a missing numeric value gets the mean.
        """
        indices = self._token_index.find_indices(hashes)
        unseen_index = -1 - (self.infrequent_categories is None)
        return self.lookup_table[np.where(indices < 0, unseen_index, np.minimum(indices, len(self.categories)))]

    def count_rows_by_category(self, hashes: np.ndarray) -> np.ndarray:
        """Return the row counts of each frequent category, of all others, and of the unseen ones among those."""
        indices, other_index = self._token_index.find_indices(hashes), len(self.categories)
        counts = np.bincount(
            np.where(indices < 0, other_index, np.minimum(indices, other_index)), minlength=other_index + 1
        )
        return np.append(counts, 0 if self.infrequent_categories is None else np.count_nonzero(indices < 0))

    def count_unseen_categories(self, counts: TokenFrequencies) -> dict[str, int]:
        """Return the row count of each category in `counts` that did not occur in training.

        The result is empty if `infrequent_categories` is None.
        """
        known_categories = set(self.known_categories)
        row_counts = {} if self.infrequent_categories is None else counts.get_most_common(MAX_TOKEN_COUNT_ENTRIES)
        return {category: row_count for category, row_count in row_counts.items() if category not in known_categories}

    @functools.cached_property
    def _token_index(self) -> TokenIndex:
        return TokenIndex(self.known_categories)

    @property
    def known_categories(self) -> list[str]:
        """The categories in NFC, as readers return them. A stored model may contain other normal forms, or both."""
        categories = [*self.categories, *(self.infrequent_categories or ())]
        stored_categories = set(categories)
        return [
            category if (nfc := unicodedata.normalize("NFC", category)) in stored_categories else nfc
            for category in categories
        ]


@dataclasses.dataclass(frozen=True)
class OneHotEncoder(Encoder):
    """The input ends with one column of category hashes for each categorical column."""

    min_model_format = 2

    categorical_columns: tuple[CategoricalColumn, ...]

    @classmethod
    def is_requested(cls, request: EncodingRequest) -> bool:
        return bool(request.categorical_columns)

    @classmethod
    def create_aggregators(cls, request: EncodingRequest) -> tuple[Aggregator, ...]:
        moment_aggregators = create_moment_aggregators(request) if cls._has_unscaled_numeric_columns(request) else ()
        return CategoryWeightAggregator(
            len(request.numeric_columns), request.missing_policy == "skip"
        ), *moment_aggregators

    @classmethod
    def from_statistics(
        cls, request: EncodingRequest, statistics: TableStatistics, previous_encoders: tuple[Encoder, ...]
    ) -> OneHotEncoder:
        variance = 1.0
        if cls._has_unscaled_numeric_columns(request):
            variance = (
                float(np.square(compute_moments_after_log(request, statistics, previous_encoders)[1]).mean()) or 1.0
            )
        indexed_columns = enumerate(request.categorical_columns)
        return cls(
            tuple(
                CategoricalColumn.from_statistics(column, index, statistics, variance)
                for index, column in indexed_columns
            )
        )

    @staticmethod
    def _has_unscaled_numeric_columns(request: EncodingRequest) -> bool:
        return bool(request.numeric_columns) and request.options.scale == "none"

    def encode(self, rows: Rows) -> Rows:
        numeric_values, hashes = np.split(rows.points, [rows.points.shape[1] - len(self.categorical_columns)], axis=1)
        blocks = [
            column.encode(column_hashes.astype(np.int64))
            for column, column_hashes in zip(self.categorical_columns, hashes.T)
        ]
        return rows.replace_points(np.hstack([numeric_values, *blocks]))

    def encode_centers(self, centers: np.ndarray) -> np.ndarray:
        return centers * self._get_feature_weights(centers.shape[1])

    def decode(self, centers: np.ndarray) -> np.ndarray:
        return centers / self._get_feature_weights(centers.shape[1])

    def get_feature_names(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        return (
            *columns,
            *(f"{column.name}={label}" for column in self.categorical_columns for label in column.category_labels),
        )

    def get_center_column_names(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        return self.get_feature_names(columns)

    def to_json_fields(self) -> dict[str, Any]:
        def serialize_column(column: CategoricalColumn) -> dict[str, Any]:
            return {
                "column": column.name,
                "levels": column.categories,
                **({} if column.infrequent_categories is None else {"pooled": column.infrequent_categories}),
                "shares": column.fractions,
                "weight": column.weight,
            }

        return {"categories": list(map(serialize_column, self.categorical_columns))}

    @classmethod
    def from_json_fields(cls, fields: ModelFields, columns: tuple[str, ...]) -> OneHotEncoder | None:
        def load_column(column_fields: ModelFields) -> CategoricalColumn:
            categories = column_fields.get_strings("levels")
            infrequent = column_fields.get_strings("pooled") if "pooled" in column_fields else None
            fractions = column_fields.get_numbers("shares", len(categories) + (infrequent != ()))
            return CategoricalColumn(
                column_fields.get_string("column"),
                categories,
                infrequent,
                fractions,
                column_fields.get_numbers("weight", exclusive_min=0),
            )

        return cls(tuple(map(load_column, fields.get_objects("categories")))) if "categories" in fields else None

    def _get_feature_weights(self, width: int) -> np.ndarray:
        weights = np.concatenate([np.full(len(column.fractions), column.weight) for column in self.categorical_columns])
        return np.append(np.ones(width - len(weights)), weights)


@dataclasses.dataclass(frozen=True)
class CategoryWeights(Aggregate):
    hashes: tuple[np.ndarray, ...]  # for each categorical column, ascending
    weights: tuple[np.ndarray, ...]  # one for each hash

    @classmethod
    def from_columns(cls, columns: list[tuple[np.ndarray, np.ndarray]]) -> CategoryWeights:
        """Build from each column's hashes and weights, which may contain duplicates.

        The result is truncated at MAX_TOKEN_COUNT_ENTRIES categories, beyond which the fit is rejected.
        """
        grouped_columns = [(np.unique(hashes, return_inverse=True), weights) for hashes, weights in columns]
        return cls(
            tuple(unique_hashes[:MAX_TOKEN_COUNT_ENTRIES] for (unique_hashes, _), _ in grouped_columns),
            tuple(np.bincount(indices, weights)[:MAX_TOKEN_COUNT_ENTRIES] for (_, indices), weights in grouped_columns),
        )

    def merge(self, other: CategoryWeights) -> CategoryWeights:
        hashes = map(np.append, self.hashes, other.hashes, strict=False)
        weights = map(np.append, self.weights, other.weights, strict=False)
        return self.from_columns(list(zip(hashes, weights)))

    def get_top_categories(self, column_index: int, counts: TokenFrequencies, max_count: int) -> dict[str, float]:
        """Return the `max_count` categories with the largest weights in one column.

        `counts` maps their hashes to strings. Ties are broken by hash.
        """
        order = np.argsort(-self.weights[column_index], kind="stable")[:max_count]
        categories = counts.tokens.take(
            counts.keys.searchsorted(self.hashes[column_index][order] * SAMPLING_DEPTH_COUNT)
        )
        return dict(zip(categories.to_list(), self.weights[column_index][order].tolist()))


@dataclasses.dataclass(frozen=True)
class CategoryWeightAggregator(Aggregator):
    first_column_index: int  # the category hashes start at this column
    skips_missing_rows: bool  # a row with a missing numeric value is excluded from every category

    def aggregate_values(self, values: np.ndarray, weights: np.ndarray | None) -> CategoryWeights:
        weights = round_weights(weights, len(values))
        is_included = (weights > 0) & ~(self.skips_missing_rows & np.isnan(values).any(axis=1))
        return CategoryWeights.from_columns(
            [
                (hashes.astype(np.int64), weights[is_included])
                for hashes in values[is_included, self.first_column_index :].T
            ]
        )
