"""A run fails unless it processes every input row exactly once."""

import gzip
import re
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

from mrkmeans import KMeans
from mrkmeans.core.data.table_statistics import StatisticsSpec
from mrkmeans.drivers.runners import mrjob_internals
from mrkmeans.drivers.runners.base import Runner
from mrkmeans.drivers.session import Session
from mrkmeans.drivers.tables.accounting import SkippedInput, collect_segments
from mrkmeans.errors import UserError
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.wire.blocks import Segment
from mrkmeans.options.fit import FitOptions
from mrkmeans.options.read import ReadOptions
from mrkmeans.options.run import RunOptions
from tests import reference

POINTS = reference.make_grid_blobs(2, 150)[0]


@pytest.fixture
def hook_job(monkeypatch):
    """Hook the next run of a job: `before` may modify its input paths, and `after` receives its output directory."""
    run_job = Runner.run_job

    def hook_job(job_name, before=lambda inputs: None, after=lambda directory: None):
        def run_hooked_job(self, job, inputs, *arguments, **files):
            if job.__name__ != job_name:
                return run_job(self, job, inputs, *arguments, **files)
            monkeypatch.setattr(Runner, "run_job", run_job)
            before(inputs := list(inputs))
            after(Path(directory := run_job(self, job, inputs, *arguments, **files)))
            return directory

        monkeypatch.setattr(Runner, "run_job", run_hooked_job)

    return hook_job


def create_session(inputs, splits=None):
    run_options = RunOptions(splits=splits, runner_options={"conf_paths": []})
    return Session(list(map(str, inputs)), ReadOptions(), run_options)


def pack_inputs(inputs, output, splits=None):
    with create_session(inputs, splits).open_fit_run(str(output), "fit", FitOptions(2)) as (run, _):
        return run.executor


@pytest.mark.parametrize("splits", [1, 5])
def test_skipped_lines_and_files_are_counted(write_table, tmp_path, splits):
    rows = "".join(f"{i},{i % 7}\n" for i in range(50))
    write_table(f"Exported today\n\nx,y\n{rows}\n\n{rows}", name="in/a.csv")
    write_table("x,y\n", name="in/b.csv")
    write_table(rows, name="in/c.csv")
    write_table('{"x": 1, "y": 2}\n\n{"x": 3, "y": 4}\n', name="in/d.jsonl")
    (tmp_path / "in/e.csv.gz").write_bytes(gzip.compress(f"x,y\n{rows}\n{rows}".encode()))
    executor = pack_inputs([tmp_path / "in"], tmp_path / "out", splits)
    assert (executor.statistics.row_count, executor.skipped_input) == (
        252,
        SkippedInput(title_line_count=2, empty_line_count=4, empty_file_count=1),
    )


@pytest.mark.parametrize(
    ("selected_indices", "message"),
    [([1, 2], "unread"), ([0, 2], "unread"), ([0, 1], "unread"), ([0, 1, 1, 2], "twice")],
)
@pytest.mark.parametrize("suffix", ["csv", "npy"])
def test_splits_must_cover_file_exactly_once(
    run_cli, write_table, hook_job, tmp_path, suffix, selected_indices, message
):
    def select_inputs(inputs):
        split_lines = Path(inputs[0]).read_bytes().splitlines(keepends=True)
        assert len(split_lines) == 3
        Path(inputs[0]).write_bytes(b"".join(split_lines[index] for index in selected_indices))

    write_table(POINTS, name="t.csv")
    np.save(tmp_path / "t.npy", POINTS)
    hook_job("PackJob", select_inputs)
    assert message in run_cli("fit", tmp_path / f"t.{suffix}", "-k", 4, "--splits", 3, status=1).stderr


@pytest.fixture
def command(tmp_path):
    """The arguments of a fit on three files, which pack into three blocks of equal size."""
    (tmp_path / "in").mkdir()
    for index, points in enumerate(np.split(POINTS, 3)):
        np.save(tmp_path / f"in/{index}.npy", points)
    return ["fit", tmp_path / "in", "-k", 4, "--sample-rows", 200, "--splits", 3]


