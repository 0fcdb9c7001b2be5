"""The part of a write that needs only the table's schema: casting, hashing and grouping."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.fit.conform import conform
from headrace.inputs.fit.fitting import Changes
from headrace.inputs.fit.widening import changed_columns
from headrace.table.core.definition import Definition, stored_names
from headrace.table.core.keys import Grouped, hash_keys
from headrace.table.core.view import TableView
from headrace.table.write.retyping import WouldLoseValues, widen
from headrace.table.write.sharing import only_shards

Shards = frozenset[int] | None


@dataclass(frozen=True)
class Prepared:
    batches: Sequence[Batch]
    schema: pa.Schema  # The table's at the time.
    definition: Definition
    shards: Shards
    changes: Changes
    grouped: Grouped | None
    all_rejects: Sequence[Reject]  # Those of other shards too.

    def is_for(self, batches: Sequence[Batch], view: TableView, shards: Shards) -> bool:
        is_same = list(map(id, batches)) == list(map(id, self.batches))
        table = view.snapshot.schema, view.definition
        return is_same and table == (self.schema, self.definition) and shards == self.shards


def prepare(
    view: TableView, batches: Sequence[Batch], shards: Shards = None, *, may_pause: bool = False
) -> Prepared:
    """Fit the records to the table, first widening the columns that they need widened.

    Where it may pause, it raises `Paused` after each step of a widening but the last.
    """
    kept_narrow: frozenset[str] = frozenset()
    while True:
        schema = view.snapshot.schema
        changes = conform(batches, schema, replace(view.roles, kept_narrow=kept_narrow))
        if not (wider := changed_columns(schema, changes.rows.schema)):
            return _hashed(view.definition, batches, schema, shards, changes)
        if not _may_rewrite(view):
            kept_narrow |= {column.name for column in wider}
            continue
        try:
            widen(view, schema, wider, changes.learned.valueless, may_pause=may_pause)
        except WouldLoseValues as error:
            kept_narrow |= {error.column}


def prepare_ahead(
    view: TableView, batches: Sequence[Batch], shards: Shards = None
) -> Prepared | None:
    """For another thread than the writer's. It leaves whatever is unusual to the writer."""
    definition = view.definition  # Before its roles, which the writer's thread may change.
    if schema := view.snapshot.schema:
        with suppress(InvalidInput):
            changes = conform(batches, schema, view.roles)
            if not changed_columns(schema, changes.rows.schema):
                return _hashed(definition, batches, schema, shards, changes)
    return None


def _may_rewrite(view: TableView) -> bool:
    files, most = view.snapshot.files.values(), view.options.widen_max_rows
    if not view.may_mask and any(file.vector for file in files):
        return False
    return most is None or sum(file.rows or 0 for file in files) <= most


def _hashed(
    definition: Definition,
    batches: Sequence[Batch],
    schema: pa.Schema,
    shards: Shards,
    changes: Changes,
) -> Prepared:
    all_rejects, names = changes.rejects, changes.rows.column_names
    keys = changes.rows.select(stored_names(definition.key, names) if names else [])
    hashes = hash_keys(keys, definition.hash_types)
    if shards is not None and len(shards) < definition.shards:
        changes, hashes = only_shards(batches, changes, hashes, keys.schema, definition, shards)
    grouped = Grouped.by_key(hashes) if len(hashes) else None
    return Prepared(batches, schema, definition, shards, changes, grouped, all_rejects)
