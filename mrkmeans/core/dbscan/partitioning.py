"""Spatial partitioning by hyperplanes, and the routing of a point to every partition within a radius of it.

Each point has one *home* partition. The rows that a partition receives from outside its boundary are its *halo*.

The partitions are built from the sample by bisecting k-means, with each plane offset to balance the two sides. A
partition's *size* is the number of rows that it will receive, including its halo. A partition is split while its size
exceeds the target and there is a split that does not replicate too many rows to both sides.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mrkmeans.core.dbscan.geometry import MAX_KD_TREE_COLUMNS
from mrkmeans.core.kernels.approximate_distances import estimate_squared_distances
from mrkmeans.errors import UserError
from mrkmeans.record import Record

# The error of a point's signed distance to a plane is less than this fraction of the sum of its terms' magnitudes.
PROJECTION_RELATIVE_ERROR = 2.0**-40
# The radius is increased by this fraction, which covers that error unless a coordinate is very large relative to it.
RADIUS_MARGIN_FRACTION = 1e-3

# The halo's width as a multiple of eps. It contains all neighbors of the rows within eps of the partition.
HALO_EPS_FACTOR = 2
# The target size of a partition: this many rows, or fewer if they exceed this many values (32 MB).
TARGET_PARTITION_ROWS, TARGET_PARTITION_VALUES = 2**17, 2**22
MAX_PARTITIONS = 2**16
# The fraction of a partition's rows that a split may replicate: normally, and if a reducer would have too many rows.
PREFERRED_SPLIT_OVERLAP, MAX_SPLIT_OVERLAP = 0.15, 0.5
# Each side must be smaller than its parent by this fraction of the target size.
MIN_SPLIT_REDUCTION_FRACTION = 1 / 8
# The number of sampled rows used to estimate a split's normal, or a partition's fraction of isolated rows.
SPLIT_SAMPLE_ROWS = 1024
TWO_MEANS_ITERATIONS = 4
# Axis-aligned splits are also tried on this many columns. They can separate a dense region from its surroundings.
SPLIT_CANDIDATE_COLUMNS = 3
# Limits per partition on the rows outside dense groups: for a k-d tree, for brute force, and in values.
MAX_KD_TREE_PARTITION_ROWS, MAX_BRUTE_FORCE_PARTITION_ROWS, MAX_PARTITION_VALUES = 2**20, 2**18, 2**26
# The partition sizes may sum to this multiple of the input rows, or to this many rows if that is more.
MAX_REPLICATION_FACTOR, MIN_SHUFFLE_ROW_LIMIT = 8, 2**21


@dataclasses.dataclass(frozen=True)
class PartitionTree(Record):
    """A binary tree of m planes that defines m + 1 partitions. Plane 0 is the root."""

    normals: np.ndarray  # (m, d) unit vectors
    offsets: np.ndarray  # (m,) a point's signed distance is normal · point − offset
    children: np.ndarray  # (m, 2) for distances < 0 and >= 0: a later plane's index, or ~partition

    def __len__(self) -> int:
        return len(self.offsets) + 1

    def route_points(self, points: np.ndarray, radius: float) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each partition with the indices of the `points` within `radius` of it.

        With `radius` 0, each point is routed only to its home partition.
        """
        has_large_error = _has_large_rounding_error(points, radius)
        pending = [(0 if len(self.offsets) else ~0, np.arange(len(points)), points)] if len(points) else []
        while pending:
            node, indices, node_points = pending.pop()
            if node < 0:
                yield ~node, indices
                continue
            distances, margin = project_onto_normal(node_points, self.normals[node], radius, has_large_error)
            distances -= self.offsets[node]
            for child, is_on_side in zip(self.children[node].tolist(), (distances < margin, distances >= -margin)):
                if len(side_indices := np.flatnonzero(is_on_side)):
                    pending.append(
                        (
                            child,
                            indices[side_indices],
                            node_points if child < 0 else node_points.take(side_indices, axis=0),
                        )
                    )

    def classify_points(self, partition: int, points: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Return (n,) whether `partition` is each point's home, and (n,) whether its boundary is within `radius`."""
        is_home, is_within_radius, is_interior = np.ones((3, len(points)), bool)
        has_large_error, node = _has_large_rounding_error(points, radius), ~partition
        while node in self._parents:
            node, is_above = self._parents[node]
            distances, margin = project_onto_normal(points, self.normals[node], radius, has_large_error)
            distances -= self.offsets[node]
            is_home &= (distances >= 0) == is_above
            is_within_radius &= (inward_distances := distances if is_above else -distances) >= -margin
            is_interior &= inward_distances > margin
        return is_home, is_within_radius & ~is_interior

    def validate_structure(self) -> None:
        """Raise ValueError unless this is a tree that contains each partition once. A loaded tree may be corrupt."""
        plane_count, children = len(self.offsets), self.children
        expected_nodes = [*range(~plane_count, 0), *range(1, plane_count)] if plane_count else []
        if (
            sorted(children.ravel().tolist()) != expected_nodes
            or ((children >= 0) & (children <= np.arange(plane_count)[:, None])).any()
        ):
            raise ValueError(
                f"its partitions do not form a tree: `children` must list each of the {plane_count + 1} partitions "
                "once, and each plane other than the root once, after its parent"
            )
        norms = np.linalg.norm(self.normals, axis=1)
        if not (is_unit := np.isclose(norms, 1)).all():
            index = is_unit.argmin()
            raise ValueError(f"a partition's normal is not a unit vector: normal {index} has length {norms[index]:g}")

    @functools.cached_property
    def _parents(self) -> dict[int, tuple[int, bool]]:
        return {child: (index // 2, index % 2 == 1) for index, child in enumerate(self.children.ravel().tolist())}


def project_onto_normal(
    points: np.ndarray, normal: np.ndarray, radius: float, has_large_error: bool = True
) -> tuple[np.ndarray, np.ndarray | float]:
    """Return (n,) the projections onto `normal`, and `radius` plus a rounding margin.

    A point's projection does not depend on the other points.
    """
    margin: np.ndarray | float = radius * (1 + RADIUS_MARGIN_FRACTION)
    if has_large_error and radius:
        margin = margin + PROJECTION_RELATIVE_ERROR * (np.abs(points) @ np.abs(normal))
    projections = np.zeros(len(points))
    for column_index in np.flatnonzero(normal):
        projections += np.multiply(points[:, column_index], normal[column_index], dtype=np.float64)
    return projections, margin


def _has_large_rounding_error(points: np.ndarray, radius: float) -> bool:
    return (
        PROJECTION_RELATIVE_ERROR * points.shape[1] * float(max(points.max(initial=0), -points.min(initial=0)))
        > RADIUS_MARGIN_FRACTION * radius / 4
    )


@dataclasses.dataclass(frozen=True)
class Partitioning:
    partitions: PartitionTree
    shuffled_row_count: int  # estimated sum of the partition sizes
    halo_row_count: int  # estimated number of copies sent to a partition other than the row's home partition
    max_reducer_rows: int  # estimated maximum number of rows in a reducer's memory for one partition


class _SplitPlane(NamedTuple):
    cost: float  # the sum of the squared sizes of the two sides
    normal: np.ndarray
    offset: float


def get_default_partition_rows(d: int) -> int:
    return min(TARGET_PARTITION_ROWS, TARGET_PARTITION_VALUES // d)


def build_partitioning(
    points: np.ndarray, row_counts: np.ndarray, eps: float, requested_rows: int | None
) -> Partitioning:
    """Build the partitions from sampled `points` (n, d) in random order. Point i represents `row_counts[i]` rows."""
    d, total_row_count = points.shape[1], float(row_counts.sum())
    target_rows = requested_rows or get_default_partition_rows(d)
    max_non_dense_rows = min(
        MAX_KD_TREE_PARTITION_ROWS if d <= MAX_KD_TREE_COLUMNS else MAX_BRUTE_FORCE_PARTITION_ROWS,
        MAX_PARTITION_VALUES // d,
    )
    max_partitions = min(MAX_PARTITIONS, 2 * MAX_REPLICATION_FACTOR * total_row_count / target_rows)
    planes: list[_SplitPlane] = []
    children: list[int] = []  # the nodes in breadth-first order, starting with the root
    pending = collections.deque([np.arange(len(points))])
    shuffled_row_count = total_row_count
    max_reducer_rows = 0.0
    partition_count = 0
    while pending:
        indices = pending.popleft()
        node_points, node_counts = points[indices].astype(np.float64), row_counts[indices]
        non_dense_row_count = row_count = float(node_counts.sum())
        split = None
        if row_count > target_rows and len(planes) + 1 < max_partitions:
            split = _find_best_split(
                node_points,
                node_counts,
                eps,
                target_rows,
                MAX_SPLIT_OVERLAP if requested_rows else PREFERRED_SPLIT_OVERLAP,
            )
        if row_count > target_rows and not split:
            non_dense_row_count = row_count * _compute_isolated_fraction(node_points[:SPLIT_SAMPLE_ROWS], eps)
            should_split = non_dense_row_count > target_rows and len(planes) + 1 < max_partitions
            split = (
                _find_best_split(node_points, node_counts, eps, target_rows, MAX_SPLIT_OVERLAP)
                if should_split
                else None
            )
        if not split:
            if non_dense_row_count > max_non_dense_rows:
                raise _create_dimensionality_error(
                    d, f"a partition of about {_format_row_estimate(row_count)} rows cannot be split"
                )
            children.append(~partition_count)
            partition_count += 1
            max_reducer_rows = max(
                max_reducer_rows, non_dense_row_count + min(row_count - non_dense_row_count, 2 * target_rows)
            )
            continue
        distances, margin = project_onto_normal(node_points, split.normal, HALO_EPS_FACTOR * eps)
        sides = indices[distances - split.offset < margin], indices[distances - split.offset >= -margin]
        shuffled_row_count += sum(row_counts[side].sum() for side in sides) - row_count
        if shuffled_row_count > max(MAX_REPLICATION_FACTOR * total_row_count, MIN_SHUFFLE_ROW_LIMIT):
            raise _create_dimensionality_error(
                d, f"each row would be sent to more than {MAX_REPLICATION_FACTOR} partitions"
            )
        children.append(len(planes))
        planes.append(split)
        pending.extend(sides)
    normals, offsets = np.array([split.normal for split in planes]), np.array([split.offset for split in planes])
    tree = PartitionTree(normals.reshape(-1, d), offsets, np.array(children[1:], np.int64).reshape(-1, 2))
    return Partitioning(tree, int(shuffled_row_count), int(shuffled_row_count - total_row_count), int(max_reducer_rows))


def _find_best_split(
    points: np.ndarray, row_counts: np.ndarray, eps: float, target_rows: int, max_overlap: float
) -> _SplitPlane | None:
    """Return the lowest-cost split that replicates at most the fraction `max_overlap` of the rows, or None."""
    splits = (
        _find_split_along_normal(normal, points, row_counts, eps, target_rows, max_overlap)
        for normal in _propose_split_normals(points[:SPLIT_SAMPLE_ROWS])
    )
    first_split = next(splits, None)
    if first_split and first_split.cost < (1 + PREFERRED_SPLIT_OVERLAP) ** 2 * row_counts.sum() ** 2 / 2:
        return first_split  # nearly balanced, so no other split is much better
    return min(filter(None, (first_split, *splits)), key=lambda split: split.cost, default=None)


def _propose_split_normals(points: np.ndarray) -> list[np.ndarray]:
    """Return the direction between the two centers of 2-means, then the axes of the columns with the largest range."""
    points = points - points[0]
    column_ranges = np.ptp(points, axis=0)
    axis_normals = [
        np.eye(1, len(column_ranges), column_index)[0]
        for column_index in np.argsort(-column_ranges, kind="stable")[:SPLIT_CANDIDATE_COLUMNS]
    ]
    if not column_ranges.any():
        return axis_normals
    projections = points @ axis_normals[0]
    is_above = projections > (projections.min() + projections.max()) / 2
    for _ in range(TWO_MEANS_ITERATIONS):
        if is_above.all() or not is_above.any():
            return axis_normals
        upper_mean, lower_mean = points[is_above].mean(axis=0), points[~is_above].mean(axis=0)
        normal = (upper_mean - lower_mean) / column_ranges.max()
        is_above = (points - (upper_mean + lower_mean) / 2) @ normal > 0
    return [normal / np.linalg.norm(normal), *axis_normals]


def _find_split_along_normal(
    normal: np.ndarray, points: np.ndarray, row_counts: np.ndarray, eps: float, target_rows: int, max_overlap: float
) -> _SplitPlane | None:
    projections, margins = project_onto_normal(points, normal, HALO_EPS_FACTOR * eps)
    lower_bounds, upper_bounds, row_count = projections - margins, projections + margins, row_counts.sum()
    # The optimal plane is just outside the margin of some point.
    offsets = np.concatenate([(projections + sign * 1.01 * margins)[:SPLIT_SAMPLE_ROWS] for sign in (-1, 1)])
    lower_sizes = _sum_counts_below(lower_bounds, row_counts, offsets)
    upper_sizes = row_count - _sum_counts_below(upper_bounds, row_counts, offsets)
    is_feasible = (lower_sizes + upper_sizes <= (1 + max_overlap) * row_count) & (
        np.maximum(lower_sizes, upper_sizes) <= row_count - MIN_SPLIT_REDUCTION_FRACTION * target_rows
    )
    if not is_feasible.any():
        return None
    costs = np.where(is_feasible, lower_sizes**2 + upper_sizes**2, np.inf)
    return _SplitPlane(float(costs.min()), normal, float(offsets[costs.argmin()]))


def _sum_counts_below(values: np.ndarray, row_counts: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return, for each of `thresholds`, the sum of `row_counts` over the `values` below it."""
    order = values.argsort()
    return np.append(0, row_counts[order].cumsum())[values[order].searchsorted(thresholds)]


def _compute_isolated_fraction(points: np.ndarray, eps: float) -> float:
    """Return the fraction of sampled `points` with no other within `eps`. The rest represent rows in dense groups."""
    return float(np.mean(np.count_nonzero(estimate_squared_distances(points, points) <= eps * eps, axis=1) < 2))


def _format_row_estimate(row_count: float) -> str:
    return f"{float(f'{row_count:.2g}'):,.0f}"


def _create_dimensionality_error(d: int, reason: str) -> UserError:
    return UserError(
        f"With {d:,} columns, a partition's halo contains most of the rows: {reason}, and DBSCAN would "
        "compare nearly every pair. Try fewer columns (--columns, or a few principal components), a smaller --eps, a "
        "sample of the rows, or k-means with -k auto --outliers auto."
    )
