"""The loop that all iterative methods share: run rounds until convergence or a limit."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from mrkmeans.core.iteration.monitor import IterationMonitor, use_monitor
from mrkmeans.core.methods.method import RoundResult
from mrkmeans.terminal import log_progress

logger = logging.getLogger(__name__)

# Two sums of the same errors, added in different orders, differ by less than this fraction.
ERROR_ROUNDING_TOLERANCE = 1e-12


class RoundState(Protocol):
    @property
    def round_result(self) -> RoundResult | None: ...


class DeadlineExceededError(Exception):
    """Raised instead of starting a round after the deadline. It ends the loop."""


@dataclasses.dataclass(frozen=True)
class Deadline:
    """The `--max-time` limit. A round that has a checkpoint is loaded even after the deadline."""

    start_time: float = 0.0  # from `time.monotonic`
    timeout_seconds: float | None = None

    @property
    def is_expired(self) -> bool:
        return self.timeout_seconds is not None and time.monotonic() - self.start_time >= self.timeout_seconds

    def raise_if_expired(self) -> None:
        if self.is_expired:
            raise DeadlineExceededError

    def limit_inner_loops(self, tol: float) -> AbstractContextManager[None]:
        """Return a context in which this deadline and `tol` also stop seeding and the iterations in Reduce #2."""
        timeout = math.inf if self.timeout_seconds is None else self.timeout_seconds
        return use_monitor(IterationMonitor(tol, time.time() + timeout - (time.monotonic() - self.start_time)))


NO_DEADLINE = Deadline()


def run_rounds[M: RoundState](
    state: M,
    run_round: Callable[[M, Deadline], M],
    tol: float = 0.0,
    max_rounds: float = math.inf,
    deadline: Deadline = NO_DEADLINE,
) -> Iterator[M]:
    """Yield the state after each round. `run_round` runs an mrjob job, or the same phases in memory.

    The first round ignores `deadline`, because the centers have no statistics before it.
    """
    round_count, previous_error = 0, math.inf
    while round_count < max_rounds:
        try:
            state = run_round(state, deadline if round_count else NO_DEADLINE)
        except DeadlineExceededError:
            log_progress(logger, f"Reached --max-time after {round_count} round(s)")
            return
        round_count += 1
        assert state.round_result
        error = state.round_result.objective
        log_progress(logger, f"Round {round_count}: {_format_progress(state.round_result, previous_error)}")
        yield state
        # An unchanged error does not satisfy `tol`: the round may have tested an extrapolation or found candidates.
        if state.round_result.is_converged or (
            tol and ERROR_ROUNDING_TOLERANCE * error < abs(previous_error - error) < tol * error
        ):
            return
        previous_error = error


def _format_progress(round_result: RoundResult, previous_error: float) -> str:
    parts = [f"k = {len(round_result.sizes):,}", f"error {round_result.objective:.10g}"]
    if 0 < previous_error < math.inf and round_result.objective <= previous_error:
        parts.append(f"decreased {100 * (1 - round_result.objective / previous_error):.2g}%")
    if round_result.reassigned_count is not None:
        parts.append(f"{round_result.reassigned_count:,} rows reassigned")
    return ", ".join(parts)
