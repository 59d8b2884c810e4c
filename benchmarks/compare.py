"""End-to-end benchmark of mrkmeans against other k-means implementations (peers), from input file to labels.

Each implementation runs as a separate process on the same cores.
"""

import argparse
import math
import statistics
from collections.abc import Iterator, Sequence

from benchmarks.measure import (
    OUTPUT_DIRECTORY,
    Measurement,
    compute_median,
    fit_mrkmeans,
    format_number,
    print_table,
    run_peer,
)
from benchmarks.workloads import HELD_OUT, TUNING, Workload

PEERS = {
    "scikit-learn": ("scikit_kmeans", "default"),
    "intelex": ("scikit_kmeans", "intelex"),
    "SuperKMeans": ("super_kmeans", "default"),
    "MiniBatch": ("scikit_kmeans", "minibatch"),
    "faiss": ("faiss_kmeans", "default"),
    "faiss, all rows": ("faiss_kmeans", "all"),
    "Spark": ("spark_kmeans", "default"),
}
# These peers stop before convergence. Each is compared with mrkmeans at the largest --tol in TOLERANCES whose SSE is
# at most the peer's, or at the default --tol if there is none.
EARLY_STOPPING_PEERS = ("faiss", "faiss, all rows", "SuperKMeans")
TOLERANCES = (0.01, 0.002, 0.0003)
# A peer process is killed after this timeout. The reported speedup is then a lower bound.
PEER_TIMEOUT_SECONDS = 150
# These peers take minutes on the larger workloads, so their remaining seeds are skipped once their total
# duration exceeds SLOW_PEER_BUDGET_SECONDS.
SLOW_PEERS = ("MiniBatch", "Spark")
SLOW_PEER_BUDGET_SECONDS = 15
# The duration above which a peer's fit is classified as long. Below it, startup and input parsing dominate.
LONG_FIT_SECONDS = 3.0

# The plotted configurations of each tool, in ascending order of duration.
PLOT_SERIES = {
    "mrkmeans": (*(f"--tol {tol}" for tol in TOLERANCES), "mrkmeans"),
    "scikit-learn": ("MiniBatch", "scikit-learn"),
    "intelex": ("intelex",),
    "faiss": ("faiss", "faiss, all rows"),
    "SuperKMeans": ("SuperKMeans",),
    "Spark": ("Spark",),
}

Results = dict[str, dict[str, Measurement]]


def measure_workload(workload: Workload, peers: Sequence[str], seed_count: int) -> dict[str, Measurement]:
    path, k = workload.path, workload.k
    runs = {"mrkmeans": compute_median(fit_mrkmeans(path, k, seed) for seed in range(seed_count))}
    for name in peers:
        peer_runs: list[Measurement] = []
        while len(peer_runs) < seed_count and not (
            name in SLOW_PEERS and sum(run.seconds for run in peer_runs) > SLOW_PEER_BUDGET_SECONDS
        ):
            peer_runs.append(run_peer(*PEERS[name], path, k, len(peer_runs), PEER_TIMEOUT_SECONDS))
        runs[name] = compute_median(peer_runs)
    early_stopped_runs = {
        f"--tol {tol}": compute_median(fit_mrkmeans(path, k, seed, "--tol", tol) for seed in range(seed_count))
        for tol in TOLERANCES
    }
    for name in set(peers).intersection(EARLY_STOPPING_PEERS):
        runs[f"to {name}"] = next(
            (run for run in early_stopped_runs.values() if run.sse <= runs[name].sse), runs["mrkmeans"]
        )
    runs |= early_stopped_runs
    return runs


