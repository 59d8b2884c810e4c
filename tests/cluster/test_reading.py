"""Ranged reads on real HDFS: large files are split across tasks, and small files are combined into one task."""

import contextlib
import os
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrkmeans.cli import run_command
from mrkmeans.drivers.runners import create_platform
from mrkmeans.options.read import ReadOptions
from mrkmeans.options.run import RunOptions
from mrkmeans.storage import hdfs
from mrkmeans.storage.files import InputFile

pytestmark = pytest.mark.hadoop
full = pytest.mark.full


def count_pack_tasks(cluster, job_id):
    return int(re.findall(r"Number of splits = (\d+)", cluster.read_master_log(job_id))[0])


def read_labels(directory):
    return (directory / "labels.csv").read_text()


def test_arbitrary_ranges_are_read_and_size_mismatch_is_detected(cluster, write_file, monkeypatch):
    monkeypatch.setattr(hdfs, "MIN_REQUEST_BYTES", 1000)
    monkeypatch.setattr(hdfs, "MAX_REQUEST_BYTES", 50_000)
    rng, uri = np.random.default_rng(0), "hdfs:///ranges/a [b] 100% #1?"
    data = rng.bytes(2_500_000)
    cluster.run_fs("-Ddfs.blocksize=1m", "-put", str(write_file(data, uri.removeprefix("hdfs:///")).parent), "/")
    with contextlib.closing(hdfs.RangeClient(["hadoop"])) as client:
        files = [client.open(InputFile(uri, len(data), "")) for _ in range(2)]
        for file_index, start, byte_count in rng.integers([2, len(data), 200_000], size=(60, 3)).tolist():
            files[file_index].seek(start)
            assert files[file_index].read(byte_count) == data[start : start + byte_count]
        with pytest.raises(OSError, match="does not exist: /absent"):
            client.open(InputFile("hdfs:///absent", 1, "")).read()
        for size in len(data) - 1, len(data) + 1:
            with pytest.raises(hdfs.FileResizedError), client.open(InputFile(uri, size, "")) as file:
                file.seek(size - 10)
                file.read()
        assert client.open(InputFile(uri, len(data), "")).read(len(data)) == data


@full
def test_one_parquet_file_is_packed_by_several_tasks(cluster, make_blobs, tmp_path):
    pq.write_table(
        pa.table(list(make_blobs(30_000).T), list("xyz")), table := tmp_path / "t.parquet", row_group_size=1000
    )
    cluster.upload_file(table, "/groups.parquet")
    cluster.run_command("fit", table, "-k", 3, "-o", tmp_path / "inline")
    job_count, options = len(cluster.list_jobs()), [*cluster.options, "--splits", 3]
    cluster.run_command("predict", tmp_path / "inline", "hdfs:///groups.parquet", "-o", tmp_path / "out", *options)
    assert count_pack_tasks(cluster, cluster.list_jobs()[job_count]) == 3
    assert read_labels(tmp_path / "out") == read_labels(tmp_path / "inline")


@full
@pytest.mark.parametrize("sample_job_count", [0, 1], ids=["schema sampled by driver", "schema sampled by job"])
def test_small_files_are_packed_by_one_task(cluster, make_blobs, tmp_path, monkeypatch, sample_job_count):
    (tmp_path / "in").mkdir()
    for part, points in enumerate(np.split(make_blobs(2000), 100)):
        np.savetxt(tmp_path / f"in/part-{part:02d}", points, "%.4f", ",")
    cluster.run_fs("-put", str(tmp_path / "in"), f"/many-{sample_job_count}")
    cluster.run_command("fit", tmp_path / "in", "-k", 3, "-o", tmp_path / "inline")
    monkeypatch.setattr("mrkmeans.storage.staging.MIN_CACHED_FILES", 50)
    if sample_job_count:
        monkeypatch.setattr("mrkmeans.drivers.runners.hadoop.SCHEMA_SAMPLE_BYTES_PER_TASK", 800_000)
    job_count, source = len(cluster.list_jobs()), f"hdfs:///many-{sample_job_count}"
    assert (
        run_command(["predict", str(tmp_path / "inline"), source, "-o", str(tmp_path / "out"), *cluster.options]) == 0
    )
    pack_job_id, _ = cluster.list_jobs()[job_count + sample_job_count :]
    assert count_pack_tasks(cluster, pack_job_id) == 1
    assert read_labels(tmp_path / "out") == read_labels(tmp_path / "inline")


@full
def test_cached_files_have_correct_fingerprints_and_checksums(cluster, write_file, tmp_path, monkeypatch):
    def upload_and_get_checksums(text):
        for name in "a", "b c", "below/d":
            os.utime(write_file(text, f"in/{name}"), (1e9, 1e9 + len(name)))
        cluster.run_fs("-put", "-f", "-p", str(tmp_path / "in"), "/cached")
        platform = create_platform(RunOptions(runner="hadoop"))
        files = platform.storage.find_files(["hdfs:///cached/in"])
        platform.read_schema_samples(files, ReadOptions())
        assert [file.fingerprint for file in files] == ["1000000001000", "1000000003000", "1000000007000"]
        assert len(platform.cached_files) == 3
        return platform.get_checksums(files)

    monkeypatch.setattr("mrkmeans.storage.hdfs.MAX_SHARED_CLIENT_BLOCKS", 2)
    monkeypatch.setattr("mrkmeans.storage.staging.MIN_CACHED_FILES", 2)
    cluster.run_fs("-mkdir", "/cached")
    assert upload_and_get_checksums("1.5\n2.5\n") != upload_and_get_checksums("1.5\n3.5\n")
