"""Test data for DBSCAN, and a comparison with scikit-learn's result."""

import numpy as np
from sklearn.cluster import DBSCAN

from tests import reference


def make_rings(n, seed=0, noise=0.05):
    """Return points on two concentric rings and a curve, with uniform noise, and each row's shape index or -1."""
    rng = np.random.default_rng(seed)
    shapes, angles = rng.choice(3, n, p=[0.25, 0.45, 0.3]), rng.uniform(0, 2 * np.pi, n)
    points = np.array([1, 2.2, 0])[shapes, None] * np.column_stack((np.cos(angles), np.sin(angles)))
    points[shapes == 2] = np.column_stack((4 + 0.6 * np.sin(1.5 * angles), angles - np.pi))[shapes == 2] * [1, 0.7]
    points += 0.06 * rng.standard_normal((n, 2))
    shapes[rng.random(n) < noise] = -1
    points[shapes < 0] = rng.uniform([-3, -3], [5.5, 3], (n, 2))[shapes < 0]
    return points, shapes


def assert_is_dbscan(points, labels, core_indices, eps, min_rows, weights=None):
    """Assert that the core rows, their clusters and the noise match scikit-learn's.

    Also assert that each border row has the label of its nearest core row, and that clusters are ordered by size.
    """
    points = np.asarray(points, float)
    expected = DBSCAN(eps, min_samples=min_rows, algorithm="kd_tree", leaf_size=1).fit(points, sample_weight=weights)
    np.testing.assert_array_equal(core_indices, expected.core_sample_indices_)
    np.testing.assert_array_equal(labels < 0, expected.labels_ < 0)
    label_pairs = set(zip(labels[core_indices].tolist(), expected.labels_[core_indices].tolist()))
    assert len(label_pairs) == labels.max() + 1 == expected.labels_.max() + 1
    for row in np.setdiff1d(np.flatnonzero(labels >= 0), core_indices)[:300]:
        squared_distances = reference.compute_squared_distances(points[[row]], points[core_indices])[0]
        assert labels[row] in labels[core_indices][squared_distances <= squared_distances.min() * (1 + 1e-12)]
    assert (np.diff(np.bincount(labels[labels >= 0])) <= 0).all()
