"""An erase's commits: the one that takes the rows out and notes their keys, and its undoing."""

import pyarrow as pa

from headrace.delta import actions
from headrace.delta.actions import Action
from headrace.table.admin.erasure.dead_files import DeadFiles
from headrace.table.admin.erasure.last_sequences import LastSequences
from headrace.table.admin.erasure.scrubbing import Scrubber
from headrace.table.admin.past.finder import KeyFinder
from headrace.table.core.documents import ERASURE
from headrace.table.core.keys.hashing import Grouped, Hashes, hash_keys
from headrace.table.core.provenance import Provenance
from headrace.table.core.result import WriteResult
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
from headrace.table.journals.erased import JOURNAL, ErasedKeys, erased_records
from headrace.table.write.staged_files import StagedFiles


def distinct_hashes(view: TableView, keys: pa.Table) -> Hashes:
    return Grouped.by_key(hash_keys(keys, view.definition.hash_types)).keys


def mark(
    view: TableView, keys: Hashes, scrubber: Scrubber, finder: KeyFinder, dead: DeadFiles
) -> WriteResult:
    """Delete the rows of some distinct, sorted keys, and hold their late records off from now."""
    sequences = LastSequences(view, keys, finder, dead)

    def attempt(transaction: Transaction) -> WriteResult:
        view.check_writable()
        live, version = finder.live_rows(), view.snapshot.version + 1
        records = erased_records(keys, sequences.of(live), version, view.stamp_ms())
        result = WriteResult(version=version, deleted=sum(len(rows) for _, rows in live))
        transaction.commit(
            "ERASE",
            [*StagedFiles(transaction).stage([], live).actions, fence(view)],
            state=transaction.with_records(scrubber.scrubbed(transaction), JOURNAL, records),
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
            transaction.commit(
                "READMIT", state=transaction.with_records(view.state, JOURNAL, records)
            )
        return len(found)

    return transact(view, attempt)
