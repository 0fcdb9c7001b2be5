import datetime as dt

import pytest

from headrace import InvalidUsage, Table
from headrace.table.core import transaction
from support.readers import by_key
from support.tables import counts, rows


@pytest.fixture
def table(path):
    table = Table.create(path, key="id", sequence="at", shards=2)
    day = dt.date(2026, 1, 1)
    table.upsert(
        [
            {"id": n, "at": n, "v": None if n == 5 else n, "on": day.replace(day=n), "s": {"x": n}}
            for n in range(1, 7)
        ]
    )
    return table


@pytest.mark.parametrize(
    ("condition", "left"),
    [
        ("v > 3", [1, 2, 3, 5]),
        ("V IS NULL OR s.x = 1", [2, 3, 4, 6]),
        ("\"on\" < '2026-01-03'", [3, 4, 5, 6]),
        ("TRUE", []),
        ("id = 99", [1, 2, 3, 4, 5, 6]),
    ],
)
def test_the_rows_that_meet_a_condition_go(table, condition, left):
    assert table.delete_where(condition, dry_run=True).deleted == 6 - len(left)
    assert table.version == 0

    assert table.delete_where(condition).deleted == 6 - len(left)

    assert sorted(by_key(table.to_arrow())) == left


def test_a_delete_has_its_rows_sequence_unless_it_is_given_one(table):
    table.delete_where("id = 2")
    for dry_run in (True, False):
        done = table.delete_where("id >= 3", sequence=4, dry_run=dry_run)
        assert counts(done) == {"deleted": 2, "stale": 2}

    assert counts(table.upsert([*rows([2], at=1), *rows([3], at=3)])) == {"stale": 2}
    assert counts(table.upsert(rows([2], at=3))) == {"inserted": 1}


def test_a_row_that_stops_meeting_the_condition_meanwhile_stays(path):
    table, raced = Table.create(path, key="id"), []
    table.upsert(rows([1, 2], v="test"))

    def race(operation):
        if not raced:
            raced.append(operation)
            Table.open(path).upsert(rows([1], v="real"))

    transaction.BEFORE_COMMIT.enable(race)

    assert table.delete_where("v = 'test'").deleted == 1
    assert table.to_arrow().to_pylist() == rows([1], v="real")


def test_a_history_needs_the_sequence_at_which_its_rows_end(path):
    table = Table.create(path, key="id", sequence="at", scd2=True)
    table.upsert([*rows([1, 2], at=1, v=1), *rows([1], at=2, v=2)])
    with pytest.raises(InvalidUsage, match="at=VALUE"):
        table.delete_where("v = 1")

    assert table.delete_where("v = 1", sequence=5).deleted == 1

    assert (table.get({"id": 1})["v"], table.get({"id": 2}), len(table.to_arrow())) == (2, None, 3)


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("vv = 1", "no column 'vv'"),
        ("s.y IS NULL", "no field 's.y'"),
        ("", "Give a SQL condition"),
        ("v >", "cannot be used"),
        ("v + 1", "fails"),
        ("id IN (SELECT 1)", "subquery"),
    ],
)
def test_a_wrong_condition_deletes_nothing(table, condition, words):
    with pytest.raises(InvalidUsage, match=words):
        table.delete_where(condition)

    assert table.version == 0
