"""A column that the source renames is renamed in the lake, and the table is not copied again."""

import math
import threading

import pytest

import headrace
from headrace import Table
from headrace.declaration import Declaration, DeclaredMerging, DeclaredShaping
from headrace.sources.postgres.destination.renames import BEFORE_RENAME_ENDS
from headrace.table.core.transaction import STAGING_ROWS
from support.mirroring import assert_mirrors
from support.readers import read_duckdb

TABLE = """
CREATE TABLE t (id int PRIMARY KEY, a int, b int, c text);
INSERT INTO t SELECT i, i, -i, 'c' FROM generate_series(1, 5) i;
"""
SWAP = "ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME x TO b"
HISTORY = {"*": Declaration(merging=DeclaredMerging(scd2=True))}


@pytest.mark.parametrize("is_mapped", [False, True], ids=["rewritten", "mapped"])
def test_renames_while_the_mirror_is_down_keep_every_change_in_its_column(mirroring, is_mapped):
    mirroring.db(TABLE)
    mirroring.start(declarations={"*": Declaration(options={"column_mapping": is_mapped})})
    mirroring.stop()
    for statement in [
        "UPDATE t SET a = 10 WHERE id = 1",
        "ALTER TABLE t RENAME id TO passing",
        "UPDATE t SET passing = 20, b = 20 WHERE passing = 2",
        "ALTER TABLE t RENAME passing TO no",
        SWAP,
        "UPDATE t SET a = 30 WHERE no = 3; DELETE FROM t WHERE no = 4",
    ]:
        mirroring.db(statement)

    mirroring.start()

    assert_mirrors(mirroring.db, mirroring.lake, "t", read=read_duckdb)
    assert (mirroring.reasons(), Table.open(mirroring.path("t")).get({"no": 3})["a"]) == ([], 30)
    assert "Renaming id to no, a to b, b to a in public.t." in mirroring.notes
    assert Table.open(mirroring.path("t")).verify(source=True).problems == ()


def test_a_subscriber_and_a_history_go_on_across_a_renamed_key(mirroring):
    mirroring.db(TABLE + "DELETE FROM t WHERE id > 1")
    mirroring.start(declarations=HISTORY)

    copies = mirroring.after(
        "UPDATE t SET a = 2",
        "ALTER TABLE t RENAME id TO no; ALTER TABLE t RENAME a TO n",
        "UPDATE t SET n = 3",
    )

    found = Table.open(mirroring.path("t")).to_arrow().sort_by("__START_AT").to_pydict()
    assert (copies, found["no"], found["n"], "a" in found) == ([], [1, 1, 1], [1, 2, 3], False)
    with headrace.subscribe(mirroring.path("t"), since=0) as batches:
        events = [row for batch in batches for row in batch.rows.to_pylist()]
    assert [e.get("a", e.get("n")) for e in events if e["_change_type"] == "insert"] == [1, 2, 3]


def test_a_history_keeps_its_past_under_the_new_name_when_it_is_copied_too(mirroring):
    mirroring.db(TABLE + "DELETE FROM t WHERE id > 1")
    mirroring.start(declarations=HISTORY)

    copies = mirroring.after("ALTER TABLE t RENAME id TO no; ALTER TABLE t ADD w int DEFAULT 7")

    found = Table.open(mirroring.path("t")).to_arrow().sort_by("__START_AT").to_pydict()
    assert (len(copies), found["no"], found["w"]) == (1, [1, 1], [None, 7])


def test_old_names_are_known_in_a_table_that_has_lost_a_column(mirroring):
    mirroring.db(TABLE + "ALTER TABLE t DROP a")
    mirroring.start()
    mirroring.stop()
    mirroring.db("UPDATE t SET b = 0")
    mirroring.db("ALTER TABLE t RENAME b TO n; UPDATE t SET n = 1 WHERE id = 1")

    mirroring.start()

    mirroring.assert_equal("t")
    assert mirroring.reasons() == []


def test_a_chunk_that_is_committed_after_a_swap_lands_in_its_own_columns(mirroring):
    mirroring.db(TABLE)
    mirroring.start()
    mirroring.held.add("t")
    mirroring.db("UPDATE t SET a = 100")
    mirroring.until(lambda: mirroring.queues["t"].waiting)
    queue = mirroring.queues["t"]
    late = dict(queue.waiting)
    ended = threading.Event()
    BEFORE_RENAME_ENDS.enable(lambda _: ended.set())
    mirroring.db(SWAP)
    mirroring.until(ended.is_set)

    mirroring.held.clear()
    queue.add(*late.popitem())

    assert {row["b"] for row in mirroring.rows("t")} == {100}
    mirroring.settle()
    mirroring.assert_equal("t")


