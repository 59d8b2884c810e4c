"""Benchmark of DBSCAN and mean shift against scikit-learn, and of `--init density`.

The section `public_datasets` requires $DATASETS.
"""

import json
import math
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN, MeanShift
from sklearn.metrics import adjusted_rand_score

from benchmarks.measure import (
    OUTPUT_DIRECTORY,
    Measurement,
    load_fitted_model,
    print_table,
    run_mrkmeans,
    run_process,
    run_sections,
    time_call,
)
from benchmarks.quality import list_dataset_names, load_labeled_dataset, matches_all_centers
from benchmarks.workloads import Workload, create_blob_generator, create_uniform_generator
from mrkmeans import KMeans

CHUNK_ROW_COUNT = 1_000_000
RUNNERS = ("inline", "local")


def generate_spirals(row_count: int, d: int) -> Iterable[np.ndarray]:
    """Yield three spiral arms with 5% uniform noise."""
    rng = np.random.default_rng(71)
    for start in range(0, row_count, CHUNK_ROW_COUNT):
        n = min(CHUNK_ROW_COUNT, row_count - start)
        radii = 10 * np.sqrt(rng.uniform(0.02, 1, n))
        angles = radii + rng.integers(3, size=n) * 2 * np.pi / 3
        points = radii[:, None] * np.column_stack((np.cos(angles), np.sin(angles))) + rng.normal(0, 0.15, (n, 2))
        yield np.where(rng.random((n, 1)) < 0.05, rng.uniform(-11, 11, (n, 2)), points)


def generate_dense_region(row_count: int, d: int) -> Iterable[np.ndarray]:
    """Yield the spirals, with 45% of the rows within 0.001 of the origin, and 45% duplicates of ten points."""
    rng = np.random.default_rng(72)
    for points in generate_spirals(row_count, d):
        selector = rng.random((len(points), 1))
        dense_points, duplicates = (
            rng.uniform(-5e-4, 5e-4, points.shape),
            rng.integers(1, 11, (len(points), 1)) * [1.0, 0],
        )
        yield np.where(selector < 0.45, dense_points, np.where(selector < 0.9, duplicates, points))


def build_dbscan_flags(eps: float, min_rows: int) -> list[object]:
    return ["--method", "dbscan", "--eps", eps, "--min-rows", min_rows]


def run_scikit_learn(path: Path, name: str, **parameters: object) -> tuple[Measurement, np.ndarray, np.ndarray]:
    """Run scikit-learn's estimator `name`, and return its measurement, core row indices or modes, and labels."""
    script = Path(__file__).with_name("peers") / "scikit_density.py"
    run = run_process([sys.executable, script, path, OUTPUT_DIRECTORY / "peer", name, json.dumps(parameters)])
    with np.load(OUTPUT_DIRECTORY / "peer/result.npz") as arrays:
        return run, arrays["cores_or_modes"], arrays["labels"]


def read_mrkmeans_labels() -> np.ndarray:
    return pyarrow.csv.read_csv(OUTPUT_DIRECTORY / "mrkmeans/labels.csv")["cluster"].to_numpy()


def is_same_clustering(
    labels: np.ndarray, core_indices: np.ndarray, reference_labels: np.ndarray, reference_core_indices: np.ndarray
) -> bool:
    """Return whether the core rows, the noise rows and the clusters of the core rows equal the reference's."""
    if not (np.array_equal(core_indices, reference_core_indices) and np.array_equal(labels < 0, reference_labels < 0)):
        return False
    label_pairs = np.unique(labels[core_indices] * len(labels) + reference_labels[core_indices])
    return len(label_pairs) == labels.max() + 1 == reference_labels.max() + 1


