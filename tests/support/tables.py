from headrace import Table
from headrace.storage.storage import Storage
from headrace.table.core.definition import Definition
from headrace.table.core.view import TableView


def open_view(path, clock=None):
    storage = Storage(path)
    store = TableView(storage, Definition.read(storage), *([clock] if clock else []))
    store.catch_up()
    return store


def table_with_clock(path, clock, **definition):
    Table.create(path, **definition)
    return Table(open_view(path, clock))


def rows(keys, **fields):
    return [{"id": key, **fields} for key in keys]


def counts(result):
    names = ("inserted", "updated", "deleted", "stale", "absent", "rejected")
    return {name: getattr(result, name) for name in names if getattr(result, name)}


def before_next_commit(monkeypatch, interfere, times=1):
    """Run something else just before a commit file is created, as a racing process might."""
    create, left = Storage.create, [times]
    busy = []

    def racing_create(self, name, content):
        if left[0] and not busy and name.startswith(("_delta_log/", "_headrace/prelude/")):
            left[0] -= 1
            busy.append(True)
            try:
                interfere()
            finally:
                busy.pop()
        return create(self, name, content)

    monkeypatch.setattr(Storage, "create", racing_create)
