"""The dip test: whether the density of rows has a minimum between two neighboring centers.

The *axis* is the line through both centers. The *prism* is the region swept by the boundary between their Voronoi cells
as it is translated along the axis. The test builds a histogram of the prism's rows along the axis, and compares a
window of bins near the midpoint (the dip) with the densest window on each side (the peaks). `DipTests` applies it to
the neighboring clusters of one candidate.

A normality test would split any slightly non-Gaussian cluster given enough rows. A dip is a property of the density, so
more rows only increase the confidence.
"""

import dataclasses
import functools
import math

import numpy as np

from mrkmeans.core.auto_k.reorganization import compute_group_means
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.approximate_distances import estimate_squared_distances
from mrkmeans.core.kernels.assignment import compute_squared_errors, find_nearest_centers

# The histogram spans half a center distance before the first center to half beyond the second. With 40 bins the centers
# lie on edges 10 and 30, and a dip is searched for in the middle half between them.
DIP_BIN_COUNT = 40
DIP_BIN_EDGES = range(15, 26)
# (peak width, dip width) in bins: for overlapping modes, and for compact clusters with a wide gap.
DIP_WINDOW_WIDTHS = ((8, 8), (4, 10))
# A dip has at most this fraction of the lower peak's density. Two equal Gaussians reach it at 2.7σ.
MAX_DIP_DENSITY_RATIO = 0.8
# Each peak gives a z-score against the dip. The score is their mean, but at most this multiple of the smaller. A high
# peak thus slightly raises a small neighbor's score, but a tail without a peak never passes.
MAX_Z_SCORE_RATIO = 1.4
# The prism is truncated at the distance from the axis that contains this fraction of the two clusters' rows. Rows
# beyond it belong to other structure.
NEAR_AXIS_FRACTION = 0.97
# The rows of the 14 nearest other Voronoi cells (two layers, in 2-D) are also tested, and the 256 nearest bound the
# prism. In high dimensions all Voronoi cells are adjacent, and without those bounds pure noise shows dips.
MAX_CONTRIBUTING_VORONOI_CELLS, MAX_BOUNDING_VORONOI_CELLS = 14, 256
# The half width of the windows of `score_midpoint_dip`, as a fraction of the distance between the centers.
MIDPOINT_WINDOW_RADIUS = 0.2
# Prevents division by zero.
DIVISOR_EPSILON = 1e-300

# A cluster of fewer rows cannot show a peak.
MIN_PEAK_ROWS = 4
# Only the pairs with the lowest merge cost are tested, since two halves of one cluster would be among them.
MAX_TESTED_PAIRS = 6
# The number of nearest centers searched for each center's neighbors. In 2-D a center has at most six.
DIP_NEIGHBOR_COUNT = 8


@dataclasses.dataclass(frozen=True)
class VoronoiCells:
    """A weighted sample, grouped by nearest center."""

    centers: np.ndarray  # (k, d)
    squared_center_distances: np.ndarray  # (k, k) squared distances of the centers
    points: list[np.ndarray]  # per center, (rows, d)
    weights: list[np.ndarray]  # per center, (rows,)
    total_weights: np.ndarray  # (k,) the sums of `weights`
    radii: np.ndarray  # (k,) distance of the farthest row


@dataclasses.dataclass(frozen=True)
class DipResult:
    """The most significant dip between two centers."""

    score: float  # in standard errors; 0 without a dip
    density_ratio: float  # density in the dip over density at the lower peak


