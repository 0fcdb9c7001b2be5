"""A write puts the rows of several buckets in one file, and compaction deals them out."""

import json

import pyarrow.parquet as pq
import pytest

from headrace import Table
from headrace.table.buckets import packing
from headrace.table.core.layout import SHARED
from headrace.table.maintenance import compaction, compaction_policy
from support.files import actions, live_files
from support.readers import values
from support.tables import counts, rows

MANUAL = {"target_row_num": 100, "compact_min_files": 1000, "compact_masked_percent": 100}


def five_buckets(path, options=MANUAL, **definition):
    table = Table.create(path, key="id", options=options, **definition)
    table.upsert(rows(range(500), v=0))
    return table


def fills(table):
    return [bucket.rows for bucket in table.buckets()]


def new_files(path, version):
    return [add for add in actions(path, version, "add") if "deletionVector" not in add]


def test_a_write_to_many_buckets_adds_one_file_whose_tag_has_their_ranges(path):
    table = five_buckets(path)

    version = table.upsert(rows([499, 0, 250, 1], v=1)).version

    (file,) = new_files(path, version)
    assert file["tags"]["headrace.buckets"] == "0:2,2:1,4:1"
    assert fills(table) == fills(Table.open(path)) == [100] * 5


def test_a_key_stays_in_its_bucket_and_a_delete_frees_room_there(path):
    table = five_buckets(path)
    for v in (1, 2):
        table.upsert(rows(range(0, 500, 50), v=v))
    table.delete(rows([200, 250]))
    assert fills(table) == [100, 100, 98, 100, 100]

    table.refresh_buckets()
    table.upsert(rows([1000, 1001, 1002], v=3))

    assert fills(table) == [100] * 5 + [1]


def test_compaction_deals_the_rows_to_their_buckets(path):
    table = five_buckets(path)
    for start in range(3):
        table.upsert(rows(range(start, 500, 50), v=1))

    table.compact(full=True)

    for file in live_files(path):
        bucket = int(file.name.split("-")[1].removeprefix("bucket"))
        keys = pq.read_table(file)["id"].to_pylist()
        assert keys == list(range(100 * bucket, 100 * bucket + 100))
    assert sum(values(path).values()) == 30


@pytest.mark.parametrize("step_rows", [100_000, 150])
def test_routine_compaction_keeps_shared_files_few(path, monkeypatch, step_rows):
    monkeypatch.setattr(compaction_policy, "STEP_BYTES", 384 * step_rows)
    table = five_buckets(path, {"target_row_num": 100})

    for start in range(50):
        table.upsert(rows(range(start, 500, 50), v=1))

    assert len(live_files(path)) <= 5 + 32
    assert (fills(table), set(values(path).values())) == ([100] * 5, {1})


def test_narrow_rows_beside_wide_ones_are_dealt_only_once(path, monkeypatch):
    monkeypatch.setattr(compaction_policy, "STEP_BYTES", 1 << 20)
    monkeypatch.setattr(packing, "OWN_FILE_BYTES_MIN", 1 << 15)
    table = Table.create(path, key="id", options={"target_row_num": 200, "compact_min_files": 2})
    table.upsert(rows(range(70 * 200), v="a"))
    table.upsert(rows([*range(60), *range(200, 260)], v="b"))
    rewritten = []
    compaction.REWRITING.enable(rewritten.append)

    table.upsert(rows((key for key in range(400, 70 * 200) if key % 200 < 3), v="x" * 10_000))

    assert sum(bucket.number == SHARED for bucket in rewritten) == 1
    assert fills(table) == [200] * 70


def test_a_change_of_type_keeps_the_ranges(path):
    table = five_buckets(path)
    table.upsert(rows(range(0, 500, 50), v=1))

    table.alter(types={"v": "double"})

    assert fills(table) == [100] * 5


def test_without_vectors_no_file_is_shared(path):
    table = five_buckets(path, deletion_vectors=False)

    table.upsert(rows(range(0, 500, 50), v=1))

    assert [bucket.files for bucket in table.buckets()] == [2] * 5
    assert len(live_files(path)) == 10


@pytest.mark.parametrize("tags", [None, {"headrace.buckets": "0:1,4:7"}])
def test_a_lost_or_wrong_tag_loses_no_key(path, tags):
    version = five_buckets(path).upsert(rows([0, 499], v=1)).version
    (file,) = new_files(path, version)
    (path / f"_delta_log/{version + 1:020}.json").write_text(
        json.dumps({"add": file | {"tags": tags}})
    )
    table = Table.open(path)

    assert counts(table.upsert(rows([0, 499], v=2))) == {"updated": 2}
    assert fills(table) == [101, 100, 100, 100, 99]
