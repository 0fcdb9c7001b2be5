"""What every rule starts from: the records by key, judged by their sequences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.inputs.fit.fitting import Changes
from headrace.inputs.values.arrays import Integers, Mask, to_indices
from headrace.table.core.definition import Definition, stored_names
from headrace.table.core.keys.hashing import Grouped
from headrace.table.merge.effects import Outcome, StoredSequences, last_setters, resolve
from headrace.table.merge.ordering import is_open_text, sort_keys


class StoredKeys(NamedTuple):
    """What the index and the tombstones know of a write's keys."""

    has_row: Mask
    sequences: StoredSequences


@dataclass(frozen=True, kw_only=True)
class KeyedChanges:
    """A write's good records, grouped by key, with the stale ones known."""

    rows: pa.Table  # In arrival order, the stale ones too.
    deletes: Mask
    # For each column that some record leaves alone: the records that do set it.
    given: Mapping[str, Mask]
    sequence: Sequence[str]  # The sequence's columns, as `rows` spells them.
    grouped: Grouped
    has_row: Mask  # For each key, before the write.
    outcome: Outcome
    stored_sequences: StoredSequences
    is_late: bool  # They are replayed rejects, which arrived before what is stored.
    snapshots: Mask | None
    times: Integers | None


def judge_changes(
    definition: Definition,
    changes: Changes,
    grouped: Grouped,
    stored: StoredKeys,
    *,
    is_late: bool = False,
) -> KeyedChanges:
    """Compare each record's sequence with its key's stored one, and with earlier records'.

    Late records are replayed rejects, which arrived before what is stored.
    """
    rows = changes.rows
    names = stored_names(definition.sequence, rows.column_names)
    outcome = resolve(
        grouped,
        changes.deletes,
        stored.has_row,
        *_comparable(definition, grouped, rows.select(names).columns, stored.sequences),
        is_late=is_late,
        snapshots=changes.snapshots,
    )
    if changes.snapshots is not None and names and not definition.merging.scd2:
        rows = _with_earlier_sequences(rows, names, changes.snapshots, outcome, stored)
    return KeyedChanges(
        rows=rows,
        deletes=changes.deletes,
        given=changes.given,
        sequence=names,
        grouped=grouped,
        has_row=stored.has_row,
        outcome=outcome,
        stored_sequences=stored.sequences,
        is_late=is_late,
        snapshots=changes.snapshots,
        times=changes.times,
    )


def _comparable(
    definition: Definition,
    grouped: Grouped,
    sequence: Sequence[pa.ChunkedArray],
    stored: StoredSequences,
) -> tuple[Sequence[pa.ChunkedArray], StoredSequences]:
    """Replace each text column that nobody declared with columns that are in its true order."""
    is_open = [
        is_open_text(definition, name, column.type)
        for name, column in zip(definition.sequence, sequence, strict=True)
    ]
    if not any(is_open) or not (stored or grouped.has_repeats):
        return sequence, stored
    key = grouped.key_of_records()
    stored_keys = np.concatenate([key[:0], *(group for group, _ in stored)])
    columns = []
    for number, (name, column) in enumerate(zip(definition.sequence, sequence, strict=True)):
        values = pa.concat_arrays([*column.chunks, *(theirs[number] for _, theirs in stored)])
        columns += (
            sort_keys(name, values, np.append(key, stored_keys)) if is_open[number] else [values]
        )
    ours = [pa.chunked_array([column[: len(key)]]) for column in columns]
    return ours, [(stored_keys, [column[len(key) :] for column in columns])]


def _with_earlier_sequences(
    rows: pa.Table, names: Sequence[str], snapshots: Mask, outcome: Outcome, stored: StoredKeys
) -> pa.Table:
    """Give a snapshot's row the sequence of its key's last change, or null if there was none.

    A transaction that was open during the snapshot streams after it, from a lower position.
    """
    last = outcome.record[outcome.is_last]
    stored_keys = np.concatenate([last[:0], *(group for group, _ in stored.sequences)])
    stored_at = np.full(len(stored.has_row), -1)
    stored_at[stored_keys] = len(rows) + np.arange(len(stored_keys))
    streamed = last_setters(outcome, ~snapshots)
    source = np.arange(len(rows))
    source[last] = np.where(streamed >= 0, streamed, stored_at[outcome.key[outcome.is_last]])
    for number, name in enumerate(names):
        values = [*rows[name].chunks, *(theirs[number] for _, theirs in stored.sequences)]
        position = rows.schema.get_field_index(name)
        taken = pa.concat_arrays(values).take(to_indices(source))
        rows = rows.set_column(position, rows.schema[position], taken)
    return rows
