"""Methods that choose k: each round samples every cluster, then splits and merges clusters.

These rounds only choose k. `to_kmeans` then passes their centers to k-means, whose rounds run to the fixed point. The
rules are imported lazily, to reduce the startup time of other runs.
"""

import abc
import dataclasses
import math
from typing import Self

import numpy as np

from mrkmeans.core.auto_k.reorganization import Reorganization, SelectionEvidence, find_nearest_other_centers
from mrkmeans.core.auto_k.tree import ClusterTree, create_tree, finalize_leaves
from mrkmeans.core.data.pass_statistics import ClusterStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.outlier_radius import compute_labels_and_distances
from mrkmeans.core.kernels.assignment import assign_points, compute_squared_errors
from mrkmeans.core.kernels.points import estimate_values_per_row
from mrkmeans.core.methods.means import KMeansMethod
from mrkmeans.core.methods.method import Method, RoundResult
from mrkmeans.core.seeding.initializer import Initializer
from mrkmeans.options.fit import DEFAULT_MAX_K, FitOptions
lazy from mrkmeans.core.auto_k import bisecting, rule

# The sample size over all clusters, in rows, and its limit in values (128 MB).
SPLIT_MERGE_SAMPLE_ROWS, SPLIT_MERGE_SAMPLE_VALUES = 30_000, 2**24
# `Bisecting` samples equally from each cluster: at least this many rows, subject to this limit on the total.
MIN_BISECTING_ROWS_PER_CLUSTER, MAX_BISECTING_SAMPLE_ROWS = 400, 200_000


@dataclasses.dataclass(frozen=True)
class SplitMergeStatistics(ClusterStatistics):
    sample: Rows | None = None
    proposed_centers: Rows | None = None  # the centers of the subclusters into which each cluster might split


