"""The executor for in-memory arrays. It calls the phases directly: an inline job costs 40 ms and writes files."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mrkmeans.core.data.pass_statistics import PassStatistics, Scanner
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import Sample, Sampler, StratumStatistics
from mrkmeans.core.data.table_statistics import Aggregate, StatisticsSpec, TableStatistics
from mrkmeans.core.dbscan.merging import LocalLabels, MergedClusters, RangeLabels, merge_local_clusters
from mrkmeans.core.dbscan.parameters import CoreRowChecksum
from mrkmeans.core.dbscan.partitioning import HALO_EPS_FACTOR
from mrkmeans.core.dbscan.plan import PartitionPlan
from mrkmeans.core.drift.statistics import DriftStatistics, get_drift_sample_stride
from mrkmeans.core.encoders.encoding import EncodingFactory
from mrkmeans.core.kernels.parallel import compute_max_scan_values, map_parallel, map_slices, split_range
from mrkmeans.core.kernels.points import estimate_values_per_row
from mrkmeans.core.methods.dbscan import Dbscan
from mrkmeans.core.methods.method import Method
from mrkmeans.core.model import LabelingResult, Model
from mrkmeans.drivers.executors.base import Executor, TableLabels
from mrkmeans.drivers.loop import NO_DEADLINE, Deadline
from mrkmeans.formats.results.fit_result import CorePointSource
from mrkmeans.formats.wire.blocks import ExampleRow, LabelReport
lazy from mrkmeans.core.dbscan.plan import label_by_nearest_core


@dataclasses.dataclass(frozen=True)
class LabelArrays(TableLabels):
    block_labels: list[LabelingResult]  # for consecutive blocks of rows
    core_points: Rows | None = None

    def load_core_rows(self, model: Model) -> Rows | None:
        return self.core_points

    def concatenate_labels(self) -> np.ndarray:
        return np.concatenate([labels.clusters for labels in self.block_labels])


class MemoryExecutor(Executor[LabelArrays]):
    def __init__(
        self,
        values: np.ndarray,
        weights: np.ndarray | None,
        column_names: tuple[str, ...],
        missing_policy: str,
        statistics_spec: StatisticsSpec,
        create_encoding: EncodingFactory,
        token_counts: Aggregate | None = None,
    ) -> None:
        def compute_statistics(row_slice: slice) -> TableStatistics:
            return statistics_spec.compute_statistics(
                values[row_slice], None if weights is None else weights[row_slice]
            )

        values_per_row = estimate_values_per_row(values)
        partial_statistics = map_slices(
            compute_statistics, len(values), compute_max_scan_values(0, values_per_row) // values_per_row
        )
        super().__init__(
            column_names,
            (),
            missing_policy,
            functools.reduce(TableStatistics.merge, partial_statistics).add_aggregate(token_counts),
            create_encoding,
        )
        self._raw_rows = Rows.from_points(values, weights)

    def run_round[M: Method[Any]](self, state: M, sample: Sample, deadline: Deadline = NO_DEADLINE) -> M:
        deadline.raise_if_expired()
        state = state.prepare_round(sample)
        statistics = self._scan_blocks(state, len(state.centers))
        assert statistics
        return state.update_state(state.add_proposals(statistics))

    def run_last_round[M: Method[Any]](
        self,
        state: M,
        sample: Sample,
        deadline: Deadline,
        order: np.ndarray,
        model: Model,
        example_row_indices: Sequence[int],
    ) -> tuple[M, LabelArrays]:
        deadline.raise_if_expired()
        state, blocks, block_labels = state.prepare_round(sample), self._split_into_blocks(len(state.centers)), {}

        def load_block(index: int) -> Rows:
            block_labels[index], rows = model.encode_and_label_rows(
                blocks[index], self.statistics.has_missing, with_memberships=False
            )
            return rows.drop_zero_weight_rows()

        loaders = [functools.partial(load_block, index) for index in range(len(blocks))]
        statistics = state.scan_and_merge_blocks(loaders, functools.partial(state.scan_labeled_rows, order))
        assert statistics
        next_state = state.update_state(state.add_proposals(statistics))
        return next_state, self._build_label_arrays(
            [block_labels[index] for index in sorted(block_labels)], example_row_indices
        )

    def label_rows(self, model: Model, example_row_indices: Sequence[int] = ()) -> LabelArrays:
        blocks, has_missing = self._split_into_blocks(len(model.centers)), self.statistics.has_missing
        return self._build_label_arrays(
            list(map_parallel(lambda rows: model.label_rows(rows, has_missing, False), blocks)), example_row_indices
        )

    def cluster_dbscan(self, state: Dbscan) -> tuple[MergedClusters | None, tuple[Rows, list[LocalLabels]]]:
        """Cluster the partitions. The handle has the encoded rows, so `label_dbscan` does not encode them again."""
        plan, rows, records, label_chunks = state.plan, self.encode_rows(), [], []

        def cluster_partition(partition: int, partition_rows: Rows) -> tuple[list[Any], Any]:
            return plan.reduce_partition(partition, plan.build_chunks([partition_rows]))

        for partition_records, partition_labels in _map_partitions(
            cluster_partition, plan, rows, HALO_EPS_FACTOR * plan.eps
        ):
            records += partition_records
            label_chunks += partition_labels
        return merge_local_clusters(records, plan.accumulator), (rows, label_chunks)

    def label_dbscan(
        self,
        model: Model,
        clusters: MergedClusters,
        local_labels: tuple[Rows, list[LocalLabels]],
        example_row_indices: Sequence[int],
    ) -> LabelArrays:
        (rows, label_chunks), range_labels = local_labels, RangeLabels.create_empty(0, self.statistics.row_count)
        for chunk in label_chunks:
            range_labels.add_local_labels(chunk, clusters.mapping)
        labeling = self._label_encoded_rows(model, range_labels, rows, example_row_indices)
        core_points = range_labels.select_core_rows(rows)
        return LabelArrays(
            dataclasses.replace(labeling.report, core_checksum=CoreRowChecksum.from_rows(core_points)),
            labeling.block_labels,
            core_points,
        )

    def predict_dbscan(self, model: Model, plan: PartitionPlan, core_points: CorePointSource) -> LabelArrays:
        assert isinstance(core_points, Rows)
        rows, range_labels = self.encode_rows(), RangeLabels.create_empty(0, self.statistics.row_count)
        core_indices = dict(plan.partitions.route_points(core_points.points, plan.eps))

        def label_partition(partition: int, partition_rows: Rows) -> Any:
            return label_by_nearest_core(
                plan,
                partition,
                plan.build_chunks([partition_rows]),
                plan.build_chunks([core_points.take(core_indices.get(partition, slice(0)))]),
            )

        for label_chunks in _map_partitions(label_partition, plan, rows, 0):
            for chunk in label_chunks:
                range_labels.add_local_labels(chunk, None)
        return self._label_encoded_rows(model, range_labels, rows, ())

    def _label_encoded_rows(
        self, model: Model, range_labels: RangeLabels, rows: Rows, example_row_indices: Sequence[int]
    ) -> LabelArrays:
        """Label each block from `range_labels`. `rows` is from `encode_rows`, which omits skipped rows."""

        def label_block(raw_rows: Rows) -> LabelingResult:
            first_row = raw_rows.row_indices[0] if len(raw_rows) else 0
            encoded_rows = rows.take(slice(*rows.row_indices.searchsorted([first_row, first_row + len(raw_rows)])))
            return model.label_encoded_rows(range_labels, raw_rows, encoded_rows)[0]

        return self._build_label_arrays(
            list(map_parallel(label_block, self._split_into_blocks(len(model.centers)))), example_row_indices
        )

    def encode_rows(self) -> Rows:
        """Return the encoded rows, without those that cannot be labeled."""
        return self.encoding.encode(self._raw_rows, self.statistics.has_missing)

    def _build_label_arrays(
        self, block_labels: list[LabelingResult], example_row_indices: Sequence[int]
    ) -> LabelArrays:
        example_rows = tuple(ExampleRow(index, self._raw_rows.points[index], ()) for index in example_row_indices)
        return LabelArrays(
            LabelReport(PassStatistics.merge([labels.cluster_statistics for labels in block_labels]), 0, example_rows),
            block_labels,
        )

    def compute_distances(self, model: Model) -> np.ndarray:
        blocks = self._split_into_blocks(len(model.centers))
        return np.concatenate(
            list(map_parallel(lambda rows: model.compute_center_distances(rows, self.statistics.has_missing), blocks))
        )

    def find_top_clusters(self, model: Model, count: int) -> tuple[np.ndarray, np.ndarray]:
        blocks, has_missing = self._split_into_blocks(0), self.statistics.has_missing
        clusters, distances = zip(*map_parallel(lambda rows: model.find_top_clusters(rows, has_missing, count), blocks))
        return np.concatenate(clusters), np.concatenate(distances)

    def compute_memberships(self, model: Model) -> np.ndarray:
        """Return the (n, k) memberships for a fuzzy `model`."""
        block_labels = map_parallel(
            lambda rows: model.label_rows(rows, self.statistics.has_missing),
            self._split_into_blocks(len(model.centers)),
        )
        return np.concatenate([labels.memberships for labels in block_labels if labels.memberships is not None])

    def get_drift_statistics(self, model: Model, report: LabelReport) -> DriftStatistics:
        """Compute the statistics on demand, so that the estimator's `predict` does not incur their cost."""
        d, has_missing = len(self.column_names), self.statistics.has_missing
        stride = get_drift_sample_stride(self.statistics, model.centers)
        return functools.reduce(
            DriftStatistics.merge,
            map_parallel(
                lambda rows: DriftStatistics.from_rows(rows, d, has_missing, stride), self._split_into_blocks(0)
            ),
        )

    def _load_all_rows(self) -> Rows:
        return self._encode_training_rows(self._raw_rows)

    def _run_sampler(self, sampler: Sampler) -> StratumStatistics | None:
        return self._scan_blocks(sampler, 1)

    def _scan_blocks[T: PassStatistics](self, scanner: Scanner[T], k: int) -> T | None:
        return scanner.scan_and_merge_blocks(
            [functools.partial(self._encode_training_rows, rows) for rows in self._split_into_blocks(k)]
        )

    def _encode_training_rows(self, raw_rows: Rows) -> Rows:
        return self.encoding.encode_for_training(raw_rows, self.statistics.has_missing)

    def _split_into_blocks(self, k: int) -> list[Rows]:
        d = self.encoding.get_encoded_width(self._raw_rows.points, self.statistics.has_missing)
        return [
            self._raw_rows.take(row_slice)
            for row_slice in split_range(len(self._raw_rows), compute_max_scan_values(k, d) // d)
        ]


def _map_partitions[T](
    function: Callable[[int, Rows], T], plan: PartitionPlan, rows: Rows, radius: float
) -> Iterator[T]:
    routes = list(plan.partitions.route_points(rows.points, radius))
    return map_parallel(lambda route: function(route[0], rows.take(route[1])), routes)
