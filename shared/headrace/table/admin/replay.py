"""Replaying rejects: the rows that now fit are written, unless something newer has been."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from headrace.errors import BadRows, InvalidInput
from headrace.inputs.batch import Batch, Located, Operation
from headrace.inputs.fit.subsets import rows_alone
from headrace.inputs.values.arrays import Integers, Mask
from headrace.inputs.values.spellings import Locale
from headrace.table.core import journal
from headrace.table.core.fence import Preempted
from headrace.table.core.journal import REPLAYABLE
from headrace.table.core.provenance import Provenance
from headrace.table.core.result import counts_of
from headrace.table.core.view import TableView
from headrace.table.journals import replayable
from headrace.table.journals.replayable import Replay, ReplayStatus, ReplayStatuses
from headrace.table.merge.effects import STALE
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.planning.plan import WritePlan
from headrace.table.write.planning.refusing import plan_without_refused
from headrace.table.write.preparing import Prepared
from headrace.table.write.retyping import widen_and_prepare
from headrace.table.write.write import Write

_COMMIT_BYTES = 64 << 20
_PATCHED = "A later patch or snapshot has changed its row; send the whole row as it should be."
_TRUNCATED = "The table has been truncated since; send the row again if it belongs there."

Numbered = list[tuple[Integers, Batch]]


def replay_rejects(standalone: StandaloneWriter) -> tuple[Counter[str], dict[int, str]]:
    """Return what the replayed rows did, and why each of the others still does not fit."""
    view = standalone.writer.view
    statuses, totals, reasons = ReplayStatuses(view.storage), Counter[str](), dict[int, str]()
    end = view.at_latest(lambda: view.state.misfits)  # Later ones cannot prolong the replay.
    start = 0
    while group := view.at_latest(partial(_read_group, standalone, start, end)):
        # Another writer may overtake a row meanwhile, and then the group is judged again.
        with suppress(Preempted, BadRows):
            # For each key, the overtaken rows are the earlier ones.
            for status in _replayed_statuses(view):
                while due := view.at_latest(
                    partial(_due, standalone, statuses, group, status, reasons)
                ):
                    replay = Replay(np.concatenate([numbers for numbers, _ in due]), status)
                    write = Write(
                        batches=[replace(b, is_strict=True) for _, b in due],
                        replay=replay,
                        provenance=Provenance("rejects"),
                    )
                    totals.update(counts_of(standalone.write(write)))
            if not view.at_latest(
                partial(_due, standalone, statuses, group, ReplayStatus.OVERTAKEN, reasons)
            ):
                start = int(group[-1][0][-1]) + 1
    return totals, reasons


def _replayed_statuses(view: TableView) -> list[ReplayStatus]:
    """Where columns are merged one by one, a row that has changed since can still take some."""
    patched = [ReplayStatus.PATCHED] if view.definition.merging.combines else []
    return [ReplayStatus.OVERTAKEN, *patched, ReplayStatus.WAITING]


def _read_group(standalone: StandaloneWriter, start: int, end: int) -> Numbered:
    group, size = [], 0
    for numbers, batch in _stored(standalone, start, end):
        group.append((numbers, batch))
        if (size := size + batch.size) > _COMMIT_BYTES:
            break
    return group


def _stored(standalone: StandaloneWriter, start: int, end: int) -> Iterator[tuple[Integers, Batch]]:
    view = standalone.writer.view
    expired_ms = view.expired_ms(view.options.reject_retention)
    named_us = view.definition.shaping.named_us  # The columns may be renamed before the write.
    for segment in view.state.segments(REPLAYABLE):
        records = journal.read(view.storage, [segment], expired_ms)
        first = records["first"].to_numpy()
        wanted = records.filter((start <= first) & (first < end))
        for numbers, batch in replayable.numbered_batches(wanted):
            yield numbers, replace(batch, named_us=named_us)


def _due(
    standalone: StandaloneWriter,
    statuses: ReplayStatuses,
    group: Numbered,
    status: ReplayStatus,
    reasons: dict[int, str],
) -> Numbered:
    """Return the rows of one status that can be written now, and note the others' reasons."""
    view, due = standalone.writer.view, []
    held = {ReplayStatus.PATCHED: _PATCHED, ReplayStatus.TRUNCATED: _TRUNCATED}
    for numbers, _ in group:
        theirs = statuses.of(view.state, numbers)
        for each in held.keys() - _replayed_statuses(view):
            reasons.update(dict.fromkeys(numbers[theirs == each].tolist(), held[each]))
    for numbers, batch in _only(view, group, lambda n: statuses.of(view.state, n) == status):
        locale = batch.locale.or_else(Locale.from_options(view.options))
        batch = replace(batch, locale=locale, locate=partial(_numbered, numbers))
        if status is ReplayStatus.OVERTAKEN:
            stale = _stale(standalone, numbers, batch)
            due += _only(view, [(numbers, _as_deletes(batch))], _among(stale))
            if not (rest := _only(view, [(numbers, batch)], _among(stale, invert=True))):
                continue
            numbers, batch = rest[0]
        try:
            prepared = widen_and_prepare(view, [batch])
            if has_sums := bool(view.definition.merging.aggregated("sum")):
                plan = partial(_plan, standalone, is_late=status is not ReplayStatus.WAITING)
                prepared, _ = plan_without_refused(view, [batch], prepared, plan)
            changes = prepared.changes
        except InvalidInput as error:
            reasons.update(dict.fromkeys(numbers.tolist(), str(error)))
            continue
        bad = {reject.line or 0: reject.reason for reject in changes.rejects}
        reasons.update(bad)
        due += _only(view, [(numbers, batch)], _among(list(bad), invert=True))
        if len(changes.rows) and (has_sums or changes.rows.schema != view.snapshot.schema):
            break  # The later rows must be judged by the columns and the sums that these bring.
    return due


def _plan(standalone: StandaloneWriter, prepared: Prepared, *, is_late: bool) -> WritePlan | None:
    if prepared.grouped is None:
        return None
    return standalone.writer.plan(prepared.changes, prepared.grouped, is_late=is_late)


def _stale(standalone: StandaloneWriter, numbers: Integers, batch: Batch) -> list[int]:
    """Return the overtaken rows that are moot, whether or not their other cells fit."""
    with suppress(InvalidInput):
        keys = widen_and_prepare(standalone.writer.view, [_as_deletes(batch)])
        if keys.grouped is not None:
            good = numbers[~np.isin(numbers, [reject.line or 0 for reject in keys.changes.rejects])]
            effects = standalone.writer.plan(keys.changes, keys.grouped, is_late=True).effects
            return list(good[effects == STALE].tolist())
    return []


def _as_deletes(batch: Batch) -> Batch:
    """Only their keys and sequences are read. A delete that is stale has no effect."""
    return replace(batch, operation=Operation.DELETE, deletes=None, given={}, refusals=None)


def _among(wanted: list[int], *, invert: bool = False) -> Callable[[Integers], Mask]:
    return lambda numbers: np.isin(numbers, wanted, invert=invert)


def _only(view: TableView, group: Numbered, is_kept: Callable[[Integers], Mask]) -> Numbered:
    kept = ((np.flatnonzero(is_kept(numbers)), numbers, batch) for numbers, batch in group)
    return [
        (numbers[rows], rows_alone(batch, rows, view.snapshot.schema, view.roles))
        for rows, numbers, batch in kept
        if len(rows)
    ]


def _numbered(numbers: Integers, rows: Integers) -> Located:
    return [(number, None) for number in numbers[rows].tolist()]
