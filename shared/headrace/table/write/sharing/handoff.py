"""A handoff: one group's part of a commit's records, as the group that decoded them passes it on.

Its bytes are an Arrow stream of the rows, then the notes in MessagePack, then the notes' length.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Reject, ReplayableRejects
from headrace.inputs.batch_bytes import decode_batch, encode_batch
from headrace.inputs.fit.fitting import Changes, Share
from headrace.inputs.learned import Learned
from headrace.inputs.values.arrays import Mask
from headrace.table.core.definition import Definition
from headrace.table.core.view import TableView

FORMAT = 2  # A group takes only handoffs of its own format.
_LENGTH_BYTES = 8


class _Notes(msgspec.Struct, forbid_unknown_fields=True):
    """All of a handoff but its rows."""

    outline: Any
    schema: bytes
    definition: dict[str, Any]
    all_rejects: list[Reject]
    deletes: bytes
    given: dict[str, bytes]
    snapshots: bytes | None
    if_stale: list[Reject | None] | None
    left_out: bytes | None
    times: bytes | None
    rejects: list[Reject]
    replayable: list[tuple[bytes, list[int], list[int]]]
    nulled_columns: list[str]
    shares: list[Share]
    filtered: int
    notices: list[str]
    learned: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Handoff:
    """Some shards' records, with the schema and the definition that they were fitted to."""

    outline: Any  # What their source needs to know of the pieces that they came from.
    schema: pa.Schema
    definition: dict[str, Any]
    changes: Changes
    all_rejects: Sequence[Reject]

    def suits(self, view: TableView) -> bool:
        """Another group may by now have committed the columns and spellings that these bring."""
        before = self.schema, self.definition
        learned = describe(replace(view.definition, learned=self.changes.learned))["learned"]
        after = self.changes.rows.schema, self.definition | {"learned": learned}
        return (view.snapshot.schema, describe(view.definition)) in (before, after)

    def encode(self, *, compresses: bool) -> memoryview:
        changes, sink = self.changes, pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="lz4" if compresses else None)
        with pa.ipc.new_stream(sink, changes.rows.schema, options=options) as writer:
            writer.write_table(changes.rows)
        notes = _Notes(
            outline=self.outline,
            schema=bytes(self.schema.serialize()),
            definition=self.definition,
            all_rejects=list(self.all_rejects),
            deletes=changes.deletes.tobytes(),
            given={name: sets.tobytes() for name, sets in changes.given.items()},
            snapshots=None if changes.snapshots is None else changes.snapshots.tobytes(),
            if_stale=None if changes.if_stale is None else changes.if_stale.tolist(),
            left_out=None if changes.left_out is None else changes.left_out.tobytes(),
            times=None if changes.times is None else changes.times.tobytes(),
            rejects=list(changes.rejects),
            replayable=[
                (encode_batch(each.batch), each.positions.tolist(), each.good_before.tolist())
                for each in changes.replayable
            ],
            nulled_columns=list(changes.nulled_columns),
            shares=list(changes.shares),
            filtered=int(changes.filtered),
            notices=list(changes.notices),
            learned=changes.learned.to_json(),
        )
        sink.write(encoded := msgspec.msgpack.encode(notes, enc_hook=operator.index))  # NumPy's.
        sink.write(len(encoded).to_bytes(_LENGTH_BYTES))
        return memoryview(sink.getvalue()).cast("B")  # obstore refuses Arrow's signed bytes.

    @classmethod
    def decode(cls, content: bytes) -> Self:
        """The caller has checked the content against its checksum."""
        length = int.from_bytes(content[-_LENGTH_BYTES:]) + _LENGTH_BYTES
        notes = msgspec.msgpack.decode(content[-length:-_LENGTH_BYTES], type=_Notes)
        changes = Changes(
            rows=pa.ipc.open_stream(content).read_all(),
            deletes=_mask(notes.deletes),
            given={name: _mask(sets) for name, sets in notes.given.items()},
            snapshots=None if notes.snapshots is None else _mask(notes.snapshots),
            if_stale=None if notes.if_stale is None else np.array(notes.if_stale, object),
            left_out=None if notes.left_out is None else _mask(notes.left_out),
            times=None if notes.times is None else np.frombuffer(notes.times, np.int64),
            rejects=notes.rejects,
            replayable=[
                ReplayableRejects(decode_batch(batch), np.array(positions), np.array(good_before))
                for batch, positions, good_before in notes.replayable
            ],
            nulled_columns=notes.nulled_columns,
            shares=notes.shares,
            filtered=notes.filtered,
            notices=notes.notices,
            learned=Learned.from_json(notes.learned, "A handoff"),
        )
        return cls(
            outline=notes.outline,
            schema=pa.ipc.read_schema(pa.py_buffer(notes.schema)),
            definition=notes.definition,
            changes=changes,
            all_rejects=notes.all_rejects,
        )


def describe(definition: Definition) -> dict[str, Any]:
    """Return a definition as it comes out of a handoff, with lists for tuples."""
    return msgspec.json.decode(msgspec.json.encode(definition.to_json()), type=dict[str, Any])


def _mask(content: bytes) -> Mask:
    return np.frombuffer(content, np.bool_).copy()
