"""Thread-pool execution over slices, and the block sizes for k clusters and d columns.

BLAS is limited to one thread, so that it does not compete with the pool.
"""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
lazy from threadpoolctl import ThreadpoolController

# Just under 32 MB, the largest block that glibc's malloc will keep for reuse. See `_reuse_freed_memory`.
MAX_REUSED_BYTES = 2**25 - 2**16

# The current thread pool and its size. It is the only context variable that worker threads do not inherit, so nested
# parallel calls run serially and cannot deadlock.
_current_pool: contextvars.ContextVar[tuple[ThreadPoolExecutor, int] | None] = contextvars.ContextVar(
    "pool", default=None
)

# Values in a block (8 MB of float64): few enough that sorting its rows by cluster stays within the cache.
BLOCK_VALUES = 2**20
# Each block yields k × d sums. With at least this many rows per cluster, they are small relative to the block.
BLOCK_ROWS_PER_CLUSTER = 32
# A scan also allocates several arrays with one entry per row (1 MB each at this size), which dominate if d is small.
SCAN_BLOCK_ROWS = 2**17
# Cap on a scan's block (64 MB of float64), which bounds a task's memory when k × d is large.
MAX_SCAN_BLOCK_VALUES = 2**23


class _SingleThreadedBlas:
    """Limits BLAS to one thread. The limit is process-wide, so the first entry sets it and the last exit removes it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0

    @functools.cached_property
    def _controller(self) -> Any:
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._thread_limiter = self._controller.limit(limits=1, user_api="blas")
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._thread_limiter.restore_original_limits()


_single_threaded_blas = _SingleThreadedBlas()


def _reuse_freed_memory() -> None:
    """Allocate and free one large block, so that glibc's malloc reuses the memory of later temporary arrays.

    malloc retains freed blocks only up to the largest size under 32 MB that has been freed so far. Larger ones are
    unmapped, and the next array then incurs a page fault for every 4 kB.
    """
    np.empty(MAX_REUSED_BYTES, np.uint8)


@contextlib.contextmanager
def use_thread_pool(thread_count: int | None = None) -> Iterator[None]:
    """Make `map_parallel` use `thread_count` threads (default: one per core) within the context."""
    thread_count = thread_count or os.process_cpu_count() or 1
    _reuse_freed_memory()
    with _single_threaded_blas, ThreadPoolExecutor(thread_count) as pool:
        token = _current_pool.set((pool, thread_count) if thread_count > 1 else None)
        try:
            yield
        finally:
            _current_pool.reset(token)


def map_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map `function` over `items` in parallel, preserving order. Prefetching is bounded, and so is memory."""
    pool_and_size = _current_pool.get()
    if pool_and_size is None or (isinstance(items, (list, range)) and len(items) < 2):
        yield from map(function, items)
        return
    pool, thread_count = pool_and_size
    context = contextvars.copy_context()
    context.run(_current_pool.set, None)
    yield from pool.map(lambda item: context.copy().run(function, item), items, buffersize=thread_count + 1)


def split_range(item_count: int, max_size: int) -> list[slice]:
    """Split `range(item_count)` into slices of nearly equal size, at most `max_size`.

    If several slices are needed, it targets an even number, which balances two threads.
    """
    if item_count <= max_size:
        return [slice(0, item_count)]
    slice_count = -(-item_count // (2 * max(max_size, 1))) * 2
    slice_size = -(-item_count // slice_count)
    return [slice(start, min(start + slice_size, item_count)) for start in range(0, item_count, slice_size)]


def map_slices[R](function: Callable[[slice], R], item_count: int, max_size: int) -> list[R]:
    """Map `function` over `split_range(item_count, max_size)` in parallel. Slices do not depend on the thread count."""
    return list(map_parallel(function, split_range(item_count, max_size)))


def compute_max_block_rows(k: int, d: int) -> int:
    """Return the maximum number of rows that are summed by cluster in one block."""
    return max(BLOCK_VALUES // d, BLOCK_ROWS_PER_CLUSTER * k)


def compute_max_scan_values(k: int, d: int) -> int:
    """Return the maximum number of values (rows × d) in one block of a scan.

    This is `compute_max_block_rows` × d, limited by SCAN_BLOCK_ROWS and MAX_SCAN_BLOCK_VALUES.
    Squared errors and fuzzy sums are rounded per block, so a change here can alter the last bits of a result.
    """
    return min(max(min(BLOCK_VALUES, SCAN_BLOCK_ROWS * d), BLOCK_ROWS_PER_CLUSTER * k * d), MAX_SCAN_BLOCK_VALUES)
