import itertools
import os
import time
from types import SimpleNamespace

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import headrace
from headrace import Table
from headrace.table.maintenance import vacuum
from headrace.table.maintenance.upkeep import Upkeep
from support.files import age, data_files, drop, live_files
from support.landing import AT_ONCE, Landing
from support.readers import READERS, read_deltalake, values
from support.tables import before_next_commit, counts, open_view, rows, table_with_clock

HOUR, DAY = 3600, 86_400


def everything(path):
    return {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}


def churn(table, rounds, start=0):
    """Each round supersedes a data file, a vector on disk and a state."""
    for number in range(start, start + rounds):
        keys = [*range(number, 20_000, 30), 10**6]
        table.upsert(pa.table({"id": keys, "v": [number] * len(keys)}), idempotency_key=str(number))


@pytest.fixture
def table(path):
    table = Table.create(path, key="id", options={"checkpoint_interval": 5})
    table.upsert(pa.table({"id": range(20_000), "v": [-1] * 20_000}))
    return table


def test_every_retained_version_stays_whole_and_the_rest_goes(path, table):
    churn(table, 12)
    age(path, 8 * DAY)
    oldest = table.version
    with open(path / "_headrace" / "vacuum.json", "w") as marker:  # Keep the routine one away.
        marker.write(f'{{"format": 1, "at_ms": {time.time() * 1000}}}')
    churn(table, 6, start=12)
    expected = {v: read_deltalake(path, v).sort_by("id") for v in range(oldest, table.version + 1)}
    before = everything(path)

    planned = table.vacuum(dry_run=True)
    assert everything(path) == before
    done = table.vacuum()

    assert (done, done.oldest_version) == (planned, oldest)
    assert before - everything(path) == set(done.paths)
    kinds = {name.rpartition("/")[0] for name in done.paths}
    assert kinds == {"", "_delta_log", "_headrace/state", "_headrace/idempotency"}
    assert any(name.startswith("deletion_vector_") for name in done.paths)
    for version, rows_then in expected.items():
        assert read_deltalake(path, version).sort_by("id") == rows_then
    with pytest.raises(headrace.VersionNotFound):
        table.to_arrow(1)
    assert table.vacuum().paths == ()


@pytest.mark.parametrize("read", READERS)
def test_with_no_retention_only_the_latest_version_is_left(path, table, read):
    churn(table, 12)
    expected = read(path).sort_by("id")

    table.vacuum(0, force=True)

    assert data_files(path) == live_files(path)
    assert len(list(path.glob("deletion_vector_*"))) <= 1
    assert read(path).sort_by("id") == expected
    assert Table.open(path).verify().problems == ()


def test_a_dangerous_retention_is_refused_unless_forced(path, table, tmp_path):
    with pytest.raises(headrace.InvalidUsage, match="under an hour"):
        table.vacuum("59m")
    with pytest.raises(headrace.InvalidUsage, match="allow_short_history"):
        Table.create(tmp_path / "other", key="id", options={"history_retention": "59m"})
    assert table.vacuum("1h").paths == table.vacuum("59m", force=True).paths == ()


def test_the_version_limit_shortens_history_but_not_below_an_hour(path):
    table = Table.create(path, key="id", options={"history_max_versions": 3})
    for value in range(6):
        table.upsert(rows([1], v=value))
    assert table.vacuum().oldest_version == 0

    age(path, 2 * HOUR)
    assert table.vacuum().oldest_version == 3
    assert table.to_arrow(3).to_pylist() == rows([1], v=3)


def test_a_crashed_commits_files_go_once_they_are_old(path, table, monkeypatch):
    def crash():
        raise KeyboardInterrupt

    before = everything(path)
    before_next_commit(monkeypatch, crash)
    with pytest.raises(KeyboardInterrupt):
        churn(table, 1)
    for unfinished in ("_headrace/staging/x", "shard0-bucket0-x.parquet#1"):
        drop(path, unfinished, "", modified=time.time())
    orphans = everything(path) - before
    assert len(orphans) == 6

    assert table.vacuum(0, force=True).paths == ()
    age(path, 8 * DAY)
    assert set(table.vacuum().paths) == orphans
    assert table.verify().problems == ()


def test_a_commit_in_flight_keeps_its_files(path, table, monkeypatch):
    before_next_commit(monkeypatch, lambda: Table.open(path).vacuum(0, force=True))

    churn(table, 1)

    assert (table.version, table.verify().problems) == (1, ())


@pytest.mark.parametrize("stalled", ["write", "compaction"])
def test_work_that_stalls_until_its_files_are_vacuumed_commits_none_of_them(
    path, clock, monkeypatch, stalled
):
    table = table_with_clock(path, clock, key="id")
    for key in range(3):
        table.upsert(rows([key], v="old"))

    def a_long_stall():
        clock.now += 8 * DAY
        deleted = Table(open_view(path, clock)).vacuum().paths
        assert sum(name.endswith(".parquet") for name in deleted) == 1
        clock.now -= 7 * DAY  # The files written from here on have the machine's real time.

    before_next_commit(monkeypatch, a_long_stall)
    table.upsert(rows([0], v="old")) if stalled == "write" else table.compact()

    assert values(path) == dict.fromkeys(range(3), "old")
    assert table.verify().problems == ()


