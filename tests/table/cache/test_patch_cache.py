"""Patches under the option `patch_cache`: the same rows, whatever becomes of the copies."""

import errno
import os
import random
import shutil
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from headrace import CorruptTable, Table
from headrace.storage.storage import AFTER_READ
from headrace.table.cache import file_copy, patch_cache
from headrace.table.cache.file_copy import AFTER_TAKE, BEFORE_BATCH, SUFFIX
from support.readers import by_key, read_deltalake, values
from support.tables import rows

ON = {"patch_cache": True}
TEXTS = {key: f"text {key:03}" for key in range(100)}


def copies():
    return sorted(Path(os.environ["HEADRACE_CACHE_DIR"]).glob("index/*/copies/*"))


def data_reads():
    """Count from now on how often each data file is opened."""
    counted = Counter()

    def count(storage, path):
        if path.endswith(".parquet") and not path.startswith("_"):
            counted[path] += 1

    AFTER_READ.enable(count)
    return counted


def overwrite(copy):
    with copy.open("r+b") as file:
        content = file.read().replace(b"text", b"evil")
        file.seek(0)
        file.write(content)


@pytest.fixture
def table(path):
    table = Table.create(path, key="id", options=ON)
    table.upsert([{"id": key, "v": text, "n": 0} for key, text in TEXTS.items()])
    return table


@pytest.mark.parametrize("partition_by", [(), ("p",)])
def test_a_table_with_the_cache_equals_one_without_as_its_columns_change(tmp_path, partition_by):
    chance = random.Random(7)
    makers = {
        "p": lambda step: chance.choice(["a", "b", None]),
        "whole": lambda step: chance.randrange(99) + (0.5 if step > 12 else 0),
        "empty": lambda step: "late" if step > 8 else None,
        "money": lambda step: Decimal(chance.randrange(999)) / 100,
        "list": lambda step: [step] * chance.randrange(3),
        "struct": lambda step: {"x": step, **({"y": "new"} if step > 16 else {})},
    }
    definition = {"key": "id", "partition_by": partition_by}
    plain = Table.create(tmp_path / "plain", **definition)
    options = ON | {"compact_min_files": 3, "target_row_num": 25}
    cached = [Table.create(tmp_path / "cached", options=options, **definition)]
    cached.append(Table.open(tmp_path / "cached"))

    for step in range(28):
        operation = chance.choice(["patch"] * 4 + ["upsert", "delete"]) if step else "upsert"
        batch = []
        for key in chance.sample(range(60), 8 if step else 50):
            names = chance.sample(sorted(makers), 2) if operation == "patch" else makers
            added = {"added": step} if step > 20 and key % 2 else {}
            batch.append({"id": key, **{name: makers[name](step) for name in names}, **added})
        for table in (plain, chance.choice(cached)):
            getattr(table, operation)(batch)
        assert by_key(cached[0].to_arrow()) == by_key(plain.to_arrow())

    assert copies()
    assert by_key(read_deltalake(tmp_path / "cached")) == by_key(plain.to_arrow())


@pytest.mark.parametrize("definition", [{}, {"options": ON, "deletion_vectors": False}])
def test_it_is_off_unless_asked_for_and_of_use(path, definition):
    table = Table.create(path, key="id", **definition)
    table.upsert(rows([1], v="a", n=0))

    table.patch(rows([1], n=1))

    assert not copies()


def test_a_file_is_copied_when_first_needed_and_no_writer_reads_it_again(table, path):
    assert not copies()
    table.patch(rows([1], n=1))
    other = Table.open(path)
    other.get({"id": 1})  # Its key index reads the files.
    other.upsert(rows([1], v=TEXTS[1], n=1))
    reads = data_reads()

    other.patch(rows([2], n=2))
    assert not reads

    assert (len(copies()), values(path)) == (1, TEXTS)


