"""Column selection: building the schema from the schema samples and the read options.

The columns that --categories and --text name are passthrough columns whose values are also clustered.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mrkmeans.errors import UserError
from mrkmeans.formats.schema.columns import (
    MAX_INFERENCE_SAMPLES,
    MergedColumns,
    SlotsByColumn,
    find_stored_partition_keys,
    format_missing_column_message,
)
from mrkmeans.formats.schema.dates import EPOCH_DATE, infer_date_format
from mrkmeans.formats.schema.parse_errors import format_list, format_value
from mrkmeans.formats.schema.roles import (
    find_numeric_passthrough_columns,
    infer_passthrough_reason,
    reject_ambiguous_columns,
)
from mrkmeans.formats.schema.sample import (
    ColumnSample,
    SchemaSample,
    collect_non_missing_values,
    generate_column_names,
    mask_na_in_sample,
)
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.schema.sparse_columns import resolve_sparse_columns
from mrkmeans.formats.schema.values import BOOLEAN_DIGITS
from mrkmeans.options.read import ReadOptions, parse_names, to_string_tuple

# A text column counts as categorical if its sample has at most this many distinct values, each twice on average.
MAX_AUTO_CATEGORIES = 50
# Longer values are free text.
MAX_AUTO_CATEGORY_LENGTH = 60


def select_columns(
    samples: Sequence[SchemaSample],
    options: ReadOptions,
    expected_columns: Sequence[str] | None,
    initial_center_columns: Sequence[str] = (),
) -> Schema:
    """Build the schema. Files without rows are omitted from its sources.

    `expected_columns` are a model's columns, if there is a model. They are then clustered, all other columns are passed
    through, and `options` may name columns that the table lacks. `initial_center_columns` are never classified as IDs
    by their values.
    """
    date_columns = tuple(dict.fromkeys(to_string_tuple(options.dates)))
    if expected_columns is not None and date_columns:
        expected_columns = [name for name in expected_columns if name not in date_columns]
    samples, expected_columns, sparse_column, sparse_width = resolve_sparse_columns(
        _prepare_samples(samples, options, expected_columns), options, expected_columns
    )
    merged_columns, first_sample = MergedColumns.from_samples(samples), samples[0]
    slots_by_column, samples_by_column = merged_columns.slots_by_column, merged_columns.select_inference_samples()
    rejects_unknown, selectable_names = expected_columns is None, _list_selectable_names(slots_by_column)
    keep_names = _resolve_column_names(options.keep, "--keep", slots_by_column, first_sample, rejects_unknown)
    requested_columns = _resolve_column_names(
        options.columns, "--columns", selectable_names, first_sample, rejects_unknown
    )
    reasons = _infer_reasons_from_types(samples_by_column, merged_columns.partition_key_types)
    low_cardinality_columns = [
        name
        for name in find_low_cardinality_columns(samples_by_column, reasons)
        if name not in (*keep_names, *to_string_tuple(options.dates))
    ]
    categories, text_column = resolve_string_columns(
        options, list(slots_by_column), low_cardinality_columns, first_sample
    )
    for name in date_columns:
        if name not in samples_by_column and name not in slots_by_column:
            raise UserError(f"--dates: {format_missing_column_message(first_sample, name)}")
        if sparse_column or text_column is not None or name in categories:
            raise UserError(
                "--dates does not combine with sparse rows or --text, or with --categories of the same column."
            )
    string_columns = [*categories, *date_columns, *filter(None, [text_column])]
    rejects_ambiguous = expected_columns is None and not requested_columns and text_column is None and not sparse_column
    has_only_string_features = text_column is not None or (
        requested_columns and set(requested_columns) <= set(string_columns)
    )
    if has_only_string_features:
        reasons = {name: reason or "unlisted" for name, reason in reasons.items()}
    if sparse_column:
        reasons = {
            name: None if name == sparse_column else reason or "beside a vector" for name, reason in reasons.items()
        }
    requested_columns = [name for name in requested_columns if name not in string_columns]
    keep_names = list(dict.fromkeys([*keep_names, *string_columns]))

    candidate_columns = {
        name: column_samples
        for name, column_samples in samples_by_column.items()
        if name not in keep_names and name != options.weight
    }
    numeric_columns = [name for name in candidate_columns if not reasons[name]]
    reasons.update(
        _infer_reasons_from_values(
            merged_columns,
            candidate_columns,
            reasons,
            _find_initial_center_columns(numeric_columns, slots_by_column, initial_center_columns),
            rejects_ambiguous,
        )
    )
    clustered_slots, weight, reason_by_passthrough = _assign_column_roles(
        slots_by_column,
        reasons,
        numeric_columns,
        keep_names,
        requested_columns,
        first_sample,
        options,
        expected_columns,
        bool(string_columns),
    )
    for sample in samples if string_columns else ():
        check_string_columns(sample, string_columns, bool(clustered_slots), options.missing)
    types = merged_columns.get_common_types(reason_by_passthrough)
    columns = tuple(clustered_slots if expected_columns is None else expected_columns)

    def has_stored_types(predicate: Callable[[ColumnSample], bool]) -> bool:
        return not (categories or date_columns) and merged_columns.is_true_of_all_types(clustered_slots, predicate)

    return Schema(
        merged_columns.build_sources(clustered_slots, weight, list(reason_by_passthrough), options.missing),
        columns=columns + date_columns,
        date_columns=date_columns,
        date_formats=tuple(infer_date_format(name, samples_by_column.get(name, ())) for name in date_columns),
        reference_date=str(options.reference_date or EPOCH_DATE) if date_columns else "",
        passthrough_columns=tuple(reason_by_passthrough),
        weight_column=weight,
        missing_policy=options.missing,
        max_bad_rows=int(options.bad_rows),
        na_values=to_string_tuple(options.na),
        passthrough_reasons=tuple(
            (name, reason) for name, reason in reason_by_passthrough.items() if name not in string_columns
        ),
        categorical_columns=categories,
        text_column=text_column,
        sparse_width=sparse_width,
        low_cardinality_columns=tuple(
            name for name in low_cardinality_columns if name in reason_by_passthrough and name not in string_columns
        ),
        sample_medians=merged_columns.compute_medians(clustered_slots) + (0.0,) * len(date_columns),
        dtype="float32" if has_stored_types(lambda sample: sample.fits_float32) else "float64",
        is_float16=bool(clustered_slots) and has_stored_types(lambda sample: sample.is_float16),
        typed_columns=tuple(types),
        boolean_columns=tuple(
            name for name, slot in zip(columns, clustered_slots) if _is_boolean_column(samples_by_column.get(slot, ()))
        ),
        is_inferred=expected_columns is None and not requested_columns and text_column is None,
        rejects_totals=options.last_row == "auto",
        fill_types=tuple(
            (name, arrow_type) for name, arrow_type in types.items() if not merged_columns.is_in_all_files(name)
        ),
    )


def find_low_cardinality_columns(
    samples_by_column: Mapping[str, Sequence[ColumnSample]], reasons: Mapping[str, str | None]
) -> tuple[str, ...]:
    """Return the text columns that may be categorical."""

    def has_low_cardinality(values: list[str]) -> bool:
        distinct = set(values)
        return (
            0 < len(distinct) <= min(MAX_AUTO_CATEGORIES, len(values) / 2)
            and max(map(len, distinct)) <= MAX_AUTO_CATEGORY_LENGTH
        )

    return tuple(
        name
        for name, column_samples in samples_by_column.items()
        if reasons[name] == "text" and has_low_cardinality(collect_non_missing_values(column_samples))
    )


def resolve_string_columns(
    options: ReadOptions, known_names: Sequence[str], low_cardinality_columns: Sequence[str], sample: SchemaSample
) -> tuple[tuple[str, ...], str | None]:
    """Return the categorical columns and the text column. `--categories auto` selects `low_cardinality_columns`."""
    requested_categories = options.categories
    categories = (
        (requested_categories,)
        if isinstance(requested_categories, str) and requested_categories in known_names
        else tuple(dict.fromkeys(to_string_tuple(requested_categories)))
    )
    if "auto" in categories and "auto" not in known_names:
        categories = tuple(dict.fromkeys([*low_cardinality_columns, *(name for name in categories if name != "auto")]))
    text_column = None if options.text is None else str(options.text)
    if text_column is not None and (
        to_string_tuple(requested_categories) or set(to_string_tuple(options.columns)) - {text_column}
    ):
        raise UserError(
            f"--text clusters only column {text_column!r}, so it does not combine with --categories or --columns."
        )
    for flag, name in *(("--categories", name) for name in categories), ("--text", text_column):
        if name is not None and name not in known_names:
            raise UserError(f"{flag}: {format_missing_column_message(sample, name)}")
    return categories, text_column


def check_string_columns(
    sample: SchemaSample, string_columns: Sequence[str], has_numbers: bool, missing_policy: str
) -> None:
    """Raise UserError if a file lacks some of `string_columns`, unless `missing_policy` allows missing values."""
    keys = dict(sample.file.partition)
    missing_names = [name for name in string_columns if name not in sample.column_names and name not in keys]
    if not has_numbers and set(string_columns).isdisjoint(sample.column_names):
        remedy = "Every file must store a column that is clustered."
        raise UserError(
            f"{format_missing_column_message(sample, missing_names[0])} {remedy}"
            if missing_names
            else f"{sample.file.path}: --categories or --text selects only partition keys "
            f"({format_list(map(format_value, string_columns))}). {remedy}"
        )
    if missing_names and missing_policy == "error":
        raise UserError(
            f"{format_missing_column_message(sample, missing_names[0])} Pass --missing mean to treat it as missing."
        )


def _is_boolean_column(column_samples: Sequence[ColumnSample]) -> bool:
    """Return True if, in at least one file, the column is text that contains only true and false."""
    values_by_file = (
        collect_non_missing_values([column_sample])
        for column_sample in column_samples
        if not np.isfinite(column_sample.numeric_values).any()
    )
    return any(values and all(value.lower() in BOOLEAN_DIGITS for value in values) for values in values_by_file)


def _prepare_samples(
    samples: Sequence[SchemaSample], options: ReadOptions, expected_columns: Sequence[str] | None
) -> list[SchemaSample]:
    """Return the samples that have rows, with column names and list widths propagated between files."""
    if not any(sample.has_rows for sample in samples):
        raise UserError(f"{samples[0].file.path} has no rows of data. Check that the file is complete.")
    named_samples = _propagate_column_names(
        [mask_na_in_sample(sample, to_string_tuple(options.na)) for sample in samples if sample.has_rows]
    )
    named_samples = _propagate_list_widths(named_samples)
    for reader_class in dict.fromkeys(type(sample.reader) for sample in named_samples if sample.reader):
        named_samples = reader_class.reconcile_samples(named_samples, expected_columns)
    return named_samples


def _infer_reasons_from_values(
    merged_columns: MergedColumns,
    candidate_columns: dict[str, list[ColumnSample]],
    reasons: dict[str, str | None],
    required_features: set[str],
    rejects_ambiguous: bool,
) -> dict[str, str]:
    """Return the passthrough reasons that follow from the values of numeric columns, except `required_features`.

    With `rejects_ambiguous`, raise UserError if the role of a column is ambiguous.
    """
    numeric_columns = {name: samples for name, samples in candidate_columns.items() if not reasons[name]}
    inferred_reasons = find_numeric_passthrough_columns(numeric_columns)
    inferred_reasons.update(
        dict.fromkeys(find_stored_partition_keys(merged_columns.samples[:MAX_INFERENCE_SAMPLES]), "partition")
    )
    if rejects_ambiguous:
        features = {
            name: samples
            for name, samples in numeric_columns.items()
            if name not in inferred_reasons and name not in required_features
        }
        text_columns = {
            name: samples for name, samples in candidate_columns.items() if reasons[name] in ("text", "empty")
        }
        vector_metadata = {
            name: numeric_columns[name]
            for name, reason in inferred_reasons.items()
            if reason == "beside a vector" and name not in required_features
        }
        reject_ambiguous_columns(
            merged_columns.samples[0].file.path,
            features,
            vector_metadata,
            text_columns,
            any(sample.has_column_names for sample in merged_columns.samples),
        )
    return {name: reason for name, reason in inferred_reasons.items() if name not in required_features}


def _infer_reasons_from_types(
    samples_by_column: dict[str, list[ColumnSample]], partition_keys: Iterable[str]
) -> dict[str, str | None]:
    """Return each column's passthrough reason, from its name and type alone, or None for a numeric column."""
    reasons = {name: infer_passthrough_reason(name, columns) for name, columns in samples_by_column.items()}
    if reasons.get("row") == "index" and {"cluster", "distance"} <= reasons.keys():
        reasons.update(cluster="label", distance="label")
    return {**reasons, **{name: "partition" for name in partition_keys if name not in samples_by_column}}


