"""model.json: serialization of a FitResult as JSON. Loading a model never executes code.

The file also stores the fit options, from which `KMeans.load` restores the estimator's parameters.
"""

import contextlib
import io
import json
import logging
import math
import os
import posixpath
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
lazy from pyarrow import csv

from mrkmeans.core.auto_k import tree as trees
from mrkmeans.core.auto_k.reorganization import SEPARATION_DESCRIPTIONS, SelectionEvidence
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.dbscan.parameters import CORE_DIRECTORY, CORE_DISTANCE_QUANTILES, CoreRowChecksum, DbscanModel
from mrkmeans.core.dbscan.partitioning import PartitionTree
from mrkmeans.core.drift.profile import DriftProfile
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.encoders.standard_scale import StandardScaleEncoder
from mrkmeans.core.methods.registry import METHODS
from mrkmeans.core.model import Model
from mrkmeans.errors import UserError
from mrkmeans.formats.results.array_files import (
    MAX_JSON_CENTER_VALUES,
    extract_array_files,
    get_array_file_names,
    load_array_files,
)
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.options.declaration import get_option_declarations
from mrkmeans.options.fit import MAX_SPARSE_COLUMNS, FitOptions, to_int_if_integral
from mrkmeans.options.read import ReadOptions, to_string_tuple
from mrkmeans.options.scikit_learn import ScikitOptions
lazy from mrkmeans.core.sparse.csr_matrix import build_csr_matrix
lazy from mrkmeans.formats.arrow import build_table, from_numpy
lazy from mrkmeans.formats.results.core_points import replace_core_points

# Arrow formats arrays of at least this size, as Python takes a microsecond per number. Arrow writes `1.0` as `1`.
MIN_ARROW_FORMAT_VALUES = 2**14

# The other read options describe the format of one file, and may be wrong for the next file.
COLUMN_OPTIONS = ("columns", "keep", "weight", "categories", "text", "dates")
# scikit-learn's other parameters do not change the result.
SAVED_SCIKIT_OPTIONS = ("n_init", "max_iter")

logger = logging.getLogger(__name__)

# The latest format version. A model is saved in the oldest version that can represent it.
MODEL_FORMAT_VERSION = 5
# Enough for three copies of the largest set of centers: `centers`, `scaled_centers` and the `init` option.
MAX_MODEL_BYTES = 3 * 2**29


class _JsonFields(dict[str, Any]):
    """A JSON object of a model file, with accessors that validate each field."""

    def get_numbers(self, name: str, *shape: int, exclusive_min: float = -math.inf) -> Any:
        array = np.asarray(self[name])
        array = np.empty(shape) if array.shape == (0,) and 0 in shape else array
        if (
            array.dtype.kind not in "if"
            or array.shape != shape
            or not (np.isfinite(array) & (array > exclusive_min)).all()
        ):
            raise ValueError(
                f"`{name}` has the wrong shape or an invalid value: expected shape {shape} and finite numbers "
                f"above {exclusive_min:g}, found shape {array.shape}"
            )
        return array.astype(float, copy=False) if shape else float(array)

    def get_choice(self, name: str, *allowed_values: str) -> str:
        if self[name] not in allowed_values:
            raise ValueError(f"`{name}` is not one of {', '.join(allowed_values)}")
        return self[name]

    def get_string(self, name: str) -> str:
        if not isinstance(self[name], str):
            raise ValueError(f"`{name}` is not a string")
        return self[name]

    def get_strings(self, name: str) -> tuple[str, ...]:
        if not (isinstance(self[name], list) and all(isinstance(item, str) for item in self[name])):
            raise ValueError(f"`{name}` is not a list of strings")
        return tuple(self[name])

    def get_object(self, name: str) -> _JsonFields:
        if not isinstance(self[name], dict):
            raise ValueError(f"`{name}` is not an object")
        return _JsonFields(self[name])

    def get_objects(self, name: str) -> list[Any]:
        if not (isinstance(self[name], list) and self[name] and all(isinstance(item, dict) for item in self[name])):
            raise ValueError(f"`{name}` is not a list of objects")
        return list(map(_JsonFields, self[name]))


