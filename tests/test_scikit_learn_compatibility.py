"""`KMeans` as a drop-in replacement for scikit-learn's KMeans."""

import inspect
import logging
import threading

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import cluster
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mrkmeans import KMeans
from mrkmeans.drivers import estimator_driver
from mrkmeans.errors import UserError

TRUE_LABELS = np.arange(90) % 3
BLOBS = np.random.default_rng(0).normal(size=(90, 3)) + 30 * np.eye(3)[TRUE_LABELS]
# Uniform data, on which different initializations converge to different local optima.
UNIFORM_POINTS = np.random.default_rng(0).random((200, 3))


def select_random_rows(X, n_clusters, random_state):
    return sparse.csr_array(X)[random_state.permutation(X.shape[0])[:n_clusters]].toarray()


@pytest.mark.parametrize(
    "options",
    [
        cluster.KMeans(3).get_params(),
        {"init": "random", "n_init": "auto", "algorithm": "elkan", "copy_x": False},
        {"init": "k-means++", "n_init": np.int64(3), "max_iter": 300, "tol": 1e-4, "verbose": False},
        {"init": BLOBS[:3], "n_init": 1},
        {"init": select_random_rows, "n_init": "auto"},
        {"random_state": np.random.RandomState(1), "n_init": 2},
    ],
)
@pytest.mark.parametrize("convert", [np.array, sparse.csr_matrix])
def test_fit_matches_scikit_learn(options, convert):
    options = {**options, "n_clusters": 3, "random_state": options.get("random_state") or 0}
    actual, expected = clone(KMeans(**options)).fit(convert(BLOBS)), cluster.KMeans(**options).fit(convert(BLOBS))
    assert adjusted_rand_score(actual.labels_, expected.labels_) == 1
    assert actual.inertia_ == pytest.approx(expected.inertia_)


def test_scikit_learn_parameters_are_last_in_signature():
    assert list(inspect.signature(KMeans).parameters)[-6:-4] == ["runner_options", "n_init"]


@pytest.mark.parametrize("init", ["random", select_random_rows])
def test_higher_n_init_never_increases_inertia(init):
    estimators = [KMeans(9, init=init, n_init=n_init).fit(UNIFORM_POINTS) for n_init in (1, 2, 4, 10)]
    inertias = [fitted_model.inertia_ for fitted_model in estimators]
    assert inertias == sorted(inertias, reverse=True) and inertias[-1] < inertias[0]
    assert KMeans(9, init=init, n_init="auto").fit(UNIFORM_POINTS).inertia_ == inertias[-1]
    np.testing.assert_array_equal(estimators[-1].predict(UNIFORM_POINTS), estimators[-1].labels_)


@pytest.mark.parametrize("options", [{"init": "random", "sample_rows": 60}, {"init": select_random_rows}])
def test_jobs_select_same_run_and_pack_once(options, monkeypatch):
    from mrkmeans.drivers import session

    # The inline runner runs the same jobs as the other runners, without starting a process per task.
    monkeypatch.setattr(estimator_driver, "_has_external_runner", lambda run_options: run_options.runner == "inline")
    executor_calls, executor_class = [], session.MapReduceExecutor
    monkeypatch.setattr(
        session, "MapReduceExecutor", lambda *args: executor_calls.append(args) or executor_class(*args)
    )
    in_memory = KMeans(9, n_init=4, random_state=1, **options).fit(UNIFORM_POINTS)
    with_jobs = clone(in_memory).set_params(runner="inline").fit(UNIFORM_POINTS)
    assert in_memory.inertia_ < clone(in_memory).set_params(n_init=1).fit(UNIFORM_POINTS).inertia_
    np.testing.assert_array_equal(with_jobs.labels_, in_memory.labels_)
    np.testing.assert_array_equal(with_jobs.cluster_centers_, in_memory.cluster_centers_)
    assert len(executor_calls) == 1


def test_explicit_centers_warn_that_n_init_is_ignored():
    with pytest.warns(RuntimeWarning, match="n_init=5"):
        KMeans(3, init=BLOBS[:3], n_init=5).fit(BLOBS)


