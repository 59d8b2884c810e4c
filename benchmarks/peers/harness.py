"""Argument parsing, input and output for the peer scripts, which run other k-means implementations.

A peer's measured duration includes its imports, so each library is imported only in the branch that uses it.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

CORE_COUNT = 2
FORMATS = (".csv", ".parquet", ".npy")


@dataclass(frozen=True)
class PeerArguments:
    """The command-line arguments of a peer script."""

    input: Path
    k: int
    seed: int
    output_directory: Path
    variant: str


def parse_arguments(description: str | None, variants: Sequence[str] = ("default",)) -> PeerArguments:
    """Parse INPUT K SEED OUTPUT_DIRECTORY [variant], and create the output directory."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("input", type=Path, help="all-numeric .csv with a header, .parquet or .npy")
    parser.add_argument("k", type=int)
    parser.add_argument("seed", type=int)
    parser.add_argument("output_directory", type=Path, help="directory for the labels, centers.npy and result.json")
    parser.add_argument("variant", nargs="?", choices=variants, default=variants[0])
    arguments = PeerArguments(**vars(parser.parse_args()))
    if arguments.input.suffix not in FORMATS or not arguments.input.is_file():
        parser.error(f"input must be a file ending in {', '.join(FORMATS)}: got '{arguments.input}'")
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    return arguments


def read_points(path: Path, dtype: DTypeLike | None = None) -> np.ndarray:
    """Return the input as a C-ordered (n, d) array. `dtype` defaults to float32 for float32 input, else float64."""
    if path.suffix == ".npy":
        points = np.load(path, mmap_mode="c")
        return np.ascontiguousarray(points, dtype or _choose_float_type([points.dtype]))

    import pyarrow as pa

    pa.set_cpu_count(CORE_COUNT)
    if path.suffix == ".csv":
        from pyarrow import csv

        table = csv.read_csv(path)
    else:
        from pyarrow import parquet

        table = parquet.ParquetFile(path).read()

    stored_dtypes = [field.type.to_pandas_dtype() for field in table.schema]
    points = np.empty(table.shape, dtype or _choose_float_type(stored_dtypes))
    start = 0
    # Batches of about 1 MB, so that the transposition fits in the CPU cache.
    for batch in table.to_batches(max_chunksize=max(1024, 2**17 // table.num_columns)):
        points[start : start + len(batch)] = batch.to_tensor().to_numpy()
        start += len(batch)
    return points


def _choose_float_type(stored_dtypes: Sequence[DTypeLike]) -> DTypeLike:
    return np.float32 if all(dtype == np.float32 for dtype in stored_dtypes) else np.float64


def write_labels(output_directory: Path, labels: np.ndarray) -> None:
    """Write the (n,) labels to labels.csv as (row, cluster). Both indices are zero-based."""
    import pyarrow as pa
    from pyarrow import csv

    # The arrays are built from buffers, because pa.array() imports pandas if it is installed.
    columns = [
        pa.Array.from_buffers(pa.int64(), len(labels), [None, pa.py_buffer(column)])
        for column in (np.arange(len(labels), dtype=np.int64), np.ascontiguousarray(labels, np.int64))
    ]
    with open(output_directory / "labels.csv", "wb") as file:
        file.write(b"row,cluster\n")
        table = pa.Table.from_arrays(columns, ["row", "cluster"])
        csv.write_csv(table, file, csv.WriteOptions(include_header=False, batch_size=2**16))


def write_result(
    output_directory: Path, centers: ArrayLike, fit_seconds: float, passes: float, **extra_fields: float
) -> None:
    """Write the (k, d) centers to centers.npy and the measurements to result.json."""
    np.save(output_directory / "centers.npy", np.asarray(centers, np.float64))
    result = {"fit_seconds": fit_seconds, "passes": passes, **extra_fields}
    (output_directory / "result.json").write_text(json.dumps(result) + "\n")
