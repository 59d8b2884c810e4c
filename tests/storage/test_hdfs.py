"""Tests that need no Hadoop. The tests in tests/cluster run the jar itself."""

import zipfile
from pathlib import Path

import pytest

from mrkmeans.drivers.runners.hadoop_client import SUBMITTER_JAR
from mrkmeans.errors import JobError
from mrkmeans.storage import hdfs
from mrkmeans.storage.files import InputFile


@pytest.mark.parametrize(
    "path", [Path(hdfs.__file__).with_name(hdfs.RANGE_SERVER_JAR), SUBMITTER_JAR], ids=lambda path: path.name
)
def test_jar_matches_its_source_and_targets_java_8(path):
    name = path.stem.title()
    with zipfile.ZipFile(path) as jar:
        assert jar.read(f"{name}.java") == path.with_name(f"{name}.java").read_bytes(), "run cluster/build-jar"
        assert jar.read(f"{name}.class")[6:8] == (52).to_bytes(2, "big")


@pytest.mark.parametrize("stdout", ["", "Welcome\\nranges\\n"], ids=["at startup", "during a request"])
def test_jvm_exit_reports_stderr_and_stores_read_error(stdout):
    client = hdfs.RangeClient(["sh", "-c", f"printf '{stdout}'; printf 'No memory\\n\\tat a.b\\n' >&2; exit 3"])
    with pytest.raises(JobError, match=r"status 3\.\nNo memory$"):
        client.open(InputFile("hdfs:///t", 10, "")).read(1)
    with pytest.raises(JobError):
        client.raise_read_error()
    client.close()
