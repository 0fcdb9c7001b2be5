"""One read-only pass over an export, which finds what must be written to make the table equal it.

It works on one version of the table. What another writer commits meanwhile counts, for each key, as
having come just before the sync or just after it.
"""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import InvalidInput
from headrace.failpoints import Failpoint
from headrace.inputs.batch import Batch, Operation, Reject
from headrace.inputs.fit.casting import recast
from headrace.inputs.fit.conform import check_bare_header, conform, shaped
from headrace.inputs.fit.fitting import Changes, as_read
from headrace.inputs.formats.zip_archive import file_of
from headrace.inputs.roles import Roles
from headrace.inputs.values.arrays import Integers, Mask, are_complete, to_mask
from headrace.parallel import Item, one_ahead
from headrace.table.core.definition import select_named
from headrace.table.core.documents import read_records
from headrace.table.core.journal import REPLAYABLE
from headrace.table.core.keys.hashing import Words
from headrace.table.core.view import TableView
from headrace.table.journals.replayable import (
    ReplayStatus,
    ReplayStatuses,
    numbered_batches,
    whole_keys,
)
from headrace.table.sync import sequences, verdict
from headrace.table.sync.differences import Difference, Reread, put_batch, put_records
from headrace.table.sync.stored_rows import StoredRows
from headrace.table.sync.unparsed import UnparsedLines
from headrace.table.write.streams.spool import Spool

# After each chunk of an export is compared. It passes the number of records so far.
COMPARED = Failpoint("compared")

# A table keeps each notice that its folders have had, so this one has no name or number in it.
_SPARED = (
    "Some keys that the export seems to lack are not deleted, because they may be in its lines "
    "that cannot be parsed; 'headrace rejects TABLE' lists those."
)
_NEWER = (
    "Some keys that the export lacks are not deleted, because their sequence is higher than any in "
    "the export."
)
_NONE: Integers = np.zeros(0, np.int64)


class ExportChunk(NamedTuple):
    """Some consecutive records of an export, and a way to have them again if they have text."""

    batch: Batch
    reread: Reread | None = None


@dataclass(frozen=True, kw_only=True)
class _Fitted:
    """A chunk, shaped and cast. The arrays are of its good records."""

    records: int
    batch: Batch
    reread: Reread | None
    roles: Roles
    changes: Changes
    may_equal: Mask  # It is a whole row, which the table's columns hold as they are.
    digests: Words
    keys: pa.Table | None  # Null where the table's types do not hold one. None if none is stored.


