"""Generation, scoring and selection of candidates for k, for both `-k auto` and `sweep`.

A *candidate* is a set of centers. The sample is divided into more subclusters than it has clusters, which are then
merged in order of Ward's cost, the increase in error. Lloyd iterations refine the centers after merging.

A row's *simplified silhouette* is 1 − a ÷ b, where a and b are its distances to the nearest and the second-nearest
center. Its mean is high for well separated clusters, but also for the two halves of any elongated distribution. The
score therefore subtracts the mean that k-means reaches, with the same k, on a *reference*: one Gaussian with the
covariance of the data.

    score = silhouette of the data − silhouette of the reference − LOG_K_PENALTY × log(k ÷ 2)

Selection has five steps:

1. Select the candidate with the highest score.
2. If finer candidates have a density dip between all their clusters (dip_test.py), select the finest instead.
3. If the selection only subdivides the symmetric, distinct clusters of a coarser candidate, select that instead.
4. If the data is symmetric and the selection overlaps, look for clusters that touch: a candidate with a high
   silhouette, whose shallow dips are significant together.
5. If there is no dip and the data is symmetric, one cluster explains it equally well: k = 1.
"""

import dataclasses
import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from mrkmeans.core.auto_k.dip_test import DipTests
from mrkmeans.core.auto_k.reorganization import NO_CLUSTERS, OVERLAPPING, WELL_SEPARATED, SelectionEvidence
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.lloyd import run_lloyd
from mrkmeans.core.kernels.approximate_distances import estimate_squared_distances
from mrkmeans.core.kernels.assignment import assign_points, find_nearest_centers
from mrkmeans.core.kernels.parallel import map_parallel
from mrkmeans.core.seeding.kmeans_plus_plus import seed_kmeans_plus_plus

# Every k up to this value is a coarse candidate.
MAX_COARSE_K = 32
# Coarse candidates are fitted on at most this many rows.
MAX_COARSE_ROWS = 4000
# With fewer rows for each center, chance alone gives a high score.
MIN_ROWS_PER_CANDIDATE_CENTER = 8
# A larger k is a candidate if merging two of its clusters costs this many times as much as the previous merge. For the
# finer candidates of real tables, and for a single Gaussian, the ratio stays near 1.
MIN_MERGE_COST_RATIO = 1.25
# Each merge step reduces the subclusters to this fraction of their count.
MERGE_STEP_FRACTION = 0.7
# The maximum Lloyd iterations and the tolerance for a candidate, and the iterations between two merge steps.
CANDIDATE_MAX_ITERATIONS, CANDIDATE_TOLERANCE, MERGE_STEP_ITERATIONS = 20, 1e-4, 3

# Real clusters have substructure, so the silhouette difference grows with k. This penalty was tuned on labeled tables.
LOG_K_PENALTY = 0.07
# Rows in the reference distribution: the minimum, and the count per cluster.
MIN_REFERENCE_ROWS, REFERENCE_ROWS_PER_CLUSTER = 2000, 50

# Dip scores are in standard errors. One pair of clusters occasionally reaches WEAK_DIP_SCORE by chance, but not several
# pairs at once. STRONG_DIP_SCORE almost never occurs by chance, even in uniform data, where it is most likely.
WEAK_DIP_SCORE, STRONG_DIP_SCORE = 2.5, 3.8
# The pooled dip test applies to this many candidates, by silhouette. Uniform data rarely reaches the score.
POOLED_DIP_CANDIDATES, MIN_POOLED_DIP_SCORE = 3, 2.8
# Clusters are well separated if the density between them is below this fraction of the peak, as between Gaussians 4σ
# apart, or if the simplified silhouette exceeds MIN_SEPARATED_SILHOUETTE.
MAX_SEPARATED_DENSITY_RATIO, MIN_SEPARATED_SILHOUETTE = 0.3, 0.9
# A binary column always has a gap, which counts as a dip only if the column has this fraction of the variance.
DOMINANT_BINARY_VARIANCE_FRACTION = 2 / 3
# Without dips, binary columns indicate clusters if the score exceeds this value, which does not occur by chance.
MIN_BINARY_COLUMN_SCORE = 0.05
# Clusters too small to show a dip are accepted if each has this many rows, and every row is this many times nearer to
# its center than to any other.
MIN_COMPACT_CLUSTER_ROWS, MIN_COMPACT_DISTANCE_RATIO = 3, 5
# The false positive rate of the skewness test on symmetric tables.
SKEW_SIGNIFICANCE_LEVEL = 0.002
# The maximum number of other candidates in the evidence. Only the best of them may have a score of 0 or less.
MAX_ALTERNATIVE_CANDIDATES = 3


