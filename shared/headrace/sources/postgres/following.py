"""One table's changes, from their arrival until the table has committed them."""

import math
import time
from collections import deque
from typing import NamedTuple

import numpy as np

from headrace.sources.postgres.chunking import Chunker
from headrace.sources.postgres.chunks import ChunkQueue, LogPosition, Span, count_before
from headrace.sources.postgres.decoding.pgoutput import Run
from headrace.sources.postgres.destination.table import LakeTable
from headrace.sources.postgres.relations import Relation
from headrace.sources.postgres.server.connection import Connection

CHUNK_BYTES = 32 << 20  # Of messages.
_LOOK_SECONDS = 0.1
_STUCK_SECONDS = 10


class PositionLost(Exception):
    """The table has gone back, or has been copied by another reader."""


class Pace(NamedTuple):
    """What the reader allows and wants just now."""

    limit: int  # Changes may be handed over if their transactions committed before this.
    rest_seconds: float  # Between two small chunks of one table.


class _Oldest(NamedTuple):
    """The transaction of the first of some changes."""

    lsn: int
    time_us: int

    @classmethod
    def of(cls, run: Run) -> "_Oldest":
        return cls(int(run.lsns[0]), int(run.times[0]))


class _Sent(NamedTuple):
    """A chunk in the queue."""

    span: Span
    oldest: _Oldest
    size: int


