"""The small CSV files that the driver writes itself."""

import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from pyarrow import csv

from mrkmeans.core.kernels.parallel import map_slices
from mrkmeans.formats.arrow import build_table, from_numpy, from_strings
from mrkmeans.formats.readers.bad_rows import BadRow
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.formats.results.model_file import format_number_rows
from mrkmeans.formats.results.tables import format_csv_line, rename_conflicting_columns

# The values that one thread formats at a time.
CSV_SLICE_VALUES = 2**18


def format_numeric_csv(header: Sequence[str], rows: Iterable[Sequence[float]]) -> bytes:
    """Format numbers as CSV that round-trips exactly. NaN becomes an empty field."""
    lines = (",".join("" if math.isnan(value) else repr(value) for value in row) + "\n" for row in rows)
    return format_csv_line(header) + "".join(lines).encode()


def format_centers_csv(result: FitResult) -> bytes:
    """Format centers.csv. Data row i is cluster i, so the file is valid input for --init."""
    if result.is_sparse:
        return _format_sparse_centers_csv(result)

    def format_rows(rows: slice) -> bytes:
        return "".join(f"{line}\n" for line in format_number_rows(result.centers[rows])).encode()

    parts = map_slices(format_rows, len(result.centers), CSV_SLICE_VALUES // result.centers.shape[1] + 1)
    return b"".join([format_csv_line(result.center_names), *parts])


def _format_sparse_centers_csv(result: FitResult) -> bytes:
    """Format one line per nonzero value. Terms are alphanumeric, so they need no quoting."""
    centers: Any = result.centers
    is_text = result.model.encoding.text_column is not None
    terms = from_strings(list(result.center_names)).take(from_numpy(centers.column_indices)) if is_text else None
    arrays = [
        from_numpy(centers.repeat_per_nonzero(np.arange(len(centers)))),
        from_numpy(centers.column_indices) if terms is None else terms,
        from_numpy(centers.values),
    ]
    names, sink = ["cluster", "term" if is_text else "column", "value"], io.BytesIO()
    csv.write_csv(build_table(names, arrays), sink, csv.WriteOptions(include_header=False, quoting_style="none"))
    return format_csv_line(names) + sink.getvalue()


def format_medoids_csv(result: FitResult) -> bytes:
    """Format one line per medoid: its cluster, row index, passthrough values and coordinates."""
    names = list(result.medoids[0]["kept"])
    lines = [["cluster", "row", *rename_conflicting_columns({"cluster", "row"}, [*names, *result.center_names])]]
    for cluster, (medoid, values) in enumerate(zip(result.medoids, result.centers.tolist())):
        passthrough_values = [medoid["kept"][name] or "" for name in names]
        lines.append([str(cluster), str(medoid["row"]), *passthrough_values, *map(repr, values)])
    return b"".join(map(format_csv_line, lines))


def format_rejected_csv(rows: Iterable[BadRow]) -> bytes:
    lines = (
        [
            _escape_control_characters(row.path),
            str(row.line_number),
            _escape_control_characters(row.text),
            _escape_control_characters(row.reason),
        ]
        for row in rows
    )
    return format_csv_line(["file", "line", "text", "reason"]) + b"".join(map(format_csv_line, lines))


def _escape_control_characters(text: str) -> str:
    """Escape line breaks, tabs and other control characters, so that none can start a new field or row."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
