import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrkmeans.formats.readers import parquet, record_batches
from mrkmeans.formats.readers.inference import infer_schema
from mrkmeans.formats.readers.splits import read_all_rows
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.local import find_local_files

CHUNK_BYTES, ROW_COUNT, LONG_TEXT = 32 << 10, 600, "long " * 800
PLAIN_ENCODING = {"use_dictionary": False, "compression": "zstd"}
COLUMN_CASES = {
    "dictionary": (pa.array([LONG_TEXT] * ROW_COUNT), {}),
    "long only at the end": (pa.array([None] + ["a"] * 299 + [LONG_TEXT] * 300), {}),
    "category": (pa.array([LONG_TEXT] * ROW_COUNT).dictionary_encode(), {}),
    "large": (pa.array(["a"] * 300 + [LONG_TEXT] * 300, pa.large_string()), {}),
    "plain": (pa.array([LONG_TEXT] * ROW_COUNT), PLAIN_ENCODING),
    "prefixes": (pa.array([LONG_TEXT] * ROW_COUNT), {**PLAIN_ENCODING, "column_encoding": {"t": "DELTA_BYTE_ARRAY"}}),
    "fixed bytes": (pa.array([LONG_TEXT.encode()] * ROW_COUNT, pa.binary(len(LONG_TEXT))), {}),
    "lists of text": (pa.array([[]] + [["a", LONG_TEXT]] * (ROW_COUNT - 1)), {}),
    "lists of zeros": (pa.array([[0] * (200 + i) for i in range(ROW_COUNT)]), {}),
    "struct": (pa.array([{"n": 1, "s": LONG_TEXT}] * ROW_COUNT), {}),
    "map": (pa.array([[("k", LONG_TEXT)]] * ROW_COUNT, pa.map_(pa.string(), pa.string())), {}),
}


@pytest.mark.parametrize("case", COLUMN_CASES)
def test_long_values_are_decoded_in_bounded_batches(read_input, tmp_path, monkeypatch, case):
    for module in (parquet, record_batches):
        monkeypatch.setattr(module, "CHUNK_BYTES", CHUNK_BYTES)
    monkeypatch.setattr(record_batches, "MAX_DECODE_BYTES", 4 * CHUNK_BYTES)
    monkeypatch.setattr(record_batches, "UNKNOWN_SIZE_BATCH_ROWS", 32)
    batch_sizes, iter_batches = [], pq.ParquetFile.iter_batches

    def iter_batches_and_record_sizes(*arguments, **options):
        for batch in iter_batches(*arguments, **options):
            batch_sizes.append(batch.nbytes)
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", iter_batches_and_record_sizes)
    column, options = COLUMN_CASES[case]
    path = tmp_path / "table.parquet"
    pq.write_table(pa.table({"x": np.arange(ROW_COUNT) / 2, "t": column}), path, **options)
    table = read_input(path)
    assert table.values[:, 0].tolist() == [i / 2 for i in range(ROW_COUNT)]
    assert table.passthrough_values == (
        {"t.s": [LONG_TEXT] * ROW_COUNT} if case == "struct" else {"t": column.to_pylist()}
    )
    assert max(batch_sizes) < 8 * CHUNK_BYTES
    assert len(table.batches) > 20


def test_read_all_rows_does_not_retain_text_columns(tmp_path):
    path = tmp_path / "table.parquet"
    pq.write_table(
        pa.table({"x": np.arange(20_000) / 2, "t": pa.DictionaryArray.from_arrays([0] * 20_000, [LONG_TEXT])}),
        path,
        store_schema=False,
    )
    schema = infer_schema(find_local_files([path]), ReadOptions())
    pool, default_pool = pa.proxy_memory_pool(pa.default_memory_pool()), pa.default_memory_pool()
    pa.set_memory_pool(pool)
    try:
        assert len(read_all_rows(schema).values) == 20_000
    finally:
        pa.set_memory_pool(default_pool)
    assert 0 < pool.max_memory() < 20_000 * len(LONG_TEXT) * 0.75
