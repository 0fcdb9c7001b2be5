"""Spark as the judge: it shares no code with Headrace, nor with the Python readers."""

import datetime as dt
import re
import shutil
import tempfile
from decimal import Decimal
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

import headrace
from headrace import Table
from headrace.delta.log import Log
from headrace.delta.storage import Storage
from headrace.table.retyping import retype
from support.readers import by_key, read_deltalake, read_duckdb, read_polars
from support.replica import Replica
from support.tables import before_next_commit, open_store, rows

DELTA = "io.delta:delta-spark_4.2_2.13:4.4.1"

pytestmark = [
    pytest.mark.skipif(
        not (find_spec("pyspark") and shutil.which("java")),
        reason="needs the extra `spark`, and Java.",
    ),
    pytest.mark.xdist_group("spark"),
    pytest.mark.timeout(180),
]


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    settings = {
        "spark.jars.packages": DELTA,
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.warehouse.dir": tmp_path_factory.mktemp("warehouse"),
        "spark.sql.session.timeZone": "UTC",
        "spark.driver.host": "127.0.0.1",
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
        "spark.ui.enabled": "false",
        "spark.databricks.delta.retentionDurationCheck.enabled": "false",
        # The rest only makes small jobs quick.
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.sql.shuffle.partitions": 1,
        "spark.sql.adaptive.enabled": "false",
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.sources.parallelPartitionDiscovery.parallelism": 1,
        "spark.databricks.delta.snapshotPartitions": 1,
    }
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        session = (
            SparkSession.builder.master("local[1]")
            .config(map={k: str(v) for k, v in settings.items()})
            .getOrCreate()
        )
    session.sparkContext.setLogLevel("ERROR")
    yield session
    session.stop()


def read(spark, path, suffix=""):
    """Spark's own way to Arrow hangs when a job fails, so the rows come as plain Parquet."""
    with tempfile.TemporaryDirectory() as folder:
        spark.sql(f"SELECT * FROM delta.`{path}` {suffix}").write.mode("append").parquet(folder)
        return by_key(pq.read_table(folder))


CELLS = {
    "tiny": (pa.int8(), -128, 127),
    "small": (pa.int16(), -1, 300),
    "whole": (pa.int32(), 0, 2**31 - 1),
    "long": (pa.int64(), -(2**63), 2**63 - 1),
    "single": (pa.float32(), 0.1, 1e30),
    "double": (pa.float64(), -0.1, 1e-300),
    "flag": (pa.bool_(), False, True),
    "text": (pa.string(), "a" * 40 + "\uffff", "\U0001f600" * 40),
    "raw": (pa.binary(), b"\0", b"\xff"),
    "price": (pa.decimal128(38, 18), Decimal("-0.000000000000000001"), Decimal("9" * 20)),
    "cents": (pa.decimal128(5, 2), Decimal("1.10"), Decimal("999.99")),
    "day": (pa.date32(), dt.date(1500, 3, 1), dt.date(9999, 12, 31)),
    "local": (
        pa.timestamp("us"),
        dt.datetime(1500, 3, 1, 0, 0, 0, 1),
        dt.datetime(2026, 1, 1, 0, 0, 0, 999_999),
    ),
    "zoned": (
        pa.timestamp("us", "UTC"),
        dt.datetime(1969, 12, 31, 23, 59, 59, 999_999, dt.UTC),
        dt.datetime(2026, 1, 1, 0, 0, 0, 1, dt.UTC),
    ),
    "list": (pa.list_(pa.int64()), [], [1, None]),
    "struct": (pa.struct({"a": pa.string()}), {"a": None}, {"a": "x"}),
    "map": (pa.map_(pa.string(), pa.float64()), [], [("a", 1.5)]),
    "odd name, (=)": (pa.int64(), 1, 2),
}


def test_spark_reads_every_type_at_several_versions_and_skips_no_file_wrongly(spark, path):
    from pyspark.sql import functions

    schema = pa.schema({"id": pa.int64()} | {name: kind for name, (kind, *_) in CELLS.items()})
    low, high = ({name: cell[side] for name, cell in CELLS.items()} for side in (1, 2))
    table = Table.create(path, key="id", schema=schema, options={"inline_vectors": True})
    table.upsert(rows(range(5000), **low))
    table.upsert(
        [*rows(range(0, 5000, 3), **high), {"id": -1, "double": float("inf")}]
    )  # A vector on disk.
    table.upsert(
        rows([0, 3], **high, added=None, later="x")
    )  # An inline one, and an untyped column.
    table.delete(rows(range(100, 5000)))
    retype(open_store(path), "small", pa.string())
    table.upsert(rows([7], **high | {"small": "x"}, added=1.5))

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
    texts = [
        "a b",
        "50%25",
        "x/y:z=1",
        "é#?\n",
        "null",
        "__HIVE_DEFAULT_PARTITION__",
        None,
        "." * 300,
    ]
    others = {"day": dt.date(1, 1, 1), "zoned": dt.datetime(1969, 1, 1, 1, 1, 1, 1, dt.UTC)}
    others |= {
        "local": dt.datetime(2026, 1, 1, 1, 1, 1, 1),
        "price": Decimal("-1.50"),
        "flag": False,
    }
    table = Table.create(path, key="id", partition_by=["_text", *others])
    table.upsert(
        [{"id": 2 * n + k, "_text": t, **others} for n, t in enumerate(texts) for k in (0, 1)]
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


def open_log(path):
    log = Log(Storage(path))
    log.catch_up()
    return log.snapshot


def test_the_docs_table_of_readers_is_what_they_do(spark, tmp_path):
    readers = {
        "Spark": (
            f"{version('pyspark')}, Delta {DELTA.rpartition(':')[2]}",
            lambda path: list(read(spark, path).values()),
        ),
        "deltalake `scan()`": (version("deltalake"), read_deltalake),
        "deltalake `to_pandas()`": (
            version("deltalake"),
            lambda path: DeltaTable(path).to_pandas().to_dict("records"),
        ),
        "Polars": (pl.__version__, read_polars),
        "DuckDB": (version("duckdb"), read_duckdb),
    }
    for vectors in (True, False):
        table = Table.create(tmp_path / str(vectors), key="id", deletion_vectors=vectors)
        table.upsert(rows([1, 2], v="a"))
        table.upsert(rows([2], v="b"))

    def verdict(reader, vectors):
        try:
            found = by_key(reader(tmp_path / str(vectors)))
        except Exception:
            return "Refuses"
        return "Reads" if found == {1: {"id": 1, "v": "a"}, 2: {"id": 2, "v": "b"}} else "Misreads"

    page = (Path(__file__).parents[2] / "docs" / "lakes.md").read_text()
    documented = re.findall(r"^\| (.*) \| (.*) \| (Re\w+) \| (Re\w+) \|$", page, re.MULTILINE)
    assert documented == [
        (n, v, verdict(reader, True), verdict(reader, False)) for n, (v, reader) in readers.items()
    ]