@dataclasses.dataclass(frozen=True)
class SplitMerge(Method[SplitMergeStatistics]):
    """The round logic common to all rules.

    A subclass defines its rule by `trim_selected_rows`, `propose_split` and `reorganize_clusters`.
    """

    is_split_merge = True

    centers: np.ndarray  # (k, d)
    tree: ClusterTree
    seed: int
    max_k: int
    row_count: int  # the number of rows to cluster
    radius: float = math.inf  # rows beyond it are outliers, and are ignored
    round_number: int = 1
    is_capped: bool = False  # max_k prevented a split
    evidence: SelectionEvidence | None = None
    round_result: RoundResult | None = None
    sparse_values_per_row: int = 0  # `estimate_values_per_row` of sparse rows; 0 for dense rows
    min_k: int | None = None  # set by -k FROM..TO

    @abc.abstractmethod
    def propose_split(self, cluster: int, rows: Rows) -> np.ndarray:
        """Return the centers of the proposed subclusters of `cluster`, from its sampled `rows`."""

    @abc.abstractmethod
    def reorganize_clusters(self, rows: Rows, proposals: Rows) -> Reorganization:
        """Return the round's splits and merges. The sampled `rows` and the `proposals` are labeled by cluster."""

    @classmethod
    def from_centers(cls, options: FitOptions, centers: np.ndarray, radius: float, population_size: int) -> Self:
        min_k, max_k = options.k_range or (None, options.max_k or DEFAULT_MAX_K)
        tree = create_tree(len(centers))
        return cls(centers, tree, options.random_state, max_k, population_size, radius, min_k=min_k)

    @classmethod
    def from_initializer(cls, initializer: Initializer) -> Self:
        def choose_centers(dense_rows: Rows, centers: np.ndarray) -> np.ndarray:
            """Choose k on the sample first, because the outliers depend on the clusters."""
            return (
                cls.from_centers(initializer.options, centers, math.inf, len(dense_rows))
                .run_all_rounds(dense_rows)
                .centers
            )

        seeds = initializer.initialize_centers(choose_centers)
        state = cls.from_centers(initializer.options, seeds.centers, seeds.radius, initializer.sample.population_size)
        is_dense = isinstance(seeds.centers, np.ndarray)
        return (
            state
            if is_dense
            else dataclasses.replace(
                state, sparse_values_per_row=estimate_values_per_row(initializer.sample.rows.points)
            )
        )

    def run_round(self, rows: Rows) -> Self:
        """Run one round on in-memory `rows`."""
        return self.update_state(self.add_proposals(self.scan_block(rows)))

    def run_all_rounds(self, rows: Rows) -> Self:
        """Run rounds on in-memory `rows` until convergence."""
        state = self
        while not (state.round_result and state.round_result.is_converged):
            state = state.run_round(rows)
        return state

    def to_kmeans(self, initializer: Initializer) -> KMeansMethod:
        return KMeansMethod.from_centers(initializer, self.centers, self.radius, refine=True)

    def build_final_tree(self, order: np.ndarray, centers: np.ndarray, statistics: ClusterStatistics) -> ClusterTree:
        """Return the tree with each leaf's cluster id and exact statistics.

        `order` holds the index in `self.centers` of each of the final `centers`.
        """
        cluster_ids = np.full(len(self.centers), -1)
        cluster_ids[order] = np.arange(len(order))
        leaf_statistics = (
            statistics.row_counts,
            statistics.compute_mean_distances(),
            find_nearest_other_centers(centers)[1],
        )
        return finalize_leaves(self.tree, cluster_ids.tolist(), *(column[cluster_ids] for column in leaf_statistics))

    def scan_block(self, rows: Rows) -> SplitMergeStatistics:
        k = len(self.centers)
        rows = rows.replace_labels(assign_points(rows.points, self.centers, self.radius).labels)
        squared_distances = compute_squared_errors(rows.points, self.centers, rows.labels) * (rows.labels < k)
        members = rows if self.radius == math.inf else rows.take(rows.labels < k)
        return self.trim_selected_rows(SplitMergeStatistics.from_rows(rows, squared_distances, k + 1, sample=members))

    def add_proposals(self, statistics: SplitMergeStatistics) -> SplitMergeStatistics:
        groups = _reweight_sample(statistics).group_by_label() if statistics.sample else {}
        subcluster_centers = {cluster: self.propose_split(cluster, rows) for cluster, rows in groups.items()}
        proposals = [
            Rows.from_points(centers).replace_labels(np.full(len(centers), cluster))
            for cluster, centers in subcluster_centers.items()
        ]
        return (
            dataclasses.replace(statistics, proposed_centers=Rows.concatenate(proposals)) if proposals else statistics
        )

    def update_state(self, statistics: SplitMergeStatistics) -> Self:
        assert statistics.sample and statistics.proposed_centers
        subcluster_centers = statistics.proposed_centers.take(
            np.lexsort((statistics.proposed_centers.row_indices, statistics.proposed_centers.labels))
        )
        reorganization = self.reorganize_clusters(_reweight_sample(statistics), subcluster_centers)
        radius = self.radius
        if radius < math.inf:  # a merge must not turn its own members into outliers
            radius = max(
                radius, compute_labels_and_distances(statistics.sample, reorganization.centers)[1].max() * (1 + 1e-9)
            )
        round_result = RoundResult.from_statistics(
            self.centers, statistics, statistics.squared_error_sums.sum(), reorganization.is_done
        )
        state = dataclasses.replace(
            self,
            centers=reorganization.centers,
            tree=reorganization.tree,
            radius=radius,
            is_capped=reorganization.is_capped,
        )
        return dataclasses.replace(
            state, round_number=self.round_number + 1, evidence=reorganization.evidence, round_result=round_result
        )


