"""The feed of a table whose mapped columns are renamed and dropped."""

import json

import pyarrow as pa
import pytest

from headrace import subscribe
from headrace.feed.lines import lines
from headrace.table.core.transaction import transact
from support.mapping import change_columns, mapped_table
from support.readers import by_key
from support.servers.replica import Replica, broker_of, drive
from support.tables import open_view, rows


@pytest.mark.parametrize("before_images", [True, False])
@pytest.mark.parametrize("is_running", [False, True])
def test_a_replica_follows_a_swap_a_drop_a_namesake_and_a_renamed_key(
    path, clock, is_running, before_images
):
    table = mapped_table(path, rows([1, 2, 3], p="x", a="a", b="b", c="c"), partition_by="p")
    replica = Replica(before_images)
    steps = [
        lambda: table.patch(rows([1], a="patched")),
        lambda: change_columns(path, a="b", b="a"),
        lambda: table.patch(rows([1, 2], a="swapped")),
        lambda: change_columns(path, c=None),
        lambda: table.alter(types={"c": "string"}),
        lambda: table.patch(rows([2], c="again")),
        lambda: change_columns(path, id="number", p="id"),
        lambda: table.patch([{"number": 3, "id": "y"}]),
        lambda: table.delete([{"number": 1}]),
    ]
    keywords = {"since": 0, "before_images": before_images}
    broker = broker_of(clock, path, follow=True, **keywords) if is_running else None

    for step in steps:
        step()
        if broker:
            clock.now += 3600
            replica.consume(drive(broker))
    replica.consume(drive(broker or broker_of(clock, path, **keywords)))

    assert replica.tables[path.name] == by_key(table.to_arrow(), "number")
    assert replica.tables[path.name][2] == {
        "number": 2,
        "id": "x",
        "b": "a",
        "a": "swapped",
        "c": "again",
    }


def test_a_schema_says_what_was_renamed_and_dropped_and_mapping_alone_brings_none(path):
    mapped_table(path, rows([1], a="a", b="b", c="c"))
    version = change_columns(path, a="b", b="a", c=None).version

    batches = [batch for batch in subscribe(path, since=1) if batch.kind != "syncpoint"]

    assert [json.loads(line) for batch in batches for line in lines(batch, "json")] == [
        {
            "kind": "schema",
            "table": str(path),
            "version": version,
            "columns": {"id": "long", "b": "string", "a": "string"},
            "renamed": {"a": "b", "b": "a"},
            "dropped": ["c"],
        }
    ]


def test_a_commit_that_swaps_names_and_changes_rows_has_its_old_rows_under_the_new_names(path):
    mapped_table(path, rows([1, 2], a="a", b="b", s={"x": 1, "y": 2}))
    view = open_view(path)
    (file,), (key, a, b, s) = view.snapshot.files.values(), view.snapshot.schema
    inside = pa.struct([s.type[1].with_name("x"), s.type[0].with_name("y")])
    schema = pa.schema([key, b.with_name("a"), a.with_name("b"), s.with_type(inside)])

    transact(view, lambda t: t.commit("RESTORE", [file.remove(0)], schema=schema))

    changed, deleted, _ = subscribe(path, since=view.version)
    assert changed.renamed == {"a": "b", "b": "a"}
    assert by_key(deleted.rows) == by_key(
        rows([1, 2], a="b", b="a", s={"x": 2, "y": 1}, _change_type="delete")
    )


def test_a_table_that_is_overwritten_with_new_columns_has_its_old_rows_by_name(path):
    mapped_table(path, rows([1], v="old"))
    view = open_view(path)
    (file,), metadata = view.snapshot.files.values(), view.snapshot.metadata
    schema = json.loads(metadata["schemaString"])
    for number, column in enumerate(schema["fields"], 3):
        column["metadata"] = {
            "delta.columnMapping.id": number,
            "delta.columnMapping.physicalName": f"col-{number}",
        }
    replaced = {"metaData": metadata | {"schemaString": json.dumps(schema)}}

    transact(view, lambda t: t.commit("REPLACE TABLE", [replaced, file.remove(0)]))

    _, deleted, _ = subscribe(path, since=view.version)
    assert deleted.rows.to_pylist() == rows([1], v="old", _change_type="delete")
