"""moto's S3 and EMR on loopback, and a thread that runs the steps. No bootstrap script is ever executed."""

import json
import logging
import os
import threading
import types

import numpy as np
import pytest

from mrkmeans.cli import run_command
from mrkmeans.drivers.runners import runtime
from tests.emr.streaming import S3Client, StepFailedError, StreamingJob, create_node_commands, write_stub_runtime

REGION = "us-east-1"


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    """Start moto and yield its URL. The user's AWS configuration is hidden before boto3 is used."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith(("AWS_", "BOTO_", "MOTO_", "MRJOB_")) or name.upper().endswith("_PROXY"):
                patch.delenv(name)
        for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG":
            patch.setenv(name, os.devnull)
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
            patch.setenv(name, "fake")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", REGION)
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        yield os.environ["AWS_ENDPOINT_URL"]
        server.stop()


class MockAws:
    """One test's mock AWS account. `before_step` is called with each job, and may return False to leave it pending."""

    def __init__(self, directory):
        import boto3
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.emr.models import emr_backends
        from moto.s3.models import s3_backends

        self.emr, self.s3 = boto3.client("emr"), S3Client(boto3.client("s3"))
        for client in self.emr, self.s3.client:
            assert client.meta.endpoint_url.startswith("http://127.0.0.1:")
        s3_backends.reset()
        self.clusters = emr_backends[DEFAULT_ACCOUNT_ID][REGION].clusters
        self.clusters.clear()
        self.s3.client.create_bucket(Bucket="data")
        self.requests, self.jobs, self.errors, self.canceled_step_ids = [], [], [], []
        self.before_step = lambda job: True
        self.stop_event = threading.Event()
        self._directory, self._command_directory = directory, create_node_commands(directory / "bin")

    @property
    def cluster_states(self):
        return [cluster.state for cluster in self.clusters.values()]

    @property
    def buckets(self):
        return [bucket["Name"] for bucket in self.s3.client.list_buckets()["Buckets"]]

    @property
    def work_files(self):
        return [
            uri
            for bucket in self.buckets
            for uri in self.s3.list_uris(f"s3://{bucket}/tmp/")
            if "/tmp/runtimes/" not in uri
        ]

    def start_user_cluster(self, instance_type="m5.xlarge"):
        instances = {"MasterInstanceType": instance_type, "InstanceCount": 1, "KeepJobFlowAliveWhenNoSteps": True}
        software = {"ReleaseLabel": "emr-7.14.0", "Applications": [{"Name": "Hadoop"}]}
        return self.emr.run_job_flow(Name="user-cluster", Instances=instances, **software)["JobFlowId"]

    def serve_steps(self):
        seen_step_ids = set()
        while not self.stop_event.wait(0.01):
            for step in [step for cluster in list(self.clusters.values()) for step in cluster.steps]:
                if step.id not in seen_step_ids:
                    seen_step_ids.add(step.id)
                    self._run_step(step)

    def _run_step(self, step):
        try:
            assert (step.jar, step.action_on_failure) == ("command-runner.jar", "CONTINUE")
            assert len(step.jar) + sum(map(len, step.args)) <= 10_240
            job = StreamingJob(step.args, self.s3, self._directory / step.id, self._command_directory)
            if self.before_step(job) is not False:
                self.jobs.append(job)
                job.run()
                step.state = "COMPLETED"
        except Exception as error:
            if not isinstance(error, StepFailedError):
                self.errors.append(error)
            step.last_state_change_reason, step.state = str(error), "FAILED"


@pytest.fixture
def aws(endpoint, tmp_path, monkeypatch):
    from moto.emr.responses import ElasticMapReduceResponse

    conf_path = tmp_path / "mrjob.conf"
    conf_path.write_text(json.dumps({"runners": {"emr": {"check_cluster_every": 0.15}}}))
    monkeypatch.setenv("MRJOB_CONF", str(conf_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_stub_runtime(tmp_path / "stub-runtime", runtime.get_cache_path("linux-64"))
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    account, run_job_flow = MockAws(tmp_path), ElasticMapReduceResponse.run_job_flow

    def record_request(response):  # moto stores only part of the request
        account.requests.append(json.loads(response.body))
        return run_job_flow(response)

    def cancel_steps(response):  # moto does not implement CancelSteps
        account.canceled_step_ids += json.loads(response.body)["StepIds"]
        return "{}"

    monkeypatch.setattr(ElasticMapReduceResponse, "run_job_flow", record_request)
    monkeypatch.setattr(ElasticMapReduceResponse, "cancel_steps", cancel_steps, raising=False)
    thread = threading.Thread(target=account.serve_steps)
    thread.start()
    yield account
    account.stop_event.set()
    thread.join()
    assert not account.errors


@pytest.fixture
def run_cli(aws, capsys):
    def run_cli(*arguments, status=0):
        capsys.readouterr()
        exit_status = run_command(list(map(str, arguments)))
        stdout, stderr = capsys.readouterr()
        assert exit_status == status, stderr
        return types.SimpleNamespace(stdout=stdout, stderr=stderr)

    return run_cli


@pytest.fixture(scope="module")
def inline_fit(tmp_path_factory):
    """An input file with three Gaussian clusters, and the inline runner's result for it."""
    directory, rng = tmp_path_factory.mktemp("inline"), np.random.default_rng(0)
    points = rng.normal(size=(600, 2)) + 12 * rng.integers(3, size=(600, 1))
    table = directory / "points.csv"
    table.write_text("x,y's $HOME\n" + "".join(f"{x:.3f},{y:.3f}\n" for x, y in points))
    assert run_command(["fit", str(table), "-k", "3", "-o", str(directory / "out"), "--no-conf", "-q"]) == 0
    return types.SimpleNamespace(
        table=table, output=directory / "out", labels=(directory / "out/labels.csv").read_text()
    )
