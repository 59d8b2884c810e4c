"""Tests on Delta tables whose logs the tests generate according to the Delta protocol specification."""

import base64
import json
import struct
import uuid
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from mrkmeans.storage.local import LOCAL_STORAGE, find_local_files
from mrkmeans.storage.table_formats.delta import select_log_files

ROW_COUNT = 3000
VALUES = np.random.default_rng(0).normal(size=ROW_COUNT)


def build_field(name, data_type, physical_name=None, field_id=None):
    metadata = {"delta.columnMapping.physicalName": physical_name, "delta.columnMapping.id": field_id}
    return {"name": name, "type": data_type, "nullable": True, "metadata": metadata if physical_name else {}}


def write_delta_table(root, table, fields, features=(), configuration=None, partition_columns=(), **add_fields):
    (root / "_delta_log").mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path := root / "part-0.parquet", row_group_size=700)
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features}
    metadata = {
        "id": str(uuid.UUID(int=1)),
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": partition_columns,
        "configuration": configuration or {},
    }
    add = {"path": path.name, "partitionValues": {}, "size": path.stat().st_size, "modificationTime": 0}
    add |= {"dataChange": True, "stats": json.dumps({"numRecords": len(table)}), **add_fields}
    actions = [{"protocol": protocol}, {"metaData": metadata}, {"add": add}]
    (root / f"_delta_log/{0:020d}.json").write_text("\n".join(map(json.dumps, actions)))
    return root


def encode_deletion_vector(rows):
    """Return Delta's magic number, followed by a 64-bit Roaring bitmap of `rows` with one array container."""
    return struct.pack(f"<IQIIIHHI{len(rows)}H", 1681511377, 1, 0, 12346, 1, 0, len(rows) - 1, 16, *rows)


@pytest.mark.parametrize("storage_type", ["i", "u"])
@pytest.mark.parametrize("options", [[], ["-r", "local", "--splits", 3]])
def test_rows_in_a_deletion_vector_are_not_read(run_cli, tmp_path, storage_type, options):
    deleted_rows = [0, 3, *range(700, 1400), 1500, 2101]
    bitmap, vector_id = encode_deletion_vector(deleted_rows), uuid.UUID(int=7)
    descriptor = {"storageType": storage_type, "sizeInBytes": len(bitmap), "cardinality": len(deleted_rows)}
    if storage_type == "i":
        descriptor["pathOrInlineDv"] = base64.z85encode(bitmap).decode()
    else:
        descriptor |= {"pathOrInlineDv": "ab" + base64.z85encode(vector_id.bytes).decode(), "offset": 1}
        (tmp_path / "t/ab").mkdir(parents=True)
        content = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
        (tmp_path / f"t/ab/deletion_vector_{vector_id}.bin").write_bytes(content)
    table = pa.table({"id": np.arange(ROW_COUNT), "x": VALUES})
    fields = [build_field("id", "long"), build_field("x", "double")]
    root = write_delta_table(tmp_path / "t", table, fields, ["deletionVectors"], deletionVector=descriptor)
    result = run_cli("fit", root, "-k", 1, *options)
    assert list(map(int, result.read_column("id"))) == sorted(set(range(ROW_COUNT)) - set(deleted_rows))
    assert result.centers[0, 0] == pytest.approx(np.delete(VALUES, deleted_rows).mean())


def test_mapped_columns_get_their_logical_names_and_dropped_ones_are_ignored(run_cli, tmp_path):
    nested_array = pa.StructArray.from_arrays([pa.array(2 * VALUES)], ["col-c"])
    table = pa.table({"col-a": VALUES, "col-dropped": 1e9 * VALUES, "col-b": nested_array})
    struct_type = {"type": "struct", "fields": [build_field("y", "double", "col-c", 3)]}
    fields = [build_field("x", "double", "col-a", 1), build_field("point", struct_type, "col-b", 2)]
    fields.append(build_field("region", "string", "col-d", 4))
    configuration = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "4"}
    partition = {"partition_columns": ["region"], "partitionValues": {"col-d": "north"}}
    result = run_cli(
        "fit", write_delta_table(tmp_path / "t", table, fields, ["columnMapping"], configuration, **partition), "-k", 1
    )
    assert result.model["columns"] == ["x", "point.y"] and set(result.read_column("region")) == {"north"}
    np.testing.assert_allclose(result.centers[0], [VALUES.mean(), 2 * VALUES.mean()])


