"""Write the docstrings of the running interpreter's standard library to standard output, as CSV."""

import csv
import importlib
import inspect
import sys
from collections.abc import Iterator, Sequence

MODULES = (
    "calendar",
    "datetime",
    "decimal",
    "ftplib",
    "ipaddress",
    "logging",
    "math",
    "socket",
    "tarfile",
    "threading",
)


def collect_docstrings() -> Iterator[Sequence[object]]:
    """Yield the docstrings of the public functions and classes of MODULES, and of those classes' methods."""
    yield "name", "doc"
    for module in MODULES:
        members = {f"{module}.{name}": value for name, value in vars(importlib.import_module(module)).items()}
        for class_name, value in list(members.items()):
            if inspect.isclass(value):
                members.update({f"{class_name}.{name}": member for name, member in vars(value).items()})
        for name, value in members.items():
            if callable(value) and "._" not in name and isinstance(value.__doc__, str):
                yield name, " ".join(value.__doc__.split())


if __name__ == "__main__":
    csv.writer(sys.stdout, lineterminator="\n").writerows(collect_docstrings())
