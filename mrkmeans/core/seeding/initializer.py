"""Initialization shared by all methods: seed centers from the sample as the options specify, and refine them.

High-dimensional rows are seeded in a PCA projection if it explains most of their variance.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import MIN_SEEDING_ROWS, Sample
from mrkmeans.core.iteration.lloyd import MAX_LLOYD_PASSES, LloydResult, resume_lloyd, run_lloyd
from mrkmeans.core.kernels.approximate_distances import create_approximate_distances
from mrkmeans.core.kernels.assignment import assign_points, estimate_assignment_cost, find_nearest_centers
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.kernels.pca import PcaProjection, fit_pca
from mrkmeans.core.seeding.breathing import run_breathing_kmeans
from mrkmeans.core.seeding.canopy import seed_canopy_centers
from mrkmeans.core.seeding.density_peaks import seed_density_peaks
from mrkmeans.core.seeding.kmeans_plus_plus import (
    seed_kmeans_plus_plus,
    seed_partitioned_kmeans_plus_plus,
    seed_random_rows,
)
from mrkmeans.core.seeding.mini_batch import MIN_LARGE_K, is_large_k, train_mini_batches
from mrkmeans.core.seeding.outliers import seed_without_outliers
from mrkmeans.options.fit import FitOptions

# Rows per cluster that k-means++ chooses among, when breathing k-means will correct its result.
KMEANS_PLUS_PLUS_ROWS_PER_CLUSTER = 16
# The budget of breathing k-means: this many passes over all rows, or this many multiplications if that is more.
BREATHING_BUDGET_PASSES = 2
MIN_BREATHING_BUDGET_COST = 2**32
# On a subsample, a lower tolerance would only fit sampling noise.
SUBSAMPLE_TOLERANCE = 1e-3
SAMPLE_TOLERANCE = 1e-6
# Iterations in the projection are cheap, and a lower tolerance there saves iterations on all columns.
PROJECTED_TOLERANCE = 1e-5
# Seeding has missed rows if those beyond this multiple of its maximum distance exceed this fraction of the error.
MISSED_ROW_DISTANCE_RATIO = 1.5
MAX_MISSED_ERROR_FRACTION = 1e-3
# Seeding methods without refinement need more rows, so they use this multiple of the first subsample size.
UNREFINED_SUBSAMPLE_FACTOR = 4
# The number of random rows used as pivots, to find the distant rows before any centers exist.
STRATIFICATION_PIVOT_COUNT = 32
# Clusters are separated if, for most of this many rows, the two smallest distances have at least this ratio.
SEPARATION_SAMPLE_ROWS, MIN_SEPARATED_DISTANCE_RATIO = 512, 1.25

PCA_COMPONENT_COUNT = 48
# The minimum column count and cluster count at which the projection saves time.
MIN_COLUMNS_FOR_PCA, MIN_CLUSTERS_FOR_PCA = 192, 64
# The components are fitted on about this many rows, and must explain this fraction of their variance.
PCA_SAMPLE_ROWS = 1024
MIN_EXPLAINED_VARIANCE_RATIO = 0.75


@dataclasses.dataclass(frozen=True)
class Initialization:
    centers: np.ndarray  # (k, d)
    radius: float  # the initial outlier radius; infinite without --outliers
    rng: np.random.Generator  # in its state after seeding


class DistanceConverter(Protocol):
    """Converts between user-facing distances and Euclidean distances of encoded points. `Encoding` implements it."""

    def to_reported_distances(self, squared_distances: Any) -> Any: ...

    def to_euclidean_distance(self, distance: float) -> float: ...


@dataclasses.dataclass(frozen=True)
class Initializer:
    sample: Sample
    accumulator: BinnedAccumulator
    options: FitOptions
    distance_converter: DistanceConverter
    initial_centers: np.ndarray | None = None
    allows_projection: bool = True  # whether high-dimensional rows may be seeded in a PCA projection

    @property
    def should_refine(self) -> bool:
        """Whether to iterate on the sample. Centers from a non-default seeding method are used unchanged."""
        return self.options.seeding_method == "breathing"

    @property
    def uses_mini_batches(self) -> bool:
        """Whether mini-batches on the entire sample replace k-means++ and the smaller subsamples."""
        k, points = self.options.n_clusters, self.sample.rows.points
        is_applicable = self.should_refine and isinstance(k, int) and isinstance(points, np.ndarray)
        return is_applicable and not (self.options.outliers or self._projection) and is_large_k(k, points.shape[1])

    def initialize_centers(
        self, adjust_centers: Callable[[Rows, np.ndarray], np.ndarray] = lambda _, centers: centers
    ) -> Initialization:
        """Return the initial centers and radius.

        With --outliers, `adjust_centers` may change the centers of the inliers before the radius is chosen.
        """
        options, sample = self.options, self.sample
        rng = np.random.default_rng(options.random_state)
        k = options.get_initial_k(self.initial_centers) or (1 if options.finds_k else None)
        if k and self.uses_mini_batches:
            return Initialization(self._train_mini_batches(k, rng), math.inf, rng)
        if not options.outliers:
            centers = (
                self._select_centers(self._draw_seeding_rows(k or 1), k, rng)
                if self.initial_centers is None
                else self.initial_centers
            )
            return Initialization(centers, math.inf, rng)

        def seed_inliers(inliers: Rows) -> np.ndarray:
            return adjust_centers(
                inliers, self._select_centers(inliers, k, rng) if self.initial_centers is None else self.initial_centers
            )

        rows = sample.draw_subsample(sample.compute_subsample_schedule(k or 1)[0], stratified=False)
        fixed_k = None if options.finds_k else k
        return Initialization(
            *seed_without_outliers(rows, seed_inliers, options.outliers, fixed_k, self.accumulator), rng
        )

    def refine_centers(self, centers: np.ndarray, tol: float) -> LloydResult:
        """Run Lloyd iterations from `centers` on subsamples of increasing size, and return the final result."""
        max_distances = []
        for rows, subsample_tol in self.iter_subsamples(len(centers), tol):
            solution = self._run_lloyd(rows, centers, subsample_tol)
            centers = solution.centers
            max_distances.append(solution.last_assignment.nearest_distances.max())
        # Stratifying costs a pass, so a full-population sample is stratified only if seeding missed distant rows.
        squared_errors = rows.apply_weights(np.square(solution.last_assignment.nearest_distances))
        is_missed = solution.last_assignment.nearest_distances > MISSED_ROW_DISTANCE_RATIO * max_distances[0]
        has_missed_rows = squared_errors[is_missed].sum() > MAX_MISSED_ERROR_FRACTION * squared_errors.sum()
        if not has_missed_rows or self.sample.is_stratified:
            return solution
        sample, rng = self.sample.stratify_by_pivots(centers), np.random.default_rng(self.options.random_state)
        centers = self._run_breathing(
            sample.draw_subsample(sample.compute_subsample_schedule(len(centers))[0]), centers, rng
        )
        return dataclasses.replace(self, sample=sample).refine_centers(centers, tol)

    def iter_subsamples(self, k: int, tol: float) -> Iterator[tuple[Rows, float]]:
        """Yield subsamples of increasing size, each with the convergence tolerance to use on it."""
        *subsample_sizes, _ = self.sample.compute_subsample_schedule(k)
        for subsample_size in () if self.uses_mini_batches else subsample_sizes:
            yield self.sample.draw_subsample(subsample_size), max(tol, SUBSAMPLE_TOLERANCE)
        yield self.sample.draw_subsample(math.inf), max(tol, 0 if self.sample.is_full_population else SAMPLE_TOLERANCE)

    def _train_mini_batches(self, k: int, rng: np.random.Generator) -> np.ndarray:
        """Return centers from mini-batches. Their relocation can miss a separated cluster, which breathing finds."""
        rows, options = self.sample.draw_subsample(math.inf), self.options
        centers = train_mini_batches(rows, k, options.tol, options.probes, self.accumulator.is_spherical, rng)
        if options.probes:  # breathing needs exact passes
            return centers
        assignment = assign_points(rows.points[rng.integers(len(rows), size=SEPARATION_SAMPLE_ROWS)], centers)
        is_separated = assignment.second_distances > MIN_SEPARATED_DISTANCE_RATIO * assignment.nearest_distances
        return self._run_breathing(rows, centers, rng) if is_separated.mean() > 1 / 2 else centers

    def _select_centers(self, rows: Rows, k: int | None, rng: np.random.Generator) -> np.ndarray:
        """Return the initial centers that `options.seeding_method` selects from `rows`."""
        seeding_method = self.options.seeding_method
        if seeding_method == "canopy" or k is None:
            requested_k = None if self.options.finds_k and self.options.t1 and not self.options.k0 else k
            centers = seed_canopy_centers(rows, requested_k, self.options.t1, self.options.t2, rng)
            if not self.accumulator.is_spherical:
                return centers
            centers[~centers.any(axis=1)] = rows.points[0]  # opposite rows have no mean direction
            return centers / np.linalg.norm(centers, axis=1, keepdims=True)
        if seeding_method == "random":
            return seed_random_rows(rows.points, rows.weights, k, rng)
        if seeding_method == "density":
            return seed_density_peaks(rows, k, rng)
        if seeding_method != "breathing" or self.options.finds_k:
            return seed_kmeans_plus_plus(rows.points, rows.weights, k, rng)
        if not self._projection:
            subsample = rows.take(
                slice(None, None, len(rows) // max(MIN_SEEDING_ROWS, KMEANS_PLUS_PLUS_ROWS_PER_CLUSTER * k) or 1)
            )
            return self._run_breathing(rows, seed_partitioned_kmeans_plus_plus(subsample, k, rng), rng)
        projected_rows = rows.replace_points(self._projection.project_points(rows.points))
        projected_initializer = dataclasses.replace(
            self,
            accumulator=BinnedAccumulator.from_points(projected_rows.points, projected_rows.weights),
            allows_projection=False,
        )
        labels = find_nearest_centers(
            projected_rows.points, projected_initializer._select_centers(projected_rows, k, rng)
        )
        fallback_centers = rows.points[np.zeros(k, np.intp)].astype(np.float64)  # for empty clusters, until relocated
        return self.accumulator.compute_means(
            self.accumulator.sum_by_cluster(rows.points, rows.weights, labels, k), fallback_centers
        )

    def _run_lloyd(self, rows: Rows, centers: np.ndarray, tol: float) -> LloydResult:
        if not self._projection:
            return run_lloyd(rows.points, rows.weights, centers, MAX_LLOYD_PASSES, tol, self.accumulator)
        projected_rows, projected_centers = (
            self._projection.project_points(rows.points),
            self._projection.project_points(centers),
        )
        labels = run_lloyd(
            projected_rows, rows.weights, projected_centers, MAX_LLOYD_PASSES, max(tol, PROJECTED_TOLERANCE)
        ).labels
        sums = self.accumulator.sum_by_cluster(rows.points, rows.weights, labels, len(centers) + 1)
        approximate_distances = create_approximate_distances(rows.points, centers)
        return resume_lloyd(
            approximate_distances, rows.weights, labels, sums, centers, self.accumulator, MAX_LLOYD_PASSES, tol
        )

    @functools.cached_property
    def _projection(self) -> PcaProjection | None:
        """The PCA projection in which high-dimensional rows are seeded and first iterated on, or None."""
        k = self.options.get_initial_k(self.initial_centers)
        return (
            fit_seeding_projection(self.sample.rows, k) if k and self.allows_projection and self.should_refine else None
        )

    def _run_breathing(self, rows: Rows, centers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        k, d = len(centers), self.accumulator.get_values_per_row(centers.shape[1])
        row_budget = max(
            BREATHING_BUDGET_PASSES * self.sample.population_size,
            MIN_BREATHING_BUDGET_COST / estimate_assignment_cost(k, d),
        )
        return run_breathing_kmeans(rows, centers, self.accumulator, row_budget / len(rows), self.options.tol, rng)

    def _draw_seeding_rows(self, k: int) -> Rows:
        sample = self.sample
        subsample_size = sample.compute_subsample_schedule(k)[0]
        if self.options.seeding_method == "breathing" and not self.options.finds_k:
            return sample.draw_subsample(subsample_size)
        if self.options.seeding_method == "k-means++":  # favors distant rows, so they must be in the subsample
            sample = sample.stratify_by_pivots(
                seed_random_rows(sample.rows.points, None, STRATIFICATION_PIVOT_COUNT, np.random.default_rng(0))
            )
        return sample.draw_subsample(
            UNREFINED_SUBSAMPLE_FACTOR * subsample_size, stratified=self.options.seeding_method != "canopy"
        )


def fit_seeding_projection(rows: Rows, k: int) -> PcaProjection | None:
    if (
        not isinstance(rows.points, np.ndarray)
        or rows.points.shape[1] < MIN_COLUMNS_FOR_PCA
        or not MIN_CLUSTERS_FOR_PCA <= k < MIN_LARGE_K
    ):
        return None
    subsample = rows.take(
        np.random.default_rng(0).permutation(len(rows))[:PCA_SAMPLE_ROWS]
    )  # a stride could miss clusters
    projection = fit_pca(subsample.points, subsample.effective_weights, PCA_COMPONENT_COUNT)
    return projection if projection.explained_variance_ratios.sum() >= MIN_EXPLAINED_VARIANCE_RATIO else None
