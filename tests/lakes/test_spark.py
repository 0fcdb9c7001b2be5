"""Spark as the judge: it shares no code with Headrace, nor with the Python readers."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa

import headrace
from headrace import Table
from headrace.table.write.retyping import retype
from support.cells import CELLS, HIGH, LOW, ODD_TEXTS, SCHEMA
from support.engines import on_the_java_worker, read_spark
from support.readers import by_key, read_deltalake
from support.residue import files_holding
from support.servers.replica import Replica
from support.tables import before_next_commit, open_log, open_view, rows

pytestmark = on_the_java_worker


def read(spark, path, suffix=""):
    return by_key(read_spark(spark, path, suffix))


def test_spark_reads_every_type_at_several_versions_and_skips_no_file_wrongly(spark, path):
    from pyspark.sql import functions

    table = Table.create(path, key="id", schema=SCHEMA, options={"inline_vectors": True})
    table.upsert(rows(range(5000), **LOW))
    table.upsert(
        [*rows(range(0, 5000, 3), **HIGH), {"id": -1, "double": float("inf")}]
    )  # A vector on disk.
    table.upsert(
        rows([0, 3], **HIGH, added=None, later="x")
    )  # An inline one, and an untyped column.
    table.delete(rows(range(100, 5000)))
    retype(open_view(path), "small", pa.string())
    table.upsert(rows([7], **HIGH | {"small": "x"}, added=1.5))

    for number in (2, 3, table.version):
        assert read(spark, path, f"VERSION AS OF {number}") == by_key(table.to_arrow(number))
    stored = by_key(table.to_arrow(3))
    frame = spark.read.format("delta").option("versionAsOf", 3).load(str(path))
    flat = [
        name for name, (kind, *_) in CELLS.items() if not pa.types.is_nested(kind) and name != "raw"
    ]
    # A bound that is too tight in any one column would lose all these rows.
    for key in (1, 0):
        texts = (
            frame.where(f"id = {key}")
            .select([frame[f"`{n}`"].cast("string") for n in flat])
            .first()
        )
        found = frame
        for name, text in zip(flat, texts, strict=True):
            found = found.where(
                frame[f"`{name}`"] == functions.lit(text).cast(frame.schema[name].dataType)
            )
        assert found.count() == sum(row["long"] == stored[key]["long"] for row in stored.values())
    assert frame.where("double > 1e308 AND text IS NULL").count() == 1
    assert frame.count() == len(stored)


def test_spark_reads_odd_partition_values_from_a_checkpoint_alone(spark, path):
    others = {"day": dt.date(1, 1, 1), "zoned": dt.datetime(1969, 1, 1, 1, 1, 1, 1, dt.UTC)}
    others |= {
        "local": dt.datetime(2026, 1, 1, 1, 1, 1, 1),
        "price": Decimal("-1.50"),
        "flag": False,
    }
    table = Table.create(path, key="id", partition_by=["_text", *others])
    table.upsert(
        [{"id": 2 * n + k, "_text": t, **others} for n, t in enumerate(ODD_TEXTS) for k in (0, 1)]
    )
    table.upsert([{"id": 0, "_text": "50%25"}])
    table.compact()
    table.delete(rows([4]))
    table.compact(full=True)
    for commit in sorted(path.glob("_delta_log/*.json"))[:-1]:
        commit.unlink()

    assert read(spark, path) == by_key(table.to_arrow())
    assert set(read(spark, path, "WHERE _text = '50%25' AND zoned IS NOT NULL AND price < 0")) == {
        2,
        3,
    }


def test_spark_follows_the_change_feed_and_then_writes_and_we_carry_on(spark, path, monkeypatch):
    options = {"change_data_feed": True}
    table = Table.create(path, key="id", partition_by="p", shards=2, options=options)
    table.upsert(rows(range(20), p="a", v="first"))
    table.upsert(rows([1], p="b", v="moved"), idempotency_key="kept")
    table.delete(rows([2]))
    table.compact(full=True)
    found = spark.sql(
        f"SELECT _commit_version, _change_type, id, p FROM table_changes_by_path('{path}', 1)"
    )
    assert sorted(map(tuple, found.collect())) == [
        (1, "delete", 1, "a"),
        (1, "insert", 1, "b"),
        (2, "delete", 2, "a"),
    ]

    name, expected = f"delta.`{path}`", {}
    statements = [
        f"ALTER TABLE {name} SET TBLPROPERTIES ('delta.checkpointInterval' = 4)",
        f"INSERT INTO {name} (id, p, v) VALUES (50, 'x y', 'appended'), (51, 'x y', 'appended')",
        f"DELETE FROM {name} WHERE id IN (3, 4)",
        f"UPDATE {name} SET p = 'c' WHERE id IN (5, 6)",
        f"MERGE INTO {name} t USING (SELECT id, 'a' p, 'merged' v FROM range(7, 61, 53)) s "
        "ON t.id = s.id WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *",
        f"OPTIMIZE {name}",
        f"ALTER TABLE {name} ADD COLUMN extra INT",
        f"RESTORE TABLE {name} TO VERSION AS OF 7",
        f"VACUUM {name} RETAIN 1 HOURS",
    ]
    for number, statement in enumerate(statements):

        def interfere(statement=statement, expected=expected):
            spark.sql(statement).collect()
            expected.clear()
            expected.update(by_key(read_deltalake(path)))

        keys = {3, 5, 7, 50} if number else {3}  # Spark's append must not double a key.
        with monkeypatch.context() as patched:
            before_next_commit(patched, interfere)
            result = table.upsert(ours := rows(keys, p="a", v=f"ours {number}"))
        assert result.updated == len(expected.keys() & keys)
        expected |= {row["id"]: dict.fromkeys(table.schema.names) | row for row in ours}
        assert by_key(table.to_arrow()) == expected

    assert (
        Replica().consume(headrace.subscribe(path, since=0)).tables[str(path)].keys()
        == expected.keys()
    )
    assert Table.open(path).upsert(rows([1], p="b", v="moved"), idempotency_key="kept").repeated
    table.compact(full=True)
    table.vacuum(0, force=True)
    assert (read(spark, path), table.verify().ok) == (expected, True)


def test_a_spark_table_with_modern_features_is_adopted_and_spark_carries_on(spark, path):
    settings = {
        "enableDeletionVectors": "true",
        "enableInCommitTimestamps": "true",
        "enableTypeWidening": "true",
    }
    settings |= {"checkpointPolicy": "v2", "checkpointInterval": "2"}
    settings |= {"checkpoint.writeStatsAsStruct": "true", "checkpoint.writeStatsAsJson": "false"}
    listed, name = (
        ", ".join(f"'delta.{key}' = '{value}'" for key, value in settings.items()),
        f"delta.`{path}`",
    )
    columns = "id INT NOT NULL, code VARCHAR(2), n INT, at TIMESTAMP"
    spark.sql(
        f"CREATE TABLE {name} ({columns}) USING delta CLUSTER BY (id) TBLPROPERTIES ({listed})"
    )
    spark.sql(f"INSERT INTO {name} SELECT id, 'a', 1, TIMESTAMP '9999-01-02' FROM range(10)")
    spark.sql(f"DELETE FROM {name} WHERE id = 0")
    spark.sql(f"ALTER TABLE {name} ALTER COLUMN n TYPE BIGINT")
    for commit in sorted(path.glob("_delta_log/*.json"))[:2]:
        commit.unlink()
    protocol = open_log(path).protocol

    table = Table.adopt(path, key="id")
    table.patch(rows([1], n=2**40))
    table.delete(rows([2]))
    table.compact()

    assert read(spark, path, "WHERE at > TIMESTAMP '9999-01-01'") == by_key(table.to_arrow())
    spark.sql(f"UPDATE {name} SET code = 'b' WHERE n > 1")
    spark.sql(f"VACUUM {name} RETAIN 1 HOURS").collect()
    assert table.get({"id": 1})["code"] == "b"
    assert (len(table.to_arrow()), open_log(path).protocol) == (8, protocol)


def test_spark_describes_the_history_and_goes_on_after_a_restore_and_an_erase(
    spark, path, tmp_path
):
    table, name = Table.create(path, key="id", partition_by="p"), f"delta.`{path}`"
    table.upsert([*rows([1, 2, 3], v="good", p=1), *rows([7], v="zz-secret", p=1)])
    (tmp_path / "bad.csv").write_text("id,v,p\n1,bad,2\n4,bad,2\n")
    table.load(tmp_path / "bad.csv")
    table.restore(0)

    restore, load, _ = spark.sql(f"DESCRIBE HISTORY {name}").collect()

    assert (restore.operation, restore.operationParameters["version"]) == ("RESTORE", "0")
    assert "bad.csv" in load.operationParameters["inputs"]
    assert (load.operationMetrics["numTargetRowsUpdated"], bool(load.userName)) == ("1", True)
    assert read(spark, path) == by_key(table.to_arrow(0))
    spark.sql(f"ALTER TABLE {name} SET TBLPROPERTIES ('delta.enableChangeDataFeed' = 'true')")
    spark.sql(f"UPDATE {name} SET p = 3 WHERE id = 7")
    assert [entry.change for entry in table.history({"id": 7})] == ["update", "insert"]
    assert any("_change_data" in file for file in files_holding("zz-secret", path))

    table.erase(rows([7]))

    assert files_holding("zz-secret", path) == []
    spark.sql(f"INSERT INTO {name} VALUES (8, 'spark', 1)")
    table.upsert(rows([8], v="ours", p=1))
    assert read(spark, path) == by_key([*rows([1, 2, 3], v="good", p=1), *rows([8], v="ours", p=1)])
