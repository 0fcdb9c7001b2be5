"""`Table.sync`: the rows are the whole table, and only the differences are written."""

import datetime as dt
import os
import random
import threading
from decimal import Decimal
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest

from headrace import BadRows, InvalidInput, InvalidUsage, Table
from headrace.delta.data.parquet import dictionary_columns
from headrace.inputs import streams
from headrace.sources import exports
from headrace.table.core.result import counts_of
from headrace.table.core.transaction import AFTER_COMMIT
from headrace.table.sync import digest_cache, stored_rows
from headrace.table.sync.comparison import COMPARED
from headrace.table.write.ingest import IngestPolicy
from support.readers import by_key, read_deltalake, values
from support.tables import open_view


def rows(keys, v="a", **others):
    return [{"id": key, "v": v, **others} for key in keys]


def counts(result):
    return {name: count for name, count in counts_of(result).items() if count}


@pytest.fixture
def small_steps(monkeypatch):
    """Chunks of 7 rows, a commit for each, and digests that are mapped from a file."""
    monkeypatch.setattr(exports, "CHUNK_ROWS", 7)
    monkeypatch.setattr(streams, "CHUNK_ROWS", 7)
    monkeypatch.setattr(IngestPolicy, "commit_bytes", 1)
    monkeypatch.setattr(stored_rows, "_SPAN_ROWS", 11)
    monkeypatch.setattr(stored_rows, "_IN_MEMORY_BYTES_MAX", 64)
    monkeypatch.setattr(digest_cache, "_ROWS_MIN", 2)


def test_only_the_differences_are_written(path):
    table = Table.create(path, key="id")
    assert counts(table.sync(rows(range(5)))) == {"inserted": 5}

    result = table.sync([*rows([0, 1, 2]), *rows([3, 5], "b")])

    assert counts(result) == {"inserted": 1, "updated": 1, "deleted": 1, "unchanged": 3}
    assert (values(path), result.version) == ({0: "a", 1: "a", 2: "a", 3: "b", 5: "b"}, 1)


def test_an_export_that_equals_the_table_commits_nothing(path):
    table = Table.create(path, key="id", partition_by="v", shards=3)
    table.upsert(rows(range(50)))

    result = table.sync(pl.DataFrame(rows(range(50))).reverse())

    assert (counts(result), table.version) == ({"unchanged": 50}, 0)


def test_an_equal_record_still_undoes_an_earlier_record_of_its_key(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1, 2]))

    result = table.sync([*rows([1], "b"), *rows([1, 2]), *rows([2], "b")])

    assert (counts(result), values(path)) == ({"updated": 3, "unchanged": 1}, {1: "a", 2: "b"})


STRUCT = pa.struct({"x": pa.int64(), "y": pa.float64()})


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        (pa.float64(), [0.0, -0.0, None, float("nan"), 1e-320]),
        (pa.string(), ["", None, "a", "a\0", "a" * 13, "a" * 12 + "b"]),
        (pa.binary(), [b"", None, b"\0"]),
        (pa.bool_(), [True, False, None]),
        (pa.int64(), [0, None, -1, 2**63 - 1]),
        (pa.decimal128(38, 2), [Decimal(0), None, Decimal(2**64) / 100, Decimal(2**65) / 100]),
        (pa.date32(), [dt.date(1970, 1, 1), None, dt.date(1, 1, 1)]),
        (pa.list_(pa.int64()), [[], None, [None], [0], [1, 2], [2, 1], [1, 2, None]]),
        (pa.list_(pa.list_(pa.string())), [[["a"], []], [[], ["a"]], [["a"]], [None], [[]]]),
        (STRUCT, [None, {}, {"x": 0}, {"y": 0.0}, {"y": -0.0}]),
        (pa.map_(pa.string(), pa.int64()), [[], None, [("a", 1)], [("a", None)], [("b", 1)]]),
    ],
    ids=str,
)
def test_values_that_look_alike_are_told_apart(path, kind, cells):
    pairs = [(old, new) for old in cells for new in cells]
    ids = pa.array(range(len(pairs)))
    old, new = (pa.table({"id": ids, "v": pa.array(s, kind)}) for s in zip(*pairs, strict=True))
    table = Table.create(path, key="id", schema=old.schema)
    table.upsert(old)

    result = table.sync(new)

    assert (result.unchanged, result.updated) == (len(cells), len(pairs) - len(cells))


