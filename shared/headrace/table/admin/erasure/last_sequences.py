"""The last sequence of each key that is erased, up to which its records are late."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.inputs.values.arrays import Integers, are_complete, one_chunk, to_indices
from headrace.table.admin.erasure.dead_files import DeadFiles
from headrace.table.admin.past.columns import PastColumns
from headrace.table.admin.past.finder import KeyFinder
from headrace.table.core.identity import identity_columns, row_hashes
from headrace.table.core.journal import TOMBSTONES, SegmentCache
from headrace.table.core.keys.hashing import Hashes
from headrace.table.core.view import TableView
from headrace.table.journals.erased import ErasedKeys, sequences_in
from headrace.table.journals.tombstones import hashes_in
from headrace.table.merge.ordering import ranks

# Some sequences, after the number of each one's key.
_Keyed = tuple[Integers, pa.Table]


class LastSequences:
    """A key's is its row's, or else its delete's, or else an earlier erase's, or else null.

    A higher one that a restore has undone takes its place, or that load could come again.
    """

    def __init__(self, view: TableView, keys: Hashes, finder: KeyFinder, dead: DeadFiles) -> None:
        self._view, self._keys, self._finder, self._dead = view, keys, finder, dead
        self._erased, self._tombstones = ErasedKeys(view), SegmentCache(view.storage, self._own)

    def of(self, live: Sequence[tuple[DataFile, BitMap]]) -> list[pa.Array]:
        view = self._view
        if not (schema := view.columns(view.definition.sequence)):
            return []
        found, today = [self._erased.find(self._keys, schema)], PastColumns.of(view, view.snapshot)
        # A history's tombstones are in no order of sequence, so they say nothing of the last.
        segments = [] if view.definition.merging.scd2 else view.state.segments(TOMBSTONES)
        for key, records in reversed(self._tombstones.newest_first(segments, -1)):
            found.append((key, sequences_in(records, schema)))
        found += [each for file, rows in live for each in self._read(file, today, rows)]
        numbers, values = _joined(found)
        last = np.full(len(self._keys), -1)
        np.maximum.at(last, numbers, np.arange(len(numbers)))
        values = self._highest(values.take(to_indices(last)), list(self._undone(today)))
        return list(map(one_chunk, values.columns))

    def _undone(self, today: PastColumns) -> Iterator[_Keyed]:
        self._dead.catch_up()
        live = self._view.snapshot.files.values() if self._dead.is_restored else ()
        for file, columns in [*self._dead.undone_files(), *((file, today) for file in live)]:
            with suppress(FileNotFoundError):  # It is vacuumed.
                if rows := self._finder.rows_in(file, columns):
                    yield from self._read(file, columns, rows)

    def _highest(self, last: pa.Table, others: Sequence[_Keyed]) -> pa.Table:
        """A null stays, since it holds off every record."""
        if not others:
            return last
        own = np.arange(len(last))
        numbers, values = _joined([(own, last), *others])
        columns = list(map(one_chunk, values.columns))
        order = np.argsort(ranks(self._view.definition, values.column_names, columns, numbers))
        highest = order[np.diff(numbers[order], append=-1) != 0]
        is_known = are_complete(last.columns)
        return values.take(np.where(is_known, highest, own))

    def _read(self, file: DataFile, columns: PastColumns, wanted: BitMap) -> Iterator[_Keyed]:
        view, definition = self._view, self._view.definition
        names = view.columns(definition.sequence).names
        schema = view.columns([*identity_columns(definition), *names])
        for _, rows in columns.stream(view, file, wanted, schema, is_exact=False):
            current, key = self._keys.find_all(row_hashes(definition, rows)[1])
            yield key, rows.select(names).take(current)

    def _own(self, records: pa.Table) -> _Keyed:
        at, key = self._keys.find_all(hashes_in(records))
        return key, records.take(at)


def _joined(parts: Sequence[_Keyed]) -> _Keyed:
    return np.concatenate([key for key, _ in parts]), pa.concat_tables(rows for _, rows in parts)
