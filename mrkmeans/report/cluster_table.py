"""clusters.csv: one row per cluster, with its name, size, weight and means."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mrkmeans.drivers.executors.mapreduce import MAX_SUMMED_MEANS
from mrkmeans.drivers.fit import FitOutput, round_cluster_sums
from mrkmeans.formats.results.tables import format_csv_line, rename_conflicting_columns

LEADING_COLUMNS = ("cluster", "name", "size", "weight")


def compute_column_means(fit_output: FitOutput[Any]) -> dict[str, np.ndarray]:
    """Return the (k,) weighted means of each clustered or profiled numeric column. A cluster without values has NaN."""
    result, means = fit_output.result, {}
    if not result.is_sparse and len(result.sizes) * len(result.columns) <= MAX_SUMMED_MEANS:
        means = dict(zip(result.columns, np.where(result.sizes[:, None] > 0, result.centers, np.nan).T))
    for name, (sums, weights) in fit_output.labeling.report.column_sums:
        means[name] = round_cluster_sums(sums[:-1] / np.where(weights[:-1] > 0, weights[:-1], np.nan))
    return means


def format_clusters_csv(fit_output: FitOutput[Any], names: Sequence[str]) -> bytes:
    """Format the file. `names` are those of the first clusters."""
    result, means = fit_output.result, compute_column_means(fit_output)
    assert result.weights is not None
    columns = np.column_stack((result.weights, *means.values())).tolist()
    lines = [[*LEADING_COLUMNS, *rename_conflicting_columns(set(LEADING_COLUMNS), list(means))]]
    for cluster, (size, numbers) in enumerate(zip(result.sizes.tolist(), columns)):
        texts = ("" if math.isnan(number) else repr(number) for number in numbers)
        lines.append([str(cluster), names[cluster] if cluster < len(names) else "", str(size), *texts])
    return b"".join(map(format_csv_line, lines))
