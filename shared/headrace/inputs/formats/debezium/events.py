"""Events as Arrow columns, and the shapes of JSON that are events."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.inputs.formats.debezium.event_roles import EventRoles
from headrace.inputs.formats.debezium.values.connect_types import ConnectType, field_types
from headrace.inputs.values.arrays import Integers

OPERATIONS = ("c", "r", "u", "d")
# ExtractNewRecordState flattens an event to its row, and adds fields whose names start with this.
ADDED = "__"
FLAT_OPERATION, FLAT_DELETED = "__op", "__deleted"
SOURCE_PARTS = ("db", "schema", "table")
FLAT_SOURCE_PARTS = [(f"__{part}", f"__source_{part}") for part in SOURCE_PARTS]

# What Debezium sends for a large value that an update did not change.
UNAVAILABLE = "__debezium_unavailable_value"
_IN_BYTES = UNAVAILABLE.encode()
_AS_MAP = {UNAVAILABLE: UNAVAILABLE}
TEXT_PLACEHOLDERS = [UNAVAILABLE, base64.b64encode(_IN_BYTES).decode(), _IN_BYTES.hex()]
TEXT_PLACEHOLDERS += [json.dumps(_AS_MAP, separators=(",", ":"))]
FIRST_ELEMENTS = [*TEXT_PLACEHOLDERS, "b68a35a7-17ad-35b3-af2a-ae46edb4545a"]  # Among UUIDs.
NESTED_PLACEHOLDERS: list[object] = [_AS_MAP, list(_IN_BYTES), *([e] for e in FIRST_ELEMENTS)]

_UNSUPPORTED = {"t": "a truncate", "m": "a message"}


class NotApplied(Exception):
    """A line that changes no row, with the reason for its reject."""


class Stream(NamedTuple):
    """What the events that are handled together have in common."""

    source: str  # Such as `db.public.orders`. It is empty if the events do not say.
    connector: str
    is_flat: bool
    is_bare: bool  # Flat, and with no added field: nothing shows that it is an event.


@dataclass(frozen=True, kw_only=True)
class Events:
    """Some events of one stream and one schema, with their values as JSON gave them."""

    stream: Stream
    fields: Mapping[str, ConnectType]
    numbers: Integers  # Their places among the records of the chunk.
    images: Mapping[str, pa.Array]  # The rows that they hold, by column.
    after: Integers  # For each event a row of `images`, or -1. A flat event has only this one.
    before: Integers
    envelope: Mapping[str, pa.Array]  # `op`, and the paths that the sequence names.
    names: Sequence[str]  # The first row's, as Arrow cannot tell a null from a missing name.


def schema_and_event(record: Any, roles: EventRoles) -> tuple[Any, Any]:
    """Return a record's schema, if any, and its event. A flat row may have a column `payload`."""
    is_wrapped = isinstance(record, dict) and "payload" in record and "op" not in record
    if is_wrapped and not roles.has_key(record):
        return record.get("schema"), record["payload"]
    return None, record


def stream_of(event: Any) -> Stream:
    if not isinstance(event, dict):
        raise NotApplied("It is not a change event, which is not applied.")
    source = event["source"] if isinstance(event.get("source"), dict) else {}
    is_envelope = "op" in event and (bool(source) or "before" in event or "after" in event)
    if is_envelope and FLAT_OPERATION not in event and FLAT_DELETED not in event:
        name = source_name(source.get(part) for part in SOURCE_PARTS)
        return Stream(name, str(source.get("connector")), is_flat=False, is_bare=False)
    name = source_name(event.get(short) or event.get(long) for short, long in FLAT_SOURCE_PARTS)
    connector = event.get("__connector") or event.get("__source_connector")
    is_bare = not any(map(is_added, event))
    return Stream(name, str(connector), is_flat=True, is_bare=is_bare)


def is_added(name: str) -> bool:
    """Say whether flattening added a field. Routing adds others, to a message's key too."""
    return name.startswith(ADDED) and not name.startswith("__dbz__")


def source_name(parts: Iterable[object]) -> str:
    return ".".join(part for part in parts if part and isinstance(part, str))


def is_schema_of_rows(schema: Any) -> bool:
    """Debezium's heartbeats, transactions' boundaries and keys show in their schemas' names."""
    name = str(schema.get("name")) if isinstance(schema, dict) else None
    return not (name is None or name.startswith("io.debezium.connector.") or name.endswith(".Key"))


def images_of(
    event: dict[str, Any], schema: Any, stream: Stream, roles: EventRoles
) -> tuple[Any, Any]:
    """Return the row after the event and the row before it, each if there is one."""
    # A heartbeat, a schema change, a transaction's boundary or a message's key is no row.
    is_doubted = stream.is_bare and not (roles.has_plain_rows and is_schema_of_rows(schema))
    if is_doubted and not (
        roles.has_key(event)
        and sum(not name.startswith(ADDED) for name in event) > roles.key_size
        and "event_count" not in event
    ):
        raise NotApplied(unsupported(event.get("op")))
    if stream.is_flat:
        return event, None
    if stream.connector == "mongodb":
        raise NotApplied(
            "It is an event of MongoDB, whose documents are not read; flatten them with "
            "Debezium's ExtractNewDocumentState."
        )
    if (operation := event["op"]) not in OPERATIONS:
        raise NotApplied(unsupported(operation))
    after, before = (event.get(image) for image in ("after", "before"))
    if not isinstance(before if operation == "d" else after, dict):
        image = "before" if operation == "d" else "after"
        raise NotApplied(f"It has no {image!r} row; check the source's replica identity.")
    return None if operation == "d" else after, before if isinstance(before, dict) else None


def unsupported(operation: object) -> str:
    is_named = isinstance(operation, str)
    kind = _UNSUPPORTED.get(str(operation), "not a change to a row" if is_named else None)
    return f"It is {kind or 'not a change event'}, which is not applied."


def fields_of(schema: Any, stream: Stream) -> dict[str, ConnectType]:
    """Return the types of a row's columns."""
    try:
        if schema and not stream.is_flat:
            images = [f for f in schema.get("fields", []) if f["field"] in ("before", "after")]
            schema = images[-1] if images else None
        return {name.strip(): kind for name, kind in field_types(schema).items()} if schema else {}
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
        raise NotApplied(f"Its schema is not one of Kafka Connect's ({error!r}).") from None
