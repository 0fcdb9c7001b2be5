import threading

import pytest

import headrace
from headrace import Table
from headrace.cluster.core.fills import RedisFillStore
from headrace.inputs.batch import Operation
from headrace.inputs.rows import batch_from_rows
from headrace.table.buckets import refresh
from headrace.table.buckets.fill_counts import BEFORE_COUNTING, FillCounts, LocalFillStore
from headrace.table.buckets.refresh import AFTER_RECOUNT, BEFORE_RECOUNT, Refresher
from headrace.table.core.layout import ShardPartition
from headrace.table.index.index_folder import default_cache_dir
from headrace.table.write.write import Write
from headrace.table.write.writer import Writer
from support.processes import wait_until
from support.readers import values
from support.tables import open_view, rows, table_with_clock

DAY = 86_400
ONLY = ShardPartition(0, ())


class Rig:
    """A writer whose requests are collected, so that a test decides when each refresh runs."""

    def __init__(self, path, clock, fills, partition_by=None, **options):
        self.table = Table.create(path, key="id", partition_by=partition_by, options=options)
        self.fills, self.requests = fills, []
        store = open_view(path, clock)
        self._writer = Writer(
            store, default_cache_dir(), FillCounts(store, fills, self.requests.append)
        )
        self.refresher = Refresher(open_view(path, clock), fills)

    def write(self, keys, operation=Operation.UPSERT, **fields):
        self.write_rows(rows(keys, **fields), operation)

    def write_rows(self, records, operation=Operation.UPSERT):
        batch = batch_from_rows(records, operation, lambda: self.table.schema)
        self._writer.write(Write(batches=[batch]))

    def delete(self, keys):
        self.write(keys, Operation.DELETE)

    def refresh_during(self, before_reading=lambda: None, after_reading=lambda: None):
        with BEFORE_RECOUNT.enabled(before_reading), AFTER_RECOUNT.enabled(after_reading):
            return self.refresher.run_all_now()

    @property
    def counted(self):
        return self.fills.read_all()[ONLY].counts

    @property
    def live(self):
        return {bucket.bucket: bucket.rows for bucket in self.table.buckets()}


@pytest.fixture(params=["in memory", "in Redis"])
def rig(request, path, clock):
    if request.param == "in memory":
        fills = LocalFillStore()
    else:
        fills = RedisFillStore(request.getfixturevalue("redis_server").client, "table")
    return lambda **options: Rig(path, clock, fills, **options)


def test_the_91st_key_makes_the_first_request_and_the_interval_holds_the_second(rig, clock):
    rig = rig(target_row_num=100, empty_bucket_threshold=10)
    rig.write(range(90))
    rig.write(range(90), v="an update is no new key")
    assert rig.requests == []

    rig.write([90])
    assert rig.requests == [ONLY]
    rig.write([91])
    assert rig.requests == [ONLY], "one is in flight"

    assert rig.refresher.run([ONLY]) == 1
    clock.now += DAY - 1
    rig.write([92])
    assert rig.requests == [ONLY]
    clock.now += 1
    rig.write([93])
    assert rig.requests == [ONLY, ONLY]


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_refresh_does_not_wait_for_a_clock_that_was_ahead(rig, clock, has_failed):
    rig = rig(target_row_num=100, empty_bucket_threshold=10)
    rig.write(range(91))
    clock.now += 30 * DAY
    if has_failed:
        with pytest.raises(ZeroDivisionError):
            rig.refresh_during(lambda: 1 / 0)
    else:
        rig.refresher.run_all_now()
    assert rig.refresher.is_backing_off() == has_failed

    clock.now -= 30 * DAY
    rig.write([91])

    assert (rig.requests, rig.refresher.is_backing_off()) == ([ONLY, ONLY], False)


@pytest.mark.parametrize(("threshold", "requests"), [(-1, []), (0, [ONLY])])
def test_the_threshold_may_be_off_or_wait_for_a_full_bucket(rig, threshold, requests):
    rig = rig(target_row_num=100, empty_bucket_threshold=threshold)
    rig.write(range(100))
    assert rig.requests == []

    rig.write([100])
    assert rig.requests == requests


def test_one_hot_partition_among_500_refreshes_alone(rig):
    rig = rig(partition_by="p", target_row_num=10, empty_bucket_threshold=2)
    rig.write_rows([{"id": n, "p": n} for n in range(500)])
    rig.write(range(1000, 1009), p=7)

    assert rig.requests == [ShardPartition(0, (("p", "7"),))]
    assert rig.refresher.run(rig.fills.read_all()) == 1


@pytest.mark.parametrize(
    ("is_refreshed", "expected"), [(True, {0: 5, 1: 5, 2: 1}), (False, {0: 2, 1: 5, 2: 4})]
)
def test_only_a_refresh_reopens_a_bucket_that_deletes_have_freed(rig, is_refreshed, expected):
    rig = rig(target_row_num=5)
    rig.write(range(10))
    rig.delete([0, 1, 2])
    assert rig.table.compact().files_added == 1
    if is_refreshed:
        rig.refresher.run_all_now()

    for key in range(10, 14):
        rig.write([key])

    assert rig.live == expected


