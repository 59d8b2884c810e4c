"""Benchmark of job count, duration and shuffle bytes on Hadoop, against --plain and Mahout.

Run this module inside cluster/run.
"""

import dataclasses
import filecmp
import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.density import generate_spirals
from benchmarks.features import FEATURES, INPUT_TYPE_OPTIONS, build_flags, get_blobs_path, write_typed_input
from benchmarks.features import K as FEATURE_K
from benchmarks.measure import (
    OUTPUT_DIRECTORY,
    Measurement,
    fit_mrkmeans,
    print_table,
    run_peer,
    run_process,
    run_sections,
)
from benchmarks.workloads import DATA_DIRECTORY, Workload, create_blob_generator
from mrkmeans import KMeans
from mrkmeans.drivers.runners.sizing import JobSize, build_step_jobconfs

K, ROW_COUNT = 64, 2_000_000
SEPARATED = Workload("64 separated blobs", ROW_COUNT, 16, K, "csv", create_blob_generator(64, 10, 61))
OVERLAPPING = Workload("100 overlapping blobs", ROW_COUNT, 16, K, "csv", create_blob_generator(100, 2, 62))
SMALL_FILE_COUNT = 5000
# With 16 columns of random float64 values, the Parquet file has a size of 500 MB.
ROW_GROUP_COUNT, ROWS_PER_GROUP = 30, 131_072
HADOOP_FLAGS = ("-r", "hadoop")


def run_on_cluster(*arguments: object) -> tuple[Measurement, int]:
    """Run a command with its output on HDFS, and return its measurement and its number of YARN applications."""
    initial_job_count = _count_applications()
    run = run_process(
        [sys.executable, "-m", "mrkmeans", *arguments, *HADOOP_FLAGS, "-v", "-o", f"hdfs:///out-{initial_job_count}"]
    )
    return run, _count_applications() - initial_job_count


@functools.cache
def upload_file(path: Path) -> str:
    subprocess.run(["hadoop", "fs", "-put", "-f", path, "/"], check=True, capture_output=True)
    return f"hdfs:///{path.name}"


def benchmark_large_input() -> None:
    """Fit a table of 14 times the sample size at default settings, with container memory limits enforced."""
    workload = Workload("100 overlapping blobs", 30_000_000, 16, K, "npy", create_blob_generator(100, 2, 65))
    run, job_count = run_on_cluster("fit", upload_file(workload.path), "-k", K, "--labels", "none")
    workload.path.unlink()
    print(*re.findall(r"\[ *[\d.]+ s\] (?:Pack|Sampl|Seeding|Round|Label).*", run.output), sep="\n", file=sys.stderr)
    row = [len(re.findall(r"\] Round \d", run.output)), job_count, run.seconds, run.peak_mb]
    print_table(workload.title, ["Rounds", "YARN jobs", "Seconds", "Driver's private MB"], [row])


