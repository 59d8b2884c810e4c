"""Storage on the local file system."""

import os
import re

import pytest

from mrkmeans.storage.local import LOCAL_STORAGE


def test_lists_modification_times_of_matching_directories_and_entries(tmp_path):
    for name in "run-1/part", "run-2", "other":
        (tmp_path / name).mkdir(parents=True)
    for name, mtime in ("run-1/part", 30), ("run-1", 10), ("run-2", 20):
        os.utime(tmp_path / name, (mtime, mtime))
    times_by_directory = dict(LOCAL_STORAGE.list_modification_times(str(tmp_path), re.compile(r"run-\d")))
    assert times_by_directory == {"run-1": {"": 10, "part": 30}, "run-2": {"": 20}}


@pytest.mark.parametrize("suffix", ["", "/"])
def test_remove_unlinks_directory_symlink_and_preserves_target(tmp_path, suffix):
    target_directory, link = tmp_path / "target", tmp_path / "link"
    target_directory.mkdir()
    (target_directory / "rows.csv").write_text("1\n")
    link.symlink_to(target_directory)
    LOCAL_STORAGE.remove([f"{link}{suffix}"])
    assert (target_directory / "rows.csv").read_text() == "1\n"
    assert not os.path.lexists(link)
