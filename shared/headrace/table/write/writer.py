"""The write path: plan a batch against the latest version, commit it, and retry a lost race."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from headrace.failpoints import Failpoint
from headrace.inputs.batch import Batch, Truncation
from headrace.inputs.fit.fitting import Changes
from headrace.inputs.values.arrays import Objects
from headrace.table.buckets.fill_counts import FillCounts
from headrace.table.core.fence import PositionMoved, Preempted
from headrace.table.core.journal import IDEMPOTENCY
from headrace.table.core.keys.hashing import Grouped
from headrace.table.core.keys.sharding import Sharding
from headrace.table.core.result import WriteResult, combined
from headrace.table.core.state import TableState
from headrace.table.core.transaction import Transaction
from headrace.table.core.view import TableView
from headrace.table.journals import idempotency
from headrace.table.journals.idempotency import RecordedWrite, WriteJournal
from headrace.table.journals.replayable import ReplayStatus
from headrace.table.merge.effects import EFFECTS, REJECTED, STALE
from headrace.table.write.bookkeeping import Bookkeeper
from headrace.table.write.planning.lookup import Lookup
from headrace.table.write.planning.plan import WritePlan, plan_write
from headrace.table.write.planning.rebasing import Planned
from headrace.table.write.planning.refusing import plan_without_refused
from headrace.table.write.planning.row_inputs import row_inputs
from headrace.table.write.preparing import Prepared, Stripes, prepare
from headrace.table.write.report import Report
from headrace.table.write.retyping import widen_and_prepare
from headrace.table.write.staged_files import StagedFiles, Written
from headrace.table.write.streams.spooled_rows import SpooledRows
from headrace.table.write.streams.stream_writer import StreamWriter
from headrace.table.write.truncation.truncator import Truncator
from headrace.table.write.write import Write

# As a write begins. It passes the write.
WRITING = Failpoint("writing")
# As all of a write's keys are about to be looked up. It passes the changes.
PLANNING = Failpoint("planning")

logger = logging.getLogger(__name__)


class _Unprepared(Exception):
    """A write's records need wider columns first, and those take commits of their own."""

    def __init__(self, stripes: Stripes) -> None:
        self.stripes = stripes


@dataclass
class _NamedBatches:
    """A write's batches, whose names mean the columns that they did at its first attempt."""

    batches: Sequence[Batch]
    named_us: int | None = None

    def at(self, view: TableView) -> Sequence[Batch]:
        now = view.definition.shaping.named_us
        self.named_us = first = now if self.named_us is None else self.named_us
        if first == now:
            return self.batches
        return [replace(b, named_us=first) if b.named_us is None else b for b in self.batches]


@dataclass
class _Work:
    """What an attempt leaves for the next."""

    batches: _NamedBatches
    files: StagedFiles
    prepared: Prepared | None
    locks: ExitStack
    sharding: Sharding  # That which the files are named for.
    planned: Planned | None = None
    is_locked: bool = False


