"""The driver of the iterative methods: sample, seed, run rounds, label.

The rows are labeled in the last round or by a job after it. That pass also returns the values of the *exemplars*, a few
representative rows of each cluster for the report. Each method names its driver, a module that implements FitProcedure.
"""

import dataclasses
import functools
import importlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import Sample
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.kernels.assignment import assign_points, compute_squared_errors
from mrkmeans.core.kernels.points import argsort_rows, match_sparsity
from mrkmeans.core.methods.method import Method
from mrkmeans.core.methods.registry import METHODS, create_initial_state
from mrkmeans.core.methods.split_merge import SplitMerge
from mrkmeans.core.model import Model
from mrkmeans.core.seeding.initializer import Initializer
from mrkmeans.drivers.executors.base import Executor, TableLabels
from mrkmeans.drivers.loop import Deadline, run_rounds
from mrkmeans.errors import UserError
from mrkmeans.formats.results.fit_result import CorePointSource, FitResult
from mrkmeans.formats.wire.blocks import ExampleRow, LabelReport
from mrkmeans.options.fit import (
    MAX_CENTER_VALUES,
    MAX_CLUSTERS,
    MAX_LARGE_CENTER_VALUES,
    MAX_LARGE_K,
    MAX_SPARSE_CENTER_VALUES,
    FitOptions,
)

logger = logging.getLogger(__name__)

PROCEDURE_MODULES = {
    "rounds": "mrkmeans.drivers.fit",
    "density": "mrkmeans.drivers.dbscan",
    "constrained": "mrkmeans.drivers.constrained",
}
# Errors are summed in task completion order, so their last digits are not reproducible.
ERROR_SIGNIFICANT_DIGITS = 12
# A model has k such sums, each a chance for the rounding to differ, so they keep fewer digits.
CLUSTER_SUM_DIGITS = 10
EXEMPLARS_PER_CLUSTER = 3
MAX_EXEMPLAR_CLUSTERS = 300
# Exemplars are the rows nearest to each center among this many rows of the sample.
EXEMPLAR_SEARCH_ROWS = 20_000


@dataclasses.dataclass(frozen=True)
class Exemplar:
    cluster: int
    row_index: int
    passthrough_values: dict[str, str | None]
    values: np.ndarray  # the numeric columns, before encoding


def find_exemplar_rows(
    model: Model, sample: Sample, medoid_row_indices: Sequence[int], assign_clusters: Callable[[Rows], np.ndarray]
) -> dict[int, int]:
    """Return row index → cluster, nearest rows first. Medoids are included even if not in `sample`."""
    rows = sample.draw_subsample(EXEMPLAR_SEARCH_ROWS, stratified=False)
    rows = rows.replace_labels(assign_clusters(rows))
    rows = rows.take(rows.labels < min(len(model.centers), MAX_EXEMPLAR_CLUSTERS))
    errors = compute_squared_errors(rows.points, model.centers, rows.labels)
    order = np.lexsort((errors, rows.labels))
    has_distinct_error = np.diff(errors[order], prepend=-1.0) != 0
    # Retain one row from each set of duplicates.
    distinct_indices = order[has_distinct_error | (np.diff(rows.labels[order], prepend=-1) != 0)]
    rows = rows.take(distinct_indices).select_smallest_per_label(errors[distinct_indices], EXEMPLARS_PER_CLUSTER)
    rows = rows.take(np.lexsort((rows.row_indices, compute_squared_errors(rows.points, model.centers, rows.labels))))
    medoid_clusters = {
        row_index: cluster
        for cluster, row_index in enumerate(medoid_row_indices[:MAX_EXEMPLAR_CLUSTERS])
        if row_index >= 0
    }
    return medoid_clusters | dict(zip(rows.row_indices.tolist(), rows.labels.tolist()))


@dataclasses.dataclass(frozen=True)
class ClusterOrdering:
    sorts_by_size: bool  # largest first; otherwise in the order of the initial centers
    keeps_empty_clusters: bool

    def compute_order(self, centers: np.ndarray, sizes: np.ndarray, retained_indices: np.ndarray) -> np.ndarray:
        """Return the indices of the centers that the model includes, in the model's order."""
        indices = np.arange(len(centers)) if self.keeps_empty_clusters else retained_indices
        return indices[_argsort_by_size(centers[indices], sizes[indices])] if self.sorts_by_size else indices


