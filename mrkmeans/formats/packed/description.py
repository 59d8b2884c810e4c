"""The metadata of a packed table (table.json), and detection of a packed table among the input files."""

import dataclasses
import json
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

from mrkmeans.errors import UserError
from mrkmeans.storage.files import InputFile

TABLE_METADATA_FILE, PARTS_DIRECTORY = "table.json", "rows"
PACKED_FORMAT_NAME, PACKED_FORMAT_VERSION = "mrkmeans packed table", 1
PACKED_LAYOUTS = DENSE_LAYOUT, SPARSE_LAYOUT, NON_NUMERIC_LAYOUT = "dense", "sparse", "no numbers"
PART_PATH_PATTERN = re.compile(rf"(?P<table>.*)/{PARTS_DIRECTORY}/(?P<name>(blocks|whole|arrays)-\d{{6}}-\d{{15}})")
# PACKED_FORMAT_NAME occurs within this many bytes of the start of table.json.
FORMAT_PREFIX_BYTES = 256


@dataclasses.dataclass(frozen=True)
class TableMetadata:
    """The contents of table.json. Stored keys never change, and a new key must be optional when it is read."""

    array_storage: str  # "files", or "base64" within the lines
    row_count: int
    dtype: str
    columns: list[str]
    passthrough_reasons: list[list[str]]  # [name, reason]
    weight_column: str | None
    sample_medians: list[float]
    input_columns: list[str]
    has_column_names: bool
    read_options: dict[str, Any]  # keyed by flag
    skipped_input: dict[str, int]
    bad_rows: list[list[Any]]  # [file, line, text, reason]
    segment_first_rows: dict[str, int]  # the index of each segment's first row
    part_sizes: dict[str, int]  # in bytes, keyed by part name
    sparse_width: int = 0
    low_cardinality_columns: list[str] | None = None  # the passthrough columns that `--categories auto` selects

    @property
    def layout(self) -> str:
        return SPARSE_LAYOUT if self.sparse_width else DENSE_LAYOUT if self.columns else NON_NUMERIC_LAYOUT

    @property
    def width(self) -> int:
        """The number of stored columns. A table without numeric columns stores one, which only marks bad rows."""
        return self.sparse_width or len(self.columns) or 1

    def to_json(self) -> str:
        fields = {
            "format": PACKED_FORMAT_NAME,
            "version": PACKED_FORMAT_VERSION,
            "layout": self.layout,
            "arrays": self.array_storage,
            "rows": self.row_count,
            "dtype": self.dtype,
            "columns": self.columns,
            "kept": self.passthrough_reasons,
            "weight": self.weight_column,
            "typical": self.sample_medians,
            "input_columns": self.input_columns,
            "named": self.has_column_names,
            "reading": self.read_options,
            "passed_over": self.skipped_input,
            "bad_rows": self.bad_rows,
            "stretches": self.segment_first_rows,
            "parts": self.part_sizes,
            "sparse_width": self.sparse_width,
            "few_valued": self.low_cardinality_columns,
        }
        fields["crc32"] = _compute_checksum(fields)
        lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items()]
        return "{\n" + ",\n".join(lines) + "\n}\n"


def find_packed_table(
    files: Sequence[InputFile], open_file: Callable[[InputFile], BinaryIO]
) -> tuple[InputFile, TableMetadata] | None:
    """Return the table.json file and its metadata if `files` are a packed table, otherwise None.

    Raise UserError unless `files` are exactly the files of one table.
    """
    part_matches = {file.path: match for file in files if (match := PART_PATH_PATTERN.fullmatch(file.path))}
    table_directories = {match["table"] for match in part_matches.values()}
    for file in files:
        directory, _, name = file.path.rpartition("/")
        if name != TABLE_METADATA_FILE:
            continue
        with open_file(file) as stream:
            prefix = stream.read(FORMAT_PREFIX_BYTES)
            if directory not in table_directories and f'"{PACKED_FORMAT_NAME}"'.encode() not in prefix:
                continue
            metadata = _parse_metadata(prefix + stream.read(), directory)
        if table_directories - {directory} or not all(
            input_file.path.startswith(f"{directory}/") for input_file in files
        ):
            raise UserError(
                f"{directory} is a packed table, which must be the only input. Pack all the files together."
            )
        actual_sizes = {part_matches[part.path]["name"]: part.size for part in files if part.path in part_matches}
        _check_parts(directory, metadata.part_sizes, actual_sizes)
        return file, metadata
    if table_directories:
        raise make_corrupt_table_error(min(table_directories), f"{TABLE_METADATA_FILE} is missing from the input")
    return None


def make_corrupt_table_error(directory: str, cause: str) -> UserError:
    return UserError(f"The packed table {directory} is corrupt: {cause}. Restore the entire directory, or pack again.")


def _parse_metadata(text: bytes, directory: str) -> TableMetadata:
    try:
        fields = json.loads(text)
        if fields["version"] > PACKED_FORMAT_VERSION:
            raise _make_newer_version_error(directory, f"version {fields['version']}")
        if fields["layout"] not in PACKED_LAYOUTS:
            raise _make_newer_version_error(directory, f"the layout {fields['layout']!r}")
        if fields.pop("crc32") != _compute_checksum(fields):
            raise make_corrupt_table_error(directory, f"{TABLE_METADATA_FILE} does not match its checksum")
        return TableMetadata(
            array_storage=fields["arrays"],
            row_count=fields["rows"],
            dtype=fields["dtype"],
            columns=fields["columns"],
            passthrough_reasons=fields["kept"],
            weight_column=fields["weight"],
            sample_medians=fields["typical"],
            input_columns=fields["input_columns"],
            has_column_names=fields["named"],
            read_options=fields["reading"],
            skipped_input=fields["passed_over"],
            bad_rows=fields["bad_rows"],
            segment_first_rows=fields["stretches"],
            part_sizes=fields["parts"],
            sparse_width=fields.get("sparse_width", 0),
            low_cardinality_columns=fields.get("few_valued"),
        )
    except UserError:
        raise
    except ValueError, TypeError, LookupError, RecursionError:
        raise make_corrupt_table_error(directory, f"{TABLE_METADATA_FILE} cannot be read") from None


def _make_newer_version_error(directory: str, unsupported_feature: str) -> UserError:
    return UserError(
        f"The packed table {directory} has {unsupported_feature}, from a newer mrkmeans. "
        "Upgrade to read it, or pack again."
    )


def _compute_checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def _check_parts(directory: str, expected_sizes: dict[str, int], actual_sizes: dict[str, int]) -> None:
    if not actual_sizes:
        raise make_corrupt_table_error(directory, f"the input has {TABLE_METADATA_FILE} but no part files")
    for name in sorted({*expected_sizes, *actual_sizes}):
        if expected_sizes.get(name) != actual_sizes.get(name):
            if name not in actual_sizes:
                problem = "is missing"
            elif name in expected_sizes:
                problem = f"has changed size from {expected_sizes[name]:,} to {actual_sizes[name]:,} bytes"
            else:
                problem = f"is not listed in {TABLE_METADATA_FILE}"
            raise make_corrupt_table_error(directory, f"{PARTS_DIRECTORY}/{name} {problem}")
