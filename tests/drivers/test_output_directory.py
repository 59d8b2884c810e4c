"""The permissions of the driver's directories, and replacing a local result."""

import errno
import json
import os
import stat

import pytest

from mrkmeans.drivers.output_directory import OutputDirectory, PartFiles
from mrkmeans.errors import UserError
from mrkmeans.storage.base import WORK_DIRECTORY
from mrkmeans.storage.hdfs import HdfsStorage
from mrkmeans.storage.local import LOCAL_STORAGE


@pytest.mark.parametrize("exists", [False, True])
def test_work_and_cache_directories_are_private(tmp_path, monkeypatch, exists):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    directories = tmp_path / "mrkmeans", tmp_path / "out" / WORK_DIRECTORY
    for directory in directories if exists else ():
        directory.mkdir(parents=True)
        directory.chmod(0o755)
    OutputDirectory("hdfs:///out", HdfsStorage(["hadoop"]), "fit")
    with OutputDirectory(str(tmp_path / "out"), LOCAL_STORAGE, "fit").acquire_lease():
        assert [stat.S_IMODE(directory.stat().st_mode) for directory in directories] == [0o700, 0o700]


@pytest.mark.parametrize("name", ["labels.csv", "model.json"])
def test_failed_rename_preserves_previous_result(run_cli, write_table, monkeypatch, name):
    def fail_rename(source, target, rename=os.replace):
        if os.path.basename(target) == name:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        rename(source, target)

    input_path = write_table([1, 2, 10, 11, 20, 21])
    first_result = run_cli("fit", input_path, "-k", 2)
    original_files = {name: (first_result.directory / name).read_bytes() for name in first_result.files}
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail_rename)
        run_cli("fit", input_path, "-k", 3, output=first_result.directory, status=2)
    assert {name: (first_result.directory / name).read_bytes() for name in original_files} == original_files
    assert run_cli("fit", input_path, "-k", 3, output=first_result.directory).model["sizes"] == [2, 2, 2]


@pytest.mark.parametrize("is_modified", [False, True])
def test_version_0_1_0_result_is_replaced_unless_modified(run_cli, write_table, write_file, is_modified):
    paths = [
        write_file("previous\n", f"out/{name}") for name in ("centers.csv", "report.html", "labels.csv", "model.json")
    ]
    fingerprints = {path.name: [f"{path.stat().st_size}@{path.stat().st_mtime_ns}"] for path in paths}
    directory = write_file(json.dumps({"command": "fit", "owner": None, "files": fingerprints}), "out/.mrkmeans").parent
    if is_modified:
        os.utime(paths[0], (1e9, 1e9))
    result = run_cli("fit", write_table([1, 2, 10]), "-k", 2, output=directory, status=2 if is_modified else 0)
    assert [result.files[path.name] == b"previous\n" for path in paths] == [is_modified] * 4


def test_part_directory_is_replaced_entirely_unless_modified(tmp_path, write_file):
    def publish_parts(*names):
        directory = OutputDirectory(str(tmp_path / "out"), LOCAL_STORAGE, "pack")
        with directory.acquire_lease():
            for name in (*names, "part-0"):
                job_directory = write_file(name, f"job/{name}").parent
            directory.publish_files(
                {"table.json": write_file("{}")}, PartFiles(str(job_directory), "rows", ["blocks-*", "data-*"])
            )
            directory.remove_work_directory()
        return sorted(os.listdir(tmp_path / "out/rows"))

    assert publish_parts("blocks-0", "blocks-1", "data-0") == ["_SUCCESS", "blocks-0", "blocks-1", "data-0"]
    assert publish_parts("blocks-2", "data-2") == ["_SUCCESS", "blocks-2", "data-2"]
    write_file("user data", "out/rows/blocks-2")
    with pytest.raises(UserError, match="rows/blocks-2"):
        publish_parts("blocks-0", "data-0")
