"""Planning a write: fetch what its merge rule needs, and place the rule's edits in files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.vectors import to_bitmap
from headrace.inputs.fit.fitting import Changes
from headrace.inputs.values.arrays import Integers
from headrace.table.buckets.assignment import Assignment, assign_buckets
from headrace.table.buckets.fill_counts import FillCounts
from headrace.table.buckets.packing import pack_buckets
from headrace.table.core.definition import select_named
from headrace.table.core.identity import row_hashes
from headrace.table.core.keys.hashing import Grouped, Hashes
from headrace.table.core.layout import BucketRanges
from headrace.table.core.view import TableView
from headrace.table.index.index_run import Entries
from headrace.table.index.key_index import Found
from headrace.table.journals.tombstones import absorbed_columns, absorbed_records, tombstone_records
from headrace.table.merge.choice import choose_rule
from headrace.table.merge.keyed import StoredKeys, judge_changes
from headrace.table.merge.protocol import Edits, KeySequences, RefusedRecords
from headrace.table.write.planning.late_records import judge_erased
from headrace.table.write.planning.lookup import Lookup
from headrace.table.write.planning.row_ids import with_kept_ids
from headrace.table.write.truncation.floors import Remainder, are_below_floors


@dataclass(frozen=True, kw_only=True)
class WritePlan:
    """A rule's edits, as the files to write and the rows of stored files to take out."""

    effects: Integers  # For each record, a position in `EFFECTS`.
    new_rows: list[tuple[BucketRanges, pa.Table]]
    entries: Entries  # For the index; its file numbers count in `new_rows`.
    replaced: list[tuple[DataFile, BitMap]]
    keys: Hashes  # Those that `found` numbers.
    found: Found
    removed: Integers  # The `replaced` rows, as `found` numbers them.
    assignment: Assignment
    tombstones: pa.Table | None
    notices: Sequence[str]


def plan_write(
    lookup: Lookup, fill_counts: FillCounts, changes: Changes, grouped: Grouped, *, is_late: bool
) -> WritePlan:
    """Merge the changes with what is stored, or raise `RefusedRecords`."""
    is_stale = are_below_floors(lookup.view, changes, grouped)
    erased = judge_erased(lookup.view, lookup.erased, changes, grouped)
    if erased and erased.is_late.any():
        is_stale = erased.is_late if is_stale is None else is_stale | erased.is_late
    if is_stale is None:
        plan = _merge(lookup, fill_counts, changes, grouped, is_late=is_late)
    else:
        rest = Remainder.of(changes, grouped, ~is_stale)
        try:
            plan = _merge(lookup, fill_counts, rest.changes, rest.grouped, is_late=is_late)
        except RefusedRecords as refused:
            raise RefusedRecords(
                np.flatnonzero(~is_stale)[refused.records], refused.reasons
            ) from None
        plan = replace(plan, effects=rest.all_effects(plan.effects))
    return replace(plan, notices=[*plan.notices, *erased.notices(plan.effects)]) if erased else plan


def _merge(
    lookup: Lookup, fill_counts: FillCounts, changes: Changes, grouped: Grouped, *, is_late: bool
) -> WritePlan:
    view, found = lookup.view, lookup.find(grouped.keys)
    if not len(changes.rows):
        return _place(view, fill_counts, _no_edits(changes), grouped.keys, found)
    stored_keys = StoredKeys(found.file >= 0, found.sequences)
    keyed = judge_changes(view.definition, changes, grouped, stored_keys, is_late=is_late)
    rule = choose_rule(view.definition, view.snapshot.constraints, keyed, view.now_ms() * 1000)
    stored, found = lookup.read(
        grouped.keys, found, changes.rows.schema, rule.stored_columns(keyed)
    )
    return _place(view, fill_counts, rule.apply(keyed, stored), grouped.keys, found)


def _no_edits(changes: Changes) -> Edits:
    none = np.zeros(0, np.int64)
    return Edits(
        effects=np.zeros(0, np.int8),
        removed=none,
        rows=changes.rows.slice(0, 0),
        written=KeySequences(none, []),
        position=none,
        deleted=KeySequences(none, []),
    )