def _find_initial_center_columns(
    numeric_columns: list[str], slots_by_column: SlotsByColumn, initial_center_columns: Sequence[str]
) -> set[str]:
    """Return the numeric columns that the initial centers have: by name, or all if unnamed centers match in width."""
    if tuple(initial_center_columns) == generate_column_names(len(initial_center_columns)):
        slot_count = sum(len(slots_by_column[name]) for name in numeric_columns)
        return set(numeric_columns) if len(initial_center_columns) == slot_count else set()
    return set(numeric_columns).intersection(initial_center_columns)


def _list_selectable_names(slots_by_column: SlotsByColumn) -> Collection[str]:
    return dict.fromkeys(
        [*slots_by_column, *(slot for column_slots in slots_by_column.values() for slot in column_slots)]
    )


def _assign_column_roles(
    slots_by_column: SlotsByColumn,
    reasons: dict[str, str | None],
    numeric_columns: list[str],
    keep_names: list[str],
    requested_columns: list[str],
    first_sample: SchemaSample,
    options: ReadOptions,
    expected_columns: Sequence[str] | None,
    has_string_columns: bool,
) -> tuple[list[str], str | None, dict[str, str]]:
    """Return the clustered slots, the weight's slot, and the reason for each passthrough column.

    `numeric_columns` includes the columns that are passed through because of their values.
    """
    slots = {slot: [slot] for column_slots in slots_by_column.values() for slot in column_slots}
    # Input for a model need not have every column that the options named during the fit.
    rejects_unknown = expected_columns is None
    weight_slots = _resolve_column_names(
        None if options.weight is None else [options.weight], "--weight", slots, first_sample, rejects_unknown
    )
    excluded_names = {*keep_names, *weight_slots}
    features = [name for name, reason in reasons.items() if not reason and name not in excluded_names]
    clustered_slots = list(
        dict.fromkeys(slot for name in requested_columns or features for slot in slots_by_column.get(name, [name]))
    )
    if expected_columns is not None:
        # Partition keys are named even if the stored columns are not, so they are never matched by position.
        partition_keys = {
            name for name, reason in reasons.items() if reason == "partition" and name not in first_sample.column_names
        }
        expected_names, available_slots, selected_slots = (
            [name for name in names if name not in partition_keys]
            for names in (expected_columns, slots, clustered_slots)
        )
        # The model may use a column whose values are ID-like in this input, so first try with those columns included.
        candidate_slots = (
            selected_slots
            if requested_columns
            else [slot for name in numeric_columns for slot in slots_by_column[name]]
        )
        try:
            matched_slots = iter(match_model_columns(expected_names, available_slots, candidate_slots, first_sample))
        except UserError:
            matched_slots = iter(match_model_columns(expected_names, available_slots, selected_slots, first_sample))
        clustered_slots = [name if name in partition_keys else next(matched_slots) for name in expected_columns]
    if not (clustered_slots or has_string_columns):
        column_list = format_list(f"{format_value(name)} ({reason or 'excluded'})" for name, reason in reasons.items())
        raise UserError(
            f"{first_sample.file.path} has no numeric column to cluster{f', only {column_list}' if reasons else ''}. "
            "Select columns with --columns, or check --delimiter and --header. --categories and --text cluster text."
        )
    used_slots = {*clustered_slots, *weight_slots}
    passthrough_columns = [
        name for name in slots_by_column if name in keep_names or not used_slots.issuperset(slots_by_column[name])
    ]
    if rejects_unknown and requested_columns and options.keep is not None:
        passthrough_columns = keep_names
    passthrough_reasons = {
        name: "asked" if name in keep_names else reasons[name] or "unlisted" for name in passthrough_columns
    }
    return clustered_slots, next(iter(weight_slots), None), passthrough_reasons


