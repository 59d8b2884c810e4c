import pytest

from mrkmeans.errors import UserError


def build_firms_csv(row_count, last_line):
    return (
        "firm,sales,margin\n"
        + "".join(f"f{i},{100 + i % 50},0.{i % 9 + 1}\n" for i in range(row_count))
        + last_line
        + "\n"
    )


@pytest.mark.parametrize("row_count", [4, 1500, 30_000])
def test_ordinary_row_named_total_is_data(read_input, write_file, row_count):
    assert read_input(write_file(build_firms_csv(row_count, "Total,260,0.3"))).values[-1].tolist() == [260, 0.3]


@pytest.mark.parametrize("row_count", [4, 1500, 30_000])
def test_rejects_totals_row_unless_last_row_is_data(read_input, write_file, row_count):
    path = write_file(build_firms_csv(row_count, f"Grand total,{sum(100 + i % 50 for i in range(row_count))},0.3"))
    with pytest.raises(UserError, match=r"totals.*--last-row data"):
        read_input(path)
    assert len(read_input(path, last_row="data").values) == row_count + 1


@pytest.mark.parametrize("content", ["n,x\na,5\nb,-4\nSum,1\n", "n,x\na,1\nb,2\nA+B,3\nc,4\nC,4\nTotal,7\n"])
def test_rejects_totals_with_mixed_signs_or_subtotals(read_input, write_file, content):
    with pytest.raises(UserError, match="--last-row"):
        read_input(write_file(content))


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param("a,1,2 b,2,1 c,10,11 d,11,10 Total,26,26", id="a few rows filtered out"),
        pytest.param("a,1,2 b,2,1 Total,950,870", id="most rows filtered out"),
        pytest.param("a,0,2 b,2,1 c,4,3 d,3,4 Total,10,11", id="values rounded down"),
        pytest.param("a,3,4 b,5,4 c,4,3 d,3,4 Total,14,14", id="values rounded up"),
        pytest.param("a,1,2 b,2,1 Subtotal,3,3 c,9,9 d,9,9 Subtotal,18,18 Total,22,22", id="rounded subtotals"),
        pytest.param("a,1,2 b,2,1 A-total,3,3 c,9,9 B-total,9,9 All,12,12 Total,12,12", id="two levels of subtotals"),
    ],
)
def test_rejects_totals_that_differ_from_exact_sum(read_input, write_file, rows):
    with pytest.raises(UserError, match="--last-row"):
        read_input(write_file("\n".join(["name,x,y", *rows.split()])))


def test_row_named_total_is_data_if_maximum_of_mixed_sign_column(read_input, write_file):
    assert len(read_input(write_file("firm,growth,sales\na,3,50\nb,-4,60\nc,2,70\nTotal,5,65\n")).values) == 4
