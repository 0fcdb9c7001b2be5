"""Chunks that end at truncates. Each truncate is a chunk by itself, and so has a position."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Batch, Notation, Operation, Reject, Truncation
from headrace.inputs.formats.debezium import events, reading
from headrace.inputs.formats.debezium.careful import value_at
from headrace.inputs.formats.debezium.event_roles import EventRoles
from headrace.inputs.formats.debezium.events import NotApplied, Stream
from headrace.inputs.formats.debezium.source_tables import Selection, truncate_refusal
from headrace.inputs.formats.input_file import InputFile
from headrace.inputs.formats.json_records import DIGITS_KEPT, ParsedJson, parse_lines, parse_values
from headrace.inputs.learned import Learned
from headrace.inputs.values.python_values import column_from_values

_MAY_TRUNCATE = r'op"\s*:\s*"t"'
_BY_HAND = "If the table is to be emptied, use Table.truncate, and load the later events again."
_DERIVED = "It is a truncate, whose position cannot be compared with a derived sequence."
_AMBIGUOUS = (
    "It is a truncate, and only its schema would show whether the sequence {!r} is the "
    "envelope's or a column of the rows; keep the events' schemas."
)


def parse_events(
    file: InputFile, spans_lines: bool, block: bytes, lines_before: int, is_last: bool
) -> tuple[Batch, int]:
    """Read a block as far as its first truncate, or that alone. Return the bytes taken too."""
    whole = pa.array([block], pa.large_binary())
    may_truncate = pc.match_substring_regex(whole, _MAY_TRUNCATE)[0].as_py()
    del whole
    if spans_lines:
        values, used = parse_values(file, block, lines_before, is_last, DIGITS_KEPT)
        end = 0
        for count, parsed in enumerate(values if may_truncate else ()):
            text = parsed.text.encode(errors="surrogateescape")
            start, end = end, block.index(text, end) + len(text)
            if batch := as_truncate(file, parsed):
                return (
                    (reading.batch_of_values(file, values[:count]), start)
                    if count
                    else (batch, end)
                )
        return reading.batch_of_values(file, values), used
    used = len(block) if is_last else block.rfind(b"\n") + 1
    for found in re.compile(_MAY_TRUNCATE.encode()).finditer(block, 0, used * may_truncate):
        start = block.rfind(b"\n", 0, found.start()) + 1
        end = block.find(b"\n", found.start()) + 1 or used
        for parsed in parse_lines(block[start:end], lines_before, DIGITS_KEPT):
            if (batch := as_truncate(file, parsed)) and start:
                return reading.batch_of_lines(
                    file, block, start, lines_before, has_more=True
                ), start
            if batch:
                return batch, end
    return reading.batch_of_lines(file, block, used, lines_before), used


def as_truncate(file: InputFile, parsed: ParsedJson) -> Batch | None:
    """Return None for any other record, and for a truncate that `source_table` filters."""
    if parsed.fault or not re.search(_MAY_TRUNCATE, parsed.text):
        return None
    roles, wanted = EventRoles(file.settings), file.settings.options.source_table
    schema, event = events.schema_and_event(parsed.value, roles)
    try:
        stream = events.stream_of(event)
        columns = list(events.fields_of(schema, stream))
    except NotApplied:
        return None
    operation = event.get(events.FLAT_OPERATION if stream.is_flat else "op")
    if operation != "t" or Selection(wanted).leaves_out(stream.source, 1):
        return None
    sequence, doubt = _sequence_of(event, stream, columns, roles)
    record = Reject(
        file.origin, parsed.line, events.unsupported("t"), parsed.text, Operation.TRUNCATE
    )
    refusal = partial(_refusal, stream.source, wanted, doubt)
    return Batch(
        rows=pa.table({}),
        notation=Notation.JSON,
        origin=file.origin,
        unparsed=[record],  # So it counts among its file's records, and is never lost silently.
        truncation=Truncation(sequence=sequence, record=record, refusal=refusal),
    )


def _sequence_of(
    event: dict[str, Any], stream: Stream, columns: Sequence[str], roles: EventRoles
) -> tuple[pa.Table | None, str | None]:
    """Return the event's sequence, unless that is a column of the rows; or why it is in doubt."""
    if stream.is_flat:
        if not (roles.paths and all(map(events.is_added, roles.paths))):
            return None, None
    elif not roles.is_sequence_in_envelope or any(map(roles.is_sequence, columns)):
        return None, None
    elif not columns and (short := [path for path in roles.paths if "." not in path]):
        return None, _AMBIGUOUS.format(short[0])
    if roles.is_sequence_derived:
        return None, _DERIVED
    found = (event.get(path) if stream.is_flat else value_at(event, path) for path in roles.paths)
    return pa.table([column_from_values([v]) for v in found], list(roles.table.sequence)), None


def _refusal(
    source: str, wanted: Sequence[str] | None, doubt: str | None, learned: Learned
) -> str | None:
    reason = truncate_refusal(source, wanted, learned.source_tables) or doubt
    return reason and f"{reason} {_BY_HAND}"
