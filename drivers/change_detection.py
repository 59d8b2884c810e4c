"""Detection of changes to input files and work files during a run.

A .npy input is memory-mapped, which needs two further measures. A write through a memory map may change neither the
size nor the timestamps, so mapped files are checksummed. And if the file is truncated, as `np.save` does before it
writes, the next read of a removed page raises SIGBUS. A handler from Python's `signal` module would never run: it waits
for the interpreter, which is blocked in the read. So the handler is installed through the C library, and exits.
"""

import contextlib
import ctypes
import os
import signal
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mrkmeans.core.kernels.parallel import map_slices
from mrkmeans.drivers.checkpoints import Checkpoints
from mrkmeans.drivers.tables.accounting import RETRY_HINT, InputChangedError, check_files_unchanged
from mrkmeans.errors import JobError, UserError
from mrkmeans.storage.files import InputFile

PAGE_WORDS = 512  # 64-bit words
PAGES_PER_SLICE = 4096
# Distinct odd multipliers make a page's sum depend on the order of its words.
CHECKSUM_MULTIPLIERS = np.arange(1, 2 * PAGE_WORDS, 2, dtype=np.uint64)
# The buffer size for a `struct sigaction`, which is only saved and restored. It is 152 bytes on Linux and 16 on macOS.
SIGACTION_BYTES = 512
# The handler may deadlock on a lock that the interrupted code holds. SIGALRM then ends the process after this timeout.
HANDLER_TIMEOUT_SECONDS = 20


def compute_file_checksum(path: str) -> list[int]:
    """Return checksums of consecutive parts of the file. This runs at about memory bandwidth."""
    data = np.memmap(path, np.uint8, "r")
    page_bytes = PAGE_WORDS * CHECKSUM_MULTIPLIERS.itemsize
    paged_bytes = len(data) // page_bytes * page_bytes
    pages = data[:paged_bytes].view(np.uint64).reshape(-1, PAGE_WORDS)

    def checksum_pages(page_slice: slice) -> int:
        return zlib.crc32(np.einsum("ij,j->i", pages[page_slice], CHECKSUM_MULTIPLIERS))

    return [*map_slices(checksum_pages, len(pages), PAGES_PER_SLICE), zlib.crc32(data[paged_bytes:])]


@contextlib.contextmanager
def handle_bus_errors(check_files: Callable[[], None]) -> Iterator[None]:
    """On SIGBUS, exit with the error that `check_files` raises. If it raises none, re-raise the signal."""
    # Signal handlers are process-wide, so runs in other threads would overwrite each other's handlers.
    if not hasattr(signal, "SIGBUS") or threading.current_thread() is not threading.main_thread():
        yield
        return
    libc, previous_action = ctypes.CDLL(None), ctypes.create_string_buffer(SIGACTION_BYTES)
    lock = threading.Lock()

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def handle_signal(signal_number: int) -> None:
        signal.alarm(HANDLER_TIMEOUT_SECONDS)
        with lock:
            try:
                check_files()
            except (UserError, JobError) as error:
                os.write(2, f"mrkmeans: {error}\n".encode(errors="backslashreplace"))
                os._exit(2 if isinstance(error, UserError) else 1)
            finally:
                libc.sigaction(signal_number, previous_action, None)
                os.kill(os.getpid(), signal_number)

    libc.sigaction(signal.SIGBUS, None, previous_action)
    libc.signal(signal.SIGBUS, handle_signal)
    try:
        yield
    finally:
        libc.sigaction(signal.SIGBUS, previous_action, None)


class ChangeDetector:
    def __init__(
        self,
        files: Sequence[InputFile],
        find_files: Callable[[], list[InputFile]],
        checkpoints: Checkpoints,
        is_local: bool,
        mapped_paths: Sequence[str],
    ) -> None:
        """Record the initial state of the input `files`, which `find_files` lists again.

        `is_local` is True if the work files are local. `mapped_paths` are the inputs that every pass memory-maps.
        """
        self._checksums = {path: compute_file_checksum(path) for path in mapped_paths}
        self._files, self._find_files, self._checkpoints, self._is_local = files, find_files, checkpoints, is_local
        self._is_checked = False

    @contextlib.contextmanager
    def detect_changes(self) -> Iterator[None]:
        """Check the files when the block exits, even with an exception.

        A file that changes during a job can cause any exception, so the change is reported instead.
        """
        try:
            with handle_bus_errors(self._check_files) if self._is_local else contextlib.nullcontext():
                yield
        except Exception:
            # An error from an unreachable cluster would mask the original exception.
            with contextlib.nullcontext() if self._is_local else contextlib.suppress(JobError):
                self.check_files_once()
            raise
        self.check_files_once()

    def check_files_once(self) -> None:
        """Check the files on the first call only, because publishing moves the work files."""
        if not self._is_checked:
            self._is_checked = True
            self._check_files()

    def _check_files(self) -> None:
        try:
            current_files = self._find_files()
        except UserError as error:
            raise InputChangedError(f"The input changed during the run: {error}") from None
        check_files_unchanged(self._files, current_files)
        for path, checksum in self._checksums.items():
            if compute_file_checksum(path) != checksum:
                raise InputChangedError(f"{path} changed during the run. {RETRY_HINT}")
        if self._is_local and (changed_stages := self._checkpoints.find_changed_stages()):
            raise JobError(f"The work files of the stage {changed_stages[0]!r} were changed during the run.")
