import json
import pickle
import re
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from mrkmeans import KMeans
from mrkmeans.errors import UserError
from tests import reference

pytestmark = pytest.mark.filterwarnings("ignore:These columns were not clustered")

POINTS = reference.make_blobs(200, 3, 4)
EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{layout}_data": (
        "seeding depends on row order and row repetition; scikit-learn's KMeans also fails this check"
    )
    for layout in ("dense", "sparse")
}


@parametrize_with_checks([KMeans(2)], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.fixture
def frame():
    return pd.DataFrame(POINTS, columns=["a", "b", "c"]).assign(name="someone", w=np.arange(200) % 3 + 0.5)


def test_pipeline_with_scaler_matches_standard_scale():
    pipeline = make_pipeline(StandardScaler(), KMeans(4)).fit(POINTS)
    np.testing.assert_array_equal(pipeline.predict(POINTS), KMeans(4, scale="standard").fit_predict(POINTS))


@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
def test_transform_and_score_match_reference_distances(variant):
    points = reference.make_variant(variant, 300, 4)
    fitted_model = KMeans(5).fit(points)
    squared_distances = reference.compute_squared_distances(points, fitted_model.cluster_centers_)
    np.testing.assert_allclose(fitted_model.transform(points), np.sqrt(squared_distances), rtol=1e-8)
    assert fitted_model.score(points) == pytest.approx(-squared_distances.min(axis=1).sum())


def test_frame_and_file_columns_are_matched_by_name(frame, tmp_path):
    frame.to_csv(tmp_path / "rows.csv", index=False)
    fitted_model = KMeans(4, weight="w").fit(frame)
    assert fitted_model.columns_.tolist() == ["a", "b", "c"]
    for equivalent in KMeans(4, weight="w").fit(tmp_path / "rows.csv"), KMeans(4).fit(POINTS, sample_weight=frame.w):
        np.testing.assert_array_equal(equivalent.cluster_centers_, fitted_model.cluster_centers_)
    for rows in frame, frame[["c", "a", "b"]], POINTS, [tmp_path / "rows.csv"]:
        np.testing.assert_array_equal(fitted_model.predict(rows), fitted_model.labels_)
    assert fitted_model.score(frame) == pytest.approx(-fitted_model.inertia_)


def test_predict_requires_only_clustered_columns(frame):
    fitted_model = KMeans(4, columns=["a", "b"], keep=["name"]).fit(frame)
    np.testing.assert_array_equal(fitted_model.predict(frame[["b", "a"]]), fitted_model.labels_)


def test_local_runner_gives_same_result_without_output(frame, write_table, capfd):
    in_memory = KMeans(4, weight="w").fit(frame)
    with_jobs = KMeans(4, weight="w", runner="local", runner_options={"conf_paths": []}).fit(frame)
    np.testing.assert_array_equal(with_jobs.cluster_centers_, in_memory.cluster_centers_)
    np.testing.assert_array_equal(with_jobs.labels_, in_memory.labels_)
    np.testing.assert_array_equal(with_jobs.predict(write_table(POINTS, "a,b,c")), in_memory.labels_)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "options",
    [
        {"n_clusters": "auto", "scale": "standard"},
        {"n_clusters": np.int64(3), "metric": "cosine", "outliers": 0.1},
        {"method": "medoids", "missing": "mean"},
        {"method": "fuzzy", "fuzziness": np.float32(1.5)},
        {"method": "bisecting", "split_above": 3},
    ],
    ids=str,
)
def test_saved_or_pickled_model_predicts_same_labels_and_refits(tmp_path, options):
    fitted_model = KMeans(**options).fit(POINTS)
    fitted_model.save(tmp_path / "model.json")
    for copy in KMeans.load(tmp_path), pickle.loads(pickle.dumps(fitted_model)):
        np.testing.assert_array_equal(copy.predict(POINTS), fitted_model.labels_)
        np.testing.assert_array_equal(copy.transform(POINTS), fitted_model.transform(POINTS))
        assert copy.fit(POINTS).n_clusters_ == fitted_model.n_clusters_


