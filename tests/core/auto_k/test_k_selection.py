import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, ward
from scipy.spatial.distance import cdist

from mrkmeans.core.auto_k.k_selection import LOG_K_PENALTY, CandidateScorer, WardMerges, compute_simplified_silhouette
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.lloyd import run_lloyd


@pytest.mark.parametrize("seed", range(5))
def test_ward_merges_match_scipy(seed):
    rng = np.random.default_rng(seed)
    centers, duplicate_counts = rng.normal(size=(40, 3)), rng.integers(1, 4, 40)
    points = centers.repeat(duplicate_counts, axis=0)
    merges, linkage = WardMerges(Rows.from_points(centers, duplicate_counts.astype(float)), centers), ward(points)
    assert merges.costs == pytest.approx(linkage[-39:, 2] ** 2 / 2)
    labels = fcluster(linkage, 6, "maxclust")
    expected_means = [points[labels == label].mean(axis=0) for label in range(1, 7)]
    assert cdist(expected_means, merges.compute_centers(6)).min(axis=1) == pytest.approx(0, abs=1e-9)


def test_simplified_silhouette_matches_weighted_formula():
    rng = np.random.default_rng(0)
    points, weights, centers = rng.normal(size=(300, 4)), rng.random(300), rng.normal(size=(5, 4))
    nearest_distances, second_distances = np.sort(cdist(points, centers), axis=1).T[:2]
    assert compute_simplified_silhouette(Rows.from_points(points, weights), centers) == pytest.approx(
        np.average(1 - nearest_distances / second_distances, weights=weights), 1e-4
    )


@pytest.mark.parametrize("k", [2, 5, 40])
def test_elongated_gaussian_scores_only_the_log_k_penalty(k):
    points = np.random.default_rng(1).normal(size=(3000, 4)) * [9, 3, 1, 1]
    score = CandidateScorer(Rows.from_points(points)).score_candidate(run_lloyd(points, None, points[:k]).centers)
    assert score == pytest.approx(-LOG_K_PENALTY * np.log(k / 2), abs=0.03)
