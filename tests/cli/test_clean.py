"""`mrkmeans clean` on the local disk."""

import json
import time

import pytest

from mrkmeans.cli import run_command
from mrkmeans.drivers.output_directory import OutputDirectory
from mrkmeans.drivers.session import RunContext
from mrkmeans.storage.base import WORK_DIRECTORY
from mrkmeans.storage.local import LOCAL_STORAGE


@pytest.fixture
def run_clean(tmp_path, monkeypatch, capsys):
    """A function that runs `clean` with the clock advanced by `hours`, and returns each directory's state."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run_clean(*arguments, hours=25):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda get_time=time.time: get_time() + 3600 * hours)
            assert run_command(["clean", str(tmp_path), "--json", *arguments]) == 0
        return [directory["state"] for directory in json.loads(capsys.readouterr().out)["folders"]]

    return run_clean


@pytest.fixture
def interrupted_directory(run_cli, write_table, monkeypatch):
    """An output directory with a result, and the work directory of a later, interrupted run."""

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    first = run_cli("fit", write_table([1, 2, 10]), "-k", 2)
    monkeypatch.setattr(RunContext, "publish_results", raise_interrupt)
    return run_cli("fit", write_table([1, 2, 10]), "-k", 3, output=first.directory, status=130).directory


def test_only_expired_work_directory_is_removed_and_only_with_remove_flag(run_clean, interrupted_directory):
    result_files = {path: path.read_bytes() for path in interrupted_directory.iterdir() if path.name != WORK_DIRECTORY}
    assert run_clean("--remove", hours=23) == ["recent"]
    assert run_clean("--older-than", "22", hours=23) == run_clean() == ["abandoned"]
    assert run_clean("--remove") == ["removed"]
    assert {path: path.read_bytes() for path in interrupted_directory.iterdir()} == result_files


def test_active_run_is_retained_regardless_of_idle_time(run_clean, interrupted_directory):
    with OutputDirectory(str(interrupted_directory), LOCAL_STORAGE, "fit").acquire_lease():
        assert run_clean("--remove") == ["in use"]
    assert (interrupted_directory / WORK_DIRECTORY / "checkpoints/pack").exists()


def test_lease_from_another_host_is_respected_until_expiry(run_clean, interrupted_directory):
    (interrupted_directory / WORK_DIRECTORY / "claim").write_text(
        json.dumps({"owner": "b:/w", "claim": "1", "expires": int(time.time()) + 99})
    )
    assert run_clean("--remove", "--older-than", "0", hours=0) == ["in use"]
    assert run_clean("--remove", "--older-than", "0", hours=1) == ["removed"]


@pytest.mark.parametrize(
    ("name", "state"), [("notes.txt", "holds other files"), ("new-0a/model.json", "holds a result")]
)
def test_other_files_and_partly_published_result_are_retained(
    run_clean, interrupted_directory, write_file, name, state
):
    (interrupted_directory / "_SUCCESS").unlink()
    path = write_file("user", interrupted_directory / WORK_DIRECTORY / name)
    assert run_clean("--remove") == [state] and path.exists()


def test_cache_cleanup_removes_only_work_directories_and_ignores_symlinks(run_clean, write_file, tmp_path):
    write_file("", "cache/mrkmeans/0123456789abcdef/checkpoints/run")
    retained_paths = [write_file("", name) for name in ("cache/mrkmeans/libraries/checkpoints", "user/checkpoints/run")]
    (tmp_path / WORK_DIRECTORY).symlink_to(tmp_path / "user")
    assert run_clean("--remove") == ["removed"] and all(path.exists() for path in retained_paths)


@pytest.mark.parametrize("arguments", [["hdfs:///out"], ["--older-than", "nan"], ["--older-than=-1"]])
def test_invalid_arguments_are_rejected(arguments):
    assert run_command(["clean", *arguments]) == 2
