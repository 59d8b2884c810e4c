"""Excel and OpenDocument workbooks. The sheet is decoded to CSV, so that the same rules apply to both."""

import csv
import datetime
import io
import itertools
from collections.abc import Iterator
from typing import BinaryIO

lazy import python_calamine

from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_value

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
ROWS_PER_CHUNK = 1024


def iter_workbook_csv(stream: BinaryIO) -> Iterator[bytes]:
    """Yield the only visible, non-empty sheet as CSV. A line number is the sheet's row number."""
    try:
        workbook = python_calamine.load_workbook(io.BytesIO(stream.read()))
        sheets = [
            sheet
            for metadata in workbook.sheets_metadata
            if metadata.visible == python_calamine.SheetVisibleEnum.Visible
            and metadata.typ == python_calamine.SheetTypeEnum.WorkSheet
            and (sheet := workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)).height
        ]
    except python_calamine.CalamineError as error:
        message = f"cannot open the workbook ({error}). Save it as .xlsx without a password, or as CSV."
        raise UnreadableInputError(None, None, message) from None
    if len(sheets) > 1:
        names = ", ".join(format_value(sheet.name) for sheet in sheets)
        message = f"the workbook has several sheets with data: {names}. Hide all but one, or save that one as CSV."
        raise UnreadableInputError(None, None, message)
    for rows in itertools.batched(sheets[0].iter_rows() if sheets else (), ROWS_PER_CHUNK, strict=False):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_format_cell, row) for row in rows)
        yield text.getvalue().encode()


def _format_cell(value: object) -> str:
    match value:
        case float():  # a workbook stores integers as floats
            return repr(value).removesuffix(".0")
        case datetime.datetime():
            return value.isoformat(" ")
    return str(value)
