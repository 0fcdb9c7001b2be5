"""Planning a write: fetch what its merge rule needs, and place the rule's edits in files."""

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
from headrace.table.cache.patch_cache import PatchCache
from headrace.table.core.definition import stored_names
from headrace.table.core.keys import Grouped, Hashes
from headrace.table.core.layout import BucketRanges
from headrace.table.core.view import TableView
from headrace.table.index.index_run import Entries
from headrace.table.index.key_index import Found
from headrace.table.journals.tombstones import tombstone_records
from headrace.table.merge.choice import choose_rule
from headrace.table.merge.keyed import StoredKeys, judge_changes
from headrace.table.merge.protocol import Edits, KeySequences, StoredRows, Wanted
from headrace.table.write.truncation.floors import Remainder, are_below_floors

_NO_CELLS = pa.table({})


@dataclass(frozen=True, kw_only=True)
class WritePlan:
    """A rule's edits, as the files to write and the rows of stored files to take out."""

    effects: Integers  # For each record, a position in `EFFECTS`.
    new_rows: list[tuple[BucketRanges, pa.Table]]
    entries: Entries  # For the index; its file numbers count in `new_rows`.
    replaced: list[tuple[DataFile, BitMap]]
    found: Found
    removed: Integers  # The keys of the `replaced` rows, as `found` numbers them.
    assignment: Assignment
    tombstones: pa.Table | None


def plan_write(
    view: TableView,
    fill_counts: FillCounts,
    cache: PatchCache,
    changes: Changes,
    grouped: Grouped,
    found: Found,
    *,
    is_late: bool,
) -> WritePlan:
    """Merge the changes with what is stored. `found.sequences` must include the tombstones'."""
    if (is_below := are_below_floors(view, changes, grouped)) is not None:
        rest = Remainder.of(changes, grouped, found, ~is_below)
        if is_below.all():
            plan = _place(view, fill_counts, _no_edits(changes), grouped.keys, found)
        else:
            plan = plan_write(view, fill_counts, cache, *rest.records, is_late=is_late)
        effects, removed = rest.all_effects(plan.effects), rest.keys[plan.removed]
        return replace(plan, effects=effects, found=found, removed=removed)
    stored_keys = StoredKeys(found.file >= 0, found.sequences)
    keyed = judge_changes(view.definition, changes, grouped, stored_keys, is_late=is_late)
    rule = choose_rule(view.definition, view.snapshot.constraints, keyed)
    stored = _read_stored(cache, found, changes.rows.schema, rule.stored_columns(keyed))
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


def _read_stored(
    cache: PatchCache, found: Found, schema: pa.Schema, wanted: Wanted | None
) -> StoredRows:
    cache.drop_unneeded()
    if wanted is None:
        return StoredRows(_NO_CELLS, np.broadcast_to(-1, len(found.file)))
    keys, chosen = wanted.keys, pa.schema(map(schema.field, wanted.columns))
    groups = [(file, own[np.argsort(found.row[own])]) for file, own in found.rows_by_file(keys)]
    pieces = cache.read(schema, wanted.columns, [(file, found.row[own]) for file, own in groups])
    position = np.full(len(found.file), -1)
    position[np.concatenate([keys[:0], *(own for _, own in groups)])] = np.arange(len(keys))
    return StoredRows(pa.concat_tables(pieces or [chosen.empty_table()]), position)


def _place(
    view: TableView, fill_counts: FillCounts, edits: Edits, all_keys: Hashes, found: Found
) -> WritePlan:
    definition, rows, position = view.definition, edits.rows, edits.position
    written, deleted = edits.written, edits.deleted
    tombstones = None
    if definition.sequence and len(deleted.keys):
        tombstones = tombstone_records(all_keys[deleted.keys], deleted.sequence, view.stamp_ms())
    keys = all_keys if len(written.keys) == len(all_keys) else all_keys[written.keys]
    assignment = assign_buckets(
        view,
        fill_counts,
        rows.select(stored_names(definition.partition_by, rows.column_names)),
        _by_position(keys.shards(definition.shards), position, 0),
        found.files,
        _by_position(found.file[written.keys], position, -1),
        _by_position(found.row[written.keys], position, 0),
    )
    new_rows, file, row = _split_into_files(view, rows, assignment)
    return WritePlan(
        effects=edits.effects,
        new_rows=new_rows,
        entries=Entries(keys, file[position], row[position], list(written.sequence)),
        replaced=_replaced(found, edits.removed),
        found=found,
        removed=edits.removed,
        assignment=assignment,
        tombstones=tombstones,
    )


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
