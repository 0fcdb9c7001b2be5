import datetime as dt
import gc
import json
import re
import signal
import threading
from decimal import Decimal

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
from headrace import Table, subscribe
from headrace.table.core.fence import hand_over
from headrace.table.write.retyping import retype
from support.files import age, drop
from support.processes import wait_until
from support.readers import by_key, read_deltalake
from support.servers.replica import Replica, broker_of, drive
from support.tables import open_view, rows, table_with_clock

DAY = 86_400


def events(path, **keywords):
    return [
        (batch.version, row["_change_type"], row["id"])
        for batch in subscribe(path, **keywords)
        for row in batch.ack() or batch.rows.to_pylist()
    ]


records = st.lists(
    st.fixed_dictionaries(
        {"id": st.integers(0, 9), "p": st.sampled_from(["a", "b", None]), "v": st.integers(0, 1)},
        optional={"extra": st.lists(st.integers(0, 1), min_size=1, max_size=1)},
    ),
    min_size=1,
    max_size=8,
)
steps = st.lists(
    st.tuples(st.sampled_from(["upsert", "upsert", "patch", "delete", "compact"]), records),
    max_size=6,
)


@settings(max_examples=40)
@given(
    first=records,
    steps=steps,
    vectors=st.booleans(),
    before_images=st.booleans(),
    quota=st.sampled_from([400, 1000, 10**6]),
)
def test_applied_in_order_the_events_rebuild_every_version(
    tmp_path_factory, first, steps, vectors, before_images, quota
):
    path = tmp_path_factory.mktemp("feed") / "t"
    table = Table.create(path, key="id", partition_by="p", shards=2, deletion_vectors=vectors)
    table.upsert([{"id": 0, "p": "a", "v": 0}, *first])
    for operation, batch in steps:
        table.compact(full=True) if operation == "compact" else getattr(table, operation)(batch)

    for since in (0, "snapshot"):
        replica, version = Replica(before_images), None
        for batch in subscribe(path, since=since, memory_quota=quota, before_images=before_images):
            if version is not None and batch.version != version:
                assert replica.tables[str(path)] == by_key(read_deltalake(path, version))
            replica.consume([batch])
            version = batch.version
        assert replica.tables[str(path)] == by_key(read_deltalake(path))


def test_compaction_moves_retyping_and_rows_written_again_unchanged_give_no_events(path):
    same = {"v": 1, "nan": float("nan"), "nested": [{"a": float("nan")}], "empty": None}
    table = Table.create(path, key="id")
    table.upsert(rows([1, 2], **same))
    table.upsert([*rows([1], **same), *rows([2], **same | {"nested": [{"a": 1.0}]})])
    table.compact(full=True)
    hand_over(open_view(path), 0, 1, lambda: None)
    retype(open_view(path), "v", pa.string())

    assert events(path, since=1) == [(1, "update_preimage", 2), (1, "update_postimage", 2)]
    assert [b.version for b in subscribe(path, since=1) if b.kind == "schema"] == [table.version]


def test_without_before_images_unchanged_rows_show_and_a_delete_has_only_its_key(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1, 2], v="a"))
    table.upsert(rows([1], v="a"))
    table.delete(rows([2]))

    found = [
        row for b in subscribe(path, since=1, before_images=False) for row in b.rows.to_pylist()
    ]

    assert found == [
        {"id": 1, "v": "a", "_change_type": "update_postimage"},
        {"id": 2, "v": None, "_change_type": "delete"},
    ]


def test_since_may_differ_by_table_and_a_table_may_have_no_rows_yet(tmp_path):
    a, b, empty = (tmp_path / name for name in "abc")
    for path in (a, b):
        Table.create(path, key="id").upsert(rows([1]))
        Table.open(path).upsert(rows([2]))
    Table.create(empty, key="id")

    *batches, last = subscribe([a, b, empty], since={a: 1, str(b): "latest"})

    assert [(batch.table, batch.rows["id"].to_pylist()) for batch in batches if batch.table] == [
        (str(a), [2])
    ]
    assert last.versions == {str(a): 1, str(b): 1, str(empty): None}


def test_following_delivers_commits_as_they_come_and_its_thread_ends_with_it(path):
    table = Table.create(path, key="id")
    batches = subscribe(path, follow=True)
    for key in range(3):
        table.upsert(rows([key]))
        assert next(b for b in batches if b.kind == "rows").rows["id"].to_pylist() == [key]

    del batches
    gc.collect()
    assert "headrace-feed" not in [thread.name for thread in threading.enumerate()]


