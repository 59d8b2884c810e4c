"""Columns that a file does not store: partition keys, and columns that were added to the table later."""

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from mrkmeans.errors import UserError


@pytest.fixture
def write_files(tmp_path):
    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write_files


def test_partition_keys_round_trip_from_arrow_dataset(read_input, tmp_path):
    keys = {
        "dt": pa.array([20_000, None, 20_001], pa.date32()),
        "_n": pa.array([1, -2, 3], pa.int32()),
        "big": [2**40, 1, 1],
        "city": ["a/b=c: 100%", "05", None],
    }
    rows = pa.table({"x": [0.5, 1.5, 2.5], **keys})
    ds.write_dataset(rows, tmp_path, format="parquet", partitioning=list(keys), partitioning_flavor="hive")
    table = read_input(tmp_path)
    assert table.passthrough_reasons == dict.fromkeys(keys, "partition")
    assert table.table.take(table.values[:, 0].argsort()).equals(rows.drop_columns("x"))


def test_only_adjacent_directories_are_partition_keys(read_input, write_files):
    root = write_files({"seed=1/t/y=2026/m=05/a.csv": "x\n1\n"})
    assert read_input(root / "seed=1/t/y=2026/m=05/a.csv").passthrough_values == {"y": [2026], "m": ["05"]}


def test_stored_partition_key_passes_through_once_unless_values_differ(read_input, write_files):
    root = write_files({"n=1/x=0/a.csv": "N,x\n1,5\n", "n=2/x=0/a.csv": "N,x\n2,6\n"})
    assert (read_input(root).passthrough_values, read_input(root).columns) == ({"N": ["1", "2"]}, ["x"])


@pytest.mark.parametrize("streamed", [False, True])
def test_options_and_models_can_select_partition_keys(read_input, write_files, streamed):
    root = write_files({"n=1/w=2/c=a/f": "5,7\n", "n=3/w=4/c=b/f": "6,8\n"})
    table = read_input(root, columns=["n", "x1"], weight="w", keep=["c"], streamed=streamed)
    assert (table.values.tolist(), table.weights.tolist(), table.passthrough_values) == (
        [[1, 7], [3, 8]],
        [2, 4],
        {"c": ["a", "b"]},
    )
    assert read_input(root, expected_columns=["p", "n", "q"]).values.tolist() == [[5, 1, 7], [6, 3, 8]]
    with pytest.raises(UserError, match="key 'c': 'a'"):
        read_input(root, columns=["c", "x1"])


@pytest.mark.parametrize("streamed", [False, True])
def test_column_absent_from_one_file_has_missing_values(read_input, write_files, streamed):
    root = write_files({"a.csv": "x,z\n1,2\n", "b.jsonl": '{"x": 3, "v": [4, 5], "z": 6}'})
    with pytest.raises(UserError, match=r"a\.csv.*column 'v\[0\]'.*--missing mean"):
        read_input(root, columns=["x", "z", "v"])
    values = read_input(root, columns=["x", "z", "v"], missing="mean", streamed=streamed).values
    np.testing.assert_array_equal(values, [[1, 2, np.nan, np.nan], [3, 6, 4, 5]])


@pytest.mark.parametrize("other_content", ["x,Y\n1,2\n", "p,q\n1,2\n", "1,2,3\n"])
def test_rejects_file_with_incompatible_columns(read_input, write_files, other_content):
    with pytest.raises(UserError, match=r"\.csv has no column '\w+'.*--columns"):
        read_input(write_files({"a.csv": "x,y\n1,2\n", "b.csv": other_content}), missing="mean")
