"""Guesses at where keys' rows are, which spare most records of an export the key index.

A guess is believed only if the whole row there, with its key, has the record's digest. So a wrong
or a lost one costs a look-up, and nothing else.
"""

import mmap
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from headrace.inputs.values.arrays import Integers, one_chunk
from headrace.table.sync.digests import ODD, digest_rows

KeyTags = npt.NDArray[np.uint32]
Buffer = bytearray | mmap.mmap

# Integers that differ only in so many low bits get slots side by side, so that an export in the
# order of its keys causes few cache misses.
_LOW_BITS = 6
_BLOCK = 1 << _LOW_BITS
_SLOTS_A_ROW = (1.5, 0.75)  # A twentieth of the rows then have no slot in either table.
GUESSES = len(_SLOTS_A_ROW)
_CACHED_ROWS = 8192
_OTHER_ODD = np.uint32(0x85EBCA6B)


def tags_of(keys: pa.Table) -> KeyTags:
    """Return 32 bits for each key, from which its slot follows for any number of slots."""
    first = keys.column(0)
    if keys.num_columns > 1 or not pa.types.is_integer(first.type) or first.null_count:
        return (digest_rows(keys, 0) >> np.uint64(32)).astype(np.uint32)
    words = one_chunk(first).to_numpy().astype(np.int64, copy=False).view(np.uint64)
    blocks = ((words >> _LOW_BITS) * ODD) >> (32 + _LOW_BITS)
    tags: KeyTags = (blocks << _LOW_BITS | words & (_BLOCK - 1)).astype(np.uint32)
    return tags


class Hints:
    """Two tables of places. A row whose slot in the first is taken tries the second.

    Threads may add at once, since a race only loses a guess.
    """

    def __init__(self, rows: int, zeros: Callable[[int], Buffer]) -> None:
        sizes = (min(int(share * rows), 2**32) + _BLOCK for share in _SLOTS_A_ROW)
        self._tables = [np.frombuffer(zeros(4 * size), np.uint32) for size in sizes]

    def add(self, tags: KeyTags, places: Integers) -> None:
        first, second = self._tables
        for start in range(0, len(tags), _CACHED_ROWS):
            some, numbers = tags[start : start + _CACHED_ROWS], places[start : start + _CACHED_ROWS]
            numbers = (numbers + 1).astype(np.uint32)  # An empty slot has 0.
            earlier = first.take(slots := self._slots(some, 0))
            first[slots] = np.where(earlier, earlier, numbers)
            others = np.flatnonzero(first.take(slots) != numbers)
            second[self._slots(some.take(others), 1)] = numbers.take(others)

    def guess(self, tags: KeyTags, attempt: int) -> Integers:
        """Return a place for each key, or -1. Attempts count from 0 to below `GUESSES`."""
        return self._tables[attempt].take(self._slots(tags, attempt)).astype(np.int64) - 1

    def _slots(self, tags: KeyTags, attempt: int) -> Integers:
        blocks = tags >> _LOW_BITS
        if attempt:
            blocks = (blocks * _OTHER_ODD) >> _LOW_BITS
        starts = blocks.astype(np.int64) * (len(self._tables[attempt]) - _BLOCK) >> (32 - _LOW_BITS)
        slots: Integers = starts + (tags & (_BLOCK - 1))
        return slots
