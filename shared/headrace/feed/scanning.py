"""A change scan: the events of some small commits together, or of a part of one large commit."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.delta.column_mapping import has_identities, physical_name, renamed_as
from headrace.delta.data.parquet import row_bytes
from headrace.errors import UnsupportedTable
from headrace.feed.commits import Commit, FileChange
from headrace.feed.pairing import CHANGE_TYPE, Pairs, events_of, pair_up
from headrace.feed.rows import Places, Side, count, cut, fetch, sides_of
from headrace.inputs.batch import Notation
from headrace.inputs.fit.casting import cast_column
from headrace.inputs.merging import PERIOD, START_AT
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.values.arrays import Integers, Mask
from headrace.storage.storage import Storage
from headrace.table.core.identity import of_versions
from headrace.table.core.keys.hashing import Hashes, hashes_of

_KEYS_AT_ONCE = 1 << 19
_CHANGE_TYPE_BYTES = 24
_REMEMBERED_FILES_MAX = 10_000


class Scanned(NamedTuple):
    """The events of a commit, or of a part of one."""

    commit: Commit
    events: pa.Table
    keys_done: int | None  # Where the commit goes on, or None if this ends it.


class TooLarge(Exception):
    """Not even one key's events fit."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size


@dataclass(frozen=True)
class _Large:
    """A commit that takes several scans. One that only adds rows needs nothing for each row."""

    commit: Commit
    new: Side
    places: Places | None = None
    pairs: Pairs | None = None

    def __len__(self) -> int:
        return count(self.new) if self.pairs is None else len(self.pairs)


