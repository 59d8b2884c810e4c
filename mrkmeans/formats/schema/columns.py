"""The columns of all input files, merged by name.

This module locates the selected columns in each file, validates the columns that a file does not store, and infers the
types of partition keys.
"""

import datetime
import difflib
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from mrkmeans.errors import UserError
from mrkmeans.formats.schema.parse_errors import format_list, format_value
from mrkmeans.formats.schema.sample import ColumnSample, SchemaSample, collect_non_missing_values, compute_finite_median
from mrkmeans.formats.schema.schema import Source
from mrkmeans.formats.schema.values import DEFAULT_NUMBER_FORMAT, parse_lenient_number

# Only integers that round-trip to the same digits: `05` remains a string.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")

SlotsByColumn = dict[str, list[str]]  # each column's slots: `x` has `x`, and the list `emb` has `emb[0]`, `emb[1]`...

_COMMON_COLUMNS_HINT = "Name the columns that all files share with --columns."

# The number of file samples that determine a column's type. One is not enough, since a file may have very few rows.
MAX_INFERENCE_SAMPLES = 16

# The Arrow types that can be constructed from their names, to build a column that a file does not store.
_PRIMITIVE_TYPE = re.compile(r"u?int\d+|float|double|bool|string|date32\[day\]")

ColumnSignature = tuple[tuple[str, ...], tuple[int, ...]]  # `column_names` and `list_widths`, as in Source


@dataclass(frozen=True)
class MergedColumns:
    samples: Sequence[SchemaSample]
    signatures: list[ColumnSignature]  # one per sample
    # Thousands of files typically have few signatures, so most work is done once per signature, on its first file.
    sample_by_signature: dict[ColumnSignature, SchemaSample]
    slots_by_column: SlotsByColumn  # the stored columns, and then the partition keys
    samples_by_column: dict[str, list[ColumnSample]]  # each stored column's sample from every file that has it
    partition_key_types: dict[str, str]  # the Arrow type of each partition key that some file does not store

    @classmethod
    def from_samples(cls, samples: Sequence[SchemaSample]) -> MergedColumns:
        signatures = [
            (sample.column_names, tuple(column.list_width for column in sample.columns)) for sample in samples
        ]
        sample_by_signature: dict[ColumnSignature, SchemaSample] = {}
        for signature, sample in zip(signatures, samples):
            sample_by_signature.setdefault(signature, sample)
        slots_by_column: SlotsByColumn = {}
        for sample in sample_by_signature.values():
            _reject_duplicate_names(sample)
            for name, column in zip(sample.column_names, sample.columns):
                if name and name not in slots_by_column:
                    slots_by_column[name] = list_slot_names(name, column)
        samples_by_column: dict[str, list[ColumnSample]] = {name: [] for name in slots_by_column}
        for sample in samples:
            for name, column in zip(sample.column_names, sample.columns):
                if name:
                    samples_by_column[name].append(column)
        key_types = infer_unstored_partition_keys(samples)
        slots_by_column.update({name: [name] for name in key_types if name not in slots_by_column})
        return cls(samples, signatures, sample_by_signature, slots_by_column, samples_by_column, key_types)

    def select_inference_samples(self) -> dict[str, list[ColumnSample]]:
        return {
            name: _select_non_empty_samples(column_samples) for name, column_samples in self.samples_by_column.items()
        }

    def build_sources(
        self, clustered_slots: list[str], weight: str | None, passthrough_columns: list[str], missing_policy: str
    ) -> tuple[Source, ...]:
        """Locate the selected columns in each file."""
        numeric_slots = clustered_slots + ([] if weight is None else [weight])
        source_by_signature = {
            signature: locate_columns(sample, numeric_slots, passthrough_columns, self.slots_by_column)
            for signature, sample in self.sample_by_signature.items()
        }
        sources = tuple(
            replace(
                source_by_signature[signature],
                file=sample.file,
                reader=sample.reader,
                has_column_names=sample.has_column_names,
            )
            for signature, sample in zip(self.signatures, self.samples)
        )
        for source, sample in zip(sources, self.samples):
            if source.unstored_indices:
                check_unstored_columns(source, sample, sources[0], clustered_slots, weight, missing_policy)
        return sources

    def compute_medians(self, slots: Sequence[str]) -> tuple[float, ...]:
        samples_by_column, locations = self.samples_by_column, self._resolve_slots(slots)
        return tuple(
            compute_finite_median(samples_by_column[name][0].numeric_values[:, element])
            if name in samples_by_column
            else 0.0
            for name, element in locations
        )

    def is_true_of_all_types(self, slots: Sequence[str], predicate: Callable[[ColumnSample], bool]) -> bool:
        """Return True if every file stores each of `slots` in a column that satisfies `predicate`."""
        used_names = {name for name, _ in self._resolve_slots(slots)}
        return used_names.isdisjoint(self.partition_key_types) and all(
            predicate(column_sample) for name in used_names for column_sample in self.samples_by_column[name]
        )

    def get_common_types(self, passthrough_columns: Iterable[str]) -> dict[str, str]:
        """Return the Arrow type of each of `passthrough_columns` that has the same type in all files."""
        types = {}
        for name in passthrough_columns:
            key_type = {self.partition_key_types[name]} if name in self.partition_key_types else set()
            arrow_type, *other_types = {
                column_sample.arrow_type for column_sample in self.samples_by_column.get(name, ())
            } | key_type
            if arrow_type and not other_types and (self.is_in_all_files(name) or _PRIMITIVE_TYPE.fullmatch(arrow_type)):
                types[name] = arrow_type
        return types

    def is_in_all_files(self, name: str) -> bool:
        return len(self.samples_by_column.get(name, ())) == len(self.samples)

    def _resolve_slots(self, slots: Sequence[str]) -> list[tuple[str, int]]:
        """Return the column name and element index of each slot."""
        location_by_slot = {
            slot: (name, element)
            for name, column_slots in self.slots_by_column.items()
            for element, slot in enumerate(column_slots)
        }
        return [location_by_slot[slot] for slot in slots]


