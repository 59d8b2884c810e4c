import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import MeanShift
from sklearn.metrics import adjusted_rand_score

from mrkmeans import KMeans
from mrkmeans.core.data import sampling
from mrkmeans.core.methods import mean_shift
from mrkmeans.errors import UserError
from tests import reference

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_labeled_blobs(n, d, k, seed, gap=8):
    rng = np.random.default_rng(seed)
    labels = rng.integers(k, size=n)
    return gap * np.eye(d)[labels % d] + gap * (labels // d)[:, None] + rng.standard_normal((n, d)), labels


def assert_modes_converged(points, fitted_model, weights=None):
    for mode in fitted_model.cluster_centers_:
        is_in_window = np.square(points - mode).sum(axis=1) <= fitted_model.bandwidth_**2
        mean = np.average(points[is_in_window], axis=0, weights=None if weights is None else weights[is_in_window])
        assert np.linalg.norm(mean - mode) <= 1.001e-3 * fitted_model.bandwidth_
    assert fitted_model.converged_


@pytest.mark.parametrize(("d", "bandwidth"), [(1, 1.5), (2, 2), (2, 1.6), (3, 2.5), (12, 5.5)])
def test_modes_match_scikit_learn_including_isolated_rows(d, bandwidth):
    points = np.vstack((make_labeled_blobs(300, d, 4, d)[0], np.full(d, -40), np.full(d, 90)))
    fitted_model = KMeans(method="mean-shift", bandwidth=bandwidth).fit(points)
    expected = MeanShift(bandwidth=bandwidth).fit(points)
    assert fitted_model.n_clusters_ == len(expected.cluster_centers_) >= 6 and fitted_model.n_iter_ == 1
    assert cdist(expected.cluster_centers_, fitted_model.cluster_centers_).min(axis=1).max() < 0.1 * bandwidth
    assert adjusted_rand_score(expected.labels_, fitted_model.labels_) > 0.99
    assert_modes_converged(points, fitted_model)


def test_sample_modes_converge_on_all_rows():
    (points, labels), weights = make_labeled_blobs(30_000, 2, 4, 0), np.random.default_rng(0).lognormal(0, 1, 30_000)
    fitted_model = KMeans(method="mean-shift", bandwidth=2, sample_rows=1500).fit(points, sample_weight=weights)
    assert (
        fitted_model.n_clusters_ == 4
        and 1 < fitted_model.n_iter_ < 15
        and adjusted_rand_score(labels, fitted_model.labels_) > 0.99
    )
    assert_modes_converged(points, fitted_model, weights)


@pytest.mark.parametrize(("d", "k"), [(1, 3), (2, 1), (2, 12), (8, 6), (40, 5)])
def test_estimated_bandwidth_recovers_blobs(d, k):
    points, labels = make_labeled_blobs(3000, d, k, k, gap=9)
    assert adjusted_rand_score(labels, KMeans(method="mean-shift").fit_predict(points)) > 0.98


@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
def test_converges_on_every_data_variant(variant):
    points = reference.make_variant(variant, 400, 3, seed=1)
    fitted_model = KMeans(method="mean-shift").fit(points)
    np.testing.assert_array_equal(
        fitted_model.labels_, reference.find_nearest_centers(points, fitted_model.cluster_centers_)
    )
    assert fitted_model.converged_ and fitted_model.n_iter_ == 1


@pytest.mark.parametrize("points", [[[1.0, 2]], [[1.0, 2]] * 9, [[0.0]] * 20 + [[9]] * 20])
def test_estimates_bandwidth_for_duplicate_rows(points):
    assert KMeans(method="mean-shift").fit(np.array(points)).n_clusters_ == len(np.unique(points, axis=0))


def test_finds_small_modes_absent_from_initial_subsample(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_RETAINED_SAMPLE_ROWS", 500)
    isolated_points = 10.0 * np.mgrid[1:10, 1:10].reshape(2, -1).T
    points = np.vstack((np.random.default_rng(0).normal(0, 0.5, (10_000, 2)), isolated_points))
    fitted_model = KMeans(method="mean-shift", bandwidth=2).fit(points)
    assert fitted_model.n_clusters_ == 82
    assert_modes_converged(points, fitted_model)


def test_geo_bandwidth_is_in_km():
    coordinates = np.array([[0, 179.9], [0, -179.9], [0.1, 180], [0, 178]])
    labels = [
        KMeans(method="mean-shift", metric="geo", bandwidth=bandwidth_km).fit_predict(coordinates).tolist()
        for bandwidth_km in (50, 300)
    ]
    assert labels == [[0, 0, 0, 1], [0, 0, 0, 0]]


def test_rejects_bandwidth_that_gives_too_many_modes(monkeypatch):
    monkeypatch.setattr(mean_shift, "MAX_CLUSTERS", 100)
    with pytest.raises(UserError, match="--bandwidth"):
        KMeans(method="mean-shift", bandwidth=1e-3).fit(make_labeled_blobs(500, 2, 2, 0)[0])
