"""Large files are split among tasks, and small files are grouped into one task."""

import pyarrow.csv
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from tests.emr.test_change_detection import build_predict_arguments


@pytest.mark.parametrize(
    "write_table_file",
    [
        lambda table, path: pq.write_table(table, path, row_group_size=50),
        lambda table, path: pyarrow.orc.write_table(table, path, batch_size=50, stripe_size=1),
    ],
    ids=["Parquet", "ORC"],
)
def test_one_file_is_packed_by_several_tasks(aws, run_cli, inline_fit, tmp_path, write_table_file):
    write_table_file(pyarrow.csv.read_csv(inline_fit.table), tmp_path / "t")
    aws.s3.write("s3://data/t", (tmp_path / "t").read_bytes())
    run_cli(*build_predict_arguments(inline_fit, "s3://data/t", tmp_path / "out", "--splits", 2))
    assert aws.jobs[0].map_count >= 2
    assert (tmp_path / "out/labels.csv").read_text() == inline_fit.labels


def test_small_local_files_use_one_upload_and_one_task(aws, run_cli, inline_fit, write_file, tmp_path):
    header, *rows = inline_fit.table.read_bytes().splitlines(keepends=True)
    for part in range(30):
        write_file(header + b"".join(rows[20 * part :][:20]), f"in/part-{part:02d}")
    uploads = set()
    aws.before_step = lambda job: uploads.update(uri for uri in aws.work_files if "/input-" in uri)
    run_cli(*build_predict_arguments(inline_fit, tmp_path / "in", tmp_path / "out"))
    assert (len(uploads), aws.jobs[0].map_count) == (1, 1)
    assert (tmp_path / "out/labels.csv").read_text() == inline_fit.labels


def test_bundles_small_remote_files_and_detects_their_changes(aws, run_cli, inline_fit, tmp_path, monkeypatch):
    monkeypatch.setattr("mrkmeans.storage.staging.MIN_CACHED_FILES", 2)
    header, *rows = inline_fit.table.read_bytes().splitlines(keepends=True)
    for part in range(6):
        aws.s3.write(f"s3://data/in/part-{part}", header + b"".join(rows[100 * part :][:100]))
    uploads = set()
    aws.before_step = lambda job: uploads.update(uri for uri in aws.work_files if "/input-" in uri)
    run_cli(*build_predict_arguments(inline_fit, "s3://data/in", tmp_path / "out"))
    assert len(uploads) == 1 and (tmp_path / "out/labels.csv").read_text() == inline_fit.labels

    aws.before_step = lambda job: aws.s3.write("s3://data/in/part-3", header + rows[0])
    stderr = run_cli(*build_predict_arguments(inline_fit, "s3://data/in", tmp_path / "out"), status=2).stderr
    assert "part-3" in stderr and "changed" in stderr


def test_read_error_is_reported_as_task_failure(aws, run_cli, inline_fit, tmp_path, monkeypatch):
    monkeypatch.setattr("mrkmeans.drivers.change_detection.check_files_unchanged", lambda *_: None)
    for name in "abc":
        aws.s3.write(f"s3://data/in/{name}", inline_fit.table.read_bytes())
    aws.before_step = lambda job: aws.s3.remove("s3://data/in/a")
    stderr = run_cli(*build_predict_arguments(inline_fit, "s3://data/in", tmp_path / "out"), status=1).stderr
    assert "PackJob failed" in stderr and "s3://data/in/a" in stderr
