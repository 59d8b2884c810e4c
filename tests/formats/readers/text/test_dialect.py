import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrkmeans.errors import UserError

SPLIT_OPTIONS = [{}, {"split_bytes": 5}, {"split_bytes": 7, "streamed": True}]


@pytest.mark.parametrize("delimiter", [None, "\\001", "\\x01", "^A", "\\u0001"])
def test_hive_text_is_unquoted(read_input, write_file, delimiter):
    path = write_file(
        '"open\x01Plan 1 a\x011.5\x011\x022\nshut"\x01Plan 1 b\x01\\N\x013\x02\\N\nc\x01\\N\x012\x01\\N\n'
    )
    for split_options in SPLIT_OPTIONS:
        table = read_input(
            path,
            delimiter=delimiter,
            names=["u", "plan", "x", "v"],
            columns=["x", "v"],
            missing="skip",
            **split_options,
        )
        np.testing.assert_array_equal(table.values, [[1.5, 1, 2], [np.nan, 3, np.nan], [2, np.nan, np.nan]])
        assert (table.columns, table.passthrough_values["u"]) == (["x", "v[0]", "v[1]"], ['"open', 'shut"', "c"])


def test_names_option_replaces_header_and_must_match_column_count(read_input, write_file):
    path = write_file("x,x\n1,2\n")
    with pytest.raises(UserError, match="--names"):
        read_input(path)
    table = read_input(path, names="a,b")
    assert (table.columns, table.values.tolist()) == (["a", "b"], [[1, 2]])
    with pytest.raises(UserError, match=r"2 columns.*--names\D+1"):
        read_input(path, names=["a"])


def test_na_values_are_missing_in_every_format(read_input, write_file, tmp_path):
    with pytest.raises(UserError, match=r"--na='\.'"):
        read_input(write_file("x,y\n1,.\n2,3\n"))
    pq.write_table(pa.table({"x": np.float32([-99.9, 1, 2]), "y": np.float32([5, -99.9, -99.9])}), tmp_path / "a")
    texts = ["x,y\n-99.90,5\n1,lost\n2,lost\n", '{"x": -99.9, "y": 5}\n{"x": 1, "y": "."}\n{"x": 2, "y": "lost"}\n']
    for path in [tmp_path / "a", *(write_file(text, f"{i}.txt") for i, text in enumerate(texts))]:
        table = read_input(path, na=[-99.9, ".", "lost"], missing="skip")
        np.testing.assert_array_equal(table.values, [[np.nan, 5], [1, np.nan], [2, np.nan]])
        with pytest.raises(UserError, match="--missing"):
            read_input(path, na="-99.9,.,lost")


def test_detects_spark_escaped_quotes_and_preserves_path_backslashes(read_input, write_file, small_chunks):
    lines = [r'1,"say \"hi\", ok"', r'2,"5\""', r'3,"a\\\",b"', r'4,"C:\dir\"', r"5,C:\\x", r'6,"a\""b"']
    path = write_file("x,t\n" + "0,a\n" * 40 + "\n".join(lines))
    for split_options in SPLIT_OPTIONS:
        assert read_input(path, **split_options).passthrough_values["t"][40:] == [
            'say "hi", ok',
            '5"',
            'a\\",b',
            "C:\\dir\\",
            r"C:\\x",
            r"a\"b",
        ]


def test_escape_applies_to_delimiters_quotes_and_line_breaks(read_input, write_file, small_chunks):
    text = "x,t\n" + "0,a\n" * 40 + '1,a\\,b\n\\N,\\\\N\n3,"\\"q"\n' + "4,c\\\nd\n" * 40
    for path, split_options in [
        *((write_file(text), split_options) for split_options in SPLIT_OPTIONS),
        (write_file(gzip.compress(text.encode()), "a.gz"), {}),
    ]:
        table = read_input(path, escape="\\", missing="skip", **split_options)
        assert table.passthrough_values["t"][40:] == ["a,b", "\\N", '"q', *["c\nd"] * 40]
        np.testing.assert_array_equal(table.values[40:44, 0], [1, np.nan, 3, 4])


@pytest.mark.parametrize(
    "text", ["a\tb\ng1\t1.5\t2\ng2\t3\t4\n", '"a" "b"\n"7" 1.5 2\n"3" 3 4\n', "a b\n1 1.5 2\n2 3 4\n"]
)
def test_header_with_one_field_fewer_implies_row_names(read_input, write_file, text):
    table = read_input(write_file(text))
    assert (table.columns, table.values.tolist()) == (["a", "b"], [[1.5, 2], [3, 4]])


@pytest.mark.parametrize("row", ["a,1,2\n", '"a\nb",1,2\n'])
def test_skips_repeated_header(read_input, write_file, row):
    for split_options in SPLIT_OPTIONS:
        table = read_input(write_file(("\ufefft,x,y\n" + row * 2) * 3), **split_options)
        assert table.values.tolist() == [[1, 2]] * 6
        assert sum(batch.empty_line_count for batch in table.batches) == 2


def test_consecutive_tabs_error_suggests_space_delimiter(read_input, write_file):
    path = write_file("1.5\t2\n3\t4\n5\t\t6\n")
    with pytest.raises(UserError, match=r"line 3: .*--delimiter space"):
        read_input(path)
    assert read_input(path, delimiter="space").values.tolist() == [[1.5, 2], [3, 4], [5, 6]]


def test_names_error_uses_singular_for_one_column(read_input, write_file):
    with pytest.raises(UserError, match=r"1 column\b.*--names\D+2"):
        read_input(write_file("1.5\n2.5\n"), names=["a", "b"])
