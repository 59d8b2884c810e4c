import dataclasses
import io
import json

import numpy as np
import pytest

from mrkmeans.errors import UserError
from mrkmeans.formats.readers.inference import infer_schema, read_schema_sample
from mrkmeans.formats.readers.splits import read_all_rows
from mrkmeans.formats.wire.records import RecordCodec
from mrkmeans.options.read import ReadOptions, parse_names
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.local import find_local_files

CSV_TEXT = "id,name,a,b,w\n1,Ann,1,2,1\n2,Bo,3,4,0.5\n"


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("x", "0 1 10 11", None),
        ("x", "1 2 3 4", None),
        ("paid", "1 2 3 4", None),
        ("hour", "01 02 08 09", None),
        ("index", "3 1 2 2", None),
        ("distance", "1 2 3 4", None),
        ("days_to_date", "1 20 3 4", None),
        ("x", "1e20 2e20 3e20 4e20", None),
        ("x", "007" + " 5 12" * 20, None),
        ("customerID", "1 2 3 4", "id"),
        ("order_id", "4 1.0 3 3", "id"),
        ("code", "007 12 345 6", "id"),
        ("n", "9007199254740993 1 2 3", "id"),
        ("n", '007 9007199254740993 "Doe,J"', "id"),
        ("", "0 1 2 3", "index"),
        ("Unnamed: 0", "5 1 2 3", "index"),
        ("when", "2024-01-31 31.01.2024 1/31/2024", "date"),
        ("order date", "20240131 20240201", "date"),
        ("created_at", "45306 45325", "date"),
        ("day", "46082 46090 46082", "date"),
        ("day", "12000 90000 12000", None),
        ("timestamp", "1706659200.25 1706659260.5", "date"),
        ("joined", "25000 45325", "date"),
        ("last_modified", "240131 240201", "date"),
        ("account_created", "45306.52431 45325", "date"),
        ("details_updated", "45000 45300 45010", "date"),
        ("address_details_modified", "45000 45300", "date"),
        ("orders_created", "1706659200000 1706659260000", "date"),
        ("valid_to_date", "45306 45325", "date"),
        ("paid_to_date", "20240131 20240201", "date"),
        ("ship_by_date", "45306 45325", "date"),
        ("spend_to_date", "15000.5 90000.25", None),
        ("SalesYearToDate", "45306 45325", None),
        ("jobs_created", "45306 45325", None),
        ("value_created", "15000 45325", None),
        ("value_created", "35000.5 41000.25 38000", None),
        ("sales_by_date", "35000.1 41000.99", None),
        ("rows_updated", "12000 45300 90000", None),
        ("balance_at_due_date", "15000.5 90000.25", None),
        ("seconds_since_created", "45306 45325", None),
        ("salary", "45306 45325", None),
        ("size", "S M 12 XL", "text"),
        ("period", "2024_01 2024_02", "text"),
        ("note", "NA NA", "empty"),
    ],
)
def test_infers_passthrough_reason_and_preserves_original_text(read_input, write_file, name, values, reason):
    table = read_input(write_file(f"{name},y\n" + "".join(f"{value},0.5\n" for value in values.split())))
    assert list(table.passthrough_reasons.values()) == ([reason] if reason else [])
    assert list(table.passthrough_values.values()) == ([values.replace('"', "").split()] if reason else [])


def test_label_columns_of_previous_output_are_not_clustered(read_input, write_file):
    table = read_input(write_file("row,x,cluster,distance\n0,5,1,0.5\n1,7,0,0.25\n"))
    assert table.passthrough_reasons == {"row": "index", "cluster": "label", "distance": "label"}


@pytest.mark.parametrize(
    ("options", "columns", "reasons"),
    [
        ({}, "a b w", {"id": "id", "name": "text"}),
        ({"keep": ["b"]}, "a w", {"id": "id", "name": "text", "b": "asked"}),
        ({"columns": ["b", "id"]}, "b id", {"name": "text", "a": "unlisted", "w": "unlisted"}),
        ({"columns": ["a"], "keep": ["name", "a"]}, "a", {"name": "asked", "a": "asked"}),
        ({"columns": "a,b", "keep": []}, "a b", {}),
        ({"weight": "w"}, "a b", {"id": "id", "name": "text"}),
    ],
)
def test_options_select_columns(read_input, write_file, options, columns, reasons):
    table = read_input(write_file(CSV_TEXT), **options)
    assert (table.columns, table.passthrough_reasons, list(table.passthrough_values)) == (
        columns.split(),
        reasons,
        list(reasons),
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["Name"]}, r"--columns: .*'Name'.*'name'\?"),
        ({"keep": ["z"]}, "--keep: "),
        ({"weight": "z"}, "--weight: "),
        ({"columns": ["name"]}, "line 2, column 'name'"),
        ({"missing": "drop"}, "--missing.*skip"),
        ({"delimiter": "::"}, "--delimiter"),
        ({"encoding": "klingon"}, "--encoding"),
    ],
)
def test_invalid_option_error_names_flag_or_column(read_input, write_file, options, message):
    with pytest.raises(UserError, match=message):
        read_input(write_file(CSV_TEXT), **options)


def test_quoted_names_may_contain_commas():
    assert parse_names('a, "b, c",d e') == ["a", "b, c", "d e"]


