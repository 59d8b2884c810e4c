"""Starting a fit from a saved model with `--init MODEL`."""

import functools

import numpy as np
import pytest

from mrkmeans import KMeans
from mrkmeans.storage.local import LocalStorage
from tests.drivers.test_checkpoints import interrupt_before_publishing

CENTERS = np.array([[0.0, 0], [10, 500], [20, 0]])


def make_points(sizes, seed=0):
    return np.repeat(CENTERS, sizes, axis=0) + np.random.default_rng(seed).normal(size=(sum(sizes), 2))


@pytest.fixture
def initial_fit(run_cli, write_table):
    return run_cli("fit", write_table(make_points([60, 40, 20]), "a,b"), "-k", 3, "--scale", "standard")


def test_cluster_ids_scaling_and_columns_are_inherited(run_cli, write_table, initial_fit):
    values = make_points([20, 40, 60], 1)
    path = write_table(np.c_[values[:, ::-1], values[:, 0] ** 2], "b,a,other")
    for result in (
        run_cli("fit", path, "--init", initial_fit.directory),
        run_cli("fit", run_cli("pack", path).directory, "--init", initial_fit.directory),
    ):
        assert result.labels.tolist() == [0] * 20 + [1] * 40 + [2] * 60
        assert all(result.model[name] == initial_fit.model[name] for name in ("shift", "scale", "columns"))
        assert result.model["options"]["scale"] == "standard"
        np.testing.assert_allclose(result.centers[2], values[60:].mean(axis=0))


@pytest.mark.parametrize("method", ["means", "medoids"])
def test_empty_cluster_retains_its_id(run_cli, write_table, initial_fit, method):
    path = write_table(make_points([0, 20, 30]), "a,b")
    result = run_cli("fit", path, "--init", initial_fit.directory / "model.json", "--method", method)
    assert result.labels.tolist() == [1] * 20 + [2] * 30 and result.model["sizes"] == [0, 20, 30]
    assert run_cli("predict", result.directory, path).labels.tolist() == result.labels.tolist()
    assert result.centers[0].tolist() == initial_fit.centers[0].tolist()


@pytest.mark.parametrize(
    "extra_arguments, expected_message",
    [
        (["--scale", "none"], "fitted with --scale standard"),
        (["--metric", "cosine"], "fitted with --metric euclidean"),
        (["-k", 4], "--init has 3"),
        (["--columns", "a"], "--columns"),
        (["--weight", "w"], "'w'"),
    ],
)
def test_rejects_options_that_conflict_with_model(run_cli, write_table, initial_fit, extra_arguments, expected_message):
    path = write_table(make_points([5, 5, 5]), "a,b")
    assert expected_message in run_cli("fit", path, "--init", initial_fit.directory, *extra_arguments, status=2).stderr


def test_method_and_weights_are_inherited(run_cli, write_table):
    path = write_table(np.c_[make_points([9, 8, 7]), np.arange(24) % 5], "a,b,w")
    initial_fit = run_cli("fit", path, "-k", 3, "--method", "medoids", "--weight", "w")
    second_fit = run_cli("fit", path, "--init", initial_fit.directory)
    assert all(second_fit.model[name] == initial_fit.model[name] for name in ("method", "centers", "sse"))
    assert run_cli("fit", path, "--init", initial_fit.directory, "--weight", "").model["sse"] < initial_fit.model["sse"]


def test_unconverged_fit_continues_in_same_directory_despite_interruptions(run_cli, write_table, monkeypatch):
    path = write_table(np.random.default_rng(0).random((200, 2)) * [1, 9])
    command = ["fit", path, "-k", 4, "--plain", "--scale", "standard"]
    converged_fit, unconverged_fit = (
        run_cli(*command, "--init", "random"),
        run_cli(*command, "--init", "random", "--max-rounds", 2),
    )
    assert not unconverged_fit.model["converged"]
    command += ["--init", unconverged_fit.directory]
    interrupt_before_publishing(functools.partial(run_cli, output=unconverged_fit.directory), command, monkeypatch)
    with monkeypatch.context() as patch:  # interrupt after the old result is removed, before the new one is moved
        patch.setattr(LocalStorage, "move", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run_cli(*command, output=unconverged_fit.directory, status=130)
    assert not (unconverged_fit.directory / "model.json").exists()
    result = run_cli(*command, output=unconverged_fit.directory)
    assert result.model["converged"] and sorted(result.centers.tolist()) == sorted(converged_fit.centers.tolist())


def test_auto_k_starts_from_model_centers(run_cli, write_table, initial_fit):
    result = run_cli(
        "fit", write_table(make_points([60, 40, 20], 2), "a,b"), "--init", initial_fit.directory, "-k", "auto"
    )
    assert sum(node["born"] == 0 and node["parent"] == 0 for node in result.model["tree"]["nodes"]) == 3
    assert result.model["scale"] == initial_fit.model["scale"]


@pytest.mark.parametrize("runner", [None, "local"])
def test_estimator_starts_from_model(initial_fit, tmp_path, runner):
    KMeans.load(initial_fit.directory).save(tmp_path / "any.name")
    estimator = KMeans(init=tmp_path / "any.name", runner=runner).fit(make_points([20, 40, 60], 1))
    assert estimator.labels_.tolist() == [0] * 20 + [1] * 40 + [2] * 60 and estimator.columns_.tolist() == ["a", "b"]
    origin = np.zeros((1, 2))
    np.testing.assert_allclose(
        estimator.transform(origin)[0], np.linalg.norm(estimator.cluster_centers_ / initial_fit.model["scale"], axis=1)
    )
    with pytest.raises(ValueError, match="--metric"):
        KMeans(init=initial_fit.directory, metric="cosine").fit(origin)
