"""JSON Lines: one object per line. pyarrow parses a chunk if it can, and otherwise the json module does."""

import codecs
import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow as pa
lazy import pyarrow.json

from mrkmeans.formats.arrow import combine_chunks, escape_surrogates, from_strings
from mrkmeans.formats.readers.arrow_columns import find_majority_length, format_list_length_message, parse_arrow_columns
from mrkmeans.formats.readers.bad_rows import collect_valid_rows
from mrkmeans.formats.readers.batch import ParsedChunk, reject_row
from mrkmeans.formats.readers.reader import OpenFile, TextReader
from mrkmeans.formats.readers.text.lines import count_line_ends, count_lines, decode_utf8, drop_lines
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_value
from mrkmeans.formats.schema.sample import (
    ColumnSample,
    SchemaSample,
    build_passthrough_sample,
    build_text_sample,
    get_sample_row_count,
)
from mrkmeans.formats.schema.schema import Schema, Source, SourceList
from mrkmeans.formats.schema.values import is_number_like
from mrkmeans.options.read import is_column_excluded
lazy from mrkmeans.formats.readers.text.number_parsing import parse_numeric_columns

_NON_EMPTY_LINE = re.compile(rb"\S[^\r\n]*")


class NumberLiteral(str):
    """The verbatim text of a JSON number."""


class _Punctuation(str):
    """A bracket or separator in JSON text."""


_DECODER = json.JSONDecoder(parse_int=NumberLiteral, parse_float=NumberLiteral, parse_constant=NumberLiteral)


@dataclass(frozen=True)
class JsonLinesReader(TextReader):
    arrow_types: tuple[str, ...]  # per column, the Arrow type that represents its sample verbatim, or ""
    empty_key_index: int | None = None  # the index of the column whose key is "", which is named `Unnamed: i`

    @classmethod
    def parse_sample(cls, opened_file: OpenFile) -> SchemaSample:
        prefix = opened_file.text_prefix
        body, _ = drop_lines(prefix.data.removeprefix(codecs.BOM_UTF8), prefix.skipped_line_count)
        rows = collect_valid_rows((row for _, row in _iter_objects(body)), opened_file.options)
        keys = tuple(dict.fromkeys(key for row in rows for key in row))
        names = tuple(key or f"Unnamed: {index}" for index, key in enumerate(keys))
        rows = rows[: get_sample_row_count(len(names))]
        values = [[row.get(key) for row in rows] for key in keys]
        if empty_columns := [
            (key, column) for key, column in zip(keys, values) if all(value in (None, []) for value in column)
        ]:
            # The type of these columns can only be inferred from later rows.
            later_rows = [row for _, row in _iter_objects(body) if isinstance(row, dict)]
            for key, column in empty_columns:
                later_values = [row[key] for row in later_rows if row.get(key) not in (None, [])][: len(rows)]
                if _has_fractions(later_values):
                    column[:] = later_values
        for name, column in zip(names, values):
            if any(map(_is_spark_vector, column)) and not is_column_excluded(name, opened_file.options):
                message = "Spark vectors are not supported in JSON. Save the table as Parquet or ORC, or pass --keep."
                raise UnreadableInputError(None, name, message)
        widths = list(map(_infer_list_width, values))
        row_count = get_sample_row_count(sum(width or 1 for width in widths))
        columns = [_build_column_sample(column[:row_count], width) for column, width in zip(values, widths)]
        reader = cls(
            prefix.encoding,
            prefix.compression,
            prefix.is_uncompressed_utf8,
            prefix.get_preamble_offsets(),
            tuple(map(_infer_arrow_type, values)),
            keys.index("") if "" in keys else None,
        )
        return SchemaSample(opened_file.file, reader, names, columns, bool(rows))

    def parse_rows(self, schema: Schema, source: Source, data: bytes) -> ParsedChunk:
        # A key absent from the sample matters if columns are inferred, or if the schema has columns absent from it.
        checks_keys = schema.is_inferred or bool(source.unstored_indices) or -1 in source.passthrough_indices
        columns = _read_with_pyarrow(source, self.arrow_types, data, checks_keys)
        if columns is not None:
            # On an error, the json module parses the chunk again and reports the first error in file order.
            with contextlib.suppress(UnreadableInputError):
                return parse_arrow_columns(schema, source, columns)
        return _parse_with_json_module(schema, source, data)


