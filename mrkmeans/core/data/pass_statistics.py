"""Per-cluster statistics of one pass over the rows, and the map and reduce operations that compute them.

`PassStatistics` is the only type of statistic that is shuffled. Each method declares a subclass, whose fields are of
three types:

- A *sum field* is an array with one entry for each id. Merging adds the arrays.
- A *row field* holds selected `Rows`, labeled with their ids, or None. Merging concatenates them.
- A *spilled field* holds additional rows of one row field on disk, or None. They are shuffled as that row field.

A `Scanner` defines one pass. Sampling and every method's round are such passes.
"""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.spill import SpilledRows
from mrkmeans.core.kernels.parallel import map_parallel
from mrkmeans.core.kernels.points import estimate_values_per_row, sum_at_indices
from mrkmeans.record import Record

# Maximum values of selected rows in one record: about 1 MB, well within Hadoop's sort buffer.
MAX_SHUFFLE_RECORD_VALUES = 2**17
# Ids from UNGROUPED_ID_COUNT on are grouped into records of consecutive ids, since each record costs 0.3 ms to shuffle.
UNGROUPED_ID_COUNT = 64
IDS_PER_SHUFFLE_RECORD = 16

# Statistics are buffered until they hold this many values (32 MB), or half the selected values of the merged result if
# that is more.
MERGE_BUFFER_VALUES = 2**22


@dataclasses.dataclass(frozen=True)
class PassStatistics(Record):
    groups_ids: ClassVar[bool] = True  # whether consecutive ids may share a shuffle key, and therefore a reducer

    ids: np.ndarray  # (m,) cluster ids (stratum ids when sampling), ascending
    row_counts: np.ndarray  # (m,)

    @staticmethod
    def merge[T: PassStatistics](partials: Sequence[T]) -> T:
        """Merge `partials`, whose ids may be equal or different."""
        first_partial = partials[0]
        if len(partials) == 1:
            return first_partial
        ids = np.flatnonzero(np.bincount(np.concatenate([statistics.ids for statistics in partials])))
        id_indices = [
            slice(None) if len(statistics.ids) == len(ids) else ids.searchsorted(statistics.ids)
            for statistics in partials
        ]
        sum_fields = {
            name: sum_at_indices(sums, [getattr(statistics, name) for statistics in partials], id_indices, len(ids))
            for name, sums in first_partial._get_sum_fields().items()
        }
        row_fields: dict[str, list[Any]] = {}
        for statistics in partials:
            for name, rows in (statistics._get_row_fields() | statistics._get_spilled_fields()).items():
                row_fields.setdefault(name, []).append(rows)
        return first_partial._create_from_fields(
            ids, sum_fields, {name: parts[0].concatenate(parts) for name, parts in row_fields.items()}
        )

    def count_summed_values(self) -> int:
        return sum(sums.size for sums in self._get_sum_fields().values())

    def count_selected_values(self) -> int:
        return sum(rows.points.size + 3 * len(rows) for rows in self._get_row_fields().values())

    def iter_shuffle_records(self) -> Iterator[tuple[int, Self]]:
        """Yield (key, statistics) records for the shuffle.

        The key is the cluster id, or the first id of a group of consecutive ids. Selected rows that exceed one record
        go in additional records, whose sum fields are 0.
        """
        sum_fields, rows_by_field = (
            self._get_sum_fields(),
            {name: rows.group_by_label() for name, rows in self._get_row_fields().items()},
        )
        can_group_ids = self.groups_ids and all(
            isinstance(sums_array, np.ndarray)
            and IDS_PER_SHUFFLE_RECORD * sums_array[:1].size <= MAX_SHUFFLE_RECORD_VALUES
            for sums_array in sum_fields.values()
        )
        keys = self.ids - self.ids % IDS_PER_SHUFFLE_RECORD * (can_group_ids & (self.ids >= UNGROUPED_ID_COUNT))
        starts = np.flatnonzero(np.diff(keys, prepend=-1, append=-1)).tolist()
        for id_slice in map(slice, starts, starts[1:], strict=False):
            key, record_ids = int(keys[id_slice.start]), self.ids[id_slice].tolist()
            first_row_fields: dict[str, Rows] = {}
            record_iterators = [
                _split_rows_into_records(spilled_rows.field_name, spilled_rows.read_rows_with_label(cluster_id))
                for spilled_rows in self._get_spilled_fields().values()
                for cluster_id in record_ids
            ]
            for name, rows_by_label in rows_by_field.items():
                if row_groups := [
                    rows_by_label[cluster_id] for cluster_id in record_ids if cluster_id in rows_by_label
                ]:
                    record_iterators.append(_split_rows_into_records(name, [Rows.concatenate(row_groups)]))
                    first_row_fields |= next(record_iterators[-1])
            yield (
                key,
                self._create_from_fields(
                    self.ids[id_slice], {name: sums[id_slice] for name, sums in sum_fields.items()}, first_row_fields
                ),
            )
            for row_fields in itertools.chain(*record_iterators):
                zeros = {name: 0 * sums[id_slice] for name, sums in sum_fields.items()}
                yield key, self._create_from_fields(self.ids[id_slice], zeros, row_fields)

    def select_id_range(self, start: int, stop: int) -> Self:
        """Return the statistics of the ids in [`start`, `stop`), renumbered from 0."""
        is_in_range = (self.ids >= start) & (self.ids < stop)
        row_fields = {
            name: selected_rows.take((selected_rows.labels >= start) & (selected_rows.labels < stop))
            for name, selected_rows in self._get_row_fields().items()
        }
        spilled_fields = {
            name: spilled_rows.select_label_range(start, stop)
            for name, spilled_rows in self._get_spilled_fields().items()
        }
        sum_fields = {name: sums[is_in_range] for name, sums in self._get_sum_fields().items()}
        return self._create_from_fields(self.ids[is_in_range], sum_fields, {**row_fields, **spilled_fields}).shift_ids(
            -start
        )

    def shift_ids(self, offset: int) -> Self:
        row_fields = {name: rows.replace_labels(rows.labels + offset) for name, rows in self._get_row_fields().items()}
        spilled_fields = {
            name: spilled_rows.shift_labels(offset) for name, spilled_rows in self._get_spilled_fields().items()
        }
        return self._create_from_fields(self.ids + offset, self._get_sum_fields(), {**row_fields, **spilled_fields})

    def _get_sum_fields(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if hasattr(value, "shape") and name != "ids"}

    def _get_row_fields(self) -> dict[str, Rows]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Rows)}

    def _get_spilled_fields(self) -> dict[str, SpilledRows]:
        return {name: value for name, value in vars(self).items() if isinstance(value, SpilledRows)}

    def _create_from_fields(self, ids: np.ndarray, sum_fields: dict[str, Any], row_fields: dict[str, Any]) -> Self:
        return type(self)(ids, **sum_fields, **row_fields)