def serialize_model_files(
    result: FitResult, run: dict[str, Any] | None = None, file_name: str = "model.json"
) -> dict[str, str | bytes]:
    """Return the contents by name of the model file, which is last, and of its .npy files.

    `run` is the run metadata. It is the only field that differs between equivalent runs, and it is never read back.
    """
    model, name_prefix = result.model, _get_sibling_prefix(file_name)
    fields: dict[str, Any] = {
        "format": max(3 if model.bandwidth or model.density else 1 + result.is_sparse, model.encoding.min_model_format),
        "method": model.method,
        "columns": result.columns,
        "centers": result.centers,
        "sse": result.sse,
        "cost": result.cost,
        "rounds": result.round_count,
        "converged": result.converged,
        "outliers": result.outlier_count,
        "skipped": result.skipped_count,
        "missing": result.missing_policy,
        "capped": result.reached_max_k,
        "sizes": result.sizes,
        "weights": result.weights,
        "squared_errors": result.squared_errors,
        "batches": result.batch_digests or None,
        "errors": result.round_errors,
        **model.encoding.describe_centers(result.centers),
        **model.encoding.to_json_fields(),
        **(_serialize_sparse_centers(result.centers) if result.is_sparse else {}),
        # Encoding `centers` again would not reproduce these values bit for bit.
        "scaled_centers": model.centers if _changes_units(model.encoding, model.centers) else None,
        "radius": model.radius if model.radius < math.inf else None,
        "fuzziness": model.fuzziness,
        "bandwidth": model.bandwidth,
        "prices": model.prices,
        "fixed_centers": result.fixed_center_count or None,
        "unconstrained_sse": result.unconstrained_sse,
        **(serialize_dbscan_fields(model.density, name_prefix + CORE_DIRECTORY) if model.density else {}),
        # Passthrough values may identify people, so only medoids.csv has them. The format requires the key.
        "medoids": [{"row": medoid["row"], "kept": {}} for medoid in result.medoids] or None,
        "tree": result.tree and result.tree.to_json_fields(),
        "evidence": result.evidence and result.evidence.to_json_fields(),
        "options": result.options,
        "inputs": result.input_columns or None,
        "rejected": result.rejected_count or None,
        "profile": result.profile and result.profile.to_json_fields(),
        "run": run,
    }
    if array_files := extract_array_files(fields, name_prefix):
        fields["format"] = max(4, fields["format"])
    if model.prices is not None:
        fields["format"] = 5
    lines = [f"  {json.dumps(name)}: {_to_json(value)}" for name, value in fields.items() if value is not None]
    return {**array_files, file_name: "{\n" + ",\n".join(lines) + "\n}\n"}


def _get_sibling_prefix(model_file_name: str) -> str:
    """Return the prefix of the names of a model's other files, so that several models can share a directory."""
    return "" if model_file_name == "model.json" else f"{model_file_name}."


def save_model_file(result: FitResult, path: str | os.PathLike[str]) -> None:
    """Save `result` to the file `path`, or to model.json if `path` is a directory. Overwrite only a model file."""
    file = _resolve_model_path(path)
    existing_result = None
    if file.exists() and file.stat().st_size:
        try:
            existing_result = load_model_file(file)
        except UserError:
            raise UserError(
                f"{file} exists and is not a model, so it was not overwritten. Choose another path."
            ) from None
    old_names = set(get_array_file_names(json.loads(file.read_bytes())).values()) if existing_result else set()
    contents = serialize_model_files(result, file_name=file.name)
    for name in contents.keys() - {file.name, *old_names}:
        if os.path.lexists(file.with_name(name)):
            raise UserError(f"{file.with_name(name)} exists and is not part of this model. Choose another path.")
    directory = file.with_name(_get_sibling_prefix(file.name) + CORE_DIRECTORY)
    temporary_files = {name: file.with_name(f".{name}.{uuid.uuid4().hex}") for name in contents}
    with _replace_core_points_if_needed(
        result, directory, bool(existing_result and existing_result.core_points == str(directory))
    ):
        try:
            for name, content in contents.items():
                temporary_files[name].write_bytes(content.encode() if isinstance(content, str) else content)
            for name, temporary_file in temporary_files.items():
                temporary_file.replace(file.with_name(name))
        finally:
            for temporary_file in temporary_files.values():
                temporary_file.unlink(missing_ok=True)
    for name in old_names - contents.keys():
        file.with_name(name).unlink()


