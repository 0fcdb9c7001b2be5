"""Delta's schema JSON, to and from Arrow."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from headrace.errors import UnsupportedTable

TIMESTAMP = pa.timestamp("us", "UTC")
TIMESTAMP_NTZ = pa.timestamp("us")

PRIMITIVES = {
    "string": pa.string(),
    "long": pa.int64(),
    "integer": pa.int32(),
    "short": pa.int16(),
    "byte": pa.int8(),
    "double": pa.float64(),
    "float": pa.float32(),
    "boolean": pa.bool_(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "timestamp": TIMESTAMP,
    "timestamp_ntz": TIMESTAMP_NTZ,
}
_NAMES = {kind: name for name, kind in PRIMITIVES.items()}
DECIMAL = re.compile(r"decimal\(\s*(\d{1,2})\s*,\s*(\d{1,2})\s*\)")
_MEMBERS = ("elementType", "keyType", "valueType")
DELTA_METADATA = b"delta"
# A column that has had no value yet has Arrow's null type. Some readers lack that, so the log
# calls it text and marks it. No data file holds it, so its first values may still choose its type.
_UNTYPED = "headrace.untyped"
# Delta's own type for what holds only nulls is Arrow's null type too. No data file holds it either.
VOID = "void"
_VOID_MARK = b"delta.void"
PHYSICAL_NAME = "delta.columnMapping.physicalName"

# Makes new fields from those of a struct, given those of its counterpart in another type.
ChangeFields = Callable[[Sequence[pa.Field], Sequence[pa.Field]], Sequence[pa.Field]]


def schema_to_json(
    schema: pa.Schema, earlier: str | None = None, renamed: Mapping[str, str] | None = None
) -> str:
    """What the earlier schema declared NOT NULL stays so, also under a column's new name."""
    found, before = type_to_json(pa.struct(list(schema))), json.loads(earlier or "null")
    if before and renamed:
        # A column whose name another takes is dropped, so the one that is renamed must come last.
        columns = sorted(before["fields"], key=lambda column: column["name"] in renamed)
        before["fields"] = [c | {"name": renamed.get(c["name"], c["name"])} for c in columns]
    _keep_not_null(found, before)
    return json.dumps(found, separators=(",", ":"))


def schema_from_json(text: str) -> pa.Schema:
    """All of it is nullable, as in Spark's data files. `constraints` has what may not be null."""
    return pa.schema(list(type_from_json(json.loads(text))))


def untyped_as_text(schema: pa.Schema) -> pa.Schema:
    return pa.schema(c.with_type(pa.string()) if is_untyped(c) else c for c in schema)


def is_untyped(field: pa.Field) -> bool:
    return pa.types.is_null(field.type) and _VOID_MARK not in (field.metadata or ())