def test_what_is_not_the_tables_is_left_alone(path, table, tmp_path):
    kept = [
        drop(path, name, "x")
        for name in ("notes.txt", "exports/a.parquet", "_other/a.parquet", ".a.parquet")
    ]
    kept.append(drop(tmp_path, "outside/a.parquet", "x", modified=0))
    (path / "p=link").symlink_to(tmp_path / "outside")
    age(path, 30 * DAY)

    assert table.vacuum().paths == ()
    assert all(file.exists() for file in kept)


def test_pending_input_and_positions_survive(path, landing):
    table = Table.create(path, key="id", sequence="n", options=AT_ONCE | {"checkpoint_interval": 2})
    for key in range(4):
        drop(landing, f"{key}.csv", f"id,n\n{key},1\n")
        Landing(landing, path).run()
    table.delete(rows([0], n=5))
    drop(landing, "pending.csv", "id,n\n0,1\n9,1\n")
    Landing(landing, path).poll()
    age(path, DAY)

    assert table.vacuum("1h").paths
    worker = Landing(landing, path)
    worker.loader.load()

    assert worker.totals == {"files_loaded": 5, "inserted": 5, "stale": 1}


def test_writes_vacuum_by_themselves_at_most_once_an_hour(path, clock):
    table = table_with_clock(path, clock, key="id")
    table.upsert(rows([1]))
    table.upsert(rows([1]))
    age(path, 8 * DAY)
    clock.now += HOUR - 1
    table.upsert(rows([2]))
    assert len(data_files(path)) == 3

    clock.now += 1
    assert counts(Table(open_view(path, clock)).upsert(rows([3]))) == {"inserted": 1}

    assert data_files(path) == live_files(path)
    assert not Upkeep(open_view(path, clock)).owed().vacuum


def test_log_entries_go_oldest_first(path, table, monkeypatch):
    churn(table, 12)
    age(path, 8 * DAY)
    seen, delete = [], headrace.storage.storage.Storage.delete

    def recording(self, paths):
        seen.extend([name for name in paths if name.startswith("_delta_log")][:1])
        delete(self, paths)

    monkeypatch.setattr(headrace.storage.storage.Storage, "delete", recording)
    done = table.vacuum()

    assert seen == sorted(name for name in done.paths if name.startswith("_delta_log"))
    newest_checkpoint = max(path.glob("_delta_log/*.checkpoint.parquet"))
    assert min(os.listdir(path / "_delta_log")) == newest_checkpoint.name


def test_state_in_flight_survives_a_clock_that_has_stepped_back(path, table, monkeypatch):
    age(path, -600)
    before_next_commit(monkeypatch, lambda: Table.open(path).vacuum(0, force=True))

    churn(table, 1)

    assert table.verify().problems == ()


def test_a_vacuum_that_another_overtakes_finds_nothing_wrong(path, table, monkeypatch):
    churn(table, 12)
    age(path, 8 * DAY)
    read = vacuum.read_commit

    def overtaken(*arguments):
        monkeypatch.setattr(vacuum, "read_commit", read)
        Table.open(path).vacuum()
        return read(*arguments)

    monkeypatch.setattr(vacuum, "read_commit", overtaken)

    assert table.vacuum().paths == ()


def test_a_vacuum_that_runs_out_of_time_makes_progress_and_stays_due(path, table, monkeypatch):
    churn(table, 16)
    age(path, 8 * DAY)
    store = open_view(path)
    monkeypatch.setattr(vacuum, "time", SimpleNamespace(monotonic=itertools.count().__next__))

    first = vacuum.vacuum(store, seconds_max=8)
    assert (first.oldest_version, Upkeep(store).owed().vacuum) == (7, True)
    while Upkeep(store).owed().vacuum:
        vacuum.vacuum(store, seconds_max=8)

    assert data_files(path) == live_files(path)


def test_a_file_that_another_program_restored_for_a_retained_version_is_kept(path):
    table = Table.create(path, key="id")
    for value in range(2):
        table.upsert(rows([1], v=value))
    age(path, 8 * DAY)
    DeltaTable(path).restore(0)
    table.upsert(rows([1], v=3))

    assert table.vacuum().oldest_version == 1
    assert read_deltalake(path, 2).to_pylist() == rows([1], v=0)


def test_the_tables_inside_its_partition_folders_keep_their_files(path):
    table = Table.create(path, key="id", partition_by="day")
    table.upsert([{"id": 1, "day": 1}])
    (superseded,) = path.glob("day=1/*.parquet")
    Table.create(path / "env=dev", key="id", partition_by="day").upsert([{"id": 2, "day": 1}])
    write_deltalake(path / "day=1", pa.table({"id": [3]}))
    table.upsert([{"id": 1, "day": 2}])
    orphan = drop(path / "day=2", "stray.parquet", b"")
    age(path, 8 * DAY)

    table.vacuum()

    assert read_deltalake(path / "env=dev")["id"].to_pylist() == [2]
    assert read_deltalake(path / "day=1")["id"].to_pylist() == [3]
    assert not superseded.exists()
    assert not orphan.exists()
