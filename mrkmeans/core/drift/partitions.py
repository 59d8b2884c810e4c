"""The variation between the partitions of the training input, such as its days.

A partition is not a random sample of the table, so its fractions differ from the table's by more than chance. The
profile stores the range of each tested fraction over the partitions, and drift is measured from the edge of that range.
"""

import dataclasses

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.drift.profile import (
    DriftProfile,
    FractionRanges,
    assign_sample_rows,
    compute_drift_features,
    get_categorical_columns,
)
from mrkmeans.core.drift.statistics import MAX_MEASURED_PARTITIONS, DriftStatistics
from mrkmeans.core.model import Model

# A partition with fewer sampled rows is not measured.
MIN_PARTITION_SAMPLE_ROWS = 8
# The maximum number of partitions × clusters that are measured.
MAX_CLUSTER_FRACTIONS = 2**22
# A few partitions underestimate the range, so it spans at least this many of their standard deviations on each side.
MIN_RANGE_DEVIATIONS = 2.0
STORED_FRACTION_DECIMALS = 4


def add_partition_ranges(
    profile: DriftProfile, model: Model, drift_statistics: DriftStatistics, partition_starts: np.ndarray
) -> DriftProfile:
    """Return `profile` with its `ranges`. `partition_starts` has the first row index of each partition, ascending."""
    sample = Rows.concatenate(drift_statistics.sample_parts).sort_by_row_index()
    partitions = sample.replace_labels(partition_starts.searchsorted(sample.row_indices, "right")).group_by_label()
    samples = [rows for rows in partitions.values() if len(rows) >= MIN_PARTITION_SAMPLE_ROWS]
    if len(samples) < 2:
        return profile
    max_count = min(MAX_MEASURED_PARTITIONS, MAX_CLUSTER_FRACTIONS // max(len(model.centers), 1))
    counts = [count_tested_rows(profile, model, rows) for rows in samples[:: -(-len(samples) // max_count)]]
    ranges = {name: _estimate_range(*np.stack([entry[name] for entry in counts], axis=1)) for name in counts[0]}
    return dataclasses.replace(profile, ranges=ranges)


def extend_ranges(profile: DriftProfile, decay: float, model: Model, sample: Rows) -> FractionRanges:
    """Return the ranges, narrowed by `decay`, and then widened to include `sample` as one more partition."""
    ranges = {}
    for name, (counts, totals) in count_tested_rows(profile, model, sample).items():
        # An empty range is stored as (1, 0), so that it has no effect.
        low, high = _to_angles(profile.ranges.get(name, np.stack((np.ones(counts.shape), np.zeros(counts.shape)))))
        margins = (1 - decay) * np.maximum(high - low, 0) / 2
        angles, errors = (
            _to_angles(counts / np.maximum(totals, 1)),
            np.where(totals > 0, np.maximum(totals, 1) ** -0.5, np.pi),
        )
        ranges[name] = _to_fractions(
            np.stack((np.minimum(low + margins, angles + errors), np.maximum(high - margins, angles - errors)))
        )
    return ranges


def count_tested_rows(profile: DriftProfile, model: Model, rows: Rows) -> dict[str, np.ndarray]:
    """Return the numerators and denominators (2, m) of the tested fractions of unencoded `rows`, by range name."""
    entries = {}
    if isinstance(rows.points, np.ndarray):
        entries["missing"] = np.isnan(rows.points[:, : len(profile.missing_counts)]).sum(axis=0), len(rows)
    if profile.feature_distributions:
        values = compute_drift_features(model, rows.points, profile.tracked_columns)[:, :, None]
        entries["columns"] = (
            (values > profile.feature_distributions.thresholds).sum(axis=0),
            (~np.isnan(values)).sum(axis=0),
        )
    columns = get_categorical_columns(model)
    for index, column in enumerate(columns):
        hashes = rows.points[:, index - len(columns)].astype(np.int64)
        entries[f"categories_{index}"] = column.count_rows_by_category(hashes), len(rows)
    if profile.distance_distribution:
        labels, squared_distances, _ = assign_sample_rows(model, rows)
        distances = model.encoding.to_reported_distances(squared_distances)[:, None]
        entries["distances"] = (distances > profile.distance_distribution.thresholds).sum(axis=0), len(labels)
        labels = model.assign_encoded_rows(model.encoding.encode(rows, True)) if model.prices is not None else labels
        labels = labels[np.sqrt(squared_distances) <= model.radius]
        entries["clusters"] = np.bincount(labels, minlength=len(model.centers)), len(labels)
    return {name: np.reshape(np.broadcast_arrays(*entry), (2, -1)) for name, entry in entries.items()}


def _estimate_range(counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return (2, m) the range of the partitions' fractions `counts` ÷ `totals` (partitions, m), without sampling noise.

    On the scale of Cohen's h, a fraction of n rows has the sampling variance 1/n. Each deviation from the mean is
    shrunk by the share of its variance that sampling explains, so random partitions give a nearly empty range.
    """
    sizes, has_rows = np.maximum(totals, 1), totals > 0
    means = _to_angles(counts.sum(axis=0) / np.maximum(totals.sum(axis=0), 1))
    deviations = has_rows * (_to_angles(counts / sizes) - means)
    excess_squares = (totals * deviations**2).sum(axis=0) - (has_rows.sum(axis=0) - 1)
    variances = np.maximum(excess_squares, 0) / sizes.sum(axis=0)
    deviations *= np.sqrt(variances / (variances + 1 / sizes))
    min_widths = MIN_RANGE_DEVIATIONS * np.sqrt(variances)
    bounds = np.minimum(deviations.min(axis=0), -min_widths), np.maximum(deviations.max(axis=0), min_widths)
    return _to_fractions(means + np.stack(bounds))


def _to_angles(fractions: np.ndarray) -> np.ndarray:
    return 2 * np.arcsin(np.sqrt(fractions))


def _to_fractions(angles: np.ndarray) -> np.ndarray:
    return np.square(np.sin(angles.clip(0, np.pi) / 2)).round(STORED_FRACTION_DECIMALS)
