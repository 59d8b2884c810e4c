import numpy as np
import pytest

pytestmark = [pytest.mark.hadoop, pytest.mark.full]


def test_million_rows_meet_the_limits_and_match_inline(cluster, make_blobs, tmp_path):
    np.save(path := tmp_path / "points.npy", make_blobs(1_000_000, d=8, k=30))
    options = [path, "-k", 20, "--min-size", 47_500, "--max-size", 52_500, "--sample-rows", 50_000]
    cluster.run_command("fit", *options, "-o", tmp_path / "inline")
    cluster.run_command("fit", *options, *cluster.options, "--splits", 2, "-o", "hdfs:///limited")
    labels = cluster.read_labels("/limited")
    assert labels == (tmp_path / "inline/labels.csv").read_text()
    sizes = np.bincount([int(line.split(",")[1]) for line in labels.splitlines()[1:]])
    assert 47_500 <= sizes.min() <= sizes.max() <= 52_500
