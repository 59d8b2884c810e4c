import pickle
import re
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone

from mrkmeans import KMeans
from mrkmeans.errors import UserError
from tests import reference

LOCAL_RUNNER = {"runner": "local", "runner_options": {"conf_paths": []}}
RNG = np.random.default_rng(0)
TRUE_LABELS = np.arange(90) % 3
COUNTS = RNG.integers(1, 4, (90, 12)) * (
    RNG.random((90, 12)) < np.where(np.arange(12) % 3 == TRUE_LABELS[:, None], 1, 0.1)
)
MATRIX = sparse.csr_array(COUNTS.astype(float))
WEIGHTS = RNG.random(90) + 0.5
TOPICS = [["cat", "dog", "fur", "paw"], ["bank", "loan", "debt", "rate"], ["rain", "wind", "snow", "fog"]]
DOCUMENTS = [" ".join(RNG.choice(TOPICS[label], 3, replace=False)) for label in TRUE_LABELS]
FRAME = pd.DataFrame(
    {
        "age": RNG.normal(40, 9, 90),
        "spend": np.exp(RNG.normal(3 + TRUE_LABELS, 1)),
        "plan": np.array(["free", "plus", "team"])[TRUE_LABELS],
        "lon": (RNG.normal(180 + 30 * TRUE_LABELS, 2) + 180) % 360 - 180,
        "lat": RNG.normal(-17, 2, 90),
        "body": DOCUMENTS,
    }
)
ENCODER_OPTIONS = {
    "categories": {"columns": ["age"], "categories": ["plan"], "scale": "standard"},
    "only categories": {"columns": ["plan"], "categories": ["plan"]},
    "auto": {"keep": ["body"], "categories": "auto", "log": "auto", "scale": "robust"},
    "log": {"columns": ["age", "spend", "lat"], "log": ["spend"]},
    "geo": {"columns": ["lon", "lat"]},
    "text": {"text": "body"},
}


def create_copies(fitted_model, path):
    fitted_model.save(path)
    return fitted_model, KMeans.load(path), pickle.loads(pickle.dumps(fitted_model))


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("container", ["array", "matrix"])
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_every_sparse_format_gives_dense_result(sparse_format, container):
    convert = getattr(sparse, f"{sparse_format}_{container}")
    expected = KMeans(init=COUNTS[:4]).fit(COUNTS, sample_weight=WEIGHTS)
    fitted_model = KMeans(init=convert(COUNTS[:4])).fit(convert(COUNTS), sample_weight=WEIGHTS)
    assert_array_equal(fitted_model.labels_, expected.labels_)
    np.testing.assert_allclose(fitted_model.cluster_centers_, expected.cluster_centers_)
    assert_array_equal(fitted_model.columns_, expected.columns_)


@pytest.mark.parametrize("training_input", [MATRIX, COUNTS], ids=["sparse", "dense"])
@pytest.mark.parametrize("initial_centers", [MATRIX[:3], COUNTS[:3]], ids=["sparse", "dense"])
def test_sparse_and_dense_rows_are_interchangeable(tmp_path, training_input, initial_centers):
    fitted_model = KMeans(init=initial_centers).fit(training_input)
    squared_distances = reference.compute_squared_distances(COUNTS, fitted_model.cluster_centers_)
    for model in create_copies(fitted_model, tmp_path):
        assert model.n_features_in_ == 12 and not hasattr(model, "feature_names_in_")
        for rows in MATRIX, COUNTS, pd.DataFrame(COUNTS, columns=model.columns_).iloc[:, ::-1]:
            assert_array_equal(model.predict(rows), squared_distances.argmin(axis=1))
            np.testing.assert_allclose(model.transform(rows), np.sqrt(squared_distances))
            assert model.score(rows, sample_weight=WEIGHTS) == pytest.approx(-squared_distances.min(axis=1) @ WEIGHTS)
            assert_array_equal(KMeans(init=tmp_path).fit(rows).labels_, fitted_model.labels_)
        assert clone(model).fit(training_input).n_clusters_ == 3
    for rows in MATRIX[:, :11], COUNTS[:, :11]:
        with pytest.raises(UserError, match=r"11 features.*12"):
            fitted_model.predict(rows)
        with pytest.raises(UserError, match=r"init.*11"):
            KMeans(init=initial_centers).fit(rows)


