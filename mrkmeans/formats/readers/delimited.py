"""CSV, TSV and other delimited text: schema sampling, and parsing of chunks.

A chunk is parsed by the first of three methods that succeeds:

1. pyarrow converts well-formed lines directly to numbers;
2. pyarrow splits the lines into strings, and each field is then converted;
3. the csv module splits them, which also handles quoted line breaks and locates an invalid line.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv
lazy import pyarrow.compute as pc

from mrkmeans.formats.arrow import combine_chunks, from_numpy, from_strings, to_numpy
from mrkmeans.formats.readers.arrow_columns import format_list_length_message
from mrkmeans.formats.readers.batch import (
    MultilineFieldError,
    ParsedChunk,
    reject_row,
    split_values_and_weights,
    validate_dense_values,
)
from mrkmeans.formats.readers.reader import OpenFile, TextReader
from mrkmeans.formats.readers.text.dialect import (
    DETECTION_ROWS,
    HIVE_DELIMITER,
    NO_DELIMITER,
    Dialect,
    FieldList,
    create_ambiguous_point_error,
    detect_dialect,
    has_number,
    iter_csv_records,
    normalize_to_csv,
    resolve_decimal_separator,
    split_physical_lines,
)
from mrkmeans.formats.readers.text.header import (
    apply_names_option,
    build_column_names,
    find_common_field_count,
    find_header,
    find_numeric_fields,
    has_row_names,
    has_word2vec_header,
    reject_totals_row,
)
from mrkmeans.formats.readers.text.lines import WHITESPACE_CHARACTERS, collapse_spaces, count_lines, decode_utf8
from mrkmeans.formats.readers.text.quotes import (
    RowShape,
    detect_stray_quote,
    find_unquoted_line_end,
    has_escapes,
    has_quotes,
    has_text_after_quote,
    make_unclosed_quote_error,
    reject_stray_quotes,
    split_ignoring_quotes,
)
from mrkmeans.formats.readers.text.vectors import (
    VectorFormat,
    detect_vector_columns,
    is_vector_value,
    parse_vector_elements,
    reject_ambiguous_pairs,
    reject_unparsed_vectors,
    split_vector_elements,
)
from mrkmeans.formats.schema.parse_errors import ParseError, UnreadableInputError, format_value
from mrkmeans.formats.schema.sample import (
    ColumnSample,
    SchemaSample,
    build_text_sample,
    generate_column_names,
    get_sample_row_count,
)
from mrkmeans.formats.schema.schema import Schema, Source
from mrkmeans.formats.schema.values import MISSING_TOKENS
from mrkmeans.options.read import ReadOptions, get_string_column_names, to_string_tuple
lazy from mrkmeans.formats.readers.text.number_parsing import parse_numeric_columns

_GROUP_WITH_TRAILING_ZERO = re.compile(rb"\.\d\d0(?!\d)")


@dataclass(frozen=True)
class DelimitedReader(TextReader):
    dialect: Dialect
    first_row_line: int | None = None  # from 0. An error on this line suggests that the header was misdetected.
    has_header: bool = False
    header: tuple[str, ...] = ()  # verbatim; empty if it has numbers. A later line that repeats it is skipped.
    vector_formats: tuple[tuple[int, VectorFormat], ...] = ()  # the columns of vectors, by index

    @classmethod
    def parse_sample(cls, opened_file: OpenFile) -> SchemaSample:
        prefix, options = opened_file.text_prefix, opened_file.options
        dialect = detect_dialect(prefix.text, options)
        text = normalize_to_csv(prefix.text.encode(), dialect).decode()
        records = list(islice(iter_csv_records(text, dialect), DETECTION_ROWS))
        if not records:
            return SchemaSample(opened_file.file, None, (), [], has_rows=False)
        if dialect.rejects_stray_quotes:
            reject_stray_quotes(text, records, prefix.is_complete, dialect)
        header, data_start = _find_header_by_string_columns(records, dialect, opened_file) or _find_header_with_vectors(
            records, dialect, options
        )
        width = len(header) if header else find_common_field_count([fields for _, _, fields in records[data_start:]])
        data_records = list(
            islice(iter_csv_records(text, dialect), data_start, data_start + get_sample_row_count(width))
        )
        header_fields = tuple(map(str.strip, header)) if header and not has_number(header) else ()
        if width == 1 and get_string_column_names(options):
            header_fields = ()  # a document or a category may equal the header
        data_records = [record for record in data_records if tuple(map(str.strip, record[2])) != header_fields]
        is_quoted = bool(data_records) and split_physical_lines(text)[data_records[0][0]].startswith('"')
        if header and has_row_names(header, [fields for _, _, fields in data_records], is_quoted):
            header, width = ["", *header], width + 1
        # Lines that --bad-rows will skip are excluded from column inference.
        inference_records = [
            record for record in data_records if len(record[2]) == width or not options.bad_rows
        ] or data_records
        rows = [(fields + [""] * width)[:width] for _, _, fields in inference_records]
        line_indices = [line for line, _, _ in inference_records]
        names = apply_names_option(build_column_names(header, rows, width), to_string_tuple(options.names))
        string_columns = get_string_column_names(options)
        vector_formats = {
            i: vector_format
            for i, vector_format in detect_vector_columns(rows, bool(header), options).items()
            if names[i] not in string_columns
        }
        if rows and not options.columns and options.text is None:
            reject_unparsed_vectors(names, rows, line_indices[0])
        if (
            rows
            and dialect.delimiter == "\t"
            and not (header or vector_formats or options.decimal or options.thousands)
        ):
            reject_ambiguous_pairs(rows, line_indices[0])
        if not vector_formats or dialect.delimiter == ";":
            dialect = resolve_decimal_separator(dialect, options, rows, line_indices)
        if options.last_row == "auto":
            reject_totals_row(text, data_start, prefix.last_line, prefix.is_complete, dialect)
        # If the first quoted line break is after the sample, a task finds it and raises MultilineFieldError.
        spans_lines = any(next_line > line + 1 for line, next_line, _ in records[:data_start] + data_records)
        reader = cls(
            prefix.encoding,
            prefix.compression,
            is_splittable=prefix.is_uncompressed_utf8 and not spans_lines,
            preamble_offsets=prefix.get_preamble_offsets(records[data_start - 1][1] if data_start else 0),
            dialect=dialect,
            first_row_line=prefix.skipped_line_count + data_records[0][0] if data_records else None,
            has_header=bool(header),
            header=header_fields,
            vector_formats=tuple(vector_formats.items()),
        )
        slot_count = width + sum(vector_format.width - 1 for vector_format in vector_formats.values())
        rows = rows[: get_sample_row_count(slot_count)]
        columns = [
            _build_column_sample([row[index] for row in rows], dialect, vector_formats.get(index))
            for index in range(width)
        ]
        return SchemaSample(
            opened_file.file, reader, names, columns, bool(rows), has_column_names=bool(header or options.names)
        )

    def parse_rows(self, schema: Schema, source: Source, data: bytes) -> ParsedChunk:
        data = normalize_to_csv(data, self.dialect)
        may_be_grouped = self.dialect.rejects_ambiguous_points and _GROUP_WITH_TRAILING_ZERO.search(data)
        parsed_chunk = None if may_be_grouped else _parse_as_numbers(schema, source, self, data)
        return parsed_chunk or _parse_as_strings(schema, source, self, data)

    def may_have_totals(self) -> bool:
        return True

    def get_empty_line_characters(self) -> str:
        return WHITESPACE_CHARACTERS + self.dialect.delimiter

    def find_last_row_end(self, data: bytes, line_end: int) -> int:
        return find_unquoted_line_end(data, line_end, self.dialect)

    def count_title_lines(self, source: Source) -> int:
        return len(self.preamble_offsets) - self.has_header

    def format_error(self, parse_error: ParseError, source: Source, line_offset: int) -> str:
        message = super().format_error(parse_error, source, line_offset)
        if parse_error.line_in_batch is not None and line_offset + parse_error.line_in_batch == self.first_row_line:
            message += " If the table starts elsewhere, pass --skip-rows N or --header yes|no."
        return message


def _find_header_by_string_columns(
    records: Sequence[tuple[int, int, FieldList]], dialect: Dialect, opened_file: OpenFile
) -> tuple[FieldList | None, int] | None:
    """Return the result of `find_header` if --text or --categories determines it, and otherwise None.

    A table without numbers has no other evidence of a header.
    """
    options, rows = opened_file.options, [list(map(str.strip, fields)) for _, _, fields in records]
    if not (names := get_string_column_names(options)) or options.header == "no":
        return None
    max_nonempty_count = 0  # a title has fewer non-empty fields than the header
    for index, row in enumerate(rows if names != {"auto"} else ()):
        nonempty_count = sum(map(bool, row))
        if names.issubset(row) and nonempty_count > max_nonempty_count:
            return records[index][2], index + 1
        max_nonempty_count = max(max_nonempty_count, nonempty_count)
    if (
        options.header == "yes"
        or find_numeric_fields(rows, find_common_field_count(rows))
        or any(map(names.issubset, rows))
    ):
        return None
    repeats_first_row = any(
        field and field == first_row_field
        for row in rows[1:]
        if row != rows[0]
        for field, first_row_field in zip(row, rows[0])
    )
    if repeats_first_row or dialect.delimiter == HIVE_DELIMITER or names.issubset(generate_column_names(len(rows[0]))):
        return None, 0
    if options.names:
        message = f"{format_value(','.join(rows[0]))} could be column names or data. Pass --header yes or --header no."
        raise UnreadableInputError(records[0][0], None, message)
    return None


def _find_header_with_vectors(
    records: Sequence[tuple[int, int, FieldList]], dialect: Dialect, options: ReadOptions
) -> tuple[FieldList | None, int]:
    """Call `find_header`, counting a vector or a value from --na as a number."""
    rows = [fields for _, _, fields in records]
    if dialect.delimiter == " " and options.header == "auto" and has_word2vec_header(rows):
        return None, 1
    width, na_values = find_common_field_count(rows), to_string_tuple(options.na)
    vector_formats = detect_vector_columns([row for row in rows[len(rows) // 2 :] if len(row) == width], False, options)

    def normalize_field(index: int, field: str) -> str:
        is_vector = index in vector_formats and is_vector_value(field, na_values)
        return "0.5" if is_vector or field.strip() in na_values else field

    if vector_formats or na_values:
        rows = [[normalize_field(index, field) for index, field in enumerate(row)] for row in rows]
    header, data_start = find_header(rows, [line for line, _, _ in records], options.header)
    is_title = (
        header and options.header == "auto" and len(header) == width and any(not header[i] for i in vector_formats)
    )
    return None if is_title else header, data_start


def _build_column_sample(fields: Sequence[str], dialect: Dialect, vector_format: VectorFormat | None) -> ColumnSample:
    if vector_format is None:
        return build_text_sample(fields, dialect)
    elements = [
        element
        for row in map(vector_format.split_elements, fields)
        if len(row) == vector_format.width
        for element in row
    ]
    return ColumnSample(
        "number",
        build_text_sample(elements).numeric_values.reshape(-1, vector_format.width),
        list_width=vector_format.width,
    )


def _parse_as_numbers(schema: Schema, source: Source, reader: DelimitedReader, data: bytes) -> ParsedChunk | None:
    slots = source.get_numeric_slots()
    vector_formats = dict(reader.vector_formats)
    missing_tokens = [*MISSING_TOKENS, *schema.na_values]
    scalar_indices = {index for index, _ in slots if index not in vector_formats}
    # Without numeric slots, this method cannot detect an empty line.
    if reader.dialect.thousands or scalar_indices & set(source.passthrough_indices) or not slots:
        return None
    types = [
        pa.float64() if i in scalar_indices else pa.string() if name else pa.null()
        for i, name in enumerate(source.column_names)
    ]
    columns = _read_with_pyarrow(source, reader.dialect, data, types, missing_tokens)
    if columns is None:
        return None
    elements: dict[int, list[np.ndarray]] = {}
    for index in dict.fromkeys(index for index, _ in slots):
        column_elements = (
            [to_numpy(columns[index])]
            if index in scalar_indices
            else parse_vector_elements(columns[index], vector_formats[index], missing_tokens)
        )
        if column_elements is None:
            return None
        elements[index] = column_elements
    numbers = [elements[index][element] for index, element in slots]
    if all(columns[index].null_count for index in elements) and np.isnan(numbers).all(axis=0).any():
        return None  # this may be an empty line, which must not become a row
    values, weights = validate_dense_values(schema, *split_values_and_weights(schema, numbers, len(columns[0])))
    return ParsedChunk(values, weights, columns, len(values))


def _parse_as_strings(schema: Schema, source: Source, reader: DelimitedReader, data: bytes) -> ParsedChunk:
    missing_tokens = [*MISSING_TOKENS, *schema.na_values]
    types = [pa.string() if name else pa.null() for name in source.column_names]
    columns = _read_with_pyarrow(source, reader.dialect, data, types, missing_tokens)
    deferred_error, field_count_errors = None, dict[int, UnreadableInputError]()
    if columns is None:
        columns, line_indices, line_spans, deferred_error = _read_with_csv_module(
            source, reader, data, field_count_errors, schema.max_bad_rows
        )
        trimmed_columns = [pc.utf8_trim_whitespace(column) for column in columns]
        is_row = np.ones(len(line_spans), bool)
    else:
        trimmed_columns = [
            pc.utf8_trim_whitespace(column) for column, name in zip(columns, source.column_names) if name
        ]
        is_row = sum(to_numpy(pc.binary_length(column)) for column in trimmed_columns) > np.zeros(
            len(trimmed_columns[0])
        )
        if reader.dialect.delimiter == NO_DELIMITER and not is_row.all():  # "" is an empty document
            is_row |= np.array([line == 2 * reader.dialect.quote.encode() != b"" for line in data.splitlines()])
        line_indices, line_spans = np.arange(len(is_row)), np.ones(len(is_row), int)
    is_row &= ~_find_repeated_headers(trimmed_columns, reader.header)
    for row_index, error in zip(
        np.flatnonzero(is_row).searchsorted(list(field_count_errors)).tolist(), field_count_errors.values()
    ):
        reject_row(schema, row_index, error)
    row_indices, line_indices = from_numpy(np.flatnonzero(is_row)), line_indices[is_row]
    columns = [column.take(row_indices) for column in columns]

    slots, vector_formats, row_count = source.get_numeric_slots(), dict(reader.vector_formats), len(row_indices)
    elements = {index: [columns[index]] for index, _ in slots}
    for index in sorted(elements.keys() & vector_formats.keys()):
        elements[index], valid_count = split_vector_elements(columns[index], vector_formats[index], missing_tokens)
        if valid_count < row_count:
            invalid_field = format_value(columns[index][valid_count].as_py())
            message = f"in {invalid_field}, {format_list_length_message(vector_formats[index].width)}"
            row_count = valid_count
            deferred_error = UnreadableInputError(int(line_indices[valid_count]), source.column_names[index], message)
        if reader.dialect.decimal != ".":  # a vector's elements always use a decimal point
            elements[index] = [
                pc.replace_substring(element_column, ".", reader.dialect.decimal) for element_column in elements[index]
            ]
    numbers = [elements[index][element][:row_count] for index, element in slots]
    for column in numbers if reader.dialect.rejects_ambiguous_points else ():
        is_grouped = pc.match_substring_regex(column, r"^\s*-?[1-9]\d{0,2}\.\d\d0\s*$")
        if len(grouped_indices := np.flatnonzero(to_numpy(is_grouped) == 1)):
            raise create_ambiguous_point_error(
                int(line_indices[grouped_indices[0]]), column[grouped_indices[0]].as_py()
            )
    values, weights = parse_numeric_columns(
        schema, numbers, row_count, lambda row_index: int(line_indices[row_index]), reader.dialect
    )
    if deferred_error:
        raise deferred_error
    line_count = count_lines(data)
    return ParsedChunk(values, weights, columns, line_count, line_count - int(line_spans[is_row].sum()))


def _find_repeated_headers(columns: Sequence[pa.Array], header: Sequence[str]) -> np.ndarray:
    """Return a mask of the rows that equal `header`, as in files concatenated by `cat` or `hadoop fs -getmerge`."""
    is_header = np.full(len(columns[0]), len(header) >= len(columns))
    for column, name in zip(columns, header):
        if is_header.any():
            is_header &= to_numpy(pc.is_in(column, from_strings([name, "\ufeff" + name])))
    return is_header


def _read_with_pyarrow(
    source: Source, dialect: Dialect, data: bytes, types: Sequence[pa.DataType], missing_tokens: Sequence[str]
) -> list[pa.Array] | None:
    """Return the columns with exactly one row per line, or None if pyarrow cannot produce that."""
    has_quoting = has_quotes(data, dialect) or has_escapes(data, dialect)
    if has_quoting and (dialect.skip_initial_space or dialect.delimiter == " "):
        return None
    if dialect.rejects_stray_quotes and has_text_after_quote(data, dialect):
        return None
    line_count = count_lines(data)
    # pyarrow allocates a row of nulls for each empty line, and many of those would exhaust memory. A data row takes at
    # least one byte more than its field count, so a higher line count than that allows implies empty lines.
    if (line_count - 1) * (len(types) - source.column_names.count("") + 1) > len(data):
        return None
    if dialect.delimiter == " ":
        data = collapse_spaces(data)
    if has_quoting:  # append an empty line: if it is not returned as a row, a quote is unclosed
        data += b"\r\n" if data.endswith((b"\r", b"\n")) else b"\n\n"
    names = [str(index) for index in range(len(types))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quote or False,
                escape_char=dialect.escape or False,
                newlines_in_values=has_quoting,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict(zip(names, types)), null_values=missing_tokens, decimal_point=dialect.decimal
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != line_count + has_quoting:
        return None
    columns = [combine_chunks(column) for column in table.slice(0, len(table) - has_quoting).columns]
    if dialect.skip_initial_space and pa.string() in types:
        return [pc.ascii_ltrim(column, " ") if column.type == pa.string() else column for column in columns]
    return columns


def _read_with_csv_module(
    source: Source,
    reader: DelimitedReader,
    data: bytes,
    field_count_errors: dict[int, UnreadableInputError],
    max_field_count_errors: int,
) -> tuple[list[pa.Array], np.ndarray, np.ndarray, Exception | None]:
    """Read with the csv module, up to the first invalid record.

    Return the string columns, each row's first line index, each row's line count, and the error to raise, if any. Up to
    `max_field_count_errors` lines with the wrong field count become empty rows, and their errors are added to
    `field_count_errors` by row index.
    """
    width = len(source.column_names)
    required_count = width - source.column_names.count("")
    rows: list[list[str]] = []
    line_indices, line_spans, line_count = [], [], count_lines(data)
    deferred_error: Exception | None = None
    dialect, text = reader.dialect, decode_utf8(data)
    checks_quotes = dialect.rejects_stray_quotes and has_quotes(data, dialect)
    is_malformed = checks_quotes and has_text_after_quote(data, dialect)
    physical_lines = split_physical_lines(text) if checks_quotes else []
    shape = RowShape(required_count, sorted({index for index, _ in source.get_numeric_slots()}))
    for line, next_line, fields in iter_csv_records(text, dialect):
        spans_lines = next_line > line + 1
        if reader.is_splittable and spans_lines:
            deferred_error = MultilineFieldError()
        elif next_line > line_count:
            deferred_error = make_unclosed_quote_error(line, dialect)
        elif checks_quotes and (spans_lines or is_malformed or len(fields) < width):
            # A one-line record has a stray quote only if it lacks fields and would have them all with quotes ignored.
            may_quote_delimiter = not spans_lines and len(fields) < width == len(
                split_ignoring_quotes(physical_lines[line], dialect)
            )
            deferred_error = detect_stray_quote(
                line, physical_lines[line:next_line], dialect, shape, 1 if may_quote_delimiter else 2
            )
        if not deferred_error and (
            len(fields) < required_count
            or (len(fields) > required_count and _has_extra_fields(fields, required_count, width))
        ):
            message = (
                f"expected {required_count} fields and found {len(fields)} in "
                f"{format_value(dialect.delimiter.join(fields))}. Correct the line, or check --delimiter and --quote."
            )
            if (
                not dialect.escape
                and len(fields) > required_count
                and any(field.endswith("\\") for field in fields[:-1])
            ):
                message += " If a backslash escapes a delimiter, as in Hive, pass --escape '\\'."
            if dialect.delimiter == "\t" and len(fields) > required_count == len(" ".join(fields).split()):
                message += " If several tabs may separate two fields, pass --delimiter space."
            if spans_lines or len(field_count_errors) == max_field_count_errors:
                deferred_error = UnreadableInputError(line, None, message)
            else:
                field_count_errors[len(rows)] = UnreadableInputError(line, None, message)
        if deferred_error:
            break
        rows.append([""] * required_count if len(rows) in field_count_errors else fields)
        line_indices.append(line)
        line_spans.append(next_line - line)
    columns = [from_strings([row[index] for row in rows]) for index in range(required_count)]
    return columns, np.array(line_indices, int), np.array(line_spans, int), deferred_error


def _has_extra_fields(fields: Sequence[str], required_count: int, width: int) -> bool:
    """Return True if a value follows the last column. Empty fields there, from a trailing delimiter, are valid."""
    return any(map(str.strip, fields[width:])) or not MISSING_TOKENS.issuperset(map(str.strip, fields[required_count:]))
