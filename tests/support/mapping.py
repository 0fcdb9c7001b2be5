"""Tables that map their columns, changed by bare commits as another program would."""

import pyarrow as pa

from headrace import Table
from headrace.delta.actions import commit_info
from headrace.delta.column_mapping import MODE
from headrace.table.core.metadata import metadata_actions, stored_form
from headrace.table.core.transaction import transact
from support.tables import open_view


def map_columns(path):
    transact(view := open_view(path), lambda t: t.commit("SET", settings={MODE: "name"}))
    return view


def mapped_table(path, first_rows, **definition):
    """Its first columns' physical names are their own, so that a mix-up finds wrong values."""
    table = Table.create(path, key="id", **definition)
    table.upsert(first_rows)
    map_columns(path)
    return table


def change_columns(path, **names):
    """Rename columns in one commit. None drops one."""
    view = open_view(path)
    renamed = ((column, names.get(column.name, column.name)) for column in view.snapshot.schema)
    schema = pa.schema(column.with_name(name) for column, name in renamed if name)
    form = stored_form(view.snapshot, view.definition)
    actions = metadata_actions(view.snapshot, view.definition, schema, {}, 0, form, {})
    assert view.log.commit([commit_info("CHANGE COLUMN", view.now_ms()), *actions])
    view.catch_up()
    return view
