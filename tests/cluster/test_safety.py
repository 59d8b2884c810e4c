"""Private work files, interrupts, and replacing a result, on real HDFS and YARN."""

import contextlib
import itertools
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mrkmeans.errors import JobError, UserError
from mrkmeans.storage.hdfs import HdfsStorage, RangeClient
from tests.publishing import create_result_files, create_size_only_manifest, publish_result

pytestmark = pytest.mark.hadoop
full = pytest.mark.full
DATA_DIRECTORY = Path(__file__).parents[2] / "data"
# A shell starts background commands with SIGINT ignored, and child processes inherit that disposition.
DRIVER_PROGRAM_TEMPLATE = "import signal, {0} as program; signal.signal(2, signal.default_int_handler); program.main()"


def start_blocked_driver(cluster, module, *arguments):
    """Start a driver whose tasks never finish."""
    command = [
        sys.executable,
        "-c",
        DRIVER_PROGRAM_TEMPLATE.format(module),
        *arguments,
        *cluster.minimal_python_options,
        "--setup",
        "sleep 800",
    ]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def list_client_processes():
    """Return the /proc paths of the running job submission clients. Only the test cluster's processes are visible."""
    paths = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            paths += [path] * (b"submitter.jar" in path.read_bytes())
    return paths


def get_final_status(cluster, job_id):
    log = (cluster.directory / "logs/resourcemanager.log").read_text()
    return re.findall(rf"appId=application{job_id[3:]},.*finalStatus=(\w+)", log)


def run_admin_tool(tool, *arguments):
    subprocess.run(["hadoop", f"org.apache.hadoop.hdfs.tools.{tool}", *arguments], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("scenario", "signal_number", "status"),
    [
        ("fit", signal.SIGTERM, 130),
        pytest.param("schema-sample", signal.SIGINT, 130, marks=full),
        pytest.param("textbook", signal.SIGHUP, 129, marks=full),
    ],
)
def test_work_directory_is_private_and_signal_kills_job_and_client(cluster, tmp_path, scenario, signal_number, status):
    work_directory, source = f"hdfs:///work-{scenario}", DATA_DIRECTORY / "iris.csv"
    cluster.run_fs("-mkdir", work_directory)
    # A default ACL overrides the umask.
    cluster.run_fs("-setfacl", "-m", "default:user:guest:r-x,default:other::r-x", work_directory)
    if scenario == "schema-sample":
        for part in range(17):
            (tmp_path / f"part-{part}").write_text("x,y\n1,2\n")
        cluster.run_fs("-put", str(tmp_path), source := "hdfs:///seventeen")
    command = ["mrkmeans.cli", "fit", source, "-k", 3, "-o", tmp_path / "out"]
    if scenario == "textbook":
        command = ["mrkmeans.drivers.textbook", DATA_DIRECTORY / "six_points.csv", DATA_DIRECTORY / "six_start.csv"]
    job_count = len(cluster.list_jobs())
    driver = start_blocked_driver(cluster, *command, "--hadoop-tmp-dir", work_directory)
    (job_id,) = cluster.wait_until(lambda: cluster.list_jobs()[job_count:])
    # Once a task has started, YARN has localized the job's files.
    cluster.wait_until(lambda: "PipeMapRed exec" in cluster.read_master_log(job_id))

    (line,) = [line for line in cluster.run_fs("-ls", work_directory).splitlines() if work_directory in line]
    assert line.startswith("drwx------") and list_client_processes()
    driver.send_signal(signal_number)
    assert "may still be running" not in cluster.wait_for_command(driver, status)
    assert not list_client_processes()
    assert cluster.wait_until(lambda: get_final_status(cluster, job_id)) == ["KILLED"]


@full
def test_signal_during_submission_kills_job(cluster, tmp_path):
    job_count = len(cluster.list_jobs())
    driver = start_blocked_driver(
        cluster, "mrkmeans.cli", "fit", DATA_DIRECTORY / "iris.csv", "-k", 3, "-o", tmp_path / "out"
    )
    (job_id,) = cluster.wait_until(lambda: cluster.list_jobs()[job_count:])
    driver.send_signal(signal.SIGINT)
    cluster.wait_for_command(driver, 130)
    assert not list_client_processes()
    assert cluster.wait_until(lambda: get_final_status(cluster, job_id)) == ["KILLED"]


