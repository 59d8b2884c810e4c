"""Tests on real HDFS and YARN. They run inside `cluster/run`: see `make test-hadoop`."""

import os
import re
import subprocess
import sys
import time
import venv
from pathlib import Path

import numpy as np
import pytest

TIMEOUT_SECONDS = 900  # without a NodeManager, a job would wait indefinitely


class Cluster:
    def __init__(self, minimal_python):
        self.directory = Path(os.environ["MRKMEANS_CLUSTER_DIR"])
        self.options = ["-r", "hadoop", "--no-conf"]
        self.minimal_python_options = [*self.options, "--python-bin", str(minimal_python)]

    def run_fs(self, *arguments, stdin=None):
        process = subprocess.run(["hadoop", "fs", *arguments], input=stdin, capture_output=True, check=True)
        return process.stdout.decode()

    def upload_file(self, local_path, remote_path):
        self.run_fs("-put", "-", remote_path, stdin=Path(local_path).read_bytes())

    def start_command(self, *arguments):
        command = [sys.executable, "-m", "mrkmeans", *map(str, arguments)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def wait_for_command(self, process, status=0):
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        assert process.returncode == status, stderr
        return stdout + stderr

    def run_command(self, *arguments, status=0):
        return self.wait_for_command(self.start_command(*arguments), status)

    def read_labels(self, directory):
        """Return the label parts under `directory`, merged into the single file that a local run writes."""
        header, *lines = self.run_fs("-cat", f"{directory}/labels/*").splitlines(keepends=True)
        rows = sorted((line for line in lines if line != header), key=lambda line: int(line.partition(",")[0]))
        return header + "".join(rows)

    def list_jobs(self):
        """Return the ids of all jobs submitted so far."""
        log = (self.directory / "logs/resourcemanager.log").read_text()
        return [
            f"job_{application_id}"
            for application_id in re.findall(r"Storing application with id application_(\S+)", log)
        ]

    def read_master_log(self, job_id):
        log_paths = self.directory.glob(f"logs/userlogs/*/application{job_id[3:]}/*_000001/syslog")
        return "".join(path.read_text() for path in log_paths)

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (value := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        return value


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The test cluster. `options` uses the default runtime; `minimal_python_options` uses a Python without packages."""
    directory = tmp_path_factory.mktemp("minimal-python")
    venv.create(directory, symlinks=True)
    return Cluster(directory / "bin/python")


@pytest.fixture
def make_blobs():
    def make_blobs(n, d=3, k=5, spread=3.0):
        rng = np.random.default_rng(n)
        return (rng.uniform(-spread, spread, (k, d))[rng.integers(k, size=n)] + rng.normal(size=(n, d))).round(4)

    return make_blobs
