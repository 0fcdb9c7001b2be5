"""Debezium's JSON change events, with or without their schemas, as upserts and deletes."""

import base64
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch, Reject
from headrace.inputs.connect_types import ConnectType, convert_record, field_types
from headrace.inputs.json_records import Parsed, batch_of_records, spelled_alike
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.source import InputFile

# What Debezium sends for a large value that an update did not change.
_UNAVAILABLE = "__debezium_unavailable_value"
_IN_BASE64 = base64.b64encode(_UNAVAILABLE.encode()).decode()
_AS_MAP = {_UNAVAILABLE: _UNAVAILABLE}
_PLACEHOLDERS: list[object] = [
    _UNAVAILABLE,
    _IN_BASE64,
    _AS_MAP,
    json.dumps(_AS_MAP, separators=(",", ":")),
]
_PLACEHOLDERS += [[_UNAVAILABLE], [_IN_BASE64], list(_UNAVAILABLE.encode())]
_PLACEHOLDERS += [["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]]  # In an array of UUIDs.
# What stands for a NOT NULL column in a delete that has only its key.
_BLANKS = (None, 0, "", "AA==", "1970-01-01T00:00:00Z", "1970-01-01T00:00:00.000000Z")
_UNSUPPORTED = {"t": "a truncate", "m": "a message"}


class _Events:
    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self._schema: object = None
        self._fields: dict[str, ConnectType] = {}
        self._spellings: dict[str, str] = {}
        self.types: dict[str, pa.DataType] = {}
        # The last event's columns whose values stayed with an old key.
        self.unknown: set[str] = set()

    def changes(self, event: Any) -> list[tuple[bool, dict[str, Any], set[str]]]:
        """Return each change of an event: whether it deletes, its row, and the columns to keep."""
        schema, self.unknown = None, set()
        if isinstance(event, dict) and "payload" in event and "op" not in event:
            schema, event = event.get("schema"), event["payload"]
        if event is None:  # It follows a delete, for Kafka's own compaction.
            return []
        operation = event.get("op") if isinstance(event, dict) else None
        if operation not in ("c", "r", "u", "d"):
            kind = (
                _UNSUPPORTED.get(operation, "not a change to a row")
                if isinstance(operation, str)
                else "not a change event"
            )
            raise ValueError(f"It is {kind}, which is not applied.")
        self._use_schema(schema)
        if operation == "d":
            self._check_sequence_of_delete(event.get("before"))
            return [(True, *self._row(event, "before"))]
        row, kept = self._row(event, "after")
        if operation == "u" and isinstance(event.get("before"), dict):
            old, unknown = self._row(event, "before")
            keys = [name for name in row if is_among(name, self._roles.key)]
            if all(old.get(k) is not None for k in keys) and any(old[k] != row[k] for k in keys):
                known = {name: old[name] for name in kept - unknown if old.get(name) is not None}
                self.unknown = kept - known.keys()
                gone = row | {name: old[name] for name in keys}
                return [(True, gone, set()), (False, row | known, self.unknown)]
        self.unknown = kept if operation == "c" else set()
        return [(False, row, kept)]

    def _check_sequence_of_delete(self, before: Any) -> None:
        cells = before.items() if isinstance(before, dict) else ()
        others = {name: value for name, value in cells if not is_among(name, self._roles.key)}
        is_blank = len(others) > 1 and all(value in _BLANKS for value in others.values())
        if is_blank and any(is_among(name, others) for name in self._roles.sequence):
            raise ValueError(
                "It deletes by key alone, so it has no sequence; use REPLICA IDENTITY FULL at the "
                "source, or --sequence source.lsn."
            )

    def _use_schema(self, schema: Any) -> None:
        if schema == self._schema:
            return
        images = [f for f in (schema or {}).get("fields", []) if f["field"] in ("before", "after")]
        self._fields, self._schema = field_types(images[-1]) if images else {}, schema
        self.types |= {name: kind for name, (_, kind) in self._fields.items() if kind is not None}

    def _row(self, event: dict[str, Any], image: str) -> tuple[dict[str, Any], set[str]]:
        if not isinstance(given := event.get(image), dict):
            raise ValueError(f"It has no {image!r} row; check the source's replica identity.")
        kept = {name for name, value in given.items() if value in _PLACEHOLDERS}
        row = convert_record(given | dict.fromkeys(kept), self._fields)
        for name in (name for name in self._roles.sequence if not is_among(name, row)):
            found: Any = event
            for step in name.split("."):
                found = found.get(step) if isinstance(found, dict) else None
            row[name] = found
        row = spelled_alike(row, self._spellings)
        return row, {self._spellings[name.strip().lower()] for name in kept}


def batch_of_events(file: InputFile, values: Sequence[Parsed]) -> Batch:
    events = _Events(file.settings.roles)
    changes = []
    unparsed: list[Reject] = []
    for parsed in values:
        try:
            if parsed.fault:
                raise ValueError(parsed.fault)
            changes += [(parsed, *change) for change in events.changes(parsed.value)]
            if events.unknown:
                raise ValueError(
                    f"It is applied, but without {', '.join(sorted(events.unknown))}: its key is "
                    "new, and Debezium left the value out. Send the row again."
                )
        except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
            is_ours = type(error) is ValueError and str(error).endswith(".")
            reason = str(error) if is_ours else f"It does not match its schema ({error!r})."
            unparsed.append(parsed.reject(file, reason))
    batch = batch_of_records(
        file, ((parsed, row) for parsed, _, row, _ in changes), unparsed, events.types
    )
    return replace(
        batch,
        deletes=np.array([deletes for _, deletes, _, _ in changes], np.bool_),
        given={
            name: np.array([name not in kept for *_, kept in changes])
            for name in set().union(*(kept for *_, kept in changes))
        },
    )
