"""Drift detection in the summary and output files of `predict`."""

import json

import numpy as np
import pytest

from mrkmeans import KMeans

HEADER = "<b>income</b>,age"


def make_rows(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(200, 2)) + rng.integers(2, size=(200, 1)) * 10


def read_drift_json(result):
    return json.loads(result.files["drift.json"], parse_constant=pytest.fail)


@pytest.fixture
def fitted(run_cli, write_table):
    return run_cli("fit", write_table(make_rows(0), HEADER), "-k", 2, "--missing", "skip")


def test_rows_from_same_distribution_have_no_drift(run_cli, write_table, fitted):
    result = run_cli("predict", fitted.directory, write_table(make_rows(1), HEADER), "--fail-on-drift")
    assert read_drift_json(result).items() >= {"drifted": False, "reasons": [], "not_compared": []}.items()
    assert read_drift_json(result)["columns"]["age"]["mean"]["now"] == pytest.approx(make_rows(1)[:, 1].mean())


@pytest.mark.parametrize(("factor", "is_missing"), [(100, False), (np.nan, True)])
def test_drift_is_reported_and_exits_3_after_publishing(run_cli, write_table, fitted, factor, is_missing):
    path = write_table(make_rows(1) * [factor, 1], HEADER)
    result = run_cli("predict", fitted.directory, path, "--fail-on-drift", "--json", status=3)
    assert set(result.files) == {"labels.csv", "drift.json", "report.html"}
    reason = read_drift_json(result)["reasons"][0]
    assert reason.startswith("<b>income</b> ") and ("100%" in reason) == is_missing
    assert json.loads(result.stdout)["reasons"] == read_drift_json(result)["reasons"]
    assert b"&lt;b&gt;income" in result.files["report.html"] and b"<b>income" not in result.files["report.html"]
    assert reason in run_cli("predict", fitted.directory, path, output=result.directory).stdout


def test_model_without_profile_compares_only_cluster_fractions(run_cli, write_table, write_file, fitted):
    old_model_path = write_file(
        json.dumps({name: value for name, value in fitted.model.items() if name != "profile"}), "old.json"
    )
    result = run_cli("predict", old_model_path, write_table(make_rows(1)[make_rows(1)[:, 0] > 5], HEADER))
    assert any(reason.lower().startswith("cluster") for reason in read_drift_json(result)["reasons"])
    assert "blanks" in read_drift_json(result)["not_compared"] and "Only the cluster" in result.stdout


def test_corrupt_profile_is_rejected(run_cli, write_table, write_file, fitted):
    model = fitted.model
    model["profile"]["columns"]["above"][0][0] = 10**6
    assert (
        "bad.json"
        in run_cli(
            "predict", write_file(json.dumps(model), "bad.json"), write_table(make_rows(1), HEADER), status=2
        ).stderr
    )


def test_estimator_profile_matches_profile_from_multiple_files(run_cli, write_table, tmp_path):
    values = np.concatenate([make_rows(seed) for seed in range(45)])  # exceeds the profile's sample size
    KMeans(2, random_state=0).fit(values).save(tmp_path / "saved.json")
    result = run_cli("fit", write_table(values[:1001]), write_table(values[1001:]), "-k", 2, "--seed", 0)
    profile = dict(result.model["profile"])
    assert profile.pop("ranges")  # the variation between the files, which an array does not have
    assert profile == json.loads((tmp_path / "saved.json").read_text())["profile"]
    assert result.model["profile"]["columns"]["counts"] == [4500, 4500]
