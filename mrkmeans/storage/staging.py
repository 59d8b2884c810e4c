"""Staging of input files for the tasks of a cluster.

Each file has a *location*, a URI that tasks can read. Small local files are concatenated and uploaded as a *bundle*,
since every new remote file costs several round trips. The files of a bundle share a location, and are stored in order.

Very small remote files are read completely for their schema samples. If there are many, the driver caches their
contents and bundles them too, so that each is opened only once.
"""

import collections
import itertools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

lazy from mrjob.fs.hadoop import HadoopFilesystem

from mrkmeans.storage.base import Storage
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.hdfs import Extent
from mrkmeans.storage.uris import is_uri

# A file of this size takes longer to transfer than to create, so it is uploaded separately.
MAX_BUNDLED_FILE_BYTES = 2**22
# The approximate maximum size of a bundle. The driver's disk holds one bundle at a time.
BUNDLE_BYTES = 2**29
# The maximum size of one cached file, and of all cached files.
MAX_CACHED_FILE_BYTES = 2**15
MAX_FILE_CACHE_BYTES = 2**25
# Opening fewer files than this takes less time than one more upload.
MIN_CACHED_FILES = 200


def get_node_hadoop_command() -> list[str]:
    """Return the `hadoop` command of the node on which this task runs."""
    return list(HadoopFilesystem().get_hadoop_bin())


def select_files_to_cache(files: Sequence[InputFile]) -> set[str]:
    """Return the paths of the remote files whose contents the driver should cache."""
    small_files = [file for file in files if is_uri(file.path) and file.size <= MAX_CACHED_FILE_BYTES]
    cumulative_sizes = itertools.accumulate(file.size for file in small_files)
    return {
        file.path
        for file, cumulative_size in zip(small_files, cumulative_sizes)
        if cumulative_size <= MAX_FILE_CACHE_BYTES and len(small_files) >= MIN_CACHED_FILES
    }


def upload_inputs(
    files: Sequence[InputFile],
    cached_files: Mapping[str, bytes],
    storage: Storage,
    directory: str,
    scratch_directory: Path,
) -> list[str]:
    """Upload local and cached files to `directory`, and return the location of each of `files`.

    The uploaded names contain no character that is special to Hadoop.
    """
    locations = [file.path for file in files]
    large_files: dict[str, Path] = {}
    bundles: dict[str, list[str]] = collections.defaultdict(list)
    bundled_bytes = 0
    for index, file in enumerate(files):
        if is_uri(file.path) and file.path not in cached_files:
            continue
        if file.size < MAX_BUNDLED_FILE_BYTES:
            name = f"input-small-{bundled_bytes // BUNDLE_BYTES:06d}"
            bundles[name].append(file.path)
            bundled_bytes += file.size
        else:
            name = f"input-{index:06d}"
            large_files[name] = Path(file.path)
        locations[index] = f"{directory}/{name}"
    if large_files:
        storage.put_files(large_files, directory)
    for name, paths in bundles.items():
        with tempfile.TemporaryDirectory(dir=scratch_directory) as bundle_directory:
            with open(Path(bundle_directory, name), "wb") as bundle:
                bundle.writelines(
                    cached_files[path] if path in cached_files else Path(path).read_bytes() for path in paths
                )
            storage.put_files({name: Path(bundle_directory, name)}, directory)
    return locations


def compute_extents(files: Sequence[InputFile], locations: Sequence[str]) -> list[Extent]:
    """Return the extent of each file, given the `locations` that `upload_inputs` returned."""
    last_indices = {location: index for index, location in enumerate(locations)}
    offsets: collections.Counter[str] = collections.Counter()
    extents = []
    for index, (file, location) in enumerate(zip(files, locations)):
        extents.append(Extent(location, offsets[location], file.size, index == last_indices[location]))
        offsets[location] += file.size
    return extents
