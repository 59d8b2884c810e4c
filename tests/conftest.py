import csv
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest

from mrkmeans.cli import run_command
from mrkmeans.drivers.runners.base import Runner

MARKER_FILES = (".mrkmeans", "_SUCCESS")


def strip_run_metadata(model_bytes):
    """Return the bytes of a model file without the `run` field, which differs between identical runs."""
    return re.sub(rb',\n  "run": .*', b"", model_bytes)


class CommandOutput:
    """The exit status, standard streams and output files of a finished command."""

    def __init__(self, status, stdout, stderr, directory):
        self.status, self.stdout, self.stderr, self.directory = status, stdout, stderr, Path(directory)

    @property
    def model(self):
        return json.loads(strip_run_metadata((self.directory / "model.json").read_bytes()))

    @property
    def centers(self):
        return np.array(self.model["centers"])

    @property
    def labels(self):
        return np.array(self.read_column("cluster"), int)

    @property
    def files(self):
        contents = {path.name: path.read_bytes() for path in self.directory.iterdir() if path.name not in MARKER_FILES}
        return {
            name: strip_run_metadata(content) if name == "model.json" else content for name, content in contents.items()
        }

    def read_column(self, name, file="labels.csv"):
        with open(self.directory / file, newline="", encoding="utf-8") as csv_file:
            return [row[name] for row in csv.DictReader(csv_file)]


@pytest.fixture
def tmp_path(tmp_path_factory):
    """Like pytest's `tmp_path`, but without the test's name, which could satisfy an assertion on an error message."""
    return tmp_path_factory.mktemp("t")


@pytest.fixture
def run_cli(tmp_path, capsys):
    """A function that runs a command in this process and checks its exit `status`. `output` defaults to a new path."""
    counter = itertools.count()

    def run_cli(command, *arguments, output=None, status=0):
        output = output or tmp_path / f"output-{next(counter)}"
        extra_arguments = {"tree": [], "export": ["-o", output]}.get(command, ["-o", output, "-q", "--no-conf"])
        try:
            exit_status = run_command([command, *map(str, (*arguments, *extra_arguments))])
        except SystemExit as system_exit:
            exit_status = system_exit.code
        result = CommandOutput(exit_status, *capsys.readouterr(), output)
        assert status in (None, exit_status), result.stderr
        if exit_status in (2, 4):
            assert len(result.stderr.splitlines()) == 1 and not result.stdout, result.stderr
        return result

    return run_cli


@pytest.fixture
def write_table(tmp_path):
    """A function that writes a string verbatim, or numbers as a CSV file that round-trips exactly."""
    counter = itertools.count()

    def write_table(content, header=None, name=None):
        path = tmp_path / (name or f"table-{next(counter)}.csv")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, str):
            rows = np.array(content, float).reshape(len(content), -1).tolist()
            header = header or ",".join(f"c{j}" for j in range(len(rows[0])))
            content = "".join(f"{line}\n" for line in (header, *(",".join(map(repr, row)) for row in rows)))
        path.write_text(content, encoding="utf-8")
        return path

    return write_table


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes to the file `name` under `tmp_path`."""

    def write_file(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def executed_jobs(monkeypatch):
    """The class names of the jobs that have been run since this fixture was set up."""
    run_job, names = Runner.run_job, []
    monkeypatch.setattr(
        Runner,
        "run_job",
        lambda self, job, *args, **kwargs: names.append(job.__name__) or run_job(self, job, *args, **kwargs),
    )
    return names
