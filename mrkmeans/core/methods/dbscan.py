"""DBSCAN (Ester, Kriegel, Sander and Xu, 1996): clusters of any shape, as connected regions of high density.

It has no rounds. It chooses eps and the partitions from the sample, and one job does the rest (`core/dbscan/plan.py`).
"""

import dataclasses
import math

import numpy as np

from mrkmeans.core.dbscan.parameters import DEFAULT_MIN_ROWS, MAX_KD_TREE_CURVE_ROWS, CoreDistanceCurve, choose_min_rows
from mrkmeans.core.dbscan.partitioning import build_partitioning, get_default_partition_rows
from mrkmeans.core.dbscan.plan import DbscanPlan
from mrkmeans.core.methods.method import MethodSpec, round_estimated_distance
from mrkmeans.core.seeding.initializer import Initializer
from mrkmeans.options.fit import to_int_if_integral
from mrkmeans.record import Record

# This many sampled rows per partition estimate its size to within about 10%.
SAMPLE_ROWS_PER_PARTITION = 256
# A partition of up to this many times the target size is still processed as one chunk.
CHUNK_ROWS_FACTOR = 2


@dataclasses.dataclass(frozen=True)
class Dbscan(MethodSpec, Record):
    supported_options = ("--eps", "--min-rows", "--cell-rows", "--metric cosine", "--metric geo")
    unsupported_options = ("-k", "--init", "--tol", "--max-rounds", "--max-time")
    driver_name = "density"
    is_comparable_to_kmeans = False

    plan: DbscanPlan
    eps: float  # in the units of the labels' `distance` column, like `core_distance_curve`
    core_distance_curve: np.ndarray
    shuffled_row_count: int  # estimated number of rows that the mappers emit
    halo_row_count: int  # of those, the copies sent to a partition other than the row's home partition
    max_reducer_rows: int  # estimated maximum number of rows in a reducer's memory for one partition

    @classmethod
    def get_sample_size(cls, row_count: int, d: int, requested_partition_rows: int | None) -> int:
        return max(
            min(MAX_KD_TREE_CURVE_ROWS, 4 * get_default_partition_rows(d)),
            SAMPLE_ROWS_PER_PARTITION * row_count // (requested_partition_rows or get_default_partition_rows(d)),
        )

    @classmethod
    def from_initializer(cls, initializer: Initializer, tracked_row_indices: np.ndarray) -> Dbscan:
        options, sample, converter = initializer.options, initializer.sample, initializer.distance_converter
        rows = sample.draw_subsample(math.inf, stratified=False)
        inverse_probabilities = (
            rows.effective_weights
            / sample.rows.effective_weights[sample.rows.row_indices.searchsorted(rows.row_indices)]
        )
        order = rows.draw_uniform_values(options.random_state + 1).argsort()
        points, mean_weight = rows.points[order], sample.sampler.mean_weight
        min_rows = float(options.min_rows or DEFAULT_MIN_ROWS)
        if not (options.min_rows or options.eps):
            min_rows = choose_min_rows(sample.population_size, points.shape[1], mean_weight)
        curve = CoreDistanceCurve.from_points(points, sample.population_size, min_rows / mean_weight)
        eps = float(options.eps or round_estimated_distance(curve.choose_eps(), converter))
        partitioning = build_partitioning(
            points, inverse_probabilities[order], converter.to_euclidean_distance(eps), options.cell_rows
        )
        max_chunk_rows = CHUNK_ROWS_FACTOR * int(options.cell_rows or get_default_partition_rows(points.shape[1]))
        plan = DbscanPlan(
            partitioning.partitions,
            converter.to_euclidean_distance(eps),
            max_chunk_rows,
            to_int_if_integral(min_rows),
            initializer.accumulator,
            tracked_row_indices,
        )
        return cls(
            plan,
            eps,
            converter.to_reported_distances(curve.distances**2),
            partitioning.shuffled_row_count,
            partitioning.halo_row_count,
            partitioning.max_reducer_rows,
        )
