"""`-r spark` against MLlib on a local master, and against `-r hadoop` on YARN. The `yarn` section needs cluster/run."""

import sys

from benchmarks import measure
from benchmarks.on_hadoop import OVERLAPPING, upload_file
from benchmarks.workloads import Workload, create_blob_generator

LARGE_TABLE = Workload("100 overlapping blobs", 10_000_000, 16, 64, "parquet", create_blob_generator(100, 2, 63))
ROUND_COUNT = 10


def benchmark_mllib() -> None:
    path, k = LARGE_TABLE.path, LARGE_TABLE.k
    runs = {
        "-r inline": measure.fit_mrkmeans(path, k, recompute_sse=False),
        "-r spark": measure.fit_mrkmeans(path, k, 0, "-r", "spark", "--spark-master", "local[2]", recompute_sse=False),
        "MLlib": measure.run_peer("spark_kmeans", "default", path, k),
    }
    rows = ([name, run.seconds, run.passes, run.sse] for name, run in runs.items())
    measure.print_table(LARGE_TABLE.title, ["Tool", "Seconds", "Rounds", "SSE"], rows)


def benchmark_yarn() -> None:
    def measure_row(runner: str, *flags: str) -> list[object]:
        options = ["-k", OVERLAPPING.k, "--plain", "--sample-rows", 100_000, "--max-rounds", ROUND_COUNT, "-r", runner]
        command = [sys.executable, "-m", "mrkmeans", "fit", upload_file(OVERLAPPING.path), *options, *flags]
        run = measure.run_process([*command, "-o", f"hdfs:///rounds-{runner}"])
        first, last = (measure.find_stage_time(run, f"Round {number}:") for number in (1, ROUND_COUNT - 1))
        return [runner, run.seconds, (last - first) / (ROUND_COUNT - 2)]

    rows = [("spark", "--spark-master", "yarn", "-D", "spark.executor.instances=2"), ("hadoop",)]
    measure.print_table(OVERLAPPING.title, ["Runner", "Seconds", "Per round"], (measure_row(*row) for row in rows))


if __name__ == "__main__":
    measure.run_sections(benchmark_mllib, benchmark_yarn)
