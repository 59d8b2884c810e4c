import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrkmeans.formats.results.label_files import cast_to_portable_types
from mrkmeans.formats.results.tables import rename_conflicting_columns

CSV_TEXT = "name,x\n" + "".join(f"n{i},{i % 2 * 10 + i / 64}\n" for i in range(40))


@pytest.mark.parametrize("method", ["means", "medoids", "fuzzy"])
def test_labels_none_changes_no_other_output(run_cli, write_table, method):
    arguments = write_table(CSV_TEXT), "-k", 2, "--method", method, "--splits", 3
    baseline = run_cli("fit", *arguments)
    expected = baseline.files
    del expected["labels.csv"]
    assert run_cli("fit", *arguments, "--labels", "none", output=baseline.directory).files == expected
    assert (baseline.directory / "_SUCCESS").read_bytes() == b""


def test_concatenating_headerless_parts_preserves_all_rows(run_cli, write_table):
    baseline = run_cli("fit", write_table(CSV_TEXT), "-k", 2)
    headerless_result = run_cli(
        "predict", baseline.directory, write_table(CSV_TEXT), "--splits", 3, "--no-labels-header"
    )
    assert headerless_result.files["labels.csv"] == baseline.files["labels.csv"].partition(b"\n")[2]


def test_predict_without_labels_writes_only_drift_and_report(run_cli, write_table):
    model_directory = run_cli("fit", path := write_table([1, 2, 10, 11]), "-k", 2).directory
    assert run_cli("predict", model_directory, path, "--labels", "none").files.keys() == {"drift.json", "report.html"}


def test_rejects_no_labels_header_with_parquet(run_cli):
    result = run_cli("fit", "in.csv", "--labels", "parquet", "--no-labels-header", status=2)
    assert "--no-labels-header" in result.stderr


def test_renames_columns_that_differ_only_in_case():
    names = rename_conflicting_columns({"row", "cluster"}, ["Cluster", "a", "A", "INPUT_A"])
    assert names == ["input_Cluster", "a", "input_input_A", "INPUT_A"]


@pytest.mark.parametrize(("last_timestamp", "unit"), [(1000, "us"), (1001, "ns")])
def test_timestamps_are_microseconds_unless_truncated(run_cli, tmp_path, last_timestamp, unit):
    timestamps = pa.array([0] * 39 + [last_timestamp], pa.timestamp("ns"))
    pq.write_table(pa.table({"time": timestamps, "x": np.arange(40) / 3}), tmp_path / "in.parquet", row_group_size=10)
    result = run_cli("fit", tmp_path / "in.parquet", "-k", 2, "--splits", 4, "--labels", "parquet")
    assert pq.read_table(result.directory / "labels.parquet")["time"].combine_chunks() == timestamps.cast(
        pa.timestamp(unit)
    )


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array(np.array([0.5], "f2")), pa.array([0.5], pa.float32())),
        (pa.array([datetime.time(1, 2)], pa.time32("s")), pa.array(["01:02:00"])),
        (pa.array([decimal.Decimal(10**40)]), pa.array([str(10**40)])),
        (pa.array([[1000]], pa.list_(pa.timestamp("ns"))), pa.array([[1]], pa.list_(pa.timestamp("us")))),
        (pa.array([{"a": None}]), pa.array([{"a": None}], pa.struct({"a": pa.string()}))),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)),) * 2,
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),) * 2,
    ],
)
def test_casts_types_that_spark_cannot_read(column, expected):
    assert cast_to_portable_types(pa.table({"c": column}), keep_nanoseconds=False) == (pa.table({"c": expected}), False)
