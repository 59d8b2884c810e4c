"""Stratified sampling of bounded size that includes small distant clusters, and nested subsamples.

Each row has a random *key*, a hash of the seed and its row index, and is sampled if its key is below the sampling
*rate*. A lower rate therefore gives a subset of the same sample.

A uniform rate could miss five distant rows that account for most of the error. Rows are therefore assigned to *strata*
by their distance to the nearest *pivot*, one of a few reference points. Each stratum's upper bound is twice that of the
previous one, and each retains MIN_STRATUM_ROWS rows at any rate. *Base* rows are selected by the rate; *oversampled*
rows are selected only to reach a stratum's minimum.

A sampled row's weight is divided by its inclusion probability, so that the sample represents the full input (priority
sampling; Duffield, Lund and Thorup, 2007).
"""

import dataclasses
import functools
import math
from collections.abc import Iterable

import numpy as np

from mrkmeans.core.data.pass_statistics import PassStatistics, Scanner
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.approximate_distances import (
    DISTANCE_MATRIX_VALUES,
    SCRATCH_ARRAY_VALUES,
    create_approximate_distances,
)
from mrkmeans.core.kernels.assignment import compute_squared_errors, estimate_assignment_cost, find_nearest_centers
from mrkmeans.core.kernels.parallel import map_slices
from mrkmeans.core.kernels.points import estimate_values_per_row, get_stored_values

# Minimum rows per stratum: enough to include each of several distant clusters in the same stratum.
MIN_STRATUM_ROWS = 32
# A row at a distance in [2^(e-1), 2^e) is in stratum e + STRATUM_INDEX_OFFSET, and a row equal to a pivot in stratum 0.
# The offset makes the index positive for any distance whose square fits in float64.
STRATUM_INDEX_OFFSET = 600
# Minimum rows for seeding, in total and per cluster. Fewer would not represent the clusters reliably.
MIN_SEEDING_ROWS = 4096
MIN_SEEDING_ROWS_PER_CLUSTER = 64
# Rows per cluster for seeding, if the sample is at least 16 times that large. More rows give better optima.
TARGET_SEEDING_ROWS_PER_CLUSTER = 192
# Minimum multiplications in a seeding pass. This takes only 0.3 ms, so fewer rows would save no time.
MIN_SEEDING_PASS_COST = 2**23
# Maximum sample values (32 MB) and rows that the driver retains after seeding, for the frontier cutoffs and the report.
MAX_RETAINED_SAMPLE_VALUES = 2**22
MAX_RETAINED_SAMPLE_ROWS = 2**18


@dataclasses.dataclass(frozen=True)
class StratumStatistics(PassStatistics):
    base_rows: Rows | None = None  # sampled at the sampler's rate
    oversampled_rows: Rows | None = None  # sampled so that each stratum has MIN_STRATUM_ROWS rows


