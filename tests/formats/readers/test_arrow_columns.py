import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrkmeans.errors import UserError
from mrkmeans.formats.readers import parquet
from mrkmeans.formats.readers.data_frames import read_data_frame
from mrkmeans.options.read import ReadOptions


@pytest.fixture
def write_parquet(tmp_path):
    def write_parquet(columns, name="table.parquet"):
        pq.write_table(pa.table(columns), tmp_path / name, row_group_size=7)
        return tmp_path / name

    return write_parquet


@pytest.mark.parametrize("split_bytes", [1, 1 << 30])
@pytest.mark.parametrize("width", [1, 70])
def test_parquet_rows_are_independent_of_split_size(read_input, write_parquet, monkeypatch, split_bytes, width):
    monkeypatch.setattr(parquet, "CHUNK_BYTES", 2000)
    values = np.random.default_rng(0).random((20, width), np.float32)
    table = read_input(write_parquet({f"c.{i}": values[:, i] for i in range(width)}), split_bytes=split_bytes)
    assert table.values.dtype == np.float32
    np.testing.assert_array_equal(table.values, values)


def test_row_group_is_read_in_equal_chunks(read_input, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "CHUNK_BYTES", 8000)
    pq.write_table(pa.table({"x": np.zeros(2003)}), tmp_path / "table.parquet")
    row_counts = [len(batch.values) for batch in read_input(tmp_path / "table.parquet").batches]
    assert sum(row_counts) == 2003
    assert 490 < min(row_counts) <= max(row_counts) <= 1000


@pytest.mark.parametrize("list_type", [pa.list_(pa.float32()), pa.large_list(pa.int8()), pa.list_(pa.float32(), 2)])
def test_list_column_is_read_as_a_vector(read_input, write_parquet, list_type):
    rows = [[i, -i] for i in range(10)]
    path = write_parquet({"emb": pa.array(rows, list_type), "w": range(10)})
    for options in ({"columns": ["emb"]}, {"weight": "w"}):
        table = read_input(path, **options)
        assert (table.columns, table.values.tolist()) == (["emb[0]", "emb[1]"], rows)
        assert table.values.dtype == np.float32
    assert read_input(path, expected_columns=["emb[1]"]).values.tolist() == [[-i] for i in range(10)]


def test_passthrough_parquet_columns_preserve_their_types(read_input, write_parquet):
    passthrough_columns = {
        "n": [2**53 + 1, 5],
        "t": pa.array(["a", None]).dictionary_encode(),
        "at": [datetime.datetime(2024, 1, 1), None],
        "raw": [b"\xff", b""],
        "tags": [["a"], []],
    }
    table = read_input(
        write_parquet(
            {**passthrough_columns, "price": [decimal.Decimal("0.10"), decimal.Decimal("2.30")], "on": [True, False]}
        )
    )
    assert table.values.tolist() == [[0.1, 1], [2.3, 0]]
    assert table.passthrough_values == pa.table(passthrough_columns).to_pydict()
    assert table.table.schema.types[:4] == pa.table(passthrough_columns).schema.types[:4]


def test_passthrough_column_with_different_types_across_files_is_text(read_input, write_parquet, write_file):
    assert read_input(write_parquet({"id": [1], "x": [1.0]}), write_file("id,x\n02,2\n")).passthrough_values == {
        "id": ["1", "02"]
    }


@pytest.mark.parametrize(
    ("invalid_value", "valid_value", "message"),
    [
        (None, 1.0, "column 'x': .*missing"),
        ("1o", "1", "column 'x': '1o'"),
        ([1.0], [1.0, 2.0], "column 'x': expected a list of 2"),
        (None, [1.0, 2.0], r"column 'x\[0\]': .*missing"),
    ],
)
def test_error_names_row_of_invalid_parquet_value(read_input, write_parquet, invalid_value, valid_value, message):
    with pytest.raises(UserError, match=rf"row 9 \(from 0\), {message}"):
        read_input(write_parquet({"x": [valid_value] * 9 + [invalid_value]}), split_bytes=1, columns=["x"])


def test_rejects_corrupt_or_empty_parquet(read_input, write_parquet, write_file):
    path = write_parquet({"x": np.arange(2000.0)})
    content = path.read_bytes()
    page_offset = pq.read_metadata(path).row_group(250).column(0).data_page_offset
    for corrupt_content in (content[:-20], content[:page_offset] + b"\xff" * 30 + content[page_offset + 30 :]):
        with pytest.raises(UserError, match="cannot be read"):
            read_input(write_file(corrupt_content, "broken"))
    with pytest.raises(UserError, match="no rows"):
        read_input(write_parquet({"x": pa.array([], pa.float64())}))


def test_stored_pandas_index_is_a_passthrough_column(read_input, write_parquet):
    frame = pd.DataFrame({"x": [1.0, 2.0]}, index=pd.Index([7, 3], name="key"))
    assert read_input(write_parquet(pa.Table.from_pandas(frame))).passthrough_reasons == {"key": "index"}


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pa.table])
def test_data_frame_column_types_are_inferred_like_parquet(create_frame):
    frame = create_frame({"id": [1, 2], "t": ["a", "b"], "x": [1.5, None], "e": [[1, 2], [3, 4]]})
    schema, batch = read_data_frame(frame, ReadOptions(columns=["x", "e"], missing="mean"))
    assert (schema.columns, batch.passthrough_table.to_pydict()) == (
        ("x", "e[0]", "e[1]"),
        {"id": [1, 2], "t": ["a", "b"]},
    )
    np.testing.assert_array_equal(batch.values, [[1.5, 1, 2], [np.nan, 3, 4]])


def test_rejects_string_in_numeric_data_frame_column():
    with pytest.raises(UserError, match=r"row 1 \(from 0\), column 'x': 'two'"):
        read_data_frame(pd.DataFrame({"x": [1, "two", 3.5]}), ReadOptions())


def test_data_frame_without_column_names_matches_by_position():
    _, batch = read_data_frame(pd.DataFrame([[1, 2]]), ReadOptions(), expected_columns=["a", "b"])
    assert batch.values.tolist() == [[1, 2]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("itemsize", "bits"), [(2, 0x7C01), (4, 0x7F800001), (8, 0x7FF0000000000001)])
@pytest.mark.parametrize("layout", ["columns", "lists", "npy"])
def test_signaling_nan_is_missing_without_warning(read_input, tmp_path, itemsize, bits, layout):
    values = np.ones((4, 2), f"f{itemsize}")
    values.view(f"u{itemsize}")[2] = bits
    path = tmp_path / ("table.npy" if layout == "npy" else "table.parquet")
    if layout == "npy":
        np.save(path, values)
    elif layout == "lists":
        pq.write_table(pa.table({"e": pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), 2)}), path)
    else:
        pq.write_table(pa.table({"index": values[:, 0], "b": values[:, 1], "c": [1.0, 2, 3, 4]}), path)
    with pytest.raises(UserError, match=r"row 2 .*missing"):
        read_input(path)
    doubled_values = read_input(path, missing="skip").values * 2
    assert np.isnan(doubled_values[:, 0]).tolist() == [False, False, True, False]


def test_lone_surrogate_in_data_frame_is_escaped():
    frame = pd.DataFrame(np.array([[1, "a\ud800"]], object), columns=pd.Index(["x\ud800", "t"], object), dtype=object)
    schema, batch = read_data_frame(frame, ReadOptions())
    assert (schema.columns, batch.passthrough_table.to_pydict()) == ((r"x\ud800",), {"t": [r"a\ud800"]})
