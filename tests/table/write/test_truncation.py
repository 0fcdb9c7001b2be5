import datetime as dt
import random
from collections import Counter
from decimal import Decimal

import pyarrow as pa
import pytest
from deltalake import write_deltalake

import headrace
from headrace import Table, subscribe
from headrace.inputs import streams
from headrace.inputs.batch import Batch, Operation
from headrace.inputs.truncates import truncating_batch
from headrace.table.admin import truncating
from headrace.table.core.fence import hand_over
from headrace.table.core.journal import TOMBSTONES
from headrace.table.core.transaction import AFTER_COMMIT, STAGING_ROWS
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.write import Write
from support.files import live_files
from support.readers import READERS, by_key, values
from support.tables import before_next_commit, counts, open_view, rows
from support.truncating import run_group, truncate

MANUAL = {"compact_min_files": 1000, "compact_masked_percent": 100}


def truncate_shards(path, shards, sequence=None):
    write = Write(batches=[truncating_batch(sequence)], stripes=frozenset(shards))
    return StandaloneWriter(open_view(path)).write(write)


def keys_of_shard_0(tmp_path, keys, shards):
    other = Table.create(tmp_path / "shard-0", key="id", shards=shards)
    write = Write(batches=[upserts(rows(keys))], stripes=frozenset([0]))
    StandaloneWriter(open_view(tmp_path / "shard-0")).write(write)
    return set(other.to_arrow()["id"].to_pylist())


def upserts(records, operation=Operation.UPSERT):
    return Batch(rows=pa.Table.from_pylist(records), operation=operation)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("deletion_vectors", [True, False])
def test_a_truncate_empties_the_table_and_counts_its_live_rows(path, read, deletion_vectors):
    table = Table.create(path, "id", shards=3, partition_by="p", deletion_vectors=deletion_vectors)
    table.upsert([{"id": n, "p": n % 2, "v": 1} for n in range(50)])
    table.delete(rows(range(5)))

    result = truncate(path)

    assert (counts(result), result.version) == ({"deleted": 45}, table.version)
    assert (len(read(path)), len(table.to_arrow(result.version - 1))) == (0, 45)
    assert table.get({"id": 7}) is None
    assert counts(table.upsert(rows([7], p=0, v=2))) == {"inserted": 1}
    assert list(by_key(read(path))) == [7]
    assert not table.verify().problems


@pytest.mark.parametrize("sequence", [None, 9])
def test_a_truncate_reads_no_data_file(path, sequence):
    Table.create(path, "id", sequence="v", shards=2).upsert(rows(range(100), v=1))
    for file in live_files(path):
        file.unlink()

    assert truncate(path, sequence).deleted == 100


def test_a_table_without_rows_gets_no_version_from_a_truncate(path):
    table = Table.create(path, "id")
    assert (truncate(path).version, counts(truncate(path))) == (None, {})
    table.upsert(rows([1], v=1))

    assert [truncate(path).version for _ in range(2)] == [1, 1]


def test_a_repeated_truncate_leaves_later_rows(path):
    table = Table.create(path, "id")
    table.upsert(rows([1, 2], v=1), idempotency_key="rows")
    first = truncate(path, idempotency_key="night")
    table.upsert(rows([3], v=2))

    again = truncate(path, idempotency_key="night")

    assert (again, again.repeated, values(path)) == (first, True, {3: 2})
    with pytest.raises(headrace.IdempotencyConflict):
        truncate(path, idempotency_key="rows")


def test_the_change_feed_shows_a_delete_for_each_row(path):
    table = Table.create(path, "id", shards=2)
    table.upsert(rows(range(6), v=1))
    table.delete(rows([0]))
    version = truncate(path).version

    batches = subscribe(path, since=version)
    changes = [(r["_change_type"], r["id"]) for b in batches for r in b.ack() or b.rows.to_pylist()]

    assert sorted(changes) == [("delete", key) for key in range(1, 6)]


def test_new_keys_reuse_the_buckets_that_a_truncate_emptied(path):
    Table.create(path, "id", options={"target_row_num": 10})
    writer = StandaloneWriter(open_view(path))
    writer.write(Write(batches=[upserts(rows(range(30)))]))

    truncating.truncate(writer)
    writer.write(Write(batches=[upserts(rows(range(100, 115)))]))

    assert sorted(bucket.bucket for bucket in Table.open(path).buckets()) == [0, 1]