def test_save_overwrites_only_model_files(write_table):
    path = write_table("my notes")
    with pytest.raises(UserError, match=re.escape(path.name)):
        KMeans(2).fit(POINTS).save(path)
    assert path.read_text() == "my notes"


@pytest.mark.parametrize(
    "options",
    [
        {"n_clusters": 2.5},
        {"max_rounds": None},
        {"plain": "no"},
        {"method": None},
        {"scale": None},
        {"init": np.empty((0, 3))},
        {"init": [[1, 2, 3], [4]]},
        {"init": print},
        {"columns": ["a"]},
        {"runtime": "runtime.tar.gz"},
    ],
    ids=str,
)
def test_invalid_parameter_error_names_parameter(options):
    with pytest.raises(UserError, match=next(iter(options)).replace("_", ".").replace("n.clusters", "-k")):
        KMeans(**options).fit(POINTS)


def test_input_arrays_are_not_modified():
    points, initial_centers = POINTS.copy(), POINTS[:4].copy()
    points.flags.writeable = initial_centers.flags.writeable = False
    for method in "means", "medoids", "fuzzy":
        KMeans(init=initial_centers, method=method).fit(points).transform(points)
    assert (points == POINTS).all() and (initial_centers == POINTS[:4]).all()


def test_concurrent_fits_match_sequential_fits():
    points = reference.make_blobs(20_000, 8, 10)

    def fit_centers(seed):
        return KMeans(10, random_state=seed, runner_options={"num_cores": 2}).fit(points).cluster_centers_

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(fit_centers, range(4))), list(map(fit_centers, range(4))))


def test_weighted_float32_rows_give_same_result_with_runner(monkeypatch):
    monkeypatch.setattr("mrkmeans.options.fit.MEMORY_BUDGET_BYTES", 4000 * 3 * 4)  # enough only for float32
    rng = np.random.default_rng(0)
    points, weights = rng.random((4000, 3), np.float32), rng.random(4000)
    in_memory = KMeans(12).fit(points, sample_weight=weights)
    with_jobs = KMeans(12, runner="local", runner_options={"conf_paths": []}).fit(points, sample_weight=weights)
    assert in_memory.n_iter_ == with_jobs.n_iter_ == 1
    np.testing.assert_array_equal(in_memory.cluster_centers_, with_jobs.cluster_centers_)


@pytest.mark.parametrize("edit", ["in place", "reversed", "one more", "one fewer"])
@pytest.mark.parametrize("scale", ["none", "standard"])
@pytest.mark.parametrize(("method", "metric"), [("means", "euclidean"), ("means", "cosine"), ("medoids", "euclidean")])
def test_modified_centers_are_used(tmp_path, method, metric, scale, edit):
    fitted_model = KMeans(4, method=method, metric=metric, scale=scale).fit(POINTS)
    centers, original_distances = fitted_model.cluster_centers_, fitted_model.transform(POINTS)
    if edit == "in place":
        centers[0] = 3 * POINTS[7]
    else:
        edits = {"reversed": centers[::-1], "one more": [*centers.tolist(), [1, 2, 3]], "one fewer": centers[1:]}
        fitted_model.cluster_centers_ = edits[edit]

    def encode_rows(rows):
        rows = (rows - POINTS.mean(axis=0)) / POINTS.std(axis=0) if scale == "standard" else np.array(rows)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True) if metric == "cosine" else rows

    squared_distances = reference.compute_squared_distances(
        encode_rows(POINTS), encode_rows(fitted_model.cluster_centers_)
    )
    fitted_model.save(tmp_path)
    for model in fitted_model, KMeans.load(tmp_path):
        np.testing.assert_array_equal(model.predict(POINTS), squared_distances.argmin(axis=1))
        expected = squared_distances / 2 if metric == "cosine" else np.sqrt(squared_distances)
        np.testing.assert_allclose(model.transform(POINTS), expected, atol=1e-7)
        assert model.score(POINTS) == pytest.approx(-squared_distances.min(axis=1).sum())
        assert len(model.get_feature_names_out()) == model.n_clusters_ == squared_distances.shape[1]
    fitted_model.cluster_centers_ = fitted_model._result.centers.tolist()
    np.testing.assert_array_equal(fitted_model.transform(POINTS), original_distances)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"method": "medoids"}, {"method": "fuzzy"}], ids=str)