def print_comparison(title: str, workloads: Sequence[Workload], peers: Sequence[str], seed_count: int) -> Results:
    results: Results = {}
    names = ["mrkmeans", *peers]

    def generate_time_rows() -> Iterator[list[str]]:
        for workload in workloads:
            runs = results[workload.title] = measure_workload(workload, peers, seed_count)
            fields = [_format_time(runs[name], runs["mrkmeans"]) for name in peers]
            yield [workload.title, f"{format_number(runs['mrkmeans'].seconds)} s", *fields]

    print_table(f"{title}: time, and SSE ÷ ours", ["Workload", *names], generate_time_rows())
    print_table(
        f"{title}: fit seconds / passes / peak MB",
        ["Workload", *names],
        (
            [
                name,
                *(
                    f"{runs[tool].fit_seconds:.1f} / {format_number(runs[tool].passes)} / {runs[tool].peak_mb:.0f}"
                    for tool in names
                ),
            ]
            for name, runs in results.items()
        ),
    )
    peer_names = [name for name in peers if name != "MiniBatch"]
    rows = [[name, *(_format_speedup(runs, peer_name) for peer_name in peer_names)] for name, runs in results.items()]
    long_fit_speedups = [
        [
            _compute_speedup(runs, peer_name)
            for runs in results.values()
            if runs[peer_name].fit_seconds > LONG_FIT_SECONDS
        ]
        for peer_name in peer_names
    ]
    rows.append(
        [
            "Geometric mean, long fits",
            *(f"{statistics.geometric_mean(speedups):.1f}×" if speedups else "none" for speedups in long_fit_speedups),
        ]
    )
    mean_speedups = [
        statistics.geometric_mean(_compute_speedup(runs, peer_name) for runs in results.values())
        for peer_name in peer_names
    ]
    rows.append(["Geometric mean, all", *(f"{mean:.1f}×" for mean in mean_speedups)])
    print_table(
        f"{title}: their time ÷ ours (in brackets where their fit is under {LONG_FIT_SECONDS:g} s)",
        ["Workload", *peer_names],
        rows,
    )
    return results


def plot_results(results: Results) -> None:
    """Plot SSE against time, with one series per tool."""
    import matplotlib.pyplot as plt
    from matplotlib import ticker

    column_count = 3
    row_count = -(-len(results) // column_count)
    figure, axes_grid = plt.subplots(
        row_count, column_count, figsize=(11, 2.4 * row_count + 0.6), layout="constrained", squeeze=False
    )
    for axes, (title, runs) in zip(axes_grid.flat, results.items()):
        min_sse = min(run.sse for run in runs.values() if not math.isnan(run.sse))
        for index, (tool, names) in enumerate(PLOT_SERIES.items()):
            tool_runs = [runs[name] for name in names if name in runs]
            excess_sse_percentages = [100 * (run.sse / min_sse - 1) for run in tool_runs]
            axes.plot(
                [run.seconds for run in tool_runs],
                excess_sse_percentages,
                "-" + "osD^vP"[index],
                label=tool if tool_runs else None,
            )
        axes.set_title(title.rpartition(",")[0], fontsize=8)
        axes.set_yscale("symlog", linthresh=0.1)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_ylim(bottom=-0.02)
        axes.grid(alpha=0.3)
    for axes in axes_grid.flat[len(results) :]:
        axes.remove()
    figure.supxlabel("seconds from file to labels")
    figure.supylabel("% above the lowest error")
    figure.legend(
        *axes_grid.flat[0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=len(PLOT_SERIES),
        frameon=False,
    )
    figure.savefig(OUTPUT_DIRECTORY / "speed.png", dpi=90)


def _format_time(run: Measurement, mrkmeans_run: Measurement) -> str:
    return (
        f"stopped at {run.seconds:g} s"
        if math.isnan(run.sse)
        else f"{format_number(run.seconds)} s, {run.sse / mrkmeans_run.sse:.4f}"
    )


def _compute_speedup(runs: dict[str, Measurement], peer_name: str) -> float:
    return runs[peer_name].seconds / runs.get(f"to {peer_name}", runs["mrkmeans"]).seconds


def _format_speedup(runs: dict[str, Measurement], peer_name: str) -> str:
    text = f"{_compute_speedup(runs, peer_name):.1f}×"
    if math.isnan(runs[peer_name].sse):
        text = f"over {text}"
    elif runs.get(f"to {peer_name}", runs["mrkmeans"]).sse > runs[peer_name].sse * 1.002:
        text += " at a higher SSE"
    return text if runs[peer_name].fit_seconds > LONG_FIT_SECONDS else f"({text})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=("tuning", "held-out"), default=["held-out"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if "tuning" in arguments.sets:
        print_comparison("Tuning set", TUNING, arguments.peers, arguments.seeds)
    if "held-out" in arguments.sets:
        plot_results(print_comparison("Held-out set", HELD_OUT, arguments.peers, arguments.seeds))


if __name__ == "__main__":
    main()
