"""The plain values of an Arrow array, whatever encodings, wrappers or unions hold them."""

import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.values.arrays import Integers, Mask, children_of, one_chunk, to_mask
from headrace.inputs.values.kinds import is_bytes, is_sequence, is_text, says_nothing

types = pa.types

# MongoDB's Extended JSON wraps a plain value in an object with one of these names.
_WRAPPERS = {"$oid", "$date", "$numberLong", "$numberInt", "$numberDecimal", "$uuid"}


def take_plain(column: pa.ChunkedArray, rows: Integers | pa.Array) -> pa.Array:
    return simplify(one_chunk(column)).take(rows)


def simplify(values: pa.Array) -> pa.Array:
    """Replace an encoding that only saves space or adds a label with the plain values."""
    kind = values.type
    if isinstance(kind, pa.UuidType):
        text = [raw and str(uuid.UUID(bytes=raw)) for raw in values.storage.to_pylist()]
        return pa.array(text, pa.string())
    if isinstance(kind, pa.BaseExtensionType):
        return simplify(values.storage)
    if types.is_dictionary(kind):
        return simplify(values.dictionary).take(values.indices)
    if types.is_run_end_encoded(kind):
        return simplify(pc.run_end_decode(values))
    if is_text(kind) or types.is_time(kind):
        return values.cast(pa.string())
    if is_bytes(kind):
        return values.cast(pa.binary())
    if types.is_decimal(kind) and kind.bit_width < 128:
        return values.cast(pa.decimal128(kind.precision, kind.scale))
    if types.is_nested(kind) and (plain := _without_views(kind)) != kind:
        return values.cast(plain)
    return values.cast(pa.float32()) if types.is_float16(kind) else values


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Few of Arrow's functions take the view layouts in which Polars hands over its text."""
    if types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    if types.is_map(kind):
        key, item = _without_views(kind.key_type), _without_views(kind.item_type)
        return kind if (key, item) == (kind.key_type, kind.item_type) else pa.map_(key, item)
    if is_sequence(kind):
        element = _without_views(kind.value_type)
        return kind if element == kind.value_type else pa.list_(element)
    if types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type))
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)


def without_wrappers(values: pa.Array) -> pa.Array:
    kind = values.type
    if types.is_struct(kind) and kind.num_fields == 1 and kind.field(0).name in _WRAPPERS:
        return without_wrappers(children_of(values)[0])
    return values


def map_entries(values: pa.MapArray) -> pa.ListArray:
    """Return each map as a list of key and item. A null map's list may hold anything."""
    return pa.ListArray.from_arrays(values.offsets, values.values)


def has_value(values: pa.Array) -> bool:
    """Say whether any of the values is given."""
    return not says_nothing(values.type) and bool(are_given(values).any())


def are_given(values: pa.Array) -> Mask:
    """NaN counts as no value, since pandas and Python's JSON write it for what is missing."""
    if not types.is_union(values.type):
        return ~to_mask(pc.is_null(values, nan_is_null=True))
    members = (are_given(values.field(code)) for code in range(values.type.num_fields))
    given: Mask = np.concatenate([*members])[union_positions(values)]
    return given


def union_positions(values: pa.UnionArray) -> Integers:
    """Return where each value is among the members' values, laid end to end."""
    starts = np.cumsum([0, *(len(values.field(code)) for code in range(values.type.num_fields))])
    # Arrow's `type_codes` and `offsets` pay no heed to where a slice begins.
    codes = np.frombuffer(values.buffers()[1] or b"", np.int8, len(values), values.offset)
    if values.type.mode != "dense":
        return np.asarray(starts[codes] + np.arange(len(values)))
    offsets = np.frombuffer(values.buffers()[2] or b"", np.int32, len(values), 4 * values.offset)
    return np.asarray(starts[codes] + offsets)
