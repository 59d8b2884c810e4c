"""`-r emr`: runs jobs on Amazon EMR, with one cluster for the duration of the run."""

import contextlib
import functools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mrkmeans.drivers.runners.base import Runner
from mrkmeans.drivers.runners.cluster import ClusterPlatform, ClusterRunner
from mrkmeans.drivers.runners.mrjob_internals import create_launcher_class
from mrkmeans.drivers.runners.signals import defer_interrupts
from mrkmeans.drivers.runners.sizing import JobSize
from mrkmeans.errors import JobError, UserError
from mrkmeans.options.run import RunOptions

try:
    import boto3
except ImportError:
    raise UserError('-r emr needs boto3. In the mrkmeans checkout, run: pip install ".[emr]"') from None

from mrkmeans.storage.s3 import AWS_ERRORS, S3Storage, get_aws_error_code, translate_aws_errors

logger = logging.getLogger(__name__)

EMR_DEFAULT_OPTIONS = {
    "image_version": "7.14.0",
    "applications": ["Hadoop"],
    "iam_service_role": "EMR_DefaultRole_V2",
    "iam_instance_profile": "EMR_EC2_DefaultRole",
    # The service role's policy lets EMR access only resources with this tag.
    "tags": {"for-use-with-amazon-emr-managed-policies": "true"},
    "label": "mrkmeans",
    "instance_type": "m5.xlarge",
    "num_core_instances": 2,
    # EMR terminates the cluster after this idle timeout, even if the driver was killed.
    "max_mins_idle": 15,
    # A failed step must neither terminate a shared cluster nor cancel other users' steps.
    "emr_action_on_failure": "CONTINUE",
    # mrjob would wait ten minutes after every step for its logs, and five seconds for S3.
    "read_logs": False,
    "cloud_fs_sync_secs": 0,
    # Each poll makes up to three requests, and EMR throttles them.
    "check_cluster_every": 3,
    "jobconf": {
        # Tasks write blocks and labels to their attempt directory. Hadoop's committer moves them to the output
        # directory, and EMR's committer would not. With algorithm version 2, the tasks move them in parallel.
        "mapred.output.committer.class": "org.apache.hadoop.mapred.FileOutputCommitter",
        "mapreduce.fileoutputcommitter.algorithm.version": 2,
    },
}
# Instance types with Arm processors: a1, and those with a `g` after the generation, such as m7g and c6gn.
GRAVITON_INSTANCE_PATTERN = re.compile(r"a1\.|[a-z]+\d+g")
ACTIVE_CLUSTER_STATES = ("STARTING", "BOOTSTRAPPING", "RUNNING", "WAITING")
# Work file paths appear in URI lists and globs, where other characters are special.
SAFE_S3_DIRECTORY_PATTERN = re.compile(r"s3://[\w./=+@-]+", re.ASCII)


class EmrPlatform(ClusterPlatform):
    service_errors = AWS_ERRORS

    def __init__(self, options: RunOptions) -> None:
        with translate_aws_errors():
            self._default_options = {**EMR_DEFAULT_OPTIONS, "region": boto3.Session().region_name or "us-east-1"}
        super().__init__(options, self._default_options)
        self._launcher_options = {**(options.runner_options or {}), "bootstrap_mrjob": False, "pool_clusters": False}

    @functools.cached_property
    def storage(self) -> S3Storage:
        with translate_aws_errors():
            return S3Storage(self._create_offline_launcher().fs.s3.make_s3_client())

    @functools.cached_property
    def settings_launcher(self) -> Any:
        """A launcher that runs no job, for its options and clients. Creating it may send requests to AWS."""
        self._create_offline_launcher()  # rejects invalid options
        with translate_aws_errors():
            return self.launcher_class(**self._launcher_options)

    @functools.cached_property
    def emr_client(self) -> Any:
        return self.settings_launcher.make_emr_client()

    def get_job_root(self, work_directory: Path, run_id: str) -> str:
        return f"{self.settings_launcher.options['cloud_tmp_dir']}mrkmeans-{run_id}"

    def get_conda_platform(self) -> str:
        options = self.settings_launcher.options
        if cluster_id := options["cluster_id"]:
            cluster = self.emr_client.describe_cluster(ClusterId=cluster_id)["Cluster"]
            if cluster.get("InstanceCollectionType") == "INSTANCE_FLEET":
                nodes = self.emr_client.list_instance_fleets(ClusterId=cluster_id)["InstanceFleets"]
            else:
                nodes = self.emr_client.list_instance_groups(ClusterId=cluster_id)["InstanceGroups"]
        else:
            nodes = options["instance_fleets"] or options["instance_groups"]
            nodes = nodes or [{"InstanceType": options["core_instance_type"] or options["instance_type"]}]
        # The primary node runs tasks only if it is the only node.
        workers = [node for node in nodes if "MASTER" not in node.values()] or nodes
        node = workers[0]
        instance = (node.get("InstanceTypeConfigs") or node.get("InstanceTypeSpecifications") or [node])[0]
        return "linux-aarch64" if GRAVITON_INSTANCE_PATTERN.match(instance["InstanceType"]) else "linux-64"

    def upload_runtime(self, path: Path, sha256: str, work_directory: str) -> str:
        uri = f"{self.settings_launcher.options['cloud_tmp_dir']}runtimes/{sha256}.tar.gz"
        self.storage.put_verified(path, uri, sha256)
        return uri

    def check_uri(self, uri: str) -> None:
        if not uri.startswith("s3://"):
            raise UserError(f"-r emr supports only local paths and s3:// URIs, not {uri}.")

    @contextlib.contextmanager
    def open_runner(self, work_directory: Path, run_id: str, input_bytes: int) -> Iterator[Runner]:
        options = self.settings_launcher.options
        with translate_aws_errors(self.get_job_root(work_directory, run_id)):
            cluster_id = options["cluster_id"]
            if cluster_id and (state := self.get_cluster_state(cluster_id)) not in ACTIVE_CLUSTER_STATES:
                raise UserError(
                    f"Cluster {cluster_id} is {state} in {options['region']}. "
                    "Check --cluster-id and --region, or omit --cluster-id to start one."
                )
            self.settings_launcher.fs.s3.mkdir(self.get_job_root(work_directory, run_id))  # creates a missing bucket
        with contextlib.closing(EmrRunner(self, work_directory, run_id, input_bytes)) as runner:
            yield runner

    def describe_launch(self) -> str:
        options = self._create_offline_launcher().options
        if options["cluster_id"]:
            return f"\nSteps would be added to cluster {options['cluster_id']}, which would remain running."
        launcher = self._create_offline_launcher()
        try:
            request = json.dumps(launcher.build_launch_request(), indent=2)
        finally:
            launcher.cleanup(["LOCAL_TMP"])
        commands = "".join(f"\n  {command}" for command in launcher.options["bootstrap"]) or " none"
        return f"\nOne cluster would be started in {options['region']}:\n{request}\nBootstrap:{commands}"

    def get_cluster_state(self, cluster_id: str) -> str:
        try:
            return self.emr_client.describe_cluster(ClusterId=cluster_id)["Cluster"]["Status"]["State"]
        except AWS_ERRORS as error:
            if get_aws_error_code(error) != "InvalidRequestException":
                raise
            return "unknown"

    def create_cluster_launcher(self, directory_options: dict[str, str]) -> Any:
        """Return a launcher that is configured to start a cluster."""
        return self.launcher_class(**{**self._launcher_options, **directory_options})

    def _create_offline_launcher(self) -> Any:
        """Return a launcher that needs no credentials: a placeholder replaces the bucket that mrjob would look up."""
        launcher_class = create_launcher_class(
            "emr", {**self._default_options, "cloud_tmp_dir": "s3://mrjob-BUCKET/tmp/"}
        )
        try:
            launcher = launcher_class(**self._launcher_options)
        except ValueError as error:
            raise UserError(f"{error}. Check mrjob's options and mrjob.conf.") from None
        if not SAFE_S3_DIRECTORY_PATTERN.fullmatch(directory := launcher.options["cloud_tmp_dir"]):
            raise UserError(f"Hadoop cannot use --cloud-tmp-dir {directory}. Use only letters, digits and . _ - /.")
        return launcher


