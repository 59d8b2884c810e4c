"""A directory tree, and the files that each input pattern must match in it on every storage."""

import pytest

from mrkmeans.errors import UserError

FILE_TREE = [
    "in/a.csv",
    "in/day/b.csv",
    "in/day-2/b.csv",
    "in/_temporary/b.csv",
    "in/_SUCCESS",
    "in/out/.mrkmeans",
    "in/out/centers.csv",
    "in/out/labels/labels-0.csv",
    "in/unfinished/.mrkmeans-work/lock",
    "in/unfinished/stale.csv",
]
EXPECTED_FILES = {
    "in": ["in/a.csv", "in/day/b.csv", "in/day-2/b.csv"],
    "in/*": ["in/a.csv", "in/day/b.csv", "in/day-2/b.csv"],
    "in/*/*.csv": ["in/day-2/b.csv", "in/day/b.csv"],
    "in/d*/*.csv": ["in/day-2/b.csv", "in/day/b.csv"],
    "in/*/centers.csv": ["in/out/centers.csv"],
    "in/out": ["in/out/centers.csv", "in/out/labels/labels-0.csv"],
    "in/out/*.csv": ["in/out/centers.csv"],
    "in/out/labels": ["in/out/labels/labels-0.csv"],
    "in/_temporary": ["in/_temporary/b.csv"],
}
EXPECTED_ERRORS = {"in/o*": "only results", "in/*/*/*.csv": "only results", "in/*/*.tsv": "no such file"}


def check_file_discovery(storage, root):
    """Check EXPECTED_FILES and EXPECTED_ERRORS on `storage`, where `root` contains FILE_TREE."""
    for pattern, names in EXPECTED_FILES.items():
        assert [file.path for file in storage.find_files([f"{root}/{pattern}"])] == [f"{root}/{name}" for name in names]
    for pattern, message in EXPECTED_ERRORS.items():
        with pytest.raises(UserError, match=message):
            storage.find_files([f"{root}/{pattern}"])