@dataclasses.dataclass(frozen=True)
class AutoK(SplitMerge):
    """The method of `-k auto`."""

    def get_max_shuffled_rows(self, population_size: int) -> int:
        return min(population_size, get_split_merge_sample_size(self.sparse_values_per_row or self.centers.shape[1]))

    def trim_selected_rows(self, statistics: SplitMergeStatistics) -> SplitMergeStatistics:
        """Sample rows at one rate, independent of cluster and seed.

        Each cluster also keeps its row with the lowest key.
        """
        if not (rows := statistics.sample):
            return statistics
        random_keys = rows.draw_uniform_values(0)
        min_keys = np.full(len(self.centers), np.inf)
        np.minimum.at(min_keys, rows.labels, random_keys)
        is_sampled = (random_keys < self.get_max_shuffled_rows(self.row_count) / self.row_count) | (
            random_keys == min_keys[rows.labels]
        )
        return dataclasses.replace(statistics, sample=rows.take(is_sampled))

    def propose_split(self, cluster: int, rows: Rows) -> np.ndarray:
        if self.sparse_values_per_row:
            # Sparse rows are split into subclusters in Reduce #2, once their principal components are known.
            return rows.points[:1]
        return rule.propose_subclusters(rows, self.get_max_shuffled_rows(self.row_count))

    def reorganize_clusters(self, rows: Rows, proposals: Rows) -> Reorganization:
        if self.sparse_values_per_row:
            return rule.reorganize_sparse_clusters(rows, self.tree, self.max_k, self.min_k)
        return rule.reorganize_clusters(rows, proposals.points, self.tree, self.max_k, self.min_k)


@dataclasses.dataclass(frozen=True)
class Bisecting(SplitMerge):
    """`--method bisecting`, the baseline of Bao and Huang (2017)."""

    supported_options = (
        *(flag for flag in KMeansMethod.supported_options if flag != "--metric geo"),
        "--lambda",
        "--gamma",
    )

    split_above: float = 0.0  # λ
    merge_below: float = 0.0  # γ

    @classmethod
    def from_centers(cls, options: FitOptions, centers: np.ndarray, radius: float, population_size: int) -> Bisecting:
        state = super().from_centers(options, centers, radius, population_size)
        return dataclasses.replace(
            state, split_above=options.split_above or 0.0, merge_below=options.merge_below or 0.0
        )

    @property
    def sample_rows_per_cluster(self) -> int:
        k, d = self.centers.shape
        return max(
            1,
            min(
                max(SPLIT_MERGE_SAMPLE_ROWS // k, min(MIN_BISECTING_ROWS_PER_CLUSTER, MAX_BISECTING_SAMPLE_ROWS // k)),
                SPLIT_MERGE_SAMPLE_VALUES // (k * d),
            ),
        )

    def get_max_shuffled_rows(self, population_size: int) -> int:
        return min(population_size, self.sample_rows_per_cluster * len(self.centers))

    def trim_selected_rows(self, statistics: SplitMergeStatistics) -> SplitMergeStatistics:
        if not statistics.sample:
            return statistics
        random_keys = statistics.sample.draw_uniform_values(self.seed + self.round_number)
        return dataclasses.replace(
            statistics, sample=statistics.sample.select_smallest_per_label(random_keys, self.sample_rows_per_cluster)
        )

    def propose_split(self, cluster: int, rows: Rows) -> np.ndarray:
        rng = np.random.default_rng([self.seed, self.round_number, self.tree.leaves[cluster]])
        return bisecting.propose_bisection(rows.points, rows.effective_weights, rng, max_mean_distance=self.split_above)

    def reorganize_clusters(self, rows: Rows, proposals: Rows) -> Reorganization:
        subcluster_centers = {cluster: proposal.points for cluster, proposal in proposals.group_by_label().items()}
        return bisecting.bisect_or_merge_clusters(
            rows, subcluster_centers, self.tree, self.round_number, self.max_k, min_center_distance=self.merge_below
        )


def get_split_merge_sample_size(d: int) -> int:
    return min(SPLIT_MERGE_SAMPLE_ROWS, SPLIT_MERGE_SAMPLE_VALUES // d)


def _reweight_sample(statistics: SplitMergeStatistics) -> Rows:
    """Return the sampled rows in input order, with each cluster's weights scaled up to its exact row count."""
    assert statistics.sample
    rows = statistics.sample.sort_by_row_index()
    cluster_indices = statistics.ids.searchsorted(rows.labels)
    weights = rows.apply_weights(statistics.row_counts[cluster_indices] / np.bincount(cluster_indices)[cluster_indices])
    return Rows(rows.row_indices, rows.points, weights, rows.labels)
