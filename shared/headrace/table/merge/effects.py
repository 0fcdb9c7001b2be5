"""Which records are stale, and what each of the others would do if it were applied singly."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.values.arrays import Integers, Mask, numbered_table, one_chunk, to_mask
from headrace.table.core.keys.hashing import Grouped

EFFECTS = ("inserted", "updated", "absent", "deleted", "stale")
STALE = EFFECTS.index("stale")
REJECTED = len(EFFECTS)  # In an effect's place, for a stale record that is a reject instead.

# In groups: the keys that have a row or a tombstone, with its sequence's columns.
StoredSequences = Sequence[tuple[Integers, Sequence[pa.Array]]]


@dataclass(frozen=True)
class Outcome:
    """The records that are not stale, grouped by key; the last of each key decides its row."""

    record: Integers
    key: Integers
    is_last: Mask
    effects: Integers  # For each row of the batch, a position in `EFFECTS`.


def resolve(
    grouped: Grouped,
    deletes: Mask,
    has_row: Mask,
    sequence: Sequence[pa.ChunkedArray],
    stored: StoredSequences,
    *,
    is_late: bool = False,
    snapshots: Mask | None = None,
) -> Outcome:
    """Find the stale records: those with a lower sequence than their key has had before.

    Late records arrived before what is stored, so they count only if their sequence is higher.
    A snapshot's record may be stale itself, but makes no later record stale, even if it is late.
    """
    record, key = grouped.record, grouped.key
    if is_late and not sequence:
        record, key = record[:0], key[:0]
    if sequence:
        columns = [one_chunk(column) for column in sequence]
        fresh = ~_is_behind_stored(grouped, columns, stored, is_late)
        if is_late and snapshots is not None:
            fresh &= ~snapshots[record]
        if grouped.has_repeats:
            fresh &= ~_is_behind_earlier(grouped, columns, snapshots)
        record, key = record[fresh], key[fresh]

    is_first = np.ones(len(key), np.bool_)
    is_first[1:] = key[1:] != key[:-1]
    is_delete = deletes[record] if deletes.any() else np.zeros(len(record), np.bool_)
    finds_row = np.where(is_first, has_row[key], ~np.roll(is_delete, 1))
    effects = np.full(len(grouped.record), STALE, np.int8)
    effects[record] = 2 * is_delete.view(np.int8) + finds_row
    return Outcome(record, key, np.roll(is_first, -1), effects)


def count_effects(effects: Integers) -> dict[str, int]:
    return {name: int(np.count_nonzero(effects == n)) for n, name in enumerate(EFFECTS)}


def last_setters(outcome: Outcome, sets: Mask) -> Integers:
    """For each key of the outcome, the last record that sets a column, or -1 if none does."""
    if outcome.is_last.all():
        return np.where(sets[outcome.record], outcome.record, -1)
    latest = np.maximum.accumulate(np.where(sets[outcome.record], np.arange(len(outcome.key)), -1))
    latest = latest[outcome.is_last]
    is_own = (latest >= 0) & (outcome.key[latest] == outcome.key[outcome.is_last])
    return np.where(is_own, outcome.record[latest], -1)


def _is_behind_stored(
    grouped: Grouped,
    sequence: Sequence[pa.Array],
    stored: StoredSequences,
    is_late: bool,
) -> Mask:
    # What overtook a late record and left nothing was a delete, whose tombstone has expired.
    behind = np.full(len(grouped.record), is_late)
    if not stored:
        return behind
    keys = np.concatenate([group for group, _ in stored])
    position = np.full(len(grouped.keys), -1)
    position[keys] = np.arange(len(keys))
    position = position[grouped.key]
    known = np.flatnonzero(position >= 0)
    older = np.full(len(known), is_late)
    # From the last column to the first, so that the first has the final say.
    for number in reversed(range(len(sequence))):
        ours = sequence[number].take(grouped.record[known])
        theirs = pa.concat_arrays([columns[number] for _, columns in stored]).take(position[known])
        older = to_mask(pc.less(ours, theirs)) | (to_mask(pc.equal(ours, theirs)) & older)
    behind[known] = older
    return behind


def _is_behind_earlier(
    grouped: Grouped, sequence: Sequence[pa.Array], snapshots: Mask | None
) -> Mask:
    repeated = np.flatnonzero(np.bincount(grouped.key)[grouped.key] > 1)
    columns = [grouped.key[repeated], *(c.take(grouped.record[repeated]) for c in sequence)]
    table = numbered_table(columns)
    # The sort is stable, so of two equal sequences the later arrival ranks higher. Nulls go last.
    order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names])
    rank = np.empty(len(repeated), np.int64)
    rank[order.to_numpy()] = np.arange(len(repeated))
    behind = np.zeros(len(grouped.record), np.bool_)
    counted = rank if snapshots is None else np.where(snapshots[grouped.record[repeated]], -1, rank)
    behind[repeated] = rank < np.maximum.accumulate(counted)
    return behind
