import csv

import numpy as np

from mrkmeans import KMeans
from tests import reference


def test_evidence_is_in_summary_report_and_model(run_cli, write_table):
    result = run_cli("fit", write_table(reference.make_grid_blobs(2, 100)[0]), "-k", "auto")
    evidence = KMeans.load(result.directory).evidence_
    k, score = evidence.alternatives[0]
    for text in result.stdout, (result.directory / "report.html").read_text():
        assert "well separated" in text and f"k = {k} (score {score:.2f})" in text
    assert evidence.verdict == "well separated" and evidence.score > score


def test_single_gaussian_reports_best_split(run_cli, write_table):
    result = run_cli("fit", write_table(np.random.default_rng(0).normal(size=(2000, 2)) * [3, 2]), "-k", "auto")
    assert "no real groups" in result.stdout and "-k 2" in result.stdout


def test_sweep_selects_same_k_and_score_as_auto(run_cli, write_table):
    points = reference.make_grid_blobs(2, 100)[0]
    result = run_cli("sweep", write_table(points), "-k", "1..8")
    assert [line.split()[0] for line in result.stdout.splitlines() if "<- chosen" in line] == ["4"]
    scores = {row["k"]: float(row["score"]) for row in csv.DictReader((result.directory / "sweep.csv").open())}
    assert abs(scores["4"] - KMeans("auto").fit(points).evidence_.score) < 0.001
    assert "end of the range" not in result.stdout


def test_sweep_warns_about_unsuitable_k_range(run_cli, write_table):
    path = write_table(reference.make_grid_blobs(2, 30)[0])
    assert "end of the range" in run_cli("sweep", path, "-k", "3..4").stdout
    assert "too few rows" in run_cli("sweep", path, "-k", "40..41").stdout
