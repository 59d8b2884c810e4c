"""The driver of k-means with size limits or fixed centers.

It solves on the sample, starting from the unconstrained optimum. If the sample is the whole table, that is the result.
Otherwise each round measures the solution on all rows, and the last one makes the limits hold exactly.
"""

import dataclasses
import logging
import math
from typing import Any

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from mrkmeans.core.balancing.assignment import TrainingLabels
from mrkmeans.core.balancing.iteration import ConstrainedProblem, PricedSolution
from mrkmeans.core.balancing.limits import SizeLimits
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import Sample
from mrkmeans.core.iteration.monitor import is_time_expired
from mrkmeans.core.kernels.approximate_distances import estimate_squared_distances
from mrkmeans.core.kernels.assignment import compute_squared_errors, find_nearest_centers
from mrkmeans.core.kernels.parallel import map_parallel
from mrkmeans.core.kernels.points import compute_squared_norms
from mrkmeans.core.methods.constrained import ConstrainedKMeans
from mrkmeans.core.model import Model
from mrkmeans.core.seeding.initializer import Initializer
from mrkmeans.core.seeding.kmeans_plus_plus import seed_random_rows
from mrkmeans.drivers import fit
from mrkmeans.drivers.executors.base import Executor, TableLabels
from mrkmeans.drivers.loop import Deadline
from mrkmeans.errors import JobError, UserError
from mrkmeans.formats.results.initial_centers import load_fixed_centers
from mrkmeans.options.fit import FitOptions, get_max_in_memory_rows
from mrkmeans.terminal import log_progress

logger = logging.getLogger(__name__)

# The solver uses this many rows, or this many per cluster if that is more. Starts are compared on fewer.
SOLVER_ROWS, SOLVER_ROWS_PER_CLUSTER = 2**17, 256
START_ROWS, START_ROWS_PER_CLUSTER = 4096, 100
# The number of starts from random rows. Tight limits need centers where the rows are, not where the error is.
RANDOM_START_COUNT = 2
# The tolerances of the iterations from each start and, if --tol is not set, of all later ones and of the rounds.
START_TOLERANCE, SOLVER_TOLERANCE, ROUND_TOLERANCE = 1e-4, 1e-5, 2e-4
# The centers move in at most this many rounds. At most this many more adjust only the prices.
MAX_CENTER_ROUNDS, MAX_PRICE_ROUNDS = 12, 16
# The tolerance on the sizes before a round, in rows per cluster.
ROUND_SIZE_TOLERANCE_ROWS = 4
# The rows of the first frontier. Each round that fails to meet the limits doubles them, up to the maximum.
FRONTIER_ROWS, MAX_FRONTIER_ROWS = 2**17, 2**20
# The solver has k × k matrices.
MAX_CONSTRAINED_CLUSTERS = 2048
NO_ASSIGNMENT_MESSAGE = (
    "no assignment within the size limits was found. Rows are not divided, so their weights may not allow one. "
    "Widen the range of --min-size and --max-size."
)

predict_table = fit.predict_table


def fit_table[L: TableLabels](
    executor: Executor[L], options: FitOptions, initial_centers: np.ndarray | None, initial_model: Model | None
) -> fit.FitOutput[L]:
    fixed_input_centers = load_fixed_centers(
        options, executor.column_names, bool(executor.encoding.categorical_columns)
    )
    fixed_centers = fit.encode_initial_centers(fixed_input_centers, executor.encoding, "--fixed-centers")
    if options.n_clusters is None and initial_centers is None:
        options = dataclasses.replace(options, n_clusters=len(fixed_input_centers))
    k = options.get_initial_k(initial_centers) or 0
    if not len(fixed_input_centers) <= k <= MAX_CONSTRAINED_CLUSTERS:
        raise UserError(
            f"k is {k:,}, but must be from {max(len(fixed_centers), 1):,} to {MAX_CONSTRAINED_CLUSTERS:,} with size "
            "limits or --fixed-centers, which count toward it."
        )
    initializer = fit.create_initializer(executor, options, initial_centers, initial_model)
    sample, statistics = initializer.sample, executor.statistics
    max_weight = statistics.max_weight if statistics.min_weight else None
    total = sample.population_size if max_weight is None else float(statistics.total_weight)
    if max_weight and sample.is_full_population:  # the encoding may have dropped rows
        total = math.fsum(sample.rows.effective_weights)
    limits = SizeLimits.from_options(options, k, total, max_weight)
    solver_rows = max(SOLVER_ROWS, SOLVER_ROWS_PER_CLUSTER * k)
    problem = ConstrainedProblem(
        _draw_rows(sample, solver_rows, total), limits, len(fixed_input_centers), initializer.accumulator.is_spherical
    )
    with Deadline(executor.start_time, options.max_time).limit_inner_loops(options.tol):
        logger.info("Seeding")
        solution, unconstrained_error = executor.run_stage(
            "seed", lambda: _solve_on_sample(problem, initializer, fixed_centers, total)
        )
        if sample.is_full_population and len(sample.rows) <= solver_rows:
            outcome = _finish_in_memory(problem, solution, options)
        else:
            outcome = _run_rounds(executor, problem, solution, initializer)
    # The two errors are compared on the same rows, so that the sampling error cancels.
    error_ratio = (
        unconstrained_error / solution.error if len(problem.rows) < sample.population_size and solution.error else None
    )
    return _label_table(executor, options, initializer, outcome, fixed_input_centers, unconstrained_error, error_ratio)


