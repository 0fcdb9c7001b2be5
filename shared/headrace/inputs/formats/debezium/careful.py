"""Events from the records that Python has parsed, which may be of any shape."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.inputs.formats.debezium.event_roles import EventRoles
from headrace.inputs.formats.debezium.events import (
    NESTED_PLACEHOLDERS,
    UNAVAILABLE,
    Events,
    NotApplied,
    Stream,
    fields_of,
    images_of,
    schema_and_event,
    stream_of,
)
from headrace.inputs.formats.debezium.source_tables import Selection
from headrace.inputs.formats.debezium.values.connect_types import ConnectType
from headrace.inputs.formats.json_records import ParsedJson, spelled_alike
from headrace.inputs.values.arrays import one_chunk
from headrace.inputs.values.python_values import column_from_values, table_from_records


@dataclass
class _Gathered:
    """The parsed events of one stream and one schema, while they are being collected."""

    stream: Stream
    schema: Any
    fields: dict[str, ConnectType]
    spellings: dict[str, str] = field(default_factory=dict)
    numbers: list[int] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    images: list[dict[str, Any]] = field(default_factory=list)
    places: list[int] = field(default_factory=list)  # In `images`: after, before, after, ...

    def add(self, number: int, event: dict[str, Any], images: Iterable[Any]) -> None:
        try:
            rows = [image and spelled_alike(image, self.spellings) for image in images]
        except ValueError as error:
            raise NotApplied(str(error)) from None
        self.numbers.append(number)
        self.events.append(event)
        for row in rows:
            self.places.append(-1 if row is None else len(self.images))
            if row is not None:
                self.images.append(_with_plain_placeholders(row))

    def as_columns(self, roles: EventRoles) -> Events:
        given = {name: kind.arrow for name, kind in self.fields.items() if kind.arrow is not None}
        stored = {column.name: column.type for column in roles.schema}
        images = table_from_records(self.images, pa.schema(stored | given))
        after, before = np.array(self.places).reshape(-1, 2).T
        paths = [] if self.stream.is_flat else ["op", *roles.paths]
        return Events(
            stream=self.stream,
            fields=self.fields,
            numbers=np.array(self.numbers),
            images={name: one_chunk(images[at]) for at, name in enumerate(images.column_names)},
            after=after,
            before=before,
            envelope={
                path: column_from_values([value_at(event, path) for event in self.events])
                for path in paths
            },
            names=list(self.images[next(iter(after[after >= 0].tolist()), 0)]),
        )


def gather_events(
    records: Iterable[tuple[int, ParsedJson]], roles: EventRoles, selection: Selection
) -> tuple[list[Events], dict[int, str]]:
    """Return the events among numbered records, and the reasons for rejecting the others."""
    streams: dict[Stream, list[_Gathered]] = {}
    reasons = {}
    for number, parsed in records:
        try:
            if parsed.fault:
                raise NotApplied(parsed.fault)
            schema, event = schema_and_event(parsed.value, roles)
            if event is None:  # It follows a delete, for Kafka's own compaction.
                continue
            if selection.leaves_out((stream := stream_of(event)).source, 1):
                continue
            images = images_of(event, schema, stream, roles)
            alike = streams.setdefault(stream, [])
            if (found := next((g for g in reversed(alike) if g.schema == schema), None)) is None:
                alike.append(found := _Gathered(stream, schema, fields_of(schema, stream)))
            found.add(number, event, images)
        except NotApplied as reason:
            reasons[number] = str(reason)
    gathered = (each for alike in streams.values() for each in alike if each.numbers)
    return [each.as_columns(roles) for each in gathered], reasons


def _with_plain_placeholders(row: dict[str, Any]) -> dict[str, Any]:
    """A nested placeholder would otherwise have a say in its column's type."""
    for name, value in row.items():
        if isinstance(value, list | dict) and value in NESTED_PLACEHOLDERS:
            row[name] = UNAVAILABLE
    return row


def value_at(found: Any, path: str) -> Any:
    for step in path.split("."):
        found = found.get(step) if isinstance(found, dict) else None
    return found
