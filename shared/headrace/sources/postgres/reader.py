"""The reader of one database's slot. It routes the changes, and the tables' writers commit them.

It acknowledges only what is in the tables, so whatever goes wrong it can read the rest again.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import msgspec

from headrace.backoff import Backoff
from headrace.errors import HeadraceError
from headrace.sources.postgres.decoding.pgoutput import PartitionUsed, Router
from headrace.sources.postgres.destination.records import MIRROR_PATH, MirrorRecord, store_record
from headrace.sources.postgres.following import CHUNK_BYTES, Follower, Pace
from headrace.sources.postgres.mirrored import MirroredTable, QueueOf, trouble_of
from headrace.sources.postgres.server.connection import ServerError, reporting_errors
from headrace.sources.postgres.server.slot import Stream, await_free_slot, log_end, read_slot
from headrace.sources.postgres.server.snapshot import Snapshots
from headrace.sources.postgres.session import Catalog, Note, Session
from headrace.sources.postgres.settings import Mirror, TableName
from headrace.sources.postgres.status import MirrorStatus

QUOTA_BYTES = 128 << 20  # Of the changes that are held or queued. When it is full, reading waits.
TRANSACTION_BYTES_MAX = CHUNK_BYTES  # A larger one is committed in parts.
POLL_SECONDS, _POLL_SECONDS_MAX = 1.0, 10  # Between two looks at the catalog.
_POLL_SHARE = 0.02  # Of the time, which those may take.
LOSING_SECONDS = 600  # For which it may fall further behind, once it retains too much.
_COPIES_MAX = 2
_STEP_SECONDS = 0.05
_STATUS_SECONDS = 1
_STORE_SECONDS, _REMOTE_STORE_SECONDS = 1, 10
# Between a table's commits. Larger ones cost less, so a backlog is taken in fewer.
_REST_SECONDS, _BEHIND_REST_SECONDS, _BEHIND_SECONDS = 0.5, 3, 2
_BACKOFF = Backoff(first_seconds=0.25, seconds_max=5)


class Reader:
    """A mirror at work. Call `step` again and again; it reconnects by itself."""

    def __init__(self, mirror: Mirror, queue_of: QueueOf, cache_dir: Path, note: Note) -> None:
        self.mirror, self.queue_of, self.cache_dir, self.note = mirror, queue_of, cache_dir, note
        self.tables: dict[TableName, MirroredTable] = {}  # Their copies outlast a connection.
        self.left_out: dict[str, str] = {}
        self.needs_new_slot = False
        # These two go on counting while every connection fails at the same change.
        self.retained_bytes = 0
        self.losing: tuple[int, float] | None = None  # How far behind it has been, and since when.
        self.status = MirrorStatus(retained_bytes_max=mirror.retained_bytes_max)
        self._connected: _Connected | None = None
        self._failures, self._retry_at = 0, 0.0

    def step(self) -> None:
        try:
            with reporting_errors():
                if self._connected is not None:
                    self.status, self._failures = self._connected.step(), 0
                elif time.monotonic() >= self._retry_at:
                    self._connected = _Connected(self)
                else:
                    time.sleep(_STEP_SECONDS)
        except Exception as error:
            self._disconnect()
            self._failures += 1
            self._retry_at = time.monotonic() + _BACKOFF.seconds(self._failures)
            trouble = trouble_of(error, self._failures)
            self.status = msgspec.structs.replace(
                self.status, trouble=trouble, settled=0, retained_bytes=self.retained_bytes
            )

    def close(self) -> None:
        for table in self.tables.values():
            if table.copy:
                table.copy.cancel("The mirror has stopped.")
        with suppress(HeadraceError), reporting_errors():
            if self._connected is not None:
                self._connected.acknowledge()
        self._disconnect()

    def _disconnect(self) -> None:
        connected, self._connected = self._connected, None
        if connected is not None:
            connected.close()


class _Connected:
    """A reader from one connection to the next error. It starts from what the lake says."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._mirror, self._tables = reader, reader.mirror, reader.tables
        self._store_at = self._status_at = self._poll_at = self._rewind_at = 0.0
        self._replay: tuple[int, float] | None = None  # What a rewind must reach, and its start.
        self._open_bytes = self._polled = 0
        self._lag_seconds = 0.0
        with ExitStack() as stack:
            self._session = stack.enter_context(closing(Session(self._mirror)))
            self._session.check()
            self._stream = Stream(self._mirror.url, self._session.slot)
            stack.callback(lambda: self._stream.close())
            self._snapshots = Snapshots(self._mirror.url, self._session.slot)
            stack.callback(self._snapshots.release)
            self._resume()
            self.close = stack.pop_all().close

    def _resume(self) -> None:
        session, identity, reader = self._session, self._stream.identity, self._reader
        record, confirmed = session.take_slot(
            self._stream, reader.note, afresh=reader.needs_new_slot
        )
        reader.needs_new_slot, listed, needs = False, dict(record.tables), []
        self._admit(session.read_catalog())
        for table in self._tables.values():
            table.session = session
            if table.copy is not None:
                needs.append(confirmed)  # Its own position may be another server's.
                continue
            with table.apart("copy"):
                known = confirmed if record.floor else None
                needs.append(
                    table.resume(identity, known, listed.get(table.name), record.floor) or 0
                )
            needs.append(table.hold or 0)
        self._floor = max(confirmed, min(filter(None, needs), default=0))
        self._record: MirrorRecord = record
        self._stored: MirrorRecord | None = None
        self._start(confirmed)
        self.acknowledge()

    def _start(self, confirmed: int) -> None:
        session = self._session
        self._stream.start(session.publication, self._floor)
        self._router, self._open_bytes = Router(self._floor), 0
        slot = read_slot(session.connection, session.slot)
        if slot is None or slot.confirmed > confirmed:
            raise ServerError(f"Another process has moved the slot {session.slot}.")

    def step(self) -> MirrorStatus:
        if time.monotonic() >= self._poll_at:
            self._poll()
        self._read()
        is_pressed = sum(each.held_bytes for each in self._followers()) >= QUOTA_BYTES // 2
        rest = _BEHIND_REST_SECONDS if self._lag_seconds > _BEHIND_SECONDS else _REST_SECONDS
        is_huge = self._open_bytes > TRANSACTION_BYTES_MAX
        pace = Pace(2**63 - 1 if is_huge else self._router.received, 0 if is_pressed else rest)
        for table in self._tables.values():
            if table.follower and table.follower.has_work and table.may_try("follow"):
                with table.apart("follow"):
                    table.advance(pace)
            table.end_if_due(self._router.received)
        self._copy()
        self._floor = max(self._floor, min([self._router.received, *self._holds()]))
        if time.monotonic() >= self._store_at:
            self.acknowledge()
        elif self._router.is_asked_for_status or time.monotonic() >= self._status_at:
            self._send_status()
        self._rewind_if_due()
        return self._status()

    def _read(self) -> None:
        if sum(each.size for each in self._followers()) >= QUOTA_BYTES:
            for table in self._tables.values():
                if table.follower and table.follower.is_stuck:
                    with suppress(HeadraceError):
                        table.follower.shed()
            return time.sleep(_STEP_SECONDS / 5)
        if (messages := self._stream.read(_STEP_SECONDS)) is None:
            self._lag_seconds = 0
            return None
        router, before = self._router, self._router.received
        by_oid = {t.follower.relation.oid: t for t in self._tables.values() if t.follower}
        plain = {f.relation.oid for f in self._followers() if not f.relation.is_partitioned}
        for oid, event in router.route(messages):
            if isinstance(event, PartitionUsed) and event.oid in plain and oid not in plain:
                by_oid[event.oid].note_partition_use(event.lsn)
            if oid in by_oid:
                by_oid[oid].take(event)
        self._lag_seconds = router.lag_seconds
        self._open_bytes = (
            self._open_bytes + len(messages.buffer) if router.received == before else 0
        )
        return None

    def _poll(self) -> None:
        session, started = self._session, time.monotonic()
        lsn = log_end(session.connection)
        catalog = session.read_catalog()
        publication = catalog.publication
        if publication.oid != self._record.publication_oid or not publication.is_complete:
            raise ServerError(f"The publication {publication.sql} was dropped or changed.")
        self._admit(catalog)
        wanted = {catalog.tables[name].relation.oid for name in self._tables}
        for oid in publication.listings.keys() - wanted if publication.is_ours else ():
            with suppress(ServerError), reporting_errors():  # It is locked, and is tried again.
                publication.remove(session.connection, publication.listings[oid].sql)
        for name, table in self._tables.items():
            if table.may_try("check"):
                with table.apart("check"):
                    table.check(catalog.tables[name], publication, lsn)
        slot = read_slot(session.connection, session.slot)
        self._polled, self._reader.retained_bytes = lsn, slot.retained_bytes if slot else 0
        self._bound_log(lsn)
        rest = min(_POLL_SECONDS_MAX, (time.monotonic() - started) / _POLL_SHARE)
        self._poll_at = time.monotonic() + max(POLL_SECONDS, rest)

    def _admit(self, catalog: Catalog) -> None:
        """Take up the tables that have come, and let go of those that have gone."""
        reader, wanted = self._reader, {n for n, t in catalog.tables.items() if not t.left_out}
        left_out = {
            str(name): table.left_out for name, table in catalog.tables.items() if table.left_out
        }
        left_out |= self._mirror.unused_patterns(catalog.tables)
        for name, reason in left_out.items() - reader.left_out.items():
            reader.note(f"{name} is left out. {reason}")
        reader.left_out = left_out
        for gone in self._tables.keys() - wanted:
            self._tables.pop(gone).close()
            reader.note(f"{gone} is no longer mirrored. Its table stays in the lake as it is.")
        for new in sorted(wanted - self._tables.keys()):
            self._tables[new] = MirroredTable(new, self._session, reader.queue_of, reader.note)

    def _bound_log(self, lsn: int) -> None:
        """Give up what holds the slot back, rather than fill the server's disk."""
        limit, received = self._mirror.retained_bytes_max, self._router.received
        for table in (t for t in self._tables.values() if received - (t.hold or received) > limit):
            if table.copy:
                table.copy.cancel("Its copy retained too much of the log; raise max_retained_log.")
            elif table.parked or (table.follower and table.follower.is_stuck):
                table.copy_again("it was stuck, and retained too much of the log")
        reader, behind, now = self._reader, lsn - received, time.monotonic()
        if behind <= limit:
            reader.losing = None
        elif reader.losing is None or behind < reader.losing[0]:
            reader.losing = behind, now
        elif now > reader.losing[1] + LOSING_SECONDS and behind > reader.losing[0]:
            reader.needs_new_slot = True
            raise ServerError(
                "The mirror cannot catch up within max_retained_log, so it starts afresh."
            )

    def _copy(self) -> None:
        for table in self._tables.values():
            if (copy := table.copy) and copy.outcome.done():
                with table.apart("copy"):
                    table.finish_copy(copy, self._stream.identity, self._floor, self._router)
                if table.withheld:  # That must be on record before the table can be renamed.
                    self.acknowledge()
            table.start_rename_if_due(self._stream.identity, self._floor)
            if (parked := table.parked) and table.may_try("copy") and not table.is_renaming:
                with table.apart("copy"):
                    table.unpark(self._stream.identity, parked, self._floor)
                    self._poll_at = 0  # Its source or its rules may have changed meanwhile.
        room = _COPIES_MAX - sum(table.copy is not None for table in self._tables.values())
        waiting = [table for table in self._tables.values() if table.awaits_copy]
        for table in waiting[:room]:
            table.start_copy(self._snapshots, self._floor, self._reader.cache_dir)
        if not waiting and all(t.copy is None or t.copy.table_id for t in self._tables.values()):
            self._snapshots.release()

    def acknowledge(self) -> None:
        tables = self._tables.values()
        record = msgspec.structs.replace(
            self._record,
            floor=self._floor,
            tables=[(table.name, table.position) for table in tables],
            withholding=self._record.withholding
            | {
                t.follower.relation.oid: (t.name, t.withheld)
                for t in tables
                if t.follower and t.withheld
            },
        )
        if record != self._stored:
            store_record(self._session.lake, MIRROR_PATH, record)
        self._stored = self._record = self._session.record = record
        seconds = _STORE_SECONDS if self._session.lake.is_local else _REMOTE_STORE_SECONDS
        self._store_at = time.monotonic() + seconds
        self._send_status()

    def _send_status(self) -> None:
        router = self._router
        self._stream.send_status(
            router.received, self._record.floor, wants_reply=not router.is_asked_for_status
        )
        router.is_asked_for_status, self._status_at = False, time.monotonic() + _STATUS_SECONDS

    def _rewind_if_due(self) -> None:
        """The other tables wait during a replay, so replays get a quarter of the time at most."""
        now = time.monotonic()
        if self._replay and self._router.received >= self._replay[0]:
            self._rewind_at, self._replay = now + 3 * (now - self._replay[1]), None
        if (
            self._replay
            or now < self._rewind_at
            or not any(f.wants_rewind for f in self._followers())
        ):
            return
        self._replay, identity = (self._router.received, now), self._stream.identity
        self._stream.close()
        await_free_slot(self._session.connection, self._session.slot)
        self._stream = Stream(self._mirror.url, self._session.slot)
        if self._stream.identity[:2] != identity[:2]:
            raise ServerError("Another server has taken this one's place.")
        for follower in self._followers():
            follower.rewind()
        self._start(self._record.floor)

    def _followers(self) -> Iterator[Follower]:
        return (table.follower for table in self._tables.values() if table.follower)

    def _holds(self) -> list[int]:
        return [hold for table in self._tables.values() if (hold := table.hold) is not None]

    def _status(self) -> MirrorStatus:
        return MirrorStatus(
            slot=self._session.slot,
            retained_bytes=self._reader.retained_bytes,
            retained_bytes_max=self._mirror.retained_bytes_max,
            settled=min(self._router.received, self._polled),
            tables=[table.status(self._lag_seconds) for table in self._tables.values()],
            left_out=self._reader.left_out,
        )
