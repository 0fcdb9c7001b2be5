"""The write path: plan a batch against the latest version, commit it, and retry a lost race."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from headrace.delta.protocol import check_writable
from headrace.errors import BadRows, HeadraceError
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.conform import conform
from headrace.inputs.fitting import Changes
from headrace.table import idempotency, journal, rejects, tombstones
from headrace.table.definition import stored_names
from headrace.table.draft import Draft, Written
from headrace.table.fill_counts import FillCounts
from headrace.table.index import KeyIndex
from headrace.table.keys import hash_keys
from headrace.table.merge import Grouped
from headrace.table.plan import Plan, plan_write
from headrace.table.result import NULLED, WriteResult, counts_of
from headrace.table.retyping import WouldLoseValues, retype
from headrace.table.state import Position, State
from headrace.table.store import JOURNALS, TableStore


class PositionMoved(HeadraceError):
    """Another writer has applied this part of the source. Read on from the stored position."""


@dataclass(frozen=True)
class SourceJournal:
    """What a source keeps about a write, in a journal of its own that only it expires."""

    name: str
    records_for: Callable[[WriteResult], pa.Table]
    expired: int


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The part of a source that a write covers. It commits with the rows, or not at all."""

    source: str
    start: Position
    end: Position
    counts: Mapping[str, int] = field(default_factory=dict)  # To add to the source's totals.
    journal: SourceJournal | None = None


@dataclass(frozen=True, kw_only=True)
class Write:
    batches: Sequence[Batch]
    rejects_bad_rows: bool = False
    idempotency_key: str | None = None
    progress: Progress | None = None

    @cached_property
    def fingerprint(self) -> str:
        return idempotency.fingerprint(self.batches)


@dataclass
class _Work:
    """What an attempt leaves for the next."""

    draft: Draft
    schema: pa.Schema | None = None
    prepared: tuple[Changes, Grouped | None] | None = None
    committed: Written | None = None
    is_in_doubt: bool = False


