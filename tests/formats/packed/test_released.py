"""Compatibility with packed tables that the released version 1 encoder wrote. Never regenerate `released/`."""

import json
from pathlib import Path

import numpy as np
import pytest

from mrkmeans.drivers.runners.base import Runner
from mrkmeans.drivers.runners.inline import InlineRunner
from mrkmeans.formats.arrow import deserialize_table
from mrkmeans.formats.wire.records import RecordCodec

RELEASED_DIRECTORY = Path(__file__).parent / "released"
SEGMENT_NAME = "000000-000000000000000"
PACK_ARGUMENTS = {
    "dense": [RELEASED_DIRECTORY / "dense.csv", "--weight", "w"],
    "sparse": [RELEASED_DIRECTORY / "sparse.libsvm"],
}
parametrize_layout = pytest.mark.parametrize("layout", PACK_ARGUMENTS)
parametrize_array_storage = pytest.mark.parametrize("array_storage", ["files", "base64"])


@parametrize_layout
@parametrize_array_storage
def test_fit_on_released_table_equals_fit_on_source_file(run_cli, layout, array_storage):
    result = run_cli("fit", RELEASED_DIRECTORY / f"{layout}-{array_storage}", "-k", 2)
    expected = run_cli("fit", *PACK_ARGUMENTS[layout], "-k", 2)
    assert result.model == expected.model
    assert result.files["labels.csv"] == expected.files["labels.csv"]


@parametrize_layout
@parametrize_array_storage
def test_pack_writes_released_keys_and_values(run_cli, monkeypatch, layout, array_storage):
    monkeypatch.setattr(InlineRunner, "shares_files", array_storage == "files")
    directories = run_cli("pack", *PACK_ARGUMENTS[layout]).directory, RELEASED_DIRECTORY / f"{layout}-{array_storage}"
    actual, expected = ((directory / f"rows/blocks-{SEGMENT_NAME}").read_bytes() for directory in directories)
    assert actual == expected

    actual, expected = (json.loads((directory / "table.json").read_text()) for directory in directories)
    assert actual["reading"].items() >= expected["reading"].items()  # a later release may add read options
    assert actual["parts"].keys() == expected["parts"].keys()  # the sizes depend on pyarrow's IPC writer
    for key in expected.keys() - {"reading", "parts", "crc32"}:
        assert actual[key] == expected[key], key


def decode_released_block(layout):
    return RecordCodec().loads((RELEASED_DIRECTORY / f"{layout}-base64/rows/whole-{SEGMENT_NAME}").read_bytes())


def test_job_codec_decodes_released_dense_block():
    block = decode_released_block("dense")
    assert (block.segment_name, block.offset) == (SEGMENT_NAME, 0)
    assert block.values.tolist() == [[0.5, 0.5], [0.5, 2.5], [10.5, 10.5], [12.5, 10.5]]
    assert block.weights.tolist() == [1, 3, 1, 1]
    assert deserialize_table(block.passthrough_data).to_pydict() == {"name": list("abcd")}


def test_job_codec_decodes_released_sparse_block():
    matrix = decode_released_block("sparse").values
    assert matrix.shape == (4, 5000)
    assert matrix.values.tolist() == [1, 1, 3, 1, 20, 1, 22, 1]
    assert matrix.column_indices.tolist() == [0, 4999, 0, 4999, 1, 4999, 1, 4999]
    assert matrix.row_offsets.tolist() == [0, 2, 4, 6, 8]


@parametrize_layout
def test_job_codec_encodes_released_tags_and_keys(layout):
    expected = json.loads((RELEASED_DIRECTORY / f"{layout}-base64/rows/whole-{SEGMENT_NAME}").read_bytes())
    actual = json.loads(RecordCodec().encode_block_lines(decode_released_block(layout))["whole"])
    assert (actual["@"], list(actual)) == (expected["@"], list(expected))
    assert actual["values"]["@"] == expected["values"]["@"]
    assert layout == "dense" or list(actual["values"]) == list(expected["values"])


def test_only_pack_copies_npy_input_and_computes_checksums(run_cli, tmp_path, monkeypatch):
    input_path, array_fields = tmp_path / "points.npy", []
    np.save(input_path, np.random.default_rng(0).normal(size=(1000, 4)))
    run_job = Runner.run_job

    def record_array_fields(runner, *arguments, **kwargs):
        job_directory = run_job(runner, *arguments, **kwargs)
        array_fields.extend(json.loads(path.read_bytes())["values"] for path in Path(job_directory).glob("blocks-*"))
        return job_directory

    monkeypatch.setattr(Runner, "run_job", record_array_fields)
    run_cli("fit", input_path, "-k", 2)
    run_cli("pack", input_path)
    fit_fields, pack_fields = array_fields
    assert fit_fields["file"] == str(input_path) and "crc32" not in fit_fields
    assert pack_fields["file"] == f"arrays-{SEGMENT_NAME}" and "crc32" in pack_fields
