"""Labels by cost: at stored prices for new rows, and within the size limits for training rows."""

import dataclasses

import numpy as np

from mrkmeans.core.balancing.flow import solve_flow
from mrkmeans.core.balancing.limits import SizeLimits
from mrkmeans.core.balancing.prices import PriceSolver, SoftAssignment
from mrkmeans.core.balancing.weighted_repair import repair_weighted_labels
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.approximate_distances import ApproximateDistances
from mrkmeans.core.kernels.assignment import find_nearest_centers
from mrkmeans.record import Record

# Before rows are moved one at a time, the prices are solved at these fractions of the temperature.
COOLING_FACTORS = (1, 1 / 4, 1 / 16, 1 / 64)
# The seed of the draws from a soft assignment. It exceeds every --seed, so they are independent of the sample.
LABEL_SEED = 2**63 + 1


def lift_prices(points: np.ndarray, centers: np.ndarray, prices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return points and centers with one more coordinate, such that the nearest center has the least cost."""
    return np.pad(points, ((0, 0), (0, 1))), np.column_stack((centers, np.sqrt(prices - prices.min())))


def find_cheapest_clusters(points: np.ndarray, centers: np.ndarray, prices: np.ndarray) -> np.ndarray:
    return find_nearest_centers(*lift_prices(points, centers, prices))


def assign_within_limits(
    rows: Rows, centers: np.ndarray, limits: SizeLimits, prices: np.ndarray, temperature: float, is_warm: bool = False
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return labels that meet `limits` and their prices, or None if none were found.

    Without weights, the labels are optimal. `is_warm` means that `prices` are from this function, for similar centers.
    """
    weights, points = rows.effective_weights, ApproximateDistances.from_points(rows.points, centers, np.float64)
    if not limits.is_feasible(total := weights.sum()):
        return None
    # Slack in every cluster lets a weighted row move to a neighboring one.
    price_limits = limits if rows.weights is None else limits.shrink_range(weights.max(), total)
    solver = PriceSolver(points, weights, price_limits, prices)
    for factor in COOLING_FACTORS[-1:] if is_warm else COOLING_FACTORS:
        assignment = solver.solve_prices(centers, factor * temperature, len(centers) / len(rows) / 4)
    if rows.weights is None:
        labels = find_cheapest_clusters(rows.points, centers, solver.prices)
        return solve_flow(points, centers, limits, solver.prices, labels)
    labels = assignment.draw_labels(rows.draw_uniform_values(LABEL_SEED))
    repaired_labels = repair_weighted_labels(points, weights, centers, limits, solver.prices, labels)
    return None if repaired_labels is None else (repaired_labels, solver.prices)


@dataclasses.dataclass(frozen=True)
class TrainingLabels(Record):
    """Reproduces the labels of the training rows in any task: a soft assignment, and explicit labels for some rows."""

    centers: np.ndarray
    prices: np.ndarray
    temperature: float
    cluster_numbers: np.ndarray  # (k,) the model's index of each of `centers`
    explicit_row_indices: np.ndarray  # ascending
    explicit_labels: np.ndarray  # indices of `centers`

    @classmethod
    def from_prices(cls, centers: np.ndarray, prices: np.ndarray, temperature: float) -> TrainingLabels:
        return cls(centers, prices, temperature, np.arange(len(centers)), np.empty(0, np.intp), np.empty(0, np.intp))

    def label_rows(self, rows: Rows) -> np.ndarray:
        points = ApproximateDistances.from_points(rows.points, self.centers, np.float64)
        assignment = SoftAssignment.from_prices(points, self.centers, self.prices, self.temperature)
        labels = assignment.draw_labels(rows.draw_uniform_values(LABEL_SEED))
        positions = self.explicit_row_indices.searchsorted(rows.row_indices)
        is_explicit = positions < len(self.explicit_row_indices)
        is_explicit[is_explicit] = self.explicit_row_indices[positions[is_explicit]] == rows.row_indices[is_explicit]
        labels[is_explicit] = self.explicit_labels[positions[is_explicit]]
        return self.cluster_numbers[labels]
