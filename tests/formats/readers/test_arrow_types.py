"""Structs, Spark vectors, timestamps and durations in typed files."""

import datetime
import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrkmeans.errors import UserError
from mrkmeans.formats.arrow import to_string_array
from mrkmeans.formats.readers.batch import CHUNK_BYTES
from mrkmeans.formats.readers.data_frames import read_data_frame
from mrkmeans.formats.results.label_files import cast_to_portable_types
from mrkmeans.options.read import ReadOptions

STRUCTS = [{"x": 1.5, "in": {"tag": "a", "y": 2.5}}, None, {"x": 3.5, "in": None}]
SPARK_VECTOR_TYPE = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
TIMESTAMPS = [datetime.datetime(9999, 12, 31, 0, 0, 0, 123456), None, datetime.datetime(1500, 1, 1, 1)]
UTC_TIMESTAMPS = [timestamp and timestamp.replace(tzinfo=datetime.UTC) for timestamp in TIMESTAMPS]
X_VALUES = [0.5, 1.5, 0.25]


def test_each_struct_field_is_a_column(read_input, write_typed_table):
    path = write_typed_table({"st": STRUCTS, "z": [7.5, 8.5, 9.5]})
    table = read_input(path, missing="skip")
    assert (table.columns, table.passthrough_values) == (["st.x", "st.in.y", "z"], {"st.in.tag": ["a", None, None]})
    np.testing.assert_array_equal(table.values, [[1.5, 2.5, 7.5], [np.nan, np.nan, 8.5], [3.5, np.nan, 9.5]])
    assert read_input(path, columns=["z"], keep=["st.x"]).passthrough_values == {"st.x": [1.5, None, 3.5]}


def test_struct_name_selects_all_its_fields(read_input, write_typed_table):
    path = write_typed_table({"st": [{"x": 1.5, "y": 2.5}] * 2, "z": [7.5, 8.5]})
    assert read_input(path, keep=["st"]).passthrough_values == {"st.x": [1.5, 1.5], "st.y": [2.5, 2.5]}
    assert read_input(path, columns=["st"]).columns == ["st.x", "st.y"]


@pytest.mark.parametrize("name", ["embedding", "position"])
def test_scalar_columns_pass_through_if_table_has_a_vector(read_input, write_typed_table, name):
    path = write_typed_table({"tokens": [174, 50], name: [[1.5, 2.5], [0.5, 3.5]]})
    assert read_input(path).passthrough_reasons == {"tokens": "beside a vector"}
    assert read_input(path, expected_columns=["tokens", f"{name}[0]"]).values.tolist() == [[174, 1.5], [50, 0.5]]


def test_data_frame_structs_are_flattened():
    schema, batch = read_data_frame(pa.table({"st": STRUCTS[:1]}), ReadOptions())
    assert (schema.columns, batch.values.tolist()) == (("st.x", "st.in.y"), [[1.5, 2.5]])


def test_string_column_is_text_unless_selected(read_input, write_typed_table):
    path = write_typed_table({"state": ["05", "12", "05"], "x": [1.5, 2.5, 0.5]})
    assert read_input(path).passthrough_values == {"state": ["05", "12", "05"]}
    assert read_input(path, columns=["state"]).values.tolist() == [[5], [12], [5]]
    assert read_input(path, expected_columns=["state"]).values.tolist() == [[5], [12], [5]]


def test_numeric_strings_in_data_frame_are_numbers():
    assert read_data_frame(pa.table({"x": ["1.5", "2"]}), ReadOptions())[1].values.tolist() == [[1.5], [2]]


def make_sparse_vector(size, indices, values):
    return {"type": 0, "size": size, "indices": indices, "values": values}


@pytest.mark.parametrize("sparse_fraction", [0, 0.5, 1])
def test_dense_and_sparse_vectors_give_the_rows_of_their_matrix(read_input, write_typed_table, sparse_fraction):
    rng = np.random.default_rng(0)
    matrix = rng.random((1500, 5)) * (rng.random((1500, 5)) < 0.4)
    vectors = [
        make_sparse_vector(5, np.flatnonzero(row), row[row != 0])
        if rng.random() < sparse_fraction
        else {"type": 1, "values": row}
        for row in matrix
    ]
    if sparse_fraction:
        vectors[7], matrix[7] = None, np.nan
    table = read_input(
        write_typed_table({"label": np.arange(1500) % 2.0, "features": pa.array(vectors, SPARK_VECTOR_TYPE)}),
        missing="skip",
    )
    assert list(table.passthrough_values) == ["label"]
    np.testing.assert_array_equal(table.values, matrix)


@pytest.mark.parametrize(
    "invalid_vector",
    [
        make_sparse_vector(3, [3], [1]),
        make_sparse_vector(3, [-1], [1]),
        make_sparse_vector(3, [1, 1], [1, 2]),
        make_sparse_vector(3, [0, 1], [1]),
        make_sparse_vector(4, [0], [1]),
        {"type": 2, "values": [1, 2, 3]},
        {"type": 1, "values": [1, 2]},
    ],
)
def test_error_names_row_of_invalid_vector(read_input, write_typed_table, invalid_vector):
    with pytest.raises(UserError, match=r"row 3 \(from 0\), column 'v'"):
        read_input(
            write_typed_table(
                {"v": pa.array([make_sparse_vector(3, [0], [1])] * 3 + [invalid_vector], SPARK_VECTOR_TYPE)}
            )
        )


