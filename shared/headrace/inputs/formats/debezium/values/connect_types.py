"""Kafka Connect's and Debezium's types, which say what the values in a JSON event stand for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import TIMESTAMP, TIMESTAMP_NTZ
from headrace.inputs.formats.debezium.values import decimals, times
from headrace.inputs.formats.debezium.values.decimals import PRECISION_MAX
from headrace.inputs.formats.debezium.values.losses import Converted, Loss, malformed, unharmed
from headrace.inputs.formats.debezium.values.mixed import (
    as_text,
    assemble,
    is_one_of,
    members_of,
    pick,
)
from headrace.inputs.values.arrays import children_of, list_lengths, list_offsets, to_mask
from headrace.inputs.values.kinds import is_moment
from headrace.inputs.values.plain_arrays import map_entries
from headrace.inputs.values.python_values import UNCONVERTIBLE
from headrace.inputs.values.text_values import ZONED_TIME, cast_each, matches

_PLAIN = {"int8": pa.int8(), "int16": pa.int16(), "int32": pa.int32(), "int64": pa.int64()}
_PLAIN |= {"boolean": pa.bool_(), "string": pa.string()}
_NANOSECONDS = {"": 10**6, "Micro": 10**3, "Nano": 1}
_FREE_SCALE = 18
# As `decimal.handling.mode=string` and Jackson spell them.
_NOT_FINITE = {"NAN": "nan", "POSITIVE_INFINITY": "inf", "NEGATIVE_INFINITY": "-inf"}
_NOT_FINITE |= {"NaN": "nan", "Infinity": "inf", "-Infinity": "-inf"}

# It is given values of one type, not all null, and the type that the table has for them, if any.
Converter = Callable[[pa.Array, pa.DataType | None], Converted]


@dataclass(frozen=True)
class ConnectType:
    """A field's type in an event's schema, with the way to convert its JSON values."""

    arrow: pa.DataType | None
    converter: Converter
    default: object = None  # The column's at the source, as the events spell it.

    def convert(self, values: pa.Array, target: pa.DataType | None) -> Converted:
        if not pa.types.is_union(values.type) and values.null_count < len(values):
            converted, own = self.converter(values, target)
            is_null = converted.null_count == len(converted)
            return Converted(pa.nulls(len(values)) if is_null else converted, own)
        losses, pieces = np.zeros(len(values), np.uint8), []
        for rows, member in members_of(values):
            if member.null_count < len(member):
                converted, losses[rows] = self.converter(member, target)
                pieces.append((rows, converted))
        return Converted(assemble(pieces, len(values)), losses)


def _as_given(values: pa.Array, target: pa.DataType | None) -> Converted:
    """Without a type of the source's, only the table's shows that a value stands for an extreme."""
    is_text = values.type == pa.string()
    if target is None:
        has_infinity = is_text and is_one_of(values, times.INFINITIES).any()
        is_time = has_infinity and pc.all(matches(values, f"{ZONED_TIME}|-?infinity")).as_py()
        is_time = is_time and pc.any(matches(values, ZONED_TIME)).as_py()
        return times.from_iso(values, TIMESTAMP) if is_time else unharmed(values)
    if is_moment(target):
        return times.from_iso(values, target)
    if pa.types.is_floating(target) and is_text:
        spelled = pc.index_in(values, pa.array(list(_NOT_FINITE)))
        return unharmed(pc.coalesce(pa.array(list(_NOT_FINITE.values())).take(spelled), values))
    if pa.types.is_decimal(target) and (is_text or pa.types.is_floating(values.type)):
        is_lost = is_one_of(as_text(values), [*_NOT_FINITE, *_NOT_FINITE.values()])
        finite = pick(values, np.where(is_lost, -1, np.arange(len(values))))
        return Converted(finite, Loss.LOST.at(is_lost))
    return unharmed(values)


UNTYPED = ConnectType(None, _as_given)


def field_types(struct: Mapping[str, Any]) -> dict[str, ConnectType]:
    return {
        field["field"]: replace(_connect_type(field), default=field.get("default"))
        for field in struct["fields"]
    }


def _connect_type(schema: Mapping[str, Any]) -> ConnectType:
    kind, name = schema["type"], schema.get("name") or ""
    is_logical = name.startswith(("io.debezium.", "org.apache.kafka.connect.data.", "avro."))
    if is_logical and (logical := _logical_type(name.rpartition(".")[2], schema)):
        return logical
    if kind == "bytes":
        return ConnectType(pa.binary(), lambda text, _: decimals.from_base64(text))
    if kind in ("float", "double", "float32", "float64"):
        return ConnectType(pa.float32() if kind in ("float", "float32") else pa.float64(), _floats)
    if kind == "array":
        element = _connect_type(schema["items"])
        arrow = None if element.arrow is None else pa.list_(pa.field("element", element.arrow))
        return ConnectType(arrow, partial(_lists, element))
    if kind == "struct":
        fields = field_types(schema)
        members = {name: member.arrow for name, member in fields.items()}
        arrow = pa.struct(members) if members and None not in members.values() else None
        return ConnectType(arrow, partial(_structs, fields))
    if kind == "map":
        key, item = _connect_type(schema["keys"]), _connect_type(schema["values"])
        arrow = None if key.arrow is None or item.arrow is None else pa.map_(key.arrow, item.arrow)
        return ConnectType(arrow, partial(_maps, key, item))
    # The source says that this is no time, whatever it looks like.
    return ConnectType(_PLAIN.get(kind), lambda v, target: _as_given(v, _or(target, pa.string())))


def _logical_type(name: str, schema: Mapping[str, Any]) -> ConnectType | None:
    if name == "Decimal":
        scale = int(schema["parameters"]["scale"])
        precision = int(schema["parameters"].get("connect.decimal.precision", PRECISION_MAX))
        whole, places = max(precision - scale, 0), max(scale, 0)
        is_bounded = whole + places <= PRECISION_MAX
        if not is_bounded:
            places = min(places, max(PRECISION_MAX - whole, _FREE_SCALE))
        arrow = pa.decimal128(min(max(whole + places, 1), PRECISION_MAX), places)
        return ConnectType(arrow, partial(_decimals, arrow, scale, is_bounded))
    if name == "VariableScaleDecimal":
        arrow = pa.decimal128(PRECISION_MAX, _FREE_SCALE)
        return ConnectType(arrow, partial(_decimals, arrow, None, False))
    if name == "Date":
        return ConnectType(pa.date32(), times.from_days)
    if name in ("ZonedTimestamp", "IsoTimestamp", "IsoDate"):
        arrow = pa.date32() if name == "IsoDate" else TIMESTAMP
        return ConnectType(arrow, lambda text, target: times.from_iso(text, _or(target, arrow)))
    for prefix, unit in _NANOSECONDS.items():
        if name == f"{prefix}Timestamp":
            return ConnectType(TIMESTAMP_NTZ, partial(times.from_epoch, unit))
        if name == f"{prefix}Instant":
            return ConnectType(TIMESTAMP, partial(times.from_epoch_in_utc, unit))
        if name == f"{prefix}Time":
            return ConnectType(pa.string(), partial(times.from_midnight, unit))
    return None


def _decimals(
    own: pa.DataType,
    scale: int | None,
    is_bounded: bool,
    values: pa.Array,
    target: pa.DataType | None,
) -> Converted:
    """A decimal that Delta can hold is never rounded to suit a narrower decimal column."""
    kind = own if target is None else target
    takes_nearest = pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and not is_bounded)
    if not (takes_nearest or kind == pa.string()):
        kind = pa.decimal128(PRECISION_MAX, own.scale)
    if pa.types.is_struct(values.type) and scale is None:
        parts = dict(zip(values.type.names, children_of(values), strict=True))
        nothing = pa.nulls(len(values))
        text = parts.get("value", nothing)
        text = text if text.type == pa.binary() else as_text(text)
        scales = cast_each(as_text(parts.get("scale", nothing)), pa.int32())
        lacking = to_mask(pc.and_(values.is_valid(), pc.or_(text.is_null(), scales.is_null())))
        found = decimals.from_unscaled(text, scales.fill_null(0).to_numpy().astype(np.int64), kind)
        return Converted(found.values, found.losses | Loss.MALFORMED.at(lacking))
    if values.type in (pa.string(), pa.binary()) and scale is not None:
        found = decimals.from_unscaled(values, np.full(len(values), scale), kind)
    elif pa.types.is_nested(values.type) or values.type in (pa.string(), pa.bool_()):
        return malformed(values)
    else:
        found = decimals.from_numbers(values, kind)
    if is_bounded and pa.types.is_decimal(found.values.type) and target in (None, own):
        narrow = cast_each(found.values, own)  # It spares the table's cast a look at each value.
        if narrow.null_count == found.values.null_count:
            return Converted(narrow, found.losses)
    return found


def _floats(values: pa.Array, target: pa.DataType | None) -> Converted:
    if values.type != pa.float64():
        numbers = cast_each(as_text(values), pa.float64())
        is_malformed = to_mask(pc.and_(values.is_valid(), numbers.is_null()))
        converted, losses = _as_given(numbers, target)
        return Converted(converted, losses | Loss.MALFORMED.at(is_malformed))
    return _as_given(values, target)


def _lists(element: ConnectType, values: pa.Array, target: pa.DataType | None) -> Converted:
    if not pa.types.is_list(values.type):
        return malformed(values)
    inner = target.value_type if target is not None and pa.types.is_list(target) else None
    lengths = list_lengths(values)
    elements, own = element.convert(values.flatten(), inner)
    losses = np.zeros(len(values), np.uint8)
    np.bitwise_or.at(losses, np.repeat(np.arange(len(values)), lengths)[own > 0], own[own > 0])
    offsets = list_offsets(lengths)
    return Converted(pa.ListArray.from_arrays(offsets, elements, mask=values.is_null()), losses)


def _structs(
    fields: Mapping[str, ConnectType], values: pa.Array, target: pa.DataType | None
) -> Converted:
    if not pa.types.is_struct(values.type) or values.type == UNCONVERTIBLE:
        return malformed(values)
    if not values.type.num_fields:
        return unharmed(values)
    inner = (
        {f.name: f.type for f in target or ()} if pa.types.is_struct(_or(target, pa.null())) else {}
    )
    children = [
        fields.get(name, UNTYPED).convert(child, inner.get(name))
        for name, child in zip(values.type.names, children_of(values), strict=True)
    ]
    arrays = [child.values for child in children]
    struct = pa.StructArray.from_arrays(arrays, values.type.names, mask=values.is_null())
    return Converted(struct, np.bitwise_or.reduce([child.losses for child in children]))


def _maps(
    key: ConnectType, item: ConnectType, values: pa.Array, _: pa.DataType | None
) -> Converted:
    if not pa.types.is_map(values.type):
        return unharmed(values) if None in (key.arrow, item.arrow) else malformed(values)
    entries = map_entries(values)
    lengths = list_lengths(entries)
    given_keys, given_items = children_of(entries.flatten())
    keys, items = key.convert(given_keys, None), item.convert(given_items, None)
    if keys.losses.any():  # A map can have no null key.
        keys = Converted(given_keys, Loss.MALFORMED.at(keys.losses > 0))
    losses = np.zeros(len(values), np.uint8)
    np.bitwise_or.at(losses, np.repeat(np.arange(len(values)), lengths), keys.losses | items.losses)
    offsets = list_offsets(lengths)
    names = keys.values if len(given_keys) else given_keys
    maps = pa.MapArray.from_arrays(offsets, names, items.values, mask=values.is_null())
    return Converted(maps, losses)


def _or(target: pa.DataType | None, fallback: pa.DataType) -> pa.DataType:
    return fallback if target is None else target
