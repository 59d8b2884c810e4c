"""A round that also labels the rows, which saves a job when the round is known to be the last.

Map #1 writes `labels-*` side files. Its LabelReports pass through both reducers under LABEL_REPORT_KEY.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.formats.wire.blocks import Block, LabelReport, group_blocks
from mrkmeans.jobs.base import KeyValuePairs
from mrkmeans.jobs.label import label_blocks
from mrkmeans.jobs.lloyd import LloydJob

LABEL_REPORT_KEY = "labels"


class LastRoundJob(LloydJob):
    def configure_args(self) -> None:
        super().configure_args()
        self.add_file_arg("--plan", help="the model to label with, and the label format")

    def mapper_1_assign_points(self, _: None, blocks: Iterator[Block]) -> KeyValuePairs:
        reports: list[LabelReport] = []
        plan = self.load_record(self.options.plan)
        row_blocks = (rows.drop_zero_weight_rows() for rows in label_blocks(self, plan, blocks, reports.append))
        loaders = (
            functools.partial(Rows.concatenate, group)
            for group in group_blocks(row_blocks, lambda rows: rows.points, len(plan.center_order))
        )
        if statistics := self.state.scan_and_merge_blocks(
            loaders, functools.partial(self.state.scan_labeled_rows, np.array(plan.center_order))
        ):
            yield from statistics.iter_shuffle_records()
        yield from ((LABEL_REPORT_KEY, report) for report in reports)

    def reducer_1_recompute_mean(self, key: Any, values: Iterator[Any]) -> KeyValuePairs:
        return _merge_reports(values) if key == LABEL_REPORT_KEY else super().reducer_1_recompute_mean(key, values)

    def reducer_2_rebroadcast_means(self, key: str, values: Iterator[Any]) -> KeyValuePairs:
        return _merge_reports(values) if key == LABEL_REPORT_KEY else super().reducer_2_rebroadcast_means(key, values)


def _merge_reports(reports: Iterator[LabelReport]) -> KeyValuePairs:
    yield LABEL_REPORT_KEY, functools.reduce(LabelReport.merge, reports)


if __name__ == "__main__":
    LastRoundJob.run()
