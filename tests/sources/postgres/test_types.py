"""The type map. Each value goes through a copy and through the stream."""

import datetime as dt
import math
from decimal import Decimal

import pytest

import headrace
from headrace.declaration import Declaration
from headrace.delta.schema import type_name
from support.readers import read_deltalake, read_duckdb

SETUP = """
CREATE TYPE mood AS ENUM ('good', 'so, so'); CREATE TYPE pair AS (a int, b text);
CREATE DOMAIN price AS numeric(6, 2); CREATE DOMAIN prices AS price[];
"""
LAST = dt.datetime(9999, 12, 31, 23, 59, 59, 999_999)
TEXT = '\ufeff "a",\r\n\\.\n\\N ü😀'

# The source's type and value, with the lake's.
EXACT = [
    ("boolean", "true", "boolean", True),
    ("smallint", "-32768", "short", -32768),
    ("integer", "7", "integer", 7),
    ("bigint", "-9223372036854775808", "long", -(2**63)),
    ("oid", "4294967295", "long", 2**32 - 1),
    ("real", "0.5", "float", 0.5),
    ("double precision", "0.30000000000000004", "double", 0.1 + 0.2),
    ("double precision", "-Infinity", "double", -math.inf),
    ("double precision", "5e-324", "double", 5e-324),
    ("numeric(10, 2)", "-12.5", "decimal(10, 2)", Decimal("-12.5")),
    ("numeric(38, 0)", "9" * 38, "decimal(38, 0)", Decimal("9" * 38)),
    ("numeric(3, -2)", "12300", "decimal(5, 0)", 12300),
    ("numeric(2, 5)", "0.00012", "decimal(5, 5)", Decimal("0.00012")),
    ("numeric(50, 1)", "1" * 45 + ".5", "string", "1" * 45 + ".5"),
    ("numeric", "1.25000000000000000000000", "decimal(38, 18)", Decimal("1.25")),
    ("price", "9.99", "decimal(6, 2)", Decimal("9.99")),
    ("text", TEXT, "string", TEXT),
    ("text", "", "string", ""),
    ("varchar(9)", "NULL", "string", "NULL"),
    ("char(3)", "a", "string", "a  "),
    ("bytea", "\\x00ff", "binary", b"\0\xff"),
    ("bytea", "\\x", "binary", b""),
    ("date", "0001-01-01", "date", dt.date.min),
    (
        "timestamp",
        "2026-03-04 05:06:07.000089",
        "timestamp_ntz",
        dt.datetime(2026, 3, 4, 5, 6, 7, 89),
    ),
    ("timestamptz", "1800-01-01 02:00+02", "timestamp", dt.datetime(1800, 1, 1, tzinfo=dt.UTC)),
    ("time", "24:00", "string", "24:00:00"),
    ("interval", "1 year 2 days 03:04", "string", "P1Y2DT3H4M"),
    ("uuid", "0" * 32, "string", "00000000-0000-0000-0000-000000000000"),
    ("jsonb", '{"a":[1,null]}', "string", '{"a": [1, null]}'),
    ("mood", "so, so", "string", "so, so"),
    ("pair", '(1,"x y")', "string", '(1,"x y")'),
    ("int4range", "[1,5]", "string", "[1,6)"),
    ("point", "(1,2)", "string", "(1,2)"),
    ("box[]", "{(1,1),(0,0);(2,2),(0,0)}", "string", "{(1,1),(0,0);(2,2),(0,0)}"),
    ("int[]", "{1,NULL,3}", "list<element: int32>", [1, None, 3]),
    ("int[]", "{}", "list<element: int32>", []),
    (
        "text[]",
        r'{"a,b","","NULL",NULL,"\"\\{"}',
        "list<element: string>",
        ["a,b", "", "NULL", None, '"\\{'],
    ),
    ("bytea[]", r'{"\\x01",NULL}', "list<element: binary>", [b"\1", None]),
    (
        "timestamp[]",
        '{"2026-01-01 00:00"}',
        "list<element: timestamp[us]>",
        [dt.datetime(2026, 1, 1)],
    ),
    ("mood[]", '{good,"so, so"}', "list<element: string>", ["good", "so, so"]),
    ("prices", "{1.5}", "list<element: decimal(6, 2)>", [Decimal("1.5")]),
]
# The source's type and value, with the nearest that the lake holds.
ALTERED = [
    ("numeric(5, 2)", "NaN", None),
    ("numeric", "Infinity", None),
    ("numeric", "1e20", None),
    ("numeric", "3" * 60, None),
    ("numeric", "0.6666666666666666666666", Decimal("0.666666666666666667")),
    ("date", "infinity", dt.date.max),
    ("date", "0044-03-15 BC", dt.date.min),
    ("date", "12000-01-01", dt.date.max),
    ("timestamp", "infinity", LAST),
    ("timestamptz", "-infinity", dt.datetime.min.replace(tzinfo=dt.UTC)),
    ("int[]", "{{1,2},{3,4}}", None),
    ("int[]", "[0:1]={1,2}", [1, 2]),
    ("date[]", "{infinity}", [dt.date.max]),
]


