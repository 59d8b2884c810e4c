"""Handling of SIGINT, SIGTERM and SIGHUP while a job is running on a cluster."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

INTERRUPT_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# A closing terminal or `timeout` can send one signal twice. A third signal is a request to stop immediately.
MAX_DEFERRED_SIGNALS = 2


def exit_on_signals() -> contextlib.AbstractContextManager[None]:
    """Raise SystemExit on a signal that would terminate the process immediately, so that cleanup code runs."""
    return _install_signal_handler(
        lambda signal_number, _: sys.exit(128 + signal_number), lambda handler: handler == signal.SIG_DFL
    )


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer interrupts until the block exits, for a short operation that must not be left incomplete."""
    deferred_signals: list[int] = []

    def defer_signal(signal_number: int, _: object) -> None:
        if len(deferred_signals) == MAX_DEFERRED_SIGNALS:
            raise KeyboardInterrupt
        deferred_signals.append(signal_number)

    try:
        with _install_signal_handler(defer_signal, lambda handler: handler not in (signal.SIG_IGN, None)):
            yield
    finally:
        if deferred_signals:
            signal.raise_signal(deferred_signals[0])


@contextlib.contextmanager
def _install_signal_handler(
    handler: Callable[[int, Any], None], should_replace: Callable[[Any], bool]
) -> Iterator[None]:
    """Install `handler` for each signal whose current handler satisfies `should_replace`."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only the main thread handles signals
            for signal_number in INTERRUPT_SIGNALS:
                if should_replace(signal.getsignal(signal_number)):
                    stack.callback(signal.signal, signal_number, signal.signal(signal_number, handler))
        yield
