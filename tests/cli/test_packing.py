"""`mrkmeans pack`, and packed tables as input to the other commands."""

import json
import shutil

import numpy as np
import pytest

from mrkmeans import KMeans
from tests.drivers.test_checkpoints import (
    interrupt_before_publishing,
)

READ_ARGUMENTS = ["--weight", "w", "--missing", "mean", "--bad-rows", 1]


@pytest.fixture
def source(write_file):
    """A CSV file with a text column, weights, a missing value and a bad row."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(400, 3)) * [1, 5, 30] + 20 * rng.integers(3, size=(400, 1))
    lines = [f"n{i},{x!r},{y!r},{z!r},{1 + i % 3}" for i, (x, y, z) in enumerate(values.tolist())]
    lines[7], lines[200] = "n7,1.5,,2.5,1", "n200,1.5,oops,2.5,1"
    return write_file("\n".join(["name,a,b,c,w", *lines, ""]))


@pytest.fixture
def packed(run_cli, source):
    return run_cli("pack", source, *READ_ARGUMENTS).directory


def are_files_equal(first_result, second_result, *names):
    return all(
        (first_result.directory / name).read_bytes() == (second_result.directory / name).read_bytes() for name in names
    )


@pytest.mark.parametrize("options", [[], ["--scale", "standard", "--sample-rows", 100], ["--metric", "cosine"]])
def test_fit_matches_unpacked_input_without_pack_job(run_cli, source, packed, executed_jobs, tmp_path, options):
    expected = run_cli("fit", source, "-k", 3, *READ_ARGUMENTS, *options)
    source.unlink()
    executed_jobs.clear()
    result = run_cli("fit", packed.rename(tmp_path / "moved [1]"), "-k", 3, "--splits", 2, *options)
    assert (
        are_files_equal(result, expected, "labels.csv", "centers.csv", "rejected.csv")
        and "PackJob" not in executed_jobs
    )
    assert result.model["options"] == expected.model["options"]


def test_run_metadata_has_packed_files_and_read_options(run_cli, packed):
    model_directory, files = (
        run_cli("fit", packed, "-k", 2).directory,
        [*packed.glob("[tr]*.*"), *packed.glob("rows/[abw]*")],
    )
    saved_metadata = json.loads((model_directory / "model.json").read_text())["run"]
    for metadata in saved_metadata, json.loads(run_cli("predict", model_directory, packed, "--json").stdout)["run"]:
        assert {file["path"] for file in metadata["inputs"]["files"]} == set(map(str, files))
        assert metadata["inputs"]["bytes"] == sum(file.stat().st_size for file in files)
        assert (metadata["options"]["missing"], metadata["options"]["bad_rows"]) == ("mean", 1)
    assert saved_metadata["options"]["weight"] == "w"


def test_weighted_model_warm_starts_with_empty_weight_option(run_cli, source, packed):
    model_directory, unweighted_table = (
        run_cli("fit", packed, "-k", 2).directory,
        run_cli("pack", source, *READ_ARGUMENTS[2:], "--keep", "w").directory,
    )
    assert "--weight ''" in run_cli("fit", unweighted_table, "--init", model_directory, status=2).stderr
    expected = run_cli("fit", source, "--init", model_directory, "--weight", "", "--bad-rows", 1)
    assert are_files_equal(
        run_cli("fit", unweighted_table, "--init", model_directory, "--weight", ""), expected, "centers.csv"
    )


def test_sweep_and_predict_match_unpacked_input(run_cli, source, packed):
    assert are_files_equal(
        run_cli("sweep", packed, "-k", "2..3"), run_cli("sweep", source, "-k", "2..3", *READ_ARGUMENTS), "sweep.csv"
    )
    fit_result = run_cli("fit", packed, "-k", 3)
    assert are_files_equal(run_cli("predict", fit_result.directory, packed), fit_result, "labels.csv")


def test_predict_selects_model_columns_and_names_missing_column(run_cli, source, packed, write_table):
    fit_result = run_cli("fit", source, "-k", 3, "--columns", "c,b", *READ_ARGUMENTS)
    assert run_cli("predict", fit_result.directory, packed).read_column("distance") == fit_result.read_column(
        "distance"
    )
    other_model_directory = run_cli("fit", write_table([[1, 2], [3, 4]], "a,z"), "-k", 1).directory
    assert "'z'" in run_cli("predict", other_model_directory, packed, status=2).stderr


def test_conflicting_read_options_are_rejected(run_cli, packed):
    run_cli("fit", packed, "-k", 2, *READ_ARGUMENTS, "--columns", "a,b,c")
    for option in ["--missing=error"], ["--columns", "a,b"], ["--delimiter", ";"]:
        assert option[0].partition("=")[0] in run_cli("fit", packed, "-k", 2, *option, status=2).stderr


def test_packed_table_must_be_only_input_and_is_not_overwritten_by_fit(run_cli, source, packed):
    assert "only input" in run_cli("fit", packed, source, "-k", 2, status=2).stderr
    assert "already" in run_cli("pack", packed, status=2).stderr
    assert "mrkmeans pack" in run_cli("fit", source, "-k", 2, output=packed, status=2).stderr
    run_cli("pack", source, *READ_ARGUMENTS, "--keep", "a", output=packed)
    assert run_cli("fit", packed, "-k", 2).model["columns"] == ["b", "c"]


def test_user_file_named_table_json_is_ordinary_input(run_cli, write_file):
    assert run_cli("fit", write_file('{"x": 1}\n{"x": 3}\n', "table.json"), "-k", 1).centers.tolist() == [[2]]


def test_part_lost_during_packing_is_detected(run_cli, source, monkeypatch):
    from mrkmeans.drivers.runners.base import Runner

    def run_job_and_delete_parts(self, *arguments, run_job=Runner.run_job, **files):
        directory = run_job(self, *arguments, **files)
        self.storage.remove(self.storage.resolve_glob(directory, "whole-*"))
        return directory

    monkeypatch.setattr(Runner, "run_job", run_job_and_delete_parts)
    assert not (run_cli("pack", source, *READ_ARGUMENTS, status=1).directory / "table.json").exists()


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[100] ^= 1
    path.write_bytes(data)


def create_text_replacer(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    "pattern, corrupt_path, fragment",
    [
        ("rows/arrays-*", flip_bit, "checksum"),
        ("rows/arrays-*", lambda path: path.write_bytes(path.read_bytes()[:-8]), "size"),
        ("rows/whole-*", lambda path: path.unlink(), "missing"),
        ("rows/whole-*", create_text_replacer('"offset":0', '"offset":1'), "twice"),
        ("rows/blocks-*", create_text_replacer("values", "valves"), "cannot be read"),
        ("rows", shutil.rmtree, "part files"),
        ("table.json", lambda path: path.unlink(), "table.json"),
        ("table.json", create_text_replacer('"a"', '"z"'), "checksum"),
        ("table.json", lambda path: path.write_text("{"), "cannot be read"),
        ("table.json", create_text_replacer('"version": 1', '"version": 2'), "newer"),
        ("table.json", create_text_replacer('"dense"', '"tiled"'), "'tiled'"),
    ],
)
def test_corrupt_tables_and_newer_formats_are_rejected(run_cli, packed, pattern, corrupt_path, fragment):
    corrupt_path(*packed.glob(pattern))
    assert fragment in run_cli("fit", packed, "-k", 2, status=2).stderr


def test_interrupted_fit_resumes(run_cli, packed, monkeypatch, executed_jobs):
    directory = interrupt_before_publishing(run_cli, ["fit", packed, "-k", 3], monkeypatch)
    executed_jobs.clear()
    assert len(run_cli("fit", packed, "-k", 3, output=directory).labels) == 400 and not executed_jobs


@pytest.mark.filterwarnings("ignore:These columns")
@pytest.mark.parametrize("runner", [None, "local"])
def test_estimator_matches_unpacked_input(source, packed, runner):
    expected = KMeans(3, scale="standard", weight="w", missing="mean", bad_rows=1).fit(source)
    fit_result = KMeans(3, scale="standard", runner=runner).fit(packed)
    assert fit_result.cluster_centers_.tolist() == expected.cluster_centers_.tolist()
    assert fit_result.labels_.tolist() == expected.labels_.tolist() == fit_result.predict(packed).tolist()
    assert fit_result.rejected_ == expected.rejected_
    np.testing.assert_array_equal(fit_result.transform(packed), expected.transform(source))
    with pytest.raises(ValueError, match="--missing"):
        KMeans(3, missing="skip").fit(packed)


def test_pack_reports_row_count(run_cli, source):
    assert json.loads(run_cli("pack", source, *READ_ARGUMENTS, "--json").stdout)["rows"] == 400
