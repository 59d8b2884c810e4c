"""End-to-end tests of `-r emr`, from the command line to the label files."""

import contextlib
import io
import json
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import pytest

from mrkmeans.drivers.runners import runtime
from tests.emr.streaming import StepFailedError, write_script

SERVICE_ROLE_TAG = {"Key": "for-use-with-amazon-emr-managed-policies", "Value": "true"}


def build_fit_arguments(inline_fit, output, *extra_arguments):
    return ["fit", inline_fit.table, "-k", "3", "-o", output, "-r", "emr", *extra_arguments]


def build_predict_arguments(inline_fit, output, *extra_arguments):
    """Return the arguments of the shortest run, which has two steps."""
    return ["predict", inline_fit.output, inline_fit.table, "-o", output, "-r", "emr", *extra_arguments]


def read_label_parts(aws, output):
    lines = [line for uri in aws.s3.list_uris(f"{output}/labels/") for line in aws.s3.read(uri).decode().splitlines()]
    return sorted(line for line in lines if line[0].isdigit())


def sort_label_lines(text):
    return sorted(text.splitlines()[1:])


def run_and_signal_driver(aws, arguments, signal_number, step_index):
    """Run a driver, send it `signal_number` while it waits for step `step_index`, and return its exit status."""

    def send_signal(job):
        if len(aws.jobs) < step_index:
            return True
        for _ in range(3):  # Python ignores an interrupt raised in a finalizer, so retry as a user would
            driver.send_signal(signal_number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.wait(8)
        return False

    aws.before_step = send_signal
    # A shell starts background commands with SIGINT ignored, and child processes inherit that disposition.
    program = "import signal, mrkmeans.cli; signal.signal(2, signal.default_int_handler); mrkmeans.cli.main()"
    driver = subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)])
    try:
        return driver.wait(60)
    finally:
        driver.kill()
        aws.before_step = lambda job: True


def parse_launch_request(stdout):
    return json.loads(stdout[stdout.index("{") : stdout.index("\nBootstrap:")])


def test_split_text_on_s3_writes_label_parts_that_match_inline_run(aws, run_cli, inline_fit, tmp_path):
    source, output = 's3://data/my "in"/it\'s $HOME.csv', "s3://data/it's $OUT here"
    aws.s3.write(source, inline_fit.table.read_bytes())
    options = ["-k", "3", "--sample-rows", "200", "--keep", "y's $HOME"]
    run_cli("fit", inline_fit.table, *options, "-o", tmp_path / "inline")
    run_cli("fit", source, *options, "-o", output, "-r", "emr", "--splits", "2")

    assert read_label_parts(aws, output) == sort_label_lines((tmp_path / "inline/labels.csv").read_text())
    assert aws.s3.read(f"{output}/centers.csv") == (tmp_path / "inline/centers.csv").read_bytes()
    assert len(aws.s3.list_uris(f"{output}/labels/labels-")) > 1
    assert aws.jobs[0].options["-input"] == [source] and aws.jobs[0].map_count == 2
    assert max(job.reducer_count for job in aws.jobs) == 2
    assert aws.cluster_states == ["TERMINATED"] and not aws.work_files


def test_uploads_local_input_once_and_starts_one_cluster_with_defaults_and_short_sleeps(
    aws, run_cli, inline_fit, tmp_path, monkeypatch
):
    sleep_durations, input_uris, scripts = [], set(), []

    def record_sleep(seconds):
        sleep_durations.append(seconds)
        time.sleep(min(seconds, 0.15))

    def record_uploads(job):
        input_uris.update(uri for uri in aws.work_files if aws.s3.read(uri) == inline_fit.table.read_bytes())
        for action in aws.requests[0]["BootstrapActions"]:
            scripts.append(aws.s3.read(action["ScriptBootstrapAction"]["Path"]).decode())

    monkeypatch.setattr("mrjob.emr.time", types.SimpleNamespace(sleep=record_sleep, time=time.time))
    aws.before_step = record_uploads
    run_cli(*build_fit_arguments(inline_fit, tmp_path / "out", "--no-conf"))

    assert (tmp_path / "out/labels.csv").read_text() == inline_fit.labels
    assert len(input_uris) == 1 and max(sleep_durations) <= 3
    (request,) = aws.requests
    assert request["ReleaseLabel"].startswith("emr-7.")
    assert (request["ServiceRole"], request["JobFlowRole"]) == ("EMR_DefaultRole_V2", "EMR_EC2_DefaultRole")
    assert request["Tags"] == [SERVICE_ROLE_TAG] and request["AutoTerminationPolicy"] == {"IdleTimeout": 900}
    # The idle timeout script for private subnets. Never execute it: it would shut down the test host.
    assert "yarn application -list" in scripts[0] and "shutdown -h now" in scripts[0]
    assert request["BootstrapActions"][0]["ScriptBootstrapAction"]["Args"] == ["1200"]
    assert aws.cluster_states == ["TERMINATED"] and not aws.work_files
    assert not (tmp_path / "out/.mrkmeans-work").exists()


