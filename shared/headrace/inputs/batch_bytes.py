"""A batch as an Arrow stream, with all that is needed to fit it to a table later."""

import json

import numpy as np
import pyarrow as pa

from headrace.delta.schema import type_from_json, type_to_json
from headrace.inputs.batch import Batch, Notation, Operation
from headrace.inputs.values.arrays import to_mask
from headrace.inputs.values.spellings import Locale
from headrace.stored import refuse_unknown

_NOTES = b"headrace.batch"
_NOTE_NAMES = ("columns", "given", "operation", "notation", "locale", "types", "from_path")
_SNAPSHOTS = "snapshots"  # Written only where there are some, as the release knows none.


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
    if batch.snapshots is not None:
        notes[_SNAPSHOTS] = np.flatnonzero(batch.snapshots).tolist()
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
    snapshots = np.isin(np.arange(len(rows)), notes[_SNAPSHOTS]) if _SNAPSHOTS in notes else None
    batch = Batch(
        rows=rows.select(range(notes["columns"])).replace_schema_metadata(None),
        operation=Operation(notes["operation"]),
        notation=Notation(notes["notation"]),
        locale=Locale(decimal_separator=mark, date_order=date_order, may_guess=may_guess),
        given=dict(zip(notes["given"], masks, strict=False)),
        deletes=masks[-1] if len(masks) > len(notes["given"]) else None,
        snapshots=snapshots,
        types={name: type_from_json(kind) for name, kind in notes["types"].items()},
        from_path=frozenset(notes["from_path"]),
    )
    # Last, because a name that has taken a known one's place is damage, not a later release.
    refuse_unknown("member", notes, (*_NOTE_NAMES, _SNAPSHOTS), "A stored batch")
    return batch
