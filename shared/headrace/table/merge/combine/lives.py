"""Each key's stored row and records as one list, cut into lives at its deletes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from headrace.inputs.values.arrays import Integers, Mask
from headrace.table.merge.effects import STALE
from headrace.table.merge.keyed import KeyedChanges


@dataclass(frozen=True, kw_only=True)
class Lives:
    """Events by key, in arrival order. A life begins with a stored row, a delete or an insert."""

    record: Integers  # -1 for a stored row.
    key: Integers
    is_fresh: Mask  # It is not stale by the table's sequence.
    is_delete: Mask
    starts: Integers  # Each life's first event.

    @classmethod
    def of(cls, changes: KeyedChanges) -> Self:
        """A stale record has a say only if it finds a row, and a stale delete never has."""
        record, key = changes.grouped.record, changes.grouped.key
        is_fresh, is_delete = changes.outcome.effects[record] != STALE, changes.deletes[record]
        if not is_fresh.all():
            last = np.maximum.accumulate(np.where(is_fresh, np.arange(len(key)), -1))
            is_own = (last >= 0) & (key[last] == key)
            finds_row = np.where(is_own, ~is_delete[last], changes.has_row[key])
            kept = is_fresh | (finds_row & ~is_delete)
            record, key = record[kept], key[kept]
        firsts = np.flatnonzero(np.diff(key, prepend=-1))
        firsts = firsts[changes.has_row[key[firsts]] & ~changes.deletes[record[firsts]]]
        record, key = np.insert(record, firsts, -1), np.insert(key, firsts, key[firsts])
        is_delete = changes.deletes[record] & (record >= 0)
        return cls(
            record=record,
            key=key,
            is_fresh=(changes.outcome.effects[record] != STALE) | (record < 0),
            is_delete=is_delete,
            starts=np.flatnonzero(is_delete | (np.diff(key, prepend=-1) != 0)),
        )

    def __len__(self) -> int:
        return len(self.record)

    @cached_property
    def is_stored(self) -> Mask:
        return self.record < 0

    @cached_property
    def life(self) -> Integers:
        """Each event's life."""
        return np.repeat(np.arange(len(self.starts)), np.diff(self.starts, append=len(self)))

    def last(self, among: Mask) -> Integers:
        """Return each life's last event among some, or -1."""
        return self.reduce(np.maximum, np.where(among, np.arange(len(self)), -1))

    def first(self, among: Mask) -> Integers:
        found = self.reduce(np.minimum, np.where(among, np.arange(len(self)), len(self)))
        return np.where(found < len(self), found, -1)

    def reduce(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Return one value for each life."""
        return function.reduceat(values, self.starts) if len(self) else values
