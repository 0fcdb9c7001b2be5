"""Running out of memory is no fault of the file that is being read."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import StorageError, Table
from headrace.inputs.formats import columnar_file
from support.landing import AT_ONCE, Landing
from support.readers import values


@pytest.mark.parametrize(
    "error",
    [
        pa.ArrowMemoryError("malloc of size 1073741824 failed"),
        MemoryError(),
        OSError("Couldn't deserialize thrift: std::bad_alloc"),
    ],
)
def test_a_file_that_memory_ran_out_on_waits_and_loads_later(landing, path, monkeypatch, error):
    Table.create(path, key="id", options=AT_ONCE)
    pq.write_table(pa.table({"id": [1], "v": [2]}), landing / "a.parquet")

    def fail(*arguments, **keywords):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(columnar_file, "open_parquet", fail)
        for _ in range(5):
            with pytest.raises(StorageError, match=r"Memory ran out while reading a\.parquet"):
                Landing(landing, path).run()
    Landing(landing, path).run()

    assert values(path) == {1: 2}
