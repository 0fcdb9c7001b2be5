"""Cutting a stream into slices that share no key, so that each can be planned by itself.

A chunk is a slice, less its bad rows and the keys that another chunk has too. Those keys' records
go to extra slices, by hash. So most rows reach the data files in the order in which they arrived.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.vectors import to_bitmap, unmasked
from headrace.inputs.values.arrays import Integers, groups_of
from headrace.table.write.preparing import hashes_of_keys
from headrace.table.write.streams.repeats import are_among
from headrace.table.write.streams.spool import Spool, Ticket
from headrace.table.write.streams.spooled_rows import Chunk, SpooledRows
from headrace.table.write.streams.survey import Survey

_EXTRA_SLICE_FILL = 0.9  # Of a chunk, since hashes do not spread quite evenly.
_WORD_BYTES = 8


class Records(NamedTuple):
    """Some good records as their source gave them, in arrival order."""

    rows: pa.Table
    arrival: Integers  # Each one's place in the stream.

    def take(self, which: Integers) -> "Records":
        return Records(self.rows.take(which), self.arrival[which])

    @classmethod
    def concatenate(cls, parts: "list[Records]") -> "Records":
        rows = pa.concat_tables(part.rows for part in parts)
        return cls(rows, np.concatenate([part.arrival for part in parts]))


@dataclass(frozen=True, eq=False)
class ChunkSlice:
    """The records that stay in their chunk."""

    stream: SpooledRows
    chunk: Chunk
    left_out: BitMap

    def read(self) -> Iterator[Records]:
        yield _without(self.stream, self.chunk, self.left_out)


@dataclass(frozen=True, eq=False)
class ExtraSlice:
    """All the records of some keys that several chunks have."""

    spool: Spool
    bytes_max: int
    parts: list[tuple[Ticket, Ticket]] = field(default_factory=list)  # Rows, and their arrival.

    def add(self, records: Records) -> None:
        arrival = records.arrival.astype(np.uint64)
        self.parts.append((self.spool.put_table(records.rows), self.spool.put_words(arrival)))

    def read(self) -> Iterator[Records]:
        """Yield them in several runs only if some key has too many records to hold."""
        parts: list[Records] = []
        size = 0
        for rows, arrival in self.parts:
            if size >= self.bytes_max:
                yield Records.concatenate(parts)
                parts, size = [], 0
            places = self.spool.get_words(arrival).astype(np.int64)
            parts.append(Records(self.spool.get_table(rows), places))
            size += rows.size
        yield Records.concatenate(parts)


Slice = ChunkSlice | ExtraSlice


def slice_by_key(stream: SpooledRows, survey: Survey, spool: Spool) -> list[Slice]:
    """Return slices that between them have every good record once. None is empty."""
    repeated = survey.repeats.find()
    bytes_max = max(chunk.ticket.size for chunk in stream.chunks)
    moving_bytes = sum(
        sum(ticket.size for ticket in tickets) / _WORD_BYTES * chunk.ticket.size / chunk.rows
        for chunk, tickets in repeated.items()
    )
    count = math.ceil(moving_bytes / (bytes_max * _EXTRA_SLICE_FILL))
    extras = [ExtraSlice(spool, bytes_max) for _ in range(count)]

    def move_out(chunk: Chunk, unused: BitMap) -> BitMap:
        records = _without(stream, chunk, unused)
        changes = survey.types.fit(stream.batch(*records, is_strict=True))
        hashes = hashes_of_keys(survey.definition, changes)
        words = np.concatenate([spool.get_words(ticket) for ticket in repeated[chunk]])
        moving = np.flatnonzero(are_among(hashes.high, words))
        for number, members in groups_of(hashes[moving].shards(count)):
            extras[number].add(records.take(moving[members]))
        return to_bitmap(records.arrival[moving] - chunk.start)

    slices: list[Slice] = []
    for chunk in stream.chunks:
        unused = survey.bad[chunk] | survey.preimages[chunk] | survey.keyless[chunk]
        left_out = unused | (move_out(chunk, unused) if chunk in repeated else BitMap())
        if len(left_out) < chunk.rows:
            slices.append(ChunkSlice(stream, chunk, left_out))
    return slices + [extra for extra in extras if extra.parts]


def _without(stream: SpooledRows, chunk: Chunk, left_out: BitMap) -> Records:
    records = Records(stream.read(chunk), chunk.arrival)
    return records.take(np.flatnonzero(unmasked(left_out, chunk.rows))) if left_out else records
