import itertools
import re

import pytest

from mrkmeans.drivers.runners.sizing import MB, JobSize, build_step_jobconfs, compute_map_task_count

UBER_PROPERTY = "mapreduce.job.ubertask.enable"
# Maps each container's memory property to its JVM options property.
CONTAINER_PROPERTIES = {
    "mapreduce.map.memory.mb": "mapreduce.map.java.opts",
    "mapreduce.reduce.memory.mb": "mapreduce.reduce.java.opts",
    "yarn.app.mapreduce.am.resource.mb": "yarn.app.mapreduce.am.command-opts",
}


def build_round_jobconfs(row_count, k, d):
    """Return the jobconfs of a round's two steps, with a frontier of up to 8 times the last reducer's row limit."""
    max_in_memory_rows = min(2**22, 2**28 // (8 * d))
    job_size = JobSize(
        row_count * d * 11,
        row_count,
        k,
        d,
        shuffled_row_count=min(8 * max_in_memory_rows, row_count // 2),
        max_in_memory_rows=max_in_memory_rows,
    )
    return build_step_jobconfs(job_size, compute_map_task_count(job_size), 2, False)


def get_max_container_mb(jobconfs):
    return max(jobconf[name] for jobconf in jobconfs for name in CONTAINER_PROPERTIES)


@pytest.mark.parametrize(("split_count", "step_count"), [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_small_job_fits_1536_mb_containers(split_count, step_count):
    job_size = JobSize(2000, 51, 3, 4, shuffled_row_count=25)
    assert get_max_container_mb(build_step_jobconfs(job_size, split_count, step_count, split_count > 1)) <= 1536


def test_round_containers_do_not_exceed_4_gb():
    for row_count, k, d in itertools.product([10**5, 10**7, 10**10], [2, 64, 1000], [1, 4, 8, 16, 1000]):
        assert get_max_container_mb(build_round_jobconfs(row_count, k, d)) <= 4096, (row_count, k, d)


def test_memory_scales_with_in_memory_rows_and_reducers_with_shuffled_rows():
    in_memory, spilled = (
        build_step_jobconfs(JobSize(2**40, 10**9, 16, 16, 2**24, max_in_memory_rows=row_limit), 999, 2, False)
        for row_limit in (None, 2**21)
    )
    assert in_memory[0]["mapreduce.job.reduces"] == spilled[0]["mapreduce.job.reduces"] > 8
    first_reducer_bytes, last_reducer_bytes = (step["mapreduce.reduce.memory.mb"] * MB for step in spilled)
    assert (
        first_reducer_bytes < last_reducer_bytes
        and 5 * 2**28 < last_reducer_bytes < in_memory[1]["mapreduce.reduce.memory.mb"] * MB / 4
    )


def test_only_small_shuffle_runs_in_uber_mode():
    assert UBER_PROPERTY in build_round_jobconfs(10**6, 8, 16)[1]
    assert UBER_PROPERTY not in build_round_jobconfs(10**8, 8, 16)[1]


def test_containers_fit_sparse_centers_and_heaps_fit_shuffle_lines():
    k, nonzero_column_count = 128, 2**20
    job_size = JobSize(2**34, 10**8, k, 21, nonzero_column_count=nonzero_column_count)
    first_step, last_step = build_step_jobconfs(job_size, 1000, 2, False)
    center_bytes, sum_bytes = 4 * k * nonzero_column_count, 24 * k * nonzero_column_count
    assert (
        center_bytes + sum_bytes / 2
        < first_step["mapreduce.map.memory.mb"] * MB
        < last_step["mapreduce.reduce.memory.mb"] * MB
    )
    assert last_step["mapreduce.reduce.memory.mb"] * MB > center_bytes + 2 * sum_bytes
    for step, phase in itertools.product((first_step, last_step), ("map", "reduce")):
        heap_mb = int(re.findall(r"-Xmx(\d+)m", step[f"mapreduce.{phase}.java.opts"])[0])
        assert step["mapreduce.task.io.sort.factor"] * sum_bytes / k * 4 / 3 < heap_mb * MB / 2
    assert (
        get_max_container_mb(build_step_jobconfs(JobSize(10**5, 1000, 8, 21, nonzero_column_count=500), 1, 2, False))
        <= 1536
    )


def test_text_packing_gets_more_tasks_and_memory():
    numeric_size, text_size = (
        JobSize(2**32, file_count=1),
        JobSize(2**32, file_count=1, string_column_count=1, is_text=True),
    )
    assert compute_map_task_count(text_size) > 2 * compute_map_task_count(numeric_size)
    assert get_max_container_mb(build_step_jobconfs(text_size, 50, 1, False)) > get_max_container_mb(
        build_step_jobconfs(numeric_size, 50, 1, False)
    )


@pytest.mark.parametrize("row_count", [50, 10**9])
def test_sets_every_heap_and_buffer_explicitly(row_count):
    for jobconf, (memory_property, jvm_options_property) in itertools.product(
        build_round_jobconfs(row_count, 8, 16), CONTAINER_PROPERTIES.items()
    ):
        (heap_mb,) = map(int, re.findall(r"-Xmx(\d+)m", jobconf[jvm_options_property]))
        assert 3 * jobconf["mapreduce.task.io.sort.mb"] < heap_mb < 0.7 * jobconf[memory_property]
        assert "-Xms" in jobconf[jvm_options_property] and not re.search(r"Use\w+GC", jobconf[jvm_options_property])
