"""A sync of a table that shapes its input, keeps its history or joins two feeds."""

import pytest

from headrace import InvalidInput, Table
from support.files import drop
from support.readers import read_deltalake, values


@pytest.fixture(autouse=True)
def hash_key(monkeypatch, private_environment):
    monkeypatch.setenv("HEADRACE_HASH_KEY", "a key that is long enough for the tests")


def sync(table, landing, text, modified=None):
    return table.load(drop(landing, "export.csv", text, modified), mode="sync")


def history(path):
    versions = sorted(read_deltalake(path).to_pylist(), key=lambda r: (r["id"], r["__START_AT"]))
    return [(r["id"], r["v"], r["__START_AT"], r["__END_AT"]) for r in versions]


def test_records_are_compared_as_they_are_shaped(path, landing):
    table = Table.create(
        path,
        key="id",
        rename={"No": "id"},
        derive={"v": "n * 2"},
        where="n < 100",
        hash="email",
        drop="ssn",
    )
    sync(table, landing, "No,n,email,ssn\n1,1,a@x,1\n2,2,b@x,2\n3,3,c@x,3\n4,4,d@x,4\n")
    hashed = values(path, "email")

    result = sync(table, landing, "No,n,email,ssn\n1,1,a@x,9\n2,5,b@x,2\n3,100,c@x,3\n")

    assert (result.unchanged, result.updated, result.filtered, result.deleted) == (1, 1, 1, 2)
    assert (values(path), values(path, "email")) == ({1: 2, 2: 10}, {1: hashed[1], 2: hashed[2]})


def test_a_hashed_key_is_deleted_as_it_is_stored_and_no_reject_shows_it(path, landing):
    table = Table.create(path, key="email", hash="email")
    sync(table, landing, "email,v\nann@x,1\nbob@x,2\ncat@x,3\ndan@x,4\n")

    rejecting = sync(table, landing, "email,v\nann@x,1\nbob@x,2\ncat@x,three\n")
    ragged = sync(table, landing, "email,v\nann@x,1\nbob@x,2,2\n")

    assert (rejecting.deleted, rejecting.rejected, ragged.deleted) == (1, 1, 0)
    assert sorted(values(path, key="email").values()) == [1, 2, 3]
    assert "@x" not in repr(table.rejects())


def test_a_row_on_which_an_expression_fails_keeps_its_key(path, landing):
    table = Table.create(path, key="id", derive={"v": "CAST(n AS INTEGER)"})
    table.alter(types={"n": "string"})
    sync(table, landing, "id,n\n1,1\n2,2\n3,3\n")

    result = sync(table, landing, "id,n\n1,1\n2,two\n")

    assert (result.rejects[0].line, values(path)) == (3, {1: 1, 2: 2})


def test_a_filter_that_would_empty_the_table_must_be_forced(path):
    table = Table.create(path, key="id", where="v = 'a'")
    table.sync([{"id": key, "v": "a"} for key in range(200)])

    with pytest.raises(InvalidInput, match="would delete 200 of"):
        table.sync([{"id": key, "v": "A"} for key in range(200)])


def test_each_nights_changes_become_versions_at_its_files_time(path, landing):
    table = Table.create(path, key="id", scd2=True)
    nights = ["1,a\n2,a\n3,a\n", "1,a\n2,b\n", "1,a\n2,a\n3,a\n", "1,a\n2,a\n3,a\n"]

    results = [sync(table, landing, f"id,v\n{text}", 1 + n) for n, text in enumerate(nights)]

    assert [(r.unchanged, r.deleted) for r in results] == [(0, 0), (1, 1), (1, 0), (3, 0)]
    assert [(*row[:2], *(t and t.timestamp() for t in row[2:])) for row in history(path)] == [
        (1, "a", 1, None),
        (2, "a", 1, 2),
        (2, "b", 2, 3),
        (2, "a", 3, None),
        (3, "a", 1, 2),
        (3, "a", 3, None),
    ]


def test_a_missing_keys_history_ends_at_the_exports_highest_sequence(path, landing):
    table = Table.create(path, key="id", sequence="n", scd2=True)
    sync(table, landing, "id,n,v\n1,1,a\n2,1,a\n")
    sync(table, landing, "id,n,v\n1,5,b\n")

    again = sync(table, landing, "id,n,v\n1,5,b\n")

    assert history(path) == [(1, "a", 1, 5), (1, "b", 5, None), (2, "a", 1, 5)]
    assert (again.unchanged, again.absent, again.version) == (1, 0, 1)


def test_one_feeds_export_leaves_the_other_feeds_columns_alone(path):
    table = Table.create(path, key="id", sequence_groups={"a_at": "a", "b_at": "b"})
    table.upsert([{"id": key, "a_at": 1, "a": "a", "b_at": 1, "b": "b"} for key in (1, 2)])

    table.sync([{"id": 1, "a_at": 2, "a": "new"}])

    assert (values(path, "a"), values(path, "b")) == ({1: "new"}, {1: "b"})
