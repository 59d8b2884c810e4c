"""Benchmark of drift detection: its false positive rate and its detection rate.

    python -m benchmarks.drift [TABLE...]

Each table is fitted FIT_COUNT times on new training rows, and each fit is tested on DRAW_COUNT new samples.
A million-row input is simulated by generating only the rows that `predict` would sample, and scaling their counts.
Scaled counts have a higher variance than exact counts, so the simulation can only overestimate the false positive rate.
"""

import dataclasses
import sys

import numpy as np
import pandas as pd
from scipy import sparse

from mrkmeans import KMeans
from mrkmeans.core.drift.comparison import detect_drift
from mrkmeans.core.drift.statistics import DRIFT_SAMPLE_VALUES, MAX_DRIFT_SAMPLE_ROWS, MIN_DRIFT_SAMPLE_ROWS
from mrkmeans.core.text.tokens import ColumnTokenFrequencies
from mrkmeans.drivers.estimator_driver import create_prediction_executor

FIT_COUNT, DRAW_COUNT, MILLION = 20, 5, 10**6


def generate_blobs(rng, n, k=5, d=6, separation=6):
    centers = np.random.default_rng(0).normal(size=(k, d)) * separation
    return centers[rng.integers(k, size=n)] + rng.normal(size=(n, d))


def generate_heavy_tails(rng, n):
    return np.column_stack((rng.lognormal(0, 2, n), rng.standard_cauchy(n), rng.pareto(1.2, (n, 2))))


def generate_rare_flags(rng, n):
    values = np.column_stack((generate_blobs(rng, n), rng.random((n, 12)) < np.geomspace(0.0003, 0.05, 12)))
    values[rng.random(n) < 0.003, 0] = np.nan
    return values


def generate_coordinates(rng, n):
    return generate_blobs(rng, n, 6, 2, 10)


def generate_categories(rng, n):
    columns = {name: np.minimum(rng.zipf(power, n), 900).astype(str) for name, power in (("a", 1.3), ("b", 2.5))}
    return pd.DataFrame({"x": generate_blobs(rng, n)[:, 0], **columns})


def generate_term_ids(rng, n, length=20):
    """Return (n, length) term ids, half of which come from one of five topics."""
    topics = rng.integers(1, 6, (n, 1)) * (rng.random((n, length)) < 0.5)
    return topics * 10_000 + rng.zipf(1.2, (n, length)) % 10_000


def generate_documents(rng, n):
    return pd.DataFrame(
        {"text": [" ".join(f"w{term_id}" for term_id in row) for row in generate_term_ids(rng, n).tolist()]}
    )


def generate_sparse_rows(rng, n):
    column_indices = generate_term_ids(rng, n)
    return sparse.csr_array(
        (np.ones(column_indices.size), (np.arange(n).repeat(20), column_indices.ravel())), (n, 60_000)
    )


# By table name: the row generator, the training row count, and the estimator parameters.
TABLES = {
    "blobs": (generate_blobs, 5000, {"n_clusters": 5}),
    "small training set": (generate_blobs, 100, {"n_clusters": 8}),
    "no groups": (lambda rng, n: generate_blobs(rng, n, 1, 20), 300, {"n_clusters": 10}),
    "heavy tails": (generate_heavy_tails, 2000, {"n_clusters": 6, "scale": "standard"}),
    "rare flags": (generate_rare_flags, 2000, {"n_clusters": 8, "scale": "standard", "missing": "mean"}),
    "many clusters": (lambda rng, n: generate_blobs(rng, n, 40), 3000, {"n_clusters": 300}),
    "embeddings": (lambda rng, n: generate_blobs(rng, n, 8, 384, 0.2), 500, {"n_clusters": 12, "metric": "cosine"}),
    "places": (generate_coordinates, 1000, {"n_clusters": 20, "metric": "geo"}),
    "categories": (generate_categories, 500, {"n_clusters": 6, "categories": ["a", "b"]}),
    "text": (generate_documents, 500, {"n_clusters": 8, "text": "text"}),
    "sparse rows": (generate_sparse_rows, 500, {"n_clusters": 8}),
}


def fit_estimator(name, rng):
    generate_rows, row_count, options = TABLES[name]
    return KMeans(random_state=int(rng.integers(2**31)), **options).fit(generate_rows(rng, row_count))


