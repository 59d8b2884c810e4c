"""Tests of lazy imports. Import time is a large fraction of the run time of a small run and of every task."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mrkmeans.formats.readers.inference import infer_schema
from mrkmeans.formats.wire.records import RecordCodec
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.local import find_local_files

READ_SCRIPT = """
import sys
from mrkmeans.formats.readers.inference import infer_schema
from mrkmeans.formats.readers.splits import plan_input_splits, read_input_split
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.local import find_local_files
for path in sys.argv[1:]:
    schema = infer_schema(find_local_files([path]), ReadOptions(missing="skip"))
    batch = next(read_input_split(schema, plan_input_splits(schema, 0, 2**30)[0]))()
"""
WRITE_SCRIPT = """
    from mrkmeans.formats.results.tables import build_labels_table, format_csv_rows
    labels = build_labels_table(0, batch.passthrough_table, batch.values[:, 0].astype(bool), batch.values[:, 0], {})
    from mrkmeans.formats.arrow import deserialize_table, serialize_table
    format_csv_rows(deserialize_table(serialize_table(labels)))
"""


def list_imported_modules(script, *paths):
    command = [sys.executable, "-c", script + "print(*sys.modules)", *paths]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_npy_does_not_import_pyarrow(tmp_path):
    np.save(tmp_path / "a.npy", np.eye(2))
    assert "pyarrow" not in list_imported_modules(READ_SCRIPT, tmp_path / "a.npy")


def test_well_formed_csv_imports_only_pyarrow_csv(write_file):
    modules = list_imported_modules(READ_SCRIPT + WRITE_SCRIPT, write_file("t,x\na,1\nb,2\n"))
    assert not modules & {"pandas", "pyarrow.compute", "pyarrow.parquet", "pyarrow.json"}


def test_no_format_imports_pandas(write_file, tmp_path):
    table = pa.table(
        {
            "t": pa.array(["=a", "b"]).dictionary_encode(),
            "at": pa.array([1, 2], pa.timestamp("ns", "UTC")),
            "x": [1, None],
            "s": ["1", "2"],
            "e": [[1.0, 2.0], None],
            "raw": [b"a", None],
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    texts = ['t, x\n"a,b", 1\n \nc, NA\n', "t, x\na, 1\n\nb, 2\n", '{"id": 1, "e": [1, 2]}\n', '{"x": "1"}\n']
    paths = [write_file(text, f"{index}.txt") for index, text in enumerate(texts)]
    assert "pandas" not in list_imported_modules(READ_SCRIPT + WRITE_SCRIPT, tmp_path / "a.parquet", *paths)


def test_decoding_a_schema_imports_only_its_reader(write_file, tmp_path):
    np.save(tmp_path / "a.npy", np.eye(2))
    pq.write_table(pa.table({"x": [1.0]}), tmp_path / "a.parquet")
    paths = {"npy": tmp_path / "a.npy", "parquet": tmp_path / "a.parquet"}
    paths.update(delimited=write_file("x\n1\n"), jsonl=write_file('{"x": 1}\n', "a.json"))
    script = "import sys\nfrom mrkmeans.formats.wire.records import RecordCodec\nRecordCodec().loads(sys.argv[1])\n"
    for module, path in paths.items():
        modules = list_imported_modules(
            script, RecordCodec().dumps(infer_schema(find_local_files([path]), ReadOptions()))
        )
        assert [name for name in paths if f"mrkmeans.formats.readers.{name}" in modules] == [module]
