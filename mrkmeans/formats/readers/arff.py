"""Weka's ARFF: a list of attributes, then comma-separated rows. Numeric attributes are clustered by default."""

import re
from dataclasses import dataclass, replace
from itertools import islice

from mrkmeans.formats.readers.batch import ParsedChunk
from mrkmeans.formats.readers.delimited import DelimitedReader
from mrkmeans.formats.readers.reader import OpenFile
from mrkmeans.formats.readers.text.dialect import DETECTION_ROWS, Dialect, iter_csv_records, split_physical_lines
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_value
from mrkmeans.formats.schema.sample import SchemaSample, build_text_sample, get_sample_row_count
from mrkmeans.formats.schema.schema import Schema, Source
from mrkmeans.options.read import get_quote_character

_ATTRIBUTE = re.compile(r"""(?i)\s*@attribute\s+(?:'((?:\\.|[^'\\])+)'|"([^"]+)"|([^\s{]+))\s*(\{|\w+)""")
_COMMENT = re.compile(rb"(?<![^\r\n])[ \t]*%[^\r\n]*")
# The `ColumnSample.value_type` of each attribute type. A nominal type starts with a brace.
VALUE_TYPE_BY_ATTRIBUTE_TYPE = {
    "numeric": "number",
    "real": "number",
    "integer": "number",
    "{": "text",
    "string": "text",
    "date": "date",
}


@dataclass(frozen=True)
class ArffReader(DelimitedReader):
    @classmethod
    def parse_sample(cls, opened_file: OpenFile) -> SchemaSample:
        prefix, lines = opened_file.text_prefix, split_physical_lines(opened_file.text_prefix.text)
        header_line_count = next((i + 1 for i, line in enumerate(lines) if line.strip().lower().startswith("@data")), 0)
        attributes = [
            _parse_attribute(line, i)
            for i, line in enumerate(lines[:header_line_count])
            if re.match(r"(?i)\s*@attr", line)
        ]
        if not attributes:
            message = "this ARFF file has no attributes and @DATA line near its start. Check that it is not truncated."
            raise UnreadableInputError(None, None, message)
        text = _strip_comments("".join(lines[header_line_count:]).encode()).decode()
        if text.lstrip().startswith("{"):
            raise UnreadableInputError(
                None, None, "sparse ARFF is not supported. Save the table as libsvm, or as dense ARFF."
            )
        width, dialect = len(attributes), _detect_arff_dialect(text, lines[:header_line_count], opened_file)
        rows = [
            (fields + [""] * width)[:width]
            for _, _, fields in islice(iter_csv_records(text, dialect), get_sample_row_count(width))
        ]
        columns = [
            replace(
                build_text_sample([row[index] for row in rows], dialect),
                value_type=VALUE_TYPE_BY_ATTRIBUTE_TYPE[attribute_type],
            )
            for index, (_, attribute_type) in enumerate(attributes)
        ]
        reader = cls(
            prefix.encoding,
            prefix.compression,
            prefix.is_uncompressed_utf8,
            prefix.get_preamble_offsets(header_line_count),
            dialect,
            has_header=True,
        )
        return SchemaSample(opened_file.file, reader, tuple(name for name, _ in attributes), columns, bool(rows))

    def parse_rows(self, schema: Schema, source: Source, data: bytes) -> ParsedChunk:
        return super().parse_rows(schema, source, _strip_comments(data))


def _parse_attribute(line: str, line_index: int) -> tuple[str, str]:
    """Return the name and the type of the attribute that `line` declares."""
    match = _ATTRIBUTE.match(line)
    if not match or match[4].lower() not in VALUE_TYPE_BY_ATTRIBUTE_TYPE:
        message = (
            f"{format_value(line.strip())} is not a numeric, nominal, string or date attribute. Correct or remove it."
        )
        raise UnreadableInputError(line_index, None, message)
    return re.sub(r"\\(.)", r"\1", match[1] or match[2] or match[3]), match[4].lower()


def _detect_arff_dialect(text: str, header_lines: list[str], opened_file: OpenFile) -> Dialect:
    """Return the dialect of `text`. Weka writes commas and single quotes, but also reads tabs, spaces and double
    quotes.
    """
    first_lines = "".join(split_physical_lines(text)[:DETECTION_ROWS])
    nominal_declarations = "".join(line for line in header_lines if "{" in line and not line.startswith("%"))
    first_quote = re.search(r"""(?<![^\s,{])['"]""", first_lines + nominal_declarations)
    quote = (
        get_quote_character(opened_file.options)
        if opened_file.options.quote
        else first_quote[0]
        if first_quote
        else "'"
    )
    return Dialect(
        delimiter="," if "," in first_lines else " ",
        skip_initial_space=", " in first_lines,
        quote=quote,
        rejects_stray_quotes=False,
        escape="\\",
    )


def _strip_comments(data: bytes) -> bytes:
    """Replace each comment with a space, which preserves line numbers."""
    return _COMMENT.sub(b" ", data) if b"%" in data else data
