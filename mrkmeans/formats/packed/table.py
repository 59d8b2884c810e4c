"""A packed table as one run uses it: its read options, the selected columns, and its schema."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.errors import UserError
from mrkmeans.formats.packed.description import (
    PARTS_DIRECTORY,
    TABLE_METADATA_FILE,
    TableMetadata,
    make_corrupt_table_error,
)
from mrkmeans.formats.packed.parts import BlockProjection, CorruptPartError, PartReader
from mrkmeans.formats.readers.bad_rows import BadRow
from mrkmeans.formats.readers.batch import Batch
from mrkmeans.formats.schema.parse_errors import format_value
from mrkmeans.formats.schema.sample import SchemaSample
from mrkmeans.formats.schema.schema import Schema, Source, SparseColumnName
from mrkmeans.formats.schema.selection import match_model_columns, resolve_string_columns
from mrkmeans.formats.wire.blocks import BlockLayout
from mrkmeans.formats.wire.checksums import ChecksumAccumulator
from mrkmeans.options.declaration import get_option_declarations
from mrkmeans.options.read import ReadOptions, parse_names, parse_separator, to_string_tuple
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.local import LOCAL_STORAGE

# The read options that each run may set. All others are fixed when the table is packed.
STRING_COLUMN_OPTIONS = ("categories", "text")


@dataclasses.dataclass(frozen=True)
class StoredTable:
    metadata_file: InputFile  # table.json
    metadata: TableMetadata
    columns: tuple[str, ...]  # the selected columns, under the names that the run uses
    column_indices: tuple[int, ...] | None  # their stored indices; None selects all columns in stored order
    is_weighted: bool
    read_options: ReadOptions  # the stored options, with the run's values for STRING_COLUMN_OPTIONS
    categorical_columns: tuple[str, ...] = ()
    text_column: str | None = None

    @classmethod
    def from_metadata(
        cls,
        file: InputFile,
        metadata: TableMetadata,
        read_options: ReadOptions,
        explicit_options: Collection[str],
        expected_columns: Sequence[str] | None,
    ) -> StoredTable:
        """Open the table for a run. `expected_columns` are a model's columns, if there is a model.

        Raise UserError if an option named in `explicit_options` differs between `read_options` and the table.
        """
        stored_options, names = metadata.read_options, metadata.columns
        fixed_options = {
            name: stored_options[option.flag]
            for name, option in get_option_declarations(ReadOptions).items()
            if option.flag in stored_options
        }
        table_options = ReadOptions(
            **{**fixed_options, **{name: getattr(read_options, name) for name in STRING_COLUMN_OPTIONS}}
        )
        table = cls(file, metadata, tuple(names), None, metadata.weight_column is not None, table_options)
        table._check_options(read_options, explicit_options)
        sample = SchemaSample(
            dataclasses.replace(file, path=table.directory), None, tuple(names), (), True, metadata.has_column_names
        )
        table = table._resolve_string_columns(sample)
        numeric_columns = (
            [] if table.text_column is not None else names if expected_columns is None else expected_columns
        )
        if not numeric_columns:
            if not table.projection.has_string_columns:
                raise UserError(f"{table.directory} has no numeric column to cluster. Pass --text or --categories.")
            return dataclasses.replace(table, columns=(), column_indices=())
        if expected_columns is None:
            return table
        table_width = metadata.sparse_width
        model_width = expected_columns.width if isinstance(expected_columns, SparseColumnName) else 0
        if table_width != model_width:
            raise UserError(
                f"{table.directory} contains {_describe_row_type(table_width)}, but the model was fitted on "
                f"{_describe_row_type(model_width)}. Pass the source files instead of the packed table."
            )
        if table_width:
            return table
        try:
            matched_names = match_model_columns(expected_columns, names, names, sample)
        except UserError as error:
            raise UserError(f"{error} It is a packed table: choose its columns when you pack it.") from None
        index_by_name = {name: index for index, name in enumerate(names)}
        column_indices = None if matched_names == names else tuple(index_by_name[name] for name in matched_names)
        return dataclasses.replace(table, columns=tuple(expected_columns), column_indices=column_indices)

    @property
    def directory(self) -> str:
        return self.metadata_file.path.removesuffix(f"/{TABLE_METADATA_FILE}")

    @property
    def parts_directory(self) -> str:
        return f"{self.directory}/{PARTS_DIRECTORY}"

    @property
    def bad_rows(self) -> list[BadRow]:
        return [
            BadRow(path=file, line_number=line, text=text, reason=reason)
            for file, line, text, reason in self.metadata.bad_rows
        ]

    @property
    def projection(self) -> BlockProjection:
        return BlockProjection(self.schema, self.column_indices)

    @property
    def schema(self) -> Schema:
        metadata = self.metadata
        names, string_columns = tuple(metadata.input_columns), (*self.categorical_columns, self.text_column)
        indices = range(len(metadata.sample_medians)) if self.column_indices is None else self.column_indices
        return Schema(
            (Source(self.metadata_file, None, names, (0,) * len(names), metadata.has_column_names, (), ()),),
            self.columns,
            passthrough_columns=tuple(name for name, _ in metadata.passthrough_reasons),
            weight_column=metadata.weight_column if self.is_weighted else None,
            missing_policy=self.read_options.missing,
            passthrough_reasons=tuple(
                (name, reason) for name, reason in metadata.passthrough_reasons if name not in string_columns
            ),
            sample_medians=tuple(metadata.sample_medians[index] for index in indices),
            dtype="float64" if self.categorical_columns else metadata.dtype,
            max_bad_rows=self.read_options.bad_rows,
            categorical_columns=self.categorical_columns,
            text_column=self.text_column,
            low_cardinality_columns=tuple(
                name for name in metadata.low_cardinality_columns or () if name not in string_columns
            ),
            sparse_width=metadata.sparse_width,
        )

    def read_batch(self) -> Batch:
        """Read all values (n, d), weights and token counts of a local table."""
        metadata, projection = self.metadata, self.projection
        reader = PartReader(self.parts_directory, metadata.width, metadata.segment_first_rows)
        layout, accumulator = BlockLayout(metadata.segment_first_rows, Encoding(), False), ChecksumAccumulator()
        lines = LOCAL_STORAGE.read_lines(
            self.parts_directory, "whole-*" if projection.has_string_columns else "blocks-*"
        )
        try:
            blocks = list(accumulator.track_blocks(map(reader.parse_block, lines), layout))
        except CorruptPartError as error:
            raise make_corrupt_table_error(self.directory, str(error)) from None
        if discrepancy := accumulator.find_discrepancy(metadata.row_count):
            raise make_corrupt_table_error(self.directory, f"a pass over it {discrepancy}")
        parts, total_counts = [], None
        for block, token_counts in map(projection.project_block, sorted(blocks, key=layout.get_first_row)):
            parts.append(layout.to_raw_rows(block))
            total_counts = total_counts.merge(token_counts) if total_counts and token_counts else token_counts
        rows = Rows.concatenate(parts)
        return Batch(rows.points, rows.weights, token_counts=total_counts)

    def _resolve_string_columns(self, sample: SchemaSample) -> StoredTable:
        """Return a copy with the passthrough columns that --categories or --text names."""
        metadata = self.metadata
        string_options = ReadOptions(**{name: getattr(self.read_options, name) for name in STRING_COLUMN_OPTIONS})
        passthrough_names = [name for name, _ in metadata.passthrough_reasons]
        known_names = list(dict.fromkeys([*metadata.input_columns, *passthrough_names]))
        if (
            metadata.low_cardinality_columns is None
            and "auto" in to_string_tuple(string_options.categories)
            and "auto" not in known_names
        ):
            raise UserError(f"{self.directory} does not list its categories. Name them in --categories, or pack again.")
        sample = dataclasses.replace(sample, column_names=tuple(known_names))
        categories, text_column = resolve_string_columns(
            string_options, known_names, metadata.low_cardinality_columns or (), sample
        )
        for flag, name in *(("--categories", name) for name in categories), ("--text", text_column):
            if name is not None and metadata.sparse_width:
                raise UserError(f"{flag} is not supported for {self.directory}, which has sparse rows. Omit it.")
            if name is not None and name not in passthrough_names:
                problem = "as numbers" if name in metadata.columns else "without its values"
                raise UserError(
                    f"{flag}: {self.directory} stores the column {format_value(name)} {problem}. "
                    f"Pack the files again with this column in {flag}."
                )
        return dataclasses.replace(self, categorical_columns=categories, text_column=text_column)

    def _check_options(self, read_options: ReadOptions, explicit_options: Collection[str]) -> None:
        if read_options.dates:
            raise UserError(f"--dates does not work on the packed table {self.directory}. Pass the original files.")
        stored_option_values, requested_options = (
            serialize_read_options(self.read_options),
            serialize_read_options(read_options),
        )
        if requested_options["--columns"] == self.metadata.columns:  # equivalent to the stored value
            stored_option_values["--columns"] = requested_options["--columns"]
        for flag in (
            option.flag for name, option in get_option_declarations(ReadOptions).items() if name in explicit_options
        ):
            if requested_options[flag] != stored_option_values[flag]:
                value = (
                    ",".join(stored_option_values[flag])
                    if isinstance(stored_option_values[flag], list)
                    else stored_option_values[flag]
                )
                setting = f"without {flag}" if value is None else f"with {flag} {value!r}"
                raise UserError(
                    f"{self.directory} was packed {setting}, and reading options are fixed by packing. "
                    f"Omit {flag}, or pack the files again with it."
                )


def _describe_row_type(sparse_width: int) -> str:
    return f"sparse rows of {sparse_width:,} columns" if sparse_width else "dense rows"


def serialize_read_options(read_options: ReadOptions) -> dict[str, Any]:
    """Return the read options as normalized JSON values keyed by flag, so that equivalent spellings compare equal.

    The values of STRING_COLUMN_OPTIONS are null.
    """
    values_by_flag: dict[str, Any] = {}
    for name, option in get_option_declarations(ReadOptions).items():
        if name in ("dates", "reference_date"):  # `pack` does not have them
            continue
        value = None if name in STRING_COLUMN_OPTIONS else getattr(read_options, name)
        if value is not None and option.parse is parse_names:
            value = list(to_string_tuple(value))
        elif value is not None:
            value = parse_separator(value) if name in ("delimiter", "decimal", "thousands") else option.parse(value)
        values_by_flag[option.flag] = value
    return {**values_by_flag, "--weight": read_options.weight or None}
