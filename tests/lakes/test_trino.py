"""A whole Trino as the judge: it has its own readers of the log, of Parquet and of vectors."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest
from trino.exceptions import TrinoQueryError

from headrace import Table
from support.cells import HIGH, LOW, ODD_TEXTS, SCHEMA
from support.engines import on_the_java_worker
from support.readers import by_key
from support.tables import rows

pytestmark = on_the_java_worker


def ids(trino, name, suffix=""):
    return sorted(row["id"] for row in trino.query(f"SELECT id FROM {name} {suffix}"))


def leave_only_the_checkpoint(path):
    assert (path / "_delta_log" / "_last_checkpoint").exists()
    for commit in sorted(path.glob("_delta_log/*.json"))[:-1]:
        commit.unlink()


@pytest.mark.parametrize(("step", "form"), [(20_000, "inline"), (10, "_dv")])
def test_trino_refuses_the_releases_table_until_it_is_compacted(
    trino, released, cli, path, step, form
):
    program = """
        table = Table.create(sys.argv[1], key="id")
        table.upsert([{"id": key} for key in range(20_000)])
        table.delete([{"id": key} for key in range(0, 20_000, int(sys.argv[2]))])
    """
    released.run(program, path, step)
    assert (path / "_dv").exists() == (form == "_dv")
    name = trino.register(path)
    with pytest.raises(TrinoQueryError, match=r"Unsupported storage type|Random prefix"):
        ids(trino, name)

    done = cli.json("compact", path)

    assert (done["vectors_rewritten"], done["rows_rewritten"]) == (1, 0)
    assert ids(trino, name) == [key for key in range(20_000) if key % step]


def test_trino_reads_a_large_local_table_once_the_limit_is_lifted(trino, path):
    options = {"target_row_num": 2, "max_vectors_on_disk": "none"}
    table = Table.create(path, key="id", options=options)
    table.upsert(rows(range(620)))
    table.delete(rows(range(0, 620, 2)))

    assert ids(trino, trino.register(path)) == list(range(1, 620, 2))


def test_trino_reads_every_type_at_several_versions_and_skips_no_file_wrongly(trino, path):
    table = Table.create(path, key="id", schema=SCHEMA)
    table.upsert(rows([1, 2, 3], **LOW))
    table.upsert(rows([2], **HIGH, untyped=None))
    table.delete(rows([3]))
    name = trino.register(path)

    def as_trino_has(key, cells, zoned):
        shapes = {"struct": tuple(cells["struct"].values()), "map": dict(cells["map"])}
        return {"id": key, **cells, **shapes, "zoned": zoned, "untyped": None}

    # It rounds a time with a zone to milliseconds.
    low = as_trino_has(1, LOW, dt.datetime(1970, 1, 1, tzinfo=dt.UTC))
    high = as_trino_has(2, HIGH, dt.datetime(2026, 1, 1, tzinfo=dt.UTC))
    assert by_key(trino.query(f"SELECT * FROM {name}")) == {1: low, 2: high}
    assert ids(trino, name, "FOR VERSION AS OF 2 WHERE tiny < 0") == [1, 3]
    assert ids(trino, name, "FOR VERSION AS OF 1 WHERE tiny < 0") == [1, 2, 3]
    assert ids(trino, name, "WHERE struct.a = 'x' AND untyped IS NULL") == [2]
    # A bound that is too tight in any one column would lose the row.
    flat = [column.name for column in SCHEMA if not pa.types.is_nested(column.type)]
    tests = (f'"{n}" = CAST(? AS REAL)' if n == "single" else f'"{n}" = ?' for n in flat)
    query = f"SELECT id FROM {name} WHERE {' AND '.join(tests)}"
    for row in (low, high):
        assert trino.query(query, *(row[n] for n in flat)) == [{"id": row["id"]}]


def test_trino_finds_a_decimal_that_has_more_digits_than_a_double(trino, path):
    amounts = ["1234567890123456.78", "0.123456789012345678", "-12345678901234567890"]
    schema = pa.schema({"id": pa.int64(), "amount": pa.decimal128(38, 18)})
    table = Table.create(path, key="id", schema=schema)
    for key, amount in enumerate(amounts):
        table.upsert(rows([key], amount=Decimal(amount)))
    name = trino.register(path)

    assert [ids(trino, name, f"WHERE amount = DECIMAL '{a}'") for a in amounts] == [[0], [1], [2]]


def test_trino_reads_odd_partition_values_from_commits_and_from_a_checkpoint_alone(trino, path):
    others = {"day": dt.date(1, 1, 1), "naive": dt.datetime(2026, 1, 1, 1, 1, 1, 1)}
    others |= {"price": Decimal("-1.50"), "flag": False}
    table = Table.create(path, key="id", partition_by=["_text", *others])
    table.upsert(
        [{"id": 2 * n + k, "_text": t, **others} for n, t in enumerate(ODD_TEXTS) for k in (0, 1)]
    )
    table.upsert([{"id": 0, "_text": "50%25"}])
    assert by_key(trino.read(path)) == by_key(table.to_arrow())

    table.compact()
    table.delete(rows([4]))
    leave_only_the_checkpoint(path)

    assert by_key(trino.read(path)) == by_key(table.to_arrow())
    where = "WHERE _text = '50%25' AND naive IS NOT NULL AND price < 0"
    assert ids(trino, trino.register(path), where) == [2, 3]


def test_trino_plans_with_timestamp_ntz_only_without_statistics_as_in_sparks_own_table(
    trino, spark, tmp_path
):
    Table.create(tmp_path / "ours", key="id").upsert(rows([1], at=dt.datetime(2026, 1, 1)))
    row = "1 id, TIMESTAMP_NTZ '2026-01-01' at"
    spark.sql(f"CREATE TABLE delta.`{tmp_path}/theirs` USING delta AS SELECT {row}")

    for name in (trino.register(tmp_path / "ours"), trino.register(tmp_path / "theirs")):
        with pytest.raises(TrinoQueryError, match="Unable to parse value"):
            ids(trino, name, "ORDER BY id")
        trino.query("SET SESSION delta.statistics_enabled = false")
        try:
            assert ids(trino, name, "WHERE at > TIMESTAMP '2025-01-01 00:00' ORDER BY id") == [1]
        finally:
            trino.query("RESET SESSION delta.statistics_enabled")


def test_trino_refuses_a_partition_by_times_with_a_zone(trino, path):
    table = Table.create(path, key="id", partition_by="hour")
    table.upsert(rows([1], hour=dt.datetime(2026, 1, 1, tzinfo=dt.UTC)))

    with pytest.raises(TrinoQueryError, match="Unable to parse value"):
        trino.read(path)


def test_trino_masks_the_right_rows_when_it_skips_row_groups_and_starts_from_a_checkpoint(
    trino, path
):
    table = Table.create(path, key="id")
    table.upsert(pa.table({"id": range(300_000), "v": range(300_000)}))
    table.delete(pa.table({"id": range(0, 300_000, 10)}))
    assert table.compact().rows_rewritten == 0
    leave_only_the_checkpoint(path)
    name = trino.register(path)

    assert ids(trino, name, "WHERE v BETWEEN 200009 AND 200011") == [200_009, 200_011]
    assert trino.query(f"SELECT count(*) n FROM {name}") == [{"n": 270_000}]
