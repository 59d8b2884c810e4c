"""Drift detection: the changes between the training rows (baseline) and new rows (current).

Every check uses one test: whether a fraction of the current rows differs from the same fraction of the baseline rows.
Fractions assume nothing about a distribution's shape, so heavy tails and rare binary values need no special case.
A change is reported only if it is statistically significant and has a large effect size.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import ArrayLike

from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.core.drift.profile import (
    TEXT_FEATURE_NAMES,
    ColumnDistributions,
    DriftProfile,
    FractionRanges,
    build_current_profile,
    get_categorical_columns,
    get_drift_feature_names,
)
from mrkmeans.core.drift.statistics import DriftStatistics
from mrkmeans.core.encoders.one_hot import MISSING_CATEGORY_LABEL
from mrkmeans.core.kernels.points import estimate_values_per_row
from mrkmeans.core.model import Model
from mrkmeans.errors import UserError
from mrkmeans.options.commands import DEFAULT_DRIFT_THRESHOLD

# The approximate upper bound on the probability of any false positive. The bound in `is_significant_difference` is
# loose, so the actual rate is far lower.
DRIFT_SIGNIFICANCE_LEVEL = 0.05
# With many clusters every fraction is small, so growing or shrinking by this factor also counts as a change. A
# threshold above the default disables this rule.
MIN_CLUSTER_SIZE_CHANGE_FACTOR = 3
# A fit may give a few outliers their own cluster, so this many of a cluster's rows are not expected to recur.
MAX_SPURIOUS_ROWS = 3
# Leave-one-out estimates do not remove the bias from optimizing the cluster assignment. To correct it, the fractions
# of distant rows are increased by an effect size of this × √(clusters / training rows). benchmarks/drift.py checks that
# this is sufficient.
OVERFITTING_CORRECTION_FACTOR = 1.5


def compute_cohens_h(baseline: ArrayLike, current: ArrayLike) -> np.ndarray:
    """Return Cohen's h between two fractions, which is positive for an increase."""
    return 2 * (np.arcsin(np.sqrt(current)) - np.arcsin(np.sqrt(baseline)))


def add_effect_size(fractions: ArrayLike, effect_size: float) -> np.ndarray:
    """Return `fractions` increased by `effect_size`, in units of Cohen's h."""
    return np.sin(np.minimum(np.arcsin(np.sqrt(fractions)) + effect_size / 2, np.pi / 2)) ** 2


def compute_fraction(count: ArrayLike, total: ArrayLike) -> np.ndarray:
    return np.divide(count, np.maximum(total, 1))


def is_significant_difference(
    baseline: np.ndarray, baseline_count: ArrayLike, current: np.ndarray, current_count: ArrayLike, test_count: int
) -> np.ndarray:
    """Return whether the fractions differ significantly, when `test_count` tests are made in total.

    Both fractions are treated as samples. Under the null hypothesis, a likelihood ratio of r or more has a probability
    of at most about 1 / r (Chernoff bound), and each test gets an equal part of DRIFT_SIGNIFICANCE_LEVEL (Bonferroni
    correction).
    """
    baseline_count, current_count = np.asarray(baseline_count), np.asarray(current_count)
    pooled_fractions = compute_fraction(
        baseline * baseline_count + current * current_count, baseline_count + current_count
    )
    log_ratio = (
        (baseline_count + current_count) * _compute_binary_entropy(pooled_fractions)
        - baseline_count * _compute_binary_entropy(baseline)
        - current_count * _compute_binary_entropy(current)
    )
    return log_ratio > math.log(test_count / DRIFT_SIGNIFICANCE_LEVEL)


def _compute_binary_entropy(fractions: np.ndarray) -> np.ndarray:
    probabilities = np.stack((fractions, 1 - fractions))
    return -(probabilities * np.log(np.where(probabilities > 0, probabilities, 1))).sum(axis=0)


@dataclasses.dataclass(frozen=True)
class DriftChange:
    """A fraction of the rows that differs between the baseline and the current rows."""

    change_type: str  # one of "blanks", "column", "unseen", "rare", "level", "cluster", "noise" and "distance"
    baseline: float
    current: float
    column: str | None = None
    category: str | None = None
    cluster: int | None = None  # for "distance": the cluster with the most rows above `threshold`
    threshold: float | None = None  # for "column" and "distance": the fractions are of the rows above this value


