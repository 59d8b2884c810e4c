"""Packed tables of text, categories and sparse rows."""

import json
import re

import numpy as np
import pytest
import scipy.sparse

from mrkmeans import KMeans
from mrkmeans.formats.wire.records import RecordCodec
from mrkmeans.storage.local import LOCAL_STORAGE
from tests.input_types import write_input

PACK_ARGUMENTS = {"text": ["--text", "body"], "mixed": [], "sparse": []}


@pytest.mark.parametrize("input_type", PACK_ARGUMENTS)
def test_fit_predict_and_prepare_match_unpacked_input(run_cli, tmp_path, input_type):
    path, options = write_input(input_type, tmp_path)
    expected, packed = (
        run_cli("fit", path, *options),
        run_cli("pack", path, *PACK_ARGUMENTS[input_type], "--splits", 2).directory,
    )
    result = run_cli("fit", packed, *options)
    assert result.model == expected.model
    for actual in result, run_cli("predict", expected.directory, packed):
        assert actual.files["labels.csv"] == expected.files["labels.csv"]
    assert (
        run_cli("prepare", packed, *options).files["state.json"]
        == run_cli("prepare", path, *options).files["state.json"]
    )


@pytest.mark.parametrize("flag", ["--text", "--categories"])
def test_table_without_numeric_columns_retains_bad_rows_and_requires_string_option(run_cli, write_file, flag):
    path = write_file("name,body\n" + "a,red fox\nb,blue whale\n" * 5 + "c,red fox,more\n" + "d,blue whale\n")
    packed = run_cli("pack", path, flag, "body", "--bad-rows", 1).directory
    result = run_cli("fit", packed, "-k", 2, flag, "body")
    assert result.labels[10] == -1 and result.model["rejected"] == 1
    assert (
        result.files["labels.csv"] == run_cli("fit", path, "-k", 2, flag, "body", "--bad-rows", 1).files["labels.csv"]
    )
    assert re.search("--text.*--categories", run_cli("fit", packed, "-k", 2, status=2).stderr)


def test_string_columns_are_selected_per_run(run_cli, write_file):
    rows = (f"{i * 7 % 11}.5,{i % 3},{'xy'[i % 2]},{'red fox' if i % 4 else 'blue whale'} n{i}\n" for i in range(40))
    path = write_file("size,zone,plan,body\n" + "".join(rows))
    packed = run_cli("pack", path, "--text", "body").directory
    for string_options in [], ["--categories", "auto"], ["--text", "body"]:
        assert (
            run_cli("fit", packed, "-k", 2, *string_options).model["centers"]
            == run_cli("fit", path, "-k", 2, *string_options).model["centers"]
        )
    assert "zone" in run_cli("fit", packed, "-k", 2, "--categories", "zone", status=2).stderr
    assert "nowhere" in run_cli("fit", packed, "-k", 2, "--text", "nowhere", status=2).stderr
    zone_arguments = ["-k", 2, "--categories", "zone"]
    packed = run_cli("pack", path, *zone_arguments[2:]).directory
    assert (
        run_cli("fit", packed, *zone_arguments).files["labels.csv"]
        == run_cli("fit", path, *zone_arguments).files["labels.csv"]
    )


@pytest.mark.parametrize(
    ("input_type", "string_options"), [("text", {"text": "body"}), ("mixed", {"categories": "plan"}), ("sparse", {})]
)
def test_estimator_labels_match_unpacked_input(run_cli, tmp_path, input_type, string_options):
    path = write_input(input_type, tmp_path)[0]
    packed = run_cli("pack", path, *PACK_ARGUMENTS[input_type], "--splits", 3).directory
    expected = KMeans(3, **string_options).fit(path)
    assert np.array_equal(KMeans(3, **string_options).fit(packed).labels_, expected.labels_)
    assert np.array_equal(expected.predict(packed), expected.labels_)


def test_sparse_blocks_have_documented_keys_and_are_readable_by_jobs(run_cli, tmp_path, monkeypatch):
    packed = run_cli("pack", write_input("sparse", tmp_path)[0]).directory
    description = json.loads((packed / "table.json").read_text())
    assert (description["layout"], description["sparse_width"]) == ("sparse", 10**5)
    (line,) = LOCAL_STORAGE.read_lines(str(packed / "rows"), "blocks-*")
    assert list(json.loads(line)["values"]) == ["@", "values", "columns", "starts", "width"]
    monkeypatch.chdir(packed / "rows")
    assert RecordCodec().loads(line).values.shape == (300, 10**5)


def test_model_with_different_width_or_layout_is_rejected(run_cli, write_table, tmp_path):
    scipy.sparse.save_npz(tmp_path / "narrow.npz", scipy.sparse.csr_array(np.eye(3, 2000)))
    paths = write_input("sparse", tmp_path)[0], tmp_path / "narrow.npz", write_table([1.5, 2.5, 9.5])
    model_directories, table_directories = (
        [run_cli(*command, path).directory for path in paths] for command in (["fit", "-k", 2], ["pack"])
    )
    for model_index, table_index in (0, 1), (0, 2), (2, 0):
        assert (
            str(table_directories[table_index])
            in run_cli("predict", model_directories[model_index], table_directories[table_index], status=2).stderr
        )


def test_sparse_rows_retain_missing_values_bad_rows_and_passthrough_columns(run_cli, write_file):
    lines = [f"{i % 2} {1 + i % 2}:{1 + i / 100} 5000:1" for i in range(20)]
    lines[3], lines[8] = "1 2:oops", "0 1:nan"
    path, read_arguments = write_file("\n".join([*lines, ""]), "rows.libsvm"), ["--bad-rows", 1, "--missing", "skip"]
    packed = run_cli("pack", path, *read_arguments).directory
    result = run_cli("fit", packed, "-k", 2)
    assert json.loads((packed / "table.json").read_text())["layout"] == "sparse" and sum(result.labels < 0) == 2
    assert result.files["labels.csv"] == run_cli("fit", path, "-k", 2, *read_arguments).files["labels.csv"]


@pytest.mark.parametrize("input_type", PACK_ARGUMENTS)
def test_sweep_and_warm_start_match_unpacked_input(run_cli, tmp_path, input_type):
    path, (_, _, *options) = write_input(input_type, tmp_path)
    packed, model_directory = (
        run_cli("pack", path, *PACK_ARGUMENTS[input_type]).directory,
        run_cli("fit", path, "-k", 3, *options).directory,
    )
    for command, *arguments, file_name in (
        ("sweep", "-k", "2..3", *options, "sweep.csv"),
        ("fit", "--init", model_directory, "labels.csv"),
    ):
        assert (
            run_cli(command, packed, *arguments).files[file_name] == run_cli(command, path, *arguments).files[file_name]
        )
