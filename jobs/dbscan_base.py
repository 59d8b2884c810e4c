"""The base class of the DBSCAN jobs: routing rows to partitions, and writing local labels."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from mrkmeans.core.data.pass_statistics import MAX_SHUFFLE_RECORD_VALUES
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.dbscan.merging import LocalLabels
from mrkmeans.core.kernels.parallel import map_parallel
from mrkmeans.formats.wire.blocks import Block
from mrkmeans.jobs.base import BlockJob

# A routing batch has about this many rows per partition, within the bounds on its value count below.
ROWS_PER_RECORD = 1024
MIN_ROUTING_BATCH_VALUES, MAX_ROUTING_BATCH_VALUES = 2**18, 2**22
# Each *range* of this many rows is labeled by one reducer, which writes one file for it.
LABEL_RANGE_ROWS = 2**21


class PartitionJob(BlockJob):
    """A job whose state is a PartitionPlan."""

    def encode_blocks(self, blocks: Iterator[Block]) -> Iterator[Rows]:
        """Encode `blocks`, including the rows of weight 0, which also need a local label."""
        layout = self.layout
        return map_parallel(
            lambda block: layout.encoding.encode(layout.to_raw_rows(block), layout.has_missing),
            layout.split_blocks(blocks, 1),
        )

    def route_to_partitions(self, row_blocks: Iterable[Rows], radius: float) -> Iterator[tuple[int, Rows]]:
        """Yield (partition, rows), routing each row to every partition within `radius` of it."""
        partitions = self.state.partitions

        def route_batch(batch: list[Rows]) -> list[tuple[int, Rows]]:
            rows = Rows.concatenate(batch)
            # The narrowest integer type reduces the shuffle size.
            rows = rows.replace_labels(rows.labels.astype(np.min_scalar_type(rows.labels.max())))
            max_rows = MAX_SHUFFLE_RECORD_VALUES // (rows.points.shape[1] + 2) + 1
            routes = partitions.route_points(rows.points, radius)
            return [
                (partition, rows.take(indices[start : start + max_rows]))
                for partition, indices in routes
                for start in range(0, len(indices), max_rows)
            ]

        return itertools.chain.from_iterable(
            map_parallel(route_batch, _batch_rows(row_blocks, ROWS_PER_RECORD * len(partitions)))
        )

    def map_partitions[T, R](self, function: Callable[[T], R], partitions: Iterable[T]) -> Iterator[R]:
        """Apply `function` to the partitions in parallel. A single partition uses all the threads itself."""
        return map_parallel(function, partitions) if len(self.state.partitions) > 1 else map(function, partitions)

    @contextlib.contextmanager
    def open_local_labels_writer(self) -> Iterator[Callable[[LocalLabels], None]]:
        """Yield a function that writes local labels to this task's `verdicts-*` file, split by row range."""
        with self.open_side_output_directory() as directory, contextlib.ExitStack() as stack:
            file: Any = None

            def write_labels(local_labels: LocalLabels) -> None:
                nonlocal file
                file = file or stack.enter_context(open(directory / f"verdicts-{local_labels.partition:05d}", "wb"))
                file.writelines(self.codec.dumps(record) + b"\n" for record in _split_by_row_range(local_labels))

            yield write_labels


def _batch_rows(row_blocks: Iterable[Rows], target_row_count: int) -> Iterator[list[Rows]]:
    batch, row_count = [], 0
    for rows in filter(None, row_blocks):
        d = rows.points.shape[1]
        max_rows = min(max(target_row_count, MIN_ROUTING_BATCH_VALUES // d), MAX_ROUTING_BATCH_VALUES // d) + 1
        for start in range(0, len(rows), max_rows):
            batch.append(rows.take(slice(start, start + max_rows)))
            if (row_count := row_count + len(batch[-1])) >= max_rows:
                yield batch
                batch, row_count = [], 0
    if batch:
        yield batch


def _split_by_row_range(local_labels: LocalLabels) -> Iterator[LocalLabels]:
    ranges = Rows(
        local_labels.row_indices,
        np.arange(len(local_labels.row_indices)),
        None,
        local_labels.row_indices // LABEL_RANGE_ROWS,
    ).group_by_label()
    for rows in ranges.values():
        for start in range(0, len(rows), MAX_SHUFFLE_RECORD_VALUES):
            indices = rows.points[start : start + MAX_SHUFFLE_RECORD_VALUES]
            squared_distances = (
                None if local_labels.squared_distances is None else local_labels.squared_distances[indices]
            )
            yield LocalLabels(
                local_labels.partition,
                local_labels.row_indices[indices],
                local_labels.local_clusters[indices],
                squared_distances,
            )
