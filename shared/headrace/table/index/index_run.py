"""A run of the key index: the keys of some rows, sorted by hash, with a directory to find them by.

A run says where each key was written, and never changes. Whether that row still counts is for the
snapshot to say, so deletes cost the index nothing and runs have no order among themselves.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.inputs.values.arrays import Integers, Mask, spread
from headrace.table.core.keys.hashing import Hashes, Words

# Work on this many entries at a time, whatever the table's size.
STEP_ENTRIES = 1 << 18
# The columns of a run's records, which lie side by side so that a hit costs one cache miss.
HIGH, LOW, LOCATION = range(3)
_STEPS_MAX = 16  # Of a look-up along a run. Only a history's versions lie so close together.
_FILTER_BITS_MIN = 8  # For each entry. So at most one absent key in eight gets past the filter.


@dataclass(frozen=True, slots=True)
class Entries:
    """Keys, each with a file's number in some list, a row of that file, and the row's sequence."""

    keys: Hashes
    file: Integers
    row: Integers
    sequence: list[pa.Array]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, which: Integers | slice) -> "Entries":
        sequence = [c[which] if isinstance(which, slice) else c.take(which) for c in self.sequence]
        return Entries(self.keys[which], self.file[which], self.row[which], sequence)

    def where(self, kept: Mask) -> "Entries":
        return self if kept.all() else self[np.flatnonzero(kept)]

    def renumbered(self, numbers: Integers) -> "Entries":
        return Entries(self.keys, numbers[self.file], self.row, self.sequence)

    def sorted(self) -> "Entries":
        keys, order = self.keys.sort()
        return Entries(
            keys, self.file[order], self.row[order], [c.take(order) for c in self.sequence]
        )

    @staticmethod
    def concatenate(parts: Sequence["Entries"]) -> "Entries":
        if len(parts) == 1:
            return parts[0]
        return Entries(
            Hashes.concatenate([part.keys for part in parts]),
            np.concatenate([part.file for part in parts]),
            np.concatenate([part.row for part in parts]),
            join_sequences([part.sequence for part in parts]),
        )


def join_sequences(parts: Sequence[Sequence[pa.Array]]) -> list[pa.Array]:
    return [pa.concat_arrays(column) for column in zip(*parts, strict=True)]


def pair(upper: Integers | int, lower: Integers) -> Words:
    """Put two numbers of 32 bits in one word, which sorts by the first."""
    words: Words = np.asarray(upper).astype(np.uint64) << np.uint64(32)
    return words | lower.astype(np.uint64, copy=False)


def _is_before(records: Words, probes: Hashes) -> Mask:
    high, low = records[:, HIGH], records[:, LOW]
    before: Mask = (high < probes.high) | ((high == probes.high) & (low < probes.low))
    return before


class Covered(NamedTuple):
    """The rows of a data file that a run has indexed. Rows that were masked are left out."""

    path: str
    rows: BitMap


class Directory(NamedTuple):
    """The shape of a run's directory, which has a word for each equal range of hashes.

    A word's lower half is a filter, with a bit for each 32nd of its range that has an entry. Its
    upper half is the position of the range's first entry. So one look says that a key is absent, or
    nearly where it is.
    """

    first: int  # The lowest hash that it covers.
    shift: int  # A bit of the filter stands for two to this power of hashes.
    size: int  # In words.

    @classmethod
    def spanning(cls, first: int, last: int, entries: int) -> Self:
        shift = max(0, (last - first).bit_length() - (entries * _FILTER_BITS_MIN).bit_length())
        return cls(first, shift, ((last - first) >> shift >> 5) + 1)

    def spans(self, entries: int) -> Iterator[range]:
        """Divide the words into the steps in which a run is made."""
        steps = min(self.size, entries // STEP_ENTRIES + 1)
        for start, stop in pairwise(self.size * step // steps for step in range(steps + 1)):
            yield range(start, stop)

    def positions(self, hashes: Words, span: range) -> slice:
        """Say which of some sorted hashes belong to these words."""
        # `searchsorted` would first copy a column of records.
        start, stop = (self.first + (word << self.shift << 5) for word in (span.start, span.stop))
        return slice(bisect_left(hashes, start, key=int), bisect_left(hashes, stop, key=int))

    def bits(self, hashes: Words) -> Integers:
        return ((hashes - np.uint64(self.first)) >> np.uint64(self.shift)).view(np.int64)

    def words(self, hashes: Words, span: range, position: int) -> Words:
        """Make some words, from their sorted hashes and the position of the first of those."""
        bits = self.bits(hashes) - 32 * span.start
        is_set = np.zeros(32 * len(span), np.bool_)
        is_set[bits] = True
        counts = np.bincount(bits >> 5, minlength=len(span))
        filters = np.packbits(is_set, bitorder="little").view("<u4")
        return pair(np.cumsum(counts) - counts + position, filters)


class Slice(NamedTuple):
    """Some words of a run's directory, and the entries that they lead to."""

    words: Words
    records: Words
    sequence: list[pa.Array]


class Draft(Protocol):
    """A run in the making. Its `files` and `version` are final once `slices` has ended."""

    @property
    def directory(self) -> Directory: ...

    @property
    def files(self) -> list[Covered]: ...

    @property
    def version(self) -> int: ...

    def slices(self) -> Iterator[Slice]: ...


