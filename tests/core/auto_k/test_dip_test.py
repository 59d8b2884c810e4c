import itertools

import numpy as np
import pytest

from mrkmeans.core.auto_k.dip_test import DipTests, find_neighbor_pairs, find_strongest_dip, measure_dip_between
from mrkmeans.core.auto_k.k_selection import STRONG_DIP_SCORE, find_subcluster_centers
from mrkmeans.core.data.rows import Rows


def make_bimodal_positions(gap, row_count):
    """Return positions from two Gaussians at 0 and 1, which are `gap` standard deviations apart."""
    return np.repeat([0.0, 1.0], row_count) + np.random.default_rng(0).normal(size=2 * row_count) / gap


def test_dip_score_increases_with_row_count():
    small_sample_dip, large_sample_dip = (
        find_strongest_dip(make_bimodal_positions(4, row_count), np.ones(2 * row_count)) for row_count in (200, 2000)
    )
    assert STRONG_DIP_SCORE < small_sample_dip.score < large_sample_dip.score
    assert large_sample_dip.density_ratio == pytest.approx(0.4, abs=0.1)


def test_shallow_dip_scores_zero():
    assert find_strongest_dip(make_bimodal_positions(2.3, 100_000), np.ones(200_000)).score == 0


def test_scaling_all_weights_does_not_change_the_score():
    unit_weight_dip, scaled_weight_dip = (
        find_strongest_dip(make_bimodal_positions(4, 50), np.full(100, weight)) for weight in (1.0, 1000.0)
    )
    assert unit_weight_dip.score == pytest.approx(scaled_weight_dip.score)


def test_empty_input_scores_zero():
    assert find_strongest_dip(np.empty(0), np.empty(0)).score == 0


@pytest.mark.parametrize("d", [2, 100])
def test_subclusters_of_one_gaussian_have_no_dips(d):
    rows = Rows.from_points(np.random.default_rng(0).normal(size=(6000, d)))
    voronoi_cells = DipTests.from_centers(rows, find_subcluster_centers(rows, 64), np.ones(d, bool)).voronoi_cells
    scores = [measure_dip_between(voronoi_cells, i, j).score for i, j in find_neighbor_pairs(voronoi_cells)]
    assert np.mean(np.array(scores) >= STRONG_DIP_SCORE) < 0.03


def test_neighbor_pairs_match_brute_force_search():
    centers = np.random.default_rng(0).random((9, 3))
    voronoi_cells = DipTests.from_centers(
        Rows.from_points(np.repeat(centers, 5, axis=0)), centers, np.ones(3, bool)
    ).voronoi_cells
    distances = np.linalg.norm(centers[:, None] - centers, axis=2)
    pairs = itertools.combinations(range(9), 2)
    expected = {(i, j) for i, j in pairs if np.maximum(distances[i], distances[j]).min() >= distances[i, j]}
    assert set(find_neighbor_pairs(voronoi_cells)) == expected
