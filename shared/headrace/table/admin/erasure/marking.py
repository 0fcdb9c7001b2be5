"""An erase's commits: the one that takes the rows out and notes their keys, and its undoing."""

from collections.abc import Sequence

import pyarrow as pa
from pyroaring import BitMap

from headrace.delta import actions
from headrace.delta.actions import Action, DataFile
from headrace.table.admin.erasure.last_sequences import LastSequences
from headrace.table.admin.erasure.scrubbing import Scrubber
from headrace.table.admin.past.columns import PastColumns
from headrace.table.admin.past.finder import KeyFinder
from headrace.table.core import journal
from headrace.table.core.documents import ERASURE
from headrace.table.core.keys.hashing import Grouped, Hashes, hash_keys
from headrace.table.core.provenance import Provenance
from headrace.table.core.result import WriteResult
from headrace.table.core.state import TableState
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
from headrace.table.journals.erased import JOURNAL, ErasedKeys, erased_records
from headrace.table.write.staged_files import StagedFiles

Holders = Sequence[tuple[DataFile, BitMap]]


def distinct_hashes(view: TableView, keys: pa.Table) -> Hashes:
    return Grouped.by_key(hash_keys(keys, view.definition.hash_types)).keys


def live_rows(view: TableView, finder: KeyFinder) -> Holders:
    found = finder.holders(list(view.snapshot.files.values()), PastColumns.of(view, view.snapshot))
    return [(file, live) for file, rows in found if (live := rows - view.mask(file))]


def mark(view: TableView, keys: Hashes, scrubber: Scrubber, finder: KeyFinder) -> WriteResult:
    """Delete the rows of some distinct, sorted keys, and hold their late records off from now."""
    sequences = LastSequences(view, keys, finder)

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
