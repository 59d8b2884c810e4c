import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import mrkmeans
from mrkmeans.jobs.label import LabelJob
from mrkmeans.options import keywords
from mrkmeans.options.commands import COMMAND_OPTION_NAMES, OPTION_DECLARATIONS, get_keyword
from tests import reference

IRIS = Path(__file__).parents[1] / "data/iris.csv"


@pytest.mark.parametrize(
    ("command", "keyword_type"),
    [("fit", keywords.FitKeywords), ("predict", keywords.PredictKeywords), ("update", keywords.UpdateKeywords)],
)
def test_every_option_has_a_type(command, keyword_type):
    expected_keywords = {get_keyword(OPTION_DECLARATIONS[name]) for name in COMMAND_OPTION_NAMES[command]}
    assert keyword_type.__optional_keys__ == expected_keywords | {"runner_options", "spark_master"}


def test_function_matches_the_command_line_and_prints_nothing(run_cli, tmp_path, capsys):
    result = mrkmeans.fit_model([IRIS], tmp_path / "model", k=3, seed=2, scale="standard", max_time="1h")
    assert capsys.readouterr() == ("", "")
    assert result.centers.shape == (3, 4) and result.sizes.sum() == 150
    assert json.loads(json.dumps(result.to_dict()))["sse"] == result.sse
    assert not mrkmeans.predict_labels(tmp_path / "model", IRIS, tmp_path / "labels").has_drift
    command_output = run_cli("fit", IRIS, "-k", 3, "--seed", 2, "--scale", "standard")
    assert command_output.files["labels.csv"] == (tmp_path / "labels/labels.csv").read_bytes()


def test_inline_tasks_change_no_process_state(tmp_path, monkeypatch):
    def get_process_state():
        return (
            os.getcwd(),
            dict(os.environ),
            list(sys.path),
            sys.stdin,
            sys.stdout,
            sys.stderr,
            threading.current_thread(),
        )

    mrkmeans.fit_model(IRIS, tmp_path / "model", k=3)
    states, label_rows = [], LabelJob.mapper_label_rows
    monkeypatch.setattr(
        LabelJob, "mapper_label_rows", lambda *args: states.append(get_process_state()) or label_rows(*args)
    )
    mrkmeans.predict_labels(tmp_path / "model", IRIS, tmp_path / "labels")
    assert states == [get_process_state()]


def test_fits_run_concurrently_in_threads(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda k: mrkmeans.fit_model(IRIS, tmp_path / str(k), k=k), [2, 3, 4]))
    assert [result.sse for result in results] == [mrkmeans.KMeans(k).fit(IRIS).inertia_ for k in (2, 3, 4)]


@pytest.mark.parametrize(
    ("inputs", "options", "expected_name"),
    [
        (IRIS, {"n_clusters": 3}, "n_clusters"),
        (IRIS, {"k": "many"}, "-k"),
        (IRIS, {"k": 3, "labels": "xml"}, "--labels"),
        (IRIS, {"k": 3, "runner_options": {"num_core": 1}}, "num_cores"),
        (np.zeros((3, 2)), {"k": 3}, "KMeans"),
        ("absent.csv", {"k": 3}, "absent.csv"),
    ],
)
def test_invalid_arguments_raise_user_error(tmp_path, inputs, options, expected_name):
    with pytest.raises(mrkmeans.UserError, match=expected_name):
        mrkmeans.fit_model(inputs, tmp_path / "model", **options)


@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
def test_top_n_matches_sorted_distances(variant):
    points = reference.make_variant(variant, 400, 5)
    estimator = mrkmeans.KMeans(9).fit(points)
    clusters, distances = estimator.predict_top_n(points, 4)
    all_distances = np.sqrt(reference.compute_squared_distances(points, estimator.cluster_centers_))
    np.testing.assert_array_equal(clusters[:, 0], estimator.labels_)
    np.testing.assert_allclose(distances, np.sort(all_distances)[:, :4], rtol=1e-12)
    np.testing.assert_allclose(np.take_along_axis(all_distances, clusters, 1), distances, rtol=1e-12)


def test_top_n_of_sparse_rows_matches_transform():
    rows = sparse.random_array((200, 30), density=0.2, rng=0).tocsr()
    estimator = mrkmeans.KMeans(5).fit(rows)
    np.testing.assert_allclose(estimator.predict_top_n(rows, 5)[1], np.sort(estimator.transform(rows)), atol=1e-9)


def test_predict_writes_top_n_columns(run_cli, write_table):
    model = run_cli("fit", write_table("x\n0\n10\n10\n30\n30\n30\n"), "-k", 3).directory
    path = write_table("x,name\n9,a\n,b\n")
    labels = pd.read_csv(run_cli("predict", model, path, "--top-n", 3, "--missing", "skip").directory / "labels.csv")
    assert labels.iloc[0, 2:].to_dict() == {
        "cluster": 1,
        "distance": 1,
        "cluster_2": 2,
        "distance_2": 9,
        "cluster_3": 0,
        "distance_3": 21,
    }
    assert labels["cluster_3"][1] == -1
    assert "--top-n" in run_cli("predict", model, path, "--top-n", 4, "--missing", "skip", status=2).stderr
