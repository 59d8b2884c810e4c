import gzip
import subprocess
import sys
import threading

import mrjob.sim
import pytest

from mrkmeans import terminal
from mrkmeans.drivers.runners import create_platform
from mrkmeans.drivers.runners.sizing import JobSize
from mrkmeans.errors import JobError
from mrkmeans.jobs.textbook import TextbookJob
from mrkmeans.options.run import RunOptions


def test_records_job_launch_with_title():
    with create_platform(RunOptions(runner_options={"conf_paths": []})).open_temporary_runner(0) as runner:
        runner.run_job(TextbookJob, ["data/six_points.records"], JobSize(100), title="round 1")
    (launch,) = runner.launches
    assert (launch.job_name, launch.title, launch.application_ids) == ("TextbookJob", "round 1", ())
    assert launch.seconds > 0


def test_compressed_job_output_raises_job_error(write_file):
    output_directory = write_file(gzip.compress(b"1\n"), "out/part-00000.gz").parent
    with create_platform(RunOptions()).open_temporary_runner(0) as runner, pytest.raises(JobError, match="compressed"):
        list(runner.read_records(str(output_directory)))


@pytest.mark.parametrize("runner", ["inline", "local"])
def test_single_host_runner_reports_progress(run_cli, write_table, monkeypatch, runner):
    updates, progress_reported = [], threading.Event()

    def record_progress(meter, fraction):
        updates.append((meter.title, fraction))
        if fraction:
            progress_reported.set()

    def run_tasks(self, step_num, *arguments, run_original=mrjob.sim.SimMRJobRunner._run_mappers_and_combiners):
        run_original(self, step_num, *arguments)
        assert not self._progress_monitor or progress_reported.wait(60)  # block until progress is polled

    model_directory = run_cli("fit", input_path := write_table([1, 2, 10, 11]), "-k", 2).directory
    monkeypatch.setattr("mrkmeans.terminal.PROGRESS_POLL_SECONDS", 0.01)
    monkeypatch.setattr("mrkmeans.terminal.ProgressMeter.show_progress", record_progress)
    monkeypatch.setattr(mrjob.sim.SimMRJobRunner, "_run_mappers_and_combiners", run_tasks)
    run_cli("predict", model_directory, input_path, "-r", runner)
    assert updates[-1][0].startswith("LabelJob") and updates[-1][1] == 0.99


def test_fraction_read_follows_file_position(write_file):
    with open(write_file(bytes(1000), "input"), "rb", buffering=0) as file:
        subprocess.run([sys.executable, "-c", "import os; os.read(0, 250)"], stdin=file, check=True)
        assert terminal._get_fraction_read(file) == 0.25
    assert terminal._get_fraction_read(file) == 1
