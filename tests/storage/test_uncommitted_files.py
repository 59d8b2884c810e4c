"""Files that a writer has not committed, or has replaced, are never clustered."""

import json
import uuid

import pytest

from mrkmeans.errors import UserError
from mrkmeans.storage.local import find_local_files


def find_file_names(*patterns):
    return [file.path.rpartition("/")[2] for file in find_local_files(patterns)]


@pytest.mark.parametrize("directories", [["delta_1_1", "base_2"], ["base_1", "base_2"], ["base_1", "delete_delta_2_2"]])
def test_acid_directories_with_unpadded_ids_are_rejected(write_file, tmp_path, directories):
    for directory in directories:
        write_file("1\n", f"t/{directory}/5f-3a_71_data.0.txt")
    with pytest.raises(UserError, match="Hive ACID"):
        find_local_files([tmp_path / "t"])
    assert find_file_names(tmp_path / "t" / directories[0]) == ["5f-3a_71_data.0.txt"]


def test_directories_named_like_acid_bases_are_read_if_their_files_are_not_acid_files(write_file, tmp_path):
    paths = [write_file("1\n", f"t/base_{year}/{year}.csv") for year in (2023, 2024)]
    assert find_file_names(tmp_path / "t") == [path.name for path in paths]


def test_streaming_sink_includes_only_files_in_its_log(write_file, tmp_path):
    names = [f"part-0000{index}-{uuid.UUID(int=index)}.c000.csv" for index in range(4)]
    for name in names:
        write_file("1\n", f"sink/day=a b/{name}")
    for batch, indices in {"8": [3], "9.compact": [0], "10": [1]}.items():
        entries = [{"path": f"hdfs://old/sink/day=a%20b/{names[i]}", "size": 2, "action": "add"} for i in indices]
        write_file("\n".join(["v1", *map(json.dumps, entries)]), f"sink/_spark_metadata/{batch}")
    assert find_file_names(tmp_path / "sink") == find_file_names(tmp_path / "sink/*/*.csv") == names[:2]
    (tmp_path / "sink/day=a b" / names[0]).unlink()
    with pytest.raises(UserError, match="is missing"):
        find_local_files([tmp_path / "sink"])


def test_unfinished_upload_is_skipped_unless_explicit(write_file, tmp_path):
    write_file("1\n", "t/a.csv")
    upload = write_file("2", "t/b.csv._COPYING_")
    assert find_file_names(tmp_path / "t") == find_file_names(tmp_path / "t/*") == ["a.csv"]
    assert find_file_names(upload) == [upload.name]


@pytest.mark.parametrize("name", ["part-00000", "000000_0", "day=1/data.csv"])
def test_output_of_an_uncommitted_job_is_rejected(write_file, tmp_path, name):
    path = write_file("1\n", f"t/{name}")
    (tmp_path / "t/_temporary/0").mkdir(parents=True)
    for pattern in "t", "t/*":
        with pytest.raises(UserError, match="_temporary"):
            find_local_files([tmp_path / pattern])
    assert find_file_names(path) == [path.name]
    write_file("", "t/_SUCCESS")
    assert find_file_names(tmp_path / "t") == [path.name]
