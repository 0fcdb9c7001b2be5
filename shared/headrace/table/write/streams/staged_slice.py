"""Planning one slice of a stream, and staging what it adds to the table."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import Action
from headrace.delta.vectors import to_bitmap
from headrace.inputs.fit.fitting import Changes
from headrace.inputs.values.arrays import Integers
from headrace.table.buckets.fill import Counts
from headrace.table.buckets.fill_counts import FillCounts
from headrace.table.cache.patch_cache import PatchCache
from headrace.table.core.journal import REPLAY_STATUSES, REPLAYABLE, TOMBSTONES, Segment
from headrace.table.core.keys import Grouped, Hashes
from headrace.table.core.layout import ShardPartition
from headrace.table.core.transaction import Transaction
from headrace.table.index.key_index import Found
from headrace.table.merge.effects import EFFECTS, count_effects
from headrace.table.write.bookkeeping import Bookkeeper
from headrace.table.write.plan import WritePlan, plan_write
from headrace.table.write.staged_files import StagedFiles
from headrace.table.write.streams.slicing import Records, Slice
from headrace.table.write.streams.spool import Spool, Ticket
from headrace.table.write.streams.spooled_rows import SpooledRows
from headrace.table.write.streams.staged_rejects import StagedRejects, stage_segments
from headrace.table.write.streams.survey import Survey, hashes_of_keys

_STALE = EFFECTS.index("stale")
_BITMAPS = pa.schema({"path": pa.string(), "rows": pa.binary()})


@dataclass(frozen=True, kw_only=True)
class StagedSlice:
    """What a slice adds to the commit. Whatever grows with its rows is in the spool."""

    counts: Mapping[str, int]  # Of each effect.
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
    """Some records, with their plan and what it was made from."""

    records: Records
    changes: Changes
    grouped: Grouped
    found: Found
    plan: WritePlan


@dataclass(frozen=True, kw_only=True)
class SliceStager:
    """Stages slices against the one version that its transaction's attempt is on."""

    transaction: Transaction
    stream: SpooledRows
    survey: Survey
    rejects: StagedRejects
    spool: Spool
    find: Callable[[Hashes], Found]
    cache: PatchCache
    bookkeeper: Bookkeeper

    def stage(self, part: Slice, fill_counts: FillCounts) -> StagedSlice:
        counts: Counter[str] = Counter()
        planned: _Planned | None = None
        for run in part.read():
            carried = [_deciding_records(planned)] if planned else []
            planned = None  # So that two plans are never held.
            planned = self._plan(Records.concatenate([*carried, run]), fill_counts)
            counts.update(count_effects(planned.plan.effects[-len(run.arrival) :]))
        if planned is None:
            raise ValueError("A slice has records.")
        return self._stage(planned, counts)

    def _plan(self, records: Records, fill_counts: FillCounts) -> _Planned:
        view = self.transaction.view
        # These records were good in their chunks. Strictness makes sure that none goes missing.
        changes = self.survey.types.fit(self.stream.batch(*records, is_strict=True))
        grouped = Grouped.by_key(hashes_of_keys(view.definition, changes))
        found = self.find(grouped.keys)
        plan = plan_write(view, fill_counts, self.cache, changes, grouped, found, is_late=False)
        return _Planned(records, changes, grouped, found, plan)

    def _stage(self, planned: _Planned, counts: Mapping[str, int]) -> StagedSlice:
        transaction, (records, changes, grouped, found, plan) = self.transaction, planned
        transaction.uploads.finish()  # An upload holds its file's content until it ends.
        statuses = self.bookkeeper.new_statuses(
            [*transaction.view.state.segments(REPLAYABLE), *self.rejects.segments[REPLAYABLE]],
            changes,
            grouped,
            plan.effects,
            self.rejects.numbers_at(records.arrival),
        )
        replaced = self._put_bitmaps({file.path: rows for file, rows in plan.replaced})
        has_row = np.flatnonzero(found.file >= 0)
        is_all_replaced = len(has_row) == sum(len(rows) for _, rows in plan.replaced)
        return StagedSlice(
            counts=counts,
            actions=StagedFiles(transaction).stage(plan.new_rows, []).actions,
            segments={
                TOMBSTONES: stage_segments(transaction, TOMBSTONES, plan.tombstones),
                REPLAY_STATUSES: stage_segments(transaction, REPLAY_STATUSES, statuses),
            },
            added=plan.assignment.added,
            nearly_full=plan.assignment.nearly_full,
            keys=self.spool.put_words(grouped.keys.high),
            found=replaced if is_all_replaced else self._put_bitmaps(_rows_of(found, has_row)),
            replaced=replaced,
        )

    def _put_bitmaps(self, by_path: Mapping[str, BitMap]) -> Ticket:
        columns = [list(by_path), [rows.serialize() for rows in by_path.values()]]
        return self.spool.put_table(pa.table(columns, schema=_BITMAPS))


def get_bitmaps(spool: Spool, ticket: Ticket) -> dict[str, BitMap]:
    """Return the rows behind a slice's `found` or `replaced`, by their file's path."""
    paths, rows = spool.get_table(ticket).to_pydict().values()
    return dict(zip(paths, map(BitMap.deserialize, rows), strict=True))


def _rows_of(found: Found, probes: Integers) -> dict[str, BitMap]:
    return {file.path: to_bitmap(found.row[own]) for file, own in found.rows_by_file(probes)}


def _deciding_records(planned: _Planned) -> Records:
    """Return each key's last record that is not stale, to stand in for all before the next run.

    It can, because a stream's records all have one operation and give the same columns. A merge
    rule that adds records up would have to carry their sum instead.
    """
    grouped = planned.grouped
    is_applied = planned.plan.effects[grouped.record] != _STALE
    record, key = grouped.record[is_applied], grouped.key[is_applied]
    is_last = np.ones(len(key), np.bool_)
    is_last[:-1] = key[1:] != key[:-1]
    # A key whose records were all stale keeps one, so that a retry knows that it was judged.
    deciding = grouped.record[grouped.key.searchsorted(np.arange(len(grouped.keys)))]
    deciding[key[is_last]] = record[is_last]
    return planned.records.take(np.sort(deciding))
