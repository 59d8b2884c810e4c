import collections
import functools

import numpy as np
import pytest

from mrkmeans.core.data.rows import REJECTED_ROW_VALUE, Rows
from mrkmeans.core.drift.statistics import (
    MAX_COUNTED_CATEGORIES,
    ClusterCategoryCounts,
    DriftStatistics,
    merge_cluster_category_counts,
)


@pytest.mark.parametrize("split_size", [1, 7, 100, 300])
def test_drift_statistics_are_independent_of_split_size(split_size):
    values = np.column_stack((np.arange(300.0), np.full(300, 3.0), np.arange(300) == 250, np.full(300, np.nan)))
    values[::10, 1], values[5] = np.nan, REJECTED_ROW_VALUE
    parts = [
        DriftStatistics.from_rows(
            Rows.from_points(values[start : start + split_size], first_row_index=start), 4, True, 6
        )
        for start in range(0, 300, split_size)
    ]
    statistics = functools.reduce(DriftStatistics.merge, parts)
    assert (statistics.row_count, statistics.missing_counts.tolist()) == (299, [0, 30, 0, 299])
    assert statistics.is_constant.tolist() == [False, True, False, False] and statistics.constant_values[1] == 3
    sampled_indices = Rows.concatenate(statistics.sample_parts).row_indices
    assert np.array_equal(
        sampled_indices, DriftStatistics.from_rows(Rows.from_points(values), 4, True, 6).sample_parts[0].row_indices
    )
    assert len(sampled_indices) in (49, 50) and len(set(sampled_indices % 6)) == 6


@pytest.mark.parametrize("split_size", [9, 500])
def test_counts_categories_by_cluster_and_drops_high_cardinality_columns(split_size):
    rng = np.random.default_rng(0)
    clusters = rng.integers(3, size=500)
    low_cardinality_indices = rng.integers(4, size=500)
    high_cardinality_indices = np.arange(500) % (MAX_COUNTED_CATEGORIES + 1)
    columns = [
        ("low_cardinality", ["b", "", "a", "b"], low_cardinality_indices),
        ("high_cardinality", list(map(str, range(MAX_COUNTED_CATEGORIES + 1))), high_cardinality_indices),
    ]

    def count_categories(row_slice):
        return tuple(
            filter(
                None,
                (
                    ClusterCategoryCounts.from_entries(column, names, indices[row_slice], clusters[row_slice])
                    for column, names, indices in columns
                ),
            )
        )

    (counts,) = functools.reduce(
        merge_cluster_category_counts,
        (count_categories(slice(start, start + split_size)) for start in range(0, 500, split_size)),
    )
    expected = collections.Counter(zip(clusters, (columns[0][1][index] for index in low_cardinality_indices)))
    assert counts.to_matrix(3).tolist() == [
        [expected[cluster, category] for category in ("", "a", "b")] for cluster in range(4)
    ]
