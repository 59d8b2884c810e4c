import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc


@pytest.fixture(params=["parquet", "orc"])
def write_typed_table(request, tmp_path):
    def write_typed_table(columns, name="table"):
        {"parquet": pq, "orc": orc}[request.param].write_table(pa.table(columns), tmp_path / name)
        return tmp_path / name

    return write_typed_table
