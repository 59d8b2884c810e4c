"""The run metadata on a page. It does not depend on the runner or the output directory, and contains no secrets."""

import dataclasses
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from mrkmeans.errors import UserError
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.wire.blocks import LabelReport
from mrkmeans.options.declaration import get_option_declarations
from mrkmeans.options.fit import FitOptions
from mrkmeans.options.read import ReadOptions, to_string_tuple
from mrkmeans.options.request import Request
from mrkmeans.report.formatting import format_count, format_number, truncate_text
from mrkmeans.report.markup import SummaryFields
from mrkmeans.report.pages import RunMetadata
from mrkmeans.report.provenance import redact_uri
from mrkmeans.report.summary import format_name_list

# The maximum number of column names per list on a page. The summary's limit is much lower.
MAX_PAGE_LIST_ITEMS = 500
MAX_LISTED_INPUT_NAMES = 3
MAX_OPTION_VALUE_LENGTH = 300
SCALING_DESCRIPTIONS = {
    "none": "none: each column counts in its own units",
    "standard": "standard: each column has unit variance",
    "robust": "robust: by each column's quartiles",
}


def check_example_columns(example_columns: Sequence[str], schema: Schema) -> None:
    if unknown_columns := [
        name for name in example_columns if name not in (*schema.passthrough_columns, *schema.columns)
    ]:
        remedy = (
            f"Choose from: {format_name_list(schema.passthrough_columns)}."
            if schema.passthrough_columns
            else "The input has none, so omit --show."
        )
        raise UserError(
            f"--show names {format_name_list(unknown_columns)}, but accepts only passthrough columns. {remedy}"
        )


def build_run_metadata(
    request: Request,
    options: FitOptions,
    read_options: ReadOptions,
    summary_fields: SummaryFields,
    warnings: Sequence[str],
    k_values: Sequence[int] = (),
) -> RunMetadata:
    names = [format_file_name(path) for path in request.inputs]
    input_description = format_name_list(names, MAX_LISTED_INPUT_NAMES)
    display_options = dataclasses.replace(
        options, init=options.seeding_method or format_file_name(request.options["init"])
    )
    values_by_flag = {**_get_non_default_options(display_options), **_get_non_default_options(read_options)}
    if k_values:
        values_by_flag["-k"] = f"{min(k_values)}..{max(k_values)}"
    flags = " ".join(f"{flag} {text}".strip() for flag, text in values_by_flag.items() if flag != "--seed")
    run_fields = [
        ("Input", format_name_list(names)),
        ("Options", flags or "the defaults"),
        ("Seed", str(options.random_state)),
    ]
    scaling_fields = [] if read_options.text else [("Scaling", SCALING_DESCRIPTIONS[options.scale])]
    return RunMetadata(input_description, [*run_fields, *scaling_fields, *summary_fields], warnings)


def build_column_summary_fields(
    schema: Schema, report: LabelReport, fill_values: np.ndarray | None, max_items: int
) -> SummaryFields:
    """Return the fields on missing values and constant columns, each with at most `max_items` column names."""
    drift_statistics, fields = report.drift_statistics, []
    if drift_statistics is None:
        return []
    missing_descriptions = [
        f"{schema.columns[j]} ({format_count(drift_statistics.missing_counts[j], 'row')}"
        + (")" if fill_values is None else f", with {format_number(fill_values[j])})")
        for j in np.flatnonzero(drift_statistics.missing_counts)
    ]
    if missing_descriptions:
        fields.append(
            (
                "Missing, skipped" if fill_values is None else "Missing, imputed",
                format_name_list(missing_descriptions, max_items),
            )
        )
    if constant_columns := [schema.columns[j] for j in np.flatnonzero(drift_statistics.is_constant)]:
        fields.append(("Constant columns", format_name_list(constant_columns, max_items)))
    return fields


def format_file_name(path: str) -> str:
    """Return the base name of `path`. Its directories would disclose the storage layout, and differ between runners."""
    return truncate_text(posixpath.basename(redact_uri(path).rstrip("/")) or path[-1:], MAX_OPTION_VALUE_LENGTH)


def _get_non_default_options(options: Any) -> dict[str, str]:
    """Return the formatted value by flag of each option that differs from its default."""
    values = {
        declaration.flag: getattr(options, name) for name, declaration in get_option_declarations(options).items()
    }
    defaults = {
        declaration.flag: getattr(type(options), name) for name, declaration in get_option_declarations(options).items()
    }
    return {
        flag: "" if value is True else truncate_text(_format_option_value(value), MAX_OPTION_VALUE_LENGTH)
        for flag, value in values.items()
        if value != defaults[flag] and (value or value == 0)
    }


def _format_option_value(value: Any) -> str:
    text = value if isinstance(value, str) else ",".join(to_string_tuple(value))
    return text if text.isprintable() and " " not in text else repr(text)
