import logging

import numpy as np
import pytest
from sklearn.cluster import KMeans as ScikitKMeans

from mrkmeans import KMeans
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration import monitor
from mrkmeans.core.seeding.mini_batch import train_mini_batches
from tests import reference


def compute_sse(points, centers):
    return reference.compute_squared_distances(points, centers).min(axis=1).sum()


def train_centers(points, k, weights=None, is_spherical=False):
    return train_mini_batches(Rows.from_points(points, weights), k, 0, None, is_spherical, np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(4))
def test_default_fit_finds_every_cluster_including_a_small_distant_one(seed):
    rng = np.random.default_rng(seed)
    true_centers = np.vstack((rng.uniform(-10, 10, (299, 32)), np.full(32, 300)))
    true_labels = np.append(np.repeat(np.arange(299), rng.integers(15, 90, 299)), [299] * 3)
    points = true_centers[true_labels] + rng.standard_normal((len(true_labels), 32))
    estimator = KMeans(300, random_state=seed).fit(points)
    assert estimator.converged_
    assert len(set(zip(true_labels, estimator.labels_))) == 300 == len(set(estimator.labels_))


def test_error_is_lower_than_that_of_scikit_learn():
    points = reference.make_blobs(6000, 12, 150, spread=3.0)
    assert compute_sse(points, train_centers(points, 100)) < ScikitKMeans(100, random_state=0).fit(points).inertia_


@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
def test_centers_are_finite_and_better_than_random_rows(variant):
    points = reference.make_variant(variant, 2000, 8)
    assert compute_sse(points, train_centers(points, 40)) <= compute_sse(points, points[:40].astype(float))


def test_centers_follow_the_weights():
    points = np.random.default_rng(0).random((4000, 2))
    centers = train_centers(points, 50, np.where(points[:, 0] < 0.5, 100.0, 1.0))
    assert (centers[:, 0] < 0.5).sum() > 40


def test_spherical_centers_have_unit_norm():
    points = np.random.default_rng(0).standard_normal((2000, 8))
    centers = train_centers(points / np.linalg.norm(points, axis=1, keepdims=True), 30, is_spherical=True)
    np.testing.assert_allclose(np.linalg.norm(centers, axis=1), 1)


def test_expired_time_limit_skips_every_batch():
    points = np.random.default_rng(0).random((2000, 4))
    with monitor.use_monitor(monitor.IterationMonitor(stop_time=0)):
        assert compute_sse(train_centers(points, 30), points) < 1e-10  # the centers are still rows


def test_seeding_and_frontier_iterations_report_progress(monkeypatch, caplog):
    monkeypatch.setattr(monitor, "PROGRESS_INTERVAL_SECONDS", 0)
    points = np.random.default_rng(0).random((4000, 32))
    with caplog.at_level(logging.INFO, "mrkmeans"):
        KMeans(256).fit(points)
        KMeans(5, sample_rows=200, max_rounds=1).fit(points)
    assert all(stage in caplog.text for stage in ("Mini-batch", "Iteration", "Breathing", "Frontier"))
