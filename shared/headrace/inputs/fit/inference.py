"""Choosing a Delta type for a column that is new, or that has had no value yet."""

from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import DECIMAL, PRIMITIVES, TIMESTAMP, TIMESTAMP_NTZ
from headrace.errors import InvalidInput, InvalidUsage
from headrace.inputs.batch import Notation
from headrace.inputs.values import text_values
from headrace.inputs.values.kinds import (
    is_bytes,
    is_moment,
    is_number,
    is_sequence,
    is_text,
    says_nothing,
)
from headrace.inputs.values.plain_arrays import has_value, simplify
from headrace.inputs.values.python_values import UNCONVERTIBLE
from headrace.inputs.values.text_values import matches, parse_text, without_null_spellings

types = pa.types

_WHOLE_DECIMAL = pa.decimal128(38, 0)
_SAMPLE_ROWS = 100
_TIME_SPELLINGS = [
    (text_values.DATE, pa.date32()),
    (text_values.LOCAL_TIME, TIMESTAMP_NTZ),
    (f"{text_values.ZONED_TIME}|{text_values.LOCAL_TIME}", TIMESTAMP),
]
_SPELLINGS = [
    (text_values.INTEGER, pa.int64()),
    (text_values.INTEGER, _WHOLE_DECIMAL),
    (text_values.NUMBER, pa.float64()),
    (text_values.BOOLEAN, pa.bool_()),
    *_TIME_SPELLINGS,
]
_UNSIGNED = {8: pa.int16(), 16: pa.int32(), 32: pa.int64(), 64: pa.decimal128(20, 0)}
_ALIASES = {"text": "string", "str": "string", "varchar": "string", "bool": "boolean"}
_ALIASES |= {"int": "long", "bigint": "long", "int64": "long", "int32": "integer"}
_ALIASES |= {"int16": "short", "int8": "byte", "float64": "double", "float32": "float"}


def parse_type(name: str) -> pa.DataType:
    """Return the type that a user means by a name such as `long` or `decimal(10,2)`."""
    spelling = name.strip().lower()
    if (decimal := DECIMAL.fullmatch(spelling)) and 0 <= int(decimal[2]) <= int(decimal[1]) <= 38:
        return pa.decimal128(max(int(decimal[1]), 1), int(decimal[2]))
    if kind := PRIMITIVES.get(_ALIASES.get(spelling, spelling)):
        return kind
    raise InvalidUsage(f"There is no type {name!r}; use {', '.join(PRIMITIVES)} or decimal(P,S).")


def infer_type(name: str, values: pa.Array, notation: Notation, *, is_key: bool) -> pa.DataType:
    """Return a type that holds the values without loss: null, if nothing says which."""
    values = simplify(values)
    kind = values.type
    if types.is_union(kind):
        members = [values.field(code) for code in range(kind.num_fields)]
        members = [member for member in members if member.type != UNCONVERTIBLE and len(member)]
        given = [member for member in members if has_value(member)]
        given = members if all(is_number(member.type) for member in given) else given  # With NaN.
        return common_type([infer_type(name, m, notation, is_key=is_key) for m in given])
    if kind == pa.string() and notation is not Notation.TYPED:
        return _infer_from_text(values, notation, is_key=is_key)
    if is_key and types.is_floating(kind):
        # pandas turns integers into floats as soon as one is missing.
        whole = pc.or_(pc.equal(pc.floor(values), values), pc.is_nan(values))
        if pc.all(whole).as_py() is not False:
            return pa.int64()
    return storable_type(name, kind)


def storable_type(name: str, kind: pa.DataType, *, nested: bool = False) -> pa.DataType:
    """Return the Delta type that holds an Arrow type. Every field becomes nullable."""
    if says_nothing(kind):
        if nested and kind.num_fields:  # A list cannot wait for its objects' first values.
            names = {field.name.lower(): field.name for field in kind}
            return pa.struct(dict.fromkeys(names.values(), pa.string()))
        return pa.string() if nested else pa.null()
    if types.is_union(kind):
        members = [storable_type(name, m.type) for m in kind if m.type != UNCONVERTIBLE]
        if nested and all(map(types.is_null, members)):
            members = [
                storable_type(name, m.type, nested=True)
                for m in kind
                if m.type.num_fields and m.type != UNCONVERTIBLE
            ]
        return storable_type(name, common_type(members), nested=nested)
    if isinstance(kind, pa.UuidType) or is_text(kind) or types.is_time(kind):
        return pa.string()
    if isinstance(kind, pa.BaseExtensionType) and kind.extension_name != "pandas.period":
        return storable_type(name, kind.storage_type, nested=nested)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return storable_type(name, kind.value_type, nested=nested)
    if is_bytes(kind):
        return pa.binary()
    if types.is_unsigned_integer(kind):
        return _UNSIGNED[kind.bit_width]
    if types.is_float16(kind):
        return pa.float32()
    if types.is_decimal(kind):
        scale = min(max(kind.scale, 0), 38)
        return pa.decimal128(min(max(kind.precision - kind.scale + scale, scale), 38), scale)
    if types.is_timestamp(kind):
        return TIMESTAMP if kind.tz else TIMESTAMP_NTZ
    if types.is_date(kind):
        return pa.date32()
    if types.is_map(kind):
        key, item = (
            storable_type(name, part, nested=True) for part in (kind.key_type, kind.item_type)
        )
        return pa.map_(key, item)
    if is_sequence(kind):
        return pa.list_(pa.field("element", storable_type(name, kind.value_type, nested=True)))
    if types.is_struct(kind):
        grown = with_new_fields(name, pa.struct([]), kind)
        return grown if grown.num_fields else storable_type(name, pa.null(), nested=nested)
    if kind in PRIMITIVES.values():
        return kind
    raise InvalidInput(f"Delta cannot store column {name!r} of type {kind}; cast it or drop it.")