def test_an_export_with_older_sequences_loads_after_a_truncate(path):
    table = Table.create(path, "id", sequence="v")
    table.upsert(rows([1, 2], v=50))
    table.delete(rows([2], v=60))
    truncate(path, 40)

    truncate(path)

    assert counts(table.upsert(rows([1, 2, 3], v=1))) == {"inserted": 3}
    assert "floor" not in open_view(path).state.to_json()["shards"][0]


def test_a_truncate_of_some_shards_clears_only_their_tombstones(path, tmp_path):
    table = Table.create(path, "id", sequence="v", shards=2)
    table.upsert(rows(range(40), v=5))
    table.delete(rows(range(40), v=6))

    truncate_shards(path, [0])
    table.upsert(rows(range(40), v=1))

    assert set(values(path)) == keys_of_shard_0(tmp_path, range(40), 2)
    truncate_shards(path, [1])
    assert open_view(path).state.segments(TOMBSTONES) == []


@pytest.mark.parametrize("deletion_vectors", [True, False])
def test_another_programs_file_loses_only_the_rows_of_the_shards(path, tmp_path, deletion_vectors):
    write_deltalake(path, pa.Table.from_pylist(rows(range(40), v=1)))
    table = Table.adopt(path, "id", shards=2, deletion_vectors=deletion_vectors, options=MANUAL)
    ours = keys_of_shard_0(tmp_path, range(40), 2)

    assert truncate_shards(path, [0]).deleted == len(ours)
    assert set(values(path)) == set(range(40)) - ours
    table.upsert(rows(ours, v=2))
    assert truncate_shards(path, [1]).deleted == 40 - len(ours)
    assert values(path) == dict.fromkeys(ours, 2)


AT = dt.datetime(2026, 1, 1, tzinfo=dt.UTC)


@pytest.mark.parametrize(
    "steps",
    [
        [8, 9, 10, 11],
        ["8", "9", "10", "11"],
        ["v8", "v9", "v10", "v11"],
        [0.1, 0.2, 0.1 + 0.2, 0.4],
        [Decimal(n) / 4 for n in range(1, 5)],
        [AT + dt.timedelta(microseconds=n) for n in range(4)],
        [AT.date() + dt.timedelta(n) for n in range(4)],
        [b"\x01", b"\x02", b"\xf0", b"\xff"],
    ],
    ids=lambda steps: repr(steps[0])[:20],
)
def test_a_truncate_at_a_sequence_keeps_newer_rows_and_stops_older_records(path, steps):
    table = Table.create(path, "id", sequence="v")
    table.upsert([{"id": n, "v": v} for n, v in enumerate(steps)])

    assert truncate(path, steps[2]).deleted == 3
    result = table.upsert([{"id": n, "v": v} for n, v in enumerate(steps)])

    assert counts(result) == {"stale": 2, "inserted": 1, "updated": 1}
    assert counts(table.upsert(rows([9], v=steps[0]))) == {"stale": 1}
    assert truncate(path, steps[1]).deleted == 0
    assert sorted(values(path)) == [2, 3]


def test_a_floor_has_every_column_of_the_sequence_and_may_come_before_the_first_row(path):
    table = Table.create(path, "id", sequence=["file", "pos"])
    truncate(path, {"pos": 50, "file": "bin.2"})
    truncate(path, {"pos": 9, "file": "bin.2"})
    places = [("bin.1", 90), ("bin.2", 49), ("bin.2", 51), ("bin.10", 1)]

    table.upsert([{"id": n, "file": file, "pos": pos} for n, (file, pos) in enumerate(places)])

    assert values(path, "pos") == {2: 51, 3: 1}


