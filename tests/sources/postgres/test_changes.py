"""A mirror's rows: the copy, each kind of change, large values and transactions."""

import math
import random
import threading

import pytest
from deltalake import DeltaTable

import headrace
from headrace.declaration import Declaration, DeclaredMerging, DeclaredShaping
from headrace.sources.postgres import following, reader
from headrace.sources.postgres.server import snapshot
from support.mirroring import assert_mirrors, totals_of
from support.readers import READERS, read_deltalake

ITEMS = "CREATE TABLE t (id int PRIMARY KEY, v text, n int);"
FILL = "INSERT INTO t SELECT i, 'v' || i, 0 FROM generate_series(1, {}) i;"
# Values of over 2 kB that are stored apart, and so are left out of an update that keeps them.
LARGE = """
CREATE TABLE t (id int PRIMARY KEY, v text, n int); ALTER TABLE t ALTER v SET STORAGE EXTERNAL;
INSERT INTO t SELECT i, repeat(md5(i::text), 200), 0 FROM generate_series(1, 60) i;
"""


def shaped(**steps):
    return {"t": Declaration(shaping=DeclaredShaping(**steps))}


def test_the_library_copies_and_then_applies_each_change_once(db, tmp_path):
    db(ITEMS + FILL.format(100) + "CREATE TABLE empty (a int, b text, PRIMARY KEY (b, a))")

    first = headrace.mirror(db.url, tmp_path)
    db("UPDATE t SET n = 1 WHERE id <= 10; DELETE FROM t WHERE id > 95; INSERT INTO t VALUES (0)")
    second, third = (headrace.mirror(db.url, tmp_path)["public.t"] for _ in range(2))

    assert (first["public.t"].inserted, first["public.empty"].inserted) == (100, 0)
    assert (second.inserted, second.updated, second.deleted) == (1, 10, 5)
    assert (third.version, third.updated) == (second.version, 0)
    for read in READERS:
        assert_mirrors(db, tmp_path, "t", read=read)
        assert read(tmp_path / "public/empty").column_names == ["a", "b"]
    assert headrace.Table.open(tmp_path / "public/empty").status().key == ("b", "a")
    assert headrace.Table.open(tmp_path / "public/t").verify(source=True).ok


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL", "USING INDEX t_pkey"])
def test_an_update_of_the_key_is_a_delete_and_an_insert(mirroring, identity):
    mirroring.db(ITEMS + FILL.format(9) + f"ALTER TABLE t REPLICA IDENTITY {identity}")
    mirroring.start()

    copies = mirroring.after(
        "UPDATE t SET id = id + 100 WHERE id < 4; UPDATE t SET n = 5, v = NULL WHERE id > 7",
        "UPDATE t SET id = 1 WHERE id = 102; DELETE FROM t WHERE id = 5",
    )

    mirroring.assert_equal("t")
    assert copies == []


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_large_values_that_an_update_leaves_out_are_kept(mirroring, identity):
    mirroring.db(LARGE + f"ALTER TABLE t REPLICA IDENTITY {identity}")
    mirroring.start()

    copies = mirroring.after(
        "UPDATE t SET n = 1",
        "UPDATE t SET id = id + 100 WHERE id > 5",
        "UPDATE t SET id = id + 100 WHERE id > 150; UPDATE t SET v = NULL WHERE id IN (1, 110)",
        "INSERT INTO t VALUES (0, repeat('x', 9000), 0); UPDATE t SET n = 7 WHERE id = 0",
    )

    mirroring.assert_equal("t")
    assert copies == []


def test_a_large_key_that_an_update_leaves_out_comes_from_the_old_row(mirroring):
    mirroring.db(
        "CREATE TABLE t (id text PRIMARY KEY, n int); ALTER TABLE t ALTER id SET STORAGE EXTERNAL;"
        "INSERT INTO t VALUES (repeat('k', 2500), 0)"
    )
    mirroring.start()

    mirroring.after("UPDATE t SET n = 1")

    mirroring.assert_equal("t")


def test_expressions_see_the_large_values_that_an_update_leaves_out(mirroring):
    mirroring.db(LARGE)
    mirroring.start(declarations=shaped(derive={"size": "LENGTH(v) + n"}, where="n > 0"))

    mirroring.after("UPDATE t SET n = 1 WHERE id > 3", "UPDATE t SET n = 0 WHERE id > 50")

    mirroring.assert_equal("t", "SELECT *, length(v) + n AS size FROM t WHERE n > 0")
    assert headrace.Table.open(mirroring.path("t")).verify(source=True).problems == ()