def check_is_plain(column: pa.Field) -> None:
    """Raise for pandas' periods, whose stored numbers would pass for integers."""
    kind, marks = column.type, column.metadata or {}
    name = getattr(kind, "extension_name", None) or marks.get(b"ARROW:extension:name", b"").decode()
    if name == "pandas.period":
        raise InvalidInput(
            f"Delta cannot store the pandas periods in {column.name!r}; convert them with "
            "astype(str) or to_timestamp()."
        )
    if types.is_dictionary(kind):
        check_is_plain(column.with_type(kind.value_type))
    for position in range(kind.num_fields):
        check_is_plain(kind.field(position).with_name(column.name))


def with_new_fields(name: str, stored: pa.DataType, given: pa.DataType) -> pa.DataType:
    """Return a stored type with the struct fields that only the given type has."""
    if types.is_union(given):
        for member in given:
            stored = with_new_fields(name, stored, member.type)
    elif types.is_list(stored) and is_sequence(given):
        element = with_new_fields(name, stored.value_type, given.value_type)
        return pa.list_(stored.value_field.with_type(element))
    elif types.is_struct(stored) and types.is_struct(given) and given != UNCONVERTIBLE:
        fields = {field.name.lower(): field for field in stored}
        for field in given:
            if known := fields.get(field.name.lower()):
                if types.is_null(known.type):  # Delta's void, which its first values give a type.
                    grown = storable_type(name, field.type)
                else:
                    grown = with_new_fields(name, known.type, field.type)
                fields[field.name.lower()] = known.with_type(grown)
            elif not types.is_null(added := storable_type(name, field.type)):
                fields[field.name.lower()] = pa.field(field.name, added)
        return pa.struct(list(fields.values()))
    return stored


def _infer_from_text(text: pa.Array, notation: Notation, *, is_key: bool) -> pa.DataType:
    if text.null_count == len(text):
        return pa.null()
    spellings = _SPELLINGS if notation is Notation.CSV else _TIME_SPELLINGS
    cells = (without_null_spellings(text) if notation is Notation.CSV else text).drop_null()
    if len(cells) == 0:  # Only quotes make an empty cell that is not null, and they mean text.
        return pa.string() if pc.max(pc.binary_length(text)).as_py() == 0 else pa.null()
    # Telephone numbers have a plus too, but no fraction, and no minus beside them.
    has_plus = not is_key and pc.any(pc.starts_with(cells, "+")).as_py()
    if has_plus and pc.any(pc.match_substring_regex(cells, r"^-|^\+\d+\.\d{1,6}$")).as_py():
        cells = pc.replace_substring_regex(cells, r"^\+(\d)", r"\1")
    for pattern, kind in spellings:
        # As keys, 1.1 and 1.10 are two things.
        if kind == pa.float64() and is_key:
            pattern, kind = rf"{text_values.INTEGER}(\.0)?", pa.int64()  # As pandas writes them.
        if not all(
            pc.all(matches(part, pattern)).as_py() for part in (cells[:_SAMPLE_ROWS], cells)
        ):
            continue
        if (
            kind == pa.float64()
            and pc.any(pc.match_substring_regex(cells, text_values.TOO_PRECISE)).as_py()
        ):
            continue
        if parse_text(cells, kind, declared=False).null_count == 0:
            return kind
        if types.is_timestamp(kind) and not is_key:
            cut = text_values.cut_to_microseconds(cells)
            if parse_text(cut, kind, declared=False).null_count == 0:
                return kind
    return pa.string()


def common_type(kinds: list[pa.DataType]) -> pa.DataType:
    """Choose for a column of mixed values. Those that do not fit the choice are rejected."""
    kinds = [kind for kind in dict.fromkeys(kinds) if not types.is_null(kind)]
    if len(kinds) <= 1 or any(map(types.is_nested, kinds)):
        return reduce(partial(with_new_fields, ""), kinds) if kinds else pa.null()
    if all(map(is_number, kinds)):
        decimals = [kind for kind in kinds if types.is_decimal(kind)]
        if any(map(types.is_floating, kinds)):
            return pa.float64()
        return max(decimals, key=lambda kind: kind.scale) if decimals else pa.int64()
    if all(map(is_moment, kinds)):
        return TIMESTAMP if TIMESTAMP in kinds else TIMESTAMP_NTZ
    return pa.binary() if pa.binary() in kinds else pa.string()
