"""Columns and fields of Delta's type void, which hold only nulls and are in no data file."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

import headrace
from headrace import Table, subscribe
from headrace.feed.lines import lines
from support.mapping import map_columns
from support.readers import by_key
from support.servers.replica import Replica
from support.tables import counts, open_view, rows


def field(name, kind):
    return {"name": name, "type": kind, "nullable": True, "metadata": {}}


def struct(**kinds):
    return {"type": "struct", "fields": [field(name, kind) for name, kind in kinds.items()]}


def foreign_table(path, nothing="void"):
    write_deltalake(path, pa.Table.from_pylist(rows([1, 2], s={"a": 1}) + rows([3], s=None)))
    commit = path / "_delta_log" / f"{0:020}.json"
    actions = list(map(json.loads, commit.read_text().splitlines()))
    schema = struct(id="long", s=struct(n="void", a="long"), nothing=nothing)
    next(a for a in actions if "metaData" in a)["metaData"]["schemaString"] = json.dumps(schema)
    commit.write_text("\n".join(map(json.dumps, actions)))


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("vectors", [None, True])
def test_they_read_as_null_stay_void_and_reach_no_file(path, vectors, is_mapped):
    foreign_table(path)
    table = Table.adopt(path, key="id", deletion_vectors=vectors, options={"patch_cache": True})
    if is_mapped:
        map_columns(path)

    table.upsert(rows([2], s={"a": 2, "n": None}, nothing=None, new="x"))
    table.patch(rows([1], new="y"))
    table.compact(full=True)

    expected = {
        1: {"id": 1, "s": {"n": None, "a": 1}, "nothing": None, "new": "y"},
        2: {"id": 2, "s": {"n": None, "a": 2}, "nothing": None, "new": "x"},
        3: {"id": 3, "s": None, "nothing": None, "new": None},
    }
    snapshot = open_view(path).snapshot
    stored = {leaf.path for file in snapshot.files for leaf in pq.ParquetFile(path / file).schema}
    assert by_key(table.to_arrow()) == expected
    assert Replica().consume(subscribe(path, since=0)).tables[str(path)] == expected
    assert table.sync(table.to_arrow()).unchanged == 3
    assert [line for batch in subscribe(path) for line in lines(batch, "debezium")]
    assert snapshot.metadata["schemaString"].count('"void"') == 2
    assert (len(stored), stored > {"id", "s.a"}) == (3, True)


def test_their_first_values_give_them_a_type_without_a_rewrite(path):
    foreign_table(path)
    table = Table.adopt(path, key="id", deletion_vectors=True)
    before = set(open_view(path).snapshot.files)

    result = table.upsert(rows([2], s={"a": 2, "n": 1.5}, nothing="something"))

    assert counts(result) == {"updated": 1}
    assert before < set(open_view(path).snapshot.files)
    assert by_key(table.to_arrow()) == {
        1: {"id": 1, "s": {"n": None, "a": 1}, "nothing": None},
        2: {"id": 2, "s": {"n": 1.5, "a": 2}, "nothing": "something"},
        3: {"id": 3, "s": None, "nothing": None},
    }


@pytest.mark.parametrize(
    "kind",
    [
        struct(n="void"),
        {"type": "array", "elementType": struct(a="long", n="void"), "containsNull": True},
        {"type": "map", "keyType": "string", "valueType": "void", "valueContainsNull": True},
    ],
)
def test_one_that_spark_could_not_write_is_refused(path, kind):
    foreign_table(path, nothing=kind)

    with pytest.raises(headrace.UnsupportedTable, match="type void in column 'nothing'"):
        Table.adopt(path, key="id")
