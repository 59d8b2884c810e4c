import gzip

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from mrkmeans.core.kernels.points import to_dense
from mrkmeans.errors import UserError
from mrkmeans.formats.readers.inference import infer_schema
from mrkmeans.formats.readers.splits import read_all_rows
from mrkmeans.formats.schema.schema import SparseColumnName
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.local import find_local_files

SPLIT_OPTIONS = [{}, {"split_bytes": 90}, {"split_bytes": 70, "streamed": True}]


@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize("query_ids", [None, np.arange(60)])
def test_scikit_learn_output_round_trips_as_dense_rows(
    read_input, write_file, tmp_path, small_chunks, zero_based, query_ids
):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(60, 7)).round(3) * (rng.random((60, 7)) < 0.4)
    rows[:-1, [0, -1]], rows[-1] = 0, 1  # the first and last index occur only after the sample
    path = tmp_path / "a.txt"
    dump_svmlight_file(rows, np.arange(60) % 3, str(path), zero_based=zero_based, comment="a 99:1", query_id=query_ids)
    for input_path, split_options in [
        *((path, split_options) for split_options in SPLIT_OPTIONS),
        (write_file(gzip.compress(path.read_bytes())), {}),
    ]:
        table = read_input(input_path, **split_options)
        assert table.values.tolist() == rows.tolist()
        assert table.passthrough_values["label"] == list("012" * 20)
        assert list(table.passthrough_values) == ["label"] + ["qid"] * (query_ids is not None)


def test_width_is_inferred_from_all_files_and_the_model(read_input, write_file):
    narrow_path = write_file("+1 1:2.5\n", "a")
    wide_path = write_file("-1 3:4 2:1\n", "b")
    zero_based_path = write_file("1 0:7 2:1\n", "c")
    table = read_input(narrow_path, wide_path)
    assert (table.values.tolist(), table.passthrough_values) == ([[2.5, 0, 0], [0, 1, 4]], {"label": ["+1", "-1"]})
    assert read_input(narrow_path, expected_columns=table.columns).values.tolist() == [[2.5, 0, 0]]
    assert read_input(narrow_path, expected_columns=read_input(zero_based_path).columns).values.tolist() == [
        [0, 2.5, 0]
    ]
    assert read_input(wide_path, expected_columns=["features[0]", "features[1]"]).passthrough_values["features"] == [
        "3:4 2:1"
    ]
    assert read_input(narrow_path, weight="label").weights.tolist() == [1]


@pytest.mark.parametrize("line", ["1 2:", "1 2", "1 2:x", "1 2:1 2:3", "1 -2:1", "1 2:1:3", "1 1:nan"])
def test_error_names_first_malformed_line(read_input, write_file, small_chunks, line):
    for split_options in SPLIT_OPTIONS:
        with pytest.raises(UserError, match=r"line 41\b"):
            read_input(write_file("0 1:1.5 2:2\n" * 40 + line + "\n1 x\n"), **split_options)


def test_rejects_index_over_column_limit(read_input, write_file, small_chunks):
    with pytest.raises(UserError, match="16,777,216"):
        read_input(write_file("0 1:1.5\n" * 40 + "1 900000000:1\n"))


def test_very_sparse_rows_are_densified_in_small_batches(read_input, write_file, monkeypatch):
    monkeypatch.setattr("mrkmeans.formats.readers.libsvm.MAX_DENSE_BATCH_BYTES", 80_000)
    table = read_input(write_file("0 1000:1.5\n" * 35))
    assert [len(batch.values) for batch in table.batches] == [10, 10, 10, 5]
    assert not table.schema.sources[0].reader.is_line_splittable()


def test_tabs_and_comments_may_follow_a_pair(read_input, write_file):
    assert read_input(write_file("1 1:2.5 \t 2:3 # a 9:1\n")).values.tolist() == [[2.5, 3]]


def test_time_of_day_is_not_detected_as_a_pair(read_input, write_file):
    assert read_input(write_file("1.5 12:30\n2.5 13:45\n")).values.tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize("expected", [("x0", "x1", "x2"), SparseColumnName.from_name("x", 3)])
def test_model_with_unnamed_columns_requires_unambiguous_first_index(read_input, write_file, expected):
    with pytest.raises(UserError, match=r"could count from 0 or from 1.* 0:0 .* 3:0\."):
        read_input(write_file("1 1:5 2:7\n"), expected_columns=expected)
    for line, row in ("1 0:0 1:5 2:7\n", [0, 5, 7]), ("1 1:5 2:7 3:0\n", [5, 7, 0]):
        schema = infer_schema(find_local_files([write_file(line)]), ReadOptions(), expected)
        assert to_dense(read_all_rows(schema).values).tolist() == [row]


@pytest.mark.parametrize("expected", [("features[0]", "features[1]"), SparseColumnName.from_name("features", 2000)])
def test_one_based_model_rejects_file_with_index_0(read_input, write_file, expected):
    with pytest.raises(UserError, match="second has the index 0, but the model's indices count from 1"):
        read_input(write_file("1 1:5\n", "first"), write_file("1 0:2 1:5\n", "second"), expected_columns=expected)
