"""Tests of --log and --scale robust, and of the aggregators for these options and --categories."""

import functools

import numpy as np
import pytest

from mrkmeans.core.encoders.column_statistics import MAX_HISTOGRAM_BINS, ColumnHistograms, HistogramAggregator
from mrkmeans.core.encoders.one_hot import CategoryWeightAggregator

QUARTILES = [0.25, 0.5, 0.75]


def make_skewed_table(row_count=120):
    rng = np.random.default_rng(0)
    skewed_column = np.exp(rng.normal(4, 2.5, row_count)).round(2) * rng.choice(
        [1, 0, -0.01], row_count, p=[0.8, 0.1, 0.1]
    )
    return np.column_stack(
        (
            skewed_column,
            rng.normal(40, 9, row_count).round(1),
            3.0 * (rng.random(row_count) < 0.1),
            np.full(row_count, 5),
        )
    )


def apply_signed_log(values):
    return np.sign(values) * np.log(1 + np.abs(values))


@pytest.mark.parametrize("row_count", [1, 2, 50, 4 * MAX_HISTOGRAM_BINS])
def test_quartiles_match_numpy_for_any_split(row_count):
    rng = np.random.default_rng(row_count)
    values, weights = rng.normal(3, 5, (row_count, 1)), rng.integers(1, 4, row_count)
    aggregate_values = HistogramAggregator(1, False).aggregate_values
    (unsplit,) = aggregate_values(values, weights.astype(float)).columns
    parts = [
        aggregate_values(values[indices], weights[indices].astype(float))
        for indices in np.array_split(rng.permutation(row_count), 5)
    ]
    for (merged_statistics,) in (
        functools.reduce(ColumnHistograms.merge, ordered_parts).columns for ordered_parts in (parts, parts[::-1])
    ):
        assert np.array_equal(merged_statistics.bin_midpoints, unsplit.bin_midpoints)
        assert np.array_equal(merged_statistics.weights, unsplit.weights)
    expected = np.quantile(values[:, 0].repeat(weights), QUARTILES)
    assert unsplit.compute_quantiles(unsplit.bin_midpoints, QUARTILES) == pytest.approx(
        expected, 2e-3 if row_count > MAX_HISTOGRAM_BINS else 1e-12
    )
    assert len(unsplit.bin_midpoints) <= MAX_HISTOGRAM_BINS


def test_category_weights_merge_in_any_order():
    rng = np.random.default_rng(1)
    values, weights = rng.integers(9, size=(60, 1)).astype(float), rng.random(60)
    aggregate_values = CategoryWeightAggregator(0, False).aggregate_values
    empty_part, first_part, second_part = (
        aggregate_values(values[indices], weights[indices]) for indices in np.split(np.arange(60), [0, 25])
    )
    assert np.array_equal(
        empty_part.merge(first_part).merge(second_part).weights, second_part.merge(empty_part.merge(first_part)).weights
    )
    assert np.array_equal(second_part.merge(first_part).weights, aggregate_values(values, weights).weights)
    assert second_part.merge(first_part).weights[0] == pytest.approx(
        np.bincount(values[:, 0].astype(int), weights), 1e-4
    )


def test_robust_scale_uses_quartiles_and_handles_binary_and_constant_columns(run_cli, write_table):
    values = make_skewed_table()
    model = run_cli("fit", write_table(values), "-k", 3, "--scale", "robust").model
    lower_quartile, median, upper_quartile = np.quantile(values, QUARTILES, axis=0)
    assert model["shift"] == pytest.approx(median)
    assert model["scale"] == pytest.approx([*(upper_quartile - lower_quartile)[:2], 3, 1])
    assert model["format"] == 1


@pytest.mark.parametrize("scale", ["none", "standard", "robust"])
@pytest.mark.parametrize("missing_policy", ["mean", "skip"])
def test_log_matches_fit_on_logarithms_and_reports_centers_in_input_units(run_cli, write_table, scale, missing_policy):
    values = make_skewed_table()
    values[::17, 0] = np.nan
    log_values = np.column_stack((apply_signed_log(values[:, 0]), values[:, 1:]))
    path, options = write_table(values), ["-k", 3, "--scale", scale, "--missing", missing_policy]
    actual, expected = run_cli("fit", path, *options, "--log", "c0"), run_cli("fit", write_table(log_values), *options)
    assert actual.model["sse"] == pytest.approx(expected.model["sse"])
    assert np.array_equal(actual.labels, expected.labels)
    assert apply_signed_log(actual.centers[:, 0]) == pytest.approx(expected.centers[:, 0])
    assert (actual.model["format"], expected.model["format"]) == (2, 1)
    assert run_cli("predict", actual.directory, path).files["labels.csv"] == actual.files["labels.csv"]


def test_log_options_accumulate_and_auto_selects_only_skewed_columns(run_cli, write_table):
    path = write_table(make_skewed_table())
    assert run_cli("fit", path, "-k", 2, "--log", "c1", "--log", "c0").model["log"] == ["c0", "c1"]
    assert run_cli("fit", path, "-k", 2, "--log", "auto").model["log"] == ["c0"]
    unskewed_result = run_cli("fit", path, "-k", 2, "--log", "auto", "--columns", "c1,c2")
    assert unskewed_result.model["format"] == 1 and "--log auto found no column" in unskewed_result.stdout
    assert "'c9'" in run_cli("fit", path, "-k", 2, "--log", "c9", status=2).stderr


def test_init_reuses_log_columns_of_model(run_cli, write_table):
    path = write_table(make_skewed_table())
    initial_result = run_cli("fit", path, "-k", 2, "--log", "auto")
    for equivalent_options in [], ["--log", "auto"], ["--log", "c0"], ["--metric", "auto"]:
        assert np.array_equal(
            run_cli("fit", path, "--init", initial_result.directory, *equivalent_options).labels, initial_result.labels
        )
    error = run_cli("fit", path, "--init", initial_result.directory, "--log", "c1", status=2).stderr
    assert "--log" in error and "auto" in error and "c1" in error
    refit_result = run_cli("fit", path, "--init", initial_result.directory / "centers.csv", "--log", "c0")
    assert np.array_equal(refit_result.labels, initial_result.labels)


def test_suggests_log_only_if_skew_causes_near_empty_cluster(run_cli, write_table):
    values = make_skewed_table()
    values[0, 0] = 1e7
    path = write_table(values)
    assert "large values in c0" in run_cli("fit", path, "-k", 2).stdout
    log_result = run_cli("fit", path, "-k", 2, "--log", "auto")
    assert "large values" not in log_result.stdout and min(log_result.model["sizes"]) > 20
