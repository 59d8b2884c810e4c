import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mrkmeans.drivers.runners import sizing


def run_as_task(directory, program, **environment):
    """Run `program` through task.sh and return its stdout. Like Hadoop Streaming, export the jobconf."""
    (jobconf,) = sizing.build_step_jobconfs(sizing.JobSize(1), 1, 1, False)
    environment.update({re.sub(r"\W", "_", name): str(value) for name, value in jobconf.items()})
    command = ["sh", Path(sizing.__file__).with_name("task.sh"), sys.executable, "-c", program]
    environment["PATH"] = os.defpath
    return subprocess.run(command, cwd=directory, env=environment, stdout=subprocess.PIPE, check=True, text=True).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_task_reserves_less_than_800_mb_of_address_space(tmp_path):
    program = "import pyarrow as pa; array = pa.array(range(10**5)); print(open('/proc/self/status').read())"
    assert int(re.search(r"VmSize:\s*(\d+) kB", run_as_task(tmp_path, program))[1]) < 800 * 1024


def test_child_jvm_inherits_site_options_but_overrides_heap(tmp_path):
    program = "import json, os; print(json.dumps(os.environ['HADOOP_CLIENT_OPTS'].split()))"
    options = json.loads(run_as_task(tmp_path, program, HADOOP_CLIENT_OPTS="-Dsite=1 -Xmx8g"))
    assert options[:3] == ["-Dsite=1", "-Xmx8g", "-Xmx256m"]  # Java uses the last -Xmx
    assert "-XX:CompressedClassSpaceSize=64m" in options
