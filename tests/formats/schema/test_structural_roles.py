"""Column selection by values and types, independent of column names."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrkmeans.errors import UserError

RNG = np.random.default_rng(0)
VECTORS = RNG.normal(size=(40, 6)).astype(np.float32)
COUNTS = RNG.integers(20, 400, 40)


@pytest.fixture
def read_columns(read_input, tmp_path):
    def read_columns(arrays, **options):
        pq.write_table(pa.table(arrays), tmp_path / "a.parquet")
        return read_input(tmp_path / "a.parquet", **options)

    return read_columns


@pytest.mark.parametrize(
    "vectors", [list(VECTORS), pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS.reshape(-1, 2, 3))]
)
def test_float_vector_is_clustered_alone(read_columns, vectors):
    token_ids = list(RNG.integers(30_000, size=(40, 8)))
    table = read_columns({"a": COUNTS, "b": token_ids, "c": vectors, "d": COUNTS / 7})
    np.testing.assert_array_equal(table.values, VECTORS)
    assert table.passthrough_reasons == dict.fromkeys("abd", "beside a vector")


@pytest.mark.parametrize("other_column", [list(VECTORS), COUNTS / 7], ids=["second vector", "float"])
def test_short_list_with_another_feature_is_ambiguous(read_columns, other_column):
    columns = {"a": list(VECTORS[:, :2]), "b": other_column}
    with pytest.raises(UserError, match=r"'b'.*--keep.*--columns"):
        read_columns(columns)
    assert read_columns(columns, keep=["b"]).columns == ["a[0]", "a[1]"]
    assert len(read_columns(columns, columns=["a", "b"]).columns) > 2


def test_truncated_vector_is_rejected(read_input, write_file):
    text = "".join(
        f'{count},"{np.array2string(row, threshold=4, edgeitems=2)}"\n' for count, row in zip(COUNTS, VECTORS)
    )
    with pytest.raises(UserError, match=r"'b'.*truncated"):
        read_input(write_file("a,b\n" + text))


@pytest.mark.parametrize(
    ("values", "is_index"),
    [
        (np.arange(1, 13), True),
        (RNG.permutation(500)[:300] + 7000, True),
        (np.sort(RNG.integers(1000, size=300)), False),
        (RNG.permutation(100_000)[:50], False),
    ],
    ids=["short sequence", "shuffled with gaps", "sorted measurements", "distinct by chance"],
)
def test_integers_with_improbably_few_duplicates_are_an_index(read_columns, values, is_index):
    assert read_columns({"a": values, "b": RNG.normal(size=len(values))}).passthrough_reasons == (
        {"a": "index"} if is_index else {}
    )


@pytest.mark.parametrize(
    ("header", "offset", "is_ambiguous"), [("", 20_000, True), ("a,b\n", 10**6, True), ("a,b\n", 20_000, False)]
)
def test_dominant_column_of_repeated_long_integers_is_ambiguous(read_input, write_file, header, offset, is_ambiguous):
    values = np.repeat(offset + RNG.permutation(50_000)[:40], [1, 2] * 20)
    path = write_file(header + "".join(f"{value},{value % 7}\n" for value in values))
    if is_ambiguous:
        with pytest.raises(UserError, match=r"--keep.*--columns"):
            read_input(path)
    else:
        assert read_input(path).columns == ["a", "b"]


@pytest.mark.parametrize("lists", [list(VECTORS[:, :2]), list(RNG.integers(9, size=(40, 4)))], ids=["position", "tags"])
def test_short_list_with_several_numeric_columns_is_ambiguous(read_columns, lists):
    with pytest.raises(UserError, match=r"--keep.*--columns"):
        read_columns({"a": COUNTS, "b": COUNTS[::-1], "c": lists})


def test_libsvm_label_passes_through_with_few_features(read_input, write_file):
    assert list(read_input(write_file("0.5 1:1 2:2\n1.5 1:3 2:4\n")).passthrough_reasons) == ["label"]