@dataclasses.dataclass(frozen=True)
class _Outcome:
    training_labels: TrainingLabels
    limits: SizeLimits
    sizes: np.ndarray  # (k,) row counts
    round_errors: list[float]
    is_converged: bool = False


def _draw_rows(sample: Sample, row_count: int, total: float) -> Rows:
    """Return the table, or about `row_count` rows whose weights add up to `total`."""
    rows = sample.draw_subsample(row_count)
    if rows is sample.rows:
        return rows
    return dataclasses.replace(rows, weights=rows.effective_weights * (total / rows.effective_weights.sum()))


def _solve_on_sample(
    problem: ConstrainedProblem, initializer: Initializer, fixed_centers: np.ndarray, total: float
) -> tuple[PricedSolution, float]:
    """Return the solution, and the error on the same rows without the size limits."""
    options, rows, k = initializer.options, problem.rows, len(problem.limits.minima)
    tol, rng = options.tol or SOLVER_TOLERANCE, np.random.default_rng(options.random_state)
    initializer = dataclasses.replace(initializer, sample=initializer.sample.downsample_rows(SOLVER_ROWS))
    centers = initializer.initialize_centers().centers
    centers = initializer.refine_centers(centers, tol).centers if initializer.should_refine else centers
    free_problem = dataclasses.replace(problem, limits=SizeLimits(np.zeros(k), np.full(k, total)))
    solution = free_problem.start_solution(_insert_fixed_centers(centers, fixed_centers))
    if len(fixed_centers) or not initializer.should_refine:
        solution = free_problem.iterate_softly(solution, tol)
    labels = find_nearest_centers(rows.points, solution.centers)
    unconstrained_error = float(rows.effective_weights @ compute_squared_errors(rows.points, solution.centers, labels))
    if not problem.limits.compute_violations(np.bincount(labels, rows.weights, k)).any():
        return dataclasses.replace(solution, error=unconstrained_error), unconstrained_error
    start_rows = _draw_rows(initializer.sample, max(START_ROWS, START_ROWS_PER_CLUSTER * k), total)
    start_problem = dataclasses.replace(problem, rows=start_rows)
    starts = [solution.centers if initializer.should_refine else _insert_fixed_centers(centers, fixed_centers)]
    for _ in range(RANDOM_START_COUNT if initializer.should_refine else 0):
        starts.append(_insert_fixed_centers(seed_random_rows(rows.points, rows.weights, k, rng), fixed_centers))
    solutions = map_parallel(
        lambda centers: start_problem.iterate_softly(start_problem.start_solution(centers), max(tol, START_TOLERANCE)),
        starts,
    )
    return problem.iterate_softly(min(solutions, key=lambda solution: solution.error), tol), unconstrained_error


def _insert_fixed_centers(centers: np.ndarray, fixed_centers: np.ndarray) -> np.ndarray:
    """Return `fixed_centers`, followed by `centers` without those that are nearest to them."""
    if not len(fixed_centers):
        return centers
    replaced_indices = linear_sum_assignment(estimate_squared_distances(fixed_centers, centers))[1]
    return np.concatenate((fixed_centers, np.delete(centers, replaced_indices, axis=0)))


def _finish_in_memory(problem: ConstrainedProblem, solution: PricedSolution, options: FitOptions) -> _Outcome:
    if not (result := problem.iterate_exactly(solution, options.tol)):
        raise UserError(NO_ASSIGNMENT_MESSAGE)
    solution, labels, is_converged = result
    training_labels = dataclasses.replace(
        TrainingLabels.from_prices(solution.centers, solution.prices, solution.temperature),
        explicit_row_indices=problem.rows.row_indices,
        explicit_labels=labels,
    )
    log_progress(logger, f"Round 1: k = {len(solution.centers):,}, error {solution.error:.10g}")
    sizes = np.bincount(labels, minlength=len(solution.centers))
    return _Outcome(training_labels, problem.limits, sizes, [solution.error], is_converged)


