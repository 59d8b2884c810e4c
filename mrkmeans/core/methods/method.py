"""The interface of a clustering method.

An instance is the *state* between two rounds: the centers and everything else that a round needs. A round calls
`prepare_round` on the driver, `scan_block` in Map #1, `merge` and `add_proposals` in Reduce #1, and `update_state` in
Reduce #2. The same phases run in jobs/lloyd.py and, for an array, in drivers/executors/memory.py.
"""

import abc
import dataclasses
import math
from typing import ClassVar, Self

import numpy as np

from mrkmeans.core.data.pass_statistics import ClusterStatistics, Scanner
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import Sample
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.model import Model
from mrkmeans.core.seeding.initializer import DistanceConverter, Initializer
from mrkmeans.options.fit import MIN_LENGTH
from mrkmeans.record import Record


@dataclasses.dataclass(frozen=True)
class RoundResult(Record):
    """A round's statistics for its input centers or, if those were a worse extrapolation, for the best so far."""

    input_centers: np.ndarray  # (k, d)
    sizes: np.ndarray  # (k,)
    objective: float  # the value that the method minimizes
    is_converged: bool
    weights: np.ndarray  # (k,)
    mean_distances: np.ndarray  # (k,) the members' mean distance to their center
    reassigned_count: int | None = None  # rows whose label changed since the previous result; None if not counted

    @classmethod
    def from_statistics(
        cls, input_centers: np.ndarray, statistics: ClusterStatistics, objective: float, is_converged: bool
    ) -> RoundResult:
        k = len(input_centers)
        return cls(
            input_centers,
            statistics.row_counts[:k],
            float(objective),
            is_converged,
            statistics.weight_sums[:k],
            statistics.compute_mean_distances()[:k],
        )


class MethodSpec:
    """The declarations common to all values of --method."""

    # The flags in `registry.METHOD_SPECIFIC_OPTIONS` that the method accepts, and those in
    # `registry.COMMON_METHOD_OPTIONS` that it rejects.
    supported_options: ClassVar[tuple[str, ...]] = ()
    unsupported_options: ClassVar[tuple[str, ...]] = ()
    # The key of the method's fit procedure in `PROCEDURE_MODULES` (drivers/fit.py).
    driver_name: ClassVar[str] = "rounds"
    # The report's name for the objective that the method minimizes.
    objective_name: ClassVar[str] = "error"
    # Whether its clusters resemble those of k-means, so that the report can test stability with other k-means seeds.
    is_comparable_to_kmeans: ClassVar[bool] = True
    # Whether its rounds split and merge clusters. Such rounds run as jobs/split_merge.py.
    is_split_merge: ClassVar[bool] = False


def round_estimated_distance(distance: float, converter: DistanceConverter) -> float:
    """Convert an estimated eps or bandwidth to the reported units, rounded to three digits for reuse as an option."""
    return max(float(f"{converter.to_reported_distances(np.square(distance)):.3g}"), MIN_LENGTH)


class Method[T: ClusterStatistics](MethodSpec, Scanner[T]):
    """A subclass is a frozen dataclass with at least the fields `centers` and `round_result`.

    It implements `from_initializer`, `scan_block` and `update_state`.
    """

    centers: np.ndarray  # (k, d)
    round_result: RoundResult | None  # of the round that produced this state
    radius: float = math.inf  # a row farther than this from every center is an outlier, counted under id k
    is_converged_on_sample: bool = False  # seeding converged on all rows, so the next round only verifies the result
    final_sizes: np.ndarray | None = None  # (k,) the cluster sizes, if the next round is known to be the last

    @classmethod
    @abc.abstractmethod
    def from_initializer(cls, initializer: Initializer) -> Self:
        """Compute the initial state from the sample, on the driver."""

    @property
    def has_valid_centers(self) -> bool:
        """False if the centers violate the method's constraints, so that a pass must precede the first round."""
        return True

    def prepare_round(self, sample: Sample) -> Self:
        """Return the state with the next round's parameters, estimated from `sample`. Runs on the driver."""
        return self

    def scan_labeled_rows(self, order: np.ndarray, rows: Rows) -> T:
        """Run `scan_block` on `rows` already labeled by `centers[order]`. An override may reuse the labels."""
        return self.scan_block(rows)

    def get_max_shuffled_rows(self, population_size: int) -> int:
        """Return the maximum number of rows that the next round shuffles, for sizing its tasks."""
        return len(self.centers)

    def get_max_reducer_rows(self, population_size: int) -> int:
        """Return the maximum number of shuffled rows that Reduce #2 holds in memory."""
        return self.get_max_shuffled_rows(population_size)

    def estimate_proposal_bytes(self, population_size: int) -> int:
        """Return the memory that `add_proposals` needs for one key, besides the shuffled statistics."""
        return 0

    def discard_extrapolation(self) -> Self:
        """Return the state without any extrapolation that no round has verified. Called when a run stops early."""
        return self

    def add_proposals(self, statistics: T) -> T:
        """Reduce #1: do any per-cluster work on the fully merged `statistics`."""
        return statistics

    @abc.abstractmethod
    def update_state(self, statistics: T) -> Self:
        """Reduce #2: return the next state, with its `round_result`."""

    def get_retained_center_indices(self, round_result: RoundResult) -> np.ndarray:
        """Return the indices of the model's centers. At a fixed point, an empty cluster has no row to relocate to."""
        return np.flatnonzero(round_result.sizes) if round_result.is_converged else np.arange(len(self.centers))

    def build_model(self, name: str, order: np.ndarray, encoding: Encoding) -> Model:
        """Build the model that labels rows with `centers[order]`."""
        return Model(name, self.centers[order], encoding, self.radius)

    def get_center_row_indices(self, order: np.ndarray) -> list[int]:
        """Return the row indices of `centers[order]` if the centers are input rows, otherwise an empty list."""
        return []
