import numpy as np
import pytest

from mrkmeans.core.data.rows import Rows
from mrkmeans.formats.wire import records
from mrkmeans.formats.wire.records import RecordCodec


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("n", [0, 3, 40, 3000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_record_round_trips_bitwise_as_one_line(tmp_path, is_mapped, n, dtype):
    points = np.random.default_rng(n).standard_normal((n, 4)).astype(dtype)[:, ::2]
    points[:1] = np.nan, -np.inf
    codec = RecordCodec(tmp_path if is_mapped else None)
    line = codec.write(7, Rows.from_points(points))
    codec.close()
    assert b"\n" not in line and (b'"file"' in line) == (is_mapped and n == 3000)
    key, rows = RecordCodec().read(line)
    assert (key, rows.points.shape, rows.points.tobytes()) == (7, points.shape, points.tobytes())


def test_memory_mapped_array_is_referenced_without_a_copy(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(8000.0).reshape(-1, 4))
    mapped_slice = np.load(tmp_path / "rows.npy", mmap_mode="r")[700:1500]
    np.testing.assert_array_equal(RecordCodec().loads(RecordCodec(tmp_path).dumps(mapped_slice)), mapped_slice)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    "tag", ["collections.Counter", "mrkmeans.core.unknown.Rows", "mrkmeans.core.data.rows.Unknown"]
)
def test_rejects_unregistered_record_type(tag):
    with pytest.raises(ValueError, match=tag):
        RecordCodec().loads(b'{"@": "%b"}' % tag.encode())


@pytest.mark.parametrize("line_terminator", [b"", b"\n", b"\t\n"])
def test_wrapped_records_round_trip_at_any_line_length(monkeypatch, line_terminator):
    values = [["a \\ b\t\\\\", 12], {"c": "\\"}]
    for max_length in range(1, 30):
        monkeypatch.setattr(records, "MAX_OUTPUT_LINE_BYTES", max_length)
        output = b"\n".join(
            records.ValueProtocol(RecordCodec(), wraps_lines=True).write(None, value) for value in values
        )
        lines = [line + line_terminator for line in output.split(b"\n")]
        assert max(map(len, lines)) <= max_length + 1 + len(line_terminator)
        assert list(map(RecordCodec().loads, records.join_continuation_lines(lines))) == values
