"""Forwarding: where a compaction put the rows of old files, so that no key is indexed again.

A run's entry goes on naming the old file, and a look-up follows it to the new one. A merge of runs
rewrites the entries, after which the forwarding is no longer needed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.vectors import to_bitmap, to_rows
from headrace.inputs.values.arrays import Integers
from headrace.table.core.keys.hashing import Words
from headrace.table.index.index_run import pair

Targets = npt.NDArray[np.uint32]

_NOT_MOVED = 2**32 - 1


class Moved(NamedTuple):
    """Rows of an old file, and where each is among the rows of the new ones."""

    path: str
    old_rows: BitMap
    new_rows: Integers


class FileOrigin(NamedTuple):
    """An old file, and the rows that were moved out of it."""

    path: str
    rows: BitMap
    # A new row for each old one, from before the first that was moved to after the last.
    targets: Targets

    def new_rows(self, rows: Integers) -> Targets:
        return self.targets.take(rows - np.int64(self.rows.min() - 1), mode="clip")


@dataclass(eq=False)
class Forwarding:
    """The map of one compaction, of 4 bytes a row. The new files' rows are counted through."""

    origins: list[FileOrigin]
    outputs: dict[str, int]  # Each new file's path, with its number of rows.
    version: int  # The one that the compaction read. A later compaction of its output has a higher.
    path: Path | None = None
    content: pa.Buffer | None = None

    @classmethod
    def of(cls, moves: Sequence[Moved], outputs: Mapping[str, int], version: int) -> Self:
        origins = []
        for path, old_rows, new_rows in (moved for moved in moves if moved.old_rows):
            targets = np.full(old_rows.max() - old_rows.min() + 3, _NOT_MOVED, np.uint32)
            targets[to_rows(old_rows) - np.int64(old_rows.min() - 1)] = new_rows
            origins.append(FileOrigin(path, old_rows, targets))
        return cls(origins, dict(outputs), version)

    @cached_property
    def inputs(self) -> frozenset[str]:
        return frozenset(origin.path for origin in self.origins)

    def follow(self, rows: dict[str, list[Words]]) -> None:
        """Add the new files' rows to the old ones'. Each row is paired with a number to keep."""
        moved = [
            pair(origin.new_rows((old >> np.uint64(32)).view(np.int64)), old.astype(np.uint32))
            for origin in self.origins
            for old in rows.get(origin.path, ())
        ]
        if not moved:
            return
        new = np.concatenate(moved)
        new.sort()
        starts = self._starts.astype(np.uint64) << np.uint64(32)
        cuts = pairwise(new.searchsorted(starts).tolist())
        for path, first, (start, stop) in zip(self.outputs, starts, cuts, strict=False):
            if start < stop:
                rows.setdefault(path, []).append(new[start:stop] - first)

    def reach(self, covered: Mapping[str, BitMap]) -> dict[str, BitMap]:
        """Say which rows of the new files are indexed, given which of the old files' are."""
        missed = BitMap()
        for origin in self.origins:
            if unknown := origin.rows - covered.get(origin.path, BitMap()):
                missed |= to_bitmap(origin.new_rows(to_rows(unknown)))
        return {
            path: (BitMap(range(start, stop)) - missed).shift(-start)
            for path, (start, stop) in zip(
                self.outputs, pairwise(self._starts.tolist()), strict=True
            )
        }

    @cached_property
    def _starts(self) -> Integers:
        return np.cumsum([0, *self.outputs.values()])
