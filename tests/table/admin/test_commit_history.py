import getpass
import random

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from headrace import Table
from headrace.table.core import provenance
from headrace.table.write.planning import row_inputs
from support.tables import rows


def changes(table, key):
    return [(e.version, e.change, e.row) for e in reversed(table.history(key))]


def test_each_commit_has_its_source_and_counts_for_any_reader(path, tmp_path):
    table = Table.create(path, key="id", sequence="at")
    table.upsert(rows([1, 2], at=5))
    (tmp_path / "a.csv").write_text("id,at\n1,6\n2,1\n3,1\nx,1\n")
    (tmp_path / "b.csv").write_text("id,at\n4,1\n")
    files = tuple(str(tmp_path / name) for name in ("a.csv", "b.csv"))
    table.load(files)
    table.load(files[1], mode="sync")
    table.truncate()

    truncate, sync, load, first = table.history()

    assert (first.version, first.source, first.inserted) == (0, "library", 2)
    assert (load.source, load.inputs, load.user) == ("files", files, getpass.getuser())
    assert (load.inserted, load.updated, load.stale, load.rejected) == (2, 1, 1, 1)
    assert (sync.inputs, sync.deleted) == (files[1:], 1)
    assert (truncate.operation, truncate.deleted) == ("TRUNCATE", 3)
    assert table.history(limit=1) == [truncate]
    theirs = list(DeltaTable(path).history())[2]
    assert "a.csv" in theirs["operationParameters"]["inputs"]
    assert theirs["operationMetrics"]["numTargetRowsInserted"] == "2"


def test_a_commit_of_many_files_names_the_first_and_counts_all(path, tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "INPUTS_MAX", 10)
    monkeypatch.setattr(row_inputs, "INPUTS_MAX", 10)
    files = [tmp_path / f"{n}.csv" for n in range(12)]
    for n, file in enumerate(files):
        file.write_text(f"id\n{n}\n")
    (table := Table.create(path, key="id")).load(files)

    (entry,) = table.history()

    assert (len(entry.inputs), entry.input_count) == (10, 12)
    assert table.history({"id": 11})[0].inputs == entry.inputs


@pytest.mark.parametrize("rules", [{}, {"partition_by": "v"}, {"aggregate": {"v": "sum"}}])
def test_a_row_names_its_own_file_among_those_of_its_commit(path, tmp_path, rules):
    options = {"target_row_num": 4}
    table = Table.create(path, key="id", sequence="at", shards=2, options=options, **rules)
    pick, files, newest = random.Random(1), [tmp_path / f"{n}.csv" for n in range(5)], {}
    for file in files:
        records = [(key, pick.randrange(1000)) for key in pick.sample(range(20), 8)]
        file.write_text("id,at,v\n" + "".join(f"{k},{at},{at}\n" for k, at in records) + ",1,1\n")
        newest |= {k: (at, str(file)) for k, at in records if at >= newest.get(k, (0,))[0]}

    assert table.load(files).version == 0

    found = {key: table.history({"id": key})[0].inputs for key in newest}
    assert found == {key: (file,) for key, (_, file) in newest.items()}


def test_another_programs_commits_are_listed_and_followed(path):
    write_deltalake(path, pa.table({"id": [1, 2], "v": [1, 1]}), mode="append")
    table = Table.adopt(path, key="id")
    DeltaTable(path).update({"v": "5"}, predicate="id = 1")

    update, write = table.history()

    assert (update.operation, update.updated, write.inserted) == ("UPDATE", 1, 2)
    assert "delta-rs" in update.source
    assert [e.change for e in table.history({"id": 1})] == ["update", "insert"]
    assert [e.change for e in table.history({"id": 2})] == ["insert"]


@pytest.mark.parametrize("definition", [{}, {"deletion_vectors": False}, {"shards": 3}])
def test_a_rows_history_has_its_changes_and_nothing_that_only_moved_it(path, definition):
    table = Table.create(path, key="id", **definition)
    inserted = table.upsert(rows([1, 2], v=1)).version
    table.upsert(rows([2], v=2))
    table.compact(full=True)
    table.alter(types={"v": "double"})
    table.alter(rename_columns={"id": "key"})
    updated = table.upsert([{"key": 1, "v": 1.5}]).version
    deleted = table.delete([{"key": 1}]).version
    restored = table.restore(inserted).version

    assert changes(table, {"key": 1}) == [
        (inserted, "insert", {"id": 1, "v": 1}),
        (updated, "update", {"key": 1, "v": 1.5}),
        (deleted, "delete", {"key": 1, "v": 1.5}),
        (restored, "insert", {"key": 1, "v": 1.0}),
    ]
    assert table.history({"key": 1}, limit=1)[0].source == f"version {inserted}"
    assert table.history({"key": 9}) == []


def test_a_row_older_than_the_history_is_a_snapshot_without_a_source(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1], v=1))
    table.upsert(rows([2], v=1))
    table.vacuum(0, force=True)

    (entry,) = table.history({"id": 1})

    assert (entry.version, entry.change, entry.source) == (1, "snapshot", None)


def test_a_history_table_shows_its_current_rows_changes(path):
    table = Table.create(path, key="id", sequence="at", scd2=True)
    table.upsert(rows([1], at=1, v=1))
    table.upsert(rows([1], at=2, v=2))
    table.delete(rows([1], at=3))

    found = [(change, row["v"]) for _, change, row in changes(table, {"id": 1})]

    assert found == [("insert", 1), ("update", 2), ("delete", 2)]