def _propagate_column_names(samples: list[SchemaSample]) -> list[SchemaSample]:
    """Copy the column names of the first named file to unnamed files, such as the later parts of a split CSV."""
    first_sample = next((sample for sample in samples if sample.has_column_names), None)
    if first_sample is None or any(column.list_width for column in first_sample.columns):
        return samples
    return [
        sample
        if sample.has_column_names or len(sample.column_names) != len(first_sample.column_names)
        else replace(sample, column_names=first_sample.column_names)
        for sample in samples
    ]


def _propagate_list_widths(samples: list[SchemaSample]) -> list[SchemaSample]:
    """Copy the width of a list column from another file to each file whose sample of it has no value."""
    list_columns = {
        name: column
        for sample in samples
        for name, column in zip(sample.column_names, sample.columns)
        if column.list_width
    }

    def fill_width(name: str, column: ColumnSample) -> ColumnSample:
        is_empty = column.value_type == "empty" or (
            column.value_type == "string" and not collect_non_missing_values([column])
        )
        return (
            replace(list_columns[name], numeric_values=list_columns[name].numeric_values[:0])
            if name in list_columns and is_empty
            else column
        )

    return (
        [
            replace(sample, columns=list(map(fill_width, sample.column_names, sample.columns, strict=True)))
            for sample in samples
        ]
        if list_columns
        else samples
    )