def _get_json_keys(source: Source) -> list[str]:
    """Return the JSON key of each column of `source`. It equals the column name unless the key is empty."""
    empty_key_index = source.reader.empty_key_index if isinstance(source.reader, JsonLinesReader) else None
    return ["" if index == empty_key_index else name for index, name in enumerate(source.column_names)]


def _parse_with_json_module(schema: Schema, source: Source, data: bytes) -> ParsedChunk:
    rows: list[dict[str, Any]] = []
    line_indices, deferred_error = [], None
    slots, keys = source.get_numeric_slots(), _get_json_keys(source)
    list_widths = {index: source.list_widths[index] for index, _ in slots if source.list_widths[index]}
    known_keys = set(keys)
    used_keys = (
        {key for template in cast(SourceList, schema.sources).templates for key in _get_json_keys(template)}
        if source.unstored_indices or -1 in source.passthrough_indices
        else ()
    )
    try:
        for line, row in _iter_objects(data):
            if isinstance(row, UnreadableInputError):
                reject_row(schema, len(rows), row)
                row = {}
            for key in sorted(row.keys() - known_keys):
                if row[key] is not None and (schema.is_inferred or key in used_keys):
                    message = (
                        "this key is not in the first rows, from which the columns are inferred. Move a line that "
                        "has it to the start, or name the columns to cluster with --columns."
                    )
                    raise UnreadableInputError(line, key, message)
            for index, width in list_widths.items():
                if row.get(keys[index]) == []:
                    row[keys[index]] = None
                value = row.get(keys[index])
                if value is not None and (not isinstance(value, list) or len(value) != width):
                    raise UnreadableInputError(line, source.column_names[index], format_list_length_message(width))
            rows.append(row)
            line_indices.append(line)
    except UnreadableInputError as error:
        deferred_error = error

    def build_column(index: int, element: int | None = None) -> pa.Array:
        values = [row.get(keys[index]) for row in rows]
        return from_strings([_to_text(value if element is None else value and value[element]) for value in values])

    numbers = [build_column(index, element if source.list_widths[index] else None) for index, element in slots]
    values, weights = parse_numeric_columns(
        schema, numbers, len(numbers[0]) if numbers else len(line_indices), line_indices.__getitem__
    )
    if deferred_error:
        raise deferred_error
    line_count = count_lines(data)
    return ParsedChunk(
        values,
        weights,
        {i: build_column(i) for i in source.passthrough_indices if i >= 0},
        line_count,
        line_count - len(rows),
    )


def _read_with_pyarrow(
    source: Source, sample_types: Sequence[str], data: bytes, checks_keys: bool
) -> dict[int, pa.Array] | None:
    """Return the used columns with exactly one row per line, or None if pyarrow cannot produce that."""
    types = {
        i: pa.list_(pa.float64()) if source.list_widths[i] else pa.float64() for i, _ in source.get_numeric_slots()
    }
    for index in set(source.passthrough_indices) - {-1}:
        if index in types or not sample_types[index]:
            return None
        types[index] = pa.type_for_alias(sample_types[index])
    # A name that `escape_surrogates` has changed would match no key.
    if not data.startswith(b"{") or any("\\ud" in name for name in source.column_names):
        return None
    keys = _get_json_keys(source)
    arrow_schema = pa.schema([(keys[index], data_type) for index, data_type in types.items()])
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(
                explicit_schema=arrow_schema, unexpected_field_behavior="error" if checks_keys else "ignore"
            ),
        )
        table.validate(full=True)
    except pa.ArrowInvalid:
        return None
    return dict(zip(types, map(combine_chunks, table.columns))) if len(table) == count_lines(data) else None