class Comparison:
    """An export's differences from a table. They can be read until it is closed."""

    def __init__(
        self,
        view: TableView,
        cache_dir: Path,
        chunks: Iterable[ExportChunk],
        terms: verdict.Terms,
        *,
        written: int = 0,
        reads_ahead: bool = True,
    ) -> None:
        """`written` is the number of first records that an earlier attempt has dealt with.

        Unless it `reads_ahead`, the chunks are read only in the thread that runs the steps.
        """
        self._reads_ahead = reads_ahead
        self._view, self._cache_dir = view.reopen(), cache_dir
        self._chunks, self._terms, self._written = chunks, terms, written
        self._stack = ExitStack()
        self._spool = self._stack.enter_context(Spool(cache_dir))
        self.steps = self._stack.enter_context(closing(self._steps()))
        """Run these to their end, which may be in several turns. A refusal is `InvalidInput`."""
        self.differences: list[Difference] = []
        """The records in their order, and then the deletes."""
        self.records: Counter[str] = Counter()  # By file.
        self.rejected: Counter[str] = Counter()
        self._count = 0
        self._first_reject: Reject | None = None
        self._highest: pa.Table | None = None
        self._modified_us: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    def _steps(self) -> Generator[None, None, None]:
        view, terms = self._view, self._terms
        view.at_latest(lambda: view.state)
        verdict.check_syncable(view.definition)
        view.check_writable()
        self._unparsed = UnparsedLines(view.roles.shaping)
        stored = StoredRows(view, self._cache_dir)
        yield from stored.read()
        yield from self._note_waiting_rejects(stored)
        with ExitStack() as stack:

            def ahead(items: Iterator[Item]) -> Iterator[Item]:
                return (
                    stack.enter_context(closing(one_ahead(items))) if self._reads_ahead else items
                )

            for chunk in ahead(self._fitted(ahead(iter(self._chunks)), stored)):
                self._compare(chunk, stored)
                del chunk
                COMPARED(self._count)
                yield
        verdict.check_records(
            terms,
            records=self._count,
            rejected=self.rejected.total(),
            first=self._first_reject,
            stored=stored.count,
        )
        # Without a good record, a table with a sequence has no row that is known to be older.
        if stored.count and (self._highest is not None or not view.definition.sequence):
            yield from self._find_deletes(stored)

    def _note_waiting_rejects(self, stored: StoredRows) -> Iterator[None]:
        """Only a record that is written keeps an earlier reject from being replayed over it."""
        view, statuses = self._view, ReplayStatuses(self._view.storage)
        for segment in view.state.segments(REPLAYABLE) if stored.count else ():
            for numbers, batch in numbered_batches(read_records(view.storage, segment.path)):
                is_waiting = statuses.of(view.state, numbers) < ReplayStatus.OVERTAKEN
                if is_waiting.any():
                    stored.note_touched(self._places_of_rejects(batch, stored)[is_waiting])
            yield

    def _places_of_rejects(self, rejected: Batch, stored: StoredRows) -> Integers:
        definition, places = self._view.definition, np.full(len(rejected.rows), -1)
        is_whole, keys = whole_keys(rejected, self._view.columns(definition.key), definition.roles)
        places[is_whole] = stored.find_places(keys)
        return places

    def _fitted(self, chunks: Iterator[ExportChunk], stored: StoredRows) -> Iterator[_Fitted]:
        """Each chunk is fitted to the columns as the earlier ones will have left them."""
        schema, roles = stored.schema, self._view.roles
        for raw, reread in chunks:
            again = reread and _shaping(reread, schema, roles)
            check_bare_header(raw, roles)
            (batch,), roles = shaped([raw], schema, roles)
            changes = conform([batch], schema, roles)
            schema = roles.merging.without_period(changes.rows.schema)
            roles = replace(roles, learned=changes.learned)
            may_equal, digests = np.zeros(len(changes.rows), np.bool_), np.zeros(0, np.uint64)
            keys = None
            if stored.count and len(changes.rows):
                rows, may_equal = _narrowed(changes.rows, stored.schema)
                may_equal &= np.logical_and.reduce([~changes.deletes, *changes.given.values()])
                digests, keys = stored.digests_of(rows), stored.keys_of(rows)
            yield _Fitted(
                records=len(raw.rows) + len(raw.unparsed),
                batch=batch,
                reread=again,
                roles=roles,
                changes=changes,
                may_equal=may_equal,
                digests=digests,
                keys=keys,
            )

    def _compare(self, chunk: _Fitted, stored: StoredRows) -> None:
        batch, changes = chunk.batch, chunk.changes
        self._note(chunk, stored)
        is_written = self._count <= self._written and self._written > 0
        rejected = np.concatenate(
            [_NONE, *(r.good_before + np.arange(len(r)) for r in changes.replayable)]
        )
        for found in changes.replayable if stored.count else ():
            stored.note_named(places := self._places_of_rejects(found.batch, stored))
            stored.note_touched(places)
        is_unchanged = np.zeros(len(changes.rows), np.bool_)
        if chunk.keys is not None:
            is_unchanged = _unchanged(chunk, chunk.keys, stored, is_written=is_written)
        if is_written:
            return
        is_kept = np.ones(len(batch.rows), np.bool_)
        is_kept[np.delete(np.arange(len(is_kept)), rejected)[is_unchanged]] = False
        rows = np.flatnonzero(is_kept)
        kept = as_read(batch, rows, changes.rows.schema, chunk.roles) if len(is_kept) else batch
        kept = replace(
            kept, is_strict=self._terms.is_strict, notices=list(dict.fromkeys(changes.notices))
        )
        learned = chunk.roles.learned
        read = put_records(self._spool, batch, kept, rows, rejected, learned, chunk.reread)
        unchanged = len(is_kept) - len(rows)
        self.differences.append(Difference(records=self._count, unchanged=unchanged, read=read))

    def _note(self, chunk: _Fitted, stored: StoredRows) -> None:
        batch, changes, definition = chunk.batch, chunk.changes, self._view.definition
        verdict.check_last_line(batch, [*batch.unparsed, *changes.rejects])
        self._count += chunk.records
        self.records[file_of(batch.origin)] += chunk.records
        self.rejected[file_of(batch.origin)] += len(changes.rejects)
        self._first_reject = self._first_reject or next(iter(changes.rejects), None)
        self._unparsed.add(batch.unparsed)
        if batch.modified_us is not None:
            self._modified_us = max(batch.modified_us, self._modified_us or batch.modified_us)
        if definition.sequence and stored.count and len(changes.rows):
            own = select_named(changes.rows, definition.sequence)
            self._highest = sequences.highest(definition, own, self._highest)

    def _find_deletes(self, stored: StoredRows) -> Iterator[None]:
        definition, count, notices = self._view.definition, stored.count_deleted(), set()
        key = self._view.columns(definition.key).names
        sequence = self._view.columns(definition.sequence).names
        for rows in stored.unnamed(self._view.columns(list(dict.fromkeys(key + sequence)))):
            rows = rows.filter(
                are_complete(rows.select(key).columns)
            )  # A foreign row may lack one.
            if self._highest is not None and len(rows):
                newer = sequences.are_newer(definition, rows.select(sequence), self._highest)
                rows = rows.filter(~newer)
                notices |= {_NEWER} if newer.any() else set()
            may_be_held = self._unparsed.may_hold(rows.select(key))
            notices |= {_SPARED} if may_be_held.any() else set()
            if len(deletes := rows.select(key).filter(~may_be_held)):
                count += len(deletes)
                self._add_deletes(deletes)
            yield
        verdict.check_deletes(self._terms, deletes=count, stored=stored.count)
        if notices:
            self._add(Batch(rows=pa.table({}), notices=sorted(notices)))

    def _add_deletes(self, keys: pa.Table) -> None:
        if self._highest is not None:
            limit = sequences.repeated(self._highest, len(keys))
            for name in (name for name in limit.column_names if name not in keys.column_names):
                keys = keys.append_column(name, limit[name])
        self._add(Batch(rows=keys, operation=Operation.DELETE, modified_us=self._modified_us))

    def _add(self, batch: Batch) -> None:
        read = put_batch(self._spool, replace(batch, is_shaped=True))
        self.differences.append(Difference(records=self._count, read=read))


