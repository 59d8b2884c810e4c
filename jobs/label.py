"""Assign every row to its cluster. Map only.

The labels go to `labels-*` side files. The job's output is one LabelReport per task, with cluster sizes and errors.
"""

import collections
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
from mrjob.step import MRStep

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.drift.statistics import DriftStatistics
from mrkmeans.core.kernels.parallel import map_parallel
from mrkmeans.core.model import LabelFunction
from mrkmeans.formats.arrow import deserialize_table, from_numpy, to_string_array
from mrkmeans.formats.results.label_files import LabelWriter, RenderedLabels
from mrkmeans.formats.results.tables import build_labels_table
from mrkmeans.formats.wire.blocks import Block, BlockLayout, ExampleRow, LabelPlan, LabelReport
from mrkmeans.jobs.base import BlockJob, KeyValuePairs
from mrkmeans.jobs.column_summaries import count_categories, sum_columns

# The maximum number of memberships and --top-n values in a block. Each takes about 60 bytes until it is written.
MAX_EXTRA_VALUES = 2**20


class LabelJob(BlockJob):
    def steps(self) -> list[MRStep]:
        return [MRStep(mapper=self.mapper_label_rows)]

    def mapper_label_rows(self, _: None, blocks: Iterator[Block]) -> KeyValuePairs:
        """Blocks → label files, and one LabelReport."""
        reports: list[LabelReport] = []
        collections.deque(label_blocks(self, self.state, blocks, reports.append), maxlen=0)
        yield from ((None, report) for report in reports)


def label_blocks(
    job: BlockJob,
    plan: LabelPlan,
    blocks: Iterator[Block],
    emit_report: Callable[[LabelReport], None],
    label_function: LabelFunction | None = None,
) -> Iterator[Rows]:
    """Yield each block's encoded, labeled rows. At the end, save the files and call `emit_report`."""
    merged_report, layout = None, job.layout
    k = len(plan.model.centers)
    extra_column_count = (k if plan.model.fuzziness else 0) + 2 * (plan.label_format.top_n - 1)
    has_extra_columns = extra_column_count and plan.label_format.writes_labels
    blocks = layout.split_blocks(
        blocks, k, MAX_EXTRA_VALUES // extra_column_count + 1 if has_extra_columns else sys.maxsize
    )
    with (
        job.open_side_output_directory() as directory,
        contextlib.closing(LabelWriter(directory, plan.label_format)) as writer,
    ):
        label_block = functools.partial(
            _label_block, label_function or plan.model.encode_and_label_rows, plan, layout, writer
        )
        for block, rows, rendered_labels, report in map_parallel(lambda block: (block, *label_block(block)), blocks):
            if rendered_labels:
                writer.write(layout.get_first_row(block), rendered_labels)
            merged_report = merged_report.merge(report) if merged_report else report
            yield rows
    if merged_report:
        emit_report(dataclasses.replace(merged_report, part_count=writer.part_count))


def _label_block(
    label_function: LabelFunction, plan: LabelPlan, layout: BlockLayout, writer: LabelWriter, block: Block
) -> tuple[Rows, RenderedLabels | None, LabelReport]:
    first_row, writes_labels = layout.get_first_row(block), plan.label_format.writes_labels
    raw_rows = layout.to_raw_rows(block)
    labeling, rows = label_function(raw_rows, layout.has_missing, writes_labels)
    passthrough_table = None if block.passthrough_data is None else deserialize_table(block.passthrough_data)
    indices = np.array(plan.example_row_indices, np.int64) - first_row
    example_rows = _collect_example_rows(
        block, passthrough_table, first_row, indices[(indices >= 0) & (indices < len(block.values))]
    )
    drift_statistics = (
        DriftStatistics.from_rows(raw_rows, plan.numeric_column_count, layout.has_missing, plan.drift_sample_stride)
        if plan.drift_sample_stride
        else None
    )
    positions = rows.row_indices - first_row if plan.counted_columns or plan.summed_columns else rows.row_indices[:0]
    distributions = tuple(
        filter(None, (count_categories(passthrough_table, column, rows, positions) for column in plan.counted_columns))
    )
    distances = np.where(labeling.clusters >= 0, labeling.distances, 0)
    report = LabelReport(
        labeling.cluster_statistics,
        example_rows=example_rows,
        drift_statistics=drift_statistics,
        category_distributions=distributions,
        column_sums=tuple(sum_columns(plan, raw_rows.points, passthrough_table, rows, positions).items()),
        distance_sum=float(
            distances.sum() if block.weights is None else distances @ np.where(distances, block.weights, 0)
        ),
        max_distance=float(distances.max(initial=0)),
    )
    if not writes_labels:
        return rows, None, report
    memberships = () if labeling.memberships is None else labeling.memberships.T
    extra_columns = {f"membership_{cluster}": column for cluster, column in enumerate(memberships)}
    if (top_n := plan.label_format.top_n) > 1:
        clusters, distances = plan.model.find_top_clusters(raw_rows, layout.has_missing, top_n)
        for rank in range(1, top_n):
            extra_columns |= {f"cluster_{rank + 1}": clusters[:, rank], f"distance_{rank + 1}": distances[:, rank]}
    rendered_labels = writer.render_labels(
        build_labels_table(first_row, passthrough_table, labeling.clusters, labeling.distances, extra_columns)
    )
    return (
        rows,
        rendered_labels,
        dataclasses.replace(
            report,
            escaped_formula_count=rendered_labels.escaped_formula_count,
            needs_nanoseconds=rendered_labels.needs_nanoseconds,
        ),
    )


def _collect_example_rows(
    block: Block, passthrough_table: pa.Table | None, first_row: int, indices: np.ndarray
) -> tuple[ExampleRow, ...]:
    if not len(indices):
        return ()
    values = block.values[indices] if isinstance(block.values, np.ndarray) else np.empty((len(indices), 0))
    passthrough_columns = [
        to_string_array(column).to_pylist()
        for column in (() if passthrough_table is None else passthrough_table.take(from_numpy(indices)).columns)
    ]
    return tuple(
        ExampleRow(first_row + index, row_values, tuple(passthrough_values))
        for index, row_values, *passthrough_values in zip(indices.tolist(), values, *passthrough_columns)
    )


if __name__ == "__main__":
    LabelJob.run()
