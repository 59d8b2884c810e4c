import numpy as np
import pytest

from mrkmeans import KMeans
from mrkmeans.core.auto_k.tree import render_tree
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.lloyd import run_lloyd
from mrkmeans.core.methods import split_merge
from mrkmeans.core.methods.split_merge import AutoK, Bisecting
from mrkmeans.options.fit import FitOptions


def run_rounds(points, initial_centers=None, *, weights=None, rule=AutoK, max_k=100, **options):
    """Run the driver's loop in memory, and return the state after each round."""
    initial_centers = points[:1] if initial_centers is None else initial_centers
    state, rounds = rule.from_centers(FitOptions(max_k=max_k, **options), initial_centers, np.inf, len(points)), []
    while not (rounds and state.round_result.is_converged):
        assert state.round_number <= max_k + 1
        state = state.run_round(Rows.from_points(points, weights))
        rounds.append(state)
        tree = state.tree
        assert (
            len(state.centers)
            == len(tree.leaves)
            == len(initial_centers) + tree.split_count - tree.merge_count - tree.dropped_count
            <= max_k
        )
    return rounds


def find_k(points, *args, **options):
    """Return the final number of clusters of `run_rounds`."""
    return len(run_rounds(points, *args, **options)[-1].centers)


def make_grid_clusters(side_length, gap, rows_per_cluster, seed=0):
    """Return a square grid of unit Gaussians, `gap` apart, with `rows_per_cluster` rows each."""
    centers = gap * np.array([(i, j) for i in range(side_length) for j in range(side_length)], dtype=float)
    return np.repeat(centers, rows_per_cluster, axis=0) + np.random.default_rng(seed).normal(
        size=(side_length**2 * rows_per_cluster, 2)
    )


def make_bisecting_options(max_mean_distance, min_center_distance):
    return {"rule": Bisecting, "split_above": max_mean_distance, "merge_below": min_center_distance}


@pytest.mark.parametrize("is_start_concentrated", [False, True])
@pytest.mark.parametrize("k0", [1, 4, 9, 30, 720])
def test_finds_true_k_in_one_round_from_any_initial_centers(k0, is_start_concentrated):
    points = make_grid_clusters(3, 6, 80)
    order = (
        np.argsort(points.sum(axis=1)) if is_start_concentrated else np.random.default_rng(1).permutation(len(points))
    )
    rounds = run_rounds(points, points[order[:k0]])
    assert len(rounds[-1].centers) == 9
    assert len(rounds) == 1
    assert len(render_tree(rounds[-1].tree).splitlines()) < 80


def test_small_overlapping_clusters_are_not_merged():
    assert sum(find_k(make_grid_clusters(3, 4, 50, seed)) == 9 for seed in range(10)) >= 9


DISTRIBUTIONS = {
    "gaussian": lambda rng, size: rng.normal(size=size),
    "uniform": lambda rng, size: rng.random(size),
    "heavy-tailed": lambda rng, size: rng.normal(size=size) / np.sqrt(rng.chisquare(3, (size[0], 1))),
    "elongated": lambda rng, size: rng.normal(size=size) * np.r_[10, np.ones(size[1] - 1)],
    "rounded": lambda rng, size: np.round(2 * rng.normal(size=size)),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("d", [1, 2, 100])
@pytest.mark.parametrize("n", [100, 1000])
def test_single_cluster_is_not_split(distribution, d, n):
    assert find_k(DISTRIBUTIONS[distribution](np.random.default_rng(0), (n, d))) == 1


def test_single_cluster_larger_than_sample_converges_in_one_round():
    (state,) = run_rounds(np.random.default_rng(0).random((100_000, 2)))
    assert len(state.centers) == 1
    assert state.tree.nodes[1].size == pytest.approx(100_000)


def test_many_clusters_are_found_in_high_dimensions():
    rng = np.random.default_rng(0)
    assert find_k(np.repeat(rng.normal(size=(30, 32)) * 3, 60, axis=0) + rng.normal(size=(1800, 32))) == 30


@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0), (1e12, 0), (1, 1e9)])
def test_k_is_invariant_to_scale_and_shift(scale, shift):
    assert find_k(make_grid_clusters(3, 4, 50) * scale + shift) == 9


def test_duplicate_rows_do_not_split_a_cluster():
    assert find_k(np.repeat(np.random.default_rng(0).normal(size=(200, 2)), 10, axis=0)) == 1


def test_low_variance_binary_columns_add_no_cluster():
    rng = np.random.default_rng(0)
    binary_columns = np.where(rng.random((1200, 2)) < 0.5, -1.0, 1.0)
    assert find_k(np.c_[rng.normal(size=(1200, 4)), binary_columns]) == 1
    assert find_k(np.c_[rng.normal(4.0 * np.eye(4)[np.arange(1200) % 3]), binary_columns]) == 3


