"""One round of k-means, as two chained steps.

    python jobs/lloyd.py --layout layout.json --state state.json blocks > next.json

The input is packed blocks, `--state` holds the mean set, and the output is the next state. The state's methods
(mrkmeans.core.methods.means) do the arithmetic, so medoids, fuzzy c-means and sweeps also use this job.
"""

from collections.abc import Iterator
from typing import Any

from mrjob.protocol import BytesProtocol
from mrjob.step import MRStep

from mrkmeans.core.data.pass_statistics import PassStatistics
from mrkmeans.formats.wire.blocks import Block
from mrkmeans.jobs.base import BlockJob, KeyValuePairs


class LloydJob(BlockJob):
    finds_k = False

    def run_job(self) -> None:
        """Check that `--state` is valid for this job, then launch it from the command line."""
        try:
            is_valid_state = not self.options.state or self.state.is_split_merge == self.finds_k
        except OSError, ValueError, AttributeError:
            self.arg_parser.error(f"{self.options.state} is not a state file of this version: run `mrkmeans prepare`")
        if not is_valid_state:
            self.arg_parser.error(
                f"--state {self.options.state} is for jobs/{'lloyd' if self.finds_k else 'split_merge'}.py"
            )
        super().run_job()

    def steps(self) -> list[MRStep]:
        return [
            MRStep(mapper=self.mapper_1_assign_points, reducer=self.reducer_1_recompute_mean),
            MRStep(
                mapper=self.mapper_2_pass_through,
                reducer=self.reducer_2_rebroadcast_means,
                jobconf={"mapreduce.job.reduces": 1},
            ),
        ]

    def mapper_1_assign_points(self, _: None, blocks: Iterator[Block]) -> KeyValuePairs:
        """Map #1: blocks of points → (mean id, the count, sum and error of its points, and its frontier)."""
        statistics = self.state.scan_and_merge_blocks(self.layout.iter_batch_loaders(blocks, len(self.state.centers)))
        if statistics:
            yield from statistics.iter_shuffle_records()

    def reducer_1_recompute_mean(self, mean_id: int, partial_statistics: Iterator[PassStatistics]) -> KeyValuePairs:
        """Reduce #1: one mean's partial statistics → their total, whose exact sum ÷ weight is the mean."""
        for _, statistics in self.state.add_proposals(self.state.merge(partial_statistics)).iter_shuffle_records():
            yield "means", statistics

    def mapper_2_pass_through(self, key: bytes, value: bytes) -> KeyValuePairs:
        """Map #2: the identity function."""
        yield key, value

    def reducer_2_rebroadcast_means(self, _: str, partial_statistics: Iterator[PassStatistics]) -> KeyValuePairs:
        """Reduce #2: all the means → iterations on the frontier → the mean set for the next round's mappers."""
        yield None, self.state.update_state(self.state.merge(partial_statistics))

    def pick_protocols(self, step_num: int, step_type: str) -> tuple[Any, Any]:
        if (step_num, step_type) == (1, "mapper"):  # Map #2 is the identity, so its records are not decoded
            return BytesProtocol().read, BytesProtocol().write
        return super().pick_protocols(step_num, step_type)


if __name__ == "__main__":
    LloydJob.run()
