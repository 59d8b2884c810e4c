"""Format detection and schema sampling: reading each file's first rows, from which the columns are selected."""

import re
from collections import Counter
from collections.abc import Sequence

from mrkmeans.errors import UserError
from mrkmeans.formats.readers.bad_rows import BAD_ROWS_HINT
from mrkmeans.formats.readers.compression import COMPRESSIONS, detect_compression, peek_magic_bytes
from mrkmeans.formats.readers.reader import FileOpener, OpenFile
from mrkmeans.formats.readers.registry import DELIMITED_FORMAT, INPUT_FORMATS, InputFormat
from mrkmeans.formats.readers.workbook import WORKBOOK_SUFFIXES
from mrkmeans.formats.schema.parse_errors import UnreadableInputError, format_parse_error, make_file_changed_error
from mrkmeans.formats.schema.sample import MIN_SCHEMA_SAMPLE_ROWS, SchemaSample
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.schema.selection import select_columns
from mrkmeans.options.read import ReadOptions, check_read_options
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.local import LOCAL_STORAGE

# Common unsupported formats, by magic bytes.
UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "a zip archive (or a .xlsx or .npz under another name)",
    b"\xd0\xcf\x11\xe0": "an Office file (or a .xls under another name)",
    b"\xfd7zXZ": "compressed with xz",
    b"\xff\x06\0\0sNaPpY": "compressed with snappy's framing format, not Hadoop's",
    b"\x80\x04\x95": "a pickle, which is never loaded",
    b"\x80\x05\x95": "a pickle, which is never loaded",
    b"\x89HDF": "an HDF5 file",
    b"SQLite f": "an SQLite database",
}


def infer_schema(
    files: Sequence[InputFile],
    options: ReadOptions,
    expected_columns: Sequence[str] | None = None,
    initial_center_columns: Sequence[str] = (),
) -> Schema:
    """Return the schema of local `files`. See `select_columns` for `expected_columns` and `initial_center_columns`."""
    check_read_options(options)
    samples = [read_schema_sample(file, options, LOCAL_STORAGE.open, len(files) == 1) for file in files]
    return select_columns(samples, options, expected_columns, initial_center_columns)


def read_schema_sample(
    file: InputFile, options: ReadOptions, open_file: FileOpener, is_only_file: bool
) -> SchemaSample:
    try:
        with open_file(file) as stream:
            if not peek_magic_bytes(stream):  # empty files are not listed as input
                raise make_file_changed_error()
            opened_file = OpenFile(file, stream, options, is_only_file)
            return _detect_format(opened_file).load_reader_class().read_sample(opened_file)
    except UnreadableInputError as error:
        raise UserError(
            format_parse_error(error.parse_error, file.path) + BAD_ROWS_HINT * error.parse_error.is_bad_row
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {file.path}: {error.strerror or error}.") from None


def _detect_format(opened_file: OpenFile) -> InputFormat:
    path, magic = opened_file.file.path.lower(), peek_magic_bytes(opened_file.stream)
    if path.endswith(WORKBOOK_SUFFIXES):
        return DELIMITED_FORMAT
    for input_format in INPUT_FORMATS:
        if (input_format.magic_pattern and re.match(input_format.magic_pattern, magic)) or (
            input_format.suffix and path.endswith(input_format.suffix)
        ):
            return input_format
    for signature, description in UNSUPPORTED_FORMATS.items():
        if magic.startswith(signature) and not detect_compression(magic):
            format_names = ", ".join(input_format.display_name for input_format in reversed(INPUT_FORMATS))
            message = (
                f"this is {description}. Convert it to one of {format_names}. "
                f"Text may be compressed with {', '.join(name for name in COMPRESSIONS if name != 'workbook')}."
            )
            raise UnreadableInputError(None, None, message)
    if opened_file.options.delimiter:
        return DELIMITED_FORMAT
    input_format = _detect_text_format(opened_file.text_prefix.text)
    if input_format is DELIMITED_FORMAT and opened_file.options.bad_rows:
        # The first line may be a bad row, so use the most common format among the first lines.
        lines = filter(str.strip, opened_file.text_prefix.text.split("\n", MIN_SCHEMA_SAMPLE_ROWS)[:-1])
        return Counter([DELIMITED_FORMAT, *map(_detect_text_format, lines)]).most_common(1)[0][0]
    return input_format


def _detect_text_format(text: str) -> InputFormat:
    return next(
        input_format
        for input_format in INPUT_FORMATS
        if input_format.text_pattern is not None and re.match(input_format.text_pattern, text)
    )
