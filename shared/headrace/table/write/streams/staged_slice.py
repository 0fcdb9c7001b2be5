"""Planning one slice of a stream, and staging what it adds to the table."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import Action
from headrace.inputs.batch import Batch
from headrace.inputs.fit.conform import conform
from headrace.inputs.fit.fitting import Changes
from headrace.inputs.values.arrays import Integers
from headrace.table.buckets.fill import Counts
from headrace.table.buckets.fill_counts import FillCounts
from headrace.table.core.journal import REPLAY_STATUSES, REPLAYABLE, TOMBSTONES, Segment
from headrace.table.core.keys.hashing import Grouped, Words
from headrace.table.core.layout import ShardPartition
from headrace.table.core.transaction import Transaction
from headrace.table.core.view import TableView
from headrace.table.merge.effects import STALE
from headrace.table.merge.protocol import RefusedRecords
from headrace.table.write.bookkeeping import Bookkeeper
from headrace.table.write.planning.lookup import Lookup
from headrace.table.write.planning.plan import WritePlan, plan_write
from headrace.table.write.planning.row_ids import without_ids
from headrace.table.write.preparing import hashes_of_keys
from headrace.table.write.report import count_records
from headrace.table.write.staged_files import StagedFiles
from headrace.table.write.streams.slicing import Records, Slice
from headrace.table.write.streams.spool import Spool, Ticket
from headrace.table.write.streams.spooled_rows import SpooledRows
from headrace.table.write.streams.staged_rejects import StagedRejects
from headrace.table.write.streams.survey import Survey

_BITMAPS = pa.schema({"path": pa.string(), "rows": pa.binary()})


@dataclass(frozen=True, kw_only=True)
class StagedSlice:
    """What a slice adds to the commit. Whatever grows with its rows is in the spool."""

    counts: Mapping[str, int]  # Of each effect.
    notices: Sequence[str]  # The merge rule's.
    actions: Sequence[Action]  # Those that add its data files.
    segments: Mapping[str, Sequence[Segment]]  # By journal.
    added: Mapping[ShardPartition, Counts]
    nearly_full: set[ShardPartition]
    keys: Ticket  # The first words of their hashes, ascending.
    found: Ticket  # The stored rows of its keys.
    replaced: Ticket  # Those that it takes out.

    @property
    def paths(self) -> list[str]:
        segments = (segment.path for each in self.segments.values() for segment in each)
        return [*(action["add"]["path"] for action in self.actions), *segments]


class _Planned(NamedTuple):
    """Some records, with their plan. The first stand for what earlier runs have done."""

    changes: Changes
    grouped: Grouped
    plan: WritePlan
    arrival: Integers  # Of the run's own records, which come last.

    @property
    def carried(self) -> int:
        return len(self.changes.rows) - len(self.arrival)


@dataclass(frozen=True, kw_only=True)
class SliceStager:
    """Stages slices against the one version that its transaction's attempt is on."""

    transaction: Transaction
    stream: SpooledRows
    survey: Survey
    rejects: StagedRejects
    spool: Spool
    lookup: Lookup
    bookkeeper: Bookkeeper

    def stage(self, part: Slice, fill_counts: FillCounts) -> StagedSlice:
        transaction, counts = self.transaction, Counter[str]()
        statuses: list[Segment] = []
        words: Words | None = None
        found: dict[str, BitMap] = defaultdict(BitMap)
        planned: _Planned | None = None
        runs: Iterable[Records] = part.read()
        if transaction.view.definition.merging.scd2:  # No few rows can stand for a key's history.
            runs = [Records.concatenate(list(runs))]
        for run in runs:
            carried = [_restated(transaction.view, planned)] if planned else []
            planned = None  # So that two plans are never held.
            planned = self._plan(carried, run, fill_counts)
            own = slice(planned.carried, None)
            counts.update(count_records(planned.changes, planned.plan.effects, own))
            transaction.uploads.finish()  # An upload holds its file's content until it ends.
            statuses += transaction.stage_segments(REPLAY_STATUSES, [self._statuses(planned)])
            high = planned.grouped.keys.high
            words = high if words is None else np.union1d(words, high)
            for file, rows in zip(planned.plan.found.files, planned.plan.found.rows, strict=True):
                found[file.path] |= rows
        if planned is None or words is None:
            raise ValueError("A slice has records.")
        plan = planned.plan
        return StagedSlice(
            counts=counts,
            notices=plan.notices,
            actions=StagedFiles(transaction).stage(plan.new_rows, []).actions,
            segments={
                TOMBSTONES: transaction.stage_segments(TOMBSTONES, [plan.tombstones]),
                REPLAY_STATUSES: statuses,
            },
            added=plan.assignment.added,
            nearly_full=plan.assignment.nearly_full,
            keys=self.spool.put_words(words),
            found=self._put_bitmaps(found),
            replaced=self._put_bitmaps({file.path: rows for file, rows in plan.replaced}),
        )

    def _plan(self, carried: list[Batch], run: Records, fill_counts: FillCounts) -> _Planned:
        types, definition = self.survey.types, self.transaction.view.definition
        while True:
            # These records were good in their chunks. Strictness makes sure that none goes missing.
            batches = [*carried, self.stream.batch(*run, is_strict=True)]
            changes = conform(batches, types.schema, types.roles)
            grouped = Grouped.by_key(hashes_of_keys(definition, changes))
            try:
                plan = plan_write(self.lookup, fill_counts, changes, grouped, is_late=False)
            except RefusedRecords as refused:
                own = refused.records - (len(changes.rows) - len(run.arrival))
                places = run.arrival[own].tolist()
                self.stream.refused.update(zip(places, refused.reasons, strict=True))
                run = run.take(np.delete(np.arange(len(run.arrival)), own))
            else:
                return _Planned(changes, grouped, plan, run.arrival)

    def _statuses(self, planned: _Planned) -> pa.Table | None:
        effects = planned.plan.effects.copy()
        effects[: planned.carried] = STALE  # The records that they stand for have had their turn.
        return self.bookkeeper.new_statuses(
            [*self.transaction.view.state.segments(REPLAYABLE), *self.rejects.segments[REPLAYABLE]],
            planned.changes,
            planned.grouped,
            effects,
            np.pad(self.rejects.numbers_at(planned.arrival), (planned.carried, 0)),
        )

    def _put_bitmaps(self, by_path: Mapping[str, BitMap]) -> Ticket:
        columns = [list(by_path), [rows.serialize() for rows in by_path.values()]]
        return self.spool.put_table(pa.table(columns, schema=_BITMAPS))


def get_bitmaps(spool: Spool, ticket: Ticket) -> dict[str, BitMap]:
    """Return the rows behind a slice's `found` or `replaced`, by their file's path."""
    paths, rows = spool.get_table(ticket).to_pydict().values()
    return dict(zip(paths, map(BitMap.deserialize, rows), strict=True))


def _restated(view: TableView, planned: _Planned) -> Batch:
    """Return records that do under any rule what a plan does, to stand in for all that it merged.

    A key that is left with a row is deleted, and then given that row.
    """
    changes, grouped, plan, _ = planned
    is_applied = plan.effects[grouped.record] != STALE
    record, key = grouped.record[is_applied], grouped.key[is_applied]
    last = record[np.diff(key, append=-1) != 0]
    written = [without_ids(view, rows) for _, rows in plan.new_rows]
    deleted = [changes.rows.take(last[changes.deletes[last]]), *written]
    rows = pa.concat_tables([*deleted, *written])
    deletes = np.arange(len(rows)) < sum(map(len, deleted))
    return Batch(rows=rows, deletes=deletes, is_shaped=True, is_strict=True)
