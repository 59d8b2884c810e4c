"""DBSCAN as two chained steps. The algorithm is in mrkmeans.core.dbscan, and the state is a DbscanPlan.

Reduce #1 also writes each row's local label to a side file, from which `dbscan_label.py` computes the final labels.
"""

from collections.abc import Iterator
from typing import Any

from mrjob.step import MRStep

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.dbscan.merging import merge_local_clusters, split_array_record
from mrkmeans.core.dbscan.partitioning import HALO_EPS_FACTOR
from mrkmeans.formats.wire.blocks import Block
from mrkmeans.jobs.base import KeyValuePairs
from mrkmeans.jobs.dbscan_base import PartitionJob


class DbscanJob(PartitionJob):
    streamed_reducer_steps = (0,)

    def steps(self) -> list[MRStep]:
        return [
            MRStep(mapper=self.mapper_1_route_to_partitions, reducer=self.reducer_1_cluster_partitions),
            MRStep(reducer=self.reducer_2_merge_local_clusters, jobconf={"mapreduce.job.reduces": 1}),
        ]

    def mapper_1_route_to_partitions(self, _: None, blocks: Iterator[Block]) -> KeyValuePairs:
        """Map #1: blocks of points → (partition, the points in it or in its halo)."""
        return self.route_to_partitions(self.encode_blocks(blocks), HALO_EPS_FACTOR * self.state.eps)

    def reducer_1_cluster_partitions(self, _: None, groups: Iterator[tuple[int, Iterator[Rows]]]) -> KeyValuePairs:
        """Reduce #1: a partition's points → its local clusters' sums, and the core rows in other partitions' halos."""
        partitions = ((partition, self.state.build_chunks(batches)) for partition, batches in groups)
        with self.open_local_labels_writer() as write_labels:
            results = self.map_partitions(lambda arguments: self.state.reduce_partition(*arguments), partitions)
            for records, label_chunks in results:
                for local_labels in label_chunks:
                    write_labels(local_labels)
                yield from (("local_clusters", chunk) for record in records for chunk in split_array_record(record))

    def reducer_2_merge_local_clusters(self, _: str, records: Iterator[Any]) -> KeyValuePairs:
        """Reduce #2: all local clusters → the clusters, and the mapping from local clusters to them."""
        yield None, merge_local_clusters(records, self.state.accumulator)


if __name__ == "__main__":
    DbscanJob.run()
