"""Tables with `scd2`. `test_every_rule` compares them with a model."""

import datetime as dt
import random

import polars as pl
import pyarrow as pa
import pytest
from deltalake import write_deltalake

import headrace
from headrace import InvalidInput, InvalidUsage, Table
from headrace.inputs import streams
from support.files import drop
from support.landing import AT_ONCE, Landing
from support.readers import READERS, read_deltalake
from support.rule_models import HistoryModel
from support.tables import before_next_commit, counts, table_with_clock

HISTORY = {"key": "id", "sequence": "at", "scd2": True}


def spans(path, *columns, read=read_deltalake):
    rows = pl.from_arrow(read(path)).sort("id", "__START_AT")
    names = ["__START_AT", "__END_AT", *(columns or ["v"])]
    return rows.select(names).rows()


def record(at, v=None, **others):
    return {"id": 1, "at": at, "v": v, **others}


def at_time(seconds, microseconds=0):
    return dt.datetime.fromtimestamp(seconds, dt.UTC) + dt.timedelta(microseconds=microseconds)


@pytest.mark.parametrize("read", READERS)
def test_a_delete_ends_a_version_and_a_key_that_returns_starts_another(path, read):
    table = Table.create(path, **HISTORY)
    table.upsert([record(1, "a"), record(2, "b")])
    table.delete([record(4)])
    assert table.get({"id": 1}) is None

    table.upsert([record(6, "b")])

    assert spans(path, read=read) == [(1, 2, "a"), (2, 4, "b"), (6, None, "b")]
    assert table.get({"id": 1}) == record(6, "b") | {"__START_AT": 6, "__END_AT": None}


def test_a_late_record_ends_at_the_next_record_even_if_that_one_changed_nothing(path):
    table = Table.create(path, **HISTORY, scd2_ignore="seen")
    for at in (1, 2, 4, 5):
        table.upsert([record(at, "a", seen=10 * at)])
    assert spans(path, "at", "seen") == [(1, None, 5, 50)]

    Table.open(path).upsert([record(3, "b", seen=30)])

    assert spans(path, "v", "at", "seen") == [
        (1, 3, "a", 2, 20),
        (3, 4, "b", 3, 30),
        (4, None, "a", 5, 50),
    ]


def test_past_the_tombstone_retention_a_late_record_goes_by_the_rows_alone(path, clock):
    table = table_with_clock(path, clock, **HISTORY, options={"tombstone_retention": "1h"})
    table.upsert([record(at, "a") for at in (1, 4, 5)])
    for hour in range(3):
        clock.now += 3000
        table.upsert([{"id": 2, "at": hour, "v": "other"}])

    table.upsert([record(3, "b")])

    assert spans(path)[:3] == [(1, 3, "a"), (3, 5, "b"), (5, None, "a")]


def test_absorbed_records_outlive_changes_to_their_columns_types(path):
    table = Table.create(path, **HISTORY, scd2_ignore="seen")
    table.upsert([record(1, "a"), record(2, "a")])
    for at in range(4, 30, 2):
        table.upsert([record(at, "a", seen=at if at < 12 else at + 0.5)])

    table.upsert([record(8.5, "b")])

    assert spans(path, "v", "seen") == [
        (1, 8.5, "a", 8),
        (8.5, 10, "b", None),
        (10, None, "a", 28.5),
    ]
    assert table.verify().problems == ()


def test_the_period_takes_the_sequences_type_and_no_other(path):
    table = Table.create(path, **HISTORY)
    table.upsert([record(1, "a"), record(2, "b")])

    table.alter(types={"at": "decimal(10,1)"})
    table.upsert([record("1.5", "c")])

    assert table.schema.field("__END_AT").type == pa.decimal128(10, 1)
    assert spans(path) == [(1, 1.5, "a"), (1.5, 2, "c"), (2, None, "b")]
    with pytest.raises(InvalidUsage, match="change that instead"):
        table.alter(types={"__start_at": "string"})
    with pytest.raises(InvalidInput, match="fills in by itself"):
        table.upsert(table.to_arrow())


def test_text_that_holds_numbers_orders_the_history_as_numbers(path):
    table = Table.create(path, **HISTORY)
    table.upsert([record("9", "a"), record("100", "c")])
    table.upsert([record("10", "b")])

    assert spans(path) == [("10", "100", "b"), ("100", None, "c"), ("9", "10", "a")]
    assert table.verify().problems == ()


