"""Benchmark of the ORC, Avro and Parquet readers against their underlying libraries, in single-threaded CPU time.

python -m benchmarks.formats [ROWS]
"""

import collections
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import orc

from mrkmeans.formats.readers.inference import infer_schema
from mrkmeans.formats.readers.splits import plan_input_splits, read_input_split
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.local import find_local_files

COLUMN_COUNT = 16
REPEAT_COUNT = 3
AVRO_ROW_DIVISOR = 10  # Avro is decoded row by row, so its row count is divided by this


def consume_iterable(items: Iterable[Any]) -> None:
    collections.deque(items, maxlen=0)


def read_with_mrkmeans(path: Path) -> None:
    """Infer the schema, and parse and validate all rows, including the passthrough column."""
    schema = infer_schema(find_local_files([path]), ReadOptions())
    for parse in read_input_split(schema, plan_input_splits(schema, 0)[0]):
        assert parse().parse_error is None


def read_with_fastavro(path: Path) -> None:
    with open(path, "rb") as file:
        consume_iterable(fastavro.reader(file))


def write_avro(table: pa.Table, path: Path) -> None:
    fields = [{"name": field.name, "type": str(field.type)} for field in table.schema]
    with open(path, "wb") as file:
        rows = table[: len(table) // AVRO_ROW_DIVISOR].to_pylist()
        fastavro.writer(file, {"type": "record", "name": "row", "fields": fields}, rows, codec="deflate")


def write_vectors(table: pa.Table, path: Path) -> None:
    values = pa.FixedSizeListArray.from_arrays(np.column_stack(table.columns[1:]).ravel(), COLUMN_COUNT)
    struct_fields = {
        "type": np.ones(len(table), np.int8),
        "size": pa.nulls(len(table), pa.int32()),
        "indices": pa.nulls(len(table), pa.list_(pa.int32())),
        "values": values.cast(pa.list_(pa.float64())),
    }
    pq.write_table(pa.table({"name": table["name"], "features": pa.table(struct_fields).to_struct_array()}), path)


# By format: the function that writes the input file, and the underlying library's read function.
FORMATS: dict[str, tuple[Callable[[pa.Table, Path], None], Callable[[Path], Any]]] = {
    "ORC, zlib": (lambda table, path: orc.write_table(table, path, compression="zlib"), orc.read_table),
    "ORC, zstd": (lambda table, path: orc.write_table(table, path, compression="zstd"), orc.read_table),
    "Avro, deflate": (write_avro, read_with_fastavro),
    "Spark's vectors in Parquet": (write_vectors, lambda path: pq.ParquetFile(path).read()),
}


def measure_cpu_seconds(read: Callable[[Path], Any], path: Path) -> float:
    durations = []
    for _ in range(REPEAT_COUNT):
        start = time.process_time()
        read(path)
        durations.append(time.process_time() - start)
    return min(durations)


def main(row_count: int = 1_000_000) -> None:
    pa.set_cpu_count(1)
    values = np.random.default_rng(0).normal(size=(COLUMN_COUNT, row_count)).round(3)
    table = pa.table(
        {"name": [f"u{row}" for row in range(row_count)], **{f"c{i}": column for i, column in enumerate(values)}}
    )
    print("| Format | Library, s | mrkmeans, s | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for name, (write, read_with_library) in FORMATS.items():
            write(table, path := Path(directory, "table"))
            library_seconds = measure_cpu_seconds(read_with_library, path)
            seconds = measure_cpu_seconds(read_with_mrkmeans, path)
            print(f"| {name} | {library_seconds:.2f} | {seconds:.2f} | {seconds / library_seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
