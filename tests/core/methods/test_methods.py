"""End-to-end tests of automatic k, the sweep, medoids, outliers, fuzzy c-means and canopies."""

import itertools

import numpy as np
import pytest
from sklearn import metrics

from mrkmeans import KMeans
from tests import reference

METHOD_ARGS = [
    "-k 3",
    "-k 3 --init canopy",
    "-k 3 --init random --scale standard",
    "-k 3 --metric cosine",
    "-k auto",
    "-k auto --outliers auto",
    "-k 3 --outliers auto",
    "-k 3 --outliers 0.4",
    "-k 3 --method medoids",
    "-k 3 --method medoids --outliers auto",
    "-k 3 --method fuzzy --max-rounds 3",
    "--method bisecting --lambda 2",
]
DEGENERATE_INPUTS = {
    "three rows": ([(1, 2), (3, 5), (9, 4)], []),
    "one point": ([(0.1, 0.7)] * 30, []),
    "two points": ([(1, 5), (2, 5)] * 20, []),
    "tiny sample": (reference.make_blobs(300, 2, 3, seed=3), ["--sample-rows", 1, "--seed", 1]),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("method_args", METHOD_ARGS)
@pytest.mark.parametrize("input_name", DEGENERATE_INPUTS)
def test_every_method_handles_degenerate_input(run_cli, write_table, method_args, input_name):
    points, extra_args = DEGENERATE_INPUTS[input_name]
    path = write_table(points)
    result = run_cli("fit", path, *method_args.split(), *extra_args)
    assert (
        np.bincount(result.labels[result.labels >= 0], minlength=len(result.centers)).tolist() == result.model["sizes"]
    )
    assert min(result.model["sizes"]) > 0
    np.testing.assert_array_equal(KMeans.load(result.directory).predict(path), result.labels)


@pytest.mark.parametrize("options", [{"outliers": "auto"}, {"init": "canopy"}, {"n_clusters": "auto"}], ids=str)
def test_converges_with_one_row_sample(options):
    for seed in range(6):
        points = reference.make_blobs(300, 2, 3)
        fitted_model = KMeans(**{"n_clusters": 3, **options}, sample_rows=1, random_state=seed).fit(points)
        is_inlier = fitted_model.labels_ >= 0
        reference.assert_fixed_point(points[is_inlier], fitted_model.cluster_centers_, fitted_model.labels_[is_inlier])


@pytest.mark.parametrize("initial_k_args", [[], ["--k0", 4], ["--k0", 30]])
def test_auto_k_reaches_fixed_point_from_any_initial_k(run_cli, write_table, initial_k_args):
    points, _ = reference.make_grid_blobs(3, 100)
    result = run_cli("fit", write_table(points), "-k", "auto", *initial_k_args)
    assert result.model["sizes"] == [100] * 9
    reference.assert_fixed_point(points, result.centers, result.labels)
    assert len(run_cli("tree", result.directory).stdout.splitlines()) > 9


def test_auto_k_does_not_split_single_gaussian():
    assert KMeans("auto").fit(reference.make_blobs(2000, 3, 1)).n_clusters_ == 1


@pytest.mark.parametrize("initial_k_args", [[], ["--k0", 12]])
def test_auto_k_warns_at_max_k(run_cli, write_table, initial_k_args):
    result = run_cli(
        "fit", write_table(reference.make_blobs(1000, 5, 20, spread=40)), "-k", "auto", "--max-k", 5, *initial_k_args
    )
    assert len(result.centers) <= 5
    assert "--max-k" in result.stdout


def test_bisecting_splits_until_mean_distance_is_below_lambda(run_cli, write_table):
    result = run_cli(
        "fit", write_table(reference.make_grid_blobs(2, 80)[0]), "--method", "bisecting", "--lambda", 2, "--gamma", 4
    )
    assert result.model["sizes"] == [80] * 4
    assert "lambda" in run_cli("tree", result.directory).stdout


def test_sweep_scores_match_scikit_learn(run_cli, write_table):
    points, _ = reference.make_grid_blobs(2, 100)
    result = run_cli("sweep", write_table(points), "-k", "1..5", "--splits", 3)
    labels = KMeans(4).fit_predict(points)
    for name in "calinski_harabasz", "davies_bouldin", "silhouette":
        scores = result.read_column(name, "sweep.csv")
        assert scores[0] == ""
        assert float(scores[3]) == pytest.approx(getattr(metrics, f"{name}_score")(points, labels))
    assert "k = 4" in result.stdout


@pytest.mark.parametrize("extra_args", [[], ["--init", "random"], ["--init", "random", "--max-rounds", 1]], ids=str)
def test_sweep_sse_never_increases_with_k(run_cli, write_table, extra_args):
    points = np.concatenate([reference.make_blobs(n, 2, 1, n, spread=60) for n in (400, 150, 40, 12, 9, 5)])
    result = run_cli("sweep", write_table(points), "-k", "2..10", *extra_args)
    reference.assert_non_increasing([float(sse) for sse in result.read_column("sse", "sweep.csv")])


@pytest.mark.parametrize("input_name", DEGENERATE_INPUTS)
def test_sweep_handles_degenerate_input(run_cli, write_table, input_name):
    points, extra_args = DEGENERATE_INPUTS[input_name]
    assert run_cli("sweep", write_table(points), "-k", "1..3", *extra_args).read_column("k", "sweep.csv") == [
        "1",
        "2",
        "3",
    ]


def test_medoids_file_has_row_indices_and_passthrough_columns(run_cli, write_table):
    points = reference.make_blobs(300, 2, 4).round(3)
    path = write_table("name,x,y\n" + "".join(f"row {i},{x},{y}\n" for i, (x, y) in enumerate(points.tolist())))
    result = run_cli("fit", path, "-k", 4, "--method", "medoids", "--scale", "standard", "--splits", 3)
    medoid_indices = [int(row) for row in result.read_column("row", "medoids.csv")]
    np.testing.assert_array_equal(result.centers, points[medoid_indices])
    assert result.read_column("name", "medoids.csv") == [f"row {row}" for row in medoid_indices]
    assert result.labels[medoid_indices].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("data_variant", reference.DATA_VARIANTS)
@pytest.mark.parametrize("init", ["breathing", "random"])
def test_medoid_cost_never_increases(data_variant, init):
    points = reference.make_variant(data_variant, 800, 3)
    fitted_model = KMeans(5, method="medoids", init=init, sample_rows=200).fit(points)
    assert fitted_model.converged_
    reference.assert_non_increasing(fitted_model._result.round_errors)
    np.testing.assert_array_equal(fitted_model.cluster_centers_, points[fitted_model.medoid_indices_])


@pytest.mark.parametrize("seed", range(4))
def test_medoids_match_brute_force_on_tiny_input(seed):
    points = reference.make_blobs(15, 2, 3, seed)
    distances = np.sqrt(reference.compute_squared_distances(points, points))
    min_cost = min(
        distances[:, medoid_indices].min(axis=1).sum() for medoid_indices in itertools.combinations(range(15), 3)
    )
    medoid_indices = KMeans(3, method="medoids").fit(points).medoid_indices_
    assert distances[:, medoid_indices].min(axis=1).sum() == pytest.approx(min_cost)


def test_medoids_separate_duplicate_initial_centers(run_cli, write_table):
    result = run_cli("fit", write_table([0, 0, 0, 5, 9]), "--method", "medoids", "--init", write_table([0, 0, 5]))
    assert (sorted(result.centers.ravel()), result.model["cost"]) == ([0, 5, 9], 0)


def test_tol_does_not_stop_medoids_before_first_iteration():
    points = reference.make_blobs(500, 2, 3)
    fit_without_tol, fit_with_tol = (
        KMeans(3, method="medoids", init="random", tol=tol).fit(points) for tol in (0, 1e-9)
    )
    assert fit_with_tol._result.cost == pytest.approx(fit_without_tol._result.cost)


def add_uniform_noise(points):
    midpoint, extent = (points.max(axis=0) + points.min(axis=0)) / 2, np.ptp(points, axis=0)
    noise = midpoint + 5 * extent * np.random.default_rng(1).uniform(-0.5, 0.5, (len(points) // 50, 2))
    return np.concatenate((points, noise))


@pytest.mark.parametrize("k", [25, "auto"])
def test_noise_is_labeled_as_outliers_and_gets_no_center(k):
    clean_points, centers = reference.make_grid_blobs(5, 150, gap=8)
    fitted_model = KMeans(k, outliers="auto").fit(add_uniform_noise(clean_points))
    assert sorted(reference.find_nearest_centers(fitted_model.cluster_centers_, centers)) == list(range(25))
    assert (fitted_model.labels_[len(clean_points) :] == -1).mean() > 0.9
    assert (fitted_model.labels_[: len(clean_points)] == -1).mean() < 0.005


def test_clean_data_has_negligible_outlier_fraction():
    assert (KMeans(16, outliers="auto").fit_predict(reference.make_grid_blobs(4, 150, gap=8)[0]) == -1).mean() < 0.005


@pytest.mark.parametrize("extra_args", [[], ["--init", "k-means++"], ["--method", "medoids"]], ids=str)
def test_outlier_fraction_is_exact_and_predict_matches_fit(run_cli, write_table, extra_args):
    points = add_uniform_noise(reference.make_grid_blobs(2, 250)[0])
    result = run_cli("fit", write_table(points), "-k", 4, "--outliers", 0.05, *extra_args)
    is_inlier = result.labels >= 0
    assert result.model["outliers"] == (~is_inlier).sum() == int(0.05 * len(points))
    if "medoids" not in extra_args:
        reference.assert_fixed_point(points[is_inlier], result.centers, result.labels[is_inlier])
    assert run_cli("predict", result.directory, write_table(points)).files["labels.csv"] == result.files["labels.csv"]


@pytest.mark.parametrize("fuzziness", [1.3, 2, 3])
def test_fuzzy_matches_reference_c_means_iterations(run_cli, write_table, fuzziness):
    points = reference.make_blobs(300, 3, 3, spread=4)
    centers = initial_centers = points[:3] + 0.1
    for _ in range(4):
        _, centers = reference.run_c_means_step(points, centers, fuzziness)
    fuzzy_args = ["--method", "fuzzy", "--fuzziness", fuzziness, "--max-rounds", 4, "--splits", 2]
    result = run_cli("fit", write_table(points), "--init", write_table(initial_centers), *fuzzy_args)
    np.testing.assert_allclose(result.centers, centers, atol=1e-9)
    memberships = np.array([result.read_column(f"membership_{cluster}") for cluster in range(3)], float).T
    np.testing.assert_allclose(memberships, reference.run_c_means_step(points, centers, fuzziness)[0], atol=1e-6)


@pytest.mark.parametrize("data_variant", reference.DATA_VARIANTS)
def test_fuzzy_converges_on_varied_data(data_variant):
    points = reference.make_variant(data_variant, 400, 3)
    fitted_model = KMeans(3, method="fuzzy").fit(points)
    assert fitted_model.converged_
    np.testing.assert_allclose(fitted_model.predict_memberships(points).sum(axis=1), 1)


def test_fuzzy_separates_duplicate_initial_centers():
    points, _ = reference.make_grid_blobs(2, 50)
    assert np.bincount(KMeans(init=points[[0, 0, 0, 0]], method="fuzzy").fit_predict(points)).tolist() == [50] * 4


@pytest.mark.parametrize("options", [{"n_clusters": 9}, {"t1": 8, "t2": 7.5}, {"n_clusters": 9, "t1": 7, "t2": 6}])
def test_canopies_seed_every_cluster_and_can_determine_k(options):
    points, _ = reference.make_grid_blobs(3, 60, gap=20)
    assert np.bincount(KMeans(init="canopy", **options).fit_predict(points)).tolist() == [60] * 9