class Scanner:
    """A reader that turns the files which commits changed into events."""

    def __init__(self, storage: Storage, *, before_images: bool) -> None:
        self._storage, self._before_images = storage, before_images
        self._row_bytes: dict[str, float] = {}
        self._has_lost_values = False  # The last fetch could not cast an old value to its new type.
        self._large: _Large | None = None

    def estimate(self, commit: Commit) -> float:
        """Return about how many bytes a commit's events take."""
        return sum(change.rows * self._bytes_a_row(change) for change in commit.changes)

    def check(self, commit: Commit) -> None:
        names, location = commit.schema.names, self._storage.location
        if is_among(CHANGE_TYPE, names):
            raise UnsupportedTable(
                f"{location} has a column {CHANGE_TYPE}; the feed needs that name."
            )
        if lost := [name for name in commit.roles.key if not is_among(name, names)]:
            raise UnsupportedTable(
                f"Version {commit.version} of {location} lacks the key {lost[0]!r}."
            )

    def scan(self, commits: Sequence[Commit], keys_done: int, size: int) -> list[Scanned]:
        """Return events of at most `size` bytes, from the first of some commits of one schema."""
        self.check(commits[0])
        if keys_done or self.estimate(commits[0]) > size:
            return self._scan_part(commits[0], keys_done, size)
        sizes = np.cumsum(list(map(self.estimate, commits)))
        commits = commits[: int(np.count_nonzero(sizes <= size))]
        places, commit, old_count = _places_of(list(sides_of(self._storage, commits)))
        rows, roles = self._fetch(places, old_count, commits[0]), commits[0].roles
        pairs = pair_up(*_hashes(rows, roles), commit, old_count) if old_count else _inserts(commit)
        return self._within(size, rows, pairs, commits, 0, None)

    def _scan_part(self, commit: Commit, keys_done: int, size: int) -> list[Scanned]:
        if self._large is None or self._large.commit is not commit:
            self._large = self._plan(commit)
        large = self._large
        rows_max = max(2, int(size / max(map(self._bytes_a_row, commit.changes))))
        if large.pairs is None or large.places is None:
            places, old_count = Places.of(cut(large.new, keys_done, keys_done + rows_max)), 0
            pairs = _inserts(np.zeros(len(places), np.int64))
        else:
            pairs = large.pairs[keys_done : keys_done + rows_max // (1 + self._before_images)]
            old, new = pairs.old >= 0, pairs.new >= 0
            places = large.places[np.concatenate([pairs.old[old], pairs.new[new]])]
            old_count = int(np.count_nonzero(old))
            pairs = Pairs(
                np.where(old, np.cumsum(old) - 1, -1),
                np.where(new, np.cumsum(new) - 1 + old_count, -1),
                pairs.commit,
            )
        rows = self._fetch(places, old_count, commit)
        scanned = self._within(size, rows, pairs, [commit], keys_done, len(large))
        if scanned[0].keys_done is None:
            self._large = None
        return scanned

    def _plan(self, commit: Commit) -> _Large:
        ((old, new),) = sides = list(sides_of(self._storage, [commit]))
        if not old:
            return _Large(commit, new)
        places, number, old_count = _places_of(sides)
        own = [*commit.roles.key, *([START_AT] if commit.roles.merging.scd2 else [])]
        schema = pa.schema(column for column in commit.schema if is_among(column.name, own))
        found = [
            _hashes(
                self._fetch(
                    places[at : at + _KEYS_AT_ONCE], max(0, old_count - at), commit, schema
                ),
                commit.roles,
            )
            for at in range(0, len(places), _KEYS_AT_ONCE)
        ]
        has_key = np.concatenate([mask for mask, _ in found])
        hashes = Hashes.concatenate([part for _, part in found])
        return _Large(commit, new, places, pair_up(has_key, hashes, number, old_count))

    def _fetch(
        self, places: Places, old_count: int, commit: Commit, schema: pa.Schema | None = None
    ) -> pa.Table:
        """Return the old rows and then the new, all in the commit's columns."""
        schema = old_schema = commit.schema if schema is None else schema
        self._has_lost_values = False
        if not self._before_images:
            own = PERIOD if commit.roles.merging.scd2 else ()
            old_schema = pa.schema(
                c for c in schema if commit.roles.is_fixed(c.name) or c.name in own
            )
        if commit.changes_schema:
            earlier = [
                (name, c) for name, c in _earlier_columns(commit) if name in old_schema.names
            ]
        else:
            earlier = [(column.name, column) for column in old_schema]
        if old_count == 0 or (old_schema == schema and not commit.changes_schema):
            return fetch(self._storage, places, schema)
        old = fetch(self._storage, places[:old_count], pa.schema(c for _, c in earlier))
        old = old.rename_columns([name for name, _ in earlier])
        columns = []
        for column in schema:
            values = (
                old[column.name]
                if column.name in old.column_names
                else pa.chunked_array([pa.nulls(len(old))])
            )
            values, misfits = cast_column(values, column.type, Notation.TYPED, declared=True)
            columns.append(values)
            self._has_lost_values |= misfits is not None
        new = fetch(self._storage, places[old_count:], schema)
        return pa.concat_tables(
            [pa.Table.from_arrays(columns, schema=schema), new]
        ).combine_chunks()

    def _within(
        self,
        size: int,
        rows: pa.Table,
        pairs: Pairs,
        commits: Sequence[Commit],
        keys_done: int,
        keys: int | None,
    ) -> list[Scanned]:
        """Return what fits, by commit. `keys` is how many the first has, if these are only some."""
        events, pair = events_of(
            rows,
            pairs,
            before_images=self._before_images,
            with_unchanged=self._has_lost_values or not self._before_images,
        )
        first_pairs = pairs.commit.searchsorted(np.arange(len(commits) + 1)).tolist()
        scanned: list[Scanned] = []
        for commit, start, stop in zip(commits, first_pairs, first_pairs[1:], strict=False):
            end = _end_that_fits(events, pair, start, stop, size)
            if end == start < stop:
                if scanned:
                    break
                raise TooLarge(_events_between(events, pair, start, start + 1).nbytes)
            part = _events_between(events, pair, start, end)
            done, size = keys_done + end - start, size - (part.nbytes if len(part) else 0)
            scanned.append(Scanned(commit, part, done if done < (keys or stop - start) else None))
            if end < stop:
                break
        if sum(len(each.events) for each in scanned) < len(events):
            # A slice would keep the rest alive.
            return [each._replace(events=_copied(each.events)) for each in scanned]
        return scanned

    def _bytes_a_row(self, change: FileChange) -> float:
        if (file := change.before or change.after) is None:
            return 0
        if file.path not in self._row_bytes:
            if len(self._row_bytes) >= _REMEMBERED_FILES_MAX:
                self._row_bytes.clear()
            self._row_bytes[file.path] = row_bytes(self._storage, file) + _CHANGE_TYPE_BYTES
        return self._row_bytes[file.path]


def _earlier_columns(commit: Commit) -> list[tuple[str, pa.Field]]:
    """Return the fields by which to read the old rows, each after the name that it goes by now.

    A table that is overwritten may get a new column for each old one, which then stands in for it.
    """
    earlier, renamed = commit.earlier_schema, commit.change.renamed
    followed = renamed_as(earlier, commit.schema) if has_identities(earlier) else ()
    with_fields = {physical_name(column): column for column in followed}
    return [
        (renamed.get(column.name, column.name), with_fields.get(physical_name(column), column))
        for column in earlier
        if column.name in renamed or column.name not in renamed.values()
    ]


def _hashes(rows: pa.Table, roles: Roles) -> tuple[Mask, Hashes]:
    """A history's version is known by its start, so that ending it is an update."""
    keys = rows.select([name for name in rows.column_names if is_among(name, roles.key)])
    has_key, hashes = hashes_of(keys)
    if roles.merging.scd2:
        hashes = of_versions(hashes, rows[START_AT].filter(has_key))
    return has_key, hashes


def _places_of(sides: Sequence[tuple[Side, Side]]) -> tuple[Places, Integers, int]:
    """Return the old rows and then the new, each row's commit, and how many are old."""
    olds, news = ([pair[n] for pair in sides] for n in (0, 1))
    commit = np.tile(np.arange(len(sides)), 2).repeat(list(map(count, [*olds, *news])))
    return (
        Places.of([part for side in (*olds, *news) for part in side]),
        commit,
        sum(map(count, olds)),
    )


def _inserts(commit: Integers) -> Pairs:
    return Pairs(np.full(len(commit), -1), np.arange(len(commit)), commit)


def _events_between(events: pa.Table, pair: Integers, start: int, stop: int) -> pa.Table:
    first, last = pair.searchsorted([start, stop]).tolist()
    return events.slice(first, last - first)


def _end_that_fits(events: pa.Table, pair: Integers, start: int, stop: int, size: int) -> int:
    def size_up_to(end: int) -> int:
        part = _events_between(events, pair, start, end)
        return int(part.nbytes) if len(part) else 0

    if size_up_to(stop) <= size:
        return stop
    return start + bisect_right(range(start + 1, stop), size, key=size_up_to)


def _copied(events: pa.Table) -> pa.Table:
    columns = [
        pa.concat_arrays(column.chunks) if len(column) else column for column in events.columns
    ]
    return pa.Table.from_arrays(columns, schema=events.schema)
