"""The rule for records that leave some columns alone."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from headrace.delta.constraints import Constraints, violations
from headrace.errors import BadRows
from headrace.inputs.values.arrays import Mask, one_chunk, to_indices
from headrace.table.merge.effects import last_setters
from headrace.table.merge.keyed import KeyedChanges
from headrace.table.merge.last_record import edits_by_last_record
from headrace.table.merge.protocol import Edits, StoredRows, Wanted


@dataclass(frozen=True)
class Patch:
    """The rule that a cell comes from the last record that sets it, or else from the stored row.

    A delete sets every cell to null, so a patch after it starts afresh.
    """

    constraints: Constraints  # A row is first whole here, so it is checked against them here.

    def stored_columns(self, changes: KeyedChanges) -> Wanted | None:
        outcome = changes.outcome
        is_rewritten = np.zeros(len(changes.has_row), np.bool_)
        is_rewritten[outcome.key[outcome.is_last & ~changes.deletes[outcome.record]]] = True
        is_rewritten &= changes.has_row
        columns, is_wanted = [], np.zeros_like(is_rewritten)
        for name, sets in changes.given.items():
            is_unset = is_rewritten.copy()
            if sets.any():
                is_unset[outcome.key[sets[outcome.record]]] = False
            if is_unset.any():
                columns.append(name)
                is_wanted |= is_unset
        return Wanted(columns, np.flatnonzero(is_wanted)) if columns else None

    def apply(self, changes: KeyedChanges, stored: StoredRows) -> Edits:
        edits = edits_by_last_record(changes, partial(_whole_rows, changes, stored))
        check_constraints(edits.rows, self.constraints)
        return edits


def check_constraints(rows: pa.Table, constraints: Constraints) -> None:
    for name, rules in constraints.items():
        for faulty, complaint in violations(rules, one_chunk(rows[name])):
            if faulty.any():
                raise BadRows(f"A patch would insert a row that {complaint} Give it a value.")


def _whole_rows(changes: KeyedChanges, stored: StoredRows, is_written: Mask) -> pa.Table:
    rows, outcome, last = changes.rows, changes.outcome, np.flatnonzero(is_written)
    all_last = outcome.record[outcome.is_last]
    place = np.empty(len(rows), np.int64)  # Of a last record's key, among the outcome's keys.
    place[all_last] = np.arange(len(all_last))
    place = place[last]
    position = stored.position[outcome.key[outcome.is_last][place]]
    from_stored = np.where(position >= 0, position + len(rows), -1)
    columns, stored_names = [], set(stored.rows.column_names)
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        sets = changes.given.get(name)
        source = last if sets is None else last_setters(outcome, sets)[place]
        if name in stored_names:
            column = pa.chunked_array([*column.chunks, *stored.rows[name].chunks], column.type)
            source = np.where(source >= 0, source, from_stored)
        columns.append(one_chunk(column).take(to_indices(source)))
    return pa.Table.from_arrays(columns, schema=rows.schema)
