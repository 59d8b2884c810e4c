import json
import sys

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from mrkmeans.errors import UserError
from mrkmeans.storage.local import LOCAL_STORAGE, find_local_files
from tests.table_formats import check_tables, write_tables


@pytest.fixture
def table_directory(tmp_path):
    for x in (-1.0, 1.0):
        write_deltalake(tmp_path / "t", pa.table({"x": [x]}), mode="overwrite")
    return tmp_path / "t"


def write_commit(table_directory, *actions):
    (table_directory / f"_delta_log/{2:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_excludes_obsolete_files_for_every_pattern(tmp_path):
    write_tables(tmp_path)
    check_tables(LOCAL_STORAGE, tmp_path)


def test_filters_obsolete_files_passed_explicitly_or_by_symlink(table_directory, tmp_path):
    DeltaTable(table_directory).create_checkpoint()
    (table_directory / f"_delta_log/{0:020}.json").unlink()
    (live_path,) = DeltaTable(table_directory).file_uris()
    assert [file.path for file in find_local_files(table_directory.iterdir())] == [live_path]
    (obsolete_path,) = set(map(str, table_directory.glob("*.parquet"))) - {live_path}
    (tmp_path / "link").symlink_to(obsolete_path)
    with pytest.raises(UserError, match="no live rows"):
        find_local_files([tmp_path / "link"])


def test_rejects_table_with_missing_live_file(table_directory):
    (table_directory / DeltaTable(table_directory).file_uris()[0]).unlink()
    with pytest.raises(UserError, match="log, but is missing"):
        find_local_files([table_directory])


def test_deletion_vector_outside_the_table_is_rejected(table_directory):
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    protocol = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}
    write_commit(table_directory, protocol)
    assert len(find_local_files([table_directory])) == 1
    vector = {"storageType": "p", "pathOrInlineDv": "file:///other/vector.bin", "sizeInBytes": 40, "cardinality": 6}
    add = {"path": "a.parquet", "partitionValues": {}, "size": 9, "modificationTime": 1, "dataChange": True}
    write_commit(table_directory, protocol, {"add": {**add, "deletionVector": vector}})
    with pytest.raises(UserError, match=r"deletion vectors.*Export"):
        find_local_files([table_directory])


def test_column_mapping_written_by_deltalake_is_read(run_cli, tmp_path):
    write_deltalake(tmp_path / "t", pa.table({"x": [1.0]}), configuration={"delta.columnMapping.mode": "name"})
    assert run_cli("fit", tmp_path / "t", "-k", 1).model["columns"] == ["x"]


def test_corrupt_log_and_missing_library_raise_user_error(table_directory, monkeypatch):
    (table_directory / f"_delta_log/{1:020}.json").write_text('{"add": ')
    with pytest.raises(UserError, match="log that cannot be read"):
        find_local_files([table_directory])
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UserError, match=r"pip install 'mrkmeans\[delta\]'"):
        find_local_files([table_directory])