def test_text_that_is_stored_in_a_dictionary_compares_as_text(path):
    table, cells = Table.create(path, key="id"), ["", None, "a", "b"] * 1250
    table.upsert(pa.table({"id": list(map(str, range(5000))), "v": cells}))
    (view := open_view(path)).catch_up()
    assert dictionary_columns(view.storage, *view.snapshot.files.values()) == {"v"}

    result = table.sync(
        pa.table({"id": list(map(str, range(5000))), "v": [None, "", "b", *cells[3:]]})
    )

    assert counts(result) == {"updated": 3, "unchanged": 4997}


def cached_digests():
    return list(Path(os.environ["HEADRACE_CACHE_DIR"]).rglob("*.digests"))


def test_a_later_sync_digests_only_the_files_that_are_new(path, monkeypatch):
    table, read = Table.create(path, key="id"), []
    table.upsert(rows(range(5000)))
    table.sync([*rows(range(1, 4999)), *rows([4999], "b")])
    digest = stored_rows.StoredRows._digest
    monkeypatch.setattr(
        stored_rows.StoredRows,
        "_digest",
        lambda self, span: read.append(len(span.rows)) or digest(self, span),
    )

    result = table.sync(rows(range(4999)))

    assert (counts(result), read) == ({"unchanged": 4998, "inserted": 1, "deleted": 1}, [1])


@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped"])
def test_damaged_digests_are_made_again(path, damage):
    table = Table.create(path, key="id", partition_by="v")
    table.upsert(export := [*rows(range(5000)), *rows(range(5000, 10_000), "b")])
    table.sync(export)
    files = cached_digests()
    first, second = (file.read_bytes() for file in files)
    damaged = {"cut": first[:-13], "flipped": first[:-9] + b"\0" + first[-8:], "swapped": second}
    files[0].write_bytes(damaged[damage])

    assert counts(table.sync(export)) == {"unchanged": 10_000}
    assert files[0].read_bytes() == first


def test_digests_of_other_columns_are_neither_used_nor_kept(path):
    table = Table.create(path, key="id")
    table.upsert(rows(range(5000)))
    table.sync(export := [*rows(range(4999), w=None), *rows([4999], w=1)])
    before = cached_digests()

    assert counts(table.sync(export)) == {"unchanged": 5000}
    assert len(cached_digests()) == len(before) == 1
    assert cached_digests() != before


def test_cells_that_swap_columns_are_a_change(path):
    table = Table.create(path, key="id")
    table.upsert([{"id": 1, "a": 1, "b": 2}, {"id": 2, "a": None, "b": 2}])

    result = table.sync([{"id": 1, "a": 2, "b": 1}, {"id": 2, "a": 2, "b": None}])

    assert counts(result) == {"updated": 2}


def test_a_new_or_wider_column_changes_only_the_rows_that_need_it(path):
    table = Table.create(path, key="id")
    table.upsert(pa.table({"id": pa.array([1, 2, 3, 4], pa.int32()), "v": [1, 2, 3, 4]}))

    result = table.sync(
        pa.table({"id": [1, 2, 3, 2**40], "v": [1, 2.5, 3, 4], "w": [None, None, "x", None]})
    )

    assert counts(result) == {"unchanged": 1, "updated": 2, "inserted": 1, "deleted": 1}
    assert values(path) == {1: 1, 2: 2.5, 3: 3, 2**40: 4}
    assert values(path, "w")[3] == "x"


