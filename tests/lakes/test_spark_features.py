"""Column mapping, row tracking and void, with Spark and Headrace taking turns at one table."""

import pyarrow as pa
import pytest
from deltalake import DeltaTable

import headrace
from headrace import Table
from support.engines import on_the_java_worker
from support.mapping import change_columns
from support.readers import by_key
from support.servers.replica import Replica
from support.tables import rows

pytestmark = on_the_java_worker

TRACKED = {"enableRowTracking": "true", "enableDeletionVectors": "true"}


def create(spark, path, select, settings, partitioned=""):
    listed = ", ".join(f"'delta.{key}' = '{value}'" for key, value in settings.items())
    name = f"delta.`{path}`"
    spark.sql(f"CREATE TABLE {name} USING delta {partitioned} TBLPROPERTIES ({listed}) AS {select}")
    return name


def read(spark, path, suffix=""):
    """Parquet cannot hold void, so the rows come through Python."""
    found = spark.sql(f"SELECT * FROM delta.`{path}` {suffix}").collect()
    return by_key([row.asDict(recursive=True) for row in found])


def ours(table, version=None):
    return by_key(table.to_arrow(version).to_pylist(maps_as_pydicts="strict"))


def leave_only_the_checkpoint(table, path):
    table.compact(full=True)
    for file in [*sorted(path.glob("_delta_log/*.json"))[:-1], *path.glob("_delta_log/*.crc")]:
        file.unlink()


@pytest.mark.parametrize(
    "settings",
    [
        {"columnMapping.mode": "name", "minReaderVersion": 2, "minWriterVersion": 5},
        {"columnMapping.mode": "id", "checkpoint.writeStatsAsStruct": "true", **TRACKED},
    ],
    ids=["by name", "by id"],
)
def test_spark_and_headrace_take_turns_at_a_mapped_table(spark, path, settings):
    select = (
        "SELECT id, 'x' `p q`, 'a' a, 'b' b, 'c' c, named_struct('x', 1, 'y', 2) s, "
        "array(named_struct('n', id)) l, map('k', named_struct('v', id)) m FROM range(4)"
    )
    name = create(spark, path, select, settings, "PARTITIONED BY (`p q`)")
    protocol, first = repr(DeltaTable(path).protocol()), read(spark, path)
    for old, new in ("a", "t"), ("b", "a"), ("t", "b"), ("`p q`", "p"), ("l.element.n", "o"):
        spark.sql(f"ALTER TABLE {name} RENAME COLUMN {old} TO {new}")
    spark.sql(f"ALTER TABLE {name} DROP COLUMNS (c, s.x)")

    table = Table.adopt(path, key="id")
    assert ours(table, 0) == first
    table.patch([{"id": 1, "p": "y", "c": "again"}, {"id": 2, "s": {"x": "new", "y": 3}}])
    table.upsert(table.to_arrow()[:1].set_column(0, "id", pa.array([9])))
    table.delete(rows([3]))

    expected = ours(table)
    assert expected[1] == {
        "id": 1,
        "p": "y",
        "b": "a",
        "a": "b",
        "s": {"y": 2, "x": None},
        "l": [{"o": 1}],
        "m": {"k": {"v": 1}},
        "c": "again",
    }
    assert read(spark, path) == expected
    spark.sql(f"ALTER TABLE {name} ADD COLUMN theirs INT")
    spark.sql(f"UPDATE {name} SET theirs = 5, a = 'set' WHERE c = 'again' AND p = 'y'")
    table.patch(rows([1, 2], mine=1.5))
    assert (ours(table)[1]["a"], ours(table)[1]["theirs"]) == ("set", 5)
    feed = headrace.subscribe(path, since=0, before_images=False)
    replica = Replica(before_images=False).consume(feed).tables[str(path)]
    flat = ["id", "p", "a", "b", "c", "theirs", "mine"]
    assert by_key([{name: row[name] for name in flat} for row in replica.values()]) == by_key(
        table.to_arrow(columns=flat)
    )
    leave_only_the_checkpoint(table, path)
    assert read(spark, path, "WHERE p >= 'x' AND b = 'a'") == ours(Table.open(path))
    assert (table.verify().ok, repr(DeltaTable(path).protocol())) == (True, protocol)
    if "enableRowTracking" in settings:
        ids = spark.sql(f"SELECT id, _metadata.row_id FROM {name} WHERE id < 9").collect()
        assert dict(ids) == {0: 0, 1: 1, 2: 2}


def test_spark_writes_to_a_table_that_headrace_has_mapped(spark, path):
    table = Table.create(path, key="id", partition_by="p", options={"column_mapping": True})
    table.upsert(rows([1, 2], p="x", a="a", b="b", untyped=None))
    table.upsert(rows([2], p="x", a="a", b="b", s={"x": 1}))
    change_columns(path, a="b", b="a", p="q")

    spark.sql(f"ALTER TABLE delta.`{path}` RENAME COLUMN s.x TO y")
    spark.sql(f"UPDATE delta.`{path}` SET q = 'z' WHERE b = 'a' AND s.y = 1")
    table.patch(rows([2], a="patched"))

    assert ours(table)[2] == rows([2], q="z", b="a", a="patched", untyped=None, s={"y": 1})[0]
    assert read(spark, path) == ours(table)


def test_spark_finds_the_same_row_ids_after_headrace_has_written(spark, path):
    select = "SELECT id, 'first' v, NULL nothing, named_struct('a', id, 'n', NULL) s FROM range(5)"
    name = create(spark, path, select, TRACKED)

    def tracked():
        query = f"SELECT id, _metadata.row_id, _metadata.row_commit_version FROM {name}"
        return {key: (own, version) for key, own, version in spark.sql(query).collect()}

    spark.sql(f"UPDATE {name} SET v = 'theirs' WHERE id < 2")
    expected = tracked()
    table = Table.adopt(path, key="id")
    version = table.patch(rows([1, 2, 7], v="ours")).version
    table.delete(rows([3]))
    leave_only_the_checkpoint(table, path)

    found = tracked()
    del expected[3]
    expected |= {key: (expected[key][0], version) for key in (1, 2)}
    assert found == expected | {7: (found[7][0], version)}
    spark.sql(f"INSERT INTO {name} VALUES (8, 'theirs', NULL, NULL)")
    version = table.upsert(rows([8, 9], v="ours", nothing=1, s={"a": 1, "n": "typed"})).version
    assert (later := tracked()).items() > found.items()
    assert len({own for own, _ in later.values()}) == len(later) == 7
    assert read(spark, path) == ours(table)
