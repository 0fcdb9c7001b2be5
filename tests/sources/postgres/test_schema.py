"""Following a source's schema, of most changes to which the stream says nothing."""

import shutil
import threading

import pyarrow as pa
import pytest

import headrace
from headrace.declaration import Declaration, DeclaredMerging
from headrace.sources.postgres.server import snapshot
from support.mirroring import assert_mirrors
from support.readers import READERS, read_deltalake

TABLE = """
CREATE TYPE mood AS ENUM ('good', 'bad');
CREATE TABLE t (id int PRIMARY KEY, v varchar(10), n int, m mood);
INSERT INTO t SELECT i, 'v' || i, i, 'good' FROM generate_series(1, 20) i;
"""
PARTITIONED = """
CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
CREATE TABLE high (v text, id int PRIMARY KEY);
ALTER TABLE t ATTACH PARTITION high FOR VALUES FROM (10) TO (20);
INSERT INTO t SELECT i, 'v' || i FROM generate_series(1, 15) i;
"""
HISTORY = {"*": Declaration(merging=DeclaredMerging(scd2=True))}
TOUCH = "UPDATE t SET id = id WHERE id = 1"

# Each is some transactions, with a word of the reason for the copy that they need, if any.
CHANGES = {
    "a column": (None, "ALTER TABLE t ADD w int", "UPDATE t SET w = 1 WHERE id = 2"),
    "a column and no row": (None, "ALTER TABLE t ADD w date[]"),
    "a later default": (None, "ALTER TABLE t ADD w int, ALTER w SET DEFAULT 3"),
    "a longer text": (None, "ALTER TABLE t ALTER v TYPE text", "UPDATE t SET v = repeat('x', 50)"),
    "a label": (None, "ALTER TYPE mood ADD VALUE 'odd'", "UPDATE t SET m = 'odd' WHERE id = 2"),
    "a vacuum": (None, "VACUUM FULL t", "CREATE INDEX ON t (n)", "REINDEX TABLE CONCURRENTLY t"),
    "a default": ("added with values", "ALTER TABLE t ADD w int DEFAULT 7"),
    "a volatile default": ("rewritten", "ALTER TABLE t ADD w float DEFAULT random()"),
    "a drop": ("dropped", "ALTER TABLE t DROP v"),
    "a drop and an add": ("dropped", "ALTER TABLE t DROP v, ADD v int"),
    "a passing column": (
        "come and gone",
        "ALTER TABLE t ADD w int; UPDATE t SET w = 1; ALTER TABLE t DROP w, ADD w int",
    ),
    "a rename": (None, "ALTER TABLE t RENAME v TO w"),
    "a renamed key": (
        None,
        "ALTER TABLE t RENAME id TO no",
        TOUCH.replace("id", "no"),
        "ALTER TABLE t RENAME no TO id",
    ),
    "a rename and a column of the old name": (
        None,
        "ALTER TABLE t RENAME v TO w; ALTER TABLE t ADD v int",
        "UPDATE t SET v = 1",
    ),
    "a rename and a drop": ("renamed", "ALTER TABLE t RENAME v TO w; ALTER TABLE t DROP n"),
    "a dropped column's name": ("dropped", "ALTER TABLE t DROP v; ALTER TABLE t RENAME n TO v"),
    "another case": (None, 'ALTER TABLE t RENAME v TO "V"'),
    "a swap of names": (
        None,
        "ALTER TABLE t RENAME v TO x; ALTER TABLE t RENAME n TO v; ALTER TABLE t RENAME x TO n",
    ),
    "a wider type": ("type of", "ALTER TABLE t ALTER n TYPE bigint"),
    "another type": ("type of", "ALTER TABLE t ALTER v TYPE int USING length(v)"),
    "the same type": ("rewritten", "ALTER TABLE t ALTER n TYPE int USING n * 2"),
    "a wider key": ("primary key", "ALTER TABLE t ALTER id TYPE bigint"),
    "a key of another type": ("primary key", "ALTER TABLE t ALTER id TYPE float"),
    "another key": ("primary key", "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n, v)"),
    "a renamed label": ("label", "ALTER TYPE mood RENAME VALUE 'good' TO 'fine'"),
    "a passing label": (
        "label",
        "ALTER TYPE mood ADD VALUE 'odd'",
        "UPDATE t SET m = 'odd' WHERE id = 2",
        "ALTER TYPE mood RENAME VALUE 'odd' TO 'even'",
    ),
    "a new table": ("anew", "DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, z int)"),
    "a swap of tables": (
        "anew",
        "CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u SELECT * FROM t WHERE id < 5;"
        "DROP TABLE t; ALTER TABLE u RENAME TO t",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_table_equals_its_source_after(mirroring, change):
    reason, *statements = CHANGES[change]
    mirroring.db(TABLE)
    mirroring.start()

    copies = mirroring.after(TOUCH, *statements, TOUCH)
    mirroring.assert_equal("t")
    later = mirroring.after("DELETE FROM t WHERE id = 3; UPDATE t SET id = 77 WHERE id = 4")

    mirroring.assert_equal("t")
    assert [reason in each for each in copies] == ([True] if reason else []), copies
    assert later == []
    assert headrace.Table.open(mirroring.path("t")).verify(source=True).problems == ()


def test_changes_while_the_mirror_is_stopped_are_found(mirroring):
    mirroring.db(TABLE)
    mirroring.start()
    mirroring.stop()
    mirroring.db("ALTER TABLE t ALTER n TYPE int USING -n")

    mirroring.start()

    mirroring.assert_equal("t")


def test_every_reader_finds_the_new_columns_and_the_old_in_old_versions(mirroring):
    mirroring.db(TABLE)
    mirroring.start()
    before = headrace.Table.open(mirroring.path("t")).version

    mirroring.after("ALTER TABLE t DROP v, ALTER n TYPE text", "ALTER TABLE t RENAME id TO no")
    mirroring.after("ALTER TABLE t ADD v boolean", "UPDATE t SET n = 'x' WHERE no = 2")

    for read in READERS:
        assert_mirrors(mirroring.db, mirroring.lake, "t", read=read)
    assert headrace.Table.open(mirroring.path("t")).get({"no": 2})["n"] == "x"
    assert read_deltalake(mirroring.path("t"), before).column_names == ["id", "v", "n", "m"]


def test_a_subscriber_follows_a_dropped_column_and_is_stopped_by_another_key(mirroring):
    mirroring.db(TABLE)
    mirroring.start()

    def changes():
        with headrace.subscribe(mirroring.path("t"), name="s", follow=False) as batches:
            return [row for batch in batches for row in (batch.rows.to_pylist(), batch.ack())[0]]

    assert len(changes()) == 20
    mirroring.after("ALTER TABLE t DROP v; UPDATE t SET n = 0 WHERE id = 2")
    assert changes()[-1].items() >= {"id": 2, "n": 0}.items()
    mirroring.after("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n)")
    with pytest.raises(headrace.HistoryExpired, match="another key"):
        changes()


def test_a_history_keeps_its_past_through_changes_of_columns(mirroring):
    mirroring.db(TABLE + "DELETE FROM t WHERE id > 1")
    mirroring.start(declarations=HISTORY)

    mirroring.after("ALTER TABLE t DROP m, ALTER v TYPE int USING 5, ALTER id TYPE bigint")
    mirroring.after("UPDATE t SET v = 6")

    rows = sorted(mirroring.rows("t"), key=lambda row: row["__START_AT"])
    assert [(row["v"], row["m"]) for row in rows] == [("v1", "good"), ("5", None), ("6", None)]
    assert headrace.Table.open(mirroring.path("t")).verify(source=True).problems == ()
    mirroring.db("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n)")
    assert "its history cannot follow" in mirroring.trouble_of("t")
    assert len(mirroring.rows("t")) == 3


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ("VACUUM FULL t; ALTER TABLE t ALTER v SET NOT NULL", [1, 2, 3, 4, 5]),
        ("ALTER TABLE t ADD w int DEFAULT 7", [1, 2, 3, 4, 5]),
        ("ALTER TABLE t DROP v", [1, 2, 3, 5]),
        (
            "BEGIN; UPDATE t SET n = -1; ALTER TABLE t DROP v; UPDATE t SET n = -2; END",
            [1, 2, 3, 5],
        ),
        ("ALTER TABLE t ALTER v TYPE int USING 0", [1, 5]),
    ],
)
def test_a_history_takes_its_backlog_before_it_is_copied_again(mirroring, change, kept):
    mirroring.db(TABLE + "DELETE FROM t WHERE id > 1")
    mirroring.start(declarations=HISTORY)
    mirroring.stop()
    for n in (2, 3, 4, 5):
        for statement in [*change.split(";") * (n == 4), f"UPDATE t SET n = {n}"]:
            mirroring.db(statement)

    mirroring.start()

    assert sorted({row["n"] for row in mirroring.rows("t")}) == kept
    assert len(mirroring.reasons()) == 1
    assert headrace.Table.open(mirroring.path("t")).verify(source=True).problems == ()


