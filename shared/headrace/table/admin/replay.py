"""Replaying rejects: the misfits that now fit are written, unless something newer has been."""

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
from headrace.table.core.fence import Overtaken
from headrace.table.core.journal import REPLAYABLE
from headrace.table.core.result import counts_of
from headrace.table.core.view import TableStore
from headrace.table.journals import replayable
from headrace.table.journals.replayable import Fate, Fates, Replay
from headrace.table.merge.effects import EFFECTS
from headrace.table.standalone import LoneWriter
from headrace.table.write.preparing import prepare
from headrace.table.write.write import Write

_COMMIT_BYTES = 64 << 20
_PATCHED = "A later patch or snapshot has changed its row; send the whole row as it should be."

Numbered = list[tuple[Integers, Batch]]


def replay_rejects(lone: LoneWriter) -> tuple[Counter[str], dict[int, str]]:
    """Return what the replayed rows did, and why each of the others still does not fit."""
    store = lone.writer.store
    fates, totals, reasons = Fates(store.storage), Counter[str](), dict[int, str]()
    end = store.at_latest(lambda: store.state.misfits)  # Later ones cannot prolong the replay.
    start = 0
    while group := store.at_latest(partial(_read_group, lone, start, end)):
        # Another writer may overtake a row meanwhile, and then the group is judged again.
        with suppress(Overtaken, BadRows):
            # For each key, the overtaken rows are the earlier ones.
            for fate in (Fate.OVERTAKEN, Fate.WAITING):
                while due := store.at_latest(partial(_due, lone, fates, group, fate, reasons)):
                    replay = Replay(np.concatenate([numbers for numbers, _ in due]), fate)
                    write = Write(
                        batches=[replace(b, is_strict=True) for _, b in due], replay=replay
                    )
                    totals.update(counts_of(lone.write(write)))
            if not store.at_latest(partial(_due, lone, fates, group, Fate.OVERTAKEN, reasons)):
                start = int(group[-1][0][-1]) + 1
    return totals, reasons


def _read_group(lone: LoneWriter, start: int, end: int) -> Numbered:
    group, size = [], 0
    for numbers, batch in _stored(lone, start, end):
        group.append((numbers, batch))
        if (size := size + batch.size) > _COMMIT_BYTES:
            break
    return group


def _stored(lone: LoneWriter, start: int, end: int) -> Iterator[tuple[Integers, Batch]]:
    store = lone.writer.store
    expired_ms = store.expired_ms(store.options.reject_retention)
    for segment in store.state.segments(REPLAYABLE):
        records = journal.read(store.storage, [segment], expired_ms)
        first = records["first"].to_numpy()
        yield from replayable.numbered_batches(records.filter((start <= first) & (first < end)))


def _due(
    lone: LoneWriter, fates: Fates, group: Numbered, fate: Fate, reasons: dict[int, str]
) -> Numbered:
    """Return the rows of one fate that can be written now, and note the others' reasons."""
    store, due = lone.writer.store, []
    for numbers, _ in group:
        patched = numbers[fates.of(store.state, numbers) == Fate.PATCHED]
        reasons.update(dict.fromkeys(patched.tolist(), _PATCHED))
    for numbers, batch in _only(store, group, lambda n: fates.of(store.state, n) == fate):
        locale = batch.locale.or_else(Locale.from_options(store.options))
        batch = replace(batch, locale=locale, locate=partial(_numbered, numbers))
        if fate is Fate.OVERTAKEN:
            stale = _stale(lone, numbers, batch)
            due += _only(store, [(numbers, _as_deletes(batch))], _among(stale))
            if not (rest := _only(store, [(numbers, batch)], _among(stale, invert=True))):
                continue
            numbers, batch = rest[0]
        try:
            changes = prepare(store, [batch]).changes
        except InvalidInput as error:
            reasons.update(dict.fromkeys(numbers.tolist(), str(error)))
            continue
        bad = {reject.line or 0: reject.reason for reject in changes.rejects}
        reasons.update(bad)
        due += _only(store, [(numbers, batch)], _among(list(bad), invert=True))
        if len(changes.rows) and changes.rows.schema != store.snapshot.schema:
            break  # The later rows must be judged by the columns that these bring.
    return due


def _stale(lone: LoneWriter, numbers: Integers, batch: Batch) -> list[int]:
    """Return the overtaken rows that are moot, whether or not their other cells fit."""
    with suppress(InvalidInput):
        keys = prepare(lone.writer.store, [_as_deletes(batch)])
        if keys.grouped is not None:
            good = numbers[~np.isin(numbers, [reject.line or 0 for reject in keys.changes.rejects])]
            effects = lone.writer.plan(keys.changes, keys.grouped, is_late=True).effects
            return list(good[effects == EFFECTS.index("stale")].tolist())
    return []


def _as_deletes(batch: Batch) -> Batch:
    """Only their keys and sequences are read. A delete that is stale has no effect."""
    return replace(batch, operation=Operation.DELETE, deletes=None, given={})


def _among(wanted: list[int], *, invert: bool = False) -> Callable[[Integers], Mask]:
    return lambda numbers: np.isin(numbers, wanted, invert=invert)


def _only(store: TableStore, group: Numbered, is_kept: Callable[[Integers], Mask]) -> Numbered:
    kept = ((np.flatnonzero(is_kept(numbers)), numbers, batch) for numbers, batch in group)
    return [
        (numbers[rows], rows_alone(batch, rows, store.snapshot.schema, store.roles))
        for rows, numbers, batch in kept
        if len(rows)
    ]


def _numbered(numbers: Integers, rows: Integers) -> Located:
    return [(number, None) for number in numbers[rows].tolist()]
