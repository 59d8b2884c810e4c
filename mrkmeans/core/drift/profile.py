"""Drift profiles: summaries of labeled rows. The model stores the training profile.

The compared features are a row's columns or, for sparse rows and text, a few summary values. Each feature's
distribution is stored as its mean, its standard deviation and its value counts above a few thresholds.

A training row contributed to its own center, so it is nearer to that center, and less ambiguously assigned, than a new
row would be. Leave-one-out estimates correct the training profile for this.
"""

import dataclasses
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.core.drift.statistics import DriftStatistics
from mrkmeans.core.encoders.encoder import ModelFields
from mrkmeans.core.encoders.one_hot import CategoricalColumn, OneHotEncoder
from mrkmeans.core.encoders.tf_idf import MIN_DOCUMENT_FREQUENCY, TfIdfEncoder
from mrkmeans.core.kernels.assignment import assign_points, compute_squared_errors
from mrkmeans.core.kernels.points import compute_norms, match_sparsity, to_dense
from mrkmeans.core.model import Model
from mrkmeans.core.text.tokens import (
    MAX_TOKEN_COUNT_ENTRIES,
    SAMPLING_DEPTH_COUNT,
    ColumnTokenFrequencies,
    TokenFrequencies,
    TokenIndex,
)

THRESHOLD_QUANTILES = (0.1, 0.5, 0.9)
# Quantiles miss changes in a column that is nearly all 0, and a few extreme rows. So there are also thresholds at the
# mean, and tail thresholds this many standard deviations from it.
TAIL_THRESHOLD_DEVIATIONS = 4
# A table with more columns has only quantile thresholds, which keeps its profile small relative to the centers.
MAX_TAIL_THRESHOLD_COLUMNS = 100
# Values that differ by less than this fraction may be the float32 and float64 representations of the same value.
FLOAT32_RELATIVE_TOLERANCE = 2.0**-22
# For sparse rows, this many of the most frequent columns are compared.
MAX_TRACKED_SPARSE_COLUMNS = 20
TEXT_FEATURE_NAMES = "share of empty documents", "terms per document", "share of unknown terms"
SPARSE_FEATURE_NAMES = "values per row", "length of a row"
# A row is ambiguous if this multiple of its leave-one-out shift would assign it to another cluster. The factor is above
# 1 because the other ambiguous rows shifted the center in the same direction.
AMBIGUITY_SHIFT_FACTOR = 3
# A hash that no category has, except with negligible probability.
UNSEEN_CATEGORY_HASH = 1

# The minimum and maximum (2, m) of each group of tested fractions, over the training partitions. See partitions.py.
type FractionRanges = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class ColumnDistributions:
    counts: np.ndarray  # (d,) non-missing values
    means: np.ndarray  # (d,) 0 for a column without values
    standard_deviations: np.ndarray  # (d,)
    thresholds: np.ndarray  # (d, c)
    counts_above: np.ndarray  # (d, c) values above each threshold

    @classmethod
    def from_values(cls, values: np.ndarray, thresholds: np.ndarray | None = None) -> ColumnDistributions:
        """Summarize `values` (n, d), where NaN is a missing value.

        If `thresholds` is None, choose them, and round the means and standard deviations.
        """
        columns = np.array(values.T, np.float64, order="C")
        is_present = ~np.isnan(columns)
        counts = is_present.sum(axis=1)
        min_values, max_values = (ufunc.reduce(columns, axis=1, initial=np.nan) for ufunc in (np.fmin, np.fmax))
        means = columns.sum(axis=1, where=is_present) / np.maximum(counts, 1)
        means = np.nan_to_num(means.clip(min_values, max_values))  # rounding could move a constant's mean off its value
        deviations = np.sqrt(np.square(columns - means[:, None]).sum(axis=1, where=is_present) / np.maximum(counts, 1))
        if thresholds is None:
            columns.sort()
            thresholds = _choose_thresholds(columns, counts, means, deviations)
            steps = np.maximum(deviations / 1000, np.abs(means) * 1e-12)
            means, deviations = _round_to_steps(means, steps), _round_to_steps(deviations, steps)
        counts_above = np.column_stack(
            [(columns > column_thresholds[:, None]).sum(axis=1) for column_thresholds in thresholds.T]
        )
        return cls(counts, means, deviations, thresholds, counts_above)

    @classmethod
    def from_json_fields(cls, fields: ModelFields, d: int) -> ColumnDistributions:
        shape = d, len(THRESHOLD_QUANTILES) + 3 * (d <= MAX_TAIL_THRESHOLD_COLUMNS)
        counts, counts_above = (
            fields.get_numbers("counts", d, exclusive_min=-1),
            fields.get_numbers("above", *shape, exclusive_min=-1),
        )
        if (counts_above > counts[:, None]).any():
            raise ValueError(
                f"`above` exceeds `counts` at index {(counts_above > counts[:, None]).any(axis=1).argmax()}"
            )
        moments = fields.get_numbers("means", d), fields.get_numbers("deviations", d)
        return cls(counts.astype(np.int64), *moments, fields.get_numbers("cuts", *shape), counts_above.astype(np.int64))