def test_the_other_tables_go_on_while_one_is_rewritten(mirroring):
    mirroring.db(TABLE + "CREATE TABLE u (id int PRIMARY KEY)")
    mirroring.start()
    begun, may_end = threading.Event(), threading.Event()
    STAGING_ROWS.enable(lambda rows: rows.num_columns > 1 and (begun.set(), may_end.wait(60)))
    mirroring.db(SWAP)
    mirroring.until(begun.is_set)

    mirroring.db("UPDATE t SET a = 0; INSERT INTO u VALUES (1)")
    mirroring.settle(but_for=["t"])
    mirroring.assert_equal("u")
    mirroring.db.drop_connections()
    mirroring.settle(but_for=["t"])
    may_end.set()
    mirroring.settle()

    mirroring.assert_equal("t")
    assert mirroring.reasons() == []


def test_a_swap_is_not_made_twice_after_a_crash(mirroring):
    def crash(_):
        raise OSError("The disk is full.")

    mirroring.db(TABLE)
    mirroring.start()
    BEFORE_RENAME_ENDS.enable(crash)

    copies = mirroring.after(SWAP)

    mirroring.assert_equal("t")
    assert copies == ["its columns could not be renamed (The disk is full.)"]
    assert Table.open(mirroring.path("t")).schema.names == ["id", "b", "a", "c"]


def test_declared_rules_follow_a_rename_though_the_declaration_has_the_old_names(mirroring):
    mirroring.db(TABLE)
    shaping = DeclaredShaping(where="a > 2", drop=["c"])
    mirroring.start(declarations={"t": Declaration(shaping=shaping, types={"a": "long"})})

    copies = mirroring.after("ALTER TABLE t RENAME a TO n", "UPDATE t SET n = 0 WHERE id = 5")
    mirroring.start()

    mirroring.assert_equal("t", "SELECT id, n, b FROM t WHERE n > 2")
    assert copies == mirroring.reasons() == []


def test_a_column_that_is_renamed_or_dropped_in_the_lake_stays_so(mirroring):
    mirroring.db(TABLE)
    mirroring.start()

    Table.open(mirroring.path("t")).alter(rename_columns={"a": "n"}, drop_columns=["c"])
    mirroring.after("UPDATE t SET a = 7, c = 'new' WHERE id = 1")
    mirroring.start()

    mirroring.assert_equal("t", "SELECT id, a AS n, b FROM t")


@pytest.mark.parametrize("is_mapped", [False, True], ids=["rewritten", "mapped"])
def test_a_dropped_column_goes_and_its_values_do_not_come_back(mirroring, is_mapped):
    mirroring.db(TABLE)
    declared = Declaration(options={"column_mapping": is_mapped}, types={"c": "string"})
    mirroring.start(declarations={"t": declared})
    table = Table.open(mirroring.path("t"))
    before = table.version

    mirroring.after("ALTER TABLE t DROP c")
    assert table.schema.names == ["id", "a", "b"]
    mirroring.after("ALTER TABLE t ADD c text", "UPDATE t SET c = 'new' WHERE id = 1")

    assert_mirrors(mirroring.db, mirroring.lake, "t", read=read_duckdb)
    assert table.to_arrow(before)["c"].to_pylist() == ["c"] * 5


def test_a_large_value_is_not_fetched_from_the_column_that_has_taken_its_name(
    mirroring, monkeypatch
):
    mirroring.db(
        "CREATE TABLE t (id int PRIMARY KEY, a text, b text);"
        "ALTER TABLE t ALTER a SET STORAGE EXTERNAL;"
        "INSERT INTO t VALUES (1, repeat('a', 9000), 'b')"
    )
    mirroring.start()
    with monkeypatch.context() as patched:
        patched.setattr(mirroring.reader._connected, "_poll_at", math.inf)
        mirroring.db("UPDATE t SET id = 2")
        mirroring.db(SWAP)
        mirroring.until(lambda: mirroring.table("t").trouble or mirroring.rows("t")[0]["id"] == 2)

    assert mirroring.after() == []

    mirroring.assert_equal("t")
