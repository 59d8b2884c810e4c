import random
import re

import numpy as np
import pytest

from mrkmeans.errors import UserError
from mrkmeans.formats.readers.text.lines import collapse_spaces

SPLIT_OPTIONS = [{}, {"split_bytes": 150}, {"split_bytes": 170, "streamed": True}]
VALUES = np.random.default_rng(0).normal(0, 20, (40, 3)).round(2).tolist()
KEYED_TEMPLATES = [
    "{k}\t{0},{1},{2}",
    "{k}\t{0},{1},{2},",
    "{k}\t{0} {1} {2}",
    "{k}\t{0}, {1}, {2}\t",
    "{k}\t({0},{1},{2})",
    '"{k}"\t[{0}, {1}, {2}]',
    '{k},"[{0}, {1}, {2}]"',
    '{k},"[ {0}  {1} {2} ]"',
    '{k},"{0},{1},{2}"',
    "{k},{0} {1} {2}",
    "{k},[{0}, {1}, {2}]",
    "({k},[{0},{1},{2}])",
    "({k},({0},{1},{2}))",
    "[{k},[{0},{1},{2}]]",
    "{k}\x01{0}\x02{1}\x02{2}",
]
UNKEYED_TEMPLATES = ["[{0}, {1}, {2}]", "({0},{1},{2})", "{0}\x02{1}\x02{2}", "{0},{1},{2}\t", "null\t[{0}, {1}, {2}]"]


def format_lines(line_template, values=VALUES, key_template="{}", line_end="\n"):
    return "".join(line_template.format(*row, k=key_template.format(i % 3)) + line_end for i, row in enumerate(values))


@pytest.mark.parametrize("line_template", KEYED_TEMPLATES)
@pytest.mark.parametrize("key_template", ["{}", "u{}"])
def test_vector_is_clustered_and_key_passes_through(read_input, write_file, line_template, key_template):
    integer_values = [[i, -i, 7] for i in range(40)]
    for values, line_end, split_options in zip(
        [integer_values, VALUES, VALUES], ["\n", "\r\n\r\n", "\n"], SPLIT_OPTIONS
    ):
        table = read_input(write_file(format_lines(line_template, values, key_template, line_end)), **split_options)
        assert table.values.tolist() == values
        assert table.passthrough_values == {"x0": [key_template.format(i % 3) for i in range(40)]}


@pytest.mark.parametrize(
    "line_template", [*UNKEYED_TEMPLATES, "(u{k},{0},{1},{2})", "{0},{1},{2}\tu{k}", '["a", {k}]\t[{0}, {1}, {2}]']
)
def test_reads_vectors_without_leading_scalar_key(read_input, write_file, line_template):
    for split_options in SPLIT_OPTIONS:
        assert read_input(write_file(format_lines(line_template)), **split_options).values.tolist() == VALUES


def test_reads_header_above_unquoted_pandas_arrays(read_input, write_file):
    table = read_input(write_file("id,v\n" + format_lines("{k},[{0} {1} {2}]")))
    assert (table.columns, table.values.tolist()) == (["v[0]", "v[1]", "v[2]"], VALUES)


def test_list_in_one_field_is_list_column(read_input, write_file):
    table = read_input(write_file("note,stars,v\n" + format_lines('a b,{k},"[{0}\n {1} {2}]"')), keep=["stars"])
    assert (table.columns, table.values.tolist()) == (["v[0]", "v[1]", "v[2]"], VALUES)
    table = read_input(
        write_file("w;v\n" + format_lines("0,5;[{0}, {1}, {2}]")), columns=["v[1]"], weight="w", decimal=","
    )
    assert (table.values.tolist(), set(table.weights)) == ([row[1:2] for row in VALUES], {0.5})


@pytest.mark.parametrize("field", ["555 123 4567", '"1,5,7"'])
def test_short_integer_list_next_to_other_columns_remains_text(read_input, write_file, field):
    assert read_input(write_file("x,y,z\n" + format_lines("{0},{1}," + field))).columns == ["x", "y"]


@pytest.mark.parametrize(
    ("last_vector", "message"),
    [
        ("[1, 2]", "'x1': .*list of 3"),
        ("[1, 2, 3.", "'x1': .*list of 3"),
        ("[1, 2o, 3]", r"'x1\[1\]': ' ?2o'"),
        ("[1, null, 3]", r"'x1\[1\]': .*missing"),
        ("\\N", r"'x1\[0\]': .*missing"),
    ],
)
def test_malformed_vector_error_is_independent_of_splits(read_input, write_file, small_chunks, last_vector, message):
    for split_options in SPLIT_OPTIONS:
        with pytest.raises(UserError, match=f"line 41, column {message}"):
            read_input(
                write_file(format_lines("{k}\t[{0}, {1}, {2}]") + f"7\t{last_vector}\n8\t[1]\n"), **split_options
            )


def test_rejects_variable_length_and_sparse_vectors(read_input, write_file):
    with pytest.raises(UserError, match=r"line \d+, column 'x1': .*list"):
        read_input(write_file("".join(f"{i % 5}\t{'1.5,' * (i % 4 + 1)}2\n" for i in range(40))))
    with pytest.raises(UserError, match="sparse vector"):
        read_input(write_file("1.5\t(3,[0,2],[1.0,2.0])\n" * 3))


def test_rejects_vector_split_by_delimiter(read_input, write_file):
    with pytest.raises(UserError, match=r"line 1, column 'x2': .*--delimiter"):
        read_input(write_file(format_lines("a,b,[{0},{1},{2}],c")))


