import html
import re

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist

from mrkmeans.options.fit import FitOptions
from mrkmeans.options.read import ReadOptions
from mrkmeans.options.request import Request
from mrkmeans.report.charts import CENTER_MARKER_RADIUS
from mrkmeans.report.run_metadata import build_run_metadata
from tests import reference


@pytest.mark.parametrize("command", [["fit", "-k", 2, "--method", "medoids"], ["sweep", "-k", "1..3"]])
def test_escapes_html_in_user_text(run_cli, write_table, command):
    rows = "".join(f"<img src=x>,{x},{y}\n" for x, y in reference.make_blobs(40, 2, 2).tolist())
    page = run_cli(*command, write_table("name,<script>alert(1)</script>,y\n" + rows)).files["report.html"].decode()
    assert "&lt;script&gt;" in page
    assert "<script" not in page and "<img" not in page


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("d", [1, 2, 5])
@pytest.mark.parametrize("variant", ["constant", "zeros", "duplicated", "sentinel", "tiny", "offset"])
def test_page_is_complete_and_offline_for_degenerate_data(run_cli, write_table, variant, d, k):
    points = reference.make_variant(variant, 60, d)
    if variant in ("constant", "zeros"):
        points = np.c_[points[:, 1:] * (variant == "constant"), np.full(60, 0.1 * (variant == "constant"))]
    page = run_cli("fit", write_table(points), "-k", k).files["report.html"].decode()
    assert "<svg" in page and page.endswith("</html>")
    assert not re.search(r"\b(nan|inf)\b|https?:", page)


def get_report_html(result):
    return result.files["report.html"].decode()


def extract_text(page):
    """Return the text of the page's body, with "|" between elements."""
    return html.unescape(re.sub(r"(<[^>]*>)+", "|", page.partition("<body>")[2]))


@pytest.fixture
def customers():
    rng = np.random.default_rng(0)
    is_high_income = np.arange(400) % 4 == 0
    return pd.DataFrame(
        {
            "id": np.arange(400) + 770_000,
            "email": [f"p{n}@example.org" for n in range(400)],
            "lastName": rng.choice(["Okafor", "Lindqvist", "Tanaka"], 400),
            "plan": np.where(
                np.arange(400) == 7, "bespoke", np.where(rng.random(400) < 0.2 + 0.7 * is_high_income, "gold", "tin")
            ),
            "income": np.round(rng.normal(30_000 + 60_000 * is_high_income, 2000)),
            "born": np.round(rng.normal(1990 - 35 * is_high_income, 2)).astype(int),
            "owner": (rng.random(400) < np.where(is_high_income, 0.95, 0.02)).astype(int),
            "same": 0.1,
        }
    )


@pytest.fixture
def fit_customers(run_cli, write_file, customers):
    def run_fit(*options, **kwargs):
        return run_cli(
            "fit", write_file(customers.to_csv(index=False)), "-k", 2, "--scale", "standard", *options, **kwargs
        )

    return run_fit


@pytest.mark.parametrize("method", ["means", "medoids", "fuzzy"])
def test_reported_statistics_match_pandas(fit_customers, customers, method):
    result = fit_customers("--method", method, "--show", "plan")
    text, cluster_rows = extract_text(get_report_html(result)), customers[result.labels == 1]
    assert f"|income|{cluster_rows.income.mean():,.0f}|{customers.income.mean():,.0f}|" in text
    assert f"|born|{cluster_rows.born.mean():.0f}|{customers.born.mean():.0f}|" in text
    assert f"|owner|{cluster_rows.owner.mean():.0%}|{customers.owner.mean():.0%}|" in text
    assert f"gold {(cluster_rows.plan == 'gold').mean():.0%} ({(customers.plan == 'gold').mean():.0%})" in text
    numeric_columns = customers[["income", "born", "owner"]]
    explained_fraction = (numeric_columns.groupby(result.labels).transform("mean").var() / numeric_columns.var()).mean()
    for output in text, result.stdout:
        assert f"{explained_fraction:.0%} of the variation" in output and "igh income, earlier born" in output
    exemplars = re.findall(r"Row (\d+)[^:]*: plan\s=\s(\w+); income\s=\s([\d,]+)", text)
    assert len(exemplars) >= 3
    for row, plan, income in exemplars:
        assert (plan, income) == (customers.plan[int(row)], f"{customers.income[int(row)]:,.0f}")


def test_page_lists_run_metadata(fit_customers, customers):
    customers.loc[:2, "income"] = np.nan
    text = extract_text(get_report_html(fit_customers("--missing", "mean", "--seed", 5)))
    assert "|Input|table.csv|Options|-k 2 --scale standard --missing mean|Seed|5|" in text
    assert f"|Missing, imputed|income (3 rows, with {customers.income.mean():,.0f})|Constant columns|same|" in text
    assert "same" not in text.partition("What was run")[0].replace("the same clusters", "")


@pytest.mark.parametrize("method", ["means", "medoids"])
def test_passthrough_values_appear_only_with_show(fit_customers, method):
    private_pattern = r"77\d{4}|example\.org|Okafor|Lindqvist|Tanaka|bespoke"
    assert not re.search(private_pattern, extract_text(get_report_html(fit_customers("--method", method))))
    text = extract_text(get_report_html(fit_customers("--method", method, "--show", "email")))
    assert set(re.findall(private_pattern, text)) == {"example.org"}
    assert re.search(r"Row (\d+)[^:]*: email\s=\sp\1@", text)
    assert not re.search(
        r"Row \d|Typical|Medoid rows", get_report_html(fit_customers("--method", method, "--no-examples"))
    )


