"""Tests of frontiers that are spilled to disk."""

import tracemalloc

import numpy as np
import pytest

from mrkmeans import KMeans
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.spill import SpilledRows
from mrkmeans.core.methods import means
from tests import reference


@pytest.fixture
def spilled_row_counts(monkeypatch):
    """Force frontiers of a few hundred rows to spill, and record the row count of each spilled frontier."""
    row_counts, original_method = [], means.KMeansMethod._iterate_on_spilled_frontier
    monkeypatch.setattr("mrkmeans.options.fit.MEMORY_BUDGET_ROWS", 200)
    monkeypatch.setattr(means, "MAX_IN_MEMORY_FRONTIER_VALUES", 500)
    monkeypatch.setattr("mrkmeans.core.data.spill.MAX_SPILL_CHUNK_VALUES", 2000)
    monkeypatch.setattr(
        means.KMeansMethod,
        "_iterate_on_spilled_frontier",
        lambda self, spilled_rows, *arguments: (
            row_counts.append(len(spilled_rows)) or original_method(self, spilled_rows, *arguments)
        ),
    )
    return row_counts


@pytest.mark.parametrize("seed", range(4))
def test_spilled_select_smallest_matches_in_memory_selection(seed, monkeypatch):
    monkeypatch.setattr("mrkmeans.core.data.spill.MAX_SPILL_CHUNK_VALUES", 200)
    rng = np.random.default_rng(seed)
    points, weights = rng.integers(9, size=(500, 2)).astype("f4"), rng.random(500) if seed % 2 else None
    rows = Rows(rng.permutation(500), points, weights, rng.integers(5, size=500))
    spilled_rows = SpilledRows.concatenate(
        [SpilledRows("x").add_rows(rows.take(row_slice)) for row_slice in (slice(200), slice(200, None))]
    )
    selected_rows = Rows.concatenate(
        [
            load_batch()
            for load_batch in spilled_rows.select_smallest(lambda batch: batch.points[:, 0], 123).iter_batch_loaders()
        ]
    ).sort_by_row_index()
    expected = rows.take(np.lexsort((rows.row_indices, points[:, 0]))[:123]).sort_by_row_index()
    np.testing.assert_equal(vars(selected_rows), vars(expected))


@pytest.mark.parametrize("extra_options", [{}, {"weight": "w"}, {"outliers": 0.02}, {"metric": "cosine"}], ids=str)
def test_spilled_frontier_gives_same_fixed_point_for_any_splits(
    run_cli, write_table, spilled_row_counts, extra_options
):
    points, weights = reference.make_blobs(8000, 3, 3, spread=2), 1 + np.arange(8000) % 3
    path = write_table(np.c_[points, weights], "a,b,c,w")
    fitted_model = KMeans(7, columns=["a", "b", "c"], sample_rows=400, **extra_options).fit(path)
    assert fitted_model.converged_ and 200 < max(spilled_row_counts) <= 8 * 200
    if not {"outliers", "metric"} & extra_options.keys():
        reference.assert_fixed_point(
            points, fitted_model.cluster_centers_, fitted_model.labels_, weights if extra_options else None
        )
    flags = [token for name, value in extra_options.items() for token in (f"--{name}", value)]
    result = run_cli("fit", path, "-k", 7, "--columns", "a,b,c", "--sample-rows", 400, "--splits", 3, *flags)
    np.testing.assert_array_equal(result.centers, fitted_model.cluster_centers_)
    assert result.model["rounds"] == fitted_model.n_iter_


def test_sweep_spills_a_separate_frontier_for_each_k(run_cli, write_table, spilled_row_counts):
    points = reference.make_blobs(6000, 2, 2, spread=2)
    result = run_cli("sweep", write_table(points), "-k", "4..5", "--sample-rows", 400)
    assert spilled_row_counts
    expected_sse = [KMeans(k, sample_rows=400, frontier_rows=800).fit(points).inertia_ for k in (4, 5)]
    assert list(map(float, result.read_column("sse", "sweep.csv"))) == pytest.approx(expected_sse, rel=1e-9)


def test_peak_memory_does_not_scale_with_frontier_size(monkeypatch, spilled_row_counts):
    monkeypatch.setattr("mrkmeans.core.data.pass_statistics.MERGE_BUFFER_VALUES", 10_000)
    monkeypatch.setattr("mrkmeans.core.data.sampling.MAX_RETAINED_SAMPLE_ROWS", 1000)
    monkeypatch.setattr("mrkmeans.core.kernels.parallel.BLOCK_VALUES", 30_000)
    monkeypatch.setattr("mrkmeans.core.data.spill.MAX_SPILL_CHUNK_VALUES", 30_000)
    monkeypatch.setattr("mrkmeans.core.kernels.parallel.MAX_REUSED_BYTES", 1)
    monkeypatch.setattr(means, "MAX_INNER_ROUNDS", 1)
    monkeypatch.setattr("mrkmeans.core.iteration.lloyd.MAX_MARGIN_IN_STANDARD_ERRORS", 1e6)
    points, peak_bytes = np.random.default_rng(0).random((300_000, 30)), []
    for frontier_rows in 6000, 60_000:
        options = {
            "frontier_rows": frontier_rows,
            "sample_rows": 1000,
            "max_rounds": 1,
            "runner_options": {"num_cores": 1},
        }
        tracemalloc.start()
        try:
            KMeans(init=points[:2], **options).fit(points)
            peak_bytes.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert spilled_row_counts[1] > 40_000 and peak_bytes[1] - peak_bytes[0] < spilled_row_counts[1] * 30 * 8 / 4
