"""A column with an empty name is named `Unnamed: i` in every format."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrkmeans.errors import UserError

FILE_FORMATS = ["jsonl", "parquet", "csv"]


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return path


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_clusters_unnamed_list_column(read_input, tmp_path, file_format):
    path = write_rows(tmp_path / f"a.{file_format}", [{"": [1.5, 2.5], "x": 1.5}, {"": [3.5, 4.5], "x": 0.5}])
    # Header detection treats a CSV line that does not name a vector column as a title, so --header is explicit.
    table = read_input(path, columns=["Unnamed: 0", "x"], header="yes")
    assert table.columns == ["Unnamed: 0[0]", "Unnamed: 0[1]", "x"]
    assert table.values.tolist() == [[1.5, 2.5, 1.5], [3.5, 4.5, 0.5]]


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_rejects_unnamed_short_list_with_float_column_as_ambiguous(read_input, tmp_path, file_format):
    path = write_rows(tmp_path / f"a.{file_format}", [{"": [1.5, 2.5], "x": 1.5}] * 2)
    with pytest.raises(UserError, match=r"column 'x'.*'Unnamed: 0'.*--columns"):
        read_input(path, header="yes")


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_clusters_unnamed_scalar_column(read_input, tmp_path, file_format):
    table = read_input(write_rows(tmp_path / f"a.{file_format}", [{"x": 1.5, "": 2.5}, {"x": 3.5, "": 4.5}]))
    assert (table.columns, table.values.tolist()) == (["x", "Unnamed: 1"], [[1.5, 2.5], [3.5, 4.5]])


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_passes_through_unnamed_first_column_as_index(read_input, tmp_path, file_format):
    table = read_input(write_rows(tmp_path / f"a.{file_format}", [{"": 0, "x": 1.5}, {"": 1, "x": 3.5}]))
    assert (table.columns, table.passthrough_reasons) == (["x"], {"Unnamed: 0": "index"})
    assert list(map(int, table.passthrough_values["Unnamed: 0"])) == [0, 1]


def test_json_module_fallback_reads_empty_key(read_input, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"": [1.5, 2.5]}\n\n{"": [3.5, 4.5]}\n')  # the empty line selects the json module
    assert read_input(path).values.tolist() == [[1.5, 2.5], [3.5, 4.5]]
    path.write_text('{"": [1.5, 2.5]}\n{"": [3.5, 4.5]}\n{"": [5.5]}\n')
    with pytest.raises(UserError, match="line 3, column 'Unnamed: 0'"):
        read_input(path)
