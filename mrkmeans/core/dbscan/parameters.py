"""The choice of eps and min_rows, and the DBSCAN fields of a model.

eps is chosen from neighbor distances (Ester, Kriegel, Sander and Xu, 1996). A row's *core distance* is the smallest eps
that would make it a core row. The sorted core distances increase slowly over the clusters and then steeply over the
noise. A good eps is slightly above the *knee* between the two.
"""

import dataclasses
import math

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.dbscan.geometry import MAX_KD_TREE_COLUMNS, create_neighbor_search, hash_points
from mrkmeans.core.dbscan.partitioning import PartitionTree
from mrkmeans.core.kernels.points import hash_splitmix64
from mrkmeans.record import Record

# The curve has one point per percentile, from 0 to 99. The distances of the last percent are unbounded.
CORE_DISTANCE_QUANTILES = np.arange(100) / 100
# The number of rows whose core distances are computed, and the maximum number searched for neighbors, by search type.
MAX_CURVE_QUERY_ROWS = 4096
MAX_KD_TREE_CURVE_ROWS, MAX_BRUTE_FORCE_CURVE_ROWS = 2**17, 2**14
# The maximum neighbor rank that is queried. Distances at higher ranks are extrapolated from it.
MAX_NEIGHBOR_RANK = 64
# The intrinsic dimension is rounded up from this fractional part, since an underestimate makes eps too small.
DIMENSION_ROUNDING_THRESHOLD = 0.2
# At the knee, low-density clusters still fragment, so eps is a multiple of it. The smaller factor applies if the
# curve ends above NOISY_CURVE_RATIO times the knee, which indicates noise that could connect clusters. The values were
# tuned on synthetic two-dimensional rings and blobs. In higher dimensions, the factor is reduced to give the same
# increase in neighbors.
CLEAN_KNEE_EPS_FACTOR, NOISY_KNEE_EPS_FACTOR, NOISY_CURVE_RATIO = 1.5, 1.2, 2.5
# A knee below this quantile is the end of a denser cluster, not the start of the noise. The search then restarts above
# it.
MIN_CORE_FRACTION = 0.6
# scikit-learn's default, which applies if eps is specified.
DEFAULT_MIN_ROWS = 5
# An automatic `min_rows` grows as this factor × ln(rows), which keeps a cluster of any size connected. It also exceeds
# the number of columns, up to this limit.
MIN_ROWS_LOG_FACTOR, MIN_ROWS_COLUMN_LIMIT = 1.5, 31

# The directory of core rows next to a model.json, and the pattern of its file names.
CORE_DIRECTORY, CORE_FILE_PATTERN = "cores", "cores-*.parquet"


def choose_min_rows(population_size: int, d: int, mean_weight: float) -> float:
    row_count = round(
        min(
            max(DEFAULT_MIN_ROWS, min(d, MIN_ROWS_COLUMN_LIMIT) + 1, MIN_ROWS_LOG_FACTOR * math.log(population_size)),
            population_size,
        )
    )
    return float(f"{row_count * mean_weight:.3g}")


