"""A write that loses its race: what it keeps of its plan, and what it must work out again."""

import random

import pytest

from headrace import Table
from headrace.table.write.writer import PLANNING
from support.model import Model
from support.readers import by_key, read_deltalake, values
from support.tables import before_next_commit, counts, rows


@pytest.fixture
def plans():
    planned = []
    PLANNING.enable(lambda changes: planned.append(changes.rows["id"].to_pylist()))
    return planned


def test_after_compactions_only_the_old_rows_are_looked_for_again(path, monkeypatch, plans):
    table = Table.create(path, key="id", partition_by="p")
    for keys, partition in [([1, 2], "a"), ([3], "a"), ([4, 5], "b")]:
        table.upsert(rows(keys, v="old", p=partition))
    before_next_commit(monkeypatch, Table.open(path).compact)
    plans.clear()

    result = table.upsert(rows([1, 4, 6], v="new", p="a"))

    assert (plans, result.version, counts(result)) == (
        [[1, 4, 6]],
        4,
        {"inserted": 1, "updated": 2},
    )
    assert values(path) == {1: "new", 2: "old", 3: "old", 4: "new", 5: "old", 6: "new"}


def test_a_tombstone_that_changes_no_file_has_the_write_planned_again(path, monkeypatch):
    table = Table.create(path, key="id", sequence="at")
    table.upsert(rows([1], v="old", at=1))
    before_next_commit(monkeypatch, lambda: Table.open(path).delete(rows([2], at=9)))

    assert counts(table.upsert(rows([1, 2], v="new", at=5))) == {"updated": 1, "stale": 1}
    assert values(path) == {1: "new"}


@pytest.mark.parametrize("deletion_vectors", [True, False])
def test_writes_that_lose_to_any_rivals_equal_the_model(path, monkeypatch, deletion_vectors):
    chance, model = random.Random(0), Model(["id", "at", "v"], ["at"])
    table = Table.create(
        path,
        key="id",
        sequence="at",
        shards=2,
        deletion_vectors=deletion_vectors,
        options={"target_row_num": 8},
    )
    table.upsert(first := rows(range(30), at=0, v=0))
    model.apply("upsert", first)
    rival = Table.open(path)

    def change(step):
        operation = chance.choice(["upsert", "upsert", "patch", "delete"])
        cells = {"at": step + chance.randrange(3)} | ({} if operation == "delete" else {"v": step})
        return operation, rows(chance.sample(range(40), 8), **cells)

    def interfere():
        if chance.random() < 0.3:
            operation, records = change(step)
            assert counts(getattr(rival, operation)(records)) == model.apply(operation, records)
        rival.compact(full=chance.random() < 0.5)

    for step in range(25):
        operation, records = change(step)
        with monkeypatch.context() as race:
            before_next_commit(race, interfere, times=2)
            result = getattr(table, operation)(records)

        assert counts(result) == model.apply(operation, records)
        assert by_key(read_deltalake(path)) == model.rows
