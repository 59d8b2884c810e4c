"""The input of a run: files to parse, or a table that `mrkmeans pack` wrote."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Sequence

from mrkmeans.core.data.table_statistics import StatisticsSpec
from mrkmeans.drivers.checkpoints import Checkpoints
from mrkmeans.drivers.runners.base import Platform, Runner
from mrkmeans.drivers.tables.packed_table import check_table_readable, reopen_table
from mrkmeans.drivers.tables.packing import PackedRows, pack_files
from mrkmeans.errors import UserError
from mrkmeans.formats.packed.description import find_packed_table
from mrkmeans.formats.packed.table import StoredTable
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.schema.selection import select_columns
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.files import InputFile


@dataclasses.dataclass(frozen=True)
class RunInput(abc.ABC):
    files: Sequence[InputFile]
    read_options: ReadOptions  # the effective options; a packed table has its own
    schema: Schema

    @property
    def used_files(self) -> Sequence[InputFile]:
        """The files that the run metadata lists."""
        return self.files

    @abc.abstractmethod
    def pack_rows(self, statistics_spec: StatisticsSpec, runner: Runner, checkpoints: Checkpoints) -> PackedRows: ...

    @abc.abstractmethod
    def describe_first_job(self) -> str:
        """Return a description of the first job, for --dry-run."""

    @abc.abstractmethod
    def get_fingerprint(self) -> object:
        """Return a serializable value that changes whenever the rows may have changed."""

    @abc.abstractmethod
    def drop_weights(self) -> RunInput:
        """Return this input without weights, for a run that did not request them."""

    @abc.abstractmethod
    def to_storable_input(self) -> RunInput:
        """Return an input that is packed in the persistent format."""


@dataclasses.dataclass(frozen=True)
class FileInput(RunInput):
    select_schema: Callable[[ReadOptions], Schema]  # returns the schema for other read options
    is_persistent: bool = False  # as in PackPlan

    @property
    def used_files(self) -> Sequence[InputFile]:
        return [source.file for source in self.schema.sources]

    def pack_rows(self, statistics_spec: StatisticsSpec, runner: Runner, checkpoints: Checkpoints) -> PackedRows:
        empty_file_count = len(self.files) - len(self.schema.sources)
        return pack_files(self.schema, statistics_spec, runner, checkpoints, empty_file_count, self.is_persistent)

    def get_fingerprint(self) -> object:
        return self.schema

    def drop_weights(self) -> RunInput:
        return self

    def to_storable_input(self) -> RunInput:
        has_string_columns = self.schema.categorical_columns or self.schema.text_column is not None
        return dataclasses.replace(
            self, is_persistent=True, schema=self._build_passthrough_schema() if has_string_columns else self.schema
        )

    def _build_passthrough_schema(self) -> Schema:
        """Return a schema with categorical and text columns as passthrough columns. Each later run encodes them."""
        requested_schema = self.schema
        string_columns = (
            requested_schema.categorical_columns
            if requested_schema.text_column is None
            else (requested_schema.text_column,)
        )
        schema = self.select_schema(dataclasses.replace(self.read_options, categories=string_columns, text=None))
        if schema.columns:  # with categorical columns, the dtype would always be float64
            numeric_options = dataclasses.replace(self.read_options, columns=schema.columns, categories=None, text=None)
            schema = dataclasses.replace(schema, dtype=self.select_schema(numeric_options).dtype)
        return dataclasses.replace(
            schema,
            passthrough_reasons=(*schema.passthrough_reasons, *((name, "asked") for name in string_columns)),
            low_cardinality_columns=(*schema.low_cardinality_columns, *requested_schema.categorical_columns),
            # A reader flags bad rows in their values, so without numeric columns it needs one categorical column.
            categorical_columns=string_columns[:1] if schema.max_bad_rows and not schema.columns else (),
        )

    def describe_first_job(self) -> str:
        sources = self.schema.sources
        return f"pack {len(sources):,} file(s) of {sum(source.file.size for source in sources):,} bytes"


@dataclasses.dataclass(frozen=True)
class StoredTableInput(RunInput):
    table: StoredTable

    def pack_rows(self, statistics_spec: StatisticsSpec, runner: Runner, checkpoints: Checkpoints) -> PackedRows:
        return reopen_table(self.table, statistics_spec, runner, checkpoints)

    def get_fingerprint(self) -> object:
        return [self.schema, self.files]

    def drop_weights(self) -> RunInput:
        table = dataclasses.replace(self.table, is_weighted=False)
        return StoredTableInput(self.files, self.read_options, table.schema, table)

    def to_storable_input(self) -> RunInput:
        raise UserError(f"{self.table.directory} is already packed. Pass it directly to fit, sweep or predict.")

    def describe_first_job(self) -> str:
        return f"read a packed table of {self.table.metadata.row_count:,} rows"


def open_input(
    files: Sequence[InputFile],
    platform: Platform,
    read_options: ReadOptions,
    explicit_options: Collection[str],
    expected_columns: Sequence[str] | None,
    center_columns: Sequence[str],
) -> RunInput:
    """Return the input for `files`. `explicit_options` names the options that the user set.

    `expected_columns` and `center_columns` are passed to `select_columns`.
    """
    if packed_table := find_packed_table(files, lambda file: platform.get_storage(file.path).open(file)):
        table = StoredTable.from_metadata(*packed_table, read_options, explicit_options, expected_columns)
        check_table_readable(table, platform)
        return StoredTableInput(files, table.read_options, table.schema, table)
    samples = platform.read_schema_samples(files, read_options)
    schema = select_columns(samples, read_options, expected_columns, center_columns)
    return FileInput(
        files,
        read_options,
        schema,
        lambda options: select_columns(samples, options, expected_columns, center_columns),
    )
