import numpy as np
import pytest

from mrkmeans.errors import UserError

VALID_LINE = '{"id": 9007199254740993, "x": 1.5, "e": [1, 2], "t": "é"}\n'
SPLIT_OPTIONS = [{}, {"split_bytes": 9}, {"split_bytes": 9, "streamed": True}]


@pytest.mark.parametrize("split_options", SPLIT_OPTIONS)
def test_objects_are_read_by_key(read_input, write_file, split_options):
    content = "\ufeff" + VALID_LINE + ' \r\n{"e": [3, 4.5], "x": "2", "id": 7}'
    table = read_input(write_file(content), columns=["x", "e"], **split_options)
    assert (table.columns, table.values.tolist()) == (["x", "e[0]", "e[1]"], [[1.5, 1, 2], [2, 3, 4.5]])
    assert table.passthrough_values == {"id": ["9007199254740993", "7"], "t": ["é", None]}


def test_passthrough_values_are_verbatim(read_input, write_file):
    table = read_input(write_file('{"x": 1, "p": 1.50, "o": {"a": [1.0, "b"]}, "ok": true}\n'), keep=["p"])
    assert table.passthrough_values == {"p": ["1.50"], "o": ['{"a": [1.0, "b"]}'], "ok": ["true"]}


@pytest.mark.parametrize("split_options", SPLIT_OPTIONS)
def test_nulls_and_absent_keys_are_missing(read_input, write_file, split_options):
    table = read_input(
        write_file(VALID_LINE + '{"x": null, "e": [1, null]}\n{"x": NaN}\n'),
        columns=["x", "e"],
        missing="skip",
        **split_options,
    )
    assert np.isnan(table.values).tolist() == [[0, 0, 0], [1, 0, 1], [1, 1, 1]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"x": "1.5o", "e": [1, 2]}', "column 'x': '1.5o'"),
        ('{"x": 1, "e": [1, "z"]}', r"column 'e\[1\]'"),
        ('{"x": 1, "e": [1]}', "column 'e': expected a list of 2"),
        ('{"e": [1, 2]}', "column 'x': .*missing"),
        ('{"x": 1,', "not one JSON object"),
        ("null", "not one JSON object"),
        (VALID_LINE.strip() * 2, "not one JSON object"),
    ],
)
@pytest.mark.parametrize("preceding_line_count", [3, 1001])
def test_error_names_the_invalid_line(read_input, write_file, line, message, preceding_line_count):
    with pytest.raises(UserError, match=f"line {preceding_line_count + 1}.*{message}"):
        read_input(write_file(VALID_LINE * preceding_line_count + line + "\n" + VALID_LINE), columns=["x", "e"])


def test_rejects_json_array_and_suggests_jq(read_input, write_file):
    with pytest.raises(UserError, match="jq"):
        read_input(write_file('[\n{"x": 1}\n]'))


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a": ', "}")])
def test_deep_nesting_passes_through_or_is_rejected(read_input, write_file, opening, closing):
    nested_json = opening * 500 + "1.50" + closing * 500
    assert read_input(write_file(f'{{"x": 1, "o": {nested_json}}}\n')).passthrough_values == {"o": [nested_json]}
    with pytest.raises(UserError, match=r"line 2: .*nested too deeply"):
        read_input(write_file(f'{{"x": 1}}\n{{"o": {opening * 200_000}1{closing * 200_000}}}\n'))


@pytest.mark.parametrize("surrogate", [r"\ud800", r"\udc00"])
def test_lone_surrogate_is_escaped(read_input, write_file, surrogate):
    table = read_input(
        write_file(f'{{"x{surrogate}": 1, "t{surrogate}": "a{surrogate}", "o": {{"{surrogate}": 1}}}}\n')
    )
    assert (table.columns, table.values.tolist()) == ([f"x{surrogate}"], [[1]])
    assert table.passthrough_values == {f"t{surrogate}": [f"a{surrogate}"], "o": [f'{{"{surrogate}": 1}}']}
    assert read_input(write_file(f'{{"x{surrogate}": 1}}\n')).values.tolist() == [[1]]
    assert read_input(write_file(f'{{"x": 1, "t": "{surrogate}"}}\n')).passthrough_values == {"t": [surrogate]}
