import json

import pytest

DOCUMENTS = "id,doc\na,red apple\nb,green apple\nc,fast train\nd,slow train\n"


@pytest.fixture
def text_fit(run_cli, write_table):
    path = write_table(DOCUMENTS)
    return path, run_cli("fit", path, "--text", "doc", "-k", 2)


def test_rejects_corrupt_sparse_fields(run_cli, text_fit):
    path, fit_result = text_fit
    model, model_path = fit_result.model, fit_result.directory / "model.json"
    centers = [{"columns": columns, "values": [1]} for columns in ([-1], [2], [0.5], [0, 1], ["a"], 0)]
    corrupt_overrides = [{"centers": [center, model["centers"][1]]} for center in (*centers, {}, [1, 0])]
    corrupt_overrides += [{"width": width} for width in (0, 3, 2**40, "2", None)]
    corrupt_overrides += [
        {"text": {**model["text"], name: value}} for name, value in (("idf", [1]), ("terms", ["a", 1]))
    ]
    for fields in corrupt_overrides:
        model_path.write_text(json.dumps({**model, **fields}))
        assert "is corrupt" in run_cli("predict", model_path, path, status=2).stderr


def test_sparse_centers_are_stored_once_and_edits_take_effect(run_cli, text_fit):
    path, fit_result = text_fit
    model, model_path = fit_result.model, fit_result.directory / "model.json"
    assert model["format"] == 2 and "scaled_centers" not in model
    model_path.write_text(
        json.dumps({**model, "centers": [{**center, "values": [5]} for center in model["centers"][::-1]]})
    )
    predict_result = run_cli("predict", model_path, path)
    assert predict_result.labels.tolist() == (1 - fit_result.labels).tolist()
    assert list(map(float, predict_result.read_column("distance"))) == pytest.approx([0] * 4, abs=1e-6)