def mirror_values(mirroring, cases, **keywords):
    """Row 1 is copied and row 2 streamed, each with the values; rows 3 and 4 have nulls."""
    columns = ", ".join(f"c{n} {case[0]}" for n, case in enumerate(cases))
    insert = f"INSERT INTO t VALUES (%s{', %s' * len(cases)})"
    mirroring.db(f"{SETUP} CREATE TABLE t (id int PRIMARY KEY, {columns})")
    mirroring.db(
        f"ALTER DATABASE {mirroring.db.name} SET datestyle = 'German';"
        f"ALTER DATABASE {mirroring.db.name} SET timezone = 'Asia/Kathmandu';"
        f"ALTER DATABASE {mirroring.db.name} SET bytea_output = 'escape';"
        f"ALTER DATABASE {mirroring.db.name} SET extra_float_digits = -3;"
        f"ALTER DATABASE {mirroring.db.name} SET client_encoding = 'LATIN1'"
    )
    for key in (1, 2):
        mirroring.db(insert, key, *(case[1] for case in cases))
        mirroring.db(insert, key + 2, *[None] * len(cases))
        mirroring.start(**keywords)
    assert mirroring.reasons() == []
    return [list(row.values())[1:] for row in mirroring.rows("t")]


def test_each_type_keeps_its_values_whatever_the_servers_settings(mirroring):
    rows = mirror_values(mirroring, EXACT)

    values, nulls = [case[3] for case in EXACT], [None] * len(EXACT)
    assert rows == [values, values, nulls, nulls]
    table = headrace.Table.open(mirroring.path("t"))
    assert list(map(type_name, table.to_arrow().schema.types))[1:] == [case[2] for case in EXACT]
    assert len(read_duckdb(mirroring.path("t"))) == 4
    assert len(table.rejects()) == 0
    assert table.verify(source=True).problems == ()


def test_a_value_that_delta_cannot_hold_keeps_its_row_current_and_leaves_a_reject(mirroring):
    rows = mirror_values(mirroring, ALTERED)

    assert rows[:2] == [[case[2] for case in ALTERED]] * 2
    table = headrace.Table.open(mirroring.path("t"))
    records = {reject.record for reject in table.rejects()}
    assert len(records) == 2 * len(ALTERED)
    assert {'{"id": "1", "c0": "NaN"}', '{"id": "2", "c5": "infinity"}'} <= records
    assert table.verify(source=True).problems == ()


def test_a_declared_type_is_read_from_the_sources_text(mirroring):
    cases = [("numeric", "3" * 60), ("date", "infinity"), ("numeric", "1e25"), ("numeric", "NaN")]
    types = {"c0": "string", "c1": "string", "c2": "decimal(30,0)", "c3": "double"}

    rows = mirror_values(mirroring, cases, declarations={"t": Declaration(types=types)})

    assert [row[:3] for row in rows[:2]] == [["3" * 60, "infinity", 10**25]] * 2
    assert math.isnan(rows[1][3])


@pytest.mark.parametrize("way", ["alter", "declaration"])
def test_a_type_that_is_declared_later_brings_the_lost_values(mirroring, way):
    mirror_values(mirroring, [("numeric", "1e30")])

    if way == "alter":
        headrace.Table.open(mirroring.path("t")).alter(types={"c0": "string"})
        mirroring.until(mirroring.reasons)
        mirroring.settle()
    else:
        mirroring.start(declarations={"t": Declaration(types={"c0": "string"})})

    assert [row["c0"] for row in mirroring.rows("t")] == [str(10**30)] * 2 + [None] * 2


def test_two_keys_never_become_one(mirroring):
    mirroring.db("CREATE TABLE t (id numeric, day date, PRIMARY KEY (id, day))")
    mirroring.start()

    mirroring.after(
        "INSERT INTO t VALUES (1e-30, '9999-12-31'), (2e-30, '9999-12-31'), (2e-30, 'infinity')",
        "DELETE FROM t WHERE day = 'infinity'",
    )

    assert [Decimal(row["id"]) for row in mirroring.rows("t")] == [
        Decimal("1e-30"),
        Decimal("2e-30"),
    ]
    reasons = {reject.reason for reject in headrace.Table.open(mirroring.path("t")).rejects()}
    assert any("so the row has no key" in reason for reason in reasons)


def test_many_altered_values_leave_few_rejects(mirroring):
    mirroring.db(
        "CREATE TABLE t (id int PRIMARY KEY, until date);"
        "INSERT INTO t SELECT i, 'infinity' FROM generate_series(1, 500) i"
    )

    mirroring.start()

    rejects = headrace.Table.open(mirroring.path("t")).rejects()
    assert len(rejects) == 100
    assert sum("400 more rows" in reject.reason for reject in rejects) == 1
    assert read_deltalake(mirroring.path("t"))["until"].null_count == 0
