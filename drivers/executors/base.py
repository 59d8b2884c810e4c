"""The interface between the drivers and the engine that runs their passes over the rows."""

import abc
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import MIN_SEEDING_ROWS_PER_CLUSTER, Sample, Sampler, StratumStatistics
from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.core.dbscan.merging import MergedClusters
from mrkmeans.core.dbscan.plan import PartitionPlan
from mrkmeans.core.drift.profile import DriftProfile, build_training_profile
from mrkmeans.core.drift.statistics import DriftStatistics
from mrkmeans.core.encoders.encoding import EncodingFactory
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator, create_accumulator
from mrkmeans.core.kernels.points import match_sparsity
from mrkmeans.core.methods.dbscan import Dbscan
from mrkmeans.core.methods.method import Method
from mrkmeans.core.methods.partitioned_seeding import MAX_PARTITION_CENTERS
from mrkmeans.core.model import Model
from mrkmeans.core.seeding.mini_batch import is_large_k
from mrkmeans.drivers.loop import NO_DEADLINE, Deadline
from mrkmeans.errors import UserError
from mrkmeans.formats.results.fit_result import CorePointSource
from mrkmeans.formats.wire.blocks import LabelReport
from mrkmeans.options.fit import MEMORY_BUDGET_ROWS, FitOptions

logger = logging.getLogger(__name__)

# The minimum number of pivots for sampling, for any k. With fewer, entire clusters are far from every pivot.
MIN_PIVOTS = 32
# A table that exceeds memory is sampled at 1/SAMPLE_SIZE_DIVISOR. The first round corrects the sampling error.
SAMPLE_SIZE_DIVISOR = 8
# At large k every round is expensive, so the sample is the entire table up to this size.
LARGE_K_SAMPLE_BYTES = 896 * 2**20


@dataclasses.dataclass(frozen=True)
class TableLabels(abc.ABC):
    """The result of a labeling pass. Each executor's subclass adds the labels or their location."""

    report: LabelReport

    @abc.abstractmethod
    def concatenate_labels(self) -> np.ndarray:
        """Return the (n,) cluster of every row, in input order. -1 marks an outlier or a skipped row."""

    @abc.abstractmethod
    def load_core_rows(self, model: Model) -> Rows | None:
        """Return all core rows of a DBSCAN `model` that has just been fitted, in memory."""


