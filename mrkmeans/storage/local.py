"""Storage on the local file system."""

import contextlib
import glob
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from mrkmeans.errors import UserError
from mrkmeans.storage.base import OUTPUT_MARKERS, ModificationTimes, Storage, is_hidden, select_input_paths
from mrkmeans.storage.files import InputFile


class LocalStorage(Storage):
    is_local = True

    def search_files(self, pattern: str) -> list[InputFile] | None:
        matches = [pattern]
        if not os.path.lexists(pattern):
            pattern = os.path.expanduser(pattern)
            matches = glob.glob(pattern, recursive=True)
            if "**" in pattern:  # it matches both a directory and its contents
                matches = [path for path in matches if not os.path.isdir(path)]
        pattern = os.path.abspath(pattern)
        matches = select_input_paths(pattern, map(os.path.abspath, matches))  # skips hidden directories
        if not matches:
            return None
        try:
            paths = [path for match in matches for path in _walk_files(match)]
            return [_stat_input_file(path) for path in select_input_paths(pattern, paths, _find_output_markers(paths))]
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None

    def find_subdirectories(self, directories: Collection[str], names: Sequence[str]) -> set[tuple[str, str]]:
        return {
            (directory, name) for directory in directories for name in names if os.path.isdir(f"{directory}/{name}")
        }

    def open(self, file: InputFile) -> BinaryIO:
        return open(file.path, "rb")

    def read_lines(self, directory: str, pattern: str) -> Iterator[bytes]:
        for path in self.resolve_glob(directory, pattern):
            with open(path, "rb") as file:
                yield from file

    def list_directory(self, directory: str) -> dict[str, str]:
        if not os.path.exists(directory):
            return {}
        return {entry.name: self.get_fingerprint(Path(entry)) for entry in os.scandir(directory)}

    def list_modification_times(self, parent: str, name_pattern: re.Pattern[str]) -> ModificationTimes:
        for name in sorted(filter(name_pattern.fullmatch, self.list_directory(parent))):
            directory = Path(parent, name)
            children = directory.iterdir() if directory.is_dir() else [directory]
            entries = {"": directory, **{path.name: path for path in children}}
            yield name, {entry: path.lstat().st_mtime for entry, path in entries.items()}

    def put_files(self, files: Mapping[str, Path], directory: str) -> None:
        os.makedirs(directory, exist_ok=True)
        for name, path in files.items():
            os.replace(path, f"{directory}/{name}")

    def get_matching_files(self, directory: str, pattern: str, scratch_directory: Path) -> list[Path]:
        return list(map(Path, self.resolve_glob(directory, pattern)))

    def get_files(self, paths: Sequence[str], scratch_directory: Path) -> list[Path]:
        return list(map(Path, paths))

    def move(self, directory: str, patterns: Sequence[str], destination: str) -> None:
        for pattern in patterns:
            self.put_files({path.name: path for path in map(Path, self.resolve_glob(directory, pattern))}, destination)

    def remove(self, paths: Sequence[str]) -> None:
        for path in map(Path, paths):  # Path strips a trailing slash, which would dereference a symbolic link
            if path.is_dir(follow_symlinks=False):
                shutil.rmtree(path, ignore_errors=True)  # a killed driver's task may still be writing
            else:
                path.unlink(missing_ok=True)

    def resolve_glob(self, directory: str, pattern: str) -> list[str]:
        return sorted(glob.glob(f"{glob.escape(directory)}/{pattern}"))

    def get_fingerprint(self, local_path: Path) -> str:
        status = local_path.lstat()
        return f"{status.st_size}@{status.st_mtime_ns}"

    def get_real_path(self, path: str) -> str:
        return os.path.realpath(path)


LOCAL_STORAGE = LocalStorage()


def find_local_files(patterns: Iterable[str | os.PathLike[str]]) -> list[InputFile]:
    """Return the local input files of these paths, directories and globs."""
    return LOCAL_STORAGE.find_files([os.fspath(pattern) for pattern in patterns])


def create_private_directory(path: Path) -> Path:
    """Create the directory `path` if necessary, and restrict access to the current user."""
    path.mkdir(parents=True, exist_ok=True, mode=0o700)
    with contextlib.suppress(PermissionError):  # FAT and some network file systems do not support modes
        path.chmod(0o700)
    return path


def get_cache_directory() -> Path:
    return create_private_directory(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mrkmeans"))


def _walk_files(path: str) -> Iterator[str]:
    """Yield the files at or under `path`, skipping hidden entries."""
    if not os.path.isdir(path):
        yield path
        return
    for name in os.listdir(path):
        if not is_hidden(name):
            yield from _walk_files(os.path.join(path, name))


def _find_output_markers(paths: list[str]) -> list[str]:
    """Return the marker files of the output directories that contain any of `paths`."""
    directories = {
        ancestor
        for directory in map(Path, set(map(os.path.dirname, paths)))
        for ancestor in (directory, *directory.parents)
    }
    return list(
        filter(os.path.lexists, (f"{directory}/{marker}" for directory in directories for marker in OUTPUT_MARKERS))
    )


def _stat_input_file(path: str) -> InputFile:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{path} is a pipe or a device, and input is read more than once. Save it to a file.")
    return InputFile(path, status.st_size, f"{status.st_mtime_ns}-{status.st_ino}", status.st_ctime_ns)
