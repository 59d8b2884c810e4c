"""Selection of the outlier radius R. A row farther than R from every center is an outlier and affects no center.

R is either Tukey's fence, Q3 + TUKEY_FENCE_FACTOR × (Q3 - Q1), where Q1 and Q3 are the quartiles of a cluster's
distances to its center, or follows from the requested fraction of the weight to exclude.

R and the centers are fitted jointly on the driver's sample. The rounds then keep R fixed, so each of them decreases the
sum of min(distance, R)², which guarantees termination.
"""

import math
from collections.abc import Callable

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.assignment import compute_squared_errors, find_nearest_centers
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator

# A method's center update at a fixed radius: (centers, radius) → improved centers.
CenterUpdate = Callable[[np.ndarray, float], np.ndarray]

# Tukey's "far out" fence, in interquartile ranges above the third quartile: 4.4σ for a Gaussian in 2-D.
TUKEY_FENCE_FACTOR = 3.0
# A group with fewer rows has no meaningful quartiles, and is not treated as a cluster.
MIN_ROWS_FOR_QUARTILES = 5
# Excluding rows also removes the clusters' tails, which lowers the fence. It is therefore computed this many times,
# each time from the rows within the previous fence.
FENCE_ITERATIONS = 3
# The radius is at least this multiple of the root-mean-square distance, in case the quartiles coincide.
MIN_RADIUS_TO_RMS_RATIO = 2
# The step limit of `run_trimmed_kmeans`, which typically needs a few dozen.
MAX_TRIMMING_STEPS = 1000


