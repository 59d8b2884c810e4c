import csv
import io
import json

import numpy as np
import pytest

PLAN_CATEGORIES = ["basic", "=1+1", "a,\x1b[31m"]
CATEGORY_OPTIONS = ["--categories", "plan,paid"]


def format_csv(rows, header=("x", "y", "plan", "paid")):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows([header, *rows])
    return file.getvalue()


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    columns = (
        rng.normal(0, 3, 90),
        rng.lognormal(2, 1, 90),
        rng.choice(PLAN_CATEGORIES, 90),
        rng.choice(["yes", ""], 90),
    )
    return [list(row) for row in zip(*(column.tolist() for column in columns))]


@pytest.mark.parametrize("scale", ["none", "standard"])
def test_categorical_column_has_variance_of_numeric_column_and_centers_contain_fractions(
    run_cli, write_table, rows, scale
):
    result = run_cli("fit", write_table(format_csv(rows)), "-k", 3, *CATEGORY_OPTIONS, "--scale", scale)
    numeric_values = np.array([row[:2] for row in rows])
    blocks = [numeric_values / numeric_values.std(axis=0) if scale == "standard" else numeric_values]
    for column_index, name, categories in (2, "plan", PLAN_CATEGORIES), (3, "paid", ["yes", ""]):
        one_hot = np.array([[row[column_index] == category for category in categories] for row in rows], float)
        blocks.append(one_hot * (blocks[0].var(axis=0).mean() / one_hot.var(axis=0).sum()) ** 0.5)
        for category, indicator in zip(categories, one_hot.T):
            fractions = np.array(result.read_column(f"{name}={category or '(blank)'}", "centers.csv"), float)
            assert fractions == pytest.approx([indicator[result.labels == cluster].mean() for cluster in range(3)])
    points = np.hstack(blocks)
    means = np.array([points[result.labels == cluster].mean(axis=0) for cluster in range(3)])
    distances = np.linalg.norm(points[:, None] - means, axis=2)
    assert np.array_equal(distances.argmin(axis=1), result.labels)
    assert result.model["sse"] == pytest.approx(np.square(distances.min(axis=1)).sum())


@pytest.mark.parametrize(
    "options",
    ["-k 3 --method medoids", "-k 3 --method fuzzy", "-k 3 --outliers 0.05 --metric cosine", "-k auto --max-k 4"],
)
def test_encoding_is_reproduced_by_predict_and_independent_of_splits(run_cli, write_table, rows, caplog, options):
    rows[5][1] = ""
    path = write_table(format_csv(rows))
    options = [*options.split(), *CATEGORY_OPTIONS, "--log", "y", "--scale", "robust", "--missing", "mean"]
    result = run_cli("fit", path, *options)
    assert run_cli("predict", result.directory, path).files["labels.csv"] == result.files["labels.csv"]
    assert "edited" not in caplog.text
    parts = write_table(format_csv(rows[:40])), write_table(format_csv(rows[40:]))
    assert run_cli("fit", *parts, *options, "--splits", 3).files["centers.csv"] == result.files["centers.csv"]


@pytest.mark.parametrize("scale", ["none", "standard", "robust"])
def test_weights_equal_repeated_rows_and_skipped_rows_are_ignored(run_cli, write_table, rows, scale):
    rows[0][2], rows[1][2], rows[2][2], rows[2][0] = "high_weight", "zero_weight", "skipped", ""
    weights = [60, 0, 5, *(1 + np.arange(87) % 3).tolist()]
    options = ["-k", 1, *CATEGORY_OPTIONS, "--log", "y", "--scale", scale, "--missing", "skip"]
    path = write_table(
        format_csv([[*row, weight] for row, weight in zip(rows, weights)], ["x", "y", "plan", "paid", "w"])
    )
    weighted_result = run_cli("fit", path, *options, "--weight", "w")
    repeated_result = run_cli(
        "fit",
        write_table(format_csv(row for row, weight in zip(rows, weights) if row[0] for _ in range(weight))),
        *options,
    )
    assert "high_weight" in weighted_result.model["categories"][0]["levels"]
    assert weighted_result.centers == pytest.approx(repeated_result.centers)
    assert weighted_result.model["sse"] == pytest.approx(repeated_result.model["sse"])


