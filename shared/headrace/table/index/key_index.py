"""The key index: from a key's hash to its live row and that row's sequence."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.data.parquet import read_rows
from headrace.delta.snapshot import NO_VERSION, Snapshot
from headrace.inputs.values.arrays import Integers, groups_of
from headrace.parallel import map_in_threads
from headrace.storage.storage import Storage
from headrace.table.core.keys.hashing import Hashes
from headrace.table.core.keys.sharding import Sharding
from headrace.table.core.view import TableView
from headrace.table.index.index_build import duplicate_keys
from headrace.table.index.index_folder import (
    IndexFolder,
    discarded_at,
    drop_shard,
    drop_sharding,
    table_folder,
)
from headrace.table.index.index_run import Covered, Entries, SortedEntries
from headrace.table.index.scope import Scope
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

    def in_stored_order(self, probes: Integers) -> list[tuple[DataFile, Integers]]:
        """As `rows_by_file`, with each file's probes in the order of their rows."""
        return [(file, own[np.argsort(self.row[own])]) for file, own in self.rows_by_file(probes)]

    def read(
        self, storage: Storage, probes: Integers, schema: pa.Schema
    ) -> tuple[pa.Table, Integers]:
        """Return the rows of some probes that were found, and the probes in that order."""
        groups = self.in_stored_order(probes)
        pieces = map_in_threads(lambda g: read_rows(storage, g[0], schema, self.row[g[1]]), groups)
        order = np.concatenate([probes[:0], *(own for _, own in groups)])
        return pa.concat_tables(pieces or [schema.empty_table()]), order