def test_finds_skewed_overlapping_clusters_without_a_dip():
    rng = np.random.default_rng(0)
    final_state = run_rounds(np.vstack([rng.normal(0, 1, (900, 3)), rng.normal(1.6, 1.2, (300, 3))]))[-1]
    assert (len(final_state.centers), final_state.evidence.verdict) == (2, "overlapping")


@pytest.mark.parametrize(("k", "rows_per_cluster"), [(2, 5), (3, 5), (3, 7), (50, 10)])
def test_very_small_clusters_are_found_if_they_are_far_apart(k, rows_per_cluster):
    rng = np.random.default_rng(0)
    final_state = run_rounds(rng.normal(np.repeat(rng.normal(size=(k, 6)) * 50, rows_per_cluster, axis=0)))[-1]
    assert (len(final_state.centers), final_state.evidence.verdict) == (k, "well separated")


def test_wide_cluster_is_not_split_when_a_larger_one_is_compact():
    rng = np.random.default_rng(0)
    assert find_k(np.vstack([rng.normal(0, 1, (2000, 5)), rng.normal(300, 60, (500, 5))])) == 2


def test_binary_columns_form_clusters_only_if_correlated():
    assert find_k(np.repeat([[0.0, 0], [10, 0], [0, 10]], 100, axis=0)) == 3
    assert find_k(np.random.default_rng(0).integers(2, size=(1000, 4)).astype(float)) == 1


def test_no_alternative_has_more_clusters_than_there_are_distinct_rows():
    final_state = run_rounds(np.repeat(np.random.default_rng(0).integers(20, size=(5, 2)) * 1.0, 60, axis=0))[-1]
    assert len(final_state.centers) == 5 > max(dict(final_state.evidence.alternatives))


def test_finds_more_clusters_than_max_coarse_k():
    assert find_k(make_grid_clusters(9, 8, 60)) == 81


@pytest.mark.parametrize(("gap", "separation"), [(0, "no real groups"), (3.5, "overlapping"), (8, "well separated")])
def test_separation_depends_on_center_distance(gap, separation):
    final_state = run_rounds(make_grid_clusters(2, gap, 1000))[-1]
    alternative_ks, scores = zip(*final_state.evidence.alternatives)
    assert (final_state.evidence.verdict, len(final_state.centers)) == (separation, 4 if gap else 1)
    assert len(final_state.centers) not in alternative_ks and list(scores) == sorted(scores, reverse=True)


def test_k_of_skewed_table_is_independent_of_seed_and_initial_centers():
    points = np.random.default_rng(0).lognormal(sigma=0.7, size=(800, 5))
    assert len({find_k(points, points[: 1 + 9 * seed], random_state=seed) for seed in range(4)}) == 1


def test_weights_determine_the_density():
    points = np.random.default_rng(0).uniform(-6, 6, (2000, 1))
    assert find_k(points) == 1
    assert find_k(points, weights=np.exp(-((np.abs(points[:, 0]) - 3) ** 2) / 2)) == 2
    assert find_k(points, weights=(points[:, 0] > 0) * 1e-9) == 1


def test_background_noise_adds_no_cluster():
    noise = np.random.default_rng(0).uniform(-5, 25, (27, 2))
    assert find_k(np.vstack([make_grid_clusters(3, 10, 150), noise])) == 9


def test_distant_outliers_get_additional_centers():
    points = np.vstack([make_grid_clusters(2, 8, 100), [[1e5, 0], [-3e4, 7e4]]])
    labels = run_lloyd(points, None, run_rounds(points)[-1].centers).labels
    assert sorted(np.bincount(labels)) == [1, 1, 100, 100, 100, 100]


@pytest.mark.parametrize("rule_options", [{}, make_bisecting_options(0.0, 0.0)], ids=["auto", "bisecting"])
@pytest.mark.parametrize(
    ("points", "k"), [(np.ones((1, 3)), 1), (np.ones((50, 2)), 1), (np.repeat(np.eye(3), 40, axis=0), 3)]
)
def test_a_table_of_few_distinct_rows_gives_the_expected_k(points, k, rule_options):
    assert find_k(points, **rule_options) == k


@pytest.mark.parametrize("rule_options", [{}, make_bisecting_options(2.0, 1.0)], ids=["auto", "bisecting"])
def test_empty_clusters_are_dropped_and_recorded(rule_options):
    points = make_grid_clusters(2, 10, 50)
    final_state = run_rounds(points, np.array([[5.0, 5], [5, 5], [1e3, 1e3]]), **rule_options)[-1]
    assert (len(final_state.centers), final_state.tree.dropped_count) == (4, 2)