def _resolve_column_names(
    requested_names: Iterable[str] | None,
    flag: str,
    known_names: Collection[str],
    sample: SchemaSample,
    rejects_unknown: bool,
) -> list[str]:
    """Return the distinct known names among `requested_names`, the value of `flag`.

    With `rejects_unknown`, raise UserError for an unknown name.
    The name of a struct expands to all its fields, and `emb[:]` selects all elements of `emb`.
    """
    if isinstance(requested_names, str):
        requested_names = [requested_names] if requested_names in known_names else parse_names(requested_names)
    names = []
    for requested_name in map(str, () if requested_names is None else requested_names):
        name = requested_name if requested_name in known_names else requested_name.removesuffix("[:]")
        fields = (
            []
            if name in known_names or flag == "--weight"
            else [known_name for known_name in known_names if known_name.startswith(f"{name}.")]
        )
        names += fields or [name]
    names = list(dict.fromkeys(names))
    for name in names:
        if rejects_unknown and name not in known_names:
            raise UserError(f"{flag}: {format_missing_column_message(sample, name)}")
    return [name for name in names if name in known_names]


def match_model_columns(
    expected_columns: Sequence[str], slots: list[str], features: list[str], sample: SchemaSample
) -> list[str]:
    """Return the table's names for `expected_columns`: matched by name, or by position if either side is unnamed."""
    available_slots = set(slots)
    missing_names = [name for name in expected_columns if name not in available_slots]
    are_names_generated = all(re.fullmatch(r"x\d+", name) for name in expected_columns)
    if not expected_columns or (sample.has_column_names and not missing_names):
        return list(expected_columns)
    if sample.has_column_names and not (are_names_generated and len(missing_names) == len(expected_columns)):
        raise UserError(
            f"{format_missing_column_message(sample, missing_names[0])} The input must have all clustered columns."
        )
    if set(features) == set(expected_columns):
        return list(expected_columns)
    for candidates in (features, slots):
        if len(candidates) == len(expected_columns):
            return candidates
    # For three unnamed columns, a model with x0 and x2 was fitted on a subset of them. A model with x0 and x1 may
    # instead come from a table of two columns, so it is rejected.
    if not missing_names and list(expected_columns) != features[: len(expected_columns)]:
        return list(expected_columns)
    raise UserError(
        f"{sample.file.path} has {len(features)} numeric columns ({format_list(map(format_value, features))}), but "
        f"{len(expected_columns)} are clustered ({format_list(map(format_value, expected_columns))}). "
        "Use the same columns, or exclude the others with --keep."
    )
