import numpy as np
import pytest
from scipy import sparse

from mrkmeans.core.data.rows import is_rejected
from mrkmeans.core.kernels.points import to_dense
from mrkmeans.errors import UserError
from mrkmeans.formats.readers.bad_rows import BadRowCollector
from mrkmeans.formats.readers.inference import infer_schema
from mrkmeans.formats.readers.splits import read_all_rows
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.local import find_local_files

ROWS = np.random.default_rng(0).integers(1, 9, (40, 7)) * (np.random.default_rng(1).random((40, 7)) < 0.3)


@pytest.fixture
def write_archive(tmp_path):
    """Return a function that saves the arrays of a CSR matrix, with `overrides` replacing or adding arrays."""

    def write_archive(rows=ROWS, **overrides):
        matrix = sparse.csr_array(rows)
        arrays = {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape", "format")}
        np.savez(tmp_path / "a.npz", **arrays | overrides)
        return tmp_path / "a.npz"

    return write_archive


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo"])
@pytest.mark.parametrize(("compressed", "dtype"), [(True, "f8"), (False, "f4"), (False, "i8"), (True, "?")])
def test_scipy_output_round_trips(read_input, tmp_path, monkeypatch, sparse_format, compressed, dtype):
    monkeypatch.setattr("mrkmeans.formats.readers.npz.CHUNK_VALUES", 9)
    sparse.save_npz(tmp_path / "a.npz", sparse.csr_array(ROWS.astype(dtype)).asformat(sparse_format), compressed)
    table = read_input(tmp_path / "a.npz", split_bytes=500)
    assert (table.columns, table.schema.sparse_width) == (["x"], 7)
    assert to_dense(table.values).tolist() == ROWS.astype(dtype).tolist()
    assert max(batch.values.size for batch in table.batches) < 9 + 7


def test_indices_are_sorted_duplicates_summed_and_zeros_dropped(read_input, write_archive):
    matrix = read_input(write_archive(ROWS[:2], data=[1, 2, 3, 0], indices=[5, 1, 5, 2], indptr=[0, 3, 4])).values
    assert (matrix.values.tolist(), matrix.column_indices.tolist(), matrix.row_offsets.tolist()) == (
        [2, 4],
        [1, 5],
        [0, 2, 2],
    )


def test_weights_array_is_a_second_column(read_input, write_archive):
    path = write_archive(weights=np.arange(40))
    assert read_input(path, weight="weights", split_bytes=500).weights.tolist() == list(range(40))
    assert read_input(path).passthrough_values == {"weights": list(range(40))}
    assert read_input(path, expected_columns=[f"x{i}" for i in range(7)]).values.tolist() == ROWS.tolist()


def test_missing_value_raises_or_is_skipped_or_rejected_by_option(read_input, write_archive):
    rows = ROWS.astype(float)
    rows[5, 3], rows[9, 6] = np.nan, np.inf
    with pytest.raises(UserError, match=r"row 5 \(from 0\), column 'x': .*missing"):
        read_input(path := write_archive(rows))
    assert np.flatnonzero(np.isnan(to_dense(read_input(path, missing="skip").values)).any(axis=1)).tolist() == [5, 9]
    batch = read_all_rows(infer_schema(find_local_files([path]), ReadOptions(bad_rows=2)), BadRowCollector(2))
    assert np.flatnonzero(is_rejected(batch.values)).tolist() == [5, 9]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"shape": [40, 3]}, "outside its 3 columns"),
        ({"shape": [41, 7]}, "cannot be read"),
        ({"shape": [40, 2**40]}, "limit"),
        ({"indptr": -np.arange(41)}, "cannot be read"),
        ({"data": [1.0]}, "`data` is truncated"),
        ({"data": [1j]}, "real numbers"),
        ({"data": [None]}, "real numbers"),
        ({"format": "coo", "shape": [2**40, 7]}, "rows exceed the limit"),
        ({"format": "dia"}, "tocsr"),
        ({"format": "csc"}, "cannot be read"),
        ({"weights": [1.0]}, "each of the 40 rows"),
    ],
)
def test_rejects_invalid_archive(read_input, write_archive, overrides, message):
    with pytest.raises(UserError, match=message):
        read_input(write_archive(**overrides))


def test_rejects_dense_truncated_or_modified_archive(read_input, write_archive, write_file, tmp_path):
    np.savez(tmp_path / "dense.npz", ROWS)
    with pytest.raises(UserError, match=r"'arr_0'.*sparse"):
        read_input(tmp_path / "dense.npz")
    content = write_archive(np.full((400, 7), 2.0)).read_bytes()
    for corrupt_content in content[:-90], content.replace(np.float64(2).tobytes(), np.float64(3).tobytes(), 1):
        with pytest.raises(UserError, match="cannot be read"):
            read_input(write_file(corrupt_content, "b.npz"), split_bytes=5000)
