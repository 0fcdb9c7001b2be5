"""What `docs/guides/readers.md` says of each reader is what it does."""

import datetime as dt
import re
from decimal import Decimal
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import DeltaTable

import headrace
from headrace import Table
from support.cells import HIGH, LOW, ODD_TEXTS, SCHEMA
from support.engines import DELTA, TRINO_VERSION, on_the_java_worker, read_spark
from support.files import age, drop
from support.readers import by_key, read_clickhouse, read_deltalake, read_duckdb, read_polars
from support.tables import rows

PAGE = (Path(__file__).parents[2] / "docs/guides/readers.md").read_text()
DOCUMENTED = {
    name: cells
    for name, *cells in re.findall(r"^\| (.*) \| (.*)" + r" \| (Re\w+)" * 3, PAGE, re.MULTILINE)
}
WITH_MAPPING = dict(re.findall(r"^\| ([^|]*) \| (Re\w+) \|$", PAGE, re.MULTILINE))


def version_and_reader(name, fixture):
    match name:
        case "Spark":
            read = partial(read_spark, fixture("spark"))
            return f"{version('pyspark')}, Delta {DELTA.rpartition(':')[2]}", read
        case "Trino":
            return TRINO_VERSION, fixture("trino").read
        case "ClickHouse":
            engine = version("chdb-core").rpartition(".")[0]
            return f"{engine}, in chdb {version('chdb')}", read_clickhouse
        case "deltalake `scan()`":
            return version("deltalake"), read_deltalake
        case "deltalake `to_pandas()`":
            return version("deltalake"), lambda path: pa.table(DeltaTable(path).to_pandas())
        case "Polars":
            return version("polars"), read_polars
        case "DuckDB":
            return version("duckdb"), read_duckdb


@on_the_java_worker
@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_docs_table_of_readers_is_what_they_do(request, tmp_path, name):
    installed, read = version_and_reader(name, request.getfixturevalue)

    def verdict(folder, **definition):
        table = Table.create(tmp_path / folder, key="id", **definition)
        table.upsert(rows([1, 2], v="a"))
        table.upsert(rows([2], v="b"))
        if folder == "mapped":
            table.patch(rows([1, 2], w="w", x="x"))
            table.alter(rename_columns={"v": "w", "w": "v"}, drop_columns=["x"])
            table.patch(rows([2], v="after"))
        try:
            found = read(tmp_path / folder)
        except Exception:
            return "Refuses"
        return "Reads" if by_key(found) == by_key(table.to_arrow()) else "Misreads"

    assert len(DOCUMENTED) == 7
    assert DOCUMENTED[name] == [
        installed,
        verdict("default"),
        verdict("inline", options={"inline_vectors": True}),
        verdict("without", deletion_vectors=False),
    ]
    mapped = {"partition_by": "v", "deletion_vectors": False, "options": {"column_mapping": True}}
    assert WITH_MAPPING[name] == verdict("mapped", **mapped)


def test_clickhouse_reads_every_type_and_odd_partition_values(path):
    schema = SCHEMA.append(pa.field("p", pa.string()))
    table = Table.create(path, key="id", schema=schema, partition_by="p")
    table.upsert(
        [{"id": 2 * n + k, "p": p, **LOW} for n, p in enumerate(ODD_TEXTS) for k in (0, 1)]
    )
    table.compact()
    table.upsert(rows([0], p="50%25", **HIGH))

    assert by_key(read_clickhouse(path).cast(schema)) == by_key(table.to_arrow())


@pytest.mark.parametrize(("digits", "is_right"), [(18, True), (19, False)])
def test_clickhouse_reads_only_narrow_decimal_partitions(path, digits, is_right):
    schema = pa.schema({"id": pa.int64(), "p": pa.decimal128(digits, 2)})
    table = Table.create(path, key="id", schema=schema, partition_by="p")
    table.upsert(rows([1], p=Decimal("-1.50")))

    assert (read_clickhouse(path)["p"].to_pylist() == [Decimal("-1.50")]) == is_right


def test_a_declared_timestamp_keeps_timestamp_ntz_out_of_the_protocol(cli, tmp_path, path):
    first = drop(tmp_path, "a.csv", "id,at\n1,2026-03-01 12:00:00\n")
    later = drop(tmp_path, "b.csv", "id,at,seen\n2,2026-03-01 12:00:00,2026-03-01 13:00:00\n")
    flags = ["--key", "id", "--type", "at=timestamp", "--set", "new_columns=refuse"]

    cli("upsert", path, first, *flags)
    assert "seen" in cli("upsert", path, later, status=3).stderr
    cli("upsert", tmp_path / "undeclared", first, "--key", "id")
    cli("alter", tmp_path / "undeclared", "--type", "at=timestamp")

    assert DeltaTable(path).protocol().reader_features == ["deletionVectors"]
    assert read_deltalake(path)["at"].to_pylist() == [dt.datetime(2026, 3, 1, 12, tzinfo=dt.UTC)]
    assert "timestampNtz" in DeltaTable(tmp_path / "undeclared").protocol().reader_features


def test_deltalakes_full_vacuum_spares_the_latest_vectors_but_not_those_of_a_moment_ago(path):
    table = Table.create(path, key="id", options={"auto_vacuum": False})
    table.upsert(rows(range(5)))
    recent = table.delete(rows([0])).version
    age(path, 8 * 24 * 3600)
    assert DeltaTable(path).vacuum(dry_run=False, full=True) == []
    table.delete(rows([1]))
    assert DeltaTable(path).vacuum(dry_run=False) == []

    DeltaTable(path).vacuum(dry_run=False, full=True)

    assert len(Table.open(path).to_arrow()) == 3
    with pytest.raises(headrace.VersionNotFound):
        Table.open(path).to_arrow(recent)
