"""Avro's schemas, with their names resolved, and as Kafka Connect would describe them."""

import json
from collections.abc import Iterable
from typing import Any

from headrace.inputs.formats.json_records import DEPTH_MAX

# Always an object with a `type`, in which no name is left to look up. A union has `branches`.
Schema = dict[str, Any]

_PARTS_MAX = 50_000  # Names let a short text stand for a huge schema.
_PLAIN = {"int": "int32", "long": "int64", "float": "float", "double": "double", "bytes": "bytes"}
_PLAIN |= {"boolean": "boolean", "string": "string", "null": "null"}
_AS_CONNECT = _PLAIN | {"enum": "string", "fixed": "bytes"}
_UNITS = {"millis": "", "micros": "Micro", "nanos": "Nano"}
_MOMENTS = {"time": "Time", "local-timestamp": "Timestamp", "timestamp": "Instant"}
_LOGICAL = {"date": "Date", "decimal": "Decimal"} | {
    f"{kind}-{unit}": prefix + name
    for kind, name in _MOMENTS.items()
    for unit, prefix in _UNITS.items()
}


class UnusableSchema(Exception):
    """A schema that is not valid, or that no table could hold. Its text says why."""


def parse_schema(text: str, references: Iterable[str] = ()) -> Schema:
    """`references` are the schemas whose names it uses, each after those that it uses itself."""
    resolver = _Resolver()
    try:
        *_, schema = (resolver.resolve(json.loads(each), "", 0) for each in (*references, text))
        connect_schema(schema)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UnusableSchema(f"is not valid ({error!r})") from None
    return schema


class _Resolver:
    """The named types that have been met so far."""

    def __init__(self) -> None:
        self._named: dict[str, tuple[Any, str]] = {}  # Each as given, with its namespace.
        self._parts = 0

    def resolve(self, given: Any, space: str, depth: int) -> Schema:
        self._parts += 1
        if depth > DEPTH_MAX or self._parts > _PARTS_MAX:
            raise UnusableSchema("is recursive or too large, which no column's type can be")
        if isinstance(given, list):
            branches = [self.resolve(each, space, depth + 1) for each in given]
            return {"type": "union", "branches": branches}
        schema: Schema = {"type": given} if isinstance(given, str) else dict(given)
        if not isinstance(kind := schema["type"], str):
            return self.resolve(kind, space, depth + 1)
        if kind in ("record", "enum", "fixed"):
            outer, _, name = schema["name"].rpartition(".")
            space = outer or schema.get("namespace", space) or ""
            self._named[f"{space}.{name}".lstrip(".")] = given, space
        if kind == "record":
            schema["fields"] = [
                field | {"type": self.resolve(field["type"], space, depth + 1)}
                for field in schema["fields"]
            ]
        elif kind in ("array", "map"):
            inner = "items" if kind == "array" else "values"
            schema[inner] = self.resolve(schema[inner], space, depth + 1)
        elif kind == "fixed" and not 0 <= int(schema["size"]) < 2**31:
            raise ValueError("size")
        elif kind == "enum":
            schema["symbols"] = list(map(str, schema["symbols"]))
        elif kind not in _AS_CONNECT:
            found = self._named.get(f"{space}.{kind}") or self._named[kind]
            return self.resolve(*found, depth + 1)
        return schema


def connect_schema(schema: Schema) -> dict[str, Any]:
    """What Kafka Connect's converter has noted in a schema counts before Avro's logical types."""
    kind = schema["type"]
    if kind == "union":
        given = [branch for branch in schema["branches"] if branch["type"] != "null"]
        return connect_schema(given[0]) if len(given) == 1 else {"type": "union"}
    found = {"type": schema.get("connect.type") or _AS_CONNECT.get(kind, kind)}
    if kind == "record":
        fields = [{"field": f["name"], **connect_schema(f["type"])} for f in schema["fields"]]
        found = {"type": "struct", "fields": fields}
    elif kind == "array":
        found["items"] = connect_schema(schema["items"])
    elif kind == "map":
        found |= {"keys": {"type": "string"}, "values": connect_schema(schema["values"])}
    logical = _LOGICAL.get(schema.get("logicalType", ""))
    parameters = {"scale": schema.get("scale", 0)} | schema.get("connect.parameters", {})
    if "precision" in schema and "connect.name" not in schema:
        parameters["connect.decimal.precision"] = schema["precision"]
    name = schema.get("connect.name") or (logical and f"avro.{logical}")
    return found | {
        "name": name,
        "parameters": parameters,
        "default": schema.get("connect.default"),
    }
