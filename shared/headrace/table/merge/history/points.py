"""All that is known to have happened to some keys, as points in the order of their sequences.

A stored version gives a point for its start, one for its last record and one for its end. The
records that were absorbed into a version, or that deleted nothing, give one each. So a late record
meets the same points that it would have met had they all come in its own batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np
import pyarrow as pa

from headrace.delta.schema import TIMESTAMP
from headrace.inputs.merging import END_AT, START_AT
from headrace.inputs.values.arrays import Integers, Mask, one_chunk, to_indices, to_mask
from headrace.table.core.definition import Definition
from headrace.table.core.identity import period_parts
from headrace.table.merge.keyed import KeyedChanges
from headrace.table.merge.ordering import ranks
from headrace.table.merge.protocol import Absorbed, StoredRows


class Origin(IntEnum):
    """Where a point comes from. Of two at one sequence, the higher takes the other's place."""

    END = 0
    START = 1
    ABSORBED = 2
    STORED = 3
    RECORD = 4


@dataclass(frozen=True, kw_only=True)
class Points:
    """Some points. Their cells are in the records, then the stored rows, then the absorbed."""

    key: Integers
    place: Sequence[pa.Array]  # The sequence's columns, or a time if the table has none.
    origin: Integers
    is_delete: Mask
    row: Integers  # Where its cells are.
    ignored_row: Integers  # Where its cells in ignored columns are.
    rank: Integers  # It ascends by key and place, and is equal where both are.
    arrival: Integers

    @classmethod
    def of(
        cls,
        origin: Origin,
        key: Integers,
        place: Sequence[pa.Array],
        deletes: Mask | bool,
        row: Integers,
    ) -> Self:
        return cls(
            key=key,
            place=place,
            origin=np.full(len(key), origin, np.int8),
            is_delete=np.broadcast_to(deletes, len(key)),
            row=row,
            ignored_row=row,
            rank=key,
            arrival=key,
        )

    @classmethod
    def in_arrival_order(cls, parts: Sequence["Points"]) -> Self:
        names = ("key", "origin", "is_delete", "row", "ignored_row", "rank")
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        place = [pa.concat_arrays(each) for each in zip(*(p.place for p in parts), strict=True)]
        return cls(place=place, arrival=np.arange(len(arrays["key"])), **arrays)

    def __len__(self) -> int:
        return len(self.key)

    def __getitem__(self, which: Integers | Mask) -> "Points":
        rows = np.flatnonzero(which) if which.dtype == np.bool_ else which
        arrays = {name: each[rows] for name, each in vars(self).items() if name != "place"}
        return Points(place=[column.take(rows) for column in self.place], **arrays)

    def sorted(self) -> "Points":
        return self[np.lexsort((self.arrival, self.rank))]

    def is_record(self) -> Mask:
        found: Mask = self.origin == Origin.RECORD
        return found

    def earlier(self) -> Integers:
        """Return for each of some sorted points the one that it followed on arrival, or -1."""
        before = np.where(np.diff(self.key, prepend=-1) == 0, np.arange(len(self)) - 1, -1)
        pending = np.flatnonzero(before >= 0)
        while len(pending := pending[self.arrival[before[pending]] > self.arrival[pending]]):
            before[pending] = before[before[pending]]
            pending = pending[before[pending] >= 0]
        return before


def points_by_sequence(
    definition: Definition, changes: KeyedChanges, stored: StoredRows, key: Integers
) -> Points:
    """Return sorted points, without the records that are stale. `key` has each stored row's."""
    count, names = len(changes.rows), changes.sequence
    own = np.flatnonzero(key >= 0)
    rows = stored.rows.select([*names, START_AT, END_AT]).take(own)
    key, row, has_ended = key[own], count + own, to_mask(rows[END_AT].is_valid())
    parts = [
        Points.of(Origin.END, key, period_parts(rows[END_AT]), True, row)[has_ended],
        Points.of(Origin.START, key, period_parts(rows[START_AT]), False, row),
    ]
    if stored.past is not None:
        parts.append(_absorbed(stored.past.absorbed, names, count + len(stored.rows)))
    parts.append(Points.of(Origin.STORED, key, [one_chunk(rows[n]) for n in names], False, row))
    parts.append(_records(changes, [one_chunk(changes.rows[name]) for name in names]))
    points = _ranked(definition, Points.in_arrival_order(parts))
    if changes.is_late:  # A replayed record arrived before what is stored, so it loses a tie.
        is_tied = np.isin(points.rank, points.rank[~points.is_record()])
        points = points[~(points.is_record() & is_tied)]
    if changes.snapshots is not None:
        points = _ranked(definition, _with_snapshots_placed(points, changes))
    return _within_their_versions(points.sorted())


