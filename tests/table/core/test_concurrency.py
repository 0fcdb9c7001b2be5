import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import headrace
from headrace import Table
from support.files import data_files
from support.readers import READERS, by_key, read_deltalake, values
from support.tables import before_next_commit, counts, rows
from support.writers import write_overlapping_keys

WRITES = 25


def test_four_processes_with_overlapping_keys_leave_one_row_per_key(path):
    Table.create(path, key="id", partition_by="p", shards=2, options={"target_row_num": 50})
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(4, mp_context=context) as pool:
        start = manager.Barrier(4)
        running = [pool.submit(write_overlapping_keys, path, n, WRITES, start) for n in range(4)]
        history = dict(write for writer in running for write in writer.result())

    assert len(history) == 4 * WRITES
    expected = {row["id"]: row for version in sorted(history) for row in history[version]}
    for read in READERS:
        assert by_key(read(path)) == expected


def test_threads_that_patch_one_row_lose_no_field(path):
    shared = Table.create(path, key="id")
    tables = [shared, shared, Table.open(path), Table.open(path)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: tables[n % 4].patch([{"id": 1, f"c{n}": n}]), range(20)))

    assert read_deltalake(path).to_pylist() == [{"id": 1} | {f"c{n}": n for n in range(20)}]


def test_the_loser_of_a_race_judges_its_rows_again(path, monkeypatch):
    table = Table.create(path, key="id", sequence="n")
    table.upsert(rows([1], n=1, v="first"))
    before_next_commit(monkeypatch, lambda: Table.open(path).upsert(rows([1, 2], n=5, v="rival")))

    result = table.upsert(rows([1], n=4, v="late") + rows([2, 3], n=6, v="ours"))

    assert (result.version, counts(result)) == (2, {"stale": 1, "updated": 1, "inserted": 1})
    assert values(path) == {1: "rival", 2: "ours", 3: "ours"}
    assert len(data_files(path)) == 3


def test_the_loser_of_a_race_keeps_the_files_that_the_winner_did_not_touch(path, monkeypatch):
    table = Table.create(path, key="id")
    table.upsert(rows([1, 2], v="first"))
    at_the_race = set()

    def rival():
        Table.open(path).upsert(rows([2], v="rival"))
        at_the_race.update(data_files(path))

    before_next_commit(monkeypatch, rival)
    table.upsert(rows([1], v="ours"))

    assert (values(path), data_files(path)) == ({1: "ours", 2: "rival"}, at_the_race)


@pytest.mark.parametrize("has_log", [False, True])
def test_the_loser_of_a_schema_race_recasts(path, monkeypatch, has_log):
    table = Table.create(path, key="id")
    if has_log:
        table.upsert(rows([0]))
    before_next_commit(monkeypatch, lambda: Table.open(path).upsert(rows([1], v="text", a=1)))

    table.upsert(rows([2], v=7, b=True))

    assert by_key(read_deltalake(path))[2] == {"id": 2, "v": "7", "a": None, "b": True}


def test_two_writers_with_one_idempotency_key_write_once(path, monkeypatch):
    table = Table.create(path, key="id")
    before_next_commit(monkeypatch, lambda: Table.open(path).upsert(rows([1]), idempotency_key="k"))

    assert table.upsert(rows([1]), idempotency_key="k").repeated
    assert (table.version, len(data_files(path))) == (0, 1)


def test_a_write_that_is_interrupted_leaves_the_table_usable(path, monkeypatch):
    table = Table.create(path, key="id")
    table.upsert(rows([1, 2], v="first"))

    def interrupt():
        raise KeyboardInterrupt

    before_next_commit(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        table.upsert(rows([1, 3], v="lost"))

    assert counts(table.upsert(rows([1, 3], v="again"))) == {"updated": 1, "inserted": 1}
    assert values(path) == {1: "again", 2: "first", 3: "again"}


def test_a_lost_data_file_is_reported(path):
    Table.create(path, key="id").upsert(rows([1]))
    data_files(path).pop().unlink()

    with pytest.raises(headrace.CorruptTable, match="has lost a file"):
        Table.open(path).upsert(rows([1]))
