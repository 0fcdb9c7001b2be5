"""The rule for tables with `scd2`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.delta.constraints import Constraints
from headrace.delta.schema import TIMESTAMP
from headrace.inputs.merging import END_AT, PERIOD, START_AT
from headrace.inputs.values.arrays import Integers, Mask, one_chunk, to_indices
from headrace.table.core.definition import Definition, stored_names
from headrace.table.merge.effects import STALE
from headrace.table.merge.history.cells import Cells
from headrace.table.merge.history.points import (
    Origin,
    Points,
    points_by_arrival,
    points_by_sequence,
)
from headrace.table.merge.keyed import KeyedChanges
from headrace.table.merge.ordering import ranks
from headrace.table.merge.patch import check_constraints
from headrace.table.merge.protocol import Absorbed, Edits, KeySequences, StoredRows, Wanted

_REMOVED = (
    "A delete had the same sequence as the start of its key's version, so that version is removed "
    "from the history. To keep such versions, create the table with a sequence that grows with "
    "deletes too, such as --sequence source.lsn for Debezium's events."
)


class _Versions(NamedTuple):
    """For each version: its first point, its last, and the one that ends it or else -1."""

    first: Integers
    last: Integers
    end: Integers


@dataclass(frozen=True)
class History:
    """The rule that a key has a row for each run of records that differ only in ignored columns.

    The runs are those of the records in the order of their sequences, however they arrived. Without
    a sequence they are in arrival order, and each version starts later than the one before it.
    """

    definition: Definition
    constraints: Constraints
    now_us: int

    def stored_columns(self, changes: KeyedChanges) -> Wanted:
        needs_past = ~changes.has_row
        if changes.sequence and changes.has_row.any():
            needs_past[self._keys_with_late_records(changes)] = True
        keys = np.flatnonzero(changes.has_row)
        return Wanted(changes.rows.column_names, keys, np.flatnonzero(needs_past))

    def apply(self, changes: KeyedChanges, stored: StoredRows) -> Edits:
        names = changes.rows.column_names
        number, key = _stored_versions(changes, stored)
        if changes.sequence:
            points = points_by_sequence(self.definition, changes, stored, key)
        else:
            points = points_by_arrival(changes, stored, key, self.now_us)
        earlier = points.earlier()
        ignored = stored_names(self.definition.merging.scd2_ignore, names)
        ignored = [name for name in ignored if name in names and name not in changes.sequence]
        cells = Cells(changes, stored, points, earlier, ignored)
        untracked = {
            *stored_names(self.definition.key, names),
            *changes.sequence,
            *ignored,
            *PERIOD,
        }

        standing = np.flatnonzero(np.diff(points.rank, append=-1))  # A tie goes to the later.
        tracked = [name for name in names if name not in untracked]
        versions = _versions(points, standing, cells, tracked)
        if not changes.sequence:
            points = _with_rising_times(points, versions)
        is_kept = _are_stored_already(points, versions, len(changes.rows), len(key))
        is_removed = np.zeros(len(key), np.bool_)
        is_removed[points.row[points.origin == Origin.STORED] - len(changes.rows)] = True
        is_removed[points.row[versions.last[is_kept]] - len(changes.rows)] = False
        new = _Versions(*(each[~is_kept] for each in versions))
        order = np.argsort(points.arrival[new.last])  # Files keep the rows' arrival order.
        rows = _rows(changes, points, cells, _Versions(*(each[order] for each in new)))
        check_constraints(rows, self.constraints)
        removed = np.sort(number[is_removed])
        return Edits(
            effects=_effects(points, earlier, len(changes.rows)),
            removed=removed,
            rows=rows,
            written=KeySequences(points.key[new.last], _places(changes, points, new.last)),
            position=np.argsort(order),
            deleted=KeySequences(removed[:0], _places(changes, points, removed[:0])),
            absorbed=_absorbed(changes, points, standing, versions, cells, ignored),
            notices=[_REMOVED] if _removes_a_version(points, standing, cells, tracked) else [],
        )

    def _keys_with_late_records(self, changes: KeyedChanges) -> Integers:
        """A record at the current row's own sequence may undo it, and so is late too."""
        key, stored = changes.grouped.key_of_records(), changes.stored_sequences
        stored_keys = np.concatenate([keys for keys, _ in stored])
        columns = [
            pa.concat_arrays([*changes.rows[name].chunks, *(each[n] for _, each in stored)])
            for n, name in enumerate(changes.sequence)
        ]
        rank = ranks(self.definition, changes.sequence, columns, np.append(key, stored_keys))
        current = np.full(len(changes.has_row), -1)
        current[stored_keys] = rank[len(key) :]
        is_late = rank[: len(key)] <= current[key]
        late: Integers = key[is_late if changes.snapshots is None else is_late | changes.snapshots]
        return late


def _stored_versions(changes: KeyedChanges, stored: StoredRows) -> tuple[Integers, Integers]:
    """Return for each stored row its number, and its key's or else -1."""
    number = key = np.flatnonzero(changes.has_row)
    if stored.past is not None:
        number, key = np.append(number, stored.past.ended), np.append(key, stored.past.key)
    by_row = np.full((2, len(stored.rows)), -1)
    by_row[:, stored.position[number]] = number, key
    return by_row[0], by_row[1]


