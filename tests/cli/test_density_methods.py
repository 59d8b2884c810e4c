"""DBSCAN and mean shift, run from the command line as jobs."""

import json
import pickle
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.spatial.distance import cdist

from mrkmeans import KMeans
from mrkmeans.core.dbscan import merging
from mrkmeans.errors import UserError
from mrkmeans.jobs import dbscan_base, dbscan_label
from tests.shapes import assert_is_dbscan, make_rings

DBSCAN_ARGUMENTS = ["--method", "dbscan", "--eps", 0.12, "--min-rows", 6]
POINTS = make_rings(3000)[0]


def read_core_points(result):
    return pq.read_table(result.directory / "cores")


def read_outputs(result):
    return [(result.directory / name).read_bytes() for name in ("labels.csv", "centers.csv")], read_core_points(result)


def test_jobs_match_scikit_learn_and_save_core_points(run_cli, write_table):
    result = run_cli("fit", write_table(POINTS), *DBSCAN_ARGUMENTS, "--cell-rows", 100)
    core_points, model = read_core_points(result).to_pydict(), result.model
    assert len(model["cells"]["offsets"]) > 15 and model["format"] == 3
    assert_is_dbscan(POINTS, result.labels, np.array(core_points["row"]), 0.12, 6)
    assert (
        core_points["point"] == POINTS[core_points["row"]].tolist()
        and core_points["cluster"] == result.labels[core_points["row"]].tolist()
    )
    nearest_distances = cdist(POINTS, core_points["point"]).min(axis=1)
    distances = [float(field or "nan") for field in result.read_column("distance")]
    np.testing.assert_allclose(distances, np.where(nearest_distances <= 0.12, nearest_distances, np.nan))
    assert (
        model["outliers"] == (result.labels < 0).sum() and model["sizes"] == np.bincount(result.labels + 1)[1:].tolist()
    )
    report_html = (result.directory / "report.html").read_text()
    assert (
        re.search(r"<h\d[^>]*>[^<]*eps", report_html)
        and "stroke-dasharray" in report_html
        and "Silhouette" not in report_html
        and "Noise:" in result.stdout
    )


def test_result_is_independent_of_runner_splits_partitions_and_ranges(run_cli, write_table, monkeypatch):
    text = "name,x,y,w\n" + "".join(f"=n({i}),{x},{y if i % 97 else ''},{i % 3}\n" for i, (x, y) in enumerate(POINTS))
    command = ["fit", write_table(text), *DBSCAN_ARGUMENTS, "--weight", "w", "--missing", "skip"]
    expected, core_points = read_outputs(baseline := run_cli(*command))
    assert (
        baseline.model["skipped"] == 31
        and baseline.read_column("name")[5] == "'=n(5)"
        and "weight of 6" in baseline.stdout
    )
    assert read_outputs(run_cli(*command, "-r", "local", "--splits", 3, "--cell-rows", 300)) == (expected, core_points)
    for module in dbscan_base, dbscan_label:
        monkeypatch.setattr(module, "LABEL_RANGE_ROWS", 700)
    result = run_cli(*command, "--splits", 4, "--cell-rows", 50, "--sample-rows", 500)
    assert read_outputs(result) == (expected, core_points) and len(list(result.directory.glob("cores/cores-*"))) == 5
    fit_result = KMeans(method="dbscan", eps=0.12, min_rows=6, weight="w", missing="skip", keep="name").fit(command[1])
    np.testing.assert_array_equal(fit_result.labels_, baseline.labels)


@pytest.mark.parametrize("scale", ["none", "standard"])
def test_predict_labels_by_nearest_core_point(run_cli, write_table, scale):
    path, new_points = write_table(POINTS), make_rings(2000, seed=1)[0]
    fit_result = run_cli("fit", path, *DBSCAN_ARGUMENTS, "--cell-rows", 200, "--scale", scale, "--labels", "none")
    model, core_points = fit_result.model, read_core_points(fit_result).to_pydict()
    distances = cdist((new_points - model.get("shift", 0)) / model.get("scale", 1), core_points["point"])
    expected = np.where(distances.min(axis=1) <= 0.12, np.array(core_points["cluster"])[distances.argmin(axis=1)], -1)
    result = run_cli("predict", fit_result.directory, write_table(new_points), "--splits", 2, "--fail-on-drift")
    np.testing.assert_array_equal(result.labels, expected)
    np.testing.assert_array_equal(KMeans.load(fit_result.directory).predict(new_points), expected)
    training_result = run_cli("predict", fit_result.directory / "model.json", path)
    assert np.bincount(training_result.labels + 1)[1:].tolist() == model["sizes"]


