"""What a merge rule is: a pure function from records and stored rows to the edits of a table.

A key is named throughout by its number in `changes.grouped.keys`, and a record by its row in
`changes.rows`. A key's stored row has its key's number, and a history's ended versions come after.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import pyarrow as pa

from headrace.errors import BadRows
from headrace.inputs.values.arrays import Integers, Mask
from headrace.table.merge.keyed import KeyedChanges


class Wanted(NamedTuple):
    """The stored cells that a rule needs: these columns, of these keys' rows."""

    columns: Sequence[str]
    keys: Integers  # Distinct, and each has a row.
    past: Integers | None = None  # The keys of a history whose whole past is needed, ascending.


class Absorbed(NamedTuple):
    """Records that left no row and no end in a history, but by which a late one finds its place."""

    key: Integers
    deletes: Mask
    cells: Mapping[str, pa.Array]  # Of the sequence and the ignored columns.


class Past(NamedTuple):
    """The past of some keys of a history."""

    ended: Integers  # The numbers of their ended versions.
    key: Integers  # The key of each of those.
    absorbed: Absorbed  # In arrival order, within a key.


class StoredRows(NamedTuple):
    """The cells that a rule wanted, in the types that the changes have."""

    rows: pa.Table
    position: Integers  # For every stored row's number, its row in `rows`, or -1 if not wanted.
    past: Past | None = None


class RefusedRecords(BadRows):
    """Some records cannot be merged. The writer rejects them, and asks again without them."""

    def __init__(self, records: Integers, reasons: Sequence[str]) -> None:
        super().__init__(reasons[0])
        self.records, self.reasons = records, reasons


class KeySequences(NamedTuple):
    """Some keys, ascending, with a sequence for each."""

    keys: Integers
    sequence: Sequence[pa.Array]  # One array for each sequence column, so perhaps none.


@dataclass(frozen=True, kw_only=True)
class Edits:
    """What a write does to a table, with nothing yet said about buckets or files.

    Every record has an effect. No key is both written and deleted, and a key that is either is
    also removed if it has a row. So each key is left with at most one row. A key that is in none of
    the three keeps its row or its tombstone. Only a history has several rows of a key.
    """

    effects: Integers  # For each record, a position in `EFFECTS`.
    removed: Integers  # The numbers of the stored rows that are taken out, ascending.
    rows: pa.Table  # Whole rows in the changes' schema: exactly one for each of `written`.
    written: KeySequences  # The keys of `rows`, with what the index is to hold for them.
    position: Integers  # For each written key, its row in `rows`.
    deleted: KeySequences  # The keys that end deleted, even if they had no row.
    absorbed: Absorbed | None = None
    notices: Sequence[str] = ()  # For the write's result.


class MergeRule(Protocol):
    """A way for records to change the stored rows of their keys.

    Ordering: the edits must leave the rows that the records would leave if each were a write of
    its own, in arrival order. Then batch boundaries and the number of workers change nothing.
    `changes.outcome` says which records are stale by their sequence. Keys are independent of each
    other, since another group may write the other keys of a batch.

    Purity: a rule does no I/O, reads no clock, keeps no state and changes no argument. A write that
    loses a race calls it again with what is then stored, and some edits are never committed.
    """

    def stored_columns(self, changes: KeyedChanges) -> Wanted | None:
        """Say which stored cells `apply` needs, if any. Each key costs a read of a data file."""

    def apply(self, changes: KeyedChanges, stored: StoredRows) -> Edits:
        """Return the edits. Raise `RefusedRecords` for some records, or `BadRows` for all."""