@dataclasses.dataclass(frozen=True)
class DriftComparison:
    baseline_sizes: np.ndarray  # (k,) and, for DBSCAN, one more for its noise
    current_sizes: np.ndarray
    changes: tuple[DriftChange, ...]  # causes before effects; by descending effect size within each `change_type`
    baseline: DriftProfile | None = None  # both are None if only the cluster sizes could be compared
    current: DriftProfile | None = None
    feature_names: tuple[str, ...] = ()  # the columns of the profiles' `feature_distributions`


@dataclasses.dataclass(frozen=True)
class _DriftTest:
    min_effect_size: float
    test_count: int
    ranges: FractionRanges

    def extend_expected(self, range_name: str, expected: np.ndarray, current: np.ndarray) -> np.ndarray:
        """Return the fractions nearest to `current` that are `expected`, or that a training partition had."""
        if range_name not in self.ranges:
            return expected
        low, high = self.ranges[range_name].reshape(2, *expected.shape)
        return np.clip(current, np.minimum(low, expected), np.maximum(high, expected))

    def compute_effect_sizes(
        self,
        range_name: str,
        expected: np.ndarray,
        baseline_count: ArrayLike,
        current: np.ndarray,
        current_count: ArrayLike,
    ) -> np.ndarray:
        """Return the effect size of each change that is significant and at least `min_effect_size`, and otherwise 0."""
        expected = self.extend_expected(range_name, expected, current)
        effect_sizes = np.abs(compute_cohens_h(expected, current))
        return effect_sizes * (
            (effect_sizes >= self.min_effect_size)
            & is_significant_difference(expected, baseline_count, current, current_count, self.test_count)
        )


def check_ignored_columns(ignored_columns: Collection[str], model: Model, columns: tuple[str, ...]) -> None:
    known_names = {*columns, *model.encoding.categorical_columns, model.encoding.text_column}
    if unknown_names := sorted(set(ignored_columns) - known_names):
        raise UserError(f"--drift-ignore names {unknown_names[0]!r}, which is not a column of the model.")


def detect_drift(
    model: Model,
    columns: tuple[str, ...],
    baseline_sizes: np.ndarray,
    baseline: DriftProfile | None,
    current_sizes: np.ndarray,
    drift_statistics: DriftStatistics,
    statistics: TableStatistics,
    min_effect_size: float = DEFAULT_DRIFT_THRESHOLD,
    ignored_columns: Collection[str] = (),
) -> DriftComparison:
    """Compare the current rows with the training rows.

    `baseline_sizes` and `current_sizes` are (k + 1,), and end with the outlier count. `drift_statistics` and
    `statistics` describe the current rows.
    """
    k = len(model.centers)
    if not model.density:  # an increase in outliers is detected from the distances
        baseline_sizes, current_sizes = baseline_sizes[:k], current_sizes[:k]
    if baseline is None or not drift_statistics.sample_parts:
        # Without a profile the ambiguous row counts are unknown. They grow with a cluster's ratio of columns to rows.
        ambiguous_counts = (
            np.minimum(np.sqrt(estimate_values_per_row(model.centers) * baseline_sizes), baseline_sizes)[:k] / 2
        )
        return DriftComparison(
            baseline_sizes,
            current_sizes,
            tuple(
                _detect_cluster_changes(
                    baseline_sizes,
                    ambiguous_counts,
                    current_sizes,
                    _DriftTest(min_effect_size, len(baseline_sizes), {}),
                )
            ),
        )
    current, distant_row_clusters = build_current_profile(model, baseline, drift_statistics, statistics)
    feature_names = get_drift_feature_names(model, columns, baseline.tracked_columns)
    test_count = len(baseline_sizes) + len(baseline.missing_counts) + sum(map(len, baseline.category_counts))
    test_count += sum(
        distributions.thresholds.size
        for distributions in (baseline.feature_distributions, baseline.distance_distribution)
        if distributions
    )
    if baseline.tracked_columns:  # the tracked columns were selected from all columns, so each counts as a test
        test_count += model.centers.shape[1]

    test = _DriftTest(min_effect_size, test_count, baseline.ranges)
    baseline_missing = compute_fraction(baseline.missing_counts, baseline.row_count)
    current_missing = compute_fraction(current.missing_counts, current.row_count)
    effect_sizes = test.compute_effect_sizes(
        "missing", baseline_missing, baseline.row_count, current_missing, current.row_count
    )
    changes = [
        DriftChange("blanks", baseline_missing[j], current_missing[j], columns[j])
        for j in _rank_nonzero_effects(effect_sizes)
    ]
    if baseline.feature_distributions and current.feature_distributions:
        changes += _detect_column_changes(
            feature_names,
            baseline.feature_distributions,
            current.feature_distributions,
            test,
            model.encoding.text_column is not None,
        )
    changes += _detect_category_changes(model, baseline, current, test)
    changes += _detect_cluster_changes(baseline_sizes, baseline.ambiguous_counts, current_sizes, test)
    if baseline.distance_distribution and current.distance_distribution:
        changes += _detect_distance_changes(
            baseline.distance_distribution,
            current.distance_distribution,
            distant_row_clusters,
            OVERFITTING_CORRECTION_FACTOR * math.sqrt(k / baseline_sizes.sum()),
            test,
        )
    if model.encoding.text_column in ignored_columns:
        ignored_columns = TEXT_FEATURE_NAMES
    changes = [change for change in changes if change.column not in ignored_columns]
    return DriftComparison(baseline_sizes, current_sizes, tuple(changes), baseline, current, feature_names)


