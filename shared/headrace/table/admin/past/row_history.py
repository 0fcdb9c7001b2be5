"""One row's changes, found by following its key through the commits that are kept."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import pyarrow as pa

from headrace.delta.data.parquet import read_rows
from headrace.delta.vectors import read_vector, to_rows
from headrace.inputs.merging import END_AT
from headrace.inputs.values.arrays import to_mask
from headrace.inputs.values.equality import are_same
from headrace.inputs.values.json_values import to_records
from headrace.table.admin.past.commits import HistoryEntry, entry_of, input_of
from headrace.table.admin.past.finder import KeyFinder
from headrace.table.admin.past.walk import Files, Step, oldest_readable, walk
from headrace.table.core.keys.hashing import hash_keys
from headrace.table.core.view import TableView

Change = Literal["snapshot", "insert", "update", "delete"]


class _Row(NamedTuple):
    """A row in the columns of its own version, and in today's, by which two are compared."""

    own: pa.Table
    today: pa.Table
    place: tuple[str, int]


def row_history(
    view: TableView, key: pa.Table, on_progress: Callable[[str], None] = lambda line: None
) -> list[HistoryEntry]:
    """Return the changes of a key that is given as the table stores it, newest first."""
    finder = KeyFinder(view, hash_keys(key, view.definition.hash_types))
    first, entries = oldest_readable(view), []
    for step in walk(view, first):
        on_progress(f"Reading version {step.version:,} of {view.snapshot.version:,}...")
        is_first = step.version == first
        if (is_first or step.changes_rows) and (found := _change(view, finder, step)):
            change, row = found
            entry = entry_of(view, step.version, step.actions)
            if change != "delete" and (own := input_of(step.actions, *row.place)) is not None:
                entry = replace(entry, inputs=(entry.inputs[own],), input_count=1)
            if is_first and first > 0:  # Its commit need not be the one that wrote the row.
                entry = HistoryEntry(version=first, time=entry.time, operation=entry.operation)
                change = "snapshot"
            entries.append(replace(entry, change=change, row=next(to_records(row.own))))
    return entries[::-1]


def _change(view: TableView, finder: KeyFinder, step: Step) -> tuple[Change, _Row] | None:
    old, new = (next(_rows(view, finder, files), None) for files in (step.before, step.after))
    if new is None:
        return None if old is None else ("delete", old)
    if old is None:
        return "insert", new
    pairs = zip(old.today.columns, new.today.columns, strict=True)
    is_same = all(a.type == pa.null() or are_same(a, b).all() for a, b in pairs)
    return None if is_same else ("update", new)


def _rows(view: TableView, finder: KeyFinder, files: Files) -> Iterator[_Row]:
    """Yield the key's row, if some files have it live. In a history, that is the current one."""
    columns, today = files[1], view.snapshot.schema
    for file, rows in finder.holders(*files):
        live = to_rows(rows - read_vector(view.storage, file.vector))
        if len(live) and view.definition.merging.scd2:
            ends = read_rows(view.storage, file, columns.stored(view.columns([END_AT])), live)
            live = live[to_mask(ends[0].is_null())]
        if len(live := live[:1]):
            own = read_rows(view.storage, file, columns.schema, live)
            stored = read_rows(view.storage, file, columns.stored(today), live)
            yield _Row(
                own, columns.as_today(stored, today, is_exact=False), (file.path, int(live[0]))
            )
