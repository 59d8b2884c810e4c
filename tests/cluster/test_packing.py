"""A packed table and an initial model on HDFS."""

import pytest

from tests.cluster.test_hadoop import write_csv

pytestmark = [pytest.mark.hadoop, pytest.mark.full]


def test_fit_reads_moved_packed_table_and_initial_model_from_hdfs(cluster, make_blobs, tmp_path):
    table = write_csv(tmp_path / "t.csv", make_blobs(3000, spread=30))
    cluster.run_command("pack", table, "-o", "hdfs:///packed", "--splits", 2, *cluster.options)
    cluster.run_fs("-mv", "/packed", "/packed moved")
    options = ["-k", 5, "--scale", "standard"]
    cluster.run_command("fit", "hdfs:///packed moved", "-o", "hdfs:///from-packed", *options, *cluster.options)
    cluster.run_command("fit", table, "-o", tmp_path / "inline", *options)
    cluster.run_command("fit", table, "-o", tmp_path / "again", "--init", "hdfs:///from-packed", "--no-conf")
    expected = (tmp_path / "inline/labels.csv").read_text()
    assert cluster.read_labels("hdfs:///from-packed") == expected == (tmp_path / "again/labels.csv").read_text()
