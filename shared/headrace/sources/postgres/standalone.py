"""A mirror without a service: the reader's own thread commits each chunk."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any

from headrace.errors import HeadraceError, ServiceError
from headrace.sources.postgres.chunks import POLICY, SOURCE, ChunkSource, Span
from headrace.sources.postgres.destination.records import MIRROR_PATH, MirrorRecord, read_record
from headrace.sources.postgres.reader import Reader
from headrace.sources.postgres.server.slot import mark_log
from headrace.sources.postgres.session import opened
from headrace.sources.postgres.settings import Mirror, TableName
from headrace.sources.postgres.status import MirrorStatus
from headrace.storage.storage import Storage
from headrace.table.core.result import COUNTS, RARE_COUNTS, WriteResult
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import default_cache_dir
from headrace.table.maintenance.upkeep import Upkeep
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.ingest import ingest

logger = logging.getLogger(__name__)


class WritingQueue:
    """A queue that commits each chunk as it is added."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._chunks: dict[Span, bytes] = {}

    @cached_property
    def _writer(self) -> StandaloneWriter:
        return StandaloneWriter(TableView.open(Storage(self._location)))

    def add(self, span: Span, content: bytes) -> None:
        self._chunks = {span: content}
        ingest(ChunkSource(self, self._writer.view), self._writer, None, POLICY)

    def spans(self) -> Collection[Span]:
        return list(self._chunks)

    def get(self, span: Span) -> bytes | None:
        return self._chunks.get(span)

    def remove(self, spans: Collection[Span]) -> None:
        self._chunks = {span: chunk for span, chunk in self._chunks.items() if span not in spans}


class CatchUp:
    """One run of a mirror up to the present: where it must come to, and what it has added."""

    def __init__(self, mirror: Mirror) -> None:
        """Raise if the source is not ready. Nothing is changed."""
        self._mirror = mirror
        with opened(mirror) as session:
            self.warnings = session.check()
            self._lsn = mark_log(session.connection)
            names = session.read_catalog().tables
        self._before = {view.definition.id: _totals(view) for _, view in self._views(names)}

    def is_done(self, status: MirrorStatus, but_for: Collection[str] = ()) -> bool:
        """Say whether every table has caught up, other than those that keep failing."""
        if status.trouble and status.trouble.is_lasting:
            raise ServiceError(status.trouble.message)
        return status.settled >= self._lsn and all(
            table.settled >= self._lsn
            or (table.trouble and table.trouble.is_lasting)
            or str(table.name) in but_for
            for table in status.tables
        )

    def finish(self, *, maintains: bool = True) -> dict[str, WriteResult]:
        """Do the maintenance that is due, and return each table's counts."""
        record, results = read_record(Storage(self._mirror.lake), MIRROR_PATH, MirrorRecord), {}
        for name, view in self._views(name for name, at in (record.tables if record else ()) if at):
            added = _totals(view) - self._before.get(view.definition.id, Counter())
            counts: dict[str, Any] = {each: added[each] for each in (*COUNTS, *RARE_COUNTS)}
            if maintains:
                Upkeep(view).run_after_write(math.inf)
            results[str(name)] = WriteResult(version=view.version, **counts)
        return results

    def _views(self, names: Iterable[TableName]) -> Iterable[tuple[TableName, TableView]]:
        for name in names:
            with suppress(HeadraceError):  # The reader reports a table that cannot be opened.
                view = TableView.open(Storage(self._mirror.location_of(name)))
                view.at_latest(partial(getattr, view, "state"))
                yield name, view


def failures_of(status: MirrorStatus) -> list[str]:
    troubles = ((table.name, table.trouble) for table in status.tables)
    return [f"{name}: {each.message}" for name, each in troubles if each and each.is_lasting]


def local_reader(mirror: Mirror) -> Reader:
    cache_dir = default_cache_dir() / "copies"
    return Reader(
        mirror, lambda name: WritingQueue(mirror.location_of(name)), cache_dir, logger.info
    )


def catch_up(mirror: Mirror) -> dict[str, WriteResult]:
    run = CatchUp(mirror)
    with closing(local_reader(mirror)) as reader:
        while not run.is_done(reader.status):
            reader.step()
    for warning in run.warnings:
        logger.warning(warning)
    for name, reason in reader.status.left_out.items():
        logger.warning("%s is left out. %s", name, reason)
    if failures := failures_of(reader.status):
        raise ServiceError(" ".join(["The other tables are up to date.", *failures]))
    return run.finish()


def _totals(view: TableView) -> Counter[str]:
    return Counter(view.state.totals.get(SOURCE, {}))
