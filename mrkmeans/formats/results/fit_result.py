"""The result of a fit, except for the labels: the model and the run's statistics."""

import dataclasses
from typing import Any

import numpy as np

from mrkmeans.core.auto_k.reorganization import SelectionEvidence
from mrkmeans.core.auto_k.tree import ClusterTree
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.drift.profile import DriftProfile
from mrkmeans.core.kernels.points import match_sparsity, replace_rows
from mrkmeans.core.model import Model
from mrkmeans.errors import UserError
from mrkmeans.formats.schema.schema import SparseColumnName

# DBSCAN's labeled core points, the directory of their part files, or None for any other method.
type CorePointSource = Rows | str | None


@dataclasses.dataclass(frozen=True)
class FitResult:
    model: Model
    columns: tuple[str, ...]  # the numeric columns; for sparse rows, the single vector column
    centers: np.ndarray  # (k, len(center_names)) in input units; a CsrMatrix for sparse rows and text
    sizes: np.ndarray  # (k,) row counts
    sse: float
    cost: float  # the sum of distances
    round_count: int
    converged: bool
    round_errors: tuple[float, ...]  # for each round, the error of its input centers
    outlier_count: int = 0
    skipped_count: int = 0
    missing_policy: str = "error"
    tree: ClusterTree | None = None
    reached_max_k: bool = False  # --max-k prevented a split
    medoids: tuple[dict[str, Any], ...] = ()  # for each medoid: `row` is its index, and `kept` its passthrough values
    options: dict[str, Any] | None = None  # from `serialize_fit_options`
    input_columns: tuple[str, ...] = ()  # all input columns, if the estimator's input had column names
    rejected_count: int = 0  # rows rejected under --bad-rows; not included in `skipped_count`
    evidence: SelectionEvidence | None = None  # for the k that -k auto chose
    profile: DriftProfile | None = None  # of the training rows, for drift detection
    core_points: CorePointSource = None
    # (k,) each cluster's total weight and SSE. None for a model from before `update` existed.
    weights: np.ndarray | None = None
    squared_errors: np.ndarray | None = None
    batch_digests: tuple[str, ...] = ()  # `TableStatistics.digest` of the fit and of the latest updates
    fixed_center_count: int = 0  # the first centers are those of --fixed-centers
    unconstrained_sse: float | None = None  # with size limits, the estimated SSE without them

    def __post_init__(self) -> None:
        if self.is_sparse and self.columns:  # readers need the vector length to read input for this model
            object.__setattr__(self, "columns", SparseColumnName.from_name(self.columns[0], self.centers.shape[1]))

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.centers, np.ndarray)

    @property
    def is_constrained(self) -> bool:
        return self.model.prices is not None or bool(self.fixed_center_count)

    @property
    def center_names(self) -> tuple[str, ...]:
        """The column names of `centers`. The columns of sparse vectors are unnamed and identified by index."""
        return self.model.encoding.get_center_column_names(self.columns)

    def replace_centers(self, centers: np.ndarray) -> FitResult:
        """Return a copy with new `centers`, of shape (k, d) for any k, in input units.

        A center that equals a fitted center, at any index, retains its exact encoded value and its size. Any other
        center has size 0. The remaining statistics still describe the original fit.
        """
        centers = match_sparsity(self.centers, centers)
        if np.array_equal(centers, self.centers):
            return self
        if self.model.density:
            raise UserError("a DBSCAN model assigns labels from its core rows, so its centers cannot be changed.")
        index_by_key = {key: index for index, key in enumerate(_compute_center_keys(self.centers))}
        fitted_indices = np.array([index_by_key.get(key, -1) for key in _compute_center_keys(centers)])
        is_fitted = fitted_indices >= 0
        encoded_centers = self.model.centers[fitted_indices].astype(np.float64)
        encoded_centers = replace_rows(
            encoded_centers, np.flatnonzero(~is_fitted), self.model.encoding.encode_centers(centers[~is_fitted])
        )

        def select_fitted(values: Any) -> Any:
            return None if values is None else np.where(is_fitted, values[fitted_indices], 0)

        return dataclasses.replace(
            self,
            model=dataclasses.replace(self.model, centers=encoded_centers, prices=select_fitted(self.model.prices)),
            centers=centers,
            sizes=select_fitted(self.sizes),
            weights=select_fitted(self.weights),
            squared_errors=select_fitted(self.squared_errors),
            tree=None,
            evidence=None,
            profile=None,
            medoids=tuple(self.medoids[index] for index in fitted_indices) if self.medoids and is_fitted.all() else (),
        )


def _compute_center_keys(centers: Any) -> list[object]:
    if isinstance(centers, np.ndarray):
        return [center.tobytes() for center in centers]
    rows = (centers[index : index + 1] for index in range(len(centers)))
    return [(row.column_indices.astype(np.int64).tobytes(), row.values.tobytes()) for row in rows]
