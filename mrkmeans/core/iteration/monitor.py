"""The stopping limits and progress reports of long inner loops: seeding, and the iterations in Reduce #2.

The monitor is context-local instead of part of the state, because a resumed run may have other limits.
"""

import contextlib
import contextvars
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator

logger = logging.getLogger(__name__)

PROGRESS_INTERVAL_SECONDS = 5.0


@dataclasses.dataclass
class IterationMonitor:
    tol: float = 0.0
    stop_time: float = math.inf  # from `time.time`, which unlike `time.monotonic` is comparable between hosts
    set_status: Callable[[str], None] = lambda _: None  # receives each progress message, besides the logger
    last_report_time: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def remaining_seconds(self) -> float:
        return self.stop_time - time.time()

    def report_progress(self, message: str) -> None:
        """Report `message`, unless the previous report is more recent than PROGRESS_INTERVAL_SECONDS."""
        if time.monotonic() - self.last_report_time >= PROGRESS_INTERVAL_SECONDS:
            self.last_report_time = time.monotonic()
            logger.info("%s", message)
            self.set_status(message)


_current_monitor: contextvars.ContextVar[IterationMonitor | None] = contextvars.ContextVar("monitor", default=None)


def get_monitor() -> IterationMonitor:
    return _current_monitor.get() or IterationMonitor()


def is_time_expired() -> bool:
    return get_monitor().remaining_seconds <= 0


@contextlib.contextmanager
def use_monitor(monitor: IterationMonitor) -> Iterator[None]:
    with _current_monitor.set(monitor):
        yield
