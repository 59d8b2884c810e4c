"""Resuming after an interruption at any point, and the guarantees on the output directory."""

import errno
import json
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

import mrkmeans
from mrkmeans.cli import run_command
from mrkmeans.drivers.runners.base import Runner
from mrkmeans.drivers.session import RunContext
from mrkmeans.storage import local
from mrkmeans.storage.base import WORK_DIRECTORY
from tests import reference

RESULT_FILES = {"centers.csv", "clusters.csv", "labels.csv", "model.json", "report.html"}


@pytest.fixture
def command(write_table):
    return ["fit", write_table(reference.make_grid_blobs(2, 60)[0]), "-k", "auto", "--sample-rows", 100]


@pytest.fixture
def interrupted_directory(run_cli, command, monkeypatch):
    """The output directory of a run that was interrupted just before its last job."""
    run_job = Runner.run_job

    def interrupt_last_round(self, job, *arguments, **files):
        if job.__name__ == "LastRoundJob":
            raise KeyboardInterrupt
        return run_job(self, job, *arguments, **files)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run_job", interrupt_last_round)
        return run_cli(*command, status=130).directory


@pytest.mark.parametrize("has_previous_result", [False, True], ids=["new directory", "previous result"])
def test_kill_before_or_after_any_rename_does_not_change_result(
    run_cli, command, monkeypatch, tmp_path, has_previous_result
):
    """Progress is committed only by renames. The directory is copied at each one, and a run resumes from each copy."""
    output, copies = tmp_path / "output", []
    # Use fingerprints that copying preserves. Otherwise every stage with output files would be rerun.
    monkeypatch.setattr(
        local,
        "_stat_input_file",
        lambda path: local.InputFile(path, os.path.getsize(path), str(os.path.getmtime(path))),
    )
    if has_previous_result:
        run_cli(*command[:2], "-k", 2, "--labels", "parquet", output=output)

    def wrap_rename(rename):
        def copy_and_rename(source, target, **kwargs):
            copies.append(shutil.copytree(output, tmp_path / f"copy-{len(copies)}", symlinks=True))
            rename(source, target, **kwargs)
            if WORK_DIRECTORY not in str(target):
                copies.append(shutil.copytree(output, tmp_path / f"copy-{len(copies)}", symlinks=True))

        return copy_and_rename

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", wrap_rename(os.replace))
        expected = run_cli(*command, output=output).files
    assert expected.keys() == RESULT_FILES and len(copies) > 12
    for copy in copies[-12:] if has_previous_result else copies:
        shutil.rmtree(output)
        copy.rename(output)
        assert run_cli(*command, output=output).files == expected, copy.name


def test_killed_process_leaves_no_lock(run_cli, command, tmp_path):
    script = (
        "import os, sys; from mrkmeans import cli;"
        "from mrkmeans.drivers.executors.mapreduce import MapReduceExecutor;"
        "MapReduceExecutor.run_last_round = lambda *_: os.kill(os.getpid(), 9); cli.main()"
    )
    output = tmp_path / "output"
    killed_run = subprocess.run([sys.executable, "-c", script, *map(str, command), "-o", output, "-q", "--no-conf"])
    assert killed_run.returncode == -9
    assert run_cli(*command, output=output).files == run_cli(*command).files


def test_completed_stages_are_not_rerun(run_cli, command, interrupted_directory, executed_jobs):
    assert run_cli(*command, "--splits", 2, output=interrupted_directory).files.keys() == RESULT_FILES
    assert executed_jobs == ["LastRoundJob"]


def corrupt_digit(path):
    text = path.read_bytes()
    index = max(text.rfind(digit) for digit in (b"1", b"2", b"3", b"4"))
    path.write_bytes(text[:index] + b"7" + text[index + 1 :])


