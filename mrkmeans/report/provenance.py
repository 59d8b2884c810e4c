"""The provenance of a result: its inputs, options, timings and jobs. model.json and --json store it as `run`."""

import datetime
import re
import time
from collections.abc import Sequence
from typing import Any

import mrkmeans
from mrkmeans.drivers.session import RunContext
from mrkmeans.options.declaration import get_option_declarations
from mrkmeans.options.fit import FitOptions
from mrkmeans.options.read import ReadOptions
from mrkmeans.options.request import Request
from mrkmeans.options.run import RunOptions
from mrkmeans.report.json_fields import to_json_value
from mrkmeans.storage.files import InputFile

# The maximum number of input paths that are recorded.
MAX_RECORDED_INPUTS = 100
# Matches the userinfo between `//` and `@`. A secret key may contain slashes, so after a colon they do not end the
# match, except in an HDFS URI, where a colon starts the port.
_CREDENTIALS_PATTERN = re.compile(r"(?<=://)(?:(?<!hdfs://)[^/:@]*:.*|[^/]*)@")
# Matches a query of the form `?name=value`, as in a signed URL. A `?` alone is a glob wildcard.
_QUERY_PATTERN = re.compile(r"\?[\w.-]+=.*")


class Provenance:
    def __init__(self, request: Request, run: RunContext) -> None:
        """Start tracking `run`.

        Call this as soon as the run exists, so that its jobs are saved with each checkpoint.
        """
        self._request, self._run = request, run
        run.checkpoints.history.track_launches(run.runner.launches)

    def to_json_fields(self) -> dict[str, Any]:
        """Return the provenance of the run so far."""
        request, run_input, history = self._request, self._run.run_input, self._run.checkpoints.history
        # mrjob's options are omitted, because -D and --cmdenv often contain credentials.
        names = [
            *get_option_declarations(FitOptions),
            *get_option_declarations(ReadOptions),
            *get_option_declarations(RunOptions),
            "labels",
        ]
        # A packed table's stored read options override those of the request.
        effective_options = {**request.options, **vars(run_input.read_options)}
        options = {name: effective_options[name] for name in names if name in request.options}
        options = {name: redact_uri(value) if isinstance(value, str) else value for name, value in options.items()}
        return {
            "version": mrkmeans.__version__,
            "finished": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - request.start_time, 3),
            "inputs": build_input_json_fields(request.inputs, run_input.used_files),
            "options": to_json_value({**options, "runner": self._run.runner.platform.name}),
            "stages": history.stage_seconds,
            "jobs": history.jobs,
        }


def build_input_json_fields(input_paths: Sequence[str], files: Sequence[InputFile]) -> dict[str, Any]:
    return {
        "given": list(map(redact_uri, input_paths[:MAX_RECORDED_INPUTS])),
        "count": len(files),
        "bytes": sum(file.size for file in files),
        "files": [{"path": redact_uri(file.path), "bytes": file.size} for file in files[:MAX_RECORDED_INPUTS]],
    }


def redact_uri(path: str) -> str:
    """Return a URI without its user, password and query. Any other `path` is returned unchanged."""
    if "://" not in path:
        return path
    # Both are matched in the original: a query may contain `@`, and a password may contain `?name=`.
    credentials, without_query = _CREDENTIALS_PATTERN.search(path), _QUERY_PATTERN.sub("", path)
    return without_query[: credentials.start()] + without_query[credentials.end() :] if credentials else without_query
