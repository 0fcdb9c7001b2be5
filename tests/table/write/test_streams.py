"""A long stream is written as the same rows would be if they were passed whole."""

import datetime as dt
import decimal
import os
import random
import threading
from contextlib import suppress
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pytest

from headrace import BadRows, IdempotencyConflict, StorageError, Table
from headrace.inputs import streams
from headrace.inputs.batch import Batch, Operation
from headrace.table.core import transaction
from headrace.table.core.transaction import BEFORE_COMMIT, STAGING_ROWS, UNCOMMITTED_SECONDS_MAX
from headrace.table.journals.fingerprint import fingerprint, fingerprint_in_chunks
from headrace.table.write.streams.spool import Spool
from headrace.table.write.writer import WRITING
from support.model import Model
from support.readers import read_deltalake
from support.tables import before_next_commit, counts, rows, table_with_clock

CHUNK_ROWS = 20
MANUAL = {"compact_min_files": 1_000_000}


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_ROWS", CHUNK_ROWS)


@pytest.fixture
def staged():
    """The number of rows in each data file that is written."""
    sizes = []
    with STAGING_ROWS.enabled(lambda written: sizes.append(len(written))):
        yield sizes


def stream(records):
    return (records if isinstance(records, pa.Table) else pa.Table.from_pylist(records)).to_reader(
        7
    )


def stored(table):
    found = table.to_arrow().to_pylist()
    by_id = {row["id"]: row for row in found}
    assert len(by_id) == len(found)
    return by_id


def twins(tmp_path, first=None, **definition):
    tables = [Table.create(tmp_path / name, key="id", **definition) for name in ("a", "b")]
    for table in tables if first is not None else ():
        table.upsert(first)
    return tables


def files_in(path):
    return {file for file in path.rglob("*") if file.is_file()}


def open_spools():
    links = []
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            links.append(str(descriptor.readlink()))
    cache = os.environ["HEADRACE_CACHE_DIR"]
    return [link for link in links if link.startswith(cache) and link.endswith("(deleted)")]


@pytest.mark.parametrize(
    ("keys", "definition"),
    [
        (1000, {}),
        (90, {"sequence": "n", "partition_by": "p", "shards": 2}),
        (2, {"sequence": "n"}),
        (60, {"deletion_vectors": False}),
    ],
)
def test_streams_equal_their_records_applied_singly_whoever_wins_the_race(
    path, monkeypatch, keys, definition
):
    dice = random.Random(keys)
    table = Table.create(path, key="id", options=MANUAL, **definition)
    rival = Table.open(path)
    model = Model(["id", "n", "p", "v"], ["n"] if "sequence" in definition else [])

    def records(operation, count, step):
        made = [
            {"id": dice.randrange(keys), "n": step + dice.randrange(4), "p": dice.choice("ab")}
            for _ in range(count)
        ]
        return [each | {"v": dice.random()} for each in made] if operation == "upsert" else made

    for step, operation in enumerate(["upsert", "patch", "delete"] * 3 + ["upsert"]):

        def race(step=step):
            theirs = dice.choice(["upsert", "patch", "delete"])
            model.apply(theirs, few := records(theirs, 2, step))
            getattr(rival, theirs)(few)

        ours = records(operation, 110, step)
        before_next_commit(monkeypatch, race, times=step % 2 * 2)
        result = getattr(table, operation)(stream(ours))
        assert counts(result) == model.apply(operation, ours)
        assert stored(table) == model.rows
    assert table.verify().problems == ()
    assert len(read_deltalake(path)) == len(model.rows)


