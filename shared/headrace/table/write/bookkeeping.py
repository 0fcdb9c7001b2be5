"""The state that commits with a write: its journals' new records, and its source's position."""

from dataclasses import replace

import pyarrow as pa

from headrace.storage.storage import Uploads
from headrace.table.core import journal
from headrace.table.core.definition import stored_names
from headrace.table.core.journal import (
    IDEMPOTENCY,
    REJECTS,
    REPLAY_STATUSES,
    REPLAYABLE,
    RETENTION_OPTIONS,
    TOMBSTONES,
)
from headrace.table.core.result import NOTICE, NULLED, counts_of
from headrace.table.core.state import TableState
from headrace.table.core.view import TableView
from headrace.table.journals import copies, rejects
from headrace.table.journals.idempotency import RecordedWrite, write_records
from headrace.table.journals.replayable import (
    Overtaking,
    ReplayStatus,
    ReplayStatuses,
    replayable_records,
    status_records,
)
from headrace.table.merge.effects import EFFECTS
from headrace.table.write.plan import WritePlan
from headrace.table.write.preparing import Prepared
from headrace.table.write.report import Report
from headrace.table.write.write import Write


class Bookkeeper:
    """Works out the state that goes with a write's rows."""

    def __init__(self, view: TableView) -> None:
        self._view = view
        self.statuses = ReplayStatuses(view.storage)
        self._overtaking: Overtaking | None = None

    def additions(
        self, write: Write, prepared: Prepared, plan: WritePlan | None
    ) -> dict[str, pa.Table]:
        """Return the records that make a write worth a commit even if it changes no row."""
        changes, first, now_ms = prepared.changes, self._view.state.misfits, self._view.stamp_ms()
        additions = {}
        if plan is not None and plan.tombstones is not None:
            additions[TOMBSTONES] = plan.tombstones
        if changes.rejects:
            parsed = (at for found in changes.replayable for at in found.positions.tolist())
            numbers = {position: number for number, position in enumerate(parsed, first)}
            additions[REJECTS] = rejects.reject_records(changes.rejects, numbers, now_ms)
        if changes.replayable:
            additions[REPLAYABLE] = replayable_records(changes.replayable, first, now_ms)
        if statuses := self._new_statuses(write, prepared, plan):
            additions[REPLAY_STATUSES] = statuses
        return additions

    def next_state(
        self,
        state: TableState,
        write: Write,
        prepared: Prepared,
        additions: dict[str, pa.Table],
        report: Report,
        uploads: Uploads,
    ) -> TableState:
        """Store the journals' new segments, and return the state that refers to them."""
        view, result = self._view, report.result
        expiries = {
            name: view.surely_expired_ms(view.journal_retention(name)) for name in RETENTION_OPTIONS
        }
        expiries[copies.JOURNAL] = view.surely_expired_ms(copies.RETENTION_SECONDS)
        if (key := write.idempotency_key) is not None:
            shards = prepared.shards or frozenset(range(view.definition.shards))
            done = RecordedWrite(shards=shards, result=result, content=write.fingerprint)
            additions = additions | {IDEMPOTENCY: write_records({key: done}, view.stamp_ms())}
        if progress := write.progress:
            own = progress.source.records(progress.pieces, report)
            additions, expiries = {**additions, **own.journals}, {**expiries, **own.expired}
            nulled = {NULLED + name: 1 for name in result.nulled_columns}
            notices = {NOTICE + notice: 1 for notice in result.notices}
            counts = {**counts_of(result), **nulled, **notices, **own.counts}
            state = state.advanced(progress.name, progress.end, counts)
        journals = {
            name: [s for s in segments if name not in expiries or s.newest > expiries[name]]
            for name, segments in state.journals.items()
        }
        for name, records in additions.items():
            if len(records):
                segments = journals.get(name, [])
                journals[name] = journal.append(
                    view.storage, name, segments, records, expiries.get(name, -1), uploads
                )
        held = sum(len(found) for found in prepared.changes.replayable)
        return replace(state, journals=journals, misfits=state.misfits + held)

    def _new_statuses(
        self, write: Write, prepared: Prepared, plan: WritePlan | None
    ) -> pa.Table | None:
        """Return the records that say which rejected rows this write overtakes or replays."""
        view, state, changes = self._view, self._view.state, prepared.changes
        segments = state.segments(REPLAYABLE)
        if plan is None or prepared.grouped is None or not (segments or changes.replayable):
            return None
        names = stored_names(view.definition.key, changes.rows.column_names)
        key_schema = changes.rows.select(names).schema
        earlier, hashing = self._overtaking, (key_schema, view.definition.hash_types)
        if earlier is None or (earlier.key_schema, earlier.definition.hash_types) != hashing:
            earlier = self._overtaking = Overtaking(view.storage, view.definition, key_schema)
        is_applied = plan.effects < EFFECTS.index("stale")
        overtaken = earlier.overtaken(
            segments, changes, state.misfits, prepared.grouped, is_applied, write.replay
        )
        statuses = [
            (which[self.statuses.of(state, which) < status], status) for which, status in overtaken
        ]
        statuses += [(write.replay.numbers, ReplayStatus.REPLAYED)] if write.replay else []
        records = [status_records(numbers, status, view.stamp_ms()) for numbers, status in statuses]
        return pa.concat_tables(records) if records else None
