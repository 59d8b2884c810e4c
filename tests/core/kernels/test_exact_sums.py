from fractions import Fraction

import numpy as np
import pytest

from mrkmeans.core.data.pass_statistics import PassStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator, sum_columns_exactly
from tests import reference


@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
@pytest.mark.parametrize("d", [1, 5, 60])
@pytest.mark.parametrize("weighted", [False, True])
def test_sums_are_order_independent_and_give_accurate_means(variant, d, weighted):
    rng, points = np.random.default_rng(d), reference.make_variant(variant, 700, d)
    rows = Rows.from_points(points, rng.lognormal(0, 2, 700) if weighted else None).replace_labels(
        rng.integers(9, size=700)
    )
    accumulator = BinnedAccumulator.from_points(points, rows.weights)
    total_sums = accumulator.sum_by_cluster(points, rows.weights, rows.labels, 9)
    batches = map(rows.take, np.array_split(rng.permutation(700), 17))
    np.testing.assert_array_equal(
        total_sums, sum(accumulator.sum_by_cluster(batch.points, batch.weights, batch.labels, 9) for batch in batches)
    )
    means = accumulator.compute_means(total_sums, np.zeros((9, d)))
    for cluster, cluster_rows in rows.group_by_label().items():
        expected = reference.compute_mean(cluster_rows.points, cluster_rows.apply_weights(np.ones(len(cluster_rows))))
        assert (np.abs(means[cluster] - expected) <= 1e-13 * np.abs(cluster_rows.points).max(axis=0)).all()


@pytest.mark.parametrize("variant", ["plain", "sentinel", "float32"])
@pytest.mark.parametrize("weighted", [False, True])
def test_tiled_sums_equal_untiled_sums(variant, weighted):
    rng, points = np.random.default_rng(0), reference.make_variant(variant, 9000, 40)
    labels = np.minimum(rng.geometric(0.3, 9000), 29)  # cluster sizes range from thousands to 0
    rows = Rows.from_points(points, rng.lognormal(0, 2, 9000) if weighted else None).replace_labels(labels)
    accumulator = BinnedAccumulator.from_points(points, rows.weights)
    total_sums, *partial_sums = (
        accumulator.sum_by_cluster(batch.points, batch.weights, batch.labels, 30)
        for batch in (rows, *map(rows.take, np.array_split(np.arange(9000), 30)))
    )
    np.testing.assert_array_equal(total_sums, sum(partial_sums))


@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
def test_column_totals_are_exact(variant):
    points = reference.make_variant(variant, 200, 3)
    assert sum_columns_exactly(points) == [sum(map(Fraction, column)) for column in points.T.tolist()]


def test_counts_remain_exact_beyond_the_precision_of_float32():
    statistics = [PassStatistics(np.arange(1), np.array([count])) for count in [2**24] + [1] * 1000]
    assert PassStatistics.merge(statistics).row_counts.tolist() == [16_778_216]


@pytest.mark.parametrize("weighted", [False, True])
def test_near_zero_columns_get_separate_bin_widths_and_accurate_means(weighted):
    rng = np.random.default_rng(0)
    points, labels = rng.standard_normal((500, 40)).astype(np.float32), np.arange(500) % 3
    points[:, 5] *= 1e-33
    points[:, 6] = 0
    weights = rng.integers(1, 4, 500).astype(float) if weighted else None
    uniform_accumulator = BinnedAccumulator.from_points(points, weights)
    accumulator = uniform_accumulator.fit_column_bins(points, (1, 3) if weighted else None, 500)

    def sum_rows(indices):
        return accumulator.sum_by_cluster(points[indices], weights[indices] if weighted else None, labels[indices], 3)

    total_sums, order = sum_rows(np.arange(500)), rng.permutation(500)
    assert total_sums.shape[1] == 2 < len(uniform_accumulator.bin_widths)
    np.testing.assert_array_equal(total_sums, sum_rows(order[:77]) + sum_rows(order[77:]))
    float64_points = points.astype(float)
    expected = [
        np.average(float64_points[cluster::3], axis=0, weights=weights[cluster::3] if weighted else None)
        for cluster in range(3)
    ]
    np.testing.assert_allclose(accumulator.compute_means(total_sums, np.zeros((3, 40))), expected, rtol=1e-11)


@pytest.mark.parametrize("sentinel", [1e15, 1e20, 1e30])
def test_sentinel_in_mostly_zero_column_preserves_precision_of_other_values(sentinel):
    points, labels = np.random.default_rng(0).standard_normal((9000, 40)), np.zeros(9000, int)
    points[:, 0], points[1, 0], points[[5, 7], 0], labels[[5, 7]] = 0, sentinel, 50.123, 1
    accumulator = BinnedAccumulator.from_points(points, None).fit_column_bins(points, None, 9000)
    assert accumulator.compute_means(accumulator.sum_by_cluster(points, None, labels, 2), np.zeros((2, 40)))[
        1, 0
    ] == pytest.approx(50.123, rel=1e-10)
