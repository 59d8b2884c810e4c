import json
from pathlib import Path

import numpy as np
import pytest

from mrkmeans.errors import UserError
from mrkmeans.formats.results import model_file

# The first release wrote these files. Never regenerate them: existing models must remain loadable.
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "format_1"
MODEL_NAMES = ["means", "scaled", "cosine", "outliers", "medoids", "fuzzy", "auto", "bisecting"]


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_format_1_model_predicts_labels_and_round_trips(run_cli, write_table, model_name):
    path = FORMAT_1_DIRECTORY / f"{model_name}.json"
    labels = run_cli("predict", path, write_table("y,x\n2,30\n30,2\n2,900\n")).labels.tolist()
    assert labels == [0, 1, -1 if model_name == "outliers" else 0]
    fields, loaded_model = json.loads(path.read_text()), model_file.load_model_file(path)
    assert list(loaded_model.medoids) == fields.pop("medoids", [])
    assert json.loads(model_file.serialize_model_files(loaded_model)["model.json"]).items() >= fields.items()


@pytest.mark.parametrize("text", ["", "{", "[]", "3", '{"format": 1}', '{"format": "1"}', "[" * 100_000], ids=len)
def test_rejects_corrupt_model(run_cli, write_table, text):
    result = run_cli("predict", write_table(text, name="model.json"), write_table([1, 2]), status=2)
    assert "model.json" in result.stderr and "is corrupt" in result.stderr


def test_rejects_newer_model_format(run_cli, write_table):
    version = model_file.MODEL_FORMAT_VERSION + 1
    path = write_table(json.dumps({"format": version}), name="model.json")
    assert f"format {version}" in run_cli("predict", path, write_table([1, 2]), status=2).stderr


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_invalid_field_raises_only_user_error(model_name):
    fields = json.loads((FORMAT_1_DIRECTORY / f"{model_name}.json").read_text())
    for name in fields:
        for value in None, "x", -1, [], [[1], [1, 2]], {}, {"nodes": [1]}, float("nan"), 10**400:
            try:
                result = model_file.parse_model(json.dumps({**fields, name: value}).encode(), "model.json")
            except UserError as error:
                assert "model.json" in str(error)
            else:
                assert json.loads(model_file.serialize_model_files(result)["model.json"])["format"] == 1


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_predict_uses_edited_centers(run_cli, write_table, model_name):
    fields = json.loads((FORMAT_1_DIRECTORY / f"{model_name}.json").read_text())
    fields["centers"].reverse()
    path = write_table(json.dumps(fields), name="model.json")
    assert run_cli("predict", path, write_table("y,x\n2,30\n30,2\n")).labels.tolist() == [1, 0]


def test_edited_cosine_centers_are_normalized(run_cli, write_table):
    fields = {**json.loads((FORMAT_1_DIRECTORY / "cosine.json").read_text()), "centers": [[500, 0], [0, 1]]}
    result = run_cli("predict", write_table(json.dumps(fields), name="model.json"), write_table("x,y\n3,0\n0,2\n"))
    assert (result.labels.tolist(), result.read_column("distance")) == ([0, 1], ["0", "0"])


@pytest.mark.parametrize("value_count", [60, 2 * model_file.MIN_ARROW_FORMAT_VALUES])
def test_formatted_numbers_round_trip_exactly_as_json(value_count):
    rng, shape = np.random.default_rng(0), (value_count // 4, 4)
    rows = rng.standard_normal(shape) * 10.0 ** rng.integers(-90, 90, shape)
    rows[:, 0], rows[0] = np.rint(rows[:, 0]), [1e15, 2.0**63, 0, 5]
    parsed_values = np.array([json.loads(f"[{line}]") for line in model_file.format_number_rows(rows)])
    assert parsed_values.dtype == np.float64 and (parsed_values == rows).all()
