"""Tests of ambiguous input, from which a naive parser would read incorrect rows or values."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from mrkmeans import KMeans
from mrkmeans.errors import UserError
from mrkmeans.formats.readers.inference import read_schema_sample
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.local import LOCAL_STORAGE, find_local_files


@pytest.mark.parametrize("delimiter", [";", "\t", ",", "|"])
def test_ambiguous_decimal_point_requires_an_option(read_input, write_file, delimiter):
    path = write_file("town,people\na,850\nb,65.000\nc,1.234\n".replace(",", delimiter))
    with pytest.raises(UserError, match=r"line 3.*--thousands"):
        read_input(path)
    assert read_input(path, thousands=".").values[:, 0].tolist() == [850, 65000, 1234]
    assert read_input(path, decimal=".").values[:, 0].tolist() == [850, 65, 1.234]


@pytest.mark.parametrize("text", ["a;b\n850;0.5\n65.125;1\n", "a,b\n1.250,2.000\n3.125,4.500\n", "a,b\n7,1\n1.234,2\n"])
def test_point_is_decimal_if_other_values_disambiguate_it(read_input, write_file, text):
    assert read_input(write_file(text)).values.max() < 1000


def build_csv_with_totals_row(row_count, label):
    values = np.random.default_rng(row_count).gamma(2, 50, (row_count, 3)).round(2)
    rows = [*(("a", *row) for row in values), (label, *values.sum(axis=0).round(2))]
    return "region,x,y,z\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("row_count", "label", "name"), [(12, "Summe", "b.csv"), (30_000, "Total", "b.csv"), (50, "", "b.gz")]
)
def test_last_row_that_sums_the_others_is_rejected_in_any_file(run_cli, write_file, row_count, label, name):
    text = build_csv_with_totals_row(row_count, label).encode()
    paths = [
        write_file("region,x,y,z\na,1.5,2,3\n", "a.csv"),
        write_file(gzip.compress(text) if name == "b.gz" else text, name),
    ]
    message = run_cli("fit", *paths, "-k", 2, "--splits", 3, status=2).stderr
    assert name in message and "--last-row" in message
    assert len(run_cli("fit", *paths, "-k", 2, "--last-row", "data").labels) == row_count + 2
    with pytest.raises(UserError, match="--last-row"):
        KMeans(2).fit(str(paths[1]))


def test_outlier_or_coincidental_sum_in_the_last_row_is_data(run_cli, write_table):
    rng = np.random.default_rng(0)
    paths = [write_table(rng.poisson(1, (5, 2))) for _ in range(300)]
    paths.append(write_table([*rng.uniform(1, 2, (50, 2)), [500, 500]]))
    assert len(run_cli("fit", *paths, "-k", 2).labels) == 1551


def test_rejects_json_key_after_the_sample_unless_columns_are_listed(read_input, write_file):
    rows = [{"x": index / 7} for index in range(1200)] + [{"x": 1.5, "late": 2.5}]
    path = write_file("\n".join(map(json.dumps, rows)), "a.jsonl")
    with pytest.raises(UserError, match="line 1201, column 'late'"):
        read_input(path)
    assert len(read_input(path, columns=["x"]).values) == len(rows)
    with pytest.raises(UserError, match="column 'late'"):
        read_input(write_file('{"x": 1.5, "late": 0.5}', "b.jsonl"), path, columns=["x", "late"], missing="skip")


@pytest.mark.parametrize("title", ["", '"Source","Survey",\n\n"Updated","2026-01-01",\n\n'])
def test_detects_header_of_years(read_input, write_file, title):
    text = '"Country","2019","2020","2021","2022",\n' + '"A","","1.5","2.5","3",\n"B","","4","5.5","6",\n' * 3
    assert read_input(write_file(title + text)).columns == ["2020", "2021", "2022"]


def test_booleans_in_text_are_numbers_only_in_a_column_of_booleans(read_input, write_file):
    path = write_file("x,flag\n1.5,True\n2.5,FALSE\n3.5, true\n")
    assert read_input(path, columns=["x", "flag"]).values[:, 1].tolist() == [1, 0, 1]
    with pytest.raises(UserError, match="line 4, column 'x': 'True'"):
        read_input(write_file("x\n1\n2\nTrue\n"))


def test_escaped_delimiter_names_the_escape_option(read_input, write_file):
    with pytest.raises(UserError, match="--escape"):
        read_input(write_file("a\x011.5\nb\x012.5\nc\\\x01d\x013.5\n"))


@pytest.mark.parametrize("missing_vector", [None, []])
@pytest.mark.parametrize("file_format", ["parquet", "orc", "jsonl", "two files"])
def test_null_and_empty_vectors_are_missing_even_throughout_the_sample(
    read_input, write_file, tmp_path, file_format, missing_vector
):
    vectors = [missing_vector] * 1500 + [[0.5, 1.5, 2.5, 3.5]] * 2 + [missing_vector]
    table, paths = pa.table({"v": vectors, "count": [3, 4, 5] * 501}), [tmp_path / "a", tmp_path / "b"]
    if file_format == "jsonl":
        write_file("\n".join(map(json.dumps, table.to_pylist())), "a")
    elif file_format == "two files":
        pq.write_table(table[:1500], paths[0])
        pq.write_table(table[1500:], paths[1])
    else:
        (pq if file_format == "parquet" else orc).write_table(table, paths[0])
    values = read_input(*paths[: 1 + (file_format == "two files")], missing="skip").values
    assert values.shape == (1503, 4) and np.flatnonzero(~np.isnan(values[:, 0])).tolist() == [1500, 1501]


def test_union_column_becomes_text_in_parquet_labels(run_cli, tmp_path):
    union = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([7, 8]), pa.array(["a", "b"])])
    orc.write_table(pa.table({"x": [0.5, 1.5], "u": union}), tmp_path / "a.orc")
    result = run_cli("fit", tmp_path / "a.orc", "-k", 1, "--labels", "parquet")
    assert pq.read_table(result.directory / "labels.parquet")["u"].to_pylist() == ["7", "b"]


@pytest.mark.parametrize("name", ["a.csv", "a.npy", "a.npz", "a.parquet", "a.avro", "a.fbin"])
def test_rejects_file_emptied_after_listing(write_file, name):
    (file,) = find_local_files([path := write_file("1,2\n" * 50, name)])
    path.write_bytes(b"")
    with pytest.raises(UserError, match="changed"):
        read_schema_sample(file, ReadOptions(), LOCAL_STORAGE.open, True)


def test_rejects_totals_in_first_row_of_typed_file_with_non_additive_columns(run_cli, tmp_path):
    values = np.random.default_rng(0).uniform(1, 9, (4, 30))
    values[:2, 0] = values[:2, 1:].sum(axis=1)
    pq.write_table(pa.table(dict(zip("abcd", values))), tmp_path / "a.parquet")
    assert "--last-row" in run_cli("fit", tmp_path / "a.parquet", "-k", 2, status=2).stderr


@pytest.mark.parametrize(
    "text",
    ["a,b\n850,4.5\n65.000,3.5\n", "a,b\n" + "850,4\n" * 1500 + "65.000,3\n"],
    ids=["with decimal column", "after the sample"],
)
def test_detects_ambiguous_point_per_column_and_in_any_row(read_input, write_file, text):
    with pytest.raises(UserError, match="--thousands"):
        read_input(write_file(text))
    assert read_input(write_file(text), decimal=".").values[-1, 0] == 65


@pytest.mark.parametrize("first_nonempty_row", [5, 1200])
def test_mostly_empty_list_of_integers_passes_through(read_input, write_file, tmp_path, first_nonempty_row):
    rows = [{"x": index / 7, "errors": [404] * (index == first_nonempty_row)} for index in range(1500)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path in write_file("\n".join(map(json.dumps, rows)), "a.jsonl"), tmp_path / "a.parquet":
        assert read_input(path).columns == ["x"]
