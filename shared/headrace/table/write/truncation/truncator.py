"""Committing a truncate: once, with its source's position, and for the write's stripes alone."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from headrace.delta.actions import Action, DataFile
from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch, Truncation
from headrace.inputs.fit.conform import conform
from headrace.parallel import map_in_threads
from headrace.table.buckets.fill_counts import FillCounts
from headrace.table.core.fence import Resharded
from headrace.table.core.journal import IDEMPOTENCY, REPLAY_STATUSES
from headrace.table.core.layout import FOREIGN
from headrace.table.core.result import WriteResult, combined
from headrace.table.core.state import Floor
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
from headrace.table.journals import idempotency
from headrace.table.journals.idempotency import RecordedWrite, write_records
from headrace.table.write.bookkeeping import Bookkeeper
from headrace.table.write.preparing import Prepared
from headrace.table.write.report import Report
from headrace.table.write.staged_files import StagedFiles
from headrace.table.write.truncation.floors import floor_of
from headrace.table.write.truncation.forgetting import truncated_rejects, with_floors
from headrace.table.write.truncation.history import ending_deletes
from headrace.table.write.truncation.reach import Reach
from headrace.table.write.write import Write

_NEEDS_SEQUENCE = (
    "A table with scd2 ends its rows at a sequence, and this truncate has none; give one, as in "
    "table.truncate(sequence=...)."
)


class _Repeated(Exception):
    """The write's idempotency key has been used for all stripes."""

    def __init__(self, earlier: Sequence[RecordedWrite]) -> None:
        self.result = idempotency.first_result(earlier)


@dataclass(frozen=True)
class _Report(Report):
    """A truncate's report. It counts rows for which there are no records."""

    deleted: int = 0

    @property
    def result(self) -> WriteResult:
        plain = Report(self.changes, self.effects, self.version, self.all_rejects, self.notices)
        return replace(plain.result, deleted=self.deleted)

    @property
    def by_batch(self) -> list[WriteResult]:
        return [self.result]


@dataclass(frozen=True)
class _Judged:
    """What a truncate is to do at one version."""

    stripes: frozenset[int]
    earlier: Sequence[RecordedWrite]  # Under its idempotency key.
    floor: Floor = ()
    refusal: str | None = None  # For an event, which then becomes a reject.


