"""Types shared by the rules for choosing k: the pooled sample, a round's result, and the evidence for the chosen k."""

import dataclasses
from typing import Any

import numpy as np

from mrkmeans.core.auto_k.tree import ClusterTree, NodeMetrics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.approximate_distances import estimate_squared_distances
from mrkmeans.core.kernels.assignment import compute_squared_errors
from mrkmeans.record import Record

WELL_SEPARATED, OVERLAPPING, NO_CLUSTERS = "well separated", "overlapping", "no real groups"
SEPARATION_DESCRIPTIONS = {
    WELL_SEPARATED: "the density drops clearly between the clusters",
    OVERLAPPING: "some clusters overlap, and may be parts of one distribution",
    NO_CLUSTERS: "one symmetric distribution explains the rows equally well",
}

# Centers whose distances to all others are computed at once: a 10 MB matrix at k = 5,000.
CENTER_DISTANCE_BLOCK_ROWS = 256
# With k <= d, one product with a membership matrix (up to 32 MB) is faster than one sum per column.
MAX_MEMBERSHIP_MATRIX_ENTRIES = 2**22


@dataclasses.dataclass(frozen=True)
class SelectionEvidence(Record):
    """The evidence for the chosen k, as reported in the summary, the model and the report."""

    verdict: str  # a key of SEPARATION_DESCRIPTIONS
    score: float  # of the chosen k, as k_selection.py defines it
    alternatives: tuple[tuple[int, float], ...]  # other values of k with their scores, the best first

    def to_json_fields(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "score": self.score, "alternatives": self.alternatives}


@dataclasses.dataclass(frozen=True)
class Reorganization:
    """The outcome of a split/merge round."""

    centers: np.ndarray  # (k, d), in the order of `tree.leaves`
    tree: ClusterTree
    is_done: bool
    is_capped: bool  # the rule selected more than `max_k` clusters
    evidence: SelectionEvidence | None = None


@dataclasses.dataclass(frozen=True)
class PooledSample:
    """The samples of all clusters, concatenated in cluster order."""

    points: np.ndarray  # (n, d)
    weights: np.ndarray  # (n,)
    source_labels: np.ndarray  # (n,) each row's cluster before the round
    nonempty_clusters: list[int]  # the clusters with at least one sampled row

    @classmethod
    def from_rows(cls, rows: Rows) -> PooledSample:
        """Pool `rows`, which are labeled with their clusters."""
        rows = Rows.concatenate(list(rows.group_by_label().values()))
        return cls(
            rows.points.astype(np.float64), rows.effective_weights, rows.labels, sorted(set(rows.labels.tolist()))
        )

    def compute_metrics(self, labels: np.ndarray) -> dict[int, NodeMetrics]:
        """Return the `NodeMetrics` of each group of rows, by label."""
        unique_labels, labels = np.unique(labels, return_inverse=True)
        centers, sizes = compute_group_means(self.points, self.weights, labels, len(unique_labels))
        mean_distances = (
            np.bincount(labels, self.weights * np.sqrt(compute_squared_errors(self.points, centers, labels))) / sizes
        )
        nearest_center_distances = find_nearest_other_centers(centers)[1].tolist() if len(unique_labels) > 1 else [None]
        return dict(
            zip(
                unique_labels.tolist(),
                map(NodeMetrics, sizes.tolist(), mean_distances.tolist(), nearest_center_distances, strict=False),
            )
        )


def compute_group_means(
    points: np.ndarray, weights: np.ndarray, labels: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean (k, d) and total weight (k,) of each group; zeros for an empty group."""
    group_weights = np.bincount(labels, weights, k)
    d = points.shape[1]
    if k <= d and k * len(points) <= MAX_MEMBERSHIP_MATRIX_ENTRIES:
        membership_matrix = np.zeros((k, len(points)))
        membership_matrix[labels, np.arange(len(points))] = weights
        sums = membership_matrix @ points
    else:
        sums = np.stack([np.bincount(labels, column * weights, k) for column in points.T], axis=1)
    return sums / np.where(group_weights > 0, group_weights, 1)[:, None], group_weights


def find_nearest_other_centers(centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each center's nearest other center and the distance to it, which is infinite if k = 1."""
    neighbors, squared_distances = [], []
    for start in range(0, len(centers), CENTER_DISTANCE_BLOCK_ROWS):
        distance_matrix = estimate_squared_distances(centers[start : start + CENTER_DISTANCE_BLOCK_ROWS], centers)
        np.fill_diagonal(distance_matrix[:, start:], np.inf)
        neighbors.append(distance_matrix.argmin(axis=1))
        squared_distances.append(distance_matrix.min(axis=1))
    return np.concatenate(neighbors), np.sqrt(np.concatenate(squared_distances))
