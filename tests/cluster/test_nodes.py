"""Jobs under NodeManager memory limits and node failures."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mrkmeans.drivers.runners.sizing import MB, JobSize, build_step_jobconfs

pytestmark = [pytest.mark.hadoop, pytest.mark.full]
DAEMON = Path(__file__).parents[2] / "cluster/daemon"


def run_streaming_job(cluster, tmp_path, jobconf, mapper, reducer="NONE"):
    """Run a job on one input line, with the Python source `mapper`. Return the client's standard error."""
    (script := tmp_path / "mapper.py").write_text(mapper)
    cluster.run_fs("-put", "-", f"/{tmp_path.name}.in", stdin=b"line\n")
    command = [
        "hadoop",
        "jar",
        os.environ["HADOOP_STREAMING_JAR"],
        *(f"-D{name}={value}" for name, value in jobconf.items()),
    ]
    command += ["-input", f"/{tmp_path.name}.in", "-output", f"/{tmp_path.name}.out"]
    command += ["-mapper", f"{sys.executable} {script}", "-reducer", reducer]
    return subprocess.run(command, capture_output=True, text=True, timeout=900).stderr


@pytest.mark.parametrize(
    ("memory_type", "allocation"),
    [("PHYSICAL", "b'x' * 600 * 2**20"), ("VIRTUAL", "mmap.mmap(-1, 2600 * 2**20)")],
    ids=["physical", "virtual"],
)
def test_container_over_memory_limit_is_killed(cluster, tmp_path, memory_type, allocation):
    jobconf = {
        **build_step_jobconfs(JobSize(1), 2, 1, False)[0],
        "mapreduce.job.maps": 1,
        "mapreduce.map.maxattempts": 1,
    }
    jobconf["mapreduce.map.memory.mb"] = 512
    run_streaming_job(cluster, tmp_path, jobconf, f"import mmap, time\nbuffer = {allocation}\ntime.sleep(60)")
    assert f"beyond the '{memory_type}' memory limit" in cluster.read_master_log(cluster.list_jobs()[-1])


def test_last_reducer_jvm_handles_shuffle_of_five_times_its_heap(cluster, tmp_path):
    job_size = JobSize(2**40, 10**9, 64, 16, shuffled_row_count=2**24, max_in_memory_rows=2**21)
    jobconf = {**build_step_jobconfs(job_size, 1000, 2, False)[1], "mapreduce.reduce.maxattempts": 1}
    mapper = f"import sys\nsys.stdout.buffer.writelines([b'means\\t' + b'x' * {MB} + b'\\n'] * 2000)"
    output = run_streaming_job(cluster, tmp_path, jobconf, mapper, "wc -l")
    assert "completed successfully" in output, output
    assert cluster.run_fs("-cat", f"/{tmp_path.name}.out/part-*").split() == ["2000"]


def test_node_manager_killed_mid_job_does_not_change_result(cluster, make_blobs, tmp_path):
    np.savetxt(table := tmp_path / "t.csv", make_blobs(20_000), "%.4f", ",")
    fit_arguments = ["fit", table, "-k", 5, "--init", "k-means++", "--sample-rows", 2000, "--max-rounds", 1]
    job_count = len(cluster.list_jobs())
    driver = cluster.start_command(*fit_arguments, "-o", tmp_path / "hadoop", *cluster.options, "--splits", 3)

    def find_mapper_node_without_master():
        """Return a job with reducers, and the log path of a node that runs its mapper but not its ApplicationMaster."""
        for job_id in cluster.list_jobs()[job_count + 1 :]:
            if re.search(r"Number of reduces for job \S+ = [1-9]", cluster.read_master_log(job_id)):
                for log_path in cluster.directory.glob("logs/nodemanager-*.log"):
                    running_containers = re.findall(
                        rf"container{job_id[3:]}_01_(\d+) transitioned from \w+ to RUNN", log_path.read_text()
                    )
                    if running_containers and "000001" not in running_containers:
                        return job_id, log_path
        assert driver.poll() is None

    job_id, log_path = cluster.wait_until(find_mapper_node_without_master)
    os.kill(int(log_path.with_suffix(".pid").read_text()), signal.SIGKILL)
    try:
        cluster.wait_until(lambda: "as it is now LOST" in (cluster.directory / "logs/resourcemanager.log").read_text())
    finally:  # later tests need two nodes
        subprocess.run(["setsid", "--fork", DAEMON, log_path.stem], check=True)
    cluster.wait_for_command(driver)
    cluster.run_command(*fit_arguments, "-o", tmp_path / "inline")

    assert re.search(r"on unusable node|released on a \*lost\* node", cluster.read_master_log(job_id))
    for name in "labels.csv", "centers.csv":
        assert (tmp_path / "hadoop" / name).read_bytes() == (tmp_path / "inline" / name).read_bytes()
