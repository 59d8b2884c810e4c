"""The part of a labeling task that summarizes columns by cluster, for --profile, --keep and clusters.csv."""

import unicodedata

import numpy as np
import pyarrow as pa

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.drift.statistics import MAX_COUNTED_CATEGORIES, ClusterCategoryCounts
from mrkmeans.formats.arrow import to_numpy, to_string_array
from mrkmeans.formats.wire.blocks import LabelPlan
lazy from mrkmeans.core.text.tokens import MAX_CATEGORY_CHARACTERS
lazy from mrkmeans.formats.readers.string_columns import NULL_STRINGS
lazy from mrkmeans.formats.readers.text.number_parsing import parse_floats
lazy from mrkmeans.formats.schema.values import NumberFormat

# A block with more distinct strings than this cannot have few enough categories, however they are normalized.
MAX_DISTINCT_STRINGS = 10 * MAX_COUNTED_CATEGORIES


def count_categories(table: pa.Table, column: str, rows: Rows, positions: np.ndarray) -> ClusterCategoryCounts | None:
    """Count the categories of the labeled `rows`, which are at `positions` in `table`."""
    dictionary_array = to_string_array(table.column(column)).dictionary_encode(null_encoding="encode")
    if len(dictionary_array.dictionary) > MAX_DISTINCT_STRINGS:
        return None
    categories = (
        unicodedata.normalize("NFC", value or "").strip()[:MAX_CATEGORY_CHARACTERS]
        for value in dictionary_array.dictionary.to_pylist()
    )
    names = ["" if category in NULL_STRINGS else category for category in categories]
    return ClusterCategoryCounts.from_entries(column, names, to_numpy(dictionary_array.indices)[positions], rows.labels)


def sum_columns(
    plan: LabelPlan, values: np.ndarray, table: pa.Table, rows: Rows, positions: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each column's weighted sum and weight (2, k + 1), without missing values. A text column is omitted."""
    columns = {name: values[:, index] for index, name in enumerate(plan.summed_columns)}
    for name in plan.profiled_columns:
        numbers, is_invalid = parse_floats(
            to_string_array(table.column(name)), NumberFormat(*plan.number_format), plan.na_values
        )
        if not is_invalid[positions].any():
            columns[name] = numbers
    sums = {}
    for name, column in columns.items():
        is_present = np.isfinite(column := column[positions])
        terms = np.where(is_present, column, 0).astype(np.float64), is_present
        sums[name] = np.array(
            [np.bincount(rows.labels, rows.apply_weights(term), len(plan.model.centers) + 1) for term in terms], float
        )
    return sums