class Writer:
    """Not safe to share between threads."""

    def __init__(self, store: TableStore, cache_dir: Path, fill_counts: FillCounts) -> None:
        self.store = store
        self.index = KeyIndex(store, cache_dir)
        self.fill_counts = fill_counts
        self._tombstones = tombstones.Tombstones(store.storage)
        self._idempotency_keys = idempotency.IdempotencyKeys(store.storage)

    def write(self, write: Write) -> WriteResult:
        work = _Work(Draft(self.store))
        try:
            return self.store.until_committed(partial(self._attempt, write, work))
        finally:
            if not work.is_in_doubt:
                with suppress(HeadraceError):  # Vacuum finds what is left.
                    work.draft.discard(work.committed)

    def _attempt(self, write: Write, work: _Work) -> WriteResult | None:
        store = self.store
        check_writable(store.snapshot, store.storage.location)
        if first := self._first_result(write):
            return first
        self._check_position(write.progress)
        version = store.snapshot.version
        changes, grouped = self._prepare(write, work)
        if store.snapshot.version != version:  # A column was widened, so the checks above are old.
            return None
        plan = None if grouped is None else self._plan(changes, grouped)
        changes_rows = plan is not None and bool(plan.new_rows or plan.replaced or plan.tombstones)
        schema = changes.rows.schema if changes_rows else store.snapshot.schema
        result = WriteResult(
            version=store.version,
            rejected=sum(reject.line is not None for reject in changes.rejects),
            rejects=tuple(changes.rejects),
            nulled_columns=tuple(changes.nulled_columns) if plan and plan.new_rows else (),
            **(plan.counts if plan else {}),  # type: ignore[arg-type]
        )
        must_be_recorded = write.progress or changes.rejects or (plan and write.idempotency_key)
        if not (changes_rows or must_be_recorded):
            return result

        result = replace(result, version=store.snapshot.version + 1 if schema else None)
        written = work.draft.write(plan.new_rows, plan.replaced) if plan else Written([], [])
        state = self._next_state(write, plan, result)
        work.is_in_doubt = True
        won = store.commit("MERGE", written.actions, schema=schema, state=state)
        work.committed = written if won else None
        work.is_in_doubt = False
        if not won:
            return None
        if plan is not None and result.version == store.version:
            self._learn(plan, written)
        return result

    def _first_result(self, write: Write) -> WriteResult | None:
        if write.idempotency_key is None:
            return None
        return self._idempotency_keys.first_result(
            self.store.state.journals.get(idempotency.JOURNAL, []),
            write.idempotency_key,
            write.fingerprint,
            self.store.expired_ms(self.store.options.idempotency_retention),
        )

    def _check_position(self, progress: Progress | None) -> None:
        """Delta does not deduplicate on `txn`, so each shard takes only what comes next."""
        if progress is None:
            return
        for shard in range(self.store.definition.shards):
            if self.store.state.position(shard, progress.source) != progress.start:
                raise PositionMoved(f"Shard {shard} is no longer at {progress.start}.")

    def _prepare(self, write: Write, work: _Work) -> tuple[Changes, Grouped | None]:
        """Cast and hash the records, again only if another writer has changed the schema."""
        definition, schema = self.store.definition, self.store.snapshot.schema
        if work.prepared is None or work.schema != schema:
            changes = self._conform(write)
            schema = self.store.snapshot.schema
            grouped = None
            if len(changes.rows):
                keys = changes.rows.select(stored_names(definition.key, changes.rows.column_names))
                grouped = Grouped.by_key(hash_keys(keys))
            work.schema, work.prepared = schema, (changes, grouped)
        return work.prepared

    def _conform(self, write: Write) -> Changes:
        """Fit the records to the table, first widening the columns that they need widened."""
        store = self.store
        roles = store.definition.roles
        while True:
            schema = store.snapshot.schema
            changes = conform(write.batches, schema, roles)
            narrow = [
                column.name
                for column in schema
                if pa.types.is_integer(column.type)
                and changes.rows.schema.field(column.name) != column
            ]
            if (
                narrow
                and sum(f.rows or 0 for f in store.snapshot.files.values())
                > store.options.widen_max_rows
            ):
                roles = replace(roles, may_widen=False)
                continue
            if changes.rejects and not write.rejects_bad_rows:
                raise _bad_rows(changes.rejects)
            if not narrow:
                return changes
            try:
                retype(store, narrow[0], pa.float64())
            except WouldLoseValues:
                roles = replace(roles, may_widen=False)

    def _plan(self, changes: Changes, grouped: Grouped) -> Plan:
        store = self.store
        found = self.index.find(grouped.keys)
        if store.definition.sequence and (segments := store.state.journals.get(tombstones.JOURNAL)):
            expired_ms = store.expired_ms(store.options.tombstone_retention)
            rowless = np.flatnonzero(found.file < 0)
            found.sequences.extend(
                self._tombstones.find(segments, grouped.keys, rowless, expired_ms)
            )
        return plan_write(store, self.fill_counts, changes, grouped, found)

    def _next_state(self, write: Write, plan: Plan | None, result: WriteResult) -> State:
        store, now_ms = self.store, self.store.now_ms()
        additions = {}
        if plan is not None and plan.tombstones is not None:
            additions[tombstones.JOURNAL] = plan.tombstones
        if result.rejects:
            additions[rejects.JOURNAL] = rejects.reject_records(result.rejects, now_ms)
        if (key := write.idempotency_key) is not None:
            record = idempotency.idempotency_record(key, write.fingerprint, result, now_ms)
            additions[idempotency.JOURNAL] = record
        expiries = {name: store.expired_ms(store.journal_retention(name)) for name in JOURNALS}
        if own := write.progress and write.progress.journal:
            additions[own.name], expiries[own.name] = own.records_for(result), own.expired
        state = store.state
        for name in expiries.keys() & {*state.journals, *additions}:
            segments = [s for s in state.journals.get(name, []) if s.newest > expiries[name]]
            if name in additions:
                segments = journal.append(
                    store.storage, name, segments, additions[name], expiries[name]
                )
            state = state.with_journal(name, segments)
        if progress := write.progress:
            shards = range(store.definition.shards)
            nulled = {NULLED + name: 1 for name in result.nulled_columns}
            counts = {**counts_of(result), **nulled, **progress.counts}
            state = state.advanced(shards, progress.source, progress.end, counts)
        return state

    def _learn(self, plan: Plan, written: Written) -> None:
        """Spare the next write from reading back what this one wrote."""
        for file, mask in written.masks:
            self.store.remember_mask(file, mask)
        self.index.add_written(written.files, plan.entries)
        self.fill_counts.add(plan.assignment.added, plan.assignment.nearly_full)


def _bad_rows(found: Sequence[Reject]) -> BadRows:
    others = f" {len(found) - 1:,} more are bad too." if len(found) > 1 else ""
    return BadRows(
        f"{found[0]}{others} Nothing was written: correct the rows, or pass "
        'on_bad_rows="reject" to write the good ones.'
    )