def test_weights_are_separate_from_values_and_non_negative(read_input, write_file):
    assert read_input(write_file(CSV_TEXT), weight="w").weights.tolist() == [1, 0.5]
    with pytest.raises(UserError, match=r"line 3, column 'w': .*negative"):
        read_input(write_file(CSV_TEXT.replace("0.5", "-1")), weight="w", missing="skip")


def test_files_are_merged_by_column_name(read_input, write_file):
    contents = ["t,x,y\na,1,2\n", "y;x\n4;3\n", "t,x,y\n", '{"y": 6, "t": "c", "x": 5}', "d,7,8\n"]
    table = read_input(*(write_file(content, f"{i}.txt") for i, content in enumerate(contents)))
    assert table.values.tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]]
    assert table.passthrough_values == {"t": ["a", None, "c", "d"]}


def test_rejects_feature_absent_from_one_file(read_input, write_file):
    with pytest.raises(UserError, match=r"a\.csv has no column 'y'.*--columns"):
        read_input(write_file("x\n1\n", "a.csv"), write_file("x,y\n1,2\n", "b.csv"))


@pytest.mark.parametrize(
    ("content", "expected", "options", "expected_passthrough"),
    [
        ("b,z,a\n2,9,1\n", ["a", "b"], {}, ["z"]),
        ("a,id\n1,2\n", ["a", "id"], {"keep": ["absent"], "weight": "absent"}, []),
        ("1,2\n", ["a", "b"], {}, []),
        ("t,1,2\n", ["x0", "x1"], {}, ["x0"]),
        ("a,b\n1,2\n", ["x0", "x1"], {}, []),
        ("1,9,2\n", ["x0", "x2"], {}, ["x1"]),
        ("2,1\n", ["x1", "x0"], {}, []),
        ("1,2,9\n", ["x0", "x1"], {"keep": ["x2"]}, ["x2"]),
    ],
)
def test_model_columns_match_by_name_then_by_position(
    read_input, write_file, content, expected, options, expected_passthrough
):
    table = read_input(write_file(content), expected_columns=expected, **options)
    assert (table.columns, table.values.tolist(), list(table.passthrough_values)) == (
        expected,
        [[1, 2]],
        expected_passthrough,
    )


@pytest.mark.parametrize(
    ("content", "expected", "message"),
    [("a,c\n1,2\n", ["a", "b"], "no column 'b'"), ("1,2,3\n", ["x0", "x1"], "3 numeric columns")],
)
def test_rejects_table_without_model_columns(read_input, write_file, content, expected, message):
    with pytest.raises(UserError, match=message):
        read_input(write_file(content), expected_columns=expected)


def test_schema_is_json_serializable_and_has_sample_medians(read_input, write_file):
    schema = read_input(write_file("x,y\n1,\n2,NaN\n90,\n"), missing="mean").schema
    assert schema.sample_medians == (2, 0)
    json.dumps(dataclasses.asdict(schema), allow_nan=False)


def test_schema_sample_reads_bounded_prefix_of_remote_file():
    class CountingStream(io.BytesIO):
        bytes_read = 0

        def read(self, size=-1):
            data = super().read(size)
            CountingStream.bytes_read += len(data)
            return data

    content = b"x,y\n" + b"1.5,2.5\n" * 500_000
    read_schema_sample(
        InputFile("hdfs:///t.csv", len(content), ""), ReadOptions(), lambda _: CountingStream(content), True
    )
    assert 0 < CountingStream.bytes_read < 300_000


def test_read_all_rows_returns_one_batch_or_raises(write_file):
    batch = read_all_rows(infer_schema(find_local_files([write_file(CSV_TEXT)]), ReadOptions(weight="w")))
    np.testing.assert_array_equal(batch.values, [[1, 2], [3, 4]])
    assert batch.weights.tolist() == [1, 0.5]
    with pytest.raises(UserError, match="line 3"):
        read_all_rows(infer_schema(find_local_files([write_file("x\n1\nNaN\n")]), ReadOptions()))


@pytest.mark.parametrize("name", ["label", "_c0", "price"])
def test_integers_next_to_list_column_pass_through(read_input, write_file, name):
    path = write_file(json.dumps({name: 7, "v": [1, 2]}))
    assert read_input(path).passthrough_reasons == {name: "beside a vector"}
    assert read_input(path, expected_columns=[name, "v[0]", "v[1]"]).values.tolist() == [[7, 1, 2]]
    assert read_input(path, keep=["v"]).columns == [name]


def test_serialized_schema_stores_shared_column_names_once(read_input, write_file):
    text = ",".join(f"column_{i}" for i in range(50)) + "\n" + ",".join(["0.5"] * 50)
    paths = [write_file(text, f"{i}.csv") for i in range(20)]
    schema = read_input(*paths).schema
    serialized_data = RecordCodec().dumps(schema)
    assert serialized_data.count(b"column_49") == RecordCodec().dumps(read_input(paths[0]).schema).count(b"column_49")
    assert list(RecordCodec().loads(serialized_data).sources) == list(schema.sources)
    assert [source.file.path for source in schema.sources] == list(map(str, paths))


def test_selects_numeric_column_that_is_empty_in_first_files(read_input, write_file):
    paths = [write_file("x,y\n0.5,\n", f"{i}.csv") for i in range(20)]
    assert read_input(*paths, write_file("x,y\n0.5,1.5\n"), missing="mean").columns == ["x", "y"]
