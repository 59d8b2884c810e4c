import pytest


@pytest.fixture
def customers(write_table):
    rows = (f"{20 + i * 7 % 31},{1.3 ** (i * 11 % 40):.1f},{'ab'[i % 2]},{i * 5 % 3}\n" for i in range(40))
    return write_table("age,spend,plan,zone\n" + "".join(rows))


@pytest.mark.parametrize(
    "flag, auto_column, other_column", [("--categories", "plan", "zone"), ("--log", "spend", "age")]
)
def test_repeated_options_accumulate_names_and_auto(run_cli, customers, flag, auto_column, other_column):
    expected = run_cli("fit", customers, "-k", 2, flag, f"{auto_column},{other_column}")
    assert expected.files["centers.csv"] != run_cli("fit", customers, "-k", 2, flag, auto_column).files["centers.csv"]
    for first_value in auto_column, "auto":
        repeated_arguments = [flag, first_value, flag, other_column]
        fit_run = run_cli("fit", customers, "-k", 2, *repeated_arguments)
        assert fit_run.files["centers.csv"] == expected.files["centers.csv"]
        assert (
            run_cli("fit", customers, "--init", fit_run.directory, *repeated_arguments).labels == expected.labels
        ).all()
