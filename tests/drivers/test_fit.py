"""A fit converges to a fixed point that is independent of splits, threads and executor."""

import tracemalloc

import numpy as np
import pytest
from sklearn import cluster

from mrkmeans import KMeans
from mrkmeans.core.iteration import lloyd
from mrkmeans.core.kernels import parallel
from mrkmeans.core.methods.means import KMeansMethod
from mrkmeans.drivers.runners.base import MrjobRunner
from mrkmeans.jobs.base import BlockJob
from tests import reference

ARTICLE_POINTS = [(10, 10), (15, 12), (11, 16), (18, 20), (20, 21), (30, 21)]
SMALL_SAMPLE_OPTIONS = {"sample_rows": 300, "frontier_rows": 60}


@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
@pytest.mark.parametrize(("d", "k"), [(1, 1), (1, 6), (3, 20), (200, 4), (6, 300)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_fit_reaches_fixed_point_with_non_increasing_error(variant, d, k, is_weighted):
    points = reference.make_variant(variant, 1200, d, seed=k)
    weights = np.random.default_rng(d).lognormal(0, 1, 1200) if is_weighted else None
    init = "random" if k == 300 else "breathing"
    estimator = KMeans(k, init=init, **SMALL_SAMPLE_OPTIONS).fit(points, sample_weight=weights)
    assert estimator.converged_
    assert estimator.n_clusters_ == min(k, len(np.unique(points, axis=0)))
    reference.assert_fixed_point(points, estimator.cluster_centers_, estimator.labels_, weights)
    errors = reference.compute_squared_distances(points, estimator.cluster_centers_).min(axis=1)
    assert estimator.inertia_ == pytest.approx(
        np.average(errors, weights=weights) * np.sum(weights if is_weighted else 1200)
    )
    assert (np.diff(np.bincount(estimator.labels_)) <= 0).all()
    rounding_error = np.square(np.spacing(points.astype(float))).sum()  # even the mean of equal rows is rounded
    reference.assert_non_increasing(estimator._result.round_errors, 16 * rounding_error)


def test_nested_frontiers_reach_fixed_point(monkeypatch):
    monkeypatch.setattr(lloyd, "MIN_PASS_COST_FOR_FRONTIER", 2**16)
    iterate, stack, depths = lloyd._LloydSolver.iterate_until_converged, [], []

    def record_depth(self, active_set, passes):
        stack.append(active_set)
        depths.append(len(stack))
        try:
            return iterate(self, active_set, passes)
        finally:
            stack.pop()

    monkeypatch.setattr(lloyd._LloydSolver, "iterate_until_converged", record_depth)
    points = reference.make_blobs(40_000, 4, 30, spread=3)
    estimator = KMeans(24, init="random", runner_options={"num_cores": 2}).fit(points)
    assert max(depths) >= 3
    reference.assert_fixed_point(points, estimator.cluster_centers_, estimator.labels_)
    reference.assert_non_increasing(estimator._result.round_errors)


@pytest.mark.parametrize("seed", range(5))
def test_plain_matches_scikit_learn_lloyd(seed):
    points = reference.make_blobs(1000, 1 + 3 * seed, 9, seed, spread=2)
    expected = cluster.KMeans(12, init=points[:12], n_init=1, tol=0, algorithm="lloyd").fit(points)
    actual = KMeans(init=points[:12], plain=True).fit(points)
    np.testing.assert_array_equal(actual.labels_, expected.labels_)
    assert actual.inertia_ == pytest.approx(expected.inertia_)


@pytest.mark.parametrize("options", [{"plain": True}, {"plain": True, "scale": "standard"}, {"method": "fuzzy"}])
def test_integer_weight_equals_repeated_rows(options):
    points, weights = reference.make_blobs(400, 3, 5, spread=3), np.random.default_rng(0).integers(0, 4, 400)
    weighted = KMeans(init=points[:5], **options).fit(points, sample_weight=weights)
    repeated_fit = KMeans(init=points[:5], **options).fit(points.repeat(weights, axis=0))
    np.testing.assert_allclose(weighted.cluster_centers_, repeated_fit.cluster_centers_, atol=1e-9)
    np.testing.assert_array_equal(weighted.labels_.repeat(weights), repeated_fit.labels_)
    assert weighted.inertia_ == pytest.approx(repeated_fit.inertia_)


@pytest.fixture
def disable_memory_maps(monkeypatch):
    """A function that makes tasks serialize arrays as base64, as on a cluster."""

    def disable_memory_maps():
        create_launcher = MrjobRunner.create_launcher

        def create_launcher_without_maps(self, extra_args, **arguments):
            return create_launcher(self, extra_args=[arg for arg in extra_args if arg != "--map-files"], **arguments)

        monkeypatch.setattr(MrjobRunner, "create_launcher", create_launcher_without_maps)
        monkeypatch.setattr("mrkmeans.jobs.pack.MAX_INLINE_BLOCK_BYTES", 5000)
        monkeypatch.setattr(BlockJob, "set_status", lambda *_: None)

    return disable_memory_maps


@pytest.mark.parametrize(
    "options",
    [
        {"n_clusters": 6, "frontier_rows": 40},
        {"n_clusters": 6, "init": "random", "frontier_rows": 40, "scale": "standard", "weight": "w", "max_rounds": 6},
        {"n_clusters": 4, "metric": "cosine", "max_rounds": 4},
        {"n_clusters": 4, "outliers": 0.05, "max_rounds": 4},
        {"n_clusters": 4, "method": "medoids"},
        {"n_clusters": "auto"},
    ],
    ids=str,
)
def test_result_is_independent_of_splits_threads_serialization_and_executor(
    run_cli, write_table, disable_memory_maps, monkeypatch, options
):
    monkeypatch.setattr(parallel, "BLOCK_VALUES", 1000)
    points = reference.make_blobs(2400, 3, 6, spread=5).round(1)
    path = write_table(np.c_[points, np.arange(2400) % 5 / 3], "a,b,c,w")
    flags = [flag for name, value in options.items() for flag in ("--" + name.replace("_", "-"), value)]
    command = ["fit", path, "--columns", "a,b,c", "--sample-rows", 300, "-k", *flags[1:]]
    baseline = run_cli(*command, "--num-cores", 1)
    results = [run_cli(*command, "--splits", 3, "--num-cores", 2)]
    disable_memory_maps()
    results.append(run_cli(*command, "--splits", 2))
    for result in results:
        assert result.files["centers.csv"] == baseline.files["centers.csv"]
        assert result.files["labels.csv"] == baseline.files["labels.csv"]
    estimator = KMeans(columns=["a", "b", "c"], sample_rows=300, **options).fit(path)
    np.testing.assert_array_equal(estimator.cluster_centers_, baseline.centers)
    np.testing.assert_array_equal(estimator.labels_, baseline.labels)


def test_truncated_frontier_is_independent_of_splits(run_cli, write_table, monkeypatch):
    monkeypatch.setattr("mrkmeans.core.iteration.lloyd.FRONTIER_BUDGET_UTILIZATION", 10)
    update_state, frontiers = KMeansMethod.update_state, []

    def record_frontier(self, statistics):
        frontiers[-1].append(sorted(statistics.frontier.row_indices.tolist()))
        return update_state(self, statistics)

    monkeypatch.setattr(KMeansMethod, "update_state", record_frontier)
    path = write_table(reference.make_blobs(2000, 2, 6, spread=3).round(1))
    for splits in 1, 5:
        frontiers.append([])
        small_sample_flags = ["--sample-rows", 500, "--frontier-rows", 25, "--max-rounds", 3]
        run_cli("fit", path, "-k", 5, "--init", "random", *small_sample_flags, "--splits", splits)
    assert frontiers[0] == frontiers[1]
    assert [len(rows) for rows in frontiers[0]] == [25] * 3


@pytest.mark.parametrize("seed", range(3))
def test_tie_breaking_is_independent_of_splits(run_cli, write_table, seed):
    command = ["fit", write_table(np.tile(np.arange(1, 31) / 10, 40)), "-k", 4, "--init", "random", "--seed", seed]
    results = [
        run_cli(*command, "--splits", splits, "--num-cores", core_count)
        for splits, core_count in ((1, 1), (3, 2), (17, 2))
    ]
    assert len({result.files["labels.csv"] for result in results}) == 1


def test_six_point_example_from_article(run_cli, write_table):
    command = ["fit", write_table(ARTICLE_POINTS), "--init", write_table([(10, 10), (11, 16)]), "--plain"]
    assert run_cli(*command, "--max-rounds", 1).centers.tolist() == [[12.5, 11], [19.75, 19.5]]
    result = run_cli(*command)
    np.testing.assert_allclose(result.centers, [[12, 38 / 3], [68 / 3, 62 / 3]])
    assert result.labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert result.model["converged"]


@pytest.mark.parametrize("init", ["breathing", "k-means++", "random", "canopy"])
def test_fewer_distinct_points_than_k_give_fewer_clusters(run_cli, write_table, init):
    result = run_cli("fit", write_table([1, 2, 3] * 10), "-k", 5, "--init", init)
    assert (result.model["sizes"], result.model["sse"]) == ([10, 10, 10], 0)
    assert "3 distinct" in result.stdout


@pytest.mark.parametrize("extra_arguments", [[], ["--plain"]])
def test_empty_cluster_is_relocated(run_cli, write_table, extra_arguments):
    model = run_cli("fit", write_table([0, 1, 10, 11]), "--init", write_table([0, 10, 100]), *extra_arguments).model
    assert (sorted(model["sizes"]), model["sse"]) == ([1, 1, 2], 0.5)


def test_labels_match_saved_centers_after_early_stop(run_cli, write_table):
    result = run_cli("fit", write_table([0, 2, 3, 10]), "--init", write_table([0, 2]), "--plain", "--max-rounds", 1)
    assert (result.centers.tolist(), result.labels.tolist()) == ([[0], [5]], [0, 0, 1, 1])
    assert (result.model["converged"], result.model["sse"]) == (False, 33)


def test_tol_reduces_round_count():
    points = reference.make_blobs(2000, 2, 1)
    converged, approximate = (KMeans(8, init="random", plain=True, tol=tol).fit(points) for tol in (0, 0.01))
    assert approximate.n_iter_ < converged.n_iter_ and not approximate.converged_
    np.testing.assert_array_equal(
        approximate.labels_, reference.find_nearest_centers(points, approximate.cluster_centers_)
    )


def test_float32_far_from_origin(run_cli, tmp_path):
    np.save(tmp_path / "far.npy", (500_000 + np.array([[0], [1], [4], [5]])).astype(np.float32))
    result = run_cli("fit", tmp_path / "far.npy", "-k", 2)
    assert (result.labels.tolist(), result.model["sse"]) == ([0, 0, 1, 1], 1)


def test_full_distance_matrix_is_not_allocated():
    points = np.random.default_rng(0).standard_normal((200_000, 8))
    tracemalloc.start()
    try:
        KMeans(init=points[:2000], plain=True, max_rounds=1, runner_options={"num_cores": 2}).fit(points)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(3))
def test_five_distant_points_get_center_despite_small_sample(seed):
    points = np.random.default_rng(seed).standard_normal((100_005, 2))
    points[70_000:70_005] += 1e6
    labels = KMeans(2, sample_rows=1000, random_state=seed).fit_predict(points)
    assert np.flatnonzero(labels).tolist() == list(range(70_000, 70_005))
    labels = KMeans(2, sample_rows=1000, random_state=seed, outliers="auto", max_rounds=3).fit_predict(points)
    assert (labels[70_000:70_005] == -1).all()


@pytest.mark.parametrize(("spread", "has_frontier"), [(100, False), (1, True)])
def test_frontier_has_only_rows_that_may_be_reassigned(spread, has_frontier, monkeypatch):
    frontier_sizes, update_state = [], KMeansMethod.update_state
    monkeypatch.setattr(
        KMeansMethod,
        "update_state",
        lambda self, statistics: (
            frontier_sizes.append(len(statistics.frontier or ())) or update_state(self, statistics)
        ),
    )
    assert KMeans(4, sample_rows=5000).fit(reference.make_blobs(40_000, 3, 4, spread=spread)).converged_
    assert (max(frontier_sizes) > 0) == has_frontier


@pytest.mark.parametrize(
    ("dtype", "scale", "fits_in_sample"), [("f4", "none", True), ("f8", "none", False), ("f4", "standard", False)]
)
def test_sample_size_is_limited_by_bytes(run_cli, tmp_path, monkeypatch, dtype, scale, fits_in_sample):
    monkeypatch.setattr("mrkmeans.options.fit.MEMORY_BUDGET_BYTES", 3000 * 2 * 4)
    points = reference.make_blobs(3000, 2, 5, spread=2).astype(dtype)
    np.save(tmp_path / "rows.npy", points)
    estimator = KMeans(5, scale=scale).fit(points)
    assert (estimator.n_iter_ == 1) == fits_in_sample
    assert (
        run_cli("fit", tmp_path / "rows.npy", "-k", 5, "--scale", scale).model["centers"]
        == estimator.cluster_centers_.tolist()
    )