@dataclass(kw_only=True)
class Truncator:
    """The write of one truncate, with the parts of a `Writer` that it needs."""

    write: Write
    event: Truncation
    view: TableView
    bookkeeper: Bookkeeper
    fill_counts: FillCounts
    recorded: Callable[[str], Sequence[RecordedWrite]]
    write_records: Callable[[Write], WriteResult]
    _ended: int = field(default=0, init=False)  # The rows of a history that it has ended so far.
    _notices: dict[str, None] = field(default_factory=dict, init=False)  # From ending them.

    def run(self) -> WriteResult:
        try:
            while self.view.definition.merging.scd2:
                with suppress(Resharded):
                    self._end_current_rows()
                    break
                self.view.at_latest(partial(self.write.check_sharding, self.view))
            return transact(self.view, self._attempt)
        except _Repeated as repeat:
            return repeat.result

    def _end_current_rows(self) -> None:
        """These commits move no position. After a crash, it ends the rows that are left."""
        if (judged := self.view.at_latest(self._judge)).refusal:
            return
        still, sharding = self.view.reopen(), self.view.definition.sharding
        step = Write(
            batches=[],
            stripes=judged.stripes,
            sharding=sharding,
            precondition=self._judge,
            provenance=self.write.provenance,
        )

        def end_all() -> None:
            step.check_sharding(still)
            reach = Reach.of(still, judged.floor, judged.stripes)
            for batch in ending_deletes(reach, self.write.batches[0]):
                result = self.write_records(replace(step, batches=[batch]))
                self._ended += result.deleted
                self._notices |= dict.fromkeys(result.notices)

        still.at_latest(end_all)

    def _judge(self) -> _Judged:
        """Raise if the truncate is not the table's next, or is refused and is no event."""
        view, write = self.view, self.write
        write.claimed(view)
        view.check_writable()
        stripes = write.stripes or frozenset(range(view.definition.stripes))
        earlier = self.recorded(key) if (key := write.idempotency_key) else []
        if earlier:
            idempotency.check_content(earlier, write.fingerprint(self.view.roles))
            if not (stripes := idempotency.not_done(stripes, earlier)):
                raise _Repeated(earlier)
        try:
            self._check_admitted()
            return _Judged(stripes, earlier, self._floor())
        except InvalidInput as error:
            if self.event.record is None:
                raise
            return _Judged(stripes, earlier, refusal=str(error))

    def _check_admitted(self) -> None:
        """What the table has learned changes as groups run ahead, so the first one's word binds."""
        verdicts = self.recorded(name) if (name := self._verdict_name()) else []
        refusal = self.event.refusal(self.view.definition.learned)
        if verdicts:
            refusal = verdicts[0].error[1] if verdicts[0].error else None
        if refusal:
            raise InvalidInput(refusal)

    def _verdict_name(self) -> str | None:
        progress, record = self.write.progress, self.event.record
        if not (progress and record):
            return None
        end = max(map(progress.source.rank, progress.end.values()))
        return f"\0truncate {progress.name} {list(end)} {record.origin} {record.line}"

    def _floor(self) -> Floor:
        definition = self.view.definition
        if self.event.sequence is not None:
            return floor_of(self.view, self.event.sequence, self.write.batches[0].notation)
        if definition.merging.scd2 and definition.sequence:
            raise InvalidInput(_NEEDS_SEQUENCE)
        return ()

    def _attempt(self, transaction: Transaction) -> WriteResult:
        view, write, judged = self.view, self.write, self._judge()
        state = write.claimed(view)
        reach = Reach.of(view, judged.floor, frozenset() if judged.refusal else judged.stripes)
        actions, files, deleted = self._take_rows(reach, transaction)
        prepared = self._prepared(judged)
        additions = self.bookkeeper.additions(write, prepared, None)
        if reach.stripes:
            state = with_floors(state, reach, transaction.uploads)
            if len(statuses := truncated_rejects(reach, self.bookkeeper.statuses)):
                additions[REPLAY_STATUSES] = statuses
        deleted += self._ended
        notices = tuple(self._notices)
        if not (actions or additions or write.progress or write.idempotency_key) and (
            state == view.state
        ):
            return WriteResult(version=view.version, deleted=deleted, notices=notices)
        version = view.snapshot.version + 1 if view.snapshot.schema else None
        report = _Report(
            prepared.changes, np.zeros(0, np.int8), version, prepared.all_rejects, notices, deleted
        )
        if (name := self._verdict_name()) and len(judged.stripes) < view.definition.stripes:
            error = ("InvalidInput", judged.refusal) if judged.refusal else None
            verdict = RecordedWrite(
                shards=judged.stripes, result=WriteResult(version=version), error=error
            )
            records = {IDEMPOTENCY: write_records(view, {name: verdict})}
            state = self.bookkeeper.with_records(state, records, transaction.uploads)
        state = self.bookkeeper.next_state(
            state, write, prepared, additions, report, transaction.uploads
        )
        emptied = {view.layout.ranges_of(file).shard_partition for file in files}
        details = write.provenance.details(replace(report.result, deleted=deleted - self._ended))
        transaction.commit(
            "TRUNCATE" if reach.stripes else "MERGE", actions, state=state, details=details
        )
        self.fill_counts.recount([each for each in emptied if each.shard != FOREIGN])
        results = [report.result, *(done.result for done in judged.earlier)]
        return combined(results) if judged.earlier else report.result

    def _take_rows(
        self, reach: Reach, transaction: Transaction
    ) -> tuple[list[Action], list[DataFile], int]:
        """Return the actions that take the rows out, the files that they were in, and the count."""
        view = self.view
        if view.definition.merging.scd2:
            return [], [], 0
        whole: list[DataFile] = []
        others: list[DataFile] = []
        for file in reach.files():
            (whole if reach.takes_whole(file) else others).append(file)
        found = zip(others, map_in_threads(reach.rows_of, others), strict=True)
        replaced = [(file, rows) for file, rows in found if rows]
        actions = StagedFiles(transaction).stage([], replaced).actions
        actions += map(partial(DataFile.remove, now_ms=view.now_ms()), whole)
        deleted = sum(file.live_rows for file in whole) + sum(len(rows) for _, rows in replaced)
        return actions, [*whole, *(file for file, _ in replaced)], deleted

    def _prepared(self, judged: _Judged) -> Prepared:
        """A truncate has no records. As for any reject without a key, stripe 0 keeps its own."""
        view, record = self.view, self.event.record
        rejects = [replace(record, reason=judged.refusal)] if record and judged.refusal else []
        kept = Batch(rows=pa.table({}), unparsed=rejects if 0 in judged.stripes else ())
        changes = conform([kept], view.snapshot.schema, view.roles)
        return Prepared(
            view.snapshot.schema, view.definition, judged.stripes, changes, None, rejects
        )
