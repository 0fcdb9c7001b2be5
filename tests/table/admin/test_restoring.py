import datetime as dt

import pyarrow as pa
import pytest
from deltalake import write_deltalake

import headrace
from headrace import DuplicateKeys, InvalidInput, InvalidUsage, Table, VersionNotFound
from headrace.table.core import transaction
from support.readers import READERS, by_key
from support.tables import counts, rows, table_with_clock


@pytest.fixture
def table(path):
    table = Table.create(path, key="id", sequence="at")
    table.upsert(rows(range(10), at=1, v="good"))
    return table


def bad_load(table):
    table.upsert(rows([1, 2, 20], at=9, v="bad"))
    table.delete(rows([3, 30], at=9))


@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_restore_writes_only_the_rows_that_differ_and_the_feed_shows_them(
    path, table, is_compacted
):
    good = by_key(table.to_arrow())
    bad_load(table)
    if is_compacted:
        table.compact(full=True)
    before = table.version

    plan, done = table.restore(0, dry_run=True), table.restore(0)

    assert counts(plan) == counts(done) == {"inserted": 1, "updated": 2, "deleted": 1}
    assert (plan.version, done.version) == (before, before + 1)
    assert all(by_key(read(path)) == good for read in READERS)
    feed = headrace.subscribe(path, since=done.version, before_images=False)
    events = [row for batch in feed if batch.kind == "rows" for row in batch.rows.to_pylist()]
    assert sorted((row["id"], row["_change_type"]) for row in events) == [
        (1, "update_postimage"),
        (2, "update_postimage"),
        (3, "insert"),
        (20, "delete"),
    ]
    assert table.verify().problems == ()


@pytest.mark.parametrize("state", ["kept", "vacuumed up to the version", "lost"])
def test_the_bad_loads_tombstones_go_and_the_earlier_ones_stay(path, clock, state):
    table = table_with_clock(path, clock, key="id", sequence="at")
    table.upsert(rows(range(5), at=1))
    good = table.delete(rows([0], at=5)).version
    if state == "vacuumed up to the version":
        table.vacuum(0, force=True)
    earlier = list(path.glob("_headrace/state/*"))
    clock.now += 1
    table.delete(rows([0, 1, 30], at=99))
    for file in earlier if state == "lost" else ():
        file.unlink()

    table.restore(good)

    assert counts(table.upsert(rows([0], at=4))) == {"stale": 1}
    assert counts(table.upsert(rows([0, 1, 30], at=6))) == {"inserted": 2, "updated": 1}


@pytest.mark.parametrize("sequence", [None, 99])
def test_a_truncate_is_undone_with_its_floor(table, sequence):
    good = table.delete(rows([0], at=5)).version
    table.truncate(sequence=sequence)

    assert counts(table.restore(good)) == {"inserted": 9}

    assert counts(table.upsert(rows([0, 1], at=2, v="new"))) == {"stale": 1, "updated": 1}


def test_a_restore_can_be_undone_and_outlives_vacuum(table):
    bad_load(table)
    version, bad = table.version, by_key(table.to_arrow())
    table.restore(0)

    table.restore(version)

    table.vacuum(0, force=True)
    assert (by_key(table.to_arrow()), table.verify().problems) == (bad, ())
    assert counts(table.upsert(rows([30], at=2))) == {"stale": 1}
    with pytest.raises(VersionNotFound, match=f"oldest that is kept is {table.version}"):
        table.restore(version)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_rows_come_back_in_todays_columns(path, is_mapped):
    options = {"column_mapping": is_mapped}
    table = Table.create(path, key="id", partition_by="p", options=options)
    table.upsert(rows([1, 2], a=1, b=2, gone="x", p="é/1"))
    table.upsert(rows([2, 3], a=5, b=6, gone="y", p="2", new=True))
    table.alter(rename_columns={"a": "b", "b": "a", "id": "key", "p": "q"}, drop_columns=["gone"])
    table.alter(types={"a": "double"})
    table.reshard(3)

    assert counts(table.restore(0)) == {"updated": 1, "deleted": 1}

    assert sorted(table.to_arrow().to_pylist(), key=lambda row: row["key"]) == [
        {"key": key, "b": 1, "a": 2.0, "q": "é/1", "new": None} for key in (1, 2)
    ]
    assert table.verify().problems == ()


