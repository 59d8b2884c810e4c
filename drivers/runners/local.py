"""`-r local`: each task is a process on the driver's host, and the cores are divided among the tasks."""

from typing import Any

from mrkmeans.drivers.runners.base import SingleHostPlatform, SingleHostRunner
from mrkmeans.drivers.runners.sizing import JobSize
from mrkmeans.formats.wire.code_archive import CODE_ARCHIVE_NAME

# Below this input size, starting another process costs more time than it saves.
MIN_BYTES_PER_PROCESS = 2**24


class LocalRunner(SingleHostRunner):
    def _get_default_split_count(self, job_size: JobSize) -> int:
        return min(self.cpu_count, job_size.input_bytes // MIN_BYTES_PER_PROCESS + 1)

    def _get_thread_count(self, job_size: JobSize) -> int:
        return max(1, self.cpu_count // self.get_split_count(job_size))

    def _build_launcher_options(
        self, job_class: Any, job_size: JobSize, base_options: dict[str, Any]
    ) -> dict[str, Any]:
        # The distutils that setuptools vendors takes longer to import than all of mrjob.
        environment = {
            "PYTHONPATH": CODE_ARCHIVE_NAME,
            "SETUPTOOLS_USE_DISTUTILS": "stdlib",
            **base_options.get("cmdenv", {}),
        }
        options = super()._build_launcher_options(job_class, job_size, base_options)
        return {**options, "archive": self._code_archive, "bootstrap_mrjob": False, "cmdenv": environment}


class LocalPlatform(SingleHostPlatform):
    runner_type = LocalRunner


PLATFORM = LocalPlatform
