"""Merging runs, a slice at a time. The table may change between one slice and the next."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.table.core.keys.hashing import Hashes, Words
from headrace.table.core.view import TableView
from headrace.table.index.index_build import duplicate_keys
from headrace.table.index.index_run import (
    HIGH,
    LOCATION,
    LOW,
    Covered,
    Directory,
    Run,
    Slice,
    join_sequences,
    pair,
)
from headrace.table.index.locating import LocatedRows, numbers_and_rows
from headrace.table.index.scope import is_foreign

Locate = Callable[[Sequence[tuple[Run, Words]]], list[LocatedRows]]


class RunMerge:
    """The draft of one run for several, with only the entries of live rows, where they are now."""

    def __init__(
        self, view: TableView, runs: Sequence[Run], locate: Locate, check: Callable[[], None]
    ) -> None:
        """`check` raises if what was read cannot be trusted."""
        self._view, self.runs, self._locate, self._check = view, runs, locate, check
        ends = [int(high) for run in runs if len(run) for high in run.records[[0, -1], HIGH]]
        self.entries_max = sum(map(len, runs))
        self.directory = Directory.spanning(
            min(ends, default=0), max(ends, default=0), self.entries_max
        )
        self._rows: dict[str, BitMap] = {}  # A file's number in the run is its place here.

    @property
    def files(self) -> list[Covered]:
        return [Covered(path, rows) for path, rows in self._rows.items()]

    @property
    def version(self) -> int:
        return self._view.snapshot.version

    def slices(self) -> Iterator[Slice]:
        # Another program's file also has rows of other shards, which are covered without entries.
        foreign: dict[str, BitMap] = {}
        for path, rows in (covered for run in self.runs for covered in run.files):
            if is_foreign(self._view, path):
                foreign[path] = foreign.get(path, BitMap()) | rows
        self._rows, position = {}, 0
        for span in self.directory.spans(self.entries_max):
            files = self._view.snapshot.files
            foreign = {
                path: rows - self._view.mask(files[path])
                for path, rows in foreign.items()
                if path in files
            }
            try:
                records, sequence = self._merged(span)
            finally:
                self._check()
            if span.stop == self.directory.size:
                for path, rows in foreign.items():
                    self._rows[path] = self._rows.get(path, BitMap()) | rows
            yield Slice(self.directory.words(records[:, HIGH], span, position), records, sequence)
            position += len(records)

    def _merged(self, span: range) -> tuple[Words, list[pa.Array]]:
        cuts = ((run, self.directory.positions(run.records[:, HIGH], span)) for run in self.runs)
        if not (parts := [(run, cut) for run, cut in cuts if cut.start < cut.stop]):
            return np.zeros((0, 3), np.uint64), []
        located = self._locate([(run, run.records[cut, LOCATION]) for run, cut in parts])
        located = [each for each in located if each.live]
        for each in located:
            self._rows.setdefault(each.file.path, BitMap()).update(each.live)
        numbers = {path: number for number, path in enumerate(self._rows)}
        entries, file, row = numbers_and_rows(located)
        file = np.array([numbers[each.file.path] for each in located], np.int64).take(file)

        records = np.concatenate([run.records[cut] for run, cut in parts])
        records[entries, LOCATION] = pair(file, row)
        is_live = np.zeros(len(records), np.bool_)
        is_live[entries] = True
        live = np.flatnonzero(is_live)
        keys, order = Hashes(records[live, HIGH], records[live, LOW]).sort()
        if len(live) < len(entries) or not keys.firsts().all():
            raise duplicate_keys(self._view)
        order = live.take(order)
        sequence = join_sequences(
            [run.sequences_at(np.arange(cut.start, cut.stop)) for run, cut in parts if run.sequence]
        )
        return records.take(order, axis=0), [column.take(order) for column in sequence]