def _rank_nonzero_effects(effect_sizes: np.ndarray) -> list[int]:
    return np.argsort(-effect_sizes, kind="stable")[: np.count_nonzero(effect_sizes)].tolist()


def _compute_fractions_above(distributions: ColumnDistributions) -> tuple[np.ndarray, np.ndarray]:
    """Return (d, c) fractions of the values above the thresholds, and (d, 1) value counts."""
    return compute_fraction(distributions.counts_above, distributions.counts[:, None]), distributions.counts[:, None]


def _detect_column_changes(
    feature_names: tuple[str, ...],
    baseline: ColumnDistributions,
    current: ColumnDistributions,
    test: _DriftTest,
    is_text: bool,
) -> Iterator[DriftChange]:
    baseline_fractions, baseline_counts = _compute_fractions_above(baseline)
    current_fractions, current_counts = _compute_fractions_above(current)
    effect_sizes = test.compute_effect_sizes(
        "columns", baseline_fractions, baseline_counts, current_fractions, current_counts
    )
    if is_text:  # ignore a decrease in unknown terms, which also occurs when the training documents are relabeled
        unknown_index = len(TEXT_FEATURE_NAMES) - 1
        effect_sizes[unknown_index] *= current_fractions[unknown_index] > baseline_fractions[unknown_index]
    for feature_index in _rank_nonzero_effects(effect_sizes.max(axis=1)):
        threshold_index = effect_sizes[feature_index].argmax()
        yield DriftChange(
            "column",
            baseline_fractions[feature_index, threshold_index],
            current_fractions[feature_index, threshold_index],
            feature_names[feature_index],
            threshold=baseline.thresholds[feature_index, threshold_index],
        )