@full
def test_signal_before_submission_starts_no_job(cluster, tmp_path):
    previous_jobs = cluster.list_jobs()
    driver = start_blocked_driver(
        cluster, "mrkmeans.cli", "fit", DATA_DIRECTORY / "iris.csv", "-k", 3, "-o", tmp_path / "out"
    )
    cluster.wait_until(list_client_processes)
    driver.send_signal(signal.SIGTERM)
    assert "may still be running" not in cluster.wait_for_command(driver, 130)
    assert not list_client_processes() and cluster.list_jobs() == previous_jobs


@pytest.fixture
def publish_version(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    counter = itertools.count()

    def publish_version(output, version, storage=None):
        job_directory = f"hdfs:///jobs/{tmp_path.name}-{next(counter)}"
        publish_result(storage or HdfsStorage(["hadoop"]), output, version, job_directory, tmp_path)

    return publish_version


@pytest.fixture
def read_output_files(cluster, tmp_path_factory):
    def read_output_files(output):
        local_copy = tmp_path_factory.mktemp("copy") / "out"
        cluster.run_fs("-get", output, str(local_copy))
        files = [
            path for path in local_copy.rglob("*") if path.is_file() and path.name not in (".mrkmeans", "_SUCCESS")
        ]
        return {str(path.relative_to(local_copy)): path.read_bytes() for path in files}

    return read_output_files


def test_publishes_to_encryption_zone_and_detects_same_size_edit(cluster, publish_version, read_output_files):
    cluster.run_fs("-mkdir", "/zone")
    run_admin_tool("CryptoAdmin", "-createZone", "-keyName", "practice", "-path", "/zone")
    publish_version(output := "hdfs:///zone/out", "old")
    cluster.run_fs(
        "-put",
        "-f",
        "-",
        f"{output}/centers.csv",
        stdin=(edited_content := create_result_files("old")["centers.csv"].upper()),
    )
    with pytest.raises(UserError, match=r"centers\.csv"):
        publish_version(output, "new")
    assert read_output_files(output) == {**create_result_files("old"), "centers.csv": edited_content}


@full
def test_quota_failure_preserves_result_and_edited_part_is_detected(cluster, publish_version, read_output_files):
    publish_version(output := "hdfs:///quota", "old")
    run_admin_tool("DFSAdmin", "-setQuota", "13", "/quota")  # 9 names exist, and the staging directories need 3
    with pytest.raises(JobError, match=r"(?i)quota.*exceeded"):
        publish_version(output, "new")
    assert read_output_files(output) == create_result_files("old")
    run_admin_tool("DFSAdmin", "-clrQuota", "/quota")
    publish_version(output, "new")
    assert read_output_files(output) == create_result_files("new")

    name = "labels/labels-1.csv"
    cluster.run_fs("-put", "-f", "-", f"{output}/{name}", stdin=create_result_files("new")[name].upper())
    with pytest.raises(UserError, match=name):
        publish_version(output, "old")


@full
def test_size_only_and_partly_replaced_manifests_are_recognized(cluster, publish_version, read_output_files, tmp_path):
    (tmp_path / "old/labels").mkdir(parents=True)
    for name, content in create_result_files("old").items():
        (tmp_path / "old" / name).write_bytes(content)
    (tmp_path / "old/.mrkmeans").write_text(json.dumps(create_size_only_manifest("old")))
    cluster.run_fs("-put", str(tmp_path / "old"), output := "hdfs:///sizes")
    # Simulate a `-put -f` that was killed before its final rename.
    cluster.run_fs("-mv", f"{output}/.mrkmeans", f"{output}/.mrkmeans._COPYING_")
    publish_version(output, "new")
    assert read_output_files(output) == create_result_files("new")


@full
@pytest.mark.parametrize("failing_operation", ["delete", "rename"])
def test_interrupted_swap_preserves_new_result_and_can_be_retried(
    publish_version, read_output_files, failing_operation
):
    def run_operation_then_interrupt(operation, uri, argument="", data=b""):
        response = RangeClient.run_operation(interrupted_storage.range_client, operation, uri, argument, data)
        if operation == failing_operation and (argument or uri) == f"{output}/centers.csv":
            raise KeyboardInterrupt
        return response

    interrupted_storage = HdfsStorage(["hadoop"])
    interrupted_storage.range_client.run_operation = run_operation_then_interrupt
    publish_version(output := f"hdfs:///swap{failing_operation}", "old")
    with pytest.raises(KeyboardInterrupt):
        publish_version(output, "new", interrupted_storage)
    assert set(read_output_files(output).values()) >= set(create_result_files("new").values())
    publish_version(output, "new")
    assert read_output_files(output) == create_result_files("new")
