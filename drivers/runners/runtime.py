"""The runtime: a relocatable archive of Python and the compiled libraries that tasks import.

It is a gzipped tar file, which YARN unpacks with its file modes and symbolic links. Its first member is MANIFEST_NAME,
whose one line holds the machine architecture and the minimum glibc version. task.sh compares both with the node's.
"""

import hashlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO
lazy import asyncio
lazy import gzip
lazy import importlib.metadata
lazy import platform
lazy import tarfile

lazy import rattler

from mrkmeans.errors import JobError, UserError
from mrkmeans.formats.extras import EXTRAS
from mrkmeans.storage.local import get_cache_directory

logger = logging.getLogger(__name__)

MANIFEST_NAME = "mrkmeans-runtime"
# Each conda platform, with its architecture as `uname -m` prints it.
ARCHITECTURES = {"linux-64": "x86_64", "linux-aarch64": "aarch64"}
# The wheels of NumPy, SciPy and pyarrow need glibc 2.28.
GLIBC_MINOR_VERSION = 28
# Wheels expect libstdc++ from the system. With conda-forge's copy, the node needs only glibc.
CONDA_PACKAGES = ("python {}.{}.* *_cp{}{}".format(*sys.version_info[:2] * 2), "libstdcxx")
LIBRARIES = ("numpy", "pyarrow", "scipy", "python-calamine", *EXTRAS)
# Compiled into the binaries as their default search path, so it must be a path that only root can create.
BUILD_PREFIX = "/opt/mrkmeans-runtime"
# Tasks read none of these; of share/ they need only zoneinfo.
# Each file adds to the time that a node takes to unpack the archive.
UNUSED_PATHS = (
    *("conda-meta", "include", "share/[!z]*", "*-conda-linux-gnu", "**/__pycache__", "**/*.a", "**/*.pyi"),
    *("lib/cmake", "lib/pkgconfig", "lib/terminfo", "lib/*tcl*", "lib/tk*", "lib/libtk*", "lib/tdbc*"),
    *(f"lib/python3*/{name}" for name in ("config-*", "ensurepip", "idlelib", "test", "tkinter", "turtledemo")),
    *(f"lib/python3*/site-packages/{name}" for name in ("bin", "**/include", "**/includes", "**/tests", "*/src")),
    "lib/python3*/site-packages/pyarrow/*flight*",
)
# Level 6 takes twice as long, for an archive that is a tenth smaller.
GZIP_LEVEL = 3


def get_default_platform() -> str:
    """Return the conda platform of the driver's host, or linux-64 if the host does not run Linux."""
    return "linux-aarch64" if (sys.platform, platform.machine()) == ("linux", "aarch64") else "linux-64"


def list_requirements() -> list[str]:
    """Return a pinned requirement for each of LIBRARIES that the driver has installed."""
    distributions = (
        distribution for name in LIBRARIES for distribution in list(importlib.metadata.distributions(name=name))[:1]
    )
    return [f"{distribution.name}=={distribution.version}" for distribution in distributions]


def get_cache_path(conda_platform: str) -> Path:
    """Return the path of the cached runtime. The name changes with the package versions and the build settings."""
    settings = repr((CONDA_PACKAGES, list_requirements(), GLIBC_MINOR_VERSION, UNUSED_PATHS))
    return (
        get_cache_directory() / f"runtime-{conda_platform}-{hashlib.sha256(settings.encode()).hexdigest()[:12]}.tar.gz"
    )


def get_cached_runtime(conda_platform: str) -> Path:
    """Return the runtime for `conda_platform`, building it if it is not in the cache."""
    cache_path = get_cache_path(conda_platform)
    if not cache_path.exists():
        logger.info("Building the %s runtime, with %s", conda_platform, ", ".join(list_requirements()))
        with tempfile.TemporaryDirectory(dir=cache_path.parent) as build_directory:
            prefix, archive_path = Path(build_directory, "prefix"), Path(build_directory, "archive")
            _install_python(prefix, conda_platform, Path(build_directory, "downloads"))
            _install_wheels(prefix, conda_platform)
            _prune_and_compile(prefix)
            write_archive(prefix, archive_path, conda_platform)
            archive_path.replace(cache_path)
    return cache_path


