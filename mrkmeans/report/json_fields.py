"""The fields that --json prints. docs/operations.md lists them, and their names are stable."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.core.encoders.geo import GeoEncoder
from mrkmeans.core.model import Model
from mrkmeans.core.scores import ClusteringScores
from mrkmeans.drivers.fit import round_error
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.formats.wire.blocks import LabelReport
lazy from mrkmeans.drivers.sweep import SweepResult


def build_fit_json_fields(result: FitResult) -> dict[str, Any]:
    density, bandwidth = result.model.density, result.model.bandwidth
    return {
        **_build_size_json_fields(
            result.sizes, result.outlier_count, result.skipped_count, result.rejected_count, result.sse
        ),
        "weights": result.weights,
        **({} if result.unconstrained_sse is None else {"unconstrained_sse": result.unconstrained_sse}),
        "rounds": result.round_count,
        "converged": result.converged,
        "evidence": result.evidence and result.evidence.to_json_fields(),
        **(
            {"eps": density.eps, "min_rows": density.min_rows, "core_rows": density.core_checksum.row_count}
            if density
            else {}
        ),
        **({"bandwidth": bandwidth} if bandwidth else {}),
    }


def build_geo_json_fields(model: Model, report: LabelReport) -> dict[str, Any]:
    """Return the weighted total, the weighted mean and the maximum of `distance`, if that is in km from a center."""
    weight_sum = report.cluster_statistics.weight_sums[:-1].sum()
    if model.density or not (model.encoding.find_encoder(GeoEncoder) and weight_sum):
        return {}
    distances = {"total": report.distance_sum, "mean": report.distance_sum / weight_sum, "max": report.max_distance}
    return {"distance_km": {name: round_error(distance) for name, distance in distances.items()}}


def build_prediction_json_fields(report: LabelReport, statistics: TableStatistics) -> dict[str, Any]:
    row_counts, squared_errors = report.cluster_statistics.row_counts, report.cluster_statistics.squared_error_sums
    skipped_count = statistics.row_count - statistics.rejected_row_count - row_counts.sum()
    return _build_size_json_fields(
        row_counts[:-1], row_counts[-1], skipped_count, statistics.rejected_row_count, squared_errors[:-1].sum()
    )


def build_sweep_json_fields(sweep_result: SweepResult, statistics: TableStatistics) -> dict[str, Any]:
    return {
        "rows": statistics.row_count,
        "rejected": statistics.rejected_row_count,
        "scores": list(map(serialize_scores, sweep_result.scores)),
        "chosen": sweep_result.selected_k,
        "converged": sweep_result.is_converged,
        "evidence": sweep_result.evidence and sweep_result.evidence.to_json_fields(),
    }


def serialize_scores(scores: ClusteringScores) -> dict[str, float]:
    """Return one row of sweep.csv by column name, which is also one item of `scores` in --json."""
    return {
        "k": scores.k,
        "sse": scores.sse,
        "calinski_harabasz": scores.calinski_harabasz,
        "davies_bouldin": scores.davies_bouldin,
        "silhouette": scores.silhouette,
        "score": scores.auto_k_score,
    }


def to_json_line(fields: Mapping[str, Any]) -> str:
    """Return `fields` as one line of ASCII JSON."""
    return json.dumps(to_json_value(fields), allow_nan=False)


def _build_size_json_fields(
    sizes: np.ndarray, outlier_count: int, skipped_count: int, rejected_count: int, sse: float
) -> dict[str, Any]:
    unclustered_counts = {"outliers": outlier_count, "skipped": skipped_count, "rejected": rejected_count}
    return {
        "rows": sizes.sum() + sum(unclustered_counts.values()),
        **unclustered_counts,
        "k": len(sizes),
        "sizes": sizes,
        "sse": sse,
    }


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types. JSON has no NaN or infinity, so those become null."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: to_json_value(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(to_json_value, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