def _choose_thresholds(
    sorted_columns: np.ndarray, counts: np.ndarray, means: np.ndarray, deviations: np.ndarray
) -> np.ndarray:
    """Return (d, c) rounded thresholds between the values of `sorted_columns`, so that none reveals a row's value."""
    column_indices = np.arange(len(sorted_columns))
    sorted_columns = sorted_columns if sorted_columns.shape[1] else np.full((len(sorted_columns), 1), np.nan)
    tail_offsets = np.maximum(
        TAIL_THRESHOLD_DEVIATIONS * deviations,
        np.where(means == 0, FLOAT32_RELATIVE_TOLERANCE, np.abs(means) * FLOAT32_RELATIVE_TOLERANCE),
    )
    tail_thresholds = [_round_to_steps(means + sign * tail_offsets, tail_offsets / 10) for sign in (-1, 1)]

    def choose_gap_thresholds(values: np.ndarray) -> np.ndarray:
        """Return a threshold in the gap above each value or, for the maximum, below it.

        A constant column has no gap, and gets its upper tail threshold.
        """
        indices = (sorted_columns <= values[:, None]).sum(axis=1)
        if (is_maximum := indices == counts).any():
            indices[is_maximum] = (sorted_columns[is_maximum] < values[is_maximum, None]).sum(axis=1)
        low, high = sorted_columns[column_indices, indices - 1], sorted_columns[column_indices, indices]
        return np.where(indices > 0, _round_to_steps((low + high) / 2, (high - low) / 2), tail_thresholds[1])

    thresholds = [
        choose_gap_thresholds(sorted_columns[column_indices, (quantile * (counts - 1)).astype(np.intp)])
        for quantile in THRESHOLD_QUANTILES
    ]
    return np.column_stack(
        thresholds
        if len(sorted_columns) > MAX_TAIL_THRESHOLD_COLUMNS
        else [*thresholds, choose_gap_thresholds(means), *tail_thresholds]
    )


