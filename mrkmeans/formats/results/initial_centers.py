"""Initial centers from --init or `init`: an array, a data frame, a SciPy sparse matrix or a file."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mrkmeans.core.kernels.points import get_stored_values, to_dense
from mrkmeans.errors import UserError
from mrkmeans.formats.readers.inference import infer_schema, read_schema_sample
from mrkmeans.formats.readers.splits import read_all_rows
from mrkmeans.formats.readers.text.lines import find_line_starts
from mrkmeans.formats.schema.sample import generate_column_names
from mrkmeans.formats.schema.schema import Schema, Source, SparseColumnName, get_row_width
from mrkmeans.formats.schema.values import is_number_like
from mrkmeans.options.fit import MAX_ABSOLUTE_VALUE, MAX_CLUSTERS, SEEDING_METHODS, FitOptions
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.base import OUTPUT_MARKERS
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.local import LOCAL_STORAGE, find_local_files
from mrkmeans.storage.uris import is_uri
lazy from mrkmeans.core.sparse.csr_matrix import CsrMatrix, build_csr_matrix
lazy from mrkmeans.formats.readers.data_frames import read_data_frame
lazy from mrkmeans.formats.readers.delimited import DelimitedReader
lazy from mrkmeans.formats.readers.text.dialect import Dialect
lazy from mrkmeans.formats.results.tables import escape_formula, format_csv_line

# The header of a sparse centers.csv, which has one line per nonzero value.
SPARSE_CENTERS_HEADER = ("cluster", "column", "value")

# Matches the start of a model file, even if it is corrupt or was saved again with sorted keys. It does not match a
# table of centers in JSON Lines.
MODEL_PREFIX_PATTERN = re.compile(rb'\s*\{\s*("format"\s*:\s*\d+\s*,\s*"method"|"capped"\s*:\s*\w+\s*,\s*"centers")')


def is_model_path(init: object) -> bool:
    """Return True if `init` is a model file or directory rather than centers. Only a model may be remote."""
    if not isinstance(init, (str, os.PathLike)):
        return False
    path = os.fspath(init)
    if is_uri(path) or os.path.basename(path) == "model.json":
        return True
    if any(os.path.exists(os.path.join(path, name)) for name in ("model.json", *OUTPUT_MARKERS)):
        return True
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return bool(MODEL_PREFIX_PATTERN.match(file.read(256)))
    return False


def load_initial_centers(options: FitOptions, columns: Sequence[str], has_string_columns: bool = False) -> Any:
    """Load the centers in `options.init`, dense or sparse like the rows. Return None if it is a seeding method.

    `has_string_columns` is True if categorical or text columns are clustered, which empty `columns` also implies.
    """
    if options.seeding_method:
        return None
    if has_string_columns or not columns:
        raise UserError("with --categories or --text, --init must be a model, which stores the categories or terms.")
    init = read_centers(options.init, columns) if isinstance(options.init, (str, os.PathLike)) else options.init
    if hasattr(init, "columns") and not isinstance(init, CsrMatrix):
        init = read_data_frame(init, ReadOptions(), columns)[1].values
    try:
        init = CsrMatrix.from_matrix(init) if is_scipy_sparse(init) and init.ndim == 2 else init
        centers: Any = init.astype(np.float64) if isinstance(init, CsrMatrix) else np.array(init, np.float64)
    except TypeError, ValueError:
        raise UserError(f"init must be a table of numbers, a path, or one of {', '.join(SEEDING_METHODS)}.") from None
    if centers.shape[1:] != (get_row_width(columns),) or not len(centers):
        raise UserError(f"init must have shape (k, {get_row_width(columns)}); its shape is {centers.shape}.")
    if not ((magnitudes := np.abs(get_stored_values(centers))) <= MAX_ABSOLUTE_VALUE).all():
        raise UserError(
            f"--init contains {magnitudes.max():g}. "
            f"Centers must be finite, with absolute values up to {MAX_ABSOLUTE_VALUE:g}."
        )
    if not isinstance(columns, SparseColumnName):
        return to_dense(centers)
    return centers if isinstance(centers, CsrMatrix) else CsrMatrix.from_matrix(centers)


def load_fixed_centers(options: FitOptions, columns: Sequence[str], has_categories: bool = False) -> np.ndarray:
    """Load the centers in `options.fixed_centers`, which may be none."""
    if options.fixed_centers is None:
        return np.empty((0, len(columns)))
    if has_categories:
        raise UserError("--fixed-centers does not combine with --categories: its table has only numeric columns.")
    init = Path(options.fixed_centers) if isinstance(options.fixed_centers, str) else options.fixed_centers
    try:
        return load_initial_centers(dataclasses.replace(options, init=init), columns)
    except UserError as error:
        raise UserError(re.sub(r"^(--)?init\b| one of breathing.*", _rename_init_option, str(error))) from None


def _rename_init_option(match: re.Match[str]) -> str:
    return " a table of numbers." if match[0].startswith(" ") else "--fixed-centers"


def get_initial_center_columns(options: FitOptions) -> tuple[str, ...]:
    """Return the column names of the centers in `options.init`. `load_initial_centers` reports invalid centers."""
    init: Any = options.init
    if options.seeding_method or is_scipy_sparse(init):
        return ()
    if hasattr(init, "fit"):
        raise UserError("init is an estimator. Pass its cluster_centers_, or the path of its saved model.")
    if hasattr(init, "columns"):
        return tuple(map(str, getattr(init, "column_names", init.columns)))
    with contextlib.suppress(UserError, TypeError, ValueError, IndexError):
        if isinstance(init, (str, os.PathLike)):
            return read_schema_sample(
                find_local_files([init])[0], ReadOptions(), LOCAL_STORAGE.open, is_only_file=False
            ).column_names
        return generate_column_names(np.shape(init)[1])
    return ()


def read_centers(path: str | os.PathLike[str], columns: Sequence[str]) -> np.ndarray:
    if not os.path.exists(path):
        raise UserError(f"--init {path} is neither a local file nor one of {', '.join(SEEDING_METHODS)}.")
    files = find_local_files([path])
    if schema := _match_centers_csv_schema(files, columns):
        return read_all_rows(schema).values
    names = read_schema_sample(files[0], ReadOptions(header="yes"), LOCAL_STORAGE.open, is_only_file=False).column_names
    if names == SPARSE_CENTERS_HEADER and not set(columns).issubset(names):
        return read_sparse_centers(path, get_row_width(columns))
    return read_all_rows(_infer_centers_schema(files, columns, set(names))).values


def is_scipy_sparse(value: object) -> bool:
    """Return True if `value` is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(value, "tocsr")