def test_increased_noise_is_drift(run_cli, write_table):
    fit_result = run_cli("fit", write_table(POINTS), *DBSCAN_ARGUMENTS)
    result = run_cli(
        "predict", fit_result.directory, write_table(make_rings(3000, 1, noise=0.3)[0]), "--fail-on-drift", status=3
    )
    assert "noise" in [change["kind"] for change in json.loads((result.directory / "drift.json").read_text())["moves"]]
    assert "Noise (moved)" in (result.directory / "report.html").read_text()


@pytest.mark.parametrize("corruption", ["deleted", "truncated", "edited", "wrong schema"])
def test_model_with_invalid_core_points_is_rejected(run_cli, write_table, corruption):
    fit_result = run_cli("fit", path := write_table(POINTS), *DBSCAN_ARGUMENTS)
    (part,), core_points = fit_result.directory.glob("cores/cores-*"), read_core_points(fit_result)
    if corruption == "deleted":
        shutil.rmtree(part.parent)
    elif corruption == "truncated":
        part.write_bytes(part.read_bytes()[:-100])
    else:
        edited_table = core_points.set_column(1, "cluster", pa.array(core_points["cluster"].to_numpy() + 7))
        pq.write_table(edited_table if corruption == "edited" else pa.table({"a": [1]}), part)
    assert "core" in run_cli("predict", fit_result.directory, path, status=2).stderr
    with pytest.raises(UserError, match="core"):
        KMeans.load(fit_result.directory)


@pytest.mark.parametrize(("field", "value"), [("cells", {"children": [[0, -1]]}), ("cores", {"folder": "../x"})])
def test_corrupt_model_is_rejected(run_cli, write_table, field, value):
    fit_result = run_cli("fit", path := write_table(POINTS), *DBSCAN_ARGUMENTS, "--cell-rows", 2000)
    model = fit_result.model
    model[field].update(value)
    (fit_result.directory / "model.json").write_text(json.dumps(model))
    assert "model.json" in run_cli("predict", fit_result.directory, path, status=2).stderr


def test_fit_replaces_previous_result_but_not_user_files(run_cli, write_table):
    fit_result = run_cli("fit", path := write_table(POINTS), *DBSCAN_ARGUMENTS)
    run_cli("fit", path, "--method", "dbscan", output=fit_result.directory)
    (user_file := fit_result.directory / "cores/notes.txt").write_text("user data")
    assert "cores/notes.txt" in run_cli("fit", path, "-k", 3, output=fit_result.directory, status=2).stderr
    user_file.unlink()
    assert not (run_cli("fit", path, "-k", 3, output=fit_result.directory).directory / "cores").exists()


def test_estimator_saves_core_points_next_to_model(run_cli, write_table, tmp_path):
    fit_result = KMeans(method="dbscan", eps=0.12, runner="local").fit(POINTS)
    for _ in range(2):
        fit_result.save(tmp_path / "rings.json")
    assert pq.read_table(tmp_path / "rings.json.cores")["row"].to_pylist() == fit_result.core_sample_indices_.tolist()
    np.testing.assert_array_equal(
        run_cli("predict", tmp_path / "rings.json", write_table(POINTS, "x0,x1")).labels, fit_result.labels_
    )
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit_result)).predict(POINTS), fit_result.labels_)
    KMeans(3).fit(POINTS).save(tmp_path / "rings.json")
    assert not (tmp_path / "rings.json.cores").exists()
    (tmp_path / "cores").mkdir()
    (tmp_path / "cores/cores-1.parquet").write_text("user data")
    with pytest.raises(UserError, match="cores"):
        fit_result.save(tmp_path)
    assert (tmp_path / "cores/cores-1.parquet").read_text() == "user data" and not (tmp_path / "model.json").exists()
    fit_result.cluster_centers_[0] += 1
    with pytest.raises(UserError, match=r"(?i)dbscan"):
        fit_result.predict(POINTS)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("d", [1, 2, 4])
@pytest.mark.parametrize("options", [[], ["--scale", "standard"]])
def test_all_noise_input_gives_labels_model_and_eps_hint(run_cli, write_table, d, options):
    path = write_table(np.random.default_rng(0).random((50, d)))
    result = run_cli("fit", path, "--method", "dbscan", "--eps", 1e-6, *options)
    assert set(result.labels) == {-1} and "--eps" in result.stdout and result.model["centers"] == []
    assert set(run_cli("predict", result.directory, path).labels) == {-1}


