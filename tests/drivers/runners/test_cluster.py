import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrkmeans.drivers.runners.cluster import group_input_splits
from mrkmeans.drivers.runners.sizing import JobSize, compute_map_task_count
from mrkmeans.formats.readers.inference import infer_schema
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.local import find_local_files


@pytest.mark.parametrize("task_count", [1, 2, 3, 5])
def test_distributes_row_groups_evenly_and_in_order(tmp_path, task_count):
    pq.write_table(pa.table({"x": np.random.default_rng(0).random(6000)}), tmp_path / "t.parquet", row_group_size=100)
    groups = group_input_splits(infer_schema(find_local_files([tmp_path]), ReadOptions()), [0], task_count)
    row_groups_by_task = [[index for split in group for index in range(split.start, split.stop)] for group in groups]
    assert [index for row_groups in row_groups_by_task for index in row_groups] == list(range(60))
    assert len(row_groups_by_task) == task_count and max(map(len, row_groups_by_task)) <= 1.3 * 60 / task_count


def test_groups_small_files_without_splitting_them(write_file, tmp_path):
    for file_index in range(30):
        write_file("1.5,2.5\n3.5,0.5\n", f"part-{file_index:02d}")
    groups = group_input_splits(infer_schema(find_local_files([tmp_path]), ReadOptions()), range(30), 3)
    assert [[split.source_index for split in group] for group in groups] == np.arange(30).reshape(3, 10).tolist()


@pytest.mark.parametrize(
    "job_size",
    [
        JobSize(500_000_000, d=16, file_count=1, location_count=1),
        JobSize(2_300_000, d=3, file_count=5000, location_count=5000),
    ],
)
def test_large_file_or_many_small_files_get_two_to_five_tasks(job_size):
    assert 2 <= compute_map_task_count(job_size) <= 5
