"""Resuming an unfinished run with different stopping options or label formats."""

import numpy as np
import pytest

from tests.drivers.test_checkpoints import interrupt_before_publishing


@pytest.fixture
def command(write_table):
    return ["fit", write_table(np.random.default_rng(0).random((300, 2))), "-k", 5, "--plain", "--init", "random"]


@pytest.mark.parametrize(
    "extra_arguments, expected_jobs",
    [
        (["--max-rounds", 2], []),
        (["--max-rounds", 1], ["LabelJob"]),
        (["--max-rounds", 3], ["LloydJob", "LabelJob"]),
        (["--max-rounds", 2, "--labels", "parquet"], ["LabelJob"]),
        (["--max-rounds", 2, "--no-labels-header"], ["LabelJob"]),
    ],
)
def test_run_resumes_with_other_round_limit_or_label_format(
    run_cli, command, monkeypatch, executed_jobs, extra_arguments, expected_jobs
):
    directory = interrupt_before_publishing(run_cli, [*command, "--max-rounds", 2], monkeypatch)
    executed_jobs.clear()
    resumed_run = run_cli(*command, *extra_arguments, output=directory)
    assert list(dict.fromkeys(executed_jobs)) == expected_jobs and executed_jobs.count("LloydJob") <= 1
    uninterrupted_run = run_cli(*command, *extra_arguments)
    assert resumed_run.centers.tolist() == uninterrupted_run.centers.tolist()
    (labels_file,) = (name for name in uninterrupted_run.files if name.startswith("labels"))
    assert resumed_run.files[labels_file] == uninterrupted_run.files[labels_file]


def test_large_tolerance_ends_resumed_run_without_new_rounds(run_cli, command, monkeypatch, executed_jobs):
    directory = interrupt_before_publishing(run_cli, [*command, "--max-rounds", 3], monkeypatch)
    executed_jobs.clear()
    assert run_cli(*command, "--tol", 100, output=directory).model["rounds"] == 2
    assert set(executed_jobs) == {"LabelJob"}
