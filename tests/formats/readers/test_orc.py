import datetime

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import orc

from mrkmeans.errors import UserError
from mrkmeans.formats.readers import orc as orc_reader
from mrkmeans.formats.readers.splits import plan_input_splits

VALUES = np.random.default_rng(0).random((20_000, 2))
TABLE = pa.table({"name": [f"n{i}" for i in range(20_000)], "a.b": VALUES[:, 0], "c": VALUES[:, 1]})


@pytest.fixture
def orc_path(tmp_path):
    return tmp_path / "000000_0"


@pytest.mark.parametrize("compression", ["uncompressed", "zlib", "snappy", "zstd", "lz4"])
def test_rows_are_independent_of_split_size(read_input, orc_path, compression):
    orc.write_table(TABLE, orc_path, compression=compression, stripe_size=1, batch_size=1100)
    for split_bytes in (1, 1 << 30):
        table = read_input(orc_path, split_bytes=split_bytes)
        np.testing.assert_array_equal(table.values, VALUES)
        assert table.passthrough_values == {"name": TABLE["name"].to_pylist()}
    assert len(plan_input_splits(table.schema, 0, 1)) == orc.ORCFile(orc_path).nstripes > 1


def test_rejects_corrupt_or_empty_file(read_input, orc_path, write_file):
    orc.write_table(TABLE, orc_path, compression="zlib")
    content = orc_path.read_bytes()
    for corrupt_content in (content[:-20], content[:2000], content[:3] + b"\x11\0\0" + b"\xff" * 9000 + content[9006:]):
        with pytest.raises(UserError, match="cannot be read"):
            read_input(write_file(corrupt_content, "broken"))
    orc.write_table(TABLE[:0], orc_path)
    with pytest.raises(UserError, match="no rows"):
        read_input(orc_path)


def test_text_starting_with_orc_is_not_detected_as_orc(read_input, write_file):
    assert read_input(write_file("ORC\tx\n1.5\t2\n")).columns == ["ORC", "x"]


def test_julian_dates_preserve_year_month_and_day(read_input, orc_path):
    pyorc = pytest.importorskip("pyorc")
    # (Julian date as Spark displays it, the same day in the proleptic Gregorian calendar)
    date_pairs = [("0001-01-03", "0001-01-01"), ("1066-10-14", "1066-10-20"), ("1582-10-04", "1582-10-14")]
    date_pairs += [("1582-10-15", "1582-10-15"), ("2024-02-29", "2024-02-29")]
    julian_dates, gregorian_dates = (
        [datetime.datetime.fromisoformat(day) for day in date_strings] for date_strings in zip(*date_pairs)
    )
    with (
        open(orc_path, "wb") as file,
        pyorc.Writer(file, "struct<x:double,day:date,at:timestamp>", compression=0) as writer,
    ):
        writer.writerows(
            (0.5, timestamp.date(), timestamp.replace(tzinfo=datetime.UTC)) for timestamp in gregorian_dates
        )
    assert read_input(orc_path).passthrough_values["day"] == [timestamp.date() for timestamp in gregorian_dates]

    # Append Spark's calendar field to the footer, and update the footer length at the start of the postscript.
    content, file = orc_path.read_bytes(), orc.ORCFile(orc_path)
    footer_end, footer_length = -1 - content[-1], file.file_footer_length + 2
    assert 130 <= footer_length < 1 << 14
    orc_path.write_bytes(
        content[:footer_end]
        + b"\x58\x01\x08"
        + bytes([footer_length & 127 | 128, footer_length >> 7])
        + content[footer_end + 3 :]
    )
    passthrough_values = read_input(orc_path).passthrough_values
    assert passthrough_values["day"] == [timestamp.date() for timestamp in julian_dates]
    assert [timestamp["whole_microseconds"] for timestamp in passthrough_values["at"]] == julian_dates


def test_long_strings_are_decoded_in_bounded_batches(read_input, orc_path, monkeypatch):
    monkeypatch.setattr(orc_reader, "CHUNK_BYTES", 50_000)
    batch_byte_counts, coalesce_batches = [], orc_reader.coalesce_batches
    monkeypatch.setattr(
        orc_reader,
        "coalesce_batches",
        lambda batches, max_rows: coalesce_batches(
            (batch_byte_counts.append(batch.nbytes) or batch for batch in batches), max_rows
        ),
    )
    orc.write_table(pa.table({"text": ["long" * 500] * 500, "x": VALUES[:500, 0]}), orc_path, compression="zstd")
    assert len(read_input(orc_path).values) == 500
    assert max(batch_byte_counts) < 100_000