def test_without_a_sequence_a_version_starts_at_its_files_time_or_just_after_the_last(
    path, landing
):
    Table.create(path, "id", scd2=True, options=AT_ONCE)
    drop(landing, "1.csv", "id,v\n1,a\n", modified=1000)
    drop(landing, "2.csv", "id,v\n1,b\n1,b\n1,c\n", modified=2000)
    Landing(landing, path).run()
    drop(landing, "3.csv", "id,v\n1,d\n", modified=1500)
    Landing(landing, path).run()

    assert spans(path) == [
        (at_time(1000), at_time(2000), "a"),
        (at_time(2000), at_time(2000, 1), "b"),
        (at_time(2000, 1), at_time(2000, 2), "c"),
        (at_time(2000, 2), None, "d"),
    ]


def test_without_a_file_a_version_starts_at_its_commit(path, clock):
    table = table_with_clock(path, clock, key="id", scd2=True)
    table.upsert([{"id": 1, "v": "a"}])
    first = at_time(0, int(clock() * 1000) * 1000)
    clock.now += 60
    table.delete([{"id": 1}])

    assert spans(path) == [(first, first + dt.timedelta(seconds=60), "a")]


def test_a_change_that_streams_from_before_its_snapshot_still_becomes_the_current_row(
    path, landing
):
    def event(operation, lsn, v):
        row = {"id": 1, "v": v}
        return {"op": operation, "before": row, "after": row, "source": {"lsn": lsn}}

    options = AT_ONCE | {"format": "debezium"}
    Table.create(path, "id", sequence="source.lsn", scd2=True, options=options)
    for name, events in enumerate(
        [[event("r", 50, "a")], [event("u", 40, "b"), event("d", 60, "b")]]
    ):
        drop(landing, f"{name}.jsonl", events)
        Landing(landing, path).run()

    assert spans(path) == [(None, 40, "a"), (40, 60, "b")]


def test_a_replayed_reject_takes_its_place_once(path):
    table = Table.create(
        path, **HISTORY, schema={"id": pa.int64(), "at": pa.int64(), "v": pa.int8()}
    )
    table.upsert([record(1, 1), record(2, 200), record(3, 300)], on_bad_rows="reject")
    table.upsert([record(3, 3)])

    table.alter(types={"v": "long"})
    first, second = table.replay_rejects(), table.replay_rejects()

    assert spans(path) == [(1, 2, 1), (2, 3, 200), (3, None, 3)]
    assert (counts(first), counts(second)) == ({"updated": 1, "stale": 1}, {})


def test_a_write_that_loses_a_race_puts_its_version_among_the_winners(path, monkeypatch):
    table = Table.create(path, **HISTORY)
    table.upsert([record(1, "a"), record(9, "z")])
    before_next_commit(monkeypatch, lambda: Table.open(path).upsert([record(5, "a")]))

    table.upsert([record(3, "b")])

    assert spans(path) == [(1, 3, "a"), (3, 5, "b"), (5, 9, "a"), (9, None, "z")]


