"""The scan window and the quota, on a fake clock."""

import time

import pyarrow as pa
import pytest
from deltalake import write_deltalake

import headrace
from headrace.feed import scanning
from headrace.feed.window import ScanWindow
from headrace.storage.storage import BEFORE_READ
from support.processes import wait_until
from support.readers import by_key
from support.servers.replica import Replica, broker_of, drive, settle
from support.tables import rows, table_with_clock

DAY = 86_400


def interval_after(first, usages):
    window = ScanWindow(0, first)
    for second, usage in enumerate(usages):
        window.observe(usage, second)
    return window.interval


@pytest.mark.parametrize(
    ("first", "usages", "expected"),
    [
        (40, [0.95], 10),
        (40, [0.90], 20),
        (40, [0.70], 40),
        (40, [0.5] * 100, 40),
        (40, [0.95, 0.05, 0.05], 10),
        (40, [0.31, 0.32, 0.35], 40),
        (40, [0.31, 0.32, 0.33, 0.35], 36),
        (40, [0.31, 0.32, 0.33, *[0.35] * 5], 36),
        (40, [0.31, 0.32, 0.33, *[0.35] * 6], 32.4),
        (5, [0.05] * 30, 5),
        (5, [0.05] * 31, 7.5),
        (5, [0.05] * 60, 7.5),
        (5, [0.05] * 61, 11.25),
        (5, [0.15] * 31, 6.25),
        (5, [0.05] * 20 + [0.25] + [0.05] * 30, 5),
        (2, [0.95] * 3, 1),
        (1700, [0.0] * 100, 1800),
    ],
)
def test_the_interval_brakes_fast_and_grows_slowly(first, usages, expected):
    assert interval_after(first, usages) == pytest.approx(expected)


@pytest.mark.parametrize("seconds", [range(0, 31, 5), range(20, 31)])
def test_growth_needs_ten_samples_that_span_24_seconds(seconds):
    window = ScanWindow(0)
    for second in seconds:
        window.observe(0.05, second)

    assert window.interval == 5


@pytest.fixture
def history(tmp_path, clock):
    """Makes a table with a commit at each of some seconds, counted from the start of a day."""
    start = clock.now // DAY * DAY - 40 * DAY

    def make(name, seconds, keys=1, **fields):
        now, clock.now = clock.now, start
        quiet = {"compact_min_files": 10**6, "history_retention": "999d"}
        table = table_with_clock(tmp_path / name, clock, key="id", options=quiet)
        for second in seconds:
            clock.now = start + second
            table.upsert(rows(range(keys), second=second, **fields))
        clock.now = now
        return tmp_path / name

    return make


def buffered(broker):
    settle(broker)
    return [batch for batch in iter(broker.take, None) if batch.kind == "rows"]


def seconds_of(batches):
    return [(batch.table, batch.rows["second"][-1].as_py()) for batch in batches]


def test_scans_end_at_the_slowest_position_plus_the_interval(history, clock):
    slow, fast = history("slow", range(100, 110)), history("fast", [200, 201])
    broker = broker_of(clock, slow, fast, since=0, syncpoint_interval="1d")

    assert seconds_of(buffered(broker)) == [("slow", second) for second in range(100, 106)]
    assert broker.window.scan_max([100, 200]) == 105


def test_a_day_long_gap_is_crossed_in_one_step_and_an_idle_table_pins_nothing(history, clock):
    busy, idle = history("busy", [0, DAY, 30 * DAY]), history("idle", [0])
    broker = broker_of(clock, busy, idle, since=0, follow=True)

    steps = [seconds_of(buffered(broker)) for _ in range(3)]

    assert steps == [[("busy", 0), ("idle", 0)], [("busy", DAY)], [("busy", 30 * DAY)]]


def test_the_quotas_use_sets_the_interval(history, clock):
    broker = broker_of(clock, history("t", [0], keys=100_000), follow=True, memory_quota="1MiB")
    held = []
    while not broker.starved_by:
        held += buffered(broker)
    clock.now += 1
    broker.step()
    assert broker.window.interval == 1.25

    for batch in held:
        batch.ack()
    for _ in range(62):
        clock.now += 1
        for batch in drive(broker):
            batch.ack()
    assert broker.window.interval > 1.25


@pytest.mark.parametrize("before_images", [True, False])
def test_a_commit_larger_than_the_quota_is_delivered_in_pieces(history, clock, before_images):
    path = history("t", [0, 1], keys=30_000, text="x" * 100)
    broker = broker_of(clock, path, since=0, memory_quota="1MiB", before_images=before_images)

    batches = []
    replica = Replica(before_images).consume(batches.append(b) or b for b in drive(broker))

    assert sum(batch.version == 1 for batch in batches) > 4
    assert max(batch.rows.get_total_buffer_size() for batch in batches) <= 1 << 20
    assert replica.tables["t"] == by_key(headrace.Table.open(path).to_arrow())
    assert broker.quota.used == 0


