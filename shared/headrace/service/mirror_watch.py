"""Following the mirrors' readers, whose tables come and go: what to serve, and what to say."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial

from redis import Redis, RedisError

from headrace.cluster.core.sources import (
    ReaderReport,
    announce_sources,
    read_report,
    withdraw_source,
)
from headrace.cluster.registrar import Declared
from headrace.errors import HeadraceError
from headrace.service.reporter import Reporter, Troubles
from headrace.sources.postgres.destination.records import MIRROR_PATH, MirrorRecord, read_record
from headrace.sources.postgres.settings import Mirror, TableName
from headrace.sources.postgres.status import MirrorStatus
from headrace.storage.storage import Storage
from headrace.table.core.view import TableView


class MirrorWatch:
    """The tables of some mirrors. They stay served while a reader is down, or Redis is wiped."""

    def __init__(self, mirrors: Collection[Mirror], reporter: Reporter) -> None:
        self._reporter = reporter
        self._watched = {mirror.name: _Watched(mirror, reporter) for mirror in mirrors}

    @property
    def declared(self) -> list[Declared]:
        return [table for each in self._watched.values() for table in each.tables.values()]

    def status_of(self, source: str) -> MirrorStatus:
        return self._watched[source].status

    def follow(self, redis: Redis, mirrors: Collection[Mirror]) -> bool:
        """Return whether the tables to serve have changed."""
        before, earlier = self.declared, self._watched
        self._watched = {
            m.name: known
            if (known := earlier.get(m.name)) and known.mirror.lake == m.lake
            else _Watched(m, self._reporter)
            for m in mirrors
        }
        with suppress(RedisError):  # The service reports that.
            announce_sources(redis, self._watched)
            for name in earlier.keys() - self._watched.keys():
                withdraw_source(redis, name)
            for name, watched in self._watched.items():
                if report := read_report(redis, name):
                    watched.take(report)
        return self.declared != before


class _Watched:
    """One mirror, as its lake and then its reader describe it."""

    def __init__(self, mirror: Mirror, reporter: Reporter) -> None:
        self.mirror, self._reporter = mirror, reporter
        self.tables: dict[TableName, Declared] = {}
        self.status = MirrorStatus()
        self._ids: dict[TableName, str] = {}  # Of the tables as they were opened.
        self._first: ReaderReport | None = None
        self._heard = "", -1  # The reader, and the number of its last note that was passed on.
        self._troubles = Troubles(reporter)
        with suppress(HeadraceError):  # The reader meets it too, and reports it.
            record = read_record(Storage(mirror.lake), MIRROR_PATH, MirrorRecord)
            listed = [name for name, at in record.tables if at] if record else []
            self.tables = {name: self._declared(name) for name in listed if mirror.selects(name)}

    def take(self, report: ReaderReport) -> None:
        # A report that does not change may be from a reader of long ago.
        if (first := self._first or report) == report:
            self._first = first
            return
        self.status = status = report.status
        if status.slot is not None:
            ids = {table.name: table.table_id for table in status.tables}
            kept = (
                n for n in self.tables if n in ids and ids[n] in (None, self._ids.get(n, ids[n]))
            )
            self.tables = {name: self.tables[name] for name in kept}
            for name in (n for n, table_id in ids.items() if table_id and n not in self.tables):
                self.tables[name] = self._declared(name)
        heard = self._heard[1] if self._heard[0] == report.holder else -1
        for number, message in report.notes:
            if number > heard:
                self._reporter.note(message)
                self._heard = report.holder, number
        troubles = [f"{t.name}: {t.trouble.message}" for t in status.tables if t.trouble]
        self._troubles.update([*troubles, status.trouble.message] if status.trouble else troubles)
        behind = [table for table in status.tables if table.state != "following"]
        self._reporter.copying([] if status.trouble else behind)

    def _declared(self, name: TableName) -> Declared:
        self._ids.pop(name, None)
        return Declared(self.mirror.served_name(name), partial(self._open, name), [], "auto")

    def _open(self, name: TableName) -> TableView:
        view = TableView.open(Storage(self.mirror.location_of(name)))
        self._ids[name] = view.definition.id
        return view
