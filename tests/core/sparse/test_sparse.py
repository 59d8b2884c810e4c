"""Tests that sparse rows, which share the code for dense rows, give the same results as dense rows."""

import numpy as np
import pytest

from mrkmeans.core.kernels.assignment import (
    assign_points,
    assign_points_exactly,
    compute_precise_squared_distances,
    compute_squared_errors,
)
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.kernels.points import argsort_rows, to_dense
from mrkmeans.core.methods import means
from mrkmeans.core.sparse.csr_matrix import CsrMatrix
from mrkmeans.drivers.estimator_driver import LoadedData, fit_array
from mrkmeans.formats.wire.records import RecordCodec
from mrkmeans.options.fit import FitOptions
from mrkmeans.options.run import RunOptions
from tests import reference

VALUE_GENERATORS = {
    "counts": lambda rng, shape: rng.integers(1, 4, shape).astype(float),
    "signed": lambda rng, shape: rng.standard_normal(shape),
    "float32": lambda rng, shape: rng.random(shape, np.float32),
    "huge": lambda rng, shape: 1e25 * rng.random(shape),
    "tiny": lambda rng, shape: 1e-25 * rng.random(shape),
    "offset": lambda rng, shape: 1e6 + rng.random(shape),
}


def make_points(variant, seed, n=600, d=40):
    """Return five clusters, each concentrated in different columns, with some duplicate rows and some all-zero rows."""
    rng = np.random.default_rng(seed)
    points = VALUE_GENERATORS[variant](rng, (n, d))
    points *= rng.random((n, d)) < np.where(np.arange(d) % 5 == rng.integers(5, size=(n, 1)), 0.3, 0.03)
    points[-20:] = points[:20]
    return points


