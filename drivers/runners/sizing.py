"""The number of splits and reducers, and the container memory, as functions of a job's size."""

import dataclasses
import math
from typing import Any

from mrkmeans.core.kernels.parallel import compute_max_scan_values
from mrkmeans.formats.schema.schema import Schema

MB = 2**20
# Seconds on one core per byte of input, and per term of one distance.
# They exclude Hadoop's copying, so a task takes up to twice as long.
SECONDS_PER_BYTE = 1.2e-8
SECONDS_PER_TERM = 3e-11
# Packing a byte takes longer than scanning one. Each file costs as much time as packing FILE_OVERHEAD_BYTES, and
# opening a remote file, which may be a bundle of many, as much as packing REMOTE_OPEN_OVERHEAD_BYTES.
PACK_SECONDS_PER_BYTE = 3e-8
FILE_OVERHEAD_BYTES = 35_000
REMOTE_OPEN_OVERHEAD_BYTES = 100_000
# The estimated extra cost of tokenizing text and counting its terms.
TEXT_SECONDS_PER_BYTE = 7e-8
# The maximum memory for counting one column's tokens, including the copies made to merge and send the counts.
# Below that limit, counting takes less than TOKEN_COUNT_BYTES_PER_INPUT_BYTE per byte that the task reads.
MAX_TOKEN_COUNT_BYTES = 768 * MB
TOKEN_COUNT_BYTES_PER_INPUT_BYTE = 100
# A stored value of a sparse center includes a column index. Its exact sum usually takes two such values.
SPARSE_VALUE_BYTES = 12
SPARSE_SUM_BYTES = 24
# A container takes about three seconds to start, so a task should work for longer than that.
TARGET_TASK_SECONDS = 6
MAX_MAP_TASKS = 4000
# The target input size of each reducer in the first step.
BYTES_PER_REDUCER = 256 * MB
# A task's JVM only copies records to and from a pipe, so its heap is small. CONTAINER_OVERHEAD_MB also includes
# Python, its libraries and `hadoop fs`.
TASK_HEAP_MB = 400
CONTAINER_OVERHEAD_MB = 1200
# The heap of each JVM that a task starts, to read and write files.
CHILD_HEAP_MB = 256
# The heap of an application master that runs the tasks itself.
UBER_HEAP_MB = 512
# An application master that only tracks tasks gets Hadoop's default container and heap.
MASTER_MB = 1536
MASTER_HEAP_MB = 1024
# By default, a JVM reserves gigabytes of address space, which some clusters count against its container. With one
# processor it starts few threads and selects the serial collector. An explicit collector flag could conflict with the
# site's.
JVM_FLAGS = (
    "-Xms32m -XX:+IgnoreUnrecognizedVMOptions -XX:ActiveProcessorCount=1 "
    "-XX:CompressedClassSpaceSize=64m -XX:ReservedCodeCacheSize=48m"
)
# Hadoop's buffers must fit TASK_HEAP_MB, but a site sizes them for its default heaps. A larger shuffle spills to disk.
BUFFER_JOBCONF = {
    "mapreduce.task.io.sort.mb": 100,
    "mapreduce.task.io.sort.factor": 32,  # files merged at once, each with one line in memory
    "mapreduce.reduce.shuffle.input.buffer.percent": 0.25,
    "mapreduce.reduce.input.buffer.percent": 0,
}
# If one center's sums form a line of a megabyte or more, only this many files are merged at once. Every heap is then
# enlarged by twice as many such lines.
LONG_LINE_SORT_FACTOR = 4
# If shuffled rows spill to disk (`JobSize.max_in_memory_rows`), a mapper or first reducer buffers at most this much.
MAX_BUFFERED_ROW_BYTES = 128 * MB
# The worst-case number of copies of a task's shuffled rows: received, concatenated, sorted, and cast to float32.
MAX_ROW_COPIES = 5
# The approximate extra values per copy of a partition's row in a reducer: its tree, links and groups.
PARTITION_OVERHEAD_VALUES_PER_ROW = 16
# Hadoop runs a job inside its application master, with no containers, up to this many map tasks.
MAX_UBER_MAP_TASKS = 9
# Those tasks run sequentially, so for a larger shuffle than this, parallel containers are faster.
MAX_UBER_SHUFFLE_BYTES = 256 * MB


