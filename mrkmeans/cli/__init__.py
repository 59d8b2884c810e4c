"""The command line's entry point: process setup, and conversion of exceptions to a message and an exit status."""

import gc
import importlib.machinery
import importlib.util
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from mrkmeans import terminal
from mrkmeans.errors import RESUME_HINT, BusyError, JobError, UserError, create_io_error
lazy from mrkmeans.cli.arguments import parse_arguments
lazy from mrkmeans.cli.dispatch import dispatch_command
lazy from mrkmeans.core.methods.registry import METHODS

# Appended to the message after Ctrl-C: how to get a result without further rounds.
EARLY_STOP_HINTS = {
    "fit": " Add --max-time 0 to label the rows with the current centers.",
    "sweep": " Add --max-time 0 to score the current centers.",
}


def main() -> NoReturn:
    _preload_distutils()
    # Each worker thread computes its own small matrix products, so BLAS needs no thread pool.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Handle these signals as KeyboardInterrupt, so that a cluster started by this run is terminated.
    for name in "SIGTERM", "SIGHUP":
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    # Imports and arrays create no reference cycles, and garbage collection takes 10% of a small run.
    gc.set_threshold(100_000)
    terminal.initialize_streams()
    status = run_command(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def _preload_distutils() -> None:
    """Import the `distutils` that mrjob needs from sys.path.

    If setuptools is installed, its import hook would load its bundled copy, which takes longer than a small fit.
    """
    if (spec := importlib.machinery.PathFinder.find_spec("distutils")) and spec.loader:
        sys.modules["distutils"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["distutils"])


def run_command(arguments: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    with terminal.capture_argparse_output():
        parsed_arguments = parse_arguments(arguments)
    handler = terminal.ProgressHandler()
    log_levels = {"mrkmeans": logging.WARNING if parsed_arguments.quiet else logging.INFO}
    log_levels["mrjob"] = logging.INFO if parsed_arguments.verbose else logging.CRITICAL
    for name, level in log_levels.items():
        logging.getLogger(name).setLevel(level)
        logging.getLogger(name).addHandler(handler)
    try:
        result = dispatch_command(parsed_arguments)
    except BusyError as error:
        status, message = 4, str(error)
    except UserError as error:
        status, message = 2, str(error)
    except JobError as error:
        status, message = 1, f"{error}\n{RESUME_HINT}"
    except OSError as error:
        status, message = 2, str(create_io_error(error, parsed_arguments.output))
    except MemoryError:
        status, message = 1, "out of memory. Lower --sample-rows and --frontier-rows."
    except KeyboardInterrupt:
        status, message = 130, f"interrupted. {RESUME_HINT}{_get_early_stop_hint(parsed_arguments)}"
    else:
        status = terminal.print_result(
            result.to_json(parsed_arguments.command) if parsed_arguments.json else result.to_text()
        )
        return status or (3 if parsed_arguments.fail_on_drift and result.has_drift else 0)
    finally:
        for name in log_levels:
            logging.getLogger(name).removeHandler(handler)
    terminal.print_error(f"mrkmeans: {message}")
    return status


def _get_early_stop_hint(parsed_arguments: Any) -> str:
    return (
        ""
        if "--max-time" in METHODS[vars(parsed_arguments).get("method", "means")].unsupported_options
        else EARLY_STOP_HINTS.get(parsed_arguments.command, "")
    )
