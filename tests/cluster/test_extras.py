import datetime

import fastavro
import pytest

pytestmark = [pytest.mark.hadoop, pytest.mark.full]


def test_optional_libraries_are_shipped_for_avro_and_orc(cluster, run_cli, make_blobs, tmp_path):
    import pyorc

    table, max_timestamp = tmp_path / "table", datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC)
    table.mkdir()
    points = make_blobs(4000, d=2).tolist()
    schema = {"type": "record", "name": "row", "fields": [{"name": name, "type": "double"} for name in "xy"]}
    with open(table / "000000_0", "wb") as file:
        fastavro.writer(file, schema, ({"x": x, "y": y} for x, y in points[:3000]), sync_interval=1000)
    with open(table / "000001_0", "wb") as file, pyorc.Writer(file, "struct<x:double,y:double,to:timestamp>") as writer:
        writer.writerows((x, y, max_timestamp) for x, y in points[3000:])
    inline_directory = run_cli("fit", table, "-k", 3).directory
    expected = (inline_directory / "labels.csv").read_text()
    cluster.run_command("predict", inline_directory, table, "-o", "hdfs:///extras", *cluster.options, "--splits", 2)
    assert cluster.read_labels("/extras") == expected
    assert "9999-12-31" in expected
