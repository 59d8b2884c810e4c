"""Reproduce the three experiments of Bao and Huang (2017) with this project's reconstruction of their rule."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import fit_mrkmeans, load_fitted_model, print_table, time_call
from mrkmeans import KMeans

PLOT_PATH = Path("out/paper.png")


def load_bundled_datasets() -> dict[str, np.ndarray]:
    iris, wine = (np.genfromtxt(f"data/{name}.csv", delimiter=",", skip_header=1)[:, :-1] for name in ("iris", "wine"))
    return {"Iris": iris, "Wine, scaled": (wine - wine.mean(axis=0)) / wine.std(axis=0)}


def generate_blob_grid(k: int, rows_per_blob: int, d: int = 2) -> np.ndarray:
    """Return `k` unit Gaussians on a grid with a spacing of about 8."""
    rng, side = np.random.default_rng(k), int(np.ceil(k ** (1 / d)))
    centers = 8.0 * (np.arange(k)[:, None] // side ** np.arange(d) % side) + rng.uniform(-1, 1, (k, d))
    return rng.permutation(rng.normal(centers.repeat(rows_per_blob, axis=0)))


def select_edge_rows(points: np.ndarray, k0: int) -> np.ndarray:
    """Return the `k0` rows nearest to the row with the smallest first coordinate."""
    return points[np.argsort(np.square(points - points[points[:, 0].argmin()]).sum(axis=1))[:k0]]


def create_baseline(points: np.ndarray, k: int) -> KMeans:
    """Return a bisecting estimator with λ and γ derived from the true clusters, which a user would not know."""
    reference = KMeans(k).fit(points)
    distances = reference.transform(points).min(axis=1)
    max_mean_distance = max(distances[reference.labels_ == cluster].mean() for cluster in range(k))
    center_distances = np.sort(reference.transform(reference.cluster_centers_), axis=1)[:, 1]
    return KMeans(method="bisecting", split_above=1.1 * max_mean_distance, merge_below=0.7 * center_distances.min())


def measure_fit(model: KMeans, points: np.ndarray) -> list[float]:
    seconds = time_call(lambda: model.fit(points), 3)[0]
    return [model.n_clusters_, model.tree_.split_count, model.tree_.merge_count, model.n_iter_, 1000 * seconds]


def measure_initializations() -> Iterator[list[object]]:
    points = generate_blob_grid(12, 100)
    for k0 in 1, 3, 6, 9, 12, 24, 120, 600, len(points):
        yield [k0, "default seeding", *measure_fit(KMeans("auto", k0=k0), points)]
        if 1 < k0 < len(points):
            yield [k0, "at one edge", *measure_fit(KMeans("auto", init=select_edge_rows(points, k0)), points)]


def main() -> None:
    import matplotlib.pyplot as plt

    measurement_names = ["k found", "Splits", "Merges", "Rounds", "ms"]
    print_table(
        "1. Initialization: 12 clusters of 100 rows",
        ["K0", "Initial centers", *measurement_names],
        measure_initializations(),
    )
    scaling_results = [
        [k, *measure_fit(KMeans("auto", k0=k), generate_blob_grid(k, 300))] for k in (5, 10, 20, 40, 80, 160)
    ]
    print_table("2. Scaling with k: 300 rows per cluster, K0 = k", ["True k", *measurement_names], scaling_results)

    def compare_in_memory(name: str, points: np.ndarray, k: int) -> list[object]:
        auto_result, baseline_result = (
            measure_fit(KMeans("auto"), points),
            measure_fit(create_baseline(points, k), points),
        )
        return [
            name,
            k,
            auto_result[0],
            baseline_result[0],
            f"{auto_result[3]} / {baseline_result[3]}",
            auto_result[4],
            baseline_result[4],
            f"{auto_result[4] / baseline_result[4]:.0%}",
        ]

    datasets = [*((name, points, 3) for name, points in load_bundled_datasets().items())]
    datasets.append(("1,000,000 × 3", generate_blob_grid(50, 20_000, 3), 50))
    header = ["Data", "True k", "Ours", "Baseline", "Rounds", "Ours, ms", "Baseline, ms", "Time ÷ baseline's"]

    def compare_through_jobs(row_count: int, d: int, k: int) -> list[object]:
        points, path = generate_blob_grid(k, row_count // k, d), PLOT_PATH.with_name("paper.npy")
        np.save(path, points)
        baseline_estimator = create_baseline(points[:200_000], k)
        bisecting_flags = [
            "--method",
            "bisecting",
            "--lambda",
            baseline_estimator.split_above,
            "--gamma",
            baseline_estimator.merge_below,
        ]
        runs = [
            (fit_mrkmeans(path, "auto", 0, *options, recompute_sse=False), len(load_fitted_model()["sizes"]))
            for options in ([], bisecting_flags)
        ]
        path.unlink()
        (auto_run, auto_k), (baseline_run, baseline_k) = runs
        rounds = f"{auto_run.passes} / {baseline_run.passes}"
        return [
            f"{row_count:,} × {d}, command line",
            k,
            auto_k,
            baseline_k,
            rounds,
            *(1000 * run.seconds for run in (auto_run, baseline_run)),
            f"{auto_run.seconds / baseline_run.seconds:.0%}",
        ]

    PLOT_PATH.parent.mkdir(exist_ok=True)
    large_input_results = (compare_through_jobs(*case) for case in ((5_000_000, 32, 200), (20_000_000, 4, 50)))
    print_table(
        "3. Against the baseline",
        header,
        itertools.chain((compare_in_memory(*dataset) for dataset in datasets), large_input_results),
    )

    cluster_counts, _, split_counts, merge_counts, _, durations_ms = zip(*scaling_results)
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.plot(cluster_counts, durations_ms, "o-")
    left.set(xlabel="clusters", ylabel="milliseconds", ylim=0)
    right.plot(cluster_counts, split_counts, "o-", cluster_counts, merge_counts, "x--")
    right.set(xlabel="clusters", ylabel="count")
    right.legend(["splits", "merges"])
    figure.savefig(PLOT_PATH, dpi=100)
    print(f"\nPlot: {PLOT_PATH}")


if __name__ == "__main__":
    main()