def compute_labels_and_distances(rows: Rows, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's nearest center (n,) and the distance to it (n,)."""
    labels = find_nearest_centers(rows.points, centers)
    return labels, np.sqrt(compute_squared_errors(rows.points, centers, labels))


def compute_fence_radius(
    rows: Rows, centers: np.ndarray, is_inlier: np.ndarray, accumulator: BinnedAccumulator
) -> float:
    """Return the largest of the clusters' fences. The mask `is_inlier` (n,) selects the rows of the first estimate."""
    labels, distances = compute_labels_and_distances(rows, centers)
    rms_distance = math.sqrt(np.average(distances[is_inlier] ** 2, weights=rows.effective_weights[is_inlier]))
    min_radius = max(
        MIN_RADIUS_TO_RMS_RATIO * rms_distance,
        np.linalg.norm(accumulator.compute_rounding_bound(centers), axis=1).min(),
    )
    for _ in range(FENCE_ITERATIONS):
        groups = (
            Rows(rows.row_indices, distances[:, None], rows.weights, labels).take(is_inlier).group_by_label().values()
        )
        radius = max(
            min_radius,
            *(_compute_tukey_fence(group) if len(group) >= MIN_ROWS_FOR_QUARTILES else 0.0 for group in groups),
        )
        is_inlier = distances <= radius
    return float(radius)


def refit_fence_radius(rows: Rows, centers: np.ndarray, radius: float, accumulator: BinnedAccumulator) -> float:
    """Return the fence for updated `centers`, starting from the rows within the previous `radius`."""
    is_inlier = compute_labels_and_distances(rows, centers)[1] <= radius
    return compute_fence_radius(rows, centers, is_inlier, accumulator) if is_inlier.any() else radius


class TrimmingThreshold:
    """The `radius` around `centers` that excludes `fraction` of the rows' weight, and the error within it."""

    def __init__(self, rows: Rows, centers: np.ndarray, fraction: float) -> None:
        self.centers, distances = centers, compute_labels_and_distances(rows, centers)[1]
        order = np.argsort(distances)
        self._sorted_distances, self._sorted_weights = distances[order], rows.effective_weights[order]
        self._target_inlier_weight = self._sorted_weights.sum() * (1 - fraction)
        self._cumulative_weights = self._sorted_weights.cumsum()
        # The distances of the farthest inlier and the nearest outlier. Tied rows are inliers.
        self.max_inlier_distance = self._sorted_distances[
            min(self._cumulative_weights.searchsorted(self._target_inlier_weight * (1 - 1e-12)), len(rows) - 1)
        ]
        self.min_outlier_distance = distances.min(
            where=distances > self.max_inlier_distance, initial=3 * self.max_inlier_distance + 1
        )
        self.radius = float(self.max_inlier_distance + self.min_outlier_distance) / 2

    def compute_trimmed_error(self, power: int) -> float:
        """Return Σ weight × distance^`power` over the inlier weight, which `run_trimmed_kmeans` minimizes."""
        return float(
            self._sorted_distances**power
            @ np.clip(
                self._target_inlier_weight - (self._cumulative_weights - self._sorted_weights), 0, self._sorted_weights
            )
        )

    def compute_weight_deviation(self, radius: float) -> float:
        """Return the absolute difference between the weight within `radius` and the target inlier weight."""
        return abs(self._sorted_weights[self._sorted_distances <= radius].sum() - self._target_inlier_weight)


def run_trimmed_kmeans(
    rows: Rows,
    centers: np.ndarray,
    fraction: float,
    run_step: CenterUpdate,
    run_to_convergence: CenterUpdate,
    distance_exponent: int,
    tol: float,
) -> tuple[np.ndarray, float]:
    """Return a fixed point of `run_step`, and the radius around it that excludes `fraction` of the weight.

    This is trimmed k-means (Cuesta-Albertos, Gordaliza and Matrán, 1997): choose the radius, call `run_step`, and
    repeat. `run_to_convergence` runs many steps at one radius. That is faster, but can include or exclude entire groups
    of rows, so it is used only until it first fails to reduce the error.
    """
    threshold, should_run_to_convergence = TrimmingThreshold(rows, centers, fraction), True
    center_history: list[np.ndarray] = []
    for _ in range(MAX_TRIMMING_STEPS):
        next_centers = run_step(threshold.centers, threshold.radius)
        if np.array_equal(next_centers, threshold.centers):
            break
        center_history.append(threshold.centers)
        if repeat_indices := [
            index
            for index, previous_centers in enumerate(center_history)
            if np.array_equal(previous_centers, next_centers)
        ]:
            return _resolve_cycle(rows, center_history[repeat_indices[0] :], fraction, run_to_convergence)
        previous_error = threshold.compute_trimmed_error(distance_exponent)
        if should_run_to_convergence:
            threshold = TrimmingThreshold(rows, run_to_convergence(next_centers, threshold.radius), fraction)
            should_run_to_convergence = threshold.compute_trimmed_error(distance_exponent) < previous_error
        if not should_run_to_convergence:
            threshold = TrimmingThreshold(rows, next_centers, fraction)
        if tol and previous_error - threshold.compute_trimmed_error(distance_exponent) < tol * previous_error:
            break
    return threshold.centers, threshold.radius


def _resolve_cycle(
    rows: Rows, cycle: list[np.ndarray], fraction: float, run_to_convergence: CenterUpdate
) -> tuple[np.ndarray, float]:
    """Terminate a cycle of steps, which unequal weights and ties can cause.

    For each set of centers in `cycle`, converge at three radii: the middle and near each end of the gap between inliers
    and outliers. Return the centers and radius whose excluded weight is closest to `fraction`.
    """
    candidates = []
    for centers in cycle:
        threshold = TrimmingThreshold(rows, centers, fraction)
        for radius in (
            threshold.radius,
            0.99 * threshold.max_inlier_distance + 0.01 * threshold.min_outlier_distance,
            0.01 * threshold.max_inlier_distance + 0.99 * threshold.min_outlier_distance,
        ):
            converged_centers = run_to_convergence(centers, float(radius))
            candidates.append(
                (
                    TrimmingThreshold(rows, converged_centers, fraction).compute_weight_deviation(radius),
                    converged_centers,
                    float(radius),
                )
            )
    return min(candidates, key=lambda candidate: candidate[0])[1:]


def _compute_tukey_fence(group: Rows) -> float:
    """Return Q3 + TUKEY_FENCE_FACTOR × (Q3 - Q1), from the weighted quartiles of the only column of `group`."""
    order = np.argsort(group.points[:, 0])
    cumulative_weights = group.effective_weights[order].cumsum()
    first_quartile, third_quartile = group.points[
        order[cumulative_weights.searchsorted(cumulative_weights[-1] * np.array([0.25, 0.75]))], 0
    ]
    return float(third_quartile + TUKEY_FENCE_FACTOR * (third_quartile - first_quartile))
