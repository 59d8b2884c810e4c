import csv
import datetime
import io

import numpy as np
import pyarrow as pa
import pytest

from mrkmeans.formats.arrow import deserialize_table, serialize_table
from mrkmeans.formats.results.tables import build_labels_table, format_csv_line, format_csv_rows


def round_trip_through_csv(passthrough_columns):
    passthrough_table = pa.table(passthrough_columns)
    row_count = len(passthrough_table)
    table = build_labels_table(0, passthrough_table, np.zeros(row_count, int), np.ones(row_count), {})
    data, escaped_count = format_csv_rows(table)
    return [row[1:-2] for row in csv.reader(io.StringIO(bytes(data).decode(), newline=""))], escaped_count


def test_labels_have_row_indices_and_skipped_row_has_no_distance():
    table = build_labels_table(7, None, np.array([1, -1]), np.array([0.5, np.nan]), {"p0": np.array([0.25, 1])})
    assert format_csv_line(table.column_names) == b"row,cluster,distance,p0\n"
    assert bytes(format_csv_rows(table)[0]) == b"7,1,0.5,0.25\n8,-1,,1\n"


def test_renames_conflicting_passthrough_columns():
    passthrough_table = pa.table({"row": [1], "input_row": [2], "cluster": [3]})
    names = build_labels_table(0, passthrough_table, np.zeros(1, int), np.zeros(1), {}).column_names
    assert names == ["row", "input_input_row", "input_row", "input_cluster", "cluster", "distance"]


def test_strings_are_preserved_and_minimally_quoted():
    table = pa.table({"t": ["skipped", "007", "Doe, J", 'a"b', "c\nd", None, "-5", "@x"], "n": range(8)})
    assert bytes(format_csv_rows(table[1:])[0]) == b'007,1\n"Doe, J",2\n"a""b",3\n"c\nd",4\n,5\n-5,6\n@x,7\n'
    assert bytes(format_csv_rows(table[1:2])[0]) == b"007,1\n"
    assert bytes(format_csv_rows(table[:0])[0]) == b""


def test_formulas_are_escaped_and_counted():
    formulas = ["=1+1", "+SUM(A1,B1)", "-2|cmd", "@a\n!b"]
    non_formulas = ["-5", "+44 20", "a=(b)"]
    expected_fields = ["'" + formula for formula in formulas] + non_formulas
    assert round_trip_through_csv({"t": formulas + non_formulas}) == ([[field] for field in expected_fields], 4)
    assert format_csv_line(["=A1", "b,c"]) == b'\'=A1,"b,c"\n'


@pytest.mark.parametrize(
    ("column", "expected_text"),
    [
        (pa.array([b"\xff\x00"]), "ff00"),
        (pa.array([[1, 2]]), "[1, 2]"),
        (pa.array([{"a": b"\x01"}]), '{"a": "01"}'),
        (pa.array(["a,b"]).dictionary_encode(), "a,b"),
        (pa.array(["é"], pa.large_string()), "é"),
        (pa.array([datetime.date(2024, 1, 31)]), "2024-01-31"),
        (pa.array(np.array([0.5], "f2")), "0.5"),
        (pa.array([2**63 - 1]), "9223372036854775807"),
        (pa.nulls(1), ""),
    ],
)
def test_every_arrow_type_serializes_and_formats_as_csv(column, expected_text):
    table = pa.table({"c": column})
    assert deserialize_table(serialize_table(table)).equals(table)
    assert round_trip_through_csv(table) == ([[expected_text]], 0)