@pytest.mark.parametrize("job", ["SampleJob", "LloydJob", "LastRoundJob"])
@pytest.mark.parametrize(
    ("selected_indices", "message"), [([0, 2], r"400\D+600"), ([0, 0, 2], "twice|more than once|duplicate")]
)
def test_missing_or_duplicate_block_fails_run(run_cli, command, hook_job, tmp_path, job, selected_indices, message):
    def select_inputs(inputs):
        blocks = [line for path in inputs for line in Path(path).read_bytes().splitlines(keepends=True)]
        (tmp_path / "blocks").write_bytes(b"".join(blocks[index] for index in selected_indices))
        inputs[:] = [str(tmp_path / "blocks")]

    hook_job(job, select_inputs)
    failed_result = run_cli(*command, status=1)
    assert re.search(message, failed_result.stderr)
    assert run_cli(*command, output=failed_result.directory).files == run_cli(*command).files


def test_duplicate_record_between_steps_fails_run(run_cli, command, monkeypatch):
    get_input_paths = mrjob_internals._SimulatedMixin._input_paths_for_step

    def duplicate_record(self, step):
        paths = get_input_paths(self, step)
        if step:
            path = Path(paths[-1])
            path.write_bytes(path.read_bytes() + path.read_bytes().splitlines(keepends=True)[0])
        return paths

    monkeypatch.setattr(mrjob_internals._SimulatedMixin, "_input_paths_for_step", duplicate_record)
    assert re.search("(lost|repeated|duplicate).* records", run_cli(*command, status=1).stderr)


@pytest.mark.parametrize(
    ("job", "pattern", "message"),
    [("SampleJob", "/part-*", r"\b600\b"), ("LastRoundJob", "-steps/0000/labels-*", r"labels-\* files")],
)
def test_missing_output_file_fails_run(run_cli, command, hook_job, job, pattern, message):
    hook_job(job, after=lambda directory: min(directory.parent.glob(directory.name + pattern)).unlink())
    failed_result = run_cli(*command, status=1)
    assert re.search(message, failed_result.stderr)
    assert run_cli(*command, output=failed_result.directory).files == run_cli(*command).files


def test_driver_checks_row_count_of_blocks_that_it_reads(run_cli, command, hook_job):
    hook_job("PackJob", after=lambda directory: max(directory.glob("blocks-*")).unlink())
    assert re.search(r"400\D+600", run_cli(*command[:4], "--splits", 3, status=1).stderr)


@pytest.mark.parametrize("size", [0, None], ids=["emptied", "zeroed"])
def test_modified_packed_rows_fail_run(run_cli, write_table, hook_job, size):
    def corrupt_arrays(inputs):
        (path,) = Path(inputs[0]).parent.glob("arrays-*")
        path.write_bytes(bytes(path.stat().st_size if size is None else size))

    command = ["fit", write_table(POINTS), "-k", 4]
    hook_job("LastRoundJob", corrupt_arrays)
    failed_result = run_cli(*command, status=1)
    assert "'pack' were changed during the run" in failed_result.stderr
    assert run_cli(*command, output=failed_result.directory).files == run_cli(*command).files


INPUT_CHANGES = {
    "3.npy was added": lambda directory: np.save(directory / "3.npy", POINTS),
    "1.npy was removed": lambda directory: (directory / "1.npy").unlink(),
    "1.npy changed": lambda directory: np.save(directory / "1.npy", POINTS[:3]),
}


@pytest.mark.parametrize("job", ["PackJob", "LloydJob", "LastRoundJob"])
@pytest.mark.parametrize("change", INPUT_CHANGES)
def test_error_names_input_file_that_changed(run_cli, write_table, tmp_path, hook_job, job, change):
    (tmp_path / "in").mkdir()
    for index in range(3):
        np.save(tmp_path / f"in/{index}.npy", POINTS)
    hook_job(job, lambda _: INPUT_CHANGES[change](tmp_path / "in"))
    result = run_cli("fit", tmp_path / "in", "-k", 4, "--sample-rows", 200, status=2)
    assert f"{change} during the run" in result.stderr and not result.directory.exists()


def test_estimator_detects_changed_input(write_table, hook_job):
    path = write_table([1, 2, 9])
    hook_job("LastRoundJob", lambda _: write_table([1, 2, 9, 10], name=path.name))
    with pytest.raises(UserError, match="changed during the run"):
        KMeans(2, runner="local", runner_options={"conf_paths": []}).fit(path)


