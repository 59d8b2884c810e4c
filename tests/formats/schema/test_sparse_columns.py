import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet
import pytest
from scipy import sparse
from sklearn.cluster import KMeans as ScikitKMeans
from sklearn.datasets import dump_svmlight_file

from mrkmeans.core.kernels.points import to_dense
from mrkmeans.errors import UserError
from mrkmeans.formats.results.initial_centers import load_initial_centers
from mrkmeans.formats.schema.schema import SparseColumnName
from mrkmeans.options.fit import FitOptions

WIDTH = 1030
ROWS = np.random.default_rng(0).random((30, WIDTH)) * (np.random.default_rng(1).random((30, WIDTH)) < 0.01)
ROWS[np.arange(30), np.arange(30) % 3 - 1] = 4
FILE_FORMATS = ["npy", "npz", "libsvm", "parquet", "orc", "avro"]


@pytest.fixture
def write_vectors(tmp_path):
    def write_vectors(file_format, rows=ROWS, name="rows"):
        path = tmp_path / f"{name}.{file_format}"
        vectors = [
            {"type": 0, "size": len(row), "indices": np.flatnonzero(row).tolist(), "values": row[row != 0].tolist()}
            for row in rows
        ]
        if file_format == "npy":
            np.save(path, rows)
        elif file_format == "npz":
            sparse.save_npz(path, sparse.csr_array(rows))
        elif file_format == "libsvm":
            dump_svmlight_file(rows, np.arange(len(rows)) + 0.5, str(path), zero_based=False)
        elif file_format == "avro":
            array_types = {"indices": {"type": "array", "items": "int"}, "values": {"type": "array", "items": "double"}}
            fields = [
                {"name": name, "type": data_type}
                for name, data_type in {"type": "int", "size": "int", **array_types}.items()
            ]
            column = {"name": "features", "type": {"type": "record", "name": "vector", "fields": fields}}
            with open(path, "wb") as file:
                row_schema = {"type": "record", "name": "row", "fields": [column]}
                pytest.importorskip("fastavro").writer(file, row_schema, [{"features": vector} for vector in vectors])
        else:
            data_type = pa.struct(
                {"type": "i1", "size": "i4", "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
            )
            table = pa.table({"age": np.arange(len(rows)) + 0.5, "features": pa.array(vectors, data_type)})
            getattr(pa, file_format).write_table(table, path)
        return path

    return write_vectors


@pytest.mark.parametrize("file_format", FILE_FORMATS[1:])
def test_wide_vectors_remain_sparse(read_input, write_vectors, file_format):
    table = read_input(write_vectors(file_format), split_bytes=900, streamed=True)
    assert (len(table.columns), table.schema.sparse_width) == (1, WIDTH)
    np.testing.assert_allclose(to_dense(table.values), ROWS, rtol=1e-15)


@pytest.mark.parametrize(("file_format", "scalar_column"), [("libsvm", "label"), ("parquet", "age")])
def test_scalar_next_to_vector_passes_through_unless_selected(read_input, write_vectors, file_format, scalar_column):
    path, scalar_values = write_vectors(file_format), (np.arange(30) + 0.5).tolist()
    assert list(read_input(path).passthrough_values) == [scalar_column]
    weighted_table = read_input(path, weight=scalar_column)
    assert (weighted_table.weights.tolist(), weighted_table.schema.sparse_width) == (scalar_values, WIDTH)
    assert read_input(path, keep=["features"]).values[:, 0].tolist() == scalar_values
    combined_values = read_input(path, columns=[scalar_column, "features"]).values
    np.testing.assert_allclose(combined_values, np.column_stack([scalar_values, ROWS]), rtol=1e-15)


@pytest.mark.parametrize("fit_format", FILE_FORMATS[:3])
def test_model_from_one_format_predicts_on_other_formats(run_cli, write_vectors, fit_format):
    fit_result = run_cli("fit", write_vectors(fit_format), "--init", write_vectors("npz", ROWS[:3], "start"))
    expected_labels = ScikitKMeans(3, init=ROWS[:3], n_init=1).fit(ROWS).labels_.tolist()
    assert fit_result.labels.tolist() == expected_labels
    for file_format in FILE_FORMATS[:4]:
        assert (
            run_cli("predict", fit_result.directory, write_vectors(file_format)).labels.tolist() == expected_labels
        ), file_format


def test_selecting_elements_densifies_vector(run_cli, write_vectors):
    path = write_vectors("libsvm")
    assert "sparse" in run_cli("fit", path, "-k", 3, "--method", "fuzzy", status=2).stderr
    assert run_cli("fit", path, "-k", 3, "--method", "fuzzy", "--columns", "features[:]").centers.shape == (3, WIDTH)


def test_libsvm_is_read_at_model_width(read_input, write_file, small_chunks):
    path = write_file("0 2:1.5\n" * 40 + "1 9000000:7 1:2\n")
    assert read_input(path).schema.sparse_width == 9_000_000
    for expected in SparseColumnName.from_name("features", 3), [f"features[{i}]" for i in range(3)]:
        assert to_dense(read_input(path, expected_columns=expected).values)[-2:].tolist() == [[0, 1.5, 0], [2, 0, 0]]
    table = read_input(write_file("0 2:1.5\n"), expected_columns=SparseColumnName.from_name("features0", 5000))
    assert table.values.column_indices.tolist() == [2]
    with pytest.raises(UserError, match="index 0"):
        read_input(write_file("0 0:1.5\n"), expected_columns=SparseColumnName.from_name("features", 5000))


def test_rejects_bad_lines_among_sparse_rows(run_cli, write_file):
    path = write_file("0 2:1.5\n1 5000:2\n1 7:x\n1 3:nan\n\n0 2:1.4\n")
    assert run_cli("fit", path, "-k", 2, "--bad-rows", 2).labels.tolist() == [0, 1, -1, -1, 0]


@pytest.mark.parametrize("file_format", ["npy", "npz", "parquet"])
def test_rejects_width_that_differs_from_model(read_input, write_vectors, file_format):
    with pytest.raises(UserError, match=r"1,?030"):
        read_input(write_vectors(file_format), expected_columns=SparseColumnName.from_name("features", WIDTH + 1))


def test_loads_initial_centers_from_dense_and_sparse_formats(write_vectors, write_table):
    rows = np.array([[0, 1.5, 0], [0, 0, 0], [2, 0, 3]])
    sparse_centers_path = write_table("cluster,column,value\n0,1,1.5\n2,0,2\n2,2,3\n")
    for init in (
        rows,
        sparse.coo_matrix(rows),
        write_vectors("npz", rows),
        write_vectors("npy", rows),
        write_table(rows),
        sparse_centers_path,
    ):
        centers = load_initial_centers(FitOptions(init=init), SparseColumnName.from_name("x", 3))
        assert centers.scipy_array.toarray().tolist() == rows.tolist()
        assert load_initial_centers(FitOptions(init=init), ("c0", "c1", "c2")).tolist() == rows.tolist()
        with pytest.raises(UserError):
            load_initial_centers(FitOptions(init=init), SparseColumnName.from_name("x", 2))
