"""Benchmark of each feature through the estimator and the command line, and against another library if one exists."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import sklearn.cluster
import sklearn.metrics
from scipy import sparse
from scipy.spatial.distance import cdist

from benchmarks.measure import (
    OUTPUT_DIRECTORY,
    compute_median,
    fit_mrkmeans,
    print_table,
    run_mrkmeans,
    run_peer,
    run_sections,
    time_call,
)
from benchmarks.peers.harness import read_points
from benchmarks.workloads import DATA_DIRECTORY, Workload, create_blob_generator
from mrkmeans import KMeans
from mrkmeans.core.data.table_statistics import StatisticsSpec
from mrkmeans.core.encoders.encoding import Encoding
from mrkmeans.core.kernels.parallel import map_parallel, use_thread_pool
from mrkmeans.drivers.executors.memory import MemoryExecutor
from mrkmeans.drivers.fit import fit_table
from mrkmeans.formats.readers.inference import infer_schema
from mrkmeans.formats.readers.splits import plan_input_splits, read_input_split
from mrkmeans.formats.results.tables import build_labels_table, format_csv_rows
from mrkmeans.options.read import ReadOptions
from mrkmeans.report.analysis import analyze_fit
from mrkmeans.report.pages import RunMetadata, render_fit_page
from mrkmeans.storage.local import find_local_files

K = 12
FEATURES = {
    "fit": (["-k", K], {"n_clusters": K}),
    "-k auto": (["-k", "auto"], {"n_clusters": "auto"}),
    "medoids": (["-k", K, "--method", "medoids"], {"n_clusters": K, "method": "medoids"}),
    "outliers": (["-k", K, "--outliers", "auto"], {"n_clusters": K, "outliers": "auto"}),
    "fuzzy": (["-k", K, "--method", "fuzzy"], {"n_clusters": K, "method": "fuzzy"}),
    "--log, --scale robust": (
        ["-k", K, "--log", "x0,x1", "--scale", "robust"],
        {"n_clusters": K, "log": "x0,x1", "scale": "robust"},
    ),
    "mean shift": (["--method", "mean-shift"], {"method": "mean-shift"}),
    "--init density": (["-k", K, "--init", "density"], {"n_clusters": K, "init": "density"}),
    "cosine": (["-k", K, "--metric", "cosine"], {"n_clusters": K, "metric": "cosine"}),
}
INPUT_TYPE_OPTIONS = {
    "sparse": {"metric": "cosine"},
    "text": {"text": "text"},
    "categories": {"categories": "c"},
    "geo": {},
}


def get_blobs_path(row_count: int, d: int = 8, k: int = K, format: str = "npy") -> Path:
    return Workload(f"{k} blobs", row_count, d, k, format, create_blob_generator(k, 5, 41)).path


def benchmark_interfaces() -> None:
    paths = get_blobs_path(2000), get_blobs_path(1_000_000)

    def measure_durations(command: list[object], call: object) -> Iterator[object]:
        for path in paths:
            points = np.load(path)
            yield time_call(functools.partial(call, points))[0] if call else "-"  # type: ignore[arg-type]
            yield from (run_mrkmeans(*command, path, "-r", runner).seconds for runner in ("inline", "local"))

    def measure_rows() -> Iterator[list[object]]:
        for name, (options, parameters) in FEATURES.items():
            yield [name, *measure_durations(["fit", *options], KMeans(**parameters).fit)]
        yield ["sweep 2..20", *measure_durations(["sweep", "-k", "2..20"], None)]
        model = KMeans(K).fit(paths[0])
        model.save(OUTPUT_DIRECTORY / "model.json")
        yield ["predict", *measure_durations(["predict", OUTPUT_DIRECTORY / "model.json"], model.predict)]
        report_seconds = [_time_report(np.load(path)) for path in paths]
        yield ["of which the report", "-", report_seconds[0], "-", "-", report_seconds[1], "-"]

    header = [f"{size}: {interface}" for size in ("2,000", "1M") for interface in ("estimator", "inline", "local")]
    print_table(f"Seconds for rows × 8 in {K} blobs", ["Feature", *header], measure_rows())


def benchmark_input_types() -> None:
    """Time sparse, text, categorical and geographic inputs."""

    def measure_row(name: str) -> list[object]:
        table_row: list[object] = [name]
        for row_count in 2000, 1_000_000:
            path, parameters = write_typed_input(name, row_count)
            table_row.append(time_call(functools.partial(KMeans(K, **parameters).fit, path))[0])
            table_row += [
                run_mrkmeans("fit", path, "-k", K, *build_flags(parameters), "-r", runner).seconds
                for runner in ("inline", "local")
            ]
        return table_row

    header = [f"{size}: {interface}" for size in ("2,000", "1M") for interface in ("estimator", "inline", "local")]
    print_table(f"Seconds from a file, k={K}", ["Input", *header], map(measure_row, INPUT_TYPE_OPTIONS))


def write_typed_input(name: str, row_count: int) -> tuple[Path, dict[str, str]]:
    """Write an input of type `name` with K clusters, and return its path and estimator parameters."""
    rng = np.random.default_rng(42)
    true_labels, path = rng.integers(K, size=row_count), DATA_DIRECTORY / f"{name}-{row_count}.parquet"
    term_ids = 500 * true_labels[:, None] + rng.zipf(1.5, (row_count, 8)) % 2000
    if name == "sparse":
        matrix = sparse.csr_array((np.ones(term_ids.size), term_ids.ravel() * 100, np.arange(0, term_ids.size + 1, 8)))
        sparse.save_npz(path := path.with_suffix(".npz"), matrix, compressed=False)
        return path, INPUT_TYPE_OPTIONS[name]
    coordinates = rng.uniform(-60, 60, (K, 2))[true_labels] + rng.standard_normal((row_count, 2))
    if name == "text":
        columns = {"text": [" ".join(f"w{term}" for term in row) for row in term_ids.tolist()]}
    elif name == "geo":
        columns = {"lat": coordinates[:, 0], "lon": coordinates[:, 1]}
    else:
        columns = {"a": coordinates[:, 0], "b": coordinates[:, 1], "c": (term_ids[:, 0] // 500).astype(str)}
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    return path, INPUT_TYPE_OPTIONS[name]


def build_flags(parameters: dict[str, str]) -> list[str]:
    return [argument for name, value in parameters.items() for argument in (f"--{name}", value)]


def benchmark_many_clusters() -> None:
    path = Workload("100 blobs", 40_000, 2, 100, "npy", create_blob_generator(100, 60, 43)).path
    commands = (
        "fit -k 1000",
        "fit -k 10000",
        "sweep -k 2..199",
        *(f"fit -k {k} --method fuzzy{tol}" for k, tol in ((200, ""), (1000, " --tol 0.001"))),
    )
    runs = ((command, run_mrkmeans(*command.split(), path)) for command in commands)
    print_table(
        "40,000 × 2", ["Command", "Seconds", "Private MB"], ([name, run.seconds, run.peak_mb] for name, run in runs)
    )


def benchmark_small_inputs() -> None:
    def measure_row(n: int, d: int, k: int, center_bound: float) -> list[object]:
        points = next(iter(create_blob_generator(k, center_bound, n)(n, d)))
        runs = np.array(
            [
                [
                    (seconds, model.inertia_)
                    for seconds, model in (
                        time_call(lambda estimator=estimator: estimator.fit(points)) for estimator in models
                    )
                ]
                for models in (
                    (KMeans(k, random_state=seed), sklearn.cluster.KMeans(k, n_init=10, random_state=seed))
                    for seed in range(9)
                )
            ]
        )
        (mrkmeans_seconds, mrkmeans_sse), (peer_seconds, peer_sse) = np.median(runs, axis=0).tolist()
        return [f"{n:,} × {d}, k={k}", 1000 * mrkmeans_seconds, 1000 * peer_seconds, f"{mrkmeans_sse / peer_sse:.5f}"]

    cases = (
        (150, 4, 3, 2),
        (500, 10, 8, 1.5),
        (2000, 2, 15, 15),
        (5000, 30, 10, 0.7),
        (10_000, 5, 5, 3),
        (10_000, 8, 40, 3),
    )
    header = ["Rows", "mrkmeans, ms", "KMeans(n_init=10), ms", "SSE ÷ theirs"]
    print_table("The estimator on small arrays", header, (measure_row(*case) for case in cases))

    iris_path = DATA_DIRECTORY / "iris.csv"
    iris_path.write_text(
        "".join(line.rpartition(",")[0] + "\n" for line in Path("data/iris.csv").read_text().splitlines())
    )
    runs = (
        compute_median(fit_mrkmeans(iris_path, 3) for _ in range(7)),
        compute_median(run_peer("scikit_kmeans", "default", iris_path, 3) for _ in range(7)),
    )
    print_table("Iris as a whole process", ["mrkmeans, s", "scikit-learn, s"], [[run.seconds for run in runs]])


def benchmark_peers() -> None:
    import kmedoids
    import skfuzzy

    def select_k_by_silhouette(points: np.ndarray, max_k: int) -> int:
        def compute_silhouette(k: int) -> float:
            labels = sklearn.cluster.KMeans(k, random_state=0).fit_predict(points)
            return sklearn.metrics.silhouette_score(points, labels, sample_size=10_000, random_state=0)

        return max(range(2, max_k + 1), key=compute_silhouette)

    def measure_row(title: str, mrkmeans_call: Callable[[], float], peer_call: Callable[[], float]) -> list[object]:
        (mrkmeans_seconds, mrkmeans_result), (peer_seconds, peer_result) = (
            time_call(mrkmeans_call),
            time_call(peer_call),
        )
        return [
            title,
            mrkmeans_seconds,
            peer_seconds,
            f"{peer_seconds / mrkmeans_seconds:.1f}×",
            f"{mrkmeans_result:.7g} / {peer_result:.7g}",
        ]

    def compute_fuzzy_objective(points: np.ndarray, centers: np.ndarray) -> float:
        return float((1 / (1 / cdist(points, centers, "sqeuclidean")).sum(axis=1)).sum())

    def measure_rows() -> Iterator[list[object]]:
        for n in 5000, 1_000_000:
            points = np.load(get_blobs_path(n))
            title = f"-k auto, {n:,} × 8, against a silhouette sweep of 2..{2 * K} (k)"
            yield measure_row(
                title,
                lambda points=points: KMeans("auto").fit(points).n_clusters_,
                lambda points=points: select_k_by_silhouette(points, 2 * K),
            )
        medoid_points = np.load(get_blobs_path(20_000, 8, 20))
        yield measure_row(
            "Medoids, 20,000 × 8, k=20, against FasterPAM (cost)",
            lambda: KMeans(20, method="medoids").fit(medoid_points).transform(medoid_points).min(axis=1).sum(),
            lambda: (
                kmedoids.fasterpam(
                    sklearn.metrics.pairwise_distances(medoid_points.astype(np.float32)), 20, random_state=0
                ).loss
            ),
        )
        yield measure_row(
            f"Fuzzy, 1,000,000 × 8, k={K}, against scikit-fuzzy (objective)",
            lambda: compute_fuzzy_objective(points, KMeans(K, method="fuzzy").fit(points).cluster_centers_),
            lambda: compute_fuzzy_objective(
                points, skfuzzy.cmeans(points.T, K, 2, error=0.005, maxiter=1000, seed=0)[0]
            ),
        )

    print_table(
        "In memory, compared with each feature's peer library",
        ["", "mrkmeans, s", "Peer, s", "Speed-up", "Result, mrkmeans / peer"],
        measure_rows(),
    )


def benchmark_file_io() -> None:
    def read_rows(path: Path) -> None:
        schema = infer_schema(find_local_files([path]), ReadOptions())
        for _ in map_parallel(lambda parse: parse(), read_input_split(schema, plan_input_splits(schema, 0)[0])):
            pass

    def write_labels(labels_path: Path) -> None:
        with open(labels_path, "wb") as file:
            blocks = (labels_table.slice(start, 2**16) for start in range(0, len(labels_table), 2**16))
            file.writelines(csv_data for csv_data, _ in map_parallel(format_csv_rows, blocks))

    rng, labels_path = np.random.default_rng(0), OUTPUT_DIRECTORY / "labels.csv"
    labels_table = build_labels_table(0, None, rng.integers(64, size=2_000_000), rng.random(2_000_000))
    csv_path, parquet_path = (
        get_blobs_path(1_000_000, 16, format="csv"),
        get_blobs_path(1_000_000, 16, format="parquet"),
    )
    cases = {
        "Read 1M × 16 CSV into rows": (lambda: read_rows(csv_path), lambda: pyarrow.csv.read_csv(csv_path)),
        "Read 1M × 16 Parquet into rows": (
            lambda: read_rows(parquet_path),
            lambda: pyarrow.parquet.read_table(parquet_path),
        ),
        "The same, with pyarrow converting to rows": (
            lambda: read_rows(parquet_path),
            lambda: read_points(parquet_path),
        ),
        "Write 2M labels as CSV": (
            lambda: write_labels(labels_path),
            lambda: pyarrow.csv.write_csv(labels_table, labels_path),
        ),
    }
    with use_thread_pool():
        durations = {name: [time_call(call, 5)[0] for call in calls] for name, calls in cases.items()}
    print_table(
        "Files",
        ["", "mrkmeans, s", "pyarrow alone, s", "Ratio"],
        (
            [name, mrkmeans_seconds, pyarrow_seconds, mrkmeans_seconds / pyarrow_seconds]
            for name, (mrkmeans_seconds, pyarrow_seconds) in durations.items()
        ),
    )


def _time_report(points: np.ndarray) -> float:
    executor = MemoryExecutor(points, None, tuple("abcdefgh"), "error", StatisticsSpec(), lambda _: Encoding())
    with use_thread_pool():
        fit_result = fit_table(executor, KMeans(K))
        return time_call(lambda: render_fit_page(fit_result, analyze_fit(fit_result), RunMetadata()))[0]


if __name__ == "__main__":
    for directory in OUTPUT_DIRECTORY, DATA_DIRECTORY:
        directory.mkdir(parents=True, exist_ok=True)
    run_sections(
        benchmark_interfaces,
        benchmark_input_types,
        benchmark_many_clusters,
        benchmark_small_inputs,
        benchmark_peers,
        benchmark_file_io,
    )
