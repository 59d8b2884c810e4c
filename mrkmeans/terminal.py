"""Terminal output: results, errors and progress.

All output passes through this module, which escapes control characters and handles closed or full streams.
"""

import contextlib
import contextvars
import io
import logging
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import BinaryIO, TextIO

# Characters that a terminal interprets instead of displaying: control characters other than tab and newline, and
# the Unicode bidirectional controls.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
BAR_WIDTH = 10
# Without a terminal, progress is logged only after both of these increments since the previous message.
LOG_INTERVAL_PERCENT = 10
LOG_INTERVAL_SECONDS = 10
# A pass that ends within this interval shows no progress.
PROGRESS_POLL_SECONDS = 1.0

logger = logging.getLogger(__name__)
# Whether `log_progress` also prints. This is per thread, whereas a logger's level is process-wide.
_VERBOSE = contextvars.ContextVar("verbose", default=False)


def log_progress(logger: logging.Logger, text: str) -> None:
    """Log a progress message, and also print it inside `set_verbose_output(True)`."""
    logger.info("%s", text)
    if _VERBOSE.get():
        print(text, flush=True)


@contextlib.contextmanager
def set_verbose_output(is_enabled: bool) -> Iterator[None]:
    """Make `log_progress` print to standard output if `is_enabled`, as scikit-learn's `verbose` does."""
    token = _VERBOSE.set(is_enabled)
    try:
        yield
    finally:
        _VERBOSE.reset(token)


def print_result(text: str) -> int:
    """Print `text` to standard output. Return the exit status: 0, or 2 after reporting a write error."""
    try:
        _write_text(sys.stdout, text)
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        pass
    except OSError as error:
        print_error(f"mrkmeans: cannot write to standard output: {error.strerror}. Any output directory is complete.")
        return 2
    return 0


def print_error(text: str) -> None:
    """Print `text` to standard error. Ignore a write error: the exit status still reports the failure."""
    with contextlib.suppress(OSError):
        _write_text(sys.stderr, text)


class ProgressHandler(logging.Handler):
    """Writes log records to standard error, prefixed with the elapsed seconds."""

    def __init__(self) -> None:
        super().__init__()
        self._start_time = time.time()
        self._stream = sys.stderr  # an inline job replaces sys.stderr while it runs
        self._bar_text = ""  # the progress bar on the terminal's last line

    @property
    def is_interactive(self) -> bool:
        """Whether the stream is a terminal that can redraw a line."""
        return self._stream.isatty() and os.environ.get("TERM") != "dumb"

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            bar_text = self._bar_text
            self.draw_bar("")
            _write_text(self._stream, f"[{record.created - self._start_time:6.1f} s] {record.getMessage()}")
            self.draw_bar(bar_text)

    def draw_bar(self, bar_text: str) -> None:
        """Replace the progress bar on the last line with `bar_text`. An empty string removes the bar."""
        with self.lock, contextlib.suppress(OSError):  # type: ignore[union-attr]
            if bar_text or self._bar_text:
                width = (os.get_terminal_size(self._stream.fileno()).columns or 80) - 1  # so that it cannot wrap
                line = f"[{time.time() - self._start_time:6.1f} s] {bar_text}" if bar_text else ""
                self._stream.write(f"\r\x1b[K{_escape_text(self._stream, line)[:width]}")
                self._stream.flush()
            self._bar_text = bar_text


class ProgressMeter:
    """The progress of one job: a bar on a terminal, otherwise periodic log messages, and nothing with --quiet."""

    def __init__(self, title: str) -> None:
        self.title = title
        handlers = (*logging.getLogger("mrkmeans").handlers, *logging.root.handlers)
        bar_handlers = [
            handler for handler in handlers if isinstance(handler, ProgressHandler) and handler.is_interactive
        ]
        self._handlers = bar_handlers if logger.isEnabledFor(logging.INFO) else []
        self._logged_percent, self._logged_time = 0, time.monotonic()

    def set_application_id(self, application_id: str) -> None:
        """Add the cluster's `application_id` to the title, and log it so that it outlasts the progress bar."""
        logger.info("%s is %s", self.title, application_id)
        self.title += f" ({application_id})"
        self.show_progress(0)

    def show_progress(self, fraction: float) -> None:
        percent, filled_width, current_time = int(100 * fraction), int(BAR_WIDTH * fraction), time.monotonic()
        for handler in self._handlers:
            handler.draw_bar(f"{percent:3d}% [{'#' * filled_width:.<{BAR_WIDTH}}] {self.title}")
        if (
            not self._handlers
            and percent >= self._logged_percent + LOG_INTERVAL_PERCENT
            and current_time >= self._logged_time + LOG_INTERVAL_SECONDS
        ):
            logger.info("%s: %d%%", self.title, percent)
            self._logged_percent, self._logged_time = percent, current_time

    def close(self) -> None:
        for handler in self._handlers:
            handler.draw_bar("")


@contextlib.contextmanager
def capture_argparse_output() -> Iterator[None]:
    """Route argparse's help and error messages through this module, and omit the usage line from errors."""
    stdout, stderr = io.StringIO(), io.StringIO()
    try:
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            yield
    except SystemExit as system_exit:
        if system_exit.code:
            print_error(re.sub(r"\Ausage: .*\n( .*\n)*", "", stderr.getvalue()).rstrip("\n"))
        raise SystemExit(system_exit.code or print_result(stdout.getvalue().rstrip("\n"))) from None


def initialize_streams() -> None:
    """Open the null device for each closed standard stream, and route Python's warnings through `print_error`."""
    # Python sets a closed stream to None, and the next file opened would reuse its descriptor.
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))
    warnings.showwarning = lambda *args: print_error(warnings.formatwarning(*args[:4]).rstrip())


def _escape_text(stream: TextIO, text: str) -> str:
    """Return `text` with escapes such as `\\x1b` for control characters and those that `stream` cannot encode."""
    text = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _write_text(stream: TextIO, text: str) -> None:
    """Write the escaped `text` and a newline to `stream`, and flush it."""
    try:
        print(_escape_text(stream, text), file=stream, flush=True)
    except OSError:
        # `text` is still buffered, and would make every later flush fail: mrjob's, and Python's at exit.
        with open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), stream.fileno())
        raise


class ReadProgressMonitor:
    """Reports the progress of a local pass from the offsets of the mappers' input files.

    The driver opens each input file, which has one short line per block of rows. A task in another process shares the
    file offset, so tasks need no reporting code.
    """

    def __init__(self, title: str, task_count: int) -> None:
        self._title, self._task_count = title, task_count
        self.input_files: list[BinaryIO] = []  # of the tasks that have started

    @contextlib.contextmanager
    def show_progress(self) -> Iterator[None]:
        stop_event = threading.Event()

        def poll_progress() -> None:
            with contextlib.closing(ProgressMeter(self._title)) as meter:
                while not stop_event.wait(PROGRESS_POLL_SECONDS):
                    # Capped at 99%, because a task reads ahead of the rows that it has processed.
                    meter.show_progress(
                        min(sum(map(_get_fraction_read, self.input_files)) / max(self._task_count, 1), 0.99)
                    )

        thread = threading.Thread(target=poll_progress, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()


def _get_fraction_read(file: BinaryIO) -> float:
    try:
        return os.lseek(file.fileno(), 0, os.SEEK_CUR) / max(os.fstat(file.fileno()).st_size, 1)
    except ValueError, OSError:  # `file` is closed, so its task has finished
        return 1