def test_a_truncate_comes_in_order_with_the_rows_around_it(mirroring):
    mirroring.db(
        ITEMS + FILL.format(20) + "CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)"
    )
    mirroring.start()

    copies = mirroring.after("INSERT INTO t VALUES (50); TRUNCATE t, u; INSERT INTO t VALUES (3)")

    assert (mirroring.rows("t"), mirroring.rows("u")) == ([{"id": 3, "v": None, "n": None}], [])
    assert copies == []


def test_rows_that_were_rolled_back_never_show(mirroring):
    mirroring.db(ITEMS)
    mirroring.start()

    mirroring.after(
        "BEGIN; INSERT INTO t VALUES (1); ROLLBACK",
        "BEGIN; INSERT INTO t VALUES (2); SAVEPOINT s; INSERT INTO t VALUES (3);ROLLBACK TO s; END",
    )

    assert [row["id"] for row in mirroring.rows("t")] == [2]


def test_a_transaction_that_began_first_and_commits_last_is_not_passed_over(mirroring):
    mirroring.db(ITEMS)
    mirroring.start()
    with mirroring.db.connect() as early:
        with early.cursor().copy("COPY t (id) FROM STDIN") as copy:
            copy.write("".join(f"{n}\n" for n in range(1000)))
        mirroring.after("INSERT INTO t VALUES (5000)")
        mirroring.start()

    mirroring.settle()

    mirroring.assert_equal("t")


def test_every_version_of_a_table_has_whole_transactions(mirroring, monkeypatch):
    monkeypatch.setattr("headrace.sources.postgres.server.slot._BLOCK_BYTES", 1)
    mirroring.db(ITEMS + FILL.format(3000))
    mirroring.start()
    first = DeltaTable(mirroring.path("t")).version()

    mirroring.after(*["UPDATE t SET n = n + 1"] * 4)

    versions = range(first, DeltaTable(mirroring.path("t")).version() + 1)
    counts = [set(read_deltalake(mirroring.path("t"), v)["n"].to_pylist()) for v in versions]
    assert {len(each) for each in counts} == {1}
    assert set.union(*counts) == {0, 1, 2, 3, 4}


def test_a_huge_transaction_is_split_and_resumed_in_its_middle(mirroring, monkeypatch):
    monkeypatch.setattr("headrace.sources.postgres.server.slot._BLOCK_BYTES", 1)
    monkeypatch.setattr(reader, "TRANSACTION_BYTES_MAX", 50_000)
    mirroring.db(ITEMS)
    mirroring.start()
    mirroring.db(FILL.format(8000))

    mirroring.until(lambda: mirroring.queues["t"].added)
    partly = len(mirroring.rows("t"))
    mirroring.start()

    assert 0 < partly < 8000
    mirroring.assert_equal("t")
    assert totals_of(mirroring.path("t")) == {"inserted": 8000}


def test_a_copy_in_ranges_under_live_writes_misses_nothing(mirroring, monkeypatch):
    monkeypatch.setattr(snapshot, "RANGE_BYTES", 40_000)
    mirroring.db(ITEMS + FILL.format(10_000))
    chance, lock, ranges = random.Random(1), threading.Lock(), []

    def write(heap):
        with lock, mirroring.db.connect() as other:
            ranges.append(heap)
            other.execute("UPDATE t SET n = n + 1 WHERE id %% 50 = %s", [chance.randrange(50)])
            other.execute("DELETE FROM t WHERE id = %s", [chance.randrange(10_000)])
            other.execute("INSERT INTO t VALUES (%s)", [20_000 + len(ranges)])

    snapshot.BEFORE_RANGE.enable(write)
    mirroring.start()
    mirroring.settle()

    assert len(ranges) > 8
    mirroring.assert_equal("t")
    assert mirroring.reasons() == []


def test_a_history_has_every_version_at_its_commits_time(mirroring):
    mirroring.db(LARGE + "DELETE FROM t WHERE id > 2")
    mirroring.start(declarations={"*": Declaration(merging=DeclaredMerging(scd2=True))})

    times = [mirroring.db.value("SELECT now()")]
    for change in (
        "UPDATE t SET n = 1 WHERE id = 1",
        "UPDATE t SET n = 2 WHERE id = 1",
        "TRUNCATE t",
    ):
        mirroring.db(change)
        times.append(mirroring.db.value("SELECT now()"))
    mirroring.settle()

    rows = sorted((row for row in mirroring.rows("t") if row["id"] == 1), key=lambda r: r["n"])
    assert [(row["n"], len(row["v"])) for row in rows] == [(0, 6400), (1, 6400), (2, 6400)]
    for row, before, after in zip(rows, times, times[1:], strict=False):
        assert before < row["__END_AT"] < after
    assert headrace.Table.open(mirroring.path("t")).verify(source=True).problems == ()


