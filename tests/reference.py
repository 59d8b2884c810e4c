"""Naive float64 reference implementations that share no code with the package, and test data generators."""

import itertools
import math

import numpy as np

DATA_VARIANTS = ("plain", "rounded", "duplicated", "offset", "tiny", "huge", "sentinel", "float32")


def make_blobs(n, d, k, seed=0, spread=10.0):
    rng = np.random.default_rng(seed)
    return rng.uniform(-spread, spread, (k, d))[np.arange(n) % k] + rng.standard_normal((n, d))


def make_grid_blobs(side, rows_per_cluster, seed=0, gap=12.0):
    """Return unit Gaussian clusters on a `side` × `side` grid, and their true centers."""
    centers = gap * np.array([(i, j) for i in range(side) for j in range(side)], float)
    noise = np.random.default_rng(seed).standard_normal((rows_per_cluster * side**2, 2))
    return np.tile(centers, (rows_per_cluster, 1)) + noise, centers


def make_variant(variant, n, d, seed=0):
    points = make_blobs(n, d, 7, seed, spread=3)
    if variant == "sentinel":
        points[n // 2 :: n // 7, 0] = 1e30
    return {
        "rounded": points.round(),
        "duplicated": points[np.arange(n) % (n // 5)],
        "offset": points + 1e9,
        "tiny": points * 1e-60,
        "huge": points * 1e60,
        "float32": (points + 1000).astype(np.float32),
    }.get(variant, points)


def compute_squared_distances(points, centers):
    """Return the (n, k) squared Euclidean distances."""
    points = np.asarray(points, np.float64)
    return np.stack([np.square(points - center).sum(axis=1) for center in np.asarray(centers, np.float64)], axis=1)


def find_nearest_centers(points, centers):
    """Return each point's nearest center. Ties go to the center whose coordinates sort first."""
    order = np.array(sorted(range(len(centers)), key=lambda i: centers[i].tolist()))
    return order[compute_squared_distances(points, centers[order]).argmin(axis=1)]


def compute_mean(points, weights):
    return np.array([math.fsum(column * weights) for column in points.astype(np.float64).T]) / math.fsum(weights)


def assert_fixed_point(points, centers, labels, weights=None):
    """Assert that every label is a nearest center, and that every center is the mean of its members."""
    weights = np.ones(len(points)) if weights is None else weights
    squared_distances = compute_squared_distances(points, centers)
    assert (squared_distances[np.arange(len(points)), labels] <= squared_distances.min(axis=1) * (1 + 1e-13)).all()
    for cluster, center in enumerate(centers):
        is_member = labels == cluster
        assert is_member.any()
        assert (
            np.abs(center - compute_mean(points[is_member], weights[is_member]))
            <= 1e-12 * np.abs(points[is_member]).max()
        ).all()


def assert_non_increasing(errors, noise=0.0):
    assert all(current <= previous * (1 + 1e-10) + noise for previous, current in itertools.pairwise(errors)), errors


def compute_memberships(points, centers, fuzziness):
    """Return Bezdek's (n, k) memberships. A point that coincides with a center belongs only to it."""
    squared_distances = compute_squared_distances(points, centers)
    memberships = np.divide(
        squared_distances.min(axis=1, keepdims=True),
        squared_distances,
        out=np.ones_like(squared_distances),
        where=squared_distances > 0,
    )
    memberships **= 1 / (fuzziness - 1)
    return memberships / memberships.sum(axis=1, keepdims=True)


def run_c_means_step(points, centers, fuzziness):
    """Return the memberships for `centers`, and the updated centers."""
    memberships = compute_memberships(points, centers, fuzziness)
    weights = memberships**fuzziness
    return memberships, weights.T @ points / weights.sum(axis=0)[:, None]
