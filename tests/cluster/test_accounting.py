"""Every row on real HDFS is read exactly once, or the run fails."""

import codecs
import os
import re

import pytest

from mrkmeans.storage.hdfs import HdfsStorage
from tests.file_discovery import FILE_TREE, check_file_discovery
from tests.table_formats import check_tables, write_tables

pytestmark = [pytest.mark.hadoop, pytest.mark.full]


def format_csv_rows(points, line_ending="\n"):
    return "".join(",".join(map(repr, row)) + line_ending for row in points.tolist()).encode()


def test_rows_appended_during_packing_fail_run(cluster, make_blobs, tmp_path):
    (tmp_path / "in").mkdir()
    for part in range(4):
        (tmp_path / f"in/part-{part}").write_bytes(format_csv_rows(make_blobs(500 + part)))
    cluster.run_fs("-put", str(tmp_path / "in"), "/appended")
    driver = cluster.start_command("fit", "hdfs:///appended", "-k", 3, "-o", tmp_path / "out", *cluster.options)
    assert any("Packing" in line for line in driver.stderr)
    cluster.run_fs("-appendToFile", "-", "/appended/part-0", stdin=format_csv_rows(make_blobs(40)))
    assert re.search("part-0.* changed", cluster.wait_for_command(driver, status=2))
    assert not (tmp_path / "out").exists()


def test_same_path_on_two_file_systems_is_read_completely(cluster, make_blobs, tmp_path):
    """A ViewFs mount of the same NameNode simulates a second nameservice. The files have different line endings."""
    first_path, second_path = tmp_path / "first.csv", tmp_path / "second.csv"
    first_path.write_bytes(codecs.BOM_UTF8 + b"x,y,z\r\n" + format_csv_rows(make_blobs(3000), "\r\n") + b"\r\n")
    second_path.write_bytes(b"x,y,z\n" + format_csv_rows(make_blobs(3001)).rstrip())
    cluster.run_fs("-mkdir", "/twice", "/elsewhere")
    cluster.upload_file(first_path, "/twice/t.csv")
    cluster.upload_file(second_path, "/elsewhere/t.csv")
    site_config = tmp_path / "view.xml"
    mount_property = "<name>fs.viewfs.mounttable.other.link./twice</name><value>hdfs:///elsewhere</value>"
    site_config.write_text(f"<configuration><property>{mount_property}</property></configuration>")
    hadoop_wrapper = tmp_path / "hadoop"
    hadoop_wrapper.write_text(
        f'#!/bin/sh\n[ "$1" = fs ] && shift && exec hadoop fs -conf {site_config} "$@"\n'
        f'case $2 in */ranges.jar) exec hadoop "$@" -conf {site_config};; esac\nexec hadoop "$@"\n'
    )
    hadoop_wrapper.chmod(0o755)
    viewfs_options = ["--hadoop-bin", hadoop_wrapper, "-D", "fs.viewfs.mounttable.other.link./twice=hdfs:///elsewhere"]

    options = ["-k", 3, "--sample-rows", 2000, "--max-rounds", 1]
    inputs = ["hdfs:///twice/t.csv", "viewfs://other/twice/t.csv"]
    cluster.run_command(
        "fit", *inputs, "-o", tmp_path / "out", *options, *cluster.options, *viewfs_options, "--splits", 4
    )
    cluster.run_command("fit", first_path, second_path, "-o", tmp_path / "inline", *options)
    assert (tmp_path / "out/labels.csv").read_text() == (tmp_path / "inline/labels.csv").read_text()


def test_lost_block_file_is_repacked_without_upload(cluster, make_blobs, tmp_path):
    (table := tmp_path / "t.csv").write_bytes(format_csv_rows(make_blobs(500)))
    cluster.run_command("fit", table, "-k", 3, "-o", tmp_path / "inline")
    work_options = ["--hadoop-tmp-dir", "hdfs:///lost"]
    command = ["predict", tmp_path / "inline", table, "-o", tmp_path / "out", *cluster.options, *work_options]
    driver = cluster.start_command(*command)
    cluster.wait_until((tmp_path / "out/.mrkmeans-work/checkpoints/pack.files").exists)
    driver.kill()
    driver.communicate()
    cluster.run_fs("-rm", "/lost/*/*-PackJob/blocks-*")
    output = cluster.run_command(*command)
    assert "Packing" in output and "Uploading" not in output
    assert (tmp_path / "out/labels.csv").read_text() == (tmp_path / "inline/labels.csv").read_text()


def test_replaced_input_with_same_size_prefix_and_mtime_is_detected(cluster, tmp_path):
    def upload_table(last_line):
        (table := tmp_path / "t.csv").write_text("x\n" + "1.5\n9.5\n" * 40_000 + last_line)
        os.utime(table, (1e9, 1e9))
        cluster.run_fs("-put", "-f", "-p", str(table), "/replaced.csv")

    upload_table("1.5\n")
    cluster.run_command("fit", tmp_path / "t.csv", "-k", 2, "-o", tmp_path / "model")
    command = ["predict", tmp_path / "model", "hdfs:///replaced.csv", "-o", tmp_path / "out", *cluster.options]
    driver = cluster.start_command(*command)
    cluster.wait_until((tmp_path / "out/.mrkmeans-work/checkpoints/pack.files").exists)
    driver.kill()
    driver.communicate()
    upload_table("9.5\n")
    assert "restarting" in cluster.run_command(*command)
    assert (tmp_path / "out/labels.csv").read_text().endswith("80000,1,0\n")


def test_results_and_hidden_files_are_input_only_if_explicit(cluster, write_file, tmp_path):
    for name in FILE_TREE:
        write_file("1\n", name)
    cluster.run_fs("-put", str(tmp_path), "/tree")
    check_file_discovery(HdfsStorage(["hadoop"]), "hdfs:///tree")


def test_no_pattern_matches_inactive_table_files(cluster, tmp_path):
    write_tables(tmp_path)
    cluster.run_fs("-put", str(tmp_path), "/table-formats")
    check_tables(HdfsStorage(["hadoop"]), "hdfs:///table-formats")
