"""The first look at a spooled stream: the types that it needs, its bad rows and its keys.

Like `preparing`, it reads no file of the table and commits nothing.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.vectors import to_bitmap
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.fit.casting import recast
from headrace.inputs.fit.conform import bad_rows, conform, shaped
from headrace.inputs.fit.feed_rows import are_preimages
from headrace.inputs.fit.fitting import Changes
from headrace.inputs.fit.widening import changed_columns
from headrace.inputs.roles import Roles
from headrace.table.core.definition import Definition
from headrace.table.core.view import TableView
from headrace.table.write.partition_notice import with_partition_notice
from headrace.table.write.preparing import Widening, hashes_of_keys
from headrace.table.write.streams.repeats import Repeats
from headrace.table.write.streams.spool import Spool
from headrace.table.write.streams.spooled_rows import Chunk, SpooledRows


@dataclass(frozen=True)
class Types:
    """A schema, with the roles by which records are fitted to it."""

    schema: pa.Schema
    roles: Roles

    def fit(self, batch: Batch) -> Changes:
        return conform([batch], self.schema, self.roles)

    def after(self, changes: Changes) -> "Types":
        return Types(changes.rows.schema, replace(self.roles, learned=changes.learned))


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What holds for a stream's records for as long as the table's schema and definition do."""

    before: pa.Schema
    definition: Definition
    types: Types  # No chunk adds anything to them.
    bad: dict[Chunk, BitMap]  # The rejected rows of each chunk.
    preimages: dict[Chunk, BitMap]  # Of a change feed. They are neither good nor bad.
    keyless: dict[Chunk, BitMap]  # Those that `where` has left out, and that have no key.
    repeats: Repeats
    nulled_columns: Sequence[str]
    notices: Sequence[str]

    def is_for(self, view: TableView) -> bool:
        return (view.snapshot.schema, view.definition) == (self.before, self.definition)


def survey(
    view: TableView, stream: SpooledRows, spool: Spool, kept_narrow: frozenset[str]
) -> Survey | Widening:
    """Fit every chunk to the table. A strict stream's bad rows raise before any type widens."""
    before, definition = view.snapshot.schema, view.definition
    types, order = Types(before, replace(view.roles, kept_narrow=kept_narrow)), stream.chunks
    while True:
        surveyor = _Surveyor(view, stream, spool, types)
        try:
            surveyor.settle(order, may_reorder=order is stream.chunks)
            break
        except _SpoilsEarlierChunks as found:
            narrow = types.roles.kept_narrow | {found.column}
            types = Types(before, replace(types.roles, kept_narrow=narrow))
        except _ShouldLead as found:
            order = [found.chunk, *(chunk for chunk in order if chunk != found.chunk)]
    firsts = [first for chunk in stream.chunks if (first := surveyor.first_reject[chunk])]
    if stream.is_strict and firsts:
        raise bad_rows(firsts[0], sum(map(len, surveyor.bad.values())))
    types = surveyor.types
    if wider := changed_columns(before, types.schema):
        return Widening(before, wider, types.roles.learned.valueless)
    return Survey(
        before=before,
        definition=definition,
        types=types,
        bad=surveyor.bad,
        preimages=surveyor.preimages,
        keyless=surveyor.keyless,
        repeats=surveyor.repeats,
        nulled_columns=[name for name in before.names if name in surveyor.nulled_columns],
        notices=list(dict.fromkeys(n for chunk in stream.chunks for n in surveyor.notices[chunk])),
    )


class _SpoilsEarlierChunks(Exception):
    """A chunk would widen a column to a type that does not hold an earlier one's value."""

    def __init__(self, column: str) -> None:
        self.column = column


class _ShouldLead(Exception):
    """A chunk has rows that are bad only by the types that the chunks before it chose."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk


class _Surveyor:
    """One try at settling the types, with what it has found in each chunk."""

    def __init__(self, view: TableView, stream: SpooledRows, spool: Spool, types: Types) -> None:
        self._stream, self._definition, self._of_table = stream, view.definition, types
        self._view = view
        self.types = types
        self.bad: dict[Chunk, BitMap] = {}
        self.preimages: dict[Chunk, BitMap] = {}
        self.keyless: dict[Chunk, BitMap] = {}
        self.first_reject: dict[Chunk, Reject | None] = {}
        self.notices: dict[Chunk, Sequence[str]] = {}
        self.nulled_columns: set[str] = set()
        self.repeats = Repeats(spool, stream.chunks)

    def settle(self, order: Sequence[Chunk], *, may_reorder: bool) -> None:
        """Go round the chunks until each has been fitted to the last types, and left them alone."""
        ring, unchanged = deque(order), 0
        while unchanged < len(ring):
            unchanged = unchanged + 1 if self._fits(ring[0], may_reorder) else 0
            ring.rotate(-1)

    def _fits(self, chunk: Chunk, may_reorder: bool) -> bool:
        batch = self._batch(chunk)
        changes = with_partition_notice(self._view, self.types.fit(batch))
        is_steered = chunk not in self.bad and self.types.schema != self._of_table.schema
        # Such as a key of doubles, which is taken for a whole number until a fraction comes.
        may_lead = may_reorder and is_steered and changes.rejects
        if may_lead and len(self._of_table.fit(batch).rejects) < len(changes.rejects):
            raise _ShouldLead(chunk)
        after = self.types.after(changes)
        if wider := changed_columns(self.types.schema, after.schema):
            self._check_earlier_chunks([c for c in wider if c.name not in self._valueless()])
        lines = np.array([reject.line for reject in changes.rejects], np.int64)
        self.bad[chunk] = to_bitmap(lines - 1 - chunk.start)
        passed = are_preimages(batch, self.types.schema, self.types.roles)
        self.preimages[chunk] = to_bitmap(np.flatnonzero(passed))
        self.keyless[chunk] = self._keyless(chunk, batch) if changes.filtered else BitMap()
        self.first_reject[chunk] = changes.rejects[0] if changes.rejects else None
        self.notices[chunk] = changes.notices
        self.nulled_columns.update(changes.nulled_columns)
        if after != self.types:
            self.types = after
            return False
        self.repeats.note(chunk, hashes_of_keys(self._definition, changes))
        return True

    def _keyless(self, chunk: Chunk, batch: Batch) -> BitMap:
        (kept,), _ = shaped([batch], self.types.schema, self.types.roles)
        rows = [line - 1 - chunk.start for line, _ in kept.locate(np.arange(len(kept.rows)))]
        return BitMap(range(chunk.rows)) - BitMap(rows) - self.preimages[chunk]

    def _valueless(self) -> set[str]:
        return {path[0] for path in self.types.roles.learned.valueless if len(path) == 1}

    def _check_earlier_chunks(self, wider: Sequence[pa.Field]) -> None:
        for chunk in self.bad if wider else ():
            rows = self.types.fit(self._batch(chunk)).rows
            for column in wider:
                _, lost = recast(rows[column.name], column.type)
                if lost is not None and column.name not in self.types.roles.kept_narrow:
                    raise _SpoilsEarlierChunks(column.name)

    def _batch(self, chunk: Chunk) -> Batch:
        return self._stream.batch(self._stream.read(chunk), chunk.arrival)
