import csv
import gzip
import io
import random
import sys

import numpy as np
import pyarrow as pa
import pytest

from mrkmeans.errors import UserError
from mrkmeans.formats.readers.text.lines import MAX_LINE_BYTES
from mrkmeans.formats.schema.sample import MAX_COLUMNS

CANONICAL_CSV = "name,x,y\nAnn,1.5,2\nZoë,-3,4.25\nBo,1234.5,6\n"
VALUES = [[1.5, 2], [-3, 4.25], [1234.5, 6]]
SEMICOLON_CSV = CANONICAL_CSV.replace(",", ";")
CSV_VARIANTS = {
    "canonical": CANONICAL_CSV,
    "semicolons": SEMICOLON_CSV,
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "pipes": CANONICAL_CSV.replace(",", "|"),
    "spaces": CANONICAL_CSV.replace(",", " "),
    "aligned": "  name   x  y \n  Ann  1.5\t2\n  Zoë   -3  4.25\n   \n  Bo 1234.5  6",
    "spaces and quotes": '"name" "x" "y"\n"Ann" 1.5 2\n"Zoë"  -3 4.25\n"Bo" 1234.5 6\n',
    "decimal commas": SEMICOLON_CSV.replace(".", ","),
    "bom and crlf": "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
    "cr": CANONICAL_CSV.replace("\n", "\r"),
    "doubled cr": CANONICAL_CSV.replace("\n", "\r\r\n"),
    "no final line end": CANONICAL_CSV.strip(),
    "empty rows": "\n" + CANONICAL_CSV.replace("Zoë", "\n  \n,,\nZoë") + ",,\n\n",
    "title": "Sales, by region\n\n" + CANONICAL_CSV,
    "padded title": "Report 2024,,\r\n,,\r\n" + CANONICAL_CSV,
    "metadata lines": "# Exported: today\nRows,3\n" + CANONICAL_CSV,
    "group names": "Who,Values,\n" + CANONICAL_CSV,
    "sep line": "sep=;\n" + SEMICOLON_CSV,
    "comment header": "# " + CANONICAL_CSV,
    "padded": CANONICAL_CSV.replace(",", ", "),
    "padded and quoted": 'x, name, y\n1.5, "Ann", 2\n-3, "Zoë", 4.25\n1234.5, Bo, 6\n',
    "all quoted": '"' + CANONICAL_CSV.strip().replace(",", '","').replace("\n", '"\n"') + '"\n',
    "trailing delimiters": CANONICAL_CSV.replace("\n", ",\n"),
    "trailing delimiters after the header": "name,x,y\n" + CANONICAL_CSV.partition("\n")[2].replace("\n", ",\n"),
    "exponents": CANONICAL_CSV.replace("1234.5", "+1.2345E3"),
    "gzip": gzip.compress(CANONICAL_CSV[:20].encode()) + gzip.compress(CANONICAL_CSV[20:].encode()),
}
SPLIT_OPTIONS = [{}, {"split_bytes": 5}, {"split_bytes": 7, "streamed": True}]


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_equal_canonical_csv_for_any_split_size(read_input, write_file, variant):
    for split_options in SPLIT_OPTIONS:
        table = read_input(write_file(CSV_VARIANTS[variant]), **split_options)
        assert (table.columns, table.values.tolist()) == (["x", "y"], VALUES)
        assert table.passthrough_values == {"name": ["Ann", "Zoë", "Bo"]}


