"""Canonically equivalent Unicode strings, and category values that collide with reserved labels."""

import json
import unicodedata

import pytest

from mrkmeans import KMeans
from mrkmeans.errors import UserError

COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))


def test_normal_forms_are_one_category_in_input_and_saved_model(run_cli, write_table, tmp_path):
    path = write_table("shop,x\n" + f"{COMPOSED},0.5\n{DECOMPOSED},0.5\nbar,0.75\n" * 4)
    result = run_cli("fit", path, "-k", 2, "--categories", "shop")
    assert result.model["categories"][0]["levels"] == [COMPOSED, "bar"]
    (tmp_path / "older.json").write_text(json.dumps(result.model, ensure_ascii=False).replace(COMPOSED, DECOMPOSED))
    assert run_cli("predict", tmp_path / "older.json", path).read_column("distance") == result.read_column("distance")


def test_values_equal_to_reserved_labels_get_distinct_headers(run_cli, write_table):
    values = ["", "(blank)", "'(blank)'", "(other)"] * 60 + ["rare", "unique"]
    result = run_cli(
        "fit", write_table("c,x\n" + "".join(f"{value},0.5\n" for value in values)), "-k", 2, "--categories", "c"
    )
    header = result.files["centers.csv"].decode().splitlines()[0].split(",")
    assert len(set(header)) == len(header) == 6


def test_joiners_and_soft_hyphens_do_not_split_terms(run_cli, write_table):
    terms = ["ක්\u200dරිකට්", "می\u200cخواهم", "hyphen\u00adation"]
    result = run_cli("fit", write_table("doc\n" + f"{' '.join(terms)} \u200d\u200d\n" * 3), "-k", 1, "--text", "doc")
    assert set(result.model["text"]["terms"]) == {*terms[:2], "hyphenation"}


def test_rejects_model_with_out_of_range_idf(run_cli, write_table, tmp_path):
    model = run_cli("fit", write_table("doc\nred fox\nred fox\n"), "-k", 1, "--text", "doc").model
    model["text"]["idf"][0] = 1e308
    (tmp_path / "edited.json").write_text(json.dumps(model))
    with pytest.raises(UserError, match="idf"):
        KMeans.load(tmp_path / "edited.json")
