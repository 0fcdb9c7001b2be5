"""The real Debezium captures a PostgreSQL that is being written to, and its events are loaded."""

import datetime as dt
import json
import os
import shutil
import subprocess
from decimal import Decimal

import pytest

from support.avro import avro_schema, avro_value, encoder
from support.engines import on_the_java_worker
from support.landing import load
from support.processes import wait_until
from support.readers import by_key, read_deltalake
from support.servers.postgres import capturing, postgres_programs, running_postgres
from support.topics import Topic

pytestmark = on_the_java_worker

# `orders` has the default replica identity, so its deletes have only their key.
TABLES = """
CREATE TYPE mood AS ENUM ('calm', 'keen');
CREATE FUNCTION large() RETURNS text LANGUAGE sql
    AS 'SELECT string_agg(md5(random()::text), '''') FROM generate_series(1, 100)';
CREATE TABLE orders (
    id bigint PRIMARY KEY, n integer NOT NULL DEFAULT 0, status text NOT NULL DEFAULT 'open',
    small smallint, paid boolean, single real, ratio double precision, price numeric(12, 2),
    wide numeric(38, 10), free numeric, day date, local timestamp, milli timestamp(3),
    zoned timestamptz NOT NULL DEFAULT now(), clock time, span interval, token uuid, mood mood,
    doc jsonb, raw bytea, tags text[], counts integer[], prices numeric(6, 2)[], body text
);
ALTER TABLE orders ALTER body SET STORAGE EXTERNAL, ALTER raw SET STORAGE EXTERNAL;
CREATE TABLE people (id integer PRIMARY KEY, name text, bio text, version integer NOT NULL);
ALTER TABLE people REPLICA IDENTITY FULL, ALTER bio SET STORAGE EXTERNAL;
CREATE TABLE edges (
    id integer PRIMARY KEY, day date, local timestamp, milli timestamp(3), zoned timestamptz,
    free numeric, ratio double precision, place point
);
CREATE TABLE stock (id integer PRIMARY KEY, load integer);
INSERT INTO stock SELECT k, 0 FROM generate_series(1, 50) k;
CREATE FUNCTION new_order(k bigint, is_large boolean) RETURNS void LANGUAGE sql AS $$
    INSERT INTO orders VALUES (
        k, 0, 'né "' || k || E'"\\n', k % 100, k % 2 = 0, k / 8.0, random(), random() * 2e6 - 1e6,
        -k * 123456789012345678.0123456789, round(k / 7.0, (k % 12)::int),
        DATE '1969-01-01' + k::int, now(), now(), now(), localtime, k * interval '1.5 s',
        gen_random_uuid(), 'keen', jsonb_build_object('k', k),
        CASE WHEN is_large THEN large()::bytea ELSE '\\x00ff' END, ARRAY['a', NULL, k::text],
        ARRAY[k, 2], ARRAY[1.25, NULL, -0.01], CASE WHEN is_large THEN large() END
    ) ON CONFLICT DO NOTHING
$$;
SELECT new_order(k, k % 10 = 0) FROM generate_series(1, 600) k;
INSERT INTO people SELECT k, 'p' || k, large(), 0 FROM generate_series(1, 100) k;
"""
EDGES = """
INSERT INTO edges VALUES
    ({0} + 1, 'infinity', 'infinity', 'infinity', 'infinity', 1 / 3.0, 'Infinity', '(1,2)'),
    ({0} + 2, '-infinity', '-infinity', '-infinity', '-infinity', 1e-30, '-Infinity', NULL),
    ({0} + 3, '0044-03-15 BC', '0044-03-15 BC', '12000-01-01', '12000-01-01', 1e30, 0, NULL);
"""
RELOADS = """
TRUNCATE stock; INSERT INTO stock SELECT k, 1 FROM generate_series(20, 40) k;
TRUNCATE stock; INSERT INTO stock SELECT k, 2 FROM generate_series(30, 35) k;
"""
# Each client has keys of its own, so that none waits for another. A transaction stays open for a
# moment after its changes, so some of them begin before the snapshot and commit after it.
WRITES = r"""
\set k random(0, 174) * 4 + :client_id + 1
\set p random(0, 29) * 4 + :client_id + 1
\set choice random(1, 10)
BEGIN;
UPDATE orders SET n = n + 1, price = price + 0.01, zoned = clock_timestamp() WHERE id = :k;
\if :choice = 1
DELETE FROM orders WHERE id = :k;
DELETE FROM people WHERE id = :p;
\elif :choice = 2
SELECT new_order(:k, :k % 10 = 0);
INSERT INTO people VALUES (:p, 'new', large(), 0) ON CONFLICT DO NOTHING;
\elif :choice = 3
UPDATE orders SET id = id + 1000 WHERE id = :k AND body IS NULL
    AND NOT EXISTS (SELECT FROM orders WHERE id = :k + 1000);
UPDATE people SET id = id + 1000 WHERE id = :p
    AND NOT EXISTS (SELECT FROM people WHERE id = :p + 1000);
\else
UPDATE people SET version = version + 1 WHERE id = :p;
\endif
\sleep 20 ms
COMMIT;
"""


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    """The folder of the events, with each table's final rows as JSON beside them."""
    if not (os.environ.get("TRINO_JAVA") and shutil.which("mvn") and postgres_programs()):
        pytest.skip("needs Maven, PostgreSQL's server, and TRINO_JAVA set to the `java` of a JDK.")
    folder = tmp_path_factory.mktemp("captured")
    (script := folder / "writes.sql").write_text(WRITES)
    with running_postgres() as database:
        database.run(TABLES + EDGES.format(0))
        writes = database.command("pgbench", "-n", "-c", 4, "-T", 280, "-f", script, "postgres")

        def transactions():
            return int(database.run("SELECT txid_current()"))

        with subprocess.Popen(writes) as writers, capturing(database, folder) as wait_for:
            try:
                wait_for(b'"op":"u"')
                enough = transactions() + 1500
                wait_until(lambda: writers.poll() is not None or transactions() > enough, 120)
                assert writers.poll() is None
            finally:
                writers.terminate()
            clients = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'"
            wait_until(lambda: int(database.run(clients)) == 0)
            database.run(RELOADS)
            database.run(EDGES.format(10) + "INSERT INTO people VALUES (0, 'the last', '', 0);")
            wait_for(b"the last")
        for table in ("orders", "people", "stock"):
            (folder / f"{table}.json").write_text(
                database.run(f"SELECT json_agg(t) FROM {table} t")
            )
    return folder


