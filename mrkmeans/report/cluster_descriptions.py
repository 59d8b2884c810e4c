"""Cluster descriptions: per-column means in input units, generated names, and category distributions."""

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.drift.statistics import ClusterCategoryCounts
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.encoders.geo import GeoEncoder
from mrkmeans.core.encoders.log_transform import get_log_column_indices
from mrkmeans.core.encoders.one_hot import OneHotEncoder, format_category
from mrkmeans.core.encoders.tf_idf import TOP_TERM_COUNT, TfIdfEncoder
from mrkmeans.drivers.fit import FitOutput
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.report.formatting import format_number, format_percent, truncate_text

# Column types. A binary column is 0 or 1, a category column is one one-hot column, and a direction column belongs to
# rows that were normalized to unit length, so it has no input units.
NUMERIC_COLUMN, YEAR_COLUMN, BINARY_COLUMN, CATEGORY_COLUMN, DIRECTION_COLUMN = (
    "amount",
    "year",
    "flag",
    "level",
    "direction",
)
MIN_YEAR_VALUE, MAX_YEAR_VALUE = 1800, 2100
# At least this many columns whose names differ only by a number are a vector's dimensions, and are not described.
MIN_VECTOR_COLUMNS = 32
# Values with a relative difference below this are equal up to rounding error.
CONSTANT_COLUMN_TOLERANCE = 1e-9
# A value gets enough digits to show a tenth of its column's standard deviation, within these bounds.
MIN_DISPLAY_DIGITS, MAX_DISPLAY_DIGITS = 3, 12
# Grades of a cluster mean's absolute z-score. A column is distinctive if that is at least SMALL_Z_SCORE.
SMALL_Z_SCORE, MEDIUM_Z_SCORE, EXTREME_Z_SCORE = 0.25, 0.5, 2.0
MAX_DISTINCTIVE_COLUMNS = 6
# A name has this many columns or terms, and up to MAX_NAME_PHRASES if that is needed to make it unique.
NAME_COLUMN_COUNT, NAME_TERM_COUNT, MAX_NAME_PHRASES = 2, 3, 4
# A category or a cluster with fewer rows could identify a person.
MIN_ANONYMOUS_ROWS = 5
# A cluster without a column profile is named after its majority category if that category's fraction in the cluster
# exceeds its overall fraction by more than this.
MIN_CATEGORY_EXCESS_FRACTION = 0.15


@dataclasses.dataclass(frozen=True)
class ProfileColumn:
    center_index: int  # the index among the centers' columns
    name: str
    column_type: str
    significant_digits: int
    source_column: str = ""  # the input column of a category

    def format_mean(self, value: float) -> str:
        """Format a mean of this column."""
        return (
            format_percent(value) if self.column_type in (BINARY_COLUMN, CATEGORY_COLUMN) else self.format_value(value)
        )

    def format_value(self, value: float) -> str:
        """Format a single row's value."""
        if self.column_type == YEAR_COLUMN:
            return f"{value:.0f}"
        return format_number(round(value, 2) if self.column_type == BINARY_COLUMN else value, self.significant_digits)


@dataclasses.dataclass(frozen=True)
class ClusterProfile:
    """Statistics of the m informative columns, which exclude constant columns and a vector's dimensions."""

    columns: list[ProfileColumn]
    means: np.ndarray  # (k, m)
    overall_means: np.ndarray  # (m,)
    z_scores: np.ndarray  # (k, m) relative to the overall mean, in standard deviations of the features
    ranked_indices: np.ndarray  # (m,) indices into `columns`, by descending fraction of explained variance
    sample_values: np.ndarray  # (n, m) the sampled rows

    def format_mean(self, cluster: int | None, index: int) -> str:
        """Format the mean of column `index` in `cluster`, or over all rows if `cluster` is None."""
        if self.columns[index].column_type == DIRECTION_COLUMN:
            return "0" if cluster is None else f"{self.z_scores[cluster, index]:+.1f}σ"
        return self.columns[index].format_mean(
            self.overall_means[index] if cluster is None else self.means[cluster, index]
        )


