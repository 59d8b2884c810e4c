"""Delta, Iceberg, Hudi and Hive ACID tables, and the expected result of each input pattern on every storage."""

import pyarrow as pa
import pytest

from mrkmeans.errors import UserError

DAYS = [str(day) for day in range(9)] + ["a b/%"]  # more partitions than are listed individually
UNSUPPORTED_TABLE_FILES = {
    "Iceberg": ["ice/metadata/v1.metadata.json", "ice/data/day=1/a.parquet"],
    "Hudi": ["hudi/.hoodie/hoodie.properties", "hudi/data/day=1/a.parquet"],
    "Hive ACID": ["acid/data/day=1/delta_0000002_0000002_0000/bucket_00000"],
}


def write_tables(directory):
    from deltalake import write_deltalake

    for x in (-1.0, 1.0):
        table = pa.table({"x": [x] * len(DAYS), "day": DAYS})
        write_deltalake(directory / "lake/env=prod", table, partition_by=["day"], mode="overwrite")
    for name in [*(name for names in UNSUPPORTED_TABLE_FILES.values() for name in names), "plain/metadata/a.parquet"]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("1\n")


def check_tables(storage, root):
    """Check that only the Delta table's active files are found and other formats are rejected under `root`."""
    import pyarrow.parquet as pq

    for pattern, days in {"lake": DAYS, "lake/env=prod/day=1": ["1"], "lake/*/*/*.parquet": DAYS}.items():
        files = storage.find_files([f"{root}/{pattern}"])
        assert sorted(dict(file.partition)["day"] for file in files) == days
        with storage.open(files[0]) as stream:
            assert pq.read_table(stream)["x"].to_pylist() == [1]
    for table_format, names in UNSUPPORTED_TABLE_FILES.items():
        with pytest.raises(UserError, match=f"{table_format} table"):
            storage.find_files([f"{root}/{names[0].partition('/')[0]}/data/day=1"])
    assert len(storage.find_files([f"{root}/plain"])) == 1
