"""Every use of mrjob's private API, each with its reason. mrjob is pinned to 0.7.4, its last release."""

import argparse
import contextlib
import functools
import glob
import importlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from mrjob.conf import combine_dicts, combine_jobconfs
from mrjob.options import _RUNNER_OPTS, _add_runner_args

from mrkmeans.drivers.runners.hadoop_client import (
    HadoopClient,
    describe_job_failure,
    parse_application_id,
    parse_job_progress,
)
from mrkmeans.drivers.runners.signals import defer_interrupts
from mrkmeans.errors import JobError
from mrkmeans.storage.local import create_private_directory
from mrkmeans.terminal import ProgressMeter, ReadProgressMonitor
lazy from mrkmeans.storage.s3 import AWS_ERRORS

logger = logging.getLogger(__name__)
# Without a handler, Python would print mrjob's warnings from inside the estimator.
logging.getLogger("mrjob").addHandler(logging.NullHandler())

# mrjob has no public list of its options.
MRJOB_OPTION_NAMES = tuple(_RUNNER_OPTS)
# Only the driver reads a job's output, and on S3 it has no Hadoop to decompress it. So this overrides the user's -D.
UNCOMPRESSED_OUTPUT_JOBCONF = {"mapreduce.output.fileoutputformat.compress": "false"}
CACHE_ARCHIVES_PROPERTY = "mapreduce.job.cache.archives"