def _unchanged(chunk: _Fitted, keys: pa.Table, stored: StoredRows, *, is_written: bool) -> Mask:
    """Say which good records equal their row, and follow no kept record of their key."""
    places = stored.guess_places(keys, chunk.digests)
    is_equal = places >= 0
    others = np.flatnonzero(~is_equal & are_complete(keys.columns))
    places[others] = found = stored.find_places(keys.take(others))
    is_equal[others] = stored.equal(found, chunk.digests[others])
    is_equal &= chunk.may_equal & stored.are_untouched(places)
    stored.note_named(places)
    if is_written:
        return is_equal
    kept = np.flatnonzero(~is_equal & (places >= 0))
    stored.note_touched(places[kept])
    if len(repeats := np.flatnonzero(is_equal & ~stored.are_untouched(places))):
        touched, firsts = np.unique(places[kept], return_index=True)
        is_equal[repeats] = repeats < kept[firsts[touched.searchsorted(places[repeats])]]
        kept = np.flatnonzero(~is_equal & (places >= 0))
    touched, lasts = np.unique(places[kept[::-1]], return_index=True)
    stored.note_last(touched, chunk.changes.deletes[kept[::-1][lasts]])
    return is_equal


def _shaping(reread: Reread, schema: pa.Schema, roles: Roles) -> Reread:
    return lambda: shaped([reread()], schema, roles)[0][0]


def _narrowed(rows: pa.Table, schema: pa.Schema) -> tuple[pa.Table, Mask]:
    """Return rows in the columns that the table has now, and which of them lose nothing by that."""
    is_whole, columns = np.ones(len(rows), np.bool_), {}
    for name, values in zip(rows.column_names, rows.columns, strict=True):
        kind = schema.field(name).type if name in schema.names else pa.null()
        columns[name] = values if values.type == kind else _cast_back(values, kind)
        if columns[name].null_count > values.null_count:
            is_whole &= to_mask(pc.equal(columns[name].is_null(), values.is_null()))
    return pa.Table.from_arrays([columns[name] for name in schema.names], schema=schema), is_whole


def _cast_back(values: pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """Return null for each value that is not just what a stored one would become in its type."""
    nulls = pa.nulls(len(values), kind)
    if kind == pa.null() or pa.types.is_nested(kind) or values.null_count == len(values):
        return nulls
    try:
        narrow = recast(values, kind)[0]
        widened = recast(narrow, values.type)
    except InvalidInput:
        return nulls
    return pc.if_else(to_mask(pc.equal(widened[0], values)), narrow, nulls)
