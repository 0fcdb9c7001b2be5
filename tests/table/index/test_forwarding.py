"""The index follows rows through compactions, merges and restores, and never reads them again."""

import os
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from headrace import Table
from headrace.delta.actions import commit_info
from headrace.delta.data import encoding
from headrace.table.index import index_run, shard_index
from headrace.table.maintenance import compaction_policy, key_merge
from support.model import Model
from support.readers import by_key, read_deltalake
from support.tables import before_next_commit, counts, open_view, rows

COUNT = 100_000
MANUAL = {"compact_min_files": 1000, "compact_masked_percent": 100}


def stored(kind):
    return sorted(Path(os.environ["HEADRACE_CACHE_DIR"]).rglob(f"*.{kind}"))


def numbers(start, stop, v=0, step=1):
    keys = range(start, stop, step)
    return pa.table({"id": keys, "n": [v] * len(keys)})


def restore(path, version):
    """Commit what another program's RESTORE would."""
    view = open_view(path)
    now, then = view.snapshot.files, view.log.snapshot_at(version).files
    actions = [file.remove(0) for name, file in now.items() if then.get(name) != file]
    actions += [file.add() for name, file in then.items() if now.get(name) != file]
    assert view.log.commit([commit_info("RESTORE", view.now_ms()), *actions])


@pytest.fixture
def table(path):
    table = Table.create(path, key="id", sequence="n", options=MANUAL)
    table.upsert(numbers(0, COUNT, 1))
    return table


@pytest.mark.parametrize("restarts", [False, True])
def test_keys_are_found_after_several_compactions_without_reading_their_output(
    path, table, rows_read, restarts
):
    for start in range(3):
        table.delete(numbers(start, COUNT, 2, step=10))
        table.compact(full=True)

    result = (Table.open(path) if restarts else table).upsert(numbers(0, COUNT, 0))

    assert (counts(result), rows_read) == ({"stale": COUNT}, [])
    assert len(stored("forwarding")) == 3


