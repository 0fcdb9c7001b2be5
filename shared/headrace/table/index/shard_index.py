"""One shard's part of the key index: runs and forwardings that between them cover each live row."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.data.parquet import count_rows
from headrace.inputs.values.arrays import Integers
from headrace.parallel import CORES, map_in_threads
from headrace.storage.cache_files import changed_in_use
from headrace.table.core.keys.hashing import Hashes, Words
from headrace.table.core.view import TableView
from headrace.table.index import index_run
from headrace.table.index.forwarding import Forwarding
from headrace.table.index.index_build import duplicate_keys, read_entries
from headrace.table.index.index_folder import IndexFolder, Stored, in_memory, to_the_end
from headrace.table.index.index_run import Covered, Run, SortedEntries, join_sequences
from headrace.table.index.locating import LocatedRows, locate, numbers_and_rows
from headrace.table.index.run_merge import RunMerge
from headrace.table.index.scope import Scope, is_foreign

# A smaller run stays in memory: a restart reads its files again in milliseconds.
UNSTORED_ENTRIES_MAX = 65_536
_UNSTORED_FILES_MAX = 32
_THREADED_PROBES_MIN = 30_000
_MERGE_WIDTH = 8
_SMALLEST_TIER_ENTRIES = 16_384
_RUN_ENTRIES_MAX = 2**32 - 1  # A directory's positions have 32 bits.
# Merges may handle this many entries for each key of a write, which is enough to keep up.
_MERGED_PER_PROBE = 6
# Those of compactions that have yet to commit, or that failed.
_UNUSED_FORWARDINGS_MAX = 16
_NO_ROWS = BitMap()


class Matches(NamedTuple):
    """The live rows of some probed keys. `file` counts in `files`."""

    probes: Integers
    files: list[LocatedRows]
    file: Integers
    row: Integers
    sequence: list[pa.Array]


@dataclass(eq=False)
class _Merging:
    """A merge under way. Its runs go on serving until it ends."""

    draft: RunMerge
    steps: Generator[None, None, Run]
    is_overdue: bool  # It is finished at once, as no process has lived long enough to spread it.


class ShardIndex:
    """The runs and forwardings of one shard, kept in step with the view's live files."""

    def __init__(
        self,
        view: TableView,
        scope: Scope,
        folder: IndexFolder,
        is_any_elsewhere: Callable[[Hashes], bool],
    ) -> None:
        """`is_any_elsewhere` says whether a later sharding has a row for one of some keys."""
        self._view, self._scope, self._folder = view, scope, folder
        self._is_any_elsewhere = is_any_elsewhere
        self._runs: list[Run] = []
        self._forwardings: list[Forwarding] = []  # By version, so each follows those it continues.
        self._unused: list[Forwarding] = []
        self._merges: list[_Merging] = []
        # For each live file, rows that some entry is sure to lead to. No bitmap is ever changed.
        self._covered: dict[str, BitMap] = {}
        self._changed: set[str] = set()
        self._probes = 0  # Of the last look-up.
        self._may_merge = False
        self._is_new = True

    def note_changes(self, paths: Iterable[str]) -> None:
        """Take note of files that were added, removed or masked."""
        self._changed.update(paths)

    def add_written(self, draft: SortedEntries) -> None:
        """Take the entries of files that this process has just committed, and never read those."""
        is_stored = _is_worth_storing(len(draft.entries), len(draft.files))
        self._adopt(to_the_end(self._folder.storing(draft) if is_stored else in_memory(draft)))

    def catch_up(self, should_pause: Callable[[], bool] = lambda: False) -> bool:
        """Index the rows that lack an entry. Return False if it paused first."""
        for forwarding in list(filter(self._folder.has_changed, self._unused)):
            self._unused.remove(forwarding)
            self._folder.forget(forwarding)
        self._let_go(list(filter(self._folder.has_changed, self._parts())))
        while True:
            self._follow_changes()
            while self._changed:
                self._index_some_files()
                if should_pause():
                    return False
            if not (damaged := self._start_merges()):
                break
            self._let_go(damaged)
        return self._merge(0, should_pause)

    def merge_some(self) -> None:
        """Do a bounded part of the merges, so that no write waits for long. Catch up first."""
        self._merge(index_run.STEP_ENTRIES + _MERGED_PER_PROBE * self._probes, lambda: False)

    def run_files(self) -> list[Path]:
        """Store the runs that are only in memory, and return the files of the whole index."""
        for run in self._runs:
            if run.path is None:
                run.path = to_the_end(self._folder.storing(run)).path
        # Another process may have deleted some. The receiver reads their rows' keys instead.
        return [part.path for part in self._parts() if part.path and part.path.exists()]

    def find(self, probes: Hashes, *, ended: bool = False) -> Matches | None:
        """Return the live rows of distinct keys, or their ended versions instead.

        A key that is there twice has two rows.
        """
        try:
            return self._find(probes, ended=ended)
        finally:
            self._check_unchanged()

    def _check_unchanged(self) -> None:
        """A file may be damaged between the look at it in `catch_up` and its use."""
        for part in filter(self._folder.has_changed, self._parts()):
            raise changed_in_use(part.path)

    def _find(self, probes: Hashes, *, ended: bool) -> Matches | None:
        self._probes = self._probes if ended else len(probes)
        search = Run.find_ended if ended else Run.find
        threads = CORES if len(probes) >= _THREADED_PROBES_MIN else 1
        searches = map_in_threads(lambda run: search(run, probes), self._runs, threads)
        hits = [(run, *found) for run, found in zip(self._runs, searches, strict=True) if found]
        if not hits:
            return None
        located = locate(self._view, self._forwardings, [(hit[0], hit[2]) for hit in hits])
        if not (located := [each for each in located if each.live]):
            return None
        entries, file, row = numbers_and_rows(located)
        sequence = [column.take(entries) for column in join_sequences([hit[3] for hit in hits])]
        matched = np.concatenate([hit[1] for hit in hits]).take(entries)
        return Matches(matched, located, file, row, sequence)

    def _parts(self) -> list[Stored]:
        return [*self._runs, *self._forwardings]

    def _lacks_rows(self, path: str) -> bool:
        if (file := self._view.snapshot.files.get(path)) is None:
            return False
        covered, rows = self._covered.get(path, _NO_ROWS), count_rows(self._view.storage, file)
        return len(covered) < rows and covered.union_cardinality(self._view.mask(file)) < rows

    def _follow_changes(self) -> None:
        """Leave in `_changed` only the files that must be read."""
        files = self._view.snapshot.files
        has_lost_files = any(path not in files for path in self._changed)
        self._changed = set(filter(self._lacks_rows, self._changed))
        is_looking = bool(self._changed) or self._is_new
        if is_looking:
            self._adopt_stored(self._folder.discover(self._view.snapshot.version))
            self._changed = set(filter(self._lacks_rows, self._changed))
        if is_looking or has_lost_files:
            # If a RESTORE brings a file back, it is indexed again.
            self._covered = {
                path: rows
                for path, rows in self._covered.items()
                if path in files and self._scope.holds(self._view, path)
            }
            self._prune()
            self._may_merge = True

    def _adopt(self, run: Run) -> None:
        self._runs.append(run)
        self._cover(run.files)
        self._may_merge = True

    def _cover(self, files: Iterable[tuple[str, BitMap]]) -> None:
        for path, rows in files:
            self._covered[path] = self._covered[path] | rows if path in self._covered else rows

    def _adopt_stored(self, found: Sequence[Stored]) -> None:
        files = self._view.snapshot.files
        offered = [*self._unused, *(each for each in found if isinstance(each, Forwarding))]
        offered.sort(key=lambda forwarding: forwarding.version)
        useful, origins = self._leading_to_live_files(offered)

        def adds_rows(covered: Covered) -> bool:
            rows = covered.rows - self._covered.get(covered.path, _NO_ROWS)
            if covered.path in origins:
                return bool(rows)
            return covered.path in files and not rows.issubset(self._view.mask(files[covered.path]))

        for run in sorted((each for each in found if isinstance(each, Run)), key=len, reverse=True):
            if any(map(adds_rows, run.files)):
                self._adopt(run)
            # Later on, a run that is no use here may be what another process leaves for the next.
            elif self._is_new or not any(path in files or path in origins for path, _ in run.files):
                self._folder.remove(run)
        for forwarding in useful:
            self._cover(forwarding.reach(self._covered).items())
        self._forwardings = sorted([*self._forwardings, *useful], key=lambda each: each.version)
        self._unused = [forwarding for forwarding in offered if forwarding not in useful]
        while len(self._unused) > _UNUSED_FORWARDINGS_MAX:
            self._folder.remove(self._unused.pop(0))
        self._is_new = False

    def _leading_to_live_files(
        self, forwardings: Sequence[Forwarding]
    ) -> tuple[list[Forwarding], set[str]]:
        """Return those forwardings, in order, and the files that they start from."""
        files, useful, origins = self._view.snapshot.files, [], set[str]()
        for forwarding in reversed(forwardings):
            if any(path in files or path in origins for path in forwarding.outputs):
                useful.append(forwarding)
                origins |= forwarding.inputs
        return useful[::-1], origins

    def _prune(self) -> None:
        """Delete the runs that lead to no live file, and the forwardings that no run needs."""
        useful, origins = self._leading_to_live_files(self._forwardings)
        files = self._view.snapshot.files
        runs = [r for r in self._runs if any(p in files or p in origins for p, _ in r.files)]
        forwardings = list(_followed_by(runs, useful))
        dropped = set(self._parts()).difference(runs, forwardings)
        for part in dropped:
            self._folder.remove(part)
        self._runs, self._forwardings = runs, forwardings
        self._merges = [merge for merge in self._merges if dropped.isdisjoint(merge.draft.runs)]

    def _let_go(self, parts: Sequence[Stored]) -> None:
        """Work out afresh what the others cover. `discover` checks these again."""
        if not parts:
            return
        for part in parts:
            self._folder.forget(part)
        kept = [part for part in self._parts() if part not in parts]
        self._changed.update(self._covered)
        self._runs, self._forwardings, self._merges, self._covered = [], [], [], {}
        self._adopt_stored([*kept, *self._folder.discover(self._view.snapshot.version)])
        self._is_new = True

    def _index_some_files(self) -> None:
        """Each step is stored as it ends, so an interrupted rebuild carries on where it was."""
        view, wanted, rows = self._view, list[tuple[DataFile, BitMap]](), 0
        for path in sorted(self._changed):
            file = view.snapshot.files[path]
            known = self._covered.get(path, _NO_ROWS) | view.mask(file)
            wanted.append((file, known.flip(0, count_rows(view.storage, file))))
            if (rows := rows + len(wanted[-1][1])) >= 2 * index_run.STEP_ENTRIES:
                break
        draft = read_entries(view, self._scope, wanted)
        if any(is_foreign(view, file.path) for file, _ in wanted):
            self._check_are_new(draft)
        self.add_written(draft)
        self._changed.difference_update(path for path, _ in draft.files)

    def _check_are_new(self, draft: SortedEntries) -> None:
        """Raise if another program's file has a key that some other row has too."""
        if self._is_any_elsewhere(draft.entries.keys):
            raise duplicate_keys(self._view)
        if (matches := self.find(draft.entries.keys)) is not None:
            numbers = {path: number for number, (path, _) in enumerate(draft.files)}
            file = np.array([numbers.get(each.file.path, -1) for each in matches.files])
            ours = draft.entries[matches.probes]
            if (file[matches.file] != ours.file).any() or (matches.row != ours.row).any():
                raise duplicate_keys(self._view)

    def _start_merges(self) -> list[Stored]:
        """Return what is damaged instead, as a merge would give its entries a sound checksum."""
        while self._may_merge and (choice := self._runs_to_merge()):
            runs, is_overdue = choice
            parts: list[Stored] = [*runs, *_followed_by(runs, self._forwardings)]
            if damaged := list(filter(self._folder.is_damaged, parts)):
                return damaged
            draft = RunMerge(self._view, runs, self._locate_for_merge, self._check_unchanged)
            files = len({path for run in runs for path, _ in run.files})
            is_stored = _is_worth_storing(draft.entries_max, files)
            steps = self._folder.storing(draft) if is_stored else in_memory(draft)
            self._merges = [m for m in self._merges if set(runs).isdisjoint(m.draft.runs)]
            self._merges.append(_Merging(draft, steps, is_overdue))
        self._may_merge = False
        return []

    def _runs_to_merge(self) -> tuple[list[Run], bool] | None:
        """Choose runs of like size, or all of them if most entries are dead."""
        busy = {run for merge in self._merges for run in merge.draft.runs}
        tiers: dict[int, list[Run]] = defaultdict(list)
        for run in self._runs:
            if run not in busy:
                tiers[((len(run) // _SMALLEST_TIER_ENTRIES).bit_length() + 2) // 3].append(run)
        for runs in tiers.values():
            if len(runs) >= _MERGE_WIDTH and sum(map(len, runs)) <= _RUN_ENTRIES_MAX:
                return runs, len(runs) >= 2 * _MERGE_WIDTH
        files, entries = self._view.snapshot.files, sum(map(len, self._runs))
        if not busy and UNSTORED_ENTRIES_MAX < entries <= _RUN_ENTRIES_MAX and self._may_grow():
            live = sum(files[path].live_rows for path in self._covered if path in files)
            if entries > 2 * live:
                return list(self._runs), entries > 4 * live
        return None

    def _may_grow(self) -> bool:
        """A shard from before a reshard only loses rows, so its index is left to go whole."""
        is_current = self._scope.sharding == self._view.definition.sharding.number
        return is_current or any(is_foreign(self._view, path) for path in self._covered)

    def _merge(self, allowance: int, should_pause: Callable[[], bool]) -> bool:
        """Finish the merges that are overdue, and so many entries of others, smallest first."""
        while due := [merge for merge in self._merges if merge.is_overdue or allowance > 0]:
            merge = min(due, key=lambda merge: merge.draft.entries_max)
            allowance -= min(merge.draft.entries_max, index_run.STEP_ENTRIES)
            try:
                next(merge.steps)
            except StopIteration as end:
                self._merges.remove(merge)
                self._runs = [run for run in self._runs if run not in merge.draft.runs]
                self._runs.append(end.value)
                for run in merge.draft.runs:
                    self._folder.remove(run)
                self._prune()
                self._may_merge = True
            if should_pause():
                return False
        return True

    def _locate_for_merge(self, locations: Sequence[tuple[Run, Words]]) -> list[LocatedRows]:
        """The merge drops masked rows, so one that a RESTORE brings back must be indexed again."""
        located = locate(self._view, self._forwardings, locations)
        for each in located:
            if each.masked and each.file.path in self._covered:
                self._covered[each.file.path] = self._covered[each.file.path] - each.masked
        return located


def _followed_by(runs: Sequence[Run], forwardings: Sequence[Forwarding]) -> Iterable[Forwarding]:
    """Yield the forwardings that these runs' entries can reach. They are given in order."""
    reached = {path for run in runs for path, _ in run.files}
    for forwarding in forwardings:
        if not reached.isdisjoint(forwarding.inputs):
            reached.update(forwarding.outputs)
            yield forwarding


def _is_worth_storing(entries: int, files: int) -> bool:
    return entries > UNSTORED_ENTRIES_MAX or (files > _UNSTORED_FILES_MAX and entries > 0)
