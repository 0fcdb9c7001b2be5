import os
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import headrace
from headrace import Table
from headrace.table.index import shard_index
from headrace.table.index.index_run import Run
from headrace.table.index.run_merge import RunMerge
from support.readers import values
from support.tables import counts, rows

LARGE = 150_000


def stored_runs():
    return list(Path(os.environ["HEADRACE_CACHE_DIR"]).rglob("*.run"))


def large_table(path):
    table = Table.create(path, key="id")
    table.upsert(pa.table({"id": range(LARGE), "v": [0] * LARGE}))
    return table


def test_a_restart_reads_only_the_files_that_the_stored_index_lacks(path, rows_read):
    large_table(path).upsert(rows([1, LARGE], v=1))

    assert counts(Table.open(path).upsert(rows([1, 2, LARGE], v=2))) == {"updated": 3}
    assert rows_read == [2]


def test_a_writer_catches_up_with_another_from_the_log(path, rows_read):
    first = large_table(path)
    Table.open(path).upsert(rows([1, 2, LARGE], v=1))
    Table.open(path).delete(rows([3]))
    rows_read.clear()

    assert counts(first.upsert(rows([1, 3, LARGE], v=2))) == {"updated": 2, "inserted": 1}
    assert rows_read == [3]


@pytest.mark.parametrize("damage", ["deleted", "truncated", "garbage"])
def test_a_lost_or_damaged_index_is_rebuilt(path, rows_read, damage):
    large_table(path)
    (run,) = stored_runs()
    content = run.read_bytes()
    run.unlink()
    if damage != "deleted":
        run.write_bytes(content[: len(content) // 2] if damage == "truncated" else b"garbage")

    assert counts(Table.open(path).upsert(rows([1], v=1))) == {"updated": 1}
    assert (rows_read, len(stored_runs())) == ([LARGE], 1)


def test_a_cache_that_cannot_be_written_only_costs_memory(path, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / "file" / "cache"))

    assert counts(large_table(path).upsert(rows([1], v=1))) == {"updated": 1}


def test_a_new_table_at_an_old_path_does_not_inherit_the_index(path):
    old = large_table(path)
    shutil.rmtree(path)

    assert counts(Table.create(path, key="id").upsert(rows([1], v=1))) == {"inserted": 1}
    with pytest.raises(headrace.CorruptTable, match="another table"):
        old.upsert(rows([2], v=1))


def test_the_index_of_a_deleted_table_is_cleared_away(tmp_path):
    large_table(tmp_path / "old")
    shutil.rmtree(tmp_path / "old")
    large_table(tmp_path / "new")

    assert len(stored_runs()) == 1


def test_runs_are_merged_so_that_their_number_stays_small(path):
    table = Table.create(path, key="id")
    for start in range(0, 40 * 30_000, 30_000):
        table.upsert(pa.table({"id": range(start, start + 40_000)}))

    assert 1 <= len(stored_runs()) <= 6
    everything = pa.table({"id": range(1_210_001)})
    assert counts(Table.open(path).upsert(everything)) == {"updated": 1_210_000, "inserted": 1}


@pytest.mark.parametrize("shards", [1, 3])
def test_rows_that_another_program_appends_are_indexed(path, shards):
    table = Table.create(path, key="id", shards=shards)
    table.upsert(rows([0], v="ours"))
    write_deltalake(path, pa.Table.from_pylist(rows(range(1, 9), v="theirs")), mode="append")

    assert counts(table.upsert(rows(range(1, 8), v="ours"))) == {"updated": 7}
    assert values(path) == dict.fromkeys(range(8), "ours") | {8: "theirs"}


def test_a_duplicate_from_another_program_stops_writes_until_it_is_removed(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1], v="ours"))
    write_deltalake(path, pa.Table.from_pylist(rows([1], v="theirs")), mode="append")

    for handle in (table, table, Table.open(path)):
        with pytest.raises(headrace.DuplicateKeys):
            handle.upsert(rows([2], v="new"))
    DeltaTable(path).delete("v = 'theirs'")
    assert counts(table.upsert(rows([1, 2], v="new"))) == {"updated": 1, "inserted": 1}


def test_a_row_that_a_restore_brings_back_is_found(path):
    large_table(path).delete(rows([1]))
    shutil.rmtree(os.environ["HEADRACE_CACHE_DIR"])
    table = Table.open(path)
    assert table.get({"id": 1}) is None  # The index is built without the row.
    log = path / "_delta_log"
    swapped = (log / f"{1:020}.json").read_text().replace('{"add"', '{"was"')
    (added,) = [
        line for line in (log / f"{0:020}.json").read_text().splitlines() if '{"add"' in line
    ]
    (removed,) = [line for line in swapped.splitlines() if '{"was"' in line]
    (log / f"{2:020}.json").write_text(f"{removed.replace('was', 'remove', 1)}\n{added}\n")

    assert table.get({"id": 1}) == Table.open(path).get({"id": 1}) == {"id": 1, "v": 0}


def zero_in_place(run):
    with run.open("r+b") as file:
        file.write(bytes(run.stat().st_size // 2))


def test_damage_just_before_a_look_up_fails_the_write_and_no_later_one(path, monkeypatch):
    table, find = large_table(path), Run.find
    (run,) = stored_runs()

    with monkeypatch.context() as patch:
        patch.setattr(Run, "find", lambda *given: zero_in_place(run) or find(*given))
        with pytest.raises(headrace.StorageError, match="changed while it was being read"):
            table.upsert(rows(range(100), v=1))

    assert counts(table.upsert(rows(range(100), v=2))) == {"updated": 100}


def test_damage_during_a_merge_never_gets_a_sound_checksum(path, monkeypatch):
    monkeypatch.setattr(shard_index, "UNSTORED_ENTRIES_MAX", 0)
    monkeypatch.setattr(shard_index, "_MERGE_WIDTH", 2)
    table, merged = Table.create(path, key="id"), RunMerge._merged
    table.upsert(rows(range(1000), v=0))
    (run,) = stored_runs()
    table.upsert(rows([1000], v=0))

    with monkeypatch.context() as patch:
        patch.setattr(RunMerge, "_merged", lambda *given: zero_in_place(run) or merged(*given))
        with pytest.raises(headrace.StorageError, match="changed while it was being read"):
            table.upsert(rows([1001], v=0))

    assert counts(table.upsert(rows(range(1000), v=1))) == {"updated": 1000}


def test_a_run_that_another_process_has_deleted_for_its_damage_is_not_used(path):
    table = large_table(path)
    (run,) = stored_runs()

    zero_in_place(run)
    run.unlink()

    assert counts(table.upsert(rows(range(100), v=1))) == {"updated": 100}