@dataclasses.dataclass(frozen=True)
class ConvergenceResult[L: TableLabels]:
    state: Method[Any]  # holds the centers that are saved
    cluster_order: np.ndarray
    model: Model
    labeling: L
    round_errors: list[float]
    is_converged: bool
    exemplar_rows: dict[int, int]  # from `find_exemplar_rows`


def compute_final_sizes(state: Method[Any], initializer: Initializer, retained_sample: Sample) -> np.ndarray | None:
    """Return the (k,) cluster sizes if seeding has converged, so that the first round is the last."""
    is_converged = state.is_converged_on_sample or (initializer.should_refine and retained_sample.is_full_population)
    if state.final_sizes is None and is_converged and not initializer.options.probes:
        return _compute_cluster_sizes(state, initializer.sample)
    return state.final_sizes


def iterate_and_label[L: TableLabels](
    executor: Executor[L],
    options: FitOptions,
    state: Method[Any],
    sample: Sample,
    ordering: ClusterOrdering,
    initial_sizes: np.ndarray | None,
) -> ConvergenceResult[L]:
    """Run rounds from `state`, then label the rows. `initial_sizes` is from `compute_final_sizes`."""
    # If seeding has reached `tol` on all rows, a single round is run, only to evaluate the result.
    is_evaluation_only = bool(options.tol and state.is_converged_on_sample)
    evaluated_state = state  # holds the centers that the latest RoundResult describes
    round_labeling: tuple[Model, L] | None = None  # set if the latest round also labeled the rows
    errors: list[float] = []

    exemplar_rows: dict[int, int] = {}

    def select_example_row_indices(state: Method[Any], order: np.ndarray, model: Model) -> list[int]:
        nonlocal exemplar_rows
        exemplar_rows = (
            find_exemplar_rows(model, sample, state.get_center_row_indices(order), model.assign_encoded_rows)
            if executor.collects_exemplars
            else {}
        )
        return list(dict.fromkeys([*state.get_center_row_indices(order), *exemplar_rows]))

    def run_round(input_state: Method[Any], deadline: Deadline) -> Method[Any]:
        nonlocal evaluated_state, round_labeling
        sizes = input_state.final_sizes if errors else initial_sizes
        if sizes is None:
            next_state, round_labeling = executor.run_round(input_state, sample, deadline), None
        else:
            order = ordering.compute_order(input_state.centers, sizes, np.flatnonzero(sizes))
            model = input_state.build_model(options.method, order, executor.encoding)
            next_state, labeling = executor.run_last_round(
                input_state, sample, deadline, order, model, select_example_row_indices(input_state, order, model)
            )
            round_labeling = (model, labeling) if labeling else None
        assert next_state.round_result
        if np.array_equal(next_state.round_result.input_centers, input_state.centers):
            evaluated_state = input_state
        return next_state

    if is_evaluation_only and options.probes:  # labeling evaluates the centers, and their order needs no sizes
        order = np.arange(len(state.centers))
        model = state.build_model(options.method, order, executor.encoding)
        labeling = executor.label_rows(model, select_example_row_indices(state, order, model))
        error = float(labeling.report.cluster_statistics.squared_error_sums.sum())
        return ConvergenceResult(state, order, model, labeling, [error], False, exemplar_rows)

    max_rounds = 1 if is_evaluation_only else options.max_rounds
    deadline = Deadline(executor.start_time, options.max_time)
    for state in run_rounds(state, run_round, options.tol, max_rounds, deadline):  # noqa: B020
        assert state.round_result
        errors.append(state.round_result.objective)
    round_result = state.round_result
    assert round_result
    # A run that reached a limit keeps its last update, unless ordering the clusters would need another pass.
    has_reached_limit = not (round_result.is_converged or is_evaluation_only) and (
        len(errors) == max_rounds or deadline.is_expired
    )
    if has_reached_limit and (sample.is_full_population or not ordering.sorts_by_size):
        state = state.discard_extrapolation()
        sizes = _compute_cluster_sizes(state, sample) if ordering.sorts_by_size else round_result.sizes
    else:
        state, sizes = evaluated_state, round_result.sizes
    order = ordering.compute_order(state.centers, sizes, state.get_retained_center_indices(round_result))
    model = state.build_model(options.method, order, executor.encoding)
    if round_labeling and np.array_equal(round_labeling[0].centers, model.centers):
        labeling = round_labeling[1]
    else:
        labeling = executor.label_rows(model, select_example_row_indices(state, order, model))
    row_counts = labeling.report.cluster_statistics.row_counts[: len(order)]
    # Rows of weight 0 count toward the cluster sizes, but the rounds skip them.
    if ordering.sorts_by_size and (np.diff(row_counts) > 0).any():
        order = order[_argsort_by_size(model.centers, row_counts)]
        model = state.build_model(options.method, order, executor.encoding)
        labeling = executor.label_rows(model, select_example_row_indices(state, order, model))
    return ConvergenceResult(state, order, model, labeling, errors, round_result.is_converged, exemplar_rows)


