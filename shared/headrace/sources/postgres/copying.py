"""A copy of one table, in a thread of its own. A table that has rows is synced with its source."""

import secrets
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa

from headrace.errors import InvalidUsage, ServiceError
from headrace.failpoints import Failpoint
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.truncates import truncating_batch
from headrace.sources.exports import Differences
from headrace.sources.postgres.chunks import SOURCE, LogPosition, positions_of
from headrace.sources.postgres.decoding.batches import Converter
from headrace.sources.postgres.destination.columns import follow_columns
from headrace.sources.postgres.destination.records import SourceRecord
from headrace.sources.postgres.destination.renames import Rename
from headrace.sources.postgres.destination.table import LakeTable
from headrace.sources.postgres.relations import Relation
from headrace.sources.postgres.server.connection import Connection, connect, reporting_errors
from headrace.sources.postgres.server.snapshot import Snapshots, TableScan
from headrace.sources.postgres.session import Note, Session
from headrace.sources.postgres.settings import TableName, without_secrets
from headrace.table.buckets.fill_counts import FillCounts, LocalFillStore
from headrace.table.core.provenance import Provenance
from headrace.table.core.result import WriteResult, counts_of
from headrace.table.core.view import TableView
from headrace.table.sync.comparison import Comparison, ExportChunk
from headrace.table.sync.differences import Difference
from headrace.table.sync.verdict import Terms
from headrace.table.write.ingest import IngestPolicy, ingest
from headrace.table.write.write import Write
from headrace.table.write.writer import Writer

# Once a copy's rows are written, before the commit that says so. It passes the table's name.
BEFORE_COPY_ENDS = Failpoint("before a copy ends")

_LOSSES_MAX = 1000  # For a whole copy.
_POLICY = IngestPolicy(commit_bytes=64 << 20, refuses_pieces=False)


class Copy:
    """One attempt to make a table equal its source at some position of the log."""

    def __init__(self, session: Session, name: TableName, floor: int, note: Note) -> None:
        self._session, self._name, self._note = session, name, note
        self.lsn = floor  # The slot must keep the changes from here on. It rises to the snapshot's.
        self.rows = 0
        self.table_id: str | None = None  # Once there is a table.
        self.outcome: Future[LakeTable] = Future()
        self._scan: TableScan | None = None
        self._cancelled: str | None = None
        self._losses: list[Reject] = []

    @property
    def share_done(self) -> float:
        return self._scan.share_done if self._scan else 0.0

    def start(self, snapshots: Snapshots, asked_at: float, cache_dir: Path) -> None:
        def run() -> None:
            try:
                with reporting_errors(), closing(connect(self._session.mirror.url)) as holder:
                    moment = snapshots.join(holder, self.lsn, asked_at)
                    self.lsn = moment.lsn
                    at = LogPosition(moment.system, moment.timeline, secrets.randbits(48))
                    table = self._copy(holder, at, cache_dir)
            except Exception as error:
                self.outcome.set_exception(error)
            else:
                self.outcome.set_result(table)

        threading.Thread(target=run, name="headrace-copy", daemon=True).start()

    def cancel(self, reason: str) -> None:
        self._cancelled = reason

    def _copy(self, holder: Connection, at: LogPosition, cache_dir: Path) -> LakeTable:
        session, mirror = self._session, self._session.mirror
        catalog = session.catalog_under(holder, self._name)
        if not (found := catalog.tables.get(self._name)) or not found.relation.membership:
            raise ServiceError("It was dropped or unpublished as its copy began.")
        if obstacle := found.left_out or found.missing_right:
            raise InvalidUsage(obstacle)
        relation, condition = found.relation, catalog.publication.row_filter(holder, found.relation)
        self._scan = scan = TableScan(mirror.url, holder, relation, condition)
        if (stored := LakeTable.open(mirror, self._name)) and (
            rename := Rename.due(stored, relation)
        ):
            rename.run()
        table = LakeTable.checked(mirror, relation, session.record)
        table.take_declaration()
        if table.view.version is None:
            follow_columns(table.view, relation)
        self._check_is_wanted()
        table.move(lambda _: at)
        self.table_id = table.view.definition.id
        follow_columns(table.view, relation)
        table.store(
            SourceRecord(
                url=without_secrets(mirror.url),
                slot=session.slot,
                publication=session.publication,
                copy=at.copy,
                relation=relation,
                rules=table.rules,
            )
        )
        cache_dir.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_dir) as folder, closing(scan.pieces()) as pieces:
            writer = _CopyWriter(table.view, Path(folder), at, self)
            writer.write_all(self._batches(pieces, relation, table.view), Path(folder))
            if self._losses:
                writer.write(Write(batches=[Batch(rows=pa.table({}), unparsed=self._losses)]))
        for notice in writer.notices:
            self._note(f"{self._name}: {notice}")
        BEFORE_COPY_ENDS(self._name)
        table.move(lambda found: self.checked(found, at).at(self.lsn), writer.counts)
        return table

    def _batches(
        self, pieces: Iterable[pa.Table], relation: Relation, view: TableView
    ) -> Iterator[Batch]:
        converter = Converter.of(relation, view.roles, view.snapshot.schema)
        time_us = time.time_ns() // 1000 if view.definition.merging.scd2 else None
        for text in pieces:
            self._check_is_wanted()
            rows, losses = converter.convert(text)
            self._losses += [reject for _, reject in losses][: _LOSSES_MAX - len(self._losses)]
            self.rows += len(rows)
            yield Batch(rows=rows, origin=str(self._name), modified_us=time_us)

    def checked(self, positions: list[LogPosition], own: LogPosition) -> LogPosition:
        """Raise unless this copy may still write to a table that has these positions."""
        self._check_is_wanted()
        if positions != [own]:
            raise ServiceError("Another reader has begun to copy it.")
        return own

    def _check_is_wanted(self) -> None:
        if self._cancelled:
            raise ServiceError(self._cancelled)


class _CopyWriter:
    """A writer of all shards, which commits only while the table's position is its copy's."""

    def __init__(self, view: TableView, cache_dir: Path, at: LogPosition, copy: Copy) -> None:
        self.view = view
        self._writer = Writer(view, cache_dir, FillCounts(view, LocalFillStore(), lambda _: None))
        self._check = lambda: copy.checked(positions_of(view), at)
        self.counts: Counter[str] = Counter()
        self.notices: dict[str, None] = {}

    def write(self, write: Write) -> WriteResult:
        result = self._writer.write(replace(write, precondition=self._check))
        self.counts.update(counts_of(result))
        self.notices |= dict.fromkeys(result.notices)
        return result

    def write_all(self, batches: Iterator[Batch], cache_dir: Path) -> None:
        if not self.view.snapshot.files:
            self._ingest(Difference(records=0, read=partial(replace, batch)) for batch in batches)
        elif (first := next(batches, None)) is None:
            self.write(Write(batches=[truncating_batch()]))
        else:
            chunks = map(ExportChunk, chain([first], batches))
            terms = Terms(subject="The copy", is_forced=True, takes_any_rejects=True)
            with Comparison(self.view, cache_dir, chunks, terms) as comparison:
                for _ in comparison.steps:
                    pass
                self._ingest(comparison.differences)
                self.counts["unchanged"] += sum(each.unchanged for each in comparison.differences)

    def _ingest(self, differences: Iterable[Difference]) -> None:
        ingest(Differences(differences, Provenance(SOURCE, ("copy",))), self, None, _POLICY)
