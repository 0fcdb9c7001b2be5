"""The replication slot, and the connection that reads from it."""

import struct
import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import psycopg

from headrace.sources.postgres.chunks import format_lsn, parse_lsn
from headrace.sources.postgres.decoding.pgoutput import EPOCH_US, MessageBuffer
from headrace.sources.postgres.server.connection import (
    GATHER_SECONDS,
    Connection,
    ServerError,
    begin_copy,
    connect,
    flush,
    receive,
    wait,
)
from headrace.sources.postgres.settings import quoted

_BLOCK_BYTES = 4 << 20
_RELEASE_SECONDS = 3  # The server takes a moment to see that a connection has closed.

_SLOT = """
SELECT active_pid, confirmed_flush_lsn::text, pg_current_wal_lsn() - restart_lsn AS retained,
    wal_status = 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL AS is_lost
FROM pg_replication_slots s WHERE slot_name = %s AND database = current_database()
"""


class Slot(NamedTuple):
    """A slot at one moment."""

    process: int | None  # The server's process that is using it.
    confirmed: int  # It can no longer send the transactions that committed before this.
    retained_bytes: int
    is_lost: bool


class ServerIdentity(NamedTuple):
    """Which server's log this is. A failover begins a new timeline."""

    system: int
    timeline: int
    flushed: int
    forks: dict[int, int]  # Where each earlier timeline was left.


def read_slot(connection: Connection, name: str) -> Slot | None:
    if (row := connection.execute(_SLOT, [name]).fetchone()) is None:
        return None
    confirmed = parse_lsn(row.confirmed_flush_lsn or "0/0")
    return Slot(row.active_pid, confirmed, int(row.retained or 0), bool(row.is_lost))


def await_free_slot(connection: Connection, name: str) -> Slot | None:
    deadline = time.monotonic() + _RELEASE_SECONDS
    while (slot := read_slot(connection, name)) and slot.process:
        if time.monotonic() > deadline:
            raise ServerError(
                f"Another process is reading the slot {name}, through the server's process "
                f"{slot.process}; stop the other mirror of this lake."
            )
        time.sleep(0.01)
    return slot


def drop_slot(connection: Connection, name: str) -> bool:
    if await_free_slot(connection, name) is None:
        return False
    connection.execute("SELECT pg_drop_replication_slot(%s)", [name])
    return True


def log_end(connection: Connection) -> int:
    return parse_lsn(
        connection.execute("SELECT pg_current_wal_insert_lsn()::text").fetchall()[0][0]
    )


def mark_log(connection: Connection) -> int:
    """Return a position that the stream is sure to reach, behind every commit so far."""
    query = "SELECT pg_current_wal_insert_lsn()::text, pg_current_wal_flush_lsn()::text"
    inserted, flushed = connection.execute(query).fetchall()[0]
    if inserted != flushed:  # Only what is flushed is sent, and a commit sees to that.
        connection.execute("SELECT pg_current_xact_id()")
    return parse_lsn(inserted)


def identify(connection: Connection) -> ServerIdentity:
    system, timeline, flushed, _ = connection.execute("IDENTIFY_SYSTEM").fetchall()[0]
    lines = []
    if int(timeline) > 1:
        history = connection.execute(f"TIMELINE_HISTORY {int(timeline)}").fetchall()[0][1]
        lines = [line.split() for line in history.splitlines() if line[:1].isdigit()]
    forks = {int(line[0]): parse_lsn(line[1]) for line in lines}
    return ServerIdentity(int(system), int(timeline), parse_lsn(flushed), forks)


class Stream:
    """A replication connection."""

    def __init__(self, url: str, slot: str) -> None:
        self._connection, self._slot = connect(url, for_replication=True), slot
        self.identity = identify(self._connection)

    def create_slot(self) -> None:
        """It returns once the transactions that are open have ended."""
        survives = ", FAILOVER true" if self._connection.info.server_version >= 170_000 else ""
        self._connection.execute("SET lock_timeout = 0")
        self._connection.execute(
            f"CREATE_REPLICATION_SLOT {self._slot} LOGICAL pgoutput (SNAPSHOT 'nothing'{survives})"
        )

    def start(self, publication: str, lsn: int) -> None:
        """The server starts at the slot's own position if that is later, and does not say so."""
        names = "'" + quoted(publication).replace("'", "''") + "'"
        self._connection.execute("SET lock_timeout = 0")
        # Otherwise one table's invalid text would end the stream of all.
        if self._connection.info.parameter_status("server_encoding") == "SQL_ASCII":
            self._connection.execute("SET client_encoding = SQL_ASCII")
        begin_copy(
            self._connection,
            f"START_REPLICATION SLOT {self._slot} LOGICAL {format_lsn(lsn)} "
            f"(proto_version '1', publication_names {names})",
        )

    def read(self, seconds: float) -> MessageBuffer | None:
        """Return what arrives within this long, or less if that fills a block."""
        content, ends, deadline = bytearray(), [0], time.monotonic() + seconds
        while len(content) < _BLOCK_BYTES and (left := deadline - time.monotonic()) > 0:
            size = len(content)
            if not receive(self._connection, content, ends):
                raise ServerError("PostgreSQL has ended the stream, as it does when it shuts down.")
            if len(content) == size:
                time.sleep(GATHER_SECONDS if size else 0)
                wait(self._connection, left)
        return MessageBuffer(content, np.array(ends)) if content else None

    def send_status(self, received: int, acknowledged: int, *, wants_reply: bool) -> None:
        """The server may let go of the log before `acknowledged`.

        A server that shuts down waits until its readers have flushed all that it has sent, unless
        they report no flush at all. So the acknowledgement is followed by a status without one.
        """
        now = int(time.time() * 1e6) - EPOCH_US
        for flushed, asks in ((acknowledged, False), (0, wants_reply)):
            status = struct.pack(">cQQQq?", b"r", received, flushed, 0, now, asks)
            self._connection.pgconn.put_copy_data(status)
        flush(self._connection)

    def close(self) -> None:
        with suppress(psycopg.Error):
            self._connection.close()
