"""The records of an export that must be written, put aside until the whole of it is judged."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch, Located, Reject, count_from_one
from headrace.inputs.batch_bytes import decode_batch, encode_batch
from headrace.inputs.learned import Learned
from headrace.inputs.values.arrays import Integers
from headrace.table.write.streams.spool import Spool, Ticket

Reread = Callable[[], Batch]
_Lines = dict[int, tuple[int, str | None]]  # By row of the chunk.


@dataclass(frozen=True, kw_only=True)
class Difference:
    """What is to be written of one chunk of an export, or some of the export's deletes."""

    records: int  # How many of the export's records are dealt with once this is written.
    unchanged: int = 0  # The chunk's other records.
    read: Callable[[], Batch]


def put_records(
    spool: Spool,
    chunk: Batch,
    kept: Batch,
    rows: Integers,
    rejected: Integers,
    learned: Learned,
    reread: Reread | None,
) -> Callable[[], Batch]:
    """Put aside `kept`, which is these rows of a shaped chunk. Return what reads it back.

    Finding lines is slow, and so is done only for the rows that are `rejected` already. If the
    writer rejects another, the chunk is read again.
    """
    first_line = _first_of_numbered(chunk) if len(rows) else None
    known = rejected if reread else rows
    lines: _Lines = {}
    if first_line is None and len(known):
        lines = dict(zip(known.tolist(), chunk.locate(known), strict=True))
    notes = spool.put_words(rows.astype(np.uint64)), spool.put(_encode(lines))
    get, may_remake = put_batch(spool, kept), chunk.remake is not None
    return partial(_get_records, spool, get, notes, first_line, may_remake, learned, reread)


def _first_of_numbered(chunk: Batch) -> int | None:
    """Return the first row's number, if the rows have no text and are numbered straight on."""
    if chunk.text_bytes:
        return None
    (first, text), (last, _) = chunk.locate(np.array([0, len(chunk.rows) - 1]))
    return first if text is None and last - first == len(chunk.rows) - 1 else None


def put_batch(spool: Spool, batch: Batch) -> Callable[[], Batch]:
    """Only what does not grow with the records stays in memory."""
    nothing: dict[str, Any] = dict.fromkeys(batch.marks()) | {"given": {}, "unparsed": ()}
    rest = replace(
        batch, rows=pa.table({}), locate=count_from_one, remake=None, text_bytes=0, **nothing
    )
    tickets = spool.put(encode_batch(batch)), spool.put(_encode(list(batch.unparsed)))
    return partial(_get, spool, rest, *tickets)


def _get(spool: Spool, rest: Batch, records: Ticket, unparsed: Ticket) -> Batch:
    found = decode_batch(spool.get(records))
    for refusal in () if found.refusals is None else filter(None, found.refusals):
        refusal.is_stored = False  # It was judged just now, so it is not tried again.
    rejects = msgspec.msgpack.decode(spool.get(unparsed), type=list[Reject])
    return replace(rest, rows=found.rows, given=found.given, unparsed=rejects, **found.marks())


def _encode(notes: object) -> bytes:
    return msgspec.msgpack.encode(notes, enc_hook=operator.index)  # NumPy's integers.


def _get_records(
    spool: Spool,
    get: Callable[[], Batch],
    notes: tuple[Ticket, Ticket],
    first_line: int | None,
    may_remake: bool,
    learned: Learned,
    reread: Reread | None,
) -> Batch:
    rows = spool.get_words(notes[0]).astype(np.int64)
    lines = msgspec.msgpack.decode(spool.get(notes[1]), type=_Lines)
    again = reread and cache(reread)

    def locate(some: Integers) -> Located:
        if first_line is not None:
            return count_from_one(rows[some] + first_line - 1)
        if again and not lines.keys() >= set(rows[some].tolist()):
            return again().locate(rows[some])
        return [lines[row] for row in rows[some].tolist()]

    def remake(some: Integers) -> pa.Table:
        return again().remake(rows[some])  # type: ignore[misc]

    def settle(batch: Batch, schema: pa.Schema, known: Learned) -> tuple[Batch, Learned]:
        return batch, replace(
            known,
            decimal_separator=learned.decimal_separator or known.decimal_separator,
            date_order=learned.date_order or known.date_order,
        )

    return replace(
        get(),
        starts_file=False,  # That most of these rows are bad says nothing of their file.
        locate=locate,
        remake=remake if again and may_remake else None,
        settle=settle,
    )