def test_predict_reads_model_and_parquet_from_s3_on_user_cluster(aws, run_cli, inline_fit):
    table = pyarrow.csv.read_csv(inline_fit.table)
    for name, part in ('a "1" $x', table[:250]), ("b's [2]", table[250:]):
        pyarrow.parquet.write_table(part, file := io.BytesIO())
        aws.s3.write(f"s3://data/new rows/{name}.parquet", file.getvalue())
    aws.s3.write("s3://data/new rows/_SUCCESS", b"")
    aws.s3.write("s3://data/my model/model.json", (inline_fit.output / "model.json").read_bytes())
    options = ["-r", "emr", "--cluster-id", aws.start_user_cluster()]
    run_cli("predict", "s3://data/my model", "s3://data/new rows/", "-o", "s3://data/out", *options)

    assert read_label_parts(aws, "s3://data/out") == sort_label_lines(inline_fit.labels)
    assert aws.cluster_states == ["RUNNING"] and not aws.work_files


def test_tasks_create_directory_for_side_files(aws, run_cli, inline_fit, tmp_path):
    run_cli(*build_predict_arguments(inline_fit, tmp_path / "out", "--cmdenv", "DIRECTORIES_MUST_EXIST=1"))
    assert (tmp_path / "out/labels.csv").read_text() == inline_fit.labels


@pytest.mark.parametrize("is_user_cluster", [False, True])
def test_task_failure_reports_stderr_and_terminates_only_owned_cluster(
    aws, run_cli, inline_fit, tmp_path, is_user_cluster
):
    write_script(tmp_path / "prefix/bin/python3", f"{sys.executable} -c 'raise RuntimeError(6 * 7)'")
    runtime.write_archive(tmp_path / "prefix", archive := tmp_path / "runtime", runtime.get_default_platform())
    extra_arguments = ["--cluster-id", aws.start_user_cluster()] if is_user_cluster else []
    result = run_cli(
        *build_fit_arguments(inline_fit, tmp_path / "out", "--runtime", archive, *extra_arguments), status=1
    )

    assert "RuntimeError: 42" in result.stderr
    assert aws.cluster_states == ["RUNNING" if is_user_cluster else "TERMINATED"]
    assert [action["Name"] for action in aws.requests[0].get("BootstrapActions", ())] == ["idle timeout"] * (
        not is_user_cluster
    )


def test_cluster_failure_reports_emr_status_and_log_uri(aws, run_cli, inline_fit, tmp_path):
    def fail_step(job):
        (cluster,) = aws.clusters.values()
        cluster.state, cluster.last_state_change_reason = "TERMINATED_WITH_ERRORS", "bootstrap action 1 failed"
        raise StepFailedError("Job terminated")

    aws.before_step = fail_step
    result = run_cli(*build_fit_arguments(inline_fit, tmp_path / "out", "--cloud-tmp-dir", "s3://data/tmp"), status=1)
    assert "Job terminated" in result.stderr and "bootstrap action 1 failed" in result.stderr
    assert "s3://data/tmp/logs/j-" in result.stderr


@pytest.mark.parametrize("is_user_cluster", [False, True])
def test_sigint_cancels_step_and_terminates_only_owned_cluster(aws, inline_fit, tmp_path, is_user_cluster):
    extra_arguments = ["--cluster-id", aws.start_user_cluster()] if is_user_cluster else []
    assert (
        run_and_signal_driver(
            aws, build_fit_arguments(inline_fit, tmp_path / "out", *extra_arguments), signal.SIGINT, step_index=0
        )
        == 130
    )
    assert aws.cluster_states == ["RUNNING" if is_user_cluster else "TERMINATED"]
    assert aws.canceled_step_ids == [step.id for cluster in aws.clusters.values() for step in cluster.steps]


