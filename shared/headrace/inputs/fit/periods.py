"""The two columns that a table with `scd2` adds to its records', and the records' times."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.delta.schema import TIMESTAMP
from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch, Operation
from headrace.inputs.merging import PERIOD
from headrace.inputs.roles import Roles, is_among


def for_history(batch: Batch, roles: Roles) -> Batch:
    for name in (name for name in batch.rows.column_names if is_among(name, PERIOD)):
        if batch.deletes is None and batch.operation is Operation.DELETE:
            continue  # Such as rows that were read from the table. Only their keys count.
        raise InvalidInput(
            f"{batch.origin or 'The batch'} has a column {name!r}, which a table with scd2 fills "
            "in by itself; rename it or drop it."
        )
    if roles.sequence or batch.modified_us is None or batch.times is not None:
        return batch
    return replace(batch, times=np.full(len(batch.rows), batch.modified_us))


def period_columns(schema: pa.Schema, sequence: Sequence[str]) -> list[pa.Field]:
    """They have the sequence's type: a struct if it has several columns, and a time if none."""
    by_lower = {column.name.lower(): column for column in schema}
    parts = [by_lower[name.lower()] for name in sequence]
    struct = pa.struct([(part.name, part.type) for part in parts])
    kind = struct if parts[1:] else parts[0].type if parts else TIMESTAMP
    return [pa.field(name, kind) for name in PERIOD]


def with_period(rows: pa.Table, stored: pa.Schema, sequence: Sequence[str]) -> pa.Table:
    """Add the two columns as nulls, in the places that the table has them."""
    if not rows.num_columns:
        return rows
    for column in period_columns(rows.schema, sequence):
        if (position := stored.get_field_index(column.name)) < 0:
            position = rows.num_columns
        elif stored[position].type == column.type:
            column = stored[position]
        rows = rows.add_column(position, column, pa.nulls(len(rows), column.type))
    return rows