def _argsort_by_size(centers: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    order = argsort_rows(centers)
    return order[np.argsort(-sizes[order], kind="stable")]


def _compute_cluster_sizes(state: Method[Any], sample: Sample) -> np.ndarray:
    """Return the (k,) cluster sizes. `sample` must contain every row."""
    k = len(state.centers)
    return np.bincount(assign_points(sample.rows.points, state.centers, state.radius).labels, minlength=k)[:k]


@dataclasses.dataclass(frozen=True)
class FitOutput[L: TableLabels]:
    result: FitResult
    labeling: L
    sample: Sample
    assign_clusters: Callable[[Rows], np.ndarray]  # for rows of `sample`; the label k marks an outlier
    exemplars: tuple[Exemplar, ...] = ()
    text_column: str | None = None  # the column's name in this input


def check_cluster_count(
    k: int, d: int, row_count: int | None = None, is_sparse: bool = False, supports_large_k: bool = False
) -> None:
    max_k, max_values = (
        (MAX_LARGE_K, MAX_LARGE_CENTER_VALUES) if supports_large_k else (MAX_CLUSTERS, MAX_CENTER_VALUES)
    )
    if is_sparse:
        max_k, max_values = MAX_CLUSTERS, MAX_SPARSE_CENTER_VALUES
    if k > max_k or k * d > max_values:
        raise UserError(
            f"{k:,} clusters of {d:,} columns exceed the limits: k up to {max_k:,}, and k × columns "
            f"up to {max_values:,}. Reduce -k."
        )
    if row_count is not None and k > row_count:
        raise UserError(f"{k:,} clusters were requested, but there are only {row_count:,} rows to cluster. Reduce -k.")


def create_initializer(
    executor: Executor[Any], options: FitOptions, initial_centers: np.ndarray | None, initial_model: Model | None = None
) -> Initializer:
    """Draw the sample. `initial_centers` are in input units, and `initial_model` is their model, if any."""
    k = options.get_initial_k(initial_centers)
    if initial_centers is not None:
        if not options.has_auto_k and options.n_clusters not in (None, k):
            raise UserError(f"-k is {options.n_clusters}, but --init has {k} centers. Omit -k, or set it to {k}.")
        initial_centers = (
            initial_model.centers if initial_model else encode_initial_centers(initial_centers, executor.encoding)
        )
    check_cluster_count(
        options.k_range[0] if options.k_range else k or 1,
        executor.feature_count,
        executor.statistics.row_count,
        executor.is_sparse,
        options.supports_large_k,
    )
    sample, accumulator = executor.draw_sample(options, k)
    check_cluster_count(
        k or 1, executor.feature_count, sample.population_size, executor.is_sparse, options.supports_large_k
    )
    initial_centers = None if initial_centers is None else match_sparsity(sample.rows.points, initial_centers)
    if initial_model and not options.finds_k:  # relocation would give a cluster's id to part of another cluster
        accumulator = dataclasses.replace(accumulator, relocates_empty_clusters=False)
    return Initializer(sample, accumulator, options, executor.encoding, initial_centers)


def encode_initial_centers(initial_centers: np.ndarray, encoding: Encoding, flag: str = "--init") -> np.ndarray:
    if not len(initial_centers):
        return initial_centers
    if encoding.categorical_columns or encoding.text_column is not None:
        raise UserError("with --categories or --text, --init must be a model, which has the categories or terms.")
    points = encoding.encode(Rows.from_points(initial_centers.astype(np.float64)), False).points
    if len(points) < len(initial_centers):
        raise UserError(
            f"{flag} has a center that is all zeros (undefined for --metric cosine) or has invalid coordinates "
            f"({len(initial_centers) - len(points):,} of {len(initial_centers):,} centers)."
        )
    return points


def fit_table[L: TableLabels](
    executor: Executor[L],
    options: FitOptions,
    initial_centers: np.ndarray | None = None,
    initial_model: Model | None = None,
) -> FitOutput[L]:
    """Fit and label. If `initial_centers` are from `initial_model`, its clusters keep their ids, even if empty."""
    options = dataclasses.replace(options, tol=options.effective_tol)
    # The groups of --probes depend on the set of centers and on their order, so neither may change after a round.
    ordering = ClusterOrdering(
        sorts_by_size=(initial_centers is None or options.finds_k) and not options.probes,
        keeps_empty_clusters=(initial_model is not None and not options.finds_k) or bool(options.probes),
    )
    with Deadline(executor.start_time, options.max_time).limit_inner_loops(options.tol):
        state, sample, search_state, errors, sizes = _initialize_state(
            executor, options, initial_centers, initial_model
        )
        convergence = iterate_and_label(executor, options, state, sample, ordering, sizes)
    state, order = convergence.state, convergence.cluster_order
    model, labeling = convergence.model, convergence.labeling
    errors += map(round_error, convergence.round_errors)

    result = build_result(
        executor, model, labeling.report, state.get_center_row_indices(order), convergence.is_converged
    )
    result = dataclasses.replace(result, round_count=len(errors), round_errors=tuple(errors))
    if search_state:
        tree = search_state.build_final_tree(order, model.centers, labeling.report.cluster_statistics)
        result = dataclasses.replace(
            result, tree=tree, reached_max_k=search_state.is_capped, evidence=search_state.evidence
        )
    exemplars = build_exemplars(executor, convergence.exemplar_rows, labeling.report)
    return FitOutput(result, labeling, sample, model.assign_encoded_rows, exemplars, executor.text_column)


def predict_table[L: TableLabels](executor: Executor[L], model: Model, core_points: CorePointSource) -> L:
    return executor.label_rows(model)


def build_result(
    executor: Executor[Any], model: Model, report: LabelReport, center_row_indices: Sequence[int], is_converged: bool
) -> FitResult:
    """Return a FitResult from the labeling `report`, with no rounds. `center_row_indices` identify the medoids."""
    k, statistics = len(model.centers), report.cluster_statistics
    centers, medoids = _decode_centers(
        model, center_row_indices, report, len(executor.column_names), executor.passthrough_columns
    )
    return FitResult(
        model,
        executor.column_names,
        centers,
        statistics.row_counts[:k],
        sse=round_error(statistics.squared_error_sums[:k].sum()),
        cost=round_error(statistics.distance_sums[:k].sum()),
        round_count=0,
        converged=is_converged,
        round_errors=(),
        outlier_count=int(statistics.row_counts[k]),
        skipped_count=executor.statistics.row_count
        - executor.statistics.rejected_row_count
        - int(statistics.row_counts.sum()),
        rejected_count=executor.statistics.rejected_row_count,
        missing_policy=executor.missing_policy,
        medoids=medoids,
        profile=executor.build_profile(model, report),
        weights=round_cluster_sums(statistics.weight_sums[:k]),
        squared_errors=round_cluster_sums(statistics.squared_error_sums[:k]),
        batch_digests=(executor.statistics.digest,),
    )


def build_exemplars(
    executor: Executor[Any], exemplar_rows: dict[int, int], report: LabelReport
) -> tuple[Exemplar, ...]:
    example_rows = {example.row_index: example for example in report.example_rows}
    return tuple(
        Exemplar(
            cluster,
            row_index,
            dict(zip(executor.passthrough_columns, example_rows[row_index].passthrough_values)),
            example_rows[row_index].values,
        )
        for row_index, cluster in exemplar_rows.items()
        if row_index in example_rows  # a resumed run may have labeled its rows with --no-examples
    )


def _initialize_state(
    executor: Executor[Any], options: FitOptions, initial_centers: np.ndarray | None, initial_model: Model | None
) -> tuple[Method[Any], Sample, SplitMerge | None, list[float], np.ndarray | None]:
    """Return the initial state, the sample, the k search's last state (or None) and errors, and the final sizes."""
    initializer = create_initializer(executor, options, initial_centers, initial_model)
    logger.info("Seeding")
    state = executor.run_stage("seed", lambda: create_initial_state(initializer))
    sample, search_state, errors = initializer.sample.downsample_rows(), None, []
    if state.is_split_merge:
        logger.info("Splitting and merging")
        all_rows = initializer.sample.rows if initializer.sample.is_full_population else None

        def run_round(state: SplitMerge, _: Deadline) -> SplitMerge:
            """Run the round in the driver if its sample has every row, and otherwise as a pass."""
            if all_rows is None:
                return executor.run_round(state, sample)
            return executor.run_stage(f"search-{state.round_number}", lambda: state.run_round(all_rows))

        for search_state in run_rounds(cast(SplitMerge, state), run_round):
            errors.append(_get_rounded_error(search_state))
        assert search_state
        logger.info("Found k = %d", len(search_state.centers))
        state = executor.run_stage("reseed", functools.partial(search_state.to_kmeans, initializer))
    if not state.has_valid_centers:
        logger.info("Computing the initial centers")
        state = executor.run_round(state, sample)
    return state, sample, search_state, errors, compute_final_sizes(state, initializer, sample)


def _decode_centers(
    model: Model,
    center_row_indices: Sequence[int],
    report: LabelReport,
    numeric_column_count: int,
    passthrough_columns: tuple[str, ...],
) -> tuple[np.ndarray, tuple[dict[str, Any], ...]]:
    """Return the centers in input units and, for medoids, each one's row index and passthrough values."""
    centers, example_rows = model.encoding.decode(model.centers), {row.row_index: row for row in report.example_rows}
    if not center_row_indices:
        return centers, ()
    # An initial model's medoid with no assigned rows keeps its position, and has the row index -1.
    example_rows[-1] = ExampleRow(-1, np.full(centers.shape[1], np.nan), (None,) * len(passthrough_columns))
    values = np.full(centers.shape, np.nan)  # the input values, which have no rounding error from encoding
    values[:, :numeric_column_count] = [
        example_rows[row_index].values[:numeric_column_count] for row_index in center_row_indices
    ]
    medoids = tuple(
        {"row": row_index, "kept": dict(zip(passthrough_columns, example_rows[row_index].passthrough_values))}
        for row_index in center_row_indices
    )
    return np.where(np.isnan(values), centers, values), medoids


def _get_rounded_error(state: Method[Any]) -> float:
    assert state.round_result
    return round_error(state.round_result.objective)


def round_error(error: float, digit_count: int = ERROR_SIGNIFICANT_DIGITS) -> float:
    return float(f"{error:.{digit_count}g}")


def round_cluster_sums(sums: np.ndarray) -> np.ndarray:
    return np.array([round_error(value, CLUSTER_SUM_DIGITS) for value in sums.tolist()])


class FitProcedure(Protocol):
    def fit_table[L: TableLabels](
        self,
        executor: Executor[L],
        options: FitOptions,
        initial_centers: np.ndarray | None,
        initial_model: Model | None,
    ) -> FitOutput[L]:
        """Fit and label the table. `initial_model` is the model that `initial_centers` are from, if any."""

    def predict_table[L: TableLabels](self, executor: Executor[L], model: Model, core_points: CorePointSource) -> L:
        """Label the rows with a saved model."""


def get_fit_procedure(method: str, is_constrained: bool = False) -> FitProcedure:
    return importlib.import_module(PROCEDURE_MODULES["constrained" if is_constrained else METHODS[method].driver_name])
