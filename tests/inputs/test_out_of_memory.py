"""Running out of memory is no fault of the file or the rows that are being read."""

from unittest.mock import Mock

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import HeadraceError, StorageError, Table
from headrace.inputs.formats import columnar_file
from headrace.storage.damage import decoding
from headrace.storage.storage import Storage
from headrace.table.journals import replayable
from support.landing import AT_ONCE, Landing
from support.readers import values

SHORTAGES = [
    pa.ArrowMemoryError("malloc of size 1073741824 failed"),
    MemoryError(),
    OSError("Couldn't deserialize thrift: std::bad_alloc"),
    OSError("ZSTD decompression failed: Allocation error : not enough memory"),
    OSError("zlib inflateInit failed: (unknown error)"),
    pa.ArrowException("Unknown error: Failed to launch worker thread: Resource unavailable"),
]


@pytest.mark.parametrize("error", SHORTAGES)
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


@pytest.mark.parametrize("error", SHORTAGES)
def test_a_tables_file_that_memory_ran_out_on_is_not_called_damaged(path, error):
    with pytest.raises(MemoryError), decoding(Storage(path), "a.parquet"):
        raise error


def test_a_sync_that_is_short_of_memory_for_a_rejects_key_keeps_its_row(path, monkeypatch):
    table = Table.create(path, key="id")
    table.upsert([{"id": 1, "v": 1}, {"id": 2, "v": 2}])
    monkeypatch.setattr(replayable, "cast_cells", Mock(side_effect=SHORTAGES[0]))

    with pytest.raises(HeadraceError, match="Memory ran out"):
        table.sync([{"id": 1, "v": 1}, {"id": 2, "v": "bad"}], on_bad_rows="reject")

    assert values(path) == {1: 1, 2: 2}


@pytest.mark.parametrize(
    ("module", "function", "rows"),
    [
        ("values.python_values", "_convert", [{"id": 1, "v": [1]}]),
        ("rows", "_from_arrow", pa.table({"id": [1]})),
        ("rows", "pa.array", pd.DataFrame({"id": [1]})),
    ],
)
def test_rows_that_memory_ran_out_on_are_not_refused(path, monkeypatch, module, function, rows):
    table = Table.create(path, key="id")
    monkeypatch.setattr(f"headrace.inputs.{module}.{function}", Mock(side_effect=SHORTAGES[0]))

    with pytest.raises(MemoryError):
        table.upsert(rows, on_bad_rows="reject")
