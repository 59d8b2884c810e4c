"""Input and work files on S3 that change during a run."""

import re
from pathlib import Path

import pytest


def build_predict_arguments(inline_fit, source, output, *options):
    return ["predict", inline_fit.output, source, "-o", output, "-r", "emr", *options]


def count_pack_jobs(aws):
    return sum("pack.py" in job.options["-mapper"][0] for job in aws.jobs)


@pytest.fixture
def input_directory(aws, inline_fit):
    """A directory of six small files, which one task reads."""
    header, *rows = inline_fit.table.read_bytes().splitlines(keepends=True)
    for part in range(6):
        aws.s3.write(f"s3://data/in/part-{part}", header + b"".join(rows[100 * part :][:100]))
    return "s3://data/in"


@pytest.mark.parametrize(
    ("step_index", "name", "edit", "message"),
    [
        (0, "part-0", lambda text: text + b"1,2\n" * 9, "changed"),
        (1, "part-1", lambda text: text.replace(b"1", b"2"), "changed"),
        (1, "part-9", lambda text: text, "added"),
    ],
    ids=["grown", "same size", "added"],
)
def test_reports_input_file_that_changes(
    aws, run_cli, inline_fit, input_directory, tmp_path, step_index, name, edit, message
):
    def modify_input(job):
        if len(aws.jobs) == step_index:
            aws.s3.write(f"{input_directory}/{name}", edit(aws.s3.read(f"{input_directory}/part-{step_index}")))

    aws.before_step = modify_input
    stderr = run_cli(*build_predict_arguments(inline_fit, input_directory, tmp_path / "out"), status=2).stderr
    assert name in stderr and message in stderr
    assert len(aws.jobs) == step_index + 1 and not aws.work_files


@pytest.mark.parametrize("edit", [lambda text: text + b"1,2\n", lambda text: text[:-30]], ids=["longer", "shorter"])
def test_rejects_file_with_stale_listed_size(aws, run_cli, inline_fit, input_directory, tmp_path, monkeypatch, edit):
    """Simulate HDFS, where the listed size of a file that is open for writing is stale."""

    def modify_input(job):
        aws.s3.write(f"{input_directory}/part-0", edit(aws.s3.read(f"{input_directory}/part-0")))
        monkeypatch.setattr("mrkmeans.drivers.change_detection.check_files_unchanged", lambda *_: None)

    aws.before_step = modify_input
    assert (
        "still being written"
        in run_cli(*build_predict_arguments(inline_fit, input_directory, tmp_path / "out"), status=2).stderr
    )


@pytest.fixture
def failed_run_arguments(aws, run_cli, inline_fit, tmp_path):
    """The arguments of a run whose pack job succeeded and whose second job failed."""

    def fail_second_job(job):
        if aws.jobs:
            job.options["-mapper"] = ["false"]

    arguments = build_predict_arguments(inline_fit, inline_fit.table, tmp_path / "out")
    aws.before_step = fail_second_job
    run_cli(*arguments, status=1)
    aws.before_step = lambda job: True
    return arguments


def test_repacks_corrupt_block_file(aws, run_cli, inline_fit, failed_run_arguments, tmp_path):
    (block_uri,) = [uri for uri in aws.work_files if "/blocks-" in uri]
    aws.s3.write(block_uri, re.sub(rb'(?<="base64":").{64}', b"A" * 64, aws.s3.read(block_uri)))
    assert "Uploading" not in run_cli(*failed_run_arguments).stderr
    assert count_pack_jobs(aws) == 2
    assert (tmp_path / "out/labels.csv").read_text() == inline_fit.labels and not aws.work_files


@pytest.mark.parametrize("intact_checkpoint", ["roots", "pack"])
def test_removes_remote_work_files_if_any_checkpoint_is_readable(
    aws, run_cli, failed_run_arguments, tmp_path, intact_checkpoint
):
    for path in Path(tmp_path, "out/.mrkmeans-work/checkpoints").iterdir():
        if path.name != intact_checkpoint:
            path.write_bytes(b"\xff")
    assert aws.work_files
    assert "removing" in run_cli(*failed_run_arguments).stderr.lower()
    assert count_pack_jobs(aws) == 2 and not aws.work_files


def test_reports_previous_job_root_that_runner_cannot_access(aws, run_cli, failed_run_arguments):
    (job_root,) = re.findall(r"s3://\S+/mrkmeans-[0-9a-f]+", run_cli(*failed_run_arguments[:-2]).stderr)
    assert aws.s3.list_uris(job_root) == aws.work_files != []