class Executor[L: TableLabels](abc.ABC):
    """Holds one table, and runs every pass over it that a driver needs. `L` is its type of labeling result.

    | Pass | Abstract methods |
    |---|---|
    | Sample | `_load_all_rows` and `_run_sampler`, of which `draw_sample` calls one |
    | Round | `run_round`, `run_last_round` |
    | Label | `label_rows` |
    | DBSCAN | `cluster_dbscan` and then `label_dbscan` to fit; `predict_dbscan` for a saved model |

    An implementation only moves data: the arithmetic is in the state, model or plan that a pass receives. Each pass
    must process every row exactly once, and give the same labels and centers however the rows are partitioned.
    Override `run_stage` to support checkpoints. Drivers never test which implementation they have.
    """

    collects_exemplars = False  # whether labeling returns exemplar rows, for the report
    text_column: str | None = None

    def __init__(
        self,
        column_names: tuple[str, ...],
        passthrough_columns: tuple[str, ...],
        missing_policy: str,
        statistics: TableStatistics,
        create_encoding: EncodingFactory,
    ) -> None:
        statistics.check_max_magnitude()
        self.column_names, self.passthrough_columns = column_names, passthrough_columns
        self.missing_policy, self.statistics = missing_policy, statistics
        self.start_time = time.monotonic()  # --max-time counts from here
        self.encoding = create_encoding(statistics)
        self.is_sparse = statistics.is_sparse
        # d: the number of features or, for sparse rows, of those with a nonzero value.
        self.feature_count = len(self.encoding.get_feature_names(column_names))
        self.values_per_row = self.feature_count  # the size of an average row, in dense values
        if self.is_sparse:
            self.feature_count = (
                self.feature_count if statistics.nonzero_columns is None else len(statistics.nonzero_columns)
            )
            self.values_per_row = statistics.values_per_row

    def run_stage[T](self, name: str, compute: Callable[[], T]) -> T:
        """Return `compute()`. An executor with checkpoints saves the result under `name`."""
        return compute()

    @abc.abstractmethod
    def run_round[M: Method[Any]](self, state: M, sample: Sample, deadline: Deadline = NO_DEADLINE) -> M:
        """Return the state after one pass. Raise DeadlineExceededError instead if `deadline` has expired."""

    @abc.abstractmethod
    def run_last_round[M: Method[Any]](
        self,
        state: M,
        sample: Sample,
        deadline: Deadline,
        order: np.ndarray,
        model: Model,
        example_row_indices: Sequence[int],
    ) -> tuple[M, L | None]:
        """Run a round and label the rows with `model`, whose centers are in `order`. The labels may be None."""

    @abc.abstractmethod
    def label_rows(self, model: Model, example_row_indices: Sequence[int] = ()) -> L:
        """Label every row. The report includes the values of the rows at `example_row_indices`."""

    @abc.abstractmethod
    def cluster_dbscan(self, state: Dbscan) -> tuple[MergedClusters | None, Any]:
        """Cluster each partition of `state.plan`, and merge the local clusters.

        Return the clusters, or None if their count exceeds the limit, and an opaque handle to the rows' local labels.
        """

    @abc.abstractmethod
    def label_dbscan(
        self, model: Model, clusters: MergedClusters, local_labels: Any, example_row_indices: Sequence[int]
    ) -> L:
        """Label every row and collect the core rows. `clusters` and `local_labels` are from `cluster_dbscan`."""

    @abc.abstractmethod
    def predict_dbscan(self, model: Model, plan: PartitionPlan, core_points: CorePointSource) -> L:
        """Label every row with the cluster of the nearest of `core_points` within `plan.eps`, or as noise."""

    def build_profile(self, model: Model, report: LabelReport) -> DriftProfile | None:
        """Return the drift profile of this table, on which `model` was fitted. `report` is from labeling it."""
        return build_training_profile(
            model, report.cluster_statistics.row_counts[:-1], self.get_drift_statistics(model, report), self.statistics
        )

    def get_drift_statistics(self, model: Model, report: LabelReport) -> DriftStatistics:
        """Return the drift statistics of this table. `report` is from labeling it with `model`."""
        assert report.drift_statistics
        return report.drift_statistics

    @abc.abstractmethod
    def _load_all_rows(self) -> Rows | None:
        """Return the encoded rows of positive weight, in input order. Called only if all fit in the sample."""

    @abc.abstractmethod
    def _run_sampler(self, sampler: Sampler) -> StratumStatistics | None:
        """Scan the encoded rows of positive weight with `sampler`, and return the merged result, if any."""

    def draw_sample(self, options: FitOptions, k: int | None) -> tuple[Sample, BinnedAccumulator]:
        """Return the driver's sample, and the accumulator for exact sums, whose bins depend on the sample."""
        statistics, is_identity_encoding = self.statistics, not self.encoding.encoders
        itemsize = statistics.pivots.itemsize if is_identity_encoding and self.encoding.fill_values is None else 8
        max_rows = options.get_max_sample_rows(self.values_per_row * itemsize)
        sample = None
        max_full_rows = max_rows
        has_large_k = k and k <= MAX_PARTITION_CENTERS and is_large_k(k, self.feature_count)
        if has_large_k and not (options.sample_rows or self.is_sparse):
            # Exact iterations need a float32 copy, besides the encoded rows unless those are memory-mapped.
            row_bytes = self.values_per_row * (itemsize if is_identity_encoding else itemsize + 4)
            max_full_rows = max(max_rows, min(MEMORY_BUDGET_ROWS, LARGE_K_SAMPLE_BYTES // row_bytes))
        if statistics.row_count <= max_full_rows:
            rows = self._load_all_rows()
            sample = Sample.from_all_rows(rows, options.random_state) if rows else None
        elif statistics.total_weight:
            if not options.sample_rows and statistics.usable_row_count > max_rows:
                max_rows = min(
                    max_rows,
                    max(
                        statistics.usable_row_count // SAMPLE_SIZE_DIVISOR, 2 * MIN_SEEDING_ROWS_PER_CLUSTER * (k or 0)
                    ),
                )
            logger.info("Sampling about %s rows", f"{min(max_rows, statistics.usable_row_count):,}")
            pivot_rows = self.encoding.encode(Rows.from_points(statistics.pivots), statistics.has_missing)
            pivots = pivot_rows.points.astype(np.float64)
            origin = match_sparsity(pivots, np.zeros((1, pivots.shape[1])))
            pivots = pivots[: max(MIN_PIVOTS, 2 * (k or 0))] if len(pivots) else origin
            rate = max_rows / statistics.usable_row_count if statistics.usable_row_count > max_rows else math.inf
            sampler = Sampler(
                pivots, rate, options.random_state, float(statistics.total_weight / statistics.usable_row_count)
            )
            stratum_statistics = self._run_sampler(sampler)
            sample = sampler.build_sample(stratum_statistics) if stratum_statistics else None
        if sample is None:
            raise UserError(
                "no rows remain to cluster: every row has a missing value, a weight of 0 "
                "or (for cosine, after scaling) only zeros."
            )
        max_magnitude = statistics.max_abs_value if is_identity_encoding else sample.compute_magnitude_bound()
        weight_range = (statistics.min_weight, statistics.max_weight) if statistics.min_weight else None
        accumulator = create_accumulator(
            sample.rows.points, max_magnitude, weight_range, statistics.row_count, self.encoding.has_unit_norm
        )
        if sample.is_full_population:
            accumulator = accumulator.fit_column_bins(sample.rows.points, weight_range, statistics.row_count)
        return sample, accumulator
