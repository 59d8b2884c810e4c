"""Fuzzy c-means (Bezdek, 1981): every row has a membership in every cluster, which decreases with distance."""

import dataclasses
import logging
import time

import numpy as np

from mrkmeans.core.data.pass_statistics import ClusterStatistics, PassStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import Sample
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.iteration.lloyd import find_relocation_candidates, select_relocation_rows
from mrkmeans.core.kernels.approximate_distances import SCRATCH_ARRAY_VALUES
from mrkmeans.core.kernels.assignment import (
    compute_memberships_from_distances,
    compute_scaled_squared_distances,
    find_nearest_centers,
)
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.kernels.parallel import map_slices
from mrkmeans.core.methods.method import Method, RoundResult
from mrkmeans.core.model import Model
from mrkmeans.core.seeding.initializer import Initializer
from mrkmeans.options.fit import DEFAULT_FUZZINESS
from mrkmeans.terminal import LOG_INTERVAL_SECONDS

logger = logging.getLogger(__name__)

# The run has converged when no center shifts by more than this, relative to the RMS distance to a center.
FUZZY_SHIFT_TOLERANCE = 1e-6
# Sums are relative to the origin of `ApproximateDistances`. They lose too much precision for a center whose squared
# distance from that origin exceeds this multiple of its cluster's variance.
MAX_OFFSET_VARIANCE_RATIO = 1e8
# A center that is nearest to no row, and contributes at most this fraction of the objective, is relocated.
MAX_UNUSED_OBJECTIVE_FRACTION = 1e-13
# Squared distances within this relative difference are compared exactly, so that the sizes agree with the labels.
NEAR_TIE_TOLERANCE = 1e-6
# The number of previous iterations that an extrapolation uses, and the limit on in-memory iterations.
ANDERSON_HISTORY_LENGTH = 5
MAX_FUZZY_ITERATIONS = 1000
# The tolerance of the k-means run that initializes fuzzy c-means.
INITIAL_KMEANS_TOLERANCE = 1e-2
# The minimum rows per slice, which amortizes preparing the centers and allocating the slice's statistics.
MIN_FUZZY_SLICE_ROWS = 256


@dataclasses.dataclass(frozen=True)
class FuzzyStatistics(ClusterStatistics):
    """Weights and squared errors are weighted by membership^fuzziness. `row_counts` uses the nearest center."""

    offset_sums: np.ndarray  # (m, d) the sum of weight × membership^fuzziness × (row - center)
    farthest_points: Rows | None = None


