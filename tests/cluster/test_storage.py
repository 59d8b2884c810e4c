"""The driver's file operations, on real Hadoop. No test here runs a job."""

import bz2
import gzip
import zlib

import pytest

from mrkmeans.errors import JobError
from mrkmeans.storage.hdfs import HdfsStorage

pytestmark = pytest.mark.hadoop


@pytest.fixture(scope="module")
def storage():
    """A simulated object store: local files have no checksum files, and stderr ends with an S3A shutdown message."""
    script = 'hadoop "$@" -Dfs.file.impl=org.apache.hadoop.fs.RawLocalFileSystem; echo metrics system stopped >&2'
    return HdfsStorage(["sh", "-c", script, "sh"])


def test_files_are_put_moved_read_and_removed(cluster, storage, write_file, tmp_path):
    text, directory = b"a\n" + b"b" * 9_000_000 + b"\n\nc", "hdfs:///operations/é 100%"
    assert storage.list_directory(directory) == {} and storage.search_files(directory) is None
    for content in b"previous", text:
        storage.put_files({"x": write_file(content, "é")}, f"{directory}/sub")
    assert list(storage.read_lines(f"{directory}/sub", "x")) == text.splitlines(keepends=True)
    storage.move(directory, ["s*"], "hdfs:///operations/moved")
    storage.move("hdfs:///operations/moved", ["sub"], f"file://{tmp_path}/copied")
    assert (tmp_path / "copied/sub/x").read_bytes() == text
    assert [
        path.read_bytes() for path in storage.get_matching_files("hdfs:///operations/moved/sub", "*", tmp_path)
    ] == [text]
    fingerprint = cluster.run_fs("-stat", "%b@%Y", "/operations/moved/sub/x").strip()
    assert storage.list_directory("hdfs:///operations/moved/sub") == {"x": fingerprint}
    with pytest.raises(JobError, match="not a directory"):
        storage.put_files({"y": tmp_path / "é"}, "hdfs:///operations/moved/sub/x")
    storage.remove(["hdfs:///operations", "hdfs:///absent"])
    with pytest.raises(JobError, match="No such file"):
        list(storage.read_lines("hdfs:///operations/moved/sub", "x"))


def test_glob_matches_hadoop(cluster, storage, write_file, tmp_path):
    for name in "a/1", "a/2", "b/1", "b/c/3", "[x]/1", "a,b", "d":
        write_file("1\n", f"globs/{name}")
    root = f"file://{tmp_path}/globs"
    globs = ["*/1", "{a,b/c}/?", "{a/{1,2},d}", "[^a]/[0-1]", "[!a]/1", r"\[x\]/*", r"{a\,b,d}"]
    expected_paths = cluster.run_fs("-ls", "-C", *(f"{root}/{glob}" for glob in globs)).split()
    assert [file.path for glob in globs for file in storage.search_files(f"{root}/{glob}")] == expected_paths


def test_file_name_can_contain_colon(storage, write_file, tmp_path):
    write_file("1\n", name := "at=00:00/2026-01-01T00:00:00.csv")
    for pattern in "", "/*/*.csv", f"/{name}":
        (file,) = storage.find_files([f"file://{tmp_path}{pattern}"])
        assert storage.open(file).read() == b"1\n"


def test_compressed_output_is_read(storage, write_file, tmp_path):
    for extension, codec in ("bz2", bz2), ("deflate", zlib), ("gz", gzip):
        write_file(codec.compress(f"{extension}\n".encode()), f"part-0.{extension}")
    assert list(storage.read_lines(f"file://{tmp_path}", "part-*")) == [b"bz2\n", b"deflate\n", b"gz\n"]


def test_relative_path_resolves_to_home_directory_of_default_file_system():
    script = 'hadoop "$@" -fs viewfs://view -Dfs.viewfs.mounttable.view.link./user=hdfs:///user'
    qualified_path = HdfsStorage(["sh", "-c", script, "sh"]).qualify_path("tmp/mrjob")
    assert qualified_path.startswith("viewfs://view/user/") and qualified_path.endswith("/tmp/mrjob")


def test_write_fails_if_jvm_exits_before_close(storage, tmp_path):
    with (
        pytest.raises(JobError, match="close"),
        storage.range_client.open_stream("create", f"file://{tmp_path}/x") as send_request,
    ):
        send_request("write", b"1")
        storage.range_client.close()
