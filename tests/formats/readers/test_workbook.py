"""A workbook gives the same result as the CSV file of its sheet."""

import csv
import datetime

import numpy as np
import openpyxl
import pytest

from mrkmeans import fit_model
from mrkmeans.errors import UserError

HEADER = ["name", "joined", "plan", "visits", "spend"]


def generate_rows(row_count=60):
    rng = np.random.default_rng(0)
    return [
        [f'Ünal "{i}", Jr', datetime.date(2020, 1, 1 + i % 28), "ab"[i % 2], i % 7, round(rng.normal(i % 3 * 9), 3)]
        for i in range(row_count)
    ]


def write_workbook(path, *sheets, hidden_index=None):
    workbook = openpyxl.Workbook()  # its first sheet stays empty
    for index, rows in enumerate(sheets):
        sheet = workbook.create_sheet(f"table{index}")
        sheet.sheet_state = "hidden" if index == hidden_index else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def read_labels(input_path, **options):
    output_directory = input_path.with_name(input_path.suffix[1:])
    fit_model(input_path, output_directory=output_directory, k=3, **options)
    return [path.read_text() for path in sorted(output_directory.glob("labels*"))]


@pytest.mark.parametrize("runner", ["inline", "local"])
def test_sheet_with_title_and_empty_rows_matches_clean_csv(tmp_path, runner):
    rows = generate_rows()
    with (tmp_path / "clean.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([HEADER, *rows])
    sheet = [[], ["Customers"], [], HEADER, *rows[:30], [], *rows[30:]]
    path = write_workbook(tmp_path / "book.xlsx", [["hidden", 1]], sheet, hidden_index=0)
    expected = read_labels(tmp_path / "clean.csv")
    assert expected
    assert read_labels(path, runner=runner) == expected


def test_rejects_totals_row(tmp_path):
    rows = generate_rows()
    totals = ["Total", None, None, sum(row[3] for row in rows), sum(row[4] for row in rows)]
    with pytest.raises(UserError, match="--last-row"):
        read_labels(write_workbook(tmp_path / "book.xlsx", [HEADER, *rows, totals]))


def test_error_names_the_sheet_row(tmp_path):
    rows = generate_rows()
    rows[40][4] = None
    with pytest.raises(UserError, match=r"line 44\b.*spend"):
        read_labels(write_workbook(tmp_path / "book.xlsx", [[], [], HEADER, *rows]))


def test_rejects_several_sheets_by_name(tmp_path):
    sheet = [HEADER, *generate_rows()]
    with pytest.raises(UserError, match=r"table0.*table1"):
        read_labels(write_workbook(tmp_path / "book.xlsx", sheet, sheet))


def test_rejects_truncated_workbook(tmp_path):
    path = write_workbook(tmp_path / "book.xlsx", [HEADER, *generate_rows()])
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match="workbook"):
        read_labels(path)
