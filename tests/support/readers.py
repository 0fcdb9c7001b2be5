"""Readers that are not ours."""

import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import duckdb
import duckdb_extension_delta
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable


def read_deltalake(path, version=None):
    return pa.table(DeltaTable(path, version=version).scan())


def read_polars(path):
    return pl.read_delta(str(path)).to_arrow()


def read_duckdb(path, where="true"):
    query = f"SELECT * FROM delta_scan(?) WHERE {where}"
    return _duckdb().execute(query, [str(path)]).to_arrow_table()


READERS = [read_deltalake, read_polars, read_duckdb]

_NO_CRASH_REPORTS = (
    "<clickhouse><send_crash_reports><enabled>false</enabled></send_crash_reports></clickhouse>"
)
_CLICKHOUSE = """
import sys, chdb
connection = chdb.connect(f":memory:?config-file={sys.argv[1]}")
sys.stdout.buffer.write(connection.query(sys.argv[2], "Parquet").bytes())
"""


def read_clickhouse(path, suffix=""):
    """It reads only below its working directory, so it gets a process of its own."""
    query = f"SELECT * FROM deltaLakeLocal('{path}') {suffix}"
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.xml")).write_text(_NO_CRASH_REPORTS)
        command = [sys.executable, "-c", _CLICKHOUSE, config, query]
        return pq.read_table(pa.BufferReader(subprocess.check_output(command, cwd=path)))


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
