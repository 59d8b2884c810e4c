"""Scorers that need no mrkmeans. Each format is a module with `export_result(result, **options) -> bytes`."""

import importlib
import uuid
from collections.abc import Mapping
from pathlib import Path

from mrkmeans.errors import UserError
lazy from mrkmeans.formats.results.fit_result import FitResult

EXPORT_FORMATS = ("sql", "onnx", "npy")
SQL_DIALECTS = ("duckdb", "spark", "hive", "postgres", "trino", "bigquery", "snowflake")
DEFAULT_TABLE = "input"
# Marks a file that a later export may replace. It is within the first MARKER_SEARCH_BYTES.
EXPORT_MARKER, MARKER_SEARCH_BYTES = "mrkmeans export", 64


def write_export(result: FitResult, path: Path, format_name: str, dialect: str | None, table: str | None) -> None:
    """Write `result` to `path`. An existing file is replaced only if it is an export."""
    if format_name not in EXPORT_FORMATS:
        raise UserError(f"--format must be one of {', '.join(EXPORT_FORMATS)}, not {format_name!r}.")
    options = {name: value for name, value in (("dialect", dialect), ("table", table)) if value is not None}
    if options and format_name != "sql":
        raise UserError(f"--dialect and --table have no effect with --format {format_name}. Omit them.")
    content = importlib.import_module(f"{__name__}.{format_name}").export_result(result, **options)
    if path.exists() and (size := path.stat().st_size):
        # An identical file may be the model's own centers.npy, whose modification time the manifest records.
        if size == len(content) and path.read_bytes() == content:
            return
        with open(path, "rb") as file:
            if EXPORT_MARKER.encode() not in file.read(MARKER_SEARCH_BYTES):
                raise UserError(f"{path} exists, and is not marked as an export. Remove it, or choose another path.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def reject_unsupported_features(format_name: str, result: FitResult, features: Mapping[str, object]) -> None:
    """Raise UserError for the first of `features` that is true, or for a model that no format can express."""
    common_features = {
        "--method dbscan": result.model.density,
        "--text": result.model.encoding.text_column is not None,
        "sparse rows": result.is_sparse,
    }
    for name, is_used in {**common_features, **features}.items():
        if is_used:
            raise UserError(f"--format {format_name} cannot express a model with {name}. Use `mrkmeans predict`.")