@pytest.mark.parametrize("scale", ["none", "standard"])
def test_unmodified_centers_round_trip_exactly(tmp_path, caplog, scale, options, dtype):
    points = (POINTS * [1e-3, 7, 1e5] + [1e3, 0, -1]).astype(dtype)
    points[::3, 1] = np.nan
    fitted_model = KMeans(9, scale=scale, missing="mean", **options).fit(points)
    fitted_model.save(tmp_path)
    np.testing.assert_array_equal(
        KMeans.load(tmp_path)._get_current_result().model.centers, fitted_model._result.model.centers
    )
    assert "edited" not in caplog.text


@pytest.mark.parametrize("centers", [[[1, 2]], [[1, 2, np.nan]], [[0, 0, 0]], [[1e200, 0, 0]]], ids=str)
def test_invalid_centers_are_rejected(centers):
    fitted_model = KMeans(2, metric="cosine").fit(POINTS)
    fitted_model.cluster_centers_ = centers
    with pytest.raises(ValueError, match="cent"):
        fitted_model.predict(POINTS)


def test_outlier_costs_squared_radius():
    fitted_model = KMeans(4, outliers=0.1).fit(POINTS)
    rows, weights = np.r_[POINTS, POINTS[:5] + 1e4], np.arange(205.0)
    costs = np.minimum(
        reference.compute_squared_distances(rows, fitted_model.cluster_centers_).min(axis=1),
        fitted_model._result.model.radius**2,
    )
    assert fitted_model.score(rows, sample_weight=weights) == pytest.approx(-costs @ weights)


def test_implicit_passthrough_columns_cause_warning(frame, tmp_path):
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for rows in frame, tmp_path / "rows.csv":
        with pytest.warns(UserWarning, match=r"'name' \(text\)"):
            assert KMeans(2).fit(rows).feature_names_in_.tolist() == list(frame)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        KMeans(2, keep=["name"], weight="w").fit(frame)
        KMeans(2, columns=frame.columns[:2]).fit(frame)


def test_fewer_clusters_than_requested_cause_warning():
    with pytest.warns(ConvergenceWarning, match="2 of the 3"):
        KMeans(3).fit(POINTS[:2].repeat(5, axis=0))
    with pytest.warns(ConvergenceWarning, match="max_k"):
        KMeans("auto", max_k=2).fit(np.random.default_rng(0).normal(np.arange(400)[:, None] % 4 * [50, 50]))


def test_column_transformer_gets_feature_names_and_count(frame):
    for rows in frame, frame.set_axis(range(2019, 2024), axis=1), frame.set_axis(range(5), axis=1):
        pipeline = make_column_transformer((KMeans(2), [0, 1, 2, 3])).fit(rows)
        assert pipeline.get_feature_names_out().tolist() == ["kmeans__kmeans0", "kmeans__kmeans1"]
        assert pipeline.named_transformers_["kmeans"].n_features_in_ == 4


def test_full_width_array_uses_training_column_order(frame, tmp_path):
    fitted_model = KMeans(4, columns=["c", "b", "a"], weight="w").fit(frame)
    fitted_model.save(tmp_path)
    for model in fitted_model, KMeans.load(tmp_path):
        np.testing.assert_array_equal(model.predict(frame.to_numpy()), fitted_model.labels_)
        assert model.score(frame.to_numpy()) == pytest.approx(-fitted_model.inertia_)