def infer_unstored_partition_keys(samples: Sequence[SchemaSample]) -> dict[str, str]:
    """Return the Arrow type of each key that some file does not store. Case is ignored, as in Hive and Spark."""
    values_by_key: dict[str, set[str]] = {}
    for sample in samples:
        stored_names = set(map(str.lower, sample.column_names)) if sample.file.partition else set()
        for name, value in sample.file.partition:
            if name.lower() not in stored_names:
                values_by_key.setdefault(name, set()).update(() if value is None else [value])
    return {name: _infer_partition_type(key_values) for name, key_values in values_by_key.items()}


def find_stored_partition_keys(samples: Sequence[SchemaSample]) -> list[str]:
    """Return the columns that duplicate a partition key. A column with a key's name but other values does not."""
    is_duplicate_by_name: dict[str, bool] = {}
    for sample in samples:
        keys = {name.lower(): value for name, value in sample.file.partition}
        for name, column in zip(sample.column_names, sample.columns) if keys else ():
            if name.lower() in keys:
                key_number = parse_partition_number(keys[name.lower()])
                is_duplicate = all(
                    math.isnan(number) or math.isclose(number, key_number, rel_tol=1e-6)
                    for number in column.numeric_values.flat
                )
                is_duplicate_by_name[name] = is_duplicate_by_name.get(name, True) and is_duplicate
    return [name for name, is_duplicate in is_duplicate_by_name.items() if is_duplicate]


def parse_partition_number(value: str | None) -> float:
    """Parse a partition value as a finite number, or return NaN."""
    number = math.nan if value is None or "_" in value else parse_lenient_number(value, DEFAULT_NUMBER_FORMAT)
    return number if math.isfinite(number) else math.nan


def _infer_partition_type(values: Collection[str]) -> str:
    """Return the Arrow type of a key. Integers and dates get the types that Spark infers for them."""
    if values and all(map(_INTEGER.fullmatch, values)):
        return "int32" if all(-(2**31) <= int(value) < 2**31 for value in values) else "int64"
    return "date32[day]" if values and all(map(_is_iso_date, values)) else "string"


def _is_iso_date(value: str) -> bool:
    try:
        return datetime.date.fromisoformat(value).isoformat() == value
    except ValueError:
        return False


def list_slot_names(name: str, column: ColumnSample) -> list[str]:
    return [f"{name}[{i}]" for i in range(column.list_width)] or [name]