def test_what_was_not_acknowledged_comes_again_and_nothing_else(path, clock):
    table = Table.create(path, key="id")
    for key in range(4):
        table.upsert(rows([key]))
    crashed = broker_of(clock, path, name="s", since=0)
    zero, _, two, _ = (batch for batch in drive(crashed) if batch.kind == "rows")
    zero.ack()
    two.ack()

    assert [key for *_, key in events(path, name="s", since="latest")] == [1, 2, 3]
    assert events(path, name="s") == []
    assert headrace.unsubscribe(path, "s")
    assert len(events(path, name="s")) == 4


@pytest.mark.parametrize("since", ["snapshot", 1])
def test_a_crash_inside_a_large_commit_resumes_there_whatever_the_new_quota(path, clock, since):
    table, replica = Table.create(path, key="id"), Replica()
    table.upsert(rows(range(3000), v=0))
    if since == 1:
        replica.consume(drive(broker_of(clock, path)))
    table.upsert(rows(range(1000, 4000), v=1))

    for quota in (20_000, 9_000):
        pieces = drive(broker_of(clock, path, name="s", since=since, memory_quota=quota))
        replica.consume(next(pieces) for _ in range(4))
        table.delete(rows([quota // 10]))
        table.compact(full=True)
    replica.consume(drive(broker_of(clock, path, name="s")))

    assert replica.tables[path.name] == by_key(table.to_arrow())


def test_after_a_crash_no_syncpoint_is_behind_what_may_have_been_delivered(tmp_path, clock):
    table = table_with_clock(path := tmp_path / "t", clock, key="id")
    for key in range(3):
        table.upsert(rows([key]))
        clock.now += 100

    def syncpoints():
        batches = drive(broker_of(clock, path, name="s", since=0))
        return [batch.versions["t"] for batch in batches if batch.kind == "syncpoint"]

    assert (syncpoints(), syncpoints()) == ([0, 1, 2], [2])


def test_a_consumer_that_never_acknowledges_is_told_so(path):
    Table.create(path, key="id").upsert(rows(range(50_000)))

    with pytest.raises(headrace.InvalidUsage, match="call ack"):
        sum(len(batch.rows) for batch in subscribe(path, memory_quota="100kB"))


@pytest.mark.parametrize(("days", "is_spared"), [(10, True), (15, False)])
def test_vacuum_spares_a_subscription_up_to_the_limit_and_then_its_history_expires(
    path, days, is_spared
):
    table = Table.create(path, key="id")
    table.upsert(rows([1, 2], v=0))
    events(path, name="slow")
    for value in (1, 2):
        table.upsert(rows([1, 2], v=value))
    age(path, days * DAY)

    table.vacuum()

    if is_spared:
        assert len(events(path, name="slow")) == 8
    else:
        for keywords in ({"name": "slow"}, {"since": 0}, {"since": 2}):
            with pytest.raises(headrace.HistoryExpired, match="from a snapshot"):
                subscribe(path, **keywords)
    assert len(events(path)) == 2


def test_history_that_expires_under_a_running_subscription_is_no_silent_gap(path, clock):
    table = Table.create(path, key="id")
    table.upsert(rows([0]))
    broker = broker_of(clock, path, since="latest", follow=True)
    for key in (1, 2):
        table.upsert(rows([key]))
    for version in (0, 1):
        (path / "_delta_log" / f"{version:020}.json").unlink()

    with pytest.raises(headrace.HistoryExpired):
        list(drive(broker))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"since": "now"}, headrace.InvalidUsage, "since must be"),
        ({"since": 5}, headrace.VersionNotFound, "no version 5"),
        ({"since": {"other": 0}}, headrace.InvalidUsage, "not among the tables"),
        ({"name": "../a"}, headrace.InvalidUsage, "letters, digits"),
        ({"memory_quota": "lots"}, headrace.InvalidUsage, "memory_quota must be a size"),
    ],
)
def test_a_mistake_is_refused_at_once(path, keywords, error, message):
    Table.create(path, key="id").upsert(rows([1]))

    with pytest.raises(error, match=message):
        subscribe(path, **keywords)


def test_the_command_follows_resumes_and_shows_in_status(cli, path):
    table = Table.create(path, key="id")
    table.upsert(rows([1], v="\x1b"))
    process = cli.start("changes", path, "--name", "s", "--follow", "--syncpoint-interval", "99d")
    table.upsert(rows([1], v="b"))
    lines = []
    while not lines or lines[-1].get("row") != {"id": 1, "v": "b"}:
        lines.append(json.loads(process.stdout.readline()))
    wait_until(lambda: cli.json("status", path)["subscriptions"][0]["lag_versions"] == 0)
    process.send_signal(signal.SIGTERM)
    assert (process.wait(), lines[0]["columns"]) == (0, {"id": "long", "v": "string"})

    table.delete(rows([1]))
    assert re.search(r"s +\S+ +1 +\d.*of 256.0 MiB +5.0s", cli("status", path).stdout)
    assert list(map(json.loads, cli("changes", path, "--name", "s").stdout.splitlines()))[-2:] == [
        {"kind": "delete", "table": str(path), "version": 2, "row": {"id": 1, "v": "b"}},
        {"kind": "syncpoint", "versions": {str(path): 2}},
    ]
    cli("changes", path, "--name", "s", "--drop")
    assert cli.json("status", path)["subscriptions"] == []