def fit_points(points, weights=None, **options):
    column_names = tuple(f"x{j}" for j in range(points.shape[1])) if isinstance(points, np.ndarray) else ("x",)
    initial_centers = options.pop("initial_centers", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mrkmeans.drivers.estimator_driver.load_initial_centers", lambda *_: initial_centers)
        options = FitOptions(**options, **{} if initial_centers is None else {"init": initial_centers})
        return fit_array(LoadedData(points, weights, column_names, "error"), RunOptions(), [options])


@pytest.mark.parametrize("variant", VALUE_GENERATORS)
@pytest.mark.parametrize("k", [1, 2, 9, 200])
def test_labels_and_distances_match_dense(variant, k):
    points = make_points(variant, k)
    centers = points[:k].astype(float) * np.where(np.arange(k) % 2, 1, 1.001)[:, None]
    sparse_points, sparse_centers = CsrMatrix.from_matrix(points), CsrMatrix.from_matrix(centers)
    expected_distances = reference.compute_squared_distances(points, centers)
    labels = assign_points(sparse_points, sparse_centers).labels
    np.testing.assert_array_equal(labels, assign_points(points, centers).labels)
    np.testing.assert_allclose(
        compute_squared_errors(sparse_points, sparse_centers, labels), expected_distances.min(axis=1), rtol=1e-12
    )
    np.testing.assert_allclose(
        compute_precise_squared_distances(sparse_points, sparse_centers), expected_distances, rtol=1e-12
    )
    exact_assignment = assign_points_exactly(sparse_points, sparse_centers)
    np.testing.assert_allclose(
        exact_assignment.second_distances, assign_points_exactly(points, centers).second_distances, rtol=1e-12
    )


@pytest.mark.parametrize("seed", range(4))
def test_row_order_matches_dense(seed):
    rng = np.random.default_rng(seed)
    points = rng.integers(-1, 2, (300, 12)).astype(float)
    points[:150, : 4 * seed] = 1
    np.testing.assert_array_equal(argsort_rows(CsrMatrix.from_matrix(points)), np.lexsort(points.T[::-1]))


@pytest.mark.parametrize("variant", VALUE_GENERATORS)
@pytest.mark.parametrize("weighted", [False, True])
def test_sums_are_order_independent_and_give_the_means(variant, weighted):
    rng, points = np.random.default_rng(0), make_points(variant, 1)
    weights, labels = rng.lognormal(0, 2, 600) if weighted else None, rng.integers(4, size=600)
    sparse_points, previous_centers = CsrMatrix.from_matrix(points), CsrMatrix.from_matrix(points[:5].astype(float))
    accumulator = BinnedAccumulator.from_points(sparse_points, weights)
    partial_sums = [
        accumulator.sum_by_cluster(sparse_points[indices], weights[indices] if weighted else None, labels[indices], 6)
        for indices in np.split(rng.permutation(600), 3)
    ]
    total_sums = accumulator.sum_by_cluster(sparse_points, weights, labels, 6)
    assert np.array_equal(total_sums, partial_sums[2] + partial_sums[0] + partial_sums[1])
    assert np.array_equal(total_sums, RecordCodec().loads(RecordCodec().dumps(total_sums)))
    expected = [
        np.average(points[labels == j].astype(float), 0, weights[labels == j] if weighted else None) for j in range(4)
    ]
    np.testing.assert_allclose(
        to_dense(accumulator.compute_means(total_sums, previous_centers)), [*expected, points[4]], rtol=1e-11
    )


@pytest.mark.parametrize("variant", ["counts", "signed", "float32"])
@pytest.mark.parametrize("options", [{}, {"plain": True}, {"metric": "cosine"}, {"sample_rows": 200}], ids=str)
def test_same_initial_centers_give_same_labels_as_dense(variant, options):
    points = make_points(variant, 2)
    initial_centers, weights = points[points.any(axis=1)][:7].astype(float), 1 + np.arange(600) % 3.0
    for row_weights in None, weights:
        sparse_fit, dense_fit = (
            fit_points(matrix, row_weights, initial_centers=initial_centers, **options)
            for matrix in (CsrMatrix.from_matrix(points), points)
        )
        np.testing.assert_array_equal(sparse_fit.labels, dense_fit.labels)
        np.testing.assert_allclose(to_dense(sparse_fit.result.centers), dense_fit.result.centers, atol=1e-12)


@pytest.mark.parametrize("variant", VALUE_GENERATORS)
@pytest.mark.parametrize(
    "options", [{}, {"init": "random"}, {"init": "k-means++", "sample_rows": 300, "frontier_rows": 30}]
)
def test_fit_reaches_fixed_point(variant, options):
    points = make_points(variant, 3, n=1500)
    fit_output = fit_points(CsrMatrix.from_matrix(points), n_clusters=12, **options)
    assert fit_output.result.converged
    reference.assert_fixed_point(points, to_dense(fit_output.result.centers), fit_output.labels)
    reference.assert_non_increasing(fit_output.result.round_errors)


def test_sparse_frontier_spills_to_disk(monkeypatch):
    monkeypatch.setattr("mrkmeans.options.fit.MEMORY_BUDGET_ROWS", 100)
    monkeypatch.setattr(means, "MAX_IN_MEMORY_FRONTIER_VALUES", 500)
    spilled_calls, original_method = [], means.KMeansMethod._iterate_on_spilled_frontier
    monkeypatch.setattr(
        means.KMeansMethod,
        "_iterate_on_spilled_frontier",
        lambda *arguments: spilled_calls.append(1) or original_method(*arguments),
    )
    points = make_points("signed", 4, n=3000)
    fit_output = fit_points(CsrMatrix.from_matrix(points), n_clusters=6, sample_rows=300)
    assert spilled_calls
    reference.assert_fixed_point(points, to_dense(fit_output.result.centers), fit_output.labels)


def test_fewer_distinct_rows_than_k_give_one_cluster_each():
    points = np.tile(np.eye(3, 50) / 3, (10, 1))
    result = fit_points(CsrMatrix.from_matrix(points), n_clusters=5).result
    assert (result.sizes.tolist(), result.sse) == ([10, 10, 10], 0)