def test_a_floor_holds_for_a_long_stream_and_after_its_column_widens(path, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_ROWS", 2)
    table = Table.create(path, "id", sequence="v", schema={"id": pa.int64(), "v": pa.int32()})
    truncate(path, 5)
    table.alter(types={"v": "long"})
    stream = pa.table({"id": range(10), "v": range(10)}).to_reader(2)

    assert counts(table.upsert(stream)) == {"stale": 5, "inserted": 5}


@pytest.mark.parametrize(
    ("definition", "sequence", "message"),
    [
        ({}, 1, "has no sequence"),
        ({"sequence": "v"}, "soon", "a value for the sequence 'v', of type long"),
        ({"sequence": "v"}, {"v": None}, "a value for the sequence 'v'"),
        ({"sequence": "v"}, {"w": 1}, "as in sequence={'v'"),
        ({"sequence": ["v", "w"]}, 1, "as in sequence={'v': ..., 'w'"),
        ({"sequence": "v"}, [1, 2], "must be a value, or a dict"),
        ({"sequence": "v"}, {}, "must be a value, or a dict"),
        ({"sequence": "v"}, object(), "must be a value, or a dict"),
    ],
)
def test_a_sequence_that_is_not_the_tables_is_refused(path, definition, sequence, message):
    Table.create(path, "id", **definition).upsert(rows([1], v=1, w=1))

    with pytest.raises(headrace.HeadraceError, match=message):
        truncate(path, sequence)
    assert values(path) == {1: 1}


@pytest.mark.parametrize(("sequence", "left"), [(None, {}), (5, {3: "newer"})])
def test_a_replay_does_not_bring_back_rows_from_before_a_truncate(path, sequence, left):
    table = Table.create(
        path, "id", sequence="at", schema=dict.fromkeys(["id", "at", "v"], pa.int64())
    )
    bad = [(1, 4, "older"), (2, 5, "tied"), (3, 6, "newer")]
    table.upsert([{"id": n, "at": at, "v": v} for n, at, v in bad], on_bad_rows="reject")
    truncate(path, sequence)
    table.upsert(rows([4], at=9, v="after"), on_bad_rows="reject")
    table.alter(types={"v": "string"})

    result = table.replay_rejects()

    assert values(path) == left | {4: "after"}
    assert ["truncated since" in r.reason for r in result.rejects] == [True] * (3 - len(left))


def test_a_truncate_that_loses_a_race_takes_the_winners_rows_too(path, monkeypatch):
    table = Table.create(path, "id")
    table.upsert(rows([1, 2], v=1))
    before_next_commit(monkeypatch, lambda: table.upsert(rows([2, 3], v=2)))

    assert (truncate(path).deleted, values(path)) == (3, {})


@pytest.mark.parametrize(("sequence", "expected"), [(None, {1: 3, 2: 3, 3: 3}), (4, {1: 5})])
def test_a_write_that_loses_to_a_truncate_is_judged_again(path, monkeypatch, sequence, expected):
    table = Table.create(path, "id", sequence="v")
    table.upsert(rows([1], v=5))
    table.delete(rows([2], v=5))
    before_next_commit(monkeypatch, lambda: truncate(path, sequence))

    table.upsert(rows([1, 2, 3], v=3))

    assert values(path) == expected


@pytest.mark.parametrize("deletion_vectors", [True, False])
@pytest.mark.parametrize("sequence", [None, 2])
@pytest.mark.parametrize("winner", ["truncate", "compaction"])
def test_a_compaction_that_races_with_a_truncate_brings_no_row_back(
    path, monkeypatch, winner, sequence, deletion_vectors
):
    table = Table.create(
        path, "id", sequence="v", options=MANUAL, deletion_vectors=deletion_vectors
    )
    for start in range(4):
        table.upsert(rows(range(start, 20, 4), v=start))
    both = [lambda: truncate(path, sequence), Table.open(path).compact]
    first, second = both if winner == "truncate" else both[::-1]
    before_next_commit(monkeypatch, first)

    second()

    assert values(path) == ({} if sequence is None else dict.fromkeys(range(3, 20, 4), 3))
    assert not table.verify().problems


def test_a_crash_after_a_truncates_commit_does_not_apply_it_again(path):
    table = Table.create(path, "id")
    batches = [upserts(rows([1], v=1)), truncating_batch(), upserts(rows([2], v=2))]

    def die(operation):
        if operation == "TRUNCATE":
            raise KeyboardInterrupt

    with AFTER_COMMIT.enabled(die), pytest.raises(KeyboardInterrupt):
        run_group(path, batches, 0, [0])
    table.upsert(rows([9], v=9))
    run_group(path, batches, 0, [0])

    assert values(path) == {9: 9, 2: 2}
    assert open_view(path).state.totals["list"] == {"inserted": 2, "deleted": 1}


def test_a_group_that_has_lost_its_shard_truncates_nothing(path, monkeypatch):
    Table.create(path, "id").upsert(rows([1], v=1))
    before_next_commit(monkeypatch, lambda: hand_over(open_view(path), 0, 1, lambda: None))

    done = run_group(path, [truncating_batch()], 0, [0])

    assert (done.commits, values(path)) == (0, {1: 1})


def random_history(draw, has_sequence):
    """Return batches, the rows that they leave when applied singly, and their counts."""
    batches, stored, latest, floor, totals = [], {}, {}, -1, Counter()
    for step in range(25):
        if draw.random() < 0.25:
            at = step + draw.randrange(-6, 3) + 6 if has_sequence and draw.random() < 0.7 else None
            batches.append(truncating_batch(at))
            if at is None:
                totals["deleted"] += len(stored)
                stored, latest, floor = {}, {}, -1
            elif at >= floor:
                gone = [key for key in stored if latest[key] <= at]
                totals["deleted"] += len([stored.pop(key) for key in gone])
                floor = at
            continue
        operation = draw.choice([Operation.UPSERT] * 3 + [Operation.DELETE] * bool(step))
        records = [
            {"id": draw.randrange(25), "at": step + draw.randrange(10), "v": draw.random()}
            for _ in range(draw.randrange(1, 12))
        ]
        batches.append(upserts(records, operation))
        for record in records:
            key = record["id"]
            if has_sequence and record["at"] < max(floor, latest.get(key, -1)):
                totals["stale"] += 1
                continue
            latest[key] = record["at"]
            if operation is Operation.DELETE:
                totals["absent" if stored.pop(key, None) is None else "deleted"] += 1
            else:
                totals["updated" if key in stored else "inserted"] += 1
                stored[key] = record["v"]
    return batches, stored, totals


@pytest.mark.parametrize("seed", range(16))
def test_truncates_among_records_give_a_dictionarys_rows_in_any_order_of_groups(path, seed):
    draw, has_sequence = random.Random(seed), seed % 4 > 0
    table = Table.create(
        path, "id", sequence="at" if has_sequence else None, shards=4, deletion_vectors=seed % 3 > 0
    )
    batches, expected, totals = random_history(draw, has_sequence)
    groups = {0: [0, 2], 1: [1], 2: [3]} if seed % 2 else {0: [0, 1, 2, 3]}

    while groups:
        group = draw.choice(list(groups))
        if not run_group(path, batches, group, groups[group], lambda: draw.random() < 0.3).commits:
            del groups[group]
        if draw.random() < 0.1 and table.version is not None:
            table.compact()

    assert values(path) == expected
    assert open_view(path).state.totals["list"] == +totals
    assert not table.verify().problems


def test_a_widening_that_races_with_a_truncate_brings_no_row_back(path):
    table = Table.create(path, "id", schema={"id": pa.int64(), "v": pa.int32()}, options=MANUAL)
    for start in range(3):
        table.upsert(rows(range(start, 9, 3), v=1))
    waiting = [lambda: truncate(path)]

    with STAGING_ROWS.enabled(lambda _: waiting and waiting.pop()()):
        table.alter(types={"v": "long"})

    assert (values(path), table.schema.field("v").type) == ({}, pa.int64())


@pytest.mark.parametrize(("sequence", "expected"), [(None, range(6)), (3, range(3, 6))])
def test_a_long_stream_that_loses_to_a_truncate_is_judged_again(
    path, monkeypatch, sequence, expected
):
    monkeypatch.setattr(streams, "CHUNK_ROWS", 2)
    table = Table.create(path, "id", sequence="v")
    table.upsert(rows([0], v=9))
    table.delete(rows([0], v=9))
    before_next_commit(monkeypatch, lambda: truncate(path, sequence))

    table.upsert(pa.table({"id": range(6), "v": range(6)}).to_reader(2))

    assert sorted(values(path)) == list(expected)


def test_a_sum_starts_again_after_a_truncate_and_takes_nothing_from_before_it(path):
    table = Table.create(path, "id", sequence="at", aggregate={"v": "sum"})
    table.upsert(rows([1, 1], at=1, v=100))
    truncate(path, 5)

    table.upsert([*rows([1], at=7, v=1), *rows([1], at=6, v=2), *rows([1, 2], at=4, v=100)])

    assert values(path) == {1: 3}
