"""When compaction runs, and how much of it one write waits for."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import Table
from headrace.table.maintenance import compaction_policy
from headrace.table.maintenance.upkeep import Upkeep
from support.clock import Clock
from support.files import live_files
from support.tables import open_view, rows, table_with_clock

COUNT = 100_000


def numbers(keys, v=0):
    return pa.table({"id": keys, "v": np.full(len(keys), v)})


def worn(path, clock, percent, **options):
    table = table_with_clock(path, clock, key="id", options=options)
    table.upsert(numbers(np.arange(COUNT)))
    (first,) = live_files(path)
    table.delete(numbers(np.arange(COUNT * percent // 100)))
    return table, first


@pytest.mark.parametrize(
    ("percent", "options", "is_rewritten"),
    [
        (49, {}, False),
        (50, {}, True),
        (30, {"compact_masked_percent": 30}, True),
        (30, {"compact_masked_percent": 10, "compact_busy_masked_percent": 40}, False),
    ],
)
def test_heavy_writes_may_mask_more_of_a_file(path, percent, options, is_rewritten):
    _, first = worn(path, Clock(), percent, **options)

    assert (first not in live_files(path)) == is_rewritten


def test_a_worn_file_is_tidied_once_writes_ease(path):
    table, first = worn(path, clock := Clock(), 25)
    upkeep = Upkeep(open_view(path, clock))
    assert upkeep.owed().compactions == []

    clock.now += 301

    assert len(upkeep.owed().compactions) == 1  # As beat would find, though nothing has changed.
    table.upsert(rows([-1], v=0))
    assert first not in live_files(path)


def test_twice_as_many_large_files_may_pile_up_until_writes_ease(path):
    table = table_with_clock(path, clock := Clock(), key="id")
    for start in range(0, 10 * 68_000, 68_000):
        table.upsert(numbers(np.arange(start, start + 68_000)))
    assert len(live_files(path)) == 10

    clock.now += 301
    table.upsert(rows([-1], v=0))

    assert len(live_files(path)) == 1


def test_a_requested_compaction_does_not_wait(path):
    table, first = worn(path, Clock(), 25)

    table.compact()

    assert first not in live_files(path)


def test_a_large_bucket_is_rewritten_over_several_writes_in_ranges_of_keys(path, monkeypatch):
    monkeypatch.setattr(compaction_policy, "STEP_BYTES", 384 * 400_000)
    table, keys = Table.create(path, key="id"), np.arange(1_400_000)
    table.upsert(numbers(keys))
    table.delete(numbers(keys[1:-2000:2]))  # This leaves 1,000 rows to go until it is worn.
    writes = [
        numbers(keys[:1_000_000:1000], v=1),
        *(rows([key], v=2) for key in keys[-3:].tolist()),
    ]

    steps = [table.version - version for version in (table.upsert(w).version for w in writes)]

    assert steps == [1, 1, 0, 0]
    large = [pq.read_table(file)["id"].to_numpy() for file in live_files(path)]
    large = sorted((each for each in large if len(each) > 1000), key=min)
    assert [len(each) <= 400_000 and (np.diff(each) > 0).all() for each in large] == [True] * 2
    assert all(low.max() < high.min() for low, high in pairwise(large))