def test_no_run_starts_after_max_time(capsys):
    KMeans(3, n_init=5, max_time=0, verbose=1).fit(BLOBS)
    assert "Run 2" not in (stdout := capsys.readouterr().out) and "Run 1 of 5" in stdout


def test_init_function_gets_complete_rows_and_default_k():
    rows = np.vstack([UNIFORM_POINTS[:20], np.full((200, 3), np.nan)])
    assert KMeans(init=select_random_rows, missing="skip").fit(rows).n_clusters_ == 8


@pytest.mark.parametrize(
    "limits", [{"max_iter": 2}, {"max_iter": 2, "max_rounds": 3}, {"max_iter": 3, "max_rounds": 2}]
)
def test_lower_of_max_iter_and_max_rounds_applies(limits):
    actual = KMeans(9, init=UNIFORM_POINTS[:9], plain=True, **limits).fit(UNIFORM_POINTS)
    expected = cluster.KMeans(9, init=UNIFORM_POINTS[:9], max_iter=2).fit(UNIFORM_POINTS)
    assert actual.n_iter_ == 2
    np.testing.assert_allclose(actual.cluster_centers_, expected.cluster_centers_)


def test_saved_parameters_reproduce_fit(tmp_path):
    fitted_model = KMeans(9, init="random", n_init=np.int64(4), max_iter=50).fit(UNIFORM_POINTS)
    fitted_model.save(tmp_path / "model.json")
    loaded_model = KMeans.load(tmp_path)
    assert loaded_model.get_params() == fitted_model.get_params()
    np.testing.assert_array_equal(loaded_model.fit_predict(UNIFORM_POINTS), fitted_model.labels_)


def test_verbose_is_per_thread_and_does_not_change_logging(capsys, caplog):
    def fit_in_thread_then_initialize(X, n_clusters, random_state):
        thread = threading.Thread(target=KMeans(5).fit, args=(UNIFORM_POINTS,))
        thread.start()
        thread.join()
        return X[:n_clusters]

    logging.getLogger("mrkmeans").setLevel(logging.NOTSET)
    KMeans(3, init=fit_in_thread_then_initialize, verbose=1).fit(BLOBS)
    stdout = capsys.readouterr().out
    assert "Round 1: k = 3" in stdout and "k = 5" not in stdout
    KMeans(3).fit(BLOBS)
    assert capsys.readouterr() == ("", "") and not caplog.records


@pytest.mark.parametrize(
    "options",
    [
        {"n_init": 0},
        {"n_init": 2.5},
        {"n_init": "many"},
        {"max_iter": 0},
        {"verbose": -1},
        {"copy_x": "no"},
        {"algorithm": "quick"},
        {"n_init": 2, "n_clusters": "auto"},
        {"n_init": 2, "outliers": "auto"},
        {"init": select_random_rows, "n_clusters": "auto"},
        {"init": lambda X, k, random_state: X[:k, :1]},
    ],
)
def test_invalid_value_error_names_parameter(options):
    with pytest.raises(UserError, match=next(iter(options))):
        KMeans(**options).fit(BLOBS)


def test_grid_search_over_pipeline():
    pipeline = make_pipeline(StandardScaler(), KMeans(n_init="auto", max_iter=100), LogisticRegression())
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [1, 3], "kmeans__n_init": [1, 2]}, cv=2, error_score="raise")
    assert search.fit(BLOBS, TRUE_LABELS).best_params_["kmeans__n_clusters"] == 3


def test_pandas_output_matches_scikit_learn():
    frame = pd.DataFrame(BLOBS, columns=["a", "b", "c"], index=np.arange(90) + 100)
    actual, expected = (
        estimator_class(3, init=BLOBS[:3])
        .set_output(transform="pandas")
        .fit_transform(frame, sample_weight=TRUE_LABELS + 1)
        for estimator_class in (KMeans, cluster.KMeans)
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_inertia_decreases_with_k():
    inertias = [KMeans(n_clusters=k, n_init=2, random_state=42).fit(BLOBS).inertia_ for k in np.arange(1, 6)]
    assert inertias[0] == pytest.approx(90 * BLOBS.var(axis=0).sum()) and (np.diff(inertias) < 0).all()
