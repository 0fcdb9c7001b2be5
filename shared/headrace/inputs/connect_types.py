"""Kafka Connect's and Debezium's types, which say what the values in a JSON event stand for."""

import base64
import datetime as dt
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.delta.schema import TIMESTAMP, TIMESTAMP_NTZ

_EPOCH = dt.datetime(1970, 1, 1)
_PLAIN = {"int8": pa.int8(), "int16": pa.int16(), "int32": pa.int32(), "int64": pa.int64()}
_PLAIN |= {"boolean": pa.bool_(), "string": pa.string()}
_NANOSECONDS = {"": 10**6, "Micro": 10**3, "Nano": 1}


class ConnectType(NamedTuple):
    convert: Callable[[Any], Any]  # Never given null.
    arrow: pa.DataType | None


def connect_type(schema: Mapping[str, Any]) -> ConnectType:
    kind, name = schema["type"], schema.get("name") or ""
    is_logical = name.startswith(("io.debezium.", "org.apache.kafka.connect.data."))
    logical = name.rpartition(".")[2] if is_logical else ""
    if logical == "Decimal":
        parameters = schema["parameters"]
        scale = int(parameters["scale"])
        precision = min(38, max(scale, int(parameters.get("connect.decimal.precision", 38))))
        arrow = pa.decimal128(precision, scale) if 0 <= scale <= 38 else None
        return ConnectType(lambda value: _decimal(value, scale), arrow)
    if logical == "VariableScaleDecimal":
        return ConnectType(
            lambda value: _decimal(value["value"], value["scale"]), pa.decimal128(38, 18)
        )
    if logical == "Date":
        return ConnectType(lambda days: _EPOCH.date() + dt.timedelta(days), pa.date32())
    if logical in ("ZonedTimestamp", "IsoTimestamp"):
        return ConnectType(str, TIMESTAMP)
    for prefix, unit in _NANOSECONDS.items():
        if logical == f"{prefix}Timestamp":
            return ConnectType(_in_nanoseconds(_timestamp, unit), TIMESTAMP_NTZ)
        if logical == f"{prefix}Time":
            return ConnectType(_in_nanoseconds(_time_of_day, unit), pa.string())
    if kind == "bytes":
        return ConnectType(lambda text: base64.b64decode(text, validate=True), pa.binary())
    if kind in ("float", "double", "float32", "float64"):
        return ConnectType(float, pa.float32() if kind in ("float", "float32") else pa.float64())
    if kind == "array":
        convert, element = connect_type(schema["items"])
        arrow = None if element is None else pa.list_(pa.field("element", element))
        return ConnectType(lambda items: [None if i is None else convert(i) for i in items], arrow)
    if kind == "struct":
        fields = field_types(schema)
        members = {name: member for name, (_, member) in fields.items()}
        arrow = pa.struct(members) if members and None not in members.values() else None
        return ConnectType(lambda record: convert_record(record, fields), arrow)
    if kind == "map":
        (key, keys), (item, items) = connect_type(schema["keys"]), connect_type(schema["values"])

        def entries(given: Any) -> dict[Any, Any]:
            pairs = given.items() if isinstance(given, dict) else given
            return {key(k): None if v is None else item(v) for k, v in pairs}

        return ConnectType(entries, None if keys is None or items is None else pa.map_(keys, items))
    return ConnectType(lambda value: value, _PLAIN.get(kind))


def field_types(struct: Mapping[str, Any]) -> dict[str, ConnectType]:
    return {field["field"]: connect_type(field) for field in struct["fields"]}


def convert_record(record: Mapping[str, Any], fields: Mapping[str, ConnectType]) -> dict[str, Any]:
    return {
        name: fields[name].convert(value) if value is not None and name in fields else value
        for name, value in record.items()
    }


def _decimal(value: object, scale: int) -> Decimal:
    if not isinstance(value, str):  # The converter's decimal.format is NUMERIC.
        return Decimal(str(value))
    unscaled = int.from_bytes(base64.b64decode(value, validate=True), "big", signed=True)
    return Decimal(f"{unscaled}e{-scale}")


def _in_nanoseconds(convert: Callable[[int], str], unit: int) -> Callable[[Any], str]:
    def converted(value: Any) -> str:
        if not isinstance(value, int):
            raise TypeError(f"{value!r} is not a whole number")
        return convert(value * unit)

    return converted


def _timestamp(nanoseconds: int) -> str:
    """As text, so that digits beyond microseconds reach the cast, which refuses to lose them."""
    seconds, part = divmod(nanoseconds, 10**9)
    try:
        return (_EPOCH + dt.timedelta(seconds=seconds)).isoformat() + _fraction(part)
    except OverflowError:  # Postgres's infinity. It fits no timestamp, but would fit text.
        return "-" * (seconds < 0) + "infinity"


def _time_of_day(nanoseconds: int) -> str:
    seconds, part = divmod(abs(nanoseconds), 10**9)  # MySQL's may be negative, or pass 24 hours.
    clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{_fraction(part)}"
    return "-" * (nanoseconds < 0) + clock


def _fraction(nanoseconds: int) -> str:
    return f".{nanoseconds:09}".rstrip("0").rstrip(".")
