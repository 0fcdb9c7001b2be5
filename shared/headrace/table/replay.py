"""Replaying rejects: the misfits that now fit are written, unless something newer has been."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from headrace.errors import InvalidInput
from headrace.inputs.arrays import Integers, Mask
from headrace.inputs.batch import Batch, Located
from headrace.inputs.fitting import only_rows
from headrace.table import journal, misfits
from headrace.table.lone import LoneWriter
from headrace.table.misfits import Fate, Fates, Replay
from headrace.table.preparing import prepare
from headrace.table.result import counts_of
from headrace.table.write import PositionMoved, Write

_COMMIT_BYTES = 64 << 20

Numbered = list[tuple[Integers, Batch]]


def replay_rejects(lone: LoneWriter) -> tuple[Counter[str], dict[int, str]]:
    """Return what the replayed rows did, and why each of the others still does not fit."""
    store = lone.writer.store
    fates, totals, reasons = Fates(store.storage), Counter[str](), dict[int, str]()
    end = store.at_latest(lambda: store.state.misfits)  # Later ones cannot prolong the replay.
    start = 0
    while group := store.at_latest(partial(_read_group, lone, start, end)):
        # Another writer may overtake a row meanwhile, and then the group is judged again.
        with suppress(PositionMoved):
            # For each key, the overtaken rows are the earlier ones.
            for fate in (Fate.OVERTAKEN, Fate.WAITING):
                due = store.at_latest(partial(_due, lone, fates, group, fate, reasons))
                if due:
                    replay = Replay(np.concatenate([numbers for numbers, _ in due]), fate)
                    write = Write(batches=[batch for _, batch in due], replay=replay)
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
    for segment in store.state.journals.get(misfits.JOURNAL, []):
        records = journal.read(store.storage, [segment], expired_ms)
        first = records["first"].to_numpy()
        yield from misfits.numbered_batches(records.filter((start <= first) & (first < end)))


def _due(
    lone: LoneWriter, fates: Fates, group: Numbered, fate: Fate, reasons: dict[int, str]
) -> Numbered:
    """Return the rows of one fate that fit the table now, and note the others' reasons."""
    due = []
    for numbers, batch in _only(group, lambda n: fates.of(lone.writer.store.state, n) == fate):
        try:
            numbered = replace(batch, locate=partial(_numbered, numbers))
            refused = prepare(lone.writer.store, [numbered], may_reject=True).changes
        except InvalidInput as error:
            reasons.update(dict.fromkeys(numbers.tolist(), str(error)))
            continue
        bad = {reject.line or 0: reject.reason for reject in refused.rejects}
        reasons.update(bad)
        due += _only([(numbers, batch)], partial(np.isin, test_elements=list(bad), invert=True))
    return due


def _only(group: Numbered, is_kept: Callable[[Integers], Mask]) -> Numbered:
    kept = ((np.flatnonzero(is_kept(numbers)), numbers, batch) for numbers, batch in group)
    return [(numbers[rows], only_rows(batch, rows)) for rows, numbers, batch in kept if len(rows)]


def _numbered(numbers: Integers, rows: Integers) -> Located:
    return [(number, None) for number in numbers[rows].tolist()]
