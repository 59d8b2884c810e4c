"""Benchmark of clustering quality on the labeled data sets in the directory $DATASETS.

Each data set is a gzipped CSV file with a header. Its last column is the class label assigned by its authors.
"""

import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import sklearn.cluster
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score, silhouette_score

from benchmarks import real_tables
from benchmarks.measure import print_table, run_sections
from benchmarks.paper import load_bundled_datasets, select_edge_rows
from mrkmeans import KMeans

# The number of seeds per data set, which gives a success rate in steps of 2.5%.
SEED_COUNT = 40
# FasterPAM allocates an n × n distance matrix.
MAX_PAM_ROWS = 10_000


def load_labeled_dataset(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of the data set `name`, and the means of its true classes."""
    values = np.loadtxt(Path(os.environ["DATASETS"], f"{name}.csv.gz"), delimiter=",", skiprows=1, dtype=str)
    points, classes = values[:, :-1].astype(float), values[:, -1]
    return points, np.array([points[classes == label].mean(axis=0) for label in np.unique(classes)])


def list_dataset_names() -> list[str]:
    return sorted(path.name.removesuffix(".csv.gz") for path in Path(os.environ["DATASETS"]).glob("*.csv.gz"))


def matches_all_centers(centers: np.ndarray, true_centers: np.ndarray) -> bool:
    """Return True if Fränti's centroid index is 0: each center is the nearest neighbor of a center in the other set."""
    distances = cdist(centers, true_centers)
    return len(set(distances.argmin(axis=0))) == len(centers) and len(set(distances.argmin(axis=1))) == len(
        true_centers
    )


def add_uniform_noise(points: np.ndarray, seed: int) -> np.ndarray:
    """Return `points` plus 2% noise rows, uniform in their bounding box scaled by 5."""
    low, high, noise_shape = points.min(axis=0), points.max(axis=0), (len(points) // 50, points.shape[1])
    return np.vstack((points, np.random.default_rng(seed).uniform(3 * low - 2 * high, 3 * high - 2 * low, noise_shape)))


def benchmark_seeding() -> None:
    def measure_row(name: str) -> list[str]:
        points, true_centers = load_labeled_dataset(name)
        recoveries_by_estimator = [
            [
                matches_all_centers(
                    estimator_class(len(true_centers), random_state=seed).fit(points).cluster_centers_, true_centers
                )
                for seed in range(SEED_COUNT)
            ]
            for estimator_class in (KMeans, sklearn.cluster.KMeans)
        ]
        return [name, *(f"{np.mean(recoveries):.0%}" for recoveries in recoveries_by_estimator)]

    dataset_names = "s1", "s3", "a1", "a3", "unbalance", "d31", "birch1"
    print_table(
        f"One center in every true cluster, of {SEED_COUNT} seeds",
        ["Set", "mrkmeans", "scikit-learn"],
        map(measure_row, dataset_names),
    )


def benchmark_auto_k() -> None:
    def measure_row(name: str, points: np.ndarray, k: int) -> list[object]:
        initial_counts = 1, max(k // 2, 1), k, 3 * k, min(len(points), 1000)
        initializations = [
            *({"k0": k0} for k0 in initial_counts),
            *({"init": select_edge_rows(points, k0)} for k0 in initial_counts[1:4]),
        ]
        cluster_counts = [KMeans("auto", **options).fit(points).n_clusters_ for options in initializations]
        return [name, k, " ".join(map(str, cluster_counts)), "yes" if set(cluster_counts) == {k} else "no"]

    def measure_rows() -> Iterator[list[object]]:
        for name in list_dataset_names():
            points, true_centers = load_labeled_dataset(name)
            yield measure_row(name, points, len(true_centers))
        for name, points in load_bundled_datasets().items():
            yield measure_row(name, points, 3)

    print_table(
        "-k auto from eight starts", ["Set", "True k", "Found", "Correct for all initializations"], measure_rows()
    )


def benchmark_real_auto_k() -> None:
    def measure_row(name: str) -> list[object]:
        points, classes = real_tables.load_table(name)
        k = classes.max() + 1
        initializations = [{"k0": k0} for k0 in (k, 3 * k, min(len(points), 1000))] + [
            {"init": select_edge_rows(points, 3 * k)}
        ]
        fits = [
            KMeans("auto", **options).fit(points)
            for options in [{"random_state": seed} for seed in range(5)] + initializations
        ]
        cluster_counts = [fit.n_clusters_ for fit in fits]
        labels_per_k = [
            sklearn.cluster.KMeans(candidate, random_state=0).fit_predict(points) for candidate in range(2, 41)
        ]
        sweep_labels = max(
            labels_per_k, key=lambda labels: silhouette_score(points, labels, sample_size=5000, random_state=0)
        )
        scores = [
            adjusted_rand_score(classes, candidate)
            for candidate in (fits[0].labels_, sweep_labels, KMeans(k).fit_predict(points))
        ]
        all_scores.append(scores)
        return [
            name,
            k,
            cluster_counts[0],
            f"{min(cluster_counts)} to {max(cluster_counts)}",
            sweep_labels.max() + 1,
            *(f"{score:.2f}" for score in scores),
        ]

    header = ["Table", "Classes", "Our k", "Over seeds and starts", "Sweep's k", "ARI", "Sweep ARI", "ARI with true k"]
    for title, table_names in ("tuning", real_tables.TUNING), ("held-out", real_tables.HELD_OUT):
        all_scores = []
        print_table(
            f"-k auto on the {title} tables: adjusted Rand index", header, map(measure_row, table_names.split())
        )
        print("| Mean | | | | | {:.3f} | {:.3f} | {:.3f} |".format(*np.mean(all_scores, axis=0)))


def benchmark_generated_auto_k() -> None:
    """Run `-k auto` on generated data, which does not require $DATASETS."""
    rng = np.random.default_rng(51)
    grid = 4.0 * np.indices((3, 3)).reshape(2, -1).T.repeat(50, axis=0)
    distributions = {
        "Gaussian": lambda shape: rng.standard_normal(shape),
        "uniform": lambda shape: rng.random(shape),
        "heavy-tailed": lambda shape: rng.standard_normal(shape) / np.sqrt(rng.chisquare(3, (shape[0], 1)) / 3),
        "elongated": lambda shape: rng.standard_normal(shape) * np.geomspace(10, 1, shape[1]),
        "integer-rounded": lambda shape: (3 * rng.standard_normal(shape)).round(),
    }
    shapes = [(n, d) for d in (1, 2, 100) for n in (100, 3000, 100_000, 10_000_000)]

    def generate_mixture() -> tuple[np.ndarray, int]:
        """Return scaled, rotated blobs of uneven sizes, at least 5 mean standard deviations apart, and their count."""
        k, d = rng.integers(2, 30), rng.choice([2, 3, 5, 10, 30])
        centers = np.zeros((1, d))
        while len(centers) < k:
            center = centers[rng.integers(len(centers))] + rng.standard_normal(d) * 7 / np.sqrt(d)
            centers = np.vstack((centers, center)) if cdist([center], centers).min() > 5 else centers
        transforms = [np.linalg.qr(rng.standard_normal((d, d)))[0] * rng.uniform(0.6, 1.3, (d, 1)) for _ in centers]
        return np.vstack(
            [
                center + rng.standard_normal((rng.integers(60, 400), d)) @ transform
                for center, transform in zip(centers, transforms)
            ]
        ), k

    def find_k(points: np.ndarray) -> int:
        return KMeans("auto").fit(points).n_clusters_

    def find_k_of_one_cluster(generate_rows: object, n: int, d: int) -> int:
        chunks = [generate_rows((min(n, 10**6), d)).astype(np.float32) for _ in range(max(n // 10**6, 1))]  # type: ignore[operator]
        return find_k(np.concatenate(chunks))

    def measure_rows() -> Iterator[list[object]]:
        yield ["3 × 3 grid at 4σ, 50 rows each", sum(find_k(rng.normal(grid)) == 9 for _ in range(50)), 50]
        layouts = {9: np.indices((3, 3)).reshape(2, -1).T, 5: np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])}
        touching_rng = np.random.default_rng(1)
        for (k, centers), gap in itertools.product(layouts.items(), (3, 3.25, 3.5)):
            draws = (touching_rng.normal(gap * centers.repeat(100, axis=0)) for _ in range(20))
            yield [f"{k} clusters at {gap}σ, 100 rows each", sum(find_k(points) == k for points in draws), 20]
        yield [
            "Random uneven mixtures",
            sum(find_k(points) == k for points, k in (generate_mixture() for _ in range(60))),
            60,
        ]
        for name, generate_rows in distributions.items():
            yield [
                f"One {name} cluster",
                sum(find_k_of_one_cluster(generate_rows, n, d) == 1 for n, d in shapes),
                len(shapes),
            ]

    print_table("-k auto on generated data", ["Data", "True k found", "Trials"], measure_rows())


def benchmark_outliers() -> None:
    def measure_row(name: str) -> list[str]:
        points, true_centers = load_labeled_dataset(name)
        n = len(points)
        recoveries, flagged_fractions = [], []
        for seed in range(10):
            model = KMeans(len(true_centers), outliers="auto", random_state=seed).fit(add_uniform_noise(points, seed))
            recoveries.append(matches_all_centers(model.cluster_centers_, true_centers))
            flagged_fractions.append(np.mean(model.labels_[n:] == -1))
        false_positive_rate = np.mean(KMeans(len(true_centers), outliers="auto").fit(points).labels_ == -1)
        return [
            name,
            f"{sum(recoveries)} of 10",
            f"{np.mean(flagged_fractions):.1%}",
            f"{min(flagged_fractions):.1%}",
            f"{false_positive_rate:.2%}",
        ]

    header = ["Set", "Every cluster found", "Noise flagged", "At worst", "Flagged when clean"]
    print_table("--outliers auto with 2% noise", header, map(measure_row, ("s1", "a1", "d31")))


def benchmark_medoids() -> None:
    import kmedoids

    def measure_rows() -> Iterator[list[object]]:
        for name in list_dataset_names():
            points, true_centers = load_labeled_dataset(name)
            if len(points) <= MAX_PAM_ROWS:
                reference_cost = kmedoids.fasterpam(cdist(points, points), len(true_centers), random_state=0).loss
                centers = KMeans(len(true_centers), method="medoids").fit(points).cluster_centers_
                yield [name, f"{cdist(points, centers).min(axis=1).sum() / reference_cost:.4f}"]

    print_table("Medoids: sum of distances ÷ FasterPAM's", ["Set", "Ratio"], measure_rows())


if __name__ == "__main__":
    if not os.environ.get("DATASETS") and sys.argv[1:] != ["generated_auto_k"]:
        sys.exit("Set DATASETS to the directory of labeled data sets: make bench-quality DATASETS=DIRECTORY")
    run_sections(
        benchmark_seeding,
        benchmark_auto_k,
        benchmark_real_auto_k,
        benchmark_generated_auto_k,
        benchmark_outliers,
        benchmark_medoids,
    )
