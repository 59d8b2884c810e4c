"""Job launching: the Platform and Runner interfaces (base.py), and one module for each value of `-r`.

To add a runner, write NAME.py with its Platform class as `PLATFORM`, and add NAME to `RUNNERS` in options/run.py.
If mrjob launches its jobs, register mrjob's class in `LAUNCHER_CLASSES` in mrjob_internals.py.

May import: jobs, formats, storage and core.
"""

import importlib

lazy from mrkmeans.drivers.runners.base import Platform
lazy from mrkmeans.options.run import RunOptions


def create_platform(options: RunOptions) -> Platform:
    """Return the platform that `-r` selects, importing only its module."""
    return importlib.import_module(f"{__name__}.{options.runner_name}").PLATFORM(options)
