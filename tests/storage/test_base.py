import os
import re

import pytest

from mrkmeans.errors import UserError
from mrkmeans.storage.local import LOCAL_STORAGE, find_local_files
from tests.file_discovery import FILE_TREE, check_file_discovery


@pytest.mark.parametrize("pattern", ["out", "out/*", "out/**"])
def test_finds_part_files_of_job_output_in_order(write_file, tmp_path, pattern):
    for name in ("part-1", "part-0", "sub/part-0", ".part-0.crc", "_SUCCESS", "_temporary/part-9"):
        write_file("1\n", f"out/{name}")
    write_file("", "out/part-2")
    relative_paths = [os.path.relpath(file.path, tmp_path / "out") for file in find_local_files([tmp_path / pattern])]
    assert relative_paths == ["part-0", "part-1", "sub/part-0"]


def test_literal_path_takes_precedence_over_glob(write_file):
    write_file("1\n", "a1.csv")
    path = write_file("2\n", "a[1].csv")
    assert [file.path for file in find_local_files([path])] == [str(path)]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["missing.csv"], "no such file"),
        (["*.tsv"], "no such file"),
        (["empty.csv"], "empty"),
        (["directory"], "empty"),
        (["fifo"], "pipe"),
        (["a.csv", "link.csv"], "twice"),
    ],
)
def test_rejects_invalid_input_and_reports_its_path(write_file, tmp_path, names, message):
    write_file("", "empty.csv")
    write_file("", "directory/_SUCCESS")
    os.symlink(write_file("1\n", "a.csv"), tmp_path / "link.csv")
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(UserError, match=f"{re.escape(names[-1])}.*{message}"):
        find_local_files([tmp_path / name for name in names])


def test_skips_results_and_hidden_files_unless_explicit(write_file, tmp_path):
    for name in FILE_TREE:
        write_file("1\n", name)
    check_file_discovery(LOCAL_STORAGE, tmp_path)