def run_fit_with_injected_statement(statement, path, output):
    """Run `fit` in a subprocess, executing `statement` in the last job just before it reads a block."""
    script = f"""
import mmap, os, sys, numpy
from mrkmeans import cli
from mrkmeans.jobs import label as job
label_block = job._label_block
def inject_and_label(*arguments):
    {statement}
    return label_block(*arguments)
job._label_block = inject_and_label
cli.main()
"""
    command = [sys.executable, "-c", script, "fit", path, "-k", "4", "-o", output, "-q", "--no-conf"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_truncated_npy_input_gives_single_error_line(tmp_path):
    np.save(path := tmp_path / "t.npy", POINTS)
    process = run_fit_with_injected_statement("os.truncate(sys.argv[2], 200)", path, tmp_path / "out")
    message = f"mrkmeans: {path} changed during the run. Run again once the input is complete.\n"
    assert (process.returncode, process.stderr) == (2, message)


def test_unrelated_bus_error_is_not_suppressed(write_table, tmp_path):
    """The signal is delivered to the reading thread, like a real bus error."""
    statement = "import resource, signal; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); signal.raise_signal(%d)"
    process = run_fit_with_injected_statement(statement % signal.SIGBUS, write_table(POINTS), tmp_path / "out")
    assert process.returncode == -signal.SIGBUS


def test_warning_in_inline_job_does_not_fail_run(write_table, tmp_path):
    process = run_fit_with_injected_statement("numpy.zeros(1) / 0", write_table(POINTS), tmp_path / "out")
    assert process.returncode == 0
    assert "RuntimeWarning" in process.stderr  # an inline task does not replace the process's streams


def test_input_size_limits_split_count(run_cli, write_table, hook_job):
    path, part_paths = write_table(POINTS), []
    hook_job("PackJob", after=lambda directory: part_paths.extend(directory.glob("part-*")))
    assert run_cli("fit", path, "-k", 4, "--splits", 100_000_000).files == run_cli("fit", path, "-k", 4).files
    assert 8 <= len(part_paths) <= 16


@pytest.mark.parametrize("pattern", ["in", "in/*", "in/**/*.csv"])
def test_previous_result_in_input_directory_is_skipped(run_cli, write_table, tmp_path, pattern):
    write_table(POINTS, name="in/t.csv")
    output = run_cli("fit", tmp_path / pattern, "-k", 4, output=tmp_path / "in/out").directory
    assert pack_inputs([tmp_path / pattern], output).statistics.row_count == len(POINTS)


def test_rejects_explicit_or_unknown_input_in_output_directory(run_cli, write_table, tmp_path):
    path = write_table(POINTS, name="in/t.csv")
    output = run_cli("fit", path, "-k", 4, output=tmp_path / "in/out").directory
    with pytest.raises(UserError, match="inside the output directory"):
        pack_inputs([path, output / "centers.csv"], output)
    write_table(POINTS, name="in/new/more.csv")
    with pytest.raises(UserError, match="inside the output directory"):
        pack_inputs([tmp_path / "in/*.csv", tmp_path / "in/new"], tmp_path / "in/new")


def test_result_in_input_directory_is_not_read_by_next_command(run_cli, write_table, tmp_path):
    directory = write_table(POINTS, name="in/t.csv").parent
    fit_run = run_cli("fit", directory, "-k", 4, output=directory / "out")
    assert (
        run_cli("predict", fit_run.directory, directory, output=directory / "pred").labels.tolist()
        == fit_run.labels.tolist()
    )
    assert KMeans(4).fit(directory).labels_.tolist() == fit_run.labels.tolist()


def test_segment_statistics_are_released_after_merging():
    weak_references = []

    def iter_segments():
        for start in range(50):
            assert sum(weak_reference() is not None for weak_reference in weak_references) <= 2
            segment = Segment(
                0, start, start + 1, statistics=StatisticsSpec().compute_statistics(np.ones((3, 1)), None)
            )
            weak_references.append(weakref.ref(segment.statistics))
            yield segment

    segments, total_statistics = collect_segments(iter_segments(), Schema((), ("x",)))
    assert total_statistics.row_count == 150 and [segment.row_count for segment in segments] == [3] * 50
