"""The `mrkmeans clean` command, which lists or removes the work directories of abandoned runs."""

import argparse
import os

from mrkmeans.drivers import cleanup
from mrkmeans.drivers.runners import create_platform
from mrkmeans.errors import JobError, UserError
from mrkmeans.options.request import collect_options
from mrkmeans.options.run import RunOptions
from mrkmeans.report.command_result import Summary
from mrkmeans.report.provenance import redact_uri
from mrkmeans.report.summary import format_name_list

SECONDS_PER_HOUR = 3600


def run_clean_command(parsed_arguments: argparse.Namespace) -> Summary:
    if not parsed_arguments.older_than >= 0:
        raise UserError(f"--older-than must be 0 or more hours, not {parsed_arguments.older_than:g}.")
    for directory in parsed_arguments.directories:
        if not os.path.isdir(directory):
            raise UserError(
                f"{redact_uri(directory)} is not a local directory. For work directories on a cluster, "
                "pass -r hadoop or -r emr, with the --hadoop-tmp-dir or --cloud-tmp-dir that the runs used."
            )
    platform = create_platform(collect_options(RunOptions, vars(parsed_arguments)))
    min_idle_seconds = parsed_arguments.older_than * SECONDS_PER_HOUR
    try:
        work_directories = [*cleanup.clean_cluster_directories(platform, min_idle_seconds, parsed_arguments.remove)]
    except platform.service_errors as error:
        raise JobError(str(error)) from None
    work_directories += cleanup.clean_local_directories(
        parsed_arguments.directories, min_idle_seconds, parsed_arguments.remove
    )

    records = [
        {
            "path": redact_uri(directory.path),
            "idle_hours": round(max(directory.idle_seconds, 0) / SECONDS_PER_HOUR, 2),
            "state": directory.retention_reason or ("removed" if parsed_arguments.remove else "abandoned"),
        }
        for directory in work_directories
    ]
    lines = [
        f"{record['state']:18}idle {record['idle_hours']:7.1f} h  {format_name_list([str(record['path'])])}"
        for record in records
    ]
    if not (abandoned_count := sum(not directory.retention_reason for directory in work_directories)):
        lines.append("No abandoned work directories were found.")
    elif parsed_arguments.remove:
        lines.append(f"Abandoned work directories removed: {abandoned_count:,}.")
    else:
        lines.append(f"Abandoned work directories: {abandoned_count:,}. Add --remove to remove them.")
    return Summary("\n".join(lines), {"folders": records})