@pytest.mark.parametrize("dtype", [int, float])
def test_input_matrix_is_not_modified(dtype):
    arrays = np.array([1, 2, 3, 0, 5], dtype), np.array([2, 0, 2, 1, 0]), np.array([0, 3, 5])
    noncanonical = sparse.csr_array(tuple(array.copy() for array in arrays), shape=(2, 3))
    fitted_model = KMeans(init=noncanonical).fit(noncanonical)
    assert_array_equal(fitted_model.cluster_centers_, [[2, 0, 4], [5, 0, 0]])
    fitted_model.cluster_centers_ = noncanonical
    assert_array_equal(fitted_model.predict(noncanonical), [0, 1])
    for actual, original in zip((noncanonical.data, noncanonical.indices, noncanonical.indptr), arrays):
        assert_array_equal(actual, original)


def test_wide_centers_are_sparse_and_modifiable(tmp_path):
    wide_matrix = sparse.csr_array((MATRIX.data, MATRIX.indices * 80_000, MATRIX.indptr), shape=(90, 10**6))
    tracemalloc.start()
    fitted_model = KMeans(init=wide_matrix[:20]).fit(wide_matrix)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20 * 10**6 * 4 / 2
    assert isinstance(fitted_model.cluster_centers_, sparse.csr_array) and fitted_model.n_clusters_ == 20
    assert_array_equal(fitted_model.labels_, KMeans(init=COUNTS[:20]).fit(COUNTS).labels_)
    fitted_model.cluster_centers_.data[:9] *= 3
    squared_distances = reference.compute_squared_distances(
        COUNTS, fitted_model.cluster_centers_[:, np.arange(12) * 80_000].toarray()
    )
    for model in create_copies(fitted_model, tmp_path):
        np.testing.assert_allclose(model.transform(wide_matrix), np.sqrt(squared_distances), atol=1e-6)


def test_auto_k_with_cosine_finds_sparse_clusters():
    fitted_model = KMeans("auto", metric="cosine").fit(MATRIX)
    assert fitted_model.n_clusters_ == len(set(zip(fitted_model.labels_, TRUE_LABELS))) == 3


@pytest.mark.parametrize(
    "options",
    [{"method": "medoids"}, {"scale": "standard"}, {"log": "auto"}, {"outliers": 0.1}, {"categories": "auto"}],
    ids=str,
)
def test_unsupported_sparse_option_error_names_option(options):
    with pytest.raises(UserError, match=next(iter(options))):
        KMeans(3, **options).fit(MATRIX)


@pytest.mark.parametrize("options", [{"missing": "skip"}, {"bad_rows": 2}], ids=str)
def test_sparse_rows_with_missing_values_get_no_cluster(options):
    rows = MATRIX.copy()
    rows.data[rows.indptr[[5, 7]] + 1] = np.nan, -np.inf
    fitted_model = KMeans(3, **options).fit(rows, sample_weight=WEIGHTS)
    assert_array_equal(np.flatnonzero(fitted_model.labels_ < 0), [5, 7])
    assert_array_equal(fitted_model.predict(rows), fitted_model.labels_)
    assert len(fitted_model.rejected_) == options.get("bad_rows", 0)


@pytest.mark.parametrize("init_type", ["seeding", "matrix", "dense model"])
def test_runner_gives_same_result_for_sparse_matrix(tmp_path, init_type):
    KMeans(4).fit(COUNTS).save(tmp_path)
    rows, init = MATRIX.astype(np.float32), {"seeding": "breathing", "matrix": MATRIX[:4], "dense model": tmp_path}
    rows.data[0] = np.nan
    weights = WEIGHTS if init_type == "matrix" else None
    in_memory, with_jobs = (
        KMeans(4, init=init[init_type], bad_rows=1, **run_options).fit(rows, None, weights)
        for run_options in ({}, LOCAL_RUNNER)
    )
    assert_array_equal(with_jobs.labels_, in_memory.labels_)
    assert_array_equal(with_jobs.cluster_centers_, in_memory.cluster_centers_)


