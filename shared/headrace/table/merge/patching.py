"""Whole rows from patches: the fields that they leave alone come from the stored rows."""

import numpy as np
import pyarrow as pa

from headrace.delta.parquet import read_rows
from headrace.inputs.fit.fitting import Changes
from headrace.inputs.values.arrays import Integers, one_chunk, to_indices
from headrace.parallel import map_in_threads
from headrace.storage.storage import Storage
from headrace.table.index.key_index import Found
from headrace.table.merge.effects import Outcome, last_setters


def patched_rows(
    storage: Storage, changes: Changes, outcome: Outcome, found: Found, wanted: Integers
) -> pa.Table:
    """Return the final row of the wanted keys, which count among the outcome's distinct keys."""
    keys = outcome.key[outcome.is_last][wanted]
    last = outcome.record[outcome.is_last][wanted]
    setters = {name: last_setters(outcome, sets)[wanted] for name, sets in changes.given.items()}
    incomplete = np.logical_or.reduce([setter < 0 for setter in setters.values()])
    schema = changes.rows.schema
    old, position = _read_stored(
        storage,
        found,
        keys[incomplete & (found.file[keys] >= 0)],
        pa.schema([schema.field(name) for name, setter in setters.items() if (setter < 0).any()]),
    )
    stored = np.where(position[keys] >= 0, position[keys] + len(changes.rows), -1)
    columns = []
    for name, column in zip(schema.names, changes.rows.columns, strict=True):
        source = setters.get(name, last)
        if name in old.column_names:
            column = pa.chunked_array([*column.chunks, *old[name].chunks], column.type)
            source = np.where(source >= 0, source, stored)
        columns.append(one_chunk(column).take(to_indices(source)))
    return pa.Table.from_arrays(columns, schema=schema)


def _read_stored(
    storage: Storage, found: Found, keys: Integers, schema: pa.Schema
) -> tuple[pa.Table, Integers]:
    """Return the rows of these keys, and for every probed key its position among them, or -1."""
    groups = [(file, own[np.argsort(found.row[own])]) for file, own in found.rows_by_file(keys)]
    pieces = map_in_threads(
        lambda group: read_rows(storage, group[0], schema, found.row[group[1]]), groups
    )
    position = np.full(len(found.file), -1)
    position[np.concatenate([keys[:0], *(own for _, own in groups)])] = np.arange(len(keys))
    return pa.concat_tables(pieces or [schema.empty_table()]), position
