"""The first pass over a table that `mrkmeans pack` wrote, which replaces PackJob. Map only.

It verifies every array's checksum, and computes the statistics that this run's encoders need. If later passes cannot
read the stored lines directly, it writes `blocks-*` and `whole-*` for them. On a single host those only reference the
stored arrays. Categories and text are derived here from the passthrough columns, in which case only `whole-*` is read.
Like PackJob, a task reports corrupt input instead of failing.
"""

import collections
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mrjob.step import MRStep

from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.kernels.parallel import map_parallel
from mrkmeans.formats.packed.parts import CorruptPartError, OpenResult, PartReader
from mrkmeans.formats.wire.blocks import Block, BlockLayout, widen_float16
from mrkmeans.formats.wire.checksums import ChecksumAccumulator
from mrkmeans.jobs.base import BlockJob, KeyValuePairs


class ReopenJob(BlockJob):
    def steps(self) -> list[MRStep]:
        return [MRStep(mapper=self.mapper_check_rows)]

    def mapper_check_rows(self, _: None, lines: Iterator[bytes]) -> KeyValuePairs:
        """Stored lines → one OpenResult."""
        try:
            with self.open_side_output_directory() as directory, contextlib.ExitStack() as stack:
                result = self._verify_blocks(lines, directory, stack)
        except CorruptPartError as error:
            result = OpenResult(corruption_message=str(error))
            collections.deque(lines, maxlen=0)  # Hadoop fails a task that leaves input unread
        yield None, result

    def input_protocol(self) -> BlockJob:
        return self

    def read(self, line: bytes) -> tuple[None, bytes]:
        """Return `line` undecoded. The worker threads decode it."""
        return None, line

    def _verify_blocks(self, lines: Iterator[bytes], directory: Path, stack: contextlib.ExitStack) -> OpenResult:
        plan, merged_statistics = self.state, None
        reader = PartReader(plan.parts_directory, plan.width, plan.first_rows)
        layout = BlockLayout(plan.first_rows, Encoding(), False)
        accumulators = {"blocks": ChecksumAccumulator(), "whole": ChecksumAccumulator()}
        files: dict[str, BinaryIO] = {}
        for block, statistics in map_parallel(lambda line: self._aggregate_block(reader.parse_block(line)), lines):
            prefix = "blocks" if block.passthrough_data is None else "whole"
            collections.deque(accumulators[prefix].track_blocks([block], layout), maxlen=0)
            if statistics:
                merged_statistics = merged_statistics.merge(statistics) if merged_statistics else statistics
            if not plan.rewrites_blocks:
                continue
            for prefix, line in self.codec.encode_block_lines(block).items():
                if prefix == "blocks" and not statistics:  # these rows have their own input line in `blocks-*`
                    continue
                if prefix not in files:
                    path = directory / f"{prefix}-{block.segment_name}-{block.offset:015d}"
                    files[prefix] = stack.enter_context(open(path, "wb"))  # noqa: SIM115
                files[prefix].write(line)
        return OpenResult(
            merged_statistics, {prefix: accumulator.to_checksum() for prefix, accumulator in accumulators.items()}
        )

    def _aggregate_block(self, stored_block: Block) -> tuple[Block, TableStatistics | None]:
        """Return the projected block and its statistics, or None for a block whose rows are counted elsewhere.

        Each row is counted once: from `whole-*` if passthrough columns are clustered, and otherwise from `blocks-*`.
        """
        block, token_counts = self.state.projection.project_block(stored_block)
        if block.passthrough_data is not None and not token_counts:
            return block, None
        return block, self.state.statistics_spec.compute_statistics(
            widen_float16(block.values), block.weights
        ).add_aggregate(token_counts)


if __name__ == "__main__":
    ReopenJob.run()
