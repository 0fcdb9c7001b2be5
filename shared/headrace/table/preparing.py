"""The part of a write that needs only the table's schema: casting, hashing and grouping."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from headrace.delta.actions import DataFile
from headrace.delta.parquet import read_data_file
from headrace.delta.vectors import unmasked
from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch, Notation, Reject
from headrace.inputs.casting import cast_column
from headrace.inputs.conform import conform
from headrace.inputs.fitting import Changes
from headrace.table.definition import Definition, stored_names
from headrace.table.keys import hash_keys
from headrace.table.merge import Grouped
from headrace.table.retyping import WouldLoseValues, retype
from headrace.table.sharing import only_shards
from headrace.table.store import TableStore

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

    def is_for(self, batches: Sequence[Batch], store: TableStore, shards: Shards) -> bool:
        is_same = list(map(id, batches)) == list(map(id, self.batches))
        table = store.snapshot.schema, store.definition
        return is_same and table == (self.schema, self.definition) and shards == self.shards


def prepare(store: TableStore, batches: Sequence[Batch], shards: Shards = None) -> Prepared:
    """Fit the records to the table, first widening the columns that they need widened."""
    roles = store.roles
    while True:
        schema = store.snapshot.schema
        changes = conform(batches, schema, roles)
        if not (narrow := _too_narrow(schema, changes)):
            return _hashed(store.definition, batches, schema, shards, changes)
        # A row that needs two columns widened must widen neither, if one of them cannot be.
        if not (refused := _cannot_widen(store, narrow)):
            with suppress(WouldLoseValues):
                retype(store, narrow[0], pa.float64(), is_widening=True)
                # The column may have been declared meanwhile.
                roles = replace(store.roles, kept_narrow=roles.kept_narrow)
                continue
        roles = replace(roles, kept_narrow=roles.kept_narrow.union(refused or narrow[:1]))


def prepare_ahead(
    store: TableStore, batches: Sequence[Batch], shards: Shards = None
) -> Prepared | None:
    """For another thread than the writer's. It leaves whatever is unusual to the writer."""
    definition = store.definition  # Before its roles, which the writer's thread may change.
    if schema := store.snapshot.schema:
        with suppress(InvalidInput):
            changes = conform(batches, schema, store.roles)
            if not _too_narrow(schema, changes):
                return _hashed(definition, batches, schema, shards, changes)
    return None


def _too_narrow(schema: pa.Schema, changes: Changes) -> list[str]:
    integers = (column for column in schema if pa.types.is_integer(column.type))
    return [column.name for column in integers if changes.rows.schema.field(column.name) != column]


def _cannot_widen(store: TableStore, names: list[str]) -> list[str]:
    """The first column's values are not read, since widening it checks them."""
    files = store.snapshot.files.values()
    if sum(file.rows or 0 for file in files) > store.options.widen_max_rows:
        return names

    def loses_values(file: DataFile, name: str) -> bool:
        values = read_data_file(store.storage, file, store.columns([name]))[name]
        _, lost = cast_column(values, pa.float64(), Notation.TYPED, declared=True)
        return lost is not None and bool((lost & unmasked(store.mask(file), len(values))).any())

    return [name for name in names[1:] if any(loses_values(file, name) for file in files)]


def _hashed(
    definition: Definition,
    batches: Sequence[Batch],
    schema: pa.Schema,
    shards: Shards,
    changes: Changes,
) -> Prepared:
    all_rejects, names = changes.rejects, changes.rows.column_names
    keys = changes.rows.select(stored_names(definition.key, names) if names else [])
    hashes = hash_keys(keys)
    if shards is not None and len(shards) < definition.shards:
        changes, hashes = only_shards(batches, changes, hashes, keys.schema, definition, shards)
    grouped = Grouped.by_key(hashes) if len(hashes) else None
    return Prepared(batches, schema, definition, shards, changes, grouped, all_rejects)
