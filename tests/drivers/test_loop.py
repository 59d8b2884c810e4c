"""The jobs that a fit runs, and its result when it reaches --max-rounds or --max-time."""

import logging
import re

import numpy as np
import pytest

from mrkmeans import KMeans
from mrkmeans.drivers.runners.base import Runner
from tests import reference

SMALL_SAMPLE_FLAGS = ["--sample-rows", 300, "--frontier-rows", 20]


@pytest.mark.parametrize(
    "options",
    ["-k 4", "-k auto", "-k 4 --tol 0.01", "-k 4 --outliers 0.05", "-k 4 --method fuzzy", "-k 4 --method medoids"],
)
def test_table_within_sample_size_is_labeled_in_single_round(run_cli, write_table, executed_jobs, options):
    points = reference.make_blobs(900, 2, 4, spread=6)
    result = run_cli("fit", write_table(points), *options.split(), "--splits", 3)
    assert executed_jobs == ["PackJob", "LastRoundJob"]
    is_inlier = result.labels >= 0
    np.testing.assert_array_equal(
        result.labels[is_inlier], reference.find_nearest_centers(points, result.centers)[is_inlier]
    )
    assert (
        np.bincount(result.labels[is_inlier]).tolist() == result.model["sizes"] == sorted(result.model["sizes"])[::-1]
    )


def test_large_table_is_labeled_in_last_round(run_cli, write_table, executed_jobs):
    points = reference.make_blobs(5000, 2, 4, spread=6)
    result = run_cli("fit", write_table(points), "-k", 4, "--sample-rows", 500)
    assert executed_jobs == ["PackJob", "SampleJob", "LloydJob", "LastRoundJob"]
    reference.assert_fixed_point(points, result.centers, result.labels)


@pytest.mark.parametrize("max_rounds", [1, 2, 3])
@pytest.mark.parametrize("extra_arguments", [SMALL_SAMPLE_FLAGS, ["--plain"]], ids=str)
def test_run_at_max_rounds_labels_once_and_orders_clusters_by_size(
    run_cli, write_table, executed_jobs, extra_arguments, max_rounds
):
    points = np.random.default_rng(max_rounds).random((3000, 2))
    result = run_cli(
        "fit", write_table(points), "-k", 12, "--init", "random", "--max-rounds", max_rounds, *extra_arguments
    )
    assert executed_jobs.count("LabelJob") == 1 and "LastRoundJob" not in executed_jobs
    np.testing.assert_array_equal(result.labels, reference.find_nearest_centers(points, result.centers))
    assert result.model["sizes"] == sorted(result.model["sizes"], reverse=True)
    assert result.model["sse"] <= result.model["errors"][-1]


def test_zero_max_time_runs_one_round(run_cli, write_table):
    points = np.random.default_rng(0).random((3000, 2))
    command = ["fit", write_table(points), "-k", 12, *SMALL_SAMPLE_FLAGS]
    result = run_cli(*command, "--max-time", "0m")
    assert result.model["rounds"] == 1
    np.testing.assert_array_equal(result.labels, reference.find_nearest_centers(points, result.centers))
    assert result.model["sse"] > run_cli(*command, "--max-rounds", 1).model["sse"]  # seeding also stopped
    assert run_cli(*command, "--max-time", "1h").model["converged"]
    assert KMeans(12, sample_rows=300, frontier_rows=20, max_time=0).fit(points).n_iter_ == 1
    sweep_result = run_cli("sweep", write_table(points), "-k", "8..9", *SMALL_SAMPLE_FLAGS, "--max-time", 0)
    assert re.search("fixed point|converg", sweep_result.stdout)
    assert "--max-time" in run_cli(*command, "--max-time", "soon", status=2).stderr


def test_zero_max_time_finishes_interrupted_run_without_new_rounds(run_cli, write_table, tmp_path, monkeypatch):
    command = ["fit", write_table(np.random.default_rng(0).random((3000, 2))), "-k", 12, *SMALL_SAMPLE_FLAGS]
    run_job, job_names = Runner.run_job, []

    def interrupt_fourth_round(self, job, *arguments, **kwargs):
        job_names.append(job.__name__)
        if job_names.count("LloydJob") == 4 and job.__name__ == "LloydJob":
            raise KeyboardInterrupt
        return run_job(self, job, *arguments, **kwargs)

    monkeypatch.setattr(Runner, "run_job", interrupt_fourth_round)
    assert "--max-time 0" in run_cli(*command, output=tmp_path / "out", status=130).stderr
    result = run_cli(*command, "--max-time", 0, output=tmp_path / "out")
    assert job_names[-2:] == ["LloydJob", "LabelJob"]
    assert result.files["labels.csv"] == run_cli(*command, "--max-rounds", 3).files["labels.csv"]


def test_each_round_logs_reassigned_row_count(caplog):
    points = np.random.default_rng(0).random((4000, 2))
    with caplog.at_level(logging.INFO, "mrkmeans"):
        KMeans(init=points[:8], plain=True, max_rounds=6).fit(points)
    centers, labels = points[:8], []
    for _ in range(6):
        labels.append(reference.find_nearest_centers(points, centers))
        centers = np.array([points[labels[-1] == j].mean(axis=0) for j in range(8)])
    logged_counts = [
        int(match.replace(",", "")) for match in re.findall(r"decreased \S+%, ([\d,]+) rows reassigned", caplog.text)
    ]
    assert logged_counts == np.count_nonzero(np.diff(labels, axis=0), axis=1).tolist()