def test_wide_vectors_are_densified_in_chunks(read_input, write_typed_table):
    path = write_typed_table(
        {"v": pa.array([make_sparse_vector(20_000, [i], [1]) for i in range(120)], SPARK_VECTOR_TYPE)}
    )
    table = read_input(path, columns=["v[:]"])
    assert table.values.argmax(axis=1).tolist() == list(range(120))
    assert max(batch.values.nbytes for batch in table.batches) <= 2 * CHUNK_BYTES


def test_rejects_vector_over_column_limit_unless_it_is_excluded(read_input, write_typed_table):
    path = write_typed_table(
        {"v": pa.array([make_sparse_vector(2**30, [5], [1])] * 2, SPARK_VECTOR_TYPE), "x": [0.5, 1.5]}
    )
    with pytest.raises(UserError, match="16,777,216"):
        read_input(path)
    assert read_input(path, keep=["v"]).columns == read_input(path, columns=["x"]).columns == ["x"]


def test_rejects_spark_vector_in_json_unless_it_passes_through(read_input, write_file):
    path = write_file('{"x": 0.5, "features": {"type": 1, "values": [1.0, 2.0]}}\n')
    with pytest.raises(UserError, match=r"'features'.*Parquet"):
        read_input(path)
    assert read_input(path, keep=["features"]).columns == ["x"]


def write_int96_parquet(path, columns, metadata=None):
    table = pa.table({"x": X_VALUES, **columns})
    with pq.ParquetWriter(path, table.schema, use_deprecated_int96_timestamps=True, store_schema=False) as writer:
        writer.write_table(table, row_group_size=2)
        writer.add_key_value_metadata(metadata or {})
    return path


def test_int96_preserves_any_year(read_input, tmp_path):
    path = write_int96_parquet(
        tmp_path / "t", {"at": TIMESTAMPS, "st": [{"at": timestamp} for timestamp in TIMESTAMPS]}
    )
    labels, is_truncated = cast_to_portable_types(read_input(path).table, keep_nanoseconds=False)
    assert (labels.to_pydict(), is_truncated) == ({"at": TIMESTAMPS, "st.at": TIMESTAMPS}, False)
    assert read_input(path, columns=["x"], keep=[]).values[:, 0].tolist() == X_VALUES


def test_int96_preserves_nanoseconds(read_input, tmp_path):
    timestamps = pa.array([10**18 + 7, None, -(10**18) - 1], pa.timestamp("ns"))
    table = read_input(write_int96_parquet(tmp_path / "t", {"at": timestamps})).table
    assert cast_to_portable_types(table, keep_nanoseconds=False)[1]
    assert (
        to_string_array(table["at"])
        == timestamps.cast(pa.string())
        == cast_to_portable_types(table, keep_nanoseconds=True)[0]["at"].chunk(0)
    )


def test_spark_logical_types_are_restored(read_input, tmp_path):
    types = {"at": "timestamp", "wait": "interval day to second"}
    spark_schema = {
        "type": "struct",
        "fields": [{"name": name, "type": spark_type} for name, spark_type in types.items()],
    }
    metadata = {"org.apache.spark.sql.parquet.row.metadata": json.dumps(spark_schema)}
    table = read_input(write_int96_parquet(tmp_path / "t", {"at": TIMESTAMPS, "wait": [1_500_000, 0, -1]}, metadata))
    assert (table.passthrough_values, table.values[:, 1].tolist()) == ({"at": UTC_TIMESTAMPS}, [1.5, 0, -1e-6])


def test_orc_preserves_any_year(read_input, tmp_path, monkeypatch):
    pyorc = pytest.importorskip("pyorc")
    types = "struct<at:timestamp,x:double,st:struct<y:double,at:timestamp>>"
    with open(tmp_path / "t", "wb") as file, pyorc.Writer(file, types) as writer:
        writer.writerows((timestamp, x, (-x, timestamp)) for timestamp, x in zip(UTC_TIMESTAMPS, X_VALUES))
    table = read_input(tmp_path / "t")
    assert table.values.tolist() == [[x, -x] for x in X_VALUES]
    assert cast_to_portable_types(table.table, keep_nanoseconds=False)[0].to_pydict() == {
        "at": TIMESTAMPS,
        "st.at": TIMESTAMPS,
    }
    assert table.schema.sources[0].reader.needs_pyorc
    monkeypatch.setitem(sys.modules, "pyorc", None)
    with pytest.raises(UserError, match="pip install pyorc"):
        read_input(tmp_path / "t")


def test_in_range_timestamps_do_not_need_pyorc(read_input, write_typed_table):
    table = read_input(write_typed_table({"at": [datetime.datetime(2024, 1, 1)], "x": [0.5]}))
    assert not getattr(table.schema.sources[0].reader, "needs_pyorc", False)


def test_durations_of_any_unit_are_converted_to_seconds(read_input, tmp_path):
    durations = [datetime.timedelta(days=400, milliseconds=1), None, datetime.timedelta(milliseconds=-1500)]
    paths = [tmp_path / unit for unit in ("ms", "us", "ns")]
    for path in paths:
        pq.write_table(pa.table({"wait": pa.array(durations, pa.duration(path.name)), "x": X_VALUES}), path)
    seconds = read_input(*paths, missing="skip").values[:, 0]
    assert [str(value) for value in seconds] == ["34560000.001", "nan", "-1.5"] * 3
    assert read_input(*paths, keep=["wait"]).passthrough_values == {"wait": ["34560000.001", None, "-1.5"] * 3}
