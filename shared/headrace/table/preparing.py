"""The part of a write that needs only the table's schema: casting, hashing and grouping."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from headrace.errors import BadRows, InvalidInput
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.conform import conform
from headrace.inputs.fitting import Changes
from headrace.table.definition import Definition, stored_names
from headrace.table.keys import hash_keys
from headrace.table.merge import Grouped
from headrace.table.retyping import WouldLoseValues, retype
from headrace.table.store import TableStore


@dataclass(frozen=True)
class Prepared:
    batches: Sequence[Batch]
    schema: pa.Schema  # The table's at the time.
    changes: Changes
    grouped: Grouped | None

    def is_for(self, batches: Sequence[Batch], schema: pa.Schema) -> bool:
        return list(map(id, batches)) == list(map(id, self.batches)) and schema == self.schema


def prepare(store: TableStore, batches: Sequence[Batch], *, may_reject: bool) -> Prepared:
    """Fit the records to the table, first widening the columns that they need widened."""
    roles = store.definition.roles
    while True:
        schema = store.snapshot.schema
        changes = conform(batches, schema, roles)
        narrow = _too_narrow(schema, changes)
        files = store.snapshot.files.values()
        if narrow and sum(file.rows or 0 for file in files) > store.options.widen_max_rows:
            roles = replace(roles, may_widen=False)
            continue
        if changes.rejects and not may_reject:
            raise _bad_rows(changes.rejects)
        if not narrow:
            return Prepared(batches, schema, changes, _group(store.definition, changes))
        try:
            retype(store, narrow[0], pa.float64())
        except WouldLoseValues:
            roles = replace(roles, may_widen=False)


def prepare_ahead(store: TableStore, batches: Sequence[Batch]) -> Prepared | None:
    """For another thread than the writer's. It leaves whatever is unusual to the writer."""
    schema = store.snapshot.schema
    with suppress(InvalidInput):
        if schema and not _too_narrow(
            schema, changes := conform(batches, schema, store.definition.roles)
        ):
            return Prepared(batches, schema, changes, _group(store.definition, changes))
    return None


def _too_narrow(schema: pa.Schema, changes: Changes) -> list[str]:
    integers = (column for column in schema if pa.types.is_integer(column.type))
    return [column.name for column in integers if changes.rows.schema.field(column.name) != column]


def _group(definition: Definition, changes: Changes) -> Grouped | None:
    if len(changes.rows) == 0:
        return None
    keys = changes.rows.select(stored_names(definition.key, changes.rows.column_names))
    return Grouped.by_key(hash_keys(keys))


def _bad_rows(found: Sequence[Reject]) -> BadRows:
    others = f" {len(found) - 1:,} more are bad too." if len(found) > 1 else ""
    return BadRows(
        f"{found[0]}{others} Nothing was written: correct the rows, or pass "
        'on_bad_rows="reject" to write the good ones.'
    )
