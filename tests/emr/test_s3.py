"""S3 has keys, not directories: a path must not match longer keys that only share its prefix."""

from pathlib import Path

import pytest

from tests.file_discovery import FILE_TREE, check_file_discovery
from tests.table_formats import check_tables, write_tables


@pytest.fixture
def storage(aws):
    from mrkmeans.storage.s3 import S3Storage

    for key in "in/", "in_$folder$", "in/a.csv", "in/_SUCCESS", "in/sub/b.csv", "in/[c].csv", "in2/d.csv", "in.csv":
        aws.s3.write(f"s3://data/{key}", b"1\n2\r3\n")
    return S3Storage(aws.s3.client)


@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("in", ["in/[c].csv", "in/a.csv", "in/sub/b.csv"]),
        ("in/[c].csv", ["in/[c].csv"]),
        ("in*/?.csv", ["in/a.csv", "in2/d.csv"]),
    ],
)
def test_finds_paths_directories_and_globs(storage, pattern, keys):
    assert [file.path for file in storage.find_files([f"s3://data/{pattern}"])] == [f"s3://data/{key}" for key in keys]


def test_remove_deletes_directory_markers_and_preserves_siblings(aws, storage):
    storage.remove(["s3://data/in", "s3://data/absent"])
    assert aws.s3.list_uris("s3://data/") == ["s3://data/in.csv", "s3://data/in2/d.csv"]


def test_splits_lines_only_at_line_feed(storage):
    assert list(storage.read_lines("s3://data/in", "a*")) == [b"1\n", b"2\r3\n"]


def test_skips_results_and_hidden_files_unless_explicit(aws, storage):
    for name in FILE_TREE:
        aws.s3.write(f"s3://data/tree/{name}", b"1\n")
    check_file_discovery(storage, "s3://data/tree")


def test_excludes_obsolete_table_files_for_every_pattern(aws, storage, tmp_path):
    write_tables(tmp_path / "tables")
    for path in filter(Path.is_file, (tmp_path / "tables").rglob("*")):
        aws.s3.write(f"s3://data/{path.relative_to(tmp_path)}", path.read_bytes())
    check_tables(storage, "s3://data/tables")
