"""Loading the estimator's `X`: paths, data frames, arrays, SciPy matrices and lists of documents."""

import dataclasses
import os
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array

from mrkmeans.core.data.rows import REJECTED_ROW_VALUE, is_rejected
from mrkmeans.core.data.table_statistics import StatisticsSpec, TableStatistics
from mrkmeans.core.kernels.points import match_sparsity
from mrkmeans.core.sparse.csr_matrix import CsrMatrix
from mrkmeans.drivers import estimator_driver
from mrkmeans.drivers.estimator_driver import LoadedData
from mrkmeans.errors import UserError
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.formats.schema.sample import generate_column_names
from mrkmeans.formats.schema.schema import Schema, SparseColumnName
from mrkmeans.formats.schema.sparse_columns import DEFAULT_MATRIX_NAME
from mrkmeans.options.fit import MAX_SPARSE_COLUMNS
from mrkmeans.options.read import ReadOptions, to_string_tuple
from mrkmeans.options.run import RunOptions
from mrkmeans.storage.uris import is_uri
lazy from mrkmeans.formats.arrow import build_table, from_strings


@dataclasses.dataclass(frozen=True)
class InputLoader:
    """Loads rows for a new fit or for `fit_result`.

    Columns are matched by name if both the input and the model have column names, and otherwise by position.
    """

    read_options: ReadOptions
    fit_result: FitResult | None = None
    input_column_count: int = 0  # of the training table, including unclustered columns
    initial_center_columns: tuple[str, ...] = ()  # the column names of a new fit's initial centers

    def get_paths(self, X: Any) -> list[str]:
        """Return the paths in `X`, if any. With `text`, a list of `str` contains documents instead."""
        if isinstance(X, (str, os.PathLike)):
            return [os.fspath(X)]
        if not (isinstance(X, (list, tuple)) and X and isinstance(X[0], (str, os.PathLike))):
            return []
        if self.read_options.text is None or any(isinstance(item, os.PathLike) for item in X):
            return [os.fspath(path) for path in X]
        if all(isinstance(item, str) and (os.path.exists(item) or (is_uri(item) and " " not in item)) for item in X):
            raise UserError(
                "with `text`, a list of strings contains documents, but all of these are paths. Pass files as "
                "pathlib.Path objects or as one pattern, or pass documents as a NumPy array."
            )
        return []

    def load_data(self, X: Any, sample_weight: Any = None) -> LoadedData:
        expected_columns = self.fit_result.columns if self.fit_result else None
        if paths := self.get_paths(X):
            loaded_data = estimator_driver.load_files(
                paths, self.read_options, expected_columns, self.initial_center_columns
            )
        elif is_data_frame(X) and self._is_read_by_name(X):
            loaded_data = estimator_driver.load_frame(
                X, self.read_options, expected_columns, self.initial_center_columns
            )
        elif self.read_options.text is not None:
            loaded_data = estimator_driver.load_frame(
                _build_document_table(X, str(self.read_options.text)), self.read_options, expected_columns
            )
        else:
            loaded_data = self._load_array(X)
        if self.fit_result and self._has_sparse_vectors:  # convert dense rows, so that the centers stay sparse
            loaded_data = dataclasses.replace(
                loaded_data,
                values=match_sparsity(self.fit_result.centers, loaded_data.values),
                column_names=self.fit_result.columns,
            )
        return loaded_data if sample_weight is None else _apply_sample_weight(loaded_data, sample_weight)

    def survey_table(
        self, X: Any, sample_weight: Any, run_options: RunOptions
    ) -> tuple[Schema, Callable[[StatisticsSpec], TableStatistics]]:
        """Return the schema of `X`, and a function that computes its statistics."""
        if (paths := self.get_paths(X)) and estimator_driver.needs_jobs(paths, run_options):
            session = estimator_driver.create_session(paths, self.read_options, run_options, None)
            return session.schema, session.compute_statistics
        has_names = paths or is_data_frame(X) or self.read_options.categories != "auto"
        data = (self if has_names else InputLoader(dataclasses.replace(self.read_options, categories=None))).load_data(
            X, sample_weight
        )
        schema = data.schema or Schema((), data.column_names, sparse_width=data.values.shape[1] * data.is_sparse)
        return schema, lambda spec: spec.compute_statistics(data.values, data.weights).add_aggregate(data.token_counts)

    def extract_weights(self, X: Any) -> np.ndarray | None:
        """Return the `weight` column if `X` is an array with all the training table's columns, and otherwise None."""
        if not self.read_options.weight or self.read_options.text is not None or is_data_frame(X) or self.get_paths(X):
            return None
        column = self._select_columns(X, (self.read_options.weight,))
        return None if column is None else (column.toarray() if issparse(column) else column)[:, 0]

    def validate_centers(self, centers: Any) -> Any:
        """Return `centers`, the current value of `cluster_centers_`, as a validated array or CsrMatrix."""
        assert self.fit_result
        if is_data_frame(centers) and self._has_column_names(
            centers, names := get_center_column_names(self.fit_result)
        ):
            centers = estimator_driver.load_frame(centers, ReadOptions(), names).values
        centers = validate_array(centers, dtype=np.float64, input_name="cluster_centers_")
        if centers.shape[1] != (d := self.fit_result.centers.shape[1]):
            raise UserError(f"cluster_centers_ must have shape (k, {d}); its shape is {centers.shape}.")
        return centers

    @property
    def _has_sparse_vectors(self) -> bool:
        return self.fit_result is not None and is_sparse_vector_model(self.fit_result)

    def _is_read_by_name(self, frame: Any) -> bool:
        if self.fit_result is None or self.read_options.categories or self.read_options.text is not None:
            return True
        if not self._has_sparse_vectors:
            return self._has_column_names(frame, self.fit_result.columns)
        frame_width, width = frame.shape[1], self.fit_result.centers.shape[1]
        has_vector_column = frame_width != width and self.fit_result.columns[0] in get_frame_column_names(frame)
        return has_vector_column or (
            frame_width >= width and self._has_column_names(frame, generate_column_names(width))
        )

    def _has_column_names(self, frame: Any, expected_columns: tuple[str, ...]) -> bool:
        if expected_columns != generate_column_names(len(expected_columns)):
            return True
        names = set(get_frame_column_names(frame))
        return names.issuperset(expected_columns) or names in (
            set(range(len(expected_columns))),
            set(range(self.input_column_count)),
        )

    def _load_array(self, X: Any) -> LoadedData:
        read_options, fit_result = self.read_options, self.fit_result
        if to_string_tuple(read_options.categories):
            raise UserError("categories refers to column names, so it needs a data frame or a path.")
        if read_options.dates:
            raise UserError("dates refers to column names, so it needs a data frame or a path.")
        if fit_result is None and (
            to_string_tuple(read_options.columns) or to_string_tuple(read_options.keep) or read_options.weight
        ):
            raise UserError("columns, keep and weight refer to column names, so they need a data frame or a path.")
        if np.ma.isMaskedArray(X):
            X = np.ma.filled(X.astype(float), np.nan)
        if (
            fit_result
            and not self._has_sparse_vectors
            and (selected_columns := self._select_columns(X, fit_result.columns)) is not None
        ):
            X = selected_columns
        rejects_missing = read_options.missing == "error"
        values = validate_array(
            X,
            dtype=[np.float64, np.float32],
            order="C",
            ensure_all_finite=rejects_missing and not read_options.bad_rows,
            input_name="X",
        )
        d = values.shape[1]
        if fit_result and d != (width := fit_result.centers.shape[1]):
            raise UserError(f"X has {d} features, but KMeans is expecting {width} features as input.")
        if isinstance(values, CsrMatrix):
            return _load_sparse(values, read_options)
        if not rejects_missing and np.isinf(values).any():
            values = np.where(np.isinf(values), np.nan, values)
        if rejects_missing and read_options.bad_rows:
            return estimator_driver.load_array(values, read_options)
        return LoadedData(values, None, generate_column_names(d), read_options.missing)

    def _select_columns(self, X: Any, names: tuple[str, ...]) -> Any:
        """Return the columns `names` of an array `X` that is as wide as the training table, and otherwise None.

        An array that has only the clustered columns is assumed to be in the column order of the centers.
        """
        assert self.fit_result
        input_columns = self.fit_result.input_columns
        column_indices = {name: index for index, name in enumerate(input_columns)}
        if (
            len(names) == len(input_columns)
            or not column_indices.keys() >= set(names)
            or np.shape(X)[1:] != (len(input_columns),)
        ):
            return None
        table = validate_array(X, dtype=None, ensure_all_finite=False, input_name="X")
        return (table.scipy_array if isinstance(table, CsrMatrix) else table)[
            :, [column_indices[name] for name in names]
        ]


