"""Spilling to disk: `SpillFile`, a list backed by a temporary file, and `SpilledRows`, labeled rows stored in one.

The file is anonymous, so it is deleted with its `SpillFile`, even if the process is killed. It is read with ordinary
reads instead of being memory-mapped, because YARN counts mapped pages toward a container's memory limit.
"""

import contextlib
import contextvars
import dataclasses
import functools
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.points import estimate_values_per_row

_spill_directory: contextvars.ContextVar[str | None] = contextvars.ContextVar("spill_directory", default=None)

# Maximum values in one chunk, the unit of reading (8 MB of float64).
MAX_SPILL_CHUNK_VALUES = 2**20


@contextlib.contextmanager
def use_spill_directory(directory: str) -> Iterator[None]:
    """Create spill files in `directory` instead of the system's temporary directory, which may be small."""
    token = _spill_directory.set(directory)
    try:
        yield
    finally:
        _spill_directory.reset(token)


class SpillFile[T]:
    """A thread-safe, append-only list. Items after the first `max_in_memory_items` go to a lazily created file."""

    def __init__(self, max_in_memory_items: int = 0, directory: str | None = None) -> None:
        self._max_in_memory_items = max_in_memory_items
        self._directory = directory or _spill_directory.get()
        self._lock = threading.Lock()
        self._items_or_offsets: list[Any] = []  # the in-memory items, then the file offsets of the others
        self._file: IO[bytes] | None = None

    def create_sibling(self, max_in_memory_items: int) -> SpillFile[Any]:
        """Return an empty `SpillFile` in the same directory, which worker threads cannot get from the context."""
        return SpillFile(max_in_memory_items, self._directory)

    def add(self, item: T) -> int:
        """Append `item` and return its index."""
        with self._lock:
            self._items_or_offsets.append(
                item if len(self._items_or_offsets) < self._max_in_memory_items else self._write_item(item)
            )
            return len(self._items_or_offsets) - 1

    def __len__(self) -> int:
        return len(self._items_or_offsets)

    def __getitem__(self, index: int) -> T:
        if index < self._max_in_memory_items:
            return self._items_or_offsets[index]
        assert self._file
        with self._lock:
            self._file.seek(self._items_or_offsets[index])
            return pickle.load(self._file)  # safe: only this process has access to the file

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def _write_item(self, item: T) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.seek(0, 2)
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
        return offset


@dataclasses.dataclass(frozen=True)
class _SpilledChunk:
    """A reference to rows stored in a `SpillFile`, without their labels."""

    spill_file: SpillFile[Any]
    item_index: int
    row_count: int
    value_count: int

    @classmethod
    def from_rows(cls, rows: Rows, spill_file: SpillFile[Any]) -> _SpilledChunk:
        index = spill_file.add((rows.row_indices, rows.points, rows.weights))
        return cls(spill_file, index, len(rows), rows.points.size + 3 * len(rows))

    def read(self, label: int) -> Rows:
        row_indices, points, weights = self.spill_file[self.item_index]
        return Rows(row_indices, points, weights, np.full(len(row_indices), label))


@dataclasses.dataclass(frozen=True)
class SpilledRows:
    """Labeled rows on disk, in unspecified order."""

    field_name: str  # the row field of `PassStatistics` that these rows belong to
    chunks_by_label: dict[int, tuple[_SpilledChunk, ...]] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return sum(chunk.row_count for chunks in self.chunks_by_label.values() for chunk in chunks)

    @staticmethod
    def concatenate(partials: Sequence[SpilledRows]) -> SpilledRows:
        chunks_by_label: dict[int, tuple[_SpilledChunk, ...]] = {}
        for partial in partials:
            for label, chunks in partial.chunks_by_label.items():
                chunks_by_label[label] = chunks_by_label.get(label, ()) + chunks
        return SpilledRows(partials[0].field_name, chunks_by_label)

    def add_rows(self, rows: Rows) -> SpilledRows:
        """Return a copy that also contains `rows`."""
        spill_file = next((chunks[0].spill_file for chunks in self.chunks_by_label.values()), None) or SpillFile()
        rows_per_chunk = MAX_SPILL_CHUNK_VALUES // (estimate_values_per_row(rows.points) + 3) + 1
        new_chunks = {
            label: tuple(
                _SpilledChunk.from_rows(label_rows.take(slice(start, start + rows_per_chunk)), spill_file)
                for start in range(0, len(label_rows), rows_per_chunk)
            )
            for label, label_rows in rows.group_by_label().items()
        }
        return SpilledRows.concatenate([self, SpilledRows(self.field_name, new_chunks)])

    def select_label_range(self, start: int, stop: int) -> SpilledRows:
        return SpilledRows(
            self.field_name, {label: chunks for label, chunks in self.chunks_by_label.items() if start <= label < stop}
        )

    def shift_labels(self, offset: int) -> SpilledRows:
        return SpilledRows(self.field_name, {label + offset: chunks for label, chunks in self.chunks_by_label.items()})

    def read_rows_with_label(self, label: int) -> Iterator[Rows]:
        return (chunk.read(label) for chunk in self.chunks_by_label.get(label, ()))

    def iter_batch_loaders(self) -> Iterator[Callable[[], Rows]]:
        """Yield one function per batch of rows, which a worker thread calls to load the batch."""
        batch, value_count = [], 0
        for label, chunks in self.chunks_by_label.items():
            for chunk in chunks:
                batch.append((chunk, label))
                value_count += chunk.value_count
                if 2 * value_count > MAX_SPILL_CHUNK_VALUES:
                    yield functools.partial(_read_chunks, batch)
                    batch, value_count = [], 0
        if batch:
            yield functools.partial(_read_chunks, batch)

    def select_smallest(self, compute_ranks: Callable[[Rows], np.ndarray], limit: int) -> SpilledRows:
        """Select the same rows as `Rows.select_smallest`, with only the ranks in memory."""
        if len(self) <= limit:
            return self
        ranks = [compute_ranks(load_batch()) for load_batch in self.iter_batch_loaders()]
        all_ranks = np.concatenate(ranks)
        all_ranks.partition(limit - 1)
        threshold, tie_count = all_ranks[limit - 1], np.count_nonzero(all_ranks[:limit] == all_ranks[limit - 1])
        tied_row_indices = np.concatenate(
            [
                load_batch().row_indices[batch_ranks == threshold]
                for load_batch, batch_ranks in zip(self.iter_batch_loaders(), ranks)
            ]
        )
        max_tied_row_index, selected_rows = (
            np.partition(tied_row_indices, tie_count - 1)[tie_count - 1],
            SpilledRows(self.field_name),
        )
        for load_batch, batch_ranks in zip(self.iter_batch_loaders(), ranks):
            rows = load_batch()
            selected_rows = selected_rows.add_rows(
                rows.take(
                    (batch_ranks < threshold) | ((batch_ranks == threshold) & (rows.row_indices <= max_tied_row_index))
                )
            )
        return selected_rows


def _read_chunks(batch: list[tuple[_SpilledChunk, int]]) -> Rows:
    return Rows.concatenate([chunk.read(label) for chunk, label in batch])
