"""Messages' keys as columns. A key has named fields, or is one plain value."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.formats.avro.decoding import decode_values
from headrace.inputs.formats.debezium.values.connect_types import UNTYPED, field_types
from headrace.inputs.formats.debezium.values.mixed import Member, assemble, pick
from headrace.inputs.formats.json_records import DIGITS_KEPT, parse_lines
from headrace.inputs.values.arrays import Integers, Mask, children_of, to_mask
from headrace.inputs.values.python_values import column_from_values
from headrace.inputs.values.text_values import cast_each
from headrace.sources.kafka.decoding.framing import (
    HEADER_BYTES,
    are_objects,
    as_lines,
    framed,
    without_headers,
)
from headrace.sources.kafka.registry import SchemaRegistry

PLAIN = ""  # The name of a key that has no fields.
# Kafka Connect's schema, of another type than a struct.
_WRAPPED_PLAIN = r'^\{\s*"schema"\s*:\s*(null|\{\s*"type"\s*:\s*"([^s]|stri))'
_ODD_SCHEMA = (ValueError, TypeError, KeyError, AttributeError, ArithmeticError)


@dataclass
class Keys:
    """The fields of some messages' keys. A key that cannot be read has none."""

    count: int
    types: dict[str, pa.DataType] = field(default_factory=dict)  # Where a schema gives them.
    pieces: dict[str, list[Member]] = field(default_factory=lambda: defaultdict(list))

    def column(self, name: str) -> pa.Array:
        return assemble(self.pieces.get(name, ()), self.count)

    def add(self, rows: Integers, columns: Mapping[str, pa.Array], schema: Any) -> None:
        """The schema is Kafka Connect's, or None."""
        kinds = {}
        with suppress(*_ODD_SCHEMA):
            kinds = field_types(
                {"fields": [schema | {"field": PLAIN}]} if PLAIN in columns else schema
            )
        for name, given in columns.items():
            values, losses = (kind := kinds.get(name, UNTYPED)).convert(given, None)
            # The nearest value to a key may be another row's key.
            exact = np.where(losses == 0, np.arange(len(rows)), -1)
            self.pieces[name].append((rows, pick(values, exact)))
            self.types |= {} if kind.arrow is None else {name: kind.arrow}


def read_keys(contents: pa.Array, needed: Mask, registry: SchemaRegistry) -> Keys:
    """Read the plain keys, and those with fields that are needed."""
    keys, is_left = Keys(len(contents)), to_mask(contents.is_valid()).copy()
    for schema, rows in framed(given := contents, registry, needed):
        if not (schema.avro or schema.refusal):
            contents = without_headers(contents, rows)
            continue
        is_left[rows] = False
        rows = rows[needed[rows] | ("fields" not in schema.connect)]
        if schema.avro and len(rows):
            values, sound = decode_values(given.take(rows), schema.avro, HEADER_BYTES)
            columns = {PLAIN: values}
            if pa.types.is_struct(values.type):
                columns = dict(zip(values.type.names, children_of(values), strict=True))
            keys.add(rows[sound], columns, schema.connect)
    has_fields = is_left & are_objects(contents)
    is_wrapped = to_mask(pc.match_substring_regex(contents, _WRAPPED_PLAIN))
    _read_objects(keys, contents, np.flatnonzero(has_fields & (needed | is_wrapped)))
    if len(rows := np.flatnonzero(is_left & ~has_fields)):
        keys.pieces[PLAIN].append((rows, _texts(contents.take(rows))))
    return keys


def key_texts(contents: pa.Array) -> pa.Array:
    """Return the keys that are text, as they are."""
    is_binary = pc.match_substring_regex(contents, r"[\x00-\x08]")
    return cast_each(pc.if_else(is_binary, None, contents), pa.string())


def _texts(contents: pa.Array) -> pa.Array:
    """A key in quotes is JSON's text."""
    texts = key_texts(contents)
    if not (is_quoted := to_mask(pc.match_substring_regex(texts, r'^"([^"\\]|\\.)*"$'))).any():
        return texts
    bare = _parsed(contents.filter(is_quoted))
    return pc.replace_with_mask(texts, is_quoted, pa.array(bare, pa.string()))


def _read_objects(keys: Keys, contents: pa.Array, rows: Integers) -> None:
    alike: list[tuple[Any, list[int], list[dict[str, Any]]]] = []
    for row, key in zip(rows.tolist(), _parsed(contents.take(rows)), strict=True):
        if not isinstance(key, dict):
            continue
        schema = None
        if key.keys() == {"schema", "payload"}:
            schema, key = key["schema"], key["payload"]
        if not alike or alike[-1][0] != schema:
            alike.append((schema, [], []))
        alike[-1][1].append(row)
        alike[-1][2].append(key if isinstance(key, dict) else {PLAIN: key})
    for schema, own, records in alike:
        names = dict.fromkeys(name for record in records for name in record)
        columns = {name: column_from_values([each.get(name) for each in records]) for name in names}
        keys.add(np.array(own), columns, schema)


def _parsed(contents: pa.Array) -> list[Any]:
    """None stands for what is not valid. No content may be blank."""
    lines = as_lines(contents) if len(contents) else b""
    return [each.value for each in parse_lines(lines, 0, DIGITS_KEPT)]
