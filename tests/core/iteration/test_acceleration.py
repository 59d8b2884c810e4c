"""Tests of extrapolation between rounds: Jacobian accuracy, reduced round count, and non-increasing SSE."""

import numpy as np
import pytest

from mrkmeans import KMeans
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration import acceleration
from mrkmeans.core.kernels.assignment import assign_points_exactly
from tests import reference

SMALL_BUDGET_OPTIONS = {"sample_rows": 3000, "frontier_rows": 150, "runner_options": {"num_cores": 1}}


def compute_lloyd_step(points, weights, centers):
    labels = reference.find_nearest_centers(points, centers)
    return np.array([np.average(points[labels == j], 0, weights[labels == j]) for j in range(len(centers))]), labels


@pytest.mark.parametrize("weighted", [False, True])
def test_jacobian_matches_finite_difference_of_lloyd_step(weighted):
    rng = np.random.default_rng(0)
    points, centers = 100 + 7 * rng.standard_normal((300_000, 2)), 100 + 7 * rng.standard_normal((4, 2))
    weights = rng.uniform(5, 15, len(points)) if weighted else np.ones(len(points))
    centers = KMeans(init=centers).fit(points, sample_weight=weights).cluster_centers_
    assignment = assign_points_exactly(points, centers)
    band = acceleration.BoundaryBand.from_assignment(assignment, centers, len(points), weights.mean())
    band_rows = (
        Rows.from_points(points, weights)
        .replace_labels(assignment.labels)
        .take(assignment.margins <= band.widths[assignment.labels])
    )
    apply_jacobian = band.build_jacobian_operator(
        acceleration.accumulate_pair_moments(band.compute_moment_terms(band_rows, centers), None), centers
    )
    shift = 0.3 * rng.standard_normal(centers.shape)
    (forward_means, _), (backward_means, _) = (
        compute_lloyd_step(points, weights, centers + sign * shift) for sign in (1, -1)
    )
    predicted_change = apply_jacobian(shift) / np.bincount(assignment.labels, weights)[:, None]
    assert np.linalg.norm(predicted_change - (forward_means - backward_means) / 2) < 0.05 * np.linalg.norm(
        predicted_change
    )


def test_predicted_shift_equals_sum_of_iterations():
    rng = np.random.default_rng(1)
    directions, rates = np.linalg.qr(rng.standard_normal((60, 60)))[0], rng.uniform(0.01, 1, 60)
    matrix, step = directions * (1 - rates) @ directions.T, rng.standard_normal((20, 3))
    shift = acceleration.predict_center_shift(
        lambda x: 4 * (matrix @ x.ravel()).reshape(x.shape), step, np.full(20, 4.0), 40
    )
    expected = directions * (-np.expm1(-40 * rates) / rates) @ directions.T @ step.ravel()
    np.testing.assert_allclose(shift.ravel(), expected, atol=1e-4)


@pytest.mark.parametrize("with_jacobian", [False, True])
def test_extrapolation_reduces_round_count(monkeypatch, with_jacobian):
    points = np.random.default_rng(2).gamma(2, 1, (60_000, 3))
    monkeypatch.setattr(acceleration, "MAX_MOMENT_VALUES", acceleration.MAX_MOMENT_VALUES * with_jacobian)
    fitted_model = KMeans(10, **SMALL_BUDGET_OPTIONS).fit(points)
    reference.assert_fixed_point(points, fitted_model.cluster_centers_, fitted_model.labels_)
    monkeypatch.setattr(acceleration, "MIN_SHIFT_TO_CUTOFF_RATIO", np.inf)
    assert (
        fitted_model.n_iter_ <= (0.6 if with_jacobian else 0.8) * KMeans(10, **SMALL_BUDGET_OPTIONS).fit(points).n_iter_
    )


@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"max_rounds": 4}, {"init": "random", "max_rounds": 7}])
@pytest.mark.parametrize("offset", [0, 1e7])
def test_rejects_extrapolation_that_increases_sse(monkeypatch, options, offset):
    points = np.random.default_rng(3).gamma(2, 1, (20_000, 3)) + offset * ("metric" not in options)
    rejections, original_reject_step = [], acceleration.AccelerationState.reject_step
    monkeypatch.setattr(
        acceleration.AccelerationState, "reject_step", lambda self: rejections.append(1) or original_reject_step(self)
    )
    monkeypatch.setattr(acceleration, "predict_center_shift", lambda _, step, *__: -30 * step)
    fitted_model = KMeans(6, **SMALL_BUDGET_OPTIONS | {"frontier_rows": 20}, **options).fit(points)
    assert rejections
    reference.assert_non_increasing([*fitted_model._result.round_errors, fitted_model.inertia_])
    assert fitted_model.converged_ or "max_rounds" in options


def test_extrapolation_is_independent_of_input_splits(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("mrkmeans.core.kernels.parallel.BLOCK_VALUES", 4000)
    extrapolations, original_predict = [], acceleration.predict_center_shift
    monkeypatch.setattr(
        acceleration,
        "predict_center_shift",
        lambda *arguments: extrapolations.append(1) or original_predict(*arguments),
    )
    points = np.random.default_rng(4).gamma(2, 1, (20_000, 2))
    for file_index, rows in enumerate(np.split(points, 4)):
        np.save(tmp_path / f"{file_index}.npy", rows)
    options = ["-k", 6, "--sample-rows", 500, "--frontier-rows", 20, "--max-rounds", 4]
    result = run_cli("fit", tmp_path / "*.npy", *options, "--splits", 3)
    assert extrapolations
    fitted_model = KMeans(6, sample_rows=500, frontier_rows=20, max_rounds=4).fit(points)
    np.testing.assert_array_equal(result.centers, fitted_model.cluster_centers_)
