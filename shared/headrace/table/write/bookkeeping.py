"""The state that commits with a write: its journals' new records, and its source's position."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from headrace.inputs.fit.fitting import Changes
from headrace.inputs.values.arrays import Integers
from headrace.storage.storage import Uploads
from headrace.table.core import journal
from headrace.table.core.definition import select_named
from headrace.table.core.journal import (
    IDEMPOTENCY,
    REJECTS,
    REPLAY_STATUSES,
    REPLAYABLE,
    RETENTION_OPTIONS,
    TOMBSTONES,
    Segment,
)
from headrace.table.core.keys.hashing import Grouped
from headrace.table.core.result import NOTICE, NULLED, WriteResult, counts_of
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
from headrace.table.merge.effects import STALE
from headrace.table.write.planning.plan import WritePlan
from headrace.table.write.preparing import Prepared, Stripes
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
        view, changes, replay = self._view, prepared.changes, write.replay
        additions = records_of_rejects(changes, view.state.misfits, view.stamp_ms())
        if plan is None or prepared.grouped is None:
            return additions
        if plan.tombstones is not None:
            additions[TOMBSTONES] = plan.tombstones
        segments, numbers = view.state.segments(REPLAYABLE), replay.numbers if replay else None
        statuses = self.new_statuses(
            segments, changes, prepared.grouped, plan.effects, numbers, replayed=numbers
        )
        return additions | ({REPLAY_STATUSES: statuses} if statuses else {})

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
        result, expired = report.result, None
        if (key := write.idempotency_key) is not None:
            content = write.fingerprint(self._view.roles)
            additions = additions | self.recorded(key, result, content, prepared.stripes)
        if progress := write.progress:
            own = progress.source.records(progress.pieces, report)
            additions, expired = {**additions, **own.journals}, own.expired
            nulled = {NULLED + name: 1 for name in result.nulled_columns}
            notices = {NOTICE + notice: 1 for notice in result.notices}
            counts = {**counts_of(result), **nulled, **notices, **own.counts}
            state = state.advanced(progress.name, progress.end, counts)
        held = sum(len(found) for found in prepared.changes.replayable)
        state = replace(state, misfits=state.misfits + held)
        return self.with_records(state, additions, uploads, expired=expired)

    def recorded(
        self, key: str, result: WriteResult, fingerprint: str, stripes: Stripes = None
    ) -> dict[str, pa.Table]:
        """Return the record by which a repeat of a write is known."""
        stripes = stripes or frozenset(range(self._view.definition.stripes))
        done = RecordedWrite(shards=stripes, result=result, content=fingerprint)
        return {IDEMPOTENCY: write_records(self._view, {key: done})}

    def with_records(
        self,
        state: TableState,
        additions: Mapping[str, pa.Table],
        uploads: Uploads,
        *,
        staged: Mapping[str, Sequence[Segment]] | None = None,
        expired: Mapping[str, int] | None = None,
    ) -> TableState:
        """Return a state whose journals have gained records, and lost the segments that expired.

        `staged` has segments that are stored already, and `expired` the expiry of other journals.
        """
        view = self._view
        expiries = {
            name: view.surely_expired_ms(view.journal_retention(name)) for name in RETENTION_OPTIONS
        }
        expiries[copies.JOURNAL] = view.surely_expired_ms(copies.RETENTION_SECONDS)
        expiries.update(expired or {})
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
        for name, stored in (staged or {}).items():
            if stored:
                journals[name] = [*journals.get(name, []), *stored]
        return replace(state, journals=journals)

    def new_statuses(
        self,
        segments: Sequence[Segment],
        changes: Changes,
        grouped: Grouped,
        effects: Integers,
        places: Integers | None,
        *,
        replayed: Integers | None = None,
    ) -> pa.Table | None:
        """Return the records that say which rejected rows some changes overtake or replay.

        `segments` hold the replayable rejects. `places` is as for `Overtaking.overtaken`.
        """
        view, state = self._view, self._view.state
        if not (segments or changes.replayable):
            return None
        key_schema = select_named(changes.rows, view.definition.key).schema
        earlier, hashing = self._overtaking, (key_schema, view.definition.hash_types)
        if earlier is None or (earlier.key_schema, earlier.definition.hash_types) != hashing:
            earlier = self._overtaking = Overtaking(view.storage, view.definition, key_schema)
        is_applied = effects < STALE
        overtaken = earlier.overtaken(segments, changes, state.misfits, grouped, is_applied, places)
        statuses = [
            (which[self.statuses.of(state, which) < status], status) for which, status in overtaken
        ]
        statuses += [] if replayed is None else [(replayed, ReplayStatus.REPLAYED)]
        records = [status_records(numbers, status, view.stamp_ms()) for numbers, status in statuses]
        return pa.concat_tables(records) if records else None


def records_of_rejects(changes: Changes, first: int, now_ms: int) -> dict[str, pa.Table]:
    """Return the journals' records of some changes' rejects, which are numbered from `first`."""
    records = {}
    if changes.rejects:
        parsed = (at for found in changes.replayable for at in found.positions.tolist())
        numbers = {position: number for number, position in enumerate(parsed, first)}
        records[REJECTS] = rejects.reject_records(changes.rejects, numbers, now_ms)
    if changes.replayable:
        records[REPLAYABLE] = replayable_records(changes.replayable, first, now_ms)
    return records
