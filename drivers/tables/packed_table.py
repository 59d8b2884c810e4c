"""Tables that `mrkmeans pack` stores: publishing one, and opening it for a later run."""

import logging
import os
from pathlib import Path

from mrkmeans.core.data.table_statistics import StatisticsSpec, TableStatistics
from mrkmeans.drivers.checkpoints import Checkpoints
from mrkmeans.drivers.output_directory import OutputDirectory, PartFiles
from mrkmeans.drivers.runners.base import Platform, Runner
from mrkmeans.drivers.runners.sizing import JobSize
from mrkmeans.drivers.tables.accounting import SkippedInput
from mrkmeans.drivers.tables.packing import PackedRows
from mrkmeans.errors import JobError, UserError
from mrkmeans.formats.packed.description import (
    PARTS_DIRECTORY,
    TABLE_METADATA_FILE,
    TableMetadata,
    make_corrupt_table_error,
)
from mrkmeans.formats.packed.parts import OpenPlan
from mrkmeans.formats.packed.table import StoredTable, serialize_read_options
from mrkmeans.formats.results.csv_files import format_rejected_csv
from mrkmeans.formats.wire.checksums import ChecksumAccumulator
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.uris import has_glob, is_uri
lazy from mrkmeans.jobs.reopen import ReopenJob

logger = logging.getLogger(__name__)


def publish_table(
    packed_rows: PackedRows,
    read_options: ReadOptions,
    runner: Runner,
    output_directory: OutputDirectory,
    checkpoints: Checkpoints,
) -> None:
    """Publish PackJob's part files and the table's metadata to `output_directory`."""
    listing = checkpoints.get_stage_files("pack") or runner.storage.find_files([packed_rows.directory])
    part_sizes_by_task = (record for record in runner.read_records(packed_rows.directory) if isinstance(record, dict))
    part_sizes = {name: size for task_sizes in part_sizes_by_task for name, size in sorted(task_sizes.items()) if size}
    if not part_sizes.items() <= {os.path.basename(file.path): file.size for file in listing}.items():
        checkpoints.invalidate_stage("pack")
        raise JobError(
            f"Some part files that the tasks wrote are missing or have the wrong size in {packed_rows.directory}."
        )
    metadata = _build_metadata(packed_rows, read_options, "files" if runner.shares_files else "base64", part_sizes)
    contents = {TABLE_METADATA_FILE: metadata.to_json().encode()}
    if packed_rows.schema.max_bad_rows:
        contents["rejected.csv"] = format_rejected_csv(packed_rows.bad_rows)
    for name, content in contents.items():
        (runner.scratch_directory / name).write_bytes(content)
    parts = PartFiles(
        packed_rows.directory, PARTS_DIRECTORY, sorted({f"{name.partition('-')[0]}-*" for name in part_sizes})
    )
    output_directory.publish_files(
        {name: runner.scratch_directory / name for name in contents},
        output_directory.fetch_remote_parts(parts, runner.storage, runner.scratch_directory),
    )


def _build_metadata(
    packed_rows: PackedRows, read_options: ReadOptions, array_storage: str, part_sizes: dict[str, int]
) -> TableMetadata:
    schema, skipped_input, reasons = (
        packed_rows.schema,
        packed_rows.skipped_input,
        dict(packed_rows.schema.passthrough_reasons),
    )
    return TableMetadata(
        array_storage=array_storage,
        row_count=packed_rows.statistics.row_count,
        dtype=schema.dtype,
        columns=list(schema.columns),
        passthrough_reasons=[[name, reasons[name]] for name in schema.passthrough_columns],
        weight_column=schema.weight_column,
        sample_medians=list(schema.sample_medians),
        input_columns=list(schema.sources[0].column_names),
        has_column_names=schema.sources[0].has_column_names,
        read_options=serialize_read_options(read_options),
        skipped_input={
            "title_lines": skipped_input.title_line_count,
            "blank_lines": skipped_input.empty_line_count,
            "empty_files": skipped_input.empty_file_count,
        },
        bad_rows=[[row.path, row.line_number, row.text, row.reason] for row in packed_rows.bad_rows],
        segment_first_rows=packed_rows.first_row_indices,
        part_sizes=part_sizes,
        sparse_width=schema.sparse_width,
        low_cardinality_columns=[name for name in schema.passthrough_columns if name in schema.low_cardinality_columns],
    )