@pytest.mark.parametrize("rule_options", [{}, make_bisecting_options(2.0, 1.0)], ids=["auto", "bisecting"])
@pytest.mark.parametrize("k0", [1, 40])
def test_max_k_is_enforced_and_reported(rule_options, k0):
    points = make_grid_clusters(3, 10, 40)
    final_state = run_rounds(points, points[::9][:k0], max_k=5, **rule_options)[-1]
    assert (len(final_state.centers), final_state.is_capped) == (5, True)
    assert not run_rounds(points, max_k=20, **rule_options)[-1].is_capped


def test_siblings_are_not_merged_in_the_round_of_their_split():
    points = make_grid_clusters(4, 5, 60)
    tree = run_rounds(points, np.vstack([points[:3], points[-1:]]))[-1].tree
    assert tree.split_count and tree.merge_count
    for node in tree.nodes:
        new_sources = [
            tree.nodes[source] for source in node.merged_from if tree.nodes[source].created_round == node.created_round
        ]
        assert len({source.parent for source in new_sources}) == len(new_sources)


def test_same_seed_gives_same_tree_and_centers():
    first_state, second_state = (run_rounds(make_grid_clusters(3, 5, 50))[-1] for _ in range(2))
    assert first_state.tree == second_state.tree
    assert np.array_equal(first_state.centers, second_state.centers)


@pytest.mark.parametrize("rule", [AutoK, Bisecting])
def test_sample_is_bounded_and_includes_every_cluster(rule, monkeypatch):
    monkeypatch.setattr(split_merge, "SPLIT_MERGE_SAMPLE_ROWS", 500)
    monkeypatch.setattr(split_merge, "MAX_BISECTING_SAMPLE_ROWS", 500)
    points = np.vstack([make_grid_clusters(2, 10, 5000), [[99.0, 99]]])
    sample = (
        rule.from_centers(FitOptions(), points[::5000], np.inf, len(points)).scan_block(Rows.from_points(points)).sample
    )
    assert 300 < len(sample) < 600
    assert set(sample.labels) == set(range(5))


def test_bisecting_splits_each_cluster_at_most_once_per_round():
    rounds = run_rounds(make_grid_clusters(2, 20, 50), **make_bisecting_options(2.0, 1.0))
    cluster_counts = [len(state.centers) for state in rounds]
    assert all(after <= 2 * before for before, after in zip([1, *cluster_counts], cluster_counts))
    assert cluster_counts[-2:] == [4, 4]
    assert all(rounds[-1].tree.nodes[leaf].mean_distance < 2 for leaf in rounds[-1].tree.leaves)


def test_bisecting_merges_excess_clusters_of_a_low_split_threshold():
    rounds = run_rounds(make_grid_clusters(2, 20, 50), **make_bisecting_options(0.8, 6.0))
    assert len(rounds[-2].centers) > len(rounds[-1].centers) == 4
    assert all(rounds[-1].tree.nodes[leaf].nearest_center_distance >= 6 for leaf in rounds[-1].tree.leaves)


@pytest.mark.parametrize("seed", range(4))
def test_finds_touching_clusters(seed):
    assert find_k(make_grid_clusters(3, 3.3, 100, seed)) == 9
    cross = 3.4 * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]]).repeat(100, axis=0)
    assert find_k(np.random.default_rng(seed).normal(cross)) in (4, 5)


@pytest.mark.parametrize(
    ("k_range", "expected"),
    [("4..12", [9]), ("1..9", [9]), ("2..5", range(2, 6)), ("11..14", range(11, 15)), ("40..90", range(40, 91))],
)
def test_range_limits_k(k_range, expected):
    assert KMeans(k_range).fit(make_grid_clusters(3, 8, 60)).n_clusters_ in expected


def test_range_segments_a_single_cluster_unless_it_includes_one():
    points = np.random.default_rng(0).normal(size=(500, 3))
    assert KMeans("1..6").fit(points).n_clusters_ == 1
    estimator = KMeans("3..6").fit(points)
    assert 3 <= estimator.n_clusters_ <= 6
    assert estimator.evidence_.verdict == "no real groups"


@pytest.mark.parametrize("k_range", ["8..4", "0..3", "2..999999", "600..700"])
def test_rejects_invalid_range(k_range):
    with pytest.raises(ValueError, match=r"-k|n_clusters|rows"):
        KMeans(k_range).fit(make_grid_clusters(3, 8, 60))