def benchmark_dbscan() -> None:
    def measure_row(workload: Workload, eps: float, min_rows: int) -> list[object]:
        run = run_mrkmeans("fit", workload.path, *build_dbscan_flags(eps, min_rows))
        reference, reference_core_indices, reference_labels = run_scikit_learn(
            workload.path, "DBSCAN", eps=eps, min_samples=min_rows
        )
        matches_reference = is_same_clustering(
            read_mrkmeans_labels(),
            pyarrow.parquet.read_table(OUTPUT_DIRECTORY / "mrkmeans/cores")["row"].to_numpy(),
            reference_labels,
            reference_core_indices,
        )
        return [
            f"{workload.row_count:,} × {workload.d}, {workload.name}, eps {eps}, {min_rows} rows",
            f"{reference_labels.max() + 1:,}",
            *(f"{measurement.seconds:.1f} s, {measurement.peak_mb:,.0f} MB" for measurement in (run, reference)),
            f"{reference.seconds / run.seconds:.1f}×",
            f"{run.peak_mb / reference.peak_mb:.0%}",
            "same" if matches_reference else "DIFFERENT",
        ]

    spiral_workload, n = Workload("spirals", 2_000_000, 2, 0, "npy", generate_spirals), 2_000_000
    cases = [
        (spiral_workload, 0.05, 40),
        (spiral_workload, 0.02, 10),
        (Workload("30 blobs", n, 2, 0, "npy", create_blob_generator(30, 40, 73)), 0.06, 10),
        (Workload("uniform", n, 2, 0, "npy", create_uniform_generator(74)), 0.001, 5),
        (Workload("10 blobs", 300_000, 6, 0, "npy", create_blob_generator(10, 10, 75)), 0.9, 10),
        (Workload("10 blobs", 100_000, 32, 0, "npy", create_blob_generator(10, 10, 76)), 5.5, 10),
    ]
    header = ["Table", "Clusters", "mrkmeans", "scikit-learn", "Speed-up", "Memory ÷ scikit-learn", "Clustering"]
    print_table("DBSCAN, whole processes", header, (measure_row(*case) for case in cases))


def benchmark_interfaces() -> None:
    def measure_row(row_count: int, eps: float) -> list[object]:
        path = Workload("spirals", row_count, 2, 0, "npy", generate_spirals).path
        seconds, model = time_call(lambda: KMeans(method="dbscan", eps=eps, min_rows=10).fit(np.load(path)))
        model.save(model_path := OUTPUT_DIRECTORY / "dbscan.json")
        table_row = [
            f"{row_count:,}",
            seconds,
            *(run_mrkmeans("fit", path, *build_dbscan_flags(eps, 10), "-r", runner).seconds for runner in RUNNERS),
        ]
        table_row.append(time_call(lambda: model.predict(np.load(path)))[0])
        return table_row + [run_mrkmeans("predict", model_path, path, "-r", runner).seconds for runner in RUNNERS]

    header = [f"{command}: {interface}" for command in ("fit", "predict") for interface in ("estimator", *RUNNERS)]
    print_table(
        "DBSCAN on spirals, in seconds",
        ["Rows", *header],
        (measure_row(*case) for case in ((2000, 0.6), (2_000_000, 0.02))),
    )


def benchmark_large_inputs() -> None:
    def measure_rows() -> Iterator[list[object]]:
        for name, generate_chunks, eps in (
            ("spirals", generate_spirals, 0.01),
            ("a dense region and duplicates", generate_dense_region, 0.03),
        ):
            path = Workload(name, 50_000_000, 2, 0, "npy", generate_chunks).path
            run = run_mrkmeans("fit", path, *build_dbscan_flags(eps, 40))
            model = load_fitted_model()
            yield [name, run.seconds, run.peak_mb, len(model["cells"]["offsets"]) + 1, len(model["sizes"])]
            path.unlink()

    print_table(
        "DBSCAN on 50,000,000 × 2", ["Table", "Seconds", "Private MB", "Partitions", "Clusters"], measure_rows()
    )


def benchmark_high_dimensions() -> None:
    def measure_row(row_count: int, d: int) -> list[object]:
        path = Workload("one blob", row_count, d, 0, "npy", create_blob_generator(1, 1, 77, np.float32)).path

        def get_rejection_reason() -> str:
            try:
                run_mrkmeans("fit", path, "--method", "dbscan")
            except RuntimeError as error:
                return re.findall(r"mrkmeans: (.*)", str(error))[-1]
            return "the input was not rejected"

        return [f"{row_count:,} × {d}", *time_call(get_rejection_reason)]

    print_table(
        "DBSCAN on many columns",
        ["Table", "Seconds", "Error message"],
        (measure_row(*shape) for shape in ((10**6, 50), (5 * 10**6, 9))),
    )


