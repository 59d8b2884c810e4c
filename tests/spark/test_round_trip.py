"""Spark writes a table, mrkmeans clusters it, and Spark joins the labels with the statements in docs/outputs.md."""

import datetime
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrkmeans import export_model
from mrkmeans.drivers.output_directory import PartFiles
from mrkmeans.drivers.session import RunContext
from tests import export_cases

pytestmark = pytest.mark.spark

OUTPUTS_PAGE = (Path(__file__).parents[2] / "docs/outputs.md").read_text()
READ_PARQUET_STATEMENT, READ_CSV_STATEMENT = re.findall(r"```python\n(.*?)```", OUTPUTS_PAGE, re.S)
PARQUET_TABLE_DDL, TEXT_TABLE_DDL = re.findall(r"```sql\n(.*?)```", OUTPUTS_PAGE, re.S)
ROW_COUNT = 80
NOTES = ["plain", "Doe, J", 'say "hi", twice', "C:\\temp\\", "two\nlines", '\\"', "é"]


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    directory = tmp_path_factory.mktemp("spark")
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraJavaOptions": f"-Dderby.system.home={directory} -XX:TieredStopAtLevel=1",
        "spark.local.dir": str(directory),
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.warehouse.dir": str(directory / "warehouse"),
        "spark.hadoop.hive.exec.dynamic.partition.mode": "nonstrict",
        "spark.hadoop.hive.exec.scratchdir": str(directory / "hive"),
        # Read Hive tables of Parquet files with Hive's reader instead of Spark's.
        "spark.sql.hive.convertMetastoreParquet": "false",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        with SparkSession.builder.master("local[1]").config(map=settings).enableHiveSupport().getOrCreate() as session:
            session.conf.set("spark.sql.session.timeZone", "UTC")
            yield session


@pytest.fixture(scope="module")
def events(spark):
    """Two clusters, given by `id` % 2. Each id occurs on both days, and id 7 has a null vector on 2024-01-01."""
    from pyspark.ml.functions import array_to_vector

    notes = ", ".join(f"decode(X'{note.encode().hex()}', 'utf-8')" for note in NOTES)
    table = spark.sql(f"""
        SELECT id DIV 2 AS id,
            timestamp_micros(IF(id = 0, 253402300799999999, 1700000000000001 + id)) AS seen,
            array({notes})[CAST(id % {len(NOTES)} AS INT)] AS note,
            array(id DIV 2 % 2 * 10 + id / 128, id % 7 / 8, 0D) AS numbers,
            date_add(DATE'2024-01-01', CAST(id % 2 AS INT)) AS dt
        FROM range({ROW_COUNT})""")
    table = table.withColumn("features", array_to_vector("numbers"))
    null_template = "IF(id = 7 AND dt = '2024-01-01', NULL, {0}) AS {0}"
    return table.selectExpr(
        "id", "seen", "note", null_template.format("numbers"), null_template.format("features"), "dt"
    ).cache()


