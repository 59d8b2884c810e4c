"""Mean shift (Fukunaga and Hostetler, 1975): the clusters are the local maxima of the density, so k is not an input.

A *mode* shifts to the mean of its *window*, the rows within the bandwidth of it, until it converges. Of two modes
within the bandwidth of each other, the one with the lower window weight is removed. A row is assigned to its nearest
mode. These are scikit-learn's rules, so its modes are reproduced.
"""

import dataclasses
import functools
import math

import numpy as np
lazy from scipy.spatial import cKDTree

from mrkmeans.core.data.pass_statistics import ClusterStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.dbscan.geometry import compute_bounding_box, find_points_near_box, group_equal_points
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.kernels.approximate_distances import SCRATCH_ARRAY_VALUES, ApproximateDistances
from mrkmeans.core.kernels.assignment import compute_squared_errors, find_nearest_centers
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.kernels.parallel import map_parallel, split_range
from mrkmeans.core.kernels.points import compute_norms
from mrkmeans.core.methods.method import Method, RoundResult, round_estimated_distance
from mrkmeans.core.methods.split_merge import AutoK
from mrkmeans.core.model import Model
from mrkmeans.core.seeding.initializer import Initializer
from mrkmeans.errors import UserError
from mrkmeans.options.fit import MAX_CENTER_VALUES, MAX_CLUSTERS, FitOptions

# A spatially compact block of rows, and the lower and upper corners of its bounding box.
BoundedRows = tuple[Rows, np.ndarray, np.ndarray]

# A mode has converged once its shift is at most this fraction of the bandwidth.
# MAX_MEAN_SHIFT_ITERATIONS limits the in-memory iterations.
MODE_SHIFT_TOLERANCE, MAX_MEAN_SHIFT_ITERATIONS = 1e-3, 300
# The seeds are one row per cubic bin whose side is this fraction of the bandwidth, in batches of this size.
SEED_BIN_FRACTION, SEED_BATCH_SIZE = 0.5, 2048
# Unconverged modes are merged if they are in one cubic bin whose diagonal is this fraction of the bandwidth.
MODE_MERGE_FRACTION = 0.02
# For in-memory iterations, the rows are split into spatially compact blocks of this size.
SPATIAL_BLOCK_ROWS = 1024
# On a partial sample, a mode with fewer rows than this is dropped if it is within this many bandwidths of a larger one.
MIN_MODE_ROWS, SPURIOUS_MODE_RADIUS_FACTOR = 8, 4
# The modes of a large sample are first found on a subsample. Rows this many bandwidths from all modes become new seeds.
RESEED_RADIUS_FACTOR = 2
# The number of rows from which the default bandwidth is estimated.
BANDWIDTH_SAMPLE_ROWS = 20_000


@dataclasses.dataclass(frozen=True)
class MeanShiftStatistics(ClusterStatistics):
    window_sums: np.ndarray  # (m, bins, d + 1) the sums of the windows, which may overlap


