"""Every listed reader reads the encodings of large files, fresh and compacted."""

import json
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from headrace import Table
from support.engines import on_the_java_worker, read_spark
from support.files import actions, live_files
from support.readers import read_clickhouse, read_deltalake, read_duckdb, read_polars

COUNT = 70_000


def varied():
    """Neighbours differ by as much as their types allow, which delta encoding must wrap around."""
    random = np.random.default_rng(0)

    def integers(kind, low, high):
        values = random.integers(low, high, COUNT, endpoint=True)
        values[1000:1004] = low, high, low, high
        return pa.array(values, kind, mask=random.random(COUNT) < 0.1)

    def decimals(digits):
        values = integers(pa.int64(), 1 - 10 ** min(digits, 18), 10 ** min(digits, 18) - 1)
        scaled = [value and Decimal(value).scaleb(-2) for value in values.to_pylist()]
        return pa.array(scaled, pa.decimal128(digits, 2))

    words = random.choice(["new", "paid", "é", "", None], COUNT)
    return pa.table(
        {
            "id": np.arange(COUNT),
            "long": integers(pa.int64(), -(2**63), 2**63 - 1),
            "int": integers(pa.int32(), -(2**31), 2**31 - 1),
            "day": integers(pa.int32(), 0, 40_000).cast(pa.date32()),
            "moment": integers(pa.int64(), 0, 2**41).cast(pa.timestamp("ms", "UTC")),
            "d9": decimals(9),
            "d18": decimals(18),
            "d30": decimals(30),
            "word": pa.array(words, pa.string()),
            "note": [f"{value:x}" * 3 for value in random.integers(2**60, 2**62, COUNT)],
        }
    )


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path, rows = tmp_path_factory.mktemp("encodings") / "table", varied()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("HEADRACE_CACHE_DIR", str(path.with_name("cache")))
        table = Table.create(path, key="id")
        table.upsert(rows)
        table.upsert(rows[:100])
        table.compact(full=True)
        table.upsert(rows[60_000:])
        table.upsert(rows[500:510])
    return path, rows.cast(table.schema)


@on_the_java_worker
@pytest.mark.parametrize("name", ["deltalake", "Polars", "DuckDB", "ClickHouse", "Spark", "Trino"])
def test_a_reader_finds_every_value(request, written, name):
    path, rows = written
    read = {
        "deltalake": lambda: read_deltalake,
        "Polars": lambda: read_polars,
        "DuckDB": lambda: read_duckdb,
        "ClickHouse": lambda: read_clickhouse,
        "Spark": lambda: partial(read_spark, request.getfixturevalue("spark")),
        "Trino": lambda: request.getfixturevalue("trino").read,
    }[name]()

    found = read(path)

    found = found if isinstance(found, pa.Table) else pa.Table.from_pylist(found, rows.schema)
    assert found.cast(rows.schema).sort_by("id").equals(rows)


@on_the_java_worker
@pytest.mark.parametrize("column", ["long", "d9", "d18", "word", "note"])
def test_a_filter_skips_no_row_that_it_wants(written, column):
    path, rows = written
    value = rows[column].drop_null()[-1]

    found = read_duckdb(path, f""""{column}" = '{value.as_py()}'""")

    assert len(found) == len(rows.filter(pc.equal(rows[column], value))) > 0


def test_free_text_has_no_bounds_unless_it_is_the_key(tmp_path):
    rows = varied()[:5000]
    for key in ("id", "note"):
        Table.create(tmp_path / key, key=key).upsert(rows)
        (add,) = actions(tmp_path / key, 0, "add")
        bounds = json.loads(add["stats"])["minValues"]
        assert ("note" in bounds, bounds["word"]) == (key == "note", "")


def test_the_values_of_deleted_rows_leave_the_dictionaries(path):
    table = Table.create(path, key="id")
    table.upsert(pa.table({"id": range(COUNT), "v": ["secret", *["a", "b", "c"] * (COUNT // 3)]}))
    table.delete([{"id": 0}])

    table.compact(full=True)

    (file,) = live_files(path)
    assert "RLE_DICTIONARY" in pq.read_metadata(file).row_group(0).column(1).encodings
    assert b"secret" not in file.read_bytes()