@dataclasses.dataclass(frozen=True)
class FuzzyCMeans(Method[FuzzyStatistics]):
    supported_options = ("--fuzziness",)
    objective_name = "fuzzy objective"

    centers: np.ndarray  # (k, d)
    accumulator: BinnedAccumulator
    fuzziness: float
    missing_center_count: int = 0  # centers not yet initialized; a round puts them on the farthest rows, if any
    round_result: RoundResult | None = None

    @classmethod
    def from_initializer(cls, initializer: Initializer) -> FuzzyCMeans:
        centers, sample = initializer.initialize_centers().centers, initializer.sample
        if initializer.should_refine:
            centers = initializer.refine_centers(centers, INITIAL_KMEANS_TOLERANCE).centers
        state = cls(
            centers, initializer.accumulator, float(initializer.options.fuzziness or DEFAULT_FUZZINESS)
        ).relocate_duplicate_centers(sample)
        return (
            state.refine_on_sample(sample.stratify_by_pivots(centers), initializer.options.tol)
            if initializer.should_refine
            else state
        )

    def build_model(self, name: str, order: np.ndarray, encoding: Encoding) -> Model:
        return Model(name, self.centers[order], encoding, fuzziness=self.fuzziness)

    def scan_block(self, rows: Rows) -> FuzzyStatistics:
        k, d = self.centers.shape
        slice_size = max(MIN_FUZZY_SLICE_ROWS, 2 * SCRATCH_ARRAY_VALUES // max(k, d))
        statistics = PassStatistics.merge(
            map_slices(lambda row_slice: self._compute_statistics(rows.take(row_slice)), len(rows), slice_size)
        )
        if not self.missing_center_count:
            return statistics
        return self.trim_selected_rows(
            dataclasses.replace(
                statistics, farthest_points=rows.replace_labels(find_nearest_centers(rows.points, self.centers))
            )
        )

    def trim_selected_rows(self, statistics: FuzzyStatistics) -> FuzzyStatistics:
        farthest_points = statistics.farthest_points
        return (
            dataclasses.replace(
                statistics,
                farthest_points=find_relocation_candidates(
                    farthest_points, self.centers, self.missing_center_count, self.accumulator
                ),
            )
            if farthest_points
            else statistics
        )

    def _compute_statistics(self, rows: Rows) -> FuzzyStatistics:
        k, d = self.centers.shape
        squared_distances, approximation = compute_scaled_squared_distances(rows.points, self.centers)
        memberships, min_squared_distances = compute_memberships_from_distances(squared_distances, self.fuzziness)
        row_counts = np.count_nonzero(squared_distances <= min_squared_distances * (1 + NEAR_TIE_TOLERANCE), axis=1)
        if row_counts.sum() != len(rows):
            row_counts = np.bincount(find_nearest_centers(rows.points, self.centers), minlength=k)
        memberships **= self.fuzziness
        if rows.weights is not None:
            memberships *= rows.weights
        sums, offsets = memberships @ approximation.augmented_points[:, : d + 1], self.centers - approximation.origin
        weights = sums[:, d]
        squared_error_sums = np.einsum("ij,ij->i", memberships, squared_distances) / approximation.scale**2
        offset_sums = sums[:, :d] / approximation.scale - weights[:, None] * offsets
        for center_index in np.flatnonzero(
            weights * np.einsum("ij,ij->i", offsets, offsets) / MAX_OFFSET_VARIANCE_RATIO > squared_error_sums
        ):
            offset_sums[center_index] = memberships[center_index] @ (rows.points - self.centers[center_index])
        return FuzzyStatistics(np.arange(k), row_counts, weights, np.zeros(k), squared_error_sums, offset_sums)

    def update_state(self, statistics: FuzzyStatistics) -> FuzzyCMeans:
        weights, objective = statistics.weight_sums[:, None], float(statistics.squared_error_sums.sum())
        shifts = np.divide(statistics.offset_sums, weights, out=np.zeros_like(self.centers), where=weights > 0)
        # Ignore a shift below 0.75 ulp: the center is then within rounding error of the mean.
        shifts[np.abs(shifts) < 0.75 * np.abs(np.spacing(self.centers))] = 0
        is_converged = bool(
            (np.square(shifts).sum(axis=1) <= FUZZY_SHIFT_TOLERANCE**2 * objective / weights.sum()).all()
        )
        centers, missing_count = self.centers if is_converged else self.centers + shifts, self.missing_center_count
        if statistics.farthest_points and (
            farthest_points := select_relocation_rows(
                statistics.farthest_points, self.centers, missing_count, self.accumulator
            )
        ):
            centers = np.concatenate((self.centers, farthest_points.points))
            missing_count = missing_count - len(farthest_points)
            is_converged = False
        elif is_converged and objective and self.accumulator.relocates_empty_clusters:
            # A center is unused if, for example, two have converged to one isolated row.
            unused_indices = np.flatnonzero(
                (statistics.row_counts == 0)
                & (statistics.squared_error_sums <= MAX_UNUSED_OBJECTIVE_FRACTION * objective)
            )
            centers = np.delete(centers, unused_indices, axis=0)
            missing_count = missing_count + len(unused_indices)
            is_converged = not unused_indices.size
        return dataclasses.replace(
            self,
            centers=centers,
            missing_center_count=missing_count,
            round_result=RoundResult.from_statistics(self.centers, statistics, objective, is_converged),
        )

    def get_retained_center_indices(self, round_result: RoundResult) -> np.ndarray:
        """Retain a center that is nearest to no row: it has nonzero memberships unless the objective is 0."""
        return (
            np.arange(len(self.centers))
            if round_result.objective
            else super().get_retained_center_indices(round_result)
        )

    def relocate_duplicate_centers(self, sample: Sample) -> FuzzyCMeans:
        """Move each duplicate center to a distant row of `sample`, since equal centers would never separate.

        A duplicate for which there is no such row is removed and counted in `missing_center_count`.
        """
        if not self.accumulator.relocates_empty_clusters:
            return self
        centers = self.centers.copy()
        duplicate_indices = np.setdiff1d(np.arange(len(centers)), np.unique(centers, axis=0, return_index=True)[1])
        while duplicate_indices.size:
            farthest_points = select_relocation_rows(
                sample.rows.replace_labels(find_nearest_centers(sample.rows.points, centers)),
                centers,
                len(duplicate_indices),
                self.accumulator,
            )
            if not farthest_points:
                break
            centers[duplicate_indices[: len(farthest_points)]] = farthest_points.points
            duplicate_indices = duplicate_indices[len(farthest_points) :]
        return dataclasses.replace(
            self,
            centers=np.delete(centers, duplicate_indices, axis=0),
            missing_center_count=self.missing_center_count + len(duplicate_indices),
        )

    def refine_on_sample(self, sample: Sample, tol: float = 0.0) -> FuzzyCMeans:
        """Iterate on growing subsamples until convergence, or until the relative improvement is below `tol`."""
        state = dataclasses.replace(self, missing_center_count=0)
        for subsample_size in sample.compute_subsample_schedule(len(self.centers)):
            state = state._iterate_until_converged(sample.draw_subsample(subsample_size), tol)
        return dataclasses.replace(state, missing_center_count=self.missing_center_count).relocate_duplicate_centers(
            sample
        )

    def _iterate_until_converged(self, rows: Rows, tol: float) -> FuzzyCMeans:
        """Iterate in memory with Anderson acceleration, which restarts whenever the objective increases."""
        state, best_objective = self, np.inf
        center_history: list[np.ndarray] = []
        shift_history: list[np.ndarray] = []
        last_log_time = time.monotonic()
        for iteration in range(MAX_FUZZY_ITERATIONS):
            if time.monotonic() > last_log_time + LOG_INTERVAL_SECONDS:
                logger.info(
                    "Seeding: iteration %d on %s rows, objective %.8g", iteration, f"{len(rows):,}", best_objective
                )
                last_log_time = time.monotonic()
            next_state = state.update_state(state.scan_block(rows))
            assert next_state.round_result
            if next_state.round_result.is_converged or next_state.missing_center_count:
                break
            if next_state.round_result.objective > best_objective and len(center_history) > 1:
                state = dataclasses.replace(self, centers=center_history[-1].reshape(self.centers.shape))
                center_history, shift_history = [], []
                continue
            if 0 <= best_objective - next_state.round_result.objective < tol * next_state.round_result.objective:
                return next_state
            best_objective = next_state.round_result.objective
            center_history = [*center_history[-ANDERSON_HISTORY_LENGTH:], next_state.centers.ravel()]
            shift_history = [*shift_history[-ANDERSON_HISTORY_LENGTH:], (next_state.centers - state.centers).ravel()]
            coefficients = np.linalg.lstsq(np.diff(shift_history, axis=0).T, shift_history[-1], rcond=None)[0]
            extrapolated_centers = center_history[-1] - coefficients @ np.diff(center_history, axis=0)
            state = dataclasses.replace(self, centers=extrapolated_centers.reshape(self.centers.shape))
        return state