@pytest.mark.parametrize("when", ["before", "before_reading", "after_reading"])
def test_keys_that_are_added_around_a_refresh_count_once(rig, when):
    rig = rig(target_row_num=100)
    rig.write([0, 1])

    def add():
        rig.write([2, 3, 4])

    if when == "before":
        add()
    assert rig.refresh_during(**({} if when == "before" else {when: add})) == 1

    assert rig.counted == {0: 5}


def test_a_refresh_between_a_commit_and_its_count_does_not_count_twice(rig):
    rig = rig(target_row_num=100)
    rig.write([0, 1])
    BEFORE_COUNTING.enable(rig.refresher.run_all_now)

    rig.write([2, 3, 4])

    assert rig.counted == {0: 5}


def test_a_key_that_is_deleted_and_reinserted_during_a_refresh_has_one_row(rig, path):
    rig = rig(target_row_num=2)
    rig.write(range(4), v="old")

    rig.refresh_during(lambda: rig.delete([0]), lambda: rig.write([0], v="new"))

    assert values(path) == {0: "new", 1: "old", 2: "old", 3: "old"}
    assert rig.counted == rig.live == {0: 1, 1: 2, 2: 1}


def test_a_slow_refresh_changes_nothing_and_does_not_start_the_interval(rig, clock):
    rig = rig(target_row_num=5, empty_bucket_threshold=5)
    rig.write(range(3))
    rig.delete([0])

    def stall():
        clock.now += 301

    assert rig.refresh_during(after_reading=stall) == 0
    assert rig.counted == {0: 3}
    clock.now += 2
    rig.write([3])
    assert len(rig.requests) == 2


def test_failures_back_off(rig, clock):
    rig = rig(empty_bucket_threshold=100, target_row_num=100)
    keys = iter(range(100))

    def fail():
        raise headrace.StorageError("Storage is down.")

    BEFORE_RECOUNT.enable(fail)
    started, requested_at = clock.now, []
    for second in range(16):
        clock.now = started + second
        rig.write([next(keys)])
        if rig.requests:
            requested_at.append(second)
            with pytest.raises(headrace.StorageError):
                rig.refresher.run([rig.requests.pop()])

    assert requested_at == [0, 2, 6, 14]


@pytest.mark.parametrize("is_on", [True, False])
def test_beat_requests_a_refresh_only_where_rows_were_lost(rig, clock, is_on):
    rig = rig(partition_by="p", scheduled_refresh=is_on)
    rig.write([0, 1, 2], p="a")
    rig.write([3], p="b")
    assert rig.refresher.request_scheduled() == []
    rig.delete([0])

    owed = [ShardPartition(0, (("p", "a"),))] * is_on
    assert rig.refresher.request_scheduled() == owed
    assert rig.refresher.request_scheduled() == owed, "it is owed until it has run"
    rig.refresher.run(owed)
    rig.delete([1])
    assert rig.refresher.request_scheduled() == []
    clock.now += DAY
    assert rig.refresher.request_scheduled() == owed


def test_writes_go_on_without_redis(path, clock, redis_server):
    rig = Rig(path, clock, RedisFillStore(redis_server.client, "table"), target_row_num=5)
    rig.write(range(4))
    redis_server.stop()

    rig.write(range(4, 12))

    assert rig.live == {0: 5, 1: 5, 2: 2}


def test_a_lone_table_never_waits_for_its_refreshes_and_refuses_none(path, monkeypatch):
    options = {"target_row_num": 10, "empty_bucket_threshold": 10}
    table = Table.create(path, key="id", partition_by="p", options=options)
    release, threads, done = threading.Event(), set(), []
    run = Refresher.run

    def held(self, places):
        threads.add(threading.current_thread())
        release.wait()
        done.append(run(self, places))

    monkeypatch.setattr(Refresher, "run", held)
    try:
        table.upsert([{"id": n, "p": n} for n in range(40)])
        assert (table.upsert(rows([40], p=0)).inserted, done) == (1, [])
    finally:
        release.set()

    wait_until(lambda: done == [1] * 40)
    assert 1 < len(threads) <= refresh.THREADS_MAX


def test_a_lone_table_refreshes_on_request_and_once_in_each_interval(path, clock):
    table = table_with_clock(path, clock, key="id", options={"target_row_num": 2})
    table.upsert(rows(range(4)))
    table.delete(rows([0]))
    table.refresh_buckets()
    table.upsert(rows([4]))
    assert [bucket.rows for bucket in table.buckets()] == [2, 2]

    clock.now += DAY
    table.delete(rows([2]))
    wait_until(lambda: table._standalone.fills.read_all()[ONLY].counts == {0: 2, 1: 1})