def _build_window_tables() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the histogram windows, and for each of the v dip windows the peak windows allowed on each side.

    The arrays are: 0/1 window masks (w, DIP_BIN_COUNT); dip window indices (v,); peak window indices (2, v, offsets);
    and peak width ÷ (peak width + dip width) (v,).
    """
    window_indices: dict[tuple[int, int], int] = {}

    def get_window_index(start: int, width: int) -> int:
        return window_indices.setdefault((start, width), len(window_indices))

    dip_windows, left_peaks, right_peaks, peak_fractions = [], [], [], []
    margin_bins, peak_offsets = DIP_BIN_COUNT // 10, range(DIP_BIN_COUNT // 2)
    for peak_width, dip_width in DIP_WINDOW_WIDTHS:
        for edge in DIP_BIN_EDGES:
            dip_start, dip_stop = edge - dip_width // 2, edge + dip_width // 2
            dip_windows.append(get_window_index(dip_start, dip_width))
            left_peaks.append(
                [get_window_index(min(margin_bins + i, dip_start - peak_width), peak_width) for i in peak_offsets]
            )
            right_peaks.append(
                [
                    get_window_index(max(DIP_BIN_COUNT - margin_bins - peak_width - i, dip_stop), peak_width)
                    for i in peak_offsets
                ]
            )
            peak_fractions.append(peak_width / (peak_width + dip_width))
    masks = np.zeros((len(window_indices), DIP_BIN_COUNT))
    for (start, width), window_index in window_indices.items():
        masks[window_index, start : start + width] = 1
    return masks, np.array(dip_windows), np.array([left_peaks, right_peaks]), np.array(peak_fractions)


_WINDOW_MASKS, _DIP_WINDOW_INDICES, _PEAK_WINDOW_INDICES, _PEAK_WIDTH_FRACTIONS = _build_window_tables()
_SIDE_INDICES, _DIP_INDICES = np.ogrid[:2, : len(_DIP_WINDOW_INDICES)]


def find_strongest_dip(positions: np.ndarray, weights: np.ndarray) -> DipResult:
    """Return the most significant dip among weighted `positions` on an axis with the two centers at 0 and 1."""
    bins = np.clip((positions + 0.5) * (DIP_BIN_COUNT / 2) + 1, 0, DIP_BIN_COUNT + 1).astype(np.intp)
    window_weights = _WINDOW_MASKS @ np.bincount(bins, weights, DIP_BIN_COUNT + 2)[1:-1] + DIVISOR_EPSILON
    squared_weight_sums = (
        _WINDOW_MASKS @ np.bincount(bins, weights * weights, DIP_BIN_COUNT + 2)[1:-1] + DIVISOR_EPSILON**0.5
    )
    peak_window_indices = _PEAK_WINDOW_INDICES[
        _SIDE_INDICES, _DIP_INDICES, window_weights[_PEAK_WINDOW_INDICES].argmax(axis=2)
    ]
    peak_weights, dip_weights = window_weights[peak_window_indices], window_weights[_DIP_WINDOW_INDICES]
    density_ratios = dip_weights / peak_weights.min(axis=0) * (_PEAK_WIDTH_FRACTIONS / (1 - _PEAK_WIDTH_FRACTIONS))
    # The binomial deviance against equal density in both windows. Unlike a difference divided by its standard error, it
    # gives an empty dip its full significance, which small clusters need.
    combined_weights = peak_weights + dip_weights
    deviance = peak_weights * np.log(peak_weights / (combined_weights * _PEAK_WIDTH_FRACTIONS))
    deviance += dip_weights * np.log(dip_weights / (combined_weights * (1 - _PEAK_WIDTH_FRACTIONS)))
    row_weight = (
        squared_weight_sums[peak_window_indices] + squared_weight_sums[_DIP_WINDOW_INDICES]
    ) / combined_weights
    z_scores = np.sqrt(2 * np.abs(deviance) / row_weight)
    scores = np.minimum((z_scores[0] + z_scores[1]) / 2, MAX_Z_SCORE_RATIO * z_scores.min(axis=0)) * (
        density_ratios < MAX_DIP_DENSITY_RATIO
    )
    best_index = scores.argmax()
    return DipResult(float(scores[best_index]), float(density_ratios[best_index]))


def score_midpoint_dip(positions: np.ndarray, weights: np.ndarray) -> float:
    """Return the z-score of the lower of the densities at the two centers, against that at their midpoint.

    Unlike `find_strongest_dip`, it does not search, and is negative without a dip, so several pairs can be pooled.
    """
    is_in_window = np.abs(positions - np.array([[0], [1], [0.5]])) < MIDPOINT_WINDOW_RADIUS
    # The square root of a Poisson count has a variance of a quarter.
    roots = np.sqrt(is_in_window @ weights * (weights.sum() / (weights @ weights + DIVISOR_EPSILON)) + 0.25)
    return float(math.sqrt(2) * (roots[:2].min() - roots[2]))


def measure_dip_between(voronoi_cells: VoronoiCells, first_cluster: int, second_cluster: int) -> DipResult:
    if voronoi_cells.squared_center_distances[first_cluster, second_cluster] <= 0:
        return DipResult(0.0, 1.0)
    return find_strongest_dip(*project_prism_rows(voronoi_cells, first_cluster, second_cluster))


def project_prism_rows(
    voronoi_cells: VoronoiCells, first_cluster: int, second_cluster: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the axis positions and the weights of the rows in the prism of two distinct centers.

    The prism has a constant cross-section, so a dip in it is a dip in the data. The two Voronoi cells alone narrow
    toward their common face, and would show a dip in a single Gaussian.
    """
    squared_length = voronoi_cells.squared_center_distances[first_cluster, second_cluster]
    nearby_indices = _find_nearby_voronoi_cells(voronoi_cells, first_cluster, second_cluster)
    contributing_indices = [first_cluster, second_cluster, *nearby_indices[:MAX_CONTRIBUTING_VORONOI_CELLS]]
    axis = voronoi_cells.centers[second_cluster] - voronoi_cells.centers[first_cluster]
    offsets = np.concatenate([voronoi_cells.points[cluster] for cluster in contributing_indices])
    offsets -= voronoi_cells.centers[first_cluster]
    weights = np.concatenate([voronoi_cells.weights[cluster] for cluster in contributing_indices])
    positions = offsets @ (axis / squared_length)
    squared_distances_to_first = np.einsum("ij,ij->i", offsets, offsets)
    squared_axis_distances = squared_distances_to_first - positions * positions * squared_length
    first_row_count = len(voronoi_cells.weights[first_cluster])
    pair_row_count = first_row_count + len(voronoi_cells.weights[second_cluster])
    rank = int(NEAR_AXIS_FRACTION * pair_row_count)
    # The tolerance retains every row in one dimension, where the distance to the axis is only rounding error.
    is_in_prism = (
        squared_axis_distances
        <= np.partition(squared_axis_distances[:pair_row_count], rank)[rank] + 1e-9 * squared_length
    )
    # Projected along the axis onto the bisecting plane, a row must be nearer to the first center than to any other.
    for bounding_indices in filter(
        None, (nearby_indices[:MAX_CONTRIBUTING_VORONOI_CELLS], nearby_indices[MAX_CONTRIBUTING_VORONOI_CELLS:])
    ):
        prism_indices = np.flatnonzero(is_in_prism)
        center_offsets = voronoi_cells.centers[bounding_indices] - voronoi_cells.centers[first_cluster]
        projections = center_offsets @ offsets[prism_indices].T + (center_offsets @ axis)[:, None] * (
            0.5 - positions[prism_indices]
        )
        is_in_prism[prism_indices] = (
            projections <= voronoi_cells.squared_center_distances[first_cluster, bounding_indices][:, None] / 2
        ).all(axis=0)
    # Each row biases its center toward itself, which in high dimensions creates a gap in pure noise. Its position
    # is therefore measured from the leave-one-out mean.
    squared_distances_to_second = (
        squared_distances_to_first[first_row_count:pair_row_count]
        + (1 - 2 * positions[first_row_count:pair_row_count]) * squared_length
    )
    positions[:first_row_count] += (
        _compute_leave_one_out_growth(voronoi_cells, first_cluster)
        * squared_distances_to_first[:first_row_count]
        / (2 * squared_length)
    )
    positions[first_row_count:pair_row_count] -= (
        _compute_leave_one_out_growth(voronoi_cells, second_cluster)
        * squared_distances_to_second
        / (2 * squared_length)
    )
    return positions[is_in_prism], weights[is_in_prism] / weights[:pair_row_count].max()


