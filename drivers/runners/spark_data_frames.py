"""Spark DataFrames as the input and the output of the Python functions. Their rows never pass through the driver."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mrkmeans.drivers.runners import create_platform
from mrkmeans.errors import UserError
from mrkmeans.options.run import RunOptions
from mrkmeans.storage.uris import escape_glob, is_uri


def is_data_frame(value: object) -> bool:
    return any(base.__module__ == "pyspark.sql.dataframe" for base in type(value).__mro__)


@contextlib.contextmanager
def stage_data_frame(data_frame: Any, options: Mapping[str, Any]) -> Iterator[str]:
    """Write `data_frame` as Parquet where the executors can read it, and yield the directory, which is then removed."""
    if options.get("runner", "spark") != "spark":
        raise UserError(f"A Spark DataFrame needs runner='spark', not {options['runner']!r}.")
    platform = create_platform(RunOptions("spark", runner_options=options.get("runner_options")))
    with tempfile.TemporaryDirectory() as work_directory:
        root = platform.get_job_root(Path(work_directory), uuid.uuid4().hex[:12])
        try:
            if is_uri(root):
                platform.storage.create_private_directory(root, "")  # type: ignore[attr-defined]
            data_frame.write.parquet(f"{_to_uri(root)}/input")
            yield f"{root}/input"
        finally:
            platform.storage.remove([root])


def check_labels_location(data_frame: Any, output_directory: str) -> None:
    if not (is_uri(output_directory) or data_frame.sparkSession.sparkContext._jsc.sc().isLocal()):
        raise UserError(f"The executors cannot read labels in {output_directory}. Pass a URI as output_directory.")


def read_labels(data_frame: Any, output_directory: str) -> Any:
    """Return the Parquet labels in `output_directory`, in the session of `data_frame`."""
    name = "labels" if is_uri(output_directory.removeprefix("file://")) else "labels.parquet"
    return data_frame.sparkSession.read.parquet(f"{escape_glob(_to_uri(output_directory))}/{name}")


def _to_uri(path: str) -> str:
    return path if is_uri(path) else f"file://{os.path.abspath(path)}"
