"""The broker of a subscription: which table scans next, how far, and with how much memory.

One thread calls `step`. Any may take batches and acknowledge them. Batches leave in the order in
which they were scanned, so a barrier holds as soon as no scan passes it.
"""

import datetime as dt
import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal

import pyarrow as pa

from headrace.errors import InvalidUsage, StorageError
from headrace.feed.batch import ChangeBatch
from headrace.feed.clock import SteadyClock
from headrace.feed.commits import Commit
from headrace.feed.dispatcher import Dispatcher
from headrace.feed.ledger import Delivery
from headrace.feed.pairing import CHANGE_TYPE
from headrace.feed.quota import Quota
from headrace.feed.scanning import TooLarge
from headrace.feed.window import ScanWindow

_SAMPLE_SECONDS = 1
_STORE_SECONDS = 2
_SCANS_IN_QUOTA = 4
_SCAN_BYTES_MAX = 64 << 20
_BUFFERED_BATCHES_MAX = 10_000  # Each also costs what the quota does not count.


class Broker:
    """The scheduler of a subscription's scans, within its scan window and memory quota."""

    def __init__(
        self,
        dispatchers: Sequence[Dispatcher],
        quota: Quota,
        syncpoint_seconds: float,
        clock: SteadyClock,
        *,
        follow: bool,
    ) -> None:
        self.dispatchers, self.quota, self.window = deque(dispatchers), quota, ScanWindow(clock())
        self._in_order, self._clock, self._follow = dispatchers, clock, follow
        self._syncpoint_seconds = syncpoint_seconds
        self.changed = threading.Condition()
        self._buffer: deque[tuple[ChangeBatch, Dispatcher | None]] = deque()
        self._sampled_at = self._stored_at = self._synced_through = -math.inf
        self._syncpoint: float | None = None
        self._is_synced = False  # The last batch is a syncpoint.
        self._is_closed = False
        self.has_ended = False  # It will buffer nothing more.
        self.starved_by = 0  # The delivered bytes, if only their acknowledgement can let it go on.
        self.stores_each_ack = True

    @property
    def tables(self) -> list[str]:
        return [dispatcher.table for dispatcher in self._in_order]

    def step(self) -> bool:
        """Do one scan, or pass one barrier. Return False if there was nothing that it could do."""
        now = self._clock()
        if not 0 <= now - self._sampled_at < _SAMPLE_SECONDS:
            self.window.observe(self.quota.used / self.quota.size, now)
            self._sampled_at = now
        if not 0 <= now - self._stored_at < _STORE_SECONDS:
            self.store_positions()
        if self.has_ended or len(self._buffer) >= _BUFFERED_BATCHES_MAX:
            return False
        for dispatcher in self.dispatchers:
            with self._stalling(dispatcher):
                dispatcher.poll()
        if all(dispatcher.is_done for dispatcher in self.dispatchers):
            if not self._is_synced:
                self._send_syncpoint(now)
            with self.changed:
                self.has_ended = True
                self.changed.notify_all()
            return True
        return self._meet_at_syncpoint(now) or self._scan_next()

    def take(self) -> ChangeBatch | None:
        with self.changed:
            if not self._buffer:
                return None
            batch, dispatcher = self._buffer.popleft()
            if dispatcher is not None:
                dispatcher.undelivered.popleft()
                dispatcher.reached = max(dispatcher.reached, batch.version or 0)
            self.changed.notify_all()
            return batch

    def store_positions(self) -> None:
        for dispatcher in self._in_order:
            with self._stalling(dispatcher):
                self._store(dispatcher)
        self._stored_at = self._clock()

    def close(self) -> None:
        with self.changed:
            self._is_closed = self.has_ended = True
            while self._buffer:
                batch, _ = self._buffer.pop()
                self.quota.refund(batch.rows.nbytes if batch.kind == "rows" else 0)
        self.store_positions()

    def _meet_at_syncpoint(self, now: float) -> bool:
        able = [dispatcher for dispatcher in self.dispatchers if not dispatcher.is_stalled]
        # Of the syncpoints in a stretch of history that has no commits, only the first is kept.
        earliest = min((d.pending[0].time for d in able if d.pending), default=now)
        if self._syncpoint is None or self._syncpoint > now + 2 * self._syncpoint_seconds:
            passed = self._synced_through if self._synced_through <= now else -math.inf
            count = math.ceil(
                max(earliest, passed + self._syncpoint_seconds / 2) / self._syncpoint_seconds
            )
            self._syncpoint = count * self._syncpoint_seconds
        time = self._syncpoint
        if now < time:
            return False
        for dispatcher in able if earliest >= time else ():
            with self._stalling(dispatcher):
                dispatcher.poll(at_once=not dispatcher.has_met(time))
        if not all(dispatcher.has_met(time) for dispatcher in able):
            return False
        # A stalled table has not met the others. They go on, and this syncpoint is left out.
        is_met = not any(dispatcher.is_stalled for dispatcher in self.dispatchers)
        is_needless = self._is_synced and bool(self._buffer)
        if is_met and not is_needless and all(d.position.version > d.reached for d in able):
            self._send_syncpoint(time)
        self._synced_through, self._syncpoint = time, None
        return True

    def _scan_next(self) -> bool:
        with self.changed:
            positions = [time for d in self.dispatchers if (time := d.sent_time) is not None]
        until = self.window.scan_max(positions) if positions else math.inf
        until = min(until, math.inf if self._syncpoint is None else self._syncpoint)
        for turn, dispatcher in enumerate(self.dispatchers):
            is_due = dispatcher.pending and (
                dispatcher.pending[0].time <= until or dispatcher.is_midway
            )
            if is_due and dispatcher.may_try:
                # It keeps its turn while it waits for room, or small scans would starve large ones.
                self.dispatchers.rotate(-turn)
                with self._stalling(dispatcher):
                    if not self._scan(dispatcher, until):
                        return False
                self.dispatchers.rotate(-1)
                return True
        return False

    def _scan(self, dispatcher: Dispatcher, until: float) -> bool:
        if dispatcher.owes_schema():
            dispatcher.scanner.check(commit := dispatcher.pending[0])
            rows = commit.schema.append(pa.field(CHANGE_TYPE, pa.string())).empty_table()
            self._send(dispatcher, "schema", commit, rows, Delivery(dispatcher.note_schema_sent()))
            return True
        commits = dispatcher.due(until)
        share = max(
            min(self.quota.size // _SCANS_IN_QUOTA, _SCAN_BYTES_MAX), dispatcher.needs_bytes
        )
        wanted = min(share, dispatcher.estimate(commits))
        # A short scan costs nearly as much as a full one, so only a waiting consumer gets one.
        if self.quota.free < max(dispatcher.needs_bytes, wanted if self._buffer else 0):
            with self.changed:
                is_stuck = not self._buffer and self.quota.free < dispatcher.needs_bytes
                self.starved_by = self.quota.used if is_stuck else 0
            return False
        self.starved_by = 0
        with self.quota.reserving(size := min(share, self.quota.free)) as keep:
            try:
                scanned = dispatcher.scan(commits, size)
            except TooLarge as found:
                if found.size > self.quota.size:
                    raise InvalidUsage(
                        f"One change in version {commits[0].version} of {dispatcher.table} takes "
                        f"{found.size:,} bytes; raise memory_quota above that."
                    ) from None
                dispatcher.needs_bytes = max(found.size, size + 1)
                return True
            for each in scanned:
                after = dispatcher.note_scanned(each)
                if len(each.events):
                    keep(size := each.events.nbytes)
                    self._send(dispatcher, "rows", each.commit, each.events, Delivery(after, size))
                else:
                    dispatcher.ledger.pass_over(after)
                    self._is_synced = False
        return True

    def _send(
        self,
        dispatcher: Dispatcher,
        kind: Literal["rows", "schema"],
        commit: Commit,
        rows: pa.Table,
        owed: Delivery,
    ) -> None:
        batch = ChangeBatch(
            kind=kind,
            table=dispatcher.table,
            version=commit.version,
            rows=rows,
            timestamp=_as_datetime(commit.timestamp_ms / 1000),
            is_snapshot=commit.is_snapshot,
            renamed=commit.change.renamed if kind == "schema" else {},
            dropped=tuple(commit.change.dropped) if kind == "schema" else (),
            _acknowledge=partial(self._acknowledge, dispatcher, owed),
        )
        dispatcher.ledger.send(owed)
        with self.changed:
            dispatcher.undelivered.append(commit.time)
            self._buffer.append((batch, dispatcher))
            self.changed.notify_all()
        self._is_synced = False

    def _send_syncpoint(self, time: float) -> None:
        versions = {d.table: d.position.version - 1 for d in self._in_order}
        batch = ChangeBatch(
            kind="syncpoint",
            rows=pa.schema({CHANGE_TYPE: pa.string()}).empty_table(),
            timestamp=_as_datetime(min(time, self._clock.time_of_day())),
            versions={
                table: None if version < 0 else version for table, version in versions.items()
            },
            _acknowledge=lambda: None,
        )
        with self.changed:
            self._buffer.append((batch, None))
            self.changed.notify_all()
        self._is_synced = True

    def _acknowledge(self, dispatcher: Dispatcher, owed: Delivery) -> None:
        with self.changed:
            self.quota.refund(dispatcher.ledger.acknowledge(owed))
            self.starved_by = 0
            self.changed.notify_all()
        if self.stores_each_ack:
            self._store(dispatcher)

    def _store(self, dispatcher: Dispatcher) -> None:
        dispatcher.ledger.store(
            reached=dispatcher.reached if self._is_closed else None,
            quota_bytes=self.quota.size,
            quota_used_bytes=0 if self._is_closed else self.quota.used,
            window_seconds=self.window.interval,
            last_read=dispatcher.last_read,
        )

    @contextmanager
    def _stalling(self, dispatcher: Dispatcher) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            if not self._follow:
                raise
            dispatcher.stall(error)


def _as_datetime(seconds: float) -> dt.datetime:
    return dt.datetime.fromtimestamp(min(max(seconds, 0), 253_402_300_799), dt.UTC)
