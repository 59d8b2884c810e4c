"""Rejection of mrjob options that would have no effect, which mrjob silently ignores.

Only flags and the estimator's `runner_options` are checked. mrjob.conf is shared with other jobs, so it may contain any
option.
"""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from mrkmeans.drivers.runners.mrjob_internals import MRJOB_OPTION_NAMES, create_launcher_class, get_mrjob_flags
from mrkmeans.errors import UserError
from mrkmeans.options.run import RUNNERS

# mrjob options whose flags are more likely to be a typo for a mrkmeans flag.
FLAG_SUGGESTIONS = {"label": "--labels"}
# Name patterns of options that mrkmeans sets itself or never uses. False is allowed, since they are already disabled.
OVERRIDDEN_OPTIONS = {
    "bootstrap_mrjob": "mrkmeans sends mrjob to the tasks itself",
    "check_input_paths": "mrkmeans checks the inputs itself",
    "cleanup.*": "mrkmeans removes its work files at the end, and keeps them after a failure",
    "local_tmp_dir": "local work files are in the output directory (from Python, under TMPDIR)",
    ".*pool.*|min_available_.*": "mrkmeans does not pool clusters",
    "spark_(?!master).*": "pass Spark's settings with -D, or to spark-submit",
}
# Options that these runners accept and then ignore.
IGNORED_OPTIONS = {"inline": {"libjars", "py_files", "setup"}, "local": {"libjars"}}
# The options of -r spark, which mrjob does not launch.
SPARK_OPTIONS = ("spark_master", "jobconf", "hadoop_tmp_dir", "python_bin")
# Options that only describe a cluster to be started.
NEW_CLUSTER_OPTIONS_PATTERN = (
    "additional_emr_info|applications|bootstrap.*|ebs_.*|emr_configurations|extra_cluster_params|iam_service_role"
    "|image_.*|.*instance.*|max_mins_idle|release_label|subnet|tags|zone"
)


def check_runner_flags(options: Mapping[str, Any], runner: str | None) -> None:
    """Raise UserError if a command-line option has no effect. `runner` is None for a command that runs no jobs."""
    for name, value in options.items():
        if name == "conf_paths" and not value:
            continue
        if name in FLAG_SUGGESTIONS:
            raise UserError(
                f"Did you mean {FLAG_SUGGESTIONS[name]}? mrjob's {_format_flags(name)} can be set only in mrjob.conf"
            )
        if reason := _get_no_effect_reason(name, options, runner) if runner else "this command runs no jobs":
            raise UserError(f"{_format_flags(name)} has no effect: {reason}. Omit it")


def check_runner_options(options: Mapping[str, Any], runner: str) -> None:
    """Raise UserError if one of the estimator's `runner_options` is unknown or has no effect on `runner`."""
    valid_names = ["conf_paths", *MRJOB_OPTION_NAMES]
    for name in options:
        if name not in valid_names:
            matches = difflib.get_close_matches(str(name), valid_names, 1)
            hint = "".join(f" Did you mean {match!r}?" for match in matches)
            raise UserError(f"runner_options has the key {name!r}, which is not a mrjob.conf option.{hint}")
        if reason := _get_no_effect_reason(name, options, runner):
            raise UserError(f"runner_options[{name!r}] has no effect: {reason}. Omit it.")


def _get_no_effect_reason(name: str, options: Mapping[str, Any], runner: str) -> str | None:
    """Return the reason why option `name` has no effect on `runner`, or None if it applies."""
    if name in ("conf_paths", "num_cores") or options[name] is None:  # every runner uses num_cores
        return None
    for pattern, reason in OVERRIDDEN_OPTIONS.items():
        if re.fullmatch(pattern, name):
            return None if options[name] is False else reason
    if not _is_supported_option(runner, name):
        supporting_runners = [runner_name for runner_name in RUNNERS if _is_supported_option(runner_name, name)]
        return (
            f"it needs -r {' or '.join(supporting_runners)}"
            if supporting_runners
            else "it applies only to a runner that mrkmeans does not support"
        )
    if options.get("cluster_id") and re.fullmatch(NEW_CLUSTER_OPTIONS_PATTERN, name):
        return "it configures a new cluster, but --cluster-id selects an existing cluster"
    return None


def _is_supported_option(runner: str, name: str) -> bool:
    if runner == "spark" or name == "spark_master":
        return runner == "spark" and name in SPARK_OPTIONS
    return name in create_launcher_class(runner).OPT_NAMES and name not in IGNORED_OPTIONS.get(runner, ())


def _format_flags(name: str) -> str:
    if name == "conf_paths":
        return "-c/--conf-path"
    return "/".join(get_mrjob_flags(name))