class KeyIndex:
    """The index that says which file and row hold each key of a table.

    It follows the view's snapshot, and loads a shard only when a key of it is looked up.
    """

    def __init__(self, view: TableView, cache_dir: Path) -> None:
        self._view, self._cache_dir = view, cache_dir
        self._followed: tuple[Snapshot, str] | None = None
        self._discarded: int | None = None
        self._changed: set[str] = set()
        self._shards: dict[Scope, ShardIndex] = {}
        self._files: dict[Scope, set[str]] = {}  # The live ones, but for those in `_changed`.
        self._retired: set[int] = set()  # The earlier shardings that have no files.
        self._probed: list[ShardIndex] = []  # By the last `find`, so they have caught up.
        self._probed_version = NO_VERSION

    def find(self, keys: Hashes) -> Found:
        """Look up keys that are sorted and distinct."""
        file, row = np.full(len(keys), -1, np.int32), np.zeros(len(keys), np.uint32)
        found, numbers = Found([], file, row, [], []), dict[str, int]()
        with self._starting_afresh_on_failure():
            self._follow()
            self._probed, self._probed_version = [], self._view.snapshot.version
            for scope, span in self._by_scope(keys):
                self._probed.append(index := self._shard(scope))
                index.catch_up()
                if (matches := index.find(keys[span])) is None:
                    continue
                probes, before = matches.probes + span.start, np.count_nonzero(file[span] >= 0)
                file[probes], row[probes] = _add_files(found, numbers, matches), matches.row
                if np.count_nonzero(file[span] >= 0) < before + len(probes):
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
            for scope, span in self._by_scope(probes):
                if matches := self._shard(scope).find(probes[span], ended=True):
                    file.append(_add_files(found, numbers, matches))
                    row.append(matches.row.astype(np.uint32))
                    key.append(wanted[matches.probes + span.start])
        found = replace(found, file=np.concatenate(file), row=np.concatenate(row))
        return found, np.concatenate(key)

    def add_written(self, files: Sequence[DataFile], entries: Entries) -> None:
        """Index files that were just committed, from their sorted entries."""
        if self._followed != self._identity():
            self._start_afresh()
        with self._starting_afresh_on_failure():
            for scope, span in _by_shard(entries.keys, self._view.definition.sharding):
                shard_of = self._view.layout.shard_of
                own = [n for n, file in enumerate(files) if shard_of(file.path) == scope.shard]
                covered = [Covered(files[n].path, BitMap(range(files[n].live_rows))) for n in own]
                part = entries[span]
                if len(own) < len(files):
                    numbers = np.zeros(len(files), np.uint32)
                    numbers[own] = np.arange(len(own))
                    part = part.renumbered(numbers)
                version = self._view.snapshot.version
                self._shard(scope).add_written(SortedEntries(part, covered, version))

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
        return self.warm_for(self._view.definition.sharding, shard, should_pause)

    def warm_for(self, sharding: Sharding, shard: int, should_pause: Callable[[], bool]) -> bool:
        """As `warm`, for the keys of a shard that a reshard has yet to make."""
        with self._starting_afresh_on_failure():
            self._follow()
            scopes = self._scopes_meeting(sharding, shard)
            return all(self._shard(scope).catch_up(should_pause) for scope in scopes)

    def run_files(self, shard: int) -> list[Path]:
        """Return the files of all that has the keys of a shard, which must be warm."""
        scopes = self._scopes_meeting(self._view.definition.sharding, shard)
        return [path for scope in scopes for path in self._shard(scope).run_files()]

    def folder(self, shard: int) -> IndexFolder:
        name = Scope.current(self._view.definition, shard).folder_name(self._view.definition)
        return IndexFolder(table_folder(self._cache_dir, self._view) / name)

    def forget(self, shard: int) -> None:
        """Let go of a shard's runs, so that the next use looks in its folder afresh."""
        self._shards.pop(Scope.current(self._view.definition, shard), None)

    def drop(self, shards: Collection[int]) -> None:
        """Delete the indexes of some shards, and those of earlier shards that no other needs."""
        current = self._view.definition.sharding
        for sharding in self._view.definition.shardings if shards else ():
            for shard in range(sharding.shards):
                if all(each in shards for each in current.shards_meeting(sharding, shard)):
                    self._shards.pop(scope := Scope(sharding.number, shard), None)
                    drop_shard(self._cache_dir, self._view, scope)

    def _in_use(self) -> list[Sharding]:
        """Return the table's sharding, and then the earlier ones that still have files."""
        shardings = reversed(self._view.definition.shardings)
        return [each for each in shardings if each.number not in self._retired]

    def _scopes_meeting(self, sharding: Sharding, shard: int) -> list[Scope]:
        return [
            Scope(each.number, met)
            for each in self._in_use()
            for met in each.shards_meeting(sharding, shard)
        ]

    def _by_scope(self, keys: Hashes) -> Iterator[tuple[Scope, slice]]:
        for sharding in self._in_use():
            yield from _by_shard(keys, sharding)

    def _is_any_elsewhere(self, keys: Hashes) -> bool:
        """Only the shards that are loaded are asked. A look-up finds any other key's second row."""
        for scope, span in self._by_scope(keys):
            if scope.sharding and (index := self._shards.get(scope)):
                index.catch_up()
                if index.find(keys[span]) is not None:
                    return True
        return False

    def _shard(self, scope: Scope) -> ShardIndex:
        if scope not in self._shards:
            if not self._shards:
                self._folder = table_folder(self._cache_dir, self._view)
            folder = IndexFolder(self._folder / scope.folder_name(self._view.definition))
            index = ShardIndex(self._view, scope, folder, self._is_any_elsewhere)
            index.note_changes(_held_by(scope, self._files))
            self._shards[scope] = index
        return self._shards[scope]

    def _follow(self) -> None:
        discarded, self._discarded = self._discarded, discarded_at(self._cache_dir, self._view)
        if self._followed != self._identity() or discarded != self._discarded:
            self._start_afresh()
        changed: dict[Scope, list[str]] = defaultdict(list)
        while self._changed:
            path = self._changed.pop()
            changed[scope := Scope.of(self._view, path)].append(path)
            own = self._files.setdefault(scope, set())
            own.add(path) if path in self._view.snapshot.files else own.discard(path)
        for scope, index in self._shards.items():
            index.note_changes(_held_by(scope, changed))
        self._retire()

    def _retire(self) -> None:
        """Delete the index of each earlier sharding that has lost its last file."""
        earlier = set(range(self._view.definition.sharding.number))
        if earlier:
            earlier -= {scope.sharding for scope, paths in self._files.items() if paths}
        for number in earlier - self._retired:
            self._shards = {s: index for s, index in self._shards.items() if s.sharding != number}
            drop_sharding(self._cache_dir, self._view, number)
        self._retired = earlier

    def _identity(self) -> tuple[Snapshot, str]:
        return self._view.snapshot, self._view.definition.shardings[0].mark

    def _start_afresh(self) -> None:
        self._followed, self._shards, self._files = self._identity(), {}, {}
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


def _by_shard(keys: Hashes, sharding: Sharding) -> Iterator[tuple[Scope, slice]]:
    count = sharding.shards
    cuts = [0, len(keys)] if count == 1 else keys.shards(count).searchsorted(range(count + 1))
    for shard in np.flatnonzero(np.diff(cuts)).tolist():
        yield Scope(sharding.number, shard), slice(int(cuts[shard]), int(cuts[shard + 1]))


def _held_by(scope: Scope, paths: Mapping[Scope, Iterable[str]]) -> list[str]:
    return [*paths.get(scope, ()), *paths.get(Scope(scope.sharding, None), ())]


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
