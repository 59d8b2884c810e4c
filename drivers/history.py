"""The duration of each stage and the launched jobs, preserved when a run is resumed."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mrkmeans.drivers.runners.base import JobLaunch


class RunHistory:
    def __init__(self, path: Path) -> None:
        """Load the history of previous attempts from `path`. No result depends on it, so a corrupt file is ignored."""
        self._path = path
        self.stage_seconds: dict[str, float] = {}  # by stage name
        self._previous_launches: list[JobLaunch] = []
        self._current_launches: Sequence[JobLaunch] = ()
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            stage_seconds, jobs = json.loads(path.read_bytes())
            launches = [JobLaunch(job["job"], job["seconds"], job["applications"], job["title"]) for job in jobs]
            self.stage_seconds, self._previous_launches = dict(stage_seconds), launches

    @property
    def jobs(self) -> list[dict[str, Any]]:
        return [
            {
                "job": launch.job_name,
                "seconds": launch.seconds,
                "applications": launch.application_ids,
                "title": launch.title,
            }
            for launch in (*self._previous_launches, *self._current_launches)
        ]

    def track_launches(self, launches: Sequence[JobLaunch]) -> None:
        """Keep a reference to `launches`, to which the runner appends as it runs jobs."""
        self._current_launches = launches
        self._write_file()

    def add_stage(self, name: str, seconds: float) -> None:
        self.stage_seconds[name] = round(seconds, 3)
        self._write_file()

    def _write_file(self) -> None:
        self._path.write_text(json.dumps([self.stage_seconds, self.jobs]))