def test_one_tables_debezium_output_landed_into_another_reproduces_it(cli, landing, path, tmp_path):
    values = {
        "small": (pa.int8(), -5),
        "single": (pa.float32(), 0.1),
        "double": (pa.float64(), float("inf")),
        "flag": (pa.bool_(), True),
        "text": (pa.string(), "2026-01-01"),
        "raw": (pa.binary(), b"\xff\0"),
        "price": (pa.decimal128(38, 4), Decimal("-1234567890123456789012345678901234.5000")),
        "day": (pa.date32(), dt.date(1969, 12, 31)),
        "local": (pa.timestamp("us"), dt.datetime(1, 2, 3, 4, 5, 6, 7)),
        "zoned": (pa.timestamp("us", "UTC"), dt.datetime(2026, 1, 2, 3, 4, 5, 6, dt.UTC)),
        "list": (pa.list_(pa.decimal128(5, 2)), [Decimal("1.28"), None]),
        "struct": (
            pa.struct({"at": pa.timestamp("us"), "n": pa.int32()}),
            {"at": dt.datetime(2026, 1, 1), "n": None},
        ),
        "names": (pa.map_(pa.string(), pa.int64()), {"a": 1, "b": None}),
        "numbers": (pa.map_(pa.int32(), pa.binary()), {7: b"x"}),
    }
    schema = pa.schema({"id": pa.int64()} | {name: kind for name, (kind, _) in values.items()})
    full = {name: value for name, (_, value) in values.items()}
    table, copy = Table.create(path, key="id", schema=schema), tmp_path / "copy"
    changes = [
        lambda: table.upsert([*rows([1, 2], **full), {"id": 3}]),
        lambda: (table.delete(rows([1])), table.patch(rows([2], text="b", added=1, unset=None))),
    ]

    for number, change in enumerate(changes):
        change()
        drop(
            landing,
            f"{number}.jsonl",
            cli("changes", path, "--name", "s", "--output", "debezium").stdout,
        )
        cli("upsert", copy, landing / f"{number}.jsonl", "--key", "id", "--format", "debezium")

        ours, theirs = read_deltalake(copy), read_deltalake(path)
        assert (ours.schema, by_key(ours)) == (theirs.schema, by_key(theirs))


@pytest.mark.parametrize("vectors", [True, False])
@pytest.mark.parametrize("from_the_start", [True, False])
def test_deltalake_follows_deltas_own_change_data_feed(cli, path, vectors, from_the_start):
    table = Table.create(
        path, key="id", deletion_vectors=vectors, options={"change_data_feed": from_the_start}
    )
    table.upsert(rows([1], v="a"))
    table.upsert(rows([2], v="a"))
    if not from_the_start:
        cli("alter", path, "--set", "change_data_feed=true")
    first = table.upsert(rows([1], v="b")).version
    table.delete(rows([2]))
    table.compact(full=True)

    found = pa.table(DeltaTable(path).load_cdf(starting_version=first).read_all())

    changes = zip(
        *(found[c].to_pylist() for c in ("_commit_version", "_change_type", "id", "v")), strict=True
    )
    assert sorted(changes) == [
        (first, "delete", 1, "a"),
        (first, "insert", 1, "b"),
        (first + 1, "delete", 2, "a"),
    ]


def test_a_table_that_is_away_or_copied_has_not_expired(path, clock):
    table = Table.create(path, key="id")
    table.upsert(rows([0]))
    broker = broker_of(clock, path, name="s", since="latest", follow=True)
    away = path.rename(path.with_name("away"))
    clock.now += 5
    assert ([batch.kind for batch in drive(broker)], path.exists()) == ([], False)

    age(away.rename(path), 10)
    table.upsert(rows([1]))
    clock.now += 5

    assert [b.version for b in drive(broker) if b.kind == "rows"] == [1]


def test_a_value_that_another_writer_retypes_away_is_a_change(path):
    Table.create(path, key="id", deletion_vectors=False).upsert(rows([1], v="text"))
    retyped = pa.table({"id": [1], "v": pa.array([None], pa.int64())})
    write_deltalake(path, retyped, mode="overwrite", schema_mode="overwrite")

    assert events(path, since=1)[-1] == (1, "update_postimage", 1)
