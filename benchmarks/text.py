"""End-to-end benchmark of document clustering against scikit-learn and Spark MLlib, from a CSV file to labels.

The corpora are WordNet definitions (from Debian's `wordnet-base`) and package descriptions (from `apt-cache`).
"""

import csv
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from sklearn.metrics import normalized_mutual_info_score

from benchmarks.measure import (
    OUTPUT_DIRECTORY,
    Measurement,
    load_fitted_model,
    print_table,
    run_mrkmeans,
    run_process,
    run_sections,
)
from benchmarks.real_data import read_wordnet
from benchmarks.workloads import DATA_DIRECTORY

CorpusReader = Callable[[], Iterator[tuple[str, str]]]


def read_packages() -> Iterator[tuple[str, str]]:
    """Yield the section and the one-line description of each Debian package."""
    listing = subprocess.run(["apt-cache", "dumpavail"], capture_output=True, text=True, check=True).stdout
    for entry in listing.split("\n\n"):
        if len(fields := dict(re.findall(r"^(Section|Description)(?:-en)?: (.*)", entry, re.MULTILINE))) == 2:
            yield fields["Section"], fields["Description"]


def write_corpus(read_corpus: CorpusReader, copy_count: int = 1) -> Path:
    path = DATA_DIRECTORY / f"{read_corpus.__name__}-{copy_count}.csv"
    DATA_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("topic", "text"), *list(read_corpus()) * copy_count])
    return path


def fit_mrkmeans(path: Path, k: int) -> tuple[Measurement, Path]:
    return run_mrkmeans("fit", path, "-k", k, "--text", "text"), OUTPUT_DIRECTORY / "mrkmeans/labels.csv"


def fit_peer(script: str, path: Path, k: int) -> tuple[Measurement, Path]:
    labels_path = OUTPUT_DIRECTORY / "peer-labels.csv"
    return run_process([sys.executable, Path(__file__).with_name("peers") / script, path, k, labels_path]), labels_path


def evaluate_run(path: Path, run: Measurement, labels_path: Path) -> tuple[float, float]:
    """Return the duration, and the normalized mutual information of the labels and the topics."""
    topics, clusters = (
        [row[name] for row in csv.DictReader(file.read_text().splitlines())]
        for file, name in ((path, "topic"), (labels_path, "cluster"))
    )
    return run.seconds, normalized_mutual_info_score(topics, clusters)


def _compare_with_peer(script: str, title: str, cases: list[tuple[CorpusReader, int]]) -> None:
    def measure_row(read_corpus: CorpusReader, k: int) -> list[object]:
        path = write_corpus(read_corpus)
        mrkmeans_seconds, mrkmeans_nmi = evaluate_run(path, *fit_mrkmeans(path, k))
        peer_seconds, peer_nmi = evaluate_run(path, *fit_peer(script, path, k))
        return [
            read_corpus.__name__.removeprefix("read_"),
            k,
            mrkmeans_seconds,
            peer_seconds,
            f"{peer_seconds / mrkmeans_seconds:.1f}×",
            mrkmeans_nmi,
            peer_nmi,
        ]

    header = ["Corpus", "k", "mrkmeans, s", "Peer, s", "Speed-up", "Our NMI", "Its NMI"]
    print_table(title, header, (measure_row(*case) for case in cases))


def benchmark_against_scikit_learn() -> None:
    _compare_with_peer(
        "scikit_text.py",
        "scikit-learn",
        [(read_corpus, k) for read_corpus in (read_wordnet, read_packages) for k in (45, 200, 500)],
    )


def benchmark_against_spark() -> None:
    _compare_with_peer("spark_text.py", "Spark MLlib", [(read_wordnet, 45), (read_wordnet, 200), (read_packages, 45)])


def benchmark_scaling() -> None:
    def measure_row(copy_count: int) -> list[object]:
        run, _ = fit_mrkmeans(write_corpus(read_wordnet, copy_count), 45)
        return [f"{sum(load_fitted_model()['sizes']):,}", run.seconds, run.peak_mb, load_fitted_model()["rounds"]]

    print_table("Copies of WordNet, k=45", ["Documents", "Seconds", "Private MB", "Rounds"], map(measure_row, (1, 10)))


if __name__ == "__main__":
    run_sections(benchmark_against_scikit_learn, benchmark_against_spark, benchmark_scaling)
