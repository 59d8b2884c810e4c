"""Tests that run the jobs as scripts and in subprocesses, and compare them with the textbook job."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import scipy

from mrkmeans import KMeans
from mrkmeans.drivers.textbook import run_textbook_rounds
from mrkmeans.formats.wire.records import RecordCodec
from mrkmeans.options.run import RunOptions
from tests import input_types, reference

ROOT = Path(__file__).parents[2]


def run_script(script, *arguments, cwd):
    command = [sys.executable, ROOT / script, "--no-conf", *arguments]
    process = subprocess.run(command, cwd=cwd, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout


def run_round_script(job, directory, *extra_arguments):
    """Run one round of `job`, and save its output as the next state."""
    output = run_script(
        job, "--layout", "layout.json", "--state", "state.json", *extra_arguments, "blocks", cwd=directory
    )
    (directory / "state.json").write_bytes(output)
    return RecordCodec().loads(output)


@pytest.fixture
def minimal_python(tmp_path):
    """An interpreter with NumPy and pyarrow, and neither mrkmeans nor mrjob."""
    libraries, wrapper = tmp_path / "libraries", tmp_path / "python"
    libraries.mkdir()
    for package in Path(np.__file__).parent, Path(pyarrow.__file__).parent:
        for path in package.parent.glob(f"{package.name}*"):
            (libraries / path.name).symlink_to(path)
    interpreter, library_path = shlex.quote(sys.executable), shlex.quote(str(libraries))
    wrapper.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH":{library_path} exec {interpreter} -S "$@"\n')
    wrapper.chmod(0o755)
    for package in "mrkmeans", "mrjob":
        process = subprocess.run([wrapper, "-c", f"import {package}"], cwd=libraries, env={}, capture_output=True)
        assert b"ModuleNotFoundError" in process.stderr
    return wrapper


@pytest.mark.parametrize("is_rounded", [False, True])
def test_textbook_job_matches_plain_option_in_every_round(is_rounded):
    points = reference.make_blobs(80, 2, 4, spread=3).round(0 if is_rounded else 9)
    initial_centers = np.unique(points, axis=0)[:16:4]
    options = RunOptions(splits=3, runner_options={"conf_paths": []})
    states = list(run_textbook_rounds(points, initial_centers, options))
    for round_number, state in enumerate(states, 1):
        estimator = KMeans(init=initial_centers, plain=True, max_rounds=round_number).fit(points)
        np.testing.assert_allclose(state.centers, estimator.cluster_centers_, atol=1e-13)
    assert estimator.converged_ and estimator.n_iter_ == len(states) > 2
    np.testing.assert_array_equal(states[-1].labels, estimator.labels_)


def test_textbook_job_and_driver_run_as_scripts(tmp_path):
    records = run_script("jobs/textbook.py", ROOT / "data/six_points.records", cwd=tmp_path)
    assert records.count(b"[[0, [12.5, 11.0]], [1, [19.75, 19.5]]]") == 6
    stdout = run_script("drivers/textbook.py", ROOT / "data/six_points.csv", ROOT / "data/six_start.csv", cwd=tmp_path)
    assert stdout.splitlines()[-1] == b"round 3: means [[12.0, 12.667], [22.667, 20.667]]"


def test_round_output_is_next_round_state(run_cli, minimal_python):
    directory = run_cli(
        "prepare", ROOT / "data/six_points.csv", "--init", ROOT / "data/six_start.csv", "--plain"
    ).directory
    assert run_round_script("jobs/lloyd.py", directory).centers.tolist() == [[12.5, 11], [19.75, 19.5]]
    state = run_round_script(
        "jobs/lloyd.py", directory, "-r", "local", "--num-cores", "1", "--python-bin", minimal_python
    )
    np.testing.assert_allclose(state.centers, [[12, 38 / 3], [68 / 3, 62 / 3]])


def test_split_merge_job_runs_as_script(run_cli, write_table):
    directory = run_cli("prepare", write_table(reference.make_grid_blobs(2, 200)[0]), "-k", "auto").directory
    assert len(run_round_script("jobs/split_merge.py", directory).centers) > 1
    assert len(run_round_script("jobs/split_merge.py", directory).centers) == 4


def test_jobs_run_without_installed_package_and_match_inline_runner(run_cli, write_table, minimal_python, tmp_path):
    path = write_table(reference.make_blobs(900, 2, 2, spread=30), name="it's $HOME #[1]/my data.csv")
    command = ["fit", path, "-k", "auto", "--k0", 2, "--sample-rows", 200]
    output = tmp_path / 'a "b" $c [1]'
    local_result = run_cli(*command, "-r", "local", "--python-bin", minimal_python, "--splits", 2, output=output)
    assert local_result.files["labels.csv"] == run_cli(*command).files["labels.csv"]


@pytest.mark.parametrize("input_type", input_types.INPUT_TYPES)
def test_input_types_give_same_labels_for_any_splits_and_only_sparse_need_scipy(
    run_cli, minimal_python, tmp_path, input_type
):
    if input_type in ("text", "sparse"):
        for path in Path(scipy.__file__).parents[1].glob("scipy*"):
            (tmp_path / "libraries" / path.name).symlink_to(path)
    path, options = input_types.write_input(input_type, tmp_path)
    command = ["fit", path, *options, "--sample-rows", 100]
    expected = run_cli(*command)
    assert set(expected.labels) >= {0, 1, 2}
    for extra_arguments in ["--splits", 5], ["-r", "local", "--python-bin", minimal_python, "--splits", 2]:
        assert run_cli(*command, *extra_arguments).files["labels.csv"] == expected.files["labels.csv"]


@pytest.mark.parametrize("name", ["a#b", "$HOME"])
def test_local_runner_accepts_special_characters_in_output_path(run_cli, write_table, tmp_path, name):
    result = run_cli("fit", write_table([1, 2, 9]), "-k", 2, "-r", "local", output=tmp_path / name)
    assert result.labels.tolist() == [0, 0, 1]


def test_failed_task_error_is_reported(run_cli, write_table, tmp_path):
    failing_python = tmp_path / "python"
    failing_python.write_text(f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -c 'import no_such_library'\n")
    failing_python.chmod(0o755)
    result = run_cli("fit", write_table([1, 2, 3]), "-k", 2, "-r", "local", "--python-bin", failing_python, status=1)
    assert "PackJob" in result.stderr
    assert "No module named 'no_such_library'" in result.stderr


def test_inline_runner_restores_working_directory_and_environment(run_cli, write_table):
    initial_state = os.getcwd(), dict(os.environ)
    run_cli("fit", write_table([1, 2, 3]), "-k", 2)
    assert (os.getcwd(), dict(os.environ)) == initial_state


def test_rejects_state_from_another_version(tmp_path):
    (tmp_path / "state.json").write_text('{"@": "mrkmeans.core.Means"}')
    command = [sys.executable, ROOT / "jobs/lloyd.py", "--no-conf", "--state", "state.json", "blocks"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 2 and "mrkmeans prepare" in process.stderr