@pytest.mark.parametrize(
    ("content", "flag", "options"),
    [
        (CANONICAL_CSV.encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
        (CANONICAL_CSV.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        (CANONICAL_CSV.replace("ë", "e").encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}),
        (CANONICAL_CSV.replace("1234.5", '"1,234.5"'), "--thousands .,.", {"thousands": ","}),
        (SEMICOLON_CSV.replace(".", ",").replace("1234", "1.234"), r"--thousands .\..", {"thousands": "."}),
        (SEMICOLON_CSV.replace("1234", "1\u202f234"), "--thousands . .", {"thousands": "space"}),
        ('x,y\n"1,5",2\n-3,"4,25"\n"1234,5",6\n', "--decimal .,.", {"decimal": ","}),
        (CANONICAL_CSV.replace(",", "~"), "--delimiter", {"delimiter": "~"}),
        ("a,b,c\n" + CANONICAL_CSV, "--skip-rows", {"skip_rows": 1}),
    ],
)
def test_error_names_the_option_that_resolves_it(read_input, write_file, content, flag, options):
    with pytest.raises(UserError, match=flag):
        read_input(write_file(content))
    for split_options in SPLIT_OPTIONS:
        assert read_input(write_file(content), **split_options, **options).values.tolist() == VALUES


@pytest.mark.parametrize(
    ("content", "options", "values"),
    [
        ("1,2\n3,4\n", {}, [[1, 2], [3, 4]]),
        ("0\n1\n10\n11\n", {}, [[0], [1], [10], [11]]),
        ("a,1\nb,2\n", {}, [[1], [2]]),
        ("1,5 2,5\n3,5 4,5\n", {}, [[1.5, 2.5], [3.5, 4.5]]),
        ("1,5;2,5\n3,5;4,5\n", {}, [[1.5, 2.5], [3.5, 4.5]]),
        ("1,5\n2,5\n", {"decimal": ","}, [[1.5], [2.5]]),
        ("1,5\n2,5\n", {"thousands": ","}, [[1, 5], [2, 5]]),
        ("# made by hand\n1,2\n3,4\n", {}, [[1, 2], [3, 4]]),
        (",0,1\n0,1.5,2\n1,3,4\n", {}, [[1.5, 2], [3, 4]]),
        ("a,,\nb,1,2\n", {"missing": "skip"}, [[np.nan, np.nan], [1, 2]]),
        ("my x\ty\tz\n1\t\t3\n4\t\t6\n", {"columns": ["my x", "z"]}, [[1, 3], [4, 6]]),
    ],
)
def test_data_row_is_not_detected_as_header(read_input, write_file, content, options, values):
    np.testing.assert_array_equal(read_input(write_file(content), **options).values, values)


@pytest.mark.parametrize("header", ["s,400,410,420", "id,0,1,2"])
def test_numeric_header_requires_header_option(read_input, write_file, header):
    path = write_file(header + "\n" + "a,0.5,1.5,2.5\n" * 5)
    with pytest.raises(UserError, match=r"line 1: .*--header yes"):
        read_input(path)
    assert read_input(path, header="yes").columns == header.split(",")[1:]
    assert len(read_input(path, header="no").values) == 6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,2\n3,4o\n5,6\n", "line 3, column 'y': '4o'"),
        ("x,y\n1,abc\n3,4\n", "line 2, column 'y': 'abc'"),
        ("1,2o\n3,4\n5,6\n", "line 1, column 'x1': '2o'"),
        ("1.2o\n3\n5\n", "line 1, column 'x0': '1.2o'"),
        ("x,y\n1,-\n2,-\n3,#DIV/0!\n4,5\n", "line 2, column 'y': '-'"),
        ("x,y\n1,$5\n2,$6\n", r"line 2, column 'y': '\$5' .*--keep"),
        ("x,y\n1,2\n3,\n", "line 3, column 'y': .*missing.*--missing skip"),
        ("x,y\n1,2\n\n\nNaN,4\n", "line 5, column 'x': .*missing"),
        ("T\r\n\r\nx,y\r\n1,2\r\n3,inf\r\n", "line 5, column 'y': .*infinite"),
        ("x,y\n1,2\n3,1e999\n\n", "line 3, column 'y': .*infinite"),
        ("x,y\n1,2\n3\n5,6\n", "line 3: expected 2 fields and found 1"),
        ("x,y\n1,2,3\n4,5\n", "line 2: expected 2 fields and found 3"),
        ("1,2\n3,4,5\n6,7,8\n", "line 1: expected 3 fields and found 2"),
        ("x\n1,5\n2,5\n", "line 2: expected 1 fields"),
        ("x,y\n1,2\n,3\n4,oops\n5\n6,7\n", "line 3, column 'x'"),
        ('t,x\n"a\nb",1\nc,2\nd,oops\n', "line 5, column 'x'"),
        ('x,t\n1,a\n2,"b\n3,c\n', "line 3: .*quote.*closed"),
        ("x;y\n1,234;5\n", "line 2: .*--decimal .*--thousands"),
        ("n,x\na,1\nb,2\nTotal,3\n,\n", "totals"),
        ("x,y\n", r"no (data )?rows"),
        (" \n\n", r"no (data )?rows"),
        ("a,b\nc,d\n", r"no (numeric )?column"),
        ("x,x\n1,2\n", "2 columns.*'x'"),
        (gzip.compress(CANONICAL_CSV.encode(), mtime=0)[:-9], "cannot be read"),
        (b"PK\x03\x04....", "zip archive"),
    ],
)
def test_error_is_independent_of_split_size(read_input, write_file, content, message):
    for split_options in SPLIT_OPTIONS:
        with pytest.raises(UserError, match=rf"table\.csv.*{message}"):
            read_input(write_file(content), **split_options)


