"""A table's changes on their way from the reader to its writers, and those as a `Source`.

The slot is the durable queue. So this one may lose chunks, or hold some twice and cut differently:
each names the positions that it lies between, and each row its own.
"""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
import pyarrow as pa

from headrace.errors import ServiceError
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.batch_bytes import decode_batch, encode_batch
from headrace.inputs.truncates import with_truncation
from headrace.inputs.values.arrays import Integers
from headrace.table.core.provenance import Provenance
from headrace.table.core.view import TableView
from headrace.table.write.crash_guard import CrashGuard
from headrace.table.write.ingest import IngestPolicy
from headrace.table.write.source import Piece, Positions, Source

SOURCE = "postgres"  # Its name in a table's positions.
# A change that the table cannot take stops that table, since the later ones may depend on it.
POLICY = IngestPolicy(commit_bytes=64 << 20, refuses_pieces=False, keeps_read_ahead=True)
_FORMAT = 1
_COMPRESSED_BYTES_MIN = 1 << 20
_ROW_NOTES = ["\0lsn", "\0ordinal", "\0time"]  # No column of PostgreSQL's has such a name.


class LogPosition(NamedTuple):
    """How far a table has come: it has every change before this one, on top of one copy."""

    system: int
    timeline: int
    copy: int  # A random number for each copy.
    lsn: int = 0  # That of a transaction's commit. It is 0 while the copy is under way.
    ordinal: int = 0  # Among the transaction's changes to this table.

    def at(self, lsn: int, ordinal: int = 0) -> "LogPosition":
        return self._replace(lsn=lsn, ordinal=ordinal)

    def is_comparable(self, other: "LogPosition") -> bool:
        return self.at(0) == other.at(0)


class Span(NamedTuple):
    """The positions between which a chunk has all of a table's changes."""

    start: LogPosition
    end: LogPosition


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """Some consecutive changes of one table, or one truncate."""

    batch: Batch
    lsns: Integers  # These three are by row.
    ordinals: Integers
    times: Integers  # Of the commits, in microseconds.
    losses: Sequence[tuple[int, Reject]] = ()  # Rows that are written with an altered value.

    def encode(self) -> bytes:
        rows = self.batch.rows
        for name, notes in zip(_ROW_NOTES, (self.lsns, self.ordinals, self.times), strict=True):
            rows = rows.append_column(name, pa.array(notes, pa.int64()))
        batch = replace(self.batch, rows=rows)
        stream = encode_batch(batch, compresses=batch.size >= _COMPRESSED_BYTES_MIN)
        content = msgspec.msgpack.encode((stream, self.losses, self.batch.modified_us))
        return b"".join([_FORMAT.to_bytes(), zlib.crc32(content).to_bytes(4), content])

    @classmethod
    def decode(cls, content: bytes) -> "Chunk | None":
        """Return None if it is damaged."""
        body = memoryview(content)[5:]
        if zlib.crc32(body).to_bytes(4) != content[1:5] or not body:
            return None
        if content[0] != _FORMAT:
            raise ServiceError("The mirror's reader is of another release; upgrade every part.")
        stream, losses, modified_us = msgspec.msgpack.decode(
            body, type=tuple[bytes, list[tuple[int, Reject]], int | None]
        )
        batch = decode_batch(stream)
        lsns, ordinals, times = (batch.rows[name].to_numpy() for name in _ROW_NOTES)
        batch = replace(batch, rows=batch.rows.drop_columns(_ROW_NOTES), modified_us=modified_us)
        return cls(batch=batch, lsns=lsns, ordinals=ordinals, times=times, losses=losses)

    def batch_from(self, at: LogPosition, *, has_times: bool) -> Batch:
        """Return the changes that a table at this position lacks."""
        if (batch := with_truncation(self.batch)).truncation:
            return batch
        first = count_before(self.lsns, self.ordinals, at)
        lsns, ordinals = self.lsns[first:], self.ordinals[first:]
        return replace(
            batch.with_marks_of(slice(first, None)),
            rows=batch.rows.slice(first),
            named_us=batch.named_us or 0,
            times=self.times[first:] if has_times else None,
            unparsed=[reject for row, reject in self.losses if row >= first],
            origin=f"The changes from {format_lsn(int(lsns[0]))}" if len(ordinals) else "",
        )


class ChunkQueue(Protocol):
    """One table's chunks that are waiting to be committed."""

    def add(self, span: Span, content: bytes) -> None: ...

    def spans(self) -> Collection[Span]: ...

    def get(self, span: Span) -> bytes | None: ...

    def remove(self, spans: Collection[Span]) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ChunkPiece(Piece):
    """What a table lacks of a chunk."""

    lsns: tuple[int, int]  # Of the positions that it lies between.


class ChunkSource(Source[ChunkPiece]):
    """The chunks in a queue. It removes those that it cannot use, and the reader then rewinds."""

    name = SOURCE

    def __init__(self, queue: ChunkQueue, view: TableView) -> None:
        self._queue, self._view = queue, view

    def read(self, at: Positions, guard: CrashGuard) -> Iterable[ChunkPiece]:
        spans, (first, *later) = sorted(self._queue.spans()), sorted(set(at.values()))
        start, chain = LogPosition(*first or (0, 0, 0)), []
        unusable = [span for span in spans if not span.end.is_comparable(start)]
        end = start
        for span in (span for span in spans if span not in unusable):
            if span.start > end:
                unusable.append(span)
            elif span.end > end:
                chain.append(span)
                end = span.end
        self._queue.remove(unusable)
        if later:  # Only as far as the shards that are ahead.
            chain = chain[: 1 + sum(span.end < later[0] for span in chain)]
        shards = [shard for shard, position in at.items() if position == first]
        return self._pieces(chain, start, shards) if chain else ()

    def provenance(self, pieces: Sequence[ChunkPiece]) -> Provenance:
        span = f"LSN {format_lsn(pieces[0].lsns[0])} to {format_lsn(pieces[-1].lsns[1])}"
        return Provenance(SOURCE, (span,))

    def acknowledge(self, at: Positions) -> None:
        if reached := slowest_position(self._view):
            spans = self._queue.spans()
            self._queue.remove(
                [s for s in spans if s.end.is_comparable(reached) and s.end <= reached]
            )

    def _pieces(
        self, chain: list[Span], at: LogPosition, shards: list[int]
    ) -> Iterator[ChunkPiece]:
        has_times = self._view.definition.merging.scd2
        for span in chain:
            if (chunk := Chunk.decode(self._queue.get(span) or b"")) is None:
                self._queue.remove([span])
                return
            batch, lsns = chunk.batch_from(at, has_times=has_times), (at.lsn, span.end.lsn)
            at = span.end
            yield ChunkPiece(batch=batch, end=dict.fromkeys(shards, tuple(at)), lsns=lsns)


def positions_of(view: TableView) -> list[LogPosition]:
    """Return those of a table's shards, lowest first; none if it has never been mirrored."""
    found = {view.state.position(shard, SOURCE) for shard in range(view.definition.stripes)}
    return [] if () in found else sorted(LogPosition(*each) for each in found)


def slowest_position(view: TableView) -> LogPosition | None:
    return min(positions_of(view), default=None)


def count_before(lsns: Integers, ordinals: Integers, at: LogPosition) -> int:
    """Count the changes that a table at this position has already."""
    return int(np.count_nonzero((lsns < at.lsn) | ((lsns == at.lsn) & (ordinals < at.ordinal))))


def format_lsn(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


def parse_lsn(text: str) -> int:
    high, _, low = text.partition("/")
    return int(high, 16) << 32 | int(low, 16)
