"""`update` of a model on S3 whose centers are in centers.npy."""

import json

import numpy as np

from mrkmeans.formats.results import array_files


def test_update_in_place_of_a_format_4_model_matches_inline(aws, run_cli, inline_fit, tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "MAX_JSON_CENTER_VALUES", 1)
    directory, model_uri, batch = tmp_path / "model", "s3://data/model", tmp_path / "batch.csv"
    batch.write_text("".join(inline_fit.table.read_text().splitlines(keepends=True)[:100]))
    run_cli("fit", inline_fit.table, "-k", 3, "-o", directory)
    old_centers = np.load(directory / "centers.npy")
    run_cli("fit", inline_fit.table, "-k", 3, "-o", model_uri, "-r", "emr")

    run_cli("update", directory, batch, "-o", directory, "--decay", 0.5)
    run_cli("update", model_uri, batch, "-o", model_uri, "--decay", 0.5, "-r", "emr")

    model = json.loads(aws.s3.read(f"{model_uri}/model.json"))
    assert (model["format"], len(model["batches"]), sum(model["weights"])) == (4, 2, 300 + 99)
    assert aws.s3.read(f"{model_uri}/centers.npy") == (directory / "centers.npy").read_bytes()
    run_cli("export", model_uri, "--format", "npy", "-o", tmp_path / "exported.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "exported.npy"), np.load(directory / "centers.npy"))
    assert not np.array_equal(np.load(directory / "centers.npy"), old_centers)
    assert not aws.work_files
