"""The optimal assignment of unweighted rows under size limits, by successive shortest paths.

The graph has a node for each cluster, and a sink. The edge from a to b moves the row of a that is cheapest to move to
b. The prices are the node potentials, so good initial prices leave only a few rows to move.
"""

import itertools

import numpy as np

from mrkmeans.core.balancing.limits import SizeLimits
from mrkmeans.core.iteration.monitor import get_monitor
from mrkmeans.core.kernels.approximate_distances import SCRATCH_ARRAY_VALUES, ApproximateDistances
from mrkmeans.core.kernels.parallel import map_slices

# Moves whose costs differ by less than this fraction of a row's squared norm are ties, and share one augmentation.
TIE_TOLERANCE = 1e-13


def solve_flow(
    points: ApproximateDistances, centers: np.ndarray, limits: SizeLimits, prices: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the optimal labels and prices. `labels` must have the least cost at `prices`, and `limits` be feasible."""
    graph, k, n = _ClusterGraph(points, centers, labels), len(centers), len(labels)
    sizes, potentials = np.bincount(labels, minlength=k), np.append(prices * points.scale**2, 0)
    minima, maxima = limits.minima.clip(0).astype(np.int64), limits.maxima.astype(np.int64)
    # The flow from each cluster to the sink, which is the size that its price implies.
    targets = np.select([prices > 0, prices < 0], [maxima, minima], sizes.clip(minima, maxima))
    excess = np.append(sizes - targets, targets.sum() - n)
    while excess.any():
        get_monitor().report_progress(f"Meeting the size limits: {excess.clip(0).sum():,} rows remain")
        graph.costs[:k, k], graph.costs[k, :k] = (
            np.where(targets < maxima, 0, np.inf),
            np.where(targets > minima, 0, np.inf),
        )
        path = _find_shortest_path(graph.costs, potentials, excess)
        edges = list(itertools.pairwise(path))
        rows_by_edge = {edge: graph.find_cheapest_rows(*edge) for edge in edges if k not in edge}
        amount = min(
            excess[path[0]],
            -excess[path[-1]],
            *map(len, rows_by_edge.values()),
            *(maxima[tail] - targets[tail] for tail, head in edges if head == k),
            *(targets[head] - minima[head] for tail, head in edges if tail == k),
        )
        for tail, head in edges:
            if head == k:
                targets[tail] += amount
            elif tail == k:
                targets[head] -= amount
            else:
                graph.move_rows(rows_by_edge[tail, head][:amount], tail, head)
        excess[path[0]] -= amount
        excess[path[-1]] += amount
    return graph.labels, (potentials[:k] - potentials[k]) / points.scale**2


def _find_shortest_path(costs: np.ndarray, potentials: np.ndarray, excess: np.ndarray) -> list[int]:
    """Return the nodes from the one with the most excess to the nearest with a deficit, and update `potentials`."""
    node, distance = int(excess.argmax()), 0.0
    tentative, predecessors = np.full(len(excess), np.inf), np.full(len(excess), -1)
    open_potentials, settled_distances = potentials.copy(), {}  # a settled node's open potential is infinite
    while excess[node] >= 0:
        settled_distances[node], tentative[node], open_potentials[node] = distance, np.inf, np.inf
        candidates = costs[node] + open_potentials
        candidates += distance - potentials[node]
        predecessors[candidates < tentative] = node
        np.minimum(tentative, candidates, out=tentative)
        node = int(tentative.argmin())
        distance = max(distance, tentative[node])  # rounding can make a reduced cost slightly negative
        assert distance < np.inf, "the limits are infeasible"
    potentials[list(settled_distances)] += distance - np.array(list(settled_distances.values()))
    path = [node]
    while predecessors[path[-1]] >= 0:
        path.append(int(predecessors[path[-1]]))
    return path[::-1]


class _ClusterGraph:
    """`costs[a, b]` is the least increase in error from moving a row of a to b. The last node is the sink."""

    def __init__(self, points: ApproximateDistances, centers: np.ndarray, labels: np.ndarray) -> None:
        k = len(centers)
        self.points, self.centers = np.ascontiguousarray(points.augmented_points), points.augment_centers(centers)
        self.labels, self.costs = labels.copy(), np.full((k + 1, k + 1), np.inf)
        self.members = np.split(labels.argsort(kind="stable"), np.bincount(labels, minlength=k).cumsum()[:-1])
        self.tolerance = TIE_TOLERANCE * float(np.median(points.squared_norms) + np.median(self.centers[:, -2]))
        for cluster, rows in enumerate(self.members):
            self.costs[cluster, :k] = self._compute_min_costs(rows, cluster, slice(None))

    def find_cheapest_rows(self, source: int, target: int) -> np.ndarray:
        rows = self.members[source]
        costs = self.points.take(rows, axis=0) @ (self.centers[target] - self.centers[source])
        return rows[costs <= costs.min() + self.tolerance]

    def move_rows(self, rows: np.ndarray, source: int, target: int) -> None:
        self.labels[rows] = target
        self.members[source] = self.members[source][self.labels[self.members[source]] == source]
        self.members[target] = np.append(self.members[target], rows)
        np.minimum(
            self.costs[target, :-1], self._compute_min_costs(rows, target, slice(None)), out=self.costs[target, :-1]
        )
        is_stale = self._compute_min_costs(rows, source, slice(None)) <= self.costs[source, :-1] + self.tolerance
        is_stale[target] = True
        stale_targets = np.flatnonzero(is_stale | (not len(self.members[source])))
        self.costs[source, stale_targets] = self._compute_min_costs(self.members[source], source, stale_targets)

    def _compute_min_costs(self, rows: np.ndarray, source: int, targets: np.ndarray | slice) -> np.ndarray:
        differences = self.centers[targets] - self.centers[source]

        def compute_slice(positions: slice) -> np.ndarray:
            return (differences @ self.points.take(rows[positions], axis=0).T).min(axis=1, initial=np.inf)

        return np.minimum.reduce(map_slices(compute_slice, len(rows), 4 * SCRATCH_ARRAY_VALUES // len(differences)))
