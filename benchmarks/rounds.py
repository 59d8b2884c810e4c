"""Benchmark of the round count until convergence, on tables much larger than the sample and the frontier.

The estimator runs the same algorithm as the jobs, so no cluster is required. Only round counts and SSE are measured.
"""

import statistics
from collections.abc import Iterable

import numpy as np

from benchmarks.measure import print_table, run_sections
from benchmarks.real_data import create_photo_patch_generator
from benchmarks.workloads import Workload, create_blob_generator, create_uniform_generator
from mrkmeans import KMeans
from mrkmeans.core.iteration.lloyd import MAX_FRONTIER_FRACTION
from mrkmeans.options.fit import FitOptions

ROW_COUNT = 2_000_000
# The default sample size as a fraction of a table of about 10⁸ rows.
SAMPLE_FRACTION = 0.05
MAX_ROUNDS = 5000


def generate_skewed_rows(row_count: int, d: int) -> Iterable[np.ndarray]:
    """Yield correlated log-normal values."""
    rng = np.random.default_rng(74)
    yield np.exp(0.5 * (rng.standard_normal((row_count, d)) + rng.standard_normal((row_count, 1))))


# No constant is tuned on these workloads.
WORKLOADS = (
    Workload("90 overlapping blobs", ROW_COUNT, 16, 64, "npy", create_blob_generator(90, 2, 71)),
    Workload("12 blobs", ROW_COUNT, 8, 32, "npy", create_blob_generator(12, 10, 72)),
    Workload("uniform noise", ROW_COUNT, 6, 24, "npy", create_uniform_generator(73)),
    Workload("skewed amounts", ROW_COUNT, 6, 24, "npy", generate_skewed_rows),
    Workload("pixels of seven photos", ROW_COUNT, 3, 64, "npy", create_photo_patch_generator(1)),
    Workload("patches of seven photos", ROW_COUNT, 27, 32, "npy", create_photo_patch_generator(1)),
)


def compute_round_errors(workload: Workload, **options: object) -> tuple[float, ...]:
    """Return the SSE of each round's input centers."""
    model = KMeans(workload.k, sample_rows=int(SAMPLE_FRACTION * ROW_COUNT), max_rounds=MAX_ROUNDS, **options)
    return model.fit(np.load(workload.path, mmap_mode="r"))._result.round_errors


def benchmark_small_frontiers() -> None:
    def measure_row(workload: Workload, fraction: float) -> list[object]:
        round_errors = compute_round_errors(workload, frontier_rows=int(fraction * ROW_COUNT))
        excess_errors = [
            f"{round_errors[min(round_count, len(round_errors) - 1)] / round_errors[-1] - 1:.3%}"
            for round_count in (2, 5, 10)
        ]
        return [workload.title, f"{fraction:.1%}", len(round_errors), *excess_errors, f"{round_errors[-1]:.7g}"]

    header = ["Table", "Frontier", "Rounds", "Error left after 2", "after 5", "after 10", "Final error"]
    print_table(
        "Small frontiers",
        header,
        (measure_row(workload, fraction) for workload in WORKLOADS for fraction in (0.01, 0.002)),
    )


def benchmark_against_plain() -> None:
    ratios = []

    def measure_row(workload: Workload) -> list[object]:
        fraction = FitOptions().get_max_frontier_rows(workload.d) / 10**8
        default_errors, plain_errors = (
            compute_round_errors(workload, frontier_rows=int(fraction * ROW_COUNT)),
            compute_round_errors(workload, plain=True),
        )
        ratios.append(len(plain_errors) / len(default_errors))
        return [
            workload.title,
            f"{min(fraction, MAX_FRONTIER_FRACTION):.0%}",
            len(default_errors),
            len(plain_errors),
            ratios[-1],
            f"{default_errors[-1] / plain_errors[-1]:.5f}",
        ]

    header = ["Table", "Frontier", "Rounds", "Plain Lloyd's", "Its rounds ÷ ours", "Our error ÷ its"]
    print_table(
        "The default frontier of 10⁸ rows, and --plain from the same seeds", header, map(measure_row, WORKLOADS)
    )
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}×")


if __name__ == "__main__":
    run_sections(benchmark_small_frontiers, benchmark_against_plain)