@dataclass(frozen=True)
class SortedEntries:
    """The draft of a run whose entries are at hand."""

    entries: Entries
    files: list[Covered]
    version: int

    @cached_property
    def directory(self) -> Directory:
        high = self.entries.keys.high
        first, last = (int(high[0]), int(high[-1])) if len(high) else (0, 0)
        return Directory.spanning(first, last, len(high))

    def slices(self) -> Iterator[Slice]:
        for span in self.directory.spans(len(self.entries)):
            positions = self.directory.positions(self.entries.keys.high, span)
            some = self.entries[positions]
            records = np.stack([some.keys.high, some.keys.low, pair(some.file, some.row)], axis=1)
            words = self.directory.words(some.keys.high, span, positions.start)
            yield Slice(words, records, some.sequence)


@dataclass(eq=False)
class Run:
    """The entries of some rows, sorted by hash, in memory or mapped from a file."""

    files: list[Covered]
    directory: Directory
    words: Words
    records: Words  # A row for each entry. A location is a number in `files`, and a row.
    sequence: list[list[pa.Array]]  # The records' sequences in slices, if the table has any.
    version: int  # The table version at which it was made.
    path: Path | None = None  # Small runs are quicker to make again than to store.
    content: pa.Buffer | None = None  # Its file, if the arrays are mapped from that.

    @classmethod
    def of(cls, draft: Draft, slices: Sequence[Slice]) -> Self:
        words = np.concatenate([each.words for each in slices])
        records = np.concatenate([each.records for each in slices])
        sequence = [each.sequence for each in slices if each.sequence and len(each.records)]
        return cls(draft.files, draft.directory, words, records, sequence, draft.version)

    def __len__(self) -> int:
        return len(self.records)

    def slices(self) -> Iterator[Slice]:
        yield Slice(self.words, self.records, self.sequences_at(np.arange(len(self))))

    def find(self, probes: Hashes) -> tuple[Integers, Words, list[pa.Array]] | None:
        """Return the probes that are here, with their locations and sequences, if any is."""
        bits = self.directory.bits(probes.high)
        words = self.words.take(bits >> 5, mode="clip")
        # The probe's own bit becomes the highest, and the bits of later hashes drop out.
        filters = words.astype(np.uint32) << (~bits.astype(np.uint32) & np.uint32(31))
        pending = np.flatnonzero(filters.view(np.int32) < 0)
        # Entries that share a bit are counted once, so this is never past the probe's entry.
        at = (words.take(pending) >> np.uint64(32)).view(np.int64)
        at += np.bitwise_count(filters.take(pending)) - 1
        found, positions = [], []
        for step in range(_STEPS_MAX + 1):
            if not len(pending):
                break
            if step == _STEPS_MAX:
                at = self._bisect(probes[pending], _is_before).clip(max=len(self) - 1)
            records, high = self.records.take(at, axis=0), probes.high.take(pending)
            is_same = (records[:, HIGH] == high) & (records[:, LOW] == probes.low.take(pending))
            if len(same := np.flatnonzero(is_same)):
                found.append(pending.take(same))
                positions.append(at.take(same))
            later = np.flatnonzero((records[:, HIGH] <= high) & ~is_same & (at < len(self) - 1))
            pending, at = pending.take(later), at.take(later) + 1
        if not found:
            return None
        matched, at = np.concatenate(found), np.concatenate(positions)
        if len(self.sequence) > 1:
            matched, at = matched.take(order := np.argsort(at)), at.take(order)
        return matched, self.records.ravel().take(3 * at + LOCATION), self.sequences_at(at)

    def find_ended(self, probes: Hashes) -> tuple[Integers, Words, list[pa.Array]] | None:
        """As `find`, for the entries that share only a probe's first word, without sequences."""
        if not len(self):
            return None
        starts = self._bisect(probes, lambda records, probes: records[:, HIGH] < probes.high)
        near = np.flatnonzero(self.records.take(starts, 0, mode="clip")[:, HIGH] == probes.high)
        stops = self._bisect(probes[near], lambda records, probes: records[:, HIGH] <= probes.high)
        matched, at = spread(starts[near], stops)
        records = self.records.take(at, axis=0)
        is_ended = records[:, LOW] != probes.low[near[matched]]
        found = near[matched[is_ended]], records[is_ended, LOCATION], list[pa.Array]()
        return found if is_ended.any() else None

    def _bisect(self, probes: Hashes, is_before: Callable[[Words, Hashes], Mask]) -> Integers:
        """Return for each probe the first entry of its directory word that is not before it."""
        word = (self.directory.bits(probes.high) >> 5).clip(0, len(self.words) - 1)
        low, high = (
            (self.words.take(each, mode="clip") >> np.uint64(32)).view(np.int64)
            for each in (word, word + 1)
        )
        high[word == len(self.words) - 1] = len(self)
        pending = np.flatnonzero(low < high)
        while len(pending):
            middle = (low[pending] + high[pending]) // 2
            before = is_before(self.records.take(middle, axis=0), probes[pending])
            low[pending[before]], high[pending[~before]] = middle[before] + 1, middle[~before]
            pending = pending[low[pending] < high[pending]]
        return low

    def sequences_at(self, positions: Integers) -> list[pa.Array]:
        """The positions must ascend, unless the sequences are in one slice."""
        if len(self.sequence) <= 1:
            return [column.take(positions) for each in self.sequence for column in each]
        cuts = positions.searchsorted(self._sequence_starts).tolist()
        return join_sequences(
            [
                [column.take(positions[start:stop] - self._sequence_starts[n]) for column in each]
                for n, (each, (start, stop)) in enumerate(
                    zip(self.sequence, pairwise(cuts), strict=True)
                )
                if start < stop
            ]
        )

    @cached_property
    def _sequence_starts(self) -> Integers:
        return np.cumsum([0, *(len(each[0]) for each in self.sequence)])
