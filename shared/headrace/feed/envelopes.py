"""Changes as Debezium's JSON events, with their schemas, so that types survive the way."""

import base64
import datetime as dt
import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

import pyarrow as pa

from headrace.feed.batch import ChangeBatch
from headrace.feed.pairing import CHANGE_TYPE
from headrace.inputs.values.json_values import to_json, to_records

_EPOCH = dt.datetime(1970, 1, 1)
_PLAIN = {pa.int8(): "int8", pa.int16(): "int16", pa.int32(): "int32", pa.int64(): "int64"}
_PLAIN |= {pa.float32(): "float", pa.float64(): "double", pa.bool_(): "boolean"}
_PLAIN |= {pa.string(): "string", pa.binary(): "bytes"}
_SOURCE = {
    "connector": "string",
    "table": "string",
    "version": "int64",
    "ts_ms": "int64",
    "snapshot": "string",
}

# A Kafka Connect schema, and how a value that is not null is written under it.
Connected = tuple[dict[str, Any], Callable[[Any], Any]]


def envelopes(batch: ChangeBatch) -> Iterator[str]:
    rows = batch.rows.drop_columns(CHANGE_TYPE)
    schema, convert = _envelope_schema(pa.struct(list(rows.schema)))
    stamp_ms = round(batch.timestamp.timestamp() * 1000)
    values = "headrace", batch.table, batch.version, stamp_ms, str(batch.is_snapshot).lower()
    source, before = dict(zip(_SOURCE, values, strict=True)), None
    operations = {
        "insert": "r" if batch.is_snapshot else "c",
        "update_postimage": "u",
        "delete": "d",
    }
    for change, record in zip(batch.rows[CHANGE_TYPE].to_pylist(), to_records(rows), strict=True):
        after = convert(record)
        if change in ("update_preimage", "delete"):
            before, after = after, None
        if change in operations:
            payload = {
                "before": before,
                "after": after,
                "source": source,
                "op": operations[change],
                "ts_ms": stamp_ms,
            }
            yield f'{{"schema": {schema}, "payload": {to_json(payload)}}}'
            before = None


@lru_cache(maxsize=256)
def _envelope_schema(row: pa.StructType) -> tuple[str, Callable[[Any], Any]]:
    image, convert = _connected(row)
    source = {"type": "struct", "fields": [{"type": t, "field": n} for n, t in _SOURCE.items()]}
    fields = {
        "before": image,
        "after": image,
        "source": source,
        "op": {"type": "string"},
        "ts_ms": {"type": "int64"},
    }
    members = [schema | {"field": name} for name, schema in fields.items()]
    return json.dumps({"type": "struct", "name": "headrace.Envelope", "fields": members}), convert


def _connected(kind: pa.DataType) -> Connected:
    schema, convert = _required(kind)
    # Python has no times past the year 9999, so they are a text that says so, in any column.
    is_text_foreign = pa.types.is_temporal(kind)
    return (
        schema | {"optional": True},
        lambda value: (
            value
            if value is None or (is_text_foreign and isinstance(value, str))
            else convert(value)
        ),
    )


def _required(kind: pa.DataType) -> Connected:
    if kind in _PLAIN:
        return {"type": _PLAIN[kind]}, lambda value: value
    if pa.types.is_decimal(kind):
        parameters = {"scale": str(kind.scale), "connect.decimal.precision": str(kind.precision)}
        schema = {
            "type": "bytes",
            "name": "org.apache.kafka.connect.data.Decimal",
            "parameters": parameters,
        }
        return schema, _unscaled_bytes
    if pa.types.is_date(kind):
        return {
            "type": "int32",
            "name": "io.debezium.time.Date",
        }, lambda day: (day - _EPOCH.date()).days
    if pa.types.is_timestamp(kind) and kind.tz:
        zoned = {"type": "string", "name": "io.debezium.time.ZonedTimestamp"}
        return zoned, lambda time: time.replace(tzinfo=None).isoformat() + "Z"
    if pa.types.is_timestamp(kind):
        local = {"type": "int64", "name": "io.debezium.time.MicroTimestamp"}
        return local, lambda time: (time - _EPOCH) // dt.timedelta(microseconds=1)
    if pa.types.is_map(kind):
        (keys, key), (values, value) = _connected(kind.key_type), _connected(kind.item_type)
        # Kafka Connect writes a map as an object only if its keys are text.
        collect: Any = dict if keys["type"] == "string" else list
        mapped = {"type": "map", "keys": keys, "values": values}
        return mapped, lambda entries: collect((key(k), value(v)) for k, v in entries.items())
    if pa.types.is_list(kind):
        items, item = _connected(kind.value_type)
        return {"type": "array", "items": items}, lambda elements: list(map(item, elements))
    # A column that has had no value has no type to declare, and is only ever null.
    typed = {field.name: _connected(field.type) for field in kind if field.type != pa.null()}
    struct = {"type": "struct", "fields": [s | {"field": name} for name, (s, _) in typed.items()]}
    return (
        struct,
        lambda record: record | {name: to(record[name]) for name, (_, to) in typed.items()},
    )


def _unscaled_bytes(number: Decimal) -> str:
    sign, digits, _ = number.as_tuple()
    unscaled = int("".join(map(str, digits))) * (-1 if sign else 1)
    return base64.b64encode(unscaled.to_bytes(unscaled.bit_length() // 8 + 1, signed=True)).decode()