def locate_columns(
    sample: SchemaSample, numeric_slots: list[str], passthrough_columns: list[str], slots_by_column: SlotsByColumn
) -> Source:
    """Build the Source of one file. `numeric_slots` are the clustered slots, followed by the weight's slot."""
    index_by_slot = {
        slot: index
        for index, slot in enumerate(chain(*map(list_slot_names, sample.column_names, sample.columns, strict=False)))
    }
    widths = tuple(column.list_width for column in sample.columns)
    for name, width in zip(sample.column_names, widths):
        if width and name not in passthrough_columns and width != len(slots_by_column[name]):
            raise UserError(
                f"{sample.file.path}, column {format_value(name)}: list length is {width}, but "
                f"{len(slots_by_column[name])} in an earlier file. All files must have the same list length."
            )
    unstored_indices = tuple(index for index, name in enumerate(numeric_slots) if name not in index_by_slot)
    # A column that the file has in a different case, or as a list of a different length, does not count as missing.
    lowercase_names = {name.lower() for name in sample.column_names}
    for name in (numeric_slots[index] for index in unstored_indices):
        if name.lower() in lowercase_names or name.rpartition("[")[0] in filter(None, sample.column_names):
            raise UserError(f"{format_missing_column_message(sample, name)} {_COMMON_COLUMNS_HINT}")
    index_by_name = {name: index for index, name in enumerate(sample.column_names)}
    numeric_indices = tuple(index_by_slot[name] for name in numeric_slots if name in index_by_slot)
    passthrough_indices = tuple(index_by_name.get(name, -1) for name in passthrough_columns)
    return Source(
        sample.file,
        sample.reader,
        sample.column_names,
        widths,
        sample.has_column_names,
        numeric_indices,
        passthrough_indices,
        unstored_indices,
    )


def check_unstored_columns(
    source: Source,
    sample: SchemaSample,
    first_source: Source,
    clustered_slots: list[str],
    weight: str | None,
    missing_policy: str,
) -> None:
    """Raise UserError unless each unstored numeric column of `source` is a valid partition key or may be missing."""
    keys = dict(source.file.partition)
    names = [[*clustered_slots, str(weight)][slot_index] for slot_index in source.unstored_indices]
    missing_names = [name for name in names if name not in keys]
    has_no_common_slot = {*source.unstored_indices, *first_source.unstored_indices}.issuperset(
        range(len(clustered_slots))
    )
    is_different_table = has_no_common_slot and clustered_slots
    is_header_missing = sample.has_column_names != first_source.has_column_names
    if missing_names and (is_different_table or is_header_missing):
        raise UserError(f"{format_missing_column_message(sample, missing_names[0])} {_COMMON_COLUMNS_HINT}")
    if clustered_slots and set(names).issuperset(clustered_slots):
        raise UserError("--columns names only partition keys. Add a column that the files store.")
    if missing_names and missing_policy == "error":
        raise UserError(
            f"{format_missing_column_message(sample, missing_names[0])} Pass --missing mean to impute it, or "
            "--missing skip to skip that file's rows, or name the columns that all files share with --columns."
        )
    for name in filter(keys.__contains__, names):
        value, location = keys[name], f"{source.file.path}, partition key {format_value(name)}"
        if value is None and missing_policy == "error":
            raise UserError(f"{location}: the value is missing. Pass --missing skip or --missing mean.")
        if value is not None and math.isnan(parse_partition_number(value)):
            raise UserError(
                f"{location}: {format_value(value)} is not a number. Remove the key from --columns and --weight."
            )
        if name == weight and parse_partition_number(value) < 0:
            raise UserError(f"{location}: the weight {value} is negative. Weights must be at least 0.")


def format_missing_column_message(sample: SchemaSample, name: str) -> str:
    names = [
        *filter(None, sample.column_names),
        *(key for key, _ in sample.file.partition if key not in sample.column_names),
    ]
    close_matches = [
        candidate for candidate in names if candidate.lower() == name.lower()
    ] or difflib.get_close_matches(name, names, 1)
    hint = f" Did you mean {format_value(close_matches[0])}?" if close_matches else ""
    column_list = format_list(map(format_value, names))
    return f"{sample.file.path} has no column {format_value(name)}. Its columns are {column_list}.{hint}"


def _select_non_empty_samples(column_samples: list[ColumnSample]) -> list[ColumnSample]:
    """Return the samples that determine a column's type: the first few non-empty ones, or else the first one."""
    non_empty = (
        column_sample
        for column_sample in column_samples
        if column_sample.value_type != "string" or collect_non_missing_values([column_sample])
    )
    return list(islice(non_empty, MAX_INFERENCE_SAMPLES)) or column_samples[:1]


def _reject_duplicate_names(sample: SchemaSample) -> None:
    for name, count in Counter(filter(None, sample.column_names)).items():
        if count > 1:
            raise UserError(f"{sample.file.path} has {count} columns named {format_value(name)}. Rename all but one.")
