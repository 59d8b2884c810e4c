"""Models and a table of awkward values, on which every exported scorer must agree with `predict`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mrkmeans import fit_model, predict_labels

# Names and categories with the quotes, escapes and comment markers of the SQL dialects.
AMOUNT, PLAN = "a\"m`t' -- x", "pl\\an $x;"
PLANS = ["O'Brien", 'say "hi"', "back\\slash\\", "'); DROP TABLE t; --", "${env:HOME}", "é", "1", "true", None]
NUMERIC_OPTIONS = {"columns": [AMOUNT, "score", "flag"], "missing": "skip"}
CASES = {
    "plain": NUMERIC_OPTIONS,
    "one cluster": {**NUMERIC_OPTIONS, "k": 1},
    "log and imputation": {**NUMERIC_OPTIONS, "log": [AMOUNT], "scale": "standard", "missing": "median", "clip": 1.5},
    "categories": {**NUMERIC_OPTIONS, "categories": [PLAN, "code"], "scale": "robust", "outliers": 0.05},
    "cosine": {**NUMERIC_OPTIONS, "metric": "cosine"},
    "geo": {"columns": ["lon", "lat"], "missing": "skip"},
    "size limits": {**NUMERIC_OPTIONS, "scale": "standard", "balanced": True},
    "vector": {"columns": ["vector"]},
}


def create_table(seed, is_new):
    rng, n = np.random.default_rng(seed), 300
    columns = {
        "id": np.arange(n),
        AMOUNT: rng.lognormal(1, 1, n) - 1,
        "score": rng.standard_normal(n),
        "flag": rng.random(n) < 0.4,
        "lat": rng.uniform(-80, 80, n),
        "lon": rng.uniform(-180, 180, n),
        "code": rng.integers(3, size=n) / 1,
        PLAN: [PLANS[index] for index in rng.integers(len(PLANS), size=n)],
        "vector": list(rng.standard_normal((n, 3))),
    }
    columns["score"][:4] = np.nan, np.inf, 0, 50
    columns[AMOUNT][2], columns["flag"][2] = 0, False
    if is_new:
        columns[PLAN][5:10] = "unseen", "e\u0301", "1.0", "TRUE", "null"
        columns["lat"][:2] = 95, np.nan
    return pa.table(columns | {AMOUNT: pa.array(columns[AMOUNT], mask=np.arange(n) == 11)})


def fit_and_predict(directory, case):
    """Return the model's directory, a new table, and `predict`'s labels for it."""
    pq.write_table(create_table(0, is_new=False), directory / "training.parquet")
    pq.write_table(table := create_table(1, is_new=True), directory / "new.parquet")
    fit_model(directory / "training.parquet", directory / "model", **{"k": 6, **CASES[case]})
    predict_labels(directory / "model", directory / "new.parquet", directory / "labels", labels="parquet")
    return directory / "model", table, pq.read_table(directory / "labels/labels.parquet")


def assert_same_labels(clusters, distances, expected):
    np.testing.assert_array_equal(clusters, expected["cluster"])
    np.testing.assert_allclose(np.array(distances, float), expected["distance"], rtol=1e-6, atol=1e-9)