@dataclasses.dataclass(frozen=True)
class CoreDistanceCurve:
    distances: np.ndarray  # at CORE_DISTANCE_QUANTILES
    intrinsic_dimension: int  # estimated from the rows' local neighborhoods
    points: np.ndarray  # the sampled points that were searched

    @classmethod
    def from_points(cls, points: np.ndarray, population_size: int, min_rows: float) -> CoreDistanceCurve:
        """Estimate the curve from sampled `points` in random order. `min_rows` counts rows of the population."""
        points = points[
            : MAX_KD_TREE_CURVE_ROWS if points.shape[1] <= MAX_KD_TREE_COLUMNS else MAX_BRUTE_FORCE_CURVE_ROWS
        ].astype(np.float64)
        (n, d), target_rank = points.shape, max(min_rows, 2)
        rank = round(min(target_rank, MAX_NEIGHBOR_RANK, n))
        rank_distances, double_rank_distances = _compute_kth_distances(points, [rank, min(2 * rank, n)]).T
        # In q dimensions, the neighbor count within distance r grows as r^q. That extrapolates from the sample to all
        # rows.
        log_distance_ratio = (
            np.log2(np.median(double_rank_distances[rank_distances > 0] / rank_distances[rank_distances > 0]))
            if rank_distances.any()
            else 0
        )
        intrinsic_dimension = math.ceil(1 / max(log_distance_ratio, 1 / d) - DIMENSION_ROUNDING_THRESHOLD) or 1
        return cls(
            np.quantile(rank_distances, CORE_DISTANCE_QUANTILES)
            * (target_rank * n / population_size / rank) ** (1 / intrinsic_dimension),
            intrinsic_dimension,
            points,
        )

    def choose_eps(self) -> float:
        """Return an eps above the knee, the point farthest below the chord. Duplicates at distance 0 are ignored."""
        if len(curve := self.distances[self.distances > 0]) > 2:
            min_knee_index = int(MIN_CORE_FRACTION * len(curve))
            if (knee_index := _find_knee_index(curve)) < min_knee_index:
                knee_index = min_knee_index + _find_knee_index(curve[min_knee_index:])
            knee = float(curve[knee_index])
            factor = NOISY_KNEE_EPS_FACTOR if curve[-1] > NOISY_CURVE_RATIO * knee else CLEAN_KNEE_EPS_FACTOR
            return knee * factor ** min(1, 2 / self.intrinsic_dimension)
        # Nearly all rows are duplicates, as with small integer values, so choose an eps that connects adjacent distinct
        # points.
        points = np.unique(self.points[:MAX_BRUTE_FORCE_CURVE_ROWS], axis=0)
        return 1.1 * float(np.median(_compute_kth_distances(points, [2]))) if len(points) > 1 else 1.0


def _find_knee_index(curve: np.ndarray) -> int:
    return int((np.linspace(curve[0], curve[-1], len(curve)) - curve).argmax())


def _compute_kth_distances(points: np.ndarray, ranks: list[int]) -> np.ndarray:
    return create_neighbor_search(points, 1.0).compute_kth_distances(points[:MAX_CURVE_QUERY_ROWS], ranks)


@dataclasses.dataclass(frozen=True)
class CoreRowChecksum(Record):
    """The count and checksum of a set of core rows, used to detect a missing, modified or unrelated file."""

    row_count: int = 0
    checksum: int = 0

    @classmethod
    def from_rows(cls, cores: Rows) -> CoreRowChecksum:
        """Compute the checksum of `cores`, which are labeled by cluster. Saved models depend on this checksum."""
        index_hashes, label_hashes = (
            hash_splitmix64(values.astype(np.uint64)) for values in (cores.row_indices, cores.labels)
        )
        return cls(
            len(cores),
            int(
                hash_splitmix64(hash_splitmix64(hash_points(cores.points) ^ index_hashes) ^ label_hashes).sum(
                    dtype=np.uint64
                )
            ),
        )

    def merge(self, other: CoreRowChecksum) -> CoreRowChecksum:
        return CoreRowChecksum(self.row_count + other.row_count, (self.checksum + other.checksum) % 2**64)


EMPTY_CORE_CHECKSUM = CoreRowChecksum()


@dataclasses.dataclass(frozen=True)
class DbscanModel(Record):
    """A model's DBSCAN fields. The core rows are stored separately, since there may be billions."""

    eps: float  # in the units of the labels' `distance` column
    min_rows: float  # a weight, if the rows have weights
    partitions: PartitionTree
    core_counts: np.ndarray  # (k,) the number of core rows in each cluster
    core_distance_curve: np.ndarray  # at CORE_DISTANCE_QUANTILES, in the units of `eps`
    core_checksum: CoreRowChecksum = EMPTY_CORE_CHECKSUM