def is_sparse_vector_model(result: FitResult) -> bool:
    """Return True if `result` was fitted on sparse vectors, whose columns are identified by index."""
    return result.is_sparse and result.model.encoding.text_column is None


def get_center_column_names(result: FitResult) -> tuple[str, ...]:
    return generate_column_names(result.centers.shape[1]) if is_sparse_vector_model(result) else result.center_names


def is_data_frame(X: Any) -> bool:
    return hasattr(X, "columns")


def get_frame_column_names(frame: Any) -> list[Any]:
    return list(getattr(frame, "column_names", frame.columns) if hasattr(frame, "schema") else frame.columns)


def validate_array(X: Any, **kwargs: Any) -> Any:
    """Apply scikit-learn's `check_array`, and convert any SciPy matrix to CsrMatrix."""
    if not issparse(X):
        return check_array(X, estimator="KMeans", **kwargs)
    if X.ndim != 2 or X.shape[1] > MAX_SPARSE_COLUMNS:
        raise UserError(
            f"a sparse matrix must be 2-D with at most {MAX_SPARSE_COLUMNS:,} columns; its shape is {X.shape}."
        )
    # Convert first, because a dtype conversion would sort and sum the entries of the caller's matrix in place.
    return CsrMatrix.from_matrix(
        check_array(CsrMatrix.from_matrix(X).scipy_array, accept_sparse="csr", estimator="KMeans", **kwargs)
    )


