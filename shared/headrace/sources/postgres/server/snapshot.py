"""Snapshots that are tied to a position of the log, and reading a table's rows under one.

No lock is held for longer than one range of pages takes, so a copy never makes a change of the
table wait for long, nor the application's queries behind that change.
"""

import math
import queue
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from headrace.errors import ServiceError
from headrace.failpoints import Failpoint
from headrace.sources.postgres.chunks import parse_lsn
from headrace.sources.postgres.decoding.batches import read_copied
from headrace.sources.postgres.relations import Heap, Relation
from headrace.sources.postgres.server.connection import (
    GATHER_SECONDS,
    Connection,
    begin_copy,
    connect,
    literal,
    receive,
    wait,
)
from headrace.sources.postgres.server.slot import identify
from headrace.sources.postgres.settings import quoted

# Before a range of a table is locked and read. It passes the heap's quoted name.
BEFORE_RANGE = Failpoint("before a range is copied")

RANGE_BYTES = 16 << 20
_CONNECTIONS_MAX = 2  # For one table.
_SHARED_SECONDS = 60
_BEGIN = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"


class Rewritten(ServiceError):
    """A table was rewritten after the snapshot, under which it would now seem to be empty."""


class Moment(NamedTuple):
    """Where a snapshot is in the log: it has the transactions that committed before that."""

    system: int
    timeline: int
    lsn: int


@dataclass(frozen=True)
class _Exported:
    """A snapshot that other connections can take, for as long as this one is idle."""

    connection: Connection
    name: str
    moment: Moment
    taken: float


