"""Write a large table of Gaussian blobs in chunks.

    python data/generate.py big.parquet --rows 50_000_000 --columns 16 --blobs 64

The file extension selects the format: .csv, .parquet or .npy.
"""

import argparse
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

# The number of values per chunk (32 MB), so that memory use is independent of the row count.
CHUNK_VALUES = 2**22


def generate_blobs(
    row_count: int, column_count: int, blob_count: int, center_bound: float, seed: int = 0
) -> Iterator[np.ndarray]:
    """Yield chunks of rows from `blob_count` unit Gaussians, whose centers are uniform within ±`center_bound`."""
    rng = np.random.default_rng(seed)
    centers = rng.uniform(-center_bound, center_bound, (blob_count, column_count))
    rows_per_chunk = max(CHUNK_VALUES // column_count, 1)
    for start in range(0, row_count, rows_per_chunk):
        chunk_row_count = min(rows_per_chunk, row_count - start)
        yield centers[rng.integers(blob_count, size=chunk_row_count)] + rng.standard_normal(
            (chunk_row_count, column_count)
        )


def write_table(path: Path, chunks: Iterable[np.ndarray], row_count: int) -> None:
    """Write `chunks` to `path`. CSV values are rounded to six decimals, as in typical exports."""
    chunks = iter(chunks)
    first_chunk = next(chunks)
    chunks = itertools.chain([first_chunk], chunks)
    if path.suffix == ".npy":
        with open(path, "wb") as file:
            header = {
                "descr": first_chunk.dtype.str,
                "fortran_order": False,
                "shape": (row_count, first_chunk.shape[1]),
            }
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(np.ascontiguousarray(chunk).data for chunk in chunks)
        return
    schema = pa.schema([(f"x{j}", pa.from_numpy_dtype(first_chunk.dtype)) for j in range(first_chunk.shape[1])])
    is_csv = path.suffix == ".csv"
    with (pyarrow.csv.CSVWriter if is_csv else pyarrow.parquet.ParquetWriter)(path, schema) as writer:
        for chunk in chunks:
            writer.write_table(pa.table(list((chunk.round(6) if is_csv else chunk).T), schema=schema))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=16)
    parser.add_argument("--blobs", type=int, default=64)
    parser.add_argument(
        "--box",
        type=float,
        default=10,
        help="bound on the centers' coordinates; smaller values increase overlap (default: 10)",
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.path.suffix not in (".csv", ".parquet", ".npy") or arguments.path.exists():
        parser.error(f"path must be a new file with the extension .csv, .parquet or .npy, not '{arguments.path}'")
    if min(arguments.rows, arguments.columns, arguments.blobs) < 1:
        parser.error(
            "--rows, --columns and --blobs must be at least 1, "
            f"not {arguments.rows}, {arguments.columns} and {arguments.blobs}"
        )
    write_table(
        arguments.path,
        generate_blobs(arguments.rows, arguments.columns, arguments.blobs, arguments.box, arguments.seed),
        arguments.rows,
    )


if __name__ == "__main__":
    main()
