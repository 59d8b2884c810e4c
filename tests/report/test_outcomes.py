"""The report and the summary lead with the profiled columns, and describe the clusters without redundancy."""

import re

import numpy as np
import pandas as pd
import pytest

from mrkmeans import UserError, fit_model


@pytest.fixture
def loans():
    rng, segments = np.random.default_rng(0), np.arange(1000) % 5
    return pd.DataFrame(
        {
            "income": rng.normal(100_000 * segments, 1000),
            "plan": np.where(segments < 2, "yes", "no"),
            "status": np.where(rng.random(1000) < 0.1 + segments / 10, "bad", "good"),
            "loss": rng.normal(10 * segments),
            "branch": np.where(segments % 2, "north", "south"),
        }
    )


def fit_table(tmp_path, table, **options):
    table.to_csv(tmp_path / "table.csv", index=False)
    result = fit_model(tmp_path / "table.csv", output_directory=tmp_path / "model", **options)
    return result.to_text(), (tmp_path / "model/report.html").read_text()


def test_report_leads_with_profiled_columns(tmp_path, loans):
    text, page = fit_table(tmp_path, loans, k="4..8", profile="status,loss", keep="branch")
    groups = loans.assign(is_bad=loans.status == "bad").groupby(pd.read_csv(tmp_path / "model/labels.csv").cluster)
    rates, losses = groups.is_bad.mean(), groups.loss.mean()
    for output in text, page[: page.index('<div class="tiles"')]:
        assert f"status=bad runs from {rates.min():.0%} in cluster {rates.idxmin()} to {rates.max():.0%}" in output
        assert f"to {losses.max():.4g} in cluster {losses.idxmax()}" in output
    assert "north 100% (40%)" in page
    assert page.count('<table class="heat"') == 1


def test_name_has_one_phrase_per_column(tmp_path, loans):
    fit_table(tmp_path, loans[["income", "plan"]], k=5, categories="plan", scale="standard")
    names = pd.read_csv(tmp_path / "model/clusters.csv").name
    assert names.str.count("plan=").tolist() == [1] * 5
    assert not names.str.contains("never").any()


@pytest.mark.parametrize("k", [2, "auto"])
def test_lopsided_split_is_not_well_separated(tmp_path, k):
    points = np.random.default_rng(0).normal(size=(1000, 2)) + 50 * (np.arange(1000) < 20)[:, None]
    for output in fit_table(tmp_path, pd.DataFrame(points, columns=["x", "y"]), k=k):
        assert "lopsided" in output
        assert "well separated" not in output


def test_warnings_come_first(tmp_path, loans):
    text, page = fit_table(tmp_path, loans[["income", "loss"]], k=5)
    assert text.startswith("Note: income")
    assert page.index('<p class="note"') < page.index('<div class="tiles"')


def test_higher_scoring_alternative_has_a_reason(tmp_path):
    centers = np.array([[0, 0], [0, 8], [400, 0], [400, 8], [200, 350], [208, 350]]).repeat(100, axis=0)
    text, _ = fit_table(tmp_path, pd.DataFrame(np.random.default_rng(0).normal(centers), columns=["x", "y"]), k="auto")
    assert "but it merges clusters" in text


def test_flag_is_a_percentage_and_row_names_pass_through(tmp_path, loans):
    table = loans.assign(
        status=(loans.status == "bad").astype(int), rownames=np.random.default_rng(0).integers(10**6, size=1000)
    )
    text, _ = fit_table(tmp_path, table, k=5, preprocess="auto", profile="status")
    assert f"({table.status.mean():.0%} overall)" in text
    assert "rownames (index)" in text
    assert "Note:" not in text


def test_profiled_column_without_outcome_has_a_warning(tmp_path, loans):
    table = loans.assign(email=[f"private{i}@example.com" for i in range(1000)])
    for output in fit_table(tmp_path, table, k=5, columns="income", profile="email,status"):
        assert output.count("--profile omits") == 1
        assert "private" not in output
        assert "plan, branch: text with few values" in output


def test_single_cluster_has_no_range(tmp_path, loans):
    text, _ = fit_table(tmp_path, loans, k=1, profile="loss")
    assert f"Mean loss is {loans.loss.mean():.4g} overall" in text


def test_profiled_weight_column_is_rejected(tmp_path, loans):
    with pytest.raises(UserError, match="the --weight column"):
        fit_table(tmp_path, loans.assign(count=2), k=2, columns="income", weight="count", profile="count")


@pytest.mark.parametrize(
    ("noise", "expected"), [(0, "they cause all of the error"), (1, r"they add about \d+,\d{3}% to the error")]
)
def test_size_limit_cost_is_not_clamped(tmp_path, noise, expected):
    values = np.random.default_rng(0).normal(50 * (np.arange(100) < 10), noise)
    text, _ = fit_table(tmp_path, pd.DataFrame({"x": values}), k=2, balanced=True)
    assert re.search(expected, text)


def test_mean_of_few_values_is_not_shown(tmp_path, loans):
    loans.loc[::5, "loss"] = np.nan
    loans.loc[0, "loss"] = 7777
    for output in fit_table(tmp_path, loans[["income", "loss"]], k=5, profile="loss"):
        assert "Mean loss runs" in output
        assert "7,777" not in output
