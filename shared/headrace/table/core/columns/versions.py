"""Which of today's columns each column of an earlier version is."""

from dataclasses import replace

import pyarrow as pa

from headrace.delta.column_mapping import identity_of, is_mapped, physical_name
from headrace.inputs.column_change import ColumnChange, name_after
from headrace.inputs.roles import Roles
from headrace.table.core.columns.rules import roles_after
from headrace.table.core.view import TableView


def todays_names(view: TableView, version: int, schema: pa.Schema) -> dict[str, str]:
    """Return the view's name for each column of a version's schema that it still has.

    The view must have reached that version.
    """
    changes = [c for c in view.definition.shaping.column_changes if (c.version or 0) > version]
    by_name = {column.name.lower(): column.name for column in view.snapshot.schema}
    by_physical = {physical_name(column): column.name for column in view.snapshot.schema}
    found = {}
    for column in schema:
        name = name_after(changes, column.name) or ""
        if is_mapped(view.snapshot):
            # When mapping is turned on, a column's name becomes its physical name.
            today = by_physical.get(physical_name(column) if identity_of(column) else name)
        else:
            today = by_name.get(name.lower())
        if today:
            found[column.name] = today
    return found


def roles_at(view: TableView, version: int, schema: pa.Schema) -> Roles:
    """Return the table's roles, with its key, sequence and partitions as a version calls them."""
    roles, names = view.definition.roles, todays_names(view, version, schema)
    back = ColumnChange(renamed={today: old for old, today in names.items()})
    return replace(
        roles,
        key=roles_after(roles.key, back),
        sequence=roles_after(roles.sequence, back),
        partition_by=roles_after(roles.partition_by, back),
    )