def _versions(
    points: Points, standing: Integers, cells: Cells, tracked: Sequence[str]
) -> _Versions:
    is_row = ~points.is_delete[standing]
    has_next = np.diff(points.key[standing], append=-1) == 0
    pairs = np.flatnonzero(has_next & is_row & np.roll(is_row, -1))
    goes_on = np.zeros(len(standing), np.bool_)
    goes_on[pairs] = cells.are_same(tracked, standing[pairs], standing[pairs + 1])
    first, last = (np.flatnonzero(is_row & ~each) for each in (np.roll(goes_on, 1), goes_on))
    end = np.where(has_next[last], np.roll(standing, -1)[last], -1)
    return _Versions(standing[first], standing[last], end)


def _removes_a_version(
    points: Points, standing: Integers, cells: Cells, tracked: Sequence[str]
) -> bool:
    """Say whether a delete takes the place of a row that the version before it does not show."""
    deletes = np.flatnonzero((points.is_delete & points.is_record())[standing])
    if not len(deletes):
        return False
    last_row = np.maximum.accumulate(np.where(points.is_delete, -1, np.arange(len(points))))
    row = last_row[standing[deletes]]
    is_tied = (row >= 0) & (points.rank[row] == points.rank[standing[deletes]])
    deletes, row = deletes[is_tied], row[is_tied]
    before = standing[deletes - 1]
    follows_row = (
        (deletes > 0) & (points.key[before] == points.key[row]) & ~points.is_delete[before]
    )
    return bool(len(row)) and not (follows_row.all() and cells.are_same(tracked, before, row).all())


def _with_rising_times(points: Points, versions: _Versions) -> Points:
    """Put each start and end of a key at least a microsecond after the one before it."""
    counts = ~points.is_record()
    counts[versions.first] = counts[versions.end[versions.end >= 0]] = True
    edges, times = np.flatnonzero(counts), points.place[0].cast(pa.int64()).fill_null(0).to_numpy()
    steps = np.arange(len(edges))
    # A running maximum within each key, taken over ranks so that the keys fit in above them.
    distinct, rank = np.unique(times[edges] - steps, return_inverse=True)
    floor = points.key[edges] * len(distinct)
    times = times.copy()
    times[edges] = distinct[np.maximum.accumulate(floor + rank) - floor] + steps
    return replace(points, place=[pa.array(times, TIMESTAMP)])


def _are_stored_already(points: Points, versions: _Versions, records: int, rows: int) -> Mask:
    """Say which versions are stored rows with the start and the end that they had."""
    start, end = np.full((2, records + rows + 1), -1)
    for edges, origins in (start, [Origin.STORED, Origin.START]), (end, [Origin.END]):
        for origin in origins:
            own = points.origin == origin
            edges[points.row[own]] = points.rank[own]
    is_stored = points.origin[versions.last] == Origin.STORED
    row = np.where(is_stored, points.row[versions.last], -1)
    ends = np.where(versions.end >= 0, points.rank[versions.end], -1)
    is_same: Mask = is_stored & (start[row] == points.rank[versions.first]) & (end[row] == ends)
    return is_same


def _rows(changes: KeyedChanges, points: Points, cells: Cells, versions: _Versions) -> pa.Table:
    schema = changes.rows.schema
    own = dict(zip(changes.sequence, _places(changes, points, versions.last), strict=True))
    for name, edges in (START_AT, versions.first), (END_AT, versions.end):
        parts = [column.take(to_indices(edges)) for column in points.place]
        own[name] = parts[0]
        if parts[1:]:
            fields = list(schema.field(name).type)
            own[name] = pa.StructArray.from_arrays(parts, fields=fields, mask=pa.array(edges < 0))
    columns = [own[n] if n in own else cells.of(n, versions.last) for n in schema.names]
    return pa.Table.from_arrays(columns, schema=schema)


def _places(changes: KeyedChanges, points: Points, which: Integers) -> list[pa.Array]:
    return [one_chunk(column).take(which) for column in points.place] if changes.sequence else []


def _effects(points: Points, earlier: Integers, count: int) -> Integers:
    """A record counts by whether its key had a row at its own place in the history."""
    effects, own = np.full(count, STALE, np.int8), points.is_record()
    finds_row = (earlier >= 0) & ~points.is_delete[earlier]
    effects[points.row[own]] = (2 * points.is_delete + finds_row)[own]
    return effects


def _absorbed(
    changes: KeyedChanges,
    points: Points,
    standing: Integers,
    versions: _Versions,
    cells: Cells,
    ignored: Sequence[str],
) -> Absorbed | None:
    """Return the points that the rows no longer show, other than those that are stored as such."""
    is_hidden = np.zeros(len(points), np.bool_)
    is_hidden[standing] = ~np.isin(points.origin[standing], [Origin.START, Origin.ABSORBED])
    is_hidden[versions.last] = False
    ends = versions.end[versions.end >= 0]
    is_hidden[ends[points.is_delete[ends]]] = False
    if not changes.sequence or not len(hidden := np.flatnonzero(is_hidden)):
        return None
    columns = dict(zip(changes.sequence, _places(changes, points, hidden), strict=True))
    columns |= {name: cells.of(name, hidden) for name in ignored}
    return Absorbed(points.key[hidden], points.is_delete[hidden], columns)