def _detect_category_changes(
    model: Model, baseline: DriftProfile, current: DriftProfile, test: _DriftTest
) -> Iterator[DriftChange]:
    for column_index, (column, baseline_counts, current_counts) in enumerate(
        zip(get_categorical_columns(model), baseline.category_counts, current.category_counts)
    ):
        baseline_fractions = compute_fraction(baseline_counts, baseline.row_count)
        current_fractions = compute_fraction(current_counts, current.row_count)
        frequent_count = len(column.categories)
        # A category with few training rows may be frequent by chance, and be infrequent in another sample.
        spurious_fraction = baseline_fractions[:frequent_count].sum(
            where=baseline_counts[:frequent_count] <= MAX_SPURIOUS_ROWS
        )
        expected_fractions = np.append(
            baseline_fractions[:frequent_count],
            np.minimum(
                current_fractions[frequent_count:], baseline_fractions[frequent_count:] + [spurious_fraction, 0]
            ),
        )
        effect_sizes = test.compute_effect_sizes(
            f"categories_{column_index}", expected_fractions, baseline.row_count, current_fractions, current.row_count
        )
        if effect_sizes[frequent_count:].any():
            change_type, index = ("unseen", frequent_count + 1) if effect_sizes[-1] else ("rare", frequent_count)
            yield DriftChange(change_type, baseline_fractions[index], current_fractions[index], column.name)
        for category_index in _rank_nonzero_effects(effect_sizes[:frequent_count]):
            yield DriftChange(
                "level",
                baseline_fractions[category_index],
                current_fractions[category_index],
                column.name,
                column.categories[category_index] or MISSING_CATEGORY_LABEL,
            )


def _detect_cluster_changes(
    baseline_sizes: np.ndarray, ambiguous_counts: np.ndarray, current_sizes: np.ndarray, test: _DriftTest
) -> Iterator[DriftChange]:
    """Yield the clusters whose fraction of the rows is outside its expected range.

    The range is from the baseline size without the cluster's ambiguous rows, to that size plus the ambiguous rows of
    all other clusters. `ambiguous_counts` is (k,); any further size is that of the noise.
    """
    baseline_count, current_count, k = int(baseline_sizes.sum()), int(current_sizes.sum()), len(ambiguous_counts)
    ambiguous_counts = np.append(ambiguous_counts, baseline_sizes[k:] // 2)
    current_fractions, unambiguous_counts = (
        compute_fraction(current_sizes, current_count),
        baseline_sizes - ambiguous_counts,
    )
    expected_fractions = np.clip(
        current_fractions,
        compute_fraction(np.maximum(unambiguous_counts - MAX_SPURIOUS_ROWS, 0), baseline_count),
        compute_fraction(unambiguous_counts + ambiguous_counts.sum(), baseline_count).clip(0, 1),
    )
    expected_fractions = test.extend_expected("clusters", expected_fractions, current_fractions)
    effect_sizes = np.abs(compute_cohens_h(expected_fractions, current_fractions))
    is_large_change = (effect_sizes >= test.min_effect_size) | (
        np.maximum(expected_fractions, current_fractions)
        >= MIN_CLUSTER_SIZE_CHANGE_FACTOR * np.minimum(expected_fractions, current_fractions)
    ) & (test.min_effect_size <= DEFAULT_DRIFT_THRESHOLD)
    for cluster in _rank_nonzero_effects(
        effect_sizes
        * (
            is_large_change
            & is_significant_difference(
                expected_fractions, baseline_count, current_fractions, current_count, test.test_count
            )
        )
    ):
        is_noise = cluster == k
        yield DriftChange(
            "noise" if is_noise else "cluster",
            baseline_sizes[cluster] / baseline_count,
            current_fractions[cluster],
            cluster=None if is_noise else cluster,
        )


def _detect_distance_changes(
    baseline: ColumnDistributions,
    current: ColumnDistributions,
    distant_row_clusters: np.ndarray,
    overfitting_correction: float,
    test: _DriftTest,
) -> Iterator[DriftChange]:
    """Yield the largest increase in distances, if any. A decrease is ignored, because it does not worsen the fit."""
    baseline_fractions, baseline_counts = _compute_fractions_above(baseline)
    current_fractions, current_counts = _compute_fractions_above(current)
    expected_fractions = np.minimum(add_effect_size(baseline_fractions, overfitting_correction), current_fractions)
    effect_sizes = test.compute_effect_sizes(
        "distances", expected_fractions, baseline_counts, current_fractions, current_counts
    )[0]
    for threshold_index in _rank_nonzero_effects(effect_sizes)[:1]:
        yield DriftChange(
            "distance",
            baseline_fractions[0, threshold_index],
            current_fractions[0, threshold_index],
            cluster=int(distant_row_clusters[threshold_index]),
            threshold=baseline.thresholds[0, threshold_index],
        )
