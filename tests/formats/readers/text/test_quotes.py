import csv
import gzip
import io
import random

import pytest

from mrkmeans.errors import UserError

SPLIT_OPTIONS = [{}, {"split_bytes": 211}, {"split_bytes": 211, "streamed": True}]


def build_unquoted_table(notes, delimiter, note_index):
    """Return delimited text with two numeric columns, and the unquoted `notes` as a column at `note_index`."""
    rows = [["x", "y"], *([f"{i}.5", str(i % 7)] for i in range(len(notes)))]
    return "".join(
        delimiter.join([*row[:note_index], note, *row[note_index:]]) + "\n" for row, note in zip(rows, ["note", *notes])
    )


@pytest.mark.parametrize("closing_note", ['TV 42"', 'the "best" one', '"also open', '"', "ok"])
@pytest.mark.parametrize(("preceding_count", "enclosed_count"), [(0, 0), (0, 30), (45, 0), (45, 12)])
def test_rejects_stray_quote_that_encloses_rows_at_any_position(
    read_input, write_file, small_chunks, closing_note, preceding_count, enclosed_count
):
    notes = ["ok"] * preceding_count + ['"open'] + ["ok"] * enclosed_count + [closing_note, "ok"]
    for note_index, delimiter in random.Random(f"{closing_note}{preceding_count}{enclosed_count}").sample(
        list(enumerate("\t,;")), 2
    ):
        content = build_unquoted_table(notes, delimiter, note_index).encode()
        cases = [(write_file(content), split_options) for split_options in SPLIT_OPTIONS] + [
            (write_file(gzip.compress(content), "table.gz"), {})
        ]
        for path, split_options in cases:
            with pytest.raises(UserError, match=rf'line {preceding_count + 2}: a quote \("\).*--quote none'):
                read_input(path, **split_options)
            assert read_input(path, quote="none", **split_options).passthrough_values == {"note": notes}


def test_detects_stray_quote_enclosing_many_rows_beyond_schema_sample(read_input, write_file):
    notes = ["ok"] * 30_000 + ['"open'] + ["ok"] * 1000 + ['42"', "ok"]
    with pytest.raises(UserError, match=r"""line 30002: .*1,001 line.*--quote none.*--quote '"'"""):
        read_input(write_file(build_unquoted_table(notes, "\t", 1)), split_bytes=100_000)


@pytest.mark.parametrize(
    ("content", "line_number", "expected_row_count"),
    [
        ('x\ty\t"note\n1\t2\t5"\n3\t4\tok\n', 1, 2),
        ('u1\t"open\t1\t2\nu2\tTV"\t3\t4\n', 1, 2),
        ('t,x\nok,1\n"Best" buy,2\n', 3, 2),
        ('x, t\n1, ok\n2, "Best" buy\n', 3, 2),
        ('x t\n1 ok\n2 "Best"buy\n', 3, 2),
        ('t,x\n5" disk,1\n"a"b,2\n', 3, 2),
        ('t,u,x\na,b,1\n"a,b",2\nc,d,3\n', 3, 3),
        ('t,u,x,y,\na,b,1,2,\n"a,b",3,4,\nc,d,5,6,\n', 3, 3),
        ('t\tx\nok\t1\n"open\t\nTV"\t3\n', 3, 3),
    ],
)
def test_rejects_stray_quote_that_would_drop_data(read_input, write_file, content, line_number, expected_row_count):
    for split_options in [{}, {"split_bytes": 5}]:
        with pytest.raises(UserError, match=f"line {line_number}: a quote.*--quote none"):
            read_input(write_file(content), missing="skip", **split_options)
        assert (
            len(read_input(write_file(content), missing="skip", quote="none", **split_options).values)
            == expected_row_count
        )


@pytest.mark.parametrize("seed", range(12))
def test_valid_multiline_fields_need_no_option(read_input, write_file, small_chunks, seed):
    rng = random.Random(seed)
    lines = ["Dear Ann,", "12 Main St", "", 'he said "no"', "Town, 12345", "a, b, c", '"', "1. first", "2024"]
    notes = ["\n".join(["Note", *rng.choices(lines, k=rng.randrange(4)), "end"]) for _ in range(40)]
    rows = [["x", "y"], *([i + 0.5, i % 7] for i in range(40))]
    buffer, note_index = io.StringIO(), seed % 3
    writer = csv.writer(buffer, delimiter=",\t"[seed % 2], quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
    writer.writerows([*row[:note_index], note, *row[note_index:]] for row, note in zip(rows, ["the\nnote", *notes]))
    table = read_input(write_file(buffer.getvalue()), split_bytes=100)
    assert (table.values.tolist(), table.passthrough_values) == (rows[1:], {"the\nnote": notes})


def test_explicit_quote_option_disables_stray_quote_detection(read_input, write_file):
    assert read_input(write_file('x,t\n1,"a\n2,b"\n3,c\n'), quote='"').passthrough_values == {"t": ["a\n2,b", "c"]}
    assert read_input(write_file("x,t\n1,'a,b'\n2,\"c\n"), quote="'").passthrough_values == {"t": ["a,b", '"c']}
    assert read_input(write_file("x,t\n1,'a\nb'\n2,\"c\n"), quote="'").passthrough_values == {"t": ["a\nb", '"c']}


@pytest.mark.parametrize("options", [{"quote": "ab"}, {"quote": ""}, {"quote": 5}, {"quote": ";", "delimiter": ";"}])
def test_rejects_invalid_quote_option(read_input, write_file, options):
    with pytest.raises(UserError, match=r"--quote.*none"):
        read_input(write_file("x\n1\n"), **options)


@pytest.mark.parametrize("note_index", range(3))
@pytest.mark.parametrize("preceding_count", [0, 45])
@pytest.mark.parametrize("closing_note", ['disk 5"', 'small, 5"'])
def test_detects_enclosed_rows_with_extra_delimiters(
    read_input, write_file, small_chunks, note_index, preceding_count, closing_note
):
    notes = ["ok"] * preceding_count + ['"Great, but', "cheap, small", closing_note, "ok"]
    for split_options in SPLIT_OPTIONS:
        with pytest.raises(UserError, match=f"line {preceding_count + 2}: a quote.*look like rows"):
            read_input(write_file(build_unquoted_table(notes, ",", note_index)), **split_options)


def test_multiline_address_is_not_classified_as_rows(read_input, write_file):
    address = "Flat 3, 12, High St\nLondon, 4, UK"
    table = read_input(write_file("name,x,address\n" + f'Ann,0.5,"{address}"\n' * 3))
    assert table.passthrough_values["address"] == [address] * 3
