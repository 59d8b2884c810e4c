"""The code archive: one zip file with all the pure Python that a task imports, and the jar that it reads files with."""

import importlib.machinery
import importlib.metadata
import importlib.util
import marshal
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

CODE_ARCHIVE_NAME = "mrkmeans.zip"
ARCHIVED_PACKAGES = ("mrkmeans", "mrjob", "threadpoolctl")
# mrjob imports distutils and pipes, which the standard library no longer has.
STDLIB_SHIMS = ("standard-distutils", "standard-pipes")
# The header of bytecode that Python uses without checking it against the source (PEP 552).
UNCHECKED_PYC_HEADER = importlib.util.MAGIC_NUMBER + b"\x01" + bytes(11)


def build_code_archive(directory: Path) -> Path:
    """Write the archive into `directory`, and return its path.

    Python cannot cache bytecode inside a zip, so the bytecode is included. Another Python version ignores it.
    """
    path = directory / CODE_ARCHIVE_NAME
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for package in ARCHIVED_PACKAGES:
            for source, name in _iter_package_files(package):
                archive.write(source, name)
                if source.suffix == ".py":
                    code = importlib.machinery.SourceFileLoader(name, str(source)).get_code(name)
                    archive.writestr(name + "c", UNCHECKED_PYC_HEADER + marshal.dumps(code))
        for shim in STDLIB_SHIMS:
            for file in importlib.metadata.files(shim) or ():
                if file.suffix == ".py" and "tests" not in file.parts:
                    archive.write(str(file.locate()), file.as_posix())
    return path


def _iter_package_files(package: str) -> Iterator[tuple[Path, str]]:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    origin = Path(spec.origin)
    if not spec.submodule_search_locations:
        yield origin, origin.name
        return
    for directory, subdirectories, names in os.walk(origin.parent, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if name not in ("examples", "tools")]
        for source in (Path(directory, name) for name in names if name.endswith((".py", ".jar"))):
            yield source, source.relative_to(origin.parent.parent).as_posix()
