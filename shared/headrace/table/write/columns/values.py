"""Stored values in another type."""

import pyarrow as pa

from headrace.delta.schema import type_name
from headrace.errors import InvalidInput
from headrace.inputs.fit.casting import recast
from headrace.inputs.fit.leaves import leaves_of
from headrace.inputs.values.arrays import Mask, one_chunk
from headrace.inputs.values.json_values import to_json, to_python
from headrace.inputs.values.names import FieldPath
from headrace.inputs.values.plain_arrays import has_value


class WouldLoseValues(InvalidInput):
    """A stored value does not fit the new type."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


def check_is_empty(column: pa.Field, cells: pa.ChunkedArray, paths: frozenset[FieldPath]) -> None:
    for leaf in leaves_of(column, one_chunk(cells)) if paths else ():
        if leaf.path in paths and any(map(has_value, leaf.values)):
            raise WouldLoseValues(f"Column {column.name!r} has values already.", column.name)


def spelled(old: pa.ChunkedArray) -> pa.Array:
    values, misfits = recast(old, pa.string())
    if misfits is None:
        return values
    return pa.array([None if v is None else to_json(v) for v in to_python(old)], pa.string())


def converted(old: pa.ChunkedArray, column: pa.Field, live: Mask | bool) -> pa.Array:
    values, misfits = recast(old, column.type)
    if misfits is not None and len(lost := old.filter(misfits & live)):
        raise WouldLoseValues(
            f"Column {column.name!r} holds {to_json(to_python(lost[:1])[0])[:60]}, which does not "
            f"fit {type_name(column.type)}; change that row, or choose another type.",
            column.name,
        )
    return values
