"""Construction of the labels table, and CSV formatting of Arrow tables."""

import re
from collections.abc import Iterable, Mapping, Sequence, Set

import numpy as np
import pyarrow as pa
import pyarrow.csv
lazy import pyarrow.compute as pc

from mrkmeans.formats.arrow import build_table, from_numpy, from_strings, get_numpy_dtype, to_numpy, to_string_array

# Both patterns must be valid for Python's re and for Arrow's RE2.
# A spreadsheet evaluates a formula even after leading whitespace; -5 and @name are not formulas.
FORMULA_PATTERN = r"(?s)^[\t\r\n ]*(=|[-+@].*[(|!])"
NEEDS_QUOTES_PATTERN = r'[,"\r\n]'
# A string without any of these bytes matches neither pattern.
_SPECIAL_BYTES = b'=(|!,"\r\n'


def build_labels_table(
    first_row: int,
    passthrough_table: pa.Table | None,
    clusters: np.ndarray,
    distances: np.ndarray,
    extra_columns: Mapping[str, np.ndarray] | None = None,
) -> pa.Table:
    """Build the table of `row`, the passthrough columns, `cluster`, `distance` and `extra_columns`.

    A passthrough column with a conflicting name is renamed, for example from `cluster` to `input_cluster`.
    """
    output_columns = {"cluster": clusters, "distance": distances, **(extra_columns or {})}
    input_names = passthrough_table.column_names if passthrough_table is not None else []
    row_indices = from_numpy(np.arange(first_row, first_row + len(clusters), dtype=np.int64))
    columns = [
        row_indices,
        *(passthrough_table.columns if passthrough_table is not None else []),
        *map(from_numpy, output_columns.values()),
    ]
    return build_table(
        ["row", *rename_conflicting_columns({"row", *output_columns}, input_names), *output_columns], columns
    )


def rename_conflicting_columns(reserved_names: Set[str], input_names: Sequence[str]) -> list[str]:
    """Return `input_names`, with the prefix `input_` on each name that conflicts with `reserved_names`.

    Spark and Hive are case-insensitive, so a name that differs only in case from a reserved or preceding name is also
    renamed.
    """
    assigned_names = set(reserved_names)
    unavailable_names = assigned_names | {name.lower() for name in input_names}
    names = []
    for name in input_names:
        if name.lower() in assigned_names:
            while name.lower() in unavailable_names:
                name = f"input_{name}"
            unavailable_names.add(name.lower())
        assigned_names.add(name.lower())
        names.append(name)
    return names


def escape_formula(text: str) -> str:
    """Prefix `text` with `'` if a spreadsheet would evaluate it as a formula."""
    return "'" + text if re.match(FORMULA_PATTERN, text) else text


def format_csv_line(fields: Iterable[str]) -> bytes:
    escaped_fields = map(escape_formula, fields)
    quoted_columns = [
        '"' + field.replace('"', '""') + '"' if re.search(NEEDS_QUOTES_PATTERN, field) else field
        for field in escaped_fields
    ]
    return (",".join(quoted_columns) + "\n").encode(errors="replace")


def format_csv_rows(table: pa.Table) -> tuple[pa.Buffer, int]:
    """Return the rows as minimally quoted CSV, and the number of formulas escaped with a leading `'`."""
    columns = [column if _is_csv_numeric_type(column.type) else to_string_array(column) for column in table.columns]
    special_flags = [column.type == pa.string() and _has_special_bytes(column) for column in columns]
    if len(table) and any(special_flags):
        return _format_quoted_csv(columns, special_flags)
    sink = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none", batch_size=8192)
    pyarrow.csv.write_csv(build_table(table.column_names, columns), sink, options)
    return sink.getvalue(), 0


def _is_csv_numeric_type(data_type: pa.DataType) -> bool:
    return get_numpy_dtype(data_type) is not None and data_type != pa.float16()


def _get_string_buffer(strings: pa.Array) -> pa.Buffer:
    """Return the concatenated bytes of `strings`."""
    _, offsets, data = strings.buffers()
    if not len(strings) or data is None:
        return pa.py_buffer(b"")
    bounds = np.frombuffer(offsets, np.int32, strings.offset + len(strings) + 1)
    return data[int(bounds[strings.offset]) : int(bounds[-1])]


def _has_special_bytes(strings: pa.Array) -> bool:
    data = _get_string_buffer(strings).to_pybytes()
    return any(byte in data for byte in _SPECIAL_BYTES)


def _format_quoted_csv(columns: list[pa.Array], special_flags: list[bool]) -> tuple[pa.Buffer, int]:
    """Format CSV with Arrow's string functions, because its CSV writer quotes either every string or none."""
    empty_string, apostrophe, quote, comma, newline = from_strings(["", "'", '"', ",", "\n"])
    fields, escaped_count = [], 0
    for column, is_special in zip(columns, special_flags):
        text = pc.coalesce(to_string_array(column), empty_string)
        if is_special:
            is_formula = pc.match_substring_regex(text, FORMULA_PATTERN)
            if formula_count := int(to_numpy(is_formula).sum()):
                escaped_count += formula_count
                text = pc.if_else(is_formula, pc.binary_join_element_wise(apostrophe, text, empty_string), text)
            quoted_columns = pc.binary_join_element_wise(
                quote, pc.replace_substring(text, '"', '""'), quote, empty_string
            )
            text = pc.if_else(pc.match_substring_regex(text, NEEDS_QUOTES_PATTERN), quoted_columns, text)
        fields.append(text)
    fields[-1] = pc.binary_join_element_wise(fields[-1], newline, empty_string)
    return _get_string_buffer(pc.binary_join_element_wise(*fields, comma)), escaped_count
