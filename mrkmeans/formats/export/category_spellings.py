"""The spellings of each category. An exported scorer compares strings, whereas readers normalize them first."""

import re
import unicodedata

from mrkmeans.core.encoders.one_hot import CategoricalColumn
from mrkmeans.formats.readers.string_columns import NULL_STRINGS

# A number in a decimal column may have up to this many trailing zeros.
MAX_TRAILING_ZEROS = 4


def get_feature_indices(column: CategoricalColumn) -> tuple[dict[str, int], int]:
    """Return the one-hot feature's index by spelling, and the index for any other string.

    The index `len(column.fractions)` denotes an unseen category, which is encoded as `column.fractions`.
    """
    indices = {
        spelling: min(index, len(column.categories))
        for index, category in enumerate(column.known_categories)
        for spelling in _list_spellings(category)
    }
    return indices, len(column.fractions) - (column.infrequent_categories is None)


def _list_spellings(category: str) -> list[str]:
    if not category:
        return ["", *sorted(NULL_STRINGS)]
    if category in ("true", "false"):
        return [category, category.title(), category.upper()]
    if re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?", category):
        prefix = category if "." in category else f"{category}."
        return [category, *(prefix + "0" * count for count in range(1, MAX_TRAILING_ZEROS + 1))]
    return [category, unicodedata.normalize("NFD", category)]