def get_max_candidate_k(rows: Rows) -> int:
    return max(len(rows) // MIN_ROWS_PER_CANDIDATE_CENTER, 2)


def refine_candidate(rows: Rows, centers: np.ndarray, max_iterations: int = CANDIDATE_MAX_ITERATIONS) -> np.ndarray:
    return run_lloyd(rows.points, rows.weights, centers, max_iterations, CANDIDATE_TOLERANCE).centers


def find_subcluster_centers(rows: Rows, subcluster_count: int) -> np.ndarray:
    """Return the centers of at most `subcluster_count` subclusters of `rows`."""
    subsample = rows.take(
        slice(None, None, len(rows) // (2 * MIN_ROWS_PER_CANDIDATE_CENTER * subcluster_count + 4096) + 1)
    )
    initial_centers = np.unique(
        seed_kmeans_plus_plus(subsample.points, subsample.weights, subcluster_count, np.random.default_rng(0)), axis=0
    )
    return refine_candidate(rows, initial_centers, MERGE_STEP_ITERATIONS)


def merge_centers_to_k(rows: Rows, centers: np.ndarray, k: int) -> np.ndarray:
    return WardMerges(rows, centers, first_merge_only=len(centers) <= k + 1).compute_centers(k)


def build_coarse_candidates(rows: Rows) -> list[np.ndarray]:
    """Return the centers for each k from 2 to MAX_COARSE_K, or to the maximum that the row count allows."""
    if len(rows) > MAX_COARSE_ROWS:
        rows = rows.take(np.sort(np.random.default_rng(0).permutation(len(rows))[:MAX_COARSE_ROWS]))
    return build_candidates(rows, range(2, min(MAX_COARSE_K, get_max_candidate_k(rows)) + 1))


def build_candidates(rows: Rows, k_values: Sequence[int]) -> list[np.ndarray]:
    """Return the centers for each of the ascending `k_values` that does not exceed the number of distinct rows."""
    centers, candidates = find_subcluster_centers(rows, min(2 * k_values[-1] + 8, len(rows))), []
    for k in [k for k in reversed(k_values) if k <= len(centers)]:
        centers = refine_candidate(rows, merge_centers_to_k(rows, centers, k))
        candidates.append(centers)
    return candidates[::-1]


def build_fine_candidates(rows: Rows, centers: np.ndarray) -> list[np.ndarray]:
    """Merge the subcluster `centers`, and return the candidates at which the merge cost increases sharply.

    Merging stops at the largest coarse candidate, unless there are more than MAX_COARSE_ROWS rows: the subsample of
    `build_coarse_candidates` may then miss a small cluster.
    """
    candidates, min_k = [], min(MAX_COARSE_K, get_max_candidate_k(rows)) if len(rows) <= MAX_COARSE_ROWS else 2
    while len(centers) > min_k:
        merges, target_k = WardMerges(rows, centers), max(int(MERGE_STEP_FRACTION * len(centers)), min_k)
        costs = merges.costs[: len(centers) - target_k + 1]
        cost_ratios = costs[1:] / np.maximum(costs[:-1], 1e-9 * merges.costs.max(initial=0) or 1)
        if len(cost_ratios) and cost_ratios.max() >= MIN_MERGE_COST_RATIO:
            candidates.append(
                refine_candidate(rows, merges.compute_centers(len(merges.costs) - int(cost_ratios.argmax())))
            )
        centers = refine_candidate(rows, merges.compute_centers(target_k), MERGE_STEP_ITERATIONS)
    return candidates


class WardMerges:
    """The Ward merges of a set of centers, in ascending order of cost. Centers without rows are excluded."""

    def __init__(self, rows: Rows, centers: np.ndarray, first_merge_only: bool = False) -> None:
        weights = np.bincount(find_nearest_centers(rows.points, centers), rows.weights, len(centers))
        self._centers, self._weights = centers[weights > 0], weights[weights > 0].astype(float)
        centers, weights, original_indices = self._centers.copy(), self._weights.copy(), np.arange(len(self._centers))
        merge_batches = [(np.empty(0), original_indices[:0], original_indices[:0])]
        # Mutual nearest neighbors by cost are eventually merged, so all such pairs are merged at once.
        while len(centers) > 1:
            cost_matrix = estimate_squared_distances(centers, centers) / (1 / weights + 1 / weights[:, None])
            cost_matrix = np.maximum(cost_matrix, cost_matrix.T)
            np.fill_diagonal(cost_matrix, np.inf)
            nearest_indices, indices = cost_matrix.argmin(axis=1), np.arange(len(centers))
            target_indices = indices[(nearest_indices[nearest_indices] == indices) & (indices < nearest_indices)]
            source_indices = nearest_indices[target_indices]
            merge_batches.append(
                (
                    cost_matrix[target_indices, source_indices],
                    original_indices[target_indices],
                    original_indices[source_indices],
                )
            )
            centers[target_indices] += (centers[source_indices] - centers[target_indices]) * (
                weights[source_indices] / (weights[target_indices] + weights[source_indices])
            )[:, None]
            weights[target_indices] += weights[source_indices]
            centers, weights, original_indices = (
                np.delete(array, source_indices, axis=0) for array in (centers, weights, original_indices)
            )
            if first_merge_only:  # the lowest-cost merge is in the first batch
                break
        costs, targets, sources = map(np.concatenate, zip(*merge_batches))
        order = costs.argsort(kind="stable")
        self.costs, self._target_indices, self._source_indices = costs[order], targets[order], sources[order]

    def compute_centers(self, k: int) -> np.ndarray:
        """Return the centers after merging down to `k`."""
        merge_count = max(len(self._centers) - k, 0)
        sums, weights = self._centers * self._weights[:, None], self._weights.copy()
        for target, source in zip(self._target_indices[:merge_count], self._source_indices[:merge_count]):
            sums[target] += sums[source]
            weights[target] += weights[source]
        return np.delete(sums / weights[:, None], self._source_indices[:merge_count], axis=0)


def compute_simplified_silhouette(rows: Rows, centers: np.ndarray) -> float:
    assignment = assign_points(rows.points, centers)
    return 1 - float(
        np.average(
            assignment.nearest_distances / np.maximum(assignment.second_distances, np.finfo(float).tiny),
            weights=rows.weights,
        )
    )


def find_binary_columns(points: np.ndarray) -> np.ndarray:
    """Return a mask (d,) of the columns with exactly two distinct values."""
    minima, maxima = points.min(axis=0), points.max(axis=0)
    return ((points == minima) | (points == maxima)).all(axis=0) & (minima < maxima)


class CandidateScorer:
    """Scores sets of centers for one sample. The same sample always gives the same scores."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        reference = self._generate_reference_rows(MIN_REFERENCE_ROWS)
        self._reference_silhouettes = {
            len(centers): compute_simplified_silhouette(reference, centers)
            for centers in build_coarse_candidates(reference)
        }

    def score_candidate(self, centers: np.ndarray) -> float:
        """Return the score of `centers`. One cluster scores 0, since the reference is one cluster."""
        k = len(centers)
        if k < 2:
            return 0.0
        if k not in self._reference_silhouettes:
            reference = self._generate_reference_rows(max(MIN_REFERENCE_ROWS, REFERENCE_ROWS_PER_CLUSTER * k))
            initial_centers = seed_kmeans_plus_plus(reference.points[: 8 * k], None, k, np.random.default_rng(0))
            self._reference_silhouettes[k] = compute_simplified_silhouette(
                reference, refine_candidate(reference, initial_centers)
            )
        return (
            compute_simplified_silhouette(self._rows, centers)
            - self._reference_silhouettes[k]
            - LOG_K_PENALTY * math.log(k / 2)
        )

    def _generate_reference_rows(self, row_count: int) -> Rows:
        """Return `row_count` Gaussian rows with the sample's covariance.

        Binary columns keep their values and frequencies. Such a column always has a perfect gap, and reproducing it in
        the reference cancels its effect on the score.
        """
        rows = self._rows.take(slice(None, None, len(self._rows) // MIN_REFERENCE_ROWS + 1))
        weight_fractions = rows.effective_weights / rows.effective_weights.sum()
        mean = weight_fractions @ rows.points
        covariance_factor = np.linalg.qr((rows.points - mean) * np.sqrt(weight_fractions)[:, None], mode="r")
        points = (
            mean + np.random.default_rng(0).standard_normal((row_count, len(covariance_factor))) @ covariance_factor
        )
        minima, maxima = rows.points.min(axis=0), rows.points.max(axis=0)
        for column_index in np.flatnonzero(find_binary_columns(rows.points)):
            threshold = np.quantile(
                points[:, column_index],
                min(weight_fractions @ (rows.points[:, column_index] == minima[column_index]), 1),
            )
            points[:, column_index] = np.where(
                points[:, column_index] <= threshold, minima[column_index], maxima[column_index]
            )
        return Rows.from_points(points)


@dataclasses.dataclass(frozen=True)
class CandidateSelection:
    centers: np.ndarray
    separation: str
    scores: dict[int, float]  # by k

    def build_evidence(self, k: int) -> SelectionEvidence:
        """Return the evidence for a result with `k` clusters, which may include centers added for outliers."""
        alternatives = [entry for entry in self.scores.items() if entry[0] not in (k, len(self.centers))]
        alternatives.sort(key=lambda entry: -entry[1])
        reported_alternatives = alternatives[:1] + [
            entry for entry in alternatives[1:MAX_ALTERNATIVE_CANDIDATES] if entry[1] > 0
        ]
        return SelectionEvidence(self.separation, self.scores.get(len(self.centers), 0.0), tuple(reported_alternatives))


def select_candidate(
    rows: Rows, candidates: Sequence[np.ndarray], extra_candidates: Sequence[np.ndarray] = (), min_k: int = 1
) -> CandidateSelection:
    """Select the best of `candidates`, which have 2 or more centers each, in ascending order of k.

    `extra_candidates` can be selected by their dips or compactness, but not by their score alone. If `min_k` is
    above 1, data without clusters gets the best candidate instead of its mean.
    """
    mean = np.average(rows.points, axis=0, weights=rows.weights)[None]
    if not candidates:
        return CandidateSelection(mean, NO_CLUSTERS, {})
    scorer, variances = CandidateScorer(rows), rows.compute_variances()
    is_binary = find_binary_columns(rows.points) & (variances < DOMINANT_BINARY_VARIANCE_FRACTION * variances.sum())
    scores = dict(zip(map(len, candidates), map_parallel(scorer.score_candidate, candidates)))
    best_centers = max(candidates, key=lambda centers: scores[len(centers)])
    dip_tests = DipTests.from_centers(rows, best_centers, ~is_binary)

    thresholded_candidates = [(centers, WEAK_DIP_SCORE) for centers in candidates] + [
        (centers, STRONG_DIP_SCORE) for centers in extra_candidates
    ]
    for centers, threshold in sorted(thresholded_candidates, key=lambda candidate: -len(candidate[0])):
        if (
            len(centers) >= len(best_centers)
            and _has_compact_clusters(rows, centers)
            and (score := scorer.score_candidate(centers)) > 0
        ):
            return CandidateSelection(centers, WELL_SEPARATED, {**scores, len(centers): score})
        if len(centers) > len(best_centers):
            candidate_tests = DipTests.from_centers(rows, centers, ~is_binary)
            if candidate_tests.is_every_score_at_least(threshold):
                best_centers, dip_tests = centers, candidate_tests
                break

    # The score favors subdividing a wide cluster if most rows are in a compact one, whose silhouette is high at any k.
    if not (dip_tests.is_every_score_at_least(WEAK_DIP_SCORE) or dip_tests.is_mean_score_at_least(WEAK_DIP_SCORE)):
        for centers in [centers for centers in candidates if len(centers) < len(best_centers)][::-1]:
            candidate_tests = DipTests.from_centers(rows, centers, ~is_binary)
            if candidate_tests.is_every_score_at_least(STRONG_DIP_SCORE) and _has_symmetric_clusters(candidate_tests):
                best_centers, dip_tests = centers, candidate_tests
                break

    score = scores[len(best_centers)] = scorer.score_candidate(best_centers)
    is_separated = (
        dip_tests.is_every_score_at_least(WEAK_DIP_SCORE)
        and dip_tests.get_max_density_ratio() < MAX_SEPARATED_DENSITY_RATIO
    ) or compute_simplified_silhouette(rows, best_centers) > MIN_SEPARATED_SILHOUETTE
    has_dip = dip_tests.is_any_score_at_least(STRONG_DIP_SCORE) or dip_tests.is_mean_score_at_least(WEAK_DIP_SCORE)
    if not (
        (has_dip and is_separated)
        or (is_binary.any() and score > MIN_BINARY_COLUMN_SCORE)
        or _has_significant_skew(rows.points[:, ~is_binary], rows.effective_weights)
    ):
        if (touching_centers := _find_touching_clusters(rows, candidates, ~is_binary)) is not None:
            return CandidateSelection(touching_centers, OVERLAPPING, scores)
        if not has_dip:
            return CandidateSelection(best_centers if min_k > 1 else mean, NO_CLUSTERS, scores)
    return CandidateSelection(best_centers, WELL_SEPARATED if is_separated else OVERLAPPING, scores)


def _find_touching_clusters(rows: Rows, candidates: Sequence[np.ndarray], column_mask: np.ndarray) -> np.ndarray | None:
    """Return None unless a pooled dip is significant. Then return the highest silhouette with at least half of it."""
    # Fitting the centers creates dips in any data, whose pooled score grows as k ÷ √n.
    candidates = [centers for centers in candidates if 2 * len(centers) <= math.sqrt(len(rows))]
    candidates.sort(key=lambda centers: -compute_simplified_silhouette(rows, centers))
    scores = [
        DipTests.from_centers(rows, centers, column_mask).compute_pooled_score()
        for centers in candidates[:POOLED_DIP_CANDIDATES]
    ]
    if max(scores, default=0) < MIN_POOLED_DIP_SCORE:
        return None
    return next(centers for centers, score in zip(candidates, scores) if score >= max(scores) / 2)


def _has_compact_clusters(rows: Rows, centers: np.ndarray) -> bool:
    for points in rows.points[:64], rows.points:  # the first rows reject nearly every candidate
        assignment = assign_points(points, centers)
        if (MIN_COMPACT_DISTANCE_RATIO * assignment.nearest_distances > assignment.second_distances).any():
            return False
    return bool(np.bincount(assignment.labels, minlength=len(centers)).min() >= MIN_COMPACT_CLUSTER_ROWS)


def _has_symmetric_clusters(dip_tests: DipTests) -> bool:
    return bool(
        dip_tests.voronoi_cells
        and not any(
            map(_has_significant_skew, dip_tests.voronoi_cells.points, dip_tests.voronoi_cells.weights, strict=False)
        )
    )


def _has_significant_skew(values: np.ndarray, weights: np.ndarray) -> bool:
    """Return True if any column of `values`, or any of the first three principal components, has significant skew."""
    weight_fractions = weights / weights.sum()
    if not values.size:
        return False
    values = values - weight_fractions @ values
    axes = np.linalg.svd(values[:: len(values) // 256 + 1], full_matrices=False)[2][:3]
    values = np.c_[values, values @ axes.T]
    # Clip extreme values, so that a single one in a heavy tail is not mistaken for skew.
    clip_limits = 1.5 * np.quantile(np.abs(values), 0.9, axis=0)
    values = (
        np.clip(values, -clip_limits, clip_limits)[:, clip_limits > 1e-9 * clip_limits.max()]
        / clip_limits[clip_limits > 1e-9 * clip_limits.max()]
    )
    values -= weight_fractions @ values
    if not values.size:
        return False
    # The third moment's standard error, given that the mean is estimated too, under any symmetric distribution.
    cubes = values * values * values
    standard_errors = np.sqrt(
        weight_fractions**2 @ np.square(cubes - 3 * (weight_fractions @ np.square(values)) * values)
    )
    threshold = NormalDist().inv_cdf(1 - SKEW_SIGNIFICANCE_LEVEL / 2 / len(standard_errors))
    return bool((np.abs(weight_fractions @ cubes) > threshold * standard_errors + 1e-9).any())
