"""DBSCAN and mean shift, on nodes without installed libraries."""

import re

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.shapes import assert_is_dbscan, make_rings

pytestmark = [pytest.mark.hadoop, pytest.mark.full]

POINTS = make_rings(12_000, noise=0.2)[0]
DBSCAN_ARGUMENTS = ["--method", "dbscan", "--eps", 0.025, "--min-rows", 5]


def test_dbscan_with_many_partitions_matches_scikit_learn_and_predicts(cluster, run_cli, write_table, tmp_path):
    path, new_path, job_count = write_table(POINTS), write_table(make_rings(500, seed=1)[0]), len(cluster.list_jobs())
    partition_options = ["--cell-rows", 50, "--sample-rows", 10_000, "--splits", 2]
    output = cluster.run_command(
        "fit", path, *DBSCAN_ARGUMENTS, *partition_options, "-o", "hdfs:///shapes", *cluster.options
    )
    assert len(cluster.list_jobs()) - job_count == 5 and int(re.search(r"Clustering.* in (\d+)", output)[1]) > 200
    inline_run = run_cli("fit", path, *DBSCAN_ARGUMENTS)
    assert cluster.read_labels("hdfs:///shapes") == (inline_run.directory / "labels.csv").read_text()
    cluster.run_fs("-get", "hdfs:///shapes/cores", str(tmp_path / "cores"))
    core_points = pq.read_table(tmp_path / "cores")
    assert core_points == pq.read_table(inline_run.directory / "cores")
    assert_is_dbscan(POINTS, inline_run.labels, core_points["row"].to_numpy(), 0.025, 5)

    cluster.run_command("predict", "hdfs:///shapes", new_path, "-o", tmp_path / "new", *cluster.options)
    expected = (run_cli("predict", inline_run.directory, new_path).directory / "labels.csv").read_bytes()
    assert (tmp_path / "new/labels.csv").read_bytes() == expected
    assert (run_cli("predict", "hdfs:///shapes", new_path).directory / "labels.csv").read_bytes() == expected


def test_single_partition_dbscan_saves_locally_and_predicts_on_cluster(cluster, run_cli, write_table, tmp_path):
    path = write_table("name,x,y\n" + "".join(f"n{i},{x},{y}\n" for i, (x, y) in enumerate(POINTS.tolist())))
    expected = (run_cli("fit", path, *DBSCAN_ARGUMENTS).directory / "labels.csv").read_bytes()
    cluster.run_command("fit", path, *DBSCAN_ARGUMENTS, "-o", tmp_path / "fitted", *cluster.options)
    cluster.run_command("predict", tmp_path / "fitted", path, "-o", tmp_path / "again", *cluster.options)
    assert [(tmp_path / name / "labels.csv").read_bytes() for name in ("fitted", "again")] == [expected] * 2


def test_mean_shift_matches_inline_labels(cluster, run_cli, write_table, tmp_path):
    points = 6 * np.eye(2)[np.arange(4000) % 2] + np.random.default_rng(0).standard_normal((4000, 2))
    command = ["fit", write_table(points), "--method", "mean-shift", "--sample-rows", 1000, "--max-rounds", 2]
    cluster.run_command(*command, "--splits", 2, "-o", tmp_path / "hadoop", *cluster.options)
    assert (tmp_path / "hadoop/labels.csv").read_bytes() == run_cli(*command).files["labels.csv"]
