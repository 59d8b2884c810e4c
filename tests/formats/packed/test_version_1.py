"""Compatibility with version 1 tables, built from docs/outputs.md without the writer. Never update the tables."""

import base64
import json
import struct
import zlib

import pyarrow as pa
import pytest

from mrkmeans.formats.wire.records import RecordCodec

SEGMENT_NAME = "000000-000000000000000"


def write_packed_table(directory, array_storage):
    sink, passthrough_table = pa.BufferOutputStream(), pa.table({"name": list("abcd")})
    with pa.ipc.new_stream(sink, passthrough_table.schema) as stream:
        stream.write_table(passthrough_table)
    parts = {"arrays": b""} if array_storage == "files" else {}

    def encode_array(dtype, shape, data):
        fields = {"@": "array", "dtype": dtype, "shape": shape, "crc32": zlib.crc32(data)}
        if array_storage == "base64":
            return {**fields, "base64": base64.b64encode(data).decode()}
        parts["arrays"] += data
        return {**fields, "file": f"arrays-{SEGMENT_NAME}", "at": len(parts["arrays"]) - len(data)}

    block_fields = {"@": "rows", "stretch": SEGMENT_NAME, "offset": 0, "kept": None}
    block_fields["values"] = encode_array("<f8", [4, 2], struct.pack("<8d", 0, 0, 0, 2, 10, 10, 12, 10))
    block_fields["weights"] = encode_array("<f8", [4], struct.pack("<4d", 1, 3, 1, 1))
    passthrough_data = sink.getvalue().to_pybytes()
    parts["blocks"] = json.dumps(block_fields).encode() + b"\n"
    parts["whole"] = (
        json.dumps({**block_fields, "kept": encode_array("|u1", [len(passthrough_data)], passthrough_data)}).encode()
        + b"\n"
    )
    (directory / "rows").mkdir(parents=True)
    for prefix, content in parts.items():
        (directory / f"rows/{prefix}-{SEGMENT_NAME}").write_bytes(content)
    fields = {
        "format": "mrkmeans packed table",
        "version": 1,
        "layout": "dense",
        "arrays": array_storage,
        "rows": 4,
        "dtype": "float64",
        "columns": ["x", "y"],
        "kept": [["name", "text"]],
        "weight": "w",
        "typical": [5.0, 6.0],
        "input_columns": ["name", "x", "y", "w"],
        "named": True,
        "reading": {"--weight": "w", "--an-option-of-a-later-release": 1},
        "passed_over": {"title_lines": 0, "blank_lines": 0, "empty_files": 0},
        "bad_rows": [],
        "stretches": {SEGMENT_NAME: 0},
        "parts": {f"{prefix}-{SEGMENT_NAME}": len(content) for prefix, content in parts.items()},
        "a key of a later release": 1,
    }
    fields["crc32"] = zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
    (directory / "table.json").write_text(json.dumps(fields))
    return directory


@pytest.mark.parametrize("array_storage", ["files", "base64"])
def test_fit_reads_version_1_table(run_cli, tmp_path, array_storage):
    result = run_cli("fit", write_packed_table(tmp_path / "t", array_storage), "-k", 2)
    assert result.centers.tolist() == [[0, 1.5], [11, 10]] and result.read_column("name") == list("abcd")


def test_job_codec_decodes_version_1_block(tmp_path):
    block = RecordCodec().loads((write_packed_table(tmp_path, "base64") / f"rows/whole-{SEGMENT_NAME}").read_bytes())
    assert block.values[3].tolist() == [12, 10]
    assert block.weights.tolist() == [1, 3, 1, 1]
    assert len(block.passthrough_data)
