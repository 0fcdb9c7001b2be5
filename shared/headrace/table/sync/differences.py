"""The records of an export that must be written, put aside until the whole of it is judged."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch, Located, count_from_one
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


def put_deletes(spool: Spool, deletes: Batch) -> Callable[[], Batch]:
    return partial(_get, spool, *_put(spool, deletes))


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
    tickets, notes = _put(spool, kept), spool.put(pickle.dumps((rows, lines)))
    may_remake = chunk.remake is not None
    return partial(_get_records, spool, tickets, notes, first_line, may_remake, learned, reread)


def _first_of_numbered(chunk: Batch) -> int | None:
    """Return the first row's number, if the rows have no text and are numbered straight on."""
    if chunk.text_bytes:
        return None
    (first, text), (last, _) = chunk.locate(np.array([0, len(chunk.rows) - 1]))
    return first if text is None and last - first == len(chunk.rows) - 1 else None


def _put(spool: Spool, batch: Batch) -> tuple[Ticket, Ticket]:
    rest = replace(batch, rows=pa.table({}), locate=count_from_one, remake=None, text_bytes=0)
    return spool.put_table(batch.rows), spool.put(pickle.dumps(rest))


def _get(spool: Spool, rows: Ticket, rest: Ticket) -> Batch:
    batch: Batch = pickle.loads(spool.get(rest))
    return replace(batch, rows=spool.get_table(rows))


def _get_records(
    spool: Spool,
    tickets: tuple[Ticket, Ticket],
    notes: Ticket,
    first_line: int | None,
    may_remake: bool,
    learned: Learned,
    reread: Reread | None,
) -> Batch:
    rows, lines = pickle.loads(spool.get(notes))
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
        _get(spool, *tickets),
        starts_file=False,  # That most of these rows are bad says nothing of their file.
        locate=locate,
        remake=remake if again and may_remake else None,
        settle=settle,
    )