def _find_nearby_voronoi_cells(voronoi_cells: VoronoiCells, first_cluster: int, second_cluster: int) -> list[int]:
    """Return the indices of the other Voronoi cells near the midpoint of the two centers, nearest first."""
    squared_length = voronoi_cells.squared_center_distances[first_cluster, second_cluster]
    midpoint_distances = np.sqrt(
        np.abs(
            (
                voronoi_cells.squared_center_distances[first_cluster]
                + voronoi_cells.squared_center_distances[second_cluster]
            )
            / 2
            - squared_length / 4
        )
    )
    is_near = midpoint_distances - voronoi_cells.radii < max(
        voronoi_cells.radii[first_cluster], voronoi_cells.radii[second_cluster], math.sqrt(squared_length) / 2
    )
    is_near[first_cluster] = is_near[second_cluster] = False
    nearby_indices = np.flatnonzero(is_near)
    order = np.argsort(midpoint_distances[nearby_indices], kind="stable")
    return nearby_indices[order[:MAX_BOUNDING_VORONOI_CELLS]].tolist()


def _compute_leave_one_out_growth(voronoi_cells: VoronoiCells, cluster: int) -> np.ndarray:
    """Return the relative increase in each row's squared distance to its center if it is excluded from the mean."""
    total_weight = voronoi_cells.total_weights[cluster]
    return (total_weight / np.maximum(total_weight - voronoi_cells.weights[cluster], total_weight / 2)) ** 2 - 1


