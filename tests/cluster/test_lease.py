"""Lease takeover on an output directory, and `mrkmeans clean`, on real HDFS."""

import time

import pytest

from mrkmeans.cli import run_command
from mrkmeans.drivers.lease import HEARTBEAT_TIMEOUT_SECONDS
from mrkmeans.drivers.output_directory import OutputDirectory
from mrkmeans.errors import BusyError
from mrkmeans.storage.base import WORK_DIRECTORY
from mrkmeans.storage.hdfs import HdfsStorage
from tests.publishing import create_result_files, publish_result

pytestmark = pytest.mark.hadoop


def advance_clock(monkeypatch, seconds):
    monkeypatch.setattr(time, "time", lambda get_time=time.time: get_time() + seconds)


def test_lease_is_taken_over_only_after_heartbeat_expires(tmp_path, monkeypatch):
    storage, output = HdfsStorage(["hadoop"]), "hdfs:///taken"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    with (first_directory := OutputDirectory(output, storage, "fit")).acquire_lease():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
        advance_clock(monkeypatch, HEARTBEAT_TIMEOUT_SECONDS + 1)
        first_directory.lease.write_heartbeat(storage, f"{output}/{WORK_DIRECTORY}")
        with pytest.raises(BusyError, match="hdfs:///taken"):
            publish_result(storage, output, "new", "hdfs:///taken-jobs", tmp_path)
        advance_clock(monkeypatch, HEARTBEAT_TIMEOUT_SECONDS + 1)
        publish_result(storage, output, "new", "hdfs:///taken-jobs", tmp_path)
        with pytest.raises(BusyError, match="lost its lease"):
            first_directory.publish_files({})
    assert b"".join(storage.read_lines(output, "model.json")) == create_result_files("new")["model.json"]


def test_clean_removes_only_idle_mrkmeans_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    storage, parent, prefix = HdfsStorage(["hadoop"]), "hdfs:///cleaned", "mrkmeans-00000000000"
    (file := tmp_path / "file").write_text("1")
    storage.create_private_directory(f"{parent}/{prefix}1", "0a1b2c3d-2-LloydJob")  # simulates an orphaned job
    storage.put_files({"notes.txt": file}, f"{parent}/{prefix}2")
    storage.put_files({f"{prefix}3": file}, parent)
    command = ["clean", "-r", "hadoop", "--no-conf", "--hadoop-tmp-dir", parent, "--older-than", "0", "--remove"]
    assert run_command(command) == 0 and len(storage.list_directory(parent)) == 3
    advance_clock(monkeypatch, HEARTBEAT_TIMEOUT_SECONDS + 1)
    assert run_command(command) == 0 and sorted(storage.list_directory(parent)) == [f"{prefix}2", f"{prefix}3"]
