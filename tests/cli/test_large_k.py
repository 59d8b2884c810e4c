import json

import numpy as np
import pytest

from mrkmeans import KMeans
from mrkmeans.formats.results import array_files
from tests import reference

POINTS = reference.make_blobs(5000, 32, 500, spread=1.0).astype(np.float32)
# The sample is too small for k, so reducers train the centers by partition.
PARTITIONED_FLAGS = ("--sample-rows", 1500)


@pytest.fixture
def vectors(tmp_path):
    np.save(path := tmp_path / "vectors.npy", POINTS)
    return path


@pytest.mark.parametrize("flags", [(), PARTITIONED_FLAGS, (*PARTITIONED_FLAGS, "--metric", "cosine")])
def test_probed_fit_is_independent_of_runner_and_splits(run_cli, vectors, flags):
    command = ["fit", vectors, "-k", 256, "--probes", 2, "--tol", 0.05, *flags]
    result = run_cli(*command)
    other_result = run_cli(*command, "--splits", 3, *(["-r", "local"] if flags == PARTITIONED_FLAGS else []))
    assert result.files["labels.csv"] == other_result.files["labels.csv"]
    assert result.files["centers.csv"] == other_result.files["centers.csv"]
    assert (
        run_cli("predict", result.directory, vectors, "--probes", 2).files["labels.csv"] == result.files["labels.csv"]
    )
    parameters = {"sample_rows": 1500 if flags else None, "metric": "cosine" if "cosine" in flags else "auto"}
    estimator = KMeans(256, probes=2, tol=0.05, **parameters).fit(POINTS)
    np.testing.assert_array_equal(estimator.labels_, result.labels)
    np.testing.assert_array_equal(estimator.predict(POINTS), result.labels)


def test_reported_recall_matches_the_labels(run_cli, vectors):
    result = run_cli("fit", vectors, "-k", 256, "--probes", 2, "--json")
    nearest_centers = reference.find_nearest_centers(POINTS, result.centers)
    recall = (result.labels == nearest_centers).mean()
    assert 0.5 < recall < 0.99
    assert json.loads(result.stdout)["recall"] == pytest.approx(recall, abs=0.03)
    exact_result = run_cli("predict", result.directory, vectors)
    np.testing.assert_array_equal(exact_result.labels, nearest_centers)
    assert "--probes" not in exact_result.stdout
    assert "100.0%" in run_cli("predict", result.directory, vectors, "--probes", 999).stdout


def test_partitioned_seeding_leads_to_the_exact_fixed_point(run_cli, vectors):
    result = run_cli("fit", vectors, "-k", 256, *PARTITIONED_FLAGS)
    reference.assert_fixed_point(POINTS, result.centers, result.labels)
    assert result.model["sse"] < 1.03 * run_cli("fit", vectors, "-k", 256).model["sse"]


@pytest.mark.parametrize(
    "flags", [("-k", "auto"), ("-k", 3, "--outliers", 0.1), ("-k", 3, "--method", "fuzzy"), ("-k", 3, "--probes", 0)]
)
def test_invalid_use_of_probes_is_rejected(run_cli, vectors, flags):
    assert "--probes" in run_cli("fit", vectors, "--probes", 2, *flags, status=2).stderr


def test_cluster_limit_depends_on_the_method(run_cli, vectors):
    assert "262,144" in run_cli("fit", vectors, "-k", 262_145, status=2).stderr
    assert "5,000 rows" in run_cli("fit", vectors, "-k", 262_144, status=2).stderr
    assert "20,000" in run_cli("fit", vectors, "-k", 20_001, "--method", "medoids", status=2).stderr


def test_large_centers_are_saved_as_npy(run_cli, vectors, monkeypatch, tmp_path):
    monkeypatch.setattr(array_files, "MAX_JSON_CENTER_VALUES", 100)
    result = run_cli("fit", vectors, "-k", 4, "--scale", "standard")
    assert result.model["format"] == 4
    assert np.load(result.directory / "centers.npy").shape == (4, 32)
    assert run_cli("predict", result.directory, vectors).files["labels.csv"] == result.files["labels.csv"]
    estimator, copy_path = KMeans.load(result.directory), tmp_path / "copy.json"
    for _ in range(2):
        estimator.save(copy_path)
    np.testing.assert_array_equal(KMeans.load(copy_path).predict(POINTS), result.labels)
    copy_path.unlink()
    with pytest.raises(ValueError, match=r"centers\.npy"):  # the file no longer belongs to a model
        estimator.save(copy_path)
    np.save(result.directory / "centers.npy", np.zeros((4, 32)))
    assert "checksum" in run_cli("predict", result.directory, vectors, status=2).stderr
    (result.directory / "centers.npy").unlink()
    assert "centers.npy" in run_cli("predict", result.directory, vectors, status=2).stderr


def test_float16_is_not_widened_on_disk(run_cli, tmp_path):
    half_points = POINTS.astype(np.float16)
    np.save(half_path := tmp_path / "half.npy", half_points)
    np.save(single_path := tmp_path / "single.npy", half_points.astype(np.float32))
    table = run_cli("pack", half_path).directory
    assert sum(path.stat().st_size for path in table.rglob("*") if path.is_file()) < 1.1 * half_points.nbytes
    expected_labels = run_cli("fit", single_path, "-k", 5, "--scale", "standard").files["labels.csv"]
    for path in half_path, table:
        assert run_cli("fit", path, "-k", 5, "--scale", "standard").files["labels.csv"] == expected_labels
