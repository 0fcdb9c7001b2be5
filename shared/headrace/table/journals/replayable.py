"""Rejected rows that a change to the table could let in, kept so that they can be replayed.

Each has a number, in arrival order. When a later record for its key is written, the commit notes
that the row is overtaken, so that a replay cannot put it over that record's effect.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import pyarrow as pa

from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch, ReplayableRejects
from headrace.inputs.batch_bytes import decode_batch, encode_batch
from headrace.inputs.fit.fitting import Changes, cast_cells
from headrace.inputs.roles import Roles
from headrace.inputs.values.arrays import ARROW_REFUSALS, Integers, Mask, are_complete
from headrace.storage.storage import Storage
from headrace.table.core.definition import Definition
from headrace.table.core.journal import REPLAY_STATUSES, TIME, Segment, SegmentCache
from headrace.table.core.keys.hashing import Grouped, Hashes, hash_keys
from headrace.table.core.state import TableState

_NONE: Integers = np.zeros(0, np.int64)


class ReplayStatus(IntEnum):
    """What has become of a replayable reject. It only ever rises, and its number is stored."""

    WAITING = 0
    PATCHED = 1  # A later record has changed a part of its row, so neither may simply win.
    OVERTAKEN = 2
    REPLAYED = 3
    TRUNCATED = 4  # A truncate would have taken its row, so it is never replayed.


@dataclass(frozen=True)
class Replay:
    """The mark of a write whose records are replayed rejects, all of one status."""

    numbers: Integers
    status: ReplayStatus


def replayable_records(
    replayable: Sequence[ReplayableRejects], first: int, now_ms: int
) -> pa.Table:
    """Return a record for each batch of rejects, numbering their rows from `first`."""
    counts = [len(found) for found in replayable]
    # A rename rewrites the journal, so its batches always have today's names.
    batches = (replace(found.batch, named_us=None) for found in replayable)
    return pa.table(
        {
            TIME: np.full(len(replayable), now_ms),
            "first": first + np.cumsum([0, *counts[:-1]], dtype=np.int64),
            "batch": pa.array(list(map(encode_batch, batches)), pa.large_binary()),
        }
    )


def numbered_batches(records: pa.Table) -> Iterator[tuple[Integers, Batch]]:
    for first, content in zip(records["first"].to_pylist(), records["batch"], strict=True):
        batch = decode_batch(content.as_py())
        yield first + np.arange(len(batch.rows)), batch


def status_records(numbers: Integers, status: ReplayStatus, now_ms: int) -> pa.Table:
    columns = [np.full(len(numbers), now_ms), numbers, np.full(len(numbers), status, np.int8)]
    return pa.table(columns, names=[TIME, "number", "fate"])


class ReplayStatuses:
    """A reader of the journal of statuses, in which a reject with no record is waiting."""

    def __init__(self, storage: Storage) -> None:
        self._cache = SegmentCache(storage, _sorted_statuses)

    def of(self, state: TableState, numbers: Integers) -> Integers:
        statuses = np.zeros(len(numbers), np.int8)
        for known, theirs in self._cache.newest_first(state.segments(REPLAY_STATUSES), 0):
            at = known.searchsorted(numbers, "right") - 1
            np.maximum(statuses, np.where(known[at] == numbers, theirs[at], 0), out=statuses)
        return statuses


def _sorted_statuses(records: pa.Table) -> tuple[Integers, Integers]:
    records = records.sort_by([("number", "ascending"), ("fate", "ascending")])
    return records["number"].to_numpy(), records["fate"].to_numpy()


@dataclass(frozen=True)
class _Keyed:
    """The numbers of replayable rejects, sorted by the hashes of their keys."""

    keys: Hashes
    numbers: Integers

    def matching(self, keys: Hashes) -> tuple[Integers, Integers]:
        """Return the rejects that have one of these sorted keys, and which key each has."""
        key, at = self.keys.find_all(keys)
        return self.numbers[at], key


class Overtaking:
    """A finder of the replayable rejects whose keys a write changes.

    Keys are hashed when they are read, since a table may have no key types before.
    """

    def __init__(self, storage: Storage, definition: Definition, key_schema: pa.Schema) -> None:
        self.key_schema, self.definition = key_schema, definition
        self._cache = SegmentCache(storage, lambda records: self._keyed(numbered_batches(records)))

    def overtaken(
        self,
        segments: Sequence[Segment],
        changes: Changes,
        first_fresh: int,
        grouped: Grouped,
        is_applied: Mask,
        places: Integers | None,
    ) -> Iterator[tuple[Integers, ReplayStatus]]:
        """Yield the rejects, stored or of this write, that a record of this write follows.

        `places` has the number that a reject would have had in each record's place, where the
        changes' own rejects do not show that.
        """
        numbered, number = [], first_fresh
        for found in changes.replayable:
            numbered.append((number + np.arange(len(found)), found.batch))
            number += len(found)
        good_before = np.concatenate([_NONE, *(found.good_before for found in changes.replayable)])
        all_keyed = [*self._cache.newest_first(segments, 0), self._keyed(iter(numbered))]
        matches = zip(*(keyed.matching(grouped.keys) for keyed in all_keyed), strict=True)
        numbers, key = map(np.concatenate, matches)
        if len(numbers) == 0:
            return
        is_whole = np.logical_and.reduce([is_applied, *changes.given.values()])
        if self.definition.merging.combines:  # Only a delete leaves a reject nothing to add to.
            is_whole = is_applied & changes.deletes
        starts = grouped.key.searchsorted(np.arange(len(grouped.keys)))
        if changes.snapshots is not None:  # They leave no sequence by which to judge a reject.
            is_whole &= ~changes.snapshots
        for counts, status in [
            (is_applied, ReplayStatus.PATCHED),
            (is_whole, ReplayStatus.OVERTAKEN),
        ]:
            records = np.where(counts[grouped.record], grouped.record, -1)
            last = np.maximum.reduceat(records, starts)[key]
            # The number that a reject would have had in the last record's place.
            place = (
                places[last]
                if places is not None
                else first_fresh + good_before.searchsorted(last, "right")
            )
            yield numbers[(last >= 0) & (numbers < place)], status

    def _keyed(self, batches: Iterator[tuple[Integers, Batch]]) -> _Keyed:
        all_numbers, all_keys = [_NONE], [self.key_schema.empty_table()]
        for numbers, batch in batches:
            is_whole, keys = whole_keys(batch, self.key_schema, self.definition.roles)
            all_numbers.append(numbers[is_whole])
            all_keys.append(keys)
        ordered, order = hash_keys(pa.concat_tables(all_keys), self.definition.hash_types).sort()
        return _Keyed(ordered, np.concatenate(all_numbers)[order])


def whole_keys(batch: Batch, key_schema: pa.Schema, roles: Roles) -> tuple[Mask, pa.Table]:
    """Return which rows have a key that fits the table, and those keys."""
    spellings = {name.lower(): name for name in batch.rows.column_names}
    columns = []
    for column in key_schema:
        # Another program may have renamed the column since.
        aliases = (alias.lower() for alias in roles.shaping.aliases(column.name))
        name = next(spellings[alias] for alias in aliases if alias in spellings)
        try:
            values, _ = cast_cells(batch, name, batch.rows[name], column.type, roles)
        except (InvalidInput, *ARROW_REFUSALS):  # Then no replay can read these keys either.
            values = pa.nulls(len(batch.rows), column.type)
        columns.append(values)
    is_whole = are_complete(columns)
    return is_whole, pa.table(columns, schema=key_schema).filter(is_whole)
