"""Rows that `where` has left out and that have no key of the table's, so nothing to delete."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Batch
from headrace.inputs.fit.fitting import cast_cells
from headrace.inputs.fit.growth import grow_schema
from headrace.inputs.fit.markers import position_of
from headrace.inputs.fit.subsets import only_rows, rows_alone
from headrace.inputs.fit.widening import wider_type
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.values.arrays import one_chunk, to_mask
from headrace.inputs.values.plain_arrays import are_given, simplify


class KeylessRows:
    """Takes such rows out of a write's batches in turn, so that they steer no key's type."""

    def __init__(self, schema: pa.Schema, roles: Roles) -> None:
        self._roles = roles
        self._keys = pa.schema(column for column in schema if is_among(column.name, roles.key))

    def without(self, batch: Batch) -> Batch:
        roles, left_out = self._roles, batch.left_out
        positions = [position_of(name, batch) for name in roles.key]
        if not roles.shaping.where or not len(batch.rows) or None in positions:
            return batch
        keys = replace(batch, rows=batch.rows.select(positions), remake=None)
        self._learn_types(keys)
        if left_out is None:
            return batch
        kinds = {column.name.lower(): column for column in self._keys}
        has_key = np.ones(len(batch.rows), np.bool_)
        for name, cells in zip(keys.rows.column_names, keys.rows.columns, strict=True):
            column = kinds.get(name.lower())
            if column is None or column.type == pa.null():
                has_key &= are_given(simplify(one_chunk(cells)))
                continue
            values, misfits = cast_cells(batch, name, cells, column.type, roles)
            if misfits is not None:  # An earlier record may have widened the key.
                kind = wider_type(batch, name, column, one_chunk(cells), roles)
                values, _ = cast_cells(batch, name, cells, kind, roles)
            has_key &= ~to_mask(pc.is_null(values, nan_is_null=True))
        if len(kept := np.flatnonzero(has_key | ~left_out)) == len(batch.rows):
            return batch
        return replace(only_rows(batch, kept), filtered=batch.filtered + len(has_key) - len(kept))

    def _learn_types(self, keys: Batch) -> None:
        if sum(kind != pa.null() for kind in self._keys.types) == len(self._roles.key):
            return
        if keys.left_out is not None and not keys.left_out.all():
            keys = rows_alone(keys, np.flatnonzero(~keys.left_out), self._keys, self._roles)
        columns = {name.lower(): (name, keys.rows[name]) for name in keys.rows.column_names}
        self._keys = grow_schema(self._keys, columns, keys, replace(self._roles, partition_by=()))
