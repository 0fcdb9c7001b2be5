"""Histories, totals and synced tables of the real flights, against the same in DuckDB's SQL."""

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from support.files import drop
from support.flights import read_flights
from support.readers import read_duckdb

pytestmark = pytest.mark.slow

GROUPS = ["--shards", 4, "--groups", 2, "--once"]
# Where each aircraft was last sent. A later line wins a tie, and a repeat starts no version.
HISTORY = """
WITH records AS (
    SELECT * FROM arrived QUALIFY line = max(line) OVER (PARTITION BY tailnum, time_hour)
), marked AS (
    SELECT *, (origin, dest) IS DISTINCT FROM lag((origin, dest)) OVER plane AS starts
    FROM records WINDOW plane AS (PARTITION BY tailnum ORDER BY time_hour)
), numbered AS (
    SELECT *, sum(starts::INT) OVER (PARTITION BY tailnum ORDER BY time_hour) AS run FROM marked
), versions AS (
    SELECT tailnum, max(time_hour) AS time_hour, origin, dest,
        arg_max(flight, time_hour) AS flight, min(time_hour) AS __START_AT
    FROM numbered GROUP BY tailnum, run, origin, dest
)
SELECT *, lead(__START_AT) OVER (PARTITION BY tailnum ORDER BY __START_AT) AS __END_AT FROM versions
"""
TOTALS = """
SELECT carrier, dest, origin, sum(distance)::BIGINT AS distance, min(dep_delay) AS dep_delay,
    max(arr_delay) AS arr_delay, arg_min(tailnum, line) AS tailnum,
    arg_max(air_time, line) AS air_time, count(*) AS flights
FROM arrived WHERE origin <> 'EWR' GROUP BY ALL
"""


@pytest.fixture(scope="module")
def flights():
    return read_flights().sample(fraction=1, shuffle=True, seed=3)


def land(folder, rows):
    """In three formats, so that the order across files counts too."""
    first, second, third = rows.iter_slices(len(rows) // 3 + 1)
    drop(folder, "1.csv", first.write_csv())
    second.write_parquet(staged := folder / ".second")
    drop(folder, "2.parquet", staged.read_bytes())
    drop(folder, "3.jsonl", third.write_ndjson())


def assert_as_in_sql(path, query, rows):
    with duckdb.connect() as sql:
        sql.execute("SET TimeZone = 'UTC'")
        sql.register("arrived", rows.with_row_index("line").to_arrow())
        expected = sql.sql(query).pl()
    found = pl.from_arrow(read_duckdb(path)).select(expected.columns)
    assert len(expected) > 100
    assert_frame_equal(found, expected, check_row_order=False)


def test_shuffled_flights_give_each_aircrafts_history(cli, landing, path, flights):
    rows = flights.select("tailnum", "time_hour", "origin", "dest", "flight").drop_nulls()
    land(landing, rows)
    rules = ["--key", "tailnum", "--sequence", "time_hour", "--scd2", "--scd2-ignore", "flight"]

    cli("run", landing, path, *rules, "--set", "max_files_per_batch=1", *GROUPS)

    assert_as_in_sql(path, HISTORY, rows)
    cli("verify", path)


def test_flights_give_each_routes_totals(cli, landing, path, flights):
    functions = {"distance": "sum", "dep_delay": "min", "arr_delay": "max", "tailnum": "first"}
    functions |= {"air_time": "last_non_null"}
    rows = flights.select("carrier", "dest", "origin", *functions)
    land(landing, rows)
    rules = [f"--aggregate={name}={function}" for name, function in functions.items()]
    rules += ["--derive", "flights=1", "--aggregate", "flights=sum"]
    rules += ["--where", "origin <> 'EWR'", "--key", "carrier,dest,origin"]

    cli("run", landing, path, *rules, *GROUPS)

    assert_as_in_sql(path, TOTALS, rows)


def test_each_nights_export_of_the_flights_leaves_just_its_rows(cli, landing, path, flights):
    key = ["time_hour", "carrier", "flight"]
    first = flights.filter(pl.col("month") <= 10)
    late = pl.col("arr_delay") + (pl.col("day") == 13).cast(pl.Int64)
    second = flights.filter(pl.col("month") >= 2).with_columns(late).reverse()
    drop(landing, "monday.csv", first.write_csv())
    cli("run", landing, path, "--key", ",".join(key), "--mode", "sync", *GROUPS)
    drop(landing, "tuesday.csv", second.write_csv())

    counts = cli.json("run", landing, path, "--groups", 2, "--once")

    assert_as_in_sql(path, "SELECT * EXCLUDE line FROM arrived", second)
    assert counts["unchanged"] == len(first.join(second, first.columns, nulls_equal=True))
    assert counts["deleted"] == len(first.join(second, key, how="anti"))