def detect_changes(estimator, rows, count_multiplier=1, has_profile=True):
    """Return the changes that `predict` would detect in `rows`, with every count multiplied by `count_multiplier`."""
    fit_result = estimator._get_current_result()
    model, loaded_data = fit_result.model, estimator._create_loader().load_data(rows, None)
    executor = create_prediction_executor(loaded_data, model)
    report, statistics = executor.label_rows(model).report, executor.statistics
    drift_statistics = executor.get_drift_statistics(model, report)
    drift_statistics = dataclasses.replace(
        drift_statistics,
        row_count=drift_statistics.row_count * count_multiplier,
        missing_counts=drift_statistics.missing_counts * count_multiplier,
    )
    if model.encoding.categorical_columns:
        scaled_frequencies = (
            dataclasses.replace(
                column,
                counts=column.counts * count_multiplier,
                row_counts_by_depth=column.row_counts_by_depth * count_multiplier,
            )
            for column in loaded_data.token_counts.columns
        )
        statistics = dataclasses.replace(statistics, aggregates=(ColumnTokenFrequencies(tuple(scaled_frequencies)),))
    profile, sizes = (
        fit_result.profile if has_profile else None,
        report.cluster_statistics.row_counts[:-1] * count_multiplier,
    )
    return detect_drift(
        model, fit_result.columns, fit_result.sizes, profile, sizes, drift_statistics, statistics
    ).changes


def draw_rows(name, estimator, rng, n):
    """Return a sample of a simulated table of `n` rows, and the factor that scales its counts to `n`."""
    centers = estimator._result.centers
    values_per_row = centers.shape[1] if isinstance(centers, np.ndarray) and name != "categories" else 1
    row_count = min(n, max(DRIFT_SAMPLE_VALUES // values_per_row, MIN_DRIFT_SAMPLE_ROWS), MAX_DRIFT_SAMPLE_ROWS)
    return TABLES[name][0](rng, row_count), n // row_count


def create_changed_inputs(estimator, rows):
    """Return, by change name, a modified copy of the "blobs" `rows` and the expected (change_type, column, cluster)."""
    rescaled_rows, with_missing, with_new_cluster, labels = (
        rows.copy(),
        rows.copy(),
        rows.copy(),
        estimator.predict(rows),
    )
    rescaled_rows[:, 2] *= 100
    with_missing[:, 2] = np.nan
    with_new_cluster[: len(rows) // 20] = (
        estimator.cluster_centers_[1] + 3 + np.random.default_rng(0).normal(size=6) / 10
    )
    column = estimator._result.columns[2]
    return {
        "a change of units": (rescaled_rows, ("column", column, None)),
        "a column of missing values": (with_missing, ("blanks", column, None)),
        "a vanished cluster": (rows[labels != 3], ("cluster", None, 3)),
        "a new cluster of 5%": (with_new_cluster, ("distance", None, int(estimator.predict(with_new_cluster[:1])[0]))),
    }


def get_change_keys(changes):
    return [(change.change_type, change.column, change.cluster) for change in changes]


def count_false_alarms(name):
    rng, alarm_counts = np.random.default_rng(101), np.zeros((2, 2), int)
    for _ in range(FIT_COUNT):
        estimator = fit_estimator(name, rng)
        for size_index, n in [*enumerate((200, MILLION))] * DRAW_COUNT:
            new_rows = draw_rows(name, estimator, rng, n)
            alarm_counts[:, size_index] += [
                bool(detect_changes(estimator, *new_rows, has_profile)) for has_profile in (True, False)
            ]
    return alarm_counts.ravel().tolist()


def count_detections():
    rng, detection_counts = np.random.default_rng(102), {}
    for _ in range(FIT_COUNT):
        estimator = fit_estimator("blobs", rng).set_params(missing="skip")
        for size_index, n in [*enumerate((200, MILLION))] * DRAW_COUNT:
            new_rows, count_multiplier = draw_rows("blobs", estimator, rng, n)
            for change, (rows, expected) in create_changed_inputs(estimator, new_rows).items():
                detection_counts.setdefault(change, [0, 0])[size_index] += expected in get_change_keys(
                    detect_changes(estimator, rows, count_multiplier)
                )
    return detection_counts


if __name__ == "__main__":
    print(f"False alarms in {FIT_COUNT * DRAW_COUNT} draws: at 200 rows and a million, then the same without a profile")
    for name in sys.argv[1:] or TABLES:
        print(name, *count_false_alarms(name), sep="\t", flush=True)
    if not sys.argv[1:]:
        print("Changes detected: at 200 rows and a million")
        for change, counts in count_detections().items():
            print(change, *counts, sep="\t")
