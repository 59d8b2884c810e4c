"""Measure the time, memory and SSE of a process, and print Markdown tables."""

import compileall
import dataclasses
import functools
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.harness import read_points

OUTPUT_DIRECTORY = Path("out/bench")
# `make bench` creates this environment, for the libraries that have no build for the project's Python version.
PEER_PYTHON = Path(".venv-peers/bin/python")
SCRIPT_INTERPRETERS = {"super_kmeans": PEER_PYTHON, "constrained_kmeans": PEER_PYTHON}


@dataclasses.dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mb: float  # private memory of the process and its children; mapped files are not counted
    output: str
    fit_seconds: float = math.nan
    passes: float = math.nan
    sse: float = math.nan


def run_process(command: Sequence[object], timeout: float | None = None) -> Measurement:
    """Run and measure `command`. After `timeout` seconds, kill it and raise TimeoutExpired."""
    peak_mb, exit_event = 0.0, threading.Event()

    def poll_memory() -> None:
        nonlocal peak_mb
        while not exit_event.wait(0.05):
            peak_mb = max(peak_mb, _read_private_mb(child.pid))

    with tempfile.TemporaryFile("w+") as log_file:
        start = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=log_file, stderr=log_file, start_new_session=True)
        threading.Thread(target=poll_memory).start()
        try:
            # Popen.wait(timeout) polls, which would distort short durations.
            timer = threading.Timer(timeout or 10**6, os.killpg, (child.pid, signal.SIGKILL))
            timer.start()
            child.wait()
        except KeyboardInterrupt:
            os.killpg(child.pid, signal.SIGKILL)
            raise
        finally:
            seconds = time.perf_counter() - start
            timer.cancel()
            exit_event.set()
        if timeout and seconds >= timeout:
            raise subprocess.TimeoutExpired(child.args, timeout)
        log_file.seek(0)
        if child.returncode:
            raise RuntimeError(log_file.read()[-3000:])
        return Measurement(seconds, peak_mb, log_file.read())


def run_mrkmeans(*arguments: object, output_directory: Path = OUTPUT_DIRECTORY / "mrkmeans") -> Measurement:
    _compile_bytecode()
    shutil.rmtree(output_directory, ignore_errors=True)
    return run_process([sys.executable, "-m", "mrkmeans", *arguments, "-o", output_directory])


def fit_mrkmeans(path: Path, k: object, seed: int = 0, *options: object, recompute_sse: bool = True) -> Measurement:
    """Run and measure mrkmeans.

    `fit_seconds` is the interval from the end of packing to the end of the last round, which may write the labels.
    """
    measurement = run_mrkmeans("fit", path, "-k", k, "--seed", seed, *options)
    model = load_fitted_model()
    last_round = 1 if "tree" in model else model["rounds"]
    fit_seconds = find_stage_time(measurement, f"Round {last_round}:") - find_stage_time(measurement, "Packed")
    sse = compute_sse(path, load_fitted_centers()) if recompute_sse else model["sse"]
    return dataclasses.replace(measurement, fit_seconds=fit_seconds, passes=model["rounds"], sse=sse)


def load_fitted_model() -> dict[str, Any]:
    return json.loads((OUTPUT_DIRECTORY / "mrkmeans/model.json").read_text())


def load_fitted_centers() -> np.ndarray:
    centers = load_fitted_model()["centers"]
    return np.load(OUTPUT_DIRECTORY / "mrkmeans" / centers["file"]) if isinstance(centers, dict) else np.array(centers)


def find_stage_time(measurement: Measurement, stage: str) -> float:
    """Return the elapsed seconds at the first progress message that starts with `stage`."""
    return float(re.findall(rf"\[ *([\d.]+) s\] {stage}", measurement.output)[0])


def run_peer(
    script: str, variant: str, path: Path, k: int, seed: int = 0, timeout: float | None = None, sse_stride: int = 1
) -> Measurement:
    """Run and measure a peer script. After a timeout, both durations equal `timeout`, and the SSE is NaN."""
    output_directory, script_path = OUTPUT_DIRECTORY / "peer", Path(__file__).with_name("peers") / f"{script}.py"
    shutil.rmtree(output_directory, ignore_errors=True)
    try:
        measurement = run_process(
            [SCRIPT_INTERPRETERS.get(script, sys.executable), script_path, path, k, seed, output_directory, variant],
            timeout,
        )
    except subprocess.TimeoutExpired as error:
        return Measurement(error.timeout, math.nan, "", error.timeout)
    result = json.loads((output_directory / "result.json").read_text())
    sse = compute_sse(path, np.load(output_directory / "centers.npy"), sse_stride)
    return dataclasses.replace(measurement, fit_seconds=result["fit_seconds"], passes=result["passes"], sse=sse)


def compute_sse(path: Path, centers: np.ndarray, stride: int = 1) -> float:
    """Return the sum of squared distances to the nearest centers of every `stride`-th row, without using mrkmeans."""
    points, total = _read_points_cached(path)[::stride], 0.0
    chunk_row_count = max(256, 2**19 // max(centers.shape))
    for start in range(0, len(points), chunk_row_count):
        chunk = points[start : start + chunk_row_count].astype(np.float64)
        distances = chunk @ (-2 * centers.T)
        distances += np.square(centers).sum(axis=1)
        chunk -= centers[distances.argmin(axis=1)]
        total += float(np.vdot(chunk, chunk))
    return total


def compute_median(measurements: Iterable[Measurement]) -> Measurement:
    columns = zip(*((item.seconds, item.peak_mb, item.fit_seconds, item.passes, item.sse) for item in measurements))
    seconds, peak_mb, *other_fields = (float(np.median(column)) for column in columns)
    return Measurement(seconds, peak_mb, "", *other_fields)


def time_call(function: Callable[[], Any], repeat_count: int = 1) -> tuple[float, Any]:
    """Return the median duration of `function()` in seconds, and its last result."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return float(np.median(durations)), result


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, flushing each row as soon as `rows` yields it."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        fields = (format_number(value) if isinstance(value, float) else str(value) for value in row)
        print(f"| {' | '.join(fields)} |", flush=True)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def run_sections(*sections: Callable[[], None]) -> None:
    """Run all `sections`, or those named on the command line without their `benchmark_` prefix."""
    sections_by_name = {section.__name__.removeprefix("benchmark_"): section for section in sections}
    if unknown_names := set(sys.argv[1:]) - set(sections_by_name):
        sys.exit(f"Unknown sections {sorted(unknown_names)}. Choose from {list(sections_by_name)}.")
    for name in sys.argv[1:] or sections_by_name:
        sections_by_name[name]()


_read_points_cached = functools.lru_cache(maxsize=1)(read_points)


@functools.cache
def _compile_bytecode() -> None:
    """Compile mrkmeans to bytecode before timing, because the installed peer libraries are precompiled."""
    for package in "mrkmeans", "mrkmeans/jobs", "mrkmeans/drivers":
        compileall.compile_dir(package, quiet=1)


def _read_private_mb(pid: int) -> float:
    try:
        match = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        tasks = [Path(f"/proc/{pid}/task/{task}/children") for task in os.listdir(f"/proc/{pid}/task")]
        children = [int(child) for task in tasks for child in task.read_text().split()]
    except OSError:  # the process has exited
        return 0.0
    return (int(match[1]) / 1024 if match else 0.0) + sum(map(_read_private_mb, children))
