"""The recall of --probes: the fraction of sampled rows whose label is their nearest center."""

from typing import Any

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.assignment import compute_squared_errors, find_nearest_centers
from mrkmeans.core.kernels.points import to_dense
from mrkmeans.core.model import Model
from mrkmeans.formats.wire.blocks import LabelReport
from mrkmeans.report.markup import SummaryFields


def build_recall_json_fields(model: Model, report: LabelReport) -> dict[str, Any]:
    """Return the --json fields, measured on the drift sample of `report`. There are none without --probes."""
    if not (model.probe_count and report.drift_statistics and report.drift_statistics.sample_parts):
        return {}
    rows = model.encoding.encode(Rows.concatenate(report.drift_statistics.sample_parts), has_missing=True)
    points = to_dense(rows.points)
    probed_errors, min_errors = (
        compute_squared_errors(points, model.centers, labels)
        for labels in (model.assign_encoded_rows(rows), find_nearest_centers(points, model.centers))
    )
    recall = float((probed_errors <= min_errors).sum() / max(len(rows), 1))
    return {"probes": model.probe_count, "recall": recall, "recall_rows": len(rows)}


def build_recall_summary_fields(json_fields: dict[str, Any]) -> SummaryFields:
    if "recall" not in json_fields:
        return []
    text = "approximate (--probes {probes}): {recall:.1%} of {recall_rows:,} sampled rows have their nearest center"
    return [("Labels", text.format_map(json_fields))]
