import numpy as np
import pytest

from mrkmeans.core.kernels.assignment import assign_points, assign_points_exactly
from mrkmeans.core.kernels.parallel import use_thread_pool
from tests import reference


def make_points_and_centers(variant, d, k):
    points = reference.make_variant(variant, 900, d, seed=d + k)
    return points, points[np.random.default_rng(k).choice(900, k, replace=False)].astype(float)


@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
@pytest.mark.parametrize(("d", "k"), [(1, 1), (1, 40), (2, 2), (3, 128), (5, 129), (16, 300), (200, 9)])
def test_assigns_nearest_center_independently_of_batching(variant, d, k):
    points, centers = make_points_and_centers(variant, d, k)
    with use_thread_pool(2):
        labels = assign_points(points, centers).labels
    squared_distances = reference.compute_squared_distances(points, centers)
    np.testing.assert_allclose(squared_distances[np.arange(900), labels], squared_distances.min(axis=1), rtol=1e-14)
    batched_labels = np.concatenate([assign_points(batch, centers).labels for batch in np.array_split(points, 31)])
    np.testing.assert_array_equal(labels, batched_labels)


@pytest.mark.parametrize("d", [3, 100, 1000])
@pytest.mark.parametrize("point_scale", [0.1, 1, 1000])
def test_assigns_points_near_boundary_correctly(d, point_scale):
    rng = np.random.default_rng(d)
    centers, points = rng.random((2, d)), point_scale * rng.random((500, d))
    axis = centers[1] - centers[0]
    boundary_offsets = rng.choice([-1, 1], 500) * 10 ** rng.uniform(-8, -2, 500)
    points += np.outer(boundary_offsets - (points - centers.mean(axis=0)) @ axis / (axis @ axis), axis)
    np.testing.assert_array_equal(
        assign_points(points, centers).labels, reference.find_nearest_centers(points, centers)
    )


@pytest.mark.parametrize(("d", "k"), [(1, 5), (2, 30), (6, 200)])
def test_breaks_ties_by_coordinates_not_center_order(d, k):
    points, centers = make_points_and_centers("rounded", d, k)
    for ordered_centers in centers, centers[::-1]:
        np.testing.assert_array_equal(
            ordered_centers[assign_points(points, ordered_centers).labels],
            centers[reference.find_nearest_centers(points, centers)],
        )


@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
@pytest.mark.parametrize(("d", "k"), [(2, 1), (2, 12), (20, 150)])
def test_radius_and_cutoffs_are_exact_at_their_thresholds(variant, d, k):
    points, centers = make_points_and_centers(variant, d, k)
    distances = assign_points_exactly(points, centers).nearest_distances
    np.testing.assert_allclose(
        distances, np.sqrt(reference.compute_squared_distances(points, centers).min(axis=1)), rtol=1e-14
    )
    radius = np.sort(distances)[800]
    expected = assign_points_exactly(points, centers, radius)
    cutoffs = np.sort(expected.margins)[np.linspace(100, 500, k + 1).astype(int)]
    assignment = assign_points(points, centers, radius, cutoffs=cutoffs)
    np.testing.assert_array_equal(assignment.labels == k, distances > radius)
    np.testing.assert_array_equal(assignment.labels, expected.labels)
    np.testing.assert_array_equal(
        assignment.margins <= cutoffs[assignment.labels], expected.margins <= cutoffs[expected.labels]
    )