def test_dbscan_supports_categories_and_geo(run_cli, write_table):
    rows = "".join(f"{i % 2 + 1e-4 * i},{'ab'[i % 4 // 2]}\n" for i in range(200))
    assert (
        run_cli("fit", write_table("x,c\n" + rows), "--method", "dbscan", "--eps", 0.1, "--categories", "c").model[
            "sizes"
        ]
        == [50] * 4
    )
    result = run_cli("fit", path := write_table(POINTS + [50, 0], "lat,lon"), "--method", "dbscan")
    assert (
        result.model["metric"] == "geo"
        and f"{result.model['eps']:g} km" in result.stdout
        and result.model["sizes"][2] > 500
    )
    np.testing.assert_array_equal(run_cli("predict", result.directory, path).labels, result.labels)


def test_too_many_clusters_are_rejected(run_cli, write_table, monkeypatch):
    monkeypatch.setattr(merging, "MAX_DBSCAN_CLUSTERS", 100)
    for eps in 1e-6, 0.1:
        assert (
            "100 clusters"
            in run_cli(
                "fit", write_table(POINTS), *DBSCAN_ARGUMENTS[:2], "--eps", eps, "--min-rows", 1, status=2
            ).stderr
        )


@pytest.mark.parametrize(
    "options",
    [
        "--method dbscan -k 3",
        "--method dbscan --init random",
        "--method dbscan --tol 0.1",
        "--method dbscan --eps 0",
        "--method dbscan --eps nan",
        "--method dbscan --min-rows 0",
        "--method dbscan --outliers auto",
        "--method mean-shift -k auto",
        "--method mean-shift --bandwidth -1",
        "--method mean-shift --eps 1",
        "-k 3 --bandwidth 1",
        "-k 3 --min-rows 1",
    ],
)
def test_invalid_option_error_names_option(run_cli, write_table, options):
    assert options.split()[-2] in run_cli("fit", write_table(POINTS), *options.split(), status=2).stderr


def test_hints_omit_unsupported_options(run_cli, write_table, monkeypatch):
    stopped_run = run_cli(
        "fit", path := write_table(POINTS), "--method", "mean-shift", "--max-rounds", 1, "--sample-rows", 99
    )
    assert (
        not stopped_run.model["converged"]
        and "--max-rounds" in stopped_run.stdout
        and "--init" not in stopped_run.stdout
    )

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("mrkmeans.drivers.executors.mapreduce.MapReduceExecutor.label_dbscan", raise_interrupt)
    interrupted_run = run_cli("fit", path, *DBSCAN_ARGUMENTS, status=130)
    assert "resumes" in interrupted_run.stderr and "--max-time" not in interrupted_run.stderr
    monkeypatch.undo()
    # The checkpointed stage must not run again.
    monkeypatch.setattr("mrkmeans.core.dbscan.plan.cluster_partition", None)
    resumed_run = run_cli("fit", path, *DBSCAN_ARGUMENTS, output=interrupted_run.directory)
    monkeypatch.undo()
    assert read_outputs(resumed_run) == read_outputs(run_cli("fit", path, *DBSCAN_ARGUMENTS))


def test_only_k_means_can_start_from_dbscan_model(run_cli, write_table):
    fit_result = run_cli("fit", path := write_table(POINTS), *DBSCAN_ARGUMENTS)
    assert "--method means" in run_cli("fit", path, "--init", fit_result.directory, status=2).stderr
    assert len(run_cli("fit", path, "--init", fit_result.directory, "--method", "means").centers) == len(
        fit_result.centers
    )
    assert "dbscan" in run_cli("prepare", path, *DBSCAN_ARGUMENTS, status=2).stderr


def test_mean_shift_is_independent_of_runner_and_predicts(run_cli, write_table):
    points = POINTS[:, :1] // 3 * 5 + np.random.default_rng(0).standard_normal((3000, 2)) / 2
    command = ["fit", path := write_table(points), "--method", "mean-shift", "--sample-rows", 600]
    result = run_cli(*command, "--json")
    assert result.model["rounds"] > 1 and result.model["format"] == 3 and json.loads(result.stdout)["bandwidth"] > 0
    assert run_cli(*command, "--splits", 3).files["labels.csv"] == result.files["labels.csv"]
    np.testing.assert_array_equal(
        KMeans(method="mean-shift", sample_rows=600).fit(path).cluster_centers_, result.centers
    )
    np.testing.assert_array_equal(run_cli("predict", result.directory, path, "--fail-on-drift").labels, result.labels)
    assert (
        KMeans.load(result.directory).bandwidth_ == result.model["bandwidth"]
        and "Other seeds" not in run_cli(*command).stdout
    )
