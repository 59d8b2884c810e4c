import numpy as np
import pytest

from mrkmeans.errors import UserError

HEADER = (
    "%,\n@RELATION r\n\n@attribute 'x 1' REAL\n@ATTRIBUTE y numeric\n@attribute c{0,1}\n@attribute t string\n@data\n"
)
ROWS = "1.5,2,0,'it\\'s, ok'\n% 7,8\n3,?,1,b\n%\n"


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_numeric_attributes_are_clustered_and_others_pass_through(read_input, write_file, line_ending):
    for split_options in [{}, {"split_bytes": 9}, {"split_bytes": 7, "streamed": True}]:
        table = read_input(write_file((HEADER + ROWS).replace("\n", line_ending)), missing="skip", **split_options)
        np.testing.assert_array_equal(table.values, [[1.5, 2], [3, np.nan]])
        assert (table.columns, table.passthrough_values) == (["x 1", "y"], {"c": ["0", "1"], "t": ["it's, ok", "b"]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER[:-8], "@DATA"),
        (HEADER + "{0 1.5}\n", "sparse ARFF"),
        (HEADER + "1,2,0,a\n3,4", "line 10: expected 4 fields"),
        (HEADER.replace("string", "relational") + ROWS, "line 7: "),
    ],
)
def test_rejects_malformed_or_unsupported_arff(read_input, write_file, text, message):
    with pytest.raises(UserError, match=message):
        read_input(write_file(text))