def _run_rounds(
    executor: Executor[Any], problem: ConstrainedProblem, solution: PricedSolution, initializer: Initializer
) -> _Outcome:
    """Run rounds until one meets the limits. --max-rounds and --max-time only stop the centers from moving."""
    options, sample, k = initializer.options, initializer.sample, len(solution.centers)
    frontier_rows = options.frontier_rows or min(FRONTIER_ROWS, get_max_in_memory_rows(executor.values_per_row))
    max_center_rounds, errors = min(options.max_rounds, MAX_CENTER_ROUNDS), []
    is_last_round, uniform_rows = max_center_rounds == 1, sample.draw_subsample(SOLVER_ROWS, stratified=False)
    for round_number in range(1, max_center_rounds + MAX_PRICE_ROUNDS):
        training_labels = TrainingLabels.from_prices(solution.centers, solution.prices, solution.temperature)
        state = ConstrainedKMeans(solution.centers, initializer.accumulator, training_labels)
        if is_last_round and options.has_size_limits:
            fraction = frontier_rows / sample.population_size
            cutoff = (
                float(np.quantile(state.compute_frontier_keys(uniform_rows), fraction)) if fraction < 1 else math.inf
            )
            state = dataclasses.replace(
                state, limits=problem.limits, frontier_cutoff=cutoff, expected_frontier_rows=frontier_rows
            )
        state = executor.run_round(state, sample)
        assert state.round_result and state.table_sums is not None
        errors.append(state.round_result.objective)
        log_progress(logger, f"Round {round_number}: k = {k:,}, error {errors[-1]:.10g}")
        if state.meets_limits or (is_last_round and not options.has_size_limits):
            return _Outcome(state.training_labels, problem.limits, state.round_result.sizes, errors)
        is_frozen = is_last_round or is_time_expired()
        frontier_rows = min(2 * frontier_rows, MAX_FRONTIER_ROWS) if is_last_round else frontier_rows
        size_tolerance = ROUND_SIZE_TOLERANCE_ROWS * k / sample.population_size
        new_solution = problem.correct_sums(solution, state.table_sums).iterate_softly(
            solution, math.inf if is_frozen else options.tol or SOLVER_TOLERANCE, size_tolerance
        )
        gain = state.table_sums[:, -1] @ compute_squared_norms(new_solution.centers - solution.centers)
        is_last_round = (
            is_frozen
            or round_number + 1 >= max_center_rounds
            or gain <= (options.tol or ROUND_TOLERANCE) * solution.error
        )
        solution = new_solution
    raise UserError(NO_ASSIGNMENT_MESSAGE)


def _label_table[L: TableLabels](
    executor: Executor[L],
    options: FitOptions,
    initializer: Initializer,
    outcome: _Outcome,
    fixed_input_centers: np.ndarray,
    unconstrained_error: float,
    error_ratio: float | None,
) -> fit.FitOutput[L]:
    training_labels, order = outcome.training_labels, np.arange(len(outcome.sizes))
    if initializer.initial_centers is None:
        order[len(fixed_input_centers) :] = len(fixed_input_centers) + np.argsort(
            -outcome.sizes[len(fixed_input_centers) :], kind="stable"
        )
    model = labeling_model = Model(options.method, training_labels.centers[order], executor.encoding)
    if options.has_size_limits:
        model = dataclasses.replace(model, prices=training_labels.prices[order])
        training_labels = dataclasses.replace(training_labels, cluster_numbers=order.argsort())
        labeling_model = dataclasses.replace(model, training_labels=training_labels)
    sample, assign_clusters = initializer.sample.downsample_rows(), labeling_model.assign_encoded_rows
    exemplar_rows = fit.find_exemplar_rows(model, sample, (), assign_clusters) if executor.collects_exemplars else {}
    labeling = executor.label_rows(labeling_model, list(exemplar_rows))
    if (
        options.has_size_limits
        and outcome.limits.compute_violations(labeling.report.cluster_statistics.weight_sums[:-1]).any()
    ):
        raise JobError(
            "The labeling pass broke a size limit, so nothing was published. Its hosts may round differently."
        )
    result = fit.build_result(executor, model, labeling.report, (), outcome.is_converged)
    if executor.encoding.decode(model.centers) is not model.centers:  # decoding would round the given coordinates
        result.centers[: len(fixed_input_centers), : fixed_input_centers.shape[1]] = fixed_input_centers
    unconstrained_sse = unconstrained_error if error_ratio is None else error_ratio * result.sse
    result = dataclasses.replace(
        result,
        round_count=len(outcome.round_errors),
        round_errors=tuple(map(fit.round_error, outcome.round_errors)),
        fixed_center_count=len(fixed_input_centers),
        unconstrained_sse=fit.round_error(min(unconstrained_sse, result.sse)) if options.has_size_limits else None,
    )
    exemplars = fit.build_exemplars(executor, exemplar_rows, labeling.report)
    return fit.FitOutput(result, labeling, sample, assign_clusters, exemplars)