def benchmark_mean_shift() -> None:
    def measure_row(workload: Workload, bandwidth: float, bin_seeding: bool) -> list[object]:
        run = run_mrkmeans("fit", workload.path, "--method", "mean-shift", "--bandwidth", bandwidth)
        modes = np.array(load_fitted_model()["centers"])
        reference, reference_modes, reference_labels = run_scikit_learn(
            workload.path, "MeanShift", bandwidth=bandwidth, bin_seeding=bin_seeding
        )
        return [
            f"{workload.row_count:,} × {workload.d}, {workload.name}, bandwidth {bandwidth}",
            "one for each bin" if bin_seeding else "every row (its default)",
            run.seconds,
            reference.seconds,
            f"{reference.seconds / run.seconds:.1f}×",
            f"{len(modes)} / {len(reference_modes)}",
            f"{cdist(reference_modes, modes).min(axis=1).max() / bandwidth:.3f}",
            f"{adjusted_rand_score(reference_labels, read_mrkmeans_labels()):.4f}",
        ]

    blobs = Workload("50 blobs", 100_000, 2, 0, "npy", create_blob_generator(50, 100, 78))
    header = [
        "Table",
        "scikit-learn seeds",
        "mrkmeans, s",
        "scikit-learn, s",
        "Speed-up",
        "Modes",
        "Max mode distance ÷ bandwidth",
        "Rand",
    ]
    print_table(
        "Mean shift, whole processes", header, (measure_row(blobs, 2.0, bin_seeding) for bin_seeding in (True, False))
    )


def benchmark_public_datasets() -> None:
    def measure_row(name: str) -> list[object]:
        points, true_centers = load_labeled_dataset(name)
        default_fit, matches, partition_count = KMeans(method="dbscan").fit(points), [], 0
        for eps, min_rows in (default_fit.eps_, default_fit.min_rows_), (default_fit.eps_ / math.pi, 4):
            reference = DBSCAN(eps, min_samples=min_rows).fit(points)
            for rows_per_partition in len(points), len(points) // 200 + 4:
                estimator = KMeans(method="dbscan", eps=eps, min_rows=min_rows, cell_rows=rows_per_partition).fit(
                    points
                )
                matches.append(
                    is_same_clustering(
                        estimator.labels_,
                        estimator.core_sample_indices_,
                        reference.labels_,
                        reference.core_sample_indices_,
                    )
                )
                partition_count = max(partition_count, len(estimator._result.model.density.partitions))
        mean_shift_fit = KMeans(method="mean-shift").fit(points)
        modes = MeanShift(bandwidth=mean_shift_fit.bandwidth_, bin_seeding=True).fit(points).cluster_centers_
        has_true_modes = matches_all_centers(mean_shift_fit.cluster_centers_, true_centers)
        recoveries = [
            matches_all_centers(
                KMeans(len(true_centers), init="density", random_state=seed).fit(points).cluster_centers_, true_centers
            )
            for seed in range(10)
        ]
        return [
            name,
            len(true_centers),
            f"{'same' if all(matches) else 'DIFFERENT'}, in 1 to {partition_count} partitions",
            f"{mean_shift_fit.n_clusters_}{'' if has_true_modes else ', not the true centers'}",
            "same" if matches_all_centers(mean_shift_fit.cluster_centers_, modes) else f"{len(modes)} modes",
            f"{sum(recoveries)} of 10",
        ]

    header = [
        "Dataset",
        "k",
        "DBSCAN vs. scikit-learn",
        "Modes at the default bandwidth",
        "Modes vs. scikit-learn",
        "--init density recovers all centers",
    ]
    print_table("Public datasets", header, map(measure_row, list_dataset_names()))


if __name__ == "__main__":
    run_sections(
        benchmark_dbscan,
        benchmark_interfaces,
        benchmark_large_inputs,
        benchmark_high_dimensions,
        benchmark_mean_shift,
        benchmark_public_datasets,
    )