@pytest.mark.parametrize("request_name", ["AddJobFlowSteps", "RunJobFlow"])
def test_signal_during_emr_request_releases_created_resources(
    aws, run_cli, inline_fit, tmp_path, monkeypatch, request_name
):
    from botocore.client import BaseClient

    def call_and_interrupt(client, name, arguments, make_api_call=BaseClient._make_api_call):
        response = make_api_call(client, name, arguments)
        if name == request_name:
            signal.raise_signal(signal.SIGINT)
        return response

    monkeypatch.setattr(BaseClient, "_make_api_call", call_and_interrupt)
    monkeypatch.setattr(aws, "_run_step", lambda step: None)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run_cli(*build_fit_arguments(inline_fit, tmp_path / "out"), status=130)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert aws.cluster_states == ["TERMINATED"] and len(aws.canceled_step_ids) == (request_name == "AddJobFlowSteps")


def test_resumed_run_reuses_cluster_of_killed_driver(aws, run_cli, inline_fit, tmp_path):
    arguments = build_fit_arguments(inline_fit, tmp_path / "out")
    assert run_and_signal_driver(aws, arguments, signal.SIGKILL, step_index=2) == -signal.SIGKILL
    assert aws.cluster_states == ["RUNNING"]
    run_cli(*arguments)

    assert (tmp_path / "out/labels.csv").read_text() == inline_fit.labels
    assert sum("pack.py" in job.options["-mapper"][0] for job in aws.jobs) == 1
    assert aws.cluster_states == ["TERMINATED"] and not aws.work_files


def test_replaces_cluster_terminated_by_idle_timeout(aws, run_cli, inline_fit, tmp_path):
    arguments = build_predict_arguments(inline_fit, "s3://data/out")
    run_and_signal_driver(aws, arguments, signal.SIGKILL, step_index=1)
    aws.emr.terminate_job_flows(JobFlowIds=list(aws.clusters))
    run_cli(*arguments)

    assert read_label_parts(aws, "s3://data/out") == sort_label_lines(inline_fit.labels)
    assert len(aws.jobs) == 2 and aws.cluster_states == ["TERMINATED"] * 2 and not aws.work_files


def test_reports_termination_failure_and_original_error(aws, run_cli, inline_fit, tmp_path):
    def fail_step(job):
        aws.emr.set_termination_protection(JobFlowIds=list(aws.clusters), TerminationProtected=True)
        raise StepFailedError("step error")

    aws.before_step = fail_step
    result = run_cli(*build_fit_arguments(inline_fit, tmp_path / "out", "-q"), status=1)
    assert "aws emr terminate-clusters" in result.stderr and "step error" in result.stderr


def test_rejects_terminated_user_cluster_before_upload(aws, run_cli, inline_fit, tmp_path):
    aws.emr.terminate_job_flows(JobFlowIds=[cluster_id := aws.start_user_cluster()])
    result = run_cli(*build_fit_arguments(inline_fit, tmp_path / "out", "--cluster-id", cluster_id), status=2)
    assert f"{cluster_id} is TERMINATED" in result.stderr and aws.buckets == ["data"]


def test_many_long_input_paths_fit_step_limit(aws, run_cli, inline_fit):
    for index in range(40):
        aws.s3.write(f"s3://data/in/{'long' * 70}-{index}.csv", b"x,y\n1,2\n3,4\n")

    def fail_step(job):  # the mock has already checked the step's length
        raise StepFailedError("step was submitted")

    aws.before_step = fail_step
    result = run_cli("fit", "s3://data/in", "-k", "2", "-o", "s3://data/out", "-r", "emr", "--splits", "40", status=1)
    assert "step was submitted" in result.stderr


def test_rejects_step_that_exceeds_character_limit(aws, run_cli, inline_fit, tmp_path):
    result = run_cli(*build_fit_arguments(inline_fit, tmp_path / "out", "-D", "padding=" + "x" * 10_000), status=1)
    assert "10,240" in result.stderr and aws.cluster_states == ["TERMINATED"]


def test_dry_run_needs_no_credentials_and_creates_nothing(aws, run_cli, inline_fit, tmp_path, monkeypatch):
    remove_credentials(monkeypatch)
    stdout = run_cli(*build_fit_arguments(inline_fit, tmp_path / "out", "--dry-run")).stdout
    assert parse_launch_request(stdout)["Tags"] == [SERVICE_ROLE_TAG] and "Bootstrap: none" in stdout
    assert (
        "j-USER"
        in run_cli(*build_fit_arguments(inline_fit, "s3://data/o", "--dry-run", "--cluster-id", "j-USER")).stdout
    )
    assert not aws.clusters and aws.buckets == ["data"] and not (tmp_path / "out").exists()


