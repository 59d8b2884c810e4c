"""Find each new row's nearest core row within eps, using a DBSCAN model's partitions. The state is a PartitionPlan.

The input is blocks, and one CoreFileSplit per file of core rows. The reducers write local labels as in `dbscan.py`. The
output is the checksum of the core rows that were read, which the driver compares with the model's.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from mrjob.parse import is_uri
from mrjob.step import MRStep

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.spill import SpillFile
from mrkmeans.core.dbscan.local_clustering import ChunkBuilder
from mrkmeans.core.dbscan.parameters import CoreRowChecksum
from mrkmeans.core.dbscan.plan import label_by_nearest_core
from mrkmeans.formats.results.core_points import read_core_points
from mrkmeans.formats.wire.blocks import Block
from mrkmeans.jobs.base import KeyValuePairs
from mrkmeans.jobs.dbscan_base import PartitionJob
from mrkmeans.storage.hdfs import Extent, RangeClient

CORE_CHECKSUM_KEY = -1  # distinct from every partition index


class NearestCoreJob(PartitionJob):
    streamed_reducer_steps = (0,)

    def steps(self) -> list[MRStep]:
        return [MRStep(mapper=self.mapper_route_to_partitions, reducer=self.reducer_find_nearest_cores)]

    def mapper_route_to_partitions(self, _: None, records: Iterator[Any]) -> KeyValuePairs:
        """New rows → the partition that contains them. Core rows → every partition within eps."""
        self._core_checksum = CoreRowChecksum()
        for is_new_row, group in itertools.groupby(records, lambda record: isinstance(record, Block)):
            row_blocks = (self.encode_blocks if is_new_row else self._read_core_rows)(group)
            yield from (
                (partition, (is_new_row, rows))
                for partition, rows in self.route_to_partitions(row_blocks, 0 if is_new_row else self.state.eps)
            )
        yield CORE_CHECKSUM_KEY, self._core_checksum

    def reducer_find_nearest_cores(self, _: None, groups: Iterator[tuple[int, Iterator[Any]]]) -> KeyValuePairs:
        checksums: list[CoreRowChecksum] = []

        def iter_partitions() -> Iterator[tuple[Any, ...]]:
            for partition, values in groups:
                if partition == CORE_CHECKSUM_KEY:
                    checksums.extend(values)
                    continue
                new_rows, core_rows = (ChunkBuilder(self.state.max_chunk_rows, SpillFile(1)) for _ in range(2))
                for is_new_row, rows in values:
                    (new_rows if is_new_row else core_rows).add(rows)
                yield partition, new_rows.build_chunks(()), core_rows.build_chunks(())

        with self.open_local_labels_writer() as write_labels:
            for label_chunks in self.map_partitions(
                lambda arguments: label_by_nearest_core(self.state, *arguments), iter_partitions()
            ):
                for local_labels in label_chunks:
                    write_labels(local_labels)
        yield from ((None, checksum) for checksum in checksums)

    def _read_core_rows(self, splits: Iterator[Any]) -> Iterator[Rows]:
        with contextlib.ExitStack() as stack:
            client = None
            for split in splits:
                if is_uri(split.location):
                    client = client or stack.enter_context(contextlib.closing(RangeClient(self.hadoop_command)))
                extent = Extent(split.location, split.offset, split.size, False)
                with client.open_extent(extent) if client else open(split.location, "rb") as file:
                    for rows in read_core_points(file, self.state.partitions.normals.shape[1]):
                        self._core_checksum = self._core_checksum.merge(CoreRowChecksum.from_rows(rows))
                        yield rows
                if client:
                    client.raise_read_error()  # fails the task, so that Hadoop retries it


if __name__ == "__main__":
    NearestCoreJob.run()
