"""A table with scd2 keeps its history through a truncate."""

import pyarrow as pa
import pytest

import headrace
from headrace import Table
from headrace.inputs.batch import Batch
from headrace.inputs.truncates import truncating_batch
from headrace.table.core.fence import hand_over
from headrace.table.core.transaction import AFTER_COMMIT
from headrace.table.write.truncation import history
from support.readers import read_deltalake
from support.tables import before_next_commit, counts, open_view, rows
from support.truncating import run_group, truncate


def periods(path):
    found = read_deltalake(path).to_pylist()
    ordered = sorted(found, key=lambda row: (row["id"], row["__START_AT"]))
    return [(row["id"], row["__START_AT"], row["__END_AT"]) for row in ordered]


def test_a_truncate_ends_the_current_rows_at_its_sequence(path):
    table = Table.create(path, "id", sequence="at", scd2=True)
    table.upsert([*rows([1, 2, 3], at=1, v="a"), *rows([1], at=2, v="b"), *rows([3], at=9, v="c")])

    result = truncate(path, 5)
    late = table.upsert([*rows([4], at=4, v="late"), *rows([2], at=7, v="back")])

    assert counts(late) == {"stale": 1, "inserted": 1}
    assert periods(path) == [(1, 1, 2), (1, 2, 5), (2, 1, 5), (2, 7, None), (3, 1, 5), (3, 9, None)]
    assert (result.deleted, counts(truncate(path, 5))) == (3, {})
    assert not table.verify().problems


def test_a_history_with_a_sequence_refuses_a_truncate_without_one(path):
    Table.create(path, "id", sequence="at", scd2=True).upsert(rows([1], at=1, v="a"))

    with pytest.raises(headrace.InvalidInput, match=r"truncate\(sequence="):
        truncate(path)
    assert periods(path) == [(1, 1, None)]


def test_a_history_without_a_sequence_is_ended_once_under_a_key(path):
    table = Table.create(path, "id", scd2=True)
    table.upsert(rows([1, 2], v="a"))

    first = truncate(path, idempotency_key="night")
    table.upsert(rows([1], v="a"))

    assert (counts(first), truncate(path, idempotency_key="night")) == ({"deleted": 2}, first)
    assert [(key, end is None) for key, _, end in periods(path)] == [
        (1, False),
        (1, True),
        (2, False),
    ]


def test_groups_end_their_own_rows_in_steps_and_go_on_after_a_crash(path, monkeypatch):
    monkeypatch.setattr(history, "ROWS_MAX", 4)
    Table.create(path, "id", sequence="at", scd2=True, shards=2)
    first, last = (Batch(rows=pa.Table.from_pylist(rows(range(30), at=n, v=n))) for n in (1, 6))
    batches, commits = [first, truncating_batch(5), last], []

    def die_in_the_truncate(operation):
        commits.append(operation)
        if len(commits) == 3:
            raise KeyboardInterrupt

    with AFTER_COMMIT.enabled(die_in_the_truncate), pytest.raises(KeyboardInterrupt):
        run_group(path, batches, 0, [0])
    assert {end for *_, end in periods(path)} == {5, None}
    run_group(path, batches, 1, [1])
    run_group(path, batches, 0, [0])

    assert periods(path) == [row for key in range(30) for row in ((key, 1, 5), (key, 6, None))]


def test_a_group_that_has_lost_its_shard_ends_no_row(path, monkeypatch):
    Table.create(path, "id", sequence="at", scd2=True).upsert(rows([1], at=1, v="a"))
    before_next_commit(monkeypatch, lambda: hand_over(open_view(path), 0, 1, lambda: None))

    run_group(path, [truncating_batch(5)], 0, [0])

    assert periods(path) == [(1, 1, None)]


def test_a_truncates_deletes_are_not_shaped_again(path, monkeypatch):
    monkeypatch.setenv("HEADRACE_HASH_KEY", "a secret of sufficient length for the test")
    shaping = {"hash": ["id"], "derive": {"at": "n * 10"}, "where": "v > 0"}
    Table.create(path, "id", sequence="at", scd2=True, **shaping).upsert(rows(["a"], n=1, v=1))

    assert counts(truncate(path, 15)) == {"deleted": 1}
    assert [period for _, *period in periods(path)] == [[10, 15]]