@pytest.fixture(scope="module")
def tables(spark, events, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    for table_format in "parquet", "orc":
        events.drop("numbers").write.partitionBy("dt").format(table_format).save(str(directory / table_format))
    # Hive text has no vector type, and cannot hold a line break.
    text_table = events.selectExpr("id", "seen", "replace(note, '\\n', ' ') AS note", "numbers", "dt")
    text_table.write.partitionBy("dt").format("hive").option("fileFormat", "textfile").saveAsTable(
        "events", path=str(directory / "hive")
    )
    return directory


@pytest.fixture
def fit_table(run_cli, tables, monkeypatch):
    """A function that clusters a table and returns its `labels/` directory, laid out as after a run on HDFS."""

    def publish_parts(run, _, labeling):
        run.checkpoints.invalidate_stage(labeling.stage_name)
        run.output_directory.publish_files({}, PartFiles(labeling.directory))

    monkeypatch.setattr(RunContext, "publish_results", publish_parts)

    def fit_table(table_format, *options):
        names = ["--names", "id,seen,note,numbers"] if table_format == "hive" else []
        result = run_cli("fit", tables / table_format, "-k", 2, "--splits", 4, "--bad-rows", 1, *names, *options)
        assert (result.directory / "labels/_SUCCESS").exists()
        # Several label parts are required to test repeated headers.
        assert table_format != "hive" or len(list(result.directory.glob("labels/labels-*"))) > 1
        return result.directory / "labels"

    return fit_table


def check_join(events, labels, *passthrough_columns):
    """Check that every row has exactly one label, which is correct, and that `passthrough_columns` are unchanged."""
    source_rows = events.selectExpr("id", "dt", *(f"{name} AS source_{name}" for name in passthrough_columns))
    comparisons = [
        f"CAST({name} AS {events.schema[name].dataType.simpleString()}) = source_{name}" for name in passthrough_columns
    ]
    labels = labels.withColumns({"id": labels["id"].cast("bigint"), "dt": labels["dt"].cast("date")})
    rows = (
        source_rows.join(labels, ["id", "dt"], "full")
        .selectExpr("id", "dt", "INT(cluster)", "distance", *comparisons)
        .collect()
    )
    assert len(rows) == len({row[:2] for row in rows}) == ROW_COUNT
    assert all(all(row[4:]) for row in rows)
    assert [tuple(row[:4]) for row in rows if row[3] is None] == [(7, datetime.date(2024, 1, 1), -1, None)]
    assert {(row[0] % 2, row[2]) for row in rows if row[3] is not None} == {(0, 0), (1, 1)}


@pytest.mark.parametrize("table_format", ["parquet", "orc", "hive"])
@pytest.mark.parametrize(
    ("label_format", "statement"),
    [("csv", READ_CSV_STATEMENT), ("parquet", READ_PARQUET_STATEMENT)],
    ids=["csv", "parquet"],
)
def test_every_row_joins_exactly_once(spark, events, fit_table, table_format, label_format, statement):
    labels = eval(statement.format(labels=fit_table(table_format, "--labels", label_format)), {"spark": spark})
    check_join(events, labels, "seen", *(["note"] if table_format != "hive" else []))


def test_unquoted_csv_needs_only_header_option(spark, events, fit_table):
    labels = fit_table("parquet", "--columns", "features", "--keep", "id,dt,seen")
    check_join(events, spark.read.csv(str(labels), header=True), "seen")


def test_hive_tables_read_labels_directory(spark, events, fit_table):
    spark.sql(PARQUET_TABLE_DDL.format(labels=fit_table("parquet", "--labels", "parquet")))
    check_join(events, spark.table("parquet_labels"))
    spark.sql(
        TEXT_TABLE_DDL.format(labels=fit_table("orc", "--no-labels-header", "--columns", "features", "--keep", "id,dt"))
    )
    check_join(events, spark.table("text_labels"))


def test_spark_reads_every_passthrough_type_and_name(spark, run_cli, tmp_path):
    passthrough_columns = {
        "Cluster": pa.array(["a", "b"]).dictionary_encode(),
        "a b,(c)=.": pa.array([2**64 - 1, 0], pa.uint64()),
        "float16": pa.array(np.array([0.5, 1], "f2")),
        "nanos": pa.array([1000, 2000], pa.timestamp("ns")),
        "NANOS": pa.array([[1000], []], pa.list_(pa.timestamp("ns", "UTC"))),
        "time": pa.array([1, 2], pa.time64("us")),
        "duration": pa.array([1, 2], pa.duration("ns")),
        "null": pa.nulls(2),
        "decimal": pa.array([1, 2], pa.decimal256(50, 2)),
    }
    pq.write_table(pa.table({"x": [0.5, 1.5], **passthrough_columns}), tmp_path / "in.parquet")
    result = run_cli("fit", tmp_path / "in.parquet", "-k", 2, "--columns", "x", "--labels", "parquet")
    rows = spark.read.parquet(str(result.directory / "labels.parquet")).collect()
    assert [len(row) for row in rows] == [len(passthrough_columns) + 3] * 2
    assert (rows[0]["input_Cluster"], rows[0]["float16"], rows[0][2]) == ("a", 0.5, 2**64 - 1)


@pytest.mark.parametrize("dialect", ["spark", "hive"])
@pytest.mark.parametrize("case", export_cases.CASES)
def test_exported_sql_gives_the_labels_of_predict(spark, tmp_path, case, dialect):
    model, table, expected = export_cases.fit_and_predict(tmp_path, case)
    export_model(model, tmp_path / "score.sql", format="sql", dialect=dialect, table="customers")
    spark.read.parquet(str(tmp_path / "new.parquet")).createOrReplaceTempView("customers")
    result = spark.sql((tmp_path / "score.sql").read_text())
    assert result.columns == [*table.column_names, "cluster", "distance"]
    export_cases.assert_same_labels(*zip(*result.orderBy("id").select("cluster", "distance").collect()), expected)
