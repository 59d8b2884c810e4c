"""Signals in timing windows that are too short to test on a real cluster. Shell commands mock `hadoop`."""

import subprocess
import sys

import pytest

from mrkmeans.drivers.runners import hadoop_client

DRIVER_PROGRAM = """
import logging, signal, sys
from mrkmeans.drivers.runners.hadoop_client import HadoopClient
from mrkmeans.drivers.runners.signals import exit_on_signals
logging.basicConfig()  # the package logs nothing until a handler is configured
for signal_number in signal.SIGTERM, signal.SIGHUP:
    signal.signal(signal_number, signal.SIG_DFL)
with exit_on_signals():
    print(HadoopClient(["sh", "-c", sys.argv[1]]).run_job([], ["sh", "-c", sys.argv[2], "job"], len))
"""
PRINT_JOB_ID = "echo INFO Submitting tokens for job: job_17_0003"
RECORD_ARGUMENTS = 'echo "$@" >arguments'


@pytest.fixture
def run_driver(tmp_path):
    def run_driver(client_script, job_script=RECORD_ARGUMENTS):
        command = [
            sys.executable,
            "-c",
            DRIVER_PROGRAM,
            *(f"cd '{tmp_path}'; {script}" for script in (client_script, job_script)),
        ]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    return run_driver


@pytest.mark.parametrize(("signal_name", "status"), [("TERM", 143), ("HUP", 129)])
def test_repeated_signal_during_submission_kills_job(run_driver, tmp_path, signal_name, status):
    result = run_driver(
        f"{PRINT_JOB_ID}; kill -{signal_name} $PPID; sleep 600",
        job_script=f"kill -{signal_name} $PPID; sleep 0.2; {RECORD_ARGUMENTS}",
    )
    assert (result.returncode, result.stderr) == (status, "")
    assert (tmp_path / "arguments").read_text() == "-kill job_17_0003\n"


def test_signal_before_submission_kills_only_client(run_driver, tmp_path):
    assert run_driver("echo $$ >pid; kill $PPID; exec sleep 600").returncode == 143
    assert subprocess.run(["sh", "-c", "kill -0 $(cat pid)"], cwd=tmp_path, capture_output=True).returncode
    assert not (tmp_path / "arguments").exists()


def test_warns_with_job_id_if_kill_fails(run_driver):
    assert (
        "job_17_0003 may still be running"
        in run_driver(f"{PRINT_JOB_ID}; kill $PPID; sleep 600", job_script="exit 1").stderr
    )


@pytest.mark.parametrize(("exit_command", "is_killed"), [("exit 0", False), ("exit 1", False), ("kill $$", True)])
def test_kills_job_only_if_client_is_terminated_by_signal(run_driver, tmp_path, exit_command, is_killed):
    assert "'last line'])" in run_driver(f"{PRINT_JOB_ID}; printf 'last line'; {exit_command}").stdout
    assert (tmp_path / "arguments").exists() == is_killed


def test_interrupt_kills_latest_job_of_reused_jvm(tmp_path):
    def handle_line(line):
        if "0004" in line:
            raise KeyboardInterrupt

    script = f"head -c4 >/dev/null; {PRINT_JOB_ID}; echo submitter: done; head -c4; echo Running job: job_17_0004; cat"
    client, job_command = (
        hadoop_client.HadoopClient(["sh", "-c", script]),
        ["sh", "-c", f"cd '{tmp_path}'; {RECORD_ARGUMENTS}", "job"],
    )
    assert client.run_job([], job_command, handle_line)[0] == 0
    with pytest.raises(KeyboardInterrupt):
        client.run_job([], job_command, handle_line)
    assert (tmp_path / "arguments").read_text() == "-kill job_17_0004\n"


def test_reuses_jvm_until_max_age(monkeypatch):
    client = hadoop_client.HadoopClient(
        ["sh", "-c", "for n in 1 2 3; do head -c4 >/dev/null; echo $n; echo submitter: done; done"]
    )
    client.start()
    assert [client.run_job([], [], len) for _ in range(2)] == [(0, ["1"]), (0, ["2"])]
    monkeypatch.setattr(hadoop_client, "MAX_JVM_AGE_SECONDS", 0)
    assert client.run_job([], [], len) == (0, ["1"])
