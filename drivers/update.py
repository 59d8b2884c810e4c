"""The driver of `update` and `partial_fit`: add a batch of rows to a k-means model, without its old rows."""

import dataclasses
from typing import Any

import numpy as np

from mrkmeans.core.drift.merging import merge_batch_into_profile
from mrkmeans.core.kernels.points import match_sparsity
from mrkmeans.core.methods.update import KMeansUpdate
from mrkmeans.core.seeding.initializer import Initializer
from mrkmeans.drivers.executors.base import Executor, TableLabels
from mrkmeans.drivers.fit import round_cluster_sums, round_error
from mrkmeans.drivers.loop import Deadline, run_rounds
from mrkmeans.errors import UserError
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.options.fit import FitOptions

# The tolerance if --tol is not set. The old rows cannot be reassigned, so a fixed point would not be an exact optimum.
DEFAULT_UPDATE_TOLERANCE = 1e-5
# The model remembers this many batches.
MAX_BATCH_DIGESTS = 1000


def check_updatable(method: str, is_constrained: bool) -> None:
    if is_constrained:
        raise UserError("a model with size limits or --fixed-centers cannot be updated. Fit again, with --init MODEL.")
    if method != "means":
        raise UserError(f"only a k-means model can be updated, not one from --method {method}. Fit again.")


def is_repeated_batch(executor: Executor[Any], result: FitResult) -> bool:
    return executor.statistics.digest in result.batch_digests


def update_table[L: TableLabels](
    executor: Executor[L], old_result: FitResult, decay: float, options: FitOptions
) -> tuple[FitResult, L]:
    """Return the model with the rows of `executor` added, and their labels. `decay` multiplies the old weights."""
    old_weights, old_errors = (decay * sums for sums in _get_cluster_sums(old_result, executor))
    old_model, k = old_result.model, len(old_weights)
    sample, accumulator = executor.draw_sample(options, None)
    centers = match_sparsity(sample.rows.points, old_model.centers)
    state = dataclasses.replace(
        KMeansUpdate.from_initializer(Initializer(sample, accumulator, options, executor.encoding, centers)),
        # For unit vectors, the squared distance is 2 - 2 × cosine.
        old_masses=np.maximum(old_weights - old_errors / 2, 0) if accumulator.is_spherical else old_weights,
        radius=old_model.radius,
    )

    def run_round(state: KMeansUpdate, deadline: Deadline) -> KMeansUpdate:
        """Run the round in the driver if its sample has every row, and otherwise as a pass."""
        if not sample.is_full_population:
            return executor.run_round(state, sample, deadline)
        deadline.raise_if_expired()
        return state.update_state(state.scan_block(sample.rows))

    tol, deadline = options.tol or DEFAULT_UPDATE_TOLERANCE, Deadline(executor.start_time, options.max_time)
    errors = []
    for state in run_rounds(state, run_round, tol, options.max_rounds, deadline):  # noqa: B020
        assert state.round_result
        errors.append(round_error(state.round_result.objective))
    assert state.round_result
    model = dataclasses.replace(
        old_model, centers=match_sparsity(old_model.centers, state.centers), encoding=executor.encoding
    )
    labeling = executor.label_rows(model)
    batch, table = labeling.report.cluster_statistics, executor.statistics
    squared_errors = old_errors + state.compute_shift_errors() + batch.squared_error_sums[:k]
    profile = old_result.profile and merge_batch_into_profile(
        old_result.profile, decay, model, executor.get_drift_statistics(model, labeling.report), table
    )
    skipped_count = table.row_count - table.rejected_row_count - int(batch.row_counts.sum())
    result = dataclasses.replace(
        old_result,
        model=model,
        centers=model.encoding.decode(model.centers),
        sizes=np.rint(decay * old_result.sizes).astype(np.int64) + batch.row_counts[:k],
        weights=round_cluster_sums(old_weights + batch.weight_sums[:k]),
        squared_errors=round_cluster_sums(squared_errors),
        sse=round_error(squared_errors.sum()),
        cost=round_error(decay * old_result.cost + batch.distance_sums[:k].sum()),
        outlier_count=round(decay * old_result.outlier_count) + int(batch.row_counts[k]),
        skipped_count=round(decay * old_result.skipped_count) + skipped_count,
        rejected_count=round(decay * old_result.rejected_count) + table.rejected_row_count,
        missing_policy=executor.missing_policy,
        round_count=len(errors),
        round_errors=tuple(errors),
        converged=state.round_result.is_converged,
        tree=None,
        evidence=None,
        profile=profile,
        batch_digests=(*old_result.batch_digests, table.digest)[-MAX_BATCH_DIGESTS:],
    )
    return result, labeling


def _get_cluster_sums(result: FitResult, executor: Executor[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's weight and SSE. For an older unweighted model, they are derived from its sizes."""
    if result.weights is not None and result.squared_errors is not None:
        return result.weights, result.squared_errors
    if (result.options or {}).get("weight") or executor.statistics.min_weight:
        raise UserError(
            "the model does not store its clusters' weights, which an update with --weight needs. "
            "Fit its rows once more with --init MODEL, which keeps the clusters, and update that model."
        )
    return result.sizes.astype(float), result.sse * result.sizes / max(result.sizes.sum(), 1)