def test_empty_nan_and_inf_are_missing_with_missing_skip(read_input, write_file):
    path = write_file("x,y\n1,\nNaN,2\n-inf,3\nNA, n/a \n4,5\n")
    for split_options in SPLIT_OPTIONS:
        values = read_input(path, missing="skip", **split_options).values
        assert np.isnan(values).tolist() == [[0, 1], [1, 0], [1, 0], [1, 1], [0, 0]]


def test_header_of_each_file_is_skipped_for_any_split_size(read_input, write_file):
    paths = [
        write_file("x,y\n" + "".join(f"{i / 2},{file_index}\n" for i in range(10)), f"{file_index}.csv")
        for file_index in range(3)
    ]
    for split_options in SPLIT_OPTIONS:
        assert read_input(*paths, **split_options).values.tolist() == [
            [i / 2, file_index] for file_index in range(3) for i in range(10)
        ]


@pytest.mark.parametrize("seed", range(12))
def test_random_text_round_trips_for_any_split_size(read_input, write_file, small_chunks, seed):
    rng = random.Random(seed)
    alphabet = ["a", "é", " ", ",", '"', ";", "\t", "7,8"] + ["\n", "\r\n", "\n1,b,2\n"] * (seed % 2)
    texts = ["simple"] * 50 + ["t" + "".join(rng.choices(alphabet, k=rng.randrange(4))) for _ in range(30)]
    rows = [[rng.uniform(-1, 1), text, rng.randrange(99)] for text in texts]
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator=rng.choice(["\n", "\r\n"])).writerows([["x", "t", "y"], *rows])
    csv_path = write_file(buffer.getvalue())
    gzip_path = write_file(gzip.compress(buffer.getvalue().encode()), "table.gz")
    split_bytes = rng.randrange(30, 200)
    quote = '"' if seed % 2 else None  # odd seeds have multiline fields whose lines parse as rows
    for path, streamed in [(csv_path, False), (csv_path, True), (gzip_path, False)]:
        table = read_input(path, split_bytes=split_bytes, streamed=streamed, quote=quote)
        assert table.values.tolist() == [[x, y] for x, _, y in rows]
        assert table.passthrough_values == {"t": texts}


def test_stray_quote_or_nul_is_a_literal_character(read_input, write_file, small_chunks):
    content = 'x,t\n1,5" disk\n \n2,a\0b\n' + '3,"c\nd"\n' * 40
    assert read_input(write_file(content)).passthrough_values["t"] == ['5" disk', "a\0b"] + ["c\nd"] * 40


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (b"b,4o\n", "line 102, column 'x'"),
        (b"\xff,1\n", "line 102: .*--encoding"),
        (b"Total,100\n", "totals"),
    ],
)
def test_detects_errors_after_the_sample(read_input, write_file, small_chunks, tail, message):
    with pytest.raises(UserError, match=message):
        read_input(write_file(b"t,x\n" + b"a,1\n" * 100 + tail), split_bytes=150)


