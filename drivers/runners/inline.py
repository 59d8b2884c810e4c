"""`-r inline`: tasks run sequentially in the driver's process, each with one thread per core."""

from typing import Any

from mrkmeans.drivers.runners.base import SingleHostPlatform, SingleHostRunner
from mrkmeans.drivers.runners.sizing import JobSize


class InlineRunner(SingleHostRunner):
    def _get_default_split_count(self, job_size: JobSize) -> int:
        return 1

    def _get_thread_count(self, job_size: JobSize) -> int:
        return self.cpu_count

    def _build_launcher_options(
        self, job_class: Any, job_size: JobSize, base_options: dict[str, Any]
    ) -> dict[str, Any]:
        return {**super()._build_launcher_options(job_class, job_size, base_options), "mrjob_cls": job_class}


class InlinePlatform(SingleHostPlatform):
    runner_type = InlineRunner


PLATFORM = InlinePlatform
