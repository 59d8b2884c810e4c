import numpy as np
import pytest

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.lloyd import resume_lloyd
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.seeding import breathing
from tests import reference

BUDGETS = [1, breathing.MIN_THOROUGH_BUDGET_PASSES]


def run_breathing(points, centers, budget, tol=0.0, weights=None):
    rows, rng = Rows.from_points(points, weights), np.random.default_rng(0)
    return breathing.run_breathing_kmeans(
        rows, centers.astype(float), BinnedAccumulator.from_points(points, weights), budget, tol, rng
    )


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("seed", range(3))
def test_redundant_centers_move_to_clusters_without_one(budget, seed):
    points, true_centers = reference.make_grid_blobs(8, 40, seed)
    initial_centers = points[np.random.default_rng(seed).choice(len(points), 64, replace=False)]
    assert len(set(reference.find_nearest_centers(initial_centers, true_centers))) < 50
    assert sorted(reference.find_nearest_centers(run_breathing(points, initial_centers, budget), true_centers)) == list(
        range(64)
    )


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
def test_updated_sums_equal_sums_recomputed_from_the_labels(budget, variant, monkeypatch):
    points, weights = reference.make_variant(variant, 600, 3), np.random.default_rng(0).lognormal(0, 1, 600)
    sums_match = []

    def check_sums_and_resume(approximate_distances, weights, labels, sums, centers, accumulator, *arguments):
        sums_match.append(np.array_equal(sums, accumulator.sum_by_cluster(points, weights, labels, len(centers) + 1)))
        return resume_lloyd(approximate_distances, weights, labels, sums, centers, accumulator, *arguments)

    monkeypatch.setattr(breathing, "resume_lloyd", check_sums_and_resume)
    assert run_breathing(points, points[:20], budget, weights=weights).shape == (20, 3)
    assert sums_match
    assert all(sums_match)


def test_higher_tol_stops_breathing_earlier():
    points, _ = reference.make_grid_blobs(8, 40)
    initial_centers = points[::64][:1] + np.random.default_rng(0).random((64, 2))
    high_tol_error, zero_tol_error = (
        reference.compute_squared_distances(points, run_breathing(points, initial_centers, 1, tol)).min(axis=1).sum()
        for tol in (0.9, 0)
    )
    assert high_tol_error > zero_tol_error


@pytest.mark.parametrize("seed", range(3))
def test_small_distant_clusters_each_get_a_center(seed):
    rng = np.random.default_rng(seed)
    true_centers = 10 * rng.standard_normal((24, 16))
    points = np.repeat(true_centers, [1500] * 12 + [2] * 12, axis=0) + rng.standard_normal((18_024, 16))
    initial_centers = points[:18_000:750]  # two centers in each large cluster
    centers = run_breathing(points, initial_centers, breathing.MIN_THOROUGH_BUDGET_PASSES)
    fitted_error, true_error = (
        reference.compute_squared_distances(points, center_set).min(axis=1).sum()
        for center_set in (centers, true_centers)
    )
    assert fitted_error < 1.01 * true_error
