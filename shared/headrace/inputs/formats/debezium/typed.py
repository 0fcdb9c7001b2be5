"""Events from records that came with a schema, and are Arrow's already, as Avro's are."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Batch, Located
from headrace.inputs.formats.debezium import events
from headrace.inputs.formats.debezium.envelopes import images_in, sources_of, values_at
from headrace.inputs.formats.debezium.event_roles import EventRoles
from headrace.inputs.formats.debezium.events import Events, NotApplied, Stream
from headrace.inputs.formats.debezium.reading import batch_of_events
from headrace.inputs.formats.debezium.source_tables import Selection
from headrace.inputs.formats.debezium.values.mixed import assemble
from headrace.inputs.formats.input_file import InputFile
from headrace.inputs.values.arrays import Integers, groups_of, one_chunk, to_mask
from headrace.inputs.values.json_values import to_json, to_records

_IN_BYTES = events.UNAVAILABLE.encode()
_PLACEHOLDERS = [*events.NESTED_PLACEHOLDERS, [_IN_BYTES], [(events.UNAVAILABLE,) * 2]]


def batch_of_records(file: InputFile, records: pa.Table, schema: Mapping[str, Any]) -> Batch:
    """Read whole events, flattened ones or plain rows. Their lines count from 1."""
    roles, selection = EventRoles(file.settings), Selection(file.settings.options.source_table)
    is_flat = _stream_of(records, schema).is_flat
    found: list[Events] = []
    reasons: dict[int, str] = {}
    sources, labels = sources_of(records, is_flat)
    for label, rows in groups_of(labels):
        if not selection.leaves_out(sources[label], len(rows)):
            own = records if len(rows) == len(records) else records.take(rows)
            found += _events_of(own, rows, schema, roles, reasons)

    def locate(rows: Integers) -> Located:
        return list(
            zip((rows + 1).tolist(), map(to_json, to_records(records.take(rows))), strict=True)
        )

    batch = batch_of_events(file, found, reasons, selection, locate)
    return replace(batch, remake=None, text_bytes=records.get_total_buffer_size())


def _stream_of(records: pa.Table, schema: Mapping[str, Any]) -> Stream:
    """A row may have columns with an envelope's names, but not with its types."""
    first = next(to_records(records[:1]))
    if not any(f["field"] in ("before", "after") and "fields" in f for f in schema["fields"]):
        first.pop("op", None)
    return events.stream_of(first)


def _events_of(
    records: pa.Table,
    numbers: Integers,
    schema: Mapping[str, Any],
    roles: EventRoles,
    reasons: dict[int, str],
) -> Iterator[Events]:
    """Yield the events of one source table, and note the reasons for those that are none."""
    stream, count = _stream_of(records, schema), len(records)
    images = dict(zip(records.column_names, map(one_chunk, records.columns), strict=True))
    after: Integers
    after, before = np.arange(count), np.full(count, -1)
    is_usual = np.full(count, not stream.is_bare or events.is_schema_of_rows(schema))
    if not stream.is_flat:
        images, after, before, is_usual = images_in(records)
        is_usual &= stream.connector != "mongodb"
    odd = np.flatnonzero(~is_usual)
    for number, event in zip(numbers[odd].tolist(), to_records(records.take(odd)), strict=True):
        try:
            events.images_of(event, schema, stream, roles)
            raise NotApplied(events.unsupported(None))
        except NotApplied as reason:
            reasons[number] = str(reason)
    if not len(usual := np.flatnonzero(is_usual)):
        return
    try:
        fields = events.fields_of(schema, stream)
        if len({name.lower() for name in images}) < len(images):
            raise NotApplied("Two of its names differ only in case.")
    except NotApplied as reason:
        reasons |= dict.fromkeys(numbers.tolist(), str(reason))
        return
    paths = () if stream.is_flat else ("op", *roles.paths)
    yield Events(
        stream=stream,
        fields=fields,
        numbers=numbers[usual],
        images={name: _with_plain_placeholders(values) for name, values in images.items()},
        after=after[usual],
        before=before[usual],
        envelope={path: values_at(records, path).take(usual) for path in paths},
        names=list(images),
    )


def _with_plain_placeholders(values: pa.Array) -> pa.Array:
    """Turn what stands for an unchanged large value into text, whatever its column's type."""
    if values.type == pa.binary():
        rows = np.flatnonzero(to_mask(pc.equal(values, _IN_BYTES)))
    elif pa.types.is_list(values.type) or pa.types.is_map(values.type):
        rows = np.flatnonzero(np.isin(np.diff(values.offsets.to_numpy()), [1, len(_IN_BYTES)]))
        rows = rows[np.array([v in _PLACEHOLDERS for v in values.take(rows).to_pylist()], np.bool_)]
    else:
        return values
    if not len(rows):
        return values
    others = np.delete(np.arange(len(values)), rows)
    pieces = [(others, values.take(others)), (rows, pa.repeat(events.UNAVAILABLE, len(rows)))]
    return assemble(pieces, len(values))
