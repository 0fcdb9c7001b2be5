"""The part of a table's state that a restore takes back: its tombstones and its floors."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.log.log import read_commit
from headrace.delta.snapshot import Snapshot
from headrace.table.admin.past.columns import PastColumns
from headrace.table.admin.past.commits import commits, entry_of
from headrace.table.core import journal
from headrace.table.core.documents import STATE
from headrace.table.core.journal import TIME, TOMBSTONES, Segment
from headrace.table.core.state import Floor, TableState
from headrace.table.core.transaction import Transaction
from headrace.table.core.view import TableView


@dataclass(frozen=True)
class Rewound:
    """An earlier version's deletes and truncate. The tombstones are staged copies."""

    tombstones: list[Segment]
    floor: Floor | None  # None if it stays as it is.

    @classmethod
    def stage(cls, transaction: Transaction, past: Snapshot, columns: PastColumns) -> Self:
        """They are copied, because vacuum may take the originals at any moment."""
        view, state = transaction.view, None
        with suppress(FileNotFoundError):
            number = STATE.number_in(past)
            is_void = number in view.definition.void_pointers
            state = TableState.read(view.storage, None if is_void else number)
        floor = _floor_of(state) if state else () if _is_truncated_since(view, past) else None
        if state is not None and _has_todays_cells(view, columns):
            with suppress(FileNotFoundError):
                records = journal.read_all_in_slices(view.storage, state.segments(TOMBSTONES))
                return cls(transaction.stage_segments(TOMBSTONES, records), floor)
        return cls(transaction.stage_segments(TOMBSTONES, _made_by(view, past.version)), floor)

    def applied_to(self, view: TableView) -> TableState:
        state = view.state.with_journal(TOMBSTONES, self.tombstones)
        if self.floor is None:
            return state
        return state.with_floor(range(view.definition.stripes), self.floor)


def _has_todays_cells(view: TableView, columns: PastColumns) -> bool:
    """A change of columns converts the tombstones' cells, but only those of its own version."""
    today = view.snapshot.schema
    kept = [name for name, old in columns.then.items() if old.type == today.field(name).type]
    if view.definition.merging.scd2:
        return len(kept) == len(columns.schema)
    return all(name in kept for name in view.columns(view.definition.sequence).names)


def _is_truncated_since(view: TableView, past: Snapshot) -> bool:
    later = takewhile(lambda entry: entry.version > past.version, commits(view))
    return any(entry.operation == "TRUNCATE" for entry in later)


def _floor_of(state: TableState) -> Floor:
    """Shards differ only while a truncate is under way, and then it counts as still to come."""
    floors = {shard.floor for shard in state.shards.values()}
    return floors.pop() if len(floors) == 1 else ()


def _made_by(view: TableView, version: int) -> Iterator[pa.Table]:
    """Yield those of today's tombstones that are no younger than a version."""
    actions = []
    with suppress(FileNotFoundError):
        actions = read_commit(view.storage, version)
    time_ms = round(entry_of(view, version, actions).time.timestamp() * 1000)
    for records in journal.read_all_in_slices(view.storage, view.state.segments(TOMBSTONES)):
        yield records.filter(pc.less_equal(records[TIME], time_ms))