def benchmark_against_mahout() -> None:
    poll_intervals = {
        name: value for name, value in build_step_jobconfs(JobSize(1), 2, 1, False)[0].items() if "interval" in name
    }
    # cluster/run disables the JVM's optimizing compiler. Enable it for Mahout, whose tasks compute in Java.
    settings = {**poll_intervals, "mapreduce.map.java.opts": "-XX:TieredStopAtLevel=4"}
    os.environ["MAHOUT_OPTS"] = " ".join(f"-D{name}={value}" for name, value in settings.items())

    def measure_row(workload: Workload) -> list[object]:
        run, job_count = run_on_cluster("fit", upload_file(workload.path), "-k", K)
        mahout_run = run_peer("mahout_kmeans", "default", workload.path, K)
        duration_fields = (
            f"{run.seconds:.0f} s, {job_count} jobs",
            f"{mahout_run.fit_seconds:.0f} s, {mahout_run.passes + 1:.0f} jobs",
        )
        ratios = f"{mahout_run.fit_seconds / run.seconds:.1f}×", f"{mahout_run.sse / _parse_final_sse(run):.3f}"
        return [workload.title, *duration_fields, *ratios]

    workloads = dataclasses.replace(SEPARATED, row_count=ROW_COUNT // 2), SEPARATED, OVERLAPPING
    print_table(
        "Mahout", ["Workload", "mrkmeans", "Mahout", "Its time ÷ ours", "Its SSE ÷ ours"], map(measure_row, workloads)
    )


def benchmark_shuffle() -> None:
    """Measure the bytes shuffled in one round. The textbook job's byte count is extrapolated from 5,000 rows."""
    sample_path, centers_path = DATA_DIRECTORY / "few.npy", DATA_DIRECTORY / "start.npy"
    points = np.loadtxt(OVERLAPPING.path, delimiter=",", skiprows=1, max_rows=5000)
    np.save(sample_path, points)
    np.save(centers_path, KMeans(K).fit(points).cluster_centers_)
    textbook_run = run_process([sys.executable, "drivers/textbook.py", sample_path, centers_path, *HADOOP_FLAGS, "-v"])
    output_bytes = int(re.findall(r"Bytes Written=(\d+)", textbook_run.output)[1])
    scale, source = ROW_COUNT // len(points), upload_file(OVERLAPPING.path)
    rows = [
        [
            f"textbook ({scale} × its bytes on {len(points):,} rows)",
            scale * _parse_shuffled_mb(textbook_run),
            scale * output_bytes / 1e6,
        ]
    ]
    for title, options in ("--plain", ["--plain"]), ("frontier 20%", []), ("frontier 0.1%", ["--frontier-rows", 2000]):
        run, _ = run_on_cluster("fit", source, "--init", centers_path.absolute(), "--max-rounds", 1, *options)
        rows.append([title, _parse_shuffled_mb(run), int(re.findall(r"Bytes Written=(\d+)", run.output)[2]) / 1e6])
    print_table(f"One round on {ROW_COUNT:,} × 16, k={K}", ["Job", "Shuffled MB, both steps", "Output MB"], rows)


def benchmark_features() -> None:
    fit_mrkmeans(get_blobs_path(2000), 12)
    commands = {name: ["fit", *options] for name, (options, _) in FEATURES.items()}
    commands |= {"sweep 2..20": ["sweep", "-k", "2..20"], "predict": ["predict", OUTPUT_DIRECTORY / "mrkmeans"]}
    sources = [upload_file(get_blobs_path(row_count)) for row_count in (2000, 1_000_000)]

    def measure_row(name: str) -> list[str]:
        runs = [run_on_cluster(*commands[name], source) for source in sources]
        return [name, *(f"{run.seconds:.0f} s, {job_count} jobs" for run, job_count in runs)]

    print_table("-r hadoop, rows × 8 in 12 blobs", ["Feature", "2,000", "1M"], map(measure_row, commands))


def benchmark_input_types() -> None:
    def measure_row(name: str) -> list[str]:
        inputs = (write_typed_input(name, row_count) for row_count in (2000, 1_000_000))
        runs = [
            run_on_cluster("fit", upload_file(path), "-k", FEATURE_K, *build_flags(parameters))
            for path, parameters in inputs
        ]
        return [name, *(f"{run.seconds:.0f} s, {job_count} jobs" for run, job_count in runs)]

    print_table("-r hadoop", ["Input", "2,000", "1M"], map(measure_row, INPUT_TYPE_OPTIONS))


def benchmark_dbscan() -> None:
    path, options = (
        Workload("spirals", ROW_COUNT, 2, 0, "npy", generate_spirals).path,
        ["--method", "dbscan", "--eps", 0.02],
    )
    initial_job_count, command = _count_applications(), ["fit", "--min-rows", 10, *options]
    _, comparison, seconds = _compare_with_inline([*command, upload_file(path)], [*command, path])
    rows = [["fit", seconds, _count_applications() - initial_job_count, comparison]]
    initial_job_count, command = _count_applications(), ["predict", OUTPUT_DIRECTORY / "model"]
    shutil.rmtree(OUTPUT_DIRECTORY / "model", ignore_errors=True)
    (OUTPUT_DIRECTORY / "hadoop").rename(OUTPUT_DIRECTORY / "model")
    _, comparison, seconds = _compare_with_inline([*command, upload_file(path)], [*command, path])
    rows.append(["predict", seconds, _count_applications() - initial_job_count, comparison])
    print_table(f"DBSCAN on {ROW_COUNT:,} × 2 spirals", ["Command", "Seconds", "Jobs", "Inline's labels"], rows)


def benchmark_small_files() -> None:
    """Fit the same rows from one file and from SMALL_FILE_COUNT files."""
    directory, single_file = DATA_DIRECTORY / "small-files", DATA_DIRECTORY / "small-files.csv"
    directory.mkdir(parents=True, exist_ok=True)
    points = np.concatenate(list(create_blob_generator(5, 10, 63)(20 * SMALL_FILE_COUNT, 3)))
    np.savetxt(single_file, points, "%.4f", ",")
    for part, rows in enumerate(np.split(points, SMALL_FILE_COUNT)):
        np.savetxt(directory / f"part-{part:05d}", rows, "%.4f", ",")
    subprocess.run(["hadoop", "fs", "-put", "-f", "-d", "-t", "8", directory, "/"], check=True, capture_output=True)
    inputs = {"One file": upload_file(single_file), f"{SMALL_FILE_COUNT:,} files": f"hdfs:///{directory.name}"}
    runs = {
        name: _compare_with_inline(["fit", source, "-k", 5], ["fit", single_file, "-k", 5])
        for name, source in inputs.items()
    }
    rows = [
        [name, task_count, comparison, seconds, seconds / runs["One file"][2]]
        for name, (task_count, comparison, seconds) in runs.items()
    ]
    header = ["Input", "Pack tasks", "Inline's labels", "Seconds", "÷ one file's"]
    print_table(f"`fit` on {single_file.stat().st_size / 1e6:.1f} MB of CSV on HDFS", header, rows)


def benchmark_large_parquet() -> None:
    path, model_directory = DATA_DIRECTORY / "large.parquet", OUTPUT_DIRECTORY / "large-model"
    DATA_DIRECTORY.mkdir(parents=True, exist_ok=True)
    schema, rng = pa.schema((f"x{index}", pa.float64()) for index in range(16)), np.random.default_rng(64)
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for _ in range(ROW_GROUP_COUNT):
            columns = rng.normal(size=(16, ROWS_PER_GROUP)) + 6 * rng.integers(5, size=ROWS_PER_GROUP)
            writer.write(pa.table(list(columns), schema=schema))
    shutil.rmtree(model_directory, ignore_errors=True)
    run_process([sys.executable, "-m", "mrkmeans", "fit", path, "-k", 5, "-o", model_directory])
    row = _compare_with_inline(["predict", model_directory, upload_file(path)], ["predict", model_directory, path])
    title = f"`predict` on one Parquet file of {path.stat().st_size / 1e6:.0f} MB on HDFS"
    print_table(title, ["Pack tasks", "Inline's labels", "Seconds"], [row])


def _compare_with_inline(command: list[object], inline_command: list[object]) -> tuple[int, str, float]:
    """Return `command`'s pack task count, whether its labels equal `inline_command`'s, and its duration."""
    output_directories = OUTPUT_DIRECTORY / "hadoop", OUTPUT_DIRECTORY / "inline"
    for directory in output_directories:
        shutil.rmtree(directory, ignore_errors=True)
    run = run_process([sys.executable, "-m", "mrkmeans", *command, *HADOOP_FLAGS, "-v", "-o", output_directories[0]])
    run_process([sys.executable, "-m", "mrkmeans", *inline_command, "-o", output_directories[1]])
    has_same_labels = filecmp.cmp(*(directory / "labels.csv" for directory in output_directories), shallow=False)
    print(*re.findall(r"\[ *[\d.]+ s\] (?:Pack|Seeding|Round|Label).*", run.output), sep="\n", file=sys.stderr)
    task_count = re.findall(r"number of splits:(\d+)", run.output.partition("Packing")[2])[0]
    return int(task_count), "same" if has_same_labels else "DIFFERENT", run.seconds


def _count_applications() -> int:
    log = Path(os.environ["MRKMEANS_CLUSTER_DIR"], "logs/resourcemanager.log").read_text()
    return log.count("Storing application with id")


def _parse_final_sse(run: Measurement) -> float:
    return float(re.findall(r"Round \d+: .*?error ([^,\s]+)", run.output)[-1])


def _parse_shuffled_mb(run: Measurement) -> float:
    return sum(map(int, re.findall(r"Map output materialized bytes=(\d+)", run.output)[:2])) / 1e6


if __name__ == "__main__":
    run_sections(
        benchmark_large_input,
        benchmark_against_mahout,
        benchmark_shuffle,
        benchmark_features,
        benchmark_input_types,
        benchmark_dbscan,
        benchmark_small_files,
        benchmark_large_parquet,
    )