def microseconds(interval):
    hours, minutes, seconds = map(float, interval.split(":"))
    return round((hours * 3600 + minutes * 60 + seconds) * 1e6)


# How a value that PostgreSQL printed as JSON looks in the table.
TYPED = {
    "single": float,
    "ratio": float,
    "day": dt.date.fromisoformat,
    "local": dt.datetime.fromisoformat,
    "milli": dt.datetime.fromisoformat,
    "zoned": dt.datetime.fromisoformat,
    "span": microseconds,
    "doc": json.dumps,
    "raw": lambda text: bytes.fromhex(text[2:]),
}


def expected_rows(captured, table):
    rows = json.loads((captured / f"{table}.json").read_text(), parse_float=Decimal)
    return by_key(
        [
            {n: TYPED[n](v) if n in TYPED and v is not None else v for n, v in r.items()}
            for r in rows
        ]
    )


def loaded(cli, path, events, table, sequence):
    flags = ["--format", "debezium", "--key", "id", "--sequence", sequence]
    summary = cli.json("upsert", path, *events, *flags, "--set", f"source_table={table}")
    rows = read_deltalake(path)
    own = [name for name in rows.column_names if not name.startswith(("__", "source."))]
    return summary, by_key(rows.select(own))


def test_the_capture_has_a_snapshot_and_every_kind_of_change(captured):
    lines = (captured / "bare.jsonl").read_text().splitlines()
    events = [event for event in map(json.loads, lines) if event]

    found = {(event["source"]["table"], event["op"]) for event in events}

    assert found >= {(table, operation) for table in ("orders", "people") for operation in "rcud"}
    assert any("__debezium_unavailable_value" in line for line in lines)
    assert any(event["op"] == "c" and event["after"]["id"] > 1000 for event in events)


@pytest.mark.parametrize("table", ["orders", "people"])
@pytest.mark.parametrize(("form", "sequence"), [("typed", "source.lsn"), ("flat", "__lsn")])
def test_events_with_schemas_give_the_rows_of_the_database(
    cli, path, captured, table, form, sequence
):
    summary, rows = loaded(cli, path, [captured / f"{form}.jsonl"], table, sequence)

    assert rows == expected_rows(captured, table)
    assert summary["rejected"] == 0