def _split_rows_into_records(field_name: str, parts: Iterable[Rows]) -> Iterator[dict[str, Rows]]:
    """Yield the rows of the row field `field_name` in chunks that fit one record."""
    for rows in parts:
        rows_per_record = MAX_SHUFFLE_RECORD_VALUES // estimate_values_per_row(rows.points) + 1
        yield from (
            {field_name: rows.take(slice(start, start + rows_per_record))}
            for start in range(0, len(rows), rows_per_record)
        )


@dataclasses.dataclass(frozen=True)
class ClusterStatistics(PassStatistics):
    """The sums that every method computes. Id k holds the outliers."""

    weight_sums: np.ndarray  # (m,)
    distance_sums: np.ndarray  # (m,) the weighted sum of distances to the center
    squared_error_sums: np.ndarray  # (m,) the weighted sum of their squares

    @classmethod
    def from_rows(cls, rows: Rows, squared_distances: np.ndarray, id_count: int, **subclass_fields: Any) -> Self:
        """Compute the statistics of ids 0 to `id_count` - 1 from labeled `rows` and their `squared_distances`."""
        terms = rows.weights, rows.apply_weights(np.sqrt(squared_distances)), rows.apply_weights(squared_distances)
        weight_sums, distance_sums, error_sums = (
            np.bincount(rows.labels, term, id_count).astype(float, copy=False) for term in terms
        )
        return cls(
            np.arange(id_count),
            np.bincount(rows.labels, minlength=id_count),
            weight_sums,
            distance_sums,
            error_sums,
            **subclass_fields,
        )

    def compute_mean_distances(self) -> np.ndarray:
        """Return each cluster's mean distance (m,) from row to center; 0 for an empty cluster."""
        return self.distance_sums / np.where(self.weight_sums > 0, self.weight_sums, 1)


class Scanner[T: PassStatistics](Record, abc.ABC):
    """The map and reduce operations of one pass. Instances are frozen dataclasses that are sent to each task."""

    @abc.abstractmethod
    def scan_block(self, rows: Rows) -> T:
        """Return the statistics of one block (the map step)."""

    def trim_selected_rows(self, statistics: T) -> T:
        """Truncate the row fields to their limits. The result must not depend on the merge order."""
        return statistics

    def merge(self, partials: Iterable[T]) -> T | None:
        """Merge `partials` in bounded memory (the reduce step). Return None if there are none."""
        buffered_items: list[T] = []
        remaining_capacity = MERGE_BUFFER_VALUES
        for statistics in partials:
            buffered_items.append(statistics)
            remaining_capacity -= statistics.count_selected_values() + statistics.count_summed_values()
            if remaining_capacity < 0:
                buffered_items = [self.trim_selected_rows(PassStatistics.merge(buffered_items))]
                remaining_capacity = max(MERGE_BUFFER_VALUES, buffered_items[0].count_selected_values() // 2)
        return self.trim_selected_rows(PassStatistics.merge(buffered_items)) if buffered_items else None

    def scan_and_merge_blocks(
        self, blocks: Iterable[Callable[[], Rows]], scan: Callable[[Rows], T] | None = None
    ) -> T | None:
        """Load, scan and merge `blocks` on the worker threads. `scan`, if set, replaces `scan_block`."""
        block_statistics = map_parallel(
            lambda load_block: (scan or self.scan_block)(rows) if len(rows := load_block()) else None, blocks
        )
        return self.merge(statistics for statistics in block_statistics if statistics is not None)
