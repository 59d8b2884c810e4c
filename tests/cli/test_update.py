import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.cluster import MiniBatchKMeans

from mrkmeans import KMeans
from tests import reference

POINTS = np.random.default_rng(0).permutation(reference.make_blobs(3300, 4, 12, spread=3.0))


@pytest.mark.parametrize("decay", [1, 0.25, 0])
def test_updated_center_is_the_weighted_mean_of_old_and_new_rows(run_cli, write_table, decay):
    rows = np.column_stack((POINTS, np.random.default_rng(1).uniform(0.5, 2, len(POINTS))))
    old = run_cli("fit", write_table(rows[:2000]), "-k", 5, "--weight", "c4")
    new = run_cli("update", old.directory, write_table(rows[2000:]), "--decay", decay, "--tol", 1e-300)
    np.testing.assert_array_equal(new.labels, reference.find_nearest_centers(POINTS[2000:], new.centers))
    labels, weights = np.append(old.labels, new.labels), rows[:, 4] * np.repeat([decay, 1], [2000, 1300])
    expected_centers = [np.average(POINTS[labels == j], 0, weights[labels == j]) for j in range(5)]
    np.testing.assert_allclose(new.centers, expected_centers, atol=1e-8)
    np.testing.assert_allclose(new.model["weights"], np.bincount(labels, weights), rtol=1e-8)
    assert new.model["sse"] == pytest.approx(weights @ np.square(POINTS - new.centers[labels]).sum(axis=1), rel=1e-8)
    assert new.model["profile"]["rows"] == 2000 * decay + 1300


def write_batch(kind, seed, directory):
    rng, n = np.random.default_rng(seed), 400
    groups = rng.integers(3, size=n)
    if kind == "sparse":
        entries = rng.random(2 * n) + 1, (np.arange(2 * n) // 2, 10 * groups.repeat(2) + rng.integers(4, size=2 * n))
        sparse.save_npz(path := directory / f"{seed}.npz", sparse.csr_array(entries, (n, 40)))
        return path
    columns = {
        "lat": 20 * groups + rng.standard_normal(n),
        "lon": 30 * groups + rng.standard_normal(n),
        "plan": np.array(["a", "b", "c"])[groups],
        "note": [" ".join(f"word{group}x{index}" for index in rng.integers(6, size=4)) for group in groups],
    }
    pd.DataFrame(columns).to_csv(path := directory / f"{seed}.csv", index=False)
    return path


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("sparse", ()),
        ("text", ("--text", "note")),
        ("geo", ()),
        ("categories", ("--categories", "plan", "--scale", "standard")),
        ("outliers", ("--metric", "euclidean", "--outliers", "auto")),
    ],
)
def test_update_of_each_model_type_matches_a_fit_on_all_rows(run_cli, tmp_path, kind, flags):
    first, second = (write_batch(kind, seed, tmp_path) for seed in range(2))
    old = run_cli("fit", first, "-k", 3, *flags)
    new = run_cli("update", old.directory, second)
    assert new.model["sse"] == pytest.approx(
        run_cli("fit", first, second, "--init", old.directory).model["sse"], rel=0.01
    )
    assert run_cli("predict", new.directory, first).labels.tolist() == old.labels.tolist()
    assert run_cli("predict", new.directory, second).files["labels.csv"] == new.files["labels.csv"]
    estimator = KMeans.load(old.directory).partial_fit(second)
    np.testing.assert_array_equal(estimator.cluster_centers_, KMeans.load(new.directory).cluster_centers_)


def test_update_beyond_the_sample_is_independent_of_the_runner(run_cli, write_table):
    old = run_cli("fit", write_table(POINTS[:2000]), "-k", 5)
    command = ["update", old.directory, write_table(POINTS[2000:]), "--sample-rows", 100, "--max-rounds", 2]
    assert (
        run_cli(*command).files["centers.csv"] == run_cli(*command, "-r", "local", "--splits", 2).files["centers.csv"]
    )


def test_repeated_batch_leaves_the_model_unchanged(run_cli, write_table):
    directory = run_cli("fit", training_path := write_table(POINTS[:2000]), "-k", 5).directory
    updated_model = run_cli("update", directory, write_table(POINTS[2000:]), output=directory).model
    for path in write_table(POINTS[2000:][::-1]), training_path:
        result = run_cli("update", directory, path, "--decay", 0.5, "--json", output=directory)
        assert json.loads(result.stdout)["repeated"]
        assert result.model | {"run": None} == updated_model | {"run": None}
    assert sum(run_cli("update", directory, write_table(POINTS[2001:])).model["sizes"]) == 3300 + 1299


def test_model_without_weights_is_updated_only_if_it_is_unweighted(run_cli, write_table, write_file):
    path, new_path = write_table(np.abs(POINTS[:2000])), write_table(np.abs(POINTS[2000:]))
    for flags, status in ((), 0), (("--weight", "c3"), 2):
        model = run_cli("fit", path, "-k", 5, *flags).model
        old_fields = {
            name: value for name, value in model.items() if name not in ("weights", "squared_errors", "batches")
        }
        result = run_cli("update", write_file(json.dumps(old_fields), "old.json"), new_path, status=status)
        assert "weights" in result.stderr if status else sum(result.model["weights"]) == 3300


@pytest.mark.parametrize("method", ["medoids", "fuzzy"])
def test_other_methods_are_refused_by_name(run_cli, write_table, method):
    old = run_cli("fit", path := write_table(POINTS[:200]), "-k", 3, "--method", method)
    assert method in run_cli("update", old.directory, path, status=2).stderr
    with pytest.raises(ValueError, match=method):
        KMeans(3, method=method).partial_fit(POINTS)


def test_ten_partial_fits_approach_a_fit_on_all_rows():
    points = np.random.default_rng(0).permutation(reference.make_blobs(22_000, 4, 12, spread=3.0))
    estimator, peer = KMeans(12), MiniBatchKMeans(12, random_state=0)
    for batch in np.split(points, 11):
        estimator.partial_fit(batch)
        peer.partial_fit(batch)
    assert -estimator.score(points) <= min(1.005 * KMeans(12).fit(points).inertia_, -peer.score(points))
    with pytest.warns(UserWarning, match="already seen"):
        estimator.partial_fit(batch)