def test_mrjob_conf_overrides_defaults_and_flags_override_both(run_cli, inline_fit, tmp_path):
    settings = {
        "release_label": "emr-7.9.0",
        "num_core_instances": 5,
        "instance_type": "c5.2xlarge",
        "max_mins_idle": 60,
        "region": "eu-west-1",
        "tags": {"team": "maps"},
        "bootstrap": ["echo first"],
    }
    (conf_path := tmp_path / "mrjob.conf").write_text(json.dumps({"runners": {"emr": settings}}))
    stdout = run_cli(
        *build_fit_arguments(inline_fit, tmp_path / "out", "--dry-run", "-c", conf_path, "--num-core-instances", "7")
    ).stdout
    request = parse_launch_request(stdout)
    core_group = request["Instances"]["InstanceGroups"][1]
    assert (request["ReleaseLabel"], core_group["InstanceType"], core_group["InstanceCount"]) == (
        "emr-7.9.0",
        "c5.2xlarge",
        7,
    )
    assert request["AutoTerminationPolicy"] == {"IdleTimeout": 3600}
    assert request["BootstrapActions"][-1]["ScriptBootstrapAction"]["Args"] == ["3900"]
    assert request["Tags"] == [SERVICE_ROLE_TAG, {"Key": "team", "Value": "maps"}] and "eu-west-1" in stdout
    assert "echo first" in stdout


def test_accepts_example_mrjob_conf(run_cli, inline_fit, tmp_path):
    conf_path = Path(__file__).parents[2] / "mrjob.conf.example"
    request = parse_launch_request(
        run_cli(*build_fit_arguments(inline_fit, tmp_path / "out", "--dry-run", "-c", conf_path)).stdout
    )
    assert request["Instances"]["Ec2SubnetId"].startswith("subnet-")


def remove_credentials(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)


def assert_rejected(aws, run_cli, inline_fit, tmp_path, command, message):
    placeholders = {"TABLE": inline_fit.table, "OUT": tmp_path / "out"}
    result = run_cli(*(placeholders.get(argument, argument) for argument in command.split()), "-r", "emr", status=2)
    assert message in result.stderr and result.stderr.count("\n") == 1 and not aws.clusters


@pytest.mark.parametrize(
    "command",
    [
        "fit TABLE -k 3 -o OUT",
        "fit TABLE -k 3 -o OUT --cloud-tmp-dir s3://data/tmp",
        "fit TABLE -k 3 -o s3://data/out",
        "fit s3://data/in.csv -k 3 -o OUT",
        "predict s3://data/model TABLE -o OUT",
    ],
)
def test_missing_credentials_give_one_line_error(aws, run_cli, inline_fit, tmp_path, monkeypatch, command):
    remove_credentials(monkeypatch)
    assert_rejected(aws, run_cli, inline_fit, tmp_path, command, "No AWS credentials")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit s3://absent/in.csv -k 3 -o OUT", "s3://absent/in.csv: no such bucket"),
        ("fit TABLE -k 3 -o s3://absent/out", "no such bucket"),
        ("predict s3://absent/model TABLE -o OUT", "no such bucket"),
        ("fit s3:///in.csv -k 3 -o OUT", "no such bucket"),
        ("fit s3://data/in.csv -k 3 -o OUT", "no such file"),
        ("fit hdfs:///in.csv -k 3 -o OUT", "local paths and s3://"),
        ("fit TABLE -k 3 -o OUT --cloud-tmp-dir local", "Invalid S3 URI"),
        ("fit TABLE -k 3 -o OUT --cloud-tmp-dir s3://data/a,b", "--cloud-tmp-dir"),
    ],
)
def test_invalid_uri_gives_one_line_error(aws, run_cli, inline_fit, tmp_path, command, message):
    assert_rejected(aws, run_cli, inline_fit, tmp_path, command, message)


def test_starting_cluster_leaves_no_local_files(aws, run_cli, tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    run_cli("pack", "data/iris.csv", "-o", tmp_path / "packed", "-r", "emr")
    assert aws.clusters and not list(temporary_directory.glob("mrkmeans.*"))
