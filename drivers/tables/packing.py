"""Running PackJob, which parses the input files into blocks."""

import dataclasses
import logging
import posixpath
from collections.abc import Sequence

from mrkmeans.core.data.table_statistics import StatisticsSpec, TableStatistics
from mrkmeans.drivers.checkpoints import Checkpoints
from mrkmeans.drivers.runners.base import Runner
from mrkmeans.drivers.runners.sizing import JobSize
from mrkmeans.drivers.tables.accounting import (
    SkippedInput,
    assign_row_indices,
    check_file_sizes,
    collect_segments,
    count_skipped_input,
)
from mrkmeans.formats.readers.bad_rows import BadRow
from mrkmeans.formats.readers.splits import disable_source_splitting
from mrkmeans.formats.schema.schema import Schema
from mrkmeans.formats.wire.blocks import PackPlan
from mrkmeans.jobs.pack import PackJob

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PackedRows:
    schema: Schema
    directory: str  # on the runner's storage; has `blocks-*` and, with passthrough columns, `whole-*`
    first_row_indices: dict[str, int]  # by segment name
    statistics: TableStatistics
    bad_rows: Sequence[BadRow]
    skipped_input: SkippedInput


def pack_files(
    schema: Schema,
    statistics_spec: StatisticsSpec,
    runner: Runner,
    checkpoints: Checkpoints,
    empty_file_count: int = 0,
    is_persistent: bool = False,
) -> PackedRows:
    directory, first_row_indices, statistics, bad_rows, empty_line_count = checkpoints.run_stage(
        "pack",
        lambda: _run_pack_job(schema, statistics_spec, runner, checkpoints, is_persistent),
        lambda result: result[0],
    )
    width = schema.sparse_width or len(schema.columns) + len(schema.categorical_columns)
    description = "documents" if schema.text_column is not None else f"rows of {width:,} columns" if width else "rows"
    logger.info("Packed %s %s", f"{statistics.row_count:,}", description)
    return PackedRows(
        schema,
        directory,
        first_row_indices,
        statistics,
        bad_rows,
        count_skipped_input(schema, empty_line_count, empty_file_count),
    )


def _run_pack_job(
    schema: Schema, statistics_spec: StatisticsSpec, runner: Runner, checkpoints: Checkpoints, is_persistent: bool
) -> tuple[str, dict[str, int], TableStatistics, list[BadRow], int]:
    """Return the block directory, each segment's first row, the statistics, the bad rows and the empty line count."""
    files = [source.file for source in schema.sources]
    byte_count = sum(file.size for file in files)
    logger.info("Packing %s MB", f"{byte_count / 1e6:,.1f}")

    def get_upload_pattern(locations: list[str]) -> str | None:
        uploaded_locations = [location for location, file in zip(locations, files) if location != file.path]
        return f"{posixpath.dirname(uploaded_locations[0])}/input-*" if uploaded_locations else None

    locations = checkpoints.run_stage("upload", lambda: runner.stage_input_files(files), get_upload_pattern)
    job_size = JobSize(
        byte_count, d=len(schema.columns), file_count=len(files), location_count=len(set(locations))
    ).add_string_columns(schema)
    while True:
        plan = PackPlan(schema, statistics_spec, tuple(locations), is_persistent)
        directory = runner.run_job(PackJob, runner.prepare_pack_inputs(plan, job_size), job_size, state=plan)
        segments, statistics = collect_segments(runner.read_records(directory), schema)
        check_file_sizes(segments, schema)
        unsplittable_sources = {segment.source_index for segment in segments if segment.needs_unsplit_read}
        if not unsplittable_sources:
            return (
                directory,
                *assign_row_indices(segments, statistics, schema),
                sum(segment.empty_line_count for segment in segments),
            )
        logger.info("A quoted field spans lines: packing that file again, unsplit")
        runner.remove_directory(directory)
        schema = disable_source_splitting(schema, unsplittable_sources)
