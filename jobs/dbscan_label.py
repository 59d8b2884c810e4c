"""Compute DBSCAN's final labels. The shuffle joins each range of rows with its local labels.

The input is blocks and `verdicts-*` files of local labels. The labels go to `labels-*` files as in `label.py` and,
after a fit, the core rows go to `cores-*` files.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from mrjob.step import MRStep

from mrkmeans.core.data.spill import SpillFile
from mrkmeans.core.dbscan.merging import LocalLabels, RangeLabels
from mrkmeans.formats.results.core_points import write_core_points
from mrkmeans.formats.wire.blocks import Block, LabelReport
from mrkmeans.jobs.base import BlockJob, KeyValuePairs
from mrkmeans.jobs.dbscan_base import LABEL_RANGE_ROWS
from mrkmeans.jobs.label import label_blocks

# The maximum number of a range's blocks that are buffered in memory, and the row count of a labeling batch.
MAX_IN_MEMORY_BLOCKS, LABEL_BLOCK_ROWS = 32, 2**15


class DbscanLabelJob(BlockJob):
    streamed_reducer_steps = (0,)

    def configure_args(self) -> None:
        super().configure_args()
        self.add_file_arg("--mapping", help="after a fit, the cluster id of each local cluster")

    def steps(self) -> list[MRStep]:
        return [MRStep(mapper=self.mapper_route_to_ranges, reducer=self.reducer_label_ranges)]

    def mapper_route_to_ranges(self, _: None, records: Iterator[Block | LocalLabels]) -> KeyValuePairs:
        for record in records:
            if isinstance(record, LocalLabels):
                yield int(record.row_indices[0]) // LABEL_RANGE_ROWS, record
                continue
            first_row, row_count = self.layout.get_first_row(record), len(record.values)
            for range_index in range(
                first_row // LABEL_RANGE_ROWS, (first_row + row_count - 1) // LABEL_RANGE_ROWS + 1
            ):
                start = range_index * LABEL_RANGE_ROWS - first_row
                yield range_index, record.slice_rows(slice(max(start, 0), min(start + LABEL_RANGE_ROWS, row_count)))

    def reducer_label_ranges(
        self, _: None, groups: Iterator[tuple[int, Iterator[Block | LocalLabels]]]
    ) -> KeyValuePairs:
        mapping = self.options.mapping and self.load_record(self.options.mapping)
        reports: list[LabelReport] = []
        with self.open_side_output_directory() as directory:
            for range_index, records in groups:
                range_labels, blocks = self._collect_range(range_index, records, mapping)
                label_function = functools.partial(self.state.model.apply_dbscan_labels, range_labels)
                rows = label_blocks(self, self.state, blocks, reports.append, label_function)
                if mapping:
                    checksum = write_core_points(map(range_labels.select_core_rows, rows), directory)
                    reports[-1] = dataclasses.replace(
                        reports[-1], core_checksum=checksum, core_part_count=int(checksum.row_count > 0)
                    )
                collections.deque(rows, maxlen=0)
                reports = [functools.reduce(LabelReport.merge, reports)]
        yield from ((None, report) for report in reports)

    def _collect_range(
        self, range_index: int, records: Iterator[Any], mapping: Any
    ) -> tuple[RangeLabels, Iterator[Block]]:
        """Return a range's labels, and its blocks in row order. The blocks arrive unordered and are spilled."""
        range_labels = RangeLabels.create_empty(range_index * LABEL_RANGE_ROWS, LABEL_RANGE_ROWS)
        spill_file, spill_indices = SpillFile[Block](MAX_IN_MEMORY_BLOCKS), {}
        for record in records:
            if isinstance(record, LocalLabels):
                range_labels.add_local_labels(record, mapping)
            else:
                spill_indices[self.layout.get_first_row(record)] = spill_file.add(record)
        k = len(self.state.model.centers)
        blocks = (spill_file[spill_indices[first_row]] for first_row in sorted(spill_indices))
        return range_labels, self.layout.split_blocks(blocks, k, LABEL_BLOCK_ROWS + k)


if __name__ == "__main__":
    DbscanLabelJob.run()
