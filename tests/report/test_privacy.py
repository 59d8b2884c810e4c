"""Users share the report and the model, so neither contains passthrough values unless --show names the column."""

import json
import re

import numpy as np
import pytest

from mrkmeans import KMeans

RNG = np.random.default_rng(0)


def test_documents_are_quoted_only_with_show(run_cli, write_table):
    topics = ["refund payment charged", "parcel delivery late"]
    path = write_table(
        "body\n" + "".join(f"{topics[i % 2]} secret{i} card 4111 1111 1111 1111 ref 9876543\n" for i in range(20))
    )
    result = run_cli("fit", path, "-k", 2, "--text", "body")
    for content in (
        result.stdout,
        *(result.files[name].decode() for name in ("report.html", "model.json", "centers.csv")),
    ):
        assert "refund" in content and "secret" not in content and not re.search(r"\b(4111|9876543)\b", content)
    assert b"secret" in run_cli("fit", path, "-k", 2, "--text", "body", "--show", "body").files["report.html"]


def test_only_medoids_csv_has_passthrough_values_and_older_models_still_load(run_cli, write_table, tmp_path):
    path = write_table("person,x\n" + "".join(f"secret{i},{x}\n" for i, x in enumerate(RNG.normal(size=20))))
    result = run_cli("fit", path, "-k", 2, "--method", "medoids")
    assert {name for name, content in result.files.items() if b"secret" in content} == {"medoids.csv", "labels.csv"}
    older_model = result.model | {"medoids": [{"row": row, "kept": {"person": "secret"}} for row in (0, 1)]}
    (tmp_path / "older.json").write_text(json.dumps(older_model))
    KMeans.load(tmp_path / "older.json").save(tmp_path / "saved.json")
    assert "secret" not in (tmp_path / "saved.json").read_text()


@pytest.mark.parametrize("value_template", ["Given{} Family", "given{}", "1{} Elm Street"])
def test_repeated_personal_values_are_not_shown_under_any_column_name(run_cli, write_table, value_template):
    path = write_table(
        "a,x\n" + "".join(f"{value_template.format(i % 3)},{x}\n" for i, x in enumerate(RNG.normal(size=60)))
    )
    value = value_template.format(1).encode()
    assert value not in run_cli("fit", path, "-k", 2).files["report.html"]
    assert value in run_cli("fit", path, "-k", 2, "--show", "a").files["report.html"]


def test_formulas_after_whitespace_and_control_characters_are_escaped(run_cli, write_table):
    result = run_cli(
        "fit", write_table('note,x\n"\t=1+1",0.5\n"\r=2+2",1.5\n\x1b[2J\u202eabc,9.5\n'), "-k", 3, "--show", "note"
    )
    assert result.read_column("note")[:2] == ["'\t=1+1", "'\r=2+2"]
    page = result.files["report.html"].decode()
    assert r"\x1b[2J\u202eabc" in page and not re.search("[\x1b\u202e]", page)


def test_log_columns_are_reported_as_arithmetic_means(run_cli, write_table):
    values = np.where(RNG.random(500) < 0.4, 0, RNG.lognormal(8.5, 0.7, 500)).round()
    result = run_cli("fit", write_table(values), "-k", 2, "--log", "c0")
    for mean in values.mean(), values[values > 0].mean():
        assert f">{mean:,.0f}<" in result.files["report.html"].decode()