@dataclasses.dataclass(frozen=True)
class JobSize:
    """The size of one job."""

    input_bytes: int
    row_count: int = 0
    k: int = 0  # centers that each row is compared with
    d: int = 0  # for sparse rows, the size of an average row, in dense values
    shuffled_row_count: int = 0  # the maximum rows sent to reducers, as a frontier or a sample
    file_count: int = 0  # the files to pack
    location_count: int = 0  # the distinct locations from which tasks read those files
    max_in_memory_rows: int | None = None  # the last reducer's limit on shuffled rows in memory, if any
    nonzero_column_count: int = 0  # for sparse rows, the columns that have a nonzero value
    string_column_count: int = 0  # the columns whose tokens are counted
    is_text: bool = False  # whether the job tokenizes documents
    max_partition_rows: int = 0  # for a job over DBSCAN partitions, the maximum rows in a first reducer at once
    proposal_bytes: int = 0  # from `Method.estimate_proposal_bytes`

    def add_string_columns(self, schema: Schema) -> JobSize:
        """Return a copy for the job that first reads the categorical and text columns of `schema`."""
        is_text = schema.text_column is not None
        return dataclasses.replace(self, string_column_count=len(schema.categorical_columns) + is_text, is_text=is_text)

    @property
    def estimated_seconds(self) -> float:
        if self.file_count:
            read_seconds = (
                self.input_bytes
                + self.file_count * FILE_OVERHEAD_BYTES
                + self.location_count * REMOTE_OPEN_OVERHEAD_BYTES
            ) * PACK_SECONDS_PER_BYTE
        else:
            read_seconds = (
                self.input_bytes * SECONDS_PER_BYTE + self.row_count * self.k * (self.d + 20) * SECONDS_PER_TERM
            )
        return read_seconds + self.is_text * self.input_bytes * TEXT_SECONDS_PER_BYTE

    def estimate_sparse_values(self, split_count: int = 1) -> int:
        """Return the maximum stored values in the centers, or sums, of 1/`split_count` of the sparse rows."""
        return min(self.k * self.nonzero_column_count, self.row_count * self.d // 2 // split_count)

    def estimate_sparse_bytes(self, split_count: int = 1) -> int:
        """Return the bytes of sparse sums, centers and float32 centers in a task with 1/`split_count` of the rows."""
        sum_bytes = self.estimate_sparse_values(split_count) * SPARSE_SUM_BYTES
        center_bytes = self.estimate_sparse_values() * SPARSE_VALUE_BYTES
        return 3 * sum_bytes + 2 * center_bytes + 4 * self.k * self.nonzero_column_count

    @property
    def max_shuffle_line_mb(self) -> int:
        """The longest line in the shuffle: one sparse center's sums, in base64."""
        return self.nonzero_column_count * SPARSE_SUM_BYTES * 4 // 3 // MB

    @property
    def statistics_bytes(self) -> int:
        """The size of a mapper's statistics: sums in two or three parts, and k rows to relocate empty clusters."""
        return self.k * (self.d + 8) * 8 * 4

    @property
    def shuffled_bytes(self) -> int:
        return self.shuffled_row_count * self._bytes_per_shuffled_row

    @property
    def buffered_bytes(self) -> int:
        """The maximum size of the shuffled rows that a task before the last reducer holds in memory."""
        return (
            self.shuffled_bytes if self.max_in_memory_rows is None else min(self.shuffled_bytes, MAX_BUFFERED_ROW_BYTES)
        )

    @property
    def in_memory_bytes(self) -> int:
        """The maximum size of the shuffled rows that the last reducer holds in memory."""
        row_count = (
            self.shuffled_row_count
            if self.max_in_memory_rows is None
            else min(self.shuffled_row_count, self.max_in_memory_rows)
        )
        return row_count * self._bytes_per_shuffled_row

    @property
    def _bytes_per_shuffled_row(self) -> int:
        return (self.d + 3) * 8


def compute_map_task_count(job_size: JobSize) -> int:
    # A mapper must read far more than it emits.
    max_useful_tasks = job_size.input_bytes // (20 * job_size.statistics_bytes + 1)
    return max(1, min(math.ceil(job_size.estimated_seconds / TARGET_TASK_SECONDS), max_useful_tasks, MAX_MAP_TASKS))


def build_step_jobconfs(
    job_size: JobSize, split_count: int, step_count: int, force_multiple_reducers: bool, has_reducer: bool = False
) -> list[dict[str, Any]]:
    """Return Hadoop's settings for each step.

    `force_multiple_reducers` requests several reducers even if one is enough. `has_reducer` is True if a single-step
    job has a reduce phase.
    """
    shuffle_bytes = (
        split_count * (job_size.statistics_bytes + job_size.estimate_sparse_values(split_count) * SPARSE_SUM_BYTES)
        + job_size.shuffled_bytes
    )
    reducer_count = min(
        job_size.k + 1,
        max(
            math.ceil(shuffle_bytes / BYTES_PER_REDUCER),
            min(split_count, job_size.k // 32),
            1 + force_multiple_reducers,
        ),
    )
    line_buffer_mb = 2 * LONG_LINE_SORT_FACTOR * job_size.max_shuffle_line_mb
    working_bytes = (
        4 * job_size.statistics_bytes + 8 * compute_max_scan_values(job_size.k, job_size.d) + line_buffer_mb * MB
    )
    split_bytes = job_size.input_bytes // split_count
    token_count_bytes = min(
        job_size.string_column_count * MAX_TOKEN_COUNT_BYTES, TOKEN_COUNT_BYTES_PER_INPUT_BYTE * split_bytes
    )
    map_mb = _compute_container_mb(
        working_bytes
        + token_count_bytes
        + job_size.estimate_sparse_bytes(split_count)
        + MAX_ROW_COPIES * min(job_size.buffered_bytes, split_bytes)
    )
    reducer_row_bytes = max(
        job_size.buffered_bytes, job_size.max_partition_rows * (job_size.d + PARTITION_OVERHEAD_VALUES_PER_ROW) * 8
    )
    reduce_mb = _compute_container_mb(
        working_bytes
        + job_size.estimate_sparse_bytes(max(job_size.k, 1))
        + max(MAX_ROW_COPIES * reducer_row_bytes, job_size.proposal_bytes)
    )
    # The last reducer also holds all the centers as text.
    last_reduce_mb = _compute_container_mb(
        working_bytes
        + job_size.estimate_sparse_bytes()
        + MAX_ROW_COPIES * job_size.in_memory_bytes
        + 2 * job_size.statistics_bytes
    )
    first_jobconf = {
        **_build_common_jobconf(
            map_mb,
            reduce_mb,
            is_uber=split_count == 1 and (reducer_count == 1 or (step_count == 1 and not has_reducer)),
            line_buffer_mb=line_buffer_mb,
        ),
        "mapreduce.job.maps": split_count,
        "mapreduce.input.fileinputformat.split.minsize": -(-job_size.input_bytes // split_count),
    }
    if step_count == 1:
        return [{**first_jobconf, "mapreduce.job.reduces": reducer_count} if has_reducer else first_jobconf]
    second_jobconf = {
        **_build_common_jobconf(
            _compute_container_mb(line_buffer_mb * MB),
            last_reduce_mb,
            reducer_count <= MAX_UBER_MAP_TASKS and shuffle_bytes <= MAX_UBER_SHUFFLE_BYTES,
            line_buffer_mb,
        ),
        "mapreduce.job.maps": 1,
        "mapreduce.input.fileinputformat.split.minsize": 2**32,
    }
    return [{**first_jobconf, "mapreduce.job.reduces": reducer_count}, second_jobconf]


def _compute_container_mb(working_bytes: int) -> int:
    return math.ceil((CONTAINER_OVERHEAD_MB + working_bytes / MB) / 512) * 512


def _format_jvm_options(heap_mb: int) -> str:
    return f"-Xmx{heap_mb}m {JVM_FLAGS}"


def _build_common_jobconf(map_mb: int, reduce_mb: int, is_uber: bool, line_buffer_mb: int) -> dict[str, Any]:
    """Return the settings that every step has. `line_buffer_mb` is extra heap for the JVMs that run tasks."""
    settings: dict[str, Any] = {
        "mapreduce.map.memory.mb": map_mb,
        "mapreduce.reduce.memory.mb": reduce_mb,
        "yarn.app.mapreduce.am.resource.mb": max(map_mb, reduce_mb) if is_uber else MASTER_MB,
        # Every heap size is explicit, since the site's -Xmx is sized for the site's default containers.
        "mapreduce.map.java.opts": _format_jvm_options(TASK_HEAP_MB + line_buffer_mb),
        "mapreduce.reduce.java.opts": _format_jvm_options(TASK_HEAP_MB + line_buffer_mb),
        "yarn.app.mapreduce.am.command-opts": _format_jvm_options(
            UBER_HEAP_MB + line_buffer_mb if is_uber else MASTER_HEAP_MB
        ),
        "mrkmeans.child.java.opts": _format_jvm_options(CHILD_HEAP_MB),  # read by task.sh
        **BUFFER_JOBCONF,
        "mapreduce.output.fileoutputformat.compress": "false",
        # At their defaults of one to five seconds, these three intervals take 20% of a small job's run time.
        "mapreduce.client.completion.pollinterval": 100,
        "mapreduce.client.progressmonitor.pollinterval": 100,
        "yarn.app.mapreduce.am.scheduler.heartbeat.interval-ms": 100,
    }
    if line_buffer_mb:
        settings["mapreduce.task.io.sort.factor"] = LONG_LINE_SORT_FACTOR
    if is_uber:
        settings["mapreduce.job.ubertask.enable"] = "true"
        settings["mapreduce.job.ubertask.maxbytes"] = 2**32
    return settings
