"""Tests of inputs that could cause a false convergence report or an incorrect warning."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mrkmeans import KMeans
from mrkmeans.errors import UserError
from tests import reference

FOUR_BLOBS = reference.make_grid_blobs(2, 50)[0]


@pytest.mark.parametrize(
    "options",
    [{}, {"plain": True}, {"tol": 0.1, "max_rounds": 1}, {"method": "medoids"}, {"method": "medoids", "init": "random"}]
    + [{"init": init, "plain": True} for init in ("k-means++", "random", "canopy")],
    ids=str,
)
@pytest.mark.parametrize("seed", range(3))
def test_outlier_fraction_holds_with_fewer_clusters_than_blobs(options, seed):
    assert (KMeans(3, outliers=0.1, random_state=seed, **options).fit_predict(FOUR_BLOBS) == -1).sum() == 20


@pytest.mark.parametrize("method", ["means", "medoids"])
def test_outlier_fraction_holds_on_more_rows_than_retained_sample(method, monkeypatch):
    monkeypatch.setattr("mrkmeans.core.data.sampling.MAX_RETAINED_SAMPLE_ROWS", 500)
    points = reference.make_blobs(10_000, 2, 6, spread=3)
    assert (KMeans(4, method=method, outliers=0.05).fit_predict(points) == -1).sum() == 500


@pytest.mark.parametrize("method", ["means", "medoids"])
def test_automatic_radius_is_fitted_to_converged_centers(method):
    points = np.r_[FOUR_BLOBS, [[6, 22]]]
    initial_centers = reference.make_grid_blobs(2, 1)[1] + 3
    assert np.flatnonzero(
        KMeans(init=initial_centers, method=method, outliers="auto").fit_predict(points) == -1
    ).tolist() == [200]


@pytest.mark.parametrize("method", ["means", "medoids"])
def test_empty_cluster_relocates_to_outlier_when_all_inliers_equal_centers(run_cli, write_table, method):
    points = np.repeat(np.arange(25.0), [1700, 60, 50] + [8] * 22)
    result = run_cli("fit", write_table(points), "-k", 8, "--outliers", 0.1, "--method", method)
    assert len(result.centers) == 8 and min(result.model["sizes"]) > 0
    assert "distinct" not in result.stdout


@pytest.mark.parametrize("seed", range(4))
def test_auto_k_with_outliers_converges_on_few_integers(seed):
    points = np.random.default_rng(seed).integers(0, 5, (26, 1)).astype(float)
    points[[14, 21]] = np.nan
    fitted_model = KMeans("auto", outliers="auto", missing="mean").fit(points)
    is_inlier, points[[14, 21]] = fitted_model.labels_ >= 0, np.nanmean(points)
    assert fitted_model.converged_ and is_inlier.mean() > 0.5
    reference.assert_fixed_point(points[is_inlier], fitted_model.cluster_centers_, fitted_model.labels_[is_inlier])


@pytest.mark.parametrize("weight", [1e-12, 1e-27, 1e-30, 1e-80])
@pytest.mark.parametrize("options", [{}, {"sample_rows": 20}], ids=str)
def test_cluster_with_tiny_weights_has_accurate_mean(weight, options):
    points = np.r_[np.random.default_rng(0).normal(size=100), 100.1, 101.3, 105.7][:, None]
    fitted_model = KMeans(init=[[0], [100]], **options).fit(points, sample_weight=np.r_[np.ones(100), [weight] * 3])
    assert fitted_model.converged_ and fitted_model.cluster_centers_[1, 0] == pytest.approx(307.1 / 3, rel=1e-14)


def test_rejects_weight_below_minimum():
    with pytest.raises(UserError, match="1e-200"):
        KMeans(2).fit([[1], [2], [9]], sample_weight=[1, 1, 1e-200])


@pytest.mark.parametrize("method", ["means", "medoids", "fuzzy"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("init", ["breathing", "random", "canopy"])
def test_separates_rows_with_common_large_coordinate(method, weighted, init):
    points = np.array([[1e30, 1], [1e30, 5], [1e30, 5.5], [0, 0], [2, 1]])
    weights = np.array([0.3, 1.7, 0.9, 1.1, 2.3]) if weighted else None
    fitted_model = KMeans(5, method=method, init=init).fit(points, sample_weight=weights)
    assert fitted_model.converged_ and sorted(fitted_model.labels_) == [0, 1, 2, 3, 4]


def test_rounding_of_large_value_does_not_prevent_empty_cluster_relocation():
    points, initial_centers = np.array([1e30] * 4 + [1, 2, 9.0])[:, None], [[np.nextafter(1e30, 0)], [4], [4]]
    assert KMeans(init=initial_centers).fit(points, sample_weight=np.full(7, 0.3)).n_clusters_ == 3


@pytest.mark.parametrize("seed", range(4))
def test_fuzzy_finds_distinct_rows_absent_from_sample(run_cli, write_table, seed):
    points = np.repeat(np.arange(8.0), [600, 60, 60, 60, 1, 1, 1, 1])
    result = run_cli("fit", write_table(points), "-k", 8, "--method", "fuzzy", "--sample-rows", 40, "--seed", seed)
    assert sorted(result.centers.ravel().round(6)) == list(range(8))
    reference.assert_non_increasing(result.model["errors"], 1e-20)


@pytest.mark.parametrize("seed", range(6))
def test_fuzzy_reaches_fixed_point_with_sentinel_value(seed):
    points = np.array([1, 2, 3, 11, 12, 13, 21, 22, 23, 1e30])[:, None]
    fitted_model = KMeans(3, method="fuzzy", init="random", random_state=seed).fit(points)
    assert fitted_model.converged_ and (fitted_model.cluster_centers_ < 24).sum() == 2
    next_centers = reference.run_c_means_step(points, fitted_model.cluster_centers_, 2)[1]
    np.testing.assert_allclose(fitted_model.cluster_centers_, next_centers, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"sample_rows": 30}, {"max_rounds": 1}], ids=str)
def test_medoid_cost_never_increases_from_non_row_initial_centers(options):
    points = (np.random.default_rng(0).random((100, 12)) < 0.3).astype(float)
    fitted_model = KMeans(5, method="medoids", init="canopy", **options).fit(points)
    reference.assert_non_increasing([*fitted_model._result.round_errors, fitted_model._result.cost])
    np.testing.assert_array_equal(fitted_model.cluster_centers_, points[fitted_model.medoid_indices_])


def test_cosine_sse_never_increases_from_canopy_centers():
    fitted_model = KMeans(1, init="canopy", metric="cosine").fit(reference.make_blobs(100, 2, 3))
    reference.assert_non_increasing(fitted_model._result.round_errors)


@pytest.mark.parametrize("init", ["breathing", "k-means++"])
def test_sweep_matches_fit_sse_and_warnings(run_cli, write_table, init):
    path = write_table(np.random.default_rng(0).lognormal(size=(500, 6)) * [30, 1, 1, 1, 1, 1])
    sweep_result = run_cli("sweep", path, "-k", "2..7", "--init", init)
    for k, sse in zip(range(2, 8), sweep_result.read_column("sse", "sweep.csv")):
        assert float(sse) == pytest.approx(KMeans(k, init=init).fit(path).inertia_)
    assert run_cli("fit", path, "-k", 2).stdout.splitlines()[0] in sweep_result.stdout.splitlines()
    for text in sweep_result.stdout, sweep_result.files["report.html"].decode():
        assert re.search(r"c0\b[^\n<]*variance", text)


def test_sweep_warns_when_k_exceeds_distinct_points(run_cli, write_table):
    assert "3 distinct" in run_cli("sweep", write_table([1, 2, 3] * 10), "-k", "2..5").stdout


def test_cosine_fit_warns_when_k_exceeds_distinct_directions(run_cli, write_table):
    result = run_cli("fit", write_table([(1, 0), (2, 0), (0, 1), (0, 3)]), "-k", 3, "--metric", "cosine")
    assert "2 distinct directions" in result.stdout


@pytest.mark.parametrize("extra_args", [["--outliers", "auto", "--keep", "w"], ["--weight", "w"]], ids=str)
def test_outliers_and_tiny_weights_do_not_trigger_dominant_column_warning(run_cli, write_table, extra_args):
    rows = np.r_[np.c_[FOUR_BLOBS, np.ones(200)], [[1e4, 0, 1e-9]]]
    assert "variance" not in run_cli("fit", write_table(rows, "x,y,w"), "-k", 4, *extra_args).stdout


@pytest.mark.parametrize(("k", "job", "expected_job"), [("auto", "lloyd", "split_merge"), (2, "split_merge", "lloyd")])
def test_job_rejects_state_of_other_job(run_cli, write_table, k, job, expected_job):
    output_directory = run_cli("prepare", write_table(FOUR_BLOBS), "-k", k).directory
    script = Path(__file__).parents[3] / f"jobs/{job}.py"
    command = [sys.executable, script, "--no-conf", "--layout", "layout.json", "--state", "state.json", "blocks"]
    process = subprocess.run(command, cwd=output_directory, capture_output=True, text=True)
    assert process.returncode == 2 and f"jobs/{expected_job}.py" in process.stderr