def test_title_is_not_used_as_key_column_name(read_input, write_file):
    assert read_input(write_file("A report\t\n\t\n" + format_lines("{k}\t{0},{1},{2}"))).values.tolist() == VALUES


def test_pair_of_integers_is_ambiguous(read_input, write_file):
    path = write_file("u0\t10,10\nu1\t38,5\n")
    with pytest.raises(UserError, match=r"line 1: .*vector.*--decimal \."):
        read_input(path)
    assert read_input(path, decimal=".").values.tolist() == [[10, 10], [38, 5]]
    assert read_input(path, decimal=",").values.tolist() == [[10.1], [38.5]]
    assert read_input(write_file("u0\t10,10\nu1\t38,-5\n")).values.tolist() == [[10, 10], [38, -5]]
    assert read_input(write_file("1,5\t10,1\n2,5\t38,5\n")).values.tolist() == [[1.5, 10.1], [2.5, 38.5]]


@pytest.mark.parametrize(("header", "line_end"), [("", "\n"), ("40 3\n", " \n")])
def test_reads_glove_and_word2vec(read_input, write_file, small_chunks, header, line_end):
    tokens = ["#", ",", *(f"w{i}" for i in range(35)), '"', "1999", '"a']
    path = write_file(header + "".join(f"{token} {x} {y} {z}{line_end}" for token, (x, y, z) in zip(tokens, VALUES)))
    for split_options in SPLIT_OPTIONS:
        table = read_input(path, **split_options)
        assert (table.values.tolist(), table.passthrough_values) == (VALUES, {"x0": tokens})


def test_collapse_spaces_matches_regular_expression():
    rng = random.Random(0)
    for _ in range(3000):
        data = bytes(rng.choices(b"a   \t\r\n\x01", k=rng.randrange(12)))
        collapsed_data = re.sub(rb"[ \t]+", b" ", data)
        assert collapse_spaces(data) == re.sub(rb"(?<![^\r\n]) | (?![^\r\n])", b"", collapsed_data)


@pytest.mark.parametrize(
    ("line_template", "first_line"),
    [
        ("{k}\x01{0}\x02{1}\x02{2}", "u\x01\\N\x02\\N\x02\\N"),
        *(
            ("{k}\t[{0}, {1}, {2}]", f"u\t{field}")
            for field in ["[null, null, null]", "[]", "[0.1, 0.", "[nu", "[a, 1, 2]"]
        ),
        ("{k}\t({0},{1},{2})", "u\t(,,)"),
        ("{k}\t{0},{1},{2}", "u\t1.5,a,b"),
        ("({0},{1},{2})", "(393,0."),
        ("({0},{1},{2})", "(,,)"),
        ("[{0}, {1}, {2}]", "[]"),
    ],
)
def test_malformed_first_vector_is_not_header(read_input, write_file, line_template, first_line):
    with pytest.raises(UserError, match=r"line 1\b"):
        read_input(write_file(f"{first_line}\n" + format_lines(line_template, key_template="u{}")))


@pytest.mark.parametrize("name", ["v", "[v]", "embedding (3)", "(x,y,z)"])
def test_name_above_vectors_is_header(read_input, write_file, name):
    assert (
        read_input(write_file(f"key\t{name}\n" + format_lines("{k}\t[{0}, {1}, {2}]", key_template="u{}"))).columns[0]
        == f"{name}[0]"
    )


@pytest.mark.parametrize("line_template", ["({},{},{},{})\n", "[{},{},{},{}]\n", "({}, {}, {}, {})\r\n"])
def test_flat_tuple_key_is_classified_like_ordinary_field(read_input, write_file, line_template):
    for split_options in SPLIT_OPTIONS:
        table = read_input(
            write_file("".join(line_template.format(i, *row) for i, row in enumerate(VALUES))), **split_options
        )
        assert (table.values.tolist(), list(table.passthrough_values)) == (VALUES, ["x0"])
    ids = random.Random(0).sample(range(5100000000, 5100100000), len(VALUES))
    with pytest.raises(UserError, match=r"column 'x0': .*ids"):
        read_input(write_file("".join(line_template.format(key, *row) for key, row in zip(ids, VALUES))))


@pytest.mark.parametrize("brackets", ["()", "[]"])
def test_rejects_tuple_truncated_in_last_number(read_input, write_file, brackets):
    text = "".join(f"{brackets[0]}u{i},{x},{y},{z}{brackets[1]}\n" for i, (x, y, z) in enumerate(VALUES))
    with pytest.raises(UserError, match="<truncated>"):
        read_input(write_file(f"{text}{brackets[0]}u,1.5,2.5,3."))


@pytest.mark.parametrize("repeat_count", [1, 30])
@pytest.mark.parametrize(
    ("item_template", "field_template"),
    [("np.float64({})", "[{}]"), ("{}", "array([{}], dtype=float32)"), ("{}", "WrappedArray({})")],
)
def test_rejects_numbers_printed_with_type_names(read_input, write_file, item_template, field_template, repeat_count):
    fields = [field_template.format(", ".join(map(item_template.format, row * repeat_count))) for row in VALUES]
    path = write_file("a,b,v\n" + "".join(f'{x},{y},"{text}"\n' for (x, y, _), text in zip(VALUES, fields)))
    with pytest.raises(UserError, match=r"column 'v': .*cannot be read"):
        read_input(path)
    assert read_input(path, keep=["v"]).columns == ["a", "b"]
