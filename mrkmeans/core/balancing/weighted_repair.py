"""Meeting size limits with weighted rows. That is NP-hard, so this greedy search may miss an assignment."""

import numpy as np

from mrkmeans.core.balancing.limits import SizeLimits
from mrkmeans.core.balancing.prices import augment_priced_centers
from mrkmeans.core.iteration.monitor import get_monitor
from mrkmeans.core.kernels.approximate_distances import ApproximateDistances

# Exchanges are searched among at most this many rows on each side.
MAX_EXCHANGE_ROWS = 1024
MAX_STEPS_PER_CLUSTER = 500
# A step must remove more than this fraction of a row's weight from the violations. Less is rounding error.
MIN_RELATIVE_IMPROVEMENT = 1e-9


def repair_weighted_labels(
    points: ApproximateDistances,
    weights: np.ndarray,
    centers: np.ndarray,
    limits: SizeLimits,
    prices: np.ndarray,
    labels: np.ndarray,
) -> np.ndarray | None:
    """Return labels within `limits`, or None. Each step has the least cost per unit of violation that it removes."""
    k, labels = len(centers), labels.copy()
    augmented_points, augmented_centers = points.augmented_points, augment_priced_centers(points, centers, prices)

    def rank_transfers(sources: np.ndarray, targets: np.ndarray, amounts: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Return the cost per unit of improvement of moving `amounts`, or infinity. The arguments are broadcast."""
        improvements = (
            violations[sources]
            + violations[targets]
            - limits.compute_violations(sizes[sources] - amounts, sources)
            - limits.compute_violations(sizes[targets] + amounts, targets)
        )
        is_valid = (improvements > MIN_RELATIVE_IMPROVEMENT * np.abs(amounts)) & (sources != targets)
        return np.where(is_valid, costs / np.where(is_valid, improvements, 1), np.inf)

    def compute_costs(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return (rows, targets) the cost of each move."""
        own_costs = np.einsum("ij,ij->i", augmented_points[rows], augmented_centers[labels[rows]])
        return weights[rows, None] * np.maximum(
            augmented_points[rows] @ augmented_centers[targets].T - own_costs[:, None], 0
        )

    def try_move(cluster: int) -> bool:
        is_overfull = sizes[cluster] > limits.maxima[cluster]
        rows = np.flatnonzero((labels == cluster) == is_overfull)
        targets = np.arange(k) if is_overfull else np.array([cluster])
        ranks = rank_transfers(labels[rows, None], targets, weights[rows, None], compute_costs(rows, targets))
        if not np.isfinite(ranks).any():
            return False
        # The best moves to the best target are applied together, up to half of the violation.
        target = ranks.min(axis=0).argmin()
        order = ranks[:, target].argsort(kind="stable")[: np.isfinite(ranks[:, target]).sum()]
        rows = rows[order][labels[rows[order]] == labels[rows[order[0]]]]
        source = labels[rows[0]]
        room = min(
            violations[cluster],
            limits.maxima[targets[target]] - sizes[targets[target]],
            sizes[source] - limits.minima[source],
        )
        labels[rows[: max(1, weights[rows].cumsum().searchsorted(room / 2))]] = targets[target]
        return True

    def try_exchange(cluster: int) -> bool:
        members, others = np.flatnonzero(labels == cluster), np.flatnonzero(labels != cluster)
        entry_costs = compute_costs(others, np.array([cluster]))[:, 0]
        nearest = (entry_costs / weights[others]).argsort(kind="stable")[:MAX_EXCHANGE_ROWS]
        members, others = members[:: len(members) // MAX_EXCHANGE_ROWS + 1], others[nearest]
        costs = compute_costs(members, labels[others]) + entry_costs[nearest]
        ranks = rank_transfers(np.array([cluster]), labels[others], weights[members, None] - weights[others], costs)
        if not np.isfinite(ranks).any():
            return False
        member, other = np.unravel_index(ranks.argmin(), ranks.shape)
        labels[members[member]], labels[others[other]] = labels[others[other]], cluster
        return True

    for _ in range(MAX_STEPS_PER_CLUSTER * k):
        sizes = np.bincount(labels, weights, k)
        violations = limits.compute_violations(sizes)
        if not violations.any():
            return labels
        get_monitor().report_progress(f"Meeting the size limits: a weight of {violations.sum():,.6g} remains")
        clusters = np.argsort(-violations, kind="stable")[: np.count_nonzero(violations)].tolist()
        if not (any(map(try_move, clusters)) or any(map(try_exchange, clusters))):
            break
    return None