def test_no_examples_omits_documents(run_cli, write_table):
    path = write_table("body\n" + "red apple; ripe\nfast car; loud\n" * 20)
    command = "fit", path, "--text", "body", "-k", 2, "--delimiter", ",", "--header", "yes"
    assert "apple; ripe" in get_report_html(run_cli(*command, "--show", "body"))
    assert "apple; ripe" not in get_report_html(run_cli(*command, "--no-examples"))


@pytest.mark.parametrize("options", [["--show", "unknown_column"], ["--show", "email", "--no-examples"]])
def test_rejects_invalid_show_before_any_job(fit_customers, options):
    result = fit_customers(*options, status=2)
    assert "--show" in result.stderr and not result.directory.exists()


def test_input_description_omits_directories_and_credentials():
    request = Request(["s3://key:sec/ret@bucket/private/rows.csv?token=abc"], "output", {}, ())
    assert build_run_metadata(request, FitOptions(2), ReadOptions(), [], []).input_description == "rows.csv"


def test_key_metrics_distinguish_separated_blobs_from_single_gaussian(run_cli, write_table):
    blobs_summary = run_cli("fit", write_table(reference.make_grid_blobs(2, 100)[0]), "-k", 4).stdout
    assert "well separated" in blobs_summary and "the same clusters" in blobs_summary
    gaussian_summary = run_cli("fit", write_table(np.random.default_rng(0).normal(size=(1500, 6))), "-k", 4).stdout
    assert "overlapping" in gaussian_summary and "different clusters" in gaussian_summary


def test_weighted_statistics_match_repeated_rows(run_cli, write_table):
    points = reference.make_blobs(120, 3, 3)
    weights = np.where(points[:, 0] > np.quantile(points[:, 0], 0.8), 9, 1)
    initial_centers_path = write_table(run_cli("fit", write_table(points, "a,b,c"), "-k", 3).centers, "a,b,c")
    weighted_result = run_cli(
        "fit", write_table(np.c_[points, weights], "a,b,c,w"), "--init", initial_centers_path, "--weight", "w"
    )
    repeated_result = run_cli(
        "fit", write_table(points.repeat(weights, axis=0), "a,b,c"), "--init", initial_centers_path
    )
    weighted_page, repeated_page = get_report_html(weighted_result), get_report_html(repeated_result)
    fractions = np.bincount(weighted_result.labels, weights) / weights.sum()
    assert re.findall(r"(\d+%) of the weight", weighted_page) == [f"{fraction:.0%}" for fraction in fractions]
    assert "Share of weight" in weighted_page and "Share of weight" not in repeated_page
    for pattern in (
        r'<td class="h.*?</td>',
        r"\d+% of the variation",
        r'd="[^"]*" [^>]*"box"',
        r"[\d.,]+ \(\w+ is better",
    ):
        assert re.findall(pattern, weighted_page) == re.findall(pattern, repeated_page) != []


@pytest.mark.parametrize("header", ["lat,lon", "lon,lat"])
def test_map_orientation_and_scale_across_antimeridian(run_cli, write_table, header):
    coordinates = np.repeat([[-10.0, 178], [-20, -176]], [30, 20], axis=0) + np.random.default_rng(0).random((50, 2))
    page = get_report_html(
        run_cli("fit", write_table(coordinates[:, :: 1 if header == "lat,lon" else -1], header), "-k", 2)
    )
    (x0, y0), (x1, y1) = np.array(re.findall(r'cx="(\d+)" cy="(\d+)"', page), int)
    assert y0 < y1 and (x1 - x0) / (y1 - y0) == pytest.approx(6 * np.cos(np.radians(14.5)) / 10, rel=0.1)


def test_embedding_dimensions_are_not_distinctive_columns(run_cli, write_table):
    assert not re.search(
        r"c\d",
        extract_text(get_report_html(run_cli("fit", write_table(reference.make_blobs(90, 40, 3)), "-k", 3))).split(
            "What was"
        )[0],
    )


def test_center_markers_do_not_overlap(run_cli, write_table):
    page = get_report_html(run_cli("fit", write_table(np.random.default_rng(0).normal(size=(400, 2)) ** 5), "-k", 30))
    marker_positions = np.array(re.findall(r'cx="(\d+)" cy="(\d+)"', page), int)
    assert len(marker_positions) == 30 and pdist(marker_positions).min() > 2 * CENTER_MARKER_RADIUS


def test_page_with_10000_clusters_is_under_2_mb(run_cli, write_table):
    points = np.random.default_rng(0).normal(size=(10_000, 3))
    path = write_table(points, ",".join(f"{'&' * 60}{name}" for name in "abc"))
    assert len(run_cli("fit", path, "--init", path, "--max-rounds", 1).files["report.html"]) < 2_000_000


def test_single_row_cluster_omits_category_distribution(fit_customers, customers):
    customers.loc[0, "income"] = 1e9
    cluster_cards_text = extract_text(get_report_html(fit_customers("-k", 3, "--show", "plan"))).partition(
        "What was run"
    )[0]
    assert "1 row:" in cluster_cards_text and cluster_cards_text.count("plan: ") == 2


def test_page_is_independent_of_runner_and_splits(fit_customers):
    assert get_report_html(fit_customers("-r", "inline")) == get_report_html(
        fit_customers("-r", "local", "--splits", 3)
    )


def test_embedding_columns_are_listed_as_range(run_cli, write_table):
    result = run_cli("fit", write_table(np.random.default_rng(0).random((60, 40))), "-k", 2)
    assert "c0 to c39" in result.stdout and b"c0 to c39" in result.files["report.html"]
