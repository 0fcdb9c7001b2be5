"""Columns that another program has replaced, where ids or names alone would mislead."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import Table, UnsupportedTable
from headrace.delta.actions import DataFile, commit_info
from headrace.delta.column_mapping import MAX_ID
from headrace.table.core.transaction import transact
from support.readers import by_key
from support.tables import open_view


def column(name, number):
    identity = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"c{number}"}
    return {"name": name, "type": "long", "nullable": True, "metadata": identity}


def commit_columns(view, columns, *actions):
    schema = json.dumps({"type": "struct", "fields": columns})
    metadata = {"metaData": view.snapshot.metadata | {"schemaString": schema}}
    assert view.log.commit([commit_info("REPLACE TABLE", view.now_ms()), metadata, *actions])


@pytest.fixture
def table(path):
    table = Table.create(path, key="id", sequence="at", options={"column_mapping": True})
    table.upsert([{"id": 1, "at": 10, "v": 1}])
    return table


def test_the_key_keeps_its_name_in_a_table_that_is_replaced_and_numbered_afresh(path, table):
    view = open_view(path)
    pq.write_table(pa.table({"c1": [10, 20], "c2": [1, 2]}), file := path / "theirs.parquet")
    removes = [old.remove(0) for old in view.snapshot.files.values()]
    add = DataFile(file.name, {}, file.stat().st_size, 1, None, None).add()
    commit_columns(view, [column("at", 1), column("id", 2)], *removes, add)

    table.upsert([{"id": 1, "at": 11}, {"id": 3, "at": 20}])

    assert {key: row["at"] for key, row in by_key(table.to_arrow()).items()} == {
        1: 11,
        2: 20,
        3: 20,
    }


@pytest.mark.parametrize("name", ["id", "at"])
def test_a_key_or_sequence_that_is_dropped_and_added_again_is_refused(path, table, name):
    view = open_view(path)
    columns = json.loads(view.snapshot.metadata["schemaString"])["fields"]
    commit_columns(view, [*(each for each in columns if each["name"] != name), column(name, 9)])

    with pytest.raises(UnsupportedTable, match=f"dropped or retyped '{name}'"):
        table.upsert([{"id": 1, "at": 5}])


def test_the_highest_id_does_not_fall_when_mapping_is_turned_on_again(path):
    (table := Table.create(path, key="id")).upsert([{"id": 1}])
    transact(open_view(path), lambda each: each.commit("SET", settings={MAX_ID: "40"}))

    table.alter(options={"column_mapping": True})

    assert open_view(path).snapshot.configuration[MAX_ID] == "41"
