"""Building the runtime, without network access. tests/cluster/test_runtime.py runs a real runtime."""

import importlib.metadata
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import rattler

from mrkmeans.cli import run_command
from mrkmeans.drivers.runners import runtime


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def built_platforms(monkeypatch):
    """Replace the downloads with a few files, and record the platform of each build."""
    platforms = []

    def install_python(prefix, conda_platform, download_directory):
        platforms.append(conda_platform)
        for name in "bin/python3.15", "include/Python.h", "lib/python3.15/module.py":
            (prefix / name).parent.mkdir(parents=True)
            (prefix / name).write_text("value = 1\n")
        (prefix / "bin/python3.15").chmod(0o700)
        (prefix / "bin/python3").symlink_to("python3.15")
        (prefix / "bin/dangling").symlink_to("../include/Python.h")

    monkeypatch.setattr(runtime, "_install_python", install_python)
    monkeypatch.setattr(runtime, "_install_wheels", lambda *_: None)
    return platforms


def test_archive_has_manifest_bytecode_modes_and_no_unused_files(built_platforms, tmp_path):
    assert run_command(["build-runtime", "-o", str(tmp_path / "a.tar.gz"), "--platform", "linux-aarch64"]) == 0
    with tarfile.open(tmp_path / "a.tar.gz") as archive:
        names = archive.getnames()
        assert archive.extractfile(names[0]).read() == b"aarch64 2.28\n"
        assert archive.getmember("bin/python3.15").mode == 0o755 and archive.getmember("bin/python3").issym()
    assert f"lib/python3.15/__pycache__/module.{sys.implementation.cache_tag}.pyc" in names
    assert not {"include", "bin/dangling"} & set(names)


def test_runtime_is_rebuilt_only_for_other_versions_and_is_reproducible(built_platforms, monkeypatch):
    assert f"numpy=={importlib.metadata.version('numpy')}" in runtime.list_requirements()
    first_path = runtime.get_cached_runtime("linux-64")
    assert runtime.get_cached_runtime("linux-64") == first_path and len(built_platforms) == 1
    monkeypatch.setattr(runtime, "list_requirements", lambda: ["numpy==99"])
    second_path = runtime.get_cached_runtime("linux-64")
    assert second_path != first_path and second_path.read_bytes() == first_path.read_bytes()


def test_build_runtime_overwrites_only_a_runtime(built_platforms, write_file, tmp_path):
    assert run_command(["build-runtime", "-o", str(path := write_file("x,y\n"))]) == 2 and path.read_text() == "x,y\n"
    assert [run_command(["build-runtime", "-o", str(tmp_path / "a.tar.gz")]) for _ in range(2)] == [0, 0]


def test_download_failure_names_both_offline_steps(monkeypatch, capsys, tmp_path):
    async def fail_to_solve(*_, **__):
        raise OSError("no route to host")

    monkeypatch.setattr(rattler, "solve", fail_to_solve)
    assert run_command(["build-runtime", "-o", str(tmp_path / "a.tar.gz")]) == 1
    message = capsys.readouterr().err
    assert "no route to host" in message and "mrkmeans build-runtime" in message and "--runtime" in message
    assert not list((tmp_path / "cache/mrkmeans").iterdir())


@pytest.mark.parametrize("options", [[], ["-r", "local"], ["-r", "hadoop", "--python-bin", "python3"]])
def test_runtime_option_is_rejected_where_it_has_no_effect(run_cli, options):
    assert "--runtime" in run_cli("fit", "data/iris.csv", "-k", 3, "--runtime", "a.tar.gz", *options, status=2).stderr


@pytest.mark.parametrize(("node_glibc", "is_supported"), [("glibc 2.26", False), ("", False), ("glibc 2.28", True)])
def test_task_script_checks_the_glibc_version(tmp_path, node_glibc, is_supported):
    (tmp_path / runtime.MANIFEST_NAME).write_text(f"{os.uname().machine} 2.28\n")
    for name, script in ("getconf", f"echo {node_glibc}"), ("hadoop", "cat >/dev/null"):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "MRKMEANS_RUNTIME": "."}
    command = ["sh", Path(runtime.__file__).with_name("task.sh"), "echo", "started"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.stdout == "started\n") == (result.returncode == 0) == is_supported
    assert result.stderr.startswith("mrkmeans: The runtime needs glibc 2.28") != is_supported


def test_check_python_rejects_an_older_interpreter():
    script = str(Path(runtime.__file__).with_name("check_python.py"))
    program = f"import runpy, sys; sys.version_info = 3, 11; runpy.run_path({script!r}, run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("mrkmeans: --python-bin")
