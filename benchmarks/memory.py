"""Benchmark of peak private memory of `fit` and `predict` at two row counts: categorical, text and sparse inputs."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from benchmarks.measure import OUTPUT_DIRECTORY, print_table, run_mrkmeans

ROW_COUNTS = (300_000, 3_000_000)
# Memory use depends on the sample and frontier sizes, which by default grow with the row count, so both are fixed.
FIT_OPTIONS = ("-k", 8, "--sample-rows", 20_000, "--frontier-rows", 20_000, "--max-rounds", 2)
RNG = np.random.default_rng(0)


def write_categories(path: Path, row_count: int) -> list[str]:
    """Write ten columns of 100 categories each, and return the input's flags."""
    values = pa.array([f"v{index}" for index in range(100)])
    columns = {f"c{index}": values.take(RNG.integers(100, size=row_count)) for index in range(10)}
    pq.write_table(pa.table(columns), path)
    return ["--categories", ",".join(columns), "--columns", ",".join(columns)]


def write_text(path: Path, row_count: int) -> list[str]:
    """Write documents of 12 terms from a Zipf-distributed vocabulary of 20,000, and return the input's flags."""
    terms = np.array([f"w{index}" for index in range(20_000)], object)
    documents = map(" ".join, terms[RNG.zipf(1.2, (row_count, 12)) % len(terms)])
    pq.write_table(pa.table({"text": list(documents)}), path)
    return ["--text", "text"]


def write_sparse(path: Path, row_count: int) -> list[str]:
    """Write rows with 20 nonzero values in 50,000 columns, and return the input's flags (none)."""
    sparse.save_npz(path, sparse.random_array((row_count, 50_000), density=4e-4, format="csr", rng=0), compressed=False)
    return []


def measure_rows() -> Iterator[list[object]]:
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    writers = {"categories.parquet": write_categories, "text.parquet": write_text, "sparse.npz": write_sparse}
    for name, write_input in writers.items():
        for row_count in ROW_COUNTS:
            options = write_input(path := OUTPUT_DIRECTORY / name, row_count)
            fit = run_mrkmeans("fit", path, *FIT_OPTIONS, *options, output_directory=OUTPUT_DIRECTORY / "model")
            predict = run_mrkmeans("predict", OUTPUT_DIRECTORY / "model", path)
            yield [path.stem, f"{row_count:,}", fit.peak_mb, predict.peak_mb, fit.seconds, predict.seconds]
        path.unlink()


if __name__ == "__main__":
    print_table(
        "Peak private memory", ["Input", "Rows", "fit, MB", "predict, MB", "fit, s", "predict, s"], measure_rows()
    )
