import io

import numpy as np
import pytest

from mrkmeans.errors import UserError

VALUES = np.arange(30.0).reshape(10, 3)


def encode_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_float_arrays_are_memory_mapped_without_copying(read_input, write_file, dtype):
    content = encode_npy(VALUES.astype(dtype))
    batches = read_input(write_file(content), split_bytes=100).batches
    assert len(batches) > 1
    for batch in batches:
        assert isinstance(batch.values, np.memmap)
        assert not batch.values.flags.writeable
    assert content.endswith(b"".join(batch.values.tobytes() for batch in batches))


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.asfortranarray(VALUES), "f8"),
        (VALUES.astype(">f8"), "f8"),
        (VALUES.astype("u1"), "f4"),
        (VALUES.astype("i4"), "f8"),
        (VALUES.astype("f2"), "f4"),
    ],
)
def test_other_layouts_are_converted_exactly(read_input, write_file, array, dtype):
    table = read_input(write_file(encode_npy(array)), split_bytes=100)
    assert (table.values.dtype, table.values.tolist()) == (dtype, VALUES.tolist())
    assert table.schema.sample_medians == (13.5, 14.5, 15.5)


def test_columns_are_selected_by_generated_names(read_input, write_file):
    table = read_input(write_file(encode_npy(VALUES)), keep=["x0"], weight="x2")
    assert [table.passthrough_values["x0"], table.values[:, 0].tolist(), table.weights.tolist()] == VALUES.T.tolist()


def test_infinity_is_missing_without_modifying_the_file(read_input, write_file):
    path = write_file(encode_npy(np.array([1, np.inf])))
    with pytest.raises(UserError, match=r"row 1 \(from 0\), column 'x0'"):
        read_input(path)
    table = read_input(path, missing="skip")
    assert np.isnan(table.values).tolist() == [[False], [True]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_npy(np.array([{}, 1], object)), "type object"),
        (encode_npy(np.zeros((2, 2, 2))), "shape"),
        (encode_npy(np.zeros((0, 2))), "no rows"),
        (encode_npy(np.zeros((2, 0))), r"no (numeric )?column"),
        (encode_npy(np.zeros((0, 10**9))), "limit"),
        (encode_npy(VALUES)[:-1], "cannot be read"),
        (encode_npy(VALUES)[:20], "cannot be read"),
    ],
    ids=range(7),
)
def test_rejects_unsupported_empty_or_truncated_arrays(read_input, write_file, content, message):
    with pytest.raises(UserError, match=message):
        read_input(write_file(content))