def test_combines_infrequent_categories_and_counts_unseen_categories(run_cli, write_table, rows):
    result = run_cli(
        "fit", write_table(format_csv([*rows, *rows, [0, 1, "p", ""], [0, 1, "q", ""]])), "-k", 3, *CATEGORY_OPTIONS
    )
    assert "plan (3 categories, and rare ones pooled)" in result.stdout
    assert np.array(result.read_column("plan=(other)", "centers.csv"), float) @ result.model["sizes"] == pytest.approx(
        2
    )
    path = write_table(
        format_csv([[0, 1, category, ""] for category in ("p", "\x1b[2Jnew", "\x1b[2Jnew", "newer", " basic ")])
    )
    fields = json.loads(run_cli("predict", result.directory, path, "--json").stdout)
    assert fields["unseen_levels"] == {"plan": 3} and sum(fields["sizes"]) == 5
    summary = run_cli("predict", result.directory, path).stdout
    assert "in 3 of the rows" in summary and "\x1b" not in summary


def test_fits_categorical_columns_without_numeric_columns(run_cli, write_table, rows):
    path, options = write_table(format_csv(rows)), ["-k", 6, *CATEGORY_OPTIONS, "--columns", "plan,paid"]
    result = run_cli("fit", path, *options, "--missing", "mean")
    assert result.model["sse"] == pytest.approx(0, abs=1e-9)
    assert np.array_equal(run_cli("predict", result.directory, path).labels, result.labels)
    assert np.array_equal(run_cli("fit", path, "--init", result.directory).labels, result.labels)
    error = run_cli("fit", path, "--init", result.directory, "--metric", "cosine", status=2).stderr
    assert "--metric" in error and "-k" in error
    for numeric_option in ["--scale", "standard"], ["--log", "auto"]:
        error = run_cli("fit", path, *options, *numeric_option, status=2).stderr
        assert numeric_option[0] in error and "numeric" in error


def test_summary_suggests_categories_auto_and_lists_selected_columns(run_cli, write_table, rows):
    path = write_table(format_csv(rows))
    numeric_result = run_cli("fit", path, "-k", 2)
    assert "plan, paid: text with few values" in numeric_result.stdout
    assert "--categories" not in run_cli("fit", path, "--init", numeric_result.directory).stdout
    assert (
        "categories"
        in run_cli("fit", path, "--init", numeric_result.directory, "--categories", "auto", status=2).stderr
    )
    assert (
        "plan (3 categories), paid (2 categories)"
        in run_cli("sweep", path, "-k", "2..3", "--categories", "auto").stdout
    )
    assert "auto found no column" in run_cli("fit", path, "-k", 2, "--categories", "auto", "--keep", "plan,paid").stdout


def test_predict_names_invalid_model_fields_and_uses_edited_fractions(run_cli, write_table, rows):
    path = write_table(format_csv(rows))
    result = run_cli("fit", path, "-k", 2, *CATEGORY_OPTIONS, "--log", "y")
    model, model_path = result.model, result.directory / "model.json"
    plan, paid = model["categories"]
    invalid_cases = [(name, {name: value}) for name in ("log", "categories") for value in ([], ["z"], 7)]
    for name, value in ("weight", 0), ("shares", [1]), ("levels", [1, 2, 3]), ("column", None), ("pooled", "p"):
        invalid_cases.append((name, {"categories": [{**plan, name: value}, paid]}))
    for name, fields in [*invalid_cases, ("geo", {"metric": "geo", "geo": 1}), ("text", {"text": []})]:
        model_path.write_text(json.dumps({**model, **fields}))
        error = run_cli("predict", model_path, path, status=2).stderr
        assert str(model_path) in error and f"`{name}`" in error
    model_path.write_text(json.dumps({**model, "centers": [[0, 1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, 0, 1]]}))
    assert run_cli("predict", model_path, path).labels.tolist() == [paid["levels"].index(row[3]) for row in rows]