def _place(
    view: TableView, fill_counts: FillCounts, edits: Edits, all_keys: Hashes, found: Found
) -> WritePlan:
    definition, rows, position = view.definition, edits.rows, edits.position
    written, old_file = edits.written, found.file[edits.written.keys]
    if definition.merging.scd2:
        keys = row_hashes(definition, rows)[1][position]
        # Only one row may take the place of the current one in its bucket, if that has gone.
        stays = (np.diff(written.keys, append=-1) != 0) & np.isin(written.keys, edits.removed)
        old_file = np.where(stays, old_file, -1)
    else:
        keys = all_keys if len(written.keys) == len(all_keys) else all_keys[written.keys]
    assignment = assign_buckets(
        view,
        fill_counts,
        select_named(rows, definition.partition_by),
        _by_position(keys.shards(definition.shards), position, 0),
        found.files,
        _by_position(old_file, position, -1),
        _by_position(found.row[written.keys], position, 0),
    )
    new_rows, file, row = _split_into_files(view, with_kept_ids(view, edits, found), assignment)
    entries = Entries(keys, file[position], row[position], list(written.sequence))
    return WritePlan(
        effects=edits.effects,
        new_rows=new_rows,
        entries=entries.sorted() if definition.merging.scd2 else entries,
        replaced=_replaced(found, edits.removed),
        keys=all_keys,
        found=found,
        removed=edits.removed,
        assignment=assignment,
        tombstones=_tombstones(view, edits, all_keys),
        notices=edits.notices,
    )


def _tombstones(view: TableView, edits: Edits, keys: Hashes) -> pa.Table | None:
    if (absorbed := edits.absorbed) is not None:
        columns = absorbed_columns(view.definition, edits.rows.schema)
        cells = {name: absorbed.cells[column.name] for name, column in columns.items()}
        return absorbed_records(keys[absorbed.key], absorbed.deletes, cells, view.stamp_ms())
    if not (view.definition.sequence and len(edits.deleted.keys)):
        return None
    return tombstone_records(keys[edits.deleted.keys], edits.deleted.sequence, view.stamp_ms())


def _replaced(found: Found, removed: Integers) -> list[tuple[DataFile, BitMap]]:
    if len(removed) == sum(map(len, found.rows)):
        return list(zip(found.files, found.rows, strict=True))
    return [(old, to_bitmap(found.row[own])) for old, own in found.rows_by_file(removed)]


def _by_position(values: Integers, position: Integers, usual: int) -> Integers:
    """Put values in the rows' order. Scattered writes are slow, so the usual value takes none."""
    ordered = np.full(len(values), usual, values.dtype)
    unusual = np.flatnonzero(values != usual)
    ordered[position[unusual]] = values[unusual]
    return ordered


def _split_into_files(
    view: TableView, rows: pa.Table, assignment: Assignment
) -> tuple[list[tuple[BucketRanges, pa.Table]], Integers, Integers]:
    """Return each file's rows, and for each row which of those it is in, and where."""
    files, members = [], []
    row_bytes = rows.nbytes / max(len(rows), 1)
    for shard_partition, rows_of in assignment.rows_by_bucket().items():
        counts = {number: len(own) for number, own in rows_of.items()}
        files += (packed := pack_buckets(view, shard_partition, counts, row_bytes))
        members += [rows_of[number] for ranges in packed for number in ranges.numbers]
    order = np.concatenate([np.zeros(0, np.int64), *members])
    if (np.diff(order) < 0).any():
        rows = rows.take(order)
    file, row = np.empty((2, len(order)), np.uint32)
    new_rows, start = [], 0
    for number, ranges in enumerate(files):
        own = order[start : start + ranges.starts[-1]]
        file[own], row[own] = number, np.arange(len(own))
        new_rows.append((ranges, rows.slice(start, len(own))))
        start += len(own)
    return new_rows, file, row