def parse_runner_arguments(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Return mrjob's runner options as keyword arguments, and the remaining `arguments`."""
    parser = argparse.ArgumentParser("mrkmeans", "see mrkmeans --help", add_help=False, allow_abbrev=False)
    _add_runner_args(parser)  # mrjob's public API parses these only as part of a job's command line
    parser.add_argument("-c", "--conf-path", dest="conf_paths", action="append")
    parser.add_argument("--no-conf", dest="conf_paths", action="store_const", const=[])
    options, remaining_arguments = parser.parse_known_args(arguments)
    specified_options = {name: value for name, value in vars(options).items() if value not in (None, [])}
    return {**specified_options, "conf_paths": options.conf_paths}, remaining_arguments


def get_mrjob_flags(name: str) -> list[str]:
    """Return the command-line flags of the mrjob option `name`."""
    return [flag for flags, _ in _RUNNER_OPTS[name]["switches"] for flag in flags]


def create_launcher_class(name: str, defaults: Mapping[str, Any] | None = None) -> Any:
    """Return mrjob's runner class for `name`, with its mixin and with `defaults` that mrjob.conf may override."""
    mixin, class_name = LAUNCHER_CLASSES[name]
    base_class = getattr(importlib.import_module(f"mrjob.{name}"), class_name)
    return type(class_name, (mixin, base_class), {"defaults": dict(defaults or {})})


class _LauncherMixin:
    """The base of the classes below, each of which is mixed into one of mrjob's runner classes."""

    defaults: dict[str, Any]
    title = ""  # the job's display name
    _opts: dict[str, Any]
    _num_steps: Callable[[], int]

    @property
    def options(self) -> dict[str, Any]:
        """mrjob's options, once the defaults, mrjob.conf and the command line have been combined."""
        return self._opts

    def get_application_ids(self) -> list[str]:
        """Return the cluster's id for each submitted step."""
        return []

    def format_step_title(self, step_num: int) -> str:
        step_count = self._num_steps()
        return f"{self.title}, step {step_num + 1} of {step_count}" if step_count > 1 else self.title

    @classmethod
    def _default_opts(cls) -> dict[str, Any]:
        # Keyword arguments would override the user's mrjob.conf.
        return combine_dicts(super()._default_opts(), cls.defaults)  # type: ignore[misc]


class _SimulatedMixin(_LauncherMixin):
    _input_paths: list[str]
    _output_dir_for_step: Callable[[int], str]

    def __init__(self, split_count: int, scratch_directory: Path, reads_blocks: bool, **options: Any) -> None:
        self.split_count, self.reads_blocks = split_count, reads_blocks
        self._progress_monitor: ReadProgressMonitor | None = None
        super().__init__(**options)
        self._opts["local_tmp_dir"] = str(scratch_directory)  # mrjob would expand `$` in a keyword argument

    def _run_mappers_and_combiners(self, step_num: int, map_splits: list[Any]) -> None:
        # mrjob reports no progress. In a pass over blocks, the first step's mappers take nearly all the time.
        self._progress_monitor = (
            ReadProgressMonitor(self.title, len(map_splits)) if self.reads_blocks and not step_num else None
        )
        with self._progress_monitor.show_progress() if self._progress_monitor else contextlib.nullcontext():
            super()._run_mappers_and_combiners(step_num, map_splits)  # type: ignore[misc]
        self._progress_monitor = None

    def _run_task_func(self, task_type: str, *args: Any, **kwargs: Any) -> Callable[[], None]:
        # mrjob returns a functools.partial, whose first argument is called with the task's open files.
        task = super()._run_task_func(task_type, *args, **kwargs)  # type: ignore[misc]
        if not (monitor := self._progress_monitor) or task_type != "mapper":
            return task

        def invoke_task(stdin: BinaryIO, *task_arguments: Any) -> None:
            monitor.input_files.append(stdin)
            task.args[0](stdin, *task_arguments)

        return functools.partial(task.func, invoke_task, *task.args[1:])

    def _input_paths_for_step(self, step_num: int) -> list[str]:
        # mrjob treats directory names as globs, so `results[1]` would match nothing.
        if not step_num:
            return self._input_paths
        return sorted(glob.glob(os.path.join(glob.escape(self._output_dir_for_step(step_num - 1)), "part-*")))

    def _pick_mapper_split_size(self, input_paths: list[str], step_num: int) -> int:
        # mrjob creates two tasks per core. Each has a startup cost, so fewer tasks with threads are faster.
        return sum(map(os.path.getsize, input_paths)) // (1 if step_num else self.split_count) + 1

    def _num_reducers(self, step_num: int) -> float:
        return min(self.split_count, 3) / 2  # mrjob doubles the returned value


class _InlineMixin(_SimulatedMixin):
    _mrjob_cls: Any
    _args_for_task: Callable[[int, str], list[str]]

    def _invoke_task_func(self, task_type: str, step_num: int, task_num: int) -> Callable[..., None]:
        # mrjob would replace the process's working directory, environment and streams while the task runs.
        if not hasattr(self._mrjob_cls, "task_directory"):  # jobs/textbook.py is a plain MRJob, which needs that
            return super()._invoke_task_func(task_type, step_num, task_num)  # type: ignore[misc]

        def invoke_task(stdin: BinaryIO, stdout: BinaryIO, stderr: BinaryIO, directory: str, environment: Any) -> None:
            job = self._mrjob_cls(self._args_for_task(step_num, task_type)).sandbox(stdin, stdout, stderr)
            job.task_directory, job.task_environment = Path(directory), environment
            job.execute()

        return invoke_task


class _LocalMixin(_SimulatedMixin):
    _get_local_tmp_dir: Callable[[], str]

    def __init__(self, archive: Path, **options: Any) -> None:
        super().__init__(**options)
        # The upload_files option would read `#` and `$` in the path as syntax.
        self._working_dir_mgr.add("file", str(archive), archive.name)  # type: ignore[attr-defined]

    def _run_multiple(self, funcs: Iterable[Callable[[], None]], num_processes: int | None = None) -> None:
        # mrjob's forked pool would outlive a killed driver and hold its lock. Each thread only waits for a task.
        with ThreadPoolExecutor(self._opts["num_cores"] or os.process_cpu_count()) as pool:
            list(pool.map(lambda func: func(), funcs))

    def read_task_errors(self) -> list[str]:
        return [path.read_text(errors="replace") for path in Path(self._get_local_tmp_dir()).rglob("stderr")]


class _ClusterMixin(_LauncherMixin):
    def __init__(
        self,
        wrapper: Sequence[str] = (),
        step_jobconfs: Sequence[dict[str, Any]] = (),
        cache_archive: str = "",
        **options: Any,
    ):
        """Prefix each task's command with `wrapper`, and apply `step_jobconfs`, Hadoop's settings for each step.

        `cache_archive` is the `URI#NAME` of an archive for the distributed cache.
        """
        self.wrapper_command, self.step_jobconfs, self.cache_archive = wrapper, step_jobconfs, cache_archive
        super().__init__(**options)

    def _jobconf_for_step(self, step_num: int) -> dict[str, Any]:
        # Sizes differ by step, and the user's -D must override them. A step's `jobconf` would override -D instead.
        default_jobconf = self.step_jobconfs[step_num] if self.step_jobconfs else {}
        user_jobconf = super()._jobconf_for_step(step_num)  # type: ignore[misc]
        name_jobconf = {"mapreduce.job.name": f"mrkmeans {self.format_step_title(step_num)}"}
        # Not mrjob's upload_archives: `-archives` copies an archive from S3 to each job's staging directory on HDFS,
        # and the nodes would then unpack it again for every job.
        archives = ",".join(filter(None, [user_jobconf.get(CACHE_ARCHIVES_PROPERTY), self.cache_archive]))
        return combine_jobconfs(
            name_jobconf,
            default_jobconf,
            user_jobconf,
            UNCOMPRESSED_OUTPUT_JOBCONF,
            {CACHE_ARCHIVES_PROPERTY: archives} if archives else {},
        )

    def _step_input_uris(self, step_num: int) -> list[str]:
        # mrjob passes a step the previous step's entire output directory, which may also contain labels.
        uris = super()._step_input_uris(step_num)  # type: ignore[misc]
        return [f"{uri.rstrip('/')}/part-*" for uri in uris] if step_num else uris

    def _script_args_for_step(self, *args: Any, **kwargs: Any) -> list[str]:
        # This wrapper encloses mrjob's, so that it also captures a failure of the user's --setup.
        return [*self.wrapper_command, *super()._script_args_for_step(*args, **kwargs)]  # type: ignore[misc]

    def get_hadoop_version(self) -> str:
        # Querying the version would cost a JVM or a request per job. mrjob needs it only for Hadoop 1's option names.
        return "3.0.0"

    def _get_local_tmp_dir(self) -> str:
        # mrjob creates it world-readable under /tmp, and copies the job's files there.
        return str(create_private_directory(Path(super()._get_local_tmp_dir())))  # type: ignore[misc]


class _HadoopMixin(_ClusterMixin):
    _log_interpretations: list[Any]  # one for each started step

    def __init__(self, client: HadoopClient | None = None, **options: Any) -> None:
        """Submit jobs through `client`. Without one, the launcher can only look up options."""
        self._client: Any = client
        self._application_ids: list[str] = []
        super().__init__(**options)

    def get_application_ids(self) -> list[str]:
        return self._application_ids

    def _run_hadoop(self, arguments: list[str], env: dict[str, str], record_callback: Any) -> tuple[int, Any]:
        # mrjob starts a JVM for each step. It forks, which is unsafe in a multithreaded process, discards the client's
        # output, and leaves the job running after an interrupt.
        jobconf_flags = [f"-D{name}={value}" for name, value in self._opts["jobconf"].items() if value is not None]
        hadoop_command = self.get_hadoop_bin()  # type: ignore[attr-defined]
        step_num = len(self._log_interpretations) - 1
        has_reducer = "reducer" in self._get_step(step_num)  # type: ignore[attr-defined]

        def handle_line(line: str) -> None:
            if application_id := parse_application_id(line):
                self._application_ids.append(application_id)
                meter.set_application_id(application_id)
            elif (fraction := parse_job_progress(line, has_reducer)) is not None:
                meter.show_progress(fraction)

        with contextlib.closing(ProgressMeter(self.format_step_title(step_num))) as meter:
            streaming_arguments = arguments[len(hadoop_command) + 2 :]  # after `hadoop jar STREAMING_JAR`
            status, self._client_output_lines = self._client.run_job(
                streaming_arguments, [*hadoop_command, "job", *jobconf_flags], handle_line
            )
        return status, {}

    def describe_failure(self) -> str:
        return describe_job_failure(self._client_output_lines)

    def _wd_mirror(self) -> None:
        # mrjob would start a JVM to upload each file. Given local paths, `hadoop jar` uploads them itself.
        return None

    def _upload_local_files(self) -> None:
        pass

    def _file_arg_hash_paths(self, *args: Any, **kwargs: Any) -> list[str]:
        return list(map(self._to_file_uri, super()._file_arg_hash_paths(*args, **kwargs)))  # type: ignore[misc]

    def _archive_arg_hash_paths(self, *args: Any, **kwargs: Any) -> list[str]:
        return list(map(self._to_file_uri, super()._archive_arg_hash_paths(*args, **kwargs)))  # type: ignore[misc]

    def _to_file_uri(self, hash_path: str) -> str:
        """Return `hash_path` with the URI of a symlink, since `-files` fails on a space or `#` even if quoted."""
        path, _, name = hash_path.rpartition("#")
        if "://" in path:
            return hash_path
        link = Path(self._get_local_tmp_dir(), "links", name)
        if not link.exists():
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(os.path.abspath(path))
        return f"{link.as_uri()}#{name}"


class _EmrMixin(_ClusterMixin):
    # EMR's limits on the total length of a step's strings, and on a cluster's idle timeout.
    MAX_STEP_CHARACTERS = 10_240
    IDLE_TIMEOUT_RANGE_SECONDS = (60, 7 * 24 * 3600)
    # mrjob's idle script waits this much longer than EMR, whose auto-termination is not reported as an error.
    IDLE_SCRIPT_DELAY_SECONDS = 300

    launched_cluster_id: str | None = None  # the cluster that this runner started
    _cluster_id: str
    _step_ids: list[str]
    _describe_cluster: Callable[[], dict[str, Any]]
    make_emr_client: Callable[[], Any]

    def get_application_ids(self) -> list[str]:
        return self._step_ids

    def _run(self) -> None:
        # mrjob leaves its steps running after an interrupt.
        try:
            super()._run()  # type: ignore[misc]
        except KeyboardInterrupt, SystemExit:
            if self._step_ids:
                self._cancel_steps()
            raise

    def _wait_for_step_to_complete(self, step_id: str, step_num: int = 0) -> None:
        # mrjob can report progress only through an SSH tunnel, so only the step's id is logged.
        logger.info("%s is %s", self.format_step_title(step_num), step_id)
        super()._wait_for_step_to_complete(step_id, step_num)  # type: ignore[misc]

    def _cancel_steps(self) -> None:
        with defer_interrupts():
            try:
                self.make_emr_client().cancel_steps(ClusterId=self._cluster_id, StepIds=self._step_ids)
            except AWS_ERRORS as error:
                step_flags = f"--cluster-id {self._cluster_id} --step-ids {' '.join(self._step_ids)}"
                command = f"aws emr cancel-steps --region {self._opts['region']} {step_flags}"
                logger.warning("A step may still be running (%s). To cancel it: %s", error, command)

    def _add_steps_to_cluster(self, steps: list[dict[str, Any]]) -> None:
        # An interrupt during the request would lose the ids of steps that EMR has accepted.
        with defer_interrupts():
            super()._add_steps_to_cluster(steps)  # type: ignore[misc]

    def _create_cluster(self, persistent: bool = False) -> str:
        # An interrupt during the request would lose the id of a cluster that EMR has started.
        with defer_interrupts():
            return super()._create_cluster(persistent)  # type: ignore[misc]

    def _add_tags(self, tags: dict[str, str], cluster_id: str) -> None:
        # mrjob calls this immediately after the launch, which is the first point at which the cluster id is available.
        self.launched_cluster_id = cluster_id

    def _cluster_kwargs(self, persistent: bool = False) -> dict[str, Any]:
        request = super()._cluster_kwargs(persistent)  # type: ignore[misc]
        # The service role needs its tag at creation, and mrjob tags afterwards.
        tags = {**self._opts["tags"], **{tag["Key"]: tag.get("Value") for tag in request.get("Tags", ())}}
        request["Tags"] = [{"Key": key, "Value": "" if value is None else str(value)} for key, value in tags.items()]
        # EMR's idle timeout needs a route to a public endpoint. mrjob's script, which shuts down the primary node when
        # YARN has been idle, needs no such route, so it also works in a private subnet.
        min_seconds, max_seconds = self.IDLE_TIMEOUT_RANGE_SECONDS
        idle_timeout = min(max(int(60 * self._opts["max_mins_idle"]), min_seconds), max_seconds)
        policy = request.setdefault("AutoTerminationPolicy", {"IdleTimeout": idle_timeout})
        for action in request["BootstrapActions"]:
            if action["Name"] == "idle timeout":
                script_timeout = int(policy.get("IdleTimeout", idle_timeout)) + self.IDLE_SCRIPT_DELAY_SECONDS
                action["ScriptBootstrapAction"]["Args"] = [str(script_timeout)]
        return request

    def _build_step(self, step_num: int) -> dict[str, Any]:
        # mrjob does not check the limit, and EMR's error gives no remedy.
        step = super()._build_step(step_num)  # type: ignore[misc]
        character_count = len(step["HadoopJarStep"]["Jar"]) + sum(map(len, step["HadoopJarStep"]["Args"]))
        if character_count > self.MAX_STEP_CHARACTERS:
            raise JobError(
                f"A step's arguments total {character_count:,} characters, but EMR's limit is "
                f"{self.MAX_STEP_CHARACTERS:,}. Shorten --cloud-tmp-dir, or pass fewer -D and --cmdenv options."
            )
        return step

    def describe_failure(self) -> str:
        # With read_logs=False, mrjob discards EMR's failure details.
        cluster = self._describe_cluster()
        step = self.make_emr_client().describe_step(ClusterId=cluster["Id"], StepId=self._step_ids[-1])["Step"]
        lines = ["No task saved an error log."]
        for resource_type, resource in ("Step", step), ("Cluster", cluster):
            status = resource["Status"]
            reasons = [status.get("StateChangeReason", {}).get("Message"), *status.get("FailureDetails", {}).values()]
            lines.append(": ".join([f"{resource_type} {resource['Id']} is {status['State']}", *filter(None, reasons)]))
        if log_uri := cluster.get("LogUri"):
            lines.append(
                f"Cluster logs are written to {log_uri.replace('s3n://', 's3://').rstrip('/')}/{cluster['Id']}/"
            )
        return "\n".join(lines)

    def build_launch_request(self) -> dict[str, Any]:
        """Return the arguments of RunJobFlow, which mrjob does not expose without launching."""
        for role in "iam_instance_profile", "iam_service_role":  # mrjob would create a role if none is named
            self._opts[role] = self._opts[role] or "mrjob-ROLE"
        self._add_bootstrap_files_for_upload(persistent=True)  # type: ignore[attr-defined]
        return self._cluster_kwargs(persistent=True)


# For each runner name: the mixin, and the class in the module `mrjob.NAME` that it is applied to.
LAUNCHER_CLASSES = {
    "inline": (_InlineMixin, "InlineMRJobRunner"),
    "local": (_LocalMixin, "LocalMRJobRunner"),
    "hadoop": (_HadoopMixin, "HadoopJobRunner"),
    "emr": (_EmrMixin, "EMRJobRunner"),
}