def test_a_value_that_no_longer_fits_refuses_the_restore(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1], v="one"))
    table.upsert(rows([1], v="1"))
    table.alter(types={"v": "long"})

    with pytest.raises(InvalidInput, match="change it back to string"):
        table.restore(0)

    assert table.get({"id": 1}) == {"id": 1, "v": 1}


@pytest.mark.parametrize("rules", [{"scd2": True}, {"aggregate": {"v": "sum"}}])
def test_merge_rules_go_on_from_the_restored_rows(tmp_path, rules):
    restored, clean = (Table.create(tmp_path / n, key="id", sequence="at", **rules) for n in "ab")
    for table in (restored, clean):
        table.upsert([*rows([1, 2], at=1, v=1), *rows([1], at=3, v=2)])
    restored.upsert([*rows([1, 3], at=2, v=50), *rows([2], at=8, v=1)])

    restored.restore(0)

    for table in (restored, clean):
        table.upsert(rows([1, 2, 3], at=4, v=7))
    assert sorted(map(str, restored.to_arrow().to_pylist())) == sorted(
        map(str, clean.to_arrow().to_pylist())
    )


@pytest.mark.parametrize("deletion_vectors", [True, False])
def test_what_other_writers_do_meanwhile_is_undone_too(path, deletion_vectors):
    table = Table.create(path, key="id", deletion_vectors=deletion_vectors)
    table.upsert(rows(range(10), v="good"))
    good, other = by_key(table.to_arrow()), Table.open(path)
    table.upsert(rows([1, 20], v="bad"))
    rivals = [
        lambda: other.upsert(rows([1, 2, 21], v="worse")),
        lambda: other.compact(full=True),
        lambda: other.delete(rows([5])),
    ]

    def race(operation):
        if operation == "RESTORE" and rivals:
            rivals.pop(0)()

    transaction.BEFORE_COMMIT.enable(race)
    done = table.restore(0)

    assert (rivals, by_key(table.to_arrow()), table.verify().problems) == ([], good, ())
    assert counts(done) == {"inserted": 1, "updated": 2, "deleted": 2}


def test_a_crash_leaves_the_table_as_it_was(table):
    bad_load(table)
    bad = by_key(table.to_arrow())

    def crash(operation):
        raise KeyboardInterrupt

    transaction.BEFORE_COMMIT.enable(crash)
    with pytest.raises(KeyboardInterrupt):
        table.restore(0)

    assert by_key(table.to_arrow()) == bad


def test_a_time_stands_for_the_version_that_was_the_latest(path, clock):
    table = table_with_clock(path, clock, key="id")
    for value in range(3):
        table.upsert(rows([1], v=value))
        clock.now += 60
    second = table.history()[1].time

    for time, value in [(second, 1), (second - dt.timedelta(milliseconds=1), 0)]:
        table.restore(timestamp=time.replace(tzinfo=None).isoformat())
        assert table.get({"id": 1})["v"] == value
    with pytest.raises(VersionNotFound, match="no version as old"):
        table.restore(timestamp="2001-01-01")
    for wrong, words in [("2999-01-01", "still to come"), ("yesterday", "Give a time")]:
        with pytest.raises(InvalidUsage, match=words):
            table.restore(timestamp=wrong)
    with pytest.raises(InvalidUsage, match="either a version or a timestamp"):
        table.restore()


def test_a_version_with_doubled_keys_is_refused(path):
    write_deltalake(path, pa.table({"id": [1, 1, 2], "v": [1, 2, 3]}))
    table = Table.adopt(path, key="id", repair=True)

    with pytest.raises(DuplicateKeys, match="repeats another's"):
        table.restore(0)


def test_an_idempotency_key_stays_used(table):
    table.upsert(rows([50], at=1), idempotency_key="load")
    table.restore(0)

    assert table.upsert(rows([50], at=1), idempotency_key="load").repeated
    assert table.get({"id": 50}) is None