class Follower:
    """Holds a table's messages until they are worth a commit, and hands them to its writers.

    Once it has missed a change it takes no later one, and waits for the reader to rewind.
    """

    def __init__(
        self, table: LakeTable, relation: Relation, at: LogPosition, queue: ChunkQueue
    ) -> None:
        self._table, self._queue = table, queue
        self.committed = self.handed = at
        self.describe(relation)
        self._runs: deque[Run] = deque()
        self._sent: deque[_Sent] = deque()
        self._missed: _Oldest | None = None
        self._counted = 0, 0  # The last transaction, and its changes to this table so far.
        self.held_bytes, self.trusts_names, self._end = 0, True, 2**63 - 1
        self._handed_at = self._look_at = 0.0
        self._owed_since = math.inf  # Only a commit puts it off, and a rewind does not.
        queue.remove(queue.spans())

    def describe(self, relation: Relation) -> None:
        self.relation, self._chunker = relation, Chunker(relation, self._table.view)

    def distrust_names(self) -> None:
        """The source has dropped or renamed a column since it was described."""
        self.trusts_names = False

    def end_before(self, lsn: int) -> None:
        """Take no transaction from this position on, nor the part of one that it holds."""
        self._end = lsn
        self._runs = deque(
            filter(len, (run[: int(run.lsns.searchsorted(lsn))] for run in self._runs))
        )
        self.held_bytes = sum(run.size for run in self._runs)
        self._missed = self._missed if self._missed and self._missed.lsn < lsn else None

    @property
    def oldest(self) -> _Oldest | None:
        """The first change that is not known to be committed, which the slot must keep."""
        if self._sent:
            return self._sent[0].oldest
        return _Oldest.of(self._runs[0]) if self._runs else self._missed

    @property
    def size(self) -> int:
        return self.held_bytes + sum(sent.size for sent in self._sent)

    @property
    def has_work(self) -> bool:
        return bool(self._sent or self._runs)

    @property
    def is_stuck(self) -> bool:
        return time.monotonic() > self._owed_since + _STUCK_SECONDS

    @property
    def wants_rewind(self) -> bool:
        return self._missed is not None and not self.has_work

    def accept(self, run: Run) -> None:
        lsns, (last, count) = run.lsns, self._counted
        ordinals = np.arange(len(run)) - lsns.searchsorted(lsns) + count * (lsns == last)
        self._counted = int(lsns[-1]), int(ordinals[-1]) + 1
        first = count_before(lsns, ordinals, self.handed)
        run = run.numbered(ordinals)[first : max(first, int(lsns.searchsorted(self._end)))]
        if len(run) and self._missed is None:
            self._owed_since = min(self._owed_since, time.monotonic())
            self._runs.append(run)
            self.held_bytes += run.size

    def miss(self, lsn: int) -> None:
        """Note that the stream has passed a change of the table, from this position on."""
        self._missed = _Oldest(lsn, time.time_ns() // 1000)

    def rewind(self) -> None:
        """The stream starts again, from before its oldest change."""
        if self._missed is None or self.wants_rewind:
            self._runs.clear()
            self._missed, self.held_bytes = None, 0
        self._counted = 0, 0

    def shed(self) -> None:
        """Give its room to the other tables. One chunk stays, to show when it can go on."""
        if shed := list(self._sent)[1:]:
            self._queue.remove([sent.span for sent in shed])
            self._forget(kept=1)
        elif self._runs:
            self._forget(kept=1)
        if self._sent:
            self._sent[0] = self._sent[0]._replace(size=0)

    def close(self) -> None:
        self._queue.remove(self._queue.spans())

    def advance(self, pace: Pace, connection: Connection) -> None:
        """Note what the table has committed, and hand over what is due."""
        now = time.monotonic()
        if self._sent and now >= self._look_at:
            self._look_at = now + _LOOK_SECONDS
            self._confirm()
        is_rested = not self._sent and now >= self._handed_at + pace.rest_seconds
        if is_rested or self.held_bytes >= CHUNK_BYTES:
            while (
                run := self._ready(pace.limit)
            ) and self.size - self.held_bytes < 2 * CHUNK_BYTES:
                self._hand_over(run, connection)

    def _ready(self, limit: int) -> Run | None:
        """Join the first runs, as far as a truncate or the limit."""
        runs: list[Run] = []
        for run in self._runs:
            if run.lsns[0] >= limit or (run.messages is None and runs):
                break
            runs.append(run[: int(run.lsns.searchsorted(limit))])
            if run.messages is None:
                break
        return Run.joined(runs) if runs else None

    def _hand_over(self, run: Run, connection: Connection) -> None:
        chunk, count = self._chunker.chunk_of(run, connection if self.trusts_names else None)
        end = self.handed.at(int(run.lsns[count - 1]), int(run.ordinals[count - 1]) + 1)
        self._queue.add(span := Span(self.handed, end), chunk.encode())
        self._sent.append(_Sent(span, _Oldest.of(run), chunk.batch.size))
        self.handed, self._handed_at = end, time.monotonic()
        while count:
            first = self._runs.popleft()
            if rest := first[min(count, len(first)) :]:
                self._runs.appendleft(rest)
            count -= len(first) - len(rest)
        self.held_bytes = sum(run.size for run in self._runs)

    def _confirm(self) -> None:
        """A chunk that has left the queue is committed or lost, and only the table knows which."""
        waiting = set(self._queue.spans())
        if all(sent.span in waiting for sent in self._sent):
            return
        self.look()
        while self._sent and self._sent[0].span.end <= self.committed:
            self._sent.popleft()
            self._owed_since = time.monotonic() if self.has_work else math.inf
        if any(sent.span not in waiting for sent in self._sent):
            self._queue.remove(waiting)
            self._forget(kept=0)

    def look(self) -> None:
        """Read the table's position."""
        found = self._table.positions()
        if not found or not found[0].is_comparable(self.committed) or found[0] < self.committed:
            raise PositionLost
        self.committed = found[0]

    def _forget(self, kept: int) -> None:
        """Drop all but some first chunks, and all messages. They are read again after a rewind."""
        if self._runs:
            self._missed = _Oldest.of(self._runs[0])
        while len(self._sent) > kept:
            last = self._sent.pop()
            self._missed, self.handed = last.oldest, last.span.start
        self._runs.clear()
        self.held_bytes = 0