@pytest.mark.parametrize(
    "shaped",
    [
        lambda whole: whole.to_reader(),
        lambda whole: pl.from_arrow(whole).lazy(),
        lambda whole: pl.from_arrow(whole).lazy().cast({"v": pl.Categorical}),
        lambda whole: duckdb.connect().from_arrow(whole),
        lambda whole: pa.chunked_array([whole.to_struct_array().combine_chunks()]),
    ],
)
def test_each_kind_of_stream_takes_one_commit_and_repeats_its_whole_twin(path, staged, shaped):
    records = [{"id": n, "v": f"a text of some length {n}", "l": [str(n)]} for n in range(100)]
    whole, table = pa.Table.from_pylist(records), Table.create(path, key="id", options=MANUAL)

    result = table.upsert(shaped(whole), idempotency_key="k")

    assert (result.version, counts(result)) == (0, {"inserted": 100})
    assert staged == [CHUNK_ROWS] * 5
    assert stored(table) == {record["id"]: record for record in records}
    assert table.upsert(whole, idempotency_key="k").repeated
    assert table.upsert(shaped(whole), idempotency_key="k").repeated
    with pytest.raises(IdempotencyConflict):
        table.upsert(shaped(whole[1:]), idempotency_key="k")
    assert counts(table.upsert(shaped(whole[:0]))) == {}
    assert open_spools() == []


def test_a_short_stream_is_not_spooled(path):
    writes = []
    WRITING.enable(writes.append)
    Table.create(path, key="id").upsert(stream(rows(range(2 * CHUNK_ROWS))))
    assert writes[0].stream is None


def test_a_fingerprint_does_not_depend_on_where_the_chunks_end():
    moment = dt.datetime(2026, 1, 1)
    whole = pa.table(
        {
            "text": [None, None, "a", "", "bc"],
            "none": pa.nulls(5),
            "at": [None, moment, None, None, moment],
            "list": [[], None, [None], [1.5, 2], []],
            "struct": [None, {"b": None, "a": [1]}, {"b": True, "a": None}, None, None],
            "map": pa.array([None, [], [("k", 1)], None, [("j", None)]], pa.map_("string", "int8")),
            "exact": [decimal.Decimal("1.5"), None, None, None, decimal.Decimal(2)],
            "mixed": pa.UnionArray.from_sparse(
                pa.array([0, 1, 0, 1, 0], pa.int8()), [pa.array(range(5)), pa.array("abcde")]
            ),
        }
    )
    expected = fingerprint([Batch(rows=whole, operation=Operation.PATCH)])
    assert expected == "087a67585b5f95250a63c90d546089bd"  # Tables remember it.
    for size in range(1, 6):
        chunks = [whole.slice(start, size) for start in range(0, 5, size)]
        assert fingerprint_in_chunks(Operation.PATCH, chunks, bytes, bytes) == expected


def test_bad_rows_are_numbered_kept_and_overtaken_as_in_a_whole_batch(tmp_path):
    dice = random.Random(1)
    records = [
        {"id": dice.choice([None, *range(40)]), "v": dice.choice([f"{n}", f"{n}", f"x{n}"])}
        for n in range(130)
    ]
    schema = {"id": pa.int64(), "v": pa.int64(), "w": pa.int64()}
    whole, streamed = tables = twins(tmp_path, schema=schema)
    for table in tables:
        table.upsert(rows([0, 1, 99], v="early"), on_bad_rows="reject")
    before = files_in(tmp_path)
    with pytest.raises(BadRows) as expected:
        whole.upsert(pa.Table.from_pylist(records))
    with pytest.raises(BadRows) as raised:
        streamed.upsert(stream(records))
    assert str(raised.value) == str(expected.value)
    assert files_in(tmp_path) == before

    theirs = whole.upsert(pa.Table.from_pylist(records), on_bad_rows="reject")
    ours = streamed.upsert(stream(records), on_bad_rows="reject")

    assert (ours, ours.rejects) == (theirs, theirs.rejects)
    assert [kept.line for kept in streamed.rejects()] == [kept.line for kept in whole.rejects()]
    for table in tables:
        table.alter(types={"v": "string"})
    assert counts(streamed.replay_rejects()) == counts(whole.replay_rejects())
    assert stored(streamed) == stored(whole)


