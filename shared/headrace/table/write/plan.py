"""From good records and what the table holds, to the rows to add and the rows to take out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.constraints import violations
from headrace.delta.vectors import to_bitmap
from headrace.errors import BadRows
from headrace.inputs.fit.fitting import Changes
from headrace.inputs.values.arrays import Integers, Mask, groups_of, one_chunk, to_indices
from headrace.table.buckets.assignment import Assignment, assign_buckets
from headrace.table.buckets.fill_counts import FillCounts
from headrace.table.core.definition import Definition, stored_names
from headrace.table.core.keys import Grouped
from headrace.table.core.layout import BucketId
from headrace.table.core.view import TableView
from headrace.table.index.index_run import Entries
from headrace.table.index.key_index import Found
from headrace.table.merge.effects import Outcome, Stored, last_setters, resolve
from headrace.table.merge.ordering import is_open_text, sort_keys
from headrace.table.merge.patching import patched_rows
from headrace.table.merge.tombstones import tombstone_records


@dataclass(frozen=True, kw_only=True)
class WritePlan:
    effects: Integers
    new_rows: list[tuple[BucketId, pa.Table]]
    entries: Entries  # For the index; its file numbers count in `new_rows`.
    replaced: list[tuple[DataFile, BitMap]]
    assignment: Assignment
    tombstones: pa.Table | None


def plan_write(
    view: TableView,
    fill_counts: FillCounts,
    changes: Changes,
    grouped: Grouped,
    found: Found,
    *,
    is_late: bool,
) -> WritePlan:
    definition, rows = view.definition, changes.rows
    sequence = rows.select(stored_names(definition.sequence, rows.column_names)).columns
    outcome = resolve(
        grouped,
        changes.deletes,
        found.file >= 0,
        *_comparable(definition, grouped, sequence, found.sequences),
        is_late=is_late,
        snapshots=changes.snapshots,
    )
    key, record = outcome.key[outcome.is_last], outcome.record[outcome.is_last]
    if changes.snapshots is not None and sequence:
        changes = _with_earlier_sequences(changes, changes.snapshots, definition, outcome, found)
        rows = changes.rows
        sequence = rows.select(stored_names(definition.sequence, rows.column_names)).columns
    replaced = [
        (file, to_bitmap(found.row[own]))
        for file, own in found.rows_by_file(key[found.file[key] >= 0])
    ]

    tombstones = None
    surviving: Integers = np.arange(len(key))
    if changes.deletes.any():
        gone = changes.deletes[record]
        if sequence and gone.any():
            last_sequence = [one_chunk(column).take(record[gone]) for column in sequence]
            tombstones = tombstone_records(grouped.keys[key[gone]], last_sequence, view.stamp_ms())
        surviving, key, record = surviving[~gone], key[~gone], record[~gone]
    keys = grouped.keys if len(key) == len(grouped.keys) else grouped.keys[key]

    # Files keep the rows' arrival order, which is often the order that readers filter by.
    position = record  # Of each key's row, among the rows to write.
    if len(record) < len(rows):
        is_written = np.zeros(len(rows), np.bool_)
        is_written[record] = True
        position = np.cumsum(is_written)[record] - 1
        rows = rows if changes.given else rows.filter(is_written)
    if changes.given:
        wanted = _by_position(surviving, position, 0)
        rows = patched_rows(view.storage, changes, outcome, found, wanted)
        for name, rules in view.snapshot.constraints.items():
            for faulty, complaint in violations(rules, one_chunk(rows[name])):
                if faulty.any():
                    raise BadRows(f"A patch would insert a row that {complaint} Give it a value.")

    assignment = assign_buckets(
        view,
        fill_counts,
        rows.select(stored_names(definition.partition_by, rows.column_names)),
        _by_position(keys.shards(definition.shards), position, 0),
        found.files,
        _by_position(found.file[key], position, -1),
    )
    new_rows, file, row = _split_by_bucket(rows, assignment)
    sequence = [one_chunk(column).take(record) for column in sequence]
    return WritePlan(
        effects=outcome.effects,
        new_rows=new_rows,
        entries=Entries(keys, file[position], row[position], sequence),
        replaced=replaced,
        assignment=assignment,
        tombstones=tombstones,
    )


def _comparable(
    definition: Definition, grouped: Grouped, sequence: Sequence[pa.ChunkedArray], stored: Stored
) -> tuple[Sequence[pa.ChunkedArray], Stored]:
    """Replace each text column that nobody declared with columns that are in its true order."""
    is_open = [
        is_open_text(definition, name, column.type)
        for name, column in zip(definition.sequence, sequence, strict=True)
    ]
    if not any(is_open) or not (stored or grouped.has_repeats):
        return sequence, stored
    key = np.empty(len(grouped.record), np.int64)
    key[grouped.record] = grouped.key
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
    changes: Changes, snapshots: Mask, definition: Definition, outcome: Outcome, found: Found
) -> Changes:
    """Give a snapshot's row the sequence of its key's last change, or null if there was none.

    A transaction that was open during the snapshot streams after it, from a lower position.
    """
    rows, last = changes.rows, outcome.record[outcome.is_last]
    stored_keys = np.concatenate([last[:0], *(group for group, _ in found.sequences)])
    stored_at = np.full(len(found.file), -1)
    stored_at[stored_keys] = len(rows) + np.arange(len(stored_keys))
    streamed = last_setters(outcome, ~snapshots)
    source = np.arange(len(rows))
    source[last] = np.where(streamed >= 0, streamed, stored_at[outcome.key[outcome.is_last]])
    for number, name in enumerate(stored_names(definition.sequence, rows.column_names)):
        values = [*rows[name].chunks, *(theirs[number] for _, theirs in found.sequences)]
        position = rows.schema.get_field_index(name)
        taken = pa.concat_arrays(values).take(to_indices(source))
        rows = rows.set_column(position, rows.schema[position], taken)
    return replace(changes, rows=rows)


def _by_position(values: Integers, position: Integers, usual: int) -> Integers:
    """Put values in the rows' order. Scattered writes are slow, so the usual value takes none."""
    ordered = np.full(len(values), usual, values.dtype)
    unusual = np.flatnonzero(values != usual)
    ordered[position[unusual]] = values[unusual]
    return ordered


def _split_by_bucket(
    rows: pa.Table, assignment: Assignment
) -> tuple[list[tuple[BucketId, pa.Table]], Integers, Integers]:
    """Return each bucket's rows, and for each row which of those it is in, and where."""
    groups = list(groups_of(assignment.bucket))
    if (np.diff(assignment.bucket) < 0).any():
        rows = rows.take(np.concatenate([members for _, members in groups]))
    file, row = np.empty((2, len(assignment.bucket)), np.uint32)
    new_rows = []
    start = 0
    for number, (bucket, members) in enumerate(groups):
        file[members], row[members] = number, np.arange(len(members))
        new_rows.append((assignment.buckets[bucket], rows.slice(start, len(members))))
        start += len(members)
    return new_rows, file, row
