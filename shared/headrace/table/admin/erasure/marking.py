"""An erase's commits: the one that takes the rows out and notes their keys, and its undoing."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta import actions
from headrace.delta.actions import Action, DataFile
from headrace.delta.parquet import read_rows
from headrace.delta.vectors import to_rows
from headrace.inputs.values.arrays import Integers, one_chunk, to_indices
from headrace.table.admin.erasure.scrubbing import Scrubber
from headrace.table.admin.past.columns import PastColumns
from headrace.table.admin.past.finder import KeyFinder
from headrace.table.core import journal
from headrace.table.core.documents import ERASURE
from headrace.table.core.identity import identity_columns, row_hashes
from headrace.table.core.journal import TOMBSTONES
from headrace.table.core.keys import Grouped, Hashes, hash_keys
from headrace.table.core.provenance import Provenance
from headrace.table.core.result import WriteResult
from headrace.table.core.state import TableState
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
from headrace.table.journals.erased import JOURNAL, ErasedKeys, erased_records, sequences_in
from headrace.table.journals.tombstones import hashes_in
from headrace.table.write.staged_files import StagedFiles

Holders = Sequence[tuple[DataFile, BitMap]]


def distinct_hashes(view: TableView, keys: pa.Table) -> Hashes:
    return Grouped.by_key(hash_keys(keys, view.definition.hash_types)).keys


def live_rows(view: TableView, finder: KeyFinder) -> Holders:
    found = finder.holders(list(view.snapshot.files.values()), PastColumns.of(view, view.snapshot))
    return [(file, live) for file, rows in found if (live := rows - view.mask(file))]


def mark(view: TableView, keys: Hashes, scrubber: Scrubber, finder: KeyFinder) -> WriteResult:
    """Delete the rows of some distinct, sorted keys, and hold their late records off from now."""
    sequences = _LastSequences(view, keys)

    def attempt(transaction: Transaction) -> WriteResult:
        view.check_writable()
        live, version = live_rows(view, finder), view.snapshot.version + 1
        records = erased_records(keys, sequences.of(live), version, view.stamp_ms())
        result = WriteResult(version=version, deleted=sum(len(rows) for _, rows in live))
        transaction.commit(
            "ERASE",
            [*StagedFiles(transaction).stage([], live).actions, fence(view)],
            state=_with_records(transaction, scrubber.scrubbed(transaction), records),
            details=Provenance("erase").details(result),
        )
        return result

    return transact(view, attempt)


def fence(view: TableView) -> Action:
    """Return the action after which no writer commits a file that it has staged before."""
    return actions.transaction(ERASURE, view.snapshot.version + 1, view.now_ms())


def readmit(view: TableView, given: pa.Table) -> int:
    """Let any record of some keys in again. Return how many of them were erased."""
    keys = distinct_hashes(view, given)

    def attempt(transaction: Transaction) -> int:
        found, _ = ErasedKeys(view).find(keys, pa.schema([]))
        if len(found):
            records = erased_records(keys[found], [], None, view.stamp_ms())
            transaction.commit("READMIT", state=_with_records(transaction, view.state, records))
        return len(found)

    return transact(view, attempt)


def _with_records(transaction: Transaction, state: TableState, records: pa.Table) -> TableState:
    storage, segments = transaction.view.storage, state.segments(JOURNAL)
    segments = journal.append(storage, JOURNAL, segments, records, -1, transaction.uploads)
    return state.with_journal(JOURNAL, segments)


class _LastSequences:
    """Each key's last sequence: its row's, or else its delete's, or else an earlier erase's."""

    def __init__(self, view: TableView, keys: Hashes) -> None:
        self._view, self._keys, self._erased = view, keys, ErasedKeys(view)
        self._tombstones = journal.SegmentCache(view.storage, self._own)

    def of(self, live: Holders) -> list[pa.Array]:
        view = self._view
        if not (schema := view.columns(view.definition.sequence)):
            return []
        found = [self._erased.find(self._keys, schema)]
        # A history's tombstones are in no order of sequence, so they say nothing of the last.
        segments = [] if view.definition.merging.scd2 else view.state.segments(TOMBSTONES)
        for key, records in reversed(self._tombstones.newest_first(segments, -1)):
            found += [(key, sequences_in(records, schema))]
        read = view.columns([*identity_columns(view.definition), *schema.names])
        for file, positions in live:
            rows = read_rows(view.storage, file, read, to_rows(positions))
            current, key = self._keys.find_all(row_hashes(view.definition, rows)[1])
            found.append((key, rows.select(schema.names).take(current)))
        last = np.full(len(self._keys), -1)
        numbers = np.concatenate([key for key, _ in found])
        np.maximum.at(last, numbers, np.arange(len(numbers)))
        values = pa.concat_tables([rows for _, rows in found]).take(to_indices(last))
        return list(map(one_chunk, values.columns))

    def _own(self, records: pa.Table) -> tuple[Integers, pa.Table]:
        at, key = self._keys.find_all(hashes_in(records))
        return key, records.take(at)
