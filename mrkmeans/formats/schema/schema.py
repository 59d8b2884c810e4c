"""The schema: the clustered and passthrough columns, and their positions in each input file.

The driver builds it from the schema samples and sends it to the tasks. A *slot* is the position of one number in a row:
a scalar column has one slot, and a list column has one per element.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mrkmeans.formats.schema.parse_errors import ParseError
from mrkmeans.record import Record
from mrkmeans.storage.files import InputFile


@dataclass(frozen=True)
class Source(Record):
    """One input file, and the positions of the schema's columns in it."""

    file: InputFile
    reader: Any  # a Reader (readers/reader.py), opaque to this package; None for a data frame
    column_names: tuple[str, ...]  # in file order; "" for the empty field after a trailing delimiter
    list_widths: tuple[int, ...]  # for each column, the length of its numeric lists, or 0 for scalars
    has_column_names: bool  # False if the file does not name its columns
    numeric_slot_indices: tuple[int, ...]  # the clustered slots, then the weight; indices into `list_slots`
    passthrough_indices: tuple[int, ...]  # indices into `column_names`; -1 for a column that this file lacks
    # Indices, into the clustered columns followed by the weight, of those that the file does not store and that
    # `numeric_slot_indices` therefore omits. Each is a partition key, or is missing in every row of the file.
    unstored_indices: tuple[int, ...] = ()

    def get_numeric_slots(self) -> list[tuple[int, int]]:
        """Return (column index, element index) for each of `numeric_slot_indices`."""
        slots = list_slots(self.list_widths)
        return [slots[index] for index in self.numeric_slot_indices]


@dataclass(frozen=True)
class SourceList(Record, Sequence[Source]):
    """A sequence of sources that serializes compactly: files with the same columns share one template."""

    templates: tuple[Source, ...]  # the first source with each column layout
    # For each source: its file, its reader (None if equal to the template's) and its template index.
    entries: tuple[tuple[InputFile, Any, int], ...]

    @classmethod
    def from_sources(cls, sources: Sequence[Source]) -> SourceList:
        templates: dict[Source, tuple[int, Source]] = {}
        entries = []
        for source in sources:
            template_key = replace(source, file=sources[0].file, reader=None)
            index, template = templates.setdefault(template_key, (len(templates), source))
            entries.append((source.file, None if source.reader == template.reader else source.reader, index))
        return cls(tuple(template for _, template in templates.values()), tuple(entries))

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        return self._expanded_sources[index]

    @functools.cached_property
    def _expanded_sources(self) -> tuple[Source, ...]:
        return tuple(
            replace(self.templates[index], file=file, reader=reader or self.templates[index].reader)
            for file, reader, index in self.entries
        )


class SparseColumnName(tuple[str]):
    """The column names of sparse rows or of a sparse model: the name of the one vector column, with its `width`."""

    width: int

    @classmethod
    def from_name(cls, name: str, width: int) -> SparseColumnName:
        columns = cls((name,))
        columns.width = width
        return columns


def get_row_width(columns: Sequence[str]) -> int:
    """Return the number of values in a row that has `columns`."""
    return columns.width if isinstance(columns, SparseColumnName) else len(columns)


@dataclass(frozen=True)
class Schema(Record):
    sources: Sequence[Source]  # converted to a SourceList
    columns: tuple[str, ...]  # the clustered columns; a list column `emb` gives `emb[0]`, `emb[1]`...
    passthrough_columns: tuple[str, ...] = ()
    weight_column: str | None = None
    missing_policy: str = "error"  # the value of --missing
    passthrough_reasons: tuple[tuple[str, str], ...] = ()  # (column, reason); docs/features.md lists the reasons
    sample_medians: tuple[float, ...] = ()  # each clustered column's median in the first schema sample
    dtype: str = "float64"  # of every batch's values
    typed_columns: tuple[str, ...] = ()  # passthrough columns with one Arrow type in all sources; others become strings
    na_values: tuple[str, ...] = ()  # the value of --na
    fill_types: tuple[tuple[str, str], ...] = ()  # (name, Arrow type) of the `typed_columns` that some file lacks
    max_bad_rows: int = 0  # the value of --bad-rows
    # Set only while a chunk is parsed under --bad-rows: each row's first error is recorded here instead of raised.
    row_errors: dict[int, ParseError] | None = None
    categorical_columns: tuple[str, ...] = ()  # passthrough columns that are also clustered as categories
    text_column: str | None = None  # a passthrough column that is clustered by its terms; `columns` is then empty
    low_cardinality_columns: tuple[str, ...] = ()  # other passthrough columns that may be categorical
    sparse_width: int = 0  # if nonzero, `columns` names one column of sparse vectors of this length
    boolean_columns: tuple[str, ...] = ()  # those of `columns` that are text with the values true and false
    is_inferred: bool = False  # neither an option nor a model lists the columns, so additional columns would be used
    rejects_totals: bool = False  # the value of --last-row is auto
    is_float16: bool = False  # every clustered column has this type, so the blocks on disk have it too
    # The last of `columns`: passthrough columns in these `strptime` formats, as days before `reference_date`.
    date_columns: tuple[str, ...] = ()
    date_formats: tuple[str, ...] = ()
    reference_date: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.sources, SourceList):
            object.__setattr__(self, "sources", SourceList.from_sources(self.sources))
        if self.sparse_width:
            object.__setattr__(self, "columns", SparseColumnName.from_name(self.columns[0], self.sparse_width))

    def to_weight_schema(self) -> Schema:
        """Return the schema that reads only the weights of sparse rows."""
        return replace(self, columns=(), sparse_width=0)

    def drop_date_columns(self) -> Schema:
        """Return the schema of the values that a format's parser produces. Dates are appended to them afterwards."""
        return (
            replace(self, columns=self.columns[: -len(self.date_columns)], date_columns=())
            if self.date_columns
            else self
        )

    def restrict_to_source(self, source: Source) -> Schema:
        """Return the schema for the reader of `source`, without the numeric columns that the file does not store."""
        if self.date_columns:
            return self.drop_date_columns().restrict_to_source(source)
        if not source.unstored_indices:
            return self
        unstored_indices = set(source.unstored_indices)
        columns = tuple(name for index, name in enumerate(self.columns) if index not in unstored_indices)
        return replace(
            self, columns=columns, weight_column=None if len(self.columns) in unstored_indices else self.weight_column
        )


def list_slots(list_widths: Sequence[int]) -> list[tuple[int, int]]:
    """Return (column index, element index) for each slot in a row."""
    return [
        (column_index, element_index)
        for column_index, width in enumerate(list_widths)
        for element_index in range(width or 1)
    ]
