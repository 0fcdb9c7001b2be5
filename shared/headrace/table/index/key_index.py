"""The key index: from a key's hash to its live row and that row's sequence."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.snapshot import NO_VERSION
from headrace.inputs.values.arrays import Integers, groups_of
from headrace.table.core.keys import Hashes
from headrace.table.core.layout import Layout
from headrace.table.core.view import TableView
from headrace.table.index.index_build import duplicate_keys
from headrace.table.index.index_folder import IndexFolder, discarded_at, drop_shard, table_folder
from headrace.table.index.index_run import Covered, Entries, SortedEntries
from headrace.table.index.shard_index import Matches, ShardIndex


@dataclass(frozen=True)
class Found:
    """For each probed key: the number in `files` of its file, or -1, and its row there."""

    files: list[DataFile]
    file: Integers
    row: Integers
    sequences: list[tuple[Integers, list[pa.Array]]]  # Groups of probes, with their sequences.
    rows: list[BitMap]  # For each of `files`, all the rows that were found in it.

    def rows_by_file(self, probes: Integers) -> Iterator[tuple[DataFile, Integers]]:
        """Group probes that were found by their file."""
        for number, members in groups_of(self.file[probes]):
            yield self.files[number], probes[members]


class KeyIndex:
    """The index that says which file and row hold each key of a table.

    It follows the view's snapshot, and loads a shard only when a key of it is looked up.
    """

    def __init__(self, view: TableView, cache_dir: Path) -> None:
        self._view, self._cache_dir = view, cache_dir
        self._followed: Layout | None = None
        self._discarded: int | None = None
        self._changed: set[str] = set()
        self._shards: dict[int, ShardIndex] = {}
        self._probed: list[ShardIndex] = []  # By the last `find`, so they have caught up.
        self._probed_version = NO_VERSION

    def find(self, keys: Hashes) -> Found:
        """Look up keys that are sorted and distinct."""
        file, row = np.full(len(keys), -1, np.int32), np.zeros(len(keys), np.uint32)
        found, numbers = Found([], file, row, [], []), dict[str, int]()
        with self._starting_afresh_on_failure():
            self._follow()
            self._probed, self._probed_version = [], self._view.snapshot.version
            for shard, span in self._by_shard(keys):
                self._probed.append(index := self._shard(shard))
                index.catch_up()
                if (matches := index.find(keys[span])) is None:
                    continue
                probes = matches.probes + span.start
                file[probes], row[probes] = _add_files(found, numbers, matches), matches.row
                if np.count_nonzero(file[span] >= 0) < len(probes):
                    raise duplicate_keys(self._view)
                found.sequences.append((probes, matches.sequence))
        return found

    def with_ended_versions(
        self, found: Found, keys: Hashes, wanted: Integers
    ) -> tuple[Found, Integers]:
        """Append the ended versions of some of the keys just found. Return each one's key too."""
        found = replace(found, files=list(found.files), rows=list(found.rows))
        numbers = {file.path: number for number, file in enumerate(found.files)}
        file, row, key, probes = [found.file], [found.row], [wanted[:0]], keys[wanted]
        with self._starting_afresh_on_failure():
            for shard, span in self._by_shard(probes):
                if matches := self._shard(shard).find(probes[span], ended=True):
                    file.append(_add_files(found, numbers, matches))
                    row.append(matches.row.astype(np.uint32))
                    key.append(wanted[matches.probes + span.start])
        found = replace(found, file=np.concatenate(file), row=np.concatenate(row))
        return found, np.concatenate(key)

    def add_written(self, files: Sequence[DataFile], entries: Entries) -> None:
        """Index files that were just committed, from their sorted entries."""
        if self._followed is not self._view.layout:
            self._start_afresh()
        with self._starting_afresh_on_failure():
            for shard, span in self._by_shard(entries.keys):
                shard_of = self._view.layout.shard_of
                own = [n for n, file in enumerate(files) if shard_of(file.path) == shard]
                covered = [Covered(files[n].path, BitMap(range(files[n].live_rows))) for n in own]
                part = entries[span]
                if len(own) < len(files):
                    numbers = np.zeros(len(files), np.uint32)
                    numbers[own] = np.arange(len(own))
                    part = part.renumbered(numbers)
                version = self._view.snapshot.version
                self._shard(shard).add_written(SortedEntries(part, covered, version))

    def merge_some(self) -> None:
        """Go on with the merges of runs. A writer calls this while it waits for its files."""
        with self._starting_afresh_on_failure():
            for index in (
                self._probed if self._view.snapshot.version == self._probed_version else ()
            ):
                index.merge_some()
        self._probed = []

    def warm(self, shard: int, should_pause: Callable[[], bool]) -> bool:
        """Bring a shard up to the view's version. Return False if it paused first."""
        with self._starting_afresh_on_failure():
            self._follow()
            return self._shard(shard).catch_up(should_pause)

    def run_files(self, shard: int) -> list[Path]:
        return self._shard(shard).run_files()

    def folder(self, shard: int) -> IndexFolder:
        return IndexFolder(table_folder(self._cache_dir, self._view), shard)

    def forget(self, shard: int) -> None:
        """Let go of a shard's runs, so that the next use looks in its folder afresh."""
        self._shards.pop(shard, None)

    def drop(self, shards: Iterable[int]) -> None:
        for shard in shards:
            self.forget(shard)
            drop_shard(self._cache_dir, self._view, shard)

    def _by_shard(self, keys: Hashes) -> Iterator[tuple[int, slice]]:
        count = self._view.definition.shards
        cuts = [0, len(keys)] if count == 1 else keys.shards(count).searchsorted(range(count + 1))
        for shard in np.flatnonzero(np.diff(cuts)).tolist():
            yield shard, slice(int(cuts[shard]), int(cuts[shard + 1]))

    def _shard(self, shard: int) -> ShardIndex:
        if shard not in self._shards:
            if not self._shards:
                self._folder = table_folder(self._cache_dir, self._view)
            index = ShardIndex(self._view, shard, IndexFolder(self._folder, shard))
            files, shard_of = self._view.snapshot.files, self._view.layout.shard_of
            index.note_changes(path for path in files if shard_of(path) in (shard, None))
            self._shards[shard] = index
        return self._shards[shard]

    def _follow(self) -> None:
        discarded, self._discarded = self._discarded, discarded_at(self._cache_dir, self._view)
        if self._followed is not self._view.layout or discarded != self._discarded:
            self._start_afresh()
        changed: dict[int | None, list[str]] = defaultdict(list)
        while self._changed:
            path = self._changed.pop()
            changed[self._view.layout.shard_of(path)].append(path)
        for shard, index in self._shards.items():
            index.note_changes(changed[shard] + changed[None])

    def _start_afresh(self) -> None:
        self._followed, self._shards = self._view.layout, {}
        self._view.snapshot.unwatch(self._changed)
        self._changed = self._view.snapshot.watch()

    @contextmanager
    def _starting_afresh_on_failure(self) -> Iterator[None]:
        """An interruption can fall between any two steps, and a half-kept index would lose keys."""
        try:
            yield
        except BaseException:
            self._followed = None
            raise


def _add_files(found: Found, numbers: dict[str, int], matches: Matches) -> Integers:
    """Return the number in `found.files` of each match's file. `numbers` has those by path."""
    for each in matches.files:
        # Another program's file may hold keys of several shards.
        if (number := numbers.setdefault(each.file.path, len(numbers))) < len(found.files):
            found.rows[number] = found.rows[number] | each.live
        else:
            found.files.append(each.file)
            found.rows.append(each.live)
    return np.array([numbers[each.file.path] for each in matches.files]).take(matches.file)