@pytest.mark.parametrize(
    ("changes", "value"),
    [
        (["DROP n", "ADD n text"], "abc"),
        (["DROP n", "ADD n int[]"], "{1}"),
        (["ALTER n TYPE bytea USING 'x'"], "\\xff"),
    ],
)
def test_a_history_takes_any_value_in_a_column_whose_past_is_of_another_type(
    mirroring, changes, value
):
    mirroring.db(TABLE + "DELETE FROM t WHERE id > 1; ALTER TABLE t ALTER n TYPE int[] USING '{7}'")
    mirroring.start(declarations=HISTORY)
    for change in changes:
        mirroring.after(f"ALTER TABLE t {change}")

    mirroring.after(f"UPDATE t SET v = 'last', n = '{value}'")

    (row,) = (row for row in mirroring.rows("t") if row["__END_AT"] is None)
    assert (row["v"], row["n"] in (value, [1])) == ("last", True)
    assert headrace.Table.open(mirroring.path("t")).verify(source=True).problems == ()


def test_a_table_that_was_a_partition_for_a_while_is_copied_again(db, tmp_path):
    db(PARTITIONED + "CREATE TABLE u (id int PRIMARY KEY, v text); INSERT INTO u VALUES (25)")
    headrace.mirror(db.url, tmp_path)
    db("ALTER TABLE t ATTACH PARTITION u FOR VALUES FROM (20) TO (30)")
    db("UPDATE t SET v = 'while attached'")
    db("ALTER TABLE t DETACH PARTITION u")

    headrace.mirror(db.url, tmp_path)

    assert_mirrors(db, tmp_path, "t")
    assert_mirrors(db, tmp_path, "u")


