"""The limit on records that share few names, as each name costs a cell in every record."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from operator import methodcaller
from typing import Any

import pyarrow as pa

from headrace.errors import InvalidInput

CELLS_FREE = 20_000_000  # So many cells are allowed, however few values they hold.
_CELLS_PER_VALUE_MAX = 100
_NESTED = (Mapping, list, tuple)
_LEVELS_MAX = 100  # A value may hold itself.


def is_too_sparse(cells: int, values: int) -> bool:
    return cells > max(CELLS_FREE, _CELLS_PER_VALUE_MAX * values)


def check_sparseness(
    records: Sequence[Mapping[str, Any]], names: Collection[str], schema: pa.Schema
) -> None:
    # The table's own columns take their cells whether or not a record names them.
    stored = {column.name.lower() for column in schema}
    own = len(records) * sum(name.lower() not in stored for name in names)
    cells, values = _spread(records, own, len(records), pa.struct(schema), 0)
    if is_too_sparse(cells, values):
        raise InvalidInput(
            f"The records share too few names: {len(records):,} of them would take {cells:,} "
            f"cells for {values:,} values, and the limit is {_CELLS_PER_VALUE_MAX} cells a value. "
            "Put the names that vary into a map or a JSON text, or send fewer records at a time."
        )


def _spread(
    objects: Sequence[Mapping[str, Any]], cells: int, length: int, stored: pa.DataType, level: int
) -> tuple[int, int]:
    """Add the cells that nested values take to those of the objects, and count all the values."""
    values = sum(map(len, objects))
    kinds = set(map(type, chain.from_iterable(map(methodcaller("values"), objects))))
    nested_kinds = {kind for kind in kinds if issubclass(kind, _NESTED)}
    nested = defaultdict(list)
    for each in objects if nested_kinds else ():
        for name, value in each.items():
            if type(value) in nested_kinds:
                nested[name].append(value)
    types = {field.name: field.type for field in stored} if pa.types.is_struct(stored) else {}
    for name, members in nested.items():
        inner = _spread_nested(members, length, types.get(name, pa.null()), level + 1)
        cells, values = cells + inner[0], values + inner[1]
    return cells, values


def _spread_nested(
    members: list[Any], length: int, stored: pa.DataType, level: int
) -> tuple[int, int]:
    cells = values = 0
    while members and level < _LEVELS_MAX and not pa.types.is_map(stored):
        kinds = set(map(type, members))
        mappings = {kind for kind in kinds if issubclass(kind, Mapping)}
        if mappings:
            objects = [member for member in members if type(member) in mappings]
            own = length * len(set(chain.from_iterable(objects)))
            inner = _spread(objects, own, length, stored, level)
            cells, values = cells + inner[0], values + inner[1]
        lists = {kind for kind in kinds if issubclass(kind, list | tuple)}
        members = [element for m in members if type(m) in lists for element in m] if lists else []
        length, level = len(members), level + 1
        stored = stored.value_type if pa.types.is_list(stored) else pa.null()
    return cells, values
