"""An export's highest sequence. A missing key whose row is newer than that is not deleted."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.fit.casting import recast
from headrace.inputs.values.arrays import Integers, Mask, one_chunk, to_mask
from headrace.table.core.definition import Definition
from headrace.table.merge.ordering import is_open_text, sort_keys


def highest(definition: Definition, sequences: pa.Table, earlier: pa.Table | None) -> pa.Table:
    """Return the highest of some sequences and an earlier one, as a table of one row."""
    if earlier is not None:
        sequences = pa.concat_tables([sequences, _widened(earlier, sequences.schema)])
    rows = np.arange(len(sequences))
    for column in _in_true_order(definition, sequences, np.zeros(len(sequences), np.int64)):
        values = column if len(rows) == len(column) else column.take(rows)
        rows = rows[to_mask(pc.equal(values, pc.max(values)))]
    return sequences.take(rows[:1])


def are_newer(definition: Definition, stored: pa.Table, limit: pa.Table) -> Mask:
    """Say which stored sequences are above the limit, as the writer would judge each."""
    count = len(stored)
    both = pa.concat_tables([_widened(stored, limit.schema), repeated(limit, count)])
    is_newer = np.zeros(count, np.bool_)
    # From the last column to the first, so that the first has the final say.
    for column in reversed(_in_true_order(definition, both, np.tile(np.arange(count), 2))):
        ours, theirs = column[:count], column[count:]
        is_newer = to_mask(pc.greater(ours, theirs)) | (to_mask(pc.equal(ours, theirs)) & is_newer)
    return is_newer


def repeated(row: pa.Table, count: int) -> pa.Table:
    return row.take(np.zeros(count, np.int64))


def _in_true_order(definition: Definition, sequences: pa.Table, key: Integers) -> list[pa.Array]:
    columns = []
    for name, column in zip(definition.sequence, map(one_chunk, sequences.columns), strict=True):
        is_open = is_open_text(definition, name, column.type)
        columns += sort_keys(name, column, key) if is_open else [column]
    return columns


def _widened(sequences: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = [
        recast(column, kind)[0]
        for column, kind in zip(sequences.columns, schema.types, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=schema)
