"""Messages' values as batches, one for each format and schema, whose lines number the messages."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Batch, Located, Reject
from headrace.inputs.formats.avro.decoding import ELEMENTS_MAX, decode_values
from headrace.inputs.formats.avro.schemas import Schema
from headrace.inputs.formats.debezium.reading import batch_of_lines
from headrace.inputs.formats.debezium.typed import batch_of_records
from headrace.inputs.formats.input_file import InputFile
from headrace.inputs.formats.json_file import batch_of_objects
from headrace.inputs.formats.readers import with_reading_options
from headrace.inputs.values.arrays import Integers, children_of, to_mask
from headrace.sources.kafka.decoding.framing import (
    HEADER_BYTES,
    are_objects,
    as_lines,
    framed,
    trimmed,
    without_headers,
)
from headrace.sources.kafka.decoding.tombstones import are_spelled_out
from headrace.sources.kafka.registry import SchemaRegistry

_NO_OBJECT = (
    "It is not a JSON object, nor Avro with a registry's schema. Other formats, such as Protobuf "
    "and CSV, are not read."
)
_CUT_OFF = "It is not valid JSON, for it does not end with }."
_NO_RECORD = "Its Avro schema is not that of a record with fields."
_NOT_AVRO = f"It does not match its Avro schema, or has a list of over {ELEMENTS_MAX:,} elements."


@dataclass
class Values:
    """What the values of some messages hold. Each is in a part, a tombstone, or a reject."""

    parts: list[Batch] = field(default_factory=list)
    tombstones: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    rejects: list[Reject] = field(default_factory=list)
    foreign: list[Reject] = field(default_factory=list)  # Those of a format that is not read.


def read_values(
    contents: pa.Array, file: InputFile, registry: SchemaRegistry, refused: Mapping[int, str]
) -> Values:
    """`refused` has the reasons for the messages that are to be rejected unread."""
    found, given = Values(), contents
    is_left, is_tombstone = to_mask(contents.is_valid()).copy(), to_mask(contents.is_null()).copy()

    def rejects(rows: Integers, reason: str) -> list[Reject]:
        is_left[rows] = is_tombstone[rows] = False
        texts = map(shown, given.take(rows).to_pylist())
        return [
            Reject("", row, reason, text) for row, text in zip(rows.tolist(), texts, strict=True)
        ]

    for row, reason in refused.items():
        found.rejects += rejects(np.array([row]), reason)
    for schema, rows in framed(given, registry):
        rows = rows[is_left[rows]]
        if schema.refusal or (schema.avro and not schema.connect.get("fields")):
            found.foreign += rejects(rows, schema.refusal or _NO_RECORD)
        elif schema.avro:
            is_left[rows] = False
            parts, nulls, bad = _read_avro(given, rows, schema.avro, schema.connect, file)
            found.parts, is_tombstone[nulls] = [*found.parts, *parts], True
            found.rejects += rejects(bad, _NOT_AVRO)
        else:
            contents = without_headers(contents, rows)
    if is_left.any():
        contents = trimmed(contents, is_left & ~are_objects(contents))
        is_tombstone |= is_left & are_spelled_out(contents)
        is_left &= ~is_tombstone
        is_odd, is_begun = is_left & ~are_objects(contents), to_mask(pc.starts_with(contents, "{"))
        found.rejects += rejects(np.flatnonzero(is_odd & is_begun), _CUT_OFF)
        found.foreign += rejects(np.flatnonzero(is_odd & ~is_begun), _NO_OBJECT)
    if len(rows := np.flatnonzero(is_left)):
        found.parts.append(_read_json(contents, rows, file))
    found.tombstones = np.flatnonzero(is_tombstone)
    return found


def shown(content: bytes | None) -> str:
    """Return what a reject keeps of a message."""
    text = (content or b"").decode(errors="replace")
    is_text = "\ufffd" not in text and "\0" not in text
    return text if is_text else f"base64:{base64.b64encode(content or b'').decode()}"


def _read_json(contents: pa.Array, rows: Integers, file: InputFile) -> Batch:
    block = as_lines(contents if len(rows) == len(contents) else contents.take(rows))
    # With a line before them, the readers do not judge them as the start of a file.
    if file.settings.format == "debezium":
        batch = batch_of_lines(file, block, len(block), 1)
    else:
        batch = batch_of_objects(file, block, 1)
    return _renumbered(with_reading_options(batch, file), rows, first_line=2)


def _read_avro(
    contents: pa.Array, rows: Integers, schema: Schema, connect: dict[str, Any], file: InputFile
) -> tuple[list[Batch], Integers, Integers]:
    """Return any batch of the records, and the rows of the nulls and of those that are bad."""
    own = contents if len(rows) == len(contents) else contents.take(rows)
    values, sound = decode_values(own, schema, HEADER_BYTES)
    is_null, rows, bad = to_mask(values.is_null()), rows[sound], np.delete(rows, sound)
    if is_null.all():
        return [], rows, bad
    values = values.drop_null()
    records = pa.table(children_of(values), names=values.type.names)
    batch = batch_of_records(file, records, connect)
    file = replace(file, settings=replace(file.settings, format="debezium"))
    batch = _renumbered(with_reading_options(batch, file), rows[~is_null], first_line=1)
    return [batch], rows[is_null], bad


def _renumbered(batch: Batch, messages: Integers, *, first_line: int) -> Batch:
    """Number a batch's rows and lines by their messages."""

    def renumbered(reject: Reject) -> Reject:
        return replace(reject, line=int(messages[(reject.line or 0) - first_line]))

    def locate(rows: Integers, own: Callable[[Integers], Located] = batch.locate) -> Located:
        return [(int(messages[line - first_line]), text) for line, text in own(rows)]

    if_stale = batch.if_stale
    if if_stale is not None:
        if_stale = np.array([reject and renumbered(reject) for reject in if_stale], object)
    assert batch.numbers is not None
    return replace(
        batch,
        numbers=messages[batch.numbers],
        locate=locate,
        unparsed=list(map(renumbered, batch.unparsed)),
        if_stale=if_stale,
    )
