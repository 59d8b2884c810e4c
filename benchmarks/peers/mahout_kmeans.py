"""Run Mahout 0.13's MapReduce k-means with default parameters, and write the labels.

Run benchmarks/peers/mahout/fetch once, and then run this script inside cluster/run. `fit_seconds` is the duration of
the Mahout command, and excludes the conversion to and from SequenceFiles. MAHOUT_OPTS may contain job properties in
the form -Dname=value.
"""

import os
import shlex
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
from harness import PeerArguments, parse_arguments, read_points, write_labels, write_result

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
JAR_DIRECTORY = (
    Path(os.environ.get("MRKMEANS_HADOOP_CACHE") or SCRIPT_DIRECTORY.parents[1] / ".hadoop").resolve() / "mahout"
)
# Mahout has no default for --maxIter. With scikit-learn's default, Mahout's convergence threshold is reached first.
MAX_ITERATIONS = 300


def run_converter(*arguments: object, data: bytes = b"") -> bytes:
    """Run Convert.java in source-file mode with `data` as standard input, and return its standard output."""
    java = Path(os.environ["JAVA_HOME"], "bin", "java")
    classpath = subprocess.check_output(["hadoop", "classpath"], text=True).strip()
    command = [java, "-cp", classpath, SCRIPT_DIRECTORY / "mahout" / "Convert.java", *arguments]
    return subprocess.check_output([str(argument) for argument in command], input=data)


def run_mahout(arguments: PeerArguments, work_directory: str, jars: list[Path]) -> tuple[float, int]:
    """Cluster and label the points in `work_directory` on HDFS; return the duration in seconds and the job count."""
    command = [
        *("hadoop", "jar", str(next(JAR_DIRECTORY.glob("mahout-mr-*.jar")))),
        "org.apache.mahout.clustering.kmeans.KMeansDriver",
        *("-libjars", ",".join(jar.as_uri() for jar in jars if not jar.name.startswith("mahout-mr-"))),
        *shlex.split(os.environ.get("MAHOUT_OPTS", "")),
        *(
            "--input",
            f"{work_directory}/points",
            "--clusters",
            f"{work_directory}/seeds",
            "--output",
            f"{work_directory}/output",
        ),
        *("--numClusters", str(arguments.k), "--randomSeed", str(arguments.seed)),
        *("--maxIter", str(MAX_ITERATIONS), "--clustering"),
    ]
    log_path = arguments.output_directory / "mahout.log"
    with log_path.open("w") as file:
        start = time.perf_counter()
        status = subprocess.call(command, stdout=file, stderr=file)
        seconds = time.perf_counter() - start
    if status:
        sys.exit(f"Mahout failed with exit status {status}: see {log_path}")
    return seconds, log_path.read_text().count("Submitted application ")


def main() -> None:
    arguments = parse_arguments(__doc__)
    jars = sorted(JAR_DIRECTORY.glob("*.jar"))
    if not jars:
        sys.exit(f"no jars in {JAR_DIRECTORY}: run {SCRIPT_DIRECTORY / 'mahout' / 'fetch'} first, outside cluster/run")
    if "MRKMEANS_CLUSTER_DIR" not in os.environ:
        sys.exit("MRKMEANS_CLUSTER_DIR is not set: run this script inside cluster/run")
    os.environ["HADOOP_CLASSPATH"] = str(JAR_DIRECTORY / "*")

    points = read_points(arguments.input)
    n, d = points.shape
    work_directory = f"/tmp/mahout-{uuid.uuid4().hex}"
    try:
        run_converter("points", f"{work_directory}/points", n, d, data=points.astype(">f8").tobytes())
        fit_seconds, job_count = run_mahout(arguments, work_directory, jars)
        result_bytes = run_converter("results", f"{work_directory}/output", n)
    finally:
        subprocess.call(["hadoop", "fs", "-rm", "-r", "-f", work_directory], stdout=subprocess.DEVNULL)

    labels = np.frombuffer(result_bytes, ">i4", n)
    centers = np.frombuffer(result_bytes, ">f8", offset=labels.nbytes).reshape(-1, d)
    write_labels(arguments.output_directory, labels)
    # The last job only assigns labels, so it is not counted in `passes`.
    write_result(arguments.output_directory, centers, fit_seconds, passes=job_count - 1, jobs=job_count)


if __name__ == "__main__":
    main()
