"""Adding a batch of rows to a model's drift profile, for `update`. The thresholds do not change."""

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.core.drift.partitions import extend_ranges
from mrkmeans.core.drift.profile import ColumnDistributions, DriftProfile, build_current_profile
from mrkmeans.core.drift.statistics import DriftStatistics
from mrkmeans.core.model import Model


def merge_batch_into_profile(
    profile: DriftProfile, decay: float, model: Model, drift_statistics: DriftStatistics, statistics: TableStatistics
) -> DriftProfile:
    """Return the profile of the old rows, each counted `decay` times, and of the batch."""
    if not drift_statistics.sample_parts:
        return profile
    batch = build_current_profile(model, profile, drift_statistics, statistics)[0]
    row_count = int(np.rint(decay * profile.row_count)) + batch.row_count

    def merge_counts(old_counts: np.ndarray, new_counts: np.ndarray) -> np.ndarray:
        return np.rint(decay * old_counts).astype(np.int64) + new_counts

    def merge_distributions(
        old: ColumnDistributions | None, new: ColumnDistributions | None
    ) -> ColumnDistributions | None:
        return old and new and _merge_distributions(old, row_count - batch.row_count, new, batch.row_count)

    return DriftProfile(
        row_count,
        merge_counts(profile.missing_counts, batch.missing_counts),
        profile.tracked_columns,
        merge_distributions(profile.feature_distributions, batch.feature_distributions),
        merge_distributions(profile.distance_distribution, batch.distance_distribution),
        merge_counts(profile.ambiguous_counts, batch.ambiguous_counts),
        tuple(map(merge_counts, profile.category_counts, batch.category_counts, strict=True)),
        extend_ranges(profile, decay, model, Rows.concatenate(drift_statistics.sample_parts)),
    )


def _merge_distributions(
    old: ColumnDistributions, old_row_count: int, new: ColumnDistributions, new_row_count: int
) -> ColumnDistributions:
    """Weight the two samples by the rows that they represent. The counts are then the effective sample sizes."""
    counts = np.stack((old.counts, new.counts))
    weights = np.array([[old_row_count], [new_row_count]]) * counts / np.maximum(counts.max(axis=1, keepdims=True), 1)
    weights /= np.where(weights.any(axis=0), weights.sum(axis=0), 1)
    value_weights = weights / np.maximum(counts, 1)
    inverse_counts = (weights * value_weights).sum(axis=0)
    effective_counts = np.rint(weights.any(axis=0) / np.where(inverse_counts > 0, inverse_counts, 1))
    fractions = (value_weights[:, :, None] * np.stack((old.counts_above, new.counts_above))).sum(axis=0)
    means = (weights * (part_means := np.stack((old.means, new.means)))).sum(axis=0)
    variances = np.square([old.standard_deviations, new.standard_deviations]) + np.square(part_means - means)
    return ColumnDistributions(
        effective_counts.astype(np.int64),
        means,
        np.sqrt((weights * variances).sum(axis=0)),
        old.thresholds,
        np.rint(fractions * effective_counts[:, None]).astype(np.int64),
    )
