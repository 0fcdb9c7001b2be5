"""Lists of Python values as Arrow columns, without the coercions that pyarrow makes silently."""

import datetime as dt
import uuid
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.delta.schema import TIMESTAMP
from headrace.errors import InvalidInput
from headrace.inputs.roles import check_column_count
from headrace.inputs.values.arrays import ARROW_REFUSALS, Integers
from headrace.inputs.values.names import arrow_name
from headrace.inputs.values.sparseness import check_sparseness

# Stands in a union for the values that Arrow cannot hold. It fits no column.
UNCONVERTIBLE = pa.struct([("unconvertible value", pa.string())])

_KINDS_MAX = 100  # A union has at most 127 members.
_NULL_TYPES = {"NoneType", "NaTType", "NAType"}  # pandas has two more Nones.
_CONVERSION_ERRORS = (*ARROW_REFUSALS, OverflowError, TypeError, ValueError, RecursionError)
# Python's decimals have no stored size, so leave room for values longer than the first ones.
DECIMAL_SCALE_MIN = 9
_NAMED_BY = b"headrace.named_by"


class NamedBy(Enum):
    """Marks a column that was made of Python values, and says which of the records name it.

    It is kept in the field's metadata, so that it travels with a push and a stored reject.
    """

    ALL = b"all"
    SOME = b"some"

    def field(self, name: str, kind: pa.DataType) -> pa.Field:
        return pa.field(arrow_name(name), kind, metadata={_NAMED_BY: self.value})


def named_by(column: pa.Field) -> NamedBy | None:
    mark = (column.metadata or {}).get(_NAMED_BY)
    return next((member for member in NamedBy if member.value == mark), None)


