"""Spark as the judge of renames and drops, and as their maker."""

import pytest

from headrace import Table
from support.engines import on_the_java_worker, read_spark
from support.readers import by_key
from support.tables import rows

pytestmark = on_the_java_worker


@pytest.mark.parametrize("mapping", ["none", "name"])
def test_spark_writes_on_after_its_table_has_been_given_other_columns(spark, path, mapping):
    table = f"delta.`{path}`"
    spark.sql(
        f"CREATE TABLE {table} (id long, a long NOT NULL, b long, gone long, p string) USING delta "
        f"PARTITIONED BY (p) TBLPROPERTIES ('delta.columnMapping.mode' = '{mapping}', "
        "'delta.enableRowTracking' = true, 'delta.dataSkippingStatsColumns' = 'id,a,gone')"
    )
    spark.sql(f"INSERT INTO {table} VALUES (1, 1, NULL, 0, 'x'), (2, 2, 20, 0, 'y')")
    row_ids = f"SELECT _metadata.row_id FROM {table} ORDER BY 1"
    before = spark.sql(row_ids).collect()
    names = {"id": "no", "a": "b", "b": "a", "p": "part"}

    Table.adopt(path, key="id").alter(rename_columns=names, drop_columns=["gone"])

    assert spark.sql(row_ids).collect() == before
    spark.sql(f"INSERT INTO {table} (no, b, a, part) VALUES (3, 3, NULL, 'x')")
    found = by_key(read_spark(spark, path, "WHERE part = 'x' AND b > 0"), "no")
    assert found == {n: {"no": n, "b": n, "a": None, "part": "x"} for n in (1, 3)}


def test_a_key_that_spark_renames_is_followed(spark, path):
    table = Table.create(path, key="id", partition_by="p", options={"column_mapping": True})
    table.upsert(rows([1, 2], p="x", a=1, gone=0))

    for change in ["RENAME COLUMN id TO no", "RENAME COLUMN p TO part", "DROP COLUMN gone"]:
        spark.sql(f"ALTER TABLE delta.`{path}` {change}")
    table.upsert(rows([2], p="y", a=2, gone=0))

    assert by_key(read_spark(spark, path), "no") == {
        1: {"no": 1, "part": "x", "a": 1},
        2: {"no": 2, "part": "y", "a": 2},
    }