def test_a_large_file_is_copied_in_bounded_batches(path, monkeypatch):
    monkeypatch.setattr(file_copy, "BATCH_BYTES", 1 << 20)
    monkeypatch.setattr(patch_cache, "BATCH_BYTES_MAX", 1 << 20)
    table, count, sizes = Table.create(path, key="id", options=ON), 200_000, []
    table.upsert(pa.table({"id": range(count), "v": range(count), "n": [0] * count}))
    BEFORE_BATCH.enable(lambda unfinished: sizes.append(unfinished.stat().st_size))
    keys = [0, 65_535, 65_536, count - 1, *random.Random(1).sample(range(1, 65_000), 50)]

    table.patch(rows(keys, n=1))

    found = table.to_arrow().sort_by("id")
    assert len(sizes) > 2
    assert found["v"].equals(found["id"])
    assert sum(found["n"].to_pylist()) == len(keys)


@pytest.mark.parametrize("when", ["between writers", "between patches", "during a patch"])
@pytest.mark.parametrize(
    "harm",
    [overwrite, Path.unlink, lambda copy: os.truncate(copy, 0)],
    ids=["bytes", "gone", "cut"],
)
def test_damage_never_reaches_the_table(table, path, when, harm):
    table.patch(rows([1], n=1))
    (copy,) = copies()
    if when == "during a patch":
        with AFTER_TAKE.enabled(harm):
            table.patch(rows([5], n=1))
    else:
        harm(copy)
    table = Table.open(path) if when == "between writers" else table

    table.patch(rows([2, 3], n=2))

    assert values(path) == TEXTS
    (copy,) = copies()
    assert b"text 002" in copy.read_bytes()


def test_a_full_disk_only_costs_speed_and_is_not_tried_at_every_write(table, path, caplog):
    def fill(unfinished):
        raise OSError(errno.ENOSPC, "No space left on device")

    BEFORE_BATCH.enable(fill)

    for key in range(3):
        table.patch(rows([key], n=1))

    assert (values(path), copies()) == (TEXTS, [])
    assert caplog.text.count("No space left") == 1


def test_copies_leave_room_for_the_table(table, path, monkeypatch):
    disk = shutil.disk_usage(path)._replace(total=100 << 30, free=1 << 29)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: disk)

    table.patch(rows([1], n=1))

    assert (values(path), copies()) == (TEXTS, [])


def test_a_cache_folder_that_cannot_be_made_only_costs_speed(table, path, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / "file" / "cache"))

    Table.open(path).patch(rows([1], n=1))

    assert values(path) == TEXTS


def test_a_write_that_is_out_of_time_for_copying_reads_the_table(table, path, monkeypatch):
    monkeypatch.setattr(patch_cache, "COPYING_SECONDS_MAX", -1)

    table.patch(rows([1], n=1))

    assert (values(path), copies()) == (TEXTS, [])


def test_a_damaged_data_file_is_reported_and_not_copied(table, path):
    (file,) = path.glob("*.parquet")
    content = bytearray(file.read_bytes())
    content[len(content) // 4] ^= 0xFF
    file.write_bytes(content)

    with pytest.raises(CorruptTable):
        table.patch(rows([1], n=1))
    assert not copies()


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_copy_goes_at_the_next_write_once_its_file_has_left(table, path, is_restarted):
    table.patch(rows([1], n=1))
    abandoned, unfinished = (copies()[0].with_name(f"{name}.tmp") for name in "ab")
    abandoned.touch()
    unfinished.touch()
    os.utime(abandoned, (0, 0))
    table.compact(full=True)

    (Table.open(path) if is_restarted else table).upsert(rows([1], v="new"))

    assert copies() == [unfinished]


def test_a_new_column_replaces_the_copies(table, path):
    table.patch(rows([1], n=1))
    before = copies()

    table.patch(rows([2], added="x"))

    assert len(copies()) == 1
    assert copies() != before
    assert values(path) == TEXTS


def test_turning_it_off_deletes_the_copies(table, path):
    table.patch(rows([1], n=1))
    assert copies()[0].name.endswith(SUFFIX)
    table.alter(options={"patch_cache": False})

    table.patch(rows([2], n=1))

    assert (values(path), copies()) == (TEXTS, [])


def test_another_programs_files_are_copied_too(table, path):
    write_deltalake(path, pa.table({"id": [500], "v": ["foreign"], "n": [0]}), mode="append")

    table.patch(rows([500], n=1))

    assert (len(copies()), values(path)) == (1, TEXTS | {500: "foreign"})
