"""Tests of ID detection from column values, and of errors for ambiguous columns."""

import numpy as np
import pandas as pd
import pytest

from mrkmeans import KMeans
from mrkmeans.errors import UserError

RNG = np.random.default_rng(0)
PERMUTATION = RNG.permutation(40)
LONG_INTEGERS = 5_100_000_000 + 37 * PERMUTATION


@pytest.fixture
def write_column(tmp_path):
    def write_column(name, values, file_format="csv"):
        frame = pd.DataFrame({name: list(values), "y": np.sin(np.arange(len(values)))})
        getattr(frame, f"to_{file_format}")(tmp_path / f"t.{file_format}", index=False)
        return tmp_path / f"t.{file_format}"

    return write_column


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("n", range(7, 37), "index"),
        ("n", range(7, 17), None),
        ("n", range(0, 80, 2), None),
        ("n", np.arange(40) + 0.5, None),
        ("Customer Key", 17_000 + 91 * PERMUTATION, "id"),
        ("key", PERMUTATION % 12, None),
        ("income", 17_000 + 91 * PERMUTATION, None),
        ("population", (1e7 * 1.13**PERMUTATION).astype(int), None),
        ("price", 20_000_000 + 5000 * PERMUTATION, None),
        ("version", ["1.2.3.post1", "3.11.4.1"], "text"),
        ("host", ["10.0.0.1", "10.0.0.2"], "text"),
        ("bin", ["(0.5, 1.5]", "(1.5, 2.5]"], "text"),
        ("tel", ["555-0100", "(555) 0101"], "text"),
    ],
)
def test_distinguishes_ids_from_numeric_features(read_input, write_column, file_format, name, values, reason):
    assert read_input(write_column(name, values, file_format)).passthrough_reasons.get(name) == reason


def test_codes_retain_leading_zeros(read_input, write_column):
    assert read_input(write_column("dept", ["01", "75"])).passthrough_values == {"dept": ["01", "75"]}
    assert read_input(write_column("dept", ["05", "12"], "parquet")).passthrough_values == {"dept": ["05", "12"]}


def test_detects_row_index_in_wide_and_split_tables_unless_only_column(read_input, write_file):
    assert read_input(write_file("".join(f"{i}{',0.5' * 600}\n" for i in range(30)))).passthrough_reasons == {
        "x0": "index"
    }
    paths = [write_file("".join(f"{i},0.5\n" for i in range(16)), name) for name in "ab"]
    assert read_input(*paths).passthrough_reasons == {"x0": "index"}
    assert read_input(write_file("".join(f"{i}\n" for i in range(40)))).columns == ["x0"]


@pytest.mark.parametrize(
    ("values", "file_format", "message"),
    [
        (LONG_INTEGERS, "csv", "ids.*--keep.*--columns"),
        (LONG_INTEGERS, "parquet", "ids"),
        (["1.5", "-2"], "parquet", "text.*--keep.*--columns"),
        (["<0.5", "1.5kg", "n.d."], "csv", "cannot be read.*--keep"),
        (["3:0.5 7:1", "2:1.5"], "parquet", "cannot be read"),
        ([[0.5], [1.0, 2.0], [1.0, 2.0, 3.0]], "parquet", "differ in length"),
    ],
)
def test_ambiguous_column_raises_unless_an_option_names_it(read_input, write_column, values, file_format, message):
    path = write_column("v", values, file_format)
    with pytest.raises(UserError, match=f"column 'v'.*{message}"):
        read_input(path)
    for options in {"keep": ["v"]}, {"columns": ["y"]}, {"expected_columns": ["y"]}:
        assert read_input(path, **options).columns == ["y"]


@pytest.mark.parametrize("expected", [["x0", "x1", "x2"], ["x0", "x2"], ["x1", "x2"]])
def test_model_columns_are_used_even_if_sequential(read_input, write_file, expected):
    table = read_input(write_file("".join(f"{i},0.5,1.5\n" for i in range(40))), expected_columns=expected)
    assert table.values[0].tolist() == [{"x0": 0, "x1": 0.5, "x2": 1.5}[name] for name in expected]


@pytest.mark.parametrize("values", [range(40), LONG_INTEGERS])
def test_initial_center_columns_are_not_classified_as_ids(run_cli, write_column, write_file, tmp_path, values):
    path, centers_path = (
        write_column("n", values),
        write_file(f"n,y\n{min(values)},0\n{max(values)},0\n", "centers.csv"),
    )
    run_cli("fit", path, "--init", centers_path, output=tmp_path / "out")
    assert (tmp_path / "out/centers.csv").read_text().startswith("n,y\n")
    for init in centers_path, pd.read_csv(centers_path), pd.read_csv(centers_path).to_numpy():
        assert KMeans(2, init=init).fit(pd.read_csv(path)).cluster_centers_.shape == (2, 2)


def test_warnings_do_not_suggest_scaling_a_possible_id(run_cli, write_column):
    stdout = run_cli("fit", write_column("n", 17_000 + 91 * PERMUTATION), "-k", "2").stdout
    assert "--keep" in stdout
    assert "--scale" not in stdout


def test_rejects_coordinate_pair_in_one_field(read_input, write_file):
    with pytest.raises(UserError, match=r"column 'at'.*cannot be read"):
        read_input(write_file('x,y,at\n1,2,"40.7,-74.0"\n3,4,"41.2,-73.5"\n'))
