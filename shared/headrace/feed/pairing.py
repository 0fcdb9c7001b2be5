"""From old rows and new rows to events: a key that has one of each was updated."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from headrace.inputs.values.arrays import Integers, Mask
from headrace.inputs.values.equality import are_same
from headrace.table.core.keys.hashing import Hashes

CHANGE_TYPE = "_change_type"
_CHANGE_TYPES = pa.array(["delete", "update_preimage", "insert", "update_postimage"])
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Pairs:
    """For each changed key, in the order of delivery: its old row and its new row, or -1."""

    old: Integers
    new: Integers
    commit: Integers

    def __len__(self) -> int:
        return len(self.old)

    def __getitem__(self, which: slice) -> "Pairs":
        return Pairs(self.old[which], self.new[which], self.commit[which])


def pair_up(has_key: Mask, hashes: Hashes, commit: Integers, old_count: int) -> Pairs:
    """The rows are the old ones and then the new ones, each in their commits' order.

    In a commit, deletes and updates follow the old rows' order, so that a large one reads each old
    file once. Inserts come last, after the deletes of a key that another program had doubled.
    """
    keyed = np.flatnonzero(has_key)
    ordered, order = Hashes(hashes.high ^ commit[keyed].astype(np.uint64) * _ODD, hashes.low).sort()
    starts = np.flatnonzero(ordered.firsts())
    twins = starts[np.diff(starts, append=len(ordered)) == 2]
    first, second = keyed[order[twins]], keyed[order[twins + 1]]
    is_update = (first < old_count) & (second >= old_count)

    old, new = np.arange(len(commit)), np.arange(len(commit))
    old[old_count:], new[:old_count] = -1, -1
    new[first[is_update]] = second[is_update]
    leads = np.delete(np.arange(len(commit)), second[is_update])
    leads = leads[np.argsort(commit[leads], kind="stable")]
    return Pairs(old[leads], new[leads], commit[leads])


def events_of(
    rows: pa.Table, pairs: Pairs, *, before_images: bool, with_unchanged: bool
) -> tuple[pa.Table, Integers]:
    """Return the events, and for each the number of its pair."""
    is_update = (pairs.old >= 0) & (pairs.new >= 0)
    wanted = np.stack([(pairs.old >= 0) & (before_images | ~is_update), pairs.new >= 0], axis=1)
    if not with_unchanged:
        wanted[_unchanged(rows, pairs, np.flatnonzero(is_update))] = False
    pair, is_new = np.nonzero(wanted)
    source = np.where(is_new, pairs.new[pair], pairs.old[pair])
    events = rows if np.array_equal(source, np.arange(len(rows))) else rows.take(source)
    return events.append_column(CHANGE_TYPE, _CHANGE_TYPES.take(2 * is_new + is_update[pair])), pair


def _unchanged(rows: pa.Table, pairs: Pairs, suspects: Integers) -> Integers:
    """Each column clears most of those that are left, so the slow nested ones come last."""
    for column in sorted(rows.columns, key=lambda c: pa.types.is_nested(c.type)):
        if len(suspects) and not pa.types.is_null(column.type):
            old, new = column.take(pairs.old[suspects]), column.take(pairs.new[suspects])
            suspects = suspects[are_same(old, new)]
    return suspects
