"""Compatibility with the model files in tests/formats/released. A release wrote them: do not regenerate them."""

import json
from pathlib import Path

import pytest

from mrkmeans.formats.results import model_file

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
TRAINING_INPUTS = {
    "auto_k": "points.csv",
    "categories": "categories.csv",
    "dbscan": "points.csv",
    "geo": "coordinates.csv",
    "mean_shift": "points.csv",
    "medoids": "points.csv",
    "sparse": "vectors.npz",
    "text": "documents.csv",
}


@pytest.mark.parametrize(("model_name", "input_name"), TRAINING_INPUTS.items())
def test_released_model_predicts_same_labels_and_saves_same_fields(run_cli, model_name, input_name):
    model_directory = RELEASED_DIRECTORY / model_name
    expected_labels = json.loads((model_directory / "labels.json").read_text())
    assert run_cli("predict", model_directory, RELEASED_DIRECTORY / input_name).labels.tolist() == expected_labels

    expected_fields = json.loads((model_directory / "model.json").read_text())
    assert (
        json.loads(model_file.serialize_model_files(model_file.load_model_file(model_directory))["model.json"])
        == expected_fields
    )