@pytest.mark.parametrize("training_input", ["rows.npz", "rows.npy"])
def test_sparse_and_dense_files_are_interchangeable(tmp_path, training_input):
    sparse.save_npz(tmp_path / "rows.npz", MATRIX)
    sparse.save_npz(tmp_path / "narrow.npz", MATRIX[:, :11])
    np.save(tmp_path / "rows.npy", COUNTS)
    fitted_model = KMeans(init=MATRIX[:3]).fit(tmp_path / training_input)
    assert fitted_model.n_features_in_ == 12
    for rows in tmp_path / "rows.npz", tmp_path / "rows.npy", MATRIX:
        assert_array_equal(fitted_model.predict(rows), KMeans(init=COUNTS[:3]).fit(COUNTS).labels_)
    with pytest.raises(UserError, match=r"narrow\.npz.*\b11\b.*\b12\b"):
        fitted_model.predict(tmp_path / "narrow.npz")


@pytest.mark.parametrize("feature_type", ENCODER_OPTIONS)
@pytest.mark.filterwarnings("error")
def test_model_copies_apply_encoders_to_every_table_type(tmp_path, feature_type):
    FRAME.to_parquet(path := tmp_path / "rows.parquet")
    fitted_model = KMeans(3, **ENCODER_OPTIONS[feature_type]).fit(FRAME)
    assert fitted_model.cluster_centers_.shape == (3, len(fitted_model.columns_))
    for model in create_copies(fitted_model, tmp_path):
        for rows in FRAME[FRAME.columns[::-1]], pa.table(FRAME), [path]:
            assert_array_equal(model.predict(rows), fitted_model.labels_)
        assert_array_equal(model.transform(FRAME).argmin(axis=1), fitted_model.labels_)
        assert model.score(path) == pytest.approx(-fitted_model.inertia_)
        assert_array_equal(clone(model).fit(path).labels_, fitted_model.labels_)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "These columns were not clustered")
        for model in create_copies(KMeans(init=tmp_path).fit(FRAME), tmp_path / "next.json"):
            assert_array_equal(model.predict(FRAME), fitted_model.labels_)
        assert (
            KMeans.load(tmp_path / "next.json").set_params(**ENCODER_OPTIONS[feature_type]).fit(FRAME).n_clusters_ == 3
        )
    fitted_model.cluster_centers_ = pd.DataFrame(fitted_model.cluster_centers_, columns=fitted_model.columns_).iloc[
        ::-1, ::-1
    ]
    assert_array_equal(fitted_model.predict(FRAME), 2 - fitted_model.labels_)


@pytest.mark.parametrize("feature_type", ["only categories", "auto", "geo", "text"])
def test_runner_gives_same_result_for_frame(feature_type):
    frame, options = FRAME.assign(w=np.where(np.arange(90) == 4, -1, WEIGHTS)), {"weight": "w", "bad_rows": 1}
    frame, options = (FRAME, {}) if feature_type == "geo" else (frame, options)
    in_memory, with_jobs = (
        KMeans(3, **ENCODER_OPTIONS[feature_type], **options, **run_options).fit(frame)
        for run_options in ({}, LOCAL_RUNNER)
    )
    assert_array_equal(with_jobs.labels_, in_memory.labels_)
    assert_array_equal(with_jobs.cluster_centers_, in_memory.cluster_centers_)
    assert_array_equal(with_jobs.columns_, in_memory.columns_)
    assert with_jobs._result.rejected_count == in_memory._result.rejected_count


def test_centers_contain_category_fractions():
    fitted_model = KMeans(2, **ENCODER_OPTIONS["categories"]).fit(FRAME)
    centers = pd.DataFrame(fitted_model.cluster_centers_, columns=fitted_model.columns_)
    expected = pd.get_dummies(FRAME[["age", "plan"]], prefix_sep="=").groupby(fitted_model.labels_).mean()
    np.testing.assert_allclose(centers[expected.columns], expected, atol=1e-9)
    assert fitted_model.top_terms_ is None
    with pytest.raises(UserError, match="needs a data frame"):
        fitted_model.predict(COUNTS[:, :4])


