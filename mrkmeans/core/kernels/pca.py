"""Truncated principal component analysis by subspace iteration."""

import dataclasses
import functools
from typing import Any

import numpy as np

from mrkmeans.core.kernels.parallel import map_slices

# Subspace iteration uses this many extra components and this many iterations. A full decomposition of high-dimensional
# points would take seconds.
OVERSAMPLED_COMPONENTS = 6
SUBSPACE_ITERATIONS = 4
PROJECTION_SLICE_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class PcaProjection:
    column_indices: np.ndarray | None  # the columns that `components` has rows for; None for all
    components: np.ndarray  # (columns, component_count) orthonormal
    mean: np.ndarray  # (columns,) the mean of the points, which projects to the origin
    explained_variance_ratios: np.ndarray  # (component_count,) descending

    def project_points(self, points: Any) -> np.ndarray:
        """Return (n, component_count) the coordinates of `points` along the components."""

        def project_slice(row_slice: slice) -> np.ndarray:
            matrix = to_matmul_operand(points[row_slice], self.column_indices)[0]
            if self.column_indices is not None:
                return matrix @ self.components - self.mean @ self.components
            dtype = np.result_type(matrix.dtype, np.float32)
            return (matrix - self.mean.astype(dtype)) @ self.components.astype(dtype)

        return np.concatenate(map_slices(project_slice, len(points), PROJECTION_SLICE_ROWS))


@functools.singledispatch
def to_matmul_operand(points: Any, column_indices: np.ndarray | None = None) -> tuple[Any, np.ndarray | None]:
    """Return `points` as an operand for `@`, and its column indices (None if dense).

    Sparse points are restricted to `column_indices`, by default their nonzero columns.
    """
    return points, None


def fit_pca(points: Any, weights: np.ndarray, component_count: int) -> PcaProjection:
    """Compute the first `component_count` principal components, or one per column if that is fewer."""
    matrix, column_indices = to_matmul_operand(points)
    normalized_weights = weights / weights.sum()
    mean = original_mean = normalized_weights @ matrix
    if column_indices is None:  # center dense points, to avoid cancellation in the products below
        matrix, mean = matrix - mean, 0 * mean

    def multiply_by_covariance(components: np.ndarray) -> np.ndarray:
        return matrix.T @ ((matrix @ components - mean @ components) * normalized_weights[:, None])

    components = np.random.default_rng(0).standard_normal(
        (len(mean), min(len(mean), component_count + OVERSAMPLED_COMPONENTS))
    )
    for _ in range(SUBSPACE_ITERATIONS):
        components = np.linalg.qr(multiply_by_covariance(components))[0]
    variances, rotation = np.linalg.eigh(components.T @ multiply_by_covariance(components))
    components = components @ rotation[:, : -component_count - 1 : -1]
    total_variance = (normalized_weights @ (matrix * matrix)).sum() - mean @ mean
    return PcaProjection(
        column_indices,
        components,
        original_mean,
        np.abs(variances[: -component_count - 1 : -1]) / (total_variance or 1),
    )
