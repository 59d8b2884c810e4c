"""Draw the sample from the blocks. Map only: the driver merges the tasks' outputs."""

from collections.abc import Iterator
from typing import Any

from mrjob.step import MRStep

from mrkmeans.formats.wire.blocks import Block
from mrkmeans.formats.wire.records import ValueProtocol
from mrkmeans.jobs.base import BlockJob, KeyValuePairs


class SampleJob(BlockJob):
    def steps(self) -> list[MRStep]:
        return [MRStep(mapper=self.mapper_sample_rows)]

    def mapper_sample_rows(self, _: None, blocks: Iterator[Block]) -> KeyValuePairs:
        """Blocks → the rows drawn from each stratum."""
        statistics = self.state.scan_and_merge_blocks(self.layout.iter_batch_loaders(blocks, 1))
        if statistics:
            yield from statistics.iter_shuffle_records()

    def output_protocol(self) -> Any:
        return ValueProtocol(self.codec)


if __name__ == "__main__":
    SampleJob.run()