class EmrRunner(ClusterRunner):
    platform: EmrPlatform

    def __init__(self, platform: EmrPlatform, work_directory: Path, run_id: str, input_bytes: int) -> None:
        super().__init__(platform, work_directory, run_id, input_bytes)
        # The id of the cluster that this run started, so that a driver that resumes the run can reuse the cluster.
        self._cluster_id_path = work_directory / "cluster"
        self._owned_cluster_id = self._cluster_id_path.read_text() if self._cluster_id_path.exists() else None

    def close(self) -> None:
        """Terminate the cluster if this run started it."""
        if not self._owned_cluster_id:
            return
        cluster_id, self._owned_cluster_id = self._owned_cluster_id, None
        logger.info("Terminating cluster %s", cluster_id)
        try:
            with defer_interrupts():
                self.platform.emr_client.terminate_job_flows(JobFlowIds=[cluster_id])
        except AWS_ERRORS as error:  # raising would mask the run's result or error
            region = self.platform.settings_launcher.options["region"]
            command = f"aws emr terminate-clusters --region {region} --cluster-ids {cluster_id}"
            logger.warning("Cluster %s may still be running (%s). To terminate it: %s", cluster_id, error, command)
        else:
            self._cluster_id_path.unlink(missing_ok=True)

    def _build_launcher_options(
        self, job_class: Any, job_size: JobSize, base_options: dict[str, Any]
    ) -> dict[str, Any]:
        options = self.platform.settings_launcher.options
        # mrjob's uploads go under `job_root`, and are removed with it. The cluster's logs are kept.
        directory_options = {"cloud_tmp_dir": f"{self.job_root}/", "cloud_log_dir": options["cloud_log_dir"]}
        required_options = {
            **super()._build_launcher_options(job_class, job_size, base_options),
            **directory_options,
            "pool_clusters": False,
        }
        return {**required_options, "cluster_id": options["cluster_id"] or self._ensure_cluster(directory_options)}

    def _ensure_cluster(self, directory_options: dict[str, str]) -> str:
        """Return the id of this run's cluster. Start one for the first job, and again after an idle timeout."""
        if self._owned_cluster_id and self.platform.get_cluster_state(self._owned_cluster_id) in ACTIVE_CLUSTER_STATES:
            return self._owned_cluster_id
        launcher = self.platform.create_cluster_launcher(directory_options)
        try:
            launcher.make_persistent_cluster()
        except AWS_ERRORS as error:
            raise JobError(f"EMR did not start a cluster: {error}\nSee docs/clusters.md for account setup.") from None
        finally:  # an interrupt may arrive after the cluster is created
            self._owned_cluster_id = launcher.launched_cluster_id
            launcher.cleanup(["LOCAL_TMP"])
        self._cluster_id_path.write_text(launcher.launched_cluster_id)
        logger.info("Started cluster %s, which takes several minutes to become ready", launcher.launched_cluster_id)
        return launcher.launched_cluster_id


PLATFORM = EmrPlatform