def test_a_table_that_left_its_published_schema_for_a_while_is_copied_again(db, tmp_path):
    db(TABLE + "CREATE SCHEMA o; CREATE PUBLICATION p FOR TABLES IN SCHEMA public")
    headrace.mirror(db.url, tmp_path, publication="p")
    db("ALTER TABLE t SET SCHEMA o; UPDATE o.t SET n = 0; ALTER TABLE o.t SET SCHEMA public")

    headrace.mirror(db.url, tmp_path)

    assert_mirrors(db, tmp_path, "t")
    assert db("SELECT pubname FROM pg_publication") == [{"pubname": "p"}]


def test_a_new_copy_goes_through_although_most_rows_are_rejects(mirroring):
    mirroring.db(
        "CREATE TABLE t (id int, until date, PRIMARY KEY (id, until));"
        "INSERT INTO t VALUES (1, '2026-01-01'), (2, 'infinity'), (3, 'infinity')"
    )
    mirroring.start()

    mirroring.after("ALTER TABLE t ADD w int DEFAULT 7")

    mirroring.assert_equal("t", "SELECT * FROM t WHERE id = 1")


PARTITION_CHANGES = {
    "a move between partitions": (None, "UPDATE t SET id = 19 WHERE id = 2"),
    "an empty partition": (None, "CREATE TABLE more PARTITION OF t FOR VALUES FROM (20) TO (30)"),
    "a new partition that was truncated": (
        "partitions",
        "CREATE TABLE more PARTITION OF t FOR VALUES FROM (20) TO (30);"
        "INSERT INTO t VALUES (25, 'm'); TRUNCATE more",
    ),
    "a truncated partition": ("truncated", "TRUNCATE low"),
    "a detached partition": ("detached", "ALTER TABLE t DETACH PARTITION low; DROP TABLE low"),
    "an attached partition": (
        "new partition",
        "CREATE TABLE more (LIKE t); INSERT INTO more VALUES (25, 'm');"
        "ALTER TABLE t ATTACH PARTITION more FOR VALUES FROM (20) TO (30)",
    ),
    "a partition that was away": (
        "detached",
        "ALTER TABLE t DETACH PARTITION low; UPDATE low SET v = 'away';"
        "ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (10)",
    ),
    "a passing partition": (
        "partitions",
        "CREATE TABLE more PARTITION OF t FOR VALUES FROM (20) TO (30)",
        "INSERT INTO t VALUES (25, 'm')",
        "DROP TABLE more",
    ),
    "a default": ("added with values", "ALTER TABLE t ADD w int DEFAULT 7"),
}


@pytest.mark.parametrize("change", PARTITION_CHANGES)
def test_a_partitioned_table_equals_its_source_after(mirroring, change):
    reason, *statements = PARTITION_CHANGES[change]
    mirroring.db(PARTITIONED)
    mirroring.start()

    copies = mirroring.after("UPDATE t SET v = 'x' WHERE id IN (1, 11)", *statements)

    mirroring.assert_equal("t")
    assert [reason in each for each in copies] == ([True] if reason else []), copies
    assert [path.name for path in (mirroring.lake / "public").iterdir()] == ["t"]