def load_model_file(path: str | os.PathLike[str]) -> FitResult:
    """Load the model file `path`, or model.json if `path` is a directory."""
    file = _resolve_model_path(path)
    try:
        with open(file, "rb") as stream:
            if os.fstat(stream.fileno()).st_size > MAX_MODEL_BYTES:
                raise UserError(
                    f"{file} is too large to be a model: the limit is {MAX_MODEL_BYTES >> 20:,} MiB. "
                    "Pass the model.json that fit wrote."
                )
            return parse_model(stream.read(), str(file))
    except OSError as error:
        raise UserError(f"Cannot read the model {error.filename or file}: {error.strerror}.") from None


def parse_model(
    text: bytes, path: str, read_file: Callable[[str], bytes] = lambda path: Path(path).read_bytes()
) -> FitResult:
    """Parse the model file at `path`. `read_file` returns the contents of the .npy files that it refers to."""
    try:
        fields = json.loads(text, parse_constant=_reject_json_constant)
        if type(fields["format"]) is not int or fields["format"] < 1:
            raise ValueError("`format` is not a version number")
        if fields["format"] <= MODEL_FORMAT_VERSION:
            load_array_files(fields, path, read_file)
            return _parse_fit_result(_JsonFields(fields), path)
    except (ValueError, EOFError, TypeError, LookupError, AttributeError, RecursionError, OverflowError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is corrupt, or is not a model ({cause}). Restore it, or fit again.") from None
    raise UserError(f"{path} has format {fields['format']}, from a newer mrkmeans. Upgrade to read it.")


def _parse_fit_result(fields: _JsonFields, path: str) -> FitResult:
    columns, k = fields.get_strings("columns"), len(fields["centers"])
    encoding = Encoding.from_json_fields(fields, columns)
    method, width = fields.get_choice("method", *METHODS), len(encoding.get_center_column_names(columns))
    dbscan_model = (
        parse_dbscan_fields(fields, k, len(encoding.get_feature_names(columns)))
        if "--eps" in METHODS[method].supported_options
        else None
    )
    if not ((k or dbscan_model) and width):
        raise ValueError("it has no centers or no column names")
    centers = _parse_sparse_centers(fields) if "width" in fields else fields.get_numbers("centers", k, width)
    if encoding.text_column is not None and ("width" not in fields or centers.shape[1] != width):
        raise ValueError("its centers do not match its terms")
    encoded_centers = (
        encoding.encode_centers(centers)
        if "scaled_centers" not in fields
        else _parse_scaled_centers(fields, encoding, centers, path)
    )
    model = Model(
        method,
        encoded_centers,
        encoding,
        fields.get_numbers("radius", exclusive_min=0) if "radius" in fields else math.inf,
        fields.get_numbers("fuzziness", exclusive_min=1)
        if "--fuzziness" in METHODS[method].supported_options
        else None,
        fields.get_numbers("bandwidth", exclusive_min=0)
        if "--bandwidth" in METHODS[method].supported_options
        else None,
        dbscan_model,
        prices=fields.get_numbers("prices", k) if "prices" in fields else None,
    )
    tree = trees.tree_from_json_fields(fields["tree"]) if "tree" in fields else None
    if tree:
        if any(child <= node.id for node in tree.nodes for child in node.children) or any(
            node.id != index for index, node in enumerate(tree.nodes)
        ):
            raise ValueError("its tree has a cycle")
        trees.render_tree(tree)
    return FitResult(
        model,
        tuple(columns),
        centers,
        fields.get_numbers("sizes", k, exclusive_min=-1).astype(np.int64),
        round_errors=tuple(map(float, fields["errors"])),
        tree=tree,
        medoids=tuple(
            {"row": int(medoid["row"]), "kept": dict(medoid["kept"])} for medoid in fields.get("medoids", ())
        ),
        options=dict(fields["options"]) if "options" in fields else None,
        input_columns=tuple(map(str, fields.get("inputs", ()))),
        rejected_count=int(fields.get("rejected", 0)),
        evidence=_parse_evidence(_JsonFields(fields["evidence"])) if "evidence" in fields else None,
        profile=DriftProfile.from_json_fields(fields.get_object("profile"), model, columns)
        if "profile" in fields
        else None,
        core_points=posixpath.join(posixpath.dirname(path), parse_core_directory_name(fields))
        if dbscan_model
        else None,
        weights=_parse_cluster_sums(fields, "weights", k),
        squared_errors=_parse_cluster_sums(fields, "squared_errors", k),
        batch_digests=fields.get_strings("batches") if "batches" in fields else (),
        fixed_center_count=int(fields.get("fixed_centers", 0)),
        unconstrained_sse=fields.get_numbers("unconstrained_sse") if "unconstrained_sse" in fields else None,
        sse=float(fields["sse"]),
        cost=float(fields["cost"]),
        round_count=int(fields["rounds"]),
        converged=bool(fields["converged"]),
        outlier_count=int(fields["outliers"]),
        skipped_count=int(fields["skipped"]),
        missing_policy=str(fields["missing"]),
        reached_max_k=bool(fields["capped"]),
    )


def _parse_cluster_sums(fields: _JsonFields, name: str, k: int) -> np.ndarray | None:
    """Return a non-negative (k,) field, or None if it is absent or centers were added or removed manually."""
    return (
        fields.get_numbers(name, k, exclusive_min=-math.ulp(0)) if name in fields and len(fields[name]) == k else None
    )


def _parse_sparse_centers(fields: _JsonFields) -> Any:
    rows, width = fields.get_objects("centers"), fields["width"]
    nonzero_counts = [len(row["columns"]) for row in rows]
    values, column_indices = (
        np.concatenate([row.get_numbers(name, count) for row, count in zip(rows, nonzero_counts)])
        for name in ("values", "columns")
    )
    if type(width) is not int or not 0 < width <= MAX_SPARSE_COLUMNS:
        raise ValueError(
            f"`width` is out of range: expected an integer from 1 to {MAX_SPARSE_COLUMNS:,}, found {width!r:.60}"
        )
    if ((column_indices % 1 != 0) | (column_indices < 0) | (column_indices >= width)).any():
        raise ValueError(f"a center has a column index that is not an integer from 0 to {width - 1:,}")
    return build_csr_matrix(
        values, np.repeat(np.arange(len(rows)), nonzero_counts), column_indices.astype(np.int64), (len(rows), width)
    )


def _parse_scaled_centers(fields: _JsonFields, encoding: Encoding, centers: np.ndarray, path: str) -> np.ndarray:
    """Parse `scaled_centers`, and recompute each row whose counterpart in `centers` has been edited."""
    width = len(encoding.get_feature_names(tuple(fields["columns"])))
    if not _changes_units(encoding, np.zeros((1, width))):
        raise ValueError("it has `scaled_centers` but no scaling")
    if len(fields["scaled_centers"]) != len(centers):
        return encoding.encode_centers(centers)
    encoded_centers = fields.get_numbers("scaled_centers", len(centers), width)
    # For a mean, `centers` is the decoded value. A medoid is an input row, which encodes to the same bits again.
    decoded_centers = encoding.decode(encoded_centers)
    mismatched_indices = np.flatnonzero((centers != decoded_centers).any(axis=1))
    reencoded_centers = encoding.encode_centers(centers[mismatched_indices])
    is_edited = (encoding.decode(reencoded_centers) != decoded_centers[mismatched_indices]).any(axis=1)
    if is_edited.any():
        logger.warning("%s has been edited: `centers` is used where `scaled_centers` disagrees with it", path)
        encoded_centers[mismatched_indices[is_edited]] = reencoded_centers[is_edited]
    return encoded_centers


def _parse_evidence(fields: _JsonFields) -> SelectionEvidence:
    alternatives = tuple((int(k), float(score)) for k, score in fields["alternatives"])
    return SelectionEvidence(
        fields.get_choice("verdict", *SEPARATION_DESCRIPTIONS), fields.get_numbers("score"), alternatives
    )


def format_number_rows(rows: np.ndarray) -> list[str]:
    """Format each row of a finite (n, d) array as comma-separated numbers that round-trip exactly."""
    if rows.size < MIN_ARROW_FORMAT_VALUES:
        return [",".join(map(repr, row)) for row in rows.tolist()]
    sink = io.BytesIO()
    csv.write_csv(build_table(["x"], [from_numpy(rows.ravel())]), sink, csv.WriteOptions(include_header=False))
    utf8_bytes = np.frombuffer(sink.getbuffer(), np.uint8)
    utf8_bytes[np.flatnonzero(utf8_bytes == ord("\n")).reshape(rows.shape)[:, :-1]] = ord(",")
    return utf8_bytes.tobytes().decode().splitlines()


def serialize_dbscan_fields(dbscan_model: DbscanModel, directory: str) -> dict[str, Any]:
    core_fields = {
        "folder": directory,
        "sizes": dbscan_model.core_counts,
        "checksum": f"{dbscan_model.core_checksum.checksum:016x}",
    }
    partitions = {
        "normals": dbscan_model.partitions.normals,
        "offsets": dbscan_model.partitions.offsets,
        "children": dbscan_model.partitions.children,
    }
    return {
        "eps": dbscan_model.eps,
        "min_rows": dbscan_model.min_rows,
        "cores": core_fields,
        "curve": dbscan_model.core_distance_curve,
        "cells": partitions,
    }


def parse_dbscan_fields(fields: Any, k: int, d: int) -> DbscanModel:
    """Parse the DBSCAN fields of a model with `k` clusters and `d` features."""
    core_fields, partition_fields = fields.get_object("cores"), fields.get_object("cells")
    node_count, core_counts = (
        len(partition_fields["offsets"]),
        core_fields.get_numbers("sizes", k, exclusive_min=0).astype(np.int64),
    )
    children = partition_fields.get_numbers("children", node_count, 2).astype(np.int64)
    partitions = PartitionTree(
        partition_fields.get_numbers("normals", node_count, d),
        partition_fields.get_numbers("offsets", node_count),
        children,
    )
    partitions.validate_structure()
    checksum = CoreRowChecksum(int(core_counts.sum()), int(core_fields.get_string("checksum"), 16))
    eps, min_rows = (
        fields.get_numbers("eps", exclusive_min=0),
        to_int_if_integral(fields.get_numbers("min_rows", exclusive_min=0)),
    )
    return DbscanModel(
        eps,
        min_rows,
        partitions,
        core_counts,
        fields.get_numbers("curve", len(CORE_DISTANCE_QUANTILES), exclusive_min=-1),
        checksum,
    )


def parse_core_directory_name(fields: Any) -> str:
    """Return the name of the core point directory. It must be a sibling of the model file, so paths are rejected."""
    if "/" in (name := fields.get_object("cores").get_string("folder")) or name in ("", ".", ".."):
        raise ValueError(f"the `folder` of its core rows is not a directory name: {name!r:.60}")
    return name


def serialize_fit_options(
    options: FitOptions, read_options: ReadOptions, initial_centers: np.ndarray | None
) -> dict[str, Any]:
    """Return the options that differ from their defaults, as JSON values."""
    values = {name: getattr(options, name) for name in get_option_declarations(FitOptions)}
    del values["fixed_centers"]  # they are the first of the model's centers
    if initial_centers is not None:
        values["init"] = initial_centers
        # Sparse and categorical centers cannot be passed to `init` as lists of numbers, and large ones are not saved.
        is_small_array = isinstance(initial_centers, np.ndarray) and initial_centers.size <= MAX_JSON_CENTER_VALUES
        if not is_small_array or to_string_tuple(read_options.categories):
            values.update(
                init=FitOptions.init, n_clusters=options.n_clusters if options.finds_k else len(initial_centers)
            )
    json_values = {name: np.asarray(value).tolist() for name, value in values.items()}
    saved_options = {name: value for name, value in json_values.items() if value != getattr(FitOptions, name)}
    for name in COLUMN_OPTIONS:
        if (value := getattr(read_options, name)) is not None:
            saved_options[name] = str(value) if np.isscalar(value) else list(map(str, value))
    return saved_options


def serialize_scikit_options(options: ScikitOptions, initial_centers: np.ndarray | None) -> dict[str, Any]:
    """Return the options that differ from their defaults. `n_init` is omitted if `initial_centers` is set."""
    json_values = {name: np.asarray(getattr(options, name)).tolist() for name in SAVED_SCIKIT_OPTIONS}
    if initial_centers is not None:
        del json_values["n_init"]
    return {name: value for name, value in json_values.items() if value != getattr(ScikitOptions, name)}


def restore_options(result: FitResult) -> dict[str, Any]:
    """Return the estimator parameters for `result`, omitting those that only a later release defines."""
    known_names = {*get_option_declarations(FitOptions), *COLUMN_OPTIONS, *SAVED_SCIKIT_OPTIONS}
    options = _infer_options(result) if result.options is None else result.options
    if result.fixed_center_count:
        options = options | {"fixed_centers": result.centers[: result.fixed_center_count].tolist()}
    return {**{name: value for name, value in options.items() if name in known_names}, "missing": result.missing_policy}


def _infer_options(result: FitResult) -> dict[str, Any]:
    """Infer the options of a model that has no `options` field from its other fields."""
    model, outliers = result.model, None
    if model.radius < np.inf:  # the original option is unknown, so request the same fraction of outliers
        outlier_fraction = result.outlier_count / max(1, result.outlier_count + int(result.sizes.sum()))
        outliers = outlier_fraction if 0 < outlier_fraction <= 0.5 else "auto"
    return {
        "n_clusters": len(result.centers),
        "method": "means" if model.method == "bisecting" else model.method,  # k is already determined
        "scale": "standard" if model.encoding.find_encoder(StandardScaleEncoder) else "none",
        "metric": model.encoding.to_json_fields()["metric"],
        "fuzziness": model.fuzziness,
        "outliers": outliers,
    }


def _to_json(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.ndim == 2 and len(value):
        return "[[" + "], [".join(format_number_rows(value)) + "]]"
    return json.dumps(value, default=lambda array: array.tolist(), allow_nan=False)


def _serialize_sparse_centers(centers: Any) -> dict[str, Any]:
    rows = (centers[index : index + 1] for index in range(len(centers)))
    return {
        "centers": [{"columns": row.column_indices, "values": row.values} for row in rows],
        "width": centers.column_count,
    }


def _replace_core_points_if_needed(result: FitResult, directory: Path, is_model_directory: bool) -> Any:
    if not (result.model.density or is_model_directory):
        return contextlib.nullcontext()
    return replace_core_points(
        result.core_points if isinstance(result.core_points, Rows) else None, directory, is_model_directory
    )


def _resolve_model_path(path: str | os.PathLike[str]) -> Path:
    return Path(path, "model.json") if os.path.isdir(path) else Path(path)


def _reject_json_constant(constant: str) -> None:
    raise ValueError(f"it contains the non-finite number {constant}")


def _changes_units(encoding: Encoding, centers: np.ndarray) -> bool:
    return encoding.decode(centers) is not centers