@pytest.mark.parametrize("damage", ["deleted", "changed"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_lost_or_damaged_forwarding_only_costs_a_read(path, table, rows_read, damage, restarts):
    table.delete(rows([0], n=2))
    table.compact(full=True)
    assert table.get({"id": 5}) == {"id": 5, "n": 1}
    (file,) = stored("forwarding")
    if damage == "deleted":
        file.unlink()
    else:
        with file.open("r+b") as opened:
            opened.write(bytes(4096))

    found = (Table.open(path) if restarts else table).get_many(numbers(1, COUNT))

    assert found.equals(numbers(1, COUNT, 1))
    assert rows_read == ([] if damage == "deleted" and not restarts else [COUNT - 1])


def test_a_merge_of_runs_does_away_with_forwardings(table):
    table.delete(rows([0], n=2))
    table.compact(full=True)
    for v in (2, 3):
        table.upsert(numbers(1, COUNT, v))
    table.get({"id": 1})

    assert stored("forwarding") == []


def test_a_row_that_is_replaced_during_a_compaction_is_found_once(path, table, monkeypatch):
    table.delete(rows([0], n=2))
    before_next_commit(monkeypatch, lambda: table.upsert(rows([7], n=5)))
    Table.open(path).compact(full=True)

    assert counts(table.upsert(rows([7, 8], n=4))) == {"stale": 1, "updated": 1}


def test_a_large_merge_is_spread_over_writes(path, monkeypatch):
    monkeypatch.setattr(index_run, "STEP_ENTRIES", 20_000)
    table = Table.create(path, key="id", options=MANUAL)
    for start in range(0, 8 * 70_000, 70_000):
        table.upsert(numbers(start, start + 70_000))
    runs = []
    for key in range(20):
        assert counts(table.upsert(rows([key * 25_000], n=1))) == {"updated": 1}
        runs.append(len(stored("run")))

    assert (runs[0], runs[-1]) == (8, 1)
    assert counts(Table.open(path).upsert(numbers(0, 560_000))) == {"updated": 560_000}


def test_damage_to_the_file_of_a_paused_merge_is_not_passed_on(path):
    table = Table.create(path, key="id", options=MANUAL)
    for start in range(0, 8 * 70_000, 70_000):
        table.upsert(numbers(start, start + 70_000))
    table.upsert(rows([0], n=1))
    (unfinished,) = stored("tmp")

    os.truncate(unfinished, 0)

    for _ in range(6):
        table.upsert(rows([0], n=1))
    assert len(stored("run")) == 1
    assert counts(table.upsert(numbers(0, 560_000))) == {"updated": 560_000}


def test_a_forwarding_that_is_damaged_before_its_commit_is_not_used(path, table, monkeypatch):
    table.delete(rows([0], n=2))

    def look_and_damage():
        Table.open(path).upsert(rows([-1], n=1))
        assert table.get({"id": -1})  # It finds the forwarding, and cannot use it yet.
        with stored("forwarding")[0].open("r+b") as opened:
            opened.write(bytes(4096))

    before_next_commit(monkeypatch, look_and_damage)
    Table.open(path).compact(full=True)

    assert table.get_many(numbers(1, COUNT)).equals(numbers(1, COUNT, 1))


def test_processes_that_each_write_once_still_keep_the_runs_few(path, monkeypatch):
    monkeypatch.setattr(index_run, "STEP_ENTRIES", 10)
    monkeypatch.setattr(shard_index, "UNSTORED_ENTRIES_MAX", 0)
    Table.create(path, key="id", options=MANUAL)
    for start in range(0, 4000, 100):
        Table.open(path).upsert(numbers(start, start + 100))

    assert len(stored("run")) <= 17


@pytest.mark.parametrize("seed", range(int(os.environ.get("INDEX_ROUNDS", 2))))
def test_the_model_holds_through_small_steps_restarts_and_restores(path, monkeypatch, seed):
    """Every limit is scaled down, so that merges pause and compactions stream and move parts."""
    chance = random.Random(seed)
    monkeypatch.setattr(index_run, "STEP_ENTRIES", 64)
    monkeypatch.setattr(shard_index, "UNSTORED_ENTRIES_MAX", chance.choice([0, 60]))
    monkeypatch.setattr(compaction_policy, "STEP_BYTES", 384 * 100)
    monkeypatch.setattr(key_merge, "STREAMED_ROWS_MIN", 10)
    monkeypatch.setattr(encoding, "ROW_GROUP_ROWS", 32)
    options = {"target_row_num": chance.choice([60, 250]), "compact_min_files": 3}
    handles = [Table.create(path, key="id", shards=seed % 2 + 1, options=options), Table.open(path)]
    model, history = Model(["id", "v"], []), {}

    for step in range(70):
        table, choice = chance.choice(handles[:1] * 4 + handles), chance.random()
        if choice < 0.75 or not history:
            keys = chance.sample(range(600), chance.choice([1, 5, 40, 200]))
            operation = "delete" if history and chance.random() < 0.2 else "upsert"
            batch = rows(keys, v=step)
            assert counts(getattr(table, operation)(batch)) == model.apply(operation, batch)
            history[table.version] = dict(model.rows)
        elif choice < 0.84:
            table.compact(full=chance.random() < 0.5)
        elif choice < 0.92:
            restore(path, version := chance.choice(list(history)[-8:]))
            model.rows = dict(history[version])
        else:
            if choice > 0.98:
                shutil.rmtree(os.environ["HEADRACE_CACHE_DIR"])
            handles[chance.randrange(2)] = Table.open(path)

    for table in (*handles, Table.open(path)):
        assert by_key(table.get_many(rows(range(600)))) == model.rows
    assert by_key(read_deltalake(path)) == model.rows
    assert sum(bucket.rows for bucket in table.buckets()) == len(model.rows)
    assert table.verify().problems == ()
