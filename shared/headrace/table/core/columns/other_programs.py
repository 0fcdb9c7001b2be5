"""Following the renames and drops that another program makes in a table with column mapping."""

from dataclasses import replace

import pyarrow as pa

from headrace.delta.column_mapping import identity_of
from headrace.inputs.column_change import ColumnChange
from headrace.inputs.roles import is_among
from headrace.table.core.columns.rules import rules_after, with_change, without_former
from headrace.table.core.definition import Definition


def with_column_ids(definition: Definition, schema: pa.Schema) -> Definition:
    """Return the definition to commit with a schema, which knows its columns by their ids."""
    if (ids := _column_ids(schema)) == definition.learned.column_ids:
        return definition
    return replace(definition, learned=replace(definition.learned, column_ids=ids))


def unrecorded_change(definition: Definition, schema: pa.Schema) -> ColumnChange:
    """Return what has become of the columns since the definition was committed."""
    # An id alone will not do, since a table that is replaced may number its columns afresh.
    known, now = (
        {(number, physical): name for number, physical, name in ids}
        for ids in (definition.learned.column_ids, _column_ids(schema))
    )
    lost = [name for identity, name in known.items() if now and identity not in now]
    # A new column stands in for its namesake, but for the key or sequence only in such a table.
    needed = [] if known.keys().isdisjoint(now) else [*definition.key, *definition.sequence]
    added = [name for n, name in now.items() if n not in known and not is_among(name, needed)]
    return ColumnChange(
        renamed={name: now[n] for n, name in known.items() if now.get(n, name) != name},
        dropped=[name for name in lost if not is_among(name, added)],
    )


def followed(definition: Definition, change: ColumnChange, schema: pa.Schema) -> Definition:
    """Return the definition to work by. It keeps the old ids, so the next commit stores it."""
    if change:
        # The journals stay as they are, and tombstones know ignored columns by their places.
        ignored = [change.after(name) or name for name in definition.merging.scd2_ignore]
        definition = rules_after(definition, change, schema.names)
        definition = replace(definition, merging=replace(definition.merging, scd2_ignore=ignored))
        definition = with_change(definition, change, forwards=True)
    if not definition.shaping.former:
        return definition
    made = definition.shaping.derive
    return without_former(definition, [name for name in schema.names if not is_among(name, made)])


def _column_ids(schema: pa.Schema) -> tuple[tuple[int, str, str], ...]:
    found = ((identity_of(column), column.name) for column in schema)
    return tuple((own.id, own.physical_name, name) for own, name in found if own)