def test_a_long_stream_with_busy_keys_gives_the_models_history(path, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_ROWS", 50)
    table, model = Table.create(path, **HISTORY), HistoryModel(["id", "at", "v"], ["at"])
    pick = random.Random(1)
    for _ in range(3):
        keys = pick.choices(range(40), [300, 100, *[1] * 38], k=600)
        records = [{"id": key, "at": pick.randrange(2000), "v": pick.randrange(3)} for key in keys]
        assert counts(table.upsert(pa.Table.from_pylist(records).to_reader(9))) == model.apply(
            "upsert", records
        )

    order = [("id", "ascending"), ("__START_AT", "ascending")]
    assert read_deltalake(path).sort_by(order).to_pylist() == model.versions
    assert table.get_many([{"id": key} for key in model.rows]).to_pylist() == [*model.rows.values()]
    assert table.verify().problems == ()


@pytest.mark.parametrize("before_images", [True, False])
def test_the_feed_shows_a_change_as_the_old_version_ending_and_a_new_one(path, before_images):
    table = Table.create(path, **HISTORY)
    table.upsert([record(1, "a")])
    version = table.upsert([record(2, "b")]).version

    with headrace.subscribe(path, since=version, before_images=before_images) as batches:
        rows = [row for batch in batches for row in batch.rows.to_pylist()]

    assert [(row["_change_type"], row["v"], row["__END_AT"]) for row in rows] == [
        *[("update_preimage", "a", None)] * before_images,
        ("update_postimage", "a", 2),
        ("insert", "b", None),
    ]


def test_verify_finds_the_overlap_that_another_program_wrote_and_repair_keeps_history(path):
    table = Table.create(path, **HISTORY, deletion_vectors=False)
    table.upsert([record(1, "a"), record(5, "b")])
    foreign = record(2, "x") | {"__START_AT": 2, "__END_AT": 3}
    write_deltalake(path, pa.Table.from_pylist([foreign], table.schema), mode="append")

    (problem,) = table.verify().problems
    assert problem.startswith('1 versions are empty or overlap the next, such as one of {"id": 1}')
    assert table.repair().duplicate_rows == 0


def test_a_sequence_without_values_takes_any_type(path):
    table = Table.create(path, **HISTORY, schema=pa.schema({"id": pa.int64(), "at": pa.int64()}))

    table.alter(types={"at": "string"})

    assert table.schema.field("at").type == pa.string()


def is_removal_noticed(result):
    return any("is removed" in notice and "source.lsn" in notice for notice in result.notices)


@pytest.mark.parametrize(
    "remove",
    [
        lambda table: table.delete([record(2)]),
        lambda table: table.delete(pa.table({"id": [1, 3, 4], "at": [2] * 3}).to_reader(1)),
        lambda table: table.sync([record(2, "x", id=2)]),
        lambda table: table.truncate(sequence=2),
    ],
    ids=["delete", "stream", "sync", "truncate"],
)
def test_a_delete_at_a_versions_start_removes_it_with_a_notice(path, monkeypatch, remove):
    monkeypatch.setattr(streams, "CHUNK_ROWS", 1)
    table = Table.create(path, **HISTORY)
    table.upsert([record(1, "a"), record(2, "b")])

    assert is_removal_noticed(remove(table))
    assert spans(path)[0] == (1, 2, "a")
    assert "b" not in table.to_arrow()["v"].to_pylist()


@pytest.mark.parametrize(
    ("lines", "is_removed"),
    [
        (["1,a,", "1,a,yes"], True),
        (["1,a,", "2,b,", "2,b,yes"], True),
        (["1,a,", "2,a,yes", "3,a,", "3,a,yes"], True),
        (["1,a,", "2,a,", "2,a,yes"], False),
        (["1,a,", "2,a,yes", "2,a,yes"], False),
        (["1,a,yes", "1,a,"], False),
    ],
)
@pytest.mark.parametrize("is_one_batch", [True, False])
def test_only_a_version_that_is_lost_has_the_notice(path, landing, lines, is_removed, is_one_batch):
    table = Table.create(path, **HISTORY, options={"delete_when": "gone=yes"})
    batches = [lines] if is_one_batch else [[line] for line in lines]
    files = ("id,at,v,gone\n" + "".join(f"1,{line}\n" for line in batch) for batch in batches)

    results = [table.load(drop(landing, "a.csv", content)) for content in files]

    assert any(map(is_removal_noticed, results)) == is_removed


@pytest.mark.parametrize(
    ("values", "declared", "kind", "is_allowed"),
    [
        ([9, 10], None, "string", False),
        (["9", "10"], None, "string", False),
        (["9", "10"], "string", "long", False),
        ([9, 10], None, "double", True),
        (["9", "10"], None, "long", True),
        (["9", "10"], "string", "string", True),
        ([dt.date(2026, 1, 9), dt.date(2026, 1, 10)], None, "timestamp", True),
    ],
)
def test_a_sequence_takes_only_a_type_that_keeps_its_order(
    path, values, declared, kind, is_allowed
):
    table = Table.create(path, **HISTORY)
    if declared:
        table.alter(types={"at": declared})
    table.upsert([record(at, str(at)) for at in values])

    if is_allowed:
        table.alter(types={"at": kind})
    else:
        with pytest.raises(InvalidUsage, match="could put the versions in another order"):
            table.alter(types={"at": kind})

    assert table.verify().problems == ()
