"""The map from PostgreSQL's types to Delta's, and its text as values of those.

A copy and the stream both give text, so one cast serves both, and they cannot disagree.
"""

import binascii
import re
from contextlib import suppress
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import TIMESTAMP, TIMESTAMP_NTZ
from headrace.inputs.values.arrays import Mask, to_mask
from headrace.sources.postgres.relations import Column

_TYPES = {
    "bool": pa.bool_(),
    "int2": pa.int16(),
    "int4": pa.int32(),
    "int8": pa.int64(),
    "oid": pa.int64(),
    "float4": pa.float32(),
    "float8": pa.float64(),
    "bytea": pa.binary(),
    "date": pa.date32(),
    "timestamp": TIMESTAMP_NTZ,
    "timestamptz": TIMESTAMP,
}
_UNBOUNDED_NUMERIC = pa.decimal128(38, 18)
_DIGITS_MAX = 38
_ELEMENT = re.compile(r'"((?:[^"\\]|\\.)*)"|([^,]+)', re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


class Converted(NamedTuple):
    """Values, with the rows that their type does not hold, which have the nearest one or null."""

    values: pa.Array
    is_altered: Mask | None = None


def delta_type(column: Column, *, is_key: bool) -> pa.DataType:
    kind = _TYPES.get(column.base, pa.string())
    if column.base == "numeric":
        kind = _decimal_type(column.modifier, is_key=is_key)
    if not column.is_array:
        return kind
    return pa.string() if is_key else pa.list_(pa.field("element", kind))


def _decimal_type(modifier: int, *, is_key: bool) -> pa.DataType:
    if modifier < 0:  # Rounding could make two keys one.
        return pa.string() if is_key else _UNBOUNDED_NUMERIC
    # The scale has 11 bits and a sign, and may be larger than the precision.
    precision, scale = (modifier - 4) >> 16, ((modifier - 4) & 0x7FF ^ 0x400) - 0x400
    digits = max(precision - min(scale, 0), scale)
    return pa.decimal128(digits, max(scale, 0)) if digits <= _DIGITS_MAX else pa.string()


def convert(text: pa.Array, kind: pa.DataType) -> Converted:
    if kind == pa.string():
        return Converted(text)
    if pa.types.is_list(kind):
        return _lists(text, kind)
    if pa.types.is_decimal(kind):
        return _decimals(text, kind)
    if pa.types.is_temporal(kind):
        return _moments(text, kind)
    if kind == pa.bool_():
        return Converted(pc.equal(text, "t"))
    return Converted(_bytes(text) if kind == pa.binary() else text.cast(kind))


def _decimals(text: pa.Array, kind: pa.DataType) -> Converted:
    # Arrow's cast can overflow without an error, but not within this many characters.
    if (pc.max(pc.binary_length(text)).as_py() or 0) <= _DIGITS_MAX - kind.scale:
        with suppress(pa.ArrowInvalid):
            return Converted(text.cast(kind))
    whole = rf"(0|\d{{1,{kind.precision - kind.scale}}})" if kind.precision > kind.scale else "0"
    fraction = rf"(\.\d{{1,{kind.scale}}})?" if kind.scale else ""
    is_odd = to_mask(pc.invert(pc.match_substring_regex(text, f"^-?{whole}{fraction}$")))
    values = pc.if_else(is_odd, None, text).cast(kind)
    if not is_odd.any():
        return Converted(values)
    given = list(map(Decimal, text.filter(is_odd).to_pylist()))
    # Without traps, what does not fit becomes NaN.
    context = Context(prec=kind.precision, rounding=ROUND_HALF_UP, traps=[])
    rounded = (context.quantize(each, Decimal(1).scaleb(-kind.scale)) for each in given)
    nearest = [each if each.is_finite() else None for each in rounded]
    is_altered = is_odd.copy()
    is_altered[is_odd] = [old != new for old, new in zip(given, nearest, strict=True)]
    return Converted(pc.replace_with_mask(values, is_odd, pa.array(nearest, kind)), is_altered)


def _moments(text: pa.Array, kind: pa.DataType) -> Converted:
    with suppress(pa.ArrowInvalid):
        return Converted(text.cast(kind))
    first, last = "0001-01-01", "9999-12-31"
    if pa.types.is_timestamp(kind):
        zone = "+00" if kind.tz else ""
        first, last = f"{first} 00:00:00{zone}", f"{last} 23:59:59.999999{zone}"
    is_early = pc.match_substring_regex(text, "^-infinity$| BC$")
    is_late = pc.match_substring_regex(text, r"^infinity$|^\d{5}")
    nearest = pc.if_else(is_early, first, pc.if_else(is_late, last, text))
    return Converted(nearest.cast(kind), to_mask(is_early) | to_mask(is_late))


def _bytes(text: pa.Array) -> pa.Array:
    digits = pc.binary_slice(text.cast(pa.binary()), 2, 2**31)  # After the \x.
    validity, offsets, content = digits.buffers()
    ends = np.frombuffer(offsets, np.int32, len(digits) + 1)
    decoded = pa.py_buffer(binascii.unhexlify(content[: int(ends[-1])] if content else b""))
    return pa.Array.from_buffers(
        pa.binary(), len(text), [validity, pa.py_buffer(ends // 2), decoded]
    )


def _lists(text: pa.Array, kind: pa.DataType) -> Converted:
    """A list has one dimension, which starts at 1. An array that has more becomes null."""
    is_altered = to_mask(pc.starts_with(text, "["))
    if is_altered.any():
        text = pc.replace_substring_regex(text, r"^\[[^=]*=", "")
    is_nested = to_mask(pc.starts_with(text, "{{"))
    is_null = is_nested | to_mask(text.is_null())
    inner = pc.utf8_slice_codeunits(pc.if_else(is_null, None, text), 1, -1)
    inner = pc.if_else(pc.equal(inner, ""), None, inner)
    if pc.any(pc.match_substring(inner, '"')).as_py():
        split = pa.array(
            [cell and _elements(cell) for cell in inner.to_pylist()], pa.list_(pa.string())
        )
        elements = split.flatten()
    else:
        elements = (split := pc.split_pattern(inner, ",")).flatten()
        elements = pc.if_else(pc.equal(elements, "NULL"), None, elements)
    lengths = pc.list_value_length(split).fill_null(0).to_numpy()
    values, are_altered = convert(elements, kind.value_type)
    is_altered = is_altered | is_nested
    if are_altered is not None:
        is_altered[np.repeat(np.arange(len(text)), lengths)[are_altered]] = True
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    lists = pa.ListArray.from_arrays(offsets, values, kind, mask=pa.array(is_null))
    return Converted(lists, is_altered)


def _elements(inner: str) -> list[str | None]:
    return [
        None if bare == "NULL" else bare or _ESCAPE.sub(r"\1", in_quotes)
        for in_quotes, bare in _ELEMENT.findall(inner)
    ]
