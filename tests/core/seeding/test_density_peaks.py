import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics import adjusted_rand_score

from mrkmeans import KMeans
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.seeding.density_peaks import seed_density_peaks
from tests import reference


@pytest.mark.parametrize("seed", range(5))
def test_selects_one_row_per_cluster_and_no_noise(seed):
    rng = np.random.default_rng(seed)
    true_centers = 12.0 * np.mgrid[:4, :4].reshape(2, -1).T
    points = true_centers[rng.integers(16, size=3000)] + rng.standard_normal((3000, 2))
    points[:60] = rng.uniform(-200, 200, (60, 2))
    centers = seed_density_peaks(Rows.from_points(points), 16, rng)
    squared_distances = reference.compute_squared_distances(centers, true_centers)
    assert sorted(squared_distances.argmin(axis=1)) == list(range(16)) and squared_distances.min(axis=1).max() < 4
    assert not reference.compute_squared_distances(centers, points).min(axis=1).any()


def test_high_weight_rows_are_density_peaks():
    points, weights = np.arange(100.0)[:, None], np.where(np.arange(100) % 50 == 20, 500.0, 1)
    centers = seed_density_peaks(Rows.from_points(points, weights), 2, np.random.default_rng(0))
    assert sorted(centers.ravel()) == [20, 70]


@pytest.mark.parametrize(
    ("variant", "n"), [("plain", 1), ("plain", 3), *((variant, 300) for variant in reference.DATA_VARIANTS)]
)
def test_fit_with_density_init_reaches_fixed_point(variant, n):
    points = reference.make_variant(variant, 300, 3)[:n]
    fitted_model = KMeans(min(4, len(np.unique(points, axis=0))), init="density").fit(points)
    reference.assert_fixed_point(points, fitted_model.cluster_centers_, fitted_model.labels_)


def test_density_init_supports_sparse_rows():
    true_labels = np.arange(300) % 3
    rows = scipy.sparse.csr_array(np.eye(3, 2000)[true_labels] * np.random.default_rng(0).uniform(4, 5, (300, 1)))
    assert adjusted_rand_score(true_labels, KMeans(3, init="density").fit_predict(rows)) == 1