def build_cluster_profile(
    result: FitResult, means: np.ndarray, weights: np.ndarray, rows: Rows, label_sample: Callable[[], Rows]
) -> ClusterProfile | None:
    """Return the profile, or None if no column is informative.

    `means` (k, d) and the labeled `rows` are in feature space. `label_sample` returns more labeled rows, from which the
    arithmetic means of the --log columns are estimated.
    """
    encoding, names = result.model.encoding, result.center_names
    if (
        result.is_sparse
        or encoding.find_encoder(GeoEncoder)
        or not (is_non_vector := _find_non_vector_columns(result)).any()
    ):
        return None
    overall_means = np.average(means, axis=0, weights=weights)
    between_variances = np.average(np.square(means - overall_means), axis=0, weights=weights)
    within_variances = np.average(np.square(rows.points - means[rows.labels]), axis=0, weights=rows.weights)
    deviations = np.sqrt(between_variances + within_variances)
    is_varying = (np.ptp(rows.points, axis=0) > 0) | (
        np.ptp(means[weights > 0], axis=0) > CONSTANT_COLUMN_TOLERANCE * np.abs(overall_means)
    )
    indices = np.flatnonzero(is_non_vector & is_varying & (deviations > 0))
    if not len(indices):
        return None
    values, decoded_means = encoding.decode(rows.points), encoding.decode(np.vstack((means, overall_means)))
    if (log_indices := list(get_log_column_indices(encoding.encoders))) and not encoding.has_unit_norm:
        decoded_means[:, log_indices] = _estimate_means(
            label_sample(), encoding, log_indices, decoded_means[:, log_indices]
        )
    column_types, digits = (
        _infer_column_types(result, values, decoded_means),
        _choose_significant_digits(values, decoded_means),
    )
    one_hot_encoder = encoding.find_encoder(OneHotEncoder)
    source_columns = [""] * len(result.columns) + [
        column.name
        for column in (one_hot_encoder.categorical_columns if one_hot_encoder else ())
        for _ in column.fractions
    ]
    return ClusterProfile(
        [
            ProfileColumn(j, truncate_text(names[j]), column_types[j], int(digits[j]), source_columns[j])
            for j in indices.tolist()
        ],
        decoded_means[:-1, indices],
        decoded_means[-1, indices],
        (means - overall_means)[:, indices] / deviations[indices],
        np.argsort(-np.round(between_variances[indices] / np.square(deviations[indices]), 6), kind="stable"),
        values[:, indices],
    )


def _estimate_means(rows: Rows, encoding: Encoding, indices: list[int], defaults: np.ndarray) -> np.ndarray:
    """Return (k + 1, len(indices)) means in input units: one row per cluster, and then the overall mean.

    A cluster that has no row in `rows` keeps its entry in `defaults`.
    """
    k = len(defaults) - 1
    rows = rows.take(rows.labels < k)
    columns = np.column_stack([encoding.decode(rows.points)[:, indices], np.ones(len(rows))])
    sums = np.column_stack([np.bincount(rows.labels, column * rows.effective_weights, k) for column in columns.T])
    sums = np.vstack((sums, sums.sum(axis=0)))
    return np.divide(sums[:, :-1], sums[:, -1:], out=defaults.copy(), where=sums[:, -1:] > 0)


def _find_non_vector_columns(result: FitResult) -> np.ndarray:
    """Return a (d,) mask of the centers' columns that are not dimensions of a vector."""
    prefixes = [re.sub(r"\d+\]?$", "", name) for name in result.columns]
    counts = collections.Counter(prefixes)
    category_count = len(result.center_names) - len(prefixes)
    return np.array([counts[prefix] < MIN_VECTOR_COLUMNS for prefix in prefixes] + [True] * category_count)


def _infer_column_types(result: FitResult, values: np.ndarray, means: np.ndarray) -> list[str]:
    encoding, numeric_count = result.model.encoding, len(result.columns)
    if encoding.has_unit_norm:
        return [DIRECTION_COLUMN] * values.shape[1]
    values, means = values[:, :numeric_count], means[:, :numeric_count]
    rounded_values = np.round(values)
    is_integer = np.abs(values - rounded_values) < 1e-6
    is_imputed = (
        np.zeros_like(is_integer) if encoding.fill_values is None else np.isclose(values, encoding.fill_values, 1e-6, 0)
    )

    def has_integers_between(min_value: int, max_value: int) -> np.ndarray:
        is_in_range = (is_integer & (rounded_values >= min_value) & (rounded_values <= max_value) | is_imputed).all(
            axis=0
        )
        return is_in_range & (means.min(axis=0) > min_value - 1e-6) & (means.max(axis=0) < max_value + 1e-6)

    binary_mask, year_mask = has_integers_between(0, 1), has_integers_between(MIN_YEAR_VALUE, MAX_YEAR_VALUE)
    binary_mask[list(get_log_column_indices(encoding.encoders))] = False  # a mean of logarithms is not a fraction
    column_types = [
        BINARY_COLUMN if is_binary else YEAR_COLUMN if is_year else NUMERIC_COLUMN
        for is_binary, is_year in zip(binary_mask, year_mask)
    ]
    return column_types + [CATEGORY_COLUMN] * (len(result.center_names) - numeric_count)


