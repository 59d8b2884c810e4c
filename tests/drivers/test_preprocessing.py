import json
import shlex

import duckdb
import numpy as np
import pandas as pd
import pytest

from mrkmeans import KMeans, export_model


@pytest.fixture
def customers():
    rng, n = np.random.default_rng(0), 1200
    is_large = rng.random(n) < 0.4
    return pd.DataFrame(
        {
            "income": np.where(rng.random(n) < 0.05, np.nan, rng.lognormal(9 + 2 * is_large, 0.6)),
            "age": rng.normal(30 + 25 * is_large, 5),
            "is_vip": (rng.random(n) < 0.004).astype(int),
            "rating": np.where(rng.random(n) < 0.8, np.nan, 3.5),
            "plan, type": np.where(is_large, "business", "basic"),
            "region": np.where(rng.random(n) < 0.01, "abroad", "home"),
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(400, size=n) + 600 * is_large, "D"),
            "spend": np.where(rng.random(n) < 0.1, np.nan, rng.normal(10 + 5 * is_large)),
            "churned": np.where(rng.random(n) < 0.1 + 0.3 * is_large, "yes", "no"),
        }
    )


def test_printed_flags_repeat_the_automatic_choices(run_cli, customers, write_file):
    path = write_file(customers.to_csv(index=False))
    result = run_cli("fit", path, "-k", 4, "--preprocess", "auto", "--keep", "churned", "--json")
    flags = shlex.split(json.loads(result.stdout)["chosen_options"])
    assert result.model["columns"] == ["income", "age", "is_vip", "spend"]
    assert result.model["log"] == ["income"]
    assert [column["column"] for column in result.model["categories"]] == ["plan, type"]
    assert min(result.model["sizes"]) > 100  # the rare flag has no cluster
    assert run_cli("fit", path, "-k", 4, *flags).files["labels.csv"] == result.files["labels.csv"]
    assert run_cli("predict", result.directory, path).files["labels.csv"] == result.files["labels.csv"]
    estimator = KMeans(4, preprocess="auto", keep=["churned", "joined", "region"]).fit(customers)
    np.testing.assert_array_equal(estimator.predict(customers), result.labels)


def test_explicit_flags_override_the_automatic_choices(run_cli, customers, write_file):
    flags = "--preprocess", "auto", "--scale", "none", "--missing", "skip", "--categories", "region"
    model = run_cli("fit", write_file(customers.to_csv(index=False)), "-k", 2, *flags).model
    assert model["skipped"] and not {"shift", "clip"} & model.keys()
    assert [column["column"] for column in model["categories"]] == ["region"]


def test_error_and_warning_name_preprocess_first(run_cli, customers, write_file):
    path = write_file(customers.to_csv(index=False))
    assert "Pass --preprocess auto" in run_cli("fit", path, "-k", 2, status=2).stderr
    output = run_cli("fit", path, "-k", 2, "--missing", "mean").stdout
    assert output.index("--preprocess auto") < output.index("--scale")


def test_median_imputation_matches_numpy(customers):
    points = customers[["income", "spend"]].to_numpy()
    filled_points = np.where(np.isnan(points), np.nanmedian(points, axis=0), points)
    np.testing.assert_allclose(
        KMeans(3, missing="median").fit(points).cluster_centers_, KMeans(3).fit(filled_points).cluster_centers_
    )
    assert KMeans(3, preprocess="auto").fit(points).predict(points).min() == 0


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%Y-%m-%dT09:30:00Z", "%m/%d/%Y", "%d.%m.%Y", "%Y%m%d", None])
def test_dates_are_days_before_the_latest_training_date(run_cli, customers, tmp_path, date_format):
    table = customers[["age", "joined"]]
    path = tmp_path / ("dates.csv" if date_format else "dates.parquet")
    table.to_csv(path, index=False, date_format=date_format) if date_format else table.to_parquet(path)
    result = run_cli("fit", path, "-k", 3, "--dates", "joined")
    expected = KMeans(3).fit(np.column_stack((table["age"], (table["joined"].max() - table["joined"]).dt.days)))
    np.testing.assert_allclose(result.centers, expected.cluster_centers_)
    assert result.model["dates"] == {"columns": ["joined"], "reference": str(table["joined"].max().date())}
    early_rows = table[table["joined"] < "2020-06-01"]
    np.testing.assert_array_equal(KMeans.load(result.directory).predict(early_rows), result.labels[early_rows.index])
    export_model(result.directory, tmp_path / "score.sql", format="sql", table="early_rows")
    assert sorted(duckdb.sql((tmp_path / "score.sql").read_text()).df()["cluster"]) == sorted(
        result.labels[early_rows.index]
    )


@pytest.mark.parametrize(
    ("dates", "expected_text"),
    [("01/02/2020 03/04/2020", "month first"), ("2020-01-02 soon", "soon"), ("2020-01-02 NULL", "missing")],
)
def test_unclear_dates_are_refused(run_cli, write_file, dates, expected_text):
    path = write_file("x,day\n" + "".join(f"1.5,{date}\n" for date in dates.split()))
    assert expected_text in run_cli("fit", path, "-k", 1, "--dates", "day", status=2).stderr


@pytest.mark.parametrize("flags", [("--preprocess", "auto", "--splits", 3), ("--missing", "skip", "--keep", "rating")])
def test_clusters_csv_has_the_exact_means(run_cli, customers, write_file, flags):
    path = write_file(customers.to_csv(index=False, sep=";", decimal=","))
    result = run_cli("fit", path, "-k", 3, "--profile", "spend,churned", *flags)
    table, columns = pd.read_csv(result.directory / "clusters.csv"), ["income", "age", "is_vip", "spend"]
    assert list(table.columns) == ["cluster", "name", "size", "weight", *columns]
    assert "spend" not in result.model["columns"]
    groups = customers[result.labels >= 0].groupby(result.labels[result.labels >= 0])
    assert table["size"].tolist() == groups.size().tolist()
    np.testing.assert_allclose(table[columns], groups[columns].mean(), rtol=1e-8, atol=1e-12)
    assert "--profile" in run_cli("fit", path, "-k", 3, "--profile", "typo", status=2).stderr