CHECKPOINT_CORRUPTIONS = {
    "emptied": lambda path: path.write_bytes(b""),
    "{}": lambda path: path.write_bytes(b"{}"),
    "from another stage": lambda path: shutil.copy(path.with_name("round-1"), path),
    "changed digit": corrupt_digit,
}


@pytest.mark.parametrize("corruption", CHECKPOINT_CORRUPTIONS)
def test_corrupt_checkpoint_reruns_its_stage_and_later_ones(
    run_cli, command, tmp_path, monkeypatch, executed_jobs, corruption
):
    expected, all_jobs = run_cli(*command).files, executed_jobs[:]
    for name, first_job_index in ("run", 0), ("pack", 0), ("pack.files", 0), ("sample", 1), ("seed", 2), ("round-0", 2):
        directory = interrupt_before_publishing(run_cli, command, monkeypatch)
        CHECKPOINT_CORRUPTIONS[corruption](directory / WORK_DIRECTORY / "checkpoints" / name)
        executed_jobs.clear()
        assert run_cli(*command, output=directory).files == expected, name
        assert executed_jobs == all_jobs[first_job_index:], name


def interrupt_before_publishing(run_cli, command, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("mrkmeans.drivers.session.RunContext.publish_results", raise_interrupt)
        return run_cli(*command, status=130).directory


def test_unknown_file_added_during_run_preserves_checkpoints(run_cli, command, monkeypatch, executed_jobs):
    expected, publish = run_cli(*command).files, RunContext.publish_results

    def add_file_and_publish(context, *arguments):
        Path(context.output_directory.path, "notes.txt").write_text("user data")
        publish(context, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(RunContext, "publish_results", add_file_and_publish)
        failed_result = run_cli(*command, status=2)
    assert "notes.txt" in failed_result.stderr
    (failed_result.directory / "notes.txt").unlink()
    executed_jobs.clear()
    assert run_cli(*command, output=failed_result.directory).files == expected
    assert executed_jobs == ["LastRoundJob"]


def zero_bytes_preserving_mtime(path):
    original_stat = path.stat()
    with open(path, "r+b") as file:
        file.seek(original_stat.st_size // 4)
        file.write(bytes(min(2**16, original_stat.st_size // 2)))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


@pytest.mark.parametrize("corruption", [zero_bytes_preserving_mtime, CHECKPOINT_CORRUPTIONS["emptied"], os.remove])
def test_corrupt_stage_file_reruns_its_stage_and_later_ones(
    run_cli, write_table, monkeypatch, executed_jobs, corruption
):
    command = ["fit", write_table(reference.make_grid_blobs(2, 2500)[0]), "-k", 4, "--sample-rows", 5000]
    expected, all_jobs = run_cli(*command).files, executed_jobs[:]
    stage_files = [("PackJob", "arrays"), ("PackJob", "blocks"), ("SampleJob", "arrays"), ("SampleJob", "part")]
    for job, prefix in *stage_files, ("LastRoundJob", "labels"):
        directory = interrupt_before_publishing(run_cli, command, monkeypatch)
        (path,) = (directory / WORK_DIRECTORY).glob(f"jobs-*/*-{job}*/**/{prefix}-*")
        corruption(path)
        executed_jobs.clear()
        assert run_cli(*command, output=directory).files == expected, (job, prefix)
        assert executed_jobs == all_jobs[all_jobs.index(job) :], (job, prefix)


def test_copy_of_unfinished_directory_does_not_use_original_files(
    run_cli, command, interrupted_directory, executed_jobs, tmp_path
):
    run_cli(*command, output=shutil.copytree(interrupted_directory, tmp_path / "copy"))
    assert executed_jobs[0] == "PackJob"
    executed_jobs.clear()
    run_cli(*command, output=interrupted_directory)
    assert executed_jobs == ["LastRoundJob"]


@pytest.mark.parametrize(
    "stale_state", ["another version", "record without header", "unknown tags", "not text", "directory"]
)
def test_work_files_of_another_version_are_removed_before_any_job(
    command, interrupted_directory, monkeypatch, capsys, stale_state
):
    record_path, stale_directories = (
        interrupted_directory / WORK_DIRECTORY / "checkpoints/run",
        list((interrupted_directory / WORK_DIRECTORY).glob("jobs-*")),
    )
    contents = {
        "record without header": json.dumps({"digest": "0" * 64, "id": stale_directories[0].name[5:]}).encode(),
        "unknown tags": b'{"@":"mrkmeans.core.gone.Run"}',
        "not text": b"\xff\0",
    }
    if stale_state == "another version":
        monkeypatch.setattr(mrkmeans, "__version__", "99")
    elif stale_state == "directory":
        record_path.unlink()
        record_path.mkdir()
    else:
        record_path.write_bytes(contents[stale_state])
    run_job, stale_existence_checks = Runner.run_job, []
    monkeypatch.setattr(
        Runner,
        "run_job",
        lambda *args, **kwargs: (
            stale_existence_checks.append(stale_directories[0].exists()) or run_job(*args, **kwargs)
        ),
    )
    assert run_command([*map(str, command), "-o", str(interrupted_directory), "--no-conf"]) == 0
    assert "corrupt or from another version" in capsys.readouterr().err
    assert stale_existence_checks and not any(stale_existence_checks)


def test_existing_work_directory_is_made_private(run_cli, command, interrupted_directory, monkeypatch):
    (interrupted_directory / WORK_DIRECTORY).chmod(0o777)
    run_job, stat_results = Runner.run_job, []
    monkeypatch.setattr(
        Runner,
        "run_job",
        lambda *args, **kwargs: (
            stat_results.append((interrupted_directory / WORK_DIRECTORY).stat()) or run_job(*args, **kwargs)
        ),
    )
    run_cli(*command, output=interrupted_directory)
    assert [stat.S_IMODE(stat_result.st_mode) for stat_result in stat_results] == [0o700]


@pytest.mark.parametrize(
    "extra_arguments", [["--max-k", 2], ["--scale", "standard"], ["--keep", "c1"], ["--labels", "parquet"]]
)
def test_changed_options_are_detected(run_cli, command, interrupted_directory, extra_arguments):
    assert (
        run_cli(*command, *extra_arguments, output=interrupted_directory).files
        == run_cli(*command, *extra_arguments).files
    )


def test_changed_input_of_same_size_is_detected(run_cli, command, interrupted_directory):
    command[1].write_text(command[1].read_text().replace("12.", "92."))
    assert run_cli(*command, output=interrupted_directory).files == run_cli(*command).files


@pytest.mark.parametrize("in_place", [False, True])
def test_changed_input_with_same_size_mtime_and_first_rows_is_detected(run_cli, write_table, monkeypatch, in_place):
    text = "x\n" + "1\n2\n" * 1000
    path = write_table(text + "8\n" * 50)
    original_stat, command = path.stat(), ["fit", path, "-k", 2]
    directory = interrupt_before_publishing(run_cli, command, monkeypatch)
    new_path = write_table(text + "9\n" * 50, name=path.name if in_place else None)
    os.utime(new_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    new_path.replace(path)
    assert run_cli(*command, output=directory).centers.tolist() == [[1.5], [9]]


def test_concurrent_runs_cannot_share_output_directory(run_cli, command, interrupted_directory):
    with filelock.FileLock(interrupted_directory / WORK_DIRECTORY / "lock"):
        assert "another run" in run_cli(*command, output=interrupted_directory, status=4).stderr
    assert (interrupted_directory / WORK_DIRECTORY / "checkpoints" / "pack").exists()


def test_rerun_replaces_previous_result_and_removes_work_files(run_cli, command):
    directory = run_cli(*command[:2], "-k", 2, "--method", "medoids").directory
    assert run_cli(*command, output=directory).files == run_cli(*command).files


@pytest.mark.parametrize("name", ["labels.csv", "notes.txt"])
def test_modified_or_unknown_file_is_rejected_and_preserved(run_cli, command, name):
    result = run_cli(*command)
    (result.directory / name).write_text("user data")
    original_files = result.files
    assert name in run_cli(*command, output=result.directory, status=2).stderr
    assert result.files == original_files


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", '{"files": 3}'])
def test_corrupt_manifest_makes_existing_files_unknown(run_cli, command, tmp_path, text):
    (tmp_path / "output").mkdir()
    (tmp_path / "output/.mrkmeans").write_text(text)
    (tmp_path / "output/labels.csv").write_text("user data")
    assert run_cli(*command, output=tmp_path / "output", status=2).files == {"labels.csv": b"user data"}


def test_predict_does_not_replace_fit_result(run_cli, command):
    result = run_cli(*command)
    original_files = result.files
    run_cli("predict", result.directory, command[1], output=result.directory, status=2)
    assert result.files == original_files


@pytest.mark.parametrize(
    "patch_target",
    [
        "mrkmeans.formats.results.label_files.LabelWriter.write",
        "mrkmeans.jobs.pack.PackJob._pack_segment",
        "pathlib.Path.write_bytes",
        "pathlib.Path.write_text",
    ],
)
def test_full_disk_preserves_previous_result(run_cli, command, monkeypatch, patch_target):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    directory = run_cli(*command[:2], "-k", 2).directory
    original_files = [(directory / name).read_bytes() for name in RESULT_FILES]
    with monkeypatch.context() as patch:
        patch.setattr(patch_target, raise_disk_full)
        assert re.search("disk.* full|space", run_cli(*command, output=directory, status=2).stderr)
    assert [(directory / name).read_bytes() for name in RESULT_FILES] == original_files
    assert run_cli(*command, output=directory).model["sizes"] == [60] * 4


@pytest.mark.parametrize("name", ["a b", 'it\'s "x"', "$HOME", "a#b", "r[1]"])
def test_paths_may_contain_special_characters(run_cli, write_table, tmp_path, name):
    path = write_table(reference.make_grid_blobs(2, 200)[0], name=f"in {name}/{name}.csv")
    result = run_cli("fit", path, "-k", 4, "--sample-rows", 300, "--splits", 2, output=tmp_path / name)
    assert result.model["sizes"] == [200] * 4
    assert (
        run_cli("predict", result.directory, path, output=tmp_path / f"{name}2").labels.tolist()
        == result.labels.tolist()
    )


def chmod_input_and_blocks(directory):
    """Change the mode of the input files and the packed blocks under `directory`."""
    for file in *directory.glob("*.csv"), *directory.rglob("blocks-*"):
        file.chmod(0o600)


@pytest.mark.parametrize(
    "modify_metadata",
    [chmod_input_and_blocks, lambda directory: os.link(directory / "t.csv", directory.parent / "backup")],
)
def test_chmod_or_hard_link_during_run_is_ignored(run_cli, write_table, tmp_path, monkeypatch, modify_metadata):
    path, run_job = write_table([1, 2, 10, 11, 12], name="in/t.csv"), Runner.run_job

    def modify_and_run(self, job, *arguments, **files):
        if job.__name__ == "LastRoundJob":
            modify_metadata(path.parent)
        return run_job(self, job, *arguments, **files)

    monkeypatch.setattr(Runner, "run_job", modify_and_run)
    assert run_cli("fit", path, "-k", 2, output=tmp_path / "in/out").labels.tolist() == [1, 1, 0, 0, 0]


def test_chmod_between_runs_invalidates_checkpoints(run_cli, command, interrupted_directory, executed_jobs):
    """A chmod is indistinguishable from a rewrite that restored the modification time."""
    command[1].chmod(0o600)
    run_cli(*command, output=interrupted_directory)
    assert executed_jobs[0] == "PackJob"