def test_a_column_that_the_export_lacks_becomes_null(path):
    table = Table.create(path, key="id")
    table.upsert([*rows([1], w=5), *rows([2], w=None)])

    result = table.sync(rows([1, 2]))

    assert (counts(result), result.nulled_columns) == ({"updated": 1, "unchanged": 1}, ("w",))


@pytest.mark.parametrize("force", [False, True])
def test_an_empty_export_is_refused_unless_the_table_is_empty(path, force):
    table = Table.create(path, key="id")
    assert counts(table.sync([], force=force)) == {}
    table.upsert(rows([1]))

    with pytest.raises(InvalidInput, match="has no rows, so it would delete the table's 1 row"):
        table.sync([], force=force)

    assert values(path) == {1: "a"}


def test_deleting_over_half_of_over_100_rows_must_be_forced(path):
    table = Table.create(path, key="id")
    table.upsert(rows(range(102)))

    with pytest.raises(InvalidInput, match=r"delete 52 of the table's 102 rows.*force=True"):
        table.sync(rows(range(50), "b"))

    assert table.version == 0
    assert table.sync(rows(range(50), "b"), force=True).deleted == 52
    assert table.sync(rows([0], "b")).deleted == 49


def test_one_bad_row_stops_a_strict_sync_before_it_writes(path, small_steps):
    table = Table.create(path, key="id")
    table.upsert(rows(range(30)))

    with pytest.raises(BadRows, match="Row 21: null is not allowed"):
        table.sync(pa.Table.from_pylist(rows([*range(20), None], "b")))

    assert table.version == 0


def test_a_rejected_rows_key_is_not_deleted(path):
    table = Table.create(path, key="id", schema={"id": pa.int64(), "v": pa.int64()})
    table.upsert(rows(range(4), 1))

    result = table.sync([*rows([0, 1], 1), *rows([2], "x")], on_bad_rows="reject")

    assert counts(result) == {"unchanged": 2, "rejected": 1, "deleted": 1}
    assert (values(path), result.rejects[0].line) == ({0: 1, 1: 1, 2: 1}, 3)


def test_a_mostly_rejected_export_is_refused_even_if_forced(path):
    table = Table.create(path, key="id")
    table.upsert(rows(range(4)))

    with pytest.raises(InvalidInput, match="2 of its 3 records are bad"):
        table.sync(rows([0, None, None]), on_bad_rows="reject", force=True)

    assert table.version == 0


def test_an_earlier_nights_reject_is_not_replayed_over_an_unchanged_row(path):
    table = Table.create(path, key="id", schema={"id": pa.int64(), "v": pa.int64()})
    table.upsert(rows([1, 2], 1))
    table.sync([*rows([1], 1), *rows([2], "x")], on_bad_rows="reject")
    table.sync(rows([1, 2], 1))

    table.alter(types={"v": "string"})
    table.replay_rejects()

    assert values(path) == {1: "1", 2: "1"}
    assert table.sync(rows([1, 2], "1")).unchanged == 2


@pytest.mark.parametrize("spell", [int, "v{}".format, lambda n: dt.date(2026, 1, n)])
def test_a_row_that_is_newer_than_the_export_is_not_deleted(path, spell):
    table = Table.create(path, key="id", sequence="n")
    table.upsert([{"id": n, "n": spell(n)} for n in (2, 8, 9, 10, 11)])

    result = table.sync([{"id": 2, "n": spell(2)}, {"id": 1, "n": spell(10)}])

    assert (result.deleted, set(values(path, "n"))) == (3, {1, 2, 11})
    assert "their sequence is higher than any in the export" in result.notices[0]
    assert table.upsert([{"id": 8, "n": spell(9)}]).stale == 1


def test_the_highest_of_a_sequence_of_two_columns_is_one_records(path):
    table = Table.create(path, key="id", sequence=["a", "b"])
    table.upsert([{"id": 1, "a": 2, "b": 1}, {"id": 2, "a": 2, "b": 2}, {"id": 3, "a": 1, "b": 99}])

    table.sync([{"id": 4, "a": 1, "b": 9}, {"id": 5, "a": 2, "b": 1}])

    assert set(values(path, "a")) == {2, 4, 5}


