"""Packed tables and initial models on S3."""

import json

EMR_FLAGS = ["-r", "emr"]


def test_reads_packed_table_on_s3_without_repacking_and_detects_corruption(aws, run_cli, inline_fit, tmp_path):
    run_cli("pack", inline_fit.table, "-o", "s3://data/packed", *EMR_FLAGS)
    run_cli("predict", inline_fit.output, "s3://data/packed", "-o", tmp_path / "out", *EMR_FLAGS)
    assert (tmp_path / "out/labels.csv").read_text() == inline_fit.labels and len(aws.jobs) == 3

    (name,) = json.loads(aws.s3.read("s3://data/packed/table.json"))["parts"]
    part_uri = f"s3://data/packed/rows/{name}"
    content = aws.s3.read(part_uri)
    aws.s3.write(part_uri, content[:500] + content[500:600].swapcase() + content[600:])
    assert (
        "checksum"
        in run_cli("fit", "s3://data/packed", "-k", 3, "-o", tmp_path / "failed", *EMR_FLAGS, status=2).stderr
    )


def test_table_packed_on_cluster_works_on_every_runner(aws, run_cli, inline_fit, tmp_path):
    run_cli("pack", inline_fit.table, "-o", tmp_path / "packed", *EMR_FLAGS)
    for name, runner_flags in ("inline", []), ("emr", EMR_FLAGS):
        run_cli("predict", inline_fit.output, tmp_path / "packed", "-o", tmp_path / name, *runner_flags)
        assert (tmp_path / name / "labels.csv").read_text() == inline_fit.labels


def test_rejects_table_packed_for_single_host(aws, run_cli, inline_fit, tmp_path):
    run_cli("pack", inline_fit.table, "-o", tmp_path / "packed")
    stderr = run_cli("fit", tmp_path / "packed", "-k", 3, "-o", tmp_path / "out", *EMR_FLAGS, status=2).stderr
    assert "-r emr" in stderr and not aws.requests


def test_local_fit_reads_initial_model_from_s3(aws, run_cli, inline_fit, tmp_path):
    aws.s3.write("s3://data/previous/model.json", (inline_fit.output / "model.json").read_bytes())
    run_cli("fit", inline_fit.table, "--init", "s3://data/previous", "-o", tmp_path / "out")
    assert (tmp_path / "out/labels.csv").read_text() == inline_fit.labels and not aws.requests
    result = run_cli("fit", inline_fit.table, "--init", "s3://data/absent", "-o", tmp_path / "failed", status=2)
    assert "s3://data/absent" in result.stderr