class Writer:
    """Writes batches to one table, and holds its key index. It is not safe to share."""

    def __init__(self, view: TableView, cache_dir: Path, fill_counts: FillCounts) -> None:
        self.view = view
        self._lookup = Lookup(view, cache_dir)
        self.index, self.fill_counts = self._lookup.index, fill_counts
        self._idempotency_keys = WriteJournal(view)
        self._bookkeeper = Bookkeeper(view)
        self._said: set[str] = set()

    def write(self, write: Write) -> WriteResult:
        """Commit a write, once. One that has progress raises `Preempted` if it is not next."""
        WRITING(write)
        if event := write.truncation:
            return self._truncate(write, event)
        stream = write.stream
        result = self._write_stream(write, stream) if stream else self._write_batches(write)
        for notice in result.notices:
            if notice not in self._said:
                self._said.add(notice)
                logger.warning(notice)
        return result

    def _truncate(self, write: Write, event: Truncation) -> WriteResult:
        return Truncator(
            write=write,
            event=event,
            view=self.view,
            bookkeeper=self._bookkeeper,
            fill_counts=self.fill_counts,
            recorded=lambda key: self.recorded_writes([key])[key],
            write_records=self._write_batches,
        ).run()

    def _write_stream(self, write: Write, stream: SpooledRows) -> WriteResult:
        view, key = self.view, write.idempotency_key

        def earlier_writes() -> list[RecordedWrite]:
            return self.recorded_writes([key])[key] if key else []

        if key:
            stream.fingerprint(view.roles)  # It takes a while, in which no race should be lost.
        writer = StreamWriter(
            stream=replace(stream, named_us=view.at_latest(lambda: view.roles.shaping.named_us)),
            idempotency_key=key,
            view=view,
            lookup=self._lookup,
            fill_counts=self.fill_counts,
            bookkeeper=self._bookkeeper,
            is_recorded=lambda: bool(earlier_writes()),
        )
        if result := writer.write():
            return result
        earlier = view.at_latest(earlier_writes)
        idempotency.check_content(earlier, write.fingerprint(view.roles))
        if not idempotency.not_done(range(view.definition.stripes), earlier):
            return idempotency.first_result(earlier)
        # Some groups have written a push of these rows, and a push is held in memory anyway.
        return self._write_batches(replace(write, batches=[stream.whole()], stream=None))

    def _write_batches(self, write: Write) -> WriteResult:
        prepared, result, batches = write.prepared, None, _NamedBatches(write.batches)
        while result is None:
            try:
                with Transaction(self.view) as transaction, ExitStack() as locks:
                    sharding = self.view.definition.sharding
                    work = _Work(batches, StagedFiles(transaction), prepared, locks, sharding)
                    result = transaction.run(partial(self._attempt, write, work))
            except _Unprepared as stopped:
                stripes = stopped.stripes
            if result is None:
                widen = partial(widen_and_prepare, self.view, batches.at(self.view), stripes)
                prepared = self.view.at_latest(partial(widen, may_pause=write.progress is not None))
        return result

    def recorded_writes(self, keys: Sequence[str]) -> dict[str, list[RecordedWrite]]:
        view = self.view
        segments = view.state.segments(IDEMPOTENCY)
        expired_ms = view.expired_ms(view.options.idempotency_retention)
        return self._idempotency_keys.find(segments, keys, expired_ms)

    def _attempt(self, write: Write, work: _Work, transaction: Transaction) -> WriteResult:
        view, stripes, progress = self.view, write.stripes, write.progress
        state = self._checked_state(write)
        view.check_writable()
        if work.sharding != view.definition.sharding:
            work.files, work.sharding = StagedFiles(transaction), view.definition.sharding
        batches, earlier = work.batches.at(view), []
        if (key := write.idempotency_key) and (earlier := self.recorded_writes([key])[key]):
            idempotency.check_content(earlier, write.fingerprint(view.roles))
            if not (stripes := idempotency.not_done(range(view.definition.stripes), earlier)):
                return idempotency.first_result(earlier)
        if not (work.prepared and work.prepared.is_for(view, stripes)):
            if write.is_handed_over:
                raise PositionMoved("The table has changed since another group fitted the records.")
            if not isinstance(found := prepare(view, batches, stripes), Prepared):
                raise _Unprepared(stripes)
            work.prepared = found

        # A retry has little to encode, and must be quick to win its race.
        merge_some = None if work.planned else self.index.merge_some
        planning = partial(self._plan, write, work)
        if write.is_handed_over:  # If a rule refuses some, the group reads the records for itself.
            prepared, plan = work.prepared, planning(work.prepared)
        else:
            prepared, plan = plan_without_refused(view, batches, work.prepared, planning)
        changes = prepared.changes
        if write.commit_lock and view.may_mask and not work.is_locked:
            # The slow work comes first, so that the other groups wait only for the rest.
            work.files.stage(plan.new_rows if plan else [], [], merge_some)
            work.locks.enter_context(write.commit_lock())
            work.is_locked, merge_some = True, None
            transaction.retry_if_overtaken()
        if plan is not None and changes.if_stale is not None:
            prepared, plan = _with_doubts_rejected(prepared, plan, changes.if_stale)
        additions = self._bookkeeper.additions(write, prepared, plan)
        changes_rows = plan is not None and bool(plan.new_rows or plan.replaced or plan.tombstones)
        if not (changes_rows or additions or progress or (plan and key)):
            return _report(prepared, plan, view.version).result

        # The columns that other groups' rows bring must be settled before any later record's.
        is_shared = stripes is not None and len(stripes) < view.definition.stripes
        schema = changes.rows.schema if changes_rows or is_shared else view.snapshot.schema
        report = _report(prepared, plan, view.snapshot.version + 1 if schema else None)
        written = Written([], [])
        if plan is not None:
            written = work.files.stage(plan.new_rows, plan.replaced, merge_some)
        state = self._bookkeeper.next_state(
            state, write, prepared, additions, report, transaction.uploads
        )
        definition = view.definition
        if schema and changes.learned != definition.learned:
            definition = replace(definition, learned=changes.learned)
        transaction.commit(
            "MERGE",
            written.actions,
            schema=schema,
            state=state,
            definition=definition,
            details=write.provenance.details(report.result)
            | row_inputs(write.provenance, prepared, plan, written.files),
        )
        if plan is not None and report.result.version == view.version:
            self._learn(plan, written)
        return combined([report.result, *(d.result for d in earlier)]) if earlier else report.result

    def _checked_state(self, write: Write) -> TableState:
        if write.precondition:
            write.precondition()
        state, replay = self.view.state, write.replay
        if replay and (self._bookkeeper.statuses.of(state, replay.numbers) != replay.status).any():
            raise Preempted("A rejected row has been overtaken or replayed meanwhile.")
        return write.claimed(self.view)

    def _plan(self, write: Write, work: _Work, prepared: Prepared) -> WritePlan | None:
        if prepared.grouped is None:
            return None
        if work.planned and (plan := work.planned.rebased(self.view, prepared, self.index.find)):
            return plan
        is_late = write.replay is not None and write.replay.status is not ReplayStatus.WAITING
        plan = self.plan(prepared.changes, prepared.grouped, is_late=is_late)
        work.planned = Planned.at(self.view, prepared, plan)
        return plan

    def plan(self, changes: Changes, grouped: Grouped, *, is_late: bool) -> WritePlan:
        PLANNING(changes)
        return plan_write(self._lookup, self.fill_counts, changes, grouped, is_late=is_late)

    def _learn(self, plan: WritePlan, written: Written) -> None:
        """Spare the next write from reading back what this one wrote."""
        for file, mask in written.masks:
            self.view.remember_mask(file, mask)
        self.index.add_written(written.files, plan.entries)
        self.fill_counts.add(plan.assignment.added, plan.assignment.nearly_full)


def _with_doubts_rejected(
    prepared: Prepared, plan: WritePlan, if_stale: Objects
) -> tuple[Prepared, WritePlan]:
    # A delete that finds no row may have come early, and its tombstone would stop nothing.
    is_idle = np.isin(plan.effects, [STALE, EFFECTS.index("absent")])
    rows = np.flatnonzero(is_idle & if_stale.astype(np.bool_))
    effects, rejects = plan.effects.copy(), if_stale[rows].tolist()
    effects[rows] = REJECTED
    changes = replace(prepared.changes, rejects=[*prepared.changes.rejects, *rejects])
    prepared = replace(prepared, changes=changes, all_rejects=[*prepared.all_rejects, *rejects])
    return prepared, replace(plan, effects=effects)


def _report(prepared: Prepared, plan: WritePlan | None, version: int | None) -> Report:
    effects = plan.effects if plan else np.zeros(0, np.int8)
    notices = plan.notices if plan else ()
    return Report(prepared.changes, effects, version, prepared.all_rejects, notices)
