"""Readers that are not ours."""

from functools import cache
from pathlib import Path

import duckdb
import duckdb_extension_delta
import polars as pl
import pyarrow as pa
from deltalake import DeltaTable


def read_deltalake(path, version=None):
    return pa.table(DeltaTable(path, version=version).scan())


def read_polars(path):
    return pl.read_delta(str(path)).to_arrow()


def read_duckdb(path, where="true"):
    query = f"SELECT * FROM delta_scan(?) WHERE {where}"
    return _duckdb().execute(query, [str(path)]).to_arrow_table()


READERS = [read_deltalake, read_polars, read_duckdb]


def by_key(table, key="id"):
    """Return the rows by key, and fail if a key has two."""
    rows = table.to_pylist() if isinstance(table, pa.Table) else table
    keyed = {row[key]: row for row in rows}
    assert len(keyed) == len(rows), "a key has two rows"
    return keyed


def values(path, column="v", key="id"):
    return {found: row[column] for found, row in by_key(read_deltalake(path), key).items()}


@cache
def _duckdb():
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(config=offline)
    package = Path(duckdb_extension_delta.__file__).parent
    connection.load_extension(str(next(package.rglob("delta.duckdb_extension"))))
    connection.execute("SET TimeZone = 'UTC'")
    return connection
