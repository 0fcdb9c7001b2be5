"""Files of a table that are gone, or that another of its files has replaced."""

import shutil

import pytest

import headrace
from headrace import CorruptTable, Table
from support.tables import counts, rows


def test_an_idle_writer_does_not_fill_a_gap_in_the_log(path):
    idle = Table.create(path, key="id")
    idle.upsert(rows([0]))
    for key in (1, 2, 3):
        Table.open(path).upsert(rows([key]))
    (path / f"_delta_log/{1:020}.json").unlink()
    (lost := path / f"_delta_log/{2:020}.json").unlink()

    with pytest.raises(CorruptTable, match=lost.name):
        idle.upsert(rows([2]))
    assert len(list(path.glob("_delta_log/*.json"))) == 2


def test_a_table_without_its_marker_is_not_adopted_but_mended(path):
    table = Table.create(path, key="id", sequence="n")
    table.upsert(rows([1], n=1))
    table.delete(rows([1], n=5))
    (path / "_headrace/table.json").unlink()

    for attempt in (lambda: Table.open(path), lambda: Table.adopt(path, key="id")):
        with pytest.raises(CorruptTable, match=r"table\.json is missing"):
            attempt()
    shutil.copy(max(path.glob("_headrace/definitions/*")), path / "_headrace/table.json")

    assert counts(Table.open(path).upsert(rows([1], n=2))) == {"stale": 1}


def test_a_lost_live_file_is_named_to_readers(path):
    Table.create(path, key="id").upsert(rows([1]))
    (lost := next(path.glob("*.parquet"))).unlink()

    for read in (Table.open(path).to_arrow, lambda: list(headrace.subscribe(path))):
        with pytest.raises(CorruptTable, match=lost.name):
            read()


def test_a_checkpoint_of_another_version_is_damage(path):
    table = Table.create(path, key="id")
    for key in range(4):
        table.upsert(rows([key]))
        table.compact()
    first, *_, last = sorted(path.glob("_delta_log/*.checkpoint.parquet"))
    shutil.copy(first, last)

    with pytest.raises(CorruptTable, match=last.name):
        Table.open(path).to_arrow()
