"""Assignment restricted to candidate centers or moved centers, and seeding at large k and d."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from mrkmeans import KMeans
from mrkmeans.core.kernels import candidate_centers
from mrkmeans.core.kernels.approximate_distances import ApproximateDistances
from mrkmeans.core.kernels.assignment import assign_points_exactly
from mrkmeans.core.kernels.candidate_centers import (
    assign_among_candidates,
    find_candidate_centers,
    find_candidates_among_neighbors,
    find_center_neighbors,
    has_sufficient_recall,
    update_assignment,
)
from mrkmeans.core.seeding import initializer
from tests import reference


def make_points_and_moved_centers(seed, d):
    rng = np.random.default_rng(seed)
    points = rng.standard_normal((3000, d))
    has_moved = rng.random(150) < 0.3
    return points, points[:150], points[:150] + 0.2 * rng.standard_normal((150, d)) * has_moved[:, None], has_moved


@pytest.mark.parametrize("d", [2, 9, 70])
def test_center_neighbors_are_nearest_centers(d):
    centers = make_points_and_moved_centers(0, d)[1]
    neighbors = find_center_neighbors(centers, 8)
    squared_distances = reference.compute_squared_distances(centers, centers)
    assert neighbors[:, 0].tolist() == list(range(150))
    np.testing.assert_allclose(
        np.sort(np.take_along_axis(squared_distances, neighbors, 1)), np.sort(squared_distances)[:, :8], rtol=1e-3
    )


@pytest.mark.parametrize("d", [2, 9, 70])
def test_candidates_are_nearest_among_all_centers_or_neighbors(d):
    points, old_centers, new_centers, _ = make_points_and_moved_centers(1, d)
    approximation = ApproximateDistances.from_points(points, old_centers)
    labels = reference.find_nearest_centers(points, old_centers)
    neighbors = find_center_neighbors(new_centers, 10)
    squared_distances = reference.compute_squared_distances(points, new_centers)
    for candidates, eligible_distances in (
        (find_candidate_centers(approximation, new_centers, 4), squared_distances),
        (
            find_candidates_among_neighbors(approximation, new_centers, neighbors, labels, 4),
            np.take_along_axis(squared_distances, neighbors[labels], 1),
        ),
    ):
        np.testing.assert_allclose(
            np.take_along_axis(squared_distances, candidates.T, 1),
            np.sort(eligible_distances)[:, :4],
            rtol=1e-3,
            atol=1e-5,
        )


@pytest.mark.parametrize("d", [2, 9, 70])
def test_assigns_nearest_among_current_center_and_candidates(d):
    points, old_centers, new_centers, _ = make_points_and_moved_centers(1, d)
    previous_assignment = assign_points_exactly(points, old_centers)
    indices = np.arange(0, 3000, 2)
    approximation = ApproximateDistances.from_points(points, old_centers)
    # For odd d, the center order is shifted by one, so most candidate lists exclude the point's assigned center.
    candidates = find_candidate_centers(approximation, new_centers[np.roll(np.arange(150), d % 2)], 4)
    assignment = assign_among_candidates(
        approximation, new_centers, candidates, previous_assignment, indices, has_new_candidates=False
    )
    assert (candidates[0] == previous_assignment.labels).all() and (
        np.diff(np.sort(candidates, axis=0), axis=0) > 0
    ).all()
    squared_distances = np.take_along_axis(reference.compute_squared_distances(points, new_centers), candidates.T, 1)[
        indices
    ]
    squared_errors = np.square(points - new_centers[assignment.labels]).sum(axis=1)
    np.testing.assert_allclose(squared_errors[indices], squared_distances.min(axis=1), rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(
        assignment.second_distances[indices] ** 2, np.sort(squared_distances)[:, 1], rtol=1e-3, atol=1e-5
    )
    np.testing.assert_array_equal(assignment.labels[1::2], previous_assignment.labels[1::2])


@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
def test_pass_that_builds_candidates_matches_exact_assignment(variant):
    points = reference.make_variant(variant, 2000, 40, seed=2)
    centers, candidates = points[:120].astype(float), candidate_centers.CandidateCenters(True)
    assignment = candidates.assign_among_all_centers(ApproximateDistances.from_points(points, centers), centers, np.inf)
    assert candidates.center_indices is not None
    np.testing.assert_array_equal(assignment.labels, assign_points_exactly(points, centers).labels)


@pytest.mark.parametrize("d", [2, 9, 70])
@pytest.mark.parametrize("seed", range(3))
def test_update_for_moved_centers_matches_full_pass(d, seed):
    points, old_centers, new_centers, has_moved = make_points_and_moved_centers(seed, d)
    assignment = update_assignment(
        ApproximateDistances.from_points(points, old_centers),
        new_centers,
        has_moved,
        assign_points_exactly(points, old_centers),
    )
    np.testing.assert_array_equal(assignment.labels, reference.find_nearest_centers(points, new_centers))
    assert (assignment.second_distances <= assign_points_exactly(points, new_centers).second_distances + 1e-3).all()


@pytest.mark.parametrize(("d", "expected"), [(3, True), (300, False)])
def test_neighbor_recall_is_insufficient_for_equidistant_centers(d, expected):
    points = np.random.default_rng(0).standard_normal((2000, d))
    centers = points[:300] / np.linalg.norm(points[:300], axis=1, keepdims=True) ** (d > 3)
    assert (
        has_sufficient_recall(
            ApproximateDistances.from_points(points[300:], centers), centers, find_center_neighbors(centers, 18)
        )
        == expected
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
@pytest.mark.parametrize(("weighted", "d"), [(False, 3), (True, 3), (True, 40)])
def test_seeding_reaches_fixed_point_at_large_k(monkeypatch, variant, weighted, d):
    restricted_assignment_calls = []
    monkeypatch.setattr(
        candidate_centers,
        "assign_among_candidates",
        lambda *args, **kwargs: restricted_assignment_calls.append(1) or assign_among_candidates(*args, **kwargs),
    )
    monkeypatch.setattr(candidate_centers, "HIGH_ASSIGNMENT_COST", 0)
    monkeypatch.setattr(candidate_centers, "MIN_CENTERS_PER_NEIGHBOR", 6)
    points = reference.make_variant(variant, 6000, d, seed=1)
    weights = np.random.default_rng(0).lognormal(0, 1, 6000) if weighted else None
    k = min(200, len(np.unique(points, axis=0)))
    fitted_model = KMeans(k).fit(points, sample_weight=weights)
    reference.assert_fixed_point(points, fitted_model.cluster_centers_, fitted_model.labels_, weights)
    assert fitted_model.n_clusters_ == k and fitted_model.n_iter_ == 1
    assert restricted_assignment_calls or k < 200 or variant != reference.DATA_VARIANTS[0]


@pytest.mark.parametrize(("latent_dimension", "is_projected"), [(6, True), (3000, False)])
def test_seeding_recovers_all_high_dimensional_clusters(monkeypatch, latent_dimension, is_projected):
    rng, true_labels, projections = np.random.default_rng(0), np.arange(5000) % 200, []
    points = (8 * rng.standard_normal((200, latent_dimension)) @ rng.standard_normal((latent_dimension, 200)))[
        true_labels
    ]
    points += rng.standard_normal(points.shape)
    fit_projection = initializer.fit_seeding_projection
    monkeypatch.setattr(
        initializer,
        "fit_seeding_projection",
        lambda *args: projections.append(fit_projection(*args)) or projections[-1],
    )
    assert adjusted_rand_score(true_labels, KMeans(200).fit_predict(points)) == 1
    assert (projections[0] is not None) == is_projected
