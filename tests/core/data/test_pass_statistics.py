import numpy as np

from mrkmeans.core.data.pass_statistics import PassStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.methods.means import KMeansMethod


def test_grouped_shuffle_keys_are_independent_of_the_mapper():
    points = np.random.default_rng(0).random((3000, 2))
    state = KMeansMethod(points[:300], BinnedAccumulator.from_points(points, None), 3000, cutoffs=np.full(301, 0.01))
    statistics = state.scan_block(Rows.from_points(points))
    records = list(statistics.iter_shuffle_records())
    keys_by_cluster = {cluster_id: key for key, record in records for cluster_id in record.ids.tolist()}
    assert len(records) < 100 and [keys_by_cluster[cluster_id] for cluster_id in range(64)] == list(range(64))
    range_statistics = statistics.select_id_range(101, 230).shift_ids(101)
    assert all(
        keys_by_cluster[cluster_id] == key
        for key, record in range_statistics.iter_shuffle_records()
        for cluster_id in record.ids.tolist()
    )
    merged_statistics = PassStatistics.merge([record for _, record in records])
    np.testing.assert_array_equal(merged_statistics.sums, statistics.sums)
    np.testing.assert_array_equal(merged_statistics.frontier.sort_by_row_index().labels, statistics.frontier.labels)
