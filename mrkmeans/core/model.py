"""The fitted model: the centers, encoding and parameters needed to label rows."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from mrkmeans.core.data.pass_statistics import ClusterStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.dbscan.merging import RangeLabels
from mrkmeans.core.dbscan.parameters import DbscanModel
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.kernels.assignment import (
    assign_points,
    compute_memberships,
    compute_precise_squared_distances,
    compute_squared_errors,
)
from mrkmeans.core.kernels.center_index import CenterIndex
from mrkmeans.core.kernels.points import match_sparsity, to_dense
from mrkmeans.core.kernels.top_centers import find_top_centers
from mrkmeans.errors import UserError
from mrkmeans.record import Record
lazy from mrkmeans.core.balancing.assignment import TrainingLabels, find_cheapest_clusters, lift_prices


@dataclasses.dataclass(frozen=True)
class LabelingResult:
    clusters: np.ndarray  # (n,) -1 for an outlier or a skipped row
    distances: np.ndarray  # (n,) to the nearest center (DBSCAN: core row); NaN for a skipped row or noise
    memberships: np.ndarray | None  # (n, k) for fuzzy models, if requested
    cluster_statistics: ClusterStatistics  # ids 0 to k - 1, and k for the outliers


# A dataclass evaluates its annotations, which would trigger the lazy import. An alias is evaluated on demand.
type ExactSizeLabels = TrainingLabels

# The signature of `Model.encode_and_label_rows`.
LabelFunction = Callable[[Rows, bool, bool], tuple[LabelingResult, Rows]]


@dataclasses.dataclass(frozen=True)
class Model(Record):
    method: str
    centers: np.ndarray  # (k, d) in encoded units
    encoding: Encoding
    radius: float = math.inf  # a row farther than this from every center is an outlier
    fuzziness: float | None = None
    bandwidth: float | None = None  # of mean shift, in the units of the labels' `distance`
    density: DbscanModel | None = None  # DBSCAN only; `centers` are then cluster means, unused for labeling
    probe_count: int | None = None  # of --probes. It is an option of each run, so model files do not store it.
    prices: np.ndarray | None = None  # (k,) of size limits, added to the squared distances to choose a cluster
    training_labels: ExactSizeLabels | None = None  # only while the rows of a fit with size limits are labeled

    @functools.cached_property
    def _center_index(self) -> CenterIndex:
        assert self.probe_count
        return CenterIndex(self.centers, self.probe_count)

    def _find_labels(self, rows: Rows, centers: np.ndarray, radius: float = math.inf) -> np.ndarray:
        points = rows.points
        if self.training_labels and rows:
            return self.training_labels.label_rows(rows)
        if self.prices is not None:
            return find_cheapest_clusters(to_dense(points), self.centers, self.prices)
        if self.probe_count:
            return self._center_index.find_nearest_centers(to_dense(points))
        return assign_points(points, centers, radius).labels

    def __getstate__(self) -> dict[str, object]:
        """Omit the cached index from a pickled estimator."""
        return {name: value for name, value in vars(self).items() if name != "_center_index"}

    def replace_probe_count(self, probe_count: int | None) -> Model:
        """Return a copy that labels rows approximately or, if `probe_count` is None, exactly."""
        if probe_count and (
            self.density or self.fuzziness or self.prices is not None or not isinstance(self.centers, np.ndarray)
        ):
            raise UserError("--probes does not work with a DBSCAN, fuzzy, size-limited, sparse or text model. Omit it.")
        return dataclasses.replace(self, probe_count=probe_count)

    def label_rows(self, raw_rows: Rows, has_missing: bool, with_memberships: bool = True) -> LabelingResult:
        """Label `raw_rows`, which are consecutive and in input units."""
        return self.encode_and_label_rows(raw_rows, has_missing, with_memberships)[0]

    def encode_and_label_rows(
        self, raw_rows: Rows, has_missing: bool, with_memberships: bool
    ) -> tuple[LabelingResult, Rows]:
        """Return the result of `label_rows` and the encoded, labeled rows, in which label k denotes an outlier."""
        rows = self.encoding.encode(raw_rows, has_missing)
        centers = match_sparsity(rows.points, self.centers)
        clusters = self._find_labels(rows, centers)
        squared_distances = compute_squared_errors(rows.points, centers, clusters)
        if self.radius < math.inf:
            clusters = np.where(np.sqrt(squared_distances) > self.radius, -1, clusters)
        labeling_result, rows = self._build_labeling_result(
            raw_rows, rows, clusters, squared_distances, squared_distances
        )
        if self.fuzziness and with_memberships:
            memberships = compute_memberships(to_dense(rows.points), self.centers, self.fuzziness).T
            labeling_result = dataclasses.replace(
                labeling_result, memberships=_fill_skipped_rows(memberships, rows, raw_rows, np.nan)
            )
        return labeling_result, rows

    def apply_dbscan_labels(
        self, range_labels: RangeLabels, raw_rows: Rows, has_missing: bool, with_memberships: bool
    ) -> tuple[LabelingResult, Rows]:
        """Return the same as `encode_and_label_rows`, with clusters taken from DBSCAN's `range_labels`."""
        return self.label_encoded_rows(range_labels, raw_rows, self.encoding.encode(raw_rows, has_missing))

    def label_encoded_rows(self, range_labels: RangeLabels, raw_rows: Rows, rows: Rows) -> tuple[LabelingResult, Rows]:
        """Return the same as `apply_dbscan_labels`, given `rows`, the encoded `raw_rows`."""
        clusters, reported_squared_distances = range_labels.get_assignments(rows)
        squared_distances = np.zeros(len(rows))
        if len(self.centers):
            squared_distances = np.where(clusters < 0, 0, compute_squared_errors(rows.points, self.centers, clusters))
        return self._build_labeling_result(raw_rows, rows, clusters, squared_distances, reported_squared_distances)

    def assign_encoded_rows(self, rows: Rows) -> np.ndarray:
        """Return the index (n,) of each encoded row's nearest center, or k for an outlier."""
        return self._find_labels(rows, self.centers, self.radius)

    def _build_labeling_result(
        self,
        raw_rows: Rows,
        rows: Rows,
        clusters: np.ndarray,
        squared_distances: np.ndarray,
        reported_squared_distances: np.ndarray,
    ) -> tuple[LabelingResult, Rows]:
        """Return the labeling result and the labeled `rows`.

        `squared_distances` (to the assigned centers) is used for the statistics, and `reported_squared_distances` for
        the output distances.
        """
        k, has_outliers = len(self.centers), self.radius < math.inf or self.density
        rows = rows.replace_labels(np.where(clusters < 0, k, clusters) if has_outliers else clusters)
        distances = _fill_skipped_rows(
            self.encoding.to_reported_distances(reported_squared_distances), rows, raw_rows, np.nan
        )
        return LabelingResult(
            _fill_skipped_rows(clusters, rows, raw_rows, -1),
            distances,
            None,
            ClusterStatistics.from_rows(rows, squared_distances, k + 1),
        ), rows

    def check_top_n(self, count: int) -> None:
        if self.density or self.probe_count:
            raise UserError("--top-n needs exact distances to all centers, so not a DBSCAN model or --probes.")
        if count > len(self.centers):
            raise UserError(f"--top-n is {count:,}, but the model has only {len(self.centers):,} clusters.")

    def find_top_clusters(self, raw_rows: Rows, has_missing: bool, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return (n, count) the nearest clusters and their distances. A cluster beyond the outlier radius is -1."""
        rows = self.encoding.encode(raw_rows, has_missing)
        points, centers = rows.points, match_sparsity(rows.points, self.centers)
        if self.prices is not None:
            points, centers = lift_prices(to_dense(points), self.centers, self.prices)
        clusters, squared_distances = find_top_centers(points, centers, assign_points(points, centers).labels, count)
        if self.prices is not None:
            squared_distances = np.column_stack(
                [compute_squared_errors(points[:, :-1], self.centers, labels) for labels in clusters.T]
            )
        clusters[np.sqrt(squared_distances) > self.radius] = -1
        distances = self.encoding.to_reported_distances(squared_distances)
        return _fill_skipped_rows(clusters, rows, raw_rows, -1), _fill_skipped_rows(distances, rows, raw_rows, np.nan)

    def compute_center_distances(self, raw_rows: Rows, has_missing: bool) -> np.ndarray:
        """Return the distances (n, k) from each row to every center."""
        rows = self.encoding.encode(raw_rows, has_missing)
        squared_distances = np.empty((len(rows), 0))  # DBSCAN may have found only noise
        if len(self.centers):
            squared_distances = compute_precise_squared_distances(
                rows.points, match_sparsity(rows.points, self.centers)
            )
        return _fill_skipped_rows(self.encoding.to_reported_distances(squared_distances), rows, raw_rows, np.nan)

    def replace_missing_policy(self, missing_policy: str) -> Model:
        """Return a copy of the model that handles missing values by `missing_policy`."""
        has_numeric_columns = (
            self.centers.shape[1] > len(self.encoding.get_feature_names(())) or not self.encoding.categorical_columns
        )
        return dataclasses.replace(
            self, encoding=self.encoding.replace_missing_policy(missing_policy, has_numeric_columns)
        )


def _fill_skipped_rows(values: np.ndarray, rows: Rows, raw_rows: Rows, fill_value: float) -> np.ndarray:
    """Expand `values`, one for each of `rows`, to the length of `raw_rows`, with `fill_value` for skipped rows."""
    if len(rows) == len(raw_rows):
        return values
    filled_values = np.full((len(raw_rows), *values.shape[1:]), fill_value, values.dtype)
    filled_values[rows.row_indices - raw_rows.row_indices[0]] = values
    return filled_values
