import numpy as np
import pytest

from mrkmeans.core.kernels.center_index import CenterGroups, CenterIndex
from tests import reference


def search_by_definition(points, index):
    group_labels = np.empty(len(index.centers), int)
    group_labels[index.groups.center_order] = np.repeat(
        np.arange(len(index.groups.means)), np.diff(index.groups.offsets)
    )
    nearest_groups = reference.compute_squared_distances(points, index.groups.means).argsort(axis=1, kind="stable")
    is_probed = (group_labels == nearest_groups[:, : index.probe_count, None]).any(axis=1)
    return np.where(is_probed, reference.compute_squared_distances(points, index.centers), np.inf).argmin(axis=1)


@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
@pytest.mark.parametrize(("d", "k", "probe_count"), [(2, 60, 1), (3, 1, 4), (9, 150, 3), (40, 90, 2), (6, 30, 100)])
def test_label_is_nearest_center_in_probed_groups(variant, d, k, probe_count):
    points = reference.make_variant(variant, 700, d)
    index = CenterIndex(points[:k].astype(np.float64), probe_count)
    labels = index.find_nearest_centers(points)
    np.testing.assert_array_equal(labels, search_by_definition(points, index))
    np.testing.assert_array_equal(index.find_nearest_centers(points[5:8]), labels[5:8])
    assert not len(index.find_nearest_centers(points[:0]))


def test_groups_of_high_dimensional_centers_are_balanced():
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((2000, 64)) * rng.uniform(0.5, 1.5, (2000, 1))
    sizes = np.diff(CenterGroups.from_centers(centers).offsets)
    assert (sizes @ sizes) / len(centers) < 3 * sizes.mean()  # the size of the average center's group