@pytest.mark.parametrize(
    ("first", "columns"),
    [
        ({"id": [0], "v": pa.array([1], pa.int8())}, {"v": [1] * 69 + [2**40]}),
        ({"id": pa.array([0], pa.int8())}, {"id": [*range(68), 2**40, 1]}),
        ({"id": [0], "v": [1]}, {"v": [1.0] * 69 + [1.5]}),
        ({"id": [0], "v": [2**60 + 1]}, {"v": [1.0] * 69 + [1.5]}),
        ({"id": [0], "v": [1]}, {"v": [str(2**60 + 1)] + ["1"] * 68 + ["1.5"]}),
        ({"id": [0], "v": pa.array([None], pa.string())}, {"v": [None] * 69 + [7]}),
        (None, {"v": [None] * 69 + [{"a": 1}], "w": pa.nulls(70, pa.float64())}),
        (None, {"id": [*map(float, range(69)), 0.5]}),
        (None, {"id": pa.nulls(70, pa.int64())}),
    ],
)
def test_a_value_at_the_end_sets_the_types_as_in_a_whole_batch(tmp_path, first, columns):
    whole, streamed = twins(tmp_path, first and pa.table(first), options=MANUAL)
    records = pa.table({"id": range(70)} | columns)

    theirs = whole.upsert(records, on_bad_rows="reject")
    ours = streamed.upsert(stream(records), on_bad_rows="reject")

    assert (ours, ours.rejects) == (theirs, theirs.rejects)
    assert (streamed.schema, stored(streamed)) == (whole.schema, stored(whole))
    later = [{"id": 1, "w": "text"}]
    assert streamed.patch(later, on_bad_rows="reject") == whole.patch(later, on_bad_rows="reject")


def test_a_bad_row_at_the_end_stops_a_widening_at_the_start(path):
    table = Table.create(path, key="id")
    table.upsert(pa.table({"id": [0], "v": pa.array([1], pa.int8())}))
    with pytest.raises(BadRows, match="Row 70: "):
        table.upsert(stream(rows([*range(69), None], v=1000)))
    assert table.version == 0


@pytest.mark.parametrize("fails", ["source", "storage", "spool"])
def test_a_stream_that_fails_midway_leaves_nothing_behind(path, monkeypatch, staged, fails):
    table = Table.create(path, key="id")
    table.upsert(rows([1]))
    before, whole, get = files_in(path), pa.table({"id": range(100)}), Spool.get

    def batches():
        yield from whole.to_batches(10)
        if fails == "source":
            raise ConnectionError

    def fail(_):
        if fails == "storage" and len(staged) > 3:
            raise StorageError("The disk is full.")

    def get_damaged(spool, ticket):
        return get(spool, ticket._replace(offset=ticket.offset + (len(staged) > 3)))

    STAGING_ROWS.enable(fail)
    if fails == "spool":
        monkeypatch.setattr(Spool, "get", get_damaged)
    with pytest.raises(ConnectionError if fails == "source" else StorageError):
        table.upsert(pa.RecordBatchReader.from_batches(whole.schema, batches()))

    assert (files_in(path), open_spools()) == (before, [])
    assert list(stored(table)) == [1]


def test_buckets_fill_exactly_even_after_a_lost_race(path, monkeypatch):
    table = Table.create(path, key="id", options={"target_row_num": 30, **MANUAL})
    table.upsert(rows([-1]))
    before_next_commit(monkeypatch, lambda: Table.open(path).upsert(rows(range(500, 515))))

    table.upsert(stream(rows(range(100))))
    table.upsert(rows(range(100, 110)))

    assert sorted(bucket.rows for bucket in table.buckets()) == [6, 30, 30, 30, 30]


