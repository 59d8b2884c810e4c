"""Checksums that verify that a pass read every row exactly once, whatever it computed.

Each task adds a checksum to its output: the rows that it read, and the number of records that it received and sent.
Reducers merge the checksums that they receive, and the driver merges the rest. Checksums are sent as records because
Hadoop may return empty counters, and writing a side file starts a JVM in every task.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from mrkmeans.formats.wire.blocks import Block, BlockLayout
from mrkmeans.record import Record

# The shuffle key of checksums. It sorts first, so mrjob's local runner starts no separate reducer for it.
CHECKSUM_KEY = ""


@dataclasses.dataclass(frozen=True)
class PassChecksum(Record):
    row_count: int
    row_index_sum: int  # distinguishes one block read twice from two blocks read once
    # (hop, records sent minus records received). Hop 0 is the output of the first mappers, and hop s + 1 is the output
    # of the reducers of step s.
    in_flight_counts: tuple[tuple[int, int], ...]


class ChecksumAccumulator:
    """The running checksum of one task, or of the driver."""

    def __init__(self) -> None:
        self._row_count = self._row_index_sum = 0
        self._in_flight_counts: collections.Counter[int] = collections.Counter()

    def track_blocks(self, records: Iterable[Any], layout: BlockLayout) -> Iterator[Any]:
        """Yield `records` unchanged, adding each block to the checksum."""
        for record in records:
            if isinstance(record, Block):
                row_count = len(record.values)
                self._row_count += row_count
                self._row_index_sum += row_count * layout.get_first_row(record) + _sum_range(row_count)
            yield record

    def count_sent_record(self, hop: int) -> None:
        self._in_flight_counts[hop] += 1

    def receive_record(self, record: Any, hop: int) -> bool:
        """Count a received `record`. Return False if it is a checksum, which is merged and needs no processing."""
        if not isinstance(record, PassChecksum):
            self._in_flight_counts[hop] -= 1
            return True
        self._row_count += record.row_count
        self._row_index_sum += record.row_index_sum
        self._in_flight_counts.update(dict(record.in_flight_counts))
        return False

    def to_checksum(self) -> PassChecksum:
        return PassChecksum(self._row_count, self._row_index_sum, tuple(self._in_flight_counts.items()))

    def find_discrepancy(self, expected_row_count: int) -> str | None:
        """Describe how the checksum differs from one complete pass over `expected_row_count` rows, or return None."""
        if self._row_count != expected_row_count:
            return f"read {self._row_count:,} rows, but {expected_row_count:,} were packed"
        if self._row_index_sum != _sum_range(expected_row_count):
            return "read some rows twice and omitted others"
        if any(self._in_flight_counts.values()):
            return "lost or duplicated records between its tasks"
        return None


def _sum_range(row_count: int) -> int:
    return row_count * (row_count - 1) // 2