def _choose_significant_digits(values: np.ndarray, means: np.ndarray) -> np.ndarray:
    spread = np.maximum(values.std(axis=0), np.ptp(means, axis=0))
    ratios = np.abs(means).max(axis=0) / np.where(spread > 0, spread, np.inf)
    return np.clip(np.ceil(np.log10(np.maximum(ratios, 1))) + 2, MIN_DISPLAY_DIGITS, MAX_DISPLAY_DIGITS)


@dataclasses.dataclass(frozen=True)
class CategoryDistribution:
    """The distribution of a passthrough column's categories in each cluster."""

    column: str
    categories: list[str]
    fractions: np.ndarray  # (k, categories); 0 for a cluster with fewer than MIN_ANONYMOUS_ROWS rows
    overall_fractions: np.ndarray  # (categories,)


@dataclasses.dataclass(frozen=True)
class ClusterDescription:
    name: str
    distinctive_columns: Sequence[int] = ()  # indices into the profile's columns, by descending absolute z-score
    terms: Sequence[str] = ()  # the top terms of text, or the largest columns of sparse rows


def build_category_distributions(
    category_counts: Sequence[ClusterCategoryCounts], k: int
) -> list[CategoryDistribution]:
    """Return the distributions of the counted columns, without the categories that could identify people."""
    distributions = []
    for counts in category_counts:
        row_counts = counts.to_matrix(k)[:k]
        totals = row_counts.sum(axis=0)
        frequent_indices = [i for i in np.argsort(-totals, kind="stable").tolist() if totals[i] >= MIN_ANONYMOUS_ROWS]
        if frequent_indices and len(counts.categories) > 1:
            category_labels = [truncate_text(format_category(counts.categories[i])) for i in frequent_indices]
            sizes = row_counts.sum(axis=1, keepdims=True)
            fractions = row_counts[:, frequent_indices] / np.where(sizes >= MIN_ANONYMOUS_ROWS, sizes, np.inf)
            distributions.append(
                CategoryDistribution(
                    truncate_text(counts.column), category_labels, fractions, totals[frequent_indices] / totals.sum()
                )
            )
    return distributions


def describe_clusters(
    fit_output: FitOutput[Any],
    profile: ClusterProfile | None,
    distributions: Sequence[CategoryDistribution],
    max_clusters: int,
) -> list[ClusterDescription]:
    """Return the descriptions of the first `max_clusters` clusters."""
    result = fit_output.result
    encoding, centers = result.model.encoding, result.centers[:max_clusters]
    if geo_encoder := encoding.find_encoder(GeoEncoder):
        return [
            ClusterDescription(f"Around {_format_coordinates(*center[:: 1 if geo_encoder.is_latitude_first else -1])}")
            for center in centers
        ]
    if text_encoder := encoding.find_encoder(TfIdfEncoder):
        terms = [
            [truncate_text(term) for term in cluster_terms] for cluster_terms in text_encoder.get_top_terms(centers)
        ]
        return [
            ClusterDescription(name or "No terms", terms=cluster_terms)
            for name, cluster_terms in zip(_build_cluster_names(terms, NAME_TERM_COUNT), terms)
        ]
    clusters = range(len(centers))
    if result.is_sparse:
        terms = [_find_largest_columns(centers[cluster : cluster + 1]) for cluster in clusters]
        names = [
            f"Largest in columns {name}" if name else "All zeros"
            for name in _build_cluster_names(terms, NAME_TERM_COUNT)
        ]
        return [ClusterDescription(name, terms=cluster_terms) for name, cluster_terms in zip(names, terms)]
    if profile is None:
        exemplar_names = {
            example.cluster: f"Like row {example.row_index}" for example in reversed(fit_output.exemplars)
        }
        return [
            ClusterDescription(
                _describe_dominant_category(distributions, cluster) or exemplar_names.get(cluster, f"Cluster {cluster}")
            )
            for cluster in clusters
        ]
    distinctive_columns = [_find_distinctive_columns(profile.z_scores[cluster]) for cluster in clusters]
    names = _build_cluster_names(
        [
            [
                _describe_column(profile, cluster, index)
                for index in _select_name_columns(profile, cluster, distinctive_columns[cluster])
            ]
            for cluster in clusters
        ],
        NAME_COLUMN_COUNT,
    )
    return [
        ClusterDescription(name[:1].upper() + name[1:] or "Near the average", indices)
        for name, indices in zip(names, distinctive_columns)
    ]