@pytest.mark.parametrize("form", ["typed", "bare"])
def test_truncates_apply_in_order_and_only_once_however_often_they_come(
    cli, path, captured, tmp_path, form
):
    events, again = captured / f"{form}.jsonl", tmp_path / "again.jsonl"
    lines = events.read_bytes().splitlines(keepends=True)
    last = max(number for number, line in enumerate(lines) if b'"op":"t"' in line)
    again.write_bytes(b"".join(line for line in lines[: last + 1] if b'"op":"r"' not in line))

    summary, rows = loaded(cli, path, [events], "stock", "source.lsn")

    assert (rows, summary["deleted"]) == (expected_rows(captured, "stock"), 50 + 21)
    assert loaded(cli, path, [again], "stock", "source.lsn")[1] == rows


def as_avro(lines, registry):
    encoders = {}
    for line in lines:
        if (wrapped := json.loads(line)) is None:
            yield None
            continue
        if (text := json.dumps(connect := wrapped["schema"])) not in encoders:
            encoders[text] = encoder(schema := avro_schema(connect), registry.register(schema))
        yield encoders[text](avro_value(connect, wrapped["payload"]))


@pytest.mark.parametrize("form", ["typed", "flat", "avro"])
def test_events_that_come_through_a_topic_give_the_rows_of_the_database(
    cli, captured, kafka, registry, form
):
    values, keys = (
        [None if line == b"null" else line for line in (captured / name).read_bytes().splitlines()]
        for name in ("flat.jsonl" if form == "flat" else "typed.jsonl", "keys.jsonl")
    )
    if form == "avro":
        values, keys = (
            list(as_avro((c or "null" for c in each), registry)) for each in (values, keys)
        )
    topic, sequence = Topic(kafka), "__lsn" if form == "flat" else "source.lsn"
    topic.send(*values if form == "flat" else zip(keys, values, strict=False))

    for table in ["orders", "people"] + ["stock"] * (form != "flat"):
        given = [topic.url, "--set", f"schema_registry={registry.url}"]
        summary, rows = loaded(cli, cli.folder / table, given, table, sequence)

        assert rows == expected_rows(captured, table)
        assert summary["rejected"] == 0


def test_events_without_schemas_give_the_values_that_json_can_spell(cli, path, captured):
    _, rows = loaded(cli, path, [captured / "bare.jsonl"], "public.orders", "source.lsn")

    def plain(rows):
        names = ["n", "status", "paid", "ratio", "zoned", "token", "tags", "counts", "body"]
        return {key: [row[name] for name in names] for key, row in rows.items()}

    assert plain(rows) == plain(expected_rows(captured, "orders"))


def test_events_give_the_same_rows_over_several_commands(cli, path, captured, tmp_path):
    lines = (captured / "typed.jsonl").read_bytes().splitlines(keepends=True)

    for start in range(0, len(lines), 700):
        (part := tmp_path / f"{start}.jsonl").write_bytes(b"".join(lines[start : start + 700]))
        _, rows = loaded(cli, path, [part], "orders", "source.lsn")

    assert rows == expected_rows(captured, "orders")


def test_deletes_by_key_alone_are_rejected_under_a_sequence_of_the_rows_own(
    landing, path, captured
):
    content = (captured / "typed.jsonl").read_bytes()
    options = {"format": "debezium", "source_table": "orders"}

    worker = load(landing, path, {"a.jsonl": content}, sequence="n", **options)

    deletes = [line for line in content.decode().splitlines() if '"op":"d"' in line]
    assert [r.record for r in worker.rejects] == [d for d in deletes if '"table":"orders"' in d]


def test_values_beyond_delta_become_the_nearest_that_it_holds(landing, path, captured):
    content = (captured / "typed.jsonl").read_bytes()
    first, last = dt.datetime.min, dt.datetime.max

    worker = load(landing, path, {"a.jsonl": content}, format="debezium", source_table="edges")

    rows = by_key(read_deltalake(path))
    for snapshot_or_stream in (0, 10):
        found = [rows[snapshot_or_stream + key] for key in (1, 2, 3)]
        assert [row["day"] for row in found] == [last.date(), first.date(), first.date()]
        assert [row["local"] for row in found] == [last, first, first]
        assert [row["milli"] for row in found] == [last, first, last]
        assert [row["zoned"].replace(tzinfo=None) for row in found] == [last, first, last]
        assert [row["free"] for row in found] == [Decimal("0." + "3" * 18), 0, None]
        assert [row["ratio"] for row in found] == [float("inf"), float("-inf"), 0]
        assert found[0]["place"]["y"] == 2
    assert ["It is applied, but" in reject.reason for reject in worker.rejects] == [True, True]