def _load_sparse(rows: CsrMatrix, read_options: ReadOptions) -> LoadedData:
    names, is_missing = SparseColumnName.from_name(DEFAULT_MATRIX_NAME, rows.column_count), ~np.isfinite(rows.values)
    if not is_missing.any():
        return LoadedData(rows, None, names, read_options.missing)
    if read_options.missing != "error":
        return LoadedData(
            rows.replace_values(np.where(is_missing, np.nan, rows.values)), None, names, read_options.missing
        )
    # A dense column with one invalid value per bad row gets the same count check and messages as a dense array.
    invalid_values = np.zeros((len(rows), 1), rows.dtype)
    invalid_values[rows.repeat_per_nonzero(np.arange(len(rows)))[is_missing], 0] = rows.values[is_missing]
    bad_rows = estimator_driver.load_array(invalid_values, read_options).bad_rows
    is_bad = rows.repeat_per_nonzero(invalid_values[:, 0] != 0)
    is_first_in_row = np.arange(rows.size) == rows.repeat_per_nonzero(rows.row_offsets[:-1])
    rows = rows.replace_values(np.where(is_bad, REJECTED_ROW_VALUE, rows.values)).filter_values(
        is_first_in_row | ~is_bad
    )
    return LoadedData(rows, None, names, read_options.missing, bad_rows=bad_rows)


def _build_document_table(X: Any, name: str) -> Any:
    """Return a table with the strings of `X` in the column `name`. None, NaN and pandas' NA become nulls."""
    if isinstance(X, np.ndarray) and X.shape[1:] == (1,):
        X = X[:, 0]
    documents = X.to_pylist() if hasattr(X, "to_pylist") else list(X) if isinstance(X, Collection) else [X]
    for index, document in enumerate(documents):
        if (
            document is None
            or type(document).__name__ == "NAType"
            or (isinstance(document, float) and np.isnan(document))
        ):
            documents[index] = None
        elif not isinstance(document, str):
            raise UserError(
                f"with `text`, X is a table, a path or a list of strings, but its item {index} is of type "
                f"{type(document).__name__}."
            )
    return build_table([name], [from_strings(documents)])


def _apply_sample_weight(loaded_data: LoadedData, sample_weight: Any) -> LoadedData:
    if loaded_data.weights is not None:
        raise UserError("pass either sample_weight or the weight column, not both.")
    weights = np.full(len(loaded_data.values), sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, order="C", input_name="sample_weight")
    if weights.shape != (len(loaded_data.values),) or weights.min() < 0 or not weights.any():
        raise UserError(
            "sample_weight must have one non-negative number per row, and must not be all zero. "
            f"X has {len(loaded_data.values):,} rows, and sample_weight has shape {weights.shape}, "
            f"with {np.count_nonzero(weights < 0):,} negative and {np.count_nonzero(weights > 0):,} positive values."
        )
    if loaded_data.bad_rows:
        weights = np.where(is_rejected(loaded_data.values), np.nan, weights)
    return dataclasses.replace(loaded_data, weights=weights)