def test_shaping_and_partitioning_apply_to_the_copy_and_to_the_changes(mirroring, monkeypatch):
    monkeypatch.setenv("HEADRACE_HASH_KEY", "a key for this test alone")
    mirroring.db(
        "CREATE TABLE t (no int PRIMARY KEY, mail text, ssn text, at timestamp);"
        "INSERT INTO t VALUES (1, 'secret1', 'secret2', '2026-01-01');"
        "INSERT INTO t VALUES (2, 'secret3', '', '2026-01-02')"
    )
    shaping = DeclaredShaping(
        rename={"no": "id"}, derive={"day": "CAST(at AS DATE)"}, hash=["mail"], drop=["ssn"]
    )
    mirroring.start(
        declarations={"t": Declaration(shaping=shaping, partition_by=["day"], shards=3)}
    )

    mirroring.after(
        "UPDATE t SET at = '2026-02-02', ssn = 'secret4' WHERE no = 1; DELETE FROM t WHERE no = 2",
        "INSERT INTO t VALUES (3, 'secret1', 'secret5', 'infinity')",
    )

    first, third = mirroring.rows("t")
    assert first.keys() == {"id", "mail", "at", "day"}
    assert (first["id"], str(first["day"]), third["id"]) == (1, "2026-02-02", 3)
    assert first["mail"] == third["mail"] != "secret1"
    files = [path for path in mirroring.lake.rglob("*") if path.is_file()]
    assert not any(b"secret" in path.read_bytes() for path in files)
    table = headrace.Table.open(mirroring.path("t"))
    assert "secret" not in repr(table.rejects())
    assert table.verify(source=True).problems == ()


def test_a_secret_column_is_never_stored_under_a_wrong_or_a_new_name(mirroring):
    mirroring.db(ITEMS + FILL.format(3))
    mirroring.begin(declarations=shaped(drop=["vv"]))
    assert "no column 'vv' to hash or drop; did you mean 'v'?" in mirroring.trouble_of("t")
    mirroring.start(declarations=shaped(drop=["v"]))

    mirroring.db("ALTER TABLE t RENAME v TO w; INSERT INTO t VALUES (9, 'x')")

    assert "is now called 'w'" in mirroring.trouble_of("t")
    assert read_deltalake(mirroring.path("t")).column_names == ["id", "n"]
    mirroring.start(declarations=shaped(rename={"w": "v"}, drop=["v"]))
    mirroring.assert_equal("t", "SELECT id, n FROM t")


@pytest.mark.parametrize("is_history", [False, True])
def test_a_secret_that_takes_another_columns_place_is_never_stored(
    mirroring, monkeypatch, is_history
):
    mirroring.db("CREATE TABLE t (id int PRIMARY KEY, v text, ssn text); INSERT INTO t VALUES (1)")
    shaping, merging = DeclaredShaping(drop=["ssn"]), DeclaredMerging(scd2=is_history or None)
    mirroring.start(declarations={"t": Declaration(shaping=shaping, merging=merging)})
    monkeypatch.setattr(mirroring.reader._connected, "_poll_at", math.inf)

    mirroring.db("ALTER TABLE t DROP v; ALTER TABLE t RENAME ssn TO v; ALTER TABLE t ADD ssn text")
    mirroring.db("UPDATE t SET v = 'secret'")

    assert "is now called 'v'" in mirroring.trouble_of("t")
    assert [row["v"] for row in mirroring.rows("t")] == [None]


def test_a_renamed_table_does_not_shed_its_secrets_rules(mirroring):
    mirroring.db(ITEMS + FILL.format(3))
    mirroring.start(declarations=shaped(drop=["v"]))

    mirroring.db("ALTER TABLE t RENAME TO u")

    assert "It was called public.t" in mirroring.trouble_of("u")
    assert not mirroring.path("u").exists()
    mirroring.start(declarations={"u": Declaration()})
    mirroring.assert_equal("u")


def test_a_table_stops_unchanged_when_it_loses_what_an_expression_reads(mirroring):
    mirroring.db(ITEMS + FILL.format(3))
    mirroring.start(declarations=shaped(where="n = 0"))
    before = mirroring.rows("t")

    mirroring.db("ALTER TABLE t DROP n")

    assert "no column 'n', which 'n = 0' reads" in mirroring.trouble_of("t")
    assert mirroring.rows("t") == before


