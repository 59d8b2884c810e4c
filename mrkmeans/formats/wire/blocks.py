"""Packed input: binary blocks, and the records that a task needs to write, read and label them."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from mrkmeans.core.data.pass_statistics import ClusterStatistics, PassStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import StatisticsSpec, TableStatistics
from mrkmeans.core.dbscan.parameters import EMPTY_CORE_CHECKSUM, CoreRowChecksum
from mrkmeans.core.drift.statistics import ClusterCategoryCounts, DriftStatistics, merge_cluster_category_counts
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.kernels.parallel import compute_max_scan_values, split_range
from mrkmeans.core.kernels.points import estimate_values_per_row
from mrkmeans.core.model import Model
from mrkmeans.formats.readers.batch import ColumnSums
from mrkmeans.formats.schema.parse_errors import ParseError, RejectedRow
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.record import Record
lazy from mrkmeans.formats.arrow import deserialize_table, serialize_table

# The maximum bytes of values per block on a cluster. A block is one line, which Hadoop's JVM copies several times.
MAX_INLINE_BLOCK_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class PackPlan(Record):
    schema: Schema
    statistics_spec: StatisticsSpec
    locations: tuple[str, ...]  # the path at which a task opens each source
    is_persistent: bool = False  # True for `mrkmeans pack`, whose parts are self-contained and have checksums


@dataclasses.dataclass(frozen=True)
class Segment(Record):
    """Consecutive rows of one source, packed by one task. The driver assigns row indices by a running total."""

    source_index: int
    start: int  # the range from `start` to `stop` was read, in the units of an InputSplit
    stop: int
    # The maximum bytes after `stop` that may belong to this segment, because Hadoop strips line terminators.
    max_trailing_bytes: int = 0
    line_count: int = 0
    empty_line_count: int = 0
    statistics: TableStatistics | None = None
    parse_error: ParseError | None = None  # the error that stopped parsing, after `line_count` lines
    needs_unsplit_read: bool = False
    has_size_changed: bool = False  # the file did not have the size that the driver listed
    rejected_rows: tuple[RejectedRow, ...] = ()  # sent from task to driver as one record per row
    row_count: int | None = None  # the driver stores this instead of `statistics`
    column_sums: ColumnSums | None = None

    @property
    def name(self) -> str:
        return f"{self.source_index:06d}-{self.start:015d}"


@dataclasses.dataclass(frozen=True)
class Block(Record):
    segment_name: str
    offset: int  # the index of its first row within the segment
    values: np.ndarray  # (n, d) in input units; NaN is a missing value
    weights: np.ndarray | None
    passthrough_data: np.ndarray | None = None  # passthrough columns in Arrow format; only in the copy for labeling

    def slice_rows(self, row_slice: slice) -> Block:
        if row_slice.stop - row_slice.start == len(self.values):
            return self
        passthrough_data = (
            None
            if self.passthrough_data is None
            else np.frombuffer(serialize_table(deserialize_table(self.passthrough_data)[row_slice]), "u1")
        )
        weights = None if self.weights is None else self.weights[row_slice]
        return Block(
            self.segment_name, self.offset + row_slice.start, self.values[row_slice], weights, passthrough_data
        )


@dataclasses.dataclass(frozen=True)
class BlockLayout(Record):
    """Converts blocks to encoded rows with global row indices."""

    first_rows: dict[str, int]  # the first row index of each segment, by segment name
    encoding: Encoding
    has_missing: bool

    def get_first_row(self, block: Block) -> int:
        return self.first_rows[block.segment_name] + block.offset

    def to_raw_rows(self, block: Block) -> Rows:
        return Rows.from_points(widen_float16(block.values), block.weights, self.get_first_row(block))

    def load_rows(self, blocks: Sequence[Block]) -> Rows:
        rows = Rows.concatenate(
            [Rows.from_points(block.values, block.weights, self.get_first_row(block)) for block in blocks]
        )
        return self.encoding.encode_for_training(rows.replace_points(widen_float16(rows.points)), self.has_missing)

    def iter_batch_loaders(self, blocks: Iterable[Block], k: int) -> Iterator[Callable[[], Rows]]:
        """Return one loader function per batch of bounded encoded size, for a worker thread to call."""
        split_blocks = self.split_blocks(blocks, k)
        groups = group_blocks(split_blocks, lambda block: block.values, k, self._get_width)
        return (functools.partial(self.load_rows, group) for group in groups)

    def split_blocks(self, blocks: Iterable[Block], k: int, max_rows: int = sys.maxsize) -> Iterator[Block]:
        """Split blocks that have more than `max_rows`, or that encoding would widen beyond the size of one scan."""
        for block in blocks:
            width = self._get_width(block.values)
            row_limit = (
                min(max_rows, compute_max_scan_values(k, width) // width)
                if width > estimate_values_per_row(block.values)
                else max_rows
            )
            yield from (block.slice_rows(row_slice) for row_slice in split_range(len(block.values), max(row_limit, 1)))

    def _get_width(self, values: np.ndarray) -> int:
        return self.encoding.get_encoded_width(values, self.has_missing)


def widen_float16(values: np.ndarray) -> np.ndarray:
    """Return `values` in a dtype that the kernels support. float16 is only a storage format."""
    return values.astype(np.float32) if values.dtype == np.float16 else values


def group_blocks[B](
    blocks: Iterable[B],
    get_values: Callable[[B], np.ndarray],
    k: int,
    get_width: Callable[[np.ndarray], int] = estimate_values_per_row,
) -> Iterator[list[B]]:
    """Yield consecutive blocks in groups that are large enough to scan for `k` clusters."""
    group: list[B] = []
    value_count = 0
    for block in blocks:
        group.append(block)
        width = get_width(block_values := get_values(block))
        value_count += block_values.size * width // estimate_values_per_row(block_values)
        if 2 * value_count > compute_max_scan_values(k, width):
            yield group
            group, value_count = [], 0
    if group:
        yield group


@dataclasses.dataclass(frozen=True)
class LabelFormat(Record):
    """The output format of the labels."""

    file_format: str = "csv"  # csv, parquet or none
    has_header: bool = True  # each CSV file starts with a header row
    keeps_nanoseconds: bool = False  # Parquet keeps timestamps in nanoseconds, because microseconds would lose digits
    top_n: int = 1  # the number of nearest clusters that are written

    @property
    def writes_labels(self) -> bool:
        return self.file_format != "none"


CSV_LABELS, PARQUET_LABELS = LabelFormat(), LabelFormat("parquet")


@dataclasses.dataclass(frozen=True)
class LabelPlan(Record):
    model: Model
    label_format: LabelFormat
    example_row_indices: tuple[int, ...] = ()  # rows to return with all columns: medoids and exemplars
    center_order: tuple[int, ...] = ()  # in a round, the index in the state of each of the model's centers
    numeric_column_count: int = 0
    drift_sample_stride: int = 0  # from `get_drift_sample_stride`; 0 disables the drift statistics
    counted_columns: tuple[str, ...] = ()  # the passthrough columns whose categories are counted by cluster
    profiled_columns: tuple[str, ...] = ()  # those of `counted_columns` that are also summed, if they are numeric
    summed_columns: tuple[str, ...] = ()  # all the numeric columns if their means are needed, and otherwise none
    number_format: tuple[str, str] = (".", "")  # the decimal and thousands separators of `profiled_columns`
    na_values: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class CoreFileSplit(Record):
    """The byte range of one file of core rows, which may be concatenated with others."""

    location: str
    offset: int
    size: int


@dataclasses.dataclass(frozen=True)
class ExampleRow(Record):
    row_index: int
    values: np.ndarray  # (d,)
    passthrough_values: tuple[str | None, ...]


@dataclasses.dataclass(frozen=True)
class LabelReport(Record):
    cluster_statistics: ClusterStatistics
    escaped_formula_count: int = 0  # passthrough values that a spreadsheet would have evaluated as formulas
    example_rows: tuple[ExampleRow, ...] = ()
    part_count: int = 0  # the number of label files written
    needs_nanoseconds: bool = False  # a timestamp lost digits, so these labels must be written again
    drift_statistics: DriftStatistics | None = None
    # For the plan's `counted_columns` that have at most MAX_COUNTED_CATEGORIES categories.
    category_distributions: tuple[ClusterCategoryCounts, ...] = ()
    core_checksum: CoreRowChecksum = EMPTY_CORE_CHECKSUM  # of the DBSCAN core rows that were saved
    core_part_count: int = 0  # the number of core row files written
    # The weighted sum and the maximum of the clustered rows' `distance`, in its reported units.
    distance_sum: float = 0.0
    max_distance: float = 0.0
    column_sums: tuple[tuple[str, np.ndarray], ...] = ()  # from `sum_columns`

    def merge(self, other: LabelReport) -> LabelReport:
        cluster_statistics = PassStatistics.merge([self.cluster_statistics, other.cluster_statistics])
        other_sums = dict(other.column_sums)
        return LabelReport(
            cluster_statistics,
            self.escaped_formula_count + other.escaped_formula_count,
            self.example_rows + other.example_rows,
            self.part_count + other.part_count,
            self.needs_nanoseconds or other.needs_nanoseconds,
            self.drift_statistics and other.drift_statistics and self.drift_statistics.merge(other.drift_statistics),
            merge_cluster_category_counts(self.category_distributions, other.category_distributions),
            self.core_checksum.merge(other.core_checksum),
            self.core_part_count + other.core_part_count,
            self.distance_sum + other.distance_sum,
            max(self.max_distance, other.max_distance),
            tuple((name, sums + other_sums[name]) for name, sums in self.column_sums if name in other_sums),
        )
