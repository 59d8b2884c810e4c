"""Time and memory scale with the encoded batch size and the stored value count. See also benchmarks/memory.py."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

from mrkmeans import KMeans
from mrkmeans.core.dbscan.kd_tree_search import KdTreeSearch
from mrkmeans.core.drift.profile import ColumnDistributions
from mrkmeans.core.drift.statistics import MIN_DRIFT_SAMPLE_ROWS
from mrkmeans.core.encoders.one_hot import OneHotEncoder
from mrkmeans.core.kernels.parallel import BLOCK_VALUES
from mrkmeans.core.methods.mean_shift import MeanShift
from mrkmeans.drivers.session import RunContext
from mrkmeans.errors import UserError

RNG = np.random.default_rng(0)


def test_one_hot_batches_are_sized_by_their_encoded_width(run_cli, write_table, monkeypatch):
    batch_sizes, encode = [], OneHotEncoder.encode
    monkeypatch.setattr(
        OneHotEncoder, "encode", lambda *arguments: batch_sizes.append((rows := encode(*arguments)).points.size) or rows
    )
    path = write_table("a,b\n" + "".join(f"v{i},v{j}\n" for i, j in RNG.integers(100, size=(30_000, 2))))
    options = ["-k", 3, "--categories", "a,b", "--columns", "a,b", "--sample-rows", 500, "--max-rounds", 1]
    run_cli("predict", model_directory := run_cli("fit", path, *options).directory, path)
    KMeans.load(model_directory).predict(str(path))
    assert BLOCK_VALUES / 4 < max(batch_sizes) <= 2 * BLOCK_VALUES


def test_sparse_input_stays_sparse_for_a_dense_model(run_cli, tmp_path, monkeypatch):
    matrix = sparse.random_array((2000, 3000), density=0.002, format="csr", rng=0)
    sparse.save_npz(tmp_path / "a.npz", matrix)
    np.save(tmp_path / "a.npy", matrix[:200].toarray())
    work_bytes, publish = [], RunContext.publish_results

    def measure_and_publish(context, *arguments):
        work_bytes.append(sum(path.stat().st_size for path in context.output_directory.work_directory.rglob("*")))
        publish(context, *arguments)

    monkeypatch.setattr(RunContext, "publish_results", measure_and_publish)
    for scale in "none", "standard":
        model_directory = run_cli("fit", tmp_path / "a.npy", "-k", 3, "--scale", scale).directory
        labels = run_cli("predict", model_directory, tmp_path / "a.npz").labels
        np.testing.assert_array_equal(labels, KMeans.load(model_directory).predict(matrix.toarray()))
        assert work_bytes[-1] < matrix.toarray().nbytes / 20


def test_tiny_bandwidth_is_rejected_after_one_batch_of_seeds(monkeypatch):
    shift_calls, shift_until_converged = [], MeanShift._shift_until_converged
    monkeypatch.setattr(
        MeanShift,
        "_shift_until_converged",
        lambda *arguments: shift_calls.append(1) or shift_until_converged(*arguments),
    )
    with pytest.raises(UserError, match="--bandwidth"):
        KMeans(method="mean-shift", bandwidth=1e-4).fit(RNG.normal(size=(25_000, 2)))
    assert len(shift_calls) == 1


def test_dbscan_query_size_depends_on_neighbor_count_not_min_rows(monkeypatch):
    neighbor_counts, query = [], KdTreeSearch.query_neighbors
    monkeypatch.setattr(
        KdTreeSearch, "query_neighbors", lambda *arguments: neighbor_counts.append(arguments[-1]) or query(*arguments)
    )
    KMeans(method="dbscan", eps=0.03, min_rows=4000).fit(RNG.random((5000, 2)))
    assert max(neighbor_counts) < 100


def test_rejects_cell_rows_below_minimum(run_cli, write_table):
    result = run_cli("fit", write_table([1.5, 2.5]), "--method", "dbscan", "--cell-rows", 1, status=2)
    assert "--cell-rows" in result.stderr


def test_write_to_mapped_input_with_unchanged_size_and_mtime_is_detected(run_cli, tmp_path, monkeypatch):
    np.save(path := tmp_path / "a.npy", RNG.normal(size=(5000, 4)))
    original_stat, publish = path.stat(), RunContext.publish_results

    def swap_values_and_publish(context, *arguments):
        values = np.load(path, mmap_mode="r+")
        values[100] = values[100, ::-1].copy()
        os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
        publish(context, *arguments)

    monkeypatch.setattr(RunContext, "publish_results", swap_values_and_publish)
    assert "changed during the run" in run_cli("fit", path, "-k", 3, status=2).stderr


def test_rejects_estimator_as_init():
    points = RNG.normal(size=(20, 2))
    with pytest.raises(UserError, match="cluster_centers_"):
        KMeans(2, init=KMeans(2).fit(points)).fit(points)


def test_textbook_job_rejects_csv_input():
    result = subprocess.run([sys.executable, "jobs/textbook.py", "data/iris.csv"], capture_output=True, text=True)
    assert result.returncode == 1 and "record format" in result.stderr and "Traceback" not in result.stderr


def test_drift_sample_of_sparse_input_is_sized_by_width_of_dense_model(run_cli, tmp_path, monkeypatch):
    matrix = sparse.random_array((4000, 2000), density=0.002, format="csr", rng=0)
    sparse.save_npz(tmp_path / "a.npz", matrix)
    np.save(tmp_path / "a.npy", matrix[:200].toarray())
    model_directory = run_cli("fit", tmp_path / "a.npy", "-k", 3).directory
    row_counts, from_values = [], ColumnDistributions.from_values
    monkeypatch.setattr(
        ColumnDistributions,
        "from_values",
        lambda values, *arguments: row_counts.append(len(values)) or from_values(values, *arguments),
    )
    run_cli("predict", model_directory, tmp_path / "a.npz")
    assert 0 < max(row_counts) <= MIN_DRIFT_SAMPLE_ROWS
