import os
from pathlib import Path

import numpy as np

from mrkmeans.storage import staging
from mrkmeans.storage.files import InputFile
from mrkmeans.storage.local import LOCAL_STORAGE, find_local_files


def test_bundles_small_files_and_locates_each_by_extent(write_file, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "MAX_BUNDLED_FILE_BYTES", 95)
    monkeypatch.setattr(staging, "BUNDLE_BYTES", 2000)
    rng = np.random.default_rng(0)
    contents = [rng.bytes(size) for size in rng.integers(1, 100, 100)]
    files = find_local_files(write_file(content, f"in/{index}") for index, content in enumerate(contents))
    files[7] = InputFile("hdfs:///cached", len(contents[7]), "")
    cached_files = {"hdfs:///cached": contents[7]}
    files.insert(50, InputFile("hdfs:///remote", 7, ""))

    locations = staging.upload_inputs(files, cached_files, LOCAL_STORAGE, str(tmp_path / "uploads"), tmp_path)
    extents = staging.compute_extents(files, locations)

    assert extents.pop(50) == ("hdfs:///remote", 0, 7, True)
    assert [Path(extent.uri).read_bytes()[extent.offset :][: extent.size] for extent in extents] == contents
    assert all(extent.is_last == (extent.offset + extent.size == os.path.getsize(extent.uri)) for extent in extents)
    assert len(os.listdir(tmp_path / "uploads")) == 3 + sum(len(content) >= 95 for content in contents)


def test_caches_only_many_small_remote_files_up_to_limit():
    def count_cached_files(file_count, size, directory="hdfs:///in"):
        return len(staging.select_files_to_cache([InputFile(f"{directory}/{i}", size, "") for i in range(file_count)]))

    assert [
        count_cached_files(500, 100),
        count_cached_files(5, 100),
        count_cached_files(500, 10**6),
        count_cached_files(500, 100, "/in"),
    ] == [500, 0, 0, 0]
    assert (
        count_cached_files(5000, staging.MAX_CACHED_FILE_BYTES) * staging.MAX_CACHED_FILE_BYTES
        == staging.MAX_FILE_CACHE_BYTES
    )
