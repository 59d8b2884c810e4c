"""Local search on the sample: medoid swaps, and Hartigan's single-row moves.

The swap search follows Schubert and Rousseeuw's FasterPAM (2021). A *medoid* is a center that is one of the rows, and
the *cost* is Σ weight × distance to the nearest medoid. A *swap* replaces one medoid by a candidate row. Given each
row's two nearest medoids, a candidate's distances to the rows yield the cost change of swapping it with each medoid.
Candidates are processed in batches, so no n × n matrix is stored.

Hartigan's method reassigns single rows. That can reduce the error even if a row's current mean is the nearest, because
both means move with the row. For a row of weight w, at distance r from the mean of a cluster of weight W:

    removing it from that cluster saves  w × r² × W / (W - w)
    inserting it into that cluster costs w × r² × W / (W + w)

Lloyd's algorithm compares only r². The difference is of the order of w / W, so it matters on small tables, where these
moves escape some of Lloyd's fixed points.
"""

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.lloyd import compute_weighted_sum, run_lloyd
from mrkmeans.core.kernels.approximate_distances import (
    ApproximateDistances,
    create_approximate_distances,
    estimate_squared_distances,
)
from mrkmeans.core.kernels.assignment import assign_points, assign_prepared_points, compute_squared_errors
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator

# Candidate rows whose distances come from one matrix product.
SWAP_BATCH_SIZE = 64
# Maximum swaps evaluated from one batch. Each evaluation costs a pass over the rows.
MAX_SWAPS_PER_BATCH = 4
# The search's budget: enough to try every row four times on the smallest sample (4 × 4096²).
MAX_SWAP_SEARCH_DISTANCES = 2**26
# The minimum batch count, which applies even if it exceeds MAX_SWAP_SEARCH_DISTANCES.
MIN_SWAP_BATCHES = 32
# A swap must lower the cost by this fraction, which is far above rounding and far below the sample's noise.
MIN_SWAP_GAIN = 1e-7

# Bounds the running time. The search typically ends sooner, when an iteration fails to reduce the error.
MAX_HARTIGAN_ITERATIONS = 8


def search_medoid_swaps(rows: Rows, centers: np.ndarray, radius: float, rng: np.random.Generator) -> np.ndarray:
    """Return medoids (k, d), starting from the rows nearest to `centers`. Distances are clipped at `radius`.

    Stop when every row has been a candidate since the last swap, or when the budget is exhausted.
    """
    points, n, k = rows.points, len(rows), len(centers)
    weights = rows.effective_weights
    approximate_distances = ApproximateDistances.from_points(points, centers)
    float64_distances = ApproximateDistances.from_points(points, centers, np.float64)
    medoids = points[assign_points(centers, points.astype(np.float64)).labels].astype(np.float64)

    def evaluate_medoids(medoids: np.ndarray) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
        assignment = assign_prepared_points(approximate_distances, medoids)
        nearest_distances = np.minimum(np.sqrt(compute_squared_errors(points, medoids, assignment.labels)), radius)
        return (
            compute_weighted_sum(nearest_distances, weights),
            assignment.labels,
            nearest_distances,
            np.clip(assignment.second_distances, nearest_distances, radius),
        )

    cost, labels, nearest_distances, second_distances = evaluate_medoids(medoids)
    order, rows_since_swap = rng.permutation(n), 0
    for batch_number in range(max(MIN_SWAP_BATCHES, MAX_SWAP_SEARCH_DISTANCES // (SWAP_BATCH_SIZE * n))):
        if rows_since_swap >= n:
            break
        batch_indices = order.take(
            np.arange(batch_number * SWAP_BATCH_SIZE, (batch_number + 1) * SWAP_BATCH_SIZE), mode="wrap"
        )
        candidates = points[batch_indices].astype(float)
        distance_matrix = float64_distances.augment_centers(candidates) @ float64_distances.augmented_points.T
        distance_matrix = (
            np.sqrt(np.maximum(distance_matrix, 0, out=distance_matrix), out=distance_matrix) / float64_distances.scale
        )
        # A swap's cost change has two terms. `insertion_deltas`: rows nearer to the candidate move to it.
        # `removal_deltas`: the removed medoid's rows move to the candidate or to their second-nearest medoid.
        insertion_deltas = np.minimum(distance_matrix, nearest_distances) @ weights - cost
        label_order = labels.argsort(kind="stable")
        nonempty_clusters, starts = np.unique(labels[label_order], return_index=True)
        np.clip(distance_matrix, nearest_distances, second_distances, out=distance_matrix)
        removal_deltas = np.zeros((SWAP_BATCH_SIZE, k))
        removal_deltas[:, nonempty_clusters] = np.add.reduceat(
            ((distance_matrix - nearest_distances) * weights).take(label_order, axis=1), starts, axis=1
        )
        cost_deltas = insertion_deltas[:, None] + removal_deltas
        rows_since_swap += SWAP_BATCH_SIZE
        # Swaps of different medoids rarely interact, so apply each medoid's best swap if it decreases the cost.
        for medoid_index in np.argsort(cost_deltas.min(axis=0))[:MAX_SWAPS_PER_BATCH]:
            candidate_index = cost_deltas[:, medoid_index].argmin()
            if cost_deltas[candidate_index, medoid_index] >= -MIN_SWAP_GAIN * cost:
                break
            trial_medoids = medoids.copy()
            trial_medoids[medoid_index] = candidates[candidate_index]
            evaluation = evaluate_medoids(trial_medoids)
            if evaluation[0] < cost * (1 - MIN_SWAP_GAIN):
                medoids, (cost, labels, nearest_distances, second_distances), rows_since_swap = (
                    trial_medoids,
                    evaluation,
                    0,
                )
    return medoids


def apply_hartigan_moves(rows: Rows, centers: np.ndarray, accumulator: BinnedAccumulator) -> np.ndarray:
    """Return a fixed point (k, d) at least as good as the one that Lloyd's algorithm reaches from `centers`.

    Each iteration runs Lloyd's algorithm, and then applies all single-row moves that would reduce the error.
    """
    k, approximate_distances = len(centers), create_approximate_distances(rows.points, centers)
    weights, row_indices = rows.effective_weights, np.arange(len(rows))
    best_centers, min_error = centers, np.inf
    for _ in range(MAX_HARTIGAN_ITERATIONS):
        solution = run_lloyd(
            rows.points, rows.weights, centers, accumulator=accumulator, approximate_distances=approximate_distances
        )
        labels, squared_errors = solution.labels, compute_squared_errors(rows.points, solution.centers, solution.labels)
        if (error := compute_weighted_sum(squared_errors, rows.weights)) >= min_error:
            break
        best_centers, min_error = solution.centers, error
        cluster_weights = np.bincount(labels, weights, k)
        remaining_weights = cluster_weights[labels] - weights
        removal_gains = (
            squared_errors * cluster_weights[labels] / np.where(remaining_weights > 0, remaining_weights, np.inf)
        )
        insertion_costs = estimate_squared_distances(rows.points, best_centers) * (
            cluster_weights / (cluster_weights + weights[:, None])
        )
        insertion_costs[row_indices, labels] = np.inf
        target_labels = insertion_costs.argmin(axis=1)
        should_move = insertion_costs[row_indices, target_labels] < removal_gains
        if not should_move.any():
            break
        centers = accumulator.compute_means(
            accumulator.sum_by_cluster(rows.points, rows.weights, np.where(should_move, target_labels, labels), k),
            best_centers,
        )
    return best_centers
