"""From the places where keys were written to the rows that count now."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.vectors import ascending_bitmap, to_rows
from headrace.inputs.values.arrays import Integers, groups_of
from headrace.table.core.keys.hashing import Words
from headrace.table.core.view import TableView
from headrace.table.index.forwarding import Forwarding
from headrace.table.index.index_run import Run, pair


class LocatedRows(NamedTuple):
    """The entries that lead to one live file."""

    file: DataFile
    entries: Words  # Those whose row counts: that row, paired with the entry's number.
    live: BitMap  # The same rows.
    masked: BitMap  # The rows of the other entries.


def locate(
    view: TableView, forwardings: Sequence[Forwarding], locations: Sequence[tuple[Run, Words]]
) -> list[LocatedRows]:
    """Follow some entries of runs, which are numbered through. The forwardings are in order."""
    numbers: dict[str, int] = {}
    in_files = [
        np.array([numbers.setdefault(file.path, len(numbers)) for file in run.files]).take(
            (some >> np.uint64(32)).view(np.int64)
        )
        for run, some in locations
    ]
    rows = np.concatenate([some for _, some in locations]).astype(np.uint32)
    entries, paths = pair(rows, np.arange(len(rows), dtype=np.uint64)), list(numbers)
    by_path = {
        paths[number]: [entries.take(members)]
        for number, members in groups_of(np.concatenate(in_files))
    }
    for forwarding in forwardings:
        forwarding.follow(by_path)
    files = view.snapshot.files
    return [_sift(view, files[path], parts) for path, parts in by_path.items() if path in files]


def numbers_and_rows(located: Sequence[LocatedRows]) -> tuple[Integers, Integers, Integers]:
    """Return each live entry's number, its file's number in the list, and its row."""
    entries = np.concatenate([np.zeros(0, np.uint64), *(each.entries for each in located)])
    file = np.repeat(np.arange(len(located)), [len(each.entries) for each in located])
    return (entries & np.uint64(2**32 - 1)).view(np.int64), file, entries >> np.uint64(32)


def _sift(view: TableView, file: DataFile, parts: Sequence[Words]) -> LocatedRows:
    entries = np.concatenate(parts)
    entries.sort()
    rows = (entries >> np.uint64(32)).astype(np.uint32)
    live = ascending_bitmap(rows)
    if len(live) < len(rows):  # Two runs may have indexed the same row.
        rows, firsts = np.unique(rows, return_index=True)
        entries = entries[firsts]
    if masked := live & view.mask(file):
        is_live = np.ones(len(rows), np.bool_)
        is_live[rows.searchsorted(to_rows(masked))] = False
        entries = entries.compress(is_live)
        live -= masked
    return LocatedRows(file, entries, live, masked)
