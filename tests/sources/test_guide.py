"""The new source of docs/development/extending.md, taken from that page."""

import ast
import re
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from types import ModuleType

import pytest

import headrace
from headrace import Table
from headrace.declaration import Declaration
from headrace.sources import loading
from headrace.table.core.transaction import AFTER_COMMIT
from support.readers import values
from support.tables import before_next_commit, counts

PAGE = Path(__file__).parents[2] / "docs" / "development" / "extending.md"
CODE, REGISTRATION = re.findall(r"^```py\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)[
    :2
]


@pytest.fixture
def append(tmp_path, monkeypatch):
    """Registers the source, and gives a function that adds rows and returns their location."""
    ((scheme, name),) = ast.literal_eval(f"{{{REGISTRATION}}}").items()
    module = ModuleType(name.partition(":")[0])
    exec(CODE, vars(module))
    module.PIECE_ROWS = 3
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(loading.SOURCES, scheme, name)

    def append(keys, v):
        with closing(sqlite3.connect(tmp_path / "shop.db")) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS orders (id, v)")
            database.executemany("INSERT INTO orders VALUES (?, ?)", [(key, v) for key in keys])
        return f"sqlite://{tmp_path}/shop.db/orders"

    return append


def test_the_source_is_under_100_lines():
    assert len(CODE.splitlines()) < 100


def test_each_load_takes_only_the_rows_that_are_new(path, append):
    table = Table.create(path, key="id", shards=2)

    assert counts(table.load(append(range(10), "old"))) == {"inserted": 10}
    assert counts(table.load(append([9, 10], "new"))) == {"inserted": 1, "updated": 1}
    assert counts(table.load(append([], ""))) == {}
    assert values(path) == dict.fromkeys(range(9), "old") | {9: "new", 10: "new"}


def test_marked_rows_are_deletes_and_a_reject_names_its_rowid(path, append):
    table = Table.create(path, key="id", options={"delete_when": "v=gone"})
    append([1, 2, 3, None], "here")

    (reject,) = table.load(append([1], "gone")).rejects

    assert (reject.origin, reject.line, values(path)) == ("orders", 4, {2: "here", 3: "here"})


def test_a_mistyped_key_creates_no_table(path, append):
    with pytest.raises(headrace.MissingColumn):
        loading.load(str(path), [append([1], "v")], Declaration(key=["idd"]))

    assert not path.exists()


def test_a_load_that_loses_to_another_writes_nothing_twice(path, append, monkeypatch):
    table, location = Table.create(path, key="id"), append(range(10), "loaded")

    def load_and_change():
        Table.open(path).load(location)
        Table.open(path).upsert([{"id": 0, "v": "later"}])

    before_next_commit(monkeypatch, load_and_change)

    assert counts(table.load(location)) == {}
    assert values(path)[0] == "later"


def test_a_load_whose_outcome_is_unknown_is_safe_to_repeat(path, append):
    table, location = Table.create(path, key="id"), append(range(10), "loaded")

    def lose_the_reply(operation):
        raise headrace.CommitUnknown("The reply was lost.")

    with AFTER_COMMIT.enabled(lose_the_reply), pytest.raises(headrace.CommitUnknown):
        table.load(location)

    assert (counts(table.load(location)), len(values(path))) == ({}, 10)
