"""One shard's part of the key index: a few runs that between them cover each live file once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.vectors import to_bitmap, to_rows
from headrace.inputs.values.arrays import Integers, Mask, groups_of
from headrace.parallel import CORES, map_in_threads
from headrace.table.core.keys import Hashes
from headrace.table.core.view import TableView
from headrace.table.index.index_build import (
    STEP_ENTRIES,
    UNSTORED_ENTRIES_MAX,
    RunMerge,
    duplicate_keys,
    read_run,
)
from headrace.table.index.index_folder import IndexFolder
from headrace.table.index.index_run import Run

_THREADED_PROBES_MIN = 30_000
_MERGE_WIDTH = 4
_SMALLEST_TIER_ENTRIES = 8192
_UNSTORED_FILES_MAX = 32


@dataclass
class Matches:
    """The live rows of some probed keys. `file` counts in `files`."""

    probes: Integers
    files: list[DataFile]
    file: Integers
    row: Integers
    sequence: list[pa.Array]


@dataclass
class _Use:
    """How much of a run still counts."""

    serves: Mask  # For each of a run's files: whether it is live, and no other run covers it.
    entries: int  # Of those files.


class ShardIndex:
    """The runs of one shard, kept in step with the view's live files."""

    def __init__(self, view: TableView, shard: int, folder: IndexFolder) -> None:
        self._view, self._shard, self._folder = view, shard, folder
        self._runs: dict[Run, _Use] = {}
        self._served_by: dict[str, tuple[Run, int]] = {}
        self._unindexed: set[str] = set()
        self._is_new = True

    def note_changes(self, paths: Iterable[str]) -> None:
        """Take note of files that were added, removed or masked. This reads no data file."""
        for path in paths:
            file = self._view.snapshot.files.get(path)
            if path in self._served_by:
                run, number = self._served_by[path]
                if file is not None and self._still_covers(run, number, file):
                    continue
                del self._served_by[path]
                self._runs[run].serves[number] = False
                self._runs[run].entries -= run.files[number].entries
            if file is None:
                self._unindexed.discard(path)
            else:
                self._unindexed.add(path)

    def add_written(self, run: Run) -> None:
        """Take a run of files that this process has just committed, instead of reading them."""
        self._unindexed.update(covered.path for covered in run.files)
        self._adopt(self._stored_if_large(run))

    def catch_up(self, should_pause: Callable[[], bool] = lambda: False) -> bool:
        """Return False if it paused first."""
        self._let_go(list(filter(self._folder.has_changed, self._runs)))
        if self._unindexed or self._is_new:
            self._adopt_stored_runs()
        while self._unindexed or (runs := self._runs_to_merge()):
            if self._unindexed:
                self._index_some_files()
            # A merge would give a damaged run's entries a sound checksum.
            elif damaged := list(filter(self._folder.is_damaged, runs)):
                self._let_go(damaged)
            else:
                self._merge(runs)
            if should_pause():
                return False
        return True

    def run_files(self) -> list[Path]:
        """Store the runs that are only in memory, and return the files of all."""
        for run in self._runs:
            if run.path is None:
                run.path = self._folder.store(
                    run.files, partial(list, run.slices), run.version
                ).path
        return [run.path for run in self._runs if run.path is not None]

    def find(self, probes: Hashes) -> Iterator[Matches]:
        """Yield the live rows of sorted keys. A key that is yielded twice has two rows."""
        threads = CORES if len(probes) >= _THREADED_PROBES_MIN else 1
        searches = map_in_threads(lambda run: run.find(probes), list(self._runs), threads)
        for (run, use), matched in zip(self._runs.items(), searches, strict=True):
            if matched is None:
                continue
            found, entries = matched
            numbers = np.full(len(found), -1)
            files: list[DataFile] = []
            for number, members in groups_of(entries.file):
                if use.serves[number]:
                    files.append(self._view.snapshot.files[run.files[number].path])
                    numbers[self._unmasked(files[-1], entries.row, members)] = len(files) - 1
            if len(live := np.flatnonzero(numbers >= 0)):
                sequence = [column.take(live) for column in entries.sequence]
                yield Matches(found[live], files, numbers[live], entries.row[live], sequence)

    def _unmasked(self, file: DataFile, rows: Integers, members: Integers) -> Integers:
        if file.vector and (masked := self._view.mask(file) & to_bitmap(own := rows[members])):
            dead = to_rows(masked)
            return members.compress(dead.take(dead.searchsorted(own), mode="clip") != own)
        return members

    def _still_covers(self, run: Run, number: int, file: DataFile) -> bool:
        left_out: BitMap = run.files[number].left_out
        return not left_out or left_out.issubset(self._view.mask(file))

    def _adopt(self, run: Run) -> bool:
        files = self._view.snapshot.files
        serves = np.array(
            [
                covered.path in self._unindexed and self._still_covers(run, n, files[covered.path])
                for n, covered in enumerate(run.files)
            ]
        )
        if not serves.any():
            return False
        self._runs[run] = _Use(serves, 0)
        for number in np.flatnonzero(serves).tolist():
            covered = run.files[number]
            self._unindexed.remove(covered.path)
            self._served_by[covered.path] = run, number
            self._runs[run].entries += covered.entries
        return True

    def _let_go(self, runs: list[Run]) -> None:
        for run in runs:
            for number in np.flatnonzero(self._runs.pop(run).serves).tolist():
                del self._served_by[run.files[number].path]
                self._unindexed.add(run.files[number].path)
            self._folder.forget(run)

    def _adopt_stored_runs(self) -> None:
        snapshot = self._view.snapshot
        for run in sorted(self._folder.discover(snapshot.version), key=len, reverse=True):
            # Later on, a run that is no use here may be what another process leaves for the next.
            if not self._adopt(run) and (
                self._is_new or not any(covered.path in snapshot.files for covered in run.files)
            ):
                self._folder.remove(run)
        self._is_new = False

    def _index_some_files(self) -> None:
        """Each step is stored as it ends, so an interrupted rebuild carries on where it was."""
        files: list[DataFile] = []
        rows = 0
        for path in sorted(self._unindexed):
            files.append(self._view.snapshot.files[path])
            rows += files[-1].rows or STEP_ENTRIES
            if rows >= STEP_ENTRIES:
                break
        run = read_run(self._view, self._shard, files)
        is_foreign = any(self._view.layout.shard_of(file.path) is None for file in files)
        if is_foreign and any(any(self.find(entries.keys)) for entries in run.slices):
            raise duplicate_keys(self._view)
        self._adopt(self._stored_if_large(run))

    def _stored_if_large(self, run: Run) -> Run:
        if not _is_worth_storing(len(run), len(run.files)):
            return run
        return self._folder.store(run.files, lambda: run.slices, run.version)

    def _runs_to_merge(self) -> list[Run]:
        tiers: dict[int, list[Run]] = defaultdict(list)
        for run, use in self._runs.items():
            if use.entries * 2 < len(run) or not use.serves.any():
                return [run]
            tiers[((len(run) // _SMALLEST_TIER_ENTRIES).bit_length() + 1) // 2].append(run)
        return next((runs for runs in tiers.values() if len(runs) >= _MERGE_WIDTH), [])

    def _merge(self, runs: list[Run]) -> None:
        merged = None
        if any(self._runs[run].serves.any() for run in runs):
            merge = RunMerge(self._view, [(run, self._runs[run].serves.tolist()) for run in runs])
            version = self._view.snapshot.version
            if _is_worth_storing(sum(file.entries for file in merge.files), len(merge.files)):
                merged = self._folder.store(merge.files, merge.slices, version)
            else:
                merged = Run(merge.files, list(merge.slices()), version)
        for run in runs:
            del self._runs[run]
            self._folder.remove(run)
        if merged is not None:
            self._unindexed.update(covered.path for covered in merged.files)
            self._adopt(merged)


def _is_worth_storing(entries: int, files: int) -> bool:
    return entries > UNSTORED_ENTRIES_MAX or (files > _UNSTORED_FILES_MAX and entries > 0)