def test_array_of_clustered_columns_uses_center_column_order(frame):
    fitted_model = KMeans(4, columns=["c", "b", "a"]).fit(frame[["a", "b", "c"]])
    assert fitted_model.predict(fitted_model.cluster_centers_).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "options",
    [
        {"n_clusters": 3, "outliers": 0.1, "random_state": 5, "tol": 0.01, "max_rounds": 9, "plain": True},
        {"n_clusters": "auto", "outliers": "auto", "k0": 2, "max_k": 9, "sample_rows": 150, "frontier_rows": 50},
        {"method": "bisecting", "split_above": 3, "merge_below": 0.5, "weight": "w", "keep": ["name"]},
        {"init": "canopy", "t1": 9, "t2": 8, "columns": ["b", "a"], "missing": "skip", "scale": "standard"},
        {"init": [[1, 2, 3, 1], [-4, 5, 6, 1]], "method": "fuzzy", "fuzziness": 1.5},
    ],
    ids=str,
)
def test_load_and_clone_preserve_parameters(frame, tmp_path, options):
    fitted_model = KMeans(**options).fit(frame)
    fitted_model.save(tmp_path)
    loaded_model = KMeans.load(tmp_path)
    assert loaded_model.get_params() == clone(fitted_model).get_params() == KMeans(**options).get_params()
    assert loaded_model.score(frame) == fitted_model.score(frame)
    np.testing.assert_array_equal(clone(loaded_model).fit(frame).labels_, fitted_model.labels_)


@pytest.mark.parametrize(("outlier_count", "outliers"), [(25, 0.2), (0, "auto")])
def test_load_infers_outliers_from_model_without_options(write_table, pytestconfig, outlier_count, outliers):
    fields = json.loads((pytestconfig.rootpath / "tests/formats/format_1/outliers.json").read_text())
    assert (
        KMeans.load(write_table(json.dumps({**fields, "outliers": outlier_count}), name="model.json")).outliers
        == outliers
    )


def test_save_stores_current_missing_policy(tmp_path):
    KMeans(2).fit(POINTS).set_params(missing="skip").save(tmp_path)
    assert KMeans.load(tmp_path).predict([[1, np.nan, 2]]).tolist() == [-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_core": 1}, "'num_cores'"), ({"cluster_id": "j-1"}, "-r emr"), (["-D"], "dict")],
    ids=str,
)
def test_ineffective_runner_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        KMeans(2, runner_options=options).fit(POINTS)
    with pytest.raises(UserError, match=message):
        KMeans(2).fit(POINTS).set_params(runner_options=options).predict(POINTS)


def test_only_predict_memberships_allocates_membership_matrix():
    points = np.random.default_rng(0).random((100_000, 2))
    model = KMeans(init=points[:200], method="fuzzy", max_rounds=1, runner_options={"num_cores": 1})
    for method in model.fit, model.predict, model.score:
        tracemalloc.start()
        method(points)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak_bytes < 100_000 * 200 * 8 / 2, method
    np.testing.assert_allclose(model.predict_memberships(points[:50]).sum(axis=1), np.ones(50))


def test_centers_assigned_as_frame_are_matched_by_name(frame):
    fitted_model = KMeans(4, weight="w").fit(frame)
    fitted_model.cluster_centers_ = pd.DataFrame(fitted_model.cluster_centers_, columns=fitted_model.columns_)[
        ["c", "a", "b"]
    ]
    np.testing.assert_array_equal(fitted_model.predict(frame), fitted_model.labels_)


def test_docstring_documents_every_parameter():
    documented_names = re.findall(r"^ *([\w, ]+) : ", KMeans.__doc__.partition("Attributes")[0], re.MULTILINE)
    assert {name for names in documented_names for name in names.split(", ")} == KMeans().get_params().keys()