def test_timestamps_get_the_time_zone_of_the_log_and_variants_pass_through(run_cli, tmp_path):
    times = pa.array(range(ROW_COUNT), pa.timestamp("us"))
    variants = pa.array([{"metadata": b"\1\0\0", "value": b"\0"}] * ROW_COUNT)
    table = pa.table({"x": VALUES, "instant": times, "local": times, "v": variants})
    fields = list(
        map(build_field, table.column_names, ["double", "timestamp", "timestamp_ntz", "variant"], strict=True)
    )
    root = write_delta_table(tmp_path / "t", table, fields, ["timestampNtz", "variantType"])
    labels = pq.read_table(run_cli("fit", root, "-k", 2, "--labels", "parquet").directory / "labels.parquet")
    assert (labels["instant"].type.tz, labels["local"].type.tz) == ("UTC", None) and "v" in labels.column_names


def test_v2_checkpoint_with_a_sidecar_is_read(tmp_path):
    root = write_delta_table(tmp_path / "t", pa.table({"x": VALUES}), [build_field("x", "double")], ["v2Checkpoint"])
    commit = root / f"_delta_log/{0:020d}.json"
    protocol, metadata, add = map(json.loads, commit.read_text().splitlines())
    add_type = pa.struct(
        {"path": pa.string(), "partitionValues": pa.map_(pa.string(), pa.string()), "size": pa.int64()}
        | {"modificationTime": pa.int64(), "dataChange": pa.bool_(), "stats": pa.string()}
    )
    (sidecar := root / "_delta_log/_sidecars/a.parquet").parent.mkdir()
    pq.write_table(pa.table({"add": pa.array([add["add"]], add_type)}), sidecar)
    reference = {"path": sidecar.name, "sizeInBytes": sidecar.stat().st_size, "modificationTime": 0}
    actions = [{"checkpointMetadata": {"version": 0}}, protocol, metadata, {"sidecar": reference}]
    commit.with_name(f"{0:020d}.checkpoint.{uuid.UUID(int=2)}.json").write_text("\n".join(map(json.dumps, actions)))
    commit.write_text(json.dumps({"commitInfo": {}}))
    assert [file.path for file in find_local_files([root])] == [str(root / "part-0.parquet")]


def test_only_the_last_checkpoint_and_later_commits_are_fetched_and_only_once(tmp_path, monkeypatch):
    for version in range(5):
        write_deltalake(tmp_path, pa.table({"x": [float(version)]}), mode="append")
        if version in (1, 3):
            DeltaTable(tmp_path).create_checkpoint()
    fetched_paths, get_files = [], LOCAL_STORAGE.get_files
    monkeypatch.setattr(
        LOCAL_STORAGE,
        "get_files",
        lambda paths, scratch_directory: fetched_paths.extend(paths) or get_files(paths, scratch_directory),
    )
    assert len(find_local_files([tmp_path])) == len(find_local_files([tmp_path])) == 5
    assert [path.rpartition("0" * 19)[2] for path in fetched_paths] == ["3.checkpoint.parquet", "3.json", "4.json"]
    write_deltalake(tmp_path, pa.table({"x": [5.0]}), mode="overwrite")
    assert len(find_local_files([tmp_path])) == 1


def test_incomplete_multipart_checkpoint_is_not_used():
    commits = [f"{version:020d}.json" for version in range(3)]
    parts = [f"{2:020d}.checkpoint.{part:010d}.{2:010d}.parquet" for part in (1, 2)]
    assert select_log_files([*commits, parts[0]]) == commits
    assert select_log_files([*commits, *parts]) == [*parts, commits[2]]