def test_a_table_with_an_aggregate_cannot_be_synced(path):
    table = Table.create(path, key="id", aggregate={"v": "max"})

    with pytest.raises(InvalidUsage, match="aggregates 'v'"):
        table.sync(rows([1], 1))


def test_a_long_stream_is_read_in_its_callers_thread(path, small_steps):
    table, threads = Table.create(path, key="id"), set()
    table.upsert(rows(range(60)))
    export = pa.Table.from_pylist([*rows(range(50)), *rows([None, 50], "b")])

    def batches():
        for batch in export.to_batches(5):
            threads.add(threading.current_thread())
            yield batch

    stream = pa.RecordBatchReader.from_batches(export.schema, batches())
    result = table.sync(stream, on_bad_rows="reject")

    assert counts(result) == {"unchanged": 50, "updated": 1, "rejected": 1, "deleted": 9}
    assert (result.rejects[0].line, threads) == (51, {threading.current_thread()})


def test_a_compaction_and_a_write_during_the_comparison_do_no_harm(path, small_steps):
    table = Table.create(path, key="id")
    for start in range(0, 40, 10):
        table.upsert(rows(range(start, start + 10)))

    def interfere(records):
        if records == 7:
            table.upsert(rows([99]))
            table.compact(full=True)

    with COMPARED.enabled(interfere):
        table.sync(pa.Table.from_pylist([*rows(range(30)), *rows([30], "b")]))

    assert values(path) == dict.fromkeys([*range(30), 99], "a") | {30: "b"}
    assert not table.verify().problems


class Crash(Exception):
    pass


@pytest.mark.parametrize("commits", [1, 3, 6])
def test_a_repeat_finishes_a_sync_that_crashed(path, small_steps, commits):
    table = Table.create(path, key="id")
    table.upsert(rows(range(50)))
    export, left = pa.Table.from_pylist(rows(range(20, 55), "b")), iter(range(commits, 0, -1))

    def crash(operation):
        if operation == "MERGE" and next(left) == 1:
            raise Crash

    with AFTER_COMMIT.enabled(crash), pytest.raises(Crash):
        table.sync(export)
    result = table.sync(export)

    assert result.unchanged == min(35, 7 * commits)
    assert values(path) == dict.fromkeys(range(20, 55), "b")


@pytest.mark.parametrize("has_sequence", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_syncs_between_other_writes_match_a_dictionary(path, small_steps, seed, has_sequence):
    chance, model, sequences = random.Random(seed), {}, {}
    table = Table.create(
        path,
        key="id",
        sequence="n" if has_sequence else None,
        partition_by="p" if seed % 2 else None,
        shards=1 + seed % 3,
        deletion_vectors=seed != 2,
    )

    def record(key, night):
        n = max(0, night + chance.randint(-2, 1))
        return {"id": key, "n": n, "p": chance.choice("xy"), "v": chance.choice(["a", "b", None])}

    def apply(row):
        if not has_sequence or row["n"] >= sequences.get(row["id"], 0):
            model[row["id"]], sequences[row["id"]] = row, row["n"]

    for night in range(6):
        table.upsert(pushed := [record(chance.randrange(60), night) for _ in range(5)])
        for row in pushed:
            apply(row)
        export = [row for row in model.values() if chance.random() < 0.8]
        export += [record(chance.randrange(60), night) for _ in range(15)]
        chance.shuffle(export)
        highest = max(row["n"] for row in export)
        missing = model.keys() - {row["id"] for row in export}
        missing = [key for key in missing if not has_sequence or model[key]["n"] <= highest]

        result = table.sync(pa.Table.from_pylist(export, table.schema))

        for row in export:
            apply(row)
        for key in missing:
            del model[key]
            sequences[key] = highest
        assert by_key(read_deltalake(path)) == model
        assert sum(counts_of(result).values()) == len(export) + len(missing)
        assert result.deleted == len(missing)