def _round_to_steps(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Round each value to the largest power of ten that does not exceed its step."""
    decimals = -np.floor(np.log10(np.where(steps > 0, steps, 1))).astype(int)
    return np.array(list(map(round, values.tolist(), decimals.tolist(), strict=False)), float) + 0


def get_drift_feature_names(
    model: Model, columns: tuple[str, ...], tracked_columns: tuple[int, ...]
) -> tuple[str, ...]:
    if model.encoding.text_column is not None:
        return TEXT_FEATURE_NAMES
    if isinstance(model.centers, np.ndarray):
        return columns
    return (*SPARSE_FEATURE_NAMES, *(f"{columns[0]}[{index}]" for index in tracked_columns))


def select_tracked_columns(model: Model, points: Any) -> tuple[int, ...]:
    """Return the columns to track in sparse rows. Dense rows and text have none."""
    if isinstance(model.centers, np.ndarray) or model.encoding.text_column is not None:
        return ()
    column_indices, counts = np.unique(match_sparsity(model.centers, points).column_indices, return_counts=True)
    return tuple(np.sort(column_indices[np.argsort(-counts, kind="stable")[:MAX_TRACKED_SPARSE_COLUMNS]]).tolist())


def compute_drift_features(
    model: Model, points: Any, tracked_columns: tuple[int, ...], training_row_count: int = 0
) -> np.ndarray:
    """Return (n, features) from unencoded `points`. For training rows, pass their total as `training_row_count`."""
    if text_encoder := model.encoding.find_encoder(TfIdfEncoder):
        return _compute_text_features(text_encoder, points, training_row_count)
    if isinstance(model.centers, np.ndarray):
        return to_dense(points)[:, : points.shape[1] - len(model.encoding.categorical_columns)]
    rows = match_sparsity(model.centers, points)
    values = np.column_stack((rows.nonzero_counts, compute_norms(rows), np.zeros((len(rows), len(tracked_columns)))))
    is_tracked = np.isin(rows.column_indices, tracked_columns)
    feature_indices = len(SPARSE_FEATURE_NAMES) + np.searchsorted(tracked_columns, rows.column_indices[is_tracked])
    values[rows.repeat_per_nonzero(np.arange(len(rows)))[is_tracked], feature_indices] = rows.values[is_tracked]
    values[np.isnan(values).any(axis=1)] = np.nan
    return values


def _compute_text_features(text_encoder: TfIdfEncoder, terms: Any, training_row_count: int) -> np.ndarray:
    term_indices = TokenIndex(text_encoder.terms).find_indices(terms.column_indices)
    is_unknown = term_indices < 0
    if training_row_count:  # a term that is in the vocabulary only due to this document would be unknown in a new one
        document_frequencies = (1 + training_row_count) / np.exp(text_encoder.idf - 1) - 1
        is_unknown |= document_frequencies[term_indices] < MIN_DOCUMENT_FREQUENCY + 0.5
    term_counts = np.where(terms.nonzero_counts > 0, terms.nonzero_counts, np.nan)
    return np.column_stack(
        (terms.nonzero_counts == 0, term_counts, terms.sum_per_row(is_unknown.astype(float)) / term_counts)
    )


def estimate_leave_one_out(
    labels: np.ndarray,
    squared_distances: np.ndarray,
    second_squared_distances: np.ndarray,
    sizes: np.ndarray,
    is_spherical: bool,
    is_known_ambiguous: np.ndarray | bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the leave-one-out squared distances of sampled rows, and (k,) estimated counts of ambiguous rows.

    `squared_distances` is to the nearest center, and `second_squared_distances` to the second-nearest.
    `sizes` counts all rows, not only the sample. `is_known_ambiguous` marks rows already known to be ambiguous.
    """
    k, cluster_sizes = len(sizes), np.maximum(sizes[labels], 2)
    sample_counts = np.bincount(labels, minlength=k)
    if is_spherical:  # the center is the direction of the rows' sum, from which this row is subtracted
        cosines, sines = (
            1 - squared_distances / 2,
            np.sqrt(np.maximum(squared_distances * (1 - squared_distances / 4), 0)),
        )
        sum_norms = cluster_sizes * np.bincount(labels, cosines, k)[labels] / sample_counts[labels]
        leave_one_out_distances = (2 * np.sin(np.arctan2(sum_norms * sines, sum_norms * cosines - 1) / 2)) ** 2
    else:
        leave_one_out_distances = squared_distances * (cluster_sizes / (cluster_sizes - 1)) ** 2
    if k > 1:
        leave_one_out_distances = np.where(sizes[labels] > 1, leave_one_out_distances, second_squared_distances)
    is_ambiguous = is_known_ambiguous | (
        squared_distances + AMBIGUITY_SHIFT_FACTOR * (leave_one_out_distances - squared_distances)
        > second_squared_distances
    )
    ambiguous_fractions = np.bincount(labels, is_ambiguous, k) / np.maximum(sample_counts, 1)
    ambiguous_fractions[sample_counts == 0] = is_ambiguous.sum() / max(len(labels), 1)
    return np.maximum(np.minimum(leave_one_out_distances, second_squared_distances), squared_distances), np.rint(
        ambiguous_fractions * sizes
    ).astype(np.int64)


@dataclasses.dataclass(frozen=True)
class DriftProfile:
    """Every row counts once, regardless of its weight. The distributions describe the sample in DriftStatistics."""

    row_count: int
    missing_counts: np.ndarray  # for each numeric column
    tracked_columns: tuple[int, ...]  # the columns of sparse rows that are among the features
    feature_distributions: ColumnDistributions | None  # None if only categories are clustered
    # One column: the distance to the nearest center. None for DBSCAN, which does not label by that distance.
    distance_distribution: ColumnDistributions | None
    ambiguous_counts: np.ndarray  # (k,) from `estimate_leave_one_out`; all 0 for new rows
    # For each categorical column: the row counts of each frequent category, of all others, and of unseen ones.
    category_counts: tuple[np.ndarray, ...]
    ranges: FractionRanges = dataclasses.field(default_factory=dict)

    def to_json_fields(self) -> dict[str, Any]:
        fields = {
            "rows": self.row_count,
            "blanks": self.missing_counts,
            "watched": self.tracked_columns,
            "columns": self.feature_distributions and _serialize_distributions(self.feature_distributions),
            "distances": self.distance_distribution and _serialize_distributions(self.distance_distribution),
            "doubtful": self.ambiguous_counts,
            "levels": [{"rows": counts} for counts in self.category_counts],
            "ranges": self.ranges or None,
        }
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def from_json_fields(cls, fields: Any, model: Model, columns: tuple[str, ...]) -> DriftProfile | None:
        """Load the profile.

        Return None if centers were added or removed manually, since it then describes another model.
        """

        def get_counts(parent_fields: ModelFields, name: str, length: int) -> np.ndarray:
            counts = parent_fields.get_numbers(name, length, exclusive_min=-1) if length else np.zeros(0)
            if (counts > row_count).any():
                raise ValueError(f"`{name}` exceeds `rows`: {counts.max():,.0f} > {row_count:,}")
            return counts.astype(np.int64)

        if len(fields["doubtful"]) != len(model.centers):
            return None
        row_count, categorical_columns = (
            int(fields.get_numbers("rows", exclusive_min=0)),
            get_categorical_columns(model),
        )
        tracked_columns = tuple(sorted(map(int, fields["watched"])))
        d = len(get_drift_feature_names(model, columns, tracked_columns))
        profile = cls(
            row_count,
            get_counts(fields, "blanks", len(columns)),
            tracked_columns,
            ColumnDistributions.from_json_fields(fields.get_object("columns"), d) if d else None,
            None if model.density else ColumnDistributions.from_json_fields(fields.get_object("distances"), 1),
            get_counts(fields, "doubtful", len(model.centers)),
            tuple(
                get_counts(fields.get_objects("levels")[i], "rows", len(column.categories) + 2)
                for i, column in enumerate(categorical_columns)
            ),
        )
        return dataclasses.replace(profile, ranges=profile._parse_ranges(fields)) if "ranges" in fields else profile

    def _parse_ranges(self, fields: ModelFields) -> FractionRanges:
        tested_values = {
            "missing": self.missing_counts,
            "columns": self.feature_distributions and self.feature_distributions.thresholds,
            "distances": self.distance_distribution and self.distance_distribution.thresholds,
            "clusters": self.ambiguous_counts,
        } | {f"categories_{index}": counts for index, counts in enumerate(self.category_counts)}
        ranges = fields.get_object("ranges")
        return {
            name: ranges.get_numbers(name, 2, np.size(values)).clip(0, 1)
            for name, values in tested_values.items()
            if name in ranges
        }


def _serialize_distributions(distributions: ColumnDistributions) -> dict[str, np.ndarray]:
    return {
        "counts": distributions.counts,
        "means": distributions.means,
        "deviations": distributions.standard_deviations,
        "cuts": distributions.thresholds,
        "above": distributions.counts_above,
    }


def get_categorical_columns(model: Model) -> tuple[CategoricalColumn, ...]:
    return encoder.categorical_columns if (encoder := model.encoding.find_encoder(OneHotEncoder)) else ()


def build_training_profile(
    model: Model, sizes: np.ndarray, drift_statistics: DriftStatistics, statistics: TableStatistics
) -> DriftProfile | None:
    """Return the profile of the training rows, or None if so many were rejected that the sample is empty."""
    if not drift_statistics.sample_parts:
        return None
    sample = Rows.concatenate(drift_statistics.sample_parts).sort_by_row_index()
    tracked_columns = select_tracked_columns(model, sample.points)
    values = compute_drift_features(model, sample.points, tracked_columns, drift_statistics.row_count)
    feature_distributions = ColumnDistributions.from_values(values) if values.shape[1] else None
    if model.density:
        # In another sample a border row might be noise, and so might a cluster whose size is near `min_rows`.
        distance_distribution, ambiguous_counts = (
            None,
            np.minimum(sizes - model.density.core_counts + model.density.min_rows, sizes),
        )
    else:
        labels, squared_distances, second_squared_distances = assign_sample_rows(model, sample)
        is_known_ambiguous = (
            labels != assign_sample_rows(model, _mask_singleton_categories(sample, statistics))[0]
            if get_categorical_columns(model)
            else False
        )
        squared_distances, ambiguous_counts = estimate_leave_one_out(
            labels, squared_distances, second_squared_distances, sizes, model.encoding.has_unit_norm, is_known_ambiguous
        )
        distance_distribution = ColumnDistributions.from_values(
            model.encoding.to_reported_distances(squared_distances)[:, None]
        )
    return DriftProfile(
        drift_statistics.row_count,
        drift_statistics.missing_counts,
        tracked_columns,
        feature_distributions,
        distance_distribution,
        ambiguous_counts,
        _count_category_rows(model, statistics, 1),
    )


def build_current_profile(
    model: Model, baseline: DriftProfile, drift_statistics: DriftStatistics, statistics: TableStatistics
) -> tuple[DriftProfile, np.ndarray]:
    """Return the profile of new rows at the `baseline` thresholds.

    Also return, for each distance threshold, the cluster with the most rows above it.
    """
    sample = Rows.concatenate(drift_statistics.sample_parts).sort_by_row_index()
    distance_distribution, distant_row_clusters = None, np.zeros(0)
    if baseline.distance_distribution:
        labels, squared_distances, _ = assign_sample_rows(model, sample)
        distances = model.encoding.to_reported_distances(squared_distances)
        distant_row_clusters = np.array(
            [
                np.bincount(labels[distances > threshold], minlength=1).argmax()
                for threshold in baseline.distance_distribution.thresholds[0]
            ]
        )
        distance_distribution = ColumnDistributions.from_values(
            distances[:, None], baseline.distance_distribution.thresholds
        )
    feature_distributions = baseline.feature_distributions and ColumnDistributions.from_values(
        compute_drift_features(model, sample.points, baseline.tracked_columns),
        baseline.feature_distributions.thresholds,
    )
    # A missing value in a sparse row applies to the entire row, so sparse and dense rows may count different columns.
    has_same_columns = len(drift_statistics.missing_counts) == len(baseline.missing_counts)
    missing_counts = (
        drift_statistics.missing_counts
        if has_same_columns
        else np.full(len(baseline.missing_counts), drift_statistics.missing_counts.max(initial=0))
    )
    category_counts = _count_category_rows(model, statistics, 0)
    return DriftProfile(
        drift_statistics.row_count,
        missing_counts,
        baseline.tracked_columns,
        feature_distributions,
        distance_distribution,
        0 * baseline.ambiguous_counts,
        category_counts,
    ), distant_row_clusters


def assign_sample_rows(model: Model, sample: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the labels, and the squared distances to the two nearest centers, of the rows that can be labeled."""
    points = model.encoding.encode(sample, True).points
    if not len(points):
        return np.zeros(0, np.intp), np.zeros(0), np.zeros(0)
    centers = match_sparsity(points, model.centers)
    assignment = assign_points(points, centers)
    return assignment.labels, compute_squared_errors(points, centers, assignment.labels), assignment.second_distances**2


def _mask_singleton_categories(sample: Rows, statistics: TableStatistics) -> Rows:
    """Replace each category that only one training row has with an unseen one, which is encoded differently."""
    points, columns = sample.points.copy(), statistics.get_aggregate(ColumnTokenFrequencies).columns
    for hashes, counts in zip(points.T[-len(columns) :], columns):
        hashes[np.isin(hashes, counts.keys[counts.counts == 1] // SAMPLING_DEPTH_COUNT)] = UNSEEN_CATEGORY_HASH
    return sample.replace_points(points)


def _count_category_rows(model: Model, statistics: TableStatistics, held_out_count: int) -> tuple[np.ndarray, ...]:
    """Return `DriftProfile.category_counts`.

    `held_out_count` is 1 for training rows: a category that only one of them has would be unseen if that row were new.
    """

    def count_rows(column: CategoricalColumn, counts: TokenFrequencies) -> np.ndarray:
        row_counts, unseen_categories = (
            counts.get_most_common(MAX_TOKEN_COUNT_ENTRIES),
            column.count_unseen_categories(counts),
        )
        frequent_counts = [
            row_counts.get(category, 0) for category in column.known_categories[: len(column.categories)]
        ]
        unseen_count = sum(
            count for category, count in row_counts.items() if category in unseen_categories or count <= held_out_count
        )
        return np.array([*frequent_counts, int(counts.row_counts_by_depth.sum()) - sum(frequent_counts), unseen_count])

    categorical_columns = get_categorical_columns(model)
    if not categorical_columns:
        return ()
    return tuple(
        map(count_rows, categorical_columns, statistics.get_aggregate(ColumnTokenFrequencies).columns, strict=False)
    )
