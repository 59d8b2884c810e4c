import json
import os
import re
import subprocess
from pathlib import Path

import duckdb
import numpy as np
import onnx
import pytest
import sqlglot
from onnx.reference import ReferenceEvaluator

from mrkmeans import UserError, export_model, fit_model
from mrkmeans.formats.export import SQL_DIALECTS
from mrkmeans.formats.results import array_files
from tests import export_cases
from tests.export_cases import CASES, assert_same_labels

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    return export_cases.fit_and_predict(tmp_path_factory.mktemp("export"), request.param)


def export_sql(model, dialect):
    export_model(model, path := model.with_name(f"{dialect}.sql"), format="sql", dialect=dialect, table="customers")
    return path.read_text()


def test_duckdb_gives_the_labels_of_predict(case):
    model, table, expected = case
    result = (
        duckdb.connect().register("customers", table).sql(export_sql(model, "duckdb")).to_arrow_table().sort_by("id")
    )
    assert result.column_names == [*table.column_names, "cluster", "distance"]
    assert_same_labels(result["cluster"], result["distance"], expected)


@pytest.fixture(scope="module")
def run_postgres(tmp_path_factory):
    """A function that runs a script in a new database in single-user mode, which opens no socket."""
    if not (binaries := sorted(Path("/usr/lib/postgresql").glob("*/bin"))):
        pytest.skip("PostgreSQL is not installed")
    directory = tmp_path_factory.mktemp("postgres") / "data"
    # PostgreSQL refuses to run as root, so root runs it under another user id in a user namespace.
    prefix = ["unshare", "--map-user=1000"] * (os.geteuid() == 0)
    subprocess.run([*prefix, binaries[-1] / "initdb", "-N", "-E", "UTF8", directory], check=True, capture_output=True)

    def run_script(script):
        command = [*prefix, binaries[-1] / "postgres", "--single", "-j", "-D", directory, "postgres"]
        process = subprocess.run(command, input=script, text=True, capture_output=True, check=True)
        assert "ERROR" not in process.stderr, process.stderr

    return run_script


def test_postgres_gives_the_labels_of_predict(case, run_postgres, tmp_path):
    model, table, expected = case
    types = {"int64": "bigint", "double": "float8", "bool": "boolean", "string": "text"}
    columns = ", ".join(
        f"""\"{field.name.replace('"', '""')}" {types.get(str(field.type), "float8[]")}""" for field in table.schema
    )
    rows = re.sub(r"NaN|Infinity", r'"\g<0>"', json.dumps(table.to_pylist()))
    run_postgres(
        f"CREATE TEMP TABLE customers AS SELECT * FROM json_to_recordset($j${rows}$j$) AS r({columns});"
        f"COPY (SELECT cluster, distance FROM ({export_sql(model, 'postgres')}) q ORDER BY id) TO '{tmp_path}/out' CSV;"
    )
    assert_same_labels(*np.genfromtxt(tmp_path / "out", delimiter=",").T, expected)


@pytest.mark.parametrize("dialect", SQL_DIALECTS)
def test_every_dialect_parses_as_one_select(case, dialect):
    (query,) = sqlglot.parse(export_sql(case[0], dialect), dialect)
    assert query.named_selects == ["*", "cluster", "distance"]
    model = json.loads((case[0] / "model.json").read_text())
    literals = {literal.this for literal in query.find_all(sqlglot.exp.Literal)}
    categories = {category for column in model.get("categories", ()) for category in column["levels"]}
    assert literals >= {category for category in categories if "${" not in category}


def build_onnx_inputs(onnx_model, table):
    names = {entry.key: json.loads(entry.value) for entry in onnx_model.metadata_props}
    columns = table.to_pydict() | {f"vector[{j}]": np.stack(table["vector"].to_numpy())[:, j] for j in range(3)}
    inputs = {"values": np.array([columns[name] for name in names["values"]], float).T}
    if names["categories"]:
        strings = [["" if value is None else str(value) for value in columns[name]] for name in names["categories"]]
        inputs["categories"] = np.array(strings, object).T
    return inputs


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_onnx_gives_the_labels_of_predict(case):
    model, table, expected = case
    export_model(model, path := model.with_name("model.onnx"), format="onnx")
    onnx.checker.check_model(onnx_model := onnx.load(path), full_check=True)
    assert_same_labels(*ReferenceEvaluator(onnx_model).run(None, build_onnx_inputs(onnx_model, table)), expected)


def test_documented_faiss_recipe_builds_an_index_with_the_same_lists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("vectors.npy", vectors := np.random.default_rng(0).standard_normal((2000, 8), np.float32))
    result = fit_model("vectors.npy", "model", k=16)
    export_model("model", "centers.npy", format="npy")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    exec(next(block for block in blocks if "faiss" in block), namespace := {})
    index = namespace["index"]
    assert [index.invlists.list_size(cluster) for cluster in range(16)] == result.sizes.tolist()
    assert index.search(vectors[:5], 1)[1].ravel().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("options", "format_name", "expected_name"),
    [
        ({"method": "dbscan"}, "sql", "dbscan"),
        ({"k": 2, "text": "species"}, "onnx", "--text"),
        ({"k": 2, "scale": "standard"}, "npy", "--scale"),
        ({"k": 2, "outliers": 0.1}, "npy", "--outliers"),
    ],
)
def test_unsupported_model_is_refused_by_name(tmp_path, options, format_name, expected_name):
    fit_model(ROOT / "data/iris.csv", tmp_path / "model", **options)
    with pytest.raises(UserError, match=expected_name):
        export_model(tmp_path / "model", tmp_path / "scorer", format=format_name)
    assert not (tmp_path / "scorer").exists()


def test_only_an_export_is_overwritten(run_cli, write_file):
    model, path = run_cli("fit", ROOT / "data/iris.csv", "-k", 3).directory, write_file("SELECT 1", "mine.sql")
    run_cli("export", model, "--format", "sql", output=path, status=2)
    assert path.read_text() == "SELECT 1"
    path.unlink()
    for table in "first", "second":
        run_cli("export", model, "--format", "sql", "--table", table, output=path)
    assert "second" in path.read_text()
    run_cli("export", model, "--format", "sql", "--table", "a; DROP TABLE b", output=path)
    assert len(duckdb.extract_statements(path.read_text())) == 1


def test_export_to_the_centers_file_of_the_model_keeps_its_directory_replaceable(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "MAX_JSON_CENTER_VALUES", 1)
    fit_model(ROOT / "data/iris.csv", tmp_path / "model", k=3)
    export_model(tmp_path / "model", tmp_path / "model/centers.npy", format="npy")
    fit_model(ROOT / "data/iris.csv", tmp_path / "model", k=2)
    assert len(np.load(tmp_path / "model/centers.npy")) == 2