def export_runtime(conda_platform: str, output_path: Path) -> None:
    """Copy the runtime to `output_path`. An existing file is replaced only if it is a runtime."""
    if output_path.exists():
        with output_path.open("rb") as file:
            check_runtime(file, f"-o {output_path} exists and")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_path.parent) as directory:
        os.replace(shutil.copy(get_cached_runtime(conda_platform), directory), output_path)


def check_runtime(file: BinaryIO, description: str) -> None:
    """Raise UserError unless `file` starts with a runtime's manifest. `description` starts the message."""
    try:
        with tarfile.open(fileobj=file, mode="r|gz") as archive:
            if (member := archive.next()) and member.name == MANIFEST_NAME:
                return
    except tarfile.TarError:
        pass
    raise UserError(f"{description} is not an archive from `mrkmeans build-runtime`.")


def write_archive(prefix: Path, archive_path: Path, conda_platform: str) -> None:
    """Archive `prefix`. Equal contents give equal bytes, so a rebuilt runtime is not uploaded again."""

    def normalize_member(member: tarfile.TarInfo) -> tarfile.TarInfo:
        mode = 0o755 if member.mode & 0o100 else 0o644
        return member.replace(mtime=0, mode=mode, uid=0, gid=0, uname="", gname="", deep=False)

    (prefix / MANIFEST_NAME).write_text(f"{ARCHITECTURES[conda_platform]} 2.{GLIBC_MINOR_VERSION}\n")
    with (
        archive_path.open("wb") as file,
        gzip.GzipFile("", "wb", GZIP_LEVEL, file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for path in sorted(prefix.iterdir(), key=lambda path: (path.name != MANIFEST_NAME, path)):
            archive.add(path, path.name, filter=normalize_member)


def _install_python(prefix: Path, conda_platform: str, download_directory: Path) -> None:
    async def solve_and_install() -> None:
        subdir = rattler.Subdir(conda_platform)
        node_packages = [
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
            for name, version in (("__glibc", f"2.{GLIBC_MINOR_VERSION}"), ("__unix", "0"))
        ]
        records = await rattler.solve(
            ["conda-forge"],
            CONDA_PACKAGES,
            gateway=rattler.Gateway(cache_dir=download_directory / "index"),
            platforms=[subdir, "noarch"],
            virtual_packages=node_packages,
        )
        await rattler.install(
            records,
            prefix,
            cache_dir=download_directory / "packages",
            platform=subdir,
            execute_link_scripts=False,
            show_progress=False,
            alternative_target_prefix=BUILD_PREFIX,
        )

    try:
        # In another thread, because the calling thread may already run an event loop, as in a notebook.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(asyncio.run, solve_and_install()).result()
    except Exception as error:  # rattler's exceptions have no narrower base class
        raise _create_download_error("Python from conda-forge", conda_platform, str(error)) from None


def _install_wheels(prefix: Path, conda_platform: str) -> None:
    site_packages = prefix / "lib/python{}.{}/site-packages".format(*sys.version_info)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR_VERSION, 16, -1))]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    command += [f"--target={site_packages}", "--abi=cp{}{}".format(*sys.version_info)]
    command += [f"--platform={tag}_{ARCHITECTURES[conda_platform]}" for tag in tags]
    process = subprocess.run([*command, *list_requirements()], capture_output=True, text=True)
    if process.returncode:
        raise _create_download_error("the wheels", conda_platform, process.stderr)


def _prune_and_compile(prefix: Path) -> None:
    """Delete UNUSED_PATHS, and add bytecode: YARN unpacks the archive read-only, so tasks cannot cache any."""
    for pattern in UNUSED_PATHS:
        for path in list(prefix.glob(pattern)):
            if path.is_dir(follow_symlinks=False):
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
    for path in list(prefix.rglob("*")):
        if not path.exists():  # a link to a deleted file, on which YARN's chmod would fail
            path.unlink()
    options = ["-qq", "-j0", "--invalidation-mode=unchecked-hash", "-s", str(prefix), "-p", BUILD_PREFIX]
    subprocess.run([sys.executable, "-I", "-m", "compileall", *options, str(prefix)], capture_output=True)


def _create_download_error(subject: str, conda_platform: str, reason: str) -> JobError:
    return JobError(
        f"Could not download {subject} for the runtime: {reason.strip()}\n"
        "If this machine has no network access:\n"
        f"  1. On an online machine, run: mrkmeans build-runtime --platform {conda_platform} -o runtime.tar.gz\n"
        "  2. Copy runtime.tar.gz to this machine or the cluster, and pass --runtime FILE|URI."
    )