def _iter_objects(data: bytes) -> Iterator[tuple[int, dict[str, Any] | UnreadableInputError]]:
    """Yield (line index, object or error) for each non-empty line."""
    line = end = 0
    for match in _NON_EMPTY_LINE.finditer(data):
        line, end = line + count_line_ends(data[end : match.start()]), match.end()
        try:
            yield line, _parse_object(match[0], line)
        except UnreadableInputError as error:
            yield line, error


def _parse_object(content: bytes, line: int) -> dict[str, Any]:
    try:
        row = _DECODER.decode(decode_utf8(content, line))
    except RecursionError:
        raise UnreadableInputError(line, None, "this JSON is nested too deeply to read. Flatten it.") from None
    except ValueError:
        row = None
    if not isinstance(row, dict):
        message = (
            f"{format_value(content.decode())} is not one JSON object. JSON Lines has one on each line, with no "
            "comments or trailing commas; `jq -c '.[]'` converts a JSON array."
        )
        raise UnreadableInputError(line, None, message)
    return {escape_surrogates(key): value for key, value in row.items()} if b"\\u" in content else row


def _to_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else _serialize_json(value)


def _serialize_json(value: Any) -> str:
    """Return `value` as JSON with verbatim numbers. Uses a stack, as deep nesting would exceed the recursion limit."""
    parts, pending = [], [value]
    while pending:
        item = pending.pop()
        if not isinstance(item, (list, dict)):
            parts.append(
                item if isinstance(item, (NumberLiteral, _Punctuation)) else json.dumps(item, ensure_ascii=False)
            )
            continue
        if isinstance(item, list):
            opening, closing = "[", "]"
            entries = [[element] for element in item]
        else:
            opening, closing = "{", "}"
            entries = [[key, _Punctuation(": "), element] for key, element in item.items()]
        tokens = [token for entry in entries for token in (_Punctuation(", "), *entry)][1:]
        pending += [_Punctuation(closing), *reversed(tokens), _Punctuation(opening)]
    return "".join(parts)


def _is_spark_vector(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("0", "1") and isinstance(value.get("values"), list)


def _has_fractions(values: list[Any]) -> bool:
    return any("." in str(_to_text(value)) for value in itertools.islice(filter(None, values), 20))


def _infer_list_width(values: list[Any]) -> int:
    """Return the length of a column's numeric lists, or 0."""
    lists = [value for value in values if isinstance(value, list)]
    if _has_fractions(lists):  # an empty list of floats is a missing vector
        lists = list(filter(None, lists))
    items = [item for value in lists[:20] for item in value if item is not None]
    is_numeric = 2 * sum(isinstance(item, str) and is_number_like(item) for item in items) >= max(len(items), 1)
    return find_majority_length(Counter(map(len, lists))) if is_numeric else 0


def _infer_arrow_type(values: list[Any]) -> str:
    """Return the alias of the Arrow type that represents `values` verbatim, or an empty string."""
    non_null_values = [value for value in values if value is not None]
    if (
        all(isinstance(value, NumberLiteral) and value.lstrip("-").isdigit() for value in non_null_values)
        and non_null_values
    ):
        return "int64"
    value_types = set(map(type, non_null_values))
    return "string" if value_types <= {str} else "bool" if value_types == {bool} else ""


def _build_column_sample(values: list[Any], width: int) -> ColumnSample:
    if width:
        elements = [
            _to_text(item) or "" for row in values if isinstance(row, list) and len(row) == width for item in row
        ]
        return ColumnSample(
            "number", np.reshape(build_text_sample(elements).numeric_values, (-1, width)), list_width=width
        )
    if all(isinstance(value, (list, dict)) for value in values):
        return build_passthrough_sample("text")
    return build_text_sample([_to_text(value) or "" for value in values])