def points_by_arrival(
    changes: KeyedChanges, stored: StoredRows, key: Integers, now_us: int
) -> Points:
    """Without a sequence a key's past is settled, so only its row, or its last end, is a point."""
    count, own = len(changes.rows), np.flatnonzero(key >= 0)
    starts, ends = (one_chunk(stored.rows[name]).take(own) for name in (START_AT, END_AT))
    has_ended = to_mask(ends.is_valid())
    ended = Points.of(Origin.END, key[own], [ends], True, count + own)[has_ended]
    ended = ended[np.lexsort((ended.place[0].to_numpy(), ended.key))]
    times = np.full(count, now_us)
    if changes.times is not None:
        times = np.where(changes.times < 0, times, changes.times)
    records = _records(changes, [pa.array(times, TIMESTAMP)])
    points = Points.in_arrival_order(
        [
            ended[np.diff(ended.key, append=-1) != 0],
            Points.of(Origin.STORED, key[own], [starts], False, count + own)[~has_ended],
            records[np.full(count, not changes.is_late)],
        ]
    )
    points = points[np.argsort(points.key, kind="stable")]
    return replace(points, rank=np.arange(len(points)))


def _records(changes: KeyedChanges, place: Sequence[pa.Array]) -> Points:
    key = changes.grouped.key_of_records()
    return Points.of(Origin.RECORD, key, place, changes.deletes, np.arange(len(key)))


def _absorbed(absorbed: Absorbed, sequence: Sequence[str], first_row: int) -> Points:
    place, row = [absorbed.cells[name] for name in sequence], np.arange(len(absorbed.key))
    return Points.of(Origin.ABSORBED, absorbed.key, place, absorbed.deletes, first_row + row)


def _ranked(definition: Definition, points: Points) -> Points:
    return replace(points, rank=ranks(definition, definition.sequence, points.place, points.key))


def _with_snapshots_placed(points: Points, changes: KeyedChanges) -> Points:
    """Give a snapshot's record its key's highest sequence so far, or null if it has had none.

    A transaction that was open during the snapshot streams after it, from a lower position.
    """
    assert changes.snapshots is not None
    points = points[np.argsort(points.key, kind="stable")]
    is_read = points.is_record()
    is_read[is_read] = changes.snapshots[points.row[is_read]]
    numbered = points.rank * len(points) + np.arange(len(points))
    highest = np.maximum.accumulate(np.where(is_read, -1, numbered))
    source = highest % len(points)
    has_earlier = (highest >= 0) & (points.key[source] == points.key)
    is_behind = has_earlier & (points.rank < points.rank[source])
    is_behind &= to_mask(points.place[0].is_valid())
    source = np.where(is_read, np.where(has_earlier, source, -1), np.arange(len(points)))
    place = [column.take(to_indices(source)) for column in points.place]
    return replace(points, place=place)[~(is_read & (is_behind | changes.is_late))]


def _within_their_versions(points: Points) -> Points:
    """Give each absorbed record the cells of its version, and leave out what contradicts those.

    A later record at the same sequence may have taken an absorbed one's place.
    """
    is_absorbed = points.origin == Origin.ABSORBED
    if not is_absorbed.any():
        return points
    edges = np.where(points.origin <= Origin.START, np.arange(len(points)), -1)
    edge = np.maximum.accumulate(edges)
    is_within = (edge >= 0) & (points.key[edge] == points.key) & ~points.is_delete[edge]
    points = replace(points, row=np.where(is_absorbed, points.row[edge], points.row))
    return points[~is_absorbed | (is_within != points.is_delete)]