def check_table_readable(table: StoredTable, platform: Platform) -> None:
    """Raise UserError if the tasks of `platform` could not read `table`."""
    if table.metadata.array_storage == "files" and not platform.storage.is_local:
        raise UserError(
            f"{table.directory} was packed for a single host, in a format that Hadoop cannot split. "
            f"Pack the files again with -r {platform.name}, or use it on the local disk without -r."
        )
    if is_uri(table.directory) and (has_glob(table.directory) or "," in table.directory):
        raise UserError(
            f"Hadoop would read {table.directory} as several paths. Remove commas and * ? [ {{ from its name."
        )


def reopen_table(
    table: StoredTable, statistics_spec: StatisticsSpec, runner: Runner, checkpoints: Checkpoints
) -> PackedRows:
    """Verify the table and compute its statistics, in one pass."""
    metadata, parts_directory = table.metadata, table.parts_directory
    if not (runner.shares_files or is_uri(parts_directory)):
        parts_directory = checkpoints.run_stage("upload", lambda: _upload_table(table, runner), str)
    projection = table.projection
    is_identity_projection = (
        projection.column_indices is None
        and not projection.has_string_columns
        and projection.schema.weight_column == metadata.weight_column
    )
    rewrites_blocks = runner.shares_files or not is_identity_projection
    plan = OpenPlan(
        parts_directory, metadata.segment_first_rows, metadata.width, projection, rewrites_blocks, statistics_spec
    )
    directory, statistics = checkpoints.run_stage(
        "reopen", lambda: _verify_table(table, plan, runner), lambda result: result[0] if rewrites_blocks else None
    )
    skipped_counts = metadata.skipped_input
    skipped_input = SkippedInput(
        title_line_count=skipped_counts["title_lines"],
        empty_line_count=skipped_counts["blank_lines"],
        empty_file_count=skipped_counts["empty_files"],
    )
    return PackedRows(table.schema, directory, metadata.segment_first_rows, statistics, table.bad_rows, skipped_input)


def _upload_table(table: StoredTable, runner: Runner) -> str:
    logger.info("Uploading the packed table")
    upload_directory = f"{runner.job_root}/{runner.token}-{PARTS_DIRECTORY}"
    runner.storage.put_files(
        {name: Path(table.parts_directory, name) for name in table.metadata.part_sizes}, upload_directory
    )
    return upload_directory


def _verify_table(table: StoredTable, plan: OpenPlan, runner: Runner) -> tuple[str, TableStatistics]:
    """Run ReopenJob. Return the directory of the blocks for later passes, and the rows' statistics."""
    metadata = table.metadata
    logger.info("Checking %s packed rows", f"{metadata.row_count:,}")
    if plan.projection.has_string_columns:
        prefixes = ["whole"]
    else:
        prefixes = ["blocks", "whole"] if metadata.passthrough_reasons else ["blocks"]
    inputs = [path for prefix in prefixes for path in runner.storage.resolve_glob(plan.parts_directory, f"{prefix}-*")]
    byte_count = sum(size for name, size in metadata.part_sizes.items() if name.startswith((*prefixes, "arrays")))
    job_size = JobSize(byte_count, metadata.row_count, 1, len(metadata.columns)).add_string_columns(
        plan.projection.schema
    )
    directory = runner.run_job(ReopenJob, inputs, job_size, state=plan)
    accumulators = {prefix: ChecksumAccumulator() for prefix in prefixes}
    statistics: TableStatistics | None = None
    for task_result in runner.read_records(directory):  # one at a time: each may have a million token counts
        if task_result.corruption_message:
            raise make_corrupt_table_error(table.directory, task_result.corruption_message)
        for prefix, accumulator in accumulators.items():
            accumulator.receive_record(task_result.checksums[prefix], 0)
        if task_result.statistics:
            statistics = statistics.merge(task_result.statistics) if statistics else task_result.statistics
    for accumulator in accumulators.values():
        if discrepancy := accumulator.find_discrepancy(metadata.row_count):
            raise make_corrupt_table_error(table.directory, f"a pass over it {discrepancy}")
    assert statistics
    return directory if plan.rewrites_blocks else plan.parts_directory, statistics
