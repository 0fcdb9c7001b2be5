"""The rule for tables with `aggregate` or `sequence_groups`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from headrace.delta.constraints import Constraints
from headrace.inputs.values.arrays import Integers, Mask, one_chunk, to_indices
from headrace.inputs.values.plain_arrays import are_given
from headrace.table.core.definition import Definition, stored_names
from headrace.table.merge.combine.aggregates import ORDERLESS, aggregate, overflows
from headrace.table.merge.combine.lives import Lives
from headrace.table.merge.effects import EFFECTS, STALE
from headrace.table.merge.keyed import KeyedChanges
from headrace.table.merge.ordering import ranks
from headrace.table.merge.patch import check_constraints
from headrace.table.merge.protocol import Edits, KeySequences, RefusedRecords, StoredRows, Wanted


@dataclass(frozen=True)
class Combine:
    """The rule that each column is aggregated, follows its group's sequence, or is replaced.

    A delete ends the whole row, so the next record starts every column afresh.
    """

    definition: Definition
    constraints: Constraints

    def stored_columns(self, changes: KeyedChanges) -> Wanted | None:
        lives, names = Lives.of(changes), changes.rows.column_names
        if not lives.is_stored.any():
            return None
        columns = _Columns(self.definition, names)
        wanted = {*columns.functions, *columns.group_of}
        for name in (name for name in names if name not in wanted):
            last = lives.last(lives.is_fresh & _sets(changes, lives, name))
            if lives.is_stored[last[last >= 0]].any():
                wanted.add(name)
        if not wanted:
            return None
        return Wanted([name for name in names if name in wanted], lives.key[lives.is_stored])

    def apply(self, changes: KeyedChanges, stored: StoredRows) -> Edits:
        lives, columns = Lives.of(changes), _Columns(self.definition, changes.rows.column_names)
        cells = _Cells(changes, stored, lives)
        values = {name: cells.of_all(name) for name in (*columns.functions, *columns.sequences)}
        sums = {name: values[name] for name, each in columns.functions.items() if each == "sum"}
        _refuse(changes, lives, dict(overflows(sums, lives)))
        leads = {
            name: _leading(self.definition, name, values[name], lives, is_late=changes.is_late)
            for name in columns.sequences
        }
        effects = _effects(self.definition, changes, lives, columns, values, leads)

        has_effect = effects[lives.record] != STALE
        for name in (name for name, each in columns.functions.items() if each in ORDERLESS):
            has_effect |= are_given(values[name])
        is_changed = np.zeros(len(changes.has_row), np.bool_)
        is_changed[lives.key[has_effect & ~lives.is_stored]] = True
        last = np.flatnonzero((np.diff(lives.key, append=-1) != 0) & is_changed[lives.key])
        gone, kept = last[lives.is_delete[last]], last[~lives.is_delete[last]]
        order = np.argsort(lives.record[kept])  # Files keep the rows' arrival order.
        position, life = np.argsort(order), lives.life[kept[order]]

        def merged(name: str) -> pa.Array:
            if name in columns.functions:
                return aggregate(columns.functions[name], values[name], lives).take(life)
            counts = leads[columns.group_of[name]] if name in columns.group_of else lives.is_fresh
            setters = lives.last(counts & _sets(changes, lives, name))
            return cells.of(name, setters[life])

        schema = changes.rows.schema
        rows = pa.Table.from_arrays(list(map(merged, schema.names)), schema=schema)
        check_constraints(rows, self.constraints)
        return Edits(
            effects=effects,
            removed=np.flatnonzero(is_changed & changes.has_row),
            rows=rows,
            written=KeySequences(
                lives.key[kept], [one_chunk(rows[name]).take(position) for name in changes.sequence]
            ),
            position=position,
            deleted=KeySequences(
                lives.key[gone], [cells.of(name, gone) for name in changes.sequence]
            ),
        )


class _Columns:
    """The declared columns that a table has so far, as it spells them."""

    def __init__(self, definition: Definition, names: list[str]) -> None:
        merging = definition.merging
        spelled = stored_names(list(merging.aggregate), names)
        functions = zip(spelled, merging.aggregate.values(), strict=True)
        self.functions = {name: function for name, function in functions if name in names}
        self.sequences = stored_names(list(merging.sequence_groups), names)
        self.group_of = {
            name: sequence
            for sequence, group in zip(
                self.sequences, merging.sequence_groups.values(), strict=True
            )
            for name in stored_names([sequence, *group], names)
        }


@dataclass(frozen=True)
class _Cells:
    """The cells of some events, each from its record or its stored row."""

    changes: KeyedChanges
    stored: StoredRows
    lives: Lives

    def of(self, name: str, events: Integers) -> pa.Array:
        """An event of -1 gives null."""
        column, source = self.changes.rows[name], self.lives.record[events]
        if name in self.stored.rows.column_names:
            at = len(column) + self.stored.position[self.lives.key[events]]
            source = np.where(source < 0, at, source)
            column = pa.chunked_array([*column.chunks, *self.stored.rows[name].chunks], column.type)
        return one_chunk(column).take(to_indices(np.where(events < 0, -1, source)))

    def of_all(self, name: str) -> pa.Array:
        if name not in self.changes.rows.column_names:
            return pa.nulls(len(self.lives))
        return self.of(name, np.where(self.lives.is_delete, -1, np.arange(len(self.lives))))


def _sets(changes: KeyedChanges, lives: Lives, name: str) -> Mask:
    given = changes.given.get(name)
    return np.ones(len(lives), np.bool_) if given is None else given[lives.record] | lives.is_stored


def _leading(
    definition: Definition, name: str, sequence: pa.Array, lives: Lives, *, is_late: bool
) -> Mask:
    """Return the events that set a group: those that have its highest sequence so far."""
    leads, events = lives.is_stored.copy(), np.flatnonzero(are_given(sequence))
    if len(events):
        rank = 2 * ranks(definition, [name], [sequence.take(events)], lives.life[events])
        rank += is_late & lives.is_stored[events]  # A replayed record came first, and loses a tie.
        leads[events] = rank == np.maximum.accumulate(rank)
    return leads


def _effects(
    definition: Definition,
    changes: KeyedChanges,
    lives: Lives,
    columns: _Columns,
    values: dict[str, pa.Array],
    leads: dict[str, Mask],
) -> Integers:
    """A record that sets a group is no stale one, and one whose every cell is behind is."""
    effects, names = changes.outcome.effects.copy(), changes.rows.column_names
    if not leads:
        return effects
    is_record = ~lives.is_stored & ~lives.is_delete
    leads_some = np.logical_or.reduce(list(leads.values()))
    effects[lives.record[is_record & leads_some & ~lives.is_fresh]] = EFFECTS.index("updated")
    is_behind = is_record & ~leads_some
    is_behind &= np.logical_or.reduce([are_given(values[name]) for name in leads])
    for name in set(names).difference(stored_names(definition.key, names), columns.group_of):
        is_aggregated = name in columns.functions
        is_behind &= ~(are_given(values[name]) if is_aggregated else _sets(changes, lives, name))
    effects[lives.record[is_behind]] = STALE
    return effects


def _refuse(changes: KeyedChanges, lives: Lives, reasons: dict[int, str]) -> None:
    """A refused record may be all that made a later delete stale, so each key stops at one."""
    if not reasons:
        return
    events, in_order = np.array(list(reasons)), changes.grouped.record
    deletes_before = np.empty(len(in_order), np.int64)
    deletes_before[in_order] = np.cumsum(changes.deletes[in_order])
    key, seen = lives.key[events], deletes_before[lives.record[events]]
    events = events[seen == seen[key.searchsorted(key)]]
    raise RefusedRecords(lives.record[events], [reasons[event] for event in events.tolist()])
