import sys

import pytest

from mrkmeans.jobs import base
from mrkmeans.jobs.label import LabelJob

# A mock `hadoop fs` that, like the object store connectors, puts files only in an existing directory.
MOCK_HADOOP_SCRIPT = """
import os, shutil, sys
_, _, command, _, *names, target = [argument for argument in sys.argv if argument != "-d"]
directory = os.path.join(os.environ["STORE"], target.partition("://")[2])
if command == "-mkdir":
    os.makedirs(directory)
for name in names:
    shutil.copyfile(name, directory + name)
"""


@pytest.mark.parametrize("scheme", ["gs", "s3a", "abfss", "hdfs"])
def test_side_files_are_uploaded_to_store_without_implicit_directories(scheme, tmp_path, monkeypatch):
    if scheme == "hdfs":  # the directory exists, so a redundant -mkdir fails this test
        (tmp_path / "store/attempt").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STORE", str(tmp_path))
    monkeypatch.setenv("mapreduce_task_output_dir", f"{scheme}://store/attempt")
    monkeypatch.setattr(base, "get_node_hadoop_command", lambda: [sys.executable, "-c", MOCK_HADOOP_SCRIPT])
    with LabelJob([]).open_side_output_directory() as directory:
        (directory / "blocks-0").write_text("rows")
    assert (tmp_path / "store/attempt/blocks-0").read_text() == "rows"