class Snapshots:
    """Takes snapshots through temporary slots. Copies that are asked for together share one."""

    def __init__(self, url: str, slot: str) -> None:
        self._url, self._slot, self._lock = url, slot, threading.Lock()
        self._last: _Exported | None = None

    def join(self, connection: Connection, lsn: int, since: float) -> Moment:
        """Begin a transaction under a snapshot that is no older than a position and a time."""
        with self._lock:
            last, since = self._last, max(since, time.monotonic() - _SHARED_SECONDS)
            try:
                if last is None or last.moment.lsn < lsn or last.taken < since:
                    self._close()
                    last = self._last = self._export()
                _import(connection, last.name)
            except BaseException:
                self._close()
                raise
            return last.moment

    def release(self) -> None:
        """Let the server drop the slot, unless a copy is taking its snapshot just now."""
        if self._lock.acquire(blocking=False):
            self._close()
            self._lock.release()

    def _export(self) -> _Exported:
        taken, connection = time.monotonic(), connect(self._url, for_replication=True)
        try:
            identity = identify(connection)
            connection.execute("SET lock_timeout = 0")  # It waits for open transactions to end.
            name = f"{self._slot}_copy_{uuid.uuid4().hex[:8]}"
            row = connection.execute(
                f"CREATE_REPLICATION_SLOT {name} TEMPORARY LOGICAL pgoutput (SNAPSHOT 'export')"
            ).fetchall()[0]
        except BaseException:
            connection.close()
            raise
        moment = Moment(identity.system, identity.timeline, parse_lsn(row.consistent_point))
        return _Exported(connection, row.snapshot_name, moment, taken)

    def _close(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            last.connection.close()


@contextmanager
def one_snapshot(connection: Connection) -> Iterator[None]:
    connection.execute(_BEGIN)
    try:
        yield
    finally:
        if not connection.closed:
            connection.execute("ROLLBACK")


def _import(connection: Connection, snapshot: str) -> None:
    connection.execute(f"{_BEGIN}; SET TRANSACTION SNAPSHOT {literal(connection, snapshot)}")


class _Range(NamedTuple):
    """Some pages of a heap, as a condition on its rows."""

    heap: Heap
    condition: str


class TableScan:
    """The rows of a table as text, under the snapshot of an open transaction."""

    def __init__(self, url: str, holder: Connection, relation: Relation, condition: str) -> None:
        self._url, self._relation, self._condition = url, relation, condition
        self._snapshot = holder.execute("SELECT pg_export_snapshot()").fetchall()[0][0]
        self._ranges = [each for heap in relation.heaps for each in _ranges(holder, heap)]
        self._done = 0

    @property
    def share_done(self) -> float:
        return self._done / max(len(self._ranges), 1)

    def pieces(self) -> Generator[pa.Table, None, None]:
        """Yield the rows in pieces of a bounded size, in no order."""
        ranges, count = iter(self._ranges), min(_CONNECTIONS_MAX, len(self._ranges))
        pieces: queue.Queue[pa.Table] = queue.Queue(1)
        has_ended = threading.Event()

        def give(piece: pa.Table) -> None:
            while not has_ended.is_set():
                with suppress(queue.Full):
                    return pieces.put(piece, timeout=0.05)
            raise InterruptedError

        with ThreadPoolExecutor(max(count, 1), "headrace-copy") as pool:
            readers = [pool.submit(self._read, ranges, give) for _ in range(count)]
            try:
                while readers or not pieces.empty():
                    with suppress(queue.Empty):
                        yield pieces.get(timeout=0.01)
                    for reader in [reader for reader in readers if reader.done()]:
                        readers.remove(reader)
                        reader.result()
            finally:
                has_ended.set()

    def _read(self, ranges: Iterator[_Range], give: Callable[[pa.Table], None]) -> None:
        names = [column.name for column in self._relation.columns]
        with closing(connect(self._url)) as connection:
            for heap, pages in ranges:
                BEFORE_RANGE(heap.sql)
                _import(connection, self._snapshot)
                _lock(connection, heap)
                query = (
                    f"SELECT {', '.join(map(quoted, names))} FROM ONLY {heap.sql} WHERE "
                    f"{pages} AND ({self._condition})"
                )
                held = None  # The last piece waits for room without the lock.
                for piece in copy_out(connection, query, names):
                    if held is not None:
                        give(held)
                    held = piece
                connection.execute("ROLLBACK")
                if held is not None:
                    give(held)
                self._done += 1


def copy_out(connection: Connection, query: str, names: list[str]) -> Iterator[pa.Table]:
    begin_copy(connection, f"COPY ({query}) TO STDOUT (FORMAT csv)")
    content, goes_on = bytearray(b"-\n"), True
    while goes_on:
        size, goes_on = len(content), receive(connection, content)
        if len(content) >= 2 * RANGE_BYTES or (len(content) > 2 and not goes_on):
            yield read_copied(content, names)
            content = bytearray(b"-\n")
        elif goes_on and len(content) == size:
            time.sleep(GATHER_SECONDS)
            wait(connection, 0.05)


def _ranges(connection: Connection, heap: Heap) -> list[_Range]:
    """Large values are stored apart, and make the ranges shorter."""
    pages, size, may_address = connection.execute(
        "SELECT pg_relation_size(oid) / current_setting('block_size')::int, pg_table_size(oid), "
        "has_column_privilege(oid, 'ctid', 'SELECT') FROM (SELECT %s::oid::regclass AS oid) heap",
        [heap.oid],
    ).fetchall()[0]
    if not (pages and may_address):  # Even one that is empty may have been rewritten.
        return [_Range(heap, "true")]
    step = math.ceil(pages * RANGE_BYTES / max(size or 0, 1))
    bounds = ((start, min(start + step, pages)) for start in range(0, pages, step))
    return [_Range(heap, f"ctid >= '({a},0)' AND ctid < '({b},0)'") for a, b in bounds]


def _lock(connection: Connection, heap: Heap) -> None:
    """Unlike LOCK TABLE, a query locks a table of which the user may read only some columns."""
    connection.execute(f"SELECT FROM ONLY {heap.sql} LIMIT 0")
    name = literal(connection, heap.sql)
    found = connection.execute(f"SELECT pg_relation_filenode({name}::regclass)").fetchall()[0][0]
    if found != heap.filenode:
        raise Rewritten(f"{heap.sql} was rewritten or truncated while it was read.")