@pytest.mark.parametrize(
    ("race", "rewritten"),
    [
        (lambda rival, clock: rival.upsert(rows([999], n=1)), 1),
        (lambda rival, clock: rival.upsert(rows([3], n=1)), 1 + CHUNK_ROWS),
        (lambda rival, clock: rival.delete(rows([70], n=9)), CHUNK_ROWS - 1),
        (lambda rival, clock: rival.upsert(rows([999], n=1, new=1)), 1 + 100),
        (lambda rival, clock: (rival.delete(rows([999], n=1)), wait_too_long(clock)), 100),
    ],
)
def test_a_lost_race_rewrites_only_the_slices_that_it_met(
    path, monkeypatch, clock, staged, race, rewritten
):
    table = table_with_clock(path, clock, key="id", sequence="n", options=MANUAL)
    table.upsert(rows([*range(30), *range(500, 900)], n=1))
    staged.clear()
    before_next_commit(monkeypatch, lambda: race(Table.open(path), clock))

    table.upsert(stream(rows(range(100), n=2)))

    assert sum(staged) == 100 + rewritten
    assert table.verify().problems == ()


def wait_too_long(clock):
    clock.now += UNCOMMITTED_SECONDS_MAX


def test_what_a_stream_has_staged_survives_the_winners_vacuum(path, monkeypatch):
    table = Table.create(path, key="id", sequence="n")
    table.upsert(rows(range(100), n=1))

    def write_and_vacuum():
        rival = Table.open(path)
        for key in (998, 999):
            rival.delete(rows([key], n=1))
        rival.vacuum(0, force=True)

    before_next_commit(monkeypatch, write_and_vacuum)
    table.delete(stream(rows([None, *range(70)], n=5)), on_bad_rows="reject")

    assert counts(Table.open(path).upsert(rows(range(100), n=2))) == {"stale": 70, "updated": 30}
    assert table.verify().problems == ()


def test_a_rival_with_the_same_idempotency_key_makes_the_stream_a_repeat(path, monkeypatch):
    table, records = Table.create(path, key="id"), rows(range(70))
    before_next_commit(monkeypatch, lambda: Table.open(path).upsert(records, idempotency_key="k"))
    assert table.upsert(stream(records), idempotency_key="k").repeated
    assert len(list(path.glob("*.parquet"))) == 1


def test_a_change_feeds_preimages_are_passed_over_wherever_its_chunks_end(path):
    pick, model, events = random.Random(1), {}, []
    for step in range(300):
        key = pick.randrange(60)
        changes = ["insert"]
        if key in model:
            changes = pick.choice([["update_preimage", "update_postimage"], ["delete"]])
        old = model.pop(key, None)
        for change in changes:
            is_new = change in ("insert", "update_postimage")
            events.append({"id": key, "v": step if is_new else old, "_change_type": change})
            model |= {key: step} if is_new else {}
    table = Table.create(path, "id")

    table.upsert(stream(events))

    assert {key: row["v"] for key, row in stored(table).items()} == model


def test_a_rival_that_never_rests_does_not_starve_a_stream(path, monkeypatch):
    monkeypatch.setattr(transaction, "_STARVED_SECONDS", 0)
    monkeypatch.setattr(transaction, "_CONTENTION_SECONDS_MAX", 0)
    table, rival = Table.create(path, key="id", options=MANUAL), Table.open(path)
    rivals = []

    def write(settled):
        rival.upsert(rows([0], v=len(rivals)))
        settled.set()

    def race(operation):
        """Before each commit of the stream, another write goes as far as it may."""
        if operation == "MERGE" and threading.current_thread() is threading.main_thread():
            settled = threading.Event()
            rivals.append(threading.Thread(target=write, args=[settled]))
            with transaction.GIVING_WAY.enabled(settled.set):
                rivals[-1].start()
                assert settled.wait(30)

    table.upsert(rows([0], v=-1))
    with BEFORE_COMMIT.enabled(race):
        result = table.upsert(stream(rows(range(100), v=-2)))
    for thread in rivals:
        thread.join()

    assert (result.inserted, result.updated) == (99, 1)
    assert table.get({"id": 0})["v"] == len(rivals)
    assert [entry.operation for entry in table.history(limit=3)] == ["MERGE", "MERGE", "RESERVE"]