def read_sparse_centers(path: str | os.PathLike[str], width: int) -> Any:
    schema = infer_schema(find_local_files([path]), ReadOptions(last_row="data"), SPARSE_CENTERS_HEADER)
    cluster_indices, column_indices, values = read_all_rows(schema).values.astype(np.float64).T
    for name, indices, limit in ("cluster", cluster_indices, MAX_CLUSTERS), ("column", column_indices, width):
        if (is_invalid := (indices % 1 != 0) | (indices < 0) | (indices >= limit)).any():
            invalid_index = indices[is_invalid.argmax()]
            raise UserError(f"--init {path} has the {name} {invalid_index:.12g}. Use integers from 0 to {limit - 1:,}.")
    if len(np.unique(cluster_indices * width + column_indices)) < len(values):
        raise UserError(f"--init {path} has two values for the same cluster and column. Remove one.")
    return build_csr_matrix(values, cluster_indices, column_indices, (int(cluster_indices.max()) + 1, width))


def _match_centers_csv_schema(files: Sequence[InputFile], columns: Sequence[str]) -> Schema | None:
    """Return the schema of a file that starts with the exact header of centers.csv, or None. It needs no inference."""
    header = format_csv_line(columns)
    try:
        with LOCAL_STORAGE.open(files[0]) as stream:
            if len(files) > 1 or stream.read(len(header)) != header:
                return None
    except OSError:
        return None  # the caller's next read raises the same error and reports it
    # Without a `first_row_line`, no message suggests --header, which applies only to the input.
    reader = DelimitedReader("utf-8", None, False, find_line_starts(header), Dialect())
    width = len(columns)
    source = Source(
        files[0],
        reader,
        tuple(columns),
        (0,) * width,
        True,
        numeric_slot_indices=tuple(range(width)),
        passthrough_indices=(),
    )
    return Schema((source,), tuple(columns))


def _infer_centers_schema(files: Sequence[InputFile], columns: Sequence[str], names: set[str]) -> Schema:
    """Infer the schema of any other file. Its first row, `names`, is the header if it contains all `columns`.

    This holds even for names that are numbers, or that have the leading `'` added by `escape_formula`.
    """
    if isinstance(columns, SparseColumnName):
        return infer_schema(files, ReadOptions(), columns)
    with_header = ReadOptions(header="yes")
    expected_names = [name if name in names else escape_formula(name) for name in columns]
    if names.issuperset(expected_names):
        return infer_schema(files, with_header if any(map(is_number_like, columns)) else ReadOptions(), expected_names)
    return infer_schema(files, ReadOptions(), columns)
