"""Execution options. None of them changes the result."""

import dataclasses
from typing import Any

from mrkmeans.errors import UserError
from mrkmeans.options.declaration import declare_option
from mrkmeans.options.fit import check_choices, check_number

# Each is the name of a module in drivers/runners.
CLUSTER_RUNNERS = ("hadoop", "emr", "spark")
RUNNERS = ("inline", "local", *CLUSTER_RUNNERS)


@dataclasses.dataclass(eq=False, repr=False)
class RunOptions:
    runner: Any = declare_option(
        None, "-r", "where the jobs run (default: inline); spark takes --spark-master URL", choices=RUNNERS
    )
    splits: int | None = declare_option(
        None, "--splits", "map tasks in a pass, up to 16 or one per MiB (default: by size)", parse=int, metavar="N"
    )
    runtime: str | None = declare_option(
        None,
        "--runtime",
        "an archive from build-runtime, for the cluster's tasks (default: one is built and cached)",
        metavar="FILE|URI",
    )
    # mrjob's options, by their names in mrjob.conf. The command line accepts them as mrjob's flags.
    runner_options: dict[str, Any] | None = None

    def check_run_options(self) -> None:
        check_choices(self)
        check_number(self, "splits", 1, is_integer=True)
        if self.runtime and self.runner not in CLUSTER_RUNNERS:
            raise UserError("--runtime has no effect: it needs -r hadoop, emr or spark. Omit it")
        if self.runtime and {"python_bin", "task_python_bin"} & set(self.runner_options or ()):
            raise UserError("--runtime and --python-bin both select the tasks' interpreter. Pass only one of them")
        if self.thread_count is not None and not (isinstance(self.thread_count, int) and self.thread_count >= 1):
            raise UserError(f"--num-cores must be an integer of at least 1, not {self.thread_count!r}")

    @property
    def runner_name(self) -> str:
        return self.runner or "inline"

    @property
    def thread_count(self) -> int | None:
        return (self.runner_options or {}).get("num_cores")
