"""The modules that the executors import, and the number of times that they encode each row."""

import subprocess
import sys

import numpy as np
import pytest

from mrkmeans import KMeans
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.drivers.executors import memory

POINTS = np.random.default_rng(0).standard_normal((600, 2)) + 10 * (np.arange(600) % 3)[:, None]
DBSCAN_OPTIONS = {"method": "dbscan", "eps": 0.1, "min_rows": 5, "scale": "standard"}


def list_imported_modules(script, directory):
    command = [sys.executable, "-c", f"import sys\n{script}\nprint(*sys.modules)"]
    return set(subprocess.check_output(command, cwd=directory, text=True).split())


def test_k_means_command_imports_neither_scipy_nor_dbscan_jobs(tmp_path):
    np.save(tmp_path / "points.npy", POINTS)
    script = "from mrkmeans import cli\ncli.run_command(['fit', 'points.npy', '-k', '3', '-o', 'output'])"
    modules = list_imported_modules(script, tmp_path)
    assert "mrkmeans.drivers.executors.mapreduce" in modules
    assert "scipy" not in modules
    assert not modules & {f"mrkmeans.jobs.{name}" for name in ("dbscan", "dbscan_base", "dbscan_label", "nearest_core")}


@pytest.mark.parametrize("options", [{"n_clusters": 3}, DBSCAN_OPTIONS])
def test_estimator_on_array_does_not_import_mrjob(tmp_path, options):
    np.save(tmp_path / "points.npy", POINTS)
    script = f"import numpy, mrkmeans\nX = numpy.load('points.npy')\nmrkmeans.KMeans(**{options}).fit(X).predict(X)"
    assert "mrjob" not in list_imported_modules(script, tmp_path)


def test_dbscan_passes_encode_each_row_once(monkeypatch):
    row_counts, encode = [], Encoding.encode

    def count_and_encode(encoding, rows, has_missing):
        row_counts.append(len(rows))
        return encode(encoding, rows, has_missing)

    monkeypatch.setattr(Encoding, "encode", count_and_encode)
    estimator = KMeans(**DBSCAN_OPTIONS).fit(POINTS)
    assert sum(row_counts) == 2 * len(POINTS)  # the sample is a separate pass
    row_counts.clear()
    estimator.predict(POINTS)
    assert sum(row_counts) == len(POINTS)


def test_dbscan_labels_with_skipped_rows_do_not_depend_on_block_size(monkeypatch):
    points = POINTS.copy()
    points[::7, 0] = points[100:200, 1] = np.nan
    expected = KMeans(**DBSCAN_OPTIONS, missing="skip").fit(points).labels_
    monkeypatch.setattr(memory, "compute_max_scan_values", lambda k, d: 25 * d)
    estimator = KMeans(**DBSCAN_OPTIONS, missing="skip").fit(points)
    assert expected.max() == 2
    np.testing.assert_array_equal(estimator.labels_, expected)
    np.testing.assert_array_equal(estimator.predict(points), expected)
