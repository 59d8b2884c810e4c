import random

import numpy as np
import pytest

from mrkmeans.errors import UserError
from mrkmeans.formats.results.csv_files import format_numeric_csv
from mrkmeans.formats.results.initial_centers import load_initial_centers
from mrkmeans.options.fit import FitOptions

NAME_FRAGMENTS = [
    *["400.5", "2019", "1", "id", "x0", "row", "date", "Total", "NA", "sep=", "=a", "@bal(usd)", "emb[0]", "é"],
    *" \t\n\r;,|#'\"{[\ufeff\0",
]


def load_centers(path, names):
    return load_initial_centers(FitOptions(init=str(path)), names).tolist()


def test_centers_csv_round_trips_with_any_column_names(write_file):
    rng = random.Random(0)
    for _ in range(400):
        names = sorted(
            {"".join(rng.choices(NAME_FRAGMENTS, k=rng.choice([1, 1, 2, 3]))) for _ in range(rng.randint(1, 4))}
        )
        values = [2019.0, 0.0, -1e-20, 1.234, 20240131.0, rng.random()]
        centers = [rng.choices(values, k=len(names)) for _ in range(rng.randint(1, 4))]
        assert load_centers(write_file(format_numeric_csv(names, centers)), names) == centers, names


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("\ufeff400.5,401.5\r\n1,2\r\n3,4\r\n", ["400.5", "401.5"]),
        ("2020;2019\n2;1\n4;3\n", ["2019", "2020"]),
        ("cluster,row,'@bal(usd),a\n0,7,2,1\n1,9,4,3\n", ["a", "@bal(usd)"]),
        ("1,2\n3,4\n", ["2019", "2020"]),
    ],
)
def test_reads_edited_and_headerless_center_files(write_file, content, names):
    np.testing.assert_array_equal(load_centers(write_file(content), names), [[1, 2], [3, 4]])


def test_invalid_center_value_reports_line_and_column(write_file):
    with pytest.raises(UserError, match="line 3, column '2020'"):
        load_centers(write_file("2019,2020\n1,2\n3,4o\n"), ["2019", "2020"])


def test_rejects_one_dimensional_sparse_array():
    sparse = pytest.importorskip("scipy.sparse", minversion="1.13")
    with pytest.raises(UserError, match=r"\binit\b.*table"):
        load_initial_centers(FitOptions(init=sparse.coo_array(np.ones(2))), ("a", "b"))


@pytest.mark.parametrize("columns, has_string_columns", [((), False), (("a",), True)])
def test_rejects_center_file_for_string_columns(write_file, columns, has_string_columns):
    with pytest.raises(UserError, match=r"--categories.*--init.*model"):
        load_initial_centers(FitOptions(init=write_file("cluster,term,value\n0,cat,1\n")), columns, has_string_columns)
