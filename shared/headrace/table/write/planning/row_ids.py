"""The ids that updated rows keep, in a table with row tracking."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.row_tracking import check_is_not_hidden, hidden_columns
from headrace.inputs.merging import START_AT
from headrace.inputs.values.arrays import one_chunk, to_indices
from headrace.table.core.definition import select_named, stored_names
from headrace.table.core.identity import of_versions
from headrace.table.core.keys.hashing import hash_keys
from headrace.table.core.view import TableView
from headrace.table.index.key_index import Found
from headrace.table.merge.protocol import Edits


def with_kept_ids(view: TableView, edits: Edits, found: Found) -> pa.Table:
    """Return the rows to write, each with the id of the row that it updates, or else with null."""
    rows = edits.rows
    if not (hidden := hidden_columns(view.snapshot)):
        return rows
    check_is_not_hidden(rows.schema, hidden)
    ids = hidden[0]
    if view.definition.merging.scd2:
        names = stored_names([*view.definition.key, START_AT], rows.column_names)
        schema = pa.schema([*map(rows.schema.field, names), ids])
        old, _ = found.read(view.storage, edits.removed, schema)
        same = pc.index_in(_versions(view, rows), _versions(view, old))
    else:
        keys = edits.written.keys
        old, order = found.read(view.storage, keys[found.file[keys] >= 0], pa.schema([ids]))
        of_key, of_row = np.full(len(found.file), -1), np.full(len(rows), -1)
        of_key[order] = np.arange(len(order))
        of_row[edits.position] = of_key[keys]
        same = to_indices(of_row)
    return rows.append_column(ids, one_chunk(old[ids.name]).take(same))


def without_ids(view: TableView, rows: pa.Table) -> pa.Table:
    return rows.drop_columns([column.name for column in hidden_columns(view.snapshot)[:1]])


def _versions(view: TableView, rows: pa.Table) -> pa.Array:
    """A history's version is known by its start, so that ending it is an update."""
    if not len(rows):
        return pa.array([], pa.binary(16))
    keys = select_named(rows, view.definition.key)
    hashes = of_versions(hash_keys(keys, view.definition.hash_types), rows[START_AT])
    words = pa.py_buffer(np.stack([hashes.high, hashes.low], axis=1))
    return pa.Array.from_buffers(pa.binary(16), len(rows), [None, words])