def test_rejects_gzip_truncated_after_the_sample(read_input, write_file, small_chunks):
    content = gzip.compress("".join(f"{i}.5,1\n" for i in range(2000)).encode())
    with pytest.raises(UserError, match="cannot be read"):
        read_input(write_file(content[:-100]))


@pytest.mark.parametrize("preceding_row_count", [0, 70_000])
@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data, 1)])
def test_rejects_line_longer_than_limit(read_input, write_file, preceding_row_count, compress):
    path = write_file(compress(b"1,2\n" * preceding_row_count + b"7" * (MAX_LINE_BYTES + 10) + b",1\n3,4\n"))
    with pytest.raises(UserError, match=f"line {preceding_row_count + 1}: .*limit"):
        read_input(path)


def test_rejects_too_many_columns(read_input, write_file):
    with pytest.raises(UserError, match="65,536"):
        read_input(write_file("1," * MAX_COLUMNS + "1\n"))


def test_rejects_text_file_with_workbook_suffix(read_input, write_file):
    with pytest.raises(UserError, match=r"workbook.*CSV"):
        read_input(write_file(CANONICAL_CSV, "Book.XLSX"))


def test_empty_lines_in_wide_table_use_bounded_memory(read_input, write_file):
    path = write_file(("1," * 999 + "1\n") * 2 + "\n" * 100_000)
    initial_peak_bytes = pa.default_memory_pool().max_memory()
    assert read_input(path).values.shape == (2, 1000)
    assert pa.default_memory_pool().max_memory() - initial_peak_bytes < 100 << 20


@pytest.mark.parametrize(
    ("content", "preamble_line_count", "empty_line_count", "continuation_line_count"),
    [
        (CANONICAL_CSV, 1, 0, 0),
        ("Title\n\nx,y\n\n1,2\n,\n \n3,4\n\n", 3, 4, 0),
        ("x,y\r\n1,2\r\n,\r\n3,4\r\n,", 1, 2, 0),
        ("\n\n1 2\n\t\n3 4\n", 0, 3, 0),
        ('t,x\n"a\n\nb",1\n\n,\nc,2\n', 1, 2, 2),
        ('\n{"x": 1}\n \n{"x": 2}\n\n', 0, 3, 0),
    ],
)
def test_line_count_is_sum_of_preamble_empty_row_and_continuation_lines(
    read_input, write_file, content, preamble_line_count, empty_line_count, continuation_line_count
):
    for split_options in SPLIT_OPTIONS:
        table = read_input(write_file(content), **split_options)
        assert sum(batch.empty_line_count for batch in table.batches) == empty_line_count
        assert (
            sum(batch.line_count for batch in table.batches)
            == preamble_line_count + empty_line_count + len(table.values) + continuation_line_count
        )


@pytest.mark.parametrize(
    ("first_lines", "empty_line", "last_line"),
    [('t,x\n"a",1\n', "\n", "b,oops"), ("x;y\n1;2\n", " ;\r\n", "3;oops"), ('{"x": 1}\n', "\n", '{"x": "oops"}')],
)
def test_consecutive_empty_lines_are_skipped_without_a_python_loop(
    read_input, write_file, first_lines, empty_line, last_line
):
    empty_line_count = 3_000_000
    content = first_lines + empty_line * empty_line_count + last_line
    trace_event_count = 0

    def count_trace_events(*_):
        nonlocal trace_event_count
        trace_event_count += 1
        assert trace_event_count < empty_line_count / 10, "Python code runs for each empty line"
        return count_trace_events

    path, previous_tracer = write_file(gzip.compress(content.encode(), 1)), sys.gettrace()
    with pytest.raises(UserError, match=f"line {content.count(chr(10)) + 1}, .*oops"):
        read_input(path)  # also triggers the reader's lazy imports before tracing starts
    sys.settrace(count_trace_events)
    try:
        with pytest.raises(UserError, match="oops"):
            read_input(path)
    finally:
        sys.settrace(previous_tracer)