def _find_distinctive_columns(z_scores: np.ndarray) -> list[int]:
    magnitudes = np.round(np.abs(z_scores), 6)
    return [
        index
        for index in np.argsort(-magnitudes, kind="stable")[:MAX_DISTINCTIVE_COLUMNS].tolist()
        if magnitudes[index] >= SMALL_Z_SCORE
    ]


def _select_name_columns(profile: ClusterProfile, cluster: int, indices: Sequence[int]) -> list[int]:
    """Return `indices` with one category per input column: a frequent one if any, which implies the rest."""
    groups = collections.defaultdict(list)
    for index in indices:
        groups[profile.columns[index].source_column or index].append(index)
    return [max(group, key=lambda index: profile.z_scores[cluster, index] > 0) for group in groups.values()][
        :MAX_NAME_PHRASES
    ]


def _describe_column(profile: ClusterProfile, cluster: int, index: int) -> str:
    column, z_score, mean = profile.columns[index], profile.z_scores[cluster, index], profile.means[cluster, index]
    if column.column_type in (BINARY_COLUMN, CATEGORY_COLUMN):
        high_adverb = "all" if format_percent(mean) == "100%" else "mostly" if mean > 0.5 else "more often"
        low_adverb = "never" if format_percent(mean) == "0%" else "rarely" if mean < 0.2 else "less often"
        return f"{high_adverb if z_score > 0 else low_adverb} {column.name}"
    if column.column_type == YEAR_COLUMN:
        return f"{'later' if z_score > 0 else 'earlier'} {column.name}"
    adverb = "very " if abs(z_score) >= EXTREME_Z_SCORE else "" if abs(z_score) >= MEDIUM_Z_SCORE else "somewhat "
    return f"{adverb}{'high' if z_score > 0 else 'low'} {column.name}"


def _build_cluster_names(phrases: Sequence[Sequence[str]], min_length: int) -> list[str]:
    """Join each cluster's first `min_length` phrases, adding more where two clusters would have the same name."""
    lengths = [min_length] * len(phrases)
    for _ in range(min_length, MAX_NAME_PHRASES):
        names = [frozenset(cluster_phrases[:count]) for cluster_phrases, count in zip(phrases, lengths)]
        name_counts = collections.Counter(names)
        lengths = [count + (name_counts[name] > 1) for name, count in zip(names, lengths)]
    return [", ".join(cluster_phrases[:count]) for cluster_phrases, count in zip(phrases, lengths)]


def _find_largest_columns(center: Any) -> list[str]:
    return [
        str(column_index)
        for column_index in center.column_indices[np.argsort(-np.abs(center.values), kind="stable")[:TOP_TERM_COUNT]]
    ]


def _describe_dominant_category(distributions: Sequence[CategoryDistribution], cluster: int) -> str | None:
    for distribution in distributions:
        index = int(distribution.fractions[cluster].argmax())
        if distribution.fractions[cluster, index] > max(
            0.5, distribution.overall_fractions[index] + MIN_CATEGORY_EXCESS_FRACTION
        ):
            return f"Mostly {distribution.column}={distribution.categories[index]}"
    return None


def _format_coordinates(latitude: float, longitude: float) -> str:
    longitude = (longitude + 180) % 360 - 180
    return f"{abs(latitude):.3f}°{'S' if latitude < 0 else 'N'}, {abs(longitude):.3f}°{'W' if longitude < 0 else 'E'}"
