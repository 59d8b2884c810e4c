"""Benchmark of memory and duration by row count, and of one pass against a matrix multiplication of the same size."""

import sys
from collections.abc import Iterator

import numpy as np

from benchmarks.measure import fit_mrkmeans, load_fitted_model, print_table, run_sections, time_call
from benchmarks.workloads import Workload, create_blob_generator
from mrkmeans.core.data.sampling import Sample
from mrkmeans.core.data.table_statistics import StatisticsSpec
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.kernels.exact_sums import BinnedAccumulator
from mrkmeans.core.kernels.parallel import use_thread_pool
from mrkmeans.core.methods.means import KMeansMethod
from mrkmeans.drivers.executors.memory import MemoryExecutor


def benchmark_scaling() -> None:
    def measure_rows() -> Iterator[list[object]]:
        cases = [(n, 16, 64, 64, []) for n in (5_000_000, 50_000_000)]
        cases += [(10_000_000, 4, 20, 20, ["--method", "medoids"]), (5_000_000, 32, 200, "auto", [])]
        for n, d, blob_count, k, options in cases:
            path = Workload(
                f"{blob_count} blobs", n, d, blob_count, "npy", create_blob_generator(blob_count, 10, 31)
            ).path
            run = fit_mrkmeans(path, k, 0, *options, recompute_sse=False)
            cluster_count = len(load_fitted_model()["sizes"])
            title = " ".join([f"{n:,} × {d}, {blob_count} blobs, -k {k}", *options])
            yield [title, run.seconds, run.peak_mb, int(run.passes), cluster_count]
            path.unlink()

    print_table(
        "Large inputs (.npy, float64)", ["Input", "Seconds", "Private MB", "Rounds", "Clusters"], measure_rows()
    )


def benchmark_billion_rows() -> None:
    """Fit 10⁹ rows. This requires 20 GB of disk space."""

    def measure_row(title: str, blob_count: int, center_bound: float, *options: str) -> list[object]:
        path = Workload(
            title, 10**9, 4, 16, "npy", create_blob_generator(blob_count, center_bound, 32, np.float32)
        ).path
        try:
            run = fit_mrkmeans(path, 16, 0, "--labels", "none", *options, recompute_sse=False)
        finally:
            path.unlink()
        print(run.output, file=sys.stderr)
        return [title, " ".join(options), run.seconds, run.peak_mb, int(run.passes), load_fitted_model()["converged"]]

    cases = ("16 separated blobs", 16, 40), ("24 overlapping blobs", 24, 4, "--max-time", "4m")
    header = ["Table", "Options", "Seconds", "Private MB", "Rounds", "Fixed point"]
    print_table("10⁹ × 4 float32, k=16, --labels none", header, (measure_row(*case) for case in cases))


def benchmark_one_pass() -> None:
    def measure_row(d: int, k: int) -> list[object]:
        rng = np.random.default_rng(0)
        points = rng.standard_normal((2**34 // (d * k), d), np.float32)
        centers = points[:k].astype(np.float64) / 2
        executor = MemoryExecutor(points, None, ("",) * d, "error", StatisticsSpec(), lambda _: Encoding())
        state, sample = (
            KMeansMethod(centers, BinnedAccumulator.from_points(points, None)),
            Sample.from_all_rows(executor._raw_rows, 0),
        )
        float32_centers, chunk_row_count = centers.astype(np.float32).T.copy(), 2**19 // k
        chunks = np.split(points, range(chunk_row_count, len(points), chunk_row_count))
        with use_thread_pool(1):
            product_seconds = time_call(lambda: all((chunk @ float32_centers).size for chunk in chunks), 3)[0]
            one_thread_seconds = time_call(lambda: executor.run_round(state, sample), 3)[0]
        with use_thread_pool(2):
            two_thread_seconds = time_call(lambda: executor.run_round(state, sample), 3)[0]
        return [
            f"{len(points):,} × {d}, k={k}",
            product_seconds,
            one_thread_seconds,
            one_thread_seconds / product_seconds,
            one_thread_seconds / two_thread_seconds,
        ]

    header = ["float32 rows", "Product only, s", "One pass, s", "Pass ÷ product", "Speed-up on two cores"]
    print_table("One pass, on one core", header, (measure_row(d, k) for d, k in ((128, 256), (128, 1024), (768, 256))))


if __name__ == "__main__":
    run_sections(benchmark_scaling, benchmark_billion_rows, benchmark_one_pass)