@dataclasses.dataclass(frozen=True)
class MeanShift(Method[MeanShiftStatistics]):
    supported_options = ("--bandwidth", "--metric cosine", "--metric geo")
    unsupported_options = ("-k", "--init")
    is_comparable_to_kmeans = False

    centers: np.ndarray  # (k, d) the modes
    accumulator: BinnedAccumulator
    bandwidth: float  # in the units of the labels' `distance` column
    encoded_bandwidth: float  # `bandwidth` as a Euclidean distance between encoded points
    round_result: RoundResult | None = None

    @classmethod
    def from_initializer(cls, initializer: Initializer) -> MeanShift:
        sample, d = initializer.sample, initializer.sample.rows.points.shape[1]
        bandwidth = initializer.options.bandwidth or round_estimated_distance(
            _estimate_bandwidth(initializer), initializer.distance_converter
        )
        state = cls(
            np.empty((0, d)),
            initializer.accumulator,
            float(bandwidth),
            initializer.distance_converter.to_euclidean_distance(bandwidth),
        )
        subsample = sample.downsample_rows().draw_subsample(math.inf)
        state = state._add_modes_from_seeds(subsample.points, _split_into_spatial_blocks(subsample))
        if len(subsample) == sample.population_size:
            return state
        state = state._drop_spurious_modes(subsample)
        if len(subsample) == len(sample.rows):
            return state
        # The remaining rows of the sample shift the modes, and may contain additional small modes.
        rows = sample.draw_subsample(math.inf)
        distant_points = rows.points[
            _compute_nearest_distances(rows.points, state.centers) > RESEED_RADIUS_FACTOR * state.encoded_bandwidth
        ]
        state = state._add_modes_from_seeds(distant_points, _split_into_spatial_blocks(rows))
        return state if sample.is_full_population else state._drop_spurious_modes(rows)

    def build_model(self, name: str, order: np.ndarray, encoding: Encoding) -> Model:
        return Model(name, self.centers[order], encoding, bandwidth=self.bandwidth)

    def scan_block(self, rows: Rows) -> MeanShiftStatistics:
        k, rows = len(self.centers), rows.replace_labels(find_nearest_centers(rows.points, self.centers))
        partial_sums = map_parallel(
            lambda row_slice: self._compute_window_sums(self.centers, rows.take(row_slice)),
            split_range(len(rows), 4 * SPATIAL_BLOCK_ROWS),
        )
        squared_distances = compute_squared_errors(rows.points, self.centers, rows.labels)
        return MeanShiftStatistics.from_rows(
            rows, squared_distances, k, window_sums=functools.reduce(np.add, partial_sums)
        )

    def update_state(self, statistics: MeanShiftStatistics) -> MeanShift:
        means = self.accumulator.compute_means(statistics.window_sums, self.centers)
        is_shifting = compute_norms(means - self.centers) > MODE_SHIFT_TOLERANCE * self.encoded_bandwidth
        modes = np.where(is_shifting[:, None], means, self.centers)
        modes = modes[
            _suppress_nearby_modes(
                modes, self.accumulator.compute_cluster_weights(statistics.window_sums), self.encoded_bandwidth
            )
        ]
        is_converged = not is_shifting.any() and len(modes) == len(self.centers)
        round_result = RoundResult.from_statistics(
            self.centers, statistics, statistics.squared_error_sums.sum(), is_converged
        )
        return dataclasses.replace(self, centers=self.centers if is_converged else modes, round_result=round_result)

    def _add_modes_from_seeds(self, points: np.ndarray, blocks: list[BoundedRows]) -> MeanShift:
        """Run mean shift from the current modes and from seeds selected among `points`.

        Seeds are processed in batches. One within the bandwidth of a mode or of a processed seed is skipped.
        """
        state, weights = dataclasses.replace(self, centers=self.centers[:0]), np.zeros(0)
        seeds = _select_one_point_per_bin(points, SEED_BIN_FRACTION * self.encoded_bandwidth)
        existing_modes = self.centers
        is_first_batch = True
        while len(seeds) or len(existing_modes):
            batch = np.concatenate((existing_modes, seeds[:SEED_BATCH_SIZE]))
            seeds = seeds[SEED_BATCH_SIZE:]
            existing_modes = existing_modes[:0]
            modes, window_weights = self._shift_until_converged(batch, blocks)
            modes, weights = np.concatenate((state.centers, modes)), np.append(weights, window_weights)
            retained_indices = _suppress_nearby_modes(modes, weights, self.encoded_bandwidth)
            state, weights = dataclasses.replace(self, centers=modes[retained_indices]), weights[retained_indices]
            self._check_mode_count(len(retained_indices))
            if is_first_batch and len(retained_indices) * (len(seeds) + len(batch)) > MAX_CLUSTERS * len(batch):
                # Extrapolation predicts too many modes. Each isolated point is a mode, which gives a lower bound.
                self._check_mode_count(_count_isolated_points(points, 2 * self.encoded_bandwidth))
            is_first_batch = False
            seeds = seeds[
                _compute_nearest_distances(seeds, np.concatenate((batch, state.centers))) > self.encoded_bandwidth
            ]
        return state

    def _check_mode_count(self, mode_count: int) -> None:
        if mode_count > MAX_CLUSTERS or mode_count * self.centers.shape[1] > MAX_CENTER_VALUES:
            max_modes = min(MAX_CLUSTERS, MAX_CENTER_VALUES // self.centers.shape[1])
            raise UserError(
                f"A bandwidth of {self.bandwidth:g} gives at least {mode_count:,} modes, "
                f"and the limit is {max_modes:,}. Increase --bandwidth."
            )

    def _shift_until_converged(self, modes: np.ndarray, blocks: list[BoundedRows]) -> tuple[np.ndarray, ...]:
        """Return the converged `modes` and the weights of their windows. Modes that merge are returned once."""

        def sum_block(block: BoundedRows) -> tuple[np.ndarray, np.ndarray]:
            mode_indices = find_points_near_box(modes, block[1], block[2], self.encoded_bandwidth)
            return mode_indices, self._compute_window_sums(modes[mode_indices], block[0])

        converged_batches = []
        for iteration in range(MAX_MEAN_SHIFT_ITERATIONS + 1):
            sums = self._compute_window_sums(
                modes, blocks[0][0].take(slice(0))
            )  # zero rows give zero sums of the required shape
            for mode_indices, block_sums in map_parallel(sum_block, blocks):
                sums[mode_indices] += block_sums
            means = self.accumulator.compute_means(sums, modes)
            is_converged = (compute_norms(means - modes) <= MODE_SHIFT_TOLERANCE * self.encoded_bandwidth) | (
                iteration == MAX_MEAN_SHIFT_ITERATIONS
            )
            converged_batches.append(
                (modes[is_converged], self.accumulator.compute_cluster_weights(sums)[is_converged])
            )
            if not len(
                modes := _select_one_point_per_bin(
                    means[~is_converged], MODE_MERGE_FRACTION * self.encoded_bandwidth / math.sqrt(modes.shape[1])
                )
            ):
                break
        return tuple(map(np.concatenate, zip(*converged_batches)))

    def _compute_window_sums(self, modes: np.ndarray, rows: Rows) -> np.ndarray:
        """Return (k, bins, d + 1) exact sums. Approximate distances are recomputed exactly near a window's boundary."""
        sums = np.zeros((len(modes), len(self.accumulator.get_bin_widths(1)), modes.shape[1] + 1))
        if not (len(modes) and rows):
            return sums
        row_sums = self.accumulator.compute_row_sums(rows.points, rows.effective_weights)
        approximation = ApproximateDistances.from_points(rows.points, rows.points, np.float64)
        with np.errstate(over="ignore"):
            squared_bandwidth = np.square(np.float64(self.encoded_bandwidth * approximation.scale))
        augmented_modes = approximation.augment_centers(modes)
        error_bound = 2 * approximation.compute_error_bound(slice(None), np.array(squared_bandwidth))
        for start in range(0, len(modes), chunk_size := SCRATCH_ARRAY_VALUES // len(rows) + 1):
            distance_matrix = augmented_modes[start : start + chunk_size] @ approximation.augmented_points.T
            is_inside = distance_matrix < squared_bandwidth - error_bound
            mode_offsets, row_indices = np.divmod(
                np.flatnonzero((distance_matrix <= squared_bandwidth + error_bound) ^ is_inside), len(rows)
            )
            is_inside[mode_offsets, row_indices] = (
                compute_squared_errors(rows.points[row_indices], modes, start + mode_offsets)
                <= self.encoded_bandwidth * self.encoded_bandwidth
            )
            distance_matrix[...] = is_inside
            sums[start : start + chunk_size] = (distance_matrix @ row_sums.reshape(len(rows), -1)).reshape(
                -1, *sums.shape[1:]
            )
        return sums

    def _drop_spurious_modes(self, rows: Rows) -> MeanShift:
        """Drop modes caused by a few sampled rows in a cluster's tail, which would take many rounds to converge."""
        has_enough_rows = (
            np.bincount(find_nearest_centers(rows.points, self.centers), minlength=len(self.centers)) >= MIN_MODE_ROWS
        )
        if not has_enough_rows.any():
            return self
        is_isolated = (
            _compute_nearest_distances(self.centers, self.centers[has_enough_rows])
            > SPURIOUS_MODE_RADIUS_FACTOR * self.encoded_bandwidth
        )
        return dataclasses.replace(self, centers=self.centers[has_enough_rows | is_isolated])


def _estimate_bandwidth(initializer: Initializer) -> float:
    """Return slightly more than the typical distance between two rows of one cluster, as found by `-k auto`.

    That distance is √2 times the median distance to a center. It varies more at small d, so 1/d is added to √2.
    """
    rows = initializer.sample.draw_subsample(BANDWIDTH_SAMPLE_ROWS, stratified=False)
    options = FitOptions(random_state=initializer.options.random_state)
    centers = (
        AutoK.from_centers(options, rows.points[:1].astype(np.float64), math.inf, len(rows))
        .run_all_rounds(rows)
        .centers
    )
    distances = _compute_nearest_distances(rows.points, centers)
    if (distances > 0).any():
        return float(np.median(distances[distances > 0])) * (math.sqrt(2) + 1 / rows.points.shape[1])
    return float(_compute_nearest_distances(centers[1:], centers[:1]).min(initial=2.0)) / 2  # every row is on a center


def _split_into_spatial_blocks(rows: Rows) -> list[BoundedRows]:
    """Split `rows` into blocks with bounding boxes, so that each is compared only with nearby modes."""
    rows = rows.take(cKDTree(rows.points, leafsize=SPATIAL_BLOCK_ROWS // 2).indices)
    blocks = (rows.take(slice(start, start + SPATIAL_BLOCK_ROWS)) for start in range(0, len(rows), SPATIAL_BLOCK_ROWS))
    return [(block, *compute_bounding_box(block.points)) for block in blocks]


def _count_isolated_points(points: np.ndarray, radius: float) -> int:
    """Count the distinct points that have no other within `radius`."""
    points = points[group_equal_points(points)[0]]
    return int(np.isinf(cKDTree(points).query(points, [2], distance_upper_bound=radius)[0]).sum())


def _select_one_point_per_bin(points: np.ndarray, bin_width: float) -> np.ndarray:
    """Return the first point of each cubic bin with side `bin_width`, in pseudorandom order."""
    first_indices, bin_indices = group_equal_points(np.floor(np.divide(points, bin_width, dtype=np.float64)))
    np.minimum.at(first_indices, bin_indices, np.arange(len(points)))
    return points[first_indices]


def _suppress_nearby_modes(modes: np.ndarray, weights: np.ndarray, radius: float) -> np.ndarray:
    """Return the indices of the modes that remain after non-maximum suppression by weight within `radius`."""
    remaining_indices, retained_indices = np.lexsort((*modes.T[::-1], weights))[::-1], []
    while len(remaining_indices):
        retained_indices.append(remaining_indices[0])
        remaining_indices = remaining_indices[
            compute_norms(modes[remaining_indices] - modes[remaining_indices[0]]) > radius
        ]
    return np.array(retained_indices)


def _compute_nearest_distances(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    return (
        np.sqrt(compute_squared_errors(points, centers, find_nearest_centers(points, centers)))
        if len(points)
        else np.zeros(0)
    )
