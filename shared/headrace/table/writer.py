"""The write path: plan a batch against the latest version, commit it, and retry a lost race."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from headrace.delta.protocol import check_writable
from headrace.errors import HeadraceError
from headrace.inputs.fitting import Changes
from headrace.table import idempotency, journal, misfits, rejects, tombstones
from headrace.table.definition import stored_names
from headrace.table.draft import Draft, Written
from headrace.table.fill_counts import FillCounts
from headrace.table.index import KeyIndex
from headrace.table.merge import Grouped
from headrace.table.misfits import Fate, Fates, Overtaking
from headrace.table.plan import Plan, plan_write
from headrace.table.preparing import Prepared, prepare
from headrace.table.result import NULLED, WriteResult, counts_of
from headrace.table.state import State
from headrace.table.store import JOURNALS, TableStore
from headrace.table.write import PositionMoved, Progress, Write


@dataclass
class _Work:
    """What an attempt leaves for the next."""

    draft: Draft
    prepared: Prepared | None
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
        self._fates = Fates(store.storage)
        self._overtaking: Overtaking | None = None

    def write(self, write: Write) -> WriteResult:
        work = _Work(Draft(self.store), write.prepared)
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
        if (replay := write.replay) and (
            self._fates.of(store.state, replay.numbers) != replay.fate
        ).any():
            raise PositionMoved("A rejected row has been overtaken or replayed meanwhile.")
        version = store.snapshot.version
        if work.prepared is None or not work.prepared.is_for(write.batches, store.snapshot.schema):
            work.prepared = prepare(store, write.batches, may_reject=write.rejects_bad_rows)
        changes, grouped = work.prepared.changes, work.prepared.grouped
        if store.snapshot.version != version:  # A column was widened, so the checks above are old.
            return None
        plan = None if grouped is None else self._plan(write, changes, grouped)
        fates = self._new_fates(write, changes, grouped)
        changes_rows = plan is not None and bool(plan.new_rows or plan.replaced or plan.tombstones)
        schema = changes.rows.schema if changes_rows else store.snapshot.schema
        result = WriteResult(
            version=store.version,
            rejected=sum(reject.line is not None for reject in changes.rejects),
            rejects=tuple(changes.rejects),
            nulled_columns=tuple(changes.nulled_columns) if plan and plan.new_rows else (),
            **(plan.counts if plan else {}),  # type: ignore[arg-type]
        )
        must_be_recorded = (
            write.progress or changes.rejects or fates or (plan and write.idempotency_key)
        )
        if not (changes_rows or must_be_recorded):
            return result

        result = replace(result, version=store.snapshot.version + 1 if schema else None)
        written = work.draft.write(plan.new_rows, plan.replaced) if plan else Written([], [])
        state = self._next_state(write, changes, plan, result, fates)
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

    def _plan(self, write: Write, changes: Changes, grouped: Grouped) -> Plan:
        store = self.store
        found = self.index.find(grouped.keys)
        if store.definition.sequence and (segments := store.state.journals.get(tombstones.JOURNAL)):
            expired_ms = store.expired_ms(store.options.tombstone_retention)
            rowless = np.flatnonzero(found.file < 0)
            found.sequences.extend(
                self._tombstones.find(segments, grouped.keys, rowless, expired_ms)
            )
        is_late = write.replay is not None and write.replay.fate is Fate.OVERTAKEN
        return plan_write(store, self.fill_counts, changes, grouped, found, is_late=is_late)

    def _new_fates(
        self, write: Write, changes: Changes, grouped: Grouped | None
    ) -> pa.Table | None:
        """Return the records that say which rejected rows this write overtakes or replays."""
        store, state = self.store, self.store.state
        segments = state.journals.get(misfits.JOURNAL, [])
        if grouped is None or not (segments or changes.misfits):
            return None
        names = stored_names(store.definition.key, changes.rows.column_names)
        key_schema = changes.rows.select(names).schema
        if self._overtaking is None or self._overtaking.key_schema != key_schema:
            self._overtaking = Overtaking(store.storage, store.definition.roles, key_schema)
        numbers = self._overtaking.overtaken(
            segments, changes.misfits, state.misfits, grouped, write.replay
        )
        numbers = numbers[self._fates.of(state, numbers) == Fate.WAITING]
        replayed = write.replay.numbers if write.replay else numbers[:0]
        return pa.concat_tables(
            misfits.fate_records(which, fate, store.now_ms())
            for which, fate in [(numbers, Fate.OVERTAKEN), (replayed, Fate.REPLAYED)]
        )

    def _next_state(
        self,
        write: Write,
        changes: Changes,
        plan: Plan | None,
        result: WriteResult,
        fates: pa.Table | None,
    ) -> State:
        store, now_ms = self.store, self.store.now_ms()
        additions = {}
        if plan is not None and plan.tombstones is not None:
            additions[tombstones.JOURNAL] = plan.tombstones
        if result.rejects:
            additions[rejects.JOURNAL] = rejects.reject_records(
                changes, store.state.misfits, now_ms
            )
        if changes.misfits:
            additions[misfits.JOURNAL] = misfits.misfit_records(
                changes.misfits, store.state.misfits, now_ms
            )
        if fates:
            additions[misfits.FATES] = fates
        if (key := write.idempotency_key) is not None:
            record = idempotency.idempotency_record(key, write.fingerprint, result, now_ms)
            additions[idempotency.JOURNAL] = record
        expiries = {name: store.expired_ms(store.journal_retention(name)) for name in JOURNALS}
        if own := write.progress and write.progress.journal:
            additions[own.name], expiries[own.name] = own.records_for(result), own.expired
        held = sum(len(found.rejects) for found in changes.misfits)
        state = replace(store.state, misfits=store.state.misfits + held)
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