def table_from_records(records: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    """`schema` only tells maps from structs, which look alike in Python."""
    counts = Counter(chain.from_iterable(records))
    check_column_count(len(counts), "The batch")
    for name in counts:
        if not isinstance(name, str):
            raise InvalidInput(f"Column names must be text, but one is {name!r}.")
    if not counts:  # A table without columns would forget how many records there were.
        return pa.table({"": pa.nulls(len(records))} if records else {})
    check_sparseness(records, counts, schema)
    known = {field.name: field.type for field in schema}
    fields, columns = [], []
    for name, count in counts.items():
        if count == len(records):
            mark, values = NamedBy.ALL, list(map(itemgetter(name), records))
        else:
            mark, values = NamedBy.SOME, [record.get(name) for record in records]
        columns.append(column_from_values(values, known.get(name)))
        fields.append(mark.field(name, columns[-1].type))
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def column_from_values(values: Sequence[Any], stored: pa.DataType | None = None) -> pa.Array:
    types = set(map(type, values)) - {type(None)}
    if len(types) <= 1 and types <= {int, float, str, bool, bytes, dt.date}:
        with suppress(*_CONVERSION_ERRORS):
            return pa.array(values)

    by_kind: dict[object, list[int]] = defaultdict(list)
    is_one_kind = len(types) == 1 and types <= {dict, list}
    for position, value in enumerate(values):
        by_kind[None if value is None else type(value) if is_one_kind else _kind(value)].append(
            position
        )
    members = [
        member for rows in by_kind.values() for member in _convert_group(values, rows, stored)
    ]
    return unite(members, len(values))


def _kind(value: object) -> object:
    """Values of one kind convert together without loss."""
    if type(value).__name__ in _NULL_TYPES:
        return None
    if isinstance(value, dt.datetime):
        return dt.datetime, value.utcoffset() is None, bool(getattr(value, "nanosecond", 0))
    if isinstance(value, int):
        return type(value), -(2**63) <= value < 2**63
    return type(value)


def _convert(values: list[Any], stored: pa.DataType | None) -> pa.Array:
    first = values[0]
    if _kind(first) is None:
        return pa.nulls(len(values))
    if isinstance(first, uuid.UUID):
        return pa.array([str(value) for value in values])
    if isinstance(first, dt.datetime):
        unit = "ns" if getattr(first, "nanosecond", 0) else "us"
        zone = None if first.utcoffset() is None else TIMESTAMP.tz
        return pa.array(values, pa.timestamp(unit, zone))
    if isinstance(first, int) and not -(2**63) <= first < 2**63:
        return pa.array([Decimal(value) for value in values], pa.decimal128(38, 0))
    if isinstance(first, Mapping | list | tuple):
        return _convert_nested(values, stored)
    if isinstance(first, dt.time) and any(value.tzinfo for value in values):
        raise ValueError("Arrow's times of day have no zone.")
    converted = pa.array(values)
    if isinstance(first, Decimal):
        kind = converted.type
        # Arrow wraps around past 128 bits without an error, so it is never asked to.
        if kind.precision - kind.scale + (scale := max(kind.scale, DECIMAL_SCALE_MIN)) <= 38:
            return converted.cast(pa.decimal128(38, scale))
    return converted


def _convert_nested(values: list[Any], stored: pa.DataType | None) -> pa.Array:
    """Convert the members as columns of their own, so that each of them is judged alone too."""
    known = pa.null() if stored is None else stored
    offsets = pa.array(np.cumsum([0, *map(len, values)]), pa.int32())
    if pa.types.is_map(known):
        pairs = [pair for value in values for pair in dict(value).items()]
        keys = column_from_values([key for key, _ in pairs])
        items = column_from_values([item for _, item in pairs], known.item_type)
        if keys.null_count or len(pairs) < offsets[-1].as_py():
            raise ValueError("A map's keys must be distinct, and not null.")
        return pa.MapArray.from_arrays(
            offsets, keys if pairs else pa.array([], known.key_type), items
        )
    if not isinstance(values[0], Mapping):
        elements = [element for value in values for element in value]
        element_type = known.value_type if pa.types.is_list(known) else None
        return pa.ListArray.from_arrays(offsets, column_from_values(elements, element_type))
    names = list(dict.fromkeys(chain.from_iterable(values)))
    check_column_count(len(names), "A nested object")
    if not names:
        return pa.array(values, pa.struct([]))
    fields = {field.name: field.type for field in known} if pa.types.is_struct(known) else {}
    children = [
        column_from_values([value.get(n) for value in values], fields.get(n)) for n in names
    ]
    return pa.StructArray.from_arrays(children, list(map(arrow_name, names)))


def _convert_group(
    values: Sequence[Any], rows: list[int], stored: pa.DataType | None
) -> list[tuple[list[int], pa.Array]]:
    with suppress(*_CONVERSION_ERRORS):
        return [(rows, _convert([values[row] for row in rows], stored))]
    by_type: dict[pa.DataType, list[tuple[int, pa.Array]]] = defaultdict(list)
    for row in rows:
        try:
            single = _convert([values[row]], stored)
        except _CONVERSION_ERRORS:
            single = None
        if single is None or (single.type not in by_type and len(by_type) >= _KINDS_MAX // 4):
            single = pa.array([(ascii(values[row]),)], UNCONVERTIBLE)
        by_type[single.type].append((row, single))
    return [
        ([row for row, _ in singles], pa.concat_arrays([single for _, single in singles]))
        for singles in by_type.values()
    ]


def unite(members: Sequence[tuple[list[int] | Integers, pa.Array]], length: int) -> pa.Array:
    """Make one column of arrays of different types, each given with its rows."""
    if len(members) > _KINDS_MAX:
        raise InvalidInput(f"A column mixes over {_KINDS_MAX} types of value; give it one type.")
    if len(members) == 1 and members[0][1].type != UNCONVERTIBLE:
        return members[0][1]
    codes, offsets = np.empty(length, np.int8), np.empty(length, np.int32)
    for code, (rows, _) in enumerate(members):
        codes[rows], offsets[rows] = code, np.arange(len(rows))
    children = [child for _, child in members]
    return pa.UnionArray.from_dense(pa.array(codes), pa.array(offsets), children)
