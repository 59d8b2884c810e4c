"""Run Spark MLlib's KMeans in local mode with default parameters. Labels are written to OUTPUT_DIRECTORY/labels/."""

import os
import tempfile
import time
from itertools import accumulate
from pathlib import Path

from harness import CORE_COUNT, parse_arguments, read_points, write_result
from pyspark.ml.clustering import KMeans
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import DataFrame, SparkSession, functions
from pyspark.sql.types import DoubleType, StructField, StructType

# monotonically_increasing_id() stores the position within the partition in this many low bits, and the partition
# index in the high bits.
POSITION_BITS = 33


def start_spark(temporary_directory: Path) -> SparkSession:
    """Start Spark on the loopback interface, with half the machine's memory."""
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    memory_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**21
    return (
        SparkSession.builder.master(f"local[{CORE_COUNT}]")
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.driver.bindAddress", "127.0.0.1")
        .config("spark.driver.memory", f"{memory_mb}m")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.local.dir", str(temporary_directory))
        .config("spark.sql.shuffle.partitions", CORE_COUNT)
        .getOrCreate()
    )


def read_columns(spark: SparkSession, path: Path, temporary_directory: Path) -> DataFrame:
    """Read the input with Spark's own readers, one column per dimension."""
    if path.suffix == ".csv":
        with path.open() as file:
            file.readline()
            d = file.readline().count(",") + 1
        # An explicit schema avoids a schema inference pass.
        schema = StructType([StructField(f"x{i}", DoubleType()) for i in range(d)])
        return spark.read.csv(str(path), schema, header=True)

    if path.suffix == ".npy":
        # Spark cannot read .npy, and uncompressed Parquet is its fastest input format.
        import pyarrow as pa
        from pyarrow import parquet

        table = pa.table({f"x{i}": column for i, column in enumerate(read_points(path).T)})
        path = temporary_directory / "points.parquet"
        rows_per_group = min(2**17, -(-len(table) // CORE_COUNT))
        parquet.write_table(table, path, rows_per_group, compression="none", use_dictionary=False)

    frame = spark.read.parquet(str(path))
    return frame.toDF(*(f"x{i}" for i in range(len(frame.columns))))


def cache_vectors(frame: DataFrame) -> DataFrame:
    """Return (row, features) with the vectors cached. Counting the rows per partition also populates the cache."""
    vectors = VectorAssembler(inputCols=frame.columns, outputCol="features").transform(frame)
    vectors = vectors.select(functions.monotonically_increasing_id().alias("id"), "features").cache()

    partition = functions.shiftright("id", POSITION_BITS).cast("int")
    row_counts = dict(vectors.groupBy(partition).count().collect())
    partition_offsets = accumulate((row_counts.get(i, 0) for i in range(max(row_counts))), initial=0)
    first_row_index = functions.array(*(functions.lit(start) for start in partition_offsets))[partition]
    position = functions.col("id").bitwiseAND(2**POSITION_BITS - 1)
    return vectors.select((first_row_index + position).alias("row"), "features")


def main() -> None:
    arguments = parse_arguments(__doc__)
    with tempfile.TemporaryDirectory() as temporary_directory, start_spark(Path(temporary_directory)) as spark:
        vectors = cache_vectors(read_columns(spark, arguments.input, Path(temporary_directory)))

        start = time.perf_counter()
        model = KMeans(k=arguments.k, seed=arguments.seed, predictionCol="cluster").fit(vectors)
        fit_seconds = time.perf_counter() - start

        labels = model.transform(vectors).select("row", "cluster")
        labels.write.csv(str(arguments.output_directory / "labels"), mode="overwrite", header=True)
        write_result(arguments.output_directory, model.clusterCenters(), fit_seconds, model.summary.numIter)


if __name__ == "__main__":
    main()