@dataclasses.dataclass(frozen=True)
class Sampler(Scanner[StratumStatistics]):
    """Draws the sample. Keys depend only on the seed and the row index, so input splits do not affect the result."""

    pivots: np.ndarray  # (p, d)
    rate: float
    seed: int
    mean_weight: float = 1.0

    def compute_sampling_keys(self, rows: Rows) -> np.ndarray:
        """Return each row's key (n,). A row is in the sample at every rate above its key."""
        return rows.draw_uniform_values(self.seed) / self.compute_rate_multipliers(rows)

    def compute_rate_multipliers(self, rows: Rows) -> np.ndarray | float:
        """Return each row's inclusion probability ÷ `rate`: (1 + weight / mean_weight) / 2, which grows with weight."""
        return 1.0 if rows.weights is None else (1 + rows.weights / self.mean_weight) / 2

    def assign_strata(self, rows: Rows) -> Rows:
        """Label `rows` with their strata. Distances are approximate, and recomputed exactly near a stratum boundary."""
        approximate_distances, strata = (
            create_approximate_distances(rows.points, self.pivots),
            np.empty(len(rows), np.intp),
        )
        with np.errstate(all="ignore"):
            augmented_centers = approximate_distances.augment_centers(self.pivots)

        def assign_slice(row_slice: slice) -> None:
            with np.errstate(all="ignore"):  # overflow gives NaN or infinity, which counts as ambiguous
                squared_distances, error_bound = approximate_distances.compute_min_squared_distances(
                    row_slice, augmented_centers
                )
                lower_bounds, upper_bounds = (
                    np.sqrt(squared_distances - 2 * error_bound),
                    np.sqrt(squared_distances + 2 * error_bound),
                )
            exponents = np.frexp(lower_bounds)[1]
            ambiguous_indices = np.flatnonzero(
                ~((lower_bounds > 0) & (upper_bounds < np.inf) & (exponents == np.frexp(upper_bounds)[1]))
            )
            strata[row_slice] = exponents + (STRATUM_INDEX_OFFSET - int(math.log2(approximate_distances.scale)))
            points = rows.points[row_slice][ambiguous_indices]
            distances = np.sqrt(compute_squared_errors(points, self.pivots, find_nearest_centers(points, self.pivots)))
            strata[row_slice][ambiguous_indices] = np.where(
                distances > 0, np.frexp(distances)[1] + STRATUM_INDEX_OFFSET, 0
            )

        map_slices(assign_slice, len(rows), DISTANCE_MATRIX_VALUES // len(self.pivots) + 1)
        return rows.replace_labels(strata)

    def scan_block(self, rows: Rows) -> StratumStatistics:
        rows, keys = self.assign_strata(rows), self.compute_sampling_keys(rows)
        counts = np.bincount(rows.labels)
        is_base = keys < self.rate
        # A stratum with enough base rows in this block needs no oversampling.
        is_candidate = (
            ~is_base & (np.bincount(rows.labels[is_base], minlength=len(counts)) <= MIN_STRATUM_ROWS)[rows.labels]
        )
        oversampled_rows = rows.take(is_candidate).select_smallest_per_label(keys[is_candidate], MIN_STRATUM_ROWS + 1)
        return StratumStatistics(np.flatnonzero(counts), counts[counts > 0], rows.take(is_base), oversampled_rows)

    def trim_selected_rows(self, statistics: StratumStatistics) -> StratumStatistics:
        oversampled_rows = statistics.oversampled_rows
        if not oversampled_rows:
            return statistics
        oversampled_rows = oversampled_rows.select_smallest_per_label(
            self.compute_sampling_keys(oversampled_rows), MIN_STRATUM_ROWS + 1
        )
        return dataclasses.replace(statistics, oversampled_rows=oversampled_rows)

    def build_sample(self, statistics: StratumStatistics) -> Sample:
        """Build the sample from merged `statistics`, dropping the oversampled rows of strata with enough base rows.

        The result is the same as if all rows had been scanned in one block.
        """
        base_rows, oversampled_rows = statistics.base_rows, statistics.oversampled_rows
        if base_rows and oversampled_rows:
            oversampled_rows = oversampled_rows.take(
                np.bincount(base_rows.labels, minlength=statistics.ids[-1] + 1)[oversampled_rows.labels]
                <= MIN_STRATUM_ROWS
            )
        rows = Rows.concatenate([subset for subset in (base_rows, oversampled_rows) if subset]).sort_by_row_index()
        return Sample(rows, self, int(statistics.row_counts.sum()))


@dataclasses.dataclass(frozen=True)
class Sample:
    rows: Rows  # sorted by row index, with the input weights, labeled with their strata
    sampler: Sampler
    population_size: int  # the number of usable rows in the input

    @classmethod
    def from_all_rows(cls, rows: Rows, seed: int) -> Sample:
        """Return an unstratified sample that contains every row."""
        mean_weight = 1.0 if rows.weights is None else float(rows.weights.mean())
        return cls(rows, Sampler(rows.points[:0], np.inf, seed, mean_weight), len(rows))

    @classmethod
    def from_blocks(
        cls, blocks: Iterable[Rows], population_size: int, mean_weight: float, values_per_row: int
    ) -> Sample:
        """Draw an unstratified sample, of the size that `downsample_rows` retains, from `blocks` in any order.

        `population_size` is their total row count, and `values_per_row` the result of `estimate_values_per_row`.
        """
        parts = []
        for rows in blocks:
            sampler = Sampler(
                rows.points[:0], _compute_max_retained_rows(values_per_row) / population_size, 0, mean_weight
            )
            parts.append(rows.take(sampler.compute_sampling_keys(rows) < sampler.rate))
        return cls(Rows.concatenate(parts).sort_by_row_index(), sampler, population_size)

    @property
    def is_full_population(self) -> bool:
        return self.sampler.rate == np.inf

    @property
    def is_stratified(self) -> bool:
        return len(self.sampler.pivots) > 0

    def stratify_by_pivots(self, pivots: np.ndarray) -> Sample:
        """Stratify an unstratified sample around `pivots`, so that its subsamples retain the distant rows."""
        if self.is_stratified:
            return self
        sampler = dataclasses.replace(self.sampler, pivots=pivots)
        return Sample(sampler.assign_strata(self.rows), sampler, self.population_size)

    def compute_magnitude_bound(self) -> float:
        """Return an upper bound on |x| over all input rows, sampled or not."""
        if self.is_full_population:
            return float(max(self.rows.points.max(), -self.rows.points.min()))
        return float(
            np.abs(get_stored_values(self.sampler.pivots)).max(initial=0)
            + 2.0 ** (int(self.rows.labels.max()) - STRATUM_INDEX_OFFSET)
        )

    def draw_subsample(self, target_row_count: float, stratified: bool = True) -> Rows:
        """Return about `target_row_count` rows, or all if there are fewer, weighted to represent the full input.

        With `stratified`, every stratum also retains MIN_STRATUM_ROWS rows.
        """
        if self.is_full_population and target_row_count >= self.population_size:
            return self.rows
        rate = min(target_row_count / self.population_size, self.sampler.rate)
        if stratified and self.is_stratified:
            rates = np.maximum(self._min_stratum_rates, rate)
            rows = self.rows.take(self._sampling_keys < rates[self.rows.labels])
            probabilities = np.minimum(1, rates[rows.labels] * self.sampler.compute_rate_multipliers(rows))
        else:
            # A very low rate may select no rows.
            rows = self.rows.take(self._sampling_keys < rate) or self.rows.take(slice(1))
            probabilities = np.minimum(np.ones(len(rows)), rate * self.sampler.compute_rate_multipliers(rows))
        return Rows(rows.row_indices, rows.points, rows.apply_weights(1 / probabilities), rows.labels)

    def compute_subsample_schedule(self, k: int) -> list[float]:
        """Return subsample sizes that grow about fourfold, from the minimum for `k` clusters to the full sample."""
        sizes = [float(len(self.rows))]
        rows_at_min_cost = MIN_SEEDING_PASS_COST / estimate_assignment_cost(
            k, estimate_values_per_row(self.rows.points)
        )
        min_size = max(
            MIN_SEEDING_ROWS,
            MIN_SEEDING_ROWS_PER_CLUSTER * k,
            min(TARGET_SEEDING_ROWS_PER_CLUSTER * k, sizes[0] / 16),
            rows_at_min_cost,
        )
        while sizes[0] >= 2 * min_size:
            sizes.insert(0, max(sizes[0] / 4, min_size) if sizes[0] >= 8 * min_size else min_size)
        return sizes

    def downsample_rows(self, max_rows: float = math.inf) -> Sample:
        """Return a sample of at most about `max_rows` rows with the same strata, for the rounds and the report."""
        target_row_count = min(_compute_max_retained_rows(estimate_values_per_row(self.rows.points)), max_rows)
        if target_row_count >= len(self.rows):
            return self
        rate = min(target_row_count / self.population_size, self.sampler.rate)
        rates = np.maximum(self._min_stratum_rates, rate)[self.rows.labels] if self.is_stratified else rate
        rows = self.rows.take(self._sampling_keys <= rates)
        return Sample(rows, dataclasses.replace(self.sampler, rate=rate), self.population_size)

    @functools.cached_property
    def _sampling_keys(self) -> np.ndarray:
        return np.concatenate(
            map_slices(
                lambda row_slice: self.sampler.compute_sampling_keys(self.rows.take(row_slice)),
                len(self.rows),
                SCRATCH_ARRAY_VALUES,
            )
        )

    @functools.cached_property
    def _min_stratum_rates(self) -> np.ndarray:
        """The rate at which each stratum has MIN_STRATUM_ROWS rows; infinite if it has no more than that in total."""
        lowest_key_rows = self.rows.select_smallest_per_label(self._sampling_keys, MIN_STRATUM_ROWS + 1)
        counts = np.bincount(lowest_key_rows.labels)
        min_rates = np.zeros(len(counts))
        np.maximum.at(min_rates, lowest_key_rows.labels, self.sampler.compute_sampling_keys(lowest_key_rows))
        return np.where(counts > MIN_STRATUM_ROWS, min_rates, np.inf)


def _compute_max_retained_rows(values_per_row: int) -> int:
    return min(MAX_RETAINED_SAMPLE_ROWS, MAX_RETAINED_SAMPLE_VALUES // values_per_row)
