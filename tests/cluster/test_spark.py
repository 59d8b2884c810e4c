"""`-r spark` on YARN, with two executors that run on the shipped runtime."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

pytestmark = [pytest.mark.hadoop, pytest.mark.full]

SPARK_OPTIONS = ["-r", "spark", "--spark-master", "yarn", "-D", "spark.executor.instances=2"]


def find_executor_ids():
    """Return the process ids of Spark's executors. The cluster's namespace has only this test's processes."""
    commands = {int(path.parent.name): path.read_bytes().split(b"\0") for path in Path("/proc").glob("[0-9]*/cmdline")}
    return [
        pid for pid, words in commands.items() if b"org.apache.spark.executor.YarnCoarseGrainedExecutorBackend" in words
    ]


def test_fit_survives_a_killed_executor(cluster, make_blobs, tmp_path):
    np.save(path := tmp_path / "points.npy", make_blobs(200_000, d=8, spread=1))
    cluster.upload_file(path, "/spark-points.npy")
    options = ["-k", 12, "--plain", "--sample-rows", 2000, "--max-rounds", 6, "--splits", 4]
    process = cluster.start_command("fit", "hdfs:///spark-points.npy", *options, *SPARK_OPTIONS, "-o", "hdfs:///spark")
    progress = []
    while "Round 2:" not in "".join(progress[-1:]):
        progress.append(process.stderr.readline())
        assert progress[-1], "".join(progress)
    executor_ids = find_executor_ids()
    assert len(executor_ids) == 2
    os.kill(executor_ids[0], signal.SIGKILL)
    assert "Lost executor" in cluster.wait_for_command(process)
    cluster.run_command("fit", path, *options, "-o", tmp_path / "inline")
    assert cluster.run_fs("-cat", "/spark/centers.csv") == (tmp_path / "inline/centers.csv").read_text()
    assert cluster.read_labels("/spark") == (tmp_path / "inline/labels.csv").read_text()
