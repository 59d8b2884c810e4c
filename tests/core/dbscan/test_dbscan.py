"""Tests of in-memory DBSCAN against scikit-learn's DBSCAN."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN
from sklearn.metrics import adjusted_rand_score

from mrkmeans import KMeans
from mrkmeans.core.dbscan import local_clustering, partitioning, plan
from mrkmeans.core.dbscan.geometry import create_neighbor_search
from mrkmeans.core.dbscan.neighbor_search import NeighborSearch
from mrkmeans.errors import UserError
from tests import reference
from tests.shapes import assert_is_dbscan, make_rings

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def fit_dbscan(points, eps, min_rows, weights=None, **options):
    return KMeans(method="dbscan", eps=eps, min_rows=min_rows, **options).fit(points, sample_weight=weights)


def count_partitions(fitted_model):
    return len(fitted_model._result.model.density.partitions)


@pytest.mark.parametrize("seed", range(96))
def test_matches_scikit_learn_with_any_partitioning(monkeypatch, seed):
    rng, variant = np.random.default_rng(seed), reference.DATA_VARIANTS[seed % len(reference.DATA_VARIANTS)]
    monkeypatch.setattr(local_clustering, "MIN_DENSE_GROUP_POINTS", rng.choice([3, 20, 256]))
    n, d, min_rows = rng.integers(5, 900), rng.choice([1, 2, 2, 3, 6, 14]), int(rng.choice([1, 2, 5, 12, 40]))
    points = reference.make_variant(variant, n, d, seed)
    neighbor_distances = np.sort(cdist(points[:50], points))[:, : min_rows + 8].ravel()
    eps = (
        1.0001 * np.quantile(neighbor_distances[neighbor_distances > 0], rng.uniform(0.1, 0.8), method="lower")
        if neighbor_distances.any()
        else 1.0
    )
    weights = rng.choice([0.25, 1, 3], n) if seed % 3 == 0 else None
    unpartitioned_result, partitioned_fit = (
        fit_dbscan(points, eps, min_rows, weights, cell_rows=partition_rows)
        for partition_rows in (None, int(rng.integers(32, 100)))
    )
    assert_is_dbscan(
        points, unpartitioned_result.labels_, unpartitioned_result.core_sample_indices_, eps, min_rows, weights
    )
    for name in "labels_", "core_sample_indices_", "cluster_centers_":
        np.testing.assert_array_equal(getattr(partitioned_fit, name), getattr(unpartitioned_result, name))
    np.testing.assert_array_equal(partitioned_fit.predict(points), unpartitioned_result.labels_)


def test_hundreds_of_partitions_match_single_partition():
    points = make_rings(8000, noise=0.2)[0]
    fitted_model = fit_dbscan(points, 0.02, 5, cell_rows=40)
    assert count_partitions(fitted_model) > 200 and count_partitions(fit_dbscan(points, 0.02, 5)) == 1
    assert_is_dbscan(points, fitted_model.labels_, fitted_model.core_sample_indices_, 0.02, 5)
    means = [points[fitted_model.labels_ == cluster].mean(axis=0) for cluster in range(fitted_model.n_clusters_)]
    np.testing.assert_allclose(fitted_model.cluster_centers_, means, atol=1e-13)
    is_clustered = fitted_model.labels_ >= 0
    assert fitted_model.inertia_ == pytest.approx(
        np.square(points - np.array(means)[fitted_model.labels_])[is_clustered].sum()
    )


@pytest.mark.parametrize(("spacing", "d"), [(1.0, 2), (0.1, 2), (0.1, 3), (1.0, 12)])
def test_rows_at_exactly_eps_are_compared_by_squared_distance(spacing, d):
    points = np.zeros((900, d))
    points[:, : min(d, 3)] = spacing * np.random.default_rng(0).integers(30 if d == 2 else 10, size=(900, min(d, 3)))
    is_core = (reference.compute_squared_distances(points, points) <= spacing * spacing).sum(axis=1) >= 5
    fitted_model, partitioned_fit = (
        fit_dbscan(points, spacing, 5, cell_rows=partition_rows) for partition_rows in (None, 150)
    )
    np.testing.assert_array_equal(fitted_model.core_sample_indices_, np.flatnonzero(is_core))
    np.testing.assert_array_equal(partitioned_fit.labels_, fitted_model.labels_)
    np.testing.assert_array_equal(partitioned_fit.predict(points), fitted_model.labels_)


def test_border_row_joins_nearest_core_with_ties_to_lower_row_index():
    def is_in_first_cluster(border_value):
        points = np.array([2.0, 2.5, 2.5, 2.5, 0, -0.5, -0.5, -0.5, -0.5, border_value])[:, None]
        labels = fit_dbscan(points, 1.2, 4).labels_
        return labels[-1] == labels[0]

    assert [is_in_first_cluster(border_value) for border_value in (0.9, 1.0, 1.1)] == [False, True, True]


@pytest.mark.parametrize("spread", [0, 1e-3])
def test_dense_region_is_chunked_without_enumerating_pairs(monkeypatch, spread):
    rng, pair_counts, chunk_sizes = np.random.default_rng(0), [], []
    background = rng.uniform(-1, 1, (1500, 2))
    dense_points = np.array([[0, 0], [0.07, 0]])[np.arange(60_000) % 2] + spread * rng.standard_normal((60_000, 2))
    iter_neighbor_pairs, label_core_groups = NeighborSearch.iter_neighbor_pairs, local_clustering._label_core_groups
    monkeypatch.setattr(
        NeighborSearch,
        "iter_neighbor_pairs",
        lambda *args: (pair_counts.append(len(pairs[0])) or pairs for pairs in iter_neighbor_pairs(*args)),
    )
    monkeypatch.setattr(
        local_clustering,
        "_label_core_groups",
        lambda rows, *args: chunk_sizes.append(len(rows)) or label_core_groups(rows, *args),
    )
    points = np.concatenate((background, dense_points))
    fitted_model = fit_dbscan(points, 0.05, 6, cell_rows=2000)
    assert sum(pair_counts) < 5 * len(points) and max(chunk_sizes) <= 4000 and len(chunk_sizes) > 15
    assert len(set(fitted_model.labels_[1500::2])) == len(set(fitted_model.labels_[1501::2])) == 1
    np.testing.assert_array_equal(fitted_model.labels_, fit_dbscan(points, 0.05, 6).labels_)
    if not spread:
        distinct_points, weights = points[:1502], np.append(np.ones(1500), [30_000, 30_000])
        expected = DBSCAN(0.05, min_samples=6).fit(distinct_points, sample_weight=weights)
        core_indices = expected.core_sample_indices_
        assert adjusted_rand_score(expected.labels_[core_indices], fitted_model.labels_[core_indices]) == 1
        np.testing.assert_array_equal(fitted_model.labels_[:1502] < 0, expected.labels_ < 0)


@pytest.mark.parametrize("weight", [1e-12, 1 / 900, 5000, 1e9])
def test_weight_scale_affects_neither_default_labels_nor_query_size(monkeypatch, weight):
    points, neighbor_counts, iter_neighbor_pairs = make_rings(2000)[0], [], NeighborSearch.iter_neighbor_pairs
    expected = KMeans(method="dbscan").fit_predict(points)
    monkeypatch.setattr(
        NeighborSearch,
        "iter_neighbor_pairs",
        lambda *args: neighbor_counts.append(args[-1]) or iter_neighbor_pairs(*args),
    )
    fitted_model = KMeans(method="dbscan").fit(points, sample_weight=np.full(2000, weight))
    assert adjusted_rand_score(expected, fitted_model.labels_) > 0.99 and max(neighbor_counts) <= 16


@pytest.mark.parametrize(("weight", "row_count", "is_core"), [(0.1, 10, True), (0.3333333333, 3, False)])
def test_fractional_weights_sum_as_decimals(weight, row_count, is_core):
    assert fit_dbscan(np.zeros((row_count, 1)), 1.0, 1, np.full(row_count, weight)).n_clusters_ == is_core


def test_zero_weight_row_is_labeled_but_does_not_connect_clusters():
    points, weights = np.array([0, 0.1, 1, 1.9, 2.0])[:, None], [3, 3, 0, 3, 3]
    fitted_model = fit_dbscan(points - [[0], [0], [0.01], [0], [0]], 0.95, 4, weights)
    assert fitted_model.labels_.tolist() == [0, 0, 0, 1, 1] and fitted_model.core_sample_indices_.tolist() == [
        0,
        1,
        3,
        4,
    ]


@pytest.mark.parametrize("d", [2, 20])
def test_predict_uses_nearest_core_row_within_eps(d):
    points, new_points = (np.pad(make_rings(3000, seed)[0], ((0, 0), (0, d - 2))) for seed in (0, 1))
    fitted_model = fit_dbscan(points, 0.1, 8, cell_rows=200)
    distances = cdist(new_points, points[fitted_model.core_sample_indices_])
    expected = np.where(
        distances.min(axis=1) <= 0.1,
        fitted_model.labels_[fitted_model.core_sample_indices_][distances.argmin(axis=1)],
        -1,
    )
    assert count_partitions(fitted_model) > 10 and (expected < 0).any()
    np.testing.assert_array_equal(fitted_model.predict(new_points), expected)


def test_predict_in_dense_region_searches_only_nearby_slabs(monkeypatch):
    points, new_points = np.random.default_rng(0).random((2, 6000, 2))
    fitted_model, search_calls = fit_dbscan(points, 2.0, 5), []
    monkeypatch.setattr(partitioning, "TARGET_PARTITION_ROWS", 150)
    monkeypatch.setattr(
        plan, "create_neighbor_search", lambda *args: search_calls.append(1) or create_neighbor_search(*args)
    )
    labeled_input = fitted_model._label_input(fitted_model._result, new_points)
    np.testing.assert_allclose(
        np.concatenate([block_labels.distances for block_labels in labeled_input.block_labels]),
        cdist(new_points, points).min(axis=1),
    )
    assert 20 <= len(search_calls) < 150  # an exhaustive search would visit 400 pairs of chunks


def test_geo_eps_is_in_km_across_antimeridian():
    rng = np.random.default_rng(0)
    coordinates = np.column_stack((rng.uniform(60, 64, 3000), (rng.uniform(175, 185, 3000) + 180) % 360 - 180))
    fitted_model = fit_dbscan(coordinates, 11, 5, metric="geo", cell_rows=200)
    expected = DBSCAN(11 / 6371.0088, min_samples=5, metric="haversine").fit(np.radians(coordinates))
    np.testing.assert_array_equal(core_indices := fitted_model.core_sample_indices_, expected.core_sample_indices_)
    assert (
        adjusted_rand_score(fitted_model.labels_[core_indices], expected.labels_[core_indices]) == 1
        and fitted_model.n_clusters_ > 5
    )


def test_cosine_eps_is_cosine_distance():
    points = np.random.default_rng(0).standard_normal((1500, 3))
    expected = DBSCAN(0.004, min_samples=5, metric="cosine").fit(points)
    np.testing.assert_array_equal(
        fit_dbscan(points, 0.004, 5, metric="cosine").core_sample_indices_, expected.core_sample_indices_
    )


@pytest.mark.parametrize(
    ("n", "noise", "options"), [(1500, 0, {}), (3000, 0.05, {}), (60_000, 0.05, {"sample_rows": 6000})]
)
@pytest.mark.parametrize("seed", range(2))
def test_estimated_eps_recovers_rings_and_is_reusable(n, noise, options, seed):
    points, true_labels = make_rings(n, seed, noise)
    fitted_model = KMeans(method="dbscan", **options).fit(points)
    assert adjusted_rand_score(true_labels[true_labels >= 0], fitted_model.labels_[true_labels >= 0]) > 0.93
    np.testing.assert_array_equal(
        fit_dbscan(points, fitted_model.eps_, fitted_model.min_rows_).labels_, fitted_model.labels_
    )


@pytest.mark.parametrize("points", [[[1.0, 2]], [[1.0, 2]] * 9, [[0.0], [1]], [[0.0]] * 20 + [[1]] * 20 + [[9]] * 20])
def test_estimates_eps_for_degenerate_input(points):
    fitted_model = KMeans(method="dbscan").fit(np.array(points))
    assert fitted_model.eps_ > 0 and fitted_model.n_clusters_ == 1 + (len(points) == 60)


def test_denser_cluster_does_not_cause_others_to_be_labeled_noise():
    rng, true_labels = np.random.default_rng(0), np.arange(600) % 6
    points = 12.0 * np.eye(6, 3)[true_labels] - 12 * np.eye(6, 3, -3)[true_labels]
    points += rng.uniform(-1, 1, (600, 3)) * np.where(true_labels, 1, 0.05)[:, None]
    assert adjusted_rand_score(true_labels, KMeans(method="dbscan").fit_predict(points)) > 0.95


def test_all_noise_input_has_no_clusters(tmp_path):
    points = np.arange(20.0).reshape(10, 2)
    fit_dbscan(points, 0.5, 3).save(tmp_path / "none.json")
    loaded_model = KMeans.load(tmp_path / "none.json")
    assert loaded_model.cluster_centers_.shape == (0, 2) and loaded_model.predict(points).tolist() == [-1] * 10
    assert loaded_model.transform(points).shape == (10, 0)


def test_rejects_unpartitionable_high_dimensional_input_before_search(monkeypatch):
    monkeypatch.setattr(partitioning, "MAX_BRUTE_FORCE_PARTITION_ROWS", 2000)
    monkeypatch.setattr(local_clustering, "_label_core_groups", None)
    with pytest.raises(UserError, match=r"30 columns.*partition.*--eps"):
        fit_dbscan(np.random.default_rng(0).standard_normal((5000, 30)), 4.0, 5, cell_rows=500)
