"""Tests of the real runtime on YARN, and that the committed jars match their sources."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.hadoop
ROOT = Path(__file__).parents[2]
FIT_IRIS_ARGUMENTS = ["fit", ROOT / "data/iris.csv", "-k", 3]


def test_jars_match_their_compiled_sources(tmp_path):
    subprocess.run([ROOT / "cluster/build-jar", tmp_path], check=True)
    for path in ROOT / "mrkmeans/storage/ranges.jar", ROOT / "drivers/runners/submitter.jar":
        with zipfile.ZipFile(path) as committed_jar, zipfile.ZipFile(tmp_path / path.name) as rebuilt_jar:
            name = f"{path.stem.title()}.class"
            assert committed_jar.read(name) == rebuilt_jar.read(name), "run cluster/build-jar"


def test_runtime_is_private_uploaded_once_and_unpacked_once_per_node(cluster, tmp_path, monkeypatch):
    assert subprocess.run(["python3", "-c", ""], capture_output=True).returncode, "run make test-hadoop"
    listings = []
    for name in "first", "second":
        cluster.run_command("pack", ROOT / "data/iris.csv", "-o", tmp_path / name, *cluster.options)
        listings.append(cluster.run_fs("-stat", "%n %Y", ".mrkmeans-runtimes/*"))
    assert listings[0] == listings[1] and len(listings[0].splitlines()) == 1
    copy_counts = [
        len(list(node.glob("usercache/*/filecache/*/*/mrkmeans-runtime")))
        for node in cluster.directory.glob("data/nodemanager-*")
    ]
    assert max(copy_counts) == 1

    directory = cluster.run_fs("-ls", "-C", "-d", "/user/*/.mrkmeans-runtimes").strip()
    monkeypatch.setenv("HADOOP_USER_NAME", "other")
    for arguments in ["-ls", directory], ["-mv", directory, f"{directory}-moved"]:
        with pytest.raises(subprocess.CalledProcessError) as error:
            cluster.run_fs(*arguments)
        assert b"Permission denied" in error.value.stderr


@pytest.mark.full
def test_offline_driver_error_has_remedy_and_runtime_uri_works(cluster, tmp_path, monkeypatch):
    cluster.run_command("build-runtime", "-o", archive := tmp_path / "runtime.tar.gz")  # from the cache
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    message = cluster.run_command(*FIT_IRIS_ARGUMENTS, "-o", tmp_path / "out", *cluster.options, status=1)
    assert "mrkmeans build-runtime" in message and "--runtime FILE|URI" in message

    cluster.run_fs("-put", str(archive), "/runtime.tar.gz")
    cluster.run_fs("-mv", "/runtime.tar.gz", "/my runtime.tar.gz")
    cluster.run_command(
        *FIT_IRIS_ARGUMENTS, "-o", tmp_path / "out", *cluster.options, "--runtime", "hdfs:///my runtime.tar.gz"
    )
    cluster.run_command(*FIT_IRIS_ARGUMENTS, "-o", tmp_path / "inline")
    assert (tmp_path / "out/labels.csv").read_text() == (tmp_path / "inline/labels.csv").read_text()


@pytest.mark.full
def test_older_node_python_gives_one_message(cluster, tmp_path):
    python = shutil.which("python3", path="/usr/bin")
    if not python or not subprocess.run([python, "-c", "lazy import os"], capture_output=True).returncode:
        pytest.skip("this machine has no older Python in /usr/bin")
    job_count = len(cluster.list_jobs())
    message = cluster.run_command(
        *FIT_IRIS_ARGUMENTS, "-o", tmp_path / "out", *cluster.options, "--python-bin", python, "-q", status=1
    )
    assert message.startswith("mrkmeans: --python-bin") and "Python 3." in message
    assert len(cluster.list_jobs()) == job_count + 1
