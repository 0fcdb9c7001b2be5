import os
import random
from pathlib import Path

import pytest

from headrace import StorageError, Table
from headrace.table.core import journal
from headrace.table.journals import tombstones
from support.model import Model
from support.tables import counts, open_view, rows, table_with_clock

DAY = 86_400


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(tombstones, "IN_MEMORY_ROWS_MAX", 10)
    monkeypatch.setattr(journal, "SEGMENT_ROWS_MAX", 50)


def cached():
    return sorted(Path(os.environ["HEADRACE_CACHE_DIR"]).glob("index/*/tombstones/*"))


def sizes(path):
    return [segment.rows for segment in open_view(path).state.segments(journal.TOMBSTONES)]


def test_tombstones_count_wherever_they_are_kept(path):
    dice, model = random.Random(0), Model(["id", "n"], ["n"])
    tables = [Table.create(path, key="id", sequence="n"), Table.open(path)]
    for step in range(40):
        operation = dice.choice(["delete", "delete", "upsert"])
        keys = dice.sample(range(150), dice.choice([3, 3, 9, 9, 20, 30]))
        records = [{"id": key, "n": dice.randrange(step + 9)} for key in keys]
        result = getattr(dice.choice(tables), operation)(records)
        assert counts(result) == model.apply(operation, records)
    assert max(sizes(path)) == 50
    assert 0 < len(cached()) <= len(sizes(path))


def test_a_segment_of_any_size_is_read_in_slices_and_its_newest_record_counts(path, monkeypatch):
    table = Table.create(path, key="id", sequence="n")
    with monkeypatch.context() as unbounded:
        unbounded.setattr(journal, "SEGMENT_ROWS_MAX", 10**9)
        for n in range(9):
            table.delete(rows(range(40 - n), n=n))
    assert sizes(path) == [292, 32]
    for file in cached():
        file.unlink()

    assert counts(Table.open(path).upsert(rows(range(40), n=3))) == {"stale": 36, "inserted": 4}
    table.alter(types={"n": "double"})
    assert max(sizes(path)) == 50
    assert counts(table.upsert(rows(range(36), n=4.5))) == {"stale": 35, "inserted": 1}


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: bytes(len(old)), None])
@pytest.mark.parametrize("is_reopened", [False, True])
def test_a_damaged_or_missing_copy_is_built_again(path, damage, is_reopened):
    table = Table.create(path, key="id", sequence="n")
    table.delete(rows(range(40), n=5))
    table.upsert(rows([0], n=1))
    (file,) = cached()
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()

    writer = Table.open(path) if is_reopened else table
    assert counts(writer.upsert(rows(range(41), n=1))) == {"stale": 40, "inserted": 1}


def zero(file):
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))


def zero_and_delete(file):
    zero(file)
    file.unlink()


def replace_with_its_like(file):
    """As a process does that has sorted the same segment at the same time."""
    (like := file.with_suffix(".tmp")).write_bytes(file.read_bytes())
    like.replace(file)


def stale_write_with(change, path, monkeypatch):
    """Return a write that changes the copy between its check and its use."""
    table, hashes_in = Table.create(path, key="id", sequence="n"), tombstones.hashes_in
    table.delete(rows(range(40), n=5))
    table.upsert(rows([0], n=1))
    files = cached()

    def changing(records):
        while files:
            change(files.pop())
        return hashes_in(records)

    monkeypatch.setattr(tombstones, "hashes_in", changing)
    return lambda: counts(table.upsert(rows(range(40), n=1)))


@pytest.mark.parametrize("damage", [zero, zero_and_delete])
def test_damage_to_a_copy_in_use_fails_the_write_and_no_later_one(path, monkeypatch, damage):
    write = stale_write_with(damage, path, monkeypatch)

    with pytest.raises(StorageError, match="changed while it was being read"):
        write()

    assert write() == {"stale": 40}


@pytest.mark.parametrize("change", [Path.unlink, replace_with_its_like])
def test_another_process_may_delete_or_replace_a_copy_that_is_in_use(path, monkeypatch, change):
    assert stale_write_with(change, path, monkeypatch)() == {"stale": 40}


def test_a_new_process_uses_the_copy_and_removes_it_with_its_segment(path, clock):
    table = table_with_clock(path, clock, key="id", sequence="n")
    table.delete(rows(range(40), n=5))
    table.upsert(rows([0], n=1))
    (file,) = cached()
    made = file.stat().st_ino

    assert Table(open_view(path, clock)).upsert(rows([1], n=1)).stale == 1
    assert file.stat().st_ino == made
    for day in range(10):
        clock.now += DAY
        Table(open_view(path, clock)).upsert(rows([99], n=day))
    assert cached() == []


def test_without_a_cache_they_are_kept_in_memory(path, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / "file"))
    table = Table.create(path, key="id", sequence="n")
    table.delete(rows(range(40), n=5))
    assert table.upsert(rows(range(40), n=1)).stale == 40