def nested_fields(kind: Any, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield every struct field in a type's JSON, with its dotted name."""
    if isinstance(kind, dict):
        for field in kind.get("fields", ()):
            yield prefix + field["name"], field
            yield from nested_fields(field["type"], f"{prefix}{field['name']}.")
        for member in _MEMBERS:
            yield from nested_fields(kind.get(member), prefix)


def _keep_not_null(kind: Any, earlier: Any) -> None:
    if not (isinstance(kind, dict) and isinstance(earlier, dict)):
        return
    for flag in kind.keys() & earlier.keys() & {"nullable", "containsNull", "valueContainsNull"}:
        kind[flag] = earlier[flag]
    fields = {_stored_name(field): field for field in earlier.get("fields", ())}
    for field in kind.get("fields", ()):
        _keep_not_null(field, fields.get(_stored_name(field)))
    for member in ("type", *_MEMBERS):
        _keep_not_null(kind.get(member), earlier.get(member))


def _stored_name(field: dict[str, Any]) -> str:
    name: str = (field.get("metadata") or {}).get(PHYSICAL_NAME, field["name"])
    return name


def type_to_json(kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind):
        return {"type": "struct", "fields": [_field_to_json(field) for field in kind]}
    if pa.types.is_map(kind):
        return {
            "type": "map",
            "keyType": type_to_json(kind.key_type),
            "valueType": type_to_json(kind.item_type),
            "valueContainsNull": kind.item_field.nullable,
        }
    if pa.types.is_list(kind):
        return {
            "type": "array",
            "elementType": type_to_json(kind.value_type),
            "containsNull": kind.value_field.nullable,
        }
    if pa.types.is_decimal(kind):
        return f"decimal({kind.precision},{kind.scale})"
    return VOID if pa.types.is_null(kind) else _NAMES[kind]


def type_from_json(found: Any) -> pa.DataType:
    if isinstance(found, str):
        if decimal := DECIMAL.fullmatch(found):
            return pa.decimal128(int(decimal[1]), int(decimal[2]))
        if found == VOID:
            return pa.null()
        if found not in PRIMITIVES:
            raise UnsupportedTable(f"Headrace cannot handle columns of Delta's type {found!r}.")
        return PRIMITIVES[found]
    if found["type"] == "struct":
        return pa.struct([_field_from_json(field) for field in found["fields"]])
    if found["type"] == "array":
        element = type_from_json(found["elementType"])
        return pa.list_(pa.field("element", element))
    value = pa.field("value", type_from_json(found["valueType"]))
    return pa.map_(type_from_json(found["keyType"]), value)


def type_name(kind: pa.DataType) -> str:
    """Name a type for a message, in the words that `--type` takes."""
    return _NAMES.get(kind) or str(kind).replace("decimal128", "decimal")


def delta_metadata(field: pa.Field) -> dict[str, Any]:
    found: dict[str, Any] = json.loads((field.metadata or {}).get(DELTA_METADATA, "{}"))
    return found


def without_metadata(field: pa.Field, keys: set[str]) -> pa.Field:
    kept = {key: value for key, value in delta_metadata(field).items() if key not in keys}
    return field.with_metadata((field.metadata or {}) | {DELTA_METADATA: json.dumps(kept)})


def nested_types(kind: pa.DataType) -> Iterator[pa.DataType]:
    """Yield a type and every type inside it."""
    yield kind
    for position in range(kind.num_fields):
        yield from nested_types(kind.field(position).type)


def with_fields(kind: pa.DataType, other: pa.DataType, change: ChangeFields) -> pa.DataType:
    """Return a type with new fields in its outermost structs, which may be in lists and maps."""
    if pa.types.is_struct(kind):
        return pa.struct(change(list(kind), list(other) if pa.types.is_struct(other) else []))
    if pa.types.is_map(kind):
        theirs = (other.key_type, other.item_type) if pa.types.is_map(other) else (other, other)
        key, item = (
            field.with_type(with_fields(field.type, their, change))
            for field, their in zip((kind.key_field, kind.item_field), theirs, strict=True)
        )
        return pa.map_(key, item)
    if pa.types.is_list(kind):
        element = with_fields(kind.value_type, getattr(other, "value_type", pa.null()), change)
        return pa.list_(kind.value_field.with_type(element))
    return kind


def viewed_as(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """Give values a type that differs from theirs only in its fields' names. Nothing is copied."""
    return pa.chunked_array([chunk.view(kind) for chunk in values.chunks], kind)


def _field_to_json(field: pa.Field) -> dict[str, Any]:
    untyped = is_untyped(field)
    return {
        "name": field.name,
        "type": "string" if untyped else type_to_json(field.type),
        "nullable": field.nullable,
        "metadata": delta_metadata(field) | ({_UNTYPED: True} if untyped else {}),
    }


def _field_from_json(found: dict[str, Any]) -> pa.Field:
    metadata = dict(found.get("metadata") or {})
    kind = pa.null() if metadata.pop(_UNTYPED, False) else type_from_json(found["type"])
    kept = {DELTA_METADATA: json.dumps(metadata)} if metadata else {}
    kept |= {_VOID_MARK: ""} if found["type"] == VOID else {}
    return pa.field(found["name"], kind, metadata=kept or None)
