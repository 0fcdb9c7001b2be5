"""Avro as fastavro writes it, and Kafka Connect's records as its Avro converter would."""

import base64
import io
from itertools import count

import fastavro

_TYPES = {"int8": "int", "int16": "int", "int32": "int", "int64": "long"}


def record(name="Row", /, **fields):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": n, "type": t} for n, t in fields.items()],
    }


def encoder(schema, header=b"", named=None):
    parsed = fastavro.parse_schema(schema, named_schemas=named)

    def encode(value):
        fastavro.schemaless_writer(content := io.BytesIO(), parsed, value)
        return header + content.getvalue()

    return encode


def avro_schema(connect, names=None):
    names, kind = names or count(), connect["type"]
    schema = {"type": _TYPES.get(kind, kind)}
    if kind == "struct":
        fields = {field["field"]: avro_schema(field, names) for field in connect["fields"]}
        schema = record(f"Record{next(names)}", **fields)
    elif kind == "array":
        schema["items"] = avro_schema(connect["items"], names)
    elif kind == "map":
        schema["values"] = avro_schema(connect["values"], names)
    elif kind in ("int8", "int16"):
        schema["connect.type"] = kind
    schema |= {
        f"connect.{n}": connect[n] for n in ("name", "parameters", "default") if n in connect
    }
    return ["null", schema] if connect.get("optional") else schema


def avro_value(connect, value):
    """`value` is as Kafka Connect's JSON converter gives it."""
    kind = connect["type"]
    if value is None:
        return None
    if kind == "struct":
        return {f["field"]: avro_value(f, value.get(f["field"])) for f in connect["fields"]}
    if kind == "array":
        return [avro_value(connect["items"], each) for each in value]
    if kind in ("float", "double"):
        return float(value)
    return base64.b64decode(value) if kind == "bytes" else value