def test_tables_come_and_go(mirroring):
    mirroring.start()

    mirroring.after(TABLE, "CREATE SCHEMA s; CREATE TABLE s.u (id int PRIMARY KEY)")
    mirroring.after("INSERT INTO s.u VALUES (1)", "ALTER TABLE t RENAME TO w")
    mirroring.after("DELETE FROM w WHERE id > 3")

    mirroring.assert_equal("s.u")
    mirroring.assert_equal("w")
    assert len(mirroring.rows("t")) == 20
    assert (
        "public.t is no longer mirrored. Its table stays in the lake as it is." in mirroring.notes
    )


def test_a_table_that_is_no_longer_selected_is_unpublished_and_catches_up_later(mirroring):
    mirroring.db(TABLE + "CREATE TABLE u (id int PRIMARY KEY)")
    mirroring.start()

    mirroring.start(tables=["u"])
    mirroring.after("DELETE FROM t WHERE id > 3")
    assert mirroring.db.published() == {"u"}
    mirroring.start(tables=["public.*"])

    mirroring.assert_equal("t")


def test_a_parent_has_only_its_own_rows_and_its_children_stay_writable(mirroring):
    mirroring.db(TABLE + "CREATE TABLE child () INHERITS (t); INSERT INTO child VALUES (1)")
    mirroring.start()

    mirroring.after("UPDATE t SET n = 0")

    mirroring.assert_equal("t", "SELECT * FROM ONLY t")


def test_generated_columns_are_left_out_of_the_copy_as_of_the_stream(mirroring):
    mirroring.db(TABLE + "ALTER TABLE t ADD g int GENERATED ALWAYS AS (n * 2) STORED")
    mirroring.start()

    mirroring.after("UPDATE t SET n = 0 WHERE id = 1")
    mirroring.assert_equal("t", "SELECT id, v, n, m FROM t")
    mirroring.after("ALTER TABLE t ALTER g DROP EXPRESSION")

    mirroring.assert_equal("t")


def test_a_rewrite_after_the_snapshot_does_not_empty_the_table(mirroring):
    mirroring.db(TABLE)
    mirroring.start()
    once = threading.Lock()

    def rewrite(heap):
        if once.acquire(blocking=False):
            with mirroring.db.connect() as other:
                other.execute("ALTER TABLE t ALTER n TYPE int USING n + 1")

    snapshot.BEFORE_RANGE.enable(rewrite)
    mirroring.after("ALTER TABLE t ADD w int DEFAULT 1")
    mirroring.settle()

    mirroring.assert_equal("t")
    table = headrace.Table.open(mirroring.path("t"))
    assert {len(table.to_arrow(version=v)) for v in range(2, table.version + 1)} == {20}


def test_a_table_that_is_deleted_from_the_lake_is_copied_again(mirroring):
    mirroring.db(TABLE)
    mirroring.start()

    shutil.rmtree(mirroring.path("t"))
    mirroring.after("INSERT INTO t VALUES (0)")

    mirroring.assert_equal("t")


def test_names_are_quoted_and_stay_inside_the_lake(mirroring):
    schema, name = '"../.."', '"a\'b"";%s/../ü"'
    mirroring.db(
        f'CREATE SCHEMA {schema}; CREATE SCHEMA _headrace; CREATE TABLE _headrace."Order Items" '
        f"(id int PRIMARY KEY);"
        f'CREATE TABLE {schema}.{name} ("i""d %s" int PRIMARY KEY, "select" text);'
        f'ALTER TABLE {schema}.{name} ALTER "select" SET STORAGE EXTERNAL;'
        f"INSERT INTO {schema}.{name} VALUES (1, repeat('x', 5000))"
    )
    mirroring.start()

    mirroring.after(f'UPDATE {schema}.{name} SET "i""d %s" = 2')

    odd, plain = sorted(log.parent for log in mirroring.lake.parent.rglob("_delta_log"))
    assert {odd.parent.parent, plain.parent.parent} == {mirroring.lake}
    assert plain.name == "Order Items"
    assert plain.parent.name != "_headrace"
    wanted = pa.table({'i"d %s': pa.array([2], pa.int32()), "select": ["x" * 5000]})
    assert read_deltalake(odd).to_pylist() == wanted.to_pylist()
    assert headrace.Table.open(odd).verify(source=True).problems == ()


def test_a_table_with_erased_keys_stops_when_its_key_changes(mirroring):
    mirroring.db("CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL)")
    mirroring.db("INSERT INTO t VALUES (7, 1), (8, 7)")
    mirroring.start()
    headrace.Table.open(mirroring.path("t")).erase([{"id": 7}])

    mirroring.db("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n)")

    assert "its erased keys" in mirroring.trouble_of("t")
    assert [row["id"] for row in mirroring.rows("t")] == [8]
