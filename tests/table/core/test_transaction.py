import pyarrow as pa
import pytest

import headrace
from headrace import Table
from headrace.table.core.transaction import (
    AFTER_COMMIT,
    BEFORE_COMMIT,
    GIVING_WAY,
    UNCOMMITTED_SECONDS_MAX,
    transact,
)
from support.readers import values
from support.tables import open_view, rows


@pytest.fixture
def view(path, clock):
    Table.create(path, key="id").upsert(rows([0], v=0))
    return open_view(path, clock)


def data_files(path):
    return list(path.glob("*.parquet"))


def stage(transaction, key):
    return transaction.stage_rows(None, pa.table({"id": [key], "v": [key]}), {})


def test_only_the_files_of_the_attempt_that_wins_are_left(path, view):
    keys = iter([1, 2])

    def attempt(transaction):
        file = stage(transaction, key := next(keys))
        if key == 1:
            transact(view.reopen(), lambda rival: rival.commit("WRITE"))
        transaction.commit("WRITE", [file.add()])
        return key

    assert transact(view, attempt) == 2
    assert (values(path), len(data_files(path))) == ({0: 0, 2: 2}, 2)


def test_an_attempt_that_commits_nothing_leaves_nothing(path, view):
    transact(view, lambda transaction: stage(transaction, 1))

    assert (view.version, len(data_files(path))) == (0, 1)


@pytest.mark.parametrize(
    ("moment", "error", "files", "keys"),
    [
        (BEFORE_COMMIT, headrace.StorageError, 1, {0}),
        (BEFORE_COMMIT, headrace.CommitUnknown, 2, {0}),
        (AFTER_COMMIT, headrace.CommitUnknown, 2, {0, 1}),
        (AFTER_COMMIT, KeyboardInterrupt, 2, {0, 1}),
    ],
)
def test_a_failure_keeps_a_file_only_if_its_commit_may_have_landed(
    path, view, moment, error, files, keys
):
    def attempt(transaction):
        stage(transaction, 2)
        transaction.commit("WRITE", [stage(transaction, 1).add()])

    def fail(operation):
        raise error

    with moment.enabled(fail), pytest.raises(error):
        transact(view, attempt)

    assert (len(data_files(path)), values(path).keys()) == (files, keys)


@pytest.mark.parametrize(("late", "is_held"), [(-1, True), (1, False)])
def test_a_retry_may_use_a_file_only_until_its_age_limit(view, clock, late, is_held):
    staged = []

    def attempt(transaction):
        if not staged:
            staged.append(stage(transaction, 1))
            clock.now += UNCOMMITTED_SECONDS_MAX + late
            transact(view.reopen(), lambda rival: rival.commit("WRITE"))
            transaction.commit("WRITE", [staged[0].add()])
        return transaction.holds(staged[0].path), transaction.holds(stage(transaction, 2).path)

    assert transact(view, attempt) == (is_held, True)


def test_a_reservation_holds_the_other_writers_back_only_for_a_while(view, clock):
    transact(view.reopen(), lambda dying: dying.commit("RESERVE"))
    clock.now += 19.8
    waits = []

    with GIVING_WAY.enabled(lambda: waits.append(1)):
        transact(view, lambda transaction: transaction.commit("WRITE"))

    assert waits
    assert view.snapshot.commit_info["operation"] == "WRITE"
