"""Tokenization of documents into terms.

Text is normalized (NFKC) and case-folded. A term is then a run of letters, combining marks and digits. In scripts
without spaces between words, such as Chinese, Japanese and Thai, the terms are character bigrams.
"""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from mrkmeans.core.kernels.points import hash_splitmix64
from mrkmeans.core.sparse.csr_matrix import CsrMatrix
from mrkmeans.core.text.tokens import HASH_BITS, SAMPLING_DEPTH_COUNT, StringArray, TokenFrequencies, hash_ranges

# Shorter runs are uninformative, and longer ones are not natural-language words.
MIN_TERM_LENGTH, MAX_TERM_LENGTH = 2, 40
SEPARATOR_CHARACTER, SPACED_SCRIPT_CHARACTER, UNSPACED_SCRIPT_CHARACTER = range(3)
# The zero-width non-joiner and joiner are part of a word's spelling in Persian, Sinhala and Indic scripts.
ZWNJ, ZWJ = 0x200C, 0x200D
# The soft hyphen and the word joiner only control line breaks. Nine or more grouped digits are a phone or card number.
_IGNORED_TEXT = re.compile(r"[\u00ad\u2060]|[0-9](?:[ -]?[0-9]){8,}")
# Thai and Lao, Tibetan, Myanmar, Khmer, the marks and kana of Japanese, and the blocks of Chinese characters.
UNSPACED_SCRIPT_RANGES = (
    (0x0E00, 0x0FFF),
    (0x1000, 0x109F),
    (0x1780, 0x17FF),
    (0x3005, 0x31FF),
    (0x3400, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x20000, 0x3FFFF),
)


def count_terms(documents: Sequence[str]) -> tuple[CsrMatrix, TokenFrequencies]:
    """Return the document-term count matrix, with term hashes as column indices, and the document frequencies."""
    text = _normalize_documents(documents)
    starts, stops = _find_term_ranges(text.code_points)
    hashes, term_indices = np.unique(hash_ranges(text.code_points, starts, stops), return_inverse=True)
    occurrence_indices = np.empty(len(hashes), np.intp)
    occurrence_indices[term_indices] = np.arange(len(term_indices))

    document_indices = np.repeat(np.arange(len(documents)), np.diff(starts.searchsorted(text.offsets)))
    pair_keys, term_counts = np.unique(document_indices * len(hashes) + term_indices, return_counts=True)
    document_indices, term_indices = np.divmod(pair_keys, max(len(hashes), 1))
    nonzero_counts = np.bincount(document_indices, minlength=len(documents))
    count_matrix = CsrMatrix.from_nonzero_counts(
        term_counts.astype(np.float32), hashes[term_indices], nonzero_counts, 2**HASH_BITS
    )

    document_hashes = hash_splitmix64(
        count_matrix.sum_per_row(hash_splitmix64(count_matrix.column_indices.view(np.uint64)))
    ) >> np.uint64(65 - SAMPLING_DEPTH_COUNT)
    depths = SAMPLING_DEPTH_COUNT - 1 - np.frexp(document_hashes.astype(np.float64))[1]
    keys, counts = np.unique(term_indices * SAMPLING_DEPTH_COUNT + depths[document_indices], return_counts=True)
    term_indices, key_depths = np.divmod(keys, SAMPLING_DEPTH_COUNT)
    tokens = StringArray.from_ranges(
        text.code_points, starts[occurrence_indices[term_indices]], stops[occurrence_indices[term_indices]]
    )
    row_counts_by_depth = np.bincount(depths[nonzero_counts > 0], minlength=SAMPLING_DEPTH_COUNT)
    return count_matrix, TokenFrequencies(
        hashes[term_indices] * SAMPLING_DEPTH_COUNT + key_depths, counts, tokens, row_counts_by_depth
    ).prune_entries()


def _normalize_documents(documents: Sequence[str]) -> StringArray:
    """Return `documents` without _IGNORED_TEXT, normalized, case-folded and each followed by a space."""

    def normalize_document(document: str) -> str:
        return unicodedata.normalize("NFKC", document).casefold() + " "

    strings = list(map(normalize_document, documents))
    text = StringArray.from_strings(strings)
    # The regular expression is slow, so it runs only on documents that pass a vectorized necessary condition.
    code_points = text.code_points
    is_run_start = (code_points - ord("0") < 10) | (code_points == ord(" ")) | (code_points == ord("-"))
    for shift in 1, 2, 4, 1:  # extends the runs to nine characters
        is_run_start = is_run_start[:-shift] & is_run_start[shift:]
    is_break_control = (code_points == 0xAD) | (code_points == 0x2060)
    offsets = np.append(np.flatnonzero(is_run_start), np.flatnonzero(is_break_control))
    for index in np.unique(text.offsets.searchsorted(offsets, "right") - 1).tolist():
        strings[index] = normalize_document(_IGNORED_TEXT.sub("", documents[index]))
    return StringArray.from_strings(strings) if len(offsets) else text


def _find_term_ranges(code_points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the terms' ascending start offsets and their stop offsets. The last of `code_points` must be a space."""
    class_by_code_point = np.zeros(code_points.max(initial=0) + 1, np.int8)
    class_by_code_point[code_points] = 1
    distinct_code_points = np.flatnonzero(class_by_code_point)
    class_by_code_point[distinct_code_points] = list(map(_classify_code_point, distinct_code_points.tolist()))
    classes = class_by_code_point[code_points]
    if len(class_by_code_point) > ZWNJ:
        joiner_indices = np.flatnonzero((code_points == ZWNJ) | (code_points == ZWJ))
        is_inside_word = (classes[joiner_indices - 1] == SPACED_SCRIPT_CHARACTER) & (
            classes[joiner_indices + 1] == SPACED_SCRIPT_CHARACTER
        )
        classes[joiner_indices[is_inside_word]] = SPACED_SCRIPT_CHARACTER
    starts, stops = np.flatnonzero(np.diff(classes == SPACED_SCRIPT_CHARACTER, prepend=False)).reshape(-1, 2).T
    has_valid_length = (stops - starts >= MIN_TERM_LENGTH) & (stops - starts <= MAX_TERM_LENGTH)
    starts, stops = starts[has_valid_length], stops[has_valid_length]
    if not (unspaced_indices := np.flatnonzero(classes == UNSPACED_SCRIPT_CHARACTER)).size:
        return starts, stops
    has_next = classes[unspaced_indices + 1] == UNSPACED_SCRIPT_CHARACTER
    # An isolated character is also a term.
    is_term_start = has_next | (classes[unspaced_indices - 1] != UNSPACED_SCRIPT_CHARACTER)
    starts = np.append(starts, unspaced_indices[is_term_start])
    stops = np.append(stops, (unspaced_indices + 1 + has_next)[is_term_start])
    order = starts.argsort(kind="stable")
    return starts[order], stops[order]


def _classify_code_point(code_point: int) -> int:
    if unicodedata.category(chr(code_point))[0] not in "LMN":
        return SEPARATOR_CHARACTER
    return (
        UNSPACED_SCRIPT_CHARACTER
        if any(first <= code_point <= last for first, last in UNSPACED_SCRIPT_RANGES)
        else SPACED_SCRIPT_CHARACTER
    )
