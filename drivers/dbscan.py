"""The DBSCAN driver: sample, partition, cluster each partition and merge, then label."""

import dataclasses
import logging
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import Sample
from mrkmeans.core.dbscan.merging import get_max_dbscan_clusters
from mrkmeans.core.dbscan.parameters import DbscanModel
from mrkmeans.core.dbscan.partitioning import get_default_partition_rows
from mrkmeans.core.dbscan.plan import PartitionPlan
from mrkmeans.core.methods.dbscan import CHUNK_ROWS_FACTOR, Dbscan
from mrkmeans.core.model import Model
from mrkmeans.drivers.executors.base import Executor, TableLabels
from mrkmeans.drivers.fit import (
    EXEMPLAR_SEARCH_ROWS,
    FitOutput,
    build_exemplars,
    build_result,
    create_initializer,
    find_exemplar_rows,
)
from mrkmeans.errors import UserError
from mrkmeans.formats.results.fit_result import CorePointSource
from mrkmeans.options.fit import FitOptions

logger = logging.getLogger(__name__)


def fit_table[L: TableLabels](
    executor: Executor[L], options: FitOptions, initial_centers: np.ndarray | None, initial_model: Model | None
) -> FitOutput[L]:
    state, sample = _plan_partitions(executor, options)
    logger.info("Clustering in %s, with eps %g", _describe_partitions(state), state.eps)
    clusters, local_labels = executor.cluster_dbscan(state)
    if clusters is None:
        raise UserError(
            f"--eps {state.eps:g} and --min-rows {state.plan.min_rows} give more than the limit of "
            f"{get_max_dbscan_clusters(executor.feature_count):,} clusters. Increase --eps or --min-rows."
        )
    dbscan_model = DbscanModel(
        state.eps, state.plan.min_rows, state.plan.partitions, clusters.core_counts, state.core_distance_curve
    )
    model = Model(options.method, clusters.means, executor.encoding, density=dbscan_model)
    sample_labels = np.full(len(sample.rows), len(clusters.sizes))
    sample_labels[sample.rows.row_indices.searchsorted(clusters.tracked_rows.row_indices)] = (
        clusters.tracked_rows.cluster_ids
    )

    def assign_clusters(rows: Rows) -> np.ndarray:
        return sample_labels[sample.rows.row_indices.searchsorted(rows.row_indices)]

    exemplar_rows = find_exemplar_rows(model, sample, (), assign_clusters) if executor.collects_exemplars else {}
    labeling = executor.label_dbscan(model, clusters, local_labels, list(exemplar_rows))
    model = dataclasses.replace(
        model, density=dataclasses.replace(dbscan_model, core_checksum=labeling.report.core_checksum)
    )
    result = build_result(executor, model, labeling.report, (), is_converged=True)
    exemplars = build_exemplars(executor, exemplar_rows, labeling.report)
    return FitOutput(result, labeling, sample, assign_clusters, exemplars, executor.text_column)


def predict_table[L: TableLabels](executor: Executor[L], model: Model, core_points: CorePointSource) -> L:
    assert model.density
    eps, d = model.encoding.to_euclidean_distance(model.density.eps), model.centers.shape[1]
    return executor.predict_dbscan(
        model,
        PartitionPlan(model.density.partitions, eps, CHUNK_ROWS_FACTOR * get_default_partition_rows(d)),
        core_points,
    )


def _plan_partitions(executor: Executor[Any], options: FitOptions) -> tuple[Dbscan, Sample]:
    """Return the initial state, and the subset of the sample that the report uses."""
    d = executor.feature_count
    sample_size = min(
        Dbscan.get_sample_size(executor.statistics.row_count, d, options.cell_rows), options.get_max_sample_rows(8 * d)
    )
    initializer = create_initializer(
        executor, dataclasses.replace(options, sample_rows=options.sample_rows or sample_size), None
    )
    sample = initializer.sample.downsample_rows(EXEMPLAR_SEARCH_ROWS)
    return executor.run_stage("cells", lambda: Dbscan.from_initializer(initializer, sample.rows.row_indices)), sample


def _describe_partitions(state: Dbscan) -> str:
    partition_count = len(state.plan.partitions)
    if partition_count <= 1:
        return "one partition"
    halo_fraction = state.halo_row_count / (state.shuffled_row_count - state.halo_row_count)
    return f"{partition_count:,} partitions, whose halos add {halo_fraction:.0%}"
