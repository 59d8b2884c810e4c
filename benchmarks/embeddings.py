"""End-to-end benchmark of thousands of clusters on wide vectors, against e-means, SuperKMeans and faiss."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pyarrow import csv

from benchmarks import measure
from benchmarks.workloads import FASHION_PATCHES, INDEX_VECTORS, TEXT_VECTORS, Workload

# Errors are measured on the same rows for every tool: one in this many, a prime that is unrelated to the input's order.
ERROR_STRIDE = 31
PEERS = {
    "e-means, 1 epoch": ("faiss_e_means", "1"),
    "e-means, 3 epochs": ("faiss_e_means", "3"),
    "SuperKMeans": ("super_kmeans", "training"),
    "faiss": ("faiss_kmeans", "default"),
}
FAST_OPTIONS, PRECISE_OPTIONS = "--probes 4 --tol 0.06", "--probes 7 --tol 0.01"
HEADER = ("Tool", "Seconds", "Error of the centers", "Error of the labels", "MB")
# The recall of the index is measured on this many queries, for this many neighbors and these numbers of probed lists.
QUERY_COUNT, NEIGHBOR_COUNT, LIST_PROBE_COUNTS = 500, 10, (8, 64)


def run_tools(
    workload: Workload, k: int, tools: Sequence[str]
) -> Iterator[tuple[list[object], np.ndarray, np.ndarray]]:
    """Yield a table row, the centers and the labels for each of `tools`: a peer's name, or options of mrkmeans."""
    points = np.load(workload.path, mmap_mode="r")[::ERROR_STRIDE]
    for tool in tools:
        if tool in PEERS:
            run, directory = measure.run_peer(*PEERS[tool], workload.path, k, sse_stride=ERROR_STRIDE), "peer"
            centers, sse = np.load(measure.OUTPUT_DIRECTORY / "peer/centers.npy"), run.sse
        else:
            run, directory = measure.run_mrkmeans("fit", workload.path, "-k", k, *tool.split()), "mrkmeans"
            centers = measure.load_fitted_centers()
            sse, tool = measure.compute_sse(workload.path, centers, ERROR_STRIDE), f"mrkmeans {tool}"
        labels = csv.read_csv(measure.OUTPUT_DIRECTORY / directory / "labels.csv")["cluster"].to_numpy()
        label_sse = np.square(points - centers[labels[::ERROR_STRIDE]]).sum()
        errors = (
            f"{error / len(points):.4g}" if error < len(points) else error / len(points) for error in (sse, label_sse)
        )
        yield [tool, run.seconds, *errors, run.peak_mb], centers, labels


def print_comparison(workload: Workload, k: int, tools: Sequence[str]) -> None:
    title = re.sub(r"k=\d+", f"k={k}", workload.title)
    measure.print_table(title, HEADER, (row for row, _, _ in run_tools(workload, k, tools)))


def benchmark_probes() -> None:
    for workload in TEXT_VECTORS, FASHION_PATCHES:
        for k in 4096, 8192:
            print_comparison(workload, k, [FAST_OPTIONS, PRECISE_OPTIONS, "SuperKMeans", "e-means, 1 epoch"])


def benchmark_fixed_point() -> None:
    for workload in TEXT_VECTORS, FASHION_PATCHES:
        print_comparison(workload, workload.k, ["", "e-means, 3 epochs"])


def benchmark_faiss() -> None:
    print_comparison(FASHION_PATCHES, FASHION_PATCHES.k, [PRECISE_OPTIONS, "faiss"])


def benchmark_index() -> None:
    """Use each result as an IVF index, and measure the fraction of true neighbors in a query's nearest lists."""
    queries, neighbors = find_true_neighbors(INDEX_VECTORS.path)

    def measure_index(row: list[object], centers: np.ndarray, labels: np.ndarray) -> list[object]:
        nearest_lists, sizes = (np.square(centers).sum(axis=1) - 2 * queries @ centers.T).argsort(), np.bincount(labels)
        for probe_count in LIST_PROBE_COUNTS:
            probed_lists = nearest_lists[:, :probe_count]
            recall = (labels[neighbors][:, :, None] == probed_lists[:, None]).any(axis=2).mean()
            row.append(f"{recall:.1%} in {sizes.take(probed_lists, mode='clip').sum(axis=1).mean():,.0f} rows")
        return row

    results = run_tools(INDEX_VECTORS, INDEX_VECTORS.k, ["--probes 8 --tol 0.02", "SuperKMeans"])
    header = [*HEADER, *(f"Recall, {probe_count} lists" for probe_count in LIST_PROBE_COUNTS)]
    measure.print_table(INDEX_VECTORS.title, header, (measure_index(*result) for result in results))


def find_true_neighbors(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return random rows as queries, and the indices of their nearest other rows."""
    import faiss

    points = np.load(path, mmap_mode="r")
    queries = points[np.random.default_rng(0).choice(len(points), QUERY_COUNT, replace=False)]
    return queries, faiss.knn(queries, points, NEIGHBOR_COUNT + 1)[1][:, 1:]


if __name__ == "__main__":
    measure.run_sections(benchmark_probes, benchmark_fixed_point, benchmark_faiss, benchmark_index)