@dataclasses.dataclass(frozen=True)
class DipTests:
    """The dip tests of one candidate's neighboring clusters. Each pair is tested lazily and cached."""

    voronoi_cells: VoronoiCells | None  # None if some cluster is too small to test

    @classmethod
    def from_centers(cls, rows: Rows, centers: np.ndarray, column_mask: np.ndarray) -> DipTests:
        """Prepare the tests, using only the columns where `column_mask` is True."""
        if not column_mask.any():
            return cls(None)
        if not column_mask.all():
            rows, centers = rows.replace_points(rows.points[:, column_mask]), centers[:, column_mask]
        groups = list(rows.replace_labels(find_nearest_centers(rows.points, centers)).group_by_label().values())
        if len(groups) < len(centers) or min(map(len, groups)) < MIN_PEAK_ROWS:
            return cls(None)
        rows = Rows.concatenate(groups)
        centers, total_weights = compute_group_means(rows.points, rows.effective_weights, rows.labels, len(centers))
        starts = rows.labels.searchsorted(np.arange(len(centers)))
        radii = np.sqrt(np.maximum.reduceat(compute_squared_errors(rows.points, centers, rows.labels), starts))
        points, weights = [group.points for group in groups], [group.effective_weights for group in groups]
        return cls(
            VoronoiCells(centers, estimate_squared_distances(centers, centers), points, weights, total_weights, radii)
        )

    def is_every_score_at_least(self, threshold: float) -> bool:
        return bool(self._pairs) and all(self._test_pair(pair).score >= threshold for pair in self._pairs)

    def is_any_score_at_least(self, threshold: float) -> bool:
        return any(self._test_pair(pair).score >= threshold for pair in self._pairs)

    def is_mean_score_at_least(self, threshold: float) -> bool:
        """Return True if there are MAX_TESTED_PAIRS pairs and their mean score is at least `threshold`.

        A single pair of small clusters rarely shows a significant dip.
        """
        return (
            len(self._pairs) == MAX_TESTED_PAIRS
            and sum(self._test_pair(pair).score for pair in self._pairs) >= threshold * MAX_TESTED_PAIRS
        )

    def compute_pooled_score(self) -> float:
        """Return one z-score for the dips between all neighbors, which may each be too shallow to be significant."""
        if not (cells := self.voronoi_cells):
            return 0.0
        pairs = [pair for pair in find_neighbor_pairs(cells) if cells.squared_center_distances[pair] > 0]
        return sum(score_midpoint_dip(*project_prism_rows(cells, *pair)) for pair in pairs) / math.sqrt(len(pairs) or 1)

    def get_max_density_ratio(self) -> float:
        return max(self._test_pair(pair).density_ratio for pair in self._pairs)

    @functools.cached_property
    def _pairs(self) -> list[tuple[int, int]]:
        return find_neighbor_pairs(self.voronoi_cells)[:MAX_TESTED_PAIRS] if self.voronoi_cells else []

    @functools.cached_property
    def _cached_results(self) -> dict[tuple[int, int], DipResult]:
        return {}

    def _test_pair(self, pair: tuple[int, int]) -> DipResult:
        assert self.voronoi_cells
        if pair not in self._cached_results:
            self._cached_results[pair] = measure_dip_between(self.voronoi_cells, *pair)
        return self._cached_results[pair]


def find_neighbor_pairs(voronoi_cells: VoronoiCells) -> list[tuple[int, int]]:
    """Return the pairs with no third center nearer to both, in ascending order of Ward's merge cost.

    For a pair (i, j), such a center is nearer to i than j is, so only the nearest centers of i are searched.
    """
    k, squared_distances = len(voronoi_cells.centers), voronoi_cells.squared_center_distances
    nearest_count = min(DIP_NEIGHBOR_COUNT + 1, k)
    nearest_indices = np.argpartition(squared_distances, nearest_count - 1, axis=1)[:, :nearest_count]
    center_indices = np.arange(k)[:, None]
    neighbor_distances = squared_distances[center_indices, nearest_indices]
    lune_distances = np.maximum(
        neighbor_distances[:, None, :], squared_distances[nearest_indices[:, :, None], nearest_indices[:, None, :]]
    )
    is_neighbor = (lune_distances.min(axis=2) >= neighbor_distances * (1 - 1e-9)) & (nearest_indices != center_indices)
    lower_indices, higher_indices = np.divmod(
        np.unique(
            (np.minimum(center_indices, nearest_indices) * k + np.maximum(center_indices, nearest_indices))[is_neighbor]
        ),
        k,
    )
    costs = squared_distances[lower_indices, higher_indices] / (
        1 / voronoi_cells.total_weights[lower_indices] + 1 / voronoi_cells.total_weights[higher_indices]
    )
    order = np.argsort(costs, kind="stable")
    return list(zip(lower_indices[order].tolist(), higher_indices[order].tolist()))
