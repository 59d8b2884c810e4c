"""Tests of adversarial inputs for sampling, tie-breaking or positional column matching."""

import numpy as np
import pandas as pd
import pytest

from mrkmeans import KMeans


@pytest.mark.parametrize("d", [1, 2, 5])
@pytest.mark.parametrize("duplicate_count", [500, 2500, 10_000])
@pytest.mark.parametrize("outliers", [None, "auto"])
def test_duplicate_rows_form_one_cluster(d, duplicate_count, outliers):
    points = np.r_[np.zeros((duplicate_count, d)), np.random.default_rng(0).normal(1000, 100, (2500, d))]
    labels = KMeans("auto", outliers=outliers).fit_predict(points)
    assert labels.max() == 1
    assert np.mean(labels == -1) < 0.005


@pytest.mark.parametrize("method", ["means", "medoids", "fuzzy"])
def test_finds_small_distant_cluster_absent_from_initial_sample(method):
    points = np.random.default_rng(0).normal(size=(100_000, 2))
    points[::2, 0] += 20
    points[-5:] += 1e5
    assert np.bincount(KMeans(3, method=method).fit_predict(points))[2] == 5


@pytest.mark.parametrize("skip_reason", ["missing", "weight", "cosine"])
@pytest.mark.parametrize("sample_rows", [400, 2000])
def test_skipped_rows_do_not_reduce_sample_size(skip_reason, sample_rows):
    rng = np.random.default_rng(0)
    points = 20 * np.eye(20)[rng.integers(20, size=50_000)] + rng.normal(size=(50_000, 20)) / 10
    is_usable = rng.random(len(points)) < 0.01
    if skip_reason != "weight":
        points[~is_usable] = np.nan if skip_reason == "missing" else 0
    options = {"missing": "skip", "metric": "cosine" if skip_reason == "cosine" else "euclidean", "outliers": "auto"}
    fitted_model = KMeans(20, sample_rows=sample_rows, **options).fit(
        points, sample_weight=is_usable if skip_reason == "weight" else None
    )
    assert fitted_model.inertia_ == pytest.approx(KMeans(20, **options).fit(points[is_usable]).inertia_)


@pytest.fixture
def two_blobs():
    return np.random.default_rng(0).normal(size=(100, 2)) + 20 * np.eye(2).repeat([60, 40], axis=0)


def test_integer_column_names_are_matched_after_reordering(two_blobs):
    frame = pd.DataFrame(two_blobs)
    fitted_model = KMeans(2).fit(frame)
    assert (fitted_model.predict(frame[[1, 0]]) == fitted_model.labels_).all()


def test_initial_center_data_frame_is_matched_by_column_name(two_blobs):
    fitted_model = KMeans(init=pd.DataFrame({"b": [20, 0], "a": [0, 20]})).fit(
        pd.DataFrame(two_blobs, columns=["a", "b"])
    )
    assert fitted_model.cluster_centers_.round(-1).tolist() == [[0, 20], [20, 0]]


def test_masked_value_is_missing():
    masked_points = np.ma.masked_equal([[1, 2], [2, 1], [9, 9], [-9999, 9]], -9999)
    assert KMeans(2, missing="skip").fit_predict(masked_points).tolist() == [0, 0, 1, -1]


def test_duration_column_is_not_inferred_as_date(two_blobs):
    frame = pd.DataFrame(20_000 + two_blobs.round(), columns=["seconds_since_joined", "b"])
    assert KMeans(2).fit(frame).n_features_in_ == 2
