import datetime as dt
import json

import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from headrace import Table
from headrace.delta.log import log
from headrace.table.maintenance.upkeep import Upkeep
from support.files import age
from support.readers import READERS, by_key, read_deltalake
from support.tables import before_next_commit, counts, open_view, rows, table_with_clock

DAY = 86_400


def checkpoints(path):
    return [int(file.name[:20]) for file in sorted(path.glob("_delta_log/*.checkpoint.parquet"))]


def removed_paths(path):
    checkpoint = max(path.glob("_delta_log/*.checkpoint.parquet"))
    return [
        remove["path"] for remove in pq.read_table(checkpoint)["remove"].drop_null().to_pylist()
    ]


def test_a_new_process_for_each_write_still_checkpoints_and_compacts(path):
    Table.create(path, key="id", options={"checkpoint_interval": 10})
    for key in range(30):
        Table.open(path).upsert(rows([key]))

    assert checkpoints(path) == [10, 20, 30]
    assert json.loads((path / "_delta_log" / "_last_checkpoint").read_text())["version"] == 30
    assert Table.open(path).buckets()[0].files < 8


@pytest.mark.parametrize("read", READERS)
def test_a_checkpoint_alone_holds_the_whole_table(path, read):
    table = Table.create(path, key="id", sequence="n", partition_by="p")
    table.upsert(rows(range(30_000), n=1, p=None, at=dt.datetime(2026, 1, 1), empty=None))
    table.upsert(rows(range(0, 30_000, 20), n=2, p="a/b"), idempotency_key="k")
    table.delete(rows([0, 1], n=9))
    expected = by_key(read(path))

    table.compact()
    for commit in path.glob("_delta_log/*.json"):
        if int(commit.stem) < table.version:
            commit.unlink()

    assert by_key(read(path)) == expected
    reopened = Table.open(path)
    assert counts(reopened.upsert(rows([0, 2], n=3, empty=1))) == {"stale": 1, "updated": 1}
    assert reopened.upsert(rows(range(0, 30_000, 20), n=2, p="a/b"), idempotency_key="k").repeated


def test_checkpoints_carry_removed_files_until_they_expire(path, clock):
    table = table_with_clock(path, clock, key="id")
    table.upsert(rows([1]))
    (first,) = DeltaTable(path).file_uris()
    table.upsert(rows([1]))
    DeltaTable(path).create_checkpoint()
    table.upsert(rows([2]), idempotency_key="k")
    table.compact()
    assert first.rpartition("/")[2] in removed_paths(path)

    clock.now += 7 * DAY
    table.delete(rows([1, 2]))
    table.compact()
    assert len(removed_paths(path)) == 1


def test_each_journal_expires_within_a_day_without_a_write(path, clock):
    table = table_with_clock(path, clock, key="id", sequence="n")
    table.upsert(rows([1, None], n=1), on_bad_rows="reject", idempotency_key="k")
    table.delete(rows([2], n=1))
    clock.now += DAY
    table.delete(rows([3], n=1))
    table.compact()
    upkeep = Upkeep(open_view(path, clock))

    def records_after(seconds):
        clock.now += seconds
        upkeep.checkpoint()
        assert not upkeep.owed().checkpoint
        journals = upkeep.view.state.journals
        return [
            sum(s.rows for s in journals[name]) for name in ("tombstones", "idempotency", "rejects")
        ]

    assert len(open_view(path).state.journals["tombstones"]) == 1
    assert records_after(6 * DAY - 1) == [2, 1, 1]
    assert records_after(3601) == [2, 1, 1]  # So long a silence may be a clock that has leapt.
    assert records_after(DAY) == [0, 0, 1]
    assert records_after(22 * DAY) == [0, 0, 1]
    assert records_after(DAY) == [0, 0, 0]
    age(path, DAY)
    table.vacuum(0, force=True)
    assert list(path.glob("_headrace/*/*.parquet")) == []
    assert len(read_deltalake(path)) == 1


def test_folding_journals_beside_a_busy_writer_rewrites_once_and_loses_nothing(path, monkeypatch):
    table = Table.create(path, key="id", sequence="n")
    keys = iter(range(99))

    def delete_and_vacuum():
        table.delete(rows([next(keys)], n=5))
        table.vacuum(0, force=True)

    delete_and_vacuum()
    delete_and_vacuum()
    before_next_commit(monkeypatch, delete_and_vacuum, times=6)
    Table.open(path).compact()

    assert [s.rows for s in open_view(path).state.journals["tombstones"]] == [2] + [1] * 6
    assert len(list(path.glob("_headrace/tombstones/folded-*"))) == 1
    assert counts(Table.open(path).upsert(rows(range(9), n=1))) == {"stale": 8, "inserted": 1}


def test_compact_mends_a_pointer_to_a_deleted_checkpoint(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1]))
    table.compact()
    next(path.glob("_delta_log/*.parquet")).unlink()
    assert "_last_checkpoint" in table.verify().problems[0]

    table.compact()

    assert (table.verify().ok, len(read_deltalake(path))) == (True, 1)


def test_commits_of_only_stale_rows_are_checkpointed_too(path):
    table = Table.create(path, key="id", sequence="n", options={"checkpoint_interval": 3})
    for number in range(4):
        table.upsert(rows([1], n=-number), idempotency_key=str(number))

    assert checkpoints(path)


def test_a_checkpoint_is_due_by_bytes_in_every_process_and_later_if_it_is_large(path, monkeypatch):
    table = Table.create(path, key="id", partition_by="p")
    table.upsert(rows([0], p=0))
    follower = Upkeep(open_view(path))
    table.upsert([{"id": key, "p": key} for key in range(30)])
    assert not follower.owed().checkpoint

    size = (path / "_delta_log" / f"{1:020}.json").stat().st_size
    monkeypatch.setattr(log, "CHECKPOINT_LOG_BYTES", size)
    assert follower.owed().checkpoint
    assert Upkeep(open_view(path)).owed().checkpoint
    table.upsert(rows([0], p=0))
    assert checkpoints(path) == [2]
    assert not follower.owed().checkpoint

    table.upsert([{"id": key, "p": key} for key in range(30)])
    assert checkpoints(path) == [2]
    for _ in range(6):
        table.upsert([{"id": key, "p": key} for key in range(30)])
    assert 2 <= len(checkpoints(path)) <= 3
