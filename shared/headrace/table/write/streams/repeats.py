"""Finding the keys that more than one chunk of a stream has, a range of hashes at a time.

It compares only the first word of each hash. A key that is taken for a repeat by chance merely
moves to another piece.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from headrace.inputs.values.arrays import Mask
from headrace.table.core.keys.hashing import Hashes, Words
from headrace.table.write.streams.spool import Spool, Ticket
from headrace.table.write.streams.spooled_rows import Chunk

_CHUNKS_A_RANGE = 4  # A range has as many words as so many chunks have rows.


class Repeats:
    """The hashes of a stream's good records, spooled by chunk and by range."""

    def __init__(self, spool: Spool, chunks: Sequence[Chunk]) -> None:
        self._spool = spool
        count = -(-len(chunks) // _CHUNKS_A_RANGE)
        self._bounds = np.array([(n << 64) // count for n in range(1, count)], np.uint64)
        self._ranges: list[dict[Chunk, Ticket]] = [{} for _ in range(count)]

    def note(self, chunk: Chunk, hashes: Hashes) -> None:
        words = np.sort(hashes.high)
        cuts = [0, *words.searchsorted(self._bounds).tolist(), len(words)]
        for tickets, (start, stop) in zip(self._ranges, pairwise(cuts), strict=True):
            tickets[chunk] = self._spool.put_words(words[start:stop])

    def find(self) -> dict[Chunk, list[Ticket]]:
        """Return the chunks that share keys, each with a word for every record of those keys.

        A chunk's words ascend, from its first ticket to its last.
        """
        spool, found = self._spool, defaultdict(list)
        for tickets in self._ranges:
            words = np.concatenate([_distinct(spool.get_words(t)) for t in tickets.values()])
            words.sort()
            repeated = words[1:][words[1:] == words[:-1]]
            for chunk, ticket in tickets.items() if len(repeated) else ():
                own = spool.get_words(ticket)
                if len(shared := own[are_among(own, repeated)]):
                    found[chunk].append(spool.put_words(shared))
        return dict(found)


def are_among(words: Words, ascending: Words) -> Mask:
    if len(ascending) == 0:
        return np.zeros(len(words), np.bool_)
    return np.asarray(ascending.take(ascending.searchsorted(words), mode="clip") == words)


def _distinct(ascending: Words) -> Words:
    is_first = np.ones(len(ascending), np.bool_)
    is_first[1:] = ascending[1:] != ascending[:-1]
    return ascending[is_first]
