"""The sweep driver: fit k-means for every k in a range, and score each clustering."""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mrkmeans.core.auto_k import rule
from mrkmeans.core.auto_k.reorganization import SelectionEvidence
from mrkmeans.core.data.sampling import Sample
from mrkmeans.core.kernels.assignment import compute_squared_errors, find_nearest_centers
from mrkmeans.core.kernels.parallel import map_parallel
from mrkmeans.core.kernels.points import estimate_values_per_row
from mrkmeans.core.methods.means import KMeansMethod
from mrkmeans.core.methods.method import RoundResult
from mrkmeans.core.methods.split_merge import get_split_merge_sample_size
from mrkmeans.core.methods.sweep import Sweep
from mrkmeans.core.scores import ClusteringScorer, ClusteringScores
from mrkmeans.core.seeding.initializer import Initializer
from mrkmeans.drivers.executors.base import Executor
from mrkmeans.drivers.fit import create_initializer
from mrkmeans.drivers.loop import ERROR_ROUNDING_TOLERANCE, Deadline, run_rounds
from mrkmeans.options.fit import FitOptions

logger = logging.getLogger(__name__)

# The sample size for the silhouette, whose cost is quadratic. Its standard error is then about 0.005.
SILHOUETTE_ROWS = 3000


@dataclasses.dataclass(frozen=True)
class SweepResult:
    scores: list[ClusteringScores]
    is_converged: bool  # at every k
    max_cluster_count: int  # the number of non-empty clusters at the largest k
    sample: Sample
    selected_k: int | None  # the k that -k auto would select, or 1; None if there are too few rows to score any
    evidence: SelectionEvidence | None


def run_sweep(executor: Executor[Any], options: FitOptions, k_values: Sequence[int]) -> SweepResult:
    initializer = create_initializer(executor, dataclasses.replace(options, n_clusters=max(k_values)), None)
    with Deadline(executor.start_time, options.max_time).limit_inner_loops(options.tol):
        return _fit_and_score(executor, initializer, k_values)


def _fit_and_score(executor: Executor[Any], initializer: Initializer, k_values: Sequence[int]) -> SweepResult:
    options = initializer.options
    logger.info("Seeding")
    state = executor.run_stage("seed", functools.partial(Sweep.from_initializer, initializer, k_values))
    sample = initializer.sample.downsample_rows()
    deadline = Deadline(executor.start_time, options.max_time)
    del initializer

    def run_round(state: Sweep, deadline: Deadline) -> Sweep:
        return executor.run_round(state, sample, deadline)

    for _ in k_values:  # each iteration reseeds at least the first k whose error exceeds the previous k's
        (state,) = collections.deque(run_rounds(state, run_round, options.tol, options.max_rounds, deadline), maxlen=1)
        round_results = [k_state.round_result for k_state in state.states if k_state.round_result]
        regressed_indices = [
            index
            for index in range(1, len(k_values))
            if round_results[index].objective > round_results[index - 1].objective * (1 + ERROR_ROUNDING_TOLERANCE)
        ]
        if not regressed_indices or deadline.is_expired:
            break
        logger.info(
            "Reseeding k = %s from the previous k", ", ".join(str(k_values[index]) for index in regressed_indices)
        )
        k_states = list(state.states)
        for index in regressed_indices:
            k_states[index] = _reseed_from_smaller_k(k_states[index], round_results[index - 1], sample)
        state = Sweep(
            tuple(k_states),
            paused_indices=tuple(index for index in range(len(k_values)) if index not in regressed_indices),
        )
    return _score_round_results(k_values, round_results, sample)


def _score_round_results(k_values: Sequence[int], round_results: Sequence[RoundResult], sample: Sample) -> SweepResult:
    candidate_centers = [result.input_centers for result in round_results if result.sizes.all()]
    rows = sample.draw_subsample(
        get_split_merge_sample_size(estimate_values_per_row(sample.rows.points)), stratified=False
    )
    is_dense = isinstance(rows.points, np.ndarray)
    selection = (rule.select_fitted_candidate if is_dense else rule.select_fitted_sparse_candidate)(
        rows, candidate_centers
    )
    scores_by_k, selected_k = {1: 0.0, **selection.scores}, len(selection.centers) if selection.scores else None
    scorer = ClusteringScorer(sample.draw_subsample(SILHOUETTE_ROWS, stratified=False))
    all_scores = map_parallel(
        lambda result: scorer.compute_scores(
            result.input_centers, result.weights, result.mean_distances, result.objective
        ),
        round_results,
    )
    return SweepResult(
        [
            dataclasses.replace(scores, k=k, auto_k_score=scores_by_k.get(k, math.nan))
            for k, scores in zip(k_values, all_scores)
        ],
        all(result.is_converged for result in round_results),
        int(np.count_nonzero(round_results[-1].sizes)),
        sample,
        selected_k,
        selection.build_evidence(selected_k) if selected_k else None,
    )


def _reseed_from_smaller_k(k_state: KMeansMethod, smaller_k_result: RoundResult, sample: Sample) -> KMeansMethod:
    """Return a state with the smaller k's centers plus the sample's farthest rows, so its error cannot be higher."""
    points, centers = sample.rows.points, smaller_k_result.input_centers
    squared_errors = compute_squared_errors(points, centers, find_nearest_centers(points, centers))
    added_centers = points[np.resize(np.argsort(-squared_errors, kind="stable"), len(k_state.centers) - len(centers))]
    return KMeansMethod(np.concatenate((centers, added_centers)), k_state.accumulator, k_state.max_frontier_rows)