@pytest.mark.parametrize("feature_type", ["categories", "text"])
def test_init_array_is_rejected_with_categories_or_text(feature_type):
    fitted_model = KMeans(3, **ENCODER_OPTIONS[feature_type]).fit(FRAME)
    with pytest.raises(UserError, match="saved model"):
        fitted_model.set_params(init=fitted_model.cluster_centers_).fit(FRAME)


def test_unseen_categories_cause_one_warning():
    fitted_model = KMeans(3, **ENCODER_OPTIONS["categories"]).fit(FRAME)
    with pytest.warns(UserWarning, match="plan='gold'") as caught_warnings:
        assert fitted_model.predict(FRAME.assign(plan=["gold", "iron"] * 45)).min() >= 0
    assert [warning.filename for warning in caught_warnings] == [__file__]


@pytest.mark.parametrize("convert", [list, tuple, np.array, pd.Series, pa.array, lambda documents: np.c_[documents]])
def test_strings_are_documents(tmp_path, convert):
    fitted_model = KMeans(3, text="body").fit(convert(DOCUMENTS))
    assert len(set(zip(fitted_model.labels_, TRUE_LABELS))) == 3
    assert [set(fitted_model.top_terms_[label]) for label in fitted_model.labels_[:3]] == list(map(set, TOPICS))
    for model in create_copies(fitted_model, tmp_path):
        assert_array_equal(model.predict(convert(["Snow and fog", "", "unknown"])), [fitted_model.labels_[2], -1, -1])
        assert_array_equal(model.predict([None, np.nan, pd.NA, "a cat"]), [-1, -1, -1, fitted_model.labels_[0]])
        assert_array_equal(
            model.set_params(text="title").predict(FRAME.rename(columns={"body": "title"})), fitted_model.labels_
        )


def test_paths_and_numbers_are_rejected_as_documents(tmp_path):
    FRAME.to_csv(path := tmp_path / "rows.csv", index=False)
    fitted_model = KMeans(3, text="body").fit(str(path))
    with pytest.raises(UserError, match=r"pathlib\.Path"):
        fitted_model.predict([str(path)])
    for rows in COUNTS, MATRIX, [1, 2], iter(DOCUMENTS):
        with pytest.raises(UserError, match="list of strings"):
            fitted_model.predict(rows)


def test_geo_array_has_latitude_first():
    fitted_model = KMeans(1, metric="geo").fit([[0, 179], [0, -177]])
    np.testing.assert_allclose(fitted_model.cluster_centers_, [[0, -179]], atol=1e-6)
    np.testing.assert_allclose(fitted_model.transform([[90, 0]]), [[10_007.56]], rtol=1e-5)


def test_polars_frame_supports_categories_and_text():
    frame = polars.from_arrow(pa.table(FRAME))
    for options in ENCODER_OPTIONS["categories"], ENCODER_OPTIONS["text"]:
        assert_array_equal(KMeans(3, **options).fit(frame).labels_, KMeans(3, **options).fit(FRAME).labels_)


def test_jobs_read_files_with_model_categories(tmp_path):
    KMeans(3, **ENCODER_OPTIONS["categories"]).fit(FRAME).save(tmp_path)
    frame = FRAME.replace({"plan": {"team": "gold"}})
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    with pytest.warns(UserWarning, match="plan='gold'") as caught_warnings:
        assert_array_equal(
            KMeans.load(tmp_path).set_params(**LOCAL_RUNNER).predict(path), KMeans.load(tmp_path).predict(frame)
        )
    assert [warning.filename for warning in caught_warnings if warning.category is UserWarning] == [__file__] * 2


@pytest.mark.parametrize(
    "options", [{"scale": "robust"}, {"method": "fuzzy"}, {"outliers": 0.1}, {"missing": "mean"}], ids=str
)
def test_dense_models_accept_sparse_rows(options):
    fitted_model = KMeans(3, **options).fit(COUNTS)
    assert_array_equal(fitted_model.predict(MATRIX), fitted_model.labels_)
    np.testing.assert_allclose(fitted_model.transform(MATRIX), fitted_model.transform(COUNTS))


def test_documented_examples_run(monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", Path("docs/python.md").read_text(encoding="utf-8"), re.DOTALL):
        exec(code, namespace)
    np.testing.assert_allclose(namespace["fractions"].sum(axis=1), np.ones(3))
