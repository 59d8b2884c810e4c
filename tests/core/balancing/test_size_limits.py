import json

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog

from mrkmeans import KMeans, UserError
from mrkmeans.drivers import constrained
from tests import reference


def create_skewed_points(n, d=2, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((n, d)) + rng.uniform(-9, 9, (5, d))[rng.choice(5, n, p=[0.6, 0.2, 0.1, 0.07, 0.03])]


def solve_transportation_problem(costs, min_size, max_size):
    n, k = costs.shape
    sizes, assignments = sparse.kron(np.ones((1, n)), sparse.eye(k)), sparse.kron(sparse.eye(n), np.ones((1, k)))
    bounds = np.repeat([max_size, -min_size], k)
    return linprog(costs.ravel(), sparse.vstack((sizes, -sizes)), bounds, assignments, np.ones(n)).fun


@pytest.mark.parametrize("seed", range(24))
def test_assignment_is_optimal_for_the_final_centers(seed):
    rng = np.random.default_rng(seed)
    n, k = int(rng.integers(20, 200)), int(rng.integers(1, 9))
    points = create_skewed_points(n, int(rng.integers(1, 5)), seed)
    points = np.round(points / 4) if seed % 3 == 0 else points  # many equal rows
    low, high = n // k - int(rng.integers(n // k)), -(-n // k) + int(rng.integers(6))
    options = [{"min_size": low}, {"max_size": high}, {"min_size": low, "max_size": high}, {"balanced": True}][seed % 4]
    low, high = (n // k, -(-n // k)) if seed % 4 == 3 else (options.get("min_size", 0), options.get("max_size", n))
    estimator = KMeans(k, random_state=seed, **options).fit(points)
    sizes = np.bincount(estimator.labels_, minlength=k)
    assert low <= sizes.min() and sizes.max() <= high
    costs = reference.compute_squared_distances(points, estimator.cluster_centers_)
    assert costs[np.arange(n), estimator.labels_].sum() == pytest.approx(solve_transportation_problem(costs, low, high))


@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
@pytest.mark.parametrize("sample_rows", [None, 400])
def test_balanced_sizes_are_exact(variant, sample_rows):
    labels = KMeans(7, balanced=True, sample_rows=sample_rows).fit_predict(reference.make_variant(variant, 3000, 3))
    assert set(np.bincount(labels)) == {428, 429}


@pytest.mark.parametrize("distinct_count", [1, 3, 40, 30_000])
def test_limits_hold_far_beyond_the_sample_and_the_frontier(distinct_count, monkeypatch):
    monkeypatch.setattr(constrained, "MAX_FRONTIER_ROWS", 2000)
    points = create_skewed_points(distinct_count)[np.random.default_rng(0).integers(distinct_count, size=60_000)]
    estimator = KMeans(6, balanced=True, sample_rows=2000, frontier_rows=1000).fit(points)
    assert set(np.bincount(estimator.labels_)) == {10_000}
    assert estimator.inertia_ <= 1.03 * KMeans(6, balanced=True).fit(points).inertia_ + 1e-9


@pytest.mark.parametrize("sample_rows", [None, 500])
@pytest.mark.parametrize("seed", range(4))
def test_limits_in_weight_hold(seed, sample_rows):
    points, weights = create_skewed_points(4000, seed=seed), np.random.default_rng(seed).lognormal(0, 1, 4000)
    weights[:9], mean = 0, weights[9:].sum() / 6
    estimator = KMeans(6, min_size=0.999 * mean, max_size=1.001 * mean, sample_rows=sample_rows)
    np.testing.assert_allclose(np.bincount(estimator.fit(points, sample_weight=weights).labels_, weights), mean, 0.001)
    labels = KMeans(6, balanced=True, sample_rows=sample_rows).fit(points, sample_weight=weights).labels_
    np.testing.assert_allclose(np.bincount(labels, weights), mean, 0, weights.max())


def test_impossible_limits_are_refused_with_the_arithmetic(run_cli, write_table, executed_jobs):
    command = ["fit", write_table(create_skewed_points(100)), "-k", 3]
    assert "3 clusters × 33 = 99" in run_cli(*command, "--max-size", 33, status=2).stderr
    assert "3 clusters × 34 = 102" in run_cli(*command, "--min-size", 34, status=2).stderr
    assert set(executed_jobs) == {"PackJob"}
    with pytest.raises(UserError, match="no assignment"):
        KMeans(2, max_size=5).fit([[0], [1], [2]], sample_weight=[3, 3, 3])


@pytest.mark.parametrize(
    "flags", [("--metric", "cosine"), ("--metric", "geo"), ("--scale", "standard", "--categories", "c2")]
)
def test_labels_are_independent_of_runner_and_splits(run_cli, write_table, flags):
    points = np.column_stack((create_skewed_points(5000), np.arange(5000) % 3))
    columns = ("--columns", "c0,c1")
    command = [
        "fit",
        write_table(points),
        "-k",
        5,
        "--max-size",
        1020,
        "--sample-rows",
        600,
        "--max-rounds",
        2,
        *columns,
        *flags,
    ]
    result = run_cli(*command, "--json")
    other_result = run_cli(*command, "--splits", 3, *(("-r", "local", "--num-cores", 2) if "geo" in flags else ()))
    assert result.files["labels.csv"] == other_result.files["labels.csv"]
    assert np.bincount(result.labels).tolist() == result.model["sizes"] and result.model["sizes"][0] == 1020
    fields = json.loads(result.stdout)
    assert 0 < fields["unconstrained_sse"] < fields["sse"]
    if "geo" in flags:
        distances = np.array(result.read_column("distance"), float)
        assert fields["distance_km"] == pytest.approx(
            {"total": distances.sum(), "mean": distances.mean(), "max": distances.max()}
        )


def test_predict_applies_the_stored_prices(run_cli, write_table):
    points = create_skewed_points(2000)
    result = run_cli("fit", path := write_table(points), "-k", 5, "--balanced")
    costs = reference.compute_squared_distances(points, result.centers) + result.model["prices"]
    labels = run_cli("predict", result.directory, path).labels
    assert (costs[np.arange(2000), labels] <= costs.min(axis=1) + 1e-9).all()
    assert (labels != result.labels).sum() < 5
    np.testing.assert_array_equal(KMeans.load(result.directory).predict_top_n(points, 2)[0][:, 0], labels)
    assert "size limits" in run_cli("update", result.directory, path, status=2).stderr


@pytest.mark.parametrize("flags", [(), ("--balanced",), ("--sample-rows", 500), ("--balanced", "--sample-rows", 500)])
def test_fixed_centers_come_first_and_do_not_move(run_cli, write_table, flags):
    points, depots = create_skewed_points(3000), [[0.1, 0.7], [30, 30]]
    result = run_cli(
        "fit", write_table(points), "-k", 5, "--fixed-centers", write_table(depots), "--scale", "standard", *flags
    )
    assert result.centers[:2].tolist() == depots == KMeans.load(result.directory).fixed_centers
    means = [points[result.labels == cluster].mean(axis=0) for cluster in range(2, 5)]
    np.testing.assert_allclose(result.centers[2:], means, atol=0.2 if "--sample-rows" in flags else 1e-9)
    assert result.model["sizes"][1] == (600 if "--balanced" in flags else 0)
