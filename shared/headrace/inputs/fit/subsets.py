"""Some of a batch's rows: as they stand in it, or as they would be had they come alone."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch, Notation
from headrace.inputs.roles import Roles
from headrace.inputs.values.arrays import (
    Integers,
    children_of,
    groups_of,
    list_lengths,
    list_offsets,
    one_chunk,
)
from headrace.inputs.values.plain_arrays import take_plain
from headrace.inputs.values.python_values import (
    DECIMAL_SCALE_MIN,
    UNCONVERTIBLE,
    NamedBy,
    named_by,
    unite,
)
from headrace.inputs.values.text_values import try_cast


def only_rows(batch: Batch, rows: Integers) -> Batch:
    columns = [take_plain(column, rows) for column in batch.rows.columns]
    remake = batch.remake
    return replace(
        batch.with_marks_of(rows),
        rows=_table(list(zip(batch.rows.schema, columns, strict=True))),
        locate=lambda positions: batch.locate(rows[positions]),
        numbers=None if batch.numbers is None else batch.numbers[rows],
        remake=remake and (lambda positions: remake(rows[positions])),
    )


def rows_alone(batch: Batch, rows: Integers, schema: pa.Schema, roles: Roles) -> Batch:
    """Take some rows, without the columns, fields and types that only the others brought.

    What a header or an Arrow schema says is no row's doing, and stays.
    """
    taken = only_rows(batch, rows)
    columns = list(zip(taken.rows.schema, taken.rows.columns, strict=True))
    if batch.remake and len(rows):
        made, names = batch.remake(rows), {name.lower() for name in batch.rows.column_names}
        own = zip(made.schema, made.columns, strict=True)
        kept = [(field, values) for field, values in own if field.name.lower() in names]
        kept += [(field, values) for field, values in columns if field.name in batch.from_path]
        return replace(taken, rows=_table(kept))
    stored = {name.lower() for name in schema.names}
    kept = []
    for field, column in columns:
        values = _narrowed(one_chunk(column)) if is_made_of_values(batch, field) else None
        is_named = named_by(field) is NamedBy.ALL or np.any(taken.given.get(field.name, False))
        is_needed = field.name.lower() in stored or roles.is_fixed(field.name)
        if values is None or values.type != pa.null() or is_named or is_needed:
            kept.append((field, column if values is None else values))
    return replace(taken, rows=_table(kept))


def is_made_of_values(batch: Batch, column: pa.Field) -> bool:
    """Say whether a column is what the records made it, and not what a header or a schema did."""
    return batch.notation_of(column.name) is Notation.JSON or named_by(column) is not None


def _table(columns: list[tuple[pa.Field, pa.Array | pa.ChunkedArray]]) -> pa.Table:
    schema = pa.schema([field.with_type(values.type) for field, values in columns])
    return pa.Table.from_arrays([values for _, values in columns], schema=schema)


def _narrowed(values: pa.Array) -> pa.Array:
    """Drop the parts of a type that no value needs."""
    kind = values.type
    if values.null_count == len(values):
        return pa.nulls(len(values))
    if pa.types.is_union(kind) and kind.mode == "dense":
        offsets = np.asarray(values.offsets)
        groups = sorted(groups_of(np.asarray(values.type_codes)), key=lambda group: group[1][0])
        members = [(rows, _narrowed(values.field(n).take(offsets[rows]))) for n, rows in groups]
        return unite(members, len(values))
    if pa.types.is_struct(kind) and kind.num_fields and kind != UNCONVERTIBLE:
        children = [_narrowed(child) for child in children_of(values)]
        return pa.StructArray.from_arrays(children, kind.names, mask=values.is_null())
    if pa.types.is_list(kind):
        lengths = list_lengths(values)
        starts = list_offsets(lengths)
        return pa.ListArray.from_arrays(starts, _narrowed(values.flatten()), mask=values.is_null())
    if pa.types.is_decimal(kind):
        for scale in range(DECIMAL_SCALE_MIN, min(kind.scale, 38)):
            if (shorter := try_cast(values, pa.decimal128(38, scale))) is not None:
                return shorter
    return values
