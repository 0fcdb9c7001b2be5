from headrace import Table
from headrace.delta.log.log import PRE_SCHEMA_LOG, Log
from headrace.storage.storage import BEFORE_CREATE, Storage
from headrace.table.core.definition import Definition
from headrace.table.core.view import TableView


def open_view(path, clock=None):
    storage = Storage(path)
    store = TableView(storage, Definition.read(storage), *([clock] if clock else []))
    store.catch_up()
    return store


def open_log(path):
    """Return the latest snapshot of a table that Headrace may not have adopted."""
    log = Log(Storage(path))
    log.catch_up()
    return log.snapshot


def table_with_clock(path, clock, **definition):
    Table.create(path, **definition)
    return Table(open_view(path, clock))


def rows(keys, **fields):
    return [{"id": key, **fields} for key in keys]


def counts(result):
    names = ("inserted", "updated", "deleted", "stale", "absent", "rejected")
    return {name: getattr(result, name) for name in names if getattr(result, name)}


def before_next_commit(monkeypatch, interfere, times=1):
    """Run something else just before a commit file is created, as a racing process might.

    Undoing `monkeypatch` calls off the times that are left.
    """
    race, busy = {}, []
    monkeypatch.setitem(race, "times", times)

    def interfere_with_a_commit(storage, path, content):
        is_commit = path.startswith(("_delta_log/", f"{PRE_SCHEMA_LOG}/"))
        if is_commit and race.get("times") and not busy:
            race["times"] -= 1
            busy.append(True)
            try:
                interfere()
            finally:
                busy.pop()

    BEFORE_CREATE.enable(interfere_with_a_commit)
