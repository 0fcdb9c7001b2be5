import logging
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from headrace import Table
from headrace.delta.data import decoded_size
from headrace.table.maintenance import compaction, compaction_policy
from support.files import actions, data_files, live_files
from support.readers import READERS, by_key, values
from support.tables import before_next_commit, counts, rows

MANUAL = {"compact_min_files": 1000, "compact_masked_percent": 100}


def large(count, start=0, v=0):
    return pa.table({"id": range(start, start + count), "v": [v] * count})


def scattered(path, **definition):
    """Four small files of one bucket, whose keys interleave."""
    table = Table.create(path, key="id", options=MANUAL, **definition)
    for start in (3, 1, 2, 0):
        table.upsert(rows(range(start, 20, 4), v="old"))
    return table


@pytest.mark.parametrize("read", READERS)
def test_small_files_become_one_that_is_sorted_and_no_data_change(path, read):
    table = scattered(path)
    table.delete(rows([7]))
    before = by_key(read(path))

    done = table.compact()

    assert (done.files_removed, done.files_added, done.rows_rewritten) == (4, 1, 19)
    (file,) = live_files(path)
    assert pq.read_table(file)["id"].to_pylist() == sorted(before)
    changes = actions(path, table.version, "add") + actions(path, table.version, "remove")
    assert [action["dataChange"] for action in changes] == [False] * 5
    assert by_key(read(path)) == before
    assert table.compact().files_added == 0


def test_buckets_and_partitions_keep_their_own_rows(path):
    options = MANUAL | {"target_row_num": 4}
    table = Table.create(
        path, key=["id", "a.b"], partition_by=["z", "p"], shards=2, options=options
    )
    for key in range(40):
        table.upsert([{"id": key % 30, "a.b": "x", "z": 1, "p": [None, "a/b"][key % 2]}])
    before = [(b.shard, b.partition, b.bucket, b.rows) for b in table.buckets()]

    table.compact()

    assert [(b.shard, b.partition, b.bucket, b.rows) for b in table.buckets()] == before
    assert {bucket.files for bucket in table.buckets()} == {1}
    assert {file.parent.parent.name for file in data_files(path)} == {"z=1"}
    assert table.verify().problems == ()


def test_a_large_file_is_rewritten_only_when_enough_of_it_is_masked(path):
    table = Table.create(path, key="id", options={"compact_masked_percent": 20})
    table.upsert(large(100_000))
    (first,) = data_files(path)
    for start in range(0, 19_000, 1000):
        table.upsert(large(1000, start, v=1))
    table.compact()
    assert first in live_files(path)
    assert len(live_files(path)) == 3

    table.upsert(large(1000, 19_000, v=1))

    assert len(live_files(path)) == 1
    assert sum(values(path).values()) == 20_000


def test_a_full_compaction_leaves_no_mask(path):
    table = Table.create(path, key="id")
    table.upsert(large(100_000))
    table.upsert(large(10, v=1))

    table.compact(full=True)

    (add,) = actions(path, table.version, "add")
    assert ("deletionVector" in add, len(live_files(path))) == (False, 1)


def test_a_loop_of_writes_keeps_files_few_and_rewrites_each_row_only_a_few_times(path):
    table = Table.create(path, key="id")
    most_files = 0
    for number in range(150):
        table.upsert(large(2000, number * 2000))
        most_files = max(most_files, table.buckets()[0].files)

    written = sum(pq.read_metadata(file).num_rows for file in data_files(path))
    assert most_files <= 15
    assert written <= 4 * 300_000


def test_rows_that_change_during_a_compaction_are_masked_in_its_output(path, monkeypatch):
    table = scattered(path)
    table.upsert(rows([20], v="old"))
    writer, key = Table.open(path), iter(range(99))
    rewrites = []
    compaction.REWRITING.enable(lambda bucket: rewrites.append(1))

    def win_the_race():
        writer.upsert(rows([next(key)], v="new"))
        writer.delete(rows([next(key), 20]))

    before_next_commit(monkeypatch, win_the_race, times=5)
    table.compact()

    expected = dict.fromkeys(range(0, 10, 2), "new") | dict.fromkeys(range(10, 20), "old")
    assert (values(path), rewrites) == (expected, [1])
    assert counts(writer.upsert(rows([0, 1, 10], v="last"))) == {"updated": 2, "inserted": 1}


def test_a_write_that_loses_to_a_compaction_masks_the_moved_row(path, monkeypatch):
    table = scattered(path)
    before_next_commit(monkeypatch, Table.open(path).compact)

    table.upsert(rows([5], v="new"))

    assert values(path) == dict.fromkeys(range(20), "old") | {5: "new"}


@pytest.mark.parametrize("deletion_vectors", [True, False])
def test_two_compactions_of_the_same_files_double_no_row(path, monkeypatch, deletion_vectors):
    table = scattered(path, deletion_vectors=deletion_vectors)
    before_next_commit(monkeypatch, Table.open(path).compact)

    assert table.compact().files_added == 0
    assert (len(values(path)), len(data_files(path))) == (20, 5)


def test_without_vectors_a_compaction_that_loses_starts_again(path, monkeypatch):
    table = scattered(path, deletion_vectors=False)
    before_next_commit(monkeypatch, lambda: Table.open(path).delete(rows([5])))

    table.compact()

    assert (len(values(path)), len(live_files(path))) == (19, 1)
    assert DeltaTable(path).protocol().min_reader_version == 1


def test_a_file_too_large_for_one_step_is_moved_in_parts(path, monkeypatch):
    table = Table.create(path, key="id", options=MANUAL)
    keys = random.Random(0).sample(range(50_000), 50_000)
    table.upsert(pa.table({"id": keys, "v": keys}))
    table.delete(rows(range(20_000)))
    (first,) = data_files(path)
    monkeypatch.setattr(compaction_policy, "STEP_BYTES", 1 << 20)
    monkeypatch.setattr(decoded_size, "BATCH_BYTES_MAX", 1 << 14)

    done = table.compact(full=True)

    assert (done.files_removed, done.files_added >= 3) == (1, True)
    for version in range(1, table.version + 1):
        assert sorted(table.to_arrow(version)["id"].to_pylist()) == list(range(20_000, 50_000))
    assert first not in live_files(path)


def test_the_writer_reads_no_large_file_to_index_it_after_a_compaction(path, rows_read):
    table = Table.create(path, key="id", options={"target_row_num": 150_000})
    table.upsert(large(300_000))
    table.upsert(large(75_000, v=1))
    assert len(live_files(path)) == 2

    assert counts(table.upsert(rows([0, 100_000, 200_000], v=2))) == {"updated": 3}
    assert rows_read == []


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_damaged_file_fails_no_write_and_holds_up_no_other_bucket(path, caplog, is_gone):
    table = Table.create(path, key="id", partition_by="p")
    table.upsert([{"id": -1, "p": "bad"}, {"id": -2, "p": "good"}])
    (damaged,) = (path / "p=bad").iterdir()
    damaged.write_bytes(bytes(damaged.stat().st_size))
    if is_gone:
        damaged.unlink()

    with caplog.at_level(logging.WARNING):
        for key in range(7):
            table.upsert([{"id": key, "p": "bad"}, {"id": 100 + key, "p": "good"}])

    assert [bucket.files for bucket in table.buckets()] == [8, 1]
    assert damaged.name in caplog.text
