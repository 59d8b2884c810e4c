"""Fast, seeded versions of benchmarks/drift.py, and checks of its components against reference implementations."""

import numpy as np
import pytest
from scipy import sparse, stats

from benchmarks import drift
from mrkmeans.core.drift.comparison import DRIFT_SIGNIFICANCE_LEVEL, is_significant_difference
from mrkmeans.core.drift.profile import ColumnDistributions, estimate_leave_one_out


@pytest.mark.parametrize("table_name", drift.TABLES)
def test_reports_no_drift_for_rows_from_training_distribution(table_name):
    rng = np.random.default_rng(5)
    estimator = drift.fit_estimator(table_name, rng)
    for n in 200, drift.MILLION:
        assert not drift.detect_changes(estimator, *drift.draw_rows(table_name, estimator, rng, n))


@pytest.mark.parametrize("n", [200, drift.MILLION])
def test_reports_each_injected_change(n):
    rng = np.random.default_rng(5)
    estimator = drift.fit_estimator("blobs", rng).set_params(missing="skip")
    new_rows, repeat_count = drift.draw_rows("blobs", estimator, rng, n)
    for rows, expected in drift.create_changed_inputs(estimator, new_rows).values():
        assert expected in drift.get_change_keys(drift.detect_changes(estimator, rows, repeat_count))


def test_ignores_significant_change_with_small_effect_size():
    rng = np.random.default_rng(5)
    estimator = drift.KMeans(2).fit(rng.normal(size=(8000, 2)))
    new_rows = rng.normal(size=(8000, 2))
    assert not drift.detect_changes(estimator, new_rows + [0.12, 0], 125)
    assert drift.detect_changes(estimator, new_rows + [0.5, 0], 125)[0].column == estimator._result.columns[0]


@pytest.mark.parametrize(
    ("table_name", "transform_rows", "expected_type", "expected_column"),
    [
        ("text", lambda rows: rows.assign(text=[""] * 40 + list(rows.text[40:])), "column", "share of empty documents"),
        (
            "text",
            lambda rows: rows.assign(text=rows.text.str.replace("w", "v", n=12)),
            "column",
            "share of unknown terms",
        ),
        ("categories", lambda rows: rows.replace({"b": {"1": "new"}}), "unseen", "b"),
        ("categories", lambda rows: rows.replace({"b": {"1": "2"}}), "level", "b"),
        ("places", lambda rows: rows + [0, 100], "distance", None),
        ("sparse rows", lambda rows: sparse.csr_array(rows * 100), "column", "length of a row"),
        ("embeddings", lambda rows: rows[:, ::-1], "distance", None),
    ],
)
def test_detects_drift_for_each_input_type(table_name, transform_rows, expected_type, expected_column):
    rng = np.random.default_rng(5)
    changes = drift.detect_changes(
        drift.fit_estimator(table_name, rng), transform_rows(drift.TABLES[table_name][0](rng, 200))
    )
    assert (expected_type, expected_column) in [(change.change_type, change.column) for change in changes]


def test_significance_matches_likelihood_ratio_test():
    for baseline_count, current_count in np.random.default_rng(0).integers(1, 40, (50, 2)):
        log_ratio = (
            stats.chi2_contingency(
                [[baseline_count, 100 - baseline_count], [current_count, 60 - current_count]], False, "log-likelihood"
            )[0]
            / 2
        )
        assert is_significant_difference(np.array(baseline_count / 100), 100, np.array(current_count / 60), 60, 7) == (
            log_ratio > np.log(7 / DRIFT_SIGNIFICANCE_LEVEL)
        )


@pytest.mark.parametrize("is_spherical", [False, True])
def test_leave_one_out_distances_match_center_of_remaining_rows(is_spherical):
    def normalize_points(points):
        return points / np.linalg.norm(points, axis=-1, keepdims=True) if is_spherical else points

    points = normalize_points(np.random.default_rng(0).normal(1, size=(9, 4)))
    squared_distances = np.square(points - normalize_points(points.mean(axis=0))).sum(axis=1)
    expected = np.square(points - normalize_points((points.sum(axis=0) - points) / 8)).sum(axis=1)
    actual, _ = estimate_leave_one_out(
        np.zeros(9, int), squared_distances, np.full(9, np.inf), np.array([9]), is_spherical
    )
    assert actual == pytest.approx(expected)


def test_thresholds_differ_from_row_values_and_give_same_counts_in_float32():
    rng = np.random.default_rng(0)
    values = np.column_stack((rng.normal(size=99), rng.integers(3, size=99) / 10, np.full(99, 0.1), np.zeros(99)))
    distributions = ColumnDistributions.from_values(values)
    assert not (values[:, :, None] == distributions.thresholds).any()
    assert np.array_equal(
        ColumnDistributions.from_values(values.astype(np.float32), distributions.thresholds).counts_above,
        distributions.counts_above,
    )


def test_singleton_categories_cause_no_false_positive():
    """A singleton category is infrequent in training but unseen in new rows, so the row's cluster may differ."""
    rng = np.random.default_rng(1)
    for _ in range(8):
        estimator = drift.fit_estimator("categories", rng)
        assert not drift.detect_changes(estimator, drift.generate_categories(rng, 2000), 500)


@pytest.mark.parametrize("n", [0, 1, 3, 7, 100])
def test_constant_and_missing_columns_have_zero_standard_deviation(n):
    values = np.tile([0.1, 0.7, -1e-7, 1e20 / 3, np.nan], (n, 1))
    distributions = ColumnDistributions.from_values(values)
    assert np.isfinite(distributions.thresholds).all()
    assert not ColumnDistributions.from_values(values, distributions.thresholds).standard_deviations.any()