def test_a_large_value_is_right_after_a_change_that_was_rejected(mirroring):
    mirroring.db(LARGE + "ALTER TABLE t ADD c text")
    mirroring.start(declarations={"t": Declaration(types={"c": "int"})})

    mirroring.after("UPDATE t SET c = 'x', v = repeat('n', 9000) WHERE id = 1")
    mirroring.after("UPDATE t SET c = '1' WHERE id = 1")

    mirroring.assert_equal("t", "SELECT id, v, n, c::int FROM t")


def test_a_table_that_cannot_be_opened_for_a_while_loses_no_change(mirroring, monkeypatch):
    monkeypatch.setenv("HEADRACE_HASH_KEY", "a key for this test alone")
    mirroring.db(ITEMS + FILL.format(1) + "CREATE TABLE u (id int PRIMARY KEY)")
    rules = Declaration(shaping=DeclaredShaping(hash=["v"]), merging=DeclaredMerging(scd2=True))
    mirroring.start(declarations={"t": rules})
    with monkeypatch.context() as patched:
        patched.delenv("HEADRACE_HASH_KEY")
        for n in (1, 2, 3):
            mirroring.begin()
            mirroring.db(f"UPDATE t SET n = {n}; INSERT INTO u VALUES ({n})")
            mirroring.settle(but_for=["t"])
        mirroring.assert_equal("u")

    mirroring.settle()

    assert sorted(row["n"] for row in mirroring.rows("t")) == [0, 1, 2, 3]
    assert mirroring.reasons() == []


def test_a_change_of_the_shaping_copies_the_table_again(mirroring):
    mirroring.db(ITEMS + FILL.format(9))
    mirroring.start(declarations=shaped(where="id < 3"))

    mirroring.start(declarations=shaped(where="id > 5"))

    mirroring.assert_equal("t", "SELECT * FROM t WHERE id > 5")


def test_a_full_quota_stops_the_reading_but_not_the_status(mirroring, monkeypatch):
    monkeypatch.setattr(reader, "QUOTA_BYTES", 100_000)
    monkeypatch.setattr("headrace.sources.postgres.server.slot._BLOCK_BYTES", 1)
    monkeypatch.setitem(snapshot.connect.__globals__["_SETTINGS"], "wal_sender_timeout", "1s")
    mirroring.db(ITEMS)
    mirroring.start()
    sender = mirroring.db.slots()[0]["active_pid"]
    mirroring.held.add("t")
    for n in range(40):
        mirroring.db(f"INSERT INTO t SELECT i FROM generate_series({n}000, {n}999) i")

    mirroring.until(lambda: mirroring.table("t").lag_seconds > 2.5)

    assert next(iter(mirroring.reader.tables.values())).follower.size < 400_000
    assert mirroring.db.slots()[0]["active_pid"] == sender
    mirroring.held.clear()
    mirroring.settle()
    mirroring.assert_equal("t")


def test_a_stuck_table_gives_way_to_the_others_and_then_catches_up(mirroring, monkeypatch):
    monkeypatch.setattr(reader, "QUOTA_BYTES", 100_000)
    monkeypatch.setattr(following, "_STUCK_SECONDS", 0.2)
    monkeypatch.setattr("headrace.sources.postgres.server.slot._BLOCK_BYTES", 1)
    mirroring.db(ITEMS + "CREATE TABLE u (id int PRIMARY KEY)")
    mirroring.start()
    mirroring.held.add("t")
    for n in range(10):
        mirroring.db(f"INSERT INTO t SELECT i FROM generate_series({n}000, {n}999) i")
        mirroring.db(f"INSERT INTO u VALUES ({n})")

    mirroring.settle(but_for=["t"])
    mirroring.assert_equal("u")
    mirroring.held.clear()
    mirroring.settle()

    mirroring.assert_equal("t")
    assert mirroring.reasons() == []


def test_chunks_that_the_queue_loses_are_read_again(mirroring):
    mirroring.db(ITEMS + FILL.format(5))
    mirroring.start()
    mirroring.held.add("t")
    mirroring.db("UPDATE t SET n = n + 1")
    mirroring.until(lambda: mirroring.queues["t"].waiting)

    mirroring.queues["t"].waiting.clear()
    mirroring.held.clear()
    copies = mirroring.after("DELETE FROM t WHERE id = 1")

    mirroring.assert_equal("t")
    assert copies == []
