"""A subscription as JSON: a line for each event, or a message for each thousand."""

import json
from collections.abc import Iterator
from itertools import islice

from headrace.delta.schema import type_name
from headrace.feed.batch import ChangeBatch
from headrace.feed.envelopes import envelopes
from headrace.feed.pairing import CHANGE_TYPE
from headrace.inputs.values.json_values import to_json, to_records

_MESSAGE_EVENTS_MAX = 1000
_MESSAGE_LENGTH_ENOUGH = 256 << 10


def lines(batch: ChangeBatch, output: str) -> Iterator[str]:
    """Debezium's events stand alone, so that they can be landed as they are."""
    if output == "debezium":
        yield from envelopes(batch) if batch.kind == "rows" else ()
    elif batch.kind == "rows":
        for row in to_records(batch.rows):
            kind = row.pop(CHANGE_TYPE)
            yield to_json(
                {"kind": kind, "table": batch.table, "version": batch.version, "row": row}
            )
    else:
        yield json.dumps(_heading(batch))


def messages(batch: ChangeBatch, output: str) -> Iterator[str]:
    if batch.kind != "rows":
        yield json.dumps(_heading(batch))
        return
    events = envelopes(batch) if output == "debezium" else map(to_json, to_records(batch.rows))
    start = json.dumps(_heading(batch)).removesuffix("}")
    while True:
        gathered, length = [], 0
        for event in islice(events, _MESSAGE_EVENTS_MAX):
            gathered.append(event)
            if (length := length + len(event)) >= _MESSAGE_LENGTH_ENOUGH:
                break
        if not gathered:
            return
        yield f'{start}, "rows": [{", ".join(gathered)}]}}'


def _heading(batch: ChangeBatch) -> dict[str, object]:
    if batch.kind == "syncpoint":
        return {"kind": batch.kind, "versions": batch.versions}
    heading: dict[str, object] = {
        "kind": batch.kind,
        "table": batch.table,
        "version": batch.version,
    }
    if batch.kind == "schema":
        columns = batch.rows.drop_columns(CHANGE_TYPE).schema
        heading["columns"] = {column.name: type_name(column.type) for column in columns}
        changes = {"renamed": batch.renamed, "dropped": batch.dropped}
        heading |= {name: change for name, change in changes.items() if change}
    return heading
