"""Vectorized hashing of tokens, and their document frequencies in bounded memory.

Hashes are never saved: a model stores the tokens themselves.

The frequencies do not depend on the input splits. Each row has a *depth*, derived from a hash of its contents: one row
in 2^i has depth i or more. Tokens are counted per depth. When there are too many entries, those of the lowest depth are
dropped, and the remainder describes a sample of the rows.
"""

import dataclasses
import itertools
import re
from collections.abc import Sequence

import numpy as np

from mrkmeans.core.data.table_statistics import Aggregate
from mrkmeans.core.kernels.points import hash_splitmix64
from mrkmeans.record import Record

# The hash width, chosen so that float64 represents a hash exactly. A million tokens collide with probability 1e-4.
HASH_BITS = 52
# Any odd number is valid, since it has an inverse modulo 2⁶⁴.
POLYNOMIAL_HASH_BASE = 0xD1342543DE82EF95

# The maximum number of count entries per column: about 40 MB.
MAX_TOKEN_COUNT_ENTRIES = 2**20
SAMPLING_DEPTH_COUNT = 32

# Categories are truncated to this many characters, which bounds the memory for their counts.
MAX_CATEGORY_CHARACTERS = 100


@dataclasses.dataclass(frozen=True)
class StringArray(Record):
    """Strings stored as one concatenated array with offsets."""

    code_points: np.ndarray  # Unicode code points
    offsets: np.ndarray  # (n + 1,)

    @classmethod
    def from_strings(cls, strings: Sequence[str]) -> StringArray:
        code_points = np.frombuffer("".join(strings).encode("utf-32-le", "surrogatepass"), "<u4")
        return cls(code_points, np.concatenate(([0], np.fromiter(map(len, strings), np.int64, len(strings)).cumsum())))

    @classmethod
    def from_ranges(cls, code_points: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> StringArray:
        """Create an array of the strings `code_points[start:stop]`."""
        offsets = np.concatenate(([0], (stops - starts).cumsum()))
        selected_code_points = code_points[np.repeat(starts - offsets[:-1], stops - starts) + np.arange(offsets[-1])]
        return cls(selected_code_points.astype(np.min_scalar_type(selected_code_points.max(initial=0))), offsets)

    def concatenate(self, other: StringArray) -> StringArray:
        offsets = np.concatenate((self.offsets, other.offsets[1:] + len(self.code_points)))
        return StringArray(np.concatenate((self.code_points, other.code_points)), offsets)

    def take(self, indices: np.ndarray) -> StringArray:
        return StringArray.from_ranges(self.code_points, self.offsets[:-1][indices], self.offsets[1:][indices])

    def compute_hashes(self) -> np.ndarray:
        return hash_ranges(self.code_points, self.offsets[:-1], self.offsets[1:])

    def to_list(self) -> list[str]:
        text = self.code_points.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
        offsets = self.offsets.tolist()
        return [text[start:stop] for start, stop in itertools.pairwise(offsets)]


def hash_ranges(code_points: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return a non-negative hash of Σ (code point + 1) × POLYNOMIAL_HASH_BASE^i for each range. Ranges may overlap."""

    def compute_powers(base: int) -> np.ndarray:
        return np.multiply.accumulate(np.broadcast_to(np.uint64(base), len(code_points) + 1))

    prefix_sums = compute_powers(POLYNOMIAL_HASH_BASE)
    prefix_sums[1:] *= code_points.astype(np.uint32, copy=False) + np.uint32(1)
    prefix_sums.cumsum(out=prefix_sums)
    sums = (prefix_sums[stops] - prefix_sums[starts]) * compute_powers(pow(POLYNOMIAL_HASH_BASE, -1, 2**64))[starts]
    return (hash_splitmix64(sums) >> np.uint64(64 - HASH_BITS)).view(np.int64)


class TokenIndex:
    """Maps token hashes to token indices."""

    def __init__(self, tokens: Sequence[str]) -> None:
        hashes = StringArray.from_strings(tokens).compute_hashes()
        self._token_indices = np.append(hashes.argsort(), -1)
        self._sorted_hashes = np.append(hashes[self._token_indices[:-1]], 2**HASH_BITS)
        # The offset of the first hash at or after each prefix. Most prefixes have at most one hash, and need no binary
        # search.
        self._prefix_shift = HASH_BITS - (4 * len(tokens)).bit_length()
        self._prefix_offsets = self._sorted_hashes.searchsorted(np.arange(0, 2**HASH_BITS, 2**self._prefix_shift))

    def find_indices(self, hashes: np.ndarray) -> np.ndarray:
        """Return the index of the token for each of `hashes`, or -1 if there is none."""
        offsets = self._prefix_offsets[hashes >> self._prefix_shift]
        search_indices = np.flatnonzero(self._sorted_hashes[offsets] < hashes)
        offsets[search_indices] = self._sorted_hashes.searchsorted(hashes[search_indices])
        return np.where(self._sorted_hashes[offsets] == hashes, self._token_indices[offsets], -1)


@dataclasses.dataclass(frozen=True)
class TokenFrequencies(Record):
    keys: np.ndarray  # ascending: token hash × SAMPLING_DEPTH_COUNT + depth
    counts: np.ndarray  # the number of rows of that depth that contain that token
    tokens: StringArray  # one for each key
    row_counts_by_depth: np.ndarray  # (SAMPLING_DEPTH_COUNT,)
    min_depth: int = 0  # rows of a lower depth are excluded

    def merge(self, other: TokenFrequencies) -> TokenFrequencies:
        keys = np.concatenate((self.keys, other.keys))
        order = keys.argsort(kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        counts = np.add.reduceat(np.concatenate((self.counts, other.counts))[order], starts)
        tokens = self.tokens.concatenate(other.tokens).take(order[starts])
        min_depth = max(self.min_depth, other.min_depth)
        return TokenFrequencies(
            keys[order[starts]], counts, tokens, self.row_counts_by_depth + other.row_counts_by_depth, min_depth
        ).prune_entries()

    def prune_entries(self) -> TokenFrequencies:
        depths = self.keys % SAMPLING_DEPTH_COUNT
        entry_counts_from_depth = np.bincount(depths, minlength=SAMPLING_DEPTH_COUNT)[::-1].cumsum()[::-1]
        min_depth = max(self.min_depth, int(np.count_nonzero(entry_counts_from_depth > MAX_TOKEN_COUNT_ENTRIES)))
        retained_indices = np.flatnonzero(depths >= min_depth)
        return (
            TokenFrequencies(
                self.keys[retained_indices],
                self.counts[retained_indices],
                self.tokens.take(retained_indices),
                self.row_counts_by_depth,
                min_depth,
            )
            if min_depth
            else self
        )

    @property
    def sampled_row_count(self) -> int:
        return int(self.row_counts_by_depth[self.min_depth :].sum())

    def get_most_common(self, max_tokens: int, min_count: int = 1) -> dict[str, int]:
        """Return the counts of the `max_tokens` most common tokens in at least `min_count` rows.

        Ties are ordered by hash.
        """
        starts = np.flatnonzero(np.diff(self.keys // SAMPLING_DEPTH_COUNT, prepend=-1))
        counts = np.add.reduceat(self.counts, starts)
        order = np.argsort(-counts, kind="stable")[: min(max_tokens, np.count_nonzero(counts >= min_count))]
        return dict(zip(self.tokens.take(starts[order]).to_list(), counts[order].tolist()))


@dataclasses.dataclass(frozen=True)
class ColumnTokenFrequencies(Aggregate):
    columns: tuple[TokenFrequencies, ...]  # one per categorical column, or one for the text column

    def merge(self, other: ColumnTokenFrequencies) -> ColumnTokenFrequencies:
        return ColumnTokenFrequencies(tuple(left.merge(right) for left, right in zip(self.columns, other.columns)))


def hash_and_count_categories(
    distinct_values: Sequence[str], value_indices: np.ndarray
) -> tuple[np.ndarray, TokenFrequencies]:
    """Return (n,) each row's category hash, and the category counts, with all rows at depth 0.

    Row i has the value `distinct_values[value_indices[i]]`. A category is a value without leading and trailing
    whitespace. The empty string is an ordinary category.
    """
    categories = StringArray.from_strings([value.strip()[:MAX_CATEGORY_CHARACTERS] for value in distinct_values])
    hashes = categories.compute_hashes()
    keys, first_indices, key_indices = np.unique(hashes, return_index=True, return_inverse=True)
    counts = np.bincount(key_indices[value_indices], minlength=len(keys))
    row_counts_by_depth = np.zeros(SAMPLING_DEPTH_COUNT, np.int64)
    row_counts_by_depth[0], used_key_indices = len(value_indices), np.flatnonzero(counts)
    return hashes[value_indices], TokenFrequencies(
        keys[used_key_indices] * SAMPLING_DEPTH_COUNT,
        counts[used_key_indices],
        categories.take(first_indices[used_key_indices]),
        row_counts_by_depth,
    ).prune_entries()


def tokenize_column_name(name: str) -> list[str]:
    """Split `name` into lowercase ASCII tokens: `GPSLat2` and `gps_lat` both give `gps` and `lat`.

    Digits and other scripts are separators.
    """
    return [token.lower() for token in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
