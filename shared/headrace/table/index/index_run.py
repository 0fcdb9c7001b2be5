"""A run of the key index: the keys of some data files, sorted by hash.

A run says where each key was written, and never changes. Whether that row still counts is for the
snapshot to say, so deletes cost the index nothing and runs have no order among themselves.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.inputs.values.arrays import Integers, Mask
from headrace.table.core.keys import Hashes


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
            [pa.concat_arrays(c) for c in zip(*(part.sequence for part in parts), strict=True)],
        )


@dataclass(frozen=True, slots=True)
class Covered:
    """A data file in a run."""

    path: str
    entries: int
    # The rows that were masked, and so left out. If a RESTORE brings one back, the run is no use.
    left_out: BitMap


@dataclass(eq=False)
class Run:
    """The entries of some data files, sorted by hash, in memory or mapped from a file."""

    files: list[Covered]
    slices: list[Entries]  # Ascending ranges of hashes, none of them empty.
    version: int  # The table version at which it was made.
    path: Path | None = None  # Small runs are quicker to make again than to store.
    content: pa.Buffer | None = None  # Its file, if the slices are mapped from that.

    def __len__(self) -> int:
        return sum(map(len, self.slices))

    def find(self, probes: Hashes) -> tuple[Integers, Entries] | None:
        """Return the sorted probes that are here, with their entries, if any is."""
        founds, parts = [], []
        for entries in self.slices:
            start = int(probes.high.searchsorted(entries.keys.high[0]))
            stop = int(probes.high.searchsorted(entries.keys.high[-1], "right"))
            found, positions = entries.keys.find(probes[start:stop])
            if len(found):
                founds.append(found + start)
                parts.append(entries[positions])
        return (np.concatenate(founds), Entries.concatenate(parts)) if parts else None

    def between(self, first: int, last: int) -> Iterator[Entries]:
        """Yield the entries whose hash begins with a word in this range, ends included."""
        for entries in self.slices:
            start = int(entries.keys.high.searchsorted(np.uint64(first)))
            stop = int(entries.keys.high.searchsorted(np.uint64(last), "right"))
            if start < stop:
                yield entries[start:stop]