def test_a_row_may_take_the_whole_quota_but_no_more(history, clock):
    path = history("t", [0], keys=3, text="x" * 900_000)

    assert len(Replica().consume(drive(broker_of(clock, path, memory_quota="1MiB"))).events) == 3
    with pytest.raises(headrace.InvalidUsage, match="raise memory_quota"):
        list(drive(broker_of(clock, path, memory_quota="500kB")))


def failing_reads(table, error):
    def fail(storage, path):
        if storage.location.endswith(table) and path.endswith(".parquet"):
            raise error

    return BEFORE_READ.enabled(fail)


@pytest.mark.parametrize(
    "error", [headrace.StorageError("down"), MemoryError(), KeyboardInterrupt()]
)
def test_a_failed_scan_refunds_its_bytes_and_passes_nothing_over(history, clock, error):
    broker = broker_of(clock, history("t", [0, 1]), since=0)
    with failing_reads("t", error), pytest.raises(type(error)):
        settle(broker)

    assert broker.quota.used == 0
    assert seconds_of(b for b in drive(broker) if b.kind == "rows") == [("t", 0), ("t", 1)]


def test_a_stalled_table_holds_back_no_other_and_later_catches_up(history, clock):
    broker = broker_of(clock, history("bad", [0]), history("good", [0, 500]), since=0, follow=True)
    with failing_reads("bad", headrace.StorageError("down")):
        meanwhile = list(drive(broker))
    clock.now += 61
    later = list(drive(broker))
    clock.now += 61
    later += drive(broker)

    assert seconds_of(b for b in meanwhile if b.kind == "rows") == [("good", 0), ("good", 500)]
    assert "syncpoint" not in [batch.kind for batch in meanwhile]
    assert (seconds_of(later[:1]), later[-1].versions) == ([("bad", 0)], {"bad": 0, "good": 1})


def test_every_syncpoint_is_reached_though_a_hot_table_could_fill_the_quota(history, clock):
    paths = [
        history("hot", range(1, 40, 2), keys=3000, text="x" * 100),
        history("quiet", [5, 15, 35]),
    ]
    broker = broker_of(clock, *paths, since=0, memory_quota="1MiB", syncpoint_interval=10)
    replica, met = Replica(), []

    for batch in drive(broker):
        replica.consume([batch])
        if batch.kind == "syncpoint":
            met.append(tuple(batch.versions.values()))
            for path in paths:
                stored = headrace.Table.open(path).to_arrow(batch.versions[path.name])
                assert replica.tables[path.name] == by_key(stored)

    assert met == [(4, 0), (9, 1), (14, 1), (19, 2)]


def test_a_skewed_clock_neither_loses_nor_reorders_nor_delays_a_change(history, clock):
    seconds = [100, 50, 400 * DAY, 60, -DAY]

    batches = drive(broker_of(clock, history("t", seconds), since=0, follow=True))

    assert seconds_of(b for b in batches if b.kind == "rows") == [
        ("t", second) for second in seconds
    ]


def test_a_schema_change_comes_between_the_rows_before_and_after_it(history, clock):
    path = history("t", [0, 1])
    headrace.Table.open(path).upsert(rows([0], second=2, extra=1.5))

    batches = list(drive(broker_of(clock, path, since=1, syncpoint_interval="999d")))

    assert [(b.kind, b.version) for b in batches[:3]] == [("rows", 1), ("schema", 2), ("rows", 2)]
    assert batches[1].rows.schema.field("extra").type == pa.float64()
    assert batches[2].rows["extra"].to_pylist() == [None, 1.5]


def test_rows_that_compress_well_are_not_decoded_far_beyond_the_quota(history, clock, monkeypatch):
    path, fetch, sizes = history("t", range(3), keys=3000, text="x" * 8000), scanning.fetch, []
    write_deltalake(
        path,
        pa.table({"id": range(3000, 6000), "text": ["y" * 8000] * 3000}),
        mode="append",
        schema_mode="merge",
    )
    monkeypatch.setattr(
        scanning, "fetch", lambda *a: sizes.append((found := fetch(*a)).nbytes) or found
    )

    replica = Replica().consume(drive(broker_of(clock, path, since=0, memory_quota="16MiB")))

    assert (len(replica.tables["t"]), max(sizes) < 5 << 20) == (6000, True)


def test_a_subscription_goes_on_when_its_own_clock_is_set_back(path):
    table, ahead = headrace.Table.create(path, key="id"), [600]
    table.upsert([{"id": 1}])
    clock = lambda: time.time() + ahead[0]  # noqa: E731
    broker, replica = broker_of(clock, path, follow=True, syncpoint_interval=0.05), Replica()
    replica.consume(drive(broker))

    ahead[0] = 0
    table.upsert([{"id": 2}])

    wait_until(lambda: 2 in replica.consume(drive(broker)).tables[path.name], 20)
    syncpoint = wait_until(lambda: next(drive(broker), None))
    assert syncpoint.timestamp.timestamp() < time.time() + 1
