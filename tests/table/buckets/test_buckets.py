from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from headrace import Table
from headrace.options import Options
from headrace.table.buckets.assignment import share_out
from support.tables import rows


def fills(table):
    return [bucket.rows for bucket in table.buckets()]


def test_keys_fill_buckets_in_turn_and_stay_there(path):
    table = Table.create(path, key="id", options={"target_row_num": 5})
    table.upsert(rows(range(12), v=1))
    assert fills(table) == [5, 5, 2]

    table.upsert(rows(reversed(range(12)), v=2))
    Table.open(path).upsert(rows(range(12), v=3))
    assert fills(table) == [5, 5, 2]


def test_two_writers_do_not_overfill_a_bucket(path):
    tables = [Table.create(path, key="id", options={"target_row_num": 5}), Table.open(path)]
    for key in range(12):
        tables[key % 2].upsert(rows([key]))

    assert fills(tables[0]) == [5, 5, 2]


def test_a_key_that_changes_partition_moves_within_its_shard(path):
    table = Table.create(path, key="id", partition_by="p", shards=3)
    table.upsert(rows(range(60), p="EU"))
    before = [(bucket.shard, bucket.rows) for bucket in table.buckets()]

    table.upsert(rows(range(60), p="US"))

    assert [shard for shard, _ in before] == [0, 1, 2]
    assert [(bucket.shard, bucket.rows) for bucket in table.buckets()] == before
    assert all(bucket.partition == {"p": "US"} for bucket in table.buckets())


@given(
    keys=st.integers(1, 40),
    filled=st.dictionaries(st.integers(0, 3), st.integers(0, 9)),
    cap=st.none() | st.integers(4, 6),
)
def test_sharing_out_equals_placing_one_key_at_a_time(keys, filled, cap):
    levels = Counter(filled)
    for _ in range(keys):
        buckets = range(cap or 99)
        with_room = [bucket for bucket in buckets if levels[bucket] < 5]
        levels[with_room[0] if with_room else min(buckets, key=levels.__getitem__)] += 1

    shares = share_out(keys, filled, Options(target_row_num=5, max_buckets=cap))
    assert shares == levels - Counter(filled)
