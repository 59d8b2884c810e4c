"""The requests that `-r hadoop` sends, and its handling of the responses. The client and the storage are mocked."""

import logging
import re

import pytest

from mrkmeans import terminal
from mrkmeans.drivers.runners import create_platform
from mrkmeans.drivers.runners.cluster import UNSTREAMABLE_PATH_PATTERN
from mrkmeans.drivers.runners.sizing import JobSize
from mrkmeans.errors import JobError
from mrkmeans.jobs.lloyd import LloydJob
from mrkmeans.options.read import ReadOptions
from mrkmeans.options.run import RunOptions
from mrkmeans.storage.files import InputFile


@pytest.fixture
def run_hadoop_job(monkeypatch, tmp_path):
    """Return a function that runs a job whose client prints `lines`, and returns the runner and step arguments."""

    def run_hadoop_job(lines=(), status=0, input_paths=(), **options):
        commands = []

        def run_job(_, command, job_command, handle_line):
            commands.append(command)
            output_lines = [line.replace("STEP", str(len(commands))) for line in lines]
            for line in output_lines:
                handle_line(line)
            return status, output_lines

        def run_operation(_, operation, uri, *arguments):
            return f"viewfs://view/home/me/{uri}".encode() if operation == "qualify" else b""

        monkeypatch.setattr("mrkmeans.drivers.runners.hadoop_client.HadoopClient.run_job", run_job)
        monkeypatch.setattr("mrkmeans.storage.hdfs.RangeClient.run_operation", run_operation)
        monkeypatch.setattr("mrkmeans.drivers.runners.base.Platform.read_schema_samples", lambda *_: [])
        options.update(conf_paths=[], hadoop_bin="true", python_bin="python3", hadoop_streaming_jar="streaming.jar")
        platform = create_platform(RunOptions(runner="hadoop", runner_options=options))
        platform.read_schema_samples([InputFile(path, 1, "") for path in input_paths], ReadOptions())
        with platform.open_runner(tmp_path, "0" * 12, 1) as runner:
            runner.run_job(LloydJob, ["viewfs://view/in"], JobSize(1), title="round 3")
        return runner, commands

    return run_hadoop_job


def test_records_steps_and_logs_their_progress(run_hadoop_job, caplog, monkeypatch):
    monkeypatch.setattr(terminal, "LOG_INTERVAL_SECONDS", 0)
    lines = ["INFO Running job: job_17_000STEP", *(f"INFO Job:  map {percent}% reduce 0%" for percent in range(101))]
    with caplog.at_level(logging.INFO, "mrkmeans"):
        runner, commands = run_hadoop_job(lines)
    assert "mapreduce.job.name=mrkmeans LloydJob round 3, step 2 of 2" in commands[1]
    assert runner.launches[0].application_ids == ("application_17_0001", "application_17_0002")
    messages = [message for message in caplog.messages if "LloydJob" in message]
    assert [re.findall(r"round 3, step \d of 2|application_\w+|\d+%", message) for message in messages[:7]] == [
        ["round 3, step 1 of 2", "application_17_0001"],
        *(["round 3, step 1 of 2", "application_17_0001", f"{percent}%"] for percent in range(10, 51, 10)),
        ["round 3, step 2 of 2", "application_17_0002"],
    ]


def test_puts_work_files_on_default_file_system(run_hadoop_job):
    runner, commands = run_hadoop_job()
    assert runner.job_root.startswith("viewfs://view/home/me/tmp/mrjob/mrkmeans-")
    assert "hdfs:" not in str(commands)


def test_requests_tokens_for_every_input_file_system(run_hadoop_job):
    _, commands = run_hadoop_job(
        input_paths=["hdfs://b:8020/x", "hdfs://a/x", "hdfs://a/y", "viewfs://view/x", "/local"]
    )
    assert "mapreduce.job.hdfs-servers=${fs.defaultFS},hdfs://a/,hdfs://b:8020/" in commands[0]


def test_disables_output_compression_despite_user_jobconf(run_hadoop_job):
    _, commands = run_hadoop_job(jobconf={(name := "mapreduce.output.fileoutputformat.compress"): "true"})
    assert all(f"{name}=false" in command and f"{name}=true" not in command for command in commands)


@pytest.mark.parametrize(
    "line",
    [
        "Requested resource=<memory:2048, vCores:1>, maximum allowed allocation=<memory:1536, vCores:4>, please note",
        "requested memory > max configured, requestedMemory=2048, maxMemory=1536",
        "reduceResourceRequest: <memory:2048, vCores:1> maxContainerCapability:<memory:1536, vCores:4>",
    ],
)
def test_rejected_container_size_error_includes_memory_flags(run_hadoop_job, line):
    with pytest.raises(JobError, match=r"limit of 1,536 MB(.|\n)*-D yarn.app.mapreduce.am.resource.mb=1536 "):
        run_hadoop_job([line, "Streaming Command Failed!"], status=5)


def test_path_with_colon_is_not_streamed():
    paths = ["s3://b/T00:00:00.csv", "gs://b/at=0:0/t.csv", "hdfs://name:8020/a/t.csv", "hdfs:///t.csv"]
    assert [bool(UNSTREAMABLE_PATH_PATTERN.search(path)) for path in paths] == [True, True, False, False]


def test_stops_client_when_runner_closes(run_hadoop_job):
    runner, _ = run_hadoop_job()
    assert not runner.platform.client._idle_jvms
