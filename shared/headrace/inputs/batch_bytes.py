"""A batch as an Arrow stream, with all that is needed to fit it to a table later."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.delta.schema import type_from_json, type_to_json
from headrace.inputs.batch import Batch, Notation, Operation
from headrace.inputs.shaping import Refusal, Unfinished
from headrace.inputs.values.arrays import Objects, to_mask
from headrace.inputs.values.spellings import Locale
from headrace.stored import refuse_unknown

_NOTES = b"headrace.batch"
_NOTE_NAMES = ("columns", "given", "operation", "notation", "locale", "types", "from_path")
# These are written only where they are set, as earlier releases refuse what they do not know.
_MASKS = ("snapshots", "left_out")
_RARE_NAMES = (*_MASKS, "is_shaped", "refusals", "times", "named_us")


def encode_batch(batch: Batch, *, compresses: bool = False) -> bytes:
    sink = pa.BufferOutputStream()
    _write(batch, sink, "lz4" if compresses else None)
    return bytes(sink.getvalue())


def encoded_size(batch: Batch) -> int:
    """Return the bytes of a batch's stream without compression. Nothing is copied."""
    _write(batch, sink := pa.MockOutputStream(), None)
    return int(sink.size())


def _write(batch: Batch, sink: pa.NativeFile, compression: str | None) -> None:
    """The masks follow the rows' own columns: those of `given`, and then that of the deletes."""
    rows, locale = batch.rows, batch.locale
    for mask in [*batch.given.values(), *([] if batch.deletes is None else [batch.deletes])]:
        rows = rows.append_column("", pa.array(mask))
    notes = {
        "columns": batch.rows.num_columns,
        "given": list(batch.given),
        "operation": batch.operation,
        "notation": batch.notation,
        "locale": [locale.decimal_separator, locale.date_order, locale.may_guess],
        "types": {name: type_to_json(kind) for name, kind in batch.types.items()},
        "from_path": sorted(batch.from_path),
    }
    notes |= _rare_notes(batch)
    rows = rows.replace_schema_metadata({_NOTES: json.dumps(notes)})
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
        writer.write_table(rows)


def decode_batch(content: bytes) -> Batch:
    rows = pa.ipc.open_stream(content, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
    rows.validate(full=True)
    notes = json.loads(rows.schema.metadata[_NOTES])
    masks = [to_mask(column) for column in rows.columns[notes["columns"] :]]
    mark, date_order, may_guess = notes["locale"]
    marks = {name: np.isin(np.arange(len(rows)), notes[name]) for name in _MASKS if name in notes}
    batch = Batch(
        rows=rows.select(range(notes["columns"])).replace_schema_metadata(None),
        operation=Operation(notes["operation"]),
        notation=Notation(notes["notation"]),
        locale=Locale(decimal_separator=mark, date_order=date_order, may_guess=may_guess),
        given=dict(zip(notes["given"], masks, strict=False)),
        deletes=masks[-1] if len(masks) > len(notes["given"]) else None,
        snapshots=marks.get("snapshots"),
        left_out=marks.get("left_out"),
        named_us=notes.get("named_us"),
        is_shaped=notes.get("is_shaped", False),
        refusals=_refusals(notes["refusals"], len(rows)) if "refusals" in notes else None,
        times=np.array(notes["times"], np.int64) if "times" in notes else None,
        types={name: type_from_json(kind) for name, kind in notes["types"].items()},
        from_path=frozenset(notes["from_path"]),
    )
    # Last, because a name that has taken a known one's place is damage, not a later release.
    refuse_unknown("member", notes, (*_NOTE_NAMES, *_RARE_NAMES), "A stored batch")
    return batch


def _rare_notes(batch: Batch) -> dict[str, Any]:
    notes: dict[str, Any] = {"is_shaped": True} if batch.is_shaped else {}
    if batch.named_us:
        notes["named_us"] = batch.named_us
    if batch.snapshots is not None:
        notes["snapshots"] = np.flatnonzero(batch.snapshots).tolist()
    if batch.left_out is not None and batch.left_out.any():
        notes["left_out"] = np.flatnonzero(batch.left_out).tolist()
    if batch.times is not None:
        notes["times"] = batch.times.tolist()
    # Only shaping's own refusals last. Any other is judged afresh when its row is replayed.
    alike: dict[tuple[str, Unfinished | None], list[int]] = {}
    for row, refusal in enumerate(() if batch.refusals is None else batch.refusals):
        if isinstance(refusal, Refusal):
            alike.setdefault((refusal, refusal.unfinished), []).append(row)
    if alike:
        notes["refusals"] = [[*refusal, rows] for refusal, rows in alike.items()]
    return notes


def _refusals(stored: list[Any], count: int) -> Objects:
    refusals = np.full(count, None)
    for reason, left, rows in stored:
        unfinished = left and Unfinished(tuple(left[0]), tuple(left[1]), left[2])
        refusals[rows] = Refusal.of(reason, unfinished, is_stored=True).boxed()
    return refusals
